"""`quivers watch`: raise alarms on values from standard input."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from quivers.cli.common import echo_json, note, printing
from quivers.cli.detect import MEAN_LENGTH, MODEL
from quivers.errors import DataError, QuiversError
from quivers.util import printable

if TYPE_CHECKING:
    from quivers.changepoint import Alarm, OnlineDetector

_READ_BYTES, _LONGEST_LINE = 2**16, 2**20
_MISSING = ("na", "n/a", "nan", "null")


@click.command()
@MODEL
@click.option("--mean-length", type=MEAN_LENGTH, help="The prior mean length of a segment.  [default: 1000]")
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
