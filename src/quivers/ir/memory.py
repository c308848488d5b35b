"""Refuse work that this process has no memory for, before it starts."""

from __future__ import annotations

import numpy as np

from quivers.errors import InferenceError

# Fewer values than this are not worth asking about.
FEW_VALUES = 2**22


def check_memory(values: int, what: str, hint: str = "Use shorter axes, or fewer draws at a time.") -> None:
    """Memory that is reserved but never touched costs nothing, so the system itself can say whether there is enough."""
    try:
        if values > FEW_VALUES:
            np.empty(min(values, 2**56))
    except MemoryError:
        message = f"There is not enough memory for {what}: about {8e-9 * values:,.1f} GB more would be needed."
        raise InferenceError(message, hint=hint) from None
