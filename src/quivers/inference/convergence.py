"""Whether Markov chains can be trusted, and if not, why, in plain words."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quivers.inference import diagnostics
from quivers.inference.draws import Draws
from quivers.inference.nuts import Chains, NUTSKernel

MAX_R_HAT, MIN_ESS_PER_CHAIN = 1.01, 100
_FEWEST_DRAWS = 10
# Divergences are always reported. Above this share of the draws, a run does not count as converged.
_MOST_DIVERGENT = 1e-3


@dataclass(frozen=True)
class Findings:
    """The worst R-hat and ESS among the latents that a quick estimate does not clear, and where they are."""

    shape: tuple[int, int]
    diverged: int
    cut_short: int
    is_frozen: bool = False
    r_hat: float = 1.0
    r_hat_at: str = ""
    ess: float = math.inf
    ess_at: str = ""

    @property
    def wanted_ess(self) -> int:
        return MIN_ESS_PER_CHAIN * self.shape[0]

    @property
    def is_slow(self) -> bool:
        return self.cut_short > math.prod(self.shape) / 10

    @property
    def has_mixed(self) -> bool:
        is_judged = self.shape[1] >= _FEWEST_DRAWS and not self.is_frozen
        return is_judged and self.r_hat < MAX_R_HAT and self.ess >= self.wanted_ess

    @property
    def converged(self) -> bool:
        return self.has_mixed and self.diverged <= _MOST_DIVERGENT * math.prod(self.shape)

    def warnings(self, remedy: str) -> list[str]:
        """`remedy` says what to do about divergences."""
        count, found = math.prod(self.shape), []
        if self.diverged:
            problem = "so the sampler may have missed part of the posterior"
            found.append(f"{self.diverged} of {count} draws diverged, {problem}. {remedy}")
        if self.is_slow:
            found.append(
                f"{self.cut_short} of {count} draws reached `max_tree_depth`, so the chains move slowly. Raise it."
            )
        if count and self.shape[1] < _FEWEST_DRAWS:
            found.append("There are too few draws to tell whether the chains have converged.")
        if self.is_frozen:
            found.append("A chain never moved from its start, so its draws say nothing about the posterior.")
        if self.r_hat >= MAX_R_HAT:
            found.append(
                f"The chains have not converged: R-hat is {self.r_hat:.3f} for `{self.r_hat_at}`, and should be below "
                f"{MAX_R_HAT}. Run them for longer. If that does not help, the posterior may have several modes."
            )
        if self.ess < self.wanted_ess:
            found.append(
                f"The draws of `{self.ess_at}` are worth only {self.ess:.0f} independent ones, "
                f"and reliable estimates need {self.wanted_ess}. Take more draws."
            )
        return found


def examine(draws: Draws, chains: Chains, kernel: NUTSKernel) -> Findings:
    counts = draws.shape, int(chains.diverging.sum()), int((chains.tree_depth >= kernel.max_tree_depth).sum())
    names = list(draws.latents)
    if not names or not draws.count or draws.shape[1] < _FEWEST_DRAWS:
        return Findings(*counts)
    if (chains.positions[:, 0] == chains.positions[:, -1]).all(1).any() and chains.positions.shape[2]:
        return Findings(*counts, is_frozen=True)
    r_hat, ess = np.hstack([_doubts(block) for block in draws.blocks(names)])
    if np.isnan(ess).all():
        return Findings(*counts)
    elements = [element for name in names for element in draws.element_names(name)]
    highest, fewest = np.nan_to_num(r_hat).argmax(), np.nanargmin(ess)
    return Findings(*counts, False, float(r_hat[highest]), elements[highest], float(ess[fewest]), elements[fewest])


def _doubts(columns: np.ndarray) -> np.ndarray:
    """R-hat and ESS. They are NaN if a quick estimate clears the element, or if it is constant."""
    doubtful = diagnostics.doubtful(columns, MAX_R_HAT, MIN_ESS_PER_CHAIN * len(columns))
    found = np.full((2, columns.shape[2]), np.nan)
    found[:, doubtful] = diagnostics.r_hat_and_ess(columns[:, :, doubtful])
    return found
