"""Advance chains on worker threads, while the calling thread shows progress and watches for Ctrl-C and the deadline."""

from __future__ import annotations

import contextlib
import functools
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager
from dataclasses import replace
from types import FrameType
from typing import Protocol

import numpy as np
from tqdm import tqdm

from quivers.backends.cores import usable_cores
from quivers.inference.nuts.lockstep import Lockstep
from quivers.inference.nuts.metric import step_cost
from quivers.inference.nuts.sampler import ChainState, CompiledDensity, NUTSKernel, Output, Runner, Stage

_POLL_SECONDS = 0.1
_BRIEF_WORK = 2e8  # A stage that cannot take more is over before threads would pay, or Ctrl-C would be missed.


class Monitor:
    """A run's progress bar, and the flag that stops its chains for good. `deadline` is by `time.monotonic()`."""

    def __init__(self, progress: bool | None, deadline: float = math.inf, label: str = "") -> None:
        if progress is None:
            progress = sys.stderr is not None and sys.stderr.isatty()
        self._prefix, self._phases = label and f"{label}: ", ["Starting"]
        self.bar = tqdm(total=0, desc=f"{self._prefix}Starting", unit="draw", leave=False) if progress else None
        self.deadline, self.stop = deadline, np.zeros(1, dtype=np.int64)
        self.interrupted = self.timed_out = False
        # The seconds before the deadline that are kept for examining the draws so far.
        self.reserved = 0.0

    def seconds_left(self) -> float:
        """With none left, the chains are stopped."""
        left = self.deadline - self.reserved - time.monotonic()
        if left <= 0:
            self.stop[0], self.timed_out = 1, True
        return left

    def enter(self, phase: str) -> None:
        """Label the bar. A phase that comes again is numbered."""
        if self.bar is not None and phase != self._phases[-1]:
            self._phases.append(phase)
            count = self._phases.count(phase)
            self.bar.set_description(f"{self._prefix}{phase}" + f" {count}" * (count > 1))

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
    """The engine of this process. A Python density is called from one thread."""

    def __init__(self, density: CompiledDensity, kernel: NUTSKernel, monitor: Monitor, count: int | None) -> None:
        self.kernel, self.cost, self._density, self._monitor = kernel, density.cost, density, monitor
        self._errors: list[BaseException] = []
        self._count = 1 if density.function else count or usable_cores()
        self._lockstep: Lockstep | None = None
        self._runners: list[Runner] = []
        self._pool = futures.ThreadPoolExecutor(self._count, "quivers-chain")

    def running(self) -> AbstractContextManager[object]:
        return self._monitor.catching_interrupts()

    def advance(self, states: list[ChainState], stage: Stage, outputs: list[Output]) -> list[ChainState]:
        """No chain is running once this returns or raises, since they work on memory that the caller may then free."""
        monitor, after, left = self._monitor, list(states), self._monitor.seconds_left()
        if not self._runners:
            self._choose_density(len(states))
        self._runners += map(self._runner, range(len(self._runners), len(states)))

        def advance(chain: int) -> None:
            after[chain] = self._runners[chain].advance(states[chain], stage, outputs[chain])

        jobs: list[Callable[[], None]] = [functools.partial(advance, chain) for chain in range(len(states))]
        most_steps = len(states) * (1 + stage.length * 2**stage.max_depth)
        if self._lockstep:
            size = len(jobs) if self._density.in_lockstep else 1
            jobs = [functools.partial(self._lockstep.run, i, jobs[i : i + size]) for i in range(0, len(jobs), size)]
        elif most_steps * step_cost(self.cost, self._density.dimension) < _BRIEF_WORK:
            for job in jobs:
                job()
            return after
        tasks: list[futures.Future[None]] = []
        try:
            for job in jobs:
                tasks.append(self._pool.submit(job))
            while futures.wait(tasks, left if 0 < left < _POLL_SECONDS else _POLL_SECONDS).not_done:
                done = sum(state.iterations for state in after)
                monitor.show(done + sum(runner.chain.iterations for runner in self._runners))
                left = monitor.seconds_left()
        except BaseException:
            monitor.stop[0] = 1
            futures.wait(tasks)
            raise
        if self._errors:
            raise self._errors[0]
        for task in tasks:
            task.result()
        return after

    def close(self) -> None:
        self._pool.shutdown()
        self._runners.clear()

    def _choose_density(self, chains: int) -> None:
        density = self._density
        if density.together and (function := density.together(chains, self._count)):
            density = self._density = CompiledDensity.from_batched(function, density.dimension, density.cost)
        if density.function:
            self._lockstep = Lockstep(density.function, density.dimension, self._fail)

    def _runner(self, chain: int) -> Runner:
        density = self._density
        if self._lockstep:
            density = replace(density, address=self._lockstep.address, data=chain)
        return Runner(density, self.kernel, self._monitor.stop)

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        self._monitor.stop[0] = 1
