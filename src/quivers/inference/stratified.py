"""Sample a posterior whose modes no chain crosses between: each by itself, and then all in proportion to their masses.

The space is cut into one region for each mode. A chain's draws within a region are draws of the posterior there, even
if it strays at times, and `tempering` gives the region's mass. Each sequence that comes out is an independent run: it
has its own chain in each mode and its own estimate of the masses, so R-hat compares the runs' shares too.

    with StratifiedSampler(posterior, modes, kernel, num_chains, seed, workers, deadline, relabel) as sampler:
        chains = sampler.draw(1000)     # all the draws so far, as from a `ChainRun`; call it again for more

Each of `sampler.warnings()` denies convergence, and `sampler.notes(draws)` describes the modes.
"""

from __future__ import annotations

import functools
import math
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from quivers.inference.convergence import MIN_ESS_PER_CHAIN
from quivers.inference.nuts import Chains, NUTSKernel
from quivers.inference.nuts.chains import Tuning
from quivers.inference.pilots import APART, NEGLIGIBLE, Modes, Relabel, gradient_work, is_needed
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import PosteriorRun, Workers
from quivers.inference.tempering import Evidence, estimate_evidence
from quivers.results.draws import STATISTICS, Draws

# Each chain takes at least so many draws, to weigh its mode by, and this many times what its share calls for.
_FEWEST_DRAWS, _SPARE = 400, 1.2
# Tempering may take this many times the gradients of a mode's chains, and at least so many operations.
_TEMPERING, _CHEAP = 8.0, 3e9
# Modes are dropped if, at so many errors above their estimates, they would still hold less than this share.
_ERRORS, _UNSEEN = 4.0, 1e-4
# A region is where a mode's Student's t, with these degrees of freedom, is the highest. A normal would lose its tails.
_DEGREES = 4.0
# A coordinate tells two modes apart if one is this many times narrower along it, wherever they lie.
_NARROWER = 10.0
# While the shares are rough, the chains run to these multiples of their length, unless a log mass has this error.
_EFFORTS, _HOPELESS = (1, 2, 4), 0.5
# A mode whose first draws diverge is tuned again for each of these in turn.
_ACCEPTANCE = (0.95, 0.99)
# Modes that chains have left are started again up to so often.
_RESTARTS = 4
_MOST_NAMED = 8
_UNKNOWN = Evidence(0.0, np.empty(0), math.inf, 0)


@dataclass
class _Stratum:
    """One mode's chains, and the mass of its region."""

    number: int
    run: PosteriorRun
    evidence: Evidence = _UNKNOWN


@dataclass(frozen=True)
class WeighedModes:
    """What another sampler needs to go on: by the number of each mode that matters, its chains and its mass."""

    modes: Modes
    kernel: NUTSKernel
    strata: dict[int, tuple[Tuning, Evidence]]


class StratifiedSampler:
    """Use it in a `with` statement. With `relabel`, it gives canonical copies. It goes on from any `earlier` one."""

    def __init__(
        self,
        posterior: Posterior,
        modes: Modes,
        kernel: NUTSKernel,
        num_chains: int,
        seed: int,
        workers: Workers,
        deadline: float = math.inf,
        relabel: Relabel | None = None,
        earlier: WeighedModes | None = None,
    ) -> None:
        self.posterior, self.modes, self.kernel, self.num_chains = posterior, modes, kernel, num_chains
        self.deadline, self.relabel, self.random = deadline, relabel, np.random.default_rng([seed, 3])
        self.workers, self.regions = workers, Regions(modes)
        self.num_draws = 0
        self._strata, self._exits = [], ExitStack()
        for number in earlier.strata if earlier else range(len(modes.positions)):
            if earlier:
                tuning, evidence = earlier.strata[number]
                run = self._workers_of(number).resume(posterior, tuning, deadline)
            else:
                run, evidence = self._start(number, kernel), _UNKNOWN
            self._strata.append(_Stratum(number, self._exits.enter_context(run), evidence))
        self._runs = [each.run for each in self._strata]
        self._gradients, self._shortfall, self._restarts_left = 0, 0.0, _RESTARTS
        # The stratum of each draw that was last given out.
        self._picks = np.empty((num_chains, 0), int)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    @property
    def num_gradients(self) -> int:
        return self._gradients + sum(run.num_gradients for run in self._runs)

    @property
    def is_stopped(self) -> bool:
        return any(run.is_stopped for run in self._runs)

    @property
    def evidence(self) -> tuple[float, float]:
        """The log of the modes' total mass, and its standard error. With `relabel`, that of one copy."""
        log_masses, errors = self._log_masses()
        return float(np.logaddexp.reduce(log_masses)), float(np.linalg.norm(_shares(log_masses) * errors))

    @property
    def only_mode(self) -> int | None:
        """Its number, if weighing has left no other."""
        return self._strata[0].number if self._is_weighed and len(self._strata) == 1 else None

    @property
    def weighed(self) -> WeighedModes | None:
        strata = {each.number: (tuning, each.evidence) for each in self._strata if (tuning := each.run.tuning)}
        is_ready = self._is_weighed and len(strata) == len(self._strata)
        return WeighedModes(self.modes, self.kernel, strata) if is_ready else None

    def draw(self, count: int) -> Chains:
        """Add `count` draws to each run. The masses may change, so all the draws are shared out afresh."""
        self.num_draws += count
        if not self._is_weighed and self._extend([_FEWEST_DRAWS] * len(self._strata)):
            self._weigh([math.inf] * len(self._strata))
        for effort in _EFFORTS:
            # Where the masses are in doubt, more draws help to settle them.
            log_masses, errors = self._log_masses()
            shares = np.minimum(_shares(log_masses) * np.exp(np.minimum(_ERRORS * errors, 50)), 1)
            lengths = np.ceil(effort * np.minimum(_SPARE * shares, 1) * self.num_draws).astype(int).tolist()
            if self._extend(lengths) and self.only_mode is None:
                # The error of each share should be less than that of counting independent draws.
                counts = np.maximum(shares, NEGLIGIBLE) * self.num_chains * self.num_draws
                self._weigh((0.5 / np.sqrt(counts)).tolist())
            if self.is_stopped or not self._are_shares_rough or self._log_masses()[1].max() > _HOPELESS:
                break
        chains = self._shared_out() if self._is_weighed else self._runs[0].chains()
        while self._shortfall > NEGLIGIBLE and self._restart_strays():
            chains = self._shared_out()
        return replace(
            chains,
            tuning=None,
            num_gradients=self.num_gradients,
            interrupted=any(run.monitor.interrupted for run in self._runs),
            timed_out=any(run.monitor.timed_out for run in self._runs),
        )

    def warnings(self) -> list[str]:
        count = len(self._strata)
        if not self._is_weighed:
            return [f"The posterior may have {count} modes that matter, and the draws are of only one of them."]
        if self._are_shares_rough:
            return [
                f"The posterior has {count} modes that may matter, and independent runs do not agree on their shares. "
                "Narrow the priors to the mode that you mean."
            ]
        if self._shortfall > NEGLIGIBLE:
            return [f"The posterior has {count} modes that matter, and the chains will not stay in one of them."]
        return []

    def notes(self, draws: Draws) -> list[str]:
        """`draws` are those that were last given out. It names the element that best tells the modes apart."""
        if not self._picks.size:
            return []
        shares, errors = self._share_errors()
        seen = [each for each in np.argsort(-shares).tolist() if (self._picks == each).sum() > 1]
        if len(seen) < 2:
            return [f"Weighed {len(self.modes.positions)} modes, of which one holds nearly all the mass."]
        names = list(draws.latents)
        columns = draws.columns(names)
        means, spreads = (np.stack([f(columns[self._picks == each], 0) for each in seen]) for f in (np.mean, np.std))
        with np.errstate(all="ignore"):
            widest = int(np.nanargmax(np.ptp(means, 0) / spreads.sum(0)))
        element = [element for name in names for element in draws.element_names(name)][widest]
        places = [f"{x:.4g} ({share:.1%})" for x, share in zip(means[:, widest], shares[seen], strict=True)]
        return [
            f"The posterior has {len(seen)} modes that matter: `{element}` is near {', '.join(places[:_MOST_NAMED])}"
            f"{', …' * (len(places) > _MOST_NAMED)}. Each was sampled by itself, and the draws are shared out by "
            f"these masses, whose standard errors are at most {errors.max():.2%}."
        ]

    @property
    def _is_weighed(self) -> bool:
        return self._strata[0].evidence is not _UNKNOWN

    @property
    def _are_shares_rough(self) -> bool:
        """Whether any is known less well than from the independent draws that convergence asks for."""
        shares, errors = self._share_errors()
        is_rough = errors > np.sqrt(shares * (1 - shares) / (MIN_ESS_PER_CHAIN * self.num_chains))
        # The delta method means nothing where a mass is not even known to within a factor of e.
        return len(shares) > 1 and bool(is_rough.any() or self._log_masses()[1].max() > 1)

    def _extend(self, lengths: list[int]) -> bool:
        """Bring each stratum's chains up to a length. Return whether they got there."""
        for stratum, length in zip(self._strata, lengths, strict=True):
            run = stratum.run
            while length > run.num_draws and not self.is_stopped:
                chains = run.draw(length - run.num_draws)
                higher = [each for each in _ACCEPTANCE if each > run.kernel.target_accept]
                # Once it is weighed, its draws are needed as they are.
                if higher and chains.diverging.any() and stratum.evidence is _UNKNOWN and not self.is_stopped:
                    run.retune(replace(run.kernel, target_accept=higher[0]))
        return not self.is_stopped

    def _restart_strays(self) -> bool:
        """A chain that leaves its mode by a rare chance, as from a spike, may never come back. Say whether any did."""
        if not self._restarts_left or self.is_stopped:
            return False
        self._restarts_left, has_restarted = self._restarts_left - 1, False
        for stratum in self._strata:
            if (self._located(stratum.run.chains())[1] == stratum.number).mean(1).min() < 1 / _SPARE:
                run = self._exits.enter_context(self._start(stratum.number, stratum.run.kernel))
                self._runs.append(run)
                run.draw(stratum.run.num_draws)
                if run.is_stopped:
                    return False
                stratum.run, has_restarted = run, True
        return has_restarted

    def _start(self, number: int, kernel: NUTSKernel) -> PosteriorRun:
        starts = self.modes.starts(self.num_chains, number)
        return self._workers_of(number).start(self.posterior, kernel, starts, self._next_seed(), deadline=self.deadline)

    def _workers_of(self, number: int) -> Workers:
        return replace(self.workers, label=f"Mode {number + 1} of {len(self.modes.positions)}")

    def _weigh(self, tolerances: list[float]) -> None:
        """Estimate each region's mass, and drop those that are negligible."""
        for stratum, tolerance in zip(self._strata, tolerances, strict=True):
            if stratum.evidence.error <= tolerance < math.inf:
                continue
            chains, regions = self._located(stratum.run.chains())
            cheap = _CHEAP / gradient_work(self.posterior) / len(self._strata)
            stratum.evidence = estimate_evidence(
                self.posterior,
                [rows[where == stratum.number] for rows, where in zip(chains.positions, regions, strict=True)],
                self._next_seed(),
                tolerance=tolerance,
                most_gradients=max(_TEMPERING * stratum.run.num_gradients, cheap),
                deadline=self.deadline,
                region=functools.partial(self._is_in, stratum.number),
                guide=self.modes.positions[stratum.number],
            )
            self._gradients += stratum.evidence.num_gradients
        log_masses, errors = self._log_masses()
        # The error of the largest counts against every other.
        is_kept = is_needed(log_masses, _ERRORS * np.hypot(errors, errors[log_masses.argmax()]), _UNSEEN)
        self._strata = [stratum for stratum, keep in zip(self._strata, is_kept, strict=True) if keep]

    def _is_in(self, number: int, positions: np.ndarray) -> np.ndarray:
        is_inside = self.regions.of(positions) == number
        if self.relabel:
            is_inside &= np.isclose(self.relabel(np.nan_to_num(positions)), positions, 1e-7, 1e-10).all(1)
        return is_inside

    def _located(self, chains: Chains) -> tuple[Chains, np.ndarray]:
        """With canonical positions, and the region of each."""
        rows = chains.positions.reshape(-1, self.posterior.dimension)
        rows = self.relabel(rows) if self.relabel else rows
        regions = self.regions.of(rows).reshape(chains.positions.shape[:2])
        return replace(chains, positions=rows.reshape(chains.positions.shape)), regions

    def _shared_out(self) -> Chains:
        """Each draw picks a mode by its run's masses, and takes the run's next unused draw in that region."""
        located = [self._located(each.run.chains()) for each in self._strata]
        located = [(chains, regions) for chains, regions in located if len(regions) == self.num_chains]
        regions = np.concatenate([regions for _, regions in located], 1)
        sources, picks, self._shortfall = [], [], 0.0
        for run, where in enumerate(regions):
            shares = _shares(np.array([each.evidence.by_run[run] for each in self._strata]))
            picked = self.random.choice(len(shares), 2 * self.num_draws, p=shares)
            rows = np.full(len(picked), -1)
            for index, stratum in enumerate(self._strata):
                places, available = np.flatnonzero(picked == index), np.flatnonzero(where == stratum.number)
                rows[places[: len(available)]] = available[: len(places)]
            # The draws end where the regions that have run out begin to matter, unless that is very early.
            missing = np.cumsum(rows[: self.num_draws] < 0) / np.arange(1, self.num_draws + 1)
            length = max(np.flatnonzero(missing <= NEGLIGIBLE).max(initial=0) + 1, self.num_draws // 2)
            self._shortfall = max(self._shortfall, float((rows[:length] < 0).mean()))
            sources.append(rows[rows >= 0][:length])
            picks.append(picked[rows >= 0][:length])
        length = min(map(len, sources))
        self._picks = np.array([each[:length] for each in picks])
        at = np.arange(self.num_chains)[:, None], np.array([each[:length] for each in sources])
        by_draw = {
            name: np.concatenate([getattr(chains, name) for chains, _ in located], 1)[at]
            for name in ("positions", *STATISTICS)
        }
        return replace(located[0][0], **by_draw)

    def _log_masses(self) -> tuple[np.ndarray, np.ndarray]:
        log_masses, errors = np.array([(each.evidence.log_mass, each.evidence.error) for each in self._strata]).T
        return log_masses, np.minimum(errors, 1e6)

    def _share_errors(self) -> tuple[np.ndarray, np.ndarray]:
        """Each mode's share and its standard error, by the delta method."""
        log_masses, errors = self._log_masses()
        shares = _shares(log_masses)
        return shares, shares * np.linalg.norm((np.eye(len(shares)) - shares) * errors, axis=1)

    def _next_seed(self) -> int:
        return int(self.random.integers(2**62))


class Regions:
    """A partition of the space, by the coordinates in which some two of the modes differ most."""

    def __init__(self, modes: Modes) -> None:
        means, spreads = (np.stack([f(each, 0) for each in modes.positions]) for f in (np.mean, np.std))
        gaps = np.abs(means[:, None] - means) / (spreads[:, None] + spreads)
        is_telling = (gaps > APART) | (np.abs(np.log(spreads[:, None] / spreads)) > math.log(_NARROWER))
        is_telling |= ~is_telling.any(2, keepdims=True)
        self.coordinates = np.flatnonzero(is_telling[np.triu_indices(len(means), 1)].any(0))
        self.means, self.spreads = means[:, self.coordinates], spreads[:, self.coordinates]

    def of(self, positions: np.ndarray) -> np.ndarray:
        values, power = positions[:, self.coordinates], (_DEGREES + len(self.coordinates)) / 2
        costs = [
            np.log(spread).sum() + power * np.log1p((((values - mean) / spread) ** 2).sum(1) / _DEGREES)
            for mean, spread in zip(self.means, self.spreads, strict=True)
        ]
        return np.argmin(costs, 0)


def _shares(log_masses: np.ndarray) -> np.ndarray:
    return np.exp(log_masses - np.logaddexp.reduce(log_masses))
