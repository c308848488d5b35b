"""The search for a posterior's modes: optimiser paths and line scans propose, and chains decide.

Paths from scattered starts end at optima, and scans through those find the peaks that paths miss. An optimum that a
fit's draws cover is no other mode, however sharp. Any other that may matter gets short pilot chains, which join the
draws or stay apart. The share of starts that were alone in their mode estimates the chance that the next start finds a
new one (Good, 1953), and the search is over only when that is small.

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
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from quivers.inference.pathfinder import Normals, Paths, pathfinder
from quivers.inference.pilots import NEGLIGIBLE, Modes, Pilot, Relabel, grouped, groups_that_matter, run_pilot
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.inference.scans import MANY_PEAKS, VALLEY, Peaks, Scanner
from quivers.util import cached_property

UNFINISHED = "The search for other modes was interrupted."
# Once two optima are known there are at least so many starts, and once two modes matter so many. They grow by a factor.
_FEWEST_STARTS, _STARTS_FOR_SEVERAL, _WIDER, _MOST_STARTS = 16, 64, 4, 1024
_STARTS_FOR_EACH_LONE_MODE = 25
# A rugged density is scanned through at least so many optima.
_RUGGED_SCANS = 4
# The search may take so many operations in all, where the other choice is to fail the fit.
_WORK = 1e11
# An optimum may matter within so many nats of the best, and so many more for each coordinate.
_SLACK, _SLACK_PER_COORDINATE = 10.0, 0.25
# No chain crosses a valley this deep. Between two points of one curved mode, each coordinate can add a nat.
_IMPASSABLE = 10.0
# An optimum that may matter gets so many pilots, each of about so many gradients.
_PILOTS_FOR_EACH, _PILOT_GRADIENTS = 2, 3000
# Before warm-up, so many optima are tried. No more modes than the second can be sampled.
_FIRST_FOLLOWED, _MOST_MODES = 4, 64
# So many draws stand for a fit, and so many of those show its density.
_KNOWN_DRAWS, _KNOWN_HEIGHTS = 1000, 100
# A new optimum is compared with so many of the nearest.
_NEIGHBOURS = 2


@dataclass(eq=False)
class Optimum:
    """Where some paths ended, with no valley between them. The figures are those of the one with the best ELBO."""

    position: np.ndarray
    height: float
    elbo: float
    converged: bool
    # From its normal, the highest first, and their median log density.
    draws: np.ndarray
    typical_height: float
    # How many scattered starts led here, and the coordinate of the scan that did, if any.
    hits: int = 0
    found_along: int | None = None
    is_scanned: bool = False
    is_moved: bool = False
    is_followed: bool = False
    # The better optimum that a scan led on to, or the one that its pilots joined.
    successor: Optimum | None = None

    @property
    def last(self) -> Optimum:
        return self if self.successor is None else self.successor.last

    def is_nested_with(self, other: Optimum) -> bool:
        """Whether one is a spike on the other: as heavy, but far higher. No valley need part such modes."""
        rise = abs(self.height - other.height) - VALLEY - _SLACK_PER_COORDINATE * len(self.position)
        return self.converged and other.converged and abs(self.elbo - other.elbo) < min(-math.log(NEGLIGIBLE), rise)

    def merge_into(self, other: Optimum) -> None:
        if self.last is not other.last:
            self.last.successor = other.last


class Coverage:
    """Where a fit's draws have been: a box a little wider than they are, up to the highest density among them."""

    def __init__(self, posterior: Posterior, known: np.ndarray) -> None:
        self.posterior, self.known = posterior, known
        low, high = known.min(0), known.max(0)
        self.low, self.high = low - (high - low) / 4, high + (high - low) / 4

    @cached_property
    def heights(self) -> np.ndarray:
        return np.nan_to_num(self.posterior.evaluate(self.some)[0], nan=-np.inf, neginf=-np.inf)

    @property
    def some(self) -> np.ndarray:
        return np.ascontiguousarray(self.known[:: len(self.known) // _KNOWN_HEIGHTS + 1])

    def outlying(self) -> np.ndarray:
        """A draw to scan through. At the centre an amplitude may be 0, and hide all that it multiplies."""
        return self.some[np.where(np.isfinite(self.heights), self.heights, np.inf).argmin()]

    def spans(self, position: np.ndarray, coordinates: np.ndarray | slice = slice(None)) -> bool:
        return bool(((position >= self.low) & (position <= self.high))[coordinates].all())

    def covers(self, place: Optimum | Pilot) -> bool:
        if isinstance(place, Optimum):
            position, height = place.position, place.typical_height
        else:
            position, height = np.median(place.positions, 0), float(np.median(place.log_density))
        return self.spans(position) and height <= self.heights.max() + VALLEY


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
        self.num_starts = 0
        self._all_paths: list[Paths] = []
        self._optima: list[Optimum] = []
        self._pilots: dict[Pilot, Optimum | None] = {}
        # The line with the most peaks through each scanned position, with the optima that its peaks led to.
        self._lines: dict[Optimum | None, tuple[Peaks, list[Optimum]]] = {}
        self._scanned_at: list[np.ndarray] = []
        # The coordinates along which there are more peaks than scattered starts could count.
        self._rugged: set[int] = set()
        # Where the fit's draws have been, and the optima from which chains went there.
        self._coverage: Coverage | None = None
        self._joined: set[Optimum] = set()
        self._gradients, self._is_cut_short = 0, False

    @property
    def num_gradients(self) -> int:
        """Not counting those of the paths that it was given."""
        return self._gradients + self.scanner.num_gradients

    @property
    def paths(self) -> Paths:
        return _joined_paths(self._all_paths)

    def begin(self, paths: Paths, num_chains: int) -> Modes:
        """Scan through the best of these paths from scattered starts, and add more if they end in different places."""
        self._add(paths)
        self._climb(self._best)
        if self._widen(self._fewest_starts(sum(each.converged for each in self._optima) > 1)):
            self._climb(self._best)
        best, *rivals = self._that_may_matter(self._optima)
        if not rivals:  # The chains start there, so wherever they go is its mode.
            self._joined.add(best)
        rivals = [each for each in rivals if self._is_out_of_reach(best, each)]
        if rivals and not self._is_late:
            self._follow([best, *rivals][:_FIRST_FOLLOWED], _PILOTS_FOR_EACH)
            if self._has_several_modes:
                self._complete()
        return self._modes() if self._pilots else Modes((self._relabelled(self.paths.starts(num_chains)),))

    def regroup(self, positions: np.ndarray) -> Modes:
        """The modes that matter, among those of these chains and any others that can be found."""
        self._coverage = None
        self._joined.clear()
        self._run_pilots(positions[:, -1], None)
        self._complete()
        return self._modes() if self._pilots else Modes((self._relabelled(positions[:, -1]),))

    def check(self, positions: np.ndarray, lines: list[Peaks] | None = None) -> Modes | None:
        """`positions` are by chain and draw, and a few hundred are enough. `lines` are of a scan through one of them."""
        known = self._relabelled(_thinned(positions))
        self._coverage = coverage = Coverage(self.posterior, known)
        if lines is None and not any(coverage.spans(each, self.scanner.coordinates) for each in self._scanned_at):
            lines = [peaks for peaks in self.scanner.scan(coverage.outlying()) if peaks.count]
        if lines:
            self._add(self._pathfinder(1, known[:1]), along=[None])
            self._climb_peaks(None, lines)
            self._widen(self._fewest_starts(True))
            self._climb(self._best)
        self._complete()
        is_covered = [coverage.covers(pilot) for pilot in self._pilots]
        if all(is_covered):
            return None
        if not any(is_covered):  # Pilots among the draws weigh their mode in the same rough way as the others.
            self._run_pilots(Modes((known,)).starts(_PILOTS_FOR_EACH), None)
        is_own = [any(map(coverage.covers, group)) for group in groups_that_matter(list(self._pilots))]
        return None if all(is_own) else replace(self._modes(), is_outdone=not any(is_own))

    def warnings(self) -> list[str]:
        if latent := self._unvisited:
            return [
                f"The density has more peaks along `{latent}` than the search could visit, so the best may have "
                "been missed, or the rest may hold much of the mass. Narrow its prior to the mode that you mean."
            ]
        if self._is_open:
            return [
                f"The search was still finding new modes after {self.num_starts:,} starts: {len(self._lone)} were "
                "reached only once, so the best may have been missed. Narrow the priors to the mode that you mean."
            ]
        if self._is_cut_short:
            return [
                f"A search from {self.num_starts:,} starts found modes that may matter, and could not sample them all. "
                "Narrow the priors to the mode that you mean."
            ]
        return []

    def notes(self) -> list[str]:
        note = f"Searched for modes from {self.num_starts:,} starts"
        if self._is_rugged:
            peaks = max((peaks for peaks, _ in self._lines.values()), key=lambda peaks: peaks.count)
            note += f", and among {peaks.count + 1:,} peaks along `{peaks.latent}`"
        return [f"{note}."] * bool(self.num_starts)

    # The course of the search.

    def _complete(self) -> None:
        """Follow every optimum that may matter, and go on while new modes keep turning up."""
        while True:
            pending = [each for each in self._that_may_matter(self._optima) if self._is_unexplained(each)]
            if len(pending) > _MOST_MODES or (pending and self._is_late):
                self._is_cut_short = True
                return
            if unscanned := [each for each in pending if not each.is_scanned and self._can_afford(0)]:
                self._climb(unscanned[0])
            elif pending:
                self._follow(pending, _PILOTS_FOR_EACH)
            elif self._is_late or self._unvisited or not self._search_further():
                return

    def _search_further(self) -> bool:
        """Take the next step that the count of lone modes calls for, if there is one."""
        lone, is_first = self._lone, self.num_starts <= _FEWEST_STARTS
        if self._widen(self._fewest_starts(bool(lone))):
            return True
        if self._is_rugged and is_first and self._can_afford(0):
            # What a line shows depends on the other coordinates, so each start looks along it for itself.
            unscanned = (each for each in self._optima if not (each.is_scanned or self._is_covered(each)))
            first = max(unscanned, key=lambda each: (each.hits > 0, each.elbo), default=None)
            if first and (first.hits or len(self._scanned_at) < _RUGGED_SCANS):
                self._climb(first, skips_own_line=False)
                return True
        if not self._is_open:
            return not self._is_rugged and self._has_several_modes and self._widen(_STARTS_FOR_SEVERAL)
        # A mode is not new if the scans have counted it, or if chains leave it.
        unmoved = [each for each in lone if not each.is_moved]
        unfollowed = [each for each in lone if not each.is_followed]
        if self._is_rugged and unmoved:
            self._move_along_lines(unmoved)
        elif unfollowed and (is_first or self._can_afford(len(unfollowed) * _PILOT_GRADIENTS)):
            self._follow(unfollowed, 1)
        else:
            return self._widen(_WIDER * self.num_starts, is_first)
        return True

    def _fewest_starts(self, has_others: bool) -> int:
        """Along one rugged line the scans do most of the work."""
        return _FEWEST_STARTS // 2 if len(self._rugged) == 1 else _FEWEST_STARTS * (has_others or self._is_rugged)

    def _move_along_lines(self, optima: list[Optimum]) -> None:
        """Give each the best one's place on the rugged lines, and see where it leads from there."""
        starts, rugged = np.array([each.position for each in optima]), sorted(self._rugged)
        starts[:, rugged] = self._best.position[rugged]
        reached = self._add(self._pathfinder(len(starts), starts), [None] * len(starts))
        for optimum, end in zip(optima, reached, strict=True):
            optimum.is_moved = end.is_moved = True
            optimum.merge_into(end)

    def _widen(self, total: int, at_any_cost: bool = False) -> bool:
        """To this many starts in all. Return whether there were any more."""
        more = total - self.num_starts
        if more <= 0 or total > _MOST_STARTS or self._is_late:
            return False
        each = sum(paths.num_gradients for paths in self._all_paths) / sum(len(p.elbo) for p in self._all_paths)
        if not (at_any_cost or total <= _FEWEST_STARTS or self._can_afford(more * each)):
            return False
        self._add(self._pathfinder(more))
        return True

    def _climb(self, optimum: Optimum, skips_own_line: bool = True) -> None:
        """Scan through it, climb the highest peaks, and go on from any that is better."""
        while not (optimum.is_scanned or self._is_late):
            optimum.is_scanned = True
            # The line that it was found on is known, unless the other coordinates have gained much since.
            skipped = optimum.found_along if skips_own_line and optimum is not self._best else None
            self._scanned_at.append(optimum.draws[len(optimum.draws) // 4])
            reached = self._climb_peaks(optimum, self.scanner.scan(self._scanned_at[-1], skipped))
            best = max([optimum, *reached], key=lambda each: each.elbo)
            optimum.merge_into(best)
            optimum = best

    def _climb_peaks(self, through: Optimum | None, lines: list[Peaks]) -> list[Optimum]:
        self._rugged.update(peaks.coordinate for peaks in lines if peaks.count >= _FEWEST_STARTS)
        along = [peaks.coordinate for peaks in lines for _ in peaks.starts]
        if not along:
            return []
        reached = self._add(self._pathfinder(len(along), np.concatenate([peaks.starts for peaks in lines])), along)
        worst = max(lines, key=lambda peaks: (peaks.are_endless, peaks.count))
        self._lines[through] = worst, [each for each, at in zip(reached, along, strict=True) if at == worst.coordinate]
        return reached

    def _follow(self, optima: list[Optimum], count: int) -> None:
        """Run so many pilots from each, and see which join the draws or each other."""
        for optimum in optima:
            optimum.is_followed = True
            pilots = self._run_pilots(optimum.draws[:count], optimum)
            # Pilots that stick have found no mode, but then the best optimum would go unsampled.
            self._is_cut_short |= not pilots and (self._is_late or (optimum is self._best and optimum.converged))
            if all(self._is_covered(each) for each in pilots):
                self._joined.add(optimum)
        for group in grouped(list(self._pilots)):
            members = [each for pilot in group if (each := self._pilots[pilot])]
            for each in members:
                each.merge_into(members[0])

    # What is known so far.

    @property
    def _best(self) -> Optimum:
        return max(self._optima, key=lambda each: each.elbo)

    @property
    def _slack(self) -> float:
        return _SLACK + _SLACK_PER_COORDINATE * self.posterior.dimension

    def _that_may_matter(self, optima: list[Optimum]) -> list[Optimum]:
        """The best first. An ELBO can fall far short, so a true optimum may also qualify by its height."""
        ranked = sorted(optima, key=lambda each: -each.elbo)
        return [
            each
            for each in ranked
            if each.elbo >= ranked[0].elbo + math.log(NEGLIGIBLE)
            or (each.converged and max(each.elbo - ranked[0].elbo, each.height - ranked[0].height) >= -self._slack)
        ]

    def _is_unexplained(self, optimum: Optimum) -> bool:
        return not (optimum.is_followed or optimum in self._joined or self._is_covered(optimum))

    @property
    def _lone(self) -> list[Optimum]:
        """The optima away from the draws that one start alone has led to."""
        hits: dict[Optimum, int] = {}
        for each in self._optima:
            hits[each.last] = hits.get(each.last, 0) + each.hits
        lone = (each for each, count in hits.items() if count == 1 and each.converged and each not in self._joined)
        return [each for each in lone if not self._is_covered(each)]

    @property
    def _is_open(self) -> bool:
        return len(self._lone) > max(1, self.num_starts // _STARTS_FOR_EACH_LONE_MODE)

    @property
    def _is_rugged(self) -> bool:
        return bool(self._rugged)

    @property
    def _unvisited(self) -> str:
        """A latent along which a mode that may matter has more peaks than could be visited."""
        lines = (self._lines[each] for each in (None, *self._that_may_matter(self._optima)) if each in self._lines)
        return next((peaks.latent for peaks, ends in lines if peaks.are_endless or self._is_diffuse(peaks, ends)), "")

    def _is_out_of_reach(self, one: Optimum, other: Optimum) -> bool:
        depth = self.scanner.valley_between(one.position, other.position)
        return depth > _IMPASSABLE + self.posterior.dimension or one.is_nested_with(other)

    def _is_diffuse(self, peaks: Peaks, reached: list[Optimum]) -> bool:
        """Whether a line's peaks that were not climbed may matter together, if they are like the lower ones that were."""
        away = [each.elbo for each in reached if each not in self._joined and not self._is_covered(each)]
        left = peaks.count + 1 - len(reached)
        if left < MANY_PEAKS or not away:
            return False
        return sorted(away)[len(away) // 4] + math.log(left) > self._best.elbo + math.log(NEGLIGIBLE)

    @property
    def _has_several_modes(self) -> bool:
        return bool(self._pilots) and self._modes().are_several

    def _modes(self) -> Modes:
        groups = groups_that_matter(list(self._pilots))
        return Modes(tuple(np.concatenate([pilot.positions for pilot in group]) for group in groups))

    def _is_covered(self, place: Optimum | Pilot) -> bool:
        return self._coverage is not None and self._coverage.covers(place)

    # Paths and pilots.

    def _add(self, paths: Paths, along: Sequence[int | None] | None = None) -> list[Optimum]:
        """The optimum of each path. They began at scattered starts, or else on scans `along` these coordinates."""
        self._all_paths.append(paths)
        self.num_starts += len(paths.elbo) * (along is None)
        positions = self._relabelled(np.where(paths.converged[:, None], paths.ends, paths.normals.mean))
        elbos, reached = np.nan_to_num(paths.elbo, nan=-math.inf, neginf=-math.inf), {}
        for path in np.argsort(-elbos, kind="stable").tolist():
            heights = paths.draw_log_density[path]
            draws = paths.draws[path, np.argsort(-heights)[: np.isfinite(heights).sum()]]
            draws = self._relabelled(draws if len(draws) else paths.ends[path, None])
            figures = paths.end_log_density[path], elbos[path], paths.converged[path]
            new = Optimum(positions[path], *figures, draws, float(np.median(heights)))
            if (known := self._same_as(new)) is None:
                new.found_along = along[path] if along else None
                self._optima.append(known := new)
            elif new.elbo > known.elbo:
                known.position, known.height, known.elbo, known.draws = new.position, new.height, new.elbo, draws
                known.typical_height = new.typical_height
            known.hits, known.converged = known.hits + (along is None), known.converged or new.converged
            reached[path] = known
        return [reached[path] for path in range(len(elbos))]

    def _same_as(self, new: Optimum) -> Optimum | None:
        if not self._optima:
            return None
        units = np.maximum(new.draws.std(0), np.spacing(np.abs(new.position)) + 1e-100)
        distances = np.abs(([each.position for each in self._optima] - new.position) / units).max(1)
        nearest = (self._optima[at] for at in np.argsort(distances)[:_NEIGHBOURS])
        alike = (each for each in nearest if not each.is_nested_with(new))
        return next((each for each in alike if self.scanner.valley_between(each.position, new.position) < VALLEY), None)

    def _pathfinder(self, count: int, starts: np.ndarray | None = None) -> Paths:
        paths = pathfinder(self.posterior, count, self._next_seed(), self.deadline, starts=starts)
        self._gradients += paths.num_gradients
        return paths

    def _run_pilots(self, starts: np.ndarray, optimum: Optimum | None) -> list[Pilot]:
        """Only those that move are kept."""
        kept = []
        for start in starts:
            pilot = run_pilot(self.posterior, start, self._next_seed(), self.workers, self.deadline, self.relabel)
            self._gradients += pilot.num_gradients if pilot else 0
            if pilot and pilot.moves:
                kept.append(pilot)
        self._pilots |= dict.fromkeys(kept, optimum)
        return kept

    def _relabelled(self, positions: np.ndarray) -> np.ndarray:
        return self.relabel(positions) if self.relabel else positions

    def _can_afford(self, gradients: float) -> bool:
        work = (self.num_gradients + gradients) * (self.posterior.cost + 100 * self.posterior.dimension)
        return self.posterior.backend == "native" and work < _WORK

    @property
    def _is_late(self) -> bool:
        return time.monotonic() > self.deadline

    def _next_seed(self) -> int:
        return int(self.random.integers(2**62))


def other_modes(
    posterior: Posterior, positions: np.ndarray, seed: int, workers: Workers, kind: Literal["chains", "guide", "point"]
) -> list[str]:
    """Warnings for a fit that made no search of its own, given its positions by chain and draw.

    It gets one if a scan shows a second peak. Chains cross ripples, but an optimiser does not. A point claims only to
    be in the best mode.
    """
    lines = Scanner(posterior, seed).scan(Coverage(posterior, _thinned(positions)).outlying())
    if not any(peaks.count or kind != "chains" for peaks in lines):
        return []
    plain = Posterior.of(posterior.binding, posterior.backend)
    if kind != "chains":  # Neither shows how far its mode reaches.
        starts = Modes((positions[0],)).starts(_PILOTS_FOR_EACH)
        pilots = [run_pilot(plain, start, seed + at, workers, math.inf, None) for at, start in enumerate(starts)]
        positions = np.stack([pilot.positions for pilot in pilots if pilot])
    search = ModeSearch(plain, workers, seed)
    modes = search.check(positions, lines)
    warnings = search.warnings()
    if modes and (modes.is_outdone or kind != "point"):
        size = "nearly all the mass" if modes.is_outdone else "much of the mass"
        warnings.append(
            f"A search from {search.num_starts:,} starts found another mode, which may hold {size}. With NUTS, "
            "`quivers.fit` samples each mode and weighs them."
        )
    return warnings


def _thinned(positions: np.ndarray) -> np.ndarray:
    """Enough rows, from the positions of some chains, to show how far they reach."""
    return np.concatenate(positions[:, :: -(-positions.shape[0] * positions.shape[1] // _KNOWN_DRAWS)])


def _joined_paths(parts: list[Paths]) -> Paths:
    def together(records: list[Paths] | list[Normals]) -> dict[str, np.ndarray]:
        names = (name for name, value in vars(records[0]).items() if isinstance(value, np.ndarray))
        return {name: np.concatenate([getattr(each, name) for each in records]) for name in names}

    normals = Normals(**together([each.normals for each in parts]))
    return Paths(**together(parts), normals=normals, num_gradients=sum(each.num_gradients for each in parts))
