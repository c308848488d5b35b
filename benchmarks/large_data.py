"""Large data sets, made alike for Quivers and for its peers."""

from __future__ import annotations

import numpy as np

Arrays = dict[str, np.ndarray]
GROUPS = 10_000


def logistic(rows: int = 1_000_000, columns: int = 10) -> Arrays:
    random = np.random.default_rng(0)
    design = random.normal(size=(rows, columns))
    return {"X": design, "y": (random.logistic(size=rows) < design[:, 0]).astype(float)}


def hierarchy(rows: int = 20 * GROUPS, groups: int = GROUPS) -> Arrays:
    random = np.random.default_rng(0)
    group, x = random.permutation(np.arange(rows) % groups), random.normal(size=rows)
    return {"g": group, "x": x, "y": random.normal(size=groups)[group] + x + random.normal(size=rows)}


def binary_hierarchy() -> Arrays:
    return as_binary(hierarchy())


def as_binary(data: Arrays) -> Arrays:
    return data | {"y": (data["y"] > 0).astype(float)}


def crossed(rows: int) -> Arrays:
    """Binary outcomes, with a rater for each 50 rows and an item for each 500."""
    random = np.random.default_rng(0)
    rater, item = (random.permutation(rows) % (rows // each) for each in (50, 500))
    x = random.normal(size=rows)
    effects = random.normal(0, 0.5, rows)[rater] + random.normal(0, 0.7, rows)[item]
    return as_binary({"rater": rater, "item": item, "x": x, "y": 0.5 * x + effects + random.logistic(size=rows)})


def hard_changepoint(steps: int = 100_000) -> Arrays:
    times = np.arange(steps, dtype=float)
    return {"t": times, "y": np.random.default_rng(0).poisson(np.where(times > steps / 3, 5.0, 2.0)).astype(float)}
