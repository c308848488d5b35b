"""The latents that gradient-based inference cannot move, and what to write instead."""

from __future__ import annotations

from quivers.errors import InferenceError
from quivers.ir.gradient import smooth_variables
from quivers.model.sites import Model, Site
from quivers.model.values import spell


def obstacles(model: Model) -> list[InferenceError]:
    discrete = [
        InferenceError(f"`{s.name}` is discrete, so NUTS and SVI cannot sample it.", s.span, _block_for(s))
        for s in model.latents
        if s.distribution.family.discrete
    ]
    problem = "is used only inside a comparison or rounding, so it has no gradient to follow"
    hint = "Make it a discrete index with `marginalize`, or smooth the step: `sigmoid(20 * (a - b))` for `a > b`."
    return discrete + [InferenceError(f"`{s.name}` {problem}.", s.span, hint) for s in _without_gradient(model)]


def _without_gradient(model: Model) -> list[Site]:
    """The continuous latents that other statements read, but only through steps."""
    latents = model.of_kind("latent")
    read: set[str] = set()
    smooth = {name for site in latents for bound in site.distribution.bounds for name in bound.free}
    for factor in model.factors:
        read |= factor.terms.node.free - {factor.site}
        smooth |= set(smooth_variables(factor.terms.node)) - {factor.site}
    return [site for site in latents if site.name in read - smooth and not site.distribution.family.discrete]


def _block_for(site: Site) -> str:
    distribution = site.distribution
    call = site.span.text.partition("<-")[2].split("#")[0].strip()
    values = f" : {distribution.event[0].name}" if distribution.family.name == "Categorical" else " : Values"
    over = f" [over={spell(site.value.axes)}]" if site.value.axes else ""
    header = f"marginalize {site.name}{'' if distribution.family.name == 'Bernoulli' else values} <- {call}{over}"
    return f"Sum it out instead, with the statements that read it indented below:\n    {header}\n        observe ..."
