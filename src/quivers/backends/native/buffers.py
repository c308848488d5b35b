"""Lay arrays out in memory in blocks of one vector's width, and load, store and add at any position."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from quivers.backends.native.llvm import (
    FLOAT,
    INT,
    LLVMValue,
)
from quivers.ir import Axes, Axis, Node, count, shape, without
from quivers.ir.functions import floor

# Indexing written out for each lane is quickest, but so long that it must run this often.
_RUNS_BY_LANE = 24


@dataclass(frozen=True)
class Lanes:
    """The position in a vectorised loop: `width` elements from `start`, which is a multiple of it."""

    start: LLVMValue
    width: int

    def indices(self) -> LLVMValue:
        return self.start + self.start.builder.constant(range(self.width), INT)


Positions: TypeAlias = Mapping[Axis, LLVMValue | Lanes]


@dataclass(frozen=True)
class MemoryLayout:
    """Row-major, except that `blocked` is cut into blocks of `width`, whose elements lie side by side.

    A block's rows are then contiguous whatever the other axes. The last block is padded. If `blocked` is not
    among `axes`, only the current `span` of it is kept: a block, or a tile.
    """

    axes: Axes
    blocked: Axis | None = None
    width: int = 1
    span: int = 0
    # It holds whole numbers, as 64-bit integers.
    is_index: bool = False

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

    @property
    def is_row_major(self) -> bool:
        """Whether its elements lie end to end in the order of its axes, with any padding after them."""
        return self.blocked is None or self.axes == (self.blocked,)

    def distance(self, axis: Axis, index: Node) -> Node:
        """How far the element at this index lies from that at 0."""
        if axis != self.blocked:
            return index * (count(self.others[self.others.index(axis) + 1 :]) * self.width)
        skipped = (count(self.others) - 1) * self.width
        return index + floor(index / self.width) * skipped if skipped else index

    def pack(self, values: np.ndarray, memory: np.ndarray) -> None:
        """Copy an array on `axes` into `size` doubles. Padding repeats the last row, so indices stay in range."""
        memory = memory.view(np.int64) if self.is_index else memory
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
class Offsets:
    """An integer in memory for each lane. Loading them one by one is quicker than taking a vector of them apart."""

    pointer: LLVMValue
    width: int


@dataclass(frozen=True)
class Buffer:
    pointer: LLVMValue
    layout: MemoryLayout

    def load(self, at: Positions, further: Offsets | None = None) -> LLVMValue:
        """The element at each lane's position, or that much `further` on."""
        b, kind, place = self.pointer.builder, INT if self.layout.is_index else FLOAT, self._locate(at, further)
        if place.is_contiguous:
            return b.load(place.start, place.length, kind)
        if b.runs < _RUNS_BY_LANE and (offsets := place.offsets()).lanes > 2:
            return b.gather(place.start, offsets, kind)
        pointers = place.pointers()
        result = LLVMValue(b, "poison", kind, len(pointers))
        for lane, pointer in enumerate(pointers):
            result = b.emit(f"insertelement {result}, {b.load(pointer, kind=kind)}, i32 {lane}", kind, result.lanes)
        return result

    def store(self, x: LLVMValue, at: Positions) -> None:
        b, place = self.pointer.builder, self._locate(at)
        if place.is_contiguous:
            b.store(b.splat(x, place.length), place.start)
            return
        # Backwards, because padding lanes are sent to the last element, whose own value must win.
        for lane, pointer in reversed(list(enumerate(place.pointers()))):
            b.store(b.lane(x, lane), pointer)

    def add(self, x: LLVMValue, at: Positions, further: Offsets | None = None) -> None:
        """Add each lane of `x` at its own position, or that much `further` on. Lanes may collide."""
        b, place = self.pointer.builder, self._locate(at, further)

        def add_at(pointer: LLVMValue, term: LLVMValue) -> None:
            b.store(b.load(pointer, term.lanes) + term, pointer)

        if place.is_contiguous:
            add_at(place.start, b.across_lanes(LLVMValue.__add__, x) if place.length == 1 else x)
            return
        offsets = place.offsets()
        x = b.splat(x, offsets.lanes)
        if b.runs < _RUNS_BY_LANE:
            kept = [(b.allocate(offsets.lanes), each) for each in (offsets, x)]
            for pointer, each in kept:
                b.store(each, pointer)
            with b.loop(offsets.lanes, may_unroll=False) as counter:
                offset, term = (b.load(b.offset(pointer, counter), kind=each.kind) for pointer, each in kept)
                add_at(b.offset(place.start, offset), term)
            return
        # Additions at one position wait for each other, so a run of rows in one group is summed first.
        first = b.lane(offsets, 0)
        is_mixed = b.on_any_lane(b.compare("ne", offsets, first))
        with b.when(b.compare("eq", is_mixed, 0)):
            add_at(b.offset(place.start, first), b.across_lanes(LLVMValue.__add__, x))
        with b.when(is_mixed):
            for lane, pointer in enumerate(place.pointers()):
                add_at(pointer, b.lane(x, lane))

    def address(self, at: Positions) -> LLVMValue:
        """That of the first of the lanes, which must lie side by side."""
        return self._locate(at).start

    def _locate(self, at: Positions, further: Offsets | None = None) -> Place:
        b, layout = self.pointer.builder, self.layout
        parts, stride, length = [], count(layout.others) * layout.width, 1
        for axis in layout.others:
            index, stride = at[axis], stride // max(axis.size, 1)
            if not isinstance(index, Lanes):
                parts.append(index * stride)
            elif stride == 1 and length == 1 and axis.size % index.width == 0:
                parts, length = [*parts, index.start], index.width
            else:
                parts.append(b.intrinsic("umin", index.indices(), axis.size - 1) * stride)
        if layout.blocked is not None:
            index, block_step = at[layout.blocked], count(layout.others)
            if isinstance(index, Lanes):
                is_whole, length = layout.blocked in layout.axes, index.width
                start = index.start if is_whole else index.start & (layout.blocks * layout.width - 1)
                parts += [start * block_step] * (layout.blocks > 1)
            elif block_step == 1:
                parts.append(index)
            else:
                parts.append((index & -layout.width) * block_step + (index & (layout.width - 1)))
        zero = b.constant(0, INT)
        shared, by_lane = (sum((x for x in parts if (x.lanes > 1) == has_lanes), zero) for has_lanes in (False, True))
        return Place(b.offset(self.pointer, shared), length, by_lane, further)


@dataclass(frozen=True)
class Place:
    """Where the lanes lie: `length` of them side by side from `start`, and each moved on `by_lane` and `further`.

    What they share is kept apart from what differs, which then seldom changes from one trip of a loop to the next.
    """

    start: LLVMValue
    length: int
    by_lane: LLVMValue
    further: Offsets | None

    @property
    def is_contiguous(self) -> bool:
        return self.by_lane.lanes == 1 and self.further is None

    def offsets(self) -> LLVMValue:
        b = self.start.builder
        own = self.by_lane + b.constant(range(self.length), INT) if self.length > 1 else self.by_lane
        return own if self.further is None else own + b.load(self.further.pointer, self.further.width, INT)

    def pointers(self) -> list[LLVMValue]:
        b, pointers = self.start.builder, []
        for lane in range(self.further.width if self.further else self.by_lane.lanes):
            offset = b.lane(self.by_lane, lane) + (lane if self.length > 1 else 0)
            if self.further:
                offset += b.load(b.offset(self.further.pointer, lane), kind=INT)
            pointers.append(b.offset(self.start, offset))
        return pointers
