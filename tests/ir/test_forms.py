"""What each analysis reads from an expression's form is true of its values."""

import numpy as np
import pytest
import torch

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.ir import Array, Axis
from quivers.ir.forms import Sign, affine, degree, design, is_affine_in, sign_of
from quivers.ir.functions import equal, exp, log, sigmoid, softplus, sqrt, weigh, where

ROW, GROUP = Axis(0, "Row", 0, 6), Axis(1, "Group", 0, 3)
SQUARE = (GROUP, GROUP.primed())
x, g, X = ir.data("x", [ROW]), ir.data("g", [ROW]), ir.data("X", [ROW, GROUP])
a, u, s = ir.variable("a"), ir.variable("u", [GROUP]), ir.variable("s")
by_group = ir.gather(u, {GROUP: g})
matrix = s * (0.1 + equal(*map(ir.iota, SQUARE)))

RANDOM = np.random.default_rng(0)
DATA = {"x": np.linspace(-1.0, 1.5, 6), "g": [0, 2, 2, 1, 0, 2], "X": RANDOM.normal(size=(6, 3))}
POINT = {"a": RANDOM.normal(size=50), "u": RANDOM.normal(size=(50, 3)), "s": RANDOM.gamma(2.0, size=50)}


def value(node, **changes):
    data = {name: torch.tensor(each, dtype=torch.float64)[None] for name, each in DATA.items()}
    point = {name: torch.tensor(each) for name, each in (POINT | changes).items()}
    return Evaluator(data).array(Array(node, (ROW, *SQUARE)), point).expand(50, -1, -1, -1).numpy()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-11, atol=1e-12, equal_nan=False)


def cases(table):
    return [pytest.param(case, id=name) for name, case in table.items()]


AFFINE = {
    "constant": exp(s) * x,
    "regression": 2.0 + a + ir.total(X * u, [GROUP]),
    "scaled group effects": (x - by_group * exp(s)) / s,
    "choice": where(x > 0.0, a + 1.0, -x),
    "weighted": weigh(x, a - 3.0),
    "walk": ir.cumsum(a + x, ROW),
    "repeated": ir.total(ir.expand(a + 1.0, [ROW]), [ROW]),
    "group sums": ir.scatter(a * x + 1.0, {GROUP: g}, [ROW]),
    "whitened": ir.solve_lower(ir.cholesky(matrix, *SQUARE), *SQUARE, u - 1.0, GROUP),
}


@pytest.mark.parametrize("node", cases(AFFINE))
def test_an_affine_form_is_the_value_at_zero_plus_a_linear_map(node):
    form = affine(node, ["a", "u"])
    assert not form.offset.free & {"a", "u"}
    assert_close(value(form.offset), value(node, a=0 * POINT["a"], u=0 * POINT["u"]))
    assert_close(value(form.offset) + value(form.linear), value(node))
    assert_close(value(form.linear, a=-3 * POINT["a"], u=-3 * POINT["u"]), -3 * value(form.linear))


@pytest.mark.parametrize("node", [a * u, 1.0 / a, abs(a), exp(a), where(a > 0.0, a, 0.0), ir.gather(u, {GROUP: a})])
def test_other_expressions_have_no_affine_form(node):
    assert affine(node, ["a", "u"]) is None


def test_a_slope_needs_each_element_to_read_its_own():
    assert_close(value(affine((1.0 - u * X) / s, ["u"]).slope(u)), -value(X) / value(s))
    assert affine(ir.cumsum(u, GROUP), ["u"]).slope(u) is None


def test_one_operation_is_affine_in_some_of_its_arguments():
    assert is_affine_in(a + s, [True, True])
    assert is_affine_in(a * s, [False, True])
    assert is_affine_in(exp(a), [False])
    assert not is_affine_in(a * s, [True, True])
    assert not is_affine_in(a / s, [False, True])


DEGREES = {
    "root": (x / sqrt(s), -0.5),
    "sum": (ir.total(abs(s * s * X) + s**2.0, [GROUP]), 2.0),
    "choice": (where(x > 0.0, s, 0.0), 1.0),
    "through logs": (exp(a - 1.5 * log(s)), -1.5),
    "solve": (ir.solve_lower(ir.cholesky(matrix, *SQUARE), *SQUARE, u, GROUP), -0.5),
}


@pytest.mark.parametrize("case", cases(DEGREES))
def test_a_degree_says_how_the_value_scales(case):
    node, power = case
    assert degree(node, "s") == power
    assert_close(value(node, s=7 * POINT["s"]), 7**power * value(node))


@pytest.mark.parametrize("node", [s + 1.0, exp(s), s**a, where(s > 1.0, s, 0.0)])
def test_other_expressions_have_no_degree(node):
    assert degree(node, "s") is None


DESIGNS = {
    "standardised": (x - a - ir.total(X * u, [GROUP])) / exp(s),
    "product": (a + x) * (s - x),
    "groups": exp(by_group) * x + a,
    "choice": where(x > 0.0, a * x, s),
}


@pytest.mark.parametrize("node", cases(DESIGNS))
def test_a_design_keeps_data_and_variables_apart(node):
    form, rebuilt = design(node, ROW), 0.0
    for (column, inner), coefficient in form.terms.items():
        assert not column.free
        assert ROW not in coefficient.axes
        rebuilt += ir.total(column * ir.gather(coefficient, {form.group: form.index}), inner)
    assert_close(value(rebuilt), value(node))


@pytest.mark.parametrize("node", [exp(a * x), 1.0 / (a + x), ir.cumsum(a * x, ROW)])
def test_other_expressions_have_no_design(node):
    assert design(node, ROW) is None


SIGNS = {
    "sigmoid": (ir.gather(sigmoid(u), {GROUP: g}), Sign.FRACTION),
    "complement": (1.0 - sigmoid(a), Sign.FRACTION),
    "sum of fractions": (sigmoid(a) + sigmoid(x), Sign.POSITIVE),
    "scale": (sqrt(ir.total(exp(u), [GROUP]) + abs(a)) / softplus(x), Sign.POSITIVE),
    "known": (s**a, Sign.POSITIVE),
    "masked": ((x > 0.0) * exp(a), Sign.NOT_NEGATIVE),
    "choice": (where(a > 0.0, s, 0.0), Sign.NOT_NEGATIVE),
    "difference": (1.0 - exp(a), Sign.UNKNOWN),
    "sum": (exp(a) + x, Sign.UNKNOWN),
}


@pytest.mark.parametrize("case", cases(SIGNS))
def test_a_sign_is_the_strongest_that_the_values_have(case):
    node, sign = case
    values = value(node)
    facts = [(values >= 0).all(), (values > 0).all(), ((values > 0) & (values < 1)).all()]
    assert sign_of(node, {s: Sign.POSITIVE}) is sign is Sign(sum(facts))
