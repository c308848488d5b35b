"""The statistics of a predictive check of a censored outcome, which are read from its survival curves."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from quivers.errors import InferenceError
from quivers.results.survival import Curves, KaplanMeier, Turnbull

CurveStatistic = Callable[[Curves], np.ndarray]


def _survival_at(curves: Curves, time: float) -> np.ndarray:
    """It is unknown beyond the last time, unless the curve has reached 0."""
    place = np.searchsorted(curves.times, time, "right")
    found = curves.survival[:, place - 1] if place else np.ones(len(curves.survival))
    return found if time <= curves.times[-1] else np.where(found == 0, 0.0, math.nan)


def _quantile(curves: Curves, share: float) -> np.ndarray:
    """Infinite where the curve does not reach it."""
    return np.append(curves.times, math.inf)[(curves.survival > 1 - share + 1e-12).sum(1)]


def _restricted_mean(curves: Curves) -> np.ndarray:
    return curves.times[0] + curves.survival[:, :-1] @ np.diff(curves.times)


_STATISTICS: dict[str, CurveStatistic] = {
    "restricted_mean": _restricted_mean,
    "censored": lambda curves: curves.censored,
    "median": partial(_quantile, share=0.5),
    "lower_quartile": partial(_quantile, share=0.25),
    "upper_quartile": partial(_quantile, share=0.75),
}
_NAMES = ("survival", *_STATISTICS)


def curve_statistics(statistic: Any, whole: KaplanMeier | Turnbull, outcome: str) -> dict[str, CurveStatistic]:
    """`whole` is the estimate from all the rows. A number stands for the survival at that time."""
    asked = ["survival", "restricted_mean", "censored"] if statistic is None else statistic
    found: dict[str, CurveStatistic] = {}
    for each in asked if isinstance(asked, list | tuple) else [asked]:
        if isinstance(each, str) and each in _STATISTICS:
            found[each] = _STATISTICS[each]
            continue
        is_time = isinstance(each, int | float | np.number) and math.isfinite(each)
        if not (is_time or (isinstance(each, str) and each == "survival")):
            name = f"`{each}`" if isinstance(each, str) else "a function of them"
            hint = f"Use a time for the survival there, or one of {', '.join(_NAMES)}."
            raise InferenceError(f"Some values of `{outcome}` are censored, so {name} cannot be checked.", hint=hint)
        for time in [float(each)] if is_time else _usual_times(whole.observed):
            found[f"survival at {time:.10g}"] = partial(_survival_at, time=time)
    if not found:
        raise InferenceError("A predictive check needs a statistic.")
    return found


def _usual_times(curves: Curves) -> Sequence[float]:
    """Round ones, near where the curve has made a quarter, a half and three quarters of its fall."""
    [survival] = curves.survival
    levels = survival[0] + (survival[-1] - survival[0]) * np.array([0.25, 0.5, 0.75])
    times = np.unique(curves.times[(survival > levels[:, None] + 1e-12).sum(1)])
    gap = np.diff(times).min() if len(times) > 1 else np.ptp(curves.times) or 1.0
    return np.round(times, -math.floor(math.log10(gap / 2))).clip(curves.times[0], curves.times[-1]).tolist()
