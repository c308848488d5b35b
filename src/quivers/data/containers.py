"""Lists, dicts, arrays, tensors, and pandas or Polars objects, each read as a `Column`."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np

from quivers.data.column import Column, Labels, show_some
from quivers.data.dates import MOMENT, spell, to_days
from quivers.data.order import scale_of
from quivers.errors import DataError

NUMBER_TYPES = (Real, Decimal, np.bool_)
_SCALAR_TYPES = (float, int, str, type(None), np.generic, Decimal, date, timedelta)


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance` without the import: a library that is not loaded has made no values."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_frame(value: object) -> bool:
    return is_instance(value, "pandas", "DataFrame") or is_instance(value, "polars", "DataFrame")


def with_named_index(data: Any) -> Any:
    """A pandas index with a name counts as a column too."""
    if not is_instance(data, "pandas", "DataFrame"):
        return data
    named = [key for key in data.index.names if isinstance(key, str) and key not in data]
    return data.assign(**{key: data.index.get_level_values(key) for key in named}) if named else data


def to_column(name: str, value: Any) -> Column:
    if isinstance(value, Column):
        if value.fault and not value.copies:
            raise DataError(value.fault.message, hint=value.fault.hint)
        return replace(value, name=name)
    if isinstance(value, np.ndarray):
        return Column(name, _from_array(name, value))
    if isinstance(value, list | tuple):
        return _from_list(name, value)
    if is_instance(value, "torch", "Tensor"):
        return Column(name, _from_array(name, _from_tensor(name, value)))
    if isinstance(value, Mapping):
        column = _from_list(name, list(value.values()))
        column.labels[0] = _names(list(value))
        return column
    if is_frame(value):
        return _from_frame(name, value)
    if is_instance(value, "polars", "Series"):
        return _from_polars(name, value)
    if hasattr(value, "isna") and hasattr(value, "dtype"):
        return _from_pandas(name, value)
    array = np.asarray(value)
    if (
        array.dtype == object
        and array.ndim == 0
        and not isinstance(value, (*NUMBER_TYPES, date, timedelta))
        and not _is_missing(value)
    ):
        hint = "Pass a number, list, dict, array, tensor, Series or DataFrame."
        raise DataError(f"`{name}` is a {type(value).__name__}, which cannot be read as data.", hint=hint)
    return Column(name, _from_array(name, array))


def _from_array(name: str, array: np.ndarray) -> np.ndarray:
    kind = array.dtype.kind
    if isinstance(array, np.ma.MaskedArray):
        unmasked: Any = np.nan if kind in "biuf" else None
        array = np.where(np.ma.getmaskarray(array), unmasked, array.data) if np.ma.is_masked(array) else array.data
        kind = array.dtype.kind
    array = np.asarray(array)
    if kind in "biuf":
        return array
    if kind == "O":
        return _from_objects(array)
    if kind in "UT":
        return array.astype(object)
    if kind == "S":
        return np.char.decode(array, "utf-8", "replace").astype(object)
    if kind == "M":
        return array.astype(MOMENT, copy=False)
    if kind == "m" and np.datetime_data(array.dtype)[0] not in ("Y", "M"):
        return np.asarray(array / np.timedelta64(1, "D"))
    what = "complex numbers" if kind == "c" else f"values of type {array.dtype}"
    raise DataError(f"`{name}` holds {what}, which a program cannot read.")


def _from_objects(array: np.ndarray) -> np.ndarray:
    """Numbers if every object is one, and otherwise the objects, with None for each kind of missing value."""
    items = array.ravel().tolist()
    types = set(map(type, items))
    if types <= {str, type(None)} and str in types:
        return array
    if not types <= {float, int, bool, type(None)}:
        items = [None if _is_missing(item) else item for item in items]
        types = set(map(type, items))
    if all(issubclass(kind, (*NUMBER_TYPES, type(None))) for kind in types):
        # Whole numbers stay integers where they can, because long identifiers do not survive as floats.
        for dtype in (np.int64, np.float64) if types == {int} else (np.float64,):
            try:
                return np.array(items, dtype=dtype).reshape(array.shape)
            except OverflowError:
                continue
    given = types - {type(None)}
    if all(issubclass(kind, date | np.datetime64) for kind in given):
        return np.array([*map(_in_utc, items)], dtype=MOMENT).reshape(array.shape)
    if all(issubclass(kind, timedelta) for kind in given):
        return np.array([None if item is None else item / timedelta(1) for item in items], dtype=np.float64).reshape(
            array.shape
        )
    return _objects(items).reshape(array.shape)


def _in_utc(item: Any) -> Any:
    return item.astimezone(UTC).replace(tzinfo=None) if isinstance(item, datetime) and item.tzinfo else item


def _names(keys: list[Any]) -> Labels:
    if keys and all(isinstance(key, date | np.datetime64) for key in keys):
        keys = spell(_from_objects(_objects(keys)))
    elif keys and is_instance(keys[0], "pandas", "Period"):
        keys = list(map(str, keys))
    return Labels(_objects(keys), "names")


def _is_missing(item: Any) -> bool:
    if isinstance(item, float | np.floating):
        return bool(item != item)
    return item is None or type(item).__name__ in ("NAType", "NaTType", "MaskedConstant")


def _objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, dtype=object, count=len(items))


def _from_tensor(name: str, tensor: Any) -> np.ndarray:
    try:
        return np.asarray(tensor.numpy(force=True))
    except (TypeError, RuntimeError):
        pass
    try:
        # NumPy has no bfloat16, sparse or quantised arrays.
        return np.asarray((tensor.dequantize() if tensor.is_quantized else tensor).to_dense().cpu().detach().double())
    except (TypeError, RuntimeError) as error:
        raise DataError(f"The tensor `{name}` cannot be read: {error}") from None


def _from_list(name: str, items: Sequence[Any]) -> Column:
    first: Any = items
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, _SCALAR_TYPES) or not len(items):
        try:
            array = np.array(items, dtype=object if isinstance(first, str) and first is items[0] else None)
            # NumPy would turn the numbers beside a string into strings too.
            return Column(name, _from_array(name, np.array(items, dtype=object) if array.dtype.kind == "U" else array))
        except (ValueError, TypeError, RuntimeError):
            pass  # Reading row by row either copes or finds the row at fault.
    return _from_rows(name, [to_column(name, item) for item in items])


def _from_rows(name: str, rows: list[Column]) -> Column:
    first = rows[0]
    for number, row in enumerate(rows):
        if row.values.shape != first.values.shape:
            raise DataError(
                f"The rows of `{name}` differ in shape: row 0 has {first.values.shape} "
                f"and row {number} has {row.values.shape}.",
                hint="Give every row the same length, with None for a missing observation.",
            )
        for dim in first.labels.keys() | row.labels.keys():
            wanted: list[Any] = first.labels[dim].values.tolist() if dim in first.labels else []
            given: list[Any] = row.labels[dim].values.tolist() if dim in row.labels else []
            if wanted != given:
                positions = {label: at for at, label in enumerate(given)}
                if positions.keys() != set(wanted) or len(positions) < len(given):
                    raise DataError(
                        f"The rows of `{name}` differ in their labels: row 0 has [{show_some(wanted)}] "
                        f"and row {number} has [{show_some(given)}]."
                    )
                row.values = row.values.take([positions[label] for label in wanted], dim)
    labels = {dim + 1: labels for dim, labels in first.labels.items()}
    return Column(name, _from_array(name, np.stack([row.values for row in rows])), labels)


def _from_vector(name: str, array: np.ndarray) -> Column:
    """A Series' values, each of which may be a list."""
    if array.dtype == object and array.ndim == 1 and len(array) and isinstance(array[0], list | tuple | np.ndarray):
        return _from_list(name, array.tolist())
    return Column(name, _from_array(name, array))


def _from_pandas(name: str, series: Any) -> Column:
    column = _from_vector(name, _pandas_values(series))
    column.ranking = _categories(series)
    if is_instance(series, "pandas", "Series"):
        column.labels[0] = _index_labels(series.index)
    return column


def _categories(series: Any) -> tuple[Any, ...]:
    """Unless told otherwise pandas sorts those that occur, and that states no order."""
    if not is_instance(dtype := series.dtype, "pandas", "CategoricalDtype"):
        return ()
    is_sorted = dtype.categories.dtype.kind == "O" and dtype.categories.is_monotonic_increasing
    if is_sorted and not dtype.ordered and (dtype.categories.isin(series).all() or scale_of(dtype.categories.tolist())):
        return ()
    values = _pandas_values(dtype.categories)
    return tuple(spell(values) if values.dtype.kind == "M" else values.tolist())


def _pandas_values(values: Any) -> np.ndarray:
    if is_instance(values.dtype, "pandas", "PeriodDtype"):
        return np.asarray(values.astype(str).where(values.notna()), dtype=object)
    return np.asarray(values.to_numpy(MOMENT) if values.dtype.kind == "M" else values.to_numpy())


def _from_polars(name: str, series: Any) -> Column:
    column = _from_vector(name, series.to_numpy())
    if is_instance(series.dtype, "polars", "Enum"):
        column.ranking = tuple(series.dtype.categories)
    return column


def _index_labels(index: Any) -> Labels:
    values = _pandas_values(index)
    if index.name is None and values.dtype.kind in "iu":
        return Labels(values, "default" if are_positions(values) else "numbers")
    return Labels(values, "index", _categories(index), str(index.name or ""))


def are_positions(values: np.ndarray) -> bool:
    """Whether these labels are 0, 1, 2, …, and so say no more than the order does."""
    return not len(values) or (str(values[0]) in ("0", "0.0") and np.array_equal(values, np.arange(len(values))))


def _from_frame(name: str, frame: Any) -> Column:
    names = list(frame.columns)
    from_pandas = is_instance(frame, "pandas", "DataFrame")
    parts = [series for _, series in frame.items()] if from_pandas else frame.get_columns()
    # Column by column, because a frame's own conversion casts numbers to the type of any text beside them.
    arrays = [_from_array(name, series.to_numpy()) for series in parts]
    if len({array.shape for array in arrays}) > 1:
        raise DataError(f"The columns of `{name}` differ in shape.")
    arrays = [to_days(array) if array.dtype.kind == "M" else array for array in arrays]
    column = Column(name, _from_array(name, np.stack(arrays, -1)) if arrays else np.empty((len(frame), 0)))
    if from_pandas:
        column.labels[0] = _index_labels(frame.index)
    if names not in (list(range(len(names))), [f"column_{at}" for at in range(len(names))]):
        ranking = _categories(frame.columns) if from_pandas else ()
        title = str(frame.columns.name or "") if from_pandas else ""
        column.labels[column.values.ndim - 1] = replace(_names(names), ranking=ranking, name=title)
    return column
