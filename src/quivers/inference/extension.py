"""More draws for a fit that has ended: its chains go on as they were tuned, and all the draws are judged again."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any

import numpy as np
import torch

from quivers.backends.cores import using_threads
from quivers.dsl.loader import Functions
from quivers.errors import InferenceError
from quivers.inference.automatic import coordinates
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.automatic.rounding import loses_digits
from quivers.inference.automatic.whitening import mapped
from quivers.inference.convergence import MAX_R_HAT, Findings, examine
from quivers.inference.mode_search import UNFINISHED, other_modes
from quivers.inference.nuts import Chains, NUTSKernel
from quivers.inference.nuts.chains import Tuning
from quivers.inference.pilots import Relabel, thinned
from quivers.inference.posterior import Posterior
from quivers.inference.relabel import Relabelling, symmetries
from quivers.inference.sampling import Interrupted, Sample, Workers, keeping_draws, warn_of
from quivers.inference.stratified import StratifiedSampler, WeighedModes
from quivers.ir.ops import HOST
from quivers.model.limits import check_draws
from quivers.model.passes import UNCONSTRAINED, calls_of
from quivers.model.target import Passes
from quivers.results.draws import STATISTICS, Draws
from quivers.results.result import Result, read_result
from quivers.util import require_count

_REMEDIES = {
    "fit": "Look for a scale that can reach 0, a step in the density, or a prior that is far too wide.",
    "MCMC": "`quivers.fit` repairs this, or raise `target_accept`, or write a hierarchy as `mu + tau * z`.",
}
_OUT_OF_TIME = "The extension stopped at the limit of `max_seconds`."
# If a relabelling moves more than this share of the earlier draws, they were not in its copy.
_MOST_MOVED = 0.05
# Several modes are shared out among at least so many draws. Coordinates are chosen from about so many of each chain.
_FEWEST_SHARED, _PROBES = 100, 64
# A function has changed if the log density at one of so many draws has, by more than rounding in float32 explains.
_WITNESSES, _NATS, _ROUNDING = 16, 0.01, 1e-7
# These fields of a `Continuation` are keys of the saved format.
_RECORDED = "call", "passing", "is_searched", "witnesses"


def load_result(path: str | os.PathLike[str], functions: Functions | None = None) -> Result:
    """Read what `result.save` wrote, or a checkpoint. No code in it runs, so any `functions` must be passed again."""
    return read_result(path, functions, Continuation.of_record)


@dataclass(frozen=True)
class Continuation:
    """How a result's chains go on. It holds no draws and no compiled code, so it costs a result little, and pickles.

    `call` is "fit" or "MCMC". With a bare kernel for `chains`, they must first warm up again.
    """

    call: str
    chains: Tuning | WeighedModes | NUTSKernel
    # The coordinates that they are in: the passes, and the data that those add.
    passes: Passes = UNCONSTRAINED
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    # For several modes: the plain positions that chose their copy of a symmetric posterior.
    places: np.ndarray | None = None
    # The warnings and notes that more draws make out of date.
    passing: tuple[str, ...] = ()
    # Whether there has been a search for modes that the draws miss.
    is_searched: bool = False
    # Whether the coordinates differ from those of the first draws.
    has_moved: bool = False
    # Where the program calls Python functions, which may change: some plain positions, and the log density at each.
    witnesses: tuple[np.ndarray, np.ndarray] | None = None
    # For a result that a checkpoint had stored: it rebuilds the chains as they were tuned, if the file is still there.
    replay: Callable[[], Continuation | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"replay": None}

    def record(self) -> dict[str, Any] | None:
        """As plain data, with which the chains warm up again. New ones would not keep several modes' shares."""
        if isinstance(self.chains, WeighedModes):
            return None
        kernel = self.chains if isinstance(self.chains, NUTSKernel) else self.chains.kernel
        return {name: getattr(self, name) for name in _RECORDED} | {"kernel": asdict(kernel)}

    @staticmethod
    def of_record(record: Mapping[str, Any]) -> Continuation:
        known = {each.name for each in fields(NUTSKernel)}
        kernel = NUTSKernel(**{name: x for name, x in record["kernel"].items() if name in known})
        return Continuation(chains=kernel, **{name: record[name] for name in _RECORDED})

    def witnessed(self, draws: Draws, plain: Posterior) -> Continuation:
        if self.witnesses or not (plain.binding.instance.has_host_calls and draws.count):
            return self
        positions = _plain_rows(draws, plain, slice(None, None, -(-draws.count // _WITNESSES)))
        return replace(self, witnesses=(positions, plain.evaluate(positions)[0]))

    def moved_to(self, used: Posterior, plain: Posterior) -> Continuation:
        own = plain.binding.evaluator.data
        added = {name: x.numpy(force=True) for name, x in used.binding.evaluator.data.items() if name not in own}
        return replace(self, passes=used.passes, constants=added)

    def __call__(self, result: Result, num_samples: int, **workers: Any) -> Result:
        require_count("num_samples", num_samples, 1)
        with using_threads(workers.get("num_threads")):
            how = (self.replay() if self.replay else None) or replace(self, replay=None)
            return warn_of(how.extend(result, num_samples, Workers(**workers))[0], stacklevel=4)

    def extend(
        self, result: Result, count: int, workers: Workers, deadline: float = math.inf
    ) -> tuple[Result, Findings]:
        binding, (num_chains, length) = result.binding, result.shape
        if not all(torch.equal(x, result.params[array.node.attr]) for array, x in binding.param_values().items()):
            raise InferenceError("The model's `param`s have changed since this fit, so its chains cannot go on.")
        plain, workers = Posterior.of(binding, result.backend), replace(workers, label="Extending")
        if self.witnesses:
            self._refuse_other_density(plain, *self.witnesses)
        check_draws(num_chains * (length + count), plain.dimension)
        seed = int(np.random.default_rng([result.seed % 2**64, length]).integers(2**62))
        rows = _plain_positions(result, plain)
        used = self._coordinates(plain, rows, seed)
        earlier = np.nan_to_num(used.from_plain(np.concatenate(rows))).reshape(num_chains, length, -1)
        chains, following, doubts = self._draw(used, plain, earlier, count, seed, workers, deadline)
        if len(chains.positions) < num_chains:  # Ctrl-C kept only some of them.
            raise Interrupted(result)

        def judged(chains: Chains) -> tuple[Result, Findings]:
            draws = self._joined(result, rows, chains, used, plain, seed)
            statistics = {name: getattr(chains, name) for name in STATISTICS}
            for name in ("log_density", "energy") * (following.has_moved and chains.energy.size > 0):
                # Other coordinates shift them, which would pass for slow mixing.
                statistics[name] = statistics[name] + result.run.statistics[name].mean() - statistics[name].mean()
            joined: Any = {name: np.hstack([result.run.statistics[name], x]) for name, x in statistics.items()}
            whole = replace(chains, positions=np.hstack([earlier, chains.positions]), **joined)
            kernel = self.chains if isinstance(self.chains, NUTSKernel) else self.chains.kernel
            findings = examine(draws, whole, kernel, used.posterior, workers.num_threads)
            sample = Sample(whole, draws, findings, plain.backend)

            kept = [*dict.fromkeys([*(each for each in result.run.warnings if each not in self.passing), *doubts])]
            notes = [each for each in result.run.notes if each not in self.passing]
            again = ", after warming up again from their last draws" * isinstance(self.chains, NUTSKernel)
            notes.append(f"Extended the chains from {length:,} draws to {draws.shape[1]:,}{again}.")
            run = {"notes": tuple(notes), "num_gradients": result.num_gradients + chains.num_gradients}
            return following.concluded(sample, plain, workers, deadline, kept, **run), findings

        with keeping_draws(lambda: judged(replace(chains, interrupted=True))[0]):
            return judged(chains)

    def concluded(
        self,
        sample: Sample,
        plain: Posterior,
        workers: Workers,
        deadline: float = math.inf,
        doubts: Sequence[str] = (),
        **run: Any,
    ) -> Result:
        """The result, after a search for other modes if one is due. Ctrl-C, then or before, raises `Interrupted`."""
        chains, findings, is_searched = sample.chains, sample.findings, self.is_searched
        passing, is_interrupted = [_OUT_OF_TIME] * (chains.timed_out and not findings.has_explored), chains.interrupted

        def positions() -> np.ndarray:
            return chains.positions if self.call == "MCMC" else _plain_positions(sample.draws, plain)

        if findings.converged and plain.dimension and not (is_searched or is_interrupted):
            try:
                found = other_modes(plain, thinned(positions()), sample.draws.seed, workers, "chains", deadline)
            except KeyboardInterrupt:
                found, is_interrupted = [UNFINISHED], True
            is_searched = UNFINISHED not in found
            doubts, passing = ([*doubts, *found], passing) if is_searched else (doubts, found)
        is_apart = self.call == "MCMC" and findings.r_hat.value >= MAX_R_HAT
        if is_apart and (relabelling := Relabelling(plain, positions())):
            passing.append(relabelling.warning)
        result = replace(self, is_searched=is_searched).result(sample, plain, doubts, passing, **run)
        if is_interrupted:
            raise Interrupted(result)
        return result

    def result(
        self, sample: Sample, plain: Posterior, doubts: Sequence[str], passing: Sequence[str], **run: Any
    ) -> Result:
        """Both `doubts` and `passing` deny convergence, but only the first outlast an extension."""
        findings, remedy = sample.findings, _REMEDIES[self.call]
        result = sample.result(remedy, [*doubts, *passing], **run)
        is_over = isinstance(self.chains, NUTSKernel) or not result.count or findings.improper
        passing = (*self.passing, *passing, *findings.warnings(remedy), *findings.notes())
        result.continuation = None if is_over else replace(self.witnessed(sample.draws, plain), passing=passing)
        return result

    @staticmethod
    def _refuse_other_density(plain: Posterior, positions: np.ndarray, before: np.ndarray) -> None:
        if not np.allclose(plain.evaluate(positions)[0], before, _ROUNDING, _NATS, equal_nan=True):
            names = dict.fromkeys(f"`{HOST.of(call).name}`" for call in calls_of(plain.target))
            raise InferenceError(
                f"The Python function {' or '.join(names)} gives other values than in this fit, so more draws would "
                "be of another posterior.",
                hint="Put back what it reads as it was, or fit again.",
            )

    def _coordinates(self, plain: Posterior, rows: np.ndarray, seed: int) -> Coordinates:
        binding = plain.binding
        if self.passes != UNCONSTRAINED:
            added = {name: torch.tensor(x, device=binding.device) for name, x in self.constants.items()}
            return Coordinates(Posterior.of(binding.with_constants(added), plain.backend, passes=self.passes))
        if not (isinstance(self.chains, NUTSKernel) and self.call == "fit" and coordinates.can_adapt(plain)):
            return Coordinates(plain)
        some = np.concatenate(rows[:, :: rows.shape[1] // _PROBES + 1])
        chosen = coordinates.adapted(plain, some, seed)
        return coordinates.non_centred(plain) if loses_digits(chosen.posterior, chosen.from_plain(some)) else chosen

    def _draw(
        self,
        used: Coordinates,
        plain: Posterior,
        earlier: np.ndarray,
        count: int,
        seed: int,
        workers: Workers,
        deadline: float,
    ) -> tuple[Chains, Continuation, list[str]]:
        """The new draws, how to go on from those, and any doubts about them."""
        posterior, how, following = used.posterior, self.chains, replace(self, passing=())
        if isinstance(how, WeighedModes):
            relabel = None if self.places is None else relabelling_in(used, plain, self.places)
            arguments = how.modes, how.kernel, len(earlier), seed, workers, deadline, relabel, how
            with StratifiedSampler(posterior, *arguments) as sampler:
                chains = sampler.draw(max(count, _FEWEST_SHARED))
                while (missing := count - chains.energy.shape[1]) > 0 and not sampler.is_stopped:
                    chains = sampler.draw(max(missing, _FEWEST_SHARED))
            first: dict[str, Any] = {name: getattr(chains, name)[:, :count] for name in ("positions", *STATISTICS)}
            return replace(chains, **first), replace(following, chains=sampler.weighed or how), sampler.warnings()
        if isinstance(how, Tuning):
            run = workers.resume(posterior, how, deadline)
        else:
            run = workers.start(posterior, how, earlier[:, -1], seed, deadline=deadline)
            following = replace(following.moved_to(posterior, plain), has_moved=True)
        with run:
            run.kept_from = earlier.shape[1]
            chains = run.draw(count)
        return chains, replace(following, chains=chains.tuning or how), []

    def _joined(
        self, result: Result, rows: np.ndarray, chains: Chains, used: Coordinates, plain: Posterior, seed: int
    ) -> Draws:
        """The earlier draws and the new, in one copy of a symmetric posterior. `rows` are the earlier, plain."""
        posterior, positions, earlier = used.posterior, chains.positions, result
        if self.call == "fit" and symmetries(plain.binding) and positions.size:
            relabelling = Relabelling(coordinates.probed(plain, used), rows)
            new = used.to_plain(np.concatenate(positions), seed)
            posterior, positions = plain, relabelling(new).reshape(*positions.shape[:2], -1)
            if ((moved := relabelling(rows)) != rows).any(2).mean() > _MOST_MOVED:
                earlier = Result(Draws.at(plain.binding, moved, seed), result.run)
        added = Draws.at(posterior.binding, positions, seed, posterior.passes)
        latents = {name: torch.cat([earlier[name], added[name]], 1).flatten(0, 1) for name in result.latents}
        shape = result.shape[0], result.shape[1] + added.shape[1]
        return Draws(result.binding, shape, latents, result.params, result.seed)


def relabelling_in(used: Coordinates, plain: Posterior, places: np.ndarray) -> Relabel | None:
    """Of positions in these coordinates, to the copy that suits some plain ones."""
    relabelling = Relabelling(coordinates.probed(plain, used), places)
    return (lambda rows: used.from_plain(relabelling(used.to_plain(rows)))) if relabelling else None


def _plain_positions(draws: Draws, plain: Posterior) -> np.ndarray:
    """Of shape (chains, draws, dimension)."""
    return _plain_rows(draws, plain, slice(None)).reshape(*draws.shape, plain.dimension)


def _plain_rows(draws: Draws, plain: Posterior, some: slice) -> np.ndarray:
    sites, count = plain.binding.model.latents, len(range(draws.count)[some])
    if not plain.dimension:
        return np.empty((count, 0))
    values = np.hstack([draws.latents[site.name][some].numpy(force=True).reshape(count, -1) for site in sites])
    return mapped(plain.binding, plain.target.inverse, [site.value for site in sites], values)
