"""Advance chains on worker threads, while the calling thread shows progress and watches for Ctrl-C and the deadline."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager
from dataclasses import replace
from types import FrameType
from typing import Any, Protocol

import numpy as np
from tqdm import tqdm

from quivers.inference.nuts.metric import step_cost
from quivers.inference.nuts.sampler import (
    ChainState,
    CompiledDensity,
    NUTSKernel,
    Output,
    Runner,
    Stage,
    ValueAndGradient,
)

_POLL_SECONDS = 0.1
_BRIEF_WORK = 2e8  # A stage that cannot take more is over before threads would pay, or Ctrl-C would be missed.
_C_DENSITY = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 4)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Monitor:
    """A run's progress bar, and the flag that stops its chains for good. `deadline` is by `time.monotonic()`."""

    def __init__(self, progress: bool | None, deadline: float = math.inf) -> None:
        if progress is None:
            progress = sys.stderr is not None and sys.stderr.isatty()
        self.bar = tqdm(total=0, desc="Sampling", unit="draw", leave=False) if progress else None
        self.deadline, self.stop = deadline, np.zeros(1, dtype=np.int64)
        self.interrupted = self.timed_out = False

    def seconds_left(self) -> float:
        """With none left, the chains are stopped."""
        left = self.deadline - time.monotonic()
        if left <= 0:
            self.stop[0], self.timed_out = 1, True
        return left

    def expect(self, total: int) -> None:
        if self.bar is not None:
            self.bar.total = max(self.bar.total, total)

    def show(self, done: int) -> None:
        if self.bar is not None and done > self.bar.n:
            self.bar.update(done - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()

    @contextlib.contextmanager
    def catching_interrupts(self) -> Iterator[None]:
        """Make Ctrl-C stop the chains. A `KeyboardInterrupt` could strike anywhere, even in clean-up."""
        previous = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(previous):
            yield  # The signal goes elsewhere, or is ignored.
            return

        def handle(number: int, frame: FrameType | None) -> None:
            try:
                previous(number, frame)
            except KeyboardInterrupt:
                self.stop[0], self.interrupted = 1, True

        signal.signal(signal.SIGINT, handle)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, previous)


class Engine(Protocol):
    """Where chains advance, on one density with one kernel."""

    kernel: NUTSKernel
    cost: float

    def running(self) -> AbstractContextManager[object]:
        """Chains advance within this."""

    def advance(self, states: list[ChainState], stage: Stage, outputs: list[Output]) -> list[ChainState]: ...

    def close(self) -> None: ...


class Threads:
    """The engine of this process. A Python density gets one thread."""

    def __init__(self, density: CompiledDensity, kernel: NUTSKernel, monitor: Monitor, count: int | None) -> None:
        self.kernel, self.cost, self._monitor = kernel, density.cost, monitor
        self._errors: list[BaseException] = []
        if density.function is not None:
            self._callback, count = _as_c_function(density.function, density.dimension, self._fail), 1
            density = replace(density, address=ctypes.cast(self._callback, ctypes.c_void_p).value or 0)
        self._density = density
        self._runners: list[Runner] = []
        self._pool = futures.ThreadPoolExecutor(count or usable_cores(), "quivers-chain")

    def running(self) -> AbstractContextManager[object]:
        return self._monitor.catching_interrupts()

    def advance(self, states: list[ChainState], stage: Stage, outputs: list[Output]) -> list[ChainState]:
        """No chain is running once this returns or raises, since they work on memory that the caller may then free."""
        monitor, before = self._monitor, sum(state.iterations for state in states)
        self._runners += [Runner(self._density, self.kernel, monitor.stop) for _ in states[len(self._runners) :]]
        work, left = list(zip(self._runners, states, outputs, strict=True)), monitor.seconds_left()
        most_steps = len(states) * (1 + stage.length * 2**stage.max_depth)
        if self._density.function is None and most_steps * step_cost(self.cost, self._density.dimension) < _BRIEF_WORK:
            return [runner.advance(state, stage, output) for runner, state, output in work]
        tasks: list[futures.Future[ChainState]] = []
        try:
            for runner, state, output in work:
                tasks.append(self._pool.submit(runner.advance, state, stage, output))
            while running := futures.wait(tasks, left if 0 < left < _POLL_SECONDS else _POLL_SECONDS).not_done:
                under_way = sum(runner.chain.iterations for runner in self._runners)
                monitor.show(before + (len(tasks) - len(running)) * stage.length + under_way)
                left = monitor.seconds_left()
        except BaseException:
            monitor.stop[0] = 1
            futures.wait(tasks)
            raise
        if self._errors:
            raise self._errors[0]
        return [task.result() for task in tasks]

    def close(self) -> None:
        self._pool.shutdown()
        self._runners.clear()

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._monitor.stop[0] = 1


def _as_c_function(function: ValueAndGradient, dimension: int, fail: Callable[[BaseException], None]) -> Any:
    """Wrap `function` for the sampler. No exception can cross C frames, so each is handed to `fail`."""
    vector = ctypes.c_double * dimension

    def view(address: int) -> np.ndarray:
        return np.frombuffer(memoryview(vector.from_address(address)))

    def call(position: int, gradient: int, data: int, scratch: int) -> float:
        try:
            value, derivatives = function(view(position).copy())
            view(gradient)[:] = np.asarray(derivatives).reshape(dimension)
            return float(value)
        except BaseException as error:
            fail(error)
            return np.nan

    return _C_DENSITY(call)
