"""Take a sum apart, so that only what must run along its rows does.

Sufficient statistics fall out of this. So does the hard change point, whose sums for every candidate threshold are
prefix sums, in linear time.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from quivers.ir import graph
from quivers.ir.constants import in_numpy
from quivers.ir.functions import equal, maximum, minimum, weigh, where
from quivers.ir.groups import total_by_group
from quivers.ir.nodes import Array, Axes, Axis, Node, apply, const, count, crossed_axes, iota, without
from quivers.ir.ops import SUM, cumsum, gather, host_call, indices_of, total

# With fewer rows or thresholds than this, the plain double loop is as quick.
_SHORTEST_AXIS = 8


def _by_threshold(x: Node, axes: Axes, weight: Node) -> Node | None:
    """The sum of `weigh(weight, x)`, if rows and candidates meet in `x` only where data on each are compared."""
    long = [axis for axis in x.axes if axis.size >= _SHORTEST_AXIS]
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


@in_numpy
def _order(keys: np.ndarray) -> np.ndarray:
    return keys.argsort(kind="stable")


@in_numpy
def _count_holding(keys: np.ndarray, thresholds: np.ndarray, or_equal: np.ndarray) -> np.ndarray:
    counts = np.sort(keys[~np.isnan(keys)]).searchsorted(thresholds, "right" if or_equal else "left")
    return np.where(np.isnan(thresholds), 0, counts)


# How far into its terms a sum looks, which bounds both recursion and time.
REACH = 12
_ONE = const(1.0)
_DEFINED_EVERYWHERE = (
    "data",
    "variable",
    "iota",
    "add",
    "sub",
    "neg",
    "mul",
    "exp",
    "sigmoid",
    "softplus",
    "gather",
    "sum",
)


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
    if reach == REACH and (grouped := total_by_group(weigh(weight, x), axes, _is_outside_scans)) is not None:
        return grouped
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
            return math.prod(map(taken_out, outside), start=part(_product(list(filter(runs_along, factors)))))
    prefixed = _by_threshold(x, axes, weight)
    return total(weigh(weight, x), axes) if prefixed is None else prefixed


def weighted_terms(node: Node) -> tuple[Node, Node]:
    """A sum's weights, which depend on data alone, and its terms."""
    x = node.args[0]
    return (x.args[0], x.args[1]) if x.op == "weigh" and not x.args[0].free else (_ONE, x)


def total_of_data(x: Node, axis: Axis, weight: Node = _ONE, reach: int = 2 * REACH) -> Node | None:
    """The sum of `weight * x` along the axis, such that only data are summed along it.

    That is possible where `x` is linear, with data as its coefficients, in values that do not lie on the axis.
    """

    def part(term: Node, by: Node = weight) -> Node | None:
        return total_of_data(term, axis, by, reach - 1)

    if not x.free:
        return total(weight * x, [axis])
    if axis not in x.axes:
        return total(weight, [axis]) * x
    if not reach:
        return None
    if x.op in ("add", "sub", "neg"):
        parts = [found for term in x.args if (found := part(term)) is not None]
        return apply(x.op, *parts) if len(parts) == len(x.args) else None
    if x.op == "sum" and set(SUM.of(x)).isdisjoint(weight.axes):
        inner = part(x.args[0])
        return None if inner is None else total(inner, SUM.of(x))
    if x.op == "gather" and len(indices := indices_of(x)) == 1:
        [(group, index)], source = indices.items(), x.args[0]
        if index.free or axis in source.axes or group in (*weight.axes, *index.axes):
            return None
        by_group = total_by_group(equal(index, iota(group)) * weight, [axis], _is_outside_scans)
        return None if by_group is None else total(by_group * source, [group])
    # A product may have its factor on either side, and a quotient only below.
    for term, factor in {"mul": (x.args, x.args[::-1]), "div": (x.args,)}.get(x.op, ()):
        if not factor.free:
            return part(term, apply(x.op, weight, factor))
        if axis not in factor.axes:
            inner = part(term)
            return None if inner is None else apply(x.op, inner, factor)
    return None


def _is_outside_scans(node: Node, axis: Axis) -> bool:
    return all(part.op != "carry" or part.attr not in node.free for part in graph.walk([node], lambda part: part.free))


def if_counted(factor: Node, rows: Node) -> Node:
    """A factor taken out of a sum over no rows may be undefined, and a product with zero would not hide that."""
    return where(rows, factor, 0.0) if may_be_undefined(factor) else factor


def may_be_undefined(x: Node) -> bool:
    """Whether it can be infinite or NaN at finite variables, other than by overflow."""
    return any(map(_is_partial, graph.walk([x])))


def _is_partial(node: Node) -> bool:
    if node.op == "const":
        return not math.isfinite(node.attr)
    return node.args[1].op != "exp" if node.op == "div" else node.op not in _DEFINED_EVERYWHERE


def _product(factors: list[Node]) -> Node:
    """In the cheapest order: the data are multiplied beforehand, and small arrays before they meet large ones."""
    known = math.prod((factor for factor in factors if not factor.free), start=_ONE)
    ordered = sorted([known, *(factor for factor in factors if factor.free)], key=lambda factor: count(factor.axes))
    return math.prod(ordered, start=_ONE)


def _factors(x: Node, reach: int) -> list[Node]:
    """A square stays whole: its root may be a ratio whose parts would overflow when squared."""
    if x.op != "mul" or not reach or not x.free or x.args[0] is x.args[1]:
        return [x]
    a, b = x.args
    if a.op == "mul" and b in a.args:  # (c × z) × z
        return [*_factors(a.args[a.args[0] is b], reach - 1), b * b]
    return [*_factors(a, reach - 1), *_factors(b, reach - 1)]
