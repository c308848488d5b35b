"""`Predictive`: data simulated from the prior, or from a posterior on the training rows or on new ones."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from quivers import ir
from quivers.data import read_data
from quivers.data.containers import keys_of, match_keys
from quivers.data.dataset import names_read, object_of
from quivers.data.new_rows import PredictionData, Training, prediction_data
from quivers.dsl.loader import ModelLike, as_morphism
from quivers.errors import ConvergenceWarning, DataError, InferenceError, nearest
from quivers.ir import graph
from quivers.model.dependence import carried_data, column_objects, roots_of, row_objects, rows_remembered
from quivers.morphism import Binding, Morphism
from quivers.morphism.arguments import Inputs
from quivers.morphism.held_reductions import Holding, bind_holding, held_reductions
from quivers.results.draws import Draws
from quivers.results.prediction import Prediction
from quivers.torch_state import seed_or_default, seeded
from quivers.util import require_count

_DEFAULT_SAMPLES = 1000


class Predictive:
    """`posterior` is a result, any other draws, or a fitted guide. Without one, the latents come from their priors.

    By default there is one prediction for each posterior draw, and 1,000 from a prior or a guide.
    """

    def __init__(
        self, model: ModelLike, posterior: Any = None, num_samples: int | None = None, seed: int | None = None
    ) -> None:
        if num_samples is not None:
            require_count("num_samples", num_samples, 1)
        if not (posterior is None or isinstance(posterior, Draws) or hasattr(posterior, "sample")):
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
    ) -> Prediction:
        """Without data it replicates the training rows. A row whose label was fitted is that row; any other is new.

        `steps` is the number of new rows, where no column gives it. `along` names their object, where the default,
        the axis of a recurrence or else the first of each `observe`, is not the one. With `replay`, the data are
        changes to the training rows.
        """
        if steps is not None:
            require_count("steps", steps, 1)
        if steps and replay:
            raise InferenceError("`replay` runs the training rows, so it cannot go with `steps`.")
        seed, data = seed_or_default(self.seed), read_data(data)
        if self.posterior is None:
            return self._from_prior(x, data, bool(steps or along or replay), seed)
        draws = self._draws(seed)
        training = draws.binding
        inputs = Inputs(self.model.arrow, x, data) if x is not None else None
        if inputs and inputs.batches:
            raise DataError("`x` is a batch, but prediction takes one input at a time.")
        rows = _rows(training, along)
        if steps and not rows:
            raise DataError("The program has no rows to add `steps` to.", hint='Name their object: `along="Step"`.')
        data = inputs.data if inputs else data
        basis = _basis(training, rows, data)
        extension = prediction_data(basis, data, steps, replay)
        # A forecast holds only the last training rows, so it has no total of its own.
        in_full = any(basis.rows[name] and extension.sources[name].min() < 0 for name in extension.rows)
        held = held_reductions(training, rows, extension.unseen, in_full)
        holding = bind_holding(training, extension.dataset, held, data)
        prediction = Prediction(holding, extension, draws, draws.shape, seed)
        if isinstance(self.posterior, Draws):
            prediction.converged, prediction.warnings = self.posterior.converged, self.posterior.warnings
        for message in prediction.narrow_ranges():
            prediction.converged, prediction.warnings = False, [*prediction.warnings, message]
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        return prediction

    def _draws(self, seed: int) -> Draws:
        draws = self.posterior
        if not isinstance(draws, Draws):
            with seeded(seed + 1, next(draws.parameters()).device):
                draws = draws.sample(self.num_samples or _DEFAULT_SAMPLES)
        fitted = draws.binding.morphism
        if fitted is not self.model and _sites(fitted) != _sites(self.model):
            raise InferenceError("The posterior is of another model.", hint="Use `result.predict(data)`.")
        if not draws.count:
            raise InferenceError("There are no draws to predict from: sampling stopped during warm-up.")
        if self.num_samples in (None, draws.count):
            return draws
        chosen = np.arange(self.num_samples) * draws.count // self.num_samples
        latents = {name: values[chosen] for name, values in draws.latents.items()}
        return Draws(draws.binding, (1, self.num_samples), latents, draws.params, draws.seed)

    def _from_prior(self, x: Any, data: Any, has_options: bool, seed: int) -> Prediction:
        if has_options:
            message = "`steps`, `along` and `replay` need a posterior to go on from."
            raise InferenceError(message, hint="Give the object a size.")
        needs = list(self.model.survey.needs.values())
        observed = names_read([need for need in needs if need.observed])
        has_values = len(match_keys(observed, keys_of(data))) == len(observed)
        binding = self.model.bind(x, data, simulating=True)
        reads_observed = any(each.value.node.free & {*observed} for each in binding.model.reductions)
        holding = Holding(binding, {})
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
            holding = bind_holding(training, binding.dataset, held, data)
        values = binding.dataset.values
        given = {need.name: ~np.isnan(values[need.name]) for need in needs if need.observed and need.name in values}
        extension = PredictionData(binding.dataset, given=given)
        return Prediction(holding, extension, None, (1, self.num_samples or _DEFAULT_SAMPLES), seed)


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


def _basis(training: Binding, rows: Sequence[str], data: Any) -> Training:
    model, dataset, survey = training.model, training.dataset, training.morphism.survey
    needs = list(survey.needs.values())
    is_scored = bool(match_keys(names_read([need for need in needs if need.observed]), keys_of(data)))
    remembered = {name: rows_remembered(model, name, dataset.sizes[name], is_scored) for name in rows}
    read = {node.attr for node in graph.walk(roots_of(model)) if node.op == "data"}
    # Such as flags of censoring.
    optional = {need.name for need in needs if need.name not in read and not need.observed}
    columns = column_objects(model, _indexed(training), rows)
    events = (ir.without(site.value.axes, site.distribution.batch_axes) for site in model.of_kind("observed"))
    joint = {axis.name for event in events for axis in event}
    return Training(dataset, needs, survey.objects, remembered, columns, joint, carried_data(model), optional)
