"""The part that each column of a table plays: a time or a piece of one, a key, a serial number, or a series."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import date
from itertools import chain, islice
from typing import Any

import numpy as np

from quivers.data.containers import Column, find_key, is_frame, is_instance, keys_of, to_column
from quivers.data.dates import is_date, spell
from quivers.data.labels import show_some
from quivers.errors import DataError, nearest
from quivers.util import printable

# Stricter than for a program's rows, since `response_time` may well be the series.
_TIME_NAME = re.compile(
    r"(.*[\W_])?(date|datetime|timestamp|year|period|quarter)|time|month|week|day|hour|step|index|t|ts|ds",
    re.IGNORECASE,
)
_EPOCH_NAME = re.compile(r"time|date|epoch|unix|(^|_)(t|ts|at|ms|when|stamp|created|updated|started)$|^1$", re.I)
# If they keep rising, the first are times and the second number the rows. Otherwise they are series.
_ELAPSED_NAME = re.compile(r"(elapsed|uptime|time|t)([\W_]+(time|[mun]?s|secs?|seconds|min|h)\W?)?", re.I)
_SERIAL_NAME = re.compile(r"(build|run|job|rev|revision|seq|id|row|step|epoch|iter|iteration)(.?(id|no|number))?", re.I)
# Columns that together make one time, by their names.
_CALENDARS = {
    "year,month,day,hour,minute": "{}-{}-{} {}:{:0>2}",
    "year,month,day,hour": "{}-{}-{} {}:00",
    "year,month,day,time": "{}-{}-{} {}",
    "year,month,day": "{}-{}-{}",
    "year,month": "{}-{:0>2}",
    "year,quarter": "{}-Q{}",
    "year,week": "{}-W{:0>2}",
    "date,hour,minute": "{} {}:{:0>2}",
    "date,hour": "{} {}:00",
    "date,time": "{} {}",
}
_CALENDAR_PARTS = {part for names in _CALENDARS for part in names.split(",")} - {"time"} | {"weekday"}
_DECIMAL = re.compile(r"\d*\.\d+")
# A number with or without a unit. Few units may follow a whole number, since a commit's hash may look like that.
_QUANTITY = re.compile(
    r"[-+−<>~]?[$€£]? ?(\d[\d,]* ?(%|[nuµμm]?s|secs?|seconds|min|h|[kKMGT]i?[Bb]?|[km]b|B|bytes|[a-zA-Z]+/\w+)?"
    r"|[\d,]*\.\d+([eE][-+]?\d+)? ?(%|[^\W\d]+(/\w+)?)?)"
)
# So many numbers that can all be read like 20240131 are dates.
_FEWEST_DATES = 5


def epoch_unit(numbers: np.ndarray) -> float | None:
    """Seconds, or their thousandths and so on, between 1985 and 2100."""
    is_within = (unit for unit in (1.0, 1e3, 1e6, 1e9) if ((numbers > 4.7e8 * unit) & (numbers < 4.1e9 * unit)).all())
    return next(is_within, None)


def compact_dates(numbers: np.ndarray) -> np.ndarray | None:
    """The days that they name, if all are written like 20240131, or all like 202401."""
    numbers = 100 * numbers + 1 if (numbers < 2200e2).all() else numbers
    if not ((numbers > 1800e4) & (numbers < 2200e4)).all() or (numbers % 1).any() or (numbers % 100 > 31).any():
        return None
    years, months, days = (each.astype(np.int64) for each in (numbers // 10000, numbers // 100 % 100, numbers % 100))
    starts = (12 * (years - 1970) + months - 1).astype("datetime64[M]")
    found = starts.astype("datetime64[D]") + (days - 1)
    return found if ((months >= 1) & (months <= 12) & (found.astype(starts.dtype) == starts)).all() else None


def _may_be_days(cells: np.ndarray) -> bool:
    is_numbers = cells.ndim == 1 and cells.dtype.kind in "iuf"
    return is_numbers and bool((cells > 1e7).all()) and compact_dates(cells) is not None


def is_quantity(cell: Any) -> bool:
    return isinstance(cell, float | int) or bool(isinstance(cell, str) and _QUANTITY.fullmatch(cell.strip()))


def holds_quantities(cells: Iterable[Any]) -> bool:
    """Whether half of the different cells are numbers, with units or not. So `timeout` counts once, however often."""
    distinct = [*islice({str(cell): cell for cell in cells if cell is not None and cell == cell}.values(), 200)]
    return 2 * sum(map(is_quantity, distinct)) >= len(distinct) > 0


def is_stamp(name: str, cells: np.ndarray) -> bool:
    """Whether they are times for sure: dates, or counts from 1970 under a name that says so."""
    if cells.ndim != 1 or not len(cells):
        return False
    if cells.dtype == object:
        # One word among numbers makes text of them, and 1201.3 could be a month.
        is_number = isinstance(cells[0], str) and _DECIMAL.fullmatch(cells[0]) and not _TIME_NAME.fullmatch(name)
        return isinstance(cells[0], str) and is_date(cells[0]) and not is_number
    if _may_be_days(cells):
        return len(np.unique(cells)) >= _FEWEST_DATES and _is_ordered(cells)
    return cells.dtype.kind == "M" or bool(_EPOCH_NAME.search(name) and epoch_unit(cells[:1]) and _is_ordered(cells))


def _is_ordered(cells: np.ndarray) -> bool:
    """Mostly, as a long table is, which starts again for each series."""
    gaps = np.diff(cells.astype(np.float64))
    return len(gaps) == 0 or bool(np.mean(gaps >= 0) >= 0.8 or np.mean(gaps <= 0) >= 0.8)


def may_be_time(name: str, cells: np.ndarray) -> bool:
    """`time` may also be how long something took, and then has no order."""
    if is_stamp(name, cells):
        return True
    if cells.ndim != 1 or not _TIME_NAME.fullmatch(name):
        return bool(_ELAPSED_NAME.fullmatch(name)) and _rises(cells)
    is_vague = name.lower() in ("time", "t") and cells.dtype != object and not epoch_unit(cells)
    return not is_vague or _is_ordered(cells)


def _rises(cells: np.ndarray) -> bool:
    """A few values need only not fall. Many may start again now and then, as a long table does."""
    if cells.ndim != 1 or cells.dtype.kind not in "iuf":
        return False
    gaps = np.diff(cells.astype(np.float64))
    return bool((gaps > 0).sum() >= 8 * (gaps < 0).sum() + 3 * (len(gaps) > 6))


def _counts_down(name: str, cells: np.ndarray) -> bool:
    """Whether it numbers the rows from the newest. Without it as the time, every change would be reversed."""
    is_whole = cells.dtype.kind in "iuf" and _SERIAL_NAME.fullmatch(name) and not (cells % 1).any()
    return bool(is_whole and not _rises(cells) and _rises(-cells.astype(np.float64)))


def is_serial(name: str, cells: np.ndarray) -> bool:
    """Whether it numbers the rows, as a build's number does."""
    return (bool(_SERIAL_NAME.fullmatch(name)) and _rises(cells)) or _counts_down(name, cells)


def may_give_order(name: str, cells: np.ndarray) -> bool:
    """Whether a stream's first few numbers may turn out to be serial numbers or dates."""
    return is_serial(name, cells) or _may_be_days(cells)


def is_metric(name: str, cells: np.ndarray, has_time: bool) -> bool:
    """Whether it is neither a time, a further part of one, nor a serial number."""
    return not (is_stamp(name, cells) or (has_time and name.lower() in _CALENDAR_PARTS) or is_serial(name, cells))


def without_calendar(columns: Mapping[str, np.ndarray], has_time: bool) -> list[str]:
    """The names that may be series. Serial numbers, and further parts of the time, are so only for want of others."""
    names = [name for name, cells in columns.items() if not is_stamp(name, cells)]
    return [name for name in names if is_metric(name, columns[name], has_time)] or names


def may_tell_time(name: str, cell: float) -> bool:
    """Whether a field may be a time or a part of one, as far as one number can say."""
    return name.lower() in _CALENDAR_PARTS or any(may(name, cells_of([cell])) for may in (may_be_time, may_give_order))


def parts_of(time: str, names: Collection[str]) -> list[str]:
    """The columns of a time such as `date,time`, or else the time alone."""
    parts = [find_key(part.strip(), names) for part in time.split(",")]
    return [*filter(None, parts)] if all(parts) and not find_key(time, names) else [find_key(time, names) or time]


def joined(parts: Sequence[str], cells: Sequence[Any]) -> Any:
    """One row's time, from its parts."""
    if len(cells) == 1 or None in cells or "" in cells:
        return cells[0] if len(cells) == 1 else None
    texts = [str(cell).removesuffix(".0") for cell in cells]
    form = _CALENDARS.get(",".join(parts).lower())
    return form.format(*texts).replace("QQ", "Q").replace("WW", "W") if form else " ".join(texts)


def time_column(time: str, columns: Mapping[str, Column], source: object = "The table") -> Column:
    parts = [column_named(part, columns, source) for part in parts_of(time, columns)]
    if len(parts) == 1:
        return to_column(parts[0], columns[parts[0]])
    rows = zip(*(as_written(to_column(part, columns[part])) for part in parts), strict=False)
    cells = np.array([joined(parts, row) for row in rows], object)
    return replace(columns[parts[0]], name=",".join(parts), values=cells, written=None, not_numeric=None)


def _find_parts(columns: Mapping[str, Column]) -> Iterator[str]:
    """The sets of columns that make a date in their first row."""
    named = {name.lower(): name for name, column in columns.items() if column.values.ndim == 1 and len(column)}
    for time in _CALENDARS:
        if named.keys() >= {*(parts := time.split(","))}:
            first = [as_written(take_rows(columns[named[part]], np.arange(1)))[0] for part in parts]
            if is_date(joined(parts, first) or ""):
                yield ",".join(named[part] for part in parts)


def find_key_column(columns: Mapping[str, np.ndarray]) -> str | None:
    """A column of text whose first values take turns, as the names of a long table's series do."""
    for name, cells in columns.items():
        first = cells[:1000].tolist() if cells.dtype == object and cells.ndim == 1 else []
        count = len({*map(str, first)})
        if 2 <= count <= len(first) / 3 and first[count:] == first[:-count] and not is_stamp(name, cells):
            return name
    return None


def find_time(columns: Mapping[str, Column], counting: bool = False) -> str | None:
    """The columns that hold dates or are named like a time. If `counting`, a first one that counts evenly will do."""
    stamped = (name for name, column in columns.items() if is_stamp(name, column.values))
    named = (name for name, column in columns.items() if may_be_time(name, column.values))
    falling = (name for name, column in columns.items() if _counts_down(name, column.values))
    first = (name for name in list(columns)[:counting] if _counts(columns[name].values))
    whole = next(stamped, None)
    # Parts that stand beside a whole timestamp say less than it does.
    joint = (time for time in _find_parts(columns) if whole is None or whole in parts_of(time, columns))
    return next(chain(joint, filter(None, [whole]), named, falling, first), None)


def _counts(values: np.ndarray) -> bool:
    is_numbers = values.dtype.kind in "iuf" and values.ndim == 1
    return is_numbers and len(values) > 2 and values[1] != values[0] and not np.diff(values, 2).any()


def column_named(name: str, columns: Mapping[str, Any], source: object = "The table") -> str:
    if (key := find_key(name, columns)) is not None:
        return key
    hint = printable(nearest(name, columns) or f"Its columns are {show_some(list(columns))}.")
    raise DataError(f"{source} has no column `{name}`.", hint=hint)


def as_column(name: str, values: Any) -> Column:
    """Times in a zone become text, which keeps their offsets."""
    if isinstance(values, Column):
        return values
    dtype = getattr(values, "dtype", None)
    is_zoned = getattr(dtype, "tz", None) or getattr(dtype, "time_zone", None)
    if is_zoned or (isinstance(values, list | tuple) and values and getattr(values[0], "tzinfo", None)):
        values = [each.isoformat() if isinstance(each, date) else None for each in values]
    return to_column(name, values)


def columns_of(data: Any) -> dict[str, Column]:
    """A table's columns, after a pandas index that holds times or has a name. Bare values are one column."""
    is_table = isinstance(data, Mapping) or is_frame(data)
    named = {str(key): data[key] for key in keys_of(data)} if is_table else {getattr(data, "name", 0) or "value": data}
    columns = {str(name): as_column(str(name), values) for name, values in named.items()}
    if is_instance(data, "pandas", "DataFrame") or is_instance(data, "pandas", "Series"):
        for level, name in reversed(list(enumerate(data.index.names))):
            index = as_column(str(name or "time"), data.index.get_level_values(level))
            if (name or is_stamp("", index.values)) and index.name not in columns:
                columns = {index.name: index} | columns
    return columns


def as_written(column: Column) -> list[str]:
    if column.values.dtype.kind == "M":
        return [text or "" for text in spell(column.values)]
    cells = column.values.tolist() if column.written is None else list(column.written)
    return ["" if cell is None else str(cell).strip() for cell in cells]


def take_rows(column: Column, rows: np.ndarray) -> Column:
    """It still knows the lines of its file."""
    if column.values.ndim == 0 or (len(rows) == len(column) and (np.diff(rows) > 0).all()):
        return column
    labels = {dim: each for dim, each in column.labels.items() if dim}
    lines = None if column.lines is None else column.lines[rows]
    return replace(column, values=column.values[rows], lines=lines, labels=labels, written=None)


def cells_of(times: Sequence[Any]) -> np.ndarray:
    """Numbers or text, as lines of JSON give them."""
    is_numbers = all(isinstance(each, int | float) and abs(each) < 1e300 for each in times)
    return np.array(times, np.float64) if is_numbers else np.array([*map(str, times)], object)
