"""Hours in which a column is idle in every cycle, as a shop is at night. Its readings then say nothing of its level."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from quivers.changepoint.periods import LEAST_CYCLES, likeliest_period
from quivers.changepoint.seasons import Periods

# Readings are idle below this share of a busy one: while the hours are learnt, and within those hours.
_IDLE, _STRAY = 0.02, 0.1
# A phase is idle if this share of its readings are.
_ALWAYS = 0.9
# Such phases must hold this share of the idle readings, and the other phases be idle at most so often.
_EXPLAINED, _OTHERWISE = 0.6, 1 / 3
_FEWEST = 12


class Idle(NamedTuple):
    """Within these `phases` of the period, readings nearer to 0 than `limit` are missing."""

    period: float
    limit: float
    phases: tuple[int, ...]

    def covers(self, times: np.ndarray) -> np.ndarray:
        return np.isin(_phases(times, self.period), self.phases, kind="table")

    def without(self, readings: np.ndarray, times: np.ndarray) -> np.ndarray:
        return np.where(self.covers(times) & (np.abs(readings) <= self.limit), np.nan, readings)


def _phases(times: np.ndarray, period: float) -> np.ndarray:
    return ((times + 0.5) % period).astype(np.int64)


def find_idle(readings: np.ndarray, times: np.ndarray, periods: Periods) -> Idle | None:
    """Among the periods that are known, the one that the readings suggest, and seven times that."""
    if np.count_nonzero(readings == 0) < _FEWEST or not (readings > 0).any() or (readings < 0).any():
        return None
    busy = float(np.quantile(readings[readings > 0], 0.9))
    # An outage, or the time before a start, is no part of the cycle.
    first, last = np.flatnonzero(readings > _IDLE * busy)[[0, -1]].tolist()
    is_kept = (readings == readings) & (np.arange(len(readings)) >= first) & (np.arange(len(readings)) <= last)
    span = times[-1] - times[0] + 1
    is_idle, times = readings[is_kept] <= _IDLE * busy, times[is_kept]
    found = [likeliest_period(1.0 * is_idle, times) or math.inf] * periods.search
    best, most = None, max(_EXPLAINED * np.count_nonzero(is_idle), _FEWEST)
    for period in sorted({*periods.given, *periods.natural, *found, *(7 * each for each in found)}):
        if span < LEAST_CYCLES * period or period > len(readings):
            break
        phases = _phases(times, period)
        counts = np.bincount(phases, minlength=math.ceil(period))
        is_closed = np.bincount(phases, is_idle, len(counts)) >= _ALWAYS * counts.clip(1)
        others = is_idle[~is_closed[phases]]
        # A longer period has more phases to be idle by chance, so it must explain clearly more.
        if (explained := len(phases) - len(others)) > most and others.sum() < _OTHERWISE * len(others):
            best, most = Idle(period, _STRAY * busy, tuple(np.flatnonzero(is_closed).tolist())), 1.05 * explained
    return best
