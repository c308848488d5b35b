"""What recurrences mean: `prev` at one lag or a window of them, a flat start, and `let`s that step together."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from quivers import ir
from quivers.dsl.axes import expecting, moved, previous, with_uses
from quivers.dsl.declare import Context
from quivers.errors import CheckError, Span
from quivers.ir import Axes, Axis, Node, graph
from quivers.ir.constants import written_values
from quivers.ir.functions import floor, maximum, where
from quivers.model.model import Steps
from quivers.model.values import Value, derived, spell
from quivers.syntax import tree as s

_LONGEST_LAG = 2**31 - 1


def lagged(context: Context, value: Value, lags: Value, before: Value | None, span: Span, lag_span: Span) -> Value:
    """`prev(value, lags, before)`. The axes of the lags come first, where `@` sums over them."""
    steps = context.stepping("prev", span)
    longest = _longest(lags, steps.axis, lag_span)
    if not lags.axes:
        index, result = steps.earlier(longest), previous(context, value, longest, span)
    else:
        index = steps.window(ir.expand(lags.node, lags.axes))
        result = _window(context, value, index, lags.axes, longest, span)
    if before is None:
        return result
    if not value.reach:
        result = replace(result, reach=0)
    filled = derived(where(index < 0.0, before.node, result.node), [result, before])
    return replace(filled, axes=(*lags.axes, *ir.without(ir.union(filled.axes, [steps.axis]), lags.axes)))


def _longest(lags: Value, axis: Axis, span: Span) -> int:
    hint = "For a window of lags, declare an object and write as in `prev(x, Lag + 1)`."
    if lags.node.free or lags.uses or any(node.op in ("data", "host") for node in graph.walk([lags.node])):
        raise CheckError("The lag of `prev` must be written as a whole number from 1.", span, hint)
    if axis in lags.axes:
        hint = f"For all the earlier rows, write `prev(x, {axis}' + 1, 0)`."
        raise CheckError(f"The lag of `prev` cannot vary along `{axis}`, which it steps along.", span, hint)
    values = written_values(lags.node)
    if not ((values >= 1) & (values <= _LONGEST_LAG) & (values == values.round())).all():
        hint = "Positions count from 0, so write as in `prev(x, Lag + 1)`."
        raise CheckError(
            "The lag of `prev` must be written as a whole number from 1.", span, hint if lags.axes else None
        )
    return int(values.max())


def _window(context: Context, value: Value, index: Node, axes: Axes, longest: int, span: Span) -> Value:
    builder, steps = context.builder, context.stepping("prev", span)
    # The longest lag alone makes the same demands of the value, and of the order of the rows.
    furthest = previous(context, value, longest, span)
    if shared := [axis for axis in axes if axis in furthest.axes]:
        hint = f"Put the lags on another object, or on the copy `{shared[0]}'`."
        raise CheckError(f"The lags lie on `{shared[0]}`, and so does the argument of `prev`.", span, hint)
    indices = [site.value.node for site in builder.model.of_kind("index")]
    if context.statement.keyword == "marginalize":
        indices += [own.node for own in context.own.values()]
    if any(steps.axis in each.axes and each.free <= value.node.free for each in indices):
        hint = "Read each lag by itself, as in `prev(z)` and `prev(z, 2)`."
        raise CheckError("A window cannot read a summed-out index.", span, hint)
    builder.keep_whole(tuple(axis for axis in axes if axis.name != steps.axis.name), "holds the lags of a `prev`")
    rows = maximum(index, 0.0)
    builder.model.lags[rows] = steps, longest
    window = moved(expecting(value, (steps.axis,)), lambda node: ir.gather(node, {steps.axis: rows}), value.axes)
    window = with_uses(window, lambda use: replace(use, replaced=(*use.replaced, *axes)))
    return replace(window, axes=(*axes, *furthest.axes), reach=furthest.reach, early=furthest.early)


def flat_rows(context: Context, reach: int, batch_axes: Axes) -> Node:
    """The rows that `Flat() then D(..)` leaves flat: those on which `D` would read before the start."""
    start = context.statement.start
    assert start is not None
    if start.name != "Flat" or start.arguments or start.keywords:
        hint = "Give the first rows other arguments instead, as in `Normal(0.0 then prev(x), 10.0 then scale)`."
        raise CheckError("Only `Flat()` can come before a distribution's `then`.", start.span, hint)
    steps = context.stepping("then", start.span)
    if not reach:
        hint = "It covers the rows on which `prev` reaches before the start, as in `Flat() then Normal(prev(x), 1.0)`."
        raise CheckError("`Flat()` has no first rows to cover here.", start.span, hint)
    if steps.axis not in batch_axes:
        raise CheckError(
            f"The values along `{steps.axis}` are drawn together, so the first cannot be flat.", start.span
        )
    return steps.rank < float(reach)


def needed_lets(context: Context, below: Sequence[s.Statement]) -> list[s.Statement]:
    """The `let`s further down that the statement reads, directly or through each other."""
    statement, scope = context.statement, context.scope
    if not any(
        name in scope.statements and name not in scope.values for name in s.names_in(statement.value) - {statement.name}
    ):
        return []
    later = {other.name: other for other in below if other.keyword == "let" and other.name not in scope.values}
    later.pop(statement.name, None)
    found = [statement]
    for member in found:
        found += [later.pop(name) for name in s.names_in(member.value) & later.keys()]
    return [other for other in below if other in found]


def step_together(members: Sequence[Context], steps: Steps, check: Callable[[Context], Value]) -> dict[str, Value]:
    """The values of `let`s that may read each other's `prev`, in one recurrence. `check` gives one statement's."""
    first = members[0]
    state = _State.of(_carried(members, steps), steps.axis)
    own = {name: Value(state.part(name), axes) for name, axes in state.axes.items()}
    scope = replace(first.scope, values=dict(first.scope.values))
    values: dict[str, Value] = {}
    requirements = first.builder.model.requirements
    before = len(requirements)
    for member in members:
        name = member.statement.name
        scope.values[name] = values[name] = check(replace(member, scope=scope, own=own))
    if not any(state.variable.free <= value.node.free for value in values.values()):
        return values
    for member in members:
        if member.statement.name in own:
            _check_carried(member, values[member.statement.name], own[member.statement.name].axes, steps)
    try:
        solved = ir.recur(state.packed(values), state.variable, steps.axis)
    except graph.CrossesAxis:
        name = first.statement.name
        hint = f"Apply `prev` to `{name}` itself, and compute with the result."
        message = f"`{name}` reads its own later rows, or a `prev` in a `prev`."
        raise CheckError(message, first.statement.span, hint) from None
    for place, each in enumerate(requirements[before:], before):  # An index may read the recurrence's own past.
        holds, shown = graph.substitute([each.holds, each.value], {state.variable: solved})
        requirements[place] = replace(each, holds=holds, value=shown)
    if len(values) == 1:
        return {name: replace(value, node=solved) for name, value in values.items()}
    # Each reads the state only at earlier rows, so simulation can compute it before the others in its row.
    nodes = graph.substitute([value.node for value in values.values()], {state.variable: solved})
    return {name: replace(value, node=node) for (name, value), node in zip(values.items(), nodes, strict=True)}


def _carried(members: Sequence[Context], steps: Steps) -> dict[str, Axes]:
    """The members whose earlier rows are read. One that declares no axes is taken to have those of the first."""
    calls = (part for member in members for part in s.parts_of(member.statement.value) if isinstance(part, s.Call))
    in_prev = {name for call in calls if call.name == "prev" for name in s.names_in(call)}
    carried: dict[str, Axes] = {}
    read: set[str] = set()
    for member in members:
        name = member.statement.name
        read |= s.names_in(member.statement.value)
        if name in read or (name in in_prev and steps.axis in member.axes):
            carried[name] = member.axes or members[0].axes or (steps.axis,)
    return carried


def _check_carried(member: Context, value: Value, axes: Axes, steps: Steps) -> None:
    name, span = member.statement.name, member.statement.span
    if set(value.axes) != set(axes) or steps.axis not in axes:
        hint = f"Declare `{name} : {spell([*ir.without(value.axes, [steps.axis]), steps.axis])}`."
        raise CheckError(f"A recurrence reads `prev({name})`, so `{name}` must declare its axes.", span, hint)
    if member.steps not in (None, steps):
        hint = f"Give each `[along={steps.axis}]`, and all the same `by` or none."
        raise CheckError("All that a recurrence reads through `prev` must have the same steps and `by`.", span, hint)


@dataclass(frozen=True)
class _State:
    """One array for all that a recurrence carries. It has the axes that they share, and on `side` the rest in a row."""

    axes: Mapping[str, Axes]
    shared: Axes
    side: Axis
    variable: Node

    @staticmethod
    def of(axes: Mapping[str, Axes], step: Axis) -> _State:
        shared = ir.union([step], (a for a in ir.union(*axes.values()) if all(a in each for each in axes.values())))
        side = step.fresh(sum(ir.count(ir.without(each, shared)) for each in axes.values()))
        variable = ir.variable(ir.fresh_name("state"), (*shared, side) if len(axes) > 1 else shared)
        return _State(axes, shared, side, variable)

    def part(self, name: str) -> Node:
        position = ir.const(self._start(name))
        for axis, stride in self._strides(name).items():
            position += ir.iota(axis) * stride
        return ir.gather(self.variable, {self.side: position})

    def packed(self, values: Mapping[str, Value]) -> Node:
        def joined(names: Sequence[str]) -> Node:
            if len(names) == 1:
                return self._spread(names[0], values[names[0]].node)
            middle = len(names) // 2
            return where(
                ir.iota(self.side) < self._start(names[middle]), joined(names[:middle]), joined(names[middle:])
            )

        return joined(list(self.axes))

    def _spread(self, name: str, node: Node) -> Node:
        """The value along `side`. Beyond its own stretch it repeats."""
        offset = maximum(ir.iota(self.side) - self._start(name), 0.0)
        strides = self._strides(name).items()
        return ir.gather(node, {axis: ir.apply("mod", floor(offset / stride), axis.size) for axis, stride in strides})

    def _start(self, name: str) -> int:
        before = list(self.axes)[: list(self.axes).index(name)]
        return sum(ir.count(ir.without(self.axes[other], self.shared)) for other in before)

    def _strides(self, name: str) -> dict[Axis, int]:
        rest = ir.without(self.axes[name], self.shared)
        return {axis: ir.count(rest[place + 1 :]) for place, axis in enumerate(rest)}
