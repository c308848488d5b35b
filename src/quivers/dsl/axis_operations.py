"""The operations that consume, move or add axes, on values that are already checked.

Before data arrive, a value with `uses` may have more axes than it shows. An operation that cannot find
its axis in one then notes what it needs, and leaves the check to the second pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from quivers import ir
from quivers.dsl.scope import Context
from quivers.errors import CheckError, Span
from quivers.ir import Axes, Axis, Node, graph
from quivers.ir.functions import equal, floor, maximum, softmax, stack, where
from quivers.ir.gradient import FLAT
from quivers.model.sites import Requirement
from quivers.model.values import Value, derived, spell

REDUCTIONS: dict[str, Callable[[Node, Axes], Node]] = {
    "sum": ir.total,
    "mean": lambda x, axes: ir.total(x, axes) / ir.count(axes),
    "max": lambda x, axes: ir.reduce("max", x, axes),
    "min": lambda x, axes: -ir.reduce("max", -x, axes),
    "logsumexp": lambda x, axes: ir.reduce("logsumexp", x, axes),
    "softmax": softmax,
    "cumsum": lambda x, axes: ir.cumsum(x, axes[0]),
}
_KEEP_AXES = ("softmax", "cumsum")


def expecting(value: Value, axes: Axes, required: Axes | None = None) -> Value:
    """Note that the value's exogenous names may have these axes. One that alone can supply an axis must."""
    if required is None:
        required = ir.without(axes, value.axes) if len(value.uses) == 1 else ()
    uses = (replace(use, reduced=use.reduced + axes, required=use.required + required) for use in value.uses)
    return replace(value, uses=tuple(uses))


def with_unknown_axes(value: Value) -> Value:
    return replace(value, uses=tuple(replace(use, opaque=True) for use in value.uses))


def renamed(value: Value, renaming: dict[Axis, Axis]) -> Value:
    return moved(value, lambda node: ir.rename(node, renaming), tuple(renaming.get(a, a) for a in value.axes))


def moved(value: Value, move: Callable[[Node], Node], axes: Axes) -> Value:
    """The same elements in other places. They are still positions or labels, if they were."""
    column = value.column and replace(value.column, positions=move(value.column.positions))
    return replace(value, node=move(value.node), axes=axes, implied=(), column=column)


def reduction(name: str, value: Value, axes: Axes, span: Span) -> Value:
    value = value if axes and set(axes) <= set(value.axes) else value.widened()
    if not axes and len(value.axes) == 1:
        axes, value = value.axes, expecting(value, value.axes, value.axes if len(value.uses) == 1 else ())
    elif not axes and value.uses and not value.axes:
        return derived(value.node, [value if name in _KEEP_AXES else with_unknown_axes(value)])
    elif not axes and value.axes:
        hint = f"Say which, as in `{name}(..., {value.axes[-1]})`."
        raise CheckError(f"`{name}` needs an axis, because its argument lies on `{spell(value.axes)}`.", span, hint)
    elif not axes:
        raise CheckError(f"`{name}` needs an axis to work along, but its argument is a single number.", span)
    if not value.uses and (absent := ir.without(axes, value.axes)):
        raise CheckError(
            f"The argument of `{name}` lies on `{spell(value.axes)}`, and has no axis `{absent[0]}`.", span
        )
    if name == "cumsum" and len(axes) > 1:
        raise CheckError("`cumsum` works along one axis.", span)
    if value.reach:
        raise CheckError(f"`{name}` would read `prev` before the first row.", span, "Give the first row with `then`.")
    kept = ir.union(value.axes, axes) if name in _KEEP_AXES else ir.union(ir.without(value.axes, axes))
    return derived(REDUCTIONS[name](value.node, axes), [expecting(value, axes)], kept)


def prime(value: Value, span: Span) -> Value:
    """Move a vector onto its axis's copy, or transpose a square matrix."""
    value = value.widened()
    axes = value.axes
    if len(axes) == 2 and axes[0].name == axes[1].name:
        return replace(renamed(value, dict(zip(axes, axes[::-1], strict=True))), axes=axes)
    if len(axes) == 1 and axes[0].copy == 0:
        value = renamed(value, {axes[0]: axes[0].primed()})
    elif axes or not value.uses:
        hint = f"To move its first axis, index it: `x[{axes[0].name}']`." if len(axes) > 1 else None
        raise CheckError(f"`'` needs one unprimed axis or a square matrix, not `{spell(axes)}`.", span, hint)
    return replace(value, uses=tuple(replace(use, primed=True) for use in value.uses))


def listed(context: Context, items: Sequence[Value], axis: Axis | None, span: Span) -> Value:
    builder = context.builder
    axis = axis or context.axis_for(len(items))
    if builder.surveying and (known := builder.survey.objects.get(axis.name)) and known.size is None:
        known.size = len(items)
    elif axis.size != len(items) and not (builder.surveying and builder.survey.objects[axis.name].size == len(items)):
        raise CheckError(f"This list has {len(items)} items, but it lies on `{axis}`, which has {axis.size}.", span)
    builder.keep_whole((axis,), "carries a list")
    if any(axis in item.axes for item in items):
        raise CheckError(f"This list lies on `{axis}`, so its items cannot.", span)
    axes = ir.union([axis], *(item.axes for item in items))
    result = derived(stack([item.node for item in items], axis), items, axes)
    return replace(result, uses=tuple(replace(use, replaced=(*use.replaced, axis)) for use in result.uses))


def indexed(context: Context, base: Value, indices: Sequence[tuple[Value, Span]], span: Span) -> Value:
    """`base[i, j]`: each index consumes one leading axis."""
    base = base.widened()
    if len(indices) > len(base.axes) and not base.uses:
        what = f"lies on `{spell(base.axes)}`" if base.axes else "is a single number"
        count = f"{len(indices)} indices" if len(indices) > 1 else "an index"
        raise CheckError(f"This value {what}, so it cannot take {count}.", span)
    pairs = zip(base.axes, indices, strict=False)
    positions = {axis: _positions(context, index, axis, place) for axis, (index, place) in pairs}
    values = [index for index, _ in indices]
    brought = ir.union(*(index.axes for index in values))
    axes = ir.union(base.axes[len(indices) :], brought)

    behind = [("object", axis.name) for axis in positions]
    for index in values[len(positions) :]:
        behind.append(("object", index.ranges) if index.ranges else ("key", index.column.key if index.column else ""))
    is_bare = len(base.uses) == 1 and not base.axes
    uses = [
        replace(use, behind=(*behind, *use.behind), replaced=(*use.replaced, *brought), must_index=is_bare)
        for use in base.uses
    ]
    merged = derived(base.node, [replace(base, uses=tuple(uses)), *values])
    return replace(moved(base, lambda node: ir.gather(node, positions), axes), uses=merged.uses, reach=merged.reach)


def _positions(context: Context, index: Value, axis: Axis, span: Span) -> Node:
    builder = context.builder
    if not (index.node.op == "iota" and index.ranges == axis.name):
        builder.keep_whole((axis,), "is indexed into")
    if index.ranges not in (None, axis.name):
        raise CheckError(f"This index runs over `{index.ranges}`, but the axis that it reads is `{axis}`.", span)
    if index.column and not index.column.is_number:
        need = builder.need(index.column.key, span)
        if need.indexes not in (None, axis.name):
            raise CheckError(f"`{need.name}` indexes both `{need.indexes}` and `{axis.name}`.", span)
        need.indexes = axis.name
        return index.column.positions
    node = index.node
    continuous = {site.name for site in builder.model.latents if not site.distribution.family.discrete}
    continuous |= {param.value.node.attr for param in builder.model.params}
    smooth = graph.walk([node], lambda part: part.free and part.op not in FLAT)
    if found := [part.attr for part in smooth if part.op == "variable" and part.attr in continuous]:
        raise CheckError(f"An index must be whole, but `{found[0]}` is continuous.", span, "Use `marginalize`.")
    if index.ranges is None:
        in_range = (node >= 0.0) & (node < axis.size) & equal(floor(node), node)
        text = f"An index into `{axis}` must be a whole number from 0 to {axis.size - 1}"
        is_sized = not builder.surveying or builder.survey.objects[axis.name].size is not None
        if in_range.is_const(0) and is_sized:
            raise CheckError(f"{text}, not {node.attr:g}.", span)
        builder.model.requirements.append(Requirement(in_range, node, text, span))
    return node


def contracted(left: Value, right: Value, span: Span) -> Value:
    """`left @ right`: the sum over the first axis of `right` and the same object on `left`."""
    left, right = left.widened(), right.widened()
    if right.axes:
        first = right.axes[0]
    elif right.uses and left.axes:
        first = replace(left.axes[-1], copy=0)
    elif right.uses and left.uses:
        return derived(left.node * right.node, [with_unknown_axes(left), with_unknown_axes(right)])
    else:
        raise CheckError("`@` needs an axis to sum over, but one side is a single number.", span, "Use `*`.")
    matching = sorted(axis for axis in left.axes if axis.name == first.name)
    if not matching and not left.uses:
        raise CheckError(f"`@` sums over `{first}`, but its left side lies on `{spell(left.axes)}`.", span)
    own = matching[-1] if matching else first
    inner = first.fresh()
    product = ir.rename(left.node, {own: inner}) * ir.rename(right.node, {first: inner})
    # Where no copy is in the way, summing over the axis itself saves moving either side.
    if own not in ir.without(right.axes, [first]) and own == first:
        inner, product = first, left.node * right.node
    elif own not in right.axes:
        inner, product = own, left.node * ir.rename(right.node, {first: own})
    sides = [expecting(expecting(left, (own,)), (own.primed(),), ()), expecting(right, (first,))]
    axes = ir.union(ir.without(left.axes, [own]), ir.without(right.axes, [first]))
    return derived(ir.total(product, [inner]), sides, axes)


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


def previous(context: Context, value: Value, lag: int, span: Span) -> Value:
    steps = context.stepping("prev", span)
    value = value if steps.axis in value.axes else value.widened()
    if steps.axis not in value.axes and not value.uses:
        raise CheckError(f"`prev` steps along `{steps.axis}`, but its argument lies on `{spell(value.axes)}`.", span)
    rows = maximum(steps.earlier(lag), 0.0)
    context.builder.model.lags[rows] = steps, lag
    shifted = moved(expecting(value, (steps.axis,)), lambda node: ir.gather(node, {steps.axis: rows}), value.axes)
    return replace(shifted, reach=value.reach + lag)


def sequenced(context: Context, items: Sequence[Value], span: Span) -> Value:
    """`a then b then c`: each item for one row, and the last for all the rest."""
    steps = context.stepping("then", span)
    node = items[-1].node
    for row, item in reversed(list(enumerate(items[:-1]))):
        node = where(equal(steps.rank, float(row)), item.node, node)
    undefined = [row + 1 for row, item in enumerate(items[:-1]) if item.reach > row]
    reach = items[-1].reach if items[-1].reach >= len(items) else max(undefined, default=0)
    result = derived(node, items)
    return replace(result, axes=ir.union(result.axes, [steps.axis]), reach=reach)
