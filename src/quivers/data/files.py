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
from quivers.data.readstat import READERS, read_variables
from quivers.data.records import read_json
from quivers.data.tables import Table, combine, copy_table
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
        tables += read_tables(each) if isinstance(each, str | PathLike) else [copy_table(f"Table {number}", each)]
    return combine(tables)


def read_table(path: str | PathLike[str], sheet: str | None = None) -> dict[str, Any]:
    """Read a data file for `align`. The columns of a table remember their lines, for the sake of messages."""
    first, *others = tables = read_tables(path, sheet)
    return combine(tables) if others or first.has_rows else first.source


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
        from quivers.data.workbooks import read_sheets

        return read_sheets(content, file, suffix, sheet)
    if suffix in (".parquet", ".pq"):
        from quivers.data.parquet import read_parquet

        return [read_parquet(content, file)]
    if suffix in READERS:
        return [read_variables(content, file, suffix)]
    for signature, refusal in _SIGNATURES.items():
        if re.match(signature, content[:4096]):
            raise _refusal(file, *refusal)
    text = _decode(content, file)
    if suffix in (".json", ".jsonl", ".ndjson") or re.match(r"\s*(\[\s*)?\{", text):
        return [read_json(text, file, by_line=suffix in (".jsonl", ".ndjson"))]

    from quivers.data.cells import read_columns
    from quivers.data.delimited import split_table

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
