"""Statistics of angles. Draws lie along every axis but the last, which has one of the `periods` for each column."""

from __future__ import annotations

import math

import numpy as np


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


def moments(angles: np.ndarray, periods: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The mean direction, the circular standard deviation √(−2 log R), and each draw's influence on the mean.

    The last has the Monte Carlo error of the mean direction.
    """
    mean, unit = mean_direction(angles, periods), periods / (2 * math.pi)
    offsets = (angles - mean) / unit
    # 1 − R, in a form that keeps the digits of a narrow posterior.
    variance = np.minimum(2 * (np.sin(offsets / 2) ** 2).reshape(-1, len(periods)).mean(0), 1.0)
    with np.errstate(all="ignore"):
        return mean, unit * np.sqrt(-2 * np.log1p(-variance)), unit * np.sin(offsets) / (1 - variance)
