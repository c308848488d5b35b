"""What holds for a column of the default model throughout: its scale, seasons, wandering and shape of noise."""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from quivers.backends.torch import Evaluator
from quivers.changepoint.compiled import scales
from quivers.changepoint.default_model import (
    HUMP_FREEDOM,
    HUMP_PEAK,
    HUMPS,
    MEMORY,
    default_recursion,
)
from quivers.changepoint.effects import level_at
from quivers.changepoint.filter import RefusedRow
from quivers.changepoint.idle import Idle
from quivers.changepoint.season import Season
from quivers.changepoint.steps import Side
from quivers.changepoint.trend import Trend
from quivers.errors import DataError, QuiversError

# In a volatile column, the variance is learnt from about this many last values.
VOLATILE_MEMORY = 15.0
# Jumps and outliers in a wandering column reach this many times as far, as its moves understate its spread.
_WANDERING_REACH = 3.0
# The shocks of a wandering column are about this many times those of independent noise with the same moves and bends.
_WANDERING_SHOCKS = 1.4
# Beside humps, this many first values tell where the main part of the noise starts out.
_ANCHORING = 24
# The guess at a segment's noise is worth twice this many values: without humps, beside them, and where it is common.
_SHAPES = 1.5, 5.0, 20.0
# The chance that a segment wanders: in most columns, and in one that has been found to.
_WANDERING = 0.02, 0.99
# The weight of the last value in a wandering segment's moving average, likewise.
_SMOOTHING = 0.07, 0.2
# A segment's local linear trend, likewise, and its chance in a column that has been found to have one of its own.
# That is less if it settles, since a step after a warm-up seldom starts another.
_TRENDS, _TRENDING = (Trend(0.12), Trend(0.45)), (0.95, 0.5)


class Hump(NamedTuple):
    """A part of the noise that lies to one side of the rest, or is wider."""

    share: float
    offset: float
    scale: float


@dataclass(frozen=True)
class Noise:
    """The model describes a column's readings, or their logarithms, less its seasons."""

    # This many equal readings in a row count as one.
    hold: int = 1
    # If positive, readings above it are modelled by their logarithm, and any below it by the tangent there.
    knee: float = 0.0
    seasons: tuple[Season, ...] = ()
    idle: Idle | None = None
    # What multiplies a gap for a column that wanders, where each working day has a level of its own.
    overnight: float = 1.0
    # After this time the seasons are forecasts, whose errors multiply the noise's variance by `inflation`.
    fitted_until: float = 0.0
    inflation: float = 1.0
    humps: tuple[Hump, ...] = ()
    # Beside humps, the moves overstate the rest of the noise. It is guessed at no more than this.
    ceiling: float = math.inf
    wanders: bool = False
    is_volatile: bool = False
    resolution: float = 0.0
    # The variance of the readings' rounding on the model's scale, where logarithms or seasons hide it.
    floor: float = 0.0
    # That which most of a wandering column's segments follow.
    trend: Trend | None = None
    # If positive, every segment's noise is of about this size.
    sd: float = 0.0
    # What multiplies the hazard, and the size of jumps, slopes and outliers.
    pace: float = 1.0
    jumps: float = 1.0
    # What the jumps are centred on, where steps mostly go one way.
    rise: float = 0.0
    # The readings have no noise but `ceiling`, so their few moves are no sign of rounding.
    is_exact: bool = False

    @property
    def shape(self) -> float:
        """That of the gamma prior on a segment's precision."""
        return _SHAPES[2 if self.sd else bool(self.humps)]

    @property
    def smoothing(self) -> float:
        return _SMOOTHING[self.wanders]

    @property
    def local_trend(self) -> Trend:
        return self.trend or _TRENDS[self.wanders]

    @property
    def trending(self) -> float:
        """The share of the prior that is set aside for the local linear trend."""
        return _TRENDING[bool(self.trend.settling)] if self.trend else 0.0

    @property
    def wandering(self) -> float:
        """The chance that a segment is not steady."""
        return _WANDERING[self.wanders]

    @property
    def reach(self) -> float:
        """What multiplies the size of jumps and outliers."""
        return self.jumps * (_WANDERING_REACH if self.wanders else 1.0)

    @property
    def shocks(self) -> float:
        """What multiplies the scales that are measured from neighbouring values."""
        return self.trend.shocks if self.trend else _WANDERING_SHOCKS if self.wanders else 1.0

    @property
    def periods(self) -> list[float]:
        return list(dict.fromkeys(each.period for each in (*self.seasons, self.idle) if each))

    def active(self, readings: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Those of idle hours are missing."""
        return self.idle.without(readings, times) if self.idle else readings

    def spread(self, times: np.ndarray) -> Any:
        """What the seasons multiply the noise by."""
        return math.prod(season.at(times, season.spread) for season in self.seasons)

    def to_model(self, readings: np.ndarray, times: np.ndarray) -> np.ndarray:
        readings = self.active(readings, times)
        if self.knee:
            above = np.maximum(readings, self.knee)
            readings = np.log(above / self.knee) + np.maximum((readings - above) / self.knee, -1e100)
        return readings - sum(season.at(times) for season in self.seasons) if self.seasons else readings

    def from_model(self, values: np.ndarray, times: np.ndarray | None = None) -> np.ndarray:
        """Without times, the seasons stay out."""
        if times is not None:
            values = values + sum(season.at(times) for season in self.seasons)
        with np.errstate(over="ignore"):
            values = self.knee * (np.exp(np.maximum(values, 0)) + np.minimum(values, 0)) if self.knee else values
        return np.where(self.idle.covers(times), 0.0, values) if self.idle and times is not None else values

    def likeliest_level(self, values: np.ndarray) -> float:
        """The one of these values that serves best as the centre of the main part."""
        values, main = values[values == values], Hump(1 - sum(hump.share for hump in self.humps), 0.0, self.ceiling)
        shares, offsets, sds = np.array([main, *self.humps]).T[:, :, None, None]
        squares = ((values - values[:, None] - offsets) / sds).clip(-1e6, 1e6) ** 2
        return float(values[np.log((shares / sds * hump_density(squares)).sum(0)).sum(1).argmax()])

    def adjusted(self, readings: np.ndarray, times: np.ndarray, like: np.ndarray | None = None) -> Side:
        """One segment without the seasons. One that plainly has none, such as an outage, is taken as it is.

        Seasons that multiply are taken to average 1, as those that add average 0, or else what they do at times `like`.
        """
        readings = self.active(readings, times)
        if not self.seasons:
            return readings, times
        if like is None:
            offset = sum(season.mean(times, bool(self.knee)) for season in self.seasons)
        else:
            offset = np.logaddexp.reduce(sum(season.at(like) for season in self.seasons)) - math.log(len(like))
        values = self.from_model(self.to_model(readings, times) + offset)
        raw, adjusted = (level_at(0.0, each, times) for each in (readings, values))
        is_flat = raw.count > 2 and not raw.slope and raw.sd <= (raw.count > 5) * adjusted.sd / 4
        return readings if is_flat or not (raw.mean or raw.sd) else values, times

    def adjusted_around(self, before: Side, after: Side) -> tuple[Side, Side]:
        """Both sides of a change. Within a cycle, there is no telling whether it multiplied the seasons too.

        So the later readings are then compared with what the earlier side expects at those very times.
        """
        (readings, times), is_known = after, ~np.isnan(self.active(*after))
        if not (self.knee and self.seasons and is_known.any() and np.ptp(times) < max(self.periods)):
            return self.adjusted(*before), self.adjusted(*after)
        readings, times = readings[is_known], times[is_known]
        earlier, multiplied = self.adjusted(*before, like=times), self.adjusted(readings, times, like=times)
        logs = np.sum([season.at(times) for season in self.seasons], 0)
        factors, level = np.exp(logs - logs.max()), level_at(earlier[1].max(initial=0.0), *earlier).mean
        added = readings - level * (factors / factors.mean() - 1), times
        return earlier, min(multiplied, added, key=lambda side: level_at(0.0, *side).sd)


class Column:
    """One column under one noise, as the filter asks for it.

    It has this share of the hazard, which counts at most `most_steps` for the mean gap between values.
    """

    # The first few values also set the scales, which are rough until then.
    settling = 5

    def __init__(self, noise: Noise, hazard: float, share: float, most_steps: float = math.inf) -> None:
        self.noise, self._arguments = noise, (noise, hazard, share, most_steps)
        self.recursion, self.constants = default_recursion(), Evaluator()
        humps = [*noise.humps, *[Hump(0.0, 0.0, 1.0)] * len(HUMPS)][: len(HUMPS)]
        white, level, slope = noise.local_trend.variances
        priors = (
            noise.shape,
            bool(noise.humps),
            1 / (VOLATILE_MEMORY if noise.is_volatile else MEMORY),
            noise.resolution,
            noise.smoothing,
            noise.wandering,
            noise.trending,
            white,
            level,
            slope,
            noise.local_trend.has_slope,
            noise.local_trend.settling,
        )
        self._settings = np.array(
            [noise.hold, noise.ceiling, hazard, share * noise.pace, most_steps, *priors, *chain(*humps)]
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return Column, self._arguments

    def rows(self, readings: np.ndarray, times: np.ndarray, memory: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows, and the memory after them."""
        noise, readings = self.noise, np.ascontiguousarray(readings)
        rows, memory, refused = scales.track(readings, noise.to_model(readings, times), times, memory, self._settings)
        if refused >= 0:
            raise RefusedRow(refused)
        if noise.wanders or noise.jumps != 1:
            rows[:, scales.NOVELTY] = 0.0
            rows[:, scales.WIDTH] *= noise.reach * noise.shocks
            rows[:, scales.NOISE] = np.minimum(rows[:, scales.NOISE] * noise.shocks, noise.ceiling)
        if noise.rise:
            rows[:, [scales.CENTRE, scales.PREVIOUS]] += noise.rise
        if noise.overnight != 1:
            rows[:, scales.GAP] += (noise.overnight - 1) * (rows[:, scales.GAP] - 1).clip(0)
        if noise.sd:
            rows[:, scales.NOISE] = noise.sd
        if noise.is_exact:
            rows[:, scales.NOISE], rows[:, scales.FLOOR] = noise.ceiling, noise.ceiling**2
        if noise.floor:
            rows[:, scales.FLOOR] = np.maximum(rows[:, scales.FLOOR], noise.floor)
        if noise.knee:
            rows[:, scales.LOG_FACTOR] -= np.log(np.fmax(readings, noise.knee))
        if noise.seasons:
            spread = noise.spread(times)
            rows[:, scales.INFLATION] = spread * spread * np.where(times > noise.fitted_until, noise.inflation, 1.0)
        return rows, memory

    def rows_with_hindsight(self, readings: np.ndarray, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The first values have no past to take their scales from, so they take them from those that follow."""
        readings = self.noise.active(readings, times)
        present = (readings == readings).nonzero()[0]
        following = present[1 : scales.WINDOW * self.noise.hold][::-1]
        try:
            memory = self.rows(readings[following], times[following], np.zeros(scales.MEMORY_SIZE))[1]
        except RefusedRow as refused:
            raise RefusedRow(int(following[refused.row])) from None
        memory[scales.LAST_READING], memory[scales.ROWS] = math.nan, 0
        memory[scales.LAST_TIME] = times[present[0]] - 1 if len(present) else 0.0
        rows, memory = self.rows(readings, times, memory)
        rows[:, scales.NOVELTY] = 0.0
        if len(present) and present[0]:
            rows[present[0], scales.LOG_START] = scales.LOG_NEVER
        if len(present) and self.noise.humps:
            rows[present[0], scales.ANCHOR] = self.noise.likeliest_level(rows[present[:_ANCHORING], scales.VALUE])
        return rows, memory

    def rows_of_whole(self, readings: np.ndarray, times: np.ndarray) -> np.ndarray:
        """A segment can learn that its noise is above the guess, and only slowly that it is far below.

        So the guess comes from the values before or from those after, whichever are quieter.
        """
        rows = self.rows_with_hindsight(readings, times)[0]
        with suppress(RefusedRow):  # A series that dies away has no scale at its end.
            following = self.rows_with_hindsight(readings[::-1], times[::-1])[0][::-1, scales.NOISE]
            rows[:, scales.NOISE] = np.minimum(rows[:, scales.NOISE], following)
        return rows

    def explain(self, row: np.ndarray, place: str) -> QuiversError:
        return out_of_range(row[scales.VALUE], place)


def hump_density(squares: np.ndarray) -> np.ndarray:
    kernels = 1 / (1 + squares / HUMP_FREEDOM)
    return kernels * kernels * HUMP_PEAK


def out_of_range(value: float, place: str) -> DataError:
    return DataError(f"The value {value:g}{place} is too large or too small to square.", hint="Change the units.")
