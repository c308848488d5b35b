"""Find the values that lie on a circle, where the two ends of their range are one point.

A value's *period* is how far it moves when an angle goes round once: 2π for the angle itself, 360 for the same in
degrees, and 0 for its sine. It is NaN where the move is no constant.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from quivers.distributions.supports import Interval
from quivers.ir import Node, graph
from quivers.model.model import Model, Site

_TURN = 2 * math.pi
# Programs write 3.14 for π.
_ROUNDING = 1e-3


def periods(model: Model) -> dict[str, float]:
    """The period of each site and `let` that is an angle."""
    own = {site: period for site in model.sites if (period := _period_of(site, model))}
    moved = _periods((a.node for a in model.lets.values()), {site.value.node: period for site, period in own.items()})
    lets = {name: moved[array.node] for name, array in model.lets.items() if moved[array.node] > 0}
    return lets | {site.name: period for site, period in own.items()}


def _period_of(site: Site, model: Model) -> float:
    """A circular family's value is an angle, unless its bounds leave only an arc. So is a phase."""
    distribution = site.distribution
    if distribution.family.periodic and not distribution.bounds:
        return _TURN
    support = distribution.support
    if not isinstance(support, Interval) or not support.low.op == support.high.op == "const":
        return 0.0
    width = support.high.attr - support.low.attr
    if distribution.family.periodic:
        return _TURN if width > _TURN * (1 - _ROUNDING) else 0.0
    return width if site.kind == "latent" and math.isfinite(width) and _is_phase(site, width, model) else 0.0


def _is_phase(latent: Site, width: float, model: Model) -> bool:
    """Whether the program reads it only as a direction, which goes round once over its range."""
    directions: list[Node] = []
    others = [score.array.node for score in model.scores]
    for distribution in (site.distribution for site in model.sites):
        others += distribution.bounds
        for name, node in distribution.arguments.items():
            (directions if distribution.family.declared[name].periodic else others).append(node)
    moved = _periods([*directions, *others], {latent.value.node: width})
    if any(moved[node] for node in others) or any(_turns(moved[node]) is None for node in directions):
        return False
    directions += [node.args[0] for node in moved if node.op in ("sin", "cos")]
    return any(_turns(moved[node]) == 1 for node in directions)


def _periods(roots: Iterable[Node], angles: Mapping[Node, float]) -> dict[Node, float]:
    found: dict[Node, float] = {}
    for node in graph.walk(roots, lambda node: node not in angles):
        found[node] = angles[node] if node in angles else _period(node, [found[arg] for arg in node.args])
    return found


def _period(node: Node, arguments: list[float]) -> float:
    if not any(arguments):
        return 0.0
    first, *rest = arguments
    match node.op:
        case "sin" | "cos" | "tan":
            return math.nan if _turns(first) is None else 0.0
        case "neg" | "expand" | "gather" if not any(rest):
            return first
        case "add" | "sub":
            return _shared(first, rest[0])
        case "where" if not first:
            return _shared(*rest)
        case "mul" | "div" if node.args[1].op == "const" and node.args[1].attr:
            return abs(first * node.args[1].attr if node.op == "mul" else first / node.args[1].attr)
        case "mod" if node.args[1].op == "const" and node.args[1].attr and _turns(first, abs(node.args[1].attr)):
            return abs(node.args[1].attr)
        case "mul" if node.args[0].op == "const":
            return abs(rest[0] * node.args[0].attr)
    return math.nan


def _shared(one: float, other: float) -> float:
    """Two angles combine into one if either period is a multiple of the other."""
    if not one or not other:
        return one + other
    least, most = sorted((one, other))
    return math.nan if _turns(most, least) is None else least


def _turns(move: float, period: float = _TURN) -> int | None:
    """The number of periods in a move, if it is whole."""
    count = move / period
    return round(count) if math.isfinite(count) and abs(count - round(count)) <= _ROUNDING * count else None
