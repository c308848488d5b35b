"""Compile nodes to a C function, bind it to data and call it."""

from __future__ import annotations

import copy
import ctypes
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import numpy as np
from threadpoolctl import ThreadpoolController

from quivers.backends.native import llvm
from quivers.backends.native.emit import Emitter
from quivers.backends.native.llvm import ALIGNMENT
from quivers.backends.native.rules import PRIMITIVES, expand_for_emitter
from quivers.backends.native.schedule import Schedule
from quivers.ir import Array, Node, const, count
from quivers.ir.memory import check_memory
from quivers.ir.nodes import flops
from quivers.util import cached_property

_MODULE = """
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
}}
{declarations}
attributes #0 = {{ noinline nounwind alignstack=64 }}
!0 = distinct !{{!0, !{{!"llvm.loop.unroll.full"}}}}
"""
_MANY = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * 5)
# Python sees Ctrl-C only between calls, so one call does about this many operations at most.
WORK_PER_CALL = 5e8
_SUBROUTINE_RUNS = 100
# A whole fit spends less time in a function of fewer operations than optimising it would take.
_WORTH_OPTIMISING = 2000
# Optimising a function takes about as long as so many operations do.
_OPTIMISING_WORK = 1e8


class NativeFunction:
    """`double f(const double *inputs, double *outputs, const double *data, double *scratch)`.

    It returns `value`. Inputs and outputs lie end to end, each row-major. It is compiled for the sizes of
    its axes, and serves any data of those sizes. One that `runs` many times for each gradient is worth longer code.
    """

    def __init__(
        self,
        value: Node,
        outputs: Sequence[Array],
        inputs: Sequence[Array],
        processor: llvm.Processor | None = None,
        runs: int = 1,
    ) -> None:
        self.processor, self._runs = processor or llvm.host(), runs
        # Loops run at least once, and a simplex of one component has no coordinates.
        inputs, outputs = ([array for array in side if count(array.axes)] for side in (inputs, outputs))
        self.input_size, self.output_size = (sum(count(array.axes) for array in side) for side in (inputs, outputs))
        value, *nodes = expand_for_emitter([value, *(array.node for array in outputs)])
        schedule = Schedule([value, *nodes], PRIMITIVES)
        subroutine = functools.partial(NativeFunction, const(0.0), processor=self.processor, runs=_SUBROUTINE_RUNS)
        emitter = Emitter(schedule, PRIMITIVES, llvm.IRBuilder(self.processor, runs), subroutine)
        emitter.function(value, [Array(node, array.axes) for node, array in zip(nodes, outputs, strict=True)], inputs)
        self.hoisted, self.data_size, self.scratch_size = emitter.hoisted, emitter.data.size, emitter.scratch.size
        # The text holds their addresses, so their code must live as long.
        self._subroutines, self.failure_count = emitter.subroutines, emitter.failure_count
        self.cost = float(sum(map(flops, schedule.nodes)) + self.input_size + self.output_size + 1)
        self.calls_blas = any(PRIMITIVES[node.op].calls_blas for node in schedule.nodes)
        self.text = _MODULE.format(
            body=emitter.b.text(),
            declarations="\n".join(emitter.b.declarations),
            inputs=self.input_size,
            outputs=self.output_size,
        )

    @cached_property
    def _code(self) -> llvm.Code:
        is_tiny = self._runs * self.cost < _WORTH_OPTIMISING
        return llvm.Code(self.text, self.processor, is_tiny)

    @cached_property
    def _quick_code(self) -> llvm.Code:
        return llvm.Code(self.text, self.processor, quickly=True)

    def address(self, name: str = "one", calls: float = math.inf) -> int:
        """The first request compiles it, and does so quickly if only a few `calls` are expected."""
        return (self._quick_code if calls * self.cost < _OPTIMISING_WORK else self._code).address(name)


class DataEvaluator(Protocol):
    """The torch back end, which computes what depends on data alone. It calls native code in turn, for `ode`."""

    def arrays(self, arrays: Sequence[Array]) -> Sequence[Any]: ...


class BoundFunction:
    """A native function with its own copy of what it needs from one set of data. One thread may call it at a time."""

    def __init__(self, function: NativeFunction, evaluator: DataEvaluator) -> None:
        self.function = function
        # A chain brings scratch of its own.
        check_memory(function.data_size + 2 * function.scratch_size, "the arrays of this program")
        self.data, self._scratch = aligned_zeros(function.data_size), aligned_zeros(function.scratch_size)
        values = evaluator.arrays([Array(node, node.axes) for node, _, _ in function.hoisted])
        for value, (_, start, layout) in zip(values, function.hoisted, strict=True):
            layout.pack(value[0].numpy(force=True), self.data[start : start + layout.size])
        self.memory = self.data.ctypes.data, self._scratch.ctypes.data
        self._calls = math.inf

    def for_calls(self, calls: float) -> BoundFunction:
        """The same on the same memory, for a caller that needs only about so many rows."""
        other = copy.copy(self)
        other._calls = calls
        vars(other).pop("many", None)
        return other

    @cached_property
    def many(self) -> Any:
        return _MANY(self.function.address("many", self._calls))

    def __call__(self, inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The value and the outputs for each row of inputs."""
        inputs = np.ascontiguousarray(inputs, dtype=np.float64)
        if inputs.shape[1:] != (self.function.input_size,):
            raise ValueError(f"expected rows of {self.function.input_size} inputs, not the shape {inputs.shape}")
        values, outputs = np.empty(len(inputs)), np.empty((len(inputs), self.function.output_size))
        step = int(WORK_PER_CALL / self.function.cost) + 1
        with self.one_thread():
            for start in range(0, len(inputs), step):
                rows = (array[start:].ctypes.data for array in (values, inputs, outputs))
                self.many(min(step, len(inputs) - start), *rows, *self.memory)
        return values, outputs

    @property
    def failed_solves(self) -> int:
        """How many differential equations it has failed to solve so far, in any thread."""
        return 0 if self.function.failure_count is None else int(self.data[self.function.failure_count])

    def one_thread(self) -> AbstractContextManager[object]:
        """Calls by address must be made within this."""
        return one_blas_thread() if self.function.calls_blas else nullcontext()


def aligned_zeros(size: int) -> np.ndarray:
    """Memory that starts on a cache line, as compiled code expects it."""
    memory = np.zeros(size + ALIGNMENT)
    start = -(memory.ctypes.data // memory.itemsize) % ALIGNMENT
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
