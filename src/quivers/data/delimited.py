"""The shape of a delimited file: its separator, its header, and the cells of each column."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from quivers.errors import DataError

# A line number, and the cells of the row that starts there.
_Row = tuple[int, list[str]]

# The comma comes last, to lose ties: it also stands inside numbers and names.
_SEPARATORS = "\t;|,"
_SAMPLE_LINES = 200
_NUMBER = re.compile(r"[-+−]?[.,]?\d[\d.,]*(e[-+]?\d+)?|true|false", re.IGNORECASE)
_TOTAL = re.compile(r"(grand )?(totals?|sum):?", re.IGNORECASE)


@dataclass
class Table:
    file: str
    separator: str
    cells: dict[str, list[str]]
    lines: list[int]


def split_table(text: str, file: str) -> Table:
    start = "\n".join(text.split("\n", _SAMPLE_LINES)[:_SAMPLE_LINES])
    samples = {separator: _sample(start, separator, file) for separator in _SEPARATORS}
    separator = max(samples, key=lambda each: _even_rows(samples[each]))
    if not _even_rows(samples[separator]):
        separator = ","
    if not samples[separator]:
        raise DataError(f"{file} is empty.", hint="It needs a line of column names, with the values below.")
    header_line, header = _find_header(samples[separator])
    names = _names(header, f"Line {header_line} of {file}")
    width, is_one_column = len(names), len(names) == 1

    cells: list[str] = []
    lines: list[int] = []
    blank_line = None
    for line, row in _rows(text, separator, file, strict=True):
        if line <= header_line:
            continue
        # A lone "" is how pandas writes a missing value in a table of one column.
        if not "".join(row).strip() and not (is_one_column and row == [""]):
            blank_line = blank_line or line
            continue
        if blank_line and is_one_column:
            raise DataError(
                f"Line {blank_line} of {file} is blank, which in a table of one column could be a missing value.",
                hint="Write NA there if it is one, or else delete the line.",
            )
        if len(row) != width:
            if len(row) < width or "".join(row[width:]).strip():
                raise _ragged(row, f"Line {line} of {file}", width, header_line, separator)
            row = row[:width]
        cells += row
        lines.append(line)
    if not lines:
        raise DataError(f"{file} has column names on line {header_line} but no values below them.")
    _refuse_total(cells, width, f"Line {lines[-1]} of {file}")
    return Table(file, separator, {name: cells[at::width] for at, name in enumerate(names) if name}, lines)


def _rows(text: str, separator: str, file: str, *, strict: bool) -> Iterator[_Row]:
    # Strict reading stops an unclosed quote from swallowing rows, but would refuse padding after a closed one.
    text = re.sub(rf'" +(?=[{separator}\n]|\Z)', '"', text)
    # Left in, a line of spaces would look like a quoted empty cell.
    text = re.sub(r"\n +(?=\n|\Z)", "\n", text)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise DataError(
                f"Line {line} of {file} has a quotation mark that is unclosed or misplaced ({error}).",
                hint='Put quotes around the whole cell, and write a quote inside it as "".',
            ) from None


def _sample(text: str, separator: str, file: str) -> list[_Row]:
    rows = ((line, [cell.strip() for cell in row]) for line, row in _rows(text, separator, file, strict=False))
    return [(line, row) for line, row in rows if any(row)]


def _even_rows(sample: list[_Row]) -> int:
    """The longest run of rows that the separator splits into equally many cells."""
    runs = groupby(len(row) for _, row in sample)
    return max((len(list(run)) for width, run in runs if width > 1), default=0)


def _find_header(sample: list[_Row]) -> _Row:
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


def _names(header: list[str], where: str) -> list[str]:
    # NumPy writes its header as a comment.
    names = _trimmed([header[0].removeprefix("# "), *header[1:]])
    if all(_NUMBER.fullmatch(name) for name in names if name):
        raise DataError(
            f"{where} holds numbers where the names of the columns should be.",
            hint="Add a first line that names each column as the program does.",
        )
    for name, count in Counter(names).items():
        if name and count > 1:
            raise DataError(f"{where} names more than one column `{name}`.", hint="Rename or remove one.")
    return names


def _ragged(row: list[str], where: str, width: int, header_line: int, separator: str) -> DataError:
    if len(row) < width:
        hint = "Write NA for each missing value, or delete the line if it is a note."
    elif separator == ",":
        hint = "Name every column, write decimals with a point, and put quotes around a cell that holds a comma."
    else:
        hint = f"Name every column, and put quotes around a cell that holds {separator!r}."
    cells = f"{len(row)} cell{'s' * (len(row) != 1)}"
    return DataError(f"{where} has {cells}, but the header on line {header_line} has {width}.", hint=hint)


def _refuse_total(cells: list[str], width: int, where: str) -> None:
    """A spreadsheet's total would otherwise pass for one more observation."""
    for at, cell in enumerate(cells[-width:]):
        if _TOTAL.fullmatch(cell.strip()) and cells[at::width].count(cell) == 1:
            raise DataError(
                f"{where} is marked {cell.strip()!r}, so it seems to add up the rows above.",
                hint="Delete the line, or give it another label if it is an observation.",
            )
