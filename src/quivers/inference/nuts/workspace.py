"""The memory that one running chain works in."""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import DOUBLE_BYTES, LANES
from quivers.backends.native.function import aligned_zeros
from quivers.inference.nuts.integrator import point_width
from quivers.inference.nuts.kernel import NUTSKernel
from quivers.inference.nuts.metric import Metric
from quivers.inference.nuts.state import JUMP, MOST_JUMPS, Chain
from quivers.inference.nuts.target import CompiledDensity

# These keep memory and time linear in the dimension, and each stage of an estimate short enough for Ctrl-C.
_MOST_DIRECTIONS = 512
_MOST_PROJECTION_WORK = 2**28
_RING_DOUBLES, _SHORTEST_RING = 2**22, 64


class Workspace:
    """Allocates a chain's buffers and points its record at them. It must outlive the chain's run."""

    def __init__(
        self, chain: Chain, target: CompiledDensity, kernel: NUTSKernel, num_warmup: int, start: np.ndarray
    ) -> None:
        dimension = target.dimension
        width = -(-dimension // LANES)
        vector, point = width * LANES, point_width(width) * LANES
        capacity = max(1, min(num_warmup, max(_SHORTEST_RING, _RING_DOUBLES // vector)))
        max_rank = min(dimension, _MOST_DIRECTIONS, math.isqrt(_MOST_PROJECTION_WORK // dimension))
        if kernel.metric == "diagonal":
            max_rank = 0
        is_full = max_rank == dimension
        sizes = {
            "scratch": target.scratch_size,  # First, since only the start of the memory is aligned to 64 bytes.
            "current": point,
            "proposal": point,
            "ends": 2 * point,
            "momenta": 3 * vector,
            "subtree_momenta": 3 * kernel.max_tree_depth * vector,
            "velocity": vector,
            "jumps": MOST_JUMPS * JUMP.itemsize // DOUBLE_BYTES,
            "scales": vector,
            "directions": max_rank * vector,
            "stretches": max_rank,
            "coefficients": max_rank,
            "dense": dimension * vector if is_full else 0,
            "past_positions": capacity * vector,
            "past_gradients": capacity * vector,
            "moments": 6 * vector,
            "basis": (2 * capacity if is_full else max_rank) * vector,
            "matrices": 4 * max_rank * (max_rank + LANES),
        }
        self._offsets, end = {}, 0
        for name, size in sizes.items():
            self._offsets[name] = end
            end += size + -size % LANES
        self._memory, self._chain, self._dimension, self._vector = aligned_zeros(end), chain, dimension, vector
        address = self._memory.ctypes.data
        for name, offset in self._offsets.items():
            chain[name] = address + offset * DOUBLE_BYTES
        chain["width"], chain["capacity"], chain["max_rank"] = width, capacity, max_rank
        self._view("current", dimension)[:] = start
        self._view("scales", dimension)[:] = 1.0

    def metric(self) -> Metric:
        """A copy of the chain's metric."""
        rank, dimension = int(self._chain["rank"]), self._dimension
        return Metric(
            kind="dense" if self._chain["is_dense"] else "low_rank" if rank else "diagonal",
            scales=self._view("scales", dimension).copy(),
            eigenvalues=(self._view("stretches", rank) + 1.0) ** 2,
            directions=self._view("directions", rank * self._vector).reshape(rank, self._vector)[:, :dimension].copy(),
        )

    def _view(self, name: str, size: int) -> np.ndarray:
        return self._memory[self._offsets[name] : self._offsets[name] + size]
