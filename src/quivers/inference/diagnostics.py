"""Convergence diagnostics of Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).

Each function takes draws of shape (chains, draws, ...) and returns an array of shape (...). A column gives NaN if it
is constant, holds a value that is not finite, or has fewer than four draws in each chain.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri

_BATCHES = 8  # in each half of a chain
_FEWEST_DRAWS = 4
_CHUNK_VALUES = 2**17  # Columns are taken a few at a time, so that temporaries stay in the cache.
_DIRECT_LAGS = 16
_TAIL = 0.05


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


def r_hat_and_ess(draws: np.ndarray) -> list[np.ndarray]:
    """R-hat and the bulk ESS, which share their ranking."""
    return _by_column(draws, _Columns.r_hat, _Columns.ess_bulk)


def doubtful(draws: np.ndarray, max_r_hat: float, min_ess: float) -> np.ndarray:
    """The columns of (chains, draws, columns) that may break these limits, found at a fraction of the full cost."""
    if draws.shape[1] < 20 * _BATCHES:
        return np.arange(draws.shape[2])
    step = max(1, 8 * _CHUNK_VALUES // (draws.shape[0] * draws.shape[1]))
    with np.errstate(all="ignore"):
        found, ess = np.hstack([_screen(draws[:, :, start : start + step]) for start in range(0, draws.shape[2], step)])
    return np.flatnonzero(~((found - 1 < 0.6 * (max_r_hat - 1)) & (ess > 2 * min_ess)))


def _screen(draws: np.ndarray) -> np.ndarray:
    """A rough R-hat and ESS. A squashing map stands in for ranks, and batch means for autocorrelations."""
    halves, length, width = 2 * len(draws), draws.shape[1] // (2 * _BATCHES), draws.shape[2]
    batches = draws[:, : 2 * _BATCHES * length].reshape(halves * _BATCHES, length * width)
    low, middle, high = np.sort(batches[:, :width], axis=0)[np.arange(1, 4) * len(batches) // 4]
    scores = ((batches - np.tile(middle, length)) * np.tile(1 / (high - low), length)).astype(np.float32)
    scores /= np.abs(scores) + 1
    squares = np.einsum("bk,bk->k", scores, scores).reshape(length, width).sum(0) / (len(batches) * length)
    average = np.full(length, 1 / length, np.float32)
    means = np.stack([average @ x.reshape(halves, _BATCHES, length, width) for x in (scores, np.abs(scores))])
    variances = squares - means.mean((1, 2)) ** 2
    between = (means.mean(2).var(1, ddof=1) / variances).max(0)
    return np.stack([1 / np.sqrt(1 - between), len(batches) * variances[0] / means[0].var((0, 1))])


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
                columns = _Columns(chunk[usable])
                with np.errstate(all="ignore"):
                    results[:, start + usable] = [statistic(columns) for statistic in statistics]
    return [result.reshape(shape) for result in results]


class _Columns:
    """Draws of shape (columns, chains, draws), with the work that several diagnostics share."""

    def __init__(self, draws: np.ndarray) -> None:
        half = draws.shape[2] // 2
        self.pooled = draws.reshape(len(draws), -1)
        self.halves = np.concatenate([draws[:, :, :half], draws[:, :, -half:]], axis=1)

    @functools.cached_property
    def ranked(self) -> tuple[np.ndarray, np.ndarray]:
        return _rank_normalise(self.halves)

    def r_hat(self) -> np.ndarray:
        scores, ordered = self.ranked
        middle = ordered.shape[1] // 2
        median = (ordered[:, middle - 1] + ordered[:, middle]) / 2
        folded, _ = _rank_normalise(np.abs(self.halves - median[:, None, None]))
        return np.fmax(_r_hat(scores), _r_hat(folded))  # Folding can make a two-valued column constant.

    def ess_bulk(self) -> np.ndarray:
        return _ess(self.ranked[0])

    def ess_tail(self) -> np.ndarray:
        low, high = np.quantile(np.sort(self.pooled), [_TAIL, 1 - _TAIL], axis=1)[:, :, None, None]
        # If the largest value of a discrete column is common, all draws are at most `high`: count those below it.
        at_top = high == self.pooled.max(axis=1)[:, None, None]
        below_high = np.where(at_top, self.halves < high, self.halves <= high)
        return np.fmin(_ess((self.halves <= low).astype(np.float64)), _ess(below_high.astype(np.float64)))

    def mcse_mean(self) -> np.ndarray:
        size = np.abs(self.pooled).max(axis=1)  # Dividing by this keeps squares from overflow and underflow.
        deviation = (self.pooled / size[:, None]).std(axis=1, ddof=1)
        return size * deviation / np.sqrt(_ess(self.halves / size[:, None, None]))


@functools.lru_cache(maxsize=1)
def _normal_scores(count: int) -> np.ndarray:
    """Blom's normal scores for the ranks 1, 1.5, 2, ..., `count`. Ties give the half ranks."""
    return ndtri((np.arange(2, 2 * count + 1) / 2 - 0.375) / (count + 0.25))


def _rank_normalise(chains: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Replace each value by the normal score of its average rank in its column. Also return the sorted columns."""
    pooled = chains.reshape(len(chains), -1)
    count = pooled.shape[1]
    order = (np.argsort(pooled, axis=1) + count * np.arange(len(pooled))[:, None]).ravel()
    ordered = pooled.ravel()[order]
    opens_run = np.ones(len(ordered) + 1, dtype=bool)
    np.not_equal(ordered[1:], ordered[:-1], out=opens_run[1:-1])
    opens_run[::count] = True
    bounds = np.flatnonzero(opens_run)
    lengths = np.diff(bounds)
    scores = np.empty(len(ordered))
    scores[order] = np.repeat(_normal_scores(count)[2 * (bounds[:-1] % count) + lengths - 1], lengths)
    return scores.reshape(chains.shape), ordered.reshape(pooled.shape)


def _r_hat(chains: np.ndarray) -> np.ndarray:
    length = chains.shape[2]
    shifted = chains - chains[:, :, :1]  # A stuck chain then has a variance of exactly 0.
    within = shifted.var(axis=2, ddof=1).mean(axis=1)
    between = (chains - chains[:, :1, :1]).mean(axis=2).var(axis=1, ddof=1)
    return np.sqrt((length - 1) / length + between / within)


def _ess(chains: np.ndarray) -> np.ndarray:
    """Effective sample sizes. Most columns need only a few lags, which are cheaper to sum directly than by FFT."""
    _, num_chains, length = chains.shape
    means = chains.mean(axis=2)
    centred, between = chains - means[:, :, None], means.var(axis=1, ddof=1)
    lags = range(min(_DIRECT_LAGS, length))
    products = np.stack([np.vecdot(centred[:, :, lag:], centred[:, :, : length - lag]).mean(1) for lag in lags], axis=1)
    time, is_complete = _autocorrelation_time(products / length, between, length)
    slow = np.flatnonzero(~is_complete)
    if len(slow) and length > _DIRECT_LAGS:
        padded = 1 << (2 * length - 1).bit_length()
        spectrum = np.fft.rfft(centred[slow], padded)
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
