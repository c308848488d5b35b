"""Modes far out in a prior's heavy tail, against quadrature and least squares."""

import numpy as np
import pytest
from conftest import SEED
from scipy import special, stats

import quivers
from quivers.inference.pathfinder import pathfinder
from quivers.inference.posterior import Posterior
from quivers.inference.tails import with_far_modes

from support.programs import model
from support.truth import assert_mean

UNIT = 1e7
GROUPS = f"""object Row, Group : FinSet
program groups
    sample sd <- HalfCauchy(1)
    sample effect : Group <- Normal(0, sd)
    sample noise <- HalfNormal({UNIT})
    observe y : Row <- Normal(effect[group], noise)
"""


@pytest.mark.parametrize("method", ["nuts", "pathfinder"])
def test_group_effects_are_found_in_units_far_above_their_prior(method):
    random = np.random.default_rng(0)
    y = random.normal(size=(18, 1)) + random.normal(size=(18, 10))
    sd, noise = np.meshgrid(np.geomspace(1e-10, 10, 600), np.geomspace(0.5, 3, 200))
    means = stats.norm.logpdf(y.mean(1)[:, None, None], 0, np.sqrt(sd**2 + noise**2 / 10)).sum(0)
    within = -18 * 9 * np.log(noise) - 10 * y.var(1).sum() / (2 * noise**2)
    prior = stats.halfcauchy.logpdf(sd * UNIT) + stats.halfnorm.logpdf(noise) + np.log(sd * noise)
    data = {"y": UNIT * y.ravel(), "group": np.repeat(np.arange(18), 10)}
    result = quivers.fit(quivers.loads(GROUPS), data, seed=SEED, method=method)
    weights = special.softmax(means + within + prior)
    assert (result["sd"] > UNIT / 10).double().mean() > 0.99 and weights[sd > 0.1].sum() > 0.999
    if method == "nuts":
        assert result.converged
        assert_mean(result["noise"] / UNIT, (weights * noise).sum())


def far_ends(text, data):
    posterior = Posterior.of(model(text).bind(None, data), "native")
    near = pathfinder(posterior, 1, SEED, starts=np.r_[np.zeros(posterior.dimension - 1), np.log(UNIT)][None])
    return near, with_far_modes(posterior, near, SEED)


@pytest.mark.parametrize(
    ("priors", "slope"),
    [
        ("sample z <- Cauchy(0, 1)", lambda x: x[0]),
        (
            "sample a <- HalfCauchy(1); sample b <- HalfCauchy(1); sample u <- Normal(0, 1); "
            "let z = u / (1 / a + 1 / b)",
            lambda x: x[2] / np.exp(-x[:2]).sum(),
        ),
    ],
    ids=["a location", "two scales that cap each other"],
)
def test_a_path_from_the_tail_refits_the_effect_and_the_noise(priors, slope):
    x, errors = np.random.default_rng(0).normal(size=(2, 100))
    y = UNIT * (-x + 0.3 * errors)
    text = f"object Row : FinSet; {priors}; sample s <- HalfNormal({UNIT}); observe y : Row <- Normal(z * x, s)"
    near, paths = far_ends(text, {"x": x, "y": y})
    assert abs(slope(near.ends[0])) < 100
    assert slope(paths.ends[paths.kept[0]]) == pytest.approx(x @ y / (x @ x), rel=0.05)


def test_a_mode_that_the_data_hold_costs_a_few_gradients():
    text = f"object Row : FinSet; sample m <- Cauchy(0, {UNIT}); sample s <- HalfCauchy({UNIT})"
    near, paths = far_ends(f"{text}; observe y : Row <- Normal(m, s)", {"y": UNIT * np.linspace(-2, 2, 50)})
    assert len(paths.elbo) == 1 and paths.num_gradients == near.num_gradients + 3
