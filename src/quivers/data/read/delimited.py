"""The shape of a text file: its separator, its header, and the cells of each column.

The separator may be spaces, as R and NumPy write tables and as programs print them.
"""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import groupby, zip_longest

import numpy as np
import polars as pl

from quivers.data.dates import is_date
from quivers.data.read.cells import (
    MISSING,
    NUMBER,
    SAMPLE_LINES,
    Grid,
    Row,
    are_blank,
    are_row_names,
    column_names,
    find_header,
    start_of_values,
)
from quivers.errors import DataError

# The comma comes last, to lose ties: it also stands inside numbers and names.
_SEPARATORS = "\t;|,"
# The names, with an empty one above row names, and the cells of each line below them.
_Split = tuple[list[str], pl.Series]
# R writes a quote inside quotes as \", or else as "".
_QUOTED = r'"(?:[^"\\]|\\.|"")*"'
_WORD = rf"{_QUOTED}|\S+"
# A date with its time is one cell, though no writer quotes it.
_MOMENT = r"(\d{4}-\d\d-\d\d) (\d\d:\S+)"
_THOUSANDS = re.compile(r"[-+−]?\d{1,3}( \d{3})*([.,]\d+)?")
# A line under the header, or a comment.
_ASIDE = r"^([-=_ ]*(--|==|__)[-=_ ]*|#( .*)?)$"


def split_table(text: str, file: str) -> Grid:
    sample = text.split("\n", SAMPLE_LINES)[:SAMPLE_LINES]
    if spaced := _split_spaced(text, sample, file):
        separator, (header_line, header, rows) = " ", spaced
        lines = np.arange(len(rows)) + header_line + 1
    else:
        separator, (header_line, header) = _separator_and_header("\n".join(sample), file)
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


def _separator_and_header(start: str, file: str) -> tuple[str, Row]:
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


def _split_spaced(text: str, sample: list[str], file: str) -> tuple[int, list[str], pl.Series] | None:
    """The header's line and names, and the rows below. None for a file with another separator, or one column."""
    if not any(" " in line for line in sample) or (at := _spaced_header(sample)) is None:
        return None
    # NumPy writes its header as a comment.
    header = re.sub(r"^#", " ", sample[at])
    body = [line.strip() for line in sample[at + 1 :] if line.strip() and not re.match(_ASIDE, line)]
    if body and all(map(_is_value, body[0].split())):
        # Numbers are often set apart by tabs, under names that were typed with spaces.
        body = [line.replace("\t", " ") for line in body]
    # A title or a label may hold a comma, as prose does.
    if _is_delimited(header) or any(_is_delimited(re.sub("[,;] ", " ", line)) for line in sample[:at]):
        return None
    if 2 * sum(len(_words(line)) > 1 and not _is_delimited(line) for line in body) <= len(body):
        return None
    is_csv, has_one_name = file.lower().endswith((".csv", ".tsv")), len(_words(header)) == 1
    are_thousands = all(_THOUSANDS.fullmatch(line) or line in MISSING for line in body)
    may_be_one_column = are_thousands or (not re.search(r'" +"', header) and all(map(_may_be_one_cell, body)))
    if is_csv and may_be_one_column:
        return None

    lines = pl.Series(text.split("\n")[at + 1 :], dtype=pl.String)
    lines = lines.set(lines.str.contains(_ASIDE), "")
    aligned = None if has_one_name or lines.str.contains("\t").any() else _by_position(header, lines)
    splits = [aligned] if aligned else _by_words(header, lines)
    if len(splits) > 1 or (splits and has_one_name and are_thousands):
        message = f"The first cell of each line below line {at + 1} of {file} could be a row name or part of the data."
        raise DataError(message, hint="Name every column, and set the columns apart by commas or tabs.")
    if not splits and (has_one_name or may_be_one_column):
        return None
    # With no split that fits, the plain one shows which line is at fault.
    names, rows = splits[0] if splits else (_words(header), lines.str.extract_all(_WORD))
    return at + 1, _unquoted(pl.Series([names]))[0].to_list(), _unquoted(rows)


def _words(line: str) -> list[str]:
    return re.findall(_WORD, line)


def _is_delimited(line: str) -> bool:
    """A comma between digits is part of a number."""
    return bool(re.search(r"[\t;|]|(?<!\d),|,(?!\d)", re.sub(_QUOTED, "", line.strip())))


def _spaced_header(sample: list[str]) -> int | None:
    """The line above the values, or in a table of text the first that is as wide as they are."""
    rows = {at: _words(line.removeprefix("#")) for at, line in enumerate(sample) if line.strip("-=_ \t")}
    # Only a comment that comes before all other lines can be the header.
    first = next((at for at in rows if not sample[at].startswith("#")), len(sample))
    rows = {at: words for at, words in rows.items() if at < first or not sample[at].startswith("#")}
    places = list(rows)
    if not places:
        return None
    start = start_of_values([not sample[at].startswith("#") and any(map(_is_value, rows[at])) for at in places])
    width = Counter(len(rows[at]) for at in places[start:] or places).most_common(1)[0][0]
    if start == len(places):
        return next(at for at in places if len(rows[at]) in (width, width - 1))
    # A first row such as `a ?` has no number, but nor does it look like names.
    named = (at for at in reversed(places[:start]) if all(re.search(r"\w", word) for word in rows[at]))
    header = top = next(named, places[max(start - 1, 0)])
    # One line above that is just as wide may be a title. More are rows, with the header at their top.
    while len(rows.get(top - 1, ())) == len(rows[header]) and not sample[top - 1].startswith("#"):
        top -= 1
    return next(at for at in places if rows[at] == rows[top if header - top > 1 else header])


def _is_value(word: str) -> bool:
    return bool(NUMBER.fullmatch(word.strip('"'))) or word in (*MISSING, ".") or is_date(word)


def _may_be_one_cell(line: str) -> bool:
    """As are `New York`, `District 9` and `1 Jan 2024`."""
    numbers = [word for word in _words(line) if NUMBER.fullmatch(word)]
    is_label = not re.search('[":]', line) and len(numbers) <= 1 and all(map(str.isdigit, numbers))
    return is_label or (bool(re.search("[a-zA-Z:]", line)) and is_date(line))


def _by_words(header: str, lines: pl.Series) -> list[_Split]:
    """Each way to split the lines at spaces that gives every name a cell."""
    names = _words(header)
    splits: list[_Split] = []
    for pattern in (_WORD, f"{_MOMENT}|{_WORD}") if lines.str.contains(_MOMENT).any() else (_WORD,):
        rows = lines.str.extract_all(pattern)
        filled = rows.filter(rows.list.len() > 0)
        widths, firsts = filled.list.len().unique().to_list(), filled.list.first()
        if widths == [len(names)]:
            # The other split took a date and its time apart, and made up for it by taking text for row names.
            splits = [*splits, (names, rows)] if firsts[0].strip('"').isdigit() else [(names, rows)]
        elif widths == [len(names) + 1] and are_row_names(firsts.str.strip_chars('"'), firsts[0].startswith('"'), " "):
            splits.append((["", *names], rows))
    return splits


def _by_position(header: str, lines: pl.Series) -> _Split | None:
    """Columns that are lined up, whose cells may hold spaces or be empty."""
    if not re.search("^ |  ", header.rstrip()) and not lines.str.contains(r"^ +\S|  \S").any():
        return None
    shapes = lines.str.replace_all(_MOMENT, "${1}T${2}").str.replace_all(r"\S", "x").unique().to_list()
    body = "".join("x" if "x" in place else " " for place in zip_longest(*shapes))
    both = "".join("x" if (above + below).strip() else " " for above, below in zip_longest(header, body, fillvalue=""))
    runs = [run.span() for run in re.finditer("x+", both)]
    spans: list[tuple[int, int]] = []
    start = None
    for at, (left, right) in enumerate(runs):
        # A run without a name or without values is one word of its neighbour, unless it holds the row names.
        start = left if start is None else start
        if "x" in body[start:right] and (header[start:right].strip() or (at == 0 and _name_rows(lines, right))):
            spans.append((start, right))
        elif at + 1 < len(runs) and runs[at + 1][0] == right + 1:
            continue
        elif spans and spans[-1][1] == start - 1:
            spans[-1] = (spans[-1][0], right)
        else:
            return None
        start = None
    names = [header[left:right].strip() for left, right in spans]
    columns = [lines.str.slice(left, right - left).str.strip_chars() for left, right in spans]
    # Two names or two numbers in one run show that the columns are not lined up after all.
    if len(spans) < 2 or any(re.search('  |" "', name) for name in names):
        return None
    if any(cells.str.contains(r"^[-+]?[\d.,]+(e[-+]?\d+)? +[-+]?[\d.]|  ").any() for cells in columns):
        return None
    return names, pl.select(pl.concat_list(columns)).to_series()


def _name_rows(lines: pl.Series, width: int) -> bool:
    starts = lines.filter(lines.str.strip_chars() != "").str.slice(0, width).str.strip_chars()
    return (starts != "").all() and starts.is_unique().all()


def _unquoted(rows: pl.Series) -> pl.Series:
    cell = pl.element()
    inside = cell.str.slice(1, cell.str.len_chars() - 2).str.replace_all(r'\\"|""', '"')
    return rows.list.eval(pl.when(cell.str.contains('^".*"$')).then(inside).otherwise(cell))
