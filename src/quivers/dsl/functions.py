"""The language's operators, functions and reductions, by name."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial

from quivers.distributions.supports import is_whole
from quivers.ir import Axes, Node, apply, const, count, cumsum, reduce, total
from quivers.ir import functions as f
from quivers.ir.differences import stable_difference, stable_sum

Elementwise = Callable[..., Node]


def _add(a: Node, b: Node) -> Node:
    stable = stable_sum(a, b)
    return a + b if stable is None else stable


def _subtract(a: Node, b: Node) -> Node:
    stable = stable_difference(a, b)
    return a - b if stable is None else stable


def _multiply(a: Node, b: Node) -> Node:
    """`0.5 * (1 + erf(x))` is a plain sigmoid, which the families keep on the log scale."""
    for number, other in (a, b), (b, a):
        if number.op == "const" and _is_scaled_sigmoid(other):
            return (number * other.args[0]) * other.args[1]
    return a * b


def _is_scaled_sigmoid(x: Node) -> bool:
    return x.op == "mul" and x.args[0].op == "const" and x.args[1].op == "sigmoid"


def _divide(a: Node, b: Node) -> Node:
    """A sigmoid that is written out by hand becomes the real one, which the families keep on the log scale."""
    for one, other in (b.args, b.args[::-1]) if b.op == "add" else ():
        if one.is_const(1) and other.op == "exp" and a in (one, other):
            return f.sigmoid(other.args[0] if a is other else -other.args[0])
    return (a.args[0] / b) * a.args[1] if b.op == "const" and _is_scaled_sigmoid(a) else a / b


UNARY_OPERATORS: dict[str, Elementwise] = {"-": operator.neg, "+": lambda x: x, "not": operator.invert}
BINARY_OPERATORS: dict[str, Elementwise] = {
    "+": _add,
    "-": _subtract,
    "*": _multiply,
    "/": _divide,
    "**": operator.pow,
    "%": partial(apply, "mod"),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": f.equal,
    "!=": lambda a, b: ~f.equal(a, b),
    "and": operator.and_,
    "or": operator.or_,
}

_PRIMITIVE = "abs sqrt exp expm1 log sigmoid softplus lgamma erf sin cos tan asin acos atan sinh cosh tanh floor"


def _log1p(x: Node) -> Node:
    """Near −1, a tail such as `-erf(z)` has lost digits that its complement keeps. `simplify` sees to a sigmoid."""
    whole = stable_sum(const(1.0), x)
    if whole is None or (x.op == "neg" and x.args[0].op == "sigmoid"):
        return f.log1p(x)
    return f.where(x < -0.5, f.log(whole), f.log1p(x))


def _round(x: Node) -> Node:
    """Halves go to the even neighbour, as in Python, NumPy and R."""
    up = f.floor(x + 0.5)
    return f.where(f.equal(up - x, 0.5), 2.0 * f.floor(0.5 * up), up)


def _logarithm(base: float, x: Node) -> Node:
    """Data may be rounded or compared, so their powers of the base are exact: log(1000) / log(10) is below 3."""
    plain = f.log(x) / math.log(base)
    if x.free:
        return plain
    power = f.where(abs(plain) < 300.0, _round(plain), 0.0)
    return power + f.log(x / base**power) / math.log(base)


# The number of arguments, and the definition.
ELEMENTWISE: dict[str, tuple[int, Elementwise]] = {
    **{name: (1, partial(apply, name)) for name in _PRIMITIVE.split()},
    "pi": (0, lambda: const(math.pi)),
    "inf": (0, lambda: const(math.inf)),
    "square": (1, lambda x: x * x),
    "log1p": (1, _log1p),
    "log2": (1, partial(_logarithm, 2.0)),
    "log10": (1, partial(_logarithm, 10.0)),
    "logit": (1, f.logit),
    # As sigmoids, so that both tails stay on the log scale.
    "normal_cdf": (1, lambda z: f.sigmoid(f.erf_logit(z * math.sqrt(0.5)))),
    "erfc": (1, lambda x: 2.0 * f.sigmoid(-f.erf_logit(x))),
    "sign": (1, f.sign),
    "ceil": (1, lambda x: -f.floor(-x)),
    "round": (1, _round),
    "pow": (2, operator.pow),
    "minimum": (2, f.minimum),
    "maximum": (2, f.maximum),
    "logaddexp": (2, f.logaddexp),
    "clamp": (3, lambda x, low, high: f.minimum(f.maximum(x, low), high)),
    "where": (3, f.where),
}


def _mean(x: Node, axes: Axes) -> Node:
    return total(x, axes) / count(axes)


def _variance(x: Node, axes: Axes) -> Node:
    """With n − 1, as in R and Stan."""
    deviation = x - _mean(x, axes)
    return total(deviation * deviation, axes) / (count(axes) - 1)


def _product(x: Node, axes: Axes) -> Node:
    is_zero = f.equal(x, 0.0)
    size = f.exp(total(f.where(is_zero, 0.0, f.log(abs(x))), axes))
    if not x.free:  # Whole data must give a whole number. The second factor is 1, and keeps the gradient.
        exact = _round(size) * f.exp(total(f.log(x / f.floor(x)), axes))
        size = f.where(f.every(is_whole(x) & ~is_zero, axes) & f.is_finite(size), exact, size)
    # A single factor of 0 has the product of the others as its derivative.
    zeros = total(is_zero, axes)
    size = f.weigh(f.where(f.equal(zeros, 1.0), total(f.where(is_zero, x, 0.0), axes), ~zeros), size)
    return f.where(BINARY_OPERATORS["%"](total(x < 0.0, axes), 2.0), -size, size)


REDUCTIONS: dict[str, Callable[[Node, Axes], Node]] = {
    "sum": total,
    "prod": _product,
    "mean": _mean,
    "var": _variance,
    "sd": lambda x, axes: f.sqrt(_variance(x, axes)),
    "max": partial(reduce, "max"),
    "min": lambda x, axes: -reduce("max", -x, axes),
    "logsumexp": partial(reduce, "logsumexp"),
    "softmax": f.softmax,
    "cumsum": lambda x, axes: cumsum(x, axes[0]),
}
# These keep their axes.
RUNNING = ("softmax", "cumsum")
