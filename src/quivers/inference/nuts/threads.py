"""Running tasks on worker threads while the calling thread shows progress and listens for Ctrl-C."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType

from tqdm import tqdm

_POLL_SECONDS = 0.1


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def run_on_threads(
    task: Callable[[int], None],
    num_tasks: int,
    num_threads: int,
    cancel: Callable[[], None],
    count_done: Callable[[], int],
    total: int,
    progress: bool | None,
) -> bool:
    """Run `task(0)`, `task(1)` and so on, and return whether Ctrl-C cut them short.

    `cancel` must make all tasks return promptly. No task is running once this returns or raises, since tasks work on
    memory that the caller may then free.
    """
    pending = deque(range(num_tasks))
    errors: list[BaseException] = []
    lock = threading.Lock()

    def take() -> int | None:
        with lock:
            return pending.popleft() if pending else None

    def work(finished: threading.Event) -> None:
        try:
            for index in iter(take, None):
                task(index)
        except BaseException as error:
            errors.append(error)
            cancel()
        finally:
            finished.set()

    if progress is None:
        progress = sys.stderr is not None and sys.stderr.isatty()
    bar = tqdm(total=total, desc="Sampling", unit="draw", leave=False) if progress else None
    workers: list[threading.Event] = []  # Unlike an event, an interrupted `Thread.join` can report a live thread dead.
    with _on_interrupt(cancel) as interrupts:
        try:
            for _ in range(min(num_threads, num_tasks)):
                finished = threading.Event()
                threading.Thread(target=work, args=(finished,), name="quivers-chain").start()
                workers.append(finished)
            for finished in workers:
                while not finished.wait(_POLL_SECONDS):
                    if bar is not None:
                        bar.update(count_done() - bar.n)
        finally:
            cancel()
            for finished in workers:
                finished.wait()
            if bar is not None:
                bar.close()
    if errors:
        raise errors[0]
    return bool(interrupts)


@contextlib.contextmanager
def _on_interrupt(cancel: Callable[[], None]) -> Iterator[list[int]]:
    """Make Ctrl-C call `cancel` and add to the list. A `KeyboardInterrupt` could strike anywhere, even in clean-up."""
    interrupts: list[int] = []
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield interrupts  # The signal goes elsewhere, or is ignored.
        return

    def handle(number: int, frame: FrameType | None) -> None:
        try:
            previous(number, frame)
        except KeyboardInterrupt:
            interrupts.append(number)
            cancel()

    signal.signal(signal.SIGINT, handle)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, previous)
