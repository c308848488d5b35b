"""The nodes that work across an axis: reductions, indexing, linear algebra and foreign calls."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from quivers.ir.nodes import Array, Axes, Axis, Node, Operand, apply, count, iota, lift, make, union, without

KERNEL_ARITY = 4


def expand(x: Node, axes: Iterable[Axis]) -> Node:
    """`x`, repeated along the axes that it lacks."""
    wider = union(x.axes, axes)
    return x if wider == x.axes else make("expand", (x,), None, wider)


def reduce(op: str, x: Node, axes: Iterable[Axis]) -> Node:
    """The "sum", "max" or "logsumexp" over the axes, counting those along which `x` is constant."""
    over = union(axes)
    repeats = count(without(over, x.axes))
    present = tuple(axis for axis in over if axis in x.axes)
    result = make(op, (x,), present, without(x.axes, present)) if present else x
    return result * repeats if op == "sum" else result + math.log(repeats) if op == "logsumexp" else result


def total(x: Node, axes: Iterable[Axis]) -> Node:
    return reduce("sum", x, axes)


def cumsum(x: Node, axis: Axis, reverse: bool = False) -> Node:
    x = expand(x, [axis])
    return make("cumsum", (x,), (axis, reverse), x.axes)


def earlier(axis: Axis, lag: int) -> Node:
    """The row `lag` before each, or −1 where there is none. A negative lag looks ahead."""
    rows = iota(axis)
    return apply("where", rows >= lag if lag > 0 else rows < axis.size + lag, rows - lag, -1.0)


def lag_of(index: Node) -> int | None:
    """The lag, if the index was made by `earlier`."""
    rows = index.args[1] if index.op == "where" else index
    if rows.op == "sub" and rows.args[0].op == "iota" and rows.args[1].op == "const" and rows.args[1].attr % 1 == 0:
        lag = int(rows.args[1].attr)
        return lag if index is earlier(rows.axes[0], lag) else None
    return None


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
    keys = union(wanted)
    axes = union(without(x.axes, keys), *(at.axes for at in wanted.values()))
    return make("gather", (x, *(wanted[axis] for axis in keys)), keys, axes)


def rename(x: Node, renaming: Mapping[Axis, Axis]) -> Node:
    return gather(x, {old: iota(new) for old, new in renaming.items()})


def scatter(x: Node, indices: Mapping[Axis, Node], over: Iterable[Axis]) -> Node:
    """Sum `x` over the axes `over`, each term going to the position that `indices` give. The transpose of `gather`."""
    over = union(over)
    index_axes = union(*(at.axes for at in indices.values()))
    sources = {
        at.axes[0]: axis
        for axis, at in indices.items()
        if at.op == "iota" and at.axes[0] in over and at.axes[0].size == axis.size
    }
    if len(sources) == len(indices):
        return rename(total(x, without(over, sources)), sources)
    if not set(index_axes) & set(over):
        result = total(x, over)
        for axis, at in indices.items():
            result = apply("where", apply("eq", iota(axis), at), result, 0.0)
        return result
    keys = union(indices)
    axes = union(without(union(x.axes, index_axes), over), keys)
    return make("scatter", (x, *(indices[axis] for axis in keys)), (keys, over), axes)


def indices_of(node: Node) -> dict[Axis, Node]:
    """The index for each axis that a gather reads or a scatter writes."""
    return dict(zip(node.attr if node.op == "gather" else node.attr[0], node.args[1:], strict=True))


def cholesky(x: Node, row: Axis, column: Axis) -> Node:
    """The lower Cholesky factor, read from the lower triangle. All NaN where that is not positive definite."""
    x = expand(x, [row, column])
    return make("cholesky", (x,), (row, column), x.axes)


def solve_lower(factor: Node, row: Axis, column: Axis, b: Node, axis: Axis, transposed: bool = False) -> Node:
    """The x, along `axis` like `b`, with L x = b, or Lᵀ x = b. L is the lower triangle of `factor`."""
    factor, b = expand(factor, [row, column]), expand(b, [axis])
    batch = without(factor.axes, [row, column])
    return make("solve", (factor, expand(b, batch)), (row, column, axis, transposed), union(b.axes, batch))


def kernel(function: Callable[..., float], *operands: Operand, partial: int = -1) -> Node:
    """An elementwise call of `function(partial, a, b, c, d)`, which numba compiles. Missing operands are 0.

    It returns its value where `partial` is −1, and otherwise its derivative in that operand.
    """
    args = tuple(map(lift, (*operands, *[0.0] * (KERNEL_ARITY - len(operands)))))
    return make("kernel", args, (function, partial), union(*(arg.axes for arg in args)))


def host_call(function: Callable[..., Any], name: str | None, operands: Sequence[Array], axes: Axes) -> Node:
    """A call of a Python function on tensors, which only the torch lowering can make.

    The user's functions have a name. Their parameters can change, so their results never count as data.
    """
    args = tuple(operand.node for operand in operands)
    free = frozenset([f"{name}()"] if name else []).union(*(arg.free for arg in args))
    return make("host", args, (function, name, tuple(operand.axes for operand in operands), axes), union(axes), free)


def crossed_axes(node: Node) -> Axes:
    """The axes along which `node` reads or writes other positions than its own."""
    match node.op:
        case "sum" | "max" | "logsumexp" | "gather" | "cholesky":
            return node.attr
        case "scatter":
            return union(*node.attr)
        case "cumsum":
            return node.attr[:1]
        case "scan":
            return node.attr[1:2]
        case "solve":
            return union(node.attr[:3])
        case "host":
            return union(node.axes, *node.attr[2])
    return ()
