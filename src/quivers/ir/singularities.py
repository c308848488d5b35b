"""Where the chain rule may meet 0 × ∞, so that only those products pay for letting the zero win.

An element is *pinned* if it stays put when the variables move, as `a * x` does where the datum `x` is 0. Its true
share of the gradient is 0. The chain rule gives NaN instead if a root of it has an infinite derivative, or if it is
itself infinite and a function such as `exp` then makes it finite again. So does an element that is not selected.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from quivers.ir import graph
from quivers.ir.nodes import Node

FLAT = frozenset({"lt", "le", "eq", "and", "or", "floor"})
# These can ignore part of an argument, whose value there may then be infinite or NaN.
_SELECTING = frozenset({"where", "weigh", "maximum", "minimum", "max", "logsumexp", "gather", "cholesky", "solve"})
# These can be finite, with a derivative of 0, at an infinite argument.
_SATURATING = frozenset({"exp", "expm1", "sigmoid", "softplus", "erf", "erfc", "tanh", "atan", "div", "pow"})
# These can be finite with an infinite derivative.
_ROOTS = frozenset({"sqrt", "pow", "asin", "acos"})
# These can be infinite at a finite argument.
_POLES = frozenset({"log", "log1p", "lgamma", "digamma", "kernel"})


@dataclass(frozen=True)
class Singularities:
    # Nodes whose adjoint may be 0 where their derivatives are infinite or NaN.
    ignored: frozenset[Node]
    # Nodes whose adjoint may be infinite or NaN where their derivatives are 0.
    steep: frozenset[Node]

    def __contains__(self, node: Node) -> bool:
        return node in self.ignored or node in self.steep

    def cancels(self, node: Node) -> bool:
        """Whether an infinite adjoint must stop where this difference is 0. It would go on to be ∞ − ∞."""
        return node in self.steep and _may_cancel(node)


def singularities(roots: Iterable[Node], moving: Container[Node]) -> Singularities:
    """The gradient is taken in the `moving` variables. Any other may hold zeros, as data do."""
    order = graph.walk(roots)
    pinned, infinite = _pinned_and_infinite(order, moving)
    unselected: set[Node] = set()
    saturated: set[Node] = set()
    steep: set[Node] = set()
    for node in reversed(order):
        if node in unselected or node.op in _SELECTING:
            unselected.update(node.args)
        if node in saturated or node.op in _SATURATING:
            is_quotient = node.op == "div" and node not in saturated  # An infinite numerator stays infinite.
            saturated.update(infinite.intersection(node.args[1:] if is_quotient else node.args))
        if node in steep or _is_root(node):
            steep.update(pinned.intersection(node.args))
    ignored = unselected | saturated
    # An adjoint goes round a recurrence, so what holds of one row's result holds of all its body.
    for scan in (node for node in order if node.op == "scan"):
        if ignored.intersection(graph.carries(scan.args[0], scan.attr[0])):
            ignored.update(graph.walk(scan.args))
        if steep.intersection(graph.carries(scan.args[0], scan.attr[0])):
            steep.update(pinned.intersection(graph.walk([scan])))
    return Singularities(frozenset(ignored), frozenset(steep))


def _is_root(node: Node) -> bool:
    if node.op == "pow" and node.args[1].op == "const":
        return 0 < node.args[1].attr < 1
    return node.op in _ROOTS


def _pinned_and_infinite(order: Sequence[Node], moving: Container[Node]) -> tuple[set[Node], set[Node]]:
    """The nodes that may have pinned elements, and those of them that may be pinned at ±∞. Raw data are finite."""
    pinned: set[Node] = set()
    infinite: set[Node] = set()
    infinite_scans: set[str] = set()
    # A carry is known to be infinite only once its scan is.
    for node in [*order] * (1 + any(node.op == "scan" for node in order)):
        if node.op == "const":
            is_infinite = not math.isfinite(node.attr)
        elif node.op == "carry":
            is_infinite = node.attr in infinite_scans
        else:
            is_infinite = node.op not in FLAT and (not infinite.isdisjoint(node.args) or _has_pole(node, pinned))
        if is_infinite:
            infinite.add(node)
            infinite_scans.update(node.attr[:1] if node.op == "scan" else ())
        if is_infinite or (node not in moving if node.op == "variable" else _pins(node, pinned)):
            pinned.add(node)
    return pinned, infinite


def _pins(node: Node, pinned: set[Node]) -> bool:
    if not node.free or node.op in FLAT or node.op in ("carry", "scatter", "host"):
        return True
    if node.op in ("add", "sub"):
        return pinned.issuperset(node.args) or _may_cancel(node)
    if node.op in ("mul", "div", "pow", "where"):
        return any(_may_be_zero(arg, pinned) for arg in node.args[-2:])
    return not pinned.isdisjoint(node.args[:1] if node.op == "gather" else node.args)


def _may_cancel(node: Node) -> bool:
    """Two terms in one variable may be equal wherever it goes, as on the diagonal of z − z'."""
    is_difference = node.op == "sub" or (node.op == "add" and any(arg.op in ("sub", "neg") for arg in node.args))
    if not (is_difference and node.args[0].free & node.args[1].free):
        return False
    # Without rows or data, the terms could be equal only by being written twice.
    return any(part.axes or part.op == "data" for part in graph.walk([node], lambda part: not part.axes))


def _may_be_zero(node: Node, pinned: set[Node]) -> bool:
    return node.attr == 0 if node.op == "const" else node in pinned


def _has_pole(node: Node, pinned: set[Node]) -> bool:
    if node.op == "pow" and node.args[1].op == "const" and node.args[1].attr >= 0:
        return False
    at = node.args[1:] if node.op == "div" else node.args[:1] if node.op in _POLES or node.op == "pow" else ()
    return any(_may_be_zero(arg, pinned) for arg in at)
