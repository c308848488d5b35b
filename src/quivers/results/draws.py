"""Named draws on labelled axes: what posteriors and predictions share, and the record of the run that made them."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import MappingProxyType
from typing import Any, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.data import Label
from quivers.data.labels import recoded
from quivers.errors import InferenceError, nearest
from quivers.ir import Array, Axis
from quivers.model.angles import periods
from quivers.model.limits import check_draws
from quivers.model.marginalize import index_draws, index_probabilities
from quivers.model.passes import MARGINAL, UNCONSTRAINED
from quivers.model.pointwise import pointwise, scored
from quivers.model.target import Passes
from quivers.morphism import Binding, Morphism
from quivers.morphism.binding import Source, split
from quivers.results import tabular
from quivers.results.blocks import Block, in_blocks
from quivers.results.summary import PROB, Summary, unwrapped
from quivers.results.tabular import MOST_SHOWN
from quivers.results.tidy import Columns, LabelledArray, label_array, long_columns, wide_columns
from quivers.util import cached_property

STATISTICS = ("log_density", "acceptance", "diverging", "tree_depth", "num_steps", "energy")
_BLOCK_VALUES = 2**19
_LARGE = 0.05  # A latent with less than this share of the positions is cheap to copy, and then quicker to read.
# It sets the draws of the latents that are integrated out apart from all else that a seed decides.
_NOISE_STREAM = 0x6E6F6973
_TENSORS, _ON_DEMAND = ("latents", "params"), ("samples", "indices", "_correlations")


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
        return [self.axis_labels(axis) for axis in self._array(name).axes]

    def axis_labels(self, axis: Axis) -> Sequence[Label]:
        labels = self.coordinates.get(axis.name) or self._labels_of_gaps(axis)
        return labels if len(labels) == axis.size else range(axis.size)

    def _labels_of_gaps(self, axis: Axis) -> Sequence[Label]:
        """An imputed value goes by the place where it is missing."""
        model = self.binding.model
        for key in (site.imputes for site in model.of_kind("missing") if site.imputes and axis in site.value.axes):
            places = zip(model.named[key].axes, np.isnan(self.binding.dataset.values[key]).nonzero(), strict=True)
            labels = [list(map(self.axis_labels(own).__getitem__, at.tolist())) for own, at in places]
            return [each[0] if len(each) == 1 else ", ".join(map(str, each)) for each in zip(*labels, strict=True)]
        return ()

    def element_names(self, name: str, most: int | None = None) -> list[str]:
        """`name[label, …]` for each element, or the first `most`, in row-major order."""
        return [f"{name}[{labels}]" for labels in self.element_labels(name, most)] if self.axes(name) else [name]

    def element_labels(self, name: str, most: int | None = None) -> list[str]:
        """`label, …` for each element, or the first `most`, in row-major order."""
        labels = [list(map(str, each[:most])) for each in self.labels(name)]
        return list(map(", ".join, itertools.islice(itertools.product(*labels), most)))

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

    def _first_columns(self, name: str, most: int) -> np.ndarray:
        return self._summary_columns([name])[:, :, :most]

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
        return self.binding.model.reported

    @property
    def shown_names(self) -> list[str]:
        """The `main_names` as a table lists them: those of the population, then those of ever more groups or rows."""
        observed = (site.distribution.batch_axes for site in self.binding.model.of_kind("observed"))
        many = {*self.binding.dataset.indexes.values(), *(axis.name for axes in observed for axis in axes)}
        sizes = {name: [axis.size for axis in self._array(name).axes if axis.name in many] for name in self.main_names}
        return sorted(sizes, key=lambda name: max(sizes[name], default=0))

    def _chosen(self, names: Sequence[str] | str | None) -> Sequence[str]:
        if not self.count:
            raise InferenceError("There are no draws to summarise: sampling stopped during warm-up.")
        return self.shown_names if names is None else [names] if isinstance(names, str) else names

    def summary(self, names: Sequence[str] | str | None = None, prob: float = PROB) -> Summary:
        """By default, of the `shown_names`. `prob` is the probability within the central credible interval."""
        names = self._chosen(names)
        return self._summarised(names, self.blocks(names), prob=prob)

    def _summarised(
        self, names: Sequence[str], blocks: Iterable[np.ndarray], most: int | None = None, prob: float = PROB
    ) -> Summary:
        """Of each value's elements, or the first `most`."""
        elements = [element for name in names for element in self._summary_rows(name, most)]
        diagnosed, periods = self._known_diagnostics(names, most), self._periods(names, most)
        return Summary(elements, blocks, self.warnings, self.converged, diagnosed, periods, prob)

    def _known_diagnostics(self, names: Sequence[str], most: int | None) -> np.ndarray | None:
        return None

    def to_pandas(self, names: Sequence[str] | str | None = None, long: bool = False) -> Any:
        """The draws, with a column for each element. If `long`, they have a row for each, labelled by its axes."""
        return tabular.to_pandas(self._frame(self._chosen(names), long))

    def to_polars(self, names: Sequence[str] | str | None = None, long: bool = False) -> Any:
        """As `to_pandas`."""
        return tabular.to_polars(self._frame(self._chosen(names), long))

    def _frame(self, names: Sequence[str], long: bool) -> Columns:
        arrays = {str(name): self._labelled_array(name) for name in names}
        if not long:
            return wide_columns(arrays, self.shape)
        check_draws(self.count, sum(each.values[0, 0].size * (4 + len(each.coordinates)) for each in arrays.values()))
        return long_columns(arrays, self.shape, {name: self._beside(name) for name in names})

    def _labelled_array(self, name: str) -> LabelledArray:
        coordinates = dict(zip(self.axes(name), map(label_array, self.labels(name)), strict=True))
        return LabelledArray(self[name].numpy(force=True), coordinates)

    def _beside(self, name: str) -> Columns:
        """Other columns that describe its elements."""
        return {}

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
        sizes = {name: self._size(name) for name in self.shown_names}
        names = list(sizes)[:MOST_SHOWN]
        most = max(n for n in range(1, MOST_SHOWN + 1) if sum(min(sizes[name], n) for name in names) <= MOST_SHOWN)
        parts = (self._first_columns(name, most) for name in names)
        draws = np.concatenate([np.empty((*self.shape, 0)), *parts], 2)
        return self._summarised(names, [draws], most), sum(sizes.values()) - draws.shape[2]

    def _array(self, name: str) -> Array:
        named = self.binding.model.named
        if name not in named:
            hint = nearest(str(name), named) or f"It has {', '.join(named)}."
            raise UnknownName(f"The program has no `{name}`.", hint=hint)
        return named[name]

    def _by_chain(self, values: Tensor) -> Tensor:
        return values.reshape(*self.shape, *values.shape[1:])


class Draws(NamedDraws):
    """Only the latents are stored, with the values that the `param`s had. `seed` decides the draws of the indices."""

    _summed_over: tuple[str, ...] | None = None
    # What the verdict found of each latent's elements, which a summary need not compute again.
    diagnosed: Mapping[str, np.ndarray] = MappingProxyType({})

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
        count, layout = chains * draws, [array.axes for array in target.coordinates]
        values: dict[Array, Tensor] = {}
        # Latents that need no transform stay in the positions' memory, if they make up most of it.
        if positions.flags.c_contiguous:
            parts = split(torch.from_numpy(positions).reshape(count, dimension), layout)
            pairs = zip(target.coordinates, parts, strict=True)
            large = {array: x for array, x in pairs if array in target.values and x.numel() > _LARGE * positions.size}
            if 2 * sum(x.numel() for x in large.values()) > positions.size:
                values = {array: x.to(binding.device) for array, x in large.items()}
        others = [array for array in target.values if array not in values]
        check_draws(count, sum(ir.count(array.axes) for array in others), copies=1)
        random = np.random.default_rng([seed % 2**64, _NOISE_STREAM])

        # Both are made a few draws at a time, since a whole copy would take as much memory as the result.
        def coordinate(array: Array, first: int, start: int, length: int) -> Tensor:
            chain, draw = np.divmod(np.arange(start, start + length), draws)
            rows = positions[chain, draw, first : first + ir.count(array.axes)]
            return torch.from_numpy(rows.reshape(length, *ir.shape(array.axes))).to(binding.device)

        def noise(array: Array, start: int, length: int) -> Tensor:
            return torch.from_numpy(random.standard_normal((length, *ir.shape(array.axes)))).to(binding.device)

        firsts = itertools.accumulate(map(ir.count, layout), initial=0)
        inputs: dict[Array, Source] = {
            a: partial(coordinate, a, at) for a, at in zip(target.coordinates, firsts, strict=False)
        }
        read = frozenset().union(*(array.node.free for array in others))
        inputs = {array: source for array, source in inputs.items() if array.node.attr in read}
        inputs |= {array: partial(noise, array) for array in target.noise}
        values |= zip(others, binding.compute(others, inputs | params, count), strict=True)
        latents = {site.name: values[a] for site, a in zip(binding.model.latents, target.values, strict=True)}
        return Draws(binding, (chains, draws), latents, {a.node.attr: value for a, value in params.items()}, seed)

    @property
    def model(self) -> Morphism:
        return cast(Morphism, self.binding.morphism)

    def take(self, rows: np.ndarray) -> Draws:
        """Some of the pooled draws, as one chain."""
        latents = {name: values[rows] for name, values in self.latents.items()}
        return Draws(self.binding, (1, len(rows)), latents, self.params, self.seed)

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
        arrays = self._pointwise()
        return dict(zip(arrays, map(self._by_chain, self.computed(list(arrays.values()))), strict=True))

    def log_likelihood_blocks(self) -> Iterator[Block]:
        """The same values a block of rows at a time, each with all its draws, so that any number fit in memory."""
        for name, array in self._pointwise().items():
            for positions, values in in_blocks(self.binding, array, self._inputs([array]), self.count):
                yield Block(name, positions, self._by_chain(values))

    def _pointwise(self) -> dict[str, Array]:
        over = self._summed_over
        return self.binding.instance.cached(("pointwise", over), lambda: pointwise(self.binding.model, over=over))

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
        state = {name: value for name, value in vars(self).items() if name not in _ON_DEMAND}
        return state | {part: {name: x.numpy(force=True) for name, x in state[part].items()} for part in _TENSORS}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for part in _TENSORS:
            # Dask may hand over arrays that are read-only.
            arrays = {name: np.require(x, requirements="W") for name, x in state[part].items()}
            setattr(self, part, {name: torch.from_numpy(x).to(self.binding.device) for name, x in arrays.items()})


class SamplerOutput(Protocol):
    """What a result keeps of Markov chains. They also have an attribute for each of the `STATISTICS`."""

    @property
    def step_size(self) -> np.ndarray: ...

    @property
    def metrics(self) -> Sequence[Any]:
        """Each has a `kind`."""

    @property
    def num_gradients(self) -> int: ...

    @property
    def interrupted(self) -> bool: ...


@dataclass(frozen=True)
class RunRecord:
    """How some draws were made. Its fields are keys of the saved format."""

    method: str
    backend: str
    converged: bool
    # Each reason to doubt the draws, and what `fit` did.
    warnings: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    # Each has the shape (chains, draws).
    statistics: dict[str, np.ndarray] = field(default_factory=dict)
    # For each chain.
    step_sizes: tuple[float, ...] = ()
    metrics: tuple[str, ...] = ()
    num_gradients: int = 0
    # Figures about the whole run, by name.
    figures: dict[str, float] = field(default_factory=dict)
    # Whether its log likelihoods sum out the indices that values share. Those saved in format 1 do not.
    sums_shared_indices: bool = True

    @property
    def is_mcmc(self) -> bool:
        """Whether the draws are Markov chains, and not independent draws from an approximation."""
        return self.method == "nuts"

    @staticmethod
    def of_chains(chains: SamplerOutput, backend: str, converged: bool, warnings: Sequence[str]) -> RunRecord:
        return RunRecord(
            "nuts",
            backend,
            converged and not chains.interrupted,
            tuple(warnings),
            statistics={name: getattr(chains, name) for name in STATISTICS},
            step_sizes=tuple(chains.step_size.tolist()),
            metrics=tuple(metric.kind for metric in chains.metrics),
            num_gradients=chains.num_gradients,
        )
