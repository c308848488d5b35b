"""The log likelihood of each observation by itself, as cross-validation needs it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from quivers import ir
from quivers.ir import Array, Node
from quivers.ir.functions import equal, where
from quivers.ir.simplify import simplify
from quivers.model.enumeration import Reading, own_address
from quivers.model.marginal import Marginal
from quivers.model.sites import Factor, Model, Site


def pointwise(
    model: Model, sites: Sequence[Site] | None = None, over: Collection[str] | None = None
) -> dict[str, Array]:
    """By observed name. An index that belongs to one value alone is summed out, and any other is conditioned on."""
    return {site.name: _terms(model, site) for site in sites or model.of_kind("observed")}


def scored(site: Site) -> Array:
    """1 for each value of an `observe` that counts, and 0 for one that is wholly missing or is conditioned on."""
    rows, given = site.distribution.batch_axes, ir.data(site.name, site.value.axes)
    is_scored = ir.total(equal(given, given), ir.without(site.value.axes, rows)) > 0.0
    return Array(is_scored if site.first_rows is None else is_scored & ~site.first_rows, rows)


def _terms(model: Model, site: Site) -> Array:
    assert site.terms is not None
    terms = where(scored(site).node, _without_own_indices(model, site, site.terms), 0.0)
    return Array(simplify([terms])[0], site.distribution.batch_axes)


def _without_own_indices(model: Model, site: Site, terms: Node) -> Node:
    rows = site.distribution.batch_axes
    own = [index for index in model.of_kind("index") if set(index.value.axes) == set(rows)]
    while True:
        names = {index.name for index in own}
        others = [other for other in model.sites if other is not site and other.name not in names]
        shared = frozenset().union(*(other.reads for other in others), *(f.terms.node.free for f in model.scores))
        kept = [index for index in own if index.name not in shared and index.name not in index.reads]
        if len(kept) == len(own):
            break
        own = kept
    if not own:
        return terms
    priors = [factor for factor in model.factors if factor.site in names]
    factors = [*priors, Factor(Array(terms, rows), site.span)]
    readings = (Reading(factor.terms.node, index, factor.span) for factor in factors for index in own)
    # A value that reads its neighbour's index ties the rows together.
    if any(address != own_address(each.index) for each in readings for address in each.addresses):
        return terms
    return sum((factor.terms.node for factor in Marginal(Model(own, factors)).factors), ir.const(0.0))
