"""What the times of a series say, and how many steps lie between them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from quivers.changepoint.repetitions import Runs
from quivers.changepoint.roles import (
    as_column,
    as_written,
    columns_of,
    compact_dates,
    epoch_unit,
    find_time,
    is_stamp,
    parts_of,
    time_column,
)
from quivers.data.containers import Column, is_frame, is_instance, keys_of
from quivers.data.dates import WRITE_ISO, parse_dates
from quivers.data.labels import show
from quivers.errors import DataError, QuiversError
from quivers.util import cached_property, printable

_HOUR, _DAY, _YEAR = 3600.0, 86400.0, 365.2425 * 86400
_SECONDS = {"ms": 1e-3, "s": 1.0, "m": 60.0, "min": 60.0, "h": _HOUR, "d": _DAY, "w": 7 * _DAY}
_SECONDS |= {"mo": _YEAR / 12, "q": _YEAR / 4, "y": _YEAR}
_DURATION = re.compile(rf"(\d+\.?\d*|\.\d+) ?({'|'.join(_SECONDS)})?")
_OFFSET = re.compile(r":\d\d(?:[.,]\d+| \d{4})? ?(?:UTC|GMT)?([-+])(\d\d):?(\d\d)?$")
# A time this near a whole step is on it, as months of 28 days and days of 23 hours are.
_JITTER = 0.2
# A time that is late, or falls on the same step as the one before, is a reading of its own this many steps later.
INSTANT = 2.0**-20


class Moments(NamedTuple):
    """Seconds since 1970 in UTC, or plain numbers if they are not `dated`. The wall clock is `offsets` ahead."""

    values: np.ndarray
    offsets: np.ndarray
    dated: bool
    # The format of dates that were text.
    form: str = ""

    def take(self, rows: Any) -> Moments:
        return self._replace(values=self.values[rows], offsets=self.offsets[rows])


def readings(cells: np.ndarray) -> Iterator[Moments]:
    """Each way to read all the cells as times. 01/02/2024 has two."""
    in_utc = np.zeros(len(cells))
    if cells.dtype.kind == "M":
        if not np.isnat(cells).any():
            yield Moments(_seconds(cells), in_utc, True)
    elif cells.dtype == object:
        texts = [str(cell).strip() for cell in cells]
        for parsed in (each for each in parse_dates(texts) if not each.failures.any()):
            seconds = _seconds(parsed.moments)
            if not parsed.form:  # A time of day may have passed midnight.
                seconds = min(seconds, past_midnight(seconds), key=lambda each: (np.diff(each) < 0).sum())
            yield Moments(seconds, np.array([*map(_offset, texts)]), True, parsed.form)
    elif len(cells) and np.isfinite(cells).all():
        yield _from_numbers(cells.astype(np.float64))


def past_midnight(seconds: np.ndarray) -> np.ndarray:
    """Each time of day on the day that puts it nearest to the one before."""
    return seconds - _DAY * np.append(0, np.rint(np.diff(seconds) / _DAY).cumsum())


def _seconds(moments: np.ndarray) -> np.ndarray:
    return np.asarray((moments - np.datetime64(0, "us")) / np.timedelta64(1, "s"))


def _offset(text: str) -> float:
    found = _OFFSET.search(text)
    return float(f"{found[1]}1") * (_HOUR * int(found[2]) + 60 * int(found[3] or 0)) if found else 0.0


def _from_numbers(numbers: np.ndarray) -> Moments:
    """They may count from 1970, or be written as 20240131 or 202401."""
    in_utc = np.zeros(len(numbers))
    if per_second := epoch_unit(numbers):
        return Moments(numbers / per_second, in_utc, True)
    if (days := compact_dates(numbers)) is not None:
        return Moments(_seconds(days), in_utc, True)
    return Moments(numbers, in_utc, False)


def _rises_and_falls(values: np.ndarray) -> tuple[int, int]:
    return int((values[1:] > values[:-1]).sum()), int((values[1:] < values[:-1]).sum())


def best_reading(cells: np.ndarray) -> Moments | None:
    """The one that is most nearly in order, oldest or newest first, and then the most even and the shortest."""

    def disorder(found: Moments) -> tuple[int, float, float]:
        gaps = np.diff(np.unique(found.values))
        unevenness = round(float(np.log2(gaps.max() / gaps.min()))) if len(gaps) else 0
        return min(_rises_and_falls(found.values)), unevenness, float(np.ptp(found.values))

    return min(readings(cells), key=disorder, default=None)


@dataclass(frozen=True)
class Clock:
    """Counts steps of so many seconds, or of a plain time's units, from the `origin`.

    It follows the wall clock into daylight saving and out, as people's habits do, and no further from `offset`.
    """

    origin: float
    offset: float
    step: float
    dated: bool
    skips_weekends: bool = False

    @staticmethod
    def fitted_to(moments: Moments) -> Clock:
        clock = Clock(float(moments.values[0]), float(moments.offsets[0]), 1.0, moments.dated)
        times = np.unique(moments.values)
        if len(times) < 2:
            return clock
        clock = replace(clock, step=_usual_step(np.diff(times), moments.dated))
        if moments.dated and clock.step == _DAY and np.ptp(times) > 6 * _DAY:
            days = ((times + clock.offset + _HOUR) // _DAY).astype("datetime64[D]")
            return replace(clock, skips_weekends=bool(np.is_busday(days).all()))
        return clock

    def steps_in(self, seconds: float) -> float:
        return round(seconds / self.step * (5 / 7 if self.skips_weekends else 1), 9)

    @property
    def natural_periods(self) -> tuple[float, ...]:
        """A day, a week and a year, where those are several steps."""
        return tuple(steps for steps in map(self.steps_in, (_DAY, 7 * _DAY, _YEAR)) if steps > 3 and self.dated)

    def positions(self, moments: Moments, by_wall: bool = True) -> np.ndarray:
        saving = moments.offsets - self.offset
        times = moments.values + np.where(by_wall & (np.abs(saving) <= _HOUR), saving, 0.0)
        steps = (times - self.origin) / self.step
        if self.skips_weekends:
            days = ((np.append(self.origin, times) + self.offset + _HOUR) // _DAY).astype("datetime64[D]")
            steps = np.busday_count(days[0], days[1:]).astype(np.float64)
        return on_whole_steps(steps)


def on_whole_steps(steps: np.ndarray) -> np.ndarray:
    return np.where(np.abs(steps - steps.round()) <= _JITTER, steps.round(), steps)


def _usual_step(gaps: np.ndarray, dated: bool) -> float:
    """The spacing of the grid that the times lie on, or else their median gap."""
    shortest = gaps[gaps < 1.5 * np.quantile(gaps, 0.2, method="lower")]
    step = float(np.median(shortest))
    if np.mean(np.abs(gaps / step - np.rint(gaps / step).clip(1)) <= _JITTER) < 0.8:
        return float(np.median(gaps))
    is_exact = len(shortest) > 3 and not np.ptp(shortest) and step < 360 * _DAY
    for unit in (_YEAR / 12, _DAY, _HOUR, 60.0, 1.0) if dated and not is_exact else ():
        if abs(round(step / unit) * unit - step) < 0.05 * min(step, 3 * unit):
            return round(step / unit) * unit
    return step


def clocks_went_back(moments: Moments) -> np.ndarray:
    """For each time after the first, whether it repeats part of an hour of the night, as when daylight saving ends."""
    gaps, later = np.diff(moments.values), moments.values[1:]
    if not moments.dated or moments.offsets.any():
        return np.zeros(len(gaps), bool)
    is_sunday = (later // _DAY) % 7 == 3
    month = later.astype("datetime64[s]").astype("datetime64[M]").astype(np.int64) % 12 + 1
    return (gaps <= 0) & (gaps > -_HOUR) & (later % _DAY < 4 * _HOUR) & is_sunday & np.isin(month, (4, 10, 11))


def read_season(season: Any) -> list[Any] | bool | None:
    """Periods as numbers of steps, or as durations such as `1d`, which wait for a clock."""
    if season is None or season is False or (isinstance(season, str) and season.lower() == "none"):
        return None if season is None else False
    periods = list(season) if isinstance(season, list | tuple | np.ndarray) else [season]
    found: list[Any] = []
    for part in chain.from_iterable(each.split(",") if isinstance(each, str) else [each] for each in periods):
        if hasattr(part, "total_seconds"):
            part = f"{part.total_seconds():f}s"
        if isinstance(part, str):
            if not (duration := _DURATION.fullmatch(part := part.strip().replace("M", "mo").lower())):
                hint = f"Write a number of steps, or a duration such as 1d,1w in {', '.join(_SECONDS)}."
                raise QuiversError(f"{show(part)} is not the period of a season.", hint=hint)
            part = part if duration[2] else float(part)
        found.append(part.item() if isinstance(part, np.generic) else part)
    return found


def season_in_steps(season: Any, clock: Clock | None) -> Any:
    periods = read_season(season)
    if not isinstance(periods, list):
        return periods
    for at, period in enumerate(periods):
        if isinstance(period, str) and (duration := _DURATION.fullmatch(period)):
            if clock is None or not clock.dated:
                hint = "Name a column of dates or of seconds since 1970 as the time, or give the period in steps."
                raise QuiversError(f"A season of {period} needs dates or times.", hint=hint)
            periods[at] = clock.steps_in(float(duration[1]) * _SECONDS[duration[2]])
            if periods[at] < 2:
                raise QuiversError(f"A season of {period} is shorter than two steps of the series.")
    return periods


@dataclass(frozen=True)
class Timeline:
    """The `rows` of a table in order of time, and their times. Those that cannot be read have no `moments`."""

    name: str
    rows: np.ndarray
    written: list[str]
    moments: Moments | None
    # Those of the rows, which say where runs begin.
    labels: Sequence[str] | None = None

    @staticmethod
    def of(column: Column) -> Timeline:
        """In the table's own order."""
        written, moments = as_written(column), best_reading(column.values)
        if moments is None:
            fault = f"`{column.name}` cannot all be read as times"
            if is_stamp(column.name, column.values) or column.values.dtype != object:
                at = next((at for at in range(len(written)) if not best_reading(column.values[at : at + 1])), None)
                fault += "" if at is None else f" ({show(written[at])}{column.place([at])})"
            warnings.warn(printable(f"{fault}, so the rows are taken to be in order."), stacklevel=4)
        return Timeline(column.name, np.arange(len(written)), written, moments)

    def take(self, places: np.ndarray) -> Timeline:
        written = [self.written[at] for at in places.tolist()]
        return Timeline(self.name, self.rows[places], written, self.moments and self.moments.take(places))

    def in_order(self, column: Column, may_sort: bool, warn_of_repeats: bool = True) -> Timeline:
        if self.moments is None:
            return self
        gaps = np.where(clocks_went_back(self.moments), np.inf, np.diff(self.moments.values))
        if (gaps < 0).any():
            if may_sort:
                # Where the newest rows come first, so do the newest of those that share a date.
                rises, falls = _rises_and_falls(self.moments.values)
                order = np.lexsort([np.arange(len(self.rows)) * (-1 if falls > rises else 1), self.moments.values])
                return self.take(order).in_order(column, False, warn_of_repeats)
            at = int((gaps < 0).argmax()) + 1
            move = f"from {show(self.written[at - 1])} to {show(self.written[at])}{column.place([self.rows[at]])}"
            hint = "Name the column of times with --time or `time=`, and the rows are sorted by it."
            raise DataError(f"`{self.name}` goes back {move}.", hint=hint)
        if warn_of_repeats and (gaps == 0).any():
            at = int((gaps == 0).argmax()) + 1
            repeat = f"`{self.name}` repeats {show(self.written[at])}{column.place([self.rows[at]])}"
            advice = "Such rows are readings of one series at one time. For several series, use --by or `by=`."
            warnings.warn(printable(f"{repeat}. {advice}"), stacklevel=4)
        return self

    @cached_property
    def _starts(self) -> np.ndarray:
        """Whether each row begins a run. Times that cannot be read serve as labels."""
        times, dated = (self.moments.values, self.moments.dated) if self.moments else (None, False)
        labels = self.labels if self.moments else self.labels or self.written
        return Runs.fitted_to(labels, times, dated).starts(labels, times)

    @property
    def clock(self) -> Clock | None:
        return self.moments and Clock.fitted_to(self.moments.take(self._starts))

    def elapsed(self, by_wall: bool = True) -> np.ndarray | None:
        """The steps before each row, or None if they are even. A run's rows all have the time of its first."""
        steps = self._starts.astype(np.float64)
        if self.moments and (clock := self.clock):
            shown = clock.positions(self.moments.take(self._starts), by_wall)
            positions = np.maximum.accumulate(shown)
            if by_wall:
                ties = np.append(0, np.diff(shown) == 0).cumsum()
                positions += INSTANT * (ties - ties[positions.searchsorted(positions)])
            steps[self._starts] = np.diff(positions, prepend=positions[0] - 1)
        return None if (steps == 1).all() else steps


def without_time(values: Any, time: Any) -> tuple[Any, Timeline | None]:
    """The values of `segment`, and their times: those given, or named, or found."""
    is_table = isinstance(values, Mapping) or is_frame(values)
    if time is False or (time is None and not (is_table or is_instance(values, "pandas", "Series"))):
        return values, None
    columns = columns_of(values)
    if time is None or isinstance(time, str):
        name = time or (find_time(columns) if len(columns) > 1 else None)
        if name is None:
            return values, None
        column, parts = time_column(name, columns), parts_of(name, columns)
        if is_table:
            values = {str(key): values[key] for key in keys_of(values) if str(key) not in parts}
    else:
        column = as_column("time", time)
    if column.values.shape != (count := next(reversed(columns.values())).values.shape[:1]):
        raise DataError(
            f"`{column.name}` needs one time for each row, so the shape {count}, not {column.values.shape}."
        )
    try:
        return values, Timeline.of(column).in_order(column, may_sort=False)
    except DataError as error:
        raise DataError(error.message, hint="Sort the rows, or use `detect` with `time=`, which does.") from None


def unreadable(cell: Any) -> DataError:
    return DataError(f"{show(cell)} cannot be read as a time like the earlier ones. {WRITE_ISO}")
