"""Work on a `concurrent.futures.Executor`: any tasks, and the stages of chains."""

from __future__ import annotations

import contextlib
import os
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, wait
from pickle import PicklingError
from typing import Any, NamedTuple, TypeVar

import numpy as np

from quivers.backends.native.function import one_blas_thread
from quivers.errors import InferenceError
from quivers.inference.nuts.sampler import STATISTICS, ChainState, NUTSKernel, Output, Stage
from quivers.inference.nuts.threads import Monitor, Threads
from quivers.inference.posterior import Posterior

T = TypeVar("T")
# What `pickle` and `cloudpickle` raise for an object that they cannot take.
_PICKLING_ERRORS = (PicklingError, AttributeError, TypeError)

# By the key of their engine: the posteriors that this process sends out, and the latest that it has been sent.
_originals: weakref.WeakValueDictionary[tuple[str, int], Posterior] = weakref.WeakValueDictionary()
_stops: weakref.WeakValueDictionary[tuple[str, int], np.ndarray] = weakref.WeakValueDictionary()
_copies: dict[str, tuple[Posterior, str]] = {}
_MOST_COPIES, _POLL_SECONDS = 4, 0.1
_lock = threading.Lock()


def map_on(executor: Executor, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]) -> Iterator[T]:
    """`function(*task)` for each, in order. Only `submit` means the same on every executor, so `map` is not used."""
    with _submitted(executor, function, tasks) as futures:
        for future in futures:
            yield future.result()


@contextlib.contextmanager
def _submitted(
    executor: Executor, function: Callable[..., T], tasks: Iterable[tuple[Any, ...]]
) -> Iterator[list[Future[T]]]:
    """Those that have not started by the end are cancelled."""
    futures = []
    try:
        for task in tasks:
            futures.append(executor.submit(_marking_errors, function, *task))
        yield futures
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


class _Reply(NamedTuple):
    state: ChainState
    output: Output
    timed_out: bool
    # The solves that have failed so far in the worker's copy of the posterior, by that copy's name.
    failed_solves: dict[str, int]


class ExecutorEngine:
    """Each chain's stage is a task. A worker is sent the posterior when it lacks it, and compiles it once."""

    def __init__(self, executor: Executor, posterior: Posterior, kernel: NUTSKernel, monitor: Monitor) -> None:
        self.kernel, self.cost = kernel, posterior.compiled().cost
        self._executor, self._posterior, self._monitor = executor, posterior, monitor
        self._failed_solves: dict[str, int] = {}
        self._key = uuid.uuid4().hex
        _originals[self._key, os.getpid()], _stops[self._key, os.getpid()] = posterior, monitor.stop

    def running(self) -> contextlib.AbstractContextManager[object]:
        return self._monitor.catching_interrupts()

    def advance(self, states: list[ChainState], stage: Stage, outputs: list[Output]) -> list[ChainState]:
        """After Ctrl-C, a chain whose task had not finished stays where it was."""
        # Machines share only the time of day.
        shared = self.kernel, stage, time.time() + self._monitor.seconds_left()
        replies: dict[int, _Reply] = {}
        for recipe in None, self._posterior.__reduce__():
            missing = [chain for chain in range(len(states)) if chain not in replies and not self._monitor.interrupted]
            tasks = ((self._key, recipe, states[chain], *shared) for chain in missing)
            with _submitted(self._executor, _advance_chain, tasks) as futures:
                found = zip(missing, map(self._wait_for, futures), strict=True)
                replies |= {chain: reply for chain, reply in found if reply is not None}
        for chain, reply in replies.items():
            for out, rows in zip(outputs[chain], reply.output, strict=True):
                if out is not None and rows is not None and len(rows):
                    out[: len(rows)] = rows
            for name, count in reply.failed_solves.items():
                self._posterior.failed_solves_elsewhere += max(count - self._failed_solves.get(name, 0), 0)
                self._failed_solves[name] = max(count, self._failed_solves.get(name, 0))
            if reply.timed_out:
                self._monitor.stop[0], self._monitor.timed_out = 1, True
        return [replies[chain].state if chain in replies else state for chain, state in enumerate(states)]

    def _wait_for(self, future: Future[_Reply | None]) -> _Reply | None:
        """A terminal sends Ctrl-C to the workers too, which fails their tasks, and may break a pool."""
        monitor = self._monitor
        while not (future.done() or monitor.interrupted):
            wait([future], _POLL_SECONDS)
        if not future.done() or (monitor.interrupted and (future.cancelled() or future.exception())):
            return None
        if isinstance(future.exception(), KeyboardInterrupt):
            monitor.stop[0], monitor.interrupted = 1, True
            return None
        return future.result()

    def close(self) -> None:
        """The executor is the caller's."""


def _advance_chain(
    key: str, recipe: tuple[Any, ...] | None, state: ChainState, kernel: NUTSKernel, stage: Stage, end: float
) -> _Reply | None:
    """None if this process lacks the posterior, and has no recipe for it."""
    with _lock:
        posterior, name = _copies.get(key) or (_originals.get((key, os.getpid())), "")
        if posterior is None:
            if recipe is None:
                return None
            posterior, name = _copies[key] = recipe[0](*recipe[1]), uuid.uuid4().hex
            if len(_copies) > _MOST_COPIES:
                del _copies[next(iter(_copies))]
    assert posterior is not None
    monitor, shape = Monitor(False, time.monotonic() + end - time.time()), (stage.length, posterior.dimension)
    monitor.stop = _stops.get((key, os.getpid()), monitor.stop)  # On the caller's own threads, Ctrl-C ends the task.
    output = Output(np.zeros(shape), np.zeros(stage.length, STATISTICS), np.zeros(shape) if stage.tunes else None)
    with contextlib.closing(Threads(posterior.compiled(), kernel, monitor, 1)) as engine, one_blas_thread():
        (state,) = engine.advance([state], stage, [output])
    return _Reply(state, output, monitor.timed_out, {name: posterior.failed_solves} if name else {})
