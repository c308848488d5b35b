"""How the default model's columns, which each have a filter of their own, change together.

Besides each column's own changes there are shared ones, which touch each column with some chance. Their evidence is a
product over the columns. Raising it to `power`, the reciprocal of the largest eigenvalue of the noise's correlation
matrix, keeps correlated columns from counting the same evidence again.
"""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import compiled, on_arrays

# Shared changes come at this share of the hazard, and touch few of the columns or most of them.
SHARED, TOUCHES = 0.5, (0.1, 0.6)
# On a stream, the columns pool their evidence for a change within this many last values.
_POOLED = 64
_TINY = 1e-100


@compiled
def _pooled(ratios: np.ndarray, power: float) -> float:
    """The likelihood ratio for a shared change, from each column's own, times its share of the hazard."""
    total = 0.0
    for chance in TOUCHES:
        log_product, product = 0.0, 1.0
        for ratio in ratios:
            product *= 1 + ratio * chance / (1 - chance)
            if product > 1 / _TINY:
                log_product, product = log_product + math.log(product), 1.0
        if log_product or product > 1:
            # A change that touches no column is none.
            log_none = len(ratios) * math.log1p(-chance)
            log_all = min(power * (log_none + log_product + math.log(product)), 600.0)
            total += math.exp(log_all) - math.exp(power * log_none)
    return SHARED * total / len(TOUCHES)


@on_arrays
def shared_ratios(ratios: np.ndarray, power: float) -> np.ndarray:
    """For each step, from a line of the columns' own likelihood ratios."""
    found = np.empty(len(ratios))
    for step in range(len(ratios)):
        found[step] = _pooled(ratios[step], power)
    return found


@on_arrays
def raise_alarms(
    traces: np.ndarray,
    results: np.ndarray,
    observed: np.ndarray,
    unsettled: np.ndarray,
    quiet_until: np.ndarray,
    position: int,
    settings: tuple[float, float, float, int],
) -> np.ndarray:
    """Write the alarms into `results`, and give for each the probability that it touches each column.

    The first two arrays in between have a line for each column. `unsettled` counts the values that a column must yet
    see before a change in it is reported. It and `quiet_until` are kept up to date.
    """
    threshold, hazard, power, horizon = settings
    count, steps = observed.shape
    touched, ratios, own = np.zeros((steps, count)), np.empty((_POOLED, count)), np.empty(count)
    for step in range(steps):
        now, best, largest = position + step + 1, -1, 0.0
        ratios[:] = 0.0
        for column in range(count):
            if unsettled[column] > 0:
                unsettled[column] -= observed[column, step]
                quiet_until[column] = now
            quiet_until[column] = max(quiet_until[column], now - horizon)
            earlier, own[column] = _TINY, 0.0
            for run in traces[column, step]:  # Oldest first.
                if run.start < 0:
                    break
                if run.start < quiet_until[column]:
                    earlier += math.exp(run.log_current)
                    continue
                odds = math.exp(run.log_current) / earlier
                own[column] += odds
                if now - run.start <= _POOLED:
                    ratios[now - run.start - 1, column] = odds * count / hazard
                if odds > largest:
                    best, largest = run.start, odds
        shared, age = 0.0, -1
        for each in range(_POOLED):
            odds = hazard * _pooled(ratios[each], power)
            shared += odds
            if odds > largest:
                best, largest, age = now - each - 1, odds, each
        odds = shared
        for column in range(count):
            odds += own[column]
        results[step].change, results[step].probability = -1, 0.0
        # One value may be wild, however likely a long gap has made a change.
        if 0 <= best < now - 1 and odds >= threshold * (1 + odds):
            results[step].change, results[step].probability = best, odds / (1 + odds)
            age = now - best - 1
            for column in range(count):
                odds = ratios[age, column] * _touch_odds(ratios[age]) if age < _POOLED else own[column]
                touched[step, column], quiet_until[column] = odds / (1 + odds), now
    return touched


@compiled
def _touch_odds(ratios: np.ndarray) -> float:
    """The prior odds that a change touches one column, from how many of them it seems to touch."""
    clear = 0.0
    for ratio in ratios:
        clear += ratio / (ratio + len(ratios))
    return clear / (1 + len(ratios) - clear)
