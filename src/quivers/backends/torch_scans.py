"""Recurrences under autograd, in native code. Only what that cannot differentiate steps in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from quivers.backends.torch_routines import Routine, RowFunction, joined, split
from quivers.ir import Array, Node, fresh_name, scan, variable
from quivers.ir.recurrences import SCAN
from quivers.torch_private import is_transformed, is_wrapped


@functools.lru_cache(64)
def scan_routine(node: Node, operands: tuple[Node, ...]) -> Routine:
    """With no operands it takes a 1, since native code leaves whatever depends on data alone to torch."""
    if operands:
        return Routine.of(node, operands)
    one = variable(fresh_name("one"))
    return Routine((Array(one, ()),), (Array(scan(node.args[0] * one, *SCAN.of(node)), node.axes),))


@dataclass(frozen=True)
class NativeScan:
    """`bind` gives a routine its data, and `stepped` is the same function of the operands in torch."""

    routine: Routine
    bind: Callable[[Routine], RowFunction]
    stepped: Callable[..., Tensor]

    def __call__(self, operands: Sequence[Tensor]) -> Tensor:
        return _Scan.apply(self, *operands)

    def run(self, routine: Routine, operands: Sequence[Tensor]) -> list[Tensor]:
        rows = self.bind(routine)(joined(operands)).to(operands[0].device)
        return split(rows, [array.axes for array in routine.outputs])


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: NativeScan, *operands: Tensor) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(*operands)
        return call.run(call.routine, operands)[0].clone()

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor | None, ...]:
        call, operands, moving = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        is_recorded = torch.is_grad_enabled()
        if is_recorded or is_transformed() or is_wrapped(adjoint):
            with torch.enable_grad():
                # One operand may depend on another, and a view of each keeps their gradients apart.
                own = [x.view_as(x) for x in operands]
                wanted = [x for x, moves in zip(own, moving, strict=True) if moves]
                result = call.stepped(*own).expand(adjoint.shape)
            parts = iter(torch.autograd.grad(result, wanted, adjoint, create_graph=is_recorded, allow_unused=True))
            return None, *(next(parts) if moves else None for moves in moving)
        parts = iter(call.run(call.routine.pulled_back(moving), [*operands, adjoint]))
        pairs = zip(operands, moving, strict=True)
        return None, *(next(parts).sum_to_size(x.shape) if moves else None for x, moves in pairs)
