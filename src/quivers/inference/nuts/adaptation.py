"""When warm-up estimates the metric, and which form of it is worth its cost."""

from __future__ import annotations

import math

import numpy as np

from quivers.inference.nuts.compilation import compiled
from quivers.inference.nuts.fisher import estimate_directions, estimate_scales
from quivers.inference.nuts.kernel import METRICS
from quivers.inference.nuts.linalg import copy, row
from quivers.inference.nuts.memory import doubles
from quivers.inference.nuts.metric import merge_directions
from quivers.inference.nuts.state import Chain

_AUTO, _DIAGONAL, _LOW_RANK, _DENSE = range(len(METRICS))
_CUTOFF = 2.0
TUNE = dict(
    first=10,
    growth=1.5,
    last=0.15,
    t0=0.05,
    t1=1e30,
    t2=0.0,
    t3=0.1,
    t4=0.05,
    t5=1.25,
    t6=6,
    t7=0.3,
    t8=2.0,
    t9=0,
    t10=0,
    t11=0,
)


def schedule(num_warmup: int, dimension: int) -> np.ndarray:
    """For each warm-up draw, how many of the latest points then give a new metric: 0 to keep the old one."""
    windows = np.zeros(num_warmup, dtype=np.int64)
    last = num_warmup - max(10, round(TUNE["last"] * num_warmup))
    end, length = 0, float(TUNE["first"])
    while end < last:
        start, end = end, end + round(length)
        length *= TUNE["growth"]
        if end + length > last:
            end = last
        windows[end - 1] = max(end - start, min(2 * dimension, end // 2))
    return windows


@compiled
def update_metric(chain: Chain, window: int, steps_per_draw: float) -> None:
    count = min(window, min(chain.num_stored, chain.capacity))
    if count < 3:
        return
    was_diagonal = chain.rank == 0
    chain.rank = chain.is_dense = 0
    estimate_scales(chain, count)
    if chain.metric == _DIAGONAL or chain.iterations < chain.t9:
        return
    if chain.dimension > chain.max_rank:
        count = min(count, chain.max_rank // 2)
    if chain.metric == _AUTO and was_diagonal:
        budget = chain.t4 * 1000 * steps_per_draw * _step_cost(chain, 0)
        while count >= 8 and _estimate_cost(chain, count) > budget:
            count = count * 3 // 4
        if count < 8:
            return
    size = estimate_directions(chain, count)
    _sort_by_extremity(chain, size)
    rank = _choose_rank(chain, size)
    for k in range(rank):
        doubles(chain.stretches)[k] = math.sqrt(doubles(chain.stretches)[k]) - 1.0
    chain.rank = rank
    if (
        rank
        and chain.dimension <= chain.max_rank
        and chain.metric != _LOW_RANK
        and (2 * rank >= chain.dimension or chain.metric == _DENSE)
    ):
        merge_directions(chain)


@compiled
def _step_cost(chain: Chain, rank: int) -> float:
    """The cost of a leapfrog step under a metric with `rank` directions, in floating-point operations."""
    dimension = chain.dimension
    metric = 150.0 + min(8.0 * rank * (dimension + 8), 4.0 * dimension * dimension) / 2 if rank else 0.0
    return chain.cost + 300.0 + 15.0 * dimension + metric


@compiled
def _estimate_cost(chain: Chain, count: int) -> float:
    size = float(min(chain.dimension, 2 * count))
    return 20.0 * size * size * (size + 40) + 8.0 * count * size * chain.dimension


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
def _choose_rank(chain: Chain, size: int) -> int:
    if chain.metric == _DENSE:
        return size
    values = doubles(chain.stretches)
    extreme = 0
    while extreme < size and not 1.0 / chain.t8 <= values[extreme] <= chain.t8:
        extreme += 1
    if chain.metric == _LOW_RANK or extreme == 0:
        return extreme
    best, least = 0, _draw_cost(chain, 0, size) / chain.t5
    for rank in range(1, size + 1):
        if (rank <= extreme and 2 * rank < chain.dimension) or rank == size:
            cost = _draw_cost(chain, rank, size)
            if cost < least:
                best, least = rank, cost
    return best


@compiled
def _draw_cost(chain: Chain, rank: int, size: int) -> float:
    """The relative cost of an effective draw once the first `rank` eigenvalues are corrected to 1.

    A trajectory must last √(largest eigenvalue), in steps proportional to (Σ eigenvalue⁻²)^(−1/4).
    """
    values = doubles(chain.stretches)
    largest, stiffness = 1.0, float(chain.dimension - size + rank)
    for k in range(rank, size):
        largest = max(largest, values[k])
        stiffness += 1.0 / (values[k] * values[k])
    return math.sqrt(largest * math.sqrt(stiffness)) * _step_cost(chain, rank)
