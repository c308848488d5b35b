"""A table of neighbours: two columns that name elements of one object, as `ICAR` and `icar_scaling` take them."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from quivers import ir
from quivers.data import Object
from quivers.distributions.icar import ICAR
from quivers.dsl.axes import conformed, indexed
from quivers.dsl.declare import Context
from quivers.errors import CheckError
from quivers.ir import Axis
from quivers.model.values import Value
from quivers.syntax import tree as s

Evaluate = Callable[[Context, s.Expression], Value]


def pairs_in(
    context: Context, area: Axis, written: Sequence[s.Expression], evaluate_labels: Evaluate
) -> tuple[list[Value], Axis]:
    """The columns as positions in `area`, and the axis of their rows."""
    columns = [(evaluate_labels(context, each), each.span) for each in written]
    rows = ir.union(*(column.axes for column, _ in columns))
    for column, span in columns:
        if column.node.free or len(rows) > 1 or not (column.axes or (column.uses and column.column)):
            hint = "Pass two columns of one table, each row of which names two neighbours."
            raise CheckError("Neighbours must be given by two columns of data on one axis.", span, hint)
        if not rows and column.column:  # They are a table by themselves.
            context.builder.declare(own := Object(f"{column.column.key}.0", None, span))
            rows = (context.builder.axis(own.name),)
    if rows[0].name == area.name:
        hint = "Give their table an object of its own, as in `data first : Pair`."
        raise CheckError(f"The pairs of neighbours cannot lie on `{area}` itself.", written[0].span, hint)
    positions = []
    for column, span in columns:
        found = indexed(context, Value(ir.iota(area), (area,)), [(column, span)], span)
        positions.append(Value(conformed(context, found, rows, "This column", span).node, rows))
    return positions, rows[0]


def icar_scaling(context: Context, call: s.Call, evaluate_labels: Evaluate) -> Value:
    """`icar_scaling(Area, first, second)`."""
    areas = evaluate_labels(context, call.arguments[0]) if len(call.arguments) == 3 else None
    if areas is None or areas.node.op != "iota":
        hint = "Write as in `icar_scaling(Area, first, second)`."
        raise CheckError("`icar_scaling` takes an object and two columns of its labels.", call.span, hint)
    (first, second), pair = pairs_in(context, areas.axes[0], call.arguments[1:], evaluate_labels)
    scaling = ICAR({"first": first.node, "second": second.node}, (areas.axes[0], pair)).scaling
    return Value(context.builder.reduced(scaling, (pair,)), areas.axes)
