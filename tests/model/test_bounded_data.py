"""Data whose bounds read latents: the latents are confined where that can be solved, and starts are found anyway."""

import numpy as np
import pytest
from scipy import special, stats

import quivers
from quivers.inference.posterior import Posterior
from quivers.inference.starts import choose_starts

from support.programs import assert_lowerings_agree, model
from support.truth import assert_mean, assert_moments

NOISE = np.array([-0.8, 0.3, np.nan, 0.7, -0.1, 0.5])
X, G = np.array([1.0, -2.0, 3.0, 0.0, 0.5, -1.0]), np.array([0, 1, 0, 1, 0, 0])
TOP = "object Row : FinSet; data x : Row; score unread : Row = 0 * x"


@pytest.mark.parametrize(
    ("centre", "function", "truth"),
    [
        ("c", lambda c: c, 3000.0),
        ("5 - c / 2", lambda c: 5 - c / 2, -700.0),
        ("c * x + x", lambda c: c * X + X, 400.0),
        ("exp(-c)", lambda c: np.exp(-c), -2.0),
        ("20 * log(c + 1e5)", lambda c: 20 * np.log(c + 1e5), 100.0),
        ("30 * sqrt(c + 1e5)", lambda c: 30 * np.sqrt(c + 1e5), 100.0),
    ],
)
def test_one_latent_matches_quadrature(centre, function, truth):
    y = function(truth) + NOISE
    program = model(f"{TOP}; sample c <- Normal(0, 1000); observe y : Row <- Uniform({centre} - 1, {centre} + 1)")
    result = quivers.fit(program, {"x": X, "y": y})
    c = np.linspace(*(result["c"].mean().item() + 8 * result["c"].std().item() * np.array([-1, 1])), 200_001)
    is_inside = ~(np.abs(y - function(c[:, None])) > 1).any(1)
    weights = special.softmax(np.where(is_inside, stats.norm.logpdf(c, 0, 1000), -np.inf))
    assert result.converged and not result.divergence_counts.any()
    assert_moments(result["c"], weights @ c, np.sqrt(weights @ (c - weights @ c) ** 2))
    assert_lowerings_agree(result.binding)


def test_each_group_has_its_own_bounds():
    text = "object Row, G : FinSet; sample c : G <- Flat(); observe y : Row <- Uniform(c[g] - 1, c[g] + 1)"
    result = quivers.fit(model(text), {"g": G, "y": 500 * G + NOISE})
    assert_moments(result["c"], [-0.15, 500.5], np.array([0.7, 1.6]) / 12**0.5)


def test_a_width_is_bounded_given_its_centre():
    text = "object Row : FinSet; sample c <- Flat(); sample w <- Flat(); observe y : Row <- Uniform(c - w, c + w)"
    result = quivers.fit(model(text), {"y": 500 + NOISE})
    # With n values of range 2r, the density of w is in proportion to (w − r) / wⁿ.
    assert_mean(result["c"], 499.95)
    assert_mean((result["w"] > 1.5).double(), 4 / 2**3 - 3 / 2**4)


@pytest.mark.parametrize(("centre", "y"), [("a + b * x", 770 + 300 * X), ("a**3 + b * b * x", 8000 + 50 * X)])
def test_starts_are_found_where_chance_finds_none(centre, y):
    priors = "sample a <- Normal(0, 1000); sample b <- Normal(0, 1000)"
    program = model(f"{TOP}; {priors}; observe y : Row <- Uniform({centre} - 1, {centre} + 1)")
    posterior = Posterior.of(program.bind(None, {"x": X, "y": y + NOISE}), "auto")
    assert np.isfinite(posterior.evaluate(choose_starts(posterior, 4, 0))[0]).all()


def test_a_scale_in_log_prob_is_kept_positive_as_one_in_a_statement_is():
    binding = model("sample s <- Normal(1, 1); score fit = log_prob(Normal(0, s), 0.5)").bind(None, None)
    assert np.isfinite(Posterior.of(binding, "native").evaluate(np.array([[-3.0]]))[0]).all()
