"""Whether Markov chains can be trusted, and if not, why, in plain words."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from quivers.backends.cores import in_threads, usable_cores
from quivers.inference import diagnostics
from quivers.inference.improper import Improper, improper
from quivers.inference.journal import remembered
from quivers.inference.nuts import Chains, NUTSKernel
from quivers.inference.posterior import Posterior, coordinate_owners, leading_coordinates
from quivers.model.passes import UNCONSTRAINED
from quivers.model.target import Passes
from quivers.morphism import Binding
from quivers.results.diagnostics import screened_mixing
from quivers.results.draws import Draws
from quivers.results.ranges import narrow_ranges, uncrossed_cuts

MAX_R_HAT, MIN_ESS_PER_CHAIN, MIN_BFMI = 1.01, 100, 0.3
_FEWEST_DRAWS = 10
# Divergences are always reported. Above this share of the draws, a run does not count as converged.
_MOST_DIVERGENT = 1e-3
# A coordinate that keeps within so many neighbouring floats has not moved.
_FROZEN_FLOATS = 8
# The mean acceptance from this outermost share of the draws must reach the first figure, or the second if draws
# diverge even at a raised target. Necks of funnels that chains had missed gave 0 to 0.25, and sound fits over 0.3.
_EDGE, _FEWEST_AT_EDGE, _LEAST_ACCEPTANCE, _RAISED_TARGET = 0.005, 20, (0.25, 0.5), 0.9
# Edges are examined along so many coordinates.
_MOST_FOLLOWED = 64
# An edge is first bounded from a subset of this many times its size.
_EDGE_SUBSET = 16
# Draws of this size, or its inverse, are held back only by the range of floats.
_ASTRONOMICAL = 1e100
# Solves are tried at about so many draws, each moved this many times as far from the centre.
_MOST_STRETCHED, _STRETCH = 100, 1.5


class Worst(NamedTuple):
    """A diagnostic, at the element for which it is worst."""

    value: float
    element: str = ""


_NO_R_HAT, _NO_ESS = Worst(1.0), Worst(math.inf)


@dataclass(frozen=True)
class Findings:
    """`frozen`, `runaway` and `sticky` name a latent, if there is one. `ranges` are warnings of ends that bind.

    Where R-hat or an ESS passes with room to spare, its value may be that of thinned draws.
    """

    shape: tuple[int, int]
    diverged: int
    cut_short: int
    frozen: str = ""
    runaway: str = ""
    sticky: str = ""
    # Why the runaway does, where that is known.
    improper: Improper | None = None
    r_hat: Worst = _NO_R_HAT
    bulk_ess: Worst = _NO_ESS
    tail_ess: Worst = _NO_ESS
    bfmi: float = math.inf
    ranges: tuple[str, ...] = ()
    # Of differential equations. The posterior `is_cut_off` if they fail where the chains would go.
    failed_solves: int = 0
    is_cut_off: bool = False

    @property
    def ess(self) -> float:
        return 0.0 if self.frozen else min(self.bulk_ess.value, self.tail_ess.value)

    @property
    def wanted_ess(self) -> int:
        return MIN_ESS_PER_CHAIN * self.shape[0]

    @property
    def is_slow(self) -> bool:
        return self.cut_short > math.prod(self.shape) / 10

    @property
    def has_mixed(self) -> bool:
        return self.shape[1] >= _FEWEST_DRAWS and self.r_hat.value < MAX_R_HAT and self.ess >= self.wanted_ess

    @property
    def has_explored(self) -> bool:
        """Whether the sampler has done its part. The program may still be at fault."""
        is_smooth = not self.sticky and self.diverged <= _MOST_DIVERGENT * math.prod(self.shape)
        return self.has_mixed and self.bfmi >= MIN_BFMI and is_smooth

    @property
    def converged(self) -> bool:
        return self.has_explored and not self.runaway and not self.ranges and not self.is_cut_off

    def notes(self) -> list[str]:
        return [failed_solves_note(self.failed_solves)] if self.failed_solves and not self.is_cut_off else []

    def warnings(self, remedy: str) -> list[str]:
        """Causes come before their symptoms. `remedy` says what to do about divergences."""
        count, found = math.prod(self.shape), list(self.ranges)
        if self.is_cut_off:
            found.append(
                f"{failed_solves_note(self.failed_solves)} Some lie next to the draws, so the posterior may be cut "
                "off. Raise `max_steps` or `atol`, or use priors that keep the solution finite."
            )
        if self.improper:  # No setting of the sampler would help, so its symptoms are left out.
            return [*found, self.improper.warning]
        if self.runaway:
            found.append(
                f"The draws of `{self.runaway}` run off towards infinity or an end of its range, so the posterior may "
                "be improper. Give it a prior that holds it."
            )
        if self.frozen:
            found.append(
                f"`{self.frozen}` never moved in one of the chains, so the draws say nothing about the posterior. If "
                "it is far smaller than its prior allows, or known to all 16 digits, change its units or its origin."
            )
        if self.diverged:
            consequence = "so the sampler may have missed part of the posterior"
            found.append(f"{self.diverged} of {count} draws diverged, {consequence}. {remedy}")
        if self.sticky and not self.frozen:
            consequence = "so the posterior may go on past it, as into the neck of a funnel"
            found.append(f"The chains stick at the edge of the draws of `{self.sticky}`, {consequence}. {remedy}")
        if self.bfmi < MIN_BFMI:
            found.append(
                f"The energy diagnostic E-BFMI is {self.bfmi:.2f}, and should be above {MIN_BFMI}, so the chains may "
                "have missed a tail or the neck of a funnel. Write a hierarchy as `mu + tau * z`, or narrow its prior."
            )
        if self.is_slow:
            found.append(
                f"{self.cut_short} of {count} draws reached `max_tree_depth`, so the chains move slowly. Raise it."
            )
        if count and self.shape[1] < _FEWEST_DRAWS:
            found.append("There are too few draws to tell whether the chains have converged.")
        if self.r_hat.value >= MAX_R_HAT:
            found.append(
                f"The chains have not converged: R-hat is {self.r_hat.value:.3f} for `{self.r_hat.element}`, and "
                f"should be below {MAX_R_HAT}. Run them for longer. If that does not help, the posterior may have "
                "several modes."
            )
        for part, (ess, element) in (("The draws", self.bulk_ess), ("In its tails, the draws", self.tail_ess)):
            if ess < self.wanted_ess:
                found.append(
                    f"{part} of `{element}` are worth only {math.floor(ess)} independent ones, "
                    f"and reliable estimates need {self.wanted_ess}. Take more draws."
                )
        return found


def failed_solves_note(count: int) -> str:
    return f"{count:,} solve{'s' * (count > 1)} of `ode` failed, each giving a density of zero."


@remembered
def examine(
    draws: Draws,
    chains: Chains,
    kernel: NUTSKernel,
    posterior: Posterior | None = None,
    num_threads: int | None = None,
) -> Findings:
    """Every diagnostic, of every latent. Given the `posterior` that the chains sampled, it follows their tails too."""
    counts = int(chains.diverging.sum()), int((chains.tree_depth >= kernel.max_tree_depth).sum())
    findings = Findings(draws.shape, *counts)
    if posterior and (failures := posterior.failed_solves + posterior.failed_solves_elsewhere):
        # After warm-up, a trajectory that meets a failure diverges.
        is_cut_off = bool(findings.diverged) and _fails_nearby(chains, posterior)
        findings = replace(findings, failed_solves=failures, is_cut_off=is_cut_off)
    if not draws.count or draws.shape[1] < _FEWEST_DRAWS:
        return findings
    findings = replace(findings, ranges=(*narrow_ranges(draws), *uncrossed_cuts(draws)))
    if not chains.positions.shape[2]:
        return findings
    names = list(draws.latents)
    screen = functools.partial(screened_mixing, most_r_hat=MAX_R_HAT, least_ess=findings.wanted_ess)
    figures = np.hstack(list(in_threads(screen, draws.blocks(names), num_threads or usable_cores())))
    r_hat, bulk, tail, _, size = figures
    ends = np.cumsum([values[0].numel() for values in draws.latents.values()])
    draws.diagnosed = dict(zip(names, np.hsplit(figures[:4], ends[:-1]), strict=True))

    def worst(values: np.ndarray, sign: float) -> Worst:
        """An element that is constant, like the diagonal of a correlation matrix, has no diagnostics."""
        at = int(np.where(np.isnan(values), -np.inf, sign * values).argmax())
        return Worst(float(values[at]), _element(draws, at)) if not np.isnan(values[at]) else Worst(-sign * math.inf)

    passes = posterior.passes if posterior else UNCONSTRAINED
    owners = coordinate_owners(draws.binding, passes)
    # A few draws show most coordinates to move.
    is_frozen = _are_frozen(chains.positions[:, :: draws.shape[1] // _FEWEST_DRAWS])
    is_frozen[is_frozen] = _are_frozen(chains.positions[:, :, is_frozen])
    findings = replace(
        findings,
        frozen=names[owners[is_frozen.argmax()]] if is_frozen.any() else "",
        sticky=_sticky_edge(chains, draws.binding, passes, kernel),
        r_hat=worst(r_hat, 1),
        bulk_ess=worst(bulk, -1),
        tail_ess=worst(tail, -1),
        bfmi=float(np.fmin.reduce(diagnostics.e_bfmi(chains.energy), initial=math.inf)),
    )
    if posterior and (found := improper(posterior, chains.positions)):
        return replace(findings, runaway=found.latent, improper=found)
    is_extreme = (size > _ASTRONOMICAL) | ((size > 0) & (size < 1 / _ASTRONOMICAL))
    has_overflowed = ~np.isfinite(size) | (is_extreme & bool(findings.diverged))
    if has_overflowed.any():
        return replace(findings, runaway=_element(draws, int(has_overflowed.argmax())))
    return findings


def _are_frozen(positions: np.ndarray) -> np.ndarray:
    """For each coordinate, whether it is in some chain."""
    low, high = positions.min(1), positions.max(1)
    return (high - low <= _FROZEN_FLOATS * np.spacing(np.abs(high))).any(0)


def _element(draws: Draws, at: int) -> str:
    sizes = np.array([values[0].numel() for values in draws.latents.values()])
    number = int(np.searchsorted(sizes.cumsum(), at, "right"))
    within = at - int(sizes[:number].sum())
    return draws.element_names(list(draws.latents)[number], within + 1)[within]


def _sticky_edge(chains: Chains, binding: Binding, passes: Passes, kernel: NUTSKernel) -> str:
    """A latent whose outermost draws the sampler can hardly leave. By reversibility, it can hardly get past them."""
    leading, names = leading_coordinates(binding, _MOST_FOLLOWED, passes)
    origins = chains.positions[:, :-1].transpose(2, 0, 1)[leading].reshape(len(leading), -1)
    acceptance = chains.acceptance[:, 1:].ravel()
    count = min(max(int(_EDGE * len(acceptance)), _FEWEST_AT_EDGE), len(acceptance))
    least = np.array([min(_at_edge(side * each, acceptance, count) for side in (1, -1)) for each in origins])
    is_stubborn = bool(chains.diverging.any()) and kernel.target_accept >= _RAISED_TARGET
    return names[least.argmin()] if least.min() < _LEAST_ACCEPTANCE[is_stubborn] else ""


def _at_edge(values: np.ndarray, acceptance: np.ndarray, count: int) -> float:
    """The mean acceptance from so many of the lowest values. Those of a subset bound them, which spares sorting all."""
    some = values[:: max(len(values) // (_EDGE_SUBSET * count), 1)]
    [near] = (~(values > np.partition(some, count - 1)[count - 1])).nonzero()
    return acceptance[near[np.argpartition(values[near], count - 1)[:count]]].mean()


def _fails_nearby(chains: Chains, posterior: Posterior) -> bool:
    """Whether a solve fails a little beyond the draws: the outermost, those that diverged, and some of the rest."""
    positions, before = chains.positions.reshape(-1, posterior.dimension), posterior.failed_solves
    leading = positions[:, leading_coordinates(posterior.binding, _MOST_FOLLOWED, posterior.passes)[0]]
    diverged = np.flatnonzero(chains.diverging)[:_MOST_STRETCHED]
    spread = np.arange(0, len(positions), len(positions) // _MOST_STRETCHED + 1)
    chosen, centre = np.concatenate([leading.argmin(0), leading.argmax(0), diverged, spread]), positions.mean(0)
    posterior.evaluate(centre + _STRETCH * (positions[chosen] - centre))
    return posterior.failed_solves > before
