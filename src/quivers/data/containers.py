"""The user's containers, read as columns and tables: lists, dicts, arrays, tensors, and pandas or Polars objects."""

from __future__ import annotations

import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from numbers import Real
from typing import Any, Literal

import numpy as np

from quivers.data.dates import MOMENT, spell, spell_dates, to_days
from quivers.data.labels import any_label, folded, numbered, scale_of, show, show_some
from quivers.errors import DataError

NUMBER_TYPES = (Real, Decimal, np.bool_)
_SCALAR_TYPES = (float, int, str, type(None), np.generic, Decimal, date, timedelta)


@dataclass(eq=False)
class Labels:
    """What names the elements along one dimension."""

    values: np.ndarray
    # A `data` line's list; a dict's keys or a frame's column names; a table's column of labels, sorted or as it stands;
    # a pandas index; one of whole numbers without a name, as filtering leaves; pandas' own 0, 1, 2, …
    source: Literal["program", "names", "sorted", "column", "index", "numbers", "default"]
    ranking: tuple[Any, ...] = ()
    # That of a pandas index.
    name: str = ""

    @property
    def is_index(self) -> bool:
        return self.source in ("index", "numbers")

    def spelt(self) -> list[Any]:
        """With each date in one spelling."""
        if self.values.dtype.kind == "M":
            return list(spell(self.values.astype(MOMENT)))
        labels = spell_dates(self.values.tolist()) if self.values.dtype == object else self.values.tolist()
        if self.values.dtype.kind in "biu" or set(map(type, labels)) <= {str, int}:
            return labels
        # The tuples of a pandas `MultiIndex` only pair rows.
        return [each if _is_missing(each) or isinstance(each, tuple) else any_label(each) for each in labels]


@dataclass(eq=False)
class Column:
    """An array of any rank, which may share memory with the user's value."""

    name: str
    # Numbers with NaN for missing, dates with NaT, or else Python objects with None for missing.
    values: np.ndarray
    labels: dict[int, Labels] = field(default_factory=dict)
    # The categories of a categorical, lowest first.
    ranking: tuple[Any, ...] = ()
    file: str | None = None
    lines: np.ndarray | None = None
    # What `lines` count: the lines of a text, or rows or records.
    unit: str = "line"
    # For text from a file: why it could not be read as numbers. It may still serve as labels.
    not_numeric: DataError | None = None
    # For value labels, as Stata and SPSS have them: the number that each stands for.
    codes: dict[str, Any] = field(default_factory=dict)
    # The cells of a file as the user spelt them, with None for missing.
    written: Iterable[str | None] | None = None
    # Why it cannot be read at all.
    fault: DataError | None = None
    table: Table | None = field(default=None, repr=False)
    # Where several tables have this name: the column of each.
    copies: tuple[Column, ...] = field(default=(), repr=False)
    # Whether its type says that it holds categories, even if they state no order.
    is_categorical: bool = False

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values, dtype=dtype, copy=copy)

    def __len__(self) -> int:
        return len(self.values)

    def labels_on(self, dim: int) -> Labels | None:
        """Those that say more than the order does, which pandas' default index does not."""
        labels = self.labels.get(dim)
        return None if labels is None or labels.source == "default" else labels

    def place(self, position: Sequence[int]) -> str:
        """Where a value stands, as words to follow it: ` in row 3 (counting from 0)`."""
        if self.lines is not None:
            return place_in_file(self.file, self.unit, self.lines[position[0]])
        named = {dim: labels.values for dim, labels in self.labels.items() if self.labels_on(dim)}
        steps = [show(named[dim][at]) if dim in named else str(at) for dim, at in enumerate(position)]
        if not steps:
            return ""
        inner = f", column {steps[1]}" if len(steps) == 2 else f", at [{', '.join(steps[1:])}]" if steps[1:] else ""
        counting = " (counting from 0)" if any(dim not in named for dim in range(len(steps))) else ""
        return f" in row {steps[0]}{inner}{counting}"

    def holds(self, faulty: np.ndarray) -> str:
        """The start of a message about the first value that the mask `faulty` marks."""
        position = np.unravel_index(int(faulty.argmax()), self.values.shape)
        count = int(faulty.sum())
        others = f", the first of {count:,} such values" if count > 1 else ""
        return f"`{self.name}` holds {show(self.values[position])}{self.place([int(at) for at in position])}{others}"


def place_in_file(file: str | None, unit: str, number: int) -> str:
    return f" {'on' if unit == 'line' else 'in'} {unit} {number} of {file}"


def same_values(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two arrays are equal in shape and values, NaN being equal to NaN."""
    if first.shape != second.shape:
        return False
    if first.dtype == object or second.dtype == object or (first.dtype.kind == "M") != (second.dtype.kind == "M"):
        return bool(first.tolist() == second.tolist())
    if first.dtype == second.dtype and first.tobytes() == second.tobytes():
        return True
    return np.array_equal(first, second, equal_nan=True)


def are_positions(values: np.ndarray) -> bool:
    """Whether these labels are 0, 1, 2, …, and so say no more than the order does."""
    return not len(values) or (str(values[0]) in ("0", "0.0") and np.array_equal(values, np.arange(len(values))))


@dataclass(eq=False)
class Table:
    """A file, a sheet, a frame or a mapping."""

    name: str
    source: Any
    # A mapping's values may lie on unrelated axes.
    has_rows: bool = True

    def names(self) -> list[str]:
        return [key for key in keys_of(self.source) if isinstance(key, str)]

    def column(self, key: str) -> Column:
        """A value that cannot be read is an error only for a program that reads it."""
        value = self.source[key]
        try:
            if is_frame(value) and is_frame(self.source):
                raise DataError(f"{self.name} has more than one column named `{key}`.", hint="Rename or drop one.")
            return replace(to_column(key, value), table=self)
        except DataError as error:
            return Column(key, np.empty(0), fault=error, table=self)

    def columns(self) -> list[Column]:
        return [self.column(key) for key in self.names()]

    def share_rows(self, first: Column, second: Column) -> bool:
        """In a mapping, arrays of one length are the columns of a table, unless their labels differ."""
        if (
            not (first.values.ndim and second.values.ndim and len(first) == len(second) > 0)
            or first.fault
            or second.fault
        ):
            return False
        ours, theirs = (each.labels.get(0) for each in (first, second))
        if self.has_rows or not (first.labels_on(0) or second.labels_on(0)):
            return True
        return bool(ours and theirs and ours.is_index and theirs.is_index and same_values(ours.values, theirs.values))

    def find(self, name: str) -> Column | None:
        """The column of that name, if it has one dimension."""
        key = find_key(name, self.names())
        column = None if key is None else self.column(key)
        return column if column is not None and column.values.ndim == 1 and not column.fault else None

    def beside(self, column: Column, name: str) -> Column | None:
        """The column of that name, if it has the same rows as `column`."""
        found = self.find(name)
        return found if found is not None and self.share_rows(found, column) else None


def numbered_rows(file: str, source: Any, unit: str) -> Table:
    """A file's columns, whose messages count rows or records from 1."""
    columns = {}
    for column in Table(file, source).columns():
        lines = np.arange(1, len(column) + 1)
        columns[column.name] = replace(column, file=file, lines=lines, unit=unit, table=None)
    return Table(file, columns)


def keys_of(data: Any) -> Collection[Any]:
    if isinstance(data, Mapping):
        return data.keys()
    if data is None:
        return ()
    if is_frame(data):
        return list(data.columns)
    raise DataError(
        f"The data must be a dict or a DataFrame, not {type(data).__name__}.",
        hint='Give each value its name in the program, as in {"y": values}.',
    )


def match_keys(names: Collection[str], keys: Collection[Any]) -> dict[str, str]:
    """The key for each name that has one: itself, or else the only key that differs just in case or punctuation."""
    matched = {}
    for name in names:
        found = [name] if name in keys else similar_keys(name, names, keys)
        if len(found) == 1:
            matched[name] = found[0]
    return matched


def find_key(name: str, keys: Collection[Any]) -> str | None:
    return match_keys([name], keys).get(name)


def similar_keys(name: str, names: Collection[str], keys: Collection[Any]) -> list[str]:
    """The keys that differ from `name` just in case or punctuation, and that none of the other `names` reads."""
    free = [key for key in keys if isinstance(key, str) and (key.strip() == name or key.strip() not in names)]
    wanted = name.casefold()
    return [key for key in free if folded(key) == wanted] or [key for key in free if as_name(key) == wanted]


def as_name(key: str) -> str:
    """`Yield (t/ha)` is `yield_t_ha`."""
    return "_".join(re.findall(r"\w+", key)).casefold()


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
        and not is_instance(value, "pandas", "Interval")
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
    if isinstance(first, _SCALAR_TYPES) or is_instance(first, "pandas", "Interval") or not len(items):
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
                positions = numbered(given)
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
    values, is_categorical = _pandas_values(series), is_instance(series.dtype, "pandas", "CategoricalDtype")
    # A category that is a tuple is one label, and not a row of values.
    column = Column(name, _from_array(name, values)) if is_categorical else _from_vector(name, values)
    column.ranking, column.is_categorical = _categories(series), is_categorical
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
    return tuple(Labels(values, "index").spelt())


def _pandas_values(values: Any) -> np.ndarray:
    if is_instance(values.dtype, "pandas", "PeriodDtype"):
        return np.asarray(values.astype(str).where(values.notna()), dtype=object)
    return np.asarray(values.to_numpy(MOMENT) if values.dtype.kind == "M" else values.to_numpy())


def _index_labels(index: Any) -> Labels:
    values = _pandas_values(index)
    if index.name is None and values.dtype.kind in "iu":
        return Labels(values, "default" if are_positions(values) else "numbers")
    return Labels(values, "index", _categories(index), str(index.name or ""))


def _from_polars(name: str, series: Any) -> Column:
    column = _from_vector(name, series.to_numpy())
    if is_instance(series.dtype, "polars", "Enum"):
        column.ranking = tuple(series.dtype.categories)
    column.is_categorical = is_instance(series.dtype, "polars", "Categorical") or bool(column.ranking)
    return column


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
