"""The time to convert, save, load and plot a result, on a small table and a large one."""

from __future__ import annotations

import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
from common import duration, heading, row, seconds
from features import SOURCE

from quivers import load_result, loads
from quivers.inference import MCMC

# Rows, groups, and draws in each of four chains. A million rows allow 1,000 draws of the log likelihood, in 8 GB.
SIZES = ((1000, 5, 1000), (1_000_000, 1000, 250))


def conversion(options: Namespace) -> None:
    small, large = (_timings(*sizes) for sizes in SIZES)
    heading("Results", ["Call", *(f"{rows:,} rows, {4 * draws:,} draws" for rows, _, draws in SIZES)])
    for call in small:
        row(call, duration(small[call]), duration(large[call]))


def _timings(rows: int, groups: int, draws: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    g, x = np.arange(rows) % groups, random.normal(size=rows)
    data = {"g": g, "x": x, "y": random.normal(size=groups)[g] + x + random.normal(size=rows)}
    result = MCMC(num_samples=draws, seed=0).run(loads(SOURCE).morphism, None, data)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "result.nc")
        calls = {
            "`log_likelihood`": result.log_likelihood,
            "`to_arviz`, with log likelihoods": lambda: result.to_arviz(log_likelihood=True),
            "`to_arviz`, without": lambda: result.to_arviz(log_likelihood=False),
            "`save`, without log likelihoods": lambda: result.save(path, log_likelihood=False),
            "`load_result`": lambda: load_result(path),
            "`plot`": lambda: result.plot(Path(folder, "result.png")),
        }
        return {name: seconds(call, 3) for name, call in calls.items()}
