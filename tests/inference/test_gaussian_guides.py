"""Guides, Pathfinder and `param`s where latents are Gaussian given the rest, against a Kalman filter."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import quivers

from support.programs import model

RANDOM = np.random.default_rng(0)
Y = np.cumsum(0.3 * RANDOM.normal(size=250)) + RANDOM.normal(size=250)
LEVEL = "object N : FinSet; {}; sample h : N <- Normal(0 then prev(h), 10 then q); observe y : N <- Normal(h, 1)"


def kalman(q):
    """The log evidence, and the last level's mean and variance."""
    mean, variance, evidence = 0.0, 100.0 - q * q, 0.0
    for y in Y:
        variance = variance + q * q
        evidence = evidence - (np.log(2 * np.pi * (variance + 1)) + (y - mean) ** 2 / (variance + 1)) / 2
        mean, variance = mean + variance / (variance + 1) * (y - mean), variance / (variance + 1)
    return evidence, mean, variance


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_a_param_beside_many_latents_reaches_the_best_evidence(method):
    result = quivers.fit(model(LEVEL.format("param q = 0.5")), {"y": Y}, seed=0, method=method)
    best = optimize.minimize_scalar(lambda q: -kalman(q)[0], bounds=(0.01, 1)).x
    assert result.converged and result.model.q.item() == pytest.approx(best, rel=0.01)


@pytest.mark.parametrize("method", ["svi", "pathfinder"])
def test_an_approximation_of_the_scale_alone_gives_the_levels_too(method):
    result = quivers.fit(model(LEVEL.format("sample q <- LogNormal(0, 1)")), {"y": Y}, seed=0, method=method)
    logs, step = np.linspace(-4, 1, 501, retstep=True)
    evidence, means, variances = kalman(np.exp(logs))
    joint = evidence + stats.norm.logpdf(logs)
    weights = special.softmax(joint)
    assert result.converged
    assert result.figures["log_evidence"] == pytest.approx(special.logsumexp(joint) + np.log(step), abs=0.03)
    for draws, centres, spreads in ((result["q"].log(), logs, 0.0), (result["h"][..., -1], means, variances)):
        mean = weights @ centres
        sd = np.sqrt(weights @ ((centres - mean) ** 2 + spreads))
        # Each bound is five standard errors for 1,000 draws.
        assert draws.mean().item() == pytest.approx(mean, abs=0.16 * sd)
        assert draws.std().item() == pytest.approx(sd, rel=0.12)
