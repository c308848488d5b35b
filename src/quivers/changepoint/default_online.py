"""The default model on a stream.

Now and then it learns each column's noise again from the recent history, as `segment` would. Where that has changed,
the column's filter starts again on the last values. When it does so depends only on the values, so `run` and `update`
agree, and so does a restored detector.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.changepoint.compiled import scales
from quivers.changepoint.compiled.columns import raise_alarms
from quivers.changepoint.compiled.run_lengths import PAGE, RESULT, TRACE
from quivers.changepoint.contrasts import APART, Contrasts, shift_size
from quivers.changepoint.effects import Change, Effect
from quivers.changepoint.filter import FilterState, RefusedRow, RunLengthFilter
from quivers.changepoint.hazards import HazardTable
from quivers.changepoint.noise import COMPARED, LONGEST_HOLD, Column, Learner, Noise, out_of_range
from quivers.changepoint.seasons import LEAST_CYCLES, Periods, likeliest_period
from quivers.changepoint.segments import place_of
from quivers.changepoint.series import Columns, read_stamps, read_times

# How many candidate runs each column keeps.
_RUNS = 40
# It remembers this many values, or four cycles of a season that is given, up to the second figure.
_HISTORY, _LONGEST_HISTORY = 8192, 2**20
# It learns after this many values, and then whenever its history has grown by a third, or been wholly renewed.
_FIRST_LESSON = 8
# From this many values on, the noise is known well enough to learn it less often.
_FAMILIAR = 100
# The size of a change is measured on at most this many values on each side.
_MEASURED = 2048
# Several columns are traced for about this many runs at a time.
_TRACED = 2**18
# A threshold that no probability reaches.
_NEVER = 2.0
# The stream of residuals has no lessons of its own, since each of the columns' lessons makes it anew.
_NO_LESSON = 2**62


@dataclass(frozen=True)
class ColumnState:
    noise: Noise
    memory: np.ndarray
    filter: FilterState
    # Where the last alarm that touched this column put its change.
    last_change: int


@dataclass(frozen=True)
class DefaultState:
    """`history` has a line for each of the last steps: its time, then each column's reading."""

    columns: Columns
    states: Sequence[ColumnState]
    history: np.ndarray
    position: int
    next_lesson: int
    power: float
    # What `read_stamps` keeps.
    clock: Sequence[float] = ()
    # Among correlated columns: their residuals' own stream, its alarm that is yet to be told, and the last that was.
    residual: tuple[Contrasts, DefaultState] | None = None
    hidden: tuple[int, float] | None = None
    last_hidden: int = 0


class DefaultStream:
    def __init__(self, columns: Columns, hazards: HazardTable, exact: bool, periods: Periods) -> None:
        self.columns, self._hazards, self._exact, self._periods = columns, hazards, exact, periods
        self._learner = Learner(hazards, 1 / columns.count, periods)
        self._kept = int(min(max(_HISTORY, 4 * max(periods.given, default=0)), _LONGEST_HISTORY))
        self.models = [self._learner.column(Noise(LONGEST_HOLD))] * columns.count
        self.filters = [RunLengthFilter(model, hazards, None if exact else _RUNS, _NEVER) for model in self.models]
        self._empty = self.filters[0].snapshot()
        blank = ColumnState(self.models[0].noise, np.zeros(scales.MEMORY_SIZE), self._empty, 0)
        history = np.empty((0, 1 + columns.count))
        self.restore(DefaultState(columns, [blank] * columns.count, history, 0, _FIRST_LESSON, 1 / columns.count))

    def __reduce__(self) -> tuple[Any, ...]:
        return DefaultStream, (self.columns, self._hazards, self._exact, self._periods), self.snapshot()

    def snapshot(self) -> DefaultState:
        parts = zip(self.models, self.memories, self.filters, self._last_changes, strict=True)
        states = [ColumnState(model.noise, memory, filter.snapshot(), last) for model, memory, filter, last in parts]
        residual = self._residual and (self._residual[0], self._residual[1].snapshot())
        rest = self._next_lesson, self._power, self._clock, residual, self._hidden, self._last_hidden
        return DefaultState(self.columns, states, self._history, self.position, *rest)

    def restore(self, state: DefaultState) -> None:
        self.models = [self._learner.column(each.noise) for each in state.states]
        self.memories, self._last_changes = (
            [each.memory for each in state.states],
            [each.last_change for each in state.states],
        )
        for filter, each in zip(self.filters, state.states, strict=True):
            filter.restore(each.filter)
        self._buffer, self._size = state.history, len(state.history)
        self.position, self._next_lesson, self._power = state.position, state.next_lesson, state.power
        self._clock, self._hidden, self._last_hidden = state.clock, state.hidden, state.last_hidden
        self._residual: tuple[Contrasts, DefaultStream] | None = None
        if state.residual:
            self._residual = (
                state.residual[0],
                DefaultStream(state.residual[1].columns, self._hazards, self._exact, Periods(search=False)),
            )
            self._residual[1].restore(state.residual[1])

    __setstate__ = restore

    @property
    def _history(self) -> np.ndarray:
        return self._buffer[max(self._size - self._kept, 0) : self._size]

    @property
    def time(self) -> float:
        """That of the last step."""
        return self._buffer[self._size - 1, 0] if self._size else -1.0

    def _remember(self, table: np.ndarray, times: np.ndarray) -> None:
        """No line is written twice, so a snapshot needs no copy."""
        if self._size + len(table) > len(self._buffer):
            history = self._history
            self._buffer = np.concatenate([history, np.empty((len(history) + len(table), history.shape[1]))])
            self._size = len(history)
        lines = self._buffer[self._size : self._size + len(table)]
        lines[:, 0], lines[:, 1:] = times, table
        self._size += len(table)

    def skip(self, steps: int, threshold: float) -> None:
        if steps:
            # The next time counts from this step.
            if known := self._clock[1:]:
                self._clock = (self._clock[0] + steps * known[(len(known) - 1) // 2], *known)
            self._advance(np.full((steps, self.columns.count), np.nan), read_times(None, steps, self.time), threshold)

    def update(self, value: Any, elapsed: Any, threshold: float) -> tuple[Any, list[Change]]:
        """One step's `RESULT` as a tuple, and its change if it raised an alarm."""
        table, clock = self.columns.table(value, one_step=True), self._clock
        if elapsed is None and self.columns.keys:
            elapsed, clock = read_stamps(value, self.columns, clock)
        times = np.array([self.time + 1]) if elapsed is None else read_times(elapsed, 1, self.time)
        try:
            is_routine = not self._periods.given and self.position + 1 < self._next_lesson
            results, changes = (self._filter if is_routine else self._advance)(table, times, threshold)
        except RefusedRow:
            raise out_of_range(np.nanmax(np.abs(table)), f" at step {self.position} (counting from 0)") from None
        self._clock = clock
        return results.item(), changes

    def run(self, values: Any, elapsed: Any, threshold: float) -> tuple[np.ndarray, list[Change]]:
        table, before = self.columns.table(values), self.snapshot()
        elapsed, clock = read_stamps(values, self.columns, self._clock) if elapsed is None else (elapsed, self._clock)
        times, self._clock = read_times(elapsed, len(table), self.time), clock
        try:
            return self._advance(table, times, threshold)
        except BaseException as error:
            done = self.position - before.position
            self.restore(before)
            if isinstance(error, RefusedRow):
                row = done + error.row
                raise out_of_range(np.nanmax(np.abs(table[row])), place_of(values, row)) from None
            raise

    def _advance(self, table: np.ndarray, times: np.ndarray, threshold: float) -> tuple[np.ndarray, list[Change]]:
        results, changes, done = [], [], 0
        while done < len(table):
            steps = min(len(table) - done, self._next_lesson - self.position, PAGE)
            if len(self.filters) > 1:
                runs = self.position + 2 * PAGE if self._exact else 2 * _RUNS
                steps = min(steps, max(_TRACED // (len(self.filters) * runs), 1))
            # A season that is given is learnt as soon as it can be. Until the first is, it could pass for changes.
            waiting = [LEAST_CYCLES * period for period in self._periods.given if self.time < LEAST_CYCLES * period]
            if waiting:
                steps = min(steps, int(np.searchsorted(times[done:], waiting[0])) + 1)
            is_quiet = bool(waiting) and len(waiting) == len(self._periods.given)
            result, found = self._filter(
                table[done : done + steps], times[done : done + steps], _NEVER if is_quiet else threshold
            )
            results.append(result)
            changes += found
            done += steps
            if self.position == self._next_lesson or (waiting and self.time >= waiting[0]):
                self.learn()
        return results[0] if len(results) == 1 else np.concatenate(results), changes

    def _filter(self, table: np.ndarray, times: np.ndarray, threshold: float) -> tuple[np.ndarray, list[Change]]:
        tracked = [model.rows(table[:, at], times, self.memories[at]) for at, model in enumerate(self.models)]
        self.memories = [memory for _, memory in tracked]
        if len(tracked) == 1:
            self.filters[0].set(threshold=threshold)
            results, touched = self.filters[0].run(tracked[0][0]), None
        else:
            results, touched = self._filter_together([rows for rows, _ in tracked], threshold)
        self._remember(table, times)
        self.position += len(table)
        changes, alarms = [], (results["change"] >= 0).nonzero()[0].tolist()
        hidden: dict[int, tuple[int, float]] = {}
        if self._residual:
            contrasts, stream = self._residual
            residuals = contrasts.residuals(table, times, [model.noise for model in self.models])
            lines = enumerate(stream._filter(residuals, times, threshold)[0].tolist())
            hidden = {step: (line[2], line[3]) for step, line in lines if line[2] >= 0}
        for step in range(len(table)) if hidden or self._hidden else alarms:
            result, later, self._hidden = results[step], len(table) - 1 - step, hidden.get(step, self._hidden)
            if result["change"] < 0:
                if change := self._reveal(later):
                    result["change"], result["probability"] = change.index, change.probability
                    changes.append(change)
            elif self._last_hidden and abs(result["change"] - self._last_hidden) <= APART:
                result["change"], result["probability"] = -1, 0.0
            else:
                chances = results["probability"][step : step + 1] if touched is None else touched[step]
                changes.append(self._describe(result, chances, later))
        return results, changes

    def _reveal(self, later: int) -> Change | None:
        """An alarm in the residuals waits for the columns, which can say better what changed, and until it is clear."""
        if not (self._hidden and self._residual) or (age := self.position - later - self._hidden[0]) <= APART:
            return None
        (index, probability), (contrasts, stream), start = self._hidden, self._residual, max(self._last_changes)
        is_new = index > start + APART
        sizes = [shift_size(stream.effect(at, 1.0, start, index, later)) for at in range(stream.columns.count * is_new)]
        if any(sizes) or not is_new or age > 8 * APART:
            self._hidden = None
        if not any(sizes):
            return None
        column = contrasts.columns[int(np.argmax(sizes))]
        effect = self.effect(column, probability, self._last_changes[column], index, later)
        self._last_changes[column] = self._last_hidden = index
        return Change(index, probability, (effect,))

    def _filter_together(self, rows: Sequence[np.ndarray], threshold: float) -> tuple[np.ndarray, np.ndarray]:
        unsettled = np.array([Column.settling - filter["seen"] for filter in self.filters])
        quiet_until = np.array([filter["quiet_until"] for filter in self.filters])
        traces, own = zip(*(filter.trace(each) for filter, each in zip(self.filters, rows, strict=True)), strict=True)
        together = np.empty((len(rows), len(rows[0]), max(trace.shape[1] for trace in traces)), TRACE)
        for lines, trace in zip(together, traces, strict=True):
            lines[:, : trace.shape[1]] = trace
        results = np.empty(len(rows[0]), RESULT)
        results["log_predictive"] = sum(each["log_predictive"] for each in own)
        results["map_run_length"] = np.min([each["map_run_length"] for each in own], 0)
        observed = np.array([each[:, scales.VALUE] == each[:, scales.VALUE] for each in rows])
        settings = threshold, self._hazards.typical, self._power
        touched = raise_alarms(together, results, observed, unsettled, quiet_until, self.position, settings)
        for filter, until in zip(self.filters, quiet_until, strict=True):
            filter.set(quiet_until=until)
        return results, touched

    def _describe(self, result: Any, chances: np.ndarray, later: int) -> Change:
        """From the values up to the alarm, after which `later` more have been remembered."""
        index, effects = int(result["change"]), []
        for column in np.flatnonzero(chances >= min(chances.max(), 0.5)).tolist():
            effects.append(self.effect(column, float(chances[column]), self._last_changes[column], index, later))
            self._last_changes[column] = index
        return Change(index, float(result["probability"]), tuple(effects))

    def effect(self, column: int, probability: float, start: int, index: int, later: int = 0) -> Effect:
        """Of a change at `index` to a segment that began at `start`, without the `later` last values."""
        history = self._buffer[: self._size - later][-(self._kept - PAGE) :]
        first, noise = self.position - later - len(history), self.models[column].noise
        at = max(index - first, 0)
        sides = history[max(start - first, at - _MEASURED, 0) : at], history[at : at + _MEASURED]
        levels = (noise.level(history[at, 0], lines[:, 1 + column], lines[:, 0]) for lines in sides)
        return Effect(column, self.columns.name(column), probability, *levels)

    def learn(self) -> None:
        times, table = self._history[:, 0].copy(), self._history[:, 1:]
        known = np.count_nonzero((table == table).any(1))
        self._next_lesson = self.position + (self._kept if known > 0.9 * self._kept else max(math.ceil(known / 3), 3))
        # Later on, columns without seasons skip every other lesson, unless one may have come into view.
        is_spare = _FAMILIAR < known < 0.9 * self._kept and int(math.log(known, 4 / 3)) % 2 and not self._periods.given
        if is_spare and not any(model.noise.seasons or model.noise.resolution for model in self.models):
            columns = ((x[x == x], times[x == x]) for x in table.T)
            if not self._periods.search or not any(likeliest_period(*each) for each in columns):
                return
        noises = self._learn_noises(table, times)
        filters = [*self.filters, *(self._residual[1].filters if self._residual else ())]
        quiet_until, self._residual = max(filter["quiet_until"] for filter in filters), None
        if contrasts := Contrasts.of(table, times, noises):
            residuals, times = contrasts.residuals(table[-COMPARED:], times[-COMPARED:], noises), times[-COMPARED:]
            stream = DefaultStream(
                Columns(len(contrasts.columns), ()), self._hazards, self._exact, Periods(search=False)
            )
            stream._remember(residuals, times)
            stream.position, stream._next_lesson = self.position, _NO_LESSON
            stream._learn_noises(residuals, times)
            for filter in stream.filters:
                filter.set(quiet_until=max(filter["quiet_until"], quiet_until))
            self._residual = contrasts, stream

    def _learn_noises(self, table: np.ndarray, times: np.ndarray) -> list[Noise]:
        noises, self._power = self._learner.learn(table, times, COMPARED, is_stream=True)
        for column, noise in enumerate(noises):
            if noise != self.models[column].noise or self.filters[column]["position"] != self.position:
                self.models[column] = self._learner.column(noise)
                self._replay(column, table[-COMPARED:, column], times[-COMPARED:])
        return noises

    def _replay(self, column: int, readings: np.ndarray, times: np.ndarray) -> None:
        """Filter the last values again. A run that is older than they are keeps its start."""
        filter, first = self.filters[column], self.position - len(readings)
        before = filter.snapshot()
        rows, self.memories[column] = self.models[column].rows_with_hindsight(readings, times)
        filter.restore(replace(self._empty, scalars=self._empty.scalars | {"position": first}))
        filter.set(threshold=_NEVER)
        filter.run(rows)
        after = filter.snapshot()
        settled, starts = after.scalars["quiet_until"], after.starts
        if first and (older := np.count_nonzero(before.starts <= first)):
            # Those that began while the scales settled all stand for the segment that was then under way.
            starts[starts < settled] -= first - before.starts[before.runs[:older, 0].argmax()]
        kept = {
            "quiet_until": max(settled, before.scalars["quiet_until"]),
            "log_evidence": before.scalars["log_evidence"],
        }
        filter.restore(FilterState(after.scalars | kept, starts, after.runs))
