"""Large data sets, made alike for Quivers and for its peers."""

from __future__ import annotations

import numpy as np

Arrays = dict[str, np.ndarray]
GROUPS = 10_000


def logistic(rows: int = 1_000_000, columns: int = 10) -> Arrays:
    random = np.random.default_rng(0)
    design = random.normal(size=(rows, columns))
    return {"X": design, "y": (random.logistic(size=rows) < design[:, 0]).astype(float)}


def hierarchy(rows: int = 20 * GROUPS) -> Arrays:
    random = np.random.default_rng(0)
    group, x = random.permutation(np.arange(rows) % GROUPS), random.normal(size=rows)
    return {"g": group, "x": x, "y": random.normal(size=GROUPS)[group] + x + random.normal(size=rows)}


def binary_hierarchy() -> Arrays:
    data = hierarchy()
    return data | {"y": (data["y"] > 0).astype(float)}


def hard_changepoint(steps: int = 100_000) -> Arrays:
    times = np.arange(steps, dtype=float)
    return {"t": times, "y": np.random.default_rng(0).poisson(np.where(times > steps / 3, 5.0, 2.0)).astype(float)}
