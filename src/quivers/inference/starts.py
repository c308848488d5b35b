"""Choose where inference starts, from many candidates, so that it does not begin in a negligible mode."""

from __future__ import annotations

import math
import time
from contextlib import suppress

import numpy as np
import torch

from quivers import ir
from quivers.backends.native.function import WORK_PER_CALL
from quivers.backends.torch import to_sorted
from quivers.distributions.special import LOG_ROOT_TWO_PI
from quivers.errors import InferenceError
from quivers.inference.feasibility import explain_zero_density, feasible_positions
from quivers.inference.posterior import Posterior, coordinate_owners
from quivers.ir import Array
from quivers.model.model import Site
from quivers.model.passes import UNCONSTRAINED, OnlyPriors, drop_jacobians, simplify
from quivers.morphism.binding import as_variables
from quivers.morphism.simulate import draw
from quivers.torch_state import seeded

# So many candidates, where they take no more than so many operations. Even the costly ones are little beside a run.
_BY_WORK = ((2048, 1e8), (256, 2e9), (16, math.inf))
# And where they hold no more than so many numbers. In many dimensions the best of more is hardly better.
_BY_SIZE = ((2048, 1e4), (128, 1e5), (16, math.inf))
_ROUNDS = 8
# Candidates this far below the best, in log weight, are as good a start, and they spread the chains out.
_SLACK = 2.0
_RADIUS = 2.0


def choose_starts(posterior: Posterior, count: int, seed: int, deadline: float = math.inf) -> np.ndarray:
    """`count` different positions with a finite density and gradient, the best first."""
    random = np.random.default_rng(seed)
    positions, weights = _candidates(posterior, count, random, deadline)
    best, *others = np.argsort(-weights)
    close = max(int((weights > weights[best] - _SLACK).sum()), count) - 1
    return positions[np.resize([best, *random.permutation(others[:close])], count).astype(int)]


def scattered_starts(posterior: Posterior, count: int, seed: int, deadline: float = math.inf) -> np.ndarray:
    """The best few candidates, and ever fewer of the rest of the better half, so as to reach other modes."""
    positions, weights = _candidates(posterior, count, np.random.default_rng(seed), deadline)
    ranks = np.maximum(np.geomspace(1, max(len(weights) / 2, 1), count).astype(int) - 1, np.arange(count))
    return positions[np.argsort(-weights)[ranks % len(weights)]]


def prior_positions(posterior: Posterior, count: int, seed: int) -> np.ndarray:
    """Draws from the priors, whatever their density."""
    return _from_priors(posterior, count, _RADIUS, np.random.default_rng(seed))[0]


def whitened_coordinates(posterior: Posterior) -> np.ndarray:
    """Whether a pass has put each coordinate in the place of a latent's own."""
    own = posterior.binding.target(posterior.passes[: len(UNCONSTRAINED)]).coordinates
    is_whitened = np.array([free not in own for free in posterior.coordinates], bool)
    return is_whitened[coordinate_owners(posterior.binding, posterior.passes)]


def _candidates(
    posterior: Posterior, count: int, random: np.random.Generator, deadline: float
) -> tuple[np.ndarray, np.ndarray]:
    """Positions, and their log importance weights. Density alone would favour the neck of a funnel."""
    size = max(min(_affordable(_BY_WORK, posterior.cost), _affordable(_BY_SIZE, posterior.dimension)), 2 * count)
    positions, weights = np.empty((0, posterior.dimension)), np.empty(0)
    for attempt in range(_ROUNDS):
        # Where nothing fits, the data lie far from both the priors and the origin, so the search widens.
        radius = _RADIUS * 2**attempt
        box = random.uniform(-radius, radius, (size // 4, posterior.dimension))
        drawn, log_prior = _from_priors(posterior, size - len(box), radius, random)
        candidates = np.concatenate([drawn, box])
        values = _log_density(posterior, candidates, deadline)
        with np.errstate(invalid="ignore"):
            found = values - np.concatenate([log_prior, np.full(len(box), -posterior.dimension * math.log(2 * radius))])
        usable = np.isfinite(found)
        positions, weights = np.concatenate([positions, candidates[usable]]), np.concatenate([weights, found[usable]])
        if len(positions) >= count or (len(positions) and time.monotonic() > deadline):
            return positions, weights
        if attempt == 0:
            first = candidates[np.isfinite(candidates).all(1)][:16]
    found = feasible_positions(posterior, first, deadline)
    values = _log_density(posterior, found, deadline)
    usable = np.isfinite(values)
    # They have no weights, and rank below the candidates that have.
    positions = np.concatenate([positions, found[usable]])
    weights = np.concatenate([weights, values[usable] - values[usable].max(initial=0) + weights.min(initial=0)])
    if not len(positions):
        failure = "No starting point found within `max_seconds`" if time.monotonic() > deadline else "No starting point"
        raise explain_zero_density(posterior, first, f"{failure} has a finite density")
    return positions, weights


def _affordable(budgets: tuple[tuple[int, float], ...], each: float) -> int:
    return int(max(min(most, total / max(each, 1)) for most, total in budgets))


def _log_density(posterior: Posterior, positions: np.ndarray, deadline: float) -> np.ndarray:
    """It is −∞ at a position that cannot be a start, and at those left when time runs out, once one can."""
    found, step = np.full(len(positions), -math.inf), int(WORK_PER_CALL / posterior.cost) + 1
    [rows] = np.isfinite(positions).all(1).nonzero()
    for first in range(0, len(rows), step):
        part = rows[first : first + step]
        values, gradients = posterior.evaluate(positions[part])
        found[part] = np.where(np.isfinite(values) & np.isfinite(gradients).all(1), values, -math.inf)
        if time.monotonic() > deadline and np.isfinite(found).any():
            break
    return found


def _from_priors(
    posterior: Posterior, count: int, radius: float, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Positions drawn from the priors, and their log density. A latent with no simple prior is drawn from the box.

    Where a pass has whitened latents together, the coordinates that replace theirs are standard normal.
    """
    binding, target = posterior.binding, posterior.target
    evaluator, sites = binding.evaluator, {site.name for site in binding.model.sites}
    boxed = posterior.inputs(random.uniform(-radius, radius, (count, posterior.dimension)))
    own, log_density = binding.target(posterior.passes[: len(UNCONSTRAINED)]).coordinates, np.zeros(count)
    whitened = [free for free in boxed if free not in own]
    for free in whitened:
        noise = random.standard_normal((count, ir.count(free.axes)))
        boxed[free] = torch.as_tensor(noise, device=binding.device).reshape(boxed[free].shape)
        log_density -= (noise * noise / 2 + LOG_ROOT_TWO_PI).sum(1)
    drawn: list[Site] = []
    with torch.no_grad(), seeded(int(random.integers(2**63)), binding.device):
        variables = binding.params() | as_variables(boxed)
        for site, free, value, inverse in zip(binding.model.latents, boxed, target.values, target.inverse, strict=True):
            if free in whitened or not value.node.free <= variables.keys():
                continue
            is_ready = sites & (site.reads | (inverse.node.free - {site.name})) <= variables.keys()
            if site.kind == "latent" and site.distribution.family.proper and is_ready:
                with suppress(InferenceError):
                    variables[site.name] = draw(evaluator, site, site.distribution, variables, count)
                    boxed[free] = evaluator.array(inverse, variables)
                    variables[free.node.attr] = to_sorted(boxed[free], free.axes)
                    drawn.append(site)
            if site.name not in variables:
                variables[site.name] = to_sorted(evaluator.array(value, variables), value.axes)
        passes = (step for step in posterior.passes if step is not drop_jacobians)
        prior = binding.target((*passes, OnlyPriors(tuple(site.name for site in drawn)), simplify)).log_density
        log_prior = evaluator.array(Array(prior, ()), variables).expand(count).numpy(force=True)
    pairs = zip(binding.model.latents, boxed, strict=True)
    in_box = sum(ir.count(free.axes) for site, free in pairs if site not in drawn and free not in whitened)
    positions = np.hstack([np.empty((count, 0)), *(x.reshape(count, -1).numpy(force=True) for x in boxed.values())])
    return positions, log_density + log_prior - in_box * math.log(2 * radius)
