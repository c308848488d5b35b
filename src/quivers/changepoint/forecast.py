"""The distribution of the next value: a mixture over run lengths."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.changepoint.filter import Snapshot
from quivers.changepoint.recursion import Marginal
from quivers.changepoint.segment_model import SegmentModel
from quivers.errors import QuiversError
from quivers.ir import Array, Node
from quivers.ir.functions import exp

# Quantiles are sought among x = centre + sinh(u) × 1e-150, so that bisection finds any scale in few steps.
_TINY, _REACH, _BISECTIONS = 1e-150, 690.0, 56


class Forecast:
    """Results have the shape of one step's value. For a program that observes several names they are dicts."""

    def __init__(self, model: SegmentModel, now: Snapshot, memory: np.ndarray, covariates: Any) -> None:
        self._model, self._memory, self._position = model, memory, now.scalars["position"]
        self._covariates, self._row = covariates, self._as_row(model.blank(covariates))
        log_weights = torch.from_numpy(np.append(now.log_probabilities, now.scalars["fresh"]))
        statistics = torch.cat([torch.from_numpy(now.runs[:, 1:]), model.recursion.start(model.constants, self._row)])
        self._log_weights, self._statistics = log_weights[log_weights > -np.inf], statistics[log_weights > -np.inf]

    def _as_row(self, line: np.ndarray) -> Tensor:
        return torch.from_numpy(self._model.rows(line, self._memory, self._position)[0])

    def _average(self, node: Node, marginal: Marginal, **others: Tensor) -> Tensor:
        variables = self._model.recursion.variables(self._row, self._statistics) | others
        values = self._model.constants.array(Array(node, marginal.axes), variables)
        weights = self._log_weights.exp().reshape(-1, *[1] * len(marginal.axes))
        return torch.where(weights > 0, weights * values, 0.0).sum(0)

    def _each(self, summary: Callable[[Marginal], Tensor]) -> Any:
        found = {name: summary(marginal) for name, marginal in self._model.recursion.forecasts.items()}
        return found if len(found) > 1 else found.popitem()[1]

    @property
    def mean(self) -> Any:
        """Tails too heavy to have a mean count at their centre if they are symmetric."""
        return self._each(lambda marginal: self._average(marginal.mean, marginal))

    def quantile(self, probability: float) -> Any:
        if not 0 < probability < 1:
            raise QuiversError(f"A quantile's probability lies between 0 and 1, not at {probability!r}.")
        return self._each(lambda marginal: self._quantile(marginal, probability))

    def interval(self, level: float = 0.9) -> tuple[Any, Any]:
        """The central interval that holds the next value with this probability."""
        if not 0 < level < 1:
            raise QuiversError(f"An interval's level lies between 0 and 1, not at {level!r}.")
        return self.quantile(0.5 - level / 2), self.quantile(0.5 + level / 2)

    def _quantile(self, marginal: Marginal, probability: float) -> Tensor:
        cdf = exp(marginal.log_cdf(ir.variable("point", marginal.axes)))
        centre = self._average(marginal.mean, marginal).nan_to_num(0.0, 0.0, 0.0)
        high = torch.full_like(centre, _REACH)
        for step in range(_BISECTIONS):
            middle = high - _REACH * 0.5**step
            point = to_sorted((centre + _TINY * middle.sinh())[None], marginal.axes)
            high = torch.where(self._average(cdf, marginal, point=point) < probability, high, middle)
        found = centre + _TINY * high.sinh()
        return found.round() if marginal.discrete else found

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
