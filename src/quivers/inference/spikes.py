"""Find the spikes that a program states: where one value of a summed-out index confines a latent to a narrow place.

No start, scan or chain lands on a spike by chance, and no valley need part it from the slab around it. So the search
for modes puts starts in each spike and takes them out, and tells modes apart by the spikes that they are in.
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import torch

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.errors import InferenceError
from quivers.inference.posterior import Posterior, coordinate_owners
from quivers.inference.starts import whitened_coordinates
from quivers.model.model import Site
from quivers.morphism.binding import as_variables
from quivers.morphism.simulate import draw
from quivers.torch_state import seeded

# A spike is this many times narrower than the span of the priors, and reaches so many of its own widths each way.
_NARROWER, _REACH = 30.0, 5.0
# So many values of the indices are tried, with so many draws under each.
_MOST_VALUES, _DRAWS = 16, 64
# Coordinates share an index if they are narrow together under so many random values, to judge by so many draws.
_PATTERNS, _FEW_DRAWS = 32, 16


@dataclass(frozen=True)
class Spikes:
    """The first four have an entry for each coordinate of each spike. `exits` are places on the slab."""

    coordinates: np.ndarray
    centres: np.ndarray
    widths: np.ndarray
    exits: np.ndarray
    # By spike and entry: those that one element of an index makes narrow together.
    members: np.ndarray

    def __len__(self) -> int:
        return len(self.members)

    def hold(self, positions: np.ndarray) -> np.ndarray:
        """For a position, or each of some rows, whether it is in each spike."""
        return ~((np.abs(positions[..., self.coordinates] - self.centres) > _REACH * self.widths) @ self.members.T)

    def switched(self, position: np.ndarray) -> np.ndarray:
        """For each spike, the position moved into it or out of it."""
        places = np.where(self.hold(position) @ self.members, self.exits, self.centres)
        rows, (spikes, entries) = np.tile(position, (len(self), 1)), self.members.nonzero()
        rows[spikes, self.coordinates[entries]] = places[entries]
        return rows

    def largest_scales(self, positions: np.ndarray) -> np.ndarray:
        """For paths from these rows. With larger ones they would see only the slab."""
        scales, (rows, entries) = np.full(positions.shape, np.inf), (self.hold(positions) @ self.members).nonzero()
        np.minimum.at(scales, (rows, self.coordinates[entries]), self.widths[entries])
        return scales


NO_SPIKES = Spikes(np.empty(0, int), np.empty(0), np.empty(0), np.empty(0), np.empty((0, 0), bool))


def find_spikes(posterior: Posterior, position: np.ndarray, seed: int) -> Spikes:
    """Given the other latents at this position."""
    model = posterior.binding.model
    read = frozenset().union(*(site.reads for site in model.latents))
    sizes = {site: site.range.size for site in model.of_kind("index") if site.name in read and site.range}
    if not sizes:
        return NO_SPIKES
    values = np.array(list(itertools.islice(itertools.product(*map(range, sizes.values())), _MOST_VALUES)))
    uniform = {
        site: np.outer(column, np.ones(ir.count(site.value.axes))) for site, column in zip(sizes, values.T, strict=True)
    }
    low, centres, high = np.quantile(_draws(posterior, position, uniform, _DRAWS, seed), [0.16, 0.5, 0.84], 1)
    widths, spans = (high - low) / 2, (high.max(0) - low.min(0)) / 2
    value, coordinates = ((widths > 0) & (_NARROWER * widths < spans)).nonzero()
    if not len(coordinates):
        return NO_SPIKES
    centres, slabs, widths = centres[value, coordinates], spans[coordinates], widths[value, coordinates]
    random = np.random.default_rng(seed)
    mixed = {site: random.integers(size, size=(_PATTERNS, ir.count(site.value.axes))) for site, size in sizes.items()}
    offsets = np.abs(_draws(posterior, position, mixed, _FEW_DRAWS, seed)[..., coordinates] - centres)
    groups = np.unique(_REACH * widths[:, None] > np.quantile(offsets, 0.75, 1).T, axis=0, return_inverse=True)[1]
    exits = centres + np.maximum(np.sqrt(widths * slabs), 2 * _REACH * widths)
    return Spikes(coordinates, centres, widths, exits, groups == np.arange(groups.max() + 1)[:, None])


def _draws(
    posterior: Posterior, position: np.ndarray, indices: dict[Site, np.ndarray], count: int, seed: int
) -> np.ndarray:
    """For each row of the indices' values, `count` positions in which the latents that read them are drawn afresh."""
    binding, target, evaluator = posterior.binding, posterior.target, posterior.binding.evaluator
    owners, total = coordinate_owners(binding, posterior.passes), count * len(next(iter(indices.values())))
    rows, is_whitened = np.tile(position, (total, 1)), whitened_coordinates(posterior)
    inputs = posterior.inputs(position[None])
    inputs |= {each: torch.zeros(1, *ir.shape(each.axes), device=binding.device).double() for each in target.noise}
    for site, values in indices.items():
        repeated = values.repeat(count, 0).reshape(total, *ir.shape(site.value.axes))
        inputs[site.value] = torch.as_tensor(repeated, device=binding.device).double()
    with torch.no_grad(), seeded(seed, binding.device):
        variables = binding.params() | as_variables(inputs)
        for site, value in zip(binding.model.latents, target.values, strict=True):
            variables[site.name] = to_sorted(evaluator.array(value, variables), value.axes)
        for number, (site, inverse) in enumerate(zip(binding.model.latents, target.inverse, strict=True)):
            is_own, is_switched = owners == number, any(index.name in site.reads for index in indices)
            if (
                is_switched
                and site.kind == "latent"
                and site.distribution.family.proper
                and not is_whitened[is_own].all()
            ):
                with suppress(InferenceError):
                    drawn = {site.name: draw(evaluator, site, site.distribution, variables, total)}
                    rows[:, is_own] = evaluator.array(inverse, variables | drawn).reshape(total, -1).numpy(force=True)
    return rows.reshape(-1, count, len(position))
