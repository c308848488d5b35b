"""Find the values that new elements of an object would change at its fitted elements.

The draws belong to the program at its training size. Where more elements alter the fitted ones, as in `eigh` or a
`softmax` along the object, the larger program is another model, of which the draws say nothing. So one draw is run at
both sizes, and the fitted elements are compared.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.data import Dataset
from quivers.data.dataset import object_of
from quivers.data.new_rows import PredictionData
from quivers.errors import DataError, Span
from quivers.ir import Array
from quivers.model.model import Held
from quivers.morphism.held_reductions import bind_with_held
from quivers.results.draws import Draws

# Above the error of a solver or an ill-conditioned factor: as shares of a value's spread, and of its size.
_OF_SPREAD, _OF_SIZE = 1e-4, 1e-6

# Each `let`, and each argument of a site by its number, with its axes.
_Values = dict[tuple[str, int], tuple[ir.Axes, np.ndarray]]


@dataclass(frozen=True)
class Growth:
    """`sources` has, for each object that gains elements beside all its fitted ones, their training positions or −1."""

    sources: Mapping[str, np.ndarray]

    @staticmethod
    def of(extension: PredictionData, training: Dataset) -> Growth:
        sources = extension.sources.items()
        return Growth({name: at for name, at in sources if len(at) > (at >= 0).sum() == training.sizes[name]})

    def moved_lets(self, draws: Draws, extension: PredictionData, held: Sequence[Held]) -> set[str]:
        """The `let`s on a grown object whose fitted elements move. It is an error if a site's arguments do."""
        if not self.sources:
            return set()
        draw, training = draws.take(np.array([draws.count - 1])), draws.binding.dataset
        # Holding `root @ z` for the fitted groups would only hide that the new groups' values do not go with them.
        over = [each.over & self.sources.keys() for each in draws.binding.model.reductions]
        held = [each for each in held if each.is_data or over[each.number].isdisjoint(map(object_of, each.axes))]
        dataset = self._dataset(training, extension.dataset)
        after = self._values(draw, dataset, held)
        moved = self._moved(Growth({})._values(draw, training, held), after)
        # Nor may a new row depend on whether a later one is asked for, unless they make up a new group together.
        name, sources = next(iter(self.sources.items()))
        is_alone = len(self.sources) == 1 and name in extension.rows and name not in dataset.indexes.values()
        if is_alone and sources[-1] < 0 and (sources < 0).sum() > 1:
            shorter = Growth({name: sources[:-1]})._values(draw, _without_last(dataset, name), held)
            moved |= Growth({name: np.r_[np.arange(len(sources) - 1), -1]})._moved(shorter, after)
        model = draws.binding.model
        for site in (site for site in model.sites if site.name in {name for name, _ in moved}):
            raise self.refusal(f"the distribution of `{site.name}`", site.span)
        return {name for name, _ in moved if any(axis.name in self.sources for axis in model.lets[name].axes)}

    def refusal(self, what: str, span: Span | None = None) -> DataError:
        objects = " or ".join(f"`{name}`" for name in sorted(self.sources))
        return DataError(
            f"New elements of {objects} would change {what} at the earlier ones, so they cannot be predicted.",
            span,
            "Something reads the whole axis, as `eigh`, `softmax`, a full matrix or a `mean` of the whole past does. "
            "Use `cholesky` for a root and an object of fixed size for a window, "
            "or add the new elements to the training data with the outcome missing.",
        )

    def _dataset(self, training: Dataset, new: Dataset) -> Dataset:
        """The training data with the new elements, and none of the other changes that a prediction asks for."""
        values = {}
        for key, old in training.values.items():
            objects = [object_of(axis) for axis in training.axes[key]]
            values[key] = old[self._filling(objects, old.shape)] if objects else old
            if key in new.values and new.values[key].shape == values[key].shape and self.sources.keys() & objects:
                values[key] = new.values[key].copy()
                values[key][self._fitted(objects, old.shape)] = old

        def joined(kept: Mapping[str, Any], grown: Mapping[str, Any]) -> dict[str, Any]:
            others = {name: each for name, each in kept.items() if name not in self.sources}
            return others | {name: grown[name] for name in self.sources if name in grown}

        return replace(
            training,
            values=values,
            levels=new.levels,
            sizes=joined(training.sizes, new.sizes),
            coordinates=joined(training.coordinates, new.coordinates),
            identities=joined(training.identities, new.identities),
            origins=joined(training.origins, new.origins),
        )

    def _values(self, draw: Draws, dataset: Dataset, held: Sequence[Held]) -> _Values:
        """New elements of a site repeat fitted ones."""
        training = draw.binding
        bound = bind_with_held(training, dataset, held, None)
        given = {site.name: site.value for site in training.model.of_kind("latent", "index", "observed")}
        given |= {param.name: param.value for param in training.model.params}
        variables: dict[str, Tensor] = {}
        for (name, array), values in zip(given.items(), draw.computed(list(given.values())), strict=True):
            places = self._filling([axis.name for axis in array.axes], values.shape[1:])
            filled = torch.as_tensor(values[0].numpy(force=True)[places], device=training.device)
            variables[name] = to_sorted(filled[None].nan_to_num(0.0), array.axes)
        for each, values in zip(bound.waiting, draw.computed(list(bound.waiting.values())), strict=True):
            variables[each.name] = bound.variable(each, values)
        model = bound.binding.model
        arrays = {(name, 0): array for name, array in model.lets.items()}
        for site in model.sites:
            arrays |= {(site.name, n): Array(node, node.axes) for n, node in enumerate(site.distribution.inputs)}
        with torch.no_grad():
            found = bound.binding.evaluator.arrays(list(arrays.values()), variables)
        return {key: (arrays[key].axes, x[0].numpy(force=True)) for key, x in zip(arrays, found, strict=True)}

    def _moved(self, before: _Values, after: _Values) -> set[tuple[str, int]]:
        return {key for key in before.keys() & after.keys() if self._differ(*before[key], *after[key])}

    def _differ(self, axes: ir.Axes, before: np.ndarray, grown_axes: ir.Axes, after: np.ndarray) -> bool:
        if list(map(str, axes)) != list(map(str, grown_axes)):  # An axis of one element may have been folded away.
            return False
        after = after[self._fitted([axis.name for axis in axes], before.shape)]
        is_finite = np.isfinite(before) & np.isfinite(after)
        before, after = np.asarray(before)[is_finite], np.asarray(after)[is_finite]
        return bool(before.size) and not np.allclose(after, before, _OF_SIZE, _OF_SPREAD * before.std() + 1e-12)

    def _fitted(self, objects: Sequence[str], shape: Sequence[int]) -> tuple[np.ndarray, ...]:
        """The index that takes a grown array to its training elements, in their order."""
        pairs = zip(objects, shape, strict=True)
        return np.ix_(*(self.sources[name].argsort()[-n:] if name in self.sources else range(n) for name, n in pairs))

    def _filling(self, objects: Sequence[str], shape: Sequence[int]) -> tuple[np.ndarray, ...]:
        """The index that takes a training array to the grown size."""
        places = []
        for name, size in zip(objects, shape, strict=True):
            sources = self.sources.get(name, np.arange(size))
            places.append(np.where(sources < 0, np.arange(len(sources)) % size, sources))
        return np.ix_(*places)


def _without_last(dataset: Dataset, name: str) -> Dataset:
    def shortened(by_object: Mapping[str, Any]) -> dict[str, Any]:
        return {each: items[:-1] if each == name else items for each, items in by_object.items()}

    values = {
        key: x[(..., *(slice(-1 if object_of(axis) == name else None) for axis in dataset.axes[key]))]
        for key, x in dataset.values.items()
    }
    return replace(
        dataset,
        values=values,
        sizes={**dataset.sizes, name: dataset.sizes[name] - 1},
        coordinates=shortened(dataset.coordinates),
        identities=shortened(dataset.identities),
        origins=shortened(dataset.origins),
    )
