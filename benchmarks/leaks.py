"""Load and fit a thousand different programs in one process, and print the memory in use as it goes. Linux only."""

from __future__ import annotations

import gc

import numpy as np
from common import heading, resident, row, use_one_core
from features import SOURCE

from quivers.dsl import loads
from quivers.inference import MCMC

ROUNDS, REPORTS = 1000, 10


def load_and_fit(seed: int) -> None:
    """Each round has a source and a shape of its own, so it compiles afresh."""
    random, rows = np.random.default_rng(seed), 20 + seed % 97
    data = {"g": np.arange(rows) % 5, "x": random.normal(size=rows), "y": random.normal(size=rows)}
    model = loads(SOURCE.replace("b * x", f"b * x + 0.{seed}1")).morphism
    MCMC(num_warmup=50, num_samples=50, seed=seed).run(model, None, data).summary()


def main() -> None:
    use_one_core()
    heading("Memory in use", ["Loads and fits", "Resident", "Python objects"])
    for done in range(1, ROUNDS + 1):
        load_and_fit(done)
        if done % (ROUNDS // REPORTS) == 0:
            gc.collect()
            row(done, f"{resident('VmRSS') / 1e6:,.1f} MB", f"{len(gc.get_objects()):,}")


if __name__ == "__main__":
    main()
