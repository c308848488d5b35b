"""Closed graphs that torch calls as single operations, in native code on the CPU, whatever the device."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from quivers.backends.native.function import BoundFunction, DataEvaluator, NativeFunction
from quivers.ir import Array, Axes, Node, const, count, fresh_name, graph, shape, total, variable
from quivers.ir.gradient import Guards, gradient
from quivers.util import cached_property

# A routine on one set of data, in either back end. Each row holds its inputs end to end, and gives its outputs so.
RowFunction: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Routine:
    """Some arrays in terms of the variables `inputs`."""

    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    _pulled: dict[tuple[bool, ...], Routine] = field(default_factory=dict, init=False)

    @staticmethod
    def of(node: Node, operands: Sequence[Node]) -> Routine:
        """The node in terms of some of the nodes beneath it."""
        inputs = {operand: variable(fresh_name("operand"), operand.axes) for operand in operands}
        [closed] = graph.rewrite([node], lambda part: inputs.get(part, part), lambda part: _enters(part, node, inputs))
        return Routine(tuple(Array(x, x.axes) for x in inputs.values()), (Array(closed, node.axes),))

    @cached_property
    def native(self) -> NativeFunction:
        return NativeFunction(const(0.0), self.outputs, self.inputs)

    def pulled_back(self, moving: tuple[bool, ...]) -> Routine:
        """From the inputs and then an adjoint for each output, the adjoints of the `moving` inputs."""
        if moving not in self._pulled:
            adjoints = [Array(variable(fresh_name("adjoint"), each.axes), each.axes) for each in self.outputs]
            pairs = zip(self.outputs, adjoints, strict=True)
            pairing = sum((total(a.node * b.node, a.axes) for a, b in pairs), const(0.0))
            wanted = [array for array, moves in zip(self.inputs, moving, strict=True) if moves]
            # The caller's adjoints may be 0 or infinite anywhere.
            everything = frozenset(graph.walk([pairing]))
            parts = gradient(pairing, [array.node for array in wanted], Guards(everything, everything))
            outputs = tuple(Array(part, array.axes) for part, array in zip(parts, wanted, strict=True))
            self._pulled.setdefault(moving, Routine((*self.inputs, *adjoints), outputs))
        return self._pulled[moving]


def _enters(part: Node, root: Node, inputs: dict[Node, Node]) -> bool:
    return part not in inputs and (part is root or bool(part.free))


class NativeCall:
    """A routine as a `RowFunction`, which gives its results on the CPU. Threads take turns."""

    def __init__(self, routine: Routine, evaluator: DataEvaluator) -> None:
        self._function, self._lock = BoundFunction(routine.native, evaluator), threading.Lock()

    @property
    def failed_solves(self) -> int:
        return self._function.failed_solves

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.from_numpy(self.on_arrays(rows.numpy(force=True)))

    def on_arrays(self, rows: np.ndarray) -> np.ndarray:
        with self._lock:
            return self._function(rows)[1]


def joined(arrays: Sequence[Tensor]) -> Tensor:
    """Arrays end to end, in a row for each draw. One with a single draw is repeated."""
    rows = [x.flatten(1) if x.ndim > 1 else x[:, None] for x in arrays]
    if len(rows) == 1:
        return rows[0]
    draws = next((x.shape[0] for x in rows if x.shape[0] != 1), 1)
    return torch.cat([x if x.shape[0] == draws else x.expand(draws, -1) for x in rows], 1)


def split(rows: Tensor, layout: Sequence[Axes]) -> list[Tensor]:
    """Cut each row into the arrays that lie end to end in it."""
    parts = rows.split([count(axes) for axes in layout], 1) if len(layout) > 1 else [rows] * len(layout)
    return [part.reshape(len(rows), *shape(axes)) for part, axes in zip(parts, layout, strict=True)]
