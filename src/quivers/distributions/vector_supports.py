"""The sets that vectors lie in: all of space, the simplex, and counts with a given sum."""

from __future__ import annotations

import math
from dataclasses import dataclass

from quivers.distributions.conditions import is_whole
from quivers.distributions.supports import Support, is_known
from quivers.ir import Axes, Node, const, cumsum, gather, iota, reduce, total
from quivers.ir.functions import equal, every, exp, is_finite, log, maximum, minimum, sqrt, where
from quivers.util import cached_property

# Wide enough for values that were computed in float32.
TOLERANCE = 1e-6


@dataclass(frozen=True)
class Vectors(Support):
    @property
    def description(self) -> str:
        return "a real vector"

    def contains(self, x: Node) -> Node:
        return every(is_finite(x), self.axes[-1:])

    def constrain(self, free: Node) -> tuple[Node, Node]:
        return free, const(0.0)

    def unconstrain(self, value: Node) -> Node:
        return value


@dataclass(frozen=True)
class Simplex(Support):
    """The softmax of a vector that sums to zero, in Helmert's orthonormal basis, which favours no component."""

    @property
    def description(self) -> str:
        return "a simplex"

    def contains(self, x: Node) -> Node:
        event = self.axes[-1:]
        return every(x >= 0.0, event) & (abs(total(x, event) - 1.0) <= TOLERANCE)

    @property
    def inner_point(self) -> Node:
        return 1.0 / const(self.axes[-1].size)

    @cached_property
    def free_axes(self) -> Axes:
        *batch, axis = self.axes
        return (*batch, axis.fresh(max(axis.size - 1, 0)))

    def constrain(self, free: Node) -> tuple[Node, Node]:
        axis, inner = self.axes[-1], self.free_axes[-1]
        if not inner.size:
            return const(1.0), const(0.0)
        k, weights = iota(axis), free / self._lengths
        later = gather(cumsum(weights, inner, reverse=True), {inner: minimum(k, inner.size - 1.0)})
        centred = where(k < inner.size, later, 0.0) - k * gather(weights, {inner: maximum(k - 1.0, 0.0)})
        log_value = centred - reduce("logsumexp", centred, [axis])
        return exp(log_value), total(log_value, [axis]) + 0.5 * math.log(axis.size)

    def unconstrain(self, value: Node) -> Node:
        axis, i = self.axes[-1], iota(self.free_axes[-1])
        earlier = gather(cumsum(log(value), axis), {axis: i})
        return (earlier - (i + 1.0) * gather(log(value), {axis: i + 1.0})) / self._lengths

    @property
    def _lengths(self) -> Node:
        i = iota(self.free_axes[-1])
        return sqrt((i + 1.0) * (i + 2.0))


@dataclass(frozen=True)
class Tallies(Support):
    total_count: Node

    @property
    def description(self) -> str:
        given = f"{self.total_count.attr:.12g}" if self.total_count.op == "const" else "`total_count`"
        return f"whole numbers from 0 that sum to {given}"

    @property
    def is_fixed(self) -> bool:
        return is_known(self.total_count, self.axes)

    def contains(self, x: Node) -> Node:
        return self._are_counts(x) & equal(total(x, self.axes[-1:]), self.total_count)

    def contains_fixed(self, x: Node) -> Node:
        return self.contains(x) if self.is_fixed else self._are_counts(x)

    def _are_counts(self, x: Node) -> Node:
        return every(is_whole(x) & (x >= 0.0), self.axes[-1:])

    @property
    def inner_point(self) -> Node:
        return where(iota(self.axes[-1]), 0.0, self.total_count)
