"""What each operation means in torch: `RULES`, at the end, has one rule for each.

A node's tensor has one leading batch dimension, of length 1 where it is shared, then the node's axes in order.

Autograd differentiates the rules. Where it could meet 0 × ∞ or 0 × NaN, `guarded` lets the zero win, in reverse and
forward mode, to any order, and under the transforms of `torch.func`.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor
from torch.autograd import forward_ad

from quivers.backends.torch_linear_algebra import inverse, logdet, packed_eigh
from quivers.backends.torch_ode import solve_natively
from quivers.backends.torch_sparse import SparseCall, checked_structure
from quivers.ir import OPS, Axes, Node, count, graph, lift, shape, variable, without
from quivers.ir.linear_algebra import EIGH
from quivers.ir.ops import CHOLESKY, CUMSUM, FLAT, HOST, KERNEL, LOGSUMEXP, MAX, SOLVE, SUM, indices_of, term_axes
from quivers.ir.packing import PACK
from quivers.ir.sparse import SIGNATURES, batch_axes, vector_axes
from quivers.torch_private import in_forward_mode, is_transformed

# The relative step at which a central difference errs least.
_STEP = 1e-5


Variables: TypeAlias = Mapping[str, Tensor]


class RuleContext(Protocol):
    """The evaluator, as a rule sees it. An operation that holds a graph can `run` it."""

    data: dict[str, Tensor]
    device: torch.device

    def run(self, roots: Sequence[Node], variables: Variables, in_part: bool = False) -> list[Tensor]: ...


@dataclass(frozen=True)
class ElementwiseRule:
    """A rule of the operands alone, which arrive ready to broadcast. Any other takes the context and the node too."""

    function: Callable[..., Tensor]
    # The derivative of a function of one operand, if the IR has none.
    derivative: Callable[[Tensor], Tensor] | None = None


# Elementwise functions


def _truth(function: Callable[..., Tensor]) -> ElementwiseRule:
    return ElementwiseRule(lambda a, b: function(a, b).to(a.dtype))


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


# Operations on whole arrays


def lay_out(x: Tensor, axes: Axes, target: Axes) -> Tensor:
    """Move a tensor from `axes` to the order of `target`, with length 1 along those that it lacks."""
    if axes == target:
        return x
    x = x.permute(0, *(1 + axes.index(axis) for axis in target if axis in axes))
    return x[(slice(None), *(slice(None) if axis in axes else None for axis in target))]


def fill_out(x: Tensor, axes: Axes, target: Axes) -> Tensor:
    """Like `lay_out`, but repeated to the full shape."""
    return lay_out(x, axes, target).expand(-1, *shape(target))


def _dimensions(node: Node, axes: Axes) -> list[int]:
    return [1 + node.axes.index(axis) for axis in axes]


def _pack(context: RuleContext, node: Node, *items: Tensor) -> Tensor:
    [axis] = PACK.of(node)
    others = tuple(each for each in node.axes if each != axis)
    full = torch.broadcast_tensors(*(lay_out(x, arg.axes, others) for x, arg in zip(items, node.args, strict=True)))
    return torch.stack(full, 1).movedim(1, 1 + node.axes.index(axis)).contiguous()


def _logsumexp(context: RuleContext, node: Node, x: Tensor) -> Tensor:
    """torch.logsumexp has a NaN gradient where every term is −inf."""
    dimensions = _dimensions(node.args[0], LOGSUMEXP.of(node))
    shift = x.detach().amax(dimensions, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    return guarded("log", guarded("exp", x - shift).sum(dimensions)) + shift.squeeze(dimensions)


def _cumsum(context: RuleContext, node: Node, x: Tensor) -> Tensor:
    axis, reverse = CUMSUM.of(node)
    [dimension] = _dimensions(node, (axis,))
    return x.flip(dimension).cumsum(dimension).flip(dimension) if reverse else x.cumsum(dimension)


def flat_positions(node: Node, indices: Sequence[Tensor], axes: Axes, domain: Axes) -> Tensor:
    """For each point of `domain`, its row-major position in an array on `axes` that `node` indexes."""
    given = dict(zip(indices_of(node), zip(node.args[1:], indices, strict=True), strict=True))
    device = indices[0].device
    flat = torch.zeros((1,) * (1 + len(domain)), dtype=torch.long, device=device)
    for axis in axes:
        if axis in given:
            # Indices that depend on variables are not checked at binding.
            at = lay_out(
                given[axis][1].detach().nan_to_num().clamp(0, axis.size - 1).long(), given[axis][0].axes, domain
            )
        else:
            at = lay_out(torch.arange(axis.size, device=device)[None], (axis,), domain)
        flat = flat * axis.size + at
    return flat.expand(-1, *shape(domain)).reshape(len(flat), -1)


def _gather(context: RuleContext, node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    flat = flat_positions(node, indices, node.args[0].axes, node.axes)
    batch = max(len(x), len(flat))
    picked = x.reshape(len(x), -1).expand(batch, -1).gather(1, flat.expand(batch, -1))
    return picked.reshape(batch, *shape(node.axes))


def _scatter(context: RuleContext, node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    domain = term_axes(node)
    flat = flat_positions(node, indices, node.axes, domain)
    batch = max(len(x), len(flat))
    terms = fill_out(x, node.args[0].axes, domain).reshape(len(x), -1).expand(batch, -1)
    summed = x.new_zeros(batch, count(node.axes)).scatter_add(1, flat.expand(batch, -1), terms)
    return summed.reshape(batch, *shape(node.axes))


def _cholesky(context: RuleContext, node: Node, x: Tensor) -> Tensor:
    square = CHOLESKY.of(node)
    order = (*without(node.axes, square), *square)
    matrix = lay_out(x, node.axes, order)
    factor, failure = torch.linalg.cholesky_ex(matrix.tril() + matrix.tril(-1).mT)
    return lay_out(torch.where(failure[..., None, None] != 0, math.nan, factor), order, node.axes)


def _solve(context: RuleContext, node: Node, factor: Tensor, b: Tensor) -> Tensor:
    row, column, axis, transposed = SOLVE.of(node)
    batch = without(node.args[0].axes, [row, column])
    order = (*batch, axis, *without(node.axes, [*batch, axis]))
    lower = lay_out(factor, node.args[0].axes, (*batch, row, column))
    sides = lay_out(b, node.axes, order).reshape(len(b), *shape(batch), axis.size, -1)
    solved = torch.linalg.solve_triangular(lower.mT if transposed else lower, sides, upper=transposed)
    return lay_out(solved.reshape(-1, *shape(order)), order, node.axes)


def _eigh(context: RuleContext, node: Node, x: Tensor) -> Tensor:
    row, column, packed = EIGH.of(node)
    batch = without(node.axes, [column, packed])
    result = packed_eigh(lay_out(x, node.args[0].axes, (*batch, row, column)), is_data=not node.free)
    return lay_out(result, (*batch, packed, column), node.axes)


def _of_square(function: Callable[[Tensor], Tensor], context: RuleContext, node: Node, x: Tensor) -> Tensor:
    """`function` gives a matrix or a number for each matrix in the last two dimensions."""
    order = (*without(node.args[0].axes, node.attr), *node.attr)
    result = function(lay_out(x, node.args[0].axes, order).contiguous())
    return lay_out(result, order[: len(node.axes)], node.axes)


def _sparse(context: RuleContext, node: Node, structure: Tensor, *operands: Tensor) -> Tensor:
    batch, (_, *axes, along) = batch_axes(node.attr, node.args), vector_axes(node.op, node.attr)
    laid = (lay_out(x, arg.axes, (*batch, axis)) for x, arg, axis in zip(operands, node.args[1:], axes, strict=True))
    return lay_out(SparseCall.apply(node.op, node.attr, structure, *laid), (*batch, along), node.axes)


def _kernel(context: RuleContext, node: Node, *operands: Tensor) -> Tensor:
    laid = (lay_out(x, arg.axes, node.axes) for x, arg in zip(operands, node.args, strict=True))
    return _KernelCall.apply(*KERNEL.of(node), *torch.broadcast_tensors(*laid))


def call_host(function: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor:
    """Call the user's function in the precision of its own parameters."""
    weights = function.parameters() if isinstance(function, torch.nn.Module) else ()
    dtype = next((weight.dtype for weight in weights), torch.float64)
    return torch.as_tensor(function(*(operand.to(dtype) for operand in operands))).to(torch.float64)


def call_each(function: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor:
    """The function is called for one draw at a time: it need not know about batches."""
    batch = max((len(operand) for operand in operands), default=1)
    results = [call_host(function, [x[draw % len(x)].clone() for x in operands]) for draw in range(batch)]
    return torch.stack(results)


def _host(context: RuleContext, node: Node, *operands: Tensor) -> Tensor:
    function, _, orders, axes = HOST.of(node)
    laid = [fill_out(x, arg.axes, order) for x, arg, order in zip(operands, node.args, orders, strict=True)]
    results = call_each(function, laid)
    return lay_out(results.reshape(len(results), *shape(axes)), axes, node.axes)


def sum_of_products(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """The `sum` of a `mul`, without forming the product."""
    product = node.args[0]
    left, right, result = ([..., *map(product.axes.index, part.axes)] for part in (*product.args, node))
    return torch.einsum(a, left, b, right, result)


# Derivatives in which a zero wins


def guarded(op: str, *operands: Tensor) -> Tensor:
    """An elementwise function whose derivatives count 0 × ∞ and 0 × NaN as 0."""
    if op not in _PIECEWISE_LINEAR and _may_be_differentiated(operands):
        return _Guarded.apply(op, *operands)
    return _Guarded.forward(op, *operands)


def _may_be_differentiated(operands: Sequence[Tensor]) -> bool:
    is_recorded = torch.is_grad_enabled() and any(x.requires_grad for x in operands)
    return is_recorded or is_transformed() or any(forward_ad.unpack_dual(x).tangent is not None for x in operands)


class _Guarded(torch.autograd.Function):
    """Its derivatives are those of the IR, so both back ends treat every edge alike."""

    @staticmethod
    def forward(op: str, *operands: Tensor) -> Tensor:
        return _GUARDABLE[op].function(*operands)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.op = inputs[0]
        _save(ctx, output, *inputs[1:])

    @staticmethod
    def backward(ctx: Any, adjoint: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        return None, *_pulled(adjoint, saved[1:], ctx.needs_input_grad[1:], lambda i: _derivative(ctx.op, i, saved))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Tensor:
        with _primals(ctx) as saved:
            return _pushed(tangents, lambda i: _derivative(ctx.op, i, saved)).expand_as(saved[0])

    @staticmethod
    def vmap(info: Any, dimensions: tuple[int | None, ...], op: str, *operands: Tensor) -> tuple[Tensor, int]:
        return _Guarded.apply(op, *_batch_last(operands, dimensions[1:])), -1


def _derivative(op: str, position: int, saved: Sequence[Tensor]) -> Tensor:
    """The partial derivative in one operand, given the result and the operands."""
    if op in ("mul", "weigh", "chain"):
        return saved[2 - position]
    if derivative := _GUARDABLE[op].derivative:
        return derivative(saved[1])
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


class _KernelCall(torch.autograd.Function):
    """A `kernel` node, on operands of one shape. It runs on the CPU, whatever the device."""

    @staticmethod
    def forward(function: Callable[..., float], partial: int, *operands: Tensor) -> Tensor:
        from quivers.backends.kernels import map_kernel  # numba is slow to import, and few programs need it

        rows = torch.stack(operands, -1).reshape(-1, len(operands)).numpy(force=True)
        return torch.from_numpy(map_kernel(function, partial, rows)).to(operands[0]).reshape(operands[0].shape)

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
            *_pulled(adjoint, saved, needed, lambda i: _kernel_derivative(ctx.function, ctx.partial, i, saved)),
        )

    @staticmethod
    def jvp(ctx: Any, _function: None, _partial: None, *tangents: Tensor | None) -> Tensor:
        with _primals(ctx) as saved:
            return _pushed(tangents, lambda i: _kernel_derivative(ctx.function, ctx.partial, i, saved))

    @staticmethod
    def vmap(info: Any, dimensions: tuple[int | None, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _KernelCall.apply(*inputs[:2], *torch.broadcast_tensors(*_batch_last(inputs[2:], dimensions[2:]))), -1


def _kernel_derivative(
    function: Callable[..., float], partial: int, position: int, operands: Sequence[Tensor]
) -> Tensor:
    """A kernel gives only its first derivatives. The next are their central differences, good to about 1e-9."""
    if partial < 0:
        return _KernelCall.apply(function, position, *operands)

    def at(x: Tensor) -> Tensor:
        return _KernelCall.apply(function, partial, *operands[:position], x, *operands[position + 1 :])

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
    adjoint: Tensor, operands: Sequence[Tensor], needed: Sequence[bool], derivative: Callable[[int], Tensor]
) -> list[Tensor | None]:
    return [
        guarded("chain", adjoint, derivative(i)).sum_to_size(x.shape) if needed[i] else None
        for i, x in enumerate(operands)
    ]


def _pushed(tangents: Sequence[Tensor | None], derivative: Callable[[int], Tensor]) -> Tensor:
    parts = (guarded("chain", tangent, derivative(i)) for i, tangent in enumerate(tangents) if tangent is not None)
    return functools.reduce(torch.add, parts)


@contextlib.contextmanager
def _primals(ctx: Any) -> Iterator[list[Tensor]]:
    with in_forward_mode():
        yield [forward_ad.unpack_dual(x).primal for x in ctx.saved_tensors]


# The evaluator itself gives variables their values, and steps through scans.
RULES: dict[str, ElementwiseRule | Callable[..., Tensor]] = {
    "const": lambda context, node: torch.full((1,), node.attr, dtype=torch.float64, device=context.device),
    "iota": lambda context, node: torch.arange(node.axes[0].size, dtype=torch.float64, device=context.device)[None],
    "data": lambda context, node: context.data[node.attr],
    **{op: ElementwiseRule(getattr(torch, op)) for op in ("add", "sub", "mul", "div", "neg", "pow", "abs", "sqrt")},
    **{op: ElementwiseRule(getattr(torch, op)) for op in ("maximum", "minimum", "exp", "expm1", "log", "log1p")},
    **{op: ElementwiseRule(getattr(torch, op)) for op in ("erf", "erfc", "sinh", "cosh", "tanh")},
    **{op: ElementwiseRule(getattr(torch, op)) for op in ("sin", "cos", "tan", "asin", "acos", "atan")},
    "mod": ElementwiseRule(torch.remainder),
    "at_peak": ElementwiseRule(torch.clone),
    "floor": ElementwiseRule(lambda x: x.detach().floor()),
    "lt": _truth(torch.lt),
    "le": _truth(torch.le),
    "eq": _truth(torch.eq),
    "and": _truth(torch.logical_and),
    "or": _truth(torch.logical_or),
    "where": ElementwiseRule(lambda condition, a, b: torch.where(condition != 0, a, b)),
    "weigh": ElementwiseRule(_weigh),
    "sigmoid": ElementwiseRule(_sigmoid),
    "softplus": ElementwiseRule(_softplus),
    "lgamma": ElementwiseRule(lambda x: torch.where(x < 0, math.nan, x.lgamma())),
    "digamma": ElementwiseRule(lambda x: torch.where(x < 0, math.nan, x.digamma()), lambda x: x.polygamma(1)),
    "expand": lambda context, node, x: fill_out(x, node.args[0].axes, node.axes),
    "sum": lambda context, node, x: x.sum(_dimensions(node.args[0], SUM.of(node))),
    "max": lambda context, node, x: x.amax(_dimensions(node.args[0], MAX.of(node))),
    "logsumexp": _logsumexp,
    "cumsum": _cumsum,
    "pack": _pack,
    "gather": _gather,
    "scatter": _scatter,
    "cholesky": _cholesky,
    "solve": _solve,
    "eigh": _eigh,
    "logdet": functools.partial(_of_square, logdet),
    "inverse": functools.partial(_of_square, inverse),
    "matrix_exp": functools.partial(_of_square, torch.linalg.matrix_exp),
    "sparse_structure": checked_structure,
    **dict.fromkeys(SIGNATURES, _sparse),
    "kernel": _kernel,
    "ode": solve_natively,
    "ode_adjoint": solve_natively,
    "host": _host,
}

# The chain rule's own product is differentiated too, though no node stands for it.
_GUARDABLE = {op: rule for op, rule in RULES.items() if isinstance(rule, ElementwiseRule)} | {
    "chain": ElementwiseRule(_chain)
}
# The derivatives of these are piecewise constant, so autograd's own are safe.
_PIECEWISE_LINEAR = FLAT | {"add", "sub", "neg", "where"}
