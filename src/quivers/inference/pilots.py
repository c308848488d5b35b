"""What chains show of modes: whether they sit apart, roughly what mass each has found, and what a fit's draws cover.

Pilots are short chains that are run for this alone.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quivers.inference import diagnostics
from quivers.inference.nuts import NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.inference.scans import VALLEY
from quivers.inference.spikes import NO_SPIKES, Spikes
from quivers.util import cached_property

# From rows of positions to one canonical copy of each, under the posterior's symmetries.
Relabel = Callable[[np.ndarray], np.ndarray]

# Modes are negligible if together they hold less than this share of the mass.
NEGLIGIBLE = 0.005
# Two chains are apart if, in some coordinate, their means differ by this many times the sum of their deviations.
APART = 1.5
_KERNEL, _WARMUP, _DRAWS = NUTSKernel(max_tree_depth=8), 150, 100
# A chain with a larger split R-hat than this is still on its way. Among all its coordinates, chance gives more.
_SETTLED_R_HAT, _DRIFTING_R_HAT = 1.2, 1.5
# So many draws stand for a fit, and so many of those show its density.
_KNOWN_DRAWS, _KNOWN_HEIGHTS = 1000, 100


@dataclass(frozen=True)
class Modes:
    """Some positions in each mode that may matter, the largest first."""

    positions: tuple[np.ndarray, ...]
    # Whether the draws that were checked lie in none of them.
    is_outdone: bool = False

    @property
    def are_several(self) -> bool:
        return len(self.positions) > 1

    def starts(self, count: int, mode: int = 0) -> np.ndarray:
        rows = self.positions[mode]
        return rows[np.arange(count) % len(rows) if len(rows) <= count else np.arange(count) * len(rows) // count]


@dataclass(frozen=True, eq=False)
class Pilot:
    """Its masses are up to a constant, and assume a normal shape.

    Unseen correlations make `log_mass` too large, and `log_core` too small.
    """

    positions: np.ndarray
    log_density: np.ndarray
    log_mass: float
    log_core: float
    moves: bool
    num_gradients: int
    spikes: Spikes = NO_SPIKES

    @property
    def is_drifting(self) -> bool:
        """Then its spread is the way that it has come, and no mode's width."""
        return bool((diagnostics.r_hat(self.positions[None]) > _DRIFTING_R_HAT).any())


class Coverage:
    """Where a fit's draws have been: a box a little wider than they are, up to the highest density among them."""

    def __init__(self, posterior: Posterior, known: np.ndarray, spikes: Spikes = NO_SPIKES) -> None:
        self._spikes, self._spike_shares = spikes, spikes.hold(known).mean(0)
        self.posterior, self._some = posterior, np.ascontiguousarray(known[:: len(known) // _KNOWN_HEIGHTS + 1])
        low, high = known.min(0), known.max(0)
        self._low, self._high = low - (high - low) / 4, high + (high - low) / 4

    @cached_property
    def _heights(self) -> np.ndarray:
        return np.fmax(self.posterior.evaluate(self._some)[0], -math.inf)

    def outlying(self) -> np.ndarray:
        """A draw to scan through. At the centre an amplitude may be 0, and hide all that it multiplies."""
        return self._some[np.where(np.isfinite(self._heights), self._heights, math.inf).argmin()]

    def spans(self, position: np.ndarray, coordinates: np.ndarray | slice = slice(None)) -> bool:
        return bool(((position >= self._low) & (position <= self._high))[coordinates].all())

    def reaches(self, coordinate: int, values: np.ndarray) -> np.ndarray:
        return (values >= self._low[coordinate]) & (values <= self._high[coordinate])

    def covers(self, position: np.ndarray, typical_height: float) -> bool:
        """A spike within the box is not covered unless some draw is as high as the spike's own would be."""
        shares = np.where(self._spikes.hold(position), self._spike_shares, 1 - self._spike_shares)
        is_visited = self.spans(position) and bool((shares > NEGLIGIBLE).all())
        return is_visited and typical_height <= self._heights.max() + VALLEY

    def covers_pilot(self, pilot: Pilot) -> bool:
        return self.covers(np.median(pilot.positions, 0), float(np.median(pilot.log_density)))


def gradient_work(posterior: Posterior) -> float:
    """Rough operations for each gradient of a search, with the work around it. Torch's is never cheap."""
    return posterior.cost + 100 * posterior.dimension + (3000 if posterior.backend == "native" else 1e7)


def thinned(positions: np.ndarray) -> np.ndarray:
    """Enough rows, from the positions of some chains, to show how far they reach."""
    return np.concatenate(positions[:, :: -(-positions.shape[0] * positions.shape[1] // _KNOWN_DRAWS)])


def run_pilot(
    posterior: Posterior, start: np.ndarray, seed: int, workers: Workers, deadline: float, relabel: Relabel | None
) -> Pilot | None:
    """It adapts by itself, as no other chain need be in its mode. It is None if the deadline cuts it short."""
    with replace(workers, progress=False).start(posterior, _KERNEL, start[None], seed, _WARMUP, None, deadline) as run:
        chain = run.draw(_DRAWS)
    if chain.interrupted:
        raise KeyboardInterrupt
    if chain.timed_out:
        return None
    positions = relabel(chain.positions[0]) if relabel else chain.positions[0]
    heights, gradients = posterior.evaluate(positions)
    with np.errstate(all="ignore"):
        spread = positions.std(0)
        # Both are the mean log density plus an entropy: of a fitted normal, and of each coordinate given the others.
        log_mass = heights.mean() + np.log(spread).sum()
        if _DRAWS > 10 * posterior.dimension > 10 and np.isfinite(log_mass):
            log_mass += 0.5 * np.linalg.slogdet(np.corrcoef(positions.T))[1]
        log_core = heights.mean() + np.log(np.minimum(spread, (gradients**2).mean(0) ** -0.5)).sum()
    moves = bool(np.isfinite(log_mass + log_core) and chain.diverging.mean() < 0.5)
    return Pilot(positions, heights, log_mass, log_core, moves, chain.num_gradients + _DRAWS)


def grouped(pilots: Sequence[Pilot]) -> list[list[Pilot]]:
    """By mode, the largest first. The log density tells a spike from the slab that surrounds it."""
    if not pilots:
        return []
    ranked = sorted(pilots, key=lambda pilot: -pilot.log_mass)
    values = np.stack(
        [np.c_[pilot.positions, pilot.log_density, pilot.spikes.hold(pilot.positions)] for pilot in ranked]
    )
    groups = _groups(values.mean(1), values.std(1))
    found = [[ranked[member] for member in group] for group in groups]
    return sorted(found, key=lambda group: -np.median([pilot.log_mass for pilot in group]))


def groups_that_matter(pilots: Sequence[Pilot]) -> list[list[Pilot]]:
    """Each without the pilots that stayed in a lesser mode beside it, where a chain that started would stay too."""
    groups = _that_matter(grouped(pilots))
    return [[pilot for [pilot] in _that_matter([[each] for each in group])] for group in groups]


def _that_matter(groups: list[list[Pilot]]) -> list[list[Pilot]]:
    """By either estimate of their masses, beyond its noise."""
    masses = np.array([np.median([(each.log_mass, each.log_core) for each in group], 0) for group in groups])
    # Gradients settle sooner than positions do, so the second is the less noisy.
    noise = math.sqrt(groups[0][0].positions.shape[1] / _DRAWS)
    is_kept = is_needed(masses[:, 0], 10 * noise) | is_needed(masses[:, 1], 5 * noise)
    return [group for group, keep in zip(groups, is_kept, strict=True) if keep]


def is_needed(log_masses: np.ndarray, errors: np.ndarray | float, share: float = NEGLIGIBLE) -> np.ndarray:
    """All but the smallest, which together hold less than this share even if each is larger by its error."""
    order = np.argsort(log_masses + errors)
    below = np.logaddexp.accumulate((log_masses + errors)[order])
    needed = np.empty(len(order), bool)
    needed[order] = below >= np.logaddexp.reduce(log_masses) + math.log(share)
    return needed


def are_apart(positions: np.ndarray) -> bool:
    """Whether these chains, by chain and draw, have settled in separate modes, and are not on one slow walk."""
    means, spreads = positions.mean(1), positions.std(1)
    groups = _groups(means, spreads)
    if len(groups) < 2:
        return False
    one, other = groups[0][0], groups[1][0]
    with np.errstate(all="ignore"):
        widest = np.nanargmax(np.abs(means[one] - means[other]) / (spreads[one] + spreads[other]))
    # A chain that does not move has no R-hat. It may be in a mode that is too narrow for the others' step.
    return not (diagnostics.r_hat(positions[:, :, widest].T[None]) > _SETTLED_R_HAT).any()


def _groups(means: np.ndarray, spreads: np.ndarray) -> list[list[int]]:
    """Each chain joins the first group from whose first chain it is not apart."""
    groups: list[list[int]] = []
    for chain in range(len(means)):
        firsts = [group[0] for group in groups]
        is_near = (np.abs(means[firsts] - means[chain]) <= APART * (spreads[firsts] + spreads[chain])).all(1)
        if is_near.any():
            groups[is_near.argmax()].append(chain)
        else:
            groups.append([chain])
    return groups
