"""What parameters must satisfy, and which of those conditions are evident without computing them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from quivers.ir import Axes, Node
from quivers.ir.functions import equal, floor, is_finite

# How far into a node the search for its sign looks.
_REACH = 8


@dataclass(frozen=True)
class Condition:
    """`holds` is 1 where the parameters are valid. `value` is the one to show where they are not."""

    holds: Node
    value: Node
    text: str


@dataclass(frozen=True)
class Rule:
    """What one parameter must be. `test` takes the parameter and the event axes."""

    text: str
    test: Callable[[Node, Axes], Node]


def is_whole(x: Node) -> Node:
    return equal(floor(x), x) & is_finite(x)


POSITIVE = Rule("must be positive", lambda x, event: x > 0.0)
NOT_NEGATIVE = Rule("must not be negative", lambda x, event: x >= 0.0)
FINITE = Rule("must be finite", lambda x, event: is_finite(x))
COUNT = Rule("must be a whole number from 0", lambda x, event: is_whole(x) & (x >= 0.0))
PROBABILITY = Rule("must be between 0 and 1", lambda x, event: (x >= 0.0) & (x <= 1.0))


def is_evident(holds: Node) -> bool:
    """Whether a condition follows from the form of its node. Those on data cost nothing, so they all stay."""
    if not holds.free:
        return holds.is_const(1)
    if holds.op == "and":
        return all(map(is_evident, holds.args))
    if holds.op not in ("lt", "le"):
        return False
    smaller, larger = holds.args
    if smaller.is_const(0):
        return _is_positive(larger, holds.op == "lt")
    return larger.is_const(1) and _is_fraction(smaller)


def _is_positive(x: Node, strictly: bool, reach: int = _REACH) -> bool:
    def check(part: Node, strictly: bool = strictly) -> bool:
        return reach > 0 and _is_positive(part, strictly, reach - 1)

    match x.op:
        case "const":
            return x.attr > 0 if strictly else x.attr >= 0
        case "exp" | "sigmoid" | "softplus":
            return True
        case "abs" | "lt" | "le" | "eq":
            return not strictly
        case "sqrt" | "pow" | "gather" | "expand" | "sum" | "cumsum":
            return check(x.args[0])
        case "mul" | "div" | "where":
            return all(map(check, x.args[-2:]))
        case "add":
            return all(check(part, False) for part in x.args) and (not strictly or any(map(check, x.args)))
        case "sub":
            return x.args[0].is_const(1) and _is_fraction(x.args[1])
    return False


def _is_fraction(x: Node) -> bool:
    return (x.args[0] if x.op == "gather" else x).op == "sigmoid"
