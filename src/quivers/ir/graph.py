"""Walking and rewriting graphs of nodes, and the recurrences whose construction needs both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from quivers.ir.functions import maximum, where
from quivers.ir.nodes import (
    OPS,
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


class CrossesAxis(Exception):
    """An expression that must work row by row reads across its rows."""


def walk(roots: Iterable[Node], enter: Callable[[Node], object] = lambda node: True) -> list[Node]:
    """Every node once, arguments first. Where `enter` is false the node is listed but not looked into."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, finished = stack.pop()
        if finished:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if enter(node):
                stack.extend((arg, False) for arg in reversed(node.args))
    return order


def rebuild(node: Node, args: Sequence[Node]) -> Node:
    """`node` over other arguments."""
    args = tuple(args)
    return node if args == node.args else OPS[node.op].build(node.attr, args, node.axes)


def replace_axes(node: Node, args: Sequence[Node], replacements: Mapping[Axis, Axis | None]) -> Node:
    """`node` over other arguments, with some axes replaced in its attributes and in those that it declares.

    None drops an axis, which the node must not cross.
    """

    def replaced(part: Any) -> Any:
        if isinstance(part, Axis):
            return replacements.get(part, part)
        if type(part) is tuple:
            return tuple(item for item in map(replaced, part) if item is not None)
        return type(part)(*map(replaced, part)) if isinstance(part, tuple) else part

    return OPS[node.op].build(replaced(node.attr), tuple(args), replaced(node.axes))


def rewrite(
    roots: Sequence[Node], rule: Callable[[Node], Node], enter: Callable[[Node], object] = lambda node: True
) -> list[Node]:
    """Apply `rule` to every node, arguments first. Where `enter` is false the arguments are left alone."""
    done: dict[Node, Node] = {}
    for node in walk(roots, enter):
        done[node] = rule(rebuild(node, [done[arg] for arg in node.args]) if enter(node) else node)
    return [done[root] for root in roots]


def substitute(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """Replace variables or carries."""
    names = frozenset().union(*(node.free for node in replacements))
    return rewrite(roots, lambda node: replacements.get(node, node), lambda node: node.free & names)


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
    [body] = substitute([body], {read: carry(own, read.args[0], axes) for read in carries(body, name)})
    if union(body.axes, axes) != axes:
        return scan(body, own, axis, reverse)
    return make("scan", (body,), Scan(own, axis, reverse), axes, body.free - {own})


def _scan_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    """A scan the other way gives each row's whole adjoint. The body's own gradient then needs no recurrence."""
    [body], (name, axis, reverse) = node.args, SCAN.of(node)
    reads = carries(body, name)
    known = {read: where(read.args[0] < 0.0, 0.0, gather(node, {axis: maximum(read.args[0], 0.0)})) for read in reads}

    def pulled(seed: Node, targets: list[Node]) -> list[Node]:
        return substitute(chain.pull_back(body, seed, targets), known)

    seed, back = variable(fresh_name("adjoint"), node.axes), fresh_name("back")
    # If each element reads only its own past, the derivatives need no recurrence either, and each step is one product.
    is_diagonal = not any(map(crossed_axes, dependents([body], {name})))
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
        if node.op != "gather" or axis not in node.attr or own.attr not in node.args[0].free:
            return node
        indices = indices_of(node)
        index = indices.pop(axis)
        if index.op != "maximum":
            raise CrossesAxis
        return gather(at_rows(node.args[0], axis, index, own, carry(name, index.args[0], own.axes)), indices)

    [body] = rewrite([body], as_carry, lambda node: own.attr in node.free)
    if own.attr in body.free or any(axis in crossed_axes(node) for node in dependents([body], {name})):
        raise CrossesAxis
    return scan(body, name, axis)


def carries(body: Node, name: str) -> list[Node]:
    return [node for node in dependents([body], {name}) if node.op == "carry" and node.attr == name]


def dependents(roots: Iterable[Node], names: set[str] | frozenset[str]) -> list[Node]:
    """The nodes that depend on any of the variables `names`, arguments first."""
    return [node for node in walk(roots, lambda node: node.free & names) if node.free & names]


def frontier(body: Node, name: str) -> list[Node]:
    """What a scan reads from outside: the largest parts of its body that do not depend on its carries."""
    inner = {name}.union(*map(bound_names, dependents([body], {name})))
    return [node for node in walk([body], lambda node: node.free & inner) if not node.free & inner]


def at_rows(x: Node, axis: Axis, index: Node, leaf: Node, replacement: Node) -> Node:
    """`x` read at rows `index` of `axis`, given `replacement`, which is the variable `leaf` at those rows."""
    names = leaf.free.union(*map(bound_names, dependents([x], leaf.free)))
    done = {leaf: replacement}
    for node in walk([x], lambda node: node.free & names):
        if not node.free & names:
            done[node] = gather(node, {axis: index})
        elif axis in crossed_axes(node):
            raise CrossesAxis
        elif node is not leaf:
            done[node] = rebuild(node, [done[arg] for arg in node.args])
    return done[x]
