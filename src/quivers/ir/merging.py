"""Merge the rows of a sum that hold the same data, so that each distinct row is computed once and weighted."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quivers.ir import graph
from quivers.ir.functions import weigh
from quivers.ir.nodes import Array, Axis, Node, const, crossed_axes, data, fresh_name, without
from quivers.ir.ops import gather, scatter, total
from quivers.ir.rows import take_rows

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
    name: str

    @property
    def _names(self) -> tuple[str, str]:
        return f"row in {self.name}", f"example for {self.name}"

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

    def replacements(self, size: int) -> dict[Node, Node]:
        rows, distinct = self.rows, Axis(self.rows.order, self.name, 0, size)
        merged, example = data(self._names[0], [rows]), data(self._names[1], [distinct])
        weights, terms = zip(*(_weighted(node) for node in self.sums), strict=True)
        moved = take_rows(
            terms, rows, distinct, enter=_is_inside(rows), outside=lambda node: gather(node, {rows: example})
        )
        return {
            node: total(
                weigh(scatter(weight, {distinct: merged}, [rows]), moved[term]), [distinct, *without(node.attr, [rows])]
            )
            for node, weight, term in zip(self.sums, weights, terms, strict=True)
        }


def find_mergers(roots: Sequence[Node]) -> list[Merger]:
    """Sums that share work merge together. Others merge apart, as one may read far fewer columns."""
    clusters: list[tuple[Axis, list[Node], set[Node]]] = []
    for node in graph.walk(roots, lambda node: node.free):
        rows = max(node.attr, key=lambda axis: axis.size) if node.op == "sum" and node.free else None
        if rows is None or rows.size < _FEWEST_ROWS:
            continue
        work = set(filter(_is_inside(rows), graph.walk(node.args, _is_inside(rows))))
        sharing = [cluster for cluster in clusters if cluster[0] == rows and cluster[2] & work]
        clusters = [cluster for cluster in clusters if cluster not in sharing]
        sums = [*(each for _, found, _ in sharing for each in found), node]
        clusters.append((rows, sums, work.union(*(shared for _, _, shared in sharing))))
    mergers = []
    for rows, sums, work in clusters:
        if not any(part.op in ("variable", "carry", "expand", "host") or rows in crossed_axes(part) for part in work):
            parts = graph.walk([_weighted(node)[1] for node in sums], _is_inside(rows))
            keys = (
                Array(key, (rows, *without(key.axes, [rows]))) for key in parts if rows in key.axes and not key.free
            )
            mergers.append(Merger(rows, tuple(sums), tuple(keys), fresh_name("merged")))
    return mergers


def merge(roots: Sequence[Node], mergers: Sequence[Merger], sizes: Sequence[int]) -> list[Node]:
    """Apply each merger at the size that `classify` gave."""
    chosen = (merger.replacements(size) for merger, size in zip(mergers, sizes, strict=True) if size)
    replacements = {old: new for each in chosen for old, new in each.items()}
    return graph.rewrite(roots, lambda node: replacements.get(node, node), lambda node: node not in replacements)


def _is_inside(rows: Axis) -> Callable[[Node], bool]:
    return lambda node: bool(node.free) and rows in node.axes


def _weighted(node: Node) -> tuple[Node, Node]:
    x = node.args[0]
    return (x.args[0], x.args[1]) if x.op == "weigh" and not x.args[0].free else (const(1.0), x)
