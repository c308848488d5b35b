"""A target's log density as torch sees it: compiled pieces, with the user's functions called between them.

Each call's result becomes one more input of the pieces after it. Autograd records at most a few operations besides
the function's own, however long the program is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.native.expansions import vectorise_powers
from quivers.backends.torch_function import TorchFunction
from quivers.backends.torch_routines import NativeCall, Routine, RowFunction, joined
from quivers.ir import Array, Node, graph
from quivers.ir.functions import where
from quivers.ir.gradient import find_guards, gradient
from quivers.ir.ops import HOST, Host
from quivers.model.passes import replace_calls
from quivers.model.target import Passes, Target
from quivers.morphism.binding import Binding
from quivers.morphism.host_functions import BatchedCall
from quivers.torch_private import backward

_HIDDEN_UNITS = 64


@dataclass(frozen=True)
class _Call:
    """The `routine` gives those of the operands that vary, in the order in which the function has their axes."""

    host: Host
    operands: tuple[Array, ...]
    routine: Routine | None
    sizes: list[int]
    # The parts of a row that it reads: 0 is the position, and then come each param and each result.
    reads: tuple[int, ...]
    batched: BatchedCall


class _Made(NamedTuple):
    """A call's result, and those of its operands whose gradients are wanted."""

    result: Tensor
    draws: int
    leaves: list[Tensor]


class Pieces:
    """A row's arrays are the coordinates, the params and each call's result. `last` reads them all.

    It gives the log density and then its gradient in the row, unless the density is left `unsummed`.
    """

    def __init__(self, target: Target, natively: bool) -> None:
        roots, self.unsummed = [target.log_density, target.holds], target.unsummed
        self.inputs, self._num_coordinates = [*target.coordinates, *target.params], len(target.coordinates)
        moving, results = {array.node for array in self.inputs}, dict[Node, Node]()
        self.calls: list[_Call] = []
        for node in graph.walk(roots, lambda node: node.free):
            if node.op == "host" and node.free:
                host = HOST.of(node)
                self.calls.append(self._call(host, replace_calls(node.args, results)))
                results[node] = ir.variable(ir.fresh_name("result"), node.axes)
                self.inputs.append(Array(results[node], host.result_axes))
        self.calls_read_positions = any(0 in call.reads for call in self.calls)
        self.are_nested = any(at > len(target.params) for call in self.calls for at in call.reads)
        density, holds = replace_calls(roots, results)
        # One solve gives a differential equation's value and gradient only if one function holds both.
        self.are_native = natively or any(node.op == "ode" for node in graph.walk(roots, lambda node: node.free))
        wanted = [] if self.unsummed else self.inputs
        # A function's result may stay at 0, as data do.
        parts = gradient(density, [array.node for array in wanted], find_guards([density], moving))
        nodes = [where(holds, density, -math.inf), *parts]
        layout = [self.unsummed, *(array.axes for array in wanted)]
        outputs = map(Array, vectorise_powers(nodes) if self.are_native else nodes, layout)
        self.last = Routine(tuple(self.inputs), tuple(outputs))

    def _call(self, host: Host, args: Sequence[Node]) -> _Call:
        operands = tuple(map(Array, args, host.operand_axes))
        varying = tuple(array for array in operands if array.node.free)
        names = frozenset().union(*(array.node.free for array in varying))
        parts = [self.inputs[: self._num_coordinates], *([array] for array in self.inputs[self._num_coordinates :])]
        reads = tuple(at for at, part in enumerate(parts) if any(array.node.free <= names for array in part))
        routine = Routine(tuple(array for at in reads for array in parts[at]), varying) if varying else None
        return _Call(host, operands, routine, [ir.count(array.axes) for array in varying], reads, BatchedCall(host))


class Density:
    """The pieces on one set of data. They are native with `natively`, and else they run on the data's device."""

    def __init__(self, binding: Binding, passes: Passes, natively: bool) -> None:
        self._evaluator, key = binding.evaluator, ("pieces", natively, passes)
        self._pieces = binding.instance.cached(key, lambda: Pieces(binding.target(passes), natively))
        self._bound: dict[Routine, NativeCall | TorchFunction] = {}
        self.device = torch.device("cpu") if self._pieces.are_native else binding.device
        self._is_by_numpy = self._pieces.are_native and not self._pieces.are_nested
        self._fixed = [
            [None if array.node.free else self._evaluator.array(array) for array in call.operands]
            for call in self._pieces.calls
        ]

    @property
    def failed_solves(self) -> int:
        return sum(function.failed_solves for function in self._bound.values())

    @property
    def largest(self) -> int:
        """About how many elements the largest array has for each row. A network's layers are guessed at."""
        last = self.bind(self._pieces.last)
        sizes = (
            ir.count(axes) for call in self._pieces.calls for axes in (*call.host.operand_axes, call.host.result_axes)
        )
        own = last.largest if isinstance(last, TorchFunction) else sum(ir.count(a.axes) for a in self._pieces.inputs)
        return max(own, _HIDDEN_UNITS * max(sizes, default=0), 1)

    def bind(self, routine: Routine) -> NativeCall | TorchFunction:
        if routine not in self._bound:
            self._bound[routine] = (NativeCall if self._pieces.are_native else TorchFunction)(routine, self._evaluator)
        return self._bound[routine]

    def evaluate(
        self, positions: np.ndarray, params: Sequence[Tensor], learnt_from: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The values and gradients. With `learnt_from`, weights get the gradient of minus the mean of so many rows."""
        weight = -1 / learnt_from if learnt_from else 1.0
        if self._is_by_numpy:
            return self._by_numpy(positions, params, bool(learnt_from), weight)
        leaf = torch.from_numpy(np.array(positions, float)).requires_grad_(self._pieces.calls_read_positions)
        rows, outputs = self._with_gradient([leaf, *params])
        if rows.requires_grad and (learnt_from or leaf.requires_grad):
            backward([rows], [weight * outputs[:, 1:]], () if learnt_from else [leaf])
        own = outputs.numpy(force=True)
        return own[:, 0], own[:, 1 : 1 + leaf.shape[1]] if leaf.grad is None else leaf.grad.numpy() / weight

    def _by_numpy(
        self, positions: np.ndarray, params: Sequence[Tensor], learn: bool, weight: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Autograd sees only the calls. Each operation that it is spared costs about what a small layer does."""
        parts, made = [positions, *(x.numpy(force=True).reshape(1, -1) for x in params)], []
        with self._evaluator.hosting():
            for call, fixed in zip(self._pieces.calls, self._fixed, strict=True):
                made.append(each := self._made(call, fixed, parts, learn))
                result = each.result.double() if each.result.dtype == torch.bfloat16 else each.result
                parts.append(result.numpy(force=True).reshape(each.draws, -1))
        outputs = self._natively(self._pieces.last, parts)
        adjoints = _cut(outputs[:, 1:], parts)
        results, given = [], []
        for each, adjoint in zip(made, adjoints[1 + len(params) :], strict=True):
            if each.result.requires_grad and (learn or each.leaves):
                results.append(each.result)
                scaled = (weight * adjoint).reshape(each.result.shape)
                given.append(torch.from_numpy(scaled) if each.result.is_cpu else each.result.new_tensor(scaled))
        if results:
            backward(results, given, () if learn else [leaf for each in made for leaf in each.leaves])
        for call, each in zip(self._pieces.calls, made, strict=True):
            if call.routine and any(leaf.grad is not None for leaf in each.leaves):
                read = [parts[at] for at in call.reads]
                found = (torch.zeros_like(x) if x.grad is None else x.grad for x in each.leaves)
                routine = call.routine.pulled_back((True,) * len(call.routine.inputs))
                pulled = self._natively(routine, [*read, *(x.numpy().reshape(each.draws, -1) for x in found)])
                for at, part in zip(call.reads, _cut(pulled / weight, read), strict=True):
                    adjoints[at] = adjoints[at] + part
        if learnt := [(x, each) for x, each in zip(params, adjoints[1:], strict=False) if learn and x.requires_grad]:
            given = [torch.from_numpy((weight * each).reshape(x.shape)).to(x.device) for x, each in learnt]
            backward([x for x, _ in learnt], given)
        return outputs[:, 0], adjoints[0]

    def _made(self, call: _Call, fixed: Sequence[Tensor | None], parts: Sequence[np.ndarray], learn: bool) -> _Made:
        rows = self._natively(call.routine, [parts[at] for at in call.reads]) if call.routine else np.empty((1, 0))
        operands, leaves, start = [], [], 0
        for x, sizes in zip(fixed, call.batched.shapes, strict=True):
            if x is None:
                own = rows[:, start : (start := start + math.prod(sizes))]
                x = torch.from_numpy(own.reshape(len(rows), *sizes))
                leaves += [x.requires_grad_()] if learn or 0 in call.reads else []
            operands.append(x)
        return _Made(call.batched.run(operands, len(rows)), len(rows), leaves)

    def _natively(self, routine: Routine, parts: Sequence[np.ndarray]) -> np.ndarray:
        """A part with one row is repeated."""
        rows = parts[0]
        if len(parts) > 1:
            rows, start = np.empty((max(map(len, parts)), sum(x.shape[1] for x in parts))), 0
            for x in parts:
                rows[:, start : (start := start + x.shape[1])] = x
        return cast(NativeCall, self.bind(routine)).on_arrays(rows)

    def _with_gradient(self, parts: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """From the positions and the params: the rows, which autograd can follow back, and `last`'s outputs there."""
        rows = self._rows(parts)
        return rows, self.bind(self._pieces.last)(rows)

    def __call__(self, parts: Sequence[Tensor]) -> Tensor:
        """The log density, for autograd."""
        if self._pieces.unsummed:
            return _Piece.apply(self.bind, self._pieces.last, self._rows(parts))
        return _GivenGradient.apply(*self._with_gradient(parts))

    def _rows(self, parts: Sequence[Tensor]) -> Tensor:
        parts = [x.to(self.device) for x in parts]
        with self._evaluator.hosting():
            for call, fixed in zip(self._pieces.calls, self._fixed, strict=True):
                operands = [x for x in fixed if x is not None]
                if call.routine:
                    rows = _Piece.apply(self.bind, call.routine, joined([parts[at] for at in call.reads]))
                    varying = iter(rows.split(call.sizes, 1) if len(call.sizes) > 1 else [rows])
                    operands = [next(varying) if x is None else x for x in fixed]
                parts.append(call.batched(operands).to(self.device))
        return joined(parts)


def _cut(adjoints: np.ndarray, parts: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The adjoint of each of the parts that were laid end to end. One that was repeated gets their sum."""
    start, found = 0, []
    for x in parts:
        own = adjoints[:, start : (start := start + x.shape[1])]
        found.append(own if len(x) == len(own) else own.sum(0, keepdims=True))
    return found


class _Piece(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bind: Callable[[Routine], RowFunction], routine: Routine, rows: Tensor) -> Tensor:
        ctx.bind, ctx.routine = bind, routine
        ctx.save_for_backward(rows)
        return bind(routine)(rows)

    @staticmethod
    def backward(ctx: Any, *adjoints: Tensor) -> tuple[None, None, Tensor]:
        pulled = ctx.bind(ctx.routine.pulled_back((True,) * len(ctx.routine.inputs)))
        return None, None, pulled(torch.cat([*ctx.saved_tensors, *adjoints], 1))


class _GivenGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, outputs: Tensor) -> Tensor:
        ctx.gradients = outputs[:, 1:]
        return outputs[:, 0].clone()

    @staticmethod
    def backward(ctx: Any, *adjoints: Tensor) -> tuple[Tensor, None]:
        return adjoints[0][:, None] * ctx.gradients, None
