"""A prediction as the columns of a table, with one row for each element, beside the predictors that it was made for."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from quivers.data import Label
from quivers.data.axes import object_of
from quivers.data.dates import spell
from quivers.errors import DataError
from quivers.inference.prediction import Prediction
from quivers.inference.summary import QUANTILES
from quivers.model.arrows import input_keys

Columns = dict[str, np.ndarray]


def draws_table(prediction: Prediction, names: Sequence[str]) -> Columns:
    """One draw can be read back as data. Several follow one another, numbered in the column `draw`."""
    axes, count = _shared_axes(prediction, names), prediction.count
    columns = _predictors(prediction, names, axes)
    rows = int(np.prod(_shape(prediction, axes)))
    if count > 1:
        numbers = {_unused("draw", [*columns, *names]): np.repeat(np.arange(count), rows)}
        columns = numbers | {key: np.tile(column, count) for key, column in columns.items()}
    for name in names:
        columns[name] = _as_written(prediction, name, _spread(prediction, name, axes).ravel())
    return columns


def summary_table(prediction: Prediction, names: Sequence[str]) -> Columns:
    """Each name's mean, deviation and quantiles. For labels, the probability of each."""
    axes = _shared_axes(prediction, names)
    columns = _predictors(prediction, names, axes)
    for name in names:
        draws = _spread(prediction, name, axes)
        if labels := _labels_of(prediction, name):
            figures = {str(label): (draws == at).mean(0) for at, label in enumerate(labels)}
        else:
            quantiles = np.quantile(np.sort(draws.T), list(QUANTILES.values()), axis=1, overwrite_input=True)
            figures = {
                "mean": draws.mean(0),
                "sd": draws.std(0, ddof=len(draws) > 1),
                **dict(zip(QUANTILES, quantiles, strict=True)),
            }
        columns |= {_unused(f"{name}_{figure}", list(columns)): values for figure, values in figures.items()}
    return columns


def _shared_axes(prediction: Prediction, names: Sequence[str]) -> tuple[str, ...]:
    if not names:
        raise DataError("The program has no site to show.", hint="Name a `let` with --show.")
    widest = max(names, key=lambda name: len(prediction.axes(name)))
    for name in names:
        if prediction.axes(name) not in ((), prediction.axes(widest)):
            message = f"`{widest}` and `{name}` lie on different axes, so they do not fit in one table."
            raise DataError(message, hint="Choose one with --show, or get all with --json.")
    return prediction.axes(widest)


def _shape(prediction: Prediction, axes: Sequence[str]) -> list[int]:
    dataset = prediction.binding.dataset
    sizes = {axis.name: axis.size for array in prediction.binding.model.named.values() for axis in array.axes}
    return [sizes[name] - dataset.offsets.get(name, 0) for name in map(object_of, axes)]


def _spread(prediction: Prediction, name: str, axes: Sequence[str]) -> np.ndarray:
    """Of shape (draws, rows)."""
    values = prediction[name].reshape(prediction.count, -1).numpy(force=True)
    return np.broadcast_to(values, (prediction.count, int(np.prod(_shape(prediction, axes)))))


def _predictors(prediction: Prediction, names: Sequence[str], axes: tuple[str, ...]) -> Columns:
    dataset, shape = prediction.binding.dataset, _shape(prediction, axes)
    widest = next(name for name in names if prediction.axes(name) == axes)
    arrow = prediction.binding.morphism.arrow
    inputs = dict(zip(input_keys(arrow), arrow.inputs, strict=True))
    columns: Columns = {}
    for key, values in dataset.values.items():
        need = prediction.binding.morphism.survey.needs[key]
        if axes and not need.observed and dataset.axes[key][: len(axes)] == axes and key not in prediction.left_out:
            own = values[tuple(slice(-size, None) for size in shape)]
            if need.columns and own.ndim == len(axes) + 1:
                listed = dataset.coordinates.get(object_of(dataset.axes[key][-1]), ())
                order = listed if set(listed) == set(need.columns) else need.columns
                columns |= {
                    str(column): _as_written(prediction, str(column), own[..., at].ravel())
                    for at, column in enumerate(order)
                }
            elif own.ndim == len(axes):
                columns[inputs.get(key) or key] = _as_written(prediction, key, own.ravel())
    places = {}
    for axis, labels, at in zip(axes, prediction.labels(widest), np.indices(shape), strict=True):
        if len(axes) > 1 or not columns or not isinstance(labels, range):
            places[_unused(axis, [*columns, *names])] = np.array(labels)[at.ravel()]
    return places | columns


def _labels_of(prediction: Prediction, key: str) -> Sequence[Label]:
    """What the positions in a column stand for, if anything."""
    dataset, need = prediction.binding.dataset, prediction.binding.morphism.survey.needs.get(key)
    return dataset.groups.get(key) or (dataset.coordinates.get(need.indexes or "", ()) if need else ())


def _as_written(prediction: Prediction, key: str, values: np.ndarray) -> np.ndarray:
    if labels := _labels_of(prediction, key):
        return np.array(labels)[values.astype(int)]
    if key in prediction.binding.dataset.dated:
        return np.array(spell(np.round(values * 86_400_000).astype("datetime64[ms]")))
    is_whole = (abs(values) < 2**53).all() and (values == values.round()).all()
    return values.astype(np.int64) if is_whole else values


def _unused(name: str, taken: Sequence[str]) -> str:
    return _unused(f"{name}_", taken) if name.casefold() in map(str.casefold, taken) else name
