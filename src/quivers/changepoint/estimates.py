"""Quick estimates from a column's values alone, which propose the parts of its noise or rule them out."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from quivers.changepoint.compiled import scales
from quivers.changepoint.humps import median
from quivers.changepoint.season import Season
from quivers.changepoint.trend import Trend, Trends

# Readings that stay equal for longer than this are a segment, unless very many do.
LONGEST_HOLD = 15
# With this many moves, readings show for themselves whether they are rounded or repeated.
_FEW_MOVES = 7
# A column moves smoothly where this many moves in a row mostly go one way.
_STRIDE = 10
# The trend within a working day.
DAILY = Trend(0.06)


def held_readings(values: np.ndarray, is_stream: bool) -> int:
    """How many equal readings in a row are one reading, as when a gauge is read more often than it is refreshed."""
    if len(values) >= 8 and not np.count_nonzero(values[1:] == values[:-1]):
        return 1
    starts = np.flatnonzero(np.diff(values, prepend=np.nan))
    lengths, distinct = np.diff(starts, append=len(values)), values[starts]
    if len(lengths) < 8:  # A stream may yet show which it is.
        may_repeat = is_stream and lengths.max(initial=0) <= LONGEST_HOLD and (lengths[1:-1] > 1).all()
        return LONGEST_HOLD if may_repeat else 1
    shortest, typical = lengths[1:-1].min(), median(lengths)
    if typical > LONGEST_HOLD:
        return int(shortest) if len(lengths) >= 30 and typical <= shortest + 1 else 1
    # Counts and rounded values are equal by chance, and then they also come back to the value before.
    is_stale = np.mean(lengths > 1) > 0.25 and np.mean(distinct[2:] == distinct[:-2]) < 0.1
    return int(8 * typical + 8) if is_stale else int(shortest)


def atom_width(values: np.ndarray) -> float:
    """Where most readings are one number, such as 0, and scattered others are not rounded: a spread to give it.

    Without one, a segment would grow surer of that number with every value, and no new segment could rival it.
    """
    if np.count_nonzero(values[1:] == values[:-1]) <= len(values) / 4:
        return 0.0
    distances = np.abs(values - median(values))
    others = distances[distances > 0]
    is_scattered = np.count_nonzero(np.diff(distances > 0)) > max(len(others) / 2, 4)
    is_atom = is_scattered and len(values) / 2 > len(others) and len(np.unique(others)) > 0.75 * len(others)
    return max(median(others) / 20, scales.SMALLEST) if is_atom else 0.0


def exact_width(values: np.ndarray) -> float:
    """Where readings stand still between a few steps, as a count of instructions does: a spread to give them.

    Rounded noise moves about as often as it would in any other order. These move at most a third as often.
    """
    moves = np.abs(np.diff(values))
    if not 0 < np.count_nonzero(moves) < _FEW_MOVES:
        return 0.0
    counts = np.unique(values, return_counts=True)[1]
    is_exact = 3 * np.count_nonzero(moves) <= len(values) - counts @ counts / len(values)
    return max(float(moves[moves > 0].min()) / 100, scales.SMALLEST) if is_exact else 0.0


def smooth_resolution(values: np.ndarray, trends: Trends) -> float:
    """A variance below which changes do not count, in a column that moves smoothly and far.

    It is what lasts of the best trend's errors, and at most the variance of the steps of a random walk which would
    stray less than half as far. Jumps and noise add nothing to it.
    """
    moves = np.diff(values)
    if len(moves) < 2 * _STRIDE:
        return 0.0
    blocks = (moves - median(moves))[len(moves) % _STRIDE :].reshape(-1, _STRIDE)
    net, sizes = blocks.sum(1), np.abs(blocks)
    net[(np.abs(net) <= 0.6 * sizes.sum(1)) | (np.abs(net) < 2 * sizes.max(1))] = 0.0
    if not net.any():
        return 0.0
    variance = float((net - net.mean()).cumsum().var()) / len(values)
    lasting = max((trend.gain * sd**2 for trend, sd in trends if trend.momentum), default=0.0)
    return min(variance, lasting)


def sd_between_steps(values: np.ndarray) -> float:
    """That of white noise with the same moves, apart from the large ones, or 0 if they are too few."""
    moves = np.abs(np.diff(values))
    moves = moves[moves < 3 * math.sqrt(2) / scales.MEDIAN_MOVE * median(moves)]
    # Normal errors within three standard deviations have 0.973 of their variance.
    return math.sqrt(moves @ moves / len(moves) / 2 / 0.973) if len(moves) >= 8 else 0.0


def takes_turns(values: np.ndarray) -> bool:
    """Values that only cross their mean once or twice have stepped, and show no hump."""
    return bool(np.count_nonzero(np.diff(values > values.sum() / len(values))) > 2)


def is_autocorrelated(values: np.ndarray) -> bool:
    sides = values > median(values)
    return bool(np.count_nonzero(sides[1:] == sides[:-1]) > 0.52 * (len(sides) - 1))


def overnight_factor(values: np.ndarray, times: np.ndarray) -> float:
    """What must multiply the gaps for a slow drift to explain the moves across them."""
    squares, gaps = np.diff(values) ** 2, np.diff(times) - 1
    if not 4 <= np.count_nonzero(gaps > 0) <= len(gaps) / 2 or not (within := median(squares[gaps <= 0])):
        return 1.0
    return min(2 * (median(squares[gaps > 0]) / within - 1) / DAILY.variances[1] / median(gaps[gaps > 0]), 1e8)


def multiplies(seasons: Sequence[Season], values: np.ndarray) -> bool:
    """Whether any multiplies the level: the values are counts, or their noise grows as that of counts does."""
    return bool(seasons) and (not (values % 1).any() or any(map(_noise_grows_with, seasons)))


def _noise_grows_with(season: Season) -> bool:
    profile, spread = (each - each.mean() for each in (season.profile, season.spread))
    return bool(profile @ spread > 0.8 * np.linalg.norm(profile) * np.linalg.norm(spread))
