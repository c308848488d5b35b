"""Which objects hold a model's rows, and how far a row reaches back."""

from __future__ import annotations

from collections.abc import Collection

from quivers.ir import Node, graph
from quivers.ir.arrays import crossed_axes, indices_of
from quivers.model.sites import Model


def row_objects(model: Model, indexed: Collection[str]) -> list[str]:
    """For each `observe`: the axis that a recurrence steps along, else its first that no column indexes."""
    stepped = {steps.axis.name for steps, _ in model.lags.values()}
    found = []
    for site in model.of_kind("observed"):
        names = [axis.name for axis in site.value.axes if axis.name not in indexed]
        found += [name for name in names if name in stepped][-1:] or names[:1]
    return list(dict.fromkeys(found))


def is_sequence(model: Model, name: str) -> bool:
    """Whether an element of this object goes on from those before it."""
    sums = (node for node in graph.walk(roots_of(model)) if node.op == "cumsum")
    axes = [*(steps.axis for steps, _ in model.lags.values()), *(axis for node in sums for axis in crossed_axes(node))]
    return any(axis.name == name for axis in axes)


def roots_of(model: Model) -> list[Node]:
    """All that simulation may compute."""
    inputs = (node for site in model.of_kind("latent", "index", "observed") for node in site.distribution.inputs)
    return [*inputs, *(array.node for array in model.lets.values())]


def rows_remembered(model: Model, name: str, size: int) -> int:
    """How many of the last training rows a new row can depend on, other than through a summary of them all.

    It is all of them if a row depends on its position, or on more than a fixed number of steps back.
    """
    if any(axis.name == name for site in model.sites for axis in site.value.axes[len(site.distribution.batch_axes) :]):
        return size
    lags = {
        index: lag for index, (steps, lag) in model.lags.items() if steps.axis.name == name and steps.groups is None
    }
    skipped = set(lags) | {
        each.value.node
        for each in model.reductions
        if name in each.over and all(axis.name != name for axis in each.value.axes)
    }
    reach = 0
    for node in graph.walk(roots_of(model)):
        # The places of imputed values are found by row, but are no part of the program.
        if node.op == "host" and node.attr[1] is None:
            skipped.add(node)
        elif (row := _row_singled_out(node, name)) is not None and 0 <= row < size:
            skipped.add(node)
            reach += int(row) + 1
    for node in graph.walk(roots_of(model), lambda node: node not in skipped):
        axes = () if node in skipped or node.op == "host" else node.axes if node.op == "iota" else crossed_axes(node)
        for axis in (axis for axis in axes if axis.name == name):
            if node.op != "gather" or indices_of(node)[axis] not in lags:
                return size
            reach += lags[indices_of(node)[axis]]
    return min(reach, size)


def _row_singled_out(node: Node, name: str) -> float | None:
    """As `then` does. That row must stay among the training rows."""
    is_test = node.op == "eq" and node.args[0].op == "iota" and node.args[1].op == "const"
    return node.args[1].attr if is_test and node.axes[0].name == name else None
