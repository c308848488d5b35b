"""What correlated columns leave unexplained of each other, where a shift too small for any one of them is plain."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from quivers.changepoint.compiled.scales import SMALLEST
from quivers.changepoint.effects import Effect
from quivers.changepoint.noise import Noise

# A column is also judged against the others where they explain this share of the variance of its moves.
_EXPLAINED = 0.6
# A shift that shows only there is at least this many standard errors, and more than this many steps from any other.
_CLEAR, APART = 5.0, 15
# It is put down to every column that is this likely to have made it.
_PLAUSIBLE = 0.05


class Contrasts(NamedTuple):
    """For each of the `columns`, a column of `weights` gives its residual from a regression on the others."""

    columns: list[int]
    weights: np.ndarray

    @staticmethod
    def of(table: np.ndarray, times: np.ndarray, noises: Sequence[Noise]) -> Contrasts | None:
        """It regresses the moves, which changes hardly affect."""
        if len(noises) < 2 or len(table) < 30:
            return None
        moves = np.diff([noise.to_model(x, times) for noise, x in zip(noises, table.T, strict=True)]).T
        used = np.flatnonzero((np.abs(moves) > 0).mean(0) > 0.5)
        moves, fewest = moves[:, used][~np.isnan(moves[:, used]).any(1)], 20 + 4 * len(used)
        if len(used) < 2 or len(moves) < fewest:
            return None
        moves = moves - np.median(moves, axis=0)
        units = np.quantile(np.abs(moves), 0.8, axis=0).clip(SMALLEST)
        if len(moves := moves[(np.abs(moves) < 4 * units).all(1)] / units) < fewest:
            return None
        covariance = moves.T @ moves / len(moves) + 1e-6 * np.eye(len(used))
        precision = np.linalg.inv(covariance)
        left = len(moves) / (len(moves) - len(used)) / (np.diag(precision) * np.diag(covariance))
        # A column that the others give exactly, such as their total, leaves only rounding.
        chosen = np.flatnonzero((left < 1 - _EXPLAINED) & (left > 1e-4))
        weights = np.zeros((len(noises), len(chosen)))
        weights[used] = precision[:, chosen] / np.diag(precision)[chosen] / units[:, None]
        return Contrasts(used[chosen].tolist(), weights) if len(chosen) else None

    def residuals(self, table: np.ndarray, times: np.ndarray, noises: Sequence[Noise]) -> np.ndarray:
        """A matrix product would round differently for one line than for many."""
        total = np.zeros((len(table), len(self.columns)))
        with np.errstate(over="ignore", invalid="ignore"):
            for at in np.flatnonzero(self.weights.any(1)).tolist():
                total += noises[at].to_model(table[:, at], times)[:, None] * self.weights[at]
        return total.clip(-1e100, 1e100)

    def blame(self, shifts: Sequence[Effect]) -> dict[int, float]:
        """From each residual's shift, the probability of each column that may have made it, if it is clear.

        One column's shift moves its own residual the most, in units of the noise. With two columns that is by little.
        """
        noises = np.array([math.hypot(each.before.sd, each.after.sd) for each in shifts])
        sizes = np.abs([each.difference for each in shifts]) / np.where(noises > 0, noises, np.inf)
        best = shifts[int(sizes.argmax())]
        if not abs(best.difference) > _CLEAR * best.error > 0:
            return {}
        chances = softmax(0.5 * (sizes / sizes.max() * best.difference / best.error) ** 2)
        is_named = chances >= min(_PLAUSIBLE, chances.max())
        return dict(zip(np.array(self.columns)[is_named].tolist(), chances[is_named].tolist(), strict=True))
