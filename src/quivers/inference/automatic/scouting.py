"""Short chains from scattered starts show where the mass is, and what the data say of each hierarchy."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from quivers.inference.automatic import coordinates, modes
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.nuts import Chains, NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers, joined
from quivers.inference.starts import scattered_starts

_PILOTS, _WARMUP, _DRAWS, _DEPTH = 4, 150, 50, 8
# The search widens by this factor, unless this many starts have reached the best mode.
WIDER, _OFTEN = 4, 6
# Work of fewer operations than this is done where it might help.
_CHEAP = 2e10


@dataclass(frozen=True)
class Terrain:
    """Chains in the coordinates `used`, and the modes among them that matter."""

    used: Coordinates
    chains: Chains
    kept: list[modes.Mode]

    @staticmethod
    def of(used: Coordinates, chains: Chains) -> Terrain:
        return Terrain(used, chains, modes.that_matter(modes.find_modes(chains, used.posterior), chains))

    @property
    def good(self) -> list[int]:
        return [chain for mode in self.kept for chain in mode.chains]

    def starts(self, count: int) -> np.ndarray:
        """In the program's own coordinates, taking the modes in turn."""
        return self.used.to_plain(modes.spread_over(self.kept, self.chains, count))


@dataclass(frozen=True)
class Visit:
    """Short chains from new starts, in the coordinates `used`."""

    used: Coordinates
    chains: Chains


class Scouts:
    """All the chains of one fit run through here, so that they share its seeds and its count of gradients."""

    def __init__(self, plain: Posterior, workers: Workers, seed: int) -> None:
        self.plain, self.workers, self.random = plain, workers, np.random.default_rng(seed)
        self.count = 16 if plain.cost < 2e6 and plain.backend == "native" else 8
        self.has_hierarchies = bool(plain.dimension and coordinates.hierarchies_of(plain.binding))
        self.num_gradients = self.num_starts = 0
        self.visits: list[Visit] = []

    def sample(
        self, used: Coordinates, kernel: NUTSKernel, plain_starts: np.ndarray, num_warmup: int, num_samples: int
    ) -> Chains:
        starts = used.from_plain(plain_starts)
        chains = self.workers.sample(used.posterior, kernel, starts, num_warmup, num_samples, self._next_seed())
        self.num_gradients += chains.num_gradients
        return chains

    def is_cheap(self, gradients: float) -> bool:
        return self.plain.backend == "native" and gradients * (self.plain.cost + 100 * self.plain.dimension) < _CHEAP

    def are_cheap(self, count: int) -> bool:
        """Whether so many more starts are."""
        return self.is_cheap(count * sum(visit.chains.num_gradients for visit in self.visits) / self.num_starts)

    def explore(self, kernel: NUTSKernel) -> Terrain:
        starts, used = self._scattered(self.count), Coordinates(self.plain)
        if self.has_hierarchies:
            # A centred chain can be caught in a funnel's neck, where a non-centred one is at worst slow.
            used = coordinates.non_centred(self.plain)
            pilots = Terrain.of(used, self.short_chains(used, kernel, starts[:_PILOTS]))
            starts[-_PILOTS:] = used.to_plain(pilots.chains.positions[:, -1])
            used = self.best_coordinates(pilots)
        found = Terrain.of(used, self._visit(used, kernel, starts))
        # Where few starts reach the best mode, a better one may have been reached by none.
        for count in (WIDER * self.count, WIDER**2 * self.count):
            if len(found.kept[0].chains) < _OFTEN and self.is_cheap(WIDER * found.chains.num_gradients):
                found = self.widened(found, kernel, count)
        return found

    def widened(self, found: Terrain, kernel: NUTSKernel, count: int) -> Terrain:
        known = self.short_chains(found.used, kernel, found.used.to_plain(found.chains.positions[found.good, -1]))
        return Terrain.of(found.used, joined([known, self.search(found.used, kernel, count)]))

    def search(self, used: Coordinates, kernel: NUTSKernel, count: int) -> Chains:
        return self._visit(used, kernel, self._scattered(count))

    def best_coordinates(self, found: Terrain) -> Coordinates:
        if not self.has_hierarchies:
            return found.used
        return self.coordinates_near(found.used.to_plain(np.concatenate(found.chains.positions[found.good, ::5])))

    def coordinates_near(self, plain_positions: np.ndarray) -> Coordinates:
        if not self.has_hierarchies or len(plain_positions) == 1:
            return Coordinates(self.plain)
        return coordinates.adapted(self.plain, plain_positions, self._next_seed())

    def short_chains(self, used: Coordinates, kernel: NUTSKernel, plain_starts: np.ndarray) -> Chains:
        chains = self.sample(used, replace(kernel, max_tree_depth=_DEPTH), plain_starts, _WARMUP, _DRAWS)
        if chains.interrupted:
            raise KeyboardInterrupt
        return chains

    def _visit(self, used: Coordinates, kernel: NUTSKernel, starts: np.ndarray) -> Chains:
        self.visits.append(Visit(used, self.short_chains(used, kernel, starts)))
        return self.visits[-1].chains

    def _scattered(self, count: int) -> np.ndarray:
        self.num_starts += count
        return scattered_starts(self.plain, count, self._next_seed())

    def _next_seed(self) -> int:
        return int(self.random.integers(2**62))
