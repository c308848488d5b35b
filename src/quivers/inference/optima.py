"""The places where optimiser paths have ended: which are the same, which may matter, and which were reached once."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from quivers.inference.pathfinder import Paths
from quivers.inference.pilots import NEGLIGIBLE, Relabel
from quivers.inference.posterior import Posterior
from quivers.inference.scans import VALLEY, Scanner, valley_between
from quivers.inference.spikes import NO_SPIKES

# An optimum may matter within so many nats of the best, and so many more for each coordinate.
_SLACK, _SLACK_PER_COORDINATE = 10.0, 0.25
# No chain crosses a valley this deep. Between two points of one curved mode, each coordinate can add a nat.
_IMPASSABLE = 10.0
# A new optimum is compared with so many of the nearest.
_NEIGHBOURS = 2
# So many of the best are combined in pairs.
_MOST_COMBINED = 32


@dataclass(frozen=True)
class PathEnd:
    """`position` is the optimum if the path `converged`, and otherwise the mean of its normal."""

    position: np.ndarray
    height: float
    elbo: float
    converged: bool
    # From its normal, the highest first, and their median log density.
    draws: np.ndarray
    typical_height: float

    def is_nested_with(self, other: PathEnd) -> bool:
        """Whether one is a spike on the other: as heavy, but far higher. No valley need part such modes."""
        rise = abs(self.height - other.height) - VALLEY - _SLACK_PER_COORDINATE * len(self.position)
        return self.converged and other.converged and abs(self.elbo - other.elbo) < min(-math.log(NEGLIGIBLE), rise)


@dataclass(eq=False)
class Optimum:
    """Paths that ended with no valley between them, and what the search has done about them."""

    # That of the path with the best ELBO, and that of the highest to have converged, if any has.
    end: PathEnd
    highest: PathEnd
    converged: bool
    # The coordinate of the scan that led here, if any, and how many scattered starts did.
    found_along: int | None
    hits: int = 0
    is_scanned: bool = False
    is_moved: bool = False
    is_switched: bool = False
    is_followed: bool = False
    # The optimum that a scan led on to, or that its pilots joined.
    successor: Optimum | None = None

    @property
    def last(self) -> Optimum:
        return self if self.successor is None else self.successor.last

    def merge_into(self, other: Optimum) -> None:
        if self.last is not other.last:
            self.last.successor = other.last


class Optima:
    """With `relabel`, each is a canonical copy."""

    def __init__(self, scanner: Scanner, relabel: Relabel | None) -> None:
        self.scanner, self.relabel = scanner, relabel
        self.spikes = NO_SPIKES
        # Those from scattered starts.
        self.num_starts = 0
        self._optima: list[Optimum] = []
        self._paths: list[Paths] = []
        self._combined: set[frozenset[Optimum]] = set()

    def __iter__(self) -> Iterator[Optimum]:
        return iter(self._optima)

    @property
    def paths(self) -> Paths:
        return Paths.joined(self._paths)

    @property
    def best(self) -> Optimum:
        return max(self, key=lambda each: each.end.elbo)

    def add(self, paths: Paths, along: Sequence[int | None] | None = None) -> list[Optimum]:
        """Return each path's optimum. They began at scattered starts, or else on scans `along` these coordinates."""
        self._paths.append(paths)
        self.num_starts += len(paths.elbo) * (along is None)
        reached = []
        for path, end in enumerate(self._ends(paths)):
            if (optimum := self._same_as(end)) is None:
                optimum = Optimum(end, end, end.converged, along[path] if along else None)
                self._optima.append(optimum)
            optimum.end = max(optimum.end, end, key=lambda each: each.elbo)
            optimum.highest = max(optimum.highest, end, key=lambda each: (each.converged, each.height))
            optimum.converged |= end.converged
            optimum.hits += along is None
            reached.append(optimum)
        return reached

    def that_may_matter(self) -> list[Optimum]:
        """The best first. An ELBO can fall far short, so a true optimum has more slack, and may qualify by height."""
        ranked = sorted(self, key=lambda each: -each.end.elbo)
        slack = self._slack

        def may_matter(optimum: Optimum) -> bool:
            end, best = optimum.end, ranked[0].end
            is_within_slack = end.elbo >= best.elbo - slack or end.height >= best.height - slack
            return end.elbo >= best.elbo + math.log(NEGLIGIBLE) or (optimum.converged and is_within_slack)

        return [each for each in ranked if may_matter(each)]

    def reached_once(self) -> list[Optimum]:
        hits: dict[Optimum, int] = {}
        for each in self:
            hits[each.last] = hits.get(each.last, 0) + each.hits
        return [each for each, count in hits.items() if count == 1 and each.converged]

    def recombined(self) -> np.ndarray:
        """Positions that differ from the best optimum in the ways of two others at once, and are high enough to matter.

        Where parts of a model each have two modes, every combination is a mode. Each pair is given only once.
        """
        best, *others = self.that_may_matter()
        pairs = itertools.combinations([each for each in others if each.converged][:_MOST_COMBINED], 2)
        new = [pair for pair in pairs if frozenset(pair) not in self._combined]
        self._combined.update(map(frozenset, new))
        rows = np.array([one.end.position + other.end.position - best.end.position for one, other in new])
        if not new:
            return rows
        self.scanner.num_gradients += len(rows)
        return rows[self.scanner.posterior.evaluate(rows)[0] >= best.end.height - self._slack]

    def are_out_of_reach(self, one: Optimum, other: Optimum) -> bool:
        """Whether it is plain, before any chain has run, that none would cross between them."""
        if not self._share_spikes(one.end, other.end):
            return True
        depth = self.scanner.valley_between(one.end.position, other.end.position)
        return depth > _IMPASSABLE + len(one.end.position) or one.end.is_nested_with(other.end)

    def _share_spikes(self, one: PathEnd, other: PathEnd) -> bool:
        return not self.spikes or np.array_equal(self.spikes.hold(one.position), self.spikes.hold(other.position))

    @property
    def _slack(self) -> float:
        return _SLACK + _SLACK_PER_COORDINATE * self.scanner.posterior.dimension

    def _ends(self, paths: Paths) -> Iterator[PathEnd]:
        positions = np.where(paths.converged[:, None], paths.ends, paths.normals.mean)
        # Each path's position and then its draws, so that one call relabels them all.
        rows = np.concatenate([positions[:, None], paths.draws], 1)
        rows = self.relabel(np.concatenate(rows)).reshape(rows.shape) if self.relabel else rows
        for path, heights in enumerate(paths.draw_log_density):
            usable = 1 + np.argsort(-heights)[: np.isfinite(heights).sum()]
            yield PathEnd(
                position=rows[path, 0],
                height=paths.end_log_density[path],
                elbo=np.fmax(paths.elbo[path], -math.inf),
                converged=bool(paths.converged[path]),
                draws=rows[path, usable if len(usable) else [0]],
                typical_height=float(np.median(heights)),
            )

    def _same_as(self, end: PathEnd) -> Optimum | None:
        alike = [each for each in self if self._share_spikes(each.end, end)]
        if not alike:
            return None
        with np.errstate(all="ignore"):
            offsets = np.array([each.end.position for each in alike]) - end.position
            distances = np.nan_to_num(np.abs(offsets) / end.draws.std(0)).max(1)
        for known in (alike[at] for at in np.argsort(distances)[:_NEIGHBOURS]):
            is_parted = self.scanner.valley_between(known.end.position, end.position) > VALLEY
            if not (is_parted or known.end.is_nested_with(end)):
                return known
        return None


def is_rival(posterior: Posterior, best: np.ndarray, other: np.ndarray, log_ratio: float) -> bool:
    """Whether an optimum is a second mode that matters: not negligible, and with a valley between it and the best.

    `log_ratio` is that of its mass to the best one's.
    """
    return log_ratio > math.log(NEGLIGIBLE) and valley_between(posterior, best, other) > VALLEY
