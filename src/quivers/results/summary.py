"""Posterior moments, quantiles and convergence diagnostics, as a table.

Angles get circular statistics. Their draws lie along every axis but the last, which has a period for each column.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from quivers.backends.cores import in_threads, usable_threads
from quivers.results.diagnostics import by_column, figures_of, mcse_mean
from quivers.results.tabular import Table
from quivers.util import require_fraction

# The probability within a summary's interval, unless another is asked for.
PROB = 0.9
_FORMATS: dict[str, str | int] = {"mcse": 2, "ess": ".0f", "ess_tail": ".0f", "r_hat": ".3f"}


class Summary(Table):
    """One row for each element, such as `summary["b[age]"]["mean"]`. `ess` is the bulk effective sample size."""

    def __init__(
        self,
        names: Sequence[str],
        blocks: Iterable[np.ndarray],
        warnings: Sequence[str] = (),
        converged: bool | None = None,
        diagnosed: np.ndarray | None = None,
        periods: np.ndarray | None = None,
        prob: float = PROB,
    ) -> None:
        """Each block holds the draws of the next elements, of shape (chains, draws, elements).

        `periods` has a whole turn for each element that is an angle, and 0 for the others. Only Markov chains get
        diagnostics, as any other draws would pass. For them, `diagnosed` has four rows, with NaN for what is not known.
        """

        def jobs() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
            start, turns = 0, np.zeros(len(names)) if periods is None else periods
            for draws in blocks:
                own = slice(start, start := start + draws.shape[2])
                yield draws, turns[own], None if diagnosed is None else diagnosed[:, own]

        parts = list(in_threads(lambda job: summary_statistics(*job, prob), jobs(), usable_threads()))
        values = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        labels = {"variable": np.array(names, object)}
        super().__init__(labels, values, keys=names, formats=_FORMATS, converged=converged, warnings=warnings)
        # Rows that are not shown but can be looked up: those of a Cholesky factor, whose correlations are shown.
        self.unlisted: Mapping[str, dict[str, Any]] = {}

    def __getitem__(self, key: str) -> dict[str, Any]:
        return self.unlisted[key] if key in self.unlisted else super().__getitem__(key)

    def _headings(self) -> list[str]:
        return ["", *self._values]


def quantile_levels(prob: float) -> dict[str, float]:
    """The median and the ends of the central interval, by their headings."""
    require_fraction("prob", prob)
    return {f"{100 * level:.10g}%": round(level, 15) for level in ((1 - prob) / 2, 0.5, (1 + prob) / 2)}


def summary_statistics(
    draws: np.ndarray, periods: np.ndarray, diagnosed: np.ndarray | None = None, prob: float = PROB
) -> dict[str, np.ndarray]:
    """For draws as `NamedDraws.columns` gives them. The other arguments are as for `Summary`."""
    levels = quantile_levels(prob)
    found = np.empty((2 + len(levels), draws.shape[2]))
    for own, chunk in by_column(draws):
        pooled = chunk.reshape(len(chunk), -1)
        pooled.sort()
        found[:, own] = pooled.mean(1), pooled.std(1, ddof=pooled.shape[1] > 1), *_quantiles(pooled, levels.values())
    statistics = dict(zip(["mean", "sd", *levels], found, strict=True))
    if diagnosed is not None:
        if (is_new := np.isnan(diagnosed).any(0)).any():
            diagnosed = diagnosed.copy()
            diagnosed[:, is_new] = figures_of(draws if is_new.all() else draws[:, :, is_new])[:4]
        statistics.update(mcse=diagnosed[3], ess=diagnosed[1], ess_tail=diagnosed[2], r_hat=diagnosed[0])
    if (is_angle := periods > 0).any():
        mean, sd, influence = circular_moments(draws[:, :, is_angle], periods[is_angle])
        statistics["mean"][is_angle], statistics["sd"][is_angle] = mean, sd
        if diagnosed is not None:
            statistics["mcse"][is_angle] = mcse_mean(influence)
    return statistics


def _quantiles(ordered: np.ndarray, levels: Iterable[float]) -> Iterator[np.ndarray]:
    """Of sorted rows, as `np.quantile` gives them. It takes longer to select them than sorting does."""
    for level in levels:
        place = level * (ordered.shape[1] - 1)
        low, high, share = ordered[:, math.floor(place)], ordered[:, math.ceil(place)], place % 1
        between = low + (high - low) * share if share < 0.5 else high - (high - low) * (1 - share)
        yield np.where(np.isnan(ordered[:, -1]), np.nan, between)


def unwrapped(draws: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Each angle within half a period of its column's mean direction. A period of 0 leaves a column alone."""
    is_angle = periods > 0
    if not is_angle.any() or not draws.size:
        return draws
    angles, periods, draws = draws[..., is_angle], periods[is_angle], draws.copy()
    draws[..., is_angle] = nearest_turn(angles, mean_direction(angles, periods), periods)
    return draws


def nearest_turn(angles: np.ndarray, centres: np.ndarray, periods: np.ndarray | float) -> np.ndarray:
    """The same angles, moved by whole periods to lie nearest the centres."""
    return angles - periods * np.round((angles - centres) / periods)


def mean_direction(angles: np.ndarray, periods: np.ndarray) -> np.ndarray:
    """Of the numbers that stand for it, the one that lies among the draws. It passes over those that are missing."""
    pooled = angles.reshape(-1, angles.shape[-1])
    radians = pooled * (2 * math.pi / periods)
    direction = np.arctan2(np.nansum(np.sin(radians), 0), np.nansum(np.cos(radians), 0)) * periods / (2 * math.pi)
    return nearest_turn(direction, (np.fmin.reduce(pooled) + np.fmax.reduce(pooled)) / 2, periods)


def circular_moments(angles: np.ndarray, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean direction, the circular standard deviation √(−2 log R), and each draw's influence on the mean.

    The last has the Monte Carlo error of the mean direction.
    """
    mean, unit = mean_direction(angles, periods), periods / (2 * math.pi)
    offsets = (angles - mean) / unit
    # 1 − R, in a form that keeps the digits of a narrow posterior.
    variance = np.minimum(2 * (np.sin(offsets / 2) ** 2).reshape(-1, len(periods)).mean(0), 1.0)
    with np.errstate(all="ignore"):
        return mean, unit * np.sqrt(-2 * np.log1p(-variance)), unit * np.sin(offsets) / (1 - variance)
