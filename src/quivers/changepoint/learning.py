"""How the default model learns each column's `Noise`.

Each part is proposed by a quick estimate, and kept if it raises the evidence by more than its parameters cost. The
evidence sums over segmentations, so a pattern is only noise if changes explain it less well.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from quivers.changepoint.compiled import scales
from quivers.changepoint.default_model import WATCHED
from quivers.changepoint.estimates import (
    DAILY,
    atom_width,
    exact_width,
    held_readings,
    is_autocorrelated,
    multiplies,
    overnight_factor,
    sd_between_steps,
    smooth_resolution,
    takes_turns,
)
from quivers.changepoint.filter import RunLengthFilter
from quivers.changepoint.hazards import HazardTable
from quivers.changepoint.humps import HUMP_COST, fit_humps, is_gaussian, median
from quivers.changepoint.idle import find_idle
from quivers.changepoint.noise import Column, Noise
from quivers.changepoint.reshaping import reshaped
from quivers.changepoint.season import Season
from quivers.changepoint.seasons import Periods, propose_seasons
from quivers.changepoint.trend import Trends, fit_trends

# Noises are compared on at least this many last values.
COMPARED = 2048
# What a parameter must add to the log evidence.
_COST = 2.5
# What other choices must add: something that the segments share, a slope that moves, and a variance that does.
_ALIKE, _MOMENTUM, _VOLATILE = 1.25, 7.5, 6.0
# What a trend must add to other wandering: in a whole series, and on a stream, where that is free.
_TREND = 0.75, 2.5
# No further part makes up for a loss of this much.
_HOPELESS = 20.0
# It takes this many changes to show that their jumps are small, or on a stream that segments share anything.
_MANY_CHANGES = 4
# No pace makes segments shorter than this on average, or than the second figure where steps all go one way.
_SHORTEST_MEAN, _SHORTEST_STAIR = 15, 6
# Small jumps are of this share of the usual size, and those that are alike differ by this share.
_SMALL_JUMPS, _EVEN_JUMPS = 0.4, 0.2
# Steps that go one way are guessed at this many standard deviations, and tried if that makes about three.
_STAIR, _FEWEST_STAIRS = 3.0, 2.7
# A trend is fitted to at least this many values.
_FEWEST_FOR_TREND = 16
# Changes in a season's shape are sought this many times, as a gradual one can hide a sudden one.
_RESHAPINGS = 3
# A run's errors count once it has this many values.
_GROWN = 4
# The posterior is averaged over the best noise and at most this many others.
_RIVALS = 2
# A series of up to this many values is as likely to wander as not.
_SHORT = 40
# The log evidence for each value that a stream gives up for logarithms, where the noise grows with a season.
_PROPORTIONAL = 0.1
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
    changes: int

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
    """Learns the noise of any column, with one small filter. A hazard that the user chose keeps its pace."""

    def __init__(
        self,
        hazards: HazardTable,
        is_chosen: bool,
        share: float,
        periods: Periods,
        runs: int,
        most_steps: float = math.inf,
    ) -> None:
        self.hazard, self.is_chosen, self.share, self.periods = hazards.typical, is_chosen, share, periods
        self.most_steps = most_steps
        self._filter = RunLengthFilter(self.column(Noise()), hazards, runs, threshold=2.0)
        self._empty = self._filter.snapshot()

    def column(self, noise: Noise) -> Column:
        return Column(noise, self.hazard, self.share, self.most_steps)

    def learn(
        self, table: np.ndarray, times: np.ndarray, compared: int, is_stream: bool, distant: Sequence[Noise] = ()
    ) -> Lesson:
        """`distant` has for each column the scale and the seasons of a longer history than this."""
        bests, rivals = [], []
        for readings, far in zip(table.T, distant or [Noise()] * table.shape[1], strict=True):
            search = _Search(self, readings, times, compared, is_stream)
            bests.append(best := search.best(far))
            others = sorted((each for each in search.tried if each is not best), key=_score, reverse=True)[:_RIVALS]
            rivals.append([(each.noise, math.exp(min(each.score - best.score, 0.0))) for each in others])
        return Lesson([x.noise for x in bests], _power(np.transpose([x.errors / x.sds for x in bests])), rivals)

    def learn_seasons(self, table: np.ndarray, times: np.ndarray, distant: Sequence[Noise]) -> list[Noise]:
        """Only the scale and seasons of each column of a stream."""
        searches = (_Search(self, readings, times, len(table), True) for readings in table.T)
        return [search.steady(far).noise for search, far in zip(searches, distant, strict=True)]

    def attempt(self, noise: Noise, cost: float, is_scored: np.ndarray, rows: np.ndarray, kept: int) -> _Trial:
        self._filter.restore(self._empty)
        watched = np.empty((len(rows), len(WATCHED)))
        results = self._filter.run(rows, watched)
        errors, sds, counts = watched[-kept:].T
        is_known = (counts > _GROWN) & (sds > 0) & (rows[-kept:, scales.VALUE] == rows[-kept:, scales.VALUE])
        errors = np.where(is_known, errors / np.sqrt(rows[-kept:, scales.INFLATION]), np.nan)
        changes, stop, lengths = -1, len(rows), results["map_run_length"]
        while stop > 0:
            changes, stop = changes + 1, stop - max(lengths.item(stop - 1), 1)
        score = results["log_predictive"][is_scored].sum() - cost
        return _Trial(noise, score, cost, errors, np.where(is_known, sds, np.nan), rows[-1, scales.FLOOR], changes)


class _Search:
    """For one column's noise. Each part is tried on top of the best so far, and `tried` has the trials that compare."""

    def __init__(self, learner: Learner, readings: np.ndarray, times: np.ndarray, compared: int, is_stream: bool):
        self._learner, self._compared, self._is_stream, self._until = learner, compared, is_stream, float(times[-1])
        self._idle = find_idle(readings, times, learner.periods)
        readings = self._idle.without(readings, times) if self._idle else readings
        present = readings == readings
        self._values, self._times = readings[present], times[present]
        last = slice(np.flatnonzero(present)[-compared] if len(self._values) > compared else 0, None)
        self._last = readings[last], times[last], min(compared, len(readings))
        # Where readings stand still, as before their first move, the density says more of the floor than of them.
        self._is_scored, values = present[last].copy(), self._values[-compared:]
        moved = np.zeros(_STILL + len(values))
        moved[_STILL + 1 :] = (np.abs(values[1:] - values[:-1]) >= scales.SMALLEST).cumsum()
        self._is_scored[present[last]] = moved[_STILL:] > moved[:-_STILL]
        self.tried: list[_Trial] = []

    def _attempt(self, noise: Noise, cost: float) -> _Trial:
        (readings, times, kept), column = self._last, self._learner.column(noise)
        rows = (
            column.rows_with_hindsight(readings, times)[0] if self._is_stream else column.rows_of_whole(readings, times)
        )
        self.tried.append(self._learner.attempt(noise, cost, self._is_scored, rows, kept))
        return self.tried[-1]

    def _better(self, best: _Trial, cost: float, **parts: Any) -> _Trial:
        return max(best, self._attempt(replace(best.noise, **parts), best.cost + cost), key=_score)

    def steady(self, far: Noise) -> _Trial:
        """With its scale and seasons alone."""
        values = self._values
        if not self._is_stream and (width := exact_width(values)):
            return self._attempt(Noise(idle=self._idle, ceiling=width, is_exact=True), 0.0)
        plain = Noise(held_readings(values, self._is_stream), idle=self._idle)
        if width := atom_width(values):
            plain = replace(plain, ceiling=width, floor=width**2)
        steady = self._attempt(plain, 0.0)
        return self._with_scale_and_seasons(steady, far) if self._can_learn else steady

    @property
    def _can_learn(self) -> bool:
        return len(self._values) >= 8 and bool(self._values.min() < self._values.max())

    def best(self, far: Noise) -> _Trial:
        values, steady = self._values, self.steady(far)
        if steady.noise.is_exact or not self._can_learn:
            return steady
        steady, scaled, trends = self._on_scale_of_curve(steady)
        if resolution := smooth_resolution(scaled, trends):
            self.tried.clear()  # It lowers every density.
            steady = self._attempt(replace(steady.noise, resolution=resolution), steady.cost)
        rivals = [self._with_humps(steady)]
        # Where long segments leave white errors, a stream saves itself the trials of wandering.
        is_spared = self._is_stream and len(scaled) > _FEW * (1 + steady.changes) and not _excess_correlation(steady)
        is_moving = is_autocorrelated(scaled) and (bool(steady.noise.resolution) or not is_spared)
        # On a stream, the faults of a young season would pass for frequent changes.
        has_many = is_moving and steady.changes >= _MANY_CHANGES and not steady.noise.seasons
        if has_many if self._is_stream else (is_moving or _is_clustered(steady)):
            rivals.append(self._with_steps(rivals[0], scaled))
        if is_moving and not (self._is_stream and steady.noise.seasons):
            rivals.append(self._with_stairs(steady, scaled))
        # Humps would help both alike. A short warm-up leaves the rest white.
        is_moving = is_moving or bool(steady.changes and trends and trends[0][0].settling)
        if is_moving and (wandering := self._with_wandering(steady, scaled, trends)).score > steady.score - _HOPELESS:
            rivals.append(self._with_humps(wandering))
        # A spell in one hump may pass for a change, above all among few values. Then the errors show no other hump.
        is_blurred = len(values) <= _FEW or not (rivals[0].noise.humps or rivals[0].is_gaussian)
        if is_blurred and takes_turns(scaled[-_FEW:]) and (fit := fit_humps(scaled[-_FEW:], None, steady.floor))[0]:
            noise = replace(steady.noise, humps=fit[0], ceiling=fit[1])
            rivals.append(self._attempt(noise, steady.cost + 2 * _COST * len(fit[0])))
        return max(rivals, key=_score)

    def _on_scale_of_curve(self, steady: _Trial) -> tuple[_Trial, np.ndarray, Trends]:
        """With the values on its scale, and their trends. Lines favour the scale on which a curve is straighter."""

        def fit(trial: _Trial) -> tuple[_Trial, np.ndarray, Trends]:
            scaled = trial.noise.to_model(self._values[-self._compared :], self._times[-self._compared :])
            return trial, scaled, fit_trends(scaled) if len(scaled) >= _FEWEST_FOR_TREND else []

        def score(fitted: tuple[_Trial, np.ndarray, Trends]) -> float:
            (trial, _, trends), cost = fitted, _COST + _TREND[0]
            return self._better(trial, cost, wanders=True, trend=trends[0][0] if trends else None).score

        fits = [fit(steady)]
        if steady.noise.knee and steady.changes and not steady.noise.seasons:
            fits.append(fit(self.tried[0]))
        if len(fits) == 1 or not any(trend.settling for trend, _ in fits[1][2]):
            return fits[0]
        tried, chosen = len(self.tried), max(fits, key=score)
        del self.tried[tried:]
        return chosen

    def _with_scale_and_seasons(self, best: _Trial, far: Noise) -> _Trial:
        values, times, plain, compared = self._values, self._times, best.noise, self._compared
        low, middle, high = np.sort(values)[[len(values) // 20, len(values) // 2, -1 - len(values) // 20]].tolist()
        moves = np.abs(np.diff(values))
        rounding = float(moves[moves > 0].min())
        noises = [(replace(plain, floor=max(plain.floor, rounding**2 / 12)), 0.0)]
        if values.min() > 0 and (high > 1.3 * low or far.knee) and not plain.floor:
            knee, floor = max(float(values.min()) / 2, scales.SMALLEST), min(rounding / middle, 0.1) ** 2 / 12
            noises.append((replace(plain, knee=knee, floor=floor), 2 * _COST))
            best = max(best, self._attempt(*noises[-1]), key=_score) if high > 2 * low else best
        seasonal = []
        for noise, cost in noises:
            if noise.knee and self._is_stream and multiplies(best.noise.seasons, values):
                # Until its level first changes, a stream cannot show that a season would change in proportion.
                cost -= _PROPORTIONAL * min(len(values), compared)
            distant = far.seasons if bool(far.knee) == bool(noise.knee) else ()
            for seasons in propose_seasons(noise.to_model(values, times), times, self._learner.periods, distant):
                best = max(best, trial := self._with_seasons(noise, cost, seasons), key=_score)
                seasonal.append((trial, cost))
                if trial.score < self.tried[0].score - _HOPELESS and not (distant or self._learner.periods.given):
                    break
        # A second season may only mimic a change in the shape of the first. A wrong scale is not made up for.
        most, least = max(len(best.noise.seasons), 1), best.score - _HOPELESS
        for trial, cost in seasonal:
            rival = max(x.score for x, _ in seasonal if len(x.noise.seasons) == len(trial.noise.seasons))
            if trial.score > least or (len(trial.noise.seasons) <= most and trial.score > rival - 5 * _HOPELESS):
                best = max(best, self._with_reshaping(trial, cost), key=_score)
        return best

    def _with_seasons(self, noise: Noise, cost: float, seasons: tuple[Season, ...]) -> _Trial:
        leverage = min(sum(each.freedom for each in seasons) / len(self._values), 0.45)
        noise = replace(noise, seasons=seasons, fitted_until=self._until, inflation=(1 + leverage) / (1 - leverage))
        # A season that is given need not prove itself, and only makes up for having been fitted to these values.
        given = sum(
            x.cost - sum(each.cost for each in x.reshapings) for x in seasons if x.period in self._learner.periods.given
        )
        return self._attempt(
            noise, cost + (sum(x.cost for x in seasons) - given / 2) * min(self._compared / len(self._values), 1)
        )

    def _with_reshaping(self, best: _Trial, cost: float) -> _Trial:
        times, known = self._times, (*self._learner.periods.given, *self._learner.periods.natural)
        for at in range(len(best.noise.seasons)):
            for _ in range(_RESHAPINGS):
                noise, seasons = best.noise, best.noise.seasons
                own = noise.to_model(self._values, times) + seasons[at].at(times)
                fits = ((*seasons[:at], x, *seasons[at + 1 :]) for x in reshaped(seasons[at], own, times, known))
                trial = max((self._with_seasons(noise, cost, x) for x in fits), key=_score, default=best)
                if trial.score <= best.score:
                    break
                best = trial
        return best

    def _with_steps(self, best: _Trial, scaled: np.ndarray) -> _Trial:
        """What steady segments may have in common: the size of their noise, many changes, and small ones."""
        if not best.noise.humps and (sd := sd_between_steps(scaled)):
            best = self._better(best, _ALIKE, sd=sd)
        unpaced, tried, most = best, len(self.tried), len(scaled) / _SHORTEST_MEAN
        # Changes of spread may each be too faint to show at the usual pace, and more of any kind show at a greater one.
        count = max(best.changes, most / 4 * _is_clustered(best))
        for _ in range(2):
            if (pace := self._pace(min(count, most), len(scaled))) > 1.3 * max(each.noise.pace for each in self.tried):
                count = (best := self._better(best, _ALIKE * (best is unpaced), pace=pace)).changes
        best = self._better(best, _ALIKE, jumps=_SMALL_JUMPS) if best.changes >= _MANY_CHANGES else best
        del self.tried[tried:]
        return best if best is unpaced else self._unless_overdone(best, unpaced, most)

    def _unless_overdone(self, paced: _Trial, other: _Trial, most: float) -> _Trial:
        """Enough changes would make up for any fault of the model, so they must be few and leave white noise."""
        if (doubt := _excess_correlation(paced)) > _COST or paced.changes > most:
            return other
        self.tried.append(paced._replace(score=paced.score - doubt, cost=paced.cost + doubt))
        return max(other, self.tried[-1], key=_score)

    def _with_stairs(self, steady: _Trial, scaled: np.ndarray) -> _Trial:
        """Steps that all go one way pass for a trend, unless the jumps are expected to go that way."""
        sd, net = sd_between_steps(scaled), median(scaled[-5:]) - median(scaled[:5])
        moves, most = np.diff(scaled) * np.sign(net), len(scaled) / _SHORTEST_STAIR
        clear = moves[moves > _STAIR * math.sqrt(2) * sd]
        size = median(clear) - sd if len(clear) > max(_FEWEST_STAIRS, len(moves) / 50) else _STAIR * sd
        count = min(abs(net) / size, most) if sd else 0.0
        if count < _FEWEST_STAIRS:
            return steady
        stairs = replace(steady.noise, sd=sd, pace=self._pace(count, len(scaled)), jumps=_EVEN_JUMPS, rise=net / count)
        trial = self._attempt(stairs, steady.cost + _COST)
        self.tried.pop()
        return self._unless_overdone(trial, steady, 1.5 * most) if trial.changes >= count / 3 else steady

    def _pace(self, changes: float, count: int) -> float:
        """At which so many changes are expected among the last `count` values."""
        learner, times = self._learner, self._last[1]
        expected = learner.hazard * learner.share * min(float(times[-1] - times[0]), learner.most_steps * count)
        return 1.0 if learner.is_chosen else max((changes + 0.5) / (expected + 0.5), 1.0)

    def _with_wandering(self, steady: _Trial, scaled: np.ndarray, trends: Trends) -> _Trial:
        # Wandering is free on a stream, which cannot withdraw an alarm, and among few values, which can hardly show
        # it. Many columns need less of that, as each has a smaller share of the hazard.
        doubt = self._learner.share * (1.0 if self._is_stream else min(math.sqrt(_SHORT / len(self._values)), 1.0))
        free = best = self._attempt(replace(steady.noise, wanders=True), steady.cost + _COST * (1 - doubt))
        for trend, sd in trends:
            is_doubted = trend.momentum and not (self._is_stream and steady.noise.resolution)
            cost = free.cost + _TREND[self._is_stream] + _MOMENTUM * bool(is_doubted)
            trial = self._attempt(replace(free.noise, trend=trend), cost)
            best = max(best, trial, key=_score)
            if trial is best and trial.changes >= max(_MANY_CHANGES * self._is_stream, 1):
                best = self._better(best, _ALIKE, sd=sd)
        if self._idle and (overnight := overnight_factor(scaled, self._times[-len(scaled) :])) > 1:
            noise = replace(free.noise, trend=DAILY, overnight=overnight)
            best = max(best, self._attempt(noise, free.cost), key=_score)
        if (best.is_gaussian and not best.changes) or (self._is_stream and best.score < steady.score - _HOPELESS):
            return best
        return self._better(best, _VOLATILE, is_volatile=True, sd=0.0)

    def _with_humps(self, best: _Trial) -> _Trial:
        cost = best.cost
        for _ in range(2):  # The humps blur the errors from which they are first fitted.
            humps, main = fit_humps(best.errors, best.sds, best.floor)
            if not humps:
                break
            trial = self._attempt(replace(best.noise, humps=humps, ceiling=main, sd=0.0), cost + HUMP_COST * len(humps))
            if trial.score <= best.score:
                break
            best = trial
        return best


def _score(trial: _Trial) -> float:
    return trial.score


def _is_clustered(trial: _Trial) -> bool:
    """Whether large errors come together."""
    sizes = np.abs(trial.errors / trial.sds)[trial.sds > 0].clip(max=2.0)
    sizes -= sizes.sum() / max(len(sizes), 1)
    return bool(len(sizes) > _FEW and sizes[1:] @ sizes[:-1] > 3 / math.sqrt(len(sizes)) * (sizes @ sizes))


def _excess_correlation(trial: _Trial) -> float:
    """The log likelihood that its errors' lag-one correlation would add, beyond what two standard errors of it do."""
    errors = np.where(trial.sds > 0, trial.errors / trial.sds, 0.0).clip(-3, 3)
    product = max(float(errors[1:] @ errors[:-1]), 0.0)
    return max(len(errors) * (product / (errors @ errors)) ** 2 / 2 - 2, 0.0) if product else 0.0


def _power(standard: np.ndarray) -> float:
    """The reciprocal of the largest eigenvalue of the errors' correlation matrix, by power iteration."""
    if standard.shape[1] == 1 or len(standard) < 12:
        return 1 / standard.shape[1]
    standard = np.nan_to_num(standard).clip(-3, 3)
    standard /= np.maximum(np.linalg.norm(standard, axis=0), 1e-100)
    vector, largest = np.cos(np.arange(standard.shape[1])) + 0.5, 1.0
    for _ in range(20):
        vector = standard.T @ (standard @ (vector / max(float(np.linalg.norm(vector)), 1e-100)))
        largest = float(np.linalg.norm(vector))
    return 1 / max(largest, 1.0)
