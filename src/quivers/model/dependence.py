"""Which objects hold a model's rows, and how far a row reaches back."""

from __future__ import annotations

from collections.abc import Collection

from quivers.ir import Node, graph
from quivers.ir.nodes import crossed_axes
from quivers.ir.ops import HOST, indices_of
from quivers.model.model import Model


def row_objects(model: Model, indexed: Collection[str]) -> list[str]:
    """For each `observe`: the axis that a recurrence steps along, else its first that no column indexes."""
    stepped = {steps.axis.name for steps, _ in model.lags.values()}
    found = []
    for site in model.of_kind("observed"):
        names = [axis.name for axis in site.value.axes if axis.name not in indexed]
        found += [name for name in names if name in stepped][-1:] or names[:1]
    return list(dict.fromkeys(found))


def column_objects(model: Model, indexed: Collection[str], rows: Collection[str]) -> set[str]:
    """The other objects along which an `observe` has separate values."""
    found = {axis.name for site in model.of_kind("observed") for axis in site.distribution.batch_axes}
    return found - {*indexed, *rows}


def carried_data(model: Model) -> set[tuple[str, str]]:
    """Each key or site, with an object, such that its value at one element can reach another element."""
    sites = {site.name: site for site in model.sites}
    held = {each.value.node for each in model.reductions if not each.value.node.free and not each.value.axes}
    reads: dict[str, list[Node]] = {}
    for node in graph.walk(roots_of(model), lambda node: node not in held):
        for axis in crossed_axes(node) if node not in held else ():
            # An index column reads only the elements that it names.
            if node.op != "gather" or indices_of(node)[axis].op != "data":
                reads.setdefault(axis.name, []).extend(node.args)
    for site in model.sites:
        for axis in site.value.axes[len(site.distribution.batch_axes) :]:
            reads.setdefault(axis.name, []).extend(site.distribution.inputs)
    carried: set[tuple[str, str]] = set()
    for name, roots in reads.items():
        seen: set[str] = set()
        while found := {node.attr for node in graph.walk(roots) if node.op in ("data", "variable")} - seen:
            seen |= found
            roots = [node for each in found if each in sites for node in sites[each].distribution.inputs]
        carried |= {(key, name) for key in seen}
    return carried


def whitened_latents(model: Model, key: str, objects: Collection[str]) -> set[str]:
    """The latents that are mixed by a factorisation, across one of these objects, of a matrix that reads `key`.

    Such a latent, as `z` in `cholesky(K(x)) @ z`, has a meaning only beside the matrix that it was fitted with.
    """
    latents = {site.name: {axis.name for axis in site.value.axes} for site in model.latents}
    reading: set[Node] = set()
    factored: set[Node] = set()
    found: set[str] = set()
    for node in graph.walk(roots_of(model)):
        crossed = {axis.name for axis in crossed_axes(node)}
        if (node.op == "data" and node.attr == key) or not reading.isdisjoint(node.args):
            reading.add(node)
        if node.op in ("cholesky", "eigh", "solve") and node.args[0] in reading and not crossed.isdisjoint(objects):
            factored.add(node)
            mixed = node.args[1:]  # A right-hand side, if it has one.
        elif not factored.isdisjoint(node.args):
            factored.add(node)
            mixed = node.args
        else:
            continue
        found |= {name for arg in mixed for name in arg.free if crossed & latents.get(name, set())}
    return found


def ancestors(model: Model, names: Collection[str], stop: Collection[str] = ()) -> set[str]:
    """The sites of these names, and all that they are drawn from, except by way of those in `stop`."""
    sites = {site.name: site for site in model.sites}
    found = [name for name in names if name in sites]
    for name in found:
        found += [each for each in sites[name].reads if each in sites and each not in found and name not in stop]
    return set(found)


def roots_of(model: Model) -> list[Node]:
    """All that simulation may compute."""
    inputs = (node for site in model.of_kind("latent", "index", "observed") for node in site.distribution.inputs)
    return [*inputs, *(array.node for array in model.lets.values())]


def rows_remembered(model: Model, name: str, size: int, is_scored: bool) -> int:
    """How many of the last training rows a new row can depend on, other than through a summary of them all.

    It is all of them if a row depends on its position, or on more than a fixed number of steps back.
    """
    if any(axis.name == name for site in model.sites for axis in site.value.axes[len(site.distribution.batch_axes) :]):
        return size
    chains = (site for site in model.of_kind("index") if site.step_axis and site.name in site.reads)
    if is_scored and any(site.step_axis and site.step_axis.name == name for site in chains):
        return size  # A chain is filtered from its start.
    lags = {
        index: lag for index, (steps, lag) in model.lags.items() if steps.axis.name == name and steps.groups is None
    }
    # Each is a `maximum` of the earlier rows, which a `prev` with a value for before the start also reads.
    skipped = {*lags, *(index.args[0] for index in lags)} | {
        each.value.node
        for each in model.reductions
        if name in each.over and all(axis.name != name for axis in each.value.axes)
    }
    reach = 0
    for node in graph.walk(roots_of(model)):
        # The places of imputed values are found by row, but are no part of the program.
        if node.op == "host" and HOST.of(node).name is None:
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
