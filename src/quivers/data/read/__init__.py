"""Data files, and lists of tables, as mappings from name to values."""

from __future__ import annotations

import io
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

from quivers.data.containers import Column, Table, is_frame, is_instance, numbered_rows, with_named_index
from quivers.data.labels import folded, lookalikes
from quivers.data.read.readstat import READERS, read_variables
from quivers.errors import DataError

_WORKBOOKS = {".xlsx", ".xlsm", ".xls", ".ods"}
_R_DUMP = (
    "an R script or dump, as Stan reads",
    "Running it could run any code. In R, `source` it and save it as JSON.",
)
_LOAD_IT = "Load it in Python, and pass a dict or a DataFrame."
_EXPORT_IT = "Export it as .xlsx, Parquet or CSV."
# By suffix: what a file is, and what to do about it.
_REFUSED = {
    suffix: refusal
    for suffixes, refusal in {
        ".r .rdump": _R_DUMP,
        ".rds .rda .rdata .qs .fst": ("in a binary format of R", "In R, use write.csv or arrow::write_parquet."),
        ".pkl .pickle .joblib .pt .pth": (
            "a Python pickle",
            f"Loading one can run any code. If you trust it: {_LOAD_IT}",
        ),
        ".npy .npz": ("a NumPy file", _LOAD_IT),
        ".feather .arrow .ipc": ("an Arrow (Feather) file", _LOAD_IT),
        ".mat": ("a MATLAB file", _LOAD_IT),
        ".h5 .hdf5 .nc": ("an HDF5 or NetCDF file", _LOAD_IT),
        ".yaml .yml .toml": ("a YAML or TOML file", _LOAD_IT),
        ".db .sqlite .sqlite3 .duckdb .mdb .accdb .dbf": ("a database", _EXPORT_IT),
        ".xlsb": ("a binary Excel workbook", _EXPORT_IT),
        ".numbers": ("a workbook of Apple's Numbers", _EXPORT_IT),
        ".jmp .mtw .mpx .omv .jasp": ("a file of JMP, Minitab, jamovi or JASP", _EXPORT_IT),
        ".sas7bcat": ("a SAS catalogue of formats", "Pass the .sas7bdat file that holds the data."),
        ".htm .html .xml .fods": ("an HTML or XML file", _EXPORT_IT),
        ".pdf .doc .docx": ("a document", "Copy the table into a spreadsheet."),
        ".gz .bz2 .xz .zst .zip .7z .tar .tgz": ("compressed or an archive", "Unpack it first."),
    }.items()
    for suffix in suffixes.split()
}
# How the files start that are most often named as if they were text.
_SIGNATURES = {
    rb"PK\x03\x04": ("an .xlsx or .ods workbook, or a ZIP archive", "Give it its own suffix, or unpack it."),
    rb"\xd0\xcf\x11\xe0": ("an .xls workbook", "Give it that suffix."),
    rb"PAR1\x15": ("a Parquet file", "Give it the suffix .parquet."),
    rb"\x1f\x8b": _REFUSED[".gz"],
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|table|\?xml)": _REFUSED[".html"],
    rb"(#.*\n|\s)*[\"`]?[A-Za-z.][\w.]*[\"`]?\s*(<-\s*[-\d.a-z\"]|=\s*(c|structure)\()|(structure|list)\(": _R_DUMP,
}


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
        tables += read_tables(each) if isinstance(each, str | PathLike) else [_copy_table(f"Table {number}", each)]
    return _combine(tables)


def read_table(path: str | PathLike[str], sheet: str | None = None) -> dict[str, Any]:
    """Read a data file for `align`. The columns of a table remember their lines, for the sake of messages."""
    first, *others = tables = read_tables(path, sheet)
    return _combine(tables) if others or first.has_rows else first.source


def read_tables(path: str | PathLike[str], sheet: str | None = None) -> list[Table]:
    """The one table of a file, or one for each visible sheet. Polars is imported only for a file that needs it."""
    file, suffix = str(path), Path(path).suffix.lower()
    if suffix in _REFUSED:
        raise _refusal(file, *_REFUSED[suffix])
    if sheet is not None and suffix not in _WORKBOOKS:
        raise DataError(f"{file} is not a workbook, so it has no sheet {sheet!r}.")
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from None
    if not content:
        raise DataError(f"{file} is empty.", hint="It needs the names of the columns, with the values below.")
    if suffix in _WORKBOOKS:
        from quivers.data.read.workbooks import read_sheets

        return read_sheets(content, file, suffix, sheet)
    if suffix in (".parquet", ".pq"):
        from quivers.data.read.parquet import read_parquet

        return [read_parquet(content, file)]
    if suffix in READERS:
        return [read_variables(content, file, suffix)]
    for signature, refusal in _SIGNATURES.items():
        if re.match(signature, content[:4096]):
            raise _refusal(file, *refusal)
    text = _decode(content, file)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text):
        return [_read_json(text, file, by_line=suffix in (".jsonl", ".ndjson"))]

    from quivers.data.read.cells import read_columns
    from quivers.data.read.delimited import split_table

    return [Table(file, read_columns(split_table(text, file)))]


def _refusal(file: str, what: str, hint: str) -> DataError:
    return DataError(f"Cannot read {file}: it is {what}.", hint=hint)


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


def _read_json(text: str, file: str, by_line: bool) -> Table:
    """One object from names to values, or a list of records."""

    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise DataError(f"{file} has the key `{key}` more than once.", hint="Rename or remove one.")
        return members

    example = 'It should hold names with their values, as in {"n": 2, "y": [1, null]}, or records: [{"y": 1}, ...].'
    if by_line:
        text = "[" + re.sub(r"(?<=\S)(?=[ \t]*\n\s*\S)", ",", text) + "]"
    try:
        data = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise DataError(f"{file} is not valid JSON at {place}: {error.msg}.", hint=example) from None
    except (ValueError, RecursionError):
        raise DataError(f"{file} is nested too deeply or holds too long a number.", hint=example) from None
    if isinstance(data, dict):
        return Table(file, data, has_rows=False)
    if not isinstance(data, list) or not data or set(map(type, data)) != {dict}:
        raise DataError(f"{file} does not hold a JSON object or a list of them.", hint=example)
    names = dict.fromkeys(chain.from_iterable(data))
    # A key that a record lacks is a missing value, unless the record spells it in another way.
    for first, second in lookalikes(names):
        if not any(first in record and second in record for record in data):
            raise DataError(f"Some records in {file} have `{first}` and others `{second}`.", hint="Use one spelling.")
    return numbered_rows(file, {name: [record.get(name) for record in data] for name in names}, "record")


def _copy_table(name: str, source: Any) -> Table:
    """A frame or a mapping, safe from later edits. A pandas index with a name becomes a column."""
    if is_instance(source, "pandas", "DataFrame") and (any(source.index.names) or source.index.dtype.kind in "iu"):
        source = with_named_index(source).reset_index(drop=True)
    copies = {each.name: replace(each, values=each.values.copy(), table=None) for each in Table(name, source).columns()}
    return Table(name, copies, is_frame(source))


def _combine(tables: Sequence[Table]) -> dict[str, Any]:
    """A name that several tables have stands for all its copies, among which `join_tables` chooses."""
    by_name: dict[str, list[Column]] = {}
    for table in tables:
        for column in table.columns():
            by_name.setdefault(folded(column.name), []).append(column)
    combined: dict[str, Any] = {}
    for first, *others in by_name.values():
        if all(other.table is first.table for other in others):
            combined |= {column.name: column for column in (first, *others)}
        else:
            combined[first.name] = replace(first, copies=(first, *others))
    return combined
