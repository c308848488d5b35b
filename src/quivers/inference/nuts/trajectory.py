"""One NUTS transition: double a trajectory until it turns back, and draw a point from it.

Within a new subtree, points are drawn in proportion to exp(−energy), one leaf at a time. The subtree's point then
replaces the old one with probability min(1, its weight / the old tree's weight), which favours distant points.
"""

from __future__ import annotations

import math

from quivers.backends.compilation import Address, blocks, inlined, is_set, splat, total, trailing_zeros
from quivers.inference.nuts.integrator import (
    Integrator,
    allocate_points,
    copy_point,
    energy_error,
    leapfrog,
    log_density,
    point_width,
)
from quivers.inference.nuts.linalg import copy, row
from quivers.inference.nuts.streams import Stream, fill_normal, random_bits, uniform
from quivers.inference.nuts.workspace import Workspace, record

_DIVERGENCE = 1000.0
_LARGEST_LOG_WEIGHT = 300.0


@record
class Trajectory:
    """What is kept of a growing trajectory. Its backward end comes first, and then its forward end."""

    ends: Address  # Two points.
    momenta: Address  # Those of the ends, and then the sum over all points.
    subtree_momenta: Address  # See `_leaf_momentum`.
    max_depth: int

    def allocate(self, workspace: Workspace, max_depth: int) -> None:
        self.ends, self.momenta = allocate_points(workspace, 2), workspace.vectors(3)
        self.subtree_momenta, self.max_depth = workspace.vectors(3 * max_depth), max_depth


@record
class Statistics:
    """Of one transition. Each is a field of `Chains`."""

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
) -> bool:
    """Replace the current point, and fill in `statistics`. Return whether the chain moved.

    The stop flag ends it at once, and the result is then not a valid draw.
    """
    width, slots = integrator.width, trajectory.subtree_momenta
    tree_sum = row(trajectory.momenta, 2, width)
    initial_energy = 0.5 * fill_normal(stream, tree_sum, integrator.dimension) - log_density(integrator.current, width)
    for side in range(2):
        copy(row(trajectory.momenta, side, width), tree_sum, width)
        copy_point(row(trajectory.ends, side, point_width(width)), integrator.current, width)

    sides = random_bits(stream)
    chosen_energy = proposal_energy = initial_energy
    unit_error = 0.0  # The energy error of a point with weight 1.
    tree_weight, acceptance = 1.0, 0.0
    depth = num_steps = 0
    moved = diverging = done = False
    while depth < max_depth and not done:
        side = (sides >> depth) & 1
        end, step = row(trajectory.ends, side, point_width(width)), (2 * side - 1) * step_size
        near = momentum = subtree_sum = row(trajectory.momenta, side, width)
        size, subtree_weight = 1 << depth, 0.0
        for leaf in range(size):
            if is_set(stop):
                return False
            previous, momentum = momentum, _leaf_momentum(slots, leaf, size, width)
            energy = leapfrog(integrator, end, previous, momentum, step)
            num_steps += 1
            error = energy_error(integrator, end, energy - initial_energy)
            done = diverging = not -math.inf < error <= _DIVERGENCE
            if done:
                break

            if unit_error - error > _LARGEST_LOG_WEIGHT:  # Only far from the typical set; weights would overflow.
                shrink, unit_error = math.exp(error - unit_error), error
                tree_weight *= shrink
                subtree_weight *= shrink
            weight = math.exp(unit_error - error)
            acceptance += min(1.0, weight if unit_error == 0.0 else math.exp(-error))
            subtree_weight += weight
            if uniform(stream) * subtree_weight <= weight:
                copy_point(integrator.proposal, end, width)
                proposal_energy = energy

            subtree_sum, done = _merge_finished_subtrees(slots, leaf, size, momentum, width)
            if done:
                break
        if done:
            break

        depth += 1
        if uniform(stream) * tree_weight < subtree_weight:
            integrator.current, integrator.proposal = integrator.proposal, integrator.current
            chosen_energy, moved = proposal_energy, True
        tree_weight += subtree_weight
        far, first = row(trajectory.momenta, 1 - side, width), _leaf_momentum(slots, 0, size, width)
        done = _merge(far, near, tree_sum, first, momentum, subtree_sum, tree_sum, width)
        copy(near, momentum, width)

    statistics.log_density = log_density(integrator.current, width)
    statistics.acceptance = acceptance / num_steps
    statistics.energy = chosen_energy
    statistics.tree_depth = depth
    statistics.num_steps = num_steps
    statistics.diverging = diverging
    return moved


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
