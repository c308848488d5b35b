"""The default model's yardsticks for a whole series.

The model takes its noise to be independent. If the residuals do not bear that out, slow wandering would pass for
changes. A floor then raises the noise to its long-run variance, σ² (1 + ρ) / (1 − ρ): that of independent noise whose
averages vary as much.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from scipy.ndimage import median_filter, uniform_filter1d

from quivers.changepoint.compiled.yardsticks import REACH, SMALLEST
from quivers.changepoint.default import DefaultModel
from quivers.changepoint.hazards import hazard_for_series
from quivers.changepoint.lattice import Lattice

# The median absolute second difference of Gaussian noise, in standard deviations.
_MEDIAN_BEND = 1.652
# Residuals count as independent if their autocorrelation is below this by two standard errors.
_INDEPENDENT = 0.35
# The pilot fit's floor, as a share of the series' variance. It leaves wandering in the residuals, to be measured.
_PILOT_FLOOR = 0.1
# Each spurious change hides some of the wandering, so the floor is measured again while changes keep disappearing.
_ROUNDS = 6
# A season stands out by this many standard errors.
_SEASONAL = 4.0
# Fitted segments and a finite window both hide part of the variance of averages.
_MARGIN = 3.0
# Values further out than this many standard deviations are not trusted.
_CLIP = 3.0


@np.errstate(over="ignore", invalid="ignore")  # The filter refuses values too large to square.
def default_lattice(model: DefaultModel, values: Any, hazard: Any, exact: bool) -> Lattice:
    table = model.table(values)
    table, centre, spread, noise, resolution = (np.stack(each, -1) for each in zip(*map(_survey, table.T), strict=True))
    width, count = np.maximum(spread, REACH * noise), len(table)

    def fit(noise: np.ndarray, excess: Any = 0.0) -> Lattice:
        yardsticks = np.concatenate([centre, width, noise, resolution**2 / 12 + excess])
        rows = np.column_stack([np.arange(count), table, np.broadcast_to(yardsticks, (count, len(yardsticks)))])
        return Lattice(model, rows, hazard_for_series(hazard, count), exact, values)

    lattice = fit(noise)
    correlation, _, observed, _ = _residuals(lattice, table, noise)
    is_independent = correlation + 2 / np.sqrt(observed) < _INDEPENDENT
    if is_independent.all():
        return lattice
    is_seasonal = [_has_season(series) for series in table.T]
    lattice = fit(noise, np.where(is_independent, 0.0, _PILOT_FLOOR * spread**2))
    for _ in range(_ROUNDS):
        correlation, variance, _, standard = _residuals(lattice, table, noise)
        correlation = np.where(is_independent, 0.0, correlation.clip(0.0, 1 - 1 / (observed + 1)))
        bound = np.where(is_seasonal, _greatest_excess(standard), np.inf)
        excess = variance * np.minimum(2 * correlation / (1 - correlation), bound)
        changes = lattice.solution[0]
        lattice = fit(np.where(is_independent, noise, np.maximum(noise, np.sqrt(variance))), excess)
        if len(lattice.solution[0]) >= len(changes):
            break
    return lattice


def _survey(series: np.ndarray) -> tuple[np.ndarray, float, float, float, float]:
    """The series, and its centre, overall spread, noise and resolution. No single value can move those far."""
    at = np.flatnonzero(series == series)
    values = series[at]
    moves, bends = (np.abs(np.diff(values, order)) for order in (1, 2))
    if not moves.any():
        return series, values[0] if len(values) else 0.0, 1.0, 1.0, 0.0
    resolution = moves[moves > 0].min()
    noise = max(np.median(bends[bends > 0]) / _MEDIAN_BEND if bends.any() else 0.0, resolution / math.sqrt(12))
    if moves.max() >= SMALLEST:  # A series that dies away has stopped.
        noise = max(noise, SMALLEST)
    smooth = median_filter(values, 5, mode="mirror")
    spread = max(values.clip(smooth.min() - _CLIP * noise, smooth.max() + _CLIP * noise).std(), noise)
    # A segment takes its first value on trust, and the series' own first has no earlier segment to pass over it.
    if len(values) > 5 and abs(values[0] - np.median(values[1:4])) > _CLIP * max(np.median(moves[1:6]), noise):
        series = series.copy()
        series[at[0]] = np.nan
    return series, np.median(values), spread, noise, resolution


def _residuals(lattice: Lattice, table: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each series: the autocorrelation, variance, number and standardised values of the best fit's residuals."""
    changes = lattice.solution[0]
    lengths = np.diff([0, *changes, len(table)])
    means = {name: np.repeat(x.numpy().reshape(len(lengths), -1), lengths, 0) for name, x in lattice.means.items()}
    age = np.arange(len(table)) - np.repeat([0, *changes], lengths)
    residuals = table - means["level"] - means["slope"] * age[:, None]
    observed = np.maximum((residuals == residuals).sum(0), 1)
    deviation = np.maximum(means["sd"], noise)
    residuals = np.nan_to_num(residuals.clip(-_CLIP * deviation, _CLIP * deviation))
    # Each segment weighs by its length, not by its noise.
    standard = residuals / deviation
    correlation = (standard[1:] * standard[:-1]).sum(0) / np.maximum((standard**2).sum(0), 1e-300)
    # Each fitted level, slope and boundary takes about 1 / n off the autocorrelation.
    correlation += (3 * len(lengths) - 1) / observed
    return correlation, (residuals**2).sum(0) / observed, observed, standard


def _has_season(series: np.ndarray) -> bool:
    """Whether the moves tend to reverse at one lag and to repeat at a longer one."""
    moves = np.diff(series)
    moves = moves[moves == moves]
    if len(moves) < 12:
        return False
    signs = np.sign(moves - np.median(moves))
    # In standard errors.
    products = np.fft.irfft(np.abs(np.fft.rfft(signs, 2 * len(signs))) ** 2)
    repeats = products[1 : len(signs) // 3] / math.sqrt(len(signs))
    return bool((np.minimum(repeats, np.maximum.accumulate(-repeats)) > _SEASONAL).any())


def _greatest_excess(residuals: np.ndarray) -> np.ndarray:
    """A generous bound on the long-run variance over the variance, from how much long averages really vary.

    Seasons are autocorrelated but cancel in averages, so ρ alone would raise the floor until it hid plain steps.
    """
    window = math.ceil(2 * math.sqrt(len(residuals)))
    averages = uniform_filter1d(residuals, window, axis=0, mode="constant")
    return np.maximum(_MARGIN * window * (averages**2).sum(0) / np.maximum((residuals**2).sum(0), 1e-300), 1.0)
