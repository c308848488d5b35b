"""A chain's state: records, which Python fills in and compiled code works on, and the buffers that they point to."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

import numba
import numpy as np

from quivers.backends.compilation import DOUBLE_BYTES, LANES, Address, view_as
from quivers.backends.native.function import aligned_zeros
from quivers.backends.native.llvm import ALIGNMENT

Record = TypeVar("Record")

_C_TYPES = {int: ctypes.c_int64, float: ctypes.c_double, bool: ctypes.c_bool, np.uint64: ctypes.c_uint64}
_CHUNK = 4096  # in doubles: enough for all the buffers of a small chain that are used in every step


def record(fields: type[Record]) -> type[Record]:
    """Make a class a C struct, whose fields start at zero and may be records. Only Python can call its methods."""
    layout = [(name, _C_TYPES.get(kind, kind)) for name, kind in get_type_hints(fields).items()]
    return type(fields.__name__, (fields, ctypes.Structure), {"_fields_": layout, "__module__": fields.__module__})


def record_at(kind: type[Record]) -> Callable[[Address], Record]:
    """A function for compiled code that reads an address as a record."""
    return view_as(numba.from_dtype(np.dtype(kind)))


def record_bytes(kind: Any) -> int:
    return ctypes.sizeof(kind)


def new_record(kind: Any) -> Any:
    """A record that shares no cache line with what another thread writes."""
    return kind.from_buffer(aligned_zeros(record_bytes(kind) // DOUBLE_BYTES + 2 * ALIGNMENT))


def address_of(instance: Any) -> Address:
    return ctypes.addressof(instance)


def read_doubles(address: Address, count: int) -> np.ndarray:
    """A copy of a buffer."""
    return np.frombuffer(ctypes.string_at(address, count * DOUBLE_BYTES)).copy()


def write_doubles(address: Address, values: np.ndarray) -> None:
    ctypes.memmove(address, values.tobytes(), values.nbytes)


class Workspace:
    """The buffers of one chain, since compiled code cannot allocate. It must outlive the chain's run.

    Each buffer is zero-filled and starts on a cache line. `width` counts the blocks in a vector.
    """

    def __init__(self, dimension: int) -> None:
        self.dimension, self.width = dimension, -(-dimension // LANES)
        self._chunks: list[np.ndarray] = []
        self._next = self._free = 0

    def doubles(self, count: int) -> Address:
        count += -count % ALIGNMENT
        if count >= self._free:
            self._free = max(count, _CHUNK)
            self._chunks.append(aligned_zeros(self._free))
            self._next = self._chunks[-1].ctypes.data
        address = self._next
        self._next += count * DOUBLE_BYTES
        self._free -= count
        return address

    def vectors(self, count: int) -> Address:
        return self.doubles(count * self.width * LANES)
