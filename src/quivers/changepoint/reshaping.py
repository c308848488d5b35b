"""A season whose shape changes, at once or by degrees: how that is found, fitted and measured.

Such a change leaves errors that recur at the same phases, cycle after cycle. Where it is sharp, it is a change point.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy.ndimage import median_filter
from scipy.special import softmax

from quivers.changepoint.compiled.run_lengths import NEARBY
from quivers.changepoint.effects import Effect, Part
from quivers.changepoint.humps import median
from quivers.changepoint.noise import Noise
from quivers.changepoint.profiles import fit_seasons, huber_residuals, smooth_profile
from quivers.changepoint.season import Reshaping, Season
from quivers.changepoint.steps import Side, levels_around

# A shape must be seen for this many cycles. A holiday weekend is no new shape of the week, nor two of them.
FEWEST_CYCLES = 3
# A stream looks for recurring errors in this many last cycles.
WATCHED_CYCLES = 11
# A period within this share of a whole one may be that one.
_BENT = 0.03
# A series is split, and its parts again, this many times over.
_DEPTH = 4
# Cycles are compared at no more than this many phases.
_PHASES = 288
# Errors count for at most this many standard deviations while a change is sought.
_CLIP = 4.0
# What each part of a change in shape must add to the log likelihood.
_PART = 4.0
# A change is sharp if it is this many times the noise, and the shape's movement between other cycles.
_SHARP = 4.0
# A gradual change starts and stops at one of this many times.
_EDGES = 9
# Cycles differ by so many standard deviations at one phase, or by so many variances on average.
_APART = 3.0, 0.3
# The mean range of three normal values.
_RANGE = 1.693


def _by_cycle(values: np.ndarray, times: np.ndarray, season: Season) -> tuple[np.ndarray, np.ndarray]:
    """The first index of each cycle, and its mean values by phase."""
    cycles, phases = np.divmod(season.cycles(times), 1)
    size, is_first = min(int(season.period), _PHASES), np.diff(cycles, prepend=-math.inf) > 0
    cells = ((is_first.cumsum() - 1) * size + (phases * size).astype(np.int64))[values == values]
    shape = np.count_nonzero(is_first), size
    counts, sums = (np.bincount(cells, x, shape[0] * size).reshape(shape) for x in (None, values[values == values]))
    return np.flatnonzero(is_first), np.where(counts, sums / counts.clip(1), math.nan)


def _medians(table: np.ndarray) -> np.ndarray:
    """Of each row, without its missing values."""
    known, ordered, rows = np.count_nonzero(table == table, 1), np.sort(table), np.arange(len(table))
    return (ordered[rows, (known - 1) // 2] + ordered[rows, known // 2]) / 2


def _centred(table: np.ndarray) -> np.ndarray:
    """Each cycle about its own median, which a missing value counts as."""
    return np.where(table == table, table - _medians(table)[:, None], 0.0)


def _shape(table: np.ndarray) -> np.ndarray:
    """Each phase's median, about that of its cycle."""
    return _medians((table - _medians(table)[:, None]).T)


def _likeliest_split(errors: np.ndarray, times: np.ndarray, season: Season) -> int:
    """The index at which a few phases or a few harmonics differ most between the sides, or 0 if none clearly do."""
    firsts, table = _by_cycle(errors, times, season)
    count, size = table.shape
    if count <= 2 * FEWEST_CYCLES:
        return 0
    table = _centred(table - _shape(table))
    if not (sd := np.abs(np.diff(table, axis=0)).mean() * math.sqrt(math.pi) / 2):
        return 0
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


def _splits(values: np.ndarray, times: np.ndarray, season: Season, depth: int = _DEPTH) -> list[int]:
    """By binary segmentation, the likeliest first."""
    if not depth or not 8 <= (at := _likeliest_split(values, times, season)) <= len(values) - 8:
        return []
    earlier, later = (_splits(values[rows], times[rows], season, depth - 1) for rows in np.s_[:at, at:])
    return [at, *earlier, *(at + each for each in later)]


def reshaped(season: Season, values: np.ndarray, times: np.ndarray, known: Sequence[float]) -> Iterator[Season]:
    """Fits with further changes of shape, where the values suggest any. They hold no other season.

    A period that is nearly whole may have been bent to mimic such a change, so the whole one is tried too.
    """
    values, whole = values - season.at(times) + season.at(times, season.profile), float(round(season.period))
    is_bent = not season.reshapings and season.period not in known and abs(whole / season.period - 1) < _BENT
    for period in dict.fromkeys([whole, season.period] if is_bent else [season.period]):
        blank = replace(season, period=period, profile=np.zeros(1))
        splits = _splits(values, times, blank)
        # Several splits may be one gradual change.
        for chosen in dict.fromkeys([tuple(splits[:1]), tuple(sorted(splits))]):
            edges = 0, *chosen, len(values)
            windows = zip(edges, chosen, edges[2:], strict=False)
            fits = (_fit(blank, values[a:b], times[a:b], at - a, len(chosen) == 1) for a, at, b in windows)
            if found := tuple(filter(None, fits)):
                rest = values - replace(blank, reshapings=found).at(times)
                (fit,), reshapings = fit_seasons(rest, times, [period], [period]), (*season.reshapings, *found)
                price, search = sum(x.cost for x in reshapings), 2 * math.log(len(times)) * (period not in known)
                yield replace(
                    fit, reshapings=reshapings, freedom=fit.freedom + price / 2, cost=fit.cost + price + search
                )


def _fit(season: Season, values: np.ndarray, times: np.ndarray, split: int, may_ramp: bool) -> Reshaping | None:
    period = season.period
    # The shorter side is fitted by how it differs from the longer, which takes fewer numbers.
    is_late = 2 * split > len(values)
    longer, shorter = np.s_[:split, split:] if is_late else np.s_[split:, :split]
    (base,) = fit_seasons(values[longer], times[longer], [period], [period])
    errors = values - base.at(times)

    def unlevelled(x: np.ndarray) -> np.ndarray:
        return x - _running_median(x, times, period)

    # Huber's fit, from each phase's median. A few cycles cannot tell the size of the noise beside a new shape.
    middles, own = np.nan_to_num(_shape(_by_cycle(errors[shorter], times[shorter], season)[1])), times[shorter]
    curve = season.at(season.grid(len(base.profile)), middles)
    under_base = unlevelled(errors)
    error = huber_residuals(under_base[longer], base.freedom, False)[1]
    for _ in range(2):
        residuals = unlevelled(errors[shorter] - season.at(own, curve)).clip(-_CLIP * error, _CLIP * error)
        curve, freedom, cost = smooth_profile(season, curve, residuals, own, error, _PART)
    if not freedom:
        return None
    # A peak that stops leaves the rest of the cycle where it was.
    sizes = season.at(times, curve := curve - median(curve))
    sides = under_base, unlevelled(errors - sizes)
    sign, (old, new) = (-1, sides) if is_late else (1, sides[::-1])
    if not (found := _timed(sign * curve, sign * sizes, old, new, times, period)):
        return None
    if found.start < found.stop and not may_ramp:
        found = Reshaping(times.item(split), times.item(split), sign * curve, 0.0)
    return found._replace(cost=cost + math.log(len(times)))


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
    # One that has not stopped is forecast to go on.
    ramps[:, 1] += np.diff(ramps)[:, 0] * (ramps[:, 1] == edges[-1])
    courses = ((ramps[:, 1:] - cycles) / np.diff(ramps)).clip(0, 1)
    courses, shares = courses - courses.mean(1, keepdims=True), shares - shares.mean()
    amounts = courses @ shares / (courses**2).sum(1).clip(1e-9)
    variances = ((shares - amounts[:, None] * courses) ** 2).sum(1) / (len(shares) - 2)
    best = 1 + int(variances[1:].argmin())
    if variances[0] > variances[best] * math.exp(4 / len(shares)):
        start, stop = (times[at] + period * ramps[best]).tolist()
        return Reshaping(start, stop, amounts[best] * difference, 0.0)
    sd = float(np.abs(np.append(old[:at], new[at:])).mean()) * 1.25
    is_sharp = (
        min(amounts[0] / math.sqrt(variances[0] + 1e-12), np.abs(difference).max() / (sd + 1e-9 * np.ptp(difference)))
        > _SHARP
    )
    probability = float(chances[max(at - NEARBY, 0) : at + NEARBY + 1].sum() * is_sharp)
    return Reshaping(times.item(at), times.item(at), difference, min(probability, 1.0))


def signs_of_reshaping(noise: Noise, readings: np.ndarray, times: np.ndarray, most: int) -> Iterator[int]:
    """Each index that begins a cycle, after a few whose errors all differ from those of a few earlier ones.

    Each rests on fewer than `most` values and `WATCHED_CYCLES` cycles, so it does not matter how many more are given.
    """
    errors = noise.to_model(readings, times)
    for season in noise.seasons:
        firsts, table = _by_cycle(errors, times, season)
        table = _centred(table)
        a, b, c = table[:-3], table[1:-2], table[2:-1]
        low, high = np.minimum(np.minimum(a, b), c), np.maximum(np.maximum(a, b), c)
        sds = (high - low).mean(1) / _RANGE
        for lag in FEWEST_CYCLES, 2 * FEWEST_CYCLES:  # The second look has more to go on.
            gaps = np.maximum(low[lag:] - high[:-lag], low[:-lag] - high[lag:]).clip(0)
            sd, least = (sds[lag:] + sds[:-lag]) / 2, _APART[1] + _APART[0] ** 2 / table.shape[1]
            differs = (gaps.max(1) > _APART[0] * sd) | ((gaps * gaps).mean(1) > least * sd * sd)
            starts, stops = firsts[: -3 - lag][differs], firsts[3 + lag :][differs]
            is_near = (stops - starts < most) & (times[stops] - times[starts] < (WATCHED_CYCLES - 1) * season.period)
            yield from stops[is_near & (times[stops] >= noise.fitted_until + season.period)].tolist()


def sharp_reshapings(noise: Noise) -> list[tuple[Season, Reshaping]]:
    found = [(season, each) for season in noise.seasons for each in season.reshapings if each.probability]
    return sorted(found, key=lambda each: each[1].stop)


def measure(column: tuple[int, str | None], noise: Noise, found: tuple[Season, Reshaping], side: Side) -> Effect | None:
    """From a column's readings between the changes of shape before and after, as if its level had stood still.

    There is no effect if the part that moved was hardly seen on one side.
    """
    (season, reshaping), errors = found, noise.to_model(*side)
    when, rises, period = reshaping.stop, -reshaping.difference, season.period
    others = np.array([x.stop for x in season.reshapings if x.start == x.stop and abs(x.stop - when) > 2 * period])
    first, last = others[others < when].max(initial=-math.inf), others[others > when].min(initial=math.inf)
    is_kept = (errors == errors) & (side[1] >= first) & (side[1] < last)
    errors, times = errors[is_kept], side[1][is_kept]
    levels = _running_median(errors, times, period)
    level = levels[times.searchsorted(when)]
    values = noise.from_model(errors - levels + level + season.at(times))
    # Where a cycle has grown or shrunk, its peak is told of and not its trough.
    sizes = season.at(times, rises)
    heights = np.where(
        np.abs(sizes) >= 0.7 * np.abs(sizes).max(), season.at(times, season.profile) - sizes / 2, -math.inf
    )
    rows = np.flatnonzero(sizes / sizes[heights.argmax()] > 0.5)
    cycles, places, counts = np.unique((times[rows] - when) // period, return_inverse=True, return_counts=True)
    if min(np.count_nonzero(cycles < 0), np.count_nonzero(cycles >= 0)) < 2:
        return None
    # One mean for each cycle, as if it had all of the part, which has a shape of its own.
    latest = level + season.at(times[rows], season.profile)
    old, new = noise.from_model(latest - sizes[rows]), noise.from_model(latest)
    expected = np.where(times[rows] < when, old - old.mean(), new - new.mean())
    means = np.bincount(places, values[rows] - expected) / counts
    before, after = (
        x._replace(slope=x.slope / period, slope_error=x.slope_error / period, steps=x.steps * period)
        for x in levels_around(0.0, *((means[each], cycles[each]) for each in (cycles < 0, cycles >= 0)))
    )
    delay = times[rows][times[rows] >= when].item(0) - when
    return Effect(*column, reshaping.probability, before, after, Part(period, int(median(counts)), delay))


def _running_median(errors: np.ndarray, times: np.ndarray, period: float) -> np.ndarray:
    """Over whole cycles."""
    lag = max(int(times.searchsorted(times[0] + period)), 1)
    return median_filter(errors, lag * math.ceil(15 / lag) | 1, mode="reflect")
