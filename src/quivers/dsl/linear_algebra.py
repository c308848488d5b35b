"""`@`, `cholesky` and the triangular solves, on values that are already checked."""

from __future__ import annotations

from dataclasses import replace

from quivers import ir
from quivers.dsl.axis_operations import expecting, refuse_reach_along, sparing, with_unknown_axes, with_uses
from quivers.dsl.scope import Context
from quivers.errors import CheckError, Span
from quivers.ir import Axes, Axis
from quivers.model.values import Value, derived, spell


def contracted(context: Context, left: Value, right: Value, span: Span) -> Value:
    """`left @ right`: the sum over the first axis of `right` and the same object on `left`."""
    left, right = left.widened(), right.widened()
    if right.axes:
        first = _summed_axis(context, left, right)
    elif right.uses and left.axes:
        first = replace(left.axes[-1], copy=0)
    elif right.uses and left.uses:
        return derived(left.node * right.node, [with_unknown_axes(left), with_unknown_axes(right)])
    else:
        raise CheckError("`@` needs an axis to sum over, but one side is a single number.", span, "Use `*`.")
    matching = sorted(axis for axis in left.axes if axis.name == first.name)
    if not matching and not left.uses:
        shared = [axis for axis in right.axes if axis in left.axes]
        hint = f"To sum over `{shared[0]}`, write `sum(a * b, {shared[0]})`." if shared else None
        raise CheckError(f"`@` sums over `{first}`, but its left side lies on `{spell(left.axes)}`.", span, hint)
    own = matching[-1] if matching else first
    inner = first.fresh()
    product = ir.rename(left.node, {own: inner}) * ir.rename(right.node, {first: inner})
    # Where no copy is in the way, summing over the axis itself saves moving either side.
    if own not in ir.without(right.axes, [first]) and own == first:
        inner, product = first, left.node * right.node
    elif own not in right.axes:
        inner, product = own, left.node * ir.rename(right.node, {first: own})
    refuse_reach_along(context, derived(product, [left, right]), (first,), "@", span)
    left = sparing(expecting(expecting(left, (own,)), (own.primed(),), ()), ir.without(right.axes, [first]))
    if not right.axes and len(right.uses) == 1:
        right = with_uses(right, lambda use: replace(use, leading=use.leading or (first,)))
    sides = [left, sparing(expecting(right, (first,)), ir.without(left.axes, [own]))]
    axes = ir.union(ir.without(left.axes, [own]), ir.without(right.axes, [first]))
    return derived(context.builder.reduced(ir.total(product, [inner]), (first,)), sides, axes)


def _summed_axis(context: Context, left: Value, right: Value) -> Axis:
    """The first, unless it holds the statement's own rows and `@` can only be meant for each row."""
    first, *others = right.axes
    is_previous_row = right.reach and context.steps and first == context.steps.axis and first not in left.axes
    if others and is_previous_row:  # `A @ prev(y)`
        return others[0]
    if len(others) == 1 and first in context.axes and others[0] not in context.axes and set(left.axes) == {*right.axes}:
        return others[0] if first.name != others[0].name else first  # `X @ b[g]`
    return first


def square_axes(value: Value, name: str, span: Span) -> Axes:
    """The rows and columns of a square matrix, or nothing if the data have yet to show them."""
    squares = [(a, b) for n, a in enumerate(value.axes) for b in value.axes[n + 1 :] if a.name == b.name]
    if squares:
        return squares[-1]
    if value.uses:
        return (replace(value.axes[-1], copy=0), value.axes[-1].primed()) if value.axes else ()
    hint = "A square matrix lies on an axis and its copy, such as `A * A'`."
    raise CheckError(f"`{name}` needs a square matrix, but its argument lies on `{spell(value.axes)}`.", span, hint)


def cholesky(value: Value, span: Span) -> Value:
    value = value.widened()
    square = square_axes(value, "cholesky", span)
    if not square:
        return derived(value.node, [value])
    axes = (*ir.union(ir.without(value.axes, square)), *square)
    return derived(ir.cholesky(value.node, *square), [expecting(value, square)], axes)


def solved(name: str, matrix: Value, right: Value, span: Span) -> Value:
    """The x with `matrix @ x` equal to `right`, reading one triangle of the matrix."""
    matrix, right = matrix.widened(), right.widened()
    square = square_axes(matrix, name, span)
    if not square and right.axes:
        square = (replace(right.axes[0], copy=0), right.axes[0].primed())
    if not square:
        return derived(matrix.node * right.node, [matrix, right])
    along = next((axis for axis in right.axes if axis.name == square[0].name), square[0] if right.uses else None)
    if along is None:
        raise CheckError(
            f"`{name}` solves along `{square[0]}`, but its right side lies on `{spell(right.axes)}`.", span
        )
    upper = name == "solve_upper"
    row, column = square[::-1] if upper else square
    node = ir.solve_lower(matrix.node, row, column, right.node, along, transposed=upper)
    axes = ir.union(ir.without(matrix.axes, square), right.axes, [along])
    return derived(node, [expecting(matrix, square), expecting(right, (along,))], axes)
