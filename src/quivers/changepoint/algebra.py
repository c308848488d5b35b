"""How an expression depends on latents: as a power of one, or linearly on several."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from quivers.ir import Axes, Node, const, graph
from quivers.ir.nodes import crossed_axes

# These act linearly on their first argument.
_LINEAR = ("neg", "expand", "sum", "gather", "cumsum", "scatter")


def degree(node: Node, name: str) -> float | None:
    """The k for which scaling the positive variable `name` by c scales the node by cᵏ, if there is one."""
    degrees: dict[Node, float | None] = {}
    for part in graph.dependents([node], {name}):
        degrees[part] = _degree(part, [degrees.get(arg, 0.0) for arg in part.args], name)
    return degrees.get(node, 0.0)


def _degree(node: Node, degrees: list[float | None], name: str) -> float | None:
    if node.op == "variable":
        return 1.0
    if node.op == "exp":
        return _log_slope(node.args[0], name)
    known = [each for each in degrees if each is not None]
    if len(known) < len(degrees):
        return None
    match node.op:
        case "mul":
            return known[0] + known[1]
        case "div":
            return known[0] - known[1]
        case "sqrt" | "cholesky":
            return known[0] / 2
        case "solve":
            return known[1] - known[0]
        case "pow":
            return known[0] * node.args[1].attr if node.args[1].op == "const" else None
        case "add" | "sub" | "where":
            terms = {each for each, arg in zip(known[-2:], node.args[-2:], strict=True) if not arg.is_const(0)}
            return terms.pop() if len(terms) == 1 and not any(known[:-2]) else None
    return known[0] if node.op in (*_LINEAR, "abs") and not any(known[1:]) else None


def _log_slope(node: Node, name: str) -> float | None:
    """The k in node = k log(variable) + the rest."""
    if name not in node.free:
        return 0.0
    if node.op == "log":
        return degree(node.args[0], name)
    first, last = (_log_slope(node.args[at], name) if node.args else None for at in (0, -1))
    if first is None or last is None:
        return None
    match node.op, [arg.attr if arg.op == "const" else None for arg in node.args]:
        case "add", _:
            return first + last
        case "sub", _:
            return first - last
        case "neg", _:
            return -first
        case "mul", [float(factor), _] | [_, float(factor)]:
            return factor * (first + last)
        case "div", [_, float(divisor)] if divisor:
            return first / divisor
    return None


def affine(node: Node, names: Collection[str]) -> tuple[Node, Node] | None:
    """The node as a part free of the variables `names` plus a part linear in them, if it is that."""
    zero = const(0.0)
    parts: dict[Node, tuple[Node, Node]] = {}
    for part in graph.dependents([node], set(names)):
        reads = [arg in parts for arg in part.args]
        if part.op == "variable":
            parts[part] = zero, part
            continue
        if part.op in ("add", "sub") or (part.op == "where" and not reads[0]):
            summands = [part.op != "where" or at > 0 for at in range(len(reads))]
        elif _is_linear_in_one(part, reads):
            summands = reads
        else:
            return None
        sides = [parts.get(arg, (arg, zero if adds else arg)) for arg, adds in zip(part.args, summands, strict=True)]
        offsets, linears = zip(*sides, strict=True)
        vanishes = all(offset.is_const(0) for offset, adds in zip(offsets, summands, strict=True) if adds)
        parts[part] = zero if vanishes else graph.rebuild(part, offsets), graph.rebuild(part, linears)
    return parts.get(node, (node, zero))


def _is_linear_in_one(node: Node, reads: list[bool]) -> bool:
    if sum(reads) != 1:
        return False
    return node.op == "mul" or (node.op in (*_LINEAR, "div") and reads[0]) or (node.op == "solve" and reads[1])


def substituted(node: Node, values: Mapping[Node, Node]) -> Node:
    return graph.substitute([node], values)[0]


def multiple(node: Node, latent: Node, axes: Axes) -> Node | None:
    """The c in node = c × latent, if it is constant along the axes."""
    parts = affine(node, latent.free)
    if parts is None or not parts[0].is_const(0) or any(map(crossed_axes, graph.dependents([node], latent.free))):
        return None
    factor = substituted(node, {latent: const(1.0)})
    return None if set(factor.axes) & set(axes) else factor
