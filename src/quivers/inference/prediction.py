"""Simulated values on the training rows or on new ones, made a few draws at a time and kept only when asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch_lowering import to_sorted
from quivers.data import Label
from quivers.data.extension import Extension
from quivers.errors import DataError, InferenceError
from quivers.inference.draws import Draws
from quivers.inference.named import NamedDraws
from quivers.ir import Array, Axis, graph
from quivers.model.limits import check_draws
from quivers.model.pointwise import pointwise
from quivers.model.rows import roots_of
from quivers.model.sites import Site
from quivers.morphism.holding import Holding
from quivers.morphism.simulation import Known, simulate
from quivers.randomness import seeded

# Small enough for the cache. A recurrence pays for each row of each chunk, so its chunks are larger.
_CHUNK_ELEMENTS, _STEPPED_CHUNK_ELEMENTS = 2**20, 2**24


class Prediction(NamedDraws, Mapping[str, Tensor]):
    """`prediction[name]` is any site or `let`, all of one and the same simulation. It iterates over the observed.

    `new_groups` holds, by object, the labels that the training data lack. Their latents come from their priors.
    """

    def __init__(
        self, holding: Holding, extension: Extension, draws: Draws | None, shape: tuple[int, int], seed: int
    ) -> None:
        self.binding, self.shape, self.seed = holding.binding, shape, seed
        self.new_groups, self.left_out = extension.unseen, extension.left_out
        self._extension, model = extension, holding.binding.model
        self._known: dict[str, Known] = {}
        self._given = {name: value.detach().clone() for name, value in self.binding.params().items()}
        self._is_prior = draws is None
        if draws is not None:
            self._learn_from(draws, holding)
        self.observed = [site.name for site in model.of_kind("observed")]
        self._values = self._simulate({name: self._array(name) for name in self.observed})

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._values:
            self._values |= self._simulate({name: self._array(name)})
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.observed)

    def __len__(self) -> int:
        return len(self.observed)

    @property
    def coordinates(self) -> dict[str, tuple[Label, ...]]:
        return super().coordinates | self._extension.row_labels

    @property
    def main_names(self) -> list[str]:
        return self.observed or super().main_names

    def log_likelihood(self) -> dict[str, Tensor]:
        """For each `observe` whose values the data give, the log density of each in each draw."""
        model, given = self.binding.model, self._extension.given
        sites = [site for site in model.of_kind("observed") if site.name in given]
        if not sites:
            raise DataError("The log likelihood needs the observed values, and the new data have none.")
        arrays = {name: array for name, array in pointwise(model).items() if name in given}
        read = {node.attr for node in graph.walk([array.node for array in arrays.values()]) if node.op == "data"}
        for key in read & self.left_out:
            raise DataError(f"The log likelihood needs `{key}` for the new rows.")
        known = dict(self._known)
        for site in sites:
            if any(self._offset(axis) for axis in ir.without(site.value.axes, site.distribution.batch_axes)):
                raise InferenceError(f"`{site.name}` is one value for all rows, so new ones have no density alone.")
            values = self.binding.evaluator.data[site.name]
            earlier = known[site.name].values if site.name in known else 0.0
            is_known = ~values.isnan() | (known[site.name].mask if site.name in known else False)
            known[site.name] = Known(torch.where(values.isnan(), earlier, values), is_known)
        return self._simulate(arrays, known)

    def _offset(self, axis: Axis) -> int:
        return self.binding.dataset.offsets.get(axis.name, 0)

    def _labels(self, axis: Axis) -> Sequence[Label]:
        if not (offset := self._offset(axis)):
            return super()._labels(axis)
        if axis.name in self._extension.row_labels:
            return self._extension.row_labels[axis.name]
        first = int(self._extension.sources[axis.name][offset - 1]) + 1
        return range(first, first + axis.size - offset)

    def _learn_from(self, draws: Draws, holding: Holding) -> None:
        model, fitted, sources = self.binding.model, draws.binding.model, self._extension.sources
        for param in fitted.params:
            name = param.value.node.attr
            if changed := [axis for axis in param.value.axes if axis.name in sources]:
                raise DataError(f"The param `{name}` has no value for new elements of `{changed[0]}`.", param.span)
            self._given[name] = to_sorted(draws.params[name], param.value.axes)
        for held, values in zip(holding.waiting, draws.computed(list(holding.waiting.values())), strict=True):
            self._given[held.name] = holding.variable(held, values)
        for site in model.sites:
            if any(axis.name in sources and sources[axis.name].max() < 0 for axis in site.value.axes):
                continue
            if site.kind != "observed":
                values = draws.latents[site.name] if site.kind == "latent" else draws.indices[site.name]
                self._known[site.name] = self._placed(site, values)
            elif any(map(self._offset, site.value.axes)):
                array = fitted.named[site.name]
                values = draws.computed([array])[0] if array.node.free else draws.binding.evaluator.array(array)
                self._known[site.name] = self._placed(site, values)

    def _placed(self, site: Site, values: Tensor) -> Known:
        """Training values, moved to where their elements now lie."""
        mask = ~values[:1].isnan()
        for dimension, axis in enumerate(site.value.axes, 1):
            if axis.name in self._extension.sources:
                source = torch.from_numpy(self._extension.sources[axis.name]).to(values.device)
                values, mask = (each.index_select(dimension, source.clamp(min=0)) for each in (values, mask))
                mask = mask & (source >= 0).reshape(-1, *[1] * (values.ndim - dimension - 1))
        if site.kind == "observed":
            values = values.nan_to_num(0.0)
        return Known(to_sorted(values, site.value.axes), to_sorted(mask, site.value.axes))

    def _simulate(self, arrays: Mapping[str, Array], known: Mapping[str, Known] | None = None) -> dict[str, Tensor]:
        binding, known = self.binding, self._known if known is None else known
        shapes = {name: [axis.size - self._offset(axis) for axis in array.axes] for name, array in arrays.items()}
        check_draws(self.count, int(sum(map(np.prod, shapes.values()))))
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
                    results[name][part] = value[(slice(None), *(slice(self._offset(a), None) for a in array.axes))]
        return {name: self._by_chain(values) for name, values in results.items()}

    def _draws_at_once(self) -> int:
        model = self.binding.model
        nodes = graph.walk([*roots_of(model), *(site.value.node for site in model.sites)], lambda node: node.free)
        # Torch sums a product without making it.
        summed = {node.args[0] for node in nodes if node.op == "sum" and node.args[0].op == "mul"}
        largest = max((ir.count(node.axes) for node in nodes if node.free and node not in summed), default=1)
        return (_STEPPED_CHUNK_ELEMENTS if model.lags else _CHUNK_ELEMENTS) // largest + 1


def _part_of(values: Tensor, part: slice) -> Tensor:
    """Values with one row are shared by all draws."""
    return values if len(values) == 1 else values[part]
