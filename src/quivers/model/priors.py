"""The log density of each latent's prior, and which priors are at the top of their hierarchies."""

from __future__ import annotations

from quivers.ir import Array, Node, graph
from quivers.model.dependence import roots_of
from quivers.model.model import Model, Site


def log_priors(model: Model) -> dict[str, Array]:
    """Of the latents themselves, and not of their coordinates. A flat prior has none."""
    names = {site.name for site in model.of_kind("latent") if site.distribution.family.proper}
    return {term.site: term.array for term in model.terms if term.site and term.site in names}


def top_level(model: Model) -> list[str]:
    """Those whose priors read no other latent, except for the standard deviates of non-centred effects."""
    names = {site.name for site in model.sites}
    products = [node for node in graph.walk(roots_of(model), lambda node: node.free) if node.op == "mul"]

    def is_scaled(site: Site, one: Node, other: Node) -> bool:
        return one.free & names == {site.name} and site.name not in other.free and bool(other.free & names)

    def is_deviate(site: Site) -> bool:
        family = site.distribution.family
        found = None if family.event_rank or not site.value.axes else family.location_scale()
        if not (found and found.loc.is_const(0) and found.scale.is_const(1)):
            return False
        return any(is_scaled(site, *node.args) or is_scaled(site, *node.args[::-1]) for node in products)

    priors = log_priors(model)
    sites = (site for site in model.latents if site.name in priors and names.isdisjoint(site.reads))
    return [site.name for site in sites if not is_deviate(site)]
