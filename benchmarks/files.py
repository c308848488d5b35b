"""The time to read each format of file into checked arrays, beside Polars' own reader, which checks nothing."""

from __future__ import annotations

import json
import tempfile
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

import numpy as np
import openpyxl
import polars as pl
import python_calamine
from common import duration, heading, row, seconds

from quivers.data import Need, align, read_data

SMALL, LARGE, LARGE_SHEET = 1000, 1_000_000, 100_000
NEEDS = [
    Need("y", None, ("Row",), observed=True),
    Need("x", None, ("Row",)),
    Need("day", None, ("Row",)),
    Need("g", None, ("Row",), indexes="Group"),
]


def _write_sheet(frame: pl.DataFrame, path: Path) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    for cells in (frame.columns, *frame.iter_rows()):
        sheet.append(cells)
    book.save(path)


def _read_sheet(path: Path) -> pl.DataFrame:
    """`pl.read_excel` wraps the same parser, through a package that nothing else here needs."""
    names, *rows = python_calamine.load_workbook(path).get_sheet_by_index(0, load_merged_cells=False).to_python()
    return pl.DataFrame(rows, names, orient="row")


# By name: a suffix, how to write it, and how Polars reads it.
FORMATS: dict[str, tuple[str, Callable[[pl.DataFrame, Path], object], Callable[[Path], object]]] = {
    "CSV": (".csv", pl.DataFrame.write_csv, lambda path: pl.read_csv(path, try_parse_dates=True)),
    "CSV with semicolons, decimal commas and quotes": (
        ".csv",
        lambda frame, path: frame.with_columns(pl.col("x", "y").cast(pl.String).str.replace(r"\.", ",")).write_csv(
            path, separator=";", quote_style="always", date_format="%d.%m.%Y"
        ),
        lambda path: pl.read_csv(path, separator=";", decimal_comma=True, try_parse_dates=True),
    ),
    "Parquet": (".parquet", pl.DataFrame.write_parquet, pl.read_parquet),
    "JSON object": (
        ".json",
        lambda frame, path: path.write_text(json.dumps(frame.to_dict(as_series=False), default=str)),
        pl.read_json,
    ),
    "JSON records": (".json", pl.DataFrame.write_json, pl.read_json),
    f"Excel (at most {LARGE_SHEET:,} rows)": (".xlsx", _write_sheet, _read_sheet),
}


def reading(options: Namespace) -> None:
    heading(
        "Reading two numbers, a date and a label", ["File", f"{SMALL:,} rows", "Polars", f"{LARGE:,} rows", "Polars"]
    )
    for name in FORMATS:
        row(name, *(duration(each) for rows in (SMALL, LARGE) for each in _timings(name, rows)))


def _timings(name: str, rows: int) -> tuple[float, float]:
    suffix, write, read = FORMATS[name]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"data{suffix}")
        write(sample(min(rows, LARGE_SHEET) if suffix == ".xlsx" else rows), path)
        return seconds(lambda: align(NEEDS, {}, read_data(path)), 3), seconds(lambda: read(path), 3)


def sample(rows: int) -> pl.DataFrame:
    random = np.random.default_rng(0)
    groups = pl.Series([f"group {at}" for at in range(1000)]).gather(random.integers(1000, size=rows))
    days = np.datetime64("2020-01-13") + np.arange(rows) % 1500
    return pl.DataFrame({"day": days, "g": groups, "x": random.normal(size=rows), "y": random.normal(size=rows)})
