"""The memory that Python and the compiled filter share.

Each candidate run has a slot, oldest first. Slots lie in blocks that are laid out as `Recursion.step` reads and writes
them. A step reads one bank of blocks and writes the other.
"""

from __future__ import annotations

from typing import Any

import numba
import numpy as np

from quivers.backends.compilation import DOUBLE_BYTES, Address, doubles, inlined, view_as

# Native code scores this many runs in one call. Hazards are loaded for this many run lengths at a time.
BLOCK, PAGE = 8, 1024

# What a later step depends on, besides the slots. A slot's log probability is its log weight plus `shift`. `fresh` is
# the log probability of run length 0. A change before `quiet_until` has been reported or never will be.
STATE = [
    *((name, "i8") for name in ("count", "position", "seen", "quiet_until")),
    *((name, "f8") for name in ("shift", "fresh", "log_evidence")),
]
_ADDRESSES = "begin begin_data step step_data scratch bank spare starts work pages directory rows results trace"
_SIZES = "size row_size stride capacity limit settling is_constant steps done"
FILTER = np.dtype([*STATE, ("threshold", "f8"), *((name, "i8") for name in f"{_ADDRESSES} {_SIZES}".split())])
# One for each step. `change` is −1 without an alarm.
RESULT = np.dtype([("log_predictive", "f8"), ("map_run_length", "i8"), ("change", "i8"), ("probability", "f8")])
# One for each step and slot, and then one whose start is −1. `log_current` is the log probability that the step's
# value belongs to this run, and `log_ending` is the same given that a segment ends with it.
TRACE = np.dtype([("start", "i8"), ("log_current", "f8"), ("log_ending", "f8")])
ENDING, GOING_ON, CHANCE = range(3)
_RESULT_BYTES, _TRACE_BYTES = RESULT.itemsize, TRACE.itemsize

Filter = Any
filter_at = view_as(numba.from_dtype(FILTER))
_result_at = view_as(numba.from_dtype(RESULT))
_trace_at = view_as(numba.from_dtype(TRACE))
integers = view_as(numba.types.CPointer(numba.int64))


@inlined
def current_result(f: Filter) -> Any:
    return _result_at(f.results + f.done * _RESULT_BYTES)


@inlined
def current_trace(f: Filter, slot: int) -> Any:
    return _trace_at(f.trace + (f.done * (f.capacity + 1) + slot) * _TRACE_BYTES)


@inlined
def block_at(f: Filter, bank: Address, block: int) -> Address:
    return bank + block * f.stride * DOUBLE_BYTES


@inlined
def cell(f: Filter, slot: int, field: int = 0) -> int:
    """Where a bank keeps a slot's log weight, or with `field` a statistic counted from 1, or after those its weight."""
    return (slot // BLOCK) * f.stride + field * BLOCK + slot % BLOCK


@inlined
def hazard(f: Filter, slot: int, column: int) -> float:
    """At the length that the slot's run has now."""
    length = 1 if f.is_constant else f.position - integers(f.starts)[slot]
    return doubles(f.pages)[(integers(f.directory)[length // PAGE] * PAGE + length % PAGE) * 3 + column]
