"""Take some rows of an axis through an expression that works row by row: one row, a batch, or those at an index."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from quivers.ir import graph
from quivers.ir.nodes import OPS, Axes, Axis, Node, bound_names, crossed_axes, fresh_name, variable, without
from quivers.ir.ops import gather, indices_of, rename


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

    Which rows those are is up to `outside`, which gives them for the nodes where `enter` is false. An entered input
    keeps its name, and holds only those rows. `rule` sees each entered node first, with the rows of its arguments. It
    must give the rows of an entered `iota(axis)`, and of any node that reads across `axis`, or else that raises
    `CrossesAxis`. `taken` holds rows that are known already, and is the mapping that is filled and returned.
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
    if axis in crossed_axes(node):
        raise graph.CrossesAxis
    if OPS[node.op].declares_axes:
        return graph.replace_axes(node, args, {axis: onto})
    return graph.rebuild(node, args)


def at_rows(x: Node, axis: Axis, index: Node, leaf: Node, replacement: Node) -> Node:
    """`x` read at rows `index` of `axis`, given `replacement`, which is the variable `leaf` at those rows.

    If the index has other axes, as a window does, nothing between `leaf` and `x` may cross them.
    """
    names = leaf.free.union(*map(bound_names, graph.dependents([x], leaf.free)))

    def is_cheaper_to_repeat(node: Node) -> bool:
        """Gathering from it would keep a whole window for every row."""
        return len(index.axes) > 1 and bool(node.free) and OPS[node.op].elementwise and {*index.axes} <= {*node.axes}

    return take_rows(
        [x],
        axis,
        axis,
        enter=lambda node: node.free & names or is_cheaper_to_repeat(node),
        outside=lambda node: gather(node, {axis: index}),
        taken={leaf: replacement},
    )[x]


@dataclass(frozen=True)
class Lookback:
    """The variable `name` holds what `source` was at row `index`. `window` has its axis for each other of the index."""

    name: str
    source: Node
    index: Node
    window: Axes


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
    along = {node.attr.name: node for node in scans if node.attr.axis == axis}
    names |= {node.attr.name for node in scans}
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

    def look_back(source: Node, index: Node) -> Node:
        window = {lag.fresh() if lag in source.axes else lag: lag for lag in without(index.axes, [axis])}
        lookbacks.append(Lookback(fresh_name("row"), source, index, tuple(window)))
        return rename(variable(lookbacks[-1].name, [*window, *without(source.axes, [axis])]), window)

    def rule(node: Node, args: Sequence[Node]) -> Node | None:
        if node.op == "carry" and node.attr in along:
            return look_back(along[node.attr], node.args[0])
        if node.op == "expand" or node in along.values():
            return args[0]
        if node.op == "gather" and axis in indices_of(node) and is_stepped(source := node.args[0]):
            index = indices_of(node)[axis]
            if index.free or (index.axes and axis not in index.axes):
                raise graph.CrossesAxis
            others = {key: at for key, at in zip(indices_of(node), args[1:], strict=True) if key != axis}
            return gather(look_back(source, index), others)
        return None

    return Row(take_rows(roots, axis, None, enter=is_stepped, outside=column, rule=rule), columns, lookbacks)
