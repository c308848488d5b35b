"""Chains that meet at each gradient, so that one call of a batched density serves them all.

Each keeps its own tree, on the stack of its own thread. The first chain leads: it waits until every other has asked
for a gradient or has finished, and then makes the call. So the density sees one thread, and repeatable batches.
"""

from __future__ import annotations

import ctypes
import math
import queue
import threading
from collections.abc import Callable, Sequence

import numpy as np

BatchedDensity = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]

_C_DENSITY = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_size_t] * 4)


class Lockstep:
    """`address` is a C density, whose `data` is the number of the chain that calls it.

    No exception can cross C frames, so each is handed to `fail`, which must stop the chains.
    """

    def __init__(self, function: BatchedDensity, dimension: int, fail: Callable[[BaseException], None]) -> None:
        self._function, self._dimension, self._fail = function, dimension, fail
        self._callback = _C_DENSITY(self._ask)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value or 0
        # From the followers: the row of one that asks, or None from one that has finished.
        self._messages: queue.SimpleQueue[int | None] = queue.SimpleQueue()
        self._has_failed = False

    def run(self, first: int, chains: Sequence[Callable[[], None]]) -> None:
        """Run the chains with consecutive numbers from `first`, until all have finished."""
        self._first, self._num_followers = first, 0
        self._positions, self._gradients = np.zeros((2, len(chains), self._dimension))
        self._values = np.zeros(len(chains))
        self._addresses = [
            (x.ctypes.data, g.ctypes.data) for x, g in zip(self._positions, self._gradients, strict=True)
        ]
        self._answers: list[queue.SimpleQueue[None]] = [queue.SimpleQueue() for _ in chains]
        try:
            for chain in chains[1:]:
                threading.Thread(target=self._follow, args=(chain,), name="quivers-chain").start()
                self._num_followers += 1
            chains[0]()
        except BaseException as error:
            self._give_up(error)
        while self._num_followers:
            self._meet([])

    def _follow(self, chain: Callable[[], None]) -> None:
        try:
            chain()
        except BaseException as error:
            self._give_up(error)
        self._messages.put(None)

    def _ask(self, position: int, gradient: int, chain: int, scratch: int) -> float:
        row, size = chain - self._first, self._dimension * self._positions.itemsize
        ctypes.memmove(self._addresses[row][0], position, size)
        if row:
            self._messages.put(row)
            self._answers[row].get()
        else:
            self._meet([0])
        ctypes.memmove(gradient, self._addresses[row][1], size)
        return self._values[row]

    def _meet(self, rows: list[int]) -> None:
        messages = [self._messages.get() for _ in range(self._num_followers)]
        followers = sorted(row for row in messages if row is not None)
        self._num_followers, rows = len(followers), rows + followers
        if rows and not self._has_failed:
            try:
                values, gradients = self._function(self._positions[rows])
                self._gradients[rows] = np.asarray(gradients).reshape(len(rows), self._dimension)
                self._values[rows] = np.asarray(values).reshape(len(rows))
            except BaseException as error:
                self._give_up(error)
        if self._has_failed:
            self._values[:] = math.nan
        for row in followers:
            self._answers[row].put(None)

    def _give_up(self, error: BaseException) -> None:
        self._has_failed = True
        self._fail(error)
