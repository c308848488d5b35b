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
from quivers.model.model import Model, Requirement, Term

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
    """The `old` coordinates in terms of the new, and the `new` in terms of the old."""

    old: tuple[Array, ...] = ()
    new: tuple[Array, ...] = ()


@dataclass(frozen=True, eq=False)
class Target:
    """The log density of the `coordinates` is the sum of the `terms` where all `conditions` hold, and else −inf."""

    model: Model
    # The variables that inference moves. End to end, each row-major, they are a position.
    coordinates: tuple[Array, ...]
    # The variables that are learnt as points.
    params: tuple[Array, ...]
    terms: tuple[Term, ...]
    conditions: tuple[Requirement, ...]
    # Each of the model's latents, in terms of the coordinates.
    values: tuple[Array, ...]

    # What passes leave for others. `supports` and `recoveries` read the model's own latents, whatever the coordinates.
    supports: tuple[Support, ...]
    recoveries: tuple[Recovery, ...] = ()
    # What the data alone must satisfy. Binding them raises an error otherwise.
    data_requirements: tuple[Requirement, ...] = ()
    latest_change: ChangeOfVariables = ChangeOfVariables()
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
        return Target(model, latents, params, tuple(model.terms), tuple(model.requirements), latents, supports)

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
        """With these variables replaced in the terms, conditions and values, which go on sharing their common parts."""
        roots = self._roots()
        new = dict(zip(roots, graph.substitute(roots, replacements), strict=True))
        return replace(
            self,
            terms=tuple(replace(term, array=Array(new[term.array.node], term.array.axes)) for term in self.terms),
            conditions=tuple(replace(each, holds=new[each.holds], value=new[each.value]) for each in self.conditions),
            values=tuple(Array(new[array.node], array.axes) for array in self.values),
        )

    def over_coordinates(self, nodes: Sequence[Node]) -> list[Node]:
        """Expressions of the model's latents, in terms of the coordinates."""
        pairs = zip(self.model.latents, self.values, strict=True)
        return graph.substitute(nodes, {site.value.node: value.node for site, value in pairs})

    def _roots(self) -> list[Node]:
        conditions = (node for each in self.conditions for node in (each.holds, each.value))
        return [*(term.array.node for term in self.terms), *conditions, *(array.node for array in self.values)]


def verify(before: Target, after: Target) -> None:
    """Raise an error if a pass has made a target that is not well formed."""
    verify_graph(after._roots())
    inputs = {array.node for array in (*after.coordinates, *after.params)}
    assert all(node.op == "variable" for node in inputs), "a coordinate or a param is not a variable"
    assert len(_free(inputs)) == len(after.coordinates) + len(after.params), "two inputs share a name"
    # Such as indices still to be summed out, and values that a prediction supplies.
    outside = _variables(before._roots()) - {array.node for array in (*before.coordinates, *before.params)}
    summed_out = {name for recovery in after.recoveries for name in recovery.draws}
    for node in _variables(after._roots()) - inputs:
        assert node in outside and node.free.isdisjoint(summed_out), f"{node} is neither a coordinate nor a param"
    for array in (*after.coordinates, *after.params, *after.values, *(term.array for term in after.terms)):
        assert set(array.node.axes) <= {*array.axes, *after.unsummed}, f"{array.node} has axes beyond {array.axes}"
    if after.values:
        assert [array.axes for array in after.values] == [site.value.axes for site in after.model.latents], (
            "the values are not those of the model's latents"
        )


def _variables(roots: Iterable[Node]) -> set[Node]:
    return {node for node in graph.walk(roots, lambda node: node.free) if node.op == "variable"}


def _free(nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset().union(*(node.free for node in nodes))
