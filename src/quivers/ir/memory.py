"""Refuse work that this process has no memory for, before it starts."""

from __future__ import annotations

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

    folder: str
    limit: str
    usage: str
    cached_files: tuple[str, ...]


_V1 = _Accounts(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")
)
_V2 = _Accounts("", "memory.max", "memory.current", ("active_file", "inactive_file"))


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


def quota_left() -> float:
    """The bytes that are left under the tightest quota on this process: infinite, if there is none."""
    left = math.inf
    for folder, accounts in _control_groups():
        with suppress(OSError, ValueError):  # A group may be hidden from this process, or have the limit `max`.
            limit, usage = (int((folder / name).read_text()) for name in (accounts.limit, accounts.usage))
            figures = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cached = sum(int(figures.get(name, 0)) for name in accounts.cached_files)
            if limit < 2**62:  # Version 1 spells no limit as the greatest number of pages.
                left = min(left, max(limit - usage + cached, 0))
    return left


def _control_groups() -> Iterator[tuple[Path, _Accounts]]:
    """This process's own and all above it. A container may see its own at the root, whatever its path."""
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                accounts, own = _V1 if controllers else _V2, PurePosixPath(path.lstrip("/"))
                yield from ((_CGROUPS / accounts.folder / group, accounts) for group in (own, *own.parents))
