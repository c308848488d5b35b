"""The left side of an `observe` that is an expression of its column, as in `observe log(y) <- …`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeAlias

from quivers import ir
from quivers.distributions import Family
from quivers.distributions.transformed import transformed
from quivers.dsl.axes import conformed
from quivers.dsl.declare import Context
from quivers.errors import CheckError
from quivers.ir import Node
from quivers.ir.monotone import Step, last_step
from quivers.ir.ops import VARIABLE
from quivers.model import exogenous
from quivers.model.values import Value
from quivers.syntax import tree as s

Evaluate: TypeAlias = Callable[[Context, s.Expression], Value]


def of_column(context: Context, transform: s.Expression, family: Family, evaluate: Evaluate) -> tuple[Family, int]:
    """The column's family, given that of its transform, and how many first rows the transform is undefined on."""
    name, span = context.statement.name, context.statement.span
    if family.discrete or family.event_rank or family.periodic:
        kind = "discrete" if family.discrete else "of angles" if family.periodic else "not of scalars"
        message = f"An observed transform needs a continuous family on the line, and `{family.name}` is {kind}."
        raise CheckError(message, context.statement.value.span, f"Transform `{name}` in the data, and observe that.")
    if any(option.name == "sum_to_zero" for option in context.statement.options):
        raise CheckError("`sum_to_zero` cannot go with an observed transform.", span)
    column = ir.variable(ir.fresh_name(name), context.axes)
    value = conformed(context, _evaluated(context, transform, column, evaluate), context.axes, "The transform", span)
    return transformed(family, _steps(context, value.node, column), _spelling(transform, name)), value.reach


def _evaluated(context: Context, transform: s.Expression, column: Node, evaluate: Evaluate) -> Value:
    """The name stands for `column`, except within `prev`, where it is the data."""
    scope, name = context.scope, context.statement.name
    calls = (part for part in s.parts_of(transform) if isinstance(part, s.Call) and part.name == "prev")
    own = {}
    if any(name in s.names_in(call) for call in calls):
        own[name] = exogenous.exogenous(context.builder, scope.prefix + name, transform.span)
    scope.values[name] = Value(column, context.axes)
    try:
        return evaluate(replace(context, own=own), transform)
    finally:
        del scope.values[name]


def _steps(context: Context, node: Node, column: Node) -> list[Step]:
    name, steps = context.statement.name, []
    while node is not column:
        step = last_step(node, VARIABLE.of(column))
        if step is None:
            hint = (
                f"It must read `{name}` once, through arithmetic, powers and monotone functions such as `log` or "
                f"`logit`. Put a summary such as `mean({name})` in a `let` above, or else transform the data."
            )
            raise CheckError(f"This transform of `{name}` cannot be inverted.", context.statement.span, hint)
        steps.append(step)
        node = step.inner
    return steps[::-1]


def _spelling(transform: s.Expression, name: str) -> str:
    start, end = transform.extent
    return transform.span.text[start.column - 1 : end.column - 1] if start.line == end.line else f"f({name})"
