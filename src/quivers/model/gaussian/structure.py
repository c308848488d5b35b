"""Find the latents that a density is Gaussian in, or nearly so, given the others.

These *unknowns* u are group effects, states, weights of a basis and the coefficients that are added to them. The log
density is read as a sum of products of two expressions that are affine in u, plus a *remainder*, which reads u only
through affine *predictors*. Only the graph is looked at, so it does not matter how a prior is spelt.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from quivers import ir
from quivers.distributions.icar import ZeroSumComponents
from quivers.distributions.supports import Interval, Support, Vectors, ZeroSum, identity
from quivers.ir import Axes, Node, graph
from quivers.ir.forms import is_affine_in
from quivers.ir.functions import weigh, where
from quivers.ir.nodes import bound_names, crossed_axes
from quivers.ir.ops import SOLVE, SUM
from quivers.model.model import Site
from quivers.model.target import Target

# The affine operations whose matrices can be written down.
_SCALING = ("mul", "weigh", "div", "solve")
_INDEXING = ("gather", "scatter")
_AFFINE = frozenset(("add", "sub", "neg", "expand", "sum", "cumsum", "where", *_SCALING, *_INDEXING))
# How deep into a term products are looked for.
_DEEPEST = 100
_ONE = ir.const(1.0)


@dataclass(frozen=True)
class Product:
    """The sum of `left * right` over the axes."""

    left: Node
    right: Node
    axes: Axes


@dataclass(frozen=True)
class Structure:
    """The log density of `target` is the `products`, plus the `remainder`, plus what is free of the `unknowns`.

    In `target`, the coordinate of an unknown that has bounds is the latent itself, and nothing keeps it within them.
    """

    target: Target
    sites: tuple[Site, ...]
    unknowns: tuple[Node, ...]
    products: tuple[Product, ...]
    # It has a variable in place of each predictor.
    remainder: Node
    predictors: dict[Node, Node]
    # The nodes that vary with the unknowns.
    varying: frozenset[Node]
    # The latents among them that the remainder or a condition reads.
    inexact: frozenset[str]
    # Each unknown that has bounds, in terms of the coordinates as they were.
    bounded: dict[Node, Node]

    @property
    def size(self) -> int:
        return sum(ir.count(node.axes) for node in self.unknowns)

    @property
    def has_coupled_predictors(self) -> bool:
        """Whether elements of one compete, as logits of categories do. No observations of each can stand for that."""
        names = frozenset(node.attr for node in self.predictors)
        axes = {axis for node in self.predictors for axis in node.axes}
        found = graph.dependents([self.remainder], names)
        return any(node.op == "logsumexp" and axes.intersection(crossed_axes(node)) for node in found)

    @property
    def roots(self) -> list[Node]:
        return [*(side for each in self.products for side in (each.left, each.right)), *self.predictors.values()]


def structure(target: Target, names: Collection[str]) -> Structure:
    """That of an unconstrained target, with these latents as the unknowns."""
    values, target = dict(zip(target.model.latents, target.values, strict=True)), _released(target, names)
    sites, unknowns = zip(*((site, u) for site, u in _coordinates(target).items() if site.name in names), strict=True)
    free = frozenset(u.attr for u in unknowns)
    terms = [term.array for term in target.terms if term.array.node.free & free]
    nodes = graph.rewrite([term.node for term in terms], lambda n: _multiplied_out(n, free), lambda n: n.free & free)
    dependence = _Dependence(nodes, free)
    products: list[Product] = []
    remainder = ir.const(0.0)
    for node, term in zip(nodes, terms, strict=True):
        parts = list(dependence.parts(node, _ONE, term.axes))
        if not any(isinstance(part, Product) and part.right is not _ONE for part in parts):
            is_linear = all(isinstance(part, Product) for part in parts)
            parts = parts if is_linear else [ir.total(node, term.axes)]
        products += [part for part in parts if isinstance(part, Product)]
        remainder = sum((part for part in parts if isinstance(part, Node)), remainder)
    variables = {node: ir.variable(ir.fresh_name("predictor"), node.axes) for node in dependence.predictors(remainder)}
    read = remainder.free.union(*(each.holds.free for each in target.conditions))
    inexact = frozenset(site.name for site, u in zip(sites, unknowns, strict=True) if u.attr in read)
    [remainder] = graph.rewrite(
        [remainder], lambda node: variables.get(node, node), lambda node: node.free & free and node not in variables
    )
    predictors = {variable: node for node, variable in variables.items()}
    bounded = {u: values[site].node for site, u in zip(sites, unknowns, strict=True) if bounds_of(target, site)}
    roots = [side for each in products for side in (each.left, each.right)]
    varying = frozenset(_Dependence([*roots, *variables], free).varying)
    return Structure(target, sites, unknowns, tuple(products), remainder, predictors, varying, inexact, bounded)


@dataclass(frozen=True)
class Group:
    """Latents that can be the unknowns together, and that expressions add to each other.

    The `scaled` are arrays that other latents multiply, which makes funnels. The noise of the data does not count.
    """

    sites: tuple[str, ...]
    scaled: frozenset[str]
    size: int


def groups(target: Target, excluded: Collection[str] = ()) -> list[Group]:
    """Where latents multiply each other, the larger is the unknown."""
    candidates = [site.name for site in target.model.latents if _can_be_unknown(target, site)]
    candidates = [name for name in candidates if name not in excluded]
    target = _released(target, candidates)
    variables = {site.name: u for site, u in _coordinates(target).items() if site.name in candidates}
    roots = [term.array.node for term in target.terms]
    noise = set(filter(_is_standardised_residual, graph.walk(roots, lambda node: node.free)))
    accepted: dict[str, str] = {}
    affine: set[Node] = set()
    for name, u in sorted(variables.items(), key=lambda pair: -ir.count(pair[1].axes)):
        wider = _Dependence(roots, {*accepted, u.attr}).affine
        # A noise that differs from row to row may have a predictor of its own.
        spoilt = [node for node in affine - wider if not (node in noise and node.op == "div" and u.axes)]
        if not spoilt:
            accepted[u.attr], affine = name, wider
    connected = [{name} for name in accepted]
    for read in {node.free.intersection(accepted) for node in affine}:
        joined = set(read).union(*(each for each in connected if each & read))
        connected = [each for each in connected if not each & read] + [joined] * bool(read)
    products = [node for node in affine if node.op in _SCALING and node not in noise]
    scaled = {
        name
        for node in products
        if any(arg.free and arg not in affine for arg in node.args)
        for name in node.free.intersection(accepted)
    }
    return [
        Group(
            tuple(name for name in candidates if variables[name].attr in each),
            frozenset(accepted[name] for name in each & scaled if variables[accepted[name]].axes),
            sum(ir.count(variables[accepted[name]].axes) for name in each),
        )
        for each in sorted(connected, key=min)
    ]


def bounds_of(target: Target, site: Site) -> Interval | None:
    support = target.supports[target.model.latents.index(site)]
    return support if isinstance(support, Interval) and not _is_whole_line(support) else None


def _is_whole_line(support: Support) -> bool:
    return isinstance(support, Interval) and support.low.is_const(-math.inf) and support.high.is_const(math.inf)


def _can_be_unknown(target: Target, site: Site) -> bool:
    place, distribution = target.model.latents.index(site), site.distribution
    support = target.supports[place]
    if not ir.count(target.coordinates[place].axes):
        return False
    if _is_whole_line(support) or isinstance(support, Vectors | ZeroSum | ZeroSumComponents):
        return True
    return (
        isinstance(support, Interval)
        and bool(site.value.axes)
        and not (support.low.free or support.high.free)
        and _is_whole_line(distribution.family.support(distribution.axes, None, None))
    )


def _coordinates(target: Target) -> dict[Site, Node]:
    return {site: array.node for site, array in zip(target.model.latents, target.coordinates, strict=True)}


def _released(target: Target, names: Collection[str]) -> Target:
    """With each of these latents that has bounds as its own coordinate."""
    bounded = [site for site in target.model.latents if site.name in names and bounds_of(target, site)]
    if not bounded:
        return target
    values, coordinates = dict(zip(target.model.latents, target.values, strict=True)), _coordinates(target)
    owners = {site.name for site in bounded}
    terms = tuple(term for term in target.terms if not (term.is_jacobian and term.site in owners))
    return replace(target, terms=terms).substituted({values[site].node: coordinates[site] for site in bounded})


def _is_standardised_residual(node: Node) -> bool:
    """Whether it is data minus their mean, in units of their noise."""
    residual = node.args[node.op == "solve"] if node.op in ("div", "solve") else node
    return residual is not node and residual.op == "sub" and not residual.args[0].free


def _multiplied_out(node: Node, names: frozenset[str]) -> Node:
    """A triangular solve is a product with the inverse, whose zeros are then data."""
    if node.op != "solve" or node.args[0].free & names:
        return node
    (factor, b), (row, column, axis, transposed) = node.args, SOLVE.of(node)
    inner = column.fresh()
    inverse = ir.solve_lower(factor, row, column, identity((row, inner)), row, transposed)
    is_entry = ir.iota(row) <= ir.iota(inner) if transposed else ir.iota(row) >= ir.iota(inner)
    return ir.total(ir.rename(is_entry * inverse, {row: axis}) * ir.rename(b, {axis: inner}), [inner])


class _Dependence:
    """Which nodes are `varying` with some variables, and which of those are `affine` in them."""

    def __init__(self, roots: Sequence[Node], names: Collection[str]) -> None:
        own = frozenset(names)
        scans = [node for node in graph.dependents(roots, own) if node.op == "scan"]
        # A carry varies if its scan does, and is affine if that is.
        self._carried = frozenset(name for scan in scans for name in bound_names(scan))
        self.varying = dict.fromkeys(graph.dependents(roots, own | self._carried))
        linear = [scan for scan in scans if not scan.free & self._carried]
        while True:
            self.affine = self._affine({name for scan in linear for name in bound_names(scan)})
            if all(scan in self.affine for scan in linear):
                break
            linear = [scan for scan in linear if scan in self.affine]

    def _affine(self, linear_scans: Collection[str]) -> set[Node]:
        affine: set[Node] = set()
        for node in self.varying:
            varies = [arg in self.varying for arg in node.args]
            if any(arg in self.varying and arg not in affine for arg in node.args):
                continue
            if node.op == "carry":
                is_affine = node.attr in linear_scans
            elif node.op == "scan":
                is_affine = bound_names(node)[0] in linear_scans
            else:
                selectors = node.args[1:] if node.op in _INDEXING else node.args[:1] if node.op == "where" else ()
                is_written = node.op in _AFFINE and not any(each.free for each in selectors)
                is_affine = node.op == "variable" or (is_written and is_affine_in(node, varies))
            if is_affine:
                affine.add(node)
        return affine

    def parts(self, node: Node, weight: Node, axes: Axes, depth: int = 0) -> Iterator[Product | Node]:
        """What varies of the sum of `weight * node` over the axes: products, and sums that are not products."""

        def within(part: Node, by: Node = weight, more: Axes = ()) -> Iterator[Product | Node]:
            return self.parts(part, by, (*axes, *more), depth + 1)

        if node not in self.varying:
            return
        fixed = [arg for arg in node.args if arg not in self.varying]
        moving = [arg for arg in node.args if arg in self.varying]
        match node.op if depth < _DEEPEST else None:
            case _ if node in self.affine:
                yield Product(weigh(weight, node), _ONE, axes)
            case "add" | "sub":
                yield from within(node.args[0])
                yield from within(node.args[1], weight if node.op == "add" else -weight)
            case "neg":
                yield from within(moving[0], -weight)
            case "expand":
                yield from within(moving[0])
            case "sum" if set(SUM.of(node)).isdisjoint(axes):
                yield from within(moving[0], more=SUM.of(node))
            case "mul" | "weigh" if fixed:
                yield from within(moving[0], weigh(weight, fixed[0]))
            case "div" if node.args[1] in fixed:
                yield from within(moving[0], weight / fixed[0])
            case "where" if node.args[0] in fixed:
                yield from within(node.args[1], where(node.args[0], weight, 0.0))
                yield from within(node.args[2], where(node.args[0], 0.0, weight))
            case "where" if self._tests_finiteness(node.args[0]):
                yield from within(node.args[1])
            case "mul" if self.affine.issuperset(moving):
                yield Product(weigh(weight, moving[0]), moving[1], axes)
            case "pow" if node.args[1].is_const(2) and moving[0] in self.affine:
                yield Product(weigh(weight, moving[0]), moving[0], axes)
            case _:
                yield ir.total(weigh(weight, node), axes)

    def _tests_finiteness(self, condition: Node) -> bool:
        """As `log_prob` does of its value."""
        if condition.op != "lt" or not condition.args[1].is_const(math.inf):
            return False
        return condition.args[0].op == "abs" and condition.args[0].args[0] in self.affine

    def predictors(self, remainder: Node) -> list[Node]:
        """The largest affine parts. One within a recurrence has no meaning outside it."""

        def is_predictor(node: Node) -> bool:
            return node in self.affine and not node.free & self._carried

        names = self._carried.union(*(node.free for node in self.varying if node.op == "variable"))
        return list(filter(is_predictor, graph.walk([remainder], lambda n: n.free & names and not is_predictor(n))))
