"""How many threads may work at once, and the threads that help with one call."""

from __future__ import annotations

import functools
import itertools
import math
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import TypeVar

import numpy as np

from quivers.ir.memory import control_groups
from quivers.util import require_count

Item = TypeVar("Item")
Found = TypeVar("Found")

# glibc hands freed memory back to the system beyond twice the largest block that it has freed, up to this size.
_LARGEST_REUSED_BYTES = 2**25 - 2**16

_limit: ContextVar[int | None] = ContextVar("limit", default=None)
_setting_torch = threading.Lock()


def usable_cores() -> int:
    """Those that this process may run on, or fewer if its container's quota would not keep them busy."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, _quota()))


@functools.cache
def _quota() -> float:
    """In cores. The two versions of Linux's control groups spell no limit as `max` and as -1."""
    least = math.inf
    for folder, is_first_version in control_groups("cpu"):
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if is_first_version else ("cpu.max",)
        with suppress(OSError, ValueError):
            quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
            least = min(least, quota / period) if quota > 0 else least
    return least


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """Native calls from this thread then share their work among so many, or with None, among the usable cores."""
    if count is not None:
        require_count("num_threads", count, 1)
    token = _limit.set(count or usable_cores())
    try:
        yield
    finally:
        _limit.reset(token)


def usable_threads() -> int:
    """Where nothing has asked for a number, it is torch's."""
    import torch  # The first `quivers fit` counts its cores before it waits for this.

    return _limit.get() or min(usable_cores(), torch.get_num_threads())


def in_threads(function: Callable[[Item], Found], items: Iterable[Item], threads: int) -> Iterator[Found]:
    """The function of each item, in order. This thread makes the items, and only a few more than are being worked on.

    Each worker keeps torch and native calls to its own thread.
    """
    import torch

    _reuse_freed_memory()
    items = iter(items)
    first = list(itertools.islice(items, 2 if threads > 1 else 0))
    if len(first) < 2:
        yield from map(function, itertools.chain(first, items))
        return
    tasks = deque[futures.Future[Found]]()
    workers = futures.ThreadPoolExecutor(threads, "quivers-blocks", _keep_torch_to_this_thread)
    # Tensors that are made in inference mode can be filled only in it.
    function = torch.inference_mode(torch.is_inference_mode_enabled())(function)
    try:
        for item in itertools.chain(first, items):
            tasks.append(workers.submit(function, item))
            if len(tasks) > 2 * threads:
                yield tasks.popleft().result()
        while tasks:
            yield tasks.popleft().result()
    finally:
        workers.shutdown(cancel_futures=True)


@functools.cache
def _reuse_freed_memory() -> None:
    """Or each item's temporary arrays would be paged in afresh."""
    np.empty(_LARGEST_REUSED_BYTES, np.uint8)


def _keep_torch_to_this_thread() -> None:
    """Torch has a count for each thread, which starts as the last that any set. So another thread sets that back."""
    import torch

    with _setting_torch:
        restoring = threading.Thread(target=torch.set_num_threads, args=(torch.get_num_threads(),))
        torch.set_num_threads(1)
        restoring.start()
        restoring.join()


@contextmanager
def torch_on_one_thread() -> Iterator[None]:
    """Native calls keep their threads. Torch wakes its own even for a tiny matrix, and they then spin against those."""
    import torch

    if (count := torch.get_num_threads()) == 1:
        yield
        return
    with using_threads(usable_threads()):
        try:
            _keep_torch_to_this_thread()
            yield
        finally:
            torch.set_num_threads(count)


def share(jobs: Sequence[Callable[[], object]]) -> None:
    """Run the jobs at once. This thread takes the first, and then any that no other has started.

    None is running once this returns or raises.
    """
    tasks: list[futures.Future[object]] = []
    try:
        for job in jobs[1:]:
            tasks.append(_helpers(os.getpid()).submit(job))
        jobs[0]()
        for job, task in zip(jobs[1:], tasks, strict=True):
            job() if task.cancel() else task.result()
    except BaseException:
        futures.wait([task for task in tasks if not task.cancel()])
        raise


@functools.cache
def _helpers(process: int) -> futures.Executor:
    """A forked process inherits no threads, so it needs a pool of its own."""
    return futures.ThreadPoolExecutor(os.cpu_count(), "quivers-rows")
