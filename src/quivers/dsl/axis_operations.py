"""The operations that consume, move or add axes, on values that are already checked.

Before data arrive, a value with `uses` may have more axes than it shows. An operation that cannot find
its axis in one then notes what it needs, and leaves the check to the second pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from quivers import ir
from quivers.data.dataset import Reliance, object_of
from quivers.dsl.functions import REDUCTIONS, RUNNING
from quivers.dsl.labels import element, note_position
from quivers.dsl.scope import Context
from quivers.errors import CheckError, Span
from quivers.ir import Axes, Axis, Node
from quivers.ir.functions import equal, floor, stack
from quivers.ir.gradient import smooth_variables
from quivers.model.model import Requirement
from quivers.model.values import Use, Value, derived, spell
from quivers.syntax import tree as s


def expecting(value: Value, axes: Axes, required: Axes | None = None) -> Value:
    """Note that the value's exogenous names may have these axes. One that alone can supply an axis must."""
    if required is None:
        required = ir.without(axes, value.axes) if len(value.uses) == 1 else ()
    return with_uses(
        value,
        lambda use: use if use.hosted else replace(use, reduced=use.reduced + axes, required=use.required + required),
    )


def sparing(value: Value, axes: Axes) -> Value:
    """Note that something else supplies these axes."""
    return with_uses(value, lambda use: replace(use, spare=use.spare + axes))


def with_unknown_axes(value: Value) -> Value:
    keys = tuple(use.key for use in value.uses if use.key)
    return with_uses(value, lambda use: replace(use, opaque=use.opaque or keys))


def with_uses(value: Value, change: Callable[[Use], Use]) -> Value:
    return replace(value, uses=tuple(map(change, value.uses)))


def refuse_reach_along(context: Context, value: Value, axes: Axes, name: str, span: Span) -> None:
    if value.reach and context.steps and context.steps.axis in axes:
        raise CheckError(f"`{name}` would read `prev` before the first row.", span, "Give the first row with `then`.")


def renamed(value: Value, renaming: dict[Axis, Axis]) -> Value:
    return moved(value, lambda node: ir.rename(node, renaming), tuple(renaming.get(a, a) for a in value.axes))


def moved(value: Value, move: Callable[[Node], Node], axes: Axes) -> Value:
    """The same elements in other places. They are still positions or labels, if they were."""
    column = value.column and replace(value.column, positions=move(value.column.positions))
    return replace(value, node=move(value.node), axes=axes, implied=(), column=column)


def reduction(context: Context, name: str, value: Value, axes: Axes, span: Span) -> Value:
    value = value if axes and set(axes) <= set(value.axes) else value.widened()
    if not axes and len(value.axes) == 1:
        axes, value = value.axes, expecting(value, value.axes, value.axes if len(value.uses) == 1 else ())
    elif not axes and value.uses and not value.axes:
        refuse_reach_along(context, value, context.axes, name, span)
        return derived(value.node, [value if name in RUNNING else replace(with_unknown_axes(value), early=frozenset())])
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
    if name == "cumsum":
        context.builder.rely_on(axes[0].name, Reliance.SPACING, "`cumsum`", span)
    refuse_reach_along(context, value, axes, name, span)
    _refuse_by(context, name, axes, span)
    node, value = REDUCTIONS[name](value.node, axes), expecting(value, axes)
    if name in RUNNING:
        return derived(node, [value], ir.union(value.axes, axes))
    node = context.builder.reduced(node, axes)
    # It is a summary only of the data that lie on those axes.
    needs, names = context.builder.survey.needs, {axis.name for axis in axes}
    early = frozenset(key for key in value.early if names.isdisjoint(map(object_of, needs[key].axes or ())))
    return derived(node, [replace(value, early=early)], ir.union(ir.without(value.axes, axes)))


def _refuse_by(context: Context, name: str, axes: Axes, span: Span) -> None:
    """Beside a `prev`, a summary of all the rows may well be meant. Otherwise `by` would be passed over."""
    statement, steps = context.statement, context.steps
    if not (steps and steps.axis in axes and any(option.name == "by" for option in statement.options)):
        return
    has_prev = any(isinstance(part, s.Call) and part.name == "prev" for part in s.parts_of(statement.value))
    if name == "cumsum" or not has_prev:
        running, by_group = "let s : Row = (0 then prev(s)) + x [by=g]", "sum((Group[g] == Group) * x, Row)"
        example = running if name == "cumsum" else by_group
        message = f"`by` restarts only `prev` and `then`, so `{name}` would run across the groups."
        raise CheckError(message, span, f"To keep them apart, write as in `{example}`.")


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
    return with_uses(value, lambda use: replace(use, primed=True))


def listed(context: Context, items: Sequence[Value], axis: Axis | None, span: Span) -> Value:
    builder = context.builder
    axis = axis or context.axis_for(len(items))
    if builder.surveying and (known := builder.survey.objects.get(axis.name)) and known.size is None:
        known.size = len(items)
    elif axis.size != len(items) and not (builder.surveying and builder.survey.objects[axis.name].size == len(items)):
        raise CheckError(f"This list has {len(items)} items, but it lies on `{axis}`, which has {axis.size}.", span)
    builder.keep_whole((axis,), "carries a list")
    builder.rely_on(axis.name, Reliance.ARRANGEMENT, "This list", span)
    if any(axis in item.axes for item in items):
        raise CheckError(f"This list lies on `{axis}`, so its items cannot.", span)
    axes = ir.union([axis], *(item.axes for item in items))
    result = derived(stack([item.node for item in items], axis), items, axes)
    return with_uses(result, lambda use: replace(use, replaced=(*use.replaced, axis)))


def indexed(context: Context, base: Value, indices: Sequence[tuple[Value, Span]], span: Span) -> Value:
    """`base[i, j]`: each index consumes one leading axis."""
    base = base.widened()
    if len(indices) > len(base.axes) and not base.uses:
        what = f"lies on `{spell(base.axes)}`" if base.axes else "is a single number"
        count = f"{len(indices)} indices" if len(indices) > 1 else "an index"
        raise CheckError(f"This value {what}, so it cannot take {count}.", span)
    for index, place in indices[len(base.axes) :]:
        if index.text is not None:
            hint = f"Declare it, as in `data {base.uses[0].key or 'x'} : Row * Column`."
            raise CheckError(f"Nothing says which axis has the label {index.text!r}.", place, hint)
    pairs = zip(base.axes, indices, strict=False)
    positions = {axis: _positions(context, index, axis, place) for axis, (index, place) in pairs}
    values = [sparing(index, base.axes[len(indices) :]) for index, _ in indices]
    brought = ir.union(*(index.axes for index in values))
    axes = ir.union(base.axes[len(indices) :], brought)

    behind = [("object", axis.name) for axis in positions]
    for index in values[len(positions) :]:
        behind.append(("object", index.ranges) if index.ranges else ("key", index.column.key if index.column else ""))
    is_bare = len(base.uses) == 1 and not base.axes
    base = with_uses(
        base,
        lambda use: replace(
            use, behind=(*use.behind, *behind), replaced=(*use.replaced, *brought), must_index=is_bare or use.must_index
        ),
    )
    merged = derived(base.node, [base, *values])
    # Like a reduction, one fixed element is a summary of the data.
    early = merged.early if axes else frozenset()
    result = moved(base, lambda node: ir.gather(node, positions), axes)
    if not brought:
        result = replace(result, node=context.builder.reduced(result.node, tuple(positions)))
    return replace(result, uses=merged.uses, reach=merged.reach, early=early)


def _positions(context: Context, index: Value, axis: Axis, span: Span) -> Node:
    builder = context.builder
    if not (index.node.op == "iota" and index.ranges == axis.name):
        builder.keep_whole((axis,), "is indexed into")
    if index.ranges not in (None, axis.name):
        raise CheckError(f"This index runs over `{index.ranges}`, but the axis that it reads is `{axis}`.", span)
    if index.text is not None:
        return element(context, index.text, axis.name, span)
    note_position(context, index, axis.name, span)
    if index.column and not index.column.is_number and (builder.surveying or index.column.target):
        need = builder.need(index.column.key, span)
        if need.indexes not in (None, axis.name):
            raise CheckError(f"`{need.name}` indexes both `{need.indexes}` and `{axis.name}`.", span)
        need.indexes = axis.name
        return index.column.positions
    node = index.column.positions if index.column else index.node
    continuous = {site.name for site in builder.model.latents if not site.distribution.family.discrete}
    continuous |= {param.value.node.attr for param in builder.model.params}
    if found := [name for name in smooth_variables(node) if name in continuous]:
        raise CheckError(f"An index must be whole, but `{found[0]}` is continuous.", span, "Use `marginalize`.")
    if index.ranges is None:
        in_range = (node >= 0.0) & (node < axis.size) & equal(floor(node), node)
        text = f"An index into `{axis}` must be a whole number from 0 to {axis.size - 1}"
        if in_range.is_const(0) and builder.is_sized(axis):
            raise CheckError(f"{text}, not {node.attr:g}.", span)
        builder.model.requirements.append(Requirement(in_range, node, text, span))
    return node
