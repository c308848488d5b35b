"""Check a program's statements in order, adding what each means to the model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quivers import ir
from quivers.dsl.draws import conformed, refuse_reach
from quivers.dsl.expressions import evaluate, evaluate_labels
from quivers.dsl.headers import prepare
from quivers.dsl.lets import annotated, lets
from quivers.dsl.observations import observe
from quivers.dsl.scope import Context, Scope
from quivers.dsl.sites import Options, marginalize, sample
from quivers.errors import CheckError
from quivers.ir import Array
from quivers.model.arrows import unread
from quivers.model.model import Factor, Param
from quivers.model.values import Value, spell
from quivers.syntax import tree as s


def check_block(scope: Scope, body: Sequence[s.Statement], blocks: Sequence[Context] = ()) -> None:
    """An error spoils only its own statement, so that all are found in one pass. `blocks` are those with `over`."""
    done: set[s.Statement] = set()
    for position, statement in enumerate(body):
        if statement.keyword == "return" or statement in done:
            continue
        inner = blocks
        with scope.builder.noting_errors():
            context, options = prepare(scope, statement, blocks)
            inner = [*blocks, context] if statement.body and context.axes else blocks
            if statement.keyword == "let":
                for name, value in lets(context, body[position + 1 :], blocks).items():
                    scope.values[name] = value
                    done.add(scope.statements[name])
                    _record(scope, name, value)
            else:
                scope.values[statement.name] = _check(context, options, blocks)
        if statement.name not in scope.values:
            scope.broken.add(statement.name)
        if statement.body:
            index = scope.values.get(statement.name)
            check_block(scope, statement.body, inner)
            if isinstance(index, Value):
                scope.summed_out[index.node.attr] = statement.name


def _check(context: Context, options: Options, blocks: Sequence[Context]) -> Value | tuple[Value, ...]:
    statement = context.statement
    match statement.keyword:
        case "param":
            return _param(context)
        case "score":
            return _score(context)
    assert isinstance(statement.value, s.Call)
    if statement.value.name in context.scope.file.arrows:
        return _call_program(context, statement.value)
    if statement.keyword == "observe":
        return observe(context, statement.value, options, blocks)
    return (sample if statement.keyword == "sample" else marginalize)(context, statement.value, options)


def _record(scope: Scope, name: str, value: Value) -> None:
    scope.builder.model.lets[scope.builder.unique(scope.prefix + name)] = value.array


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
        labels = context.scope.param_labels[statement.name]
        param = Param(Array(variable, context.axes), initial.node, tensor, statement.span, labels)
        builder.model.params.append(param)
        builder.model.lets[variable.attr] = param.value
    return Value(param.value.node, context.axes)


def _score(context: Context) -> Value:
    statement, model = context.statement, context.builder.model
    value = annotated(context, evaluate(context, statement.value))
    model.factors.append(Factor(value.array, statement.span))
    model.scores.append(model.factors[-1])
    _record(context.scope, statement.name, value)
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
        _record(context.scope, statement.name + f"[{position}]" * (len(results) > 1), result)
    return results[0] if len(results) == 1 else results
