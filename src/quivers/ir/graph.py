"""Walking and rewriting graphs of nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from quivers.ir.nodes import OPS, Axis, Node


class CrossesAxis(Exception):
    """An expression that must work row by row reads across its rows."""


def walk(roots: Iterable[Node], enter: Callable[[Node], object] = lambda node: True) -> list[Node]:
    """Every node once, arguments first. Where `enter` is false the node is listed but not looked into."""
    order: list[Node] = []
    seen: set[Node] = set()
    # Each node that is being looked into, with the arguments that are left.
    stack: list[tuple[Node | None, Iterator[Node]]] = [(None, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                if enter(node) and node.args:
                    stack.append((node, iter(node.args)))
                    break
                order.append(node)
        else:
            if (finished := stack.pop()[0]) is not None:
                order.append(finished)
    return order


def dependents(roots: Iterable[Node], names: set[str] | frozenset[str]) -> list[Node]:
    """The nodes that depend on any of the variables `names`, arguments first."""
    return [node for node in walk(roots, lambda node: node.free & names) if node.free & names]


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
