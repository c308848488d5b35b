"""Sums whose terms vanish except where a row meets its own group, in time linear in the rows.

A *membership* is a node `index == positions`, as in `sum((g == Group) * x, Obs)`. Where it holds, the group is the
row's own, so the terms there lie on the rows alone. If all the others are 0, the sum is a scatter of those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeAlias

from quivers.ir import graph
from quivers.ir.functions import equal, floor, where
from quivers.ir.nodes import Axes, Axis, Node, const, union, without
from quivers.ir.ops import ELEMENTWISE, SUM, gather, indices_of, scatter, total

# Each membership splits the sum in two.
_MOST_MEMBERSHIPS = 6
_ZERO, _ONE = const(0.0), const(1.0)

# Whether a value on this axis may be read at other positions than its own. A recurrence's past may not.
MayGather: TypeAlias = Callable[[Node, Axis], bool]


class Membership(NamedTuple):
    node: Node
    column: Node
    group: Axis


class _Dense(Exception):
    """Some term outside the rows' own groups counts."""


def _membership(node: Node) -> Membership | None:
    for index, positions in (node.args, node.args[::-1]) if node.op == "eq" else ():
        if positions.op == "iota" and index.axes and positions.axes[0] not in index.axes:
            is_column = any(part.op in ("data", "variable") for part in graph.walk([index]))
            return Membership(node, index, positions.axes[0]) if is_column else None
    return None


def _is_entered(node: Node) -> bool:
    return len(node.axes) > 1 and node.op in ELEMENTWISE


def memberships(x: Node) -> list[Membership]:
    """Those that `x` reads element by element."""
    return [found for node in graph.walk([x], _is_entered) if (found := _membership(node))]


def total_by_group(x: Node, axes: Iterable[Axis], may_gather: MayGather) -> Node | None:
    """The sum of `x` over the axes, if its memberships let it be taken without laying rows against groups."""
    over = union(axes)
    if x.op == "sum" and set(SUM.of(x)).isdisjoint(over):
        return total_by_group(x.args[0], (*over, *SUM.of(x)), may_gather)
    x = _with_gathers_inside(x)
    if not 0 < len(_relevant(x, over)) <= _MOST_MEMBERSHIPS:
        return None
    # A factor that is the same for all rows stays outside, where it need not be gathered.
    shared, inside = _split_factors(x, over)
    try:
        return shared(_scattered(inside, over, {}, may_gather))
    except _Dense:
        return None


def _relevant(x: Node, over: Axes) -> list[Membership]:
    """Those whose rows are summed, or whose groups are and come from the data."""
    return [
        each
        for each in memberships(x)
        if not set(each.column.axes).isdisjoint(over) or (each.group in over and not each.column.free)
    ]


def _with_gathers_inside(x: Node) -> Node:
    """A table of memberships may have been named, and then indexed or transposed."""

    def opened(node: Node) -> Node:
        if node.op == "gather" and memberships(node.args[0]):
            return _read_at(node.args[0], indices_of(node), gather)
        return node

    return graph.rewrite([x], opened, _is_entered)[0]


def _read_at(x: Node, indices: Mapping[Axis, Node], read: Callable[[Node, Mapping[Axis, Node]], Node]) -> Node:
    """`gather`, done beneath the elementwise work on several axes."""

    def is_opened(node: Node) -> bool:
        return _is_entered(node) and not indices.keys().isdisjoint(node.axes)

    done: dict[Node, Node] = {}
    for node in graph.walk([x], is_opened):
        done[node] = graph.rebuild(node, [done[arg] for arg in node.args]) if is_opened(node) else read(node, indices)
    return done[x]


def _split_factors(x: Node, over: Axes) -> tuple[Callable[[Node], Node], Node]:
    """What puts the shared factors back on the sum, and the rest of the product."""
    outer: list[Node] = []
    while x.op == "mul" and (shared := [arg for arg in x.args if set(arg.axes).isdisjoint(over)]):
        outer.append(shared[0])
        x = x.args[x.args[0] is shared[0]]
    return lambda summed: math.prod(outer, start=summed), x


def _assuming(x: Node, membership: Node, truth: Node) -> Node:
    """`x` where the membership has this truth. A factor of 0 wins over whatever it multiplies."""

    def folded(node: Node) -> Node:
        zeros = [arg.is_const(0) for arg in node.args]
        vanishes = (
            (node.op in ("mul", "weigh", "and") and any(zeros))
            or (node.op == "div" and zeros[0])
            or (node.op == "pow" and zeros[0] and node.args[1].op == "const" and node.args[1].attr > 0)
            or (node.op == "where" and all(zeros[1:]))
        )
        return truth if node is membership else _ZERO if vanishes else node

    return graph.rewrite([x], folded, lambda node: node is not membership and _is_entered(node))[0]


def _scattered(x: Node, over: Axes, placed: dict[Axis, Node], may_gather: MayGather) -> Node:
    """The sum, where each term goes to the groups that are `placed` already."""
    if not (found := _relevant(x, over)):
        rows = union(*(index.axes for index in placed.values()))
        terms = total(x, without(over, [*rows, *placed]))
        targets = {group: index for group, index in placed.items() if group not in over}
        summed = [axis for axis in over if axis in rows]
        return scatter(terms, targets, summed) if targets else total(terms, summed)
    node, index, group = found[0]
    if any(group in at.axes for at in placed.values()) or not placed.keys().isdisjoint(index.axes):
        raise _Dense

    def read(part: Node, indices: Mapping[Axis, Node]) -> Node:
        if group in part.axes and part.free and not may_gather(part, group):
            raise _Dense
        return gather(part, indices)

    is_member = (index >= 0.0) & (index < group.size) & equal(floor(index), index)
    at = where(is_member, index, 0.0)
    own = _read_at(_assuming(x, node, _ONE), {group: at}, read)
    result = _scattered(where(is_member, own, 0.0), over, placed | {group: at}, may_gather)
    others = _assuming(x, node, _ZERO)
    if others.is_const(0):
        return result
    # The rest may vanish with another membership, as in `(home == Team) - (away == Team)`.
    rest = [each for each in _relevant(others, over) if each.group == group]
    if not functools.reduce(lambda part, each: _assuming(part, each.node, _ZERO), rest, others).is_const(0):
        raise _Dense
    return result + _scattered(others * ~node, over, placed, may_gather)
