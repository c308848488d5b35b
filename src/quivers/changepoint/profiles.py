"""Fitting the profile of each season, beside steps and wandering."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import fft
from scipy.ndimage import median_filter, uniform_filter1d

from quivers.changepoint.season import Season

# Backfitting takes this many rounds. Within this many cycles, it starts from a guess at the steps.
_ROUNDS, _FEW_CYCLES = 6, 4
# The prior odds that a period is a whole number of steps.
_WHOLE_ODDS = 3.0
# Up to this many steps are taken out while seasons are fitted, if they are this many standard errors.
_STEPS, _CLEAR_STEP = 6, 7.0
# Residuals are clipped at this many standard deviations.
_CLIP = 3.0
# A harmonic is kept if it adds this to the log likelihood. A single phase must add twice as much.
_HARMONIC = 3.0
# A profile may have this many flat stretches that stand out from the rest, as a weekend does.
_PLATEAUS = 4
# The noise varies with a season's height if it does so by this many standard errors.
_GROWS = 2.5
# No phase's noise is taken to be below this share of the mean.
_QUIETEST = 0.25


def fit_seasons(
    values: np.ndarray, times: np.ndarray, periods: Sequence[float], given: Sequence[float]
) -> tuple[Season, ...]:
    """Backfit the seasons and a running median, which follows changes and wandering."""
    origin, is_whole = float(round(times.mean())), bool((times % 1 == 0).all())
    seasons = [_blank(period, origin, is_whole, len(values)) for period in sorted(periods)]
    lag = int(np.clip(np.searchsorted(times, times[0] + max(periods)), 1, len(values) // 2))
    slope, level = _first_guess(values, times, lag)
    values, window = values - slope * (times - origin), lag * math.ceil(15 / lag)
    fitted = np.zeros((len(seasons), len(values)))
    for turn in range(_ROUNDS):
        rest = values - fitted.sum(0)
        rest -= _steps(_tamed(rest)) if turn else level
        # A median of two alternating levels would jump between them.
        rest -= median_filter(rest, window | 1, mode="reflect") if turn > 1 else _running_mean(_tamed(rest), window)
        for at, season in enumerate(seasons):
            residuals, error = huber_residuals(rest, sum(each.freedom for each in seasons), turn == 0)
            if turn and turn < _ROUNDS - 1 and season.period not in given:
                season = _with_better_period(season, residuals, times, error, is_whole)
                residuals = residuals + fitted[at] - season.at(times)
            profile, freedom, cost = smooth_profile(season, season.profile, residuals, times, error, _HARMONIC)
            seasons[at] = replace(season, profile=profile, freedom=freedom, cost=cost)
            rest += fitted[at]
            fitted[at] = seasons[at].at(times)
            rest -= fitted[at]
    sizes = np.abs(rest).clip(max=np.quantile(np.abs(rest), 0.98))
    for at, season in enumerate(seasons if sizes.any() else ()):
        # The noise mostly varies with the season's own height, as that of counts does, which takes only one number.
        heights, growth = fitted[at] - fitted[at].mean(), 0.0
        if abs(heights @ sizes) > _GROWS * sizes.std() * np.linalg.norm(heights):
            growth = heights @ sizes / (heights @ heights) / sizes.mean()
        usual = np.exp((growth * season.profile).clip(-2, 2))
        sizes /= season.at(times, usual)
        sizes /= sizes.mean()
        strict = _HARMONIC + 2 * math.log(season.period)
        spread, _, cost = smooth_profile(season, 0 * season.profile, sizes - 1, times, sizes.std(), strict)
        cost += 2 * math.log(len(values)) * (season.period not in given) + _HARMONIC * bool(growth)
        sizes /= season.at(times, spread := (1 + spread).clip(_QUIETEST))
        seasons[at] = replace(season, spread=(spread * usual / usual.mean()).clip(_QUIETEST), cost=season.cost + cost)
    return tuple(seasons)


def _running_mean(values: np.ndarray, window: int) -> np.ndarray:
    """It stands still near each end, where a mean of less than whole cycles would follow the season."""
    half = min(window, len(values) - 1) // 2
    return uniform_filter1d(values, window)[np.arange(len(values)).clip(half, len(values) - 1 - half)]


def _first_guess(values: np.ndarray, times: np.ndarray, lag: int) -> tuple[float, np.ndarray]:
    """A slope and steps, from each value's difference from that of a cycle before.

    Within a few cycles, the season would otherwise take a share of any step, and never give it back.
    """
    rises, spans = values[lag:] - values[:-lag], np.maximum(times[lag:] - times[:-lag], 1.0)
    level = np.zeros(len(values))
    if len(values) > _FEW_CYCLES * lag or not np.ptp(steps := _steps(_tamed(rises))):
        return float(np.median(rises / spans)), level
    steps += _tamed(rises).mean()
    first = int(np.abs(steps).argmin())
    usual = steps[first]
    if first < lag:  # The step was in the first cycle.
        level[:first] = usual - steps[:first]
    for start in range(lag, len(values), lag):
        own = steps[start - lag : start] - usual
        level[start : start + lag] = level[start - lag : start][: len(own)] + own
    return float(usual / np.median(spans)), level


def _steps(values: np.ndarray) -> np.ndarray:
    """The clearest steps, by binary segmentation. A running median would blur them, and miss one near either end."""
    sums, edges = np.append(0.0, (values - values.mean()).cumsum()), [0, len(values)]
    least = _CLEAR_STEP * np.abs(np.diff(values)).mean()

    def split(start: int, stop: int) -> tuple[float, int, int, int]:
        count, before = stop - start, np.arange(1, stop - start)
        excess = sums[start + 1 : stop] - sums[start] - before * ((sums[stop] - sums[start]) / count)
        sizes = np.append(np.abs(excess) / np.sqrt(before * (count - before) / count), 0.0)
        sizes[:2] = sizes[-3:] = 0.0  # Those would be wild values.
        return float(sizes.max()), start, start + 1 + int(sizes.argmax()), stop

    splits = [split(0, len(values))]
    while len(splits) <= _STEPS and (best := max(splits))[0] > least:
        splits = [*(each for each in splits if each is not best), split(*best[1:3]), split(*best[2:])]
        edges.append(best[2])
    lengths = np.diff(edges := sorted(edges))
    return (np.diff(sums[edges]) / lengths).repeat(lengths)


def _blank(period: float, origin: float, is_whole: bool, count: int) -> Season:
    phases = min(int(period) if is_whole and period % 1 == 0 else max(4 * math.ceil(period), 128), max(4 * count, 128))
    return Season(period, origin, np.zeros(phases), np.ones(phases))


def _tamed(values: np.ndarray) -> np.ndarray:
    """Without the few wildest values."""
    low, high = np.quantile(values, [0.02, 0.98], method="nearest")
    return values.clip(2 * low - high, 2 * high - low) if high > low else values


def huber_residuals(residuals: np.ndarray, freedom: float, is_first: bool) -> tuple[np.ndarray, float]:
    """Huber's residuals, and the standard error of a mean of one of them."""
    limit = _CLIP * max(1.48 * np.median(np.abs(residuals)), 0.4 * np.quantile(np.abs(residuals), 0.9))
    clipped = _tamed(residuals) if is_first or limit == 0 else residuals.clip(-limit, limit)
    return clipped, clipped.std() / math.sqrt(max(1 - freedom / len(clipped), 0.5)) / np.mean(clipped == residuals)


def _with_better_period(
    season: Season, residuals: np.ndarray, times: np.ndarray, error: float, is_whole: bool
) -> Season:
    """One step of Gauss and Newton. A whole period is taken where it is the more probable."""
    gradient = (times - season.origin) * (season.at(times + 0.5) - season.at(times - 0.5))
    if not (squares := gradient @ gradient):
        return season
    period = season.period / (1 + float(np.clip(gradient @ residuals / squares, -0.05, 0.05)))
    # The noise may be greatest where the season is steepest.
    error = max(error, float(np.linalg.norm(gradient / math.sqrt(squares) * residuals)))
    sd = max(period * error / math.sqrt(squares), 1e-12)
    if ((period - round(period)) / sd) ** 2 < 2 * math.log(_WHOLE_ODDS / (sd * math.sqrt(2 * math.pi))):
        period = float(round(period))
    blank = _blank(max(period, 2.0), season.origin, is_whole, len(times))
    profile = season.at(season.origin + np.arange(len(blank.profile)) * (season.period / len(blank.profile)))
    return replace(blank, profile=profile, freedom=season.freedom)


def smooth_profile(
    season: Season, curve: np.ndarray, residuals: np.ndarray, times: np.ndarray, error: float, least: float
) -> tuple[np.ndarray, float, float]:
    """Add the mean residual at each phase to a curve, and keep the parts that add at least so much log likelihood.

    Those are a ramp or plateaus, harmonics and single phases. It gives their sum, degrees of freedom and cost.
    """
    size, error = len(curve), max(error, 1e-9 * np.ptp(curve), 1e-150)
    phases = np.rint(season.phases(times)).astype(np.int64) % size
    counts = np.bincount(phases, minlength=size)
    seen = np.flatnonzero(counts)
    means = curve + np.interp(np.arange(size), seen, np.bincount(phases, residuals)[seen] / counts[seen], period=size)
    means, noise = (means - means.mean()) / error, np.mean(1 / counts[seen]) * size**2 / len(seen)
    fits: list[tuple[float, np.ndarray, float, float]] = []
    for edges, plateaus in _outlines(means):
        spectrum = fft.rfft(means - plateaus)
        kept = np.abs(spectrum) ** 2 > least * noise
        kept[0] = kept[int(season.period / 2) + 1 :] = False
        smooth = plateaus + fft.irfft(spectrum * kept, size)
        losses = 0.5 * counts * (means - smooth) ** 2
        spikes = (losses > 2 * least) & (counts > 1)
        cost = (least + 1) * kept.sum() + (2 * least + 1) * spikes.sum() + edges * (math.log(size) + 1)
        fits.append(
            (losses @ ~spikes + cost, np.where(spikes, means, smooth), 2 * kept.sum() + spikes.sum() + edges, cost)
        )
        if kept.sum() < 4 or (len(fits) > 2 and fits[-1][0] > fits[0][0]):
            break
    _, smooth, freedom, cost = min(fits, key=lambda fit: fit[0])
    return smooth * error, float(min(freedom, season.period)), float(cost)


def _outlines(means: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Curves with jumps round a circle, and their numbers of edges: none, a ramp, and then more and more plateaus.

    Each plateau is the arc whose residuals sum to most.
    """
    edges, steps, phases = np.zeros(0, np.int64), np.zeros(len(means)), np.arange(len(means))
    yield 0, steps
    yield 2, best_ramp(means)
    for _ in range(_PLATEAUS):
        sums = (means - steps).cumsum()
        edges = np.union1d(edges, [sums.argmin() + 1, sums.argmax() + 1])
        arcs = np.searchsorted(edges, phases, "right") % len(edges)
        yield len(edges), (steps := (np.bincount(arcs, means) / np.bincount(arcs).clip(1))[arcs])


def best_ramp(means: np.ndarray) -> np.ndarray:
    """The sawtooth that fits best. Its correlation with the means moves, with its start, as their running sum does."""
    sums = means.cumsum() - means
    ramp = np.roll(np.arange(len(means)) - (len(means) - 1) / 2, np.abs(sums - sums.mean()).argmax())
    return ramp * (ramp @ means / (ramp @ ramp))
