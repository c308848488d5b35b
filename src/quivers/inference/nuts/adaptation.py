"""The course of warm-up: windows of draws, each of which ends in a new metric, and then the step size alone."""

from __future__ import annotations

import math

from quivers.backends.compilation import compiled
from quivers.inference.nuts.fisher import estimate_directions, estimate_scales, guess_scales
from quivers.inference.nuts.history import remember_current
from quivers.inference.nuts.integrator import log_density
from quivers.inference.nuts.jumps import choose_jumps
from quivers.inference.nuts.selection import SAMPLING_HORIZON, adopt_directions, affordable_points
from quivers.inference.nuts.state import Chain

_FIRST_WINDOW, _GROWTH = 10, 1.5
_FINAL_SHARE, _SHORTEST_FINAL = 0.15, 10  # The end of warm-up is left to the step size.
_EARLY_SHARE, _EARLY_DEPTH = 0.3, 5


@compiled
def begin_windows(chain: Chain) -> None:
    """Open the first window, unless warm-up is too short to estimate a metric."""
    if chain.num_warmup >= _FIRST_WINDOW + _SHORTEST_FINAL:
        chain.window_end = _FIRST_WINDOW
        chain.highest = chain.earlier_highest = log_density(chain.current, chain.width)
        guess_scales(chain)
        remember_current(chain)


@compiled
def depth_limit(chain: Chain) -> int:
    """Early trajectories are kept short: a better metric is a cheaper way to cover the distance."""
    if chain.iterations < min(chain.window_end, _EARLY_SHARE * chain.num_warmup):
        return min(chain.max_tree_depth, _EARLY_DEPTH)
    return chain.max_tree_depth


@compiled
def adapt_metric(chain: Chain, moved: bool) -> bool:
    """Learn from the warm-up draw just counted. Return whether it closed a window, which changes the metric."""
    if moved and chain.iterations <= chain.window_end:
        remember_current(chain)
        chain.highest = max(chain.highest, log_density(chain.current, chain.width))
    if chain.iterations != chain.window_end:
        return False

    now, length = chain.iterations, chain.iterations - chain.window_start
    steps_per_draw = (chain.num_gradients - chain.window_gradients) / length
    # While the chain still climbs towards the typical set, what it has seen goes stale fast: windows stay short.
    is_climbing = chain.highest - chain.earlier_highest > 20.0 + 5.0 * math.sqrt(chain.dimension)
    if is_climbing:
        chain.climb_end = now
    following = _FIRST_WINDOW if is_climbing else int(_GROWTH * length)
    last = chain.num_warmup - max(_SHORTEST_FINAL, int(_FINAL_SHARE * chain.num_warmup))
    chain.window_start, chain.window_end = now, now + following if now + 2 * following <= last else last
    chain.window_gradients, chain.earlier_highest = chain.num_gradients, chain.highest

    # A full matrix needs more points than dimensions, which a short window borrows from those before it.
    count = max(length, min(2 * chain.dimension, (now - chain.climb_end) * 3 // 4))
    count = min(count, min(chain.num_stored, chain.capacity))
    if count < 3:
        return True
    horizon = SAMPLING_HORIZON if is_climbing or now == last else 2 * following
    used, points = 0, affordable_points(chain, count, steps_per_draw, horizon)
    chain.rank = chain.is_dense = 0
    is_curved = estimate_scales(chain, count)
    if chain.may_jump and not is_climbing:
        choose_jumps(chain, count, steps_per_draw)
    # A rough estimate that promises a large saving pays for a better one.
    while is_curved and points > 1.5 * used:
        adopt_directions(chain, estimate_directions(chain, points, count), points)
        used, points = points, affordable_points(chain, count, steps_per_draw, horizon)
    return True
