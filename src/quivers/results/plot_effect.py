"""An outcome's expected value against one predictor, with its credible band, over the data."""

from __future__ import annotations

import math
import os
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from quivers.errors import DataError
from quivers.files import check_picture, render
from quivers.ir import Array, const
from quivers.results.averages import Averages
from quivers.results.plot import ALERT
from quivers.results.predict import Predictive
from quivers.results.predictors import Predictor
from quivers.results.tabular import NOT_CONVERGED
from quivers.util import printable

# Okabe and Ito's colours, which those with any kind of colour blindness can tell apart, and marks that survive in grey.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
_MARKERS = "os^Dv<"
_POINTS_ON_CURVE, _MOST_POINTS, _BINS = 80, 3000, 10
# Noise of this share of a band's width widens it by 3%, which nobody can see.
_FEWEST_ROWS, _EXACT_POINTS, _TOLERANCE = 600, 7, 0.25
_MOST_PANELS, _MOST_LEVELS, _MOST_SERIES = 36, 60, 24
# Positive estimates that range over this factor get a logarithmic axis.
_WIDE_RANGE = 100


def plot_effect(averages: Averages, name: str, path: str | os.PathLike[str] | None) -> Any:
    check_picture(path)
    predictor = averages.predictor(name)
    return render(_EffectPlot(averages.varying(predictor), predictor).figure, path)


class _Points(NamedTuple):
    """Only shares have `areas`."""

    x: np.ndarray
    y: np.ndarray
    areas: np.ndarray | None
    is_censored: np.ndarray


class _EffectPlot:
    """Colours tell apart the categories of the outcome, or else a few groups. Other groups have a panel each."""

    def __init__(self, averages: Averages, predictor: Predictor) -> None:
        self.averages, self.predictor, distinct = averages, predictor, predictor.distinct
        groups, components = max(len(averages.group_labels), 1), max(len(averages.components), 1)
        for count, most, what in (
            (len(distinct) * predictor.is_factor, _MOST_LEVELS, f"levels of `{predictor.name}`"),
            (groups, _MOST_PANELS, "groups"),
            (components, _MOST_SERIES, f"components of `{averages.outcome}`"),
        ):
            if count > most:
                raise DataError(f"{count:,} {what} are too many for one figure.", hint=f"The limit is {most}.")
        self.x, self.weights = predictor.on(averages.axes, predictor.values()), averages.weights
        # Of two categories, the first would only mirror the second.
        self.is_binary = averages.is_binary
        self.components = range(self.is_binary, components)
        self.has_panels = groups > 1 and (len(self.components) > 1 or groups > len(_COLOURS))
        # Some of the points follow the data, which may crowd into a corner of their range.
        crowded = np.quantile(distinct, np.linspace(0, 1, _POINTS_ON_CURVE // 5), method="nearest")
        curve = np.union1d(np.linspace(distinct[0], distinct[-1], _POINTS_ON_CURVE), crowded)
        self.grid = distinct if predictor.is_factor else curve
        tail, scope = (
            (1 - averages.prob) / 2,
            str(averages.scope).replace("over", "averaged over", bool(averages.scope.averaged)),
        )
        self.captions = [printable(scope[0].upper() + scope[1:], 200)] if scope else []
        quantiles = [np.quantile(means, [tail, 0.5, 1 - tail], axis=0) for means in self._means()]
        # Of shape (groups, components, quantiles, grid).
        self.bands = np.transpose(quantiles, (2, 3, 1, 0))

    def _means(self) -> Iterator[np.ndarray]:
        """At each point of the grid. An exact Gaussian process cannot be replayed, but alone it needs no average."""
        averages, predictor, binding = self.averages, self.predictor, self.averages.binding
        # A sample of the rows is held to the averages over all at a few points, between which its shift is smooth.
        points = self.grid if predictor.is_factor else np.linspace(self.grid[0], self.grid[-1], _EXACT_POINTS)

        def compute(each: Averages, step: int = 1) -> np.ndarray:
            return np.stack([each.at(predictor, x) for x in points[::step]], 1)

        try:
            averages = averages.over_population(partial(compute, step=max(len(points) // 2, 1)), _TOLERANCE)
            sample, shifts = averages.sampled(predictor, compute, _FEWEST_ROWS, _TOLERANCE)
            sample.at(predictor, self.grid[len(self.grid) // 2])
        except DataError:
            if averages.by or predictor.is_factor or set(binding.dataset.axes) != {predictor.key, averages.outcome}:
                raise
            x = (self.grid * 86_400_000).astype("datetime64[ms]") if predictor.is_dated else self.grid
            predictive = Predictive(averages.draws.model, averages.draws, None, averages.draws.seed)
            prediction = predictive(None, {predictor.key: x})
            means = prediction.expected(averages.outcome).reshape(-1, len(x)).numpy(force=True)
            if averages.site and not averages.site.distribution.batch_axes:
                # The curve is integrated out together with the noise, so only their sum has a band.
                self.captions.append("Band: predictions of single values")
                spread = (prediction[averages.outcome].reshape(-1, len(x)).numpy(force=True) - means).std(0)
                means = means + spread * ndtri((np.arange(len(means)) + 0.5) / len(means))[:, None]
            return iter(means.T[:, :, None, None])
        if sample is averages:
            return (averages.at(predictor, x) for x in self.grid)
        shifts = np.apply_along_axis(lambda each: np.interp(self.grid, points, each), 0, shifts)
        return (sample.at(predictor, x) + shift for x, shift in zip(self.grid, shifts, strict=True))

    def figure(self) -> Any:
        from matplotlib.figure import Figure

        averages, groups = self.averages, len(self.bands)
        panels = groups if self.has_panels else 1
        columns = panels if panels <= 3 else math.ceil(math.sqrt(1.5 * panels))
        rows = math.ceil(panels / columns)
        columns = math.ceil(panels / rows)
        width = max(4.8, 0.14 * len(self.grid) * self.predictor.is_factor) if panels == 1 else 7.2
        figure = Figure(figsize=(width, 3.4 if rows == 1 else 0.5 + 7.2 * rows / columns), layout="constrained")
        grid = figure.subplots(rows, columns, sharex=True, sharey=True, squeeze=False).ravel()
        for place, axes in enumerate(grid[:panels]):
            series = [(place, at) for at in self.components]
            series = series if self.has_panels or groups == 1 else [(at, self.components[0]) for at in range(groups)]
            for number, (group, component) in enumerate(series):
                self._series(axes, group, component, number, len(series))
            self._label(axes, place, columns)
            axes.tick_params(labelbottom=place + columns >= panels)
        for axes in grid[panels:]:
            axes.remove()
        self._scale(grid[0])
        event = f" = {averages.components[1]}" if self.is_binary else ""
        texts = printable(self.predictor.name, 60), printable(averages.quantity.removeprefix("expected ") + event, 60)
        y_label = texts[1] if texts[1] == averages.outcome else texts[1][0].upper() + texts[1][1:]
        if panels == 1:
            grid[0].set(xlabel=texts[0], ylabel=y_label)
        else:
            figure.supxlabel(texts[0], fontsize="medium")
            figure.supylabel(y_label, fontsize="medium")
        has_components = len(self.components) > 1
        labels = averages.components if has_components else () if self.has_panels else averages.group_labels
        if len(labels) > 1:
            title = averages.by.name if averages.by and not has_components else averages.outcome
            handles = [line for line in grid[0].lines if line.get_gid() == "estimate"]
            names = [printable(str(label), 30) for label in labels]
            figure.legend(handles, names, title=printable(title, 30), loc="outside right center", frameon=False)
        caption = textwrap.fill(";  ".join(dict.fromkeys(self.captions)), int(12 * width))
        if caption and not self.has_panels:
            grid[0].set_title(caption, loc="right", fontsize="small")
        if averages.result.converged is False:
            figure.suptitle(NOT_CONVERGED, color=ALERT, fontsize="medium")
        elif caption and self.has_panels:
            figure.suptitle(caption, x=0.99, ha="right", fontsize="small")
        return figure

    def _scale(self, axes: Any) -> None:
        """It is shared by all panels."""
        middles, lowest = self.bands[:, :, 1], min(each.dataLim.y0 for each in axes.figure.axes)
        is_share = self.averages.quantity.startswith(("probability of ", "proportion of "))
        if not is_share and lowest > 0 and middles.max() > _WIDE_RANGE * middles.min():
            axes.set_yscale("log")
            # Matplotlib's own labels are mathematics, which is switched off for the sake of the user's.
            axes.yaxis.set_major_formatter("{x:g}")
            axes.minorticks_off()

    def _label(self, axes: Any, place: int, columns: int) -> None:
        from matplotlib.dates import AutoDateLocator, ConciseDateFormatter

        predictor, by = self.predictor, self.averages.by
        axes.spines[["top", "right"]].set_visible(False)
        if by and self.has_panels:
            # Titles have the width of a panel. Long labels speak for themselves, without their column's name.
            labels, width = list(map(str, self.averages.group_labels)), 84 // columns
            prefix = f"{by.name} = " * (len(by.name) + 3 + max(map(len, labels)) <= width)
            axes.set_title(textwrap.fill(printable(prefix + labels[place], 2 * width - 4), width), fontsize="medium")
        if predictor.is_factor:
            labels = [printable(str(predictor.label(value)), 24) for value in self.grid]
            is_crowded = len(labels) * (max(map(len, labels)) + 1) > 66 * axes.get_position().width
            turned = {
                "rotation": 45 if len(labels) < 16 else 90,
                "ha": "right",
                "va": "center",
                "rotation_mode": "anchor",
            }
            axes.set_xticks(range(len(labels)), labels, **(turned if is_crowded else {}))
            axes.set_xlim(-0.6, len(labels) - 0.4)
        elif predictor.is_dated:
            axes.xaxis.set_major_locator(locator := AutoDateLocator(minticks=3, maxticks=7))
            axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))
        elif (predictor.distinct % 1 == 0).all():
            axes.locator_params("x", integer=True)

    def _series(self, axes: Any, group: int, component: int, number: int, count: int) -> None:
        from matplotlib import colormaps

        colour = _COLOURS[number] if count <= len(_COLOURS) else colormaps["viridis"](number / count)
        marker, (low, middle, high) = _MARKERS[number % len(_MARKERS)], self.bands[group, component]
        x, y, sizes, is_bound = self._data(group, component)
        style = {"color": colour, "gid": "estimate", "zorder": 3}
        if self.predictor.is_factor:
            room = 0.8 / max(count, 1.5)
            places = np.arange(len(self.grid)) + room * (number - (count - 1) / 2)
            # Shares stand beside their estimates, and single values are spread about them.
            spread = np.random.default_rng(0).uniform(-0.3, 0.3, len(x)) if sizes is None else -0.35
            x = places[np.searchsorted(self.grid, x)] + room * spread
            axes.vlines(places, low, high, color=colour, linewidth=1.8, zorder=3)
            axes.plot(places, middle, marker, markersize=5, **style)
        else:
            axes.fill_between(self.grid, low, high, color=colour, alpha=0.2, linewidth=0, zorder=2)
            axes.plot(self.grid, middle, linewidth=1.6, **style)
            if sizes is None and self.averages.parts_rows and len(self.predictor.distinct) <= _BINS:
                # At a few doses or visits, the groups' values would hide each other.
                step = min(np.ptp(self.grid) / 70, np.diff(self.predictor.distinct).min(initial=np.inf) / (2 * count))
                x = x + step * (number - (count - 1) / 2)
        is_shared = self.averages.by and not (self.averages.parts_rows or len(self.components) > 1)
        if is_shared and number:
            return
        shade = "0.3" if is_shared or count == 1 else colour
        if sizes is None:
            alpha = float(np.clip(6 / math.sqrt(len(x) * count + 1), 0.12, 0.55))
            axes.scatter(x[~is_bound], y[~is_bound], 10, marker=marker, color=shade, alpha=alpha, linewidths=0)
            if is_bound.any():
                axes.scatter(x[is_bound], y[is_bound], 14, marker="+", color=shade, alpha=alpha, linewidths=0.7)
                self.captions.append("+ censored")
        else:
            axes.scatter(x, y, sizes, marker=marker, facecolors="none", edgecolors=shade, linewidths=0.8, zorder=1)

    def _data(self, group: int, component: int) -> _Points:
        """The rows, or for yes and no and other categories their shares in bins of the predictor."""
        averages, site = self.averages, self.averages.site
        if site is None:
            return _Points(np.empty(0), np.empty(0), None, np.empty(0, bool))
        family, y = site.distribution.family, averages.binding.dataset.values[site.name].reshape(len(self.x), -1)
        y = y[:, 0] == component if family.categories else y[:, component]
        y = y if averages.trials is None else y / np.maximum(averages.trials, 1)
        is_own = (averages.groups == group) | (not averages.parts_rows)
        for held, value in averages.held.items():  # Counts at another exposure say nothing of this curve.
            with suppress(DataError):
                is_own = is_own & np.isclose(held.on(averages.axes, held.values()), value, rtol=1e-9)
        rows = np.flatnonzero((self.weights > 0) & np.isfinite(self.x) & is_own)
        if not (family.categories or family.value_count == 2):
            rows = rows if len(rows) <= _MOST_POINTS else np.random.default_rng(0).choice(rows, _MOST_POINTS, False)
            flags = Array(sum(site.censoring.values(), const(0.0)), site.value.axes)
            is_bound = averages.binding.evaluator.array(flags).numpy(force=True).reshape(len(self.x), -1)[:, 0] != 0
            return _Points(self.x[rows], y[rows], None, is_bound[rows])
        x, weights = self.x[rows], self.weights[rows]
        bins = np.unique(x, return_inverse=True)[1]
        if not self.predictor.is_factor and bins.max(initial=0) >= _BINS:
            count = int(np.clip(len(x) // (12 * len(self.components)), 2, _BINS))
            edges = np.quantile(x, np.linspace(0, 1, count + 1)[1:-1])
            bins = np.unique(np.searchsorted(edges, x), return_inverse=True)[1]
        totals = np.bincount(bins, weights)
        places = np.unique(x) if self.predictor.is_factor else np.bincount(bins, weights * x) / totals
        shares, areas = np.bincount(bins, weights * y[rows]) / totals, 6 + 18 * totals / totals.max(initial=1)
        return _Points(places, shares, areas, np.zeros(len(places), bool))
