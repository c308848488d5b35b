"""Arrange nodes into a tree of loops, fusing those that run along the same axis.

Each node's longest axis is its outermost loop and is the one that gets vectorised, so that everything
to do with one block of rows happens in a single trip over the data. A long chain of dependent steps would leave
the processor waiting, so it is cut into stages, each of which runs over a tile of rows that stays in the cache.

A long window is the innermost loop instead, so that it can stop where it runs off the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from quivers.ir import OPS, Axes, Axis, Node, const, count, graph, without
from quivers.ir.ops import GATHER
from quivers.ir.recurrences import SCAN, Window, frontier, window_of

TILE = 128

# In cycles: how long most steps keep the next one waiting, and how much of that a stage may hold.
USUAL_LATENCY, _STAGE_LATENCY = 3, 45
# With fewer rows, or trips within a block of rows, there is nothing to overlap,
# and an inner loop this long overlaps by itself.
_FEWEST_STAGED_ROWS, _FEWEST_STAGED_TRIPS, _LONG_INNER_LOOP = 24, 8, 16
# This many series side by side fill enough of a vector, and each step of a window then reads them together.
_FEWEST_SERIES = 4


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
    # It runs along the lags of this window, and has nothing to do at those that point to no row.
    window: Window | None = None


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
        self._windows = _long_windows(roots)
        domains = [rules[node.op].domain(node) for node in self.nodes]
        # For the rows of each long window, the axis of the series that it reads side by side, if there are enough.
        self._series = {
            window.axis: series for window in self._windows for axes in domains if (series := _series(window, axes))
        }
        self._order = dict(zip(self.nodes, map(self._nesting, domains), strict=True))
        # Stored, these would fill rows × lags, so each loop that reads one computes it again.
        self.inlined = self._window_terms(roots)
        self.body = self._arrange(self.nodes, (), frozenset())
        for node, path in self.paths.items():
            for arg in self._through_inlined(node.args):
                if arg in self.paths:
                    self.scopes[arg] = _shared(self.scopes[arg], path)
        self.scopes.update({root: () for root in roots if is_computed(root)})
        for window in self._windows:
            self._stop_early(window)

    def _window_terms(self, roots: Sequence[Node]) -> set[Node]:
        """The nodes on a long window that are read only element by element."""
        stored = set(roots)
        for node in self.nodes:
            if not (OPS[node.op].elementwise or self._rules[node.op].accumulates):
                stored.update(node.args)
        return {
            node
            for node in self.nodes
            if node not in stored and (OPS[node.op].elementwise or node.op == "gather")
            if any({window.axis, *window.lags.axes} <= {*node.axes} for window in self._windows)
        }

    def _through_inlined(self, args: Sequence[Node]) -> Sequence[Node]:
        """These nodes, with all that the inlined ones among them read."""
        return args if self.inlined.isdisjoint(args) else graph.walk(args, self.inlined.__contains__)

    def _nesting(self, axes: Axes) -> Axes:
        """The order of a node's loops, outermost first."""
        for window in self._windows:
            own = (window.axis, *window.lags.axes)
            if {*own} <= {*axes}:
                others = longest_first(without(axes, own))
                return (*others, *own) if _series(window, axes) else (*own, *others)
        for rows, series in self._series.items():
            # A window may read it, so it too has the series side by side.
            if rows in axes and series in axes:
                return series, *longest_first(without(axes, [series]))
        return longest_first(axes)

    def _stop_early(self, window: Window) -> None:
        """Mark the loops along the lags which, where there is no row, only add zeros to sums that began outside."""
        zeros = _zero_without_row(self.nodes, window)
        candidates: set[Loop] = set()
        needed: set[Loop] = set()
        for node, path in self.paths.items():
            axes = [loop.axis for loop in path]
            for depth, loop in enumerate(path):
                if (loop.axis,) == window.lags.axes and window.axis in axes[:depth] and loop.scan is None:
                    began_outside = any(node in outer.completes for outer in path[: depth + 1])
                    adds_zero = began_outside and node.op in ("sum", "scatter") and node.args[0] in zeros
                    is_tiled = axes.count(loop.axis) > 1
                    (candidates if not is_tiled and (adds_zero or loop in self.scopes[node]) else needed).add(loop)
        for loop in candidates - needed:
            loop.window = window

    def _arrange(self, nodes: list[Node], path: Path, entered: frozenset[str]) -> list[Loop | Node]:
        """Order the nodes within the loops `path`, which include those of the scans `entered`."""
        bound = {loop.axis for loop in path}
        closed = self.scans.keys() - entered
        waiting = [node for node in nodes if not node.free & closed and node not in self.inlined]
        kinds = {node: self._next_loop(node, bound, closed) for node in waiting}
        needs = {node: self._inputs(node, closed) for node in waiting}
        body: list[Loop | Node] = []
        while waiting:
            pending = set(waiting)
            # Short loops go first, so that as much as possible is ready to share each long one.
            kind = min((kinds[node] for node in waiting if pending.isdisjoint(needs[node])), key=self._urgency)
            group: dict[Node, None] = {}
            for node in waiting:
                unmet = (arg for arg in needs[node] if arg in pending)
                if kinds[node] == kind and all(arg in group and self._fuses(arg, node, kind[0]) for arg in unmet):
                    group[node] = None
            waiting = [node for node in waiting if node not in group]
            # A loop within a block of rows is short enough to run whole for each stage.
            axis, mode = kind
            is_in_block = mode == "any" and any(loop.vectorised for loop in path)
            stages = self._stages([*group], axis, bound) if axis and is_in_block and axis.size <= TILE else [[*group]]
            for stage in stages:
                body.extend(self._place(stage, kind, path, entered))
        return body

    def _urgency(self, kind: tuple[Axis | None, str]) -> tuple[float, bool]:
        axis, mode = kind
        return axis.size if axis else 0, mode == "any"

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
        stages = self._stages(group, axis, set()) if loop.vectorised else [group]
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

    def _inputs(self, node: Node, closed: set[str]) -> Sequence[Node]:
        if node.op == "scan" and (name := SCAN.of(node).name) in closed:
            return self._through_inlined(frontier(node.args[0], name))
        return self._through_inlined(node.args)

    def _stages(self, group: list[Node], axis: Axis, bound: set[Axis]) -> list[list[Node]]:
        """`bound` is empty for the vectorised loop, and for one within it has the axes of the loops around."""
        slow = (count(without(node.axes, bound)) for node in group if self._rules[node.op].latency > _STAGE_LATENCY)
        if axis.size < (_FEWEST_STAGED_TRIPS if bound else _FEWEST_STAGED_ROWS) or any(
            size > _LONG_INNER_LOOP * axis.size for size in slow
        ):
            return [group]
        # The stage that each node is in, and when it is done, counting from that stage's start.
        times: dict[Node, tuple[int, int]] = {}
        for node in group:
            stage, ready = max((times[arg] for arg in self._through_inlined(node.args) if arg in times), default=(0, 0))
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
        readers = [consumer, *self.inlined.intersection(self._through_inlined(consumer.args))]
        read_across = any(
            each.op == "gather" and producer is each.args[0] and axis in GATHER.of(each) for each in readers
        )
        return not read_across and not self._completes(producer, axis)


def _long_windows(roots: Sequence[Node]) -> list[Window]:
    """Those whose lags count up one by one."""
    windows = filter(None, map(window_of, graph.walk(roots)))
    return [each for each in windows if each.first_lag and count(each.lags.axes) >= _LONG_INNER_LOOP]


def _series(window: Window, axes: Axes) -> Axis | None:
    own = (window.axis, *window.lags.axes)
    others = longest_first(without(axes, own))
    return others[0] if {*own} <= {*axes} and others and others[0].size >= _FEWEST_SERIES else None


def _zero_without_row(nodes: Sequence[Node], window: Window) -> set[Node]:
    """The nodes that are 0 wherever the window points to no row."""
    index, zero = window.index, const(0.0)
    zeros = {zero}
    for node in graph.walk(nodes):
        op = OPS[node.op]
        is_linear = op.elementwise and any(all(node.args[i] in zeros for i in group) for group in op.linear)
        is_masked = node.op == "where" and node.args[:2] == (index < 0.0, zero)
        if is_linear or is_masked or (node.op == "carry" and node.args[0] is index):
            zeros.add(node)
    return zeros


def _shared(a: Path, b: Path) -> Path:
    return tuple(loop for loop, other in zip(a, b, strict=False) if loop is other)
