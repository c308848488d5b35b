"""A result as ArviZ's groups of labelled arrays, in plain NumPy."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import TYPE_CHECKING

import numpy as np

from quivers import ir
from quivers.data import Label
from quivers.errors import InferenceError
from quivers.ir import Axes, Axis
from quivers.model.model import Site

if TYPE_CHECKING:
    from quivers.results.result import Result

# Unless they are asked for, more log likelihoods than this are left out.
MOST_LOG_LIKELIHOODS = 20_000_000
_STATISTICS = {"log_density": "lp", "acceptance": "acceptance_rate", "num_steps": "n_steps"}
# ArviZ calls the chains and draws together `sample`.
_RESERVED = ("chain", "draw", "sample")


@dataclass(frozen=True, eq=False)
class Variable:
    """`coordinates` has the labels of each dimension, in order."""

    values: np.ndarray
    coordinates: dict[str, np.ndarray]


Group = dict[str, Variable]


def attributes(result: Result) -> dict[str, str | int]:
    return {
        "inference_library": "quivers",
        "inference_library_version": version("quivers"),
        "method": result.method,
        "converged": int(result.converged),
        "warnings": "\n".join(result.warnings),
    }


def count_log_likelihoods(result: Result) -> int:
    sites = result.binding.model.of_kind("observed")
    return result.count * sum(ir.count(site.distribution.batch_axes) for site in sites)


class Layout:
    """In xarray and NetCDF a variable cannot share a dimension's name, so one of them gains an underscore."""

    def __init__(self, result: Result) -> None:
        if not result.count:
            raise InferenceError("There are no draws: sampling stopped during warm-up.")
        self.result, self.model, self.dataset = result, result.binding.model, result.binding.dataset
        self._taken = {*_RESERVED, *self.model.named, *self.dataset.values}
        self._draws = {"chain": np.arange(result.shape[0]), "draw": np.arange(result.shape[1])}
        self._labels: dict[Axis, np.ndarray] = {}
        self._scored = {name: mask.numpy(force=True) for name, mask in result.scored().items()}

    def name(self, name: str) -> str:
        return _unlike(name, self._taken) if name in _RESERVED else name

    def groups(
        self, include: Sequence[str] | str, log_likelihood: bool | None, posterior_predictive: bool
    ) -> dict[str, Group]:
        result = self.result
        observed = {name: result.observed(name) for name in self._scored}
        groups = {
            "posterior": self._posterior([include] if isinstance(include, str) else include),
            "sample_stats": self._statistics(),
            "observed_data": self._observations(observed, {}),
            "constant_data": self._constants(),
        }
        if log_likelihood or (log_likelihood is None and count_log_likelihoods(result) <= MOST_LOG_LIKELIHOODS):
            terms = {name: values.numpy(force=True) for name, values in result.log_likelihood().items()}
            groups["log_likelihood"] = self._observations(terms, self._draws, are_values=False)
        if posterior_predictive and observed:
            prediction = result.predict(seed=result.seed)
            predicted = {name: prediction[name].numpy(force=True) for name in observed}
            groups["posterior_predictive"] = self._observations(predicted, self._draws)
        return {name: group for name, group in groups.items() if group}

    def _coordinates(self, axes: Axes) -> dict[str, np.ndarray]:
        for axis in axes:
            if axis not in self._labels:
                self._labels[axis] = _label_array(self.result._labels(axis))
        return {_unlike(str(axis), self._taken): self._labels[axis] for axis in axes}

    def _posterior(self, include: Sequence[str]) -> Group:
        indices, group = {site.name for site in self.model.of_kind("index")}, {}
        for name in dict.fromkeys([*self.result.main_names, *include]):
            values = self.result[name].numpy(force=True)
            coordinates = self._draws | self._coordinates(self.model.named[name].axes)
            group[self.name(name)] = Variable(values.astype(np.int64) if name in indices else values, coordinates)
        return group

    def _statistics(self) -> Group:
        run = self.result.run
        found = {_STATISTICS.get(name, name): values for name, values in run.statistics.items()}
        if run.step_sizes:
            found["step_size"] = np.repeat(np.array(run.step_sizes)[:, None], self.result.shape[1], 1)
        return {name: Variable(values, self._draws) for name, values in found.items()}

    def _constants(self) -> Group:
        axes = self.result.binding.instance.data_axes
        found = {key: (values, axes[key]) for key, values in self.dataset.values.items() if key not in self._scored}
        for name, values in self.result.params.items():
            found[name] = values[0].numpy(force=True), self.model.named[name].axes
        return {self.name(name): Variable(values, self._coordinates(axes)) for name, (values, axes) in found.items()}

    def _observations(
        self, arrays: dict[str, np.ndarray], leading: dict[str, np.ndarray], are_values: bool = True
    ) -> Group:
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
            group[self.name(site.name)] = Variable(values, leading | coordinates)
        return group

    def _scored_rows(self, site: Site) -> dict[str, np.ndarray]:
        """One dimension for them. It keeps its object's name unless another `observe` lies on that too."""
        rows, scored = site.distribution.batch_axes, self._scored[site.name]
        whole, own_name = self._coordinates(rows), _unlike(f"{site.name}_scored", self._taken)
        if len(rows) > 1:
            places = itertools.product(*(map(str, labels.tolist()) for labels in whole.values()))
            return {own_name: _label_array([", ".join(place) for place in itertools.compress(places, scored.flat)])}
        [(dimension, labels)] = whole.items()
        is_shared = any(rows[0] in other.value.axes for other in self.model.of_kind("observed") if other is not site)
        return {own_name if is_shared else dimension: labels[scored]}


def _unlike(name: str, taken: Collection[str]) -> str:
    while name in taken:
        name += "_"
    return name


def _label_array(labels: Sequence[Label]) -> np.ndarray:
    if isinstance(labels, range):
        return np.arange(len(labels))
    if all(isinstance(label, int) and abs(label) < 2**63 for label in labels):
        return np.array(labels, dtype=np.int64)
    return np.array(list(map(str, labels)), dtype=object)


def coordinates_of(group: Group) -> dict[str, np.ndarray]:
    return {name: labels for variable in group.values() for name, labels in variable.coordinates.items()}
