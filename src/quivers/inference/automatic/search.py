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
from quivers.inference.automatic.multistart import UNFINISHED, WIDER, Census, Scouts, Terrain, take_census, thinned
from quivers.inference.convergence import MIN_BFMI, Findings, examine
from quivers.inference.mcmc import Interrupted
from quivers.inference.modes import scan
from quivers.inference.nuts import DEFAULT_WARMUP, Chains, NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.results.draws import Draws, Run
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
class Plan:
    coordinates: Coordinates
    kernel: NUTSKernel
    num_warmup: int
    num_samples: int


@dataclass(frozen=True)
class Attempt:
    plan: Plan
    chains: Chains
    draws: Draws
    findings: Findings
    seconds: float

    @property
    def divergent_share(self) -> float:
        return self.findings.diverged / self.draws.count

    @property
    def merit(self) -> tuple[bool, int, float]:
        """Larger is better. Short of convergence, a few divergences are easier to repair than slow mixing."""
        findings = self.findings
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
        self.scouts = Scouts(plain, workers, seed)
        self.notes: list[str] = []
        self.warnings: list[str] = []
        # The draws shared out among several modes, and the warning that says so.
        self.several_modes: tuple[Attempt, str] | None = None
        self.runs = self.searched = 0
        self.is_weighed = False
        # The latest run that has draws.
        self.finished: Attempt | None = None
        self.has_alternatives = self.scouts.has_hierarchies

    def run(self, kernel: NUTSKernel, num_warmup: int | None, num_samples: int | None) -> Result:
        plan, starts = self._first_plan(kernel, DEFAULT_WARMUP if num_warmup is None else num_warmup)
        latest = self._repeated(replace(plan, num_samples=num_samples or plan.num_samples), starts)
        census = self._census(latest)
        if census.has_rival and census.terrain:
            # Short chains weigh modes only roughly, so sample them all. If that leaves one, the rest are negligible.
            is_weighed = self.is_weighed and not census.is_outdone
            if not is_weighed and self._can_afford(latest.seconds):
                latest, is_weighed = self._repeated(latest.plan, census.terrain.starts(self.num_chains)), True
                census = self._census(latest)
            census = replace(census, has_rival=census.has_rival and not is_weighed)
        if self.scouts.num_starts > self.searched:
            self.notes.append(f"Looked for other modes, from {self.scouts.num_starts:,} starts in all.")
        if self.several_modes:
            return self._result(self.several_modes[0], [self.several_modes[1]])
        return self._result(latest, census.warnings(rivals_matter=True))

    def _repeated(self, plan: Plan, starts: np.ndarray) -> Attempt:
        """The last run decides. To choose the best would favour one that by luck never met the trouble."""
        latest = self._attempt(plan, starts)
        while not (latest.findings.has_explored and not latest.findings.diverged) and self.runs < _MOST_RUNS:
            if (repaired := self._repair(latest)) is None:
                break
            latest = repaired
        return latest

    def _census(self, latest: Attempt) -> Census:
        """Only a fit that would otherwise pass needs one."""
        if self.several_modes or not (latest.findings.converged and self.plain.dimension):
            return Census(self.scouts.num_starts)
        known = latest.plan.coordinates.to_plain(thinned(latest.chains.positions))
        try:
            peaks = scan(self.plain, known, self.seed)
            return take_census(self.scouts, known, peaks, latest.plan.kernel, self.deadline)
        except KeyboardInterrupt:
            raise Interrupted(self._result(latest, [UNFINISHED])) from None

    def _first_plan(self, kernel: NUTSKernel, num_warmup: int) -> tuple[Plan, np.ndarray]:
        if not self.plain.dimension:
            return Plan(Coordinates(self.plain), kernel, num_warmup, _FIRST_DRAWS[1]), np.empty((self.num_chains, 0))
        found = self.scouts.explore(kernel)
        count = self.searched = self.scouts.num_starts
        dropped = f", and left out {count - len(found.good)} that found only negligible mass" * (
            len(found.good) < count
        )
        self.notes.append(f"Searched from {count} starts{dropped}.")
        is_cheap = self.scouts.is_cheap(found.chains.num_steps[found.good].mean() * self.num_chains * _FIRST_DRAWS[1])
        draws = min(_FIRST_DRAWS[int(is_cheap)], self._most_draws)
        return Plan(self.scouts.best_coordinates(found), kernel, num_warmup, draws), found.starts(self.num_chains)

    @property
    def _most_draws(self) -> int:
        return max(min(MOST_DRAWS, int(_MOST_VALUES / self.num_chains / max(self.plain.dimension, 1))), 250)

    def _attempt(self, plan: Plan, plain_starts: np.ndarray) -> Attempt:
        began = time.monotonic()
        chains = self.scouts.sample(plan.coordinates, plan.kernel, plain_starts, plan.num_warmup, plan.num_samples)
        attempt = self._examined(plan, chains, began)
        self.runs += 1
        if chains.interrupted:
            raise Interrupted(self._result(attempt if attempt.draws.count else self.finished or attempt))
        self.finished = attempt
        return attempt

    def _examined(self, plan: Plan, chains: Chains, began: float) -> Attempt:
        sampled = plan.coordinates.posterior
        found = Draws.at(sampled.binding, chains.positions, self.seed, sampled.passes)
        draws = Draws(self.plain.binding, found.shape, found.latents, found.params, self.seed)
        findings = examine(draws, chains, plan.kernel, sampled, self.scouts.workers.num_threads)
        return Attempt(plan, chains, draws, findings, time.monotonic() - began)

    def _repair(self, latest: Attempt) -> Attempt | None:
        """The next run, or None if nothing more can be done."""
        findings, plan = latest.findings, latest.plan
        if (findings.frozen or findings.runaway) and self.runs >= _MOST_FUTILE:
            return None
        found = Terrain.of(plan.coordinates, latest.chains)
        if len(found.kept) > 1 and not findings.has_mixed and modes.are_settled(found.kept, latest.chains):
            return self._across_modes(latest, found)
        starts = found.starts(self.num_chains)
        # Coordinates are compared only once a smaller step has had its chance.
        accept, is_stuck = plan.kernel.target_accept, findings.ess < findings.wanted_ess / 2
        is_grave = accept >= 0.99 or (is_stuck and (accept >= 0.95 or latest.divergent_share <= _MANY_DIVERGENT))
        is_grave |= findings.has_mixed and findings.bfmi < MIN_BFMI  # Neither a smaller step nor more draws raise it.
        if self.has_alternatives and is_grave and not findings.has_explored:
            return self._in_other_coordinates(latest, starts) if self._can_afford(2 * latest.seconds) else None
        repaired = plan if len(found.good) < self.num_chains and self.runs < 4 else self._repaired(latest)
        if repaired is None:
            return None
        growth = (repaired.num_warmup + repaired.num_samples) / (plan.num_warmup + plan.num_samples)
        slowing = 1 if repaired.kernel == plan.kernel else 2
        return self._attempt(repaired, starts) if self._can_afford(growth * slowing * latest.seconds) else None

    def _across_modes(self, latest: Attempt, found: Terrain) -> Attempt | None:
        """Weigh the modes. If only one then matters, sample it. Otherwise share the draws out, and stop."""
        from quivers.inference.automatic import mode_masses  # slow to import, and few fits need it

        if self._can_afford(2 * WIDER * latest.seconds):
            latest, found = self._in_every_mode(latest, found)
        plan, chains, random = latest.plan, latest.chains, self.scouts.random
        kept = modes.that_matter(mode_masses.weighed(found, self.plain, random), chains)
        if len(kept) == 1:
            self.is_weighed = True
            starts = replace(found, kept=kept).starts(self.num_chains)
            return self._attempt(plan, starts) if self._can_afford(latest.seconds) else None
        shared = mode_masses.shared_out(kept, chains, self.num_chains, random)
        self.several_modes = self._examined(plan, shared, time.monotonic()), mode_masses.describe(kept, latest.draws)
        return None

    def _in_every_mode(self, latest: Attempt, known: Terrain) -> tuple[Attempt, Terrain]:
        """Where there are two modes there are often more, so search more widely, and run chains in all of them."""
        plan, more = latest.plan, WIDER * self.scouts.count
        found = self.scouts.widened(known, plan.kernel, more)
        self.notes.append(f"Found several modes, and searched from {more} more starts.")
        self.searched += more
        room = self.num_chains * self._most_draws // plan.num_samples
        count = max(min(2 * max(self.num_chains, len(found.kept)), _MOST_CHAINS, room), self.num_chains)
        if latest.findings.diverged:
            plan = replace(plan, kernel=replace(plan.kernel, target_accept=max(plan.kernel.target_accept, 0.95)))
        wider = self._attempt(plan, found.starts(count))
        found = Terrain.of(plan.coordinates, wider.chains)
        return (wider, found) if modes.are_settled(found.kept, wider.chains) else (latest, known)

    def _in_other_coordinates(self, latest: Attempt, starts: np.ndarray) -> Attempt:
        self.has_alternatives = False
        best = latest
        for each in (Coordinates(self.plain), coordinates.non_centred(self.plain)):
            attempt = self._attempt(replace(latest.plan, coordinates=each), starts)
            best = attempt if attempt.merit > best.merit else best
            if attempt.findings.has_explored:
                break
        return best

    def _repaired(self, latest: Attempt) -> Plan | None:
        findings, plan = latest.findings, latest.plan
        kernel = replace(plan.kernel, max_tree_depth=_DEEPEST) if findings.is_slow else plan.kernel
        higher = [each for each in _ACCEPTANCE if each > kernel.target_accept]
        if (findings.diverged or findings.frozen or findings.sticky) and higher:
            kernel = replace(kernel, target_accept=higher[min(latest.divergent_share > 0.002, len(higher) - 1)])
        if findings.has_mixed:
            return None if kernel == plan.kernel else replace(plan, kernel=kernel)
        if latest.divergent_share > _MANY_DIVERGENT and higher and plan.num_samples >= _FIRST_DRAWS[0]:
            return replace(plan, kernel=kernel)  # So many divergences are themselves why the chains stick.
        # R-hat − 1 falls in proportion to the number of draws.
        wanted = 1.5 * max(findings.wanted_ess / max(findings.ess, 1.0), 100 * (findings.r_hat.value - 1))
        is_hopeless = (
            plan.num_samples >= min(10_000, self._most_draws) and wanted * plan.num_samples > 3 * self._most_draws
        )
        if kernel == plan.kernel and (is_hopeless or plan.num_samples >= self._most_draws):
            self.warnings.append(f"`fit` gave up: {self._most_draws:,} draws in each chain are not enough.")
            return None
        draws = max(math.ceil(plan.num_samples * min(max(wanted, 2.0), 4.0) / 100) * 100, _FIRST_DRAWS[0])
        draws = plan.num_samples if is_hopeless else max(min(draws, self._most_draws), plan.num_samples)
        return Plan(plan.coordinates, kernel, max(plan.num_warmup, _LONG_WARMUP), draws)

    def _can_afford(self, seconds: float) -> bool:
        if time.monotonic() + seconds < self.deadline:
            return True
        assert self.finished is not None
        problem = f"`fit` stopped, as another run would take it past its {self.max_seconds:g} seconds."
        (self.notes if self.finished.findings.has_explored else self.warnings).append(problem)
        return False

    def _result(self, attempt: Attempt, of_modes: Sequence[str] = ()) -> Result:
        plan, findings, notes = attempt.plan, attempt.findings, list(self.notes)
        if plan.coordinates.description:
            notes.append(f"Sampled {plan.coordinates.description}.")
        runs = f", after {self.runs} runs" * (self.runs > 1)
        notes.append(
            f"Took {attempt.draws.shape[0]} chains of {attempt.draws.shape[1]:,} draws after {plan.num_warmup:,} of "
            f"warm-up, with a target acceptance of {plan.kernel.target_accept:g}{runs}."
        )
        warnings = [*of_modes, *self.warnings, *findings.warnings(_REMEDY)]
        run = Run.of_chains(attempt.chains, self.plain.backend, findings.converged and not of_modes, warnings)
        return Result(attempt.draws, replace(run, notes=tuple(notes), num_gradients=self.scouts.num_gradients))
