"""`sample`, `marginalize` and `observe`: a family with its arguments and options, and the site that it makes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from quivers import ir
from quivers.data.dataset import Reliance
from quivers.distributions import FAMILIES, Distribution, Family
from quivers.distributions.continuous import Flat
from quivers.dsl.axes import (
    conformed,
    expecting,
    indexed,
    refuse_reach,
    renamed,
    sequenced,
    sparing,
    with_unknown_axes,
    with_uses,
)
from quivers.dsl.declare import Context
from quivers.dsl.expressions import evaluate, evaluate_labels
from quivers.dsl.hints import family_hint, refuse_dispersion_as_probs
from quivers.dsl.options import OPTIONS, Options, censoring
from quivers.errors import CheckError, DataError, Span, nearest
from quivers.ir import Array, Axes, Axis, Node
from quivers.ir.functions import equal, every, where
from quivers.ir.ops import CONST, DATA, VARIABLE
from quivers.model import exogenous
from quivers.model.limits import MAX_INDEX_VALUES, check_size
from quivers.model.model import Requirement, Site, Term
from quivers.model.values import Value, derived, spell
from quivers.syntax import tree as s


@dataclass(frozen=True)
class _Draw:
    distribution: Distribution
    # How many first rows its arguments are undefined on.
    reach: int
    # Whether the data have yet to show its categories.
    is_open: bool


@dataclass(frozen=True)
class _Via:
    """`[via=g]`: whatever lies on the block's axis is read at `g`."""

    axis: ir.Axis
    index: Value
    span: Span


def _family_of(context: Context, call: s.Call) -> type[Family]:
    if call.name not in FAMILIES:
        hint = family_hint(call.name) or nearest(call.name, [*FAMILIES, *context.scope.file.arrows])
        raise CheckError(f"There is no distribution `{call.name}`.", call.span, hint)
    return FAMILIES[call.name]


@contextmanager
def _located(span: Span) -> Iterator[None]:
    """Give a place to the errors of a layer that knows nothing of the source."""
    try:
        yield
    except CheckError as error:
        raise CheckError(error.message.rstrip(".") + ".", error.span or span, error.hint) from None


def _check_draw(context: Context, call: s.Call, options: Options, via: _Via | None = None) -> _Draw:
    """For a family with categories, `context.event` may already say what they are."""
    family, axes = _family_of(context, call), context.axes
    with _located(call.span):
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
        value = sparing(value, own if family.categories and set(own) <= set(value.axes) else ())
        value = expecting(value, own, ())
        value = with_unknown_axes(value) if parameter.rank and not own else value
        outer = axes[: len(axes) - family.event_rank]
        values[parameter.name] = conformed(context, value, (*outer, *own), f"`{parameter.name}`", expression.span)
    if family.form_elsewhere and "probs" in family.forms[0][: len(call.arguments)]:
        span = call.arguments[family.forms[0].index("probs")].span
        refuse_dispersion_as_probs(family, values["probs"].node, context.builder.model.latents, span)
    given = {name: option for name, option in options.items() if OPTIONS[name].is_of_distribution}
    settings = {
        name: conformed(context, _argument(inner, option.value, 0, via), axes, f"`{name}`", option.span)
        for name, option in given.items()
        if option.value
    }
    is_open = family.categories and not event
    event = (context.axis_for(2),) if is_open else event
    context.builder.keep_whole(event, f"is the event of `{family.name}`")
    if "ordered" in options and axes:
        context.builder.rely_on(axes[-1].name, Reliance.ORDER, "`ordered`", options["ordered"].span)
    arguments = {name: value.node for name, value in values.items()}
    fields: dict[str, Any] = {name: settings[name].node if name in settings else True for name in given}
    with _located(call.span):
        distribution = Distribution(family(arguments, event, context.builder.huge), axes, **fields)
    reach = max((value.reach for value in (*values.values(), *settings.values())), default=0)
    return _Draw(distribution, reach, is_open)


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


def _argument(context: Context, expression: s.Expression, rank: int, via: _Via | None) -> Value:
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
        read = indexed(context, leading, [(via.index, via.span)], via.span)
        value = replace(read, uses=(*value.uses, *read.uses))
    if not rank:
        return value
    value = _on_event(context, value, rank, expression.span)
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


def sample(context: Context, call: s.Call, options: Options) -> Value:
    builder, span = context.builder, context.statement.span
    own = _variable(context)
    draw = _check_draw(replace(context, own={context.statement.name: own}), call, options)
    builder.keep_whole(context.axes, f"carries the latent `{context.statement.name}`")
    support = draw.distribution.support.contains(own.node)
    if indices := [index.name for index in builder.model.of_kind("index") if index.name in support.free]:
        raise CheckError(f"The bounds of a latent cannot depend on the summed-out index `{indices[0]}`.", span)
    _add_prior(context, Site(VARIABLE.of(own.node), "latent", own.array, draw.distribution, span), draw)
    return replace(own, ranges=_object_of_categories(context, draw))


def marginalize(context: Context, call: s.Call, options: Options) -> Value:
    statement, builder, family = context.statement, context.builder, _family_of(context, call)
    if not family.discrete or family.event_rank:
        hint = "Use `sample` for a continuous latent." if not family.discrete else None
        raise CheckError(
            f"`marginalize` needs a family of whole numbers, and `{family.name}` is not one.", call.span, hint
        )
    values = _range(context, family)
    check_size((values,), statement.span, MAX_INDEX_VALUES, "An index")
    own = replace(_variable(context), ranges=values.name if values.name in context.scope.file.objects else None)
    event = (values.primed() if values in context.axes else values,) if family.indexes_event else ()
    draw = _check_draw(replace(context, own={statement.name: own}, event=event), call, options)
    distribution = draw.distribution
    if family.value_count not in (None, values.size) and builder.is_sized(values):
        raise CheckError(
            f"`{family.name}` has {family.value_count} values, but `{values}` has {values.size}.", statement.span
        )
    is_whole = family.indexes_event or family.value_count is not None
    if not is_whole:  # Its other values are cut off, so that simulation and scoring agree.
        draw = replace(draw, distribution=replace(distribution, high=ir.const(values.size - 1)))
    builder.keep_whole((values,), f"is the range of `{statement.name}`")
    site = Site(VARIABLE.of(own.node), "index", own.array, draw.distribution, statement.span, range=values)
    _add_prior(context, site, draw, inside=is_whole)
    return own


def _range(context: Context, family: type[Family]) -> Axis:
    statement = context.statement
    axes = context.builder.axes(context.scope.file.axes(statement.type)) if statement.type else ()
    if not axes and family.value_count is not None:
        return context.axis_for(family.value_count)
    if len(axes) != 1:
        hint = f"Write `marginalize {statement.name} : Values <- ...`, and `[over=Row]` for one index in each row."
        raise CheckError(f"`{statement.name}` needs one object to range over.", statement.span, hint)
    return axes[0]


def _variable(context: Context) -> Value:
    name = context.builder.unique(context.scope.prefix + context.statement.name)
    return Value(ir.variable(name, context.axes), context.axes)


def _object_of_categories(context: Context, draw: _Draw) -> str | None:
    if not draw.distribution.family.indexes_event or draw.is_open:
        return None
    name = draw.distribution.event[0].name
    return name if name in context.scope.file.objects else None


def _add_prior(context: Context, site: Site, draw: _Draw, inside: bool = True) -> None:
    refuse_reach(context, draw.reach)
    _add_site(context, site, site.distribution.log_density(site.value.node, inside=inside), ir.const(1.0))


def _add_site(context: Context, site: Site, terms: Node, scored: Node) -> None:
    """Record a site, with its terms and the conditions on its arguments wherever `scored` is true."""
    builder, distribution = context.builder, site.distribution
    for condition in distribution.conditions:
        text = f"For `{distribution.family.name}`, {condition.text}"
        if condition.holds.is_const(0):
            is_shown = condition.value.op == "const" and condition.value not in distribution.bounds
            shown = f", but it is {CONST.of(condition.value):g}" if is_shown else ""
            raise CheckError(f"{text}{shown}.", context.statement.value.span)
        holds = condition.holds
        if not scored.is_const(1):
            holds = holds | ~(ir.total(scored, ir.without(scored.axes, holds.axes)) > 0.0)
        key = DATA.of(condition.value) if condition.value.op == "data" else None
        builder.model.requirements.append(Requirement(holds, condition.value, text, site.span, key))
    builder.model.sites.append(replace(site, step_axis=context.steps.axis if context.steps else None))
    owner = None if site.kind == "observed" else site.name
    builder.model.terms.append(Term(Array(where(scored, terms, 0.0), distribution.batch_axes), site.span, owner))


def observe(context: Context, call: s.Call, options: Options, blocks: Sequence[Context]) -> Value:
    statement, builder = context.statement, context.builder
    key = context.scope.prefix + statement.name
    if any(site.name == key for site in builder.model.of_kind("observed")):
        raise CheckError(f"`{key}` is observed twice.", statement.span)
    draw = _check_draw(context, call, options, _via(context, options, blocks))
    distribution = draw.distribution
    if context.steps and context.steps.axis not in distribution.batch_axes:  # An event is scored whole.
        refuse_reach(context, draw.reach)
    need = builder.need(key, statement.span)
    need.first_rows, need.indexes = draw.reach, _object_of_categories(context, draw)
    need.steps_along = str(context.steps.axis) if context.steps else None
    # Bounds are positions, so the values beside them are too.
    if distribution.family.categories and not (need.indexes or draw.is_open or distribution.bounds):
        need.categories = distribution.event[0].name, distribution.family.extra_categories
    if distribution.ordered:
        builder.keep_whole(context.axes[-1:], "is ordered")

    value = exogenous.observed(builder, key)
    assert value.column is not None
    positions = value.column.positions
    first_rows = context.steps.rank < float(draw.reach) if context.steps and draw.reach else None
    site = Site(
        key,
        "observed",
        Array(positions, context.axes),
        distribution,
        statement.span,
        first_rows=first_rows,
        as_labelled=None if value.node is positions else where(equal(positions, positions), value.node, positions),
    )
    scored = ir.const(1.0) if first_rows is None else ~first_rows
    censored = censoring(context, key, options, distribution.family.discrete)
    site = replace(site, censoring=dict(censored))
    x, present = site.value.node, None
    if not builder.simulating:
        x, present, scored = _present_values(context, site, scored)
    is_checked = distribution.support.is_fixed and not builder.simulating
    with _located(call.span):
        terms = distribution.log_density(x, inside=is_checked, present=present)
        for side, flags in censored:
            terms = where(flags, side.log_probability(distribution, x), terms)
    _add_site(context, replace(site, log_density=terms), ir.const(0.0) if builder.simulating else terms, scored)
    return value


def _present_values(context: Context, site: Site, scored: Node) -> tuple[Node, Node | None, Node]:
    """The values to score, the components that are present if some events are partial, and the rows that count."""
    builder, distribution, key = context.builder, site.distribution, site.name
    support, given = distribution.support, ir.data(key, context.axes)
    event = ir.without(context.axes, distribution.batch_axes)
    present = equal(given, given) if builder.gaps.get(key) else ir.const(1.0)
    whole = every(present, event) if present.op != "const" else present

    def require(holds: Node, text: str) -> None:
        builder.model.requirements.append(Requirement(holds, given, text, site.span, key))

    require(
        support.contains_fixed(given) | ~whole,
        f"Under `{distribution.family.name}`, `{key}` must be {support.description}",
    )
    if present.op == "const":
        return given, None, scored
    if (gaps := exogenous.gap_axis(builder, key)) is not None:
        if site.first_rows is not None:
            require(present | scored, f"The first rows of `{key}` are conditioned on, so they must be given")
        _add_gaps(context, site, gaps)
        return site.value.node, None, scored
    if distribution.family.has_marginals:
        return given, present, scored
    if event:
        require(
            whole | every(~present, event), f"Each `{distribution.family.name}` value must be whole or wholly missing"
        )
    return where(whole, given, support.inner_point), None, whole if scored.is_const(1) else scored & whole


def _add_gaps(context: Context, site: Site, gaps: Axis) -> None:
    """Missing values that an expression reads become latents, which the `observe` itself scores."""
    distribution, name = site.distribution, gaps.name
    family = distribution.family
    if family.discrete or distribution.ordered or (family.event_rank and not family.has_marginals):
        why = "discrete" if family.discrete else "constrained together"
        message = f"`{site.name}` has missing values that an expression reads, and being {why} they cannot be imputed."
        raise DataError(message, site.span, "Fill them in, or leave out those rows.")
    positions = exogenous.gap_positions(Array(ir.data(site.name, context.axes), context.axes), gaps)
    if family.event_rank:
        at_gaps = Distribution(Flat({}), (gaps,))
    else:
        at_gaps = distribution.map(lambda node: ir.gather(node, positions), (gaps,))
    value = Array(ir.variable(name, [gaps]), (gaps,))
    context.builder.model.sites.append(Site(name, "missing", value, at_gaps, site.span, imputes=site.name))


def _via(context: Context, options: Options, blocks: Sequence[Context]) -> _Via | None:
    option = options.get("via")
    if option is None or option.value is None:
        return None
    # The innermost block whose elements the rows do not reach by themselves.
    axes = [block.axes[0] for block in blocks if len(block.axes) == 1]
    if not axes:
        raise CheckError("`via` needs an enclosing `marginalize` with `[over=G]`, for one axis `G`.", option.span)
    index = conformed(context, evaluate_labels(context, option.value), context.axes, "`via`", option.span)
    return _Via((ir.without(axes, context.axes) or axes)[-1], index, option.span)
