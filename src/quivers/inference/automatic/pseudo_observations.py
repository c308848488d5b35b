"""Measure what the terms that are not Gaussian say of some values: as much as one normal observation of each."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import torch

from quivers import ir
from quivers.inference.posterior import Posterior
from quivers.ir import Array, Node, graph
from quivers.model.gaussian.dense import DenseSystem
from quivers.model.gaussian.matrices import Observations
from quivers.model.gaussian.whiten import System
from quivers.morphism.binding import as_variables, split

# An observation lies at most this many of its own standard deviations from the draws, or two of theirs.
_FURTHEST = 4.0
# Each unknown is observed too, with this share of its draws' precision, so that Q is never singular.
_RIDGE = 1e-4
# Without draws: how far a predictor is taken to spread, and an unknown.
_PREDICTOR_SPREAD, _UNKNOWN_SPREAD = 1.0, 10.0
_SMALL_SITE = 32
_VALUES_AT_ONCE = 2**16  # Autograd holds dozens of arrays as large.


def values_at(posterior: Posterior, nodes: Sequence[Node | Array], positions: np.ndarray) -> list[np.ndarray]:
    """The elements of each, in a row for each position."""
    arrays = [each if isinstance(each, Array) else Array(each, each.axes) for each in nodes]
    inputs = posterior.inputs(positions) | posterior.binding.param_values()
    values = posterior.binding.compute(arrays, inputs, len(positions))
    return [x.numpy(force=True).reshape(len(x), ir.count(a.axes)) for x, a in zip(values, arrays, strict=True)]


def one_observation(
    gradient: Callable[[slice, np.ndarray], np.ndarray],
    values: np.ndarray,
    units: np.ndarray,
    spread: np.ndarray,
    random: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """The precision and place of normal observations that match a density's mean gradient and curvature.

    `values` has a row for each draw. `gradient(draws, step)` is in coordinates, after moving those of some draws by
    the rows of `step`. They move the values by `units` each, and have this `spread`.
    """
    sums, count = np.zeros((4, values.shape[1])), max(_VALUES_AT_ONCE // max(values.shape[1], 1), 1)
    with np.errstate(all="ignore"):
        for draws in (slice(start, start + count) for start in range(0, len(values), count)):
            # Under random signs, the curvature across elements averages out.
            step = random.choice([-0.5, 0.5], values[draws].shape) * spread
            above, below, weights = gradient(draws, step), gradient(draws, -step), units[draws] ** 2
            curvature = (below - above) / (2 * step)
            is_usable = np.isfinite(curvature + weights + values[draws])
            terms = weights, curvature, units[draws] * (above + below) / 2, weights * values[draws]
            for total, term in zip(sums, terms, strict=True):
                total += np.sum(term, 0, where=is_usable)
        curvature, slope, middle = np.nan_to_num(sums[1:] / sums[0], copy=False, posinf=0, neginf=0)
        precision, unit = np.maximum(curvature, 0.0), np.sqrt(np.einsum("ni,ni->i", units, units) / len(units))
        reach = np.maximum(_FURTHEST / np.sqrt(precision), 2 * spread * unit)
        return precision, middle + np.where(precision > 0, np.clip(slope / precision, -reach, reach), 0)


def of_predictors(
    system: System | DenseSystem, plain: Posterior, positions: np.ndarray, random: np.random.Generator
) -> Observations:
    """From these draws, or from around one position."""
    found, is_alone = system.structure, len(positions) == 1
    positions = positions.repeat(4, 0) if is_alone else positions
    nodes = graph.substitute([*found.predictors.values(), *found.unknowns], found.bounded)
    parts = values_at(plain, nodes, positions)
    values, own = np.hsplit(np.hstack(parts), [-system.size])
    variables = [Array(node, node.axes) for node in found.predictors]

    def gradient(draws: slice, step: np.ndarray) -> np.ndarray:
        with torch.inference_mode(False), torch.enable_grad():
            rows = torch.tensor(values[draws] + step, device=plain.binding.device, requires_grad=True)
            inputs = plain.inputs(positions[draws]) | plain.binding.param_values()
            inputs |= dict(zip(variables, split(rows, [each.axes for each in variables]), strict=True))
            [density] = plain.binding.evaluator.run([found.remainder], as_variables(inputs))
            if not density.requires_grad:
                return np.zeros_like(step)
            return torch.autograd.grad(density.sum(), rows, materialize_grads=True)[0].numpy(force=True)

    spread = np.full(values.shape[1], _PREDICTOR_SPREAD) if is_alone else spread_of(values)
    precision, centre = one_observation(gradient, values, np.broadcast_to(1.0, values.shape), spread, random)
    # Without the mean of a field, nothing else would tell that apart from an intercept.
    sizes = [ir.count(node.axes) for node in found.unknowns]
    shares = np.where(system.has_left_out & (np.repeat(sizes, sizes) <= _SMALL_SITE), 1.0, _RIDGE)
    spread = np.zeros(system.size) if is_alone else spread_of(own)
    ridge = shares / np.where(spread > 0, spread, _UNKNOWN_SPREAD) ** 2
    pulls = precision * centre, ridge * own.mean(0)
    with np.errstate(all="ignore"):
        is_far = precision * (centre - values.mean(0)) ** 2 > (0.99 * _FURTHEST) ** 2
    return Observations(np.concatenate([precision, ridge]), np.concatenate(pulls), is_far.sum() / max(len(is_far), 1))


def spread_of(values: np.ndarray) -> np.ndarray:
    """The standard deviation of each column, if it is normal. Heavy tails raise it less."""
    with np.errstate(all="ignore"):
        return np.sqrt(np.pi / 2) * abs(values - values.mean(0)).mean(0)
