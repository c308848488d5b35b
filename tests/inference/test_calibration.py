"""Calibration passes what is right, fails what is wrong, and raises false alarms no more often than it says."""

import json
import signal
import types
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import numba
import numpy as np
import pytest
from click.testing import CliRunner
from conftest import SEED
from scipy import signal as filters
from scipy import special, stats

import quivers
from quivers.backends.compilation import _Compiler, compiled, inlined
from quivers.cli import main
from quivers.errors import InferenceError
from quivers.inference import MCMC, NUTSKernel
from quivers.inference.calibration.ranks import LOG_LIKELIHOOD, ranks, uniformity
from quivers.inference.nuts import sampler, trajectory
from quivers.model.passes import OnlyPriors, drop_jacobians
from quivers.model.target import Target
from quivers.model.unconstrain import unconstrain

# The chance that a right answer fails any one assertion, whatever the seed.
RARELY = 1e-5
WAITS = "sample rate <- Gamma(2.0, 1.0)", "observe y : Obs <- Exponential(rate)"


def source(*lines, size=""):
    body = "".join(f"    {line}\n" for line in lines)
    return f"object Obs : FinSet {size}\nprogram p : Obs -> Real\n{body}    return 0\nexport p\n"


def calibrate(lines=WAITS, data=None, size=2, **options):
    plain = MCMC(NUTSKernel(), num_warmup=100, num_samples=1000, num_chains=2)
    defaults = {"replications": 10, "seed": 0, "level": RARELY, "mcmc": plain, "num_threads": 1}
    return quivers.calibrate(quivers.loads(source(*lines, size="" if data else size)), data, **defaults | options)


def faults(result):
    return {name: test.fault for name, test in result.tests.items() if test.fault}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def plant(monkeypatch, fault):
    """A pass that spoils every unconstrained target."""
    then = Target.then
    monkeypatch.setattr(Target, "then", lambda t, step: fault(then(t, step)) if step is unconstrain else then(t, step))


@pytest.fixture
def no_jacobian(monkeypatch):
    plant(monkeypatch, drop_jacobians)


def test_a_fit_passes_with_ranks_that_follow_the_exact_posterior():
    result = calibrate(replications=150, mcmc=None)
    assert result.passed
    assert list(result.tests) == ["rate", LOG_LIKELIHOOD]
    exact = stats.gamma.cdf(result.truth["rate"] * (1 + result.data["y"].sum(1)), 4)
    assert np.abs(result.ranks["rate"] - exact).mean() < 0.5 / 20**0.5  # the largest standard error of a rank


def test_it_catches_a_dropped_jacobian(no_jacobian):
    result = calibrate(replications=250)
    assert not result.passed
    assert faults(result)["rate"] == "too low"


def test_it_catches_a_tree_sampler_that_always_takes_the_newest_point(monkeypatch):
    def edited(function, **names):
        return types.FunctionType(function.__code__, function.__globals__ | names)

    transition = compiled(edited(trajectory.transition, uniform=inlined(lambda chain: 0.0)))
    chain = edited(sampler._run_chain, transition=transition)
    biased = numba.njit("void(int64)", nogil=True, error_model="numpy", pipeline_class=_Compiler)(chain)
    monkeypatch.setattr(sampler, "load_sampler", lambda: biased)
    result = calibrate(replications=1000, level=0.01, mcmc=MCMC(NUTSKernel(), 200, 200, 1))
    assert "rate" in faults(result)


def test_only_the_log_likelihood_catches_a_posterior_that_ignores_the_data(monkeypatch):
    plant(monkeypatch, OnlyPriors(("rate",)))
    assert faults(calibrate(size=20, replications=60)) == {LOG_LIKELIHOOD: "too low"}


def test_indices_and_gaps_are_ranked():
    lines = [
        "sample mu <- Normal(0.0, 1.0)",
        "marginalize z <- Bernoulli(0.3) [over=Obs]",
        "    observe y : Obs <- Normal(mu + 2.0 * z, 1.0)",
    ]
    result = calibrate(lines, {"y": [0.0, np.nan, 0.0]}, replications=60)
    assert result.passed
    assert {"mu", "z[0]", "z[1]", "z[2]"} < set(result.tests)
    assert (np.isnan(result.data["y"]) == [False, True, False]).all()


@pytest.mark.parametrize(("side", "sign"), [("right", 1), ("left", -1)])
def test_a_censored_row_keeps_its_bound(side, sign):
    lines = [WAITS[0], f"{WAITS[1]} [{side}_censored=cut]"]
    result = calibrate(lines, {"y": [1.0, 0.4, 0.4, 0.4], "cut": [0, 1, 1, 1]}, replications=60)
    y, cut = result.data["y"], result.data["cut"] == 1
    assert result.passed
    assert not cut[:, 0].any() and 0 < cut[:, 1:].mean() < 1
    assert (cut == (y == 0.4)).all() and (sign * (y[:, 1:] - 0.4) <= 0).all()


def test_a_prior_that_reads_the_data_is_held():
    lines = ["sample mu <- Normal(mean(y), 0.1)", "observe y : Obs <- Normal(mu, 1.0)"]
    result = calibrate(lines, {"y": [49.0, 51.0]}, replications=60)
    assert result.passed
    assert np.abs(result.truth["mu"] - 50).max() < 0.6


def test_the_seed_decides_the_ranks_and_the_executor_does_not():
    here = calibrate(replications=26).ranks
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        np.testing.assert_equal(calibrate(replications=26, executor=executor).ranks, here)
    assert not np.isin(calibrate(seed=1).ranks["rate"], here["rate"]).any()


def test_even_ranks_do_not_excuse_fits_that_fail_or_do_not_converge():
    short = calibrate(mcmc=MCMC(NUTSKernel(), num_warmup=50, num_samples=20))
    assert short.problems == ["More than 20% of the replications did not converge."]
    wide = calibrate(["sample a <- Normal(0.0, 1000.0)", "observe y : Obs <- LogNormal(a, 1.0)"], replications=40)
    assert "More than 1% of the replications could not be fitted." in wide.problems
    assert np.flatnonzero(np.isnan(wide.ranks["a"])).tolist() == list(wide.failures)


def test_ctrl_c_ends_it_without_a_verdict(monkeypatch):
    monkeypatch.setattr(sampler, "load_sampler", lambda: lambda address: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        calibrate()


@pytest.mark.parametrize(
    "options",
    [
        {"replications": 9},
        {"replications": 10.5},
        {"level": 1.0},
        {"level": "0.01"},
        {"max_seconds": 0},
        {"mcmc": NUTSKernel()},
        {"num_threads": 0},
        {"executor": ThreadPoolExecutor},
    ],
    ids=str,
)
def test_bad_settings_are_named(options):
    with pytest.raises(InferenceError, match=f"`{next(iter(options))}`"):
        calibrate(**options)


@pytest.mark.parametrize(("quantities", "count"), [(1, 10), (1, 200), (8, 50)])
def test_false_alarms_are_at_most_as_common_as_the_level_and_not_far_rarer(rng, quantities, count):
    trials, level = 2000, 0.1
    alarms = sum(any(t.fault for t in uniformity(rng.random((quantities, count)), level)) for _ in range(trials))
    # Of each quantity's three tests, the first alone has a third of the level.
    assert stats.binom.ppf(RARELY, trials, level / 3) < alarms < stats.binom.isf(RARELY, trials, level)


@pytest.mark.parametrize(
    ("shift", "spread", "fault"),
    [(0.5, 1, "too low"), (-0.5, 1, "too high"), (0, 1.4, "too narrow"), (0, 0.7, "too wide")],
)
def test_each_fault_is_named(rng, shift, spread, fault):
    [test] = uniformity(special.ndtr(rng.normal(shift, spread, (1, 1000))), 1e-9)
    assert test.fault == fault


def test_a_wrong_shape_with_the_right_moments_is_caught():
    assert uniformity(special.ndtr(np.tile([-1.0, 1.0], (1, 100))), RARELY)[0].fault == "the wrong shape"


@pytest.mark.parametrize("correlation", [-0.5, 0.0, 0.8])
@pytest.mark.parametrize("rounding", [np.asarray, np.sign, np.zeros_like])
def test_ranks_are_uniform_for_correlated_and_tied_draws(rng, correlation, rounding):
    noise = rng.normal(size=(4, 150, 2000)) * (1 - correlation**2) ** 0.5
    draws = filters.lfilter([1], [1, -correlation], noise, axis=1)[:, 50:]
    found = ranks(rounding(draws), rounding(rng.normal(size=2000)), rng)
    assert uniformity(found[None], RARELY)[0].fault is None


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, lines=WAITS, size=2):
        (tmp_path / "model.qvr").write_text(source(*lines, size=size))
        words = ["calibrate", "model.qvr", "--replications", "10", *arguments]
        return CliRunner().invoke(main, words, catch_exceptions=False)

    return run


def test_the_command_prints_a_table_and_draws_a_figure(command, tmp_path):
    (tmp_path / "design.csv").write_text("x\n1\n2\n3\n")
    lines = [WAITS[0], "observe y : Obs <- Exponential(rate * x)"]
    done = command("design.csv", "--plot", "ranks.png", lines=lines, size="")
    verdict, header, *rows = done.stdout.splitlines()
    assert done.exit_code == 0
    assert verdict.startswith("PASSED: 2 quantities in 10 replications")
    assert header.split() == ["shift", "spread", "p-value"]
    assert [row.split("  ")[0] for row in rows] == ["rate", LOG_LIKELIHOOD]
    assert not done.stderr
    assert (tmp_path / "ranks.png").read_bytes().startswith(b"\x89PNG")


def test_the_command_exits_with_3_on_a_failure(command, no_jacobian):
    lines = ["sample rate : Obs <- Gamma(1.0, 1.0)", WAITS[1]]
    done = command("--json", "--replications", "60", lines=lines)
    found = json.loads(done.stdout)
    assert (done.exit_code, found["passed"], found["replications"]) == (3, False, 60)
    assert found["quantities"]["rate[0]"]["fault"] == "too low"


@pytest.mark.parametrize(
    ("arguments", "lines", "status", "words"),
    [
        ([], ["sample a <- Flat()", "observe y : Obs <- Normal(a, 1.0)"], 1, "model.qvr:3"),
        ([], ["observe y : Obs <- Normal(0.0, 1.0)"], 1, "no latents"),
        ([], ["sample k <- Poisson(3.0)", "observe y : Obs <- Normal(k, 1.0)"], 1, "Error: `k` is discrete"),
        ([], [WAITS[0], "observe y : Obs <- Normal(rate * x, 1.0)"], 1, "`x`"),
        (["--max-seconds", "nan"], WAITS, 1, "max_seconds"),
        (["--replications", "3"], WAITS, 2, "--replications"),
        (["absent.csv"], WAITS, 2, "absent.csv"),
        (["--plot", "model.qvr"], WAITS, 1, "model.qvr"),
        (["design.png", "--plot", "design.png"], WAITS, 2, "would replace"),
        (["--plot", "ranks.xyz"], WAITS, 1, "ranks.xyz"),
    ],
)
def test_the_command_names_what_is_wrong(command, arguments, lines, status, words, tmp_path):
    (tmp_path / "design.png").touch()
    done = command(*arguments, lines=lines)
    assert done.exit_code == status
    assert words in done.stderr


def test_the_figure_keeps_the_log_likelihood_among_many_quantities():
    result = calibrate(["sample rate : Obs <- Gamma(2.0, 1.0)", WAITS[1]], size=30)
    titles = [axes.get_title("left") for axes in result.plot().axes]
    assert titles[-1] == LOG_LIKELIHOOD
    assert len(titles) == 12
    assert result.report().endswith("11 quantities with more even ranks are not shown.")


def test_counts_too_large_to_fit_are_left_out_and_counted():
    text = "object Row : FinSet 3\nprogram counts\n    sample a <- {}\n    observe y : Row <- Poisson(exp(a))"
    result = quivers.calibrate(quivers.loads(text.format("Uniform(0, 31)")), replications=60, seed=SEED, level=1e-6)
    assert result.data["y"].max() <= 1e12 and result.replications + result.num_left_out == 60
    assert result.num_left_out <= stats.binom.isf(RARELY, 60, 1 - np.log(1e12) / 31) and result.passed
    with pytest.raises(InferenceError, match="priors are too wide"):
        quivers.calibrate(quivers.loads(text.format("Uniform(30, 40)")), seed=SEED)
