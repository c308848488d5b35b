"""Log densities that other systems get wrong. The values are from 60-digit arithmetic."""

import math

import numpy as np
import pytest
from programs import assert_close, model

from quivers.inference.posterior import Posterior

# The distribution of `y`, given the latent `u`; then `u`, `y`, the log density, and its slope in `u` where it is plain.
ROWS = [
    ("Binomial(4000000, logits=u)", -7, 3500, -7.89294505872, None),
    ("Binomial(4000000, sigmoid(u))", -7, 3500, -7.89294505872, None),
    ("Normal(u, 0.02) [low=-10, high=-1]", 2, -1.001, 1.42145273903, None),
    ("Normal(u, 0.02) [low=1, high=10]", -2, 1.001, 1.42145273903, None),
    ("NegativeBinomial(mean=u, dispersion=1e16)", 50, 41, -3.64126855891, -0.18),
    ("NegativeBinomial(mean=50, dispersion=u)", 1e16, 41, -3.64126855891, 0),
    ("NegativeBinomial(mean=12, dispersion=u)", 99_999, 170, -296.015040471, None),
    ("NegativeBinomial(mean=12, dispersion=u)", 100_001, 170, -296.015042947, None),
    ("StudentT(u, 0, 1)", 1e15, 1, -1.4189385332, 0),
    ("Normal(u, 1) [right_censored=1]", 0, 40, -804.608442014, None),
    ("Normal(u, 1) [left_censored=1]", 0, -40, -804.608442014, None),
    ("Bernoulli(sigmoid(u))", -800, 1, -800, 1),
    ("Bernoulli(sigmoid(u))", 800, 0, -800, -1),
    ("Bernoulli(1 - sigmoid(u))", 800, 1, -800, -1),
    ("Bernoulli(1 / (1 + exp(-u)))", -800, 1, -800, 1),
    ("Bernoulli(exp(u) / (1 + exp(u)))", 800, 0, -800, -1),
    ("Bernoulli(normal_cdf(u))", 40, 0, -804.608442014, None),
    ("Bernoulli(1 - exp(-exp(u)))", -40, 1, -40, 1),
    ("Poisson(exp(u))", -800, 1, -800, 1),
    ("Poisson(2 * exp(u))", -800, 1, math.log(2) - 800, 1),
    ("Categorical(softmax([0, u]))", -800, 1, -800, 1),
    ("Poisson(0 * u)", 1, 0, 0, 0),
    ("Poisson(u)", 0, 0, 0, -1),
    ("Normal(where(u > 0, log(u), 0), 1)", 0, 0, -0.918938533205, 0),
    ("Normal(where(u > 0, sqrt(u) / u, u), 1)", -1, 0, -1.418938533205, 1),
]


@pytest.mark.parametrize("axis", ["", ": N"])
@pytest.mark.parametrize(("call", "u", "y", "expected", "slope"), ROWS, ids=[row[0] for row in ROWS])
def test_density_and_gradient(call, u, y, expected, slope, axis):
    morphism = model(f"object N : FinSet; sample u <- Flat(); observe y {axis} <- {call}")
    data = {"y": [y] if axis else y}
    assert_close(morphism.log_joint(None, data | {"u": u}), expected, 2e-11)
    for backend in ("native", "torch"):
        [density], [[gradient]] = Posterior.of(morphism.bind(None, data), backend).evaluate(np.array([[float(u)]]))
        assert_close(density, expected, 2e-11)
        assert_close(gradient, gradient if slope is None else slope)
        assert math.isfinite(gradient)
