"""What a statement says before its right side counts: its name, axes, options and the order of its rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quivers.distributions import FAMILIES
from quivers.dsl import habits
from quivers.dsl import syntax as s
from quivers.dsl.censoring import SIDES
from quivers.dsl.declarations import Declarations
from quivers.dsl.draws import conformed
from quivers.dsl.expressions import axes_named, evaluate_labels
from quivers.dsl.scope import Context, Scope
from quivers.dsl.sites import Options
from quivers.errors import CheckError, nearest
from quivers.ir import Axes, Node
from quivers.model.limits import check_size
from quivers.model.steps import Steps
from quivers.model.values import spell

_BOUNDS = ("low", "high")
_OPTIONS = {
    "sample": (*_BOUNDS, "ordered", "by"),
    "observe": (*_BOUNDS, "ordered", "by", *SIDES, "via"),
    "marginalize": ("over", "by", "reduction"),
    "let": ("by",),
    "score": ("by",),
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
    context = replace(context, axes=axes, steps=_steps(statement, axes, blocks))
    if (by := options.get("by")) and by.value:
        axis = context.stepping("by", by.span).axis
        context = replace(context, steps=Steps(axis, _groups(context, by.value, (axis,))))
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


def _groups(context: Context, expression: s.Expression, axes: Axes) -> Node:
    """The column that tells a panel's groups apart. If that is its only use, any labels will do."""
    survey = context.builder.survey
    was_read = set(survey.read)
    value = conformed(context, evaluate_labels(context, expression), axes, "`by`", expression.span)
    if value.node.free:
        raise CheckError("The groups of a panel must come from the data.", expression.span)
    if value.column and context.builder.surveying and not survey.needs[value.column.key].observed:
        survey.read = was_read
        survey.needs[value.column.key].groups = True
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
