"""A prediction as the columns of a table, with one row for each element, beside the predictors that it was made for."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from quivers.data import Label
from quivers.data.dataset import object_of
from quivers.data.dates import spell
from quivers.errors import DataError
from quivers.model.arrows import input_keys
from quivers.results.draws import NamedDraws
from quivers.results.summary import PROB, summary_statistics
from quivers.results.tabular import unused
from quivers.results.tidy import Columns


class Predicted(NamedDraws):
    """What these tables need of a prediction. `left_out` are the keys that the new data did not give."""

    left_out: set[str]
    holds_expectations: bool

    @abstractmethod
    def categories(self, name: str) -> tuple[Label, ...]: ...

    @abstractmethod
    def positions(self, name: str) -> Tensor: ...

    @abstractmethod
    def indicators(self, name: str) -> Iterator[np.ndarray]: ...

    @abstractmethod
    def shown(self, values: np.ndarray, objects: Sequence[str]) -> np.ndarray: ...

    @abstractmethod
    def stretches(self, name: str) -> Iterator[Predicted]: ...


def draws_table(prediction: Predicted, names: Sequence[str]) -> Columns:
    """One draw can be read back as data. Several follow one another, numbered in the column `draw`."""
    columns, count = predictors_of(prediction, names), prediction.count
    rows = _rows(prediction, names)
    if count > 1:
        numbers = {unused("draw", [*columns, *names]): np.repeat(np.arange(count), rows)}
        columns = numbers | {key: np.tile(column, count) for key, column in columns.items()}
    for name in names:
        if prediction.holds_expectations and name in prediction.binding.dataset.values:
            labels = prediction.categories(name)
            keys = [f"{name}_{label}" for label in labels] or [name]
            found = prediction.indicators(name) if labels else [prediction[name].numpy(force=True)]
            for key, each in zip(keys, found, strict=True):
                columns[unused(key, list(columns))] = np.broadcast_to(each.reshape(count, -1), (count, rows)).ravel()
            continue
        draws = prediction.positions(name).reshape(count, -1).numpy(force=True)
        columns[name] = _as_written(prediction, name, np.broadcast_to(draws, (count, rows)).ravel())
    return columns


def summary_table(prediction: Predicted, names: Sequence[str], prob: float = PROB) -> Columns:
    """Each name's mean, deviation and quantiles. For labels, the probability of each."""
    columns, rows = predictors_of(prediction, names), _rows(prediction, names)
    for name in names:
        parts = [each for part in prediction.stretches(name) for each in _statistics(part, name, prob)]
        for statistic in parts[0]:
            values = np.concatenate([part[statistic] for part in parts])
            columns[unused(f"{name}_{statistic}", list(columns))] = np.broadcast_to(values, rows)
    return columns


def _statistics(prediction: Predicted, name: str, prob: float) -> list[dict[str, np.ndarray]]:
    """For some rows at a time."""
    if labels := prediction.categories(name):
        probabilities = (each.reshape(prediction.count, -1).mean(0) for each in prediction.indicators(name))
        return [dict(zip(map(str, labels), probabilities, strict=True))]
    period = prediction.period(name)
    return [summary_statistics(x, np.full(x.shape[2], period), prob=prob) for x in prediction.blocks([name])]


def _shared_axes(prediction: Predicted, names: Sequence[str]) -> tuple[str, ...]:
    if not names:
        raise DataError("The program has no site to show.", hint="Name a `let` with --show.")
    widest = max(names, key=lambda name: len(prediction.axes(name)))
    for name in names:
        if prediction.axes(name) not in ((), prediction.axes(widest)):
            message = f"`{widest}` and `{name}` lie on different axes, so they do not fit in one table."
            raise DataError(message, hint="Choose one of them, as --show does, or get all with --json.")
    return prediction.axes(widest)


def _rows(prediction: Predicted, names: Sequence[str]) -> int:
    return max(math.prod(map(len, prediction.labels(name))) for name in names)


def predictors_of(prediction: Predicted, names: Sequence[str]) -> Columns:
    axes = _shared_axes(prediction, names)
    widest = next(name for name in names if prediction.axes(name) == axes)
    dataset, shape = prediction.binding.dataset, list(map(len, prediction.labels(widest)))
    arrow = prediction.binding.morphism.arrow
    inputs = dict(zip(input_keys(arrow), arrow.inputs, strict=True))
    columns: Columns = {}
    for key, values in dataset.values.items():
        need = prediction.binding.morphism.survey.needs[key]
        if axes and not need.observed and dataset.axes[key][: len(axes)] == axes and key not in prediction.left_out:
            own = prediction.shown(values, list(map(object_of, dataset.axes[key])))
            if need.columns and own.ndim == len(axes) + 1:
                columns |= {
                    column: _as_written(prediction, column, own[..., at].ravel())
                    for at, column in enumerate(dataset.columns_of(need))
                }
            elif own.ndim == len(axes):
                columns[inputs.get(key) or key] = _as_written(prediction, key, own.ravel())
    places = {}
    for axis, labels, at in zip(axes, prediction.labels(widest), np.indices(shape), strict=True):
        if len(axes) > 1 or ((not columns or axis in prediction.coordinates) and not dataset.identified_by.get(axis)):
            places[unused(axis, [*columns, *names])] = np.array(labels)[at.ravel()]
    return places | _identities(prediction, axes, [*places, *columns, *names]) | columns


def _identities(prediction: Predicted, axes: tuple[str, ...], taken: Sequence[str]) -> Columns:
    """The column that told the new rows apart, such as their dates, even if the program does not read it."""
    dataset = prediction.binding.dataset
    name = dataset.identified_by.get(axes[0]) if len(axes) == 1 else None
    if not name or name.casefold() in map(str.casefold, taken):
        return {}
    return {name: np.array(prediction.shown(np.array(dataset.identities[axes[0]], object), axes).tolist())}


def _as_written(prediction: Predicted, key: str, values: np.ndarray) -> np.ndarray:
    if labels := prediction.binding.dataset.labels_of(key):
        return np.array(labels)[values.astype(int)]
    if key in prediction.binding.dataset.dated:
        return np.array(spell(np.round(values * 86_400_000).astype("datetime64[ms]")))
    is_whole = (abs(values) < 2**53).all() and (values == values.round()).all()
    return values.astype(np.int64) if is_whole else values
