"""A Parquet file, with the categories, periods and index that pandas, Polars or R stored in it."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from quivers.data.containers import Column, Table, numbered_rows
from quivers.errors import DataError

_DAY = np.timedelta64(1, "D")
_WEEKDAYS = ["MON", "TUE", "WED", "THU", "FRI", "SAT", "SUN"]
# NumPy's unit for each of pandas' frequencies, in its present and its former spelling.
_UNITS = {unit: unit for unit in ("M", "D", "h", "s", "ms", "us", "ns")}
_UNITS |= {"min": "m", "H": "h", "T": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}


def read_parquet(content: bytes, file: str) -> Table:
    try:
        frame, metadata = pl.read_parquet(content), pl.read_parquet_metadata(io.BytesIO(content))
        pandas = json.loads(metadata.get("pandas", "{}"))
        types = {each.get("field_name", each["name"]): each for each in pandas.get("columns", [])}
        rankings = dict(_categories(content, frame, types, metadata))
        columns = {each.name: _values(each, types.get(each.name, {}).get("numpy_type", ""), file) for each in frame}
        columns = _with_index(columns, pandas.get("index_columns", []), types, len(frame))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError, ValueError, KeyError) as error:
        raise DataError(f"{file} is damaged, or is not a Parquet file: {str(error).splitlines()[0]}") from None
    table = numbered_rows(file, columns, "row")
    for name in rankings.keys() & table.source.keys():
        table.source[name].ranking = rankings[name]
    return table


def _categories(
    content: bytes, frame: pl.DataFrame, types: dict[str, Any], metadata: dict[str, str]
) -> Iterator[tuple[str, tuple[Any, ...]]]:
    """A column's dictionary lists its categories. Polars drops its order, except that of its own `Enum`.

    Unless told otherwise pandas and R sort them, and that states no order.
    """
    declared = {name for name, each in types.items() if each["pandas_type"] == "categorical"}
    names = [
        each.name
        for each in frame
        if each.dtype == pl.Categorical or (each.dtype == pl.String and each.name in declared)
    ]
    if not names:
        return
    import pyarrow.ipc
    import pyarrow.parquet

    # As it was written: an older pyarrow widens the codes when it reads.
    stored = metadata.get("ARROW:schema")
    schema = stored and pyarrow.ipc.read_schema(pyarrow.py_buffer(base64.b64decode(stored)))
    table = pyarrow.parquet.ParquetFile(io.BytesIO(content), read_dictionary=names).read(names, use_threads=False)
    for name in names:
        field = (schema or table.schema).field(name)
        if any(key.startswith(b"_PL_CATEGORICAL") for key in field.metadata or ()):
            continue
        levels = list(dict.fromkeys(level for chunk in table[name].chunks for level in chunk.dictionary.to_pylist()))
        if name in declared:
            is_stated = (types[name]["metadata"] or {}).get("ordered") or levels != sorted(levels)
        else:
            # A dictionary that only saves space has 32-bit codes, and lists the values as they appear. R's have the
            # fewest bits that will do, which in a tibble is the only sign of a factor.
            appearing = frame[name].drop_nulls().unique(maintain_order=True).to_list()
            is_factor = "r" in metadata or field.type.index_type.bit_width < 32 or levels != appearing
            is_sorted = levels in (sorted(levels), sorted(levels, key=str.casefold))
            is_stated = field.type.ordered or (is_factor and not is_sorted)
        if is_stated:
            yield name, tuple(levels)


def _values(series: pl.Series, numpy_type: str, file: str) -> Any:
    if isinstance(dtype := series.dtype, pl.BaseExtension):
        if dtype.ext_name() == "pandas.period":
            numpy_type = f"period[{json.loads(dtype.ext_metadata() or '{}')['freq']}]"
        series = series.ext.storage()
    if numpy_type.startswith("period[") and series.dtype.is_integer():
        frequency = numpy_type.removeprefix("period[").removesuffix("]")
        ordinals = series.drop_nulls().unique()
        if (periods := _periods(ordinals.to_numpy(), frequency)) is None:
            message = f"`{series.name}` in {file} holds periods of the unknown frequency {frequency!r}."
            return Column(series.name, np.empty(0), fault=DataError(message, hint="Save them as dates or as text."))
        return series.replace_strict(ordinals, periods, return_dtype=pl.String)
    if series.dtype == pl.Time:
        return series.dt.to_string("%H:%M:%S%.f")
    return series


def _periods(ordinals: np.ndarray, frequency: str) -> list[str] | None:
    """As pandas spells them. It stores the number of periods since the one that holds 1970-01-01."""
    base, _, anchor = frequency.lstrip("0123456789").partition("-")
    if base in ("Y", "A"):
        return [str(1970 + ordinal) for ordinal in ordinals]
    if base == "Q":
        return [f"{1970 + ordinal // 4}Q{ordinal % 4 + 1}" for ordinal in ordinals]
    if base == "W":
        # Week 1 ends on the first such weekday from Sunday 1970-01-04 on.
        ends = np.datetime64("1970-01-04") + _DAY * (7 * (ordinals - 1) + (_WEEKDAYS.index(anchor or "SUN") + 1) % 7)
        return [f"{end - 6 * _DAY}/{end}" for end in ends]
    if base == "B":
        return [*map(str, np.busday_offset(np.array("1970-01-01", "datetime64[D]"), ordinals))]
    if base not in _UNITS:
        return None
    moments = ordinals.astype(f"datetime64[{_UNITS[base]}]")
    return [str(each).replace("T", " ") + (":00" if _UNITS[base] == "h" else "") for each in moments]


def _with_index(columns: dict[str, Any], levels: list[Any], types: dict[str, Any], length: int) -> dict[str, Any]:
    """As in a frame, a pandas index counts as a column if it has a name. A range is stored only as its ends."""
    index = {}
    for level in levels:
        if isinstance(level, dict):
            name, values = level["name"], np.arange(level["start"], level["stop"], level["step"])
        else:
            name, values = types[level]["name"], columns.pop(level, ())
        # Another program may have kept the metadata while it dropped rows.
        if isinstance(name, str) and name not in columns and (isinstance(values, Column) or len(values) == length):
            index[name] = values
    return index | columns
