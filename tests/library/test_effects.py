"""The library's group effects and monotonic effects, against their densities and moments written by hand."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import quivers
from quivers.errors import DataError, QuiversError

from support.programs import assert_close, assert_density, log_prob, normal, predictor, tensor
from support.truth import assert_mean

RANDOM = np.random.default_rng(0)
DATA = {"g": np.arange(12) % 4, "x": RANDOM.normal(size=12), "y": RANDOM.normal(size=12)}
DESIGN = "object Coef : FinSet\ndata Z : Obs * Coef = [1, x]"
LEVELS = ["never", "seldom", "often", "always"]


def text(call, mean, above=""):
    return f"""import effects\nobject Obs, Group : FinSet\n{above}
program p
    sample u <- {call}
    observe y : Obs <- Normal({mean}, 0.1)"""


def test_varying_effects():
    def truth(v):
        return log_prob("HalfCauchy", v.u_sd, 3) + normal(v.u_effect, 0, v.u_sd) + normal(v.y, v.u_effect[g], 0.1)

    g = DATA["g"]
    assert_density(text("varying_effects(Group, scale=3)", "u[g]"), DATA, truth)


@pytest.mark.parametrize("scale", ["scales", "[1, 2]", "scale=[1, 1 + 1]"])
def test_correlated_effects(scale):
    def truth(v):
        covariance = torch.outer(v.u_sd, v.u_sd) * (v.u_cholesky @ v.u_cholesky.T)
        prior = log_prob("HalfCauchy", v.u_sd, [1, 2])
        prior += torch.distributions.LKJCholesky(2, tensor(3)).log_prob(v.u_cholesky)
        prior += log_prob("MultivariateNormal", v.u_effect, [0, 0], covariance)
        intercept, slope = v.u_effect[DATA["g"]].T
        return prior + normal(v.y, intercept + slope * v.x, 0.1)

    above = f"{DESIGN}\ndata scales : Coef"
    program = text(f"correlated_effects(Group, Coef, {scale}, concentration=3)", "Z @ u[g]", above)
    assert_density(program, DATA | {"scales": {"Intercept": 1, "x": 2}}, truth)


def test_a_list_of_scales_must_have_one_for_each_effect():
    with pytest.raises(QuiversError, match="Coef"):
        quivers.loads(text("correlated_effects(Group, Coef, [1, 2, 3])", "Z @ u[g]", DESIGN)).morphism.bind(None, DATA)


def test_varying_slopes_are_those_about_the_center_moved_to_zero():
    program = text("varying_slopes(Group, Coef, [1, 2, 3], [0, 5, -2])", "u[g, 0]", "object Coef : FinSet")
    draws = quivers.loads(program).morphism.simulate(None, (), {"y": [0.0], "g": [0]})
    move, root = np.array([[1, -5, 2], [0, 1, 0], [0, 0, 1]]), draws["u.central_root"].numpy()
    covariance = draws["u.sd"][:, None] * draws["u.correlation"] * draws["u.sd"]
    np.testing.assert_allclose(covariance, move @ root @ root.T @ move.T)
    np.testing.assert_allclose(draws["u"], draws["u.central"].numpy() @ move.T)


def test_the_default_prior_yields_to_large_effects():
    effects = np.linspace(-500, 500, 20)
    data = {"g": np.arange(20), "y": effects}
    result = quivers.fit(quivers.loads(text("varying_effects(Group)", "u[g]")), data, seed=0)
    # The effects are all but known, and a prior of 1 / sd² leaves the precision a gamma.
    assert_mean(result["u.sd"] ** -2, 21 / (effects @ effects))


def test_a_new_group_has_the_fitted_covariance():
    correlation = np.array([[1, 0.6], [0.6, 1]])
    latents = {"u.sd": [1, 2], "u.cholesky": np.linalg.cholesky(correlation), "u.effect": np.zeros((4, 2))}
    predict = predictor(text("correlated_effects(Group, Coef)", "Z @ u[g]", DESIGN), DATA, **latents)
    prediction = predict({"g": [9, 9], "x": [0, 1]})
    assert_close(prediction["u.correlation"][0, 0], correlation)
    y = prediction["y"]
    assert_mean(y[..., None] * y[..., None, :], [[1.01, 2.2], [2.2, 7.41]])


def test_correlated_effects_converge_where_the_groups_hardly_differ():
    data = {"g": np.arange(60) % 15, "x": np.sin(np.arange(60)), "y": np.random.default_rng(1).normal(0, 0.1, 60)}
    assert quivers.fit(quivers.loads(text("correlated_effects(Group, Coef)", "Z @ u[g]", DESIGN)), data).converged


@pytest.mark.parametrize(
    ("levels", "declared"),
    [
        ([1, 2, 3, 4], ""),
        (["grade 8", "grade 9", "grade 10", "grade 11"], ""),
        (pd.Categorical(LEVELS, LEVELS, ordered=True), ""),
        (LEVELS, '["never", "seldom", "often", "always"]'),
    ],
    ids=["ratings", "numbered text", "categorical", "listed text"],
)
def test_a_monotonic_effect_follows_the_order_of_its_levels(levels, declared):
    program = text("monotonic(Level, 2, concentration=3)", "u[level]", f"object Level : FinSet {declared}")
    rows, share, y = [2, 0, 3, 1, 2], [0.1, 0.3, 0.6], DATA["y"][:5]
    data, latents = {"level": pd.Series(levels).iloc[rows].array, "y": y}, {"u.total": -2.0, "u.share": share}
    effect = np.array([0, -0.2, -0.8, -2])
    expected = stats.cauchy(0, 2).logpdf(-2) + stats.dirichlet([3] * 3).logpdf(share)
    expected += stats.norm(effect[rows], 0.1).logpdf(y).sum()
    assert_close(quivers.loads(program).morphism.log_joint(None, data | latents), expected)
    assert_mean(predictor(program, data, **latents)({"level": [levels[3], levels[1]]})["y"], effect[[3, 1]])


def test_a_monotonic_effect_refuses_levels_without_an_order():
    model = quivers.loads(text("monotonic(Group)", "u[g]")).morphism
    with pytest.raises(QuiversError, match="order"):
        model.bind(None, {"g": LEVELS, "y": np.zeros(4)})


@pytest.mark.parametrize("level", [0, 3, 6])
def test_a_monotonic_effect_refuses_a_new_level(level):
    data, latents = {"g": [1, 2, 4, 5], "y": np.zeros(4)}, {"u.total": 1, "u.share": [0.2, 0.3, 0.5]}
    with pytest.raises(DataError, match=f"`g` has the new {level}"):
        predictor(text("monotonic(Group)", "u[g]"), data, **latents)({"g": [level]})


@pytest.mark.parametrize(
    ("column", "declared"),
    [([1, 2, 4], "[step=1]"), ([2, 3, 4], "[1, 2, 3, 4]")],
    ids=["a step", "a list"],
)
def test_a_monotonic_effect_keeps_a_stated_level_that_never_occurs(column, declared):
    model = quivers.loads(text("monotonic(Level)", "u[level]", f"object Level : FinSet {declared}")).morphism
    assert model.simulate(None, (), {"level": column})["u"].shape == (4,)


def test_an_index_past_a_size_given_in_a_call_names_no_hidden_object_to_declare():
    program = quivers.loads(text("monotonic(3)", "u[g]"))
    with pytest.raises(DataError, match="To use labels, declare an object without a size"):
        program.morphism.bind(None, {"g": [1, 2, 3], "y": [0.0, 0.0, 0.0]})
