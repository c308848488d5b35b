"""The operations that consume, move or add axes, and the labels and positions along them.

They work on values that are already checked. Before data arrive, a value with `uses` may have more axes than it
shows. An operation that cannot find its axis in one then notes what it needs, and leaves the check to the second pass.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from quivers import ir
from quivers.data.dataset import Mention, Order, Reliance
from quivers.data.labels import place_of, show_some
from quivers.dsl.declare import Context
from quivers.errors import CheckError, DataError, Span, nearest
from quivers.ir import Axes, Axis, Node, graph
from quivers.ir.functions import equal, floor, maximum, stack, where
from quivers.ir.gradient import smooth_variables
from quivers.ir.groups import memberships, total_by_group
from quivers.ir.ops import CONST, DATA, SUM, VARIABLE
from quivers.model.exogenous import labels_key, reading_key
from quivers.model.limits import MAX_ELEMENTS, check_size
from quivers.model.model import Requirement
from quivers.model.values import LabelColumn, Use, Value, derived, spell

_EQUALITIES, _INEQUALITIES = ("==", "!="), ("<", "<=", ">", ">=")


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


def conformed(context: Context, value: Value, axes: Axes, what: str, span: Span) -> Value:
    """A value that a statement takes in, which may lack some of its axes but have no others."""
    context.builder.settle(value, axes)
    if extra := ir.without(value.axes, axes):
        statement = context.statement
        shown = f"lies on `{spell(context.axes)}`" if context.axes else "is a single number"
        wider = spell(dict.fromkeys([*context.axes, *extra]))
        fix = f"[over={wider}]" if statement.keyword == "marginalize" else f"{statement.name} : {wider}"
        hint = f"Declare `{fix}`, or index or sum over `{extra[0]}`."
        raise CheckError(f"{what} has the axis `{extra[0]}`, but `{statement.name}` {shown}.", span, hint)
    return replace(value, uses=())


def refuse_reach(context: Context, reach: int) -> None:
    if reach:
        rows = f"{reach} rows" if reach > 1 else "row"
        hint = f"Give the first {rows} with `then`, as in `{'0.0 then ' * min(reach, 3)}...`."
        raise CheckError("`prev` reaches before the first row here.", context.statement.span, hint)


def refuse_reach_along(context: Context, value: Value, axes: Axes, name: str, span: Span) -> None:
    if value.reach and context.steps and context.steps.axis in axes:
        raise CheckError(f"`{name}` would read `prev` before the first row.", span, "Give the first row with `then`.")


def renamed(value: Value, renaming: dict[Axis, Axis]) -> Value:
    return moved(value, lambda node: ir.rename(node, renaming), tuple(renaming.get(a, a) for a in value.axes))


def moved(value: Value, move: Callable[[Node], Node], axes: Axes) -> Value:
    """The same elements in other places. They are still positions or labels, if they were."""
    column = value.column and replace(value.column, positions=move(value.column.positions))
    return replace(value, node=move(value.node), axes=axes, implied=(), column=column)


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
        known.size = builder.listed_sizes[axis.name] = len(items)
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
    rows = ir.union(*(index.axes for index in values if index.column))
    return replace(result, rows=rows, uses=merged.uses, reach=merged.reach, early=early)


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
            if need.observed:
                message = f"`{need.name}` is observed on `{need.indexes}`, so it cannot index `{axis.name}` too."
                raise CheckError(message, span, f"Put what it indexes on `{need.indexes}`.")
            if not builder.surveying and reading_key(need.name, axis.name) not in builder.survey.needs:
                message = f"`{need.name}` was taken to index `{need.indexes}`, but with these data it reads `{axis}`."
                raise CheckError(message, span, "Declare the axes of what it indexes, as in `data X : A * B`.")
            return _read_again(context, index.column, axis.name, is_index=True)
        need.indexes = axis.name
        return index.column.positions
    node = index.column.positions if index.column else index.node
    continuous = {site.name for site in builder.model.latents if not site.distribution.family.discrete}
    continuous |= {VARIABLE.of(param.value.node) for param in builder.model.params}
    if found := [name for name in smooth_variables(node) if name in continuous]:
        raise CheckError(f"An index must be whole, but `{found[0]}` is continuous.", span, "Use `marginalize`.")
    if index.ranges is None:
        if not builder.surveying and not index.column and may_be_label(context, node):
            builder.model.computed_indices.setdefault(axis.name, span)
        in_range = (node >= 0.0) & (node < axis.size) & equal(floor(node), node)
        text = f"An index into `{axis}` must be a whole number from 0 to {axis.size - 1}"
        if in_range.is_const(0) and builder.is_sized(axis):
            raise CheckError(f"{text}, not {CONST.of(node):g}.", span)
        builder.model.requirements.append(Requirement(in_range, node, text, span))
    return node


def may_be_label(context: Context, node: Node) -> bool:
    """Whether a computed number comes from the user's own numbers, and not from positions or a count of comparisons."""
    builder = context.builder
    quantities = {site.name for site in builder.model.latents if not site.distribution.family.discrete}
    quantities |= {VARIABLE.of(param.value.node) for param in builder.model.params}
    # A column of labels holds positions, and has its labels in a node of their own.
    coded = {key for key, each in builder.labels.items() if each.are_numbers or each.are_text}
    quantities |= (builder.survey.needs.keys() - coded) | set(map(labels_key, coded))
    parts, seen, has_positions = [node], {node}, False
    for part in parts:
        if part in builder.quantities or (part.op in ("data", "variable") and part.attr in quantities):
            return True
        has_positions |= not part.args and part.op != "const"
        # What only selects or compares does not pass on its own numbers.
        sources = {"gather": part.args[:1], "where": part.args[1:], "lt": (), "le": (), "eq": ()}.get(
            part.op, part.args
        )
        parts += [each for each in sources if each not in seen]
        seen.update(sources)
    return len(parts) > 1 and not has_positions and any(part.op == "const" for part in parts)


def _read_again(context: Context, column: LabelColumn, name: str, is_index: bool) -> Node:
    """The column's positions in a second object, where its labels are looked up afresh."""
    if context.builder.surveying:
        others = context.builder.survey.needs[column.key].other_objects
        others[name] = is_index or others.get(name, False)
        return column.positions

    def moved_over(node: Node) -> Node:
        is_column = node.op == "data" and DATA.of(node) == column.key
        return ir.data(reading_key(column.key, name), node.axes) if is_column else node

    return graph.rewrite([column.positions], moved_over)[0]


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
    # The `g` of `X @ b[g]` has already left the summed axis to `b`, so it is free to lie on the rows of `X`.
    rows = ir.without(left.axes, [own])
    right = with_uses(right, lambda use: use if first in use.spare else replace(use, spare=use.spare + rows))
    sides = [left, expecting(right, (first,))]
    axes = ir.union(rows, ir.without(right.axes, [first]))
    summed = by_group(context, ir.total(product, [inner]), product)
    return derived(context.builder.reduced(summed, (first,), is_total=True), sides, axes)


def by_group(context: Context, result: Node, argument: Node) -> Node:
    """The result of a reduction, in which each sum of the argument that is a total by group has become a scatter."""
    model = context.builder.model
    stepped, indices = {steps.axis for steps, _ in model.lags.values()}, {site.name for site in model.of_kind("index")}

    def may_gather(node: Node, axis: Axis) -> bool:
        return axis not in stepped and indices.isdisjoint(node.free)

    def scattered(node: Node) -> Node:
        found = total_by_group(node.args[0], SUM.of(node), may_gather) if node.op == "sum" else None
        return node if found is None else found

    if len(argument.axes) < 2:
        return result
    return graph.rewrite([result], scattered, lambda node: node is not argument)[0]


def check_elements(value: Value, span: Span) -> None:
    """Rows that are compared with groups may be on their way to a total, which never lays them against each other."""
    is_large = ir.count(value.axes) > MAX_ELEMENTS
    check_size(
        ir.without(value.axes, [each.group for each in memberships(value.node)]) if is_large else value.axes, span
    )


def _summed_axis(context: Context, left: Value, right: Value) -> Axis:
    """The first, unless it holds the statement's or an index's rows, and `@` can only be meant for each row."""
    first, *others = right.axes
    is_previous_row = right.reach and context.steps and first == context.steps.axis and first not in left.axes
    if others and is_previous_row:  # `A @ prev(y)`
        return others[0]
    is_by_row = first in context.axes or first in right.rows
    if len(others) == 1 and is_by_row and others[0] not in context.axes and set(left.axes) == {*right.axes}:
        return others[0] if first.name != others[0].name else first  # `X @ b[g]`
    return first


def previous(context: Context, value: Value, lag: int, span: Span) -> Value:
    steps = context.stepping("prev", span)
    value = value if steps.axis in value.axes else value.widened()
    if steps.axis not in value.axes and not value.uses:
        hint = "It follows the block's `over` axis, or else the statement's last. Name another with `[along=Axis]`."
        raise CheckError(
            f"`prev` steps along `{steps.axis}`, but its argument lies on `{spell(value.axes)}`.", span, hint
        )
    context.builder.rely_on(steps.axis.name, Reliance.SPACING, "`prev`", span)
    if context.builder.surveying:
        context.builder.survey.objects[steps.axis.name].has_lags = True
        if value.column:
            context.builder.need(value.column.key, span).is_lagged = True
    rows = maximum(steps.earlier(lag), 0.0)
    context.builder.model.lags[rows] = steps, lag
    shifted = moved(expecting(value, (steps.axis,)), lambda node: ir.gather(node, {steps.axis: rows}), value.axes)
    return replace(shifted, reach=value.reach + lag, early=frozenset())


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


def as_number(context: Context, value: Value, span: Span, keeps_positions: bool = False) -> Value:
    """`keeps_positions` if it is only named or handed on, and not computed with."""
    if value.text is not None:
        hint = f'Compare it with a column, as in `g == "{value.text}"`, or index by it, as in `b["{value.text}"]`.'
        raise CheckError("A label in quotes is not a number.", span, hint)
    if value.column and value.column.is_text:
        hint = f'To single out one label, write as in `{value.column.key} == "…"`.'
        raise DataError(f"`{value.column.key}` holds text labels, so it can only be an index.", span, hint)
    if value.ranges and not keeps_positions:
        # A summed-out index picks among the elements, whatever lies between them.
        reliance = Reliance.ARRANGEMENT if value.node.free else Reliance.SPACING
        context.builder.rely_on(value.ranges, reliance, "Arithmetic on positions", span)
        if context.builder.surveying and value.node.op == "iota":
            target = context.builder.survey.objects[value.ranges]
            target.counted_at = target.counted_at or span
    return value


def operand(context: Context, op: str, value: Value, other: Value, span: Span) -> Node:
    """One side of a binary operator. Beside positions in its object or a text, a column gives positions."""
    builder, column, is_comparison = context.builder, value.column, op in (*_EQUALITIES, *_INEQUALITIES)
    if value.text is not None and is_comparison and (other.column or other.ranges):
        if other.ranges:
            return element(context, value.text, other.ranges, span)
        assert other.column
        return _in_column(context, op, value.text, other.column.key, span)
    if column and other.text is not None and is_comparison:
        return column.positions
    if column and other.ranges:
        if builder.surveying and op in _EQUALITIES and not other.node.free and not column.is_number:
            builder.need(column.key, span).compared_with = other.ranges
            target = builder.survey.objects[other.ranges]
            # Beside an object that has only a size, an index into another is the number that the user wrote.
            if target.labels or target.size is None:
                _read_again(context, column, other.ranges, is_index=False)
        if column.target == other.ranges:
            return column.positions
        if reading_key(column.key, other.ranges) in builder.labels:
            return _read_again(context, column, other.ranges, is_index=False)
    if value.ranges and is_comparison:
        if op in _INEQUALITIES:
            builder.rely_on(value.ranges, Reliance.ARRANGEMENT, f"`{op}`", span)
        note_position(context, other, value.ranges, span)
        return value.node
    return as_number(context, value, span).node


def element(context: Context, text: str, name: str, span: Span) -> Node:
    """The position of the element that a text names."""
    builder = context.builder
    if labels := builder.survey.objects[name].labels:
        if (place := place_of(text, labels)) is None:
            hint = nearest(text, map(str, labels)) or f"Its elements are {show_some(labels)}."
            raise CheckError(f"`{name}` has no element {text!r}.", span, hint)
        return ir.const(place)
    builder.mention(name, text, span)
    return _resolved(context, name, text, span)


def note_position(context: Context, value: Value, name: str, span: Span) -> None:
    """A number that is written out singles out an element by its position."""
    if value.node.op == "const" and value.text is None and CONST.of(value.node).is_integer():
        context.builder.mention(name, int(CONST.of(value.node)), span)


def _in_column(context: Context, op: str, text: str, key: str, span: Span) -> Node:
    if context.builder.surveying:
        need = context.builder.need(key, span)
        need.mentions += (Mention(text, span),)
        if op in _INEQUALITIES:
            need.order = Order(Reliance.ORDER, f"`{op}`", span)
    return _resolved(context, key, text, span)


def _resolved(context: Context, owner: str, text: str, span: Span) -> Node:
    if context.builder.surveying:
        return ir.data(f'"{text}" of {owner}')
    if (owner, text) not in context.builder.texts:
        hint = f'Name the elements, as in `object Arm : FinSet ["{text}", …]`, and index by them.'
        raise DataError(f"Nothing gives `{owner}` the label {text!r}.", span, hint)
    return ir.const(context.builder.texts[owner, text])
