"""One row of a graph that must be computed row by row along an axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from quivers.ir import graph
from quivers.ir.nodes import Axis, Node, crossed_axes, fresh_name, variable, without
from quivers.ir.ops import gather, indices_of


@dataclass(frozen=True)
class Lookback:
    """The variable `name` holds what `source` was at row `index`."""

    name: str
    source: Node
    index: Node


@dataclass(frozen=True)
class Row:
    """`nodes` maps each node to its row, which lacks the axis. `columns` are the parts that need no stepping."""

    nodes: dict[Node, Node]
    columns: dict[str, Node]
    lookbacks: list[Lookback]


def one_row(roots: Sequence[Node], axis: Axis, stepped: Iterable[str] = ()) -> Row:
    """Split the roots, which are scans or depend on the `stepped` variables. Those variables lose the axis."""
    names = set(stepped)
    scans = [node for node in graph.walk(roots) if node.op == "scan" and (node in roots or node.free & names)]
    along = {node.attr[0]: node for node in scans if node.attr[1] == axis}
    names |= {node.attr[0] for node in scans}

    def is_stepped(node: Node) -> bool:
        return node in scans or bool(node.free & names)

    rows: dict[Node, Node] = {}
    columns: dict[str, Node] = {}
    reads: list[tuple[str, Node, Node]] = []

    def placeholder(node: Node) -> Node:
        return variable(fresh_name("row"), without(node.axes, [axis]))

    for node in graph.walk(roots, is_stepped):
        if not is_stepped(node):
            row = node if node.op == "const" else placeholder(node)
            if row is not node:
                columns[row.attr] = node
        elif node.op == "variable":
            row = variable(node.attr, without(node.axes, [axis]))
        elif node.op == "carry" and node.attr in along:
            row = placeholder(node)
            reads.append((row.attr, along[node.attr], node.args[0]))
        elif node.op == "carry":
            row = graph.carry(node.attr, node.args[0], without(node.axes, [axis]))
        elif node.op == "expand" or (node.op == "scan" and node.attr[0] in along):
            row = rows[node.args[0]]
        elif node.op == "gather" and axis in node.attr and is_stepped(node.args[0]):
            indices = indices_of(node)
            index = indices.pop(axis)
            if index.free or without(index.axes, [axis]):
                raise graph.CrossesAxis
            earlier = placeholder(node.args[0])
            reads.append((earlier.attr, node.args[0], index))
            row = gather(earlier, {key: rows[at] for key, at in indices.items()})
        elif axis in crossed_axes(node):
            raise graph.CrossesAxis
        else:
            row = graph.rebuild(node, [rows[arg] for arg in node.args])
        rows[node] = row
    return Row(rows, columns, [Lookback(*read) for read in reads])
