"""Rewrites that keep a graph's meaning and make it more accurate or cheaper."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from quivers.ir import graph
from quivers.ir.differences import stable_difference, subtracted_logits
from quivers.ir.forms import Sign, affine, sign_of
from quivers.ir.functions import exp, log, sigmoid, softmax, softplus, sqrt, weigh, where
from quivers.ir.nodes import Axes, Node, apply, const, count, iota, without
from quivers.ir.ops import FLAT, SUM, gather, indices_of
from quivers.ir.sums import REACH, split_sum

_KEEPING_EXACT = ("add", "sub", "mul", "neg", "abs", "where", "gather")
_KEEPING_SMALL = ("add", "mul", "div", "neg", "abs", "sqrt", "pow", "maximum", "minimum", "where", "gather", "sum")


def simplify(roots: Sequence[Node]) -> list[Node]:
    order = graph.walk(roots)
    # A quotient that is compared or rounded must stay exact: 49 × (1 / 49) is less than 1.
    exact: set[Node] = set()
    # Under a logarithm, a small difference needs all its digits.
    logged: set[Node] = set()
    for node in reversed(order):
        if node.op in FLAT or node.op == "mod" or (node in exact and node.op in _KEEPING_EXACT):
            exact.update(node.args)
        if node.op == "log" or _is_log_complement(node, logged) or (node in logged and node.op in _KEEPING_SMALL):
            logged.update(node.args)
    done: dict[Node, Node] = {}
    for node in order:
        new = graph.rebuild(node, [done[arg] for arg in node.args])
        rule = None if new.op == "div" and node in exact else _RULES.get(new.op)
        result = rule(new, *new.args) if rule else None
        if result is None and new.op == "sub" and node in logged:
            result = stable_difference(new.args[0], new.args[1], of_exponentials=True)
        if node not in logged and (logits := subtracted_logits(new)):
            result = _mirrored(*logits)
        done[node] = new if result is None else result
    return [done[root] for root in roots]


def _is_log_complement(node: Node, logged: set[Node]) -> bool:
    if node.op == "log1p":
        return node.args[0].op == "neg"
    return node.op == "sub" and node in logged and node.args[0].is_const(1)


def _stable_log(x: Node, reach: int = REACH) -> Node | None:
    """log x without forming x, where x is built from an exponential that may overflow or vanish."""
    if reach and x.op == "sqrt":
        return 0.5 * _log(x.args[0], reach - 1)
    if reach and _spreads(x):
        return gather(_log(x.args[0], reach - 1), indices_of(x))
    if reach and x.op == "where":
        logs = [_stable_log(branch, reach - 1) for branch in x.args[1:]]
        if logs == [None, None]:
            return None
        return where(
            x.args[0], *(log(b) if known is None else known for b, known in zip(x.args[1:], logs, strict=True))
        )
    exponent, rest = _exponential_part(x, reach)
    return None if rest is x else exponent + log(rest)


def _exponential_part(x: Node, reach: int) -> tuple[Node, Node]:
    """The e and r with x = exp(e) × r. The other factors stay together in r, because each may be negative."""
    if x.op in ("exp", "sigmoid"):
        return x.args[0] if x.op == "exp" else -softplus(-x.args[0]), const(1.0)
    if reach and x.op == "pow" and x.args[1].op != "const" and sign_of(x.args[0]) >= Sign.POSITIVE:
        return weigh(x.args[1], _log(x.args[0], reach - 1)), const(1.0)
    if x.op == "gather" and x.args[0].op in ("exp", "sigmoid") and not _spreads(x):
        return _exponential_part(apply(x.args[0].op, gather(x.args[0].args[0], indices_of(x))), reach)
    if reach and (x.op in ("mul", "div", "neg") or _spreads(x)):
        factors = x.args[:1] if x.op == "gather" else x.args
        exponents, rests = zip(*(_exponential_part(factor, reach - 1) for factor in factors), strict=True)
        if rests != factors:
            if x.op == "gather":
                return gather(exponents[0], indices_of(x)), gather(rests[0], indices_of(x))
            exponent = exponents[0] if x.op == "neg" else apply("add" if x.op == "mul" else "sub", *exponents)
            return exponent, apply(x.op, *rests)
    return const(0.0), x


def _spreads(x: Node) -> bool:
    """Whether `x` is a gather, and work on what it reads is no more than work on its result."""
    return x.op == "gather" and count(x.args[0].axes) <= count(x.axes)


def _log(x: Node, reach: int = REACH) -> Node:
    stable = _stable_log(x, reach)
    return log(x) if stable is None else stable


def _complement(p: Node) -> Node | None:
    """1 − p without cancellation."""
    if p.op == "neg" and p.args[0].op == "expm1":
        return apply("exp", p.args[0].args[0])
    if p.op == "gather" and p.args[0].op == "sigmoid":
        return gather(sigmoid(-p.args[0].args[0]), indices_of(p))
    if logits := subtracted_logits(p):
        return sigmoid(-logits[0]) + sigmoid(logits[1])
    return sigmoid(-p.args[0]) if p.op == "sigmoid" else None


def _mirrored(a: Node, b: Node) -> Node:
    """σ(a) − σ(b) from the nearer tail. It is cheaper than the product, and serves where no logarithm is taken."""
    is_upper = a > -b
    return sigmoid(where(is_upper, -b, a)) - sigmoid(where(is_upper, -a, b))


def _subtract(node: Node, a: Node, b: Node) -> Node | None:
    if not a.is_const(1):
        return None
    if b.op == "pow" and sign_of(b.args[0]) >= Sign.POSITIVE:
        return -apply("expm1", weigh(b.args[1], _log(b.args[0])))
    return -apply("expm1", b.args[0]) if b.op == "exp" else _complement(b)


def _log1p(node: Node, x: Node) -> Node | None:
    if x.op == "exp":
        return softplus(x.args[0])
    rest = _complement(x.args[0]) if x.op == "neg" else None
    return None if rest is None else _log(rest)


def _power(node: Node, base: Node, exponent: Node) -> Node | None:
    if exponent.is_const(0.5):
        return sqrt(base)
    if exponent.op != "const" or abs(exponent.attr) not in (1, 2, 3, 4):
        return None
    square = base * base
    power = [base, square, square * base, square * square][int(abs(exponent.attr)) - 1]
    return power if exponent.attr > 0 else 1.0 / power


def _divide(node: Node, a: Node, b: Node) -> Node | None:
    """A reciprocal, which rows and the gradient can share."""
    if not node.free or a.is_const(1):
        return None
    return a * (exp(-b.args[0]) if b.op == "exp" and b.axes else 1.0 / b)


def _compare(node: Node, a: Node, b: Node) -> Node | None:
    """`a − b > 0` is `a > b`, which shows a threshold for what it is."""
    if a.is_const(0) and b.op == "sub":
        return apply(node.op, *b.args[::-1])
    return apply(node.op, *a.args) if b.is_const(0) and a.op == "sub" else None


def _sums_to_one(x: Node, axes: Axes, reach: int = REACH) -> bool:
    """Whether it is the softmax of finite values, as a simplex is, wherever it was gathered from."""
    if not reach or len(axes) != 1:
        return False
    if x.op == "where" and axes[0] not in x.args[0].axes:
        return all(_sums_to_one(branch, axes, reach - 1) for branch in x.args[1:])
    if x.op == "gather":
        moved = {axis: at for axis, at in indices_of(x).items() if axes[0] in at.axes}
        is_kept = axes[0] in without(x.args[0].axes, indices_of(x))
        if not moved:
            return is_kept and _sums_to_one(x.args[0], axes, reach - 1)
        (axis, at), *others = moved.items()
        is_renamed = not (others or is_kept) and at is iota(axes[0]) and axis.size == axes[0].size
        return is_renamed and _sums_to_one(x.args[0], (axis,), reach - 1)
    if x.op == "exp" and x.args[0].op == "sub":
        logits = x.args[0].args[0]
        return x is softmax(logits, axes) and _is_finite(logits)
    return x.is_const(1 / axes[0].size)


def _is_finite(x: Node) -> bool:
    """Whether it is a linear map of the variables that reads no data and no infinite number."""
    parts = graph.walk([x])
    is_plain = not any(part.op == "data" or (part.op == "const" and not math.isfinite(part.attr)) for part in parts)
    return is_plain and affine(x, x.free) is not None


_RULES: dict[str, Callable[..., Node | None]] = {
    "log": lambda node, x: _stable_log(x),
    "log1p": _log1p,
    "sub": _subtract,
    "pow": _power,
    "div": _divide,
    "sum": lambda node, x: const(1.0) if _sums_to_one(x, SUM.of(node)) else split_sum(x, SUM.of(node)),
    "lt": _compare,
    "le": _compare,
}
