"""Each operation does what its record says, in both back ends.

An example of each is made from its record. Only one whose arguments or attributes are special needs a line here.
"""

import itertools
import math
import typing

import numpy as np
import pytest
import torch

from quivers import ir
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.torch import Evaluator
from quivers.backends.torch_rules import RULES
from quivers.ir import OPS, Array, Axes, Axis, graph, sparse
from quivers.ir.functions import stack, where
from quivers.ir.linear_algebra import EIGH, Eigh
from quivers.ir.nodes import crossed_axes, flops
from quivers.ir.ode import Operands, System, ode, operand_adjoints
from quivers.ir.ops import earlier
from quivers.ir.packing import PACK
from quivers.ir.verify import verify

from support.graphs import domain, scaled_product, within
from support.lowerings import by_native, by_torch

ROW, SIDE = Axis(0, "Row", 0, 5), Axis(1, "Side", 0, 3)
AXES = (ROW, SIDE, SIDE.primed())
VARIABLES = [ir.variable(name, AXES) for name in "abcd"]
A, B, *_ = VARIABLES
INDEX = stack([1.0, 1.0, 0.0], SIDE)


def solved():
    """A damped rotation for each row, with a dose."""
    time, state, rate = ir.variable("time"), ir.variable("state", [SIDE]), ir.variable("rate")
    derivative = ir.apply("sin", ir.gather(state, {SIDE: INDEX}) + time) - rate * state
    system, zero = System(time, state, (rate,), derivative, 1e-11, 0.0, 10_000), ir.const(0.0)
    times = 2.0 + ir.gather(A, {SIDE: 0.0})
    return ode(system, Operands(times, zero, A, zero, ir.const(1.0), zero, B, (ir.total(B, [SIDE]),)), doses=())


def factored():
    """The sparse operations, on a full matrix for each row."""
    pattern = sparse.analyse(*np.tril_indices(SIDE.size), SIDE.size)
    [numbers], entry = pattern.constants("").values(), sparse.entry_axis(pattern.shape, "")
    attr = sparse.Sparse(pattern.shape, Axis(2, "Structure", 0, len(numbers)), entry, SIDE)
    structure = sparse.SPARSE_STRUCTURE.node(attr, stack([*numbers], attr.structure))
    diagonal = stack([3.0 * (slot in pattern.diagonal) for slot in range(entry.size)], entry)
    values = diagonal + ir.gather(A, {SIDE: 1.0 + ir.apply("mod", ir.iota(entry), 2.0)})
    factor = sparse.SPARSE_CHOLESKY.node(attr, structure, values)
    return [
        structure,
        factor,
        sparse.SPARSE_CHOLESKY_ADJOINT.node(attr, structure, factor, values),
        sparse.SPARSE_SOLVE.node(attr, structure, factor, B),
        sparse.SPARSE_SOLVE_TRANSPOSED.node(attr, structure, factor, B),
        sparse.SPARSE_OUTER.node(attr, structure, A, B),
    ]


SOLVED = solved()
SPECIAL = {
    **{node.op: node for node in factored()},
    "ode": SOLVED,
    "ode_adjoint": operand_adjoints(SOLVED, B, [at == 2 for at in range(8)])[2].args[0],
    "expand": ir.expand(A, [Axis(2, "More", 0, 2)]),
    "gather": ir.gather(A, {SIDE: INDEX}),
    "scatter": ir.scatter(A, {SIDE: INDEX}, [SIDE]),
    "pack": PACK.node((Axis(2, "More", 0, 2),), A, B),
    "scan": ir.scan(A + B * ir.carry("past", earlier(SIDE, 1), AXES), "past", SIDE),
    "eigh": EIGH.node(Eigh(*AXES[1:], SIDE.fresh(4)), A),
    "kernel": ir.kernel(scaled_product, A, B),
    "host": ir.host_call(lambda x: x.flip(0), None, [Array(A, AXES)], AXES),
}


def attributes(kind):
    if kind is Axes:
        return (SIDE,)
    sides = itertools.cycle(AXES[1:])
    return kind(*(next(sides) if field is Axis else True for field in typing.get_type_hints(kind).values()))


def example(name):
    op = OPS[name]
    if name in SPECIAL:
        return SPECIAL[name]
    return op.build(attributes(op.attributes), tuple(VARIABLES[: op.arity]), AXES)


def point(name, seed=0):
    """Values within the operation's domain, or else matrices near the identity."""
    op, random = OPS[name], torch.Generator().manual_seed(seed)
    noise = {x.attr: torch.randn(1, *ir.shape(AXES), generator=random, dtype=torch.float64) for x in VARIABLES}
    if not op.elementwise:
        return {key: 0.1 * x + torch.eye(SIDE.size) for key, x in noise.items()}
    return noise | {
        x.attr: value(within(interval, x), noise) for x, interval in zip(VARIABLES, domain(op), strict=False)
    }


def value(node, values):
    return Evaluator().array(Array(node, node.axes), values)


def having(fact):
    """The operations of which a fact holds, but for leaves and those that only the native back end makes."""
    return pytest.mark.parametrize(
        "name", [name for name, op in OPS.items() if (name in RULES or name in SPECIAL) and op.arity and fact(op)]
    )


@having(lambda op: True)
def test_an_example_is_valid_and_is_rebuilt_on_other_arguments(name):
    node, values = example(name), point(name)
    assert node.op == name and flops(node) > 0
    assert not value(node, point(name)).isnan().any(), "give its `domain`"
    verify([node], VARIABLES)
    [moved] = graph.substitute([node], {A: A + 0.01})
    verify([moved], VARIABLES)
    torch.testing.assert_close(value(moved, values), value(node, values | {"a": values["a"] + 0.01}))


@having(lambda op: True)
def test_axes_can_be_replaced(name):
    node, values = example(name), point(name)
    renaming = {axis: Axis(axis.order, f"Other{axis.name}", axis.copy, axis.size) for axis in AXES}
    done = {}
    for part in graph.walk([node]):
        done[part] = graph.replace_axes(part, [done[arg] for arg in part.args], renaming)
    verify([done[node]])
    assert done[node].axes == tuple(renaming.get(axis, axis) for axis in node.axes)
    torch.testing.assert_close(value(done[node], values), value(node, values))


@having(lambda op: op.name != "host")
def test_the_back_ends_agree_in_value(name):
    node, values = example(name), point(name)
    function = NativeFunction(ir.const(0), [Array(node, node.axes)], [Array(x, AXES) for x in VARIABLES])
    _, found = BoundFunction(function, Evaluator())(np.concatenate([x.ravel() for x in values.values()])[None])
    np.testing.assert_allclose(found[0], value(node, values).ravel(), rtol=1e-12, atol=1e-13)


@having(lambda op: op.flat or op.derivatives or op.adjoints)
def test_gradients_match_finite_differences(name):
    node, values, step = example(name), point(name), 1e-6
    scalar = ir.total(ir.apply("sin", node), node.axes)
    steps = step * torch.eye(ir.count(AXES), dtype=torch.float64).reshape(-1, *ir.shape(AXES))
    expected = [value(scalar, values)]
    for key, x in values.items():
        above, below = (value(scalar, values | {key: x + sign * steps}) for sign in (1, -1))
        expected.append(((above - below) / (2 * step)).expand(len(steps)))
    for found in by_torch(scalar, {}, values), by_native(scalar, [Array(x, AXES) for x in VARIABLES], {}, values):
        np.testing.assert_allclose(found, torch.cat(expected), rtol=1e-6, atol=1e-6)


@having(lambda op: True)
def test_positions_are_independent_along_the_axes_that_it_does_not_cross(name):
    node, values, others = example(name), point(name), point(name, seed=1)
    for axis in ir.without(AXES, crossed_axes(node)):
        is_first = ir.iota(axis) < 1.0
        changed = {
            key: torch.where(value(ir.expand(is_first, AXES), {}) > 0, others[key], x) for key, x in values.items()
        }
        rest = (value(where(is_first, 0.0, node), at) for at in (values, changed))
        torch.testing.assert_close(*rest)


@having(lambda op: op.linear)
def test_it_is_linear_where_it_says(name):
    node, values, others = example(name), point(name), point(name, seed=1)
    for group in OPS[name].linear:
        moved = {node.args[position].attr: others[node.args[position].attr] for position in group}
        mixed = {key: 2 * values[key] - 3 * x for key, x in moved.items()}
        expected = 2 * value(node, values) - 3 * value(node, values | moved)
        torch.testing.assert_close(value(node, values | mixed), expected)


@having(lambda op: op.elementwise)
def test_constant_operands_give_what_variables_do(name):
    numbers = [0.0, 1.0, -0.4, 2.5, math.inf, math.nan]
    arity = OPS[name].arity
    scalars = [ir.variable(str(position)) for position in range(arity)]
    for operands in itertools.product(numbers, repeat=arity):
        values = {x.attr: torch.tensor([at], dtype=torch.float64) for x, at in zip(scalars, operands, strict=True)}
        expected = value(ir.apply(name, *scalars), values)
        for mixture in itertools.product(*zip(operands, scalars, strict=True)):
            torch.testing.assert_close(value(ir.apply(name, *mixture), values), expected, equal_nan=True)


@having(lambda op: op.elementwise and op.arity == 1 and not op.flat)
def test_the_singularities_of_a_function_are_those_at_the_ends_of_its_domain(name):
    op, function = OPS[name], RULES[name].function
    ends = torch.tensor([0.0, *filter(math.isfinite, *domain(op))], dtype=torch.float64, requires_grad=True)
    at_ends = function(ends)
    [derivatives] = torch.autograd.grad(at_ends.sum(), ends)
    assert bool(op.singularities.poles) == at_ends.isinf().any(), "give its `singularities`: poles"
    assert op.singularities.steep == (at_ends.isfinite() & derivatives.isinf()).any(), "give its `singularities`: steep"
    assert bool(op.singularities.saturates) == function(torch.tensor([-math.inf, math.inf])).isfinite().any(), (
        "give its `singularities`: saturates"
    )
