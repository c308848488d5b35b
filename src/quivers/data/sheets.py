"""A sheet's cells as the table that it would be if saved as CSV in full precision."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from quivers.data.cells import read_columns
from quivers.data.column import Column
from quivers.data.escapes import MISSING
from quivers.data.grid import SAMPLE_LINES, Grid, are_blank, column_names, find_header
from quivers.data.tables import Table
from quivers.errors import DataError


class Merge(NamedTuple):
    """The first and last row and column of a merged cell, counting from 0."""

    top: int
    left: int
    bottom: int
    right: int


@dataclass
class Sheet:
    # From A1 on: text, numbers, truth values, dates, times and durations, with None for an empty cell.
    rows: list[list[Any]]
    merges: list[Merge]

    def put(self, row: int, column: int, value: Any) -> None:
        self.rows += ([] for _ in range(row + 1 - len(self.rows)))
        self.rows[row] += [None] * (column + 1 - len(self.rows[row]))
        self.rows[row][column] = value


def to_table(sheet: Sheet, file: str) -> Table:
    """A sheet that is no table, such as one of notes, is an error only for a program that reads from it."""
    merges = _fill_merges(sheet)
    values = list(zip_longest(*sheet.rows))
    columns = [*map(_as_text, values)]
    if not columns or (blank := are_blank(columns)).all():
        return Table(file, {})
    head = pl.DataFrame([cells.str.strip_chars() for cells in columns]).with_row_index(offset=1)
    sample = [(line, row) for line, *row in head.filter(~blank).head(SAMPLE_LINES).iter_rows()]
    header_line, header = _whole_header(find_header(sample)[0], columns, merges)
    try:
        names = column_names(header, f"Row {header_line} of {file}")
        named = {at: name for at, name in enumerate(names) if name}
        cells = {name: columns[at][header_line:] for at, name in named.items()}
        grid = Grid(file, None, cells, np.arange(header_line, len(sheet.rows)) + 1)
        if any(each.str.contains(r"\d,\d").any() for each in cells.values()):
            grid.stored_numbers = {
                name: pl.Series([type(cell) in (int, float) for cell in values[at][header_line:]], dtype=pl.Boolean)
                for at, name in named.items()
            }
        grid.faults = dict(_merged_across(merges, named, columns, header_line, grid))
        repeats = _are_repeats(merges, named, columns, header_line)
        grid.keep_values(are_blank(list(cells.values())) | repeats, header_line)
        return Table(file, read_columns(grid))
    except DataError as error:
        return Table(file, {name: Column(name, np.empty(0), fault=error) for name in header if name})


def _as_text(cells: Sequence[Any]) -> pl.Series:
    """One spelling for all the dates of a column, and days for its times if any is a duration."""
    types = set(map(type, cells))
    has_times = datetime in types and any(type(cell) is datetime and cell.time() != time() for cell in cells)

    def spell(cell: Any) -> str:
        if isinstance(cell, str | None):
            return cell or ""
        if isinstance(cell, float):
            return repr(cell).removesuffix(".0")
        if isinstance(cell, date):
            moment = cell if isinstance(cell, datetime) else datetime.combine(cell, time())
            return str(moment if has_times else moment.date())
        if isinstance(cell, time) and timedelta in types:
            cell = datetime.combine(date.min, cell) - datetime.min
        return spell(cell / timedelta(1)) if isinstance(cell, timedelta) else str(cell).lower()

    return pl.Series([*map(spell, cells)], dtype=pl.String).str.normalize("NFC")


def _fill_merges(sheet: Sheet) -> list[Merge]:
    """Give a merged cell's value to each of its rows, and return those that have one. A file may hide others there."""
    filled = []
    for merge in sheet.merges:
        top, left, bottom, right = merge
        value = sheet.rows[top][left] if top < len(sheet.rows) and left < len(sheet.rows[top]) else None
        for cells in sheet.rows[top : bottom + 1]:
            cells[left : right + 1] = [None] * len(cells[left : right + 1])
        if value is not None:
            filled.append(merge)
            for row in range(top, bottom + 1):
                sheet.put(row, left, value)
    return filled


def _whole_header(line: int, columns: list[pl.Series], merges: list[Merge]) -> tuple[int, list[str]]:
    """The last row of a header that takes several. Names that repeat there take the heading above them."""

    def cells(row: int) -> list[str]:
        return [each[row].strip() for each in columns]

    def merged(row: int) -> list[Merge]:
        return [merge for merge in merges if merge.top <= row <= merge.bottom]

    row = line - 1
    while (
        row + 1 < len(columns[0])
        and any(merge.bottom > row for merge in merged(row))
        and {at for at, cell in enumerate(cells(row)) if cell} <= {merge.left for merge in merged(row)}
    ):
        row += 1
    names = cells(row)
    counts = Counter(names)
    for merge in merged(row - 1):
        below = range(merge.left, min(merge.right + 1, len(names)))
        if merge.bottom < row and any(names[at] and counts[names[at]] > 1 for at in below):
            for at in below:
                names[at] = names[at] and f"{cells(row - 1)[merge.left]} {names[at]}"
    return row + 1, names


def _merged_across(
    merges: list[Merge], named: dict[int, str], columns: list[pl.Series], header_line: int, grid: Grid
) -> Iterator[tuple[str, DataError]]:
    """A value in several columns may be meant for all, or one, or be a heading. Each column's first comes last."""
    for top, left, bottom, right in sorted(merges, reverse=True):
        others = range(left + 1, min(right + 1, len(columns)))
        if top >= header_line and any(at in named for at in others) and columns[left][top].strip() not in MISSING:
            message = f"{grid.at(top + 1)} has {columns[left][top]!r} in a cell that is merged across columns."
            fault = DataError(message, hint="Give each column its own value, or delete the row if it is a heading.")
            yield from ((named[at], fault) for at in (left, *others) if at in named)
        elif bottom == header_line - 1 and left in named and any(_is_used(columns[at], header_line) for at in others):
            message = f"{grid.at(header_line)} has the one name `{named[left]}` above several columns of values."
            yield named[left], DataError(message, hint="Unmerge the cell, and name each column.")


def _are_repeats(merges: list[Merge], named: dict[int, str], columns: list[pl.Series], header_line: int) -> np.ndarray:
    """Where every column is merged with the row above, the two are one tall row."""
    covered = np.zeros((len(columns[0]), len(columns)), bool)
    for top, left, bottom, _ in merges:
        covered[top + 1 : bottom + 1, left] = True
    used = [at for at in named if _is_used(columns[at], header_line)]
    return np.logical_and.reduce(covered[header_line:, used], axis=1)


def _is_used(cells: pl.Series, header_line: int) -> bool:
    return (cells[header_line:] != "").any()
