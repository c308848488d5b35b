"""One chain from start to finish: the only compiled function that Python calls."""

from __future__ import annotations

import functools
from collections.abc import Callable

from quivers.inference.nuts.adaptation import update_metric
from quivers.inference.nuts.compilation import compiled, entry_point
from quivers.inference.nuts.fisher import estimate_scales, guess_scales, remember_current
from quivers.inference.nuts.integrator import evaluate, whiten_gradient
from quivers.inference.nuts.memory import DOUBLE_BYTES, Address, doubles, integers, is_set
from quivers.inference.nuts.state import STATISTICS, Chain, chain_at, statistics_at
from quivers.inference.nuts.step_size import restart_tuning, search_step_size, settle_step_size, tune_step_size
from quivers.inference.nuts.trajectory import transition

_STATISTICS_BYTES = STATISTICS.itemsize


@functools.cache
def load_sampler() -> Callable[[Address], None]:
    """The machine code that runs the `CHAIN` record at an address."""
    return entry_point(_run_chain)


def _run_chain(address: Address) -> None:
    chain = chain_at(address)
    evaluate(chain, chain.current)
    if chain.num_warmup and integers(chain.windows)[chain.num_warmup]:
        guess_scales(chain)
    whiten_gradient(chain, chain.current)
    if chain.step_size == 0.0 and not is_set(chain.stop):
        chain.step_size = 1.0
        search_step_size(chain)
    restart_tuning(chain)
    remember_current(chain)
    for iteration in range(chain.num_warmup + chain.num_samples):
        if is_set(chain.stop):
            return
        draw = max(iteration - chain.num_warmup, 0)  # Warm-up borrows the first draw's record.
        statistics = statistics_at(chain.statistics + draw * _STATISTICS_BYTES)
        max_depth = chain.max_tree_depth
        if iteration < chain.t7 * chain.num_warmup:
            max_depth = min(max_depth, int(chain.t6))
        moved = transition(chain, max_depth, statistics)
        if is_set(chain.stop):  # The trajectory may have been cut short.
            return
        if iteration < chain.num_warmup:
            _adapt(chain, moved, statistics.acceptance)
        else:
            out = doubles(chain.positions + draw * chain.dimension * DOUBLE_BYTES)
            for i in range(chain.dimension):
                out[i] = doubles(chain.current)[i]
        chain.iterations += 1


@compiled
def _adapt(chain: Chain, moved: bool, acceptance: float) -> None:
    if moved:
        remember_current(chain)
    tune_step_size(chain, acceptance)
    window = integers(chain.windows)[chain.iterations]
    if window:
        update_metric(chain, window, chain.num_gradients / (chain.iterations + 1))
        whiten_gradient(chain, chain.current)
        settle_step_size(chain)
        if not is_set(chain.stop):
            search_step_size(chain)
        restart_tuning(chain)
    elif chain.iterations < chain.t10 and chain.num_stored >= 3 and chain.rank == 0:
        estimate_scales(chain, min(chain.num_stored, 10))
        whiten_gradient(chain, chain.current)
    if chain.iterations == chain.num_warmup - 1:
        settle_step_size(chain)
