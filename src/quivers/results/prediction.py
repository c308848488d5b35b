"""Simulated values on the training rows or on new ones, made a few draws at a time and kept only when asked for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.data import Label
from quivers.data.new_rows import PredictionData
from quivers.errors import DataError, InferenceError
from quivers.inference.ranges import cut_off
from quivers.ir import Array, Axis, graph
from quivers.model.dependence import roots_of
from quivers.model.limits import check_draws
from quivers.model.pointwise import pointwise
from quivers.morphism.held_reductions import Holding
from quivers.morphism.simulate import Known, simulate
from quivers.results.conditioning import Conditioning, Knowledge
from quivers.results.draws import Draws
from quivers.results.named import NamedDraws
from quivers.torch_state import seeded

# Small enough for the cache. A recurrence pays for each row of each chunk, so its chunks are larger.
_CHUNK_ELEMENTS, _STEPPED_CHUNK_ELEMENTS = 2**20, 2**24
_MOST_CUT_OFF = 0.01


class Prediction(NamedDraws, Mapping[str, Tensor]):
    """`prediction[name]` is any site or `let`, all of one and the same simulation. It iterates over the observed.

    `new_groups` holds, by object, the labels that the training data lack. Their latents come from their priors.
    """

    def __init__(
        self, holding: Holding, extension: PredictionData, draws: Draws | None, shape: tuple[int, int], seed: int
    ) -> None:
        self.binding, self.shape, self.seed = holding.binding, shape, seed
        self.new_groups, self.left_out = extension.unseen, extension.left_out
        self._extension, model = extension, holding.binding.model
        self._given = {name: value.detach().clone() for name, value in self.binding.params().items()}
        self._is_prior = draws is None
        if draws is not None:
            self._learn_from(draws, holding)
        self._conditioning = Conditioning(self.binding, extension, draws)
        self.observed = [site.name for site in model.of_kind("observed")]
        self._values = self._predicted({name: self._array(name) for name in self.observed})

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._values:
            self._values |= self._predicted({name: self._array(name)})
        return self._values[name]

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
        return self.binding.dataset.labels_of(name) if name in self.observed else ()

    def positions(self, name: str) -> Tensor:
        """The draws, with each category as its position. `prediction[name]` has its label, if that is a number."""
        site = next((site for site in self.binding.model.sites if site.name == name), None)
        return self[name] if site is None or site.as_labelled is None else self._predicted({name: site.value})[name]

    def labelled(self, name: str) -> np.ndarray:
        """The draws as an array, with each category as its label."""
        draws, labels = self.positions(name).numpy(force=True), self.categories(name)
        return np.array(labels)[draws.astype(int)] if labels else draws

    def _texts(self, name: str) -> tuple[Label, ...]:
        """Text has no mean, so a summary gives the probability of each."""
        return self.categories(name) if self._array(name) in [site.value for site in self.binding.model.sites] else ()

    def _summary_rows(self, name: str, most: int | None = None) -> list[str]:
        names, texts = self.element_names(name, most), self._texts(name)
        return [f"{each} = {text}" for each in names for text in texts][:most] if texts else names

    def _summary_columns(self, names: Sequence[str]) -> np.ndarray:
        if not any(map(self._texts, names)):
            return self.columns(names)
        parts = []
        for name in names:
            is_each = self[name].numpy(force=True)[..., None] == np.arange(len(self._texts(name)))
            parts.append(is_each.reshape(*self.shape, -1) if self._texts(name) else self.columns([name]))
        return np.concatenate(parts, 2, dtype=np.float64)

    def _size(self, name: str) -> int:
        return super()._size(name) * (len(self._texts(name)) or 1)

    def shown(self, values: np.ndarray, objects: Sequence[str]) -> np.ndarray:
        """The elements that were asked for, of an array whose last dimensions lie on these objects."""
        return self._extension.asked(values, objects)

    def log_likelihood(self) -> dict[str, Tensor]:
        """For each `observe` whose values the data give, the log density of each in each draw."""
        model, extension = self.binding.model, self._extension
        sites = [site for site in model.of_kind("observed") if site.name in extension.given]
        if not sites:
            raise DataError("The log likelihood needs the observed values, and the new data have none.")
        # Any other index is known from its posterior, which has seen training rows that are not here.
        arrays = pointwise(model, sites, over=None if self._is_prior else extension.rows)
        read = {node.attr for node in graph.walk([array.node for array in arrays.values()]) if node.op == "data"}
        for key in read & self.left_out:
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

    def _labels(self, axis: Axis) -> Sequence[Label]:
        extension = self._extension
        if axis.name in extension.shown:
            return extension.shown_labels.get(axis.name) or extension.numbers[axis.name]
        return super()._labels(axis)

    def _learn_from(self, draws: Draws, holding: Holding) -> None:
        for param in draws.binding.model.params:
            name, values = param.value.node.attr, draws.params[param.value.node.attr]
            for dim, axis in enumerate(param.value.axes, 1):
                if (sources := self._extension.sources.get(axis.name)) is not None:
                    if sources.min() < 0:
                        raise DataError(f"The param `{name}` has no value for new elements of `{axis}`.", param.span)
                    values = values.index_select(dim, torch.from_numpy(sources).to(values.device))
            self._given[name] = to_sorted(values, param.value.axes)
        for held, values in zip(holding.waiting, draws.computed(list(holding.waiting.values())), strict=True):
            self._given[held.name] = holding.variable(held, values)

    def _predicted(self, arrays: Mapping[str, Array]) -> dict[str, Tensor]:
        """Each element comes from the simulation that knows all it may."""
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
        binding = self.binding
        shown = {name: torch.from_numpy(places).to(binding.device) for name, places in self._extension.shown.items()}
        shapes = {name: [len(self._labels(axis)) for axis in array.axes] for name, array in arrays.items()}
        check_draws(self.count, sum(map(math.prod, shapes.values())))
        results = {
            name: torch.empty(self.count, *shape, dtype=torch.float64, device=binding.device)
            for name, shape in shapes.items()
        }
        requirements = [each for each in binding.model.requirements if each.holds.free]
        step = self._draws_at_once()
        with torch.no_grad(), seeded(self.seed, binding.device):
            for start in range(0, self.count, step):
                part = slice(start, min(start + step, self.count))
                given = {name: _part_of(values, part) for name, values in self._given.items()}
                known_here = {name: Known(_part_of(each.values, part), each.mask) for name, each in known.items()}
                variables = simulate(binding, part.stop - start, given, None if self._is_prior else known_here)
                binding.check(requirements, None, variables)
                values = binding.evaluator.arrays(list(arrays.values()), variables)
                for (name, array), value in zip(arrays.items(), values, strict=True):
                    for dim, axis in enumerate(array.axes, 1):
                        if axis.name in shown and not _is_whole(self._extension.shown[axis.name], axis):
                            value = value.index_select(dim, shown[axis.name])
                    results[name][part] = value
        return results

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
