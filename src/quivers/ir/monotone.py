"""Strictly monotone functions with their inverses, and how to read an expression as a chain of them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from quivers.ir.forms import Sign, sign_of
from quivers.ir.functions import equal, exp, expm1, is_finite, log, log1mexp, log1p, logit, sign, sqrt, where
from quivers.ir.nodes import OPS, Node, Operand, apply, const, lift
from quivers.ir.ops import CONST

Ends: TypeAlias = tuple[Operand, Operand]

_TRUE, _FALSE, _ZERO = const(1.0), const(0.0), const(0.0)
_LINE, _POSITIVE, _UNIT = (-math.inf, math.inf), (0.0, math.inf), (-1.0, 1.0)
_ABOVE_MINUS_ONE, _HALF_TURN = (-1.0, math.inf), (-math.pi / 2, math.pi / 2)


@dataclass(frozen=True)
class Monotone:
    """A map from the interval `domain` onto the interval `image`, wherever it `is_invertible`."""

    forward: Callable[[Node], Node]
    inverse: Callable[[Node], Node]
    # Of the derivative's size.
    log_derivative: Callable[[Node], Node]
    domain: Ends = _LINE
    image: Ends = _LINE
    is_increasing: Node = _TRUE
    is_invertible: Node = _TRUE
    # The operation is defined outside the domain too, as x² is below 0.
    is_branch: bool = False


def is_inside(x: Node, ends: Ends) -> Node:
    return _TRUE if ends == _LINE else (x > ends[0]) & (x < ends[1])


class Step(NamedTuple):
    """A node as a monotone function of `inner`. That is `rule(operand)`, so that the operand can be replaced."""

    inner: Node
    rule: Callable[[Node], Monotone]
    operand: Node = _ZERO


def last_step(node: Node, name: str) -> Step | None:
    """The outermost step from the variable `name` to the node, if that is monotone."""
    reading = [arg for arg in node.args if name in arg.free]
    if node.op in _UNARY:
        return Step(node.args[0], partial(_unary, node.op))
    if len(node.args) != 2 or not reading:
        return None
    first, second = node.args
    if len(reading) == 2:
        return _reading_twice(node, name)
    if node.op not in _BINARY:
        return None
    of_first, of_second = _BINARY[node.op]
    return Step(first, of_first, second) if reading[0] is first else Step(second, of_second, first)


def _reading_twice(node: Node, name: str) -> Step | None:
    """Squares, odds and log odds."""
    first, second = node.args
    if node.op == "mul" and first is second:
        return Step(first, _power, const(2.0))
    if node.op == "div" and second.op == "sub" and second.args[1] is first and name not in second.args[0].free:
        return Step(first, _odds, second.args[0])
    if node.op == "sub" and first.op == "log" and second.op in ("log", "log1p"):
        [part], [rest] = first.args, second.args
        if second.op == "log" or rest is -part:
            return last_step(log(part / (rest if second.op == "log" else 1.0 - part)), name)
    return None


def _asinh(z: Node) -> Node:
    return sign(z) * log1p(abs(z) + z * z / (1.0 + sqrt(1.0 + z * z)))


# The inverse and the image of each. Its record gives its domain and its derivative.
_UNARY: dict[str, tuple[Callable[[Node], Node], Ends]] = {
    "neg": (lambda z: -z, _LINE),
    "exp": (log, _POSITIVE),
    "expm1": (log1p, _ABOVE_MINUS_ONE),
    "log": (exp, _LINE),
    "log1p": (expm1, _LINE),
    "sqrt": (lambda z: z * z, _POSITIVE),
    "sigmoid": (logit, (0.0, 1.0)),
    "softplus": (lambda z: z + log1mexp(-z), _POSITIVE),
    "sinh": (_asinh, _LINE),
    "tanh": (lambda z: 0.5 * (log1p(z) - log1p(-z)), _UNIT),
    "asin": (partial(apply, "sin"), _HALF_TURN),
    "acos": (partial(apply, "cos"), (0.0, math.pi)),
    "atan": (partial(apply, "tan"), _HALF_TURN),
}


def _unary(op: str, _: Node) -> Monotone:
    (inverse, image), record = _UNARY[op], OPS[op]

    def log_derivative(x: Node) -> Node:
        assert record.derivatives is not None
        return log(abs(lift(record.derivatives(apply(op, x), x)[0])))

    domain, is_increasing = record.domain[0] if record.domain else _LINE, const(op not in ("neg", "acos"))
    return Monotone(partial(apply, op), inverse, log_derivative, domain, image, is_increasing)


def _is_positive(c: Node) -> Node:
    return _TRUE if c.free and sign_of(c) >= Sign.POSITIVE else c > 0.0


def _is_factor(c: Node) -> Node:
    return ~equal(c, 0.0) & is_finite(c)


def _plus(c: Node) -> Monotone:
    return Monotone(lambda x: x + c, lambda z: z - c, lambda x: _ZERO)


def _minus(c: Node) -> Monotone:
    return Monotone(lambda x: x - c, lambda z: z + c, lambda x: _ZERO)


def _taken_from(c: Node) -> Monotone:
    return Monotone(lambda x: c - x, lambda z: c - z, lambda x: _ZERO, is_increasing=_FALSE)


def _times(c: Node) -> Monotone:
    maps = (lambda x: x * c, lambda z: z / c, lambda x: log(abs(c)))
    return Monotone(*maps, is_increasing=_is_positive(c), is_invertible=_is_factor(c))


def _over(c: Node) -> Monotone:
    maps = (lambda x: x / c, lambda z: z * c, lambda x: -log(abs(c)))
    return Monotone(*maps, is_increasing=_is_positive(c), is_invertible=_is_factor(c))


def _reciprocal(c: Node) -> Monotone:
    maps = (lambda x: c / x, lambda z: c / z, lambda x: log(abs(c)) - 2.0 * log(x))
    image = where(_is_positive(c), 0.0, -math.inf), where(_is_positive(c), math.inf, 0.0)
    return Monotone(*maps, _POSITIVE, image, ~_is_positive(c), _is_factor(c), is_branch=True)


def _power(c: Node) -> Monotone:
    def log_derivative(x: Node) -> Node:
        return log(abs(c)) + (c - 1.0) * log(abs(x))

    if c.op == "const" and CONST.of(c) > 0 and CONST.of(c) % 2 == 1:
        return Monotone(lambda x: x**c, lambda z: sign(z) * abs(z) ** (1.0 / c), log_derivative)
    maps = (lambda x: x**c, lambda z: z ** (1.0 / c), log_derivative)
    return Monotone(*maps, _POSITIVE, _POSITIVE, _is_positive(c), _is_factor(c), is_branch=True)


def _exponential(c: Node) -> Monotone:
    maps = (lambda x: c**x, lambda z: log(z) / log(c), lambda x: x * log(c) + log(abs(log(c))))
    return Monotone(*maps, _LINE, _POSITIVE, c > 1.0, _is_factor(log(c)))


def _odds(c: Node) -> Monotone:
    """x / (c − x)."""
    maps = (lambda x: x / (c - x), lambda z: c / (1.0 + 1.0 / z), lambda x: log(c) - 2.0 * log(c - x))
    return Monotone(*maps, (0.0, c), _POSITIVE, is_invertible=_is_positive(c), is_branch=True)


# As a function of the first argument, and of the second.
_BINARY = {
    "add": (_plus, _plus),
    "sub": (_minus, _taken_from),
    "mul": (_times, _times),
    "div": (_over, _reciprocal),
    "pow": (_power, _exponential),
}
