"""Metropolis swaps between the elements of a sparse plate, such as coefficients under a horseshoe prior.

Where two predictors are alike, either may take the effect while the other stays near 0. A trajectory passes from one
to the other only through the rare states in which both are large. A swap exchanges all the coordinates of the two
elements at once, which an exchangeable prior does not notice. It is its own inverse and keeps volumes.

A plate is the coordinates of the latents that lie on the same axes, as an array of shape (latents, elements).
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from quivers.backends.compilation import Address, compiled, doubles
from quivers.inference.nuts.integrator import Integrator, copy_point, evaluate, log_density, whiten_gradient
from quivers.inference.nuts.streams import Stream, uniform
from quivers.inference.nuts.workspace import record, record_at, record_bytes

_FEWEST_ELEMENTS, _MOST_ELEMENTS, _FEWEST_POINTS = 16, 12, 100
# Squared distances are in units of a typical element's variance, for each latent. A plate is sparse if its median
# element keeps within the first of its centre. Two elements are swapped only while they are the second apart.
_SPARSE, _APART = 1.5, 6.0
# The mean squared distance of an element that stands out, and the least of the one that does so most.
_STANDS_OUT, _FAR_OUT = 1.6, 3.0
_WORTHWHILE = 0.005  # The least mean acceptance.


@record
class Exchange:
    """One latent's part in a swap. With a `sign` of −1, its two values are also reflected about the `centre`.

    The first of a swap's exchanges keeps its trials since the last review.
    """

    first: int
    second: int
    sign: float
    centre: float
    spread: float
    tried: int
    accepted: float  # The sum of the probabilities.


_EXCHANGE_BYTES, _exchange_at = record_bytes(Exchange), record_at(Exchange)
NO_SWAPS = np.zeros((0, 0), np.dtype(Exchange))


@record
class Swaps:
    """An array of `Exchange`, with a row for each swap."""

    slots: Address
    count: int
    num_latents: int


@compiled
def make_swaps(swaps: Swaps, integrator: Integrator, stream: Stream) -> None:
    """A swap leaves the distance between its elements as it is, so skipping the near ones keeps it reversible."""
    for slot in range(swaps.count):
        start = swaps.slots + slot * swaps.num_latents * _EXCHANGE_BYTES
        x, distance = doubles(integrator.current), 0.0
        for latent in range(swaps.num_latents):
            each = _exchange_at(start + latent * _EXCHANGE_BYTES)
            gap = (x[each.first] - each.centre - each.sign * (x[each.second] - each.centre)) / each.spread
            distance += gap * gap
        if distance < _APART * swaps.num_latents:
            continue
        copy_point(integrator.proposal, integrator.current, integrator.width)
        for latent in range(swaps.num_latents):
            each = _exchange_at(start + latent * _EXCHANGE_BYTES)
            doubles(integrator.proposal)[each.first] = each.centre + each.sign * (x[each.second] - each.centre)
            doubles(integrator.proposal)[each.second] = each.centre + each.sign * (x[each.first] - each.centre)
        rise = evaluate(integrator, integrator.proposal) - log_density(integrator.current, integrator.width)
        probability, trials = math.exp(min(rise, 0.0)) if rise < math.inf else 0.0, _exchange_at(start)
        trials.tried += 1
        trials.accepted += probability
        if uniform(stream) < probability:
            integrator.current, integrator.proposal = integrator.proposal, integrator.current
            whiten_gradient(integrator, integrator.current)


def useful_swaps(trials: list[np.ndarray]) -> np.ndarray:
    """Of the swaps that several chains share, those that paid, or were never tried and so cost nothing."""
    if not len(trials[0]):
        return NO_SWAPS
    kept = trials[0][sum(each["accepted"][:, 0] - _WORTHWHILE * each["tried"][:, 0] for each in trials) >= 0]
    kept["tried"], kept["accepted"] = 0, 0.0
    return kept


def choose_swaps(plates: Sequence[np.ndarray], positions: list[np.ndarray]) -> np.ndarray:
    """Between all pairs of the elements that stand out most, in the first plate that is sparse."""
    if sum(map(len, positions)) < _FEWEST_POINTS:
        return NO_SWAPS
    for plate in plates:
        if plate.shape[1] >= _FEWEST_ELEMENTS and len(swaps := _swaps_in(plate, positions)):
            return swaps
    return NO_SWAPS


def _swaps_in(plate: np.ndarray, positions: list[np.ndarray]) -> np.ndarray:
    x = np.concatenate([each[:, plate] for each in positions])
    means, variances = x.mean(axis=0), x.var(axis=0)
    centre, spread = np.median(means, axis=1, keepdims=True), np.sqrt(np.median(variances, axis=1, keepdims=True))
    distances = ((variances + (means - centre) ** 2) / spread**2).mean(axis=0)
    chosen = np.argsort(-distances)[: min(_MOST_ELEMENTS, plate.shape[1] // 2)]
    chosen = chosen[: max(4, 2 * np.count_nonzero(distances > _STANDS_OUT))]
    if not (np.median(distances) < _SPARSE and distances[chosen[0]] > _FAR_OUT):
        return NO_SWAPS
    # The side on which each latent of an element lies while it stands out.
    standard = (x[:, :, chosen] - centre) / spread
    sides = np.where((standard * np.square(standard).sum(axis=1, keepdims=True) ** 2).sum(axis=0) < 0, -1.0, 1.0)
    first, second = np.triu_indices(len(chosen), 1)
    swaps: np.ndarray = np.zeros((len(first), len(plate)), NO_SWAPS.dtype)
    swaps["first"], swaps["second"] = plate.T[chosen[first]], plate.T[chosen[second]]
    swaps["sign"], swaps["centre"], swaps["spread"] = sides.T[first] * sides.T[second], centre.T, spread.T
    return swaps
