"""The expected value of a site, given the latents, as an expression that a simulation can evaluate."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import Evaluator
from quivers.distributions import Distribution
from quivers.distributions.categorical import Ordinal
from quivers.distributions.continuous import Normal
from quivers.distributions.means import ELEMENTS_AT_ONCE, closed_mean, normal_expectation, numerical_mean
from quivers.distributions.transformed import Transformed
from quivers.errors import InferenceError
from quivers.ir import Array, Axis, Node, graph
from quivers.ir.functions import exp, weigh
from quivers.ir.simplify import simplify
from quivers.model.dependence import roots_of
from quivers.model.marginalize import IndexReads, own_location
from quivers.model.model import Model, Site


@dataclass(frozen=True, eq=False)
class Integral:
    """A mean that has no closed form. An expression reads it as a variable, which is computed from the draws first."""

    distribution: Distribution

    @property
    def axes(self) -> ir.Axes:
        return ir.union(*(node.axes for node in self.distribution.inputs))

    def __call__(self, evaluator: Evaluator, variables: Mapping[str, Tensor]) -> Tensor:
        """Each element is one of a batch, so that those that have converged drop out."""
        inputs = {n: ir.variable(ir.fresh_name("argument")) for n in self.distribution.inputs if n.op != "const"}
        found = evaluator.arrays([Array(node, self.axes) for node in (ir.const(0.0), *inputs)], variables)
        like, *found = torch.broadcast_tensors(*found)
        flat = {each.attr: values.flatten() for each, values in zip(inputs.values(), found, strict=True)}
        general = self.distribution.map(lambda node: inputs.get(node, node), ())
        interval, plain = general.family.interval((), general.low, general.high), Evaluator(device=evaluator.device)
        low, high = (x.expand(like.numel()) for x in plain.run([interval.low, interval.high], flat))

        def at(function: Callable[[Node], Node], rows: Tensor, x: Tensor) -> Tensor:
            points = (Axis(0, "points", 0, x.shape[-1]),)
            [node] = simplify([function(ir.variable("point#", points))])
            here = {name: values[rows] for name, values in flat.items()}
            return plain.array(Array(node, points), {**here, "point#": x.expand(len(rows), -1)})

        family, means = general.family, torch.full_like(low, math.nan)
        if isinstance(family, Transformed) and isinstance(base := family.base, Normal) and not general.bounds:
            # Far fewer points will do for the usual transform of a normal.
            for rows in torch.arange(len(means), device=means.device).split(ELEMENTS_AT_ONCE):
                value = partial(at, lambda z: family.inverse(base.loc + base.scale * z), rows)
                means[rows] = normal_expectation(value, means)
        if len(rows := means.isnan().nonzero()[:, 0]):
            means[rows] = numerical_mean(partial(at, general.log_component_density), low, high, family.discrete, rows)
        return means.reshape(like.shape)


# By the name of the variable that each stands for.
Integrals = dict[str, Integral]


def _mean_of(distribution: Distribution, site: Site, integrals: Integrals) -> Node:
    """It adds to `integrals` any that it reads."""
    if distribution.zero_chance is not None:
        return weigh(1.0 - distribution.zero_chance, _mean_of(distribution.rest, site, integrals))
    if (mean := closed_mean(distribution)) is not None:
        return mean
    if distribution.batch_axes != distribution.axes:
        raise InferenceError(f"The mean of `{site.name}` has no known form.", site.span, "Average its draws instead.")
    name = ir.fresh_name("mean")
    integrals[name] = Integral(distribution)
    return ir.variable(name, integrals[name].axes)


def expectation(model: Model, site: Site, rows: Collection[str], integrals: Integrals) -> Array:
    """For categories it is their probabilities, on one more axis. The indices on the `rows` are summed out."""
    distribution, log_weight, summed = site.distribution, ir.const(0.0), []
    for index in reversed(model.of_kind("index")):
        if index.range and any(axis.name in rows for axis in index.value.axes):
            summed.append(index.range.fresh())
            value = ir.iota(summed[-1])
            distribution = distribution.map(_with_index(index, value), distribution.axes)
            weight = _with_index(index, value)(log_weight)
            if all(summed[-1] not in node.axes for node in (weight, *distribution.inputs)):
                summed.pop()
            else:
                log_weight = weight + index.distribution.log_density(value)
    family, axes = distribution.family, site.value.axes
    if family.categories:
        categories = family.event[0].fresh(family.event[0].size + family.extra_categories)
        node, axes = exp(distribution.log_density(ir.iota(categories))), (*axes, categories)
        if "probs" in family.arguments and distribution.is_plain:  # Going by logarithms takes several times as long.
            probs = family.arguments["probs"]
            node = ir.gather(probs, {family.event[0]: ir.iota(categories)}) / ir.total(probs, family.event)
        elif isinstance(family, Ordinal) and distribution.is_plain:
            node = family.chance(ir.iota(categories))
    else:
        node = _mean_of(distribution, site, integrals)
    return Array(ir.total(weigh(exp(log_weight), node), summed) if summed else node, axes)


def mean_inputs(model: Model, site: Site) -> list[Node]:
    """What its expected value is computed from. The components of a vector tell of each other, so for one it is all."""
    if site.distribution.batch_axes != site.value.axes:
        return list(site.distribution.inputs)
    integrals: Integrals = {}
    mean = expectation(model, site, (), integrals).node
    return [mean, *(node for each in integrals.values() for node in each.distribution.inputs)]


def unread_by_means(model: Model) -> set[str]:
    """The keys that are read only to draw the outcomes, and not for their expected values or any `let`."""
    sites, roots = model.of_kind("observed"), roots_of(model)
    drawn = frozenset().union(*(node.free for node in roots))
    needed = [*roots_of(replace(model, sites=[site for site in model.sites if site.kind != "observed"]))]
    for site in sites:
        needed += site.distribution.inputs if site.name in drawn else mean_inputs(model, site)
    read = {key for site in sites for key in _data_read(site)} - {site.name for site in sites}
    return read - {node.attr for node in graph.walk(needed) if node.op == "data"}


def _with_index(index: Site, value: Node) -> Callable[[Node], Node]:
    """Puts the value in place of a row's own index. Where another row's is read, as by `prev`, it stays as drawn."""

    def replaced(node: Node) -> Node:
        reads = IndexReads(node, index, index.span)
        drawn = {
            at: ir.gather(index.value.node, dict(zip(index.value.axes, at, strict=True))) for at in reads.locations
        }
        return reads.with_values(drawn | {own_location(index): value}) if own_location(index) in drawn else node

    return replaced


def main_outcome(model: Model) -> str:
    """The one `observe` that is no predictor of another."""
    sites = model.of_kind("observed")
    names = [site.name for site in sites]
    read = {name for site in sites for name in site.reads | _data_read(site) if name != site.name}
    if len(last := [name for name in names if name not in read]) != 1:
        found = f"observes {', '.join(f'`{name}`' for name in names)}" if names else "observes nothing"
        raise InferenceError(f"The program {found}.", hint="Name the outcome, which may also be a `let`.")
    return last[0]


def _data_read(site: Site) -> set[str]:
    return {node.attr for node in graph.walk(site.distribution.inputs) if node.op == "data"}
