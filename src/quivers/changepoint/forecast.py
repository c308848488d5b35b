"""The distribution of a stream's next value, which is a mixture over run lengths."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.changepoint.default_online import DefaultStream
from quivers.changepoint.filter import FilterState, RefusedRow
from quivers.changepoint.segments import Filtered, RunPredictive, SegmentModel
from quivers.errors import QuiversError
from quivers.ir import Array, Node
from quivers.ir.functions import exp

# Quantiles are sought among x = centre + sinh(u) × 1e-150, so that any scale is found in few rounds. Each cuts
# the range into so many parts at once, since the time goes on calling torch and hardly on the number of points.
_TINY, _REACH, _ROUNDS, _PARTS = 1e-150, 690.0, 14, 16


class Forecast:
    """Results have the shape of one step's value. For a program that observes several names they are dicts."""

    @property
    def mean(self) -> Any:
        """Tails too heavy to have a mean count at their centre if they are symmetric."""
        raise NotImplementedError

    def _quantile(self, probability: float) -> Any:
        raise NotImplementedError

    def log_prob(self, value: Any) -> float:
        """What `update` would give as the log predictive of this value."""
        raise NotImplementedError

    def quantile(self, probability: float) -> Any:
        if not 0 < probability < 1:
            raise QuiversError(f"A quantile's probability lies between 0 and 1, not at {probability!r}.")
        return self._quantile(probability)

    def interval(self, level: float = 0.9) -> tuple[Any, Any]:
        """The central interval that holds the next value with this probability."""
        if not 0 < level < 1:
            raise QuiversError(f"An interval's level lies between 0 and 1, not at {level!r}.")
        return self.quantile(0.5 - level / 2), self.quantile(0.5 + level / 2)


class _Mixture:
    """One filter's runs before a row whose observations are yet to come."""

    def __init__(self, model: Filtered, now: FilterState, row: np.ndarray) -> None:
        self._model, self._row = model, torch.from_numpy(row)
        log_weights = torch.from_numpy(np.append(now.log_probabilities, now.scalars["fresh"]))
        statistics = torch.cat([torch.from_numpy(now.runs[:, 1:]), model.recursion.before(model.constants, self._row)])
        self._log_weights, self._statistics = log_weights[log_weights > -np.inf], statistics[log_weights > -np.inf]

    def average(self, node: Node, predictive: RunPredictive, points: Tensor | None = None) -> Tensor:
        """With `points`, at each of those along their first axis."""
        count, runs = 1 if points is None else len(points), len(self._statistics)
        variables = self._model.recursion.variables(self._row, self._statistics.repeat(count, 1))
        if points is not None:
            variables["point"] = to_sorted(points.repeat_interleave(runs, 0), predictive.axes)
        values = self._model.constants.array(Array(node, predictive.axes), variables)
        values = values.expand(count * runs, *values.shape[1:]).unflatten(0, (count, runs))
        weights = self._log_weights.exp().reshape(-1, *[1] * len(predictive.axes))
        means = torch.where(weights > 0, weights * values, 0.0).sum(1)
        return means[0] if points is None else means

    def quantile(self, predictive: RunPredictive, probability: float) -> Tensor:
        cdf = exp(predictive.log_cdf(ir.variable("point", predictive.axes)))
        centre = self.average(predictive.mean, predictive).nan_to_num(0.0, 0.0, 0.0)
        high = torch.full_like(centre, _REACH)
        parts = torch.arange(1, _PARTS, dtype=centre.dtype).reshape(-1, *[1] * centre.dim())
        for done in range(1, _ROUNDS + 1):
            width = 2 * _REACH / _PARTS**done
            masses = self.average(cdf, predictive, centre + _TINY * (high - width * parts).sinh())
            high = high - width * (~(masses < probability)).to(high.dtype).cumprod(0).sum(0)
        found = centre + _TINY * high.sinh()
        return found.round() if predictive.discrete else found

    def log_prob(self, row: np.ndarray) -> float:
        recursion, constants, rows = self._model.recursion, self._model.constants, torch.from_numpy(row)
        holds = constants.run([each.holds for each in recursion.requirements], recursion.variables(rows))
        if not all(each.all() for each in holds):
            return -np.inf
        return recursion.predict(constants, rows, self._statistics, self._log_weights).logsumexp(0).item()


class ProgramForecast(Forecast):
    def __init__(self, model: SegmentModel, now: FilterState, memory: np.ndarray, covariates: Any) -> None:
        self._model, self._memory, self._position, self._covariates = model, memory, now.scalars["position"], covariates
        self._runs = _Mixture(model, now, model.rows(model.blank(covariates), memory, self._position)[0])

    def _each(self, summary: Callable[[RunPredictive], Tensor]) -> Any:
        found = {name: summary(predictive) for name, predictive in self._model.recursion.forecasts.items()}
        return found if len(found) > 1 else found.popitem()[1]

    @property
    def mean(self) -> Any:
        return self._each(lambda predictive: self._runs.average(predictive.mean, predictive))

    def _quantile(self, probability: float) -> Any:
        return self._each(lambda predictive: self._runs.quantile(predictive, probability))

    def log_prob(self, value: Any) -> float:
        model = self._model
        if self._covariates:
            value = {**self._covariates, **(value if isinstance(value, dict) else {next(iter(model.observed)): value})}
        return self._runs.log_prob(model.rows(model.line(value), self._memory, self._position)[0])


class DefaultForecast(Forecast):
    """For one step on. Each column is forecast on the model's scale, and mapped back to its own."""

    def __init__(self, stream: DefaultStream) -> None:
        self._columns, self._times = stream.columns, np.array([stream.time + 1])
        self._parts = [
            (model, memory, _Mixture(model, filter.snapshot(), model.rows(np.full(1, np.nan), self._times, memory)[0]))
            for model, memory, filter in zip(stream.models, stream.memories, stream.filters, strict=True)
        ]

    def _each(self, summary: Callable[[_Mixture, Mapping[str, RunPredictive], bool], Tensor]) -> Tensor:
        found = []
        for model, _, runs in self._parts:
            value = summary(runs, model.recursion.forecasts, model.noise.knee > 0).numpy()
            found.append(model.noise.from_model(value[None], self._times))
        return torch.from_numpy(np.concatenate(found)).squeeze(0)

    @property
    def mean(self) -> Any:
        def mean(runs: _Mixture, forecasts: Mapping[str, RunPredictive], is_log: bool) -> Tensor:
            predictive = forecasts["logarithm" if is_log else "value"]
            return runs.average(predictive.mean, predictive)

        return self._each(mean)

    def _quantile(self, probability: float) -> Any:
        return self._each(lambda runs, forecasts, _: runs.quantile(forecasts["value"], probability))

    def log_prob(self, value: Any) -> float:
        parts = zip(self._parts, self._columns.table(value, one_step=True).T, strict=True)
        try:
            return sum(runs.log_prob(model.rows(x, self._times, memory)[0]) for (model, memory, runs), x in parts)
        except RefusedRow:
            return -np.inf
