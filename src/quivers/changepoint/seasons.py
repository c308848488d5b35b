"""Which seasons to try for a column: those that are given, and those that its values or the calendar suggest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from quivers.changepoint.periods import LEAST_CYCLES, likeliest_period
from quivers.changepoint.profiles import best_ramp, fit_seasons
from quivers.changepoint.season import Season

# One that is not given is found after the first figure of cycles, and may be foreseen after the second.
FOUND, FORESEEN = 2.2, 1.4
# Any two long levels make a cycle, and so do any that come back once. They are a season from their third cycle on.
_LONG_LEVEL, _CYCLES_OF_STEPS = 10, 3
# What a season's place in a longer history adds to its log evidence on the recent values.
_CREDIT = 200.0
# A period of at least this many steps may be a day.
_SHORTEST_DAY = 12
# Among up to this many values, the calendar's period is tried unseen.
_FEW = 100


@dataclass(frozen=True)
class Periods:
    """What is known beforehand, in steps: the periods that are given, and those that the calendar suggests."""

    given: tuple[float, ...] = ()
    natural: tuple[float, ...] = ()
    # Whether any but the given ones are looked for.
    search: bool = True


def propose_seasons(
    values: np.ndarray, times: np.ndarray, periods: Periods, distant: Sequence[Season] = ()
) -> Iterator[tuple[Season, ...]]:
    """Fits with one more season each: those that are given, and then up to two in all that the values suggest.

    `distant` seasons were fitted to a longer and coarser history. Only their short ones are fitted again.
    """
    span, chosen, rest, known = times[-1] - times[0], list[float](), values, (*periods.given, *periods.natural)
    if distant:
        long = [replace(each, cost=-_CREDIT) for each in distant if not fits_within(span, each.period)]
        short = [each.period for each in distant if fits_within(span, each.period)]
        yield *(fit_seasons(values - sum(each.at(times) for each in long), times, short, known) if short else ()), *long
    for period in periods.given:
        if span >= LEAST_CYCLES * period - 1 and len(values) >= 8:
            chosen.append(period)
            yield (seasons := fit_seasons(values, times, chosen, known))
            rest = values - sum(season.at(times) for season in seasons)
    while periods.search and len(chosen) < 2 and (period := likeliest_period(rest, times) or 0.0):
        for other in (*(round(period / each) * each for each in chosen), *periods.natural):
            period = other if abs(period - other) < 0.03 * period else period
        if period in chosen:
            break
        seasons = fit_seasons(values, times, [*chosen, period], known)
        if not chosen and period not in known and span < _CYCLES_OF_STEPS * period and _is_two_levels(seasons[0]):
            return
        if not chosen and period not in known and _is_staircase(seasons[0], values, times):
            return
        yield seasons
        chosen, rest = [season.period for season in seasons], values - sum(season.at(times) for season in seasons)
    if periods.search and (guess := _overlooked(chosen, periods.natural, span, len(values))):
        seasons = fit_seasons(values, times, guess, (*known, *guess))
        # They pay what a period that was found does.
        price = 2 * math.log(len(values))
        if all(each.freedom for each in seasons):
            yield tuple(replace(x, cost=x.cost + price * (x.period not in periods.given)) for x in seasons)


def _overlooked(chosen: Sequence[float], natural: Sequence[float], span: float, count: int) -> list[float]:
    """Periods that the variogram can miss. A day and its week each hide the other, and few values show no dip."""
    if not chosen:
        return [each for each in natural if LEAST_CYCLES * each - 1 <= span and 8 <= count <= _FEW][:1]
    if (period := chosen[0]) % 1 or 7 * period in chosen:
        return []
    if period >= _SHORTEST_DAY and span > FOUND * 7 * period:
        return [period, 7 * period]
    return [period / 7, period] if len(chosen) == 1 and period >= 7 * _SHORTEST_DAY and period % 7 == 0 else []


def fits_within(span: float, period: float) -> bool:
    """Whether a history of this span is enough to find any season of this period."""
    return span > _CYCLES_OF_STEPS * period


def _is_two_levels(season: Season) -> bool:
    high = season.profile > (season.profile.min() + season.profile.max()) / 2
    if min(high.mean(), 1 - high.mean()) * season.period < _LONG_LEVEL:
        return False
    # Two levels would explain 81% of a sine's variance.
    return bool(np.corrcoef(high, season.profile)[0, 1] ** 2 > 0.9)


def _is_staircase(season: Season, values: np.ndarray, times: np.ndarray) -> bool:
    """Even steps are a line plus a sawtooth that undoes its slope. But a season comes back to where it was."""
    ramp = best_ramp(stairs := season.profile - season.profile.mean())
    if season.period < _LONG_LEVEL or ramp @ ramp <= 0.7 * (stairs @ stairs):
        return False
    rise = np.polyfit((times - season.origin) / season.period, values - season.at(times), 1)[0]
    undone = -np.median(np.diff(ramp)) * len(ramp)
    return bool(abs(undone - rise) < abs(rise) / 2)
