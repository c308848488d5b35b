"""A result as ArviZ's groups of labelled arrays: in plain NumPy for files, and in the container that ArviZ works on."""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np

from quivers import ir
from quivers.errors import InferenceError
from quivers.ir import Axes, Axis
from quivers.model.model import Site
from quivers.model.priors import log_priors, top_level
from quivers.results.draws import Draws, RunRecord
from quivers.results.predict import prior_replicate, replicate
from quivers.results.tidy import LabelledArray, LabelledArrays, arviz_container, import_arviz, label_array, unlike

# Unless they are asked for, more log likelihoods than this are left out.
MOST_LOG_LIKELIHOODS = 20_000_000
_PRIOR_DRAWS = 1000
_STATISTICS = {"log_density": "lp", "acceptance": "acceptance_rate", "num_steps": "n_steps"}
# ArviZ calls the chains and draws together `sample`.
_RESERVED = ("chain", "draw", "sample")


def attributes(draws: Draws, run: RunRecord) -> dict[str, str | int]:
    return {
        "inference_library": "quivers",
        "inference_library_version": version("quivers"),
        "method": run.method,
        "converged": int(bool(draws.converged)),
        "warnings": "\n".join(draws.warnings),
    }


def _count_log_likelihoods(draws: Draws) -> int:
    sites = draws.binding.model.of_kind("observed")
    marked = sum(ir.count(array.axes) for array in draws.binding.model.likelihoods.values())
    return draws.count * (marked + sum(ir.count(site.distribution.batch_axes) for site in sites))


class ArvizGroups:
    """In xarray and NetCDF a variable cannot share a dimension's name, so one of them gains an underscore."""

    def __init__(self, draws: Draws, run: RunRecord) -> None:
        if not draws.count:
            raise InferenceError("There are no draws: sampling stopped during warm-up.")
        self.draws, self.run = draws, run
        self.model, self.dataset = draws.binding.model, draws.binding.dataset
        self._taken = {*_RESERVED, *self.model.named, *self.dataset.values}
        self._leading = {"chain": np.arange(draws.shape[0]), "draw": np.arange(draws.shape[1])}
        self._labels: dict[Axis, np.ndarray] = {}
        self._scored = {name: mask.numpy(force=True) for name, mask in draws.scored().items()}

    def name(self, name: str) -> str:
        """HDF5 reads a slash or a lone dot as a path."""
        storable = re.sub(r"[/\0\ud800-\udfff]|^\.$", "_", name)
        return unlike(storable, self._taken) if name in _RESERVED or storable != name else name

    def build(
        self, include: Sequence[str] | str, log_likelihood: bool | None, posterior_predictive: bool
    ) -> dict[str, LabelledArrays]:
        draws = self.draws
        observed = {name: draws.observed(name) for name in self._scored}
        groups = {
            "posterior": self._posterior([include] if isinstance(include, str) else include),
            "sample_stats": self._statistics(),
            "observed_data": self._observations(observed, {}),
            "constant_data": self._constants(),
        }
        if log_likelihood or (log_likelihood is None and 0 < _count_log_likelihoods(draws) <= MOST_LOG_LIKELIHOODS):
            terms = {name: values.numpy(force=True) for name, values in draws.log_likelihood().items()}
            groups["log_likelihood"] = self._observations(terms, self._leading, are_values=False)
            for name, array in self.model.likelihoods.items():
                coordinates = self._leading | self._coordinates(array.axes)
                groups["log_likelihood"][self.name(name)] = LabelledArray(terms[name], coordinates)
        if posterior_predictive and observed:
            prediction = replicate(draws)
            predicted = {name: prediction[name].numpy(force=True) for name in observed}
            groups["posterior_predictive"] = self._observations(predicted, self._leading)
        return {name: group for name, group in groups.items() if group}

    def priors(self) -> dict[str, LabelledArrays]:
        """Draws of the prior, in one chain; and the log densities of the top-level priors, for power scaling."""
        draws, arrays = self.draws, log_priors(self.model)
        prediction = prior_replicate(draws.binding, _PRIOR_DRAWS, draws.seed)
        leading = {"chain": np.arange(1), "draw": np.arange(_PRIOR_DRAWS)}
        groups: dict[str, LabelledArrays] = {"prior": {}, "log_prior": {}}
        for name in dict.fromkeys([*draws.main_names, *draws.latents]):
            if name in prediction.binding.model.named:  # Imputed values are not.
                coordinates = leading | self._coordinates(self.model.named[name].axes)
                groups["prior"][self.name(name)] = LabelledArray(prediction[name].numpy(force=True), coordinates)
        for name in top_level(self.model):
            values = draws.computed([arrays[name]])[0].reshape(*draws.shape, *ir.shape(arrays[name].axes))
            coordinates = self._leading | self._coordinates(arrays[name].axes)
            groups["log_prior"][self.name(name)] = LabelledArray(values.numpy(force=True), coordinates)
        predicted = {name: prediction[name].numpy(force=True) for name in self._scored}
        groups["prior_predictive"] = self._observations(predicted, leading)
        return {name: group for name, group in groups.items() if group}

    def _coordinates(self, axes: Axes) -> dict[str, np.ndarray]:
        for axis in axes:
            if axis not in self._labels:
                self._labels[axis] = label_array(self.draws.axis_labels(axis))
        return {unlike(str(axis), self._taken): self._labels[axis] for axis in axes}

    def _posterior(self, include: Sequence[str]) -> LabelledArrays:
        indices, group = {site.name for site in self.model.of_kind("index")}, {}
        for name in dict.fromkeys([*self.draws.main_names, *self.draws.latents, *include]):
            values = self.draws[name].numpy(force=True)
            coordinates = self._leading | self._coordinates(self.model.named[name].axes)
            group[self.name(name)] = LabelledArray(values.astype(np.int64) if name in indices else values, coordinates)
        return group

    def _statistics(self) -> LabelledArrays:
        found = {_STATISTICS.get(name, name): values for name, values in self.run.statistics.items()}
        if self.run.step_sizes:
            found["step_size"] = np.repeat(np.array(self.run.step_sizes)[:, None], self.draws.shape[1], 1)
        return {name: LabelledArray(values, self._leading) for name, values in found.items()}

    def _constants(self) -> LabelledArrays:
        axes = self.draws.binding.instance.data_axes
        found = {key: (values, axes[key]) for key, values in self.dataset.values.items() if key not in self._scored}
        for name, values in self.draws.params.items():
            found[name] = values[0].numpy(force=True), self.model.named[name].axes
        return {
            self.name(name): LabelledArray(values, self._coordinates(axes)) for name, (values, axes) in found.items()
        }

    def _observations(
        self, arrays: dict[str, np.ndarray], leading: dict[str, np.ndarray], are_values: bool = True
    ) -> LabelledArrays:
        """Only the rows that are scored, so that cross-validation counts no others and the groups line up."""
        group = {}
        for site in self.model.of_kind("observed"):
            values, scored, rows = arrays[site.name], self._scored[site.name], site.distribution.batch_axes
            if not scored.any():
                continue
            if scored.all():
                coordinates = self._coordinates(rows)
            else:
                values, coordinates = values[:, :, scored] if leading else values[scored], self._scored_rows(site)
            if are_values:
                coordinates |= self._coordinates(ir.without(site.value.axes, rows))
                # ArviZ draws integers as bars.
                if site.distribution.family.discrete and (np.abs(values) < 2**53).all():
                    values = values.astype(np.int64)
            group[self.name(site.name)] = LabelledArray(values, leading | coordinates)
        return group

    def _scored_rows(self, site: Site) -> dict[str, np.ndarray]:
        """One dimension for them. It keeps its object's name unless another `observe` lies on that too."""
        rows, scored = site.distribution.batch_axes, self._scored[site.name]
        whole, own_name = self._coordinates(rows), unlike(f"{self.name(site.name)}_scored", self._taken)
        if len(rows) > 1:
            places = itertools.product(*(map(str, labels.tolist()) for labels in whole.values()))
            return {own_name: label_array([", ".join(place) for place in itertools.compress(places, scored.flat)])}
        [(dimension, labels)] = whole.items()
        is_shared = any(rows[0] in other.value.axes for other in self.model.of_kind("observed") if other is not site)
        return {own_name if is_shared else dimension: labels[scored]}


def to_arviz(
    draws: Draws,
    run: RunRecord,
    include: Sequence[str] | str,
    log_likelihood: bool | None,
    predictive: bool,
    prior: bool,
) -> Any:
    import_arviz()
    export, attrs = ArvizGroups(draws, run), attributes(draws, run)
    groups = export.build(include, log_likelihood, predictive) | (export.priors() if prior else {})
    if log_likelihood is None and (count := _count_log_likelihoods(draws)) > MOST_LOG_LIKELIHOODS:
        warnings.warn(
            f"The {count:,} log likelihoods, which LOO needs, are left out as they take {8e-9 * count:.2g} GB. "
            "Pass `log_likelihood=True` to have them, or `False` to silence this.",
            stacklevel=3,
        )
    return arviz_container(groups, attrs)
