"""Truncation and ordering."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

from quivers.errors import CheckError, InferenceError
from quivers.ir import const, data, graph, iota, total, variable
from quivers.ir.functions import stack

from support.families import ROWS, UNIVARIATE, K, assert_follows, assert_mean, draw, evaluate, gradients, scalar, tensor

ARC = stats.vonmises(2, 3)


@pytest.mark.parametrize("case", UNIVARIATE, ids=str)
@pytest.mark.parametrize("sides", [("low",), ("high",), ("low", "high")], ids="-".join)
def test_truncation_renormalises(case, sides):
    bounds = {side: sorted(case.values)[1 if side == "low" else 2] for side in sides}
    low, high = bounds.get("low", -math.inf), bounds.get("high", math.inf)
    distribution = case.distribution(**{side: const(bound) for side, bound in bounds.items()})
    below = case.oracle.cdf(low - case.family.discrete) if "low" in sides else 0
    kept = (case.oracle.cdf(high) if "high" in sides else 1) - below

    def cdf(x):
        return np.clip((case.oracle.cdf(x) - below) / kept, 0, 1)

    x = np.array(case.values)
    expected = np.where((low <= x) & (x <= high), case.log_density(x) - math.log(kept), -math.inf)
    assert_allclose(evaluate(distribution.log_density(case.x), (ROWS,), case.inputs)[0], expected, atol=1e-10)
    for upper, tail in [(False, cdf(x)), (True, 1 - cdf(x))]:
        assert_allclose(evaluate(distribution.log_tail(case.x, upper), (ROWS,), case.inputs)[0].exp(), tail, atol=1e-10)
    if len(sides) == 2:
        assert_follows(draw(distribution, 500, case.inputs), cdf, case.family.discrete)


@pytest.mark.parametrize(
    ("distribution", "cdf"),
    [
        (scalar("Normal", 0, 1, low=40), stats.truncnorm(40, math.inf).cdf),
        (scalar("Normal", 2, 0.02, low=-10, high=-1), stats.truncnorm(-600, -150, 2, 0.02).cdf),
        (scalar("Gamma", 1, 2, low=1000), stats.expon(1000, 0.5).cdf),
        (scalar("Beta", 3, 1, high=1e-50), lambda x: (x / 1e-50) ** 3),
        (scalar("Geometric", 0.5, low=1999.5), stats.geom(0.5, 1999).cdf),
        (scalar("Poisson", 1e-9, low=1), lambda x: x >= 1),
        (scalar("VonMises", 3, 2, low=0, high=6), lambda x: (ARC.cdf(x) - ARC.cdf(0)) / (ARC.cdf(6) - ARC.cdf(0))),
    ],
)
def test_draws_far_in_a_tail(distribution, cdf):
    draws = draw(distribution, 2000)
    assert evaluate(distribution.support.contains(variable("x")), (), {"x": draws}).all()
    assert_follows(draws, cdf, distribution.family.discrete)


def test_truncated_draws_are_differentiable():
    # Above `low`, an exponential is low + E / rate.
    inputs = {"rate": tensor([2.0]).requires_grad_(), "low": tensor([30.0]).requires_grad_()}
    draws = draw(scalar("Exponential", variable("rate"), low=variable("low")), 10, inputs)
    in_rate, in_low = torch.autograd.grad(draws.mean(), list(inputs.values()))
    assert_allclose([in_rate.item(), in_low.item()], [-(draws.mean().item() - 30) / 2, 1], 1e-8)


def test_bounds_may_be_infinite_on_some_rows():
    lows, highs = [-math.inf, 0, -math.inf, 0], [math.inf, math.inf, 2, 2]
    loc = variable("loc")
    distribution = scalar("StudentT", 1e18, loc, axes=(ROWS,), low=stack(lows, ROWS), high=stack(highs, ROWS))
    density, inputs = distribution.log_density(const(1.0)), {"loc": tensor([0.0])}
    exact = stats.truncnorm(lows, highs)
    assert_allclose(evaluate(density, (ROWS,), inputs)[0], exact.logpdf(1))
    assert_allclose(gradients(total(density, [ROWS]), [loc], inputs)[0], (1 - exact.mean()).sum())


def test_bounds_without_probability_cannot_be_simulated():
    with pytest.raises(InferenceError, match="no probability"):
        draw(scalar("Poisson", 0, low=1), 2)


def test_halving_a_symmetric_family_needs_no_kernel():
    density = scalar("StudentT", 3, 0, 10, low=0).log_density(variable("x"))
    assert all(node.op != "kernel" for node in graph.walk([density]))


def test_bounds_on_flat_only_constrain():
    density = scalar("Flat", low=0, high=5).log_density(variable("x"))
    assert evaluate(density, (), {"x": tensor([-1, 0, 5, 6])}).tolist() == [-math.inf, 0, 0, -math.inf]


def test_identical_ordered_components_are_sorted_and_normalised():
    distribution = scalar("Normal", 0, variable("scale"), axes=(K,), low=0, ordered=True)
    inputs = {"scale": tensor([2.0]), "x": tensor([[0.5, 1, 3], [1, 0.5, 3], [-1, 1, 3]])}
    expected = stats.halfnorm(0, 2).logpdf([0.5, 1, 3]).sum() + math.log(6)
    assert distribution.batch_axes == ()
    assert_allclose(evaluate(distribution.log_density(variable("x", [K])), (), inputs), [expected, -np.inf, -np.inf])
    assert_follows(draw(distribution, 5000, inputs)[:, -1], lambda x: stats.halfnorm(0, 2).cdf(x) ** 3)


def test_differing_ordered_components_are_rejected_and_stay_unnormalised():
    pair = K.fresh(2)
    distribution = scalar("Normal", -iota(pair), 1, axes=(pair,), ordered=True)
    assert_allclose(evaluate(distribution.log_density(iota(pair))), stats.norm.logpdf([0, 2]).sum())
    assert_mean(draw(distribution, 5000).diff(), stats.truncnorm(0.5**0.5, math.inf, -1, 2**0.5).mean())
    with pytest.raises(InferenceError, match="almost never in order"):
        draw(scalar("Normal", -100.0 * iota(pair), 1, axes=(pair,), ordered=True), 5000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: scalar("Dirichlet", 1, axes=(K,), low=0), "`low` applies to families of scalars"),
        (lambda: scalar("Dirichlet", 1, axes=(K,), ordered=True), "`ordered` applies to families of scalars"),
        (lambda: scalar("Poisson", 1, axes=(K,), ordered=True), "discrete"),
        (lambda: scalar("Normal", 0, 1, ordered=True), "needs an axis"),
        (lambda: scalar("Normal", data("m", [K]), variable("s"), axes=(K,), ordered=True), "latent arguments"),
        (lambda: scalar("Flat").log_tail(const(0), True), "cannot be censored"),
    ],
)
def test_senseless_options_are_refused(make, message):
    with pytest.raises(CheckError, match=message):
        make()
