"""Check a program's statements in order, adding what each means to the model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from quivers import ir
from quivers.dsl import syntax as s
from quivers.dsl.axis_operations import renamed
from quivers.dsl.declarations import Declarations
from quivers.dsl.draws import conformed
from quivers.dsl.expressions import axes_named, evaluate, evaluate_labels
from quivers.dsl.scope import Context, Scope
from quivers.dsl.sites import marginalize, observe, refuse_reach, sample
from quivers.errors import CheckError, nearest
from quivers.ir import Array, Axes, Node, graph
from quivers.model.arrows import unread
from quivers.model.sites import Factor, Param
from quivers.model.steps import Steps
from quivers.model.values import Value, spell

Options = Mapping[str, s.Option]

_BOUNDS = ("low", "high")
_OPTIONS = {
    "sample": (*_BOUNDS, "ordered", "by"),
    "observe": (*_BOUNDS, "ordered", "by", "left_censored", "right_censored", "via"),
    "marginalize": ("over", "by", "reduction"),
    "let": ("by",),
    "score": ("by",),
    "param": (),
}


def check_block(scope: Scope, body: Sequence[s.Statement], block: Context | None = None) -> None:
    """An error spoils only its own statement, so that all are found in one pass. `block` is the nearest with `over`."""
    for statement in body:
        if statement.keyword == "return":
            continue
        inner = block
        with scope.builder.noting_errors():
            context, options = _prepare(scope, statement, block)
            inner = context if statement.body and context.axes else block
            scope.values[statement.name] = _check(context, options, block)
        if statement.name not in scope.values:
            scope.broken.add(statement.name)
        if statement.body:
            index = scope.values.get(statement.name)
            check_block(scope, statement.body, inner)
            if isinstance(index, Value):
                scope.summed_out[index.node.attr] = statement.name


def _check(context: Context, options: Options, block: Context | None) -> Value | tuple[Value, ...]:
    statement = context.statement
    match statement.keyword:
        case "let":
            return _let(context)
        case "param":
            return _param(context)
        case "score":
            return _score(context)
    assert isinstance(statement.value, s.Call)
    if statement.value.name in context.scope.file.arrows:
        return _call_program(context, statement.value)
    if statement.keyword == "observe":
        return observe(context, statement.value, options, block)
    return (sample if statement.keyword == "sample" else marginalize)(context, statement.value, options)


def declared_axes(file: Declarations, statement: s.Statement) -> tuple[str, ...]:
    line = file.data.get(statement.name) if statement.keyword == "observe" else None
    axes = file.axes(statement.type) if statement.type else line.axes if line else ()
    if line and line.axes != axes:
        raise CheckError(f"`{statement.name}` lies on `{spell(line.axes)}` by line {line.span.line}.", statement.span)
    return axes


def _prepare(scope: Scope, statement: s.Statement, block: Context | None) -> tuple[Context, Options]:
    """The statement's axes, the order that its `prev` follows, and its options."""
    name, file = statement.name, scope.file
    if scope.statements[name] is not statement or name in scope.values:
        if statement.keyword == scope.statements[name].keyword == "observe":
            raise CheckError(f"`{name}` is observed twice.", statement.span)
        where = (
            "an input"
            if scope.statements[name] is statement
            else f"defined, on line {scope.statements[name].span.line}"
        )
        raise CheckError(f"`{name}` is already {where}.", statement.span)
    if name in file.objects or (name in file.data and statement.keyword != "observe"):
        raise CheckError(f"`{name}` is already {'an object' if name in file.objects else 'data'}.", statement.span)
    options = _options(statement)
    context = Context(scope, statement)
    if statement.keyword != "marginalize":
        axes = scope.builder.axes(declared_axes(file, statement))
    else:
        axes = axes_named(context, over.value) if (over := options.get("over")) and over.value else ()
    steps = block.steps if block and not (statement.body and axes) else Steps(axes[-1]) if axes else None
    context = replace(context, axes=axes, steps=steps)
    if (by := options.get("by")) and by.value:
        axis = context.stepping("by", by.span).axis
        context = replace(context, steps=Steps(axis, _groups(context, by.value, (axis,))))
    return context, options


def _options(statement: s.Statement) -> Options:
    options: dict[str, s.Option] = {}
    allowed = _OPTIONS[statement.keyword]
    for option in statement.options:
        name = option.name
        if name not in allowed:
            aliases = {"lower": "low", "upper": "high", "min": "low", "max": "high"}
            hint = nearest(name, allowed) if aliases.get(name) not in allowed else f"Write `{aliases[name]}`."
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


def _annotated(context: Context, value: Value) -> Value:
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
    return Value(value.node, context.axes, ranges=value.ranges)


def _let(context: Context) -> Value:
    statement, steps = context.statement, context.steps
    axes = context.axes or ((steps.axis,) if steps else ())
    own = ir.variable(ir.fresh_name(statement.name), axes)
    value = _annotated(context, evaluate(replace(context, own=Value(own, axes)), statement.value))
    if steps and own.attr in value.node.free:
        if value.axes != axes:
            raise CheckError(f"A recurrence must declare its axes: `{spell(value.axes)}`.", statement.span)
        try:
            value = replace(value, node=graph.recur(value.node, own, steps.axis))
        except graph.CrossesAxis:
            hint = f"Apply `prev` to `{statement.name}` itself, and compute with the result."
            raise CheckError(f"`{statement.name}` reads its own later rows.", statement.span, hint) from None
    _record(context, value)
    return value


def _record(context: Context, value: Value, suffix: str = "") -> None:
    builder = context.builder
    builder.model.lets[builder.unique(context.scope.prefix + context.statement.name + suffix)] = value.array


def _param(context: Context) -> Value:
    statement, builder = context.statement, context.builder
    initial = conformed(
        context, evaluate(context, statement.value), context.axes, "The right side", statement.value.span
    )
    if initial.node.free:
        raise CheckError("A `param` must start from numbers or data.", statement.value.span)
    refuse_reach(context, initial.reach)
    builder.keep_whole(context.axes, f"carries the param `{statement.name}`")
    # A program that is called twice has one set of params, as a module does.
    tensor = context.scope.params[statement.name]
    param = next((param for param in builder.model.params if param.tensor is tensor), None)
    if param is None:
        variable = ir.variable(builder.unique(context.scope.prefix + statement.name), context.axes)
        builder.model.params.append(param := Param(Array(variable, context.axes), initial.node, tensor, statement.span))
        builder.model.lets[variable.attr] = param.value
    return Value(param.value.node, context.axes)


def _score(context: Context) -> Value:
    statement, model = context.statement, context.builder.model
    value = _annotated(context, evaluate(context, statement.value))
    model.factors.append(Factor(value.array, statement.span))
    model.scores.append(statement.span)
    _record(context, value)
    return value


def _call_program(context: Context, call: s.Call) -> Value | tuple[Value, ...]:
    statement, arrow = context.statement, context.scope.file.arrows[call.name]
    if statement.keyword != "sample":
        raise CheckError(f"`{statement.keyword}` needs a distribution, but `{call.name}` is a program.", call.span)
    if statement.options or call.keywords:
        raise CheckError(
            "A call of a program takes no options or keywords.", (*call.keywords, *statement.options)[0].span
        )
    wanted = [position for position, name in enumerate(arrow.inputs) if name]
    if len(call.arguments) != len(wanted):
        takes = f"{len(wanted)} input{'s' * (len(wanted) != 1)}"
        raise CheckError(f"`{call.name}` takes {takes}, but is given {len(call.arguments)}.", call.span)
    inputs = unread(arrow)
    for position, argument in zip(wanted, call.arguments, strict=True):
        axes = context.builder.axes(arrow.domain.components[position])
        inputs[position] = evaluate_labels(replace(context, event=axes), argument)
    results = arrow.call(context.builder, f"{context.scope.prefix}{statement.name}.", inputs, call.span)
    if statement.type:
        # Anything wider would look like independent calls, and be copies of one.
        found = results[0].axes if len(results) == 1 else None
        if found is None or (set(found) != set(context.axes) and (found or not context.builder.surveying)):
            gives = arrow.codomain if found is None else spell(found)
            hint = f"A call runs once. For independent draws, declare the axis inside `{call.name}`."
            raise CheckError(f"`{call.name}` returns `{gives}`, not `{spell(context.axes)}`.", statement.span, hint)
        results = (replace(results[0], axes=context.axes),)
    for position, result in enumerate(results):
        _record(context, result, f"[{position}]" if len(results) > 1 else "")
    return results[0] if len(results) == 1 else results
