"""Which of the default model's alarms a stream tells, and when.

The filter knows only the noise that has been learnt so far. So an alarm waits while a shape, a trend or a season that
is yet to be learnt would explain it as well, and is judged again as more values come.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quivers.changepoint.contrasts import APART, Contrasts
from quivers.changepoint.drift import may_be_drift
from quivers.changepoint.effects import Change, Effect, LazyEffects
from quivers.changepoint.history import Blocks
from quivers.changepoint.noise import Noise
from quivers.changepoint.periods import LEAST_CYCLES
from quivers.changepoint.ranks import log_support
from quivers.changepoint.recurrence import REMEMBERED, Doubt, Stretch, rhythms
from quivers.changepoint.reshaping import FEWEST_CYCLES, measure, sharp_reshapings
from quivers.changepoint.seasons import Periods
from quivers.changepoint.series import Columns
from quivers.changepoint.steps import Side, levels_around

# The size of a change is measured on at most this many values on each side.
_MEASURED = 2048
# An alarm waits up to this many values to be borne out.
_PATIENCE = 512
# A season that is given may take this many cycles to be fitted, as when an outage spoils one of the first.
_AWAITED = 2 * LEAST_CYCLES


class Past(NamedTuple):
    """What a stream knows at one step. Its `lines` each have a time and the readings, and end before `position`."""

    lines: np.ndarray
    blocks: Sequence[Blocks]
    position: int
    columns: Columns
    noises: Sequence[Noise]
    periods: Periods
    hazard: float
    threshold: float
    # The times of the last changes.
    turns: Sequence[float]

    @property
    def now(self) -> float:
        return self.lines.item(-1, 0)

    def line(self, index: int) -> int:
        """That of a step, or the first if it has been forgotten."""
        return max(index - self.position + len(self.lines), 0)

    def time(self, index: int) -> float:
        return self.lines.item(self.line(index), 0)

    def _side(self, column: int, start: int, stop: int) -> Side:
        """The readings of these steps that are not missing."""
        lines = self.lines[self.line(start) : self.line(stop)]
        is_present = lines[:, 1 + column] == lines[:, 1 + column]
        return lines[is_present, 1 + column], lines[is_present, 0]

    def _last_known(self, column: int, start: int, stop: int) -> Side:
        """Where a gap has outlasted the lines, the means of blocks stand in for the readings before it."""
        readings, times = self._side(column, start, stop)
        for blocks in self.blocks if (forgotten := self.position - len(self.lines) - start) > 0 else ():
            if len(readings) < 2:
                means, first, half = blocks.means[:, column], self.lines[0, 0], blocks.width / 2
                rows = (means == means) & (blocks.times - half >= first - forgotten - 1) & (blocks.times < first + half)
                readings, times = (means[rows], blocks.times[rows]) if rows.any() else (readings, times)
        return readings[-_MEASURED:], times[-_MEASURED:]

    def effect(self, column: int, probability: float, start: int, index: int, stop: int = 0, until: int = 0) -> Effect:
        """Of the values from `index` to any `stop`, against those from `start` to `until` or else to `index`."""
        readings, times = (each[:_MEASURED] for each in self._side(column, index, stop or self.position))
        sides = self.noises[column].adjusted_around(self._last_known(column, start, until or index), (readings, times))
        return Effect(column, self.columns.name(column), probability, *levels_around(self.time(index), *sides))

    def change(self, index: int, probability: float, parts: Sequence[tuple[int, float, int]], stop: int = 0) -> Change:
        """`parts` has each column that it touched, the probability of that, and where its earlier segment began."""
        return Change(index, probability, LazyEffects(lambda: [self.effect(*each, index, stop) for each in parts]))

    def bears_out(self, column: int, start: int, index: int) -> bool:
        before, after = self._last_known(column, start, index), self._side(column, index, self.position)
        readings, times = map(np.concatenate, zip(before, after, strict=True))
        sides = self.noises[column], readings, times, len(before[0])
        return not may_be_drift(*sides, self.hazard, self.threshold) and log_support(*sides, is_stream=True) >= 0

    def stretch(self, column: int, edges: tuple[int, int, int]) -> Stretch:
        start, at, stop = map(self.line, edges)
        return Stretch(self.lines, self.blocks, column, self.noises[column], (start, at, stop), self.turns)

    def explaining_lag(self, column: int, edges: tuple[int, int, int], beats: Sequence[float], above: float) -> float:
        """The period at which a change has been seen before, or minus one at which it may be seen again, or 0.

        Only periods `above` some length count.
        """
        given, fitted = self.periods.given, self.noises[column].periods
        # Without a calendar, the shortest season may be a day.
        natural = self.periods.natural or ([7 * min(fitted)] if fitted and self.periods.search else [])
        time = self.time(edges[1])
        known = (*given, *fitted, *(lag for lag in natural if lag < time))
        lags = sorted(x for x in {*beats, *known} if x > above)
        if not lags:
            return 0.0
        stretch, unseen = self.stretch(column, edges), 0.0
        for lag in lags:
            is_awaited = lag in given and lag not in fitted and time < _AWAITED * lag
            is_known = lag in given or lag in fitted
            if (comparison := stretch.against(lag, must_return=not is_known)) is None:
                unseen = lag if is_awaited else unseen
                continue
            if (comparison.recurs and (is_known or comparison.has_returned)) or (is_awaited and not comparison.differs):
                return lag
        return -unseen if unseen and stretch.is_within_reach(has_season=time > given[0]) else 0.0


@dataclass
class Alarms:
    """`last_changes` has for each column where the last alarm that touched it put its change."""

    last_changes: tuple[int, ...]
    # The times of the last changes, told or not, and the alarms that wait, the soonest due first.
    turns: tuple[float, ...] = ()
    doubts: tuple[Doubt, ...] = ()
    # Among correlated columns: their residuals' alarm that is yet to be told, and the last that was.
    hidden: tuple[int, float] | None = None
    last_hidden: int = 0

    def _note(self, column: int, index: int) -> None:
        self.last_changes = (*self.last_changes[:column], index, *self.last_changes[column + 1 :])

    def _wait(self, alarm: Doubt, due: float, lag: float, starts: Mapping[int, int]) -> None:
        each = tuple(starts.get(column, -1) for column in range(len(self.last_changes)))
        doubts = *self.doubts, alarm._replace(due=due, lag=lag, starts=each)
        self.doubts = tuple(sorted(doubts, key=lambda doubt: doubt.due))

    def judge(self, past: Past, index: int, probability: float, chances: np.ndarray) -> Change | None:
        """An alarm's change in the columns where it is no turn of a season, once it is borne out."""
        columns = np.flatnonzero(chances >= min(chances.max(), 0.5)).tolist()
        starts = {column: self.last_changes[column] for column in columns}
        if {*starts.values()} == {index}:  # It has been told as a change in a season's shape.
            return None
        age, time = len(past.lines) - past.line(index), past.time(index)
        alarm = Doubt(index, past.position, 0.0, 0.0, probability, ())
        if len(columns) == 1 and not past.bears_out(columns[0], starts[columns[0]], index):
            self.doubts = tuple(each for each in self.doubts if each.lag)
            if age < _PATIENCE:
                self._wait(alarm, past.now + (past.now - time) / 8, 0.0, starts)
            return None
        self.turns = (*self.turns, time)[-REMEMBERED:]
        beats = rhythms(self.turns) if past.periods.search else []
        parts, doubted = [], dict[float, dict[int, int]]()
        for column, start in starts.items():
            self._note(column, index)
            if lag := past.explaining_lag(column, (start, index, past.position), beats, 0.0):
                doubted.setdefault(lag, {})[column] = start
            else:
                parts.append((column, float(chances[column]), start))
        # A second look at an earlier alarm would now take this one in.
        self.doubts = tuple(each for each in self.doubts if each.lag < 0)[-REMEMBERED:]
        for lag, own in doubted.items() if not parts else ():
            looked = max(2 * age, 8) if lag < 0 else 4 * age + 4
            due = time + (past.now - time + 1) * looked / age - min(lag, 0.0)
            self._wait(alarm._replace(stop=index + looked), due, lag, own)
        return past.change(index, probability, parts) if parts else None

    def reconsider(self, past: Past) -> Change | None:
        """The first doubt, if it is due and the values have since shown that no season or noise explains it."""
        if not self.doubts or self.doubts[0].due > past.now:
            return None
        doubt, self.doubts = self.doubts[0], self.doubts[1:]
        if not doubt.lag:
            chances = np.where(np.array(doubt.starts) < 0, 0.0, doubt.probability)
            is_new = not self.last_hidden or doubt.index > self.last_hidden + APART
            return self.judge(past, doubt.index, doubt.probability, chances) if is_new else None
        parts, doubted = [], dict[float, dict[int, int]]()
        for column, start in enumerate(doubt.starts):
            edges = start, doubt.index, doubt.stop
            found = start >= 0 and past.stretch(column, edges).against(doubt.lag)
            if not (found and (found.has_lasted if doubt.lag < 0 else found.differs)):
                continue
            # What is no turn of the day may yet be one of the week.
            if doubt.lag > 0 and (lag := past.explaining_lag(column, edges, (), doubt.lag)):
                doubted.setdefault(lag, {})[column] = start
            else:
                parts.append((column, doubt.probability, start))
        for lag, own in doubted.items() if not parts else ():
            self._wait(doubt, past.now - min(lag, 0.0), lag, own)
        return past.change(doubt.index, doubt.probability, parts, doubt.stop) if parts else None

    def reshape(self, past: Past) -> Change | None:
        """A change in a season's shape that a lesson has found, unless it raised an alarm when it first showed."""
        effects, index, times, first = [], 0, past.lines[:, 0], past.position - len(past.lines)
        for column, noise in enumerate(past.noises):
            for season, reshaping in sharp_reshapings(noise)[-1:]:
                start, at = past.line(self.last_changes[column]), int(times.searchsorted(reshaping.stop))
                # Among several columns, a turn that is merely near may be another's.
                turns = [time for time in self.turns if len(past.noises) == 1 or time == reshaping.stop]
                cycles = (np.array([*turns, times[start]]) - reshaping.stop) / season.period
                is_new = at and cycles[-1] < FEWEST_CYCLES and not (np.abs(cycles) < 0.9).any()
                named, side = (column, past.columns.name(column)), (past.lines[:, 1 + column], times)
                is_new = is_new and reshaping.probability >= past.threshold
                if is_new and (effect := measure(named, noise, (season, reshaping), side)):
                    effects.append(effect)
                    self._note(column, index := first + at)
        if not effects:
            return None
        self.turns = (*self.turns, past.time(index))[-REMEMBERED:]
        return Change(index, max(each.probability for each in effects), tuple(effects))

    def reveal(self, past: Past, contrasts: Contrasts, residuals: Past) -> Change | None:
        """An alarm in the residuals waits for the columns, which can say better what changed, and until it is clear."""
        if not self.hidden or (age := past.position - self.hidden[0]) <= APART:
            return None
        (index, probability), start, parts = self.hidden, max(self.last_changes), []
        if index <= start + APART:
            self.hidden = None
            return None
        blamed = contrasts.blame([residuals.effect(at, 1.0, start, index) for at in range(residuals.columns.count)])
        if blamed or age > 8 * APART:
            self.hidden = None
        for column, share in blamed.items():
            parts.append((column, probability * share, self.last_changes[column]))
            self._note(column, index)
            self.last_hidden = index
        return past.change(index, probability, parts) if parts else None

    def withdraw(self, column: int) -> int | None:
        """Drop the alarm that waits to be borne out in a column, if any, and give from where it may be raised again."""
        for doubt in self.doubts:
            if not doubt.lag and doubt.starts[column] >= 0:
                self.doubts = tuple(each for each in self.doubts if each is not doubt)
                return (doubt.starts[column] + doubt.index + 1) // 2
        return None
