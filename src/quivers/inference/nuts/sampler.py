"""One chain from start to finish: the only compiled function that Python calls.

An iteration makes the jumps and then a NUTS transition. During warm-up it also tunes the step size, and the end of a
window renews the metric and the jumps. Each of these has its own record, and only this module sees them all.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from quivers.backends.compilation import DOUBLE_BYTES, Address, compiled, doubles, entry_point, is_set
from quivers.inference.nuts.fisher import Estimator, estimate_metric, guess_scales
from quivers.inference.nuts.integrator import GRADIENT, Integrator, evaluate, log_density, whiten_gradient
from quivers.inference.nuts.jumps import Jumps, choose_jumps, drop_useless_jumps, make_jumps
from quivers.inference.nuts.linalg import row
from quivers.inference.nuts.step_size import (
    StepSize,
    restart_tuning,
    search_step_size,
    settle_step_size,
    tune_step_size,
)
from quivers.inference.nuts.streams import Stream
from quivers.inference.nuts.trajectory import Statistics, Trajectory, transition
from quivers.inference.nuts.warmup import (
    Windows,
    close_window,
    depth_limit,
    is_climbing,
    open_first_window,
    remember,
    summarise,
)
from quivers.inference.nuts.workspace import record, record_at, record_bytes


@record
class Output:
    """Where the draws go: a row of `positions` and a record of `Statistics` for each."""

    positions: Address
    statistics: Address
    num_samples: int


@record
class Chain:
    """All that a running chain knows."""

    integrator: Integrator
    trajectory: Trajectory
    stream: Stream
    step_size: StepSize
    jumps: Jumps
    windows: Windows
    estimator: Estimator
    output: Output
    iterations: int
    stop: Address  # Of a flag that all chains share.


_chain_at, _statistics_at = record_at(Chain), record_at(Statistics)
_STATISTICS_BYTES = record_bytes(Statistics)


@functools.cache
def load_sampler() -> Callable[[Address], None]:
    """The machine code that runs the `Chain` at an address."""
    return entry_point(_run_chain)


def _run_chain(address: Address) -> None:
    chain = _chain_at(address)
    integrator, trajectory, stream, step = chain.integrator, chain.trajectory, chain.stream, chain.step_size
    windows, output, stop = chain.windows, chain.output, chain.stop
    if open_first_window(windows, evaluate(integrator, integrator.current)):
        guess_scales(integrator.metric, row(integrator.current, GRADIENT, integrator.width))
        remember(chain.estimator.history, integrator.current)

    is_new_metric = True
    while chain.iterations < windows.num_warmup + output.num_samples and not is_set(stop):
        integrator.may_climb = chain.iterations < windows.end
        if is_new_metric:
            whiten_gradient(integrator, integrator.current)
            if chain.iterations or not step.value:
                search_step_size(step, integrator, stream, stop)
            restart_tuning(step)
            is_new_metric = False

        draw = chain.iterations - windows.num_warmup
        statistics = _statistics_at(output.statistics + max(draw, 0) * _STATISTICS_BYTES)  # Warm-up borrows the first.
        if draw == 0:
            drop_useless_jumps(chain.jumps)
        moved = chain.jumps.count > 0 and make_jumps(chain.jumps, integrator, stream)
        max_depth = depth_limit(windows, chain.iterations, trajectory.max_depth)
        moved |= transition(trajectory, integrator, stream, step.value, max_depth, stop, statistics)
        if is_set(stop):  # The trajectory may have been cut short.
            return
        if draw >= 0:
            out = doubles(output.positions + draw * integrator.dimension * DOUBLE_BYTES)
            for i in range(integrator.dimension):
                out[i] = doubles(integrator.current)[i]
        chain.iterations += 1

        if draw < 0:
            tune_step_size(step, statistics.acceptance, is_climbing(windows))
            is_new_metric = adapt_metric(chain, moved)
            if is_new_metric or draw == -1:
                settle_step_size(step)


@compiled
def adapt_metric(chain: Chain, moved: bool) -> bool:
    """Learn from the warm-up draw just counted. Return whether it closed a window, which changes the metric."""
    integrator, windows, history = chain.integrator, chain.windows, chain.estimator.history
    if moved and chain.iterations <= windows.end:
        remember(history, integrator.current)
        windows.highest = max(windows.highest, log_density(integrator.current, integrator.width))
    if chain.iterations != windows.end:
        return False

    count, steps_per_draw, horizon = close_window(windows, integrator.dimension, integrator.density.num_gradients)
    if summarise(history, count) >= 3:
        estimate_metric(chain.estimator, integrator.metric, steps_per_draw, horizon, chain.stop)
        if chain.jumps.is_allowed and not is_climbing(windows):
            choose_jumps(chain.jumps, history, steps_per_draw)
    return True
