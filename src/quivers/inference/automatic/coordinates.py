"""Choose coordinates for the hierarchical sites from a few posterior draws."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.inference.posterior import Posterior
from quivers.ir import Array
from quivers.model.passes import UNCONSTRAINED, DropPrior
from quivers.model.reparameterize import Hierarchy, Reparameterize, hierarchies
from quivers.morphism import Binding

_PROBES = 32
# The stand-in observation lies at most this many of its own standard deviations from the draws.
_FURTHEST = 4.0


@dataclass(frozen=True)
class Coordinates:
    """A posterior to sample, and what to tell the user about it. "Plain" positions are in the program's own."""

    posterior: Posterior
    description: str = ""

    def from_plain(self, positions: np.ndarray) -> np.ndarray:
        return self._mapped(self.posterior.target.from_previous, positions)

    def to_plain(self, positions: np.ndarray) -> np.ndarray:
        return self._mapped(self.posterior.target.to_previous, positions)

    def _mapped(self, arrays: Sequence[Array], positions: np.ndarray) -> np.ndarray:
        if self.posterior.passes == UNCONSTRAINED:
            return positions
        return np.hstack([x.reshape(len(x), -1) for x in _values(self.posterior, arrays, positions)])


def hierarchies_of(binding: Binding) -> list[Hierarchy]:
    return binding.instance.cached("hierarchies", lambda: hierarchies(binding.target()))


def non_centred(plain: Posterior) -> Coordinates:
    found = hierarchies_of(plain.binding)
    constants: dict[str, Tensor] = {}
    for each in found:
        zeros = np.zeros(ir.shape(each.coordinate.axes))
        constants |= _constants(each, zeros, zeros, plain.binding)
    return _coordinates(plain, constants, found, ", ".join(f"`{each.site.name}` non-centred" for each in found))


def adapted(plain: Posterior, positions: np.ndarray, seed: int) -> Coordinates:
    """The lowest level comes first, since what it says of the level above depends on its own coordinates."""
    found, random = hierarchies_of(plain.binding), np.random.default_rng(seed)
    positions = positions[random.permutation(len(positions))[:_PROBES]]
    constants: dict[str, Tensor] = {}
    described = []
    for level, each in reversed(list(enumerate(found))):
        if each.evidence:
            [precision] = _values(plain, [Array(each.evidence[0], each.coordinate.axes)], positions)
            ones = np.ones(ir.shape(each.coordinate.axes))
            constants |= _constants(each, ones, ones, plain.binding)
        else:
            probe = _coordinates(plain, constants, found[level + 1 :], probed=each.site.name)
            precision, centre = _as_one_observation(each, plain, probe, positions, random)
            constants |= _constants(each, precision, centre, plain.binding)
        described.append(f"`{each.site.name}` {_degree(each, plain, positions, precision)}")
    return _coordinates(plain, constants, found, ", ".join(reversed(described)))


def _coordinates(
    plain: Posterior,
    constants: dict[str, Tensor],
    chosen: Sequence[Hierarchy],
    description: str = "",
    probed: str | None = None,
) -> Coordinates:
    passes = UNCONSTRAINED
    if chosen or probed:
        passes += (Reparameterize(tuple(each.site.name for each in chosen)),)
    if probed:
        passes += (DropPrior(probed),)
    return Coordinates(Posterior.of(plain.binding.with_constants(constants), plain.backend, passes=passes), description)


def _constants(each: Hierarchy, precision: np.ndarray, centre: np.ndarray, binding: Binding) -> dict[str, Tensor]:
    pairs = (each.precision, precision), (each.centre, centre)
    return {
        node.attr: to_sorted(torch.tensor(x, device=binding.device)[None], each.coordinate.axes) for node, x in pairs
    }


def _values(posterior: Posterior, arrays: Sequence[Array], positions: np.ndarray) -> list[np.ndarray]:
    inputs = posterior.inputs(positions) | posterior.binding.param_values()
    return [x.numpy(force=True) for x in posterior.binding.compute(arrays, inputs, len(positions))]


def _as_one_observation(
    each: Hierarchy, plain: Posterior, probe: Coordinates, positions: np.ndarray, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The precision and place of a normal observation with the gradient and curvature of all but the site's prior."""
    axes = each.coordinate.axes
    unit = each.scale if each.is_noise else ir.const(1.0)
    units, values = (
        x.reshape(len(x), -1) for x in _values(plain, [Array(unit, axes), Array(each.value, axes)], positions)
    )
    start = sum(ir.count(free.axes) for free in plain.coordinates[: plain.coordinates.index(each.coordinate)])
    own = slice(start, start + ir.count(axes))
    middle = probe.from_plain(positions)
    # Under random signs, the curvature across elements averages out.
    step = np.zeros_like(middle)
    step[:, own] = random.choice([-0.5, 0.5], values.shape) * middle[:, own].std(0)
    above, below = (probe.posterior.evaluate(middle + sign * step)[1][:, own] for sign in (1, -1))
    with np.errstate(all="ignore"):
        curvature, weights = (below - above) / (2 * step[:, own]), units**2
        is_usable = np.isfinite(curvature + weights + values)

        def mean(x: np.ndarray) -> np.ndarray:
            return np.nan_to_num(
                np.sum(x, 0, where=is_usable) / np.sum(weights, 0, where=is_usable), posinf=0, neginf=0
            )

        precision, gradient = np.maximum(mean(curvature), 0.0), mean(units * (above + below) / 2)
        reach = _FURTHEST / np.sqrt(precision)
        centre = mean(weights * values) + np.where(precision > 0, np.clip(gradient / precision, -reach, reach), 0.0)
    return precision.reshape(ir.shape(axes)), centre.reshape(ir.shape(axes))


def _degree(each: Hierarchy, plain: Posterior, positions: np.ndarray, precision: np.ndarray) -> str:
    variance = ir.total(each.scale * each.scale, each.event[1:])
    [variances] = _values(plain, [Array(variance, each.coordinate.axes)], positions)
    share = np.mean(1 - 1 / (1 + precision * variances))
    return "non-centred" if share < 0.25 else "centred" if share > 0.75 else "partly centred"
