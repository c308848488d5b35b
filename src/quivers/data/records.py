"""A JSON file: one object from names to values, or a list of records."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from quivers.data.tables import Table, numbered_rows
from quivers.errors import DataError


def read_json(text: str, file: str, by_line: bool) -> Table:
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
    for first, second in _respelt(names):
        if not any(first in record and second in record for record in data):
            raise DataError(f"Some records in {file} have `{first}` and others `{second}`.", hint="Use one spelling.")
    return numbered_rows(file, {name: [record.get(name) for record in data] for name in names}, "record")


def _respelt(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """A key that a record lacks is a missing value, unless the record spells it in another way."""
    spellings: dict[str, str] = {}
    for name in names:
        if (first := spellings.setdefault(name.strip().casefold(), name)) != name:
            yield first, name
