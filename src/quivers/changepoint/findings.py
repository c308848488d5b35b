"""Changes as findings that someone can act on: what moved and which way, whether it matters, and how sure it is."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import chdtri, logsumexp, stdtr, stdtrit

from quivers.changepoint.compiled import scales
from quivers.changepoint.effects import Effect, Level, is_tame, level_at
from quivers.changepoint.filter import Lattice
from quivers.changepoint.hazards import ConstantHazard
from quivers.changepoint.program import ProgramModel
from quivers.errors import QuiversError
from quivers.util import cached_property

_LEVEL = 0.95
# A difference is clear at this many standard errors.
_CLEAR = 2.5
# A segment wanders if its moves spread less than this share of its values, as with a correlation above 0.8.
_WANDERING = 0.6
# The jackknife leaves out each of this many stretches of a segment.
_STRETCHES = 8
# A mean length of segments at which no change is ever made.
_ENDLESS = 1e100
# Within this many first values the default model is still finding its scales, and a fresh start flatters a change.
_UNSCALED = 20
# A step is tested on at most this many rows on each side, against noise with each of these correlations at one step.
_TESTED = 4096
_PERSISTENCES = np.append(np.arange(8) / 10, 1 - np.array([0.2, 0.14, 0.1, 0.06, 0.03, 0.01, 1e-3, 1e-6]))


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

    def is_met_by(self, effect: Effect) -> bool:
        return not abs(movement(effect)[1]) < self.size * (abs(effect.before.mean) if self.is_relative else 1.0)


def movement(effect: Effect) -> tuple[str, float]:
    """Whether the level, the slope or the spread moved, and how far. A slope moves by what it has added since."""
    before, after = effect.before, effect.after
    turn, step = (after.slope - before.slope) * after.count, abs(effect.difference)
    turn_error = math.hypot(before.slope_error, after.slope_error) * after.count
    is_clearer = step * turn_error > abs(turn) * effect.error
    if step > _CLEAR * effect.error and (step > abs(turn) / 4 or is_clearer):
        return "level", effect.difference
    first, second = (side.mean for side in _spreads(effect))
    has_spread = min(before.count, after.count) > 4 and not second / 1.5 <= first <= 1.5 * second
    if has_spread and abs(turn) < 2 * max(before.sd, after.sd):
        return "spread", second - first
    return ("slope", turn) if abs(turn) > step else ("level", effect.difference)


def _spreads(effect: Effect) -> list[Level]:
    """In the place of the means. How far a column wanders depends on how long it has, so its moves are compared."""
    sides = effect.before, effect.after
    if any(side.move_sd < _WANDERING * side.sd for side in sides):
        return [side._replace(mean=side.move_sd, freedom=side.count / 3) for side in sides]
    return [side._replace(mean=side.sd) for side in sides]


def describe(effect: Effect) -> dict[str, Any]:
    """As plain data. The figures are those of what moved."""
    what, size = movement(effect)
    slopes = (side._replace(mean=side.slope, error=side.slope_error) for side in (effect.before, effect.after))
    if what != "level":
        earlier, later = slopes if what == "slope" else _spreads(effect)
        effect = replace(effect, before=earlier, after=later)
    elif abs(size) < effect.error < math.inf:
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
    }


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


def lasting(effects: Sequence[tuple[int, Effect]], length: int, least: int) -> Iterator[tuple[int, Effect]]:
    """One column's changes between segments of at least so many values. Those around shorter ones are joined."""
    edges, first = [0, *(at for at, _ in effects), length], None
    for number, (at, effect) in enumerate(effects):
        if at - edges[number] >= least:
            first = at, effect
        if first and edges[number + 2] - at >= least:
            joined = replace(first[1], after=effect.after)
            # A blip that came back is no change.
            if first[0] == at or abs(joined.difference) > (_CLEAR + 1) * joined.error:
                yield first[0], joined


class ProgramEffects(Sequence[Effect]):
    """Those of a program's change, which are measured when they are first read. That takes longer than finding it."""

    def __init__(self, model: Any, before: np.ndarray, after: np.ndarray, probability: float) -> None:
        self._model, self._sides, self._probability = model, (before, after), probability

    @cached_property
    def _effects(self) -> tuple[Effect, ...]:
        return tuple(replace(x, probability=self._probability) for x in program_effects(self._model, *self._sides))

    def __getitem__(self, at: Any) -> Any:
        return self._effects[at]

    def __len__(self) -> int:
        return len(self._effects)

    def __eq__(self, other: object) -> bool:
        return self._effects == (other._effects if isinstance(other, ProgramEffects) else other)

    def __hash__(self) -> int:
        return hash(self._effects)

    def __repr__(self) -> str:
        return repr(self._effects)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (self._effects,)


def program_effects(model: ProgramModel, before: np.ndarray, after: np.ndarray) -> list[Effect]:
    """From the rows of two segments: the levels of what is observed, or the parameters if other data explain that."""
    sides = []
    for rows, at in ((before, len(before)), (after, 0)):
        if all(need.observed for need in model.outline.needs):
            columns = _elements({name: rows[:, 1:][:, each].T for name, each in model.observed.items()})
            times = np.arange(len(rows), dtype=np.float64)
            sides.append({name: level_at(at, values, times) for name, values in columns.items()})
        else:
            sides.append(_parameter_levels(model, rows))
    effects = [Effect(at, name, math.nan, level, sides[1][name]) for at, (name, level) in enumerate(sides[0].items())]
    clear = [each for each in effects if movement(each)[0] != "level" or abs(each.difference) > _CLEAR * each.error]
    return clear or [max(effects, key=standard_size)]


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


def p_value(lattice: Lattice, start: int, at: int, stop: int, effect: Effect) -> float:
    """A bound on the chance that a series with no change shows one this clear, at any of its places.

    It is the better of two tests. That of a step is the stronger where the level moved. The reciprocal of the Bayes
    factor is a p-value by Markov's inequality, and serves for changes of spread or slope.
    """
    before, after, whole = (lattice.rows[a:b] for a, b in ((start, at), (at, stop), (start, stop)))
    is_program = isinstance(lattice.model, ProgramModel)
    chance = _welch(effect) if is_program else _test_step(before[-_TESTED:], after[:_TESTED])
    if is_program or at >= _UNSCALED:
        first, second, both = (_one_segment(lattice.model, rows).log_evidence for rows in (before, after, whole))
        chance = min(chance, math.exp(min(both - first - second, 0.0)))
    return min(2 * len(lattice.rows) * chance, 1.0)


def _welch(effect: Effect) -> float:
    if not 0 < effect.error < math.inf:
        return 1.0
    # The place was chosen to explain any wandering, which the sides then understate. So it costs freedom twice.
    short, long = sides = sorted((effect.before, effect.after), key=lambda side: side.count)
    freedom = 1 / sum((x.error / effect.error) ** 4 * max(x.count, x.freedom) / x.freedom**2 for x in sides)
    # With no change, a short side is as noisy as the long one, however quiet it happens to look.
    error = max(effect.error, long.sd * math.sqrt(long.count / long.freedom / short.count))
    return 2 * float(stdtr(freedom, -abs(effect.difference) / error))


def _test_step(before: np.ndarray, after: np.ndarray) -> float:
    """The p-value of a step between two stretches of the default model's rows, in noise from white to a random walk."""
    sides = [rows[rows[:, scales.VALUE] == rows[:, scales.VALUE]] for rows in (before, after)]
    if min(map(len, sides)) < 2:
        return 1.0
    before, after = (rows[is_tame(rows[:, scales.VALUE])] for rows in sides)
    rows = np.vstack([before, after])
    return step_p_value(rows[:, scales.VALUE], rows[:, scales.TIME], len(before), rows[:, scales.FLOOR].max())


def step_p_value(values: np.ndarray, times: np.ndarray, at: int, rounding: float = 0.0) -> float:
    """It holds for Gaussian autoregressive noise of any persistence. `rounding` is a variance that the noise exceeds.

    Given the persistence, the t test by generalised least squares is exact. The residuals' direction is independent of
    it, so their likelihood ratio against that persistence may divide its p-value. The largest result holds for all.
    """
    freedom, unit = len(values) - 2, np.ptp(values)
    if freedom < 1 or not unit:
        return 1.0
    # The first value follows an endless gap.
    kept = _PERSISTENCES[:, None] ** np.diff(times, prepend=-math.inf).clip(1)
    sds = np.sqrt(1 - kept**2)
    one, step, errors = (
        (x - kept * np.roll(x, 1)) / sds
        for x in (np.ones(len(values)), np.arange(len(values)) >= at, (values - values[0]) / unit)
    )
    ones = (one * one).sum(1)
    step, errors = (x - one * ((one * x).sum(1) / ones)[:, None] for x in (step, errors))
    steps = (step * step).sum(1)
    size = (step * errors).sum(1) / steps
    squares = ((errors - size[:, None] * step) ** 2 + (rounding / unit**2 + 1e-30) / sds**2).sum(1)
    chances = 2 * stdtr(freedom, -np.abs(size) * np.sqrt(steps * freedom / squares))
    likelihoods = -np.log(sds).sum(1) - 0.5 * (np.log(ones * steps) + freedom * np.log(squares))
    # Half of the alternative is white noise, so that little power is lost there.
    mixture = np.logaddexp(likelihoods[0], logsumexp(likelihoods[1:], b=1 / len(likelihoods[1:]))) - math.log(2)
    return min(float((chances * np.exp(likelihoods - mixture)).max()), 1.0)


def q_values(p_values: Sequence[float], series: int) -> np.ndarray:
    """Benjamini and Hochberg's, where each of so many series may give any number of changes."""
    order = np.argsort(p_values)
    bounds = np.asarray(p_values, np.float64)[order] * series / np.arange(1, len(order) + 1)
    return np.minimum.accumulate(bounds[::-1])[::-1].clip(max=1.0)[order.argsort()]
