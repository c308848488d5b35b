"""`quivers.fit`: its coordinates, its repairs, and its honesty."""

import math
import warnings

import numpy as np
import pytest
import torch
from scipy import special, stats

import quivers
from quivers.errors import ConvergenceWarning, InferenceError

from support.programs import model, source
from support.truth import assert_mean, assert_moments

TOP = "object J : FinSet 4; object Row : FinSet; sample mu <- Normal(0, 1); sample tau <- HalfNormal(1)"
DATA = {"g": [0, 1, 2, 3, 3, 1], "y": [0.3, 1.0, 2.0, 0.5, 0.1, 1.5]}
HIERARCHIES = {
    "centred": ("sample a : J <- Normal(mu, tau)", "a"),
    "spelled out": ("sample z : J <- Normal(0, 1); let a = mu + tau * z", "z"),
}


@pytest.mark.parametrize("name", ["centred", "spelled out"])
@pytest.mark.parametrize("s", [10.0, 0.01])
def test_a_hierarchy_matches_quadrature_however_it_is_written(name, s):
    y = np.array([0.3, -1.0, 2.0, 0.5])
    result = quivers.fit(model(f"{TOP}; {HIERARCHIES[name][0]}; observe y : J <- Normal(a, {s})"), {"y": y})
    tau = np.linspace(0.001, 6, 3000)
    weights = special.softmax(
        [stats.multivariate_normal.logpdf(y, cov=1 + (t * t + s * s) * np.eye(4)) - t * t / 2 for t in tau]
    )
    assert_moments(result["tau"], weights @ tau, math.sqrt(weights @ tau**2 - (weights @ tau) ** 2))
    assert result.converged and not result.divergence_counts.any()
    assert "` exactly, given the other latents." in " ".join(result.notes)
    assert set(result.samples) == {"mu", "tau", HIERARCHIES[name][1]}


@pytest.mark.parametrize(
    ("statements", "marginal"),
    [
        (
            "sample rate : Row <- Gamma(exp(u), exp(u) / 5); observe k : Row <- Poisson(rate)",
            lambda k, size: stats.nbinom.logpmf(k, size, size / (size + 5)),
        ),
        (
            "sample p : Row <- Beta(0.2 * exp(u), 0.8 * exp(u)); observe k : Row <- Binomial(25, p)",
            lambda k, size: stats.betabinom.logpmf(k, 25, 0.2 * size, 0.8 * size),
        ),
        (
            "object K : FinSet 2; sample p : Row * K <- Dirichlet([0.2, 0.8] * exp(u)); "
            "observe k : Row <- Binomial(25, p[Row, 0])",
            lambda k, size: stats.betabinom.logpmf(k, 25, 0.2 * size, 0.8 * size),
        ),
    ],
)
def test_the_funnel_of_a_concentration_is_explored_to_its_end(statements, marginal):
    k, u = np.array([5, 3, 7, 4, 6, 5, 2, 8, 5, 4, 6, 3]), np.linspace(-4, 18, 2000)
    result = quivers.fit(model(f"object Row : FinSet; sample u <- Normal(3, 3); {statements}"), {"k": k})
    weights = special.softmax(stats.norm.logpdf(u, 3, 3) + marginal(k[:, None], np.exp(u)).sum(0))
    assert_moments(result["u"], weights @ u, math.sqrt(weights @ u**2 - (weights @ u) ** 2))
    assert_mean((result["u"] > 9).double(), weights @ (u > 9))


@pytest.mark.parametrize(
    ("statements", "shape"),
    [
        ("sample a : Row <- Normal(0, t)", np.eye(12)),
        ("sample z : Row <- Normal(0, 1); let a = t * z", np.eye(12)),
        ("sample a : Row <- Normal(0 then prev(a), t)", 1.0 + np.minimum.outer(np.arange(12), np.arange(12))),
    ],
)
def test_the_funnel_of_unknown_noise_is_explored_to_its_end(statements, shape):
    y = np.array([0.3, 1.4, 0.9, np.nan, -0.8, -1.9, -1.2, 0.1, 1.6, 2.2, 0.7, -0.4])
    top = "object Row : FinSet; sample t <- HalfNormal(1); sample s <- HalfNormal(1)"
    result = quivers.fit(model(f"{top}; {statements}; observe y : Row <- Normal(3 - a, s)"), {"y": y + 3})
    given, grid = ~np.isnan(y), (np.arange(500) + 0.5) / 100
    sizes, directions = np.linalg.eigh(shape[given][:, given])
    spreads = np.sqrt(grid[:, None, None] ** 2 * sizes + grid[:, None] ** 2)
    density = stats.norm.logpdf(y[given] @ directions, 0, spreads).sum(2) - np.add.outer(grid**2, grid**2) / 2
    weights = special.softmax(density).sum(0)
    assert_mean(result["s"], weights @ grid)
    assert_mean((result["s"] < 0.05).double(), weights @ (grid < 0.05))


def test_neals_funnel():
    result = quivers.fit(model("object J : FinSet 9; sample v <- Normal(0, 3); sample x : J <- Normal(0, exp(v / 2))"))
    assert_moments(result["v"], 0, 3)
    assert_moments(result["x"] / (result["v"][..., None] / 2).exp(), 0, 1)


def test_a_steep_edge_needs_no_second_run():
    wall = "sample x <- Normal(0, 1); sample w <- Normal(0, 1); score wall = -exp(15 * x)"
    with warnings.catch_warnings(action="ignore"):
        result = quivers.fit(model(wall))
    x = np.linspace(-8, 2, 20_001)
    assert_mean(result["x"], special.softmax(-x * x / 2 - np.exp(15 * x)) @ x)
    assert result.converged and not result.divergence_counts.any()
    assert "acceptance of 0.9" not in " ".join(result.notes)


def test_a_short_first_run_is_lengthened():
    result = quivers.fit(model("sample x <- Normal(0, 1)"), num_samples=20)
    summary = result.summary()["x"]
    assert result.converged and summary["ess"] >= 400 and summary["r_hat"] < 1.01


def two_modes(log_ratio):
    """The second is twice as wide, and has exp(log_ratio) times the mass of the first."""
    first, second = "-0.5 * ((x - 1.5) / 0.05) ** 2", "-0.5 * ((x + 1.5) / 0.1) ** 2 - log(2)"
    return model(f"sample x <- Uniform(-4, 4); score modes = logaddexp({first}, {second} + {log_ratio})")


def test_no_chain_stays_in_a_negligible_mode():
    result = quivers.fit(two_modes(-12))
    assert result.converged
    assert_moments(result["x"], 1.5, 0.05)


def test_modes_that_matter_are_reported():
    result = quivers.fit(two_modes(math.log(0.5)))
    assert result.converged
    assert "2 modes that matter: `x` is near 1.5" in " ".join(result.notes).replace("1.49", "1.5")


@pytest.mark.parametrize("share", [0.3, 0.02])
def test_modes_get_draws_in_proportion_to_their_mass(share):
    """The second mode is far from normal, and its width is another."""
    first = f"log({1 - share} / sqrt(2 * pi()) / 0.05) - 0.5 * ((x - 1.5) / 0.05) ** 2"
    second = f"log({share} / 0.02) + (x + 1.5) / 0.02 - exp((x + 1.5) / 0.02)"
    result = quivers.fit(model(f"sample x <- Uniform(-2, 2); score modes = logaddexp({first}, {second})"))
    assert result.converged
    assert_mean((result["x"] < 0).double(), share)
    assert result.statistics["energy"].shape == result.shape and len(result.step_sizes) == 4


def test_the_best_of_forty_modes_is_found():
    text = "sample x <- Uniform(0, 40); score teeth = 500 * cos(2 * pi() * x) + 20 * (round(x) == 7)"
    result = quivers.fit(model(text))
    assert_mean(result["x"], 7)
    assert result.converged


def test_more_modes_than_chains_are_all_weighed():
    result = quivers.fit(model("sample x <- Uniform(-0.5, 5.5); score modes = 30 * cos(2 * pi() * x) + 0.2 * round(x)"))
    assert result.converged and "6 modes" in " ".join(result.notes)
    assert_mean(result["x"], special.softmax(0.2 * np.arange(6)) @ np.arange(6))


def test_an_improper_posterior_is_never_called_converged():
    with pytest.warns(ConvergenceWarning):
        assert not quivers.fit(model("sample x <- Flat(); score tilt = log(sigmoid(x))"), max_seconds=2).converged


def test_the_budget_is_kept_and_stated():
    with pytest.warns(ConvergenceWarning) as caught:
        result = quivers.fit(model("sample x <- Normal(0, 1)"), num_samples=20, max_seconds=1e-6)
    assert "1e-06 seconds. It was still warming up" in str(caught[0].message)
    assert (result.converged, result.shape) == (False, (4, 1))


def test_a_path_a_program_and_a_morphism_give_the_same_draws(tmp_path):
    path, table = tmp_path / "model.qvr", tmp_path / "data.csv"
    path.write_text(source(f"{TOP}; sample a : J <- Normal(mu, tau); observe y : Row <- Normal(a[g], 0.5)"))
    table.write_text("g,y\n" + "".join(f"{g},{y}\n" for g, y in zip(*DATA.values(), strict=True)))
    first = quivers.fit(path, DATA, seed=3)
    for each, data, threads in (
        (str(path), table, 1),
        (quivers.load(path), DATA, 2),
        (first.binding.morphism, DATA, 3),
    ):
        assert torch.equal(quivers.fit(each, data, seed=3, num_threads=threads)["a"], first["a"])


def test_a_program_with_only_an_index():
    text = "marginalize z <- Bernoulli(0.5)\n    observe y <- Normal(z, 1)"
    assert_mean(quivers.fit(model(text), {"y": 1.0})["z"], special.expit(0.5))


@pytest.mark.parametrize(
    ("options", "words"),
    [({"method": "nut"}, "`nuts`"), ({"num_chains": 1}, "num_chains"), ({"max_seconds": 0}, "max_seconds")],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(InferenceError, match=words):
        quivers.fit(model("sample x <- Normal(0, 1)"), **options)


def test_params_are_learnt_in_a_copy_unless_they_are_frozen():
    program = model("object Row : FinSet; param w = 0; sample a <- Normal(w, 1); observe y : Row <- Normal(a, 1)")
    result = quivers.fit(program, {"y": [4.0, 5.0, 6.0]})
    assert result.converged and "Learnt `w`" in result.notes[0]
    assert (result.model.w.item(), program.w.item()) == pytest.approx((5, 0), abs=0.02)
    assert_moments(result["a"], (15 + result.model.w.item()) / 4, 0.5)
    assert_moments(quivers.fit(program.requires_grad_(False), {"y": [4.0, 5.0, 6.0]})["a"], 15 / 4, 0.5)


def test_a_prediction_says_that_its_fit_did_not_converge():
    with pytest.warns(ConvergenceWarning):
        result = quivers.fit(
            model("sample x <- Normal(0, 1); observe y <- Normal(x, 1)"), {"y": 1}, num_samples=20, max_seconds=1e-6
        )
    assert repr(result.predict(num_samples=5)).startswith("NOT CONVERGED")
