"""What a statement says before its right side counts: its name, axes, options and the order of its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quivers import ir
from quivers.distributions import FAMILIES
from quivers.dsl import habits
from quivers.dsl.censoring import SIDES
from quivers.dsl.declarations import Declarations
from quivers.dsl.draws import conformed
from quivers.dsl.expressions import axes_named, evaluate_labels
from quivers.dsl.labels import as_number
from quivers.dsl.scope import Context, Scope
from quivers.dsl.sites import Options
from quivers.errors import CheckError, nearest
from quivers.ir import Axes, Axis, Node
from quivers.model.limits import check_size
from quivers.model.model import Steps
from quivers.model.values import spell
from quivers.syntax import tree as s

_BOUNDS, _STEPPING = ("low", "high"), ("by", "along")
_OPTIONS = {
    "sample": (*_BOUNDS, "ordered", *_STEPPING),
    "observe": (*_BOUNDS, "ordered", *_STEPPING, *SIDES, "via"),
    "marginalize": ("over", *_STEPPING, "reduction"),
    "let": _STEPPING,
    "score": _STEPPING,
    "param": (),
}


def declared_axes(file: Declarations, statement: s.Statement) -> tuple[str, ...]:
    line = file.data.get(statement.name) if statement.keyword == "observe" else None
    axes = file.axes(statement.type) if statement.type else line.axes if line else ()
    if line and line.axes != axes:
        raise CheckError(f"`{statement.name}` lies on `{spell(line.axes)}` by line {line.span.line}.", statement.span)
    return axes


def prepare(scope: Scope, statement: s.Statement, blocks: Sequence[Context]) -> tuple[Context, Options]:
    """The statement's axes, the order that its `prev` follows, and its options."""
    _check_name(scope, statement)
    options = _options(statement)
    context = Context(scope, statement)
    if statement.keyword != "marginalize":
        axes = scope.builder.axes(declared_axes(scope.file, statement))
    else:
        axes = axes_named(context, over.value) if (over := options.get("over")) and over.value else ()
    check_size(axes, statement.span)
    steps = _steps(statement, axes, blocks)
    if (along := options.get("along")) and along.value:
        axis = _along(context, along.value, axes)
        # A chain is summed out along the last of its axes.
        axes = (*ir.without(axes, [axis]), axis) if statement.body else axes
        steps = steps if steps and steps.axis == axis else Steps(axis)
    context = replace(context, axes=axes, steps=steps)
    if (by := options.get("by")) and by.value:
        axis = context.stepping("by", by.span).axis
        context = replace(context, steps=Steps(axis, _groups(context, by.value, axis)))
    return context, options


def _check_name(scope: Scope, statement: s.Statement) -> None:
    name, file, first = statement.name, scope.file, scope.statements[statement.name]
    if first is not statement:
        if statement.keyword == first.keyword == "observe":
            raise CheckError(f"`{name}` is observed twice.", statement.span)
        hint = "`observe` scores a key of the data. Transform that beforehand, or add its density with `score`."
        message = f"`{name}` is already defined, on line {first.span.line}."
        raise CheckError(message, statement.span, hint if statement.keyword == "observe" else None)
    if name in scope.values:
        raise CheckError(f"`{name}` is already an input.", statement.span)
    if name in file.objects or (name in file.data and statement.keyword != "observe"):
        raise CheckError(f"`{name}` is already {'an object' if name in file.objects else 'data'}.", statement.span)


def _steps(statement: s.Statement, axes: Axes, blocks: Sequence[Context]) -> Steps | None:
    """The `over` axis of the nearest block, if the statement lies on it, and otherwise its own last axis."""
    for block in reversed(blocks):
        if block.steps and (not axes or (block.steps.axis in axes and not statement.body)):
            return block.steps
    call = statement.value
    if isinstance(call, s.Call) and call.name in FAMILIES and statement.name in s.names_in(call):
        # An event is drawn whole, so it cannot read its own earlier components.
        axes = axes[: len(axes) - FAMILIES[call.name].event_rank]
    return Steps(axes[-1]) if axes else None


def _along(context: Context, expression: s.Expression, axes: Axes) -> Axis:
    statement, (axis, *others) = context.statement, axes_named(context, expression) or (None,)
    if axis is None or others:
        raise CheckError("`along` takes one axis.", expression.span)
    if axis not in axes and (statement.type or statement.keyword not in ("let", "score")):
        raise CheckError(f"`{statement.name}` does not lie on `{axis}`, so it cannot step along it.", expression.span)
    return axis


def _groups(context: Context, expression: s.Expression, axis: Axis) -> Node:
    """The column that tells a panel's groups apart. If that is its only use, any labels will do."""
    survey = context.builder.survey
    was_read = set(survey.read)
    value = conformed(context, evaluate_labels(context, expression), (axis,), "`by`", expression.span)
    if value.column is None:
        as_number(context, value, expression.span, keeps_positions=True)
    if value.node.free:
        raise CheckError("The groups of a panel must come from the data.", expression.span)
    if value.column and context.builder.surveying and not survey.needs[value.column.key].observed:
        survey.read = was_read
        survey.needs[value.column.key].groups = True
        survey.objects[axis.name].panel = value.column.key
    return value.column.positions if value.column else value.node


def _options(statement: s.Statement) -> Options:
    options: dict[str, s.Option] = {}
    allowed = _OPTIONS[statement.keyword]
    for option in statement.options:
        name = option.name
        if name not in allowed:
            meant = " or ".join(f"`{ours}`" for ours in habits.OPTIONS.get(name, ()) if ours in allowed)
            hint = f"Write {meant}." if meant else nearest(name, allowed)
            listing = f"It takes {', '.join(allowed) or 'none'}."
            raise CheckError(f"`{statement.keyword}` has no option `{name}`.", option.span, hint or listing)
        if name in options:
            raise CheckError(f"The option `{name}` is given twice.", option.span)
        if (option.value is None) != (name == "ordered"):
            raise CheckError(f"Write `{name}{'' if option.value else '=...'}`.", option.span)
        if name == "reduction" and not (isinstance(option.value, s.Name) and option.value.text == "logsumexp"):
            raise CheckError("`logsumexp` is the only reduction.", option.span)
        options[name] = option
    return options
