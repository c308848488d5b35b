"""Refuse work that this process has no memory for, before it starts."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from quivers.errors import InferenceError

# Fewer values than this are not worth asking about.
FEW_VALUES = 2**22
_MEMBERSHIPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Accounts(NamedTuple):
    """Where a version of Linux's control groups keeps its figures. The kernel frees cached files before it kills."""

    limit: str
    usage: str
    cached_files: tuple[str, ...]


_V1 = _Accounts("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file"))
_V2 = _Accounts("memory.max", "memory.current", ("active_file", "inactive_file"))


def check_memory(values: int, what: str, hint: str = "Use shorter axes, or fewer draws at a time.") -> None:
    """Memory that is reserved but never touched costs nothing, so the system itself can say whether there is enough.

    It takes no account of a container's quota, which it enforces by killing the process.
    """
    if values <= FEW_VALUES:
        return
    message = f"There is not enough memory for {what}: about {8e-9 * values:,.1f} GB more would be needed"
    if 8 * values > (left := quota_left()):
        raise InferenceError(f"{message}, and the container's quota leaves {1e-9 * left:,.1f} GB.", hint=hint)
    try:
        np.empty(min(values, 2**56))
    except MemoryError:
        raise InferenceError(f"{message}.", hint=hint) from None


def affordable(values: int, copies: int) -> int:
    """So many values, or the first of a half, a quarter and so on of which there is memory for these copies."""
    while True:
        try:
            check_memory(copies * values, "a block")
        except InferenceError:
            values //= 2
        else:
            return values


def release_freed_memory() -> None:
    """The GNU C library keeps freed arrays of up to 32 MB for reuse, which a larger array has no use for."""
    with suppress(AttributeError, TypeError):  # Other libraries lack the call.
        ctypes.CDLL(None).malloc_trim(0)


def quota_left() -> float:
    """The bytes that are left under the tightest quota on this process: infinite, if there is none."""
    left = math.inf
    for folder, is_first_version in control_groups("memory"):
        accounts = _V1 if is_first_version else _V2
        with suppress(OSError, ValueError):  # A group may be hidden from this process, or have the limit `max`.
            limit, usage = (int((folder / name).read_text()) for name in (accounts.limit, accounts.usage))
            figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cached = sum(int(figures.get(name, 0)) for name in accounts.cached_files)
            if limit < 2**62:  # Version 1 spells no limit as the greatest number of pages.
                left = min(left, max(limit - usage + cached, 0))
    return left


def control_groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """The folders of this process's own and all above it, and whether each is of version 1.

    A container may see its own at the root, whatever its path.
    """
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root, own = _CGROUPS / controller if controllers else _CGROUPS, PurePosixPath(path.lstrip("/"))
                yield from ((root / group, bool(controllers)) for group in (own, *own.parents))
