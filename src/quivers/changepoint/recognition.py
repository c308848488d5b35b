"""Find the conjugate prior behind a segment program, from what its expressions mean and not how they are spelled.

The statements fall into independent groups, and the family of a group's observations chooses the matcher to try.
An observation that is a monotone function of another family's value is matched as that family.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from quivers import ir
from quivers.changepoint.conjugate_priors import (
    Chance,
    ConjugatePrior,
    Nodes,
    NormalWishart,
    Rate,
    Regression,
    Shares,
    gamma_moment,
)
from quivers.changepoint.segments import RunPredictive
from quivers.distributions import FAMILIES
from quivers.distributions.continuous import Exponential, LogNormal, Normal, Pareto
from quivers.distributions.discrete import Geometric, NegativeBinomial, Trials
from quivers.distributions.family import Family
from quivers.distributions.multivariate import Scaled
from quivers.distributions.supports import identity, times_transpose
from quivers.distributions.transformed import Transformed
from quivers.errors import CheckError
from quivers.ir import Axes, Axis, Node, const, graph, total
from quivers.ir.forms import affine, degree
from quivers.ir.functions import equal, exp, log, log1mexp, log1p, where
from quivers.ir.gradient import gradient
from quivers.ir.nodes import crossed_axes
from quivers.model.model import Site

_ZERO, _ONE = const(0.0), const(1.0)
# Each as the shape and rate of a Gamma, with the power of that Gamma which the latent is.
_GAMMAS: dict[str, Callable[..., tuple[Node, Node, float]]] = {
    "Gamma": lambda concentration, rate: (concentration, rate, 1.0),
    "InverseGamma": lambda concentration, rate: (concentration, rate, -1.0),
    "Exponential": lambda rate: (_ONE, rate, 1.0),
    "Chi2": lambda df: (0.5 * df, const(0.5), 1.0),
}

# The power of the covariance that each way of giving a Gaussian's scale is.
_SCALES = {"scale": 0.5, "scale_tril": 0.5, "covariance_matrix": 1.0, "precision_matrix": -1.0}


class NotConjugate(CheckError):
    """Says why not. The group can still be approximated."""


@dataclass(frozen=True)
class Rescaling:
    """A value of the `family` is one of the `base` family once it has been through `forward`."""

    family: Family
    base: Family
    forward: Callable[[Node], Node]

    @staticmethod
    def of(family: Family) -> Rescaling | None:
        if isinstance(family, Transformed):
            return Rescaling(family, family.base, family.forward)
        if type(family) is LogNormal:
            return Rescaling(family, Normal(family.arguments), log)
        if type(family) is Pareto:
            return Rescaling(family, Exponential({"rate": family.alpha}), lambda y: log(y / family.scale))
        return None

    def derivative(self, y: Node, axes: Axes) -> Node:
        variable = ir.variable("rescaled", axes)
        [slope] = gradient(total(self.forward(variable), axes), [variable])
        return _substituted(slope, {variable: y})

    def forecast(self, base: RunPredictive) -> RunPredictive:
        def log_cdf(x: Node) -> Node:
            (low, high), below = self.family.ends(), base.log_cdf(self.forward(x))
            within = where(self.derivative(x, base.axes) < 0.0, log1mexp(below), below)
            return where(x <= low, -math.inf, where(x >= high, 0.0, within))

        y = ir.variable("rescaled")
        is_log = isinstance(self.family, Pareto) or self.forward(y) is log(y)
        return RunPredictive(ir.lift(base.mean_of_exp if is_log else math.nan), log_cdf, base.axes)


@dataclass(frozen=True)
class Match:
    """A conjugate prior, the terms of each observed site, and the latents' posterior means given the statistics."""

    prior: ConjugatePrior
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
        inputs += [site.log_density for site in sites if site.log_density is not None]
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
                raise _refusal(site, f"a `{name}` prior does not match a `{likelihood}` observation")
            if site is not found[0]:
                raise _refusal(site, f"it and `{found[0].name}` both govern the same observations")
            if any(map(self.reads_latents, site.distribution.inputs)):
                raise _refusal(site, "its prior depends on another latent")
            if extra := ir.without(site.distribution.batch_axes, self.series):
                raise _refusal(
                    site, f"it varies along `{extra[0]}`, and the series are not independent along that axis"
                )
        return found[0] if found else None

    def only(self, *kinds: str) -> Site:
        site = self.sole(kinds)
        if site is None:
            raise _refusal(self.observed[0], "it reads no latent, so nothing about it can change")
        return site

    def known(self, site: Site, name: str) -> Node:
        """An argument that must be free of latents. It is 1 if it is left out."""
        node = _arguments(site).get(name, _ONE)
        if self.reads_latents(node):
            raise _refusal(site, f"its `{name}` depends on a latent")
        return node


def groups(sites: Sequence[Site]) -> list[Group]:
    """Split a program into independent parts. Latents that no observation depends on are left out."""
    needs: dict[str, set[str]] = {}
    latents = [site for site in sites if site.kind == "latent"]
    for site in sites:
        read = [latent.name for latent in latents if latent.name in densities_read(site)]
        needs[site.name] = {site.name}.union(*(needs.get(name, ()) for name in read))
    parts: list[set[str]] = []
    for names in (needs[site.name] for site in sites if site.kind == "observed"):
        parts = [part for part in parts if not part & names] + [names.union(*(part for part in parts if part & names))]
    members = ([site for site in sites if site.name in part] for part in parts)
    return [Group([s for s in part if s not in latents], [s for s in part if s in latents]) for part in members]


def recognise(group: Group) -> Match:
    """The terms hold each site's `value` as the prior takes it, and the `log_jacobian` of getting there."""
    for site in (*group.latents, *group.observed):
        if not site.distribution.is_plain or site.censored:
            raise _refusal(site, "it is truncated, ordered, weighted or censored, or has another option")
        if site.reads - {latent.name for latent in group.latents} - densities_read(site):
            raise _refusal(site, "it is a mixture")
    observed, values = zip(*(_rescaled(site, group) for site in group.observed), strict=True)
    for site in observed:
        name = site.distribution.family.name
        if name not in _MATCHERS:
            raise _refusal(site, f"no supported prior matches a `{name}` observation")
        if type(site.distribution.family) is not FAMILIES[name]:
            raise _refusal(site, f"no supported prior matches this form of `{name}`")
        if _MATCHERS[name] is not _MATCHERS[observed[0].distribution.family.name]:
            raise _refusal(site, f"it shares a latent with `{observed[0].name}`, which is of another kind")
    match = _MATCHERS[name](Group(observed, group.latents))
    return replace(match, terms=[{**terms, **value} for terms, value in zip(match.terms, values, strict=True)])


def densities_read(site: Site) -> frozenset[str]:
    """A summed-out index is read by a site's arguments, and no longer by its density."""
    return site.reads if site.log_density is None else site.log_density.free


def _rescaled(site: Site, group: Group) -> tuple[Site, Nodes]:
    rescaling, y = Rescaling.of(site.distribution.family), site.value.node
    if rescaling is None:
        return site, {"value": y}
    if group.reads_latents(rescaling.forward(y)):
        raise _refusal(site, "a latent governs its bound or its transform")
    terms = {"value": rescaling.forward(y), "log_jacobian": log(abs(rescaling.derivative(y, site.value.axes)))}
    return replace(site, distribution=replace(site.distribution, family=rescaling.base)), terms


def _refusal(site: Site, reason: str) -> NotConjugate:
    return NotConjugate(f"`{site.name}` is not in a conjugate form: {reason}.", site.span)


def _arguments(site: Site) -> Mapping[str, Node]:
    """A `Gamma` or a `Beta` that is given by its mean is read in its first form."""
    return site.distribution.family.implied() or site.distribution.arguments


def _as_gamma(site: Site) -> tuple[Node, Node, float]:
    return _GAMMAS[site.distribution.family.name](**_arguments(site))


def _substituted(node: Node, values: Mapping[Node, Node]) -> Node:
    return graph.substitute([node], values)[0]


def _multiple(node: Node, latent: Node, axes: Axes) -> Node | None:
    """The c in node = c × latent, if it is constant along the axes."""
    form = affine(node, latent.free)
    factor = form.slope(latent) if form and form.offset.is_const(0) else None
    return None if factor is None or set(factor.axes) & set(axes) else factor


def _is_degree(node: Node, latent: Site | None, wanted: float) -> bool:
    found = degree(node, latent.name) if latent else wanted
    return found is not None and math.isclose(found, wanted, abs_tol=1e-12)


def _scale(site: Site) -> tuple[str, Node]:
    return next((name, node) for name, node in site.distribution.arguments.items() if name in _SCALES)


def _standardised(coefficients: Sequence[Site]) -> dict[Node, Node]:
    """Each Gaussian latent in terms of standard normal ones, which take over their names."""
    values: dict[Node, Node] = {}
    for site in coefficients:
        family, z = site.distribution.family, site.value.node
        if any(other.name in _scale(site)[1].free for other in coefficients):
            raise _refusal(site, "its scale depends on a Normal latent")
        if isinstance(family, Scaled):
            row, column = family.event
            spread = total(family.root * ir.rename(z, {row: column}), [column])
        else:
            spread = family.arguments["scale"] * z
        values[z] = _substituted(family.arguments["loc"], values) + spread
    return values


def _regression(group: Group) -> Match:
    precision = group.sole(list(_GAMMAS), ("Normal", "MultivariateNormal"))
    coefficients = [site for site in group.latents if site is not precision]
    names = [site.name for site in coefficients]
    *prior, power = _as_gamma(precision) if precision else (1.0,)
    unit = {precision.value.node: _ONE} if precision else {}
    standardised = _standardised(coefficients)
    size = sum(ir.count(ir.without(site.value.axes, group.series)) for site in coefficients)
    axis = Axis(-2, "coefficient", 0, size)
    matrix = (axis, axis.primed()) if size > 1 else ()
    basis = _basis(coefficients, group.series, ir.iota(axis) if matrix else _ZERO)

    terms = []
    for site in group.observed:
        scale = site.distribution.arguments["scale"]
        if scale.free & set(names):
            raise _refusal(site, "its scale depends on a Normal latent")
        form = affine(_substituted(site.distribution.arguments["loc"], standardised), names)
        if form is None:
            raise _refusal(site, "its mean is not linear in the latents")
        if precision:
            deviation = f"`{'1 / ' * (power > 0)}sqrt({precision.name})`"
            if not _is_degree(scale, precision, -0.5 * power):
                raise _refusal(site, f"its scale is not proportional to {deviation}")
            if precision.name in form.offset.free:
                raise _refusal(site, f"its mean depends on `{precision.name}`")
            for each in (each for each in coefficients if each.name in form.linear.free):
                own = affine(form.linear, [each.name])
                if own is None or not _is_degree(own.linear, precision, -0.5 * power):
                    raise _refusal(each, f"its prior scale must be proportional to {deviation}, as the noise's is")
        noise = _substituted(scale, unit)
        terms.append({"offset": form.offset, "design": _substituted(form.linear, unit | basis), "noise": noise * noise})

    def means(stats: Nodes) -> Nodes:
        found = {precision.name: gamma_moment(stats, power)} if precision else {}
        for site in coefficients:
            form = affine(standardised[site.value.node], names)
            own = degree(form.linear, precision.name) if form and precision else 0.0
            if form and own is not None:
                # A latent that the program scales later, as in `z / sqrt(p)`, shares in the precision's uncertainty.
                moment = gamma_moment(stats, power * own + 0.5) if precision else _ONE
                fitted = total(_substituted(form.linear, unit | basis) * stats["mean"], matrix[:1])
                found[site.name] = _substituted(form.offset, unit) + fitted * moment
        return found

    return Match(Regression(matrix, (prior[0], prior[1]) if precision else None), terms, means)


def _basis(coefficients: Sequence[Site], series: Axes, position: Node) -> dict[Node, Node]:
    """Lay the coefficients end to end: each becomes 1 at its own position and 0 elsewhere."""
    basis, start = {}, 0
    for site in coefficients:
        axes, index = ir.without(site.value.axes, series), _ZERO
        for axis in axes:
            index = index * axis.size + ir.iota(axis)
        basis[site.value.node] = equal(position, index + start)
        start += ir.count(axes)
    return basis


def _normal_wishart(group: Group) -> Match:
    wishart = next((site for site in group.latents if site.distribution.family.name == "Wishart"), None)
    if wishart is None:
        raise _refusal(group.observed[0], "its precision matrix must be a latent with a `Wishart` prior")
    group.sole(["Wishart"], ["MultivariateNormal"])
    family, matrix = wishart.distribution.family, wishart.value.axes[-2:]
    assert isinstance(family, Scaled)

    def variance(site: Site) -> Node:
        """The c in covariance = c Λ⁻¹."""
        name, node = _scale(site)
        is_precision = name == "precision_matrix" and site.distribution.event == matrix
        factor = _multiple(node, wishart.value.node, matrix) if is_precision else None
        if factor is None or group.reads_latents(factor):
            raise _refusal(site, f"it must take `precision_matrix=` a multiple of `{wishart.name}`")
        return 1.0 / factor

    mean = None
    for site in (site for site in group.latents if site is not wishart):
        if mean or ir.without(site.distribution.batch_axes, group.series):
            raise _refusal(site, f"`{wishart.name}` can govern only one mean")
        mean = site
    centre, width = (group.known(mean, "loc"), variance(mean) ** 0.5) if mean else (_ZERO, _ZERO)
    terms = []
    for site in group.observed:
        form = affine(site.distribution.arguments["loc"], [mean.name] if mean else [])
        slope = _multiple(form.linear, mean.value.node, matrix) if form and mean else _ZERO
        if form is None or slope is None or group.reads_latents(form.offset + slope):
            raise _refusal(site, "its mean is not a known vector plus a multiple of the latent mean")
        terms.append({"offset": form.offset + slope * centre, "design": slope * width, "noise": variance(site)})

    def means(stats: Nodes) -> Nodes:
        found = {wishart.name: stats["df"] * times_transpose(stats["root"], matrix)}
        return found | ({mean.name: centre + width * stats["mean"]} if mean else {})

    side = matrix[1].fresh()
    columns = family.squared_distance(identity((matrix[0], side)))
    squares = ir.rename(columns, {side: matrix[0]})
    return Match(
        NormalWishart(family.arguments["df"], family.root, family.log_root_determinant, squares, matrix), terms, means
    )


def _rate(group: Group) -> Match:
    latent = group.only(*_GAMMAS)
    shape, rate, power = _as_gamma(latent)
    terms = []
    for site in group.observed:
        argument = _arguments(site)["rate"]
        if not _is_degree(argument, latent, power):
            raise _refusal(site, f"its rate is not proportional to `{'1 / ' * (power < 0)}{latent.name}`")
        own = {} if site.distribution.family.discrete else {"concentration": group.known(site, "concentration")}
        terms.append({"exposure": _substituted(argument, {latent.value.node: _ONE}), **own})
    return Match(Rate(shape, rate), terms, lambda stats: {latent.name: gamma_moment(stats, power)})


def _chance(group: Group) -> Match:
    latent = group.only("Beta", "Uniform")
    prior, p = _arguments(latent), latent.value.node
    if "low" in prior and (prior["low"], prior["high"]) != (_ZERO, _ONE):
        raise _refusal(latent, "only `Uniform(0, 1)` is a Beta prior")
    terms = []
    for site in group.observed:
        family = site.distribution.family
        assert isinstance(family, Trials)
        chance: Node | None = family.chance
        if chance is not None and chance.op == "sigmoid":
            chance = _from_logits(chance.args[0], p)
        ends = None
        if chance is not None and affine(chance, [latent.name]):
            ends = [_substituted(chance, {p: x}) for x in (_ZERO, _ONE)]
        if ends not in ([_ZERO, _ONE], [_ONE, _ZERO]):
            raise _refusal(site, f"its probability is neither `{latent.name}` nor `1 - {latent.name}`")
        # A geometric value counts failures, as a negative binomial one does successes.
        flipped = const((ends == [_ONE, _ZERO]) != isinstance(family, Geometric))
        count = group.known(site, "dispersion" if "dispersion" in family.arguments else "total_count")
        terms.append(
            {"misses" if isinstance(family, Geometric | NegativeBinomial) else "trials": count, "flipped": flipped}
        )
    beta = Chance(prior.get("concentration1", _ONE), prior.get("concentration0", _ONE))
    return Match(beta, terms, lambda s: {latent.name: s["successes"] / (s["successes"] + s["failures"])})


def _from_logits(logits: Node, p: Node) -> Node | None:
    """p or 1 − p, if the odds are of degree ±1 in p and ∓1 in 1 − p, with no other factor."""
    q = ir.variable("complement", p.axes)
    spellings = {1.0 - p: q, log1p(-p): log(q), log1p(-(1.0 - p)): log(p)}
    [apart] = graph.rewrite([logits], lambda node: spellings.get(node, node), lambda node: node not in spellings)
    degrees = tuple(degree(exp(apart), each.attr) for each in (p, q))
    rest = _substituted(apart, {p: _ONE, q: _ONE})
    is_even = rest.is_const(0) or (rest.op == "sub" and rest.args[0] is rest.args[1])
    return (p if degrees == (1, -1) else 1.0 - p if degrees == (-1, 1) else None) if is_even else None


def _shares(group: Group) -> Match:
    latent = group.only("Dirichlet")
    axis, p = latent.value.axes[-1], latent.value.node
    for site in group.observed:
        given, event = site.distribution.arguments, site.distribution.event[0]
        [weights] = (ir.rename(node, {event: axis}) for node in given.values())
        if "logits" in given:
            weights = weights.args[0] if weights.op == "log" else _ONE
        if _multiple(weights, p, (axis,)) is None:
            raise _refusal(site, f"its probabilities are not `{latent.name}`")
    prior = Shares(latent.distribution.arguments["concentration"], axis)
    return Match(prior, [{}] * len(group.observed), lambda s: {latent.name: s["counts"] / total(s["counts"], [axis])})


_MATCHERS: dict[str, Callable[[Group], Match]] = {
    "Normal": _regression,
    **dict.fromkeys(("Poisson", "Exponential", "Gamma"), _rate),
    **dict.fromkeys(("Bernoulli", "Binomial", "Geometric", "NegativeBinomial"), _chance),
    "Categorical": _shares,
    "MultivariateNormal": _normal_wishart,
}
