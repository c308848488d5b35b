"""Which form of the metric is worth its cost. Costs count floating-point operations, so no clock affects the draws."""

from __future__ import annotations

import math

from quivers.backends.compilation import compiled, doubles
from quivers.inference.nuts.kernel import METRICS
from quivers.inference.nuts.linalg import copy, row
from quivers.inference.nuts.metric import merge_directions
from quivers.inference.nuts.state import Chain

_AUTO, _DIAGONAL, _LOW_RANK, _DENSE = map(METRICS.index, ("auto", "diagonal", "low_rank", "dense"))
_CUTOFF = 2.0  # A low-rank metric leaves eigenvalues within this factor of 1 alone.
_NOISE = 0.25  # Too few points flatter the speed-up that the eigenvalues predict, by up to this share.
_FEWEST_POINTS = 8
SAMPLING_HORIZON = 1000  # The draws that the last metric serves. Fixed, so that a longer run starts with the same ones.

# An estimate may cost a share of the work that it could speed up, and more where trajectories are long.
_SHARE, _EXCESS_SHARE, _ORDINARY_STEPS = 0.05, 0.25, 15.0


@compiled
def affordable_points(chain: Chain, count: int, steps_per_draw: float, horizon: int) -> int:
    """How many of `count` points to estimate directions from, for a metric that will serve `horizon` draws."""
    if chain.metric == _DIAGONAL:
        return 0
    if chain.dimension > chain.max_rank:
        count = min(count, chain.max_rank // 2)
    if chain.metric != _AUTO:
        return count
    diagonal_steps = steps_per_draw * (chain.step_saving if chain.rank else 1.0)
    spare_steps = _SHARE * diagonal_steps + _EXCESS_SHARE * max(0.0, diagonal_steps - _ORDINARY_STEPS)
    budget = horizon * spare_steps * _step_cost(chain, 0)
    points = count
    while points >= _FEWEST_POINTS:
        size = min(chain.dimension, 2 * points)
        if 20.0 * size * size * (size + 40) + (8.0 * points + 2.0 * count) * size * chain.dimension <= budget:
            return points
        points = points * 3 // 4
    # One slow direction can ruin the draws without lengthening trajectories, so a long horizon always gets a look.
    return min(count, _FEWEST_POINTS) if horizon >= SAMPLING_HORIZON else 0


@compiled
def adopt_directions(chain: Chain, size: int, points: int) -> None:
    """Build the metric from the best of the `size` eigenpairs that have just been estimated."""
    _sort_by_extremity(chain, size)
    rank = _choose_rank(chain, size, points)
    chain.rank, chain.is_dense = rank, 0
    chain.step_saving = _steps_needed(chain, 0, size) / _steps_needed(chain, rank, size)
    for k in range(rank):
        doubles(chain.stretches)[k] = math.sqrt(doubles(chain.stretches)[k]) - 1.0
    prefers_dense = chain.metric == _DENSE or (chain.metric == _AUTO and 2 * rank >= chain.dimension)
    if rank and prefers_dense and chain.dimension <= chain.max_rank:
        merge_directions(chain)


@compiled
def _sort_by_extremity(chain: Chain, size: int) -> None:
    values, width = doubles(chain.stretches), chain.width
    for k in range(size):
        best = k
        for j in range(k + 1, size):
            if values[j] + 1.0 / values[j] > values[best] + 1.0 / values[best]:
                best = j
        values[k], values[best] = values[best], values[k]
        here, there = row(chain.directions, k, width), row(chain.directions, best, width)
        copy(chain.velocity, here, width)
        copy(here, there, width)
        copy(there, chain.velocity, width)


@compiled
def _choose_rank(chain: Chain, size: int, points: int) -> int:
    if chain.metric == _DENSE:
        return size
    extreme = 0
    while extreme < size and not 1.0 / _CUTOFF <= doubles(chain.stretches)[extreme] <= _CUTOFF:
        extreme += 1
    if chain.metric == _LOW_RANK:
        return extreme
    best, least = (
        0,
        _steps_needed(chain, 0, size) * _step_cost(chain, 0) / (1.0 + _NOISE * math.sqrt(min(size / points, 1.0))),
    )
    for rank in range(1, size + 1):
        # Past half the dimension a matrix is cheaper than the directions, and then it may as well hold them all.
        if (rank <= extreme and 2 * rank < chain.dimension) or rank == size:
            cost = _steps_needed(chain, rank, size) * _step_cost(chain, rank)
            if cost < least:
                best, least = rank, cost
    return best


@compiled
def _steps_needed(chain: Chain, rank: int, size: int) -> float:
    """The relative number of steps in an effective draw, once the first `rank` eigenvalues are corrected to 1.

    On a Gaussian, a trajectory must last √(largest eigenvalue), in steps proportional to (Σ eigenvalue⁻²)^(−1/4).
    """
    values = doubles(chain.stretches)
    largest, stiffness = 1.0, float(chain.dimension - size + rank)
    for k in range(rank, size):
        largest = max(largest, values[k])
        stiffness += 1.0 / (values[k] * values[k])
    return math.sqrt(largest * math.sqrt(stiffness))


@compiled
def _step_cost(chain: Chain, rank: int) -> float:
    """The gradient, the sampler's own work, and two products with a metric that has `rank` directions."""
    dimension = chain.dimension
    products = 200.0 + min(4.0 * rank * (dimension + 8), 2.0 * dimension * dimension) if rank else 0.0
    return chain.cost + 400.0 + 15.0 * dimension + products
