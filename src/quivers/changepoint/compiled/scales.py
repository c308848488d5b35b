"""The default model's reference scales on a stream, from the recent past alone."""

from __future__ import annotations

import numba
import numpy as np

from quivers.backends.compilation import on_arrays

# The memory of one series: how many values and moves it has seen, the last values, the last moves in order of
# arrival, and the same moves sorted. A move is the size of a difference that is not 0.
_VALUES, _MOVES = 5, 64
MEMORY_SIZE = 2 + _VALUES + 2 * _MOVES
# The median move of Gaussian noise, in standard deviations.
_MEDIAN_MOVE = 0.9539
# How far jumps and outliers typically reach, in standard deviations.
REACH = 5.0
# Squares of sizes from this to its reciprocal can be summed and divided safely.
SMALLEST = 1e-140


@on_arrays
def track(table: np.ndarray, memory: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows for `robust_recursion`, and the memory after them."""
    steps, count = table.shape
    rows, memory = np.empty((steps, 1 + 5 * count)), memory.copy()
    ordered = np.empty(_VALUES)
    for series in range(count):
        own = memory[series]
        values, moves, ranked = own[2 : 2 + _VALUES], own[2 + _VALUES : -_MOVES], own[-_MOVES:]
        seen, moved = max(int(own[0]), 0), max(int(own[1]), 0)  # They may come from a file, and index below.
        for step in range(steps):
            value = table[step, series]
            move = abs(value - values[(seen - 1) % _VALUES]) if seen else 0.0
            if moved and move < SMALLEST:  # A series that dies away has stopped.
                move = 0.0
            known = min(seen, _VALUES)
            for at in range(known):
                _insert(ordered, at, values[at])
            centre = ordered[known // 2] if seen else value if value == value else 0.0
            # Until the series first moves any unit gives the same posterior, and the first move is its own unit.
            first = move if move > 0 else 0.0
            noise = ranked[(min(moved, _MOVES) - 1) // 2] / _MEDIAN_MOVE if moved else first or 1.0
            # The smallest move bounds the rounding, whose variance keeps a run of equal values from being a change.
            floor = (ranked[0] if moved else first) ** 2 / 12
            rows[step, 0] = position + step
            for at, entry in enumerate((value, centre, REACH * noise, noise, floor)):
                rows[step, 1 + at * count + series] = entry
            if move > 0:
                if moved >= _MOVES:
                    _remove(ranked, moves[moved % _MOVES])
                _insert(ranked, min(moved, _MOVES - 1), move)
                moves[moved % _MOVES] = move
                moved += 1
            if value == value:
                values[seen % _VALUES] = value
                seen += 1
        own[0], own[1] = seen, moved
    return rows, memory


@numba.njit(inline="always")
def _insert(ordered: np.ndarray, size: int, value: float) -> None:
    while size and ordered[size - 1] > value:
        ordered[size] = ordered[size - 1]
        size -= 1
    ordered[size] = value


@numba.njit(inline="always")
def _remove(ordered: np.ndarray, value: float) -> None:
    for at in range(len(ordered) - 1):
        if ordered[at] >= value:
            ordered[at] = ordered[at + 1]
