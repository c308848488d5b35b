"""Read what the default model is given: columns of values, the steps between them, and the periods of seasons."""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from quivers.changepoint.roles import as_column, is_stamp
from quivers.changepoint.seasons import Periods
from quivers.changepoint.times import Clock, on_whole_steps, readings, season_in_steps
from quivers.data import Need
from quivers.data.containers import is_frame, keys_of, to_column
from quivers.data.labels import show_some
from quivers.data.values import to_numbers
from quivers.errors import DataError, QuiversError

# Beyond this, a clock in floating point no longer counts single steps.
_LONGEST = 1e15
# A stream's step is learnt from this many gaps between its times.
_FIRST_GAPS = 7


class Columns(NamedTuple):
    """How many columns a series has, and the keys of the table or dict that gave them, if any."""

    count: int  # type: ignore[assignment]
    keys: Sequence[str]

    @staticmethod
    def of(values: Any, one_step: bool = False) -> Columns:
        """Dates and timestamps are no series."""
        by_name = _by_name(values)
        by_name = _without_times(by_name, ()) or by_name
        return Columns(read_series(by_name or values, one_step).shape[1], list(by_name))

    def name(self, column: int) -> str | None:
        return self.keys[column] if len(self.keys) == self.count else None

    def table(self, values: Any, one_step: bool = False) -> np.ndarray:
        """One line for each step."""
        if one_step and self.count == 1 and isinstance(values, float | int) and abs(values) < 1e300:
            return np.array([[values]], dtype=np.float64)
        if self.keys and (by_name := _by_name(values)):
            if (by_name := _without_times(by_name, self.keys)).keys() != set(self.keys):
                names, given = show_some(self.keys), show_some(list(by_name))
                raise DataError(f"The series are {names}, but these data name {given}.")
            values = {name: by_name[name] for name in self.keys}
        table = read_series(values, one_step)
        if table.shape[1] != self.count:
            hint = "`update` takes one step, and `run` takes many."
            raise DataError(f"Earlier steps had {self.count} series, but this has {table.shape[1]}.", hint=hint)
        return table


def _by_name(values: Any) -> dict[str, Any]:
    return {str(key): values[key] for key in keys_of(values)} if isinstance(values, Mapping) or is_frame(values) else {}


def _without_times(by_name: dict[str, Any], known: Sequence[str]) -> dict[str, Any]:
    return {
        name: each
        for name, each in by_name.items()
        if name in known or not is_stamp(name, np.atleast_1d(to_column(name, each).values))
    }


def read_series(values: Any, one_step: bool = False) -> np.ndarray:
    """One line for each step, and one column for each series."""
    named = _by_name(values) or {"value" if one_step else "values": values}
    parts = []
    for key, each in named.items():
        name = getattr(each, "name", None) or key
        numbers = to_numbers(to_column(str(name), each), Need(key, None, observed=True))
        numbers = numbers[None] if one_step else numbers
        if numbers.ndim not in (1, 2):
            expected = "a number, or one for each series" if one_step else "a sequence, or a table with a row per step"
            raise DataError(f"`{name}` must be {expected}, but its shape is {numbers.shape[one_step:]}.")
        parts.append(numbers[:, None] if numbers.ndim == 1 else numbers)
    if len({len(part) for part in parts}) > 1:
        raise DataError(f"The series {show_some(list(named))} have unequal lengths: {show_some([*map(len, parts)])}.")
    if not sum(part.size for part in parts):
        raise DataError("There are no values.")
    return np.concatenate(parts, 1)


def read_times(elapsed: Any, count: int, last: float = -1.0) -> np.ndarray:
    """The time of each of `count` values, from the steps that have elapsed since the one before it."""
    if elapsed is None:
        steps = np.ones(count)
    else:
        steps = to_numbers(to_column("elapsed", elapsed), Need("elapsed", None, observed=True))
        if steps.shape not in ((), (count,)):
            raise DataError(
                f"`elapsed` needs one number for each of the {count:,} values, not the shape {steps.shape}."
            )
        steps = np.broadcast_to(steps, count).copy()
        if (invalid := ~((steps >= 0) & (steps < _LONGEST))).any():
            at = int(invalid.argmax())
            raise DataError(
                f"`elapsed` counts steps from 0 to 1e15, but is {steps[at]:g} in row {at} (counting from 0)."
            )
    steps[0] += last
    return steps.cumsum()


def read_stamps(values: Any, columns: Columns, clock: Sequence[float]) -> tuple[np.ndarray | None, Sequence[float]]:
    """The steps before each row by a stream's column of times, if it has one, and the clock after those rows.

    The clock holds the last time, and then the stream's first gaps, whose median so far is the step.
    """
    cells = (as_column(name, x).values for name, x in _by_name(values).items() if name not in columns.keys)
    stamps = next(cells, None) if columns.keys else None
    if stamps is None or len(found := list(readings(np.atleast_1d(stamps)))) != 1:
        return None, clock
    times, known, steps = found[0].values.tolist(), list(clock[1:]), []
    for gap in np.diff(times, prepend=clock[0] if clock else math.nan).tolist():
        if gap > 0 and len(known) < _FIRST_GAPS:
            bisect.insort(known, gap)
        steps.append(gap / known[(len(known) - 1) // 2] if gap > 0 else float(gap != 0))
    return on_whole_steps(np.array(steps)), (times[-1], *known)


def natural_periods(clock: Sequence[float]) -> tuple[float, ...]:
    """By the clock of `read_stamps`, once its step is known."""
    return Clock(0.0, 0.0, clock[1 + _FIRST_GAPS // 2], True).natural_periods if len(clock) > _FIRST_GAPS else ()


def read_periods(season: Any) -> Periods:
    """From a period in steps, a list of those, None, or False for a series that has no season."""
    if isinstance(season, Periods):
        return season
    if season is False:
        return Periods(search=False)
    periods = [] if season is None else list(season) if isinstance(season, list | tuple | np.ndarray) else [season]
    if not all(isinstance(period, Real) and 2 <= float(period) < math.inf for period in periods):
        raise QuiversError(f"`season` is a period of at least 2 steps, a list of those, or False, not {season!r}.")
    return Periods(tuple(sorted(set(map(float, periods)))))


def periods_by(clock: Clock | None, season: Any) -> Periods:
    """With a clock that has a calendar, periods may be durations, and some are natural."""
    if isinstance(season, Periods):
        return season
    periods = read_periods(season_in_steps(season, clock))
    return replace(periods, natural=clock.natural_periods) if clock and periods.search else periods


def refuse_for_programs(**options: Any) -> None:
    for name in (name for name, value in options.items() if value is not None):
        hint = "A program reads its seasons and times as columns, and takes a gap as missing values."
        raise QuiversError(f"`{name}` is for the default model, and not for a segment program.", hint=hint)
