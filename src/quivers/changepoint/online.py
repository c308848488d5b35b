"""Detect changes as values arrive, with a segment program or the default model."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from quivers.changepoint import state
from quivers.changepoint.compiled.run_lengths import RESULT
from quivers.changepoint.default_online import DefaultStream
from quivers.changepoint.effects import Change
from quivers.changepoint.filter import KEPT_RUNS, RefusedRow, RunLengthFilter
from quivers.changepoint.findings import program_change
from quivers.changepoint.forecast import DefaultForecast, Forecast, ProgramForecast
from quivers.changepoint.hazards import HazardTable, as_hazard
from quivers.changepoint.program import Outline
from quivers.changepoint.segments import SegmentModel, pickled_by_value, place_of
from quivers.changepoint.series import Columns, read_periods, refuse_for_programs
from quivers.errors import QuiversError

DEFAULT_THRESHOLD = 0.95
# Rows are built for this many values at a time.
_BATCH = 2**16
# A program's effects are measured on its latest rows: so many numbers, within these bounds on the rows.
_HISTORY, _FEWEST_ROWS, _MOST_ROWS = 2**15, 64, 512


class Alarm(NamedTuple):
    """A new segment most probably began at `changepoint`, as was clear at `detected_at`.

    `probability` is that of any change since the previous alarm. Indices count all the values ever given, from 0.
    """

    changepoint: int
    probability: float
    detected_at: int


class Step(NamedTuple):
    log_predictive: float
    map_run_length: int
    alarm: Alarm | None


@pickled_by_value
@dataclass(frozen=True)
class Run:
    """The steps of one call of `run`. `alarm` is true at each step that raised one. `changes` go with `alarms`."""

    log_predictive: Tensor
    map_run_length: Tensor
    alarm: Tensor
    alarms: list[Alarm]
    changes: list[Change]

    @property
    def log_evidence(self) -> float:
        return self.log_predictive.sum().item()

    @property
    def changepoints(self) -> list[int]:
        return [alarm.changepoint for alarm in self.alarms]


class _ProgramStream:
    """A segment program's side of a detector. `DefaultStream` is the default model's."""

    def __init__(self, model: SegmentModel, hazards: HazardTable, exact: bool) -> None:
        self.model, self.memory, self.position = model, model.empty_memory(), 0
        self._filter = RunLengthFilter(model, hazards, None if exact else KEPT_RUNS)
        self.filters, self._threshold = [self._filter], 1.0
        width = model.recursion.begin.input_size
        # A ring, in which a row lies at its position.
        self._history = np.full((min(max(_HISTORY // width, _FEWEST_ROWS), _MOST_ROWS), width), np.nan)
        self._last_change = 0

    def snapshot(self) -> state.ProgramState:
        return state.ProgramState(self.model, self._filter.snapshot(), self.memory, self._latest(), self._last_change)

    def restore(self, saved: state.ProgramState) -> None:
        self._filter.restore(saved.filter)
        self.memory, self.position = saved.memory, saved.filter.scalars["position"]
        self._history[:], self._last_change = np.nan, saved.last_change
        self._remember(saved.history)

    def _latest(self) -> np.ndarray:
        at = self.position % len(self._history)
        return np.concatenate([self._history[at:], self._history[:at]])

    @property
    def kept(self) -> int:
        return len(self._history)

    def rows(self, start: int, stop: int) -> np.ndarray:
        """Those that are still kept, or else one that is missing."""
        places = np.arange(max(start, self.position - self.kept), stop)
        return self._history[places % self.kept] if len(places) else np.full_like(self._history[:1], np.nan)

    def _remember(self, rows: np.ndarray) -> None:
        """The rows that came just before the position."""
        rows = rows[-len(self._history) :]
        at = self.position % len(self._history)
        older, newer = rows[: max(len(rows) - at, 0)], rows[max(len(rows) - at, 0) :]
        self._history[len(self._history) - len(older) :], self._history[at - len(newer) : at] = older, newer

    def _change(self, result: Any, rows: np.ndarray, stop: int) -> Change:
        """`rows` are the latest, up to an alarm just before `stop`."""
        index, probability = result[2:]
        start, self._last_change = self._last_change, index
        rows = rows[-min(stop - start, len(self._history)) :].copy()
        middle = max(len(rows) - (stop - index), 0)
        before = rows[:middle] if middle else np.full_like(rows[:1], np.nan)
        return program_change(self.model, index, probability, before, rows[middle:])

    def skip(self, steps: int, threshold: float) -> list[Change]:
        if not steps:
            return []
        rows, self.memory = self.model.rows(np.full((steps, self.model.width), np.nan), self.memory, self.position)
        self._filter.run(rows)
        self.position += steps
        self._remember(rows)
        return []

    def _begin(self, elapsed: Any, threshold: float) -> None:
        if elapsed is not None:
            refuse_for_programs(elapsed=elapsed)
        if threshold != self._threshold:
            self._filter.set(threshold=threshold)
            self._threshold = threshold

    def update(self, value: Any, elapsed: Any, threshold: float) -> tuple[Any, list[Change]]:
        self._begin(elapsed, threshold)
        row, memory = self.model.row(value, self.memory, self.position)
        try:
            result = self._filter.step(row)
        except RefusedRow:
            raise self.model.explain(np.array(row, np.float64), f" at step {self.position} (counting from 0)") from None
        self._history[self.position % len(self._history)] = row
        self.memory, self.position = memory, self.position + 1
        return result, [self._change(result, self._latest(), self.position)] if result[2] >= 0 else []

    def run(self, values: Any, elapsed: Any, threshold: float) -> tuple[np.ndarray, list[Change]]:
        self._begin(elapsed, threshold)
        table, memory, before, parts = self.model.table(values), self.memory, self.snapshot(), []
        latest, changes = before.history, []
        try:
            for start in range(0, len(table), _BATCH):
                rows, memory = self.model.rows(table[start : start + _BATCH], memory, self.position + start)
                parts.append(results := self._filter.run(rows))
                latest = np.concatenate([latest[-len(self._history) :], rows])
                for at in np.flatnonzero(results["change"] >= 0).tolist():
                    seen, stop = latest[: len(self._history) + at + 1], self.position + start + at + 1
                    changes.append(self._change(results[at].item(), seen, stop))
        except BaseException as error:
            self.restore(before)
            if isinstance(error, RefusedRow):
                raise self.model.explain(rows[error.row], place_of(values, start + error.row)) from None
            raise
        self.memory, self.position = memory, self.position + len(table)
        self._remember(latest)
        return np.concatenate(parts) if len(parts) > 1 else parts[0], changes


@pickled_by_value
class OnlineDetector:
    """Bayesian online change-point detection (Adams and MacKay 2007).

    `model` is a program for one segment. `exact` keeps every run length, at a cost that grows with the stream. An alarm
    needs a change to be at least as probable as `threshold`. For the default model, `season` gives periods in steps,
    or is False for none. A call that fails changes nothing.
    """

    def __init__(
        self,
        model: Any = None,
        hazard: Any = None,
        *,
        exact: bool = False,
        threshold: float = DEFAULT_THRESHOLD,
        season: Any = None,
    ) -> None:
        self._outline = None if model is None else Outline(model)
        if self._outline:
            refuse_for_programs(season=season)
        is_number = hazard is None or isinstance(hazard, float | int)
        self._hazards = _constant_hazards(hazard) if is_number else HazardTable(as_hazard(hazard))
        self._periods = read_periods(season)
        # The first data settle the model's sizes.
        self._stream: _ProgramStream | DefaultStream | None = None
        self._skipped, self._exact, self.threshold = 0, bool(exact), threshold
        # What goes with the last alarm that this object raised.
        self.last_change: Change | None = None

    @property
    def threshold(self) -> float:
        return self._threshold

    @threshold.setter
    def threshold(self, threshold: float) -> None:
        if not (isinstance(threshold, Real) and 0 < threshold < 1):
            raise QuiversError(f"`threshold` is a probability between 0 and 1, not {threshold!r}.")
        self._threshold: float = float(threshold)

    @property
    def position(self) -> int:
        """How many values it has been given, missing ones included."""
        return self._stream.position if self._stream else self._skipped

    @property
    def log_evidence(self) -> float:
        """The log probability of all those values."""
        return sum(filter["log_evidence"] for filter in self._stream.filters) if self._stream else 0.0

    @property
    def seasons(self) -> list[list[float]]:
        """For each column, the periods of the seasons that the default model takes out now."""
        models = self._stream.models if isinstance(self._stream, DefaultStream) else []
        return [model.noise.periods for model in models]

    def _new_stream(self, shape: SegmentModel | Columns) -> _ProgramStream | DefaultStream:
        if isinstance(shape, Columns):
            return DefaultStream(shape, self._hazards, self._exact, self._periods)
        return _ProgramStream(shape, self._hazards, self._exact)

    def _open(self, values: Any, one_step: bool = False) -> _ProgramStream | DefaultStream:
        """A stream for these first data, which has caught up with the steps skipped so far."""
        stream = self._new_stream(
            self._outline.fit_to(values, one_step) if self._outline else Columns.of(values, one_step)
        )
        stream.skip(self._skipped, self._threshold)
        return stream

    def skip(self) -> Alarm | None:
        """A step about which nothing is known, not even its other data. An alarm that was waiting may come at it."""
        if not self._stream:
            self._skipped += 1
        elif changes := self._stream.skip(1, self._threshold):
            self.last_change = changes[0]
            return Alarm(changes[0].index, changes[0].probability, self.position - 1)
        return None

    def update(self, value: Any, elapsed: float | None = None) -> Step:
        """One step: a number, an array for several series, or a dict by name. NaN is a missing value.

        For the default model, `elapsed` is the number of steps since the last value. Without it, that comes from a
        date or timestamp in the dict, or is 1.
        """
        stream = self._stream or self._open(value, one_step=True)
        (log_predictive, run_length, change, probability), changes = stream.update(value, elapsed, self._threshold)
        self._stream = stream
        if not changes:
            return Step(log_predictive, run_length, None)
        self.last_change = changes[0]
        return Step(log_predictive, run_length, Alarm(change, probability, stream.position - 1))

    def run(self, values: Any, elapsed: Any = None) -> Run:
        """Many steps, with the same results as `update` on each."""
        results, first = np.empty(0, RESULT), self.position
        changes: list[Change] = []
        if getattr(values, "shape", (1,))[:1] != (0,) and not (isinstance(values, list | tuple) and not values):
            stream = self._stream or self._open(values)
            results, changes = stream.run(values, elapsed, self._threshold)
            self._stream, self.last_change = stream, changes[-1] if changes else self.last_change
        steps = (raised := results["change"] >= 0).nonzero()[0]
        found = results["change"][steps], results["probability"][steps], first + steps
        alarms = list(map(Alarm, *(column.tolist() for column in found)))
        columns = (results["log_predictive"].copy(), results["map_run_length"].copy(), raised)
        log_predictive, run_length, alarm = map(torch.from_numpy, columns)
        return Run(log_predictive, run_length, alarm, alarms, changes)

    def run_lengths(self) -> tuple[Tensor, Tensor]:
        """The run lengths that are kept, from 0 upwards, and their log probabilities."""
        if self._stream is None:
            return torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.float64)
        columns = [
            (
                np.append(0, self.position - now.starts[::-1]),
                np.append(now.scalars["fresh"], now.log_probabilities[::-1]),
            )
            for now in (filter.snapshot() for filter in self._stream.filters)
        ]
        lengths, log_probabilities = columns[0] if len(columns) == 1 else _shortest(columns)
        return torch.from_numpy(lengths), torch.from_numpy(log_probabilities)

    def run_length_posterior(self) -> Tensor:
        """The probability that the current segment holds r values so far, for r from 0 to `position`."""
        lengths, log_probabilities = self.run_lengths()
        return torch.zeros(self.position + 1, dtype=torch.float64).index_put((lengths,), log_probabilities.exp())

    def forecast(self, covariates: Any = None) -> Forecast:
        """The distribution of the next value. `covariates` holds the next step's other data, by name."""
        stream = self._stream
        if isinstance(stream, DefaultStream):
            return DefaultForecast(stream)
        if stream is None:
            if self._outline is None:
                raise QuiversError("The default model takes its scale from the data, so it has no forecast before any.")
            stream = _ProgramStream(self._outline.before_data(covariates), self._hazards, self._exact)
            stream.skip(self._skipped, self._threshold)
        return ProgramForecast(stream.model, stream.filters[0].snapshot(), stream.memory, covariates)

    def state_dict(self) -> dict[str, Any]:
        """All that later steps depend on, as plain data that JSON can hold."""
        settings = state.Settings(self._exact, self._threshold, self.position, self._periods)
        return state.describe(self._stream.snapshot() if self._stream else None, self._hazards, settings)

    def load_state_dict(self, saved: dict[str, Any], source: str = "The state") -> None:
        """Continue from a state that a detector with the same model and hazard made. Its settings come with it."""
        found: Any
        found, settings = state.rebuild(saved, self._outline, self._hazards, source)
        self._exact, self._threshold, self._skipped, self._periods = settings
        self._stream, self.last_change = None, None
        if found:
            self._stream = self._new_stream(found.model if self._outline else found.columns)
            self._stream.restore(found)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the state to a file, which is replaced whole or not at all."""
        state.write(path, self.state_dict())

    @classmethod
    def load(cls, path: str | PathLike[str], model: Any = None, hazard: Any = None) -> OnlineDetector:
        """The detector that `save` wrote. The file holds no code, so pass the same model and hazard again."""
        detector = cls(model, hazard)
        detector.load_state_dict(state.read(path), str(path))
        return detector

    def __copy__(self) -> OnlineDetector:
        # Two detectors cannot share one filter.
        return copy.deepcopy(self)


@functools.lru_cache(maxsize=16)
def _constant_hazards(mean_length: float | None) -> HazardTable:
    """A constant hazard's table never changes, and takes as long to make as hundreds of values take to filter."""
    return HazardTable(as_hazard(mean_length))


def _shortest(columns: list[tuple[np.ndarray, np.ndarray]]) -> tuple[np.ndarray, np.ndarray]:
    """The distribution of the least of the columns' run lengths."""
    lengths = np.unique(np.concatenate([own for own, _ in columns]))
    at_least = np.ones(len(lengths))
    for own, log_probabilities in columns:
        at_least *= np.append(np.exp(log_probabilities)[::-1].cumsum()[::-1], 0.0)[np.searchsorted(own, lengths)]
    with np.errstate(divide="ignore"):
        return lengths, np.log(-np.diff(at_least, append=0.0))
