"""Seasons of any shape and of any period, whole or not: how they are found and fitted."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import fft
from scipy.ndimage import maximum_filter1d, median_filter, uniform_filter1d

# A season is fitted once it has been seen this many times.
LEAST_CYCLES = 2.0
# One that is not given is found after the first figure of cycles, and may be foreseen after the second.
FOUND, FORESEEN = 2.2, 1.4
# Any two long levels make a cycle, and so do any that come back once. They are a season from their third cycle on.
_LONG_LEVEL, _CYCLES_OF_STEPS = 10, 3
# What a season's place in a longer history adds to its log evidence on the recent values.
_CREDIT = 200.0
_ROUNDS, _FEW_CYCLES = 6, 4
# A period of at least this many steps may be a day.
_SHORTEST_DAY = 12
# Among up to this many values, the calendar's period is tried unseen.
_FEW = 100
# The prior odds that a period is a whole number of steps.
_WHOLE_ODDS = 3.0
# Up to this many steps are taken out while seasons are fitted, if they are this many standard errors.
_STEPS, _CLEAR_STEP = 6, 7.0
# A dip in the variogram is tried as a period if it is this many standard errors deep.
_STANDS_OUT = 4.0
# It must also be as deep as this many events would make it, each a period after another.
_COINCIDENCES = 4.0
# A variogram that rises to this many times its start may bury its dips. Those of the moves then count, if this deep.
_BURIED, _CLEAR_DIP = 2.0, 0.3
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


@dataclass(frozen=True)
class Periods:
    """What is known beforehand, in steps: the periods that are given, and those that the calendar suggests."""

    given: tuple[float, ...] = ()
    natural: tuple[float, ...] = ()
    # Whether any but the given ones are looked for.
    search: bool = True


@dataclass(frozen=True, eq=False)
class Season:
    """`profile` is the season at evenly spaced phases from `origin`, and `spread` the noise's relative size there."""

    period: float
    origin: float
    profile: np.ndarray
    spread: np.ndarray
    # How many numbers were fitted, and what they must add to the log evidence.
    freedom: float = 0.0
    cost: float = 0.0

    def phases(self, times: np.ndarray) -> np.ndarray:
        """In units of the profile's spacing."""
        return (times - self.origin) % self.period * (len(self.profile) / self.period)

    def at(self, times: np.ndarray, curve: np.ndarray | None = None) -> np.ndarray:
        """The profile, or another curve over the same phases."""
        curve, phases = self.profile if curve is None else curve, self.phases(times)
        below = phases.astype(np.int64)
        low = curve.take(below, mode="wrap")
        return low + (phases - below) * (curve.take(below + 1, mode="wrap") - low)

    def rescaled(self, unit: float, offset: float) -> Season:
        """On a clock that shows `unit` × time + `offset`."""
        return replace(self, period=self.period * unit, origin=self.origin * unit + offset)

    def blurred(self, steps: float, sd: float) -> Season:
        """Where its phase is unsure by so many steps, its movement adds to a noise of this size."""
        reach = 2 * math.ceil(steps * len(self.profile) / self.period) + 1
        moved = maximum_filter1d(self.profile, reach, mode="wrap") + maximum_filter1d(-self.profile, reach, mode="wrap")
        return replace(self, spread=np.hypot(self.spread, np.minimum(moved / (2 * sd), 1e6)))


def propose_seasons(
    values: np.ndarray, times: np.ndarray, periods: Periods, distant: Sequence[Season] = ()
) -> Iterator[tuple[Season, ...]]:
    """Fits with one more season each: those that are given, and then up to two in all that the values suggest.

    `distant` seasons were fitted to a longer and coarser history. Only their short ones are fitted again.
    """
    span, chosen, rest, known = times[-1] - times[0], list[float](), values, (*periods.given, *periods.natural)
    if distant:
        long = [replace(each, cost=-_CREDIT) for each in distant if not fits_within(span, each.period)]
        short = [each.period for each in distant if fits_within(span, each.period)]
        yield *(_fit(values - sum(each.at(times) for each in long), times, short, known) if short else ()), *long
    for period in periods.given:
        if span >= LEAST_CYCLES * period - 1 and len(values) >= 8:
            chosen.append(period)
            yield (seasons := _fit(values, times, chosen, known))
            rest = values - sum(season.at(times) for season in seasons)
    while periods.search and len(chosen) < 2 and (period := likeliest_period(rest, times) or 0.0):
        for other in (*(round(period / each) * each for each in chosen), *periods.natural):
            period = other if abs(period - other) < 0.03 * period else period
        if period in chosen:
            break
        seasons = _fit(values, times, [*chosen, period], known)
        if not chosen and period not in known and span < _CYCLES_OF_STEPS * period and _is_two_levels(seasons[0]):
            return
        if not chosen and period not in known and _is_staircase(seasons[0], values, times):
            return
        yield seasons
        chosen, rest = [season.period for season in seasons], values - sum(season.at(times) for season in seasons)
    if periods.search and (guess := _overlooked(chosen, periods.natural, span, len(values))):
        seasons = _fit(values, times, guess, (*known, *guess))
        # They pay what a period that was found does.
        price = 2 * math.log(len(values))
        if all(each.freedom for each in seasons):
            yield tuple(replace(x, cost=x.cost + price * (x.period not in periods.given)) for x in seasons)


def _overlooked(chosen: Sequence[float], natural: Sequence[float], span: float, count: int) -> list[float]:
    """Periods that the variogram can miss. A day and its week each hide the other, and few values show no dip."""
    if not chosen:
        return [each for each in natural if LEAST_CYCLES * each - 1 <= span and 8 <= count <= _FEW][:1]
    if (period := chosen[0]) % 1 or 7 * period in chosen:
        return []
    if period >= _SHORTEST_DAY and span > FOUND * 7 * period:
        return [period, 7 * period]
    return [period / 7, period] if len(chosen) == 1 and period >= 7 * _SHORTEST_DAY and period % 7 == 0 else []


def fits_within(span: float, period: float) -> bool:
    """Whether a history of this span is enough to find any season of this period."""
    return span > _CYCLES_OF_STEPS * period


def _is_two_levels(season: Season) -> bool:
    high = season.profile > (season.profile.min() + season.profile.max()) / 2
    if min(high.mean(), 1 - high.mean()) * season.period < _LONG_LEVEL:
        return False
    # Two levels would explain 81% of a sine's variance.
    return bool(np.corrcoef(high, season.profile)[0, 1] ** 2 > 0.9)


def _is_staircase(season: Season, values: np.ndarray, times: np.ndarray) -> bool:
    """Even steps are a line plus a sawtooth that undoes its slope. But a season comes back to where it was."""
    rise = np.polyfit((times - season.origin) / season.period, values - season.at(times), 1)[0]
    ramp = _ramp(stairs := season.profile - season.profile.mean())
    is_sawtooth = ramp @ ramp > 0.7 * (stairs @ stairs)
    undone = -np.median(np.diff(ramp)) * len(ramp)
    return bool(season.period >= _LONG_LEVEL and is_sawtooth and abs(undone - rise) < abs(rise) / 2)


def likeliest_period(values: np.ndarray, times: np.ndarray, least_cycles: float = LEAST_CYCLES) -> float | None:
    """The first lag at which the variogram dips well below its mean so far. Trends and wandering only make it rise."""
    if len(values) < 16 or times[-1] == times[0]:
        return None
    moves = np.diff(values)
    # A rare jump is cut down to size, and those that each cycle repeats are not.
    limit = 1.5 * np.sort(np.abs(moves))[int(0.99 * len(moves)) - 2]
    spacing = max(1.0, (times[-1] - times[0]) / (4 * len(values)))
    if limit == 0 or times[-1] - times[0] < 8:
        return None
    tamed = np.append(0.0, (moves / limit).clip(-1, 1))
    places = (times - times[0]) / spacing
    variogram, pairs = _variogram(tamed.cumsum(), places, least_cycles)
    # The share of values that are events, of two moves each. Among few, some are the same distance apart by chance.
    squares = tamed * tamed
    share = squares.sum() ** 2 / (2 * len(tamed) * (squares @ squares))
    depth = _depths(variogram, pairs, share)
    if variogram[len(variogram) // 2] > _BURIED * variogram[1]:
        of_moves = _variogram(tamed, places, least_cycles)[0]
        of_moves[1] = min(of_moves[1], of_moves[2:].mean())  # Noise makes neighbouring moves opposite.
        clear = _depths(of_moves, pairs, share)
        if clear.max() > _CLEAR_DIP and (not depth.any() or _first_dip(clear) < _first_dip(depth) / 2):
            variogram, depth = of_moves, clear
    if not depth.any():
        return None
    first = _first_dip(depth)
    period, cycles = _lowest(variogram, first, first + first // 3), 2
    if period > 0.92 * (len(variogram) - 2):
        return None
    # The dips at its multiples tell it more finely.
    while (cycles + 0.25) * period + 2 < len(variogram):
        period = _lowest(variogram, round((cycles - 0.25) * period), round((cycles + 0.25) * period)) / cycles
        cycles *= 2
    period = max(period * spacing, 2.0)
    return float(round(period)) if abs(period - round(period)) * cycles < 1 else period


def _depths(variogram: np.ndarray, pairs: np.ndarray, share: float) -> np.ndarray:
    """How far it lies below its mean so far, as a share of that, or 0 where chance would do as much."""
    lags = np.arange(len(variogram))
    means = np.maximum(variogram.cumsum() / lags.clip(1), 1e-9)
    depth = 1 - variogram / means
    # Slow movements make few independent pairs, so by chance they dip further. White noise is no part of that.
    white = 0.9 * np.minimum(variogram[1], variogram)
    slowness = np.searchsorted(np.maximum.accumulate(variogram), (variogram[1] + means) / 2).clip(1)
    depth[variogram - white > (means - white) * np.exp(-_STANDS_OUT * np.sqrt(slowness / pairs))] = 0.0
    least = np.maximum(_STANDS_OUT / np.sqrt(pairs), (_COINCIDENCES / (share * pairs)).clip(0.1, 0.7))
    depth[(lags < 2) | (depth < least) | (variogram.cumsum() < 1e-6)] = 0.0
    return depth


def _first_dip(depth: np.ndarray) -> int:
    return int(np.argmax(depth >= 0.6 * depth.max()))


def _variogram(values: np.ndarray, times: np.ndarray, least_cycles: float) -> tuple[np.ndarray, np.ndarray]:
    """The variance of the differences at each whole lag that the span holds so often, and how many there are."""
    places, values = np.rint(times).astype(np.int64), values - values.mean()
    last = int((places[-1] + 1) / least_cycles) + 2
    size = fft.next_fast_len(int(places[-1]) + last + 2, real=True)
    ones, sums, squares = fft.rfft([np.bincount(places, values**power) for power in range(3)], size)
    spectra = [
        ones * ones.conj(),
        2j * (sums * ones.conj()).imag,
        2 * (squares * ones.conj() - sums * sums.conj()).real,
    ]
    pairs, total, total_squares = fft.irfft(spectra, size)[:, :last]
    known = np.flatnonzero(pairs > 0.5)
    variogram = total_squares[known] / pairs[known] - (total[known] / pairs[known]) ** 2
    return np.interp(np.arange(last), known, variogram).clip(0), pairs.clip(1)


def _lowest(curve: np.ndarray, first: int, last: int) -> float:
    """Where it is lowest between two indices, by a parabola through the three lowest points."""
    at = first + int(curve[first : last + 1].argmin())
    if at + 1 == len(curve):
        return at
    before, here, after = curve[at - 1 : at + 2]
    return at + float(np.clip(0.5 * (before - after) / max(before - 2 * here + after, 1e-300), -0.5, 0.5))


def _fit(values: np.ndarray, times: np.ndarray, periods: Sequence[float], given: Sequence[float]) -> tuple[Season, ...]:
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
            residuals, error = _clipped(rest, sum(each.freedom for each in seasons), turn == 0)
            if turn and turn < _ROUNDS - 1 and season.period not in given:
                season = _with_better_period(season, residuals, times, error, is_whole)
                residuals = residuals + fitted[at] - season.at(times)
            profile, freedom, cost = _smooth(season, season.profile, residuals, times, error, _HARMONIC)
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
        spread, _, cost = _smooth(season, 0 * season.profile, sizes - 1, times, sizes.std(), strict)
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


def _clipped(residuals: np.ndarray, freedom: float, is_first: bool) -> tuple[np.ndarray, float]:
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


def _smooth(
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
    yield 2, _ramp(means)
    for _ in range(_PLATEAUS):
        sums = (means - steps).cumsum()
        edges = np.union1d(edges, [sums.argmin() + 1, sums.argmax() + 1])
        arcs = np.searchsorted(edges, phases, "right") % len(edges)
        yield len(edges), (steps := (np.bincount(arcs, means) / np.bincount(arcs).clip(1))[arcs])


def _ramp(means: np.ndarray) -> np.ndarray:
    """The sawtooth that fits best. Its correlation with the means moves, with its start, as their running sum does."""
    sums = means.cumsum() - means
    ramp = np.roll(np.arange(len(means)) - (len(means) - 1) / 2, np.abs(sums - sums.mean()).argmax())
    return ramp * (ramp @ means / (ramp @ ramp))
