"""The density that the sampler draws from: a C function, or a Python function wrapped as one."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

ValueAndGradient = Callable[[np.ndarray], tuple[float, np.ndarray]]

_CALLBACK_COST = 1e7
_C_DENSITY = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 4)


@dataclass(frozen=True)
class CompiledDensity:
    """A log density: `double f(const double* position, double* gradient, const void* data, double* scratch)`.

    The function at `address` writes `dimension` doubles of gradient, and may return -inf or NaN. Each chain has its
    own `scratch_size` doubles, zero-filled and aligned to 64 bytes. `cost` estimates the floating-point operations in
    one call. The caller keeps the code and the data alive while chains run.
    """

    address: int
    data: int
    scratch_size: int
    dimension: int
    cost: float
    function: ValueAndGradient | None = None

    @classmethod
    def from_callable(cls, fn: ValueAndGradient, dimension: int) -> CompiledDensity:
        """A target for `fn(position) -> (log density, gradient)`. It gets its address when chains run."""
        return cls(address=0, data=0, scratch_size=0, dimension=dimension, cost=_CALLBACK_COST, function=fn)


def as_c_function(function: ValueAndGradient, dimension: int, fail: Callable[[BaseException], None]) -> Any:
    """Wrap `function` for the sampler. No exception can cross C frames, so each is handed to `fail`."""
    vector = ctypes.c_double * dimension

    def view(address: int) -> np.ndarray:
        return np.frombuffer(memoryview(vector.from_address(address)))

    def call(position: int, gradient: int, data: int, scratch: int) -> float:
        try:
            value, slope = function(view(position).copy())
            view(gradient)[:] = np.asarray(slope).reshape(dimension)
            return float(value)
        except BaseException as error:
            fail(error)
            return np.nan

    return _C_DENSITY(call)
