"""A program's independent groups of statements, and the questions that recognising a family asks of one."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from quivers import ir
from quivers.changepoint.families import Conjugate, Nodes
from quivers.errors import CheckError
from quivers.ir import Axes, Node, const, graph
from quivers.ir.forms import affine, degree
from quivers.ir.nodes import crossed_axes
from quivers.model.model import Site

FORMS = """These forms are conjugate, where c is anything free of latents:
  Normal(c + linear in b, c / sqrt(p))   p ~ Gamma, or 1 / p ~ InverseGamma; each b ~ Normal(c, c / sqrt(p))
  Normal(c + linear in b, c)             each b ~ Normal(c, c), or b ~ MultivariateNormal
  Poisson(c * r), Exponential(c * r)     r ~ Gamma, Exponential or Chi2; Gamma(c, c * r) works too
  Bernoulli(p), Binomial(c, p)           p ~ Beta or Uniform(0, 1)
  Categorical(p)                         p ~ Dirichlet
  MultivariateNormal(m, precision_matrix=L)   L ~ Wishart; m ~ MultivariateNormal(c, precision_matrix=c * L)"""

ZERO, ONE = const(0.0), const(1.0)
# Each as the shape and rate of a Gamma, with the power of that Gamma which the latent is.
GAMMAS: dict[str, Callable[..., tuple[Node, Node, float]]] = {
    "Gamma": lambda concentration, rate: (concentration, rate, 1.0),
    "InverseGamma": lambda concentration, rate: (concentration, rate, -1.0),
    "Exponential": lambda rate: (ONE, rate, 1.0),
    "Chi2": lambda df: (0.5 * df, const(0.5), 1.0),
}


@dataclass(frozen=True)
class Match:
    """A family, the terms of each observed site, and the latents' posterior means given the statistics."""

    family: Conjugate
    terms: Sequence[Nodes]
    means: Callable[[Nodes], Nodes]


@dataclass(frozen=True)
class Group:
    """Observed sites and the latents that they share, over one row."""

    observed: Sequence[Site]
    latents: Sequence[Site]

    @property
    def series(self) -> Axes:
        """The axes along which the group repeats independently."""
        sites = [*self.latents, *self.observed]
        inputs = [node for site in sites for node in site.distribution.inputs]
        mixed = ir.union(*map(crossed_axes, graph.dependents(inputs, {site.name for site in self.latents})))
        shared = ir.without(sites[0].distribution.batch_axes, mixed)
        return tuple(axis for axis in shared if all(axis in site.distribution.batch_axes for site in sites))

    def reads_latents(self, node: Node) -> bool:
        return any(site.name in node.free for site in self.latents)

    def sole(self, kinds: Sequence[str], others: Sequence[str] = ()) -> Site | None:
        """The one latent of these families, which has a fixed prior. The rest must be of the `others`."""
        found = [site for site in self.latents if site.distribution.family.name not in others]
        for site in found:
            name, likelihood = site.distribution.family.name, self.observed[0].distribution.family.name
            if name not in kinds:
                raise refusal(site, f"a `{name}` prior does not match a `{likelihood}` observation")
            if site is not found[0]:
                raise refusal(site, f"it and `{found[0].name}` both govern the same observations")
            if any(map(self.reads_latents, site.distribution.inputs)):
                raise refusal(site, "its prior depends on another latent")
            if extra := ir.without(site.distribution.batch_axes, self.series):
                raise refusal(site, f"it varies along `{extra[0]}`, and the series are not independent along that axis")
        return found[0] if found else None

    def only(self, *kinds: str) -> Site:
        site = self.sole(kinds)
        if site is None:
            raise refusal(self.observed[0], "it reads no latent, so nothing about it can change")
        return site

    def known(self, site: Site, name: str) -> Node:
        """An argument that must be free of latents. It is 1 if it is left out."""
        node = site.distribution.arguments.get(name, ONE)
        if self.reads_latents(node):
            raise refusal(site, f"its `{name}` depends on a latent")
        return node


def refusal(site: Site, reason: str) -> CheckError:
    return CheckError(f"`{site.name}` is not in a conjugate form: {reason}.", site.span, FORMS)


def groups(sites: Sequence[Site]) -> list[Group]:
    """Split a program into independent parts. Latents that no observation depends on are left out."""
    needs: dict[str, set[str]] = {}
    latents = [site for site in sites if site.kind == "latent"]
    for site in sites:
        read = [latent.name for latent in latents if latent.name in site.reads]
        needs[site.name] = {site.name}.union(*(needs.get(name, ()) for name in read))
    parts: list[set[str]] = []
    for names in (needs[site.name] for site in sites if site.kind == "observed"):
        parts = [part for part in parts if not part & names] + [names.union(*(part for part in parts if part & names))]
    members = ([site for site in sites if site.name in part] for part in parts)
    return [Group([s for s in part if s not in latents], [s for s in part if s in latents]) for part in members]


def as_gamma(site: Site) -> tuple[Node, Node, float]:
    return GAMMAS[site.distribution.family.name](**site.distribution.arguments)


def substituted(node: Node, values: Mapping[Node, Node]) -> Node:
    return graph.substitute([node], values)[0]


def multiple(node: Node, latent: Node, axes: Axes) -> Node | None:
    """The c in node = c × latent, if it is constant along the axes."""
    form = affine(node, latent.free)
    factor = form.slope(latent) if form and form.offset.is_const(0) else None
    return None if factor is None or set(factor.axes) & set(axes) else factor


def is_degree(node: Node, latent: Site | None, wanted: float) -> bool:
    found = degree(node, latent.name) if latent else wanted
    return found is not None and math.isclose(found, wanted, abs_tol=1e-12)
