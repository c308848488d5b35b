"""What posterior draws and predictions share: tensors by name, on labelled axes."""

from __future__ import annotations

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
from torch import Tensor

from quivers.data import Label
from quivers.errors import InferenceError, nearest
from quivers.inference.summary import Summary
from quivers.ir import Array, Axis
from quivers.morphism import Binding


class UnknownName(InferenceError, KeyError):
    """A result has nothing of that name."""


class NamedDraws(ABC):
    """Every tensor has the shape (chains, draws, *axes). `shape` is (chains, draws)."""

    binding: Binding
    shape: tuple[int, int]

    @abstractmethod
    def __getitem__(self, name: str) -> Tensor:
        """A site or a `let`."""

    def __iter__(self) -> Iterator[str]:
        return iter(self.binding.model.named)

    def __contains__(self, name: object) -> bool:
        return name in self.binding.model.named

    @property
    def count(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def coordinates(self) -> dict[str, tuple[Label, ...]]:
        """The labels of each object that has any."""
        return self.binding.dataset.coordinates

    def axes(self, name: str) -> tuple[str, ...]:
        return tuple(map(str, self._array(name).axes))

    def labels(self, name: str) -> list[Sequence[Label]]:
        """For each axis of a value, its labels, or else its positions."""
        return [self._labels(axis) for axis in self._array(name).axes]

    def _labels(self, axis: Axis) -> Sequence[Label]:
        labels = self.coordinates.get(axis.name, ())
        return labels if len(labels) == axis.size else range(axis.size)

    def element_names(self, name: str, most: int | None = None) -> list[str]:
        """`name[label, …]` for each element, or the first `most`, in row-major order."""
        labels = [list(map(str, each[:most])) for each in self.labels(name)]
        places = itertools.islice(itertools.product(*labels), most)
        return [f"{name}[{', '.join(place)}]" for place in places] if labels else [name]

    def columns(self, names: Sequence[str]) -> np.ndarray:
        """The elements of these values side by side, of shape (chains, draws, elements)."""
        columns = [self[name].reshape(*self.shape, -1).numpy(force=True) for name in names]
        return columns[0] if len(columns) == 1 else np.concatenate([np.empty((*self.shape, 0)), *columns], 2)

    def _summary(
        self, names: Sequence[str] | str, warnings: Sequence[str] = (), converged: bool = True, are_chains: bool = True
    ) -> Summary:
        names = [names] if isinstance(names, str) else names
        elements = [element for name in names for element in self.element_names(name)]
        return Summary(elements, self.columns(names), warnings, converged, are_chains)

    def _array(self, name: str) -> Array:
        named = self.binding.model.named
        if name not in named:
            hint = nearest(str(name), named) or f"It has {', '.join(named)}."
            raise UnknownName(f"The program has no `{name}`.", hint=hint)
        return named[name]

    def _by_chain(self, values: Tensor) -> Tensor:
        return values.reshape(*self.shape, *values.shape[1:])
