"""Labelled draws as the columns of a data frame, and in the container that ArviZ works on."""

from __future__ import annotations

import itertools
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import numpy as np

from quivers.data import Label
from quivers.errors import QuiversError
from quivers.results.tabular import unused

Columns = dict[str, np.ndarray]
_IMPORT_ATTEMPTS = 20


@dataclass(frozen=True, eq=False)
class LabelledArray:
    """`coordinates` has the labels of each dimension, in order."""

    values: np.ndarray
    coordinates: dict[str, np.ndarray]


LabelledArrays = dict[str, LabelledArray]


def wide_columns(draws: LabelledArrays, shape: tuple[int, int]) -> Columns:
    """A row for each draw, and a column for each element. The arrays have coordinates for their own axes alone."""
    columns: Columns = {}
    for name, array in draws.items():
        places = itertools.product(*(map(str, labels.tolist()) for labels in array.coordinates.values()))
        names = (f"{name}[{', '.join(place)}]" if place else name for place in places)
        columns |= zip(names, array.values.reshape(math.prod(shape), -1).T, strict=True)
    return _numbered(shape, 1, [name for name in draws if name in columns]) | columns


def long_columns(draws: LabelledArrays, shape: tuple[int, int], beside: Mapping[str, Columns]) -> Columns:
    """A row for each draw of each element, with a column for each axis, and those `beside` a variable's elements."""
    parts = []
    for name, array in draws.items():
        size = math.prod(array.values.shape[2:])
        places = zip(array.coordinates.items(), np.indices(array.values.shape[2:]), strict=True)
        labels = {axis: each[at.ravel()] for (axis, each), at in places}
        labels |= {key: np.repeat(each, size // len(each)) for key, each in beside.get(name, {}).items()}
        labels = {unused(key, ("chain", "draw", "variable", "value")): each for key, each in labels.items()}
        labels = {"variable": np.full(size, name, object), **labels}
        tiled = {key: np.tile(each, math.prod(shape)) for key, each in labels.items()}
        parts.append(_numbered(shape, size, ()) | tiled | {"value": array.values.ravel()})
    counts = Counter(key for part in parts for key in part)
    keys = sorted(counts, key=lambda key: key == "value")
    return {key: np.concatenate([part.get(key, np.full(len(part["value"]), None)) for part in parts]) for key in keys}


def _numbered(shape: tuple[int, int], rows: int, taken: Sequence[str]) -> Columns:
    numbers = zip(("chain", "draw"), np.indices(shape), strict=True)
    return {unused(name, taken): np.repeat(each.ravel(), rows) for name, each in numbers}


def label_array(labels: Sequence[Label]) -> np.ndarray:
    if isinstance(labels, range):
        return np.arange(labels.start, labels.stop)
    if all(isinstance(label, int) and abs(label) < 2**63 for label in labels):
        return np.array(labels, dtype=np.int64)
    if float in (types := set(map(type, labels))) and str not in types:
        return np.array(labels, dtype=np.float64)
    return np.array(list(map(str, labels)), dtype=object)


def unlike(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def coordinates_of(group: LabelledArrays) -> dict[str, np.ndarray]:
    return {name: labels for variable in group.values() for name, labels in variable.coordinates.items()}


def import_arviz() -> Any:
    """ArviZ 0.23 notes the date in a file when it is first imported each day, through a draft with a fixed name.

    Of processes that do so at once, all but one can fail. They find the date there when they try again.
    """
    for attempt in range(_IMPORT_ATTEMPTS):
        try:
            return import_module("arviz")
        except ImportError:
            raise QuiversError("`to_arviz` needs ArviZ.", hint="Install it: pip install arviz") from None
        except OSError as error:
            failure = error
            time.sleep(0.01 * attempt)
    raise QuiversError(f"ArviZ cannot be imported: {failure}") from failure


def arviz_container(groups: Mapping[str, LabelledArrays], attrs: Mapping[str, str | int]) -> Any:
    """An `InferenceData` for ArviZ 0.x, or a `DataTree` for 1.x."""
    arviz = import_arviz()
    import xarray

    datasets = {
        name: xarray.Dataset(
            {key: (list(variable.coordinates), variable.values) for key, variable in group.items()},
            coordinates_of(group),
            attrs,
        )
        for name, group in groups.items()
    }
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(attrs=attrs, **datasets)
    return xarray.DataTree.from_dict({"/": xarray.Dataset(attrs=attrs), **datasets})
