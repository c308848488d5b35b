"""Formulas for the operations that have no instructions of their own, in terms of those that vectorise.

Doing this on the IR lets a function and its derivative share work: `softplus` and `sigmoid` take one `exp`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from quivers.ir import Node, const, count, fresh_name, graph, shape, total, without
from quivers.ir.forms import Sign, sign_of
from quivers.ir.functions import equal, exp, floor, is_finite, log, polynomial, weigh, where
from quivers.ir.nodes import Axes, Axis, Op, union
from quivers.ir.ops import LOGSUMEXP, SUM, Cumsum, earlier, expand, shifted_exp
from quivers.ir.recurrences import carry, scan
from quivers.ir.sums import weighted_terms

# Stirling's series reaches double precision from here, and smaller arguments are shifted up by this much.
_SHIFT = 10
_LONG_SUM, _LARGE_MATRIX, _MANY_POWERS = 32, 16, 4
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6)


class Matmul(NamedTuple):
    rows: Axis
    inner: Axis
    columns: Axis


class SumOfLogs(NamedTuple):
    over: Axes
    # If this is finite, each term that is finite and not 0 lies between 1 and it.
    most: float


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
SUM_OF_LOGS: Op[SumOfLogs] = Op(
    "sum_of_logs",
    SumOfLogs,
    1,
    lambda attr, args, axes: SUM_OF_LOGS.node(attr, expand(args[0], [*attr.over, *axes])),
    axes=lambda attr, args: without(args[0].axes, attr.over),
    crosses=lambda attr: attr.over,
    cost=lambda node: 10 * count(node.args[0].axes),
)


def fuse_sums(roots: Sequence[Node]) -> list[Node]:
    """Turn sums into matrix products and running products, where nothing else reads their terms."""
    readers = Counter([*roots, *(arg for node in graph.walk(roots) for arg in node.args)])

    def fused(node: Node) -> Node:
        if node.op != "sum" or not node.free or max(readers[node.args[0]], readers[_masked_terms(node)[1]]) > 1:
            return node
        return _matrix_product(node) if node.args[0].op == "mul" else _sum_of_logs(node)

    return graph.rewrite(roots, fused, lambda node: node.free)


def _matrix_product(node: Node) -> Node:
    """BLAS multiplies two large matrices faster than a fused loop can."""
    (left, right), inner = node.args[0].args, SUM.of(node)
    rows, columns = (without(side.axes, inner) for side in (left, right))
    axes = (*rows, *inner, *columns)
    is_product = len(left.axes) == len(right.axes) == 2 and len(inner) == 1 and len(set(axes)) == len(axes) == 3
    return MATMUL.node(Matmul(*axes), left, right) if is_product and min(shape(axes)) >= _LARGE_MATRIX else node


def _sum_of_logs(node: Node) -> Node:
    """A long sum of logarithms that nothing else reads is the logarithm of a product, which is far cheaper."""
    (mask, x), axes = _masked_terms(node), SUM.of(node)
    if count(axes) < _LONG_SUM or x.op not in ("log", "softplus", "logsumexp"):
        return node
    [inner] = x.args
    rest, most = const(0.0), math.inf
    if x.op == "softplus":
        rest, inner, most = where(inner > 0.0, inner, 0.0), 1.0 + _decay(inner), 2.0
    elif x.op == "logsumexp":
        rest, _, inner = shifted_exp(inner, LOGSUMEXP.of(x))
        most = float(count(LOGSUMEXP.of(x)))
    return total(weigh(mask, rest), axes) + SUM_OF_LOGS.node(SumOfLogs(axes, most), where(mask, inner, 1.0))


def _masked_terms(node: Node) -> tuple[Node, Node]:
    """A sum's weights, if they are plainly 0 or 1, and its terms."""
    weight, x = weighted_terms(node)
    return (weight, x) if weight.op == "eq" else (const(1.0), node.args[0])


def vectorise_powers(roots: Sequence[Node]) -> list[Node]:
    """Take many powers by `exp` and `log`. A whole power of a whole number is then inexact, which a density allows."""

    def vectorised(node: Node) -> Node:
        return _power(*node.args) if node.op == "pow" and node.free and count(node.axes) >= _MANY_POWERS else node

    return graph.rewrite(roots, vectorised, lambda node: node.free)


def _power(base: Node, exponent: Node) -> Node:
    logarithm = log(abs(base))
    size = exp(where(logarithm, weigh(exponent, logarithm), 0.0))
    if sign_of(base) >= Sign.NOT_NEGATIVE:
        return size
    is_whole = equal(floor(exponent), exponent)
    is_odd = is_whole & ~equal(floor(0.5 * exponent), 0.5 * exponent)
    is_negative = (base < 0.0) | (1.0 / base < 0.0)
    return where((base < 0.0) & is_finite(base) & ~is_whole, math.nan, where(is_negative & is_odd, -size, size))


def _decay(x: Node) -> Node:
    return exp(-abs(x.args[0] if x.op == "neg" else x))


def sigmoid(x: Node) -> Node:
    return where(x > 0.0, 1.0, _decay(x)) * (1.0 / (1.0 + _decay(x)))


def softplus(x: Node) -> Node:
    return where(x > 0.0, x, 0.0) + log1p(_decay(x))


def log1p(x: Node) -> Node:
    rounded = 1.0 + x
    lost = (x - (rounded - 1.0)) * (1.0 / rounded)
    return log(rounded) + where(abs(lost) < 1.0, lost, 0.0)


def expm1(x: Node) -> Node:
    return where(abs(x) < 0.35, x * polynomial(x, [1 / math.factorial(k) for k in range(1, 14)]), exp(x) - 1.0)


def tanh(x: Node) -> Node:
    decay = expm1(-2.0 * abs(x))
    return where(x < 0.0, decay, -decay) / (decay + 2.0)


def _shifted(x: Node) -> tuple[Node, Node, Node]:
    """An argument fit for Stirling's series, the product x(x + 1)… that undoes the shift, and its derivative."""
    small = x < _SHIFT
    # Factors from the two ends pair up: (x + k)(x + n − 1 − k) = x(x + n − 1) + k(n − 1 − k).
    base = x * (x + (_SHIFT - 1.0))
    product, derivative = base, const(1.0)
    for k in range(1, _SHIFT // 2):
        factor = base + k * (_SHIFT - 1.0 - k)
        product, derivative = product * factor, derivative * factor + product
    return (
        where(small, x + _SHIFT, x),
        where(small, product, 1.0),
        where(small, derivative * (2.0 * x + (_SHIFT - 1.0)), 0.0),
    )


def lgamma(x: Node) -> Node:
    z, product, _ = _shifted(x)
    inverse = 1.0 / z
    series = inverse * polynomial(inverse * inverse, [b / ((2 * k) * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)])
    value = (z - 0.5) * (log(z) - 1.0) + (0.5 * math.log(2 * math.pi) - 0.5) + series - log(product)
    return where(x < 0.0, math.nan, value)


def digamma(x: Node) -> Node:
    z, product, derivative = _shifted(x)
    inverse = 1.0 / z
    square = inverse * inverse
    series = square * polynomial(square, [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)])
    return where(x < 0.0, math.nan, log(z) - 0.5 * inverse - series - derivative / product)


def logsumexp(x: Node, axes: Axes) -> Node:
    shift, _, their_sum = shifted_exp(x, axes)
    return shift + log(their_sum)


def cumsum(x: Node, attr: Cumsum) -> Node:
    (axis, reverse), name = attr, fresh_name("sum")
    before = earlier(axis, -1 if reverse else 1)
    return scan(carry(name, before, x.axes) + x, name, axis, reverse)
