"""Labels and positions in expressions: text in quotes, and what an operation assumes of the order of elements."""

from __future__ import annotations

from quivers import ir
from quivers.data.dataset import Mention, Order, Reliance
from quivers.data.labels import place_of, show_some
from quivers.dsl.scope import Context
from quivers.errors import CheckError, DataError, Span, nearest
from quivers.ir import Node
from quivers.model.values import Value

_EQUALITIES, _INEQUALITIES = ("==", "!="), ("<", "<=", ">", ">=")


def as_number(context: Context, value: Value, span: Span, keeps_positions: bool = False) -> Value:
    """`keeps_positions` if it is only named or handed on, and not computed with."""
    if value.text is not None:
        hint = f'Compare it with a column, as in `g == "{value.text}"`, or index by it, as in `b["{value.text}"]`.'
        raise CheckError("A label in quotes is not a number.", span, hint)
    if value.column and value.column.is_text:
        hint = f'To single out one label, write as in `{value.column.key} == "…"`.'
        raise DataError(f"`{value.column.key}` holds text labels, so it can only be an index.", span, hint)
    if value.ranges and not keeps_positions:
        # A summed-out index picks among the elements, whatever lies between them.
        reliance = Reliance.ARRANGEMENT if value.node.free else Reliance.SPACING
        context.builder.rely_on(value.ranges, reliance, "Arithmetic on positions", span)
        if context.builder.surveying and value.node.op == "iota":
            target = context.builder.survey.objects[value.ranges]
            target.counted_at = target.counted_at or span
    return value


def operand(context: Context, op: str, value: Value, other: Value, span: Span) -> Node:
    """One side of a binary operator. Beside positions in its object or a text, a column gives positions."""
    builder, column, is_comparison = context.builder, value.column, op in (*_EQUALITIES, *_INEQUALITIES)
    if value.text is not None and is_comparison and (other.column or other.ranges):
        if other.ranges:
            return element(context, value.text, other.ranges, span)
        assert other.column
        return _in_column(context, op, value.text, other.column.key, span)
    if column and other.text is not None and is_comparison:
        return column.positions
    if column and other.ranges:
        if builder.surveying and op in _EQUALITIES and not other.node.free and not column.is_number:
            builder.need(column.key, span).compared_with = other.ranges
        if column.target == other.ranges:
            return column.positions
    if value.ranges and is_comparison:
        if op in _INEQUALITIES:
            builder.rely_on(value.ranges, Reliance.ARRANGEMENT, f"`{op}`", span)
        note_position(context, other, value.ranges, span)
        return value.node
    return as_number(context, value, span).node


def element(context: Context, text: str, name: str, span: Span) -> Node:
    """The position of the element that a text names."""
    builder = context.builder
    if labels := builder.survey.objects[name].labels:
        if (place := place_of(text, labels)) is None:
            hint = nearest(text, map(str, labels)) or f"Its elements are {show_some(labels)}."
            raise CheckError(f"`{name}` has no element {text!r}.", span, hint)
        return ir.const(place)
    builder.mention(name, text, span)
    return _resolved(context, name, text, span)


def note_position(context: Context, value: Value, name: str, span: Span) -> None:
    """A number that is written out singles out an element by its position."""
    if value.node.op == "const" and value.text is None and value.node.attr.is_integer():
        context.builder.mention(name, int(value.node.attr), span)


def _in_column(context: Context, op: str, text: str, key: str, span: Span) -> Node:
    if context.builder.surveying:
        need = context.builder.need(key, span)
        need.mentions += (Mention(text, span),)
        if op in _INEQUALITIES:
            need.order = Order(Reliance.ORDER, f"`{op}`", span)
    return _resolved(context, key, text, span)


def _resolved(context: Context, owner: str, text: str, span: Span) -> Node:
    if context.builder.surveying:
        return ir.data(f'"{text}" of {owner}')
    if (owner, text) not in context.builder.texts:
        hint = f'Name the elements, as in `object Arm : FinSet ["{text}", …]`, and index by them.'
        raise DataError(f"Nothing gives `{owner}` the label {text!r}.", span, hint)
    return ir.const(context.builder.texts[owner, text])
