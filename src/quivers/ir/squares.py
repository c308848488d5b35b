"""Reduce a sum of squared linear residuals to the triangular factor of its design, within groups too.

Σᵢ (Σⱼ dᵢⱼ θⱼ)² = ‖R θ‖² where D = QR, so a Gaussian linear model costs P² however many rows it has. XᵀX
would do the same but lose half the digits.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from quivers.ir import graph
from quivers.ir.functions import weigh, where
from quivers.ir.nodes import Array, Axes, Axis, Node, const, count, crossed_axes, iota, union, without
from quivers.ir.ops import gather, host_call, scatter, total
from quivers.ir.sums import if_counted

# A linear form: each data column, with the axes that it is contracted along, and its coefficient.
Form: TypeAlias = dict[tuple[Node, Axes], Node]

_MOST_TERMS, _DEEPEST, _WIDEST = 200, 200, 2000
_ROWS_AT_ONCE = 2**16
_ONE = const(1.0)


def reduce_squares(roots: Sequence[Node]) -> list[Node]:
    """The result is not differentiable in the data."""

    def reduced(node: Node) -> Node:
        try:
            return _reduced(node) if node.op == "sum" and node.free else node
        except _NotLinear:
            return node

    return graph.rewrite(roots, reduced, lambda node: node.free)


class _NotLinear(Exception):
    pass


def _reduced(node: Node) -> Node:
    square, mask = node.args[0], _ONE
    if square.op == "weigh" and square.args[0].op == "eq" and not square.args[0].free:
        mask, square = square.args
    rows = max(node.attr, key=lambda axis: axis.size)
    if square.op != "mul" or square.args[0] is not square.args[1]:
        return node
    reader = _Reader(rows)
    form = reader.form(square.args[0])
    batch = without(union(*(without(column.axes, inner) for column, inner in form), mask.axes), [rows])
    width = sum(count(inner) for _, inner in form)
    groups = (reader.group,) if reader.group else ()
    if 2 * width * count(groups) > rows.size or width > _WIDEST:
        return node

    kept, columns = rows.fresh(width), rows.fresh(width)
    blocks = [Array(weigh(mask, column), (*batch, rows, *inner)) for column, inner in form]
    setting = [Array(reader.index, (rows,)), Array(const(count(groups)), ()), Array(const(len(batch)), ())]
    factor = host_call(_factor, None, [*setting, *blocks], (*batch, *groups, kept, columns))
    counted = scatter(mask, dict.fromkeys(groups, reader.index), [rows]) if groups else total(mask, [rows])
    residual, start = const(0.0), 0
    for (_, inner), coefficient in form.items():
        if mask is not _ONE or set(groups) & set(coefficient.axes):
            coefficient = if_counted(coefficient, total(counted, without(counted.axes, coefficient.axes)))
        position = functools.reduce(lambda flat, axis: flat * axis.size + iota(axis), inner, const(0.0))
        residual += total(gather(factor, {columns: position + start}) * coefficient, inner)
        start += count(inner)
    return total(residual * residual, [*without(node.attr, [rows]), *groups, kept])


class _Reader:
    """Reads an expression as a linear form. Its coefficients may differ between the groups of one index column."""

    def __init__(self, rows: Axis) -> None:
        self.rows = rows
        self.group: Axis | None = None
        self.index = const(0.0)
        self._forms: dict[Node, Form] = {}

    def form(self, x: Node, depth: int = 0) -> Form:
        if x not in self._forms:
            if depth > _DEEPEST:
                raise _NotLinear
            self._forms[x] = self._read(x, depth + 1)
        if len(self._forms[x]) > _MOST_TERMS:
            raise _NotLinear
        return self._forms[x]

    def _read(self, x: Node, depth: int) -> Form:
        if self.rows not in x.axes:
            return {(_ONE, ()): x}
        if not x.free:
            return {(x, ()): _ONE}
        if x.op == "gather" and x.args[0].free and self.rows not in x.args[0].axes:
            return {(_ONE, ()): self._by_group(x)}
        if x.op in ("variable", "scan") or self.rows in crossed_axes(x):
            raise _NotLinear
        forms = [self.form(arg, depth) for arg in x.args]
        if all(list(form) == [(_ONE, ())] for form in forms) and x.op != "expand":
            return {(_ONE, ()): graph.rebuild(x, [form[_ONE, ()] for form in forms])}
        match x.op:
            case "add":
                return _added(*forms)
            case "sub":
                return _added(forms[0], _scaled(forms[1], -_ONE))
            case "neg":
                return _scaled(forms[0], -_ONE)
            case "mul":
                return _multiplied(*forms)
            case "div" if list(forms[1]) == [(_ONE, ())]:
                return _scaled(forms[0], 1.0 / forms[1][_ONE, ()])
            case "sum":
                return _added(*(_summed(column, inner, value, x.attr) for (column, inner), value in forms[0].items()))
            case "where" if not x.args[0].free:
                condition = x.args[0]
                yes = ({(where(condition, column, 0.0), inner): value} for (column, inner), value in forms[1].items())
                no = ({(where(condition, 0.0, column), inner): value} for (column, inner), value in forms[2].items())
                # A coefficient that the condition never selects may be infinite, and a zero column would not hide it.
                if all(value.op in ("const", "variable") for form in forms[1:] for value in form.values()):
                    return _added(*yes, *no)
        raise _NotLinear

    def _by_group(self, x: Node) -> Node:
        source, *indices = x.args
        along = [(axis, index) for axis, index in zip(x.attr, indices, strict=True) if self.rows in index.axes]
        (axis, index), *others = along
        if others or index.free or index.axes != (self.rows,):
            raise _NotLinear
        if self.group is None:
            self.group, self.index = axis.fresh(), index
        if index is not self.index or axis.size != self.group.size:
            raise _NotLinear
        return gather(source, dict(zip(x.attr, indices, strict=True)) | {axis: iota(self.group)})


def _added(*forms: Form) -> Form:
    result: Form = {}
    for form in forms:
        for key, value in form.items():
            result[key] = result[key] + value if key in result else value
    return result


def _scaled(form: Form, factor: Node) -> Form:
    return _multiplied(form, {(_ONE, ()): factor})


def _multiplied(left: Form, right: Form) -> Form:
    terms = []
    for (a, a_inner), u in left.items():
        for (b, b_inner), v in right.items():
            if set(a_inner) & {*b.axes, *v.axes} or set(b_inner) & {*a.axes, *u.axes}:
                raise _NotLinear
            terms.append({(a * b, union(a_inner, b_inner)): u * v})
    return _added(*terms)


def _summed(column: Node, inner: Axes, value: Node, axes: Axes) -> Form:
    if set(inner) & set(axes):
        raise _NotLinear
    absent = without(axes, column.axes)
    return {(column, union(inner, without(axes, absent))): total(value, absent)}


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
