"""Merge the rows of a sum that hold the same data, so that each distinct row is computed once and weighted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quivers.ir import graph
from quivers.ir.arrays import crossed_axes, gather, scatter, total
from quivers.ir.functions import weigh
from quivers.ir.nodes import Array, Axis, Node, const, data, without

_FEWEST_ROWS = 64
# Merged axes come in few sizes, each this much longer than the last, so that similar data share compiled code.
_GROWTH = 1.25
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True)
class Merger:
    """The sums along one axis in which each row is computed from its own `keys` alone."""

    rows: Axis
    sums: tuple[Node, ...]
    keys: tuple[Array, ...]

    @property
    def _names(self) -> tuple[str, str]:
        return f"merged row of {self.rows!r}", f"example row of {self.rows!r}"

    def classify(self, values: Sequence[np.ndarray]) -> tuple[int, dict[str, np.ndarray]]:
        """Given the keys' values: the size of the merged axis and the data that it needs, or 0 if too few merge."""
        digest = np.zeros(self.rows.size, np.uint64)
        columns = [column for value in values for column in value.reshape(len(value), -1).T]
        for column in columns:
            digest = (digest ^ column.view(np.uint64)) * _GOLDEN
            digest ^= digest >> np.uint64(29)
            # Most data show at their first continuous column that nothing will merge.
            if column is columns[0] and 2 * len(np.unique(digest)) > self.rows.size:
                return 0, {}
        _, examples, merged = np.unique(digest, return_index=True, return_inverse=True)
        collided = (not np.array_equal(column[examples][merged], column, equal_nan=True) for column in columns)
        if 2 * len(examples) > self.rows.size or any(collided):
            return 0, {}
        size = 8 * math.ceil(_GROWTH ** math.ceil(math.log(math.ceil(len(examples) / 8), _GROWTH)))
        return size, dict(zip(self._names, (merged, np.resize(examples, size)), strict=True))

    def apply(self, roots: Sequence[Node], size: int) -> list[Node]:
        rows, distinct = self.rows, Axis(self.rows.order, f"merged {self.rows!r}", 0, size)
        merged, example = data(self._names[0], [rows]), data(self._names[1], [distinct])
        weights, terms = zip(*(_weighted(node) for node in self.sums), strict=True)
        keys = {key.node for key in self.keys}

        def on_distinct(node: Node) -> Node:
            return gather(node, {rows: example}) if node in keys else node

        moved = graph.rewrite(terms, on_distinct, _is_inside(rows))
        replacements = {
            node: total(
                weigh(scatter(weight, {distinct: merged}, [rows]), term), [distinct, *without(node.attr, [rows])]
            )
            for node, weight, term in zip(self.sums, weights, moved, strict=True)
        }
        return graph.rewrite(roots, lambda node: replacements.get(node, node), lambda node: node not in replacements)


def find_merger(roots: Sequence[Node]) -> Merger | None:
    """For the longest axis that has such sums."""
    sums = [node for node in graph.walk(roots, lambda node: node.free) if node.op == "sum" and node.free]
    for rows in sorted({axis for node in sums for axis in node.attr}, key=lambda axis: (-axis.size, axis)):
        along = [node for node in sums if rows in node.attr]
        if rows.size >= _FEWEST_ROWS and (chosen := [node for node in along if _is_row_by_row(node, rows, along)]):
            parts = graph.walk([_weighted(node)[1] for node in chosen], _is_inside(rows))
            keys = [part for part in parts if rows in part.axes and not part.free]
            return Merger(rows, tuple(chosen), tuple(Array(key, (rows, *without(key.axes, [rows]))) for key in keys))
    return None


def _is_inside(rows: Axis) -> Callable[[Node], bool]:
    return lambda node: bool(node.free) and rows in node.axes


def _weighted(node: Node) -> tuple[Node, Node]:
    x = node.args[0]
    return (x.args[0], x.args[1]) if x.op == "weigh" and not x.args[0].free else (const(1.0), x)


def _is_row_by_row(node: Node, rows: Axis, sums: Sequence[Node]) -> bool:
    inside = filter(_is_inside(rows), graph.walk(node.args, _is_inside(rows)))
    if any(part.op in ("variable", "carry", "expand", "host") or rows in crossed_axes(part) for part in inside):
        return False
    # One sum that feeds another, as a mean does, would be left behind in its old form.
    return set(sums).isdisjoint(graph.walk(node.args, lambda part: part.free))
