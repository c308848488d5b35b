"""The skewed families far into their tails and at extreme shapes, against many-digit arithmetic."""

import math

import mpmath as mp
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

from quivers.changepoint import segment
from quivers.ir import const, variable
from quivers.ir.functions import stack

from support.families import K, assert_follows, assert_mean, draw, evaluate, gradients, scalar, tensor
from support.programs import model


def ex_gaussian(x, loc, scale, rate):
    z, k = (x - loc) / scale, rate * scale
    carried = mp.exp(k * k / 2 - k * z) * mp.ncdf(z - k)
    return rate * carried, mp.ncdf(z) - carried, mp.ncdf(-z) + carried


def inverse_gaussian(x, mean, shape):
    a, b = (mp.sqrt(shape / x) * (x / mean + sign) for sign in (-1, 1))
    reflected = mp.exp(2 * shape / mean) * mp.ncdf(-b)
    return mp.sqrt(shape / x**3) * mp.npdf(a), mp.ncdf(a) + reflected, mp.ncdf(-a) - reflected


def reduced(x, loc, scale, shape):
    return mp.log1p(shape * (x - loc) / scale) / shape if shape else (x - loc) / scale


def extreme_value(x, loc, scale, shape):
    hazard = mp.exp(-reduced(x, loc, scale, shape))
    return hazard ** (1 + shape) * mp.exp(-hazard) / scale, mp.exp(-hazard), -mp.expm1(-hazard)


def pareto(x, loc, scale, shape):
    y = reduced(x, loc, scale, shape)
    return mp.exp(-(1 + shape) * y) / scale, -mp.expm1(-y), mp.exp(-y)


def log_logistic(x, scale, shape):
    odds = (x / scale) ** shape
    return shape * odds / x / (1 + odds) ** 2, odds / (1 + odds), 1 / (1 + odds)


SHAPES = (0, 1e-12, -1e-7, 0.0019, 0.0021, -0.1, 2)
# A family, its density and two tails, and values with their arguments.
CLOSED_FORMS = {
    "ExGaussian": (ex_gaussian, [(x, 0, 1, k) for x in (-300, -19, -2, 0, 3, 60) for k in (1e-9, 0.004, 1, 22, 1e6)]),
    "InverseGaussian": (inverse_gaussian, [(x, 1, k) for x in (1e-4, 0.9, 1, 30, 1e7) for k in (1e-8, 1, 1e5)]),
    "GeneralizedExtremeValue": (extreme_value, [(x, 0, 1, k) for x in (-0.4, 0, 5, 9.9) for k in SHAPES]),
    "GeneralizedPareto": (pareto, [(x, 0, 1, k) for x in (1e-15, 5, 9.9) for k in SHAPES]),
    "LogLogistic": (log_logistic, [(x, 2, k) for x in (1e-200, 2, 1e200) for k in (0.01, 30)]),
}


def parts(name, count):
    """The log density and both log tails, over a variable for the value and for each argument."""
    x, *arguments = variables = [variable(f"v{i}") for i in range(count)]
    distribution = scalar(name, *arguments)
    return [distribution.log_density(x), distribution.log_tail(x, False), distribution.log_tail(x, True)], variables


def inputs_of(points):
    return {f"v{i}": tensor(column) for i, column in enumerate(zip(*points, strict=True))}


@pytest.mark.parametrize("name", CLOSED_FORMS)
@pytest.mark.parametrize("part", range(3), ids=["density", "cdf", "survival"])
def test_values_and_gradients(name, part):
    oracle, points = CLOSED_FORMS[name]
    nodes, variables = parts(name, len(points[0]))

    def exact(point, last_shift=0):
        return mp.log(oracle(*map(mp.mpf, point[:-1]), point[-1] + mp.mpf(last_shift))[part])

    inputs = {key: each.requires_grad_() for key, each in inputs_of(points).items()}
    found = evaluate(nodes[part], (), inputs)
    [gradient] = torch.autograd.grad(found.sum(), inputs[variables[-1].attr])
    with mp.workdps(100):
        assert_allclose(found.detach(), [float(exact(point)) for point in points], 1e-10, 1e-60 if part else 1e-13)
        expected = np.array([float((exact(point, 1e-40) - exact(point)) / 1e-40) for point in points])
    scale = np.array([abs(point[-1]) if name.endswith("Gaussian") else 1 for point in points])
    assert_allclose(gradient.numpy() * scale, expected * scale, 1e-7, 1e-8)


@pytest.mark.parametrize("skewness", [-1e4, -3, 0, 1e-9, 0.5, 40])
@pytest.mark.parametrize("z", [-200, -6, -1e-7, 0, 0.8])
def test_skew_normal_tails(z, skewness):
    def log_density(t):
        return mp.log(2 * mp.npdf(t) * mp.ncdf(skewness * t))

    [_, log_cdf, log_survival], variables = parts("SkewNormal", 4)
    inputs = inputs_of([(z, 0, 1, skewness)])
    with mp.workdps(30):
        z = mp.mpf(z)
        width = 1 / (1 + abs(skewness) + abs(z) * (1 + max(skewness, 0) ** 2))
        knots = sorted({z - 12, z, *(z - width * 8**k for k in range(-1, 5)), *[-1e-3, 0, 1e-3] * int(z > 0)})
        peak = max(log_density(t) for t in knots)
        exact = peak + mp.log(mp.quad(lambda t: mp.exp(log_density(t) - peak), knots, method="gauss-legendre"))
        by_value = mp.exp(log_density(z) - exact)
        by_skewness = -mp.exp(-z * z * (1 + skewness**2) / 2 - exact) / (mp.pi * (1 + skewness**2))
    assert_allclose(evaluate(log_cdf, (), inputs), float(exact), 1e-11, 1e-13)
    assert_allclose(evaluate(log_survival, (), inputs_of([(-float(z), 0, 1, -skewness)])), float(exact), 1e-11, 1e-13)
    assert_allclose(gradients(log_cdf, variables[::3], inputs), [float(by_value), float(by_skewness)], 1e-8, 1e-13)


@pytest.mark.parametrize("shape", [-1.5, 0, 1e-3, 0.7])
def test_generalized_draws_and_ends(shape):
    oracles = {"GeneralizedExtremeValue": stats.genextreme(-shape), "GeneralizedPareto": stats.genpareto(shape)}
    for name, oracle in oracles.items():
        distribution, x = scalar(name, 0, 1, shape), variable("x")
        draws = draw(distribution, 20_000)
        assert_follows(draws, oracle.cdf)
        assert evaluate(distribution.log_density(x), (), {"x": draws}).isfinite().all()
        beyond = tensor([end + step for end, step in zip(oracle.support(), (-1e-9, 1e-9), strict=True)])
        assert (evaluate(distribution.log_density(x), (), {"x": beyond}) == -math.inf).all()
        assert evaluate(distribution.log_tail(x, False), (), {"x": beyond}).tolist() == [-math.inf, 0]


def test_inverse_gaussian_draws_carry_the_gradient_of_their_moments():
    inputs = {name: tensor([value] * 40_000).requires_grad_() for name, value in {"m": 1.5, "k": 4.0}.items()}
    squares = draw(scalar("InverseGaussian", variable("m"), variable("k")), 40_000, inputs).square()
    by_mean, by_shape = torch.autograd.grad(squares.sum(), list(inputs.values()))
    assert_mean(by_mean, 2 * 1.5 + 3 * 1.5**2 / 4)
    assert_mean(by_shape, -(1.5**3) / 16)


def test_a_probit_category_far_from_its_predictor():
    for predictor, cutpoints in [(-60, [0, 1, 2]), (60, [0, 1, 2]), (0.3, [0, 1e-12, 2])]:
        found = evaluate(scalar("OrderedProbit", predictor, stack(cutpoints, K)).log_density(const(1)))
        with mp.workdps(900):
            low, high = (mp.ncdf(mp.mpf(each) - predictor) for each in cutpoints[:2])
            assert_allclose(found, float(mp.log(high - low)), 1e-12)


@pytest.mark.parametrize(
    ("by_mean", "usual", "likelihood"),
    [
        ("Gamma(mean=2, shape=6)", "Gamma(6, 3)", "Poisson(r)"),
        ("Beta(mean=0.25, precision=8)", "Beta(2, 6)", "Bernoulli(r)"),
    ],
)
def test_a_prior_given_by_its_mean_is_still_conjugate(by_mean, usual, likelihood):
    programs = (
        model(f"object T : FinSet; sample r <- {prior}; observe y : T <- {likelihood}") for prior in (by_mean, usual)
    )
    assert_allclose(*(segment([0, 1, 1, 0, 1], program).log_evidence for program in programs), 1e-12)
