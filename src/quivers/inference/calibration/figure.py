"""Rank histograms, under the verdict."""

from __future__ import annotations

import math
import os
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import stats

from quivers.files import render
from quivers.inference.calibration.ranks import LOG_LIKELIHOOD
from quivers.results.panels import ALERT
from quivers.util import printable

if TYPE_CHECKING:
    from quivers.inference.calibration.verdict import Calibration

_MOST_PANELS, _COLUMNS = 12, 4
_WIDTH, _ROW_HEIGHT, _LINE_HEIGHT = 11.0, 1.9, 0.2
_BAR, _BAND = "#1f5f99", "#dde7f1"
_BAND_LEVEL = 0.01


def plot(calibration: Calibration, path: str | os.PathLike[str] | None) -> Any:
    return render(lambda: _draw(calibration), path)


def _draw(calibration: Calibration) -> Any:
    from matplotlib.figure import Figure

    chosen = sorted(calibration.worst_first, key=lambda name: name != LOG_LIKELIHOOD)[:_MOST_PANELS]
    names = [name for name in calibration.ranks if name in chosen]
    lines = [f"{calibration.name}. {calibration.verdict}", *calibration.warnings]
    choice = f"These are the least even of {len(calibration.ranks):,}. " * (len(names) < len(calibration.ranks))
    lines.append(f"Ranks of the truth among the draws. {choice}99% of exact histograms stay wholly within the band.")
    lines = [part for line in lines for part in textwrap.wrap(printable(line, 400), 125)]
    rows = math.ceil(len(names) / _COLUMNS)
    figure = Figure(figsize=(_WIDTH, _ROW_HEIGHT * rows + _LINE_HEIGHT * (len(lines) + 1)), layout="constrained")
    figure.suptitle("\n".join(lines), x=0.01, ha="left", color="black" if calibration.passed else ALERT)
    for place, name in enumerate(names, 1):
        _histogram(calibration, name, printable(name, 24), figure.add_subplot(rows, _COLUMNS, place))
    return figure


def _histogram(calibration: Calibration, name: str, title: str, axes: Any) -> None:
    ranks, fault = calibration.ranks[name], calibration.tests[name].fault
    ranks = ranks[~np.isnan(ranks)]
    bins = min(max(len(ranks) // 20, 4), 20)
    low, high = stats.binom.interval(1 - _BAND_LEVEL / bins, len(ranks), 1 / bins)
    axes.axhspan(low, high, color=_BAND, linewidth=0)
    axes.hist(ranks, bins, range=(0, 1), color=ALERT if fault else _BAR, alpha=0.75, rwidth=0.9)
    axes.set(xlim=(0, 1), xticks=(0, 0.5, 1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(f"{title}: {fault}" if fault else title, loc="left", color=ALERT if fault else "black")
