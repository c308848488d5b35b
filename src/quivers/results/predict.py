"""Data simulated from the prior, or from a posterior on the training rows or on new ones.

`Predictive` lays the new data beside the training data, and makes a `Prediction` of them.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.data import read_data
from quivers.data.containers import keys_of, match_keys
from quivers.data.dataset import names_read, object_of
from quivers.data.incomplete import without_unfitted_rows
from quivers.data.new_rows import PredictionData, prediction_data
from quivers.data.training import Training
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import ConvergenceWarning, DataError, InferenceError, nearest
from quivers.ir import graph
from quivers.model.dependence import column_objects, roots_of, row_objects, rows_remembered
from quivers.model.model import Held
from quivers.morphism import Binding, Morphism
from quivers.morphism.arguments import Inputs
from quivers.morphism.held_reductions import HeldBinding, bind_with_held, held_reductions, model_totals
from quivers.results.conditioning import carried_in
from quivers.results.draws import Draws
from quivers.results.expectations import unread_by_means
from quivers.results.population import index_keys, relocated, with_stand_ins
from quivers.results.prediction import Prediction, indexed_objects
from quivers.results.trials import with_fitted_trials
from quivers.torch_state import seed_or_default, seeded
from quivers.util import require_count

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
        data = data if replay else without_unfitted_rows(training.dataset, training.morphism.survey.needs, data)
        basis = _basis(training, rows, data, keys, expected)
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
    draws: Draws,
    outcome: str,
    changes: Mapping[str, np.ndarray],
    without: Collection[str],
    kept: np.ndarray | None = None,
) -> Prediction:
    """Expected values of the training rows, where some keys of their dataset have other values.

    All have one seed, so that any differences are due to the changes. `kept` are the positions of some `lone_rows`.
    A binomial `outcome` keeps its fitted trials.
    """
    training = draws.binding
    basis = _basis(training, _rows(training, None), None, without)
    extension = prediction_data(basis, None, None, replay=True)
    dataset = extension.dataset
    # The numbers that labels stand for are no part of a dataset.
    numbers = {
        key: torch.from_numpy(x)[None].to(training.device) for key, x in changes.items() if key not in dataset.values
    }
    changed, changes = changes.keys(), {key: x for key, x in changes.items() if key not in numbers}
    dataset.values |= changes
    extension.changed |= changes.keys()
    extension.given |= {key: ~np.isnan(x) for key, x in changes.items() if training.morphism.survey.needs[key].observed}
    moved = {}
    if any(node.op == "data" and node.attr in changed for node in graph.walk(_priors(training))):
        held = [each for each in _held(training, basis, extension, without) if each.is_data]
        binding = bind_with_held(training, dataset, held, None, checked=False).binding.with_constants(numbers)
        moved = relocated(draws, with_fitted_trials(binding, training, outcome, {}), changed)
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
    rows = {} if kept is None else dict.fromkeys(basis.rows, kept)

    def finish(binding: Binding) -> Binding:
        return with_fitted_trials(binding.with_constants(numbers), training, outcome, rows)

    return _predict(draws, basis, extension, None, draws.seed, without, True, moved.keys(), finish)


def _priors(binding: Binding) -> list[ir.Node]:
    return [node for site in binding.model.latents for node in site.distribution.inputs]


def lone_rows(training: Binding) -> str | None:
    """The object of the rows, if there is one, and each row can be predicted without the others."""
    basis = _basis(training, _rows(training, None), None, ())
    is_alone = len(basis.rows) == 1 and not (any(basis.rows.values()) or basis.rows.keys() & {*basis.joint})
    totals = model_totals(training, held_reductions(training, basis.rows, (), False), indexed_objects(training))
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
    finish: Callable[[Binding], Binding] | None = None,
) -> Prediction:
    """`finish` may alter the binding, and then checks its data."""
    held = _held(draws.binding, basis, extension, without)
    held_binding = bind_with_held(draws.binding, extension.dataset, held, data, checked=finish is None)
    if finish:
        held_binding = HeldBinding(finish(held_binding.binding), held_binding.waiting)
    prediction = Prediction(held_binding, extension, draws, draws.shape, seed, without, expected, moved)
    prediction.check_against(draws, held)
    return prediction


def _held(training: Binding, basis: Training, extension: PredictionData, without: Collection[str]) -> list[Held]:
    """The reductions that keep their training values."""
    # A forecast holds only the last training rows, so it has no total of its own.
    in_full = any(basis.rows[name] and extension.sources[name].min() < 0 for name in extension.rows)
    held = held_reductions(training, list(basis.rows), extension.unseen, in_full)
    if extension.is_replay:  # All of each group's rows are there, so its total follows the changes.
        totals = model_totals(training, held, {*indexed_objects(training), *basis.columns})
        held = [each for each in held if extension.changed.isdisjoint(totals.get(each, ()))]
    # The mean of some effects is left out with them.
    groups, reductions = {training.dataset.indexes[key] for key in without}, training.model.reductions
    held = [each for each in held if each.is_data or groups.isdisjoint(reductions[each.number].over)]
    # A predictor of the groups that changes is still centred and scaled as it was in training.
    changed = {axis for key in extension.changed for axis in training.dataset.axes[key]} & indexed_objects(training)
    summaries = held_reductions(training, (), changed, False)
    return held + [each for each in summaries if each.is_data and not each.axes and each not in held]


def _sites(model: Morphism) -> list[tuple[str, str]]:
    return [(site.name, site.span.text) for site in model.outline.sites]


def _rows(training: Binding, along: str | Sequence[str] | None) -> list[str]:
    if along is None:
        return row_objects(training.model, indexed_objects(training))
    names = [along] if isinstance(along, str) else list(along)
    for name in names:
        if name not in training.dataset.sizes:
            raise DataError(f"The program has no object `{name}`.", hint=nearest(name, training.dataset.sizes))
    return names


def _basis(
    training: Binding, rows: Sequence[str], data: Any, without: Collection[str], expected: bool = False
) -> Training:
    model, dataset, survey = training.model, training.dataset, training.morphism.survey
    needs = list(survey.needs.values())
    is_scored = bool(match_keys(names_read([need for need in needs if need.observed]), keys_of(data)))
    remembered = {name: rows_remembered(model, name, dataset.sizes[name], is_scored) for name in rows}
    read = {node.attr for node in graph.walk(roots_of(model)) if node.op == "data"}
    # Such as flags of censoring.
    optional = dict.fromkeys(
        {need.name for need in needs if need.name not in read and not need.observed} | {*without}, 0.0
    )
    if expected:  # Known errors do not move a mean, but must be valid.
        optional |= {
            key: float(dataset.values[key].flat[-1]) for key in unread_by_means(model) - dataset.indexes.keys()
        }
    columns = column_objects(model, indexed_objects(training), rows)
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
