"""The column of times in a table: finding it, quoting it, and checking its order."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime
from itertools import chain
from typing import Any

import numpy as np

from quivers.data.column import Column, show
from quivers.errors import DataError

_NAMES = re.compile(
    r"(.*[\W_])?(date|datetime|timestamp|year|period|quarter)|time|month|week|day|hour|step|index|t|ts|ds",
    re.IGNORECASE,
)
_DAYS = (
    *("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%Y %m", "%m %Y", "%Y Q%m", "%YQ%m", "Q%m %Y"),
    *(form.replace("%b", month) for month in ("%b", "%B") for form in ("%d %b %Y", "%b %d %Y", "%d %b %y", "%b %Y")),
    *("%b %y", "%Y %b", "%Y W%j", "%YM%m", ""),
)
_CLOCKS = ("", "%H:%M", "%H:%M:%S", "%H:%M:%S %f", "%I:%M %p", "%I:%M:%S %p")
_SEPARATORS = re.compile(r"[-/.,\s]+")


def as_written(column: Column) -> list[str]:
    cells = column.values.tolist() if column.written is None else column.written
    return ["" if cell is None else str(cell).strip() for cell in cells]


def find_time(columns: Mapping[str, Column], taken: Sequence[str]) -> str | None:
    """The column that holds dates, or is named like a time, or comes first and counts evenly."""
    free = {name: column for name, column in columns.items() if name not in taken}
    dated = (name for name, x in free.items() if x.values.dtype == object and any(_parsers(as_written(x)[0])))
    named = (name for name in free if _NAMES.fullmatch(name))
    counting = (name for name in list(columns)[:1] if name in free and _counts(free[name].values))
    return next(chain(dated, named, counting), None) if len(columns) > 1 else None


def _counts(values: np.ndarray) -> bool:
    return values.dtype != object and len(values) > 2 and values[1] != values[0] and not np.diff(values, 2).any()


def _parsers(example: str) -> Iterator[Callable[[str], Any]]:
    """Every way of reading times that fits the example."""

    def by_format(form: str) -> Callable[[str], Any]:
        return lambda text: datetime.strptime(_SEPARATORS.sub(" ", text).strip(), form)

    forms = (f"{day} {clock}".strip() for day in _DAYS for clock in _CLOCKS if day or clock)
    for parse in (datetime.fromisoformat, *map(by_format, forms)):
        try:
            parse(example)
        except ValueError:
            continue
        yield parse


def _readings(column: Column) -> Iterator[np.ndarray]:
    """The difference between neighbours, in sign at least, under each reading that fits every time."""
    if column.values.dtype != object:
        yield np.diff(column.values)
        return
    texts = as_written(column)
    for parse in _parsers(texts[0]):
        try:
            moments = np.array([*map(parse, texts)])
            yield (moments[1:] > moments[:-1]).astype(int) - (moments[1:] < moments[:-1])
        except (ValueError, TypeError):
            continue


def check_order(column: Column) -> str | None:
    """Refuse times that go backwards, and give a warning if there is a lesser doubt.

    Times are only quoted, so 01/02/2024 need not be settled: it is enough that one reading is in order.
    """
    texts, faults = as_written(column), []
    for steps in _readings(column):
        if not (steps < 0).any():
            at = int(np.argmax(np.append(steps == 0, True))) + 1
            if at == len(texts):
                return None
            return f"`{column.name}` repeats {show(texts[at])}{column.place([at])}. Each row counts as one step."
        faults.append(steps < 0)
    if not faults:
        return f"`{column.name}` cannot all be read as times, so the rows are taken to be in order."
    at = int(min(faults, key=np.count_nonzero).argmax()) + 1
    message = f"`{column.name}` goes back from {show(texts[at - 1])} to {show(texts[at])}{column.place([at])}."
    raise DataError(message, hint="Sort the rows from oldest to newest, or name another column with --time.")
