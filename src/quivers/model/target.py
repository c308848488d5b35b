"""The middle of the compiler: a log density as frozen data, which each pass turns into the next."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from quivers import ir
from quivers.distributions import Support
from quivers.ir import Array, Axes, Node, graph
from quivers.ir.functions import all_hold
from quivers.ir.verify import verify as verify_graph
from quivers.model.model import Model, Requirement, Site, Term

# A pass is a key in a cache and goes to other processes, so it is a function or a frozen dataclass with `__call__`.
Pass: TypeAlias = Callable[["Target"], "Target"]
Passes: TypeAlias = tuple[Pass, ...]


@dataclass(frozen=True)
class Recovery:
    """`draws` are exact posterior draws of some indices, given uniform `noise` and the indices summed out later."""

    draws: dict[str, Node]
    noise: Array


@dataclass(frozen=True)
class ChangeOfVariables:
    """A new `coordinate` for one latent. It may keep the name and axes of the previous one."""

    site: Site
    coordinate: Array
    # The previous coordinate and the log Jacobian, in terms of the new coordinates; and the reverse.
    to_previous: Node
    log_jacobian: Array
    from_previous: Node


@dataclass(frozen=True, eq=False)
class Target:
    """The log density of the `coordinates` is the sum of the `terms` where all `conditions` hold, and else −inf."""

    model: Model
    # The variables that inference moves. There is one for each latent, and end to end they are a position.
    coordinates: tuple[Array, ...]
    # The variables that are learnt as points.
    params: tuple[Array, ...]
    terms: tuple[Term, ...]
    conditions: tuple[Requirement, ...]
    # Each of the model's latents in terms of the coordinates, and each coordinate in terms of the latents.
    values: tuple[Array, ...]
    inverse: tuple[Array, ...]

    # What passes leave for others. `supports` and `recoveries` read the model's own latents, whatever the coordinates.
    supports: tuple[Support, ...]
    recoveries: tuple[Recovery, ...] = ()
    # What the data alone must satisfy. Binding them raises an error otherwise.
    data_requirements: tuple[Requirement, ...] = ()
    # The same two maps, between these coordinates and those before the latest change.
    to_previous: tuple[Array, ...] = ()
    from_previous: tuple[Array, ...] = ()
    # Standard normal variables that `values` and `to_previous` read as well, where latents have been integrated out.
    noise: tuple[Array, ...] = ()
    # For a minibatch: the expression on all the data that each new data node is some rows of, and the axes along
    # which the log density is left unsummed.
    given: Mapping[str, Node] = field(default_factory=dict)
    unsummed: Axes = ()

    @staticmethod
    def of(model: Model) -> Target:
        """The model as it was written: over its own latents, and with its indices still to be summed out."""
        latents = tuple(site.value for site in model.latents)
        params = tuple(param.value for param in model.params)
        supports = tuple(site.distribution.support for site in model.latents)
        return Target(model, latents, params, tuple(model.terms), tuple(model.requirements), latents, latents, supports)

    def then(self, step: Pass) -> Target:
        """Every pass is run through here, where the tests `verify` it."""
        return step(self)

    @property
    def dimension(self) -> int:
        return sum(ir.count(array.axes) for array in self.coordinates)

    @property
    def log_density(self) -> Node:
        """The sum of the terms, which counts only where the target `holds`."""
        return sum((term.total for term in self.terms), ir.const(0.0))

    @property
    def holds(self) -> Node:
        truths = [each.holds for each in self.conditions]
        return truths[0] if len(truths) == 1 and not truths[0].axes else all_hold(truths)

    def with_density(self, log_density: Node, holds: Node) -> Target:
        """With one term and one condition, which no longer belong to any statement."""
        condition = Requirement(holds, holds, "The program's conditions must hold", None)
        return replace(self, terms=(Term(Array(log_density, ()), None),), conditions=(condition,))

    def substituted(self, replacements: Mapping[Node, Node]) -> Target:
        """With these nodes replaced in the terms, conditions and values, which go on sharing their common parts."""
        roots = self._roots()
        new = dict(zip(roots, graph.substitute(roots, replacements), strict=True))
        return replace(
            self,
            terms=tuple(replace(term, array=Array(new[term.array.node], term.array.axes)) for term in self.terms),
            conditions=tuple(replace(each, holds=new[each.holds], value=new[each.value]) for each in self.conditions),
            values=tuple(Array(new[array.node], array.axes) for array in self.values),
        )

    def changed(self, changes: Sequence[ChangeOfVariables]) -> Target:
        """The same density in other coordinates. A latent that has no change keeps its own."""
        places = {site: place for place, site in enumerate(self.model.latents)}
        coordinates, to_previous, from_previous = (list(self.coordinates) for _ in range(3))
        for each in changes:
            place = places[each.site]
            coordinates[place] = each.coordinate
            to_previous[place] = Array(each.to_previous, self.coordinates[place].axes)
            from_previous[place] = Array(each.from_previous, each.coordinate.axes)
        target = self.substituted(_replacing(self.coordinates, to_previous))
        jacobians = (Term(each.log_jacobian, each.site.span, each.site.name, is_jacobian=True) for each in changes)
        inverse = graph.substitute([array.node for array in from_previous], _replacing(self.coordinates, self.inverse))
        return replace(
            target,
            coordinates=tuple(coordinates),
            terms=(*target.terms, *jacobians),
            inverse=tuple(Array(node, array.axes) for node, array in zip(inverse, coordinates, strict=True)),
            to_previous=tuple(to_previous),
            from_previous=tuple(from_previous),
        )

    def over_coordinates(self, nodes: Sequence[Node]) -> list[Node]:
        """Expressions of the model's latents, in terms of the coordinates."""
        return graph.substitute(nodes, _replacing([site.value for site in self.model.latents], self.values))

    def _roots(self) -> list[Node]:
        conditions = (node for each in self.conditions for node in (each.holds, each.value))
        return [*(term.array.node for term in self.terms), *conditions, *(array.node for array in self.values)]


def _replacing(variables: Sequence[Array], values: Sequence[Array]) -> dict[Node, Node]:
    return {old.node: new.node for old, new in zip(variables, values, strict=True) if old.node is not new.node}


def verify(before: Target, after: Target) -> None:
    """Raise an error if a pass has made an ill-formed target. It cannot tell whether the density is right."""
    verify_graph(after._roots())
    inputs = {array.node for array in (*after.coordinates, *after.params, *after.noise)}
    assert all(node.op == "variable" for node in inputs), "a coordinate or a param is not a variable"
    assert len(_free(inputs)) == len(after.coordinates) + len(after.params) + len(after.noise), (
        "two inputs share a name"
    )
    # Such as indices still to be summed out, and values that a prediction supplies.
    outside = _variables(before._roots()) - {array.node for array in (*before.coordinates, *before.params)}
    summed_out = {name for recovery in after.recoveries for name in recovery.draws}
    for node in _variables(after._roots()) - inputs:
        assert node in outside and node.free.isdisjoint(summed_out), f"{node} is neither a coordinate nor a param"
    density = _free([*(term.array.node for term in after.terms), *(each.holds for each in after.conditions)])
    assert density.isdisjoint(_free(array.node for array in after.noise)), "the density reads the noise"
    for array in (*after.coordinates, *after.params, *after.values, *(term.array for term in after.terms)):
        assert set(array.node.axes) <= {*array.axes, *after.unsummed}, f"{array.node} has axes beyond {array.axes}"
    if after.values:
        assert [array.axes for array in after.values] == [site.value.axes for site in after.model.latents], (
            "the values are not those of the model's latents"
        )
        assert [array.axes for array in after.inverse] == [array.axes for array in after.coordinates], (
            "the coordinates changed, but not through `Target.changed`"
        )
        assert _free(array.node for array in after.inverse).isdisjoint(
            _free(array.node for array in after.coordinates) - {site.name for site in after.model.latents}
        ), "the inverse reads a coordinate"


def _variables(roots: Iterable[Node]) -> set[Node]:
    return {node for node in graph.walk(roots, lambda node: node.free) if node.op == "variable"}


def _free(nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset().union(*(node.free for node in nodes))
