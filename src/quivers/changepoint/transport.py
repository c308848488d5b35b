"""Sending detectors and results between processes."""

from __future__ import annotations

import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)


def sent_by_value(cls: Class) -> Class:
    """Torch would share each tensor through an open file, and a pool's many results would run out of those."""
    ForkingPickler.register(cls, _as_bytes)
    return cls


def _as_bytes(value: Any) -> tuple[Any, ...]:
    return pickle.loads, (pickle.dumps(value),)
