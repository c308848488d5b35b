"""How long the trajectories of the draws run, where warm-up has shown that they need not seek their U-turn.

NUTS goes to about twice the distance of the point that it draws. On a nearly normal posterior, a timed trajectory goes
only as far as that point. A quarter period gives an independent draw. Half a period mirrors the draw, which helps the
means, but leaves each spread as it was, and with them the scale of a hierarchy. So the two take turns.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from quivers.inference.automatic.high_dimension import draws_to_pass, is_within_period
from quivers.inference.nuts import Chains
from quivers.inference.nuts.chains import ChainRun
from quivers.inference.nuts.sampler import NUTS_SHARE, UNTIMED, Durations

# A standard normal's period is 2π. The first is for when the spreads hold up the verdict, and the last for slow means.
_SHORT, _USUAL, _LONG = Durations(1.7, 1.7), Durations(1.7, 3.0), Durations(1.7, 4.5)
_SPREAD_TIME = 2.5  # The autocorrelation time of a normal's distance from its median, under the usual durations.
# A coordinate is slow if a draw is worth less than this times the mean squared duration: about a half, for the usual.
_SLOW = 0.08
_SHARE_OF_TREES = 0.57  # Of their time, where that is over a period.
# Trees of more gradients than this show a posterior that is far from normal, or a depth that may bind.
_MOST_STEPS = 100
# Coordinates within this factor of the slowest count as slow, and trees must move those this many times faster.
_AS_SLOW, _BENEFIT_OF_DOUBT = 1.5, 1.2


def durations_for(run: ChainRun, is_slow: bool, quantities: int, planned: Callable[[Durations], int]) -> Durations:
    """`planned` gives the draws that each chain would take under some durations."""
    if run.warmup.steps_per_draw > _MOST_STEPS:
        return UNTIMED
    trees = _time_of_trees(run)
    if not is_within_period(run):
        return Durations(_SHARE_OF_TREES * trees, _SHARE_OF_TREES * trees)
    if is_slow:
        return _within(_LONG, trees)
    usual = _within(_USUAL, trees)
    can_pass = draws_to_pass(_SPREAD_TIME, len(run.states), quantities) <= planned(usual)
    return usual if can_pass else _within(_SHORT, trees)


def is_slow_under(durations: Durations, ess_per_draw: float) -> bool:
    return bool(ess_per_draw < _SLOW * np.mean(np.square(durations)))


def steps_per_draw(run: ChainRun, durations: Durations) -> float:
    share = NUTS_SHARE + (1 - NUTS_SHARE) * durations.mean / _time_of_trees(run) if durations.mean else 1.0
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


def _within(durations: Durations, trees: float) -> Durations:
    share = min(trees / durations.mean, 1.0)
    return Durations(share * durations.short, share * durations.long)


def _time_of_trees(run: ChainRun) -> float:
    return run.warmup.steps_per_draw * float(np.median([state.step_size for state in run.states]))
