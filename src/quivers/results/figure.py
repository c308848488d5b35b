"""One figure of a result: traces, posteriors and a predictive check."""

from __future__ import annotations

import math
import os
import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from quivers.errors import InferenceError, QuiversError
from quivers.files import render
from quivers.results import panels
from quivers.results.circular import mean_direction, nearest_turn
from quivers.results.summary import NOT_CONVERGED
from quivers.util import printable

if TYPE_CHECKING:
    from quivers.results.result import Result

_MOST_VARIABLES, _MOST_CHECKS = 10, 3
# Replicates of the data are drawn until there are about this many values, within these bounds.
_PREDICTED_VALUES, _FEWEST_REPLICATES, _MOST_REPLICATES = 10**7, 20, 400
_WIDTH, _ROW_HEIGHT, _LINE_HEIGHT = 11.0, 1.9, 0.2

Panel = Callable[[Any], None]


def plot(result: Result, path: str | os.PathLike[str] | None, names: Sequence[str] | str | None) -> Any:
    if not result.count:
        raise InferenceError("There are no draws to plot: sampling stopped during warm-up.")
    return render(lambda: _draw(result, [names] if isinstance(names, str) else names), path)


def _draw(result: Result, names: Sequence[str] | None) -> Any:
    from matplotlib.figure import Figure

    lines = [] if result.converged else [NOT_CONVERGED]
    lines += [f"{result.model.arrow.name}: {result.description}.", *result.warnings]
    if names is None:
        names = result.main_names
        if len(names) > _MOST_VARIABLES:
            lines.append(f"{_MOST_VARIABLES} of {len(names):,} variables are shown. Choose others with `names`.")
            worst = sorted(names, key=lambda name: -panels.disagreement(result.columns([name])).max(initial=0))
            names = [name for name in names if name in worst[:_MOST_VARIABLES]]
    drawn = [panel for name in names for panel in _posterior_panels(result, name)]
    try:
        drawn += _check_panels(result)
    except QuiversError as error:
        lines.append(f"There is no predictive check. {error.message}")
    lines = [part for line in lines for part in textwrap.wrap(printable(line, 400), 125)]
    rows = math.ceil(len(drawn) / 2)
    figure = Figure(figsize=(_WIDTH, _ROW_HEIGHT * rows + _LINE_HEIGHT * (len(lines) + 1)), layout="constrained")
    figure.suptitle("\n".join(lines), x=0.01, ha="left", color="black" if result.converged else panels.ALERT)
    for place, panel in enumerate(drawn, 1):
        axes = figure.add_subplot(rows, 2, place)
        axes.spines[["top", "right"]].set_visible(False)
        panel(axes)
    return figure


def _posterior_panels(result: Result, name: str) -> list[Panel]:
    """Independent draws from an approximation get no trace, as it would look like a chain that had mixed."""
    draws, elements = result.columns([name]), result.element_names(name)
    if not elements:
        return []
    if len(elements) == 1:
        shown: Panel = partial(panels.density, draws[:, :, 0], elements[0])
    else:
        shown = partial(panels.intervals, draws, name, [element[len(name) + 1 : -1] for element in elements])
    if result.method != "nuts":
        return [shown]
    worst = int(panels.disagreement(draws).argmax())
    title = printable(elements[worst], 50) + ", where the chains differ most" * (len(elements) > 1)
    return [partial(panels.trace, draws[:, :, worst], result.run.statistics.get("diverging"), title), shown]


def _check_panels(result: Result) -> list[Panel]:
    scored = result.scored()
    values = {name: result.observed(name) for name in scored}
    sites = result.binding.model.of_kind("observed")
    size = sum(values[site.name].size for site in sites)
    shown = [site for site in sites if scored[site.name].any()][:_MOST_CHECKS]
    if not shown:
        return []
    count = min(max(_PREDICTED_VALUES // size, _FEWEST_REPLICATES), _MOST_REPLICATES, result.count)
    prediction = result.predict(num_samples=count, seed=result.seed)
    drawn: list[Panel] = []
    for site in shown:
        given, is_scored = values[site.name], scored[site.name].numpy(force=True)
        kept = is_scored.reshape(is_scored.shape + (1,) * (given.ndim - is_scored.ndim)) & ~np.isnan(given)
        places = np.flatnonzero(kept)
        replicates = prediction.columns([site.name]).reshape(prediction.count, -1)
        replicates = replicates if kept.all() else replicates[:, places]
        title = site.name + " (some data are only bounds)" * site.censored
        given, by_row = given.ravel()[places], replicates
        if period := prediction.period(site.name):
            # The circle is cut opposite the data, and each row's interval stays whole beside its own value.
            centre = mean_direction(given[:, None], np.array([period]))
            given, middles = nearest_turn(given, centre, period), np.median(replicates, 0)
            by_row = replicates + nearest_turn(middles, given, period) - middles
            replicates = nearest_turn(replicates, centre, period)
        drawn.append(partial(panels.check_by_row, places, given, by_row, title))
        drawn.append(partial(panels.check_histogram, given, replicates, title))
    return drawn
