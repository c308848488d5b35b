"""The series with its changes, above the run-length posterior and its most probable path."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from quivers.changepoint.compiled.smoothing import entries
from quivers.changepoint.lattice import Lattice
from quivers.errors import QuiversError
from quivers.files import render
from quivers.util import printable

if TYPE_CHECKING:
    from quivers.changepoint.offline import Segmentation

_COLUMNS, _ROWS = 1500, 400
# Up to this length every run length is drawn. Pruning would show as stripes.
_DRAWN_EXACTLY = 4000
_FAINTEST = 1e-6
_MOST_LABELS, _LABEL_WIDTH = 8, 32
_ACCENT = "#c2352b"


def plot(result: Segmentation, path: Any, times: Any, title: str | None) -> Any:
    count = len(result.probability)
    labels = range(count) if times is None else times.tolist() if hasattr(times, "tolist") else list(times)
    if len(labels) != count:
        raise QuiversError(f"There are {count:,} values but {len(labels):,} times.")
    return render(lambda: _draw(result, labels, title), path)


def _draw(result: Segmentation, labels: Any, title: str | None) -> Any:
    from matplotlib.colors import LogNorm
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    lattice, count = result.lattice, len(labels)
    figure = Figure(figsize=(10, 6), layout="constrained")
    above, below = figure.subplots(2, sharex=True)
    for columns in lattice.model.observed.values():
        # Markers keep a value between two gaps visible.
        above.plot(lattice.rows[:, 1:][:, columns], linewidth=0.8, marker="." * (count <= 2000), markersize=2)
    edges = np.array(result.changepoints) - 0.5
    above.vlines(edges, 0, 1, transform=above.get_xaxis_transform(), colors=_ACCENT, linewidth=1, linestyles="--")
    above.set_ylabel("Value")
    above.set_title(_text(title or "", 100), loc="left")
    if 0 < len(edges) <= _MOST_LABELS:
        names = [_text(labels[at]) for at in result.changepoints]
        is_crowded = np.diff(edges).min(initial=count) < count * max(map(len, names)) / 100
        above.secondary_xaxis("top").set_xticks(edges, names, color=_ACCENT, fontsize=9, rotation=90 * is_crowded)

    steps, image, likeliest, longest = _posterior(lattice.exactly() if count <= _DRAWN_EXACTLY else lattice)
    extent = (-0.5, count - 0.5, 0.5, longest + 0.5)
    options = {"origin": "lower", "aspect": "auto", "cmap": "Greys", "interpolation": "nearest"}
    shades = below.imshow(image.clip(_FAINTEST), extent=extent, norm=LogNorm(_FAINTEST, 1), **options)
    below.plot(steps, likeliest, color=_ACCENT, linewidth=1, label="Most probable")
    below.set_ylabel("Run length, given the past")
    below.legend(loc="upper left", frameon=False)
    widest = max(len(_text(labels[at])) for at in (0, count // 2, count - 1))
    ticks = MaxNLocator(min(10, 70 // max(widest, 1)), integer=True).tick_values(0, count - 1)
    shown = [int(at) for at in ticks if 0 <= at < count]
    below.set_xticks(shown, [_text(labels[at]) for at in shown])
    bar = figure.colorbar(shades, ax=below, label="Probability", pad=0.01)
    powers = range(round(math.log10(_FAINTEST)), 1, 2)
    bar.set_ticks([10.0**power for power in powers], labels=[f"{10.0**power:g}" for power in powers])
    bar.minorticks_off()
    return figure


def _text(label: Any, width: int = _LABEL_WIDTH) -> str:
    return printable(str(label).removesuffix(" 00:00:00"), width)


def _posterior(lattice: Lattice) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The steps that are drawn, an image of their posteriors, their likeliest run lengths, and the image's height."""
    count = len(lattice.rows)
    steps = np.linspace(0, count - 1, min(count, _COLUMNS)).round().astype(int)
    columns = {}
    for first, trace in lattice.backwards():
        for step in steps[(steps >= first) & (steps < first + len(trace))]:
            runs = entries(trace[step - first])
            columns[step] = step + 1 - runs["start"], np.exp(runs["log_current"])
    likeliest = np.array([columns[step][0][columns[step][1].argmax()] for step in steps])
    per_row = math.ceil(1.15 * likeliest.max() / _ROWS)
    rows = math.ceil(1.15 * likeliest.max() / per_row)
    image = [np.bincount((columns[step][0] - 1) // per_row, columns[step][1], rows)[:rows] for step in steps]
    return steps, np.transpose(image), likeliest, rows * per_row
