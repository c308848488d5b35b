"""What a change did to each column that it touched, in the column's own units."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from quivers.errors import QuiversError
from quivers.util import cached_property

# A segment is described by a line if its slope is this many standard errors from 0, and it has so many values.
SLOPED, FEWEST_SLOPED = 3.0, 5
# A value is wild if it lies this many times the width of the middle 80% beyond them.
WILD = 10.0
# However alike its neighbouring values are, a segment of enough of them has this many degrees of freedom.
_LEAST_FREEDOM = 2.0


class Level(NamedTuple):
    """A segment of one column at one time, without its seasons and wild values.

    `mean` has the standard error `error`, which allows for autocorrelation, on `freedom` degrees of freedom. `slope`
    is for each step, and 0 unless it is clear beside its `slope_error`. `sd` is the spread of the `count` values about
    that line, and `move_sd` that of the moves from each to the next. Where the segment bends, they are those of its
    nearest part. If the segment after a change rises or falls steadily, it has reached `end` after so many `steps`.
    If the one before levels off, it stood at `end` so many `steps` from the change, which are then negative.
    """

    mean: float
    error: float
    slope: float
    sd: float
    count: int  # type: ignore[assignment]
    freedom: float
    slope_error: float = math.inf
    move_sd: float = math.nan
    end: float = math.nan
    steps: float = 0.0


class Part(NamedTuple):
    """So many readings in each `period` of a season. The first comes `delay` steps after the change."""

    period: float
    count: int  # type: ignore[assignment]
    delay: float


@dataclass(frozen=True)
class Effect:
    """`before` is where the earlier segment would have been at the change, and `after` is where the later one began.

    `column` counts from 0, and `name` is None for data without names. `probability` is that the change touched it.
    Where a season changed its shape, the levels are those of the `part` of each cycle that moved most.
    """

    column: int
    name: str | None
    probability: float
    before: Level
    after: Level
    part: Part | None = None

    @property
    def difference(self) -> float:
        return self.after.mean - self.before.mean

    @property
    def error(self) -> float:
        """The standard error of the difference."""
        return math.hypot(self.before.error, self.after.error)

    def interval(self, level: float = 0.95) -> tuple[float, float]:
        """Welch's interval for the difference, given where the change was."""
        if not 0 < level < 1:
            raise QuiversError(f"An interval's level lies between 0 and 1, not at {level!r}.")
        reach = self.error
        if 0 < reach < math.inf:
            freedom = 1 / sum((side.error / reach) ** 4 / side.freedom for side in (self.before, self.after))
            reach *= float(stdtrit(freedom, 0.5 + level / 2))
        return self.difference - reach, self.difference + reach


class LazyEffects(Sequence[Effect]):
    """They are measured when they are first read, since that can take longer than finding the change."""

    def __init__(self, measure: Callable[[], Iterable[Effect]]) -> None:
        self._measure = measure

    @cached_property
    def _effects(self) -> tuple[Effect, ...]:
        return tuple(self._measure())

    def __getitem__(self, at: Any) -> Any:
        return self._effects[at]

    def __len__(self) -> int:
        return len(self._effects)

    def __eq__(self, other: object) -> bool:
        return self._effects == (other._effects if isinstance(other, LazyEffects) else other)

    def __hash__(self) -> int:
        return hash(self._effects)

    def __repr__(self) -> str:
        return repr(self._effects)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._effects,)


@dataclass(frozen=True)
class Change:
    """A new segment began at `index`. `effects` has the columns that it touched, in their order."""

    index: int
    probability: float
    effects: Sequence[Effect]


def tame(values: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One segment without the values that are missing or wild."""
    ordered = np.sort(values)
    if len(values) and math.isnan(ordered[-1]):
        return tame(values[values == values], times[values == values])
    if len(values) < 2:
        return values, times
    tenth = (len(values) + 5) // 10
    low, high = ordered.item(tenth), ordered.item(-1 - tenth)
    least, most = low - WILD * (high - low), high + WILD * (high - low)
    # Rare events are not wild, but a lone one is.
    if least <= ordered[0] <= ordered[-1] <= most or (high == low and np.count_nonzero(values != low) > 1):
        return values, times
    is_kept = (values >= least) & (values <= most)
    return values[is_kept], times[is_kept]


def level_at(time: float, values: np.ndarray, times: np.ndarray) -> Level:
    """From one segment's values, some of which may be missing."""
    return fit_level(time, *tame(values, times))[0]


def fit_level(time: float, values: np.ndarray, times: np.ndarray) -> tuple[Level, np.ndarray]:
    """From tame values, with their residuals."""
    if (count := len(values)) < 2:
        return Level(float(next(iter(values), math.nan)), math.inf, 0.0, math.nan, count, 1.0), np.zeros(count)
    residuals, middle = values - values[0], float(times.sum()) / count
    offset, drift = float(residuals.sum()) / count, residuals.item(-1) / (count - 1)
    x, moves, mean = times - middle, residuals[1:] - residuals[:-1] - drift, values.item(0) + offset
    residuals -= offset
    leverage, move_sd = float(x @ x), math.sqrt(moves @ moves / (count - 1))
    if count >= FEWEST_SLOPED and leverage:
        slope = float(x @ residuals) / leverage
        sd, long_run, freedom = _noise(about_line := residuals - slope * x, 2)
        if abs(slope) * math.sqrt(leverage) > long_run * SLOPED * (1 + 3 / freedom):
            error = long_run * math.sqrt(1 / count + (time - middle) ** 2 / leverage)
            mean += slope * float(time - middle)
            return Level(mean, error, slope, sd, count, freedom, long_run / math.sqrt(leverage), move_sd), about_line
    sd, long_run, freedom = _noise(residuals, 1)
    slope_error = long_run / math.sqrt(leverage) if leverage else math.inf
    return Level(mean, long_run / math.sqrt(count), 0.0, sd, count, freedom, slope_error, move_sd), residuals


def _noise(residuals: np.ndarray, fitted: int) -> tuple[float, float, float]:
    """The standard deviation, that of independent noise whose means vary as much, and the degrees of freedom."""
    count, squares = len(residuals), float(residuals @ residuals)
    sd = math.sqrt(squares / max(count - fitted, 1))
    correlation = float(residuals[1:] @ residuals[:-1]) / squares if squares else 0.0
    # A short series understates its autocorrelation.
    correlation = min(max(correlation + (fitted + 3 * correlation) / count, 0.0), 1 - 2 / (count + 1))
    ratio = min((1 + correlation) / (1 - correlation), max(count / (fitted + _LEAST_FREEDOM), 1.0))
    return sd, sd * math.sqrt(ratio), max(count / ratio - fitted, 1.0)
