"""Alarms that wait until their change is large enough, and has lasted long enough, to be told."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from quivers.changepoint import findings
from quivers.changepoint.default_online import DefaultStream
from quivers.changepoint.effects import Change, Effect
from quivers.changepoint.online import Alarm

# A change that is too small to tell is measured again for this many steps.
_LONGEST = 900
# A program's change waits until it has this share of the rows that the detector keeps.
_SHARE_OF_ROWS = 0.75

Told = tuple[Alarm, Sequence[Effect]]


class _Held(NamedTuple):
    """A change at `first` to a segment that began at `start`. A program's columns all count as the first.

    If segments that are too short came after it, the current one began at `latest`. It is told no sooner than `due`.
    """

    column: int
    start: int
    first: int
    latest: int
    due: int
    probability: float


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
        # A return would take about as long to be detected as the change did.
        new = _Held(0, start, index, index, alarm.detected_at + self._min_length - 1, alarm.probability)
        if isinstance(stream, DefaultStream):
            own = [(new._replace(column=x.column, start=index - x.before.count), [x]) for x in change.effects]
        else:
            own = [(new, list(change.effects))]
        ended, ready = [], []
        for held, effects in own:
            old = self.held.pop(held.column, None)
            if old and 0 < index - old.latest < self._min_length:
                self.held[held.column] = old._replace(latest=index, due=held.due)
                continue
            if old and old.latest < index and old.due >= alarm.detected_at:
                ended.append((old, self._measure(stream, old, index)))
            self.held[held.column] = held
            ready += [(held, effects)] * (self._min_length == 1)
        yield from self._tell(ended, alarm.detected_at)
        yield from self._tell(ready, alarm.detected_at)

    def review(self, stream: Any) -> Iterator[Told]:
        """What can be told at any other step. A change's first few values may understate it, and a trend adds to it."""
        measured, now = [], stream.position - 1
        for held in list(self.held.values()):
            age, waited = now - held.first, now - held.due
            is_last = waited > _LONGEST if isinstance(stream, DefaultStream) else age >= _SHARE_OF_ROWS * stream.kept
            if is_last or waited == 0 or (waited > 0 and age % (1 + age // 16) == 0):
                measured.append((held, effects := self._measure(stream, held, now + 1)))
                if is_last or not effects:
                    del self.held[held.column]
        yield from self._tell(measured, now)

    def _measure(self, stream: Any, held: _Held, stop: int) -> Sequence[Effect]:
        column, start, first, latest, _, probability = held
        if not isinstance(stream, DefaultStream):
            effects = findings.program_effects(stream.model, stream.rows(start, first), stream.rows(latest, stop))
        elif first == latest:
            effects = [stream.past().effect(column, probability, start, first, stop=stop)]
        else:
            after = stream.past().effect(column, probability, first, latest, stop=stop).after
            effects = [replace(stream.past().effect(column, probability, start, first, stop=latest), after=after)]
        return [each for each in effects if first == latest or findings.has_not_returned(each)]

    def _tell(self, measured: Sequence[tuple[_Held, Sequence[Effect]]], now: int) -> Iterator[Told]:
        """The columns of one change come in one alarm."""
        alarms: dict[Alarm, list[Effect]] = {}
        for held, effects in measured:
            if large := [each for each in effects if self._least.is_met_by(each)]:
                alarms.setdefault(Alarm(held.first, held.probability, now), []).extend(large)
                self.held = {column: each for column, each in self.held.items() if each != held}
        yield from alarms.items()
