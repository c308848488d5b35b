"""Keep a latent within the bounds that the rest of the program puts on it, so that no position is a cliff.

The density is zero beyond those bounds anyway, so the posterior stays the same.
"""

from __future__ import annotations

import math
from dataclasses import replace

from quivers import ir
from quivers.distributions.supports import Bounded, Interval, Support
from quivers.ir import Node, graph
from quivers.ir.functions import equal, where
from quivers.model.sites import Model, Site


def narrowed(site: Site, model: Model) -> Support:
    support, latent = site.distribution.support, site.value.node
    if not isinstance(support, Interval):
        return support
    return _by_data(_by_uses(support, latent, model), latent, model)


def _by_uses(support: Interval, latent: Node, model: Model) -> Interval:
    """A latent that serves as a scale is positive, and one that serves as a probability is at most 1 too."""
    if not support.low.op == support.high.op == "const":
        return support
    # Not the requirements, which vary with the gaps in the data: a guide needs the same coordinates for every batch.
    conditions = [each.holds for site in model.sites for each in site.distribution.conditions]
    for part in graph.walk(conditions, lambda node: node.op == "and"):
        if part.op in ("lt", "le") and latent in part.args:
            bound = part.args[part.args[0] is latent]
            if bound.op == "const" and support.low.attr < bound.attr < support.high.attr:
                support = _above(support, bound) if bound is part.args[0] else _below(support, bound)
    return support


def _by_data(support: Interval, latent: Node, model: Model) -> Interval:
    """A latent that bounds some data, like θ in `Uniform(0, θ)`, is bounded by them."""
    indices = {index.name for index in model.of_kind("index")}
    for observed in model.of_kind("observed"):
        limits, y = observed.distribution.support, observed.value.node
        if observed.is_scored_in_full and not y.free and not indices & observed.reads and isinstance(limits, Bounded):
            rows = ir.without(y.axes, latent.axes)
            if latent in limits.highs:
                support = _above(support, ir.reduce("max", where(equal(y, y), y, -math.inf), rows))
            if latent in limits.lows:
                support = _below(support, -ir.reduce("max", where(equal(y, y), -y, -math.inf), rows))
    return support


def _above(support: Interval, low: Node) -> Interval:
    return replace(support, lows=(*support.lows, low))


def _below(support: Interval, high: Node) -> Interval:
    return replace(support, highs=(*support.highs, high))
