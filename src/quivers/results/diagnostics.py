"""Convergence diagnostics of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).

Each function takes draws of shape (chains, draws, ...) and returns an array of shape (...). A column gives NaN if it
is constant, holds a value that is not finite, or has fewer than four draws in each chain.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quivers.results.compiled.moments import half_chains
from quivers.results.compiled.ranks import rank_normalise
from quivers.util import cached_property

_FEWEST_DRAWS = 4
_CHUNK_VALUES = 2**16  # Columns are taken a few at a time, so that temporaries stay in the cache.
_DIRECT_LAGS = (6, 16, 48)
_TAIL = 0.05
# A screen ranks at least so many draws of each chain. It passes a column with this share of the limit on R-hat − 1, and
# this multiple of the ESS that is wanted.
_SCREENED, _R_HAT_SHARE, _ESS_MARGIN = 333, 0.5, 1.5


@dataclass(frozen=True, eq=False)
class Diagnostics:
    """All four diagnostics, each as the function of the same name gives it."""

    r_hat: np.ndarray
    ess_bulk: np.ndarray
    ess_tail: np.ndarray
    mcse_mean: np.ndarray


def diagnose(draws: np.ndarray) -> Diagnostics:
    """All four diagnostics, for less than the cost of asking for each."""
    return Diagnostics(*_by_column(draws, _Columns.r_hat, _Columns.ess_bulk, _Columns.ess_tail, _Columns.mcse_mean))


def mixing(draws: np.ndarray) -> list[np.ndarray]:
    """R-hat, the bulk ESS and the tail ESS, which share their ranking."""
    return _by_column(draws, _Columns.r_hat, _Columns.ess_bulk, _Columns.ess_tail)


def screened_mixing(draws: np.ndarray, most_r_hat: float, least_ess: float) -> np.ndarray:
    """`mixing` and the largest size, by column. The first three are exact only for columns that come near the limits.

    Ranking is most of the cost. So it is spared for a column whose thinned draws pass with room to spare, and in which
    all the draws give the chains the same centre and the same spread. That column has the figures of its thinned draws.
    """
    length, limit = draws.shape[1], 1 + _R_HAT_SHARE * (most_r_hat - 1)
    found, stride = np.empty((4, draws.shape[2])), length // _SCREENED
    with np.errstate(all="ignore"):
        some = np.sort(np.concatenate(draws[:, :: length // 32 + 1]), 0)
        low, middle, high = some[len(some) * np.arange(1, 4) // 4]
        halves = half_chains(draws, middle, high - low + np.finfo(float).tiny)
        found[3] = np.where(np.isnan(halves.absolute_deviation), np.nan, halves.largest_size).max(0)
        is_clear = np.full(draws.shape[2], stride > 1)
        for means in halves.deviation, halves.absolute_deviation:
            within = (halves.squared_deviation - means**2).mean(0)
            is_clear &= means.var(0, ddof=1) < (limit**2 - 1 + 2 / length) * within
    if is_clear.any():
        found[:3] = mixing(draws[:, ::stride])
        is_clear &= (found[0] < limit) & (found[1:3].min(0) > _ESS_MARGIN * least_ess)
    if not is_clear.all():
        found[:3, ~is_clear] = mixing(draws[:, :, ~is_clear] if is_clear.any() else draws)
    return found


def r_hat(draws: np.ndarray) -> np.ndarray:
    """Rank-normalised split R-hat: the larger of that of the draws and that of their distances from the median."""
    return _by_column(draws, _Columns.r_hat)[0]


def ess_bulk(draws: np.ndarray) -> np.ndarray:
    """The effective sample size of the rank-normalised draws."""
    return _by_column(draws, _Columns.ess_bulk)[0]


def ess_tail(draws: np.ndarray) -> np.ndarray:
    """The lesser effective sample size of the 5% and 95% quantiles."""
    return _by_column(draws, _Columns.ess_tail)[0]


def mcse_mean(draws: np.ndarray) -> np.ndarray:
    """The Monte Carlo standard error of the mean."""
    return _by_column(draws, _Columns.mcse_mean)[0]


def _by_column(draws: np.ndarray, *statistics: Callable[[_Columns], np.ndarray]) -> list[np.ndarray]:
    draws = np.asarray(draws)
    num_chains, num_draws, *shape = draws.shape
    results = np.full((len(statistics), int(np.prod(shape))), np.nan)
    if num_chains and num_draws >= _FEWEST_DRAWS:
        draws = draws.reshape(num_chains, num_draws, results.shape[1])
        step = max(1, _CHUNK_VALUES // (num_chains * num_draws))
        for start in range(0, results.shape[1], step):
            chunk = np.ascontiguousarray(draws[:, :, start : start + step].transpose(2, 0, 1), dtype=np.float64)
            low, high = chunk.min(axis=(1, 2)), chunk.max(axis=(1, 2))
            usable = np.flatnonzero(np.isfinite(low) & np.isfinite(high) & (low < high))
            if len(usable):
                columns = _Columns(chunk if len(usable) == len(chunk) else chunk[usable])
                with np.errstate(all="ignore"):
                    results[:, start + usable] = [statistic(columns) for statistic in statistics]
    return [result.reshape(shape) for result in results]


class _Columns:
    """Draws of shape (columns, chains, draws), with the work that several diagnostics share."""

    def __init__(self, draws: np.ndarray) -> None:
        count, _, length = draws.shape
        self.pooled = draws.reshape(count, -1)
        self.halves = (np.delete(draws, length // 2, 2) if length % 2 else draws).reshape(count, -1, length // 2)

    @cached_property
    def ranked(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        scores, folded, ordered = rank_normalise(self.halves.reshape(len(self.halves), -1))
        return scores.reshape(self.halves.shape), folded.reshape(self.halves.shape), ordered

    def r_hat(self) -> np.ndarray:
        scores, folded, _ = self.ranked
        return np.fmax(_r_hat(scores), _r_hat(folded))  # Folding can make a two-valued column constant.

    def ess_bulk(self) -> np.ndarray:
        return _ess(self.ranked[0])

    def ess_tail(self) -> np.ndarray:
        ordered = self.ranked[2][:, :, None, None]
        low, high = (ordered[:, int(level * (ordered.shape[1] - 1))] for level in (_TAIL, 1 - _TAIL))
        # If the largest value of a discrete column is common, all draws are at most `high`: count those below it.
        high = np.where(high == ordered[:, -1], np.nextafter(high, -np.inf), high)
        return np.fmin(*(_ess((self.halves <= quantile).astype(np.float32)) for quantile in (low, high)))

    def mcse_mean(self) -> np.ndarray:
        size = np.abs(self.pooled).max(axis=1)  # Dividing by this keeps squares from overflow and underflow.
        deviation = (self.pooled / size[:, None]).std(axis=1, ddof=1)
        return size * deviation / np.sqrt(_ess(self.halves / size[:, None, None]))


def _r_hat(chains: np.ndarray) -> np.ndarray:
    length = chains.shape[2]
    shifted = chains - chains[:, :, :1]  # A stuck chain then has a variance of exactly 0.
    means = shifted.mean(axis=2)
    within = (np.vecdot(shifted, shifted) - length * means**2).mean(axis=1) / (length - 1)
    between = (means + (chains[:, :, 0] - chains[:, :1, 0])).var(axis=1, ddof=1)
    return np.sqrt((length - 1) / length + between / within)


def _ess(chains: np.ndarray) -> np.ndarray:
    """Effective sample sizes. Most columns need only a few lags, which are cheaper to sum directly than by FFT."""
    _, num_chains, length = chains.shape
    means = chains.mean(axis=2)
    centred, between = chains - means[:, :, None], means.var(axis=1, ddof=1)
    time, slow, products = np.empty(len(chains)), np.arange(len(chains)), np.empty((len(chains), 0))
    for most in _DIRECT_LAGS:
        lags = range(products.shape[1], min(most, length))
        if len(slow) and lags:
            more = np.stack([np.vecdot(centred[:, :, lag:], centred[:, :, : length - lag]) for lag in lags], axis=2)
            products = np.hstack([products, more.mean(1)])
            time[slow], is_complete = _autocorrelation_time(products / length, between[slow], length)
            slow, centred, products = slow[~is_complete], centred[~is_complete], products[~is_complete]
    if len(slow) and length > _DIRECT_LAGS[-1]:
        padded = 1 << (2 * length - 1).bit_length()
        spectrum = np.fft.rfft(centred, padded)
        products = np.fft.irfft((spectrum.real**2 + spectrum.imag**2).mean(axis=1), padded)[:, :length]
        time[slow], _ = _autocorrelation_time(products / length, between[slow], length)
    count = num_chains * length
    return count / np.maximum(time, 1 / np.log10(count))


def _autocorrelation_time(covariances: np.ndarray, between: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Geyer's initial monotone sequence estimate, and whether the sequence ended within the given lags."""
    variance = covariances[:, :1]
    correlations = 1 - (variance * length / (length - 1) - covariances) / (variance + between[:, None])
    correlations[:, 0] = 1
    num_pairs = max(1, min(covariances.shape[1], length - 1) // 2)
    even = correlations[:, 0 : 2 * num_pairs : 2]
    pairs = even + correlations[:, 1 : 2 * num_pairs : 2]
    has_ended = ~(pairs > 0)
    is_complete = has_ended.any(axis=1)
    last = np.where(is_complete, has_ended.argmax(axis=1), num_pairs - 1)
    head = np.where(np.arange(num_pairs) < last[:, None], np.minimum.accumulate(pairs, axis=1), 0).sum(axis=1)
    # The next even lag lowers the variance of the estimate for antithetic chains.
    tail = even[np.arange(len(even)), last]
    time = 2 * head - 1 + np.where(is_complete, np.maximum(tail, 0), tail)
    return np.where(variance[:, 0] + between > 0, time, np.nan), is_complete
