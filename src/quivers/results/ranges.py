"""Whether the end of a range changes the answer: that of a summed-out count's set, or of a phase's one turn."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from quivers.distributions.supports import Interval
from quivers.ir import Array
from quivers.model.model import Model, Site
from quivers.results.diagnostics import mixing
from quivers.results.draws import Draws
from quivers.results.summary import circular_moments

_DRAWS = 100
# The posterior mass that may lie past the end, and how far in nats renormalising the prior may tilt the posterior.
_MOST_LOST, _MOST_TILT = 1e-3, 0.1
# Draws reach a cut if this share of them lie within so many deviations of one end. About as many then lie past it.
_REACHED, _NEAR = 0.005, 0.25
# The density is the same at both ends, so one may not have this many times the draws of the other.
_LOPSIDED = 5
# The side of the cut needs this ESS for each chain.
_CROSSINGS = 100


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
    some = draws.take(np.arange(0, draws.count, math.ceil(draws.count / _DRAWS)))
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


def uncrossed_cuts(draws: Draws) -> list[str]:
    """A warning for each phase whose draws reach the ends of its range, which are one point, and do not pass it."""
    found = []
    for site in draws.binding.model.latents:
        support, period = site.distribution.support, draws.period(site.name)
        is_free = site.distribution.family.periodic and not site.distribution.bounds
        if period and not is_free and isinstance(support, Interval) and draws.count:
            angles = draws[site.name].reshape(*draws.shape, -1).numpy(force=True) - support.low.attr
            if _is_held_back(angles, period):
                found.append(
                    f"The draws of `{site.name}` reach an end of its range, which is a whole turn, and do not pass "
                    "freely to the other end. Give it the prior `VonMises(0, 0)`, in radians, which has no ends, or "
                    "centre its range on the draws."
                )
    return found


def _is_held_back(angles: np.ndarray, period: float) -> bool:
    """`angles` run from 0 to `period`, and have the shape (chains, draws, elements)."""
    spread = circular_moments(angles, np.full(angles.shape[2], period))[1]
    # A single point has no spread, and stops just short of the end.
    near = np.clip(_NEAR * spread, 1e-6 * period, period / 16)
    fewer, more = np.sort([(angles < near).mean((0, 1)), (angles > period - near).mean((0, 1))], 0)
    is_reached = more > _REACHED
    if (is_reached & (more > _LOPSIDED * fewer)).any():
        return True
    # The other diagnostics see angles on their circle, where chains that keep to either side of the cut look alike.
    sides = (angles[:, :, is_reached] > period / 2).astype(float)
    return bool(sides.size and (mixing(sides)[1] < _CROSSINGS * len(angles)).any())
