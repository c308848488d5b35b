"""`sample`, `marginalize` and `observe`: a family with its arguments and options, and the site that it makes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from quivers import ir
from quivers.data.dataset import Reliance
from quivers.distributions import Distribution, Family
from quivers.distributions.continuous import Flat
from quivers.distributions.distribution import UpTo
from quivers.distributions.transformed import Transformed
from quivers.dsl.axes import conformed, indexed, refuse_reach
from quivers.dsl.declare import Context
from quivers.dsl.expressions import evaluate, evaluate_labels
from quivers.dsl.family_calls import checked_arguments, family_of, located, object_of_categories, require_conditions
from quivers.dsl.options import OPTIONS, Options, censoring, weights_of
from quivers.dsl.recurrences import flat_rows
from quivers.dsl.transforms import of_column
from quivers.errors import CheckError, DataError, Span
from quivers.ir import Array, Axis, Node
from quivers.ir.functions import equal, every, where
from quivers.ir.ops import VARIABLE
from quivers.model import exogenous
from quivers.model.limits import MAX_INDEX_VALUES, check_size
from quivers.model.model import Requirement, Site, Term
from quivers.model.values import Value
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


def _check_draw(context: Context, call: s.Call, options: Options, via: _Via | None = None) -> _Draw:
    """For a family with categories, `context.event` may already say what they are."""
    family, axes = family_of(context, call), context.axes
    arguments, event = checked_arguments(context, call, family, partial(_argument, via=via), evaluate_labels)
    inner, outer = replace(context, event=(), lists_are_free=False), axes[: len(axes) - family.event_rank]
    values = {
        name: conformed(context, value, (*outer, *family.argument_axes(name, event)), f"`{name}`", span)
        for name, (value, span) in arguments.items()
    }
    given = {name: option for name, option in options.items() if OPTIONS[name].is_of_distribution}
    settings = {
        name: conformed(context, _argument(inner, option.value, via), axes, f"`{name}`", option.span)
        for name, option in given.items()
        if option.value
    }
    is_open = family.categories and not event
    event = (context.axis_for(2),) if is_open else event
    context.builder.keep_whole(event, f"is the event of `{family.name}`")
    if "ordered" in options and axes:
        context.builder.rely_on(axes[-1].name, Reliance.ORDER, "`ordered`", options["ordered"].span)
    nodes = {name: value.node for name, value in values.items()}
    fields: dict[str, Any] = {name: settings[name].node if name in settings else True for name in given}
    reach = max((value.reach for value in (*values.values(), *settings.values())), default=0)
    with located(call.span):
        given_family = family(nodes, event, context.builder.huge)
        if transform := context.statement.transform:
            given_family, own_reach = of_column(context, transform, given_family, partial(_argument, via=via))
            reach = max(reach, own_reach)
        distribution = Distribution(given_family, axes, **fields)
    return _Draw(distribution, reach, is_open)


def _argument(context: Context, expression: s.Expression, via: _Via | None) -> Value:
    value = evaluate(context, expression)
    if early := [key for key in sorted(value.early) if all(site.name != key for site in context.builder.model.sites)]:
        name = early[0].removeprefix(context.scope.prefix)
        hint = f"Until then, a distribution may read only `prev({name})`, or a summary such as `mean({name})`."
        raise CheckError(f"This reads `{name}` before it is observed.", expression.span, hint)
    if via and via.axis in value.axes:
        leading = replace(value, axes=(via.axis, *ir.without(value.axes, [via.axis])), uses=())
        read = indexed(context, leading, [(via.index, via.span)], via.span)
        value = replace(read, uses=(*value.uses, *read.uses))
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
    statement, builder, family = context.statement, context.builder, family_of(context, call)
    if not family.discrete or family.event_rank:
        hint = "Use `sample` for a continuous latent." if not family.discrete else None
        raise CheckError(
            f"`marginalize` needs a family of whole numbers, and `{family.name}` is not one.", call.span, hint
        )
    values = _range(context, family)
    check_size((values,), statement.span, MAX_INDEX_VALUES, "An index")
    own = replace(_variable(context), ranges=values.name if context.scope.file.is_object(values.name) else None)
    event = (values.primed() if values in context.axes else values,) if family.indexes_event else ()
    draw = _check_draw(replace(context, own={statement.name: own}, event=event), call, options)
    distribution = draw.distribution
    if family.value_count not in (None, values.size) and builder.is_sized(values):
        raise CheckError(
            f"`{family.name}` has {family.value_count} values, but `{values}` has {values.size}.", statement.span
        )
    is_whole = family.indexes_event or family.value_count is not None
    if not is_whole:  # Its other values are cut off, so that simulation and scoring agree.
        low = None if (ir.lift(distribution.family.ends()[0]) >= 0.0).is_const(1) else ir.const(0.0)
        draw = replace(draw, distribution=replace(distribution, low=low, high=ir.const(values.size - 1)))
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
    family, span = draw.distribution.family, context.statement.value.span
    return None if draw.is_open else object_of_categories(context, type(family), family.event, span)


def _add_prior(context: Context, site: Site, draw: _Draw, inside: bool = True) -> None:
    scored = ir.const(1.0)
    if context.statement.start:
        first_rows = flat_rows(context, draw.reach, site.distribution.batch_axes)
        site, scored = replace(site, first_rows=first_rows), ~first_rows
    else:
        refuse_reach(context, draw.reach)
    with located(context.statement.value.span):
        terms = site.distribution.log_density(site.value.node, inside=inside)
    _add_site(context, site, terms, scored)


def _add_site(context: Context, site: Site, terms: Node, scored: Node) -> None:
    """Record a site, with its terms and the conditions on its arguments wherever `scored` is true."""
    builder, distribution = context.builder, site.distribution
    require_conditions(context, distribution, scored, site.span, context.statement.value.span)
    builder.model.sites.append(replace(site, step_axis=context.steps.axis if context.steps else None))
    owner = None if site.kind == "observed" else site.name
    builder.model.terms.append(Term(Array(where(scored, terms, 0.0), distribution.batch_axes), site.span, owner))


def observe(context: Context, call: s.Call, options: Options, blocks: Sequence[Context]) -> Value:
    statement, builder = context.statement, context.builder
    key = context.scope.prefix + statement.name
    if any(site.name == key for site in builder.model.of_kind("observed")):
        raise CheckError(f"`{key}` is observed twice.", statement.span)
    draw = _check_draw(context, call, options, _via(context, options, blocks))
    distribution = replace(draw.distribution, weights=weights_of(context, key, options, draw.distribution))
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
    elif builder.gaps.get(key) and distribution.has_marginals:  # A new row is scored on the components that it gives.
        given = ir.data(key, context.axes)
        present = equal(given, given)
    is_checked = distribution.support.is_fixed and not builder.simulating
    with located(call.span):
        terms = distribution.log_density(x, inside=is_checked, present=present)
        for way, flags in censored:
            terms = where(flags, way.log_probability(distribution, x), terms)
    if distribution.weights is not None:
        terms = ir.apply("weigh", distribution.weights, terms)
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

    # An interval may start outside the support, as (-1, 3] does for a count.
    is_interval = sum((rows for way, rows in site.censoring.items() if isinstance(way, UpTo)), ir.const(0.0))
    family, is_exempt = distribution.family, ~whole | is_interval
    if isinstance(family, Transformed):
        is_exempt |= ~scored  # The transform may read `prev`.
    require(support.contains_fixed(given) | is_exempt, f"Under `{family.name}`, `{key}` must be {support.description}")
    if isinstance(family, Transformed):
        is_exempt |= sum(site.censoring.values(), ir.const(0.0))
        is_exempt |= equal(given, 0.0) & float(distribution.zero_chance is not None)
        text = f"Unless it is censored or a hurdle's zero, `{key}` must give `{family.spelling}` a finite log Jacobian"
        require(family.has_density(given) | is_exempt | ~support.contains_fixed(given), text)
    if present.op == "const":
        return given, None, scored
    if (gaps := exogenous.gap_axis(builder, key)) is not None:
        if site.first_rows is not None:
            require(present | scored, f"The first rows of `{key}` are conditioned on, so they must be given")
        _add_gaps(context, site, gaps)
        return site.value.node, None, scored
    if distribution.has_marginals:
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
    has_masses = family.discrete or distribution.zero_chance is not None
    if has_masses or (distribution.batch_axes != distribution.axes and not distribution.has_marginals):
        why = "discrete" if family.discrete else "partly discrete" if has_masses else "constrained together"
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
