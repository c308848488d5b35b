"""Arrange nodes into a tree of loops, fusing those that run along the same axis.

Each node's longest axis is its outermost loop and is the one that gets vectorised, so that everything
to do with one block of rows happens in a single trip over the data.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from quivers.ir import Axes, Axis, Node, graph, union, without

ACCUMULATIONS = ("sum", "max", "scatter")
CALLS = ("cholesky", "solve")


@dataclass(eq=False)
class Loop:
    axis: Axis
    vectorised: bool = False
    reverse: bool = False
    body: list[Loop | Node] = field(default_factory=list)
    # The accumulations that start before this loop and are complete after it.
    completes: list[Node] = field(default_factory=list)


Path = tuple[Loop, ...]


def is_computed(node: Node) -> bool:
    """Whether a loop computes the node. The rest are inputs, or come from the data before the call."""
    return bool(node.free) and node.op != "variable"


def longest_first(axes: Axes) -> Axes:
    return tuple(sorted(axes, key=lambda axis: (-axis.size, axis)))


def summed_axes(node: Node) -> Axes:
    return node.attr[1] if node.op == "scatter" else node.attr


def domain(node: Node) -> Axes:
    """The axes that computing the node loops over."""
    if node.op in ACCUMULATIONS:
        return union(summed_axes(node), *(arg.axes for arg in node.args))
    return without(node.args[0].axes, node.attr[:2]) if node.op in CALLS else node.axes


class Schedule:
    """`body` is the tree. `paths` gives the loops around each node, and `scopes` those that its value lives within."""

    def __init__(self, roots: Sequence[Node]) -> None:
        self.nodes = [node for node in graph.walk(roots, is_computed) if is_computed(node)]
        self.scans = {node.attr[0]: node for node in self.nodes if node.op == "scan"}
        self.paths: dict[Node, Path] = {}
        self.scopes: dict[Node, Path] = {}
        self._order = {node: longest_first(domain(node)) for node in self.nodes}
        self.body = self._arrange(self.nodes, (), frozenset())
        for node in self.nodes:
            for arg in filter(is_computed, node.args):
                self.scopes[arg] = _shared(self.scopes[arg], self.paths[node])
        self.scopes.update({root: () for root in roots if is_computed(root)})

    def _arrange(self, nodes: list[Node], path: Path, entered: frozenset[str]) -> list[Loop | Node]:
        """Order the nodes within the loops `path`, which include those of the scans `entered`."""
        bound = {loop.axis for loop in path}
        closed = self.scans.keys() - entered
        waiting = [node for node in nodes if not node.free & closed]
        kinds = {node: self._next_loop(node, bound, closed) for node in waiting}
        needs = {node: self._inputs(node, closed) for node in waiting}
        body: list[Loop | Node] = []
        while waiting:
            pending = set(waiting)
            # Short loops go first, so that as much as possible is ready to share each long one.
            kind = min((kinds[node] for node in waiting if pending.isdisjoint(needs[node])), key=_urgency)
            group: dict[Node, None] = {}
            for node in waiting:
                unmet = (arg for arg in needs[node] if arg in pending)
                if kinds[node] == kind and all(arg in group and _fuses(arg, node, kind[0]) for arg in unmet):
                    group[node] = None
            waiting = [node for node in waiting if node not in group]
            body.extend(self._place(list(group), kind, path, entered))
        return body

    def _place(
        self, group: list[Node], kind: tuple[Axis | None, str], path: Path, entered: frozenset[str]
    ) -> Iterator[Loop | Node]:
        axis, mode = kind
        if axis is None:
            for node in group:
                self.paths[node] = path
                self.scopes.setdefault(node, path)
            yield from group
            return
        loop = Loop(axis, vectorised=mode == "any" and not any(outer.vectorised for outer in path))
        for node in group:
            if node not in self.scopes and (mode in self.scans or _completes(node, axis)):
                self.scopes[node] = path
                loop.completes += [node] * (node.op in ACCUMULATIONS)
        if mode in self.scans:
            loop.reverse, entered = self.scans[mode].attr[2], entered | {mode}
            group = [*graph.dependents(group[0].args, {mode}), *group]
        loop.body = self._arrange(group, (*path, loop), entered)
        yield loop

    def _next_loop(self, node: Node, bound: set[Axis], closed: set[str]) -> tuple[Axis | None, str]:
        if node.op == "scan" and node.attr[0] in closed:
            return node.attr[1], node.attr[0]
        axis = next((axis for axis in self._order[node] if axis not in bound), None)
        return axis, "scalar" if axis and node.op in CALLS else "any"

    @staticmethod
    def _inputs(node: Node, closed: set[str]) -> Sequence[Node]:
        is_closed_scan = node.op == "scan" and node.attr[0] in closed
        return graph.frontier(node.args[0], node.attr[0]) if is_closed_scan else node.args


def _urgency(kind: tuple[Axis | None, str]) -> tuple[int, bool]:
    axis, mode = kind
    return axis.size if axis else 0, mode == "any"


def _completes(node: Node, axis: Axis) -> bool:
    return node.op in ACCUMULATIONS and axis in summed_axes(node)


def _fuses(producer: Node, consumer: Node, axis: Axis | None) -> bool:
    """Whether each trip of a loop finishes all that the consumer reads from the producer on that trip."""
    if axis is None:
        return True
    read_across = consumer.op == "gather" and producer is consumer.args[0] and axis in consumer.attr
    return not read_across and not _completes(producer, axis)


def _shared(a: Path, b: Path) -> Path:
    return tuple(loop for loop, other in zip(a, b, strict=False) if loop is other)
