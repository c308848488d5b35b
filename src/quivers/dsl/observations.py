"""`observe`: score a key of the data, with its gaps and its censored rows."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from quivers import ir
from quivers.distributions import Distribution
from quivers.distributions.continuous import Flat
from quivers.dsl.censoring import censoring
from quivers.dsl.draws import Via, check_draw, conformed, located, refuse_reach
from quivers.dsl.expressions import evaluate_labels
from quivers.dsl.scope import Context
from quivers.dsl.sites import Options, add_site, object_of_categories
from quivers.errors import CheckError, DataError
from quivers.ir import Array, Axis, Node
from quivers.ir.functions import equal, every, where
from quivers.model import exogenous
from quivers.model.model import Requirement, Site
from quivers.model.values import Value
from quivers.syntax import tree as s


def observe(context: Context, call: s.Call, options: Options, blocks: Sequence[Context]) -> Value:
    statement, builder = context.statement, context.builder
    key = context.scope.prefix + statement.name
    if any(site.name == key for site in builder.model.of_kind("observed")):
        raise CheckError(f"`{key}` is observed twice.", statement.span)
    draw = check_draw(context, call, options, _via(context, options, blocks))
    distribution = draw.distribution
    if context.steps and context.steps.axis not in distribution.batch_axes:  # An event is scored whole.
        refuse_reach(context, draw.reach)
    need = builder.need(key, statement.span)
    need.first_rows, need.indexes = draw.reach, object_of_categories(context, draw)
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
    site = replace(site, censored=bool(censored))
    x, present = site.value.node, None
    if not builder.simulating:
        x, present, scored = _present_values(context, site, scored)
    is_checked = distribution.support.is_fixed and not builder.simulating
    with located(call.span):
        terms = distribution.log_density(x, inside=is_checked, present=present)
        for side, flags in censored:
            terms = where(flags, side.log_probability(distribution, x), terms)
    add_site(context, replace(site, terms=terms), ir.const(0.0) if builder.simulating else terms, scored)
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
    context.builder.model.sites.append(Site(name, "missing", value, at_gaps, site.span))


def _via(context: Context, options: Options, blocks: Sequence[Context]) -> Via | None:
    option = options.get("via")
    if option is None or option.value is None:
        return None
    # The innermost block whose elements the rows do not reach by themselves.
    axes = [block.axes[0] for block in blocks if len(block.axes) == 1]
    if not axes:
        raise CheckError("`via` needs an enclosing `marginalize` with `[over=G]`, for one axis `G`.", option.span)
    index = conformed(context, evaluate_labels(context, option.value), context.axes, "`via`", option.span)
    return Via((ir.without(axes, context.axes) or axes)[-1], index, option.span)
