"""`let`: a named value, which may be a recurrence by itself or together with `let`s further down."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quivers import ir
from quivers.dsl.axis_operations import renamed
from quivers.dsl.draws import conformed, refuse_reach
from quivers.dsl.expressions import evaluate
from quivers.dsl.headers import prepare
from quivers.dsl.scope import Context
from quivers.errors import CheckError
from quivers.ir import Axes, graph
from quivers.ir.functions import stack
from quivers.model.values import Value, spell
from quivers.syntax import tree as s


def annotated(context: Context, value: Value) -> Value:
    """The value on exactly its statement's declared axes, if it has any."""
    statement = context.statement
    refuse_reach(context, value.reach)
    if statement.type is None:
        context.builder.settle(value, value.axes, declared=False)
        return replace(value, column=None)
    # What `@` leaves on a copy may be named by the axis itself.
    lone = {axis: plain for axis in value.axes if (plain := replace(axis, copy=0)) not in value.axes}
    value = renamed(value, {a: b for a, b in lone.items() if a not in context.axes and b in context.axes})
    value = conformed(context, value, context.axes, "The right side", statement.value.span)
    return Value(value.node, context.axes, ranges=value.ranges, early=value.early)


def lets(context: Context, below: Sequence[s.Statement], blocks: Sequence[Context]) -> dict[str, Value]:
    """The statement's value, and those of the `let`s below it that it steps together with."""
    statement, steps = context.statement, context.steps
    if steps is None:
        return {statement.name: annotated(context, evaluate(context, statement.value, keeps_positions=True))}
    axes = context.axes or (steps.axis,)
    members = [context, *(prepare(context.scope, other, blocks)[0] for other in _needed(context, below))]
    carried = [each.statement.name for n, each in enumerate(members) if _is_carried(each, members[: n + 1], axes)]
    # One recurrence carries them all, side by side.
    side = steps.axis.fresh(len(carried))
    state = ir.variable(ir.fresh_name(statement.name), (*axes, side) if carried[1:] else axes)
    own = {name: Value(ir.gather(state, {side: position}), axes) for position, name in enumerate(carried)}
    scope = replace(context.scope, values=dict(context.scope.values))
    values: dict[str, Value] = {}
    requirements = context.builder.model.requirements
    before = len(requirements)
    for member in members:
        name = member.statement.name
        inner = replace(member, scope=scope, own=own)
        value = annotated(member, evaluate(inner, member.statement.value, keeps_positions=True))
        scope.values[name] = values[name] = value
    if not any(state.attr in value.node.free for value in values.values()):
        return values
    for member in members:
        name, span = member.statement.name, member.statement.span
        if name in carried and (set(values[name].axes) != set(axes) or member.steps not in (None, steps)):
            wanted = spell([*ir.without(ir.union(*(values[each].axes for each in carried)), [steps.axis]), steps.axis])
            hint = f"Declare `: {wanted}` on {' and '.join(f'`{each}`' for each in carried)}."
            message = "A recurrence must declare the same axes and `by` on all that it reads through `prev`."
            raise CheckError(message, span, hint)
    try:
        solved = graph.recur(stack([values[name].node for name in carried], side), state, steps.axis)
    except graph.CrossesAxis:
        hint = f"Apply `prev` to `{statement.name}` itself, and compute with the result."
        raise CheckError(
            f"`{statement.name}` reads its own later rows, or a `prev` in a `prev`.", statement.span, hint
        ) from None
    for place, each in enumerate(requirements[before:], before):  # An index may read the recurrence's own past.
        holds, shown = graph.substitute([each.holds, each.value], {state: solved})
        requirements[place] = replace(each, holds=holds, value=shown)
    if len(values) == 1:
        return {statement.name: replace(values[statement.name], node=solved)}
    # Each reads the state only at earlier rows, so simulation can compute it before the others in its row.
    nodes = graph.substitute([value.node for value in values.values()], {state: solved})
    return {name: replace(value, node=node) for (name, value), node in zip(values.items(), nodes, strict=True)}


def _needed(context: Context, below: Sequence[s.Statement]) -> list[s.Statement]:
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


def _is_carried(member: Context, up_to_it: Sequence[Context], axes: Axes) -> bool:
    name = member.statement.name
    return member.axes == axes or any(name in s.names_in(other.statement.value) for other in up_to_it)
