"""The course of a fit: find the modes, sample those that matter until the verdict holds, and look for others."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quivers.inference.automatic import coordinates
from quivers.inference.automatic.coordinates import Coordinates, probed
from quivers.inference.automatic.rounding import LOST_DIGITS, loses_digits, paths_lose_digits
from quivers.inference.automatic.steering import SteeredRun, most_draws, next_count
from quivers.inference.convergence import examine
from quivers.inference.extension import Continuation, relabelling_in
from quivers.inference.improper import Improper, improper
from quivers.inference.mode_search import UNFINISHED, ModeSearch
from quivers.inference.nuts import Chains, Metric, NUTSKernel
from quivers.inference.nuts.metric import step_cost
from quivers.inference.pathfinder import Paths, pathfinder
from quivers.inference.pilots import Modes, are_apart
from quivers.inference.posterior import Posterior
from quivers.inference.relabel import Relabelling, symmetries
from quivers.inference.sampling import PosteriorRun, Sample, Workers, keep_draws, keeping_draws, standing_still
from quivers.inference.splits import with_splits
from quivers.inference.stratified import StratifiedSampler, WeighedModes
from quivers.inference.tails import with_far_modes
from quivers.results.draws import Draws
from quivers.results.result import Result

# Paths advance together, so where a gradient has fewer operations than this, twice as many cost hardly more.
_PATHS, _CHEAP_GRADIENT = 8, 2e5
_USUAL_DRAWS = 1000
# The search for modes sees so many values, within these draws of each chain. It restarts the chains at most so often.
_COMPARED_VALUES, _COMPARED_DRAWS, _MOST_RESTARTS = 2**20, (16, 64), 2
# An improper posterior gets only a glimpse: so many iterations of warm-up and so many draws, of this depth.
_GLIMPSE, _GLIMPSE_DEPTH = 100, 5
# The rest of the time is for making the result.
_SAMPLING_SHARE = 0.85
# Chains in separate modes have at least this R-hat.
_APART_R_HAT = 1.2
_MISSED = "The search found another mode that may hold much of the mass, and `fit` could not sample it."


@dataclass(frozen=True)
class Settings:
    """With None, a length is chosen during the run. `began` is by `time.monotonic`."""

    kernel: NUTSKernel
    num_chains: int
    num_warmup: int | None
    num_samples: int | None
    max_seconds: float
    began: float

    @property
    def deadline(self) -> float:
        return self.began + _SAMPLING_SHARE * self.max_seconds

    def until(self, deadline: float) -> Settings:
        is_same = deadline == self.deadline  # Both may be infinite.
        return self if is_same else replace(self, began=deadline - _SAMPLING_SHARE * self.max_seconds)


@dataclass(frozen=True)
class _Round:
    """All of a run's draws so far. Each of the `doubts` denies convergence, and so do the `passing` ones.

    More draws would make those out of date. `is_searched` says whether modes that the draws miss have been sought.
    """

    used: Coordinates
    sample: Sample
    notes: tuple[str, ...]
    doubts: tuple[str, ...] = ()
    passing: tuple[str, ...] = ()
    is_searched: bool = False
    weighed: WeighedModes | None = None

    def some_in(self, wanted: Coordinates) -> np.ndarray:
        """Some of each chain's draws, as positions in these coordinates."""
        chains = self.sample.chains
        count = np.clip(_COMPARED_VALUES // max(chains.positions[:, :1].size, 1), *_COMPARED_DRAWS)
        some = chains.positions[:, :: max(chains.positions.shape[1] // count, 1)]
        if not chains.are_plain and wanted is self.used:
            return some
        rows = np.concatenate(some)
        return wanted.from_plain(rows if chains.are_plain else self.used.to_plain(rows)).reshape(*some.shape[:2], -1)

    def doubted(self, doubts: Sequence[str]) -> _Round:
        return replace(self, doubts=(*self.doubts, *doubts))

    def doubted_for_now(self, doubts: Sequence[str]) -> _Round:
        return replace(self, passing=(*self.passing, *doubts))


def sample_until_converged(plain: Posterior, settings: Settings, workers: Workers, seed: int) -> Result:
    """Only the deadline depends on the clock: a fit that ends before it is decided by the seed."""
    search = _Search(plain, settings, workers, seed)
    with keeping_draws(search.so_far):
        return search.result(search.run())


class _Search:
    """Paths, pilots and runs all start in the coordinates `first`."""

    def __init__(self, plain: Posterior, settings: Settings, workers: Workers, seed: int) -> None:
        self.plain, self.settings, self.workers, self.seed = plain, settings, workers, seed
        self.random = np.random.default_rng(seed)
        self.first = coordinates.initial(plain, settings.deadline)
        self.modes: ModeSearch | None = None
        self.latest: _Round | None = None
        # While there may be newer draws than those, it gives them: as arguments for `_round`.
        self.unexamined: Callable[[], tuple[Coordinates, Chains, NUTSKernel, tuple[str, ...]]] | None = None
        self.places: np.ndarray | None = None
        self.num_gradients, self.is_settled = 0, False

    def run(self) -> _Round:
        settings = self.settings
        if not self.plain.dimension:
            return self._one_mode(np.empty((settings.num_chains, 0)))
        paths = self._paths()
        places = self.first.to_plain(paths.normals.mean[paths.kept])
        if found := improper(probed(self.plain, self.first), np.concatenate([places, self.first.to_plain(paths.ends)])):
            return self._glimpse(paths.starts(settings.num_chains), found)

        if paths_lose_digits(self.first.posterior, paths):
            self.first, self.is_settled = coordinates.non_centred(self.plain), True
            paths = self._paths()
        elif len(paths.distinct()) > 1 and coordinates.can_adapt(self.plain):
            paths = self._in_better_coordinates(paths)
        self.places = places
        search, modes = self._begin(paths, places)
        may_be_ridge = not self.is_settled
        for restart in range(1 + _MOST_RESTARTS):
            # Pilots that crawl along a curved ridge stay apart too, and weighing them costs more than whitening does.
            if modes.are_several and may_be_ridge and self.first.has_fuller_form:
                # Modes that turned up after a run may be where none of the first paths led.
                found_later = np.array([each[-1] for each in modes.positions]) if restart else None
                may_be_ridge, whitened = False, self._in_better_coordinates(paths, True, found_later)
                if whitened is not paths:
                    self.num_gradients, paths = self.num_gradients + search.num_gradients, whitened
                    search, modes = self._begin(paths, places)
            self.workers = replace(self.workers, label=f"Restart {restart}" if restart else "")
            if modes.are_several:
                return self._several_modes(modes).doubted(search.warnings())
            latest = self._one_mode(modes.starts(settings.num_chains), Metric.diagonal(paths.scales))
            if latest.sample.findings.has_mixed and not latest.sample.findings.runaway:
                if (missed := search.check(self._compared(latest))) is None:
                    return replace(latest, is_searched=True).doubted(search.warnings())
                modes, latest = missed, latest.doubted([_MISSED])
            elif self._are_apart(latest):
                modes = search.regroup(self._compared(latest))
            else:
                break
            if time.monotonic() > settings.deadline:
                break
        return latest

    def so_far(self) -> Result | None:
        """After Ctrl-C: the newest draws that there are."""
        latest = self.latest
        if self.unexamined:
            used, chains, kernel, notes = self.unexamined()
            if chains.log_density.size or latest is None:
                latest = self._round(used, replace(chains, interrupted=True), kernel, notes)
        if latest is None:
            return None
        is_finished = latest.sample.findings.converged and not latest.sample.chains.interrupted
        return self.result(latest.doubted_for_now([UNFINISHED] * is_finished))

    def result(self, latest: _Round) -> Result:
        is_given_up = not latest.sample.draws.count or (latest.doubts and time.monotonic() > self.settings.deadline)
        if not is_given_up and loses_digits(latest.used.posterior, np.concatenate(latest.some_in(latest.used))):
            latest = latest.doubted([LOST_DIGITS])
        notes = (*(self.modes.notes() if self.modes else ()), *latest.notes)
        gradients = self.num_gradients + (self.modes.num_gradients if self.modes else 0)
        chains = latest.weighed or latest.sample.chains.tuning or self.settings.kernel
        continuation = Continuation("fit", chains, passing=(self._time_is_up,), is_searched=latest.is_searched)
        continuation = continuation.moved_to(latest.used.posterior, self.plain)
        if latest.weighed and self.modes and self.modes.relabel:
            continuation = replace(continuation, places=self.places)
        return continuation.result(
            latest.sample, self.plain, latest.doubts, latest.passing, notes=notes, num_gradients=gradients
        )

    def _paths(self, starts: np.ndarray | None = None) -> Paths:
        posterior, deadline = self.first.posterior, self.settings.deadline
        is_cheap = step_cost(posterior.cost, posterior.dimension, 0) < _CHEAP_GRADIENT and posterior.backend == "native"
        count = max(2 * _PATHS if is_cheap else _PATHS, self.settings.num_chains)
        paths = pathfinder(posterior, count, self._next_seed(), deadline, starts=starts)
        if starts is None:
            paths = with_splits(posterior, with_far_modes(posterior, paths, self.seed, deadline), self.seed, deadline)
        self.num_gradients += paths.num_gradients
        return paths

    def _begin(self, paths: Paths, places: np.ndarray) -> tuple[ModeSearch, Modes]:
        relabel, settings = relabelling_in(self.first, self.plain, places), self.settings
        self.modes = ModeSearch(self.first.posterior, self.workers, self._next_seed(), settings.deadline, relabel)
        return self.modes, self.modes.begin(paths, settings.num_chains)

    def _in_better_coordinates(
        self, paths: Paths, at_any_cost: bool = False, others: np.ndarray | None = None
    ) -> Paths:
        """Paths that end apart may only have stalled in a curved valley, which would pass for several modes."""
        draws = self.first.to_plain(paths.draws[paths.kept[0]])
        if not np.isfinite(draws).all() or time.monotonic() > self.settings.deadline:
            return paths
        better = coordinates.adapted(self.plain, draws, self._next_seed(), at_any_cost, are_guesses=True)
        ends = paths.normals.mean if others is None else np.vstack([paths.normals.mean, others])
        starts = better.from_plain(self.first.to_plain(ends))
        is_usable = np.isfinite(better.posterior.evaluate(np.nan_to_num(starts))[0] + starts.sum(1))
        if not is_usable[paths.kept[0]] or loses_digits(better.posterior, better.from_plain(draws)):
            return paths
        self.first = better
        return self._paths(coordinates.off_the_ridge(self.plain, better, starts[is_usable]))

    def _one_mode(self, starts: np.ndarray, metric: Metric | None = None) -> _Round:
        settings, most = self.settings, most_draws(self.plain, self.settings.num_chains)
        with self._start(settings.kernel, starts, settings.num_warmup, metric) as run:
            steered, before = SteeredRun(self.plain, self.first, run, self.random, self.is_settled), self.num_gradients
            run.kept_from, latest = 0, None
            steered.warm_up()
            first = count = settings.num_samples or steered.first_count()
            while True:
                self.unexamined = lambda: (steered.used, (own := run.chains()), run.kernel, (steered.note(own),))
                chains = steered.draw(count, 0 if settings.num_samples else most)
                self.num_gradients = before + run.num_gradients
                if chains.timed_out:
                    return self._out_of_time(steered, chains, latest)
                latest = self._examined(steered.used, chains, run.kernel, steered.note(chains))
                findings = latest.sample.findings
                if steered.is_done(findings) or self._are_apart(latest):
                    return latest
                if steered.repair(findings):
                    steered.warm_up()
                    count = max(first, findings.shape[1] // 2)
                elif count := next_count(findings, most):
                    steered.refine(findings)
                else:
                    return latest if findings.has_mixed else latest.doubted_for_now([_gave_up(most)])

    def _several_modes(self, modes: Modes) -> _Round:
        settings, before = self.settings, self.num_gradients
        assert self.modes is not None
        arguments = modes, settings.kernel, settings.num_chains, self._next_seed(), self.workers, settings.deadline
        with StratifiedSampler(self.first.posterior, *arguments, self.modes.relabel) as sampler:
            count, most = settings.num_samples or _USUAL_DRAWS, most_draws(self.plain, settings.num_chains)
            while True:
                chains = sampler.draw(count)
                self.num_gradients = before + sampler.num_gradients
                if not chains.positions.shape[1] and not chains.interrupted:
                    chains = standing_still(self.first.posterior, modes.starts(settings.num_chains), 1)
                latest = self._examined(self.first, chains, settings.kernel)
                notes = (*latest.notes, *sampler.notes(latest.sample.draws))
                latest = replace(latest, notes=notes, is_searched=True, weighed=sampler.weighed)
                latest = latest.doubted(sampler.warnings())
                keep_draws(0, self.first.posterior, chains, settings.kernel, can_go_on=False)
                if sampler.is_stopped:
                    return self._stopped(latest)
                count = min(next_count(latest.sample.findings, most), most - sampler.num_draws)
                if not count or self.modes.warnings():
                    return latest
                if sampler.only_mode is not None:
                    break
        # One mode can be steered and repaired, and a chain that strayed from it starts again.
        scales = modes.positions[sampler.only_mode].std(0)
        alone = self._one_mode(modes.starts(settings.num_chains, sampler.only_mode), Metric.diagonal(scales))
        return replace(alone, notes=(*sampler.notes(latest.sample.draws), *alone.notes), is_searched=True)

    def _glimpse(self, starts: np.ndarray, found: Improper) -> _Round:
        """No number of draws would converge, but a few show which way they run."""
        kernel = replace(self.settings.kernel, max_tree_depth=_GLIMPSE_DEPTH)
        with self._start(kernel, starts, _GLIMPSE, None) as run:
            chains = run.draw(_GLIMPSE)
        self.num_gradients += chains.num_gradients
        if chains.timed_out:
            chains = standing_still(self.first.posterior, starts, 1)
        latest = self._examined(self.first, chains, kernel)
        findings = replace(latest.sample.findings, runaway=found.latent, improper=found)
        return replace(latest, sample=replace(latest.sample, findings=findings))

    def _start(
        self, kernel: NUTSKernel, starts: np.ndarray, num_warmup: int | None, metric: Metric | None
    ) -> PosteriorRun:
        seed, deadline = self._next_seed(), self.settings.deadline
        return self.workers.start(self.first.posterior, kernel, starts, seed, num_warmup, metric, deadline)

    def _examined(self, used: Coordinates, chains: Chains, kernel: NUTSKernel, *notes: str) -> _Round:
        """It becomes the `latest`."""
        self.unexamined = lambda: (used, chains, kernel, notes)
        if chains.interrupted:
            raise KeyboardInterrupt
        self.latest = self._round(used, chains, kernel, notes)
        self.unexamined = None
        return self.latest

    def _round(self, used: Coordinates, chains: Chains, kernel: NUTSKernel, notes: tuple[str, ...]) -> _Round:
        """The draws are of the program's own latents, and in one copy of a symmetric posterior."""
        stored = Coordinates(probed(self.plain, used)) if chains.are_plain else used
        posterior, positions = stored.posterior, chains.positions
        if used.description:
            notes = (f"Sampled {used.description}.", *notes)
        if symmetries(self.plain.binding) and positions.size:
            rows = stored.to_plain(np.concatenate(positions), self.seed)
            relabelling = Relabelling(probed(self.plain, self.first), rows)
            posterior, positions = self.plain, relabelling(rows).reshape(*positions.shape[:2], -1)
            notes = (*relabelling.notes, *notes)
        found = Draws.at(posterior.binding, positions, self.seed, posterior.passes)
        draws = Draws(self.plain.binding, found.shape, found.latents, found.params, self.seed)
        findings = examine(draws, chains, kernel, stored.posterior, self.workers.num_threads)
        return _Round(used, Sample(chains, draws, findings, posterior.backend), notes)

    def _out_of_time(self, steered: SteeredRun, chains: Chains, earlier: _Round | None) -> _Round:
        """The most draws that there are: these, those before a repair, or failing both, some of warm-up."""
        run = steered.run
        if earlier and earlier.sample.draws.count >= chains.log_density.size:
            return self._stopped(earlier)
        if chains.log_density.size:
            return self._stopped(self._examined(steered.used, chains, run.kernel, steered.note(chains)))
        places = np.array([state.position for state in run.states])
        used, chains = steered.last_window or (steered.used, standing_still(run.posterior, places, 1))
        warning = f"{self._time_is_up} It was still warming up, so these are not yet draws from the posterior."
        return self._examined(used, chains, run.kernel).doubted([warning])

    def _stopped(self, latest: _Round) -> _Round:
        if latest.sample.findings.has_explored:
            return replace(latest, notes=(*latest.notes, self._time_is_up))
        return latest.doubted_for_now([self._time_is_up])

    @property
    def _time_is_up(self) -> str:
        return f"`fit` stopped at its limit of {self.settings.max_seconds:g} seconds."

    def _compared(self, latest: _Round) -> np.ndarray:
        """Some of each chain's draws, as the search for modes sees positions."""
        assert self.modes is not None
        some = latest.some_in(self.first)
        return self.modes.relabel(np.concatenate(some)).reshape(some.shape) if self.modes.relabel else some

    def _are_apart(self, latest: _Round) -> bool:
        findings = latest.sample.findings
        return findings.r_hat.value > _APART_R_HAT and not findings.runaway and are_apart(self._compared(latest))

    def _next_seed(self) -> int:
        return int(self.random.integers(2**62))


def _gave_up(most: int) -> str:
    return f"`fit` gave up: {most:,} draws in each chain would not be enough."
