"""Vectors that increase along their last axis, each component within its own interval."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from quivers.distributions.supports import Interval, Support
from quivers.ir import Axis, Node, cumsum, fresh_name, gather, graph, iota, reduce, rename, total, union
from quivers.ir.functions import every, exp, maximum, where


def previous(x: Node, axis: Axis) -> Node:
    """`x` one position earlier, and −∞ at the first."""
    return where(iota(axis) > 0.0, gather(x, {axis: maximum(iota(axis) - 1.0, 0.0)}), -math.inf)


@dataclass(frozen=True)
class Increasing(Support):
    each: Interval

    @property
    def description(self) -> str:
        unbounded = self.each.low.is_const(-math.inf) and self.each.high.is_const(math.inf)
        return "increasing" if unbounded else f"increasing and {self.each.description}"

    @property
    def is_fixed(self) -> bool:
        return self.each.is_fixed

    def contains(self, x: Node) -> Node:
        return self._increases(x) & every(self.each.contains(x), self.axes[-1:])

    def contains_fixed(self, x: Node) -> Node:
        return self._increases(x) & every(self.each.contains_fixed(x), self.axes[-1:])

    def _increases(self, x: Node) -> Node:
        return every(previous(x, self.axes[-1]) <= x, self.axes[-1:])

    def constrain(self, free: Node) -> tuple[Node, Node]:
        axis = self.axes[-1]
        if self.each.high.is_const(math.inf) and axis not in self.each.low.axes:
            first, log_slope = self.each.constrain(free)
            is_later = iota(axis) > 0.0
            return cumsum(where(is_later, exp(free), first), axis), total(where(is_later, free, log_slope), [axis])
        name = fresh_name("ordered")
        before = graph.carry(name, iota(axis) - 1.0, union(self.axes))
        step, _ = self._after(where(iota(axis) > 0.0, before, -math.inf)).constrain(free)
        value = graph.scan(step, name, axis)
        return value, total(self._after(previous(value, axis)).constrain(free)[1], [axis])

    def unconstrain(self, value: Node) -> Node:
        return self._after(previous(value, self.axes[-1])).unconstrain(value)

    def _after(self, before: Node) -> Interval:
        """Where a component may lie, given the one before. It must leave room for all that follow."""
        axis, highs = self.axes[-1], self.each.highs
        if axis in self.each.high.axes:
            later = axis.fresh()
            ceilings = where(iota(later) >= iota(axis), rename(self.each.high, {axis: later}), math.inf)
            highs = (-reduce("max", -ceilings, [later]),)
        return replace(self.each, lows=(*self.each.lows, before), highs=highs)
