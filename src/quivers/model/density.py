"""A model's log density, over its latents and over the unconstrained coordinates that inference moves in."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from quivers import ir
from quivers.caching import cached_property
from quivers.distributions import Support, is_evident
from quivers.distributions.supports import Bounded, Interval
from quivers.errors import CheckError, InferenceError, raise_all
from quivers.ir import Array, Node, graph
from quivers.ir.functions import equal, every, where
from quivers.ir.gradient import FLAT, gradient
from quivers.ir.simplify import simplify
from quivers.model.limits import check_coordinates, check_evaluations
from quivers.model.marginal import Marginal
from quivers.model.sites import Factor, Model, Site
from quivers.model.values import spell


class Density:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.marginal = Marginal(model)
        self.factors = self.marginal.factors
        self.data_requirements = [each for each in self.marginal.requirements if not each.holds.free]
        self.latent_requirements = [each for each in self.marginal.requirements if each.holds.free]

    @cached_property
    def log_joint(self) -> Node:
        inside = [site.distribution.support.contains(site.value.node) for site in self.model.latents]
        holds = _all_of([*inside, *(each.holds for each in self.latent_requirements)])
        [density] = simplify([where(holds, _summed(self.marginal.factors), -math.inf)])
        check_evaluations([density])
        return density

    @cached_property
    def coordinates(self) -> list[Array]:
        """The unconstrained variable behind each latent. End to end, they are a position."""
        pairs = zip(self.model.latents, self.supports, strict=True)
        return [Array(ir.variable(f"free {site.name}", s.free_axes), s.free_axes) for site, s in pairs]

    @cached_property
    def supports(self) -> list[Support]:
        raise_all(self.obstacles())
        check_coordinates(sum(ir.count(site.value.axes) for site in self.model.latents))
        return [_narrowed(site, self.model) for site in self.model.latents]

    @cached_property
    def transforms(self) -> tuple[dict[Node, Node], list[Node]]:
        """Each latent in terms of the coordinates, and the log Jacobians in terms of both."""
        values: dict[Node, Node] = {}
        jacobians = []
        for site, support, free in zip(self.model.latents, self.supports, self.coordinates, strict=True):
            value, jacobian = support.constrain(free.node)
            [value] = graph.substitute([value], values)
            values[site.value.node] = _recurrence(value, site) if site.name in value.free else value
            jacobians.append(ir.total(jacobian, site.distribution.batch_axes))
        return values, jacobians

    def over_coordinates(self, nodes: Sequence[Node]) -> list[Node]:
        return graph.substitute(nodes, self.transforms[0])

    @cached_property
    def latents(self) -> list[Array]:
        """The latents, given the coordinates."""
        return [Array(self.transforms[0][site.value.node], site.value.axes) for site in self.model.latents]

    @cached_property
    def unconstrained(self) -> list[Array]:
        """The coordinates, given the latents."""
        pairs = zip(self.model.latents, self.supports, strict=True)
        return [Array(support.unconstrain(site.value.node), support.free_axes) for site, support in pairs]

    @cached_property
    def target(self) -> tuple[Node, Node]:
        """The log density of a position, and the condition without which it is −inf instead."""
        density = sum(self.transforms[1], _summed(self.factors))
        density, *conditions = self.over_coordinates([density, *(each.holds for each in self.latent_requirements)])
        density, holds = simplify([density, _all_of(each for each in conditions if not is_evident(each))])
        check_evaluations([density, holds])
        return density, holds

    def log_prior(self, sites: Sequence[Site]) -> Node:
        """The prior density of these latents' coordinates, given everything else."""
        names = {site.name for site in sites}
        jacobians = (j for site, j in zip(self.model.latents, self.transforms[1], strict=True) if site.name in names)
        prior = sum(jacobians, _summed(factor for factor in self.model.factors if factor.site in names))
        return simplify(self.over_coordinates([prior]))[0]

    @cached_property
    def index_draws(self) -> tuple[dict[str, Array], list[Array]]:
        """A posterior draw of each index, given the latents and the uniform noise that is listed."""
        indices = {site.name: site for site in self.model.of_kind("index")}
        drawn: dict[Node, Node] = {}
        for recovery in reversed(self.marginal.recoveries):
            draws = graph.substitute(list(recovery.draws.values()), drawn)
            drawn |= {indices[name].value.node: draw for name, draw in zip(recovery.draws, draws, strict=True)}
        nodes = simplify([drawn[site.value.node] for site in indices.values()])
        arrays = {name: Array(node, site.value.axes) for (name, site), node in zip(indices.items(), nodes, strict=True)}
        return arrays, [recovery.noise for recovery in self.marginal.recoveries]

    def index_probabilities(self, index: Site) -> Array:
        """The posterior of an index, given the latents: the gradient of the density in a log weight for each value."""
        assert index.range is not None
        values = index.range.fresh()
        weights = ir.variable("log weights", (*index.value.axes, values))
        probe = Factor(Array(ir.gather(weights, {values: index.value.node}), index.value.axes), index.span)
        [weighted] = simplify([_summed(Marginal(self.model, [*self.model.factors, probe]).factors)])
        [slope] = graph.substitute(gradient(weighted, [weights]), {weights: ir.const(0.0)})
        return Array(slope, (*index.value.axes, values))

    def obstacles(self) -> list[InferenceError]:
        """An error for each latent that gradient-based inference cannot move."""
        discrete = [
            InferenceError(f"`{s.name}` is discrete, so NUTS and SVI cannot sample it.", s.span, _block_for(s))
            for s in self.model.latents
            if s.distribution.family.discrete
        ]
        problem = "is used only inside a comparison or rounding, so it has no gradient to follow"
        hint = "Make it a discrete index with `marginalize`, or smooth the step: `sigmoid(20 * (a - b))` for `a > b`."
        return discrete + [InferenceError(f"`{s.name}` {problem}.", s.span, hint) for s in self._without_gradient()]

    def _without_gradient(self) -> list[Site]:
        """The continuous latents that other statements read, but only through steps."""
        readers: set[str] = set()
        smooth: set[str] = set()
        for factor in self.model.factors:
            nodes = _smooth_parts(factor.terms.node)
            readers |= factor.terms.node.free - {factor.site}
            smooth |= {node.attr for node in nodes if node.op == "variable"} - {factor.site}
        for site in self.model.of_kind("latent"):
            smooth.update(
                *(bound.free for bound in (site.distribution.low, site.distribution.high) if bound is not None)
            )
        continuous = (site for site in self.model.of_kind("latent") if not site.distribution.family.discrete)
        return [site for site in continuous if site.name in readers - smooth]


def _smooth_parts(root: Node) -> list[Node]:
    return graph.walk([root], lambda node: node.free and node.op not in FLAT)


def _all_of(conditions: Iterable[Node]) -> Node:
    return math.prod(map(every, dict.fromkeys(conditions)), start=ir.const(1.0))


def _summed(factors: Iterable[Factor]) -> Node:
    return sum((ir.total(factor.terms.node, factor.terms.axes) for factor in factors), ir.const(0.0))


def _narrowed(site: Site, model: Model) -> Support:
    """A latent that bounds some data, like θ in `Uniform(0, θ)`, is bounded by them: then no position is a cliff."""
    support, node = site.distribution.support, site.value.node
    indices = {index.name for index in model.of_kind("index")}
    for observed in model.of_kind("observed"):
        limits, y = observed.distribution.support, observed.value.node
        is_plain = observed.is_scored_in_full and not y.free and not indices & observed.reads
        if is_plain and isinstance(support, Interval) and isinstance(limits, Bounded):
            rows = ir.without(y.axes, node.axes)
            if node in limits.highs:
                support = replace(
                    support, lows=(*support.lows, ir.reduce("max", where(equal(y, y), y, -math.inf), rows))
                )
            if node in limits.lows:
                support = replace(
                    support, highs=(*support.highs, -ir.reduce("max", where(equal(y, y), -y, -math.inf), rows))
                )
    return support


def _recurrence(value: Node, site: Site) -> Node:
    """A latent whose bounds read its own `prev` is built row by row."""
    try:
        if site.step_axis is None:
            raise graph.CrossesAxis
        return graph.recur(value, site.value.node, site.step_axis)
    except graph.CrossesAxis:
        raise CheckError(f"The bounds of `{site.name}` may read it only as `prev({site.name})`.", site.span) from None


def _block_for(site: Site) -> str:
    distribution = site.distribution
    call = site.span.text.partition("<-")[2].split("#")[0].strip()
    values = f" : {distribution.event[0].name}" if distribution.family.name == "Categorical" else " : Values"
    over = f" [over={spell(site.value.axes)}]" if site.value.axes else ""
    header = f"marginalize {site.name}{'' if distribution.family.name == 'Bernoulli' else values} <- {call}{over}"
    return f"Sum it out instead, with the statements that read it indented below:\n    {header}\n        observe ..."
