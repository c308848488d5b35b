"""Where chance finds no position with a finite density: optimise towards one, or say which statement forbids it."""

from __future__ import annotations

import numpy as np
import torch

from quivers import ir
from quivers.distributions.supports import Bounded
from quivers.errors import InferenceError
from quivers.inference.optimize import minimize
from quivers.inference.posterior import Posterior
from quivers.ir import Node, graph
from quivers.ir.functions import is_finite, where
from quivers.model.passes import MARGINAL
from quivers.morphism.binding import as_variables

_MOST_STEPS = 200
# The optimiser ends on the edge of what it aims for, so it aims inside by the first of these shares that fits.
_MARGINS = (1e-2, 1e-4, 1e-7)
_UNDEFINED = "This statement gives zero or undefined probability"


def feasible_positions(posterior: Posterior, starts: np.ndarray, deadline: float) -> np.ndarray:
    """From each start, minimise the squares of the amounts by which inequalities are broken."""
    binding = posterior.binding
    loss = binding.instance.cached(("violation", posterior.passes), lambda: _violation(posterior))
    if not posterior.dimension or not loss.free - {"margin"}:
        return starts[:0]

    def optimized(start: np.ndarray, margin: float) -> np.ndarray:
        fixed = binding.params() | {"margin": torch.tensor([margin], dtype=torch.float64, device=binding.device)}

        def objective(position: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.enable_grad():
                row = torch.tensor(position[None], device=binding.device, requires_grad=True)
                [value] = binding.evaluator.run([loss], fixed | as_variables(posterior.inputs(row)))
                # The logarithm makes the steps the same in any units.
                value = value.sum().clamp(min=1e-300).log()
                [gradient] = (
                    torch.autograd.grad(value, row, materialize_grads=True) if value.requires_grad else [0 * row]
                )
            return value.item(), gradient[0].numpy(force=True)

        return minimize(objective, start, lambda at: (np.abs(at) + 1) / 10, 1e-3, _MOST_STEPS, deadline)[0].at

    for margin in _MARGINS:
        starts = np.reshape([optimized(start, margin) for start in starts], starts.shape)
        if np.isfinite(posterior.evaluate(starts)[0]).any():
            break
    return starts


def _violation(posterior: Posterior) -> Node:
    binding = posterior.binding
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
    return posterior.target.over_coordinates([loss])[0]


def explain_zero_density(posterior: Posterior, positions: np.ndarray, failure: str) -> InferenceError:
    """Name the statement that fails at most of these positions, and the values at one of them."""
    binding, marginal = posterior.binding, posterior.binding.target(MARGINAL)
    inputs = posterior.inputs(positions) | binding.param_values()
    # Latents that are integrated out are put at their means.
    for noise in posterior.target.noise:
        inputs[noise] = torch.zeros(len(positions), *ir.shape(noise.axes), dtype=torch.float64, device=binding.device)
    latents = binding.compute(posterior.target.values, inputs, len(positions))
    values = {site.value: value for site, value in zip(binding.model.latents, latents, strict=True)}
    variables = binding.params() | as_variables(values)
    checks = [(each.holds, each.span, each.text) for each in marginal.conditions]
    checks += [(is_finite(term.array.node), term.span, _UNDEFINED) for term in marginal.terms]
    with torch.no_grad():
        truths = (binding.evaluator.run([holds], variables)[0] for holds, _, _ in checks)
        faults = [(x == 0).reshape(len(x), -1).expand(len(positions), -1).numpy(force=True) for x in truths]
    worst = int(np.argmax([bad.any(1).sum() for bad in faults]))
    bad, (node, span, text) = faults[worst], checks[worst]
    if not bad.any():
        return InferenceError(f"{failure} and gradient.", hint="Look for `sqrt`, `log` or `**` of a value that is 0.")
    row = bad.any(1).argmax()
    shown = [
        f"{array.node.attr} = {np.array2string(value[row].numpy(force=True), precision=4, threshold=6, separator=', ')}"
        for array, value in values.items()
        if array.node.attr in node.free
    ]
    hint = f"It fails at {', '.join(shown)}. " * bool(shown) + "Check that the priors allow values that fit the data."
    always = bad.all(0)
    if always.any() and not always.all():
        place = np.unravel_index(always.argmax(), [axis.size for axis in node.axes])
        first = ", ".join(f"{axis} {binding.label(axis, int(at))}" for axis, at in zip(node.axes, place, strict=True))
        hint = f"{always.sum():,} of its values failed at every try, the first at {first}. Check the data there. {hint}"
    return InferenceError(f"{failure}. {text}.", span, hint)
