"""Chains of NUTS on a posterior, on this process's threads or on an executor."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from pickle import PicklingError
from typing import Any

import numpy as np

from quivers.errors import InferenceError
from quivers.inference.nuts import Chains, NUTSKernel, run_chains
from quivers.inference.posterior import Posterior
from quivers.model.limits import check_draws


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
                hint="Pass one such as `ProcessPoolExecutor()`, or `client.get_executor()` from Dask.",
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
        task = _one_chain, posterior, kernel
        with sending_the_model():  # Dask pickles at `submit`, and a process pool later.
            futures = [self.executor.submit(*task, start, *lengths, seed, at) for at, start in enumerate(starts)]
            try:
                return joined([future.result() for future in futures])
            finally:
                for future in futures:
                    future.cancel()


@contextmanager
def sending_the_model() -> Iterator[None]:
    try:
        yield
    except (PicklingError, AttributeError, TypeError) as error:
        cause = error.__cause__ if "Could not serialize" in str(error) else error  # Dask wraps it.
        if "pickle" not in str(cause) and "local object" not in str(cause):
            raise
        hint = "Define the program's functions at the top level of a module, or leave out `executor`."
        raise InferenceError(f"The model cannot be sent to another process: {cause}", hint=hint) from error


def _one_chain(
    posterior: Posterior,
    kernel: NUTSKernel,
    start: np.ndarray,
    num_warmup: int,
    num_samples: int,
    seed: int,
    number: int,
) -> Chains:
    with posterior.one_thread_each():
        return run_chains(posterior.compiled(), kernel, start[None], num_warmup, num_samples, seed, 1, False, number)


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
