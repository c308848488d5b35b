"""The default model's posterior over the segmentations of a whole series."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from scipy.ndimage import maximum_filter1d
from scipy.special import logsumexp, softmax
from torch import Tensor

from quivers.changepoint.compiled import scales
from quivers.changepoint.compiled.columns import SHARED, TOUCHES, shared_ratios
from quivers.changepoint.compiled.run_lengths import NEARBY
from quivers.changepoint.contrasts import APART, Contrasts
from quivers.changepoint.effects import Change, Effect, level_at
from quivers.changepoint.filter import Lattice, RefusedRow, sum_nearby
from quivers.changepoint.hazards import HazardTable, hazard_for_series
from quivers.changepoint.humps import median
from quivers.changepoint.learning import COMPARED, Learner
from quivers.changepoint.noise import Column, Noise, out_of_range
from quivers.changepoint.ranks import log_support
from quivers.changepoint.repetitions import mean_of_replicates
from quivers.changepoint.reshaping import measure, sharp_reshapings
from quivers.changepoint.segments import place_of
from quivers.changepoint.series import Columns, read_periods, read_times
from quivers.changepoint.steps import Side, level_from, levels_around
from quivers.util import cached_property

# How many candidate runs each column keeps, and how many while noises are compared. With too few, the evidence of a
# faint change is lost, and wandering seems to explain it better.
_RUNS, _COMPARING_RUNS = 64, 24
# The most that a column's odds of a change are taken to be, which is about what their rounding allows.
_CERTAIN = 1e12
# Below these log odds, a shared change has no rivals worth counting.
_UNLIKELY = -4.0
# A rival noise is worth a lattice at these odds: in a lone column without changes, and in any other.
_LEAST_ODDS = 0.1, 0.01
# Fewer first values than this are outliers, and no segment.
_SHORTEST_START = 3
# A change that is this probable nearby is reported, even if the likeliest segmentation lacks it.
_PROBABLE = 0.7


class DefaultPosterior:
    """Each column has its own lattice. They are built again when needed, since together they would be large."""

    def __init__(self, values: Any, hazard: Any, exact: bool, season: Any, elapsed: Any) -> None:
        self._columns, periods = Columns.of(values), read_periods(season)
        self.series, self._exact = self._columns.table(values), exact
        count, width = self.series.shape
        self.times = read_times(elapsed, count)
        self._readings = mean_of_replicates(self.series, self.times)
        self._hazards = HazardTable(hazard_for_series(hazard, self.times[-1] - self.times[0] + 1))
        plain = Column(Noise(), self._hazards.typical, 1.0)
        try:
            for readings in self.series.T:
                plain.rows(readings, self.times, np.zeros(scales.MEMORY_SIZE))
        except RefusedRow as refused:
            raise out_of_range(readings[refused.row], place_of(values, refused.row)) from None
        learner = Learner(self._hazards, hazard is not None, 1 / width, periods, _COMPARING_RUNS)
        self.noises, power, self._rivals = learner.learn(self._readings, self.times, 8 * COMPARED, is_stream=False)
        self._readings = np.transpose(
            [x.active(own, self.times) for x, own in zip(self.noises, self._readings.T, strict=True)]
        )
        # The log of what multiplies each column's prior odds of a change, at the places of shared changes.
        self._boosts: dict[int, np.ndarray] = {}
        self._own_evidences: dict[int, np.ndarray] = {}
        self.log_evidence, self._own, chances, nearby = self._solve()
        shared = self._pool(chances, power) if width > 1 else np.zeros(count)
        self._share_evidence(chances)
        if self._boosts:
            _, self._own, chances, nearby = self._solve()
        # For each column, the stretches in which it is taken to have no change.
        self._barred = [[slice(self._settled(column)), *self._refute(column)] for column in range(width)]
        for column, stretches in enumerate(self._barred):
            for stretch in stretches:
                chances[stretch, column] = 0.0
        # For a change that only the residuals show, the probability that it was in a column.
        self._blamed: dict[tuple[int, int], float] = {}
        if contrasts := Contrasts.of(self._readings, self.times, self.noises):
            self._add_hidden(contrasts, learner, chances, nearby)
        # The changes in a season's shape, by their index and column.
        self._reshaped: dict[tuple[int, int], Effect] = {}
        self._add_reshapings(chances, nearby)
        nearby, probability = np.minimum(nearby, sum_nearby(chances)), np.maximum(shared, chances.max(1))
        self.nearby = np.maximum(sum_nearby(shared), nearby.max(1)).clip(max=1.0)
        self._touches = self._merge(self._own, probability)
        self._chances = {
            (at, column): nearby[own, column] * self._blamed.get((own, column), 1.0)
            for at, touched in self._touches.items()
            for column, own in touched.items()
        }
        self.solution = list(self._touches), np.append(probability, 1.0)

    def _lattice(self, column: int, exact: bool, noise: Noise | None = None) -> Lattice:
        boosts = {at: each[column] for at, each in self._boosts.items()}
        return self._lattice_of(self._readings[:, column], noise or self.noises[column], boosts, exact)

    def _lattice_of(self, readings: np.ndarray, noise: Noise, boosts: dict[int, float], exact: bool) -> Lattice:
        model = Column(noise, self._hazards.typical, 1 / self._columns.count)
        rows = model.rows_of_whole(readings, self.times)
        rows[list(boosts), scales.LOG_START] += list(boosts.values())
        # One last value is an outlier until another bears it out.
        rows[np.flatnonzero(readings == readings)[1:][-1:], scales.LOG_START] = scales.LOG_NEVER
        return Lattice(model, rows, self._hazards.hazard, exact, None, _RUNS)

    def _settled(self, column: int) -> int:
        """A segment takes its first values on trust, and the series' own first has no earlier segment to disown them.

        So a change among the first few counts only if all that come before it lie to one side of those that follow.
        """
        present = np.flatnonzero(~np.isnan(self._readings[:, column]))
        if len(present) < 5:
            return len(self.series)
        first, values = min(len(present) // 5, Column.settling), self._readings[present[: 3 * Column.settling], column]
        for at in range(_SHORTEST_START, first):
            if values[:at].min() > values[at:].max() or values[:at].max() < values[at:].min():
                return int(present[at])
        return int(present[first])

    def _add_hidden(self, contrasts: Contrasts, learner: Learner, chances: np.ndarray, nearby: np.ndarray) -> None:
        """Add the changes that show only in what the other columns leave unexplained of one."""
        table = contrasts.residuals(self._readings, self.times, self.noises)
        noises = learner.learn(table, self.times, 8 * COMPARED, is_stream=False).noises
        known, found = np.array([at for own in self._own for at in own]), []

        def shift(which: int, start: int, at: int, stop: int) -> Effect:
            sides = (noises[which].adjusted(table[rows, which], self.times[rows]) for rows in np.s_[start:at, at:stop])
            before, after = (level_at(self.times[at], *side) for side in sides)
            return Effect(which, None, 1.0, before, after)

        for own, residuals, noise in zip(contrasts.columns, table.T, noises, strict=True):
            lattice = self._lattice_of(residuals, noise, {}, self._exact)
            changes, probability = lattice.solution
            for start, at, stop in zip([0, *changes], changes, [*changes, len(table)][1:], strict=False):
                if at > APART and not (np.abs(known - at) <= APART).any():
                    blamed = contrasts.blame([shift(which, start, at, stop) for which in range(len(noises))])
                    near = slice(at - APART, min(at + APART, len(table)))
                    found.append((blamed.get(own, 0.0), at, blamed, near, probability[near], lattice.nearby[near]))
        # The residual that shifted most places the change best.
        for _, at, blamed, near, probability, within in sorted(found, key=lambda each: -each[0]):
            for column, share in blamed.items() if not (np.abs(known - at) <= APART).any() else ():
                known, chances[near, column], nearby[near, column] = np.append(known, at), probability, within
                self._blamed[at, column] = share
                bisect.insort(self._own[column], at)

    def _add_reshapings(self, chances: np.ndarray, nearby: np.ndarray) -> None:
        """Add the sharp changes in a season's shape. Beside a change of level within a cycle, the greater is kept."""
        for column, (noise, own) in enumerate(zip(self.noises, self._own, strict=True)):
            for season, reshaping in sharp_reshapings(noise):
                first, at, stop = self.times.searchsorted(reshaping.stop + season.period * np.arange(-1, 2)).tolist()
                near = [each for each in own if first < each < stop]
                values = noise.to_model(self._readings[first:stop, column], self.times[first:stop])
                sides = ([x[x == x] for x in np.split(values, [each - first])] for each in near)
                steps = (abs(median(a) - median(b)) for a, b in sides if len(a) and len(b))
                if max(steps, default=0.0) > np.abs(reshaping.difference).max() / 2:
                    continue
                named, side = (column, self._columns.name(column)), (self._readings[:, column], self.times)
                if not (effect := measure(named, noise, (season, reshaping), side)):
                    continue
                own[:] = sorted({*own} - {*near} | {at})
                chances[first + 1 : stop, column] = nearby[first + 1 : stop, column] = 0.0
                chances[at, column] = nearby[at, column] = reshaping.probability
                self._barred[column].append(slice(first, stop))
                self._reshaped[at, column] = effect

    def _solve(self) -> tuple[float, list[list[int]], np.ndarray, np.ndarray]:
        """The log evidence, each column's most probable changes, and its probability of one at and near each place."""
        log_evidence, own, chances, nearby = 0.0, [], np.zeros(self.series.shape), np.zeros(self.series.shape)
        for column in range(self._columns.count):
            lattice, settled = self._lattice(column, self._exact), self._settled(column)
            log_evidence += lattice.log_evidence
            for weight, each in self._averaged(column, lattice):
                chances[settled:, column] += weight * each.solution[1][settled:-1]
                nearby[:, column] += weight * each.nearby
            changes = _probable(lattice.solution[0], chances[:, column], nearby[:, column])
            own.append([at for at in changes if at >= settled])
        return log_evidence, own, chances, nearby

    def _averaged(self, column: int, best: Lattice) -> list[tuple[float, Lattice]]:
        """The lattice of each noise that the column may have, with that noise's probability."""
        least = _LEAST_ODDS[bool(best.solution[0]) or self._columns.count > 1]
        rivals = [
            (odds, self._lattice(column, self._exact, noise)) for noise, odds in self._rivals[column] if odds > least
        ]
        odds, lattices = zip((1.0, best), *rivals, strict=True)
        # Shared changes favour the noises under which this column has them too.
        logs = np.array([each.log_evidence for each in lattices])
        logs -= self._own_evidences.setdefault(column, logs.copy())
        return list(zip(softmax(np.log(odds) + logs).tolist(), lattices, strict=True))

    def _refute(self, column: int) -> list[slice]:
        """Drop the changes that the ranks do not bear out, the weakest first. It gives the stretches about them."""
        edges, stretches = [0, *self._own[column], len(self.series)], []

        def support(at: int) -> float:
            place = bisect.bisect_left(edges, at)
            rows = slice(edges[place - 1], edges[place + 1])
            boosts = (self._boosts[near][column] for near in range(at - NEARBY, at + NEARBY) if near in self._boosts)
            own = log_support(self.noises[column], self._readings[rows, column], self.times[rows], at - rows.start)
            return own + max(boosts, default=0.0)

        for first, at in sorted((support(at), at) for at in self._own[column]):
            if first < 0 and support(at) < 0:
                del edges[place := bisect.bisect_left(edges, at)]
                stretches.append(slice((edges[place - 1] + at) // 2 + 1, (at + edges[place] + 1) // 2))
        self._own[column] = edges[1:-1]
        return stretches

    def _pool(self, chances: np.ndarray, power: float) -> np.ndarray:
        """The probability of a shared change at each place. It notes where the likely ones are."""
        width, hazard = self._columns.count, self._hazard_by_step()
        # Each column's odds of a change at each place, against none nearby.
        odds = chances / (1 - sum_nearby(chances)).clip(1 / _CERTAIN)
        ratios = odds * (width / hazard[:, None])
        shared = hazard * shared_ratios(ratios, power)
        total = odds.sum(1) + shared
        is_peak = (total == maximum_filter1d(total, 4 * NEARBY + 1)) & (sum_nearby(shared) > 1)
        for at in np.flatnonzero(is_peak).tolist():
            near = ratios[max(at - NEARBY, 0) : at + NEARBY + 1].mean(0)
            clear = near / (near + width)
            # A column is as likely to be touched as the others seem to be.
            others = clear.sum() - clear
            self._boosts[at] = np.log(np.maximum(others / (width - others) * width / hazard[at], 1.0))
        return shared / (1 + sum_nearby(total))

    def _share_evidence(self, chances: np.ndarray) -> None:
        """Add what shared changes make of the evidence, and of its derivative in the logarithm of their rate.

        Without them the columns are independent. So the likelihood ratio for one is a product over the columns, of the
        posterior mean of what it multiplies that column's prior by. Those that lie near each other are rivals.
        """
        width, self.shared_score = self._columns.count, 0.0
        if width == 1:
            return
        hazard = self._hazard_by_step()
        ratios = np.where(self._readings == self._readings, chances * (width / hazard[:, None]), 1.0)[1:]
        logs = np.array([np.log1p(touch * (ratios - 1)).sum(1) for touch in TOUCHES])
        log_odds = logsumexp(logs, 0) + np.log(SHARED * hazard[1:] / len(TOUCHES))
        self.log_evidence -= SHARED * hazard[1:].sum()
        self.shared_score -= SHARED * hazard[1:].sum()
        is_free, changes = np.ones(len(log_odds), bool), chances[1:].sum(1)
        for peak in np.argsort(-log_odds)[: np.count_nonzero(log_odds > _UNLIKELY)].tolist():
            if is_free[peak]:
                near = np.arange(max(peak - NEARBY, 0), min(peak + NEARBY + 1, len(is_free)))
                total = np.logaddexp.reduce(log_odds[near := near[is_free[near]]], initial=0.0)
                is_free[near] = False
                self.log_evidence += total
                # One shared change stands in for the columns' own.
                self.shared_score -= math.expm1(-total) * (1 - changes[near].sum())
        self.log_evidence = float(self.log_evidence + (rest := np.exp(log_odds[is_free])).sum())
        self.shared_score += float(rest @ (1 - changes[is_free]))

    def _hazard_by_step(self) -> np.ndarray:
        return -np.expm1(-self._hazards.typical * np.diff(self.times, prepend=-1).clip(0.1))

    def own_lattices(self) -> Iterator[Lattice]:
        """Each column's, without shared changes."""
        for readings, noise in zip(self._readings.T, self.noises, strict=True):
            yield self._lattice_of(readings, noise, {}, self._exact)

    def _merge(self, own: list[list[int]], probability: np.ndarray) -> dict[int, dict[int, int]]:
        """For each change, the columns that it touches and where each would put it. Nearby changes are one."""
        groups: list[dict[int, int]] = []
        for at, column in sorted((at, column) for column, changes in enumerate(own) for at in changes):
            if not groups or column in groups[-1] or at > min(groups[-1].values()) + NEARBY:
                groups.append({})
            groups[-1][column] = at
        touches: dict[int, dict[int, int]] = {}
        for group in groups:
            touches.setdefault(max(group.values(), key=probability.__getitem__), {}).update(group)
        return dict(sorted(touches.items()))

    def _segment(self, column: int, inside: int) -> Side:
        """The column's own that holds an index."""
        edges = [0, *self._own[column], len(self.series)]
        stop = int(np.searchsorted(edges, inside, "right"))
        rows = slice(edges[stop - 1], edges[stop])
        return self.noises[column].adjusted(self._readings[rows, column], self.times[rows])

    def change(self, at: int, probability: float) -> Change:
        effects = (self._effect(*each, float(self._chances[at, each[0]])) for each in sorted(self._touches[at].items()))
        return Change(at, probability, tuple(effects))

    def _effect(self, column: int, at: int, probability: float) -> Effect:
        if effect := self._reshaped.get((at, column)):
            return effect
        sides = levels_around(self.times[at], self._segment(column, at - 1), self._segment(column, at))
        return Effect(column, self._columns.name(column), probability, *sides)

    @cached_property
    def means(self) -> dict[str, Tensor]:
        """Each segment's level at its start, slope and spread. They are those of the column's own segment."""
        edges, columns = [0, *self._touches, len(self.series)], range(self._columns.count)
        levels = [
            [level_from(self.times[start], *self._segment(column, (start + stop) // 2)) for column in columns]
            for start, stop in pairwise(edges)
        ]
        fields = torch.tensor(levels, dtype=torch.float64).squeeze(1).unbind(-1)
        return dict(zip(("level", "slope", "sd"), fields, strict=True))

    def sample(self, count: int, generator: np.random.Generator) -> list[list[int]]:
        draws = []
        for column, stretches in enumerate(self._barred):
            is_free = np.ones(len(self.series), bool)
            for stretch in stretches:
                is_free[stretch] = False
            weights, lattices = zip(*self._averaged(column, self._lattice(column, self._exact)), strict=True)
            counts = generator.multinomial(count, weights).tolist()
            own = [draw for each, share in zip(lattices, counts, strict=True) for draw in each.sample(share, generator)]
            reshaped = [at for at, each in self._reshaped if each == column]
            draws.append(
                [[*reshaped, *(at for at in own[which] if is_free[at])] for which in generator.permutation(count)]
            )
        return [list(self._merge(list(own), self.solution[1])) for own in zip(*draws, strict=True)]

    def drawn(self, exact: bool) -> Lattice:
        """The lattice of the column with the most changes."""
        return self._lattice(int(np.argmax([*map(len, self._own)])), exact or self._exact)


def _probable(likeliest: list[int], chances: np.ndarray, nearby: np.ndarray) -> list[int]:
    """The likeliest segmentation under the best noise, less the changes that are improbable and with the probable.

    By itself it ignores the other noises, and slights a change whose probability is spread over several places.
    """
    edges = np.array([0, *likeliest, len(chances)])
    masses = np.diff(np.append(0.0, chances.cumsum())[(edges[:-1] + edges[1:] + 1) // 2])
    changes = [at for at, mass in zip(likeliest, masses, strict=True) if max(mass, nearby[at]) > 0.5]
    for at in sorted(np.flatnonzero(nearby > _PROBABLE).tolist(), key=lambda at: -chances[at]):
        place = bisect.bisect(changes, at)
        # Probabilities that sum to 1 or less may be those of one change, in two places.
        beside = [each for each in changes[max(place - 1, 0) : place + 1] if abs(each - at) <= 8 * NEARBY]
        if all(abs(each - at) > 2 * NEARBY and nearby[each] + nearby[at] > 1.2 for each in beside):
            changes.insert(place, at)
    return changes
