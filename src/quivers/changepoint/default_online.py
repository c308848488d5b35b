"""The default model on a stream.

Now and then it learns each column's noise again from the recent history, as `segment` would. Where that has changed,
the column's filter starts again on the last values. When it does so depends only on the values, so `run` and `update`
agree, and so does a restored detector.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quivers.changepoint.alarms import Alarms, Past
from quivers.changepoint.compiled import scales
from quivers.changepoint.compiled.columns import raise_alarms
from quivers.changepoint.compiled.run_lengths import PAGE, RESULT, TRACE
from quivers.changepoint.contrasts import APART, Contrasts
from quivers.changepoint.effects import Change
from quivers.changepoint.estimates import LONGEST_HOLD
from quivers.changepoint.filter import FilterState, RefusedRow, RunLengthFilter
from quivers.changepoint.hazards import DEFAULT_LENGTH, HazardTable
from quivers.changepoint.history import Blocks, History, Replicates
from quivers.changepoint.humps import is_white
from quivers.changepoint.learning import COMPARED, Learner
from quivers.changepoint.noise import Column, Noise, out_of_range
from quivers.changepoint.periods import LEAST_CYCLES, likeliest_period
from quivers.changepoint.reshaping import WATCHED_CYCLES, signs_of_reshaping
from quivers.changepoint.seasons import FORESEEN, FOUND, Periods, fits_within
from quivers.changepoint.segments import place_of
from quivers.changepoint.series import Columns, natural_periods, read_stamps, read_times

# How many candidate runs each column keeps, and how many while noises are compared.
_RUNS, _COMPARING_RUNS = 24, 6
# It remembers this many values, or four cycles of a season that is given, up to the second figure.
_HISTORY, _LONGEST_HISTORY = 8192, 2**20
# It may learn after this many values, and then whenever its history has grown by a third, or been wholly renewed.
_FIRST_LESSON = 8
# From this many values on, the noise is known well enough to learn it less often.
_FAMILIAR = 100
# A column that has been missing for about this many steps keeps its noise until it is familiar again.
_GAP = COMPARED // 2
# While all is calm, it takes one in so many of those lessons: before that or among correlated columns, and after.
_CALM = 2, 3
# After this many cycles, a season's forecast holds until a later lesson: if its period is whole, and if not.
_KNOWN_CYCLES = 10, 20
# An alarm is for a change within this many last steps. Runs that are all far older forecast nearly alike, so the hazard
# and the least error in the model would in time make a change among them certain.
_HORIZON = COMPARED
# Several columns are traced for about this many runs at a time.
_TRACED = 2**18
# The noises that need no lesson while the values are white, and the changes that it takes to make a season.
_WHITE, _FEWEST_TURNS = (Noise(), Noise(LONGEST_HOLD)), 3
# The default hazard counts at most this many steps for the mean gap. The first times may suggest too short a step.
_SPARSE = 2.0
# A threshold that no probability reaches.
_NEVER = 2.0
# The stream of residuals has no lessons of its own, since each of the columns' lessons makes it anew.
_NO_LESSON = 2**62


@dataclass(frozen=True)
class ColumnState:
    noise: Noise
    memory: np.ndarray
    filter: FilterState


@dataclass(frozen=True)
class DefaultState:
    """`history` has a line for each of the last steps: its time, then each column's reading."""

    columns: Columns
    states: Sequence[ColumnState]
    history: np.ndarray
    position: int
    next_lesson: int
    power: float
    alarms: Alarms
    # What `read_stamps` keeps.
    clock: Sequence[float] = ()
    # Among correlated columns: their residuals' own stream.
    residual: tuple[Contrasts, DefaultState] | None = None
    blocks: Sequence[Blocks] = ()
    # `position` does not count the lines that these hold.
    replicates: Replicates | None = None


class DefaultStream:
    def __init__(self, columns: Columns, hazards: HazardTable, exact: bool, periods: Periods) -> None:
        self.columns, self._hazards, self._exact, self._periods = columns, hazards, exact, periods
        is_chosen = not (hazards.is_constant and math.isclose(hazards.typical * DEFAULT_LENGTH, 1))
        self._learner = Learner(
            hazards, is_chosen, 1 / columns.count, periods, _COMPARING_RUNS, math.inf if is_chosen else _SPARSE
        )
        self._kept = int(min(max(_HISTORY, 4 * max(periods.given, default=0)), _LONGEST_HISTORY))
        self.models = [self._learner.column(Noise(LONGEST_HOLD))] * columns.count
        self.filters = [RunLengthFilter(model, hazards, None if exact else _RUNS, _NEVER) for model in self.models]
        for filter in self.filters:
            filter.set(horizon=_HORIZON)
        self._empty = self.filters[0].snapshot()
        blank = ColumnState(self.models[0].noise, np.zeros(scales.MEMORY_SIZE), self._empty)
        history, alarms, self._threshold = np.empty((0, 1 + columns.count)), Alarms((0,) * columns.count), _NEVER
        self.restore(
            DefaultState(columns, [blank] * columns.count, history, 0, _FIRST_LESSON, 1 / columns.count, alarms)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return DefaultStream, (self.columns, self._hazards, self._exact, self._periods), self.snapshot()

    def snapshot(self) -> DefaultState:
        parts = zip(self.models, self.memories, self.filters, strict=True)
        states = [ColumnState(model.noise, memory, filter.snapshot()) for model, memory, filter in parts]
        residual = self._residual and (self._residual[0], self._residual[1].snapshot())
        rest = self._next_lesson, self._power, replace(self.alarms), self._clock, residual, self._history.blocks
        return DefaultState(self.columns, states, self._history.lines(), self._filtered, *rest, self._replicates)

    def restore(self, state: DefaultState) -> None:
        self.models = [self._learner.column(each.noise) for each in state.states]
        self.memories = [each.memory for each in state.states]
        for filter, each in zip(self.filters, state.states, strict=True):
            filter.restore(each.filter)
        self._history = History(self._kept, state.history, state.blocks)
        self._replicates = state.replicates or Replicates(state.history[:0], count=1 if state.position else -1)
        self._filtered, self._next_lesson, self._power = state.position, state.next_lesson, state.power
        self._clock, self.alarms = state.clock, replace(state.alarms)
        self._residual: tuple[Contrasts, DefaultStream] | None = None
        if state.residual:
            self._residual = (
                state.residual[0],
                DefaultStream(state.residual[1].columns, self._hazards, self._exact, Periods(search=False)),
            )
            self._residual[1].restore(state.residual[1])

    __setstate__ = restore

    @property
    def position(self) -> int:
        return self._filtered + len(self._replicates.held)

    @property
    def time(self) -> float:
        """That of the last step."""
        held = self._replicates.held
        return held.item(-1, 0) if len(held) else self._history.time

    @property
    def _natural(self) -> tuple[float, ...]:
        return (self._periods.natural or natural_periods(self._clock)) if self._periods.search else ()

    def skip(self, steps: int, threshold: float) -> list[Change]:
        """An alarm that was waiting may come at such a step."""
        if not steps:
            return []
        # The next time counts from this step.
        if known := self._clock[1:]:
            self._clock = (self._clock[0] + steps * known[(len(known) - 1) // 2], *known)
        table = np.full((steps, self.columns.count), np.nan)
        return self._take(table, read_times(None, steps, self.time), threshold)[1]

    def update(self, value: Any, elapsed: Any, threshold: float) -> tuple[Any, list[Change]]:
        """One step's `RESULT` as a tuple, and its change if it raised an alarm."""
        table, clock, last = self.columns.table(value, one_step=True), self._clock, self._history.time
        if elapsed is None and self.columns.keys:
            elapsed, clock = read_stamps(value, self.columns, clock)
        times = np.array([self.time + 1]) if elapsed is None else read_times(elapsed, 1, self.time)
        is_routine = self._filtered + 1 < self._next_lesson and last < times.item() < self._next_fit(last)
        seasons = (season for model in self.models for season in model.noise.seasons)
        is_routine = is_routine and all(each.cycles(last) // 1 == each.cycles(times.item()) // 1 for each in seasons)
        clock, self._clock = self._clock, clock
        try:
            step = self._filter if is_routine and self._replicates.is_single else self._take
            results, changes = step(table, times, threshold)
        except RefusedRow:
            self._clock = clock
            raise out_of_range(np.nanmax(np.abs(table)), f" at step {self.position} (counting from 0)") from None
        return results.item(), changes

    def run(self, values: Any, elapsed: Any, threshold: float) -> tuple[np.ndarray, list[Change]]:
        table, before, first = self.columns.table(values), self.snapshot(), self.position
        elapsed, clock = read_stamps(values, self.columns, self._clock) if elapsed is None else (elapsed, self._clock)
        times, self._clock = read_times(elapsed, len(table), self.time), clock
        try:
            return self._take(table, times, threshold)
        except BaseException as error:
            done = self._filtered - first
            self.restore(before)
            if isinstance(error, RefusedRow):
                row = max(done + error.row, 0)
                raise out_of_range(np.nanmax(np.abs(table[row])), place_of(values, row)) from None
            raise

    def _take(self, table: np.ndarray, times: np.ndarray, threshold: float) -> tuple[np.ndarray, list[Change]]:
        """Average the readings of one time, and filter the lines that are ready."""
        before = self._replicates
        if not before.has_repeats and times[0] > self.time and (times[1:] > times[:-1]).all():
            found = self._advance(table, times, threshold)
            self._replicates = before.after_single(len(times))
            return found
        if (is_huge := (np.abs(table) > 1 / scales.SMALLEST).any(1)).any():  # It would be refused too late.
            raise RefusedRow(len(before.held) + int(is_huge.argmax()))
        after, lines, rows = before.take(table, times, self.time)
        results, changes = self._advance(lines[:, 1:], lines[:, 0].copy(), threshold)
        # Where one row has made two alarms ready, the later one stands.
        changes = list(dict(zip(rows[results["change"] >= 0].tolist(), changes, strict=True)).values())
        results, run_length = before.report(results, rows, len(table))
        self._replicates = after._replace(run_length=run_length if after.has_repeats else 0)
        return results, changes

    def _next_fit(self, time: float) -> float:
        """When the next season that is given will have been seen often enough."""
        for period in self._periods.given:
            if time < LEAST_CYCLES * period:
                return LEAST_CYCLES * period
        return math.inf

    def _advance(self, table: np.ndarray, times: np.ndarray, threshold: float) -> tuple[np.ndarray, list[Change]]:
        results, changes, done = [np.empty(0, RESULT)], [], 0
        while done < len(table):
            next_fit = self._next_fit(self._history.time)
            steps = min(len(table) - done, self._next_lesson - self._filtered, PAGE)
            steps = min(steps, int(times[done : done + steps].searchsorted(next_fit)) + 1)
            if len(self.filters) > 1:
                runs = self._filtered + 2 * PAGE if self._exact else 2 * _RUNS
                steps = min(steps, max(_TRACED // (len(self.filters) * runs), 1))
            sign = self._first_sign(table[done : done + steps], times[done : done + steps])
            steps = min(steps, sign + 1)
            result, found = self._filter(table[done : done + steps], times[done : done + steps], threshold)
            results.append(result)
            changes += found
            done += steps
            if sign < steps or self._filtered == self._next_lesson or self._history.time >= next_fit:
                self.learn(is_urgent=sign < steps)
                if result["change"][-1] < 0 and self._has_seasons and (change := self.alarms.reshape(self.past())):
                    result["change"][-1], result["probability"][-1] = change.index, change.probability
                    changes.append(change)
        return results[1] if len(results) == 2 else np.concatenate(results), changes

    @property
    def _has_seasons(self) -> bool:
        return any(model.noise.seasons for model in self.models)

    def _first_sign(self, table: np.ndarray, times: np.ndarray) -> int:
        """The first of these steps at which a season seems to have changed its shape, or their number."""
        first, lines = len(times), self._history.lines()
        for column, noise in enumerate(model.noise for model in self.models):
            if noise.seasons:
                old = lines[lines[:, 0].searchsorted(times[0] - WATCHED_CYCLES * max(noise.periods)) :]
                joined = np.append(old[:, 1 + column], table[:, column]), np.append(old[:, 0], times)
                signs = (at - len(old) for at in signs_of_reshaping(noise, *joined, self._kept))
                first = min([first, *(at for at in signs if at >= 0)])
        return first

    def _filter(self, table: np.ndarray, times: np.ndarray, threshold: float) -> tuple[np.ndarray, list[Change]]:
        tracked = [model.rows(table[:, at], times, self.memories[at]) for at, model in enumerate(self.models)]
        self.memories, self._threshold = [memory for _, memory in tracked], threshold
        if len(tracked) == 1:
            self.filters[0].set(threshold=threshold)
            results, touched = self.filters[0].run(tracked[0][0]), None
        else:
            results, touched = self._filter_together([rows for rows, _ in tracked], threshold)
        self._history.add(table, times)
        self._filtered += len(table)
        changes, raised = [], (results["change"] >= 0).nonzero()[0].tolist()
        hidden: dict[int, tuple[int, float]] = {}
        if self._residual:
            contrasts, stream = self._residual
            residuals = contrasts.residuals(table, times, [model.noise for model in self.models])
            lines = enumerate(stream._filter(residuals, times, threshold)[0].tolist())
            hidden = {step: (line[2], line[3]) for step, line in lines if line[2] >= 0}
        step, is_busy = -1, bool(hidden or self.alarms.hidden)
        while (step := step + 1 if is_busy else self._next_event(step, raised, times)) < len(table):
            result, later, alarms = results[step], len(table) - 1 - step, self.alarms
            alarms.hidden, past = hidden.get(step, alarms.hidden), self.past(later)
            if result["change"] < 0:
                change = self._residual and alarms.reveal(past, self._residual[0], self._residual[1].past(later))
                change = change or alarms.reconsider(past)
            elif alarms.last_hidden and abs(result["change"] - alarms.last_hidden) <= APART:
                change = None
            else:
                chances = results["probability"][step : step + 1] if touched is None else touched[step]
                change = alarms.judge(past, int(result["change"]), float(result["probability"]), chances)
            result["change"], result["probability"] = (change.index, change.probability) if change else (-1, 0.0)
            changes += [change] if change else []
        return results, changes

    def past(self, later: int = 0) -> Past:
        """As it was before the `later` last values."""
        known = self._history.lines(later, PAGE), self._history.blocks, self._filtered - later, self.columns
        periods, noises = replace(self._periods, natural=self._natural), [model.noise for model in self.models]
        return Past(*known, noises, periods, self._hazards.typical, self._threshold, self.alarms.turns)

    def _next_event(self, step: int, raised: list[int], times: np.ndarray) -> int:
        """The first later step with an alarm, or at which a doubt is due."""
        at, doubts = bisect.bisect(raised, step), self.alarms.doubts
        due = max(int(times.searchsorted(doubts[0].due)), step + 1) if doubts else len(times)
        return min(raised[at], due) if at < len(raised) else due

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
        settings = threshold, self._hazards.typical, self._power, _HORIZON
        touched = raise_alarms(together, results, observed, unsettled, quiet_until, self._filtered, settings)
        for filter, until in zip(self.filters, quiet_until, strict=True):
            filter.set(quiet_until=until)
        return results, touched

    def learn(self, afresh: bool = False, is_urgent: bool = False) -> None:
        """`afresh` is for filters that hold nothing but where their runs began."""
        lines = self._history.lines()
        times, table = lines[:, 0].copy(), lines[:, 1:]
        has_value = (table == table).any(1)
        known, length = int(np.count_nonzero(has_value)), len(lines) - int(has_value.argmax())
        wait = self._kept if length > 0.9 * self._kept else max(math.ceil(length / 3), 3)
        wait = wait if known > _FAMILIAR else max(math.ceil(known / 3), 3)
        if len(lines) + wait > self._kept:
            self._history.summarise()
        longer = self._history.longer() if self._periods.search else []
        is_plain = not (afresh or longer) and self._is_plain(table, times)
        # Changes can be the turns of a season.
        is_searched = len(self.alarms.turns) >= _FEWEST_TURNS if is_plain else known > _FAMILIAR
        waits: list[list[float]] = [[]]
        if self._periods.search and is_searched:
            views = [(times, self._without_seasons(table, times), 1), *((x.times, x.means, x.width) for x in longer)]
            waits = [_until_found(*view) for view in views]
        if is_plain and not waits[0]:
            self._next_lesson = self._filtered + wait
            return self._adopt([Noise()], table, times, False)
        # Lessons are counted from the first with a familiar noise. None is skipped once a season has come into view.
        lesson = int(math.log(length, 4 / 3)) - int(math.log(_FAMILIAR, 4 / 3))
        every = _CALM[known > _FAMILIAR and not self._residual]
        is_spare = wait < self._kept and lesson % every and not (afresh or is_urgent) and self._is_calm(times)
        rate = len(lines) / (times[-1] - times[0] + 1)
        soon = (max(math.ceil(rate * each), wait // 8) for own in waits for each in own if each > 0)
        self._next_lesson = self._filtered + min([wait, *soon])
        if is_spare and not any(each <= 0 for own in waits for each in own):
            return
        self._learner.periods = replace(self._periods, natural=self._natural)
        noises = self._learn_noises(table, times, self._learn_distant(longer) if any(waits[1:]) else (), afresh)
        filters = [*self.filters, *(self._residual[1].filters if self._residual else ())]
        quiet_until, self._residual = max(filter["quiet_until"] for filter in filters), None
        if contrasts := Contrasts.of(table, times, noises):
            residuals, times = contrasts.residuals(table[-COMPARED:], times[-COMPARED:], noises), times[-COMPARED:]
            stream = DefaultStream(
                Columns(len(contrasts.columns), ()), self._hazards, self._exact, Periods(search=False)
            )
            stream._history.add(residuals, times)
            stream._filtered, stream._next_lesson = self._filtered, _NO_LESSON
            stream._learn_noises(residuals, times, (), True)
            for filter in stream.filters:
                filter.set(quiet_until=max(filter["quiet_until"], quiet_until))
            self._residual = contrasts, stream

    def _without_seasons(self, table: np.ndarray, times: np.ndarray) -> np.ndarray:
        noises = zip((model.noise for model in self.models), table.T, strict=True)
        return np.array([noise.to_model(x, times) if noise.seasons else x for noise, x in noises]).T

    def _is_calm(self, times: np.ndarray) -> bool:
        """If no alarm is in doubt, and nothing that was learnt goes out of date soon."""
        periods = [*self._periods.given, *(period for model in self.models for period in model.noise.periods)]
        is_young = any(_KNOWN_CYCLES[bool(each % 1)] * each > times[-1] - times[0] for each in periods)
        return not (self.alarms.doubts or is_young or any(model.noise.resolution for model in self.models))

    def _is_plain(self, table: np.ndarray, times: np.ndarray) -> bool:
        """If a lone column has been taken for white noise between its changes, and still looks it."""
        noise, is_present = self.models[0].noise, table[:, 0] == table[:, 0]
        if len(self.models) > 1 or self._periods.given or noise not in _WHITE or self.alarms.doubts:
            return False
        values, times = table[is_present, 0], times[is_present]
        return is_white(values, times.searchsorted(self.alarms.turns), noise.hold)

    def _learn_distant(self, longer: Sequence[Blocks]) -> list[Noise]:
        """The seasons that are too long for the lines, from the widest blocks down. Each is learnt as a series."""
        lines, distant = self._history.lines(), [Noise()] * self.columns.count
        # Where the readings have no logarithms, their means may have none either.
        shifts = np.where((lines[:, 1:] <= 0).any(0), 1.0, 0.0)
        for blocks, finer in reversed(list(zip(longer, [lines[:, 0], *(x.times for x in longer)], strict=False))):
            width, middle = blocks.width, (blocks.width - 1) / 2
            natural = tuple(period / width for period in (*self._periods.given, *self._natural))
            learner = Learner(self._hazards, True, 1 / self.columns.count, Periods(natural=natural), _COMPARING_RUNS)
            means = blocks.means - shifts * np.nan_to_num(np.fmax.reduce(blocks.means))
            own = [
                replace(x, seasons=tuple(s.rescaled(1 / width, -middle / width) for s in x.seasons)) for x in distant
            ]
            noises = learner.learn_seasons(means, (blocks.times - middle) / width, own)
            for column, (noise, readings) in enumerate(zip(noises, lines[:, 1:].T, strict=True)):
                moves = np.abs(np.diff(Noise(knee=noise.knee).to_model(readings[readings == readings], lines[:0, 0])))
                sd = float(np.median(moves[moves > 0])) if moves.any() else math.inf
                seasons = tuple(each.rescaled(width, middle).blurred(1.5 * width, sd) for each in noise.seasons)
                if not all(fits_within(finer[-1] - finer[0], each.period) for each in seasons):
                    distant[column] = Noise(knee=noise.knee, seasons=seasons)
        return distant

    def _learn_noises(
        self, table: np.ndarray, times: np.ndarray, distant: Sequence[Noise], afresh: bool
    ) -> list[Noise]:
        noises, self._power, _ = self._learner.learn(table, times, COMPARED, True, distant)
        self._adopt(noises, table, times, afresh)
        return [model.noise for model in self.models]

    def _is_in_gap(self, column: int, readings: np.ndarray) -> bool:
        """In or just after a long one. Filtering the last values again would then lose the level before it."""
        recent = np.count_nonzero(~np.isnan(readings[-_FAMILIAR:]))
        is_missing = len(readings) > _GAP and np.isnan(readings[-_GAP:-_FAMILIAR]).all()
        return bool(is_missing and self.filters[column]["seen"] > recent)

    def _adopt(self, noises: Sequence[Noise], table: np.ndarray, times: np.ndarray, afresh: bool) -> None:
        for column, noise in enumerate(noises):
            # A run that took surprises for outliers while all was new would go on expecting more of those than a
            # younger run does, and in the end lose to one. So once the noise is familiar, that is filtered away.
            is_familiar = np.count_nonzero(table[:, column] == table[:, column]) > _FAMILIAR
            is_overdue = is_familiar and self.memories[column][scales.ROWS] < math.inf
            is_new = is_overdue or noise != self.models[column].noise
            if afresh or (is_new and not self._is_in_gap(column, table[:, column])):
                self.models[column] = self._learner.column(noise)
                # An alarm that waits may be due to the old noise. If not, the filter raises it again.
                if (quiet_until := self.alarms.withdraw(column)) is not None:
                    self.filters[column].set(quiet_until=quiet_until)
                self._replay(column, table[-COMPARED:, column], times[-COMPARED:])
                if is_familiar:
                    self.memories[column][scales.ROWS] = math.inf

    def _replay(self, column: int, readings: np.ndarray, times: np.ndarray) -> None:
        """Filter the last values again. A run that is older than they are keeps its start."""
        filter, first = self.filters[column], self._filtered - len(readings)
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


def _until_found(times: np.ndarray, table: np.ndarray, width: int) -> list[float]:
    """For each column that seems to have a period, the steps until a search can find it."""
    periods = (likeliest_period(x[x == x], times[x == x] / width, FORESEEN) for x in table.T)
    return [FOUND * period * width - (times[-1] - times[0]) for period in periods if period]
