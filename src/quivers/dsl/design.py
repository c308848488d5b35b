"""A `data` line's list as a design matrix.

Each entry is a product of parts. A part is a factor, or else an expression, which may bring one axis of its own. The
survey notes the parts, the data settle the columns, and the second pass builds each from the parts' values.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from quivers import ir
from quivers.data.dataset import Design, Part
from quivers.data.design import INTERCEPT
from quivers.data.labels import any_label
from quivers.distributions import FAMILIES
from quivers.dsl.axes import as_number
from quivers.dsl.builtins import BUILTINS
from quivers.dsl.declare import Context, DataLine
from quivers.errors import CheckError, DataError
from quivers.ir import Axes, Node
from quivers.ir.functions import equal
from quivers.ir.packing import pack
from quivers.model.exogenous import exogenous
from quivers.model.model import Steps
from quivers.model.values import Value, derived, spell
from quivers.syntax import tree as s

# Gives a value that may be a column of labels. It is passed in, as `expressions` imports this module.
Evaluate = Callable[[Context, s.Expression], Value]
FACTOR_FORMS = ("factor", "indicators")
_ARITHMETIC = ("+", "-", "*", "/", "**")


def is_design(context: Context, name: str) -> bool:
    """A list that is observed is one value of the data instead."""
    scope, need = context.scope, context.builder.survey.needs.get(name)
    is_listed = name in scope.file.data and bool(scope.file.data[name].entries)
    return is_listed and name not in scope.values and name not in scope.statements and not (need and need.observed)


def design_matrix(context: Context, name: str, evaluate: Evaluate) -> Value:
    builder, line = context.builder, context.scope.file.data[name]
    if name in builder.matrices:
        return builder.matrices[name]
    axes, first = builder.axes(line.axes), len(builder.model.reductions)
    inner = _context_of_entries(context, name, line, axes[:-1])
    entries = [[_part(inner, line, each, entry, evaluate) for each in _parts(entry)] for entry in line.entries]
    builder.model.constants.update(range(first, len(builder.model.reductions)))
    values = [value for entry in entries for _, value in entry]
    if builder.surveying:
        parts = tuple(tuple(part for part, _ in each) for each in entries)
        operands = tuple(_operands(inner, line, evaluate))
        _note(inner, Design(name, line.axes, parts, line.span, is_added_to=_may_add(context), operands=operands))
        node = ir.expand(sum((value.node for value in values), ir.const(0.0)), axes)
    elif len(builder.layouts[name]) != axes[-1].size:
        raise DataError(f"These data give `{name}` other columns than it had in training.", line.span)
    else:
        columns = [
            math.prod((_column(inner, *part, at) for part, at in zip(entries[entry], positions, strict=True)))
            for entry, positions in builder.layouts[name]
        ]
        node = ir.expand(pack(list(map(ir.lift, columns)), axes[-1]), axes)
    matrix = replace(derived(node, values, axes), uses=())
    if not matrix.early:
        builder.matrices[name] = matrix
    return matrix


def _context_of_entries(context: Context, name: str, line: DataLine, rows: Axes) -> Context:
    """Entries see only data, among them what the program observes. The list's own name is then a column."""
    scope = context.scope
    observed = {key: each for key, each in scope.statements.items() if each.keyword == "observe"}
    file = replace(scope.file, data={key: each for key, each in scope.file.data.items() if key != name})
    values = {key: value for key, value in scope.values.items() if key in observed}
    scope = replace(scope, file=file, statements=observed, values=values, broken=scope.broken & observed.keys())
    statement = s.Statement(line.span, line.entries[0].extent, "data", name, None, line.entries[0])
    return Context(scope, statement, rows, Steps(rows[-1]) if rows else None)


def _parts(entry: s.Expression) -> Iterator[s.Expression]:
    waiting = [entry]
    while waiting:
        part = waiting.pop()
        if isinstance(part, s.Operation) and part.op == "*":
            waiting += part.operands[::-1]
        else:
            yield part


def _operands(context: Context, line: DataLine, evaluate: Evaluate) -> Iterator[Part]:
    """The columns that stand in arithmetic, outside any call, index or comparison."""
    parts = (part for entry in line.entries for part in _parts(entry))
    waiting: list[s.Expression] = [part for part in parts if not isinstance(part, s.Name)]
    while waiting:
        written = waiting.pop()
        if isinstance(written, s.Operation) and written.op in _ARITHMETIC:
            waiting += written.operands
        elif isinstance(written, s.Name) and (column := evaluate(context, written).column):
            yield Part(written.text, written.span, column.key)


def _part(
    context: Context, line: DataLine, written: s.Expression, entry: s.Expression, evaluate: Evaluate
) -> tuple[Part, Value]:
    builder, file, rows = context.builder, context.scope.file, context.axes
    part = Part(_text(context, written, entry), written.span)
    is_factor = isinstance(written, s.Call) and written.name in FACTOR_FORMS and not file.defines(written.name)
    if isinstance(written, s.Call) and is_factor:
        part, written = _factor(replace(part, is_bare=False), written), written.arguments[0]
    is_whole = isinstance(written, s.Name) and (written is entry or is_factor)
    if isinstance(written, s.Name) and written.text in file.objects and (line.columns or is_factor):
        value = exogenous(builder, written.text, written.span)  # A list of names alone is a list of columns.
    else:
        value = evaluate(context, written)
    builder.settle(value, rows)
    extra = ir.without(value.axes, rows)
    if len(extra) > 1 or any(axis.name in line.axes for axis in extra):
        message = f"This lies on `{spell(value.axes)}`, but the rows of `{context.statement.name}` are `{spell(rows)}`."
        raise CheckError(message, written.span, "An entry may add one other axis, with a column for each element.")
    need = builder.need(value.column.key, written.span) if isinstance(written, s.Name) and value.column else None
    if need is None or need.observed or extra:
        if is_factor:
            raise CheckError("A factor must be one column of the data, which is not observed.", written.span)
        return replace(part, axis=str(extra[0]) if extra else None), as_number(context, value, written.span)
    need.may_be_factor, need.is_factor = True, need.is_factor or is_factor
    if need.axes is None and is_whole and (line.columns or len(rows) == 1):
        need.axes = line.axes[:-1]
    return replace(part, key=need.name), value


def _factor(part: Part, call: s.Call) -> Part:
    if len(call.arguments) != 1 or not isinstance(call.arguments[0], s.Name):
        hint = "A comparison, such as `age > 50`, is an indicator already."
        raise CheckError(f"`{call.name}` takes the name of one column.", call.span, hint)
    if call.name == "indicators":
        for keyword in call.keywords:
            raise CheckError("`indicators` keeps every level, and takes no keywords.", keyword.span)
        return replace(part, has_reference=False)
    for position, keyword in enumerate(call.keywords):
        if keyword.name != "reference" or position:
            raise CheckError("The only keyword of `factor` is `reference`, given once.", keyword.span)
        match keyword.value:
            case s.Text(value=text):
                part = replace(part, reference=text)
            case s.Number(value=number):
                part = replace(part, reference=str(any_label(number)))
            case s.Operation(op="-", operands=(s.Number(value=number),)):
                part = replace(part, reference=str(any_label(-number)))
            case _:
                raise CheckError("A `reference` is a level: text in quotes, or a number.", keyword.span)
    return part


def _text(context: Context, part: s.Expression, entry: s.Expression) -> str:
    """What its column is called."""
    if part is entry and isinstance(part, s.Number) and part.value == 1:
        return INTERCEPT
    text = context.scope.file.text_of(part)
    needs_brackets = part is not entry and isinstance(part, s.Operation) and part.op not in ("index", "**")
    return f"({text})" if needs_brackets else text


def _may_add(context: Context) -> bool:
    """An intercept may be a term of a sum, an ordinal family's cutpoints, or within what the program calls."""

    def adds(part: s.Expression) -> bool:
        if isinstance(part, s.Call):
            family = FAMILIES.get(part.name)
            return bool(family.extra_categories) if family else part.name not in BUILTINS
        return isinstance(part, s.Operation) and part.op in ("+", "-")

    return any(adds(part) for each in context.scope.statements.values() for part in s.parts_of(each.value))


def _note(context: Context, design: Design) -> None:
    """A design may hold another, whose columns must then be settled first."""
    objects = context.builder.survey.objects
    target, rank = objects[design.axes[-1].rstrip("'")], sum(len(each.designs) for each in objects.values())
    if all(each.name != design.name for each in target.designs):
        target.designs += (replace(design, rank=rank),)


def _column(context: Context, part: Part, value: Value, position: int | None) -> Node:
    if position is None:
        return as_number(context, value, part.span).node
    if part.axis:
        return ir.gather(value.node, {context.builder.axis(part.axis): position})
    assert value.column
    return equal(value.column.positions, float(position))
