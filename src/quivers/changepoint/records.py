"""One stream of records: which fields are its series, the steps between its times, and its alarms as plain data."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from quivers.changepoint import findings, roles, times
from quivers.changepoint import state as states
from quivers.changepoint.default_online import DefaultStream
from quivers.changepoint.online import Alarm, OnlineDetector
from quivers.changepoint.repetitions import MOST_READINGS, Runs, may_be_in_burst
from quivers.changepoint.series import periods_by
from quivers.changepoint.withholding import LOOKS, Withholder
from quivers.data.containers import Column, find_key
from quivers.data.labels import show, show_some
from quivers.errors import DataError, QuiversError

# The step is learnt from this many runs, or from this many records if those do not come.
_FIRST_TIMES, _MOST_WAITING = 8, MOST_READINGS + 1
# New fields are mentioned until there are this many.
_MOST_FIELDS = 256
# The times and labels of at least this many last records are kept.
_MARKS = 1024
# After this many late records in a row, it is the clock that was wrong.
_MOST_LATE = 8
# A program takes a gap as at most this many missing values.
_LONGEST_GAP = 1000
_MISSING = ("", "NA", "N/A", "NULL")

Complain = Callable[[int, str], None]
# A time in steps, and as a moment.
_Place = tuple[float, float]


@dataclass(frozen=True)
class Options:
    model: Any
    hazard: Any
    threshold: float | None
    season: Any
    time: str | None
    label: str | None
    by: Sequence[str]
    columns: Sequence[str]
    least: findings.LeastChange
    min_length: int
    # The one field of a wide record that this stream follows, unless that turns out to be a time or a serial number.
    field: str | None = None


class _Mark(NamedTuple):
    """A record's place in the detector, which counts a program's gaps, and among the records."""

    place: int
    number: int
    time: Any
    label: Any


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
    # How many steps late records have put the detector ahead of the clock.
    ahead: float = 0.0
    # The field whose value is the same in all readings of one run, and the last record's value of it and moment.
    runs_by: str | None = None
    runs: Runs = field(default_factory=Runs)
    run: str = ""
    moment: float | None = None
    # The fields that have been seen, or None in a state from before they were kept.
    fields: list[str] | None = None
    marks: list[_Mark] = field(default_factory=list)


class RecordStream:
    def __init__(self, options: Options, saved: Any = None, source: str = "") -> None:
        self._options, self.detector = options, OnlineDetector(options.model, options.hazard)
        self._likely_key: str | None = None
        # The first field that this process has found to hold text in place of a number, and that text.
        self.fault: tuple[str, str] | None = None
        records = {"season": options.season}
        if saved is not None:
            self.detector.load_state_dict(saved, source)
            records = _migrated(saved.get("records", {"count": self.detector.position}), self.detector._stream)
        held, last_change = records.pop("withheld", ()), records.pop("last_change", 0)
        self._withholder = Withholder(options.least, options.min_length, held, last_change, records.pop("told", ()))
        self._now = now = _Progress(**records)
        if saved is not None:
            now.clock = times.Clock(**records["clock"]) if now.clock else None
            now.marks, now.runs = [_Mark(*mark) for mark in now.marks], Runs(*now.runs)
            if options.season not in (None, now.season) or (
                options.time and now.time and not find_key(options.time, [now.time])
            ):
                hint = "Pass those that it was saved with, or start afresh with a new state."
                raise QuiversError(f"{source} was made for another season or time.", hint=hint)
        if options.threshold is not None:
            self.detector.threshold = options.threshold

    def state_dict(self, header: Any) -> dict[str, Any]:
        records = (
            vars(self._now) | {"clock": self._now.clock and asdict(self._now.clock)} | self._withholder.state_dict()
        )
        return states.with_parts(self.detector.state_dict(), records=records, header=header)

    @property
    def has_begun(self) -> bool:
        return (self._now.is_settled and not self._is_idle) or bool(self._now.waiting)

    @property
    def _is_idle(self) -> bool:
        return bool(self._options.field) and not self._now.columns

    def drop_waiting(self) -> None:
        self._now.waiting = []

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
                if key := self._likely_key:
                    complain(row, f"and those before it take turns in `{key}`. If that names series, pass --by {key}.")
                if (label := self._options.label) and not find_key(label, dict.fromkeys(now.fields or ())):
                    complain(row, f"has no `{label}` to label it by.")
        if not now.is_settled or self._is_idle:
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
                    time, label = self._time_of(record), record.get(find_key(self._options.label or "", record))
                    self._mind_text(record)
                    value = self._value(record)
                    if now.clock:
                        step = self._tick(time, _label(record, now.runs_by), moment, row, complain)
                    elif now.runs_by:
                        last, now.run = now.run, _label(record, now.runs_by)
                        step = float(not now.runs.goes_on(last, now.run, 1.0))
                    self._mind_new_fields(record, row, complain)
            except DataError as error:
                complain(row, f"counts as missing. {error.message}")
                value = None
            # Where there is a clock, the next time says how long nothing was known.
            steps.append(0.0 if self._has_steps and not isinstance(record, dict) and value is None else step)
            rows.append(row)
            values.append(value)
            marks.append((time, label))
        stops = range(-self.detector.position % LOOKS or LOOKS, len(rows), LOOKS) if self._options.model is None else ()
        batches = ([each[a:b] for each in (rows, values, steps, marks)] for a, b in pairwise([0, *stops, len(rows)]))
        return [alarm for batch in batches for alarm in self._try(complain, *batch)]

    def _try(self, complain: Complain, *batch: list[Any]) -> list[dict[str, Any]]:
        rows, values, steps, marks = batch
        is_plain = self._options.model is None or not any(isinstance(value, dict | list) for value in values)
        if is_plain and self._withholder.passes_all:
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

    def _time_of(self, record: Any) -> Any:
        return _field(record, self._now.time) if isinstance(record, dict) else None

    @property
    def _has_steps(self) -> bool:
        return bool(self._now.clock or self._now.runs_by)

    def _mind_text(self, record: dict[str, Any]) -> None:
        for name in () if self.fault else self._now.columns:
            if isinstance(cell := _unquoted(record.get(name)), str) and cell.strip().upper() not in _MISSING:
                self.fault = name, cell

    def _mind_new_fields(self, record: dict[str, Any], row: int, complain: Complain) -> None:
        known, options = self._now.fields, self._options
        if known is None or options.columns or options.field or options.model is not None or len(known) > _MOST_FIELDS:
            return
        for name in (name for name, each in record.items() if isinstance(each, float | int) and name not in known):
            known.append(name)
            if name not in self._now.columns:
                complain(row, f"has the new field `{name}`, which is not watched. Only a new stream can take it in.")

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
        is_early = len(now.waiting) < _FIRST_TIMES and not is_forced
        known = (name for name, x in fields.items() if (x or is_early) and name not in taken)
        free = {name: Column(name, roles.cells_of(fields[name])) for name in known}
        time = options.time or (roles.find_time(free) if len(fields) > 1 else None)
        parts = roles.parts_of(time, fields) if time else []
        time, label = ",".join(parts) or None, find_key(options.label or "", fields)
        stamps = [cell for each in records if (cell := _field(each, time)) is not None]
        is_last = is_forced or len(now.waiting) >= _MOST_WAITING
        if time:
            if not (len({*map(str, stamps)}) >= _FIRST_TIMES or is_last or not (stamps or is_early)):
                return False
            roles.column_named(parts[0], fields, "The stream")
        if is_early and options.model is None and any(roles.may_give_order(x.name, x.values) for x in free.values()):
            return False
        if is_early and options.field and not any(isinstance(x, float) for x in fields.get(options.field, ())):
            return False  # It may be a commit whose hash has no letters.
        if not self._settle_runs(records, time, label, is_last):
            return False
        others, now.fields = {*parts, label, *taken}, list(fields)
        now.time, now.columns = time, [roles.column_named(name, fields, "The stream") for name in options.columns]
        rest = {name: x for name, x in fields.items() if name not in others}
        # Whole numbers in quotes may be ids, so they are series only where there are no others.
        unquoted = {name: [*map(_unquoted, x)] for name, x in rest.items()}
        fractions = {name: x for name, x in unquoted.items() if any(isinstance(y, float) and y % 1 > 0 for y in x)}
        for cells in (rest | fractions, unquoted):
            found = [name for name, x in cells.items() if not x or any(isinstance(y, int | float | list) for y in x)]
            kept = roles.without_calendar({name: roles.cells_of(rest[name]) for name in found}, bool(time))
            now.columns = now.columns or kept
        if own := options.field:
            is_metric = own in rest and roles.is_metric(own, roles.cells_of(unquoted[own]), bool(time))
            now.columns = [own] * (is_metric and (not rest[own] or roles.holds_quantities(unquoted[own])))
        if len({*map(str, stamps)}) < len(stamps) and not options.by:
            self._likely_key = roles.find_key_column({name: roles.cells_of(x) for name, x in rest.items()})
        if options.model is None and not self.detector._stream:
            old, season = self.detector, periods_by(now.clock, now.season)
            self.detector = OnlineDetector(None, options.hazard, threshold=old.threshold, season=season)
            for _ in range(old.position):
                self.detector.skip()
        now.is_settled = True
        return True

    def _settle_runs(self, records: list[Any], time: str | None, label: str | None, is_last: bool) -> bool:
        """Choose which records are one run, and the clock's step from run to run, if enough have come."""
        now = self._now
        timed = [each for each in records if _field(each, time) is not None]
        if not (moments := _moments_of(timed, time)):
            timed = [each for each in timed if _moments_of([each], time)]
            moments = _moments_of(timed, time)
        if not moments and (self._options.model is not None or not (time or label)):
            return True
        # Times that cannot be read serve as labels.
        runs_by, values = label if moments else label or time, moments.values if moments else None
        labels = [_label(each, runs_by) for each in (timed if moments else records)]
        runs = Runs.fitted_to(labels, values, bool(moments and moments.dated))
        starts = runs.starts(labels, values)
        is_unclear = starts.sum() < (_FIRST_TIMES if moments else 2 * any(labels))
        if moments and not (runs.unlabelled or any(labels)):
            is_unclear = may_be_in_burst(moments.values, moments.dated)
        if is_unclear and not is_last:
            return False
        now.runs_by, now.runs = runs_by, runs
        if moments:
            now.clock, now.form = times.Clock.fitted_to(moments.take(starts)), moments.form
        return True

    def _value(self, record: dict[str, Any]) -> Any:
        now = self._now
        if self._options.model is not None:
            chosen = [_unquoted(record.get(name)) for name in now.columns]
            needs = self.detector._outline.needs if self.detector._outline else []
            observed = [need.name for need in needs if need.observed]
            is_unnamed = len(needs) == 1 and not find_key(observed[0], record)
            if len(observed) == 1 and chosen and (self._options.columns or self._options.field or is_unnamed):
                return record | {observed[0]: chosen if len(chosen) > 1 else chosen[0]}
            return record
        if not now.columns:
            taken = (*roles.parts_of(now.time or "", record), self._options.label, *self._options.by)
            rest = {name: each for name, each in record.items() if name not in taken}
            now.columns = [name for name, each in rest.items() if isinstance(each, float | int)]
            if not now.columns:
                return rest  # The detector says what is wrong with it.
        if not any(name in record for name in now.columns):
            raise DataError(f"It has none of the series {show_some(now.columns)}.")
        # An older state may have modelled the time too. That column now stays missing.
        stream = self.detector._stream
        names = (stream.columns.keys if isinstance(stream, DefaultStream) else None) or now.columns
        return {name: _unquoted(record.get(name)) if name in now.columns else None for name in names}

    def _moments(self, records: list[Any]) -> list[tuple[_Place, times.Clock] | None]:
        """Each record's place and the clock that gave it, where a batch's times can be read at once."""
        if (clock := self._now.clock) and (found := self._read([*map(self._time_of, records)], strict=True)):
            return [(place, clock) for place in found[0]]
        return [None] * len(records)

    def _read(self, cells: list[Any], strict: bool = False) -> tuple[list[_Place], str] | None:
        now = self._now
        assert now.clock
        found = [each for each in times.readings(roles.cells_of(cells)) if each.dated or not now.clock.dated]
        if not now.clock.dated:
            numbers = roles.cells_of(cells)
            found = [times.Moments(numbers, 0 * numbers, False)] if found and numbers.dtype != object else []
        best = next((each for each in found if each.form == now.form), None if strict or not found else found[0])
        if best and best.dated and not best.form and isinstance(cells[0], str):
            latest = now.clock.origin + now.position * now.clock.step
            best = best._replace(values=times.past_midnight(np.append(latest, best.values))[1:])
        if not best:
            return None
        positions = now.clock.positions(best, self._options.model is None)
        return [*zip(positions.tolist(), best.values.tolist(), strict=True)], best.form

    def _mind_order_of_day_and_month(self, time: Any) -> None:
        """The first hours of 01/02/2024 cannot tell it. If the other order makes a shorter step, go on in that."""
        now = self._now
        if not (now.clock and now.form.startswith(("%d %m", "%m %d")) and now.last is not None):
            return
        best = times.best_reading(roles.cells_of([now.last, time]))
        old = next((each for each in times.readings(roles.cells_of([now.last])) if each.form == now.form), None)
        kept = self._read([time], strict=True)
        if best and old and best.form != now.form:
            clock = replace(now.clock, origin=now.clock.origin + float(best.values[0] - old.values[0]))
            if not kept or 0 <= clock.positions(best)[1] - now.position < abs(kept[0][0][0] - now.position):
                now.clock, now.form = clock, best.form

    def _tick(
        self, time: Any, run: str, moment: tuple[_Place, times.Clock] | None, row: int, complain: Complain
    ) -> float:
        """The steps since the last record."""
        now = self._now
        position, seconds = moment[0] if moment and moment[1] is now.clock else (math.nan, math.nan)
        if not 0 <= position - now.position <= 1:
            self._mind_order_of_day_and_month(time)
        if not (moment and moment[1] is now.clock):
            if not (found := self._read([time])) or abs(found[0][0][0]) > 1e14:
                raise times.unreadable(time)
            (position, seconds), now.form = found[0][0], found[1]
        step, last, now.last = position - now.position, now.last, time
        # An older state has only the last time as it came.
        gap = seconds - now.moment if now.moment is not None else 0.0 if time == last else math.inf
        goes_on, now.run, now.moment = now.runs.goes_on(now.run, run, gap), run, seconds
        if goes_on:
            return 0.0
        if step < 0 and now.clock:
            pair = next(times.readings(roles.cells_of([last, time])), None)
            # Either the time has not gone back at all, or it is the hour that daylight saving repeats.
            is_saving = pair and not now.late and (pair.values[1] >= pair.values[0] or times.clocks_went_back(pair)[0])
            if not is_saving:
                now.late += 1
                if now.late == 1:
                    complain(row, f"goes back from {show(last)} to {show(time)}, and is taken in the order it came.")
        if step == 0 or (step < 0 and now.late < _MOST_LATE):
            now.ahead += times.INSTANT
            return times.INSTANT
        step = min(step, 1e14) if step >= 0 else 1.0
        repaid = now.ahead if step > now.ahead else 0.0
        now.position, now.late, now.ahead = position, 0, now.ahead - repaid
        return step - repaid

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
            run = detector.run(_as_table(values), steps if is_default and self._has_steps else None)
            found = list(zip(run.alarms, run.changes, strict=True))
        elif values[0] is None and not (is_default and isinstance(detector._stream, DefaultStream)):
            detector.skip()
        else:
            stream = detector._stream
            blank = [math.nan] * stream.columns.count if isinstance(stream, DefaultStream) else None
            value = blank if values[0] is None else values[0]
            alarm = detector.update(value, steps[0] if is_default and self._has_steps else None).alarm
            found = [(alarm, detector.last_change)] if alarm and detector.last_change else []
        for at, (time, label) in enumerate(marks):
            if time is not None or label is not None or (now.marks and not is_default):
                now.marks.append(_Mark(first + at, now.count + at, time, label))
        now.count += len(values)
        told = [each for alarm, change in found for each in self._withholder.take(detector._stream, alarm, change)]
        if self._withholder.held and (not found or self._options.min_length > 1):
            told += self._withholder.review(detector._stream)
        told += self._withholder.follow_up(detector._stream)
        alarms = [self._describe(alarm, effects) | {"row": rows[alarm.detected_at - first]} for alarm, effects in told]
        self._forget()
        return alarms

    def _mark(self, place: int) -> _Mark:
        """That of the first record from a place on."""
        marks = self._now.marks
        at = bisect.bisect_left(marks, place, key=lambda mark: mark.place)
        is_known = at < len(marks) and (marks[at].place == place or (at and self._options.model is not None))
        return marks[at] if is_known else _Mark(place, place, None, None)

    def _describe(self, alarm: Alarm, effects: list[dict[str, Any]]) -> dict[str, Any]:
        change, detected = self._mark(alarm.changepoint), self._mark(alarm.detected_at)
        return {
            "changepoint": change.number,
            "probability": alarm.probability,
            "detected_at": detected.number,
            "time": change.time,
            "detected_time": detected.time,
            "label": change.label,
            "effects": effects,
        }

    def _forget(self) -> None:
        """Of the older records, keep those at which the current segment may have begun, or an alarm may yet be put."""
        marks = self._now.marks
        if len(marks) > 2 * _MARKS:
            starts = set((self.detector.position - self.detector.run_lengths()[0][-_MARKS // 2 :]).tolist())
            starts |= {each.first for each in self._withholder.held.values()}
            if isinstance(stream := self.detector._stream, DefaultStream):
                starts |= {doubt.index for doubt in stream.alarms.doubts}
            self._now.marks = [*(mark for mark in marks[:-_MARKS] if mark.place in starts), *marks[-_MARKS:]]


def _migrated(records: dict[str, Any], stream: Any) -> dict[str, Any]:
    """Up to version 3, one alarm was withheld, and the marks held the data that a program's detector now keeps."""
    marks, held, is_default = records.get("marks", ()), records.get("withheld") or [], isinstance(stream, DefaultStream)
    if lines := {mark[0]: mark[4] for mark in marks if any(mark[4:])}:
        places = range(max(stream.position - stream.kept, 0), stream.position)
        table = np.array([lines.get(place, [math.nan] * stream.model.width) for place in places])
        rows = stream.model.rows(table, stream.model.empty_memory(), places[0])[0]
        stream.restore(replace(stream.snapshot(), history=rows, last_change=records["last_change"]))
    if held and isinstance(held[0], int):
        index, probability, starts = held
        held = [(column * is_default, start, index, index, index, probability) for column, start in starts]
    if records.get("runs_by") and "runs" not in records:
        records = records | {"runs": Runs(1.0), "run": _label(records, "last")}
    return records | {"marks": [mark[:4] for mark in marks], "withheld": held}


def _field(record: dict[str, Any], name: str | None) -> Any:
    """A time may be joined from several."""
    if not name or name in record:
        return record.get(name or "")
    parts = name.split(",")
    return roles.joined(parts, [record.get(part) for part in parts])


def _moments_of(records: list[Any], time: str | None) -> times.Moments | None:
    return times.best_reading(roles.cells_of([_field(each, time) for each in records]))


def _label(record: dict[str, Any], name: str | None) -> str:
    return "" if (cell := _field(record, name)) is None or cell != cell else str(cell)


def _unquoted(cell: Any) -> Any:
    if isinstance(cell, str):
        with suppress(ValueError):
            return float(cell)
    return cell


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
