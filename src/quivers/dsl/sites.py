"""The statements that make a random site: `sample`, `observe` and `marginalize`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from quivers import ir
from quivers.distributions import FAMILIES, Distribution
from quivers.dsl import syntax as s
from quivers.dsl.draws import Draw, Via, check_draw, conformed, family_of, located
from quivers.dsl.expressions import evaluate, evaluate_labels
from quivers.dsl.scope import Context
from quivers.errors import CheckError, DataError
from quivers.ir import Array, Axis, Node
from quivers.ir.functions import equal, every, where
from quivers.model import exogenous
from quivers.model.sites import Factor, Requirement, Site
from quivers.model.values import Value

Options = Mapping[str, s.Option]


def refuse_reach(context: Context, reach: int) -> None:
    if reach:
        rows, example = (
            ("row", "0.0 then ...") if reach == 1 else (f"{reach} rows", "0.0 then " * min(reach, 3) + "...")
        )
        hint = f"Give the first {rows} with `then`, as in `{example}`."
        raise CheckError("`prev` reaches before the first row here.", context.statement.span, hint)


def sample(context: Context, call: s.Call, options: Options) -> Value:
    builder, span = context.builder, context.statement.span
    own = _variable(context)
    draw = check_draw(replace(context, own=own), call, options)
    builder.keep_whole(context.axes, f"carries the latent `{context.statement.name}`")
    support = draw.distribution.support.contains(own.node)
    if indices := [index.name for index in builder.model.of_kind("index") if index.name in support.free]:
        raise CheckError(f"The bounds of a latent cannot depend on the summed-out index `{indices[0]}`.", span)
    _add_prior(context, Site(own.node.attr, "latent", own.array, draw.distribution, span), draw)
    return replace(own, ranges=_object_of_categories(context, draw))


def marginalize(context: Context, call: s.Call, options: Options) -> Value:
    statement, builder, family = context.statement, context.builder, family_of(context, call)
    if not family.discrete or family.event_rank:
        hint = "Use `sample` for a continuous latent." if not family.discrete else None
        raise CheckError(
            f"`marginalize` needs a family of whole numbers, and `{family.name}` is not one.", call.span, hint
        )
    values = _range(context, family.name)
    is_named = statement.type is not None and " " not in values.name
    own = replace(_variable(context), ranges=values.name if is_named else None)
    event = (values,) if family.name == "Categorical" else ()
    draw = check_draw(replace(context, own=own, event=event), call, options)
    distribution = draw.distribution
    is_sized = not builder.surveying or builder.survey.objects[values.name].size is not None
    if family.name == "Bernoulli" and values.size != 2 and is_sized:
        raise CheckError(f"`Bernoulli` has 2 values, but `{values}` has {values.size}.", statement.span)
    is_whole = family.name in ("Categorical", "Bernoulli")
    if not is_whole:  # Its other values are cut off, so that simulation and scoring agree.
        draw = replace(draw, distribution=replace(distribution, high=ir.const(values.size - 1)))
    builder.keep_whole((values,), f"is the range of `{statement.name}`")
    _add_prior(
        context,
        Site(own.node.attr, "index", own.array, draw.distribution, statement.span, range=values),
        draw,
        is_whole,
    )
    return own


def _range(context: Context, family: str) -> Axis:
    statement = context.statement
    axes = context.builder.axes(context.scope.file.axes(statement.type)) if statement.type else ()
    if not axes and family == "Bernoulli":
        return context.axis_for(2)
    if len(axes) != 1:
        hint = f"Write `marginalize {statement.name} : Values <- ...`, and `[over=Row]` for one index in each row."
        raise CheckError(f"`{statement.name}` needs one object to range over.", statement.span, hint)
    return axes[0]


def _variable(context: Context) -> Value:
    name = context.builder.unique(context.scope.prefix + context.statement.name)
    return Value(ir.variable(name, context.axes), context.axes)


def _object_of_categories(context: Context, draw: Draw) -> str | None:
    if draw.distribution.family.name != "Categorical" or draw.is_open:
        return None
    name = draw.distribution.event[0].name
    return name if name in context.scope.file.objects and " " not in name else None


def _add_prior(context: Context, site: Site, draw: Draw, inside: bool = True) -> None:
    refuse_reach(context, draw.reach)
    _add(context, site, site.distribution.log_density(site.value.node, inside=inside), ir.const(1.0))


def _add(context: Context, site: Site, terms: Node, scored: Node) -> None:
    """Record a site, with its terms and the conditions on its arguments wherever `scored` is true."""
    builder, distribution = context.builder, site.distribution
    for condition in distribution.conditions:
        text = f"For `{distribution.family.name}`, {condition.text}"
        if condition.holds.is_const(0):
            shown = f", but it is {condition.value.attr:g}" if condition.value.op == "const" else ""
            raise CheckError(f"{text}{shown}.", context.statement.value.span)
        holds = condition.holds
        if not scored.is_const(1):
            holds = holds | ~(ir.total(scored, ir.without(scored.axes, holds.axes)) > 0.0)
        key = condition.value.attr if condition.value.op == "data" else None
        builder.model.requirements.append(Requirement(holds, condition.value, text, site.span, key))
    builder.model.sites.append(replace(site, step_axis=context.steps.axis if context.steps else None))
    owner = None if site.kind == "observed" else site.name
    builder.model.factors.append(Factor(Array(where(scored, terms, 0.0), distribution.batch_axes), site.span, owner))


def observe(context: Context, call: s.Call, options: Options, block: Context | None) -> Value:
    statement, builder = context.statement, context.builder
    key = context.scope.prefix + statement.name
    if any(site.name == key for site in builder.model.of_kind("observed")):
        raise CheckError(f"`{key}` is observed twice.", statement.span)
    draw = check_draw(context, call, options, _via(context, options, block))
    distribution = draw.distribution
    need = builder.need(key, statement.span)
    need.first_rows, need.indexes = draw.reach, _object_of_categories(context, draw)
    if distribution.ordered:
        builder.keep_whole(context.axes[-1:], "is ordered")

    value = exogenous.observed(builder, key)
    assert value.column is not None
    first_rows = context.steps.rank < float(draw.reach) if context.steps and draw.reach else None
    site = Site(
        key,
        "observed",
        Array(value.column.positions, context.axes),
        distribution,
        statement.span,
        first_rows=first_rows,
    )
    scored = ir.const(1.0) if first_rows is None else ~first_rows
    censored = {name: _flags(context, options[name]) for name in ("left_censored", "right_censored") if name in options}
    site = replace(site, censored=bool(censored))
    if len(censored) == 2:
        left, right = censored.values()
        text = "A row cannot be censored on both sides, so the two flags must add up to 0 or 1"
        builder.model.requirements.append(Requirement(~(left & right), left + right, text, statement.span))
    if builder.simulating:
        _add(context, site, ir.const(0.0), scored)
        return value

    x, present, scored = _present_values(context, site, scored)
    with located(call.span):
        terms = distribution.log_density(x, inside=distribution.support.is_fixed, present=present)
        for name, flags in censored.items():
            terms = where(flags, distribution.log_tail(x, upper=name == "right_censored"), terms)
    _add(context, site, terms, scored)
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
        at_gaps = Distribution(FAMILIES["Flat"], {}, (gaps,), ())
    else:
        at_gaps = distribution.map(lambda node: ir.gather(node, positions), (gaps,))
    value = Array(ir.variable(name, [gaps]), (gaps,))
    context.builder.model.sites.append(Site(name, "missing", value, at_gaps, site.span))


def _flags(context: Context, option: s.Option) -> Node:
    assert option.value is not None
    value = conformed(context, evaluate(context, option.value), context.axes, f"`{option.name}`", option.span)
    refuse_reach(context, value.reach)
    flags, key = value.node, value.node.attr if value.node.op == "data" else None
    holds = equal(flags, 0.0) | equal(flags, 1.0)
    context.builder.model.requirements.append(
        Requirement(holds, flags, f"`{option.name}` must be 0 or 1", option.span, key)
    )
    return flags


def _via(context: Context, options: Options, block: Context | None) -> Via | None:
    option = options.get("via")
    if option is None or option.value is None:
        return None
    if block is None or len(block.axes) != 1:
        raise CheckError("`via` needs an enclosing `marginalize` with `[over=G]`, for one axis `G`.", option.span)
    index = conformed(context, evaluate_labels(context, option.value), context.axes, "`via`", option.span)
    return Via(block.axes[0], index, option.span)
