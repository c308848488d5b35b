"""The rows that the default model reads for one column: each value, with reference scales from the recent past."""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import inlined, on_arrays

# `gap` is the time since the column's last value. `log_start` multiplies the prior of a segment that starts here, and
# `log_factor` every density. `inflation` multiplies the noise's variance. `novelty` is the further chance of an
# outlier while little has been seen. `anchor` is the level of a segment that starts here, or NaN to use the value.
ROW = (
    "time",
    "value",
    "gap",
    "centre",
    "previous",
    "width",
    "noise",
    "floor",
    "log_start",
    "log_factor",
    "inflation",
    "novelty",
    "anchor",
)
VALUE, FLOOR, LOG_START, LOG_FACTOR, INFLATION, NOVELTY, ANCHOR = map(ROW.index, ("value", *ROW[-6:]))
TIME, GAP, CENTRE, PREVIOUS, WIDTH, NOISE = map(ROW.index, ("time", "gap", "centre", "previous", "width", "noise"))
_ROW_SIZE = len(ROW)

# A column's memory holds these scalars, its last values, and windows of its last moves and bends: the sizes of first
# and second differences that are not 0. Each window is kept in order of arrival, and sorted. `ROWS` is infinite
# once the column has no more novelty.
ROWS, LAST_TIME, LAST_READING, REPEATS, SEEN, _MOVED, _BENT, _BENDING, _TRUST, _MEAN_GAP, _SCALARS = range(11)
_VALUES, WINDOW = 5, 64
MEMORY_SIZE = _SCALARS + _VALUES + 4 * WINDOW
# The lower quartile of the bends of Gaussian noise, and its median move, in standard deviations.
_QUARTILE_BEND, MEDIAN_MOVE = 0.7805, 0.9539
# How far jumps and outliers typically reach, in standard deviations.
REACH = 5.0
# Squares of sizes from this to its reciprocal can be summed and divided safely.
SMALLEST = 1e-140
# A bend below this share of the value is rounding in floating point.
_EPSILON = 1e-14
# A step or a blip gives two equal bends. This many show that the values are rounded.
_RECURRING = 6
# A segment starts at a value, and not in the gap before it.
LOG_NEVER = -60.0


@on_arrays
def track(
    readings: np.ndarray, values: np.ndarray, times: np.ndarray, memory: np.ndarray, settings: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """The rows, the memory after them, and the first row that is too large or too small to square, or −1.

    `values` are the `readings` on the model's scale. `settings` holds the number of equal readings that count as one,
    the most that the noise is guessed at, the hazard, this column's share of it, the most steps that it counts for
    the mean gap, and then what every row ends with.
    """
    hold, ceiling, hazard, share = max(int(settings[0]), 1), settings[1], settings[2], settings[3]
    rows, memory, ordered = np.empty((len(values), _ROW_SIZE + len(settings) - 5)), memory.copy(), np.empty(_VALUES)
    spare = np.empty(WINDOW + 1)
    recent, moves, bends = memory[_SCALARS:], memory[-4 * WINDOW : -2 * WINDOW], memory[-2 * WINDOW :]
    # They may come from a file, and index below.
    seen, moved, bent = max(int(memory[SEEN]), 0), max(int(memory[_MOVED]), 0), max(int(memory[_BENT]), 0)
    for step in range(len(values)):
        value, row = values[step], rows[step]
        if value == value:
            memory[REPEATS] = memory[REPEATS] + 1 if seen and readings[step] == memory[LAST_READING] else 0
            memory[LAST_READING] = readings[step]
            if memory[REPEATS] % hold:
                value = math.nan
        known = min(seen, _VALUES)
        for at in range(known):
            _insert(ordered, at, recent[at])
        previous = recent[(seen - 1) % _VALUES] if seen else value if value == value else 0.0
        move = abs(value - previous)
        bend = abs(value - previous - (previous - recent[(seen - 2) % _VALUES])) if seen > 1 else 0.0
        if abs(readings[step]) > 1 / SMALLEST or (not moved and 0 < move < SMALLEST):
            return rows, memory, step
        # A series that dies away has stopped.
        has_moved, has_bent = move >= SMALLEST, bend >= max(SMALLEST, _EPSILON * (abs(value) + abs(previous)))

        # Until the series first moves any unit gives the same posterior, and the first move is its own unit.
        stride = moves[WINDOW + (min(moved, WINDOW) - 1) // 2] / MEDIAN_MOVE if moved else move if has_moved else 1.0
        noise = bends[WINDOW + min(bent, WINDOW) // 4] / _QUARTILE_BEND if bent else stride
        # The smallest bend bounds the rounding, but one that is seldom seen is a step, and says little of the noise.
        trust = memory[_TRUST] if bent else _trust(1 / (seen + 1), seen) if has_bent else 1.0
        is_rounded = bent >= _RECURRING and bends[WINDOW + _RECURRING - 1] < 1.001 * bends[WINDOW]
        floor = ((1.0 if is_rounded else trust) * bends[WINDOW]) ** 2 / 12 if bent else 0.0
        gap = times[step] - memory[LAST_TIME] if seen else 1.0
        row[0], row[1], row[2], row[3], row[4] = (
            times[step],
            value,
            gap,
            ordered[known // 2] if seen else previous,
            previous,
        )
        row[5], row[6], row[7] = REACH * max(noise, stride), min(trust * noise, ceiling), floor
        row[LOG_START], row[LOG_FACTOR], row[INFLATION] = LOG_NEVER if memory[ROWS] else 0.0, 0.0, 1.0
        row[NOVELTY], row[ANCHOR] = 2 / (memory[ROWS] + 10), math.nan
        if seen and value == value:
            row[LOG_START] = 0.0
            if gap != 1 or share != 1:
                # Where values mostly lie far apart, the step is too short to be the hazard's unit.
                exposure = share * max(gap, 0.1) / max(memory[_MEAN_GAP] / settings[4], 1.0)
                # However long a gap, a change in it is no likelier than not: only the values can show one.
                odds = math.expm1(min(-exposure * math.log1p(-hazard), -math.log1p(-max(hazard, 0.5))))
                odds *= (1 - hazard) / hazard
                row[LOG_START], row[LOG_FACTOR] = math.log(odds), -math.log1p(hazard * (odds - 1))
        for at in range(5, len(settings)):
            row[_ROW_SIZE + at - 5] = settings[at]

        memory[ROWS] += 1
        if has_moved:
            _slide(moves, moved, move, spare)
            moved += 1
        if has_bent:
            _slide(bends, bent, bend, spare)
            bent += 1
            memory[_TRUST] = _trust(memory[_BENDING], seen)
        if value == value:
            memory[_MEAN_GAP] += (abs(gap) - memory[_MEAN_GAP]) / min(seen + 1, WINDOW)
            memory[_BENDING] += (has_bent - memory[_BENDING]) / min(seen + 1, 4 * WINDOW)
            recent[seen % _VALUES], memory[LAST_TIME] = value, times[step]
            seen += 1
    memory[SEEN], memory[_MOVED], memory[_BENT] = seen, moved, bent
    return rows, memory, -1


@inlined
def _trust(bending: float, seen: int) -> float:
    """How much of their size to put down to noise, where this share of the values bend."""
    return min(4 * bending + 2 / seen + 0.01, 1.0) ** 2


@inlined
def _insert(ordered: np.ndarray, last: int, value: float) -> None:
    while last and ordered[last - 1] > value:
        ordered[last] = ordered[last - 1]
        last -= 1
    ordered[last] = value


@inlined
def _slide(window: np.ndarray, count: int, value: float, spare: np.ndarray) -> None:
    """Add to a window that has been given `count` values, in place of the oldest once it is full."""
    size, oldest = min(count, WINDOW - 1), window[count % WINDOW]
    # Neither loop branches on the values, so both are vectorised.
    for at in range(WINDOW, 2 * WINDOW - 1):
        here, above = window[at], window[at + 1]
        spare[at - WINDOW + 1] = above if count >= WINDOW and here >= oldest else here
    spare[0], spare[size + 1] = 0.0, math.inf
    for at in range(size + 1):
        window[WINDOW + at] = max(spare[at], min(spare[at + 1], value))
    window[count % WINDOW] = value
