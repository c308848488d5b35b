"""A family and its arguments, in a statement or within `log_prob`, `log_cdf` and `log_survival`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeAlias

from quivers import ir
from quivers.data.dataset import Reliance
from quivers.data.sizes import Size
from quivers.distributions import FAMILIES, Distribution, Family
from quivers.distributions.kronecker import FACTORS, KroneckerNormal
from quivers.distributions.ragged import COUNT_KEYWORD, ragged
from quivers.dsl.axes import as_number, expecting, indexed, renamed, sequenced, sparing, with_unknown_axes, with_uses
from quivers.dsl.declare import Context
from quivers.dsl.hints import family_hint, refuse_dispersion_as_probs
from quivers.dsl.neighbours import pairs_in
from quivers.dsl.slices import length_of, refuse_crossing
from quivers.errors import CheckError, Span, nearest
from quivers.ir import Axes, Node
from quivers.ir.functions import where
from quivers.ir.ops import CONST, DATA
from quivers.model.model import Requirement
from quivers.model.values import Value, derived, spell
from quivers.syntax import tree as s

# `expressions` imports this module, and so passes in how to check an expression.
Evaluate: TypeAlias = Callable[[Context, s.Expression], Value]

DENSITY_FUNCTIONS = ("log_prob", "log_cdf", "log_survival")


def family_of(context: Context, call: s.Call) -> type[Family]:
    file = context.scope.file
    if call.name in file.inline_functions:
        advice = f"Write `let {context.statement.name} = {call.name}(...)`."
        raise CheckError(f"`{call.name}` is a function, so there is nothing to draw.", call.span, advice)
    if call.name in context.scope.file.families:
        return context.scope.file.families[call.name]
    if call.name not in FAMILIES:
        hint = family_hint(call.name) or nearest(
            call.name, [*FAMILIES, *context.scope.file.families, *file.arrows, *file.generic_programs]
        )
        raise CheckError(f"There is no distribution `{call.name}`.", call.span, hint)
    family, keywords = FAMILIES[call.name], {keyword.name for keyword in call.keywords}
    if call.name == KroneckerNormal.name and not keywords.isdisjoint([*FACTORS, "noise_scale"]):
        return KroneckerNormal
    return ragged(family) if COUNT_KEYWORD in keywords else family


@contextmanager
def located(span: Span) -> Iterator[None]:
    """Give a place to the errors of a layer that knows nothing of the source."""
    try:
        yield
    except CheckError as error:
        raise CheckError(error.message.rstrip(".") + ".", error.span or span, error.hint) from None


def checked_arguments(
    context: Context, call: s.Call, family: type[Family], evaluate: Evaluate, evaluate_labels: Evaluate
) -> tuple[dict[str, tuple[Value, Span]], Axes]:
    """Each argument by its parameter's name, and the event. `context.axes` are those of the family's value.

    For a family with categories, `context.event` may already say what they are.
    """
    with located(call.span):
        parameters = family.parameters(len(call.arguments), [keyword.name for keyword in call.keywords])
    takes_matrix = any(parameter.rank == 2 for parameter in parameters)
    event = context.event if family.categories else _event(context, family, call.span, takes_matrix)
    written = [*call.arguments, *(keyword.value for keyword in call.keywords if keyword.value)]
    if family.takes_pairs:
        columns, rows = pairs_in(context, event[0], written, evaluate_labels)
        given = zip(parameters, columns, written, strict=True)
        return {parameter.name: (column, each.span) for parameter, column, each in given}, (*event, rows)
    arguments: dict[str, tuple[Value, Span]] = {}
    for parameter, expression in zip(parameters, written, strict=True):
        own = family.argument_axes(parameter.name, event)
        uniform = Value(ir.const(1 / own[0].size if own else 1.0), own) if family.indexes_event else None
        here = replace(context, event=own, lists_are_free=family.categories and parameter.rank == 1, uniform=uniform)
        value = _argument(here, expression, parameter.rank, evaluate)
        if family.categories and parameter.rank and not event:
            event = own = _categories(context, family, value, expression.span)
        # Categories are no axis of the statement: beside a value that has them, data are taken to lie on its rows.
        value = sparing(value, own if family.categories and set(own) <= set(value.axes) else ())
        value = expecting(value, own, ())
        value = with_unknown_axes(value) if parameter.rank and not own else value
        arguments[parameter.name] = value, expression.span
    if family.form_elsewhere and "probs" in family.forms[0][: len(call.arguments)]:
        probs, span = arguments["probs"]
        refuse_dispersion_as_probs(family, probs.node, context.builder.model.latents, span)
    return arguments, event


def _event(context: Context, family: type[Family], span: Span, takes_matrix: bool) -> Axes:
    """The axes of a family's vector and matrix arguments."""
    rank, axes = family.event_rank, context.axes
    if not rank:
        return ()
    with located(span):
        if own := family.event_among(axes):
            return own
    event = axes[-rank:]
    if len(event) < rank or event[0].name != event[-1].name:
        what, type = ("a vector", "A") if rank == 1 else ("a square matrix", "A * A'")
        example = f"{context.statement.keyword} {context.statement.name} : {type}"
        raise CheckError(
            f"`{family.name}` gives {what}, on the statement's last axes.", span, f"Declare them: `{example}`."
        )
    if rank == 1 and takes_matrix:
        other = replace(event[0], copy=1 - event[0].copy)
        return event[0], other.fresh() if other in axes else other
    return event


def _categories(context: Context, family: type[Family], value: Value, span: Span) -> Axes:
    extra = ir.without(value.axes, context.axes)
    if len(extra) == 1 or (value.uses and not extra):
        return extra
    found = f"has both `{extra[0]}` and `{extra[1]}`" if extra else "has none"
    raise CheckError(
        f"`{family.name}` needs one axis of categories beyond the statement's own, but this {found}.",
        span,
        None if extra else "Say how many there are with a vector, as in `let p : Category = 1`, or a list.",
    )


def _argument(context: Context, expression: s.Expression, rank: int, evaluate: Evaluate) -> Value:
    """Each branch of a `then` or a `where` is matched to the event by itself."""
    if not rank:
        return evaluate(context, expression)
    if isinstance(expression, s.Operation) and expression.op == "then":
        branches = [_argument(context, operand, rank, evaluate) for operand in expression.operands]
        return sequenced(context, branches, expression.span)
    if isinstance(expression, s.Call) and expression.name == "where" and len(expression.arguments) == 3:
        condition, *choices = expression.arguments
        parts = [evaluate(context, condition), *(_argument(context, each, rank, evaluate) for each in choices)]
        return derived(where(*(part.node for part in parts)), parts)
    value = _on_event(context, evaluate(context, expression), rank, expression.span)
    if not context.event and len(value.uses) == 1 and not ir.without(value.axes, context.axes):
        return with_uses(value, lambda use: replace(use, has_categories=not use.hosted))
    return expecting(value, context.event)


def _on_event(context: Context, value: Value, rank: int, span: Span) -> Value:
    """An event matches an axis with its copy."""
    if not context.event:
        extra = ir.without(value.axes, context.axes)
        plain = {axis: replace(axis, copy=0) for axis in extra}
        return renamed(value, {a: b for a, b in plain.items() if b not in (*context.axes, *value.axes)})
    copies = tuple(axis for axis in value.widened().axes if axis.name == context.event[0].name)
    if len(copies) == rank:
        return renamed(value, dict(zip(copies, context.event, strict=True)))
    if rank == 2 and not value.uses:
        row = context.event[0].name
        hint = f"For a diagonal one, multiply by `({row} == {row}')`."
        raise CheckError(f"This must be a matrix on `{row} * {row}'`, not on `{spell(value.axes)}`.", span, hint)
    return value


def require_conditions(context: Context, distribution: Distribution, scored: Node, span: Span, call: Span) -> None:
    """Hold the arguments to their conditions wherever `scored` is true. A number that breaks one fails at `call`."""
    for condition in distribution.conditions:
        text = f"For `{distribution.family.name}`, {condition.text}"
        if condition.holds.is_const(0):
            is_shown = condition.value.op == "const" and condition.value not in distribution.bounds
            shown = f", but it is {CONST.of(condition.value):g}" if is_shown else ""
            raise CheckError(f"{text}{shown}.", call)
        context.builder.model.argument_conditions.append(holds := condition.holds)
        if not scored.is_const(1):
            holds = holds | ~(ir.total(scored, ir.without(scored.axes, holds.axes)) > 0.0)
        key = DATA.of(condition.value) if condition.value.op == "data" else None
        context.builder.model.requirements.append(Requirement(holds, condition.value, text, span, key))


def call_density(context: Context, call: s.Call, evaluate_labels: Evaluate) -> Value:
    """One of `DENSITY_FUNCTIONS`. The value and the arguments broadcast together, and a vector's event is consumed."""
    if len(call.arguments) != 2 or not isinstance(written := call.arguments[0], s.Call):
        hint = f"Write as in `{call.name}(Normal(0, 1), x)`."
        raise CheckError(f"`{call.name}` takes a distribution and a value.", call.span, hint)
    family, point = family_of(context, written), call.arguments[1]
    if call.name != "log_prob" and (family.event_rank or not family.proper):
        raise CheckError(f"`{family.name}` has no tail probabilities, so it has no `{call.name}`.", written.span)

    def evaluate(context: Context, expression: s.Expression) -> Value:
        return as_number(context, evaluate_labels(context, expression), expression.span)

    x = (evaluate_labels if family.categories else evaluate)(context, point)
    x = x.widened() if family.event_rank else x
    consumed = _event_of_value(context, family, x, point)
    # As in a statement, the event comes last. Before it is the axis that a list would lie on.
    outer = ir.without(dict.fromkeys([*x.axes, *context.axes]), context.event) + context.event
    frame = replace(context, axes=ir.without(outer, consumed) + consumed, event=())
    arguments, event = checked_arguments(frame, written, family, evaluate, evaluate_labels)
    for name, (value, span) in arguments.items():
        own = family.argument_axes(name, event)
        if family.event_rank and not own and (shared := [axis for axis in value.axes if axis in event]):
            raise CheckError(f"`{name}` cannot vary along `{shared[0]}`, the event of `{family.name}`.", span)
        if family.event_rank and own and own[0] not in value.axes and ir.without(value.axes, frame.axes):
            raise CheckError(f"`{name}` lies on `{spell(value.axes)}`, but the value's event is `{event[0]}`.", span)
    x = _as_category(context, family, x, event, point.span) if family.categories else expecting(x, consumed, ())
    event = event or ((context.axis_for(2),) if family.categories else ())
    context.builder.keep_whole(event, f"is the event of `{family.name}`")

    parts = [x, *(value for value, _ in arguments.values())]
    refuse_crossing([replace(part, axes=ir.without(part.axes, event)) for part in parts], call.span)
    axes = ir.union(ir.without(x.axes, consumed), *(ir.without(part.axes, event) for part in parts[1:]))
    nodes = {name: value.node for name, (value, _) in arguments.items()}
    with located(written.span):
        distribution = Distribution(family(nodes, event, context.builder.huge), axes + consumed)
        is_upper = call.name == "log_survival"
        node = distribution.log_density(x.node) if call.name == "log_prob" else distribution.log_tail(x.node, is_upper)
    require_conditions(context, distribution, ir.const(1.0), written.span, written.span)
    return derived(node, parts, axes if event else None)


def _event_of_value(context: Context, family: type[Family], x: Value, point: s.Expression) -> Axes:
    """A name's last axes. Those of another expression have no order, so the statement's own are left out."""
    rank = family.event_rank
    if not rank:
        return ()
    is_plain = isinstance(point, s.Name) or (len(x.axes) == rank and not x.uses)
    event = x.axes[-rank:] if is_plain else ir.without(x.axes, context.axes)
    with located(point.span):
        if own := family.event_among(event):
            return own
    if len(event) == rank and event[0].name == event[-1].name:
        return event
    what, type = ("a vector", "A") if rank == 1 else ("a square matrix", "A * A'")
    hint = f"Declare the value with them last, as in `{'data' if x.uses else 'let'} x : Row * {type}`."
    raise CheckError(f"`{family.name}` scores {what}, and nothing says on which axes.", point.span, hint)


def object_of_categories(context: Context, family: type[Family], event: Axes, span: Span) -> str | None:
    """The object whose positions the family's values are. Cutpoints on `Grade - 1` lie between those of `Grade`."""
    file = context.scope.file
    if family.indexes_event:
        return event[0].name if file.is_object(event[0].name) else None
    length = length_of(context, event[0]) if family.categories else Size()
    for name in length.objects:
        if file.is_object(name) and length.excess_over(name) == -family.extra_categories:
            context.builder.rely_on(name, Reliance.ORDER, f"`{family.name}`", span)
            return name
    return None


def _as_category(context: Context, family: type[Family], x: Value, event: Axes, span: Span) -> Value:
    """Labels and ratings become positions, as they do in an `observe`."""
    name = object_of_categories(context, family, event, span) if event else None
    if name and (x.column or x.ranges or x.text is not None):
        axis = context.builder.axis(name)
        return indexed(context, Value(ir.iota(axis), (axis,)), [(x, span)], span)
    if x.column is None:
        return as_number(context, x, span)
    need = context.builder.need(x.column.key, span)
    if event and not (need.observed or need.indexes):
        need.categories = event[0].name, family.extra_categories
    return replace(x, node=x.column.positions, column=None)
