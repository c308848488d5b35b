"""Whether a posterior is improper, and which latent runs off.

A high density far away proves nothing, as the neck of a funnel shows. The evidence here is mass: a region that goes on
for ever, and whose cross-section holds no less as it goes. Three kinds are tried.

- A ray, from a point that has been jittered in every coordinate, so that its neighbours would do as well.
- A direction in which the gradient never has a component, as when flat coefficients are collinear.
- A scale, with a normal distribution of the locations that is refitted as the scale moves, and bounds the mass below.

Finding none does not prove a posterior proper.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from quivers.distributions.kronecker import Grids
from quivers.distributions.supports import Increasing, Interval, Support, Vectors, ZeroSum
from quivers.inference.journal import remembered
from quivers.inference.posterior import Posterior
from quivers.ir import count
from quivers.model.dependence import ancestors
from quivers.model.model import Site
from quivers.util import cached_property

# Rays follow so many coordinates, directions combine so many, and so many locations move with a scale.
_MOST_RAYS, _MOST_COMBINED, _MOST_REFITTED, _MOST_SCALES = 64, 100, 48, 8
# Positions are jittered, and gradients differenced, by these shares of their size.
_CANDIDATES, _JITTER, _STEP = 16, 1e-9, 1e-6
# Beyond this size, rounding would hide a fall in the log density.
_RESOLVED = 1e9
# A logarithm past the first has run off. Searches start within the second, and squares are finite up to the third.
_RUN_OFF, _FURTHEST_START, _FURTHEST = 9.0, 45.0, 300.0
# Distances along a ray, for a logarithm and for a location. The near ones guard against formulae that lose all their
# digits at the far ones. From each to the next, the mass may fall by so much.
_LOG_REACHES, _REACHES = np.array([20.0, 30.0, 200.0, 250.0, 300.0]), np.array([1e6, 1e10, 1e40, 1e70, 1e100])
_FALLS = np.array([0.5, 0.5, 1e-6, 1e-6])
# A direction's curvature must be below the first share and, estimated again further along, below the second. It is
# then followed for so many conditional standard deviations.
_SINGULAR, _FLAT_REACHES = (1e-3, 1e-9), np.array([1e3, 1e8, 1e10, 1e12])
# A scale is followed down, or up, until the locations are known to this share of their size. Its mass must then have
# held up over so many factors of e, of which the last few are blurred by rounding.
_LAST_DIGITS, _WINDOW, _BLURRED, _LEVEL = (1e-14, 1e-12), 20, 6, 1e-3
_REFITS, _STEEP, _MOST_FALLS = 10, 5.0, 3


@dataclass(frozen=True)
class Improper:
    latent: str
    reason: str

    @property
    def warning(self) -> str:
        return f"The posterior is improper, so the draws of `{self.latent}` run off: {self.reason}"


@remembered
def improper(posterior: Posterior, positions: np.ndarray) -> Improper | None:
    """`positions`, of shape (..., dimension), are where optimisers or chains have got to.

    With proper priors and no `score`, it evaluates nothing unless some of them have run to the end of a range.
    """
    if not positions.size:
        return None
    total = positions.size // posterior.dimension
    kinds = posterior.binding.instance.cached(("tails", posterior.passes), lambda: _Kinds(posterior))
    # Under a proper prior, the likelihood can still be unbounded.
    logarithms = np.flatnonzero(kinds.is_logarithm)
    has_run_off = np.zeros(posterior.dimension, bool)
    some = _rows_at(positions, np.arange(0, total, total // (4 * _CANDIDATES) + 1))
    has_run_off[logarithms] = (np.abs(some[:, logarithms]) > _RUN_OFF).any(0)
    suspects = kinds.leading(kinds.is_flat | kinds.is_scored | has_run_off, _MOST_RAYS, np.ptp(some, 0))
    if not len(suspects):
        return None
    with np.errstate(all="ignore"):
        spread = _rows_at(positions, np.unique(np.linspace(0, total - 1, _CANDIDATES).astype(int)))
        searches = [_Search(posterior, kinds, base, suspects) for base in _bases(posterior, spread)]
        for search in searches:
            if found := search.along_axes():
                return found
        # These move the other coordinates too, so it matters less where they start.
        return (searches[0].in_combination() or searches[0].along_scales()) if searches else None


class _Kinds:
    """What the program says of each coordinate. A logarithm, or a logit, belongs to a range that has an end."""

    def __init__(self, posterior: Posterior) -> None:
        model, supports = posterior.binding.model, posterior.target.supports
        sizes = np.array([count(array.axes) for array in posterior.coordinates], int)
        self.names = [site.name for site in model.latents]
        self.owners = np.repeat(np.arange(len(sizes)), sizes)
        self._sizes = sizes[self.owners]
        kinds = [_kind(support, size) for support, size in zip(supports, sizes, strict=True)]
        self.is_location, self.is_logarithm = np.hstack([np.empty((2, 0), bool), *kinds])
        scored = frozenset().union(*(score.array.node.free for score in model.scores))
        flat = {site.name for site in model.latents if _is_flat(site, site.name in scored)}
        below = {name for name in self.names if flat & ancestors(model, [name])} - flat if flat else set()
        self.is_flat, self.is_scored, self.is_below_flat = (
            np.array([name in names for name in self.names], bool)[self.owners] for names in (flat, scored, below)
        )

    def leading(self, is_wanted: np.ndarray, most: int, distances: np.ndarray | None = None) -> np.ndarray:
        """Those of the smallest latents first, and among them, those that have gone furthest."""
        wanted = np.flatnonzero(is_wanted)
        nearness = wanted if distances is None else -distances[wanted]
        return wanted[np.lexsort((nearness, self._sizes[wanted]))[:most]]

    def name(self, coordinate: int) -> str:
        return self.names[self.owners[coordinate]]


def _is_flat(site: Site, is_scored: bool) -> bool:
    """Between two bounds, a flat prior is proper, unless it only stands in for one that a `score` gives."""
    is_open = not site.distribution.family.proper and (is_scored or len(site.distribution.bounds) < 2)
    return site.kind == "latent" and (is_open or site.first_rows is not None)


def _kind(support: Support, size: int) -> np.ndarray:
    """Which coordinates are locations, and which logarithms. One whose bound may be infinite counts as neither."""
    kind = np.zeros((2, size), bool)
    if isinstance(support, Increasing):
        kind[1] = True
        kind[:, :: max(support.axes[-1].size, 1)] = _kind(support.each, 1)
    elif isinstance(support, Interval):
        low, high = support.low, support.high
        kind[0] = low.is_const(-math.inf) and high.is_const(math.inf)
        kind[1] = any(end.op == "const" and math.isfinite(end.attr) for end in (*support.lows, *support.highs))
    else:
        kind[0] = isinstance(support, Vectors | ZeroSum | Grids)
    return kind


def _rows_at(positions: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Reshaping would copy all the draws of chains that have room for more."""
    positions = np.atleast_2d(positions)
    return positions[np.unravel_index(numbers, positions.shape[:-1])]


def _bases(posterior: Posterior, rows: np.ndarray) -> list[np.ndarray]:
    """The highest of some positions, which has run furthest if any has, and a typical one."""
    some = rows[np.isfinite(rows).all(1)]
    heights = posterior.evaluate(some)[0] if len(some) else np.empty(0)
    order = [at for at in np.argsort(-heights) if np.isfinite(heights[at])]
    return [some[at] for at in dict.fromkeys(order[:1] + order[len(order) // 2 :][:1])]


class _Search:
    """From one position. A ray is one of the `suspects`, with the side to which it moves."""

    def __init__(self, posterior: Posterior, kinds: _Kinds, position: np.ndarray, suspects: np.ndarray) -> None:
        self.coordinates, self.sides = np.repeat(suspects, 2), np.tile([1.0, -1.0], len(suspects))
        self.posterior, self.kinds, self.random = posterior, kinds, np.random.default_rng(0)
        # Beside a scale that has run off, even the furthest reach would be short.
        limits = np.where(kinds.is_logarithm, _FURTHEST_START, math.exp(_FURTHEST_START))
        self.position = position = position.clip(-limits, limits)
        self.sizes = np.where(kinds.is_logarithm, 1.0, np.abs(position) + 1e-3)
        self.base = self._jittered()

    def _jittered(self) -> np.ndarray:
        return self.position + _JITTER * self.sizes * self.random.standard_normal(len(self.sizes))

    def _heights(self, base: np.ndarray, moves: np.ndarray) -> np.ndarray:
        return self.posterior.evaluate(base + moves)[0]

    def _masses(self, base: np.ndarray, rays: np.ndarray, places: slice) -> np.ndarray:
        """At some reaches of some rays, the log mass within a factor of e. A location's must fall faster than 1 / x."""
        coordinates = self.coordinates[rays]
        is_logarithm, sizes = self.kinds.is_logarithm[coordinates, None], 1 + np.abs(self.position[coordinates, None])
        reaches = np.where(is_logarithm, _LOG_REACHES[places], sizes * _REACHES[places])
        points, values = np.tile(base, (reaches.size, 1)), self.sides[rays, None] * reaches
        points[np.arange(reaches.size), np.repeat(coordinates, reaches.shape[1])] = values.ravel()
        return self.posterior.evaluate(points)[0].reshape(reaches.shape) + np.where(is_logarithm, 0.0, np.log(reaches))

    @cached_property
    def _far(self) -> np.ndarray:
        """The log mass at the last two reaches of each ray."""
        return self._masses(self.base, np.arange(len(self.sides)), slice(-2, None)).T

    def along_axes(self) -> Improper | None:
        before, last = self._far
        # A proper prior may fall too slowly to see, so against one the mass must grow.
        least = np.where(self.kinds.is_flat[self.coordinates], -_FALLS[-1], 1.0)
        for ray in np.flatnonzero((last - before >= least) & (before > -_RESOLVED)):
            if all(_holds_up(self._masses(self._jittered(), np.array([ray]), slice(None))[0]) for _ in range(3)):
                return self._runs_off(self.coordinates[ray], self.sides[ray])
        return None

    def along_scales(self) -> Improper | None:
        kinds, coordinates, sides = self.kinds, self.coordinates, self.sides
        if not len(locations := kinds.leading(kinds.is_location, _MOST_REFITTED)):
            return None
        # Each location that widens with a scale adds 1 to the power by which the mass goes.
        before, last = self._far
        powers = (last - before) / (_LOG_REACHES[-1] - _LOG_REACHES[-2])
        is_hopeless = (powers < -len(locations) - 0.5) & (last > -_RESOLVED)
        is_open = kinds.is_flat[coordinates] & ((sides > 0) | kinds.is_scored[coordinates])
        is_open |= sides * self.position[coordinates] > _RUN_OFF
        for ray in np.flatnonzero(kinds.is_logarithm[coordinates] & is_open & ~is_hopeless)[:_MOST_SCALES]:
            if self._keeps_its_mass(coordinates[ray], sides[ray], locations):
                return self._runs_off(coordinates[ray], sides[ray])
        return None

    def _runs_off(self, coordinate: int, side: float) -> Improper:
        kinds = self.kinds
        if kinds.is_logarithm[coordinate] and side < 0:
            way = "nears the lower end of its range"
        else:
            way = "grows" if side > 0 else "decreases"
        if kinds.is_flat[coordinate]:
            remedy = "Give it a proper prior."
        elif kinds.is_scored[coordinate]:
            remedy = "A `score` outweighs its prior."
        else:
            remedy = "The likelihood is unbounded there, as when data are fitted exactly. Keep it away with a bound."
        return Improper(kinds.name(coordinate), f"the mass does not fall away as it {way}. {remedy}")

    def _keeps_its_mass(self, scale: int, side: float, locations: np.ndarray) -> bool:
        """Where rounding leaves too short a way to judge by, it starts again from further back."""
        origin = self.base[scale]
        for _ in range(3):
            if (masses := self._follow(scale, origin, side, locations)) is None:
                return False
            if len(masses) >= _WINDOW:
                least = -_LEVEL if self.kinds.is_flat[scale] else 1.0
                return masses[-_BLURRED] - masses[-_WINDOW] > least and masses[-1] > masses[-_BLURRED] - 0.5
            origin -= side * (_WINDOW + 1 - len(masses))
        return False

    def _follow(self, scale: int, origin: float, side: float, locations: np.ndarray) -> list[float] | None:
        """The log mass at each step of a scale, as far as floats can go. There is none if it falls away."""
        normal = _Normal(self.posterior, self.base, locations, 1e-3 * self.sizes[locations], self.random)
        masses: list[float] = []
        distance, falls = 0.0, 0
        while side * origin + distance < _FURTHEST:
            normal.centre[scale] = origin + side * distance
            mass = normal.refit()
            if normal.resolution < _LAST_DIGITS[int(side > 0)]:
                break
            fall = masses[-1] - mass if masses else 0.0
            falls = falls + 1 if fall > 0.3 else 0
            if not math.isfinite(mass) or fall > _STEEP or falls >= _MOST_FALLS:
                return None
            masses.append(mass)
            distance += max(1.0, distance / 40)
        return masses

    def in_combination(self) -> Improper | None:
        """Flat locations move singly, and as a whole each latent that is drawn from them, or has too many."""
        kinds = self.kinds
        flat = kinds.leading(kinds.is_flat & kinds.is_location, _MOST_COMBINED)
        is_rest = (kinds.is_below_flat | kinds.is_flat) & kinds.is_location
        is_rest[flat] = False
        below = np.unique(kinds.owners[is_rest])
        if not len(flat) or len(flat) + len(below) < 2:
            return None
        basis = np.vstack([flat[:, None] == np.arange(len(self.base)), below[:, None] == kinds.owners]).astype(float)
        outwards = np.where(kinds.is_flat & kinds.is_location, self.base, 0.0)
        reaches = _REACHES[:, None] * outwards / np.abs(outwards).max()
        if all(_holds_up(self._heights(self._jittered(), reaches) + np.log(_REACHES)) for _ in range(3)):
            reason = "the density does not fall as they are all multiplied, as when predictors separate the outcomes"
            return self._together(flat, self.base[flat], reason)
        if (weights := self._null_direction(basis)) is not None:
            reason = "the density is the same however far they move together, so the data fix only a combination"
            firsts = np.searchsorted(kinds.owners, below)
            is_flat = np.append(np.ones(len(flat), bool), kinds.is_flat[firsts])
            return self._together(np.append(flat, firsts)[is_flat], weights[is_flat], reason)
        return None

    def _together(self, flat: np.ndarray, weights: np.ndarray, reason: str) -> Improper:
        moving = flat[np.abs(weights) >= 1e-3 * np.abs(weights).max()]
        names = list(dict.fromkeys(map(self.kinds.name, moving)))
        listed = ", ".join(f"`{name}`" for name in names)
        return Improper(names[0], f"with flat priors on {listed}, {reason}. Give them proper priors.")

    def _null_direction(self, basis: np.ndarray) -> np.ndarray | None:
        """Its weights, in conditional standard deviations. The second estimate is made where the first leads."""
        base, steps = self.base, _STEP * (basis * self.sizes).max(1)
        for singular, reach in zip(_SINGULAR, _FLAT_REACHES, strict=False):
            gradients = self.posterior.evaluate(np.vstack([base, base + steps[:, None] * basis]))[1] @ basis.T
            curvature = (gradients[0] - gradients[1:]) / steps[:, None]
            units = np.abs(curvature.diagonal()) ** -0.5
            scaled = curvature * units * units[:, None]
            if not np.isfinite(scaled).all():
                return None
            _, values, vectors = np.linalg.svd(scaled)
            if values[-1] > singular * values[0]:
                return None
            direction = (vectors[-1] * units) @ basis
            ahead, behind = self._heights(base, np.outer([reach, -reach], direction))
            direction = direction if ahead >= behind else -direction
            base, steps = base + _FLAT_REACHES[0] * direction, 3 * units
        offsets = (base - self.position + self._jittered() for _ in range(3))
        lines = (self._heights(each, np.outer(_FLAT_REACHES, direction)) for each in offsets)
        return vectors[-1] if all(np.ptp(line) < 1 and abs(line[0]) < _RESOLVED for line in lines) else None


def _holds_up(masses: np.ndarray) -> bool:
    return bool(masses[0] > -_RESOLVED and (np.diff(masses) >= -_FALLS).all())


class _Normal:
    """A normal distribution of some locations, with the other coordinates held at its `centre`."""

    def __init__(
        self,
        posterior: Posterior,
        centre: np.ndarray,
        locations: np.ndarray,
        widths: np.ndarray,
        random: np.random.Generator,
    ) -> None:
        self.posterior, self.centre, self.locations = posterior, centre.copy(), locations
        # A root of the covariance, by rows. Its inverse and determinant are kept as it changes, as it grows too
        # ill-conditioned to give them.
        self._root, self._inverse, self._log_volume = np.diag(widths), np.diag(1 / widths), np.log(widths).sum()
        noise, axes = random.standard_normal((2, len(locations))), np.eye(len(locations))
        self._noise, self._axes = np.vstack([noise, -noise]), np.vstack([axes, -axes])

    @property
    def resolution(self) -> float:
        """The least conditional standard deviation, as a share of the values that its location takes."""
        sizes = np.abs(self.centre[self.locations]) + np.abs(self._root).max(0)
        return float((1 / (np.abs(self._inverse).max(1) * sizes)).min())

    def refit(self) -> float:
        """By Newton's method. It gives the variational bound on the log mass, up to a constant."""
        size = len(self.locations)
        for _ in range(_REFITS):
            gradients = self._evaluate(self._axes)[1][:, self.locations] @ self._root.T
            if not np.isfinite(gradients).all():
                return math.nan
            curvature = (gradients[size:] - gradients[:size]) / 2
            values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
            values = np.maximum(np.abs(values), 1e-4)
            step = vectors @ (gradients.mean(0) @ vectors / values)
            self.centre[self.locations] += step @ self._root
            self._root = (vectors / np.sqrt(values)) @ vectors.T @ self._root
            self._inverse = self._inverse @ (vectors * np.sqrt(values)) @ vectors.T
            self._log_volume -= np.log(values).sum() / 2
            if max(np.abs(np.log(values)).max(), np.abs(step).max()) < _LEVEL:
                break
        return float(self._evaluate(self._noise)[0].mean() + self._log_volume)

    def _evaluate(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = np.tile(self.centre, (len(offsets), 1))
        points[:, self.locations] += offsets @ self._root
        return self.posterior.evaluate(points)
