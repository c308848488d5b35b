"""Recurrences: a `scan` computes its body row by row, and a `carry` within it reads an earlier row of the result."""

from __future__ import annotations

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
)
from quivers.ir.ops import earlier, gather, indices_of, lag_of, scatter
from quivers.ir.rows import at_rows


def carry(name: str, index: Node, axes: Axes) -> Node:
    """Inside the scan `name`: its own result at row `index`, or 0 where that is −1.

    The index depends on data alone, points to a row that is already computed, and points to none twice.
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
    is_diagonal = not any(map(crossed_axes, graph.dependents([body], {name})))
    for read, part in zip(reads, pulled(const(1.0) if is_diagonal else seed, reads), strict=True):
        reader = _inverse(read.args[0], axis)
        rows, later = maximum(reader, 0.0), carry(back, reader, node.axes)
        if is_diagonal:
            adjoint += chain.times(later, where(reader < 0.0, 0.0, gather(part, {axis: rows})))
        else:
            adjoint += where(reader < 0.0, 0.0, at_rows(part, axis, rows, seed, later))
    inputs = [outside for outside in frontier(body, name) if outside.free]
    return zip(inputs, pulled(scan(adjoint, back, axis, not reverse), inputs), strict=True)


def _inverse(index: Node, axis: Axis) -> Node:
    """The row that reads each row through `index`, or −1."""
    if lag := lag_of(index):
        return earlier(axis, -lag)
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
        if node.op != "gather" or axis not in indices_of(node) or not own.free <= node.args[0].free:
            return node
        indices = indices_of(node)
        index = indices.pop(axis)
        if index.op != "maximum":
            raise graph.CrossesAxis
        past = carry(name, index.args[0], own.axes)
        return gather(at_rows(node.args[0], axis, index, own, past), indices)

    [body] = graph.rewrite([body], as_carry, lambda node: own.free & node.free)
    if own.free & body.free or any(axis in crossed_axes(node) for node in graph.dependents([body], {name})):
        raise graph.CrossesAxis
    return scan(body, name, axis)
