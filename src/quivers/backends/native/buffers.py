"""How arrays lie in memory, and the loads and stores that reach them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from quivers.backends.native.builder import INT, Value
from quivers.ir import Axes, Axis, count, shape, without


@dataclass(frozen=True)
class Lanes:
    """The position in a vectorised loop: `width` elements from `start`, which is a multiple of it."""

    start: Value
    width: int

    def indices(self) -> Value:
        return self.start + self.start.builder.constant(range(self.width), INT)


Positions: TypeAlias = Mapping[Axis, Value | Lanes]


@dataclass(frozen=True)
class Layout:
    """Row-major, except that `blocked` is cut into blocks of `width`, whose elements lie side by side.

    A block's rows are then contiguous whatever the other axes. The last block is padded. If `blocked` is not
    among `axes`, only the current `span` of it is kept: a block, or a tile.
    """

    axes: Axes
    blocked: Axis | None = None
    width: int = 1
    span: int = 0

    @property
    def others(self) -> Axes:
        return without(self.axes, [self.blocked]) if self.blocked else self.axes

    @property
    def blocks(self) -> int:
        length = self.blocked.size if self.blocked and self.blocked in self.axes else self.span
        return -(-length // self.width) or 1

    @property
    def size(self) -> int:
        return self.blocks * count(self.others) * self.width

    def pack(self, values: np.ndarray, memory: np.ndarray) -> None:
        """Copy an array on `axes` into `size` doubles. Padding repeats the last row, so indices stay in range."""
        if self.blocked is None:
            memory[:] = values.ravel()
            return
        rows = np.moveaxis(values, self.axes.index(self.blocked), 0)
        blocks = np.moveaxis(memory.reshape(self.blocks, *shape(self.others), self.width), -1, 1)
        whole, left = divmod(len(rows), self.width)
        blocks[:whole] = rows[: whole * self.width].reshape(whole, self.width, *rows.shape[1:])
        if left:
            blocks[whole, :left], blocks[whole, left:] = rows[-left:], rows[-1]


@dataclass(frozen=True)
class Buffer:
    pointer: Value
    layout: Layout

    def load(self, at: Positions) -> Value:
        b = self.pointer.builder
        offset, lanes = self._locate(at)
        return b.by_lane(lambda one: b.load(b.offset(self.pointer, one), lanes), offset)

    def store(self, x: Value, at: Positions) -> None:
        b = self.pointer.builder
        offset, lanes = self._locate(at)
        # Backwards, because padding lanes are sent to the last element, whose own value must win.
        for lane in reversed(range(offset.lanes)):
            part = b.splat(x, lanes) if offset.lanes == 1 else b.lane(x, lane)
            b.store(part, b.offset(self.pointer, b.lane(offset, lane)))

    def add(self, x: Value, at: Positions) -> None:
        """Add each lane of `x` at its own position. Lanes may collide."""
        b = self.pointer.builder
        offset, lanes = self._locate(at)
        if offset.lanes == lanes == 1:
            x = b.across_lanes(Value.__add__, x)
        for lane in range(offset.lanes):
            pointer = b.offset(self.pointer, b.lane(offset, lane))
            b.store(b.load(pointer, lanes) + (x if offset.lanes == 1 else b.lane(x, lane)), pointer)

    def _locate(self, at: Positions) -> tuple[Value, int]:
        """The offset, which has lanes where they are scattered, and how many contiguous elements start there."""
        b, layout = self.pointer.builder, self.layout
        offset = b.constant(0, INT)
        for axis in layout.others:
            index = at[axis]
            is_innermost = layout.blocked is None and axis == layout.axes[-1] and offset.lanes == 1
            if isinstance(index, Lanes) and is_innermost and axis.size % index.width == 0:
                return offset * axis.size + index.start, index.width
            offset = offset * axis.size + (
                b.intrinsic("umin", index.indices(), axis.size - 1) if isinstance(index, Lanes) else index
            )
        if layout.blocked is None:
            return offset, 1
        offset, index = offset * layout.width, at[layout.blocked]
        block_step = count(layout.others)
        if isinstance(index, Lanes):
            start = index.start if layout.blocked in layout.axes else index.start & (layout.blocks * layout.width - 1)
            offset = offset + (start * block_step if layout.blocks > 1 else 0)
            return (offset, index.width) if offset.lanes == 1 else (offset + b.constant(range(index.width), INT), 1)
        if block_step == 1:
            return offset + index, 1
        return offset + (index & -layout.width) * block_step + (index & (layout.width - 1)), 1
