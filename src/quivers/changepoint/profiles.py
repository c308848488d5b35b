"""Fitting the profile of each season, beside steps and wandering."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import fft
from scipy.ndimage import median_filter, uniform_filter1d

from quivers.changepoint.compiled.profiles import (
    choose_fit,
    fit_plateaus,
    fit_ramp,
    fit_steps,
    period_gradient,
    phase_means,
)
from quivers.changepoint.season import Season

# Backfitting takes at most this many rounds. Within this many cycles, it starts from a guess at the steps.
_ROUNDS, _FEW_CYCLES = 6, 4
# It ends once a round moves the fit by a sum of squares of this many variances.
_SETTLED = 2.0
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
    seasons = [_blank(float(period), origin, is_whole, len(values)) for period in sorted(periods)]
    lag = min(max(int(times.searchsorted(times[0] + max(periods))), 1), len(values) // 2)
    slope, level = _first_guess(values, times, lag, seasons[:-1])
    values, window = values - slope * (times - origin), lag * math.ceil(15 / lag)
    fitted = np.zeros((len(seasons), len(values)))
    for turn in range(_ROUNDS):
        rest = values - (before := fitted.sum(0))
        rest -= _steps_on_line(_tamed(rest), times) if turn else level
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
        moved = fitted.sum(0) - before
        if turn > 1 and moved @ moved < _SETTLED * error * error:
            break
    sizes = np.minimum(np.abs(rest), _quantiles(np.abs(rest), 0.98)[0])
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
    return tuple(_bridged(season, times) for season in seasons)


def _bridged(season: Season, times: np.ndarray) -> Season:
    """Nothing holds a phase that is never read, yet it counts in the season's mean. So it joins its neighbours."""
    if (size := len(season.profile)) != season.period:
        return season
    counts = np.zeros(size)
    phase_means(season.period, times - season.origin, np.zeros(len(times)), np.zeros(size), counts)
    if len(seen := np.flatnonzero(counts)) == size:
        return season
    return replace(season, profile=np.interp(np.arange(size), seen, season.profile[seen], period=size))


def _running_mean(values: np.ndarray, window: int) -> np.ndarray:
    """It stands still near each end, where a mean of less than whole cycles would follow the season."""
    half = min(window, len(values) - 1) // 2
    return uniform_filter1d(values, window)[np.arange(len(values)).clip(half, len(values) - 1 - half)]


def _first_guess(
    values: np.ndarray, times: np.ndarray, lag: int, shorter: Sequence[Season]
) -> tuple[float, np.ndarray]:
    """A slope and steps, from each value's difference from that of a cycle before.

    Within a few cycles, the season would otherwise take a share of any step, and never give it back.
    """
    rises, spans = values[lag:] - values[:-lag], np.maximum(times[lag:] - times[:-lag], 1.0)
    for season in shorter:  # A year is no whole number of weeks, so the week is still in the differences.
        if len(rises) > 8 * season.period:
            means = np.zeros(len(season.profile))
            phase_means(season.period, times[lag:] - season.origin, _tamed(rises), means, np.zeros(len(means)))
            rises -= season.at(times[lag:], means - means.mean())
    level = np.zeros(len(values))
    if len(values) > _FEW_CYCLES * lag or not np.ptp(steps := _steps(_tamed(rises))):
        return _quantiles(rises / spans, 0.5)[0], level
    steps += _tamed(rises).mean()
    first = int(np.abs(steps).argmin())
    usual = steps[first]
    if first < lag:  # The step was in the first cycle.
        level[:first] = usual - steps[:first]
    for start in range(lag, len(values), lag):
        own = steps[start - lag : start] - usual
        level[start : start + lag] = level[start - lag : start][: len(own)] + own
    return float(usual / _quantiles(spans, 0.5)[0]), level


def _steps_on_line(values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Steps alone would follow a slope as stairs, and leave a sawtooth for the season. Between them it still shows."""
    steps = _steps(values)
    if not len(edges := np.flatnonzero(steps[1:] != steps[:-1])):
        return steps
    starts = np.append(0, edges + 1)
    lengths = np.diff(starts, append=len(times))
    within = times - (np.add.reduceat(times, starts) / lengths).repeat(lengths)
    line = within @ (values - steps) / max(within @ within, 1e-9) * (times - times[0])
    return line + _steps(values - line)


def _steps(values: np.ndarray) -> np.ndarray:
    fit_steps(values, _CLEAR_STEP, np.empty(_STEPS + 2, np.int64), levels := np.empty(len(values)))
    return levels


def _quantiles(values: np.ndarray, *shares: float) -> list[float]:
    """As NumPy's, which take ten times as long on the few values of a young stream."""
    ordered, places = np.sort(values), (divmod(share * (len(values) - 1), 1) for share in shares)
    return [(1 - part) * ordered.item(int(at)) + part * ordered.item(int(at) + (part > 0)) for at, part in places]


def _blank(period: float, origin: float, is_whole: bool, count: int) -> Season:
    # Each phase must be seen in several cycles, or it would take on the level of the one that it was seen in.
    fine = max(math.ceil(period) * min(max(int(count / period / 8), 1), 4), 128)
    phases = min(int(period) if is_whole and period % 1 == 0 else fine, max(4 * count, 128))
    return Season(period, origin, np.zeros(phases), np.ones(phases))


def _tamed(values: np.ndarray) -> np.ndarray:
    """Without the few wildest values."""
    ordered, wild = np.sort(values), round(0.02 * (len(values) - 1))
    low, high = ordered.item(wild), ordered.item(-1 - wild)
    return values.clip(2 * low - high, 2 * high - low) if high > low else values


def huber_residuals(residuals: np.ndarray, freedom: float, is_first: bool) -> tuple[np.ndarray, float]:
    """Huber's residuals, and the standard error of a mean of one of them."""
    middle, high = _quantiles(np.abs(residuals), 0.5, 0.9)
    limit, count = _CLIP * max(1.48 * middle, 0.4 * high), len(residuals)
    clipped = _tamed(residuals) if is_first or limit == 0 else residuals.clip(-limit, limit)
    centred, inside = clipped - clipped.sum() / count, np.count_nonzero(clipped == residuals) / count
    return clipped, math.sqrt(centred @ centred / max(count - freedom, count / 2)) / inside


def _with_better_period(
    season: Season, residuals: np.ndarray, times: np.ndarray, error: float, is_whole: bool
) -> Season:
    """One step of Gauss and Newton. A whole period is taken where it is the more probable."""
    unit = error or 1.0
    squares, products, spread = period_gradient(season.profile, season.period, times - season.origin, residuals / unit)
    if not squares:
        return season
    period = season.period / (1 + min(max(products * unit / squares, -0.05), 0.05))
    # The noise may be greatest where the season is steepest.
    error = max(error, unit * math.sqrt(spread / squares))
    sd = max(period * error / math.sqrt(squares), 1e-12)
    if ((period - round(period)) / sd) ** 2 < 2 * math.log(_WHOLE_ODDS / (sd * math.sqrt(2 * math.pi))):
        period = float(round(period))
    if period == season.period:
        return season
    blank = _blank(max(period, 2.0), season.origin, is_whole, len(times))
    profile = season.at(season.grid(len(blank.profile)))
    return replace(blank, profile=profile, freedom=season.freedom)


def smooth_profile(
    season: Season, curve: np.ndarray, residuals: np.ndarray, times: np.ndarray, error: float, least: float
) -> tuple[np.ndarray, float, float]:
    """Add the mean residual at each phase to a curve, and keep the parts that add at least so much log likelihood.

    Those are peaks, a ramp or plateaus, harmonics and single phases. It gives their sum, degrees of freedom and cost.
    """
    size, error = len(curve), max(error, 1e-9 * (curve.max() - curve.min()), 1e-150)
    means, counts = np.zeros(size), np.zeros(size)
    noise = phase_means(season.period, times - season.origin, residuals, means, counts)
    means += curve
    means = (means - means.sum() / size) / error
    # Curves with jumps, and their numbers of edges: none, narrow peaks, a ramp, and more and more plateaus.
    fits, edges = np.zeros((3 + _PLATEAUS, size)), np.zeros(3 + _PLATEAUS)
    fits[1] = (peaks := _peaks(means)) - peaks.sum() / size
    fits[2], edges[1:3] = best_ramp(means), (1.5 * np.count_nonzero(peaks), 2)
    fit_plateaus(means, fits[3:], edges[3:], np.zeros(size, np.bool_))
    spectra = fft.rfft(means - fits)
    kept = np.abs(spectra) > math.sqrt(least * noise)
    kept[:, 0] = kept[:, int(season.period / 2) + 1 :] = False
    fits += fft.irfft(spectra * kept, size)
    best, freedom, cost = choose_fit(means, counts, fits, kept.sum(1), edges, least)
    return fits[best] * error, min(freedom, season.period), cost


def _peaks(means: np.ndarray) -> np.ndarray:
    """The few phases that stand out from their neighbours, as heights above the line between those."""
    moves = np.abs(means[1:] - means[:-1])
    if moves.max() <= 3 * moves.sum() / len(moves):
        return np.zeros(len(means))
    heights = np.abs(means - median_filter(means, 2 * (len(means) // 48) + 5, mode="wrap"))
    rest = np.flatnonzero(heights <= max(heights.max() / 3, heights.min()))
    around = np.concatenate([rest[-1:] - len(means), rest, rest[:1] + len(means)])
    return means - np.interp(np.arange(len(means)), around, means.take(around, mode="wrap"))


def best_ramp(means: np.ndarray) -> np.ndarray:
    fit_ramp(means, ramp := np.empty(len(means)))
    return ramp
