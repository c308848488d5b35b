"""Whiten Gaussian unknowns, or integrate them out, by dense algebra.

Where a large Cholesky factor of the other latents multiplies the unknowns, as in a Gaussian process, no term of Q can
be computed beforehand. So the design matrices are nodes, which come of putting a basis in place of the unknowns.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quivers import ir
from quivers.distributions.supports import diagonal, transposed
from quivers.ir import Axis, Node, graph
from quivers.ir.forms import affine
from quivers.ir.functions import at_peak, equal, log, weigh
from quivers.ir.nodes import flops
from quivers.ir.ops import CHOLESKY
from quivers.model.gaussian.matrices import Observations, TooDense
from quivers.model.gaussian.structure import Structure, structure
from quivers.model.gaussian.whiten import Form, end_to_end, flat_index, whitened_target
from quivers.model.target import Target

_LARGE_FACTOR = 20
_PRECISION, _PULL = "dense precision", "dense pull"


def is_dense(found: Structure) -> bool:
    """Whether a large factor that varies spans most of the unknowns, and no recurrence lies in the way."""
    nodes = graph.walk(found.roots, lambda node: node.free)
    rows = max((CHOLESKY.of(node).row.size for node in nodes if node.op == "cholesky" and node.free), default=0)
    return rows >= max(_LARGE_FACTOR, found.size / 3) and not any(node.op == "scan" for node in found.varying)


@dataclass(frozen=True)
class WhitenDensely:
    """The pass. Unless it `is_exact`, it reads pseudo-observations as data."""

    sites: tuple[str, ...]
    is_exact: bool
    is_integrated: bool

    def __call__(self, target: Target) -> Target:
        found = structure(target, self.sites)
        row, column = matrix = _matrix_axes(found)
        precision, b = _normal_equations(found, self.is_exact)
        factor = ir.cholesky(precision, row, column)
        shift = ir.solve_lower(factor, row, column, b, row)

        def maps(z: Node, own: Mapping[Node, Node]) -> tuple[Node, Node, Node]:
            known = end_to_end([ir.expand(x, u.axes) for u, x in own.items()], row)
            whitened = ir.rename(ir.total(factor * known, [row]), {column: row}) - shift
            unknowns = ir.solve_lower(factor, row, column, z + shift, row, transposed=True)
            unknowns = at_peak(unknowns) if self.is_integrated else unknowns
            return unknowns, -ir.total(log(diagonal(factor, matrix)), [row]), whitened

        return whitened_target(found, row, self.is_integrated, maps)


def _matrix_axes(found: Structure) -> tuple[Axis, Axis]:
    row = Axis(2**30, "dense unknown", 0, found.size)
    return row, row.primed()


def _normal_equations(found: Structure, is_exact: bool) -> tuple[Node, Node]:
    """Q and b."""
    row, column = matrix = _matrix_axes(found)
    starts = np.cumsum([0, *(ir.count(u.axes) for u in found.unknowns)]).tolist()

    def designs(node: Node) -> tuple[Node, Node, Node]:
        """Its derivatives along either axis, and its offset."""
        form = affine(node, [u.attr for u in found.unknowns])
        assert form is not None
        bases = (
            {
                u: equal(ir.iota(axis), start + flat_index(u.axes))
                for u, start in zip(found.unknowns, starts[:-1], strict=True)
            }
            for axis in matrix
        )
        by_row, by_column = (graph.substitute([form.linear], basis)[0] for basis in bases)
        return by_row, by_column, form.offset

    halves = b = ir.const(0.0)
    for each in found.products:
        (left, _, left_offset), (right, by_column, right_offset) = designs(each.left), designs(each.right)
        halves -= ir.total(left * by_column, each.axes)
        b += ir.total(weigh(left, right_offset) + weigh(left_offset, right), each.axes)
    observed = [] if is_exact else [*found.predictors.values(), *found.unknowns]
    along, start = Axis(row.order, "dense observation", 0, sum(ir.count(node.axes) for node in observed)), 0
    for node in observed:
        at, start = {along: start + flat_index(node.axes)}, start + ir.count(node.axes)
        precision, pull = (ir.gather(ir.data(name, [along]), at) for name in (_PRECISION, _PULL))
        by_row, by_column, offset = designs(node)
        halves += ir.total((0.5 * precision * by_row) * by_column, node.axes)
        b += ir.total(by_row * (pull - weigh(precision, offset)), node.axes)
    halves = ir.expand(halves, [row, column])
    return halves + transposed(halves, matrix), b


class DenseSystem:
    """Makes the pass and its data, as a `System` does. It raises `TooDense` if Q would cost more than `most_work`."""

    has_left_out = False

    def __init__(self, found: Structure, most_work: float) -> None:
        self.structure, self.size, self.is_exact = found, found.size, not (found.inexact or found.bounded)
        nodes = graph.walk(_normal_equations(found, self.is_exact), lambda node: node.free)
        if 3 * sum(flops(node) for node in nodes if node.free) > most_work:
            raise TooDense

    def whitening(self, form: Form, observations: Observations | None) -> tuple[WhitenDensely, dict[str, np.ndarray]]:
        step = WhitenDensely(tuple(site.name for site in self.structure.sites), self.is_exact, form == "integrated")
        return step, {} if observations is None else {_PRECISION: observations.precision, _PULL: observations.pull}
