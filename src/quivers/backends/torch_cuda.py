"""Run a function of tensors many times on a CUDA device: as it is, then as a CUDA graph, and at last compiled.

Each change waits until the calls so far have cost about as much as it will. They are counted and not timed, so a seed
still decides the result.
"""

from __future__ import annotations

import gc
import threading
import warnings
from collections import Counter
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

Function: TypeAlias = Callable[..., list[Tensor]]

_CALLS_BEFORE_CAPTURE = 32
# A large GPU computes about this many elements, one operation at a time, in the 20 seconds that compiling takes.
_ELEMENTS_BEFORE_COMPILING = 1e12
_WARM_UP_CALLS = 3
# A process may have only one capture under way.
_capturing = threading.Lock()


class Replayed:
    """The function's arguments differ only in their number of rows, for each of which it computes `elements`."""

    def __init__(self, function: Function, elements: int) -> None:
        self._function, self._elements = function, elements
        self._calls: Counter[int] = Counter()
        self._captured: dict[int, Function] = {}
        self._is_compiled: set[int] = set()

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        rows = len(inputs[0])
        self._calls[rows] += 1
        if self._calls[rows] == _CALLS_BEFORE_CAPTURE:
            self._captured[rows] = captured(self._function, inputs)
        elif self._is_due(rows):
            self._is_compiled.add(rows)
            self._captured[rows] = captured(compiled(self._function, inputs), inputs)
        return self._captured.get(rows, self._function)(*inputs)

    def _is_due(self, rows: int) -> bool:
        is_long = self._calls[rows] * rows * self._elements > _ELEMENTS_BEFORE_COMPILING
        return is_long and rows in self._captured and rows not in self._is_compiled


@torch.inference_mode(False)
@torch.no_grad()
def compiled(function: Function, inputs: tuple[Tensor, ...]) -> Function:
    """With its operations fused. That needs Triton and a C compiler, without which the function stays as it is."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    examples = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    try:
        traced = make_fx(lambda *tensors: function(*tensors))(*examples)
        fused = torch.compile(traced.forward, fullgraph=True, dynamic=False)
        fused(*examples)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(f"`torch.compile` failed, so the fit goes on more slowly without it: {reason}", stacklevel=2)
        return function
    return fused


@torch.inference_mode(False)
@torch.no_grad()
def captured(function: Function, inputs: tuple[Tensor, ...]) -> Function:
    """All its kernels in one launch, for arguments of these shapes."""
    arguments = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
    with _capturing, torch.cuda.device(inputs[0].device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        # Libraries allocate their workspaces at their first calls on a stream, which must come before the capture.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(_WARM_UP_CALLS):
                function(*arguments)
        # To free an older graph during the capture would spoil it.
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                results = function(*arguments)
        finally:
            if was_collecting:
                gc.enable()

    # The graph holds only the addresses of the function's constants, so the default keeps them alive.
    def replay(*inputs: Tensor, owner: Function = function) -> list[Tensor]:
        for argument, x in zip(arguments, inputs, strict=True):
            argument.copy_(x)
        graph.replay()
        return [x.clone() for x in results]

    return replay
