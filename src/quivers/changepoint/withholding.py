"""Alarms that wait until their change is large enough, and has lasted long enough, to be told.

An alarm rests on a few values, so its change is measured again afterwards, and told again if it went another way too.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import numpy as np

from quivers.changepoint import findings
from quivers.changepoint.compiled.run_lengths import NEARBY
from quivers.changepoint.default_online import DefaultStream
from quivers.changepoint.effects import Change, Effect, level_at
from quivers.changepoint.online import Alarm
from quivers.changepoint.repetitions import MOST_READINGS
from quivers.changepoint.steps import Side

# A quick look at a change that has been told takes so many of the values before it.
_NEAREST = 64
# A change that is too small to tell is measured again for this many steps.
_LONGEST = 900
# A program's change waits until it has this share of the rows that the detector keeps.
_SHARE_OF_ROWS = 0.75
# Values that have come back may leave again for this many times the least length after an alarm was due.
_PATIENCE = 2
# A segment flaps if it spreads this many times as widely as the one before the change.
_FLAPPING = 3.0
# A value has taken a side if it is this many standard deviations from the level.
_FAR = 2.0
# What it costs the log likelihood for the values to leave or to come back.
_TURN = 3.5
# This many stretches away are each judged alone. More are a flapping, which lasts from the first to the last.
_BLIPS = 2
# Changes that have been told are looked at again only at multiples of this many steps, so that batches can end there.
LOOKS = 16
# What a later look adds must be this many times its interval's reach, since there are several looks.
_SURE = 1.75

# An alarm, and its effects as plain data.
Told = tuple[Alarm, list[dict[str, Any]]]


class _Held(NamedTuple):
    """A change at `first` to a segment that began at `start`. A program's columns all count as the first.

    If segments that are too short came after it, the current one began at `latest`. It is told no sooner than `due`,
    or later if runs have several rows. So many steps before `first` are `skipped`, since they began with a blip.
    """

    column: int
    start: int
    first: int
    latest: int
    due: int
    probability: float
    skipped: int = 0

    @property
    def until(self) -> int:
        """Where the level that it is compared with ended."""
        return self.first - self.skipped


class _Followed(NamedTuple):
    """A change that has been told in these directions. It is next looked at no sooner than its `due`."""

    change: _Held
    directions: list[str]


class _Rows(Protocol):
    """The recent rows of a stream, whichever model it has."""

    position: int

    def runs(self, start: int, stop: int) -> int:
        """How many begin in these steps. Those whose rows are forgotten count one each, and an unfinished one none."""

    def values(self, column: int, start: int, stop: int) -> list[Side]:
        """Without seasons, and with their times. A program gives each column that it observes."""

    def parts(self, held: _Held, effects: Sequence[Effect]) -> list[tuple[_Held, Sequence[Effect]]]:
        """Those of a change that wait separately."""

    def measure(self, held: _Held, stop: int) -> Sequence[Effect]:
        """The segment from `latest` to `stop`, against the one before `until`."""

    def is_stale(self, age: int, waited: int) -> bool:
        """Whether a change must be given up, so many steps after it and so many runs after it was due."""


class _DefaultRows:
    def __init__(self, stream: DefaultStream) -> None:
        self._past, self.position = stream.past(), stream.position

    def runs(self, start: int, stop: int) -> int:
        past, last = self._past, self._past.lines[-MOST_READINGS - 1 :, 0]
        # Such a clock is too coarse to tell runs.
        if stop <= start or (len(last) > MOST_READINGS and last[0] == last[-1]):
            return stop - start
        times = past.lines[past.line(start - 1) : past.line(stop), 0]
        return min(stop, past.position) - min(start, past.position) - int((times[1:] == times[:-1]).sum())

    def values(self, column: int, start: int, stop: int) -> list[Side]:
        lines = self._past.lines[self._past.line(start) : self._past.line(stop)]
        return [self._past.noises[column].adjusted(lines[:, 1 + column], lines[:, 0])]

    def parts(self, held: _Held, effects: Sequence[Effect]) -> list[tuple[_Held, Sequence[Effect]]]:
        return [(held._replace(column=x.column, start=self._start(held, x)), [x]) for x in effects]

    def _start(self, held: _Held, effect: Effect) -> int:
        """Of the segment before a change. Its count leaves out missing values, and all rows of a run but the first."""
        line = self._past.line(held.first)
        present = np.flatnonzero(~np.isnan(self._past.lines[:line, 1 + effect.column]))[::-1][: effect.before.count]
        return held.first - line + int(present[-1]) if len(present) > 1 else held.start

    def measure(self, held: _Held, stop: int) -> Sequence[Effect]:
        return [self._past.effect(held.column, held.probability, held.start, held.latest, stop, held.until)]

    def is_stale(self, age: int, waited: int) -> bool:
        return waited > _LONGEST


class _ProgramRows:
    def __init__(self, stream: Any) -> None:
        self._model, self._rows, self._kept, self.position = stream.model, stream.rows, stream.kept, stream.position

    def runs(self, start: int, stop: int) -> int:
        return stop - start

    def values(self, column: int, start: int, stop: int) -> list[Side]:
        rows = self._rows(max(start, 0), stop)
        return [(values, rows[:, 0]) for values in findings.observed_values(self._model, rows).values()]

    def parts(self, held: _Held, effects: Sequence[Effect]) -> list[tuple[_Held, Sequence[Effect]]]:
        return [(held, list(effects))]

    def measure(self, held: _Held, stop: int) -> Sequence[Effect]:
        return findings.program_effects(self._model, self._rows(held.start, held.until), self._rows(held.latest, stop))

    def is_stale(self, age: int, waited: int) -> bool:
        return age >= _SHARE_OF_ROWS * self._kept


def _rows_of(stream: Any) -> _Rows:
    return _DefaultRows(stream) if isinstance(stream, DefaultStream) else _ProgramRows(stream)


def _stretches_away(columns: Sequence[tuple[Side, Side]], most: int) -> Sequence[Sequence[int]]:
    """Where the later rows are plainly away from the level of the earlier, among the first `most` values."""
    length, sizes = findings.time_away(columns, most), list[np.ndarray]()
    for before, after in columns:
        if len(after[0]) and (level := level_at(after[1][0], *before)).count > 1:
            values, times = map(np.concatenate, zip(before, after, strict=True))
            residuals = values - level.slope * (times - after[1][0])
            distances = residuals - np.nanmedian(residuals[: len(before[0])])
            sizes.append(distances / max(level.sd, 1e-9 * abs(level.mean), 1e-100))
    if not sizes:
        return []
    usual, later = np.split(np.fmax.reduce(np.abs(sizes)), [len(columns[0][0][0])])
    usual, later = usual[usual == usual], later[: length or most]
    if not len(known := later[later == later]):
        return []
    fits = (_fit_states(usual, later, half) for half in np.quantile(known, [0.4, 0.8]) / 2)
    is_away = max(fits, key=lambda fit: fit[0])[1]
    found = np.flatnonzero(np.diff(is_away, prepend=False, append=False)).reshape(-1, 2).tolist()
    stretches = found if found and not is_away.all() else [[0, length]] if length else []
    if len(sizes) == len(stretches) == 1:
        [(start, stop)] = stretches
        if at := _crossing(sizes[0][len(columns[0][0][0]) :][start:stop]):
            return [(start, start + at), (start + at, stop)]
    return stretches


def _crossing(distances: np.ndarray) -> int:
    """Where values that were all far to one side of a level went over to the other, or 0."""
    far = np.flatnonzero(np.abs(distances) > _FAR)
    turns = 1 + np.flatnonzero(np.diff(distances[far] > 0))
    return int(far[turns[0]]) if len(turns) == 1 and 1 < turns[0] < len(far) - 1 else 0


def _fit_states(usual: np.ndarray, later: np.ndarray, half: float) -> tuple[float, np.ndarray]:
    """Which of the later distances from a level are away, with the log likelihood ratio against none.

    It counts those beyond `half` of the way to where the values went, which suits noise of any shape.
    """
    is_known = later == later
    chance, otherwise = 1 - 0.5 / (is_known.sum() + 1), (np.sum(usual > half) + 0.25) / (len(usual) + 0.5)
    for _ in range(2):
        log_ratios = is_known * np.log(np.where(later > half, chance / otherwise, (1 - chance) / (1 - otherwise)))
        is_away = _likeliest_states(log_ratios)
        chance = (np.sum(later[is_away] > half) + 0.25) / (is_known[is_away].sum() + 0.5)
    return log_ratios @ is_away - _TURN * np.count_nonzero(np.diff(is_away, prepend=True, append=True)), is_away


def _likeliest_states(log_ratios: np.ndarray) -> np.ndarray:
    """Whether each value is away, on Viterbi's path between away and back. It counts as away beyond both ends."""
    # The lead of away over back, after each value.
    leads = [*accumulate(log_ratios.tolist(), lambda lead, x: min(max(lead, -_TURN), _TURN) + x, initial=_TURN)][1:]
    states = accumulate(leads[::-1], lambda later, lead: later if abs(lead) <= _TURN else lead > 0, initial=True)
    return np.array([*states][:0:-1])


def _flaps(effect: Effect) -> bool:
    """Whether the later segment has no level of its own. If so, the first leap is told in its place."""
    return effect.after.sd > _FLAPPING * effect.before.sd and bool(effect.after.slope or not findings.side_of(effect))


def _repeats(told: _Followed, index: int, effects: Sequence[Effect]) -> bool:
    """Whether an alarm is for a change that its values showed first, and that has been told."""
    ways = (findings.directions(findings.describe(each)) for each in effects)
    return index <= told.change.first + 1 and all(x <= {*told.directions} for x in ways)


def _may_go_another_way(rows: _Rows, change: _Held, told: Sequence[str]) -> bool:
    """By a line through the nearest values on each side, which takes a twentieth of the time of measuring them."""
    edges = (max(change.start, change.first - _NEAREST), change.first), (change.latest, rows.position)
    [before], [after] = (rows.values(change.column, *each) for each in edges)
    if not (len(before[0]) and len(after[0])):
        return False
    earlier, later = level_at(before[1][-1], *before), level_at(after[1][-1], *after)
    rise, error = later.mean - earlier.mean, math.hypot(earlier.error, later.error)
    ways = (way for name, way in (("increase", 1), ("decrease", -1)) if name not in told)
    return not told or any(way * rise > error or way * later.slope > 0 for way in ways)


class Withholder:
    """It keeps at most one change for each column. A `stream` is that of the detector, after the step in question."""

    def __init__(self, least: findings.LeastChange, min_length: int, held: Any, last_change: int, told: Any) -> None:
        self._least, self._min_length, self._last_change = least, min_length, last_change
        self.held = {each[0]: _Held(*each) for each in held}
        self._followed = {each[0]: _Followed(_Held(*each), directions) for each, directions in told}

    def state_dict(self) -> dict[str, Any]:
        return {"withheld": [*self.held.values()], "last_change": self._last_change, "told": [*self._followed.values()]}

    @property
    def passes_all(self) -> bool:
        return not self._least.size and self._min_length == 1

    def take(self, stream: Any, alarm: Alarm, change: Change) -> Iterator[Told]:
        """What can be told at an alarm."""
        index, start, self._last_change = alarm.changepoint, self._last_change, alarm.changepoint
        if any(each.part for each in change.effects):  # It has lasted for some cycles.
            yield from self._tell(
                [(_Held(-1, start, index, index, 0, alarm.probability), change.effects)], alarm.detected_at
            )
            return
        # A return takes about as many values to show as the change did.
        new = _Held(0, start, index, index, alarm.detected_at + self._min_length - 1, alarm.probability)
        rows, ended, ready = _rows_of(stream), [], []
        for held, effects in rows.parts(new, change.effects):
            if (told := self._followed.get(held.column)) and _repeats(told, index, effects):
                continue
            # The alarm for the end of a warm-up may come after the change was told. It is part of that change.
            if told and told.change.first < index and rows.runs(told.change.first, index) < self._min_length:
                joined = told.change._replace(latest=index, due=index + self._min_length - 1)
                self._followed[held.column] = told._replace(change=joined)
                continue
            self._followed.pop(held.column, None)
            old = self.held.pop(held.column, None)
            if old and old.latest < index:
                waited = self._waited(rows, old, alarm.detected_at)
                has_lasted = self._has_lasted(rows, old, old.latest, rows.position)
                # The alarm for the end of a blip comes late, and may be put late too.
                if rows.runs(old.latest, index) < self._min_length * (1 if has_lasted else 2):
                    joined = old._replace(latest=index)
                    # Its segments count together, unless it crosses its old level.
                    before, now = (self._sides(rows, *each) for each in ((old, index), (joined, rows.position)))
                    has_crossed = any((column, -side) in before for column, side in now if side)
                    is_anew = has_crossed or waited > self._min_length
                    self.held[held.column] = joined._replace(due=held.due) if is_anew else joined
                    continue
                if waited <= 0:
                    ended.append((old, self._lasting(rows, old, index, rows.position)))
            self.held[held.column] = held
            ready += [(held, effects)] * (self._min_length == 1)
        yield from self._tell(ended, alarm.detected_at)
        for held, _ in ended:
            self._followed.pop(held.column, None)
        yield from self._tell(ready, alarm.detected_at)

    def review(self, stream: Any) -> Iterator[Told]:
        """What can be told at any other step. A change's first few values may understate it, and a trend adds to it."""
        rows, measured, now = _rows_of(stream), [], stream.position - 1
        for held in list(self.held.values()):
            age, waited = now - held.first, self._waited(rows, held, now)
            is_last = rows.is_stale(age, waited)
            if is_last or waited == 0 or (waited > 0 and age % (1 + age // 16) == 0):
                if (effects := self._lasting(rows, held, now + 1, now + 1)) and (later := self._after_blip(rows, held)):
                    self.held[held.column] = held = later
                    effects = rows.measure(held, now + 1)
                measured.append((held, effects))
                # A blip is kept until the alarm for its end has come, which is then judged against the level before it.
                if is_last or (not effects and held.first < held.latest and waited > _PATIENCE * self._min_length):
                    del self.held[held.column]
        yield from self._tell(measured, now)

    def follow_up(self, stream: Any) -> Iterator[Told]:
        """What the default model's last changes have since shown, such as a higher level within a wider spread."""
        if not isinstance(stream, DefaultStream) or stream.position % LOOKS:
            return
        now = stream.position - 1
        for column, (change, told) in list(self._followed.items()):
            if (age := now - change.first) > _LONGEST:
                del self._followed[column]
            elif now >= change.due:
                recent = _rows_of(stream)
                effects = recent.measure(change, now + 1) if _may_go_another_way(recent, change, told) else ()
                rows = [row for x in effects for row in self._least.describe(x)]
                rows = [x for x in rows if 2 * abs(x["change"]) > _SURE * (x["upper"] - x["lower"])]
                rows = [x for x in rows if not findings.directions(x) <= {*told}]
                self._follow(change._replace(due=now + age // 4), rows, told)
                if rows:
                    yield Alarm(change.first, change.probability, now), rows

    def _follow(self, change: _Held, rows: Sequence[dict[str, Any]], told: Sequence[str] = ()) -> None:
        self._followed[change.column] = _Followed(change, sorted({*told}.union(*map(findings.directions, rows))))

    def _waited(self, rows: _Rows, held: _Held, now: int) -> int:
        """The runs since it was due, which is negative before."""
        return rows.runs(held.due - self._min_length + 2, now + 1) - self._min_length + 1

    def _lasting(self, rows: _Rows, held: _Held, stop: int, position: int) -> Sequence[Effect]:
        """The effects up to `stop`, if the values up to `position` show that the change is no blip."""
        if not any(self._has_lasted(rows, held, since, position) for since in {held.first, held.latest}):
            return []
        if held.first == held.latest:
            return [] if self._ends_blip(rows, held, stop) else rows.measure(held, stop)
        effects = rows.measure(held, stop)
        moved, spans = [*filter(findings.side_of, effects)], self._spans(rows, held, held.first, position)
        if any(map(_flaps, effects)) or (not moved and len(spans) > _BLIPS and spans[-1][1] == position):
            return [] if self._are_blips(rows, spans) else rows.measure(held._replace(latest=held.first), held.latest)
        return moved

    def _after_blip(self, rows: _Rows, held: _Held) -> _Held | None:
        """The change that has lasted, if the one that is held was only a blip before it."""
        spans = self._spans(rows, held, held.first, rows.position) if self._min_length > 1 else []
        if len(spans) != _BLIPS or not self._are_blips(rows, spans[:1]) or self._are_blips(rows, spans[1:]):
            return None
        first = spans[1][0]
        latest = held.latest if held.latest > first + NEARBY else first
        return held._replace(first=first, latest=latest, skipped=first - held.until)

    def _ends_blip(self, rows: _Rows, held: _Held, stop: int) -> bool:
        """Whether the change is the return from a blip that raised no alarm. Read backwards, that is a blip too."""
        if self._min_length == 1 or held.skipped:
            return False
        most = self._horizon(held, held.first)
        later, earlier = (rows.values(held.column, *x) for x in ((held.first, stop), (0, held.first)))
        stretches = _stretches_away([(x, (y[::-1], t[::-1])) for x, (y, t) in zip(later, earlier, strict=True)], most)
        # One that reaches the end of what was judged may be of any length.
        has_ended = bool(stretches) and stretches[-1][1] < min(len(earlier[0][0]), most)
        return has_ended and self._are_blips(rows, [(held.first - b, held.first - a) for a, b in reversed(stretches)])

    def _horizon(self, held: _Held, since: int) -> int:
        """How many values are judged. Sooner or later, any drift from a level that was measured with some error."""
        return max(held.due - since, 0) + 1 + _PATIENCE * self._min_length

    def _are_blips(self, rows: _Rows, spans: Sequence[tuple[int, int]]) -> bool:
        spans = spans if len(spans) <= _BLIPS else [(spans[0][0], spans[-1][1])]
        return all(rows.runs(*each) < self._min_length for each in spans)

    def _spans(self, rows: _Rows, held: _Held, since: int, stop: int) -> list[tuple[int, int]]:
        """Those in which the values from `since` were away from the level before the change. In doubt, all were."""
        # A shorter stretch is no level, but part of a flapping.
        start = min(held.start, held.until - self._min_length)
        sides = zip(*(rows.values(held.column, *x) for x in ((start, held.until), (since, stop))), strict=True)
        stretches = _stretches_away([*sides], self._horizon(held, since))
        return [(since + a, since + b) for a, b in stretches] or [(since, stop)]

    def _has_lasted(self, rows: _Rows, held: _Held, since: int, stop: int) -> bool:
        """Whether the values from `since` stayed away from the level before the change for long enough.

        The detector cannot say in time, since the few values of a blip are little evidence that a new segment differs.
        """
        if self._min_length == 1:
            return True
        spans = self._spans(rows, held, since, stop)
        return spans == [(held.first, stop)] or not self._are_blips(rows, spans)

    def _sides(self, rows: _Rows, held: _Held, stop: int) -> set[tuple[int, int]]:
        return {(each.column, findings.side_of(each)) for each in rows.measure(held, stop) if not _flaps(each)}

    def _tell(self, measured: Sequence[tuple[_Held, Sequence[Effect]]], now: int) -> Iterator[Told]:
        """The columns of one change come in one alarm."""
        alarms: dict[Alarm, list[dict[str, Any]]] = {}
        for held, effects in measured:
            rows = [row for each in effects for row in self._least.describe(each)]
            if rows := [row for row in rows if row["direction"] != "none" or self.passes_all]:
                alarms.setdefault(Alarm(held.first, held.probability, now), []).extend(rows)
                if not any(each.part for each in effects):
                    self._follow(held._replace(due=now + 1), rows)
                self.held = {column: each for column, each in self.held.items() if each != held}
        yield from alarms.items()
