"""Whether the set that a count is summed over is wide enough to leave the answer as it would be without an end."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from quivers.inference.draws import Draws
from quivers.ir import Array
from quivers.model.sites import Model, Site

_DRAWS = 100
# The posterior mass that may lie past the end, and how far in nats renormalising the prior may tilt the posterior.
_MOST_LOST, _MOST_TILT = 1e-3, 0.1


def cut_off(model: Model) -> dict[Site, Array]:
    """For each summed-out count: the log of its prior's mass past the end of its range."""
    return {
        site: Array(replace(site.distribution, high=None).log_tail(high, upper=True), site.value.axes)
        for site in model.of_kind("index")
        if (high := site.distribution.high) is not None
    }


def narrow_ranges(draws: Draws) -> list[str]:
    """A warning for each summed-out count whose range is too narrow."""
    counts = cut_off(draws.binding.model)
    if not counts or not draws.count:
        return []
    step = -(-draws.count // _DRAWS)
    latents = {name: values[::step] for name, values in draws.latents.items()}
    some = Draws(draws.binding, (1, len(range(0, draws.count, step))), latents, draws.params, draws.seed)
    return [warning for site, beyond in counts.items() if (warning := _warning(site, beyond, some))]


def _warning(site: Site, beyond: Array, draws: Draws) -> str | None:
    assert site.range is not None
    size = site.range.size
    log_cut = draws.computed([beyond])[0].reshape(draws.count, -1).numpy(force=True)
    has_more = (log_cut > -np.inf).any(0)
    if not has_more.any():
        return None
    probabilities = draws.probabilities(site.name).reshape(-1, size).numpy(force=True)
    last, before = probabilities[:, -1], probabilities[:, max(size - 2, 0)]
    with np.errstate(all="ignore"):
        # As if the tail went on falling at the same rate. One that is not falling may go on as far again.
        lost = np.nan_to_num(has_more * last * np.where(last < before, np.minimum(last / (before - last), size), size))
        tilts = np.log1p(-np.exp(log_cut)).sum(1)
        # Draws show how the normaliser varies with the latents, but not with a point estimate.
        is_point = bool(beyond.node.free & draws.params.keys() or (beyond.node.free and draws.count == 1))
        tilt = -tilts.mean() if is_point else tilts.std()
    end = f"`{site.range.name}`, which ends at {size - 1:,}"
    remedy = f"Make `{site.range.name}` larger. If the count does end there, give it a `Categorical` prior."
    if lost.max() > _MOST_LOST:
        worst = int(lost.argmax())
        element = draws.element_names(site.name, worst + 1)[worst]
        return f"The posterior of `{element}` runs past {end} and has {last[worst]:.2%} of it there. {remedy}"
    if not tilt <= _MOST_TILT:
        return f"The prior of `{site.name}` runs past {end}, and cutting it off there shifts the fit. {remedy}"
    return None
