"""A copy of the data that a program reads, to tell cheaply whether they have changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from quivers.data.column import Column, same_values
from quivers.data.containers import is_instance, to_column
from quivers.data.keys import keys_of, match_keys, names_read
from quivers.data.needs import Need
from quivers.errors import DataError


class Snapshot:
    """The values that `needs` read from `data` now."""

    def __init__(self, needs: Sequence[Need], data: Any) -> None:
        self._names = names_read(needs)
        self._matched = match_keys(self._names, keys_of(data))
        self._all_exact = list(self._matched.values()) == self._names
        self._copies = {key: _Copy(data[key]) for key in self._matched.values()}

    def matches(self, data: Any) -> bool:
        """Whether `data` holds the same values and labels under those keys. Edits in place are noticed."""
        keys = data if type(data) is dict else keys_of(data)
        if not self._all_exact and match_keys(self._names, keys) != self._matched:
            return False
        for key, copy in self._copies.items():  # noqa: SIM110, as a generator would cost more than a comparison
            if key not in keys or not copy.matches(data[key]):
                return False
        return True


class _Copy:
    """One value. Plain arrays and tensors are compared as memory, and the rest as columns."""

    def __init__(self, value: Any) -> None:
        self.tensor_type = type(value) if is_instance(value, "torch", "Tensor") else None
        self.column = column = _read(value)
        self.memory: bytes | None = None
        if column is None:
            return
        values = column.values
        self.dtype, self.shape = values.dtype, values.shape
        self.order = "F" if values.flags.f_contiguous and not values.flags.c_contiguous else "C"
        if values.dtype == object or column.labels or column.ranking:
            column.values = values.copy()
            column.labels = {dim: type(each)(each.values.copy(), each.source) for dim, each in column.labels.items()}
        elif self.order == "F":
            self.memory = values.T.tobytes()
            column.values = np.frombuffer(self.memory, self.dtype).reshape(self.shape[::-1]).T
        else:
            self.memory = values.tobytes()
            column.values = np.frombuffer(self.memory, self.dtype).reshape(self.shape)

    def matches(self, value: Any) -> bool:
        try:
            array = value.numpy(force=value.requires_grad) if type(value) is self.tensor_type else value
        except (TypeError, RuntimeError):
            array = None
        if self.memory and type(array) is np.ndarray and array.shape == self.shape and array.dtype == self.dtype:
            buffer: Any = array.T if self.order == "F" else array
            # `startswith` is a memcmp against the array's own buffer, without the copy that `tobytes` makes.
            if self.memory.startswith(buffer if buffer.flags.c_contiguous else buffer.tobytes()):
                return True
        return _same_columns(self.column, _read(value))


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
        and old.ranking == new.ranking
        and old.labels.keys() == new.labels.keys()
        and all(
            labels.source == new.labels[dim].source and same_values(labels.values, new.labels[dim].values)
            for dim, labels in old.labels.items()
        )
    )
