"""The sets that square matrices lie in: positive definite ones, and Cholesky factors of correlations."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

from quivers.distributions.special import LOG_TWO
from quivers.distributions.supports import Support
from quivers.distributions.vector_supports import TOLERANCE
from quivers.ir import Axes, Node, apply, cholesky, const, cumsum, expand, gather, iota, rename, scatter, total
from quivers.ir.functions import equal, every, exp, is_finite, log, log1p, softplus, sqrt, where
from quivers.util import cached_property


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
        log_slopes = (row.size + 1.0 - iota(row)) * diagonal(entries, self.event) + LOG_TWO
        return times_transpose(factor, self.event), total(log_slopes, [row])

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
