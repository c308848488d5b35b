"""A copy of the data that a program reads, to tell cheaply whether they have changed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from quivers.data.containers import Column, is_frame, is_instance, keys_of, match_keys, same_values, to_column
from quivers.data.dataset import Need, names_read
from quivers.errors import DataError


class CacheKey:
    """The values that `needs` read from `data` now, and the `consulted` columns, which label them."""

    def __init__(self, needs: Sequence[Need], data: Any, consulted: Collection[str] = ()) -> None:
        self._names = names_read(needs)
        self._is_frame = is_frame(data)
        self._matched = match_keys(self._names, keys_of(data))
        self._all_exact = list(self._matched.values()) == self._names
        keys = [*self._matched.values(), *match_keys(consulted, keys_of(data)).values()]
        self._copies = {key: _Copy(data[key]) for key in keys}

    def matches(self, data: Any) -> bool:
        """Whether `data` holds the same values and labels under those keys. Edits in place are noticed."""
        keys = data if type(data) is dict else keys_of(data)
        if self._is_frame != (keys is not data and is_frame(data)):
            return False
        if not self._all_exact and match_keys(self._names, keys) != self._matched:
            return False
        for key, copy in self._copies.items():  # noqa: SIM110, as a generator would cost more than a comparison
            if key not in keys or not copy.matches(data[key]):
                return False
        return True


class _Copy:
    """One value. Plain arrays and tensors are first compared as memory; everything else as a column."""

    def __init__(self, value: Any) -> None:
        self.number = value if type(value) in (int, float) else None
        self.tensor_type = type(value) if is_instance(value, "torch", "Tensor") else None
        self.memory = b""
        array = self._array(value)
        if array is not None and array.dtype.kind in "biufUSO":
            self.dtype, self.shape = array.dtype, array.shape
            self.is_transposed = array.flags.fnc
            self.memory = array.tobytes("F" if self.is_transposed else "C")
            # An object array's memory holds addresses, which stay taken only while something refers to the objects.
            self.objects = array.copy() if array.dtype == object else None
        self.column = column = _read(value)
        if column is not None:
            column.values = column.values.copy()
            column.labels = {dim: replace(each, values=each.values.copy()) for dim, each in column.labels.items()}

    def _array(self, value: Any) -> Any:
        if type(value) is self.tensor_type:
            try:
                return (value.detach() if value.requires_grad else value).numpy()
            except (TypeError, RuntimeError):
                return None
        return value if type(value) is np.ndarray else None

    def matches(self, value: Any) -> bool:
        array = self._array(value) if self.memory else None
        if array is not None and array.shape == self.shape and array.dtype == self.dtype:
            array = array.T if self.is_transposed else array
            # `startswith` is a memcmp against the array's own buffer, without the copy that `tobytes` makes.
            if self.memory.startswith(array if array.flags.c_contiguous else array.tobytes()):
                return True
        return (value is self.number and value is not None) or _same_columns(self.column, _read(value))


def _read(value: Any) -> Column | None:
    try:
        return to_column("", value)
    except DataError:
        return None


def _same_columns(old: Column | None, new: Column | None) -> bool:
    return (
        old is not None
        and new is not None
        and same_values(old.values, new.values)
        # Other columns of its table may decide how its rows are joined.
        and old.table is new.table
        and old.copies == new.copies
        and old.ranking == new.ranking
        and old.labels.keys() == new.labels.keys()
        and all(
            (labels.source, labels.ranking) == (new.labels[dim].source, new.labels[dim].ranking)
            and same_values(labels.values, new.labels[dim].values)
            for dim, labels in old.labels.items()
        )
    )
