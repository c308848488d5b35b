"""The part of a segment program that is not conjugate: its densities over one row, and the recursion that holds clouds.

A cloud is one long statistic, which the IR only copies. `compiled/clouds.py` updates it after the conjugate step.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from quivers import ir
from quivers.backends.compilation import routine_address
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.native.function import aligned_zeros
from quivers.backends.torch import Evaluator
from quivers.changepoint.compiled import clouds
from quivers.changepoint.compiled.run_lengths import BLOCK
from quivers.changepoint.recognition import Group
from quivers.changepoint.segments import AGE, BoundStep, Recursion
from quivers.errors import CheckError
from quivers.ir import Array, Axis, Node, graph
from quivers.ir.functions import exp, weigh
from quivers.ir.rows import take_rows
from quivers.model.model import Model, Site, Term
from quivers.model.target import Target
from quivers.model.unconstrain import unconstrain
from quivers.util import cached_property

MOST_COORDINATES = 16


@dataclass(frozen=True)
class CloudShape:
    """The sizes of one cloud, for so many coordinates and so many terms in a row."""

    dimension: int
    terms: int

    @property
    def count(self) -> int:
        return 128 if self.dimension == 1 else 256 if self.dimension == 2 else 512 if self.dimension <= 4 else 1024

    @property
    def components(self) -> int:
        return 4 if self.dimension <= 4 else 2 if self.dimension <= 8 else 1

    @property
    def rank(self) -> int:
        """How many rows a coreset is reduced to: more than a quadratic needs."""
        return self.dimension * (self.dimension + 3) // 2 + 16

    @property
    def capacity(self) -> int:
        return self.rank + max(32, self.rank // 2)

    @cached_property
    def starts(self) -> dict[str, int]:
        """Of each part, and the `size` of the whole."""
        d, n, k = self.dimension, self.count, self.components
        sizes = [d * n, self.terms, n, 4, k, k * d, k * d * d, k * d, self.capacity * (1 + self.terms)]
        return dict(zip((*clouds.PARTS, "size"), np.cumsum([0, *sizes]).tolist(), strict=True))

    @cached_property
    def standard(self) -> np.ndarray:
        """Sobol points of a standard multivariate t, with each coordinate drawn given those before it."""
        with torch.device("cpu"):
            uniform = torch.quasirandom.SobolEngine(self.dimension).draw(self.count, dtype=torch.float64).numpy()
        points, freedom = np.empty((self.dimension, self.count)), self.dimension + clouds.EXTRA_FREEDOM
        for at, levels in enumerate(uniform.T + 0.5 / self.count):
            spread = np.sqrt((freedom + np.square(points[:at]).sum(0)) / (freedom + at))
            points[at] = spread * stdtrit(freedom + at, levels)
        return points


class Approximation:
    """A group's cloud for each of its series. `log_prior` and `log_likelihood` are over the latents, by series.

    Their *terms* are the parts that read the row and no latent. Those are all that a run keeps of a row.
    """

    def __init__(
        self, group: Group, log_prior: Node, log_likelihood: Node, present: Node, is_normalised: bool, row: set[str]
    ) -> None:
        self.series, self.is_normalised, self._stem = group.series, is_normalised, group.observed[0].name
        densities = [Term(Array(node, self.series), None) for node in (log_prior, log_likelihood)]
        self._target = target = unconstrain(Target.of(Model(list(group.latents), densities)))
        prior, likelihood, *jacobians = target.terms
        self.log_prior = sum((self.by_series(term.array) for term in jacobians), prior.array.node)
        self.log_likelihood = likelihood.array.node
        self._coordinates = [Array(each.node, ir.without(each.axes, self.series)) for each in target.coordinates]
        dimension = _dimension(group.latents, self._coordinates)
        self._scale = _scale_among(group)
        if self._scale is not None:
            self._coordinates.insert(0, self._coordinates.pop(self._scale))
        self._prior_terms = self._terms_of([self.log_prior], row)
        self._terms = list(dict.fromkeys([*self._prior_terms, *self._terms_of([self.log_likelihood], row)]))
        self.shape = CloudShape(dimension, self._width(self._terms))
        self._point, self._field = (
            Axis(-4, "point", 0, self.shape.count),
            Axis(-5, "field", 0, self.shape.starts["size"]),
        )
        self.cloud = Array(
            ir.variable(f"cloud of {self._stem}", (*self.series, self._field)), (*self.series, self._field)
        )
        self._incoming = [present, *self._terms, *graph.substitute(self._terms, {AGE: ir.const(0.0)})]
        self._held = {
            node: Array(ir.variable(f"term {at} of {self._stem}", node.axes), node.axes)
            for at, node in enumerate(dict.fromkeys(self._incoming))
        }

    def by_series(self, array: Array) -> Node:
        return ir.total(array.node, ir.without(array.axes, self.series))

    def _terms_of(self, roots: Sequence[Node], row: set[str]) -> list[Node]:
        found = (node for node in graph.walk(roots, lambda node: not node.free <= row) if node.free <= row)
        return [node for node in found if node.free or set(node.axes) & set(self.series)]

    def _width(self, terms: Sequence[Node]) -> int:
        return sum(ir.count(ir.without(node.axes, self.series)) for node in terms)

    @property
    def steps(self) -> list[tuple[Array, Node, Node]]:
        """Each statistic, its first value and its next."""
        held = [(array, ir.const(0.0), node) for node, array in self._held.items()]
        return [*held, (self.cloud, ir.const(0.0), self.cloud.node)]

    def _part(self, start: int | Node) -> Node:
        return ir.gather(self.cloud.node, {self._field: ir.iota(self._point) + start})

    @cached_property
    def _at_points(self) -> dict[Node, Node]:
        values, start = {}, 0
        for array in self._coordinates:
            index = ir.const(0.0)
            for axis in array.axes:
                index = index * axis.size + ir.iota(axis)
            values[array.node] = self._part((index + start) * self.shape.count)
            start += ir.count(array.axes)
        return values

    def average(self, node: Node, over_latents: bool = True) -> Node:
        """The posterior mean of an expression, given the cloud."""
        [node] = graph.substitute(self._target.over_coordinates([node]) if over_latents else [node], self._at_points)
        weights = exp(self._part(self.shape.starts["log_weights"]))
        return ir.total(weigh(weights, node), [self._point])

    def _compiled(self, root: Node) -> NativeFunction:
        """From one series' points and terms to a value at each point."""
        terms = {node: self._held[node].node for node in self._terms}
        points = {each.node: ir.variable(each.node.attr, (*each.node.axes, self._point)) for each in self._coordinates}
        known = terms | points
        [root] = graph.rewrite([root], lambda node: known.get(node, node), lambda node: node not in known)
        nodes = [root, *points.values(), *terms.values()]
        for axis in self.series:
            taken = take_rows(nodes, axis, None, enter=lambda node: node.free, outside=lambda node: node)
            nodes = [taken[node] for node in nodes]
        axes = [(*each.axes, self._point) for each in self._coordinates]
        axes += [ir.without(node.axes, self.series) for node in terms]
        inputs = [Array(node, own) for node, own in zip(nodes[1:], axes, strict=True)]
        return NativeFunction(ir.const(0.0), [Array(nodes[0], (self._point,))], inputs, runs=100)

    @cached_property
    def _functions(self) -> list[NativeFunction]:
        return [self._compiled(self.log_prior), self._compiled(self.log_likelihood)]

    def _fields(self, starts: Mapping[Node, int]) -> np.ndarray:
        """For each series, where a block holds each number that comes in with a row."""
        columns = []
        for node in self._incoming:
            places = starts[self._held[node].node] + np.arange(ir.count(node.axes)).reshape(ir.shape(node.axes))
            axes = (*self.series, *ir.without(node.axes, self.series))
            places = places.transpose([node.axes.index(axis) for axis in axes if axis in node.axes])
            places = np.expand_dims(places, [at for at, axis in enumerate(axes) if axis not in node.axes])
            columns.append(np.broadcast_to(places, ir.shape(axes)).reshape(ir.count(self.series), -1))
        return np.ascontiguousarray(np.concatenate(columns, 1), np.int64)

    def after(self, inner: BoundStep, statistics: Sequence[Array], constants: Evaluator) -> BoundStep:
        """The step that takes `inner` and then updates these clouds."""
        edges = np.cumsum([1, *(ir.count(array.axes) for array in statistics)]).tolist()
        starts = {array.node: edge for array, edge in zip(statistics, edges, strict=False)}
        shape, series = self.shape, ir.count(self.series)
        d, n, k, size = shape.dimension, shape.count, shape.components, shape.starts["size"]
        work = [
            size,
            1 + 2 * shape.terms,
            n,
            n,
            n,
            k * d * n,
            k * n,
            k * n,
            n,
            d + d * d,
            (2 + n // 2) * shape.capacity,
        ]
        sizes = dict(zip(clouds.WORK, work, strict=True), priors=series * size, newest=series * size, basis=shape.rank)
        sizes["scratch"] = max(function.scratch_size for function in self._functions)
        arrays = {name: aligned_zeros(each) for name, each in sizes.items()}
        arrays |= {"standard": shape.standard, "fields": self._fields(starts)}
        fields = {"inner": inner.address, "inner_data": inner.data.ctypes.data, **shape.starts}
        for name, function in zip(("prior", "likelihood"), self._functions, strict=True):
            fields[name], arrays[f"{name}_data"] = function.address(), BoundFunction(function, constants).data
        fields |= {name: array.ctypes.data for name, array in arrays.items()}
        fields |= {
            name: getattr(shape, name) for name in ("dimension", "count", "components", "terms", "rank", "capacity")
        }
        fields |= {"prior_terms": self._width(self._prior_terms), "series": series, "is_normalised": self.is_normalised}
        fields |= {"first_field": starts[self.cloud.node], "statistics": edges[-1] - 1}
        fields["has_scale"] = self._scale is not None
        record = np.array([tuple(fields[name] for name in clouds.CLOUDS.names or ())], clouds.CLOUDS)
        return BoundStep(routine_address(clouds.step, float), record, (inner, arrays))

    def log_densities_at_a_point(self) -> Node:
        """They identify the program, whatever its spelling and whatever becomes of the approximation."""
        point = {each.node: ir.const(0.3 + 0.1 * at) for at, each in enumerate(self._target.coordinates)}
        return ir.total(graph.substitute([self.log_prior + self.log_likelihood], point)[0], self.series)


def _scale_among(group: Group) -> int | None:
    """The latent that says how well the others can be known: the noise's scale, or else that of a prior."""
    for site in (*group.observed, *group.latents):
        for name, argument in site.distribution.arguments.items():
            if name.startswith(("scale", "precision", "dispersion", "concentration")):
                for at, latent in enumerate(group.latents):
                    if latent.name in argument.free:
                        return at
    return None


def _dimension(latents: Sequence[Site], coordinates: Sequence[Array]) -> int:
    sizes = [ir.count(each.axes) for each in coordinates]
    if sum(sizes) > MOST_COORDINATES:
        site = latents[int(np.argmax(sizes))]
        message = f"With `{site.name}`, {sum(sizes):,} latent numbers govern one series, which is too many."
        hint = f"The limit is {MOST_COORDINATES} unless the program is conjugate. Use fewer, or conjugate priors."
        raise CheckError(message, site.span, hint)
    return sum(sizes)


@dataclass(eq=False, kw_only=True)
class ApproximateRecursion(Recursion):
    """Its nodes describe the conjugate groups and the terms of the others. `conjugate` has only the former."""

    conjugate: Recursion
    approximations: Sequence[Approximation]

    # A run costs a hundred times what a conjugate one does.
    most_runs: ClassVar[int] = 48

    def bound_step(self, constants: Evaluator) -> BoundStep:
        step = super().bound_step(constants)
        for each in self.approximations:
            step = each.after(step, self.statistics, constants)
        return step

    def _natively(self, evaluator: Evaluator, row: Tensor, statistics: Tensor) -> Tensor:
        """Each run's log predictive of one row, and then its statistics."""
        step, size, found = self.bound_step(evaluator), self.size, []
        inputs, outputs = aligned_zeros(self.step.input_size), aligned_zeros(self.step.output_size)
        scratch, lanes = aligned_zeros(self.step.scratch_size), inputs[: (size + 1) * BLOCK].reshape(-1, BLOCK)
        inputs[lanes.size + 1 :] = row.numpy()
        for block in statistics.split(BLOCK):
            lanes[0], lanes[0, : len(block)], lanes[1:, : len(block)] = -math.inf, 0.0, block.numpy().T
            step(inputs, outputs, scratch)
            found.append(outputs.reshape(-1, BLOCK)[: size + 1, : len(block)].T.copy())
        return torch.from_numpy(np.concatenate(found))

    def before(self, evaluator: Evaluator, row: Tensor) -> Tensor:
        # A row without observations leaves the prior's cloud, and must leave the other statistics as they were.
        statistics = self.start(evaluator, row)
        stepped, start = self._natively(evaluator, row, statistics)[:, 1:], 0
        for array in self.statistics:
            stop = start + ir.count(array.axes)
            if any(array.node is each.cloud.node for each in self.approximations):
                statistics[:, start:stop] = stepped[:, start:stop]
            start = stop
        return statistics

    def predict(self, evaluator: Evaluator, row: Tensor, statistics: Tensor, log_weights: Tensor) -> Tensor:
        return log_weights + self._natively(evaluator, row, statistics)[:, 0]

    def signature(self, evaluator: Evaluator, rows: Tensor) -> Tensor:
        nodes = [each.log_densities_at_a_point() for each in self.approximations]
        ages = torch.arange(len(rows), dtype=torch.float64)
        densities = evaluator.run(nodes, self.variables(rows) | {AGE.attr: ages})
        return torch.cat([self.conjugate.signature(evaluator, rows), *densities])

    def expected_log_density(self, evaluator: Evaluator, rows: Tensor, statistics: Tensor, prior: Tensor) -> Tensor:
        """The mean of one segment's log joint density under its clouds. Its gradient is that of its log evidence."""
        variables = self.variables(rows, statistics) | {AGE.attr: torch.arange(len(rows), dtype=torch.float64)}
        total = torch.zeros((), dtype=torch.float64)
        for each in self.approximations:
            densities = (each.log_prior, each.log_likelihood)
            means = [ir.total(each.average(node, over_latents=False), each.series) for node in densities]
            log_prior, log_likelihood = evaluator.run(means, variables)
            total = total + log_prior[0] + log_likelihood.expand(len(rows)).sum()
            if not each.is_normalised:
                total = total - evaluator.run(means[:1], self.variables(rows[:1], prior))[0][0]
        return total
