"""The passes that move from the program's latents to coordinates on the real line, where gradients can be followed."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from quivers import ir
from quivers.distributions import is_evident
from quivers.distributions.supports import Bounded, Interval, Support, all_of
from quivers.errors import CheckError, InferenceError, raise_all
from quivers.ir import Array, Node, graph
from quivers.ir.functions import equal, where
from quivers.ir.gradient import smooth_variables
from quivers.ir.monotone import is_inside, last_step
from quivers.ir.ops import indices_of
from quivers.model.limits import check_coordinates
from quivers.model.model import Model, Site
from quivers.model.target import ChangeOfVariables, Target
from quivers.model.values import spell

# A latent that is read through an index column compares each of its elements with each row.
_MOST_PAIRS = 10**7


def require_gradients(target: Target) -> Target:
    """Refuse a model that gradient-based inference cannot move, or has no room for."""
    raise_all(gradient_errors(target.model))
    check_coordinates(target.dimension)
    return target


def narrow_supports(target: Target) -> Target:
    """Keep each latent within the bounds that the rest of the program puts on it, so that no position is a cliff.

    The density is zero beyond those bounds anyway, so the posterior stays the same.
    """
    return replace(target, supports=tuple(_narrowed(site, target.model) for site in target.model.latents))


def unconstrain(target: Target) -> Target:
    """Reach each latent from coordinates on the real line, and add the log Jacobian."""
    values: dict[Node, Node] = {}
    changes = []
    for site, support in zip(target.model.latents, target.supports, strict=True):
        coordinate = Array(ir.variable(f"unconstrained {site.name}", support.free_axes), support.free_axes)
        value, jacobian = support.constrain(coordinate.node)
        [value] = graph.substitute([value], values)
        values[site.value.node] = value = _recurrence(value, site) if site.name in value.free else value
        log_jacobian = Array(graph.substitute([jacobian], values)[0], site.distribution.batch_axes)
        changes.append(ChangeOfVariables(site, coordinate, value, log_jacobian, support.unconstrain(site.value.node)))
    target = target.changed(changes)
    return replace(target, conditions=tuple(each for each in target.conditions if not is_evident(each.holds)))


def _recurrence(value: Node, site: Site) -> Node:
    """A latent whose bounds read its own `prev` is built row by row."""
    try:
        if site.step_axis is None:
            raise graph.CrossesAxis
        return ir.recur(value, site.value.node, site.step_axis)
    except graph.CrossesAxis:
        raise CheckError(f"The bounds of `{site.name}` may read it only as `prev({site.name})`.", site.span) from None


def gradient_errors(model: Model) -> list[InferenceError]:
    """An error for each latent that has no gradient to follow, with what to write instead."""
    discrete = [
        InferenceError(f"`{s.name}` is discrete, so NUTS and SVI cannot sample it.", s.span, _block_for(s))
        for s in model.latents
        if s.distribution.family.discrete
    ]
    discrete += [
        InferenceError(f"`{s.name}` has a probability of being exactly 0, so NUTS and SVI cannot sample it.", s.span)
        for s in model.latents
        if s.distribution.zero_chance is not None and not s.distribution.family.discrete
    ]
    problem = "is used only inside a comparison or rounding, so it has no gradient to follow"
    hint = "Make it a discrete index with `marginalize`, or smooth the step: `sigmoid(20 * (a - b))` for `a > b`."
    return discrete + [InferenceError(f"`{s.name}` {problem}.", s.span, hint) for s in _without_gradient(model)]


def _without_gradient(model: Model) -> list[Site]:
    """The continuous latents that other statements read, but only through steps."""
    latents = model.of_kind("latent")
    read: set[str] = set()
    smooth = {name for site in latents for bound in site.distribution.bounds for name in bound.free}
    for term in model.terms:
        read |= term.array.node.free - {term.site}
        smooth |= set(smooth_variables(term.array.node)) - {term.site}
    return [site for site in latents if site.name in read - smooth and not site.distribution.family.discrete]


def _block_for(site: Site) -> str:
    distribution = site.distribution
    call = site.span.text.partition("<-")[2].split("#")[0].strip()
    values = f" : {distribution.event[0].name}" if distribution.family.indexes_event else " : Values"
    over = f" [over={spell(site.value.axes)}]" if site.value.axes else ""
    header = f"marginalize {site.name}{'' if distribution.family.value_count else values} <- {call}{over}"
    return f"Sum it out instead, with the statements that read it indented below:\n    {header}\n        observe ..."


def _narrowed(site: Site, model: Model) -> Support:
    support, latent = site.distribution.support, site.value.node
    if not isinstance(support, Interval):
        return support
    return _by_data(_by_uses(support, latent, model), site, model)


def _by_uses(support: Interval, latent: Node, model: Model) -> Interval:
    """A latent that serves as a scale is positive, and one that serves as a probability is at most 1 too."""
    if not support.low.op == support.high.op == "const":
        return support
    # Not the requirements, which vary with the gaps in the data: a guide needs the same coordinates for every batch.
    for part in graph.walk(model.argument_conditions, lambda node: node.op == "and"):
        if part.op in ("lt", "le") and latent in part.args:
            bound = part.args[part.args[0] is latent]
            if bound.op == "const" and support.low.attr < bound.attr < support.high.attr:
                support = _above(support, bound) if bound is part.args[0] else _below(support, bound)
    return support


def _by_data(support: Interval, site: Site, model: Model) -> Interval:
    """A latent that bounds some data, like θ in `Uniform(0, 2 θ)`, is bounded by them, given the latents before it."""
    later = {each.name for each in model.latents[model.latents.index(site) + 1 :]}
    own, indices = support, {index.name for index in model.of_kind("index")}
    for observed in model.of_kind("observed"):
        limits, y = observed.distribution.support, observed.value.node
        if not observed.is_scored_in_full or y.free or indices & observed.reads or not isinstance(limits, Bounded):
            continue
        weights = observed.distribution.weights
        is_given = equal(y, y) if weights is None else equal(y, y) & (weights > 0.0)
        for bound, sign in [*((high, 1.0) for high in limits.highs), *((low, -1.0) for low in limits.lows)]:
            if site.name in bound.free and not bound.free & later:
                solved = _solved(_Inequality(bound, where(is_given, y, 0.0), ir.const(sign), is_given), site.value.node)
                if solved:
                    support = _within(support, own, solved)
    return support


@dataclass(frozen=True)
class _Inequality:
    """`sign × (node − limit) ≥ 0`, wherever it `applies`."""

    node: Node
    limit: Node
    sign: Node
    applies: Node


def _solved(given: _Inequality, latent: Node) -> _Inequality | None:
    """The same for the latent itself, if the node reads it once and through monotone steps."""
    while given.node is not latent:
        node, limit, sign, applies = given.node, given.limit, given.sign, given.applies
        if node.op == "gather":
            axes, indices = ir.union(node.axes, limit.axes, applies.axes), indices_of(node)
            is_plain = node.args[0] is latent and not any(latent.free & index.free for index in indices.values())
            if not is_plain or indices.keys() & axes or ir.count(ir.union(axes, latent.axes)) > _MOST_PAIRS:
                return None
            for axis, index in indices.items():
                applies = applies & equal(ir.iota(axis), index)
            return _Inequality(latent, limit, sign, applies)
        step = last_step(node, latent.attr)
        if step is None or (written := step.rule(step.operand)).is_branch or written.is_invertible.free:
            return None
        # Where there is no inverse the limit does not apply, and numbers that suit any step keep it finite.
        each = step.rule(where(written.is_invertible, step.operand, 2.0))
        has_inverse = is_inside(limit, each.image)
        limit = each.inverse(where(has_inverse, limit, each.forward(ir.const(0.5))))
        applies = all_of([applies, written.is_invertible, has_inverse])
        given = _Inequality(step.inner, limit, where(each.is_increasing, sign, -sign), applies)
    return given


def _within(support: Interval, own: Interval, solved: _Inequality) -> Interval:
    """A limit that leaves the prior no room is left out, so that the error names the data."""
    for side, end, narrow in ((1.0, own.high, _above), (-1.0, own.low, _below)):
        if not solved.sign.is_const(-side):
            limits = where(solved.applies & equal(solved.sign, side), side * solved.limit, -math.inf)
            tightest = ir.reduce("max", limits, ir.without(limits.axes, solved.node.axes))
            support = narrow(support, side * where(tightest < side * end, tightest, -math.inf))
    return support


def _above(support: Interval, low: Node) -> Interval:
    return replace(support, lows=(*support.lows, low))


def _below(support: Interval, high: Node) -> Interval:
    return replace(support, highs=(*support.highs, high))
