"""The sheets of an Excel workbook, each read as the table that it would be if saved as CSV in full precision."""

from __future__ import annotations

import io
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any
from xml.etree import ElementTree

import fastexcel
import numpy as np
import polars as pl

from quivers.data.cells import read_columns
from quivers.data.column import Column, show_some
from quivers.data.grid import SAMPLE_LINES, Grid, are_blank, column_names, find_header
from quivers.data.tables import Table
from quivers.errors import DataError

# An error, or a formula that no spreadsheet has computed yet. fastexcel gives both as empty cells.
_FAULTY_CELL = re.compile(
    rb'<(?:\w+:)?c (?=[^>]*\br="([A-Z]+)(\d+)")'
    rb'(?:(?=[^>]*\bt="e")[^>]*>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)?<(?:\w+:)?v>([^<]*)'
    rb'|(?![^>]*\bt="str")[^>]*>(?:<f[^>]*/>|<f[^>]*>[^<]*</f>)(?:<v ?/>|<v></v>)?</c>)'
)
_UNCOMPUTED = "#FORMULA! (not computed: open and save the workbook)"


def read_sheets(content: bytes, file: str, chosen: str | None) -> list[Table]:
    try:
        book = fastexcel.read_excel(content)
        if chosen is not None and chosen not in book.sheet_names:
            raise DataError(f"{file} has no sheet {chosen!r}.", hint=f"Its sheets are {show_some(book.sheet_names)}.")
        tables = [
            _read_sheet(book, name, xml, f"{file} (sheet {name!r})") for name, xml in _worksheets(content, chosen)
        ]
    except (fastexcel.FastExcelError, zipfile.BadZipFile, zlib.error, KeyError, ElementTree.ParseError):
        hint = "Open it in a spreadsheet, and save it as .xlsx without a password."
        raise DataError(f"{file} is damaged or locked, or is not an Excel workbook.", hint=hint) from None
    tables = [table for table in tables if table.source]
    if not tables:
        raise DataError(f"{file} is empty.", hint="It needs a row of column names, with the values below.")
    faults = [next(iter(table.source.values())).fault for table in tables]
    if all(faults):
        raise faults[0]
    return tables


def _worksheets(content: bytes, chosen: str | None) -> Iterator[tuple[str, bytes]]:
    """The name and the XML of the chosen sheet, or else of each visible one that is not a chart."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        parts = {each.get("Id"): each.attrib for each in ElementTree.XML(archive.read("xl/_rels/workbook.xml.rels"))}
        for sheet in ElementTree.XML(archive.read("xl/workbook.xml")).iterfind("{*}sheets/{*}sheet"):
            name = sheet.attrib["name"]
            part = parts[next((value for key, value in sheet.items() if key.endswith("}id")), None)]
            is_wanted = sheet.get("state", "visible") == "visible" if chosen is None else name == chosen
            if is_wanted and part["Type"].endswith("/worksheet"):
                yield name, archive.read("xl/" + part["Target"].removeprefix("/").removeprefix("xl/"))


def _read_sheet(book: fastexcel.ExcelReader, name: str, xml: bytes, file: str) -> Table:
    """A sheet that is no table, such as one of notes, is an error only for a program that reads from it."""

    def load(dtype: Any) -> fastexcel.ExcelSheet:
        return book.load_sheet(name, header_row=None, skip_rows=0, dtypes=dtype)

    sheet = load("string")
    if not sheet.height:
        return Table(file, {})
    columns = [cells.fill_null("").str.normalize("NFC") for cells in sheet.to_polars()]
    if any(cells.str.contains(r"^-?(\d+\.\d+|0)$").any() for cells in columns):
        columns = [*map(_in_full, columns, load("float").to_polars())]
    _mark_faults(columns, sheet.selected_columns[0].absolute_index, xml)
    head = pl.DataFrame([cells.str.strip_chars() for cells in columns]).with_row_index(offset=1)
    head = head.filter(~are_blank(columns)).head(SAMPLE_LINES)
    if not len(head):
        return Table(file, {})
    header_line, header = find_header([(line, row) for line, *row in head.iter_rows()])
    try:
        names = column_names(header, f"Row {header_line} of {file}")
        cells = {name: _times(cells[header_line:]) for name, cells in zip(names, columns, strict=False) if name}
        grid = Grid(file, None, cells, np.arange(header_line, sheet.height) + 1)
        if any(each.str.contains(r"\d,\d").any() for each in cells.values()):
            # Only a number or a truth value converts to a boolean.
            masks = (each.is_not_null()[header_line:] for each in load("boolean").to_polars())
            grid.stored_numbers = dict(zip(names, masks, strict=False))
        grid.keep_values(are_blank(list(cells.values())), header_line)
        return Table(file, read_columns(grid))
    except DataError as error:
        return Table(file, {name: Column(name, np.empty(0), fault=error) for name in header if name})


def _in_full(texts: pl.Series, numbers: pl.Series) -> pl.Series:
    """As text, fastexcel rounds a number to nine decimals."""
    is_rounded = (texts.cast(pl.Float64, strict=False) != numbers) & numbers.is_not_nan()
    return numbers.cast(pl.String).zip_with(is_rounded.fill_null(False), texts)


def _mark_faults(columns: list[pl.Series], first_column: int, xml: bytes) -> None:
    if b't="e"' not in xml and b"<f" not in xml:
        return
    faults: dict[int, dict[int, str]] = {}
    for letters, row, error in _FAULTY_CELL.findall(xml):
        at = sum(26**power * (letter - 64) for power, letter in enumerate(reversed(letters))) - 1 - first_column
        if 0 <= at < len(columns) and int(row) <= len(columns[at]):
            faults.setdefault(at, {})[int(row) - 1] = error.decode(errors="replace") or _UNCOMPUTED
    for at, texts in faults.items():
        columns[at] = columns[at].scatter(list(texts), list(texts.values()))


def _times(cells: pl.Series) -> pl.Series:
    """fastexcel gives every date a time of day, and every time of day or duration a date near 1900."""
    given = cells.filter(cells.str.contains(r"^\d{4}-\d\d-\d\d \d\d:"))
    if not len(given):
        return cells
    if given.str.starts_with("1899-12-31").all():
        return cells.str.strip_prefix("1899-12-31 ")
    if given.str.ends_with(" 00:00:00").all():
        return cells.str.strip_suffix(" 00:00:00")
    if given.str.contains("^(1899-12-31|1900-0[12])").all():
        moments = cells.str.to_datetime("%Y-%m-%d %H:%M:%S%.f", time_unit="ms", strict=False)
        days = (moments - np.datetime64("1899-12-31", "ms").item()).dt.total_milliseconds() / 86_400_000
        return days.cast(pl.String).zip_with(days.is_not_null(), cells)
    return cells
