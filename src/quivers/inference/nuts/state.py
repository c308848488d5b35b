"""The state of one chain, as a C struct that Python fills in and compiled code works on."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from quivers.backends.compilation import view_as

Chain = Any  # A record of type `CHAIN`.

# A point is three vectors and a block, whose first lane is the log density.
POSITION, GRADIENT, WHITENED_GRADIENT, LOG_DENSITY = range(4)

_INTEGERS = (
    # The target. `width` counts the blocks in a vector, and `stop` is the address of a flag that all chains share.
    *("density", "data", "scratch", "dimension", "width", "stop"),
    # Settings. `metric` is an index into `METRICS`.
    *("num_warmup", "num_samples", "max_tree_depth", "metric"),
    # Addresses of results, and progress.
    *("positions", "statistics", "iterations", "num_gradients"),
    # Addresses of points and of a trajectory's vectors.
    *("current", "proposal", "ends", "momenta", "subtree_momenta", "velocity"),
    # The metric: the addresses of its parts, the number of its directions, and whether they are merged in `dense`.
    *("scales", "directions", "stretches", "coefficients", "dense", "rank", "is_dense"),
    # A ring of the latest positions and gradients, and room for estimates that span up to `max_rank` directions.
    *("past_positions", "past_gradients", "capacity", "num_stored", "moments", "basis", "matrices", "max_rank"),
    # The present window's bounds, `num_gradients` at its start, and the end of the last window that climbed.
    *("window_start", "window_end", "window_gradients", "climb_end"),
    "step_updates",
    # The address of `MOST_JUMPS` records of type `JUMP`, how many are in use, and whether any may be.
    *("jumps", "num_jumps", "may_jump"),
)
_FLOATS = (
    *("cost", "target_accept"),
    # The highest log density so far, and before the present window.
    *("highest", "earlier_highest"),
    # How many times more steps a diagonal metric is expected to need than the present one.
    "step_saving",
    # The step size, and the state of dual averaging on its logarithm.
    *("step_size", "step_centre", "step_shortfall", "step_average"),
)
_UNSIGNED = ("stream_a", "stream_b", "stream_c", "stream_count")

CHAIN = np.dtype(
    [(name, kind) for names, kind in ((_INTEGERS, "i8"), (_FLOATS, "f8"), (_UNSIGNED, "u8")) for name in names]
    # Chains on different threads must not share a cache line.
    + [("padding", "i8", (16,))],
    align=True,
)
STATISTICS = np.dtype(
    [
        ("log_density", "f8"),
        ("acceptance", "f8"),
        ("energy", "f8"),
        ("tree_depth", "i8"),
        ("num_steps", "i8"),
        ("diverging", "?"),
    ],
    align=True,
)
# Since its last review: how often it was tried, and the squared distance that it covered, in units of `spread`.
JUMP = np.dtype([("coordinate", "i8"), ("spread", "f8"), ("attempts", "i8"), ("tried", "i8"), ("gained", "f8")])
MOST_JUMPS = 4

jump_at = view_as(numba.from_dtype(JUMP))
chain_at = view_as(numba.from_dtype(CHAIN))
statistics_at = view_as(numba.from_dtype(STATISTICS))
