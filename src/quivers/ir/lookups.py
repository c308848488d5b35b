"""Compute on a short table before it is looked up for many rows, and not on the rows.

`log(s[g])` is `log(s)[g]`, `exp(a[g] + b[h])` is one lookup in a table of all pairs, and a sum of `x[g]` weights each
element of `x` by its count. A choice that the data make for each row is a lookup in a table of two. Where each
class lies in one school, `a[class] + b[school]` is one lookup by class. The weights are not differentiable in the data.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quivers.ir import graph
from quivers.ir.functions import weigh, where
from quivers.ir.nodes import OPS, Axis, Node, apply, bound_names, const, count, crossed_axes, flops, iota, without
from quivers.ir.ops import GATHER, SUM, gather, indices_of, scatter, total
from quivers.ir.sums import split_sum, weighted_terms

# For each element, in the units of `flops`: a gather with the scatter in its gradient, and a `where` with its own.
_GATHER_COST, _CHOICE_COST = 20, 3
# On fewer elements, the time saved would not repay compiling the table's loops.
_FEWEST_ELEMENTS = 64
# The effects in a sum share a table while it has this many rows for each of its entries.
_ROWS_PER_ENTRY = 32
# Selecting among this many values for each row is quicker than indexing them.
_FEW_VALUES = 8
_ALONG_OTHER_AXES = ("sum", "max", "logsumexp", "cumsum", "gather")


class Grouping(NamedTuple):
    """A column of data that gives each row's place along an axis."""

    axis: Axis
    column: Node


class Nesting(NamedTuple):
    """The claim that the rows of each `inner` group are all in one `outer` group."""

    inner: Grouping
    outer: Grouping

    def holds(self, inner: np.ndarray, outer: np.ndarray) -> bool:
        """Given the two columns."""
        if not all(((x >= 0) & (x < each.axis.size)).all() for x, each in zip((inner, outer), self, strict=True)):
            return False
        parents, inner = np.empty(self.inner.axis.size), inner.astype(int)
        parents[inner] = outer
        return bool((parents[inner] == outer).all())

    @property
    def parents(self) -> Node:
        """Each inner group's outer one, or the first if it has no rows."""
        place, rows = {self.inner.axis: self.inner.column}, self.inner.column.axes
        return scatter(self.outer.column, place, rows) / apply("maximum", scatter(const(1.0), place, rows), 1.0)


def possible_nestings(roots: Sequence[Node]) -> list[Nesting]:
    """Those that `hoist_lookups` could use, if the data bore them out."""
    summands = (arg for node in graph.walk(roots, _is_free) if node.op == "add" for arg in node.args if arg.free)
    pairs = itertools.permutations(dict.fromkeys(filter(None, map(_grouping, summands))), 2)
    return [Nesting(a, b) for a, b in pairs if a.column.axes == b.column.axes and a.axis.size > b.axis.size]


def hoist_lookups(roots: Sequence[Node], nestings: Collection[Nesting] = ()) -> list[Node]:
    """The same values, with work moved from the rows to the tables wherever that saves any."""
    hoisted = _Hoister(_with_effects_grouped(roots, nestings)).hoisted()
    # Taking one sum apart can show others.
    return graph.rewrite(graph.rewrite(hoisted, _summed_table, _is_free), _summed_table, _is_free)


def _is_free(node: Node) -> bool:
    return bool(node.free)


def _count_readers(roots: Sequence[Node]) -> Counter[Node]:
    return Counter([*roots, *(arg for node in graph.walk(roots, _is_free) for arg in set(node.args))])


def _is_lookup(node: Node) -> bool:
    """Whether it gathers by data, from far fewer elements than it gives."""
    if node.op != "gather" or any(index.free for index in node.args[1:]):
        return False
    return count(node.axes) >= max(2 * count(node.args[0].axes), _FEWEST_ELEMENTS)


def _grouping(node: Node) -> Grouping | None:
    """That of a lookup by one column, in a table that does not vary with the rows."""
    if not _is_lookup(node) or len(indices := indices_of(node)) > 1:
        return None
    [(axis, index)] = indices.items()
    return Grouping(axis, index) if len(index.axes) == 1 and index.axes[0] not in node.args[0].axes else None


def _nested(effects: Sequence[Node], nestings: Collection[Nesting]) -> list[Node]:
    """With the same sum. Each is added to the table of the fewest groups that lie within its own, if there is one."""
    kept, waiting = [], sorted(effects, key=lambda effect: count(effect.args[0].axes))
    while waiting:
        outer = waiting.pop(0)
        for place, inner in enumerate(waiting):
            if (pair := (_grouping(inner), _grouping(outer))) in nestings:
                nesting = Nesting(*filter(None, pair))
                if nesting.inner.axis not in outer.args[0].axes:
                    table = inner.args[0] + gather(outer.args[0], {nesting.outer.axis: nesting.parents})
                    waiting[place] = gather(table, indices_of(inner))
                    break
        else:
            kept.append(outer)
    return kept


def _with_effects_grouped(roots: Sequence[Node], nestings: Collection[Nesting]) -> list[Node]:
    """Reorder sums so that lookups in the shortest tables are added to each other first."""
    readers = _count_readers(roots)

    def summands(node: Node) -> list[Node]:
        def is_inner(part: Node) -> bool:
            return part.op == "add" and bool(part.free) and (part is node or readers[part] <= 1)

        found, waiting = [], [node]
        while waiting:
            if is_inner(part := waiting.pop()):
                waiting += part.args[::-1]
            else:
                found.append(part)
        return found

    def entries(group: Sequence[Node]) -> int:
        return math.prod(count(effect.args[0].axes) for effect in group)

    def grouped(node: Node) -> Node:
        if node.op != "add" or not node.free or count(node.axes) < _FEWEST_ELEMENTS:
            return node
        terms = summands(node)
        effects = [term for term in terms if _is_lookup(term) and term.axes == node.axes and readers[term] <= 1]
        groups: list[list[Node]] = []
        for effect in sorted(_nested(effects, nestings), key=lambda effect: -entries([effect])):
            fitting = (each for each in groups if entries([*each, effect]) * _ROWS_PER_ENTRY <= count(node.axes))
            if group := next(fitting, None):
                group.append(effect)
            else:
                groups.append([effect])
        if len(groups) == len(effects):
            return node
        parts = [*(term for term in terms if term not in effects), *(sum(each[1:], each[0]) for each in groups)]
        return sum(parts[1:], parts[0])

    done: dict[Node, Node] = {}
    inner = {arg for node in graph.walk(roots, _is_free) if node.op == "add" for arg in node.args if readers[arg] == 1}
    for node in graph.walk(roots, _is_free):
        new = graph.rebuild(node, [done[arg] for arg in node.args]) if node.free else node
        readers[new] = readers[node]
        done[node] = new if node in inner else grouped(new)
    return [done[root] for root in roots]


@dataclass(frozen=True)
class _Lookup:
    """A node as `table`, read along each of some new axes at an index, or where a condition holds or fails."""

    table: Node
    indices: dict[Axis, Node]
    conditions: dict[Axis, Node]
    # The work on rows that only this node needs, which reading the table would spare.
    saving: float

    @property
    def cost(self) -> int:
        """For each element read."""
        return (_GATHER_COST * bool(self.indices) + _CHOICE_COST) << len(self.conditions)

    def read(self) -> Node:
        value = self.table
        for axis, condition in self.conditions.items():
            value = where(condition, *(gather(value, self.indices | {axis: const(at)}) for at in (1, 0)))
        return gather(value, self.indices)


class _Hoister:
    def __init__(self, roots: Sequence[Node]) -> None:
        self._roots, self._readers = roots, _count_readers(roots)
        self._order = graph.walk(roots)
        self._scans = {name for node in self._order for name in bound_names(node)}
        self._axes: dict[tuple[Node, int], Axis] = {}
        self._lookups: dict[Node, _Lookup] = {}
        self._done: dict[Node, Node] = {}

    def hoisted(self) -> list[Node]:
        for node in self._order:
            is_large = count(node.axes) >= _FEWEST_ELEMENTS and not node.free & self._scans
            lookup = (self._of_lookups(node) or self._of_table(node)) if is_large else None
            if lookup:
                self._lookups[node] = lookup
            if not node.free:
                self._done[node] = node
            elif lookup and lookup.saving > lookup.cost * count(node.axes):
                self._done[node] = lookup.read()
            else:
                self._done[node] = graph.rebuild(node, [self._done[arg] for arg in node.args])
        return [self._done[root] for root in self._roots]

    def _axis_for(self, key: Node, like: Axis, size: int) -> Axis:
        """Tables that are read at one index share an axis, which nothing else has."""
        if (key, size) not in self._axes:
            self._axes[key, size] = like.fresh(size)
        return self._axes[key, size]

    def _of_table(self, node: Node) -> _Lookup | None:
        rows, args = max(node.axes, key=lambda axis: axis.size), [self._done[arg] for arg in node.args]
        if _is_lookup(node):
            by_row = {axis: at for axis, at in indices_of(node).items() if rows in at.axes}
            new = {axis: self._axis_for(at, axis, axis.size) for axis, at in by_row.items()}
            table = gather(args[0], indices_of(node) | {axis: iota(new[axis]) for axis in new})
            indices = {new[axis]: at for axis, at in by_row.items()}
            return _Lookup(table, indices, {}, _GATHER_COST * count(node.axes)) if indices else None
        if node.op == "where" and not args[0].free and [rows in x.axes for x in args] == [1, 0, 0]:
            axis = self._axis_for(args[0], rows, 2)
            return _Lookup(where(iota(axis), *args[1:]), {}, {axis: args[0]}, _CHOICE_COST * count(node.axes))
        return None

    def _of_lookups(self, node: Node) -> _Lookup | None:
        found = {arg: self._lookups[arg] for arg in node.args if arg in self._lookups}
        if not found or not (OPS[node.op].elementwise or node.op in _ALONG_OTHER_AXES):
            return None
        indices = {axis: at for each in found.values() for axis, at in each.indices.items()}
        conditions = {axis: at for each in found.values() for axis, at in each.conditions.items()}
        rows = {axis for at in (*indices.values(), *conditions.values()) for axis in at.axes}
        others = (axis for arg in node.args if arg not in found for axis in arg.axes)
        if rows.intersection([*crossed_axes(node), *others]) or len(conditions) > 1:
            return None
        table = graph.rebuild(node, [found[arg].table if arg in found else self._done[arg] for arg in node.args])
        # Few of a table's pairs may occur, and then merging equal rows does better.
        if (2 if len(indices) < 2 else 4) * count(table.axes) > count(node.axes):
            return None
        spared = sum(each.saving for arg, each in found.items() if self._readers[arg] == 1 and arg.free)
        return _Lookup(table, indices, conditions, spared + flops(node) - flops(table) * bool(table.args))


def _summed_table(node: Node) -> Node:
    """A weighted sum of what is gathered, as one of the table under other weights."""
    if node.op != "sum" or not node.free:
        return node
    (weight, x), axes = weighted_terms(node), SUM.of(node)
    if x.op != "gather" or any(index.free or index.op in ("iota", "const") for index in x.args[1:]):
        return node
    table, indices = x.args[0], indices_of(x)
    if table.op in ("add", "sub") and any(set(indices).isdisjoint(term.axes) for term in table.args):
        # Such as the normaliser of a softmax, which is the same whichever value is read.
        terms = (total(weigh(weight, gather(term, indices)), axes) for term in table.args)
        return apply(table.op, *map(_summed_table, terms))
    is_by_row = set(x.axes) <= set(table.axes) and count(GATHER.of(x)) <= _FEW_VALUES
    if not (is_by_row or _is_lookup(x)) or not set(indices).isdisjoint([*axes, *x.axes, *weight.axes]):
        return node
    rows = without(axes, table.axes)
    summed = split_sum(table, (*without(axes, rows), *indices), scatter(weight, indices, rows))
    # Where each row's weights pick one value, the table's formula is now read there alone, and comes apart further.
    return split_sum(summed.args[0], SUM.of(summed)) if summed.op == "sum" else summed
