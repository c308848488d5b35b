"""Slices, `concat` and `split`, which make arrays of a new length, and the rule for the axis that each lies on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from quivers import ir
from quivers.data.dataset import Reliance
from quivers.data.sizes import Size, Unknown
from quivers.distributions.supports import is_whole
from quivers.dsl.axes import expecting, indexed, refuse_reach_along, sparing, with_uses
from quivers.dsl.declare import Context
from quivers.dsl.sizes import formula_of, read_size, sized_object
from quivers.errors import CheckError, DataError, QuiversError, Span
from quivers.ir import Axes, Axis, Node
from quivers.ir.functions import equal, maximum, minimum, where
from quivers.ir.ops import CONST, DATA
from quivers.model.builder import spelt_size
from quivers.model.model import Requirement
from quivers.model.values import Value, derived, spell
from quivers.syntax import tree as s

_ONE = Size.of(1)

# Lengths, and the axis that has one


def length_of(context: Context, axis: Axis) -> Size:
    known = context.builder.survey.objects.get(axis.name)
    return formula_of(known) if known and spelt_size(axis.name) is None else Size.of(axis.size)


def written_size(context: Context, expression: s.Expression) -> Size:
    """Arithmetic on `size(A)` and whole numbers, which may have been given names."""

    def operand(part: s.Expression) -> Size:
        match part:
            case s.Call(name="size", arguments=[s.Name() as name], keywords=()):
                spellings = context.scope.file.axes(s.TypeName(name.span, name.extent, name.text, None, False))
                return math.prod((length_of(context, axis) for axis in context.builder.axes(spellings)), start=_ONE)
            case s.Name(text=text) if isinstance(value := context.scope.values.get(text), Value):
                if value.node.op == "const" and value.text is None and CONST.of(value.node).is_integer():
                    return Size.of(int(CONST.of(value.node)))
        hint = "For positions that come from the data, index by them, as in `x[first + Window]`."
        raise CheckError("This can be made only of whole numbers and `size(Object)`.", part.span, hint)

    return read_size(expression, operand)


def _declared(context: Context, size: Size) -> Size:
    """With the numbers that the program itself gives."""
    objects = context.builder.survey.objects
    return size.given({name: objects[name].size for name in size.objects})


def _number(context: Context, size: Size, span: Span) -> int | None:
    """None until the data settle it."""
    builder = context.builder
    number = (_declared(context, size) if builder.surveying else size.given(builder.sizes)).number
    if number is None and not builder.surveying:
        # Counts in the data are known here only through the objects that they size.
        for name, each in builder.survey.objects.items():
            rest = each.formula and name in builder.sizes and (size - each.formula).given(builder.sizes)
            if rest and rest.number is not None:
                return builder.sizes[name] + int(rest.number)
        raise DataError(f"Nothing gives the size `{size}`.", span, "Declare an object of that size.")
    if number is not None and number.denominator != 1:
        raise CheckError(f"A position or a length must be a whole number, not {number}.", span)
    return None if number is None else int(number)


def _error(context: Context) -> type[QuiversError]:
    """A length that is wrong only once data have come is their fault."""
    return CheckError if context.builder.surveying else DataError


def _axis_of_length(context: Context, length: Size, taken: Axes, what: str, span: Span) -> tuple[Axis, bool]:
    """The axis for so many elements, other than those `taken`, and whether their place in the program asked for it."""
    builder, wanted = context.builder, _declared(context, length)
    expected = [ir.without(axes, taken) for axes in (context.event, () if context.lists_are_free else context.axes)]
    differences = {axis: _declared(context, length_of(context, axis)) - wanted for axes in expected for axis in axes}
    for axes in expected:
        equals = [axis for axis in axes if differences[axis] == Size()]
        equals = [axis for axis in equals if length_of(context, axis) == length] or equals
        if len({axis.name for axis in equals}) > 1:
            message = f"{what} could lie on `{equals[0]}` or on `{equals[-1]}`."
            raise CheckError(message, span, f"Name it first, as in `let part : {equals[-1]} = …`.")
        if equals:
            return equals[0], True
    named = list({each.name for each in context.scope.objects.values() if formula_of(each) == length})
    possible = [axis for axis in expected[0] or expected[1] if differences[axis].number is None]
    if len(named) != 1 and len(possible) == 1:
        return possible[0], True
    if len(named) == 1:
        axis = builder.axis(named[0])
    elif wanted.number is not None:
        axis = context.axis_for(int(wanted.number))
    else:
        name = str(wanted).replace("/", "over")  # NetCDF has no slash in a name.
        builder.declare(sized_object(name, wanted, builder.survey.objects, span))
        axis = builder.axis(name)
    if axis in taken and axis.primed() in taken:
        raise CheckError(f"{what} needs a third copy of `{axis}`.", span, "Declare an object for it to lie on.")
    return axis.primed() if axis in taken else axis, False


def _result_axis(context: Context, length: Size, taken: Axes, what: str, span: Span) -> tuple[Axis, Axes]:
    """The axis, checked against the length; and the same again if it is only presumed, as `Value.presumed` has it."""
    builder, number = context.builder, _number(context, length, span)
    if number is not None and number < 1:
        raise _error(context)(f"{what} has no elements.", span)
    axis, is_asked = _axis_of_length(context, length, taken, what, span)
    if number not in (None, axis.size) and builder.is_sized(axis):
        message = f"{what} has {number} element{'s' * (number != 1)}, but it lies on `{axis}`, which has {axis.size}."
        raise _error(context)(message, span, "For another axis, name it first, as in `let part : Axis = …`.")
    _go_by_position(context, axis, what, span)
    return axis, () if is_asked else (axis,)


def _go_by_position(context: Context, axis: Axis, what: str, span: Span) -> None:
    context.builder.keep_whole((axis,), "is sliced or joined")
    context.builder.rely_on(axis.name, Reliance.ARRANGEMENT, what, span)


def _fix_sizes(context: Context, offset: Size, span: Span) -> None:
    """An offset that moved as a prediction added elements would give the fitted ones other places."""
    for name in offset.objects if context.builder.surveying else ():
        target = context.builder.survey.objects[name]
        target.fixed_at = target.fixed_at or span


def refuse_crossing(operands: Sequence[Value], span: Span) -> None:
    """`x[1:] - x` would pair each element with every other, where their lengths should have been an error."""
    for value, other in itertools.permutations(operands, 2):
        for axis in ir.without((axis for axis in value.presumed if axis in value.axes), other.axes):
            if crossed := [each for each in ir.without(other.axes, value.axes) if each.name != axis.name]:
                message = f"One side is cut or joined to lie on `{axis}`, but the other lies on `{crossed[0]}`."
                hint = "Give both one length. To say which axis one lies on, name it: `let part : Axis = …`."
                raise CheckError(message, span, hint)


# Slices


def is_slice(expression: s.Expression) -> bool:
    return isinstance(expression, s.Operation) and expression.op == "slice"


def changes_length(expression: s.Expression) -> bool:
    """Whether some part of it takes its axis from where it stands."""
    parts = s.parts_of(expression)
    return any(is_slice(part) or (isinstance(part, s.Call) and part.name in ("concat", "split")) for part in parts)


def sliced(context: Context, base: Value, written: Sequence[tuple[Value, Span] | s.Operation], span: Span) -> Value:
    """`base[i, a:b]`, in which the axes keep their order."""
    base = base.widened()
    kept = base.axes[len(written) :]
    others = ir.union(kept, *(each[0].axes for each in written if isinstance(each, tuple)))
    indices: list[tuple[Value, Span]] = []
    presumed: Axes = ()
    for position, each in enumerate(written):
        if isinstance(each, tuple):
            indices.append(each)
            continue
        source = base.axes[position] if position < len(base.axes) else None
        taken = ir.union(others, *(index.axes for index, _ in indices))
        index = _slice_positions(context, base, source, each, taken)
        presumed += index.presumed
        indices.append((replace(index, presumed=()), each.span))
    result = indexed(context, base, indices, span)
    axes = tuple(dict.fromkeys([*(axis for index, _ in indices for axis in index.axes), *kept]))
    return replace(result, axes=axes, presumed=(*base.presumed, *presumed))


def _slice_positions(context: Context, base: Value, source: Axis | None, written: s.Operation, taken: Axes) -> Value:
    span, ends = written.span, [written_size(context, end) for end in written.operands]
    from_end = [bool(end.terms) and all(factor < 0 for _, factor in end.terms) for end in ends]
    if source is None and not base.uses:
        raise CheckError(f"This value lies on `{spell(base.axes)}`, so it has no axis here to slice.", span)
    if source is None and (len(ends) == 1 or any(from_end)):
        hint = f"Declare its axes, as in `data {base.uses[0].key or 'x'} : Step`."
        raise CheckError("This slice counts from the end of an axis that nothing names.", span, hint)
    whole = length_of(context, source) if source else Size()
    start, stop, *_ = (*(whole + end if back else end for end, back in zip(ends, from_end, strict=True)), whole)
    if source and stop - start == whole and start == Size() and source not in taken:
        return Value(ir.iota(source), (source,), ranges=source.name)
    first = _number(context, start, span)
    if source:
        beyond = _number(context, stop - whole, span)
        if (first or 0) < 0 or (beyond or 0) > 0:
            shown = _number(context, whole, span) or f"`{whole}`"
            raise _error(context)(f"This slice reaches outside `{source}`, which has {shown} elements.", span)
        refuse_reach_along(context, base, (source,), "[:]", span)
        _go_by_position(context, source, "This slice", span)
    _fix_sizes(context, start, span)
    axis, presumed = _result_axis(context, stop - start, taken, "This slice", span)
    return Value(ir.iota(axis) + float(first or 0), (axis,), presumed=presumed)


# Joining and splitting


def concatenated(context: Context, pieces: Sequence[Value], span: Span) -> Value:
    """The pieces end to end. One that lacks an axis to be joined along is a single element."""
    pieces = [piece.widened() for piece in pieces]
    joined = _joined_axes(context, pieces, span)
    lengths = [length_of(context, axes[0]) if axes else _ONE for axes in joined]
    others = ir.union(*(ir.without(piece.axes, axes) for piece, axes in zip(pieces, joined, strict=True)))
    *starts, length = itertools.accumulate(lengths, initial=Size())
    axis, presumed = _result_axis(context, length, others, "This `concat`", span)
    node = ir.const(0.0)
    for piece, axes, start in zip(pieces, joined, starts, strict=True):
        _fix_sizes(context, start, span)
        refuse_reach_along(context, piece, axes, "concat", span)
        first, part = float(_number(context, start, span) or 0), piece.node
        for source in axes:
            _go_by_position(context, source, "`concat`", span)
            part = ir.gather(part, {source: minimum(maximum(ir.iota(axis) - first, 0.0), source.size - 1.0)})
        node = where(ir.iota(axis) < first, node, part) if first else part
    sides = [sparing(expecting(piece, axes, ()), axes) for piece, axes in zip(pieces, joined, strict=True)]
    result = derived(node, sides, (*others, axis))
    return with_uses(replace(result, presumed=presumed), lambda use: replace(use, replaced=(*use.replaced, axis)))


def _joined_axes(context: Context, pieces: Sequence[Value], span: Span) -> list[Axes]:
    """For each piece, the one that the statement lacks, or else its only one."""
    joined = [ir.without(piece.axes, context.axes) for piece in pieces]
    if not any(joined):
        joined = [piece.axes for piece in pieces]
    if any(len(axes) > 1 for axes in joined) and len(arrays := [set(axes) for axes in joined if axes]) > 1:
        shared = set.intersection(*arrays)
        joined = [ir.without(axes, shared) for axes in joined] if shared != set.union(*arrays) else joined
    for axes in joined:
        if len(axes) > 1:
            hint = f"Declare the result's axes, as in `let v : {axes[0]} * Whole = concat(…)`."
            raise CheckError(f"`concat` could join along `{axes[0]}` or along `{axes[1]}`.", span, hint)
    return joined


def split(context: Context, flat: Value, lengths: Value, span: Span) -> Value:
    """One row for each of the `lengths`, holding that many of the next elements of `flat`, and then zeros."""
    flat, builder = flat.widened(), context.builder
    if lengths.node.op != "data" or len(lengths.axes) != 1:
        hint = "Declare it, as in `data steps : Item`."
        raise CheckError("`split` takes its lengths from a data name on one declared axis.", span, hint)
    key, [rows] = DATA.of(lengths.node), lengths.axes
    sources = flat.axes if len(flat.axes) == 1 else ir.without(flat.axes, context.axes)
    if len(sources) != 1 or rows in flat.axes:
        raise CheckError(f"`split` needs one axis to cut up, but its argument lies on `{spell(flat.axes)}`.", span)
    [source], counts = sources, lengths.node
    others = (*ir.without(flat.axes, sources), rows)
    axis, presumed = _row_axis(context, Size.of(Unknown(key, "max")), others, span)
    _go_by_position(context, source, "`split`", span)
    builder.keep_whole((rows, axis), "is an axis of `split`")

    def require(holds: Node, value: Node, text: str) -> None:
        builder.model.requirements.append(Requirement(holds, value, text, span, key if value is counts else None))

    in_all = ir.total(counts, [rows])
    fits = is_whole(counts) & (counts >= 0.0) & (counts <= axis.size)
    require(fits, counts, f"A length along `{axis}` must be a whole number from 0 to {axis.size}")
    require(equal(in_all, source.size), in_all, f"The sum of `{key}` must be the size of `{source}`, {source.size}")
    is_inside = ir.iota(axis) < counts
    places = where(is_inside, ir.cumsum(counts, rows) - counts + ir.iota(axis), 0.0)
    result = derived(where(is_inside, ir.gather(flat.node, {source: places}), 0.0), [flat, lengths], (*others, axis))
    return replace(result, presumed=presumed)


def _row_axis(context: Context, longest: Size, taken: Axes, span: Span) -> tuple[Axis, Axes]:
    """It need only be long enough, so any that the statement expects will do."""
    expected = ir.without(context.event or (() if context.lists_are_free else context.axes), taken)
    axis, is_asked = (expected[-1], True) if expected else _axis_of_length(context, longest, taken, "`split`", span)
    return axis, () if is_asked else (axis,)


def size_of(context: Context, axes: Axes) -> Value:
    """Like any summary of an axis, it keeps its training value in a prediction."""
    builder = context.builder
    is_sized = all(map(builder.is_sized, axes))
    node = ir.const(ir.count(axes)) if is_sized else ir.data(f"size of {spell(axes)}")
    return Value(builder.reduced(node, axes))
