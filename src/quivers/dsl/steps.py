"""`prev` and `then`, on values that are already checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quivers import ir
from quivers.data.dataset import Reliance
from quivers.dsl.axis_operations import expecting, moved
from quivers.dsl.scope import Context
from quivers.errors import CheckError, Span
from quivers.ir.functions import equal, maximum, where
from quivers.model.values import Value, derived, spell


def previous(context: Context, value: Value, lag: int, span: Span) -> Value:
    steps = context.stepping("prev", span)
    value = value if steps.axis in value.axes else value.widened()
    if steps.axis not in value.axes and not value.uses:
        hint = "It follows the block's `over` axis, or else the statement's last. Name another with `[along=Axis]`."
        raise CheckError(
            f"`prev` steps along `{steps.axis}`, but its argument lies on `{spell(value.axes)}`.", span, hint
        )
    context.builder.rely_on(steps.axis.name, Reliance.SPACING, "`prev`", span)
    if context.builder.surveying:
        context.builder.survey.objects[steps.axis.name].has_lags = True
        if value.column:
            context.builder.need(value.column.key, span).is_lagged = True
    rows = maximum(steps.earlier(lag), 0.0)
    context.builder.model.lags[rows] = steps, lag
    shifted = moved(expecting(value, (steps.axis,)), lambda node: ir.gather(node, {steps.axis: rows}), value.axes)
    return replace(shifted, reach=value.reach + lag, early=frozenset())


def sequenced(context: Context, items: Sequence[Value], span: Span) -> Value:
    """`a then b then c`: each item for one row, and the last for all the rest."""
    steps = context.stepping("then", span)
    node = items[-1].node
    for row, item in reversed(list(enumerate(items[:-1]))):
        node = where(equal(steps.rank, float(row)), item.node, node)
    undefined = [row + 1 for row, item in enumerate(items[:-1]) if item.reach > row]
    reach = items[-1].reach if items[-1].reach >= len(items) else max(undefined, default=0)
    result = derived(node, items)
    return replace(result, axes=ir.union(result.axes, [steps.axis]), reach=reach)
