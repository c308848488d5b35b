"""Reduce a sum of squared linear residuals to the triangular factor of its design, within groups too.

Σᵢ (Σⱼ dᵢⱼ θⱼ)² = ‖R θ‖² where D = QR, so a Gaussian linear model costs P² however many rows it has. XᵀX
would do the same but lose half the digits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from quivers.ir import graph
from quivers.ir.forms import design
from quivers.ir.functions import weigh
from quivers.ir.nodes import Array, Node, const, count, iota, union, without
from quivers.ir.ops import gather, host_call, scatter, total
from quivers.ir.sums import if_counted

_WIDEST = 2000
_ROWS_AT_ONCE = 2**16
_ONE = const(1.0)


def reduce_squares(roots: Sequence[Node]) -> list[Node]:
    """The result is not differentiable in the data."""
    return graph.rewrite(roots, _reduced, lambda node: node.free)


def _reduced(node: Node) -> Node:
    if node.op != "sum" or not node.free:
        return node
    square, mask = node.args[0], _ONE
    if square.op == "weigh" and square.args[0].op == "eq" and not square.args[0].free:
        mask, square = square.args
    rows = max(node.attr, key=lambda axis: axis.size)
    if square.op != "mul" or square.args[0] is not square.args[1]:
        return node
    form = design(square.args[0], rows)
    if form is None:
        return node
    batch = without(union(*(without(column.axes, inner) for column, inner in form.terms), mask.axes), [rows])
    width = sum(count(inner) for _, inner in form.terms)
    groups = (form.group,) if form.group else ()
    if 2 * width * count(groups) > rows.size or width > _WIDEST:
        return node

    kept, columns = rows.fresh(width), rows.fresh(width)
    blocks = [Array(weigh(mask, column), (*batch, rows, *inner)) for column, inner in form.terms]
    setting = [Array(form.index, (rows,)), Array(const(count(groups)), ()), Array(const(len(batch)), ())]
    factor = host_call(_factor, None, [*setting, *blocks], (*batch, *groups, kept, columns))
    counted = scatter(mask, dict.fromkeys(groups, form.index), [rows]) if groups else total(mask, [rows])
    residual, start = const(0.0), 0
    for (_, inner), coefficient in form.terms.items():
        if mask is not _ONE or set(groups) & set(coefficient.axes):
            coefficient = if_counted(coefficient, total(counted, without(counted.axes, coefficient.axes)))
        position = functools.reduce(lambda flat, axis: flat * axis.size + iota(axis), inner, const(0.0))
        residual += total(gather(factor, {columns: position + start}) * coefficient, inner)
        start += count(inner)
    return total(residual * residual, [*without(node.attr, [rows]), *groups, kept])


def _factor(index: Tensor, groups: Tensor, batch_rank: Tensor, *blocks: Tensor) -> Tensor:
    """R for the blocks side by side, of shape (*batch, groups, width, width)."""
    batch = blocks[0].shape[: int(batch_rank)].numel()
    parts = [block.reshape(batch, len(index), -1) for block in blocks]
    if int(groups) > 1:
        return _factor_by_group(torch.cat(parts, 2), index.long(), int(groups))
    factor = parts[0].new_empty(batch, 0, sum(part.shape[2] for part in parts))
    for start in range(0, len(index), _ROWS_AT_ONCE):
        more = torch.cat([part[:, start : start + _ROWS_AT_ONCE] for part in parts], 2)
        factor = torch.linalg.qr(torch.cat([factor, more], 1), mode="r").R
    return factor


def _factor_by_group(design: Tensor, index: Tensor, groups: int) -> Tensor:
    """Modified Gram–Schmidt in every group at once. Its R is as accurate as Householder's."""
    batch, _, width = design.shape
    factor = design.new_zeros(batch, groups, width, width)
    for j in range(width):
        column, rest = design[:, :, j : j + 1], design[:, :, j:]
        products = design.new_zeros(batch, groups, width - j).index_add_(1, index, column * rest)
        squares = products[:, :, :1]
        ratios = torch.where(squares > 0, products / squares, 0.0)
        factor[:, :, j, j:] = ratios * squares.sqrt()
        rest[:, :, 1:] -= column * ratios[:, index, 1:]
    return factor
