"""What chains gain by sharing a pass over large data, and what one chain gains by sharing its rows among cores.

    python benchmarks/chains_together.py [--rows 1000000]

Each figure is the sampler's time for one gradient of every chain. Steps too short to turn give each the same number.
Beside it is a plain read of the same data on as many threads: no gradient can be quicker than the memory is.
"""

from __future__ import annotations

import argparse
from dataclasses import replace
from functools import partial

import numba
import numpy as np
from common import duration, heading, row, seconds
from large_data import logistic

import quivers
from quivers.backends.cores import share, usable_cores
from quivers.inference.nuts import CompiledDensity, NUTSKernel, run_chains
from quivers.inference.posterior import Posterior

SOURCE = """
object Row : FinSet
object Column : FinSet
data X : Row * Column

program regression : Unit -> Unit
    sample a <- Normal(0, 1)
    sample b : Column <- Normal(0, 1)
    observe y : Row <- Bernoulli(logits=a + X @ b)
"""
_COLUMNS, _DEPTH, _ROWS_IN_A_RUN = 50, 4, 3e7


def round_time(density: CompiledDensity, chains: int, threads: int, rows: int) -> float:
    kernel, starts = NUTSKernel(step_size=1e-6, max_tree_depth=_DEPTH), np.zeros((chains, density.dimension))
    draws = max(1, round(_ROWS_IN_A_RUN / rows / 2**_DEPTH))

    def run() -> int:
        return run_chains(density, kernel, starts, 0, draws, 0, threads, False).num_gradients

    rounds = run() / chains
    return seconds(run, 3) / rounds


@numba.njit(nogil=True, fastmath=True)
def _total(values: np.ndarray) -> float:
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


def read_time(values: np.ndarray, threads: int) -> float:
    jobs = [partial(_total, part) for part in np.array_split(values.ravel(), threads)]
    return seconds(partial(share, jobs), 15)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 100_000])
    for rows in parser.parse_args().rows:
        data = logistic(rows, _COLUMNS)
        posterior = Posterior.of(quivers.loads(SOURCE).morphism.bind(None, data), "native")
        chosen = posterior.compiled()
        apart = replace(chosen, together=None)
        columns = [
            "Chains",
            "Threads",
            "Time",
            "Over one chain on one thread",
            "With a thread for each chain",
            "Plain read",
        ]
        heading(f"Logistic regression, {rows:,} rows by {_COLUMNS}", columns)
        single = round_time(chosen, 1, 1, rows)
        row(1, 1, duration(single), "1.00", duration(single), duration(read_time(data["X"], 1)))
        for threads in sorted({1, min(2, usable_cores()), usable_cores()}):
            for chains in (1, 4) if threads > 1 else (4,):
                time, before = (round_time(density, chains, threads, rows) for density in (chosen, apart))
                read = read_time(data["X"], threads)
                row(chains, threads, duration(time), f"{time / single:.2f}", duration(before), duration(read))


if __name__ == "__main__":
    main()
