"""Convergence diagnostics of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).

Each function takes draws of shape (chains, draws, ...) and returns an array of shape (...). A column gives NaN if it
is constant, holds a value that is not finite, or has fewer than four draws in each chain.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from quivers.results.compiled.mixing import mixing_of
from quivers.results.compiled.moments import half_chains

_FEWEST_DRAWS = 4
_CHUNK_VALUES = 2**17  # Columns are taken a few at a time, so that temporaries stay in the cache.
# A screen ranks at least so many draws of each chain. It passes a column with this share of the limit on R-hat − 1, and
# this multiple of the ESS that is wanted.
_SCREENED, _R_HAT_SHARE, _ESS_MARGIN = 333, 0.5, 1.5
_LEAST_THINNING = 6  # Short of this, a screen saves too little.


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """All four diagnostics, each as the function of the same name gives it."""

    r_hat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    mcse_mean: np.ndarray


def diagnose(draws: np.ndarray) -> Diagnostics:
    """All four diagnostics, for the cost of any one."""
    num_chains, length, *shape = np.shape(draws)
    found = figures_of(np.reshape(np.asarray(draws), (num_chains, length, math.prod(shape))))
    return Diagnostics(*(each.reshape(shape) for each in found[:4]))


def mixing(draws: np.ndarray) -> list[np.ndarray]:
    """R-hat, the bulk ESS and the tail ESS."""
    found = diagnose(draws)
    return [found.r_hat, found.ess_bulk, found.ess_tail]


def screened_mixing(draws: np.ndarray, most_r_hat: float, least_ess: float) -> np.ndarray:
    """Like `figures_of`, but for long chains they are exact only where they come near the limits.

    Ranking is most of the cost. So it is spared for a column whose thinned draws pass with room to spare, and in which
    all the draws give the chains the same centre and the same spread. That column has the R-hat and the sizes of its
    thinned draws, and no Monte Carlo error.
    """
    length, limit = draws.shape[1], 1 + _R_HAT_SHARE * (most_r_hat - 1)
    found, stride = np.full((5, draws.shape[2]), np.nan), length // _SCREENED
    if stride < _LEAST_THINNING:
        return figures_of(draws)
    with np.errstate(all="ignore"):
        some = np.sort(np.concatenate(draws[:, :: length // 32 + 1]), 0)
        low, middle, high = some[len(some) * np.arange(1, 4) // 4]
        halves = half_chains(draws, middle, high - low + np.finfo(float).tiny)
        found[4] = np.where(np.isnan(halves.absolute_deviation), np.nan, halves.largest_size).max(0)
        is_clear = np.full(draws.shape[2], True)
        for means in halves.deviation, halves.absolute_deviation:
            within = (halves.squared_deviation - means**2).mean(0)
            is_clear &= means.var(0, ddof=1) < (limit**2 - 1 + 2 / length) * within
    if is_clear.any():
        found[:3] = mixing(draws[:, ::stride])
        is_clear &= (found[0] < limit) & (found[1:3].min(0) > _ESS_MARGIN * least_ess)
    if not is_clear.all():
        found[:, ~is_clear] = figures_of(draws[:, :, ~is_clear] if is_clear.any() else draws)
    return found


def r_hat(draws: np.ndarray) -> np.ndarray:
    """Rank-normalised split R-hat: the larger of that of the draws and that of their distances from the median."""
    return diagnose(draws).r_hat


def ess_bulk(draws: np.ndarray) -> np.ndarray:
    """The effective sample size of the rank-normalised draws."""
    return diagnose(draws).ess_bulk


def ess_tail(draws: np.ndarray) -> np.ndarray:
    """The lesser effective sample size of the 5% and 95% quantiles."""
    return diagnose(draws).ess_tail


def mcse_mean(draws: np.ndarray) -> np.ndarray:
    """The Monte Carlo standard error of the mean."""
    return diagnose(draws).mcse_mean


def by_column(draws: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
    """Copies of a few columns at a time, of shape (columns, chains, draws), with their places."""
    step = max(1, _CHUNK_VALUES // max(draws.shape[0] * draws.shape[1], 1))
    for start in range(0, draws.shape[2], step):
        own = slice(start, start + step)
        yield own, np.array(draws[:, :, own].transpose(2, 0, 1), np.float64, order="C")


@np.errstate(all="ignore")
def figures_of(draws: np.ndarray) -> np.ndarray:
    """The four `Diagnostics` and the largest size, in rows, for draws of shape (chains, draws, columns)."""
    (num_chains, length, _), found = draws.shape, np.full((5, draws.shape[2]), np.nan)
    for own, chunk in by_column(draws) if num_chains and length >= _FEWEST_DRAWS else ():
        low, high = chunk.min((1, 2)), chunk.max((1, 2))
        is_finite = np.isfinite(low) & np.isfinite(high)
        found[4, own] = np.where(is_finite, np.maximum(-low, high), np.nan)
        if (is_usable := is_finite & (low < high)).any():
            found[:4, own][:, is_usable] = _of_columns(chunk if is_usable.all() else chunk[is_usable])
    return found


def _of_columns(chunk: np.ndarray) -> list[np.ndarray]:
    count, num_chains, length = chunk.shape
    halves = np.delete(chunk, length // 2, 2) if length % 2 else chunk
    plain, folded, bulk, low, high, of_mean, size, mean, squares = mixing_of(halves.reshape(count, 2 * num_chains, -1))
    if length % 2:  # The middle draws are in neither half, but count in the standard deviation.
        middles = chunk[:, :, length // 2] / size[:, None] - mean[:, None]
        squares = squares + np.square(middles).sum(1) - middles.sum(1) ** 2 / chunk[0].size
    error = size * np.sqrt(squares / (chunk[0].size - 1) / of_mean)
    return [np.fmax(plain, folded), bulk, np.fmin(low, high), error]  # Folding can make a two-valued column constant.
