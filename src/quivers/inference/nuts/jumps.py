"""Metropolis jumps along the few coordinates that gradients cannot carry far.

Where the density is a staircase, as a change point's is, trajectories bounce off the steps.
Warm-up looks for such coordinates, tries random-walk jumps along them, and keeps those that pay.
"""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import Address, compiled, doubles
from quivers.inference.nuts.integrator import Integrator, copy_point, evaluate, log_density, whiten_gradient
from quivers.inference.nuts.streams import Stream, normal, uniform
from quivers.inference.nuts.workspace import record, record_at, record_bytes

_MOST_JUMPS = 4
_REACH = 2.4  # in standard deviations: the best for a Gaussian
_MOST_ATTEMPTS = 4
# A coordinate is tried if it is this rough, and if a gradient moves it by less than this share of its variance.
_ROUGH, _SLOW = 2.5, 0.04
# It is kept if an attempt moves it by this share, unless a warp makes it this smooth.
_WORTHWHILE, _SMOOTH = 0.1, 2.0


@record
class Jump:
    """Along one coordinate, with its trials since the last review."""

    coordinate: int
    spread: float
    attempts: int  # Before each transition.
    tried: int
    gained: float  # The squared distance covered, in units of `spread`.


_JUMP_BYTES, _jump_at = record_bytes(Jump), record_at(Jump)
NO_JUMPS = np.zeros(0, np.dtype(Jump))


@record
class Jumps:
    """An array of `Jump`."""

    slots: Address
    count: int


@compiled
def make_jumps(jumps: Jumps, integrator: Integrator, stream: Stream) -> None:
    moved = False
    for slot in range(jumps.count):
        jump = _jump_at(jumps.slots + slot * _JUMP_BYTES)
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


def useful_jumps(trials: list[np.ndarray]) -> np.ndarray:
    """Of the jumps that several chains have made, those that paid."""
    if not any(map(len, trials)):
        return NO_JUMPS
    jumps = np.concatenate(trials)
    _, first, which = np.unique(jumps["coordinate"], return_index=True, return_inverse=True)
    kept = jumps[first[np.bincount(which, jumps["gained"] - _WORTHWHILE * jumps["tried"]) > 0]][:_MOST_JUMPS]
    kept["attempts"], kept["tried"], kept["gained"] = _MOST_ATTEMPTS, 0, 0.0
    return kept


def with_new_jumps(
    kept: np.ndarray, positions: list[np.ndarray], variances: np.ndarray, steps_per_draw: float
) -> np.ndarray:
    """Put the roughest of the slow coordinates on trial. `variances` are of the positions and the gradients, warped."""
    # sd(x) × sd(g) is 1 for an independent Gaussian coordinate, and more for any other.
    roughness = np.sqrt(variances[0] * variances[1])
    kept = kept[roughness[kept["coordinate"]] > _SMOOTH]
    roughness[kept["coordinate"]] = 0.0
    rough = np.flatnonzero(roughness > _ROUGH)
    if not len(rough) and not len(kept):
        return kept
    moves = np.concatenate([np.diff(each[:, rough], axis=0) for each in positions])
    slow = rough[np.square(moves).mean(axis=0) < _SLOW * steps_per_draw * _variance(positions, rough)]
    chosen = slow[np.argsort(-roughness[slow])][: _MOST_JUMPS - len(kept)]
    if not len(chosen) and not len(kept):
        return kept
    jumps: np.ndarray = np.zeros(len(kept) + len(chosen), NO_JUMPS.dtype)
    jumps[: len(kept)] = kept
    jumps["coordinate"][len(kept) :], jumps["attempts"][len(kept) :] = chosen, 1
    jumps["spread"] = np.sqrt(_variance(positions, jumps["coordinate"]))
    return jumps


def _variance(positions: list[np.ndarray], coordinates: np.ndarray) -> np.ndarray:
    """Within a chain. The median keeps one that ranges far from outvoting the rest."""
    ordered = np.sort([each[:, coordinates].var(axis=0) for each in positions], axis=0)
    return (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2
