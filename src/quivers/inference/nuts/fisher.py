"""Estimates of the metric that minimise the Fisher divergence from the whitened target to a standard normal.

With draws x and gradients g, the best diagonal inverse mass is √(Var x / Var g), and the best matrix is the Σ that
solves Σ Cov(g) Σ = Cov(x). For a Gaussian that is its covariance, from any d + 1 points in general position.

Points are arrays of shape (2, count, dimension): positions, then gradients. Variances have shape (2, dimension).
"""

from __future__ import annotations

import math

import numpy as np
from scipy.linalg import lapack, qr

from quivers.inference.nuts.metric import MOST_DIRECTIONS, Metric, is_better_dense, step_cost

_SMALLEST_SCALE, _LARGEST_SCALE = 1e-30, 1e30
_MISFIT = 10.0  # A chain joins a pool whose scales raise its Fisher divergence by less than this factor.
_RIDGE, _SINGULAR_RIDGE = 1e-10, 1e-5  # The second stands in for the directions that too few points leave unseen.
_CUTOFF = 2.0  # A low-rank metric leaves eigenvalues within this factor of 1 alone.
_FLATTERY = 0.3  # Too few points flatter the saving that directions promise, by up to this share.
_FEWEST_POINTS, _FEWEST_DIRECTIONS, _MOST_HELD_OUT = 6, 6, 100
# This keeps memory and time linear in the dimension, and an estimate short enough for Ctrl-C.
_MOST_PROJECTION_WORK = 2**28


def guess_scales(gradient: np.ndarray) -> np.ndarray:
    """Scales from one gradient, which are right for a Gaussian whose mode is a unit away."""
    with np.errstate(divide="ignore"):
        scales = np.abs(gradient) ** -0.5
    return np.where(_is_usable(scales), scales, 1.0)


def centred(points: np.ndarray) -> np.ndarray:
    """Deviations are first taken from the latest point, so that those of a constant are exactly 0."""
    deviations = points - points[:, -1:]
    deviations -= deviations.sum(axis=1, keepdims=True) / points.shape[1]
    return deviations


def estimate_scales(variances: np.ndarray, previous: np.ndarray) -> np.ndarray:
    """For one chain or pool, or for several along a first axis."""
    of_positions, of_gradients = variances[..., 0, :], variances[..., 1, :]
    scales = np.sqrt(np.sqrt(of_positions / of_gradients))
    # A constant gradient shows no curvature, but the scale is at least as large as the ground covered.
    return np.where(_is_usable(scales), scales, np.minimum(np.fmax(previous, np.sqrt(of_positions)), _LARGEST_SCALE))


def _is_usable(scales: np.ndarray) -> np.ndarray:
    return (scales > _SMALLEST_SCALE) & (scales < _LARGEST_SCALE)


def find_pools(variances: np.ndarray, previous: np.ndarray) -> list[tuple[list[int], np.ndarray]]:
    """Group the chains that one metric can serve, and weigh each so that one that ranges far cannot outvote the rest.

    A chain that is stuck, or in a mode of quite another shape, is left in a pool of its own.
    """
    squares = estimate_scales(variances, previous) ** 2
    divergence = (1.0 / squares) @ variances[:, 0].T + squares @ variances[:, 1].T  # Of each chain, in its column.
    own = divergence.diagonal()
    serves = (divergence < _MISFIT * own) & (own > 0)[:, None]
    pools, is_left = [], np.ones(len(own), bool)
    while is_left.any():
        leader = np.where(is_left, serves @ is_left.astype(int), -1).argmax()
        is_member = serves[leader] & is_left
        is_member[leader] = True
        typical = np.sort(own[is_member])[(is_member.sum() - 1) // 2]
        pools.append((np.flatnonzero(is_member).tolist(), np.fmin(1.0, 2.0 * typical / own[is_member])))
        is_left &= ~is_member
    return pools


def affordable_size(count: int, dimension: int, budget: float) -> int:
    """How many directions can be estimated from `count` points in `budget` operations. It may be 0."""
    fitted = count - count // 4
    size = min(dimension, 2 * fitted, MOST_DIRECTIONS, math.isqrt(_MOST_PROJECTION_WORK // dimension))
    while fitted >= _FEWEST_POINTS and size >= min(dimension, _FEWEST_DIRECTIONS):
        if _estimate_cost(min(fitted, _points_for(size)), size, dimension) <= budget:
            return size
        size = size * 3 // 4
    return 0


def _points_for(size: int) -> int:
    """More would add little."""
    return 300 + 8 * size


def _estimate_cost(count: int, size: int, dimension: int) -> float:
    """In the units of `step_cost`. It was fitted to timings."""
    cost = 7e6 + 8.0 * size * size * (size + 400) + count * dimension * (150.0 + 3.0 * size)
    return cost + (size < dimension) * size * dimension * (9.0 * (size + 60) + 6.0 * count)


def estimate_metric(
    points: np.ndarray, scales: np.ndarray, size: int, choice: str, gradient_cost: float
) -> tuple[Metric, float]:
    """A metric with up to `size` directions from centred points, and how many times fewer steps it should need.

    The last quarter of the points, which with four chains is one chain, is held out to judge the directions. They are
    rescaled in place.
    """
    total, dimension = points.shape[1:]
    points *= np.stack([1.0 / scales, scales])[:, None]
    split = total - total // 4
    fitted, held = _spaced(points[:, :split], _points_for(size)), _spaced(points[:, split:], _MOST_HELD_OUT)
    count, found = fitted.shape[1], _eigenpairs(fitted, size)
    if found is None:
        return Metric.diagonal(scales), 1.0
    values, directions = found

    # Few points give spurious extremes, so each eigenvalue is only as extreme as the held-out points bear out.
    along = held @ directions.T
    variances = np.square(along).mean(axis=1)
    seen = np.sqrt(variances[0] / variances[1])
    # sd(x) × sd(g) is 1 along an eigenvector of a Gaussian, and otherwise more. Only what exceeds its noise counts.
    roughness = np.maximum(1.0, np.sqrt(variances[0] * variances[1]) / (1.0 + math.sqrt(8.0 / held.shape[1])))
    variances = np.array([roughness * seen, roughness / seen])
    values = np.where(_is_usable(seen), np.clip(seen, np.minimum(values, 1.0), np.maximum(values, 1.0)), 1.0)
    order = np.argsort(-np.abs(np.log(values)))
    rest = held - along @ directions if len(values) < dimension else None
    steps = _steps_needed(values[order], variances[:, order], rest)

    if choice == "auto":
        costs = steps * step_cost(gradient_cost, dimension, np.arange(len(steps)))
        costs[0] /= 1.0 + _FLATTERY * math.sqrt(min(len(values) / count, 1.0))
        rank = int(np.where(np.isnan(costs), math.inf, costs).argmin())
        is_dense = is_better_dense(dimension, rank)
    else:
        rank = len(values) if choice == "dense" else int((np.abs(np.log(values)) > math.log(_CUTOFF)).sum())
        is_dense = choice == "dense" and dimension <= MOST_DIRECTIONS
    rank = len(values) if is_dense else rank
    kind = "diagonal" if not rank else "dense" if is_dense else "low_rank"
    return Metric(kind, scales, values[order[:rank]], directions[order[:rank]]), max(1.0, steps[0] / steps[rank])


def _spaced(points: np.ndarray, most: int) -> np.ndarray:
    """Points far apart show the slow directions best."""
    count = points.shape[1]
    return points if count <= most else points[:, np.arange(most) * count // most]


def _eigenpairs(points: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Of the Σ with Σ G Σ = X, for the scatter matrices X and G of standardised positions and gradients.

    If X G V = V E and Vᵀ G V = I, then Σ = F Fᵀ with F = V E^¼. For fewer than all directions, the work is done within
    the leading principal components of both, as one power iteration finds them, so that it is linear in the dimension.
    """
    count, dimension = points.shape[1:]
    # LAPACK may print a complaint about numbers that are not finite.
    if not -_LARGEST_SCALE < points.min() <= points.max() < _LARGEST_SCALE:
        return None
    spread = np.abs(np.vecdot(points[0], points[1])).sum() / dimension
    ridge, basis = spread * (_RIDGE if count > size else _SINGULAR_RIDGE), None
    if size < dimension:
        span = points if 2 * count <= size else _spaced(points, size // 2) @ points.transpose(0, 2, 1) @ points
        basis = qr(span.reshape(-1, dimension).T, mode="economic", check_finite=False)[0]
        points = points @ basis
    scatter = points.transpose(0, 2, 1) @ points + ridge * np.eye(points.shape[2])
    products, vectors, failure = lapack.dsygvd(scatter[0], scatter[1], itype=2)
    if failure or not products[-1] > 0:
        return None
    factor = vectors * np.maximum(products, np.finfo(float).eps * products[-1]) ** 0.25
    values, vectors, failure = lapack.dsyevd(factor @ factor.T)
    if failure or not values[0] > 0:
        return None
    return values, vectors.T if basis is None else vectors.T @ basis.T


def _steps_needed(values: np.ndarray, variances: np.ndarray, rest: np.ndarray | None) -> np.ndarray:
    """The relative number of steps in an effective draw, for each number of leading eigenvalues that are corrected.

    On a Gaussian the step size is proportional to (tr Cov(g)²)^(−1/4). The longest direction takes a time σ to cross
    in one trajectory, and σ² / T in a random walk of trajectories that turn after T = Σ σ² / Σ σ. Runs lie between, so
    this takes the geometric mean. `variances` are along the directions, and `rest` is what they leave of the points.
    """
    corrected, left = np.zeros((2, 2, len(values) + 1))
    corrected[0, 1:], corrected[1, 1:] = variances[0] / values, variances[1] * values
    left[:, 1:] = variances[:, ::-1]

    def summed(part: int, power: float) -> np.ndarray:
        return np.cumsum(corrected[part] ** power) + np.cumsum(left[part] ** power)[::-1]

    longest = np.maximum(np.maximum.accumulate(corrected[0]), np.maximum.accumulate(left[0])[::-1])
    spread, breadth, stiffness = summed(0, 1.0), summed(0, 0.5), summed(1, 2.0)
    if rest is not None:
        # For independent points a and b, the variance of aᵀ b is the trace of their squared covariance.
        half = rest.shape[1] // 2
        squared = (rest[:, :half] @ rest[:, half:].transpose(0, 2, 1)).var(axis=(1, 2))
        trace = np.square(rest[0]).sum() / rest.shape[1]
        longest, stiffness = np.fmax(longest, squared[0] / trace), stiffness + squared[1]
        spread, breadth = spread + trace, breadth + np.sqrt(trace * (rest.shape[2] - len(values)))
    return longest**0.75 * np.sqrt(breadth / spread) * stiffness**0.25
