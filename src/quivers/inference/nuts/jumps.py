"""Metropolis jumps along the few coordinates that gradients cannot carry far.

Where the density is a staircase, as a change point's is, trajectories bounce off the steps.
Warm-up looks for such coordinates, tries random-walk jumps along them, and keeps those that pay.
"""

from __future__ import annotations

import math

from quivers.backends.compilation import DOUBLE_BYTES, Address, compiled, doubles, inlined
from quivers.inference.nuts.integrator import Integrator, copy_point, evaluate, log_density, whiten_gradient
from quivers.inference.nuts.streams import Stream, normal, uniform
from quivers.inference.nuts.warmup import History, past, variance
from quivers.inference.nuts.workspace import Workspace, record, record_at, record_bytes

_MOST_JUMPS = 4
_REACH = 2.4  # in standard deviations: the best for a Gaussian
_MOST_ATTEMPTS = 4
# A coordinate is tried if it is this rough, and if a gradient moves it by less than this share of its variance.
_ROUGH, _SLOW = 2.5, 0.04
# It is kept if an attempt moves it by this share.
_WORTHWHILE = 0.1


@record
class Jump:
    """Along one coordinate, with its trials since the last review."""

    coordinate: int
    spread: float
    attempts: int  # Before each transition.
    tried: int
    gained: float  # The squared distance covered, in units of `spread`.


_JUMP_BYTES, _jump_at = record_bytes(Jump), record_at(Jump)


@record
class Jumps:
    """The jumps in use, which fill the first `count` slots."""

    slots: Address
    count: int
    is_allowed: bool

    def allocate(self, workspace: Workspace, is_allowed: bool) -> None:
        self.slots, self.is_allowed = workspace.doubles(_MOST_JUMPS * _JUMP_BYTES // DOUBLE_BYTES), is_allowed


@inlined
def _jump(jumps: Jumps, slot: int) -> Jump:
    return _jump_at(jumps.slots + slot * _JUMP_BYTES)


@compiled
def make_jumps(jumps: Jumps, integrator: Integrator, stream: Stream) -> bool:
    """Return whether the chain moved."""
    moved = False
    for slot in range(jumps.count):
        jump = _jump(jumps, slot)
        for _ in range(jump.attempts):
            step = _REACH * normal(stream)
            copy_point(integrator.proposal, integrator.current, integrator.width)
            doubles(integrator.proposal)[jump.coordinate] += jump.spread * step
            rise = evaluate(integrator, integrator.proposal) - log_density(integrator.current, integrator.width)
            jump.tried += 1
            if math.log(1.0 - uniform(stream)) < rise < math.inf:
                integrator.current, integrator.proposal = integrator.proposal, integrator.current
                jump.gained += step * step
                moved = True
    if moved:
        whiten_gradient(integrator, integrator.current)
    return moved


@compiled
def drop_useless_jumps(jumps: Jumps) -> None:
    kept = 0
    for slot in range(jumps.count):
        jump = _jump(jumps, slot)
        if jump.gained > _WORTHWHILE * jump.tried:
            _start(_jump(jumps, kept), jump.coordinate, jump.spread, _MOST_ATTEMPTS)
            kept += 1
    jumps.count = kept


@compiled
def choose_jumps(jumps: Jumps, history: History, steps_per_draw: float) -> None:
    """Review the jumps at the end of a window, whose points have just been summarised."""
    drop_useless_jumps(jumps)
    for slot in range(jumps.count):
        jump = _jump(jumps, slot)
        jump.spread = math.sqrt(variance(history, history.positions, jump.coordinate))
    # Each window tries one more coordinate: the roughest of the slow ones.
    best, roughest = -1, _ROUGH
    for i in range(history.dimension):
        # sd(x) × sd(g) is 1 for an independent Gaussian coordinate, and more for any other.
        roughness = math.sqrt(variance(history, history.positions, i) * variance(history, history.gradients, i))
        is_candidate = roughness > roughest and not _is_chosen(jumps, i)
        if is_candidate and _relative_jump(history, i) < _SLOW * steps_per_draw:
            best, roughest = i, roughness
    if best >= 0 and jumps.count < _MOST_JUMPS:
        _start(_jump(jumps, jumps.count), best, math.sqrt(variance(history, history.positions, best)), 1)
        jumps.count += 1


@compiled
def _relative_jump(history: History, coordinate: int) -> float:
    """The mean squared distance between successive points, as a share of the variance."""
    positions, count, squares = history.positions, history.num_summarised, 0.0
    for age in range(1, count):
        now, before = past(history, positions, age - 1), past(history, positions, age)
        squares += (doubles(now)[coordinate] - doubles(before)[coordinate]) ** 2
    return squares / (count - 1) / variance(history, positions, coordinate)


@inlined
def _is_chosen(jumps: Jumps, coordinate: int) -> bool:
    found = False
    for slot in range(jumps.count):
        found |= _jump(jumps, slot).coordinate == coordinate
    return found


@inlined
def _start(jump: Jump, coordinate: int, spread: float, attempts: int) -> None:
    jump.coordinate, jump.spread, jump.attempts, jump.tried, jump.gained = coordinate, spread, attempts, 0, 0.0
