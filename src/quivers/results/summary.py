"""Posterior moments, quantiles and convergence diagnostics, as a table.

Angles get circular statistics. Their draws lie along every axis but the last, which has a period for each column.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from quivers.results.diagnostics import diagnose, mcse_mean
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
        are_chains: bool = True,
        periods: np.ndarray | None = None,
        prob: float = PROB,
    ) -> None:
        """Each block holds the draws of the next elements, of shape (chains, draws, elements).

        `periods` has a whole turn for each element that is an angle, and 0 for the others.
        """
        parts, periods = [], np.zeros(len(names)) if periods is None else periods
        for draws in blocks:
            own, periods = np.split(periods, [draws.shape[2]])
            parts.append(summary_statistics(draws, own, are_chains, prob))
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
    draws: np.ndarray, periods: np.ndarray, are_chains: bool = False, prob: float = PROB
) -> dict[str, np.ndarray]:
    """For draws as `NamedDraws.columns` gives them. Only Markov chains get diagnostics: any others would pass."""
    pooled, levels = draws.reshape(math.prod(draws.shape[:2]), draws.shape[2]), quantile_levels(prob)
    statistics = {
        "mean": pooled.mean(0),
        "sd": pooled.std(0, ddof=len(pooled) > 1),
        **dict(zip(levels, np.quantile(pooled, list(levels.values()), axis=0), strict=True)),
    }
    if are_chains:
        checks = diagnose(draws)
        statistics.update(mcse=checks.mcse_mean, ess=checks.ess_bulk, ess_tail=checks.ess_tail, r_hat=checks.r_hat)
    if (is_angle := periods > 0).any():
        mean, sd, influence = circular_moments(draws[:, :, is_angle], periods[is_angle])
        statistics["mean"][is_angle], statistics["sd"][is_angle] = mean, sd
        if are_chains:
            statistics["mcse"][is_angle] = mcse_mean(influence)
    return statistics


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
