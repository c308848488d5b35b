"""What each elementwise node means in torch, and derivatives in which an exact zero wins over ∞ and NaN.

They work in reverse and forward mode, to any order, and under the transforms of `torch.func`.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from quivers.ir import OPS, Node, graph, lift, variable
from quivers.ir.ops import FLAT

# The relative step at which a central difference errs least.
_STEP = 1e-5


def _truth(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda a, b: function(a, b).to(a.dtype)


def _weigh(weight: Tensor, x: Tensor) -> Tensor:
    return weight * torch.where((weight == 0) & ~x.isfinite(), 0.0, x)


def _chain(a: Tensor, b: Tensor) -> Tensor:
    """The product of the chain rule."""
    return torch.where(torch.logical_and(a, b), a * b, 0.0)


def _sigmoid(x: Tensor) -> Tensor:
    # torch.sigmoid's gradient, y(1 − y), rounds to 0 on the right; this one keeps both tails.
    return _on_left(x, lambda left: 1 / (1 + left.exp()), lambda left: left.exp() / (1 + left.exp()))


def _softplus(x: Tensor) -> Tensor:
    return _on_left(x, lambda left: left.exp().log1p() - left, lambda left: left.exp().log1p())


def _on_left(x: Tensor, positive: Callable[[Tensor], Tensor], negative: Callable[[Tensor], Tensor]) -> Tensor:
    is_positive = x > 0
    left = torch.where(is_positive, -x, x)
    return torch.where(is_positive, positive(left), negative(left))


ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    **{
        op: getattr(torch, op) for op in ("add", "sub", "mul", "div", "neg", "pow", "abs", "sqrt", "maximum", "minimum")
    },
    **{op: getattr(torch, op) for op in ("exp", "expm1", "log", "log1p", "erf", "erfc")},
    **{op: getattr(torch, op) for op in ("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh")},
    "mod": torch.remainder,
    "floor": lambda x: x.detach().floor(),
    "lt": _truth(torch.lt),
    "le": _truth(torch.le),
    "eq": _truth(torch.eq),
    "and": _truth(torch.logical_and),
    "or": _truth(torch.logical_or),
    "where": lambda condition, a, b: torch.where(condition != 0, a, b),
    "weigh": _weigh,
    "sigmoid": _sigmoid,
    "softplus": _softplus,
    "lgamma": lambda x: torch.where(x < 0, math.nan, x.lgamma()),
    "digamma": lambda x: torch.where(x < 0, math.nan, x.digamma()),
}
# The derivatives of these are constants, so autograd's own are safe.
LINEAR = FLAT | {"add", "sub", "neg", "where"}


def is_transformed() -> bool:
    """Whether this runs inside a transform of `torch.func`, whose tensors must not outlive it."""
    return torch._C._are_functorch_transforms_active()


def guarded(op: str, *operands: Tensor) -> Tensor:
    """An elementwise function whose derivatives count 0 × ∞ and 0 × NaN as 0."""
    is_recorded = torch.is_grad_enabled() and any(operand.requires_grad for operand in operands)
    if op not in LINEAR and (is_recorded or is_transformed() or forward_ad._current_level >= 0):
        return _Guarded.apply(op, *operands)
    return _Guarded.forward(op, *operands)


class _Guarded(torch.autograd.Function):
    """Its derivatives are those of the IR, so both lowerings treat every edge alike."""

    @staticmethod
    def forward(op: str, *operands: Tensor) -> Tensor:
        return (_chain if op == "chain" else ELEMENTWISE[op])(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op = inputs[0]
        _save(ctx, output, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return None, *_pulled(adjoint, saved[1:], ctx.needs_input_grad[1:], lambda i: _slope(ctx.op, i, saved))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        with _primals(ctx) as saved:
            return _pushed(tangents, lambda i: _slope(ctx.op, i, saved)).expand_as(saved[0])

    @staticmethod
    def vmap(info: Any, dimensions: tuple[int | None, ...], op: str, *operands: Tensor) -> tuple[Tensor, int]:
        return _Guarded.apply(op, *_batch_last(operands, dimensions[1:])), -1


def _slope(op: str, position: int, saved: Sequence[Tensor]) -> Tensor:
    """The partial derivative in one operand, given the result and the operands."""
    if op in ("mul", "weigh", "chain"):
        return saved[2 - position]
    if op == "digamma":
        return saved[1].polygamma(1)
    values: dict[Node, Tensor] = {}
    for node in _formula(op, position, len(saved)):
        if node.op == "variable":
            values[node] = saved[int(node.attr)]
        elif node.op == "const":
            values[node] = torch.full((), node.attr, dtype=saved[0].dtype, device=saved[0].device)
        else:
            values[node] = guarded(node.op, *(values[arg] for arg in node.args))
    return values[node]


@functools.cache
def _formula(op: str, position: int, count: int) -> list[Node]:
    derivatives = OPS[op].derivatives
    assert derivatives is not None, op
    return graph.walk([lift(derivatives(*(variable(str(i)) for i in range(count)))[position])])


class KernelCall(torch.autograd.Function):
    """A `kernel` node, on operands of one shape. It runs on the CPU, whatever the device."""

    @staticmethod
    def forward(function: Callable[..., float], partial: int, *operands: Tensor) -> Tensor:
        from quivers.backends.kernels import map_rows  # numba is slow to import, and few programs need this

        rows = torch.stack(operands, -1).reshape(-1, len(operands)).numpy(force=True)
        return torch.from_numpy(map_rows(function, partial, rows)).to(operands[0]).reshape(operands[0].shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.function, ctx.partial = inputs[:2]
        _save(ctx, *inputs[2:])

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor | None, ...]:
        saved, needed = ctx.saved_tensors, ctx.needs_input_grad[2:]
        return (
            None,
            None,
            *_pulled(adjoint, saved, needed, lambda i: _kernel_slope(ctx.function, ctx.partial, i, saved)),
        )

    @staticmethod
    def jvp(ctx: Any, _function: None, _partial: None, *tangents: Tensor | None) -> Tensor:
        with _primals(ctx) as saved:
            return _pushed(tangents, lambda i: _kernel_slope(ctx.function, ctx.partial, i, saved))

    @staticmethod
    def vmap(info: Any, dimensions: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return KernelCall.apply(*inputs[:2], *torch.broadcast_tensors(*_batch_last(inputs[2:], dimensions[2:]))), -1


def _kernel_slope(function: Callable[..., float], partial: int, position: int, operands: Sequence[Tensor]) -> Tensor:
    """A kernel gives only its first derivatives. The next are their central differences, good to about 1e-9."""
    if partial < 0:
        return KernelCall.apply(function, position, *operands)

    def at(x: Tensor) -> Tensor:
        return KernelCall.apply(function, partial, *operands[:position], x, *operands[position + 1 :])

    x = operands[position]
    step = _STEP * x.detach().abs()
    # Zero may be the end of the domain.
    above, below = x + torch.where(x == 0, _STEP**2, step), x - step
    return (at(above) - at(below)) / (above - below)


class Difference(torch.autograd.Function):
    """The identity, on a difference whose terms may cancel. Where they do, an infinite adjoint stops."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        _save(ctx, output)

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> Tensor:
        return torch.where((ctx.saved_tensors[0] != 0) | adjoint.isfinite(), adjoint, 0.0)

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return Difference.apply(tangent)


def _batch_last(operands: Sequence[Tensor], dimensions: Sequence[int | None]) -> list[Tensor]:
    """There it broadcasts, whatever the operands' ranks."""
    return [x[..., None] if at is None else x.movedim(at, -1) for x, at in zip(operands, dimensions, strict=True)]


def _save(ctx: Any, *tensors: Tensor) -> None:
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _pulled(
    adjoint: Tensor, operands: Sequence[Tensor], needed: Sequence[bool], slope: Callable[[int], Tensor]
) -> list[Tensor | None]:
    return [
        guarded("chain", adjoint, slope(i)).sum_to_size(x.shape) if needed[i] else None for i, x in enumerate(operands)
    ]


def _pushed(tangents: Sequence[Tensor | None], slope: Callable[[int], Tensor]) -> Tensor:
    parts = (guarded("chain", tangent, slope(i)) for i, tangent in enumerate(tangents) if tangent is not None)
    return functools.reduce(torch.add, parts)


@contextlib.contextmanager
def _primals(ctx: Any) -> Iterator[list[Tensor]]:
    """Torch turns forward mode off inside `jvp`, so that `jacfwd` of `jacfwd` would silently give 0."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]
