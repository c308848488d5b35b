"""Metropolis jumps along the few coordinates that gradients cannot carry far.

Where the density is a staircase, as a change point's is, trajectories bounce off the steps.
Warm-up looks for such coordinates, tries random-walk jumps along them, and keeps those that pay.
"""

from __future__ import annotations

import math
from typing import Any

from quivers.backends.compilation import compiled, doubles, inlined
from quivers.inference.nuts.history import relative_jump, roughness, variance
from quivers.inference.nuts.integrator import copy_point, evaluate, log_density, whiten_gradient
from quivers.inference.nuts.state import JUMP, MOST_JUMPS, Chain, jump_at
from quivers.inference.nuts.streams import normal, uniform

_JUMP_BYTES = JUMP.itemsize
_REACH = 2.4  # in standard deviations: the best for a Gaussian
_MOST_ATTEMPTS = 4
# A coordinate is tried if it is this rough, and if a gradient moves it by less than this share of its variance.
_ROUGH, _SLOW = 2.5, 0.04
# It is kept if an attempt moves it by this share.
_WORTHWHILE = 0.1


@inlined
def _jump(chain: Chain, slot: int) -> Any:
    return jump_at(chain.jumps + slot * _JUMP_BYTES)


@compiled
def make_jumps(chain: Chain) -> bool:
    """Return whether the chain moved."""
    moved = False
    for slot in range(chain.num_jumps):
        jump = _jump(chain, slot)
        for _ in range(jump.attempts):
            step = _REACH * normal(chain)
            copy_point(chain.proposal, chain.current, chain.width)
            doubles(chain.proposal)[jump.coordinate] += jump.spread * step
            rise = evaluate(chain, chain.proposal) - log_density(chain.current, chain.width)
            jump.tried += 1
            if math.log(1.0 - uniform(chain)) < rise < math.inf:
                chain.current, chain.proposal = chain.proposal, chain.current
                jump.gained += step * step
                moved = True
    if moved:
        whiten_gradient(chain, chain.current)
    return moved


@compiled
def drop_useless_jumps(chain: Chain) -> None:
    kept = 0
    for slot in range(chain.num_jumps):
        jump = _jump(chain, slot)
        if jump.gained > _WORTHWHILE * jump.tried:
            _start(_jump(chain, kept), jump.coordinate, jump.spread, _MOST_ATTEMPTS)
            kept += 1
    chain.num_jumps = kept


@compiled
def choose_jumps(chain: Chain, count: int, steps_per_draw: float) -> None:
    """Review the jumps at the end of a window, whose latest `count` points have just given the scales."""
    drop_useless_jumps(chain)
    for slot in range(chain.num_jumps):
        _jump(chain, slot).spread = math.sqrt(variance(chain, _jump(chain, slot).coordinate, count))
    # Each window tries one more coordinate: the roughest of the slow ones.
    best, roughest = -1, _ROUGH
    for i in range(chain.dimension):
        is_candidate = roughness(chain, i, count) > roughest and not _is_chosen(chain, i)
        if is_candidate and relative_jump(chain, i, count) < _SLOW * steps_per_draw:
            best, roughest = i, roughness(chain, i, count)
    if best >= 0 and chain.num_jumps < MOST_JUMPS:
        _start(_jump(chain, chain.num_jumps), best, math.sqrt(variance(chain, best, count)), 1)
        chain.num_jumps += 1


@inlined
def _is_chosen(chain: Chain, coordinate: int) -> bool:
    found = False
    for slot in range(chain.num_jumps):
        found |= _jump(chain, slot).coordinate == coordinate
    return found


@inlined
def _start(jump: Any, coordinate: int, spread: float, attempts: int) -> None:
    jump.coordinate, jump.spread, jump.attempts, jump.tried, jump.gained = coordinate, spread, attempts, 0, 0.0
