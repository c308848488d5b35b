"""A CSV, TSV or JSON file as a mapping from name to values."""

from __future__ import annotations

import json
import unicodedata
from collections import Counter
from os import PathLike
from pathlib import Path
from typing import Any

from quivers.data.delimited import split_table
from quivers.data.tables import as_table, combine
from quivers.errors import DataError

_NOT_TEXT = {".xls", ".xlsx", ".xlsm", ".ods", ".parquet", ".feather", ".arrow", ".npy", ".npz", ".gz", ".zip"}


def read_data(source: Any) -> Any:
    """The data in a path, or in a list of paths, frames and mappings. Anything else comes back as it is."""
    if isinstance(source, str | PathLike):
        return read_table(source)
    if not isinstance(source, list | tuple):
        return source
    if len(source) <= 1:
        return read_data(source[0]) if source else None
    return combine(
        [
            as_table(str(each), read_table(each))
            if isinstance(each, str | PathLike)
            else as_table(f"table {number}", each)
            for number, each in enumerate(source, 1)
        ]
    )


def read_table(path: str | PathLike[str]) -> dict[str, Any]:
    """Read a data file for `align`. The columns of a table remember their lines, for the sake of messages."""
    file, suffix = str(path), Path(path).suffix.lower()
    if suffix in _NOT_TEXT:
        raise DataError(f"Cannot read {file}: {suffix} files are not supported.", hint="Save it as CSV or JSON.")
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except OSError as error:
        raise DataError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise _not_utf8(file) from None
    if "\0" in text:
        raise _not_utf8(file)
    # An accented label must be one label, however each of its copies was typed.
    text = unicodedata.normalize("NFC", text)
    if suffix == ".json" or text.lstrip().startswith("{"):
        return _read_json(text, file)

    from quivers.data.cells import read_columns  # Imports Polars, which only files need.

    return dict(read_columns(split_table(text, file)))


def _not_utf8(file: str) -> DataError:
    return DataError(f"{file} is not UTF-8 text.", hint='Save it as UTF-8, which a spreadsheet calls "CSV UTF-8".')


def _read_json(text: str, file: str) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key, count in Counter(key for key, _ in pairs).items():
            if count > 1:
                raise DataError(f"{file} has the key `{key}` more than once.", hint="Rename or remove one.")
        return dict(pairs)

    example = 'It should hold one object from names to numbers or lists, such as {"n": 2, "y": [1, null]}.'
    try:
        data = json.loads(text, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise DataError(f"{file} is not valid JSON at {place}: {error.msg}.", hint=example) from None
    except (ValueError, RecursionError):
        raise DataError(f"{file} is nested too deeply or holds too long a number.", hint=example) from None
    if not isinstance(data, dict):
        raise DataError(f"{file} does not hold a JSON object.", hint=example)
    return data
