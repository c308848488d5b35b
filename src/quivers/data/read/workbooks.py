"""Excel and OpenDocument workbooks, each sheet as the table that it would be if saved as CSV in full precision.

What the readers of each format leave out or get wrong is put right here.
"""

from __future__ import annotations

import io
import re
import struct
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime, time, timedelta
from functools import partial
from itertools import zip_longest
from typing import Any, NamedTuple
from xml.etree.ElementTree import XML, Element, ParseError, iterparse
from zipfile import BadZipFile, ZipFile

import numpy as np
import polars as pl
import python_calamine as calamine
import xlrd

from quivers.data.containers import Column, Table
from quivers.data.labels import show_some
from quivers.data.read.cells import (
    MISSING,
    SAMPLE_LINES,
    UNCOMPUTED,
    Grid,
    are_blank,
    column_names,
    find_header,
    read_columns,
)
from quivers.errors import DataError

_DAMAGE = (
    *(calamine.CalamineError, xlrd.XLRDError, xlrd.compdoc.CompDocError, BadZipFile, zlib.error, ParseError),
    # What a parser meets when it runs off the end of its bytes, or into the wrong ones.
    *(LookupError, ValueError, OverflowError, AssertionError, struct.error),
)
# Excel's built-in number formats that show no date. ECMA-376, part 1, 18.8.30.
_CLOCK_FORMATS = dict.fromkeys(["18", "19", "20", "21", "45", "47"], "h:mm") | {"46": "[h]:mm"}
# Shown as a clock, a larger serial is a recent date with its day hidden. This one is in 1927, or 1931.
_LONGEST_DURATION = 10_000
_TABLE, _OFFICE = (f"{{urn:oasis:names:tc:opendocument:xmlns:{part}:1.0}}" for part in ("table", "office"))
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"
_DURATION = re.compile(r"(-?)P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?")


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


# By name: whether a sheet is visible, and how to load it.
_Contents = dict[str, tuple[bool, Callable[[], Sheet]]]


def read_sheets(content: bytes, file: str, suffix: str, chosen: str | None) -> list[Table]:
    """The chosen sheet, or else each visible one that holds anything."""
    try:
        contents = {".xls": _open_xls, ".ods": _open_ods}.get(suffix, _open_xlsx)(content)
        if chosen is not None and chosen not in contents:
            raise DataError(f"{file} has no sheet {chosen!r}.", hint=f"Its sheets are {show_some(list(contents))}.")
        wanted = [name for name, (is_visible, _) in contents.items() if is_visible] if chosen is None else [chosen]
        sheets = {name: contents[name][1]() for name in wanted}
    except _DAMAGE:
        hint = "Open it in a spreadsheet, and save it as .xlsx without a password. If it is text, name it .csv."
        raise DataError(f"{file} is damaged or locked, or is not a {suffix} workbook.", hint=hint) from None
    tables = [_to_table(sheet, f"{file} (sheet {name!r})") for name, sheet in sheets.items()]
    tables = [table for table in tables if table.source]
    if not tables:
        raise DataError(f"{file} is empty.", hint="It needs a row of column names, with the values below.")
    faults = [column.fault for table in tables for column in table.source.values()]
    if all(faults):
        raise faults[0]
    return tables


def _to_table(sheet: Sheet, file: str) -> Table:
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


def _from_serial(serial: float, number_format: str, is_1904: bool) -> Any:
    """Excel stores a date, a time of day and a duration alike, as days. Only the format tells them apart."""
    codes = re.sub(r'"[^"]*"|\\.|\[(?![hms]+])[^]]*]', "", number_format.lower())
    # No date is so far off.
    if abs(serial) > 600_000:
        return serial
    span = timedelta(milliseconds=round(serial * 86_400_000))
    if "[" in codes:
        return span
    if not span.days:
        return (datetime.min + span).time()
    if "y" not in codes and re.search("[hs]", codes) and serial < _LONGEST_DURATION:
        return span
    # Excel counts a 29 February 1900.
    return (datetime(1904, 1, 1) if is_1904 else datetime(1899, 12, 31 if 0 < serial < 60 else 30)) + span


def _values(sheet: calamine.CalamineSheet) -> list[list[Any]]:
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    return [[cell.value if isinstance(cell, calamine.CellError) else cell for cell in row] for row in rows]


def _contents(book: calamine.CalamineWorkbook, load: Callable[[str], Sheet]) -> _Contents:
    return {
        each.name: (each.visible == calamine.SheetVisibleEnum.Visible, partial(load, each.name))
        for each in book.sheets_metadata
        if each.typ == calamine.SheetTypeEnum.WorkSheet
    }


def _open_xlsx(content: bytes) -> _Contents:
    book, archive = calamine.load_workbook(io.BytesIO(content)), ZipFile(io.BytesIO(content))
    workbook = XML(archive.read("xl/workbook.xml"))
    targets = {each.get("Id"): each.attrib["Target"] for each in XML(archive.read("xl/_rels/workbook.xml.rels"))}
    parts = {
        sheet.get("name"): "xl/" + targets[value].removeprefix("/").removeprefix("xl/")
        for sheet in workbook.iterfind("{*}sheets/{*}sheet")
        for key, value in sheet.items()
        if key.endswith("}id") and value
    }
    settings = {key: value in ("1", "true") for each in workbook for key, value in each.items()}
    # This is how a library that cannot compute formulas leaves them to the spreadsheet.
    is_stale = settings.get("fullCalcOnLoad", False) or not settings.get("calcOnSave", True)

    def load(name: str) -> Sheet:
        given, xml = book.get_sheet_by_name(name, load_merged_cells=True), archive.read(parts[name])
        sheet = Sheet(_values(given), [Merge(*first, *last) for first, last in given.merged_cell_ranges])
        if any(_may_be_misread(cell) for row in sheet.rows for cell in row):
            formats = _number_formats(XML(archive.read("xl/styles.xml")))
            for row, column, cell in _xlsx_cells(xml):
                serial = cell.findtext("{*}v") if cell.get("t", "n") == "n" else None
                if serial and _may_be_misread(sheet.rows[row][column]):
                    shown = formats[int(cell.get("s", 0))]
                    sheet.put(row, column, _from_serial(float(serial), shown, settings.get("date1904", False)))
        if re.search(rb"<(\w+:)?f[ >/]", xml):
            for row, column in _uncomputed(xml, is_stale):
                sheet.put(row, column, UNCOMPUTED)
        return sheet

    return _contents(book, load)


def _may_be_misread(cell: Any) -> bool:
    """Calamine reads a serial below 1 as a time of day, even if negative, and a clock past 24:00 as a date."""
    return isinstance(cell, time) or (isinstance(cell, date) and cell.year < 1932)


def _number_formats(styles: Element) -> list[str]:
    """For each style of cell."""
    custom = {each.attrib["numFmtId"]: each.attrib["formatCode"] for each in styles.iterfind("{*}numFmts/{*}numFmt")}
    formats = _CLOCK_FORMATS | custom
    return [formats.get(each.get("numFmtId", ""), "") for each in styles.iterfind("{*}cellXfs/{*}xf")]


def _xlsx_cells(xml: bytes) -> Iterator[tuple[int, int, Element]]:
    """A row or a cell that does not give its place follows the one before."""
    row = -1
    for _, element in iterparse(io.BytesIO(xml)):
        if element.tag.endswith("}row"):
            row, column = int(element.get("r", row + 2)) - 1, -1
            for cell in element:
                row, column = _position(cell.attrib["r"]) if "r" in cell.attrib else (row, column + 1)
                yield row, column, cell
            element.clear()


def _position(reference: str) -> tuple[int, int]:
    """`B3` is (2, 1)."""
    letters = reference.rstrip("0123456789")
    column = sum(26**power * (ord(letter) - 64) for power, letter in enumerate(reversed(letters)))
    return int(reference[len(letters) :]) - 1, column - 1


def _uncomputed(xml: bytes, is_stale: bool) -> Iterator[tuple[int, int]]:
    """Some libraries store no result for a formula, and others store 0 unless they are given one."""
    computed, doubtful = set(), []
    for row, column, cell in _xlsx_cells(xml):
        if (formula := cell.find("{*}f")) is None:
            continue
        result = cell.findtext("{*}v", cell.findtext("{*}is"))
        is_absent = result is None or (not result and cell.get("t") not in ("str", "inlineStr"))
        # A formula filled down a column has been computed if any of its copies has a result other than 0.
        copies = (column, re.sub(r"(?<=[A-Z$])\d+", "", formula.text or ""))
        if is_absent or (is_stale and result in ("", "0")):
            last = _position(formula.get("ref", "").split(":")[-1]) if formula.get("t") == "array" else (row, column)
            doubtful.append((None if is_absent else copies, row, range(column, last[1] + 1)))
        else:
            computed.add(copies)
    return ((row, column) for copies, row, columns in doubtful if copies not in computed for column in columns)


def _open_xls(content: bytes) -> _Contents:
    """Calamine gives neither the serial of a time nor its format, and a binary file has no XML to look them up in."""
    book = xlrd.open_workbook(file_contents=content, formatting_info=True, logfile=io.StringIO())

    def value(cell: Any) -> Any:
        if cell.ctype == xlrd.XL_CELL_DATE:
            shown = book.format_map[book.xf_list[cell.xf_index].format_key].format_str
            return _from_serial(cell.value, shown or "", book.datemode)
        if cell.ctype == xlrd.XL_CELL_ERROR:
            return xlrd.error_text_from_code[cell.value]
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            return bool(cell.value)
        return None if cell.ctype in (xlrd.XL_CELL_EMPTY, xlrd.XL_CELL_BLANK) else cell.value

    def load(given: Any) -> Sheet:
        merges = [Merge(top, left, bottom - 1, right - 1) for top, bottom, left, right in given.merged_cells]
        sheet = Sheet([[*map(value, row)] for row in given.get_rows()], merges)
        # xlrd gives no formulas. A library that cannot compute them stores empty text for every one in a column.
        for column, cells in enumerate(zip(*sheet.rows, strict=True)):
            if "" in cells and float not in map(type, cells) and set(cells[cells.index("") :]) <= {"", None}:
                sheet.put(cells.index(""), column, UNCOMPUTED)
        return sheet

    return {each.name: (not each.visibility, partial(load, each)) for each in book.sheets()}


def _open_ods(content: bytes) -> _Contents:
    """Calamine knows nothing here of merged cells, errors or durations."""
    book, document = calamine.load_workbook(io.BytesIO(content)), XML(ZipFile(io.BytesIO(content)).read("content.xml"))
    tables = {each.get(f"{_TABLE}name"): each for each in document.iter(f"{_TABLE}table")}

    def load(name: str) -> Sheet:
        sheet = Sheet(_values(book.get_sheet_by_name(name, load_merged_cells=False)), [])
        for row, column, cell in _ods_cells(tables[name]):
            height, width = (int(cell.get(f"{_TABLE}number-{each}-spanned", 1)) for each in ("rows", "columns"))
            if height * width > 1:
                sheet.merges.append(Merge(row, column, row + height - 1, column + width - 1))
            text, kind = cell.findtext("{*}p", ""), cell.get(f"{_OFFICE}value-type")
            if cell.get(f"{_CALC}value-type") == "error":
                sheet.put(row, column, text)
            elif kind == "time":
                sheet.put(row, column, _from_duration(cell.attrib[f"{_OFFICE}time-value"]))
            elif kind is None and cell.get(f"{_TABLE}formula") and cell.find("{*}p") is None:
                sheet.put(row, column, UNCOMPUTED)
        return sheet

    return _contents(book, load)


def _ods_cells(table: Element) -> Iterator[tuple[int, int, Element]]:
    """Each cell with a value, a formula or a span. Empty cells repeat to the edge of the sheet."""
    top = 0
    for line in table.iter(f"{_TABLE}table-row"):
        bottom, left = top + int(line.get(f"{_TABLE}number-rows-repeated", 1)), 0
        for cell in line:
            right = left + int(cell.get(f"{_TABLE}number-columns-repeated", 1))
            if any(key.endswith(("}value-type", "}formula", "-spanned")) for key in cell.attrib):
                yield from ((row, column, cell) for row in range(top, bottom) for column in range(left, right))
            left = right
        top = bottom


def _from_duration(text: str) -> Any:
    """OpenDocument stores a time of day and a duration alike, as in `PT36H30M00S`."""
    if not (parts := _DURATION.fullmatch(text)):
        return text
    days, hours, minutes, seconds = (float(part or 0) for part in parts.groups()[1:])
    serial = days + (hours + (minutes + seconds / 60) / 60) / 24
    return _from_serial(-serial if parts[1] else serial, "h:mm", is_1904=False)
