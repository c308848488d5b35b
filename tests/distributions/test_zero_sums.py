"""`[sum_to_zero]`, against the singular normal that it stands for."""

import numpy as np
import pytest
import torch
from pytest import approx
from scipy import integrate, stats

import quivers
from quivers.errors import InferenceError
from quivers.model.gaussian.levels import hierarchies

from support.programs import assert_lowerings_agree, model, predictor

MEANS, SCALES, POINT = np.array([1.0, -2, 4]), np.array([0.5, 1, 3]), np.array([0.3, -1.5, 1.2])
INDEPENDENT = "Normal([1, -2, 4], s * [0.5, 1, 3])", np.diag(SCALES**2)
CORRELATED = "MultivariateNormal([1, -2, 4], s * s * exp(-abs(K - K')))", np.exp(-abs(np.arange(3) - np.c_[:3]))


def conditional(covariance):
    gain = covariance.sum(1) / covariance.sum()
    return MEANS - gain * MEANS.sum(), covariance - np.outer(gain, covariance.sum(1))


@pytest.mark.parametrize(("call", "covariance"), [INDEPENDENT, CORRELATED], ids=["independent", "correlated"])
def test_the_density_and_draws_are_the_conditional(call, covariance):
    morphism = model(f"object K : FinSet 3; sample s <- Flat() [low=0]; sample u : K <- {call} [sum_to_zero]")
    expected = stats.multivariate_normal(*conditional(4 * covariance), allow_singular=True).logpdf(POINT)
    assert morphism.log_joint(None, {"s": 2.0, "u": POINT}).item() == approx(expected)
    assert morphism.log_joint(None, {"s": 2.0, "u": POINT + 0.1}).item() == -np.inf
    assert assert_lowerings_agree(morphism.bind(None, {}))[0].dimension == 3

    torch.manual_seed(0)
    draws = model(f"object K : FinSet 3; let s = 1; sample u : K <- {call} [sum_to_zero]").simulate(None, (20_000,))
    mean, spread = conditional(covariance)
    assert draws["u"].sum(-1).abs().max() < 1e-12
    assert draws["u"].mean(0).numpy() == approx(mean, abs=0.05)
    assert np.cov(draws["u"].T) == approx(spread, abs=0.07)


def test_the_normaliser_of_another_family_does_not_depend_on_its_scale():
    morphism = model("object K : FinSet 2; sample s <- Flat(); sample u : K <- Laplace(0, s) [sum_to_zero]")
    grid = np.linspace(-10, 10, 41)

    def mass(s):
        densities = [morphism.log_joint(None, {"s": s, "u": [s * x, -s * x]}).exp().item() for x in grid]
        return integrate.trapezoid(densities, s * grid)

    assert mass(0.5) == approx(mass(3.0))
    with pytest.raises(InferenceError, match="cannot be simulated given a zero sum"):
        model("object K : FinSet 2; sample u : K <- Laplace(0, 1) [sum_to_zero]").simulate(None, (2,))


@pytest.mark.parametrize("size", [1, 5])
def test_a_flat_prior_has_one_coordinate_fewer_in_each_row(size):
    text = f"object J : FinSet 2; object K : FinSet {size}; sample a <- Normal(0, 1)"
    morphism = model(f"{text}; sample u : J * K <- Flat() [sum_to_zero]; score s = -(u - a) ** 2")
    assert assert_lowerings_agree(morphism.bind(None, {}))[0].dimension == 1 + 2 * (size - 1)


GROUPS = "object N, K : FinSet; sample s <- HalfNormal(1); sample u : K <- Normal(0, {}) [sum_to_zero]; {}"


@pytest.mark.parametrize(("scale", "effect"), [("s", "u[g]"), ("1", "s * u[g]")], ids=["centred", "non-centred"])
def test_a_latent_scale_is_inferred_rightly(scale, effect):
    y = np.array([0.5, -0.2, 0.9, -1.1, 0.1, 0.4])
    morphism, data = model(GROUPS.format(scale, f"observe y : N <- Normal({effect}, 1)")), {"g": list("abcdef"), "y": y}
    assert [each.site.name for each in hierarchies(morphism.bind(None, data).target())] == ["u"]
    result, s = quivers.fit(morphism, data, seed=0), np.linspace(0, 6, 2000)
    weights = np.exp(-0.5 * s**2 - 2.5 * np.log1p(s**2) - 0.5 * ((y - y.mean()) ** 2).sum() / (1 + s**2))
    assert result.converged and result["s"].mean().item() == approx(np.average(s, weights=weights), abs=0.06)


def test_fitted_groups_are_predicted_and_new_ones_refused():
    text = GROUPS.format("s", "observe y : N <- Normal(u[g], 1e-6)")
    predict = predictor(text, {"g": list("abc"), "y": [0.0, 0, 0]}, 5, s=1.0, u=POINT)
    assert predict({"g": ["c"]})["y"].mean().item() == approx(1.2, abs=1e-4)
    for groups in (["d"], ["a", "d"], ["d", "e", "f"]):
        with pytest.raises(InferenceError, match="sums to zero over the fitted `K`"):
            predict({"g": groups})
