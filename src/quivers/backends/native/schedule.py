"""Arrange nodes into a tree of loops, fusing those that run along the same axis.

Each node's longest axis is its outermost loop and is the one that gets vectorised, so that everything
to do with one block of rows happens in a single trip over the data. A long chain of dependent steps would leave
the processor waiting, so it is cut into stages, each of which runs over a tile of rows that stays in the cache.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from quivers.ir import Axes, Axis, Node, count, graph
from quivers.ir.ops import GATHER
from quivers.ir.recurrences import SCAN, frontier

TILE = 128

# In cycles: how long most steps keep the next one waiting, and how much of that a stage may hold.
USUAL_LATENCY, _STAGE_LATENCY = 3, 45
# With fewer rows there is nothing to overlap, and an inner loop this long overlaps by itself.
_FEWEST_STAGED_ROWS, _LONG_INNER_LOOP = 24, 16


class Looping:
    """The part of an operation's rule that says which loops it needs. By default, one for each axis of its result."""

    latency = USUAL_LATENCY
    # It takes in a term on each trip, and is complete only after the loops along its `summed_axes`.
    accumulates = False
    # It calls a routine that takes whole arrays, once for each member of a batch, so no loop around it is vectorised.
    is_call = False

    def domain(self, node: Node) -> Axes:
        """The axes that computing the node loops over."""
        return node.axes

    def summed_axes(self, node: Node) -> Axes:
        return ()


@dataclass(eq=False)
class Loop:
    axis: Axis
    vectorised: bool = False
    scan: Node | None = None
    # It steps from tile to tile, and each loop in its body runs over the current one.
    tiled: bool = False
    body: list[Loop | Node] = field(default_factory=list)
    # The accumulations that start before this loop and are complete after it.
    completes: list[Node] = field(default_factory=list)


Path = tuple[Loop, ...]


def is_computed(node: Node) -> bool:
    """Whether a loop computes the node. The rest are inputs, or come from the data before the call."""
    return bool(node.free) and node.op != "variable"


def longest_first(axes: Axes) -> Axes:
    return tuple(sorted(axes, key=lambda axis: (-axis.size, axis)))


class Schedule:
    """`body` is the tree. `paths` gives the loops around each node, and `scopes` those that its value lives within."""

    def __init__(self, roots: Sequence[Node], rules: Mapping[str, Looping]) -> None:
        self._rules = rules
        self.nodes = [node for node in graph.walk(roots, is_computed) if is_computed(node)]
        self.scans = {SCAN.of(node).name: node for node in self.nodes if node.op == "scan"}
        self.paths: dict[Node, Path] = {}
        self.scopes: dict[Node, Path] = {}
        self._order = {node: longest_first(rules[node.op].domain(node)) for node in self.nodes}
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
                if kinds[node] == kind and all(arg in group and self._fuses(arg, node, kind[0]) for arg in unmet):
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
            if node not in self.scopes and (mode in self.scans or self._completes(node, axis)):
                self.scopes[node] = path
                loop.completes += [node] * self._rules[node.op].accumulates
        if mode in self.scans:
            loop.scan, entered = self.scans[mode], entered | {mode}
            group = [*graph.dependents(group[0].args, {mode}), *group]
        stages = self._stages(group, axis) if loop.vectorised else [group]
        if len(stages) == 1:
            loop.body = self._arrange(group, (*path, loop), entered)
        else:
            loop.vectorised, loop.tiled = False, True
            for stage in stages:
                loop.body.append(inner := Loop(axis, vectorised=True))
                inner.body = self._arrange(stage, (*path, loop, inner), entered)
        yield loop

    def _next_loop(self, node: Node, bound: set[Axis], closed: set[str]) -> tuple[Axis | None, str]:
        if node.op == "scan" and (scan := SCAN.of(node)).name in closed:
            return scan.axis, scan.name
        axis = next((axis for axis in self._order[node] if axis not in bound), None)
        return axis, "scalar" if axis and self._rules[node.op].is_call else "any"

    @staticmethod
    def _inputs(node: Node, closed: set[str]) -> Sequence[Node]:
        if node.op == "scan" and (name := SCAN.of(node).name) in closed:
            return frontier(node.args[0], name)
        return node.args

    def _stages(self, group: list[Node], axis: Axis) -> list[list[Node]]:
        slow = (node for node in group if self._rules[node.op].latency > _STAGE_LATENCY)
        if axis.size < _FEWEST_STAGED_ROWS or any(count(node.axes) > _LONG_INNER_LOOP * axis.size for node in slow):
            return [group]
        # The stage that each node is in, and when it is done, counting from that stage's start.
        times: dict[Node, tuple[int, int]] = {}
        for node in group:
            stage, ready = max((times[arg] for arg in node.args if arg in times), default=(0, 0))
            rule = self._rules[node.op]
            if not rule.accumulates and ready > _STAGE_LATENCY // 3 and ready + rule.latency > _STAGE_LATENCY:
                stage, ready = stage + 1, 0
            times[node] = stage, ready + rule.latency
        last = max(stage for stage, _ in times.values())
        return [[node for node in group if times[node][0] == stage] for stage in range(last + 1)]

    def _completes(self, node: Node, axis: Axis) -> bool:
        return axis in self._rules[node.op].summed_axes(node)

    def _fuses(self, producer: Node, consumer: Node, axis: Axis | None) -> bool:
        """Whether each trip of a loop finishes all that the consumer reads from the producer on that trip."""
        if axis is None:
            return True
        read_across = consumer.op == "gather" and producer is consumer.args[0] and axis in GATHER.of(consumer)
        return not read_across and not self._completes(producer, axis)


def _urgency(kind: tuple[Axis | None, str]) -> tuple[int, bool]:
    axis, mode = kind
    return axis.size if axis else 0, mode == "any"


def _shared(a: Path, b: Path) -> Path:
    return tuple(loop for loop, other in zip(a, b, strict=False) if loop is other)
