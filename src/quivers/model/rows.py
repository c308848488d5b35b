"""Which objects hold a model's rows, and whether those rows stand alone."""

from __future__ import annotations

from collections.abc import Collection

from quivers.ir import Node, graph
from quivers.ir.arrays import crossed_axes
from quivers.model.sites import Model


def row_objects(model: Model, indexed: Collection[str]) -> list[str]:
    """For each `observe`: the axis that a recurrence steps along, else its first that no column indexes."""
    stepped = {steps.axis.name for steps, _ in model.lags.values()}
    found = []
    for site in model.of_kind("observed"):
        names = [axis.name for axis in site.value.axes if axis.name not in indexed]
        found += [name for name in names if name in stepped][-1:] or names[:1]
    return list(dict.fromkeys(found))


def roots_of(model: Model) -> list[Node]:
    """All that simulation may compute."""
    inputs = (node for site in model.of_kind("latent", "index", "observed") for node in site.distribution.inputs)
    return [*inputs, *(array.node for array in model.lets.values())]


def are_linked(model: Model, name: str) -> bool:
    """Whether a row's value depends on its position or on other rows, other than through a summary of them all."""
    for site in model.sites:
        if any(axis.name == name for axis in site.value.axes[len(site.distribution.batch_axes) :]):
            return True
    summaries = {
        each.value.node
        for each in model.reductions
        if name in each.over and all(axis.name != name for axis in each.value.axes)
    }
    # The places of imputed values are found by row, but are no part of the program.
    is_plumbing = (node for node in graph.walk(roots_of(model)) if node.op == "host" and node.attr[1] is None)
    skipped = summaries | set(is_plumbing)
    for node in graph.walk(roots_of(model), lambda node: node not in skipped):
        axes = () if node in skipped or node.op == "host" else node.axes if node.op == "iota" else crossed_axes(node)
        if any(axis.name == name for axis in axes):
            return True
    return any(steps.axis.name == name for steps, _ in model.lags.values())
