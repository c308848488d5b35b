"""`quivers detect` finds the changes in a file, and `quivers watch` raises alarms on standard input."""

from __future__ import annotations

import math
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quivers.cli.common import (
    FILE,
    FORMAT,
    PICTURE,
    after_saving,
    aligned,
    echo_json,
    echo_table,
    note,
    plain_warnings,
    printing,
    refuse_overwriting,
    warn,
)
from quivers.cli.lines import LineReader, batches
from quivers.errors import QuiversError
from quivers.util import printable, uninterrupted

if TYPE_CHECKING:
    from quivers.changepoint import Report
    from quivers.changepoint.reports import Series

_SEGMENT_MODEL = click.option(
    "--model", type=FILE, help="A .qvr program for one segment.  [default: one that learns the noise]"
)
_MEAN_LENGTH = click.FloatRange(1, min_open=True)
# A change's probability counts changes this many steps to either side.
_NEARBY = 5
_TIME = click.option(
    "--time", metavar="NAME", help="The column of times.  [default: one of dates, or named like a time]"
)
_SEASON = click.option("--season", metavar="PERIODS", help="Such as 1d,1w, or 24 steps, or none.  [default: found]")
_COLUMN = click.option("--column", "columns", multiple=True, metavar="NAME", help="The series. Repeat it for several.")
_EACH = click.option("--each", is_flag=True, help="Take each column of numbers as a series of its own.")
_BY = click.option("--by", multiple=True, metavar="NAME", help="A column whose values tell many series apart.")
_LABEL = click.option("--label", metavar="NAME", help="A column to quote with each change, such as the commit.")
_MIN_CHANGE = click.option("--min-change", metavar="SIZE", help="Leave out smaller changes: 2%, or a size such as 0.5.")
_MIN_LENGTH = click.option(
    "--min-length", default=1, type=click.IntRange(1), help="Leave out changes that last fewer values."
)
# The exit status for a change that `--fail-on` forbids.
CHANGED = 4
_FAIL_ON = click.option(
    "--fail-on", type=click.Choice(["increase", "decrease", "any"]), help=f"Exit with {CHANGED} after such a change."
)


@click.command()
@click.argument("data", type=FILE)
@_COLUMN
@_EACH
@_BY
@_TIME
@_SEASON
@_LABEL
@_MIN_CHANGE
@_MIN_LENGTH
@click.option(
    "--fdr",
    default=0.05,
    type=click.FloatRange(0, 1, min_open=True),
    show_default=True,
    help="The false discovery rate of many series.",
)
@_FAIL_ON
@click.option("--sheet", metavar="NAME", help="The sheet of an Excel workbook, if several hold numbers.")
@_SEGMENT_MODEL
@click.option("--mean-length", type=_MEAN_LENGTH, help="The prior mean length of a segment.  [default: half of all]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@FORMAT
@click.option("--plot", type=PICTURE, help="Save a figure: .png, .svg or .pdf.")
def detect(
    data: Path,
    mean_length: float | None,
    fail_on: str | None,
    as_json: bool,
    form: str | None,
    plot: Path | None,
    **options: Any,
) -> None:
    """Find the changes in DATA, a CSV, TSV, Excel, Parquet or JSON file with one row for each step."""
    refuse_overwriting([plot], filter(None, [data, options["model"]]))
    if as_json and form:
        raise click.UsageError("Choose one of --json and --format.")
    from quivers import changepoint

    is_many = options["each"] or bool(options["by"])
    with plain_warnings():
        report = changepoint.detect(data, hazard=mean_length, **options)
        summaries = {name: _summary(series, report) for name, series in report.series.items()}
        with after_saving((plot, report.plot)):
            if as_json:
                whole = {"series": summaries, "skipped": report.skipped} if is_many else next(iter(summaries.values()))
                echo_json(whole | {"effects": report.effects, "trends": report.trends})
            elif form not in (None, "text"):
                echo_table(report, form)
            elif is_many:
                changes, changed = (
                    len({(x["series"], x["index"]) for x in report.effects}),
                    len({x["series"] for x in report.effects}),
                )
                where = f"{changed:,} of {len(summaries):,}" if changed else f"{len(summaries):,}"
                click.echo(f"{_changes(changes)} in {where} series, at a false discovery rate of {options['fdr']:g}.")
                if report.effects:
                    click.echo(f"\n{report.table()}")
            else:
                click.echo("\n".join(map(printable, _lines(next(iter(summaries.values())), report.effects))))
            if not as_json and form in (None, "text") and (remarks := report.remarks()):
                click.echo("\n".join(["", *remarks]))
    if as_json or form in (None, "text"):
        for warning in report.warnings:
            warn(printable(warning))
    if fail_on and report.fails(fail_on):
        raise click.exceptions.Exit(CHANGED)


def _summary(series: Series, report: Report) -> dict[str, Any]:
    """The changes that are reported, and all the segments."""

    def when(index: int) -> str | None:
        return series.when(index)["time"]

    found = {row["index"]: row["probability"] for row in report.effects if row["series"] == series.name}
    changes = [{"index": at, "time": when(at), "probability": found[at]} for at in sorted(found)]
    segments = [
        {"start": start, "stop": stop, "from": when(start), "to": when(stop - 1)}
        | {"parameters": {name: mean.tolist() for name, mean in each.parameters.items()}}
        for each in series.segmentation.segments
        if (start := series.index(each.start)) < (stop := series.index(each.stop))
    ]
    summary = {
        "columns": series.columns,
        "time": series.timeline and series.timeline.name,
        "length": len(series.places),
        "seasons": series.seasons,
    }
    return summary | {"changepoints": sorted(found), "changes": changes, "segments": segments}


def _changes(count: int) -> str:
    return f"{count or 'No'} change{'s' * (count != 1)}"


def _sentence(effect: Mapping[str, Any]) -> str:
    verb = {"increase": "rose", "decrease": "fell"}.get(effect["direction"], "went")
    subject = f"{effect['column']}" if effect["what"] == "level" else f"the {effect['what']} of {effect['column']}"
    if part := effect.get("part"):
        start = f"{part['delay']:g} steps later" if part["delay"] else "here"
        subject = f"for {part['count']} of every {part['period']:.5g} steps, starting {start}, {effect['column']}"
    before, after, change, lower, upper = (
        _number(effect[name]) for name in ("before", "after", "change", "lower", "upper")
    )
    if not math.isfinite(effect["upper"] - effect["lower"]):
        seen = f"{verb} from {before} to {after}" if math.isfinite(effect["change"]) else "changed"
        return f"{subject} {seen}: the size is unknown, since one side has too few values"
    percent = f" ({effect['percent']:+.1f}%)" * (abs(effect["percent"]) < 1e4)
    return f"{subject} {verb} from {before} to {after}{percent}: change {change}, 95% interval {lower} to {upper}"


def _lines(report: Mapping[str, Any], effects: Sequence[Mapping[str, Any]]) -> list[str]:
    changes, segments, by_time = report["changes"], report["segments"], report["time"] is not None
    found = _changes(len(changes))
    lines = [f"{found} in {', '.join(report['columns'])} ({report['length']:,} value{'s' * (report['length'] != 1)})."]
    for change in changes:
        place = change["time"] if by_time else f"row {change['index']} (counting from 0)"
        own = [effect for effect in effects if effect["index"] == change["index"]]
        label = f" ({own[0]['label']})" if own[0]["label"] else ""
        lines.append(f"  {place}{label}: probability {change['probability']:.2f} within {_NEARBY} steps")
        lines += [f"    {_sentence(effect)}" for effect in own]
    rows = [["from", "to", "values", *segments[0]["parameters"]]]
    for each in segments:
        ends = (each["from"], each["to"]) if by_time else (each["start"], each["stop"] - 1)
        rows.append([*map(str, ends), f"{each['stop'] - each['start']:,}", *map(_number, each["parameters"].values())])
    return [*lines, "", *aligned(rows, str.rjust)]


def _number(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_number, value))}]"
    if not math.isfinite(value):
        return "-"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"


@click.command()
@_COLUMN
@_EACH
@_BY
@_TIME
@_SEASON
@_LABEL
@_MIN_CHANGE
@_MIN_LENGTH
@_FAIL_ON
@_SEGMENT_MODEL
@click.option("--mean-length", type=_MEAN_LENGTH, help="The prior mean length of a segment.  [default: 1000]")
@click.option("--threshold", type=float, help="How probable a change must be for an alarm.  [default: 0.95]")
@click.option("--state", type=click.Path(dir_okay=False, path_type=Path), help="Resume from this file, and keep it.")
def watch(mean_length: float | None, fail_on: str | None, **options: Any) -> None:
    """Read one record a line from standard input, and print each alarm at once as a line of JSON.

    A line is a number, a JSON list or object, name=value pairs, or a row below a header. NA or null is a missing value.
    """
    from quivers.changepoint import Monitor

    if sys.stdin is None:
        raise QuiversError("Standard input is closed, so there are no values to watch.")
    monitor, state, count = Monitor(hazard=mean_length, **options), options["state"], 0
    if state:
        monitor.save()  # A path that cannot be written must fail now, not after a day of values.
    texts = [name for name in (*options["by"], options["label"]) if name]
    reader = LineReader(monitor.header, texts, [name for name in (options["time"], *options["columns"]) if name])
    for lines in batches(sys.stdin.buffer):
        # Alarms come before the state that is past them, so that a crash can repeat one but cannot lose one.
        with uninterrupted((signal.SIGINT, signal.SIGTERM)):  # Until the values in hand are reported and saved.
            faults: list[tuple[int, str]] = []
            records, monitor.header = dict(reader.records(enumerate(lines, count + 1), faults)), reader.header
            _announce(partial(monitor.run, list(records.values())), list(records), faults)
            count += len(lines)
            if state:
                monitor.save()
    if not state:
        _announce(monitor.finish, [count], [])
    if monitor.has_refused_all:
        raise QuiversError("No record could be watched.", hint="Check the names given to --by, --column and --time.")
    if fail_on and monitor.fails(fail_on):
        raise click.exceptions.Exit(CHANGED)


def _announce(run: Callable[..., list[dict[str, Any]]], lines: Sequence[int], faults: list[tuple[int, str]]) -> None:
    """Print the faults and the alarms of the records on these lines."""
    try:
        alarms = run(lambda row, fault: faults.append((lines[row], fault)))
    finally:
        for line, fault in sorted(faults):
            note(printable(f"Line {line} {fault}"))  # A JSON object's names could otherwise steer the terminal.
    for alarm in alarms:
        line = lines[alarm.pop("row")]
        with printing():
            echo_json({key: each for key, each in alarm.items() if each is not None} | {"line": line}, indent=None)
