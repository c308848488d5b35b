"""Take a sum apart, so that only what must run along its rows does. Sufficient statistics fall out of this."""

from __future__ import annotations

import math

from quivers.ir import graph
from quivers.ir.functions import weigh, where
from quivers.ir.nodes import Axes, Node, apply, const, without
from quivers.ir.ops import total
from quivers.ir.thresholds import sum_by_threshold

# How far into its terms a sum looks, which bounds both recursion and time.
REACH = 12
_ONE = const(1.0)
_DEFINED_EVERYWHERE = ("data", "variable", "iota", "add", "sub", "neg", "mul", "exp", "sigmoid", "gather", "sum")


def split_sum(x: Node, axes: Axes, weight: Node = _ONE, reach: int = REACH) -> Node:
    """The sum of `weigh(weight, x)`, where the weight depends on data alone."""

    def runs_along(node: Node) -> bool:
        return without(axes, node.axes) != axes

    def part(term: Node, by: Node = weight) -> Node:
        return split_sum(term, axes, by, reach - 1)

    def taken_out(factor: Node) -> Node:
        return factor if weight is _ONE else if_counted(factor, total(~~weight, axes))

    if not runs_along(x):
        return weigh(total(weight, axes), x)
    if reach and x.free:
        first = x.args[0] if x.args else x
        is_row_data = not first.free and set(first.axes) <= set(axes)
        if x.op in ("add", "sub", "neg"):
            return apply(x.op, *map(part, x.args))
        if x.op == "weigh" and is_row_data:
            return part(x.args[1], weigh(weight, first))
        if x.op == "weigh" and not runs_along(first):
            return weigh(taken_out(first), part(x.args[1]))
        if x.op == "where" and is_row_data and any(not branch.free for branch in x.args[1:]):
            # Written as comparisons, these weights are plainly 0 or 1 when the old one is.
            yes, no = (
                ~~both if weight is _ONE or weight.op == "eq" else both for both in (weight * ~~first, weight * ~first)
            )
            return part(x.args[1], yes) + part(x.args[2], no)
        factors = _factors(x, reach)
        if outside := [factor for factor in factors if not runs_along(factor)]:
            inside = sorted(filter(runs_along, factors), key=lambda factor: bool(factor.free))
            return math.prod(map(taken_out, outside), start=part(math.prod(inside, start=_ONE)))
    by_threshold = sum_by_threshold(x, axes, weight)
    return total(weigh(weight, x), axes) if by_threshold is None else by_threshold


def if_counted(factor: Node, rows: Node) -> Node:
    """A factor taken out of a sum over no rows may be undefined, and a product with zero would not hide that."""
    return where(rows, factor, 0.0) if any(map(_may_be_undefined, graph.walk([factor]))) else factor


def _may_be_undefined(node: Node) -> bool:
    if node.op == "const":
        return not math.isfinite(node.attr)
    return node.args[1].op != "exp" if node.op == "div" else node.op not in _DEFINED_EVERYWHERE


def _factors(x: Node, reach: int) -> list[Node]:
    """A square stays whole: its root may be a ratio whose parts would overflow when squared."""
    if x.op != "mul" or not reach or not x.free or x.args[0] is x.args[1]:
        return [x]
    a, b = x.args
    if a.op == "mul" and b in a.args:  # (c × z) × z
        return [*_factors(a.args[a.args[0] is b], reach - 1), b * b]
    return [*_factors(a, reach - 1), *_factors(b, reach - 1)]
