"""Reverse-mode differentiation, from nodes to nodes, in which an exact zero wins over ∞ and NaN.

An element is *pinned* if it stays put when the variables move, as `a * x` does where the datum `x` is 0. Its true
share of the gradient is 0. The chain rule gives NaN instead if a root of it has an infinite derivative, or if it is
itself infinite and a function such as `exp` then makes it finite again. So does an element that is not selected.
`find_guards` says where that can happen, so that only those products pay for letting the zero win.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass

from quivers.ir import graph
from quivers.ir.functions import is_finite, weigh, where
from quivers.ir.nodes import OPS, Adjoints, ChainRule, Node, Singularities, bound_names, const, lift, without
from quivers.ir.ops import FLAT, total


def gradient(value: Node, variables: Sequence[Node], guards: Guards | None = None) -> list[Node]:
    """The gradient of a scalar in each variable. The default `guards` suit variables that are free to move."""
    return _pull_back(guards or find_guards([value], set(variables)), value, const(1.0), variables)


def smooth_variables(root: Node) -> list[str]:
    """The variables that the node reads other than through a comparison or rounding."""
    parts = graph.walk([root], lambda node: node.free and node.op not in FLAT)
    return [node.attr for node in parts if node.op == "variable"]


def _pull_back(guards: Guards, root: Node, seed: Node, targets: Sequence[Node]) -> list[Node]:
    """The adjoint of each target when `root` has the adjoint `seed`."""
    stops = set(targets)
    names = frozenset().union(*(target.free for target in targets))
    order = graph.walk([root], lambda node: node not in stops and node.free & names)
    active = set(stops)
    for node in order:
        if node.op not in FLAT and node.free & names and not active.isdisjoint(node.args):
            active.add(node)
    adjoints, pull_back = {root: seed}, functools.partial(_pull_back, guards)
    for node in reversed(order):
        if node in adjoints and node in active and node not in stops:
            if guards.cancels(node):
                adjoints[node] = where(node | is_finite(adjoints[node]), adjoints[node], 0.0)
            rule = OPS[node.op].adjoints or _by_derivatives
            for arg, part in rule(node, adjoints[node], ChainRule(guards.product(node), pull_back)):
                if arg in active:
                    adjoints[arg] = adjoints[arg] + part if arg in adjoints else part
    return [adjoints.get(target, const(0.0)) for target in targets]


def _by_derivatives(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    derivatives = OPS[node.op].derivatives
    if derivatives is None:
        raise NotImplementedError(f"the IR has no gradient for {node}")
    if node.op == "mul" and node.args[0] is node.args[1]:
        yield node.args[0], chain.times(2.0 * adjoint, node.args[0])
        return
    for arg, derivative in zip(node.args, map(lift, derivatives(node, *node.args)), strict=True):
        if derivative.op == "const" and 0 < abs(derivative.attr) < math.inf:
            part = -adjoint if derivative.is_const(-1) else adjoint * derivative
        else:
            part = chain.times(adjoint, derivative)
        yield arg, total(part, without(node.axes, arg.axes))


@dataclass(frozen=True)
class Guards:
    """The nodes of a graph at which the chain rule may meet 0 × ∞."""

    # Nodes whose adjoint may be 0 where their derivatives are infinite or NaN.
    ignored: frozenset[Node]
    # Nodes whose adjoint may be infinite or NaN where their derivatives are 0.
    steep: frozenset[Node]

    def __contains__(self, node: Node) -> bool:
        return node in self.ignored or node in self.steep

    def product(self, node: Node) -> Callable[[Node, Node], Node]:
        """How the node's adjoint multiplies its derivatives."""
        if node in self.steep:
            return lambda adjoint, derivative: where(derivative, weigh(adjoint, derivative), 0.0)
        return weigh if node in self.ignored else operator.mul

    def cancels(self, node: Node) -> bool:
        """Whether an infinite adjoint must stop where this difference is 0. It would go on to be ∞ − ∞."""
        return node in self.steep and _may_cancel(node)


def find_guards(roots: Iterable[Node], moving: Container[Node]) -> Guards:
    """The gradient is taken in the `moving` variables. Any other may hold zeros, as data do."""
    order = {node: _singularities(node) for node in graph.walk(roots)}
    scans = {node: names for node in order if (names := bound_names(node))}
    pinned, infinite = _pinned_and_infinite(order, scans, moving)
    unselected: set[Node] = set()
    saturated: set[Node] = set()
    steep: set[Node] = set()
    for node, singularities in reversed(order.items()):
        if node in unselected or singularities.selects:
            unselected.update(node.args)
        if node in saturated:
            saturated.update(infinite.intersection(node.args))
        elif singularities.saturates:
            saturated.update(infinite.intersection(node.args[i] for i in singularities.saturates))
        if node in steep or singularities.steep:
            steep.update(pinned.intersection(node.args))
    ignored = unselected | saturated
    # An adjoint goes round a recurrence, so what holds of one row's result holds of all its body.
    for scan, names in scans.items():
        reads = [node for node in graph.dependents(scan.args, set(names)) if node.op == "carry" and node.attr in names]
        if ignored.intersection(reads):
            ignored.update(graph.walk(scan.args))
        if steep.intersection(reads):
            steep.update(pinned.intersection(graph.walk([scan])))
    return Guards(frozenset(ignored), frozenset(steep))


def _singularities(node: Node) -> Singularities:
    found = OPS[node.op].singularities
    return found if isinstance(found, Singularities) else found(node)


def _pinned_and_infinite(
    order: dict[Node, Singularities], scans: dict[Node, Sequence[str]], moving: Container[Node]
) -> tuple[set[Node], set[Node]]:
    """The nodes that may have pinned elements, and those of them that may be pinned at ±∞. Raw data are finite."""
    pinned: set[Node] = set()
    infinite: set[Node] = set()
    infinite_scans: set[str] = set()
    # A carry is known to be infinite only once its scan is.
    for node, singularities in [*order.items()] * (2 if scans else 1):
        if node.op == "const":
            is_infinite = not math.isfinite(node.attr)
        elif node.op == "carry":
            is_infinite = node.attr in infinite_scans
        else:
            has_pole = singularities.poles and any(_may_be_zero(node.args[i], pinned) for i in singularities.poles)
            is_infinite = node.op not in FLAT and bool(has_pole or not infinite.isdisjoint(node.args))
        if is_infinite:
            infinite.add(node)
            infinite_scans.update(scans.get(node, ()))
        if is_infinite or (node not in moving if node.op == "variable" else _pins(node, singularities, pinned)):
            pinned.add(node)
    return pinned, infinite


def _pins(node: Node, singularities: Singularities, pinned: set[Node]) -> bool:
    if not node.free or node.op in FLAT:
        return True
    match singularities.pinned:
        case "always":
            return True
        case "any":
            return not pinned.isdisjoint(node.args)
        case "first":
            return node.args[0] in pinned
        case "terms":
            return pinned.issuperset(node.args) or _may_cancel(node)
        case "factors":
            return any(_may_be_zero(arg, pinned) for arg in node.args[-2:])


def _may_cancel(node: Node) -> bool:
    """Two terms in one variable may be equal wherever it goes, as on the diagonal of z − z'."""
    is_difference = node.op == "sub" or (node.op == "add" and any(arg.op in ("sub", "neg") for arg in node.args))
    if not (is_difference and node.args[0].free & node.args[1].free):
        return False
    # Without rows or data, the terms could be equal only by being written twice.
    return any(part.axes or part.op == "data" for part in graph.walk([node], lambda part: not part.axes))


def _may_be_zero(node: Node, pinned: set[Node]) -> bool:
    return node.attr == 0 if node.op == "const" else node in pinned
