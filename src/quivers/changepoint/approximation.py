"""The part of a segment program that is not conjugate: its densities over one row, and the recursion that filters it.

A run's posterior is one long statistic, which the IR only copies. Compiled code updates it after the conjugate step.
A few latents are held as a cloud of points (`Cloud`), and many as a normal (`propagation.py`).
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from scipy.special import stdtrit
from torch import Tensor

from quivers import ir
from quivers.backends.compilation import routine_address
from quivers.backends.native import BoundFunction, NativeFunction
from quivers.backends.native.function import aligned_zeros
from quivers.backends.torch import Evaluator
from quivers.changepoint.compiled import clouds, posteriors
from quivers.changepoint.compiled.run_lengths import BLOCK, COUNT, ROW
from quivers.changepoint.recognition import Group
from quivers.changepoint.segments import AGE, BoundStep, Recursion
from quivers.ir import Array, Axis, Node, graph
from quivers.ir.functions import exp, log, maximum, minimum, weigh, where
from quivers.ir.rows import take_rows
from quivers.model.model import Model, Term
from quivers.model.target import Target
from quivers.model.unconstrain import unconstrain
from quivers.util import cached_property

MOST_IN_A_CLOUD = 16
_RUN = Axis(-3, "run", 0, BLOCK)
# How the names of a family's arguments begin, if they set its spread.
SCALES = ("scale", "precision", "dispersion", "concentration")


class Densities:
    """A group's `log_prior` and `log_likelihood` over its unconstrained `coordinates`, by series.

    Their *terms* are the parts that read the row and no latent. Those are all that a run keeps of a row.
    """

    def __init__(
        self, group: Group, log_prior: Node, log_likelihood: Node, present: Node, is_normalised: bool, row: set[str]
    ) -> None:
        self.group, self.series, self.is_normalised = group, group.series, is_normalised
        densities = [Term(Array(node, self.series), None) for node in (log_prior, log_likelihood)]
        self.target = target = unconstrain(Target.of(Model(list(group.latents), densities)))
        prior, likelihood, *jacobians = target.terms
        self.log_prior = sum((self._by_series(term.array) for term in jacobians), prior.array.node)
        self.log_likelihood = likelihood.array.node
        self.coordinates = [Array(each.node, ir.without(each.axes, self.series)) for each in target.coordinates]
        self.dimension = sum(ir.count(each.axes) for each in self.coordinates)
        self.scale = _scale_among(group)
        if self.scale is not None:
            self.coordinates.insert(0, self.coordinates.pop(self.scale))
        prior_terms = self._terms_of([self.log_prior], row)
        self._terms = list(dict.fromkeys([*prior_terms, *self._terms_of([self.log_likelihood], row)]))
        self.prior_terms, self.terms = self._width(prior_terms), self._width(self._terms)
        self._incoming = [present, *self._terms, *graph.substitute(self._terms, {AGE: ir.const(0.0)})]
        self.held = {
            node: Array(ir.variable(f"term {at} of {group.observed[0].name}", node.axes), node.axes)
            for at, node in enumerate(dict.fromkeys(self._incoming))
        }

    def _by_series(self, array: Array) -> Node:
        return ir.total(array.node, ir.without(array.axes, self.series))

    def _terms_of(self, roots: Sequence[Node], row: set[str]) -> list[Node]:
        found = (node for node in graph.walk(roots, lambda node: not node.free <= row) if node.free <= row)
        return [node for node in found if node.free or set(node.axes) & set(self.series)]

    def _width(self, terms: Sequence[Node]) -> int:
        return sum(ir.count(ir.without(node.axes, self.series)) for node in terms)

    def of_one_series(self, root: Node) -> tuple[Node, list[Array], list[Array]]:
        """A density without the series' axes, and the variables that it then reads: coordinates, and terms."""
        terms = {node: self.held[node].node for node in self._terms}
        [root] = graph.rewrite([root], lambda node: terms.get(node, node), lambda node: node not in terms)
        nodes = [root, *(each.node for each in self.coordinates), *terms.values()]
        for axis in self.series:
            taken = take_rows(nodes, axis, None, enter=lambda node: node.free, outside=lambda node: node)
            nodes = [taken[node] for node in nodes]
        axes = [each.axes for each in self.coordinates] + [ir.without(node.axes, self.series) for node in terms]
        arrays = [Array(node, own) for node, own in zip(nodes[1:], axes, strict=True)]
        return nodes[0], arrays[: len(self.coordinates)], arrays[len(self.coordinates) :]

    def fields(self, starts: Mapping[Node, int]) -> np.ndarray:
        """For each series, where a block holds each number that comes in with a row."""
        columns = []
        for node in self._incoming:
            places = starts[self.held[node].node] + np.arange(ir.count(node.axes)).reshape(ir.shape(node.axes))
            axes = (*self.series, *ir.without(node.axes, self.series))
            places = places.transpose([node.axes.index(axis) for axis in axes if axis in node.axes])
            places = np.expand_dims(places, [at for at, axis in enumerate(axes) if axis not in node.axes])
            columns.append(np.broadcast_to(places, ir.shape(axes)).reshape(ir.count(self.series), -1))
        return np.ascontiguousarray(np.concatenate(columns, 1), np.int64)

    def at_a_point(self) -> Node:
        """They identify the program, whatever its spelling and whatever becomes of the approximation."""
        point = {each.node: ir.const(0.3 + 0.1 * at) for at, each in enumerate(self.target.coordinates)}
        return ir.total(graph.substitute([self.log_prior + self.log_likelihood], point)[0], self.series)


def _scale_among(group: Group) -> int | None:
    """The latent that says how well the others can be known: the noise's scale, or else that of a prior."""
    for site in (*group.observed, *group.latents):
        for name, argument in site.distribution.arguments.items():
            if name.startswith(SCALES):
                for at, latent in enumerate(group.latents):
                    if latent.name in argument.free:
                        return at
    return None


def flat_indices(arrays: Sequence[Array]) -> dict[Node, Node]:
    """The place of each array's elements, when they all lie end to end."""
    indices, start = {}, 0
    for array in arrays:
        index = ir.const(0.0)
        for axis in array.axes:
            index = index * axis.size + ir.iota(axis)
        indices[array.node], start = index + start, start + ir.count(array.axes)
    return indices


def widened(root: Node, arrays: Sequence[Array], *axes: Axis) -> tuple[Node, list[Array]]:
    """The root and its variables, once those have further axes."""
    wide = [Array(ir.variable(each.node.attr, (*each.node.axes, *axes)), (*each.axes, *axes)) for each in arrays]
    return graph.substitute([root], {old.node: new.node for old, new in zip(arrays, wide, strict=True)})[0], wide


def point_axis(count: int) -> Axis:
    return Axis(-4, "point", 0, count)


def padded(size: int, unit: int = BLOCK) -> int:
    return -(-size // unit) * unit


def sobol(dimension: int, count: int) -> np.ndarray:
    """A line for each coordinate, strictly between 0 and 1."""
    with torch.device("cpu"):
        return torch.quasirandom.SobolEngine(dimension).draw(count, dtype=torch.float64).numpy().T + 0.5 / count


def routine(outputs: Sequence[Array], inputs: Sequence[Array]) -> NativeFunction:
    return NativeFunction(ir.const(0.0), outputs, inputs, runs=100)


def _normalised(log_weights: Node, point: Axis, *others: Axis) -> list[Array]:
    """The log weights less their log total, that total, and their effective size. An invalid point has no weight."""
    log_weights = where(log_weights < math.inf, log_weights, -math.inf)
    largest = maximum(ir.reduce("max", log_weights, [point]), -1e300)
    weights = exp(log_weights - largest)
    total = ir.total(weights, [point])
    size = total * total / maximum(ir.total(weights * weights, [point]), 1.0)
    rest = (log_weights - largest) - log(maximum(total, 1.0))
    return [Array(rest, (point, *others)), Array(largest + log(total), others), Array(size, others)]


_ELEMENTWISE: dict[str, Callable[[Node], Node]] = {
    "exp": exp,
    "log_size": lambda x: log(maximum(abs(x), 1e-300)),
    "clamp": lambda x: maximum(minimum(x, clouds.TAPERED), -clouds.TAPERED),
    "reciprocal": lambda x: where(x > 1e-300, 1.0 / x, 0.0),
}


@functools.cache
def on_points(name: str, count: int) -> NativeFunction:
    """Arithmetic that native code does on whole vectors, and numba one element at a time."""
    point = point_axis(count)
    x = ir.variable("x", [point])
    outputs = _normalised(x, point) if name == "normalise" else [Array(_ELEMENTWISE[name](x), (point,))]
    return routine(outputs, [Array(x, (point,))])


class Memory:
    """Builds the records that compiled code reads, and keeps alive all that they point to."""

    def __init__(self, constants: Evaluator) -> None:
        self._constants, self._kept = constants, list[Any]()

    def record(self, dtype: np.dtype, fields: Mapping[str, Any]) -> np.ndarray:
        """A field is a whole number, an array, or a native function."""
        return np.array([tuple(self._number(fields[name]) for name in dtype.names or ())], dtype)

    def _number(self, value: Any) -> int:
        if isinstance(value, NativeFunction):
            data, scratch = BoundFunction(value, self._constants).data, aligned_zeros(value.scratch_size)
            value = np.array([value.address(), self._number(data), self._number(scratch)], np.int64)
        if not isinstance(value, np.ndarray):
            return int(value)
        self._kept.append(value)
        return value.ctypes.data


def aligned(values: np.ndarray) -> np.ndarray:
    memory = aligned_zeros(values.size)
    memory[:] = values.ravel()
    return memory


class Approximation:
    """A group's posterior for each of its series, in `size` numbers each."""

    def __init__(self, densities: Densities, size: int) -> None:
        self.densities, self.size, self._field = densities, size, Axis(-5, "field", 0, size)
        axes = (*densities.series, self._field)
        self.posterior = Array(ir.variable(f"posterior of {densities.group.observed[0].name}", axes), axes)

    @property
    def steps(self) -> list[tuple[Array, Node, Node]]:
        """Each statistic, its first value and its next."""
        held = [(array, ir.const(0.0), node) for node, array in self.densities.held.items()]
        return [*held, (self.posterior, ir.const(0.0), self.posterior.node)]

    def _at(self, index: Node) -> Node:
        return ir.gather(self.posterior.node, {self._field: index})

    def _points(self) -> tuple[Axis, Callable[[Node], Node], Node]:
        """Points that stand for the posterior: their axis, the coordinate with a given index, and their weights."""
        raise NotImplementedError

    def _record(self, memory: Memory) -> tuple[np.dtype, dict[str, Any]]:
        """The record's type, and the fields that depend on it."""
        raise NotImplementedError

    def average(self, node: Node, over_latents: bool = True) -> Node:
        """The posterior mean of an expression."""
        point, coordinate, weights = self._points()
        values = {each: coordinate(index) for each, index in flat_indices(self.densities.coordinates).items()}
        [node] = graph.substitute(self.densities.target.over_coordinates([node]) if over_latents else [node], values)
        return ir.total(weigh(weights, node), [point])

    def after(self, inner: BoundStep, statistics: Sequence[Array], constants: Evaluator, is_alone: bool) -> BoundStep:
        """The step that takes `inner` and then updates these posteriors."""
        edges = np.cumsum([1, *(ir.count(array.axes) for array in statistics)]).tolist()
        starts = {array.node: edge for array, edge in zip(statistics, edges, strict=False)}
        densities, memory, series = self.densities, Memory(constants), ir.count(self.densities.series)
        dtype, fields = self._record(memory)
        fields |= {
            "inner": inner.address,
            "inner_data": inner.data,
            "fields": densities.fields(starts),
            "incoming": aligned_zeros(1 + 2 * densities.terms),
            "foreseen": aligned_zeros(BLOCK),
            "priors": aligned_zeros(series * padded(self.size)),
            "dimension": densities.dimension,
            "terms": densities.terms,
            "prior_terms": densities.prior_terms,
            "size": self.size,
            "series": series,
            "first_field": starts[self.posterior.node],
            "statistics": edges[-1] - 1,
            "is_alone": is_alone,
        }
        return BoundStep(routine_address(posteriors.step, float), memory.record(dtype, fields), (inner, memory))


def starts_of(parts: Sequence[str], sizes: Sequence[int]) -> dict[str, int]:
    """Of each part, and the `size` of the whole."""
    return dict(zip((*parts, "size"), np.cumsum([0, *sizes]).tolist(), strict=True))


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
        d, n, k = self.dimension, self.count, self.components
        sizes = [n, d * n, self.terms, 4, k, k * d, k * d * d, k * d, self.capacity * (1 + self.terms)]
        return starts_of(clouds.PARTS, sizes)

    @cached_property
    def standard(self) -> np.ndarray:
        """Sobol points of a standard multivariate t, with each coordinate drawn given those before it."""
        points, freedom = np.empty((self.dimension, self.count)), self.dimension + clouds.EXTRA_FREEDOM
        for at, levels in enumerate(sobol(self.dimension, self.count)):
            spread = np.sqrt((freedom + np.square(points[:at]).sum(0)) / (freedom + at))
            points[at] = spread * stdtrit(freedom + at, levels)
        return points


class Cloud(Approximation):
    """Weighted points, which `compiled/clouds.py` updates."""

    def __init__(self, densities: Densities) -> None:
        self.shape = CloudShape(densities.dimension, densities.terms)
        self._point = point_axis(self.shape.count)
        super().__init__(densities, self.shape.starts["size"])

    def _points(self) -> tuple[Axis, Callable[[Node], Node], Node]:
        count, each = self.shape.count, ir.iota(self._point)
        weights = exp(self._at(each + (self.shape.starts["header"] - count)))
        return self._point, lambda index: self._at(each + index * count), weights

    @cached_property
    def _functions(self) -> dict[str, NativeFunction]:
        """From one series' points and terms to a density at each point, and to the new log weights of a whole block."""
        point, functions = self._point, {}
        for name, root in (("prior", self.densities.log_prior), ("likelihood", self.densities.log_likelihood)):
            root, coordinates, terms = self.densities.of_one_series(root)
            root, points = widened(root, coordinates, point)
            functions[name] = routine([Array(root, (point,))], [*points, *terms])
        log_weights = Array(ir.variable("log weights", [point]), (point,))
        root, inputs = widened(log_weights.node + root, [*points, *terms, log_weights], _RUN)
        functions["absorb"] = routine(_normalised(root, point, _RUN), inputs)
        return functions | {name: on_points(name, point.size) for name in ("normalise", *_ELEMENTWISE)}

    def _record(self, memory: Memory) -> tuple[np.dtype, dict[str, Any]]:
        shape, series, stride = self.shape, ir.count(self.densities.series), padded(self.size)
        d, n, k, width = shape.dimension, shape.count, shape.components, padded(shape.capacity, 4)
        sizes = dict.fromkeys(clouds.VECTORS, n) | {
            "cloud": stride,
            "newest": series * stride,
            "absorbed": (n + 2) * BLOCK,
            "totals": 2 * series * BLOCK,
            "normalised": n + 2,
            "closeness": k * n,
            "densities": k * n,
            "whitened": k * d * n,
            "moments": d + d * d,
            "tableau": (2 + n // 2) * width,
            "lengths": 2 + n // 2,
            "basis": shape.rank,
        }
        return clouds.RECORD, {
            **{name: aligned_zeros(size) for name, size in sizes.items()},
            **{name: getattr(shape, name) for name in ("count", "components", "rank", "capacity")},
            **shape.starts,
            **self._functions,
            "foresee": routine_address(clouds.foresee, float),
            "update": routine_address(clouds.update, float),
            "standard": aligned(shape.standard),
            "ones": aligned(np.ones(n)),
            "width": width,
            "stride": stride,
            "is_normalised": self.densities.is_normalised,
            "has_scale": self.densities.scale is not None,
        }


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
            step = each.after(step, self.statistics, constants, len(self.approximations) == 1)
        return step

    def _natively(self, evaluator: Evaluator, row: Tensor, statistics: Tensor, log_weights: Tensor) -> Tensor:
        """Each run's log weight after one row, and then its statistics."""
        step, size, found, older = self.bound_step(evaluator), self.size, [], 0.0
        inputs, outputs, scratch = map(aligned_zeros, (self.step.stride, self.step.stride, self.step.scratch_size))
        lanes = inputs.reshape(-1, BLOCK)[: size + 1]
        scratch.view(np.int64)[COUNT], scratch[ROW : ROW + row.numel()] = BLOCK, row.numpy()
        for block in torch.column_stack([log_weights, statistics]).split(BLOCK):
            lanes[0], outputs[0] = -math.inf, older
            lanes[:, : len(block)] = block.numpy().T
            step(inputs, outputs, scratch)
            older += outputs[-BLOCK:].sum()
            found.append(outputs.reshape(-1, BLOCK)[: size + 1, : len(block)].T.copy())
        return torch.from_numpy(np.concatenate(found))

    def before(self, evaluator: Evaluator, row: Tensor) -> Tensor:
        # A row without observations leaves the prior, and must leave the other statistics as they were.
        statistics = self.start(evaluator, row)
        stepped, start = self._natively(evaluator, row, statistics, statistics.new_zeros(1))[:, 1:], 0
        for array in self.statistics:
            stop = start + ir.count(array.axes)
            if any(array.node is each.posterior.node for each in self.approximations):
                statistics[:, start:stop] = stepped[:, start:stop]
            start = stop
        return statistics

    def predict(self, evaluator: Evaluator, row: Tensor, statistics: Tensor, log_weights: Tensor) -> Tensor:
        return self._natively(evaluator, row, statistics, log_weights)[:, 0]

    def signature(self, evaluator: Evaluator, rows: Tensor) -> Tensor:
        nodes = [each.densities.at_a_point() for each in self.approximations]
        ages = torch.arange(len(rows), dtype=torch.float64)
        densities = evaluator.run(nodes, self.variables(rows) | {AGE.attr: ages})
        return torch.cat([self.conjugate.signature(evaluator, rows), *densities])

    def expected_log_density(self, evaluator: Evaluator, rows: Tensor, statistics: Tensor, prior: Tensor) -> Tensor:
        """The mean of one segment's log joint density under its posterior. Its gradient is that of its log evidence."""
        variables = self.variables(rows, statistics) | {AGE.attr: torch.arange(len(rows), dtype=torch.float64)}
        total = torch.zeros((), dtype=torch.float64)
        for each in self.approximations:
            densities = (each.densities.log_prior, each.densities.log_likelihood)
            means = [ir.total(each.average(node, over_latents=False), each.densities.series) for node in densities]
            log_prior, log_likelihood = evaluator.run(means, variables)
            total = total + log_prior[0] + log_likelihood.expand(len(rows)).sum()
            if not each.densities.is_normalised:
                total = total - evaluator.run(means[:1], self.variables(rows[:1], prior))[0][0]
        return total
