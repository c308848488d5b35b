"""Cells of text, from a delimited file or a sheet, as named columns: the header, and the rows that count."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from quivers.data.dates import is_date
from quivers.data.escapes import ERROR, TOTAL, UNCOMPUTED, unescape
from quivers.errors import DataError

# A line number, and the cells of the row that starts there.
Row = tuple[int, list[str]]

SAMPLE_LINES = 200
NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?|true|false", re.IGNORECASE)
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
    # By name: why a column cannot be read, which matters only to a program that reads it.
    faults: dict[str, DataError] = field(default_factory=dict)

    @property
    def unit(self) -> str:
        return "line" if self.separator else "row"

    def at(self, line: int) -> str:
        return f"{self.unit.title()} {line} of {self.file}"

    def keep_values(self, blank: np.ndarray, header_line: int) -> None:
        """Drop the blank rows, and refuse those that would pass for observations but are not."""
        errors = {name: _are_errors(cells) for name, cells in self.cells.items()}
        if any(each.any() for each in errors.values()):
            self._note_errors(errors)
            blank = blank | self._are_left_over(errors)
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

    def _note_errors(self, errors: dict[str, np.ndarray]) -> None:
        """An error is neither a number nor a label. `#N/A` is a missing value."""
        for name, are_errors in errors.items():
            if (faulty := are_errors & (self.cells[name].str.strip_chars() != "#N/A").to_numpy()).any():
                at = int(faulty.argmax())
                cell = self.cells[name][at].strip()
                what, hint = repr(cell), "That is a spreadsheet's error. Correct it, or write NA for a missing value."
                if cell == UNCOMPUTED:
                    what = "a formula that is not computed"
                    hint = "Open the workbook in a spreadsheet, have it recalculate every formula, and save it."
                place = f"{'on' if self.separator else 'in'} {self.unit} {self.lines[at]} of {self.file}"
                self.faults.setdefault(name, DataError(f"`{name}` holds {what} {place}.", hint=hint))

    def _are_left_over(self, errors: dict[str, np.ndarray]) -> np.ndarray:
        """The rows at the end where a formula was filled down past the data, and so gives only errors."""
        blanks = np.array([are_blank([cells]) for cells in self.cells.values()])
        is_empty = (blanks | np.array(list(errors.values()))).all(0) & blanks.any(0)
        return np.logical_and.accumulate(is_empty[::-1])[::-1] & ~is_empty.all()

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


def _are_errors(cells: pl.Series) -> np.ndarray:
    return cells.str.contains(rf"^\s*(#N/A|{ERROR})\s*$").to_numpy()


def are_row_names(cells: pl.Series, are_quoted: bool, separator: str) -> bool:
    """Whether first cells that lack a name are row names, rather than a sign that another cell was split in two."""
    numbers = cells.cast(pl.Int64, strict=False)
    if separator == ",":
        # A decimal comma splits every row, and does so evenly.
        return are_quoted and not numbers.has_nulls() and numbers.is_unique().all()
    if are_quoted:
        return cells.is_unique().all()
    return not numbers.has_nulls() and numbers[0] in (0, 1) and (numbers.diff() == 1).all()


def find_header(sample: list[Row]) -> Row:
    """The row above the numbers that looks most like names, which passes over titles and notes."""
    # One row with a number in it may be a note; two running start the values.
    has_number = [any(map(NUMBER.fullmatch, row)) or "NA" in row for _, row in sample] + [True]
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
    if all(NUMBER.fullmatch(name) for name in names if name):
        raise DataError(
            f"{where} holds numbers where the names of the columns should be.",
            hint="Add a first line that names each column as the program does.",
        )
    cells = pl.Series(names, dtype=pl.String)
    names = unescape(cells.set(cells.str.contains(f"^({ERROR})$"), "")).to_list()
    if not any(names):
        hint = "Write each name as plain text."
        raise DataError(f"{where} holds errors or uncomputed formulas where the names should be.", hint=hint)
    for name, count in Counter(names).items():
        if name and count > 1:
            raise DataError(f"{where} names more than one column `{name}`.", hint="Rename or remove one.")
    return names
