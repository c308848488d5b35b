"""Differential equations in the torch back end, which hands them to native code on the CPU, whatever the device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from quivers.backends.torch_routines import NativeCall, Routine, joined, split
from quivers.errors import InferenceError
from quivers.ir import OPS, Array, Axes, Node, variable
from quivers.ir.ode import operand_adjoints


class SolveContext(Protocol):
    failed_solves: int

    def native_call(self, routine: Routine) -> NativeCall: ...


@functools.lru_cache(64)
def _routine(op: str, attr: Any, operand_axes: tuple[Axes, ...], moving: tuple[bool, ...]) -> Routine:
    """A solution that will be differentiated is found with its sensitivities, so on the steps of a native gradient."""
    inputs = tuple(variable(str(at), axes) for at, axes in enumerate(operand_axes))
    node = OPS[op].node(attr, *inputs)
    parts = operand_adjoints(node, node, moving).values() if op == "ode" and any(moving) else ()
    return Routine(*(tuple(Array(x, x.axes) for x in side) for side in (inputs, (node, *parts))))


@functools.lru_cache(64)
def _adjoint_routine(forward: Routine, moving: tuple[bool, ...]) -> Routine:
    solution = forward.outputs[0]
    adjoint = Array(variable("adjoint", solution.axes), solution.axes)
    parts = operand_adjoints(solution.node, adjoint.node, moving)
    return Routine((*forward.inputs, adjoint), tuple(Array(x, forward.inputs[at].axes) for at, x in parts.items()))


def solve_natively(context: Any, node: Node, *operands: Tensor) -> Tensor:
    """The rule for `ode` and `ode_adjoint`."""
    moving = tuple(x.requires_grad and torch.is_grad_enabled() for x in operands)
    routine = _routine(node.op, node.attr, tuple(arg.axes for arg in node.args), moving)
    return _Solve.apply(context, routine, *operands)[0]


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(context: SolveContext, routine: Routine, *operands: Tensor) -> tuple[Tensor, ...]:
        function = context.native_call(routine)
        before, rows = function.failed_solves, function(joined(operands)).to(operands[0].device)
        context.failed_solves += function.failed_solves - before
        return tuple(x.clone() for x in split(rows, [array.axes for array in routine.outputs]))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.context, ctx.routine = inputs[:2]
        ctx.save_for_backward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *adjoints: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.routine.outputs[0].node.op != "ode":
            _refuse("second derivatives")
        operands, moving = ctx.saved_tensors, ctx.needs_input_grad[2:]
        parts = iter(_Solve.apply(ctx.context, _adjoint_routine(ctx.routine, moving), *operands, adjoints[0]))
        pairs = zip(operands, moving, strict=True)
        return None, None, *(next(parts).sum_to_size(x.shape) if moves else None for x, moves in pairs)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        _refuse("forward-mode derivatives")

    @staticmethod
    def vmap(info: Any, dimensions: Sequence[int | None], *inputs: Any) -> tuple[tuple[Tensor, ...], int]:
        """The mapped dimension joins that of the draws."""
        mapped = [x[None] if at is None else x.movedim(at, 0) for x, at in zip(inputs[2:], dimensions[2:], strict=True)]
        batch = info.batch_size, max(x.shape[1] for x in mapped)
        results = _Solve.apply(*inputs[:2], *(x.expand(*batch, *x.shape[2:]).flatten(0, 1) for x in mapped))
        return tuple(x.unflatten(0, batch) for x in results), 0


def _refuse(what: str) -> NoReturn:
    raise InferenceError(
        f"`ode` has no {what}.", hint="Use `backward`, `torch.func.grad` or `torch.func.jacrev`, once."
    )
