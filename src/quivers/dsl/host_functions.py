"""Calls of the user's own Python functions and `nn.Module`s."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from quivers import ir
from quivers.dsl.axes import (
    expecting,
    with_unknown_axes,
    with_uses,
)
from quivers.dsl.declare import Context
from quivers.errors import CheckError
from quivers.ir import Axes
from quivers.model.values import Use, Value, derived, spell
from quivers.syntax import tree as s

if TYPE_CHECKING:
    from quivers.morphism.host_functions import HostFunction


def call_host_function(context: Context, call: s.Call, arguments: Sequence[Value]) -> Value:
    """It is given one tensor for each argument, and its result takes the statement's axes or its first argument's."""
    from quivers.morphism.host_functions import HostFunction  # Only a program with such a call needs torch to check.

    function = HostFunction(context.scope.file.functions[call.name])
    context.builder.functions[function.function] = call.name
    arguments = [_as_argument(context, argument.widened()) for argument in arguments]
    axes = () if context.builder.surveying else _result_axes(context, call, function, arguments)
    node = ir.host_call(function, call.name, [argument.array for argument in arguments], axes)
    result = derived(node, arguments, axes)
    return replace(result, uses=(*result.uses, Use(None))) if context.builder.surveying else result


def _as_argument(context: Context, value: Value) -> Value:
    """An argument shares the statement's rows. A last axis beyond those, or of a declared size, is the result's own."""
    last = context.axes[-1:]
    is_sized = bool(last and context.builder.survey.objects[last[0].name].size)
    is_own = len(context.axes) > 1 or (is_sized and context.statement.keyword != "observe")
    replaced = ir.without(last if is_own else (), value.axes)
    value = with_unknown_axes(expecting(value, value.axes, ()))
    return with_uses(value, lambda use: replace(use, replaced=use.replaced + replaced, hosted=True))


def _result_axes(context: Context, call: s.Call, function: HostFunction, arguments: Sequence[Value]) -> Axes:
    """A trial call on zeros gives them. Hooks see it only if the module needs them, as a lazy one does."""
    if function.module is not None:
        with suppress(CheckError), function.without_hooks():
            return _tried_axes(context, call, function, arguments)
    return _tried_axes(context, call, function, arguments)


def _tried_axes(context: Context, call: s.Call, function: HostFunction, arguments: Sequence[Value]) -> Axes:
    shapes = [ir.shape(argument.axes) for argument in arguments]
    try:
        found = function.result_shape(shapes)
    except Exception as error:
        given = " and ".join(f"`{spell(a.axes)}`, of shape {shape}" for a, shape in zip(arguments, shapes, strict=True))
        raise CheckError(f"`{call.name}` fails on {given or 'no arguments'}: {error}", call.span) from error
    first = arguments[0].axes if arguments else ()
    # A single feature is no axis of the result, unless the statement may have it.
    is_invented = bool(first) and first[-1].name not in context.builder.survey.objects
    if first and first[-1].size == 1 and (is_invented or (context.axes and first[-1] not in context.axes)):
        first = first[:-1]
    readings = [(*ir.without(context.axes, context.event), *context.event), context.axes]
    for shape in (found, found[:-1]) if found[-1:] == (1,) else (found,):
        by_row = (*ir.without(first[: len(shape) - 1], context.event), *context.event)
        for axes in (*readings, first[: len(shape)], readings[0][len(readings[0]) - len(shape) :], by_row):
            if ir.shape(axes) == shape:
                return axes
    if context.lists_are_free and found and found[:-1] == ir.shape(context.axes):
        return (*context.axes, context.axis_for(found[-1]))
    raise CheckError(
        f"`{call.name}` returns shape {found}, which fits neither the statement's axes nor its first argument's.",
        call.span,
        f"Name its axes in a statement of its own, as in `let h : Row * Feature = {call.name}(...)`.",
    )
