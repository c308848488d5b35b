"""Write a structure's affine expressions down as sparse matrices, on one set of data, and multiply them out.

Each entry is a number times a *monomial*, a product of *atoms*. An atom is one element of a node that depends on the
other latents, such as a scale, or is the reciprocal of one. Entries with the same monomial are added here, once, so a
gradient pays for the distinct terms of the precision matrix and not for the rows of the data.

A cumulative sum or a linear recurrence would make a matrix dense. So its states take the place of its innovations
among the unknowns, and the innovations become differences of the states.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quivers import ir
from quivers.ir import Axes, Axis, Node, graph
from quivers.ir.ops import CHOLESKY, CUMSUM, SUM, indices_of, term_axes
from quivers.ir.recurrences import SCAN, carries
from quivers.model.gaussian.structure import Structure

# The column of an expression's offset.
OFFSET = -1
_MOST_ENTRIES, _MOST_PAIRS, _HIGHEST_DEGREE = 5_000_000, 3e8, 8
# A matrix may have more entries than that where the unknowns are so many that their draws will take more memory still.
_ENTRIES_FOR_EACH_UNKNOWN, _SHORT_ROW = 150, 2
# Beyond a few, the terms may outnumber the entries that they come from by this factor.
_FEW_TERMS, _MOST_FILL = 150_000, 2
# A few sums of very many unknowns, such as the mean of a field, are left out: each would fill the whole matrix.
_FEW_ROWS, _LONG_ROW = 16, 128
_THROUGH = ("add", "sub", "neg", "expand", "sum", "gather", "scatter", "where", "mul", "weigh", "div")


class TooDense(Exception):
    """The matrices would take too long to form."""


@dataclass(frozen=True)
class Matrix:
    """Entries at the same place add up. Each has a row of `atoms`, where 0 is the number 1 and `a ^ 1` is 1 / a."""

    height: int
    rows: np.ndarray
    columns: np.ndarray
    values: np.ndarray
    atoms: np.ndarray

    @staticmethod
    def unit(columns: np.ndarray) -> Matrix:
        """One entry of 1 in each row."""
        size = len(columns)
        return Matrix(size, np.arange(size), columns, np.ones(size), np.empty((size, 0), int))

    @staticmethod
    def of_offsets(values: np.ndarray) -> Matrix:
        return replace(Matrix.unit(np.full(len(values), OFFSET)), values=values).entries(values != 0)

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.rows, minlength=self.height)

    def entries(self, chosen: np.ndarray) -> Matrix:
        return Matrix(self.height, self.rows[chosen], self.columns[chosen], self.values[chosen], self.atoms[chosen])

    def scaled(self, factor: float | np.ndarray) -> Matrix:
        return replace(self, values=factor * self.values)

    def inverted(self) -> Matrix:
        """Each entry's reciprocal."""
        return replace(self, values=1.0 / self.values, atoms=np.where(self.atoms, self.atoms ^ 1, 0))

    def take(self, sources: np.ndarray) -> Matrix:
        """These rows, in this order."""
        counts = self.counts
        lengths = counts[sources]
        if lengths.sum() > max(_MOST_ENTRIES, _SHORT_ROW * len(sources)):
            raise TooDense
        rows = np.repeat(np.arange(len(sources)), lengths)
        shifts = (np.cumsum(counts) - counts)[sources] - (np.cumsum(lengths) - lengths)
        chosen = np.argsort(self.rows, kind="stable")[shifts[rows] + np.arange(len(rows))]
        return Matrix(len(sources), rows, self.columns[chosen], self.values[chosen], self.atoms[chosen])

    def times(self, factor: Matrix) -> Matrix:
        """Row by row. The factor has only offsets."""
        picked = factor.take(self.rows)
        return self._multiplied(picked, self.columns[picked.rows])

    def substituted(self, unknowns: Matrix) -> Matrix:
        """With each unknown replaced by its row of `unknowns`."""
        picked = stacked([unknowns, Matrix.unit(np.array([OFFSET]))]).take(self.columns)
        return self._multiplied(picked, picked.columns)

    def _multiplied(self, picked: Matrix, columns: np.ndarray) -> Matrix:
        own = picked.rows
        atoms = monomials(self.atoms[own], picked.atoms)
        if atoms.shape[1] > _HIGHEST_DEGREE:
            raise TooDense
        return Matrix(self.height, self.rows[own], columns, self.values[own] * picked.values, atoms)

    def merged(self) -> Matrix:
        """With like entries added, and without those that cancel."""
        examples, classes = distinct(self.rows, self.columns, *self.atoms.T)
        sums = np.bincount(classes, self.values, len(examples))
        return replace(self.entries(examples), values=sums).entries(sums != 0)


def added(matrices: Sequence[Matrix]) -> Matrix:
    degree = max(each.atoms.shape[1] for each in matrices)
    atoms = np.zeros((sum(len(each.rows) for each in matrices), degree), int)
    start = 0
    for each in matrices:
        atoms[start : start + len(each.rows), degree - each.atoms.shape[1] :] = each.atoms
        start += len(each.rows)
    parts = (np.concatenate([getattr(each, name) for each in matrices]) for name in ("rows", "columns", "values"))
    return Matrix(matrices[0].height, *parts, atoms)  # type: ignore[call-arg]


def stacked(matrices: Sequence[Matrix]) -> Matrix:
    *starts, height = np.cumsum([0, *(each.height for each in matrices)]).tolist()
    pairs = zip(matrices, starts, strict=True)
    return added([replace(each, height=height, rows=each.rows + start) for each, start in pairs])


def monomials(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The products of two lists of them, each with its atoms in order and no more padding than is needed."""
    atoms = np.hstack([a, b])
    if a.shape[1] and b.shape[1]:
        atoms.sort(1)
    return atoms[:, atoms.any(0)]


def distinct(*keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """An example of each combination of the keys, which are at least −1, and the combination that each row has."""
    code, span = np.zeros(len(keys[0]), np.int64), 1
    for key in keys:
        base = int(key.max(initial=0)) + 2
        if span * base >= 2**62:
            code, span = np.unique(code, return_inverse=True)[1], len(code)
        code, span = code * base + (key + 1), span * base
    if span > 4 * len(code):
        bits = len(code).bit_length()
        if span << bits >= 2**63:
            return np.unique(code, return_index=True, return_inverse=True)[1:]
        # Sorting codes that carry their rows is several times faster than finding their order.
        ordered, classes = np.sort(code << bits | np.arange(len(code))), np.empty(len(code), int)
        rows, is_first = ordered & ((1 << bits) - 1), np.diff(ordered >> bits, prepend=-1) != 0
        classes[rows] = np.cumsum(is_first) - 1
        return rows[is_first], classes
    # Rows of data repeat a few combinations, which a table tells apart without sorting.
    firsts = np.full(span, len(code))
    np.minimum.at(firsts, code, np.arange(len(code)))
    is_used = firsts < len(code)
    return firsts[is_used], (np.cumsum(is_used) - 1)[code]


@dataclass(frozen=True)
class States:
    """The unknowns at `columns` are these `elements` of a recurrence."""

    node: Node
    columns: np.ndarray
    elements: np.ndarray


class Reader:
    """Gives the matrix of any of a structure's affine nodes, with a row for each element and a column for each unknown.

    `basis` gives the program's own unknowns, end to end, in terms of those. Its determinant is the product of `pivots`.
    """

    def __init__(self, structure: Structure, evaluate: Callable[[Node], np.ndarray], deadline: float) -> None:
        self._structure, self._evaluate, self._deadline = structure, evaluate, deadline
        self.size = structure.size
        self._most_entries = max(_MOST_ENTRIES, _ENTRIES_FOR_EACH_UNKNOWN * self.size)
        self.basis = Matrix.unit(np.arange(self.size))
        self.pivots = Matrix.unit(np.empty(0, int))
        self.states: list[States] = []
        self.is_exact = True
        # For each node whose elements are atoms, the number of the first. They go up in twos.
        self.atoms: dict[Node, int] = {}
        self._next_atom = 2
        self._data: dict[Node, np.ndarray] = {}
        self._opened = _worth_opening(structure)
        self._recurrences: dict[Node, Matrix] = {}
        self._known = self._leaves()
        for node in graph.walk(structure.roots, structure.varying.__contains__):
            if node in structure.varying and node.op in ("cumsum", "scan"):
                self._take_states(node)

    def read(self, root: Node, axes: Axes) -> Matrix:
        """On these axes, in sorted order."""
        for node in graph.walk([root], lambda node: node in self._opened and node not in self._known):
            if node.free and node not in self._known:
                self._known[node] = self._computed(node) if node in self._opened else self._as_atoms(node)
                if len(self._known[node].rows) > 2 * self._most_entries:
                    raise TooDense
                self.check_time()
        return self._on(root, axes)

    def check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise TooDense

    def _leaves(self) -> dict[Node, Matrix]:
        leaves, start = dict(self._recurrences), 0
        for node in self._structure.unknowns:
            leaves[node] = self.basis.take(start + np.arange(ir.count(node.axes)))
            start += ir.count(node.axes)
        return leaves

    def _on(self, node: Node, axes: Axes) -> Matrix:
        if not node.free:
            return Matrix.of_offsets(self._values(node, axes))
        return self._known[node] if node.axes == axes else self._known[node].take(self._positions(node.axes, axes))

    def _values(self, node: Node, axes: Axes) -> np.ndarray:
        if ir.count(axes) > self._most_entries:
            raise TooDense
        if node not in self._data:
            self._data[node] = np.array(node.attr) if node.op == "const" else self._evaluate(node)
        widened = self._data[node].reshape([axis.size if axis in node.axes else 1 for axis in axes])
        return np.broadcast_to(widened, ir.shape(axes)).ravel()

    def _positions(self, source: Axes, axes: Axes, indices: Mapping[Axis, Node] | None = None) -> np.ndarray:
        """For each element on `axes`, where it lies in an array on `source`."""
        if ir.count(axes) > self._most_entries:
            raise TooDense
        flat = np.zeros(ir.count(axes), int)
        for axis in source:
            index = self._values((indices or {}).get(axis, ir.iota(axis)), axes)
            flat = flat * axis.size + np.nan_to_num(index).clip(0, axis.size - 1).astype(int)
        return flat

    def _as_atoms(self, node: Node) -> Matrix:
        size = ir.count(node.axes)
        if node not in self.atoms:
            self.atoms[node], self._next_atom = self._next_atom, self._next_atom + 2 * size
        atoms = replace(Matrix.unit(np.full(size, OFFSET)), atoms=self.atoms[node] + 2 * np.arange(size)[:, None])
        if node.op != "cholesky":
            return atoms
        row, column = (self._positions((axis,), node.axes) for axis in CHOLESKY.of(node))
        return atoms.entries(row >= column)

    def _factor(self, node: Node, axes: Axes) -> Matrix:
        """With at most one entry in each row."""
        if node.free and self._known[node].counts.max(initial=0) > 1:
            return self._as_atoms(node).take(self._positions(node.axes, axes))
        return self._on(node, axes)

    def _computed(self, node: Node) -> Matrix:
        axes, first, last = node.axes, node.args[0], node.args[-1]
        match node.op:
            case "add" | "sub":
                return added([self._on(first, axes), self._on(last, axes).scaled(1.0 if node.op == "add" else -1.0)])
            case "neg" | "expand":
                return self._on(first, axes).scaled(-1.0 if node.op == "neg" else 1.0)
            case "mul" | "weigh":
                x, factor = (first, last) if first in self._structure.varying or not last.free else (last, first)
                return self._on(x, axes).times(self._factor(factor, axes))
            case "div":
                return self._on(first, axes).times(self._factor(last, axes).inverted())
            case "where":
                holds, yes, no = self._values(first, axes) != 0, self._on(node.args[1], axes), self._on(last, axes)
                return added([yes.entries(holds[yes.rows]), no.entries(~holds[no.rows])])
            case "gather":
                return self._on(first, first.axes).take(self._positions(first.axes, axes, indices_of(node)))
            case "sum":
                return self._summed(self._on(first, first.axes), self._positions(axes, first.axes), axes)
        terms = term_axes(node)
        return self._summed(self._on(first, terms), self._positions(axes, terms, indices_of(node)), axes)

    def _summed(self, terms: Matrix, places: np.ndarray, axes: Axes) -> Matrix:
        sums = replace(terms, height=ir.count(axes), rows=places[terms.rows])
        if sums.counts.max(initial=0) <= _LONG_ROW:
            return sums
        sums = sums.merged()
        is_long = sums.entries(distinct(sums.rows, sums.columns)[0]).counts > _LONG_ROW
        if not 0 < is_long.sum() <= _FEW_ROWS:
            return sums
        self.is_exact = False
        return sums.entries(~is_long[sums.rows])

    def _increments(self, node: Node) -> Matrix:
        """Each state in terms of the unknowns and of earlier states, whose columns follow those of the unknowns."""
        axes = node.axes
        states = Matrix.unit(self.size + np.arange(ir.count(axes)))

        def earlier(axis: Axis, index: Node, on: Axes) -> Matrix:
            found, rows = states.take(self._positions(axes, on, {axis: index})), self._values(index, on)
            return found.entries((rows >= 0) & (rows < axis.size))

        if node.op == "cumsum":
            axis, reverse = CUMSUM.of(node)
            return added([self.read(node.args[0], axes), earlier(axis, ir.iota(axis) + (1 if reverse else -1), axes)])
        name, axis, _ = SCAN.of(node)
        self._known |= {read: earlier(axis, read.args[0], read.axes) for read in carries(node.args[0], name)}
        return self.read(node.args[0], axes)

    def _take_states(self, node: Node) -> None:
        """A state replaces an unknown that nothing else in the recurrence reads. Other states are spelt out."""
        size, increments = self.size, self._increments(node).merged()
        uses = np.bincount(increments.columns + 1, minlength=size + 1)[increments.columns + 1]
        eligible = np.flatnonzero((uses == 1) & (increments.columns != OFFSET) & (increments.columns < size))
        chosen = eligible[np.unique(increments.rows[eligible], return_index=True)[1]]
        pivots = increments.entries(chosen)
        is_kept = np.zeros(increments.height, bool)
        is_kept[pivots.rows] = True

        own = Matrix.unit(np.arange(size))
        states = added([increments.entries(~is_kept[increments.rows]), _plain(pivots, pivots.columns)])
        while (states.columns >= size).any():
            states = states.substituted(stacked([own, states])).merged()
        rest = increments.entries(np.setdiff1d(np.arange(len(increments.rows)), chosen))
        rest = rest.entries(is_kept[rest.rows]).substituted(stacked([own, states]))
        reciprocals = replace(pivots.inverted(), columns=np.full(len(chosen), OFFSET))
        innovations = added([_plain(pivots, pivots.columns), rest.scaled(-1.0)]).times(reciprocals)
        place = np.zeros(increments.height, int)
        place[pivots.rows] = pivots.columns
        moved = replace(innovations, height=size, rows=place[innovations.rows])
        change = added([own.entries(~np.isin(own.rows, pivots.columns)), moved])

        self.basis = self.basis.substituted(change).merged()
        self.pivots = stacked([self.pivots, reciprocals])
        self.states.append(States(node, pivots.columns, pivots.rows))
        self._recurrences = {other: each.substituted(change).merged() for other, each in self._recurrences.items()}
        self._recurrences[node] = states
        self._known = self._leaves()


def _plain(entries: Matrix, columns: np.ndarray) -> Matrix:
    """A 1 in each of the same rows."""
    return replace(Matrix.unit(columns), height=entries.height, rows=entries.rows)


def _worth_opening(structure: Structure) -> set[Node]:
    """The affine nodes, and those of the other latents that have more elements than there are monomials within them."""
    opened: set[Node] = set()
    widths: dict[Node, int] = {}
    for node in graph.walk(structure.roots, lambda node: node.free):
        if node in structure.varying:
            opened.update([node] if node.op in _THROUGH else [])
            continue
        widths[node] = ir.count(node.axes) if node.free else 1
        if not node.free or node.op not in _THROUGH:
            continue
        selectors = node.args[1:] if node.op in ("gather", "scatter") else node.args[:1] if node.op == "where" else ()
        parts = [widths[arg] for arg in node.args if arg not in selectors or arg.free]
        width = math.prod(parts) if node.op in ("mul", "weigh", "div") else sum(parts)
        is_long_sum = node.op == "sum" and ir.count(SUM.of(node)) > _LONG_ROW
        if width < widths[node] and not is_long_sum and not any(each.free for each in selectors):
            opened.add(node)
            widths[node] = width
    return opened


@dataclass(frozen=True)
class Observations:
    """Each element x of the predictors, and then of the unknowns, adds x (pull − precision x / 2) to the density."""

    precision: np.ndarray
    pull: np.ndarray
    # The share of them that lie far from where they were measured.
    far_share: float


class Quadratic:
    """The products and the pseudo-observations multiplied out, as terms `value × monomial × u[first] × u[second]`.

    `first` is at least `second`, which is `OFFSET` in a linear term. Pseudo-observations change only the values.
    """

    def __init__(self, structure: Structure, reader: Reader, most_terms: float) -> None:
        from scipy import sparse  # It is slow to import, and many programs do not need it.

        self.size, self.is_exact = structure.size, not (structure.inexact or structure.bounded)
        lefts = [reader.read(each.left, ir.union(each.axes)) for each in structure.products]
        rights = [reader.read(each.right, ir.union(each.axes)) for each in structure.products]
        self._exact_rows = sum(each.height for each in lefts)
        predictors = [_finite_rows(reader.read(node, node.axes)) for node in structure.predictors.values()]
        self.is_exact &= reader.is_exact
        if not self.is_exact:
            observed = stacked([*predictors, reader.basis])
            lefts += [observed, observed]
            rights += [observed, Matrix.unit(np.full(observed.height, OFFSET))]

        # A feature is an unknown, or 1, times a monomial. Each side is then a matrix of numbers.
        both = stacked([*lefts, *rights])
        reader.check_time()
        examples, features = distinct(both.columns, *both.atoms.T)
        columns, atoms, height = both.columns[examples], both.atoms[examples], both.height // 2
        matrix = sparse.csr_array((both.values, (both.rows, features)), (both.height, len(examples)))
        matrix.eliminate_zeros()
        reader.check_time()
        self._left, self._right = matrix[:height], matrix[height:]
        lengths = np.repeat(np.diff(self._right.indptr), np.diff(self._left.indptr))
        pairs = np.bincount(self._left.indices, lengths, len(examples))  # For each feature.
        most_terms = min(most_terms, max(_FEW_TERMS, _MOST_FILL * len(both.rows)))
        if pairs.sum() > _MOST_PAIRS or np.minimum(pairs, len(examples)).sum() > 2 * most_terms:
            raise TooDense

        reader.check_time()
        pattern = (abs(self._left).T @ abs(self._right)).tocoo()
        is_term = (columns[pattern.row] != OFFSET) | (columns[pattern.col] != OFFSET)
        self._pairs = a, b = pattern.row[is_term], pattern.col[is_term]
        first, second = np.maximum(columns[a], columns[b]), np.minimum(columns[a], columns[b])
        products = monomials(atoms[a], atoms[b])
        examples, self._terms = distinct(first, second, *products.T)
        self.first, self.second, self.atoms = first[examples], second[examples], products[examples]
        self._latest: tuple[Observations | None, np.ndarray] | None = None

    def values(self, observations: Observations | None) -> np.ndarray:
        """They are kept until it is asked about other observations."""
        if self._latest is None or self._latest[0] is not observations:
            self._latest = observations, self._values(observations)
        return self._latest[1]

    def _values(self, observations: Observations | None) -> np.ndarray:
        right = self._right
        if observations is not None:
            weights = np.concatenate([np.ones(self._exact_rows), -0.5 * observations.precision, observations.pull])
            right = right.copy()
            right.data *= np.repeat(weights, np.diff(right.indptr))
        product = (self._left.T @ right).tocsr()
        product.sort_indices()
        return np.bincount(self._terms, product[self._pairs], len(self.first))


def _finite_rows(matrix: Matrix) -> Matrix:
    """A row that holds missing data, or that is masked by an infinity, observes nothing."""
    is_spoilt = np.bincount(matrix.rows, ~np.isfinite(matrix.values), matrix.height) > 0
    return matrix.entries(~is_spoilt[matrix.rows])
