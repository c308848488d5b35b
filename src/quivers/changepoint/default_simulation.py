"""Draw the default model's columns, given what holds for each throughout."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.signal import lfilter

from quivers.changepoint.compiled.columns import SHARED, TOUCHES
from quivers.changepoint.compiled.scales import MEDIAN_MOVE, REACH, WINDOW
from quivers.changepoint.default_model import (
    COEFFICIENTS,
    COUPLING,
    FAMILIES,
    HUMP_FREEDOM,
    KINDS,
    OUTLIER_CHANCE,
    SHARES_WEIGHT,
    kind_chances,
)
from quivers.changepoint.noise import Noise

# Against overflow, σ stays within this factor of the first, and a logarithmic level within this distance of 0.
_SD_RANGE, _LOG_RANGE = 1e3, 100.0


class Source(NamedTuple):
    """A column's noise, with its first level and σ on the model's scale."""

    noise: Noise = Noise()
    level: float = 0.0
    sd: float = 1.0

    @staticmethod
    def like(noise: Noise, readings: np.ndarray, times: np.ndarray) -> Source:
        values = noise.to_model(readings, times)
        values = values[values == values]
        if not (moves := np.abs(np.diff(values))).any():
            return Source(noise, float(values[0]) if len(values) else 0.0, 0.0)
        sd = min(float(np.median(moves[moves > 0])) / MEDIAN_MOVE * noise.shocks, noise.ceiling)
        return Source(noise, float(np.median(values[:WINDOW])), noise.sd or sd)


def draw_starts(changes: Sequence[int], length: int, width: int, hazard: float, rng: np.random.Generator) -> np.ndarray:
    """Where each column begins a segment. Each of the `changes` falls to one column, and shared ones come besides."""
    starts = np.zeros((length, width), bool)
    starts[changes, rng.integers(width, size=len(changes))] = True
    if width > 1:
        shared = 1 + np.flatnonzero(rng.random(length - 1) < SHARED * hazard)
        starts[shared] |= rng.random((len(shared), width)) < rng.choice(TOUCHES, (len(shared), 1))
    return starts


def draw_column(source: Source, starts: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The readings, and for each its segment's line, slope and σ on the model's scale."""
    (noise, level, sd), times = source, np.arange(len(starts), dtype=np.float64)
    values, truth, spread = np.empty(len(starts)), np.empty((len(starts), 3)), np.ones(len(starts))
    spread *= noise.spread(times)
    chances = list(kind_chances(noise.wandering, noise.trending).values())
    for start, stop in pairwise([0, *np.flatnonzero(starts), len(starts)]):
        family, size, _ = list(KINDS.values())[rng.choice(len(KINDS), p=chances)]
        drawn = {name: rng.normal(*COEFFICIENTS[name]) for name in FAMILIES.get(family, ())[:size] if name != "one"}
        if family == "trend" and noise.local_trend.has_slope:
            drawn["time"] = rng.normal(*COEFFICIENTS["time"])
        slope, reach, count = sd * drawn.get("time", 0.0), noise.reach * REACH * sd, stop - start
        if start:
            level += reach * rng.standard_cauchy()
            level = min(max(level, -_LOG_RANGE), _LOG_RANGE) if noise.knee else level
            sd = (noise.sd or sd) / math.sqrt(rng.gamma(noise.shape, 1 / noise.shape))
            sd = min(max(sd, source.sd / _SD_RANGE), source.sd * _SD_RANGE)
        line = level + slope * np.arange(count)
        shocks = noise.local_trend.draw(count, rng) if family == "trend" else rng.standard_normal(count)
        path = line + _wander(noise, family, drawn, sd * spread[start:stop] * shocks)
        outliers = (rng.random(count) < OUTLIER_CHANCE) * noise.reach * REACH * sd * rng.standard_cauchy(count)
        values[start:stop] = path + _humps(noise, count, rng) + outliers
        truth[start:stop] = np.column_stack([line, np.full((count, 2), (slope, sd))])
        level = line[-1] if family == "steady" else path[-1]
    values += sum(season.at(times) for season in noise.seasons)
    values = noise.knee * np.exp(values.clip(-2 * _LOG_RANGE, 2 * _LOG_RANGE)) if noise.knee else values
    return np.where(noise.idle.covers(times), 0.0, values) if noise.idle else values, truth


def _wander(noise: Noise, family: str, drawn: dict[str, float], shocks: np.ndarray) -> np.ndarray:
    """A regression on the last value and a moving average, kept from exploding."""
    if family in ("steady", "trend"):
        return shocks
    slow = drawn.get("slow", 0.0)
    total = 1.0 if family == "walk" else min(max(drawn["last"] - COUPLING * slow, 0.0), 1.0)
    slow, kept = min(max(slow, 0.0), total), 1 - noise.smoothing
    return lfilter([1, -kept], [1, -kept - (total - slow) - slow * noise.smoothing, kept * (total - slow)], shocks)


def _humps(noise: Noise, count: int, rng: np.random.Generator) -> np.ndarray:
    """What they add to one segment, which has its own shares of them."""
    shares, offsets, scales = np.array([(1 - sum(x.share for x in noise.humps), 0.0, 0.0), *noise.humps]).T
    part = rng.choice(len(shares), count, p=rng.dirichlet(SHARES_WEIGHT * shares))
    return offsets[part] + scales[part] * rng.standard_t(HUMP_FREEDOM, count)
