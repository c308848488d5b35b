"""The time of `fit` and of prediction, on a small table and a large one."""

from __future__ import annotations

from argparse import Namespace

import numpy as np
import torch
from common import duration, gallery_case, heading, row, seconds
from features import SOURCE

import quivers
from quivers.inference import MCMC, Predictive

# Rows, groups, and predictions of each row. Those of a million rows take 2 GB.
SIZES = ((1000, 5, 4000), (1_000_000, 1000, 250))


def predictions(options: Namespace) -> None:
    small, large = (_timings(*sizes) for sizes in SIZES)
    heading("Fitting and prediction", ["Call", *(f"{rows:,} rows, {draws:,} draws" for rows, _, draws in SIZES)])
    for call in small:
        row(call, duration(small[call]), duration(large[call]))


def _timings(rows: int, groups: int, draws: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    g, x = np.arange(rows) % groups, random.normal(size=rows)
    data = {"g": g, "x": x, "y": random.normal(size=groups)[g] + x + random.normal(size=rows)}
    model = quivers.loads(SOURCE).morphism
    result = quivers.fit(model, data, seed=0)
    series = quivers.loads(gallery_case("autoregression")[0]).morphism
    past = MCMC(seed=0).run(series, None, {"y": random.normal(size=rows)})
    some = result.take(np.arange(draws) % result.count)
    calls = {
        "`quivers.fit`, with its own number of draws": lambda: quivers.fit(model, data, seed=0),
        "As many normal draws in torch, for comparison": lambda: _normal_draws(draws, rows),
        "From the prior": lambda: Predictive(model, num_samples=draws)(None, data),
        "The training rows": lambda: result.predict(num_samples=draws),
        "As many new rows, half in new groups": lambda: result.predict(
            {"g": g + groups // 2, "x": -x}, num_samples=draws
        ),
        "The log likelihoods of so many draws": some.log_likelihood,
        "The same, in blocks of rows": lambda: sum(1 for _ in some.log_likelihood_blocks()),
        "20 new rows": lambda: result.predict({"g": g[:20], "x": -x[:20]}, num_samples=draws),
        "A forecast of 20 steps after a series this long": lambda: past.predict(steps=20, num_samples=draws),
    }
    return {name: seconds(call, 3) for name, call in calls.items()}


def _normal_draws(draws: int, rows: int) -> None:
    torch.randn(draws, rows, dtype=torch.float64)
