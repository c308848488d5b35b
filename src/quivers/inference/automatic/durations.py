"""How long the trajectories of the draws run, where warm-up has shown that they need not seek their U-turn.

NUTS goes to about twice the distance of the point that it draws. On a nearly normal posterior, a timed trajectory goes
only as far as that point, and a little past a quarter period, where draws are independent. Further still would help
the means, at the cost of the spreads and the tails.
"""

from __future__ import annotations

import numpy as np

from quivers.inference.automatic.high_dimension import HUNDREDS, has_many_coordinates
from quivers.inference.nuts import Chains
from quivers.inference.nuts.chains import ChainRun
from quivers.inference.nuts.sampler import NUTS_SHARE

# The least time, where a standard normal's period is 2π, and else the share of the time that the latest trees took.
_USUAL = 2.3, 0.57
# Among many coordinates the verdict turns on the slowest spread of them all. But keeping and examining a draw then
# costs several gradients, so if a few coordinates are slow, it is better to go far for each.
_AMONG_MANY, _SLOW_AMONG_MANY = (1.7, 0.0), (2.3, 1.0)
# Trees of more gradients than this show a posterior that is far from normal, or a depth that may bind.
_MOST_STEPS = 100
# Coordinates within this factor of the slowest count as slow, and trees must move those this many times faster.
_AS_SLOW, _BENEFIT_OF_DOUBT = 1.5, 1.2


def duration_for(run: ChainRun, is_slow: bool, num_integrated: int) -> float:
    """It is 0 if all transitions should be NUTS. Many latents that are integrated out count as many coordinates."""
    trees = _time_of_trees(run)
    least, share = (_SLOW_AMONG_MANY if is_slow else _AMONG_MANY) if has_many_coordinates(run) else _USUAL
    if num_integrated >= HUNDREDS and trees < 2 * np.pi and not is_slow:
        least, share = _AMONG_MANY
    return min(max(least, share * trees), trees) if run.warmup.steps_per_draw <= _MOST_STEPS else 0.0


def steps_per_draw(run: ChainRun, duration: float) -> float:
    share = NUTS_SHARE + (1 - NUTS_SHARE) * duration / _time_of_trees(run) if duration else 1.0
    return share * run.warmup.steps_per_draw


def does_timing_pay(chains: Chains, positions: np.ndarray) -> bool:
    """Whether timed transitions moved the slowest of these coordinates further for each gradient than NUTS did."""
    moves, steps = np.square(np.diff(positions, axis=1)), chains.num_steps[:, 1:]
    is_timed = chains.tree_depth[:, 1:] == 0
    with np.errstate(all="ignore"):
        timed, trees = (moves[each].sum(0) / steps[each].sum() for each in (is_timed, ~is_timed))
        # The trees are few, so the least of their rates would be too low by chance.
        is_slow = (rates := timed / positions.var((0, 1))) <= _AS_SLOW * rates.min()
        return bool(is_slow.any() and np.mean(trees[is_slow] / timed[is_slow]) < _BENEFIT_OF_DOUBT)


def _time_of_trees(run: ChainRun) -> float:
    return run.warmup.steps_per_draw * float(np.median([state.step_size for state in run.states]))
