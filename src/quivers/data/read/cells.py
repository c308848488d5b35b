"""Cells of text, from a delimited file or a sheet, as columns: the header, the rows that count, and the numbers."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import cast

import numpy as np
import polars as pl

from quivers.data.containers import Column, place_in_file
from quivers.data.dates import is_date
from quivers.data.values import MISSING_NUMBER
from quivers.errors import DataError

# A line number, and the cells of the row that starts there.
Row = tuple[int, list[str]]
SAMPLE_LINES = 200
_SAMPLE = 100
MISSING = ["", "NA", "N/A", "#N/A", "NaN", "nan", "<NA>"]
NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?|true|false", re.IGNORECASE)
_OTHER_MARK = {".": ",", ",": "."}
# A spreadsheet's errors in any language, such as `#DIV/0!`, `#NAME?` and LibreOffice's `Err:502`.
_ERROR = r"#[¡¿]?\p{Lu}[\p{Lu}/0_]+[!?]|#GETTING_DATA|Err:5\d\d"
# What stands in a sheet's cell for a formula without a result.
UNCOMPUTED = "#FORMULA!"
_TOTAL = r"(grand )?(totals?|sum):?"
_LIKE_A_NUMBER = r"−?[\d.,][\d.,'\s\u2019]*(e[-+−]?\d+)?|−?(inf|infinity|nan)|true|false|na|n/a|null|none"
# Pasted from a web page, these make a second label that looks just like the first.
_NO_BREAK, _NO_WIDTH = "[\u00a0\u202f]", "[\u200b\ufeff]"
# What a spreadsheet would run, and what reading would trim, convert or refuse.
_MISREAD = (
    rf"(?is)^'*([-=+@\s{{\[].*|# .*|.*\s|.*({_NO_BREAK}|{_NO_WIDTH}).*"
    rf"|{_LIKE_A_NUMBER}|{_TOTAL}|{_ERROR}|{'|'.join(MISSING)})$"
)


def find_header(sample: list[Row]) -> Row:
    """The row above the numbers that looks most like names, which passes over titles and notes."""
    first_values = start_of_values([any(map(NUMBER.fullmatch, row)) or "NA" in row for _, row in sample])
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


def start_of_values(has_value: list[bool]) -> int:
    """One row with a number in it may be a title or a note. Two running start the values, and so does the last."""
    return next((at for at, both in enumerate(pairwise([*has_value, True])) if all(both)), len(has_value))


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
    names = _unescape(cells.set(cells.str.contains(f"^({_ERROR})$"), "")).to_list()
    if not any(names):
        hint = "Write each name as plain text."
        raise DataError(f"{where} holds errors or uncomputed formulas where the names should be.", hint=hint)
    for name, count in Counter(names).items():
        if name and count > 1:
            raise DataError(f"{where} names more than one column `{name}`.", hint="Rename or remove one.")
    return names


def are_row_names(cells: pl.Series, are_quoted: bool, separator: str) -> bool:
    """Whether first cells that lack a name are row names, rather than a sign that another cell was split in two."""
    numbers = cells.cast(pl.Int64, strict=False)
    if separator == ",":
        # A decimal comma splits every row, and does so evenly.
        return are_quoted and not numbers.has_nulls() and numbers.is_unique().all()
    if are_quoted:
        return cells.is_unique().all()
    return not numbers.has_nulls() and numbers[0] in (0, 1) and (numbers.diff() == 1).all()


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
                place = place_in_file(self.file, self.unit, self.lines[at])
                self.faults.setdefault(name, DataError(f"`{name}` holds {what}{place}.", hint=hint))

    def _are_left_over(self, errors: dict[str, np.ndarray]) -> np.ndarray:
        """The rows at the end where a formula was filled down past the data, and so gives only errors."""
        blanks = np.array([are_blank([cells]) for cells in self.cells.values()])
        is_empty = (blanks | np.array(list(errors.values()))).all(0) & blanks.any(0)
        return np.logical_and.accumulate(is_empty[::-1])[::-1] & ~is_empty.all()

    def _refuse_total(self) -> None:
        for cells in self.cells.values():
            if re.fullmatch(_TOTAL, cell := cells[-1].strip(), re.IGNORECASE) and (cells == cells[-1]).sum() == 1:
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
    return cells.str.contains(rf"^\s*(#N/A|{_ERROR})\s*$").to_numpy()


def read_columns(table: Grid) -> dict[str, Column]:
    """The cells as numbers, whichever way those are spelt, or else as labels."""
    parsed = {name: _read(cells, table.stored_numbers.get(name)) for name, cells in table.cells.items()}
    shown = {each.marks[0] for each in parsed.values() if len(each.marks) == 1}
    # The mark that settles `1.234` or `1,234`. Semicolons suggest decimal commas, but do not prove them.
    if table.separator == ",":
        decimal_mark: str | None = "."
    elif shown:
        decimal_mark = shown.pop() if len(shown) == 1 else None
    else:
        decimal_mark = None if table.separator == ";" else "."
    return {
        name: replace(_to_column(name, each, decimal_mark, table), written=each.text, fault=table.faults.get(name))
        for name, each in parsed.items()
    }


@dataclass
class _Parsed:
    """One column, read with each decimal mark. A cell that a mark cannot read is marked in `failures`."""

    text: pl.Series
    numbers: dict[str, np.ndarray]
    failures: dict[str, np.ndarray]
    # The text as Python's strings, which only a column that is not numbers needs.
    objects: Callable[[], np.ndarray]

    def add(self, mark: str, spelt: pl.Series, plain: pl.Series) -> bool:
        """Note the parse of `spelt` as `plain`, and say whether it is complete."""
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


def _read(cells: pl.Series, stored_numbers: pl.Series | None) -> _Parsed:
    if stored_numbers is not None or 4 * cast(int, cells.approx_n_unique()) > len(cells):
        return _read_each(cells, stored_numbers)
    # Labels, dates and counts repeat, so each is read once.
    distinct = cells.unique()
    codes = cells.cast(pl.Enum(distinct)).to_physical().to_numpy()
    once = _read_each(distinct, None)
    numbers, failures = ({mark: x[codes] for mark, x in each.items()} for each in (once.numbers, once.failures))
    return _Parsed(once.text.gather(codes), numbers, failures, lambda: once.objects()[codes])


def _read_each(cells: pl.Series, stored_numbers: pl.Series | None) -> _Parsed:
    escaped = _are_escaped(cells)
    text = _unescape(cells)
    text = text.set(text.is_in(MISSING) & ~escaped, None)
    spelt = text.set(escaped, "text")
    parsed = _Parsed(text, {}, {}, text.to_numpy)
    is_plain = parsed.add(".", spelt, spelt)
    # Plain numbers need no respelling, and one that no decimal comma could explain settles the column.
    if (
        is_plain
        and stored_numbers is None
        and _with_decimal_point(spelt[:_SAMPLE], ",").null_count() > spelt[:_SAMPLE].null_count()
    ):
        return parsed
    if not is_plain:
        spelt = spelt.str.to_lowercase().str.replace_all("−", "-", literal=True).replace({"true": "1", "false": "0"})
        spelt = spelt.set(spelt.is_in(MISSING_NUMBER), None)
    for mark in _OTHER_MARK:
        plain = _with_decimal_point(spelt, mark)
        parsed.add(mark, spelt, plain if stored_numbers is None else spelt.zip_with(stored_numbers, plain))
    return parsed


def _with_decimal_point(cells: pl.Series, mark: str) -> pl.Series:
    """The cells without thousands separators and with `mark` as a point. Null where the other mark is misplaced."""
    other = _OTHER_MARK[mark]
    thousands = f"[{other} '\u2019]"
    is_grouped = cells.str.contains(rf"^[-+]?[1-9]\d{{0,2}}({thousands}\d{{3}})+([{mark}]\d*)?$")
    if is_grouped.any():
        cells = cells.str.replace_all(thousands, "").zip_with(is_grouped, cells)
    return cells.set(cells.str.contains(other, literal=True), None).str.replace(mark, ".", literal=True)


def _to_column(name: str, parsed: _Parsed, decimal_mark: str | None, grid: Grid) -> Column:
    column = Column(name, np.empty(0), file=grid.file, lines=grid.lines, unit=grid.unit)
    if parsed.marks == list(_OTHER_MARK):
        point, comma = parsed.numbers.values()
        faulty = (point != comma) & ~np.isnan(point)
        # Another column can show that a mark is decimal, but is too weak a reason to multiply by a thousand.
        if decimal_mark:
            faulty &= parsed.text.str.contains(_OTHER_MARK[decimal_mark], literal=True).fill_null(False).to_numpy()
        if not faulty.any():
            return replace(column, values=parsed.numbers[decimal_mark or "."])
        cell = parsed.text[int(faulty.argmax())]
        whole = cell.replace(",", "").replace(".", "")
        hint = f"That is ambiguous. Write {cell}0 if the mark is decimal, or {whole} if it separates thousands."
    elif parsed.marks:
        return replace(column, values=parsed.numbers[parsed.marks[0]])
    else:
        faulty = parsed.failures["."] & parsed.failures[","]
        hint = "The program reads it as a number. Write only the number, or NA for a missing value."
        if not faulty.any():
            faulty = min(reversed(parsed.failures.values()), key=np.count_nonzero)
            hint = "The column mixes decimal points with decimal commas. Use one of them throughout."
    column.values = parsed.objects()
    column.not_numeric = DataError(f"{column.holds(faulty)}.", hint=hint)
    return column


def escape(texts: pl.Series) -> pl.Series:
    """As in a spreadsheet, an apostrophe before text says that it must stay text."""
    return ("'" + texts).zip_with(texts.str.contains(_MISREAD), texts).alias(texts.name)


def _are_escaped(cells: pl.Series) -> pl.Series:
    """Other apostrophes belong to the text, as in 's-Hertogenbosch."""
    marked = cells.str.starts_with("'").fill_null(False)
    return marked & cells.str.contains(_MISREAD).fill_null(False) if marked.any() else marked


def _unescape(cells: pl.Series) -> pl.Series:
    """The text of each cell, without padding."""
    trimmed = cells.str.replace_all(_NO_BREAK, " ").str.replace_all(_NO_WIDTH, "").str.strip_chars()
    escaped = _are_escaped(cells)
    return cells.str.slice(1).zip_with(escaped, trimmed) if escaped.any() else trimmed
