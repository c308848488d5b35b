"""What each node that works across axes means, in torch.

A node's tensor has one leading batch dimension, of length 1 where it is shared, then the node's axes in order.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from quivers.backends.torch_elementwise import guarded
from quivers.ir import Axes, Node, count, shape, union, without
from quivers.ir.ops import indices_of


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


def _logsumexp(node: Node, x: Tensor) -> Tensor:
    """torch.logsumexp has a NaN gradient where every term is −inf."""
    dimensions = _dimensions(node.args[0], node.attr)
    shift = x.detach().amax(dimensions, keepdim=True).nan_to_num(0.0, 0.0, 0.0)
    return guarded("log", guarded("exp", x - shift).sum(dimensions)) + shift.squeeze(dimensions)


def _cumsum(node: Node, x: Tensor) -> Tensor:
    axis, reverse = node.attr
    [dimension] = _dimensions(node, (axis,))
    return x.flip(dimension).cumsum(dimension).flip(dimension) if reverse else x.cumsum(dimension)


def _flat_positions(node: Node, indices: Sequence[Tensor], axes: Axes, domain: Axes) -> Tensor:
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


def _gather(node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    flat = _flat_positions(node, indices, node.args[0].axes, node.axes)
    batch = max(len(x), len(flat))
    picked = x.reshape(len(x), -1).expand(batch, -1).gather(1, flat.expand(batch, -1))
    return picked.reshape(batch, *shape(node.axes))


def _scatter(node: Node, x: Tensor, *indices: Tensor) -> Tensor:
    domain = union(node.attr[1], *(arg.axes for arg in node.args))
    flat = _flat_positions(node, indices, node.axes, domain)
    batch = max(len(x), len(flat))
    terms = fill_out(x, node.args[0].axes, domain).reshape(len(x), -1).expand(batch, -1)
    summed = x.new_zeros(batch, count(node.axes)).scatter_add(1, flat.expand(batch, -1), terms)
    return summed.reshape(batch, *shape(node.axes))


def _cholesky(node: Node, x: Tensor) -> Tensor:
    order = (*without(node.axes, node.attr), *node.attr)
    matrix = lay_out(x, node.axes, order)
    factor, failure = torch.linalg.cholesky_ex(matrix.tril() + matrix.tril(-1).mT)
    return lay_out(torch.where(failure[..., None, None] != 0, math.nan, factor), order, node.axes)


def _solve(node: Node, factor: Tensor, b: Tensor) -> Tensor:
    row, column, axis, transposed = node.attr
    batch = without(node.args[0].axes, [row, column])
    order = (*batch, axis, *without(node.axes, [*batch, axis]))
    lower = lay_out(factor, node.args[0].axes, (*batch, row, column))
    sides = lay_out(b, node.axes, order).reshape(len(b), *shape(batch), axis.size, -1)
    solved = torch.linalg.solve_triangular(lower.mT if transposed else lower, sides, upper=transposed)
    return lay_out(solved.reshape(-1, *shape(order)), order, node.axes)


def call_host(function: Callable[..., Any], operands: Sequence[Tensor]) -> Tensor:
    """Call the user's function in the precision of its own parameters."""
    weights = function.parameters() if isinstance(function, torch.nn.Module) else ()
    dtype = next((weight.dtype for weight in weights), torch.float64)
    return torch.as_tensor(function(*(operand.to(dtype) for operand in operands))).to(torch.float64)


def _host(node: Node, *operands: Tensor) -> Tensor:
    """The function is called for one draw at a time: it need not know about batches."""
    function, _, orders, axes = node.attr
    batch = max((len(operand) for operand in operands), default=1)
    laid = [fill_out(x, arg.axes, order) for x, arg, order in zip(operands, node.args, orders, strict=True)]
    results = [call_host(function, [x[draw % len(x)].clone() for x in laid]) for draw in range(batch)]
    return lay_out(torch.stack(results).reshape(batch, *shape(axes)), axes, node.axes)


def sum_of_products(node: Node, a: Tensor, b: Tensor) -> Tensor:
    """The `sum` of a `mul`, without forming the product."""
    product = node.args[0]
    left, right, result = ([..., *map(product.axes.index, part.axes)] for part in (*product.args, node))
    return torch.einsum(a, left, b, right, result)


ACROSS_AXES: dict[str, Callable[..., Tensor]] = {
    "expand": lambda node, x: fill_out(x, node.args[0].axes, node.axes),
    "sum": lambda node, x: x.sum(_dimensions(node.args[0], node.attr)),
    "max": lambda node, x: x.amax(_dimensions(node.args[0], node.attr)),
    "logsumexp": _logsumexp,
    "cumsum": _cumsum,
    "gather": _gather,
    "scatter": _scatter,
    "cholesky": _cholesky,
    "solve": _solve,
    "host": _host,
}
