"""Resolve label switching: confirm a program's symmetries on its density, and map positions to one copy.

Each position takes the permutation that brings it nearest to a reference, which has a mean and a variance for every
feature of every label. The reference is refined from the positions, as in Celeux (1998), from a start that does not
depend on their labels. So the outcome is the same whichever copies the positions came from.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from quivers.inference.posterior import Posterior
from quivers.model.symmetry import Expansion, Symmetry, candidates
from quivers.morphism import Binding
from quivers.results.compiled.assignment import cheapest_assignments
from quivers.results.draws import Draws

# A symmetry must keep the log density at so many positions, to within this share of its size.
_PROBES, _ROUNDING = 4, 1e-11
# The search for interchangeable labels ends once so many have had no partner.
_MOST_FIXED = 3
_REFERENCE_ROWS, _MOST_REFINEMENTS, _BLOCK_VALUES = 512, 10, 2**18
# Fewer rows than this may show the spread between modes, or none. The reference is then the highest, and its spread
# comes from so many gradients.
_FEW_ROWS, _CURVATURE_PROBES = 64, 64
# Labels are put in order by the first feature in which neighbours differ by so many standard deviations.
_DISTINCT = 0.5
# A draw is near the border between two copies if it is within a quarter of the median distance. At least an eighth
# are, if the copies form one mode. Below the first share they are two, and below the second they hardly touch.
_NEAR, _BIMODAL, _APART = 0.25, 1 / 16, 0.01


def symmetries(binding: Binding) -> list[list[Symmetry]]:
    """The candidates, which most programs lack."""
    return binding.instance.cached("symmetries", lambda: candidates(binding.target()))


def relabel(plain: Posterior, positions: np.ndarray) -> np.ndarray:
    """Plain positions, of shape (..., dimension), all in one copy."""
    return Relabelling(plain, positions)(positions)


class Relabelling:
    """The map to one copy that suits some plain `positions`. It takes any others to the same copy.

    It is false if it leaves them all as they are. The density is checked at the positions, so draws need a
    relabelling of their own, and not one from their starts.
    """

    def __init__(self, plain: Posterior, positions: np.ndarray) -> None:
        self._binding = plain.binding
        self._references: list[_Reference] = []
        if not symmetries(plain.binding):
            return
        rows = positions.reshape(-1, plain.dimension)
        step = max(len(rows) // _REFERENCE_ROWS, 1)
        # A reference makes the rows that it was fitted to look further apart than they are, so others judge that.
        fitted, judged = (some[np.isfinite(some).all(1)] for some in (rows[::step], rows[step // 2 :: step]))
        if not (len(fitted) and len(judged) and (found := confirmed(plain, fitted))):
            return
        self._expansion = expansion = Expansion(plain.binding.target())
        if are_few := len(fitted) < _FEW_ROWS:
            fitted = fitted[[np.nan_to_num(plain.evaluate(fitted)[0], nan=-np.inf).argmax()]]
        fitted, judged = expansion.expand(fitted), expansion.expand(judged)
        floors = _conditional_variances(plain, expansion, fitted[0]) if are_few else np.zeros(fitted.shape[1])
        for number, symmetry in enumerate(found):
            later = [each for each in found[number + 1 :] if _share_elements(symmetry, each)]
            reference = _Reference(symmetry, later, fitted, judged, floors)
            if symmetry.kind == "mixture" or reference.overlaps.min() < _BIMODAL:
                self._references.append(reference)
                reference.align(fitted)
                reference.align(judged)

    def __bool__(self) -> bool:
        return bool(self._references)

    @property
    def copies(self) -> int:
        """How many it maps to the one."""
        return math.prod(math.factorial(reference.symmetry.size) for reference in self._references)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        if not self:
            return positions
        rows = positions.reshape(-1, positions.shape[-1]).copy()
        for block in np.array_split(rows, rows.size // _BLOCK_VALUES + 1):
            with np.errstate(all="ignore"):
                expanded = self._expansion.expand(block)
                has_moved = np.any([reference.align(expanded) for reference in self._references], 0)
                block[has_moved] = self._expansion.contract(expanded[has_moved])
        return rows.reshape(positions.shape)

    @property
    def notes(self) -> list[str]:
        """What a fit whose draws were relabelled must say."""
        found: dict[str, list[_Reference]] = {}
        for reference in self._references:
            found.setdefault(self._subject(reference.symmetry), []).append(reference)
        return [self._note(subject, references) for subject, references in found.items()]

    @property
    def warning(self) -> str:
        """For chains that disagree, and were not relabelled."""
        subjects = dict.fromkeys(self._subject(reference.symmetry) for reference in self._references)
        return (
            f"The posterior is the same when {' or '.join(subjects)} switch, so chains may sit in different copies of "
            "it. `quivers.fit` relabels the draws to one copy."
        )

    def _names(self, elements: np.ndarray) -> list[str]:
        latents = self._binding.model.latents
        return [f"`{latents[number].name}`" for number in np.unique(self._expansion.owners(elements))]

    def _subject(self, symmetry: Symmetry) -> str:
        names = ", ".join(self._names(symmetry.elements))
        if symmetry.kind == "sign":
            return f"the signs of {names}" + f" for one `{symmetry.object}`" * bool(symmetry.object)
        return f"the labels of `{symmetry.object}`" if symmetry.object else f"the components in {names}"

    def _note(self, subject: str, references: Sequence[_Reference]) -> str:
        symmetry, key = references[0].symmetry, references[0].key
        names = self._names(symmetry.elements[:, key])
        if symmetry.kind == "sign":
            copy = f"the first clear element of {names[0]} is positive"
        else:
            owners = self._expansion.owners(symmetry.elements[0])
            part = "an element of " * int((owners == owners[key]).sum() > 1)
            latents = self._binding.model.latents
            names = [f"`{latents[number].name}`" for number in self._expansion.owners(symmetry.elements[:, key])]
            copy = f"{part}{names[0]} increases" if len(set(names)) == 1 else " < ".join(names)
            moved = np.append(symmetry.elements, symmetry.pairs)
            if not np.isin(self._expansion.elements(owners[key]), moved).all():
                copy = f"among those that can switch, {copy}"
        note = (
            f"The posterior is the same when {subject} switch, so the draws are relabelled to one copy, in which "
            f"{copy} on average."
        )
        if max(reference.overlaps.max() for reference in references) > _APART:
            note += " Some copies overlap, so relabelling shapes the marginals, and parts them more than the data do."
        return note


def confirmed(plain: Posterior, positions: np.ndarray) -> list[Symmetry]:
    """The candidates that keep the density at some of these rows, each among the labels for which it does."""
    if not symmetries(plain.binding):
        return []
    probes = positions[np.linspace(0, len(positions) - 1, _PROBES).astype(int)]
    # An optimiser may end where two components are equal, and there any swap keeps the density.
    probes = probes + 1e-3 * np.abs(probes) * np.random.default_rng(0).standard_normal(probes.shape)
    heights = plain.evaluate(probes)[0]
    if not (is_finite := np.isfinite(heights)).any():
        return []
    expansion = Expansion(plain.binding.target())
    density = _Probes(plain, expansion, expansion.expand(probes[is_finite]), heights[is_finite])
    found: list[Symmetry] = []
    for guesses in symmetries(plain.binding):
        # A flip of all the labels together adds nothing to a flip of each.
        flipped = [each.elements[0] for each in found if each.kind == "sign" and each.object]
        is_joint_flip = guesses[0].kind == "sign" and not guesses[0].object
        if not (is_joint_flip and flipped and np.isin(guesses[0].elements, np.concatenate(flipped)).all()):
            found += next(filter(None, map(density.classes, guesses)), [])
    return found


@dataclass(frozen=True)
class _Probes:
    plain: Posterior
    expansion: Expansion
    expanded: np.ndarray
    heights: np.ndarray

    def classes(self, symmetry: Symmetry) -> list[Symmetry]:
        """The swaps of one label with each of some others generate every permutation of them."""
        left, fixed, found = np.arange(symmetry.size), 0, []
        while len(left) > 1 and fixed < _MOST_FIXED:
            is_alike = np.array([True, *(self._allow_swap(symmetry, left[0], other) for other in left[1:])])
            if is_alike[1:].any():
                found.append(symmetry.among(left[is_alike]))
            else:
                fixed += 1
            left = left[~is_alike]
        return found

    def _allow_swap(self, symmetry: Symmetry, one: int, other: int) -> bool:
        swapped, orders = self.expanded.copy(), np.tile(np.arange(symmetry.size), (len(self.expanded), 1))
        orders[:, [one, other]] = other, one
        symmetry.permute(swapped, orders)
        changes = self.plain.evaluate(self.expansion.contract(swapped))[0] - self.heights
        return bool((np.abs(changes) <= _ROUNDING * (np.abs(self.heights) + swapped.shape[1] + 100)).all())


def _conditional_variances(plain: Posterior, expansion: Expansion, row: np.ndarray) -> np.ndarray:
    """Roughly, from the curvature at an expanded position. In many dimensions, elements share their probes."""
    elements, sizes = np.arange(len(row)), np.abs(row) + 1e-3
    probes = 1 + elements % _CURVATURE_PROBES
    points = np.tile(row, (probes.max() + 1, 1))
    points[probes, elements] += 1e-5 * sizes
    gradients = expansion.expand(plain.evaluate(expansion.contract(points))[1])
    with np.errstate(all="ignore"):
        return np.nan_to_num(1e-5 * sizes / np.abs(gradients[probes, elements] - gradients[0]), posinf=0.0)


def _share_elements(one: Symmetry, other: Symmetry) -> bool:
    return bool(np.isin(one.elements, other.elements).any())


class _Reference:
    """Where each label of one symmetry lies. `later` symmetries move some of its elements, and are resolved after it.

    `key` is the feature that orders the labels. `overlaps` has, for each two, the share of draws near their border.
    """

    def __init__(
        self, symmetry: Symmetry, later: Sequence[Symmetry], fitted: np.ndarray, judged: np.ndarray, floors: np.ndarray
    ) -> None:
        self.symmetry, self._later = symmetry, later
        features = self._features(fitted)
        self._centre = features.mean((0, 1))
        self._refine(features - self._centre, np.median(floors[symmetry.elements], 0))
        self._put_in_order()
        self.overlaps = self._overlaps(self._features(judged) - self._centre)

    def align(self, expanded: np.ndarray) -> np.ndarray:
        """Relabel the rows in place, and say which have moved."""
        orders = self._assign(self._features(expanded) - self._centre)
        has_moved = (orders != np.arange(self.symmetry.size)).any(1)
        moved = expanded[has_moved]
        self.symmetry.permute(moved, orders[has_moved])
        expanded[has_moved] = moved
        return has_moved

    def _features(self, expanded: np.ndarray) -> np.ndarray:
        """Sorting along a later symmetry's labels hides which of its copies a row is in."""
        expanded = expanded.copy() if self._later else expanded
        for each in reversed(self._later):
            expanded[:, each.elements] = np.sort(each.features(expanded), 1) * each.signs
        return self.symmetry.features(expanded)

    def _refine(self, features: np.ndarray, floors: np.ndarray) -> None:
        """Order statistics are the same in every copy. They give the first variances, and choose a typical row."""
        rows, ordered = np.arange(len(features))[:, None], np.sort(features, 1)
        squares = (ordered - ordered.mean(0)) ** 2
        pooled = squares.mean((0, 1)) + 1e-10 * (ordered**2).mean((0, 1)) + 1e-100
        self._means = features[(squares / pooled).sum((1, 2)).argmin()]
        self._variances = np.broadcast_to(floors + pooled, self._means.shape)
        previous = np.empty(0)
        for _ in range(_MOST_REFINEMENTS):
            if np.array_equal(orders := self._assign(features), previous):
                break
            aligned, previous = features[rows, orders], orders
            self._means = aligned.mean(0)
            self._variances = floors + (len(rows) * aligned.var(0) + pooled) / (len(rows) + 1)

    def _put_in_order(self) -> None:
        orders = self._means.argsort(0)
        means, variances = (np.take_along_axis(x, orders, 0) for x in (self._means, self._variances))
        gaps = (np.diff(means, axis=0) / np.sqrt((variances[1:] + variances[:-1]) / 2)).min(0)
        self.key = int((gaps >= min(_DISTINCT, gaps.max())).argmax())
        self._means, self._variances = self._means[orders[:, self.key]], self._variances[orders[:, self.key]]

    def _assign(self, features: np.ndarray) -> np.ndarray:
        """For each row, the label that each of the reference's labels takes."""
        count, size, width = features.shape
        flat = features.reshape(-1, width)
        costs = flat**2 @ (1 / self._variances).T - flat @ (2 * self._means / self._variances).T
        costs = np.nan_to_num(costs, nan=0.0, posinf=0.0, neginf=0.0).reshape(count, size, size).swapaxes(1, 2)
        return cheapest_assignments(costs)

    def _overlaps(self, features: np.ndarray) -> np.ndarray:
        aligned = features[np.arange(len(features))[:, None], self._assign(features)]
        directions = (self._means[:, None] - self._means) / (self._variances[:, None] + self._variances)
        along = aligned.swapaxes(0, 1) @ directions.swapaxes(1, 2)
        one, other = np.triu_indices(self.symmetry.size, 1)
        distances = along[one, :, other] + along[other, :, one]
        return (distances <= _NEAR * np.median(distances, 1, keepdims=True)).mean(1)


def in_random_copies(draws: Draws) -> Draws:
    """Each draw in a copy of its own, chosen at random: draws of the whole posterior, as the program defines it."""
    binding = draws.binding
    if not symmetries(binding) or not draws.count:
        return draws
    target = binding.target()
    coordinates = [x.reshape(draws.count, -1) for x in draws.computed(target.inverse)]
    positions = torch.cat(coordinates, 1).numpy(force=True)
    # A value that has rounded to the end of its range has no coordinates, and stays as it is.
    rows = np.flatnonzero(np.isfinite(positions).all(1))
    if not len(rows) or not (found := confirmed(Posterior.of(binding, "auto"), positions[rows])):
        return draws
    expansion, random = Expansion(target), np.random.default_rng([draws.seed, 3])
    expanded = expansion.expand(positions[rows])
    for symmetry in reversed(found):
        symmetry.permute(expanded, random.random((len(rows), symmetry.size)).argsort(1))
    moved = Draws.at(binding, expansion.contract(expanded)[None], draws.seed).latents
    places = (torch.from_numpy(rows).to(binding.device),)
    latents = {name: values.index_put(places, moved[name]) for name, values in draws.latents.items()}
    return Draws(binding, draws.shape, latents, draws.params, draws.seed)
