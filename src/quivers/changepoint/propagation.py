"""A segment program with many latents as the factors that `compiled/normals.py` fits by their native gradients."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from scipy.special import logsumexp, ndtri

from quivers import ir
from quivers.backends.compilation import LANES, routine_address
from quivers.backends.native import NativeFunction
from quivers.backends.native.function import aligned_zeros
from quivers.changepoint.approximation import (
    MOST_IN_A_CLOUD,
    Approximation,
    Densities,
    Memory,
    aligned,
    flat_indices,
    on_points,
    padded,
    point_axis,
    routine,
    sobol,
    starts_of,
    widened,
)
from quivers.changepoint.compiled import normals
from quivers.errors import CheckError
from quivers.ir import Array, Axis, Node, graph
from quivers.ir.forms import affine, is_affine_in
from quivers.ir.functions import equal, floor
from quivers.ir.gradient import gradient
from quivers.ir.rows import take_rows
from quivers.util import cached_property

MOST_COORDINATES = 128
# A factor with more predictors than the first is split if it can be, and one with more than the second is refused.
_FEW, _MOST_PREDICTORS = 3, 8
_COPY = ir.variable("copy number")


def _degrees(root: Node, coordinates: Sequence[Array]) -> dict[Node, float]:
    """Of each part that reads the coordinates, as a polynomial in them."""
    degrees: dict[Node, float] = {}
    for node in graph.dependents([root], {each.node.attr for each in coordinates}):
        own = [degrees.get(arg, 0.0) for arg in node.args]
        if node.op == "variable":
            degrees[node] = 1.0
        elif is_affine_in(node, [each > 0 for each in own]):
            degrees[node] = max(own)
        elif node.op == "pow" and node.args[1].is_const(2):
            degrees[node] = 2 * own[0]
        else:
            degrees[node] = sum(own) if node.op == "mul" else math.inf
    return degrees


def _replaced(root: Node, parts: dict[Node, Node]) -> Node:
    return graph.rewrite([root], lambda node: parts.get(node, node), lambda node: node not in parts)[0]


def _predictors(root: Node, coordinates: Sequence[Array]) -> list[Node]:
    """A few linear functions of the coordinates, through which alone the root reads them."""
    degrees, names = _degrees(root, coordinates), {each.node.attr for each in coordinates}
    # y × η and y − η both come down to η.
    sources: dict[Node, Node] = {}
    for node in (node for node, degree in degrees.items() if degree == 1):
        inner, *others = {sources[arg] for arg in node.args if arg in sources} or {node}
        sources[node] = node if others or ir.count(inner.axes) > ir.count(node.axes) else inner
    read = {sources[arg] for node in degrees if node not in sources for arg in node.args if arg in sources}
    found: dict[Node, Node] = {}
    for node in sources:
        if (node in read or node is sources.get(root)) and _replaced(node, found).free & names:
            found[node] = ir.variable("predictor", node.axes)
    is_few = sum(ir.count(node.axes) for node in found) < sum(ir.count(each.axes) for each in coordinates)
    return list(found) if is_few else [each.node for each in coordinates]


def _summands(node: Node) -> Iterator[Node]:
    if node.op == "add":
        for arg in node.args:
            yield from _summands(arg)
    else:
        yield node


def _element(node: Node, coordinates: Sequence[Array]) -> tuple[Node, int]:
    """For a sum, one of its elements by the number of the copy, and how many there are."""
    if node.op != "sum":
        return node, 1
    element, copies = node.args[0], 1
    for axis in ir.without(element.axes, node.axes):
        degrees, quotient = _degrees(element, coordinates), floor((_COPY + 0.5) / copies)
        index = {axis: quotient - axis.size * floor((quotient + 0.5) / axis.size)}
        try:
            element = take_rows(
                [element],
                axis,
                None,
                enter=lambda part: axis in part.axes and degrees.get(part, 0.0) > 1,  # noqa: B023
                outside=lambda part: ir.gather(part, index) if axis in part.axes else part,  # noqa: B023
            )[element]
        except graph.CrossesAxis:
            return node, 1
        copies *= axis.size
    return element, copies


class _Factor:
    """Part of one series' log density, as a function of its predictors."""

    def __init__(
        self, root: Node, coordinates: Sequence[Array], terms: Sequence[Array], copies: int = 1, is_whole: bool = False
    ) -> None:
        """`is_whole` takes the coordinates themselves as the predictors."""
        self._root, self._coordinates, self._terms, self.copies = root, coordinates, [*terms, Array(_COPY, ())], copies
        self._predictors = [each.node for each in coordinates] if is_whole else _predictors(root, coordinates)
        self.is_quadratic = _degrees(root, coordinates).get(root, 0.0) <= 2
        self.rank = sum(ir.count(node.axes) for node in self._predictors)
        self.width = padded(self.rank, LANES)
        self.count = 64 if self.rank <= 1 else 256 if self.rank <= 4 else 1024
        self.site_size = (self.rank + 2) * self.width + 1

    @cached_property
    def _functions(self) -> dict[str, NativeFunction]:
        names = {each.node.attr for each in self._coordinates}
        latent = Axis(-6, "latent", 0, padded(sum(ir.count(each.axes) for each in self._coordinates), LANES))
        basis = {node: equal(index, ir.iota(latent)) for node, index in flat_indices(self._coordinates).items()}
        coefficients, offsets = [], []
        for node in self._predictors:
            form = affine(node, names)
            assert form is not None
            coefficients.append(Array(graph.substitute([form.linear], basis)[0], (*node.axes, latent)))
            offsets.append(Array(form.offset, node.axes))
        point = point_axis(self.count)
        free = {node: ir.variable(f"predictor {at}", node.axes) for at, node in enumerate(self._predictors)}
        root, points = widened(_replaced(self._root, free), [Array(x, x.axes) for x in free.values()], point)
        gradients = gradient(ir.total(root, [point]), [each.node for each in points])
        outputs = [Array(node, each.axes) for node, each in zip(gradients, points, strict=True)]
        return {
            "linear": routine([*coefficients, *offsets], self._terms),
            "density": routine([*outputs, Array(root, (point,))], [*points, *self._terms]),
            **{name: on_points(name, self.count) for name in ("normalise", "exp")},
        }

    def record(self, memory: Memory, following: np.ndarray | int) -> np.ndarray:
        # Points reach further than the normal's own would, and their weights make up for it.
        if self.rank == 1:
            points = np.linspace(-5.5, 5.5, self.count)[None]
            log_weights = -0.5 * np.square(points[0])
        else:
            spread = 1.0 + 1.0 / self.rank
            points = spread * ndtri(sobol(self.rank, self.count))
            log_weights = 0.5 * (spread**-2 - 1.0) * np.square(points).sum(0)
        fields = {"standard": aligned(points), "log_weights": aligned(log_weights - logsumexp(log_weights))}
        return memory.record(normals.FACTOR, vars(self) | fields | self._functions | {"next": following})


def _factors(summands: Sequence[Node], coordinates: Sequence[Array], terms: Sequence[Array]) -> list[_Factor]:
    """As few as will do, each with few predictors if it can be."""
    whole = _Factor(sum(summands, ir.const(0.0)), coordinates, terms)
    if whole.rank <= _FEW:
        return [whole] if whole.rank else []
    names = {each.node.attr for each in coordinates}
    # What reads no latent goes with the first.
    first, *others = (node for node in summands if node.free & names)
    rest = sum((node for node in summands if not node.free & names), ir.const(0.0))
    elements = [_element(node, coordinates) for node in (first, *others)]
    return [
        _Factor(node if at else node + rest / copies, coordinates, terms, copies)
        for at, (node, copies) in enumerate(elements)
    ]


class Propagation(Approximation):
    """A normal, and the latest rows with their sites."""

    def __init__(self, densities: Densities) -> None:
        d = densities.dimension
        site = max(densities.group.latents, key=lambda site: ir.count(ir.without(site.value.axes, densities.series)))
        if d > MOST_COORDINATES:
            message = f"With `{site.name}`, {d:,} latent numbers govern one series, which is too many."
            hint = f"The limit is {MOST_COORDINATES} unless the program is conjugate. Use fewer, or conjugate priors."
            raise CheckError(message, site.span, hint)
        prior, coordinates, terms = densities.of_one_series(densities.log_prior)
        likelihood, degrees = densities.of_one_series(densities.log_likelihood)[0], _degrees(prior, coordinates)
        curved = [node for node in _summands(prior) if degrees.get(node, 0.0) > 2]
        quadratic = sum((node for node in _summands(prior) if node not in curved), ir.const(0.0))
        self._chains = {
            "quadratic": [_Factor(quadratic, coordinates, terms, is_whole=True)],
            "curved": _factors(curved, coordinates, terms),
            "likelihood": _factors([*_summands(likelihood)], coordinates, terms),
        }
        for each in (each for chain in self._chains.values() for each in chain):
            if each.rank > _MOST_PREDICTORS and not each.is_quadratic:
                message = (
                    f"With `{site.name}`, one density reads {each.rank} latent numbers separately, which is too many."
                )
                hint = (
                    f"With over {MOST_IN_A_CLOUD} latents, a density may read up to {_MOST_PREDICTORS} linear "
                    "combinations of them, such as `X @ b`, unless it is normal."
                )
                raise CheckError(message, site.span, hint)
        sites = {name: sum(each.copies * each.site_size for each in chain) for name, chain in self._chains.items()}
        visits = max(sum(each.copies for each in self._chains["likelihood"]), 1)
        self._width, self._capacity = padded(d, LANES), max(max(2 * d, 64) // visits, 16)
        self._row_size = densities.terms + sites["likelihood"]
        sizes = [self._width, d * self._width, 4, sites["curved"], self._capacity * self._row_size]
        self._starts = starts_of(normals.PARTS, sizes)
        super().__init__(densities, padded(self._starts["size"]))

    def _points(self) -> tuple[Axis, Callable[[Node], Node], Node]:
        """Waves of odd frequencies have the first three moments of standard normals, and their sums are near normal."""
        d, point = self.densities.dimension, point_axis(4 * MOST_COORDINATES)
        row, column = Axis(-6, "latent", 0, d), Axis(-7, "wave", 0, d)
        covariance = self._at(ir.iota(row) * self._width + ir.iota(column) + self._starts["covariance"])
        number = ir.iota(column)
        angle = (2.0 * number + 1.0) * ir.iota(point) * (2.0 * math.pi / point.size) + number * number * number
        offsets = ir.total(ir.cholesky(covariance, row, column) * (math.sqrt(2.0) * ir.apply("cos", angle)), [column])
        return point, lambda index: self._at(index) + ir.gather(offsets, {row: index}), ir.const(1.0 / point.size)

    def _record(self, memory: Memory) -> tuple[np.dtype, dict[str, Any]]:
        d, width = self.densities.dimension, self._width
        count = max(each.count for chain in self._chains.values() for each in chain)
        chains: dict[str, Any] = dict.fromkeys(self._chains, 0)
        for name, chain in self._chains.items():
            for each in reversed(chain):
                chains[name] = each.record(memory, following=chains[name])
        sizes = dict.fromkeys((*normals.SQUARES, "design", "gains", "quadratic_site"), (d + 3) * width)
        sizes |= dict.fromkeys((*normals.TABLES, "given"), (d + 2) * count + self.densities.terms) | {
            "normal": self.size
        }
        return normals.RECORD, {
            **{name: aligned_zeros(size) for name, size in sizes.items()},
            **chains,
            **self._starts,
            "foresee": 0,
            "update": routine_address(normals.update, float),
            "width": width,
            "capacity": self._capacity,
            "row_size": self._row_size,
        }
