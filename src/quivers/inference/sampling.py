"""Run chains of NUTS on threads or an executor, and make their positions into examined draws and a result."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from quivers.backends.native.function import one_blas_thread
from quivers.errors import ConvergenceWarning, InferenceError
from quivers.inference.convergence import Findings, examine
from quivers.inference.executors import ExecutorEngine
from quivers.inference.journal import active_journal, recording
from quivers.inference.nuts import Chains, Metric, NUTSKernel
from quivers.inference.nuts.chains import ChainRun, Tuning, check_run
from quivers.inference.nuts.jumps import NO_JUMPS
from quivers.inference.nuts.sampler import ChainState, Output, Stage
from quivers.inference.nuts.threads import Engine, Monitor, Threads
from quivers.inference.posterior import Posterior
from quivers.inference.starts import choose_starts
from quivers.ir.memory import FEW_VALUES, release_freed_memory
from quivers.model.limits import check_draws
from quivers.results.draws import Draws, RunRecord
from quivers.results.result import Result

_RETUNING_POINTS = 500  # From each chain.


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the sampler. `result` holds the finished draws."""

    def __init__(self, result: Result) -> None:
        super().__init__("sampling was interrupted; the finished draws are in this exception's `result`")
        self.result = result


@contextmanager
def keeping_draws(so_far: Callable[[], Result | None]) -> Iterator[None]:
    """Wherever Ctrl-C strikes within this, it carries the result of the draws `so_far`, if there is one.

    A second Ctrl-C gives that up.
    """
    try:
        yield
    except Interrupted:
        raise
    except KeyboardInterrupt:
        with recording(None):  # A checkpoint's next call will not take these steps.
            result = so_far()
        if result is None:
            raise
        raise Interrupted(result) from None


def warn_of(result: Result, stacklevel: int = 3) -> Result:
    """Give a `ConvergenceWarning` for each reason to doubt it, at the line that called the caller."""
    for message in result.warnings:
        warnings.warn(message, ConvergenceWarning, stacklevel=stacklevel)
    return result


@dataclass(frozen=True)
class Sample:
    """Chains, the draws that they stand for, and what the diagnostics say of them."""

    chains: Chains
    draws: Draws
    findings: Findings
    backend: str

    @staticmethod
    def of(posterior: Posterior, kernel: NUTSKernel, chains: Chains, seed: int, workers: Workers) -> Sample:
        draws = Draws.at(posterior.binding, chains.positions, seed, posterior.passes)
        return Sample(chains, draws, examine(draws, chains, kernel, posterior, workers.num_threads), posterior.backend)

    def result(self, remedy: str = "", doubts: Sequence[str] = (), **run: Any) -> Result:
        """`remedy` is for divergences. Each of the `doubts` denies convergence. `run` sets `RunRecord` fields."""
        reasons = [*doubts, *self.findings.warnings(remedy)]
        made = RunRecord.of_chains(self.chains, self.backend, self.findings.converged and not doubts, reasons)
        made = replace(made, **run)
        return Result(self.draws, replace(made, notes=(*made.notes, *self.findings.notes())))


def sample_posterior(
    posterior: Posterior,
    kernel: NUTSKernel,
    num_chains: int,
    num_warmup: int | None,
    num_samples: int,
    seed: int,
    workers: Workers,
) -> Sample:
    """One run with fixed settings, from starts that are chosen here."""
    chains = workers.sample(
        posterior, kernel, choose_starts(posterior, num_chains, seed), num_warmup, num_samples, seed
    )
    return Sample.of(posterior, kernel, chains, seed, workers)


@dataclass(frozen=True)
class Workers:
    """Where chains run, and the `label` of their progress bar. The draws do not depend on it."""

    num_threads: int | None = None
    progress: bool | None = None
    executor: Executor | None = None
    label: str = ""

    def __post_init__(self) -> None:
        if self.executor is not None and (isinstance(self.executor, type) or not hasattr(self.executor, "submit")):
            raise InferenceError(
                f"`executor` must be a running `concurrent.futures.Executor`, not {self.executor!r}.",
                hint="Pass a `ProcessPoolExecutor` that starts by `spawn`, or `client.get_executor()` from Dask.",
            )

    def start(
        self,
        posterior: Posterior,
        kernel: NUTSKernel,
        starts: np.ndarray,
        seed: int,
        num_warmup: int | None = None,
        metric: Metric | None = None,
        deadline: float = math.inf,
    ) -> PosteriorRun:
        """A run of one chain from each row of `starts`, for a `with` statement. See `ChainRun`."""
        starts = check_run(starts, posterior.dimension, num_warmup, self.num_threads)
        monitor = Monitor(self.progress, deadline, self.label)
        return PosteriorRun(self, posterior, kernel, monitor, starts, seed, num_warmup, metric)

    def resume(self, posterior: Posterior, tuning: Tuning, deadline: float = math.inf) -> PosteriorRun:
        """A run that goes on where another ended. It counts its own iterations and gradients."""
        run = self.start(posterior, tuning.kernel, np.array([x.position for x in tuning.states]), 0, 0, None, deadline)
        run.states = [replace(state, iterations=0, num_gradients=0) for state in tuning.states]
        run.warmup.steps_per_draw = tuning.steps_per_draw
        return run

    def sample(
        self,
        posterior: Posterior,
        kernel: NUTSKernel,
        starts: np.ndarray,
        num_warmup: int | None,
        num_samples: int,
        seed: int,
    ) -> Chains:
        """A whole run."""
        with self.start(posterior, kernel, starts, seed, num_warmup) as run:
            run.kept_from = 0
            return run.draw(num_samples)

    def engine(self, posterior: Posterior, kernel: NUTSKernel, monitor: Monitor) -> Engine:
        if self.executor is None:
            return Threads(posterior.compiled(), kernel, monitor, self.num_threads)
        return ExecutorEngine(self.executor, posterior, kernel, monitor)


class Recoding(Protocol):
    """From a posterior's positions to plain ones of the same length, and back. Both take rows."""

    def make_plain(self, positions: np.ndarray) -> None: ...

    def from_plain(self, positions: np.ndarray) -> np.ndarray: ...


class PosteriorRun(ChainRun):
    """A run on a posterior. It can move to other coordinates, and warm up again from its own draws.

    Under a checkpoint each stage is a step of the journal. If its draws are the result's, they are also stored by name,
    from the number `kept_from` on. With a `recoding`, its draws are plain positions, which take the place of its own.
    """

    def __init__(
        self,
        workers: Workers,
        posterior: Posterior,
        kernel: NUTSKernel,
        monitor: Monitor,
        starts: np.ndarray,
        seed: int,
        num_warmup: int | None,
        metric: Metric | None,
    ) -> None:
        self.workers, self.posterior = workers, posterior
        self.kept_from: int | None = None
        self.recoding: Recoding | None = None
        engine = workers.engine(posterior, kernel, monitor)
        super().__init__(engine, monitor, starts, seed, num_warmup if posterior.dimension else 0, metric)
        self.warmup.plates = posterior.plates
        if journal := active_journal():
            journal.watch(monitor)

    def __exit__(self, *error: object) -> None:
        if journal := active_journal():
            journal.release(self.monitor)
        super().__exit__(*error)

    def draw(self, count: int) -> Chains:
        total = self.num_draws + count
        # The draws so far are in memory already. Plain ones become the result as they are.
        copies = (1 if self.recoding else 2) + count / max(total, 1)
        check_draws(len(self.states) * total, self.posterior.dimension, copies=copies)
        if not self.posterior.dimension:
            self._lengths = [self.num_draws + count] * len(self.states)
            return self.chains()
        before = list(self._lengths)
        with self.engine.running():
            try:
                super().draw(count)
            finally:  # Ctrl-C leaves the draws to be read.
                for rows, begin, end in zip(self._positions, before, self._lengths, strict=True):
                    if self.recoding:
                        self.recoding.make_plain(rows[begin:end])
        return self.chains()

    def reserve(self, length: int) -> None:
        if length > self._positions.shape[1]:
            check_draws(len(self.states) * length, self.posterior.dimension, copies=1)
            super().reserve(length)
            if self._positions.size > FEW_VALUES:
                release_freed_memory()

    def chains(self) -> Chains:
        if self.posterior.dimension:
            return replace(super().chains(), are_plain=self.recoding is not None)
        chains = standing_still(self.posterior, np.empty((len(self.states), 0)), self.num_draws)
        return replace(chains, tuning=self.tuning)

    def recent_positions(self) -> np.ndarray:
        """Points to estimate a metric from, of shape (chains, count, dimension), ending where each chain is.

        They are spread over the draws if there are any, and are otherwise the latest of warm-up.
        """
        if self.num_draws and not self.is_warming_up:
            stride = math.ceil(self.num_draws / min(self.warmup.capacity, _RETUNING_POINTS))
            positions = self._positions[:, (self.num_draws - 1) % stride : self.num_draws : stride]
            if self.recoding:
                positions = np.array([self.recoding.from_plain(each) for each in positions])
                positions[:, -1] = [state.position for state in self.states]
            return positions
        rows = [
            np.vstack([points[0, :-1], state.position])
            for points, state in zip(self.warmup.history, self.states, strict=True)
        ]
        count = max(map(len, rows))  # A chain that has fewer repeats them.
        return np.array([each[((np.arange(count) + 1) * len(each) - 1) // count] for each in rows])

    def move_to(
        self, posterior: Posterior, positions: np.ndarray, kernel: NUTSKernel | None = None, is_settled: bool = False
    ) -> None:
        """Carry warm-up on in another posterior, given `recent_positions()` mapped into it. Any draws are dropped.

        Each chain goes on from the last of its positions at which the density is finite. If warm-up `is_settled`, those
        give the last metric, and only the step size is left to tune.
        """
        metric = Metric.diagonal(np.ones(posterior.dimension))
        states = [replace(state, metric=metric, jumps=NO_JUMPS) for state in self.states]
        self._resume(posterior, kernel or self.kernel, states, positions, is_settled)
        self.discard_draws()
        self.recoding = None

    def retune(self, kernel: NUTSKernel | None = None, keep_draws: bool = False) -> None:
        """Estimate the metric afresh from the draws, and reopen warm-up to tune the step size."""
        if self.is_stopped or not self.posterior.dimension:
            return
        self._resume(self.posterior, kernel or self.kernel, self.states, self.recent_positions(), is_settled=True)
        if not keep_draws:
            self.discard_draws()

    @property
    def _takes_turns(self) -> bool:
        return super()._takes_turns or active_journal() is not None

    def _run_stage(self, stage: Stage, outputs: list[Output]) -> None:
        if (journal := active_journal()) is None:
            return super()._run_stage(stage, outputs)
        before = self.states

        def compute() -> tuple[list[dict[str, Any]], list[Output]]:
            after = self.engine.advance(before, stage, outputs)
            # A stage leaves the metric as it is, and that can be large.
            return [{name: x for name, x in vars(state).items() if name != "metric"} for state in after], outputs

        changes, found = journal.step(self.posterior, (self.kernel, stage, before), compute, {"Output": Output})
        self.states = [replace(state, **each) for state, each in zip(before, changes, strict=True)]
        for output, rows in zip(outputs, found, strict=True):
            for out, part in zip(output, rows, strict=True):
                if out is not None and out is not part:
                    out[:] = part
        if self.kept_from is not None and self.warmup.stage is None and stage.length:
            new = np.s_[:, self.num_draws : self.num_draws + stage.length]
            chains = self._gather(self._positions[new], self._statistics[new], [stage.length] * len(before))
            keep_draws(self.kept_from + self.num_draws, self.posterior, chains, self.kernel)

    def _resume(
        self,
        posterior: Posterior,
        kernel: NUTSKernel,
        states: list[ChainState],
        positions: np.ndarray,
        is_settled: bool,
    ) -> None:
        history, moved = [], []
        for state, rows in zip(states, positions, strict=True):
            values, gradients = posterior.evaluate(np.nan_to_num(rows))
            points = np.stack([rows, gradients])
            points = points[:, np.isfinite(values) & np.isfinite(points).all(axis=(0, 2))]
            if not points.shape[1]:
                raise InferenceError("A chain cannot go on, as the density is 0 at all its recent positions.")
            history.append(points)
            count = state.num_gradients + len(rows)
            moved.append(replace(state, position=points[0, -1], gradient=None, num_gradients=count))
        self.engine.close()
        self.posterior, self.engine = posterior, self.workers.engine(posterior, kernel, self.monitor)
        self._needs_scales, self.warmup.plates = positions.shape[1] == 1, posterior.plates
        with one_blas_thread():
            self.states = self.warmup.resume(kernel, self.engine.cost, moved, history, is_settled)


def keep_draws(first: int, posterior: Posterior, chains: Chains, kernel: NUTSKernel, can_go_on: bool = True) -> None:
    """Under a checkpoint, store them by name, as the draws from number `first` on. A replay finds them there."""
    if (journal := active_journal()) and journal.is_fresh:
        draws = Draws.at(posterior.binding, chains.positions, first, posterior.passes)
        run = RunRecord.of_chains(chains, posterior.backend, False, ())
        journal.file.write_draws(first, draws, run.statistics, sampler_record(run, kernel, can_go_on))


def sampler_record(run: RunRecord, kernel: NUTSKernel, can_go_on: bool) -> dict[str, Any]:
    """Of stored draws. `can_go_on` says whether chains from the last of them would sample the same posterior."""
    made = {"backend": run.backend, "step_sizes": run.step_sizes, "metrics": run.metrics}
    return made | {"target_accept": kernel.target_accept, "can_go_on": can_go_on}


def standing_still(posterior: Posterior, places: np.ndarray, num_samples: int) -> Chains:
    """A chain at each of the places. With nothing but summed-out indices there is nowhere else to be."""
    log_density = posterior.evaluate(places)[0][:, None]
    zeros = np.zeros((len(places), num_samples))
    return Chains(
        positions=np.repeat(places[:, None], num_samples, 1),
        log_density=zeros + log_density,
        acceptance=zeros + 1,
        diverging=zeros != 0,
        tree_depth=zeros.astype(np.int64),
        num_steps=zeros.astype(np.int64),
        energy=zeros - log_density,
        step_size=zeros[:, 0],
        metrics=(),
        num_gradients=0,
        interrupted=False,
    )
