"""`MCMC` on programs: right posteriors, good starts, honest warnings and interruption."""

import _thread
import math
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from scipy import stats

from quivers.backends.native import llvm
from quivers.dsl import loads
from quivers.errors import ConvergenceWarning, InferenceError
from quivers.inference import MCMC, Interrupted, NUTSKernel

from support.truth import assert_mean, assert_moments

# For runs that are not meant to converge.
UNJUDGED = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")


def program(*lines, returns="0"):
    body = "".join(f"    {line}\n" for line in lines)
    return loads(f"object Row : FinSet\nprogram p : Row -> Real\n{body}    return {returns}\n").morphism


def normal_mean():
    return program("sample mu <- Normal(1.0, 2.0)", "let each = mu * y2", "observe y : Row <- Normal(mu + 0 * y2, 1.0)")


DATA = {"y": [0.5, 2.5, 1.0], "y2": [1.0, 2.0, 3.0]}


@pytest.mark.parametrize(("backend", "draws"), [("native", 5000), ("torch", 1000)])
def test_a_conjugate_posterior(backend, draws):
    result = MCMC(num_warmup=100, num_samples=draws, num_chains=2, backend=backend).run(normal_mean(), None, DATA)
    assert result.backend == backend
    assert_moments(result["mu"], 4.25 / 3.25, 3.25**-0.5)
    assert list(result.samples) == ["mu"]
    assert torch.equal(result["each"], result["mu"][..., None] * torch.tensor(DATA["y2"]))
    assert not result["each"].requires_grad
    assert result["mu"].dtype == torch.float64


def test_bounds_and_jacobian_follow_a_latent():
    model = program(
        "sample u <- Normal(0.0, 1.0)", "sample v <- Uniform(u, u + 1.0)", "sample w <- Uniform(0.0, exp(u))"
    )
    result = MCMC(num_samples=5000).run(model)
    assert_moments(result["u"], 0.0, 1.0)
    assert_moments(result["v"] - result["u"], 0.5, 12**-0.5)
    assert_moments(result["w"] / result["u"].exp(), 0.5, 12**-0.5)


def test_a_prior_far_from_the_origin():
    model = program("sample price <- Normal(100000.0, 25000.0)", "observe y : Row <- Normal(price, 25000.0)")
    assert_moments(MCMC().run(model, None, {"y": [130000.0]})["price"], 115000.0, 25000 / 2**0.5)


@pytest.mark.parametrize("prior", ["Exponential(0.01)", "Exponential(1.0)", "Flat() [low=0.0]"])
def test_data_that_bound_a_latent(prior):
    model = program(f"sample theta <- {prior}", "observe y : Row <- Uniform(0.0, theta)")
    result = MCMC(NUTSKernel(target_accept=0.95), num_samples=2500).run(model, None, {"y": np.linspace(1, 50, 12)})
    rate = {"Exponential(0.01)": 0.01, "Exponential(1.0)": 1.0}.get(prior, 0.0)
    theta = np.linspace(50, 500, 450_001)
    density = np.exp(-rate * (theta - 50)) * theta**-12.0
    assert_mean(result["theta"], np.trapezoid(density * theta) / np.trapezoid(density))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("observe y : Row <- Uniform(0.0, 2.0 * theta)", "zero or undefined probability"),
        ("observe y : Row <- Normal(0.0, theta - 2.0)", "`scale` must be positive"),
    ],
)
def test_no_finite_start_names_the_statement_and_its_values(line, words):
    with pytest.raises(InferenceError, match=rf"(?s)No starting point.*{words}.*4 \|     observe y.*theta = 0\.\d"):
        MCMC().run(program("sample theta <- Beta(2.0, 2.0)", line), None, {"y": [3.0, 50.0]})


def test_no_finite_start_names_the_row_at_fault():
    model = program("sample b <- Normal(0.0, 1.0)", "observe y : Row <- Normal(b * log(x), 1.0)")
    with pytest.raises(InferenceError, match="1 of its values failed at every try, the first at Row 2"):
        MCMC().run(model, None, {"x": [1.0, 2.0, -3.0, 4.0], "y": [1.0, 2.0, 3.0, 4.0]})


def test_wide_draws_are_judged_and_summarised_in_blocks(monkeypatch):
    model = program("sample s <- HalfNormal(1.0)", "sample a : Row <- Normal(0, 1)", "observe y : Row <- Normal(a, s)")
    results = []
    for values in (10**6, 500):
        monkeypatch.setattr("quivers.results.draws._BLOCK_VALUES", values)
        with pytest.warns(ConvergenceWarning):
            result = MCMC(num_samples=40, seed=0).run(model, None, {"y": np.linspace(-3, 3, 7)})
        results.append((result.warnings, result.summary().table()))
    assert results[0] == results[1]


@pytest.mark.parametrize("step", ["where(Row > tau, 5.0, 1.0)", "1.0 + (Row >= tau)", "1.0 + floor(tau)"])
def test_a_latent_used_only_in_a_step_points_to_marginalize(step):
    model = program("sample tau <- Uniform(0.0, 3.0)", f"observe y : Row <- Poisson({step})")
    with pytest.raises(InferenceError, match=r"(?s)`tau`.*no gradient.*marginalize"):
        MCMC().run(model, None, {"y": [1, 2, 6]})


def test_a_discrete_latent_shows_the_block_to_write():
    model = program("sample z : Row <- Bernoulli(0.3)", "observe y : Row <- Normal(z, 1.0)")
    with pytest.raises(InferenceError, match=r"marginalize z <- Bernoulli\(0\.3\) \[over=Row\]"):
        MCMC().run(model, None, {"y": [0.0, 1.0]})


@UNJUDGED
def test_no_chain_starts_in_a_negligible_mode():
    model = program(
        "sample x <- Normal(0.0, 10.0)",
        "score modes = logaddexp(-0.5 * ((x - 12.0) / 0.3) ** 2, -30.0 - 0.5 * x ** 2)",
    )
    assert (MCMC(num_samples=50, num_chains=8).run(model)["x"] > 10).all()


@UNJUDGED
def test_chains_in_different_modes_are_reported():
    model = program("sample x <- Normal(0.0, 10.0)", "observe y <- Normal(abs(x), 0.1)")
    with pytest.warns(ConvergenceWarning, match="have not converged: R-hat is .* for `x`"):
        MCMC(num_samples=200, num_chains=32).run(model, None, {"y": 8.0})


@UNJUDGED
def test_divergences_are_reported():
    model = program("sample x <- Normal(0.0, 1.0)", "score cliff = -(1e6 + x) * (x > 0)")
    with pytest.warns(ConvergenceWarning, match=r"\d+ of 4000 draws diverged"):
        result = MCMC(NUTSKernel(target_accept=0.5)).run(model)
    assert "diverged" in repr(result)


@UNJUDGED
def test_the_seed_decides_the_draws_and_the_threads_do_not():
    model = normal_mean()

    def draws(**options):
        return MCMC(num_samples=50, **options).run(model, None, DATA)["mu"]

    state = torch.get_rng_state()
    one = draws(seed=3, num_threads=1)
    assert torch.equal(torch.get_rng_state(), state)
    assert torch.equal(one, draws(seed=3, num_threads=2))
    assert len({tuple(chain) for chain in torch.cat([one, draws(seed=4)]).tolist()}) == 8
    torch.manual_seed(5)
    first, second = draws(), draws()
    torch.manual_seed(5)
    assert torch.equal(first, draws())
    assert not torch.equal(first, second)


def test_new_data_of_the_same_shape_compile_nothing(monkeypatch):
    model = normal_mean()
    MCMC().run(model, None, DATA)
    monkeypatch.setattr(llvm, "Code", None)
    assert_mean(MCMC().run(model, None, {**DATA, "y": [10.0, 11.0, 12.0]})["mu"], 33.25 / 3.25)


@UNJUDGED
def test_a_result_keeps_the_data_that_it_was_fitted_to():
    data = {name: np.array(values) for name, values in DATA.items()}
    result = MCMC(num_samples=10).run(normal_mean(), None, data)
    data["y2"][:] = 0
    assert torch.equal(result["each"][..., 0], result["mu"])


@UNJUDGED
def test_a_long_let_is_not_stored_for_every_draw():
    rows = 20_000
    model, data = normal_mean(), {"y": np.zeros(rows), "y2": np.ones(rows)}
    MCMC(num_warmup=1, num_samples=1).run(model, None, data)
    tracemalloc.start()
    result = MCMC(num_warmup=50, num_samples=500, num_chains=1).run(model, None, data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    held = [value for value in vars(result).values() if isinstance(value, dict)]
    assert peak + sum(x.nbytes for part in held for x in part.values()) < 8 * rows * 500 / 10


def test_ctrl_c_stops_sampling_and_keeps_the_finished_draws():
    calls = threading.Semaphore(0)

    def counted(x):
        calls.release()
        return x

    source = (
        "program p : Unit -> Real\n    sample x <- Normal(0.0, 1.0)\n    score s = 0.0 * counted(x)\n    return x\n"
    )
    model = loads(source, functions={"counted": counted}).morphism

    def interrupt():
        for _ in range(600):
            calls.acquire()
        _thread.interrupt_main()

    threading.Thread(target=interrupt, daemon=True).start()
    mcmc = MCMC(num_warmup=10, num_samples=1_000_000, num_chains=1)
    with pytest.raises(Interrupted) as caught:
        mcmc.run(model)
    assert caught.value.result is mcmc.result
    assert 0 < mcmc.result["x"].shape[1] < 1000
    assert mcmc.result["x"].isfinite().all()


def test_the_summary():
    result = MCMC(num_samples=5000).run(normal_mean(), None, DATA)
    row, draws = result.summary()["mu"], result["mu"].numpy()
    assert (row["mean"], row["sd"]) == pytest.approx((draws.mean(), draws.std(ddof=1)))
    assert row["95%"] == pytest.approx(stats.scoreatpercentile(draws.ravel(), 95))
    assert row["r_hat"] < 1.01
    assert min(row["ess"], row["ess_tail"]) > 2000
    assert list(result.summary("each")) == ["each[0]", "each[1]", "each[2]"]
    header, line = result.summary().table().splitlines()
    assert header.split() == list(row)
    assert line.split()[:2] == ["mu", f"{row['mean']:.3f}"]
    with pytest.raises(KeyError, match="Did you mean `each`"):
        result["eech"]


@pytest.mark.parametrize(
    "options", [{"num_samples": 0}, {"num_chains": 1.5}, {"seed": -1}, {"backend": "nativ"}, {"kernel": NUTSKernel}]
)
def test_bad_settings_are_refused(options):
    with pytest.raises(InferenceError, match=next(iter(options))):
        MCMC(**options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@UNJUDGED
def test_cuda_data_use_the_torch_lowering():
    data = {name: torch.tensor(values, device="cuda") for name, values in DATA.items()}
    result = MCMC(num_warmup=100, num_samples=500, num_chains=2).run(normal_mean(), None, data)
    assert (result.backend, result["mu"].device.type) == ("torch", "cuda")
    assert_mean(result["mu"].cpu(), 4.25 / 3.25)


def test_jumps_keep_the_posterior_and_speed_up_a_staircase():
    model = program(
        "sample x <- Normal(0.0, 3.0)",
        "sample w <- Normal(0.2 * x, 1.0)",
        "score steps = 0.7 * tanh(20.0 * sin(2.0 * x)) + 0.2 * x",
    )
    x = np.linspace(-25, 25, 500_001)
    density = stats.norm.pdf(x, 0, 3) * np.exp(0.7 * np.tanh(20 * np.sin(2 * x)) + 0.2 * x)
    mean, square = (np.trapezoid(density * x**power) / np.trapezoid(density) for power in (1, 2))
    with_jumps, plain = (MCMC(NUTSKernel(jumps=jumps), 1000, 10_000).run(model) for jumps in (True, False))
    assert_moments(with_jumps["x"], mean, math.sqrt(square - mean**2))
    assert_moments(with_jumps["w"] - 0.2 * with_jumps["x"], 0.0, 1.0)
    assert with_jumps.summary()["x"]["ess"] > 2 * plain.summary()["x"]["ess"]
