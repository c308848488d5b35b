"""Check a program's statements in order, adding what each means to the model.

Each is first given its axes, its options and the order of its rows. A `let` may be a recurrence, by itself or together
with `let`s further down.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quivers import ir
from quivers.distributions import FAMILIES
from quivers.dsl.axes import as_number, conformed, refuse_reach, renamed
from quivers.dsl.declare import Context, Declarations, Scope
from quivers.dsl.draws import marginalize, observe, sample
from quivers.dsl.expressions import axes_named, evaluate, evaluate_labels, evaluate_several, gives_several
from quivers.dsl.options import Options, options_of
from quivers.dsl.recurrences import needed_lets, step_together
from quivers.errors import CheckError
from quivers.ir import Array, Axes, Axis, Node
from quivers.ir.ops import VARIABLE
from quivers.model.arrows import Space, unread
from quivers.model.limits import check_size
from quivers.model.model import Param, Steps, Term
from quivers.model.values import Value, spell
from quivers.syntax import tree as s


def check_block(scope: Scope, body: Sequence[s.Statement], blocks: Sequence[Context] = ()) -> None:
    """An error spoils only its own statement, so that all are found in one pass. `blocks` are those with `over`."""
    done: set[s.Statement] = set()
    for position, statement in enumerate(body):
        if statement in done:
            scope.builder.named[statement.span] = scope.values[statement.name]
        if statement.keyword == "return" or statement in done:
            continue
        inner = blocks
        with scope.builder.noting_errors():
            context, options = _prepare(scope, statement, blocks)
            inner = [*blocks, context] if statement.body and context.axes else blocks
            if statement.keyword == "let" and not gives_several(context, statement.value):
                for name, value in _lets(context, body[position + 1 :], blocks).items():
                    scope.values[name] = value
                    done.add(scope.statements[name])
                    _record(scope, name, value)
            else:
                scope.values[statement.name] = _check(context, options, blocks)
            _note_role(scope, statement, options)
        if statement.name not in scope.values:
            scope.broken.add(statement.name)
        else:
            scope.builder.named[statement.span] = scope.values[statement.name]
        if statement.body:
            index = scope.values.get(statement.name)
            check_block(scope, statement.body, inner)
            if isinstance(index, Value) and index.node.op == "variable":  # A name defined twice may be anything.
                scope.summed_out[VARIABLE.of(index.node)] = statement.name


def _note_role(scope: Scope, statement: s.Statement, options: Options) -> None:
    model = scope.builder.model
    if "as" in options and statement.keyword == "sample":
        model.auxiliary.add(model.sites[-1].name)
    elif (option := options.get("as")) and statement.keyword == "let":
        if isinstance(scope.values[statement.name], tuple):
            raise CheckError("A parameter is one value, but this holds several.", option.span)
        model.parameters.append(scope.prefix + statement.name)


def _check(context: Context, options: Options, blocks: Sequence[Context]) -> Value | tuple[Value, ...]:
    statement = context.statement
    match statement.keyword:
        case "let":
            return _several(context)
        case "param":
            return _param(context)
        case "score":
            return _score(context, options)
    assert isinstance(statement.value, s.Call)
    if context.scope.file.is_program(statement.value.name):
        return _call_program(context, statement.value)
    if statement.keyword == "observe":
        return observe(context, statement.value, options, blocks)
    return (sample if statement.keyword == "sample" else marginalize)(context, statement.value, options)


def let_values(
    scope: Scope, statement: s.Statement, below: Sequence[s.Statement], blocks: Sequence[Context]
) -> dict[str, Value]:
    """Check a `let`, and those below it that it steps together with, without adding them to the model."""
    return _lets(_prepare(scope, statement, blocks)[0], below, blocks)


def declared_axes(file: Declarations, statement: s.Statement) -> tuple[str, ...]:
    line = file.data.get(statement.name) if statement.keyword == "observe" else None
    axes = file.axes(statement.type) if statement.type else line.axes if line else ()
    if line and line.entries and not line.columns:
        hint = "List only the names of columns, or transform them beforehand."
        raise CheckError(
            f"`{statement.name}` is computed from the data, so it cannot be observed.", statement.span, hint
        )
    if line and line.axes != axes:
        raise CheckError(f"`{statement.name}` lies on `{spell(line.axes)}` by line {line.span.line}.", statement.span)
    return axes


def _prepare(scope: Scope, statement: s.Statement, blocks: Sequence[Context]) -> tuple[Context, Options]:
    """The statement's axes, the order that its `prev` follows, and its options."""
    _check_name(scope, statement)
    options = options_of(statement)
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
    callers = (block.with_by for block in blocks if block.steps is steps and not block.statement.body)
    context = replace(context, axes=axes, steps=steps, with_by=next(callers, None))
    if (by := options.get("by")) and by.value:
        axis = context.stepping("by", by.span).axis
        context = replace(context, steps=Steps(axis, _groups(context, by.value, axis)), with_by=statement)
    return context, options


def _check_name(scope: Scope, statement: s.Statement) -> None:
    name, file, first = statement.name, scope.file, scope.statements[statement.name]
    if first is not statement:
        if statement.keyword == first.keyword == "observe":
            raise CheckError(f"`{name}` is observed twice.", statement.span)
        hint = "`observe` scores a key of the data, or a transform that is written in place: `observe log(y)`."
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


def _record(scope: Scope, name: str, value: Value) -> None:
    scope.builder.model.lets[scope.builder.unique(scope.prefix + name)] = value.array


def _several(context: Context) -> Value | tuple[Value, ...]:
    """A `let` of a function with several results, which are `v[0]`, `v[1]` and so on."""
    statement = context.statement
    if statement.type:
        raise CheckError(f"`{statement.name}` holds several values, so it takes no axes.", statement.type.span)
    found = evaluate_several(context, statement.value)
    assert isinstance(found, tuple)
    values = tuple(_annotated(context, value) for value in found)
    for position, value in enumerate(values):
        _record(context.scope, f"{statement.name}[{position}]", value)
    return values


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
    state = context.scope.params[statement.name]
    param = next((param for param in builder.model.params if param.state is state), None)
    if param is None:
        variable = ir.variable(builder.unique(context.scope.prefix + statement.name), context.axes)
        param = Param(Array(variable, context.axes), initial.node, state, statement.span)
        builder.model.params.append(param)
        builder.model.lets[VARIABLE.of(variable)] = param.value
    if param.value.axes != context.axes:
        message = f"The calls of a program share its `param`s, but another has `{statement.name}` on"
        raise CheckError(f"{message} `{spell(param.value.axes)}`.", statement.span, "Pass it in as an argument.")
    return Value(param.value.node, context.axes)


def _score(context: Context, options: Options) -> Value:
    statement, model = context.statement, context.builder.model
    value = _annotated(context, evaluate(context, statement.value))
    model.terms.append(Term(value.array, statement.span))
    model.scores.append(model.terms[-1])
    if option := options.get("as"):
        if any(index.name in value.node.free for index in model.of_kind("index")):
            hint = "Sum it out within the `score`, with `logsumexp`."
            raise CheckError("A `score` that reads a summed-out index cannot be a likelihood.", option.span, hint)
        model.likelihoods[context.scope.prefix + statement.name] = value.array
    _record(context.scope, statement.name, value)
    return value


def _call_program(context: Context, call: s.Call) -> Value | tuple[Value, ...]:
    statement, file = context.statement, context.scope.file
    if statement.keyword != "sample":
        raise CheckError(f"`{statement.keyword}` needs a distribution, but `{call.name}` is a program.", call.span)
    if statement.start:
        raise CheckError(f"`then` needs a distribution, but `{call.name}` is a program.", call.span)
    if statement.options:
        raise CheckError("A call of a program takes no options.", statement.options[0].span)
    generic = file.generic_programs.get(call.name)
    results = generic.call(context, call) if generic else _call_arrow(context, call)
    for result in results:  # A generic program may hand on data whose axes are yet to be inferred.
        context.builder.settle(result, context.axes or result.axes, declared=bool(statement.type))
    if statement.type:
        # Anything wider would look like independent calls, and be copies of one.
        found = results[0].axes if len(results) == 1 else None
        is_open = context.builder.surveying and found is not None and (not found or bool(results[0].uses))
        if found is None or (ir.without(found, context.axes) if is_open else set(found) != set(context.axes)):
            gives = Space(tuple(tuple(map(str, result.axes)) for result in results))
            hint = f"A call runs once. For independent draws, declare the axis inside `{call.name}`."
            raise CheckError(f"`{call.name}` returns `{gives}`, not `{spell(context.axes)}`.", statement.span, hint)
        results = (replace(results[0], axes=context.axes, uses=()),)
    for position, result in enumerate(results):
        _record(context.scope, statement.name + f"[{position}]" * (len(results) > 1), result)
    return results[0] if len(results) == 1 else results


def _call_arrow(context: Context, call: s.Call) -> tuple[Value, ...]:
    arrow = context.scope.file.arrows[call.name]
    if call.keywords:
        raise CheckError("A program with a signature takes no keywords.", call.keywords[0].span)
    wanted = [position for position, name in enumerate(arrow.inputs) if name]
    if len(call.arguments) != len(wanted):
        takes = f"{len(wanted)} input{'s' * (len(wanted) != 1)}"
        raise CheckError(f"`{call.name}` takes {takes}, but is given {len(call.arguments)}.", call.span)
    inputs = unread(arrow)
    for position, argument in zip(wanted, call.arguments, strict=True):
        axes = context.builder.axes(arrow.domain.components[position])
        inputs[position] = evaluate_labels(replace(context, event=axes), argument)
    return arrow.call(context.builder, f"{context.scope.prefix}{context.statement.name}.", inputs, call.span)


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
    return Value(value.node, context.axes, ranges=value.ranges, early=value.early)


def _lets(context: Context, below: Sequence[s.Statement], blocks: Sequence[Context]) -> dict[str, Value]:
    """The statement's value, and those of the `let`s below it that it steps together with."""
    if context.steps is None:
        return {context.statement.name: _let(context)}
    others = (_prepare(context.scope, other, blocks)[0] for other in needed_lets(context, below))
    return step_together([context, *others], context.steps, _let)


def _let(context: Context) -> Value:
    return _annotated(context, evaluate(context, context.statement.value, keeps_positions=True))
