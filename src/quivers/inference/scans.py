"""Scan the density along lines through a position, across the priors, for peaks that no optimiser would reach.

A few points on each line show whether it is smooth. Only if not is the line cut into strata by the prior's
quantiles, and each stratum sampled ever more finely until its peaks stand apart. So a needle among thousands of peaks
is found, and the prior's share in the strata that are still unresolved says how likely it is that one was missed.

There are too many coordinates to scan them all. But if all the elements of a latent move at once, each one's gradient
shows its own line, as far as they are independent given the rest. Those that show a second peak are then scanned alone.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass

import numpy as np

from quivers.inference.journal import remembered
from quivers.inference.posterior import Posterior, coordinate_owners, leading_coordinates
from quivers.inference.starts import prior_positions, whitened_coordinates
from quivers.util import cached_property

# A drop in log density that parts two modes. A line through so many other peaks shows that modes are many.
VALLEY, MANY_PEAKS = 3.0, 3
# A rival stands so many times less far below the top than the valley beside it. Ripples on a slope do not.
_RIVAL = 1.5
_MOST_SCANNED, _FIRST_POINTS, _PRIOR_DRAWS, _NUMBERS = 12, 48, 2048, 2**22
# A whitened coordinate's unit may be one mode's width, and not the prior's. Its line reaches the sinh of this.
_WHITENED_REACH = 7.0
# A turn counts if the steps beside it add up to so many nats. A line with so many may hide a needle, however shallow.
_LEAST_TURN, _JAGGED = 0.3, 6
# The strata's ends, as quantiles of the prior. They close up in its tails, where peaks often crowd without end.
_LEVELS = 1 / (1 + np.exp(-np.sinh(np.linspace(-2.6, 2.6, 41))))
# A stratum begins with so many points, and is resolved once it has so many for each turn. Beside one that is not, it
# needs so many in all, as a few can look smooth by chance.
_STRATUM_POINTS, _POINTS_FOR_EACH_TURN, _SURE_POINTS = 6, 4, 40
# A scan stops when this share of the prior is unresolved, and fails if it has to stop above the second.
_RESOLVED, _ENDLESS = 0.01, 0.04
# One line takes at most so many operations, within these numbers of points.
_WORK, _FEWEST_POINTS, _MOST_POINTS = 5e9, 1024, 2**20
# So many of the highest rivals on a line are worth climbing, and up to so many if they are this near the top.
_CLIMBED, _MOST_CLIMBED, _NEAR_TOP = 12, 64, 10.0
# So are those beside so many troughs, and so many maxima that have the most mass, as a low plateau may.
_TROUGHS, _HEAVIEST = 3, 8
# Uneven, so that evenly spaced peaks cannot hide the valleys between them.
_BETWEEN = np.array([0, 0.04, 0.13, 0.29, 0.41, 0.53, 0.67, 0.84, 0.95, 1])[:, None]


@dataclass(frozen=True)
class Peaks:
    """Along one latent's line: how many there are, how many rival the highest, and the positions worth climbing."""

    coordinate: int
    latent: str
    count: int
    rivals: int
    starts: np.ndarray
    are_endless: bool
    # The log of the line's integral around each start, and the place and that log of each maximum that is left.
    log_masses: np.ndarray
    left: np.ndarray
    left_log_masses: np.ndarray

    def have_stayed(self, ends: np.ndarray) -> np.ndarray:
        """Whether the path from each start, which ended at this row, has passed no other maximum."""
        starts = self.starts[:, self.coordinate]
        maxima = np.sort(np.r_[starts, self.left])
        return np.abs(np.searchsorted(maxima, ends[:, self.coordinate]) - np.searchsorted(maxima, starts) - 0.5) < 1


class Scanner:
    """It scans the coordinates of the smallest latents and any suspect elements, and counts its gradients."""

    def __init__(self, posterior: Posterior, seed: int, deadline: float = math.inf) -> None:
        self.posterior, self.seed, self.deadline = posterior, seed, deadline
        self.coordinates = leading_coordinates(posterior.binding, _MOST_SCANNED, posterior.passes)[0]
        self._owners = coordinate_owners(posterior.binding, posterior.passes)
        self.random, self.num_gradients, self.is_cut_short = np.random.default_rng(seed), 0, False
        # The full budget is spent on each only once.
        self._endless_lines: set[int] = set()

    def scan(self, position: np.ndarray, skipped: int | None = None) -> list[Peaks]:
        """For each line that has a valley. At a mode's very centre an amplitude may be 0, so scan through a draw."""
        found, suspects = [], self._suspects(position)
        for coordinate in dict.fromkeys([*self.coordinates.tolist(), *suspects]):
            if coordinate == skipped:
                continue
            if time.monotonic() > self.deadline:
                self.is_cut_short = True
                break
            values = np.sort([position[coordinate], *self._first_values[:, coordinate]])
            heights, gradients = self._evaluate(position, coordinate, values)
            has_minimum = coordinate in suspects and _rises_after_falling(gradients).any()
            if has_minimum or count_valleys(heights) or _is_turn(heights).sum() >= _JAGGED:
                found.append(self._resolve(position, coordinate, values))
        return [peaks for peaks in found if peaks.count > 1]

    def valley_between(self, one: np.ndarray, other: np.ndarray) -> float:
        self.num_gradients += len(_BETWEEN)
        return valley_between(self.posterior, one, other)

    @cached_property
    def _first_values(self) -> np.ndarray:
        return self._values(_FIRST_POINTS, self.seed)

    @cached_property
    def _prior_values(self) -> np.ndarray:
        count = int(np.clip(_NUMBERS // self.posterior.dimension, _FIRST_POINTS, _PRIOR_DRAWS))
        return self._values(count, self.seed + 1)

    def _values(self, count: int, seed: int) -> np.ndarray:
        """A rising column for each coordinate."""
        values, even = prior_positions(self.posterior, count, seed), np.linspace(-1, 1, count)[:, None]
        values[:, whitened_coordinates(self.posterior)] = np.sinh(_WHITENED_REACH * even * np.abs(even))
        return np.sort(values, 0)

    def _suspects(self, position: np.ndarray) -> list[int]:
        """The elements along which the density seems to rise again after a fall, the greatest rise first."""
        rises = np.zeros(len(position))
        for owner in np.flatnonzero(np.bincount(self._owners) > 1):
            if time.monotonic() > self.deadline:
                break
            is_moved = self._owners == owner
            rows = np.nan_to_num(np.where(is_moved, self._first_values, position))
            self.num_gradients += len(rows)
            with np.errstate(all="ignore"):
                gradients = self.posterior.evaluate(rows)[1][:, is_moved]
                # The slope on the gentler side of the minimum, over the step that holds it.
                steps = np.minimum(-gradients[:-1], gradients[1:]) * np.diff(rows[:, is_moved], axis=0)
            rises[is_moved] = np.where(_rises_after_falling(gradients), steps, 0).max(0)
        return [each for each in np.argsort(-rises)[:_MOST_SCANNED].tolist() if rises[each] > 0]

    def _resolve(self, position: np.ndarray, coordinate: int, first_values: np.ndarray) -> Peaks:
        prior = np.r_[self._prior_values[:, coordinate], first_values]
        ends, shares = np.quantile(prior[np.isfinite(prior)], _LEVELS), np.diff(_LEVELS)
        grid = np.linspace(ends[:-1], ends[1:], _STRATUM_POINTS, endpoint=False).T.ravel()
        # The first values stay, so that nothing that they showed is lost.
        values = np.r_[self._between(grid), first_values]
        values = np.unique(values[np.isfinite(values)])
        heights = self._heights(position, coordinate, values)
        most = np.clip(_WORK / self.posterior.cost, _FEWEST_POINTS, _MOST_POINTS)
        most = _FEWEST_POINTS if coordinate in self._endless_lines else most
        while True:
            strata: np.ndarray = np.digitize(values, ends[1:-1])
            points, turns = (np.bincount(strata, each, len(shares)) for each in (None, _is_turn(heights)))
            is_unresolved = turns * _POINTS_FOR_EACH_TURN > points
            is_unresolved |= (np.convolve(is_unresolved, np.ones(3), "same") > 0) & (points < _SURE_POINTS)
            is_unresolved &= points > 1
            unresolved = shares[is_unresolved].sum()
            if unresolved <= _RESOLVED or len(values) > most or time.monotonic() > self.deadline:
                break
            # Points go first where each stands for most of the prior.
            coarseness = np.where(is_unresolved, shares / np.maximum(points, 1), 0)
            middles = self._between(values)[(coarseness >= coarseness.max() / 2)[strata[:-1]]]
            known = len(values)
            values, order = np.unique(np.r_[values, middles], return_index=True)
            heights = np.r_[heights, self._heights(position, coordinate, middles)][order]
            if len(values) == known:  # They are as close as floats can be.
                break
        return self._peaks_of(position, coordinate, values, heights, unresolved > _ENDLESS)

    def _peaks_of(
        self, position: np.ndarray, coordinate: int, values: np.ndarray, heights: np.ndarray, is_unresolved: bool
    ) -> Peaks:
        peaks, (tops, log_masses) = _peaks(_compressed(heights)), _maxima(values, heights)
        is_climbed = np.zeros(len(tops), bool)
        if rivals := max(len(peaks) - 1, 0):
            is_climbed = np.isin(tops, _worth_climbing(heights, peaks))
            heaviest = np.argsort(-log_masses)[:_HEAVIEST]
            is_climbed[heaviest] |= log_masses[heaviest] > log_masses.max() - 2 * _NEAR_TOP
            is_climbed &= np.isfinite(log_masses)
        if are_endless := bool(rivals >= MANY_PEAKS and is_unresolved):
            self._endless_lines.add(coordinate)
        return Peaks(
            coordinate=coordinate,
            latent=self.posterior.binding.model.latents[self._owners[coordinate]].name,
            count=count_valleys(heights) + 1,
            rivals=rivals,
            starts=_moved(position, coordinate, values[tops[is_climbed]]),
            are_endless=are_endless,
            log_masses=log_masses[is_climbed],
            left=values[tops[~is_climbed]],
            left_log_masses=log_masses[~is_climbed],
        )

    def _between(self, values: np.ndarray) -> np.ndarray:
        """A point in each gap. On an even grid, evenly spaced peaks could pass for a slow wave."""
        return values[:-1] + self.random.uniform(0.35, 0.65, len(values) - 1) * np.diff(values)

    def _heights(self, position: np.ndarray, coordinate: int, values: np.ndarray) -> np.ndarray:
        return self._evaluate(position, coordinate, values)[0]

    def _evaluate(self, position: np.ndarray, coordinate: int, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self.num_gradients += len(values)
        return _along_line(self.posterior, position, coordinate, values)


@remembered
def _along_line(
    posterior: Posterior, position: np.ndarray, coordinate: int, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The log density with one coordinate at these values, or −∞ where it is undefined, and its derivative."""
    step = _NUMBERS // len(position) + 1
    lines = (_moved(position, coordinate, values[at : at + step]) for at in range(0, len(values), step))
    parts = (posterior.evaluate(np.nan_to_num(line)) for line in lines)
    heights, gradients = np.concatenate([(height, gradient[:, coordinate]) for height, gradient in parts], 1)
    return np.where(np.isfinite(heights) & np.isfinite(values), heights, -math.inf), gradients


def _rises_after_falling(gradients: np.ndarray) -> np.ndarray:
    """For each step down the rows, whether a minimum lies within it."""
    return (gradients[:-1] < 0) & (gradients[1:] > 0)


def _maxima(values: np.ndarray, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The place of every maximum, however slight, and the log of the line's integral between the minima beside it."""
    is_rising = np.r_[True, heights[1:] > heights[:-1], False]
    tops = np.flatnonzero(is_rising[:-1] & ~is_rising[1:])
    firsts = np.flatnonzero(is_rising[:-1] & np.r_[True, ~is_rising[:-2]])
    return tops, np.logaddexp.reduceat(heights + np.log(np.gradient(values)), firsts)


def _worth_climbing(heights: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """The highest peaks, and those beside the deepest troughs.

    A trough shows that the data care about that place. With the other coordinates changed, as when a wave's sign is
    reversed, it may be the highest peak of all.
    """
    near_top = int((heights[peaks] > heights.max() - _NEAR_TOP).sum())
    highest = peaks[np.argsort(-heights[peaks], kind="stable")[: np.clip(near_top, _CLIMBED, _MOST_CLIMBED)]]
    # Any maximum will do beside a trough, as one that is a ripple here may be no ripple then.
    tops = _peaks(heights)
    troughs = np.minimum.reduceat(np.where(np.isfinite(heights), heights, math.inf), tops)[:-1]
    deepest = np.argsort(troughs - np.minimum(heights[tops[:-1]], heights[tops[1:]]))[:_TROUGHS]
    return np.union1d(highest, tops[np.r_[deepest, deepest + 1]])


def _moved(position: np.ndarray, coordinate: int, values: np.ndarray) -> np.ndarray:
    positions = np.tile(position, (len(values), 1))
    positions[:, coordinate] = values
    return positions


def valley_between(posterior: Posterior, one: np.ndarray, other: np.ndarray) -> float:
    """The depth of the deepest valley on the straight line. It is infinite if the density is zero anywhere."""
    heights = posterior.evaluate(one + _BETWEEN * (other - one))[0]
    if not np.isfinite(heights).all():
        return math.inf
    rims = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
    return float((rims - heights).max())


def _is_turn(heights: np.ndarray) -> np.ndarray:
    """Where the line turns by more than rounding, or a ripple that is too shallow to matter, would explain."""
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.concatenate([[np.nan], heights[1:] - heights[:-1], [np.nan]])
        before, after = steps[:-1], steps[1:]
        return (before * after < 0) & (np.abs(before - after) > _LEAST_TURN + 1e-6 * np.abs(heights))


def _peaks(heights: np.ndarray) -> np.ndarray:
    """The places of the maxima that valleys part, passing over any where the density is zero."""
    places = np.flatnonzero(np.isfinite(heights))
    if len(places) > _FIRST_POINTS * 2:  # Only the turning points matter, and the loop is slow.
        is_rising = np.diff(heights[places]) > 0
        places = places[np.r_[True, is_rising[:-1] != is_rising[1:], True]]
    peaks, is_falling, extreme = [0] * bool(len(places)), False, -math.inf
    for place, height in zip(places.tolist(), heights[places].tolist(), strict=True):
        turn = height - extreme if is_falling else extreme - height
        if turn > VALLEY + 1e-6 * abs(height):  # Far from the mass, rounding alone makes valleys.
            peaks += [place] * is_falling
            is_falling, extreme = not is_falling, height
        elif turn < 0:
            extreme = height
            if not is_falling:
                peaks[-1] = place
    return np.array(peaks, int)


def _compressed(heights: np.ndarray) -> np.ndarray:
    """A scale on which a valley must be the deeper the lower it lies."""
    unit = VALLEY / math.log(_RIVAL)
    with np.errstate(invalid="ignore"):
        return -unit * np.log1p((heights[np.isfinite(heights)].max(initial=-math.inf) - heights) / unit)


def count_valleys(heights: np.ndarray) -> int:
    """How often the log density along a line falls into a valley and rises out of it again."""
    return max(len(_peaks(heights)) - 1, 0)


def count_rivals(heights: np.ndarray) -> int:
    """The same, leaving out ripples on a slope."""
    return count_valleys(_compressed(heights))


def highest_peaks(gains: np.ndarray, most: int) -> list[int]:
    """Where a line's gains over some point on it have local maxima, other than at that point, the highest first."""
    inner = gains[1:-1]
    is_peak = (inner > gains[:-2] + 1e-6) & (inner >= gains[2:])
    peaks = 1 + np.flatnonzero(is_peak & (np.abs(inner) > 1e-3) & np.isfinite(inner))
    return peaks[np.argsort(-gains[peaks])[:most]].tolist()
