"""Rewrites that keep a graph's meaning and make it more accurate or cheaper."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from quivers.ir import graph
from quivers.ir.arrays import gather, indices_of
from quivers.ir.functions import exp, log, sigmoid, softplus, sqrt, where
from quivers.ir.nodes import Node, apply, count
from quivers.ir.singularities import FLAT
from quivers.ir.sums import REACH, split_sum


def simplify(roots: Sequence[Node]) -> list[Node]:
    order = graph.walk(roots)
    # A quotient that is compared or rounded must stay exact: 49 × (1 / 49) is less than 1.
    exact: set[Node] = set()
    for node in reversed(order):
        if (
            node.op in FLAT
            or node.op == "mod"
            or (node in exact and node.op in ("add", "sub", "mul", "neg", "abs", "where", "gather"))
        ):
            exact.update(node.args)
    done: dict[Node, Node] = {}
    for node in order:
        new = graph.rebuild(node, [done[arg] for arg in node.args])
        rule = None if new.op == "div" and node in exact else _RULES.get(new.op)
        result = rule(new, *new.args) if rule else None
        done[node] = new if result is None else result
    return [done[root] for root in roots]


def _stable_log(x: Node, reach: int = REACH) -> Node | None:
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


def _log(x: Node, reach: int = REACH) -> Node:
    stable = _stable_log(x, reach)
    return log(x) if stable is None else stable


def _is_positive(x: Node) -> bool:
    return (x.args[0] if x.op == "gather" else x).op in ("exp", "sigmoid")


def _complement(p: Node) -> Node | None:
    """1 − p without cancellation."""
    if p.op == "neg" and p.args[0].op == "expm1":
        return apply("exp", p.args[0].args[0])
    if p.op == "gather" and p.args[0].op == "sigmoid":
        return gather(sigmoid(-p.args[0].args[0]), indices_of(p))
    return sigmoid(-p.args[0]) if p.op == "sigmoid" else None


def _subtract(node: Node, a: Node, b: Node) -> Node | None:
    if not a.is_const(1):
        return None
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


_RULES: dict[str, Callable[..., Node | None]] = {
    "log": lambda node, x: _stable_log(x),
    "log1p": _log1p,
    "sub": _subtract,
    "pow": _power,
    "div": _divide,
    "sum": lambda node, x: split_sum(x, node.attr),
    "lt": _compare,
    "le": _compare,
}
