"""Rewrites that keep a graph's meaning and make it more accurate or cheaper."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from quivers.ir import graph
from quivers.ir.arrays import gather, indices_of, total
from quivers.ir.functions import log, sigmoid, softplus, sqrt, where
from quivers.ir.nodes import Axes, Node, apply, count, without

# A rule looks only this far into its arguments, which bounds both recursion and time.
_REACH = 12


def simplify(roots: Sequence[Node]) -> list[Node]:
    def simplified(node: Node) -> Node:
        result = _RULES[node.op](node, *node.args) if node.op in _RULES else None
        return node if result is None else result

    return graph.rewrite(roots, simplified)


def _stable_log(x: Node, reach: int = _REACH) -> Node | None:
    """log x without forming x, where x is built from an exponential that may overflow or vanish."""
    if x.op == "exp":
        return x.args[0]
    if x.op == "sigmoid":
        return -softplus(-x.args[0])
    if not reach:
        return None
    if x.op == "sqrt":
        return 0.5 * _log(x.args[0], reach - 1)
    if x.op == "gather" and count(x.args[0].axes) <= count(x.axes):
        return gather(_log(x.args[0], reach - 1), indices_of(x))
    if x.op in ("mul", "div", "where"):
        pair = x.args[-2:]
        logs = [_stable_log(part, reach - 1) if x.op == "where" or _is_positive(part) else None for part in pair]
        if logs != [None, None]:
            a, b = (log(part) if known is None else known for part, known in zip(pair, logs, strict=True))
            return where(x.args[0], a, b) if x.op == "where" else a + b if x.op == "mul" else a - b
    return None


def _log(x: Node, reach: int = _REACH) -> Node:
    stable = _stable_log(x, reach)
    return log(x) if stable is None else stable


def _is_positive(x: Node) -> bool:
    return (x.args[0] if x.op == "gather" else x).op in ("exp", "sigmoid")


def _complement(p: Node) -> Node | None:
    """1 − p without cancellation."""
    if p.op == "gather" and p.args[0].op == "sigmoid":
        return gather(sigmoid(-p.args[0].args[0]), indices_of(p))
    return sigmoid(-p.args[0]) if p.op == "sigmoid" else None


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
    """One division, then many multiplications."""
    shared = b.axes != node.axes or not b.free
    return a * (1.0 / b) if node.free and shared else None


def _sum(x: Node, axes: Axes, reach: int = _REACH) -> Node:
    """Take out of a sum the terms and factors that depend on data alone or do not run along it."""
    if not reach or not x.free or without(axes, x.axes) == axes:
        return total(x, axes)
    if x.op in ("add", "sub", "neg"):
        return apply(x.op, *(_sum(term, axes, reach - 1) for term in x.args))
    if x.op in ("mul", "weigh"):
        a, b = x.args
        if without(axes, a.axes) == axes:
            return apply(x.op, a, _sum(b, axes, reach - 1))
        # Weights that cancel would hide an infinite factor, so only data may be summed first.
        if without(axes, b.axes) == axes and (x.op == "mul" or not a.free):
            return apply(x.op, _sum(a, axes, reach - 1), b)
    return total(x, axes)


_RULES: dict[str, Callable[..., Node | None]] = {
    "log": lambda node, x: _stable_log(x),
    "log1p": _log1p,
    "sub": lambda node, a, b: _complement(b) if a.is_const(1) else None,
    "pow": _power,
    "div": _divide,
    "sum": lambda node, x: _sum(x, node.attr),
}
