"""Supports, and the maps onto them from unconstrained space."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from quivers.backends.torch import to_sorted
from quivers.ir import Axis, const, data, iota, shape, total, variable
from quivers.ir.functions import exp, sigmoid, stack

from support.families import CASES, CONTINUOUS, ROWS, K, evaluate, gradients, scalar, tensor

U = variable("u")
LOWS, HIGHS = stack([-math.inf, 0, -math.inf, 1], ROWS), stack([math.inf, math.inf, 2, 3], ROWS)
BOUNDED = {
    "upper": scalar("Normal", 0, 1, axes=(ROWS,), high=2),
    "latent": scalar("Uniform", U, U + 1.0, axes=(ROWS,)),
    "both kinds": scalar("HalfNormal", 1, axes=(ROWS,), low=U, high=4),
    "partly infinite": scalar("Normal", 0, 1, axes=(ROWS,), low=LOWS, high=HIGHS),
    "arc": scalar("VonMises", 0, 1, axes=(ROWS,), low=2, high=4),
    "ordered": scalar("Normal", 0, 1, axes=(ROWS, K), ordered=True),
    "ordered positive": scalar("Gamma", 2, 1, axes=(ROWS, K), ordered=True),
    "ordered fractions": scalar("Beta", 2, 1, axes=(K, ROWS), ordered=True),
    "ordered below a latent": scalar("Normal", 0, 1, axes=(K,), high=U, ordered=True),
    "ordered, partly infinite": scalar("Normal", 0, 1, axes=(ROWS, K), low=LOWS, high=HIGHS, ordered=True),
    "ordered, own bounds": scalar("Uniform", stack([0, 2, 1], K), stack([9, 4, 5], K), axes=(K,), ordered=True),
    "simplex on a copy": scalar("Dirichlet", 1, axes=(K.primed(), K)),
}
INPUTS = {"u": tensor([0.7])}
ROWS_OF_TABLE = [pytest.param(case.distribution(), case.inputs, id=str(case)) for case in CONTINUOUS]
EVERY = ROWS_OF_TABLE + [pytest.param(each, INPUTS, id=name) for name, each in BOUNDED.items()]


def coordinates(distribution, value):
    """The entries that the density is with respect to."""
    name = distribution.family.name
    if name in ("Wishart", "LKJCholesky"):
        return value[(..., *torch.tril_indices(K.size, K.size, -(name == "LKJCholesky")))]
    return value[..., :-1] if name == "Dirichlet" else value


@pytest.mark.parametrize(("distribution", "inputs"), [row for row in EVERY if not row.id.startswith("VonMises")])
def test_transforms_invert_and_have_the_jacobian_of_autograd(distribution, inputs):
    support = distribution.support
    free = variable("free", support.free_axes)
    value, log_jacobian = support.constrain(free)
    point = torch.rand(shape(support.free_axes), dtype=torch.float64) * 3 - 1.5

    def at(node, axes, point=point):
        return evaluate(node, axes, inputs | {"free": to_sorted(point[None], support.free_axes)})[0]

    assert set(log_jacobian.axes) <= set(distribution.batch_axes)
    assert at(support.contains(value), distribution.batch_axes).all()
    assert_allclose(at(support.unconstrain(value), support.free_axes), point, atol=1e-8)
    jacobian = torch.autograd.functional.jacobian(
        lambda point: coordinates(distribution, at(value, distribution.axes, point)), point
    )
    expected = jacobian.reshape(point.numel(), -1).slogdet().logabsdet
    assert_allclose(at(log_jacobian, distribution.batch_axes).sum(), expected, atol=1e-9)

    target = total(distribution.log_density(value, inside=True) + log_jacobian, distribution.batch_axes)
    [slope] = gradients(target, [free], inputs | {"free": to_sorted(point[None], support.free_axes)})
    by_autograd = torch.autograd.functional.jacobian(lambda point: at(target, (), point), point)
    assert_allclose(slope, to_sorted(by_autograd[None], support.free_axes)[0], 1e-7, 1e-9)


@pytest.mark.parametrize(
    ("distribution", "inputs"),
    EVERY + [pytest.param(case.distribution(), case.inputs, id=str(case)) for case in CASES if case.family.discrete],
)
def test_the_inner_point_has_a_finite_density(distribution, inputs):
    density = distribution.log_density(distribution.support.inner_point)
    assert evaluate(density, distribution.batch_axes, inputs).isfinite().all()


def test_an_angle_is_continuous_across_the_wrap_and_keeps_its_density():
    distribution = scalar("VonMises", math.pi, 2)
    support = distribution.support
    value, log_jacobian = support.constrain(variable("free", support.free_axes))
    steps = torch.linspace(-5, 5, 400, dtype=torch.float64)
    plane = {"free": torch.cartesian_prod(steps, steps)}
    mass = evaluate(distribution.log_density(value) + log_jacobian, (), plane).exp() * (steps[1] - steps[0]) ** 2
    assert_allclose(mass.sum(), 1, 1e-6)
    mean_cosine = torch.special.i1(tensor(2)) / torch.special.i0(tensor(2))
    assert_allclose((mass * evaluate(value, (), plane).cos()).sum(), -mean_cosine, 1e-6)
    angles = tensor([-math.pi, -2, 0, 1, math.pi])
    free = evaluate(support.unconstrain(variable("x")), support.free_axes, {"x": angles})
    assert_allclose(evaluate(value, (), {"free": free}), angles, atol=1e-14)


def test_the_simplest_transforms_let_logarithms_cancel():
    assert scalar("Gamma", 2, 1).support.constrain(U) == (exp(U), U)
    assert scalar("Normal", 0, 1, low=0).support.constrain(U) == (exp(U), U)
    assert scalar("Beta", 2, 1).support.constrain(U)[0] is sigmoid(U)


@pytest.mark.parametrize("name", ["Gamma", "Beta", "Dirichlet"])
def test_a_sparse_prior_is_finite_where_its_value_underflows(name):
    distribution = scalar(name, 1e-3, axes=(K,)) if name == "Dirichlet" else scalar(name, 1e-3, 1e-3)
    free = variable("free", distribution.support.free_axes)
    value, log_jacobian = distribution.support.constrain(free)
    target = distribution.log_density(value, inside=True) + log_jacobian
    inputs = {"free": torch.full((1, *shape(free.axes)), -2000.0, dtype=torch.float64)}
    assert evaluate(target, (), inputs).isfinite() and gradients(target, [free], inputs)[0].isfinite().all()


@pytest.mark.parametrize("name", ["Dirichlet", "LKJCholesky"])
def test_an_event_of_one_element_has_nothing_free(name):
    one = Axis(0, "One", 0, 1)
    event = (one,) if name == "Dirichlet" else (one, one.primed())
    template = scalar(name, 2, axes=event)
    distribution = type(template)(type(template.family)(template.arguments, event), event)
    value, log_jacobian = distribution.support.constrain(variable("free", distribution.support.free_axes))
    assert shape(distribution.support.free_axes) == (0,)
    assert_allclose(evaluate(distribution.log_density(value) + log_jacobian), 0, atol=1e-14)


def test_only_the_fixed_part_of_a_support_refuses_data():
    support = scalar("Uniform", 0, U).support
    assert not support.is_fixed
    assert evaluate(support.contains_fixed(data("x")), (), {"x": tensor([-1, 50])}).tolist() == [0, 1]
    assert scalar("Binomial", data("n", [ROWS]), U, axes=(ROWS,)).support.is_fixed


def test_a_bound_on_a_summed_out_index_is_not_fixed():
    support = scalar("Binomial", iota(K), 0.5, axes=(ROWS,)).support
    assert not support.is_fixed
    assert np.all(evaluate(support.contains_fixed(const(7))).numpy())


@pytest.mark.parametrize(
    ("distribution", "description"),
    [
        (scalar("Normal", 0, 1), "a real number"),
        (scalar("Gamma", 1, 1), "positive"),
        (scalar("Gamma", 1, 1, high=3), "between 0 and 3"),
        (scalar("Uniform", 0, U), "between 0 and its upper bound"),
        (scalar("Poisson", 1), "a whole number from 0"),
        (scalar("Bernoulli", 0.5), "0 or 1"),
        (scalar("OrderedLogistic", 0, iota(K)), "a whole number from 0 to 3"),
        (scalar("Normal", 0, 1, axes=(K,), low=0, ordered=True), "increasing and positive"),
        (scalar("Dirichlet", 1, axes=(K,)), "a simplex"),
    ],
)
def test_descriptions(distribution, description):
    assert distribution.support.description == description
