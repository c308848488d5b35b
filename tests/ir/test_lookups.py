"""The rewrites that only native gradients get keep the value and the gradient, and do save work."""

import itertools
import math
import textwrap

import numpy as np
import pytest
import torch
from scipy import special

from quivers import ir
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.native.expansions import vectorise_powers
from quivers.backends.torch import Evaluator
from quivers.dsl import loads
from quivers.inference.posterior import Posterior
from quivers.ir import Array, Axis, graph
from quivers.ir.functions import exp, log, softmax, softplus, sqrt, weigh, where
from quivers.ir.lookups import hoist_lookups
from quivers.ir.reduce_data import assume_values, find_mergers, merge
from quivers.ir.simplify import simplify
from quivers.ir.verify import verify

from support.lowerings import by_native, by_torch, compile_gradient
from support.programs import ByAutograd

ROW, ITEM, PERSON, GRADE = (Axis(n, "RIPG"[n], 0, size) for n, size in enumerate([660, 4, 5, 3]))
x, y, i, j, flag = (ir.data(name, [ROW]) for name in ("x", "y", "i", "j", "flag"))
a, b, c = ir.variable("a", [ITEM]), ir.variable("b", [PERSON]), ir.variable("c", [ITEM, GRADE])
VARIABLES = [Array(node, node.axes) for node in (a, b, c)]
a_i, b_j, c_i = ir.gather(a, {ITEM: i}), ir.gather(b, {PERSON: j}), ir.gather(c, {ITEM: i})
FIRST = ir.gather(a, {ITEM: 0.0})


def tensors(arrays):
    return {name: torch.tensor(np.asarray(value), dtype=torch.float64)[None] for name, value in arrays.items()}


def inputs(variables=VARIABLES):
    """No row reads the last item."""
    random = np.random.default_rng(0)
    data = {name: random.integers(size, size=660) for name, size in {"y": 3, "i": 3, "j": 5, "flag": 2}.items()}
    point = {array.node.attr: random.normal(size=ir.shape(array.axes)) for array in variables}
    return tensors(data | {"x": random.normal(size=660)}), tensors(point)


def assert_same_and_cheaper(original, rewritten, data, point, saving, variables=VARIABLES):
    verify([rewritten])
    expected = by_torch(original, data, point)
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(by_native(rewritten, variables, data, point), expected, rtol=1e-10, atol=1e-10)
    assert compile_gradient(rewritten, variables).cost * saving < compile_gradient(original, variables).cost


TERMS = {
    "function of a lookup": (x * softplus(a_i) - exp(x * sqrt(exp(a_i))), 1.3),
    "table of pairs": (weigh(y, a_i + b_j) - exp(a_i + b_j), 10),
    "effects among other terms": (softplus(x * FIRST + a_i + x * x + b_j), 1.05),
    "softmax of a lookup": (ir.gather(c_i - ir.reduce("logsumexp", c_i, [GRADE]), {GRADE: y}), 10),
    "softmax of each row": (ir.gather(x * c_i - ir.reduce("logsumexp", x * c_i, [GRADE]), {GRADE: y}), 1),
    "choice by the data": (x * x * exp(softplus(where(flag, FIRST, ir.total(b, [PERSON])))), 5),
    "renamed axis": (x * ir.total(ir.rename(exp(c_i), {GRADE: GRADE.primed()}) * c_i, [GRADE, GRADE.primed()]), 5),
}


@pytest.mark.parametrize("name", TERMS)
def test_work_moves_to_the_tables(name):
    terms, saving = TERMS[name]
    [original] = simplify([ir.total(terms, [ROW])])
    assert_same_and_cheaper(original, *hoist_lookups([original]), *inputs(), saving)


@pytest.mark.parametrize("unread", [0.0, -1.0, math.inf, -math.inf, math.nan])
def test_an_entry_that_no_row_reads_may_be_anything(unread):
    data, point = inputs()
    point["a"] = torch.tensor([[1.0, 2.0, 3.0, unread]], dtype=torch.float64)
    [original] = simplify([ir.total(x * log(a_i) + softplus(x * sqrt(a_i)), [ROW])])
    assert_same_and_cheaper(original, *hoist_lookups([original]), data, point, saving=1)


def test_rows_that_fill_a_grid_are_laid_out_on_it():
    wide = Axis(2, "P", 0, 170)
    ability = ir.variable("b", [wide])
    variables = [VARIABLES[0], Array(ability, (wide,))]
    data, point = inputs(variables)
    [original] = simplify([ir.total(-softplus((y - 1.0) * a_i * (ir.gather(ability, {wide: j}) - x)), [ROW])])
    [merger] = find_mergers([original])

    def classify(cells):
        data.update(tensors({"i": cells % 4, "j": cells // 4}))
        return merger.classify([key[0].numpy() for key in Evaluator(data).arrays(merger.keys)])[0]

    cells = np.random.default_rng(0).permutation(680)[:660]
    assert classify(np.append(cells[1:], cells[1])) == ()
    shape = classify(cells)
    assert sorted(shape) == [4, 170]
    assert_same_and_cheaper(original, *merge([original], [merger], [shape]), data, point, 1.3, variables)


@pytest.mark.parametrize("weight", [ir.const(1.0), flag, abs(x)])
@pytest.mark.parametrize("is_repeated", [False, True])
def test_rows_take_a_long_table_in_its_order(weight, is_repeated):
    long = Axis(2, "P", 0, 5000)
    effect = ir.variable("b", [long])
    variables = [VARIABLES[0], Array(effect, (long,))]
    data, point = inputs(variables)
    data |= tensors({"j": np.random.default_rng(0).integers(5000, size=660)})
    if is_repeated:
        data |= {name: data[name][:, :220].repeat(1, 3) for name in "xyij"}
    terms = -softplus((y - 1.0) * a_i * (ir.gather(effect, {long: j}) - x))
    [original] = simplify([ir.total(weigh(weight, terms), [ROW])])
    [merger] = find_mergers([original])
    shape, rows = merger.classify([key[0].numpy() for key in Evaluator(data).arrays(merger.keys)])
    order = rows[f"example for {merger.name}"][: 220 if is_repeated else 660]
    assert (np.diff(data["j"][0].numpy()[order] // 512) >= 0).all()
    [ordered] = merge([original], [merger], [shape])
    assert_same_and_cheaper(original, ordered, data | tensors(rows), point, 0.99, variables)


def test_zeros_drop_a_product_unless_it_may_be_undefined():
    dropped, kept, chosen = x + (2.0 * flag) * a_i, flag * log(a_i), where(flag > 0.0, log(a_i), b_j)
    assert assume_values([dropped, kept, chosen], {"flag": 0.0}) == [x, kept, b_j]


def test_data_of_one_shape_get_the_code_that_their_zeros_allow():
    source = """
    object Day : FinSet
    program p : Day -> Unit
        sample level <- Normal(0.0, 1.0)
        sample gain <- Normal(0.0, 1.0)
        observe y : Day <- Normal(level + switch * exp(gain * t), 1.0)
    """
    model, t, position = loads(source).morphism, np.linspace(0, 1, 500), np.array([[0.3, -0.4]])
    costs = []
    for switch in (0.0, 0.5, 0.0):
        binding = model.bind(None, {"y": np.sin(t), "t": t, "switch": switch})
        native, by_autograd = Posterior.of(binding, "native"), ByAutograd(binding)
        for found, expected in zip(native.evaluate(position), by_autograd.evaluate(position), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-12)
        costs.append(native.cost)
    assert 50 * costs[0] == 50 * costs[2] < costs[1]


@pytest.mark.parametrize(
    "body",
    [
        "marginalize z <- Bernoulli(q) [over=Animal]\n    observe y : Animal * Time <- Bernoulli(z * sigmoid(u))",
        "marginalize z <- Bernoulli(q) [over=Animal]\n    observe y : Animal * Time <- Poisson(z * exp(u))",
        "marginalize z <- Bernoulli(1 then q * prev(z)) [over=Animal * Time]\n"
        "    observe y : Animal * Time <- Bernoulli(z * sigmoid(u))",
    ],
    ids=["presence", "abundance", "survival"],
)
def test_each_case_of_an_indicator(body):
    source = "object Animal, Time : FinSet\nprogram p\n"
    source += textwrap.indent(f"sample q <- Beta(1, 1)\nsample u : Animal <- Normal(0, 1)\n{body}\n", "    ")
    random = np.random.default_rng(0)
    binding = loads(source).morphism.bind(None, {"y": random.random((20, 3)) < 0.3})
    position = random.normal(size=(1, 21))
    found, expected = (each.evaluate(position) for each in (Posterior.of(binding, "native"), ByAutograd(binding)))
    np.testing.assert_allclose(np.append(*found), np.append(*expected), rtol=1e-11)


def test_vectorised_powers_agree_at_every_edge():
    edges = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 2.0, -2.0, 3.0, -3.0, 2.5, math.inf, -math.inf, math.nan]
    bases, exponents = np.array(list(itertools.product(edges, edges))).T
    axis = Axis(0, "Row", 0, len(bases))
    base = ir.variable("base", [axis])
    [power] = vectorise_powers([base ** ir.data("exponent", [axis])])
    assert all(node.op != "pow" for node in graph.walk([power]))
    function = NativeFunction(ir.const(0.0), [Array(power, (axis,))], [Array(base, (axis,))])
    found = BoundFunction(function, Evaluator(tensors({"exponent": exponents})))(bases[None])[1][0]
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, bases**exponents, rtol=1e-15)


def test_the_logarithm_of_a_power_does_not_underflow():
    data, point = inputs()
    [value] = simplify([ir.total(log(exp(a_i) ** (1e4 * y)), [ROW])])
    np.testing.assert_allclose(by_torch(value, data, point), by_torch(ir.total(1e4 * y * a_i, [ROW]), data, point))


def test_only_a_softmax_of_finite_values_is_known_to_sum_to_one():
    chances = ir.gather(softmax(c, [GRADE]), {ITEM: i})
    assert simplify([ir.total(where(flag, 1 / 3, chances), [GRADE])])[0].is_const(1)
    for other in (softmax(c, [ITEM]), softmax(log(c), [GRADE]), where(ir.iota(GRADE), 1 / 3, chances)):
        assert simplify([ir.total(other, [GRADE])])[0].free


@pytest.mark.parametrize("is_nested", [True, False])
def test_effects_of_nested_groups_are_looked_up_together(is_nested):
    program = """
        object Obs, Class, School, Town : FinSet
        program model
            sample a : Class <- Normal(0, 1)
            sample b : School <- Normal(0, 1)
            sample c : Town <- Normal(0, 1)
            observe y : Obs <- Bernoulli(logits=c[town] + x + a[room] + b[school])
    """
    random = np.random.default_rng(0)
    room = random.permutation(np.arange(2000) % 400)
    data = {"room": room, "school": room // 5, "town": room // 10, "x": random.normal(size=2000), "y": room % 2}
    crossed = {name: np.roll(data[name], shift) for name, shift in (("school", 1), ("town", 2))}
    # One row elsewhere is enough to end the nesting.
    data |= {} if is_nested else {name: np.append((data[name][0] + 7) % 40, data[name][1:]) for name in crossed}
    ours, other = (
        Posterior.of(loads(textwrap.dedent(program)).morphism.bind(None, each), "native")
        for each in (data, data | crossed)
    )
    a, b, c = (random.normal(size=size) for size in (400, 80, 40))
    residuals = data["y"] - special.expit(c[data["town"]] + data["x"] + a[room] + b[data["school"]])
    expected = [np.bincount(data[name], residuals) - x for name, x in (("room", a), ("school", b), ("town", c))]
    np.testing.assert_allclose(ours.evaluate(np.hstack([a, b, c])[None])[1][0], np.hstack(expected), atol=1e-10)
    assert (ours.cost < 0.9 * other.cost) == is_nested
