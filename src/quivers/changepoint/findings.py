"""Changes as findings that someone can act on: what moved and which way, whether it matters, and how sure it is."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import chdtri, stdtr, stdtrit, xlogy

from quivers.changepoint.compiled import scales
from quivers.changepoint.compiled.run_lengths import NEARBY
from quivers.changepoint.effects import Change, Effect, LazyEffects, Level, fit_level, tame
from quivers.changepoint.filter import Lattice
from quivers.changepoint.hazards import ConstantHazard
from quivers.changepoint.noise import Column, Noise
from quivers.changepoint.program import ProgramModel
from quivers.changepoint.steps import Side, levels_around, step_p_value
from quivers.errors import QuiversError

_LEVEL = 0.95
# A difference is clear at this many standard errors.
_CLEAR = 2.5
# A value counts as at most this many standard deviations away, so that a spike does not hide the step after it.
_FAR = 3.0
# Below this many standard errors, the values show no stretch that could have ended.
_SHOWN = 2.0
# A segment wanders if its moves spread less than this share of its values, as with a correlation above 0.8.
_WANDERING = 0.6
# A curve that levels off more slowly than an exponential may still have this share of its mean step to go.
_TAIL = 0.25
# The jackknife leaves out each of this many stretches of a segment.
_STRETCHES = 8
# A mean length of segments at which no change is ever made.
_ENDLESS = 1e100
# A change is tested on at most this many rows on each side.
_TESTED = 4096
# A series has two levels if so many values lie beyond the rest by so many of the rest's standard deviations.
_SEVERAL, _APART = 3, 6.0


@dataclass(frozen=True)
class LeastChange:
    """The smallest change worth a report, in the column's units or as a share of the level before."""

    size: float = 0.0
    is_relative: bool = False

    @staticmethod
    def of(given: float | str | None) -> LeastChange:
        text = str(given or 0).strip()
        try:
            size = float(text.removesuffix("%"))
        except ValueError:
            size = math.nan
        if not 0 <= size < math.inf:
            raise QuiversError(f"The least change is a size such as 0.5, or a percentage such as 2%, not {given!r}.")
        return LeastChange(size / 100, True) if text.endswith("%") else LeastChange(size)

    def describe(self, effect: Effect) -> list[dict[str, Any]]:
        """What moved, and then a trend that set off with it and would otherwise go untold, if each is large enough."""
        rows = [describe(effect)] if self.allows(movement(effect)[1], effect.before.mean) else []
        if not effect.part and (size := _set_off(effect)) and self.allows(size, effect.before.mean):
            trend = describe(replace(effect, after=_with_mean_slope(effect.after)), ("slope", size))
            if not any(trend["direction"] in directions(row) for row in rows):
                return [*(row for row in rows if row["what"] != "slope"), trend]
        return rows

    def allows(self, change: float, level: float) -> bool:
        return not abs(change) < self.size * (abs(level) if self.is_relative else 1.0)


def movement(effect: Effect) -> tuple[str, float]:
    """What moved, and how far: the level, slope, spread or season. A slope moves by what it has added since."""
    if effect.part:
        return "season", effect.difference
    before, after = effect.before, effect.after
    if _has_levelled_off(effect):
        return "slope", (after.slope - _with_mean_slope(before).slope) * after.count
    turn, step = (after.slope - before.slope) * after.count, abs(effect.difference)
    turn_error = math.hypot(before.slope_error, after.slope_error) * after.count
    is_clearer = step * turn_error > abs(turn) * effect.error
    # However far a new trend has gone since, a move that stands out from the others was a jump. A bend that is placed
    # k values off leaves a false step of k times the bend, but also costs k³ times its square in log likelihood.
    bend, move_sd = abs(after.slope - before.slope), float(np.fmin(before.move_sd, after.move_sd))
    is_jump = step > _CLEAR * move_sd + min(NEARBY * bend, (12 * bend) ** (1 / 3) * move_sd ** (2 / 3))
    if step > _CLEAR * effect.error and (step > abs(turn) / 4 or is_clearer or is_jump):
        return "level", effect.difference
    first, second = (side.mean for side in _spreads(effect))
    has_spread = min(before.count, after.count) > 4 and not second / 1.5 <= first <= 1.5 * second
    if has_spread and abs(turn) < max(2 * before.sd, 2 * after.sd, _CLEAR * turn_error):
        return "spread", second - first
    return ("slope", turn) if abs(turn) > step and turn_error < math.inf else ("level", effect.difference)


def _with_mean_slope(side: Level) -> Level:
    """That from the change to its far end."""
    error = math.hypot(side.error, side.sd) / abs(side.steps)
    return side._replace(slope=(side.end - side.mean) / side.steps, slope_error=error)


def _has_levelled_off(effect: Effect) -> bool:
    """Whether the change is only the end of a curve: any step is slight beside it, and unclear or the rest of it."""
    before, step = effect.before, abs(effect.difference)
    if not before.steps:
        return False
    slope = _with_mean_slope(before).slope
    rest = (slope * effect.difference > 0) * (max(NEARBY * abs(before.slope), _TAIL * abs(slope)) + before.sd)
    return step < min(_CLEAR * effect.error + rest, NEARBY * abs(slope))


def _set_off(effect: Effect) -> float:
    """How far a new or steeper trend has gone beyond the column's old course. A recovery from a jump gives 0."""
    before, after = effect.before, effect.after
    gone, way = after.end - before.mean, math.copysign(1.0, after.end - after.mean)
    if not (way * gone > _CLEAR * max(after.sd, effect.error) and after.steps):
        return 0.0
    if way * before.slope <= 0:
        return gone
    # Growth by a steady percentage steepens with any jump.
    turn = after.slope - before.slope * max(after.mean / before.mean if before.mean else 1.0, 1.0)
    gone -= before.slope * after.steps
    return gone if way * turn > _CLEAR * math.hypot(before.slope_error, after.slope_error) and way * gone > 0 else 0.0


def _spreads(effect: Effect) -> list[Level]:
    """In the place of the means. How far a column wanders depends on how long it has, so its moves are compared."""
    sides = effect.before, effect.after
    if any(side.move_sd < _WANDERING * side.sd for side in sides):
        return [side._replace(mean=side.move_sd, freedom=side.count / 3) for side in sides]
    return [side._replace(mean=side.sd) for side in sides]


def describe(effect: Effect, moved: tuple[str, float] | None = None) -> dict[str, Any]:
    """As plain data. The figures are those of what moved."""
    what, size = moved or movement(effect)
    if what == "slope" and _has_levelled_off(effect):
        effect = replace(effect, before=_with_mean_slope(effect.before))
    slopes = (side._replace(mean=side.slope, error=side.slope_error) for side in (effect.before, effect.after))
    if what in ("slope", "spread"):
        earlier, later = slopes if what == "slope" else _spreads(effect)
        effect = replace(effect, before=earlier, after=later)
    if what != "spread" and abs(effect.difference) < effect.error < math.inf:
        size = 0.0
    (lower, upper), before = effect.interval(_LEVEL), effect.before.mean
    first, second = (_interval(what, side) for side in (effect.before, effect.after))
    if what == "spread":  # From the sides' own skewed intervals, after Zou and Donner (2008).
        lower = effect.difference - math.hypot(effect.after.mean - second[0], first[1] - before)
        upper = effect.difference + math.hypot(second[1] - effect.after.mean, before - first[0])
    return {
        "column": effect.name if effect.name is not None else effect.column,
        "what": what,
        "direction": "increase" if size > 0 else "decrease" if size < 0 else "none",
        "before": float(before),
        "after": float(effect.after.mean),
        "change": float(effect.difference),
        "lower": float(lower),
        "upper": float(upper),
        "percent": float(100 * effect.difference / abs(before)) if before else math.nan,
        "before_interval": first,
        "after_interval": second,
    } | ({"part": effect.part._asdict()} if effect.part else {})


def _interval(what: str, level: Level) -> list[float]:
    if what == "spread":  # Squares are less alike than values are, and half their number allows for a kurtosis of 5.
        freedom = min(level.freedom, level.count / 2)
        return [level.mean * math.sqrt(freedom / chdtri(freedom, 0.5 + side * _LEVEL / 2)) for side in (-1, 1)]
    reach = level.error * float(stdtrit(level.freedom, 0.5 + _LEVEL / 2))
    return [float(level.mean - reach), float(level.mean + reach)]


def standard_size(effect: Effect) -> float:
    """In units of the noise before it."""
    size = abs(movement(effect)[1])
    return size / effect.before.sd if effect.before.sd > 0 else math.inf if size > 0 else 0.0


def lasting(effects: Sequence[Effect], edges: Sequence[int], least: int) -> Iterator[tuple[int, int, Effect]]:
    """One column's changes after which it stayed to one side of its level for so many values, in one segment or more.

    Each comes with the numbers of the first and the last change that it joins. `edges` are those of the segments.
    """
    base, first, since, side = None, 0, 0, 0
    for number, effect in enumerate(effects):
        joined = replace(base, after=effect.after) if base else effect
        last, side = side, side_of(joined) if base else 1 if effect.difference > 0 else -1
        if not (base and last):
            first = number
        if not base or side != last:
            since = edges[number + 1]
        base = joined
        if edges[number + 2] - since >= least:
            base = None
            if side:
                yield first, number, joined


def time_away(columns: Sequence[tuple[Side, Side]], most: int) -> int | None:
    """After how many of the later rows the values came back to the level and spread of the earlier ones, if they did.

    That is where a score test of an epidemic change peaks, among the first `most` values.
    """
    scores: Any = 0.0
    for before, (values, times) in columns:
        level, residuals = fit_level(times[0] if len(times) else 0.0, *tame(*before))
        if level.count < 2 or not len(times):
            continue
        away = values - level.mean - level.slope * (times - times[0])
        unit = max(level.sd, 1e-9 * abs(level.mean), 1e-100)
        usual, later = (x.clip(-_FAR * unit, _FAR * unit) / unit for x in (residuals, away))
        sums = np.nancumsum([later - usual.mean(), abs(later) - abs(usual).mean()], 1)
        counts = (values == values).cumsum()
        scores = scores + (sums**2).sum(0) / counts.clip(1) * (counts <= most)
    if np.max(scores) < _SHOWN**2:
        return None
    # Missing values say nothing of a return.
    return len(scores) - int(scores[::-1].argmax())


def side_of(effect: Effect) -> int:
    """Whether the segment after a blip lies above the one before it (1) or below (−1), or has come back (0)."""
    return int(np.sign(effect.difference)) if abs(effect.difference) > (_CLEAR + 1) * effect.error else 0


def directions(effect: Mapping[str, Any]) -> set[str]:
    """Those of `--fail-on` that a described effect counts for. A rise that levels off is no decrease."""
    has_moved = effect["after"] * effect["change"] > 0 if effect["what"] == "slope" else effect["what"] != "spread"
    return {"any", effect["direction"]} if has_moved else {"any"}


def is_among(direction: str, found: Collection[str]) -> bool:
    if direction not in ("increase", "decrease", "any"):
        raise QuiversError(f"A direction is increase, decrease or any, not {direction!r}.")
    return direction in found


def program_change(model: Any, index: int, probability: float, before: np.ndarray, after: np.ndarray) -> Change:
    """From the rows of the segments on each side."""
    effects = LazyEffects(lambda: [replace(x, probability=probability) for x in program_effects(model, before, after)])
    return Change(index, probability, effects)


def program_effects(model: ProgramModel, before: np.ndarray, after: np.ndarray) -> list[Effect]:
    """From the rows of two segments: the levels of what is observed, or the parameters if other data explain that."""
    if columns := _observed(model, before, after):
        levels = {name: levels_around(0.0, *sides) for name, sides in columns.items()}
    else:
        earlier, later = (_parameter_levels(model, rows) for rows in (before, after))
        levels = {name: (earlier[name], later[name]) for name in earlier}
    effects = [Effect(at, name, math.nan, *sides) for at, (name, sides) in enumerate(levels.items())]
    clear = [each for each in effects if movement(each)[0] != "level" or abs(each.difference) > _CLEAR * each.error]
    return clear or [max(effects, key=standard_size)]


def observed_values(model: ProgramModel, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Each column's. There are none if other data explain them."""
    if not all(need.observed for need in model.outline.needs):
        return {}
    return _elements({name: rows[:, 1:][:, each].T for name, each in model.observed.items()})


def _observed(model: ProgramModel, before: np.ndarray, after: np.ndarray) -> dict[str, list[Side]]:
    """Each column's two sides, with times from the change."""
    columns, at = observed_values(model, np.vstack([before, after])), len(before)
    times = np.arange(-at, len(after), dtype=np.float64)
    return {name: [(values[:at], times[:at]), (values[at:], times[at:])] for name, values in columns.items()}


def _elements(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return {name + f"[{at}]" * (len(x) > 1): each for name, x in arrays.items() for at, each in enumerate(x)}


def _parameter_levels(model: ProgramModel, rows: np.ndarray) -> dict[str, Level]:
    """Posterior means, with errors from a jackknife over stretches of the segment."""
    stretches, fits = np.array_split(np.arange(len(rows)), max(min(_STRETCHES, len(rows)), 1)), []
    for left_out in (np.arange(0), *stretches):
        kept = rows.copy()
        for columns in model.observed.values():
            kept[:, 1:][left_out, columns] = np.nan
        fits.append(_one_segment(model, kept).means)
    means = {name: np.array([fit[name][0].numpy().ravel() for fit in fits]).T for name in fits[0]}
    freedom, levels = len(stretches) - 1, {}
    for name, values in _elements(means).items():
        error = math.sqrt(freedom * values[1:].var()) if freedom else math.inf
        # A parameter has no spread of its own, so a count of 1 keeps that from being what moved.
        levels[name] = Level(float(values[0]), error, 0.0, error * math.sqrt(len(rows)), 1, max(freedom, 1))
    return levels


def _one_segment(model: Any, rows: np.ndarray) -> Lattice:
    return Lattice(model, rows, ConstantHazard(_ENDLESS), False, None, 8)


def tested(
    lattice: Lattice, spans: Sequence[tuple[int, int, int, Effect]], changes: int
) -> Iterator[tuple[int, Effect, tuple[float, float]]]:
    """One column's changes, each given with the start and stop of its sides, and returned with its `p_values`.

    A program does not learn the noise, so its false changes may cut the sides of a true one too short to be tested.
    They are taken out by backward elimination, and their neighbours are measured again across them.
    """
    model, left = lattice.model, [(span, p_values(lattice, *span, changes)) for span in spans]
    found = []
    while len(left) > 1 and isinstance(model, ProgramModel):
        weakest = max(range(len(left)), key=lambda at: (left[at][1][0], -abs(left[at][0][3].difference)))
        if left[weakest][1][0] < 1 - _LEVEL:
            break
        found.append(left.pop(weakest))
        first, middle, last, _ = found[-1][0]
        for number in range(len(left))[max(weakest - 1, 0) : weakest + 1]:
            start, at, stop, effect = left[number][0]
            start, stop = first if start == middle else start, last if stop == middle else stop
            again = program_effects(model, lattice.rows[start:at][-_TESTED:], lattice.rows[at:stop][:_TESTED])
            for span in ((start, at, stop, each) for each in again if each.name == effect.name):
                left[number] = span, p_values(lattice, *span, changes)
    return ((span[1], span[3], chances) for span, chances in sorted(found + left, key=lambda each: each[0][1]))


def p_values(lattice: Lattice, start: int, at: int, stop: int, effect: Effect, changes: int) -> tuple[float, float]:
    """Two chances that a series with no change shows one this clear, at any place. It has so many `changes` in all.

    The first is that of a test of what moved, or the reciprocal of the Bayes factor, which is a p-value by Markov's
    inequality. The latter needs a model that has learnt the noise, which a program has not. Neither knows the far
    tails, so the second is that of the order of the values.
    """
    model, places, what = lattice.model, len(lattice.rows), movement(effect)[0]
    if effect.part:  # Each cycle is one value, and the part could have been any other.
        counts, parts = (effect.before.count, effect.after.count), effect.part.period / max(effect.part.count, 1)
        return 2 * places * _test_parameter(effect, *counts), 2 * parts / math.comb(sum(counts), min(*counts, 30))
    before, after = lattice.rows[start:at][-_TESTED:], lattice.rows[at:stop][:_TESTED]
    if isinstance(model, ProgramModel):
        sides = _observed(model, before, after).get(effect.name or "")
        chance = _test(sides, what, 0.0) if sides else _test_parameter(effect, len(before), len(after))
    else:
        sides = [(rows[:, scales.VALUE], rows[:, scales.TIME] - after[0, scales.TIME]) for rows in (before, after)]
        chance = min(_test(sides, what, np.nanmax(after[:, scales.FLOOR])), _odds_of_none(model, before, after))
    # Where the order says nothing of what moved, only the numbers of values count.
    apart = np.zeros(len(before)), np.ones(len(after))
    earlier, later = (x[x == x] for x, _ in sides) if sides and what != "slope" else apart
    # A short stretch between two changes could have ended anywhere too, and a long one was chosen for its evenness.
    is_inner = start > 0 if len(before) < len(after) else stop < places
    return 2 * places * chance, _chance_of_order(earlier, later, places) * (places if is_inner else changes)


def _odds_of_none(model: Any, before: np.ndarray, after: np.ndarray) -> float:
    """The noise was learnt beside the change, which may have stood in for wandering. So without it, that is tried."""
    whole, wandering = np.vstack([before, after]), Column(Noise(wanders=True), 1 / _ENDLESS, 1.0)
    rows = wandering.rows_with_hindsight(whole[:, scales.VALUE], whole[:, scales.TIME].copy())[0]
    kept = [scales.FLOOR, scales.LOG_FACTOR, scales.LOG_START]
    rows[:, kept] = whole[:, kept]
    first, second, both = (_one_segment(model, each).log_evidence for each in (before, after, whole))
    return math.exp(min(max(both, _one_segment(wandering, rows).log_evidence) - first - second, 0.0))


def _test(sides: Sequence[Side], what: str, rounding: float) -> float:
    """A change of spread is a step in the size of the residuals, as in Levene's test."""
    sides = [tame(*side) for side in sides]
    if what == "spread":
        sides = [(np.abs(fit_level(0.0, values, times)[1]), times) for values, times in sides]
    return step_p_value(sides, what == "slope", rounding)


def _test_parameter(effect: Effect, *counts: int) -> float:
    """With no change, a short side is as noisy as the long one, however quiet it happens to look."""
    if not 0 < effect.error < math.inf:
        return 1.0
    sides, freedom = (effect.before, effect.after), effect.before.freedom + effect.after.freedom
    pooled = sum(side.freedom * side.sd**2 for side in sides) / freedom * sum(1 / count for count in counts)
    return 2 * float(stdtr(freedom, -abs(effect.difference) / max(effect.error, math.sqrt(pooled))))


def _chance_of_order(before: np.ndarray, after: np.ndarray, places: int) -> float:
    """That a slow path, or outliers, with the likeliest share of all values, would fall so unevenly on the two sides.

    It is the least likelihood ratio over the thresholds, on the values and on their distances from the middle. If one
    parts the sides cleanly, only its mirror image is as clear. Otherwise any of the places could have been.
    """

    def log_likelihood(hits: np.ndarray, count: int) -> np.ndarray:
        return xlogy(hits, hits / count) + xlogy(count - hits, 1 - hits / count)

    values, least = np.append(before, after), 1.0
    for scores in (values, np.abs(values - np.median(values))) if len(before) and len(after) else ():
        order = scores.argsort()
        below = 1 + np.flatnonzero(np.diff(scores[order]))
        later = (order >= len(before)).cumsum()[below - 1]
        changed = log_likelihood(below - later, len(before)) + log_likelihood(later, len(after))
        ratios = np.exp(log_likelihood(below, len(values)) - changed)
        least = float((ratios * np.where(changed == 0, 2, places)).min(initial=least))
    return least


def has_two_levels(values: np.ndarray) -> bool:
    """Whether several values stand far apart from the rest, as after a step or on a slow path. Order plays no part."""
    ordered = np.sort(values[values == values])
    for own in (ordered - ordered[0], ordered[-1] - ordered[::-1]) if len(ordered) >= 2 * _SEVERAL else ():
        counts = np.arange(1, len(own) + 1)
        variances = (own**2).cumsum() / counts - (own.cumsum() / counts) ** 2
        if (np.diff(own) ** 2 > _APART**2 * variances[:-1])[(len(own) - 1) // 2 : len(own) - _SEVERAL].any():
            return True
    return False


def q_values(chances: Sequence[tuple[str, float, float]], two_levels: Mapping[str, bool]) -> np.ndarray:
    """Benjamini and Hochberg's, from each change's series and `p_values`. A series may give any number of changes.

    Only a series with two levels can have them fall in a clean order by chance, so those are counted apart.
    """
    series = len(two_levels)
    share = min(2 * sum(two_levels.values()) / series, 1.0)
    p_values = [min(max(test, order * (share if two_levels[name] else 1.0)), 1.0) for name, test, order in chances]
    order = np.argsort(p_values)
    bounds = np.asarray(p_values, np.float64)[order] * series / np.arange(1, len(order) + 1)
    return np.minimum.accumulate(bounds[::-1])[::-1].clip(max=1.0)[order.argsort()]
