"""Many large arrays side by side along a new axis, in one pass over them."""

from __future__ import annotations

from collections.abc import Sequence

from quivers.ir.functions import stack
from quivers.ir.nodes import Adjoints, Axes, Axis, ChainRule, Node, Op, union, without
from quivers.ir.ops import gather, total


def pack(items: Sequence[Node], axis: Axis) -> Node:
    """Equal to `stack`, which costs torch a whole result for each item, but which the rewrites can see into."""
    return stack(items, axis) if any(item.free for item in items) else PACK.node((axis,), *items)


def _adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    [axis] = PACK.of(node)
    for position, item in enumerate(node.args):
        yield item, total(gather(adjoint, {axis: position}), without(node.axes, [axis, *item.axes]))


PACK: Op[Axes] = Op(
    "pack",
    Axes,
    lambda along: along[0].size,
    lambda along, args, axes: PACK.node(along, *args),
    axes=lambda along, args: union(along, *(arg.axes for arg in args)),
    crosses=lambda along: along,
    requires={"its items lack the axis": lambda along, args: not any(along[0] in arg.axes for arg in args)},
    adjoints=_adjoints,
)
