"""Coordinates for hierarchical sites that move between centred and non-centred as the scale changes.

Take x ~ Normal(m, s), and data that act on x like one observation c of precision q. Given m and s, x is then normal
with mean m + k (c − m) and standard deviation s √(1 − k), where k = q s² / (1 + q s²). The new coordinate is x's
distance from that mean, in those units. It is non-centred where q s² is small and centred where it is large.
Any q and c give a valid change of variables, so they only decide how well the sampler mixes.

This is the diagonal case of `whiten.py`, taken one level of a hierarchy at a time. It costs almost nothing, and needs
only a rough location and scale, so it also serves families such as `Gamma`, `Beta` and `Dirichlet`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace

from quivers import ir
from quivers.distributions.family import LocationScale
from quivers.distributions.supports import Interval, diagonal
from quivers.ir import Array, Axes, Node, graph
from quivers.ir.functions import log, sqrt, where
from quivers.ir.nodes import bound_names
from quivers.model.conjugate import scalar_conditional, vector_conditional
from quivers.model.model import Model, Site
from quivers.model.target import ChangeOfVariables, Target
from quivers.util import cached_property

# Along it lie q, c, and 1 if the coordinate is kept or else −1.
_SETTING = ir.Axis(-1, "setting", 0, 3)


@dataclass(frozen=True)
class Reparameterize:
    """The pass. These sites get new coordinates, of the same names and shapes. Each reads its q and c as data."""

    sites: tuple[str, ...]

    def __call__(self, target: Target) -> Target:
        previous: dict[Node, Node] = {}
        changes, deviations = [], {}
        for each in hierarchies(target, self.sites):
            value, logs = graph.substitute(_solved(each), previous)
            previous[each.coordinate.node] = value
            changes.append(
                ChangeOfVariables(each.site, each.coordinate, value, Array(logs, each.coordinate.axes), each.backward())
            )
            if not (each.is_noise or each.loc.is_const(0)):
                # The prior takes `loc` off again, which would leave no digits of a deviation that is tiny beside it.
                loc, scale = graph.substitute([each.loc, each.scale], previous)
                deviations[value - loc] = replace(each, loc=loc, scale=scale).deviation(each.coordinate.node)
        return target.changed(changes).substituted(deviations)


@dataclass(frozen=True)
class Hierarchy:
    """A latent that is `loc + scale * noise`. If `is_noise`, the program spells that out and samples the noise.

    `loc` and `scale` are over the coordinates. With an `event`, `scale` is a lower triangular matrix.
    """

    site: Site
    coordinate: Array
    loc: Node
    scale: Node
    is_noise: bool = False
    event: Axes = ()

    @property
    def settings(self) -> Array:
        """The data that it reads, in one array, so that no value of theirs is ever compiled in."""
        axes = (_SETTING, *self.coordinate.axes)
        return Array(ir.data(f"settings of {self.site.name}", axes), axes)

    @property
    def precision(self) -> Node:
        return ir.gather(self.settings.node, {_SETTING: 0.0})

    @property
    def centre(self) -> Node:
        return ir.gather(self.settings.node, {_SETTING: 1.0})

    @property
    def is_kept(self) -> Node:
        """Whether it keeps the program's own coordinate, so that the same compiled code can measure q and c."""
        return ir.reduce("max", ir.gather(self.settings.node, {_SETTING: 2.0}), self.coordinate.axes) > 0.0

    @property
    def reads(self) -> frozenset[str]:
        return self.loc.free | self.scale.free

    @property
    def is_recurrent(self) -> bool:
        return self.coordinate.node.attr in self.reads

    @property
    def value(self) -> Node:
        return self.loc + self.scale * self.coordinate.node if self.is_noise else self.coordinate.node

    def forward(self, new: Node) -> tuple[Node, Node]:
        """The program's own coordinate, and the log Jacobian."""
        moved, logs = self._forward(new)
        own = moved if self.is_noise else self.loc + moved
        return self._unless_kept(new, own), self._unless_kept(ir.const(0.0), logs)

    def deviation(self, new: Node) -> Node:
        """How far a centred site is from `loc`."""
        return self._unless_kept(new - self.loc, self._forward(new)[0])

    def backward(self) -> Node:
        """The new coordinate, given the program's own."""
        return self._unless_kept(self.coordinate.node, self._backward())

    def _unless_kept(self, kept: Node, changed: Node) -> Node:
        """Rows with a flat prior have no `loc` or `scale`, and keep their coordinates too."""
        flat = self.site.first_rows
        return where(self.is_kept if flat is None else self.is_kept | flat, kept, changed)

    def _forward(self, new: Node) -> tuple[Node, Node]:
        """The noise if the program samples that, and else the deviation; and the log Jacobian."""
        if self.event:
            row, column = self.event
            factor, shift = self._conditional
            noise = ir.solve_lower(factor, row, column, shift + new, row, transposed=True)
            logs = log(diagonal(self.scale, self.event)) - log(diagonal(factor, self.event))
            return ir.total(self.scale * ir.rename(noise, {row: column}), [column]), logs
        variance, shift = self._conditional
        noise, logs = shift + sqrt(variance) * new, 0.5 * log(variance)
        return (noise, logs) if self.is_noise else (self.scale * noise, logs + log(self.scale))

    def _backward(self) -> Node:
        own = self.coordinate.node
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
        pull = self.scale * self.precision * (self.centre - self.loc)
        if not self.event:
            return scalar_conditional(self.scale, self.precision, pull)
        return vector_conditional(self.scale, self.event, self.precision, pull)


def hierarchies(target: Target, names: Collection[str] | None = None) -> list[Hierarchy]:
    """Among these latents, or all. Each comes after those that it reads."""
    indices = {site.name for site in target.model.of_kind("index")}
    waiting = []
    for site, support, coordinate in zip(target.model.latents, target.supports, target.coordinates, strict=True):
        is_narrowed = isinstance(support, Interval) and support != site.distribution.support
        is_wanted = site.kind == "latent" and (names is None or site.name in names)
        if not is_wanted or is_narrowed or site.distribution.ordered:
            continue
        each = _as_noise(target.model, site, coordinate) or _as_centred(site, coordinate)
        if each and each.reads - {site.name} and not each.reads & indices:
            loc, scale = target.over_coordinates([each.loc, each.scale])
            waiting.append(replace(each, loc=loc, scale=scale))
    ordered: list[Hierarchy] = []
    while waiting:
        names = {each.coordinate.node.attr for each in waiting}
        ready = [each for each in waiting if not each.reads & (names - {each.coordinate.node.attr})]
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


def _as_centred(site: Site, coordinate: Array) -> Hierarchy | None:
    found = site.distribution.unconstrained_location_scale()
    return Hierarchy(site, coordinate, found.loc, found.scale, event=found.event) if found else None


def _scalar_normal(site: Site) -> LocationScale | None:
    distribution, family = site.distribution, site.distribution.family
    return family.location_scale() if family.gaussian and not family.event_rank and distribution.is_plain else None


def _as_noise(model: Model, site: Site, coordinate: Array) -> Hierarchy | None:
    """A standard normal z that the other statements read only as `scale * z`, perhaps through an index."""
    # Coordinates of a zero sum are standard normal too, and take no part in a shift.
    has_zero_sum = site.distribution.sum_to_zero
    prior = _scalar_normal(replace(site, distribution=replace(site.distribution, sum_to_zero=False)))
    z = site.value.node
    if not (prior and prior.loc.is_const(0) and prior.scale.is_const(1)):
        return None
    readers: dict[Node, list[Node]] = defaultdict(list)
    roots = [node for other in model.sites if other is not site for node in other.distribution.inputs]
    # A recurrence's earlier rows may well depend on z, and have no meaning outside it.
    unusable = {site.name}
    for node in graph.dependents([*roots, *(score.array.node for score in model.scores)], z.free):
        unusable.update(bound_names(node))
        for argument in node.args:
            readers[argument].append(node)

    def partner(node: Node, op: str) -> tuple[Node, Node | None]:
        """The only reader of the node, and its other operand, if it is this operation and that lies beside z."""
        if len(readers[node]) == 1 and (reader := readers[node][0]).op == op:
            other = reader.args[reader.args[0] is node]
            if not other.free & unusable and set(other.axes) <= set(z.axes) & set(coordinate.axes) & set(node.axes):
                return reader, other
        return node, None

    is_indexed = len(readers[z]) == 1 and readers[z][0].op == "gather"
    product, scale = partner(readers[z][0] if is_indexed else z, "mul")
    if scale is None or not scale.free:
        return None
    loc = None if has_zero_sum else partner(product, "add")[1]
    return Hierarchy(site, coordinate, ir.const(0.0) if loc is None else loc, scale, is_noise=True)


def _solved(each: Hierarchy) -> tuple[Node, Node]:
    """`forward`, row by row if the site reads its own `prev`."""
    own = each.coordinate.node
    if not each.is_recurrent:
        return each.forward(own)
    if each.site.step_axis is None or each.is_noise:
        raise graph.CrossesAxis
    earlier = ir.variable(ir.fresh_name("earlier"), own.axes)
    loc, scale = graph.substitute([each.loc, each.scale], {own: earlier})
    body, logs = replace(each, loc=loc, scale=scale).forward(own)
    value = ir.recur(body, earlier, each.site.step_axis)
    return value, graph.substitute([logs], {earlier: value})[0]
