"""The intrinsic conditional autoregression: a normal vector given by the differences between neighbours on a graph.

Its precision is the graph's Laplacian Q, and it sums to zero over each connected component, so its covariance is the
pseudoinverse of Q. An area with no neighbour is standard normal (Freni-Sterrantino, Ventrucci and Rue 2018).
The density costs one term for each pair. All else comes from one sparse factorisation, made when data are bound.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from quivers.distributions.family import Condition, Family, Parameter, builtin
from quivers.distributions.special import LOG_ROOT_TWO_PI
from quivers.distributions.supports import TOLERANCE, Support
from quivers.ir import Array, Axes, Node, const, gather, host_call, scatter, total
from quivers.ir.constants import in_numpy
from quivers.ir.functions import equal, every, is_finite, where
from quivers.util import cached_property


class Laplacian:
    """What is factored is Q with 1 added to the diagonal at one area of each component, which makes it regular.

    That changes its inverse only by shifts of whole components, which centring takes out again.
    """

    def __init__(self, first: np.ndarray, second: np.ndarray, size: int) -> None:
        # SciPy is slow to import, and few programs need it.
        from scipy import sparse
        from scipy.sparse.csgraph import connected_components
        from scipy.sparse.linalg import splu

        low, high = np.minimum(first, second), np.maximum(first, second)
        # A pair counts once, in whichever direction and however often it is listed.
        self.is_counted = np.zeros(len(low), bool)
        self.is_counted[np.unique(low * size + high, return_index=True)[1]] = True
        self.is_counted &= low != high
        edges = low[self.is_counted], high[self.is_counted]
        adjacency = sparse.csc_array((np.ones(len(edges[0])), edges), (size, size))
        adjacency = adjacency + adjacency.T
        self.components = connected_components(adjacency, directed=False)[1]
        _, roots, self._sizes = np.unique(self.components, return_index=True, return_counts=True)
        self._members = sparse.csr_array((np.ones(size), (self.components, np.arange(size))))
        self._has_neighbours = self._sizes[self.components] > 1
        diagonal = adjacency.sum(0)
        diagonal[roots] += 1.0
        regular = (sparse.diags_array(diagonal) - adjacency).tocsc()
        # Without pivoting, this is L D Lᵀ in an order that keeps L sparse.
        self._factors = splu(regular, "MMD_AT_PLUS_A", diag_pivot_thresh=0.0, options={"SymmetricMode": True})
        self._pivots, self._below = self._factors.U.diagonal(), sparse.tril(self._factors.L, -1, "csc")

    @property
    def log_determinant(self) -> float:
        """Of the eigenvalues that are not 0, by Kirchhoff's theorem."""
        return np.log(self._pivots).sum() + np.log(self._sizes).sum()

    @cached_property
    def scaling(self) -> np.ndarray:
        """For each area, the geometric mean of the variances in its component."""
        inverse = _diagonal_of_inverse(self._below, self._pivots)[self._factors.perm_c]
        row_means = self._factors.solve(self._has_neighbours / self._sizes[self.components])
        return np.exp(self._means(np.log(inverse - 2.0 * row_means + self._means(row_means))))

    def correlated(self, noise: np.ndarray) -> np.ndarray:
        """A draw for each column of standard normals."""
        scaled = np.sqrt(self._pivots)[:, None] * noise
        x = self._factors.solve((scaled + self._below @ scaled)[self._factors.perm_c])
        return x - self._has_neighbours[:, None] * self._means(x)

    def _means(self, x: np.ndarray) -> np.ndarray:
        return ((self._members @ x).T / self._sizes).T[self.components]


def _diagonal_of_inverse(lower: Any, pivots: np.ndarray) -> np.ndarray:
    """Of L D Lᵀ, at the cost of factoring it, by the recursion of Takahashi, Fagan and Chin (1973).

    `lower` is L below its diagonal, in compressed columns. Column j needs the inverse only among the rows where it has
    entries. The first of those is its parent in the elimination tree, whose own rows hold all the others.
    """
    size = len(pivots)
    entries = list(map(slice, lower.indptr, lower.indptr[1:]))
    rows = [np.sort(lower.indices[each]) for each in entries]
    children: list[list[int]] = [[] for _ in range(size)]
    for j in (j for j in range(size) if len(rows[j])):
        parent = rows[j][0]
        children[parent].append(j)
        rows[parent] = np.union1d(rows[parent], rows[j][1:])  # An entry that underflowed is not stored.
    diagonal = np.empty(size)
    waiting = [(j, rows[j], np.empty((0, 0))) for j in range(size) if not len(rows[j])]
    while waiting:
        j, known_rows, known = waiting.pop()
        places, column = known_rows.searchsorted(rows[j]), np.zeros(len(rows[j]))
        column[rows[j].searchsorted(lower.indices[entries[j]])] = lower.data[entries[j]]
        block = np.empty((len(column) + 1, len(column) + 1))
        block[1:, 1:] = known[places[:, None], places]
        block[0, 1:] = block[1:, 0] = -block[1:, 1:] @ column
        block[0, 0] = diagonal[j] = 1.0 / pivots[j] - block[0, 1:] @ column
        waiting += [(child, np.append(j, rows[j]), block) for child in children[j]]
    return diagonal


@functools.lru_cache(4)
def _factored(pairs: bytes, size: int) -> Laplacian:
    first, second = np.frombuffer(pairs, np.int64).reshape(2, -1)
    return Laplacian(first, second, size)


def laplacian(first: np.ndarray, second: np.ndarray, size: int) -> Laplacian:
    """Positions that are out of range have a check of their own."""
    return _factored(np.nan_to_num([first, second]).clip(0, size - 1).astype(np.int64).tobytes(), size)


@functools.cache
def _reader(name: str) -> Callable[..., Any]:
    """One function for each attribute of a `Laplacian`, so that equal calls are one node."""
    return in_numpy(lambda first, second, size: getattr(laplacian(first, second, int(size)), name))


@dataclass(frozen=True)
class ZeroSumComponents(Support):
    """Vectors that sum to zero over each component of two or more areas.

    The data decide how many those are, so there is a coordinate for every area. Each component's spare direction, a
    shift of all its areas, is standard normal and leaves the value as it is.
    """

    components: Node

    @property
    def description(self) -> str:
        return "a vector that sums to zero over each set of connected areas"

    @cached_property
    def shares(self) -> Node:
        """Each area's weight in the mean of its component, or 0 for an island."""
        sizes = self._totals(const(1.0))
        return where(sizes > 1.0, 1.0 / sizes, 0.0)

    def _totals(self, x: Node) -> Node:
        at = {self.axes[-1]: self.components}
        return gather(scatter(x, at, self.axes[-1:]), at)

    def contains(self, x: Node) -> Node:
        is_centred = self.shares * abs(self._totals(x)) <= self.shares * TOLERANCE * self._totals(abs(x))
        return every(is_finite(x) & is_centred, self.axes[-1:])

    @property
    def inner_point(self) -> Node:
        return const(0.0)

    def constrain(self, free: Node) -> tuple[Node, Node]:
        means, event = self.shares * self._totals(free), self.axes[-1:]
        return free - means, -0.5 * total(means * means, event) - total(self.shares, event) * LOG_ROOT_TWO_PI

    def unconstrain(self, value: Node) -> Node:
        return value


@builtin
class ICAR(Family):
    """Its `event` is the axis of the areas, and then that of the pairs."""

    event_rank = 1
    takes_pairs = True
    first = Parameter(rank=1)
    second = Parameter(rank=1)

    @classmethod
    def argument_axes(cls, name: str, event: Axes) -> Axes:
        return event[1:]

    def _of_laplacian(self, name: str, axes: Axes) -> Node:
        columns = [Array(column, self.event[1:]) for column in (self.first, self.second)]
        return host_call(_reader(name), None, [*columns, Array(const(self.event[0].size), ())], axes)

    @property
    def scaling(self) -> Node:
        return self._of_laplacian("scaling", self.event[:1])

    def conditions(self) -> list[Condition]:
        # A label that is spelt in two ways would otherwise pass for an island.
        area, pair = self.event
        mentions = scatter(const(1.0), {area: self.first}, [pair]) + scatter(const(1.0), {area: self.second}, [pair])
        text = "the number of fitted pairs that name an area must be positive (pair an island with itself)"
        return [Condition(mentions > 0.0, mentions, text)]

    def support(self, axes: Axes, low: Node | None = None, high: Node | None = None) -> ZeroSumComponents:
        return ZeroSumComponents(axes, self._of_laplacian("components", self.event[:1]))

    def log_density(self, x: Node) -> Node:
        """On the support, measured in orthonormal coordinates."""
        area, pair = self.event
        differences, shares = (
            gather(x, {area: self.first}) - gather(x, {area: self.second}),
            self.support((area,)).shares,
        )
        squares = total(self._of_laplacian("is_counted", (pair,)) * (differences * differences), [pair])
        squares += total(equal(shares, 0.0) * (x * x), [area])
        rank = area.size - total(shares, [area])
        return 0.5 * (self._of_laplacian("log_determinant", ()) - squares) - rank * LOG_ROOT_TWO_PI
