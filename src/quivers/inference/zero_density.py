"""Say which statement, and which of its rows, leaves a program without a density."""

from __future__ import annotations

import numpy as np
import torch

from quivers.errors import InferenceError
from quivers.inference.posterior import Posterior
from quivers.ir.functions import is_finite
from quivers.model.passes import MARGINAL
from quivers.morphism.binding import as_variables

_UNDEFINED = "This statement gives zero or undefined probability"


def explain_zero_density(posterior: Posterior, positions: np.ndarray, problem: str) -> InferenceError:
    """Name the statement that fails at most of these positions, and the values at one of them."""
    binding, marginal = posterior.binding, posterior.binding.target(MARGINAL)
    latents = binding.compute(
        posterior.target.values, posterior.inputs(positions) | binding.param_values(), len(positions)
    )
    values = {site.value: value for site, value in zip(binding.model.latents, latents, strict=True)}
    variables = binding.params() | as_variables(values)
    checks = [(each.holds, each.span, each.text) for each in marginal.conditions]
    checks += [(is_finite(factor.terms.node), factor.span, _UNDEFINED) for factor in marginal.terms]
    with torch.no_grad():
        truths = (binding.evaluator.run([holds], variables)[0] for holds, _, _ in checks)
        faults = [(x == 0).reshape(len(x), -1).expand(len(positions), -1).numpy(force=True) for x in truths]
    worst = int(np.argmax([bad.any(1).sum() for bad in faults]))
    bad, (node, span, text) = faults[worst], checks[worst]
    if not bad.any():
        return InferenceError(f"{problem} and gradient.", hint="Look for `sqrt`, `log` or `**` of a value that is 0.")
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
    return InferenceError(f"{problem}. {text}.", span, hint)
