"""The default model as a segment model: reading bare series, and building their rows on a stream."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from quivers.backends.torch import Evaluator
from quivers.changepoint.compiled.yardsticks import MEMORY_SIZE, track
from quivers.changepoint.robust import robust_recursion
from quivers.data import Need
from quivers.data.containers import is_frame, keys_of, to_column
from quivers.data.labels import show_some
from quivers.data.values import to_numbers
from quivers.errors import DataError, QuiversError


def _by_name(values: Any) -> dict[str, Any]:
    return {str(key): values[key] for key in keys_of(values)} if isinstance(values, Mapping) or is_frame(values) else {}


def read_series(values: Any, one_step: bool = False) -> np.ndarray:
    """One line for each step, and one column for each series."""
    named = _by_name(values) or {"value" if one_step else "values": values}
    parts = []
    for key, each in named.items():
        name = getattr(each, "name", None) or key
        numbers = to_numbers(to_column(str(name), each), Need(key, None, observed=True))
        numbers = numbers[None] if one_step else numbers
        if numbers.ndim not in (1, 2):
            expected = "a number, or one for each series" if one_step else "a sequence, or a table with a row per step"
            raise DataError(f"`{name}` must be {expected}, but its shape is {numbers.shape[one_step:]}.")
        parts.append(numbers[:, None] if numbers.ndim == 1 else numbers)
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"The series {show_some(list(named))} have unequal lengths: {show_some([*map(len, parts)])}.")
    if not sum(part.size for part in parts):
        raise DataError("There are no values.")
    return np.concatenate(parts, 1)


class DefaultOutline:
    """The default model before data have shown how many series there are."""

    def __init__(self, wanders: bool = True) -> None:
        """With hindsight, wandering is measured on the whole series instead of being a kind of segment."""
        self._wanders = wanders

    def before_data(self, covariates: Any) -> DefaultModel:
        raise QuiversError("The default model takes its scale from the data, so it has no forecast before any.")

    def fit_to(self, values: Any, one_step: bool = False) -> DefaultModel:
        return self.build({"series": read_series(values, one_step).shape[1], "names": list(_by_name(values))})

    def build(self, shapes: Mapping[str, Any]) -> DefaultModel:
        return DefaultModel(shapes, self._wanders)


class DefaultModel:
    # The first few values also set the yardsticks, which are rough until then.
    settling = 5

    def __init__(self, shapes: Mapping[str, Any], wanders: bool) -> None:
        self.shapes, self.width, self._wanders = shapes, shapes["series"], wanders
        self.recursion, self.constants = robust_recursion(self.width, wanders), Evaluator()
        self.observed = {"value": slice(self.width)}

    def __reduce__(self) -> tuple[Any, ...]:
        return DefaultModel, (self.shapes, self._wanders)

    def table(self, values: Any, one_step: bool = False) -> np.ndarray:
        if (names := self.shapes["names"]) and (by_name := _by_name(values)):
            if by_name.keys() != set(names):
                raise DataError(f"The series are {show_some(names)}, but these data name {show_some(list(by_name))}.")
            values = {name: by_name[name] for name in names}
        table = read_series(values, one_step)
        if table.shape[1] != self.width:
            hint = "`update` takes one step, and `run` takes many."
            raise DataError(f"Earlier steps had {self.width} series, but this has {table.shape[1]}.", hint=hint)
        return table

    def line(self, value: Any) -> np.ndarray:
        if self.width == 1 and isinstance(value, float | int) and abs(value) < 1e300:
            return np.array([[value]], dtype=np.float64)
        return self.table(value, one_step=True)

    def blank(self, covariates: Any) -> np.ndarray:
        return np.full((1, self.width), np.nan)

    def empty_memory(self) -> np.ndarray:
        return np.zeros((self.width, MEMORY_SIZE))

    def rows(self, table: np.ndarray, memory: np.ndarray, position: int) -> tuple[np.ndarray, np.ndarray]:
        return track(np.ascontiguousarray(table), memory, position)

    def probe(self) -> np.ndarray:
        return np.repeat([[0.0], [1.0], [-0.5], [2.0], [90.0], [1.5]], self.width, 1)

    def explain(self, row: np.ndarray, place: str) -> QuiversError:
        values = show_some(row[1 : 1 + self.width])
        return DataError(f"The value {values}{place} is too large or too small to square.", hint="Change the units.")
