"""Draw the default model's columns, with all that it has learnt of them.

A column is drawn on the model's scale at every step, and then read as its `Gauge` would read it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy.signal import lfilter

from quivers.changepoint.compiled import scales
from quivers.changepoint.compiled.columns import SHARED, TOUCHES
from quivers.changepoint.default_model import (
    COEFFICIENTS,
    COUPLING,
    FAMILIES,
    HUMP_FREEDOM,
    KINDS,
    MEMORY,
    OUTLIER_CHANCE,
    SHARES_WEIGHT,
    kind_chances,
)
from quivers.changepoint.hazards import HazardTable
from quivers.changepoint.learning import Learner
from quivers.changepoint.noise import VOLATILE_MEMORY, Noise
from quivers.changepoint.seasons import Periods
from quivers.changepoint.trend import youth

# Against overflow, σ stays within this factor of the first.
_SD_RANGE = 1e3
# The exponential of a Cauchy jump has no usable size. So on the logarithmic scale the prior is truncated to values
# within this distance of those that were seen, by drawing a segment up to so many times.
_BEYOND, _TRIES = math.log(10), 30
# An error beyond this many standard deviations is not from the main part of the noise.
_WILD = 3.5
# Readings lie on a grid if they miss it by less than this share of its step, and it has at most so many steps.
_ON_GRID, _FINEST = 0.01, 1e7


class Gauge(NamedTuple):
    """How values become readings. It rounds them to a grid, and repeats each as often as one of `repeats` says."""

    step: float = 0.0
    origin: float = 0.0
    least: float = -math.inf
    repeats: Sequence[int] = (1,)

    @staticmethod
    def like(readings: np.ndarray, is_fresh: np.ndarray) -> Gauge:
        """From readings that move, and of which none is missing. Those that were never negative stay so."""
        distinct = np.unique(readings)
        step, repeats = _grid_step(np.diff(distinct)), np.diff(np.flatnonzero(is_fresh)).tolist()
        return Gauge(step, float(distinct[0]), 0.0 if distinct[0] >= 0 else -math.inf, repeats or (1,))

    def read(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.step:
            values = self.origin + self.step * np.round((values - self.origin) / self.step)
            values = values.round(6 - math.floor(math.log10(self.step)))  # 0.3, and not 3 × 0.1.
        ends = rng.choice(self.repeats, len(values)).cumsum()
        refreshed = np.append(0, ends)[ends.searchsorted(np.arange(len(values)), "right")]
        return np.maximum(values[refreshed], self.least)


def _grid_step(gaps: np.ndarray) -> float:
    """Their greatest common divisor by Euclid's algorithm, or 0 if they have none."""
    step, span = float(gaps.min()), float(gaps.sum())
    while step * _FINEST > span:
        misses = np.abs(gaps - step * (counts := np.round(gaps / step)))
        if not len(misses := misses[misses > _ON_GRID * step]):
            return span / float(counts.sum())
        step = float(misses.min())
    return 0.0


class Source(NamedTuple):
    """A column's noise and gauge. On the model's scale, it has a first level, σ and width of jumps and outliers.

    `floor` is the variance that the model adds for rounding, or to a number that most readings equal.
    Its values stay within `bounds`.
    """

    noise: Noise = Noise()
    level: float = 0.0
    sd: float = 1.0
    width: float = scales.REACH
    floor: float = 0.0
    gauge: Gauge = Gauge()
    bounds: tuple[float, float] = -math.inf, math.inf

    def allows(self, values: np.ndarray) -> np.ndarray:
        return (values >= self.bounds[0]) & (values <= self.bounds[1])


class Sources(NamedTuple):
    """Independent shocks times `mixing` are correlated as the columns' are."""

    columns: Sequence[Source] = (Source(),)
    mixing: np.ndarray = np.ones((1, 1))

    @staticmethod
    def like(table: np.ndarray, times: np.ndarray, noises: Sequence[Noise], hazards: HazardTable) -> Sources:
        learner = Learner(hazards, True, 1 / len(noises), Periods(), runs=8)
        found = [_measure(learner, *each, times) for each in zip(noises, table.T, strict=True)]
        return Sources([source for source, _ in found], _mixing(np.transpose([errors for _, errors in found])))


def _measure(learner: Learner, noise: Noise, readings: np.ndarray, times: np.ndarray) -> tuple[Source, np.ndarray]:
    """By the filter's forecasts. It also gives their errors in standard deviations, or 0 where one is wild."""
    rows, present = learner.column(noise).rows_of_whole(readings, times), readings == readings
    is_fresh = ~np.isnan(values := rows[:, scales.VALUE])
    if len(np.unique(readings[present])) < 2:
        return Source(noise, float(next(iter(values[is_fresh]), 0.0)), 0.0, 0.0), np.zeros(len(rows))
    trial = learner.attempt(noise, 0.0, present, rows, len(rows))
    is_main = np.abs(standard := trial.errors / trial.sds) < _WILD
    level, sd, width, floor = np.median(rows[is_fresh], 0)[[scales.VALUE, scales.NOISE, scales.WIDTH, scales.FLOOR]]
    if is_main.any():
        sd = float(np.median(trial.sds[is_main])) * math.sqrt(np.mean(standard[is_main] ** 2))
        level = float(np.median((values - trial.errors * noise.spread(times))[is_main]))
    # The gauge adds its rounding again, and a `ceiling` has it twice: in the errors, and as their floor.
    sd = math.sqrt(max(min(sd**2, noise.ceiling**2 - floor) - floor, 0.0))
    # Without noise, most readings are the level itself.
    distinct, counts = np.unique(values[is_fresh], return_counts=True)
    level = level if sd else distinct[counts.argmax()]
    gauge = Gauge.like(readings[present], is_fresh[present])
    beyond = _BEYOND if noise.knee else math.inf
    bounds = float(distinct[0] - beyond), float(distinct[-1] + beyond)
    return Source(noise, float(level), sd, float(width), float(floor), gauge, bounds), np.where(is_main, standard, 0.0)


def _mixing(errors: np.ndarray) -> np.ndarray:
    """A square root of the correlation matrix, where each pair counts the rows in which neither error is 0."""
    squares = (errors**2).T @ (errors != 0)
    correlations = errors.T @ errors / np.sqrt(squares * squares.T).clip(1e-100)
    np.fill_diagonal(correlations, 1.0)
    variances, axes = np.linalg.eigh(correlations)
    root = (axes * np.sqrt(variances.clip(0))).T
    return root / np.linalg.norm(root, axis=0)


def draw_columns(
    sources: Sources, changes: Sequence[Sequence[int]], length: int, hazard: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The readings, the level, slope and σ behind each, and the change points. Each column has its own `changes`."""
    starts = np.transpose([np.isin(np.arange(length), own) for own in changes])
    if len(changes) > 1:
        shared = 1 + np.flatnonzero(rng.random(length - 1) < SHARED * hazard)
        starts[shared] |= rng.random((len(shared), len(changes))) < rng.choice(TOUCHES, (len(shared), 1))
    shocks = rng.standard_normal(starts.shape) @ sources.mixing
    columns = [_draw_column(*each, rng) for each in zip(sources.columns, starts.T, shocks.T, strict=True)]
    readings, truth = (np.stack(each, -1) for each in zip(*columns, strict=True))
    return readings, truth, np.flatnonzero(starts.any(1)).tolist()


def _draw_column(
    source: Source, starts: np.ndarray, shocks: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    noise, level, sd = source[:3]
    values, truth, times = np.empty(len(starts)), np.empty((len(starts), 3)), np.arange(len(starts), dtype=np.float64)
    seasons = sum((season.at(times) for season in noise.seasons), np.zeros(len(starts)))
    is_idle = noise.idle.covers(times) if noise.idle else np.zeros(len(starts), bool)
    shocks, nights = shocks * noise.spread(times), np.where(is_idle, math.sqrt(noise.overnight), 1.0)
    # A level below this would be hidden by the gauge, so jumps, slopes and wandering turn back from it.
    lowest = -math.inf if noise.knee else min(source.gauge.least - seasons.min(), level)
    for start, stop in pairwise([0, *np.flatnonzero(starts), len(starts)]):
        for _ in range(_TRIES):
            drawn = _draw_segment(source, not start, (level, sd), lowest, shocks[start:stop], nights[start:stop], rng)
            if source.allows(drawn.path).all():
                break
        path, count = _reflected(drawn.path, *source.bounds), stop - start
        outliers = (rng.random(count) < OUTLIER_CHANCE * (not noise.is_exact)) * rng.standard_cauchy(count)
        own = path + _humps(source, start, drawn.errors, rng) + drawn.width * outliers
        values[start:stop], truth[start:stop] = np.where(source.allows(own), own, path), drawn.truth
        level, sd = float(_reflected(drawn.last, *source.bounds)), drawn.truth.item(0, 2)
    values += seasons
    values = noise.knee * np.exp(values) if noise.knee else values
    return np.where(is_idle, 0.0, source.gauge.read(values, rng)), truth


class _Segment(NamedTuple):
    """Its `path` includes its `errors`, but no humps or outliers. The next one jumps from the `last` level."""

    path: np.ndarray
    errors: np.ndarray
    truth: np.ndarray
    last: float
    width: float


def _draw_segment(
    source: Source,
    is_first: bool,
    previous: tuple[float, float],
    lowest: float,
    shocks: np.ndarray,
    nights: np.ndarray,
    rng: np.random.Generator,
) -> _Segment:
    """From the prior, given the previous level and σ."""
    noise, (level, sd), count = source.noise, previous, len(shocks)
    width = source.width * (sd / source.sd if source.sd else 1.0)
    chances = list(kind_chances(noise.wandering, noise.trending).values())
    family, size, _ = list(KINDS.values())[rng.choice(len(KINDS), p=chances)]
    drawn = {name: rng.normal(*COEFFICIENTS[name]) for name in FAMILIES.get(family, ())[:size] if name != "one"}
    if family == "trend" and noise.local_trend.has_slope:
        drawn["time"] = rng.normal(*COEFFICIENTS["time"])
    slope = width / scales.REACH * drawn.get("time", 0.0) if sd else 0.0
    if not is_first:
        jump = noise.rise + width * rng.standard_cauchy()
        level += jump if level + jump >= lowest else abs(jump)
        sd, width = _next_scales(source, sd, rng)
    slope = slope if level + slope * count >= lowest else abs(slope)
    line, sds = level + slope * np.arange(count), sd * _volatility(count, rng) if noise.is_volatile else sd
    # Only a level that never reverts carries the night's shocks into the day.
    sds = sds * nights if family in ("walk", "trend") else sds
    path = line + _wander(noise, family, drawn, errors := sds * shocks)
    if family == "trend" and noise.local_trend.settling:
        turns = np.sqrt(noise.local_trend.settling * youth(np.arange(count))) * rng.normal(0.0, sd, count)
        path[1:] += turns[:-1].cumsum().cumsum()
    path = path if family == "steady" else np.maximum(path, 2 * lowest - path)
    truth = np.column_stack([line, np.full((count, 2), (slope, sd))])
    return _Segment(path, errors, truth, line[-1] if family == "steady" else path[-1], width)


def _reflected(path: Any, low: float, high: float) -> Any:
    """A segment that wanders for long enough leaves any bounds, however often it is drawn."""
    return high - np.abs((path - low) % (2 * (high - low)) - (high - low)) if high < math.inf else path


def _next_scales(source: Source, sd: float, rng: np.random.Generator) -> tuple[float, float]:
    """A new segment's σ and width. They lie about the last, or about the column's where it has a σ of its own."""
    if not source.sd:
        return 0.0, source.width
    noise = source.noise
    ratio = (1.0 if noise.sd or noise.humps else sd / source.sd) / math.sqrt(rng.gamma(noise.shape, 1 / noise.shape))
    ratio = min(max(ratio, 1 / _SD_RANGE), _SD_RANGE)
    return ratio * source.sd, ratio * source.width


def _volatility(count: int, rng: np.random.Generator) -> np.ndarray:
    """What multiplies σ. The log variance takes the steps for which the filter's forgetting is right, and reverts."""
    steps = math.sqrt(2) / VOLATILE_MEMORY * rng.standard_normal(count)
    return np.exp(lfilter([0.5], [1, 1 / MEMORY - 1], steps))


def _wander(noise: Noise, family: str, drawn: dict[str, float], shocks: np.ndarray) -> np.ndarray:
    """A local linear trend, or a regression on the last value and a moving average that is kept from exploding."""
    if family == "steady":
        return shocks
    if family == "trend":
        # In Holt's form the shocks are the errors of the forecasts, which is what the columns correlate in.
        moves = noise.local_trend.gain * shocks + noise.local_trend.slope_gain * shocks.cumsum()
        return shocks + np.append(0.0, moves[:-1].cumsum())
    slow = drawn.get("slow", 0.0)
    total = 1.0 if family == "walk" else min(max(drawn["last"] - COUPLING * slow, 0.0), 1.0)
    slow, kept = min(max(slow, 0.0), total), 1 - noise.smoothing
    return lfilter([1, -kept], [1, -kept - (total - slow) - slow * noise.smoothing, kept * (total - slow)], shocks)


def _humps(source: Source, start: int, errors: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """What they add to a segment, in the place of some of its errors. Each after the first has its own shares."""
    humps = source.noise.humps
    shares, offsets, widths = np.array([(1 - sum(x.share for x in humps), 0.0, 0.0), *humps]).T
    part = rng.choice(len(shares), len(errors), p=rng.dirichlet(SHARES_WEIGHT * shares) if start else shares)
    widths = np.sqrt((widths**2 - 2 * source.floor).clip(0))  # Like a `ceiling`, they have the rounding twice.
    return offsets[part] + widths[part] * rng.standard_t(HUMP_FREEDOM, len(errors)) - (part > 0) * errors
