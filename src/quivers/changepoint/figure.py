"""The figure of a segmentation: each column with its changes, above the run lengths or the probability of a change."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quivers.changepoint.compiled.run_lengths import entries
from quivers.changepoint.filter import Lattice
from quivers.changepoint.roles import as_column, as_written
from quivers.changepoint.steps import level_from
from quivers.changepoint.times import Timeline, best_reading
from quivers.errors import QuiversError
from quivers.util import printable

_IMAGE_COLUMNS, _IMAGE_ROWS = 1500, 400
# Up to this length every run length is drawn. Pruning would show as stripes.
_DRAWN_EXACTLY = 4000
_FAINTEST = 1e-6
# The level is drawn through about this many points, so that it follows a curve.
_FITTED_POINTS = 24
_MOST_LABELS, _LABEL_WIDTH, _MOST_PANELS = 8, 32, 6
_ACCENT, _VALUES, _FITTED = "#c2352b", "#7d9cbb", "#14304d"


def draw(result: Any, times: Any, title: str | None, names: Sequence[str], marks: Mapping[int, Any] | None) -> Any:
    """`marks` are the changes to show, each with its label or None for its time."""
    from matplotlib.figure import Figure

    count, width = result.series.shape
    if times is not None and not isinstance(times, Timeline):
        column = as_column("time", times if hasattr(times, "__len__") and not isinstance(times, range) else list(times))
        times = Timeline("", np.arange(len(column)), as_written(column), best_reading(column.values))
    if times and len(times.written) != count:
        raise QuiversError(f"There are {count:,} values but {len(times.written):,} times.")
    x, is_timed = _abscissa(times, count)
    marks = dict.fromkeys(result.changepoints) if marks is None else marks
    effects = {each.index: () if isinstance(result.lattice, Lattice) else each.effects for each in result.changes}
    touched = {at: [each.column for each in own] or range(width) for at, own in effects.items()}
    changes = [[at for at in touched if column in touched[at]] for column in range(width)]
    shown = sorted(sorted(range(width), key=lambda column: -len(changes[column]))[:_MOST_PANELS])

    heights = [2.2, 1.7] if width == 1 else [1.15] * len(shown) + [0.75]
    figure = Figure(figsize=(7.2, sum(heights) + 0.6), layout="constrained")
    *panels, below = figure.subplots(len(heights), sharex=True, height_ratios=heights)
    for panel, at in zip(panels, shown, strict=True):
        is_plain = not result.seasons or not result.seasons[at]
        _draw_column(panel, x, result.series[:, at], changes[at] if is_plain else None)
        lines = [x[index] for index in marks if index in changes[at] or index not in touched]
        panel.vlines(lines, 0, 1, transform=panel.get_xaxis_transform(), colors=_ACCENT, linewidth=0.9, linestyles="--")
        panel.set_ylabel(
            _text(names[at], 22 if width > 1 else 40) if len(names) == width else f"Value {at}"[: 5 + 9 * (width > 1)]
        )
    left_out = f"{len(shown)} of {width} columns" * (len(shown) < width)
    panels[0].set_title(": ".join(filter(None, [_text(title or "", 100), left_out])), loc="left")
    if 0 < len(marks) <= _MOST_LABELS:
        texts = [_text(label or (times.written[at] if times else at)) for at, label in marks.items()]
        is_crowded = np.diff(x[list(marks)]).min(initial=np.inf) < np.ptp(x) * max(map(len, texts)) / 90
        top = panels[0].secondary_xaxis("top")
        top.set_xticks(x[list(marks)], texts, color=_ACCENT, fontsize=8, rotation=90 * is_crowded)
        top.spines["top"].set_visible(False)
    if width == 1:
        _draw_run_lengths(figure, below, x, result.lattice.drawn(count <= _DRAWN_EXACTLY))
    else:
        probability = result.probability.numpy()
        below.vlines(x[probability > 1e-3], 0, probability[probability > 1e-3], colors=_FITTED, linewidth=1)
        below.set(ylim=(0, 1.05), ylabel="Probability\nof a change")
    for panel in (*panels, below):
        panel.spines[["top", "right"]].set_visible(False)
    _label_times(below, times, is_timed, x)
    figure.align_ylabels()
    return figure


def _abscissa(times: Timeline | None, count: int) -> tuple[np.ndarray, bool]:
    """Dates count in days on the wall clock, as Matplotlib's do."""
    moments = times and times.moments
    if not moments or not np.ptp(moments.values) or (np.diff(moments.values) < -3600 * moments.dated).any():
        return np.arange(count, dtype=np.float64), False
    return np.maximum.accumulate((moments.values + moments.offsets) / (86400 if moments.dated else 1)), True


def _draw_column(panel: Any, x: np.ndarray, values: np.ndarray, changes: list[int] | None) -> None:
    """The line breaks at a gap, and markers keep a value between two gaps visible."""
    gaps = np.flatnonzero(np.diff(x) > 5 * np.median(np.diff(np.unique(x)))) + 1 if np.ptp(x) else np.arange(0)
    broken = np.insert(x, gaps, np.nan), np.insert(values, gaps, np.nan)
    panel.plot(*broken, color=_VALUES, linewidth=0.6, marker="." * (len(x) <= 2000), markersize=1.5)
    for times, part in zip(np.split(x, changes), np.split(values, changes), strict=True) if changes is not None else ():
        at = times[np.linspace(0, len(times) - 1, 2 + _FITTED_POINTS * len(times) // len(x)).astype(int)]
        panel.plot(at, [level_from(time, part, times)[0] for time in at], color=_FITTED, linewidth=1.2)


def _label_times(panel: Any, times: Timeline | None, is_timed: bool, x: np.ndarray) -> None:
    from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
    from matplotlib.ticker import MaxNLocator

    if times and times.moments and times.moments.dated and is_timed:
        panel.xaxis.set_major_locator(locator := AutoDateLocator(minticks=4, maxticks=9))
        panel.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        return
    panel.set_xlabel(_text(times.name) if times else "Index")
    if times and not is_timed:
        widest = max(len(_text(times.written[at])) for at in (0, len(x) // 2, -1))
        ticks = MaxNLocator(min(10, 70 // max(widest, 1)), integer=True).tick_values(0, len(x) - 1)
        shown = [int(at) for at in ticks if 0 <= at < len(x)]
        panel.set_xticks(shown, [_text(times.written[at]) for at in shown])


def _draw_run_lengths(figure: Any, panel: Any, x: np.ndarray, lattice: Lattice) -> None:
    from matplotlib.colors import LogNorm

    steps, image, likeliest, longest = _run_length_image(lattice)
    edges = np.append(x[steps], x[-1] + (np.ptp(x) or 1) / len(x)), np.linspace(0.5, longest + 0.5, len(image) + 1)
    shades = panel.pcolormesh(*edges, image.clip(_FAINTEST), norm=LogNorm(_FAINTEST, 1), cmap="Greys", rasterized=True)
    panel.plot(x[steps], likeliest, color=_ACCENT, linewidth=0.9, label="Most probable")
    panel.set_ylabel("Run length, given the past")
    panel.legend(loc="upper left", frameon=False)
    bar = figure.colorbar(shades, ax=panel, label="Probability", pad=0.01)
    powers = range(round(math.log10(_FAINTEST)), 1, 2)
    bar.set_ticks([10.0**power for power in powers], labels=[f"{10.0**power:g}" for power in powers])
    bar.minorticks_off()


def _text(label: Any, width: int = _LABEL_WIDTH) -> str:
    return printable(str(label).removesuffix(" 00:00:00"), width)


def _run_length_image(lattice: Lattice) -> tuple[np.ndarray, np.ndarray, np.ndarray, int]:
    """The steps that are drawn, an image of their posteriors, their likeliest run lengths, and the image's height."""
    count = len(lattice.rows)
    steps = np.linspace(0, count - 1, min(count, _IMAGE_COLUMNS)).round().astype(int)
    columns = {}
    for first, trace in lattice.backwards():
        for step in steps[(steps >= first) & (steps < first + len(trace))]:
            runs = entries(trace[step - first])
            columns[step] = step + 1 - runs["start"], np.exp(runs["log_current"])
    likeliest = np.array([columns[step][0][columns[step][1].argmax()] for step in steps])
    per_row = math.ceil(1.15 * likeliest.max() / _IMAGE_ROWS)
    rows = math.ceil(1.15 * likeliest.max() / per_row)
    image = [np.bincount((columns[step][0] - 1) // per_row, columns[step][1], rows)[:rows] for step in steps]
    return steps, np.transpose(image), likeliest, rows * per_row
