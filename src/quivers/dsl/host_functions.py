"""Calls of the user's own Python functions and `nn.Module`s."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from quivers import ir
from quivers.backends.torch_rules import call_host
from quivers.dsl import syntax as s
from quivers.dsl.axis_operations import expecting, with_unknown_axes, with_uses
from quivers.dsl.scope import Context
from quivers.errors import CheckError
from quivers.ir import Axes
from quivers.model.values import Use, Value, derived, spell
from quivers.randomness import seeded


def call_host_function(context: Context, call: s.Call, arguments: Sequence[Value]) -> Value:
    """It is given one tensor for each argument, and its result takes the statement's axes or its first argument's."""
    function = context.scope.file.functions[call.name]
    context.builder.functions[function] = call.name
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


def _result_axes(context: Context, call: s.Call, function: Callable[..., Any], arguments: Sequence[Value]) -> Axes:
    shapes = [ir.shape(argument.axes) for argument in arguments]
    try:
        found = _result_shape(function, shapes)
    except Exception as error:
        given = " and ".join(f"`{spell(a.axes)}`, of shape {shape}" for a, shape in zip(arguments, shapes, strict=True))
        raise CheckError(f"`{call.name}` fails on {given or 'no arguments'}: {error}", call.span) from error
    first = arguments[0].axes if arguments else ()
    # A single feature, on an axis that the program never names, is no axis of the result.
    first = first[:-1] if first and first[-1].size == 1 and "." in first[-1].name else first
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


def _result_shape(function: Callable[..., Any], shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """Try the function once, leaving no trace in its running statistics or in the random generator."""
    modes = {part: part.training for part in function.modules()} if isinstance(function, torch.nn.Module) else {}
    device = next((weight.device for part in modes for weight in part.parameters()), None)
    try:
        for part in modes:
            part.training = False
        with torch.no_grad(), seeded(0, device or torch.device("cpu")):
            return tuple(call_host(function, [torch.zeros(shape, device=device) for shape in shapes]).shape)
    finally:
        for part, mode in modes.items():
            part.training = mode
