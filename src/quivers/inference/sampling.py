"""Run chains of NUTS on threads or an executor, and make their positions into examined draws and a result."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, fields, replace
from pickle import PicklingError
from typing import Any, TypeVar

import numpy as np

from quivers.errors import InferenceError
from quivers.inference.convergence import Findings, examine
from quivers.inference.nuts import Chains, NUTSKernel, run_chains
from quivers.inference.posterior import Posterior
from quivers.inference.starts import choose_starts
from quivers.model.limits import check_draws
from quivers.morphism import Binding
from quivers.results.draws import Draws, RunRecord
from quivers.results.result import Result

T = TypeVar("T")
# What `pickle` and `cloudpickle` raise for an object that they cannot take.
_PICKLING_ERRORS = (PicklingError, AttributeError, TypeError)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C stopped the sampler. `result` holds the finished draws."""

    def __init__(self, result: Result) -> None:
        super().__init__("sampling was interrupted; the finished draws are in this exception's `result`")
        self.result = result


@dataclass(frozen=True)
class Sample:
    """Chains, the draws that they stand for, and what the diagnostics say of them."""

    chains: Chains
    draws: Draws
    findings: Findings
    backend: str

    @staticmethod
    def of(
        posterior: Posterior, kernel: NUTSKernel, chains: Chains, seed: int, workers: Workers, binding: Binding
    ) -> Sample:
        """The draws belong to `binding`, which lacks any constants that the posterior's passes read."""
        found = Draws.at(posterior.binding, chains.positions, seed, posterior.passes)
        draws = Draws(binding, found.shape, found.latents, found.params, seed)
        return Sample(chains, draws, examine(draws, chains, kernel, posterior, workers.num_threads), posterior.backend)

    def result(
        self, remedy: str = "", of_modes: Sequence[str] = (), of_search: Sequence[str] = (), **run: Any
    ) -> Result:
        """`remedy` is for divergences. A warning `of_modes` denies convergence. `run` sets `RunRecord` fields."""
        warnings = [*of_modes, *of_search, *self.findings.warnings(remedy)]
        made = RunRecord.of_chains(self.chains, self.backend, self.findings.converged and not of_modes, warnings)
        made = replace(made, **run)
        return Result(self.draws, replace(made, notes=(*made.notes, *self.findings.notes())))


def sample_posterior(
    posterior: Posterior,
    kernel: NUTSKernel,
    starts: np.ndarray | int,
    num_warmup: int,
    num_samples: int,
    seed: int,
    workers: Workers,
    *,
    chain_seed: int | None = None,
    binding: Binding | None = None,
) -> Sample:
    """Run and examine a chain from each row of `starts`, or from that many chosen here.

    A fit that makes several runs gives each its own `chain_seed`, and in other coordinates, the program's `binding`.
    """
    rows = starts if isinstance(starts, np.ndarray) else choose_starts(posterior, starts, seed)
    chain_seed = seed if chain_seed is None else chain_seed
    chains = workers.sample(posterior, kernel, rows, num_warmup, num_samples, chain_seed)
    return Sample.of(posterior, kernel, chains, seed, workers, binding or posterior.binding)


@dataclass(frozen=True)
class Workers:
    """Where chains run. The draws do not depend on it."""

    num_threads: int | None = None
    progress: bool | None = None
    executor: Executor | None = None

    def __post_init__(self) -> None:
        if self.executor is not None and (isinstance(self.executor, type) or not hasattr(self.executor, "submit")):
            raise InferenceError(
                f"`executor` must be a running `concurrent.futures.Executor`, not {self.executor!r}.",
                hint="Pass a `ProcessPoolExecutor` that starts by `spawn`, or `client.get_executor()` from Dask.",
            )

    def sample(
        self, posterior: Posterior, kernel: NUTSKernel, starts: np.ndarray, num_warmup: int, num_samples: int, seed: int
    ) -> Chains:
        """One chain from each row of `starts`."""
        check_draws(len(starts) * num_samples, posterior.dimension)
        if not posterior.dimension:
            return _standing_still(posterior, len(starts), num_samples)
        lengths = num_warmup, num_samples
        if self.executor is None:
            with posterior.one_thread_each():
                return run_chains(posterior.compiled(), kernel, starts, *lengths, seed, self.num_threads, self.progress)
        original = os.getpid(), id(posterior)
        tasks = ((posterior, kernel, start, *lengths, seed, at, original) for at, start in enumerate(starts))
        parts, failures = zip(*map_on(self.executor, _one_chain, tasks), strict=True)
        posterior.failed_solves_elsewhere += sum(failures)
        return joined(list(parts))


def map_on(executor: Executor, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
    """`function(*task)` for each, in order. Only `submit` means the same on every executor, so `map` is not used."""
    futures = []
    try:
        for task in tasks:
            futures.append(executor.submit(_marking_errors, function, *task))
        for future in futures:
            yield future.result()
    except _PICKLING_ERRORS as error:  # Dask pickles at `submit`, and a process pool later.
        if getattr(error, "raised_by_task", False):
            raise
        cause = error.__cause__ if isinstance(error.__cause__, _PICKLING_ERRORS) else error  # Dask wraps it.
        hint = "Define the program's functions at the top level of a module, or leave out `executor`."
        raise InferenceError(f"The model cannot be sent to another process: {cause}", hint=hint) from error
    finally:
        for future in futures:
            future.cancel()


def _marking_errors(function: Callable[..., T], *arguments: Any) -> T:
    """A user's function may raise the same types as pickling does. The mark travels back with the exception."""
    try:
        return function(*arguments)
    except _PICKLING_ERRORS as error:
        vars(error)["raised_by_task"] = True
        raise


def _one_chain(
    posterior: Posterior,
    kernel: NUTSKernel,
    start: np.ndarray,
    num_warmup: int,
    num_samples: int,
    seed: int,
    number: int,
    original: tuple[int, int],
) -> tuple[Chains, int]:
    """The chain, and how many solves failed in it if the caller's own posterior has not counted them."""
    with posterior.one_thread_each():
        chain = run_chains(posterior.compiled(), kernel, start[None], num_warmup, num_samples, seed, 1, False, number)
    return chain, 0 if (os.getpid(), id(posterior)) == original else posterior.failed_solves


def joined(parts: list[Chains]) -> Chains:
    """Chains of one length, side by side."""
    if any(part.interrupted for part in parts):
        raise KeyboardInterrupt
    arrays = (each.name for each in fields(Chains) if isinstance(getattr(parts[0], each.name), np.ndarray))
    together: dict[str, Any] = {name: np.concatenate([getattr(part, name) for part in parts]) for name in arrays}
    metrics = tuple(metric for part in parts for metric in part.metrics)
    return replace(parts[0], **together, metrics=metrics, num_gradients=sum(part.num_gradients for part in parts))


def _standing_still(posterior: Posterior, num_chains: int, num_samples: int) -> Chains:
    """With nothing but summed-out indices there is nowhere to move, and their draws are exact."""
    log_density = posterior.evaluate(np.empty((1, 0)))[0][0]
    zeros = np.zeros((num_chains, num_samples))
    return Chains(
        positions=np.empty((*zeros.shape, 0)),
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
