"""Huge parameters, far tails, boundaries and saturated links, against 60-digit arithmetic."""

import math

import mpmath as mp
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from quivers.ir import const, data, total, variable
from quivers.ir.functions import exp, sigmoid, softmax, stack

from support.families import ROWS, K, assert_follows, draw, evaluate, gradients, scalar, tensor


@pytest.fixture(autouse=True)
def sixty_digits():
    with mp.workdps(60):
        yield


@pytest.mark.parametrize(
    ("distribution", "x", "expected"),
    [
        (scalar("Binomial", 4e6, logits=-7), 3500, -7.89294505872),
        (scalar("Normal", 2, 0.02, low=-10, high=-1), -1.001, 1.42145273903),
        (scalar("NegativeBinomial", mean=50, dispersion=1e16), 41, -3.64126855891),
        (scalar("NegativeBinomial", mean=12, dispersion=99_999), 170, -296.015040471),
        (scalar("NegativeBinomial", mean=12, dispersion=100_001), 170, -296.015042947),
        (scalar("StudentT", 1e15), 1, -1.4189385332),
        (scalar("Poisson", 0), 0, 0),
        (scalar("Poisson", 0), 1, -math.inf),
        (scalar("NegativeBinomial", mean=0, dispersion=2), 0, 0),
        (scalar("NegativeBinomial", 2, 0), 0, 0),
        (scalar("Bernoulli", 0), 0, 0),
        (scalar("Bernoulli", 1), 1, 0),
        (scalar("Bernoulli", logits=math.inf), 1, 0),
        (scalar("Binomial", 5, 1), 5, 0),
        (scalar("Binomial", 1e9, 0), 0, 0),
        (scalar("Binomial", 0, 0.3), 0, 0),
        (scalar("BetaBinomial", 2, 3, 0), 0, 0),
        (scalar("Geometric", 1), 0, 0),
        (scalar("ZeroInflatedPoisson", 2, 0), 0, -2),
        (scalar("ZeroInflatedPoisson", 2, 1), 0, 0),
        (scalar("Categorical", stack([0, 1, 0], K)), 1, 0),
        (scalar("Categorical", logits=stack([-math.inf, 1, 1], K)), 0, -math.inf),
        (scalar("Gamma", 1, 3), 0, math.log(3)),
        (scalar("Gamma", 2, 3), 0, -math.inf),
        (scalar("Weibull", 2, 1), 0, -math.log(2)),
        (scalar("Beta", 1, 3), 0, math.log(3)),
        (scalar("Beta", 1, 1e9), 0, math.log(1e9)),
        (scalar("Beta", 3, 1), 1, math.log(3)),
        (scalar("Logistic", 0, 1), -800, -800),
        (scalar("Cauchy", 0, 1), 1e150, -300 * math.log(10) - math.log(math.pi)),
        (scalar("OrderedLogistic", 800, stack([0, 1, 2], K)), 1, -799 + math.log(-math.expm1(-1))),
        (scalar("VonMises", 0, 0), 1, -math.log(2 * math.pi)),
        (scalar("VonMises", 0, 2), 6, stats.vonmises(2).logpdf(6 - 2 * math.pi)),
    ],
)
def test_known_values(distribution, x, expected):
    assert_allclose(evaluate(distribution.log_density(const(x))), expected, 3e-12, 1e-11)


def log_beta(a, b):
    return mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(a + b)


def log_choose(n, k):
    return -log_beta(k + 1, n - k + 1) - mp.log(n + 1)


DENSITIES = {
    "Poisson": lambda x, rate: x * mp.log(rate) - rate - mp.loggamma(x + 1),
    "Binomial": lambda x, n, p: log_choose(n, x) + x * mp.log(p) + (n - x) * mp.log1p(-p),
    "NegativeBinomial": lambda x, r, p: log_choose(x + r - 1, x) + x * mp.log(p) + r * mp.log1p(-p),
    "BetaBinomial": lambda x, a, b, n: log_choose(n, x) + log_beta(a + x, b + n - x) - log_beta(a, b),
    "Gamma": lambda x, a, rate: a * mp.log(rate) + (a - 1) * mp.log(x) - rate * x - mp.loggamma(a),
    "InverseGamma": lambda x, a, rate: a * mp.log(rate) - (a + 1) * mp.log(x) - rate / x - mp.loggamma(a),
    "Beta": lambda x, a, b: (a - 1) * mp.log(x) + (b - 1) * mp.log1p(-x) - log_beta(a, b),
    "StudentT": lambda x, df: -(df + 1) / 2 * mp.log1p(x * x / df) - log_beta(df / 2, 0.5) - mp.log(df) / 2,
    "VonMises": lambda x, loc, kappa: kappa * mp.cos(x - loc) - mp.log(2 * mp.pi * mp.besseli(0, kappa)),
}


def at_variables(name, arguments):
    variables = [variable(f"p{i}") for i in range(len(arguments))]
    return scalar(name, *variables), variables, {v.attr: tensor([a]) for v, a in zip(variables, arguments, strict=True)}


@pytest.mark.parametrize(
    ("name", "arguments", "x"),
    [
        ("Poisson", [1e12], 1e12 + 2e6),
        ("Binomial", [1e12, 0.3], 3e11 + 1e5),
        ("Binomial", [1e15, 1e-14], 7),
        ("NegativeBinomial", [1e12, 0.5], 1e12 + 1e6),
        ("NegativeBinomial", [0.5, 1 - 1e-12], 1e12),
        ("NegativeBinomial", [1e-9, 0.5], 3),
        ("BetaBinomial", [1e15, 3e15, 40], 12),
        ("BetaBinomial", [2, 3, 1e6], 4e5),
        ("BetaBinomial", [1e-9, 1e-8, 40], 0),
        ("Gamma", [1e12, 1e10], 100.0001),
        ("Gamma", [1e-10, 1e-10], 1e-200),
        ("InverseGamma", [1e12, 1e12], 1.000001),
        ("Beta", [1e12, 3e12], 0.2500001),
        ("Beta", [2, 1e15], 1e-15),
        ("StudentT", [1e15], 30),
        ("StudentT", [1e-3], 1e100),
        ("VonMises", [0, 19.99], 1),
        ("VonMises", [0, 20.01], 1),
        ("VonMises", [0, 1e14], 1e-7),
    ],
)
def test_densities_at_extreme_arguments(name, arguments, x):
    distribution, variables, inputs = at_variables(name, arguments)
    density, exact = distribution.log_density(const(x)), [mp.mpf(each) for each in arguments]
    assert_allclose(evaluate(density, (), inputs), float(DENSITIES[name](mp.mpf(x), *exact)), 1e-11, 2e-8)
    assert all(slope.isfinite() for slope in gradients(density, variables, inputs))


def test_huge_dirichlet_and_multinomial():
    x, a = [0.25 + 2**-22, 0.25 - 2**-22, 0.5], [1e12, 1e12, 2e12]
    exact = mp.loggamma(sum(a)) + sum((k - 1) * mp.log(p) - mp.loggamma(k) for p, k in zip(x, a, strict=True))
    assert_allclose(evaluate(scalar("Dirichlet", stack(a, K), axes=(K,)).log_density(stack(x, K))), float(exact), 1e-9)
    counts, p = [4e12, 3, 5], [1, 2.0**-40, 2.0**-41]
    exact = mp.loggamma(sum(counts) + 1)
    exact += sum(k * mp.log(mp.mpf(q) / sum(p)) - mp.loggamma(k + 1) for q, k in zip(p, counts, strict=True))
    density = scalar("Multinomial", sum(counts), stack(p, K), axes=(K,)).log_density(stack(counts, K))
    assert_allclose(evaluate(density), float(exact), 1e-11)


def test_millions_of_trials_on_every_row():
    density = scalar("Binomial", data("n", [ROWS]), logits=variable("eta", [ROWS])).log_density(data("x", [ROWS]))
    inputs = {name: tensor([[value] * ROWS.size]) for name, value in {"n": 4e6, "eta": -7, "x": 3500}.items()}
    assert_allclose(evaluate(density, (ROWS,), inputs), -7.89294505872, 1e-11)


@pytest.mark.parametrize("dispersion", [1e-6, 9.99, 10.01, 1e8, 1e16])
def test_the_slope_in_a_huge_dispersion_is_right_on_every_row(dispersion):
    u, counts = variable("u"), [0, 41, 170, 5000]
    density = scalar("NegativeBinomial", mean=50, dispersion=exp(u)).log_density(data("x", [ROWS]), inside=True)

    def exact(u):
        return sum(DENSITIES["NegativeBinomial"](x, mp.exp(u), 50 / (50 + mp.exp(u))) for x in counts)

    at = math.log(dispersion)
    inputs = {"u": tensor([at]), "x": tensor([counts])}
    assert_allclose(evaluate(total(density, [ROWS]), (), inputs), float(exact(mp.mpf(at))), 1e-12)
    assert_allclose(gradients(total(density, [ROWS]), [u], inputs)[0], float(mp.diff(exact, at)), 1e-9, 1e-10)


def beta_cdf(x, a, b):
    return mp.betainc(a, b, 0, x, regularized=True)


def integral(name, arguments, *points):
    """Scaled, because the quadrature's tolerance is absolute."""
    with mp.workdps(35):
        peak = max(DENSITIES[name](mp.mpf(x), *map(mp.mpf, arguments)) for x in points)
        return mp.exp(peak) * mp.quad(lambda x: mp.exp(DENSITIES[name](x, *map(mp.mpf, arguments)) - peak), points)


def summed(name, arguments, values):
    return mp.fsum(mp.exp(DENSITIES[name](mp.mpf(k), *map(mp.mpf, arguments))) for k in values)


UPPER, LOWER = True, False


@pytest.mark.parametrize(
    ("name", "arguments", "x", "upper", "exact"),
    [
        ("Normal", [0, 1], 40, UPPER, lambda: mp.ncdf(-40)),
        ("Normal", [0, 1], -1e5, LOWER, lambda: mp.ncdf(-1e5)),
        ("Normal", [0, 1], 10, LOWER, lambda: mp.ncdf(10)),
        ("HalfNormal", [1], 1e-30, LOWER, lambda: mp.erf(mp.mpf(1e-30) / mp.sqrt(2))),
        ("HalfNormal", [1], 50, UPPER, lambda: 2 * mp.ncdf(-50)),
        ("LogNormal", [0, 1], 1e-100, LOWER, lambda: mp.ncdf(mp.log(1e-100))),
        ("Cauchy", [0, 1], 1e200, UPPER, lambda: mp.atan(1e-200) / mp.pi),
        ("HalfCauchy", [1], 1e-200, LOWER, lambda: 2 * mp.atan(1e-200) / mp.pi),
        ("StudentT", [3], 1e100, UPPER, lambda: beta_cdf(mp.mpf(3e-200), 1.5, 0.5) / 2),
        ("StudentT", [3], 0, UPPER, lambda: 0.5),
        ("StudentT", [1e18], -1.5, LOWER, lambda: mp.ncdf(-1.5)),
        ("StudentT", [1e18], 40, UPPER, lambda: mp.ncdf(-40)),
        ("HalfStudentT", [3, 1], 1e-30, LOWER, lambda: beta_cdf(mp.mpf(1e-60) / 3, 0.5, 1.5)),
        ("Laplace", [0, 1], 2000, UPPER, lambda: mp.exp(-2000) / 2),
        ("Logistic", [0, 1], -2000, LOWER, lambda: mp.exp(-2000)),
        ("Gumbel", [0, 1], 2000, UPPER, lambda: mp.exp(-2000)),
        ("Gumbel", [0, 1], -20, LOWER, lambda: mp.exp(-mp.exp(20))),
        ("Exponential", [2], 1e-200, LOWER, lambda: 2e-200),
        ("Weibull", [1, 50], 1e-10, LOWER, lambda: mp.mpf(1e-10) ** 50),
        ("Pareto", [1, 2], 1 + 2**-40, LOWER, lambda: 1 - mp.mpf(1 + 2**-40) ** -2),
        ("Gamma", [2.5, 1], 5000, UPPER, lambda: mp.gammainc(2.5, 5000, regularized=True)),
        ("Gamma", [300, 1], 1e-5, LOWER, lambda: mp.gammainc(300, 0, 1e-5, regularized=True)),
        ("Gamma", [1e-3, 1], 0.5, UPPER, lambda: mp.gammainc(1e-3, 0.5, regularized=True)),
        ("Gamma", [1e10, 1], 1e10, LOWER, lambda: integral("Gamma", [1e10, 1], 1e10 - 2e6, 1e10)),
        ("InverseGamma", [3, 1], 1e-4, LOWER, lambda: mp.gammainc(3, 1e4, regularized=True)),
        ("Beta", [200, 3], 1e-5, LOWER, lambda: beta_cdf(1e-5, 200, 3)),
        ("Beta", [2, 1e15], 1e-13, UPPER, lambda: integral("Beta", [2, 1e15], 1e-13, 2e-13)),
        ("Beta", [1e10, 1e10], 0.5, UPPER, lambda: 0.5),
        ("VonMises", [0, 500], 2, UPPER, lambda: integral("VonMises", [0, 500], 2, 2.1, mp.pi)),
        ("VonMises", [0, 20], 0.01, UPPER, lambda: integral("VonMises", [0, 20], 0.01, 1, mp.pi)),
        ("VonMises", [1, 1e12], 1, LOWER, lambda: 0.5),
        ("Poisson", [3], 500, UPPER, lambda: summed("Poisson", [3], range(501, 530))),
        ("Poisson", [5000], 2, LOWER, lambda: summed("Poisson", [5000], range(3))),
        ("Poisson", [1e-100], 0, UPPER, lambda: 1e-100),
        ("Binomial", [4e6, 1e-3], 10, LOWER, lambda: summed("Binomial", [4e6, 1e-3], range(11))),
        ("Binomial", [1000, 0.01], 990, UPPER, lambda: summed("Binomial", [1000, 0.01], range(991, 1001))),
        ("NegativeBinomial", [1e16, 5e-15], 41, LOWER, lambda: summed("NegativeBinomial", [1e16, 5e-15], range(42))),
        ("BetaBinomial", [2, 900, 900], 880, UPPER, lambda: summed("BetaBinomial", [2, 900, 900], range(881, 901))),
        ("Geometric", [1e-30], 9, LOWER, lambda: 1e-29),
    ],
)
def test_far_tails(name, arguments, x, upper, exact):
    distribution, variables, inputs = at_variables(name, arguments)
    tail, inputs = distribution.log_tail(variable("x"), upper), inputs | {"x": tensor([x])}
    assert_allclose(evaluate(tail, (), inputs), float(mp.log(exact())), 1e-10)
    *slopes, in_x = gradients(tail, [*variables, variable("x")], inputs)
    assert all(slope.isfinite() for slope in slopes)
    if not distribution.family.discrete and abs(x) < 1e150:
        hazard = evaluate(exp(distribution.log_density(variable("x")) - tail), (), inputs)
        assert_allclose(in_x, -hazard if upper else hazard, 1e-5)


@pytest.mark.parametrize("axes", [(), (ROWS,)], ids=["shared", "for each row"])
@pytest.mark.parametrize(
    ("make", "x", "eta", "value", "slope"),
    [
        (lambda eta: scalar("Bernoulli", sigmoid(eta)), 1, -800, -800, 1),
        (lambda eta: scalar("Bernoulli", sigmoid(eta)), 0, 800, -800, -1),
        (lambda eta: scalar("Binomial", 2, sigmoid(eta)), 0, 800, -1600, -2),
        (lambda eta: scalar("Binomial", 2, sigmoid(eta)), 2, 0, -math.log(4), 1),
        (lambda eta: scalar("Geometric", sigmoid(eta)), 3, -800, -800, 1),
        (lambda eta: scalar("Poisson", exp(eta)), 1, -800, -800, 1),
        (lambda eta: scalar("Poisson", 2.0 * exp(eta)), 1, -800, math.log(2) - 800, 1),
        (lambda eta: scalar("Poisson", exp(eta)), 0, -800, 0, 0),
        (lambda eta: scalar("ZeroInflatedPoisson", 1, sigmoid(eta)), 1, 800, -801, -1),
        (lambda eta: scalar("NegativeBinomial", mean=exp(eta), dispersion=1), 1, -800, -800, 1),
        (lambda eta: scalar("NegativeBinomial", mean=exp(eta), dispersion=1), 1, 800, -800, -1),
        (lambda eta: scalar("Exponential", exp(eta)), 1, -800, -800, 1),
        (lambda eta: scalar("Gamma", 2, exp(eta)), 1, -800, -1600, 2),
        (lambda eta: scalar("Categorical", softmax(stack([eta, 0, 0], K), [K])), 1, 800, -800, -1),
    ],
)
def test_links_stay_on_the_log_scale(make, x, eta, value, slope, axes):
    predictor = variable("eta", axes)
    density = total(make(predictor).log_density(data("x", [ROWS]), inside=True), [ROWS]) / ROWS.size
    inputs = {"x": tensor([[x] * ROWS.size]), "eta": tensor([[eta] * ROWS.size] if axes else [eta])}
    assert_allclose(evaluate(density, (), inputs), value, atol=1e-11)
    assert_allclose(gradients(density, [predictor], inputs)[0].sum(), slope, atol=1e-11)


@pytest.mark.parametrize(
    ("distribution", "mean", "sd"),
    [
        (scalar("Poisson", 1e9), 1e9, 1e9**0.5),
        (scalar("Poisson", 1e20), 1e20, 1e10),
        (scalar("Binomial", 1e12, 0.5), 5e11, 5e5),
        (scalar("NegativeBinomial", mean=1e8, dispersion=1e16), 1e8, 1e4),
        (scalar("StudentT", 1e15), 0, 1),
        (scalar("VonMises", 1, 1e18), 1, 1e-9),
    ],
)
def test_draws_at_huge_arguments_are_normal(distribution, mean, sd, generator):
    assert_follows(draw(distribution, 10_000), stats.norm(mean, sd).cdf)
