"""Log densities that other systems get wrong. The values are from 60-digit arithmetic."""

import math

import mpmath
import numpy as np
import pytest

from quivers.inference.posterior import Posterior

from support.programs import assert_close, model

# The idle `minimum` keeps `u` equal to its coordinate. A bare latent that serves as a rate would get a logarithmic one.
LATENT = "object N : FinSet; sample v <- Flat(); let u = minimum(v, inf())"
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
    morphism = model(f"{LATENT}; observe y {axis} <- {call}")
    data = {"y": [y] if axis else y}
    assert_close(morphism.log_joint(None, data | {"v": u}), expected, 2e-11)
    for backend in ("native", "torch"):
        [density], [[gradient]] = Posterior.of(morphism.bind(None, data), backend).evaluate(np.array([[float(u)]]))
        assert_close(density, expected, 2e-11)
        assert_close(gradient, gradient if slope is None else slope)
        assert math.isfinite(gradient)


def poisson(y, rate):
    return (y and y * mpmath.log(rate)) - rate - mpmath.loggamma(y + 1)


def binomial(y, n, chance):
    return poisson(y, n * chance) + poisson(n - y, n * (1 - chance)) - poisson(n, n)


def negative_binomial(y, mean, k):
    return binomial(y, y + k, mean / (mean + k)) + mpmath.log(k / (y + k))


def normal(y, loc, scale):
    return mpmath.log(mpmath.npdf(y, loc, scale))


# Enough rows, and few enough distinct ones, that sums are split, squares reduced and rows merged.
Z = np.resize([-1.5, -0.25, 0, 0.5, 2], 70)
# The distribution of the column `y`, given `u` and the column `c`; then `u`, `y`, `c` and the density of one row.
COLUMNS = [
    ("Binomial(c, logits=u)", -7, 3500 + 40 * Z, 4e6, lambda u, y, c: binomial(y, c, mpmath.sigmoid(u))),
    ("Binomial(c, logits=u)", -30, 8 + 4 * Z, 1e14, lambda u, y, c: binomial(y, c, mpmath.sigmoid(u))),
    ("Binomial(c, u)", 0.3, 3e13 + 4e6 * Z, 1e14, lambda u, y, c: binomial(y, c, u)),
    ("Poisson(u)", 1e12, 1e12 + 1e6 * Z, 0, lambda u, y, c: poisson(y, u)),
    ("Poisson(c * exp(u))", 0, 1e12 * (Z > 0), 1e12 * (Z > 0), lambda u, y, c: poisson(y, c * mpmath.exp(u))),
    ("Poisson(c * u)", 1, 3 * (Z > 0), Z > 0, lambda u, y, c: poisson(y, c * u)),
    ("ZeroInflatedPoisson(u, 0.5)", 1e12, 1e12 + 1e6 * Z, 0, lambda u, y, c: poisson(y, u) - mpmath.log(2)),
    ("NegativeBinomial(mean=u, dispersion=c)", 50, 41 + 4 * Z, 1e16, lambda u, y, c: negative_binomial(y, u, c)),
    ("NegativeBinomial(mean=c, dispersion=u)", 1e16, 41 + 4 * Z, 50, lambda u, y, c: negative_binomial(y, c, u)),
    ("NegativeBinomial(mean=c, dispersion=u)", 1e13, 1e12 + 1e6 * Z, 1e12, lambda u, y, c: negative_binomial(y, c, u)),
    ("Gamma(c, u)", 1e12, 1 + 1e-6 * Z, 1e12, lambda u, y, c: poisson(c - 1, u * y) + mpmath.log(u)),
    ("StudentT(c, u, 1)", 0.1, Z, 1e15, lambda u, y, c: normal(y, u, 1)),
    ("Bernoulli(sigmoid(u * c))", -800, 1, Z, lambda u, y, c: mpmath.log(mpmath.sigmoid(u * c))),
    ("Normal(where(c, log(u * c), 0), 1)", 2, Z, Z > 0, lambda u, y, c: normal(y, c * mpmath.log(u), 1)),
    (
        "Normal(u, c) [low=-10, high=-1]",
        *(2, -1.001 + 1e-4 * Z, 0.02),
        lambda u, y, c: normal(y, u, c) - mpmath.log(mpmath.ncdf(-1, u, c)),
    ),
    (
        "Normal(u, 1) [right_censored=c]",
        *(0, 40, Z > 0),
        lambda u, y, c: mpmath.log(mpmath.ncdf(u - y)) if c else normal(y, u, 1),
    ),
]


@pytest.mark.parametrize(("call", "u", "y", "c", "exact"), COLUMNS, ids=[row[0] for row in COLUMNS])
def test_with_columns(call, u, y, c, exact):
    y, c = y + 0 * Z, c + 0 * Z
    with mpmath.workdps(60):
        expected = sum(exact(*map(mpmath.mpf, (u, *row))) for row in zip(y, c, strict=True))
    binding = model(f"{LATENT}; observe y : N <- {call}").bind(None, {"y": y, "c": c})
    for backend in ("native", "torch"):
        [density], gradient = Posterior.of(binding, backend).evaluate(np.array([[float(u)]]))
        assert_close(density, float(expected))
        assert np.isfinite(gradient).all()
