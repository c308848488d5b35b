"""Forward-mode differentiation, from the same records as the gradient. It does not go through recurrences."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from quivers.ir import graph
from quivers.ir.forms import is_affine_in
from quivers.ir.functions import is_finite, weigh, where
from quivers.ir.gradient import gradient
from quivers.ir.nodes import OPS, Node, const, fresh_name, lift, union, variable, without
from quivers.ir.ops import expand, total

_ZERO = const(0.0)


def tangents(roots: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node]:
    """How fast the roots change as variables move at the rates `seeds`, which may lie on further axes of directions."""
    found = dict(seeds)
    for node in graph.walk(roots):
        if not OPS[node.op].flat and any(arg in found for arg in node.args):
            found[node] = _tangent(node, [found.get(arg, _ZERO) for arg in node.args])
    return [found.get(root, _ZERO) for root in roots]


def _tangent(node: Node, rates: Sequence[Node]) -> Node:
    op = OPS[node.op]
    if op.derivatives:
        derivatives = list(map(lift, op.derivatives(node, *node.args)))
        if node.op in ("sqrt", "pow"):
            # A state that starts at 0 is at a root's vertical tangent for an instant, which an integral ignores.
            derivatives[0] = where(node.args[0] | is_finite(derivatives[0]), derivatives[0], 0.0)
        pairs = zip(rates, derivatives, strict=True)
        return sum((_product(rate, derivative) for rate, derivative in pairs if rate is not _ZERO), _ZERO)
    if node.op == "where":
        return where(node.args[0], *rates[1:])
    if is_affine_in(node, [rate is not _ZERO for rate in rates]):
        return graph.rebuild(node, [arg if rate is _ZERO else rate for arg, rate in zip(node.args, rates, strict=True)])
    return _transposed(node, rates)


def _product(rate: Node, derivative: Node) -> Node:
    """A zero wins over ∞ and NaN, as in the gradient."""
    return rate * derivative if derivative.op == "const" else where(derivative, weigh(rate, derivative), 0.0)


def _transposed(node: Node, rates: Sequence[Node]) -> Node:
    """The gradient is linear in the node's adjoint, so differentiating it in that turns it round."""
    directions = union(*(without(rate.axes, arg.axes) for arg, rate in zip(node.args, rates, strict=True)))
    points = [variable(fresh_name("point"), (*arg.axes, *directions)) for arg in node.args]
    adjoint = variable(fresh_name("adjoint"), (*node.axes, *directions))
    pulled = gradient(total(adjoint * graph.rebuild(node, points), adjoint.axes), points)
    pairing = sum((total(part * rate, x.axes) for part, rate, x in zip(pulled, rates, points, strict=True)), _ZERO)
    values = {x: expand(arg, x.axes) for x, arg in zip(points, node.args, strict=True)}
    return graph.substitute(gradient(pairing, [adjoint]), {**values, adjoint: _ZERO})[0]
