"""`require(value, condition, "message")`, by which a program states what it needs of its data."""

from __future__ import annotations

from collections.abc import Callable

from quivers.dsl.axes import as_number
from quivers.dsl.declare import Context
from quivers.dsl.slices import refuse_crossing
from quivers.errors import CheckError
from quivers.ir.functions import equal
from quivers.model.model import Requirement
from quivers.model.values import Value, derived
from quivers.syntax import tree as s

_EXAMPLE = 'Write it as in `require(dose, dose > 0, "The dose must be positive")`.'


def call_require(context: Context, call: s.Call, evaluate_labels: Callable[[Context, s.Expression], Value]) -> Value:
    """The value itself. The condition joins the model's requirements."""
    if len(call.arguments) != 3:
        raise CheckError(f"`require` takes 3 arguments, but is given {len(call.arguments)}.", call.span, _EXAMPLE)
    value, condition = (as_number(context, evaluate_labels(context, each), each.span) for each in call.arguments[:2])
    message = evaluate_labels(context, call.arguments[2]).text
    if not message:
        raise CheckError("The message of `require` must be text in double quotes.", call.arguments[2].span, _EXAMPLE)
    if value.reach or condition.reach:
        hint = "Give the first row a value, as in `prev(x, 1, 0)`."
        raise CheckError("`require` would read `prev` before the first row.", call.span, hint)
    refuse_crossing([value, condition], call.span)
    holds = ~equal(condition.node, 0.0)
    context.builder.model.requirements.append(Requirement(holds, value.node, message.rstrip("."), call.span))
    return derived(value.node, [value, condition])
