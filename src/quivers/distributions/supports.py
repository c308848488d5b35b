"""The sets that scalar values lie in, and the maps onto them from unconstrained space."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable
from dataclasses import dataclass

from quivers.distributions.conditions import is_whole
from quivers.ir import Axes, Node, const, graph
from quivers.ir.functions import exp, floor, is_finite, log, maximum, minimum, sigmoid, softplus, where


@dataclass(frozen=True)
class Support:
    """A set of arrays on `axes`. Membership and Jacobians lie on the axes of the log density."""

    axes: Axes

    @property
    def description(self) -> str:
        """Completes "The value must be …"."""
        raise NotImplementedError

    @property
    def is_fixed(self) -> bool:
        """Whether the data alone determine the set."""
        return True

    def contains(self, x: Node) -> Node:
        raise NotImplementedError

    def contains_fixed(self, x: Node) -> Node:
        """The part of `contains` that the data alone determine."""
        return self.contains(x)

    @property
    def inner_point(self) -> Node:
        return self.constrain(const(0.0))[0]

    @property
    def free_axes(self) -> Axes:
        """The axes of the unconstrained value."""
        return self.axes

    def constrain(self, free: Node) -> tuple[Node, Node]:
        """The value, and the log Jacobian of the map."""
        raise NotImplementedError

    def unconstrain(self, value: Node) -> Node:
        raise NotImplementedError


def is_known(node: Node, axes: Axes) -> bool:
    """Whether the node depends on no latent. An axis that the value lacks belongs to a summed-out index."""
    return not node.free and set(node.axes) <= set(axes)


def all_of(conditions: Iterable[Node]) -> Node:
    needed = [condition for condition in conditions if not condition.is_const(1)]
    return functools.reduce(operator.and_, needed) if needed else const(1.0)


@dataclass(frozen=True)
class Bounded(Support):
    """Scalars that are at least each of `lows` and at most each of `highs`."""

    lows: tuple[Node, ...]
    highs: tuple[Node, ...]

    @property
    def low(self) -> Node:
        return functools.reduce(maximum, [low for low in self.lows if not low.is_const(-math.inf)] or self.lows)

    @property
    def high(self) -> Node:
        return functools.reduce(minimum, [high for high in self.highs if not high.is_const(math.inf)] or self.highs)

    @property
    def is_fixed(self) -> bool:
        return all(is_known(bound, self.axes) for bound in self.lows + self.highs)

    def contains(self, x: Node) -> Node:
        return self._within(x, self.lows, self.highs)

    def contains_fixed(self, x: Node) -> Node:
        lows, highs = ([bound for bound in side if is_known(bound, self.axes)] for side in (self.lows, self.highs))
        return self._within(x, lows, highs)

    def _within(self, x: Node, lows: Iterable[Node], highs: Iterable[Node]) -> Node:
        above = [x >= low for low in lows if not low.is_const(-math.inf)]
        below = [x <= high for high in highs if not high.is_const(math.inf)]
        return all_of([self._is_of_kind(x), *above, *below])

    def _is_of_kind(self, x: Node) -> Node:
        raise NotImplementedError


@dataclass(frozen=True)
class WholeNumbers(Bounded):
    @property
    def description(self) -> str:
        if self.low.is_const(0) and self.high.is_const(1):
            return "0 or 1"
        end = "" if self.high.is_const(math.inf) else f" to {_spelled(self.high, 'upper')}"
        return f"a whole number from {_spelled(self.low, 'lower')}{end}"

    @property
    def inner_point(self) -> Node:
        return 0.0 - floor(-self.low)

    def _is_of_kind(self, x: Node) -> Node:
        return is_whole(x)


@dataclass(frozen=True)
class Interval(Bounded):
    excludes_zero: bool = False

    @property
    def description(self) -> str:
        low, high = _spelled(self.low, "lower"), _spelled(self.high, "upper")
        if self.low.is_const(-math.inf):
            return "a real number" if self.high.is_const(math.inf) else f"at most {high}"
        if self.high.is_const(math.inf):
            return "positive" if self.low.is_const(0) else f"at least {low}"
        if self.excludes_zero and self.low.is_const(0):
            return f"positive and at most {high}"
        return f"between {low} and {high}"

    def _is_of_kind(self, x: Node) -> Node:
        return is_finite(x) & (x > 0.0) if self.excludes_zero else is_finite(x)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        low, high = self.low, self.high
        value = self._by_ends(low + (high - low) * sigmoid(free), low + exp(free), high - exp(-free), free)
        return value, self._by_ends(log(high - low) - softplus(free) - softplus(-free), free, -free, const(0.0))

    def unconstrain(self, value: Node) -> Node:
        above, below = log(value - self.low), log(self.high - value)
        return self._by_ends(above - below, above, -below, value)

    def _by_ends(self, both: Node, low_only: Node, high_only: Node, neither: Node) -> Node:
        has_low, has_high = _any_finite(self.lows), _any_finite(self.highs)
        return where(has_low, where(has_high, both, low_only), where(has_high, high_only, neither))


def _any_finite(bounds: Iterable[Node]) -> Node:
    """A constant wherever the form of the bounds decides, so that only one map is computed."""
    given = [bound for bound in bounds if not (bound.op == "const" and math.isinf(bound.attr))]
    if not all(map(_may_be_infinite, given)):
        return const(1.0)
    return functools.reduce(operator.or_, map(is_finite, given)) if given else const(0.0)


def _may_be_infinite(bound: Node) -> bool:
    return any(math.isinf(node.attr) if node.op == "const" else node.op == "data" for node in graph.walk([bound]))


def _spelled(bound: Node, side: str) -> str:
    return f"{bound.attr:.12g}" if bound.op == "const" else f"its {side} bound"
