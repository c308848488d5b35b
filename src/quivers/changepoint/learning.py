"""How the default model learns each column's `Noise`.

Each part is proposed by a quick estimate, and kept if it raises the evidence by more than its parameters cost. The
evidence sums over segmentations, so a pattern is only noise if changes explain it less well.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from quivers.backends.compilation import on_arrays
from quivers.changepoint.compiled import scales
from quivers.changepoint.default_model import (
    HUMP_FREEDOM,
    HUMPS,
    OUTLIER_CHANCE,
    WATCHED,
)
from quivers.changepoint.filter import RunLengthFilter
from quivers.changepoint.hazards import HazardTable
from quivers.changepoint.noise import Column, Hump, Noise, hump_density
from quivers.changepoint.seasons import Periods, Season, propose_seasons

# Readings that stay equal for longer than this are a segment, unless very many do.
LONGEST_HOLD = 15
# The filter keeps this many runs while it compares noises, which it does on at least this many last values.
_RUNS, COMPARED = 8, 2048
# What a parameter must add to the log evidence.
_COST = 2.5
# A run's errors count once it has this many values.
_GROWN = 4
# The posterior is averaged over the best noise and at most this many others.
_RIVALS = 2
_EM_STEPS = 12
# A series of up to this many values is as likely to wander as not.
_SHORT = 40
# With this many moves, readings show for themselves whether they are rounded or repeated.
_FEW_MOVES = 7
# The log evidence for each value that a stream gives up for logarithms, where the noise grows with a season.
_PROPORTIONAL = 0.1
# The gains that a slow drift may have. The first stands for none, and the last for any faster wandering.
_GAINS = np.array([0.0, 0.025, 0.04, 0.06, 0.09, 0.13])
# A column moves smoothly where this many moves in a row mostly go one way.
_STRIDE = 10
# Its moves that lie so far apart differ at least this many times as much as neighbouring ones.
_SMOOTH = 1.25
# Readings stand still once this many in a row are equal.
_STILL = 48
# Humps are also fitted to this many last values themselves.
_FEW = 128


class _Trial(NamedTuple):
    """A noise, its log evidence less its cost, and for each of the last rows the best run's `WATCHED` statistics."""

    noise: Noise
    score: float
    cost: float
    errors: np.ndarray
    sds: np.ndarray
    floor: float

    @property
    def is_gaussian(self) -> bool:
        return is_gaussian((self.errors / self.sds)[self.sds > 0])


class Lesson(NamedTuple):
    """Each column's noise, and the power that allows for the correlation between them.

    `rivals` has for each column the noises that came next, each with its odds against the best.
    """

    noises: list[Noise]
    power: float
    rivals: list[list[tuple[Noise, float]]]


class Learner:
    """Learns the noise of any column, with one small filter."""

    def __init__(self, hazards: HazardTable, share: float, periods: Periods, runs: int = _RUNS) -> None:
        self._hazard, self._share, self.periods = hazards.typical, share, periods
        self._filter = RunLengthFilter(self.column(Noise()), hazards, runs, threshold=2.0)
        self._empty = self._filter.snapshot()

    def column(self, noise: Noise) -> Column:
        return Column(noise, self._hazard, self._share)

    def learn(
        self, table: np.ndarray, times: np.ndarray, compared: int, is_stream: bool, distant: Sequence[Noise] = ()
    ) -> Lesson:
        """`distant` has for each column the scale and the seasons of a longer history than this."""
        columns = zip(table.T, distant or [Noise()] * table.shape[1], strict=True)
        bests, rivals = [], []
        for column, far in columns:
            tried: list[_Trial] = []
            bests.append(best := max(self._learn(column, times, compared, is_stream, far, tried), key=_score))
            others = sorted((each for each in tried if each is not best), key=_score, reverse=True)[:_RIVALS]
            rivals.append([(each.noise, math.exp(min(each.score - best.score, 0.0))) for each in others])
        return Lesson([x.noise for x in bests], _power(np.transpose([x.errors / x.sds for x in bests])), rivals)

    def _learn(
        self, readings: np.ndarray, times: np.ndarray, compared: int, is_stream: bool, far: Noise, tried: list[_Trial]
    ) -> list[_Trial]:
        """The best noise of each sort. Every trial is added to `tried`."""
        present = readings == readings
        values, known = readings[present], times[present]
        last = slice(np.flatnonzero(present)[-compared] if len(values) > compared else 0, None)

        def attempt(noise: Noise, cost: float) -> _Trial:
            tried.append(self._attempt(noise, cost, readings[last], times[last], min(compared, len(readings))))
            return tried[-1]

        plain = Noise(_hold(values, is_stream), resolution=_resolution(values))
        if not is_stream and (width := _exact_width(values)):
            return [attempt(Noise(ceiling=width, is_exact=True), 0.0)]
        if width := _atom_width(values):
            plain = replace(plain, ceiling=width, floor=width**2)
        best = attempt(plain, 0.0)
        if len(values) < 8 or values.min() == values.max():
            return [best]
        low, middle, high = np.sort(values)[[len(values) // 20, len(values) // 2, -1 - len(values) // 20]].tolist()
        moves = np.abs(np.diff(values))
        rounding = float(moves[moves > 0].min())
        noises = [(replace(plain, floor=max(plain.floor, rounding**2 / 12)), 0.0)]
        if values.min() > 0 and (high > 1.3 * low or far.knee) and not plain.floor:
            knee = max(float(values.min()) / 2, scales.SMALLEST)
            noises.append(
                (
                    replace(
                        plain,
                        knee=knee,
                        resolution=_resolution(np.log(values)),
                        floor=min(rounding / middle, 0.1) ** 2 / 12,
                    ),
                    2 * _COST,
                )
            )
            best = max(best, attempt(*noises[-1]), key=_score) if high > 2 * low else best
        for noise, cost in noises:
            if noise.knee and is_stream and any(map(_multiplies, best.noise.seasons)):
                # Until its level first changes, a stream cannot show that a season would change in proportion.
                cost -= _PROPORTIONAL * min(len(values), compared)
            distant = far.seasons if bool(far.knee) == bool(noise.knee) else ()
            for seasons in propose_seasons(noise.to_model(values, known), known, self.periods, distant):
                leverage = min(sum(each.freedom for each in seasons) / len(values), 0.45)
                seasonal = replace(
                    noise, seasons=seasons, fitted_until=float(times[-1]), inflation=(1 + leverage) / (1 - leverage)
                )
                price = sum(each.cost for each in seasons)
                best = max(best, attempt(seasonal, cost + price * min(compared / len(values), 1)), key=_score)
        rivals, steady_cost = [best], best.cost
        if _is_autocorrelated(best.noise.to_model(values[-compared:], known[-compared:])):
            # Wandering is free on a stream, which cannot withdraw an alarm, and among few values, which can hardly show
            # it. Many columns need less of that, as each has a smaller share of the hazard.
            doubt = self._share * (1.0 if is_stream else min(math.sqrt(_SHORT / len(values)), 1.0))
            calm = attempt(replace(best.noise, wanders=True), best.cost + _COST * (1 - doubt))
            # A slow drift shows too late to save a stream an alarm.
            is_close = not is_stream and calm.score > best.score - 8 * _COST
            if is_close and (gain := _gain(best.noise.to_model(readings[last], times[last]), best.sds)):
                calm = max(calm, attempt(replace(calm.noise, gain=gain), best.cost + _COST / 2), key=_score)
            rivals.append(calm)
            if not calm.is_gaussian:
                rivals[1] = max(calm, attempt(replace(calm.noise, is_volatile=True), calm.cost + 3 * _COST), key=_score)
            if rivals[1].score < best.score - 8 * _COST:  # Humps would help both alike.
                rivals.pop()
        for at, best in enumerate(rivals):
            cost = best.cost
            for _ in range(2):  # The humps blur the errors from which they are first fitted.
                humps, main = _fit_humps(best.errors, best.sds, best.floor)
                if not humps:
                    break
                trial = attempt(replace(best.noise, humps=humps, ceiling=main), cost + 3 * _COST * len(humps))
                if trial.score <= best.score:
                    break
                rivals[at] = best = trial
        steady, scaled = rivals[0], rivals[0].noise.to_model(values[-_FEW:], known[-_FEW:])
        # A spell in one hump may pass for a change, above all among few values. Then the errors show no other hump.
        is_blurred = len(values) <= _FEW or not (steady.noise.humps or steady.is_gaussian)
        if is_blurred and _takes_turns(scaled) and (fit := _fit_humps(scaled, None, best.floor))[0]:
            noise = replace(steady.noise, humps=fit[0], ceiling=fit[1])
            rivals.append(attempt(noise, steady_cost + 2 * _COST * len(fit[0])))
        return rivals

    def _attempt(self, noise: Noise, cost: float, readings: np.ndarray, times: np.ndarray, kept: int) -> _Trial:
        rows = self.column(noise).rows_with_hindsight(readings, times)[0]
        self._filter.restore(self._empty)
        watched = np.empty((len(rows), len(WATCHED)))
        scores = self._filter.run(rows, watched)["log_predictive"]
        errors, sds, counts = watched[-kept:].T
        is_known = (counts > _GROWN) & (sds > 0) & (rows[-kept:, scales.VALUE] == rows[-kept:, scales.VALUE])
        errors = np.where(is_known, errors / np.sqrt(rows[-kept:, scales.INFLATION]), np.nan)
        # Where readings stand still, as before their first move, the density says more of the floor than of them.
        present = readings == readings
        moves = np.abs(np.diff(readings[present], prepend=readings[present][:1]))
        moved = np.cumsum(moves >= scales.SMALLEST)
        is_live = moved > np.append(np.zeros(_STILL), moved)[: len(moved)]
        floor = rows[-1, scales.FLOOR]
        return _Trial(
            noise, scores[present][is_live].sum() - cost, cost, errors, np.where(is_known, sds, np.nan), floor
        )


def median(values: np.ndarray) -> float:
    """NumPy's takes ten times as long on the few values of a young stream."""
    ordered = np.sort(values, axis=None)
    return ordered.item(len(ordered) // 2) / 2 + ordered.item((len(ordered) - 1) // 2) / 2


def _score(trial: _Trial) -> float:
    return trial.score


def _resolution(values: np.ndarray) -> float:
    """A variance below which changes do not count, in a column that moves smoothly and far.

    It is that of the steps of a random walk which would stray less than half as far. Jumps and noise add nothing to it.
    """
    moves = np.diff(values)
    if len(moves) < 2 * _STRIDE:
        return 0.0
    blocks = (moves - median(moves))[len(moves) % _STRIDE :].reshape(-1, _STRIDE)
    net, sizes = blocks.sum(1), np.abs(blocks)
    net[(np.abs(net) <= 0.6 * sizes.sum(1)) | (np.abs(net) < 2 * sizes.max(1))] = 0.0
    if not net.any():
        return 0.0
    variance = float((net - net.mean()).cumsum().var()) / len(values)
    near, far = (median(np.abs(moves[lag:] - moves[:-lag])) for lag in (1, _STRIDE))
    if far < _SMOOTH * near:  # The moves are noise about a steady rate, as a counter's are, and so no curve.
        variance = min(variance, near**2 / 4)
    return variance if variance > 0.02 * median(sizes) ** 2 else 0.0


def _atom_width(values: np.ndarray) -> float:
    """Where most readings are one number, such as 0, and scattered others are not rounded: a spread to give it.

    Without one, a segment would grow surer of that number with every value, and no new segment could rival it.
    """
    if np.count_nonzero(values[1:] == values[:-1]) <= len(values) / 4:
        return 0.0
    distances = np.abs(values - median(values))
    others = distances[distances > 0]
    is_scattered = np.count_nonzero(np.diff(distances > 0)) > max(len(others) / 2, 4)
    is_atom = is_scattered and len(values) / 2 > len(others) and len(np.unique(others)) > 0.75 * len(others)
    return max(median(others) / 20, scales.SMALLEST) if is_atom else 0.0


def _exact_width(values: np.ndarray) -> float:
    """Where readings stand still between a few steps, as a count of instructions does: a spread to give them.

    Rounded noise moves about as often as it would in any other order. These move at most a third as often.
    """
    moves = np.abs(np.diff(values))
    if not 0 < np.count_nonzero(moves) < _FEW_MOVES:
        return 0.0
    counts = np.unique(values, return_counts=True)[1]
    is_exact = 3 * np.count_nonzero(moves) <= len(values) - counts @ counts / len(values)
    return max(float(moves[moves > 0].min()) / 100, scales.SMALLEST) if is_exact else 0.0


def _takes_turns(values: np.ndarray) -> bool:
    """Values that only cross their mean once or twice have stepped, and show no hump."""
    return bool(np.count_nonzero(np.diff(values > values.mean())) > 2)


def _is_autocorrelated(values: np.ndarray) -> bool:
    sides = values > median(values)
    return bool(np.mean(sides[1:] == sides[:-1]) > 0.52)


def _multiplies(season: Season) -> bool:
    """Whether the noise grows with it, as that of counts does."""
    profile, spread = (each - each.mean() for each in (season.profile, season.spread))
    return bool(profile @ spread > 0.8 * np.linalg.norm(profile) * np.linalg.norm(spread))


def _gain(values: np.ndarray, sds: np.ndarray) -> float:
    """That with which exponential smoothing forecasts best, or 0. `sds` are NaN where a segment has just begun."""
    best = int(_smoothing_losses(values[-len(sds) :], sds == sds, _GAINS).argmin())
    return float(_GAINS[best]) if best < len(_GAINS) - 1 else 0.0


@on_arrays
def _smoothing_losses(values: np.ndarray, is_grown: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """The absolute errors of exponential smoothing with each gain. It starts again wherever a run is not grown."""
    losses, levels, count = np.zeros(len(gains)), np.zeros(len(gains)), 0
    for step, value in enumerate(values):
        if value == value:
            count = count + 1 if is_grown[step] else 1
            for at, gain in enumerate(gains):
                losses[at] += abs(value - levels[at]) if count > 1 else 0.0
                levels[at] += max(gain, 1 / count) * (value - levels[at])
    return losses


def _hold(values: np.ndarray, is_stream: bool) -> int:
    """How many equal readings in a row are one reading, as when a gauge is read more often than it is refreshed."""
    starts = np.flatnonzero(np.diff(values, prepend=np.nan))
    lengths, distinct = np.diff(starts, append=len(values)), values[starts]
    if len(lengths) < 8:  # A stream may yet show which it is.
        may_repeat = is_stream and lengths.max(initial=0) <= LONGEST_HOLD and (lengths[1:-1] > 1).all()
        return LONGEST_HOLD if may_repeat else 1
    shortest, typical = lengths[1:-1].min(), median(lengths)
    if typical > LONGEST_HOLD:
        return int(shortest) if len(lengths) >= 30 and typical <= shortest + 1 else 1
    # Counts and rounded values are equal by chance, and then they also come back to the value before.
    is_stale = np.mean(lengths > 1) > 0.25 and np.mean(distinct[2:] == distinct[:-2]) < 0.1
    return int(8 * typical + 8) if is_stale else int(shortest)


def _fit_humps(errors: np.ndarray, sds: np.ndarray | None, floor: float) -> tuple[tuple[Hump, ...], float]:
    """The side humps of a mixture by EM, and the main part's standard deviation. Gaussian errors have no humps.

    `sds` are the sizes that the errors were expected to have. Without them, the errors may have any centre.
    """
    if np.count_nonzero(known := errors == errors) < 8:
        return (), math.inf
    if sds is None:
        x, unit = np.sort(errors - median(errors)), float(errors.std())
        if _densest_half(x) >= 0.5 * unit:
            return (), math.inf
    else:
        errors, sds, unit = errors[known], sds[known], median(sds[known])
        # A stretch whose noise is of quite another size would only blur the shape.
        alike = np.abs(np.log(sds / unit)) < 1
        if is_gaussian((errors / sds)[alike]):
            return (), math.inf
        x = np.sort(errors[alike])
    x = (x / unit).clip(-1e6, 1e6)
    x = x[:: math.ceil(len(x) / 1024)]
    # The main part starts from the densest third of the errors.
    third = len(x) // 3 + 1
    at = np.argmin(x[third:] - x[:-third])
    least = max(floor / unit**2, 1e-6)
    centre, sd = (x[at] + x[at + third]) / 2, math.sqrt((x[at + third] - x[at]) ** 2 + least)
    far = x[np.abs(x - centre) > 2.5 * sd]
    fits = []
    for count in range(1, min(len(HUMPS), len(far) // 2) + 1):
        parts = [
            Hump(len(part) / len(x), median(part), max(np.ptp(np.quantile(part, [0.2, 0.8])) / 1.7, sd))
            for part in np.array_split(far, count)
        ]
        fits.append(_mixture(x, [Hump(1 - len(far) / len(x), centre, sd), *parts], least))
    if not fits:
        return (), math.inf
    main, *humps = max(fits, key=lambda fit: fit[0] - 3 * _COST * len(fit[1]))[1]
    shape = tuple(Hump(each.share, (each.offset - main.offset) * unit, each.scale * unit) for each in humps)
    return (shape, main.scale * unit) if main.share > 0.15 else ((), math.inf)


def is_gaussian(standard: np.ndarray) -> bool:
    """By Jarque and Bera's test, apart from a few outliers."""
    x = standard[np.abs(standard) < 5]
    x = x - x.sum() / max(len(x), 1)
    if len(x) < 8 or not (variance := x @ x / len(x)):
        return len(x) == len(standard) or len(standard) < 8
    x /= math.sqrt(variance)
    squares = x * x
    statistic = len(x) * ((squares @ x / len(x)) ** 2 / 6 + (squares @ squares / len(x) - 3) ** 2 / 24)
    return bool(statistic < 4 + len(x) / 100 and len(standard) - len(x) <= 1 + 0.02 * len(x))


def is_white(values: np.ndarray, starts: np.ndarray, hold: int) -> bool:
    """Whether the segments that begin at these indices show no repeats, shape, wandering or period.

    Each test is a little quicker to doubt that than a lesson is, and together they take a tenth of its time.
    """
    count, edges = len(values), sorted({0, *starts.tolist(), len(values)})
    if count < 8 or np.count_nonzero(values[1:] == values[:-1]) > 0.02 * count * (hold == 1):
        return False
    errors, half = np.empty(count), count // 2
    for start, stop in pairwise(edges):
        part = values[start:stop] - values[start:stop].sum() / (stop - start)
        if not (variance := part @ part / len(part)):
            return False
        errors[start:stop] = part / math.sqrt(variance)
    ordered = np.sort(errors)
    if max(-ordered[0], ordered[-1]) > 5 or _densest_half(ordered) < 0.55 or not is_gaussian(errors):
        return False
    spectrum, pairs = np.fft.rfft(errors, 1 << (count + half).bit_length()), count - np.arange(1, half + 1)
    correlations = np.fft.irfft(spectrum * spectrum.conj())[1 : half + 1] / pairs
    has_period = (correlations > np.maximum(3.5 / np.sqrt(pairs), 0.08)).any()
    return bool(correlations[0] < 1.2 / math.sqrt(count) and not has_period)


def _densest_half(ordered: np.ndarray) -> float:
    """Its width, which is 1.35 standard deviations for normal errors."""
    half = len(ordered) // 2
    return float((ordered[half:] - ordered[:-half]).min())


def _mixture(x: np.ndarray, parts: Sequence[Hump], least: float) -> tuple[float, list[Hump]]:
    """The log likelihood and the parts of a normal with Student humps, beside some outliers."""
    shares, centres, sds = np.array(parts).T[:, :, None]
    outliers = OUTLIER_CHANCE / (math.pi * scales.REACH * (1 + (x / scales.REACH) ** 2))
    for _ in range(_EM_STEPS):
        squares = ((x - centres) ** 2 + least) / sds**2
        densities = hump_density(squares)
        densities[0] = np.exp(-0.5 * squares[0]) / math.sqrt(2 * math.pi)
        densities *= shares / sds
        total = densities.sum(0) + outliers
        members = densities / total + 1e-12
        weights = members * (HUMP_FREEDOM + 1) / (HUMP_FREEDOM + squares)
        weights[0] = members[0]
        counts = members.sum(1, keepdims=True)
        shares, centres = counts / counts.sum(), (weights @ x / weights.sum(1))[:, None]
        # No hump is much narrower than the main part on the word of a value or two.
        spread = (weights * ((x - centres) ** 2 + least)).sum(1, keepdims=True)
        sds = np.sqrt((spread + 2 * spread[0] / counts[0]) / (counts + 2))
    return float(np.log(total).sum()), [Hump(*each) for each in np.hstack([shares, centres, sds]).tolist()]


def _power(standard: np.ndarray) -> float:
    """The reciprocal of the largest eigenvalue of the errors' correlation matrix, by power iteration."""
    standard = np.nan_to_num(standard).clip(-3, 3)
    if standard.shape[1] == 1 or len(standard) < 12:
        return 1 / standard.shape[1]
    standard /= np.maximum(np.linalg.norm(standard, axis=0), 1e-100)
    vector, largest = np.cos(np.arange(standard.shape[1])) + 0.5, 1.0
    for _ in range(20):
        vector = standard.T @ (standard @ (vector / max(float(np.linalg.norm(vector)), 1e-100)))
        largest = float(np.linalg.norm(vector))
    return 1 / max(largest, 1.0)
