"""The order in which torch computes some nodes. Finding it costs more than small tensors do, so it is kept."""

from __future__ import annotations

import functools
from collections import Counter
from dataclasses import dataclass

from quivers.ir import Node, count, graph
from quivers.ir.gradient import find_guards
from quivers.ir.rows import Row, one_row


@dataclass(frozen=True)
class Step:
    node: Node
    # The node's own arguments, those of the product that it sums without forming, or the columns of its `row`.
    args: tuple[Node, ...]
    # For an elementwise node: the index that gives each operand its missing axes.
    widenings: tuple[tuple[slice | None, ...] | None, ...]
    # Whether the chain rule may meet 0 × ∞ in it.
    needs_guard: bool
    # Whether it may meet ∞ − ∞ behind it.
    cancels: bool
    last_uses: tuple[Node, ...]
    # How many elements it makes for each draw.
    size: int
    # For a scan: its body for one row.
    row: Row | None


@dataclass(frozen=True)
class Plan:
    # The parts that depend on data alone, where the steps vary.
    given: tuple[Node, ...]
    steps: tuple[Step, ...]


@functools.lru_cache(256)
def plan(roots: tuple[Node, ...], in_part: bool) -> Plan:
    varies = any(root.free for root in roots)

    def is_given(node: Node) -> bool:
        return varies and not node.free

    row_of = functools.cache(lambda scan: one_row([scan], scan.attr[1]))

    def arguments(node: Node) -> tuple[Node, ...]:
        return () if is_given(node) else tuple(row_of(node).columns.values()) if node.op == "scan" else node.args

    # A scan's arguments here are the columns that it reads. The rest of its body is computed row by row.
    everything = graph.walk(roots, lambda node: not is_given(node))
    # Which variables need gradients is the caller's choice, and those that do not may hold zeros as data do.
    singular = find_guards(roots, moving=())
    needed, ignored = set(roots), set(everything if in_part else ())
    for node in reversed(everything):
        if node in needed:
            needed.update(arguments(node))
            if node.op == "scan" or node in ignored:
                ignored.update(arguments(node))
    ignored |= singular.ignored
    order = [node for node in everything if node in needed]
    uses = Counter([*roots, *(arg for node in order for arg in arguments(node))])
    products = {
        node: node.args[0]
        for node in order
        if node.op == "sum" and arguments(node) and _is_outer_product(node.args[0]) and uses[node.args[0]] == 1
        if not node.free or (node not in singular.steep and (node not in ignored or _is_of_data(node.args[0])))
    }
    unformed, steps = set(products.values()), []
    for node in order:
        if not is_given(node) and node not in unformed:
            args = arguments(products.get(node, node))
            uses.subtract(args)
            widenings = (_widening(arg, node) for arg in args)
            # In forward mode an argument's tangent may be the zero or the infinity.
            needs_guard = node in ignored or any(part in singular for part in (node, *node.args))
            last_uses = tuple({arg for arg in args if not uses[arg]})
            row = row_of(node) if node.op == "scan" else None
            size = 0 if node.op in ("data", "variable") else count(node.axes)
            steps.append(Step(node, args, tuple(widenings), needs_guard, singular.cancels(node), last_uses, size, row))
    return Plan(tuple(filter(is_given, order)), tuple(steps))


def _widening(arg: Node, node: Node) -> tuple[slice | None, ...] | None:
    if arg.axes == node.axes:
        return None
    return (slice(None), *(slice(None) if axis in arg.axes else None for axis in node.axes))


def _is_outer_product(node: Node) -> bool:
    return node.op == "mul" and any(arg.axes != node.axes for arg in node.args) and all(arg.axes for arg in node.args)


def _is_of_data(product: Node) -> bool:
    """Whether one factor is raw data, which are finite, so that a zero adjoint gives the other a zero."""
    return any(arg.op == "data" for arg in product.args)
