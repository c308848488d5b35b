"""The column of times in a table: finding it, quoting it, and checking its order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from quivers.data import dates
from quivers.data.containers import Column
from quivers.data.labels import show
from quivers.errors import DataError

_NAMES = re.compile(
    r"(.*[\W_])?(date|datetime|timestamp|year|period|quarter)|time|month|week|day|hour|step|index|t|ts|ds",
    re.IGNORECASE,
)


def as_written(column: Column) -> list[str]:
    if column.values.dtype.kind == "M":
        return [text or "" for text in dates.spell(column.values)]
    cells = column.values.tolist() if column.written is None else list(column.written)
    return ["" if cell is None else str(cell).strip() for cell in cells]


def find_time(columns: Mapping[str, Column], taken: Sequence[str]) -> str | None:
    """The column that holds dates, or is named like a time, or comes first and counts evenly."""
    free = {name: column for name, column in columns.items() if name not in taken}
    dated = (name for name, x in free.items() if _is_dated(x.values))
    named = (name for name in free if _NAMES.fullmatch(name))
    counting = (name for name in list(columns)[:1] if name in free and _counts(free[name].values))
    return next(chain(dated, named, counting), None) if len(columns) > 1 else None


def _is_dated(values: np.ndarray) -> bool:
    return values.dtype.kind == "M" or (len(values) > 0 and isinstance(values[0], str) and dates.is_date(values[0]))


def _counts(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" and len(values) > 2 and values[1] != values[0] and not np.diff(values, 2).any()


def _readings(column: Column, texts: Sequence[str]) -> Iterator[np.ndarray]:
    """The difference between neighbours under each reading that fits every time."""
    if column.values.dtype == object:
        yield from (np.diff(each.moments.view(np.int64)) for each in dates.readings(texts) if not each.failures.any())
    elif column.values.dtype.kind == "M":
        yield np.diff(column.values) / np.timedelta64(1, "us")
    else:
        # Unsigned differences would wrap round.
        yield np.diff(column.values.astype(np.int64) if column.values.dtype.kind in "bu" else column.values)


def check_order(column: Column) -> str | None:
    """Refuse times that go backwards, and give a warning if there is a lesser doubt.

    Times are only quoted, so 01/02/2024 need not be settled: it is enough that one reading is in order.
    """
    texts, faults = as_written(column), []
    for steps in _readings(column, texts):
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
