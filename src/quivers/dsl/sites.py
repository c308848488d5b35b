"""The statements that make a random value of their own: `sample` and `marginalize`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from quivers import ir
from quivers.distributions import Family
from quivers.dsl.draws import Draw, check_draw, family_of, refuse_reach
from quivers.dsl.scope import Context
from quivers.errors import CheckError
from quivers.ir import Array, Axis, Node
from quivers.ir.functions import where
from quivers.model.limits import MAX_INDEX_VALUES, check_size
from quivers.model.model import Factor, Requirement, Site
from quivers.model.values import Value
from quivers.syntax import tree as s

Options = Mapping[str, s.Option]


def sample(context: Context, call: s.Call, options: Options) -> Value:
    builder, span = context.builder, context.statement.span
    own = _variable(context)
    draw = check_draw(replace(context, own={context.statement.name: own}), call, options)
    builder.keep_whole(context.axes, f"carries the latent `{context.statement.name}`")
    support = draw.distribution.support.contains(own.node)
    if indices := [index.name for index in builder.model.of_kind("index") if index.name in support.free]:
        raise CheckError(f"The bounds of a latent cannot depend on the summed-out index `{indices[0]}`.", span)
    _add_prior(context, Site(own.node.attr, "latent", own.array, draw.distribution, span), draw)
    return replace(own, ranges=object_of_categories(context, draw))


def marginalize(context: Context, call: s.Call, options: Options) -> Value:
    statement, builder, family = context.statement, context.builder, family_of(context, call)
    if not family.discrete or family.event_rank:
        hint = "Use `sample` for a continuous latent." if not family.discrete else None
        raise CheckError(
            f"`marginalize` needs a family of whole numbers, and `{family.name}` is not one.", call.span, hint
        )
    values = _range(context, family)
    check_size((values,), statement.span, MAX_INDEX_VALUES, "An index")
    is_named = statement.type is not None and " " not in values.name
    own = replace(_variable(context), ranges=values.name if is_named else None)
    event = (values.primed() if values in context.axes else values,) if family.indexes_event else ()
    draw = check_draw(replace(context, own={statement.name: own}, event=event), call, options)
    distribution = draw.distribution
    if family.value_count not in (None, values.size) and builder.is_sized(values):
        raise CheckError(
            f"`{family.name}` has {family.value_count} values, but `{values}` has {values.size}.", statement.span
        )
    is_whole = family.indexes_event or family.value_count is not None
    if not is_whole:  # Its other values are cut off, so that simulation and scoring agree.
        draw = replace(draw, distribution=replace(distribution, high=ir.const(values.size - 1)))
    builder.keep_whole((values,), f"is the range of `{statement.name}`")
    site = Site(own.node.attr, "index", own.array, draw.distribution, statement.span, range=values)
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


def object_of_categories(context: Context, draw: Draw) -> str | None:
    if not draw.distribution.family.indexes_event or draw.is_open:
        return None
    name = draw.distribution.event[0].name
    return name if name in context.scope.file.objects and " " not in name else None


def _add_prior(context: Context, site: Site, draw: Draw, inside: bool = True) -> None:
    refuse_reach(context, draw.reach)
    add_site(context, site, site.distribution.log_density(site.value.node, inside=inside), ir.const(1.0))


def add_site(context: Context, site: Site, terms: Node, scored: Node) -> None:
    """Record a site, with its terms and the conditions on its arguments wherever `scored` is true."""
    builder, distribution = context.builder, site.distribution
    for condition in distribution.conditions:
        text = f"For `{distribution.family.name}`, {condition.text}"
        if condition.holds.is_const(0):
            is_shown = condition.value.op == "const" and condition.value not in distribution.bounds
            shown = f", but it is {condition.value.attr:g}" if is_shown else ""
            raise CheckError(f"{text}{shown}.", context.statement.value.span)
        holds = condition.holds
        if not scored.is_const(1):
            holds = holds | ~(ir.total(scored, ir.without(scored.axes, holds.axes)) > 0.0)
        key = condition.value.attr if condition.value.op == "data" else None
        builder.model.requirements.append(Requirement(holds, condition.value, text, site.span, key))
    builder.model.sites.append(replace(site, step_axis=context.steps.axis if context.steps else None))
    owner = None if site.kind == "observed" else site.name
    builder.model.factors.append(Factor(Array(where(scored, terms, 0.0), distribution.batch_axes), site.span, owner))
