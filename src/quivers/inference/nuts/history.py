"""The latest points of warm-up, kept in a ring, and their moments."""

from __future__ import annotations

import math

from quivers.backends.compilation import Address, blocks, compiled, doubles, inlined
from quivers.inference.nuts.linalg import add_multiple, clear, copy, rescale, row
from quivers.inference.nuts.state import GRADIENT, Chain

# The rows of `moments`. The last is the first of two.
POSITION_MEAN, POSITION_SQUARES, GRADIENT_MEAN, GRADIENT_SQUARES, SPARE = range(5)


@compiled
def remember_current(chain: Chain) -> None:
    width, slot = chain.width, chain.num_stored % chain.capacity
    copy(row(chain.past_positions, slot, width), chain.current, width)
    copy(row(chain.past_gradients, slot, width), row(chain.current, GRADIENT, width), width)
    chain.num_stored += 1


@inlined
def past(chain: Chain, ring: Address, age: int) -> Address:
    return row(ring, (chain.num_stored - 1 - age) % chain.capacity, chain.width)


@compiled
def summarise(chain: Chain, count: int) -> None:
    """Fill `moments` from the latest `count` points."""
    width = chain.width
    _mean_and_squares(chain, chain.past_positions, count, row(chain.moments, POSITION_MEAN, width))
    _mean_and_squares(chain, chain.past_gradients, count, row(chain.moments, GRADIENT_MEAN, width))


@inlined
def variance(chain: Chain, coordinate: int, count: int) -> float:
    """Like the next two, of the `count` points that have just been summarised."""
    return doubles(row(chain.moments, POSITION_SQUARES, chain.width))[coordinate] / count


@inlined
def roughness(chain: Chain, coordinate: int, count: int) -> float:
    """sd(x) × sd(g), which is 1 for an independent Gaussian coordinate and more for any other."""
    gradient_variance = doubles(row(chain.moments, GRADIENT_SQUARES, chain.width))[coordinate] / count
    return math.sqrt(variance(chain, coordinate, count) * gradient_variance)


@compiled
def relative_jump(chain: Chain, coordinate: int, count: int) -> float:
    """The mean squared distance between successive points, as a share of the variance."""
    squares = 0.0
    for age in range(1, count):
        now, before = past(chain, chain.past_positions, age - 1), past(chain, chain.past_positions, age)
        squares += (doubles(now)[coordinate] - doubles(before)[coordinate]) ** 2
    return squares / (count - 1) / variance(chain, coordinate, count)


@compiled
def _mean_and_squares(chain: Chain, ring: Address, count: int, out: Address) -> None:
    """Write the mean, and in the next row the sum of squared deviations, which is exactly 0 for a constant."""
    width = chain.width
    mean, squares, latest = blocks(out), blocks(row(out, 1, width)), blocks(past(chain, ring, 0))
    clear(out, 2 * width)
    for age in range(count):
        vector = blocks(past(chain, ring, age))
        for i in range(width):
            mean[i] += vector[i] - latest[i]
    rescale(out, 1.0 / count, width)
    add_multiple(out, 1.0, past(chain, ring, 0), width)
    for age in range(count):
        vector = blocks(past(chain, ring, age))
        for i in range(width):
            deviation = vector[i] - mean[i]
            squares[i] += deviation * deviation
