"""Find the conjugate family behind each group of statements, from what their expressions mean."""

from __future__ import annotations

from collections.abc import Callable

from quivers import ir
from quivers.changepoint import families
from quivers.changepoint.families import gamma_moment
from quivers.changepoint.gaussians import match_multivariate, match_regression
from quivers.changepoint.grouping import (
    GAMMAS,
    ONE,
    ZERO,
    Group,
    Match,
    as_gamma,
    is_degree,
    multiple,
    refusal,
    substituted,
)
from quivers.ir import Node, const, total
from quivers.ir.forms import affine
from quivers.ir.functions import log, logit, sigmoid


def recognise(group: Group) -> Match:
    for site in (*group.latents, *group.observed):
        if site.distribution.bounds or site.distribution.ordered or site.censored:
            raise refusal(site, "it is truncated, ordered or censored")
    for site in group.observed:
        name = site.distribution.family.name
        if name not in _MATCHERS:
            raise refusal(site, f"no supported prior matches a `{name}` observation")
        if _MATCHERS[name] is not _MATCHERS[group.observed[0].distribution.family.name]:
            raise refusal(site, f"it shares a latent with `{group.observed[0].name}`, which is of another kind")
    return _MATCHERS[name](group)


def _rate(group: Group) -> Match:
    latent = group.only(*GAMMAS)
    shape, rate, power = as_gamma(latent)
    terms = []
    for site in group.observed:
        argument = site.distribution.arguments["rate"]
        if not is_degree(argument, latent, power):
            raise refusal(site, f"its rate is not proportional to `{'1 / ' * (power < 0)}{latent.name}`")
        own = {} if site.distribution.family.discrete else {"concentration": group.known(site, "concentration")}
        terms.append({"exposure": substituted(argument, {latent.value.node: ONE}), **own})
    return Match(families.Rate(shape, rate), terms, lambda stats: {latent.name: gamma_moment(stats, power)})


def _chance(group: Group) -> Match:
    latent = group.only("Beta", "Uniform")
    prior, p = latent.distribution.arguments, latent.value.node
    if "low" in prior and (prior["low"], prior["high"]) != (ZERO, ONE):
        raise refusal(latent, "only `Uniform(0, 1)` is a Beta prior")
    terms = []
    for site in group.observed:
        given = site.distribution.arguments
        chance: Node | None = given["probs"] if "probs" in given else sigmoid(given["logits"])
        if chance is not None and chance.op == "sigmoid":
            chance = _from_logits(chance.args[0], p)
        ends = None
        if chance is not None and affine(chance, [latent.name]):
            ends = [substituted(chance, {p: x}) for x in (ZERO, ONE)]
        if ends not in ([ZERO, ONE], [ONE, ZERO]):
            raise refusal(site, f"its probability is neither `{latent.name}` nor `1 - {latent.name}`")
        terms.append({"trials": group.known(site, "total_count"), "flipped": const(ends == [ONE, ZERO])})
    family = families.Chance(prior.get("concentration1", ONE), prior.get("concentration0", ONE))
    return Match(family, terms, lambda s: {latent.name: s["successes"] / (s["successes"] + s["failures"])})


def _from_logits(logits: Node, p: Node) -> Node | None:
    for chance, rest in ((p, 1.0 - p), (1.0 - p, p)):
        if logits in (logit(chance), -logit(rest), log(chance / rest), log(chance) - log(rest)):
            return chance
    return None


def _shares(group: Group) -> Match:
    latent = group.only("Dirichlet")
    axis, p = latent.value.axes[-1], latent.value.node
    for site in group.observed:
        given, event = site.distribution.arguments, site.distribution.event[0]
        [weights] = (ir.rename(node, {event: axis}) for node in given.values())
        if "logits" in given:
            weights = weights.args[0] if weights.op == "log" else ONE
        if multiple(weights, p, (axis,)) is None:
            raise refusal(site, f"its probabilities are not `{latent.name}`")
    family = families.Shares(latent.distribution.arguments["concentration"], axis)
    return Match(family, [{}] * len(group.observed), lambda s: {latent.name: s["counts"] / total(s["counts"], [axis])})


_MATCHERS: dict[str, Callable[[Group], Match]] = {
    "Normal": match_regression,
    **dict.fromkeys(("Poisson", "Exponential", "Gamma"), _rate),
    **dict.fromkeys(("Bernoulli", "Binomial"), _chance),
    "Categorical": _shares,
    "MultivariateNormal": match_multivariate,
}
