"""The metric, as a linear change of variables under which the integrator has identity mass.

A whitened move p changes the position by S C p. S is the diagonal matrix of scales. C = I + Σ stretch · u uᵀ over
some orthonormal directions u: none for a diagonal metric. The inverse mass matrix is S C² S.

Directions save steps and make each step dearer, so a metric keeps those that are worth their cost. Costs count
floating-point operations, so no clock affects the draws.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quivers.backends.compilation import LANES, Address, blocks, compiled, doubles
from quivers.inference.nuts.linalg import add_multiple, combine, dot, row
from quivers.inference.nuts.workspace import Workspace, read_doubles, record, write_doubles

METRICS = ("auto", "diagonal", "low_rank", "dense")
AUTO, DIAGONAL, LOW_RANK, DENSE = range(len(METRICS))

_CUTOFF = 2.0  # A low-rank metric leaves eigenvalues within this factor of 1 alone.
_NOISE = 0.25  # Too few points flatter the speed-up that the eigenvalues predict, by up to this share.
# These keep memory and time linear in the dimension, and each stage of an estimate short enough for Ctrl-C.
_MOST_DIRECTIONS = 512
_MOST_PROJECTION_WORK = 2**28


@dataclass(frozen=True, eq=False)
class Metric:
    """What a chain's warm-up settled on. `kind` is "diagonal", "low_rank" or "dense".

    Once each coordinate is divided by its scale, the inverse mass matrix has the given `eigenvalues` along the rows of
    `directions`, and 1 elsewhere.
    """

    kind: str
    scales: np.ndarray
    eigenvalues: np.ndarray
    directions: np.ndarray

    def inverse_mass(self) -> np.ndarray:
        """The whole matrix, which estimates the covariance of a Gaussian target."""
        correction = self.directions.T * (self.eigenvalues - 1) @ self.directions
        return (np.eye(len(self.scales)) + correction) * np.outer(self.scales, self.scales)


@record
class MetricState:
    """The metric of a running chain."""

    dimension: int
    width: int
    scales: Address
    directions: Address
    stretches: Address  # While an estimate is under way, its eigenvalues.
    coefficients: Address  # Scratch, with a number for each direction.
    dense: Address  # C as one matrix, if `is_dense`.
    is_dense: bool
    rank: int
    max_rank: int
    choice: int  # The user's, as an index into `METRICS`.
    gradient_cost: float
    step_saving: float  # How many times more steps a diagonal metric is expected to need.

    def allocate(self, workspace: Workspace, choice: str, gradient_cost: float) -> None:
        """Start from the identity."""
        dimension = workspace.dimension
        self.dimension, self.width = dimension, workspace.width
        self.choice, self.gradient_cost = METRICS.index(choice), gradient_cost
        if self.choice != DIAGONAL:
            self.max_rank = min(dimension, _MOST_DIRECTIONS, math.isqrt(_MOST_PROJECTION_WORK // dimension))
        self.scales = workspace.vectors(1)
        self.stretches, self.coefficients = workspace.doubles(self.max_rank), workspace.doubles(self.max_rank)
        self.directions = workspace.vectors(self.max_rank)
        self.dense = workspace.vectors(dimension if self.max_rank == dimension else 0)
        write_doubles(self.scales, np.ones(dimension))

    def read(self) -> Metric:
        rank, pitch = self.rank, self.width * LANES
        return Metric(
            kind="dense" if self.is_dense else "low_rank" if rank else "diagonal",
            scales=read_doubles(self.scales, self.dimension),
            eigenvalues=(read_doubles(self.stretches, rank) + 1.0) ** 2,
            directions=read_doubles(self.directions, rank * pitch).reshape(rank, pitch)[:, : self.dimension].copy(),
        )


@compiled
def correlate(metric: MetricState, out: Address, vector: Address) -> None:
    """out = C · vector."""
    width = metric.width
    if metric.is_dense:
        combine(out, vector, metric.dense, metric.dimension, width)
        return
    for k in range(metric.rank):
        along = dot(row(metric.directions, k, width), vector, width)
        doubles(metric.coefficients)[k] = doubles(metric.stretches)[k] * along
    combine(out, metric.coefficients, metric.directions, metric.rank, width)
    add_multiple(out, 1.0, vector, width)


@compiled
def adopt_directions(metric: MetricState, size: int, points: int) -> None:
    """Build the metric from the best of the `size` eigenpairs that have just been estimated."""
    _sort_by_extremity(metric, size)
    rank = _choose_rank(metric, size, points)
    metric.rank, metric.is_dense = rank, False
    metric.step_saving = _steps_needed(metric, 0, size) / _steps_needed(metric, rank, size)
    for k in range(rank):
        doubles(metric.stretches)[k] = math.sqrt(doubles(metric.stretches)[k]) - 1.0
    prefers_dense = metric.choice == DENSE or (metric.choice == AUTO and 2 * rank >= metric.dimension)
    if rank and prefers_dense and metric.dimension <= metric.max_rank:
        _merge_directions(metric)


@compiled
def _sort_by_extremity(metric: MetricState, size: int) -> None:
    values, width = doubles(metric.stretches), metric.width
    for k in range(size):
        best = k
        for j in range(k + 1, size):
            if values[j] + 1.0 / values[j] > values[best] + 1.0 / values[best]:
                best = j
        values[k], values[best] = values[best], values[k]
        here, there = row(metric.directions, k, width), row(metric.directions, best, width)
        for i in range(width):
            blocks(here)[i], blocks(there)[i] = blocks(there)[i], blocks(here)[i]


@compiled
def _choose_rank(metric: MetricState, size: int, points: int) -> int:
    if metric.choice == DENSE:
        return size
    extreme = 0
    while extreme < size and not 1.0 / _CUTOFF <= doubles(metric.stretches)[extreme] <= _CUTOFF:
        extreme += 1
    if metric.choice == LOW_RANK:
        return extreme
    flattery = 1.0 + _NOISE * math.sqrt(min(size / points, 1.0))
    best, least = 0, _steps_needed(metric, 0, size) * step_cost(metric, 0) / flattery
    for rank in range(1, size + 1):
        # Past half the dimension a matrix is cheaper than the directions, and then it may as well hold them all.
        if (rank <= extreme and 2 * rank < metric.dimension) or rank == size:
            cost = _steps_needed(metric, rank, size) * step_cost(metric, rank)
            if cost < least:
                best, least = rank, cost
    return best


@compiled
def _steps_needed(metric: MetricState, rank: int, size: int) -> float:
    """The relative number of steps in an effective draw, once the first `rank` eigenvalues are corrected to 1.

    On a Gaussian, a trajectory must last √(largest eigenvalue), in steps proportional to (Σ eigenvalue⁻²)^(−1/4).
    """
    values = doubles(metric.stretches)
    largest, stiffness = 1.0, float(metric.dimension - size + rank)
    for k in range(rank, size):
        largest = max(largest, values[k])
        stiffness += 1.0 / (values[k] * values[k])
    return math.sqrt(largest * math.sqrt(stiffness))


@compiled
def step_cost(metric: MetricState, rank: int) -> float:
    """The gradient, the sampler's own work, and two products with a metric that has `rank` directions."""
    dimension = metric.dimension
    products = 200.0 + min(4.0 * rank * (dimension + 8), 2.0 * dimension * dimension) if rank else 0.0
    return metric.gradient_cost + 400.0 + 15.0 * dimension + products


@compiled
def _merge_directions(metric: MetricState) -> None:
    """Form C as one matrix, which is faster to apply than many directions."""
    width = metric.width
    for i in range(metric.dimension):
        for k in range(metric.rank):
            doubles(metric.coefficients)[k] = (
                doubles(metric.stretches)[k] * doubles(row(metric.directions, k, width))[i]
            )
        combine(row(metric.dense, i, width), metric.coefficients, metric.directions, metric.rank, width)
        doubles(row(metric.dense, i, width))[i] += 1.0
    metric.is_dense = True
