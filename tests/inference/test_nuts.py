"""The sampler against targets whose answers are known, and its handling of threads, Ctrl-C and errors."""

import ctypes
import io
import math
import signal
import sys
import threading
import time
import tracemalloc

import numba
import numpy as np
import pytest
from scipy import linalg, special, stats
from threadpoolctl import threadpool_limits

from quivers.errors import InferenceError
from quivers.inference.diagnostics import r_hat
from quivers.inference.nuts import CompiledDensity, NUTSKernel, fisher, run_chains
from quivers.inference.nuts.chains import ChainRun
from quivers.inference.nuts.threads import Monitor, Threads

from support.truth import assert_mean

POINTER = numba.types.CPointer(numba.float64)
density = numba.cfunc(numba.float64(POINTER, POINTER, POINTER, POINTER), error_model="numpy")
C_DENSITY = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 4)
STATISTICS = ("log_density", "acceptance", "diverging", "tree_depth", "num_steps", "energy")
ALIVE = []


@density
def independent_normal(x, gradient, data, scratch):
    value = 0.0
    for i in range(int(data[0])):
        gradient[i] = -x[i] / data[1 + i] ** 2
        value += 0.5 * x[i] * gradient[i]
    return value


@density
def correlated_student(x, gradient, data, scratch):
    """Zero degrees of freedom stand for a Gaussian."""
    size, freedom, square = int(data[0]), data[1], 0.0
    for i in range(size):
        scratch[i] = 0.0
        for j in range(size):
            scratch[i] += data[2 + i * size + j] * x[j]
        square += scratch[i] * x[i]
    for i in range(size):
        gradient[i] = -scratch[i] * ((freedom + size) / (freedom + square) if freedom else 1.0)
    return -0.5 * (freedom + size) * math.log1p(square / freedom) if freedom else -0.5 * square


@density
def regression(x, gradient, data, scratch):
    """Flat priors on the coefficients and on log σ. The data are reduced to the R factor of [X y]."""
    size, rows = int(data[0]) - 1, data[1]
    precision, square = math.exp(-2 * x[size]), 0.0
    for j in range(size):
        gradient[j] = 0.0
    for i in range(size + 1):
        start = 2 + i * (size + 1)
        residual = data[start + size]
        for j in range(size):
            residual -= data[start + j] * x[j]
        for j in range(size):
            gradient[j] += precision * residual * data[start + j]
        square += precision * residual**2
    gradient[size] = square - rows
    return -0.5 * square - rows * x[size]


@density
def log_gamma(x, gradient, data, scratch):
    gradient[0] = data[1] - math.exp(x[0])
    return data[1] * x[0] - math.exp(x[0])


@density
def walled(x, gradient, data, scratch):
    """A normal coordinate beside one that is uniform on (0, 1), with the given value beyond the walls."""
    inside = 0 < x[1] < 1
    gradient[0], gradient[1] = -x[0] if inside else math.nan, 0.0
    return -0.5 * x[0] ** 2 if inside else data[1]


@density
def two_modes(x, gradient, data, scratch):
    """A standard normal at −100, and one of the given width at 100."""
    centre, width = (100.0, data[1]) if x[0] > 0 else (-100.0, 1.0)
    gradient[0] = (centre - x[0]) / width**2
    return 0.5 * (x[0] - centre) * gradient[0] - math.log(width)


def native(function, dimension, *data, cost=1000.0):
    values = np.concatenate([[dimension], *map(np.ravel, data)]).astype(float)
    ALIVE.append(values)
    return CompiledDensity(function.address, values.ctypes.data, dimension, dimension, cost)


def normal(scales):
    return native(independent_normal, len(scales), scales)


def student(scale_matrix, freedom=0, cost=1000.0):
    return native(correlated_student, len(scale_matrix), freedom, np.linalg.inv(scale_matrix), cost=cost)


def standard_normal(x):
    return -0.5 * x @ x, -x


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def sample(rng):
    def run(target, warmup=None, draws=1000, chains=4, starts=None, **settings):
        starts = rng.uniform(-2, 2, (chains, target.dimension)) if starts is None else starts
        return run_chains(target, NUTSKernel(**settings), starts, warmup, draws, rng.integers(2**32), None, False)

    return run


def rotated(rng, eigenvalues):
    rotation, _ = np.linalg.qr(rng.normal(size=(len(eigenvalues),) * 2))
    return rotation * eigenvalues @ rotation.T


def assert_follows(draws, distribution):
    for probability in (0.05, 0.25, 0.5, 0.75, 0.95):
        assert_mean(draws < distribution.ppf(probability), probability)


@pytest.mark.parametrize("dimension", [1, 2, 5, 40])
def test_a_standard_normal(sample, dimension):
    chains = sample(normal(np.ones(dimension)), draws=20_000)
    assert_follows(chains.positions, stats.norm)
    assert_follows((chains.positions**2).sum(axis=2), stats.chi2(dimension))
    assert 0.7 < chains.acceptance.mean() < (0.92 if dimension < 32 else 1)  # Two-stage steps have a longest size.
    assert not chains.diverging.any()


@pytest.mark.parametrize(("step_size", "depth"), [(0.1, 10), (0.5, 10), (1.2, 10), (0.3, 1), (0.3, 3)])
def test_a_skewed_target_is_exact_at_any_step_size_and_depth(sample, step_size, depth):
    chains = sample(
        native(log_gamma, 1, 2.0), 0, 50_000, starts=np.zeros((4, 1)), step_size=step_size, max_tree_depth=depth
    )
    assert_follows(chains.positions[:, 100:], stats.loggamma(2.0))
    assert np.all(chains.step_size == step_size)
    assert chains.tree_depth.max() <= depth


def test_momenta_are_standard_normal_into_the_tails(sample):
    # From the mode, one tiny step is the momentum times the step size.
    size, step = 200_000, 1e-8
    chains = sample(normal(np.ones(size)), 0, 1, starts=np.zeros((10, size)), step_size=step, max_tree_depth=1)
    momenta = chains.positions.ravel() / step
    edges = np.array([-np.inf, *np.linspace(-4.2, 4.2, 85), np.inf])
    assert stats.chisquare(np.histogram(momenta, edges)[0], np.diff(stats.norm.cdf(edges)) * len(momenta)).pvalue > 1e-6


@pytest.mark.parametrize("metric", ["auto", "diagonal", "low_rank", "dense"])
def test_heavy_tails_with_correlation(sample, rng, metric):
    scale_matrix = rotated(rng, np.logspace(-1, 1, 9))
    chains = sample(student(scale_matrix, freedom=6), draws=4000, metric=metric)
    assert_follows(chains.positions / np.sqrt(np.diag(scale_matrix)), stats.t(6))
    squares = (chains.positions @ np.linalg.inv(scale_matrix) * chains.positions).sum(axis=2)
    assert_follows(squares / 9, stats.f(9, 6))
    assert metric == "auto" or {chosen.kind for chosen in chains.metrics} == {metric}


def test_tails_too_heavy_to_have_a_variance(sample):
    chains = sample(student(np.eye(1), freedom=2), draws=20_000)
    assert_follows(chains.positions, stats.t(2))
    assert_mean(np.abs(chains.positions) > stats.t(2).isf(0.01), 0.02)


@pytest.mark.parametrize(("metric", "decades"), [("auto", 0), ("auto", 6), ("diagonal", 0)])
def test_a_hundred_correlated_dimensions(sample, metric, decades):
    correlation, scales = linalg.toeplitz(0.9 ** np.arange(100)), np.logspace(-decades, decades, 100)
    chains = sample(student(correlation * np.outer(scales, scales), cost=2e4), metric=metric)
    standard = chains.positions / scales
    white = standard @ np.linalg.inv(np.linalg.cholesky(correlation)).T
    assert r_hat(standard).max() < 1.05  # Otherwise the Monte Carlo error would excuse anything.
    assert_follows(standard, stats.norm)
    assert_mean(standard[..., 1:] * standard[..., :-1], 0.9)
    assert_follows((white**2).sum(axis=2), stats.chi2(100))


@pytest.mark.parametrize("beyond", [-np.inf, np.nan, np.inf])
def test_walls_are_divergences_and_are_never_crossed(sample, beyond):
    chains = sample(native(walled, 2, beyond), draws=5000, starts=np.full((4, 2), 0.5))
    assert chains.diverging.any()
    assert np.isfinite(chains.log_density).all()
    assert_follows(chains.positions[..., 1], stats.uniform)
    assert_follows(chains.positions[..., 0], stats.norm)


def test_the_diagonal_metric_is_exact_for_scales_from_a_millionth_to_a_million(sample):
    scales = np.logspace(-6, 6, 13)
    chains = sample(normal(scales))
    for metric in chains.metrics:
        assert metric.kind == "diagonal"
        np.testing.assert_allclose(metric.scales, scales, rtol=1e-9)
    assert_follows(chains.positions / scales, stats.norm)


@pytest.mark.parametrize("dimension", [2, 3, 17, 60])
def test_the_dense_metric_is_exact_for_a_gaussian(sample, rng, dimension):
    correlated, scales = rotated(rng, np.logspace(-2, 2, dimension)), np.logspace(-3, 3, dimension)
    chains = sample(student(correlated * np.outer(scales, scales)), draws=1, metric="dense")
    whitener = np.linalg.inv(np.linalg.cholesky(correlated)) / scales
    for metric in chains.metrics:
        np.testing.assert_allclose(whitener @ metric.inverse_mass() @ whitener.T, np.eye(dimension), atol=1e-5)


def test_the_dense_metric_is_exact_after_one_window_with_more_points_than_dimensions(sample, rng):
    covariance = rotated(rng, [0.5, 1.0, 2.0])
    chains = sample(student(covariance), warmup=20, draws=1, chains=9, metric="dense")
    assert np.median([np.abs(metric.inverse_mass() - covariance).max() for metric in chains.metrics]) < 1e-7


def test_a_low_rank_metric_finds_a_long_direction_from_fewer_points_than_half_the_dimension(sample):
    direction = np.full(150, 150**-0.5)
    covariance = np.eye(150) + 400 * np.outer(direction, direction)
    chains = sample(student(covariance), warmup=110, draws=500, chains=2, metric="low_rank")
    for metric in chains.metrics:
        assert direction @ metric.inverse_mass() @ direction > 20
        np.testing.assert_allclose(metric.directions @ metric.directions.T, np.eye(len(metric.directions)), atol=1e-6)
    assert_mean((chains.positions @ direction) ** 2, 401)


def test_auto_weighs_the_eigenvalues_against_the_cost(sample, rng):
    def kinds(covariance, cost):
        return {metric.kind for metric in sample(student(covariance, cost=cost), draws=1).metrics}

    assert kinds(rotated(rng, np.linspace(0.8, 1.2, 30)), cost=1e7) == {"diagonal"}
    assert kinds(rotated(rng, np.logspace(-3, 3, 30)), cost=100) == {"dense"}
    assert kinds(np.eye(60) + 2, cost=100) == {"low_rank"}
    mild = rotated(rng, np.logspace(-0.4, 0.4, 60))
    assert kinds(mild, cost=100) == {"diagonal"}
    assert kinds(mild, cost=1e7) == {"dense"}


def warmed_up(target, starts, **settings):
    monitor = Monitor(False)
    with ChainRun(Threads(target, NUTSKernel(**settings), monitor, 1), monitor, starts, 0) as run:
        return run.draw(500), run.warmup.iterations


def test_chains_share_a_metric_and_a_step_size_and_settle_early_on_an_easy_target(rng):
    chains, iterations = warmed_up(student(rotated(rng, np.logspace(-1, 1, 8))), rng.normal(size=(4, 8)))
    assert len(set(chains.metrics)) == len(set(chains.step_size)) == 1
    assert iterations < 200


def test_warm_up_goes_on_while_the_metric_still_improves(rng):
    target = student(rotated(rng, np.logspace(-3, 3, 200)), cost=1e6)
    chains, iterations = warmed_up(target, rng.normal(size=(4, 200)))
    assert iterations > 150
    assert chains.num_steps.mean() < 20


@pytest.mark.parametrize(("width", "num_metrics"), [(1.0, 1), (1e-3, 2)])
def test_chains_in_separate_modes_each_get_the_scale_of_their_own(width, num_metrics):
    starts = np.array([[-100.0], [-100.0], [100.0], [100.0]])
    chains, _ = warmed_up(native(two_modes, 1, width), starts)
    assert len(set(chains.metrics)) == num_metrics
    np.testing.assert_allclose([each.inverse_mass()[0, 0] for each in chains.metrics], [1, 1, width**2, width**2])


def test_a_stuck_chain_does_not_spoil_the_others(rng):
    starts = np.array([[-100.0], [-100.0], [-100.0], [100.0]])
    chains, _ = warmed_up(native(two_modes, 1, 1e-100), starts)
    assert (chains.positions[3] == 100).all()
    assert_follows(chains.positions[:3], stats.norm(-100))
    assert 0.7 < chains.acceptance[:3].mean() < 0.95


@pytest.mark.parametrize(("count", "size"), [(12, 18), (50, 16), (50, 80), (120, 80), (400, 20), (400, 80)])
def test_directions_that_only_fit_noise_are_refused(rng, count, size):
    # Independent logistic coordinates: no rotation helps, and the gradient is far from linear.
    positions = rng.logistic(size=(count, 80))
    points = fisher.centred(np.stack([positions, -np.tanh(positions / 2)]))
    metric, _ = fisher.estimate_metric(points, np.full(80, np.pi**0.5), size, "auto", 1e7)
    assert np.abs(np.log(metric.eigenvalues)).max(initial=0) < math.log(2)


@pytest.mark.parametrize(("rows", "unit"), [(300, 1.0), (50_000, 1.0), (300, 1e6), (300, 1e-4)])
def test_a_badly_conditioned_regression_from_poor_starts(sample, rng, rows, unit):
    size = 7
    design = (0.1 * rng.normal(size=(rows, size)) + rng.normal(size=(rows, 1)) + 5) * np.logspace(-2, 2, size)
    response = unit * (design @ (rng.normal(size=size) / design.std(axis=0)) + 0.3 * rng.normal(size=rows))
    chains = sample(native(regression, size + 1, rows, np.linalg.qr(np.c_[design, response], mode="r")))

    best, (square,), *_ = np.linalg.lstsq(design, response)
    freedom = rows - size
    errors = np.sqrt(square / freedom * np.diag(np.linalg.inv(design.T @ design)))
    assert_follows((chains.positions[..., :size] - best) / errors, stats.t(freedom))
    assert_mean(chains.positions[..., size], (math.log(square / 2) - special.digamma(freedom / 2)) / 2)
    assert r_hat(chains.positions).max() < 1.03
    assert chains.num_steps.mean() < 12
    assert chains.num_gradients < 80_000


def test_statistics_describe_their_draws(sample):
    chains = sample(normal(np.ones(3)), draws=5000)
    np.testing.assert_allclose(chains.log_density, -0.5 * (chains.positions**2).sum(axis=2))
    assert_follows(2 * (chains.energy + chains.log_density), stats.chi2(3))
    assert np.all((2**chains.tree_depth - 1 <= chains.num_steps) & (chains.num_steps < 2 ** (chains.tree_depth + 1)))
    assert np.all((chains.acceptance >= 0) & (chains.acceptance <= 1))
    assert not chains.interrupted


def test_a_higher_target_gives_smaller_steps(sample):
    bold, careful = (sample(normal(np.ones(10)), target_accept=target) for target in (0.6, 0.97))
    assert careful.step_size.max() < bold.step_size.min()
    assert careful.acceptance.mean() > 0.94


@pytest.mark.parametrize("warmup", [0, 1, 2, 15, 20, 21, 35])
@pytest.mark.parametrize("metric", ["auto", "low_rank", "dense"])
def test_a_short_warm_up(sample, warmup, metric):
    chains = sample(normal([0.1, 0.2, 0.3]), warmup, 50, max_tree_depth=3, metric=metric)
    assert chains.positions.shape == (4, 50, 3)
    assert np.isfinite(chains.positions).all()
    assert chains.num_steps.max() <= 7
    assert warmup < 15 or chains.acceptance.mean() > 0.5


@pytest.mark.parametrize("metric", ["auto", "dense"])
def test_memory_is_linear_in_the_dimension(sample, metric):
    target = normal(np.linspace(1, 2, 100_000))
    sample(normal([1.0]), 0, 1)  # Compiling would count too.
    tracemalloc.start()
    chains = sample(target, 20, 2, chains=1, max_tree_depth=4, metric=metric)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 300 * 8 * target.dimension
    np.testing.assert_allclose(chains.metrics[0].scales, np.linspace(1, 2, 100_000), rtol=1e-6)


def test_draws_depend_on_the_seed_but_not_on_threads_or_length(rng):
    target, starts = student(rotated(rng, np.logspace(-2, 2, 6)), freedom=8), np.ones((5, 6))

    def run(seed, threads, draws=200):
        return run_chains(target, NUTSKernel(), starts, 200, draws, seed, threads, False)

    alone = run(1, 1)
    for other in (run(1, 2), run(1, 8)):
        for name in ("positions", "step_size", "num_gradients", *STATISTICS):
            np.testing.assert_array_equal(getattr(other, name), getattr(alone, name))
    np.testing.assert_array_equal(run(1, 2, draws=50).positions, alone.positions[:, :50])
    assert len(np.unique(np.r_[alone.positions[:, -1, 0], run(2, 1).positions[:, -1, 0]])) == 10


def test_draws_do_not_depend_on_the_threads_of_blas(rng):
    target = student(rotated(rng, np.logspace(-1, 1, 200)))

    def run(threads):
        with threadpool_limits(threads, user_api="blas"):
            return run_chains(target, NUTSKernel(metric="dense"), np.ones((2, 200)), 150, 5, 0, threads, False)

    np.testing.assert_array_equal(run(1).positions, run(2).positions)


def test_each_chain_has_its_own_aligned_and_zeroed_scratch():
    fresh = []

    @C_DENSITY
    def probe(position, gradient, data, scratch):
        memory = np.frombuffer((ctypes.c_double * 11).from_address(scratch))
        if not memory.any():
            fresh.append((scratch % 64, data))
        memory[:] = np.nan
        x = ctypes.c_double.from_address(position).value
        ctypes.c_double.from_address(gradient).value = -x
        return -0.5 * x * x

    target = CompiledDensity(ctypes.cast(probe, ctypes.c_void_p).value, 1234, 11, 1, 10.0)
    chains = run_chains(target, NUTSKernel(), np.ones((3, 1)), 30, 10, 0, 2, False)
    assert fresh == [(0, 1234)] * 3
    assert np.isfinite(chains.positions).all()


def test_a_python_density_runs_on_one_thread_and_every_call_is_counted(sample):
    threads = []

    def logged(x):
        threads.append(threading.get_ident())
        return standard_normal(x)

    chains = sample(CompiledDensity.from_callable(logged, 2), 100, 500)
    assert_follows(chains.positions, stats.norm)
    assert len(threads) == chains.num_gradients
    assert len(set(threads)) == 1


@pytest.mark.parametrize("failing_call", [1, 2, 60, 400])
@pytest.mark.parametrize("error", [ValueError("no"), SystemExit(3)])
def test_an_exception_in_a_python_density_stops_sampling_and_is_raised(sample, failing_call, error):
    calls = []

    def failing(x):
        calls.append(x)
        if len(calls) == failing_call:
            raise error
        return standard_normal(x)

    with pytest.raises(type(error)) as caught:
        sample(CompiledDensity.from_callable(failing, 2), 30, 200)
    assert caught.value is error
    assert len(calls) == failing_call


def test_a_gradient_of_the_wrong_size_is_an_error(sample):
    with pytest.raises(ValueError, match="size 1"):
        sample(CompiledDensity.from_callable(lambda x: (0.0, np.zeros(1)), 2))


@pytest.fixture(params=["default handler", "own handler"])
def interrupt_at(request):
    """Makes a standard normal target that presses Ctrl-C during a given call, and is slow from then on."""

    def raise_interrupt(number, frame):
        raise KeyboardInterrupt

    def make(call):
        calls = []

        def interrupting(x):
            calls.append(x)
            if len(calls) == call:
                signal.raise_signal(signal.SIGINT)
            if len(calls) >= call:
                time.sleep(0.02)
            return standard_normal(x)

        return CompiledDensity.from_callable(interrupting, 1)

    handler = signal.default_int_handler if request.param == "default handler" else raise_interrupt
    previous = signal.signal(signal.SIGINT, handler)
    yield make
    assert signal.signal(signal.SIGINT, previous) is handler


@pytest.mark.parametrize(("call", "shape"), [(500, (1, 0)), (3500, (1, 3)), (5500, (1, 4)), (11_800, (3, 3))])
def test_ctrl_c_stops_within_a_trajectory_and_keeps_the_most_draws(interrupt_at, call, shape):
    # Steps this small never turn, so each chain makes 1 + 4 × 1023 calls.
    settings = NUTSKernel(step_size=1e-9), np.ones((4, 1)), 0, 4, 0, None, False
    chains = run_chains(interrupt_at(call), *settings)
    assert chains.interrupted
    assert chains.num_gradients < call + 200
    assert {getattr(chains, name).shape for name in STATISTICS} == {shape}
    assert len(chains.metrics) == len(chains.step_size) == shape[0]
    whole = run_chains(normal([1.0]), *settings)
    np.testing.assert_array_equal(chains.positions, whole.positions[: shape[0], : shape[1]])


def test_ctrl_c_during_warm_up_gives_no_draws(sample, interrupt_at):
    chains = sample(interrupt_at(100), warmup=10_000)
    assert chains.interrupted
    assert chains.positions.shape[1:] == (0, 1)


@pytest.mark.parametrize(
    ("is_terminal", "progress", "shown"),
    [(True, None, True), (False, None, False), (False, True, True), (True, False, False)],
)
def test_the_progress_bar_shows_on_terminals(monkeypatch, is_terminal, progress, shown):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    run_chains(normal([1.0]), NUTSKernel(), np.ones((2, 1)), 10, 10, 0, None, progress)
    assert ("Sampling" in stream.getvalue()) == shown


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "step_size": [0, -1.0, math.inf, math.nan, "1", True],
        "max_tree_depth": [0, 31, 2.5, None, True],
        "target_accept": [0, 1, 80, math.nan, None],
        "metric": ["diag", None, np.eye(2)],
    }.items(),
)
def test_bad_kernel_settings_are_named(name, values):
    for value in values:
        with pytest.raises(InferenceError, match=name):
            NUTSKernel(**{name: value})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"starts": np.ones(2)}, "shape"),
        ({"starts": np.ones((0, 2))}, "shape"),
        ({"starts": np.ones((4, 3))}, "shape"),
        ({"starts": np.full((4, 2), np.nan)}, "finite"),
        ({"num_warmup": -1}, "num_warmup"),
        ({"num_samples": 0}, "num_samples"),
        ({"num_threads": 0}, "num_threads"),
    ],
)
def test_bad_run_settings_are_named(change, message):
    settings = {"starts": np.ones((4, 2)), "num_warmup": 10, "num_samples": 10, "seed": 0} | change
    with pytest.raises(InferenceError, match=message):
        run_chains(normal([1.0, 1.0]), NUTSKernel(), **settings)
