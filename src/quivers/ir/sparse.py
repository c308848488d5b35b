"""The Cholesky factorisation of a sparse matrix: its symbolic analysis, and the operations that factor and solve.

`analyse` orders the unknowns and groups the columns of L into supernodes, for the multifrontal method (Liu 1992) of
`backends/sparse`. A matrix and its factor are then vectors of the same slots. With P the permutation to that order,
"L" stands for Pᵀ L P, so that L Lᵀ is the matrix as it was given and no vector is ever permuted.

A supernode is a run of columns with the same rows below them. It is stored in one of two ways:

- A *front* is a column-major panel, whose columns are padded to whole SIMD blocks.
- A *bundle* is several leaves of the tree that have the same shape and rows, as group effects do. It is a row-major
  panel in which each entry holds the leaves' values side by side, so that SIMD lanes run across the leaves.

Slots above a panel's diagonal or in its padding are unused. They are ignored in a matrix, and are 0 in its factor.
"""

from __future__ import annotations

import hashlib
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from quivers.ir.nodes import Adjoints, Arguments, Axes, Axis, ChainRule, Node, Op, count, data, union, without
from quivers.ir.ops import expand, total

# The doubles in one of the kernels' blocks.
LANES = 4
# A bundle is cut so as to stay in the first-level cache.
_BUNDLE_SLOTS = 4096
# Any graph of this many unknowns is ordered in a fraction of a second.
_QUICKLY_ORDERED = 4000


@dataclass(frozen=True)
class Shape:
    """All that a graph needs to know of a pattern."""

    size: int
    num_entries: int
    # The length and the digest of the integers that direct the kernels.
    structure_size: int
    checksum: bytes
    # The doubles that the kernels work in: one supernode's part of a vector, and the stack of frontal matrices.
    vector_size: int
    stack_size: int
    factor_cost: int
    solve_cost: int


def checksum(structure: np.ndarray) -> bytes:
    return hashlib.sha256(structure.tobytes()).digest()


# Symbolic analysis. Unknowns are numbered here in the order of minimum degree.


@dataclass(eq=False)
class _Supernode:
    """A bundle has its leaves' first columns, then their second, and so on. `rows` are those below, increasing."""

    columns: list[int]
    rows: list[int]
    children: list[_Supernode] = field(default_factory=list)
    copies: int = 1
    # The columns in its subtree.
    weight: int = 0


def analyse(
    rows: ArrayLike, columns: ArrayLike, size: int, most_work: float = math.inf, deadline: float = math.inf
) -> Pattern | None:
    """The pattern of a symmetric matrix with these entries and a diagonal, unless `factor_cost` exceeds `most_work`.

    Entries may lie in either triangle, and may be repeated. The factor's adjoint costs twice `factor_cost`, and a
    solve's costs `solve_cost` for each operand that varies. It also gives up at the `deadline`, by `time.monotonic`.
    """
    from scipy import sparse  # slow to import, and few programs need it

    rows, columns = _checked(rows, columns, size)
    ends = np.concatenate([rows, columns, np.arange(size)]), np.concatenate([columns, rows, np.arange(size)])
    graph = sparse.csc_array((np.ones(len(ends[0]), bool), ends), (size, size))
    if _is_plainly_too_costly(graph, most_work):
        return None
    order = _minimum_degree(graph)
    roots = _supernodes(graph[order][:, order], most_work, deadline)
    pattern = None if roots is None else Pattern(order, roots)
    return pattern if pattern and pattern.factor_cost <= most_work else None


def _checked(rows: ArrayLike, columns: ArrayLike, size: int) -> np.ndarray:
    indices = np.array(np.broadcast_arrays(rows, columns)).reshape(2, -1)
    if size < 1 or not np.all((indices >= 0) & (indices < size) & (indices == np.floor(indices))):
        raise ValueError(f"a sparse matrix of size {size} needs at least one row, and whole indices from 0 below that")
    return indices.astype(np.int64)


def _is_plainly_too_costly(graph: Any, most_work: float) -> bool:
    """Ordering a graph that fills in takes quadratic time, so a large one is first judged by half of its unknowns."""
    if _ENTRY_COST * graph.nnz / 2 > most_work:
        return True
    # Unknowns whose only neighbours are dense rows, as group effects beside fixed ones, take no time to order.
    is_sparse = ~_is_dense(graph)
    if np.sum(is_sparse & (graph @ is_sparse.astype(float) > 1)) <= _QUICKLY_ORDERED or most_work == math.inf:
        return False
    kept = np.flatnonzero(np.random.default_rng(0).random(graph.shape[0]) < 0.5)
    half = graph[kept][:, kept]
    if _is_plainly_too_costly(half, most_work):
        return True
    order = _minimum_degree(half)
    return _supernodes(half[order][:, order], most_work) is None


def _is_dense(graph: Any) -> np.ndarray:
    return np.diff(graph.indptr) > 10 * math.sqrt(graph.shape[0])


def _minimum_degree(graph: Any) -> np.ndarray:
    """The unknowns in a fill-reducing order. Dense rows go last, as they would make finding it quadratic."""
    from scipy.sparse.linalg import spilu  # slow to import, and few programs need it

    is_dense = _is_dense(graph)
    order = np.flatnonzero(~is_dense)
    if len(order):
        matrix = (graph[order][:, order] if is_dense.any() else graph).astype(float)
        matrix.setdiag(2.0 * len(order))
        # SuperLU gives its order only with a factorisation. One that drops every entry costs little.
        options = {"permc_spec": "MMD_AT_PLUS_A", "diag_pivot_thresh": 0.0, "options": {"SymmetricMode": True}}
        order = order[np.argsort(spilu(matrix, drop_tol=1.0, fill_factor=1.0, **options).perm_c)]
    return np.concatenate([order, np.flatnonzero(is_dense)])


def _supernodes(graph: Any, most_work: float, deadline: float = math.inf) -> list[_Supernode] | None:
    """The roots of the elimination tree. A column's rows are its own in the matrix and those of its children."""
    size = graph.shape[0]
    owners = np.repeat(np.arange(size), np.diff(graph.indptr))
    is_below = graph.indices > owners
    below, starts = graph.indices[is_below].tolist(), np.searchsorted(owners[is_below], np.arange(size + 1)).tolist()
    children: defaultdict[int, list[_Supernode]] = defaultdict(list)
    least_work = 0.0
    for column in range(size):
        own, waiting = below[starts[column] : starts[column + 1]], children.pop(column, [])
        rows = sorted(set(own).union(*(child.rows[1:] for child in waiting)) if waiting else own)
        least_work += len(rows) * (_ENTRY_COST + _PRODUCT_COST * len(rows) / 2)
        if least_work > most_work or time.monotonic() > deadline:
            return None
        supernode = _Supernode([column], rows, weight=1)
        if waiting:
            _adopt(supernode, _bundled(waiting, [column, *rows]))
        children[rows[0] if rows else size].append(supernode)
    return _bundled(children[size], [])


def _bundled(siblings: list[_Supernode], parent_rows: list[int]) -> list[_Supernode]:
    """Leaves that have most of their parent's rows take them all, so that more are alike."""
    if len(siblings) < LANES:
        return siblings
    alike: defaultdict[tuple[int, tuple[int, ...] | None], list[_Supernode]] = defaultdict(list)
    result = [each for each in siblings if each.children]
    for leaf in (each for each in siblings if not each.children):
        alike[len(leaf.columns), None if 2 * len(leaf.rows) >= len(parent_rows) else tuple(leaf.rows)].append(leaf)
    for (width, shared), leaves in alike.items():
        rows = parent_rows if shared is None else list(shared)
        whole, most = len(leaves) // LANES * LANES, max(_BUNDLE_SLOTS // (width * (width + len(rows)) * LANES), 1)
        for start in range(0, whole, most * LANES):
            members = [sorted(leaf.columns) for leaf in leaves[start : min(start + most * LANES, whole)]]
            result.append(_Supernode([*itertools.chain(*zip(*members, strict=True))], rows, copies=len(members)))
        result += leaves[whole:]
    return result


def _adopt(parent: _Supernode, children: list[_Supernode]) -> None:
    """Merge a child into its parent where the zeros that it gains cost less than a front of its own."""
    for child in sorted(children, key=lambda child: -len(child.rows)):
        width, height = len(child.columns), len(parent.columns) + len(parent.rows)
        zeros = width * (height - len(child.rows))
        waste = zeros * (_ENTRY_COST + _PRODUCT_COST * (height + width))
        # Along a band, this stops at the width whose cost for each column is least.
        if child.copies == 1 and waste * (width + len(parent.columns)) <= _overhead(len(child.rows)):
            child.columns += parent.columns
            child.children += parent.children
            parent.columns, parent.children = child.columns, child.children
        else:
            parent.children.append(child)
        parent.weight += child.weight


def _postorder(roots: list[_Supernode]) -> tuple[list[_Supernode], np.ndarray, np.ndarray, int]:
    """The supernodes with children first, their parents' numbers, their places in the stack, and its size.

    A frontal matrix lives from the end of its first child to its own end. Generations take turns in two stacks, so
    that one may overlay its first child's children. The largest child comes first, which keeps both shallow.
    """
    supernodes: list[_Supernode] = []
    records, sizes, pending = [], [0, 0], [(root, -1, 0, 0, 0) for root in roots]
    while pending:
        supernode, parent, side, top, other_top = pending.pop()
        end = top + (_padded(len(supernode.columns) + len(supernode.rows)) ** 2 if supernode.copies == 1 else 0)
        sizes[side] = max(sizes[side], end)
        for birth, child in enumerate(sorted(supernode.children, key=lambda child: -child.weight)):
            pending.append((child, len(supernodes), 1 - side, other_top, end if birth else top))
        supernodes.append(supernode)
        records.append((parent, side, top))
    parents, sides, tops = np.array(records[::-1]).T
    return supernodes[::-1], np.where(parents < 0, -1, len(records) - 1 - parents), tops + sides * sizes[0], sum(sizes)


def _padded(length: Any) -> Any:
    return -(-length // LANES) * LANES


def _starts(lengths: np.ndarray) -> np.ndarray:
    return np.cumsum(lengths) - lengths


def _joined(lists: Iterator[list[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(lists), np.int64)


class Pattern:
    """Where a matrix and its factor keep each entry. `order` lists the unknowns as they are eliminated."""

    def __init__(self, by_degree: np.ndarray, roots: list[_Supernode]) -> None:
        supernodes, parents, fronts, stack_size = _postorder(roots)
        size, numbers = len(by_degree), np.arange(len(supernodes))
        copies, owned, below = np.array([(each.copies, len(each.columns), len(each.rows)) for each in supernodes]).T
        columns = _joined(each.columns if each.copies > 1 else sorted(each.columns) for each in supernodes)
        rows, of_rows = _joined(each.rows for each in supernodes), np.repeat(numbers, below)
        widths = owned // copies
        heights = widths + below
        slots = owned * np.where(copies > 1, heights, _padded(heights))

        self.order, self._ranks = by_degree[columns], np.argsort(by_degree)
        self._copies, self._widths, self._pitches, self._first_slots = copies, widths, _padded(heights), _starts(slots)
        # For each unknown: its supernode, its column there, and its leaf if that is a bundle.
        places = np.argsort(columns)
        self._owners = np.repeat(numbers, owned)[places]
        self._columns, self._lanes = np.divmod(places - _starts(owned)[self._owners], copies[self._owners])
        # The last key is beyond any that is looked for.
        self._row_keys, self._first_rows = np.append(of_rows * size + rows, len(numbers) * size), _starts(below)
        self.diagonal = self.slots(np.arange(size), np.arange(size))

        # As `backends/sparse/kernels.py` reads them: a header, a record for each supernode, and then for each its
        # columns, its rows, and where those rows are in its parent.
        positions = self._local_rows(parents[of_rows], rows)
        lists = np.concatenate([self.order, by_degree[rows], positions])
        lists = lists[np.argsort(np.concatenate([np.repeat(numbers, owned), of_rows, of_rows]), kind="stable")]
        records = [copies, widths, heights, self._first_slots, _starts(owned + 2 * below), fronts, fronts[parents]]
        records.append(self._pitches[parents])
        self.num_entries, vector_size = int(slots.sum()), int(_padded(owned + below).max())
        header = [len(numbers), size, self.num_entries, vector_size, stack_size]
        self._structure = structure = np.concatenate([header, np.ravel(records, "F"), lists], dtype=np.float64)
        self.factor_cost, self.solve_cost = costs = _costs(copies, widths, below)
        self.shape = Shape(size, self.num_entries, len(structure), checksum(structure), vector_size, stack_size, *costs)

    def slots(self, rows: ArrayLike, columns: ArrayLike) -> np.ndarray:
        """Where these entries are kept. An entry and its mirror image share one slot."""
        ranks = self._ranks[_checked(rows, columns, len(self.order))]
        row, column = ranks.max(0), ranks.min(0)
        owner, j, lane = self._owners[column], self._columns[column], self._lanes[column]
        i, copies = self._local_rows(owner, row), self._copies[owner]
        if np.any((i < 0) | ((self._owners[row] == owner) & (self._lanes[row] != lane))):
            raise ValueError("an entry is outside the sparse matrix's pattern")
        within = np.where(copies > 1, (i * self._widths[owner] + j) * copies + lane, j * self._pitches[owner] + i)
        return (self._first_slots[owner] + within).reshape(np.broadcast(rows, columns).shape)

    def constants(self, name: str) -> dict[str, np.ndarray]:
        """The data that the operations of this name read."""
        return {_structure_name(name): self._structure}

    def _local_rows(self, supernodes: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """The place of each row in a supernode's panel, or −1."""
        keys = supernodes * len(self.order) + rows
        found = np.searchsorted(self._row_keys, keys)
        below = np.where(
            self._row_keys[found] == keys, self._widths[supernodes] + found - self._first_rows[supernodes], -1
        )
        return np.where(self._owners[rows] == supernodes, self._columns[rows], below)


# Costs, in the units of `Op.cost`. They are fitted to the kernels' times on arrows, bands, maps and crossed effects.

# In factoring: for each entry of L, and for each product that updates one.
_ENTRY_COST, _PRODUCT_COST = 11.0, 1.6


def _overhead(below: Any) -> Any:
    """Of starting a supernode, and of adding its update to its parent's."""
    return 250 + 11 * below**2


def _costs(copies: np.ndarray, widths: np.ndarray, below: np.ndarray) -> tuple[int, int]:
    """Those of factoring and of one triangular solve. Each column of a front waits for the one before."""
    owned, heights, is_front = copies * widths, widths + below, copies == 1
    products = copies * (heights**3.0 - below**3.0) / 6
    factor = _overhead(below) + owned * (300 * is_front + _ENTRY_COST * heights) + _PRODUCT_COST * products
    solve = 150 + 25 * below + owned * (40 + 70 * is_front + 2.7 * heights)
    return int(factor.sum()), int(solve.sum())


# Operations. Each takes the structure first, and broadcasts along any other axes than those of its attributes.


class Sparse(NamedTuple):
    shape: Shape
    structure: Axis
    entry: Axis
    unknown: Axis


def entry_axis(shape: Shape, name: str) -> Axis:
    return Axis(2**30, f"{name} entry", 0, shape.num_entries)


def unknown_axis(shape: Shape, name: str) -> Axis:
    return Axis(2**30, f"{name} unknown", 0, shape.size)


def cholesky(shape: Shape, name: str, values: Node) -> Node:
    """The factor of the matrix with these values along `entry_axis`. All NaN unless it is positive definite."""
    return _named(SPARSE_CHOLESKY, shape, name, values)


def solve(shape: Shape, name: str, factor: Node, b: Node, transposed: bool = False) -> Node:
    """L⁻¹ b or L⁻ᵀ b, along `unknown_axis`."""
    return _named(SPARSE_SOLVE_TRANSPOSED if transposed else SPARSE_SOLVE, shape, name, factor, b)


def _structure_name(name: str) -> str:
    return f"{name} structure"


def _named(op: Op[Sparse], shape: Shape, name: str, *operands: Node) -> Node:
    along = Axis(2**30, _structure_name(name), 0, shape.structure_size)
    attr = Sparse(shape, along, entry_axis(shape, name), unknown_axis(shape, name))
    for operand, axis in zip(operands, vector_axes(op.name, attr)[1:], strict=False):
        if operand.axes and axis not in operand.axes:
            raise ValueError(f"`{op.name}` needs an operand along `{axis}`, not {operand}")
    return _call(op, attr, SPARSE_STRUCTURE.node(attr, data(_structure_name(name), [along])), *operands)


# For each operation, the fields of `Sparse` along which its operands after the structure lie, and then its result.
SIGNATURES: dict[str, Sequence[str]] = {}


def vector_axes(op: str, attr: Sparse) -> Axes:
    """The axis of each argument, and last that of the result."""
    return attr.structure, *(getattr(attr, kind) for kind in SIGNATURES[op])


def batch_axes(attr: Sparse, args: Sequence[Node]) -> Axes:
    return without(union(*(arg.axes for arg in args)), attr[1:])


def work_size(op: str, shape: Shape) -> int:
    """The doubles that the operation's kernel works in."""
    return shape.vector_size + shape.stack_size * (op in (SPARSE_CHOLESKY.name, SPARSE_CHOLESKY_ADJOINT.name))


def _call(op: Op[Sparse], attr: Sparse, *args: Node) -> Node:
    return op.node(attr, *(expand(arg, [axis]) for arg, axis in zip(args, vector_axes(op.name, attr), strict=False)))


def _routine(name: str, signature: str, cost: Callable[[Shape], int], **fields: Any) -> Op[Sparse]:
    SIGNATURES[name] = signature.split()

    def are_vectors(attr: Sparse, args: Arguments) -> bool:
        pairs = zip(args, vector_axes(name, attr), strict=False)
        return all({*arg.axes} & {*attr[1:]} == {axis} for arg, axis in pairs)

    record: Op[Sparse] = Op(
        name,
        Sparse,
        len(SIGNATURES[name]),
        lambda attr, args, axes: _call(record, attr, *args),
        axes=lambda attr, args: union(batch_axes(attr, args), vector_axes(name, attr)[-1:]),
        crosses=lambda attr: union(attr[1:]),
        requires={
            "its structure is checked": lambda attr, args: args[0].op == "sparse_structure" and args[0].attr == attr,
            "each argument lies along its own axis of the pattern": are_vectors,
        },
        cost=lambda node: count(batch_axes(node.attr, node.args)) * cost(node.attr.shape),
        **fields,
    )
    return record


def _cholesky_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    structure, values = node.args
    yield values, _call(SPARSE_CHOLESKY_ADJOINT, node.attr, structure, node, adjoint)


def _solve_adjoints(node: Node, adjoint: Node, chain: ChainRule) -> Adjoints:
    (structure, factor, b), transposed = node.args, node.op == SPARSE_SOLVE_TRANSPOSED.name
    of_b = _call(SPARSE_SOLVE if transposed else SPARSE_SOLVE_TRANSPOSED, node.attr, structure, factor, adjoint)
    yield b, total(of_b, without(node.axes, b.axes))
    of_factor = _call(SPARSE_OUTER, node.attr, structure, *((node, -of_b) if transposed else (-of_b, node)))
    yield factor, total(of_factor, without(of_factor.axes, factor.axes))


# The structure as the kernels read it. It depends on data alone, so torch computes it at binding, and refuses any but
# the one that `analyse` made. That is why the kernels need check no index.
SPARSE_STRUCTURE: Op[Sparse] = Op(
    "sparse_structure",
    Sparse,
    1,
    lambda attr, args, axes: SPARSE_STRUCTURE.node(attr, *args),
    crosses=lambda attr: (attr.structure,),
    requires={"it is a vector of data": lambda attr, args: args[0].axes == (attr.structure,) and not args[0].free},
)
SPARSE_CHOLESKY = _routine(
    "sparse_cholesky", "entry entry", lambda shape: shape.factor_cost, adjoints=_cholesky_adjoints
)
# The adjoint of the matrix, given its factor and the adjoint of that.
SPARSE_CHOLESKY_ADJOINT = _routine("sparse_cholesky_adjoint", "entry entry entry", lambda shape: 2 * shape.factor_cost)
SPARSE_SOLVE, SPARSE_SOLVE_TRANSPOSED = (
    _routine(name, "entry unknown unknown", lambda shape: shape.solve_cost, linear=((2,),), adjoints=_solve_adjoints)
    for name in ("sparse_solve", "sparse_solve_transposed")
)
# The entries of u vᵀ that lie in the pattern of L.
SPARSE_OUTER = _routine("sparse_outer", "unknown unknown entry", lambda shape: shape.solve_cost)
