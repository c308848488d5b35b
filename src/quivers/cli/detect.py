"""`quivers detect`: find the changes in a column of a file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quivers.cli.common import FILE, OUTPUT, after_saving, echo_json, note, plain_warnings, refuse_overwriting
from quivers.errors import DataError, nearest
from quivers.util import printable

if TYPE_CHECKING:
    from quivers.changepoint import Segmentation
    from quivers.data.containers import Column

MODEL = click.option("--model", type=FILE, help="A .qvr program for one segment.  [default: a robust level or line]")
MEAN_LENGTH = click.FloatRange(1, min_open=True)
# A change's probability counts changes this many steps to either side.
_NEARBY = 5


@click.command()
@click.argument("data", type=FILE)
@click.option("--column", "chosen", multiple=True, metavar="NAME", help="The series. Repeat it for several together.")
@click.option("--time", metavar="NAME", help="The column of times by which to report changes.")
@click.option("--sheet", metavar="NAME", help="The sheet of an Excel workbook, if several hold numbers.")
@MODEL
@click.option("--mean-length", type=MEAN_LENGTH, help="The prior mean length of a segment.  [default: half of all]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--plot", type=OUTPUT, help="Save a figure: .png, .svg or .pdf.")
def detect(
    data: Path,
    chosen: Sequence[str],
    time: str | None,
    sheet: str | None,
    model: Path | None,
    mean_length: float | None,
    as_json: bool,
    plot: Path | None,
) -> None:
    """Find the changes in DATA, a CSV, TSV, Excel, Parquet or JSON file with one row for each step."""
    refuse_overwriting([plot], filter(None, [data, model]))
    from quivers.changepoint import segment
    from quivers.changepoint.program import Outline
    from quivers.cli.times import as_written, check_order, find_time
    from quivers.data.containers import match_keys, to_column

    outline = Outline(model) if model else None
    table = _read(data, sheet, chosen)
    columns = {name: column for name, column in table.items() if column.values.ndim}
    names = [_column_named(name, columns, data) for name in chosen]
    observed = [need.name for need in outline.needs if need.observed] if outline else []
    if not names and len(matched := match_keys(observed, columns)) == len(observed):
        names = list(matched.values())
    time = _column_named(time, columns, data) if time else find_time(columns, names)
    if len(observed) <= 1:
        names = names or [_only_series(columns, time, data)]
    elif chosen:
        raise click.UsageError("The model observes several names, so it reads its columns by name, not by --column.")
    if time and (doubt := check_order(columns[time])):
        note(f"Warning: {printable(doubt)}")

    series = {name: to_column(name, columns[name]) for name in names}
    if outline is None:
        values: Any = series
    else:
        values = table | ({observed[0]: _together(series)} if len(observed) == 1 else {})
    result = segment(values, outline and outline.morphism, mean_length)
    count = len(result.probability)
    times = as_written(columns[time]) if time else None
    if times and len(times) != count:
        raise DataError(f"`{time}` has {len(times):,} values, but the series has {count:,}.")
    report = _report(result, names, time, times)
    with plain_warnings(), after_saving((plot, lambda path: result.plot(path, times, ", ".join(names)))):
        if as_json:
            echo_json(report)
        else:
            click.echo("\n".join(map(printable, _lines(report))))


def _read(file: Path, sheet: str | None, chosen: Sequence[str]) -> dict[str, Column]:
    """Of several sheets, the only one with the chosen columns, or else with numbers."""
    from quivers.data.containers import match_keys
    from quivers.data.read import read_tables

    tables = {each: {name: each.column(name) for name in each.names()} for each in read_tables(file, sheet)}
    likely = [
        table
        for table, columns in tables.items()
        # A faulty sheet may be the one that was meant, unless it has a single column, as notes do.
        if (
            match_keys(chosen, columns)
            if chosen
            else any(_is_series(x) or (x.fault and len(columns) > 1) for x in columns.values())
        )
    ]
    if len(likely) > 1:
        names = printable(" and in ".join(table.name for table in likely))
        raise DataError(f"The series could be in {names}.", hint="Choose with --sheet.")
    columns = tables[next(iter(likely or tables))]
    if columns and all(column.fault for column in columns.values()):
        raise next(column.fault for column in columns.values() if column.fault)
    return columns


def _column_named(name: str, columns: Mapping[str, Column], file: Path) -> str:
    from quivers.data.containers import match_keys
    from quivers.data.labels import show_some

    if found := match_keys([name], columns):
        return found[name]
    hint = printable(nearest(name, columns) or f"Its columns are {show_some(list(columns))}.")
    raise DataError(f"{file} has no column `{name}`.", hint=hint)


def _is_series(column: Column) -> bool:
    """A column that is mostly numbers counts, so that a stray word in it is reported rather than passed over."""
    from quivers.data.dates import is_date

    if column.values.dtype != object:
        return column.values.dtype.kind != "M" and bool((column.values == column.values).any())
    cells = [str(cell) for cell in column.values.ravel()[:200] if cell is not None]
    digits = [cell.strip("+-−$€£% ").replace(".", "").replace(",", "") for cell in cells if not is_date(cell)]
    return 2 * sum(map(str.isdigit, digits)) > len(cells)


def _only_series(columns: Mapping[str, Column], time: str | None, file: Path) -> str:
    from quivers.data.labels import show_some

    found = [name for name, column in columns.items() if name != time and (column.fault or _is_series(column))]
    if len(found) == 1:
        return found[0]
    if found:
        raise DataError(f"{file} has several columns of numbers: {show_some(found)}.", hint="Choose with --column.")
    hint = f"Its columns are {show_some(list(columns))}. Name the series with --column."
    raise DataError(f"{file} has no column of numbers{' besides the times' * bool(time)}.", hint=hint)


def _together(series: Mapping[str, Column]) -> Column:
    from dataclasses import replace

    from quivers.changepoint.default_model import read_series

    first, *others = series.values()
    return replace(first, values=read_series(series)) if others else first


def _report(
    result: Segmentation, names: Sequence[str], time: str | None, times: Sequence[str] | None
) -> dict[str, Any]:
    def when(index: int) -> str | None:
        return times[index] if times else None

    changes = [
        {"index": at, "time": when(at), "probability": result.probability_near(at, _NEARBY)}
        for at in result.changepoints
    ]
    segments = [
        {"start": each.start, "stop": each.stop, "from": when(each.start), "to": when(each.stop - 1)}
        | {"parameters": {name: mean.tolist() for name, mean in each.parameters.items()}}
        for each in result.segments
    ]
    summary = {"columns": names, "time": time, "length": len(result.probability), "changepoints": result.changepoints}
    return summary | {"changes": changes, "segments": segments}


def _lines(report: Mapping[str, Any]) -> list[str]:
    changes, segments, by_time = report["changes"], report["segments"], report["time"] is not None
    found = f"{len(changes) or 'No'} change{'s' * (len(changes) != 1)}"
    lines = [f"{found} in {', '.join(report['columns'])} ({report['length']:,} value{'s' * (report['length'] != 1)})."]
    for change in changes:
        place = change["time"] if by_time else f"row {change['index']} (counting from 0)"
        lines.append(f"  {place}: probability {change['probability']:.2f} within {_NEARBY} steps")
    rows = [["from", "to", "values", *segments[0]["parameters"]]]
    for each in segments:
        ends = (each["from"], each["to"]) if by_time else (each["start"], each["stop"] - 1)
        rows.append([*map(str, ends), f"{each['stop'] - each['start']:,}", *map(_number, each["parameters"].values())])
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return [*lines, "", *("  ".join(map(str.rjust, row, widths)) for row in rows)]


def _number(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_number, value))}]"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"
