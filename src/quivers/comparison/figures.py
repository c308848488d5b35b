"""The figures of predictive checks and of power scaling."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quivers.errors import DataError
from quivers.results.plot import ALERT, DARK, LIGHT, bin_edges
from quivers.results.survival import SurvivalPanel
from quivers.results.tabular import NOT_CONVERGED
from quivers.util import printable

_MOST_NAMED, _MOST_RANKED, _MOST_PANELS = 30, 300, 24
MOST_CURVES = 12
# The share of the replicates that a logarithmic axis may leave out at each end.
_TAIL = 0.01
_NAMES = {
    "sd": "SD",
    "iqr": "IQR",
    "min": "minimum",
    "max": "maximum",
    "zeros": "share of zeros",
    "censored": "censored share",
}
_NAMES |= {name: name.replace("_", " ") for name in ("restricted_mean", "lower_quartile", "upper_quartile")}


def _grid(count: int, most_columns: int, width: float, height: float, **shared: Any) -> tuple[Any, list[Any], int]:
    from matplotlib.figure import Figure

    if count > _MOST_PANELS:
        raise DataError(f"{count:,} statistics are too many for one figure.", hint=f"The limit is {_MOST_PANELS}.")
    rows = math.ceil(count / most_columns)
    columns = math.ceil(count / rows)
    figure = Figure(figsize=(min(max(width * columns, 4.2), 7.2), height * rows + 0.5), layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, **shared).ravel()
    for axes in grid:
        axes.spines[["top", "right"]].set_visible(False)
    for axes in grid[count:]:
        axes.remove()
    return figure, list(grid[:count]), columns


def _finished(figure: Any, axes: Any, converged: bool | None) -> Any:
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    if converged is False:
        figure.suptitle(NOT_CONVERGED, color=ALERT, fontsize="medium")
    return figure


def check_figure(
    observed: np.ndarray,
    replicated: np.ndarray,
    labels: Mapping[str, np.ndarray],
    outcome: str,
    prob: float,
    is_prior: bool,
    converged: bool | None,
) -> Any:
    (_, statistics), *grouping = labels.items()
    count, groups = observed.shape
    source = "Prior predictive" if is_prior else "Posterior predictive"
    if not grouping:
        figure, grid, _ = _grid(count, 2 if count == 4 else 3, 3.0, 2.0)
    elif groups <= _MOST_NAMED:
        figure, grid, _ = _grid(count, 3, 3.2, 0.8 + 0.17 * groups, sharey=True)
    else:
        figure, grid, _ = _grid(count, 2, 6.0, 2.6)
    for at, (axes, statistic) in enumerate(zip(grid, statistics, strict=True)):
        name = _NAMES.get(statistic, statistic)
        name = printable(f"{name[:1].upper()}{name[1:]} {'in' if name.startswith('share of') else 'of'} {outcome}", 44)
        if grouping:
            _intervals(axes, observed[at], replicated[:, at], name, *grouping[0], prob, source)
        else:
            _histogram(axes, observed[at, 0], replicated[:, at, 0], name, source)
    return _finished(figure, grid[0], converged)


def survival_figure(
    panels: Sequence[SurvivalPanel],
    labels: Mapping[str, np.ndarray],
    outcome: str,
    prob: float,
    is_prior: bool,
    converged: bool | None,
) -> Any:
    _, *grouping = labels.items()
    width, height = (5.6, 3.1) if len(panels) == 1 else (3.6, 2.6 if len(panels) <= 3 else 2.0)
    figure, grid, columns = _grid(len(panels), 2 if len(panels) == 4 else 3, width, height, sharex=True, sharey=True)
    for at, (axes, panel) in enumerate(zip(grid, panels, strict=True)):
        panel.draw(axes, "Prior predictive" if is_prior else "Posterior predictive", prob, LIGHT, DARK)
        is_lowest = at + columns >= len(panels)
        axes.set(xlabel=printable(outcome, 30) * is_lowest, ylabel="Survival probability" * (at % columns == 0))
        axes.tick_params(labelbottom=is_lowest)
        for by, groups in grouping:
            axes.set_title(f"{printable(by, 14)} = {_label(groups[at])}", fontsize="medium")
    return _finished(figure, grid[0], converged)


def _label(label: Any) -> str:
    return printable(f"{label:.6g}" if isinstance(label, float) else str(label), 24)


def _histogram(axes: Any, observed: float, replicated: np.ndarray, name: str, source: str) -> None:
    values = replicated[np.isfinite(replicated)]
    scaled = _use_logs(axes, "x", values, observed)
    distinct = np.unique(values)
    # A share or a mean of counts lies on a lattice, and bins that hold unequal numbers of its points make a comb.
    step = np.diff(distinct).min(initial=math.inf)
    if scaled:
        forward = axes.xaxis.get_transform()
        edges = forward.inverted().transform(bin_edges(forward.transform(values), _TAIL, 30))
    elif 1 < len(distinct) < len(values) / 2 and np.allclose(places := (values - distinct[0]) / step, places.round()):
        edges = distinct[0] + step * bin_edges(places.round(), 0.002, 30)
    else:
        edges = bin_edges(values, 0.002, 30)
    axes.stairs(np.histogram(values, edges)[0], edges, fill=True, color=LIGHT, label=source)
    axes.axvline(observed, color="black", linewidth=1.5, label="Observed")
    axes.set(xlabel=name, yticks=[])
    axes.spines["left"].set_visible(False)
    if not scaled:
        axes.locator_params("x", nbins=5, integer=bool((distinct % 1 == 0).all()))


def _use_logs(axes: Any, which: str, values: np.ndarray, observed: Any) -> bool:
    """Where the replicates range over orders of magnitude, as those of a wide prior on a log scale do."""
    values, axis = values[np.isfinite(values)], getattr(axes, f"{which}axis")
    low, lower, upper, high = np.quantile(values, [_TAIL, 0.25, 0.75, 1 - _TAIL]) if values.size else np.zeros(4)
    if not high - low > 20 * (upper - lower) > 0:
        return False
    low, high = np.nanmin([low, *np.ravel(observed)]), np.nanmax([high, *np.ravel(observed)])
    width = low if low > 0 else np.quantile(np.abs(values[values != 0]), 0.1)
    scale = {"value": "log"} if low > 0 else {"value": "asinh", "linear_width": width}
    getattr(axes, f"set_{which}scale")(**scale)
    forward = axis.get_transform()
    first, last = forward.transform(np.array([low, high]))
    powers = 10.0 ** np.arange(math.floor(math.log10(width)), math.log10(max(-low, high)))
    ticks = [] if low > 0 else [0.0]
    for tick in (x for power in powers for x in (power, -power) if low <= x <= high):
        *others, own = forward.transform(np.array([*ticks, tick]))
        ticks += [tick] * all(abs(own - other) > (last - first) / 6.5 for other in others)
    # Matplotlib's own labels are mathematics, which is switched off for the sake of the user's.
    axis.set_ticks(ticks, list(map(_short, ticks)))
    axes.minorticks_off()
    ends = np.array([first, last]) + 0.04 * (last - first) * np.array([-1, 1])
    axes.set(**{f"{which}lim": forward.inverted().transform(ends)})
    return True


def _short(x: float) -> str:
    """For a power of ten, or 0."""
    if x == 0 or 1e-3 <= abs(x) < 1e5:
        return f"{x:g}".replace("-", "−")
    return (
        "−" * bool(x < 0) + "10" + str(round(math.log10(abs(x)))).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))
    )


def _intervals(
    axes: Any,
    observed: np.ndarray,
    replicated: np.ndarray,
    name: str,
    by: str,
    labels: np.ndarray,
    prob: float,
    source: str,
) -> None:
    """A few groups by name. Many are ranked by their predictions, which keeps the intervals from making a blur."""
    levels, count = [(1 - prob) / 2, 0.25, 0.5, 0.75, (1 + prob) / 2], len(labels)
    quantiles = np.full((5, count), math.nan)
    for group in np.flatnonzero(np.isfinite(replicated).any(0)):
        quantiles[:, group] = np.quantile(replicated[np.isfinite(replicated[:, group]), group], levels)
    is_named = count <= _MOST_NAMED
    shown = np.arange(count) if is_named else quantiles[2].argsort(kind="stable")
    places = np.linspace(0, count - 1, min(count, _MOST_RANKED)).round().astype(int)
    (low, lower, _, upper, high), marks = quantiles[:, shown[places]], observed[shown[places]]
    lines, width = (axes.hlines, 5.0) if is_named else (axes.vlines, min(4.0, 280 / len(places)))
    lines(places + 1, low, high, color=LIGHT, linewidth=width, label=f"{source}: {100 * prob:.10g}%")
    lines(places + 1, lower, upper, color=DARK, alpha=0.55, linewidth=width, label="50%")
    points = (marks, places + 1) if is_named else (places + 1, marks)
    axes.plot(*points, "o", color="black", markersize=4 if is_named else 2.2, label="Observed")
    _use_logs(axes, "x" if is_named else "y", replicated.ravel(), observed)
    if is_named:
        axes.set_yticks(places + 1, list(map(_label, labels)))
        axes.set(xlabel=name, ylim=(count + 0.7, 0.3), ylabel=printable(by, 30) * axes.get_subplotspec().is_first_col())
    else:
        some = f" ({len(places)} of {count:,})" * (len(places) < count)
        axes.set(ylabel=name, xlabel=f"{printable(by, 24)}, ranked by prediction{some}")
        axes.margins(x=0.01)


def sensitivity_figure(
    titles: Sequence[str],
    powers: np.ndarray,
    means: Mapping[str, np.ndarray],
    draws: np.ndarray,
    converged: bool | None,
) -> Any:
    """Each panel spans the same number of posterior standard deviations, so that their slopes compare."""
    figure, grid, columns = _grid(len(titles), 4 if len(titles) > 6 else 3, 2.4, 1.8, sharex=True)
    centres, spreads = draws.mean(0), draws.std(0)
    with np.errstate(all="ignore"):
        reach = 1.15 * np.nanmax(np.nan_to_num(np.abs(np.array([*means.values()]) - centres) / spreads), initial=0.25)
    for at, (axes, title) in enumerate(zip(grid, titles, strict=True)):
        centre, spread = centres[at], spreads[at] or 1.0
        for (name, values), colour, style in zip(means.items(), ("#d55e00", "#0072b2"), ("-", "--"), strict=True):
            axes.plot(powers, values[:, at], style, color=colour, label=f"{name.capitalize()} scaled")
        axes.axhspan(centre - spread / 10, centre + spread / 10, color="0.92", zorder=0, label="± 0.1 posterior SD")
        axes.set(xscale="log", ylim=(centre - reach * spread, centre + reach * spread))
        axes.set_xticks([powers[0], 1, powers[-1]], [f"{powers[0]:g}", "1", f"{powers[-1]:g}"])
        axes.minorticks_off()
        axes.locator_params("y", nbins=4)
        axes.ticklabel_format(axis="y", useOffset=False)
        parts = [title] if len(title) <= 72 // columns else title.replace("[", "\0[", 1).split("\0", 1)
        axes.set_title("\n".join(printable(part, 84 // columns) for part in parts), fontsize="medium")
        axes.tick_params(labelbottom=True)
        if at // columns == (len(grid) - 1) // columns:
            axes.set_xlabel("Power")
    figure.supylabel("Posterior mean", fontsize="medium")
    return _finished(figure, grid[0], converged)
