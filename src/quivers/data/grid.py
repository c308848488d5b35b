"""Cells of text, from a delimited file or a sheet, as named columns: the header, and the rows that count."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from quivers.data.dates import is_date
from quivers.data.escapes import TOTAL, unescape
from quivers.errors import DataError

# A line number, and the cells of the row that starts there.
Row = tuple[int, list[str]]

SAMPLE_LINES = 200
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?|true|false", re.IGNORECASE)
_TOTAL = re.compile(TOTAL, re.IGNORECASE)


@dataclass
class Grid:
    """The cells below a header."""

    file: str
    # None in a sheet.
    separator: str | None
    cells: dict[str, pl.Series]
    lines: np.ndarray
    # By name: the cells of a sheet that are stored as numbers, whose decimal mark is not in doubt.
    stored_numbers: dict[str, pl.Series] = field(default_factory=dict)

    @property
    def unit(self) -> str:
        return "line" if self.separator else "row"

    def at(self, line: int) -> str:
        return f"{self.unit.title()} {line} of {self.file}"

    def keep_values(self, blank: np.ndarray, header_line: int) -> None:
        """Drop the blank rows, and refuse those that would pass for observations but are not."""
        filled = np.flatnonzero(~blank)
        if not len(filled):
            raise DataError(f"{self.file} has column names on {self.unit} {header_line} but no values below them.")
        if len(self.cells) == 1 and blank[: filled[-1]].any():
            where = self.at(self.lines[blank.argmax()])
            raise DataError(
                f"{where} is blank, which in a table of one column could be a missing value.",
                hint=f"Write NA there if it is one, or else delete the {self.unit}.",
            )
        if blank.any():
            self.cells = {name: cells.gather(filled) for name, cells in self.cells.items()}
            self.stored_numbers = {name: mask.gather(filled) for name, mask in self.stored_numbers.items()}
            self.lines = self.lines[filled]
        self._refuse_total()
        if len(gaps := np.flatnonzero(np.diff(filled) > 1)):
            self._refuse_notes(int(gaps[-1]) + 1)

    def _refuse_total(self) -> None:
        for cells in self.cells.values():
            if _TOTAL.fullmatch(cell := cells[-1].strip()) and (cells == cells[-1]).sum() == 1:
                raise DataError(
                    f"{self.at(self.lines[-1])} is marked {cell!r}, so it seems to add up the rows above.",
                    hint=f"Delete the {self.unit}, or give it another label if it is an observation.",
                )

    def _refuse_notes(self, after_last_gap: int) -> None:
        first, *others = (cells[after_last_gap:] for cells in self.cells.values())
        if others and " " in first[0].strip() and not is_date(first[0]) and are_blank(others).all():
            raise DataError(
                f"{self.at(self.lines[after_last_gap])} stands apart and has only one cell, so it seems to be a note.",
                hint=f"Delete the {self.unit}, or write NA in its other cells if it is an observation.",
            )


def are_blank(columns: list[pl.Series]) -> np.ndarray:
    blank = np.ones(len(columns[0]), bool)
    for cells in columns:
        blank[blank] = (cells.filter(blank).str.strip_chars() == "").to_numpy()
    return blank


def find_header(sample: list[Row]) -> Row:
    """The row above the numbers that looks most like names, which passes over titles and notes."""
    # One row with a number in it may be a note; two running start the values.
    has_number = [any(map(_NUMBER.fullmatch, row)) or "NA" in row for _, row in sample] + [True]
    first_values = next((at for at in range(len(sample)) if has_number[at] and has_number[at + 1]), len(sample))
    width = Counter(len(_trimmed(row)) for _, row in reversed(sample)).most_common(1)[0][0]
    above = sample[:first_values]
    wide = [(line, row) for line, row in above if len(_trimmed(row)) >= width]
    if first_values == len(sample):
        return (wide or sample)[0]
    if not wide and any(cell.isidentifier() for cell in sample[first_values][1]):
        # Some names may be numbers, as when years head the columns, unless a line above is all names.
        wide = [(line, row) for line, row in above if sum(map(bool, row)) > 1] or [sample[first_values]]
    # A tie goes to a row that follows a gap, and then to the first.
    filled_lines = {line for line, _ in sample}
    _, header = max(
        wide or above[-1:] or sample[:1],
        key=lambda each: (sum(map(str.isidentifier, each[1])), each[0] > 1 and each[0] - 1 not in filled_lines),
    )
    # A header that repeats must not hide the rows between its copies.
    return next((line, row) for line, row in sample if row == header)


def _trimmed(row: list[str]) -> list[str]:
    return row[: max(at + 1 for at, cell in enumerate(row) if cell)]


def column_names(header: list[str], where: str) -> list[str]:
    # NumPy writes its header as a comment.
    names = _trimmed([header[0].removeprefix("# "), *header[1:]])
    if all(_NUMBER.fullmatch(name) for name in names if name):
        raise DataError(
            f"{where} holds numbers where the names of the columns should be.",
            hint="Add a first line that names each column as the program does.",
        )
    names = unescape(pl.Series(names, dtype=pl.String)).to_list()
    for name, count in Counter(names).items():
        if name and count > 1:
            raise DataError(f"{where} names more than one column `{name}`.", hint="Rename or remove one.")
    return names
