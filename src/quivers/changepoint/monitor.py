"""`Monitor` follows streams of records that have times, keys and labels, and keeps all their states in one file."""

from __future__ import annotations

import bisect
import json
import math
import os
import sqlite3
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import date
from os import PathLike
from typing import Any, NamedTuple

import numpy as np

from quivers.changepoint import findings, times
from quivers.changepoint import state as states
from quivers.changepoint.default_online import DefaultStream
from quivers.changepoint.effects import Effect
from quivers.changepoint.online import Alarm, OnlineDetector
from quivers.changepoint.program import ProgramModel
from quivers.changepoint.segments import rows_from_start
from quivers.changepoint.series import periods_by, read_periods, refuse_for_programs
from quivers.data.containers import Column, find_key, is_frame, is_instance
from quivers.data.labels import show, show_some
from quivers.dsl.loader import as_morphism
from quivers.errors import DataError, QuiversError
from quivers.util import printable

# The step is learnt from this many different times, or from this many records if those do not come.
_FIRST_TIMES, _MOST_WAITING = 8, 256
# The times and labels of at least this many last records are kept.
_MARKS = 1024
# After this many late records in a row, it is the clock that was wrong.
_MOST_LATE = 8
# A program takes a gap as at most this many missing values.
_LONGEST_GAP = 1000
# A change that is too small to tell is measured again for this many steps.
_LONGEST_WITHHELD = 900
_SQLITE = b"SQLite format 3\0"
_KEYED_FORMAT = "quivers keyed streams"

Complain = Callable[[int, str], None]


@dataclass(frozen=True)
class _Options:
    model: Any
    hazard: Any
    threshold: float | None
    season: Any
    time: str | None
    label: str | None
    by: Sequence[str]
    columns: Sequence[str]
    least: findings.LeastChange


class _Mark(NamedTuple):
    """A record's place in the detector, which counts a program's gaps, and among the records. `line` is its data."""

    place: int
    number: int
    time: Any
    label: Any
    line: list[float] | None


@dataclass
class _Progress:
    """All that a stream keeps beside its detector, as plain data."""

    count: int = 0
    is_settled: bool = False
    # The first records, from which the rest is settled.
    waiting: list[Any] = field(default_factory=list)
    time: str | None = None
    columns: list[str] = field(default_factory=list)
    season: Any = None
    clock: times.Clock | None = None
    form: str = ""
    # The last time as it came, the clock's furthest position, and how many records since have been late.
    last: Any = None
    position: float = -1.0
    late: int = 0
    marks: list[_Mark] = field(default_factory=list)
    last_change: int = 0
    # The last alarm, while it is too small to tell: its change, its probability, and for each column that it touched
    # the column and where its earlier segment began.
    withheld: list[Any] | None = None


class _Stream:
    def __init__(self, options: _Options, saved: Any = None, source: str = "") -> None:
        self._options, self.detector = options, OnlineDetector(options.model, options.hazard)
        self._now = _Progress(season=options.season)
        if saved is not None:
            self.detector.load_state_dict(saved, source)
            self._now = now = _Progress(**saved.get("records", {"count": self.detector.position}))
            now.clock = times.Clock(**saved["records"]["clock"]) if now.clock else None
            now.marks = [_Mark(*mark) for mark in now.marks]
            if options.season not in (None, now.season) or (options.time and now.time not in (None, options.time)):
                hint = "Pass those that it was saved with, or start afresh with a new state."
                raise QuiversError(f"{source} was made for another season or time.", hint=hint)
        if options.threshold is not None:
            self.detector.threshold = options.threshold

    def state_dict(self, header: Any) -> dict[str, Any]:
        records = vars(self._now) | {"clock": self._now.clock and asdict(self._now.clock)}
        return states.with_parts(self.detector.state_dict(), records=records, header=header)

    def feed(self, records: list[tuple[int, Any]], complain: Complain, is_last: bool = False) -> list[dict[str, Any]]:
        """Each record comes with its row in the batch. None is a missing one."""
        now, done, settled_at = self._now, 0, -1
        while not now.is_settled and (done < len(records) or (is_last and now.waiting)):
            row, record = records[done] if done < len(records) else (-1, None)
            now.waiting += [record] * (done < len(records))
            done += 1
            if self._settle(is_forced=row < 0):
                held = [(-1, each) for each in now.waiting[: max(len(now.waiting) - min(done, len(records)), 0)]]
                records, now.waiting, settled_at = [*held, *records[max(done - len(now.waiting), 0) :]], [], row
        if not now.is_settled:
            return []

        def tell(row: int, fault: str) -> None:
            """A record that was held over from an earlier batch has no row in this one."""
            complain(*((row, fault) if row >= 0 else (settled_at, f"comes after one that {fault}")))

        return [alarm | {"row": max(alarm["row"], settled_at)} for alarm in self._take(records, tell)]

    def _take(self, records: list[tuple[int, Any]], complain: Complain) -> list[dict[str, Any]]:
        now = self._now
        rows, values, steps, marks = [], [], [], []
        for (row, record), moment in zip(records, self._moments([record for _, record in records]), strict=True):
            value, step, time, label = record, 1.0, None, None
            try:
                if isinstance(record, dict):
                    time, label = record.get(now.time), record.get(find_key(self._options.label or "", record))
                    value = self._value(record)
                    step = self._tick(time, moment, row, complain) if now.clock else 1.0
            except DataError as error:
                complain(row, f"counts as missing. {error.message}")
                value = None
            # Where there is a clock, the next time says how long nothing was known.
            steps.append(0.0 if value is None and now.clock and not isinstance(record, dict) else step)
            rows.append(row)
            values.append(value)
            marks.append((time, label))
        is_plain = self._options.model is None or not any(isinstance(value, dict | list) for value in values)
        if is_plain and not self._options.least.size:
            # A failed `run` changes nothing, so all can be tried at once.
            with suppress(QuiversError):
                if self._options.model is None or None not in values:
                    return self._advance(rows, values, steps, marks)
        alarms = []
        for row, value, step, mark in zip(rows, values, steps, marks, strict=True):
            try:
                alarms += self._advance([row], [value], [step], [mark])
            except DataError as error:
                complain(row, f"counts as missing. {error.message}")
                alarms += self._advance([row], [None], [step if self._options.model is None else 1.0], [mark])
        return alarms

    def _settle(self, is_forced: bool) -> bool:
        """Choose the time, its step and the columns, if the first records can tell them yet."""
        now, options = self._now, self._options
        records = [each for each in now.waiting if isinstance(each, dict)]
        if not records:
            if options.time or any(isinstance(period, str) for period in now.season or ()):
                if len(now.waiting) < _FIRST_TIMES and not is_forced:
                    return False
                raise QuiversError("The records have no times.", hint="Give JSON objects, or CSV with a header.")
            if now.waiting[-1] is None:
                now.waiting.pop()
                self._advance([0], [None], [1.0], [(None, None)])
                return False
        fields = {name: [each[name] for each in records if each.get(name) is not None] for r in records for name in r}
        taken = {find_key(name, fields) for name in (*options.by, *options.columns)}
        free = {name: Column(name, times.cells_of(x)) for name, x in fields.items() if x and name not in taken}
        time = find_key(options.time, fields) if options.time else times.find_time(free) if len(fields) > 1 else None
        if time or options.time:
            is_enough = len({*map(str, fields.get(time or "", ()))}) >= _FIRST_TIMES
            if not (is_enough or is_forced or len(now.waiting) >= (_MOST_WAITING if time else _FIRST_TIMES)):
                return False
            time = time or times.column_named(options.time or "", fields, "The stream")
            readable = [each for each in fields[time] if times.best_reading(times.cells_of([each]))]
            if moments := times.best_reading(times.cells_of(readable)):
                now.clock, now.form = times.Clock.fitted_to(moments), moments.form
        others = {time, find_key(options.label or "", fields), *taken}
        now.time, now.columns = time, [times.column_named(name, fields, "The stream") for name in options.columns]
        now.columns = now.columns or [
            name
            for name, x in fields.items()
            if name not in others
            and (not x or any(isinstance(each, int | float | list) for each in x))
            and not times.is_stamp(name, times.cells_of(x))
        ]
        if options.model is None and not self.detector._stream:
            old, season = self.detector, periods_by(now.clock, now.season)
            self.detector = OnlineDetector(None, options.hazard, threshold=old.threshold, season=season)
            for _ in range(old.position):
                self.detector.skip()
        now.is_settled = True
        return True

    def _value(self, record: dict[str, Any]) -> Any:
        now = self._now
        if self._options.model is not None:
            chosen = [record.get(name) for name in now.columns]
            needs = self.detector._outline.needs if self.detector._outline else []
            observed = [need.name for need in needs if need.observed]
            is_unnamed = len(needs) == 1 and not find_key(observed[0], record)
            if len(observed) == 1 and chosen and (self._options.columns or is_unnamed):
                return record | {observed[0]: chosen if len(chosen) > 1 else chosen[0]}
            return record
        if not now.columns:
            taken = (now.time, self._options.label, *self._options.by)
            rest = {name: each for name, each in record.items() if name not in taken}
            now.columns = [name for name, each in rest.items() if isinstance(each, float | int)]
            if not now.columns:
                return rest  # The detector says what is wrong with it.
        if not any(name in record for name in now.columns):
            raise DataError(f"It has none of the series {show_some(now.columns)}.")
        # An older state may have modelled the time too. That column now stays missing.
        stream = self.detector._stream
        names = (stream.columns.keys if isinstance(stream, DefaultStream) else None) or now.columns
        return {name: record.get(name) if name in now.columns else None for name in names}

    def _moments(self, records: list[Any]) -> list[tuple[float, str] | None]:
        """Each record's position on the clock and the format of its time, where a batch's can be read at once."""
        cells = [each.get(self._now.time) if isinstance(each, dict) else None for each in records]
        if self._now.clock and (found := self._read(cells, strict=True)):
            return [(position, self._now.form) for position in found[0]]
        return [None] * len(records)

    def _read(self, cells: list[Any], strict: bool = False) -> tuple[list[float], str] | None:
        now = self._now
        assert now.clock
        found = [each for each in times.readings(times.cells_of(cells)) if each.dated or not now.clock.dated]
        if not now.clock.dated:
            numbers = times.cells_of(cells)
            found = [times.Moments(numbers, 0 * numbers, False)] if found and numbers.dtype != object else []
        best = next((each for each in found if each.form == now.form), None if strict or not found else found[0])
        return best and (now.clock.positions(best, self._options.model is None).tolist(), best.form)

    def _tick(self, time: Any, moment: tuple[float, str] | None, row: int, complain: Complain) -> float:
        """The steps since the last record."""
        now = self._now
        if moment is None or moment[1] != now.form:
            if not (found := self._read([time])) or abs(found[0][0]) > 1e14:
                raise times.unreadable(time)
            moment = found[0][0], found[1]
        position, now.form = moment
        step, last, now.last = position - now.position, now.last, time
        if step < 0 and now.clock:
            pair = next(times.readings(times.cells_of([last, time])), None)
            # Either the time has not gone back at all, or it is the hour that daylight saving repeats.
            is_saving = pair and not now.late and (pair.values[1] >= pair.values[0] or times.clocks_went_back(pair)[0])
            if not is_saving:
                now.late += 1
                if now.late == 1:
                    complain(row, f"goes back from {show(last)} to {show(time)}, and is taken in the order it came.")
            if now.late < _MOST_LATE:
                return 0.0
        now.position, now.late = position, 0
        return min(step, 1e14) if step >= 0 else 1.0

    def _advance(
        self, rows: list[int], values: list[Any], steps: list[float], marks: list[Any]
    ) -> list[dict[str, Any]]:
        now, detector, is_default = self._now, self.detector, self._options.model is None
        if not values:
            return []
        if not is_default and now.clock:
            if len(values) > 1:
                raise DataError("A program takes its gaps one by one.")
            for _ in range(min(round(steps[0]), _LONGEST_GAP) - 1):
                detector.skip()
        first, found = detector.position, []
        if len(values) > 1:
            run = detector.run(_as_table(values), steps if is_default and now.clock else None)
            found = list(zip(run.alarms, run.changes, strict=True))
        elif values[0] is None and not (is_default and isinstance(detector._stream, DefaultStream)):
            detector.skip()
        else:
            stream = detector._stream
            blank = [math.nan] * stream.columns.count if isinstance(stream, DefaultStream) else None
            value = blank if values[0] is None else values[0]
            alarm = detector.update(value, steps[0] if is_default and now.clock else None).alarm
            found = [(alarm, detector.last_change)] if alarm and detector.last_change else []
        model = getattr(detector._stream, "model", None)
        for at, (value, (time, label)) in enumerate(zip(values, marks, strict=True)):
            line = model.line(value)[0].tolist() if model and value is not None else None
            if time is not None or label is not None or line or (now.marks and not is_default):
                now.marks.append(_Mark(first + at, now.count + at, time, label, line))
        now.count += len(values)
        alarms = []
        for alarm, change in found:
            start, now.last_change = now.last_change, alarm.changepoint
            effects = self._program_effects(model, start, alarm) if model else change.effects
            starts = [[each.column, start if model else alarm.changepoint - each.before.count] for each in effects]
            now.withheld = [alarm.changepoint, alarm.probability, starts]
            alarms += self._tell(alarm, effects, rows[alarm.detected_at - first])
        if now.withheld and not found:
            alarms += self._tell(*self._measure_again(now.withheld), rows[-1])
        self._forget()
        return alarms

    def _measure_again(self, withheld: list[Any]) -> tuple[Alarm, Sequence[Effect]]:
        """An alarm's first few values may understate its change, and a trend adds to it."""
        (index, probability, starts), stream = withheld, self.detector._stream
        alarm = Alarm(index, probability, self.detector.position - 1)
        age, effects = alarm.detected_at - index, list[Effect]()
        if age > _LONGEST_WITHHELD:
            self._now.withheld = None
        elif stream and age % (1 + age // 16) == 0:
            if isinstance(stream, DefaultStream):
                effects = [stream.effect(column, probability, start, index) for column, start in starts]
            elif isinstance(stream.model, ProgramModel):
                effects = self._program_effects(stream.model, starts[0][1], alarm)
        return alarm, effects

    def _mark(self, place: int) -> _Mark:
        """That of the first record from a place on."""
        marks = self._now.marks
        at = bisect.bisect_left(marks, place, key=lambda mark: mark.place)
        is_known = at < len(marks) and (marks[at].place == place or (at and self._options.model is not None))
        return marks[at] if is_known else _Mark(place, place, None, None, None)

    def _program_effects(self, model: ProgramModel, start: int, alarm: Alarm) -> list[Effect]:
        start = max(start, alarm.detected_at - _MARKS + 1, 0)
        table = np.full((alarm.detected_at + 1 - start, model.width), np.nan)
        for mark in (mark for mark in self._now.marks if mark.line and start <= mark.place <= alarm.detected_at):
            table[mark.place - start] = mark.line
        sides = np.split(rows_from_start(model, table), [min(max(alarm.changepoint - start, 1), len(table) - 1)])
        return findings.program_effects(model, *sides)

    def _tell(self, alarm: Alarm, effects: Sequence[Effect], row: int) -> list[dict[str, Any]]:
        """The alarm as plain data, if any of its effects is large enough."""
        if not (large := [findings.describe(each) for each in effects if self._options.least.is_met_by(each)]):
            return []
        self._now.withheld, change, detected = None, self._mark(alarm.changepoint), self._mark(alarm.detected_at)
        told = {
            "changepoint": change.number,
            "probability": alarm.probability,
            "detected_at": detected.number,
            "time": change.time,
            "detected_time": detected.time,
            "label": change.label,
            "effects": large,
        }
        return [told | {"row": row}]

    def _forget(self) -> None:
        """Of the older records, keep those at which the current segment may have begun."""
        marks = self._now.marks
        if len(marks) > 2 * _MARKS:
            starts = set((self.detector.position - self.detector.run_lengths()[0][-_MARKS // 2 :]).tolist())
            self._now.marks = [*(mark for mark in marks[:-_MARKS] if mark.place in starts), *marks[-_MARKS:]]


def _as_table(values: list[Any]) -> Any:
    """Records as the columns that `run` takes, if they are all of one kind."""
    given = [value for value in values if value is not None]
    if given and all(isinstance(value, dict) and value.keys() == given[0].keys() for value in given):
        table = {name: [value and value[name] for value in values] for name in given[0]}
        if all(isinstance(x, float | int | None) for column in table.values() for x in column):
            return table
    elif given and all(isinstance(value, float | int) for value in given):
        return values
    raise DataError("The records differ.")


class Monitor:
    """Raises alarms on records as they arrive: numbers, lists, or dicts with a time, a key and a label.

    Each value of the fields `by` is a stream of its own. `state` is a file to resume from, which `save` keeps.
    """

    def __init__(
        self,
        model: Any = None,
        hazard: Any = None,
        *,
        time: str | None = None,
        by: str | Sequence[str] = (),
        label: str | None = None,
        columns: str | Sequence[str] = (),
        season: Any = None,
        threshold: float | None = None,
        min_change: float | str | None = None,
        state: str | PathLike[str] | None = None,
    ) -> None:
        season, least = times.read_season(season), findings.LeastChange.of(min_change)
        read_periods([period for period in season or () if not isinstance(period, str)])
        if model is not None:
            model = as_morphism(model)
            refuse_for_programs(season=season)
        by, columns = ([names] if isinstance(names, str) else list(names) for names in (by, columns))
        self._options = _Options(model, hazard, threshold, season, time, label, by, columns, least)
        self._path, self._streams, self._touched = state, dict[str, _Stream](), set[str]()
        # The names of the fields of lines of CSV, which a restart must know.
        self.header: list[str] | None = None
        blank, exists = _Stream(self._options), state is not None and os.path.exists(state)
        if state and exists and os.path.getsize(state) and _is_keyed(state) != bool(by):
            kind = "one stream, so it cannot have keys" if by else "keyed streams, so it needs their key"
            raise QuiversError(f"{state} holds {kind}.", hint="Pass the same --by as before, or a new state.")
        if not by:
            saved = states.read(state) if state and exists else None
            self._streams[""] = _Stream(self._options, saved, str(state)) if exists else blank
            self.header = saved and saved.get("header")
        elif state:
            self._open_keyed()

    @contextmanager
    def _database(self) -> Iterator[sqlite3.Connection]:
        """One transaction, which is written whole or not at all."""
        try:
            with closing(sqlite3.connect(os.path.abspath(self._path or ""))) as connection, connection:
                connection.execute("BEGIN")
                yield connection
        except (sqlite3.Error, ValueError, KeyError) as error:
            raise QuiversError(f"Cannot use {self._path} as the state of keyed streams: {error}.") from None

    def _open_keyed(self) -> None:
        with self._database() as database:
            if not database.execute("SELECT name FROM sqlite_master").fetchone():
                database.execute("CREATE TABLE settings (value TEXT)")
                database.execute("CREATE TABLE streams (key TEXT PRIMARY KEY, state TEXT)")
                database.execute("INSERT INTO settings VALUES (?)", [self._settings()])
            saved = json.loads(database.execute("SELECT value FROM settings").fetchone()[0])
            first = database.execute("SELECT key FROM streams LIMIT 1").fetchone()
            if saved["format"] != _KEYED_FORMAT or saved["version"] > states.VERSION:
                raise QuiversError(f"{self._path} is not in a format that this Quivers reads.", hint="Upgrade Quivers.")
            if saved["by"] != self._options.by:
                raise QuiversError(f"{self._path} holds streams by {show_some(saved['by'])}.")
            self.header = saved["header"]
        if first:
            self._stream(first[0])  # Another model or hazard must fail now.

    def _settings(self) -> str:
        settings = {"format": _KEYED_FORMAT, "version": states.VERSION, "by": self._options.by, "header": self.header}
        return json.dumps(settings)

    def _stream(self, key: str) -> _Stream:
        """A saved stream is read when its first record comes."""
        if key not in self._streams:
            saved = None
            if self._path:
                with self._database() as database:
                    found = database.execute("SELECT state FROM streams WHERE key = ?", [key]).fetchone()
                    saved = found and json.loads(found[0])
            self._streams[key] = _Stream(self._options, saved, str(self._path))
        return self._streams[key]

    def save(self) -> None:
        """Of keyed streams, only those that have had records since the last time are written."""
        if self._path is None:
            raise QuiversError("The monitor has no file.", hint="Pass its path as `state`.")
        if not self._options.by:
            return states.write(self._path, self._streams[""].state_dict(self.header))
        with self._database() as database:
            database.execute("UPDATE settings SET value = ?", [self._settings()])
            changed = ((key, json.dumps(self._streams[key].state_dict(None))) for key in self._touched)
            database.executemany("INSERT OR REPLACE INTO streams VALUES (?, ?)", changed)
        self._touched.clear()

    def update(self, record: Any) -> list[dict[str, Any]]:
        """The alarms that one record raises. None is a missing value."""
        return self.run([record])

    def run(self, records: Any, complain: Complain | None = None) -> list[dict[str, Any]]:
        """The alarms of a list of records or a table, each with the `row` that raised it.

        A record that cannot be used counts as missing. `complain` is told its row and why, in place of a warning.
        """
        complain, groups = complain or _warn, dict[str, list[tuple[int, Any]]]()
        for row, record in enumerate(map(self._plain, _as_records(records))):
            key = ""
            if self._options.by:
                names = [find_key(name, record) if isinstance(record, dict) else None for name in self._options.by]
                if any(name is None or record[name] is None for name in names):
                    if record is not None:
                        complain(row, f"is left out, since it has no {show_some(self._options.by)}.")
                    continue
                key = json.dumps([str(record[name]) for name in names])
            groups.setdefault(key, []).append((row, record))
        return self._feed(groups, complain, is_last=False)

    def finish(self, complain: Complain | None = None) -> list[dict[str, Any]]:
        """The alarms of streams that have ended before their step could be learnt."""
        return self._feed({key: [] for key in self._streams}, complain or _warn, is_last=True)

    def _feed(self, groups: Mapping[str, list[Any]], complain: Complain, is_last: bool) -> list[dict[str, Any]]:
        alarms = []
        for key, own in groups.items():
            named = {"key": ", ".join(json.loads(key))} if key else {}
            stream = self._stream(key)
            self._touched.add(key)
            try:
                alarms += [named | alarm for alarm in stream.feed(own, complain, is_last)]
            except QuiversError as error:
                if not key:
                    raise
                # Its first records do not suit the options. The other streams go on, and this one starts again.
                complain(own[-1][0] if own else -1, f"is left out, with the rest of {named['key']}. {error.message}")
                stream._now = replace(stream._now, waiting=[])
        return sorted(alarms, key=lambda alarm: alarm["row"])

    def _plain(self, record: Any) -> Any:
        """As JSON would give it. The fields of a list are named from 1, if one of them is a time or a key."""
        if isinstance(record, float | None):
            return record
        if isinstance(record, Mapping):
            return {str(name): _plain(value) for name, value in record.items()}
        record = _plain(record)
        if not isinstance(record, list) or len(record) < 2:
            return record
        is_named = self._options.time or self._options.by or times.is_stamp("1", times.cells_of(record[:1]))
        return {str(at): value for at, value in enumerate(record, 1)} if is_named else record


def _plain(value: Any) -> Any:
    if isinstance(value, date | np.datetime64):
        return value.isoformat() if isinstance(value, date) else str(value)
    return value.tolist() if hasattr(value, "tolist") else list(value) if isinstance(value, tuple) else value


def _as_records(records: Any) -> Iterable[Any]:
    if isinstance(records, Mapping) or is_frame(records) or is_instance(records, "pandas", "Series"):
        columns = times.columns_of(records)
        cells = (times.as_written(x) if x.values.dtype.kind == "M" else x.values.tolist() for x in columns.values())
        return (dict(zip(columns, row, strict=True)) for row in zip(*cells, strict=True))
    return records


def _is_keyed(path: str | PathLike[str]) -> bool:
    try:
        with open(path, "rb") as file:
            return file.read(len(_SQLITE)) == _SQLITE
    except OSError as error:
        raise QuiversError(f"Cannot read {path}: {error.strerror}.") from None


def _warn(row: int, fault: str) -> None:
    warnings.warn(printable(f"Record {row} (counting from 0) {fault}"), stacklevel=5)
