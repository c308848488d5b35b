"""How much a posterior answers to its priors and its likelihood, by power scaling (Kallioinen et al., 2023)."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.special import xlogy

from quivers import ir
from quivers.comparison.figures import sensitivity_figure
from quivers.comparison.observations import require_result
from quivers.comparison.refitting import exact
from quivers.errors import InferenceError
from quivers.files import render
from quivers.ir import Array
from quivers.model.passes import MARGINAL
from quivers.model.priors import log_priors, top_level
from quivers.results.importance import highest_k, smoothed
from quivers.results.result import Result
from quivers.results.tabular import Table

# The power that the derivative is taken at, and the size from which it counts.
_POWER, THRESHOLD = 1.01, 0.05
_PLOTTED_POWERS = np.geomspace(0.8, 1.25, 9)
_MOST_PANELS = 12


class Sensitivity(Table):
    """For each element: its sensitivity to the `prior` and to the `likelihood`, and a `diagnosis`."""

    def __init__(
        self, result: Result, names: Sequence[str], components: dict[str, np.ndarray], notes: list[str]
    ) -> None:
        self._result, self._names, self._components = result, names, components
        weights, warnings = {}, list(result.warnings)
        for name, values in components.items():
            weights[name], k = _powered(values, np.array([1 / _POWER, _POWER]))
            if k.max() > highest_k(result.count):
                warnings.append(f"Scaling the {name} gives unreliable weights: Pareto k is {k.max():.2f}.")
        parts: dict[str, list[np.ndarray]] = {name: [] for name in components}
        for block in result.blocks(names):
            draws = block.reshape(result.count, -1)
            order = draws.argsort(0)
            gaps = np.diff(np.take_along_axis(draws, order, 0), axis=0)
            for name, own in weights.items():
                parts[name].append(np.mean([_distance(gaps, each[order]) for each in own.T], 0) / math.log2(_POWER))
        prior, likelihood = (np.concatenate(each) for each in parts.values())
        diagnosis = np.where(likelihood >= THRESHOLD, "prior-data conflict", "strong prior or weak likelihood")
        super().__init__(
            {"variable": [element for name in names for element in result.element_names(name)]},
            {"prior": prior, "likelihood": likelihood, "diagnosis": np.where(prior >= THRESHOLD, diagnosis, "-")},
            formats={"prior": ".3f", "likelihood": ".3f"},
            converged=result.converged and not warnings,
            notes=notes,
            warnings=warnings,
        )

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """Each posterior mean against the power, for the elements that are most sensitive to the priors."""
        result, elements = self._result, list(self)
        shown = np.sort(np.argsort(-self.columns["prior"], kind="stable")[:_MOST_PANELS])
        columns, start = [], 0
        for block in result.blocks(self._names):
            own = shown[(shown >= start) & (shown < start + block.shape[2])]
            columns.append(block.reshape(result.count, -1)[:, own - start])
            start += block.shape[2]
        draws, means = np.hstack(columns), {}
        for name, values in self._components.items():
            weights, k = _powered(values, _PLOTTED_POWERS)
            means[name] = np.where(k[:, None] > highest_k(result.count), math.nan, weights.T @ draws)
        titles = [elements[each] for each in shown]
        return render(lambda: sensitivity_figure(titles, _PLOTTED_POWERS, means, draws, self.converged), path)


def prior_sensitivity(
    result: Result, names: Sequence[str] | str | None = None, *, priors: Sequence[str] | str | None = None
) -> Sensitivity:
    """Of the `names`, by default all but the effects of groups and rows.

    It scales the priors of the latents in `priors`. By default those are at the top of their hierarchies, since the
    lower levels are part of the model's structure.
    """
    require_result(result, "Power scaling")
    model = result.binding.model
    arrays, top = log_priors(model), top_level(model)
    priors = top if priors is None else [priors] if isinstance(priors, str) else list(priors)
    for name in (name for name in priors if name not in arrays):
        raise InferenceError(f"`{name}` is no latent with a prior to scale.", hint=f"Those are {', '.join(arrays)}.")
    if not priors:
        raise InferenceError("There is no prior to scale.", hint="Name some latents with `priors`.")
    result, notes = exact(result, 0, 600.0)
    if names is None:
        many = {*result.binding.dataset.indexes.values()}
        many |= {axis.name for site in model.of_kind("observed") for axis in site.distribution.batch_axes}
        names = [name for name in result.shown_names if name in top or many.isdisjoint(result.axes(name))]
    names = [names] if isinstance(names, str) else list(names) or result.shown_names
    # With the indices summed out, all that is not a latent's prior is the likelihood.
    latents = {site.name for site in model.latents}
    scores = [term.array for term in model.scores if term.array not in model.likelihoods.values()]
    terms = (term for term in result.binding.target(MARGINAL).terms if term.site not in latents)
    totals = {
        "prior": sum((ir.total(arrays[name].node, arrays[name].axes) for name in priors), ir.const(0.0)),
        "likelihood": sum((term.total for term in terms if term.array not in scores), ir.const(0.0)),
    }
    values = result.computed([Array(node, ()) for node in totals.values()])
    components = {name: each.numpy(force=True) for name, each in zip(totals, values, strict=True)}
    return Sensitivity(result, names, components, [*notes, f"Scaled the priors of {', '.join(priors)}."])


def _powered(log_densities: np.ndarray, powers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weights of the draws for each power, and their Pareto k."""
    weights, k = smoothed(np.outer(log_densities, powers - 1))
    return np.exp(weights), k


def _distance(gaps: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """The cumulative Jensen-Shannon distance that weights move sorted draws by: the larger, from above or below."""
    plain, weighted = np.arange(1, len(weights))[:, None] / len(weights), weights.cumsum(0)[:-1].clip(0, 1)
    squares = []
    for p, q in (plain, weighted), (1 - plain, 1 - weighted):
        divergence = (xlogy(p, 2 * p / (p + q)) + xlogy(q, 2 * q / (p + q))) / math.log(2)
        with np.errstate(invalid="ignore"):
            squares.append(np.nan_to_num((gaps * divergence).sum(0) / (gaps * (p + q)).sum(0)))
    return np.sqrt(np.max(squares, 0).clip(0))
