"""Differential equations in the torch back end, which hands them to native code on the CPU, whatever the device."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from quivers.backends.native.function import BoundFunction, DataEvaluator, NativeFunction
from quivers.errors import InferenceError
from quivers.ir import OPS, Array, Axes, Node, const, count, shape, variable
from quivers.ir.ode import operand_adjoints


class SolveContext(DataEvaluator, Protocol):
    failed_solves: int


@dataclass(frozen=True, eq=False)
class _Routine:
    """Native code for some nodes of the variables `inputs`."""

    inputs: tuple[Node, ...]
    outputs: tuple[Array, ...]

    @functools.cached_property
    def function(self) -> NativeFunction:
        return NativeFunction(const(0.0), self.outputs, [Array(x, x.axes) for x in self.inputs])


@functools.lru_cache(64)
def _routine(op: str, attr: Any, operand_axes: tuple[Axes, ...], moving: tuple[bool, ...]) -> _Routine:
    """A solution that will be differentiated is found with its sensitivities, so on the steps of a native gradient."""
    inputs = tuple(variable(str(at), axes) for at, axes in enumerate(operand_axes))
    node = OPS[op].node(attr, *inputs)
    parts = operand_adjoints(node, node, moving).values() if op == "ode" and any(moving) else ()
    return _Routine(inputs, tuple(Array(x, x.axes) for x in (node, *parts)))


@functools.lru_cache(64)
def _adjoint_routine(forward: _Routine, moving: tuple[bool, ...]) -> _Routine:
    solution = forward.outputs[0]
    adjoint = variable("adjoint", solution.axes)
    parts = operand_adjoints(solution.node, adjoint, moving)
    return _Routine((*forward.inputs, adjoint), tuple(Array(x, forward.inputs[at].axes) for at, x in parts.items()))


def solve_natively(context: Any, node: Node, *operands: Tensor) -> Tensor:
    """The rule for `ode` and `ode_adjoint`."""
    moving = tuple(x.requires_grad and torch.is_grad_enabled() for x in operands)
    routine = _routine(node.op, node.attr, tuple(arg.axes for arg in node.args), moving)
    return _Solve.apply(context, routine, *operands)[0]


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(context: SolveContext, routine: _Routine, *operands: Tensor) -> tuple[Tensor, ...]:
        draws = max(map(len, operands))
        rows = torch.cat([x.reshape(len(x), -1).expand(draws, -1) for x in operands], 1)
        function = BoundFunction(routine.function, context)
        results = torch.from_numpy(function(rows.numpy(force=True))[1]).to(rows.device)
        context.failed_solves += function.failed_solves
        parts = results.split([count(array.axes) for array in routine.outputs], 1)
        return tuple(x.reshape(draws, *shape(y.axes)).clone() for x, y in zip(parts, routine.outputs, strict=True))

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
