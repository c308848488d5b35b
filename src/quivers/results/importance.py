"""Pareto smoothed importance sampling (Vehtari, Simpson, Gelman, Yao and Gabry, 2024).

ArviZ's gives the same weights, but takes equal ones for a failure. An exact guide has those, as has a row that no
latent affects. It is also optional here and slow to import, while every variational fit needs this.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import boxcox, softmax

# Where no weight is this many times the mean, the shape of their tail is that of rounding or of a harmless error.
_LEVEL = 1.1
_FEWEST_IN_TAIL = 5


def highest_k(count: int) -> float:
    """The largest k at which this many draws can be trusted."""
    return min(1 - 1 / math.log10(max(count, 10)), 0.7)


def pareto_k(log_weights: np.ndarray) -> float:
    return float(smoothed(log_weights[:, None])[1][0])


@np.errstate(all="ignore")
def smoothed(log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each column: normalised log weights, whose largest are a generalised Pareto's quantiles; and its k."""
    count = len(log_weights)
    size = math.ceil(min(count / 5, 3 * math.sqrt(count)))
    rows = np.subtract(log_weights.T, log_weights.max(0)[:, None], order="C")
    k = np.full(len(rows), math.inf)
    if size >= _FEWEST_IN_TAIL:
        largest = np.argpartition(rows, -size - 1)[:, -size - 1 :]
        largest = np.take_along_axis(largest, np.take_along_axis(rows, largest, 1).argsort(1), 1)
        top = np.exp(np.take_along_axis(rows, largest, 1))
        k, scale = _generalised_pareto(top[:, 1:] - top[:, :1])
        is_fitted, is_level = np.isfinite(k), np.exp(rows).mean(1) * _LEVEL > 1
        quantiles = top[:, :1] + scale[:, None] * boxcox(size / (size - 0.5 - np.arange(size)), k[:, None])
        own = np.flatnonzero(is_fitted & ~is_level)
        rows[own[:, None], largest[own, 1:]] = np.log(np.minimum(quantiles[own], 1.0))
        # With no fit, the weights are tied at their bound, or else a few draws hold all of it.
        k = np.where(is_level | (~is_fitted & (top[:, 1] > 0.5)), 0.0, np.where(is_fitted, k, math.inf))
    rows -= rows.max(1, keepdims=True)
    rows -= np.log(np.exp(rows).sum(1, keepdims=True))
    return rows.T, k


def _generalised_pareto(tails: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The shape and scale of each sorted row, by Zhang and Stephens's (2009) estimate."""
    size = tails.shape[1]
    quartile, points = tails[:, int(size / 4 + 0.5) - 1], 30 + int(math.sqrt(size))
    quartile = np.where(quartile < 1e-300, math.nan, quartile)
    rates = 1 / tails[:, -1] + (1 - np.sqrt(points / (np.arange(points)[:, None] + 0.5))) / (3 * quartile)
    shapes = np.array([np.log1p(-each[:, None] * tails).mean(1) for each in rates])
    rate = (softmax(size * (np.log(-rates / shapes) - shapes - 1), 0) * rates).sum(0)
    shape = np.log1p(-rate[:, None] * tails).mean(1)
    # A weak prior, worth ten draws, pulls towards a half.
    return (size * shape + 10 * 0.5) / (size + 10), -shape / rate
