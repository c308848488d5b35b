"""The time of each public call, on a small input and a large one."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from argparse import Namespace
from pathlib import Path

import numpy as np
import torch
from common import duration, heading, row, seconds

from quivers.dsl import loads
from quivers.inference import MCMC, SVI, AutoNormalGuide

SOURCE = """
object Row, Group : FinSet
program p : Row -> Row
    sample b <- Normal(0.0, 1.0)
    sample sigma <- HalfNormal(1.0)
    sample a : Group <- Normal(0.0, 1.0)
    observe y : Row <- Normal(a[g] + b * x, sigma)
    return y
"""
# Rows, groups, and `let` lines in the source that is loaded.
SIZES = ((100, 5, 0), (1_000_000, 1000, 1000))


def each_feature(options: Namespace) -> None:
    small, large = (_timings(*sizes) for sizes in SIZES)
    heading("Each call", ["Call", "100 rows, 5 groups", "1,000,000 rows, 1,000 groups"])
    for call in small:
        row(call, duration(small[call]), duration(large[call]))


def _timings(rows: int, groups: int, lines: int) -> dict[str, float]:
    random = np.random.default_rng(0)
    g, x = np.arange(rows) % groups, random.normal(size=rows)
    data = {"g": g, "x": x, "y": random.normal(size=groups)[g] + x + random.normal(size=rows)}
    latents = {"b": 1.0, "sigma": 1.0, "a": torch.zeros(groups)}
    longer = SOURCE.replace(
        "    return", "".join(f"    let v{n} = exp(b * {n}) + a\n" for n in range(lines)) + "    return"
    )
    model = loads(SOURCE).morphism
    guide = AutoNormalGuide(model)
    svi = SVI(model, guide, torch.optim.Adam(guide.parameters()))
    result = MCMC(seed=0).run(model, None, data)

    def command(*arguments: object) -> float:
        words = [sys.executable, "-m", "quivers", *map(str, arguments)]
        return seconds(lambda: subprocess.run(words, capture_output=True, check=True), 3)

    with tempfile.TemporaryDirectory() as folder:
        program, table = Path(folder, "model.qvr"), Path(folder, "data.csv")
        program.write_text(SOURCE)
        np.savetxt(table, np.column_stack(list(data.values())), "%.6g", ",", header=",".join(data), comments="")
        return {
            "`load` (8 and 1,008 lines)": seconds(lambda: loads(longer)),
            "`log_joint`": seconds(lambda: model.log_joint(None, data | latents)),
            "`rsample`": seconds(lambda: model.rsample(None, (), data)),
            "`svi.step`": seconds(lambda: svi.step(None, data), 21),
            "`MCMC.run`": seconds(lambda: MCMC(seed=0).run(model, None, data), 3),
            "`result.summary`": seconds(result.summary, 3),
            "`quivers fit`": command("fit", program, table),
            "`quivers check`": command("check", program, table),
            "`quivers --help`": command("--help"),
        }
