"""The log likelihood of each observation by itself, as cross-validation needs it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

from quivers import ir
from quivers.errors import InferenceError
from quivers.ir import Array, Axes, Node
from quivers.ir.functions import equal, maximum, where
from quivers.ir.simplify import simplify
from quivers.model.marginalize import Elimination, IndexReads, own_location
from quivers.model.model import Model, Site, Term


def pointwise(
    model: Model, sites: Sequence[Site] | None = None, over: Collection[str] | None = None
) -> dict[str, Array]:
    """By observed name, for `sites` or else all. An index stays summed out if it lies on one of the objects `over`.

    One that several values share is summed out given the others, and a chain given the earlier ones. One that lies on
    no axis is a parameter like any other, and is conditioned on.
    """
    sites = model.of_kind("observed") if sites is None else sites
    if model.scores and not (sites or model.likelihoods):
        hint = "If it is the log likelihood of each row, mark it: `score name : Row = ... [as=likelihood]`."
        raise InferenceError("The program observes nothing, and a `score` may be a prior.", model.scores[0].span, hint)
    densities, own, imputed = {}, set(), []
    for site in sites:
        assert site.log_density is not None
        summed = own_indices(model, site)
        own |= {index.name for index in summed}
        every, counts = summed_over(model, summed, site), scored(site).node
        densities[site] = where(counts, every, 0.0)
        if any(gaps.imputes == site.name for gaps in model.latents):
            is_gap = ~counts if site.first_rows is None else ~counts & ~site.first_rows
            imputed.append(Term(Array(where(is_gap, every, 0.0), site.distribution.batch_axes), site.span))
    indices = [index for index in model.of_kind("index") if index.value.axes and index.name not in own]
    others = [term for term in model.terms if term.site not in (None, *own)] + model.scores + imputed
    terms = {site: Term(Array(node, site.distribution.batch_axes), site.span) for site, node in densities.items()}
    for group in _linked(indices, [*others, *terms.values()]):
        names = {index.name for index in group}
        if over is None or any(axis.name in over for axis in group[0].value.axes):
            priors = [term for term in others if term.array.node.free & names]
            readers = {site: term for site, term in terms.items() if term.array.node.free & names}
            is_chain = any(index.name in index.reads for index in group)
            densities |= (_filtered if is_chain else _given_the_others)(model, group, priors, readers)
    arrays = zip(densities, simplify(list(densities.values())), strict=True)
    marked = {name: Array(simplify([each.node])[0], each.axes) for name, each in model.likelihoods.items()}
    return {site.name: Array(node, site.distribution.batch_axes) for site, node in arrays} | marked


def scored(site: Site) -> Array:
    """1 for each value of an `observe` that counts: one that is not wholly missing, conditioned on or of weight 0."""
    rows, given = site.distribution.batch_axes, ir.data(site.name, site.value.axes)
    is_scored = ir.total(equal(given, given), ir.without(site.value.axes, rows)) > 0.0
    if (weights := site.distribution.weights) is not None:
        is_scored &= ~equal(weights, 0.0)
    return Array(is_scored if site.first_rows is None else is_scored & ~site.first_rows, rows)


def own_indices(model: Model, site: Site) -> list[Site]:
    """Those that belong to one value alone, as in a mixture."""
    assert site.log_density is not None
    own = [index for index in model.of_kind("index") if set(index.value.axes) == set(site.distribution.batch_axes)]
    while True:
        names = {index.name for index in own}
        others = [other for other in model.sites if other is not site and other.name not in names]
        shared = frozenset().union(*(other.reads for other in others), *(f.array.node.free for f in model.scores))
        kept = [index for index in own if index.name not in shared and index.name not in index.reads]
        if len(kept) == len(own):
            break
        own = kept
    nodes = [site.log_density, *(term.array.node for term in model.terms if term.site in names)]
    readings = (IndexReads(node, index, site.span) for node in nodes for index in own)
    # A value that reads its neighbour's index ties the rows together.
    return [] if any(location != own_location(each.index) for each in readings for location in each.locations) else own


def summed_over(model: Model, own: list[Site], site: Site) -> Node:
    """The site's log density, with its own indices summed out."""
    assert site.log_density is not None
    priors = [term for term in model.terms if term.site in {index.name for index in own}]
    terms = [*priors, Term(Array(site.log_density, site.distribution.batch_axes), site.span)]
    return sum((term.array.node for term in Elimination(Model(own, terms)).terms), ir.const(0.0))


def _linked(indices: Sequence[Site], terms: Sequence[Term]) -> list[list[Site]]:
    """The indices in sets that share terms. A set on several different axes is left to be conditioned on."""
    groups = [[index] for index in indices]
    for term in terms:
        read = [group for group in groups if any(index.name in term.array.node.free for index in group)]
        groups = [group for group in groups if group not in read] + [[i for group in read for i in group]] * bool(read)
    ordered = ([index for index in indices if index in group] for group in groups)
    return [group for group in ordered if len({index.value.axes for index in group}) == 1]


def _filtered(model: Model, group: list[Site], priors: list[Term], readers: dict[Site, Term]) -> dict[Site, Node]:
    """Each value given those before it: at earlier steps, in earlier statements, and earlier along its other axes."""
    over = group[0].value.axes
    if not all(set(over) <= set(term.array.axes) for term in readers.values()):
        return {}
    chain = Elimination(Model(group, [*priors, *readers.values()], lags=model.lags)).filters
    if chain.keys() != {index.name for index in group}:
        return {}
    found, states, at_states = {}, chain[group[0].name].states, chain[group[0].name].at_states
    weights = sum(map(at_states, priors), chain[group[0].name].weights)
    for site, term in readers.items():
        own, extra = at_states(Term(Array(term.array.node, over), site.span)), ir.without(term.array.axes, over)
        earlier = weights
        for position, axis in enumerate(extra):
            running = ir.cumsum(ir.total(own, extra[position + 1 :]), axis)
            earlier += where(ir.iota(axis) > 0.0, ir.gather(running, {axis: maximum(ir.iota(axis) - 1.0, 0.0)}), 0.0)
        found[site] = _averaged(site, own, earlier, states)
        weights += ir.total(own, extra)
    return found


def _given_the_others(
    model: Model, group: list[Site], priors: list[Term], readers: dict[Site, Term]
) -> dict[Site, Node]:
    """Each value given all the others that share its indices, which is what leaving it out means."""
    over, states = group[0].value.axes, tuple(index.range.fresh() for index in group if index.range)
    parts = {}
    for term in (*priors, *readers.values()):
        node, locations = term.array.node, set()
        for index, state in zip(group, states, strict=True):
            reading = IndexReads(node, index, term.span)
            node = reading.with_values(dict.fromkeys(reading.locations, ir.iota(state)))
            locations |= set(reading.locations)
        if len(locations) != 1:
            return {}
        parts[term] = node, dict(zip(over, locations.pop(), strict=True))

    def of_the_others(own: Term, part: Callable[[Node], Node]) -> Node:
        whole = ir.const(0.0)
        for term, (node, place) in parts.items():
            rows = ir.union(*(at.axes for at in place.values()))
            whole += ir.scatter(ir.total(part(node), ir.without(term.array.axes, rows)), place, rows)
        return ir.gather(whole, parts[own][1]) - part(parts[own][0])

    found = {}
    for site, term in readers.items():
        # An impossible state cannot be subtracted, so those are counted.
        finite = of_the_others(term, lambda node: where(node > -math.inf, node, 0.0))
        weights = where(of_the_others(term, lambda node: ~(node > -math.inf)) > 0.0, -math.inf, finite)
        found[site] = _averaged(site, parts[term][0], weights, states)
    return found


def _averaged(site: Site, log_density: Node, log_weights: Node, states: Axes) -> Node:
    with_it, without = (ir.reduce("logsumexp", node, states) for node in (log_weights + log_density, log_weights))
    return where(scored(site).node, with_it - without, 0.0)
