"""Compile nodes to a C function, bind it to data and call it."""

from __future__ import annotations

import copy
import ctypes
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from quivers.backends.cores import share, usable_threads
from quivers.backends.native import llvm
from quivers.backends.native.emit import Emitter
from quivers.backends.native.llvm import ALIGNMENT
from quivers.backends.native.parts import CACHED, CutLoop, Drivers, PhasedEmitter, long_loops
from quivers.backends.native.rules import PRIMITIVES, expand_for_emitter
from quivers.backends.native.schedule import Schedule
from quivers.ir import Array, Node, const, count
from quivers.ir.memory import check_memory
from quivers.ir.nodes import flops
from quivers.util import cached_property

_WHOLE = """
define double @one(ptr noalias %inputs, ptr noalias %outputs, ptr noalias %data, ptr noalias %scratch) #0 {{
{body}
}}
define void @many(i64 %count, ptr %values, ptr %inputs, ptr %outputs, ptr %data, ptr %scratch) noinline optnone {{
start:
  br label %row
row:
  %i = phi i64 [0, %start], [%next, %row]
  %in = getelementptr [{inputs} x double], ptr %inputs, i64 %i
  %out = getelementptr [{outputs} x double], ptr %outputs, i64 %i
  %slot = getelementptr double, ptr %values, i64 %i
  %value = call double @one(ptr %in, ptr %out, ptr %data, ptr %scratch)
  store double %value, ptr %slot
  %next = add i64 %i, 1
  %more = icmp ult i64 %next, %count
  br i1 %more, label %row, label %end
end:
  ret void
}}"""
_MODULE = """{functions}
{declarations}
attributes #0 = {{ noinline nounwind alignstack=64 }}
!0 = distinct !{{!0, !{{!"llvm.loop.unroll.full"}}}}
"""
_NOTHING = ctypes.c_char * 0
_MANY = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 5)
_BEFORE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, *[ctypes.c_void_p] * 5)
_ROWS = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, *[ctypes.c_void_p] * 3)
# Python sees Ctrl-C only between calls, so one call does about this many operations at most.
WORK_PER_CALL = 5e8
_SUBROUTINE_RUNS = 100
# A whole fit spends less time in a function of fewer operations than optimising it would take.
_WORTH_OPTIMISING = 100
# And in one of more than this, so much that the time to compile it hardly matters.
_WORTH_EVERY_PASS = 2.5e5
# Optimising a function takes about as long as so many operations do.
_OPTIMISING_WORK = 1e8
# In operations: the least that repays a thread, what it costs to hand it that, and to fetch a double from main memory.
WORK_PER_THREAD, _HANDOVER, _FETCH = 1e7, 2e6, 6
# In doubles. Threads may have this much scratch among them, or as much as there are data.
_SPARE_SCRATCH = 2**24


class NativeFunction:
    """`double f(const double *inputs, double *outputs, const double *data, double *scratch)`.

    It returns `value`. Inputs and outputs lie end to end, each row-major. It is compiled for the sizes of
    its axes, and serves any data of those sizes. One that `runs` many times for each gradient is worth longer code.
    Its long loops are `cuts`, which serve a `batch` of positions in one pass: see `parts.py`.
    """

    def __init__(
        self,
        value: Node,
        outputs: Sequence[Array],
        inputs: Sequence[Array],
        processor: llvm.Processor | None = None,
        runs: int = 1,
    ) -> None:
        self.processor = processor or llvm.host()
        # Loops run at least once, and a simplex of one component has no coordinates.
        inputs, outputs = ([array for array in side if count(array.axes)] for side in (inputs, outputs))
        self.input_size, self.output_size = (sum(count(array.axes) for array in side) for side in (inputs, outputs))
        value, *nodes = expand_for_emitter([value, *(array.node for array in outputs)])
        subroutine = partial(NativeFunction, const(0.0), processor=self.processor, runs=_SUBROUTINE_RUNS)
        emitter = self._emitter([value, *nodes], llvm.IRBuilder(self.processor, runs), subroutine)
        schedule = emitter.schedule
        emitter.function(value, [Array(node, array.axes) for node, array in zip(nodes, outputs, strict=True)], inputs)
        self.hoisted, self.data_size, self.scratch_size = emitter.hoisted, emitter.data.size, emitter.scratch.size
        # The text holds their addresses, so their code must live as long.
        self._subroutines, self.failure_count = emitter.subroutines, emitter.failure_count
        self.cost = float(sum(map(flops, schedule.nodes)) + self.input_size + self.output_size + 1)
        self.calls_blas = any(PRIMITIVES[node.op].calls_blas for node in schedule.nodes)
        self._effort = _effort(runs * self.cost, emitter.b.has_loops_to_unroll or isinstance(emitter, PhasedEmitter))
        self.cuts: list[CutLoop] = []
        self.batch, self.work_size = 1, 0
        if isinstance(emitter, PhasedEmitter):
            drivers = Drivers(emitter, self.input_size, self.output_size)
            self.cuts, self.batch, self.work_size = emitter.cuts, drivers.batch, emitter.work.size
            self.scratch_size, functions = drivers.scratch_size, drivers.text()
        else:
            functions = _WHOLE.format(body=emitter.b.text(), inputs=self.input_size, outputs=self.output_size)
        self.text = _MODULE.format(functions=functions, declarations="\n".join(emitter.b.declarations))

    def _emitter(self, roots: Sequence[Node], builder: llvm.IRBuilder, subroutine: Any) -> Emitter:
        schedule = Schedule(roots, PRIMITIVES)
        return (PhasedEmitter if long_loops(schedule) else Emitter)(schedule, PRIMITIVES, builder, subroutine)

    @property
    def most_threads(self) -> int:
        """So many may each have scratch of their own."""
        return 1 + max(self.data_size, _SPARE_SCRATCH) // max(self.batch * self.scratch_size, 1)

    def time_on_one_thread(self, count: int) -> float:
        """Roughly how long so many positions take, in operations."""
        return count * self.cost + math.ceil(count / self.batch) * sum(map(_fetching, self.cuts))

    def time_by_rows(self, count: int, threads: int) -> float:
        """The same, where threads share the rows of each long loop."""
        time, passes = self.time_on_one_thread(count), math.ceil(count / self.batch)
        for cut in self.cuts:
            sharing = _sharing(cut, min(count, self.batch), threads)
            spared = (count * cut.cost + passes * _fetching(cut)) * (1 - math.ceil(cut.parts / sharing) / cut.parts)
            time += passes * (sharing - 1) * _HANDOVER - spared
        return time

    @cached_property
    def _code(self) -> llvm.Code:
        return llvm.Code(self.text, self.processor, self._effort)

    @cached_property
    def _quick_code(self) -> llvm.Code:
        return llvm.Code(self.text, self.processor, llvm.Effort.LEAST)

    def address(self, name: str = "one", calls: float = math.inf) -> int:
        """The first request compiles it, and does so quickly if only a few `calls` are expected.

        Quick code rounds differently, so a function with several ways in has none.
        """
        is_brief = calls * self.cost < _OPTIMISING_WORK and not self.cuts
        return (self._quick_code if is_brief else self._code).address(name)


def _effort(work: float, has_hot_loops: bool) -> llvm.Effort:
    if work < _WORTH_OPTIMISING:
        return llvm.Effort.LEAST
    return llvm.Effort.FULL if has_hot_loops or work > _WORTH_EVERY_PASS else llvm.Effort.PLAIN


def _fetching(cut: CutLoop) -> float:
    return _FETCH * max(cut.streamed - CACHED, 0)


def _sharing(cut: CutLoop, count: int, threads: int) -> int:
    return min(cut.parts, _worthwhile(count * cut.cost + _fetching(cut), threads))


def _worthwhile(work: float, threads: int) -> int:
    """Each thread more costs a handover, and spares less than the last."""
    return max(1, min(threads, int(work / WORK_PER_THREAD), int(math.sqrt(work / _HANDOVER))))


class DataEvaluator(Protocol):
    """The torch back end, which computes what depends on data alone. It calls native code in turn, for `ode`."""

    def arrays(self, arrays: Sequence[Array]) -> Sequence[Any]: ...


class BoundFunction:
    """A native function with its own copy of what it needs from one set of data. One thread may call it at a time."""

    def __init__(self, function: NativeFunction, evaluator: DataEvaluator) -> None:
        self.function = function
        # A chain brings scratch of its own.
        check_memory(function.data_size + (function.batch + 1) * function.scratch_size, "the arrays of this program")
        self.data = aligned_zeros(function.data_size)
        values = evaluator.arrays([Array(node, node.axes) for node, _, _ in function.hoisted])
        for value, (_, start, layout) in zip(values, function.hoisted, strict=True):
            layout.pack(value[0].numpy(force=True), self.data[start : start + layout.size])
        self._data, self._calls = address_of(self.data), math.inf
        self._memory: dict[tuple[str, int], tuple[np.ndarray, int]] = {}
        self._threads: int | None = None

    def for_calls(self, calls: float) -> BoundFunction:
        """The same on the same memory, for a caller that needs only about so many rows."""
        other = copy.copy(self)
        other._calls = calls
        vars(other).pop("many", None)
        return other

    def compile(self) -> None:
        """Now, so that threads do not each do so."""
        self.function.address("many", self._calls)

    @cached_property
    def many(self) -> Any:
        return _MANY(self.function.address("many", self._calls))

    @cached_property
    def _before(self) -> Any:
        return _BEFORE(self.function.address("before"))

    @cached_property
    def _rows(self) -> list[Any]:
        return [_ROWS(self.function.address(f"rows{index}")) for index in range(len(self.function.cuts))]

    @property
    def memory(self) -> tuple[int, int]:
        """The data and the scratch for `many`."""
        return self._data, self._scratch(0)

    def on_threads(self, count: int) -> BoundFunction:
        """The same function on the same data, for another thread to call, and on at most so many."""
        other = copy.copy(self)
        other._memory, other._threads = {}, count
        return other

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value and the outputs for each row of inputs. Neither depends on the other rows, or on the threads."""
        inputs = np.ascontiguousarray(inputs, dtype=np.float64)
        if inputs.shape[1:] != (self.function.input_size,):
            raise ValueError(f"expected rows of {self.function.input_size} inputs, not the shape {inputs.shape}")
        values, outputs = np.empty(len(inputs)), np.empty((len(inputs), self.function.output_size))
        with self.one_thread():
            if len(inputs) * self.function.cost >= WORK_PER_THREAD:
                self._share(values, inputs, outputs)
            elif len(inputs):
                self.many(len(inputs), values.ctypes.data, inputs.ctypes.data, outputs.ctypes.data, *self.memory)
        return values, outputs

    def _share(self, *arrays: np.ndarray) -> None:
        """Threads take positions or parts of the rows, whichever is quicker."""
        function, count, threads = self.function, len(arrays[0]), self._threads or usable_threads()
        sharing = _worthwhile(count * function.cost, min(threads, count, function.most_threads))
        by_positions = function.time_on_one_thread(math.ceil(count / sharing)) + (sharing - 1) * _HANDOVER

        def positions(start: int, length: int) -> tuple[int, ...]:
            return min(length, count - start), *(array[start:].ctypes.data for array in arrays)

        if function.time_by_rows(count, threads) < by_positions:
            for start in range(0, count, function.batch):
                self._share_rows(threads, *positions(start, function.batch))
            return
        length = min(
            math.ceil(count / sharing), math.ceil(WORK_PER_CALL / function.cost / function.batch) * function.batch
        )
        for first in range(0, count, sharing * length):
            starts = enumerate(range(first, count, length)[:sharing])
            share([partial(self.many, *positions(start, length), self._data, self._scratch(i)) for i, start in starts])

    def _share_rows(self, threads: int, count: int, *arrays: int) -> None:
        memory = self.memory
        for index, (cut, rows) in enumerate(zip(self.function.cuts, self._rows, strict=True)):
            self._before(index, count, *arrays, *memory)
            next_part = ctypes.byref(ctypes.c_int64(0))
            works = (self._own("work", i, self.function.work_size) for i in range(_sharing(cut, count, threads)))
            share([partial(rows, next_part, count, *memory, work) for work in works])
        self._before(len(self._rows), count, *arrays, *memory)

    def _scratch(self, thread: int) -> int:
        return self._own("scratch", thread, self.function.batch * self.function.scratch_size)

    def _own(self, purpose: str, thread: int, size: int) -> int:
        """The address of some memory that one thread has to itself."""
        if (purpose, thread) not in self._memory:
            memory = aligned_zeros(size)
            self._memory[purpose, thread] = memory, memory.ctypes.data
        return self._memory[purpose, thread][1]

    @property
    def failed_solves(self) -> int:
        """How many differential equations it has failed to solve so far, in any thread."""
        return 0 if self.function.failure_count is None else int(self.data[self.function.failure_count])

    def one_thread(self) -> AbstractContextManager[object]:
        """Calls by address must be made within this."""
        return one_blas_thread() if self.function.calls_blas else nullcontext()


def address_of(array: np.ndarray) -> int:
    """Of a contiguous, writable array, in a third of the time that `array.ctypes.data` takes."""
    return ctypes.addressof(_NOTHING.from_buffer(array.data))


def aligned_zeros(size: int) -> np.ndarray:
    """Memory that starts on a cache line, as compiled code expects it."""
    memory = np.zeros(size + ALIGNMENT)
    start = -(address_of(memory) // memory.itemsize) % ALIGNMENT
    return memory[start : start + size]


_lock, _limit, _users = threading.Lock(), ExitStack(), 0


@functools.cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


@contextmanager
def one_blas_thread() -> Iterator[None]:
    """BLAS's own threads would spin against the chains.

    The setting belongs to the process, so of fits that overlap, the first sets it and the last restores it.
    """
    global _users
    with _lock:
        if not _users:
            _limit.enter_context(_blas().limit(limits=1))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _limit.close()
