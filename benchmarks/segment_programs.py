"""The error of segment programs that are not conjugate, against quadrature, and their time for each value."""

import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from common import duration, heading, row

from quivers.changepoint import OnlineDetector, segment

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from support.quadrature import cases, wide_cases

SERIES, LENGTH, MEAN_LENGTH, LONG, WIDE = 5, 48, 30, 400, 64


def compare(what, cases) -> None:
    columns = ["Program", "Log evidence", "Probability of a change", f"One run of up to {LONG} values", "Time a value"]
    heading(f"Largest errors in {SERIES} series of {LENGTH} values, with {what}", columns)
    for name in cases(LENGTH, 0):
        steady, errors = cases(LONG, 0, change=0.0)[name](), []
        for case in (cases(LENGTH, 10 + seed)[name]() for seed in range(SERIES)):
            (evidence, chances), result = case.posterior(MEAN_LENGTH), segment(case.data, steady.model, MEAN_LENGTH)
            errors.append([abs(result.log_evidence - evidence), abs(result.probability.numpy() - chances).max()])
        found = OnlineDetector(steady.model, lambda length: 0.0).run(steady.data).log_predictive.cumsum(0).numpy()
        start = time.process_time()
        OnlineDetector(steady.model).run(steady.data)
        each = (time.process_time() - start) / LONG
        worst = [*np.max(errors, 0), abs(found - steady.marginals(0)).max()]
        row(name, *(f"{error:.3f}" for error in worst), duration(each))


if __name__ == "__main__":
    compare("one or two latents", cases)
    compare(f"{WIDE} coefficients or groups", partial(wide_cases, size=WIDE))
