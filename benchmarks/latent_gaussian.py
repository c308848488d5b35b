"""Time `fit` on a trend with seasons and on crossed effects, each at two sizes, on simulated data."""

from __future__ import annotations

import time

import numpy as np
from common import duration, heading, row, use_one_core

import quivers

TREND = """import timeseries
object Time : FinSet

program trend
    sample a <- Normal(0, 10)
    sample sigma <- HalfNormal(1)
    sample level <- local_linear_trend(Time)
    sample season <- drifting_season(Time, 12)
    observe y : Time <- Normal(a + level + season, sigma)
"""
CROSSED = """object Row, Rater, Item : FinSet

program crossed
    sample a <- Normal(0, 10)
    sample sigma <- HalfNormal(1)
    sample rater_sd <- HalfNormal(1)
    sample item_sd <- HalfNormal(1)
    sample u : Rater <- Normal(0, rater_sd)
    sample v : Item <- Normal(0, item_sd)
    observe y : Row <- Normal(a + u[rater] + v[item], sigma)
"""


def trend_data(steps: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    level = np.cumsum(np.cumsum(random.normal(0, 0.01, steps)) + random.normal(0, 0.2, steps))
    return {"y": level + np.resize(random.normal(size=12), steps) + random.normal(0, 0.5, steps)}


def crossed_data(rows: int, random: np.random.Generator) -> dict[str, np.ndarray]:
    """A rater for each 20 rows, and an item for each 200."""
    rater, item = (random.permutation(rows) % (rows // each) for each in (20, 200))
    effects = random.normal(0, 0.5, rows)[rater] + random.normal(0, 0.7, rows)[item]
    return {"rater": rater, "item": item, "y": effects + random.normal(size=rows)}


def main() -> None:
    use_one_core()
    heading("Latent Gaussian models", ["Model", "Rows", "CPU time", "Least ESS", "Converged"])
    cases = ("Trend with seasons", TREND, trend_data, 100), ("Crossed effects", CROSSED, crossed_data, 10_000)
    # The first fit loads the sampler and the sparse kernels.
    quivers.fit(quivers.loads(TREND), trend_data(30, np.random.default_rng(1)), seed=0, num_threads=1)
    for name, source, simulate, usual in cases:
        for size in usual, 10 * usual:
            data, began = simulate(size, np.random.default_rng(0)), time.process_time()
            result = quivers.fit(quivers.loads(source), data, seed=0, num_threads=1)
            spent = time.process_time() - began
            ess = min(each["ess"] for each in result.summary().values())
            row(name, f"{size:,}", duration(spent), f"{ess:,.0f}", "yes" if result.converged else "no")


if __name__ == "__main__":
    main()
