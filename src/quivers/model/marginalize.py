"""The pass that sums discrete indices out of the density, and what is needed to recover their posterior.

An index with `[over=G]` has one value for each element of G. A *location* says which of them a term reads, as one node
of positions for each axis of G: `z` has the location `G`, `z[g]` has `g`, and `prev(z)` the row before.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from quivers import ir
from quivers.errors import CheckError, Span
from quivers.ir import Array, Axes, Axis, Node, graph
from quivers.ir.functions import equal, floor, maximum, minimum, softmax, where
from quivers.ir.gradient import gradient
from quivers.ir.nodes import crossed_axes
from quivers.ir.ops import SCATTER, indices_of
from quivers.ir.recurrences import SCAN, carries
from quivers.ir.simplify import simplify
from quivers.model.limits import MAX_ELEMENTS, MAX_LAG
from quivers.model.model import Model, Requirement, Site, Term
from quivers.model.target import Recovery, Target

Location: TypeAlias = tuple[Node, ...]


def marginalize(target: Target) -> Target:
    """Sum out every index. A condition that then reads the data alone is checked when they are bound."""
    summed = Elimination(target.model, target.terms, target.conditions)
    return replace(
        target,
        terms=tuple(summed.terms),
        conditions=tuple(each for each in summed.requirements if each.holds.free),
        data_requirements=tuple(each for each in summed.requirements if not each.holds.free),
        recoveries=tuple(summed.recoveries),
    )


def index_draws(marginal: Target) -> tuple[dict[str, Array], list[Array]]:
    """A posterior draw of each index, given the latents and the uniform noise that is listed."""
    indices = {site.name: site for site in marginal.model.of_kind("index")}
    drawn: dict[Node, Node] = {}
    for recovery in reversed(marginal.recoveries):
        draws = graph.substitute(list(recovery.draws.values()), drawn)
        drawn |= {indices[name].value.node: draw for name, draw in zip(recovery.draws, draws, strict=True)}
    nodes = simplify([drawn[site.value.node] for site in indices.values()])
    arrays = {name: Array(node, site.value.axes) for (name, site), node in zip(indices.items(), nodes, strict=True)}
    return arrays, [recovery.noise for recovery in marginal.recoveries]


def index_probabilities(model: Model, index: Site) -> Array:
    """The posterior of an index, given the latents: the gradient of the density in a log weight for each value."""
    values = _range(index).fresh()
    weights = ir.variable("log weights", (*index.value.axes, values))
    probe = Term(Array(ir.gather(weights, {values: index.value.node}), index.value.axes), index.span)
    [weighted] = simplify([marginalize(replace(Target.of(model), terms=(*model.terms, probe))).log_density])
    [probabilities] = graph.substitute(gradient(weighted, [weights]), {weights: ir.const(0.0)})
    return Array(probabilities, (*index.value.axes, values))


class IndexReads:
    """How one term reads one index. `requirements` are what the data must satisfy for that to be right."""

    def __init__(self, term: Node, index: Site, span: Span | None) -> None:
        self.term, self.index, self.span = term, index, span
        self.requirements: list[Requirement] = []
        # For each node: the location that each of its arguments' locations becomes.
        self._moves: dict[Node, list[dict[Location, Location]]] = {}
        self._locations: dict[Node, list[Location]] = {index.value.node: [own_location(index)]}
        self._order = graph.dependents([term], {index.name})
        for node in self._order:
            if node is not index.value.node:
                self._moves[node] = moves = [
                    {location: self._move(location, node, slot) for location in self._locations.get(arg, ())}
                    for slot, arg in enumerate(node.args)
                ]
                self._locations[node] = list(dict.fromkeys(location for move in moves for location in move.values()))
        self.locations = self._locations.get(term, [])

    def with_values(self, values: Mapping[Location, Node]) -> Node:
        """The term, with the index replaced at each location."""
        # A node that is read at several locations is rebuilt once for each.
        wanted: dict[Node, dict[tuple[Node, ...], None]] = {node: {} for node in self._order}
        wanted[self.term] = {tuple(values[location] for location in self.locations): None}
        below: dict[tuple[Node, tuple[Node, ...]], list[tuple[Node, tuple[Node, ...]]]] = {}
        for node in reversed(self._order):
            for choice in wanted[node]:
                chosen = dict(zip(self._locations[node], choice, strict=True))
                moves = zip(node.args, self._moves.get(node, ()), strict=True)
                below[node, choice] = [(arg, tuple(chosen[moved] for moved in move.values())) for arg, move in moves]
                for arg, inner in below[node, choice]:
                    if inner:
                        wanted[arg][inner] = None
        built: dict[tuple[Node, tuple[Node, ...]], Node] = {}
        for node in self._order:
            for choice in wanted[node]:
                args = [built.get(key, key[0]) for key in below[node, choice]]
                built[node, choice] = graph.rebuild(node, args) if args else choice[0]
        return built.get((self.term, next(iter(wanted[self.term]))), self.term)

    def _move(self, location: Location, node: Node, slot: int) -> Location:
        if node.op == "gather":
            return tuple(ir.gather(part, indices_of(node)) for part in location) if slot == 0 else location
        crossed = set(crossed_axes(node)).intersection(axis for part in location for axis in part.axes)
        if node.op == "host":
            raise CheckError(f"A host function cannot take the summed-out index `{self.index.name}`.", self.span)
        if not crossed:
            return location
        if location != own_location(self.index) and node.op == "scatter":
            return tuple(self._shared_by_group(part, node) for part in location)
        if location != own_location(self.index) and node.op == "scan":
            for read in carries(node.args[0], SCAN.of(node).name):
                for part in location:
                    before = ir.gather(part, {SCAN.of(node).axis: maximum(read.args[0], 0.0)})
                    self._require(equal(before, part) | (read.args[0] < 0.0), part)
            return location
        raise self.entangled()

    def _shared_by_group(self, part: Node, scatter: Node) -> Node:
        """The location of each group, which all its rows must share."""
        indices, over = indices_of(scatter), SCATTER.of(scatter).over
        shared = ir.scatter(part, indices, over) / maximum(ir.scatter(ir.const(1.0), indices, over), 1.0)
        self._require(equal(ir.gather(shared, indices), part), part)
        return shared

    def _require(self, holds: Node, part: Node) -> None:
        text = f"Rows that are summed out together must all read the same `{self.index.name}`"
        self.requirements.append(Requirement(holds, part, text, self.span))

    def entangled(self) -> CheckError:
        name = self.index.name
        return CheckError(
            f"One term here depends on several of the values of `{name}`, so they cannot be summed out.",
            self.span,
            f"A term may read `{name}` at one element, as `{name}` or `{name}[g]`, or as `{name}` with `prev({name})`.",
        )


def own_location(index: Site) -> Location:
    return tuple(map(ir.iota, index.value.axes))


@dataclass(frozen=True)
class ChainFilter:
    """A chain's log `weights` at each row, from all earlier rows, over the `states` of that row and the one before.

    `at_states` gives a term's log density for each of those states.
    """

    weights: Node
    states: Axes
    at_states: Callable[[Term], Node]


class Elimination:
    """Terms and requirements, by default the model's, with its indices summed out one at a time."""

    def __init__(
        self, model: Model, terms: Sequence[Term] | None = None, requirements: Sequence[Requirement] | None = None
    ) -> None:
        self.model = model
        self.terms = list(model.terms if terms is None else terms)
        self.requirements = list(model.requirements if requirements is None else requirements)
        self.recoveries: list[Recovery] = []
        self.filters: dict[str, ChainFilter] = {}
        remaining = model.of_kind("index")[::-1]
        while remaining:
            remaining = self._sum_out_next(remaining)
        for index in model.of_kind("index"):
            self.requirements = [_for_every_value(each, index) for each in self.requirements]

    def _sum_out_next(self, remaining: list[Site]) -> list[Site]:
        """Summing out an index ties together all that it touches, so take the first that leaves the others apart."""
        errors = []
        for first in sorted(remaining, key=self._breadth):
            group = self._chained_with(first, remaining) if self._lag(first) else [first]
            others = [index for index in remaining if index not in group]
            before = self.terms[:], self.requirements[:], self.recoveries[:]
            try:
                self._sum_out(group)
                for index in others:
                    self._readings(index)
                return others
            except CheckError as error:
                errors.append(error)
                self.terms, self.requirements, self.recoveries = before
        raise errors[0]

    def _readings(self, index: Site) -> list[IndexReads]:
        touched = (term for term in self.terms if index.name in term.array.node.free)
        return [IndexReads(term.array.node, index, term.span) for term in touched]

    def _lag_of(self, location: Location, index: Site) -> int | None:
        """How many steps back a location is, or None if it is reached through an index column."""
        own = own_location(index)
        if location == own:
            return 0
        steps, lag = self.model.lags.get(location[-1], (None, None))
        return lag if steps and steps.axis == index.value.axes[-1] and location[:-1] == own[:-1] else None

    def _lags(self, index: Site) -> list[int | None]:
        return [self._lag_of(location, index) for reading in self._readings(index) for location in reading.locations]

    def _lag(self, index: Site) -> int:
        return max((lag or 0 for lag in self._lags(index)), default=0)

    def _breadth(self, index: Site) -> tuple[bool, bool, bool]:
        return not index.value.axes, self._lag(index) > 0, None in self._lags(index)

    def _chained_with(self, first: Site, others: list[Site]) -> list[Site]:
        """Markov chains along one axis that share a term form a single chain."""
        group = [first]
        for member in group:
            linked = frozenset().union(*(reading.term.free for reading in self._readings(member)))
            group += [o for o in others if o.name in linked and o not in group and o.value.axes == first.value.axes]
        return group

    def _sum_out(self, group: list[Site]) -> None:
        over, names = group[0].value.axes, {index.name for index in group}
        lags = {index: self._lag(index) for index in group}
        is_chain, longest = any(lags.values()), max(lags.values())
        states = (_range(index).size ** max(lag, 1) for index, lag in lags.items())
        if is_chain and (longest > MAX_LAG or math.prod(states) ** 2 > MAX_ELEMENTS):
            hint = "It holds every value that `prev` will read, of all the chains that share a term."
            raise CheckError(f"The state of the chain `{group[0].name}` is too large.", group[0].span, hint)
        # A state holds each index at every lag that the next row will read, as the digits of one number.
        digits = [(index, lag) for index in group for lag in range(max(lags[index], 1))]
        sizes = [_range(index).size for index, _ in digits]
        state = _range(group[0]).fresh(math.prod(sizes))
        before = state.fresh()

        def digit(number: Node, index: Site, lag: int) -> Node:
            place = digits.index((index, lag))
            shifted = floor(number / math.prod(sizes[:place])) if place else number
            return shifted if place == len(sizes) - 1 else shifted - sizes[place] * floor(shifted / sizes[place])

        def candidates(index: Site, lag: int) -> Node:
            return digit(ir.iota(before), index, lag - 1) if lag else digit(ir.iota(state), index, 0)

        touched = [term for term in self.terms if term.array.node.free & names]
        self.terms = [term for term in self.terms if not term.array.node.free & names]
        parts = [self._on_own_rows(term, group, candidates) for term in touched]
        # The terms of one row alone need not be repeated for each state before it.
        local = sum((part for part in parts if before not in part.axes), ir.const(0.0))
        noise = Array(ir.variable(ir.fresh_name("noise"), over), over)
        if is_chain:

            def following(weights: Node) -> Node:
                """A state's older digits are those of the state before."""
                for index, lag in (each for each in digits if each[1]):
                    is_shifted = equal(digit(ir.iota(state), index, lag), candidates(index, lag))
                    weights = where(is_shifted, weights, -math.inf)
                return weights

            moves = following(sum((part for part in parts if before in part.axes), ir.const(0.0)))
            summed, drawn, past = self._forward(group, local, moves, state, before, noise.node)
            at_states = partial(self._on_own_rows, group=group, candidates=candidates)
            self.filters |= dict.fromkeys(names, ChainFilter(following(past), (state, before), at_states))
        else:
            summed, drawn = ir.reduce("logsumexp", local, [state]), _draw(local, state, noise.node)
        self.terms.append(Term(Array(summed, over), group[0].span))
        self.recoveries.append(Recovery({index.name: digit(drawn, index, 0) for index in group}, noise))

    def _on_own_rows(self, term: Term, group: list[Site], candidates: Callable[[Site, int], Node]) -> Node:
        """A term's log density for each candidate value, summed to the element of `over` that they belong to."""
        over, node = group[0].value.axes, term.array.node
        places: set[Location] = set()
        for index in group:
            reading = IndexReads(node, index, term.span)
            lags = {location: self._lag_of(location, index) for location in reading.locations}
            places |= {location if lag is None else own_location(index) for location, lag in lags.items()}
            if len(places) > 1:
                raise reading.entangled()
            self.requirements += reading.requirements
            node = reading.with_values({location: candidates(index, lag or 0) for location, lag in lags.items()})
        place = dict(zip(over, places.pop(), strict=True))
        rows = ir.union(*(part.axes for part in place.values()))
        return ir.scatter(ir.total(node, ir.without(term.array.axes, rows)), place, rows)

    def _forward(
        self, group: list[Site], local: Node, moves: Node, state: Axis, before: Axis, noise: Node
    ) -> tuple[Node, Node, Node]:
        """The forward algorithm's result at each chain's last row, a path drawn backwards, and each row's past."""
        over: Axes = group[0].value.axes
        used = {
            self.model.lags[location[-1]][0]
            for index in group
            for term in self.model.terms
            for location in IndexReads(term.array.node, index, term.span).locations
            if self._lag_of(location, index)
        }
        if len(used) > 1:
            raise CheckError(f"Every `prev({group[0].name})` must step through the same groups.", group[0].span)
        steps = used.pop()
        earlier, later = steps.earlier(1), steps.earlier(-1)

        def past(filtered_before: Node) -> Node:
            start = where(equal(ir.iota(before), 0.0), 0.0, -math.inf)
            return where(earlier < 0.0, start, ir.rename(filtered_before, {state: before}))

        name = ir.fresh_name("filter")
        joint = past(ir.carry(name, earlier, ir.union(over, [state]))) + moves
        step = ir.reduce("logsumexp", joint, [before]) + local
        filtered = ir.scan(step, name, steps.axis)
        terms = where(later < 0.0, ir.reduce("logsumexp", filtered, [state]), 0.0)

        # For each state of the next row, a draw of this row's. The path then follows these pointers.
        onward = ir.rename(filtered, {state: before}) + ir.gather(moves, {steps.axis: maximum(later, 0.0)})
        name = ir.fresh_name("path")
        followed = ir.gather(_draw(onward, before, noise), {state: ir.carry(name, later, over)})
        path = where(later < 0.0, _draw(filtered, state, noise), followed)
        before_each = past(ir.gather(filtered, {steps.axis: maximum(earlier, 0.0)}))
        return terms, ir.scan(path, name, steps.axis, reverse=True), before_each


def _range(index: Site) -> Axis:
    assert index.range is not None
    return index.range


def _draw(log_weights: Node, axis: Axis, uniform: Node) -> Node:
    passed = ir.cumsum(softmax(log_weights, [axis]), axis) < uniform
    return minimum(ir.total(passed, [axis]), axis.size - 1.0)


def _for_every_value(requirement: Requirement, index: Site) -> Requirement:
    """A requirement that reads an index must hold whatever its value."""
    if index.name not in requirement.holds.free:
        return requirement
    reading = IndexReads(requirement.holds, index, requirement.span)
    values = {location: ir.iota(_range(index).fresh()) for location in reading.locations}
    shown = IndexReads(requirement.value, index, requirement.span).with_values(values)
    return Requirement(reading.with_values(values), shown, requirement.text, requirement.span)
