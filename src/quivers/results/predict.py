"""Data simulated from the prior, or from a posterior on the training rows or on new ones.

`Predictive` lays the new data beside the training data. Its `Prediction` is simulated a few draws at a time, and keeps
only the values that are asked for.
"""

from __future__ import annotations

import copy
import math
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.backends.torch_rules import lay_out
from quivers.data import Label, read_data
from quivers.data.containers import keys_of, match_keys
from quivers.data.dataset import names_read, object_of
from quivers.data.labels import recoded
from quivers.data.new_rows import PredictionData, Training, prediction_data
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import ConvergenceWarning, DataError, InferenceError, nearest
from quivers.ir import Array, Axis, graph
from quivers.model.dependence import column_objects, roots_of, row_objects, rows_remembered
from quivers.model.limits import check_draws
from quivers.model.model import Held
from quivers.model.pointwise import pointwise
from quivers.morphism import Binding, Morphism
from quivers.morphism.arguments import Inputs
from quivers.morphism.held_reductions import HeldBinding, bind_with_held, group_totals, held_reductions
from quivers.morphism.simulate import Known, Simulation, given_known, simulate
from quivers.results.conditioning import Conditioning, Knowledge, carried_in
from quivers.results.draws import Draws
from quivers.results.expectations import Integrals, expectation, main_outcome
from quivers.results.growth import Growth
from quivers.results.population import Population, index_keys, relocated, with_stand_ins
from quivers.results.ranges import cut_off
from quivers.results.summary import PROB
from quivers.results.tables import Predicted, predictors_of, summary_table
from quivers.results.tabular import Table
from quivers.results.tidy import Columns, LabelledArray, arviz_container, label_array, unlike
from quivers.torch_state import seed_or_default, seeded
from quivers.util import require_count

# Small enough for the cache. A recurrence pays for each row of each chunk, so its chunks are larger.
_CHUNK_ELEMENTS, _STEPPED_CHUNK_ELEMENTS = 2**20, 2**24
# Of more values than this, a prediction keeps only those that are asked for whole.
_MOST_HELD = 2**28
_MOST_CUT_OFF = 0.01
_DEFAULT_SAMPLES = 1000


@runtime_checkable
class FittedGuide(Protocol):
    """What prediction needs of a variational guide."""

    def sample(self, num_samples: int) -> Draws: ...

    def parameters(self) -> Iterator[Tensor]: ...


class Predictive:
    """`posterior` is a result, any other draws, or a fitted guide. Without one, the latents come from their priors.

    By default there is one prediction for each posterior draw, and 1,000 from a prior or a guide.
    """

    def __init__(
        self,
        model: ModelLike,
        posterior: Draws | FittedGuide | None = None,
        num_samples: int | None = None,
        seed: int | None = None,
    ) -> None:
        if num_samples is not None:
            require_count("num_samples", num_samples, 1)
        if not (posterior is None or isinstance(posterior, Draws | FittedGuide)):
            raise InferenceError(f"The posterior must be a result or a guide, not a {type(posterior).__name__}.")
        self.model, self.posterior, self.num_samples, self.seed = as_morphism(model), posterior, num_samples, seed

    def __call__(
        self,
        x: Any = None,
        data: Any = None,
        *,
        steps: int | None = None,
        along: str | Sequence[str] | None = None,
        replay: bool = False,
        without: Sequence[str] | str = (),
        expected: bool = False,
    ) -> Prediction:
        """Without data it replicates the training rows. A row whose label was fitted is that row; any other is new.

        `steps` is the number of new rows, where no column gives it. `along` names their object, where the default,
        the axis of a recurrence or else the first of each `observe`, is not the one. With `replay`, the data are
        changes to the training rows. `without` names index columns whose group effects are left out. With `expected`,
        the prediction holds the outcomes' expected values in place of their draws.
        """
        if steps is not None:
            require_count("steps", steps, 1)
        if steps and replay:
            raise InferenceError("`replay` runs the training rows, so it cannot go with `steps`.")
        seed, data = seed_or_default(self.seed), read_data(data)
        if self.posterior is None:
            return self._from_prior(x, data, bool(steps or along or replay or len(without)), seed, expected)
        draws = self._draws(self.posterior, seed)
        training = draws.binding
        inputs = Inputs(self.model.arrow, x, data) if x is not None else None
        if inputs and inputs.batches:
            raise DataError("`x` is a batch, but prediction takes one input at a time.")
        rows = _rows(training, along)
        if steps and not rows:
            raise DataError("The program has no rows to add `steps` to.", hint='Name their object: `along="Step"`.')
        data = inputs.data if inputs else data
        keys = index_keys(training, without)
        data, stand_ins = (data, set()) if replay else with_stand_ins(training, keys, data)
        basis = _basis(training, rows, data, keys)
        extension = prediction_data(basis, data, steps, replay)
        _refuse_other_axis(basis, extension)
        prediction = _predict(draws, basis, extension, data, seed, keys, expected)
        prediction.left_out |= stand_ins
        unnamed = {training.dataset.indexes[key] for key in stand_ins}
        prediction.new_groups = {name: new for name, new in extension.unseen.items() if name not in unnamed}
        if isinstance(self.posterior, Draws):
            prediction.converged, prediction.warnings = self.posterior.converged, self.posterior.warnings
        for message in prediction.narrow_ranges():
            prediction.converged, prediction.warnings = False, [*prediction.warnings, message]
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return prediction

    def _draws(self, draws: Draws | FittedGuide, seed: int) -> Draws:
        if not isinstance(draws, Draws):
            with seeded(seed + 1, next(draws.parameters()).device):
                draws = draws.sample(self.num_samples or _DEFAULT_SAMPLES)
        fitted = draws.model
        if fitted is not self.model and _sites(fitted) != _sites(self.model):
            raise InferenceError("The posterior is of another model.", hint="Use `result.predict(data)`.")
        if not draws.count:
            raise InferenceError("There are no draws to predict from: sampling stopped during warm-up.")
        if self.num_samples in (None, draws.count):
            return draws
        return draws.take(np.arange(self.num_samples) * draws.count // self.num_samples)

    def _from_prior(self, x: Any, data: Any, has_options: bool, seed: int, expected: bool) -> Prediction:
        if has_options:
            message = "`steps`, `along`, `replay` and `without` need a posterior to go on from."
            raise InferenceError(message, hint="Give the object a size.")
        needs = list(self.model.survey.needs.values())
        observed = names_read([need for need in needs if need.observed])
        has_values = len(match_keys(observed, keys_of(data))) == len(observed)
        binding = self.model.bind(x, data, simulating=True)
        reads_observed = any(each.value.node.free & {*observed} for each in binding.model.reductions)
        held_binding = HeldBinding(binding, {})
        training = self.model.trained_on  # Its parameters were learnt beside these summaries, such as `mean(x)`.
        if training is None and has_values and reads_observed:  # A prior may be scaled by the data, as in `sd(y)`.
            training = self.model.bind(x, data)
        if training is not None:
            held = [each for each in held_reductions(training, _rows(training, None), (), False) if each.is_data]
            # One for each group counts only if these are the same groups.
            old, new = training.dataset, binding.dataset
            same = {name for name, size in old.sizes.items() if size == new.sizes.get(name)}
            same = {name for name in same if old.coordinates.get(name) == new.coordinates.get(name)}
            held = [each for each in held if all(object_of(axis) in same for axis in each.axes)]
            held_binding = bind_with_held(training, binding.dataset, held, data)
        values = binding.dataset.values
        given = {need.name: ~np.isnan(values[need.name]) for need in needs if need.observed and need.name in values}
        extension = PredictionData(binding.dataset, given=given)
        return Prediction(held_binding, extension, None, (1, self.num_samples or _DEFAULT_SAMPLES), seed, (), expected)


def replicate(draws: Draws, num_samples: int | None = None) -> Prediction:
    """The posterior predictive on the training rows, decided by the draws' own seed."""
    return Predictive(draws.model, draws, num_samples, draws.seed)()


def prior_replicate(training: Binding, num_samples: int, seed: int) -> Prediction:
    """The prior predictive on the training rows. Summaries of the data, such as `sd(y)`, keep their values."""
    held = [each for each in held_reductions(training, _rows(training, None), (), False) if each.is_data]
    held_binding = bind_with_held(training, training.dataset, held, None)
    given = {site.name: ~np.isnan(training.dataset.values[site.name]) for site in training.model.of_kind("observed")}
    return Prediction(held_binding, PredictionData(training.dataset, given=given), None, (1, num_samples), seed)


def counterfactual(
    draws: Draws, changes: Mapping[str, np.ndarray], without: Collection[str], kept: np.ndarray | None = None
) -> Prediction:
    """Expected values of the training rows, where some keys of their dataset have other values.

    All have one seed, so that any differences are due to the changes. `kept` are the positions of some `lone_rows`.
    """
    training = draws.binding
    basis = _basis(training, _rows(training, None), None, without)
    extension = prediction_data(basis, None, None, replay=True)
    dataset = extension.dataset
    dataset.values |= changes
    extension.changed |= changes.keys()
    extension.given |= {key: ~np.isnan(x) for key, x in changes.items() if training.morphism.survey.needs[key].observed}
    moved = {}
    if any(node.op == "data" and node.attr in changes for node in graph.walk(_priors(training))):
        held = [each for each in _held(training, basis, extension, without) if each.is_data]
        moved = relocated(draws, bind_with_held(training, dataset, held, None).binding, changes.keys())
        draws = Draws(training, draws.shape, draws.latents | moved, draws.params, draws.seed)
    if kept is not None:
        [name] = basis.rows
        for arrays in dataset.values, extension.given:
            arrays |= {
                key: x.take(kept, dataset.axes[key].index(name))
                for key, x in arrays.items()
                if name in dataset.axes[key]
            }
        extension.sources[name], dataset.sizes[name] = kept, len(kept)
        for labels in dataset.coordinates, dataset.identities:
            labels.pop(name, None)
    return _predict(draws, basis, extension, None, draws.seed, without, True, moved.keys())


def _priors(binding: Binding) -> list[ir.Node]:
    return [node for site in binding.model.latents for node in site.distribution.inputs]


def lone_rows(training: Binding) -> str | None:
    """The object of the rows, if there is one, and each row can be predicted without the others."""
    basis = _basis(training, _rows(training, None), None, ())
    is_alone = len(basis.rows) == 1 and not (any(basis.rows.values()) or basis.rows.keys() & {*basis.joint})
    totals = group_totals(training, held_reductions(training, basis.rows, (), False), _indexed(training))
    return next(iter(basis.rows)) if is_alone and not totals else None


def _predict(
    draws: Draws,
    basis: Training,
    extension: PredictionData,
    data: Any,
    seed: int,
    without: Collection[str],
    expected: bool,
    moved: Collection[str] = (),
) -> Prediction:
    held = _held(draws.binding, basis, extension, without)
    held_binding = bind_with_held(draws.binding, extension.dataset, held, data)
    prediction = Prediction(held_binding, extension, draws, draws.shape, seed, without, expected, moved)
    prediction.check_against(draws, held)
    return prediction


def _held(training: Binding, basis: Training, extension: PredictionData, without: Collection[str]) -> list[Held]:
    """The reductions that keep their training values."""
    # A forecast holds only the last training rows, so it has no total of its own.
    in_full = any(basis.rows[name] and extension.sources[name].min() < 0 for name in extension.rows)
    held = held_reductions(training, list(basis.rows), extension.unseen, in_full)
    if extension.is_replay:  # All of each group's rows are there, so its total follows the changes.
        totals = group_totals(training, held, {*_indexed(training), *basis.columns})
        held = [each for each in held if extension.changed.isdisjoint(totals.get(each, ()))]
    # The mean of some effects is left out with them.
    groups, reductions = {training.dataset.indexes[key] for key in without}, training.model.reductions
    held = [each for each in held if each.is_data or groups.isdisjoint(reductions[each.number].over)]
    # A predictor of the groups that changes is still centred and scaled as it was in training.
    changed = {axis for key in extension.changed for axis in training.dataset.axes[key]} & _indexed(training)
    summaries = held_reductions(training, (), changed, False)
    return held + [each for each in summaries if each.is_data and not each.axes and each not in held]


def _sites(model: Morphism) -> list[tuple[str, str]]:
    return [(site.name, site.span.text) for site in model.outline.sites]


def _rows(training: Binding, along: str | Sequence[str] | None) -> list[str]:
    if along is None:
        return row_objects(training.model, _indexed(training))
    names = [along] if isinstance(along, str) else list(along)
    for name in names:
        if name not in training.dataset.sizes:
            raise DataError(f"The program has no object `{name}`.", hint=nearest(name, training.dataset.sizes))
    return names


def _indexed(training: Binding) -> set[str]:
    return set(training.dataset.indexes.values())


def _basis(training: Binding, rows: Sequence[str], data: Any, without: Collection[str]) -> Training:
    model, dataset, survey = training.model, training.dataset, training.morphism.survey
    needs = list(survey.needs.values())
    is_scored = bool(match_keys(names_read([need for need in needs if need.observed]), keys_of(data)))
    remembered = {name: rows_remembered(model, name, dataset.sizes[name], is_scored) for name in rows}
    read = {node.attr for node in graph.walk(roots_of(model)) if node.op == "data"}
    # Such as flags of censoring.
    optional = {need.name for need in needs if need.name not in read and not need.observed} | {*without}
    columns = column_objects(model, _indexed(training), rows)
    events = (ir.without(site.value.axes, site.distribution.batch_axes) for site in model.of_kind("observed"))
    joint = {axis.name for event in events for axis in event}
    return Training(dataset, needs, survey.objects, remembered, columns, joint, carried_in(training), optional)


def _refuse_other_axis(basis: Training, extension: PredictionData) -> None:
    """Other values along an outcome's second axis, where its elements depend on each other, may mean new elements."""
    if extension.is_replay or (extension.rows and extension.rows.isdisjoint(basis.joint)):
        return
    others = {*basis.columns, *basis.joint} - {*basis.rows}
    for need in (need for need in basis.needs if need.name in extension.changed and not need.observed):
        for name in (name for name in basis.objects_of(need) if name in others and (need.name, name) in basis.carried):
            raise DataError(
                f"The new data give other values of `{need.name}` along `{name}`, which does not hold the rows.",
                need.span,
                f'For new elements of `{name}`, pass `along="{name}"`. To change the fitted ones, pass `replay=True`.',
            )


class Prediction(Predicted, Mapping[str, Tensor]):
    """`prediction[name]` is any site or `let`, all of one and the same simulation. It iterates over the observed.

    `new_groups` holds, by object, the labels that the training data lack. Their latents come from their priors.
    """

    def __init__(
        self,
        held_binding: HeldBinding,
        extension: PredictionData,
        draws: Draws | None,
        shape: tuple[int, int],
        seed: int,
        without: Collection[str] = (),
        expected: bool = False,
        moved: Collection[str] = (),
    ) -> None:
        self.binding, self.shape, self.seed = held_binding.binding, shape, seed
        self.new_groups, self.left_out = extension.unseen, {*extension.left_out}
        self.holds_expectations = expected
        self._integrals: Integrals = {}
        self._population = Population(self.binding.model, without)
        self._expectations: dict[str, Array] = {}
        self._extension, model = extension, self._population.model
        self._given = {name: value.detach().clone() for name, value in self.binding.params().items()}
        self._is_prior = draws is None
        self._growth, self._moved = Growth({}), set[str]()
        if draws is not None:
            self._learn_from(draws, held_binding)
        self._conditioning = Conditioning(self.binding, extension, draws, moved)
        self._outcomes = {site.name: site for site in model.of_kind("observed")}
        self.observed = list(self._outcomes)
        if expected:  # An outcome is drawn only if something reads it.
            read = frozenset().union(*(node.free for node in roots_of(model)))
            model = replace(model, sites=[site for site in model.sites if site.kind != "observed" or site.name in read])
        self._simulation = Simulation(model, self.binding.evaluator)
        is_lazy = expected or self.count * sum(map(self._size, self.observed)) > _MOST_HELD
        self._values = {} if is_lazy else self._predicted({name: self._array(name) for name in self.observed})

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._values:
            is_expected = self.holds_expectations and name in self.observed
            self._values |= self._predicted({name: self._expectation(name) if is_expected else self._array(name)})
        return self._values[name]

    def stretches(self, name: str) -> Iterator[Prediction]:
        """This prediction, cut along a value's first axis into parts that fit in memory. Each is simulated afresh."""
        axes, count = self._array(name).axes, math.ceil(self.count * self._size(name) / _MOST_HELD)
        if name in self._values or count < 2 or [axis.name for axis in axes].count(axes[0].name) > 1:
            yield self
            return
        rows, labels, extension = axes[0].name, self.axis_labels(axes[0]), self._extension
        places, step = extension.shown.get(rows, np.arange(len(labels))), math.ceil(len(labels) / count)
        for start in range(0, len(labels), step):
            part, own = copy.copy(self), slice(start, start + step)
            shown, named = {rows: places[own]}, {rows: tuple(labels[own])}
            part._extension = replace(
                extension, shown=extension.shown | shown, shown_labels=extension.shown_labels | named
            )
            part._values = {}
            yield part
            part._values = {}  # The caller may still hold the part while the next is made.

    def blocks(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        if self.count * sum(map(self._size, names)) <= _MOST_HELD:
            return super().blocks(names)
        parts = ((name, part) for name in names for part in self.stretches(name))
        return (block.copy() for name, part in parts for block in Predicted.blocks(part, [name]))

    def _first_columns(self, name: str, most: int) -> np.ndarray:
        first = next(self.stretches(name))
        first = first if first._size(name) >= most else self
        return first._summary_columns([name])[:, :, :most]

    def expected(self, name: str | None = None) -> Tensor:
        """An outcome's mean in each draw, of shape (chains, draws, *axes). By default it is of the only outcome.

        For an ordinal or categorical outcome it is the probabilities of the categories, along one more axis.
        """
        name = main_outcome(self.binding.model) if name is None else name
        if self.holds_expectations or name not in self.observed:
            return self[name]
        return self._predicted({name: self._expectation(name)})[name]

    def expected_chunks(self, name: str) -> Iterator[Tensor]:
        """The same for a replay, a few draws at a time."""
        array = self._expectation(name) if name in self.observed else self._array(name)
        return (chunk[name] for _, chunk in self._chunks({name: array}, self._conditioning.known(Knowledge.REPLICATE)))

    def _expectation(self, name: str) -> Array:
        if name not in self._expectations:
            model = self._population.model
            rows = row_objects(model, _indexed(self.binding)) if self._is_prior else self._extension.replaceable
            self._expectations[name] = expectation(model, self._outcomes[name], rows, self._integrals)
        return self._expectations[name]

    def _array(self, name: str) -> Array:
        super()._array(name)
        return self._population.model.named[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.observed)

    def __len__(self) -> int:
        return len(self.observed)

    @property
    def coordinates(self) -> dict[str, tuple[Label, ...]]:
        return super().coordinates | self._extension.shown_labels

    @property
    def main_names(self) -> list[str]:
        return self.observed or super().main_names

    def categories(self, name: str) -> tuple[Label, ...]:
        """The labels of an ordinal or categorical outcome, in order. Anything else has none."""
        labels = self.binding.dataset.labels_of(name) if name in self.observed else ()
        return self._probabilities_of(name) if self.holds_expectations and name in self.observed else labels

    def _probabilities_of(self, name: str) -> tuple[Label, ...]:
        """The labels along the extra axis of an outcome's expected values, if they have one."""
        extra = ir.without(self._expectation(name).axes, self._array(name).axes)
        return (self.binding.dataset.labels_of(name) or tuple(range(extra[0].size))) if extra else ()

    def positions(self, name: str) -> Tensor:
        """The draws, with each category as its position. `prediction[name]` has its label, if that is a number."""
        site = next((site for site in self.binding.model.sites if site.name == name), None)
        if site is None or site.as_labelled is None or self.holds_expectations:
            return self[name]
        return self._predicted({name: site.value})[name]

    def labelled(self, name: str) -> np.ndarray:
        """The draws as an array, with each category as its label."""
        draws, labels = self.positions(name).numpy(force=True), self.categories(name)
        return np.array(labels)[draws.astype(int)] if labels and not self.holds_expectations else draws

    def indicators(self, name: str) -> Iterator[np.ndarray]:
        """For each of the `categories`, which draws are of it. Their mean is its probability."""
        positions = self.positions(name).numpy(force=True)
        if self.holds_expectations:
            return iter(np.moveaxis(positions, -1, 0))
        return (positions == position for position in range(len(self.categories(name))))

    def _texts(self, name: str) -> tuple[Label, ...]:
        """Text has no mean, so a summary gives the probability of each."""
        is_position = self._array(name) in [site.value for site in self.binding.model.sites]
        return self.categories(name) if is_position or self.holds_expectations else ()

    def _summary_rows(self, name: str, most: int | None = None) -> list[str]:
        names, texts = self.element_names(name, most), self._texts(name)
        return [f"{each} = {text}" for each in names for text in texts][:most] if texts else names

    def _summary_columns(self, names: Sequence[str]) -> np.ndarray:
        if not any(map(self._texts, names)):
            return self.columns(names)
        parts = [
            np.stack(list(self.indicators(name)), -1).reshape(*self.shape, -1)
            if self._texts(name)
            else self.columns([name])
            for name in names
        ]
        return np.concatenate(parts, 2, dtype=np.float64)

    def _size(self, name: str) -> int:
        return super()._size(name) * (len(self._texts(name)) or 1)

    def shown(self, values: np.ndarray, objects: Sequence[str]) -> np.ndarray:
        """The elements that were asked for, of an array whose last dimensions lie on these objects."""
        return self._extension.asked(values, objects)

    def by_row(self, names: Sequence[str] | str | None = None, prob: float = PROB) -> Table:
        """The summary with a row for each that was predicted, beside its predictors."""
        names = self._chosen(names)
        columns, count = summary_table(self, names, prob), len(predictors_of(self, names))
        labels, values = (dict(list(columns.items())[part]) for part in (slice(count), slice(count, None)))
        keys, spread = list(map(str, range(len(next(iter(values.values())))))), f"{names[0]}_sd" * (len(names) == 1)
        return Table(labels, values, keys=keys, spread=spread, converged=self.converged, warnings=self.warnings)

    def to_arviz(self, names: Sequence[str] | str | None = None) -> Any:
        """In the group `posterior_predictive` for replicates, `prior_predictive` for a prior, or else `predictions`."""
        extension, names = self._extension, self._chosen(names)
        is_replicate = not (extension.sources or extension.changed or self.holds_expectations)
        group = "prior_predictive" if self._is_prior else "posterior_predictive" if is_replicate else "predictions"
        leading = {"chain": np.arange(self.shape[0]), "draw": np.arange(self.shape[1])}
        drawn, observed, taken = {}, {}, {*leading, "sample", *names}
        for name in names:
            own = self._labelled_array(name).coordinates
            coordinates, key = {unlike(axis, taken): own[axis] for axis in own}, unlike(name, {*leading, "sample"})
            drawn[key] = LabelledArray(self[name].numpy(force=True), leading | coordinates)
            if name in self.observed and not self.holds_expectations and (is_replicate or name in extension.given):
                given, numbers = self.binding.dataset.values.get(name), self.binding.numeric_labels.get(name)
                if given is not None:
                    given = self.shown(given, list(map(object_of, own)))
                    observed[key] = LabelledArray(given if numbers is None else recoded(given, numbers), coordinates)
        groups = {group: drawn, **({"observed_data": observed} if observed else {})}
        return arviz_container(groups, {"inference_library": "quivers", "warnings": "\n".join(self.warnings)})

    def _labelled_array(self, name: str) -> LabelledArray:
        array, labels = super()._labelled_array(name), self._texts(name)
        if labels and self.holds_expectations:
            return LabelledArray(array.values, array.coordinates | {"category": label_array(labels)})
        return replace(array, values=label_array(labels)[array.values.astype(int)]) if labels else array

    def _beside(self, name: str) -> Columns:
        return predictors_of(self, [name]) if self.axes(name) else {}

    def log_likelihood(self) -> dict[str, Tensor]:
        """For each `observe` whose values the data give, the log density of each in each draw."""
        model, extension = self._population.model, self._extension
        if self.holds_expectations:
            raise InferenceError("The log likelihood needs a prediction without `expected=True`.")
        sites = [site for site in model.of_kind("observed") if site.name in extension.given]
        if not (sites or model.likelihoods):
            raise DataError("The log likelihood needs the observed values, and the new data have none.")
        # Any other index is known from its posterior, which has seen training rows that are not here.
        arrays = pointwise(model, sites, over=None if self._is_prior else extension.rows)
        read = {node.attr for node in graph.walk([array.node for array in arrays.values()]) if node.op == "data"}
        for key in read & extension.left_out:
            raise DataError(f"The log likelihood needs `{key}` for the new rows.")
        for site in sites:
            if any(axis.name in extension.shown for axis in ir.without(site.value.axes, site.distribution.batch_axes)):
                raise InferenceError(f"`{site.name}` is one value for all rows, so new ones have no density alone.")
        terms = self._simulate(arrays, self._conditioning.known(Knowledge.ALL))
        for site in sites:
            objects = [axis.name for axis in site.value.axes]
            is_given = self.shown(extension.given[site.name], objects)
            is_scored = torch.from_numpy(is_given).reshape(*terms[site.name].shape[1:], -1).any(-1)
            terms[site.name][:, ~is_scored] = 0.0
        return {name: self._by_chain(values) for name, values in terms.items()}

    def narrow_ranges(self) -> list[str]:
        """A warning for each summed-out count that new data carry past the end of its range."""
        found, extension = [], self._extension
        for site, beyond in cut_off(self.binding.model).items() if extension.sources or extension.changed else ():
            lost = self._predicted({site.name: beyond})[site.name].exp().mean((0, 1)).max().item()
            if lost > _MOST_CUT_OFF:
                cause = f"For the new data, {lost:.0%} of `{site.name}` lies past the end of `{site.range}`"
                found.append(f"{cause}, and is cut off. Make `{site.range}` larger.")
        return found

    def check_against(self, draws: Draws, held: Sequence[Held]) -> None:
        """Refuse new data under which the program is no longer the one that was fitted."""
        training, extension = draws.binding, self._extension
        self._growth = Growth.of(extension, training.dataset)
        self._moved = self._growth.moved_lets(draws, extension, held)
        for each, keys in group_totals(training, held, _indexed(training)).items() if not extension.is_replay else ():
            self._refuse_stale(each, is_changed=not extension.changed.isdisjoint(keys))

    def _refuse_stale(self, total: Held, is_changed: bool) -> None:
        """New rows of a fitted group may join its training rows or replace them, unless its total is the same."""
        binding, extension = self.binding, self._extension
        dataset, reduction = binding.dataset, binding.model.reductions[total.number]
        axes = reduction.value.axes
        given = {name: values[:1] for name, values in self._given.items()}
        known = self._conditioning.known(Knowledge.TRAINING)
        first = {name: Known(each.values[:1], each.mask) for name, each in known.items()}
        with torch.no_grad(), seeded(self.seed, binding.device):
            found = binding.evaluator.array(reduction.value, simulate(binding, 1, given, first))
        fitted = given[total.name]
        differs = (~fitted.isnan() & ~torch.isclose(found, fitted, rtol=1e-6, atol=1e-12))[0].numpy(force=True)
        for key, group in dataset.indexes.items():
            objects = [object_of(axis) for axis in dataset.axes[key]]
            for dim in (dim for dim, axis in enumerate(axes) if axis.name == group):
                for rows in extension.rows & reduction.over & {*objects}:
                    altered = np.flatnonzero(is_changed | (extension.sources[rows] < 0))
                    members = dataset.values[key].take(altered, objects.index(rows))
                    stale = np.intersect1d(differs.nonzero()[dim], members).astype(int)
                    if len(stale):
                        raise DataError(
                            f"The rows read a total over their `{group}`, and the new rows of "
                            f"`{binding.label(axes[dim], stale[0])}` give another total than its training rows did.",
                            hint="To change the training rows, pass `replay=True`. For a new set of rows, give them "
                            f"a new label in `{key}`.",
                        )

    def axis_labels(self, axis: Axis) -> Sequence[Label]:
        extension = self._extension
        if axis.name in extension.shown:
            return extension.shown_labels.get(axis.name) or extension.numbers[axis.name]
        return super().axis_labels(axis)

    def _learn_from(self, draws: Draws, held_binding: HeldBinding) -> None:
        for param in draws.binding.model.params:
            name, values = param.name, draws.params[param.name]
            for dim, axis in enumerate(param.value.axes, 1):
                if (sources := self._extension.sources.get(axis.name)) is not None:
                    if sources.min() < 0:
                        raise DataError(f"The param `{name}` has no value for new elements of `{axis}`.", param.span)
                    values = values.index_select(dim, torch.from_numpy(sources).to(values.device))
            self._given[name] = to_sorted(values, param.value.axes)
        for held, values in zip(held_binding.waiting, draws.computed(list(held_binding.waiting.values())), strict=True):
            self._given[held.name] = held_binding.variable(held, values)

    def _predicted(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        """Each element comes from the simulation that knows all it may."""
        for name in self._moved & arrays.keys():
            raise self._growth.refusal(f"`{name}`")
        results: dict[str, Tensor] = {}
        levels = {
            name: self.shown(self._conditioning.levels(name, array), [axis.name for axis in array.axes])
            for name, array in arrays.items()
        }
        for level in Knowledge:
            wanted = {name: array for name, array in arrays.items() if (levels[name] == level).any()}
            for name, values in self._simulate(wanted, self._conditioning.known(level)).items() if wanted else ():
                is_own = torch.as_tensor(levels[name] == level, device=values.device)
                results[name] = torch.where(is_own, values, results[name]) if name in results else values
        return {name: self._by_chain(values) for name, values in results.items()}

    def _simulate(self, arrays: Mapping[str, Array], known: Mapping[str, Known]) -> dict[str, Tensor]:
        shapes = {name: [len(self.axis_labels(axis)) for axis in array.axes] for name, array in arrays.items()}
        check_draws(self.count, sum(map(math.prod, shapes.values())), copies=2)
        results = {
            name: torch.empty(self.count, *shape, dtype=torch.float64, device=self.binding.device)
            for name, shape in shapes.items()
        }
        for part, chunk in self._chunks(arrays, known):
            for name, values in chunk.items():
                results[name][part] = values
        return results

    def _chunks(
        self, arrays: Mapping[str, Array], known: Mapping[str, Known]
    ) -> Iterator[tuple[slice, dict[str, Tensor]]]:
        binding, simulation = self.binding, self._simulation
        roots = [array.node for array in arrays.values()]
        roots += [node for site in simulation.model.of_kind("observed", "index") for node in site.distribution.inputs]
        read = frozenset().union(*(node.free for node in roots))
        integrals = {name: each for name, each in self._integrals.items() if name in read}
        roots += [node for each in integrals.values() for node in each.distribution.inputs]
        for key in sorted(self._population.columns_read(roots) & self._extension.left_out):
            raise DataError(
                f"Without its effects the program still reads `{key}`, which the new data lack.",
                hint="Give it, or the predictors that lie on its groups. If they lie within other groups, give those.",
            )
        shown = {name: torch.from_numpy(places).to(binding.device) for name, places in self._extension.shown.items()}
        step = self._draws_at_once()
        with torch.no_grad(), seeded(self.seed, binding.device):
            for start in range(0, self.count, step):
                part = slice(start, min(start + step, self.count))
                given = {name: _part_of(values, part) for name, values in self._given.items()}
                known_here = {name: Known(_part_of(each.values, part), each.mask) for name, each in known.items()}
                variables = simulate(simulation, part.stop - start, given, None if self._is_prior else known_here)
                undrawn = {*self.observed} - variables.keys()
                checked = [
                    each for each in binding.model.requirements if each.holds.free and not each.holds.free & undrawn
                ]
                binding.check(checked, None, variables)
                for name, integral in integrals.items():
                    variables[name] = integral(binding.evaluator, variables)
                values, chunk = binding.evaluator.arrays(list(arrays.values()), variables), {}
                for (name, array), value in zip(arrays.items(), values, strict=True):
                    if array is self._expectations.get(name) and name in known:
                        value = self._given_components(name, value, variables, known_here[name])
                    for dim, axis in enumerate(array.axes, 1):
                        if axis.name in shown and not _is_whole(self._extension.shown[axis.name], axis):
                            value = value.index_select(dim, shown[axis.name])
                    if array is self._expectations.get(name) and not value.sum().isfinite():
                        self._refuse_mean(name)
                    chunk[name] = value.expand(part.stop - start, *value.shape[1:])
                yield part, chunk

    def _given_components(self, name: str, mean: Tensor, variables: Mapping[str, Tensor], known: Known) -> Tensor:
        """The known components of a vector tell of the others, as the training rows of a Gaussian process do."""
        site = self._outcomes[name]
        if site.distribution.batch_axes == site.value.axes or known.mask.all():
            return mean
        found = given_known(self._simulation, site, variables, to_sorted(mean, site.value.axes), known)
        return lay_out(found, ir.union(site.value.axes), site.value.axes)

    def _refuse_mean(self, name: str) -> None:
        raise InferenceError(
            f"`{name}` has no finite mean, in some draws at least: its tails are too heavy, or its arguments invalid.",
            self._outcomes[name].span,
            "Use quantiles of its draws, or a `let` for its location.",
        )

    def _draws_at_once(self) -> int:
        model = self.binding.model
        nodes = graph.walk([*roots_of(model), *(site.value.node for site in model.sites)], lambda node: node.free)
        # Torch sums a product without making it.
        summed = {node.args[0] for node in nodes if node.op == "sum" and node.args[0].op == "mul"}
        largest = max((ir.count(node.axes) for node in nodes if node.free and node not in summed), default=1)
        return (_STEPPED_CHUNK_ELEMENTS if model.lags else _CHUNK_ELEMENTS) // largest + 1


def _is_whole(places: np.ndarray, axis: Axis) -> bool:
    return len(places) == axis.size and bool((np.diff(places) == 1).all())


def _part_of(values: Tensor, part: slice) -> Tensor:
    """Values with one row are shared by all draws."""
    return values if len(values) == 1 else values[part]
