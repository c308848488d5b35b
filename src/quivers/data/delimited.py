"""The shape of a delimited file: its separator, its header, and the cells of each column."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Iterator
from itertools import groupby

import numpy as np
import polars as pl

from quivers.data.grid import SAMPLE_LINES, Grid, Row, are_blank, are_row_names, column_names, find_header
from quivers.data.spaced import split_spaced
from quivers.errors import DataError

# The comma comes last, to lose ties: it also stands inside numbers and names.
_SEPARATORS = "\t;|,"


def split_table(text: str, file: str) -> Grid:
    if spaced := split_spaced(text, file):
        separator, (header_line, header, rows) = " ", spaced
        lines = np.arange(len(rows)) + header_line + 1
    else:
        separator, (header_line, header) = _separator_and_header(text, file)
        lines, rows = _split_lines(text, separator, header_line) or _parse_lines(text, separator, header_line, file)
        if _has_row_names(text, separator, len(header), lines, rows):
            header = ["", *header]
    names = column_names(header, f"Line {header_line} of {file}")
    width = len(names)

    lengths = rows.list.len().to_numpy()
    columns = [rows.list.get(at, null_on_oob=True).fill_null("") for at in range(width)]
    blank = are_blank(columns)
    spills = np.zeros(len(rows), bool)
    if (lengths > width).any():
        spills = ~are_blank([rows.list.slice(width).list.join("")])
    if (ragged := spills | ((lengths < width) & ~blank)).any():
        at = int(ragged.argmax())
        raise _ragged(rows[at].to_list(), f"Line {lines[at]} of {file}", width, header_line, separator)
    grid = Grid(file, separator, {name: cells for name, cells in zip(names, columns, strict=True) if name}, lines)
    # A lone "" is how pandas writes a missing value in a table of one column.
    grid.keep_values(blank & (lengths != 1) if width == 1 else blank, header_line)
    return grid


def _separator_and_header(text: str, file: str) -> tuple[str, Row]:
    start = "\n".join(text.split("\n", SAMPLE_LINES)[:SAMPLE_LINES])
    samples = {separator: _sample(start, separator, file) for separator in _SEPARATORS}
    separator = max(samples, key=lambda each: _even_rows(samples[each]))
    if not _even_rows(samples[separator]):
        separator = ","
    if not (sample := samples[separator]):
        raise DataError(f"{file} is empty.", hint="It needs a line of column names, with the values below.")
    return separator, find_header(sample)


def _has_row_names(text: str, separator: str, width: int, lines: np.ndarray, rows: pl.Series) -> bool:
    """R's `write.table` starts each row with a cell for which the header has none."""
    if not (rows.list.len() == width + 1).any():
        return False
    given = ~are_blank([rows.list.join("")])
    rows = rows.filter(given)
    if not len(rows) or (rows.list.len() != width + 1).any() or are_blank([rows.list.last()]).all():
        return False
    first_line = text.split("\n", lines[given][0])[lines[given][0] - 1]
    return are_row_names(rows.list.first(), first_line.startswith('"'), separator)


def _split_lines(text: str, separator: str, header_line: int) -> tuple[np.ndarray, pl.Series] | None:
    """The rows below the header, all at once. None if quotes do more than enclose plain cells."""
    lines = pl.Series(text.split("\n"), dtype=pl.String)
    if any(line.count('"') % 2 for line in lines[:header_line]):
        return None
    lines = lines[header_line:]
    is_empty = lines.str.strip_chars() == ""
    if '"' in text:
        cell = f'(?:"[^"{separator}]*"|[^"{separator}]*)'
        if not lines.str.contains(f"^{cell}(?:[{separator}]{cell})*$").all():
            return None
        lines = lines.str.replace_all('"', "", literal=True)
    # An empty line gets two empty cells, to tell it from a quoted empty cell.
    return np.arange(len(lines)) + header_line + 1, lines.set(is_empty, separator).str.split(separator)


def _parse_lines(text: str, separator: str, header_line: int, file: str) -> tuple[np.ndarray, pl.Series]:
    lines, joined = [], []
    for line, row in _rows(text, separator, file, strict=True):
        if line > header_line:
            lines.append(line)
            # Text has no NUL, and Polars takes a million strings far faster than a million lists.
            joined.append("\0".join(row or ["", ""]))
    return np.array(lines), pl.Series(joined, dtype=pl.String).str.split("\0")


def _rows(text: str, separator: str, file: str, *, strict: bool) -> Iterator[Row]:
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


def _sample(text: str, separator: str, file: str) -> list[Row]:
    rows = ((line, [cell.strip() for cell in row]) for line, row in _rows(text, separator, file, strict=False))
    return [(line, row) for line, row in rows if any(row)]


def _even_rows(sample: list[Row]) -> int:
    """The longest run of rows that the separator splits into equally many cells."""
    runs = groupby(len(row) for _, row in sample)
    return max((len(list(run)) for width, run in runs if width > 1), default=0)


def _ragged(row: list[str], where: str, width: int, header_line: int, separator: str) -> DataError:
    if len(row) < width:
        hint = "Write NA for each missing value, or delete the line if it is a note."
    elif separator == ",":
        hint = "Name every column, write decimals with a point, and put quotes around a cell that holds a comma."
    else:
        held = "a space" if separator == " " else repr(separator)
        hint = f"Name every column, that of any row names too, and put quotes around a cell that holds {held}."
    cells = f"{len(row)} cell{'s' * (len(row) != 1)}"
    return DataError(f"{where} has {cells}, but the header on line {header_line} has {width}.", hint=hint)
