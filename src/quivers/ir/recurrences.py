"""Recurrences: a `scan` computes its body row by row, and a `carry` within it reads an earlier row of the result.

A *window* is an index with further axes, along which it points to several rows for each.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from quivers.ir import graph
from quivers.ir.functions import maximum, where
from quivers.ir.nodes import (
    Adjoints,
    Axes,
    Axis,
    ChainRule,
    Node,
    Op,
    Singularities,
    bound_names,
    const,
    crossed_axes,
    fresh_name,
    iota,
    make,
    union,
    variable,
    without,
)
from quivers.ir.ops import CONST, earlier, gather, indices_of, lag_of, rename, scatter, total
from quivers.ir.rows import at_rows


@dataclass(frozen=True)
class Window:
    """Along `axis`, the rows `lags` before each, or after it if `ahead`. The lags are positive, on other axes."""

    axis: Axis
    lags: Node
    ahead: bool = False

    @property
    def index(self) -> Node:
        """−1 where there is no such row."""
        rows = iota(self.axis)
        if self.ahead:
            return where(rows + self.lags < self.axis.size, rows + self.lags, -1.0)
        return where(rows >= self.lags, rows - self.lags, -1.0)

    @property
    def first_lag(self) -> int | None:
        """If the lags are a number plus the positions along one axis: that number."""
        parts = sorted(self.lags.args, key=lambda part: part.op)
        if self.lags.op == "add" and [part.op for part in parts] == ["const", "iota"]:
            return int(CONST.of(parts[0]))
        return None


def window_of(index: Node) -> Window | None:
    """The window whose `index` this is, if any."""
    if index.op != "where" or index.free or index.args[1].op not in ("add", "sub"):
        return None
    rows, lags = index.args[1].args
    if rows.op != "iota" or not lags.axes or rows.axes[0] in lags.axes:
        return None
    window = Window(rows.axes[0], lags, ahead=index.args[1].op == "add")
    return window if window.index is index else None


def carry(name: str, index: Node, axes: Axes) -> Node:
    """Inside the scan `name`: its own result at row `index`, or 0 where that is −1.

    The index depends on data alone, points to a row that is already computed, and points to none twice from one place
    in a window. `axes` are the scan's.
    """
    return make("carry", (index,), name, union(axes, index.axes), frozenset([name]))


CARRY = Op(
    "carry",
    str,
    1,
    lambda name, args, axes: carry(name, args[0], axes),
    declares_axes=True,
    introduces=lambda name: [name],
    requires={"its index depends on data alone": lambda name, args: not args[0].free},
    singularities=Singularities(pinned="always"),
)


class Scan(NamedTuple):
    name: str
    axis: Axis
    reverse: bool


def scan(body: Node, name: str, axis: Axis, reverse: bool = False) -> Node:
    """`body`, computed row by row along `axis`, so that its carries can read the rows before."""
    if name not in body.free:
        return body
    # No two scans share a name, so each node inside one belongs to it alone.
    own = fresh_name("scan")
    axes = union(body.axes, [axis])
    [body] = graph.substitute([body], {read: carry(own, read.args[0], axes) for read in carries(body, name)})
    if union(body.axes, axes) != axes:
        return scan(body, own, axis, reverse)
    return make("scan", (body,), Scan(own, axis, reverse), axes, body.free - {own})


def carries(body: Node, name: str) -> list[Node]:
    return [node for node in graph.dependents([body], {name}) if node.op == "carry" and node.attr == name]


def frontier(body: Node, name: str) -> list[Node]:
    """What a scan reads from outside: the largest parts of its body that do not depend on its carries."""
    inner = {name}.union(*map(bound_names, graph.dependents([body], {name})))
    return [node for node in graph.walk([body], lambda node: node.free & inner) if not node.free & inner]


def _scan_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    """A scan the other way gives each row's whole adjoint. The body's own gradient then needs no recurrence."""
    [body], (name, axis, reverse) = node.args, SCAN.of(node)
    reads = carries(body, name)
    known = {read: where(read.args[0] < 0.0, 0.0, gather(node, {axis: maximum(read.args[0], 0.0)})) for read in reads}

    def pulled(seed: Node, targets: list[Node]) -> list[Node]:
        return graph.substitute(chain.pull_back(body, seed, targets), known)

    seed, back = variable(fresh_name("adjoint"), node.axes), fresh_name("back")
    # If each element reads only its own past, the derivatives need no recurrence either, and each step is one product.
    is_diagonal = _crossed(body, {name}).isdisjoint(node.axes)
    for read, part in zip(reads, pulled(const(1.0) if is_diagonal else seed, reads), strict=True):
        reader = _inverse(read.args[0], axis)
        moved = _without_round_trips(_carried(part, axis, reader, seed, back), read.args[0], reader, axis)
        share = where(reader < 0.0, 0.0, moved)
        if is_diagonal:
            share = chain.times(carry(back, reader, node.axes), share)
        adjoint += total(share, without(read.axes, node.axes))
    inputs = [outside for outside in frontier(body, name) if outside.free]
    return zip(inputs, pulled(scan(adjoint, back, axis, not reverse), inputs), strict=True)


def _crossed(root: Node, names: set[str] | frozenset[str]) -> set[Axis]:
    """The axes that are crossed on the way from the variables `names` to the root."""
    return {axis for node in graph.dependents([root], names) for axis in crossed_axes(node)}


def _carried(x: Node, axis: Axis, index: Node, leaf: Node, name: str) -> Node:
    """`x` at the rows `index`, where the scan `name` gives the variable `leaf`."""
    # If `x` itself works across the window's axes, the window moves aside meanwhile.
    aside = {lag: lag.fresh() for lag in without(index.axes, [axis]) if lag in _crossed(x, leaf.free)}
    index = rename(index, aside)
    moved = at_rows(x, axis, maximum(index, 0.0), leaf, carry(name, index, leaf.axes))
    return rename(moved, {copy: lag for lag, copy in aside.items()})


def _without_round_trips(x: Node, index: Node, reader: Node, axis: Axis) -> Node:
    """A row's reader points back to that row, which then needs no table of rows × lags."""
    if index.axes == (axis,):
        return x
    at = {axis: maximum(reader, 0.0)}
    known = {gather(maximum(index, 0.0), at): iota(axis), gather(index < 0.0, at): const(0.0)}
    return graph.rewrite([x], lambda node: known.get(node, node), lambda node: node.free and node.op != "scan")[0]


def _inverse(index: Node, axis: Axis) -> Node:
    """The row that reads each row through `index`, or −1."""
    if lag := lag_of(index):
        return earlier(axis, -lag)
    if window := window_of(index):
        return replace(window, ahead=not window.ahead).index
    return scatter(where(index < 0.0, 0.0, iota(axis) + 1.0), {axis: maximum(index, 0.0)}, [axis]) - 1.0


SCAN: Op[Scan] = Op(
    "scan",
    Scan,
    1,
    lambda attr, args, axes: scan(args[0], *attr),
    axes=lambda attr, args: union(args[0].axes, [attr.axis]),
    crosses=lambda attr: (attr.axis,),
    binds=lambda attr: [attr.name],
    requires={"its body reads a carry": lambda attr, args: attr.name in args[0].free},
    adjoints=_scan_adjoints,
)


def recur(body: Node, own: Node, axis: Axis) -> Node:
    """The value that satisfies `own = body`, where the body reads `own` only at rows `maximum(earlier, 0)`."""
    name = fresh_name("scan")

    def as_carry(node: Node) -> Node:
        if node.op == "where" and (read := node.args[2]).op == "carry" and node is where(read.args[0] < 0.0, 0.0, read):
            return read
        if node.op != "gather" or axis not in indices_of(node) or not own.free <= node.args[0].free:
            return node
        indices = indices_of(node)
        index = indices.pop(axis)
        if index.op != "maximum":
            raise graph.CrossesAxis
        return gather(_carried(node.args[0], axis, index.args[0], own, name), indices)

    [body] = graph.rewrite([body], as_carry, lambda node: own.free & node.free)
    if own.free & body.free or axis in _crossed(body, {name}):
        raise graph.CrossesAxis
    return scan(body, name, axis)
