"""Sum discrete indices out of the density, one at a time, and keep what is needed to recover their posterior."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from quivers import ir
from quivers.errors import CheckError
from quivers.ir import Array, Axes, Axis, Node, graph
from quivers.ir.functions import equal, floor, maximum, minimum, softmax, where
from quivers.model.enumeration import Address, Reading, own_address
from quivers.model.limits import MAX_ELEMENTS, MAX_LAG
from quivers.model.sites import Factor, Model, Requirement, Site


@dataclass(frozen=True)
class Recovery:
    """`draws` are exact posterior draws of some indices, given uniform `noise` and the indices summed out later."""

    draws: dict[str, Node]
    noise: Array


@dataclass(frozen=True)
class Filter:
    """A chain's log `weights` at each row, from all earlier rows, over the `states` of that row and the one before.

    `at_states` gives a factor's terms for each of those states.
    """

    weights: Node
    states: Axes
    at_states: Callable[[Factor], Node]


class Marginal:
    """The model's factors and requirements, free of indices."""

    def __init__(self, model: Model, factors: Sequence[Factor] | None = None) -> None:
        self.model = model
        self.factors = list(model.factors if factors is None else factors)
        self.requirements = list(model.requirements)
        self.recoveries: list[Recovery] = []
        self.filters: dict[str, Filter] = {}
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
            before = self.factors[:], self.requirements[:], self.recoveries[:]
            try:
                self._sum_out(group)
                for index in others:
                    self._readings(index)
                return others
            except CheckError as error:
                errors.append(error)
                self.factors, self.requirements, self.recoveries = before
        raise errors[0]

    def _readings(self, index: Site) -> list[Reading]:
        touched = (factor for factor in self.factors if index.name in factor.terms.node.free)
        return [Reading(factor.terms.node, index, factor.span) for factor in touched]

    def _lag_of(self, address: Address, index: Site) -> int | None:
        """How many steps back an address is, or None if it is reached through an index column."""
        own = own_address(index)
        if address == own:
            return 0
        steps, lag = self.model.lags.get(address[-1], (None, None))
        return lag if steps and steps.axis == index.value.axes[-1] and address[:-1] == own[:-1] else None

    def _lags(self, index: Site) -> list[int | None]:
        return [self._lag_of(address, index) for reading in self._readings(index) for address in reading.addresses]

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

        touched = [factor for factor in self.factors if factor.terms.node.free & names]
        self.factors = [factor for factor in self.factors if not factor.terms.node.free & names]
        parts = [self._on_own_rows(factor, group, candidates) for factor in touched]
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
            terms, drawn, past = self._forward(group, local, moves, state, before, noise.node)
            at_states = partial(self._on_own_rows, group=group, candidates=candidates)
            self.filters |= dict.fromkeys(names, Filter(following(past), (state, before), at_states))
        else:
            terms, drawn = ir.reduce("logsumexp", local, [state]), _draw(local, state, noise.node)
        self.factors.append(Factor(Array(terms, over), group[0].span))
        self.recoveries.append(Recovery({index.name: digit(drawn, index, 0) for index in group}, noise))

    def _on_own_rows(self, factor: Factor, group: list[Site], candidates: Callable[[Site, int], Node]) -> Node:
        """A factor's terms for each candidate value, summed to the element of `over` that they belong to."""
        over, terms = group[0].value.axes, factor.terms.node
        places: set[Address] = set()
        for index in group:
            reading = Reading(terms, index, factor.span)
            lags = {address: self._lag_of(address, index) for address in reading.addresses}
            places |= {address if lag is None else own_address(index) for address, lag in lags.items()}
            if len(places) > 1:
                raise reading.entangled()
            self.requirements += reading.requirements
            terms = reading.with_values({address: candidates(index, lag or 0) for address, lag in lags.items()})
        place = dict(zip(over, places.pop(), strict=True))
        rows = ir.union(*(part.axes for part in place.values()))
        return ir.scatter(ir.total(terms, ir.without(factor.terms.axes, rows)), place, rows)

    def _forward(
        self, group: list[Site], local: Node, moves: Node, state: Axis, before: Axis, noise: Node
    ) -> tuple[Node, Node, Node]:
        """The forward algorithm's result at each chain's last row, a path drawn backwards, and each row's past."""
        over: Axes = group[0].value.axes
        used = {
            self.model.lags[address[-1]][0]
            for index in group
            for factor in self.model.factors
            for address in Reading(factor.terms.node, index, factor.span).addresses
            if self._lag_of(address, index)
        }
        if len(used) > 1:
            raise CheckError(f"Every `prev({group[0].name})` must step through the same groups.", group[0].span)
        steps = used.pop()
        earlier, later = steps.earlier(1), steps.earlier(-1)

        def past(filtered_before: Node) -> Node:
            start = where(equal(ir.iota(before), 0.0), 0.0, -math.inf)
            return where(earlier < 0.0, start, ir.rename(filtered_before, {state: before}))

        name = ir.fresh_name("filter")
        joint = past(graph.carry(name, earlier, ir.union(over, [state]))) + moves
        step = ir.reduce("logsumexp", joint, [before]) + local
        filtered = graph.scan(step, name, steps.axis)
        terms = where(later < 0.0, ir.reduce("logsumexp", filtered, [state]), 0.0)

        # For each state of the next row, a draw of this row's. The path then follows these pointers.
        onward = ir.rename(filtered, {state: before}) + ir.gather(moves, {steps.axis: maximum(later, 0.0)})
        name = ir.fresh_name("path")
        followed = ir.gather(_draw(onward, before, noise), {state: graph.carry(name, later, over)})
        path = where(later < 0.0, _draw(filtered, state, noise), followed)
        before_each = past(ir.gather(filtered, {steps.axis: maximum(earlier, 0.0)}))
        return terms, graph.scan(path, name, steps.axis, reverse=True), before_each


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
    reading = Reading(requirement.holds, index, requirement.span)
    values = {address: ir.iota(_range(index).fresh()) for address in reading.addresses}
    shown = Reading(requirement.value, index, requirement.span).with_values(values)
    return Requirement(reading.with_values(values), shown, requirement.text, requirement.span)
