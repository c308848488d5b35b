"""Walking and rewriting graphs of nodes, and the recurrences whose construction needs both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

from quivers.ir import arrays
from quivers.ir.nodes import ELEMENTWISE, Array, Axes, Axis, Node, apply, fresh_name, make, union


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
    if tuple(args) == node.args:
        return node
    if node.op in ELEMENTWISE:
        return apply(node.op, *args)
    first, attr = args[0], node.attr
    match node.op:
        case "expand":
            return arrays.expand(first, node.axes)
        case "sum" | "max" | "logsumexp":
            return arrays.reduce(node.op, first, attr)
        case "sum_of_logs" | "matmul":  # The native lowering's own, whose arguments keep their axes.
            return make(node.op, tuple(map(arrays.expand, args, (arg.axes for arg in node.args))), attr, node.axes)
        case "cumsum":
            return arrays.cumsum(first, *attr)
        case "gather":
            return arrays.gather(first, dict(zip(attr, args[1:], strict=True)))
        case "scatter":
            return arrays.scatter(first, dict(zip(attr[0], args[1:], strict=True)), attr[1])
        case "cholesky":
            return arrays.cholesky(first, *attr)
        case "solve":
            return arrays.solve_lower(first, attr[0], attr[1], args[1], attr[2], attr[3])
        case "kernel":
            return arrays.kernel(attr[0], *args, partial=attr[1])
        case "host":
            return arrays.host_call(attr[0], attr[1], list(map(Array, args, attr[2])), attr[3])
        case "carry":
            return carry(attr, first, node.axes)
        case "scan":
            return scan(first, *attr)
    raise AssertionError(node.op)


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
    return make("scan", (body,), (own, axis, reverse), axes, body.free - {own})


def recur(body: Node, own: Node, axis: Axis) -> Node:
    """The value that satisfies `own = body`, where the body reads `own` only at rows `maximum(earlier, 0)`."""
    name = fresh_name("scan")

    def as_carry(node: Node) -> Node:
        if node.op != "gather" or axis not in node.attr or own.attr not in node.args[0].free:
            return node
        indices = arrays.indices_of(node)
        index = indices.pop(axis)
        if index.op != "maximum":
            raise CrossesAxis
        return arrays.gather(at_rows(node.args[0], axis, index, own, carry(name, index.args[0], own.axes)), indices)

    [body] = rewrite([body], as_carry, lambda node: own.attr in node.free)
    if own.attr in body.free or any(axis in arrays.crossed_axes(node) for node in dependents([body], {name})):
        raise CrossesAxis
    return scan(body, name, axis)


def carries(body: Node, name: str) -> list[Node]:
    return [node for node in dependents([body], {name}) if node.op == "carry" and node.attr == name]


def dependents(roots: Iterable[Node], names: set[str] | frozenset[str]) -> list[Node]:
    """The nodes that depend on any of the variables `names`, arguments first."""
    return [node for node in walk(roots, lambda node: node.free & names) if node.free & names]


def frontier(body: Node, name: str) -> list[Node]:
    """What a scan reads from outside: the largest parts of its body that do not depend on its carries."""
    inner = {name} | {node.attr[0] for node in dependents([body], {name}) if node.op == "scan"}
    return [node for node in walk([body], lambda node: node.free & inner) if not node.free & inner]


def at_rows(x: Node, axis: Axis, index: Node, leaf: Node, replacement: Node) -> Node:
    """`x` read at rows `index` of `axis`, given `replacement`, which is the variable `leaf` at those rows."""
    names = set(leaf.free) | {node.attr[0] for node in dependents([x], leaf.free) if node.op == "scan"}
    done = {leaf: replacement}
    for node in walk([x], lambda node: node.free & names):
        if not node.free & names:
            done[node] = arrays.gather(node, {axis: index})
        elif axis in arrays.crossed_axes(node):
            raise CrossesAxis
        elif node is not leaf:
            done[node] = rebuild(node, [done[arg] for arg in node.args])
    return done[x]
