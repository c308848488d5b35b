"""Detect changes as values arrive."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from quivers.changepoint import state
from quivers.changepoint.compiled.record import RESULT
from quivers.changepoint.default import DefaultOutline
from quivers.changepoint.filter import KEPT_RUNS, Filter, Refused
from quivers.changepoint.forecast import Forecast
from quivers.changepoint.hazard_table import HazardTable
from quivers.changepoint.hazards import as_hazard
from quivers.changepoint.program import Outline
from quivers.changepoint.segment_model import SegmentModel, place_of
from quivers.changepoint.transport import sent_by_value
from quivers.errors import QuiversError

DEFAULT_THRESHOLD = 0.95
# Rows are built for this many values at a time.
_BATCH = 2**16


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


@sent_by_value
@dataclass(frozen=True)
class Run:
    """The steps of one call of `run`. `alarm` is true at each step that raised one."""

    log_predictive: Tensor
    map_run_length: Tensor
    alarm: Tensor
    alarms: list[Alarm]

    @property
    def log_evidence(self) -> float:
        return self.log_predictive.sum().item()

    @property
    def changepoints(self) -> list[int]:
        return [alarm.changepoint for alarm in self.alarms]


@sent_by_value
class OnlineDetector:
    """Bayesian online change-point detection (Adams and MacKay 2007).

    `model` is a conjugate program for one segment. `exact` keeps every run length, at a cost that grows with the
    stream. An alarm needs a change to be at least as probable as `threshold`. A call that fails changes nothing.
    """

    def __init__(
        self, model: Any = None, hazard: Any = None, *, exact: bool = False, threshold: float = DEFAULT_THRESHOLD
    ) -> None:
        self._outline = DefaultOutline() if model is None else Outline(model)
        self._hazards = HazardTable(as_hazard(hazard))
        # The first data settle the model's sizes.
        self._stream: tuple[SegmentModel, Filter] | None = None
        self._memory, self._position = np.empty(0), 0
        self._exact, self.threshold = bool(exact), threshold

    @property
    def threshold(self) -> float:
        return self._threshold

    @threshold.setter
    def threshold(self, threshold: float) -> None:
        if not (isinstance(threshold, Real) and 0 < threshold < 1):
            raise QuiversError(f"`threshold` is a probability between 0 and 1, not {threshold!r}.")
        self._threshold: float = float(threshold)
        if self._stream:
            self._stream[1].set(threshold=self._threshold)

    @property
    def position(self) -> int:
        """How many values it has been given, missing ones included."""
        return self._position

    @property
    def log_evidence(self) -> float:
        """The log probability of all those values."""
        return self._stream[1]["log_evidence"] if self._stream else 0.0

    def _new_filter(self, model: SegmentModel) -> Filter:
        return Filter(model, self._hazards, None if self._exact else KEPT_RUNS, self._threshold)

    def _open(self, model: SegmentModel) -> tuple[SegmentModel, Filter]:
        """A filter that has caught up with the steps skipped so far."""
        filter = self._new_filter(model)
        rows, self._memory = model.rows(_gap(model, self._position), model.empty_memory(), 0)
        filter.run(rows)
        return model, filter

    def skip(self) -> None:
        """A step about which nothing is known, not even its other data."""
        if self._stream:
            model, filter = self._stream
            row, self._memory = model.rows(_gap(model, 1), self._memory, self._position)
            filter.step(row)
        self._position += 1

    def update(self, value: Any) -> Step:
        """One step: a number, an array for several series, or a dict by name. NaN is a missing value."""
        model, filter = stream = self._stream or self._open(self._outline.fit_to(value, one_step=True))
        row, memory = model.rows(model.line(value), self._memory, self._position)
        try:
            log_predictive, run_length, change, probability = filter.step(row)
        except Refused:
            raise model.explain(row[0], f" at step {self._position} (counting from 0)") from None
        alarm = Alarm(change, probability, self._position) if change >= 0 else None
        self._stream, self._memory, self._position = stream, memory, self._position + 1
        return Step(log_predictive, run_length, alarm)

    def run(self, values: Any) -> Run:
        """Many steps, with the same results as `update` on each."""
        results, first = np.empty(0, RESULT), self._position
        if getattr(values, "shape", (1,))[:1] != (0,) and not (isinstance(values, list | tuple) and not values):
            results = self._run(values)
        raised = results["change"] >= 0
        found = results["change"][raised], results["probability"][raised], first + np.flatnonzero(raised)
        alarms = list(map(Alarm, *(column.tolist() for column in found)))
        columns = (results["log_predictive"].copy(), results["map_run_length"].copy(), raised)
        log_predictive, run_length, alarm = map(torch.from_numpy, columns)
        return Run(log_predictive, run_length, alarm, alarms)

    def _run(self, values: Any) -> np.ndarray:
        model, filter = stream = self._stream or self._open(self._outline.fit_to(values))
        table, memory, before, results = model.table(values), self._memory, filter.snapshot(), []
        try:
            for start in range(0, len(table), _BATCH):
                rows, memory = model.rows(table[start : start + _BATCH], memory, self._position + start)
                results.append(filter.run(rows))
        except BaseException as error:
            filter.restore(before)
            if isinstance(error, Refused):
                raise model.explain(rows[error.args[0]], place_of(values, start + error.args[0])) from None
            raise
        self._stream, self._memory, self._position = stream, memory, self._position + len(table)
        return np.concatenate(results)

    def run_lengths(self) -> tuple[Tensor, Tensor]:
        """The run lengths that are kept, from 0 upwards, and their log probabilities."""
        if self._stream is None:
            return torch.zeros(1, dtype=torch.int64), torch.zeros(1, dtype=torch.float64)
        now = self._stream[1].snapshot()
        lengths = np.append(0, self._position - now.starts[::-1])
        return torch.from_numpy(lengths), torch.from_numpy(np.append(now.scalars["fresh"], now.log_probabilities[::-1]))

    def run_length_posterior(self) -> Tensor:
        """The probability that the current segment holds r values so far, for r from 0 to `position`."""
        lengths, log_probabilities = self.run_lengths()
        return torch.zeros(self._position + 1, dtype=torch.float64).index_put((lengths,), log_probabilities.exp())

    def forecast(self, covariates: Any = None) -> Forecast:
        """The distribution of the next value. `covariates` holds the next step's other data, by name."""
        model, filter = self._stream or self._open(self._outline.before_data(covariates))
        return Forecast(model, filter.snapshot(), self._memory, covariates)

    def state_dict(self) -> dict[str, Any]:
        """All that later steps depend on, as plain data that JSON can hold."""
        stream = state.Stream(self._stream[0], self._stream[1].snapshot(), self._memory) if self._stream else None
        return state.describe(stream, self._hazards, state.Settings(self._exact, self._threshold, self._position))

    def load_state_dict(self, saved: dict[str, Any], source: str = "The state") -> None:
        """Continue from a state that a detector with the same model and hazard made. Its settings come with it."""
        stream, (self._exact, self._threshold, self._position) = state.rebuild(
            saved, self._outline, self._hazards, source
        )
        self._stream = None
        if stream:
            self._stream = stream.model, self._new_filter(stream.model)
            self._stream[1].restore(stream.snapshot)
            self._memory = stream.memory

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


def _gap(model: SegmentModel, steps: int) -> np.ndarray:
    return np.full((steps, model.width), np.nan)
