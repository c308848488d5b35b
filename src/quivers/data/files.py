"""Data files as mappings from name to values."""

from __future__ import annotations

import io
import json
import re
import unicodedata
from os import PathLike
from pathlib import Path
from typing import Any

from quivers.data.containers import with_named_index
from quivers.data.records import read_json
from quivers.data.tables import Table, combine, copy_table, numbered_rows
from quivers.errors import DataError

_WORKBOOKS = {".xlsx", ".xlsm"}
_UNSUPPORTED = {".xls", ".xlsb", ".ods", ".feather", ".arrow", ".npy", ".npz", ".gz", ".zip"}


def read_data(source: Any) -> Any:
    """The data in a path, or in a list of paths, frames and mappings. One frame or mapping is data already."""
    if isinstance(source, str | PathLike):
        return read_table(source)
    if not isinstance(source, list | tuple):
        return with_named_index(source)
    if len(source) <= 1:
        return read_data(source[0]) if source else None
    tables = []
    for number, each in enumerate(source, 1):
        tables += read_tables(each) if isinstance(each, str | PathLike) else [copy_table(f"Table {number}", each)]
    return combine(tables)


def read_table(path: str | PathLike[str], sheet: str | None = None) -> dict[str, Any]:
    """Read a data file for `align`. The columns of a table remember their lines, for the sake of messages."""
    first, *others = tables = read_tables(path, sheet)
    return combine(tables) if others or first.has_rows else first.source


def read_tables(path: str | PathLike[str], sheet: str | None = None) -> list[Table]:
    """The one table of a file, or one for each visible sheet. Polars is imported only for a file that needs it."""
    file, suffix = str(path), Path(path).suffix.lower()
    if suffix in _UNSUPPORTED:
        raise DataError(f"Cannot read {file}: {suffix} files are not supported.", hint="Save it as .xlsx or CSV.")
    if sheet is not None and suffix not in _WORKBOOKS:
        raise DataError(f"{file} is not an Excel workbook, so it has no sheet {sheet!r}.")
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from None
    if suffix in _WORKBOOKS:
        from quivers.data.workbooks import read_sheets

        return read_sheets(content, file, sheet)
    if suffix in (".parquet", ".pq"):
        return [_read_parquet(content, file)]
    text = _decode(content, file)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text):
        return [read_json(text, file, by_line=suffix in (".jsonl", ".ndjson"))]

    from quivers.data.cells import read_columns
    from quivers.data.delimited import split_table

    return [Table(file, read_columns(split_table(text, file)))]


def _decode(content: bytes, file: str) -> str:
    """Any Unicode encoding shows in the first bytes. A code page does not, and a guess could change a label."""
    hint = 'Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".'
    try:
        text = io.TextIOWrapper(io.BytesIO(content), json.detect_encoding(content)).read()
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise DataError(f"Line {line} of {file} is not UTF-8. It may be in a Windows code page.", hint=hint) from None
    if "\0" in text:
        raise DataError(f"{file} is not UTF-8 or UTF-16 text.", hint=hint)
    # An accented label must be one label, however each of its copies was typed.
    return unicodedata.normalize("NFC", text)


def _read_parquet(content: bytes, file: str) -> Table:
    import polars as pl

    try:
        frame = pl.read_parquet(content)
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise DataError(f"{file} is damaged, or is not a Parquet file: {str(error).splitlines()[0]}") from None
    return numbered_rows(file, frame, "row")
