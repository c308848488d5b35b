"""`converged` is a promise: each way of being wrong fails it and names its cause, and its sound twin passes."""

import math
import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from conftest import SEED
from scipy import optimize, signal, special, stats

import quivers
from quivers.cli import main
from quivers.errors import ConvergenceWarning
from quivers.inference import MCMC, Draws, NUTSKernel, diagnostics
from quivers.inference.convergence import examine
from quivers.inference.mode_search import other_modes
from quivers.inference.nuts import Chains
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.results.ranges import uncrossed_cuts

from support.programs import model, source
from support.truth import assert_mean

RANDOM = np.random.default_rng(0)
X, NOISE = RANDOM.uniform(-2, 2, 40), RANDOM.normal(size=40)


def run(how, text, data=None, **options):
    program = model(f"object Row : FinSet; {text}")
    if how == "mcmc":
        return MCMC(**options).run(program, None, data)
    return quivers.fit(program, data, **options, **({} if how == "nuts" else {"method": "svi", "guide": how}))


def assert_fails(words, *arguments, **options):
    with pytest.warns(ConvergenceWarning) as caught:
        result = run(*arguments, **options)
    assert not result.converged and re.search(words, " ".join(result.warnings)), result.warnings
    assert [str(each.message) for each in caught if each.category is ConvergenceWarning] == result.warnings
    return result


def judged(positions, **statistics):
    """The findings on made-up draws of `a`, whose other statistics are ideal."""
    shape, zeros = positions.shape[:2], np.zeros(positions.shape[:2])
    binding = model(f"object K : FinSet {positions.shape[2]}; sample a : K <- Normal(0, 1)").bind(None, None)
    energy = np.random.default_rng(0).normal(size=shape)
    chains = Chains(positions, zeros, zeros + 0.9, zeros != 0, zeros, zeros, energy, zeros[:, 0], (), 0, False)
    return examine(Draws.at(binding, positions, 0), replace(chains, **statistics), NUTSKernel())


@pytest.fixture
def draws():
    return np.random.default_rng(1).normal(size=(4, 1000, 3))


def test_a_chain_that_sticks_is_judged_by_the_full_diagnostics(draws):
    verdicts = []
    for length in range(0, 200, 10):
        draws[0, 300 : 300 + length, 1] = 1.8
        full = diagnostics.diagnose(draws)
        verdicts.append(judged(draws).converged)
        assert verdicts[-1] == (full.r_hat.max() < 1.01 and min(*full.ess_bulk, *full.ess_tail) >= 400)
    assert verdicts[0] and not verdicts[-1]


def test_a_poor_tail_fails_by_itself(draws):
    # The lowest values of each half of a chain come all at once.
    halves = draws[:, :, 2].reshape(8, 500)
    draws[:, :, 2] = np.take_along_axis(halves, np.argsort(halves > -1.64, 1, "stable"), 1).reshape(4, 1000)
    findings = judged(draws)
    assert findings.bulk_ess.value > 400 and findings.r_hat.value < 1.01 and not findings.converged
    assert findings.warnings("")[0].startswith("In its tails, the draws of `a[2]`")


def test_a_slow_energy_in_one_chain_fails(draws):
    energy = draws[:, :, 0].copy()
    energy[3] = signal.lfilter([1], [1, -0.95], energy[3])
    findings = judged(draws, energy=energy)
    assert not findings.converged and "E-BFMI is 0.1" in findings.warnings("")[0]


def test_an_edge_that_rejects_fails(draws):
    acceptance = np.roll(np.where(draws[:, :, 1] < -2.3, 0.1, 0.9), 1, 1)
    findings = judged(draws, acceptance=acceptance)
    assert not findings.converged and "stick at the edge of the draws of `a`" in findings.warnings("")[0]


@pytest.mark.parametrize("floats", [0, 2])
def test_one_frozen_element_fails(draws, floats):
    draws[:, :, 1] = 1e-30 + np.spacing(1e-30) * floats * (draws[:, :, 1] > 0)
    findings = judged(draws)
    assert not findings.converged and "`a` never moved" in findings.warnings("")[0]


def test_the_fixed_elements_of_a_matrix_are_not_frozen():
    assert run("nuts", "object K : FinSet 3; sample L : K * K' <- LKJCholesky(2)").converged


def test_a_latent_known_to_every_digit_is_frozen():
    text = "sample a <- Normal(1e17, 1e3); observe y : Row <- Normal(a, 0.01)"
    assert_fails("`a` never moved", "mcmc", text, {"y": [1e17]}, num_samples=100)


@pytest.mark.parametrize(
    ("text", "y"),
    [
        ("sample a <- Flat(); observe y : Row <- Bernoulli(logits=a * x)", X > 0),
        ("sample a <- Flat(); observe y : Row <- Poisson(exp(a + x))", 0 * X),
        ("sample a <- Flat() [low=0]; observe y : Row <- StudentT(a, x, 1)", X + NOISE / 2),
        ("sample a <- HalfNormal(1); observe y : Row <- Normal(x, a)", X),
    ],
    ids=["separation", "no events", "no outliers", "no noise"],
)
def test_draws_that_run_off_fail(text, y):
    assert_fails("`a` run off", "mcmc", text, {"x": X, "y": 1.0 * y}, num_samples=200)


def test_a_flat_prior_that_the_data_hold_passes():
    result = run("nuts", "sample s <- Flat() [low=0]; observe y : Row <- Normal(0, s)", {"y": NOISE[:5]})
    assert_mean(result["s"] ** -2, 4 / (NOISE[:5] ** 2).sum())


def neck(prior, **options):
    """The share of the draws of a funnel's scale that lie below its true 5% quantile."""
    y = 1.5 * NOISE[:8] / np.sqrt(np.mean(NOISE[:8] ** 2))
    tau = np.linspace(1e-4, 30, 300_000)
    below = special.softmax(-5 * np.log1p(tau**2) - y @ y / 2 / (1 + tau**2)).cumsum()
    text = f"sample tau <- HalfCauchy(1); sample a : Row <- {prior}; observe y : Row <- Normal(a, 1)"
    result = run(text=text, data={"y": y}, **options)
    return result, (result["tau"] < tau[below.searchsorted(0.05)]).double()


@pytest.mark.parametrize("bounds", ["[low=-100, high=100]", "[high=50]"])
def test_a_bound_that_never_binds_hides_no_funnel(bounds):
    assert_mean(neck(f"Normal(0, tau) {bounds}", how="nuts")[1], 0.05)


@pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")
def test_no_run_that_misses_a_neck_passes():
    for seed in range(16):
        result, is_below = neck("Normal(0, tau)", how="mcmc", num_samples=4000, seed=16 * SEED + seed)
        assert not result.converged or is_below.mean() > 0.02


COUNTS = """object K : FinSet {}; sample rate <- Gamma(2, 0.1)
marginalize n : K <- {} [over=Row]
    observe y : Row <- Binomial(n, {})"""


@pytest.mark.parametrize("how", ["nuts", "mcmc", "auto", "map"])
def test_mass_at_the_end_of_a_range_fails(how):
    text = COUNTS.format(25, "Poisson(rate)", 0.5)
    assert_fails(r"`n\[1\]` runs past `K`, which ends at 24", how, text, {"y": [8, 14, 9]})


def test_a_range_that_cuts_only_the_prior_fails():
    text = COUNTS.format(25, "Geometric(1 / (1 + rate))", 0.999)
    assert_fails("The prior of `n` runs past `K`", "nuts", text, {"y": [8, 14, 9]})


def test_a_wide_range_and_one_that_ends_with_its_family_pass():
    result = run("nuts", COUNTS.format(90, "Poisson(rate)", 0.5), {"y": [8, 14, 9]})
    assert_mean(result["rate"], (2 + 31) / (0.1 + 1.5))
    assert run("nuts", COUNTS.format(15, "Binomial(14, rate / (1 + rate))", 0.5), {"y": [8, 14, 9]}).converged


def test_the_verdict_reaches_predictions_files_and_the_command(tmp_path):
    program, table, saved = tmp_path / "model.qvr", tmp_path / "data.csv", tmp_path / "fit.nc"
    program.write_text(source("object Row : FinSet; " + COUNTS.format(25, "Poisson(rate)", 0.5)))
    table.write_text("y\n8\n14\n9\n")
    outcome = CliRunner().invoke(main, ["fit", str(program), str(table), "--output", str(saved)])
    assert outcome.exit_code == 3 and "runs past `K`" in outcome.stderr
    loaded = quivers.load_result(saved)
    for each in (loaded, loaded.predict(num_samples=5)):
        assert each.converged is False and "runs past `K`" in repr(each)


@pytest.mark.parametrize("how", ["nuts", "mcmc", "auto", "map"])
def test_a_search_for_a_frequency_is_right_or_fails(how):
    t = np.random.default_rng(2).uniform(0, 600, 60)
    y = 3 * np.cos(5.3 * t) + 2 * np.cos(0.05 * t) + 0.3 * np.random.default_rng(3).normal(size=60)
    text = """sample w <- LogNormal(-2, 2); sample a <- Normal(0, 3); sample b <- Normal(0, 3)
sample s <- HalfNormal(2); observe y : Row <- Normal(a * cos(w * t) + b * sin(w * t), s)"""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = run(how, text, {"t": t, "y": y}, **({} if how == "mcmc" else {"max_seconds": 3}))
    assert not result.converged or result["w"].mean().item() == pytest.approx(5.3, abs=0.01)


@pytest.mark.parametrize("how", ["nuts", "auto"])
def test_modes_without_end_fail_though_one_leads(how):
    text = "sample x <- Uniform(0, 3000); score s = logaddexp(30 * cos(2e5 * x), 45 - ((x - 70) / 3) ** 2)"
    assert_fails("still finding new modes|more peaks along `x`", how, text)


def test_a_leading_mode_passes_once_the_others_are_counted():
    result = run(
        "nuts", "sample x <- Uniform(0, 3000); score s = logaddexp(30 * cos(2 * pi() * x), 45 - ((x - 70) / 3) ** 2)"
    )
    assert result.converged
    assert_mean((result["x"] < 70).double(), 0.5)


@pytest.mark.parametrize(("place", "kind", "count"), [(-2, "chains", 1), (-2, "point", 1), (2, "chains", 0)])
def test_a_fit_with_no_search_of_its_own_is_told_of_a_better_mode(place, kind, count):
    text = "sample x <- Normal(0, 3); score s = logaddexp(-8 * (x + 2) ** 2, 15 - 8 * (x - 2) ** 2)"
    known = np.random.default_rng(0).normal(place, 0.25, (1 if kind == "point" else 1000, 1))
    found = other_modes(Posterior.of(model(text).bind(None, None), "auto"), known, SEED, Workers(), kind)
    assert len(found) == count and all("nearly all the mass" in warning for warning in found)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        (
            "sample w : K <- Dirichlet(3); sample m : K * J <- Normal(0, 2); sample u : K * L <- Dirichlet(0.7)\n"
            "marginalize z : K <- Categorical(w) [over=Row]\n    observe y : Row * J <- Normal(m[z], 1)",
            "m",
        ),
        (
            "sample m : J <- Normal(0, 2); sample z : Row <- Normal(0, 1); sample u : K * L <- Dirichlet(0.7)\n"
            "observe y : Row * J <- Normal(m * z, 1)",
            "m",
        ),
    ],
    ids=["labels", "signs"],
)
def test_mirrored_modes_count_as_one_in_many_dimensions(text, name):
    y = np.outer(np.sign(X[:24]), [2, 3]) + np.c_[NOISE[:24], NOISE[-24:]]
    top = "object J : FinSet; object K : FinSet 2; object L : FinSet 120"
    result = run("nuts", f"{top}; {text}", {"y": y}, num_samples=500)
    is_positive = result[name].reshape(result.count, -1)[:, 0] > 0
    assert result.converged and "relabelled to one copy" in " ".join(result.notes)
    assert is_positive.double().var() < 0.01


@pytest.mark.parametrize("how", ["nuts", "laplace"])
def test_a_param_learnt_through_an_unreliable_guide_fails(how):
    text = "param q = 0; sample a : Row <- Cauchy(q, 1); observe y : Row <- Normal(a, 30)"
    assert_fails("The guide for learning `q` is unreliable", how, text, {"y": NOISE})


@pytest.mark.parametrize("how", ["nuts", "auto", "map"])
@pytest.mark.parametrize("slope", ["a * b", "a**3", "-(a**3)"])
def test_params_leave_a_saddle(how, slope):
    text = f"param a = 0; param b = 0; let k = {slope}; sample m <- Flat(); observe y : Row <- Normal(m + k * x, 1)"
    result, line = run(how, text, {"x": X, "y": 2 * X + NOISE}), stats.linregress(X, 2 * X + NOISE)
    assert result.converged and result["k"].mean().item() == pytest.approx(line.slope, abs=0.1 * line.stderr)


def test_the_means_of_a_mixture_part():
    text = "object K : FinSet 2; param m : K = 0; marginalize z : K <- Categorical(uniform) [over=Row]\n"
    y = 8 * np.sign(X) + NOISE
    result = run("nuts", text + "    observe y : Row <- Normal(m[z], 1)", {"y": y})
    assert sorted(result.model.m.tolist()) == pytest.approx([y[X < 0].mean(), y[X > 0].mean()], abs=1e-3)


@pytest.mark.parametrize("how", ["nuts", "auto"])
@pytest.mark.parametrize(
    ("mean", "y"), [("m * (x > c)", 9 * (X > -1.7)), ("m * sin(40 * x * (c + 3))", 3 * np.sin(50 * X))]
)
def test_a_param_on_a_flat_step_or_a_lesser_peak_fails(how, mean, y):
    text = f"param c = 0; sample m <- Normal(0, 5); observe y : Row <- Normal({mean}, 1)"
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = run(how, text, {"x": X, "y": y + NOISE})
    # The step may lie anywhere between two rows, and the sine has a mirror image.
    c = result.model.c.item()
    is_best = np.array_equal(c < X, X > -1.7) if ">" in mean else abs(c + 3) == pytest.approx(1.25, abs=0.01)
    assert is_best or (not result.converged and result.warnings[0].startswith("`c` "))


def doubted(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        return run(*arguments, **options)


@pytest.mark.parametrize(("how", "start"), [("nuts", "200"), ("auto", "[150, 200, 250]"), ("map", "200")])
def test_a_mixture_finds_its_small_components(how, start):
    groups = [100 + 5 * NOISE[:7], 210 + 20 * np.r_[NOISE, -NOISE], 330 + 5 * NOISE[:4]]
    text = f"""object K : FinSet 3; param m : K = {start}; sample w : K <- Dirichlet(1); sample s <- HalfNormal(50)
marginalize z : K <- Categorical(w) [over=Row]
    observe y : Row <- Normal(m[z], s)"""
    result = doubted(how, text, {"y": np.concatenate(groups)})
    assert sorted(result.model.m.tolist()) == pytest.approx([each.mean() for each in groups], abs=1)


@pytest.mark.parametrize("start", [5, 9.5, 20])
def test_a_period_is_the_best_or_fails(start):
    t = np.arange(-40.0, 40)
    text = f"""param p = {start}; sample a <- Normal(0, 1); sample b <- Normal(0, 1)
observe y : Row <- Normal(a * cos(2 * pi() * t / p) + b * sin(2 * pi() * t / p), 0.5)"""
    result = doubted("auto", text, {"t": t, "y": np.sin(2 * math.pi * t / 9.6) + np.r_[NOISE, NOISE[::-1]] / 2})
    is_best = result.model.p.item() == pytest.approx(9.6, abs=0.2)
    assert (is_best and result.converged) or (start != 9.5 and not result.converged and "`p` " in result.warnings[0])


def test_the_coefficient_of_a_raw_predictor_settles():
    x, y = 2e4 * X, X + NOISE > 0
    text = "sample a <- Normal(0, 1e-3); param b = 0; observe y : Row <- Bernoulli(logits=a + b * x)"
    result, best = run("auto", text, {"x": x, "y": y}), optimize.brentq(lambda b: x @ (y - special.expit(b * x)), 0, 1)
    assert result.converged and result.model.b.item() == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize(("prior", "passes"), [("Flat()", False), ("Normal(0, 100)", True)])
@pytest.mark.parametrize("baseline", [0, 1])
def test_a_mode_under_partial_separation_needs_a_prior(prior, passes, baseline):
    text = f"sample a <- Flat(); sample b <- {prior}; sample c <- Flat()\n"
    text += "observe y : Row <- Bernoulli(logits=a + b * g + c * x)"
    is_sure = np.arange(40) < 8
    result = doubted("map", text, {"x": X, "g": 1.0 * (is_sure != baseline), "y": is_sure | (X + 2 * NOISE > 0)})
    assert result.converged == passes and (passes or "no maximum" in result.warnings[0])


def test_a_guide_that_misses_a_shoulder_fails():
    text = "sample x <- Flat(); score s = logaddexp(-0.5 * x**2, 1.2 - 0.5 * ((x - 1.5) / 0.25) ** 2)"
    assert_fails("wrong shape for `x`", "auto", text)


@pytest.mark.parametrize(
    ("centre", "spread", "kept", "fails"),
    [(2.75, 0.25, "one side", True), (3.1, 0.25, "sorted", True), (2.75, 0.25, "all", False), (0, 3, "all", False)],
)
def test_draws_that_reach_a_cut_must_cross_it(draws, centre, spread, kept, fails):
    text = "object Row : FinSet; sample a <- Uniform(-pi(), pi()); observe y : Row <- VonMises(a, 1)"
    angles = np.angle(np.exp(1j * (centre + spread * draws[:, :, 0].ravel())))
    angles = {"one side": np.abs(angles), "sorted": angles[np.argsort(angles > 0, stable=True)], "all": angles}[kept]
    found = Draws(model(text).bind(None, {"y": [0]}), (4, 1000), {"a": torch.from_numpy(angles)}, {}, 0)
    assert len(uncrossed_cuts(found)) == fails


def test_a_direction_beside_the_cut_fails():
    text = "sample a <- Uniform(-pi(), pi()); observe y : Row <- VonMises(a, 100)"
    assert_fails("`a` reach an end of its range", "mcmc", text, {"y": [3.0]})


@pytest.mark.parametrize(("slope", "frozen", "passes"), [(0.0, False, False), (0.0, True, True), (None, False, True)])
def test_held_weights_must_fit_or_be_frozen(slope, frozen, passes):
    net, y = torch.nn.Linear(1, 1, bias=False).requires_grad_(not frozen), 2 * X + NOISE
    net.weight.data.fill_(X @ y / (X @ X) if slope is None else slope)
    text = source("object Row : FinSet; sample s <- HalfNormal(2); observe y : Row <- Normal(net(X), s)")
    program = quivers.loads(text, functions={"net": net})
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = quivers.fit(program, {"X": X[:, None], "y": y}, num_samples=10, num_warmup=20, max_seconds=1e-3)
    assert any("`net` look untrained" in each for each in result.warnings) != passes
    assert net.weight.grad is None and torch.equal(result.model.net.weight, net.weight)
