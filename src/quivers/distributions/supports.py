"""The sets that scalars, vectors and matrices lie in, and the maps onto them from unconstrained space."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import ClassVar

from quivers.distributions.special import LOG_ROOT_TWO_PI, LOG_TWO
from quivers.ir import (
    Axes,
    Axis,
    Node,
    apply,
    cholesky,
    const,
    cumsum,
    expand,
    fresh_name,
    gather,
    graph,
    iota,
    reduce,
    rename,
    scatter,
    total,
    union,
)
from quivers.ir.functions import (
    equal,
    every,
    exp,
    floor,
    is_finite,
    log,
    log1p,
    maximum,
    minimum,
    sigmoid,
    softplus,
    sqrt,
    where,
)
from quivers.ir.ops import CONST
from quivers.ir.recurrences import carry, scan
from quivers.util import cached_property

# Wide enough for values that were computed in float32.
TOLERANCE = 1e-6
# The standard deviation of the log radius of a `Circle`, which keeps the sampler off the centre of the plane.
_RING_WIDTH = 0.25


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


def is_whole(x: Node) -> Node:
    return equal(floor(x), x) & is_finite(x)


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
    given = [bound for bound in bounds if not (bound.op == "const" and math.isinf(CONST.of(bound)))]
    if not all(map(_may_be_infinite, given)):
        return const(1.0)
    return functools.reduce(operator.or_, map(is_finite, given)) if given else const(0.0)


def _may_be_infinite(bound: Node) -> bool:
    return any(math.isinf(CONST.of(node)) if node.op == "const" else node.op == "data" for node in graph.walk([bound]))


def _spelled(bound: Node, side: str) -> str:
    return f"{CONST.of(bound):.12g}" if bound.op == "const" else f"its {side} bound"


@dataclass(frozen=True)
class Circle(Support):
    """An angle is the direction of a point on a ring in the plane, so that a sampler can pass through ±π."""

    @property
    def description(self) -> str:
        return "an angle in radians"

    def contains(self, x: Node) -> Node:
        return is_finite(x)

    @property
    def inner_point(self) -> Node:
        return const(0.0)

    @cached_property
    def free_axes(self) -> Axes:
        return (*self.axes, Axis(sys.maxsize, "plane", 0, 2).fresh())

    def constrain(self, free: Node) -> tuple[Node, Node]:
        x, y = (gather(free, {self.free_axes[-1]: position}) for position in (0.0, 1.0))
        radius = sqrt(x * x + y * y)
        angle = 2.0 * apply("atan", where(x > 0.0, y / (radius + x), (radius - x) / y))
        # The radius gets a log-normal density of its own, which integrates out.
        z = log(radius) / _RING_WIDTH
        return angle, -0.5 * (z * z) - 2.0 * log(radius) - (math.log(_RING_WIDTH) + LOG_ROOT_TWO_PI)

    def unconstrain(self, value: Node) -> Node:
        return where(iota(self.free_axes[-1]), apply("sin", value), apply("cos", value))


@dataclass(frozen=True)
class WithZero(Support):
    """Another set of scalars, and 0."""

    rest: Support

    @property
    def description(self) -> str:
        return f"0, or {self.rest.description}"

    @property
    def is_fixed(self) -> bool:
        return self.rest.is_fixed

    def contains(self, x: Node) -> Node:
        return equal(x, 0.0) | self.rest.contains(x)

    def contains_fixed(self, x: Node) -> Node:
        return equal(x, 0.0) | self.rest.contains_fixed(x)

    @property
    def inner_point(self) -> Node:
        return const(0.0)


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
            first, log_jacobian = self.each.constrain(free)
            is_later = iota(axis) > 0.0
            return cumsum(where(is_later, exp(free), first), axis), total(where(is_later, free, log_jacobian), [axis])
        name = fresh_name("ordered")
        before = carry(name, iota(axis) - 1.0, union(self.axes))
        step, _ = self._after(where(iota(axis) > 0.0, before, -math.inf)).constrain(free)
        value = scan(step, name, axis)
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
class ZeroSum(Support):
    """Vectors that sum to zero, in Helmert's orthonormal basis, which keeps lengths and so favours no component."""

    @property
    def description(self) -> str:
        return "a vector that sums to zero"

    def contains(self, x: Node) -> Node:
        event = self.axes[-1:]
        return every(is_finite(x), event) & (abs(total(x, event)) <= TOLERANCE * total(abs(x), event))

    @property
    def inner_point(self) -> Node:
        return const(0.0)

    @cached_property
    def free_axes(self) -> Axes:
        *batch, axis = self.axes
        return (*batch, axis.fresh(max(axis.size - 1, 0)))

    def constrain(self, free: Node) -> tuple[Node, Node]:
        axis, inner = self.axes[-1], self.free_axes[-1]
        if not inner.size:
            return const(0.0), const(0.0)
        k, weights = iota(axis), free / self._lengths
        later = gather(cumsum(weights, inner, reverse=True), {inner: minimum(k, inner.size - 1.0)})
        return where(k < inner.size, later, 0.0) - k * gather(weights, {inner: maximum(k - 1.0, 0.0)}), const(0.0)

    def unconstrain(self, value: Node) -> Node:
        """It takes no notice of a shift in all the components."""
        axis, i = self.axes[-1], iota(self.free_axes[-1])
        earlier = gather(cumsum(value, axis), {axis: i})
        return (earlier - (i + 1.0) * gather(value, {axis: i + 1.0})) / self._lengths

    @property
    def _lengths(self) -> Node:
        i = iota(self.free_axes[-1])
        return sqrt((i + 1.0) * (i + 2.0))


@dataclass(frozen=True)
class Simplex(Support):
    """The softmax of a vector that sums to zero."""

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
    def _logits(self) -> ZeroSum:
        return ZeroSum(self.axes)

    @property
    def free_axes(self) -> Axes:
        return self._logits.free_axes

    def constrain(self, free: Node) -> tuple[Node, Node]:
        axis = self.axes[-1]
        if axis.size < 2:
            return const(1.0), const(0.0)
        logits, _ = self._logits.constrain(free)
        log_value = logits - reduce("logsumexp", logits, [axis])
        return exp(log_value), total(log_value, [axis]) + 0.5 * math.log(axis.size)

    def unconstrain(self, value: Node) -> Node:
        return self._logits.unconstrain(log(value))


@dataclass(frozen=True)
class Tallies(Support):
    total_count: Node

    @property
    def description(self) -> str:
        given = f"{CONST.of(self.total_count):.12g}" if self.total_count.op == "const" else "`total_count`"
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


def identity(event: Axes) -> Node:
    return equal(iota(event[0]), iota(event[1]))


def diagonal(matrix: Node, event: Axes) -> Node:
    """On the row axis."""
    return gather(matrix, {event[1]: iota(event[0])})


def transposed(matrix: Node, event: Axes) -> Node:
    row, column = event
    return rename(matrix, {row: column, column: row})


def times_transpose(matrix: Node, event: Axes) -> Node:
    row, column = event
    inner = column.fresh()
    return total(rename(matrix, {column: inner}) * rename(matrix, {row: column, column: inner}), [inner])


def is_factor(matrix: Node, event: Axes) -> Node:
    """Whether it is lower triangular with a positive diagonal."""
    row, column = map(iota, event)
    return every(where(row > column, is_finite(matrix), where(row < column, equal(matrix, 0.0), matrix > 0.0)), event)


def is_positive_definite(matrix: Node, event: Axes) -> Node:
    spread = sqrt(diagonal(matrix, event))
    symmetric = abs(matrix - transposed(matrix, event)) <= TOLERANCE * spread * transposed(spread, event)
    return every(symmetric, event) & every(diagonal(cholesky(matrix, *event), event) > 0.0, event[:1])


@dataclass(frozen=True)
class Triangular(Support):
    """Matrices made from the entries of a lower triangle, packed row by row along one axis."""

    has_diagonal: ClassVar[bool]

    @property
    def event(self) -> Axes:
        return self.axes[-2:]

    @property
    def inner_point(self) -> Node:
        return identity(self.event)

    @cached_property
    def free_axes(self) -> Axes:
        rows = self.event[0].size - (not self.has_diagonal)
        return (*self.axes[:-2], self.event[0].fresh(rows * (rows + 1) // 2))

    @property
    def _in_triangle(self) -> Node:
        row, column = map(iota, self.event)
        return row >= column if self.has_diagonal else row > column

    @property
    def _position(self) -> Node:
        row, column = map(iota, self.event)
        return where(self._in_triangle, 0.5 * row * (row + (1.0 if self.has_diagonal else -1.0)) + column, 0.0)

    def _unpack(self, free: Node) -> Node:
        packed = self.free_axes[-1]
        return where(self._in_triangle, gather(free, {packed: self._position}), 0.0) if packed.size else const(0.0)

    def _pack(self, matrix: Node) -> Node:
        packed = self.free_axes[-1]
        if not packed.size:
            return expand(const(0.0), [packed])
        return scatter(where(self._in_triangle, matrix, 0.0), {packed: self._position}, self.event)


@dataclass(frozen=True)
class PositiveDefinite(Triangular):
    """L Lᵀ, where the diagonal of L is on the log scale."""

    has_diagonal = True

    @property
    def description(self) -> str:
        return "a symmetric positive definite matrix"

    def contains(self, x: Node) -> Node:
        return is_positive_definite(x, self.event)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        row, entries = self.event[0], self._unpack(free)
        factor = where(identity(self.event), exp(entries), entries)
        log_jacobians = (row.size + 1.0 - iota(row)) * diagonal(entries, self.event) + LOG_TWO
        return times_transpose(factor, self.event), total(log_jacobians, [row])

    def unconstrain(self, value: Node) -> Node:
        factor = cholesky(value, *self.event)
        return self._pack(where(identity(self.event), log(factor), factor))


@dataclass(frozen=True)
class CorrelationFactors(Triangular):
    """Each entry takes the share tanh(u) of the length that its row has left, and the diagonal takes the rest."""

    has_diagonal = False

    @property
    def description(self) -> str:
        return "the Cholesky factor of a correlation matrix"

    def contains(self, x: Node) -> Node:
        row, column = self.event
        return is_factor(x, self.event) & every(abs(total(x * x, [column]) - 1.0) <= TOLERANCE, [row])

    def constrain(self, free: Node) -> tuple[Node, Node]:
        entries = self._unpack(free)
        log_sech = where(self._in_triangle, LOG_TWO - entries - softplus(-2.0 * entries), 0.0)
        log_left = cumsum(log_sech, self.event[1]) - log_sech
        value = where(identity(self.event), exp(log_left), apply("tanh", entries) * exp(log_left))
        return value, total(where(self._in_triangle, 2.0 * log_sech + log_left, 0.0), self.event)

    def unconstrain(self, value: Node) -> Node:
        """atanh(x / length), written without the difference length − |x|."""
        column = self.event[1]
        squared = cumsum(value * value, column, reverse=True)
        after = gather(squared, {column: where(iota(column) + 1.0 < column.size, iota(column) + 1.0, 0.0)})
        size = 0.5 * log1p(2.0 * abs(value) * (sqrt(squared) + abs(value)) / after)
        return self._pack(where(value < 0.0, -size, size))
