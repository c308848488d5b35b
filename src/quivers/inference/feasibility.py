"""Find positions that keep a program's bounds and conditions, where too few do for chance to find one."""

from __future__ import annotations

import math

import numpy as np
import torch

from quivers import ir
from quivers.distributions.supports import Bounded
from quivers.inference.descent import minimise
from quivers.inference.posterior import Posterior
from quivers.ir import Node, graph
from quivers.ir.functions import where
from quivers.model.passes import MARGINAL
from quivers.morphism import Binding
from quivers.morphism.binding import as_variables

_MOST_STEPS = 200
# Descent ends on the edge of what it aims for, so it aims inside by the first of these shares that leaves room.
_MARGINS = (1e-2, 1e-4, 1e-7)


def feasible_positions(posterior: Posterior, starts: np.ndarray) -> np.ndarray:
    """From each start, descend on the squares of the amounts by which inequalities are broken."""
    binding = posterior.binding
    loss = binding.instance.cached("violation", lambda: _violation(binding))
    if not posterior.dimension or not loss.free - {"margin"}:
        return starts[:0]

    def descend(start: np.ndarray, margin: float) -> np.ndarray:
        fixed = binding.params() | {"margin": torch.tensor([margin], dtype=torch.float64, device=binding.device)}

        def objective(position: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.enable_grad():
                row = torch.tensor(position[None], device=binding.device, requires_grad=True)
                [value] = binding.evaluator.run([loss], fixed | as_variables(posterior.inputs(row)))
                # The logarithm makes the steps the same in any units.
                value = value.sum().clamp(min=1e-300).log()
                [slope] = torch.autograd.grad(value, row, materialize_grads=True) if value.requires_grad else [0 * row]
            return value.item(), slope[0].numpy(force=True)

        return minimise(objective, start, lambda at: (np.abs(at) + 1) / 10, 1e-3, _MOST_STEPS, math.inf)[0].at

    for margin in _MARGINS:
        starts = np.reshape([descend(start, margin) for start in starts], starts.shape)
        if np.isfinite(posterior.evaluate(starts)[0]).any():
            break
    return starts


def _violation(binding: Binding) -> Node:
    conditions = [each.holds for each in binding.target(MARGINAL).conditions]
    for site in binding.model.of_kind("observed"):
        if isinstance(site.distribution.support, Bounded) and site.is_scored_in_full:
            conditions.append(site.distribution.support.contains(site.value.node))
    indices, margin = {site.name for site in binding.model.of_kind("index")}, ir.variable("margin")
    loss = ir.const(0.0)
    for part in graph.walk(conditions, lambda node: node.op == "and"):
        if part.op in ("lt", "le") and part.free and not part.free & indices:
            small, large = part.args
            excess = small - large + margin * (abs(small) + abs(large))
            excess = where(excess > 0.0, excess, 0.0)  # A missing value breaks nothing.
            loss += ir.total(excess * excess, excess.axes)
    return binding.target().over_coordinates([loss])[0]
