"""Compile the scalar functions behind `kernel` nodes, once, for both lowerings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numba
import numpy as np


@functools.cache
def compiled(function: Callable[..., float]) -> Any:
    return numba.cfunc("f8(f8, f8, f8, f8, f8)", cache=True, error_model="numpy")(function)


def map_rows(function: Callable[..., float], partial: int, operands: np.ndarray) -> np.ndarray:
    """The function, or one of its partial derivatives, at each row of four operands."""
    return _map_rows(compiled(function).ctypes, float(partial), operands)


@numba.njit(cache=True, nogil=True)
def _map_rows(function: Callable[..., float], partial: float, operands: np.ndarray) -> np.ndarray:
    result = np.empty(len(operands))
    for i in range(len(operands)):
        result[i] = function(partial, operands[i, 0], operands[i, 1], operands[i, 2], operands[i, 3])
    return result
