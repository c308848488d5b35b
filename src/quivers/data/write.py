"""Columns written as a table that `read_table` reads back."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from quivers.data.containers import to_column
from quivers.data.dates import spell
from quivers.errors import DataError, QuiversError
from quivers.files import replacing

if TYPE_CHECKING:
    import polars as pl

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_SEPARATORS, ".parquet", ".json")


def write_table(columns: Mapping[str, Sequence[Any] | np.ndarray], path: str | PathLike[str] | None = None) -> None:
    """Write CSV to standard output, or else replace `path` in the format that its suffix names."""
    import polars as pl

    suffix = ".csv" if path is None else Path(path).suffix.lower()
    if suffix not in _SUFFIXES:
        raise QuiversError(f"Cannot write {path}.", hint=f"End its name with one of {', '.join(_SUFFIXES)}.")
    series = {name: _series(name, values) for name, values in columns.items()}
    if len({len(each) for each in series.values()}) > 1:
        lengths = ", ".join(f"`{name}` has {len(each):,}" for name, each in series.items())
        raise DataError(f"The columns of a table must have one length, but {lengths}.")
    frame = pl.DataFrame(series)
    if path is None:
        return _print(_delimited(frame, ","))
    # Encoded in memory, because Polars does not always report a full disk as an OSError.
    content = io.BytesIO()
    if suffix == ".parquet":
        frame.write_parquet(content)
    elif suffix == ".json":
        content.write(json.dumps(frame.to_dict(as_series=False)).encode() + b"\n")
    else:
        content.write(_delimited(frame, _SEPARATORS[suffix]).encode())
    with replacing(path) as draft:
        draft.write_bytes(content.getbuffer())


def _series(name: str, values: Any) -> pl.Series:
    import polars as pl

    array = to_column(name, values).values
    if array.ndim != 1:
        raise DataError(f"`{name}` has shape {array.shape}, but a column of a table has one dimension.")
    if array.dtype.kind == "M":
        return pl.Series(spell(array), dtype=pl.String)
    if array.dtype == object:
        return pl.Series([None if item is None else str(item) for item in array.tolist()], dtype=pl.String)
    return pl.Series(array.astype(np.float64) if array.dtype.kind == "f" else array, nan_to_null=True)


def _delimited(frame: pl.DataFrame, separator: str) -> str:
    import polars as pl

    from quivers.data.read.cells import escape

    frame = frame.with_columns(escape(each) for each in frame if each.dtype == pl.String)
    frame.columns = escape(pl.Series(frame.columns, dtype=pl.String)).to_list()
    # Quotes keep a label whole where a spreadsheet would split it at a semicolon, and run the rest.
    # Polars' `non_numeric` style would quote true and false too.
    quoted = (
        ('"' + each.str.replace_all('"', '""', literal=True) + '"').alias(each.name)
        for each in frame
        if each.dtype == pl.String
    )
    header = pl.DataFrame(schema=frame.columns).write_csv(separator=separator, quote_style="always")
    return header + frame.with_columns(quoted).write_csv(
        include_header=False, separator=separator, null_value="NA", quote_style="never"
    )


def _print(text: str) -> None:
    """A terminal must not get the control characters in a label, and a pipe gets UTF-8 whatever the locale."""
    if sys.stdout is None:
        raise QuiversError("Cannot write to standard output: it is closed.")
    if sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
        controls = (*range(10), *range(11, 32), *range(127, 160))
        sys.stdout.write(text.translate({code: f"\\x{code:02x}" for code in controls}))
    else:
        sys.stdout.flush()
        sys.stdout.buffer.write(text.encode())
    sys.stdout.flush()
