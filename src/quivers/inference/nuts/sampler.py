"""One chain from start to finish: the only compiled function that Python calls."""

from __future__ import annotations

import functools
from collections.abc import Callable

from quivers.backends.compilation import DOUBLE_BYTES, Address, doubles, entry_point, is_set
from quivers.inference.nuts.adaptation import adapt_metric, begin_windows, depth_limit
from quivers.inference.nuts.integrator import evaluate, whiten_gradient
from quivers.inference.nuts.jumps import drop_useless_jumps, make_jumps
from quivers.inference.nuts.state import STATISTICS, chain_at, statistics_at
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
    begin_windows(chain)
    is_new_metric = True
    while chain.iterations < chain.num_warmup + chain.num_samples and not is_set(chain.stop):
        if is_new_metric:
            whiten_gradient(chain, chain.current)
            if chain.iterations or not chain.step_size:
                search_step_size(chain)
            restart_tuning(chain)
            is_new_metric = False

        draw = chain.iterations - chain.num_warmup
        statistics = statistics_at(chain.statistics + max(draw, 0) * _STATISTICS_BYTES)  # Warm-up borrows the first.
        if draw == 0:
            drop_useless_jumps(chain)
        moved = chain.num_jumps > 0 and make_jumps(chain)
        moved |= transition(chain, depth_limit(chain), statistics)
        if is_set(chain.stop):  # The trajectory may have been cut short.
            return
        if draw >= 0:
            out = doubles(chain.positions + draw * chain.dimension * DOUBLE_BYTES)
            for i in range(chain.dimension):
                out[i] = doubles(chain.current)[i]
        chain.iterations += 1

        if draw < 0:
            tune_step_size(chain, statistics.acceptance)
            is_new_metric = adapt_metric(chain, moved)
            if is_new_metric or draw == -1:
                settle_step_size(chain)
