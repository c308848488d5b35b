"""Compile the scalar functions behind `kernel` nodes, once, for both lowerings."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable

import numpy as np

from quivers.backends.compilation import c_address, on_arrays
from quivers.ir.ops import KERNEL_ARITY

_KERNEL = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_double] * (1 + KERNEL_ARITY))


@functools.cache
def address(function: Callable[..., float]) -> int:
    return c_address(function, 1 + KERNEL_ARITY)


def map_rows(function: Callable[..., float], partial: int, operands: np.ndarray) -> np.ndarray:
    """The function, or one of its partial derivatives, at each row of four operands."""
    return _map_rows(_KERNEL(address(function)), float(partial), operands)


@on_arrays
def _map_rows(function: Callable[..., float], partial: float, operands: np.ndarray) -> np.ndarray:
    result = np.empty(len(operands))
    for i in range(len(operands)):
        result[i] = function(partial, operands[i, 0], operands[i, 1], operands[i, 2], operands[i, 3])
    return result
