"""Whether what looks like a change on a stream is a turn of a season that the model has yet to learn.

With a flat prior on the season's shape, all that the values can say is in their differences from a period earlier.
A turn recurs, and leaves no step in those. Where there is no earlier cycle, the next one has to tell.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from quivers.changepoint.history import Blocks
from quivers.changepoint.humps import median
from quivers.changepoint.noise import Noise

# Each side of a change is judged on at most this many values, and the earlier one on at least this many.
_MOST, _FEWEST = 512, 16
# A step is clear at this many standard errors.
_CLEAR = 3.0
# A turn may come this share of the period early or late.
_JITTER = 0.01
# An unseen season may take a column this many ranges or times beyond its values: beside a shorter one, and without.
_REACH, _FIRST_REACH = 3.0, 100.0
# Changes keep a rhythm if this many in a row came as long after an earlier one. So many last changes are compared.
_BEATS, REMEMBERED = 4, 32


class Doubt(NamedTuple):
    """An alarm that is judged again at the time `due`, on the values before `stop`, against those `lag` steps earlier.

    `starts` has for each column where its earlier segment began, or −1 if the change left it alone. A `lag` of 0
    is for one that waits to be borne out.
    """

    index: int  # type: ignore[assignment]
    stop: int
    due: float
    lag: float
    probability: float
    starts: tuple[int, ...]


class Comparison(NamedTuple):
    """A change beside the same stretch of another cycle, on the model's scale."""

    # How far the values stepped from their line.
    step: float
    # Of this cycle less the other: its level before the change, its step, and the standard error of that.
    offset: float
    excess: float
    error: float
    # The logarithm of what the noise was multiplied by, in this cycle and in the other.
    spreads: tuple[float, float]

    @property
    def recurs(self) -> bool:
        here, there = self.spreads
        if abs(self.step) > _CLEAR * self.error:
            return abs(self.excess) < max(abs(self.step), abs(self.step - self.excess)) / 2
        return abs(here) > math.log(1.5) and abs(here - there) < abs(here) / 2 and not self.has_stepped

    @property
    def has_stepped(self) -> bool:
        return abs(self.excess) > _CLEAR * self.error

    @property
    def differs(self) -> bool:
        return not self.recurs and (self.has_stepped or abs(self.spreads[0] - self.spreads[1]) > math.log(3))

    @property
    def has_returned(self) -> bool:
        """A season comes back to where it was, and a staircase does not."""
        return abs(self.offset) < max(abs(self.step) / 2, _CLEAR * self.error)

    @property
    def has_lasted(self) -> bool:
        """Against the next cycle: whether that sets out from where the change led."""
        return self.has_stepped and not self.recurs and -self.offset / self.excess > 0.5


class Stretch:
    """One column about a change. `edges` are the lines of the change before, of this one, and after the last.

    `turns` are the times of other changes.
    """

    def __init__(
        self,
        lines: np.ndarray,
        blocks: Sequence[Blocks],
        column: int,
        noise: Noise,
        edges: tuple[int, int, int],
        turns: Sequence[float],
    ) -> None:
        self._lines, self._blocks, self._column, self._noise, self._turns = lines, blocks, column, noise, turns
        (start, at, stop), self._readings = edges, noise.active(lines[:, 1 + column], lines[:, 0])
        present = np.flatnonzero(self._readings[:stop] == self._readings[:stop])
        first, split = np.searchsorted(present, [start, at]).tolist()
        self._after = present[split : split + _MOST]
        count = max(min(max(8 * len(self._after), _FEWEST), _MOST, split - first), 3)
        self._before = present[max(split - count, 0) : split]

    def against(self, lag: float, must_return: bool = False) -> Comparison | None:
        """With the values `lag` steps earlier, if there are any. A turn may have to start where it did then."""
        if len(self._before) < 3 or not len(self._after):
            return None
        # Each side must have been one segment in an earlier cycle too.
        rows, at = np.append(self._before, self._after), len(self._before)
        cuts = self._lines[rows, 0].searchsorted(np.add(self._turns if lag > 0 else (), lag))
        first, stop = cuts[cuts <= at - 3].max(initial=0), cuts[cuts >= at + 3].min(initial=len(rows))
        rows, is_after = rows[first:stop], np.arange(first, stop) >= at
        times, found = self._lines[rows, 0], None
        values = self._noise.to_model(self._readings[rows], times)
        known, readings, width = self._lines[:, 0], self._readings, 1
        for blocks in self._blocks:
            if times[0] - lag < known[0] and len(blocks.means):
                known, readings, width = blocks.times, blocks.means[:, self._column], blocks.width
        within = width + 3 * median(np.diff(times))
        # The other cycle is read at the same phases, and then with its turn anywhere between two.
        for slack in (0.0, max(_JITTER * abs(lag), width)):
            wanted = times - lag + np.where(is_after, slack, -slack)
            others = self._read(known, readings, wanted, within)
            has = others == others
            if np.count_nonzero(has & ~is_after) >= 3 and (has & is_after).any():
                comparison = _compare(times[has], values[has], others[has], is_after[has])
                if comparison.recurs or (must_return and not comparison.has_returned):
                    return comparison
                found = found if slack else comparison
        return found

    def _read(self, known: np.ndarray, readings: np.ndarray, wanted: np.ndarray, within: float) -> np.ndarray:
        """The nearest value to each time, or NaN."""
        near = slice(*np.searchsorted(known, [wanted[0] - within, wanted[-1] + within]))
        present = near.start + np.flatnonzero(readings[near] == readings[near])
        if not len(present):
            return np.full(len(wanted), np.nan)
        rows = present[np.searchsorted((known[present[1:]] + known[present[:-1]]) / 2, wanted)]
        is_known = (np.abs(known[rows] - wanted) <= within) & (wanted > known[0] - 1)
        return np.where(is_known, self._noise.to_model(readings[rows], known[rows]), np.nan)

    def is_within_reach(self, has_season: bool) -> bool:
        """Whether a season that has not been seen could have led here."""
        if not len(self._before) or not len(self._after):
            return True
        low, high = np.nanquantile(self._readings[: self._after[0]], [0.02, 0.98]).tolist()
        level, reach = _centre(self._readings[self._after]), _REACH if has_season else _FIRST_REACH
        if low > 0 >= level and has_season:  # An outage cannot wait for a week.
            return False
        is_near = low - reach * (high - low) <= level <= high + reach * (high - low)
        return is_near or low / reach <= level <= high * reach or not (has_season or low < high)


def _compare(times: np.ndarray, values: np.ndarray, others: np.ndarray, is_after: np.ndarray) -> Comparison:
    count = np.count_nonzero(~is_after)
    early, late = slice(count // 2), slice(count // 2, count)
    spacing = max(times[late].mean() - times[early].mean(), 1.0)
    line = (_centre(values[late]) - _centre(values[early])) / spacing * times
    step = _centre((values - line)[count:]) - _centre((values - line)[:count])
    before, after = np.split(values - others, [count])
    offset = _centre(before)
    error = _spread(before - offset) * math.sqrt(1 / count + 1 / len(after))
    spreads = [0.0, 0.0]
    for at, moves in enumerate((np.diff(values), np.diff(others)) if len(after) > 3 else ()):
        spreads[at] = math.log((_spread(moves[count:]) + 1e-150) / (_spread(moves[: count - 1]) + 1e-150))
    return Comparison(step, offset, _centre(after) - offset, error, (spreads[0], spreads[1]))


def _centre(values: np.ndarray) -> float:
    """A trimmed mean."""
    cut = (len(values) + 2) // 5
    return float(np.sort(values)[cut : len(values) - cut].sum()) / (len(values) - 2 * cut)


def _spread(errors: np.ndarray) -> float:
    """A standard deviation that a wild value does not sway."""
    sizes = np.sort(np.abs(errors))
    return 1.3 * float(np.minimum(sizes, sizes[len(sizes) * 7 // 8 - (len(sizes) > 2)]).sum()) / len(sizes)


def rhythms(times: Sequence[float]) -> list[float]:
    """The lags at which the last changes, which came at these times, have each repeated an earlier one."""
    found = []
    for back in range(1, len(times) - _BEATS + 1):
        lags = [times[at] - times[at - back] for at in range(-_BEATS, 0)]
        # Over many changes, the jitter alone would let any of them match by chance.
        if min(lags) > 2 and max(lags) - min(lags) <= 2 + min(2 * _JITTER, 0.1 / back) * lags[-1]:
            found.append(lags[-1])
    return found[:4]
