"""The pass that whitens Gaussian unknowns, or integrates them out, and the data that it reads.

Given the other latents θ, the unknowns u are about normal, with precision Q(θ) = L Lᵀ and mean m = Q⁻¹ b(θ). The new
coordinate is z, with u = m + L⁻ᵀ z (Kleppe 2019). Any Q and b give a valid change of variables. It has three forms:

- *factored*: as above, with a sparse factorisation in each gradient.
- *integrated*: where Q and b are exact, z is standard normal and independent of θ. So the density at z = 0 is the
  marginal of θ, up to a known constant, and z is drawn afterwards. That is the density's peak in u, so its
  gradient in θ needs none of m.
- *fixed*: L is that of a typical θ (Monnahan et al. 2026). Only the diagonal of Q follows θ, and m is one Newton step
  from the typical u. A gradient then costs triangular solves, and no factorisation.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np

from quivers import ir
from quivers.distributions.special import LOG_ROOT_TWO_PI
from quivers.distributions.supports import Interval
from quivers.ir import Array, Axes, Axis, Node, graph, sparse
from quivers.ir.functions import at_peak, exp, log, minimum, sqrt, where
from quivers.model.gaussian.matrices import OFFSET, Matrix, Observations, Quadratic, Reader, TooDense, distinct
from quivers.model.gaussian.structure import Structure, bounds_of, structure
from quivers.model.target import ChangeOfVariables, Target
from quivers.util import cached_property

Form: TypeAlias = Literal["integrated", "factored", "fixed"]
# Each has columns of one length.
Tables: TypeAlias = dict[str, dict[str, np.ndarray]]
# Given z and a value for each unknown: the unknowns at z, end to end; the log Jacobian; and the z of those values.
Maps: TypeAlias = Callable[[Node, Mapping[Node, Node]], tuple[Node, Node, Node]]

_NAME = "gaussian"
# What a gradient pays for each term of a sum whose terms lie anywhere, in the units of `Op.cost`.
_TERM_COST = 30
# So a few monomials of a polynomial get a whole vector each, if that has at most so many places for each term.
_FEW_MONOMIALS, _MOST_FILL = 12, 8


@dataclass(frozen=True)
class Whiten:
    """The pass. It holds only sizes, so other pseudo-observations, and most other data, share its compiled code.

    Nodes are named by their places in a walk of the structure. Each of the `atoms` says if it is the reciprocal.
    """

    sites: tuple[str, ...]
    form: Form
    shape: sparse.Shape
    atoms: tuple[tuple[int, bool], ...]
    recurrences: tuple[int, ...]
    degree: int
    # Of each table.
    lengths: tuple[tuple[str, int], ...]
    # For each polynomial, the monomials that have whole vectors. Any others are in its table.
    whole: tuple[tuple[str, tuple[int, ...]], ...]

    def __call__(self, target: Target) -> Target:
        return _Whitening(self, structure(target, self.sites)).target()


def _nodes(found: Structure) -> list[Node]:
    return graph.walk(found.roots, lambda node: node.free)


def flat_index(axes: Axes) -> Node:
    """Each element's place in row-major order."""
    return functools.reduce(lambda flat, axis: flat * axis.size + ir.iota(axis), axes, ir.const(0.0))


def end_to_end(parts: Sequence[Node], axis: Axis) -> Node:
    """The elements of the parts, end to end."""
    joined, start = ir.const(0.0), 0
    for part in parts:
        joined += ir.scatter(part, {axis: start + flat_index(part.axes)}, part.axes)
        start += ir.count(part.axes)
    return joined


class _Whitening:
    """Builds the nodes. `System.constants` fills the tables that they read."""

    def __init__(self, step: Whiten, found: Structure) -> None:
        self.step, self.structure, self.nodes = step, found, _nodes(found)
        self.entry, self.unknown = sparse.entry_axis(step.shape, _NAME), sparse.unknown_axis(step.shape, _NAME)
        self.axes = {table: Axis(self.entry.order, f"{_NAME} {table}", 0, length) for table, length in step.lengths}
        parts = [1.0 / self.nodes[place] if is_reciprocal else self.nodes[place] for place, is_reciprocal in step.atoms]
        along = Axis(self.entry.order, f"{_NAME} atom", 0, 1 + sum(ir.count(part.axes) for part in parts))
        atoms = end_to_end([ir.const(1.0), *parts], along)
        factors = (ir.gather(atoms, {along: self.column("monomials", str(k))}) for k in range(step.degree))
        self.monomials = functools.reduce(operator.mul, factors, ir.const(1.0))

    def column(self, table: str, name: str) -> Node:
        return ir.data(f"{_NAME} {table} {name}", [self.axes[table]])

    def vector(self, name: str, axis: Axis) -> Node:
        return ir.data(f"{_NAME} {name}", [axis])

    def terms(self, table: str) -> Node:
        if not self.step.degree:
            return self.column(table, "value")
        monomials = ir.gather(self.monomials, {self.axes["monomials"]: self.column(table, "monomial")})
        return self.column(table, "value") * monomials

    def added(self, table: str, terms: Node, axis: Axis) -> Node:
        if not self.axes[table].size:
            return ir.const(0.0)
        return ir.scatter(terms, {axis: self.column(table, "place")}, [self.axes[table]])

    def polynomial(self, table: str, axis: Axis) -> Node:
        along = self.axes["monomials"]
        parts = [
            self.vector(f"{table} {k}", axis) * (ir.gather(self.monomials, {along: float(k)}) if k else 1.0)
            for k in dict(self.step.whole)[table]
        ]
        parts += [self.added(table, self.terms(table), axis)] if table in self.axes else []
        return sum(parts[1:], parts[0])

    def solve(self, factor: Node, b: Node, transposed: bool = False) -> Node:
        return sparse.solve(self.step.shape, _NAME, factor, b, transposed)

    def times(self, matrix: Node, x: Node) -> Node:
        entries = ir.gather(matrix, {self.entry: self.column("entries", "slot")})
        return self.added("entries", entries * self.at(x, self.column("entries", "source")), self.unknown)

    def at(self, x: Node, index: Node) -> Node:
        return ir.gather(x, {self.unknown: index})

    def maps(self, z: Node, known: Node) -> tuple[Node, Node, Node]:
        """The unknowns at z, the log Jacobian, and the z of `known` unknowns."""
        is_fixed, b = self.step.form == "fixed", self.polynomial("linear", self.unknown)
        precision = self.vector("typical precision", self.entry) if is_fixed else self.polynomial("matrix", self.entry)
        factor, diagonal = sparse.cholesky(self.step.shape, _NAME, precision), self.vector("diagonal", self.unknown)
        logs = -log(ir.gather(factor, {self.entry: diagonal}))
        centre, scale = ir.const(0.0), ir.const(1.0)
        if is_fixed:
            centre = self.vector("typical unknowns", self.unknown)
            scale = sqrt(ir.gather(precision, {self.entry: diagonal}) / self.polynomial("matrix", self.unknown))
        unknowns = centre + scale * self.solve(factor, z + self.solve(factor, scale * b), transposed=True)
        whitened = self.solve(factor, self.times(precision, (known - centre) / scale) - scale * b)
        return unknowns, ir.total(logs + log(scale), [self.unknown]), whitened

    def with_states(self, own: Mapping[Node, Node]) -> Node:
        """The unknowns, given the program's own."""
        unknowns = end_to_end([ir.expand(x, u.axes) for u, x in own.items()], self.unknown)
        recurrences = graph.substitute([self.nodes[place] for place in self.step.recurrences], own)
        for number, node in enumerate(recurrences):
            along, element = self.unknown.fresh(ir.count(node.axes)), self.vector(f"states {number}", self.unknown)
            states = ir.gather(end_to_end([node], along), {along: ir.apply("maximum", element, 0.0)})
            unknowns = where(element < 0.0, unknowns, states)
        return unknowns

    def with_innovations(self, unknowns: Node) -> tuple[Node, Node]:
        """The program's own unknowns, and the log Jacobian."""
        if not self.step.recurrences:
            return unknowns, ir.const(0.0)
        terms = self.terms("basis") * self.at(unknowns, self.column("basis", "source"))
        own = self.added("basis", terms, self.unknown) + self.polynomial("offsets", self.unknown)
        pivots = self.axes["pivots"]
        return own, ir.total(log(abs(self.terms("pivots"))), [pivots]) if pivots.size else ir.const(0.0)

    def target(self) -> Target:
        is_integrated = self.step.form == "integrated"

        def maps(z: Node, own: Mapping[Node, Node]) -> tuple[Node, Node, Node]:
            unknowns, log_jacobian, whitened = self.maps(z, self.with_states(own))
            innovations, more = self.with_innovations(at_peak(unknowns) if is_integrated else unknowns)
            return innovations, log_jacobian + more, whitened

        return whitened_target(self.structure, self.unknown, is_integrated, maps)


def whitened_target(found: Structure, unknown: Axis, is_integrated: bool, maps: Maps) -> Target:
    """In the coordinate z, along the axis `unknown`, or else without it."""
    pairs = dict(zip(found.sites, found.unknowns, strict=True))
    bounds = {u: _Softened(each, margin(u)) for site, u in pairs.items() if (each := bounds_of(found.target, site))}
    known = {u: bounds[u].backward(found.bounded[u]) if u in bounds else u for u in found.unknowns}
    z = Array(ir.variable("whitened unknowns", [unknown]), (unknown,))
    own, log_jacobian, whitened = maps(z.node, known)
    log_jacobian += is_integrated * found.size * LOG_ROOT_TWO_PI

    # The largest site holds all of z, and the others have no coordinates.
    holder, nothing = max(pairs, key=lambda site: ir.count(pairs[site].axes)), unknown.fresh(0)
    changes, start = [], 0
    for site, u in pairs.items():
        value, logs = (
            ir.gather(own, {unknown: start + flat_index(u.axes)}),
            log_jacobian if site is holder else ir.const(0.0),
        )
        start += ir.count(u.axes)
        if u in bounds:
            value, more = bounds[u].forward(value)
            logs += ir.total(more, u.axes)
        coordinate, back = Array(ir.variable(f"whitened {site.name}", [nothing]), (nothing,)), ir.const(0.0)
        if site is holder and not is_integrated:
            coordinate, back = z, whitened
        changes.append(ChangeOfVariables(site, coordinate, value, Array(logs, ()), back))
    changed = found.target.changed(changes)
    to_previous = tuple(
        replace(x, node=bounds[old.node].interval.unconstrain(x.node)) if old.node in bounds else x
        for old, x in zip(found.target.coordinates, changed.to_previous, strict=True)
    )
    changed = replace(changed, to_previous=to_previous)
    if not is_integrated:
        return changed
    return replace(changed.substituted({z.node: ir.const(0.0)}), values=changed.values, noise=(z,))


def margin(unknown: Node) -> Node:
    """The data that say how near to its bounds an unknown starts to slow down."""
    return ir.data(f"{_NAME} margin of {unknown.attr}", unknown.axes)


@dataclass(frozen=True)
class _Softened:
    """A map from the real line onto an interval, which is the identity but within a margin of each end.

    There it nears the end exponentially. So a bound that seldom binds costs nothing, and one that does is still exact.
    """

    interval: Interval
    margin: Node

    @property
    def _ends(self) -> list[tuple[Node, float]]:
        ends = (self.interval.low, 1.0), (self.interval.high, -1.0)
        return [(end, side) for end, side in ends if not end.is_const(-side * math.inf)]

    def forward(self, free: Node) -> tuple[Node, Node]:
        """The value and the log Jacobian."""
        value, logs = free, ir.const(0.0)
        for end, side in self._ends:
            depth = minimum(side * (free - end) / self.margin - 1.0, 0.0)
            value, logs = where(depth < 0.0, end + side * self.margin * exp(depth), value), logs + depth
        return value, logs

    def backward(self, value: Node) -> Node:
        free = value
        for end, side in self._ends:
            share = side * (value - end) / self.margin
            free = where(share < 1.0, end + side * self.margin * (1.0 + log(share)), free)
        return free


@dataclass(frozen=True)
class Typical:
    """The value of each monomial and each unknown at some central point."""

    monomials: np.ndarray
    unknowns: np.ndarray
    # The greatest standard deviation of a monomial's logarithm.
    spread: float


class System:
    """The sparse Q and b of a structure on one set of data. It makes the pass in each form, and the data for it.

    It raises `TooDense` if no form could cost less than `most_work` for each gradient, or once the `deadline` passes.
    """

    def __init__(
        self, found: Structure, evaluate: Callable[[Node], np.ndarray], most_work: float, deadline: float = math.inf
    ) -> None:
        self.structure, self.size = found, found.size
        self._reader = reader = Reader(found, evaluate, deadline)
        self.quadratic = terms = Quadratic(found, reader, most_work / _TERM_COST)
        self.is_exact, self.has_left_out = terms.is_exact, not reader.is_exact
        self._is_linear, self._is_diagonal = terms.second == OFFSET, terms.second == terms.first
        rows, columns = terms.first[~self._is_linear], terms.second[~self._is_linear]
        pattern = sparse.analyse(rows, columns, self.size, 20 * most_work, deadline)
        if pattern is None:
            raise TooDense
        self.pattern, self._slots = pattern, pattern.slots(rows, columns)
        self._number_monomials([terms.atoms, reader.basis.atoms, reader.pivots.atoms])

    def _number_monomials(self, lists: Sequence[np.ndarray]) -> None:
        """The first is 1. Their atoms are numbered again, by their places among the nodes that are used."""
        degree = max(atoms.shape[1] for atoms in lists)
        padded = [np.pad(atoms, [(0, 0), (degree - atoms.shape[1], 0)]) for atoms in lists]
        atoms = np.vstack([np.zeros((1, degree), int), *padded])
        examples, numbers = distinct(np.zeros(len(atoms), int), *atoms.T)
        self._of_terms, self._of_basis, self._of_pivots = np.split(numbers[1:], np.cumsum([len(x) for x in lists[:2]]))
        atoms = atoms[examples]
        self._monomials = np.zeros_like(atoms)
        self.atoms: list[tuple[Node, bool]] = []
        start = 1
        for node, first in self._reader.atoms.items():
            element, parity = np.divmod(atoms - first, 2)
            for is_reciprocal in (False, True):
                if (is_own := (element >= 0) & (element < ir.count(node.axes)) & (parity == is_reciprocal)).any():
                    self.atoms.append((node, is_reciprocal))
                    self._monomials[is_own] = start + element[is_own]
                    start += ir.count(node.axes)

    def cost(self, form: Form) -> float:
        """Roughly what it adds to a gradient."""
        varies, pattern = self._of_terms > 0, self.pattern
        work = self._monomials.size + self.size * 4 + bool(self._reader.states) * len(self._of_basis)
        if form == "fixed":
            ends = np.concatenate([self.quadratic.first[varies], self.quadratic.second[varies]])
            work += len(distinct(ends, np.tile(self._of_terms[varies], 2))[0])
            return _TERM_COST * work + 4 * pattern.solve_cost
        factoring = 3 * pattern.factor_cost + 6 * pattern.solve_cost + 6 * pattern.num_entries
        return _TERM_COST * (work + varies.sum()) + factoring

    def typical(self, atoms: Sequence[np.ndarray], own: np.ndarray, states: Sequence[np.ndarray]) -> Typical:
        """From draws, in rows, of the nodes of `atoms`, of the program's own unknowns and of the `recurrences`."""
        with np.errstate(all="ignore"):
            parts = [1 / x if is_reciprocal else x for x, (_, is_reciprocal) in zip(atoms, self.atoms, strict=True)]
            # One θ must give them all, or Q may not be positive definite.
            values = np.hstack([np.ones((len(own), 1)), *parts])
            logs = np.nan_to_num(np.log(abs(values)), posinf=0, neginf=0)
        central = np.square(logs - logs.mean(0)).sum(1).argmin()
        unknowns = own.mean(0)
        for each, values_of_states in zip(self._reader.states, states, strict=True):
            unknowns[each.columns] = values_of_states.mean(0)[each.elements]
        return Typical(values[central][self._monomials].prod(1), unknowns, logs[:, self._monomials].sum(2).std(0).max())

    @property
    def recurrences(self) -> list[Node]:
        return [each.node for each in self._reader.states]

    def precision(self, values: np.ndarray, typical: Typical) -> Any:
        """Q, as a SciPy array, given the `values` of the quadratic's terms."""
        from scipy.sparse import csr_array  # It is slow to import, and many programs do not need it.

        terms, is_entry = self.quadratic, ~self._is_linear
        entries = -(values * typical.monomials[self._of_terms])[is_entry]
        lower = csr_array((entries, (terms.first[is_entry], terms.second[is_entry])), (self.size, self.size))
        return lower + lower.T

    def whitening(
        self, form: Form, observations: Observations | None = None, typical: Typical | None = None
    ) -> tuple[Whiten, dict[str, np.ndarray]]:
        """The pass and the data that it reads, but for the `margin`s. The fixed form needs what is `typical`."""
        terms, is_linear, is_entry = self.quadratic, self._is_linear, ~self._is_linear
        values = terms.values(observations)
        entries, monomials = -((1.0 + self._is_diagonal) * values)[is_entry], self._of_terms[is_entry]
        rows, columns = terms.first[is_entry], terms.second[is_entry]
        tables: Tables = {"monomials": {str(k): atoms for k, atoms in enumerate(self._monomials.T)}}
        vectors = {"diagonal": self.pattern.diagonal}
        whole: dict[str, tuple[int, ...]] = {}

        def polynomial(name: str, size: int, places: np.ndarray, monomials: np.ndarray, values: np.ndarray) -> None:
            # In this order, the gradient adds up a run of one monomial's terms at once.
            examples, classes = distinct(monomials, places)
            places, monomials, sums = places[examples], monomials[examples], np.bincount(classes, values, len(examples))
            whole[name] = _worth_vectors(np.bincount(monomials, minlength=1), size)
            for k in whole[name]:
                vectors[f"{name} {k}"] = np.bincount(places[monomials == k], sums[monomials == k], size)
            if (is_left := ~np.isin(monomials, whole[name])).any():
                tables[name] = {"place": places[is_left], "monomial": monomials[is_left], "value": sums[is_left]}

        linear = terms.first[is_linear], self._of_terms[is_linear], values[is_linear]
        if form == "fixed":
            assert typical is not None
            is_diagonal, at = rows == columns, typical.unknowns
            polynomial("matrix", self.size, rows[is_diagonal], monomials[is_diagonal], entries[is_diagonal])
            # In place of b, the gradient at the typical unknowns.
            pulls = ((i, monomials, values[is_entry] * at[j]) for i, j in ((rows, columns), (columns, rows)))
            polynomial("linear", self.size, *map(np.concatenate, zip(linear, *pulls, strict=True)))
            precision = np.bincount(self._slots, entries * typical.monomials[monomials], self.pattern.num_entries)
            vectors |= {"typical precision": precision, "typical unknowns": at}
        else:
            polynomial("matrix", self.pattern.num_entries, self._slots, monomials, entries)
            polynomial("linear", self.size, *linear)
        tables["entries"] = self._entries

        if self._reader.states:
            basis, is_offset = self._reader.basis, self._reader.basis.columns == OFFSET
            polynomial("offsets", self.size, basis.rows[is_offset], self._of_basis[is_offset], basis.values[is_offset])
            tables["basis"] = _table(basis.entries(~is_offset), self._of_basis[~is_offset])
            tables["pivots"] = _table(self._reader.pivots, self._of_pivots)
        for number, each in enumerate(self._reader.states):
            vectors[f"states {number}"] = np.full(self.size, -1)
            vectors[f"states {number}"][each.columns] = each.elements
        vectors |= {f"{table} {name}": x for table, columns in tables.items() for name, x in columns.items()}
        constants = {f"{_NAME} {name}": x for name, x in vectors.items()} | self.pattern.constants(_NAME)
        return self._pass(form, tables, whole), constants

    @cached_property
    def _entries(self) -> dict[str, np.ndarray]:
        """The table of both triangles of Q."""
        rows, columns = self.quadratic.first[~self._is_linear], self.quadratic.second[~self._is_linear]
        ends = np.concatenate([rows, columns]), np.concatenate([columns, rows]), np.tile(self._slots, 2)
        examples = distinct(*ends[:2])[0]
        return {name: x[examples] for name, x in zip(("place", "source", "slot"), ends, strict=True)}

    def _pass(self, form: Form, tables: Tables, whole: Mapping[str, tuple[int, ...]]) -> Whiten:
        places = {node: place for place, node in enumerate(_nodes(self.structure))}
        return Whiten(
            tuple(site.name for site in self.structure.sites),
            form,
            self.pattern.shape,
            tuple((places[node], is_reciprocal) for node, is_reciprocal in self.atoms),
            tuple(places[node] for node in self.recurrences),
            self._monomials.shape[1],
            tuple((table, len(next(iter(columns.values()), ()))) for table, columns in tables.items()),
            tuple(whole.items()),
        )


def _worth_vectors(counts: np.ndarray, size: int) -> tuple[int, ...]:
    """Given the terms of each monomial: all, if that pays on the whole, and else those that pay by themselves."""
    [used] = counts[1:].nonzero()
    if len(used) <= _FEW_MONOMIALS and size * len(used) <= _MOST_FILL * counts[1:].sum():
        return (0, *(1 + used).tolist())
    commonest = np.argsort(-counts, kind="stable")[:_FEW_MONOMIALS]
    return tuple(sorted(commonest[size <= _MOST_FILL * counts[commonest]].tolist()))


def _table(matrix: Matrix, monomials: np.ndarray) -> dict[str, np.ndarray]:
    return {"place": matrix.rows, "source": matrix.columns, "monomial": monomials, "value": matrix.values}
