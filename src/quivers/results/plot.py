"""One figure of a result: traces, posteriors and a predictive check.

Each panel draws on the Matplotlib axes that it is given last.
"""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from quivers import ir
from quivers.data.design import INTERCEPT
from quivers.errors import InferenceError, QuiversError
from quivers.files import render
from quivers.results.draws import Draws, RunRecord
from quivers.results.predict import replicate
from quivers.results.summary import mean_direction, nearest_turn
from quivers.results.survival import SurvivalPanel, estimator_for, recorded_ends
from quivers.results.tabular import NOT_CONVERGED
from quivers.util import printable

_MOST_VARIABLES, _MOST_CHECKS, _MOST_PARTS, _FEW_COEFFICIENTS = 10, 3, 5, 3
# Replicates of the data are drawn until there are about this many values, within these bounds.
_PREDICTED_VALUES, _FEWEST_REPLICATES, _MOST_REPLICATES = 10**7, 20, 400
_WIDTH, _ROW_HEIGHT, _LINE_HEIGHT = 11.0, 1.9, 0.2
ALERT, DARK, LIGHT = "#c2352b", "#1f5f99", "#a9c8e6"
# Not red, which marks divergences.
_CHAIN_COLOURS = ("#1f77b4", "#ff9f1c", "#2ca02c", "#9467bd", "#17becf", "#8c564b")
_BINS, _MOST_POINTS, _MOST_LABELS, _MOST_ROWS = 40, 2000, 30, 150
_FEWEST_TO_BIN, _MOST_TICKS = 30, 10
_LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)

Panel = Callable[[Any], None]


def plot(result: Draws, run: RunRecord, path: str | os.PathLike[str] | None, names: Sequence[str] | str | None) -> Any:
    if not result.count:
        raise InferenceError("There are no draws to plot: sampling stopped during warm-up.")
    return render(lambda: _draw(result, run, [names] if isinstance(names, str) else names), path)


def _draw(result: Draws, run: RunRecord, names: Sequence[str] | None) -> Any:
    from matplotlib.figure import Figure

    lines = [] if result.converged else [NOT_CONVERGED]
    lines += [f"{result.model.arrow.name}: {result.description}.", *result.warnings]
    if names is None:
        names = _in_program_order(result)
        if len(names) > _MOST_VARIABLES:
            lines.append(f"{_MOST_VARIABLES} of {len(names):,} variables are shown. Choose others with `names`.")
            worst = sorted(names, key=lambda name: -_disagreement(result.columns([name])).max(initial=0))
            names = [name for name in names if name in worst[:_MOST_VARIABLES]]
    drawn = [panel for name in names for part in _parts(result, name) for panel in _posterior_panels(part, run)]
    if not run.is_mcmc:  # With no traces, panels of like height share a row.
        drawn.sort(key=lambda each: each[1])
    try:
        drawn += [(panel, 1.0) for panel in _check_panels(result)]
    except QuiversError as error:
        lines.append(f"There is no predictive check. {error.message}")
    lines = [part for line in lines for part in textwrap.wrap(printable(line, 400), 125)]
    heights = [max(height for _, height in drawn[at : at + 2]) for at in range(0, len(drawn), 2)] or [1.0]
    size = _WIDTH, _ROW_HEIGHT * sum(heights) + _LINE_HEIGHT * (len(lines) + 1)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle("\n".join(lines), x=0.01, ha="left", color="black" if result.converged else ALERT)
    grid = figure.add_gridspec(len(heights), 2, height_ratios=heights)
    for place, (panel, _) in enumerate(drawn):
        axes = figure.add_subplot(grid[divmod(place, 2)])
        axes.spines[["top", "right"]].set_visible(False)
        panel(axes)
    return figure


def _in_program_order(result: Draws) -> list[str]:
    places = {name: place for place, name in enumerate(result.main_names)}
    return sorted(result.shown_names, key=lambda name: places[str(getattr(name, "source", name))])


class _Part(NamedTuple):
    """Elements that can share a scale. `labels` tell them apart, and `elements` are their names in full."""

    name: str
    labels: list[str]
    elements: list[str]
    draws: np.ndarray


def _parts(result: Draws, name: str) -> Iterator[_Part]:
    """Coefficients have units of their own, so each one's group effects are apart from the others'."""
    draws, elements, labels = result.columns([name]), result.element_names(name), result.labels(name)
    places = np.arange(len(elements)).reshape(list(map(len, labels)))

    def part(title: str, own: Sequence[Any], at: np.ndarray) -> _Part:
        chosen = draws if len(at) == len(elements) else draws[:, :, at]
        return _Part(title, list(map(str, own)), [elements[each] for each in at], chosen)

    objects = result.binding.morphism.survey.objects
    are_coefficients = [axis in objects and bool(objects[axis].designs) for axis in result.axes(name)]
    if (
        len(labels) == 2
        and min(places.shape) <= _MOST_PARTS
        and (len(elements) > _MOST_LABELS or any(are_coefficients))
    ):
        across = are_coefficients.index(True) if sum(are_coefficients) == 1 else int(np.argmin(places.shape[::-1]) == 0)
        across = across if places.shape[across] <= _MOST_PARTS else 1 - across
        for label, at in zip(labels[across], np.moveaxis(places, across, 0), strict=True):
            yield part(f"{name}[{f'·, {label}' if across else f'{label}, ·'}]", labels[1 - across], at)
    elif are_coefficients == [True]:
        is_alone = np.array([label == INTERCEPT or len(elements) <= _FEW_COEFFICIENTS for label in labels[0]])
        yield from (part(name, [labels[0][at]], places[[at]]) for at in places[is_alone])
        if not is_alone.all():
            yield part(name, [labels[0][at] for at in places[~is_alone]], places[~is_alone])
    elif elements:
        yield part(name, result.element_labels(name), places.ravel())


def _posterior_panels(part: _Part, run: RunRecord) -> list[tuple[Panel, float]]:
    """Each with its height. Draws from an approximation get no trace, as it would look like a chain that had mixed."""
    name, labels, elements, draws = part
    shown: Panel = partial(_density, draws[:, :, 0], elements[0])
    if len(elements) > 1:
        shown = partial(_intervals, draws, name, labels)
    height = max(len(elements) / 13, 1.0) if len(elements) <= _MOST_LABELS else 1.0
    if not run.is_mcmc:
        return [(shown, height)]
    worst = int(_disagreement(draws).argmax())
    title = printable(elements[worst], 40) + ", where the chains differ most" * (len(elements) > 1)
    return [(partial(_trace, draws[:, :, worst], run.statistics.get("diverging"), title), 1.0), (shown, height)]


def _check_panels(result: Draws) -> list[Panel]:
    scored = result.scored()
    values = {name: result.observed(name) for name in scored}
    sites = result.binding.model.of_kind("observed")
    size = sum(values[site.name].size for site in sites)
    shown = [site for site in sites if scored[site.name].any()][:_MOST_CHECKS]
    if not shown:
        return []
    count = min(max(_PREDICTED_VALUES // size, _FEWEST_REPLICATES), _MOST_REPLICATES, result.count)
    prediction = replicate(result, count)
    drawn: list[Panel] = []
    for site in shown:
        given, is_scored = values[site.name], scored[site.name].numpy(force=True)
        kept = is_scored.reshape(is_scored.shape + (1,) * (given.ndim - is_scored.ndim)) & np.isfinite(given)
        places = np.flatnonzero(kept)
        replicates = prediction.columns([site.name]).reshape(prediction.count, -1)
        replicates = replicates if kept.all() else replicates[:, places]
        low, high = (ends[places] for ends in recorded_ends(result.binding, site, given))
        title, given, by_row = site.name, given.ravel()[places], replicates
        if period := prediction.period(site.name):
            # The circle is cut opposite the data, and each row's interval stays whole beside its own value.
            centre = mean_direction(given[:, None], np.array([period]))
            given, middles = nearest_turn(given, centre, period), np.median(replicates, 0)
            by_row = replicates + nearest_turn(middles, given, period) - middles
            replicates = nearest_turn(replicates, centre, period)
        family, weights = site.distribution.family, site.distribution.weights
        of_rows = ir.Array(ir.const(1.0) if weights is None or weights.free else weights, site.value.axes)
        counts = result.binding.evaluator.array(of_rows).numpy(force=True).ravel()[places]
        if (family.value_count == 2 or family.categories) and np.count_nonzero(counts) >= _FEWEST_TO_BIN:
            drawn.append(partial(_check_calibration, given, replicates, counts, title))
        else:
            drawn.append(partial(_check_by_row, places, given, by_row, title, low != high))
        if (low != high).any() and not period:
            drawn.append(partial(_check_survival, low, high, replicates, counts, site.name))
            continue
        texts = prediction.categories(site.name) if site.as_labelled is None else ()
        drawn.append(partial(_check_histogram, given, replicates, counts, title, texts))
    return drawn


def _check_survival(
    low: np.ndarray, high: np.ndarray, replicates: np.ndarray, weights: np.ndarray, name: str, axes: Any
) -> None:
    """Rows are repeated in proportion to their weights."""
    ends, count = weights.cumsum(), len(weights) * (4 if np.ptp(weights) else 1)
    rows = np.searchsorted(ends, (np.arange(count) + 0.5) * ends[-1] / count)
    panel = SurvivalPanel(estimator := estimator_for(low[rows], high[rows]))
    panel.add(estimator.replicated(replicates[:, rows], np.random.default_rng(0)))
    panel.draw(axes, "Predictions", 0.9, LIGHT, DARK)
    axes.set_title(f"{printable(name, 40)}: survival curve ({estimator.name})", loc="left")
    axes.set_xlabel("The data in black, over replicates that are censored alike")


def _disagreement(draws: np.ndarray) -> np.ndarray:
    """For each column of (chains, draws, columns): how far the halves of the chains differ, relative to its spread."""
    halves = np.stack([half.mean(0) for chain in draws for half in np.array_split(chain, min(2, len(chain)))])
    with np.errstate(all="ignore"):
        return np.nan_to_num(halves.std(0) / _thinned(draws).std(0), posinf=0.0)


def _trace(draws: np.ndarray, diverging: np.ndarray | None, title: str, axes: Any) -> None:
    steps = _evenly(draws.shape[1], _MOST_POINTS)
    axes.set_prop_cycle(color=_CHAIN_COLOURS)
    axes.plot(steps, draws[:, steps].T, linewidth=0.5, alpha=0.7)
    if diverging is not None and diverging.any():
        at = np.flatnonzero(diverging.any(0))
        axes.vlines(at, 0, 0.07, transform=axes.get_xaxis_transform(), colors=ALERT, linewidth=1)
        axes.set_title("red: diverged", loc="right", color=ALERT, fontsize=8)
    axes.margins(x=0)
    axes.locator_params("x", integer=True)
    axes.set_xlabel("Draw")
    axes.set_title(title, loc="left")


def _density(draws: np.ndarray, name: str, axes: Any) -> None:
    """The pooled draws, with each chain's outline."""
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    finite = draws[np.isfinite(draws)]
    if not finite.size:
        axes.set_title(f"{printable(name, 40)} is never finite", loc="left")
        return
    edges = bin_edges(finite, 0.001, _BINS if draws.shape[1] >= 500 else _BINS // 2)
    shares = np.array([np.histogram(chain, edges)[0] for chain in draws]) / draws.shape[1]
    axes.stairs(shares.mean(0), edges, fill=True, color=LIGHT)
    for number, chain in enumerate(shares if len(shares) > 1 else ()):
        axes.stairs(chain, edges, linewidth=0.6, color=_CHAIN_COLOURS[number % len(_CHAIN_COLOURS)])
    low, middle, high = np.quantile(finite, [0.05, 0.5, 0.95])
    # Enough figures to tell the ends of the interval apart.
    figures = 3 + int(np.log10(max(abs(middle) / (high - low), 1.0))) if high > low else 6
    low, middle, high = (f"{float(f'{value:.{figures}g}'):.15g}" for value in (low, middle, high))
    axes.set_title(f"{printable(name, 50)}: posterior", loc="left")
    axes.set_xlabel(f"Median {middle}, with 90% from {low} to {high}".replace("-", "−"))


def _intervals(draws: np.ndarray, name: str, labels: Sequence[str], axes: Any) -> None:
    """A few elements by name. Many are ranked by their medians, as their own order would give only a blur."""
    count = len(labels)
    quantiles = np.quantile(_thinned(draws[:, :, _evenly(count, 10 * _MOST_POINTS)]), _LEVELS, axis=0)
    meaning = "Medians, with 50% and 90% intervals"
    if count <= _MOST_LABELS:
        rows = np.arange(count)
        axes.hlines(rows, quantiles[0], quantiles[4], color=LIGHT, linewidth=2)
        axes.hlines(rows, quantiles[1], quantiles[3], color=DARK, linewidth=2)
        axes.plot(quantiles[2], rows, "o", color=DARK, markersize=4)
        axes.set_yticks(rows, [printable(label, 28) for label in labels], fontsize=7 if count > 8 else 9)
        axes.set_ylim(count - 0.5, -0.5)
        axes.set_xlabel(meaning)
    else:
        middles = np.nan_to_num(quantiles[2])
        # Neighbours that are alike, as in a series, keep their order.
        is_smooth = np.diff(middles).std() <= middles.std()
        order = np.arange(len(middles)) if is_smooth else np.argsort(middles)
        low, lower, middle, upper, high = quantiles[:, order[_evenly(len(order), 500)]]
        places = np.linspace(0, count - 1, len(middle))
        axes.fill_between(places, low, high, color=LIGHT, linewidth=0, step="mid")
        axes.fill_between(places, lower, upper, color=DARK, alpha=0.5, linewidth=0, step="mid")
        axes.plot(places, middle, color="black", linewidth=0.8, drawstyle="steps-mid")
        if is_smooth:
            ticks = _evenly(count, 5)
            axes.set_xticks(ticks, [printable(labels[at], 14) for at in ticks])
        axes.set_xlabel(f"{meaning}, of {count:,} elements {'in order' if is_smooth else 'by rank'}")
    axes.set_title(printable(name, 60), loc="left")


def _check_by_row(
    places: np.ndarray, given: np.ndarray, replicates: np.ndarray, title: str, is_bound: np.ndarray, axes: Any
) -> None:
    shown = _evenly(len(given), _MOST_ROWS)
    low, high = np.quantile(replicates[:, shown], [0.05, 0.95], axis=0)
    axes.vlines(places[shown], low, high, color=LIGHT, linewidth=min(6, 250 / len(shown)))
    exact, bounds, size = shown[~is_bound[shown]], shown[is_bound[shown]], 2 if len(shown) > 30 else 4
    axes.plot(places[exact], given[exact], "o", color="black", markersize=size)
    if len(bounds):
        axes.plot(places[bounds], given[bounds], "+", color="black", markersize=2 * size, mew=0.5)
        # Times that were not followed to their end have predictions far beyond the data.
        if min(low.min(), given.min()) > 0 and high.max() > 3 * given.max():
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter("{x:g}")  # The default is TeX, which is off so that names stay text.
            axes.yaxis.set_minor_formatter("")
    axes.locator_params("x", integer=True, min_n_ticks=1)
    some = f" ({len(shown)} of {len(given):,})" * (len(shown) < len(given))
    axes.set_xlabel(f"Row{some}" + ", with a cross where censored" * bool(len(bounds)))
    axes.set_title(f"{printable(title, 45)}: data, and 90% of predictions", loc="left")


def _check_calibration(given: np.ndarray, replicates: np.ndarray, weights: np.ndarray, title: str, axes: Any) -> None:
    """One category says little alone. So each of a row's is a yes or no, and those of like probability are pooled."""
    rows, categories = (
        np.flatnonzero(weights)[_evenly(int(np.count_nonzero(weights)), 5 * _MOST_POINTS)],
        np.unique(given),
    )
    categories = categories[-1:] if len(categories) == 2 else categories[_evenly(len(categories), _MOST_TICKS)]
    both = np.vstack([given[rows], replicates[:, rows]])
    answers = (both[:, :, None] == categories).reshape(len(both), -1)
    chances, weights = answers[1:].mean(0), np.repeat(weights[rows], len(categories))
    bins = np.array_split(np.argsort(chances, kind="stable"), np.clip(2 * len(chances) // _FEWEST_TO_BIN, 1, 10))
    shares = np.array([np.average(answers[:, each], 1, weights[each]) for each in bins])
    places = shares[:, 1:].mean(1)
    axes.vlines(places, *np.quantile(shares[:, 1:], [0.05, 0.95], axis=1), color=LIGHT, linewidth=6)
    axes.plot(places, shares[:, 0], "o", color="black", markersize=4)
    axes.set(xlabel="Predicted probability", ylabel="Proportion")
    axes.set_title(f"{printable(title, 45)}: data, and 90% of predictions", loc="left")


def _check_histogram(
    given: np.ndarray, replicates: np.ndarray, weights: np.ndarray, title: str, texts: Sequence[Any], axes: Any
) -> None:
    """The data's histogram against those of the replicates. A single value is marked on the histogram of its own."""
    some = replicates[:, _evenly(len(given), _MOST_POINTS)].ravel()
    ends = np.concatenate([bin_edges(given, 0.001)[[0, -1]], bin_edges(some[np.isfinite(some)], 0.02)[[0, -1]]])
    pooled = np.concatenate([given, some])
    most = _BINS if len(given) == 1 else int(np.clip(2 * len(given) ** 0.5, 5, _BINS))
    edges = bin_edges(pooled[(pooled >= ends.min()) & (pooled <= ends.max())], 0.0, most)
    counts = np.array([np.histogram(replicate, edges, weights=weights)[0] for replicate in replicates])
    if len(given) == 1:
        axes.stairs(counts.mean(0), edges, fill=True, color=LIGHT, label="Predicted")
        axes.axvline(given[0], color="black", label="Data")
    else:
        low, high = np.quantile(counts, [0.05, 0.95], axis=0)
        axes.stairs(high, edges, baseline=low, fill=True, color=LIGHT, label="90% of predictions")
        axes.stairs(np.histogram(given, edges, weights=weights)[0], edges, color="black", label="Data")
    axes.set_ylabel("Probability" if len(given) == 1 else "Count")
    if 0 < len(texts) <= _MOST_TICKS:
        axes.set_xticks(range(len(texts)), [printable(str(text), 60 // len(texts)) for text in texts])
    elif (given % 1 == 0).all():
        axes.locator_params("x", integer=True)
    axes.margins(y=0.3)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False, fontsize=8, ncols=2, loc="upper right", borderaxespad=0)
    axes.set_title(f"{printable(title, 45)}: predictive check", loc="left")


def _evenly(count: int, most: int) -> Any:
    return np.linspace(0, count - 1, min(count, most)).round().astype(int)


def _thinned(draws: np.ndarray) -> np.ndarray:
    pooled = draws.reshape(-1, draws.shape[2])
    return pooled[:: max(1, len(pooled) // 1000)]


def bin_edges(values: np.ndarray, tail: float, most: int = _BINS) -> np.ndarray:
    """Bins that leave out the far tails, and that hold equally many whole numbers if the values are whole."""
    low, high = np.quantile(values, [tail, 1 - tail], method="nearest") if values.size else (0.0, 0.0)
    if (values == values.round()).all() and max(-low, high) < 2**50:
        width = np.ceil((high - low + 1) / most)
        return low - 0.5 + width * np.arange((high - low) // width + 2)
    margin = 0.0 if high > low else max(abs(low), 1.0) / 100
    return np.linspace(low - margin, high + margin, most + 1)
