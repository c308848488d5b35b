"""The three densities that guides are fitted to, and a differentiable call of them by either lowering."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from quivers import ir
from quivers.backends.native import BoundFunction
from quivers.backends.torch import Evaluator
from quivers.distributions import is_evident
from quivers.errors import Span, raise_all
from quivers.inference.posterior import NativePosterior, Posterior
from quivers.ir import Array, Node
from quivers.ir.functions import every
from quivers.ir.simplify import simplify
from quivers.model.density import Density
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables, split
from quivers.morphism.instance import Instance

# "free": of the unconstrained coordinates. "latents": of the program's own variables.
# "mode": the latter, reached through the coordinates, so with no Jacobian.
Space = Literal["free", "latents", "mode"]


@dataclass(frozen=True)
class Statements:
    """A log density as a scalar term for each statement, and the conditions without which it is −inf."""

    coordinates: list[Array]
    terms: list[tuple[Node, Span]]
    conditions: list[tuple[Node, Span]]

    @staticmethod
    def of(density: Density, space: Space) -> Statements:
        raise_all(density.obstacles())
        latents = density.model.latents
        terms = [(ir.total(each.terms.node, each.terms.axes), each.span) for each in density.factors]
        conditions = [(each.holds, each.span) for each in density.latent_requirements]
        if space == "latents":
            conditions += [(site.distribution.support.contains(site.value.node), site.span) for site in latents]
            return Statements([site.value for site in latents], terms, conditions)
        if space == "free":
            terms += [(jacobian, site.span) for jacobian, site in zip(density.transforms[1], latents, strict=True)]
        terms, conditions = (
            list(zip(density.over_coordinates([node for node, _ in part]), (span for _, span in part), strict=True))
            for part in (terms, conditions)
        )
        return Statements(density.coordinates, terms, [each for each in conditions if not is_evident(each[0])])

    def target(self) -> tuple[Node, Node]:
        holds = math.prod((every(node) for node, _ in self.conditions), start=ir.const(1.0))
        value, holds = simplify([sum((node for node, _ in self.terms), ir.const(0.0)), holds])
        return value, holds


def restated(binding: Binding, space: Space) -> Binding:
    """The same program and data, with the density of that space as the target of inference."""

    def make() -> Instance:
        statements, instance = Statements.of(binding.density, space), copy.copy(binding.instance)
        instance.density, instance._kept = copy.copy(binding.density), {}
        instance.density.target = statements.target()
        if space == "latents":
            instance.density.coordinates = instance.density.latents = statements.coordinates
        return instance

    if space == "free":
        return binding
    other = binding._copy()
    other.instance = binding.instance.kept(("space", space), make)
    return other


@dataclass(frozen=True)
class LogDensity:
    """A target on one set of data. A `function` reads a position and then the params, and gives their gradient."""

    target: tuple[Node, Node]
    coordinates: Sequence[Array]
    params: Mapping[Array, Tensor]
    evaluator: Evaluator
    function: BoundFunction | None

    @staticmethod
    def of(posterior: Posterior) -> LogDensity:
        """The posterior must be one for training."""
        binding = posterior.binding
        function = posterior.function if isinstance(posterior, NativePosterior) else None
        target = binding.density.target
        return LogDensity(target, posterior.coordinates, binding.param_values(), binding.evaluator, function)

    def __call__(self, positions: Tensor) -> Tensor:
        """The log density of each row, differentiable in the rows and in the model's parameters."""
        count = len(positions)
        if self.function:
            params = (value.reshape(1, -1).expand(count, -1) for value in self.params.values())
            return _NativeCall.apply(self.function, torch.cat([positions, *params], 1) if self.params else positions)
        parts = split(positions.to(self.evaluator.device), [array.axes for array in self.coordinates])
        variables = as_variables({**self.params, **dict(zip(self.coordinates, parts, strict=True))})
        value, holds = self.evaluator.run(self.target, variables)
        value = torch.where(holds.reshape(-1, *[1] * (value.ndim - 1)) != 0, value, -math.inf)
        return value.expand(count, *value.shape[1:]).to(positions.device)


def dimension_of(arrays: Iterable[Array]) -> int:
    return sum(ir.count(array.axes) for array in arrays)


class _NativeCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, function: BoundFunction, rows: Tensor) -> Tensor:
        values, context.slopes = map(torch.from_numpy, function(rows.numpy(force=True)))
        return values

    @staticmethod
    def backward(context: Any, *adjoints: Tensor) -> tuple[None, Tensor]:
        return None, adjoints[0][:, None] * context.slopes
