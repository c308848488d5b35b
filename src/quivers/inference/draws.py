"""Draws from a posterior, and whatever can be computed from them on demand."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.data import Label
from quivers.errors import InferenceError, nearest
from quivers.ir import Array
from quivers.morphism import Binding
from quivers.morphism.binding import split


class UnknownName(InferenceError, KeyError):
    """A result has nothing of that name."""


class Draws:
    """Every tensor has the shape (chains, draws, *axes). Only the latents are stored."""

    def __init__(self, binding: Binding, positions: np.ndarray, seed: int) -> None:
        self._binding, self._seed = binding, seed
        self._shape, self._count = positions.shape[:2], math.prod(positions.shape[:2])
        self._params = {array: value.detach().clone() for array, value in binding.param_values().items()}
        density = binding.density
        rows = torch.from_numpy(positions.reshape(self._count, positions.shape[2])).to(binding.device)
        coordinates = dict(zip(density.coordinates, split(rows, [a.axes for a in density.coordinates]), strict=True))
        values = binding.compute(density.latents, coordinates | self._params, self._count)
        self._latents = {site.value: value for site, value in zip(binding.model.latents, values, strict=True)}

    @cached_property
    def samples(self) -> dict[str, Tensor]:
        """The latents and the summed-out indices."""
        return {array.node.attr: self._by_chain(value) for array, value in (self._latents | self._indices).items()}

    @property
    def coordinates(self) -> dict[str, tuple[Label, ...]]:
        """The labels of each object that has any."""
        return self._binding.dataset.coordinates

    def axes(self, name: str) -> tuple[str, ...]:
        return tuple(map(str, self._array(name).axes))

    def __iter__(self) -> Iterator[str]:
        return iter(self._binding.model.named)

    def __contains__(self, name: object) -> bool:
        return name in self._binding.model.named

    def __getitem__(self, name: str) -> Tensor:
        """A latent, an index or a `let`."""
        array = self._array(name)
        if array in self._latents:
            return self._by_chain(self._latents[array])
        inputs = self._latents | self._params
        if not array.node.free.isdisjoint(site.name for site in self._binding.model.of_kind("index")):
            inputs |= self._indices
        return self._by_chain(
            inputs[array] if array in inputs and array not in self._params else self._computed(array, inputs)
        )

    def probabilities(self, name: str) -> Tensor:
        """An index's posterior, of shape (*over, values): exact for each draw, and averaged over the draws."""
        indices = {site.name: site for site in self._binding.model.of_kind("index")}
        if name not in indices:
            raise UnknownName(f"There is no summed-out index `{name}`.", hint=nearest(name, indices))
        binding = self._binding
        array = binding.instance.kept(
            ("probabilities", name), lambda: binding.density.index_probabilities(indices[name])
        )
        chunks = binding.chunks([array], self._latents | self._params, self._count)
        return torch.stack([chunk.sum(0) for [chunk] in chunks]).sum(0) / self._count

    def _array(self, name: str) -> Array:
        named = self._binding.model.named
        if name not in named:
            raise UnknownName(
                f"The program has no `{name}`.", hint=nearest(name, named) or f"It has {', '.join(named)}."
            )
        return named[name]

    def _computed(self, array: Array, inputs: dict[Array, Tensor]) -> Tensor:
        read = {given: value for given, value in inputs.items() if given.node.attr in array.node.free}
        return self._binding.compute([array], read, self._count)[0]

    @cached_property
    def _indices(self) -> dict[Array, Tensor]:
        binding = self._binding
        arrays, noises = binding.density.index_draws
        random = np.random.default_rng([self._seed, 1])
        noise = {
            a: torch.from_numpy(random.random((self._count, *ir.shape(a.axes)))).to(binding.device) for a in noises
        }
        values = binding.compute(list(arrays.values()), self._latents | self._params | noise, self._count)
        return {site.value: value for site, value in zip(binding.model.of_kind("index"), values, strict=True)}

    def _by_chain(self, values: Tensor) -> Tensor:
        return values.reshape(*self._shape, *values.shape[1:])

    def element_names(self, name: str) -> list[str]:
        """`name[label, …]` for each element, in row-major order."""
        axes = self._array(name).axes
        labels = (
            [self._binding.label(axis, at) for axis, at in zip(axes, index, strict=True)]
            for index in np.ndindex(ir.shape(axes))
        )
        return [f"{name}[{', '.join(label)}]" if axes else name for label in labels]
