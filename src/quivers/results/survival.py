"""Survival curves of censored data, and of replicates that are censored as those data were.

One estimator serves both, so a replicate's curve has the noise that the data's has.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from quivers.distributions.distribution import UpTo
from quivers.ir import Array, Node
from quivers.model.model import Site
from quivers.morphism import Binding

# Turnbull's estimate has cells between so many of the bounds, and so many of the exact values.
_MOST_BOUNDS, _MOST_EXACT, _ITERATIONS = 60, 40, 100
# In a figure: the points on a curve, the censoring times that are marked, and the replicates that are drawn singly.
_MOST_POINTS, _MOST_MARKS, _LINES = 300, 150, 15


class Curves(NamedTuple):
    """A row for each set of data: P(Y > t) at each of the `times`, and the share of its values that are censored."""

    times: np.ndarray
    survival: np.ndarray
    censored: np.ndarray


def recorded_ends(binding: Binding, site: Site, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A value is exact if its two ends are equal, and otherwise above the first and at most the second."""

    def evaluated(node: Node) -> np.ndarray:
        return binding.evaluator.array(Array(node, site.value.axes)).numpy(force=True).ravel()

    low = high = values = values.ravel()
    for way, node in site.censoring.items():
        flags = evaluated(node) != 0
        if isinstance(way, UpTo):
            high = np.where(flags, evaluated(way.end), high)
        else:
            limit = values - (site.distribution.family.discrete and way.upper == way.inclusive)
            low = np.where(flags, limit if way.upper else -math.inf, low)
            high = np.where(flags, math.inf if way.upper else limit, high)
    return low, high


class KaplanMeier:
    """For values that are exact or censored on the right."""

    name = "Kaplan–Meier"

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        # A replicate's event counts at the next of these times, so they must fill the gaps between the data's.
        self.times = np.union1d(low, np.linspace(min(low.min(), 0.0), low.max(), _MOST_POINTS))
        self._places, self._is_event = np.searchsorted(self.times, low), low == high
        self.observed = self._curves(self._places[None], self._is_event[None])
        # The chance of being followed beyond each time. At a tie, the events come first.
        lost, leaving = (np.bincount(self._places, each) for each in (~self._is_event, None))
        self.is_limit = lost > 0
        remaining = len(low) - leaving.cumsum()
        self._followed = np.cumprod(1 - lost / np.maximum(remaining + lost, 1))

    def replicated(self, values: np.ndarray, random: np.random.Generator) -> Curves:
        """A censored row keeps its limit. Another's is drawn from the limits that lie beyond its event.

        That is the conditional bootstrap of Davison and Hinkley (1997, section 3.5). Follow-up ends at the last time.
        """
        chances = np.append(1.0, self._followed)[self._places] * random.random(values.shape)
        drawn = np.searchsorted(-self._followed, -chances).clip(self._places, len(self.times) - 1)
        limits, places = np.where(self._is_event, drawn, self._places), np.searchsorted(self.times, values)
        curves = self._curves(np.minimum(places, limits), places <= limits)
        # Those that outlast the last time are cut off only for the curve, unless follow-up did end there.
        is_open = (limits == len(self.times) - 1) & (chances < self._followed[-1])
        return curves._replace(censored=((places > limits) & ~(is_open & self._is_event)).mean(1))

    def _curves(self, places: np.ndarray, is_event: np.ndarray) -> Curves:
        events, leaving = (_counts(places, len(self.times), each) for each in (is_event.ravel(), None))
        at_risk = places.shape[1] - leaving.cumsum(1) + leaving
        return Curves(self.times, np.cumprod(1 - events / np.maximum(at_risk, 1), 1), 1 - is_event.mean(1))


class Turnbull:
    """For any censoring. The times cut the line into cells, and each kind of record is a run of cells."""

    name = "Turnbull"

    def __init__(self, low: np.ndarray, high: np.ndarray) -> None:
        is_exact = low == high
        bounds = np.concatenate([low[~is_exact], high[~is_exact]])
        self.times = np.union1d(_some(bounds[np.isfinite(bounds)], _MOST_BOUNDS), _some(low[is_exact], _MOST_EXACT))
        self.is_limit, last = np.zeros(len(self.times), bool), np.searchsorted(self.times, high)
        first = np.where(is_exact, last, np.searchsorted(self.times, low, "right"))
        records, counts = np.unique([first, last, ~is_exact], axis=1, return_counts=True)
        cells = np.arange(len(self.times) + 1)
        holds = (records[0, :, None] <= cells) & (cells <= records[1, :, None])
        # A replicate may fall where no record lies, and is then seen as it is.
        unseen = np.eye(len(cells))[~holds.any(0)]
        self._holds = np.vstack([holds, unseen])
        counts, self._is_censored = (np.pad(each, (0, len(unseen))) for each in (counts, records[2]))
        masses = self._masses(counts[None])
        self.observed = self._curves(masses, counts[None])
        # If censoring tells nothing of the value within its record, this is each record's chance for a value in it.
        chances = self._holds.T * np.where(counts, counts / (self._holds @ masses[0]).clip(1e-300), 1.0)
        self._chances = chances / chances.sum(1, keepdims=True)

    def replicated(self, values: np.ndarray, random: np.random.Generator) -> Curves:
        """Each value is recorded as one of the data that could have had it."""
        in_cells = _counts(np.searchsorted(self.times, values), len(self.times) + 1, None)
        counts = np.zeros((len(values), len(self._holds)), int)
        for cell, chances in enumerate(self._chances):
            own = np.flatnonzero(chances)
            counts[:, own] += random.multinomial(in_cells[:, cell], chances[own])
        return self._curves(self._masses(counts), counts)

    def _masses(self, counts: np.ndarray) -> np.ndarray:
        """By self-consistency. It stops early, for the data as for each replicate, which leaves it a little smooth."""
        masses = np.ones((len(counts), self._holds.shape[1]))
        for _ in range(_ITERATIONS):
            masses *= (counts / (masses @ self._holds.T).clip(1e-300)) @ self._holds / counts.sum(1, keepdims=True)
        return masses

    def _curves(self, masses: np.ndarray, counts: np.ndarray) -> Curves:
        return Curves(self.times, (1 - masses.cumsum(1)[:, :-1]).clip(0), counts @ self._is_censored / counts.sum(1))


def estimator_for(low: np.ndarray, high: np.ndarray) -> KaplanMeier | Turnbull:
    is_on_right = ((low == high) | ((high == math.inf) & np.isfinite(low))).all()
    return KaplanMeier(low, high) if is_on_right else Turnbull(low, high)


class SurvivalPanel:
    """The data's curve over those of replicates, which are kept at a few hundred times."""

    def __init__(self, estimator: KaplanMeier | Turnbull) -> None:
        self.name, self._observed, self._replicates = estimator.name, estimator.observed, list[np.ndarray]()
        times = estimator.times
        evenly = np.searchsorted(times, np.linspace(times[0], times[-1], _MOST_POINTS)).clip(max=len(times) - 1)
        self._places = np.union1d(evenly, np.linspace(0, len(times) - 1, _MOST_POINTS).round().astype(int))
        if len(times) <= 3 * _MOST_POINTS:
            self._places = np.arange(len(times))
        self._is_marked = estimator.is_limit[self._places] * (estimator.is_limit.sum() <= _MOST_MARKS)

    def add(self, curves: Curves) -> None:
        self._replicates.append(curves.survival[:, self._places])

    def draw(self, axes: Any, source: str, prob: float, band: str, line: str) -> None:
        """On Matplotlib axes, in these two colours."""
        times, observed = self._observed.times[self._places], self._observed.survival[0, self._places]
        axes.plot(
            times[self._is_marked], observed[self._is_marked], "|", color="black", markersize=5, mew=0.6, zorder=4
        )
        curves = np.vstack([observed, *self._replicates])
        if self.name == KaplanMeier.name:  # It falls from 1.
            times, curves = np.append(times[0], times), np.pad(curves, ((0, 0), (1, 0)), constant_values=1.0)
            # Measurements, unlike times, may all lie far from 0.
            first = int((curves < 1).any(0).argmax()) - 1
            if first > 0 and times[first] > times[-1] / 2 > 0:
                times, curves = times[first:], curves[:, first:]
        low, high = np.quantile(curves[1:], [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        label = f"{source}: {100 * prob:.10g}%"
        axes.fill_between(times, low, high, step="post", color=band, alpha=0.7, linewidth=0, label=label)
        some = curves[1 :: math.ceil(len(curves) / _LINES)].T
        axes.step(times, some, where="post", color=line, alpha=0.3, linewidth=0.5)[0].set_label("Replicates")
        axes.step(times, curves[0], where="post", color="black", linewidth=1.3, zorder=4, label=f"Data ({self.name})")
        axes.set_ylim(-0.02, 1.02)
        axes.margins(x=0.01)


def _some(values: np.ndarray, most: int) -> np.ndarray:
    distinct = np.unique(values)
    return distinct if len(distinct) <= most else np.quantile(values, np.linspace(0, 1, most), method="nearest")


def _counts(places: np.ndarray, size: int, weights: np.ndarray | None) -> np.ndarray:
    """How often each place occurs in each row."""
    flat = (places + size * np.arange(len(places))[:, None]).ravel()
    return np.bincount(flat, weights, size * len(places)).reshape(-1, size)
