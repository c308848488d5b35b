"""Check an expression and give its value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from quivers import ir
from quivers.distributions import FAMILIES
from quivers.distributions.supports import all_of
from quivers.dsl.axes import as_number, check_elements, contracted, indexed, listed, operand, prime, sequenced
from quivers.dsl.bases import BASES, Evaluators, call_basis
from quivers.dsl.builtins import BINARY_OPERATORS, BUILTINS, UNARY_OPERATORS, ArrayFunction, AxisFunction, along_axes
from quivers.dsl.declare import Context
from quivers.dsl.design import FACTOR_FORMS, design_matrix, is_design
from quivers.dsl.family_calls import DENSITY_FUNCTIONS, call_density
from quivers.dsl.hints import function_hint
from quivers.dsl.host_functions import call_host_function
from quivers.dsl.neighbours import icar_scaling
from quivers.dsl.ode import OdeEvaluators, call_ode
from quivers.dsl.recurrences import lagged
from quivers.dsl.requirements import call_require
from quivers.dsl.slices import changes_length, concatenated, is_slice, refuse_crossing, size_of, sliced, split
from quivers.errors import CheckError, Span, nearest
from quivers.ir import Axes, Axis
from quivers.ir.ops import CONST
from quivers.model.builder import spelt_size
from quivers.model.limits import check_lookups
from quivers.model.values import Value, derived
from quivers.syntax import tree as s

_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


def evaluate(context: Context, expression: s.Expression, keeps_positions: bool = False) -> Value:
    """The value as a number."""
    return as_number(context, evaluate_labels(context, expression), expression.span, keeps_positions)


def evaluate_labels(context: Context, expression: s.Expression) -> Value:
    """The value, which may be a column of labels."""
    found = evaluate_several(context, expression)
    if isinstance(found, tuple):
        hint = "Pick one by position, as in `v[0]`."
        raise CheckError(
            f"This holds {len(found)} values where one is needed.", expression.span, hint if found else None
        )
    check_elements(found, expression.span)
    check_lookups(found.node, expression.span)
    return found


def evaluate_several(context: Context, expression: s.Expression) -> Value | tuple[Value, ...]:
    """The value, or the values that a call or a tuple gives."""
    match expression:
        case s.Number():
            return Value(ir.const(expression.value))
        case s.Text():
            return Value(ir.const(0.0), text=expression.value)
        case s.Name() if is_design(context, expression.text):
            return design_matrix(context, expression.text, evaluate_labels)
        case s.Name():
            return context.look_up(expression)
        case s.Call() if function := context.scope.file.inline_functions.get(expression.name):
            return function.call(context, expression)
        case s.Call():
            return _call(context, expression)
        case s.Comparisons():
            return _comparisons(context, expression)
    operands, span = expression.operands, expression.span
    match expression.op:
        case "tuple":
            return tuple(evaluate(context, each, keeps_positions=True) for each in operands)
        case "index":
            return _index(context, expression)
        case "list":
            axis = _list_axis(context, expression)
            return listed(context, [evaluate(context, item) for item in operands], axis, span)
        case "'":
            return prime(evaluate_labels(context, operands[0]), span)
        case "then":
            return sequenced(context, [evaluate(context.within_row(), each) for each in operands], span)
    if len(operands) == 1:
        value = evaluate(context, operands[0])
        return derived(UNARY_OPERATORS[expression.op](value.node), [value])
    return _chain(context, expression)


def _comparisons(context: Context, expression: s.Comparisons) -> Value:
    """As in Python, `a < b < c` is `a < b and b < c`, with `b` evaluated once."""
    sides = [(evaluate_labels(context, each), each.span) for each in expression.operands]
    links = zip(expression.links, sides, sides[1:], strict=False)
    return derived(all_of(_binary(context, *link).node for link in links), (value for value, _ in sides))


def _binary(context: Context, op: str, left: tuple[Value, Span], right: tuple[Value, Span]) -> Value:
    refuse_crossing([left[0], right[0]], right[1])
    for (positions, _), (number, span) in ((left, right), (right, left)) if op in _COMPARISONS else ():
        # `Dose == 0.5` compares positions, though 0.5 may be a label.
        if positions.ranges and number.node.op == "const" and CONST.of(number.node) % 1 > 0:
            context.builder.mention(positions.ranges, CONST.of(number.node), span)
    nodes = operand(context, op, left[0], right[0], left[1]), operand(context, op, right[0], left[0], right[1])
    return derived(BINARY_OPERATORS[op](*nodes), [left[0], right[0]])


def _chain(context: Context, expression: s.Operation) -> Value:
    """`a + b + c + …` in a loop, however long it is."""
    links, first = [expression], expression.operands[0]
    while isinstance(first, s.Operation) and len(first.operands) == 2 and first.op in (*BINARY_OPERATORS, "@"):
        links.append(first)
        first = first.operands[0]
    if links[-1].op == "@" and _takes_its_axis(context, first) and not _gives_list(context, links[-1].operands[1]):
        link = links.pop()
        right = evaluate(_unplaced(context, link.operands[1]), link.operands[1])
        value = contracted(context, _left_of(context, first, right), right, link.span)
    else:
        value = evaluate_labels(context, first)
    for link in reversed(links):
        if link.op == "@":
            right = _right_of(context, link.operands[1], as_number(context, value, first.span))
            value = contracted(context, value, right, link.span)
        else:
            right = evaluate_labels(context, link.operands[1])
            value = _binary(context, link.op, (value, first.span), (right, link.operands[1].span))
    return value


def _takes_its_axis(context: Context, expression: s.Expression) -> bool:
    """A list, and what a host function returns, have no last axis until their use names one."""
    calls = (part.name for part in s.parts_of(expression) if isinstance(part, s.Call))
    return (
        _gives_list(context, expression)
        or changes_length(expression)
        or any(name in context.scope.file.functions for name in calls)
    )


def _left_of(context: Context, expression: s.Expression, right: Value) -> Value:
    summed = tuple(replace(axis, copy=0) for axis in right.axes[:1])
    if not (isinstance(expression, s.Operation) and _is_list(expression)):
        context = _unplaced(context, expression) if right.uses and not summed else context
        return evaluate(replace(context, event=summed or context.event), expression)
    if not summed or _is_list(expression.operands[0]):
        return evaluate(context, expression)
    items = [evaluate(context, item) for item in expression.operands]
    are_rows = any(summed[0] in item.axes for item in items)
    return listed(context, items, _list_axis(context, expression) if are_rows else summed[0], expression.span)


def _right_of(context: Context, expression: s.Expression, left: Value) -> Value:
    """A list lies on the axis that is summed over, which comes first whatever axes its items have."""
    summed = tuple(replace(axis, copy=0) for axis in left.axes[-1:])
    right = evaluate(replace(context if summed else _unplaced(context, expression), event=summed), expression)
    is_nested = isinstance(expression, s.Operation) and _is_list(expression.operands[0])
    is_flat_list = _gives_list(context, expression) and not is_nested
    return replace(right, axes=(*summed, *ir.without(right.axes, summed))) if is_flat_list else right


def _gives_list(context: Context, expression: s.Expression) -> bool:
    function = context.scope.file.inline_functions.get(expression.name) if isinstance(expression, s.Call) else None
    return function.gives == "list" if function else _is_list(expression)


def _unplaced(context: Context, expression: s.Expression) -> Context:
    """For an operand whose axis will be consumed, so that a slice in it does not take one of the statement's."""
    return replace(context, event=(), lists_are_free=True) if changes_length(expression) else context


def _is_list(expression: s.Expression) -> bool:
    return isinstance(expression, s.Operation) and expression.op == "list"


def _list_axis(context: Context, expression: s.Operation) -> Axis | None:
    """Nested lists fill the last axes, the innermost list taking the very last."""
    depth, inner = 1, expression.operands[0]
    while isinstance(inner, s.Operation) and inner.op == "list":
        depth, inner = depth + 1, inner.operands[0]
    if context.lists_are_free and not context.event and depth == 1:
        return None
    axes = (*ir.without(context.axes, context.event), *context.event)
    if len(axes) < depth:
        hint = "Declare it on the statement, as in `let w : Component = [0.3, 0.7]`."
        raise CheckError("This list has no axis to lie on.", expression.span, hint)
    return axes[-depth]


def _index(context: Context, expression: s.Operation) -> Value:
    base, *written = expression.operands
    if any(map(is_slice, written)):
        return _slice(context, expression)
    indices = [(evaluate_labels(context, index), index.span) for index in written]
    first = indices[0][0]
    # A list that is indexed at once lies on whatever its index runs over.
    over = (context.builder.axis(first.ranges),) if first.ranges else ()
    found = evaluate_several(
        replace(context, event=over, lists_are_free=True) if _gives_list(context, base) else _unplaced(context, base),
        base,
    )
    if not isinstance(found, tuple):
        if found.text is not None:
            as_number(context, found, base.span)
        if _gives_list(context, base):  # The list's own axis comes first, whatever axes its items have.
            own = [axis for axis in found.axes if axis in over or (not over and spelt_size(axis.name) is not None)]
            found = replace(found, axes=(*own, *ir.without(found.axes, own)))
        return indexed(context, found, indices, expression.span)
    if len(indices) > 1 or first.text is not None or not any(map(first.node.is_const, range(len(found)))):
        raise CheckError(f"Pick one of these {len(found)} values with a number, counting from 0.", indices[0][1])
    return found[int(CONST.of(first.node))]


def _slice(context: Context, expression: s.Operation) -> Value:
    base, *written = expression.operands
    found = evaluate_labels(replace(context, event=(), lists_are_free=True), base)
    if found.text is not None:
        as_number(context, found, base.span)
    indices = [
        each if isinstance(each, s.Operation) and is_slice(each) else (evaluate_labels(context, each), each.span)
        for each in written
    ]
    return sliced(context, found, indices, expression.span)


def gives_several(context: Context, expression: s.Expression) -> bool:
    if not isinstance(expression, s.Call):
        return False
    if function := context.scope.file.inline_functions.get(expression.name):
        return function.gives == "tuple"
    return expression.name == "eigh" and not context.scope.file.defines("eigh")


def _call(context: Context, call: s.Call) -> Value | tuple[Value, ...]:
    name, file = call.name, context.scope.file
    if name not in FUNCTIONS and name not in file.functions:
        if name in FAMILIES or name in file.families or file.is_program(name):
            raise CheckError(
                f"`{name}` is random, so it cannot be part of an expression.",
                call.span,
                f"Write `sample v <- {name}(...)`{f', or `log_prob({name}(...), x)`' * (name in FAMILIES)}.",
            )
        if name in FACTOR_FORMS:
            example = f"Write it as in `data X : Row * Coef = [1, x, {name}(g), x * {name}(g)]`."
            raise CheckError(f"`{name}` can only be an entry of a `data` list, or multiply one.", call.span, example)
        hint = function_hint(name) or nearest(name, [*FUNCTIONS, *file.functions, *file.inline_functions])
        raise CheckError(
            f"There is no function `{name}`.",
            call.span,
            hint or "Define it with `function`, or pass your own in `load(..., functions=...)`.",
        )
    if name in BASES and name not in file.functions:
        return call_basis(context, call, Evaluators(evaluate, axes_named))
    if name == "ode" and name not in file.functions:
        return call_ode(context, call, OdeEvaluators(evaluate, evaluate_labels, axes_named))
    if call.keywords:
        hint = f"Write `{name}(x, Axis)`." if isinstance(BUILTINS.get(name), AxisFunction) else None
        raise CheckError(f"`{name}` takes its arguments by position.", call.keywords[0].span, hint)
    if name in file.functions:
        return call_host_function(context, call, [evaluate(context, argument) for argument in call.arguments])
    if name in _SPECIAL_FORMS:
        return _SPECIAL_FORMS[name](context, call)
    function = BUILTINS[name]
    if isinstance(function, AxisFunction):
        return _call_along_axes(context, call, function)
    _check_count(call, function.arity, function.arity)
    values = [evaluate(context, argument) for argument in call.arguments]
    if isinstance(function, ArrayFunction):
        return function.definition(context, call, *values)
    refuse_crossing(values, call.span)
    return derived(function.definition(*(value.node for value in values)), values)


def _check_count(call: s.Call, least: int, most: int) -> None:
    if not least <= len(call.arguments) <= most:
        wanted = str(least) if least == most else f"{least} {'or' if most == least + 1 else 'to'} {most}"
        given = len(call.arguments)
        raise CheckError(f"`{call.name}` takes {wanted} argument{'s' * (most != 1)}, but is given {given}.", call.span)


def _call_along_axes(context: Context, call: s.Call, function: AxisFunction) -> Value:
    _check_count(call, 1, 2)
    argument, *rest = call.arguments
    if rest and function.pairwise and not names_axes(context, rest[0]):
        return evaluate_labels(context, replace(call, name=function.pairwise))
    axes = axes_named(context, rest[0]) if rest else ()
    inner = replace(context, event=axes[-1:] or context.event)
    if not function.keeps_axes:
        inner = replace(context, event=axes[-1:], lists_are_free=True)
    # `max(Row)` counts the rows, in whatever order they come.
    value = evaluate(inner, argument, keeps_positions=not function.keeps_axes and names_axes(context, argument))
    if function.normalises and context.uniform and not axes and len(ir.without(value.axes, context.axes)) == 1:
        axes = ir.without(value.axes, context.axes)  # Within `Categorical` it can only mean the categories.
    return along_axes(context, call, function, value, axes)


def _previous(context: Context, call: s.Call) -> Value:
    _check_count(call, 1, 3)
    context.stepping("prev", call.span)
    argument, *rest = call.arguments
    lags = _lags(context, call)
    # `prev(prev(x))` is one lag of two, which a recurrence can carry.
    while len(rest) < 2 and isinstance(argument, s.Call) and (lag := _literal_lag(argument)):
        lags, argument = replace(lags, node=lags.node + lag), argument.arguments[0]
    value = evaluate_labels(replace(context, in_prev=True), argument)
    before = evaluate(context, rest[1]) if rest[1:] else None
    if before:
        as_number(context, value, argument.span, keeps_positions=True)
    return lagged(context, value, lags, before, call.span, rest[0].span if rest else call.span)


def _lags(context: Context, call: s.Call) -> Value:
    if len(call.arguments) == 1:
        return Value(ir.const(1.0))
    return evaluate(replace(context, lists_are_free=True), call.arguments[1])


def _literal_lag(call: s.Call) -> int | None:
    """The lag of a plain `prev`."""
    match call.arguments if call.name == "prev" and not call.keywords else ():
        case [_]:
            return 1
        case [_, s.Number(value=lag)] if lag >= 1 and lag.is_integer():
            return int(lag)
    return None


def _concat(context: Context, call: s.Call) -> Value:
    if len(call.arguments) < 2:
        raise CheckError(f"`concat` takes 2 or more arguments, but is given {len(call.arguments)}.", call.span)
    inner = replace(context, event=(), lists_are_free=True)
    return concatenated(context, [evaluate(inner, piece) for piece in call.arguments], call.span)


def _split(context: Context, call: s.Call) -> Value:
    _check_count(call, 2, 2)
    flat, lengths = (evaluate(replace(context, event=(), lists_are_free=True), each) for each in call.arguments)
    return split(context, flat, lengths, call.span)


def _size(context: Context, call: s.Call) -> Value:
    _check_count(call, 1, 1)
    return size_of(context, axes_named(context, call.arguments[0]))


def _factors(expression: s.Expression) -> Sequence[s.Expression]:
    factors: list[s.Expression] = []
    while isinstance(expression, s.Operation) and expression.op == "*":
        expression, right = expression.operands
        factors.insert(0, right)
    return [expression, *factors]


def _as_type(expression: s.Expression) -> s.TypeName | None:
    primed = isinstance(expression, s.Operation) and expression.op == "'"
    name = expression.operands[0] if isinstance(expression, s.Operation) and primed else expression
    return s.TypeName(name.span, expression.extent, name.text, None, primed) if isinstance(name, s.Name) else None


def names_axes(context: Context, expression: s.Expression) -> bool:
    file = context.scope.file
    return all((type := _as_type(f)) and type.name in (*file.objects, *file.aliases) for f in _factors(expression))


def axes_named(context: Context, expression: s.Expression) -> Axes:
    """An expression that spells axes, as in `sum(x, A)` or `[over=A * B]`."""
    types = [type for factor in _factors(expression) if (type := _as_type(factor))]
    if len(types) < len(_factors(expression)):
        raise CheckError("An axis is needed here: the name of an object, such as `Step`.", expression.span)
    return context.builder.axes(context.scope.file.axes(s.Type(expression.span, expression.extent, tuple(types))))


# The functions that check their own arguments, because those mean something else than they would by themselves.
_SPECIAL_FORMS: dict[str, Callable[[Context, s.Call], Value]] = {
    "prev": _previous,
    "concat": _concat,
    "split": _split,
    "size": _size,
    "require": partial(call_require, evaluate_labels=evaluate_labels),
    "icar_scaling": partial(icar_scaling, evaluate_labels=evaluate_labels),
    **dict.fromkeys(DENSITY_FUNCTIONS, partial(call_density, evaluate_labels=evaluate_labels)),
}
FUNCTIONS = (*BUILTINS, *BASES, "ode", *_SPECIAL_FORMS)
