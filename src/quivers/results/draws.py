"""Draws from a posterior, and whatever can be computed from them on demand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.data.labels import recoded
from quivers.errors import nearest
from quivers.ir import Array
from quivers.model.limits import check_draws
from quivers.model.marginalize import index_draws, index_probabilities
from quivers.model.passes import MARGINAL, UNCONSTRAINED
from quivers.model.pointwise import pointwise, scored
from quivers.model.target import Passes
from quivers.morphism import Binding
from quivers.morphism.binding import split
from quivers.results.named import NamedDraws, UnknownName

_TENSORS = ("latents", "params")


class Draws(NamedDraws):
    """Only the latents are stored, with the values that the `param`s had. `seed` decides the draws of the indices."""

    _summed_over: tuple[str, ...] | None = None

    def __init__(
        self,
        binding: Binding,
        shape: tuple[int, int],
        latents: Mapping[str, Tensor],
        params: Mapping[str, Tensor],
        seed: int,
    ) -> None:
        """Each latent has the shape (chains × draws, *axes), and each param (1, *axes)."""
        self.binding, self.shape, self.seed = binding, shape, seed
        self.latents, self.params = dict(latents), dict(params)

    @staticmethod
    def at(binding: Binding, positions: np.ndarray, seed: int, passes: Passes = UNCONSTRAINED) -> Draws:
        """From positions of the target that `passes` make: (chains, draws, dimension). They must not change later."""
        chains, draws, dimension = positions.shape
        params = {array: value.detach().clone() for array, value in binding.param_values().items()}
        target = binding.target(passes)
        rows = torch.from_numpy(positions).reshape(chains * draws, dimension).contiguous().to(binding.device)
        coordinates = dict(zip(target.coordinates, split(rows, [a.axes for a in target.coordinates]), strict=True))
        # A latent that needs no transform and makes up most of the positions stays in their memory.
        shared = {array: x for array, x in coordinates.items() if 2 * x.numel() > rows.numel()}
        others = [array for array in target.values if array not in shared]
        values = shared | dict(zip(others, binding.compute(others, coordinates | params, len(rows)), strict=True))
        latents = {site.name: values[a] for site, a in zip(binding.model.latents, target.values, strict=True)}
        return Draws(binding, (chains, draws), latents, {a.node.attr: value for a, value in params.items()}, seed)

    @cached_property
    def samples(self) -> dict[str, Tensor]:
        """The latents and the summed-out indices."""
        return {name: self._by_chain(value) for name, value in (self.latents | self.indices).items()}

    def __getitem__(self, name: str) -> Tensor:
        """A latent, an index or a `let`."""
        array = self._array(name)
        if name in self.latents:
            return self._by_chain(self.latents[name])
        if any(site.name == name for site in self.binding.model.of_kind("index")):
            return self._by_chain(self.indices[name])
        return self._by_chain(self.computed([array])[0])

    def probabilities(self, name: str) -> Tensor:
        """An index's posterior, of shape (*over, values): exact for each draw, and averaged over the draws."""
        indices = {site.name: site for site in self.binding.model.of_kind("index")}
        if name not in indices:
            raise UnknownName(f"There is no summed-out index `{name}`.", hint=nearest(name, indices))
        binding = self.binding
        array = binding.instance.cached(
            ("probabilities", name), lambda: index_probabilities(binding.model, indices[name])
        )
        chunks = binding.chunks([array], self._inputs([array]), self.count)
        return torch.stack([chunk.sum(0) for [chunk] in chunks]).sum(0) / self.count

    def log_likelihood(self) -> dict[str, Tensor]:
        """For each `observe`, the log density of each of its values in each draw. One that is not scored has 0."""
        over = self._summed_over
        arrays = self.binding.instance.cached(("pointwise", over), lambda: pointwise(self.binding.model, over=over))
        return dict(zip(arrays, map(self._by_chain, self.computed(list(arrays.values()))), strict=True))

    def observed(self, name: str) -> np.ndarray:
        """The data of an `observe`, as its predictions are given: ratings as ratings, and text as positions."""
        values = self.binding.dataset.values[name]
        numbers = self.binding.numeric_labels.get(name)
        return values if numbers is None else recoded(values, numbers)

    def scored(self) -> dict[str, Tensor]:
        """For each `observe`, which of its values count: not those that are missing or conditioned on."""
        sites = self.binding.model.of_kind("observed")
        return {site.name: self.binding.evaluator.array(scored(site))[0] != 0 for site in sites}

    def computed(self, arrays: Sequence[Array]) -> list[Tensor]:
        """Any expressions of the model, each of shape (chains × draws, *axes)."""
        check_draws(self.count, sum(ir.count(array.axes) for array in arrays))
        return self.binding.compute(arrays, self._inputs(arrays), self.count)

    def _inputs(self, arrays: Sequence[Array]) -> dict[Array, Tensor]:
        model = self.binding.model
        read = frozenset().union(*(array.node.free for array in arrays))
        reads_indices = any(site.name in read for site in model.of_kind("index"))
        values = self.latents | self.params | (self.indices if reads_indices else {})
        variables = [site.value for site in model.of_kind("latent", "missing", "index")]
        variables += [param.value for param in model.params]
        return {array: values[array.node.attr] for array in variables if array.node.attr in read}

    @cached_property
    def indices(self) -> dict[str, Tensor]:
        """An exact draw of each summed-out index, for each draw of the latents."""
        binding = self.binding
        arrays, noises = binding.instance.cached("index draws", lambda: index_draws(binding.target(MARGINAL)))
        check_draws(self.count, sum(ir.count(array.axes) for array in arrays.values()))
        random = np.random.default_rng([self.seed, 1])
        noise = {a: torch.from_numpy(random.random((self.count, *ir.shape(a.axes)))).to(binding.device) for a in noises}
        outputs = list(arrays.values())
        return dict(zip(arrays, binding.compute(outputs, self._inputs(outputs) | noise, self.count), strict=True))

    def __getstate__(self) -> dict[str, Any]:
        """What is computed on demand is computed again. Between processes, each tensor would hold a file open."""
        state = {name: value for name, value in vars(self).items() if name not in ("samples", "indices")}
        return state | {part: {name: x.numpy(force=True) for name, x in state[part].items()} for part in _TENSORS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for part in _TENSORS:
            # Dask may hand over arrays that are read-only.
            arrays = {name: np.require(x, requirements="W") for name, x in state[part].items()}
            setattr(self, part, {name: torch.from_numpy(x).to(self.binding.device) for name, x in arrays.items()})
