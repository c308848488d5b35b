"""Simulation-based calibration of `quivers.fit` on every gallery model that has a proper prior and runs natively."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
from common import HERE, Case, gallery_case, heading, row

import quivers
from quivers.data import read_table
from quivers.inference.calibration.ranks import Calibration

# The share of each design's rows in `examples/gallery.py`. Few rows leave the posterior far from normal.
SCALES = {
    "changepoint": 0.5,
    "hard_changepoint": 0.1,
    "schools": 1,
    "linear": 0.06,
    "robust": 0.06,
    "logistic": 0.04,
    "negative_binomial": 0.03,
    "hurdle": 0.05,
    "ordinal": 0.03,
    "varying_intercepts": 0.08,
    "varying_slopes": 0.06,
    "mixture": 0.03,
    "hmm": 0.04,
    "autoregression": 0.03,
    "garch": 0.02,
    "stochastic_volatility": 0.04,
    "survival": 0.06,
    "item_response": 0.02,
    "gaussian_process": 0.1,
    "smooth": 0.08,
    "poststratified": 0.06,
    "missing_data": 0.1,
    "spatial": 0.06,
    "pharmacokinetic": 0.15,
    "epidemic": 0.15,
}
NAMES = ["coal", *SCALES]
# The chance that exact inference fails on any model at all.
LEVEL = 0.05


def design(name: str) -> Case:
    if name == "coal":
        return quivers.gallery.path(name).read_text("utf-8"), read_table(HERE.parent / "examples/data/coal.csv")
    return gallery_case(name, SCALES[name])


def report(name: str, result: Calibration) -> None:
    values = max(np.size(each[0]) for each in result.data.values())
    counts = map(len, (result.tests, result.failures, result.unconverged, result.diverged))
    row(f"`{name}`", values, *counts, f"{result.p_value:.2g}", " ".join(result.problems) or "passed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=", ".join(NAMES))
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-seconds", type=float, default=600, help="for each fit")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="save each model's rank histograms here")
    options = parser.parse_args()
    torch.set_num_threads(1)
    if options.plots:
        options.plots.mkdir(parents=True, exist_ok=True)

    columns = "Model", "Observations", "Quantities", "Failed", "Not converged", "Diverged", "p", "Verdict"
    heading(f"{options.replications:,} replications", columns)
    settings = {"replications": options.replications, "seed": options.seed, "level": LEVEL / len(NAMES)}
    passed = True
    for name in options.names:
        source, data = design(name)
        result = quivers.calibrate(
            quivers.loads(source), data, max_seconds=options.max_seconds, num_threads=1, **settings
        )
        report(name, result)
        passed &= result.passed
        if options.plots:
            result.plot(options.plots / f"{name}.png")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
