"""One NUTS transition: double a trajectory until it turns back, and draw a point from it.

Within a new subtree, points are drawn in proportion to exp(−energy), one leaf at a time. The subtree's point then
replaces the old one with probability min(1, its weight / the old tree's weight), which favours distant points.

A step that diverges, or whose halving is not reversible, ends the trajectory and discards the subtree that it is in.

A *timed* transition is plain Hamiltonian Monte Carlo (Neal 2011): it runs for about a given time, and proposes its end.
"""

from __future__ import annotations

import math

from quivers.backends.compilation import Address, blocks, compiled, inlined, splat, total, trailing_zeros
from quivers.inference.nuts.integrator import (
    DIVERGED,
    IRREVERSIBLE,
    WHOLE,
    Integrator,
    advance,
    energy,
    energy_error,
    log_density,
    set_energy,
    spare_point,
)
from quivers.inference.nuts.linalg import copy, row
from quivers.inference.nuts.streams import Stream, fill_normal, random_bits, uniform
from quivers.inference.nuts.workspace import Workspace, record

_DIVERGENCE = 1000.0
_LARGEST_LOG_WEIGHT = 300.0
# A timed trajectory is longer or shorter by up to this share, so that no direction keeps coming full circle.
_JITTER = 0.3
# These are added to its number of steps, which is then rounded down. Five-stage steps are too few to leave one out.
_ROUNDING, _FIVE_STAGE_ROUNDING = 0.6, 0.95


@record
class Trajectory:
    """What is kept of a growing trajectory."""

    momenta: Address  # Those of the backward and the forward end, and then the sum over all points.
    subtree_momenta: Address  # See `_leaf_momentum`.
    max_depth: int
    # What the step size is tuned by: the last transition's acceptance, with 0 for each step that had to be halved.
    # It is 0 altogether if an irreversible step cut the trajectory short.
    whole_step_acceptance: float

    def allocate(self, workspace: Workspace, max_depth: int) -> None:
        self.momenta, self.subtree_momenta = workspace.vectors(3), workspace.vectors(3 * max_depth)
        self.max_depth = max_depth


@record
class Statistics:
    """Of one transition. Each is a field of `Chains`. `num_steps` counts gradients."""

    log_density: float
    acceptance: float
    energy: float
    tree_depth: int
    num_steps: int
    diverging: bool


@inlined
def transition(
    trajectory: Trajectory,
    integrator: Integrator,
    stream: Stream,
    step_size: float,
    max_depth: int,
    stop: Address,
    statistics: Statistics,
) -> None:
    """Replace the current point, and fill in `statistics`.

    The stop flag ends it at once, and the result is then not a valid draw.
    """
    width, slots = integrator.width, trajectory.subtree_momenta
    tree_sum = row(trajectory.momenta, 2, width)
    set_energy(integrator.current, fill_normal(stream, tree_sum, integrator.dimension), width)
    initial_energy, initial_gradients = energy(integrator.current, width), integrator.density.num_gradients
    for side in range(2):
        copy(row(trajectory.momenta, side, width), tree_sum, width)

    sides = random_bits(stream)
    end = other_end = integrator.current
    unit_error = 0.0  # The energy error of a point with weight 1.
    tree_weight, acceptance, whole_step_acceptance = 1.0, 0.0, 0.0
    depth = num_leaves = side = 0
    outcome = WHOLE
    done = False
    while depth < max_depth and not done:
        if side != (sides >> depth) & 1:
            side, end, other_end = 1 - side, other_end, end
        step = (2 * side - 1) * step_size
        near = momentum = subtree_sum = row(trajectory.momenta, side, width)
        size, subtree_weight = 1 << depth, 0.0
        for leaf in range(size):
            start, end = end, spare_point(integrator, end, other_end)
            previous, momentum = momentum, _leaf_momentum(slots, leaf, size, width)
            outcome = advance(integrator, start, previous, end, momentum, step, stop)
            num_leaves += 1
            error = energy_error(integrator, end, energy(end, width) - initial_energy)
            if outcome != IRREVERSIBLE and error > _DIVERGENCE:
                outcome = DIVERGED
            done = outcome in (IRREVERSIBLE, DIVERGED)
            if done:
                break

            if unit_error - error > _LARGEST_LOG_WEIGHT:  # Only far from the typical set; weights would overflow.
                shrink, unit_error = math.exp(error - unit_error), error
                tree_weight *= shrink
                subtree_weight *= shrink
            weight = math.exp(unit_error - error)
            probability = min(1.0, weight if unit_error == 0.0 else math.exp(-error))
            acceptance += probability
            whole_step_acceptance += probability if outcome == WHOLE else 0.0
            subtree_weight += weight
            if uniform(stream) * subtree_weight <= weight:
                integrator.proposal = end

            subtree_sum, done = _merge_finished_subtrees(slots, leaf, size, momentum, width)
            if done:
                break
        if done:
            break

        depth += 1
        if uniform(stream) * tree_weight < subtree_weight:
            integrator.current, integrator.proposal = integrator.proposal, integrator.current
        tree_weight += subtree_weight
        far, first = row(trajectory.momenta, 1 - side, width), _leaf_momentum(slots, 0, size, width)
        done = _merge(far, near, tree_sum, first, momentum, subtree_sum, tree_sum, width)
        copy(near, momentum, width)

    trajectory.whole_step_acceptance = 0.0 if outcome == IRREVERSIBLE else whole_step_acceptance / num_leaves
    statistics.log_density = log_density(integrator.current, width)
    statistics.acceptance = acceptance / num_leaves
    statistics.energy = energy(integrator.current, width)
    statistics.tree_depth = depth
    statistics.num_steps = integrator.density.num_gradients - initial_gradients
    statistics.diverging = outcome == DIVERGED


@compiled
def timed_transition(
    trajectory: Trajectory,
    integrator: Integrator,
    stream: Stream,
    step_size: float,
    duration: float,
    stop: Address,
    statistics: Statistics,
) -> None:
    """As `transition`, in equal steps of at most `step_size`. One that diverges or is not reversible is a rejection."""
    width, end = integrator.width, integrator.current
    momentum, previous = trajectory.momenta, row(trajectory.momenta, 1, width)
    set_energy(end, fill_normal(stream, momentum, integrator.dimension), width)
    initial_energy, initial_gradients = energy(end, width), integrator.density.num_gradients
    duration *= (1.0 + _JITTER * (2.0 * uniform(stream) - 1.0)) / integrator.num_stages
    count = max(int(duration / step_size + (_FIVE_STAGE_ROUNDING if integrator.num_stages == 5 else _ROUNDING)), 1)
    step = min(duration / count, step_size)
    outcome, num_leaves, acceptance, probability = WHOLE, 0, 0.0, 0.0
    while num_leaves < count:
        start, end = end, spare_point(integrator, end, end)
        previous, momentum = momentum, previous
        outcome = advance(integrator, start, previous, end, momentum, step, stop)
        num_leaves += 1
        error = energy(end, width) - initial_energy
        if outcome != IRREVERSIBLE and error > _DIVERGENCE:
            outcome = DIVERGED
        if outcome in (IRREVERSIBLE, DIVERGED):
            probability = 0.0
            break
        probability = math.exp(-error) if error > 0.0 else 1.0
        acceptance += probability
    if uniform(stream) < probability:
        integrator.current, integrator.proposal = end, integrator.current

    statistics.log_density = log_density(integrator.current, width)
    statistics.acceptance = acceptance / num_leaves
    statistics.energy = energy(integrator.current, width)
    statistics.tree_depth = 0
    statistics.num_steps = integrator.density.num_gradients - initial_gradients
    statistics.diverging = outcome == DIVERGED


@inlined
def _leaf_momentum(slots: Address, leaf: int, size: int, width: int) -> Address:
    """Where a leaf's momentum is written, so that it stays in place for as long as a merge may need it.

    Each level has three slots: the first momentum of a subtree, its last, and its sum. An even leaf takes the first
    slot of the largest subtree that it opens, and an odd leaf the last slot of the largest that it closes.
    """
    is_odd = leaf & 1
    return row(slots, 3 * trailing_zeros((leaf + is_odd) | size) + is_odd, width)


@inlined
def _merge_finished_subtrees(slots: Address, leaf: int, size: int, last: Address, width: int) -> tuple[Address, bool]:
    """Merge each pair of subtrees that `leaf` completes. Return their summed momentum, and whether any has turned."""
    levels = trailing_zeros(leaf + 1)
    merged_sum = row(slots, 3 * levels + 2, width)
    right_first = right_sum = last
    for level in range(levels):
        left_first = _leaf_momentum(slots, leaf + 1 - (2 << level), size, width)
        left_last = row(slots, 3 * level + 1, width) if level else left_first
        left_sum = row(slots, 3 * level + 2, width) if level else left_first
        if _merge(left_first, left_last, left_sum, right_first, last, right_sum, merged_sum, width):
            return merged_sum, True
        right_first, right_sum = left_first, merged_sum
    return right_sum, False


@inlined
def _merge(
    left_first: Address,
    left_last: Address,
    left_sum: Address,
    right_first: Address,
    right_last: Address,
    right_sum: Address,
    merged_sum: Address,
    width: int,
) -> bool:
    """Add the momenta of two adjacent trees, and return whether their union makes a U-turn.

    A span has turned when the momentum at either end points against its summed momentum. Besides the union, each tree
    is checked with the nearest point of the other, which catches a trajectory that has come full circle.
    """
    a = b = c = d = e = f = splat(0.0)
    for i in range(width):
        start, before = blocks(left_first)[i], blocks(left_last)[i]
        after, finish = blocks(right_first)[i], blocks(right_last)[i]
        left, right = blocks(left_sum)[i], blocks(right_sum)[i]
        whole, longer_left, longer_right = left + right, left + after, before + right
        blocks(merged_sum)[i] = whole
        a += whole * start
        b += whole * finish
        c += longer_left * start
        d += longer_left * after
        e += longer_right * before
        f += longer_right * finish
    return min(min(total(a), total(b)), min(min(total(c), total(d)), min(total(e), total(f)))) <= 0.0
