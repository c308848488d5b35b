"""Read a size that is written by arithmetic, in a declaration or as the end of a slice."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping

from quivers.data import Object
from quivers.data.sizes import MAX_OBJECT_SIZE, SUMMARIES, Size, Unknown, is_size
from quivers.errors import CheckError, Span, nearest
from quivers.syntax import tree as s

_OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul}
# Of one size: products of sums would otherwise grow without bound.
_MOST_PARTS, _MOST_FACTORS = 200, 32


def formula_of(target: Object) -> Size:
    """Its size, in terms of the objects that are not themselves sized by arithmetic."""
    return target.formula or Size.of(Unknown(target.name))


def sized_object(name: str, formula: Size, objects: Mapping[str, Object], span: Span) -> Object:
    """It has a size at once where the declarations settle it."""
    number = formula.given({each: objects[each].size for each in formula.objects}).number
    if number is not None and not is_size(number):
        raise CheckError(f"A size must be a whole number from 1 to {MAX_OBJECT_SIZE:,}, not {number}.", span)
    return Object(name, None if number is None else int(number), span, formula=formula if formula.unknowns else None)


def read_size(expression: s.Expression, operand: Callable[[s.Expression], Size]) -> Size:
    """The arithmetic on whole numbers and on whatever else `operand` can read."""

    def read(part: s.Expression) -> Size:
        match part:
            case s.Number(value=value) if value.is_integer():
                return Size.of(int(value))
            case s.Operation(op="-", operands=[negated]):
                return Size() - read(negated)
            case s.Operation(op="/", operands=[left, right]):
                if divisor := read(right).number:
                    return read(left) * Size.of(1 / divisor)
                raise CheckError("A size can be divided only by a number other than 0.", right.span)
            case s.Operation(operands=[left, right]) if part.op in _OPERATORS:
                size = _OPERATORS[part.op](read(left), read(right))
                if sum(len(monomial) for monomial, _ in size.terms) > _MOST_FACTORS:
                    raise CheckError("This size has too many terms.", part.span)
                return size
        return operand(part)

    if sum(1 for _ in s.parts_of(expression)) > _MOST_PARTS:
        raise CheckError("This size has too many terms.", expression.span)
    return read(expression)


def declared_size(
    expression: s.Expression, objects: Mapping[str, Object], numbers: Mapping[str, int] | None = None
) -> Size:
    """What follows `FinSet`, where an object's name is its size. `numbers` are other names that it may use."""

    def operand(part: s.Expression) -> Size:
        match part:
            case s.Name(text=name) if numbers and name in numbers:
                return Size.of(numbers[name])
            case s.Name(text=name) | s.Call(name="size", arguments=[s.Name(text=name)], keywords=()):
                if name in objects:
                    return formula_of(objects[name])
                hint = nearest(name, objects) or f"For counts in the data, write `sum({name})` or `max({name})`."
                raise CheckError(f"No `FinSet` named `{name}` is declared above.", part.span, hint)
            case s.Call(arguments=[s.Name(text=key)], keywords=()) if part.name in SUMMARIES and key not in objects:
                return Size.of(Unknown(key, part.name))
        raise CheckError("A size is made of whole numbers, objects, and the `sum` or `max` of data.", part.span)

    return read_size(expression, operand)
