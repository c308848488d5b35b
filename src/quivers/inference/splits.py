"""Give a mixture's spare component a share of another's rows, which no path from scattered starts may ever do.

Under a vague prior, the component that starts nearest the data takes them all and the rest feel only the prior, so all
paths agree on a poor mode. A component is spare if a copy of its nearest neighbour serves the data about as well. It
then starts again as half of another (Ueda, Nakano, Ghahramani and Hinton, 2000). Where none is spare, this costs one
gradient for each component.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from quivers import ir
from quivers.inference.automatic.whitening import mapped
from quivers.inference.pathfinder import Paths, pathfinder
from quivers.inference.posterior import Posterior, coordinate_owners
from quivers.ir import Array
from quivers.model.passes import OnlyPriors
from quivers.model.symmetry import Components, components

# A component is spare if the likelihood loses less than so many nats without it, or this share of what it loses
# without another.
_SPARE, _SPARE_SHARE = 10.0, 0.05
# A copy keeps this share of its distance, so that ordered components stay in order.
_GAP = 1e-9
# Two halves move apart by these multiples of a draw's deviation, until the likelihood is so far below its highest.
_DISTANCES, _FALL = 2.0 ** np.arange(-14, 12), 5.0
# A round has up to so many starts. Another follows if the likelihood gains so many nats, at no more cost to the ELBO
# than the last number.
_MOST_STARTS, _GAIN, _SETBACK = 24, 2.0, 20.0


def with_splits(posterior: Posterior, paths: Paths, seed: int, deadline: float = math.inf) -> Paths:
    """These paths, and any from splits of the best that may matter."""
    binding = posterior.binding
    if not (binding.model.of_kind("index") and posterior.dimension):
        return paths
    for mixture in binding.instance.cached("components", lambda: components(binding.target())):
        splitter = _Splitter(posterior, mixture, np.random.default_rng([seed, 4]), deadline)
        with np.errstate(all="ignore"):
            both = Paths.joined([paths, *splitter.rounds(paths[paths.kept[:1]])])
        known = len(paths.elbo)
        new = [path for path in both.kept if path >= known and not both.is_among(path, paths.kept)]
        paths = replace(
            both[np.array([*range(known), *new])], num_gradients=both.num_gradients + splitter.num_gradients
        )
    return paths


class _Splitter:
    """It moves *values*, which are the latents end to end, since a coordinate may belong to several components."""

    def __init__(self, posterior: Posterior, mixture: Components, random: np.random.Generator, deadline: float) -> None:
        self.posterior, self.mixture, self.random, self.num_gradients = posterior, mixture, random, 0
        self.elements, self.deadline = np.hstack(mixture.parameters), deadline

    def rounds(self, path: Paths) -> Iterator[Paths]:
        """Each splits the best path of the last. One more component may not repay its prior where two more would."""
        for _ in range(2 * self.mixture.size):
            if time.monotonic() > self.deadline or not len(starts := self._starts(path)):
                return
            seed = int(self.random.integers(2**62))
            yield (new := pathfinder(self.posterior, len(starts), seed, self.deadline, starts=starts))
            heights = self._log_likelihood(np.vstack([path.normals.mean, new.normals.mean]))
            [better] = ((heights[1:] > heights[0] + _GAIN) & (new.elbo > path.elbo - _SETBACK)).nonzero()
            if not len(better):
                return
            path = new[better[[new.elbo[better].argmax()]]]

    def _starts(self, path: Paths) -> np.ndarray:
        rows = self._values(np.vstack([path.normals.mean, path.draws[0]]))
        centre, deviations = rows[0], rows[1:] - rows[0]
        losses = self._losses(centre)
        spare = int(losses.argmin())
        if not losses[spare] < max(_SPARE, _SPARE_SHARE * losses[np.isfinite(losses)].max(initial=0)):
            return np.empty((0, self.posterior.dimension))
        # Both signs are tried, as the priors may tell the two halves apart.
        sources = [each for each in np.argsort(-losses).tolist() if each != spare]
        splits = list(itertools.product(self.mixture.parameters, (1, -1), sources))[:_MOST_STARTS]
        starts = []
        for turn, (parameter, sign, source) in enumerate(splits * max(4 // len(splits), 1)):
            steps = sign * _DISTANCES[:, None] * deviations[turn % len(deviations), parameter[source]]
            line = np.tile(centre, (len(steps), 1))
            line[:, self.elements[spare]] = centre[self.elements[source]]
            line[:, parameter[spare]] += steps
            line[:, parameter[source]] -= steps
            starts += self._farthest(line)
        return np.reshape(starts, (-1, self.posterior.dimension))

    def _losses(self, centre: np.ndarray) -> np.ndarray:
        """What the log likelihood loses when each component becomes a copy of its nearest neighbour."""
        places, own = centre[self.mixture.parameters[0]], centre[self.elements]
        distances = np.array([np.square(places - place).sum(1) for place in places])
        np.fill_diagonal(distances, math.inf)
        copies = own[distances.argmin(1)]
        rows = np.tile(centre, (len(own) + 1, 1))
        rows[np.arange(len(own))[:, None], self.elements] = copies + _GAP * (own - copies)
        heights = self._log_likelihood(self._positions(rows))
        return np.nan_to_num(heights[-1] - heights[:-1], nan=math.inf, posinf=math.inf)

    def _farthest(self, line: np.ndarray) -> list[np.ndarray]:
        """The widest split that the data allow, if any. Near a copy, the density is too flat to climb."""
        if self.mixture.is_ordered:
            orders = line[:, self.mixture.parameters[0][:, 0]].argsort(1)
            line[:, self.elements] = np.take_along_axis(line[:, self.elements], orders[..., None], 1)
        positions = self._positions(line)
        # The spare component has no weight to begin with, so all begin equal.
        positions[
            :, np.isin(coordinate_owners(self.posterior.binding, self.posterior.passes), self.mixture.weights)
        ] = 0
        heights = self._log_likelihood(positions)
        return list(positions[heights > heights.max() - _FALL][-1:])

    def _log_likelihood(self, positions: np.ndarray) -> np.ndarray:
        """Up to a constant, or −∞ where it is undefined."""
        posterior, binding = self.posterior, self.posterior.binding
        self.num_gradients += len(positions)
        priors = binding.target((*posterior.passes, OnlyPriors(tuple(site.name for site in binding.model.latents))))
        is_usable = np.isfinite(positions).all(1)
        positions = np.where(is_usable[:, None], positions, 0.0)
        log_prior = mapped(binding, [Array(priors.log_density, ())], posterior.coordinates, positions)[:, 0]
        heights = posterior.evaluate(positions)[0] - log_prior
        return np.where(is_usable & np.isfinite(heights), heights, -math.inf)

    def _values(self, positions: np.ndarray) -> np.ndarray:
        target = self.posterior.target
        noise = self.random.standard_normal((len(positions), sum(ir.count(array.axes) for array in target.noise)))
        inputs = *target.coordinates, *target.noise
        return mapped(self.posterior.binding, target.values, inputs, np.hstack([positions, noise]))

    def _positions(self, values: np.ndarray) -> np.ndarray:
        binding = self.posterior.binding
        return mapped(binding, self.posterior.target.inverse, [site.value for site in binding.model.latents], values)
