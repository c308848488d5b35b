"""Independent answers that several test files compare with."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy import special, stats

from quivers.inference.diagnostics import mcse_mean

ROOT = Path(__file__).parents[2]
CHANGEPOINT = ROOT / "examples" / "source" / "changepoint.qvr"

# A right sampler is this many standard errors out about once in a million checks.
ERRORS = 5.0
# Chains that have not mixed have so large an error that any mean is within it.
LEAST_ESS = 200


def assert_mean(draws, expected):
    """`draws` has shape (chains, draws, ...), and its mean is right within a Monte Carlo error that is small."""
    draws = np.asarray(draws, dtype=float)
    error = mcse_mean(draws)
    ess = (draws.std((0, 1)) / error) ** 2
    assert (ess >= LEAST_ESS).all(), f"the draws are worth only {ess} independent ones"
    off = np.abs(draws.mean((0, 1)) - expected) / error
    assert (off < ERRORS).all(), f"{draws.mean((0, 1))} is {off} standard errors from {expected}"


def assert_moments(draws, mean, sd):
    draws = np.asarray(draws, dtype=float)
    assert_mean(draws, mean)
    assert_mean((draws - mean) ** 2, np.square(sd))


@dataclass
class SoftSwitch:
    """The posterior of `changepoint.qvr` at times 0, 1, …, by quadrature over all three latents."""

    taus: np.ndarray
    weights: np.ndarray
    rates: np.ndarray
    log_evidence: float

    @classmethod
    def of(cls, y, step=0.05):
        y, taus = np.asarray(y, dtype=float), np.arange(step / 2, 100, step)
        rate = np.exp(np.linspace(-5, 3.2, 140))
        log_prior = stats.gamma.logpdf(rate, 2) + np.log(rate) + np.log(np.log(rate[1] / rate[0]))
        plain = stats.poisson.logpmf(y[:, None], rate)
        logs, rates = [], []
        for tau in taus:
            # Rows more than 1.5 from the switch have one rate, to within exp(−30).
            gap = np.arange(len(y)) - tau
            grid = (plain[gap < -1.5].sum(0) + log_prior)[:, None] + (plain[gap > 1.5].sum(0) + log_prior)
            for row in np.flatnonzero(abs(gap) <= 1.5):
                s = special.expit(20 * gap[row])
                mixed = (1 - s) * rate[:, None] + s * rate
                grid = grid + y[row] * np.log(mixed) - mixed - special.gammaln(y[row] + 1)
            mass = np.exp(grid - grid.max())
            logs.append(grid.max() + np.log(mass.sum() * step / 100))
            rates.append(np.array([mass.sum(1) @ rate, mass.sum(0) @ rate]) / mass.sum())
        weights = special.softmax(logs)
        return cls(taus, weights, weights @ np.array(rates), special.logsumexp(logs))

    @property
    def mean(self):
        return self.weights @ self.taus

    @property
    def sd(self):
        return np.sqrt(self.weights @ (self.taus - self.mean) ** 2)

    def interval(self, mass):
        below = np.cumsum(self.weights)
        edges = self.taus + (self.taus[1] - self.taus[0]) / 2
        return np.interp([(1 - mass) / 2, (1 + mass) / 2], below, edges)
