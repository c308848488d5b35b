"""The series in a file and its times, for `quivers detect`: choosing their columns, and checking the order."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import click
import numpy as np

from quivers.changepoint.series import read_series
from quivers.cli.common import warn
from quivers.data import Need
from quivers.data.containers import Column, find_key, match_keys, to_column
from quivers.data.dates import complete_parses, is_date, spell
from quivers.data.labels import show, show_some
from quivers.data.read import read_tables
from quivers.errors import DataError, nearest
from quivers.util import printable

# Stricter than for a program's rows, since `response_time` may well be the series.
_TIME_NAME = re.compile(
    r"(.*[\W_])?(date|datetime|timestamp|year|period|quarter)|time|month|week|day|hour|step|index|t|ts|ds",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Series:
    names: list[str]
    # As `segment` takes them.
    values: dict[str, Any]
    # The column of times, if there is one, and its cells as they were written.
    time: str | None
    times: list[str] | None


def choose_series(
    file: Path, sheet: str | None, chosen: Sequence[str], time: str | None, needs: Sequence[Need] | None
) -> Series:
    """The `chosen` columns, or else those that a program's `needs` observe, or else the only one of numbers."""
    table = _read_sheet(file, sheet, chosen)
    columns = {name: column for name, column in table.items() if column.values.ndim}
    names = [_column_named(name, columns, file) for name in chosen]
    observed = [need.name for need in needs or () if need.observed]
    if not names and len(matched := match_keys(observed, columns)) == len(observed):
        names = list(matched.values())
    time = _column_named(time, columns, file) if time else _find_time(columns, names)
    if len(observed) <= 1:
        names = names or [_only_series(columns, time, file)]
    elif chosen:
        raise click.UsageError("The model observes several names, so it reads its columns by name, not by --column.")
    if time:
        _check_order(columns[time])
    values = {name: to_column(name, columns[name]) for name in names}
    if needs is not None:
        values = table | ({observed[0]: _together(values)} if len(observed) == 1 else {})
    return Series(names, values, time, _as_written(columns[time]) if time else None)


def _read_sheet(file: Path, sheet: str | None, chosen: Sequence[str]) -> dict[str, Column]:
    """Of several sheets, the only one with the chosen columns, or else with numbers."""
    tables = {each: {column.name: column for column in each.columns()} for each in read_tables(file, sheet)}
    likely = [
        table
        for table, columns in tables.items()
        # A faulty sheet may be the one that was meant, unless it has a single column, as notes do.
        if (
            match_keys(chosen, columns)
            if chosen
            else any(_is_series(x) or (x.fault and len(columns) > 1) for x in columns.values())
        )
    ]
    if len(likely) > 1:
        names = printable(" and in ".join(table.name for table in likely))
        raise DataError(f"The series could be in {names}.", hint="Choose with --sheet.")
    columns = tables[next(iter(likely or tables))]
    if columns and all(column.fault for column in columns.values()):
        raise next(column.fault for column in columns.values() if column.fault)
    return columns


def _column_named(name: str, columns: Mapping[str, Column], file: Path) -> str:
    if (key := find_key(name, columns)) is not None:
        return key
    hint = printable(nearest(name, columns) or f"Its columns are {show_some(list(columns))}.")
    raise DataError(f"{file} has no column `{name}`.", hint=hint)


def _is_series(column: Column) -> bool:
    """A column that is mostly numbers counts, so that a stray word in it is reported rather than passed over."""
    if column.values.dtype != object:
        return column.values.dtype.kind != "M" and bool((column.values == column.values).any())
    cells = [str(cell) for cell in column.values.ravel()[:200] if cell is not None]
    digits = [cell.strip("+-−$€£% ").replace(".", "").replace(",", "") for cell in cells if not is_date(cell)]
    return 2 * sum(map(str.isdigit, digits)) > len(cells)


def _only_series(columns: Mapping[str, Column], time: str | None, file: Path) -> str:
    found = [name for name, column in columns.items() if name != time and (column.fault or _is_series(column))]
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(f"{file} has several columns of numbers: {show_some(found)}.", hint="Choose with --column.")
    hint = f"Its columns are {show_some(list(columns))}. Name the series with --column."
    raise DataError(f"{file} has no column of numbers{' besides the times' * bool(time)}.", hint=hint)


def _together(series: Mapping[str, Column]) -> Column:
    first, *others = series.values()
    return replace(first, values=read_series(series)) if others else first


def _find_time(columns: Mapping[str, Column], taken: Sequence[str]) -> str | None:
    """The column that holds dates, or is named like a time, or comes first and counts evenly."""
    free = {name: column for name, column in columns.items() if name not in taken}
    dated = (name for name, x in free.items() if _is_dated(x.values))
    named = (name for name in free if _TIME_NAME.fullmatch(name))
    counting = (name for name in list(columns)[:1] if name in free and _counts(free[name].values))
    return next(chain(dated, named, counting), None) if len(columns) > 1 else None


def _is_dated(values: np.ndarray) -> bool:
    return values.dtype.kind == "M" or (len(values) > 0 and isinstance(values[0], str) and is_date(values[0]))


def _counts(values: np.ndarray) -> bool:
    return values.dtype.kind in "iuf" and len(values) > 2 and values[1] != values[0] and not np.diff(values, 2).any()


def _as_written(column: Column) -> list[str]:
    if column.values.dtype.kind == "M":
        return [text or "" for text in spell(column.values)]
    cells = column.values.tolist() if column.written is None else list(column.written)
    return ["" if cell is None else str(cell).strip() for cell in cells]


def _check_order(column: Column) -> None:
    """Refuse times that go backwards, and warn of those that repeat or cannot be read.

    Times are only quoted, so 01/02/2024 need not be settled: it is enough that one reading is in order.
    """
    texts, faults = _as_written(column), []
    for steps in _differences(column, texts):
        if not (steps < 0).any():
            if (steps == 0).any():
                at = int(np.argmax(steps == 0)) + 1
                repeated = f"{show(texts[at])}{column.place([at])}"
                warn(printable(f"`{column.name}` repeats {repeated}. Each row counts as one step."))
            return
        faults.append(steps < 0)
    if not faults:
        warn(printable(f"`{column.name}` cannot all be read as times, so the rows are taken to be in order."))
        return
    at = int(min(faults, key=np.count_nonzero).argmax()) + 1
    message = f"`{column.name}` goes back from {show(texts[at - 1])} to {show(texts[at])}{column.place([at])}."
    raise DataError(message, hint="Sort the rows from oldest to newest, or name another column with --time.")


def _differences(column: Column, texts: Sequence[str]) -> Iterator[np.ndarray]:
    """The difference between neighbours under each reading that fits every time."""
    if column.values.dtype == object:
        yield from (np.diff(each.moments.view(np.int64)) for each in complete_parses(texts))
    elif column.values.dtype.kind == "M":
        yield np.diff(column.values) / np.timedelta64(1, "us")
    else:
        # Unsigned differences would wrap round.
        yield np.diff(column.values.astype(np.int64) if column.values.dtype.kind in "bu" else column.values)
