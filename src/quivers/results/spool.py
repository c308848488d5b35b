"""Turn values that come a few draws at a time, for all rows, into stretches of rows with all their draws."""

from __future__ import annotations

import itertools
import math
import shutil
import tempfile
from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from typing import IO

import numpy as np
import torch
from torch import Tensor

from quivers.model.limits import check_draws
from quivers.torch_state import CPU, large_empty

_DOUBLE_BYTES = 8
# Of the free space. A spool may need two files, as where some rows are known and others are not.
_SHARE_OF_DISK = 0.25


class Spool(ExitStack):
    """`chunks(*key)` gives `count` draws in arrays of shape (draws, rows, …), and is called once for each key.

    A stretch has `step` rows, and lies in one piece in a temporary file, unless it is the only one.
    Use it in a `with` statement.
    """

    def __init__(self, chunks: Callable[..., Iterable[Tensor]], count: int, step: int) -> None:
        super().__init__()
        self._chunks, self._count, self._step = chunks, count, step
        # Each with the shape of a draw.
        self._files: dict[Hashable, tuple[IO[bytes], tuple[int, ...]]] = {}

    @staticmethod
    def room(values: int) -> int:
        """For how many stretches of so many values. One alone needs no file."""
        free = shutil.disk_usage(tempfile.gettempdir()).free
        return max(int(_SHARE_OF_DISK * free) // (values * _DOUBLE_BYTES), 1)

    def read(self, stretch: int, *key: Hashable) -> Tensor:
        if key not in self._files:
            chunks = iter(self._chunks(*key))
            shape = (first_chunk := next(chunks)).shape[1:]
            chunks = itertools.chain([first_chunk], chunks)
            if shape[0] <= self._step:
                return self._joined(chunks, shape)
            self._files[key] = self._written(chunks), shape
        file, (rows, *others) = self._files[key]
        first = stretch * self._step
        shape = torch.Size([min(self._step, rows - first), *others])
        check_draws(self._count, math.prod(shape), copies=2)
        file.seek(self._count * first * math.prod(others) * _DOUBLE_BYTES)
        return torch.from_numpy(np.fromfile(file, count=self._count * math.prod(shape)).reshape(self._count, *shape))

    def _joined(self, chunks: Iterable[Tensor], shape: torch.Size) -> Tensor:
        check_draws(self._count, shape.numel())
        whole, done = large_empty((self._count, *shape), CPU), 0
        for chunk in chunks:
            whole[done : done + len(chunk)] = chunk
            done += len(chunk)
        return whole

    def _written(self, chunks: Iterable[Tensor]) -> IO[bytes]:
        file, done = self.enter_context(tempfile.TemporaryFile()), 0  # noqa: SIM115
        for chunk in chunks:
            values = chunk.numpy(force=True)
            for first in range(0, values.shape[1], self._step):
                part = np.ascontiguousarray(values[:, first : first + self._step], np.float64)
                file.seek((self._count * first + done * part.shape[1]) * part[0, 0].size * _DOUBLE_BYTES)
                file.write(part.data)
            done += len(values)
        file.flush()
        return file
