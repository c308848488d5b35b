"""Draws at parameters where the usual recipes underflow or round, against closed forms and mpmath."""

import math

import mpmath as mp
import numpy as np
import pytest
import torch
from scipy import special, stats

from quivers.ir import variable
from quivers.ir.functions import stack

from support.families import K, assert_follows, assert_mean, draw, evaluate, scalar, tensor

COUNT = 20_000
# By Hoeffding's bound, a right share is this far out once in 10⁹ runs.
SLACK = math.sqrt(math.log(2e9) / (2 * COUNT))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def gamma(a, x):
    return mp.gammainc(a, 0, x, regularized=True)


def beta(a, b, x):
    return mp.betainc(a, b, 0, x, regularized=True)


def student_size(df, z):
    return 1 - beta(df / 2, 0.5, df / (df + z * z))


SMALL, LARGE, UNIT = [1e-300, 1e-100, 1e-5], [1e5, 1e100, 1e300], [1e-300, 1e-20, 0.01, 0.99, 1 - 1e-15]
# A distribution, its CDF, and where to compare them.
CASES = {
    "Beta": (scalar("Beta", 1e-3, 1e-3), lambda x: beta(1e-3, 1e-3, x), UNIT),
    "Beta, uneven": (scalar("Beta", 1e-20, 3e-20), lambda x: 0.75, UNIT),
    "Beta, truncated": (
        scalar("Beta", 1e-20, 1e-20, low=0.01, high=0.99),
        lambda x: 0.5 + special.logit(float(x)) / math.log(99**2),
        [0.05, 0.4, 0.9],
    ),
    "Gamma": (scalar("Gamma", 1e-3, 1e-200), lambda x: gamma(1e-3, x * 1e-200), SMALL),
    "Gamma, truncated": (scalar("Gamma", 1e-20, 1, low=0.01), lambda x: 1 - mp.e1(x) / mp.e1(0.01), [0.02, 0.2, 2]),
    "Chi2": (scalar("Chi2", 2e-3), lambda x: gamma(1e-3, x / 2), SMALL),
    "InverseGamma": (scalar("InverseGamma", 1e-3, 1e-100), lambda x: 1 - gamma(1e-3, 1e-100 / x), LARGE),
    "LogNormal": (scalar("LogNormal", 0, 1e3), lambda x: mp.ncdf(mp.log(x) / 1e3), SMALL + LARGE),
    "Weibull": (scalar("Weibull", 1e-200, 1e-3), lambda x: 1 - mp.exp(-((x * 1e200) ** 1e-3)), SMALL + LARGE),
    "Pareto": (scalar("Pareto", 1e-200, 1e-3), lambda x: 1 - (x * 1e200) ** -1e-3, LARGE),
    "StudentT": (scalar("StudentT", 1e-3), lambda x: 0.5 + student_size(1e-3, x) / 2, LARGE),
    "HalfStudentT": (scalar("HalfStudentT", 1e-3, 1), lambda x: student_size(1e-3, x), LARGE),
    "Normal, truncated": (scalar("Normal", 0, 1e20, low=0, high=1), lambda x: x, [0.1, 0.5, 0.9]),
    "VonMises": (scalar("VonMises", 0, 1e40), lambda x: mp.ncdf(x * 1e20), [-1e-20, 1e-20]),
    "BetaBinomial": (scalar("BetaBinomial", 1e-5, 3e-5, 10), lambda x: 0.75, [0, 9]),
    "Binomial": (
        scalar("Binomial", 4e15, logits=36),
        lambda x: gamma(4e15 - x, 4e15 * mp.exp(-36)),
        [4e15 - 2, 4e15 - 1],
    ),
    "Binomial, rare": (scalar("Binomial", 1e18, 5e-17), lambda x: 1 - gamma(x + 1, 50), [40, 50, 60]),
    "Binomial, even": (scalar("Binomial", 1e20, 0.5), lambda x: mp.ncdf((x - 5e19) / 5e9), [5e19 - 5e9, 5e19 + 1e10]),
    "Geometric": (scalar("Geometric", logits=-709), lambda x: 1 - mp.exp(-x * mp.exp(-709)), [1e307, 1e308]),
    "NegativeBinomial": (
        scalar("NegativeBinomial", 1e-3, logits=800),
        lambda x: beta(1e-3, x + 1, mp.exp(-800)),
        [0, 1e5],
    ),
    "NegativeBinomial, truncated": (
        scalar("NegativeBinomial", 1e-20, 0.9, low=1),
        lambda x: mp.fsum(0.9**k / k for k in range(1, int(x) + 1)) / mp.log(10),
        [1, 3, 10],
    ),
    "Poisson, truncated": (scalar("Poisson", 1e20, high=3), lambda x: 0, [2]),
}


@pytest.mark.parametrize("name", CASES)
def test_draws_follow_their_law_and_stay_in_its_support(name, generator):
    distribution, cdf, points = CASES[name]
    count = COUNT // 8 if distribution.bounds else COUNT  # Inversion is slow.
    draws = draw(distribution, count)
    assert evaluate(distribution.support.contains(variable("x")), (), {"x": draws}).all()
    for x in points:
        assert abs((draws <= x).double().mean() - float(cdf(mp.mpf(x)))) < SLACK * math.sqrt(COUNT / count)


def test_dirichlet_draws_with_tiny_concentrations():
    distribution = scalar("Dirichlet", stack([1e-4, 2e-4, 5e-4], K), axes=(K,))
    draws = draw(distribution, COUNT)
    assert_mean(draws > 0.99, [1 - float(beta(a, 8e-4 - a, 0.99)) for a in (1e-4, 2e-4, 5e-4)])
    assert evaluate(distribution.log_density(variable("x", [K])), (), {"x": draws}).isfinite().all()


def test_multinomial_draws_of_a_rare_category(generator):
    draws = draw(scalar("Multinomial", 4e15, logits=stack([36, 0, -math.inf], K), axes=(K,)), COUNT)
    assert (draws.sum(-1) == 4e15).all() and not draws[:, 2].any()
    assert_follows(draws[:, 1], stats.poisson(4e15 * math.exp(-36)).cdf, discrete=True)


def test_lkj_draws_with_a_tiny_concentration():
    draws = draw(scalar("LKJCholesky", 1e-3, axes=(K, K.primed())), COUNT)
    assert np.allclose(draws.square().sum(-1), 1)
    for x in (1e-250, 1e-50):  # The square of the last diagonal entry is Beta(concentration, 1).
        assert abs((draws[:, 2, 2] <= x).double().mean() - x**2e-3) < SLACK


def test_draws_with_a_small_shape_carry_their_gradient():
    a = tensor([0.05] * COUNT).requires_grad_()
    draw(scalar("Beta", variable("a"), 0.15), COUNT, {"a": a}).sum().backward()
    assert_mean(a.grad, 0.15 / 0.2**2)
