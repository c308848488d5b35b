"""Spell out the nodes that the emitter lacks in terms of those that it vectorises.

Doing this on the IR lets a function and its derivative share work: `softplus` and `sigmoid` take one `exp`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from quivers.ir import Node, const, count, fresh_name, graph, shape, total, without
from quivers.ir.functions import exp, log, polynomial, where
from quivers.ir.nodes import Axes, Axis, Op, union
from quivers.ir.ops import earlier, expand, reduction, shifted_exp

# Stirling's series reaches double precision from here, and smaller arguments are shifted up by this much.
_SHIFT = 10
_LONG_SUM, _LARGE_MATRIX = 32, 16
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


class Matmul(NamedTuple):
    rows: Axis
    inner: Axis
    columns: Axis


# These two exist only after expansion, so they need no gradient and no rule in torch.
MATMUL: Op[Matmul] = Op(
    "matmul",
    Matmul,
    2,
    lambda attr, args, axes: MATMUL.node(attr, expand(args[0], attr[:2]), expand(args[1], attr[1:])),
    axes=lambda attr, args: union([attr.rows, attr.columns]),
    crosses=lambda attr: (attr.inner,),
    requires={
        "its arguments are matrices": lambda attr, args: [x.axes for x in args] == [union(attr[:2]), union(attr[1:])]
    },
    cost=lambda node: count(node.axes) * (MATMUL.of(node).inner.size + 10),
)
SUM_OF_LOGS: Op[Axes] = reduction(
    "sum_of_logs", 10, lambda over, args, axes: SUM_OF_LOGS.node(over, expand(args[0], [*over, *axes]))
)


def expand_for_emitter(roots: Sequence[Node]) -> list[Node]:
    """Nodes that depend on data alone are left to torch."""

    def expanded(node: Node) -> Node:
        return _EXPANSIONS[node.op](node, *node.args) if node.free and node.op in _EXPANSIONS else node

    readers = Counter([*roots, *(arg for node in graph.walk(roots) for arg in node.args)])

    def multiplied(node: Node) -> Node:
        if node.op != "sum" or not node.free or readers[node.args[0]] > 1:
            return node
        return _matrix_product(node) if node.args[0].op == "mul" else _sum_of_logs(node)

    return graph.rewrite(graph.rewrite(roots, multiplied, _varies), expanded, _varies)


def _varies(node: Node) -> bool:
    return bool(node.free)


def _matrix_product(node: Node) -> Node:
    """BLAS multiplies two large matrices faster than a fused loop can."""
    left, right = node.args[0].args
    rows, columns = (without(side.axes, node.attr) for side in (left, right))
    axes = (*rows, *node.attr, *columns)
    is_product = len(left.axes) == len(right.axes) == 2 and len(node.attr) == 1 and len(set(axes)) == len(axes) == 3
    return MATMUL.node(Matmul(*axes), left, right) if is_product and min(shape(axes)) >= _LARGE_MATRIX else node


def _sum_of_logs(node: Node) -> Node:
    """A long sum of logarithms that nothing else reads is the logarithm of a product, which is far cheaper."""
    [x], axes = node.args, node.attr
    if count(axes) < _LONG_SUM or x.op not in ("log", "softplus", "logsumexp"):
        return node
    [inner] = x.args
    rest = const(0.0)
    if x.op == "softplus":
        rest, inner = where(inner > 0.0, inner, 0.0), 1.0 + _decay(inner)
    elif x.op == "logsumexp":
        rest, _, inner = shifted_exp(inner, x.attr)
    return total(rest, axes) + SUM_OF_LOGS.node(axes, inner)


def _decay(x: Node) -> Node:
    return exp(-abs(x.args[0] if x.op == "neg" else x))


def _log1p(x: Node) -> Node:
    rounded = 1.0 + x
    lost = (x - (rounded - 1.0)) * (1.0 / rounded)
    return log(rounded) + where(abs(lost) < 1.0, lost, 0.0)


def _expm1(x: Node) -> Node:
    return where(abs(x) < 0.35, x * polynomial(x, [1 / math.factorial(k) for k in range(1, 14)]), exp(x) - 1.0)


def _tanh(x: Node) -> Node:
    decay = _expm1(-2.0 * abs(x))
    return where(x < 0.0, decay, -decay) / (decay + 2.0)


def _shifted(x: Node) -> tuple[Node, Node, Node]:
    """An argument fit for Stirling's series, the product x(x + 1)… that undoes the shift, and its derivative."""
    small = x < _SHIFT
    # Factors from the two ends pair up: (x + k)(x + n − 1 − k) = x(x + n − 1) + k(n − 1 − k).
    base = x * (x + (_SHIFT - 1.0))
    product, slope = base, const(1.0)
    for k in range(1, _SHIFT // 2):
        factor = base + k * (_SHIFT - 1.0 - k)
        product, slope = product * factor, slope * factor + product
    return (
        where(small, x + _SHIFT, x),
        where(small, product, 1.0),
        where(small, slope * (2.0 * x + (_SHIFT - 1.0)), 0.0),
    )


def _lgamma(x: Node) -> Node:
    z, product, _ = _shifted(x)
    inverse = 1.0 / z
    series = inverse * polynomial(inverse * inverse, [b / ((2 * k) * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    value = (z - 0.5) * (log(z) - 1.0) + (0.5 * math.log(2 * math.pi) - 0.5) + series - log(product)
    return where(x < 0.0, math.nan, value)


def _digamma(x: Node) -> Node:
    z, product, slope = _shifted(x)
    inverse = 1.0 / z
    square = inverse * inverse
    series = square * polynomial(square, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    return where(x < 0.0, math.nan, log(z) - 0.5 * inverse - series - slope / product)


def _logsumexp(node: Node, x: Node) -> Node:
    shift, _, their_sum = shifted_exp(x, node.attr)
    return shift + log(their_sum)


def _cumsum(node: Node, x: Node) -> Node:
    (axis, reverse), name = node.attr, fresh_name("sum")
    before = earlier(axis, -1 if reverse else 1)
    return graph.scan(graph.carry(name, before, node.axes) + x, name, axis, reverse)


_EXPANSIONS: dict[str, Callable[..., Node]] = {
    "sigmoid": lambda node, x: where(x > 0.0, 1.0, _decay(x)) * (1.0 / (1.0 + _decay(x))),
    "softplus": lambda node, x: where(x > 0.0, x, 0.0) + _log1p(_decay(x)),
    "log1p": lambda node, x: _log1p(x),
    "expm1": lambda node, x: _expm1(x),
    "tanh": lambda node, x: _tanh(x),
    "lgamma": lambda node, x: _lgamma(x),
    "digamma": lambda node, x: _digamma(x),
    "logsumexp": _logsumexp,
    "cumsum": _cumsum,
}
