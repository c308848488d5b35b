"""What changes among very many coordinates, where the verdict turns on the unluckiest R-hat of them all.

With m half-chains of n draws each and an autocorrelation time τ, R-hat is about 1 + (τ χ² / (m − 1) − 1) / 2n, where
χ² has m − 1 degrees of freedom. The limit on R-hat stays as it is, and the run is made long enough that chance alone
seldom exceeds it. That length goes by the slower of the draws and their distances from the median.
"""

from __future__ import annotations

import math

import numpy as np
from scipy.special import chdtri

from quivers.inference.convergence import MAX_R_HAT
from quivers.inference.diagnostics import r_hat
from quivers.inference.nuts.chains import ChainRun

# One coordinate in so many, up to a limit, stands for all, by the R-hat that this share of them exceed.
_ONE_IN, _MOST_SAMPLED, _UPPER_SHARE = 4, 1000, 0.05
# The quantities that may be expected to fail by chance: among independent draws, which are cheap, and among others.
_INDEPENDENT_FAILURES, _FAILURES = 0.01, 0.03
# From the first number of coordinates on, chance decides a run of the usual length. The second repay more care.
HUNDREDS, MANY = 500, 3000


def is_within_period(run: ChainRun) -> bool:
    """Whether the latest trees were as on a standard normal, which doubling ends within a period and a step."""
    step_size, stages = np.median([(state.step_size, state.num_stages) for state in run.states], 0)
    return bool((run.warmup.steps_per_draw - stages) * step_size < 2 * math.pi)


def is_well_conditioned(run: ChainRun) -> bool:
    """Whether the steps were as on a standard normal too."""
    return is_within_period(run) and all(state.num_stages > 1 for state in run.states)


def fewest_draws(num_chains: int, quantities: int) -> float:
    """In each chain, for independent draws of so many quantities."""
    return _draws_for(_ratio(num_chains, _INDEPENDENT_FAILURES / (2 * max(quantities, 1))))


def draws_to_pass(time: float, num_chains: int, quantities: int) -> float:
    """In each chain, for so many quantities with this autocorrelation time."""
    return _draws_for(time * _ratio(num_chains, _FAILURES / max(quantities, 1)))


def draws_for_all(positions: np.ndarray, quantities: int) -> float:
    """In each chain, foretold from a sample of these coordinates. It is 0 if they are so few that all can be tried."""
    num_chains, count, dimension = positions.shape
    if dimension < HUNDREDS:
        return 0.0
    sample = np.random.default_rng(0).choice(dimension, min(_MOST_SAMPLED, dimension // _ONE_IN), replace=False)
    upper = np.quantile(np.nan_to_num(r_hat(positions[:, :, np.sort(sample)]), nan=1.0), 1 - _UPPER_SHARE)
    time = (count * (upper - 1) + 1) / _ratio(num_chains, _UPPER_SHARE)
    return draws_to_pass(time, num_chains, quantities)


def _ratio(num_chains: int, share: float) -> float:
    """Of the variance between half-chains to its expectation: that which this share exceed."""
    freedom = 2 * num_chains - 1
    return chdtri(freedom, share) / freedom


def _draws_for(ratio: float) -> float:
    return (ratio - 1) / (MAX_R_HAT - 1)
