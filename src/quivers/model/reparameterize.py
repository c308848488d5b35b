"""Coordinates for hierarchical sites that move between centred and non-centred as the scale changes.

Take x ~ Normal(m, s), and data that act on x like one observation c of precision q. Given m and s, x is then normal
with mean m + k (c − m) and standard deviation s √(1 − k), where k = q s² / (1 + q s²). The new coordinate is x's
distance from that mean, in those units. It is non-centred where q s² is small and centred where it is large.
Any q and c give a valid change of variables, so they only decide how well the sampler mixes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

from quivers import ir
from quivers.distributions.continuous import Beta, Exponential, Gamma, Half, InverseGamma, Located, LogNormal, Normal
from quivers.distributions.family import Family
from quivers.distributions.multivariate import Dirichlet, MultivariateNormal
from quivers.distributions.supports import Interval, Support, diagonal, identity
from quivers.ir import Array, Axes, Node, graph
from quivers.ir.functions import equal, exp, is_finite, log, sqrt, where
from quivers.ir.gradient import gradient
from quivers.model.model import Factor, Model, Site
from quivers.model.target import ChangeOfVariables, Target

# The least variance to follow. Concentrations far past its inverse round the density into false modes.
_NARROWEST = 1e-9
_ARITHMETIC = ("add", "sub", "mul", "div", "neg")


@dataclass(frozen=True)
class Reparameterize:
    """The pass. These sites get new coordinates, of the same names and shapes. Each reads its q and c as data."""

    sites: tuple[str, ...]

    def __call__(self, target: Target) -> Target:
        chosen = [each for each in hierarchies(target) if each.site.name in self.sites]
        old: dict[Node, Node] = {}
        jacobians = []
        for each in chosen:
            old[each.free.node], logs = graph.substitute(_solved(each), old)
            jacobians.append(Factor(Array(logs, each.free.axes), each.site.span, each.site.name, is_jacobian=True))
        new = {each.free: Array(each.backward(), each.free.axes) for each in chosen}
        change = ChangeOfVariables(
            tuple(Array(old.get(free.node, free.node), free.axes) for free in target.coordinates),
            tuple(new.get(free, free) for free in target.coordinates),
        )
        target = target.substituted(old)
        return replace(target, terms=(*target.terms, *jacobians), latest_change=change)


@dataclass(frozen=True)
class Hierarchy:
    """A latent that is `loc + scale * noise`. If `is_noise`, the program spells that out and samples the noise.

    `loc` and `scale` are over the coordinates. With an `event`, `scale` is a lower triangular matrix.
    `evidence` is q and q c, where the program gives them exactly. `precision` then only weighs them, by 1 or 0.
    """

    site: Site
    free: Array
    loc: Node
    scale: Node
    is_noise: bool = False
    event: Axes = ()
    evidence: tuple[Node, ...] = ()

    @property
    def precision(self) -> Node:
        return ir.data(f"precision of {self.site.name}", self.free.axes)

    @property
    def centre(self) -> Node:
        return ir.data(f"centre of {self.site.name}", self.free.axes)

    @property
    def reads(self) -> frozenset[str]:
        return self.loc.free.union(self.scale.free, *(node.free for node in self.evidence))

    @property
    def value(self) -> Node:
        return self.loc + self.scale * self.free.node if self.is_noise else self.free.node

    def forward(self, new: Node) -> tuple[Node, Node]:
        """The program's own coordinate, and the log Jacobian."""
        if self.event:
            row, column = self.event
            factor, shift = self._conditional
            noise = ir.solve_lower(factor, row, column, shift + new, row, transposed=True)
            logs = log(diagonal(self.scale, self.event)) - log(diagonal(factor, self.event))
            return self.loc + ir.total(self.scale * ir.rename(noise, {row: column}), [column]), logs
        variance, shift = self._conditional
        noise, logs = shift + sqrt(variance) * new, 0.5 * log(variance)
        return (noise, logs) if self.is_noise else (self.loc + self.scale * noise, logs + log(self.scale))

    def backward(self) -> Node:
        """The new coordinate, given the program's own."""
        own = self.free.node
        if self.event:
            row, column = self.event
            factor, shift = self._conditional
            noise = ir.solve_lower(self.scale, row, column, own - self.loc, row)
            return ir.rename(ir.total(factor * noise, [row]), {column: row}) - shift
        variance, shift = self._conditional
        return ((own if self.is_noise else (own - self.loc) / self.scale) - shift) / sqrt(variance)

    @cached_property
    def _conditional(self) -> tuple[Node, Node]:
        """The noise's variance and mean, given c. For a vector: the factor of its precision, and its whitened mean."""
        precision, pull = self.precision, self.scale * self.precision * (self.centre - self.loc)
        if self.evidence:
            precision, weighted = (self.precision * node for node in self.evidence)
            pull = self.scale * (weighted - precision * self.loc)
        if not self.event:
            variance = 1.0 / (1.0 + precision * self.scale * self.scale)
            return variance, variance * pull
        row, column = self.event
        inner = row.fresh()
        weighted = self.scale * sqrt(self.precision)
        gram = ir.total(ir.rename(weighted, {row: inner, column: row}) * ir.rename(weighted, {row: inner}), [inner])
        factor = ir.cholesky(identity(self.event) + gram, row, column)
        return factor, ir.solve_lower(factor, row, column, ir.rename(ir.total(pull, [row]), {column: row}), row)


def hierarchies(target: Target) -> list[Hierarchy]:
    """Each comes after those that it reads."""
    indices = {site.name for site in target.model.of_kind("index")}
    found: dict[Site, tuple[Hierarchy | None, Hierarchy | None]] = {}
    for site, support, free in zip(target.model.latents, target.supports, target.coordinates, strict=True):
        is_narrowed = isinstance(support, Interval) and support != site.distribution.support
        if site.kind != "latent" or is_narrowed or site.distribution.ordered:
            continue
        if site.distribution.bounds:
            each = _as_truncated(site, free, support)
        else:
            each = _as_noise(target.model, site, free) or _as_centred(site, free)
        is_usable = each and each.reads - {site.name} and not each.reads & indices
        found[site] = each if is_usable else None, _as_measured(target.model, site, free)
    # Two latents behind one observation would each be placed by the other.
    shared = {site.name for site, (_, measured) in found.items() if measured}
    waiting = []
    for each, measured in found.values():
        if measured and not any(node.free & shared for node in measured.evidence) and not measured.reads & indices:
            each = measured
        if each:
            loc, scale, *evidence = target.over_coordinates([each.loc, each.scale, *each.evidence])
            waiting.append(replace(each, loc=loc, scale=scale, evidence=tuple(evidence)))
    ordered: list[Hierarchy] = []
    while waiting:
        names = {each.free.node.attr for each in waiting}
        ready = [each for each in waiting if not each.reads & (names - {each.free.node.attr})]
        ordered += [each for each in ready if _can_step(each)]
        # Where they read each other in a circle, one keeps its coordinates.
        waiting = [each for each in waiting if each not in (ready or waiting[:1])]
    return ordered


def _can_step(each: Hierarchy) -> bool:
    try:
        _solved(each)
    except graph.CrossesAxis:
        return False
    return True


def _as_centred(site: Site, free: Array) -> Hierarchy | None:
    law: Family = site.distribution.family
    if isinstance(law, Located | LogNormal):
        return Hierarchy(site, free, law.loc, law.scale)
    if isinstance(law, MultivariateNormal) and not law.by_precision:
        lower = ir.iota(law.event[0]) >= ir.iota(law.event[1])
        return Hierarchy(site, free, law.loc, where(lower, law.factor, 0.0), event=law.event)
    # The coordinate is a logarithm, which a scale only shifts.
    if isinstance(law, Half):
        return Hierarchy(site, free, log(law.scale), ir.const(1.0))
    if isinstance(law, Exponential):
        return Hierarchy(site, free, -log(law.rate), ir.const(1.0))
    # The rest are gamma variates or their ratios, whose logarithms narrow as the concentration grows.
    if isinstance(law, Gamma | InverseGamma):
        mean, variance = _log_gamma_moments(law.concentration)
        loc = mean - log(law.rate)
        return Hierarchy(site, free, loc if isinstance(law, Gamma) else -loc, sqrt(variance))
    if isinstance(law, Beta):
        means, variances = zip(*map(_log_gamma_moments, (law.concentration1, law.concentration0)), strict=True)
        return Hierarchy(site, free, means[0] - means[1], sqrt(variances[0] + variances[1]))
    if isinstance(law, Dirichlet):
        mean, variance = _log_gamma_moments(law.concentration)
        loc = site.distribution.support.unconstrain(exp(mean))
        return Hierarchy(site, free, loc, sqrt(ir.total(variance, law.event) / law.event[0].size))
    return None


def _log_gamma_moments(concentration: Node) -> tuple[Node, Node]:
    """Roughly the digamma and trigamma functions."""
    shifted = concentration + 0.5
    return log(shifted) - 1.0 / concentration, 1.0 / shifted + 1.0 / (concentration * concentration) + _NARROWEST


def _as_truncated(site: Site, free: Array, support: Support) -> Hierarchy | None:
    """The coordinate is log(x − low) − log(high − x). Each term gets its mode and curvature under a normal law."""
    law = site.distribution.family
    if not (isinstance(law, Located) and isinstance(support, Interval)):
        return None
    if any(bound.free for bound in site.distribution.bounds):
        return None
    loc = scale = is_bounded = ir.const(0.0)
    for bound, sign in ((support.low, 1.0), (support.high, -1.0)):
        if bound.op == "const" and math.isinf(bound.attr):
            continue
        is_given = ir.const(1.0) if bound.op == "const" else is_finite(bound)
        half = sign * (law.loc - where(is_given, bound, 0.0)) / (2.0 * law.scale)
        # half + √(half² + 1), without the cancellation where the law lies far beyond the bound.
        root = sqrt(half * half + 1.0)
        mode = where(half > 0.0, half + root, 1.0 / (root - half))
        loc += where(is_given, sign * (log(law.scale) + log(mode)), 0.0)
        scale += where(is_given, 1.0 / sqrt(1.0 + mode * mode), 0.0)
        is_bounded |= is_given
    return Hierarchy(site, free, where(is_bounded, loc, law.loc), where(is_bounded, scale, law.scale))


def _as_measured(model: Model, site: Site, free: Array) -> Hierarchy | None:
    """A latent for each row, seen only through normal noise of unknown size. That size makes a funnel of its own."""
    law, x, axes = site.distribution.family, site.value.node, site.value.axes
    readers = [other for other in model.sites if other is not site and site.name in other.reads]
    is_scored = any(site.name in score.terms.node.free for score in model.scores)
    if not isinstance(law, Located) or site.distribution.bounds or not axes or is_scored:
        return None
    precision = weighted = ir.const(0.0)
    has_unknown_noise = False
    for reader in readers:
        noise, y = reader.distribution.family, reader.value.node
        is_plain = reader.is_scored_in_full and not (reader.distribution.bounds or reader.distribution.ordered)
        if not (isinstance(noise, Normal) and is_plain and not y.free and set(reader.value.axes) == set(axes)):
            return None
        if any(node is not x and node.op not in _ARITHMETIC for node in graph.dependents([noise.loc], x.free)):
            return None
        [slope] = gradient(ir.total(noise.loc, axes), [x])
        if site.name in slope.free | noise.scale.free:
            return None
        [offset] = graph.substitute([noise.loc], {x: ir.const(0.0)})
        is_given = equal(y, y)
        weight = is_given * slope / (noise.scale * noise.scale)
        precision, weighted = precision + weight * slope, weighted + weight * (where(is_given, y, 0.0) - offset)
        has_unknown_noise |= bool(noise.scale.free)
    return Hierarchy(site, free, law.loc, law.scale, evidence=(precision, weighted)) if has_unknown_noise else None


def _as_noise(model: Model, site: Site, free: Array) -> Hierarchy | None:
    """A standard normal z that the other statements read only as `scale * z`, perhaps through an index."""
    law, z = site.distribution.family, site.value.node
    if not (isinstance(law, Normal) and law.loc.is_const(0) and law.scale.is_const(1)):
        return None
    readers: dict[Node, list[Node]] = defaultdict(list)
    roots = [node for other in model.sites if other is not site for node in other.distribution.inputs]
    for node in graph.dependents([*roots, *(score.terms.node for score in model.scores)], z.free):
        for argument in node.args:
            readers[argument].append(node)

    def partner(node: Node, op: str) -> tuple[Node, Node | None]:
        """The only reader of the node, and its other operand, if it is this operation and that lies beside z."""
        if len(readers[node]) == 1 and (reader := readers[node][0]).op == op:
            other = reader.args[reader.args[0] is node]
            if site.name not in other.free and set(other.axes) <= set(z.axes) & set(node.axes):
                return reader, other
        return node, None

    is_indexed = len(readers[z]) == 1 and readers[z][0].op == "gather"
    product, scale = partner(readers[z][0] if is_indexed else z, "mul")
    if scale is None or not scale.free:
        return None
    loc = partner(product, "add")[1]
    return Hierarchy(site, free, ir.const(0.0) if loc is None else loc, scale, is_noise=True)


def _solved(each: Hierarchy) -> tuple[Node, Node]:
    """`forward`, row by row if the site reads its own `prev`."""
    own = each.free.node
    if own.attr not in each.reads:
        return each.forward(own)
    if each.site.step_axis is None or each.is_noise:
        raise graph.CrossesAxis
    earlier = ir.variable(ir.fresh_name("earlier"), own.axes)
    loc, scale = graph.substitute([each.loc, each.scale], {own: earlier})
    body, logs = replace(each, loc=loc, scale=scale).forward(own)
    value = graph.recur(body, earlier, each.site.step_axis)
    return value, graph.substitute([logs], {earlier: value})[0]
