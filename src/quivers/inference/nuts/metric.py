"""The metric, as a linear change of variables under which the integrator has identity mass.

A whitened move p changes the position by S C p. S is the diagonal matrix of scales. C = I + Σ stretch · u uᵀ over
some orthonormal directions u: none for a diagonal metric. The inverse mass matrix is S C² S.
A skewed coordinate may be warped first, as `warps.py` describes.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quivers.backends.compilation import LANES, Address, compiled
from quivers.backends.native.function import aligned_zeros
from quivers.inference.nuts.linalg import combine, copy, stretch
from quivers.inference.nuts.warps import NO_WARPS, Warps
from quivers.inference.nuts.workspace import Workspace, record
from quivers.util import cached_property

METRICS = ("auto", "diagonal", "low_rank", "dense")
MOST_DIRECTIONS = 512
# The price of multiplying by a number and adding, as a matrix outgrows each level of a typical cache.
_STORED_DOUBLES, _PRICES = (2**12, 2**16, 2**19, 2**21), (2.3, 3.6, 4.0, 8.0)


@dataclass(frozen=True, eq=False)
class Metric:
    """What warm-up settled on. `kind` is "diagonal", "low_rank" or "dense".

    Once each coordinate is divided by its scale, the inverse mass matrix has the given `eigenvalues` along the rows of
    `directions`, which are orthonormal, and 1 elsewhere. All this is of the coordinates after any `warps`.
    """

    kind: str
    scales: np.ndarray
    eigenvalues: np.ndarray
    directions: np.ndarray
    warps: np.ndarray = field(default_factory=lambda: NO_WARPS)

    @staticmethod
    def diagonal(scales: np.ndarray) -> Metric:
        return Metric("diagonal", scales, np.empty(0), np.empty((0, len(scales))))

    def inverse_mass(self) -> np.ndarray:
        """The whole matrix, which estimates the covariance of a Gaussian target."""
        correction = self.directions.T * (self.eigenvalues - 1) @ self.directions
        return (np.eye(len(self.scales)) + correction) * np.outer(self.scales, self.scales)

    @cached_property
    def packed(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The scales, the stretches, and the directions or the whole of C, for all chains to read."""
        stretches, matrix = np.sqrt(self.eigenvalues) - 1.0, self.directions
        if self.kind == "dense":
            matrix = matrix.T * stretches @ matrix + np.eye(len(self.scales))
            matrix = 0.5 * (matrix + matrix.T)
        return _in_blocks(self.scales[None]), stretches, _in_blocks(matrix)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of what is packed would not be aligned."""
        return Metric, (self.kind, self.scales, self.eigenvalues, self.directions, self.warps)


def _in_blocks(matrix: np.ndarray) -> np.ndarray:
    height, length = matrix.shape
    pitch = length + -length % LANES
    padded = aligned_zeros(height * pitch).reshape(height, pitch)
    padded[:, :length] = matrix
    return padded


def step_cost(gradient_cost: float, dimension: int, rank: Any = 0) -> Any:
    """The gradient, the sampler's own work and two products with the metric, for a rank or an array of them.

    The unit is that of a gradient's cost, of which a core does about 40 in a nanosecond.
    """
    cost = gradient_cost + 3000.0 + 55.0 * dimension
    if np.ndim(rank) or rank:
        is_dense = is_better_dense(dimension, rank)
        stored = dimension * np.where(is_dense, dimension, rank)
        price = np.interp(stored, _STORED_DOUBLES, _PRICES)
        cost += np.where(is_dense, 2.0 * price * stored, 4.0 * price * stored + 200.0 * rank)
        cost += (rank > 0) * (400.0 + 20.0 * dimension)
    return cost


def is_better_dense(dimension: int, rank: Any) -> Any:
    """Past half the dimension, a matrix is faster to apply than the directions."""
    return (2 * rank >= dimension) & (dimension <= MOST_DIRECTIONS)


@record
class MetricState:
    """The metric of a running chain."""

    dimension: int
    width: int
    scales: Address
    stretches: Address
    matrix: Address  # C if `is_dense`, and otherwise the directions.
    is_dense: bool
    rank: int
    warps: Warps

    def allocate(self, workspace: Workspace) -> None:
        self.dimension, self.width = workspace.dimension, workspace.width

    def point_to(self, metric: Metric) -> None:
        self.scales, self.stretches, self.matrix = (array.ctypes.data for array in metric.packed)
        self.rank, self.is_dense = len(metric.eigenvalues), metric.kind == "dense"
        self.warps.slots, self.warps.count = metric.warps.ctypes.data, len(metric.warps)


@compiled
def correlate(metric: MetricState, out: Address, vector: Address) -> None:
    """out = C · vector."""
    width = metric.width
    if metric.is_dense:
        combine(out, vector, metric.matrix, metric.dimension, width)
    elif metric.rank:
        stretch(out, vector, metric.stretches, metric.matrix, metric.rank, width)
    else:
        copy(out, vector, width)
