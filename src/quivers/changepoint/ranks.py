"""Whether the ranks of the values bear a change out, where the noise is of a shape that the model only approximates.

An error in the shape adds up over a long segment, and can pass for a change. But whatever the shape, every order of one
segment's values is as likely as any other. So a Bayes factor from the order alone has a mean of 1 without a change.
"""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import compiled, on_arrays
from quivers.changepoint.humps import is_gaussian, median
from quivers.changepoint.noise import Noise

# Bands of values end at ranks that are this many times as far from the nearer extreme as the last.
_SPACING = 1.4
# The factor that bears a change out: in a whole series, and on a stream, which looks again and again. By Markov's
# inequality, noise reaches it at most once in so many times.
_ENOUGH = 20.0, 150.0
# Neighbouring values follow each other if their correlation is clearly above this.
_ORDERED = 0.25
# Two sides are plainly apart if together they span this many times their own ranges.
_APART = 2.0
# Each side is judged on at most this many values.
_MOST = 2048


def log_support(noise: Noise, readings: np.ndarray, times: np.ndarray, at: int, is_stream: bool = False) -> float:
    """Negative if a change at an index, between two segments' readings, may be due to the shape of the noise alone."""
    first = max(at - _MOST, 0)
    times, at = times[first : at + _MOST], at - first
    values = noise.to_model(readings[first : first + len(times)], times)
    order = values.argsort()[: np.count_nonzero(values == values)]
    if (support := log_rank_factor(values[order], order >= at) - math.log(_ENOUGH[is_stream])) >= 0:
        return support
    sides = [side[side == side] for side in np.split(values, [at])]
    # Few values have too few orders to show anything, but no slight error in a shape sets two sides so far apart.
    if min(map(len, sides)) > 1 and np.ptp(values[order]) > _APART * sum(map(np.ptp, sides)):
        return 0.0
    errors = np.concatenate([*map(_standardised, sides)])
    # Values that follow a line or each other are in no random order, so their ranks can refute nothing.
    tame = errors.clip(-2, 2) - errors.clip(-2, 2).mean()
    is_ordered = tame[1:] @ tame[:-1] > (_ORDERED + 2 / math.sqrt(len(tame) + 1)) * (tame @ tame)
    return support if not is_ordered and (noise.humps or not is_gaussian(errors)) else 0.0


def _standardised(values: np.ndarray) -> np.ndarray:
    if len(values) < 2:
        return np.zeros(len(values))
    errors = values - median(values)
    # Four fifths of normal errors lie within 1.28 standard deviations.
    sd = np.sort(np.abs(errors))[4 * len(errors) // 5] / 1.28 or errors.std()
    return (errors / sd).clip(-1e6, 1e6) if sd else errors


@on_arrays
def log_rank_factor(ordered: np.ndarray, is_after: np.ndarray) -> float:
    """For a change in the share of values that fall in some band. Half of the prior is on bands with an open end.

    `ordered` holds both segments' values, sorted, and `is_after` says which are from the later one.
    """
    count = len(ordered)
    later, factorials, edges, found = (
        np.zeros(count + 1, np.int64),
        np.zeros(count + 1),
        np.zeros(count + 1, np.int64),
        0,
    )
    for rank in range(1, count + 1):
        later[rank], factorials[rank] = later[rank - 1] + is_after[rank - 1], factorials[rank - 1] + math.log(rank)
    after = later[count]
    for rank in range(1, count):
        if ordered[rank] > ordered[rank - 1]:
            last, depth = edges[found], min(rank, count - rank)
            if rank - last >= min((_SPACING - 1) * depth, count / 12) or depth == min(after, count - after):
                found += 1
                edges[found] = rank
    total = -math.inf
    for high in range(1, found + 1):
        for low in range(high):
            inside, hits = edges[high] - edges[low], later[edges[high]] - later[edges[low]]
            # With a change, any number of hits is as likely as another. Without one, it is hypergeometric.
            ways = min(inside, after, count - inside, count - after) + 1
            log_factor = _log_choose(factorials, count, after) - _log_choose(factorials, inside, hits)
            log_factor -= _log_choose(factorials, count - inside, after - hits)
            prior = 1 / found if found == 1 else 1 / (found * (found - 1)) if low else 0.5 / found
            total = np.logaddexp(total, log_factor + math.log(prior / ways))
    return total if found else 0.0


@compiled
def _log_choose(factorials: np.ndarray, count: int, chosen: int) -> float:
    return factorials[count] - factorials[chosen] - factorials[count - chosen]
