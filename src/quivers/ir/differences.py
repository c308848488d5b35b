"""Differences of S-shaped and exponential curves, in forms that keep their digits in both tails.

Far in its upper tail a CDF rounds to 1, so `1 - cdf(x)` and `cdf(b) - cdf(a)` come to 0. However it is spelled, each
such curve is a scaled and shifted `sigmoid` or `exp` of something, and the differences of those two are products.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from quivers.ir.forms import Sign, sign_of
from quivers.ir.functions import cauchy_logit, equal, erf_logit, exp, expm1, log, sigmoid, weigh, where
from quivers.ir.nodes import Node, apply, const
from quivers.ir.ops import gather, indices_of

# How far into an expression the search for a curve looks.
_REACH = 12


@dataclass(frozen=True)
class Curve:
    """offset + scale × op(argument), where `op` is "sigmoid" or "exp"."""

    op: str
    argument: Node
    offset: float = 0.0
    scale: float = 1.0

    def times(self, factor: float) -> Curve:
        return replace(self, offset=self.offset * factor, scale=self.scale * factor)

    def plus(self, term: float) -> Curve:
        return replace(self, offset=0.0 if _is_close(self.offset, -term) else self.offset + term)

    def argument_like(self, other: Curve) -> Node | None:
        """The argument at which `other` would be this curve. σ(x) is also 1 − σ(−x)."""
        mirrored = Curve("sigmoid", -self.argument, self.scale, -self.scale).plus(self.offset)
        for form in (self, mirrored) if self.op == "sigmoid" else (self,):
            if form.op == other.op and _is_close(form.offset, other.offset) and _is_close(form.scale, other.scale):
                return form.argument
        return None


def stable_difference(a: Node, b: Node, of_exponentials: bool = False, reach: int = _REACH) -> Node | None:
    """a − b, if they are curves that cancel in a tail.

    Two plain exponentials do not cancel there, but vanish. That matters under a logarithm: ask for `of_exponentials`.
    """
    if not reach or a.op == b.op == "const":
        return None
    if a.op == "const" or b.op == "const":
        return _from_number(b, a.attr, -1.0) if a.op == "const" else _from_number(a, -b.attr, 1.0)
    first, second = _curve(a), _curve(b)
    if first and second and (subtracted := second.argument_like(first)) is not None:
        if first.op == "exp" and not first.offset and not of_exponentials:
            return None
        return first.scale * _difference(first.op, first.argument, subtracted)
    if a.op == b.op == "sub" and a.args[0] is b.args[0] and a.args[0].op == "const":
        rest = stable_difference(b.args[1], a.args[1], of_exponentials, reach - 1)
        return b.args[1] - a.args[1] if rest is None else rest
    if a.op != b.op or a.op not in ("add", "mul", "div"):
        return None
    # A term, factor or divisor that they share comes out, as in `n * cdf(b) - n * cdf(a)`.
    for shared, left in (a.args[::-1],) if a.op == "div" else (a.args, a.args[::-1]):
        for other, right in (b.args[::-1],) if a.op == "div" else (b.args, b.args[::-1]):
            if shared is other:
                rest = stable_difference(left, right, of_exponentials, reach - 1)
                return rest if rest is None or a.op == "add" else apply(a.op, rest, shared)
    if a.op != "add":
        return None
    # Mixtures of curves are subtracted term by term.
    terms = [stable_difference(x, y, of_exponentials, reach - 1) for x, y in zip(a.args, b.args, strict=True)]
    return None if terms[0] is None or terms[1] is None else terms[0] + terms[1]


def stable_sum(a: Node, b: Node) -> Node | None:
    """a + b, if they are curves that cancel in a tail, as in `1 + erf(x)`."""
    return stable_difference(a, -b)


def subtracted_logits(p: Node) -> tuple[Node, Node] | None:
    """The a and b, if `p` is the product that stands for σ(a) − σ(b)."""
    if p.op != "mul" or p.args[0].op != "sigmoid" or p.args[0].args[0].op != "where":
        return None
    _, b, a = p.args[0].args[0].args
    return (a, b) if p is _difference("sigmoid", a, b) else None


def _difference(op: str, a: Node, b: Node) -> Node:
    """For a ≥ b: eᵃ − eᵇ = eᵃ (1 − eᵇ⁻ᵃ), and σ(a) − σ(b) = σ(a) σ(−b) (1 − eᵇ⁻ᵃ)."""
    larger, smaller = where(a < b, b, a), where(a < b, a, b)
    fall = expm1(where(equal(abs(smaller), math.inf), -math.inf, smaller - larger))
    share = where(a < b, fall, -fall)
    return exp(larger) * share if op == "exp" else sigmoid(larger) * (sigmoid(-smaller) * share)


def _from_number(x: Node, number: float, sign: float) -> Node | None:
    """number + sign × x, if the number is where the curve levels off, or where an exponential starts."""
    if x.op == "gather":  # Once for each group, not for each row.
        whole = _from_number(x.args[0], number, sign)
        return None if whole is None else gather(whole, indices_of(x))
    if not number or not (found := _curve(x)):
        return x.args[1] if x.op == "sub" and sign < 0 and x.args[0].is_const(number) else None
    curve = found.times(sign).plus(number)
    if not curve.offset:
        return curve.scale * apply(curve.op, curve.argument)
    if not _is_close(curve.offset, -curve.scale):
        return None
    if curve.op == "sigmoid":
        return curve.offset * sigmoid(-curve.argument)
    return -expm1(curve.argument) if curve.scale == -1 else curve.scale * expm1(curve.argument)


def _curve(x: Node, reach: int = _REACH) -> Curve | None:
    if not reach or not x.args:
        return None
    first, last = x.args[0], x.args[-1]
    match x.op:
        case "sigmoid" | "exp":
            return Curve(x.op, first)
        case "expm1":
            return Curve("exp", first, -1.0)
        case "tanh":
            return Curve("sigmoid", 2.0 * first, -1.0, 2.0)
        case "erf":
            return Curve("sigmoid", erf_logit(first), -1.0, 2.0)
        case "atan":
            return Curve("sigmoid", cauchy_logit(first), -0.5 * math.pi, math.pi)
        case "pow" if sign_of(first) >= Sign.POSITIVE:
            return Curve("exp", weigh(last, log(first)))
        case "div" if last.op == "add":
            return _share(first, *last.args)
        case "where":
            return _either(first, x.args[1], last, reach - 1)
        case "neg" | "gather":
            if not (inner := _curve(first, reach - 1)):
                return None
            return (
                inner.times(-1.0) if x.op == "neg" else replace(inner, argument=gather(inner.argument, indices_of(x)))
            )
        case "add" | "sub" | "mul" | "div" if _is_number(last) or (_is_number(first) and x.op != "div"):
            number, rest = (last.attr, first) if _is_number(last) else (first.attr, last)
            if not (inner := _curve(rest, reach - 1)):
                return None
            if x.op == "sub":
                return inner.plus(-number) if rest is first else inner.times(-1.0).plus(number)
            return inner.plus(number) if x.op == "add" else inner.times(number if x.op == "mul" else 1.0 / number)
    return None


def _share(part: Node, a: Node, b: Node) -> Curve | None:
    """part / (a + b), as in the logistic, log-logistic and Hill curves."""
    if part is b or (_is_number(part) and _is_number(b)):
        a, b = b, a
    log_a, log_b = _exponent(a), _exponent(b)
    if log_a is None or log_b is None or not (part is a or (_is_number(part) and _is_number(a))):
        return None
    return Curve("sigmoid", log_a - log_b, 0.0, 1.0 if part is a else part.attr / a.attr)


def _exponent(x: Node) -> Node | None:
    """log x, if x cannot be negative. A negative number has no fractional power, nor one that moves with a latent."""
    if x.op == "pow" and (x.args[1].free or (x.args[1].op == "const" and x.args[1].attr % 1)):
        return weigh(x.args[1], log(x.args[0]))
    return x.args[0] if x.op == "exp" else log(x) if _is_number(x) and x.attr > 0 else None


def _either(condition: Node, a: Node, b: Node, reach: int) -> Curve | None:
    """A choice between values of one curve, which may be its ends, as in `where(is_last, 1, cdf(x))`."""
    curves = _curve(a, reach), _curve(b, reach)
    if not (model := curves[0] or curves[1]):
        return None
    yes, no = (
        curve.argument_like(model) if curve else _end(model, branch, reach)
        for branch, curve in zip((a, b), curves, strict=True)
    )
    return None if yes is None or no is None else replace(model, argument=where(condition, yes, no))


def _end(curve: Curve, x: Node, reach: int) -> Node | None:
    if x.op == "where" and reach:
        yes, no = (_end(curve, branch, reach - 1) for branch in x.args[1:])
        return None if yes is None or no is None else where(x.args[0], yes, no)
    if x.op == "const" and _is_close(x.attr, curve.offset):
        return const(-math.inf)
    if x.op == "const" and _is_close(x.attr - curve.offset, curve.scale):
        return const(math.inf if curve.op == "sigmoid" else 0.0)
    return None


def _is_number(x: Node) -> bool:
    return x.op == "const" and 0 < abs(x.attr) < math.inf


def _is_close(a: float, b: float) -> bool:
    """Equal but for the rounding of constants such as (π / 2) / π."""
    return math.isclose(a, b, rel_tol=4e-16)
