"""Detect changes as values arrive, and forecast the next value."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.changepoint import state
from quivers.changepoint.compiled.run_lengths import RESULT
from quivers.changepoint.default_model import DefaultOutline
from quivers.changepoint.filter import KEPT_RUNS, FilterState, RefusedRow, RunLengthFilter
from quivers.changepoint.hazards import HazardTable, as_hazard
from quivers.changepoint.program import Outline
from quivers.changepoint.segments import RunPredictive, SegmentModel, pickled_by_value, place_of
from quivers.errors import QuiversError
from quivers.ir import Array, Node
from quivers.ir.functions import exp

# Quantiles are sought among x = centre + sinh(u) × 1e-150, so that bisection finds any scale in few steps.
_TINY, _REACH, _BISECTIONS = 1e-150, 690.0, 56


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


@pickled_by_value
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


class Forecast:
    """The distribution of the next value, which is a mixture over run lengths.

    Results have the shape of one step's value. For a program that observes several names they are dicts.
    """

    def __init__(self, model: SegmentModel, now: FilterState, memory: np.ndarray, covariates: Any) -> None:
        self._model, self._memory, self._position = model, memory, now.scalars["position"]
        self._covariates, self._row = covariates, self._as_row(model.blank(covariates))
        log_weights = torch.from_numpy(np.append(now.log_probabilities, now.scalars["fresh"]))
        statistics = torch.cat([torch.from_numpy(now.runs[:, 1:]), model.recursion.start(model.constants, self._row)])
        self._log_weights, self._statistics = log_weights[log_weights > -np.inf], statistics[log_weights > -np.inf]

    def _as_row(self, line: np.ndarray) -> Tensor:
        return torch.from_numpy(self._model.rows(line, self._memory, self._position)[0])

    def _average(self, node: Node, predictive: RunPredictive, **others: Tensor) -> Tensor:
        variables = self._model.recursion.variables(self._row, self._statistics) | others
        values = self._model.constants.array(Array(node, predictive.axes), variables)
        weights = self._log_weights.exp().reshape(-1, *[1] * len(predictive.axes))
        return torch.where(weights > 0, weights * values, 0.0).sum(0)

    def _each(self, summary: Callable[[RunPredictive], Tensor]) -> Any:
        found = {name: summary(predictive) for name, predictive in self._model.recursion.forecasts.items()}
        return found if len(found) > 1 else found.popitem()[1]

    @property
    def mean(self) -> Any:
        """Tails too heavy to have a mean count at their centre if they are symmetric."""
        return self._each(lambda predictive: self._average(predictive.mean, predictive))

    def quantile(self, probability: float) -> Any:
        if not 0 < probability < 1:
            raise QuiversError(f"A quantile's probability lies between 0 and 1, not at {probability!r}.")
        return self._each(lambda predictive: self._quantile(predictive, probability))

    def interval(self, level: float = 0.9) -> tuple[Any, Any]:
        """The central interval that holds the next value with this probability."""
        if not 0 < level < 1:
            raise QuiversError(f"An interval's level lies between 0 and 1, not at {level!r}.")
        return self.quantile(0.5 - level / 2), self.quantile(0.5 + level / 2)

    def _quantile(self, predictive: RunPredictive, probability: float) -> Tensor:
        cdf = exp(predictive.log_cdf(ir.variable("point", predictive.axes)))
        centre = self._average(predictive.mean, predictive).nan_to_num(0.0, 0.0, 0.0)
        high = torch.full_like(centre, _REACH)
        for step in range(_BISECTIONS):
            middle = high - _REACH * 0.5**step
            point = to_sorted((centre + _TINY * middle.sinh())[None], predictive.axes)
            high = torch.where(self._average(cdf, predictive, point=point) < probability, high, middle)
        found = centre + _TINY * high.sinh()
        return found.round() if predictive.discrete else found

    def log_prob(self, value: Any) -> float:
        """What `update` would give as the log predictive of this value."""
        model = self._model
        if self._covariates:
            value = {**self._covariates, **(value if isinstance(value, dict) else {next(iter(model.observed)): value})}
        row = self._as_row(model.line(value))
        holds = model.constants.run(
            [each.holds for each in model.recursion.requirements], model.recursion.variables(row)
        )
        if not all(each.all() for each in holds):
            return -np.inf
        return (model.recursion.score(model.constants, row, self._statistics) + self._log_weights).logsumexp(0).item()


@pickled_by_value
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
        self._stream: tuple[SegmentModel, RunLengthFilter] | None = None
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

    def _new_filter(self, model: SegmentModel) -> RunLengthFilter:
        return RunLengthFilter(model, self._hazards, None if self._exact else KEPT_RUNS, self._threshold)

    def _open(self, model: SegmentModel) -> tuple[SegmentModel, RunLengthFilter]:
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
        except RefusedRow:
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
            if isinstance(error, RefusedRow):
                raise model.explain(rows[error.row], place_of(values, start + error.row)) from None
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
        stream = state.SavedStream(self._stream[0], self._stream[1].snapshot(), self._memory) if self._stream else None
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
