"""Simulated data, made a few draws at a time. Only the values that are asked for are kept."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.cores import in_threads, usable_threads
from quivers.backends.torch import to_sorted
from quivers.backends.torch_rules import lay_out
from quivers.data import Label
from quivers.data.dataset import object_of
from quivers.data.labels import recoded
from quivers.data.new_rows import PredictionData
from quivers.distributions.variates import drawing_from
from quivers.errors import DataError, InferenceError
from quivers.ir import Array, Axis, graph
from quivers.ir.memory import affordable, quota_left
from quivers.model.dependence import roots_of, row_objects
from quivers.model.limits import check_draws
from quivers.model.model import Held
from quivers.model.pointwise import pointwise
from quivers.morphism import Binding
from quivers.morphism.held_reductions import HeldBinding, model_totals
from quivers.morphism.simulate import Known, Simulation, given_known, simulate
from quivers.results.blocks import COMPUTED_WHOLE, STRETCH_COPIES
from quivers.results.conditioning import Conditioning, Knowledge
from quivers.results.draws import Draws
from quivers.results.expectations import Integrals, expectation, main_outcome
from quivers.results.growth import Growth
from quivers.results.population import Population
from quivers.results.ranges import cut_off
from quivers.results.spool import Spool
from quivers.results.summary import PROB
from quivers.results.tables import Predicted, predictors_of, summary_table
from quivers.results.tabular import Table
from quivers.results.tidy import Columns, LabelledArray, arviz_container, label_array, unlike
from quivers.torch_state import large_empty, seeded

# Small enough for the cache. A recurrence pays for each row of each chunk, so its chunks are larger.
_CHUNK_ELEMENTS, _STEPPED_CHUNK_ELEMENTS = 2**20, 2**24
# In bytes: what a thread holds for each value in its chunk's largest array, and the most that all may hold.
_BYTES_PER_VALUE, _MOST_IN_THREADS = 64, 2**31
# Of more values than this, or than memory allows, a prediction keeps only those that are asked for whole.
_MOST_HELD = 2**28
_MOST_CUT_OFF = 0.01


def indexed_objects(training: Binding) -> set[str]:
    """The groups: those that an index column points into."""
    return set(training.dataset.indexes.values())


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
        self._read: Callable[[Array, Knowledge], Tensor] | None = None  # A stretch's values, simulated beforehand.
        self._is_stretch = False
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
        is_lazy = expected or self._parts(self.observed) > 1
        self._values = {} if is_lazy else self._predicted({name: self._array(name) for name in self.observed})

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._values:
            is_expected = self.holds_expectations and name in self.observed
            self._values |= self._predicted({name: self._expectation(name) if is_expected else self._array(name)})
        return self._values[name]

    def stretches(self, name: str) -> Iterator[Prediction]:
        """This prediction, cut along a value's first axis into parts that fit in memory, and hold only that value.

        One simulation serves them all, by way of a temporary file, or as many of them as the disk has room for.
        """
        if not (step := self._stretch_length(name)):
            yield self
            return
        length = len(self.labels(name)[0])
        most = step * Spool.room(self.count * self._size(name) // length * step)
        for first in range(0, length, most):
            source = self._stretch(name, first, first + most)
            with Spool(partial(source._chunks_at, name), self.count, step) as spool:
                for number, start in enumerate(range(first, min(first + most, length), step)):
                    part = self._stretch(name, start, start + step)
                    part._read = partial(spool.read, number) if most > step else None
                    yield part
                    part._values = {}  # The caller may still hold the part while the next is made.

    def _parts(self, names: Sequence[str]) -> int:
        """Into how many these values must be cut. A stretch has been cut to fit already."""
        if self._is_stretch or not (values := self.count * sum(map(self._size, names))):
            return 1
        return math.ceil(values / affordable(min(values, _MOST_HELD), STRETCH_COPIES))

    def _stretch_length(self, name: str) -> int:
        """It is 0 if the value is not to be cut."""
        axes, count = self._array(name).axes, self._parts([name])
        if name in self._values or count < 2 or not axes or [axis.name for axis in axes].count(axes[0].name) > 1:
            return 0
        return math.ceil(len(self.axis_labels(axes[0])) / count)

    def _stretch(self, name: str, start: int, stop: int) -> Prediction:
        axis, extension, part = self._array(name).axes[0], self._extension, copy.copy(self)
        labels = self.axis_labels(axis)
        shown = {axis.name: extension.shown.get(axis.name, np.arange(len(labels)))[start:stop]}
        named = {axis.name: tuple(labels[start:stop])}
        part._extension = replace(extension, shown=extension.shown | shown, shown_labels=extension.shown_labels | named)
        part._values, part._is_stretch = {}, True
        return part

    def _chunks_at(self, name: str, array: Array, level: Knowledge) -> Iterator[Tensor]:
        return (chunk[name] for chunk in self._chunks({name: array}, self._conditioning.known(level)))

    def blocks(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        if self._parts(names) == 1:
            return super().blocks(names)
        parts = ((name, part) for name in names for part in self.stretches(name))
        return (block.copy() for name, part in parts for block in Predicted.blocks(part, [name]))

    def _first_columns(self, name: str, most: int) -> np.ndarray:
        first = self
        if self._stretch_length(name):
            first = self._stretch(name, 0, math.ceil(most * len(self.labels(name)[0]) / self._size(name)))
        return first._summary_columns([name])[:, :, :most]

    def expected(self, name: str | None = None) -> Tensor:
        """An outcome's mean in each draw, of shape (chains, draws, *axes). By default it is of the only outcome.

        For an ordinal or categorical outcome it is the probabilities of the categories, along one more axis.
        """
        name = main_outcome(self.binding.model) if name is None else name
        if self.holds_expectations or name not in self.observed:
            return self[name]
        return self._predicted({name: self._expectation(name)})[name]

    def expected_chunks(self, name: str, latents: Mapping[str, Tensor] | None = None) -> Iterator[Tensor]:
        """The same for a replay, a few draws at a time. The `latents` are variables that replace the fitted ones."""
        array = self._expectation(name) if name in self.observed else self._array(name)
        known = self._conditioning.known(Knowledge.REPLICATE)
        known |= {key: Known(values, known[key].mask) for key, values in (latents or {}).items()}
        return (chunk[name] for chunk in self._chunks({name: array}, known))

    def variables(self) -> dict[str, Tensor]:
        """All that a replay need not simulate."""
        known = self._conditioning.known(Knowledge.REPLICATE)
        return self._given | {key: each.values for key, each in known.items() if each.mask.all()}

    def closed_form(self, name: str) -> Array | None:
        """What `expected_chunks` evaluates, if it reads only the `variables`."""
        array = self._expectation(name) if name in self.observed else self._array(name)
        known, variables = self._conditioning.known(Knowledge.REPLICATE), self.variables()
        is_cut = any(
            not _is_whole(self._extension.shown[a.name], a) for a in array.axes if a.name in self._extension.shown
        )
        is_open = name in known or is_cut or self._extension.left_out or not array.node.free <= variables.keys()
        return None if is_open else array

    def _expectation(self, name: str) -> Array:
        if name not in self._expectations:
            model = self._population.model
            rows = row_objects(model, indexed_objects(self.binding)) if self._is_prior else self._extension.replaceable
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
        for each, keys in (
            model_totals(training, held, indexed_objects(training)).items() if not extension.is_replay else ()
        ):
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
            for name, values in self._at_level(wanted, level).items() if wanted else ():
                is_own = torch.as_tensor(levels[name] == level, device=values.device)
                results[name] = torch.where(is_own, values, results[name]) if name in results else values
        return {name: self._by_chain(values) for name, values in results.items()}

    def _at_level(self, arrays: Mapping[str, Array], level: Knowledge) -> dict[str, Tensor]:
        if self._read:
            return {name: self._read(array, level).to(self.binding.device) for name, array in arrays.items()}
        return self._simulate(arrays, self._conditioning.known(level))

    def _simulate(self, arrays: Mapping[str, Array], known: Mapping[str, Known]) -> dict[str, Tensor]:
        shapes = {name: [len(self.axis_labels(axis)) for axis in array.axes] for name, array in arrays.items()}
        check_draws(self.count, sum(map(math.prod, shapes.values())), copies=2)
        results = {name: large_empty((self.count, *shape), self.binding.device) for name, shape in shapes.items()}
        list(self._chunks(arrays, known, into=results))
        return results

    def _chunks(
        self, arrays: Mapping[str, Array], known: Mapping[str, Known], into: Mapping[str, Tensor] | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """The arrays for some draws at a time, unless those are put `into` arrays of all the draws."""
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
        step, threads = self._plan()

        def simulated(start: int) -> dict[str, Tensor]:
            part = slice(start, min(start + step, self.count))
            given = {name: _part_of(values, part) for name, values in self._given.items()}
            known_here = {name: Known(_part_of(each.values, part), each.mask) for name, each in known.items()}
            with drawing_from(np.random.default_rng([start, self.seed])) if threads else nullcontext():
                variables = simulate(simulation, part.stop - start, given, None if self._is_prior else known_here)
            undrawn = {*self.observed} - variables.keys()
            checked = [each for each in binding.model.requirements if each.holds.free and not each.holds.free & undrawn]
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
                if into is None:
                    chunk[name] = value.expand(part.stop - start, *value.shape[1:])
                else:
                    into[name][part] = value
            return chunk

        with nullcontext() if threads else seeded(self.seed, binding.device):
            yield from in_threads(torch.no_grad()(simulated), range(0, self.count, step), threads or 1)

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

    def _plan(self) -> tuple[int, int | None]:
        """The draws in a chunk, and the threads that take chunks, each of which then has a random stream of its own.

        Only that number depends on the machine. It is None where the chunks take turns at torch's generator.
        """
        model = self.binding.model
        nodes = graph.walk([*roots_of(model), *(site.value.node for site in model.sites)], lambda node: node.free)
        # Torch sums a product without making it.
        summed = {node.args[0] for node in nodes if node.op == "sum" and node.args[0].op == "mul"}
        largest = max((ir.count(node.axes) for node in nodes if node.free and node not in summed), default=1)
        step = max((_STEPPED_CHUNK_ELEMENTS if model.lags else _CHUNK_ELEMENTS) // largest, 1)
        is_serial = model.lags or self.binding.instance.has_host_calls or any(n.op in COMPUTED_WHOLE for n in nodes)
        if is_serial or step >= self.count or self.binding.device.type != "cpu":
            return step, None
        room = int(min(_MOST_IN_THREADS, quota_left() / 2) / (_BYTES_PER_VALUE * step * largest))
        return step, max(min(usable_threads(), room), 1)


def _is_whole(places: np.ndarray, axis: Axis) -> bool:
    return len(places) == axis.size and bool((np.diff(places) == 1).all())


def _part_of(values: Tensor, part: slice) -> Tensor:
    """Values with one row are shared by all draws."""
    return values if len(values) == 1 else values[part]
