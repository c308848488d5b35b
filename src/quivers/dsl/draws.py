"""The right-hand side of `sample`, `observe` and `marginalize`: a family, its arguments and its options."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

from quivers import ir
from quivers.data.dataset import Reliance
from quivers.distributions import FAMILIES, Distribution, Family
from quivers.dsl import axis_operations as operations
from quivers.dsl import habits
from quivers.dsl.expressions import evaluate
from quivers.dsl.scope import Context
from quivers.dsl.steps import sequenced
from quivers.errors import CheckError, Span, nearest
from quivers.ir import Axes, Node
from quivers.ir.functions import where
from quivers.model.values import Value, derived, spell
from quivers.syntax import tree as s


@dataclass(frozen=True)
class Draw:
    distribution: Distribution
    # How many first rows its arguments are undefined on.
    reach: int
    # Whether the data have yet to show its categories.
    is_open: bool


@dataclass(frozen=True)
class Via:
    """`[via=g]`: whatever lies on the block's axis is read at `g`."""

    axis: ir.Axis
    index: Value
    span: Span


def family_of(context: Context, call: s.Call) -> type[Family]:
    if call.name not in FAMILIES:
        hint = habits.family_hint(call.name) or nearest(call.name, [*FAMILIES, *context.scope.file.arrows])
        raise CheckError(f"There is no distribution `{call.name}`.", call.span, hint)
    return FAMILIES[call.name]


@contextmanager
def located(span: Span) -> Iterator[None]:
    """Give a place to the errors of a layer that knows nothing of the source."""
    try:
        yield
    except CheckError as error:
        raise CheckError(error.message.rstrip(".") + ".", error.span or span, error.hint) from None


def check_draw(context: Context, call: s.Call, options: Mapping[str, s.Option], via: Via | None = None) -> Draw:
    """For a family with categories, `context.event` may already say what they are."""
    family, axes = family_of(context, call), context.axes
    with located(call.span):
        parameters = family.parameters(len(call.arguments), [keyword.name for keyword in call.keywords])
    event = (
        context.event if family.categories else _event(context, family, call.span, any(p.rank == 2 for p in parameters))
    )
    written = [*call.arguments, *(keyword.value for keyword in call.keywords if keyword.value)]
    inner = replace(context, event=(), lists_are_free=False)
    values: dict[str, Value] = {}
    for parameter, expression in zip(parameters, written, strict=True):
        own = event[: parameter.rank]
        uniform = Value(ir.const(1 / own[0].size if own else 1.0), own) if family.indexes_event else None
        here = replace(inner, event=own, lists_are_free=family.categories and parameter.rank == 1, uniform=uniform)
        value = _argument(here, expression, parameter.rank, via)
        if family.categories and parameter.rank and not event:
            event = own = _categories(context, family, value, expression.span)
        # Categories are no axis of the statement: beside a value that has them, data are taken to lie on its rows.
        value = operations.sparing(value, own if family.categories and set(own) <= set(value.axes) else ())
        value = operations.expecting(value, own, ())
        value = operations.with_unknown_axes(value) if parameter.rank and not own else value
        outer = axes[: len(axes) - family.event_rank]
        values[parameter.name] = conformed(context, value, (*outer, *own), f"`{parameter.name}`", expression.span)
    if family.form_elsewhere and "probs" in family.forms[0][: len(call.arguments)]:
        span = call.arguments[family.forms[0].index("probs")].span
        habits.refuse_dispersion_as_probs(family, values["probs"].node, context.builder.model.latents, span)
    bounds = {
        name: conformed(context, _argument(inner, option.value, 0, via), axes, f"`{name}`", option.span)
        for name, option in options.items()
        if name in ("low", "high") and option.value
    }
    is_open = family.categories and not event
    event = (context.axis_for(2),) if is_open else event
    context.builder.keep_whole(event, f"is the event of `{family.name}`")
    if "ordered" in options and axes:
        context.builder.rely_on(axes[-1].name, Reliance.ORDER, "`ordered`", options["ordered"].span)
    with located(call.span):
        nodes: dict[str, Node] = {name: value.node for name, value in bounds.items()}
        arguments = {name: value.node for name, value in values.items()}
        low, high = nodes.get("low"), nodes.get("high")
        distribution = Distribution(
            family(arguments, event, context.builder.huge), axes, low, high, "ordered" in options
        )
    return Draw(distribution, max((value.reach for value in (*values.values(), *bounds.values())), default=0), is_open)


def conformed(context: Context, value: Value, axes: Axes, what: str, span: Span) -> Value:
    """A value that a statement takes in, which may lack some of its axes but have no others."""
    context.builder.settle(value, axes)
    if extra := ir.without(value.axes, axes):
        statement = context.statement
        shown = f"lies on `{spell(context.axes)}`" if context.axes else "is a single number"
        wider = spell(dict.fromkeys([*context.axes, *extra]))
        fix = f"[over={wider}]" if statement.keyword == "marginalize" else f"{statement.name} : {wider}"
        hint = f"Declare `{fix}`, or index or sum over `{extra[0]}`."
        raise CheckError(f"{what} has the axis `{extra[0]}`, but `{statement.name}` {shown}.", span, hint)
    return replace(value, uses=())


def refuse_reach(context: Context, reach: int) -> None:
    if reach:
        rows = f"{reach} rows" if reach > 1 else "row"
        hint = f"Give the first {rows} with `then`, as in `{'0.0 then ' * min(reach, 3)}...`."
        raise CheckError("`prev` reaches before the first row here.", context.statement.span, hint)


def _event(context: Context, family: type[Family], span: Span, takes_matrix: bool) -> Axes:
    """The axes of a family's vector and matrix arguments."""
    rank, axes = family.event_rank, context.axes
    if not rank:
        return ()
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


def _argument(context: Context, expression: s.Expression, rank: int, via: Via | None) -> Value:
    """Each branch of a `then` or a `where` is matched to the event by itself."""
    if rank and isinstance(expression, s.Operation) and expression.op == "then":
        branches = [_argument(context, operand, rank, via) for operand in expression.operands]
        return sequenced(context, branches, expression.span)
    if rank and isinstance(expression, s.Call) and expression.name == "where" and len(expression.arguments) == 3:
        condition, *choices = expression.arguments
        parts = [_argument(context, condition, 0, via), *(_argument(context, b, rank, via) for b in choices)]
        return derived(where(*(part.node for part in parts)), parts)
    value = evaluate(context, expression)
    if early := [key for key in sorted(value.early) if all(site.name != key for site in context.builder.model.sites)]:
        name = early[0].removeprefix(context.scope.prefix)
        hint = f"Until then, a distribution may read only `prev({name})`, or a summary such as `mean({name})`."
        raise CheckError(f"This reads `{name}` before it is observed.", expression.span, hint)
    if via and via.axis in value.axes:
        leading = replace(value, axes=(via.axis, *ir.without(value.axes, [via.axis])), uses=())
        read = operations.indexed(context, leading, [(via.index, via.span)], via.span)
        value = replace(read, uses=(*value.uses, *read.uses))
    if not rank:
        return value
    value = _on_event(context, value, rank, expression.span)
    if not context.event and len(value.uses) == 1 and not ir.without(value.axes, context.axes):
        return operations.with_uses(value, lambda use: replace(use, has_categories=not use.hosted))
    return operations.expecting(value, context.event)


def _on_event(context: Context, value: Value, rank: int, span: Span) -> Value:
    """An event matches an axis with its copy."""
    if not context.event:
        extra = ir.without(value.axes, context.axes)
        plain = {axis: replace(axis, copy=0) for axis in extra}
        return operations.renamed(value, {a: b for a, b in plain.items() if b not in (*context.axes, *value.axes)})
    copies = tuple(axis for axis in value.widened().axes if axis.name == context.event[0].name)
    if len(copies) == rank:
        return operations.renamed(value, dict(zip(copies, context.event, strict=True)))
    if rank == 2 and not value.uses:
        row = context.event[0].name
        hint = f"For a diagonal one, multiply by `({row} == {row}')`."
        raise CheckError(f"This must be a matrix on `{row} * {row}'`, not on `{spell(value.axes)}`.", span, hint)
    return value
