"""Short chains from scattered starts show where the mass is, and whether a fit may have missed a mode.

The share of starts that found a mode which no other start found estimates the chance that the next start finds a new
one (Good, 1953). The search is over only when that is small.
"""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from quivers.inference import modes
from quivers.inference.automatic import coordinates
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.nuts import Chains, NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.relabel import Relabelling, symmetries
from quivers.inference.sampling import Workers, joined
from quivers.inference.starts import scattered_starts

_NON_CENTRED_PILOTS, _WARMUP, _DRAWS, _DEPTH = 4, 150, 50, 8
# The search widens by this factor, unless this many starts have reached the best mode.
WIDER, _OFTEN = 4, 6
# Work of fewer operations than this is done where it might help.
_CHEAP = 2e10
UNFINISHED = "The search for other modes was interrupted."
_MOST_STARTS, _STARTS_FOR_EACH_LONE_MODE = 1400, 25
# So many draws stand for a fit, and so many chains start among them. A chain elsewhere gets this many more runs.
_KNOWN_DRAWS, _ANCHORS, _ROUNDS = 1000, 2, 3
# About the gradients of a first search.
_SEARCH_GRADIENTS = 10_000


def in_one_copy(used: Coordinates, chains: Chains) -> tuple[Chains, list[str]]:
    """The chains, relabelled if their posterior is symmetric, and the notes that say so."""
    if not symmetries(used.posterior.binding) or not chains.positions.size:
        return chains, []
    rows = used.to_plain(np.concatenate(chains.positions))
    if not (relabelling := Relabelling(Posterior.of(used.posterior.binding, used.posterior.backend), rows)):
        return chains, []
    positions = used.from_plain(relabelling(rows)).reshape(chains.positions.shape)
    return replace(chains, positions=positions), relabelling.notes


@dataclass(frozen=True)
class ChainModes:
    """Chains in the coordinates `used`, and the modes among them that matter."""

    used: Coordinates
    chains: Chains
    kept: list[modes.Mode]

    @staticmethod
    def of(used: Coordinates, chains: Chains) -> ChainModes:
        chains = in_one_copy(used, chains)[0]
        return ChainModes(used, chains, modes.that_matter(modes.find_modes(chains, used.posterior), chains))

    @property
    def good(self) -> list[int]:
        return [chain for mode in self.kept for chain in mode.chains]

    def starts(self, count: int) -> np.ndarray:
        """In the program's own coordinates, taking the modes in turn."""
        return self.used.to_plain(modes.spread_over(self.kept, self.chains, count))


@dataclass(frozen=True)
class PilotRun:
    """Short chains from new starts, in the coordinates `used`."""

    used: Coordinates
    chains: Chains


class Multistart:
    """The pilot chains of one fit. It also gives out the fit's seeds, and keeps its count of gradients."""

    def __init__(self, plain: Posterior, workers: Workers, seed: int) -> None:
        self.plain, self.workers, self.random = plain, workers, np.random.default_rng(seed)
        self.count = 16 if plain.cost < 2e6 and plain.backend == "native" else 8
        self.has_hierarchies = coordinates.can_adapt(plain)
        self.num_gradients = self.num_starts = 0
        self.pilot_runs: list[PilotRun] = []

    def is_cheap(self, gradients: float) -> bool:
        return self.plain.backend == "native" and gradients * (self.plain.cost + 100 * self.plain.dimension) < _CHEAP

    def are_cheap(self, count: int) -> bool:
        """Whether so many more starts are."""
        return self.is_cheap(count * sum(pilot.chains.num_gradients for pilot in self.pilot_runs) / self.num_starts)

    def explore(self, kernel: NUTSKernel) -> ChainModes:
        starts, used = self._scattered(self.count), Coordinates(self.plain)
        if self.has_hierarchies:
            # A centred chain can be caught in a funnel's neck, where a non-centred one is at worst slow.
            used = coordinates.initial(self.plain)
            pilots = ChainModes.of(used, self.short_chains(used, kernel, starts[:_NON_CENTRED_PILOTS]))
            starts[-_NON_CENTRED_PILOTS:] = used.to_plain(pilots.chains.positions[:, -1])
            used = self.best_coordinates(pilots)
        found = ChainModes.of(used, self._pilot_run(used, kernel, starts))
        # Where few starts reach the best mode, a better one may have been reached by none.
        for count in (WIDER * self.count, WIDER**2 * self.count):
            if len(found.kept[0].chains) < _OFTEN and self.is_cheap(WIDER * found.chains.num_gradients):
                found = self.widened(found, kernel, count)
        return found

    def widened(self, found: ChainModes, kernel: NUTSKernel, count: int) -> ChainModes:
        known = self.short_chains(found.used, kernel, found.used.to_plain(found.chains.positions[found.good, -1]))
        return ChainModes.of(found.used, joined([known, self.search(found.used, kernel, count)]))

    def search(self, used: Coordinates, kernel: NUTSKernel, count: int) -> Chains:
        return self._pilot_run(used, kernel, self._scattered(count))

    def best_coordinates(self, found: ChainModes) -> Coordinates:
        if not self.has_hierarchies:
            return found.used
        return self.coordinates_near(found.used.to_plain(np.concatenate(found.chains.positions[found.good, ::5])))

    def coordinates_near(self, plain_positions: np.ndarray) -> Coordinates:
        if not self.has_hierarchies or len(plain_positions) == 1:
            return Coordinates(self.plain)
        return coordinates.adapted(self.plain, plain_positions, self.next_seed())

    def short_chains(self, used: Coordinates, kernel: NUTSKernel, plain_starts: np.ndarray) -> Chains:
        kernel, starts = replace(kernel, max_tree_depth=_DEPTH), used.from_plain(plain_starts)
        chains = self.workers.sample(used.posterior, kernel, starts, _WARMUP, _DRAWS, self.next_seed())
        self.num_gradients += chains.num_gradients
        if chains.interrupted:
            raise KeyboardInterrupt
        return chains

    def _pilot_run(self, used: Coordinates, kernel: NUTSKernel, starts: np.ndarray) -> Chains:
        self.pilot_runs.append(PilotRun(used, self.short_chains(used, kernel, starts)))
        return self.pilot_runs[-1].chains

    def _scattered(self, count: int) -> np.ndarray:
        self.num_starts += count
        return scattered_starts(self.plain, count, self.next_seed())

    def next_seed(self) -> int:
        return int(self.random.integers(2**62))


@dataclass(frozen=True)
class ModeCount:
    """`found` has the fit's own mode and those beside it. `lone` counts the modes that only one start found."""

    starts: int
    lone: int = 0
    found: ChainModes | None = None
    # Whether another mode may matter, and whether the fit's own is negligible beside it.
    has_rival: bool = False
    is_outdone: bool = False
    # A latent along which the peaks are more than the search could visit.
    endless: str = ""

    @property
    def is_open(self) -> bool:
        return self.lone > max(1, self.starts // _STARTS_FOR_EACH_LONE_MODE)

    def warnings(self, rivals_matter: bool) -> list[str]:
        found = []
        if self.is_open:
            found.append(
                f"The search was still finding new modes after {self.starts:,} starts: {self.lone} were reached only "
                "once, so the best may have been missed. Narrow the priors to the mode that you mean."
            )
        elif self.endless:
            found.append(
                f"The density has more peaks along `{self.endless}` than the search could visit, so the best may have "
                "been missed. Narrow its prior to the mode that you mean."
            )
        if self.is_outdone or (self.has_rival and rivals_matter):
            size = "nearly all the mass" if self.is_outdone else "much of the mass"
            found.append(
                f"A search from {self.starts:,} starts found another mode, which may hold {size}. With NUTS and time "
                "enough, `quivers.fit` samples each mode and weighs them."
            )
        return found


def thinned(positions: np.ndarray) -> np.ndarray:
    """Enough rows, from the positions of some chains, to show how far they reach."""
    return np.concatenate(positions[:, :: -(-positions.shape[0] * positions.shape[1] // _KNOWN_DRAWS)])


def count_modes(
    multistart: Multistart, known: np.ndarray, peaks: modes.Peaks, kernel: NUTSKernel, deadline: float = math.inf
) -> ModeCount:
    """Compare the pilot chains with a fit's draws, given as plain positions, and search on while new modes turn up."""
    counter = _ModeCounter(multistart, known, kernel)
    counted = counter.count()
    while time.monotonic() < deadline and not counted.has_rival:
        is_first = multistart.num_starts == multistart.count
        more = (WIDER - 1) * multistart.num_starts + multistart.count
        # Where peaks are many, a few starts that agree may only share the widest basin.
        is_wanted = counted.is_open or (is_first and peaks.rivals >= modes.MANY_PEAKS)
        # One wider search is worth any cost where the other choice is to fail the fit.
        is_affordable = (is_first and counted.is_open) or multistart.are_cheap(more)
        if not (is_wanted and is_affordable) or multistart.num_starts + more > _MOST_STARTS:
            break
        multistart.search(counter.used, kernel, more)
        counted = counter.count()
    return replace(counted, endless=peaks.latent if peaks.are_endless else "")


def other_modes(
    posterior: Posterior, known: np.ndarray, seed: int, workers: Workers, kind: Literal["chains", "guide", "point"]
) -> list[str]:
    """Warnings for a fit that made no search of its own. It gets one if its density shows a second peak.

    Chains cross ripples, but an optimiser does not. A point claims only to be in the best mode.
    """
    peaks, rivals_matter = modes.scan(posterior, known, seed), kind != "point"
    if not (peaks.rivals if kind == "chains" else peaks.latent):
        return []
    multistart = Multistart(Posterior.of(posterior.binding, posterior.backend), workers, seed)
    if not multistart.is_cheap(_SEARCH_GRADIENTS):
        return ModeCount(0, endless=peaks.latent if peaks.rivals >= modes.MANY_PEAKS else "").warnings(rivals_matter)
    multistart.search(multistart.coordinates_near(known), NUTSKernel(), multistart.count)
    return count_modes(multistart, known, peaks, NUTSKernel()).warnings(rivals_matter)


class _ModeCounter:
    """Follows each pilot chain that ended away from the draws, until it joins them or stays put."""

    def __init__(self, multistart: Multistart, known: np.ndarray, kernel: NUTSKernel) -> None:
        self.multistart, self.known, self.kernel = multistart, known, kernel
        self.used: Coordinates = multistart.pilot_runs[0].used
        self._relabelling = Relabelling(multistart.plain, known)
        known = self._relabelling(known)
        low, high = known.min(0), known.max(0)
        self._low, self._high = low - (high - low) / 4, high + (high - low) / 4
        self._counted = 0
        self._anchors: Chains | None = None
        self._stationary: list[Chains] = []

    def count(self) -> ModeCount:
        for pilot in self.multistart.pilot_runs[self._counted :]:
            self._follow(pilot.used, pilot.chains)
        self._counted, counted = len(self.multistart.pilot_runs), ModeCount(self.multistart.num_starts)
        if not self._stationary:
            return counted
        if self._anchors is None:
            starts = self.known[np.linspace(0, len(self.known) - 1, _ANCHORS).astype(int)]
            self._anchors = self.multistart.short_chains(self.used, self.kernel, starts)
        chains = in_one_copy(self.used, joined([self._anchors, *self._stationary]))[0]
        found = modes.find_modes(chains, self.used.posterior)
        kept = modes.that_matter(found, chains)
        others = [mode for mode in found if min(mode.chains) >= _ANCHORS]
        return replace(
            counted,
            lone=sum(len(mode.chains) == 1 for mode in others),
            found=ChainModes(self.used, chains, kept),
            has_rival=any(mode in others for mode in kept),
            is_outdone=all(mode in others for mode in kept),
        )

    def _follow(self, used: Coordinates, chains: Chains) -> None:
        away = self._away(used, chains)
        for _ in range(_ROUNDS):
            if not away.any():
                return
            before, starts = chains.only(away), used.to_plain(chains.positions[away, -1])
            used, chains = self.used, self.multistart.short_chains(self.used, self.kernel, starts)
            away, stayed = self._away(used, chains), _have_stayed(before, chains)
            if (away & stayed).any():
                self._stationary.append(chains.only(away & stayed))
            away &= ~stayed

    def _away(self, used: Coordinates, chains: Chains) -> np.ndarray:
        some = chains.positions[:, ::10]
        rows = self._relabelling(used.to_plain(np.concatenate(some)))
        middles = np.median(rows.reshape(*some.shape[:2], -1), 1)
        return ((middles < self._low) | (middles > self._high)).any(1)


def _have_stayed(before: Chains, after: Chains) -> np.ndarray:
    """Which chains move, but climb no further. One that is stuck or still on its way has found no mode."""
    gain = after.log_density.mean(1) - before.log_density.mean(1)
    moves = (np.ptp(after.positions, axis=1) > 0).all(1) & (after.diverging.mean(1) < 0.5)
    return moves & (np.abs(gain) < 2 + 2 * math.sqrt(after.positions.shape[2] / 2))
