"""The course of warm-up: windows of draws, each of which ends in a new metric, and then the step size alone.

The latest points are kept in a ring. The metric and the jumps are chosen from them and from their moments.
"""

from __future__ import annotations

import math

from quivers.backends.compilation import LANES, Address, blocks, compiled, doubles, inlined
from quivers.inference.nuts.integrator import GRADIENT
from quivers.inference.nuts.linalg import add_multiple, clear, copy, rescale, row
from quivers.inference.nuts.workspace import Workspace, record

_FIRST_WINDOW, _GROWTH = 10, 1.5
_FINAL_SHARE, _SHORTEST_FINAL = 0.15, 10  # The end of warm-up is left to the step size.
_EARLY_SHARE, _EARLY_DEPTH = 0.3, 5
_RING_DOUBLES, _SHORTEST_RING = 2**22, 64
SAMPLING_HORIZON = 1000  # The draws that the last metric serves. Fixed, so that a longer run starts with the same ones.


@record
class Windows:
    """The present window, in iterations. If warm-up is too short to estimate a metric, `end` stays 0."""

    num_warmup: int
    start: int
    end: int
    start_gradients: int  # How many gradients came before `start`.
    climb_end: int  # The end of the last window that climbed.
    highest: float  # The highest log density so far.
    earlier_highest: float  # And before `start`.


@inlined
def open_first_window(windows: Windows, log_density: float) -> bool:
    """Return whether warm-up is long enough to have one."""
    if windows.num_warmup >= _FIRST_WINDOW + _SHORTEST_FINAL:
        windows.end = _FIRST_WINDOW
        windows.highest = windows.earlier_highest = log_density
    return windows.end > 0


@compiled
def close_window(windows: Windows, dimension: int, num_gradients: int) -> tuple[int, float, int]:
    """Open the next window, if there is room for one.

    Return how many of the latest points to learn from, the steps that a draw took, and the draws that the next metric
    will serve.
    """
    now, length = windows.end, windows.end - windows.start
    steps_per_draw = (num_gradients - windows.start_gradients) / length
    # While the chain still climbs towards the typical set, what it has seen goes stale fast: windows stay short.
    has_climbed = windows.highest - windows.earlier_highest > 20.0 + 5.0 * math.sqrt(dimension)
    if has_climbed:
        windows.climb_end = now
    following = _FIRST_WINDOW if has_climbed else int(_GROWTH * length)
    last = windows.num_warmup - max(_SHORTEST_FINAL, int(_FINAL_SHARE * windows.num_warmup))
    windows.start, windows.end = now, now + following if now + 2 * following <= last else last
    windows.start_gradients, windows.earlier_highest = num_gradients, windows.highest

    # A full matrix needs more points than dimensions, which a short window borrows from those before it.
    count = max(length, min(2 * dimension, (now - windows.climb_end) * 3 // 4))
    return count, steps_per_draw, SAMPLING_HORIZON if has_climbed or now == last else 2 * following


@inlined
def is_climbing(windows: Windows) -> bool:
    """Whether this is the first window, or the one before it climbed."""
    return windows.start == windows.climb_end


@inlined
def depth_limit(windows: Windows, iteration: int, max_depth: int) -> int:
    """Early trajectories are kept short: a better metric is a cheaper way to cover the distance."""
    if iteration < min(windows.end, _EARLY_SHARE * windows.num_warmup):
        return min(max_depth, _EARLY_DEPTH)
    return max_depth


@record
class Ring:
    """A ring of vectors, and the mean and the sum of squared deviations of those that were last summarised."""

    ring: Address
    mean: Address
    squares: Address


@record
class History:
    """The latest points of warm-up."""

    positions: Ring
    gradients: Ring
    dimension: int
    width: int
    capacity: int
    num_stored: int
    num_summarised: int

    def allocate(self, workspace: Workspace, num_warmup: int) -> None:
        self.dimension, self.width = workspace.dimension, workspace.width
        self.capacity = max(1, min(num_warmup, max(_SHORTEST_RING, _RING_DOUBLES // (self.width * LANES))))
        for series in self.positions, self.gradients:
            series.mean, series.squares = workspace.vectors(1), workspace.vectors(1)
            series.ring = workspace.vectors(self.capacity)


@compiled
def remember(history: History, point: Address) -> None:
    width, slot = history.width, history.num_stored % history.capacity
    copy(row(history.positions.ring, slot, width), point, width)
    copy(row(history.gradients.ring, slot, width), row(point, GRADIENT, width), width)
    history.num_stored += 1


@inlined
def past(history: History, series: Ring, age: int) -> Address:
    return row(series.ring, (history.num_stored - 1 - age) % history.capacity, history.width)


@compiled
def summarise(history: History, count: int) -> int:
    """Find the moments of up to `count` of the latest points, and return how many there were."""
    history.num_summarised = min(count, min(history.num_stored, history.capacity))
    _find_moments(history, history.positions)
    _find_moments(history, history.gradients)
    return history.num_summarised


@compiled
def _find_moments(history: History, series: Ring) -> None:
    """Sums are taken from the latest vector, so that the squares of a constant are exactly 0."""
    width, count = history.width, history.num_summarised
    mean, squares, latest = blocks(series.mean), blocks(series.squares), past(history, series, 0)
    clear(series.mean, width)
    clear(series.squares, width)
    for age in range(count):
        vector = blocks(past(history, series, age))
        for i in range(width):
            mean[i] += vector[i] - blocks(latest)[i]
    rescale(series.mean, 1.0 / count, width)
    add_multiple(series.mean, 1.0, latest, width)
    for age in range(count):
        vector = blocks(past(history, series, age))
        for i in range(width):
            deviation = vector[i] - mean[i]
            squares[i] += deviation * deviation


@inlined
def variance(history: History, series: Ring, coordinate: int) -> float:
    return doubles(series.squares)[coordinate] / history.num_summarised
