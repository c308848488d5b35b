"""Choose the coordinates to sample in: at first from the program and its data, and then from a few draws as well.

Latents that are Gaussian given the rest are integrated out, or whitened, where that is worth its cost. Other
hierarchical sites move between centred and non-centred, level by level. Draws change only data, unless they show
that another form would be better, so that adapting seldom compiles anything.
"""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.inference.automatic.pseudo_observations import one_observation, values_at
from quivers.inference.automatic.whitening import (
    Change,
    can_whiten,
    first_whitening,
    levels_of,
    mapped,
    num_observed,
    stop_seeking_at,
    unwhitened_sites,
    whitening,
)
from quivers.inference.posterior import Posterior, coordinate_owners
from quivers.ir import Array, graph
from quivers.model.gaussian.levels import Hierarchy, Reparameterize
from quivers.model.passes import UNCONSTRAINED
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables, split

_PROBES = 32
# The searches for an improper direction and for symmetries take about so many gradients.
_CHECKS = 2000
# Newton's step takes at most so many differences of this size. Along a ridge, even so small a gradient hides nats.
_DIFFERENCE, _MOST_CONJUGATE, _SOLVED = 1e-5, 200, 1e-7


@dataclass(frozen=True)
class Coordinates:
    """A posterior to sample, and what to tell the user about it. "Plain" positions are in the program's own.

    Where latents are integrated out, its positions are shorter than plain ones.
    """

    posterior: Posterior
    description: str = ""
    has_fuller_form: bool = False
    whitened: tuple[str, ...] = ()

    def from_plain(self, positions: np.ndarray) -> np.ndarray:
        binding, passes = self.posterior.binding, self.posterior.passes
        for end in range(len(UNCONSTRAINED), len(passes)):
            before, after = binding.target(passes[:end]), binding.target(passes[: end + 1])
            positions = mapped(binding, after.from_previous, before.coordinates, positions)
        return positions

    def to_plain(self, positions: np.ndarray, seed: int = 0) -> np.ndarray:
        """The `seed` decides the draws of what is integrated out."""
        binding, passes, random = self.posterior.binding, self.posterior.passes, np.random.default_rng(seed)
        for end in range(len(passes), len(UNCONSTRAINED), -1):
            target = binding.target(passes[:end])
            noise = [random.standard_normal((len(positions), ir.count(array.axes))) for array in target.noise]
            inputs = *target.coordinates, *target.noise
            positions = mapped(binding, target.to_previous, inputs, np.hstack([positions, *noise]))
        return positions

    def make_plain(self, positions: np.ndarray) -> None:
        """As `to_plain`, in place. Nothing may be integrated out."""
        binding, passes, rows = self.posterior.binding, self.posterior.passes, torch.from_numpy(positions)
        for end in range(len(passes), len(UNCONSTRAINED), -1) if len(rows) else ():
            target, start = binding.target(passes[:end]), 0
            parts = split(rows, [array.axes for array in target.coordinates])
            inputs = dict(zip(target.coordinates, parts, strict=True)) | binding.param_values()
            for chunk in binding.chunks(target.to_previous, inputs, len(rows)):
                count = len(chunk[0])
                rows[start : start + count] = torch.cat([part.reshape(count, -1) for part in chunk], 1)
                start += count


def _in(change: Change, plain: Posterior) -> Coordinates:
    posterior = plain
    if change.passes:
        binding, passes = change.applied(plain.binding)
        posterior = Posterior.of(binding, plain.backend, passes=passes)
    return Coordinates(posterior, ", ".join(change.descriptions), change.has_fuller_form, change.sites)


def probed(plain: Posterior, used: Coordinates) -> Posterior:
    """The plain posterior for a few checks, which do not repay optimising its code unless it is sampled too."""
    return plain if used.posterior is plain else plain.for_calls(_CHECKS)


def can_adapt(plain: Posterior) -> bool:
    """Whether any draws could lead to other coordinates than the program's own."""
    return bool(plain.dimension and (levels_of(plain.binding) or can_whiten(plain)))


def can_recode(plain: Posterior, used: Coordinates) -> bool:
    """Whether plain positions can take the place of these. Failed solves are judged where they were counted."""
    posterior = used.posterior
    if posterior is plain or posterior.dimension < plain.dimension or posterior.backend != "native":
        return False
    return all(node.op != "ode" for node in graph.walk([plain.target.log_density], lambda node: node.free))


def has_levels(plain: Posterior, used: Coordinates) -> bool:
    return bool(levels_of(plain.binding, used.whitened))


def unwhitened(plain: Posterior, used: Coordinates) -> np.ndarray:
    """Which of the coordinates are those of many Gaussian latents, whose correlations are left to the metric."""
    names, posterior = unwhitened_sites(plain, used.whitened), used.posterior
    is_chosen = np.array([site.name in names for site in plain.binding.model.latents])
    return is_chosen[coordinate_owners(posterior.binding, posterior.passes)]


def initial(plain: Posterior, deadline: float = math.inf) -> Coordinates:
    """For before there are any draws. A centred chain can be caught in a funnel's neck, so no site is left centred."""
    stop_seeking_at(plain, deadline)
    if not can_adapt(plain):
        return Coordinates(plain)
    random = np.random.default_rng(0)
    whitened, positions = first_whitening(plain, random, deadline)
    return _by_levels(whitened, plain, positions, random) if time.monotonic() < deadline else Coordinates(plain)


def off_the_ridge(plain: Posterior, used: Coordinates, starts: np.ndarray) -> np.ndarray:
    """An optimiser can stop where an intercept is far out and a set of group effects makes up for it.

    Among many latents that are not whitened, a chain would take thousands of draws to come back, and so the place
    would pass for a mode.
    """
    if not (among := unwhitened(plain, used)).any():
        return starts
    posterior = used.posterior
    moved = _newton_step(posterior, starts, among * (1 + coordinate_owners(posterior.binding, posterior.passes)))
    before, after = (posterior.evaluate(np.nan_to_num(each))[0] for each in (starts, moved))
    return np.where((np.isfinite(moved).all(1) & (after > before))[:, None], moved, starts)


@np.errstate(all="ignore")
def _newton_step(posterior: Posterior, starts: np.ndarray, sites: np.ndarray) -> np.ndarray:
    """From each row, in the coordinates whose number in `sites` is not 0. Conjugate gradients need no factor."""
    gradients = posterior.evaluate(starts)[1]

    def curved(directions: np.ndarray) -> np.ndarray:
        steps = _DIFFERENCE / np.maximum(abs(directions).max(1, keepdims=True), np.finfo(float).tiny)
        return (sites > 0) * (gradients - posterior.evaluate(starts + steps * directions)[1]) / steps

    # A site's own block of the Hessian is diagonal if it holds group effects. Otherwise its mean diagonal serves.
    signs, variances = np.random.default_rng(0).choice([-1.0, 1.0], (2, *starts.shape)), np.zeros_like(starts)
    for is_own in sites == np.unique(sites[sites > 0])[:, None]:
        first, second = ((each * curved(each * is_own))[:, is_own] for each in signs)
        is_diagonal = np.isclose(first, second, 0.01, 0) & (first > 0)
        variances[:, is_own] = 1 / np.where(is_diagonal, first, abs(first + second).mean(1, keepdims=True) / 2)
    moved, residuals = starts.copy(), (sites > 0) * gradients
    directions, before = np.zeros_like(starts), np.ones(len(starts))
    is_live = np.isfinite(variances + residuals).all(1)
    for _ in range(_MOST_CONJUGATE):
        size = np.vecdot(residuals, variances * residuals)
        if not (is_live := is_live & (size > _SOLVED)).any():
            break
        directions = np.where(is_live[:, None], variances * residuals + (size / before)[:, None] * directions, 0.0)
        curvatures = np.vecdot(directions, images := curved(directions))
        is_live &= curvatures > 0
        lengths, before = np.where(is_live, size / curvatures, 0.0)[:, None], size
        moved, residuals = moved + lengths * directions, residuals - lengths * images
    return moved


def non_centred(plain: Posterior) -> Coordinates:
    """With nothing whitened. They keep their digits however small a scale is."""
    return _by_levels(Change(), plain, None, np.random.default_rng(0))


def adapted(
    plain: Posterior, plain_positions: np.ndarray, seed: int, at_any_cost: bool = False, are_guesses: bool = False
) -> Coordinates:
    """From two or more rough draws. With `at_any_cost`, Gaussian latents take their full form.

    Draws around an optimiser's path `are_guesses`: they may be far off, and do not show how widely the scales range.
    """
    random = np.random.default_rng(seed)
    positions = plain_positions[random.permutation(len(plain_positions))[:_PROBES]]
    return _by_levels(whitening(plain, positions, random, not are_guesses, at_any_cost), plain, positions, random)


def _by_levels(
    whitened: Change, plain: Posterior, positions: np.ndarray | None, random: np.random.Generator
) -> Coordinates:
    """The lowest level comes first, since what it says of the level above depends on its own coordinates.

    A site that the positions say nothing of is non-centred.
    """
    binding, levels = plain.binding, levels_of(plain.binding, whitened.sites)
    change, descriptions = _with_levels(whitened, levels, binding), []
    for each in reversed(levels):
        degree = "non-centred"
        if positions is not None and np.ptp(values_at(plain, [each.coordinate], positions)[0], axis=0).any():
            probe = _in(_with_settings(change, each, binding, is_kept=True), plain)
            precision, centre = _of_level(each, plain, probe, positions, random)
            degree = _degree(each, plain, positions, precision)
            if degree != "non-centred" or not _outnumbers_data(each, binding):
                change = _with_settings(change, each, binding, precision, centre)
        descriptions.append(f"`{each.site.name}` {degree}")
    return _in(replace(change, descriptions=(*whitened.descriptions, *reversed(descriptions))), plain)


def _outnumbers_data(each: Hierarchy, binding: Binding) -> bool:
    """Then its elements share their observations, and one for each would count those many times over."""
    return not binding.model.scores and 0 < num_observed(binding) < ir.count(each.coordinate.axes)


def _with_levels(change: Change, levels: Sequence[Hierarchy], binding: Binding) -> Change:
    """Each of them non-centred."""
    for each in levels:
        change = _with_settings(change, each, binding)
    step = Reparameterize(tuple(each.site.name for each in levels))
    return replace(change, passes=(*change.passes, step)) if levels else change


def _with_settings(
    change: Change,
    each: Hierarchy,
    binding: Binding,
    precision: np.ndarray | float = 0.0,
    centre: np.ndarray | float = 0.0,
    is_kept: bool = False,
) -> Change:
    settings = np.empty(ir.shape(each.settings.axes))
    settings[0], settings[1], settings[2] = precision, centre, 1.0 if is_kept else -1.0
    values = to_sorted(torch.tensor(settings, device=binding.device)[None], each.settings.axes)
    return replace(change, constants={**change.constants, each.settings.node.attr: values})


def _of_level(
    each: Hierarchy, plain: Posterior, probe: Coordinates, positions: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """One observation for all but the site's prior. In `probe`, the site keeps its own coordinate."""
    axes, coordinates = each.coordinate.axes, probe.posterior.coordinates
    unit = each.scale if each.is_noise else ir.const(1.0)
    units, values = values_at(plain, [Array(unit, axes), Array(each.value, axes)], positions)
    start = sum(ir.count(free.axes) for free in coordinates[: coordinates.index(each.coordinate)])
    own, middle = slice(start, start + ir.count(axes)), probe.from_plain(positions)
    prior = sum((term.total for term in plain.target.terms if term.site == each.site.name), ir.const(0.0))

    def gradient(draws: slice, step: np.ndarray) -> np.ndarray:
        moved, others = middle[draws].copy(), plain.inputs(positions[draws]) | plain.binding.param_values()
        moved[:, own] += step
        with torch.inference_mode(False), torch.enable_grad():
            rows = torch.tensor(moved[:, own], device=plain.binding.device, requires_grad=True)
            inputs = others | {each.coordinate: rows.reshape(len(rows), *ir.shape(axes))}
            [density] = plain.binding.evaluator.run([prior], as_variables(inputs))
            [of_prior] = torch.autograd.grad(density.sum(), rows)
        return probe.posterior.evaluate(moved)[1][:, own] - of_prior.numpy(force=True)

    precision, centre = one_observation(gradient, values, units, middle[:, own].std(0), random)
    return precision.reshape(ir.shape(axes)), centre.reshape(ir.shape(axes))


def _degree(each: Hierarchy, plain: Posterior, positions: np.ndarray, precision: np.ndarray) -> str:
    variance = ir.total(each.scale * each.scale, each.event[1:])
    [variances] = values_at(plain, [Array(variance, each.coordinate.axes)], positions)
    share = np.mean(1 - 1 / (1 + precision.ravel() * variances))
    return "non-centred" if share < 0.25 else "centred" if share > 0.75 else "partly centred"
