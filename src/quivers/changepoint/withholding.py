"""Alarms that wait until their change is large enough, and has lasted long enough, to be told."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quivers.changepoint import findings
from quivers.changepoint.default_online import DefaultStream
from quivers.changepoint.effects import Change, Effect
from quivers.changepoint.online import Alarm
from quivers.changepoint.repetitions import MOST_READINGS
from quivers.changepoint.steps import Side

# A change that is too small to tell is measured again for this many steps.
_LONGEST = 900
# A program's change waits until it has this share of the rows that the detector keeps.
_SHARE_OF_ROWS = 0.75
# Values that have come back may leave again for this many times the least length after an alarm was due.
_PATIENCE = 2
# A segment flaps if it spreads this many times as widely as the one before the change.
_FLAPPING = 3.0

Told = tuple[Alarm, Sequence[Effect]]


class _Held(NamedTuple):
    """A change at `first` to a segment that began at `start`. A program's columns all count as the first.

    If segments that are too short came after it, the current one began at `latest`. It is told no sooner than `due`,
    or later if runs have several rows.
    """

    column: int
    start: int
    first: int
    latest: int
    due: int
    probability: float


def _runs(stream: Any, start: int, stop: int) -> int:
    """How many begin in these steps. Those whose rows are forgotten count one each, and one that is unfinished none."""
    if not isinstance(stream, DefaultStream) or stop <= start:
        return stop - start
    past = stream.past()
    times = past.lines[past.line(start - 1) : past.line(stop), 0]
    if len(last := past.lines[-MOST_READINGS - 1 :, 0]) > MOST_READINGS and last[0] == last[-1]:
        return stop - start  # The clock is too coarse to tell runs.
    return min(stop, past.position) - min(start, past.position) - int((times[1:] == times[:-1]).sum())


def _start(stream: DefaultStream, index: int, effect: Effect) -> int:
    """Of the segment before a change. Its count leaves out missing values, and all rows of a run but the first."""
    past = stream.past()
    present = np.flatnonzero(~np.isnan(past.lines[: past.line(index), 1 + effect.column]))[::-1][: effect.before.count]
    return index - past.line(index) + int(present.min(initial=past.line(index)))


def _values(stream: Any, column: int, start: int, stop: int) -> list[Side]:
    """Without seasons, and with their times. A program gives each column that it observes."""
    start = max(start, 0)
    if not isinstance(stream, DefaultStream):
        rows = stream.rows(start, stop)
        return [(values, rows[:, 0]) for values in findings.observed_values(stream.model, rows).values()]
    past = stream.past()
    lines = past.lines[past.line(start) : past.line(stop)]
    return [past.noises[column].adjusted(lines[:, 1 + column], lines[:, 0])]


def _flaps(effect: Effect) -> bool:
    """Whether the later segment has no level of its own. If so, the first leap is told in its place."""
    return effect.after.sd > _FLAPPING * effect.before.sd and bool(effect.after.slope or not findings.side_of(effect))


class Withholder:
    """It keeps at most one change for each column. A `stream` is that of the detector, after the step in question."""

    def __init__(self, least: findings.LeastChange, min_length: int, held: Any, last_change: int) -> None:
        self._least, self._min_length, self._last_change = least, min_length, last_change
        self.held = {each[0]: _Held(*each) for each in held}

    def state_dict(self) -> dict[str, Any]:
        return {"withheld": [*self.held.values()], "last_change": self._last_change}

    @property
    def passes_all(self) -> bool:
        return not self._least.size and self._min_length == 1

    def take(self, stream: Any, alarm: Alarm, change: Change) -> Iterator[Told]:
        """What can be told at an alarm."""
        index, start, self._last_change = alarm.changepoint, self._last_change, alarm.changepoint
        # A return takes about as many values to show as the change did.
        new = _Held(0, start, index, index, alarm.detected_at + self._min_length - 1, alarm.probability)
        if isinstance(stream, DefaultStream):
            own = [(new._replace(column=x.column, start=_start(stream, index, x)), [x]) for x in change.effects]
        else:
            own = [(new, list(change.effects))]
        ended, ready = [], []
        for held, effects in own:
            old = self.held.pop(held.column, None)
            if old and old.latest < index:
                waited = self._waited(stream, old, alarm.detected_at)
                has_lasted = self._has_lasted(stream, old, old.latest, stream.position)
                # The alarm for the end of a blip comes late, and may be put late too.
                if _runs(stream, old.latest, index) < self._min_length * (1 if has_lasted else 2):
                    joined = old._replace(latest=index)
                    # Its segments count together, unless it crosses its old level.
                    before, now = (self._sides(stream, *each) for each in ((old, index), (joined, stream.position)))
                    has_crossed = any((column, -side) in before for column, side in now if side)
                    is_anew = has_crossed or waited > self._min_length
                    self.held[held.column] = joined._replace(due=held.due) if is_anew else joined
                    continue
                if waited <= 0:
                    ended.append((old, self._lasting(stream, old, index, stream.position)))
            self.held[held.column] = held
            ready += [(held, effects)] * (self._min_length == 1)
        yield from self._tell(ended, alarm.detected_at)
        yield from self._tell(ready, alarm.detected_at)

    def review(self, stream: Any) -> Iterator[Told]:
        """What can be told at any other step. A change's first few values may understate it, and a trend adds to it."""
        measured, now = [], stream.position - 1
        for held in list(self.held.values()):
            age, waited = now - held.first, self._waited(stream, held, now)
            is_last = waited > _LONGEST if isinstance(stream, DefaultStream) else age >= _SHARE_OF_ROWS * stream.kept
            if is_last or waited == 0 or (waited > 0 and age % (1 + age // 16) == 0):
                measured.append((held, effects := self._lasting(stream, held, now + 1, now + 1)))
                # A blip is kept until the alarm for its end has come, which is then judged against the level before it.
                if is_last or (not effects and held.first < held.latest and waited > _PATIENCE * self._min_length):
                    del self.held[held.column]
        yield from self._tell(measured, now)

    def _waited(self, stream: Any, held: _Held, now: int) -> int:
        """The runs since it was due, which is negative before."""
        return _runs(stream, held.due - self._min_length + 2, now + 1) - self._min_length + 1

    def _lasting(self, stream: Any, held: _Held, stop: int, position: int) -> Sequence[Effect]:
        """The effects up to `stop`, if the values up to `position` show that the change is no blip."""
        if not any(self._has_lasted(stream, held, since, position) for since in {held.first, held.latest}):
            return []
        if held.first == held.latest:
            return [] if self._ends_blip(stream, held, stop) else self._measure(stream, held, stop)
        effects = self._measure(stream, held, stop)
        if any(map(_flaps, effects)):
            return self._measure(stream, held._replace(latest=held.first), held.latest)
        return [*filter(findings.side_of, effects)]

    def _ends_blip(self, stream: Any, held: _Held, stop: int) -> bool:
        """Whether the change is the return from a blip that raised no alarm. Read backwards, that is a blip too."""
        if self._min_length == 1:
            return False
        most = self._horizon(held, held.first)
        later, earlier = (_values(stream, held.column, *x) for x in ((held.first, stop), (0, held.first)))
        length = findings.time_away([(x, (y[::-1], t[::-1])) for x, (y, t) in zip(later, earlier, strict=True)], most)
        return bool(length and length < len(earlier[0][0]) and self._is_short(stream, held.first - length, held.first))

    def _horizon(self, held: _Held, since: int) -> int:
        """How many values are judged. Sooner or later, any drift from a level that was measured with some error."""
        return max(held.due - since, 0) + 1 + _PATIENCE * self._min_length

    def _is_short(self, stream: Any, start: int, stop: int) -> bool:
        return _runs(stream, start, stop) < self._min_length

    def _has_lasted(self, stream: Any, held: _Held, since: int, stop: int) -> bool:
        """Whether the values from `since` stayed away from the level before the change for long enough.

        The detector cannot say in time, since the few values of a blip are little evidence that a new segment differs.
        """
        if self._min_length == 1:
            return True
        # A shorter stretch is no level, but part of a flapping.
        start = min(held.start, held.first - self._min_length)
        sides = zip(*(_values(stream, held.column, *x) for x in ((start, held.first), (since, stop))), strict=True)
        length = findings.time_away([*sides], self._horizon(held, since)) or stop - since
        return not self._is_short(stream, since, since + length) or (since, since + length) == (held.first, stop)

    def _sides(self, stream: Any, held: _Held, stop: int) -> set[tuple[int, int]]:
        return {(each.column, findings.side_of(each)) for each in self._measure(stream, held, stop) if not _flaps(each)}

    def _measure(self, stream: Any, held: _Held, stop: int) -> Sequence[Effect]:
        column, start, first, latest, _, probability = held
        if not isinstance(stream, DefaultStream):
            return findings.program_effects(stream.model, stream.rows(start, first), stream.rows(latest, stop))
        past = stream.past()
        if first == latest:
            return [past.effect(column, probability, start, first, stop=stop)]
        after = past.effect(column, probability, first, latest, stop=stop).after
        return [replace(past.effect(column, probability, start, first, stop=latest), after=after)]

    def _tell(self, measured: Sequence[tuple[_Held, Sequence[Effect]]], now: int) -> Iterator[Told]:
        """The columns of one change come in one alarm."""
        alarms: dict[Alarm, list[Effect]] = {}
        for held, effects in measured:
            if large := [each for each in effects if self._least.is_met_by(each)]:
                alarms.setdefault(Alarm(held.first, held.probability, now), []).extend(large)
                self.held = {column: each for column, each in self.held.items() if each != held}
        yield from alarms.items()
