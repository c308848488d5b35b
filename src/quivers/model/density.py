"""A model's log density, over its latents and over the unconstrained coordinates that inference moves in."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

from quivers import ir
from quivers.distributions import Support, is_evident
from quivers.errors import CheckError, InferenceError, raise_all
from quivers.ir import Array, Node, graph
from quivers.ir.functions import all_hold, where
from quivers.ir.gradient import gradient
from quivers.ir.simplify import simplify
from quivers.model.limits import check_coordinates, check_evaluations
from quivers.model.marginal import Marginal
from quivers.model.narrowing import narrowed
from quivers.model.obstacles import obstacles
from quivers.model.sites import Factor, Model, Site
from quivers.util import cached_property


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
        holds = all_hold([*inside, *(each.holds for each in self.latent_requirements)])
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
        return [narrowed(site, self.model) for site in self.model.latents]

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
        density, holds = simplify([density, all_hold(each for each in conditions if not is_evident(each))])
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
        return obstacles(self.model)


def _summed(factors: Iterable[Factor]) -> Node:
    return sum((ir.total(factor.terms.node, factor.terms.axes) for factor in factors), ir.const(0.0))


def _recurrence(value: Node, site: Site) -> Node:
    """A latent whose bounds read its own `prev` is built row by row."""
    try:
        if site.step_axis is None:
            raise graph.CrossesAxis
        return graph.recur(value, site.value.node, site.step_axis)
    except graph.CrossesAxis:
        raise CheckError(f"The bounds of `{site.name}` may read it only as `prev({site.name})`.", site.span) from None
