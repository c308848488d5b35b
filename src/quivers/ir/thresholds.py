"""Sum over rows for every candidate threshold at once, in linear time: the hard change point."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from quivers.ir import graph
from quivers.ir.functions import maximum, minimum, weigh, where
from quivers.ir.nodes import Array, Axes, Axis, Node, const, crossed_axes, without
from quivers.ir.ops import cumsum, gather, host_call, total

# Below this, the plain double loop is as quick.
_FEWEST = 8


def sum_by_threshold(x: Node, axes: Axes, weight: Node) -> Node | None:
    """The sum of `weigh(weight, x)`, if rows and candidates meet in `x` only where data on each are compared."""
    long = [axis for axis in x.axes if axis.size >= _FEWEST]
    for rows in (axis for axis in long if axis in axes):
        for candidates in without(long, [rows, *weight.axes]):
            if (found := _by_prefixes(x, rows, candidates, weight)) is not None:
                return total(found, without(axes, [rows]))
    return None


def _by_prefixes(x: Node, rows: Axis, candidates: Axis, weight: Node) -> Node | None:
    def has_both(node: Node) -> bool:
        return rows in node.axes and candidates in node.axes

    joint = [node for node in graph.walk([x], has_both) if has_both(node)]
    test, *others = (node for node in joint if not any(map(has_both, node.args)))
    if others or test.op not in ("lt", "le") or test.free or {a.axes for a in test.args} != {(rows,), (candidates,)}:
        return None
    if any({rows, candidates} & set(crossed_axes(node)) for node in joint):
        return None
    holds, fails = (
        graph.rewrite([x], lambda node, truth=truth: const(truth) if node is test else node, has_both)[0]  # type: ignore[misc]
        for truth in (1.0, 0.0)
    )
    if candidates in (*holds.axes, *fails.axes):
        return None

    # With the rows on its left, the test holds on a prefix of them in sorted order. NaN sorts last, and fails it.
    left, right = test.args
    keys, thresholds = (Array(arg, arg.axes) for arg in ((left, right) if rows in left.axes else (-right, -left)))
    order = host_call(_order, None, [keys], (rows,))
    split = host_call(_count_holding, None, [keys, thresholds, Array(const(test.op == "le"), ())], (candidates,))

    def before(terms: Node) -> Node:
        sums = cumsum(gather(terms, {rows: order}), rows)
        return where(split > 0.0, gather(sums, {rows: maximum(split - 1.0, 0.0)}), 0.0)

    def after(terms: Node) -> Node:
        sums = cumsum(gather(terms, {rows: order}), rows, reverse=True)
        return where(split < rows.size, gather(sums, {rows: minimum(split, rows.size - 1.0)}), 0.0)

    def summed(add_up: Callable[[Node], Node], terms: Node) -> Node:
        return add_up(weigh(weight, terms)) if rows in terms.axes else weigh(add_up(weight), terms)

    # Two sums from the two ends, as a difference of sums would cancel and could not hold −inf.
    return summed(before, holds) + summed(after, fails)


def _order(keys: Tensor) -> Tensor:
    return keys.argsort(stable=True)


def _count_holding(keys: Tensor, thresholds: Tensor, or_equal: Tensor) -> Tensor:
    counts = torch.searchsorted(keys[~keys.isnan()].sort().values, thresholds, right=bool(or_equal))
    return torch.where(thresholds.isnan(), 0, counts)
