"""Fit a result's model again without some of its values, and find the density that the new fit gives them.

A refit has the same data, so its labels, knots and data-scaled constants are the same. Only a mask on the likelihood's
terms differs, and that is data too, so all the refits of a result share their compiled code.

A *unit* is a set of held-out values that is predicted jointly: a row, a group or a stretch of time. Latents that only
one unit informs have just their prior in the refit, and few draws of that fall where a large group's data put them. So
they are also drawn from a normal fitted to the whole fit, and both kinds are weighted as one defensive mixture.
"""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.special import logsumexp

from quivers import ir
from quivers.backends.torch import to_sorted
from quivers.comparison.observations import Observations
from quivers.errors import InferenceError
from quivers.inference.automatic.search import Settings, sample_until_converged
from quivers.inference.nuts import NUTSKernel
from quivers.inference.posterior import Posterior, coordinate_owners
from quivers.inference.sampling import Workers
from quivers.inference.tempering import bridge
from quivers.ir import Array
from quivers.ir.functions import where
from quivers.model.model import Model, Site
from quivers.model.pointwise import pointwise
from quivers.model.target import Target
from quivers.morphism import Binding
from quivers.morphism.binding import split
from quivers.results.draws import Draws
from quivers.results.result import Result

# For LOO, and for each refit where nothing bounds them all.
MAX_SECONDS = 600.0
_CHAINS = 4
# For each draw of a refit: so many from the fitted normal, which is regressed on at most so many other coordinates.
_PROPOSALS, _MOST_REGRESSORS = 3, 60
# For LOO, latents are integrated out in about so many draws, each by so many points.
_INTEGRATED_DRAWS, _POINTS = 4000, 8
# The Monte Carlo error comes from so many stretches of the draws.
_BATCHES, _BLOCK_VALUES = 20, 2**22


class OutOfTime(InferenceError):
    """A refit had no time to draw."""


def positions_of(draws: Draws) -> np.ndarray:
    """Of shape (draws, dimension), in the program's own unconstrained coordinates."""
    parts = [x.reshape(draws.count, -1).numpy(force=True) for x in draws.computed(draws.binding.target().inverse)]
    return np.hstack([np.empty((draws.count, 0)), *parts])


def refuse_learnt(result: Result, what: str) -> None:
    """Point values that were fitted to all the rows make any score of those rows look better than it is."""
    learnt = [param.name for param in result.binding.model.params if param.tensor.requires_grad]
    if not result.run.is_mcmc:
        learnt += [name for name, x in result.model.named_parameters() if x.requires_grad]
    if learnt:
        raise InferenceError(
            f"`{learnt[0]}` was learnt from all the rows as a point value, so {what} would be too high.",
            hint="Give it a prior with `sample`, or score new rows with `result.predict(rows).log_likelihood()`.",
        )


def sampled(binding: Binding, seed: int, max_seconds: float) -> Result:
    settings = Settings(NUTSKernel(), _CHAINS, None, None, max_seconds, time.monotonic())
    return sample_until_converged(Posterior.to_sample(binding, "auto"), settings, Workers(progress=False), seed)


def exact(result: Result, seed: int, max_seconds: float) -> tuple[Result, list[str]]:
    """Draws from the posterior itself, and a note if those had to be made."""
    if result.run.is_mcmc:
        return result, []
    return sampled(result.binding, seed, max_seconds), ["The fit was an approximation, so it was run again by NUTS."]


def _mask_name(outcome: str) -> str:
    return f"fitted {outcome}"


def _with_masks(model: Model) -> Model:
    scores = {id(term) for term in model.scores}
    observed = iter(model.of_kind("observed"))
    marked = {array: name for name, array in model.likelihoods.items()}
    terms = {}
    for term in model.terms:
        name = marked.get(term.array) if id(term) in scores else None if term.site else next(observed).name
        node, axes = term.array.node, term.array.axes
        masked = where(ir.data(_mask_name(name), axes), node, 0.0) if name else node
        terms[id(term)] = replace(term, array=Array(masked, axes))
    return replace(model, terms=list(terms.values()), scores=[terms[id(term)] for term in model.scores])


class _MaskedBinding(Binding):
    """Its likelihood counts only where the masks among its constants say."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        whole = self.instance

        def masked() -> Any:
            instance = copy.copy(whole)
            instance.model = _with_masks(whole.model)
            instance._cache = {(): Target.of(instance.model)}
            return instance

        self.instance = whole.cached("masked", masked)

    def __reduce__(self) -> tuple[Any, ...]:
        return _MaskedBinding, super().__reduce__()[1]


@dataclass(frozen=True)
class Scores:
    """The log predictive density of each unit, and its Monte Carlo error."""

    elpd: np.ndarray
    mcse: np.ndarray


class Refitter:
    """Indices on the objects `over` stay summed out in scores, as in `pointwise`. Each refit draws the others."""

    def __init__(
        self, result: Result, observations: Observations, over: Collection[str] | None, seed: int, max_seconds: float
    ) -> None:
        self.result, self.observations, self.binding = result, observations, result.binding
        self.random, self._deadline = np.random.default_rng([seed, 15]), time.monotonic() + max_seconds
        self.count, self.doubts = 0, list[str]()
        model, target = self.binding.model, self.binding.target()
        arrays = list(pointwise(model, over=over).values())
        nodes = target.over_coordinates([array.node for array in arrays])
        self._likelihoods = [Array(node, array.axes) for node, array in zip(nodes, arrays, strict=True)]
        # Then a unit's score is not just the ratio of the whole posterior to the refit's.
        self._has_shared_indices = any(site.name in site.reads for site in model.of_kind("index")) or any(
            site.name in node.free for site in model.of_kind("index") for node in nodes
        )
        self.whole = positions_of(result)
        self.whole = self.whole[np.isfinite(self.whole).all(1)]

    def _masked(self, left_out: np.ndarray) -> Binding:
        binding, masks = self.binding, {}
        for each in self.observations.outcomes:
            is_kept = torch.from_numpy(~left_out[each.places]).double().reshape(1, *ir.shape(each.axes))
            masks[_mask_name(each.name)] = to_sorted(is_kept.to(binding.device), each.axes)
        return _MaskedBinding(*binding.__reduce__()[1]).in_mode("evaluation").with_constants(masks)

    def integrated(self, units: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Blocks of the units that have latents of their own, with their `Refit.marginal_likelihoods` in the fit."""
        if not self._has_shared_indices:
            some = self.result.take(np.arange(0, self.result.count, max(self.result.count // _INTEGRATED_DRAWS, 1)))
            own, values = Refit(self, self._masked(units >= 0), some).marginal_likelihoods(units)
            for block in np.array_split(own, 4 * values.size // _BLOCK_VALUES + 1) if len(own) else ():
                yield block, values[None, :, block]

    def without(self, left_out: np.ndarray, fits_left: int = 1) -> Refit:
        """A fit to all but these places. It has an equal share of the time that is left for so many."""
        for site in (site for site in self.binding.model.of_kind("missing") if not site.distribution.family.proper):
            message = f"Some vectors of `{site.imputes}` are imputed in part, so they cannot be left out."
            raise InferenceError(message, site.span, "Fit the rows that are whole.")
        masked = self._masked(left_out)
        seconds = (self._deadline - time.monotonic()) / fits_left if self._deadline < math.inf else MAX_SECONDS
        fitted = sampled(masked, int(self.random.integers(2**62)), seconds) if seconds > 0 else None
        if fitted is None or fitted.count < _BATCHES:
            raise OutOfTime(
                f"Time ran out in refit {self.count + 1}.", hint="Raise `max_seconds`, or refit less often."
            )
        self.count += 1
        if not fitted.converged:
            self.doubts.append(next(iter(fitted.warnings), ""))
        return Refit(self, masked, fitted)

    @property
    def warnings(self) -> list[str]:
        if not self.doubts:
            return []
        return [f"{len(self.doubts):,} of {self.count:,} refits did not converge. The first: {self.doubts[0]}"]


class Refit:
    """In its methods, `units` numbers the unit of each place from 0, and is −1 for a place in none."""

    def __init__(self, refitter: Refitter, masked: Binding, fitted: Draws) -> None:
        self._refitter, self._masked, self._target = refitter, masked, masked.target()
        read = frozenset().union(*(array.node.free for array in refitter._likelihoods))
        draws = Draws(masked, fitted.shape, fitted.latents, fitted.params, fitted.seed)
        indices = [site for site in masked.model.of_kind("index") if site.name in read]
        positions = positions_of(draws)
        # A value that has rounded to the end of its range has no coordinates.
        is_usable = np.isfinite(positions).all(1)
        self._positions = positions[is_usable]
        self._indices = {site.value: draws.indices[site.name][torch.from_numpy(is_usable)] for site in indices}
        self._latent_of = coordinate_owners(masked)

    def log_likelihoods(self, units: np.ndarray) -> np.ndarray:
        """Of shape (draws, units)."""
        return self._likelihood(self._positions, units, slice(None))

    def scores(self, units: np.ndarray, is_all_left_out: bool = False) -> Scores:
        """If these are all the places that were left out, the whole fit's draws can help."""
        refitter, count = self._refitter, units.max() + 1
        owners, priors = self._own_latents(units, count)
        is_ratio = count == 1 and is_all_left_out and not refitter._has_shared_indices
        if is_ratio and not priors and refitter.result.run.is_mcmc and refitter.result.converged:
            # For an outlier, few of the refit's draws come near. Bridge sampling uses those of both fits.
            whole = self._likelihood(refitter.whole, units, slice(None))[:, 0]
            log_mass, error = bridge(self.log_likelihoods(units)[:, 0], np.array_split(whole, refitter.result.shape[0]))
            return Scores(np.array([log_mass]), np.array([error]))
        proposal = _Proposal(refitter.whole, owners, self._latent_of) if priors else None
        total = len(self._positions)
        batches = np.full((min(_BATCHES, total), count), -math.inf)
        ends = np.linspace(0, total, len(batches) + 1).astype(int)
        # Large blocks repay native code. In small ones, torch's threads would mostly wait for each other.
        step = max(_BLOCK_VALUES // max(count, len(owners)), 1)
        for start in range(0, total, step):
            for weights in self._log_weights(slice(start, start + step), units, proposal, priors):
                parts = np.split(np.fmax(weights, -math.inf), (ends[1:-1] - start).clip(0))
                for batch, part in zip(batches, parts, strict=True):
                    batch[:] = np.logaddexp(batch, logsumexp(part, 0) if len(part) else -math.inf)
        elpd = logsumexp(batches, 0) - math.log(total)
        with np.errstate(invalid="ignore"):
            shares = np.exp(batches - elpd) / np.diff(ends)[:, None]
        return Scores(elpd, shares.std(0) / math.sqrt(max(len(batches) - 1, 1)))

    def marginal_likelihoods(self, units: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The units that have latents of their own, and each unit's log likelihood with those integrated out.

        It is for draws of the whole fit. Each is one of the points, which makes the estimate's reciprocal unbiased.
        """
        refitter, count = self._refitter, units.max() + 1
        owners, priors = self._own_latents(units, count)
        if not priors:
            return np.empty(0, int), np.empty(0)
        proposal, total = _Proposal(refitter.whole, owners, self._latent_of), len(self._positions)
        sums, step = np.full((total, count), -math.inf), max(_BLOCK_VALUES // len(owners), 1)
        for rows in (slice(start, start + step) for start in range(0, total, step)):
            for number in range(_POINTS):
                moved, density = proposal.at(self._positions[rows], count, refitter.random if number else None)
                joint = self._likelihood(moved, units, rows) + self._totals(priors, moved, count, rows)[:, :-1]
                sums[rows] = np.logaddexp(sums[rows], np.fmax(joint - density, -math.inf))
        return np.unique(owners[owners >= 0]), sums - math.log(_POINTS)

    def _log_weights(
        self, rows: slice, units: np.ndarray, proposal: _Proposal | None, priors: Mapping[Array, np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Their sum, for each draw and unit, is an unbiased estimate of the unit's likelihood."""
        positions = self._positions[rows]
        if proposal is None:
            yield self._likelihood(positions, units, rows)
            return
        count = units.max() + 1
        for number in range(1 + _PROPOSALS):
            moved, density = proposal.at(positions, count, self._refitter.random if number else None)
            prior = self._totals(priors, moved, count, rows)[:, :-1]
            with np.errstate(invalid="ignore"):
                yield self._likelihood(moved, units, rows) + prior - np.logaddexp(prior, density + math.log(_PROPOSALS))

    def _likelihood(self, positions: np.ndarray, units: np.ndarray, rows: slice) -> np.ndarray:
        outcomes = zip(self._refitter._likelihoods, self._refitter.observations.outcomes, strict=True)
        arrays = {array: units[each.places] for array, each in outcomes if units[each.places].max() >= 0}
        return self._totals(arrays, positions, units.max() + 1, rows)[:, :-1]

    def _totals(self, arrays: Mapping[Array, np.ndarray], positions: np.ndarray, count: int, rows: slice) -> np.ndarray:
        """For each position, the sum of the elements that each unit owns, and last of those that none does."""
        binding, coordinates = self._masked, self._target.coordinates
        parts = split(torch.from_numpy(positions).to(binding.device), [array.axes for array in coordinates])
        inputs = dict(zip(coordinates, parts, strict=True)) | binding.param_values()
        inputs |= {array: values[rows] for array, values in self._indices.items()}
        adders = [
            csr_array((np.ones(len(own)), own % (count + 1), np.arange(len(own) + 1)), (len(own), count + 1))
            for own in arrays.values()
        ]
        totals, start = np.zeros((len(positions), count + 1)), 0
        for chunk in binding.chunks(list(arrays), inputs, len(positions)):
            for adder, values in zip(adders, chunk, strict=True):
                totals[start : start + len(values)] += values.reshape(len(values), -1).numpy(force=True) @ adder
            start += len(chunk[0])
        return totals

    def _own_latents(self, units: np.ndarray, count: int) -> tuple[np.ndarray, dict[Array, np.ndarray]]:
        """The unit that each coordinate belongs to, or −1, and the same for the terms of their priors."""
        model, target = self._masked.model, self._target
        owners, priors = np.full(target.dimension, -1), dict[Array, np.ndarray]()
        behind_indices = frozenset().union(*(site.reads for site in model.of_kind("index") if self._indices))
        # A lower level comes first, since the one above is a unit's own only together with it.
        for number, site in reversed(list(enumerate(model.latents))):
            terms = [term.array for term in target.terms if term.site == site.name]
            if (
                site.kind != "latent"
                or site.name in behind_indices
                or (found := _nested(self._refitter.observations, site, units)) is None
            ):
                continue
            axis, of_elements = found
            arrays = [target.coordinates[number], *terms]
            if not terms or any(axis not in array.axes for array in arrays):
                continue
            own, *of_terms = (_along(of_elements, axis, array.axes) for array in arrays)
            tried, with_its_own = owners.copy(), priors | dict(zip(terms, of_terms, strict=True))
            tried[self._latent_of == number] = own
            if self._are_apart(tried, with_its_own, units, count):
                owners, priors = tried, with_its_own
        return owners, priors

    def _are_apart(self, owners: np.ndarray, priors: Mapping[Array, np.ndarray], units: np.ndarray, count: int) -> bool:
        """Whether moving some units' coordinates changes nothing else, as it would in a random walk or a zero sum."""
        others = {term.array: np.full(ir.count(term.array.axes), -1) for term in self._target.terms}
        first, random = slice(0, 1), np.random.default_rng(0)

        def parts(position: np.ndarray) -> np.ndarray:
            totals = self._totals(others | dict(priors), position, count, first)[0]
            return totals + np.append(self._likelihood(position, units, first)[0], 0.0)

        # Any two units differ in some binary digit.
        digits = (np.arange(count) >> np.arange(max(int(count - 1).bit_length(), 1))[:, None]) % 2
        before = parts(self._positions[first])
        for is_moved in np.vstack([digits == 0, digits == 1]):
            is_moved = np.append(is_moved, False)
            after = parts(self._positions[first] + is_moved[owners] * random.standard_normal(len(owners)))
            if not np.allclose(after[~is_moved], before[~is_moved], rtol=1e-10, atol=1e-8):
                return False
        return True


def _nested(observations: Observations, site: Site, units: np.ndarray) -> tuple[ir.Axis, np.ndarray] | None:
    """An axis of a latent, with the unit of each element whose values all lie in one."""
    for axis in site.distribution.batch_axes:
        low, high = np.full(axis.size, len(units)), np.full(axis.size, -1)
        for each in observations.outcomes if axis.name in observations.dataset.sizes else ():
            if (at := observations.positions(axis.name, each)) is not None:
                is_used = observations.scored[each.places] & (at >= 0)
                np.minimum.at(low, at[is_used], units[each.places][is_used])
                np.maximum.at(high, at[is_used], units[each.places][is_used])
        if (owners := np.where(low == high, high, -1)).max() >= 0:
            return axis, owners
    return None


def may_own_latents(observations: Observations, units: np.ndarray) -> bool:
    return any(_nested(observations, site, units) for site in observations.binding.model.of_kind("latent"))


def _along(values: np.ndarray, axis: ir.Axis, axes: Sequence[ir.Axis]) -> np.ndarray:
    return np.broadcast_to(values.reshape([-1 if each == axis else 1 for each in axes]), ir.shape(axes)).ravel()


class _Proposal:
    """For each unit, a normal for its own coordinates given the leading others, as they lie in the whole fit."""

    def __init__(self, whole: np.ndarray, owners: np.ndarray, latent_of: np.ndarray) -> None:
        sizes, has_owner = np.bincount(latent_of)[latent_of], np.bincount(latent_of, owners >= 0)[latent_of] > 0
        others = np.flatnonzero(~has_owner)
        self._others = others[sizes[others].argsort(kind="stable")][: min(_MOST_REGRESSORS, len(whole) // 20)]
        self._centre, self._scale = whole[:, self._others].mean(0), whole[:, self._others].std(0) + 1e-300
        design = self._design(whole)
        inverse, order = np.linalg.pinv(design), owners.argsort(kind="stable")[np.count_nonzero(owners < 0) :]
        lengths, self._normals = np.bincount(owners[order])[owners[order]], []
        for size in np.unique(lengths).tolist():  # The units with this many coordinates go together.
            own = order[lengths == size].reshape(-1, size)
            slopes = inverse @ whole[:, own.ravel()]
            residuals = (whole[:, own.ravel()] - design @ slopes).T.reshape(*own.shape, -1)
            covariance = residuals @ residuals.swapaxes(1, 2) / len(whole)
            # It is shrunk as far as the draws are few, and widened as far as its dimension allows.
            shrunk = min(4 * size / len(whole), 1.0)
            covariance = (1 - shrunk) * covariance + np.eye(size) * (shrunk * covariance + 1e-300)
            root = np.linalg.cholesky(covariance) * (1 + 0.3 / math.sqrt(size))
            self._normals.append((owners[own[:, 0]], own, slopes, root, np.linalg.inv(root)))

    def _design(self, positions: np.ndarray) -> np.ndarray:
        return np.hstack([np.ones((len(positions), 1)), (positions[:, self._others] - self._centre) / self._scale])

    def at(
        self, positions: np.ndarray, count: int, random: np.random.Generator | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The positions, with new draws if there is a generator, and each unit's log density there."""
        positions, design = positions.copy(), self._design(positions)
        densities = np.zeros((len(positions), count))
        for units, own, slopes, root, inverse in self._normals:
            mean = (design @ slopes).reshape(-1, *own.shape)
            if random:
                noise = random.standard_normal(mean.shape)
                positions[:, own] = mean + np.einsum("uij,duj->dui", root, noise)
            else:
                noise = np.einsum("uij,duj->dui", inverse, positions[:, own] - mean)
            heights = np.log(root.diagonal(0, 1, 2)).sum(1) + 0.5 * own.shape[1] * math.log(2 * math.pi)
            densities[:, units] = -0.5 * (noise**2).sum(2) - heights
        return positions, densities
