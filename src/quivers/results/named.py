"""What posterior draws and predictions share: tensors by name, on labelled axes."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from torch import Tensor

from quivers.data import Label
from quivers.errors import InferenceError, nearest
from quivers.ir import Array, Axis
from quivers.model.angles import periods
from quivers.morphism import Binding
from quivers.results.circular import unwrapped
from quivers.results.summary import MOST_SHOWN, Summary

_BLOCK_VALUES = 2**19


class UnknownName(InferenceError, KeyError):
    """A result has nothing of that name."""


class NamedDraws(ABC):
    """Every tensor has the shape (chains, draws, *axes). `shape` is (chains, draws)."""

    binding: Binding
    shape: tuple[int, int]
    # The verdict on the fit that they come from, each reason to doubt it, and what was done. Draws from a prior, or
    # straight from a guide, have had no verdict.
    converged: bool | None = None
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()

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

    def period(self, name: str) -> float:
        """A whole turn if the value is an angle, and otherwise 0."""
        return self.binding.instance.cached("periods", lambda: periods(self.binding.model)).get(name, 0.0)

    def _periods(self, names: Sequence[str], most: int | None = None) -> np.ndarray:
        """For each element, or the first `most` of each value."""
        sizes = [self._size(name) if most is None else min(self._size(name), most) for name in names]
        return np.repeat([self.period(name) for name in names], np.array(sizes, int))

    def columns(self, names: Sequence[str]) -> np.ndarray:
        """The elements of these values side by side, of shape (chains, draws, elements).

        Angles are unwrapped about their mean direction, so that draws on both sides of ±π lie together.
        """
        parts = [self[name].reshape(*self.shape, -1).numpy(force=True) for name in names]
        columns = parts[0] if len(parts) == 1 else np.concatenate([np.empty((*self.shape, 0)), *parts], 2)
        return unwrapped(columns, self._periods(names))

    def _summary_rows(self, name: str, most: int | None = None) -> list[str]:
        return self.element_names(name, most)

    def _summary_columns(self, names: Sequence[str]) -> np.ndarray:
        return self.columns(names)

    def blocks(self, names: Sequence[str]) -> Iterator[np.ndarray]:
        """`columns`, in pieces that are small enough to copy."""
        step = max(_BLOCK_VALUES // self.count, 1)
        if sum(map(self._size, names)) <= step:
            yield self._summary_columns(names)
            return
        for columns in (self._summary_columns([name]) for name in names):
            yield from (columns[:, :, start : start + step] for start in range(0, columns.shape[2], step))

    def _size(self, name: str) -> int:
        return math.prod(map(len, self.labels(name)))  # A forecast's axis also holds the rows that it follows.

    @property
    def main_names(self) -> list[str]:
        """The latents, and the indices that are shared by a whole block."""
        sites = self.binding.model.of_kind("latent", "missing", "index")
        return [site.name for site in sites if site.kind != "index" or not site.value.axes]

    def summary(self, names: Sequence[str] | str | None = None) -> Summary:
        """By default, of the `main_names`."""
        if not self.count:
            raise InferenceError("There are no draws to summarise: sampling stopped during warm-up.")
        names = self.main_names if names is None else [names] if isinstance(names, str) else names
        elements = [element for name in names for element in self._summary_rows(name)]
        return self._summarised(elements, self.blocks(names), self._periods(names))

    def _summarised(self, elements: Sequence[str], blocks: Iterable[np.ndarray], periods: np.ndarray) -> Summary:
        return Summary(elements, blocks, self.warnings, self.converged, are_chains=False, periods=periods)

    def __repr__(self) -> str:
        if not self.count:
            return f"{type(self).__name__}(no draws)"
        summary, left_out = self._brief()
        return summary.as_text(self.notes, left_out)

    def _repr_html_(self) -> str | None:
        if not self.count:
            return None
        summary, left_out = self._brief()
        return summary.as_html([f"{self.binding.morphism.arrow.name}: {self.description}.", *self.notes], left_out)

    @property
    def description(self) -> str:
        return f"{self.count:,} draws"

    def _brief(self) -> tuple[Summary, int]:
        """A summary of as many first elements of each variable as a display has room for, and how many are left."""
        sizes = {name: self._size(name) for name in self.main_names}
        names = list(sizes)[:MOST_SHOWN]
        most = max(n for n in range(1, MOST_SHOWN + 1) if sum(min(sizes[name], n) for name in names) <= MOST_SHOWN)
        elements = [element for name in names for element in self._summary_rows(name, most)]
        parts = (self._summary_columns([name])[:, :, :most] for name in names)
        draws = np.concatenate([np.empty((*self.shape, 0)), *parts], 2)
        return self._summarised(elements, [draws], self._periods(names, most)), sum(sizes.values()) - len(elements)

    def _array(self, name: str) -> Array:
        named = self.binding.model.named
        if name not in named:
            hint = nearest(str(name), named) or f"It has {', '.join(named)}."
            raise UnknownName(f"The program has no `{name}`.", hint=hint)
        return named[name]

    def _by_chain(self, values: Tensor) -> Tensor:
        return values.reshape(*self.shape, *values.shape[1:])
