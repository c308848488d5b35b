"""A season whose shape changes, at once or by degrees: how that is found, fitted and measured.

Such a change leaves errors that recur at the same phases, cycle after cycle. Where it is sharp, it is a change point.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import softmax

from quivers.changepoint.compiled.run_lengths import NEARBY
from quivers.changepoint.effects import Effect
from quivers.changepoint.humps import median
from quivers.changepoint.noise import Noise
from quivers.changepoint.profiles import fit_seasons
from quivers.changepoint.season import Reshaping, Season
from quivers.changepoint.steps import Side, levels_around

# A shape must be seen for this many cycles. A holiday weekend is no new shape of the week, nor two of them.
FEWEST_CYCLES = 3
# A stream looks for recurring errors in this many last cycles.
WATCHED_CYCLES = 10
# A period within this share of a whole one may be that one.
_BENT = 0.03
# Cycles are compared at no more than this many phases.
_PHASES = 288
# Errors count for at most this many standard deviations while a change is sought.
_CLIP = 4.0
# A change is sharp if it is this many times the noise, and the shape's movement between other cycles.
_SHARP = 4.0
# A gradual change starts and stops at one of this many times.
_EDGES = 9
# Cycles differ by so many standard deviations at one phase, or by so many variances on average.
_APART = 3.0, 0.3
# The mean range of three normal values.
_RANGE = 1.693


@dataclass(frozen=True)
class SeasonEffect(Effect):
    """Its levels are of the part of each `period` that moved most. That lasts `steps`, and next comes at `first`."""

    period: float = 0.0
    steps: int = 0
    first: int = 0


def _by_cycle(errors: np.ndarray, times: np.ndarray, season: Season) -> tuple[np.ndarray, np.ndarray]:
    """The first index of each cycle, and its errors by phase about their own median. A missing one counts as that."""
    cycles, phases = np.divmod((times + 0.5 - season.origin) / season.period, 1)
    size, is_first = min(int(season.period), _PHASES), np.diff(cycles, prepend=-math.inf) > 0
    cells = (is_first.cumsum() - 1) * size + (phases * size).astype(np.int64)
    shape = np.count_nonzero(is_first), size
    counts, sums = (np.bincount(cells, each, shape[0] * size).reshape(shape) for each in (None, errors))
    means = np.where(counts, sums / counts.clip(1), math.inf)
    known, ordered = np.count_nonzero(counts, 1, keepdims=True), np.sort(means)
    middles = sum(np.take_along_axis(ordered, each // 2, 1) for each in (known - 1, known)) / 2
    return np.flatnonzero(is_first), np.where(counts, means - middles, 0.0)


def _likeliest_split(errors: np.ndarray, times: np.ndarray, season: Season) -> int:
    """The index at which a few phases or a few harmonics differ most between the sides, or 0 if none clearly do."""
    firsts, table = _by_cycle(errors, times, season)
    count, size = table.shape
    if count <= 2 * FEWEST_CYCLES or not (sd := np.abs(np.diff(table, axis=0)).mean() * math.sqrt(math.pi) / 2):
        return 0
    table -= np.median(table, 0)
    table, earlier = (table / sd).clip(-_CLIP, _CLIP), np.arange(FEWEST_CYCLES, count - FEWEST_CYCLES + 1)
    scores = []
    for parts, freedom in (table, 1), (np.fft.rfft(table)[:, 1:], 2):
        # A part that differs much from one cycle to the next, as slow noise does, must differ more between the sides.
        variances = (np.abs(np.diff(parts, axis=0)) ** 2).mean(0) / 2
        sums = (parts - parts.mean(0)).cumsum(0)[earlier - 1]
        gains = freedom / 2 * np.abs(sums) ** 2 / np.maximum(variances, median(variances)).clip(1e-9)
        scores.append((gains * (count / (earlier * (count - earlier)))[:, None] - math.log(size) - 1).clip(0).sum(1))
    score = np.maximum(*scores)
    return int(firsts[earlier[score.argmax()]]) if score.max() > math.log(count) + 3 else 0


def reshaped(season: Season, values: np.ndarray, times: np.ndarray, known: Sequence[float]) -> Iterator[Season]:
    """Fits with one more change of shape, where the values suggest one. They hold no other season.

    A period that is nearly whole may have been bent to mimic such a change, so the whole one is tried too.
    """
    values, whole = values - season.at(times) + season.at(times, season.profile), float(round(season.period))
    is_bent = not season.reshapings and season.period not in known and abs(whole / season.period - 1) < _BENT
    for period in dict.fromkeys([whole, season.period] if is_bent else [season.period]):
        if found := _next_reshaping(replace(season, period=period), values, times):
            part = replace(season, period=period, profile=np.zeros(1), reshapings=(found,)).at(times)
            (fit,) = fit_seasons(values - part, times, [period], (*known, period))
            reshapings = *season.reshapings, found
            cost = fit.cost + sum(x.cost for x in reshapings) + 2 * math.log(len(times)) * (period not in known)
            yield replace(
                fit, reshapings=reshapings, freedom=fit.freedom + sum(x.cost for x in reshapings) / 2, cost=cost
            )


def _next_reshaping(season: Season, values: np.ndarray, times: np.ndarray) -> Reshaping | None:
    period = season.period
    if not 8 <= (split := _likeliest_split(values, times, season)) <= len(values) - 8:
        return None
    # The shorter side is fitted by how it differs from the longer, which takes fewer numbers.
    is_late = 2 * split > len(values)
    longer, shorter = np.s_[:split, split:] if is_late else np.s_[split:, :split]
    (base,) = fit_seasons(values[longer], times[longer], [period], [period])
    errors = values - base.at(times)
    (extra,) = fit_seasons(errors[shorter], times[shorter], [period], [period])
    if not extra.freedom:
        return None
    curve = extra.at(season.origin + np.arange(len(base.profile)) * (period / len(base.profile)))
    # A peak that stops leaves the rest of the cycle where it was.
    curve -= median(curve)
    sizes, lag = season.at(times, curve), max(int(times.searchsorted(times[0] + period)), 1)
    window = lag * math.ceil(15 / lag) | 1
    sides = [x - median_filter(x, window, mode="reflect") for x in (errors, errors - sizes)]
    sign, (old, new) = (-1, sides) if is_late else (1, sides[::-1])
    found = _timed(sign * curve, sign * sizes, old, new, times, period)
    return found and found._replace(cost=extra.cost + math.log(len(times)))


def _timed(
    difference: np.ndarray, sizes: np.ndarray, old: np.ndarray, new: np.ndarray, times: np.ndarray, period: float
) -> Reshaping | None:
    """From the errors under the old shape and the new one, which differ by `sizes`."""
    if not (sd := float(np.minimum(np.abs(old), np.abs(new)).mean()) * 1.25 + 1e-3 * np.ptp(difference)):
        return None
    gains = 2.5 * (np.log1p((new / sd) ** 2 / 4) - np.log1p((old / sd) ** 2 / 4))
    # A change is dated where it first shows.
    shown = (sizes / sd) ** 2 * (np.abs(sizes) > np.abs(difference).max() / 4)
    gains *= shown > 0
    chances = softmax(gains.cumsum() - gains + np.log(shown + 1e-9))
    at = int(chances.argmax())
    # How much of the old shape each cycle has.
    cycles, places = np.unique((times - times[at]) // period, return_inverse=True)
    seen = new.clip(2 * np.minimum(sizes, 0) - _CLIP * sd, 2 * np.maximum(sizes, 0) + _CLIP * sd)
    weights = np.bincount(places, sizes * sizes)
    is_whole = weights > 0.6 * median(weights)
    shares, cycles = (np.bincount(places, seen * sizes) / weights.clip(1e-300))[is_whole], cycles[is_whole] + 0.5
    if min(np.count_nonzero(cycles < 0), np.count_nonzero(cycles > 0)) < FEWEST_CYCLES:
        return None
    edges = np.linspace(cycles[0] - 0.5, cycles[-1] + 0.5, _EDGES)
    ramps = np.array([(-0.1, 0.1), *((-x, x) for x in (2, 4, 8)), *((a, b) for a in edges for b in edges if b > a + 2)])
    courses = ((ramps[:, 1:] - cycles) / np.diff(ramps)).clip(0, 1)
    courses, shares = courses - courses.mean(1, keepdims=True), shares - shares.mean()
    amounts = courses @ shares / (courses**2).sum(1).clip(1e-9)
    variances = ((shares - amounts[:, None] * courses) ** 2).sum(1) / (len(shares) - 2)
    best = 1 + int(variances[1:].argmin())
    if variances[0] > variances[best] * math.exp(4 / len(shares)):
        start, stop = (times[at] + period * ramps[best]).tolist()
        return Reshaping(start, stop, amounts[best] * difference, 0.0)
    sd = float(np.abs(np.append(old[:at], new[at:])).mean()) * 1.25
    is_sharp = min(amounts[0] / math.sqrt(variances[0] + 1e-12), np.abs(difference).max() / (sd + 1e-300)) > _SHARP
    probability = float(chances[max(at - NEARBY, 0) : at + NEARBY + 1].sum()) * is_sharp
    return Reshaping(times.item(at), times.item(at), difference, min(probability, 1.0))


def first_sign(noise: Noise, readings: np.ndarray, times: np.ndarray, first: int) -> int | None:
    """The first index from `first` on that begins a cycle, after a few whose errors all differ from earlier ones'.

    Each answer rests on the last `WATCHED_CYCLES` alone.
    """
    errors, found = noise.to_model(readings, times), []
    present = np.flatnonzero(errors == errors)
    for season in noise.seasons if len(present) else ():
        firsts, table = _by_cycle(errors[present], times[present], season)
        a, b, c = table[:-3], table[1:-2], table[2:-1]
        low, high = np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)
        sds = (high - low).mean(1) / _RANGE
        for lag in FEWEST_CYCLES, 2 * FEWEST_CYCLES:  # The second look has more to go on.
            gaps = np.maximum(low[lag:] - high[:-lag], low[:-lag] - high[lag:]).clip(0)
            sd, least = (sds[lag:] + sds[:-lag]) / 2, _APART[1] + _APART[0] ** 2 / table.shape[1]
            differs = (gaps.max(1) > _APART[0] * sd) | ((gaps * gaps).mean(1) > least * sd * sd)
            differs &= (
                times[present[firsts[3 + lag :]]] - times[present[firsts[: -3 - lag]]] < WATCHED_CYCLES * season.period
            )
            found += [at for at in present[firsts[3 + lag :]][differs].tolist() if at >= first]
    return min(found, default=None)


def sharp_reshapings(noise: Noise) -> list[tuple[Season, Reshaping]]:
    found = [(season, each) for season in noise.seasons for each in season.reshapings if each.probability]
    return sorted(found, key=lambda each: each[1].stop)


def measure(
    column: tuple[int, str | None], noise: Noise, found: tuple[Season, Reshaping], side: Side, first: int
) -> SeasonEffect:
    """From the readings about it, which begin at index `first`."""
    (season, reshaping), (readings, times) = found, side
    when, rises, period = reshaping.stop, -reshaping.difference, season.period
    # Where a cycle has grown or shrunk, its peak is told of and not its trough.
    heights = season.at(season.origin + np.arange(len(rises)) * (period / len(rises)), season.profile) - rises / 2
    heights[np.abs(rises) < 0.7 * np.abs(rises).max()] = -math.inf
    part = rises * np.sign(rises[heights.argmax()]) / np.abs(rises).max()
    values = noise.from_model(noise.to_model(readings, times) + season.at(times))
    rows = np.flatnonzero((season.at(times, part) > 0.5) & (values == values))
    cycles, places, counts = np.unique((times[rows] - when) // period, return_inverse=True, return_counts=True)
    # One mean for each cycle that has all of the part, since the part has a shape of its own.
    steps = int(median(counts)) if len(rows) else 0
    means = np.where(counts >= 0.8 * steps, np.bincount(places, values[rows]) / counts, math.nan)
    levels = levels_around(0.0, *((means[each], cycles[each]) for each in (cycles < 0, cycles >= 0)))
    before, after = (
        x._replace(slope=x.slope / period, slope_error=x.slope_error / period, steps=x.steps * period) for x in levels
    )
    first += int(next(iter(rows[times[rows] >= when]), times.searchsorted(when)))
    return SeasonEffect(*column, reshaping.probability, before, after, period, steps, first)
