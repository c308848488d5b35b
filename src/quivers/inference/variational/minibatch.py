"""Minibatches along a named axis. Past the first, each costs only its own rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.errors import InferenceError, nearest
from quivers.inference.posterior import Posterior
from quivers.model.subsample import Subsample, take
from quivers.model.target import Passes
from quivers.morphism.binding import split
from quivers.util import cached_property, require_count


@dataclass(frozen=True)
class Minibatch:
    """Each step sees `size` rows of the object `axis`. The rows are shuffled for each pass over them."""

    axis: str
    size: int

    def __post_init__(self) -> None:
        require_count("size", self.size, 1)


class Batches:
    """An endless supply for one set of data."""

    def __init__(self, whole: Posterior, minibatch: Minibatch, by_row: bool) -> None:
        self.whole, binding, model = whole, whole.binding, whole.binding.model
        axes = {str(axis): axis for array in model.named.values() for axis in array.axes if not axis.copy}
        if not isinstance(minibatch.axis, str) or minibatch.axis not in axes:
            hint = nearest(str(minibatch.axis), axes) or f"It has {', '.join(axes) or 'none'}."
            raise InferenceError(f"The program has no axis `{minibatch.axis}` to take minibatches along.", hint=hint)
        self.axis = axis = axes[minibatch.axis]
        self.size = size = min(minibatch.size, axis.size)
        self.subsample = Subsample(axis, size, by_row)
        self.passes: Passes = (*whole.passes, self.subsample)
        self.target = binding.target(self.passes)
        self.backend, self.by_row = "torch" if by_row else whole.backend, by_row
        self.dimension = self.target.dimension
        self.local = [site for site in model.latents if axis in site.value.axes]
        values = binding.evaluator.run(list(self.target.given.values()), {})
        self.given = {name: value.contiguous() for name, value in zip(self.target.given, values, strict=True)}
        # Whether a guide's gradient names only the batch's columns, for an optimiser that then moves only those.
        self.is_sparse = False
        self._waiting = np.empty(0, np.int64)

    @property
    def is_between_passes(self) -> bool:
        return len(self._waiting) < self.size

    def draw(self, random: np.random.Generator) -> Batch:
        if self.is_between_passes:
            self._waiting = random.permutation(self.axis.size)
        rows, self._waiting = self._waiting[: self.size], self._waiting[self.size :]
        return Batch(self, torch.from_numpy(np.sort(rows)))

    @cached_property
    def places(self) -> list[Tensor]:
        """For each latent, where its coordinates lie in a whole position."""
        return split(torch.arange(self.whole.dimension)[None], [array.axes for array in self.whole.coordinates])


@dataclass(frozen=True)
class Batch:
    source: Batches
    rows: Tensor

    def of(self, values: Tensor, axes: ir.Axes, leading: int = 0) -> Tensor:
        return take(values, axes, self.source.axis, self.rows, leading)

    def own(self, moments: Tensor, *vectors: Tensor) -> tuple[Tensor, ...]:
        """The columns of a guide's tensors that belong to this batch's coordinates."""
        pairs = zip(self.source.places, self.source.whole.coordinates, strict=True)
        columns = torch.cat([self.of(places, array.axes, 1).flatten() for places, array in pairs]).to(moments.device)
        taken = moments.gather(1, columns.expand(len(moments), -1), sparse_grad=self.source.is_sparse)
        return taken, *(vector[columns] for vector in vectors)

    def total(self, terms: Tensor) -> Tensor:
        """From a guide's terms for each coordinate, its estimate for all the rows."""
        layout = [array.axes for array in self.source.target.coordinates]
        return sum(map(self.estimate, split(terms, layout), layout), terms.new_zeros(()))

    def estimate(self, terms: Tensor, axes: ir.Axes) -> Tensor:
        """The sum over all the rows for each draw, as the batch estimates it, or with `by_row` as each row does."""
        source = self.source
        if source.by_row:
            by_row = terms.movedim(1 + axes.index(source.subsample.batch), 1)
            return by_row.reshape(len(terms), source.size, -1).sum(2) * source.axis.size
        return terms.reshape(len(terms), -1).sum(1) * (
            source.axis.size / source.size if source.subsample.batch in axes else 1
        )

    def log_density(self, positions: Tensor) -> Tensor:
        """The batch's estimate, from positions that hold only its own coordinates."""
        source = self.source
        binding, target = source.whole.binding, source.target
        given = {name: self.of(values, target.given[name].axes, 1) for name, values in source.given.items()}
        wholes = binding.param_values().items()
        params = {cut: self.of(x, array.axes, 1) for cut, (array, x) in zip(target.params, wholes, strict=True)}
        posterior = Posterior.of(binding.with_constants(given), source.backend, True, source.passes)
        return posterior.log_density(positions, params)
