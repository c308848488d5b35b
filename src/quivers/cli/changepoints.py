"""`quivers detect` finds the changes in a column of a file, and `quivers watch` raises alarms on standard input."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quivers.cli.common import (
    FILE,
    PICTURE,
    after_saving,
    aligned,
    echo_json,
    note,
    plain_warnings,
    printing,
    refuse_overwriting,
)
from quivers.errors import DataError, QuiversError
from quivers.util import printable

if TYPE_CHECKING:
    from quivers.changepoint import Alarm, OnlineDetector, Segmentation

_SEGMENT_MODEL = click.option(
    "--model", type=FILE, help="A .qvr program for one segment.  [default: a robust level or line]"
)
_MEAN_LENGTH = click.FloatRange(1, min_open=True)
# A change's probability counts changes this many steps to either side.
_NEARBY = 5
_READ_BYTES, _LONGEST_LINE = 2**16, 2**20
_MISSING = ("na", "n/a", "nan", "null")


@click.command()
@click.argument("data", type=FILE)
@click.option("--column", "chosen", multiple=True, metavar="NAME", help="The series. Repeat it for several together.")
@click.option("--time", metavar="NAME", help="The column of times by which to report changes.")
@click.option("--sheet", metavar="NAME", help="The sheet of an Excel workbook, if several hold numbers.")
@_SEGMENT_MODEL
@click.option("--mean-length", type=_MEAN_LENGTH, help="The prior mean length of a segment.  [default: half of all]")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
@click.option("--plot", type=PICTURE, help="Save a figure: .png, .svg or .pdf.")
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
    from quivers.cli.series import choose_series

    outline = Outline(model) if model else None
    series = choose_series(data, sheet, chosen, time, outline.needs if outline else None)
    result = segment(series.values, outline and outline.morphism, mean_length)
    names, times, count = series.names, series.times, len(result.probability)
    if times and len(times) != count:
        raise DataError(f"`{series.time}` has {len(times):,} values, but the series has {count:,}.")
    report = _report(result, names, series.time, times)
    with plain_warnings(), after_saving((plot, lambda path: result.plot(path, times, ", ".join(names)))):
        if as_json:
            echo_json(report)
        else:
            click.echo("\n".join(map(printable, _lines(report))))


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
    return [*lines, "", *aligned(rows, str.rjust)]


def _number(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_number, value))}]"
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e15 else f"{value:.4g}"


@click.command()
@_SEGMENT_MODEL
@click.option("--mean-length", type=_MEAN_LENGTH, help="The prior mean length of a segment.  [default: 1000]")
@click.option("--threshold", type=float, help="How probable a change must be for an alarm.  [default: 0.95]")
@click.option("--state", type=click.Path(dir_okay=False, path_type=Path), help="Resume from this file, and keep it.")
def watch(model: Path | None, mean_length: float | None, threshold: float | None, state: Path | None) -> None:
    """Read one value a line from standard input, and print each alarm at once as a line of JSON.

    A line is a number, or a JSON list or object for several. NA or null is a missing value.
    """
    from quivers.changepoint import OnlineDetector

    if sys.stdin is None:
        raise QuiversError("Standard input is closed, so there are no values to watch.")
    if state and os.path.exists(state):
        detector = OnlineDetector.load(state, model, mean_length)
    else:
        detector = OnlineDetector(model, mean_length)
    if threshold is not None:
        detector.threshold = threshold
    if state:
        detector.save(state)  # A path that cannot be written must fail now, not after a day of values.
    first = detector.position
    for lines in _batches(sys.stdin.buffer):
        # Alarms come before the state that is past them, so that a crash can repeat one but cannot lose one.
        with _uninterrupted():
            for alarm in _feed(detector, lines, first):
                with printing():
                    echo_json(alarm._asdict() | {"line": alarm.detected_at - first + 1}, indent=None)
            if state:
                detector.save(state)


def _batches(stream: Any) -> Iterator[list[str]]:
    """The whole lines that have arrived, without waiting for more."""
    rest = b""
    while chunk := stream.read1(_READ_BYTES):
        *lines, rest = (rest + chunk).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            rest = b"\xff" + rest[:80]  # Bounded, and sure to count as malformed.
        if lines:
            yield [line.decode("utf-8-sig", "replace") for line in lines]
    if rest.strip():
        yield [rest.decode("utf-8-sig", "replace")]


def _feed(detector: OnlineDetector, lines: Sequence[str], first: int) -> Iterator[Alarm]:
    # A failed `run` changes nothing, so plain numbers can be tried all at once.
    with contextlib.suppress(ValueError, QuiversError):
        yield from detector.run([*map(float, lines)]).alarms
        return
    for line in lines:
        try:
            if line.strip().lower() in _MISSING:
                detector.skip()
            elif alarm := detector.update(_value(line)).alarm:
                yield alarm
        except DataError as error:
            # A JSON object's names could otherwise steer the terminal.
            cause = printable(error.message)
            note(f"Line {detector.position - first + 1} counts as missing. {cause}")
            detector.skip()


def _value(line: str) -> Any:
    try:
        return json.loads(line) if line.lstrip().startswith(("[", "{")) else float(line)
    except (ValueError, RecursionError):
        raise DataError(f"{line.strip()[:60]!r} is not a number, or a JSON list or object.") from None


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold back a request to stop until the values in hand are reported and saved."""
    received: list[int] = []
    stops = (signal.SIGINT, signal.SIGTERM)
    handlers = [signal.signal(stop, lambda number, _: received.append(number)) for stop in stops]
    try:
        yield
    finally:
        for stop, handler in zip(stops, handlers, strict=True):
            signal.signal(stop, handler)
    if received:
        signal.raise_signal(received[0])
