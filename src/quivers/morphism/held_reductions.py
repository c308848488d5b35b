"""Bind other rows than a program was trained on, with its reductions held at their training values."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.data import Dataset
from quivers.data.dataset import object_of
from quivers.ir import Array, Node, graph
from quivers.model.dependence import ancestors, roots_of
from quivers.model.model import Held, Reduction
from quivers.morphism.binding import Binding, bind_dataset


@dataclass(frozen=True)
class HeldBinding:
    """`waiting` has the training expression behind each held variable, which the caller must supply."""

    binding: Binding
    waiting: dict[Held, Array]

    def variable(self, held: Held, values: Tensor) -> Tensor:
        """A batch of training values, as the new binding reads them."""
        return _padded(values, self.waiting[held].axes, self.binding.dataset)


def held_reductions(training: Binding, rows: Collection[str], grown: Collection[str], in_full: bool) -> list[Held]:
    """Those over `grown` objects, and those over the rows that read data alone or that the rows themselves read.

    Any other, such as a total of the predictions, is taken over the new rows, unless `in_full`.
    """
    model = training.model
    on_rows, apart = (
        set(graph.walk([node for site in sites for node in site.distribution.inputs]))
        for sites in (
            [site for site in model.sites if any(axis.name in rows for axis in site.value.axes)],
            [site for site in model.of_kind("observed") if site.value.axes],
        )
    )
    imputed = {site.name for site in model.of_kind("missing")}
    given = {site.name for site in model.sites} | {param.value.node.attr for param in model.params}
    held = []
    for number, reduction in enumerate(model.reductions):
        value = reduction.value
        kept = {axis.name for axis in value.axes}
        leaves = (node for node in graph.walk([value.node], lambda node: node.free) if node.op in ("variable", "carry"))
        free = value.node.free & {node.attr for node in leaves}  # Not the user's functions.
        is_summary = value.node in on_rows or (value.node not in apart and (in_full or value.node.free <= imputed))
        is_wanted = reduction.over & {*grown} or (reduction.over & {*rows} and is_summary)
        if is_wanted and free <= given and kept.isdisjoint(rows) and all(axis.copy < 2 for axis in value.axes):
            held.append(Held(number, tuple(map(str, value.axes)), not value.node.free, not kept.isdisjoint(grown)))
    return held


def model_totals(training: Binding, held: Sequence[Held], groups: Collection[str]) -> dict[Held, set[str]]:
    """Those that read latents, and are totals or have a value for each of some `groups`, with their predictors.

    Such as the denominator of a share or a conditional logit, they are part of the model and no summary of the data.
    """
    model, dataset = training.model, training.dataset
    imputed = {site.name for site in model.of_kind("missing")}
    totals = {}
    for each in held:
        reduction, kept = model.reductions[each.number], {*map(object_of, each.axes)}
        if reduction.value.node.free <= imputed or (kept.isdisjoint(groups) and not _is_total(training, reduction)):
            continue
        read = _keys_read([reduction.value.node])
        observed = ancestors(model, read)
        read |= _keys_read([n for site in model.sites if site.name in observed for n in site.distribution.inputs])
        on_rows = {key for key in read if reduction.over & {*map(object_of, dataset.axes.get(key, ()))}}
        if any(dataset.indexes.get(key) not in kept for key in on_rows):
            totals[each] = read
    return totals


def _is_total(training: Binding, reduction: Reduction) -> bool:
    """A sum that the program divides by its number of terms is a mean."""
    count = math.prod(training.dataset.sizes.get(name, 1) for name in reduction.over)
    return reduction.is_total and reduction.value.node / count not in graph.walk(roots_of(training.model))


def _keys_read(roots: Sequence[Node]) -> set[str]:
    return {node.attr for node in graph.walk(roots) if node.op == "data"}


def bind_with_held(
    training: Binding, dataset: Dataset, held: Sequence[Held], data: Any, checked: bool = True
) -> HeldBinding:
    """For simulation. `data` are the user's own, for errors to cite."""
    arrays = {each: training.model.reductions[each.number].value for each in held}
    values = {
        each: _padded(training.evaluator.array(array), array.axes, dataset) if each.is_data else None
        for each, array in arrays.items()
    }
    binding = bind_dataset(training.morphism, dataset, training.device, True, values, data, checked)
    return HeldBinding(binding, {each: array for each, array in arrays.items() if not each.is_data})


def _padded(values: Tensor, axes: ir.Axes, dataset: Dataset) -> Tensor:
    """New groups come after the training ones, and have no value."""
    widths = [width for axis in reversed(axes) for width in (0, dataset.sizes.get(axis.name, axis.size) - axis.size)]
    return to_sorted(torch.nn.functional.pad(values, widths, value=math.nan) if any(widths) else values, axes)
