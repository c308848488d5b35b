"""Simulation-based calibration of `quivers.fit` on each entry of the library, beside an intercept and normal noise."""

from __future__ import annotations

import argparse
import sys

import numpy as np
import torch
from common import Case, Data, heading, row

import quivers

ROWS = np.arange(24)
GROUPS = {"g": ROWS % 6}
INPUTS = {"x": np.sin(ROWS), "w": np.cos(3 * ROWS)}
# A ring with a chord, a chain and an island.
MAP = {"first": np.array([0, 1, 2, 3, 0, 4, 5, 7]), "second": np.array([1, 2, 3, 0, 2, 5, 6, 7]), "g": ROWS % 8}
PREDICTORS = {"X": np.sin(np.outer(ROWS, np.arange(1, 6)))}
# The chance that exact inference fails on any entry at all.
LEVEL = 0.05


def regression(file: str, call: str, term: str = "u", above: str = "", data: Data | None = None) -> Case:
    """`u` is what the call returns, and `term` how the mean reads it."""
    source = f"""import {file}
object Obs : FinSet
{above}
program regression
    sample a <- Normal(0.0, 1.0)
    sample sigma <- LogNormal(-0.5, 0.3)
    sample u <- {call}
    observe y : Obs <- Normal(a + {term}, sigma)
"""
    return source, {"y": np.zeros(len(ROWS)), **(data or {})}


def slopes(call: str) -> Case:
    above = "object Group, Coef : FinSet\ndata Z : Obs * Coef = [1, x]"
    return regression("effects", call, "Z @ u[g]", above, GROUPS | {"x": np.sin(ROWS)})


CASES: dict[str, Case] = {
    "varying_effects": regression("effects", "varying_effects(Group)", "u[g]", "object Group : FinSet", GROUPS),
    "correlated_effects": slopes("correlated_effects(Group, Coef)"),
    "varying_slopes": slopes("varying_slopes(Group, Coef, center=[0, 0.5])"),
    "independent_effects": slopes("independent_effects(Group, Coef)"),
    "monotonic": regression("effects", "monotonic(Level)", "u[g]", "object Level : FinSet", GROUPS),
    "random_walk": regression("timeseries", "random_walk(Obs)"),
    "local_linear_trend": regression("timeseries", "local_linear_trend(Obs)"),
    "piecewise_linear_trend": regression("timeseries", "piecewise_linear_trend(Obs, 4)"),
    "fourier_season": regression("timeseries", "fourier_season(Obs, 7.5)"),
    "seasonal_effects": regression("timeseries", "seasonal_effects(4)", "u[Obs % 4]"),
    "drifting_season": regression("timeseries", "drifting_season(Obs, 4)"),
    "ar1": regression("timeseries", "ar1(Obs)"),
    "ar": regression("timeseries", "ar(Obs, 2)"),
    "spline": regression("smooth", "spline(x)", data=INPUTS),
    "spline_by": regression(
        "smooth", "spline_by(x, g, Group, 6)", "u", "object Group : FinSet", INPUTS | {"g": ROWS % 2}
    ),
    "cyclic_spline": regression("smooth", "cyclic_spline(x, 2)", data=INPUTS),
    "hsgp": regression("smooth", "hsgp(x)", data=INPUTS),
    "hsgp_matern": regression("smooth", "hsgp(x, nu=1.5)", data=INPUTS),
    "hsgp_2d": regression("smooth", "hsgp_2d(x, w, 6, 6)", data=INPUTS),
    "periodic_hsgp": regression("smooth", "periodic_hsgp(x, 2)", data=INPUTS),
    "gp": regression("kernels", "gp(Obs, x, nu=2.5)", data=INPUTS),
    "latent_gp": regression(
        "kernels", "latent_gp(Obs, matern32_kernel(x - x', 0.5))", above="data x : Obs", data=INPUTS
    ),
    "icar": regression("spatial", "icar(Area, first, second)", "u[g]", "object Area : FinSet", MAP),
    "bym2": regression("spatial", "bym2(Area, first, second)", "u[g]", "object Area : FinSet", MAP),
    "horseshoe": regression("shrinkage", "horseshoe(Coef)", "X @ u", "object Coef : FinSet", PREDICTORS),
    "r2d2": regression("shrinkage", "r2d2(Coef, noise=sigma)", "X @ u", "object Coef : FinSet", PREDICTORS),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(CASES), metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--replications", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-seconds", type=float, default=600, help="for each fit")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in CASES]:
        parser.error(f"there is no case {', '.join(unknown)}")
    torch.set_num_threads(1)

    columns = "Entry", "Quantities", "Failed", "Not converged", "Diverged", "p", "Verdict"
    heading(f"{options.replications:,} replications", columns)
    settings = {"replications": options.replications, "seed": options.seed, "level": LEVEL / len(CASES)}
    passed = True
    for name in options.names:
        source, data = CASES[name]
        result = quivers.calibrate(
            quivers.loads(source), data, max_seconds=options.max_seconds, num_threads=1, **settings
        )
        counts = map(len, (result.tests, result.failures, result.unconverged, result.diverged))
        row(f"`{name}`", *counts, f"{result.p_value:.2g}", " ".join(result.problems) or "passed")
        passed &= result.passed
    sys.exit(not passed)


if __name__ == "__main__":
    main()
