"""Translate a conjugate program into the recursion that filters it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from quivers import ir
from quivers.changepoint.families import Nodes
from quivers.changepoint.grouping import FORMS, Group, Match, groups
from quivers.changepoint.recognition import recognise
from quivers.changepoint.recursion import Marginal, Recursion
from quivers.changepoint.rowwise import AGE, Rows
from quivers.distributions.supports import identity
from quivers.errors import CheckError
from quivers.ir import Array, Node, graph
from quivers.ir.functions import where
from quivers.model.model import Requirement, Site

# Each of a row's values that share latents is compiled as a step of its own.
_MOST_REPLICATES = 256


def translate(rows: Rows) -> Recursion:
    model = rows.model
    for span in [score.span for score in model.scores] + [site.span for site in model.of_kind("index")]:
        raise CheckError("A program with `score` or `marginalize` is not conjugate.", span, FORMS)
    if not model.latents:
        raise CheckError("The program has no latent, so nothing in it can change.", model.sites[0].span, FORMS)
    sites = [on_one_row(site, rows) for site in model.sites]
    steps: list[tuple[Array, Node, Node]] = []
    log_predictive = scored = ir.const(0.0)
    requirements: list[Requirement] = []
    forecasts: dict[str, Marginal] = {}
    parameters: dict[str, Array] = {}
    for group in groups(sites):
        match, series = recognise(group), group.series
        prior = match.family.prior()
        stem = group.observed[0].name
        before = {name: ir.variable(f"{name} of {stem}", (*series, *start.axes)) for name, start in prior.items()}
        after: Nodes = before
        for site, terms in zip(group.observed, match.terms, strict=True):
            forecasts[site.name] = match.family.forecast(before, terms, site.value.axes)
            present = rows.present(site, [site.value.node, *site.distribution.inputs])
            for each in _replicates({**terms, "value": site.value.node, "present": present}, site, group):
                term, learnt = match.family.observe(after, each)
                log_predictive += ir.total(where(each["present"], term, 0.0), series)
                after = {name: where(each["present"], learnt[name], after[name]) for name in after}
            scored += ir.total(present, present.axes)
            requirements += _requirements(site, group, present)
        requirements += [each for site in group.latents for each in _requirements(site, group, ir.const(1.0))]
        steps += [(Array(before[k], (*series, *start.axes)), start.node, after[k]) for k, start in prior.items()]
        parameters |= _means(match, group, before)
    if any(AGE.attr in node.free for node in (log_predictive, *(step[2] for step in steps))):
        steps.append((Array(AGE, ()), ir.const(0.0), AGE + 1.0))
    statistics, initial, updated = zip(*steps, strict=True)
    return Recursion(
        rows.layout(), statistics, initial, updated, log_predictive, scored > 0.0, requirements, forecasts, parameters
    )


def on_one_row(site: Site, rows: Rows) -> Site:
    axes, convert = ir.without(site.value.axes, [rows.time]), partial(rows.convert, span=site.span)
    if site.kind == "latent" and any(rows.time in node.axes for node in site.distribution.inputs):
        raise CheckError(f"The prior of `{site.name}` varies along the time axis `{rows.time}`.", site.span)
    return replace(site, value=Array(convert(site.value.node), axes), distribution=site.distribution.map(convert, axes))


def _replicates(terms: Nodes, site: Site, group: Group) -> Iterator[Nodes]:
    """The observations in one row that share latents, which must be absorbed one after another."""
    axes = ir.without(site.distribution.batch_axes, group.series)
    if ir.count(axes) > _MOST_REPLICATES:
        message = f"{ir.count(axes):,} values of `{site.name}` in each step share latents, which is too many."
        hint = f"The limit is {_MOST_REPLICATES}. Observe their sum or mean, or give each series its own latents."
        raise CheckError(message, site.span, hint)
    for position in itertools.product(*map(range, ir.shape(axes))):
        yield {name: ir.gather(node, dict(zip(axes, position, strict=True))) for name, node in terms.items()}


def _means(match: Match, group: Group, stats: Nodes) -> dict[str, Array]:
    means = match.means(stats)
    return {site.name: Array(means[site.name], site.value.axes) for site in group.latents if site.name in means}


def _requirements(site: Site, group: Group, present: Node) -> list[Requirement]:
    """What a row must satisfy. In a conjugate program that is the same for all values of the latents."""
    distribution, name = site.distribution, site.distribution.family.name
    found = [(each.holds, each.value, f"For `{name}`, {each.text}") for each in distribution.conditions]
    if site.kind == "observed":
        text = f"Under `{name}`, `{site.name}` must be {distribution.support.description}"
        found.append((distribution.support.contains(site.value.node), site.value.node, text))
    typical = {AGE: ir.const(0.0)} | {latent.value.node: _valid_value(latent) for latent in group.latents}
    requirements = []
    for holds, value, text in found:
        holds, value = graph.substitute([holds | ~present, value], typical)
        requirements.append(Requirement(holds, value, text, site.span))
    return requirements


def _valid_value(latent: Site) -> Node:
    name = latent.distribution.family.name
    return (
        identity(latent.value.axes[-2:]) if name == "Wishart" else ir.const(0.5 if name in ("Beta", "Uniform") else 1)
    )
