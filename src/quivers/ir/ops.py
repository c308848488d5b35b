"""The operations of the IR. Each has one record, beside its attributes, its constructor and its adjoint rule.

`nodes.Op` explains the fields. The records of `scan` and `carry` are in `recurrences.py`, as their rules
rewrite graphs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import NoneType
from typing import Any, NamedTuple

import numpy as np

from quivers.ir.nodes import (
    OPS,
    Adjoints,
    Arguments,
    Array,
    Axes,
    Axis,
    ChainRule,
    Node,
    Op,
    Operand,
    Singularities,
    apply,
    const,
    count,
    data,
    iota,
    lift,
    make,
    union,
    variable,
    without,
)

_where, _equal, _exp = partial(apply, "where"), partial(apply, "eq"), partial(apply, "exp")

_REAL, _POSITIVE, _UNIT = (-math.inf, math.inf), (0.0, math.inf), (-1.0, 1.0)
_FIRST, _BOTH, _EITHER = ((0,),), ((0, 1),), ((0,), (1,))
_SELECTS, _STEEP = Singularities(selects=True), Singularities(steep=True)
_SATURATES, _POLE = Singularities(saturates=(0,)), Singularities(poles=(0,))
# The cost of a function that is computed one element at a time.
_SLOW = 150

# Leaves

CONST = Op("const", float, 0, lambda value, args, axes: const(value))
IOTA = Op("iota", NoneType, 0, lambda _, args, axes: iota(*axes), declares_axes=True)
DATA = Op("data", str, 0, lambda name, args, axes: data(name, axes), declares_axes=True)
VARIABLE = Op(
    "variable",
    str,
    0,
    lambda name, args, axes: variable(name, axes),
    declares_axes=True,
    introduces=lambda name: [name],
)

# Elementwise operations


def _elementwise(name: str, arity: int, derivatives: Callable[..., Sequence[Operand]] | None, **fields: Any) -> None:
    def build(attr: None, args: Arguments, axes: Axes) -> Node:
        return apply(name, *args)

    Op(name, NoneType, arity, build, elementwise=True, derivatives=derivatives, **fields)


def _neutral(value: float, commutes: bool = False) -> Callable[[Node, Node], Node | None]:
    return lambda a, b: a if b.is_const(value) else b if commutes and a.is_const(value) else None


def _known_weight(weight: Node, x: Node) -> Node | None:
    if weight.op == "const":
        return weight * x if weight.attr else weight
    return weight if x.is_const(1) else None


def _power_derivatives(y: Node, base: Node, exponent: Node) -> tuple[Node, Node]:
    return (
        apply("weigh", _where(abs(exponent) < math.inf, exponent, 0.0), base ** (exponent - 1.0)),
        y * apply("log", _where(_equal(base, 0.0) | _equal(abs(base), math.inf), 1.0, base)),
    )


def _power_singularities(node: Node) -> Singularities:
    exponent = node.args[1]
    steep, has_pole = (0 < exponent.attr < 1, not exponent.attr >= 0) if exponent.op == "const" else (True, True)
    return Singularities(saturates=(0, 1), steep=steep, poles=(0,) if has_pole else (), pinned="factors")


def _where_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    condition, a, b = node.args
    yield a, total(_where(condition, adjoint, 0.0), without(node.axes, a.axes))
    yield b, total(_where(condition, 0.0, adjoint), without(node.axes, b.axes))


_TWO_OVER_ROOT_PI = 2 / math.sqrt(math.pi)

_elementwise(
    "add",
    2,
    lambda y, a, b: (1.0, 1.0),
    fold=np.add,
    identities=_neutral(0, commutes=True),
    linear=_BOTH,
    singularities=Singularities(pinned="terms"),
)
_elementwise(
    "sub",
    2,
    lambda y, a, b: (1.0, -1.0),
    fold=np.subtract,
    identities=_neutral(0),
    linear=_BOTH,
    singularities=Singularities(pinned="terms"),
)
_elementwise(
    "neg",
    1,
    lambda y, a: (-1.0,),
    fold=np.negative,
    identities=lambda a: a.args[0] if a.op == "neg" else None,
    linear=_FIRST,
)
_elementwise(
    "mul",
    2,
    lambda y, a, b: (b, a),
    fold=np.multiply,
    identities=_neutral(1, commutes=True),
    linear=_EITHER,
    singularities=Singularities(pinned="factors"),
)
# a × b, except that a weight a of 0 gives 0 even where b is infinite or NaN.
_elementwise("weigh", 2, lambda y, a, b: (b, a), identities=_known_weight, linear=_EITHER, singularities=_SELECTS)
_elementwise(
    "div",
    2,
    lambda y, a, b: (1.0 / b, -(y * (1.0 / b))),
    fold=np.divide,
    identities=_neutral(1),
    domain=(_REAL, _POSITIVE),
    linear=_FIRST,
    singularities=Singularities(saturates=(1,), poles=(1,), pinned="factors"),
    cost=4,
)
_elementwise(
    "pow",
    2,
    _power_derivatives,
    identities=_neutral(1),
    domain=(_POSITIVE, _REAL),
    singularities=_power_singularities,
    cost=_SLOW,
)
_elementwise("mod", 2, lambda y, a, b: (1.0, (y - a) / b), domain=(_REAL, _POSITIVE))
_elementwise("abs", 1, lambda y, a: ((a > 0.0) - (a < 0.0),), fold=np.abs)
_elementwise("sqrt", 1, lambda y, a: (0.5 / y,), fold=np.sqrt, domain=(_POSITIVE,), singularities=_STEEP, cost=6)
_elementwise(
    "maximum",
    2,
    lambda y, a, b: ((a > b) + 0.5 * _equal(a, b), (b > a) + 0.5 * _equal(a, b)),
    fold=np.maximum,
    singularities=_SELECTS,
)
_elementwise(
    "minimum",
    2,
    lambda y, a, b: ((a < b) + 0.5 * _equal(a, b), (b < a) + 0.5 * _equal(a, b)),
    fold=np.minimum,
    singularities=_SELECTS,
)

# The identity. It marks a value at which the log density peaks given all else, so no gradient need pass through it.
_elementwise("at_peak", 1, lambda y, a: (1.0,))

_elementwise("floor", 1, None, flat=True, fold=np.floor)
_elementwise("lt", 2, None, flat=True, fold=np.less)
_elementwise("le", 2, None, flat=True, fold=np.less_equal)
_elementwise("eq", 2, None, flat=True, fold=np.equal)
_elementwise("and", 2, None, flat=True, fold=np.logical_and)
_elementwise("or", 2, None, flat=True, fold=np.logical_or)
_elementwise(
    "where",
    3,
    None,
    adjoints=_where_adjoints,
    identities=lambda condition, a, b: (a if condition.attr else b) if condition.op == "const" else None,
    linear=((1, 2),),
    singularities=Singularities(selects=True, pinned="factors"),
)

_elementwise("exp", 1, lambda y, a: (y,), singularities=_SATURATES, cost=25)
_elementwise("expm1", 1, lambda y, a: (_exp(a),), singularities=_SATURATES, cost=55)
_elementwise("log", 1, lambda y, a: (1.0 / a,), fold=np.log, domain=(_POSITIVE,), singularities=_POLE, cost=30)
_elementwise("log1p", 1, lambda y, a: (1.0 / (1.0 + a),), domain=((-1.0, math.inf),), singularities=_POLE, cost=40)
_elementwise("sigmoid", 1, lambda y, a: (y * apply("sigmoid", -a),), singularities=_SATURATES, cost=35)
_elementwise("softplus", 1, lambda y, a: (apply("sigmoid", a),), singularities=_SATURATES, cost=70)
_elementwise("lgamma", 1, lambda y, a: (apply("digamma", a),), domain=(_POSITIVE,), singularities=_POLE, cost=100)
# It arises only in gradients, and the IR cannot differentiate it again.
_elementwise("digamma", 1, None, domain=(_POSITIVE,), singularities=_POLE, cost=80)
_elementwise("erf", 1, lambda y, a: (_TWO_OVER_ROOT_PI * _exp(-(a * a)),), singularities=_SATURATES, cost=_SLOW)
_elementwise("erfc", 1, lambda y, a: (-_TWO_OVER_ROOT_PI * _exp(-(a * a)),), singularities=_SATURATES, cost=_SLOW)

_elementwise("sin", 1, lambda y, a: (apply("cos", a),), cost=_SLOW)
_elementwise("cos", 1, lambda y, a: (-apply("sin", a),), cost=_SLOW)
_elementwise("tan", 1, lambda y, a: (1.0 + y * y,), domain=((-math.pi / 2, math.pi / 2),), cost=_SLOW)
_elementwise(
    "asin", 1, lambda y, a: (1.0 / apply("sqrt", 1.0 - a * a),), domain=(_UNIT,), singularities=_STEEP, cost=_SLOW
)
_elementwise(
    "acos", 1, lambda y, a: (-1.0 / apply("sqrt", 1.0 - a * a),), domain=(_UNIT,), singularities=_STEEP, cost=_SLOW
)
_elementwise("atan", 1, lambda y, a: (1.0 / (1.0 + a * a),), singularities=_SATURATES, cost=_SLOW)
_elementwise("sinh", 1, lambda y, a: (apply("cosh", a),), cost=_SLOW)
_elementwise("cosh", 1, lambda y, a: (apply("sinh", a),), cost=_SLOW)
_elementwise("tanh", 1, lambda y, a: (1.0 - y * y,), singularities=_SATURATES, cost=65)

# Repeating and reducing


def expand(x: Node, axes: Iterable[Axis]) -> Node:
    """`x`, repeated along the axes that it lacks."""
    wider = union(x.axes, axes)
    return x if wider == x.axes else make("expand", (x,), None, wider)


EXPAND = Op(
    "expand",
    NoneType,
    1,
    lambda _, args, axes: expand(args[0], axes),
    declares_axes=True,
    linear=_FIRST,
    derivatives=lambda y, x: (1.0,),
)


def reduce(op: str, x: Node, axes: Iterable[Axis]) -> Node:
    """The "sum", "max" or "logsumexp" over the axes, counting those along which `x` is constant."""
    over = union(axes)
    if not over:
        return x
    repeats = count(without(over, x.axes))
    present = tuple(axis for axis in over if axis in x.axes)
    result = OPS[op].node(present, x) if present else x
    return result * repeats if op == "sum" else result + math.log(repeats) if op == "logsumexp" else result


def total(x: Node, axes: Iterable[Axis]) -> Node:
    return reduce("sum", x, axes)


def shifted_exp(x: Node, axes: Iterable[Axis]) -> tuple[Node, Node, Node]:
    """The parts of logsumexp = shift + log(sum): the shift, exp(x − shift) and its sum."""
    axes = tuple(axes)
    largest = reduce("max", x, axes)
    shift = _where(abs(largest) < math.inf, largest, 0.0)
    terms = _exp(x - shift)
    return shift, terms, total(terms, axes)


def _max_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    largest = _equal(node.args[0], node)
    yield node.args[0], _where(largest, adjoint / total(largest, MAX.of(node)), 0.0)


def _logsumexp_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    _, terms, their_sum = shifted_exp(node.args[0], LOGSUMEXP.of(node))
    yield node.args[0], chain.times(_where(_equal(their_sum, 0.0), 0.0, chain.times(adjoint, 1.0 / their_sum)), terms)


def _has(x: Node, *axes: Axis) -> bool:
    return set(axes) <= set(x.axes)


def reduction(
    name: str, term_cost: int = 1, build: Callable[[Axes, Arguments, Axes], Node] | None = None, **fields: Any
) -> Op[Axes]:
    """The record of an operation that folds its argument over the axes in its attribute."""
    return Op(
        name,
        Axes,
        1,
        build or (lambda over, args, axes: reduce(name, args[0], over)),
        axes=lambda over, args: without(args[0].axes, over),
        crosses=lambda over: over,
        requires={"it reduces some of its argument's axes": lambda over, args: bool(over) and _has(args[0], *over)},
        cost=lambda node: term_cost * count(node.args[0].axes),
        **fields,
    )


SUM = reduction("sum", linear=_FIRST, adjoints=lambda node, adjoint, chain: [(node.args[0], adjoint)])
MAX = reduction("max", adjoints=_max_adjoints, singularities=_SELECTS)
LOGSUMEXP = reduction("logsumexp", 30, adjoints=_logsumexp_adjoints, singularities=_SELECTS)


class Cumsum(NamedTuple):
    axis: Axis
    reverse: bool


def cumsum(x: Node, axis: Axis, reverse: bool = False) -> Node:
    return CUMSUM.node(Cumsum(axis, reverse), expand(x, [axis]))


def _cumsum_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    axis, reverse = CUMSUM.of(node)
    yield node.args[0], cumsum(adjoint, axis, not reverse)


CUMSUM: Op[Cumsum] = Op(
    "cumsum",
    Cumsum,
    1,
    lambda attr, args, axes: cumsum(args[0], *attr),
    axes=lambda attr, args: args[0].axes,
    crosses=lambda attr: (attr.axis,),
    requires={"its argument has the axis": lambda attr, args: _has(args[0], attr.axis)},
    linear=_FIRST,
    adjoints=_cumsum_adjoints,
)

# Indexing


def gather(x: Node, indices: Mapping[Axis, Operand]) -> Node:
    """`x` with each given axis read at its index, all at once. Indices must be in range."""
    wanted = {axis: lift(at) for axis, at in indices.items() if axis in x.axes and at is not iota(axis)}
    if not wanted:
        return x
    if x.op == "iota":
        return wanted[x.axes[0]]
    if x.op == "gather":
        inner = {axis: gather(at, wanted) for axis, at in indices_of(x).items()}
        return gather(x.args[0], wanted | inner)
    indexed = union(wanted)
    return GATHER.node(indexed, x, *(wanted[axis] for axis in indexed))


def rename(x: Node, renaming: Mapping[Axis, Axis]) -> Node:
    return gather(x, {old: iota(new) for old, new in renaming.items()})


def _gather_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    source = node.args[0]
    yield source, scatter(adjoint, indices_of(node), without(node.axes, without(source.axes, GATHER.of(node))))


# Its attribute is the axes that it indexes, and an index for each follows the source among its arguments.
GATHER: Op[Axes] = Op(
    "gather",
    Axes,
    lambda indexed: 1 + len(indexed),
    lambda indexed, args, axes: gather(args[0], dict(zip(indexed, args[1:], strict=True))),
    axes=lambda indexed, args: union(without(args[0].axes, indexed), *(index.axes for index in args[1:])),
    crosses=lambda indexed: indexed,
    requires={"it indexes some of its source's axes": lambda indexed, args: bool(indexed) and _has(args[0], *indexed)},
    linear=_FIRST,
    adjoints=_gather_adjoints,
    singularities=Singularities(selects=True, pinned="first"),
    cost=5,
)


class Scatter(NamedTuple):
    indexed: Axes
    over: Axes


def scatter(x: Node, indices: Mapping[Axis, Node], over: Iterable[Axis]) -> Node:
    """Sum `x` over the axes `over`, each term going to the position that `indices` give. The transpose of `gather`."""
    over = union(over)
    sources = {
        at.axes[0]: axis
        for axis, at in indices.items()
        if at.op == "iota" and at.axes[0] in over and at.axes[0].size == axis.size
    }
    if len(sources) == len(indices):
        return rename(total(x, without(over, sources)), sources)
    if all(set(over).isdisjoint(at.axes) for at in indices.values()):
        result = total(x, over)
        for axis, at in indices.items():
            result = _where(_equal(iota(axis), at), result, 0.0)
        return result
    indexed = union(indices)
    return SCATTER.node(Scatter(indexed, over), x, *(indices[axis] for axis in indexed))


def term_axes(node: Node) -> Axes:
    """The axes along which the terms of a scatter lie."""
    return union(SCATTER.of(node).over, *(arg.axes for arg in node.args))


def _scatter_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    terms = node.args[0]
    yield terms, total(gather(adjoint, indices_of(node)), without(term_axes(node), terms.axes))


SCATTER: Op[Scatter] = Op(
    "scatter",
    Scatter,
    lambda attr: 1 + len(attr.indexed),
    lambda attr, args, axes: scatter(args[0], dict(zip(attr.indexed, args[1:], strict=True)), attr.over),
    axes=lambda attr, args: union(attr.indexed, *(without(arg.axes, attr.over) for arg in args)),
    crosses=lambda attr: union(attr.indexed, attr.over),
    linear=_FIRST,
    adjoints=_scatter_adjoints,
    singularities=Singularities(pinned="always"),
    cost=lambda node: 15 * count(term_axes(node)),
)


def indices_of(node: Node) -> dict[Axis, Node]:
    """The index for each axis that a gather reads or a scatter writes."""
    indexed = GATHER.of(node) if node.op == "gather" else SCATTER.of(node).indexed
    return dict(zip(indexed, node.args[1:], strict=True))


def earlier(axis: Axis, lag: int) -> Node:
    """The row `lag` before each, or −1 where there is none. A negative lag looks ahead."""
    rows = iota(axis)
    return _where(rows >= lag if lag > 0 else rows < axis.size + lag, rows - lag, -1.0)


def lag_of(index: Node) -> int | None:
    """The lag, if the index was made by `earlier`."""
    rows = index.args[1] if index.op == "where" else index
    if rows.op == "sub" and rows.args[0].op == "iota" and rows.args[1].op == "const" and rows.args[1].attr % 1 == 0:
        lag = int(rows.args[1].attr)
        return lag if index is earlier(rows.axes[0], lag) else None
    return None


# Linear algebra


class Square(NamedTuple):
    """The axes of a square matrix. Any others are a batch."""

    row: Axis
    column: Axis


def is_square(attr: Square | Solve, args: Arguments) -> bool:
    return attr.row != attr.column and attr.row.size == attr.column.size and _has(args[0], attr.row, attr.column)


def cholesky(x: Node, row: Axis, column: Axis) -> Node:
    """The lower Cholesky factor, read from the lower triangle. All NaN where that is not positive definite."""
    return CHOLESKY.node(Square(row, column), expand(x, [row, column]))


def _cholesky_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    """With Φ the lower triangle, diagonal halved: Φ(S + Sᵀ), where S = L⁻ᵀ Φ(Lᵀ L̄) L⁻¹ (Murray 2016)."""
    row, column = CHOLESKY.of(node)
    inner = row.fresh()
    triangle = (iota(row) > iota(column)) + 0.5 * _equal(iota(row), iota(column))
    lower = _where(triangle, adjoint, 0.0)
    product = total(rename(node, {row: inner, column: row}) * rename(lower, {row: inner}), [inner]) * triangle
    for axis in (row, column):
        product = solve_lower(node, row, column, product, axis, transposed=True)
    yield node.args[0], (product + rename(product, {row: column, column: row})) * triangle


CHOLESKY: Op[Square] = Op(
    "cholesky",
    Square,
    1,
    lambda attr, args, axes: cholesky(args[0], *attr),
    crosses=lambda attr: (attr.row, attr.column),
    requires={"its argument is a square matrix": is_square},
    adjoints=_cholesky_adjoints,
    singularities=_SELECTS,
    cost=lambda node: count(node.axes) * (CHOLESKY.of(node).column.size + 10),
)


class Solve(NamedTuple):
    row: Axis
    column: Axis
    # That of the right-hand side and of the solution.
    axis: Axis
    transposed: bool


def solve_lower(factor: Node, row: Axis, column: Axis, b: Node, axis: Axis, transposed: bool = False) -> Node:
    """The x, along `axis` like `b`, with L x = b, or Lᵀ x = b. L is the lower triangle of `factor`."""
    factor, b = expand(factor, [row, column]), expand(b, [axis])
    return SOLVE.node(Solve(row, column, axis, transposed), factor, expand(b, without(factor.axes, [row, column])))


def _sides_fit(attr: Solve, args: Arguments) -> bool:
    batch = without(args[0].axes, [attr.row, attr.column])
    return attr.axis.size == attr.row.size and _has(args[1], attr.axis, *batch)


def _solve_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    (factor, b), (row, column, axis, transposed) = node.args, SOLVE.of(node)
    b_adjoint = solve_lower(factor, row, column, adjoint, axis, not transposed)
    yield b, b_adjoint
    # The right-hand sides may lie along the factor's own axes, so they move aside.
    sides = {side: side.fresh() for side in without(node.axes, [axis, *without(factor.axes, [row, column])])}
    left, right = (node, b_adjoint) if transposed else (b_adjoint, node)
    outer = rename(left, sides | {axis: row}) * rename(right, sides | {axis: column})
    yield factor, _where(iota(row) >= iota(column), -total(outer, sides.values()), 0.0)


SOLVE: Op[Solve] = Op(
    "solve",
    Solve,
    2,
    lambda attr, args, axes: solve_lower(args[0], attr.row, attr.column, args[1], attr.axis, attr.transposed),
    axes=lambda attr, args: args[1].axes,
    crosses=lambda attr: union([attr.row, attr.column, attr.axis]),
    requires={"its factor is a square matrix": is_square, "its right-hand sides fit the factor": _sides_fit},
    linear=((1,),),
    adjoints=_solve_adjoints,
    singularities=_SELECTS,
    cost=lambda node: count(node.axes) * (SOLVE.of(node).column.size + 10),
)

# Calls of functions that are not graphs

KERNEL_ARITY = 4


class Kernel(NamedTuple):
    function: Callable[..., float]
    partial: int


def kernel(function: Callable[..., float], *operands: Operand, partial: int = -1) -> Node:
    """An elementwise call of `function(partial, a, b, c, d)`, which numba compiles. Missing operands are 0.

    It returns its value where `partial` is −1, and otherwise its derivative in that operand.
    """
    return KERNEL.node(Kernel(function, partial), *map(lift, (*operands, *[0.0] * (KERNEL_ARITY - len(operands)))))


KERNEL: Op[Kernel] = Op(
    "kernel",
    Kernel,
    KERNEL_ARITY,
    lambda attr, args, axes: kernel(attr.function, *args, partial=attr.partial),
    derivatives=lambda y, *args: [kernel(KERNEL.of(y).function, *args, partial=i) for i in range(KERNEL_ARITY)],
    singularities=_POLE,
    cost=3000,
)


class Host(NamedTuple):
    function: Callable[..., Any]
    name: str | None
    # The axes of each operand and of the result, in the order in which the function has them.
    operand_axes: tuple[Axes, ...]
    result_axes: Axes


def host_call(function: Callable[..., Any], name: str | None, operands: Sequence[Array], axes: Axes) -> Node:
    """A call of a Python function on tensors, which only the torch back end can make or differentiate.

    The user's functions have a name. Their parameters can change, so their results never count as data.
    """
    attr = Host(function, name, tuple(operand.axes for operand in operands), axes)
    return HOST.node(attr, *(operand.node for operand in operands))


HOST: Op[Host] = Op(
    "host",
    Host,
    lambda attr: len(attr.operand_axes),
    lambda attr, args, axes: HOST.node(attr, *args),
    axes=lambda attr, args: union(attr.result_axes),
    crosses=lambda attr: union(attr.result_axes, *attr.operand_axes),
    introduces=lambda attr: [f"{attr.name}()"] if attr.name else [],
    requires={
        "its operands lie on the axes that it passes": lambda attr, args: (
            not any(without(arg.axes, axes) for arg, axes in zip(args, attr.operand_axes, strict=True))
        )
    },
    singularities=Singularities(pinned="always"),
    cost=lambda node: 2_000_000,
)

ELEMENTWISE = frozenset(name for name, op in OPS.items() if op.elementwise)
FLAT = frozenset(name for name, op in OPS.items() if op.flat)
