"""Differences of tails, as users spell them and as truncation forms them, against high-precision arithmetic."""

import math

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from quivers.inference.posterior import Posterior
from quivers.ir import const, variable
from quivers.ir.functions import exp, stack

from support.families import K, evaluate, gradients, scalar, tensor
from support.programs import model

INF = math.inf


@pytest.fixture(autouse=True)
def many_digits():
    with mp.workdps(120):
        yield


def between(survival):
    """The mass between two points of a symmetric law, from the side on which it does not cancel."""
    return lambda a, b: survival(a) - survival(b) if a + b > 0 else survival(-b) - survival(-a)


normal, logistic = between(lambda z: mp.ncdf(-z)), between(lambda z: mp.sigmoid(-z))
cauchy = between(lambda z: mp.acot(z) / mp.pi % 1)
SIDES = [(9, 10), (-10, -9), (45, 46), (-46, -45), (-1e-12, 2e-12), (-1, 2)]
RIGHT = [(1e-20, 3e-20), (0.5, 2), (40, 41), (900, 901)]
# An expression in `a` and `b`, its exact value, and where to try it.
SPELLINGS = [
    ("normal_cdf(b) - normal_cdf(a)", normal, SIDES),
    ("-normal_cdf(a) + normal_cdf(b)", normal, SIDES),
    ("1 - normal_cdf(a) - normal_cdf(-b)", normal, SIDES),
    ("(1 - normal_cdf(a)) - (1 - normal_cdf(b))", normal, SIDES),
    ("w * normal_cdf(b) - normal_cdf(a) * w", lambda a, b: 3 * normal(a, b), SIDES),
    ("(normal_cdf(a) - normal_cdf(b)) / (1 - w)", lambda a, b: normal(a, b) / 2, SIDES),
    ("(normal_cdf(b) - normal_cdf(a)) / (1 - normal_cdf(a))", lambda a, b: normal(a, b) / mp.ncdf(-a), SIDES[:3]),
    ("where(b > 9, 1, normal_cdf(b)) - normal_cdf(a)", lambda a, b: normal(a, mp.inf if b > 9 else b), SIDES),
    ("0.5 * (erf(b / sqrt(2)) - erf(a / sqrt(2)))", normal, SIDES),
    ("0.5 * (1 + erf(b / sqrt(2))) - (erf(a / sqrt(2)) + 1) / 2", normal, SIDES),
    ("erfc(a / sqrt(2)) / 2 - erfc(b / sqrt(2)) / 2", normal, SIDES),
    ("(1 - erf(a)) * erfc(b)", lambda a, b: mp.erfc(a) * mp.erfc(b), SIDES),
    ("1 - (normal_cdf(b) - normal_cdf(a))", lambda a, b: mp.ncdf(a) + mp.ncdf(-b), [(-9, 10), (-1, 2)]),
    ("sigmoid(b) - sigmoid(a)", logistic, [*SIDES, (900, 901)]),
    ("1 / (1 + exp(-b)) - 1 / (exp(-a) + 1)", logistic, SIDES),
    ("tanh(b / 2) / 2 - tanh(a / 2) / 2", logistic, SIDES),
    ("(0.5 + atan(b) / pi()) - (0.5 + atan(a) / pi())", cauchy, [*SIDES, (1e17, 2e17)]),
    ("exp(-a) - exp(-b)", lambda a, b: mp.exp(-a) - mp.exp(-b), RIGHT),
    ("(1 - exp(-b)) - (1 - exp(-a))", lambda a, b: mp.exp(-a) - mp.exp(-b), RIGHT),
    ("(0.1 + w * exp(-a)) - (0.1 + w * exp(-b))", lambda a, b: 3 * (mp.exp(-a) - mp.exp(-b)), RIGHT),
    ("maximum(exp(-a) - exp(-b), 0)", lambda a, b: mp.exp(-a) - mp.exp(-b), RIGHT[:3]),
    ("(1 - b ** -20.5) - (1 - a ** -20.5)", lambda a, b: a**-20.5 - b**-20.5, RIGHT[2:]),
    ("1 - (1 - b ** -20.5)", lambda a, b: b**-20.5, RIGHT[2:]),
    ("1 - (1 - sigmoid(-a)) ** w", lambda a, b: 1 - mp.sigmoid(a) ** 3, RIGHT[:3]),
    ("exp(log1p(-erf(a)) + log1p(-exp(-b)))", lambda a, b: -mp.erfc(a) * mp.expm1(-b), RIGHT),
    (
        "(w * normal_cdf(b) + sigmoid(9 * b)) - (w * normal_cdf(a) + sigmoid(9 * a))",
        lambda a, b: 3 * normal(a, b) + logistic(9 * a, 9 * b),
        SIDES,
    ),
    ("0.5 ** a - 0.5 ** b", lambda a, b: 2**-a - 2**-b, RIGHT),
    ("exp(a) - 1", lambda a, b: mp.expm1(a), RIGHT[:3]),
    ("1 / (1 + b ** -9.5) - 1 / (1 + a ** -9.5)", lambda a, b: logistic(9.5 * mp.log(a), 9.5 * mp.log(b)), RIGHT),
]


@pytest.mark.parametrize(("spelling", "exact", "points"), SPELLINGS, ids=[row[0] for row in SPELLINGS])
def test_a_difference_of_tails_keeps_its_digits(spelling, exact, points):
    text = f"object N : FinSet; sample u : N <- Flat(); let a = lo * (1 + u); let b = hi * (1 + u); let p = {spelling}"
    lo, hi = np.transpose(points)
    data = {"lo": lo, "hi": hi, "w": 3.0}
    curves = [lambda u, a=a, b=b: mp.log(exact(a * (1 + u), b * (1 + u))) for a, b in points]
    values, slopes = ([float(mp.diff(curve, 0, n, h=1e-30)) for curve in curves] for n in (0, 1))
    binding = model(f"{text}; score s : N = log(p)").bind(None, data)
    for backend in ("native", "torch"):
        [density], [gradient] = Posterior.of(binding, backend).evaluate(np.zeros((1, len(points))))
        assert_allclose(density, sum(values), 1e-13)
        assert_allclose(gradient, slopes, 1e-10, 1e-10)


def test_a_difference_that_is_scaled_up_without_a_logarithm():
    morphism = model("sample u <- Flat(); score s = 1e19 * (normal_cdf(u + 1) - normal_cdf(u))")
    assert_allclose(morphism.log_joint(None, {"u": [9.0, -10.0]}), 1e19 * float(normal(9, 10)), 1e-12)


def test_a_let_holds_the_difference_with_its_sign():
    found = model("object N : FinSet; let p : N = normal_cdf(b) - normal_cdf(a)").simulate(
        None, (), {"a": [9, 10, 3, -2], "b": [10, 9, 3, 1e300]}
    )
    assert_allclose(found["p"], [float(normal(9, 10)), -float(normal(9, 10)), 0, float(mp.ncdf(2))], 1e-13)


@pytest.mark.parametrize(
    "statement",
    [
        "observe y : N <- Categorical([F[0], F[1] - F[0], 1 - F[1]])",
        "score s : N = log(where(y == 2, 1, F[minimum(y, 1)]) - where(y == 0, 0, F[maximum(y - 1, 0)]))",
    ],
)
def test_an_ordinal_probit_far_from_its_cutpoints(statement):
    morphism = model(
        f"object N : FinSet; object K : FinSet 2; sample c : K <- Flat(); let F = normal_cdf(c); {statement}"
    )
    exact = mp.log(mp.ncdf(40) * normal(40, 41) * mp.ncdf(-41))
    assert_allclose(morphism.log_joint(None, {"c": [40.0, 41.0], "y": [0, 1, 2]}), float(exact), 1e-13)


def beta(a, b, low, high):
    return mp.betainc(a, b, low, high, regularized=True)


def gamma(a, low, high):
    return mp.gammainc(a, 0, high, regularized=True) - mp.gammainc(a, 0, low, regularized=True)


def student(df, low, high):
    return between(lambda z: 0.5 - mp.sign(z) * beta(0.5, df / 2, 0, z * z / (df + z * z)) / 2)(low, high)


def counted(mass, low, high):
    return mp.fsum(mass(k) for k in range(int(low), int(high) + 1))


def poisson(rate):
    return lambda k: rate**k * mp.exp(-rate) / mp.factorial(k)


def negative_binomial(mean, r):
    return lambda k: mp.binomial(k + r - 1, k) * (mean / (mean + r)) ** k * (r / (mean + r)) ** r


def beta_binomial(a, b, n):
    return lambda k: mp.binomial(n, k) * mp.beta(a + k, b + n - k) / mp.beta(a, b)


def overdispersed(t, **bounds):
    return scalar("NegativeBinomial", mean=3, dispersion=t, **bounds)


def of(name, *arguments):
    """A family in which `t` stands at the `...`."""
    return lambda t, **bounds: scalar(name, *(t if each is ... else each for each in arguments), **bounds)


# A family in one parameter, its value, the bounds, and the mass between them.
MASSES = [
    (overdispersed, 1e-17, 1, INF, lambda t, a, b: 1 - negative_binomial(3, t)(0)),
    (overdispersed, 1e-40, 2, 9, lambda t, a, b: counted(negative_binomial(3, t), a, b)),
    (overdispersed, 0.0099, 2, 9, lambda t, a, b: counted(negative_binomial(3, t), a, b)),
    (of("Gamma", ..., 1), 1e-20, 0.5, INF, gamma),
    (of("Gamma", ..., 1), 2.5, 1, 1 + 1e-12, gamma),
    (of("Chi2", ...), 1e-12, 1e-9, 1e-3, lambda t, a, b: gamma(t / 2, a / 2, b / 2)),
    (of("InverseGamma", ..., 1), 1e-20, 1, 50, lambda t, a, b: gamma(t, 1 / b, 1 / a)),
    (of("Beta", ..., 2), 1e-20, 0.01, 0.3, lambda t, a, b: beta(t, 2, a, b)),
    (of("Beta", 1e-17, ...), 2e-17, 0.01, 0.7, lambda t, a, b: beta(1e-17, t, a, b)),
    (of("StudentT", ...), 1e-20, -1, 5, student),
    (of("StudentT", ...), 1e-20, 1, 5, student),
    (of("HalfStudentT", ..., 1), 1e-20, 1, 5, lambda t, a, b: 2 * student(t, a, b)),
    (of("Normal", 3, ...), 1e20, 0, 1, lambda t, a, b: normal((a - 3) / t, (b - 3) / t)),
    (of("Normal", ..., 1), 2, 9, 9 + 1e-11, lambda t, a, b: normal(a - t, b - t)),
    (of("Cauchy", ..., 1), 1e17, 0, 1, lambda t, a, b: cauchy(a - t, b - t)),
    (of("Logistic", 0, ...), 1e17, -1, 2, lambda t, a, b: logistic(a / t, b / t)),
    (of("Laplace", 0, ...), 1e17, 1, 2, lambda t, a, b: (mp.exp(-a / t) - mp.exp(-b / t)) / 2),
    (of("Gumbel", 0, ...), 1e17, 1, 2, lambda t, a, b: mp.exp(-mp.exp(-b / t)) - mp.exp(-mp.exp(-a / t))),
    (of("LogNormal", 0, ...), 1e17, 1e-3, 50, lambda t, a, b: normal(mp.log(a) / t, mp.log(b) / t)),
    (of("Weibull", 1, ...), 1e-17, 1e-3, 50, lambda t, a, b: mp.exp(-(a**t)) - mp.exp(-(b**t))),
    (of("Uniform", -1e20, ...), 1e20, 0, 1, lambda t, a, b: 1 / (t + 1e20)),
    (of("ZeroInflatedPoisson", ..., 0.3), 200, 1, 9, lambda t, a, b: (1 - mp.mpf(0.3)) * counted(poisson(t), a, b)),
    (
        of("BetaBinomial", ..., 1e-20, 10),
        1e-20,
        1,
        9,
        lambda t, a, b: counted(beta_binomial(t, mp.mpf(1e-20), 10), a, b),
    ),
    (
        lambda t, **bounds: scalar("Categorical", stack([1, t, 1], K), **bounds),
        1e-20,
        1,
        1,
        lambda t, a, b: t / (2 + t),
    ),
]


@pytest.mark.parametrize(("make", "at", "low", "high", "exact"), MASSES)
def test_the_normaliser_of_truncation_keeps_its_digits(make, at, low, high, exact):
    u, x = variable("u"), const(low)
    whole, truncated = make(at * exp(u)), make(at * exp(u), low=low, high=None if high == INF else high)
    log_mass, inputs = whole.log_density(x) - truncated.log_density(x), {"u": tensor([0.0])}
    value, slope = (
        float(mp.diff(lambda u: mp.log(exact(at * mp.exp(u), mp.mpf(low), mp.mpf(high))), 0, n, h=1e-20))
        for n in (0, 1)
    )
    assert_allclose(evaluate(log_mass, (), inputs), value, 1e-12)
    assert_allclose(gradients(log_mass, [u], inputs)[0], slope, 1e-9, 1e-9)


@pytest.mark.parametrize("rate", [5.9e5, 6.1e5, 1e20])
@pytest.mark.parametrize("low", [0, 2])
def test_a_poisson_truncated_far_below_its_rate(rate, low):
    distribution, mass = scalar("Poisson", rate, low=low or None, high=5), poisson(mp.mpf(rate))
    kept = counted(mass, low, 5)
    assert_allclose(evaluate(distribution.log_density(const(3))), float(mp.log(mass(3) / kept)), 1e-10)
    assert_allclose(
        evaluate(distribution.log_tail(const(3), False)), float(mp.log(counted(mass, low, 3) / kept)), 1e-10
    )
