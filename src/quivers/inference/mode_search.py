"""The search for a posterior's modes: optimiser paths and line scans propose, and chains decide.

Paths from scattered starts end at optima, and scans through those find the peaks that paths miss. An optimum that a
fit's draws cover is no other mode. Any other that may matter gets short pilot chains, which join the draws or stay
apart. The share of starts that were alone in their mode estimates the chance that the next start finds a new one
(Good, 1953), and the search is over only when that is small.

A fit makes one `ModeSearch`, and gives and takes all positions in the coordinates of that search's posterior:

    search = ModeSearch(posterior, workers, seed, deadline, relabel)
    modes = search.begin(paths, num_chains)     # before warm-up; `search.paths` then has all the paths
    modes = search.regroup(positions)           # if `are_apart(positions)`: the chains sit in separate modes
    modes = search.check(positions)             # after a good run; None unless it missed a mode that matters

If `modes.are_several`, a `StratifiedSampler` takes them. Otherwise chains start afresh from `modes.starts(count)`.
After `check` gives None, or with several modes, each of `search.warnings()` denies convergence. `search.notes()` and
`search.num_gradients` say what it did. Ctrl-C raises `KeyboardInterrupt`, for which `UNFINISHED` is the warning.
"""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Literal

import numpy as np

from quivers.inference.optima import Optima, Optimum
from quivers.inference.pathfinder import Paths, pathfinder
from quivers.inference.pilots import (
    NEGLIGIBLE,
    Coverage,
    Modes,
    Pilot,
    Relabel,
    gradient_work,
    grouped,
    groups_that_matter,
    run_pilot,
    thinned,
)
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.inference.scans import MANY_PEAKS, VALLEY, Peaks, Scanner
from quivers.inference.spikes import find_spikes

UNFINISHED = "The search for other modes was interrupted."
_ADVICE = "Narrow the priors to the mode that you mean."
# Once two optima are known there are at least so many starts, and once two modes matter so many. They grow by a factor.
_FEWEST_STARTS, _STARTS_FOR_SEVERAL, _WIDER, _MOST_STARTS = 16, 64, 4, 1024
# The search is over once there are so many starts for each lone mode, and given up while this share are alone.
_STARTS_FOR_EACH_LONE_MODE, _HOPELESS = 25, 0.5
# A line is rugged if it has more peaks than the first starts could count. It is scanned through so many optima.
_RUGGED_SCANS = 4
# The search may take so many operations in all, where the other choice is to fail the fit.
_WORK = 1e11
# An optimum that may matter gets so many pilots, each of about so many gradients.
_PILOTS_FOR_EACH, _PILOT_GRADIENTS = 2, 3000
# The long first steps of warm-up can throw a pilot out of a true mode, so then there are up to so many.
_MOST_PILOTS = 8
# An optimum is slight if its ELBO is this far below the best.
_SLIGHT = -2 * math.log(NEGLIGIBLE)
# Once so many starts have reached the best optimum, new ones that are too low to matter do not keep the search open.
_SURE_HITS = 5
# Before warm-up, so many optima are tried. No more modes than the second can be sampled.
_FIRST_FOLLOWED, _MOST_MODES = 4, 64
# No more spikes than this are tried.
_MOST_SWITCHES = 128


class ModeSearch:
    """`relabel` maps rows of positions to one canonical copy, so that a mode's symmetric copies count as one."""

    def __init__(
        self,
        posterior: Posterior,
        workers: Workers,
        seed: int,
        deadline: float = math.inf,
        relabel: Relabel | None = None,
    ) -> None:
        self.posterior, self.workers, self.deadline, self.relabel = posterior, workers, deadline, relabel
        self.random = np.random.default_rng([seed, 2])
        self.scanner = Scanner(posterior, self._next_seed(), deadline)
        self.optima = Optima(self.scanner, relabel)
        self._pilots: dict[Pilot, Optimum | None] = {}
        self._scanned_at: list[np.ndarray] = []
        # The line with the most peaks through each scanned optimum, or through the draws, and where its peaks led.
        self._lines: dict[Optimum | None, tuple[Peaks, list[Optimum]]] = {}
        self._rugged: dict[int, Peaks] = {}
        # Where the fit's draws have been, the optima from which chains went there, and those where no chain could move.
        self._coverage: Coverage | None = None
        self._joined: set[Optimum] = set()
        self._stuck: set[Optimum] = set()
        # The combinations of spikes that paths have started in.
        self._tried_spikes: set[bytes] = set()
        self._gradients, self._is_cut_short, self._are_spikes_left = 0, False, False

    @property
    def num_gradients(self) -> int:
        """Not counting those of the paths that it was given."""
        return self._gradients + self.scanner.num_gradients

    @property
    def paths(self) -> Paths:
        return self.optima.paths

    def begin(self, paths: Paths, num_chains: int) -> Modes:
        """Scan through the best of these paths from scattered starts, and add more if they end in different places."""
        self.optima.spikes = find_spikes(self.posterior, paths.normals.mean[paths.kept[0]], self.scanner.seed)
        self.optima.add(paths)
        self._climb(self.optima.best)
        self._switch_spikes()
        if self._widen(self._fewest_starts(has_others=sum(each.converged for each in self.optima) > 1)):
            self._climb(self.optima.best)
        best, *others = self.optima.that_may_matter()
        rivals = [each for each in others if self.optima.are_out_of_reach(best, each)]
        if rivals:
            self._follow([best, *rivals][:_FIRST_FOLLOWED], _PILOTS_FOR_EACH)
            if self._has_several_modes:
                self._complete()
        elif not any(each.converged for each in others):  # The chains start among these, and go on to their one mode.
            self._joined.update([best, *others])
        return self._modes(otherwise=self.paths.starts(num_chains))

    def regroup(self, positions: np.ndarray) -> Modes:
        """The modes that matter, among those of these chains and any others that can be found."""
        self._coverage = None
        self._run_pilots(positions[:, -1], None)
        self._complete()
        return self._modes(otherwise=positions[:, -1])

    def check(self, positions: np.ndarray, lines: list[Peaks] | None = None) -> Modes | None:
        """`positions` are by chain and draw, and a few hundred are enough. `lines` are any scan's through one."""
        known = self.relabel(thinned(positions)) if self.relabel else thinned(positions)
        self._coverage = coverage = Coverage(self.posterior, known, self.optima.spikes)
        if lines is None and not any(coverage.spans(each, self.scanner.coordinates) for each in self._scanned_at):
            lines = [peaks for peaks in self.scanner.scan(coverage.outlying()) if peaks.rivals]
        if lines or (self.optima.spikes and not any(self.optima)):
            self.optima.add(self._pathfinder(1, known[:1]), along=[None])
            self._climb_peaks(None, lines or [])
            self._widen(self._fewest_starts(has_others=True))
            self._climb(self.optima.best)
        self._switch_spikes()
        self._complete()
        is_covered = [coverage.covers_pilot(pilot) for pilot in self._pilots]
        if all(is_covered):
            return None
        if not any(is_covered):  # Pilots among the draws weigh their mode in the same rough way as the others.
            self._run_pilots(Modes((known,)).starts(_PILOTS_FOR_EACH), None)
            self._complete()
        is_own = [any(map(coverage.covers_pilot, group)) for group in groups_that_matter(list(self._pilots))]
        return None if all(is_own) else replace(self._modes(otherwise=known), is_outdone=not any(is_own))

    def warnings(self) -> list[str]:
        starts = self.optima.num_starts
        if latent := self._unvisited:
            return [
                f"The density has more peaks along `{latent}` than the search could visit, so the best may have "
                "been missed, or the rest may hold much of the mass. Narrow its prior to the mode that you mean."
            ]
        if self._are_spikes_left and any(map(self._is_away, self.optima.that_may_matter())):
            return [
                "The priors have spikes that chains do not move in and out of, in more combinations than can be "
                "sampled one by one. Widen the spikes, or use a continuous shrinkage prior such as the horseshoe."
            ]
        if self._is_open:
            return [
                f"The search was still finding new modes after {starts:,} starts: {len(self._lone)} were reached only "
                f"once, so the best may have been missed. {_ADVICE}"
            ]
        if self.scanner.is_cut_short:
            return [UNFINISHED]
        is_best_missed = any(each is self.optima.best and not self._is_covered(each) for each in self._stuck)
        if self._is_cut_short or is_best_missed:
            return [f"A search from {starts:,} starts could not sample all the modes that may matter. {_ADVICE}"]
        return []

    def notes(self) -> list[str]:
        note = f"Searched for modes from {self.optima.num_starts:,} starts"
        if self._rugged:
            peaks = max(self._rugged.values(), key=lambda peaks: peaks.count)
            note += f", and among {peaks.count:,} peaks along `{peaks.latent}`"
        return [f"{note}."] * bool(self.optima.num_starts)

    def _complete(self) -> None:
        """Follow every optimum that may matter, and go on while new modes keep turning up."""
        while True:
            pending = [each for each in self.optima.that_may_matter() if self._is_away(each) and not each.is_followed]
            if self._is_late or len(pending) > _MOST_MODES or (self._are_spikes_left and pending and self._pilots):
                # Out of time, only a search that has seen no sign of another mode is over.
                self._is_cut_short = bool(pending or self._lone or self._lines or self._has_several_modes)
                return
            if unscanned := [each for each in pending if not each.is_scanned and self._can_afford(0)]:
                self._climb(unscanned[0])
            elif pending:
                self._follow(pending, _PILOTS_FOR_EACH)
            elif self._unvisited or not self._search_further():
                self._is_cut_short = False
                return

    def _search_further(self) -> bool:
        """Take the next step that ruggedness or the count of lone modes calls for, if there is one."""
        lone, is_rugged = self._lone, bool(self._rugged)
        is_first = self.optima.num_starts <= _FEWEST_STARTS
        if self._widen(self._fewest_starts(has_others=bool(lone))):
            return True
        if is_rugged and is_first and self._can_afford(0):
            # What a line shows depends on the other coordinates, so each start looks along it for itself.
            others = (each for each in self.optima if not (each.is_scanned or self._is_covered(each)))
            first = max(others, key=lambda each: (each.hits > 0, each.end.elbo), default=None)
            if first and (first.hits or len(self._scanned_at) < _RUGGED_SCANS):
                self._climb(first, skips_own_line=False)
                return True
        if not is_rugged and self._has_several_modes and len(starts := self.optima.recombined()):
            self.optima.add(self._pathfinder(len(starts), starts), [None] * len(starts))
            return True
        if not self._is_open:
            return not is_rugged and self._has_several_modes and self._widen(_STARTS_FOR_SEVERAL)
        # A mode is not new if a scan leads on from it or has counted it, or if chains leave it.
        unscanned = [each for each in lone if not each.is_scanned]
        unmoved = [each for each in lone if not each.is_moved]
        unfollowed = [each for each in lone if not each.is_followed]
        if self._lines and unscanned and is_first and self._can_afford(0):
            self._climb(unscanned[0], skips_own_line=False)
        elif is_rugged and unmoved:
            self._move_along_lines(unmoved)
        elif not is_first and not is_rugged and set(lone).isdisjoint(self.optima.that_may_matter()):
            return self._widen(_WIDER * self.optima.num_starts)
        elif unfollowed and (is_first or self._can_afford(len(unfollowed) * _PILOT_GRADIENTS)):
            self._follow(unfollowed, 1)
        elif is_first or len(lone) < _HOPELESS * self.optima.num_starts:
            return self._widen(_WIDER * self.optima.num_starts, at_any_cost=is_first)
        else:
            return False
        return True

    def _fewest_starts(self, has_others: bool) -> int:
        if len(self._rugged) == 1:  # Then the scans do most of the work.
            return _FEWEST_STARTS // 2
        return _FEWEST_STARTS if has_others or self._rugged else 0

    def _widen(self, total: int, at_any_cost: bool = False) -> bool:
        """To this many starts in all. Return whether there were any more."""
        more = total - self.optima.num_starts
        if more <= 0 or total > _MOST_STARTS or self._is_late:
            return False
        paths = self.paths
        if at_any_cost or total <= _FEWEST_STARTS or self._can_afford(more * paths.num_gradients / len(paths.elbo)):
            return bool(self.optima.add(self._pathfinder(more)))
        return False

    def _climb(self, optimum: Optimum, skips_own_line: bool = True) -> None:
        """Scan through it, climb the highest peaks, and go on from any that is better."""
        while not (optimum.is_scanned or self._is_late):
            optimum.is_scanned, draws = True, optimum.end.draws
            # The line that it was found on is known, unless the other coordinates have gained much since.
            skipped = optimum.found_along if skips_own_line and optimum is not self.optima.best else None
            self._scanned_at.append(draws[len(draws) // 4])
            reached = self._climb_peaks(optimum, self.scanner.scan(self._scanned_at[-1], skipped))
            best = max([optimum, *reached], key=lambda each: each.end.elbo)
            optimum.merge_into(best)
            optimum = best

    def _climb_peaks(self, through: Optimum | None, lines: list[Peaks]) -> list[Optimum]:
        self._rugged = {peaks.coordinate: peaks for peaks in lines if peaks.count > _FEWEST_STARTS} | self._rugged
        along = [peaks.coordinate for peaks in lines for _ in peaks.starts]
        if not along:
            return []
        starts = np.concatenate([peaks.starts for peaks in lines])
        reached = self.optima.add(self._pathfinder(len(starts), starts), along)
        worst = max(lines, key=lambda peaks: (peaks.are_endless, peaks.rivals))
        self._lines[through] = worst, [each for each, at in zip(reached, along, strict=True) if at == worst.coordinate]
        return reached

    def _switch_spikes(self) -> None:
        """From each optimum that may matter, the best first, move into or out of each spike in turn."""
        spikes, tried = self.optima.spikes, self._tried_spikes
        while spikes and not self._are_spikes_left:
            if not (pending := [each for each in self.optima.that_may_matter() if not each.is_switched]):
                return
            pending[0].is_switched = True
            rows = {spikes.hold(row).tobytes(): row for row in spikes.switched(pending[0].end.position)}
            starts = np.array([row for held, row in rows.items() if held not in tried][:_MOST_SWITCHES])
            tried.update(rows)
            if len(starts):
                self.optima.add(self._pathfinder(len(starts), starts), [None] * len(starts))
            are_many = len(spikes) > _MOST_SWITCHES or len(self.optima.that_may_matter()) > _MOST_MODES
            self._are_spikes_left = are_many or len(tried) > _MOST_STARTS or self._is_late or not self._can_afford(0)

    def _move_along_lines(self, optima: list[Optimum]) -> None:
        """Give each the best one's place on the rugged lines, and see where it leads from there."""
        starts, rugged = np.array([each.end.position for each in optima]), sorted(self._rugged)
        starts[:, rugged] = self.optima.best.end.position[rugged]
        reached = self.optima.add(self._pathfinder(len(starts), starts), [None] * len(starts))
        for optimum, end in zip(optima, reached, strict=True):
            optimum.is_moved = end.is_moved = True
            optimum.merge_into(end)

    def _follow(self, optima: list[Optimum], count: int) -> None:
        """Run so many pilots from each, and see which join the draws or each other."""
        for optimum in optima:
            pilots = self._run_pilots(optimum.end.draws[:count], optimum)
            if count > 1 and optimum.converged and not self._is_slight(optimum):
                for start in optimum.highest.draws[: _MOST_PILOTS - count]:
                    if not pilots or self._is_late or not all(self._was_thrown(each, optimum) for each in pilots):
                        break
                    pilots += self._run_pilots(start[None], optimum)
            if self._is_late:
                return
            optimum.is_followed = True
            if not pilots and optimum.converged:
                self._stuck.add(optimum)
            if all(self._coverage and self._coverage.covers_pilot(each) for each in pilots):
                self._joined.add(optimum)
        for group in grouped(list(self._pilots)):
            members = [each for pilot in group if (each := self._pilots[pilot])]
            for each in members:
                each.merge_into(members[0])

    def _is_slight(self, optimum: Optimum) -> bool:
        return optimum.end.elbo < self.optima.best.end.elbo - _SLIGHT

    def _was_thrown(self, pilot: Pilot, optimum: Optimum) -> bool:
        """Across a valley, to a mode about as high or higher. One that leaves a funnel's neck goes down."""
        end, top = optimum.highest, pilot.log_density.argmax()
        is_lower = pilot.log_density[top] < end.height - VALLEY - self.posterior.dimension / 2
        if is_lower or Coverage(self.posterior, pilot.positions).spans(end.position):
            return False
        return self.scanner.valley_between(end.position, pilot.positions[top]) > VALLEY

    def _is_covered(self, optimum: Optimum) -> bool:
        return self._coverage is not None and self._coverage.covers(optimum.end.position, optimum.end.typical_height)

    def _is_away(self, optimum: Optimum) -> bool:
        return optimum not in self._joined and not self._is_covered(optimum)

    @property
    def _lone(self) -> list[Optimum]:
        lone = [each for each in self.optima.reached_once() if self._is_away(each)]
        if self._rugged or self.optima.num_starts < _STARTS_FOR_SEVERAL or self.optima.best.hits < _SURE_HITS:
            return lone
        return [each for each in self.optima.that_may_matter() if each in lone]

    @property
    def _is_open(self) -> bool:
        return len(self._lone) > max(1, self.optima.num_starts // _STARTS_FOR_EACH_LONE_MODE)

    @property
    def _unvisited(self) -> str:
        """A latent along which a mode that may matter has more peaks than could be visited."""
        lines = (self._lines[each] for each in (None, *self.optima.that_may_matter()) if each in self._lines)
        return next((peaks.latent for peaks, ends in lines if peaks.are_endless or self._is_diffuse(peaks, ends)), "")

    def _is_diffuse(self, peaks: Peaks, reached: list[Optimum]) -> bool:
        """Whether the peaks that were not climbed may matter together, to judge by those that were."""
        is_away = np.array([self._is_away(each) for each in reached])
        if not is_away.any() or peaks.coordinate not in self._rugged:
            return False
        elbos = np.array([each.end.elbo for each in reached]) - self.optima.best.end.elbo - math.log(NEGLIGIBLE)
        # Where the line says little of what a peak holds, each may be like a lower one of those.
        count = peaks.rivals + 1 - len(reached)
        if count >= MANY_PEAKS and np.quantile(elbos[is_away], 0.25, method="lower") + math.log(count) > 0:
            return True
        # Or they may each gain as much from a climb.
        has_stayed = is_away & peaks.have_stayed(np.array([each.end.position for each in reached]))
        is_left = ~self._coverage.reaches(peaks.coordinate, peaks.left) if self._coverage else slice(None)
        gains = (elbos - peaks.log_masses)[has_stayed]
        return bool(len(gains) and np.logaddexp.reduce(peaks.left_log_masses[is_left]) + np.median(gains) > 0)

    @property
    def _has_several_modes(self) -> bool:
        return bool(self._pilots) and len(groups_that_matter(list(self._pilots))) > 1

    def _modes(self, otherwise: np.ndarray) -> Modes:
        """Those of the pilots, or if there are none, one at these positions."""
        if not self._pilots:
            return Modes((self.relabel(otherwise) if self.relabel else otherwise,))
        groups = groups_that_matter(list(self._pilots))
        return Modes(tuple(np.concatenate([pilot.positions for pilot in group]) for group in groups))

    def _pathfinder(self, count: int, starts: np.ndarray | None = None) -> Paths:
        scales = math.inf if starts is None else self.optima.spikes.largest_scales(starts)
        paths = pathfinder(
            self.posterior, count, self._next_seed(), self.deadline, starts=starts, largest_scales=scales
        )
        self._gradients += paths.num_gradients
        return paths

    def _run_pilots(self, starts: np.ndarray, optimum: Optimum | None) -> list[Pilot]:
        """Only those that move are kept."""
        kept = []
        for start in starts:
            pilot = run_pilot(self.posterior, start, self._next_seed(), self.workers, self.deadline, self.relabel)
            self._gradients += pilot.num_gradients if pilot else 0
            if pilot and pilot.moves:
                pilot = replace(pilot, spikes=self.optima.spikes)
                # A slight optimum is no rival on the strength of a spread that is only drift.
                is_inflated = optimum and self._is_slight(optimum) and pilot.is_drifting
                kept.append(replace(pilot, log_mass=pilot.log_core) if is_inflated else pilot)
        self._pilots |= dict.fromkeys(kept, optimum)
        return kept

    def _can_afford(self, gradients: float) -> bool:
        return (self.num_gradients + gradients) * gradient_work(self.posterior) < _WORK

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def _next_seed(self) -> int:
        return int(self.random.integers(2**62))


def other_modes(
    posterior: Posterior,
    known: np.ndarray,
    seed: int,
    workers: Workers,
    kind: Literal["chains", "guide", "point"],
    deadline: float = math.inf,
) -> list[str]:
    """Warnings for a fit that made no search of its own, given some of its positions.

    It gets a search if a scan shows a second peak, or the priors have spikes. Chains cross ripples, but an optimiser
    does not. A point claims only to be in the best mode.
    """
    scanner = Scanner(posterior, seed, deadline)
    lines = scanner.scan(Coverage(posterior, known).outlying())
    if scanner.is_cut_short:
        return [UNFINISHED]
    spikes = find_spikes(posterior, known[0], seed)
    if not (spikes or any(peaks.rivals or kind != "chains" for peaks in lines)):
        return []
    plain = Posterior.of(posterior.binding, posterior.backend)
    if kind != "chains":  # Neither shows how far its mode reaches.
        starts = Modes((known,)).starts(_PILOTS_FOR_EACH)
        pilots = [run_pilot(plain, start, seed + at, workers, deadline, None) for at, start in enumerate(starts)]
        known = np.concatenate([known, *(pilot.positions for pilot in pilots if pilot)])
    search = ModeSearch(plain, workers, seed, deadline)
    search.optima.spikes = spikes
    modes = search.check(known[None], lines)
    warnings = search.warnings()
    if modes and (modes.is_outdone or kind != "point"):
        size = "nearly all the mass" if modes.is_outdone else "much of the mass"
        warnings.append(
            f"A search from {search.optima.num_starts:,} starts found another mode, which may hold {size}. With NUTS, "
            "`quivers.fit` samples each mode and weighs them."
        )
    return warnings
