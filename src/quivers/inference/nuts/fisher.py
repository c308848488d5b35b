"""Estimates of the metric that minimise the Fisher divergence from the whitened target to a standard normal.

With draws x and gradients g, the best diagonal inverse mass is √(Var x / Var g), and the best matrix is the Σ that
solves Σ Cov(g) Σ = Cov(x). For a Gaussian that is its covariance, from any d + 1 points in general position.
"""

from __future__ import annotations

import math

from quivers.backends.compilation import LANES, Address, blocks, compiled, doubles, is_set
from quivers.inference.nuts.linalg import (
    Lapack,
    add_multiple,
    clear,
    combine,
    copy,
    dot,
    eigendecompose,
    eigendecompose_product,
    gram,
    rescale,
    row,
)
from quivers.inference.nuts.metric import AUTO, DIAGONAL, MetricState, adopt_directions, step_cost
from quivers.inference.nuts.warmup import SAMPLING_HORIZON, History, past, variance
from quivers.inference.nuts.workspace import Workspace, record

_EPSILON = 2.0**-52
_SMALLEST_SCALE, _LARGEST_SCALE = 1e-30, 1e30
_RIDGE, _SINGULAR_RIDGE = 1e-10, 1e-5  # The second stands in for the directions that too few points leave unseen.
_FEWEST_POINTS = 8
# An estimate may cost a share of the work that it could speed up, and more where trajectories are long.
_SHARE, _EXCESS_SHARE, _ORDINARY_STEPS = 0.05, 0.25, 15.0


@record
class Estimator:
    """The points that estimates are made from, and room to make them."""

    history: History
    lapack: Lapack
    basis: Address  # Of the points' span, or else the standardised points themselves.
    matrices: Address
    spare: Address  # Two vectors.

    def allocate(self, workspace: Workspace, num_warmup: int, max_rank: int) -> None:
        self.history.allocate(workspace, num_warmup)
        self.lapack.allocate(workspace, max_rank)
        self.basis = workspace.vectors(2 * self.history.capacity if max_rank == workspace.dimension else max_rank)
        self.matrices = workspace.doubles(3 * max_rank * (max_rank + LANES))
        self.spare = workspace.vectors(2)


@compiled
def guess_scales(metric: MetricState, gradient: Address) -> None:
    """Scales from one gradient, which are right for a Gaussian whose mode is a unit away."""
    for i in range(metric.dimension):
        scale = 1.0 / math.sqrt(abs(doubles(gradient)[i]))
        if _SMALLEST_SCALE < scale < _LARGEST_SCALE:
            doubles(metric.scales)[i] = scale


@compiled
def estimate_metric(
    estimator: Estimator, metric: MetricState, steps_per_draw: float, horizon: int, stop: Address
) -> None:
    """Replace the metric by one from the points that have just been summarised, to serve `horizon` draws."""
    count = estimator.history.num_summarised
    used, points = 0, _affordable_points(metric, count, steps_per_draw, horizon)
    metric.rank, metric.is_dense = 0, False
    is_curved = _estimate_scales(estimator.history, metric)
    # A rough estimate that promises a large saving pays for a better one.
    while is_curved and points > 1.5 * used:
        adopt_directions(metric, _estimate_directions(estimator, metric, points, stop), points)
        used, points = points, _affordable_points(metric, count, steps_per_draw, horizon)


@compiled
def _affordable_points(metric: MetricState, count: int, steps_per_draw: float, horizon: int) -> int:
    """How many of `count` points to estimate directions from, for a metric that will serve `horizon` draws."""
    if metric.choice == DIAGONAL:
        return 0
    if metric.dimension > metric.max_rank:
        count = min(count, metric.max_rank // 2)
    if metric.choice != AUTO:
        return count
    diagonal_steps = steps_per_draw * (metric.step_saving if metric.rank else 1.0)
    spare_steps = _SHARE * diagonal_steps + _EXCESS_SHARE * max(0.0, diagonal_steps - _ORDINARY_STEPS)
    budget = horizon * spare_steps * step_cost(metric, 0)
    points = count
    while points >= _FEWEST_POINTS:
        size = min(metric.dimension, 2 * points)
        if 20.0 * size * size * (size + 40) + (8.0 * points + 2.0 * count) * size * metric.dimension <= budget:
            return points
        points = points * 3 // 4
    # One slow direction can ruin the draws without lengthening trajectories, so a long horizon always gets a look.
    return min(count, _FEWEST_POINTS) if horizon >= SAMPLING_HORIZON else 0


@compiled
def _estimate_scales(history: History, metric: MetricState) -> bool:
    """Return whether every coordinate gave an estimate."""
    is_complete, scales = True, doubles(metric.scales)
    for i in range(metric.dimension):
        scale = math.sqrt(math.sqrt(doubles(history.positions.squares)[i] / doubles(history.gradients.squares)[i]))
        if _SMALLEST_SCALE < scale < _LARGEST_SCALE:
            scales[i] = scale
        else:  # A constant gradient shows no curvature, but the scale is at least as large as the ground covered.
            spread = math.sqrt(variance(history, history.positions, i))
            scales[i] = min(max(scales[i], spread), _LARGEST_SCALE)
            is_complete = False
    return is_complete


@compiled
def _estimate_directions(estimator: Estimator, metric: MetricState, count: int, stop: Address) -> int:
    """Find the eigenpairs of Σ from `count` of the points that have just given the scales.

    The eigenvalues go to `stretches` and the eigenvectors to `directions`. Return how many there are: 0 on failure.
    With too few points to span the space, the work is done within their span, so that it is linear in the dimension.
    """
    width, is_projected = metric.width, 2 * count < metric.dimension
    points = metric.directions if is_projected else estimator.basis
    ridge = _standardise(estimator, metric, count, points)
    size = _project(estimator, points, 2 * count, stop) if is_projected else metric.dimension
    if size == 0 or is_set(stop):
        return 0
    narrow, vectors = (size + LANES - 1) // LANES, estimator.matrices
    if is_projected:
        points, vectors = estimator.matrices, row(estimator.matrices, 2 * count, narrow)
    if not _solve_riccati(estimator.lapack, points, count, ridge, metric.stretches, vectors, size, narrow):
        return 0
    values = doubles(metric.stretches)
    for k in range(size):
        direction = row(metric.directions, k, width)
        if is_projected:
            combine(direction, row(vectors, k, narrow), estimator.basis, size, width)
        else:
            copy(direction, row(vectors, k, narrow), width)
        # Few points give spurious extremes, which the other points do not bear out.
        if count < estimator.history.num_summarised:
            values[k] = _eigenvalue_along(estimator, metric, direction)
        if not 0.0 < values[k] < math.inf or is_set(stop):
            return 0
    return size


@compiled
def _standardise(estimator: Estimator, metric: MetricState, count: int, out: Address) -> float:
    """Write `count` centred and scaled positions, then as many gradients. Return a ridge for their scatter matrices."""
    history, width, inverses = estimator.history, metric.width, estimator.spare
    position_mean, gradient_mean = blocks(history.positions.mean), blocks(history.gradients.mean)
    for i in range(metric.dimension):
        doubles(inverses)[i] = 1.0 / doubles(metric.scales)[i]
    spread = 0.0
    for k in range(count):
        age = k * history.num_summarised // count  # Points far apart show the slow directions best.
        x, g = row(out, k, width), row(out, count + k, width)
        position = blocks(past(history, history.positions, age))
        gradient = blocks(past(history, history.gradients, age))
        for i in range(width):
            blocks(x)[i] = (position[i] - position_mean[i]) * blocks(inverses)[i]
            blocks(g)[i] = (gradient[i] - gradient_mean[i]) * blocks(metric.scales)[i]
        spread += abs(dot(x, g, width))
    return spread / metric.dimension * (_RIDGE if count > metric.dimension else _SINGULAR_RIDGE)


@compiled
def _project(estimator: Estimator, points: Address, count: int, stop: Address) -> int:
    """Write an orthonormal basis of the points to `basis`, and their coordinates to `matrices`. Return its size."""
    # Up to 64 points, Gram–Schmidt takes 40–70% of the time of LAPACK's pivoted QR. With more, Ctrl-C can stop it.
    basis, width, size = estimator.basis, estimator.history.width, 0
    for k in range(count):
        if is_set(stop):
            return 0
        rest = row(basis, size, width)
        copy(rest, row(points, k, width), width)
        before = dot(rest, rest, width)
        for j in range(size):
            unit = row(basis, j, width)
            add_multiple(rest, -dot(rest, unit, width), unit, width)
        after = dot(rest, rest, width)
        if after > 1e-12 * before:
            rescale(rest, 1.0 / math.sqrt(after), width)
            size += 1
    narrow = (size + LANES - 1) // LANES
    clear(estimator.matrices, count * narrow)
    for k in range(count):
        for j in range(min(size, k + 1)):
            doubles(row(estimator.matrices, k, narrow))[j] = dot(row(points, k, width), row(basis, j, width), width)
    return size


@compiled
def _solve_riccati(
    lapack: Lapack, points: Address, count: int, ridge: float, values: Address, vectors: Address, size: int, width: int
) -> bool:
    """Write the eigenpairs of the Σ with Σ G Σ = X. Return whether it worked. A matrix after `vectors` is scratch.

    X and G are the scatter matrices of the standardised positions and gradients. If X G V = V E and Vᵀ G V = I, then
    Σ = F Fᵀ with F = V E^¼.
    """
    factor = row(vectors, size, width)
    bound = gram(lapack, factor, points, count, size, width, ridge)
    bound *= gram(lapack, vectors, row(points, count, width), count, size, width, ridge)
    # LAPACK may print a complaint about numbers that are not finite.
    if not (bound < math.inf and eigendecompose_product(lapack, factor, vectors, values, size, width)):
        return False
    floor = _EPSILON * doubles(values)[size - 1]
    for k in range(size):
        rescale(row(factor, k, width), math.sqrt(math.sqrt(max(doubles(values)[k], floor))), width)
    bound = gram(lapack, vectors, factor, size, size, width, 0.0)
    return bound < math.inf and eigendecompose(lapack, vectors, values, size, width)


@compiled
def _eigenvalue_along(estimator: Estimator, metric: MetricState, direction: Address) -> float:
    """√(Var x / Var g) along a direction in scaled coordinates, from all the points that were summarised."""
    history, width, scales = estimator.history, metric.width, doubles(metric.scales)
    for_positions, for_gradients = estimator.spare, row(estimator.spare, 1, width)
    for i in range(metric.dimension):
        doubles(for_positions)[i] = doubles(direction)[i] / scales[i]
        doubles(for_gradients)[i] = doubles(direction)[i] * scales[i]
    position_mean = dot(for_positions, history.positions.mean, width)
    gradient_mean = dot(for_gradients, history.gradients.mean, width)
    position_squares = gradient_squares = 0.0
    for age in range(history.num_summarised):
        x = dot(for_positions, past(history, history.positions, age), width) - position_mean
        g = dot(for_gradients, past(history, history.gradients, age), width) - gradient_mean
        position_squares += x * x
        gradient_squares += g * g
    return math.sqrt(position_squares / gradient_squares)
