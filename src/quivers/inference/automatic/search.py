"""Run NUTS, see what is wrong, repair it, and run again."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from quivers.inference import modes
from quivers.inference.automatic import coordinates
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.automatic.multistart import (
    UNFINISHED,
    WIDER,
    ChainModes,
    ModeCount,
    Multistart,
    count_modes,
    in_one_copy,
    thinned,
)
from quivers.inference.convergence import MIN_BFMI
from quivers.inference.nuts import DEFAULT_WARMUP, NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Interrupted, Sample, Workers
from quivers.results.result import Result

# The first run takes the larger number of draws if they are cheap.
_FIRST_DRAWS = (1000, 2500)
MOST_DRAWS, _MOST_VALUES = 50_000, 2.5e8
_ACCEPTANCE = (0.8, 0.9, 0.95, 0.99, 0.999)
_MOST_CHAINS, _MANY_DIVERGENT = 48, 0.005
_DEEPEST, _LONG_WARMUP, _MOST_RUNS = 12, 1000, 16
# A latent that is still frozen or running off after so many runs is beyond repair.
_MOST_FUTILE = 5
_REMEDY = "Look for a scale that can reach 0, a step in the density, or a prior that is far too wide."


@dataclass(frozen=True)
class RunSettings:
    coordinates: Coordinates
    kernel: NUTSKernel
    num_warmup: int
    num_samples: int


@dataclass(frozen=True)
class Attempt:
    settings: RunSettings
    sample: Sample
    seconds: float
    notes: tuple[str, ...] = ()

    @property
    def divergent_share(self) -> float:
        return self.sample.findings.diverged / self.sample.draws.count

    @property
    def is_clean(self) -> bool:
        return self.sample.findings.has_explored and not self.sample.findings.diverged

    @property
    def merit(self) -> tuple[bool, int, float]:
        """Larger is better. Short of convergence, a few divergences are easier to repair than slow mixing."""
        findings = self.sample.findings
        ess = min(findings.ess, 2.0 * findings.wanted_ess)
        is_good = findings.has_explored
        return is_good, -findings.diverged * is_good, ess / (1.0 + 100 * self.divergent_share)


class Search:
    """Only `max_seconds` depends on the clock: a fit that ends within it is decided by the seed."""

    def __init__(
        self,
        plain: Posterior,
        workers: Workers,
        num_chains: int,
        seed: int,
        max_seconds: float,
        began: float | None = None,
    ) -> None:
        self.plain, self.num_chains, self.seed = plain, num_chains, seed
        self.max_seconds, self.deadline = max_seconds, (began or time.monotonic()) + max_seconds
        self.multistart = Multistart(plain, workers, seed)
        self.notes: list[str] = []
        self.warnings: list[str] = []
        # The draws shared out among several modes, and the warning that says so.
        self.several_modes: tuple[Attempt, str] | None = None
        self.runs = self.searched = 0
        self.is_weighed = False
        # The latest run that has draws.
        self.finished: Attempt | None = None
        self.has_alternatives = self.multistart.has_hierarchies

    def run(self, kernel: NUTSKernel, num_warmup: int | None, num_samples: int | None) -> Result:
        settings, starts = self._first_settings(kernel, DEFAULT_WARMUP if num_warmup is None else num_warmup)
        latest = self._repeated(replace(settings, num_samples=num_samples or settings.num_samples), starts)
        counted = self._count_modes(latest)
        if counted.has_rival and counted.found:
            # Short chains weigh modes only roughly, so sample them all. If that leaves one, the rest are negligible.
            is_weighed = self.is_weighed and not counted.is_outdone
            if not is_weighed and self._can_afford(latest.seconds):
                latest, is_weighed = self._repeated(latest.settings, counted.found.starts(self.num_chains)), True
                counted = self._count_modes(latest)
            counted = replace(counted, has_rival=counted.has_rival and not is_weighed)
        if self.multistart.num_starts > self.searched:
            self.notes.append(f"Looked for other modes, from {self.multistart.num_starts:,} starts in all.")
        if self.several_modes:
            return self._result(self.several_modes[0], [self.several_modes[1]])
        return self._result(latest, counted.warnings(rivals_matter=True))

    def _repeated(self, settings: RunSettings, starts: np.ndarray) -> Attempt:
        """The last run decides. To choose the best would favour one that by luck never met the trouble."""
        latest = self._attempt(settings, starts)
        while not latest.is_clean and self.runs < _MOST_RUNS:
            if (repaired := self._repair(latest)) is None:
                break
            latest = repaired
        return latest

    def _count_modes(self, latest: Attempt) -> ModeCount:
        """Only a fit that would otherwise pass needs one."""
        if self.several_modes or not (latest.sample.findings.converged and self.plain.dimension):
            return ModeCount(self.multistart.num_starts)
        known = latest.settings.coordinates.to_plain(thinned(latest.sample.chains.positions))
        try:
            peaks = modes.scan(self.plain, known, self.seed)
            return count_modes(self.multistart, known, peaks, latest.settings.kernel, self.deadline)
        except KeyboardInterrupt:
            raise Interrupted(self._result(latest, [UNFINISHED])) from None

    def _first_settings(self, kernel: NUTSKernel, num_warmup: int) -> tuple[RunSettings, np.ndarray]:
        if not self.plain.dimension:
            return RunSettings(Coordinates(self.plain), kernel, num_warmup, _FIRST_DRAWS[1]), np.empty(
                (self.num_chains, 0)
            )
        found = self.multistart.explore(kernel)
        count = self.searched = self.multistart.num_starts
        dropped = f", and left out {count - len(found.good)} that found only negligible mass" * (
            len(found.good) < count
        )
        self.notes.append(f"Searched from {count} starts{dropped}.")
        is_cheap = self.multistart.is_cheap(
            found.chains.num_steps[found.good].mean() * self.num_chains * _FIRST_DRAWS[1]
        )
        draws = min(_FIRST_DRAWS[int(is_cheap)], self._most_draws)
        return RunSettings(self.multistart.best_coordinates(found), kernel, num_warmup, draws), found.starts(
            self.num_chains
        )

    @property
    def _most_draws(self) -> int:
        return max(min(MOST_DRAWS, int(_MOST_VALUES / self.num_chains / max(self.plain.dimension, 1))), 250)

    def _attempt(self, settings: RunSettings, plain_starts: np.ndarray) -> Attempt:
        began, used = time.monotonic(), settings.coordinates
        workers, starts = self.multistart.workers, used.from_plain(plain_starts)
        lengths = settings.num_warmup, settings.num_samples
        chains = workers.sample(used.posterior, settings.kernel, starts, *lengths, self.multistart.next_seed())
        chains, notes = in_one_copy(used, chains)
        sample = Sample.of(used.posterior, settings.kernel, chains, self.seed, workers, self.plain.binding)
        attempt = Attempt(settings, sample, time.monotonic() - began, tuple(notes))
        self.runs += 1
        self.multistart.num_gradients += sample.chains.num_gradients
        if sample.chains.interrupted:
            raise Interrupted(self._result(attempt if sample.draws.count else self.finished or attempt))
        self.finished = attempt
        return attempt

    def _repair(self, latest: Attempt) -> Attempt | None:
        """The next run, or None if nothing more can be done."""
        findings, settings = latest.sample.findings, latest.settings
        if findings.improper or ((findings.frozen or findings.runaway) and self.runs >= _MOST_FUTILE):
            return None
        found = ChainModes.of(settings.coordinates, latest.sample.chains)
        if len(found.kept) > 1 and not findings.has_mixed and modes.have_mixed(found.kept, latest.sample.chains):
            return self._across_modes(latest, found)
        starts = found.starts(self.num_chains)
        # Coordinates are compared only once a smaller step has had its chance.
        accept, is_stuck = settings.kernel.target_accept, findings.ess < findings.wanted_ess / 2
        is_grave = accept >= 0.99 or (is_stuck and (accept >= 0.95 or latest.divergent_share <= _MANY_DIVERGENT))
        is_grave |= findings.has_mixed and findings.bfmi < MIN_BFMI  # Neither a smaller step nor more draws raise it.
        if self.has_alternatives and is_grave and not findings.has_explored:
            return self._in_other_coordinates(latest, starts) if self._can_afford(2 * latest.seconds) else None
        repaired = settings if len(found.good) < self.num_chains and self.runs < 4 else self._repaired(latest)
        if repaired is None:
            return None
        growth = (repaired.num_warmup + repaired.num_samples) / (settings.num_warmup + settings.num_samples)
        slowing = 1 if repaired.kernel == settings.kernel else 2
        return self._attempt(repaired, starts) if self._can_afford(growth * slowing * latest.seconds) else None

    def _across_modes(self, latest: Attempt, found: ChainModes) -> Attempt | None:
        """Weigh the modes. If only one then matters, sample it. Otherwise share the draws out, and stop."""
        from quivers.inference.automatic import mode_masses  # slow to import, and few fits need it

        if self._can_afford(2 * WIDER * latest.seconds):
            latest, found = self._in_every_mode(latest, found)
        settings, chains, random = latest.settings, latest.sample.chains, self.multistart.random
        kept = modes.that_matter(mode_masses.weighed(found, self.plain, random), chains)
        if len(kept) == 1:
            self.is_weighed = True
            starts = replace(found, kept=kept).starts(self.num_chains)
            return self._attempt(settings, starts) if self._can_afford(latest.seconds) else None
        shared = mode_masses.shared_out(kept, chains, self.num_chains, random)
        posterior, workers = settings.coordinates.posterior, self.multistart.workers
        sample = Sample.of(posterior, settings.kernel, shared, self.seed, workers, self.plain.binding)
        self.several_modes = replace(latest, sample=sample), mode_masses.describe(kept, latest.sample.draws)
        return None

    def _in_every_mode(self, latest: Attempt, known: ChainModes) -> tuple[Attempt, ChainModes]:
        """Where there are two modes there are often more, so search more widely, and run chains in all of them."""
        settings, more = latest.settings, WIDER * self.multistart.count
        found = self.multistart.widened(known, settings.kernel, more)
        self.notes.append(f"Found several modes, and searched from {more} more starts.")
        self.searched += more
        most_chains = self.num_chains * self._most_draws // settings.num_samples
        count = max(min(2 * max(self.num_chains, len(found.kept)), _MOST_CHAINS, most_chains), self.num_chains)
        if latest.sample.findings.diverged:
            settings = replace(
                settings, kernel=replace(settings.kernel, target_accept=max(settings.kernel.target_accept, 0.95))
            )
        wider = self._attempt(settings, found.starts(count))
        found = ChainModes.of(settings.coordinates, wider.sample.chains)
        return (wider, found) if modes.have_mixed(found.kept, wider.sample.chains) else (latest, known)

    def _in_other_coordinates(self, latest: Attempt, starts: np.ndarray) -> Attempt:
        self.has_alternatives = False
        best = latest
        for each in (Coordinates(self.plain), coordinates.initial(self.plain)):
            attempt = self._attempt(replace(latest.settings, coordinates=each), starts)
            best = attempt if attempt.merit > best.merit else best
            if attempt.sample.findings.has_explored:
                break
        return best

    def _repaired(self, latest: Attempt) -> RunSettings | None:
        findings, settings = latest.sample.findings, latest.settings
        kernel = replace(settings.kernel, max_tree_depth=_DEEPEST) if findings.is_slow else settings.kernel
        higher = [each for each in _ACCEPTANCE if each > kernel.target_accept]
        if (findings.diverged or findings.frozen or findings.sticky) and higher:
            kernel = replace(kernel, target_accept=higher[min(latest.divergent_share > 0.002, len(higher) - 1)])
        if findings.has_mixed:
            return None if kernel == settings.kernel else replace(settings, kernel=kernel)
        if latest.divergent_share > _MANY_DIVERGENT and higher and settings.num_samples >= _FIRST_DRAWS[0]:
            return replace(settings, kernel=kernel)  # So many divergences are themselves why the chains stick.
        # R-hat − 1 falls in proportion to the number of draws.
        wanted = 1.5 * max(findings.wanted_ess / max(findings.ess, 1.0), 100 * (findings.r_hat.value - 1))
        is_hopeless = (
            settings.num_samples >= min(10_000, self._most_draws)
            and wanted * settings.num_samples > 3 * self._most_draws
        )
        if kernel == settings.kernel and (is_hopeless or settings.num_samples >= self._most_draws):
            self.warnings.append(f"`fit` gave up: {self._most_draws:,} draws in each chain are not enough.")
            return None
        draws = max(math.ceil(settings.num_samples * min(max(wanted, 2.0), 4.0) / 100) * 100, _FIRST_DRAWS[0])
        draws = settings.num_samples if is_hopeless else max(min(draws, self._most_draws), settings.num_samples)
        return RunSettings(settings.coordinates, kernel, max(settings.num_warmup, _LONG_WARMUP), draws)

    def _can_afford(self, seconds: float) -> bool:
        if time.monotonic() + seconds < self.deadline:
            return True
        assert self.finished is not None
        message = f"`fit` stopped, as another run would take it past its {self.max_seconds:g} seconds."
        (self.notes if self.finished.sample.findings.has_explored else self.warnings).append(message)
        return False

    def _result(self, attempt: Attempt, of_modes: Sequence[str] = ()) -> Result:
        settings, (chains, draws), notes = attempt.settings, attempt.sample.draws.shape, [*self.notes, *attempt.notes]
        if settings.coordinates.description:
            notes.append(f"Sampled {settings.coordinates.description}.")
        runs = f", after {self.runs} runs" * (self.runs > 1)
        notes.append(
            f"Took {chains} chains of {draws:,} draws after {settings.num_warmup:,} of "
            f"warm-up, with a target acceptance of {settings.kernel.target_accept:g}{runs}."
        )
        gradients = self.multistart.num_gradients
        return attempt.sample.result(_REMEDY, of_modes, self.warnings, notes=tuple(notes), num_gradients=gradients)
