"""Make sums over rows cheaper by computing on the data beforehand. The results are not differentiable in the data.

`reduce_squares` uses Σᵢ (Σⱼ dᵢⱼ θⱼ)² = ‖R θ‖² where D = QR, so a Gaussian linear model costs P² however many rows it
has. XᵀX would do the same but lose half the digits. `merge` computes each distinct row of a sum once, and weights it.
Rows that fill a grid of two indices are laid out on it instead, and then nothing is gathered. Rows that read a long
table are put in its order. `assume_values` drops the terms that the data switch off.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quivers.ir import graph
from quivers.ir.forms import design
from quivers.ir.functions import stack, weigh
from quivers.ir.nodes import (
    OPS,
    Array,
    Axis,
    Node,
    bound_names,
    const,
    count,
    crossed_axes,
    data,
    fresh_name,
    iota,
    shape,
    union,
    without,
)
from quivers.ir.ops import SUM, gather, host_call, indices_of, reduce, scatter, total
from quivers.ir.rows import take_rows
from quivers.ir.sums import if_counted, may_be_undefined, split_sum, weighted_terms

_WIDEST = 2000
_ROWS_AT_ONCE = 2**16
_ZERO, _ONE = const(0.0), const(1.0)

_FEWEST_ROWS, _TELLING_COLUMNS = 64, 4
# Merged axes come in few sizes, each this much longer than the last, so that similar data share compiled code.
_GROWTH = 1.25
# A grid may have this many cells for each row.
_SPARSEST_GRID = 1.5
# A table with more values than this leaves the nearest cache. Rows then take it in pages of so many, and are not sorted
# within a page, where additions at one place would wait for each other. Wide rows cost more than what they look up.
_LONG_TABLE, _PAGE, _WIDEST_ORDERED = 4096, 512, 16
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def assume_values(roots: Sequence[Node], values: Mapping[str, float]) -> list[Node]:
    """Drop the products and branches that vanish if all of each named data node has that value."""
    known: dict[Node, Node] = {}
    done: dict[Node, Node] = {}
    for node in graph.walk(roots):
        if node.op == "const" or (node.op == "data" and node.attr in values):
            known[node] = node if node.op == "const" else const(values[node.attr])
        elif not node.free and OPS[node.op].fold and all(arg in known for arg in node.args):
            known[node] = graph.rebuild(node, [known[arg] for arg in node.args])
        elif not node.free and _vanishes(node, [known.get(arg, arg) for arg in node.args]):
            known[node] = _ZERO
        args = [done[arg] for arg in node.args]
        values_of_args = [known.get(arg, arg) for arg in args]
        if not node.free:
            done[node] = node
        elif _vanishes(node, values_of_args):
            done[node] = _ZERO
        else:
            done[node] = graph.rebuild(node, [values_of_args[0], *args[1:]] if node.op == "where" else args)
    return [done[root] for root in roots]


def unroll_indicators(roots: Sequence[Node]) -> list[Node]:
    """Write out both cases of a summed-out factor of 0 or 1. What it switches off then vanishes."""
    nodes = graph.walk(roots)
    factors = {arg for node in nodes if node.op == "mul" and node.free for arg in node.args if arg.op == "iota"}
    axes = {factor.axes[0] for factor in factors if count(factor.axes) == 2}
    scans = {name for node in nodes for name in bound_names(node)}

    def unrolled(node: Node) -> Node:
        axis = next((axis for axis in crossed_axes(node) if axis in axes), None)
        if axis is None or node.op not in ("sum", "logsumexp") or node.free & scans:
            return node
        parts = [part for part in graph.walk(node.args, lambda part: axis in part.axes) if axis in part.axes]
        if any(part.op in ("variable", "data", "scan") or axis in crossed_axes(part) for part in parts):
            return node
        cases = assume_values([_with_position(node.args[0], axis, at) for at in (0.0, 1.0)], {})
        if node.op == "sum":
            return total(cases[0] + cases[1], without(SUM.of(node), [axis]))
        return reduce("logsumexp", stack(cases, axis), crossed_axes(node))

    return graph.rewrite(roots, unrolled, lambda node: node.free) if axes else list(roots)


def _with_position(x: Node, axis: Axis, at: float) -> Node:
    taken = {iota(axis): const(at)}
    return take_rows([x], axis, None, enter=lambda node: axis in node.axes, outside=lambda node: node, taken=taken)[x]


def _vanishes(node: Node, args: Sequence[Node]) -> bool:
    if node.op == "mul":
        return any(a.is_const(0) and not may_be_undefined(b) for a, b in (args, args[::-1]))
    return node.op in ("weigh", "gather", "sum") and args[0].is_const(0)


def reduce_squares(roots: Sequence[Node]) -> list[Node]:
    """Replace each sum of squared linear residuals by the triangular factor of its design, within groups too."""
    return graph.rewrite(roots, _reduced, lambda node: node.free)


def _reduced(node: Node) -> Node:
    if node.op != "sum" or not node.free:
        return node
    square, mask = node.args[0], _ONE
    if square.op == "weigh" and square.args[0].op == "eq" and not square.args[0].free:
        mask, square = square.args
    rows = max(SUM.of(node), key=lambda axis: axis.size)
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
    return total(residual * residual, [*without(SUM.of(node), [rows]), *groups, kept])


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


@dataclass(frozen=True)
class Merger:
    """The sums along one axis in which each row is computed from its own `keys` alone."""

    rows: Axis
    sums: tuple[Node, ...]
    keys: tuple[Array, ...]
    name: str
    # Two of the keys that are indices, each with an axis of the size that it points into.
    grid: tuple[tuple[Axis, Node], ...] = ()
    # One of the keys that is an index into a long table.
    index: Node | None = None

    @property
    def _names(self) -> tuple[str, str]:
        return f"row in {self.name}", f"example for {self.name}"

    def classify(self, values: Sequence[np.ndarray]) -> tuple[tuple[int, ...], dict[str, np.ndarray]]:
        """Given the keys' values: the shape that the rows take, if any is quicker, and the data that it needs."""
        by_key = {key.node: value for key, value in zip(self.keys, values, strict=True)}
        pages = None if self.index is None else by_key[self.index] // _PAGE
        size, needed = self._distinct(values, pages)
        if size:
            return (size,), needed
        if self.grid and self._fills_grid(by_key):
            return shape(axis for axis, _ in self.grid), {}
        if pages is not None and (np.diff(pages) < 0).any():
            return (self.rows.size,), {self._names[1]: np.argsort(pages, kind="stable")}
        return (), {}

    def _fills_grid(self, by_key: Mapping[Node, np.ndarray]) -> bool:
        sizes = shape(axis for axis, _ in self.grid)
        cells = np.ravel_multi_index([by_key[index].astype(int) for _, index in self.grid], sizes, mode="clip")
        is_inside = all(((by_key[index] >= 0) & (by_key[index] < axis.size)).all() for axis, index in self.grid)
        return is_inside and np.bincount(cells).max() == 1

    def _distinct(self, values: Sequence[np.ndarray], pages: np.ndarray | None) -> tuple[int, dict[str, np.ndarray]]:
        """The size of the merged axis and the data that it needs, or 0 if too few rows merge."""
        digest = np.zeros(self.rows.size, np.uint64)
        columns = [column for value in values for column in value.reshape(len(value), -1).T]
        for number, column in enumerate(columns):
            digest = (digest ^ column.view(np.uint64)) * _GOLDEN
            digest ^= digest >> np.uint64(29)
            # Most data show within a few columns that nothing will merge, and counting is quicker than classifying.
            if number < _TELLING_COLUMNS and 2 * np.count_nonzero(np.diff(np.sort(digest))) >= self.rows.size:
                return 0, {}
        _, examples, merged = np.unique(digest, return_index=True, return_inverse=True)
        collided = (not np.array_equal(column[examples][merged], column, equal_nan=True) for column in columns)
        if 2 * len(examples) > self.rows.size or any(collided):
            return 0, {}
        if pages is not None:
            order = np.argsort(pages[examples], kind="stable")
            examples, merged = examples[order], np.argsort(order)[merged]
        size = 8 * math.ceil(_GROWTH ** math.ceil(math.log(math.ceil(len(examples) / 8), _GROWTH)))
        return size, dict(zip(self._names, (merged, np.resize(examples, size)), strict=True))

    def replacements(self, sizes: tuple[int, ...]) -> dict[Node, Node]:
        return self._merged(*sizes) if len(sizes) == 1 else self._on_grid()

    def _on_grid(self) -> dict[Node, Node]:
        """A cell that has no row takes the first row's data, and a weight of 0."""
        rows, indices = self.rows, dict(self.grid)
        example, positions = scatter(iota(rows), indices, [rows]), {index: iota(axis) for axis, index in self.grid}

        def outside(node: Node) -> Node:
            return positions[node] if node in positions else gather(node, {rows: example})

        def summed(node: Node, weight: Node, term: Node) -> Node:
            spread = scatter(weight, indices, [rows])
            spread = ~~spread if weight is _ONE or weight.op == "eq" else spread
            return split_sum(term, (*indices, *without(SUM.of(node), [rows])), spread)

        weights, terms = zip(*map(weighted_terms, self.sums), strict=True)
        moved = take_rows(terms, rows, None, enter=_is_inside(rows), outside=outside)
        return {node: summed(node, w, moved[term]) for node, w, term in zip(self.sums, weights, terms, strict=True)}

    def _merged(self, size: int) -> dict[Node, Node]:
        rows, distinct = self.rows, Axis(self.rows.order, self.name, 0, size)
        merged, example = data(self._names[0], [rows]), data(self._names[1], [distinct])
        weights, terms = zip(*(map(weighted_terms, self.sums)), strict=True)
        moved = take_rows(
            terms, rows, distinct, enter=_is_inside(rows), outside=lambda node: gather(node, {rows: example})
        )

        def weighted(weight: Node, term: Node) -> Node:
            if size == rows.size:  # Only their order changes.
                return weigh(gather(weight, {rows: example}), term)
            return weigh(scatter(weight, {distinct: merged}, [rows]), term)

        return {
            node: total(weighted(weight, moved[term]), [distinct, *without(SUM.of(node), [rows])])
            for node, weight, term in zip(self.sums, weights, terms, strict=True)
        }


def find_mergers(roots: Sequence[Node]) -> list[Merger]:
    """Sums that share work merge together. Others merge apart, as one may read far fewer columns."""
    clusters: list[tuple[Axis, list[Node], set[Node]]] = []
    nodes = graph.walk(roots, lambda node: node.free)
    for node in nodes:
        rows = max(SUM.of(node), key=lambda axis: axis.size) if node.op == "sum" and node.free else None
        if rows is None or rows.size < _FEWEST_ROWS:
            continue
        work = set(filter(_is_inside(rows), graph.walk(node.args, _is_inside(rows))))
        sharing = [cluster for cluster in clusters if cluster[0] == rows and cluster[2] & work]
        clusters = [cluster for cluster in clusters if cluster not in sharing]
        sums = [*(each for _, found, _ in sharing for each in found), node]
        clusters.append((rows, sums, work.union(*(shared for _, _, shared in sharing))))
    mergers = []
    for rows, sums, work in clusters:
        if not any(
            part.op in ("variable", "carry", "scan", "expand", "host") or rows in crossed_axes(part) for part in work
        ):
            parts = graph.walk([weighted_terms(node)[1] for node in sums], _is_inside(rows))
            keys = tuple(
                Array(key, (rows, *without(key.axes, [rows]))) for key in parts if rows in key.axes and not key.free
            )
            tables, index = _tables(rows, parts), None
            longest = max(tables, key=lambda at: tables[at].size, default=None)
            is_narrow = sum(count(key.axes) for key in keys) <= _WIDEST_ORDERED * rows.size
            # What else reads these rows would have to compute them again in their own order.
            others = (node for node in nodes if node not in work and node not in sums)
            if longest is not None and tables[longest].size > _LONG_TABLE and is_narrow:
                index = longest if all(work.isdisjoint(node.args) for node in others) else None
            mergers.append(Merger(rows, tuple(sums), keys, fresh_name("merged"), _grid(rows, tables), index))
    return mergers


def _tables(rows: Axis, parts: Sequence[Node]) -> dict[Node, Axis]:
    """The columns of data that the rows gather by, each with the axis that it points into."""
    gathers = (indices_of(part) for part in parts if part.op == "gather" and _is_inside(rows)(part))
    return {at: axis for each in gathers for axis, at in each.items() if at.axes == (rows,) and not at.free}


def _grid(rows: Axis, axes: Mapping[Node, Axis]) -> tuple[tuple[Axis, Node], ...]:
    """Two indices that the rows gather by, if they could fill most of a grid with one row in each cell."""
    for pair in itertools.combinations(axes, 2):
        if rows.size <= count(axes[at] for at in pair) <= _SPARSEST_GRID * rows.size:
            return tuple((axes[at].fresh(), at) for at in pair)
    return ()


def merge(roots: Sequence[Node], mergers: Sequence[Merger], sizes: Sequence[tuple[int, ...]]) -> list[Node]:
    """Apply each merger at the shape that `classify` gave."""
    chosen = (merger.replacements(size) for merger, size in zip(mergers, sizes, strict=True) if size)
    replacements = {old: new for each in chosen for old, new in each.items()}
    return graph.rewrite(roots, lambda node: replacements.get(node, node), lambda node: node not in replacements)


def _is_inside(rows: Axis) -> Callable[[Node], bool]:
    return lambda node: bool(node.free) and rows in node.axes
