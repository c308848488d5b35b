"""Take some rows of an axis through an expression that works row by row: one row, a batch, or those at an index."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from quivers.ir import graph
from quivers.ir.nodes import Axes, Axis, Node, crossed_axes, fresh_name, variable, without
from quivers.ir.ops import expand, gather, indices_of


def cut(axes: Axes, axis: Axis, onto: Axis | None) -> Axes:
    """The axes, with `onto` in the place of `axis`. One row has no axis in its place."""
    return without(axes, [axis]) if onto is None else tuple(onto if each == axis else each for each in axes)


def take_rows(
    roots: Iterable[Node],
    axis: Axis,
    onto: Axis | None,
    *,
    enter: Callable[[Node], object],
    outside: Callable[[Node], Node],
    rule: Callable[[Node, Sequence[Node]], Node | None] = lambda node, args: None,
    taken: dict[Node, Node] | None = None,
) -> dict[Node, Node]:
    """Each node under the roots, computed from the rows of its arguments. They lie on `onto`, or None for one row.

    Which rows those are is up to `outside`, which gives them for the nodes where `enter` is false. An entered variable
    keeps its name, and holds only those rows. An entered node that reads across `axis` raises `CrossesAxis`, unless
    `rule`, which sees each entered node first with the rows of its arguments, gives its rows. So must it for entered
    data and positions. `taken` holds rows that are known already, and is the mapping that is filled and returned.
    """
    rows = {} if taken is None else taken
    for node in graph.walk(roots, lambda node: node not in rows and enter(node)):
        if node in rows:
            continue
        if enter(node):
            args = [rows[arg] for arg in node.args]
            special = rule(node, args)
            rows[node] = _from_arguments(node, args, axis, onto) if special is None else special
        else:
            rows[node] = outside(node)
    return rows


def _from_arguments(node: Node, args: Sequence[Node], axis: Axis, onto: Axis | None) -> Node:
    match node.op:
        case "variable":
            return variable(node.attr, cut(node.axes, axis, onto))
        case "expand":
            return expand(args[0], cut(node.axes, axis, onto))
        case "carry":
            return graph.carry(node.attr, args[0], cut(node.axes, axis, onto))
    if axis in crossed_axes(node):
        raise graph.CrossesAxis
    return graph.rebuild(node, args)


def at_rows(x: Node, axis: Axis, index: Node, leaf: Node, replacement: Node) -> Node:
    """`x` read at rows `index` of `axis`, given `replacement`, which is the variable `leaf` at those rows."""
    names = set(leaf.free) | {node.attr[0] for node in graph.dependents([x], leaf.free) if node.op == "scan"}
    return take_rows(
        [x],
        axis,
        axis,
        enter=lambda node: node.free & names,
        outside=lambda node: gather(node, {axis: index}),
        taken={leaf: replacement},
    )[x]


def recur(body: Node, own: Node, axis: Axis) -> Node:
    """The value that satisfies `own = body`, where the body reads `own` only at rows `maximum(earlier, 0)`."""
    name = fresh_name("scan")

    def as_carry(node: Node) -> Node:
        if node.op != "gather" or axis not in indices_of(node) or not own.free <= node.args[0].free:
            return node
        indices = indices_of(node)
        index = indices.pop(axis)
        if index.op != "maximum":
            raise graph.CrossesAxis
        earlier = graph.carry(name, index.args[0], own.axes)
        return gather(at_rows(node.args[0], axis, index, own, earlier), indices)

    [body] = graph.rewrite([body], as_carry, lambda node: own.free & node.free)
    if own.free & body.free or any(axis in crossed_axes(node) for node in graph.dependents([body], {name})):
        raise graph.CrossesAxis
    return graph.scan(body, name, axis)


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
    columns: dict[str, Node] = {}
    lookbacks: list[Lookback] = []

    def is_stepped(node: Node) -> bool:
        return node in scans or bool(node.free & names)

    def column(node: Node) -> Node:
        if node.op == "const":
            return node
        name = fresh_name("row")
        columns[name] = node
        return variable(name, without(node.axes, [axis]))

    def look_back(source: Node, index: Node, axes: Axes) -> Node:
        lookbacks.append(Lookback(fresh_name("row"), source, index))
        return variable(lookbacks[-1].name, without(axes, [axis]))

    def rule(node: Node, args: Sequence[Node]) -> Node | None:
        if node.op == "carry" and node.attr in along:
            return look_back(along[node.attr], node.args[0], node.axes)
        if node.op == "expand" or node in along.values():
            return args[0]
        if node.op == "gather" and axis in indices_of(node) and is_stepped(source := node.args[0]):
            index = indices_of(node)[axis]
            if index.free or without(index.axes, [axis]):
                raise graph.CrossesAxis
            others = {key: at for key, at in zip(indices_of(node), args[1:], strict=True) if key != axis}
            return gather(look_back(source, index, source.axes), others)
        return None

    return Row(take_rows(roots, axis, None, enter=is_stepped, outside=column, rule=rule), columns, lookbacks)
