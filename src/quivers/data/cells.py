"""The cells of a delimited file or a sheet as numbers or labels, whichever way its numbers are spelt."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
import polars as pl

from quivers.data.column import Column
from quivers.data.escapes import MISSING, are_escaped, unescape
from quivers.data.factors import MISSING_NUMBER
from quivers.data.grid import Grid
from quivers.errors import DataError

_SAMPLE = 100
_OTHER_MARK = {".": ",", ",": "."}


@dataclass
class _Readings:
    """One column, read with each decimal mark. A cell that a mark cannot read is marked in `failures`."""

    text: pl.Series
    numbers: dict[str, np.ndarray]
    failures: dict[str, np.ndarray]
    # The text as Python's strings, which only a column that is not numbers needs.
    objects: Callable[[], np.ndarray]

    def add(self, mark: str, spelt: pl.Series, plain: pl.Series) -> bool:
        """Note the reading of `spelt` as `plain`, and say whether it is complete."""
        # Integers first, because long identifiers do not survive as floats.
        numbers = plain.cast(pl.Int64, strict=False)
        if numbers.has_nulls():
            numbers = plain.cast(pl.Float64, strict=False)
        self.numbers[mark] = numbers.to_numpy()
        self.failures[mark] = (numbers.is_null() & spelt.is_not_null()).to_numpy()
        return not self.failures[mark].any()

    @property
    def marks(self) -> list[str]:
        return [mark for mark, failed in self.failures.items() if not failed.any()]


def read_columns(table: Grid) -> dict[str, Column]:
    readings = {name: _read(cells, table.stored_numbers.get(name)) for name, cells in table.cells.items()}
    shown = {each.marks[0] for each in readings.values() if len(each.marks) == 1}
    # The mark that settles `1.234` or `1,234`. Semicolons suggest decimal commas, but do not prove them.
    if table.separator == ",":
        decimal_mark: str | None = "."
    elif shown:
        decimal_mark = shown.pop() if len(shown) == 1 else None
    else:
        decimal_mark = None if table.separator == ";" else "."
    return {
        name: replace(_to_column(name, each, decimal_mark, table), written=each.text, fault=table.faults.get(name))
        for name, each in readings.items()
    }


def _read(cells: pl.Series, stored_numbers: pl.Series | None) -> _Readings:
    if stored_numbers is not None or 4 * cast(int, cells.approx_n_unique()) > len(cells):
        return _read_each(cells, stored_numbers)
    # Labels, dates and counts repeat, so each is read once.
    distinct = cells.unique()
    codes = cells.cast(pl.Enum(distinct)).to_physical().to_numpy()
    once = _read_each(distinct, None)
    numbers, failures = ({mark: x[codes] for mark, x in each.items()} for each in (once.numbers, once.failures))
    return _Readings(once.text.gather(codes), numbers, failures, lambda: once.objects()[codes])


def _read_each(cells: pl.Series, stored_numbers: pl.Series | None) -> _Readings:
    escaped = are_escaped(cells)
    text = unescape(cells)
    text = text.set(text.is_in(MISSING) & ~escaped, None)
    spelt = text.set(escaped, "text")
    readings = _Readings(text, {}, {}, text.to_numpy)
    is_plain = readings.add(".", spelt, spelt)
    # Plain numbers need no respelling, and one that no decimal comma could explain settles the column.
    if (
        is_plain
        and stored_numbers is None
        and _with_decimal_point(spelt[:_SAMPLE], ",").null_count() > spelt[:_SAMPLE].null_count()
    ):
        return readings
    if not is_plain:
        spelt = spelt.str.to_lowercase().str.replace_all("−", "-", literal=True).replace({"true": "1", "false": "0"})
        spelt = spelt.set(spelt.is_in(MISSING_NUMBER), None)
    for mark in _OTHER_MARK:
        plain = _with_decimal_point(spelt, mark)
        readings.add(mark, spelt, plain if stored_numbers is None else spelt.zip_with(stored_numbers, plain))
    return readings


def _with_decimal_point(cells: pl.Series, mark: str) -> pl.Series:
    """The cells without thousands separators and with `mark` as a point. Null where the other mark is misplaced."""
    other = _OTHER_MARK[mark]
    thousands = f"[{other} '\u2019]"
    is_grouped = cells.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{mark}]\d*)?$")
    if is_grouped.any():
        cells = cells.str.replace_all(thousands, "").zip_with(is_grouped, cells)
    return cells.set(cells.str.contains(other, literal=True), None).str.replace(mark, ".", literal=True)


def _to_column(name: str, readings: _Readings, decimal_mark: str | None, grid: Grid) -> Column:
    column = Column(name, np.empty(0), file=grid.file, lines=grid.lines, unit=grid.unit)
    if readings.marks == list(_OTHER_MARK):
        point, comma = readings.numbers.values()
        faulty = (point != comma) & ~np.isnan(point)
        # Another column can show that a mark is decimal, but is too weak a reason to multiply by a thousand.
        if decimal_mark:
            faulty &= readings.text.str.contains(_OTHER_MARK[decimal_mark], literal=True).fill_null(False).to_numpy()
        if not faulty.any():
            return replace(column, values=readings.numbers[decimal_mark or "."])
        cell = readings.text[int(faulty.argmax())]
        whole = cell.replace(",", "").replace(".", "")
        hint = f"That is ambiguous. Write {cell}0 if the mark is decimal, or {whole} if it separates thousands."
    elif readings.marks:
        return replace(column, values=readings.numbers[readings.marks[0]])
    else:
        faulty = readings.failures["."] & readings.failures[","]
        hint = "The program reads it as a number. Write only the number, or NA for a missing value."
        if not faulty.any():
            faulty = min(reversed(readings.failures.values()), key=np.count_nonzero)
            hint = "The column mixes decimal points with decimal commas. Use one of them throughout."
    column.values = readings.objects()
    column.not_numeric = DataError(f"{column.holds(faulty)}.", hint=hint)
    return column
