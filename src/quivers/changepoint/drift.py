"""Whether a slow drift explains an alarm as well as a change does.

A level that drifts looks steady until it has strayed, and a curve looks straight until it has bent. A stream cannot
learn that beforehand, so each alarm is weighed again under several trends that a later lesson might find. None of
them makes a large step, and a small one is told once the values after it have stayed put.
"""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import compiled, in_place
from quivers.changepoint.compiled.scales import REACH
from quivers.changepoint.default_model import COEFFICIENTS, KINDS
from quivers.changepoint.noise import Noise
from quivers.changepoint.trend import Trend, carried, corrected, find_spikes, youth

# Each trend's gain and momentum, and its prior probability. The first is steady.
_CHANCES = {(0.0, 0.0): 0.95, (0.03, 0.0): 0.003, (0.07, 0.0): 0.01, (0.14, 0.0): 0.015, (0.26, 0.0): 0.012}
_CHANCES |= {(0.62, 0.0): 0.006, (0.96, 0.0): 0.004} | dict.fromkeys([(0.08, 1.0), (0.2, 1.0), (0.5, 1.0)], 0.001)
_TRENDS = {Trend(*each): p for each, p in _CHANCES.items()} | {Trend(0.0, 0.0, True, x): 0.004 for x in (3e2, 1e5)}
_RIVALS = np.array([(math.log(p), *x.variances, x.shocks**2, x.settling) for x, p in _TRENDS.items()])
_SHAPE, _LINE, _SLOPE = Noise().shape, KINDS["line"][2], COEFFICIENTS["time"][1]
# The change is judged on at most this many earlier values, and may lie up to this many from where it was put.
_MOST, _REACH = 512, 64
# That of Gaussian noise, in standard deviations.
_MEDIAN_BEND = 1.652
# So many places are tried for a bend.
_BENDS = 8


def may_be_drift(noise: Noise, readings: np.ndarray, times: np.ndarray, at: int, hazard: float, least: float) -> bool:
    """Whether drift is the chief rival of a change at an index, and leaves it less probable than `least`."""
    first = max(at - _MOST, 0)
    readings, times = noise.active(readings[first:], times[first:]), times[first:]
    is_kept = readings == readings
    if noise.hold > 1:
        is_kept[1:] &= readings[1:] != readings[:-1]
    at, times = int(np.count_nonzero(is_kept[: at - first])), times[is_kept]
    # A greater pace is learnt only where steps have been seen to do better than any trend.
    if noise.humps or noise.pace > 1 or at < 4 or at == len(times):
        return False
    values = noise.to_model(readings[is_kept], times)
    bends = np.sort(np.abs(np.diff(values[:at], 2)))
    is_kept = ~find_spikes(values, bends.item(len(bends) // 2) / _MEDIAN_BEND or math.inf)
    # Many spikes are a change of spread. Among few, the last value may be one more.
    is_kept[-1] = False
    is_kept[at:] |= np.mean(is_kept[at:]) < 0.75
    values, times, at = values[is_kept], times[is_kept], int(np.count_nonzero(is_kept[:at]))
    odds, work = math.log(least / (1 - least) / hazard), np.empty((3 + len(_RIVALS), len(times)))
    return _drift_prevails(values, times, at, _RIVALS, noise.wanders, odds, work)


@in_place
def _drift_prevails(
    values: np.ndarray, times: np.ndarray, at: int, rivals: np.ndarray, wanders: bool, odds: float, work: np.ndarray
) -> bool:
    """Whether a segment that drifts beats a steady one, and two of either sort fail to beat it by these log odds."""
    # The size of white noise with the same bends, and the size of the moves in units of that.
    count, unit, stride = len(values), 0.0, 0.0
    for step in range(2, at):
        unit += abs(values[step] - 2 * values[step - 1] + values[step - 2]) * (math.sqrt(math.pi / 12) / (at - 2))
        stride += abs(values[step] - values[step - 1]) * (math.sqrt(math.pi) / 2 / (at - 2))
    if not unit:
        return False
    stride = max(stride / unit, 1.0)
    x, backwards, ramp, forwards = work[0], work[1], work[2], work[3:]
    for step in range(count):
        x[step] = max(min((values[step] - values[at - 1]) / unit, 1e50), -1e50)
    reach = min(count - at + 4, _REACH)
    low, high = max(at - reach, 2), min(at + reach + 1, count)
    steady = drifting = changed = -math.inf
    for kind in range(len(rivals)):
        _follow(x, times, rivals[kind], stride, 1, low - 1, high, forwards[kind])
        # The filter of a column that wanders has weighed all but a slope that moves.
        if rivals[kind, 3] or rivals[kind, 5] or (kind and not wanders):
            drifting = np.logaddexp(drifting, rivals[kind, 0] + forwards[kind, count - 1])
        elif not wanders:
            steady = rivals[kind, 0] + forwards[kind, count - 1]
    if not drifting > steady:
        return False
    for kind in range(len(rivals)):
        _follow(x, times, rivals[kind], stride, -1, low, high, backwards)
        for step in range(low, high):
            jump = -math.log(math.pi * REACH * stride * (1 + ((x[step] - x[step - 1]) / (REACH * stride)) ** 2))
            changed = np.logaddexp(changed, rivals[kind, 0] + forwards[kind, step - 1] + jump + backwards[step])
        if changed - drifting >= odds:
            return False
    # A level may also bend into a line, with no jump.
    spacing = max((high - low) // _BENDS, 1)
    for origin in range(low, high, spacing):
        for step in range(count):
            ramp[step] = max(times[step] - times[origin - 1], 0.0)
        _follow(x, ramp, rivals[0], stride, 1, 0, 0, forwards[0])
        changed = np.logaddexp(changed, rivals[0, 0] + math.log(spacing) + forwards[0, count - 1])
    return changed - drifting < odds


@compiled
def _follow(
    x: np.ndarray, times: np.ndarray, rival: np.ndarray, stride: float, way: int, low: int, high: int, found: np.ndarray
) -> None:
    """Kalman's filter from one end, on the values and on time, whose errors give the regression on a line.

    `found` gets the log density of the values so far, given the first: from `low` up to `high`, and at the end.
    Without such a range, the line is certain.
    """
    step = 0 if way > 0 else len(x) - 1
    white, level_noise, slope_noise, noise = rival[1], rival[2], rival[3], rival[4]
    level, clock, slope, rate_of_clock, log_scale, scale = x[step], times[step], 0.0, 0.0, 0.0, 1.0
    unsure = white, 0.0, 0.0
    # Where the slope moves, it may be as steep as the moves are.
    precision = noise / (stride if slope_noise or rival[5] else _SLOPE * stride) ** 2
    squares, cross, leverage, found[step] = 0.0, 0.0, 0.0, 0.0
    for seen in range(1, len(x) if way > 0 else len(x) - low):
        step += way
        gap = abs(times[step] - times[step - way])
        turns = slope_noise + rival[5] * youth(min(times[step], times[step - way]) - times[0])
        unsure = carried(unsure, gap, level_noise, turns)
        level, clock = level + gap * slope, clock + gap * rate_of_clock
        error, lag, weight = x[step] - level, times[step] - clock, 1 / (white + unsure[0])
        squares, cross = squares + weight * error * error, cross + weight * error * lag
        leverage, scale = leverage + weight * lag * lag, scale * weight
        gain, slope_gain, unsure = corrected(unsure, weight)
        level, clock = level + gain * error, clock + gain * lag
        slope, rate_of_clock = slope + slope_gain * error, rate_of_clock + slope_gain * lag
        if not 1e-100 < scale < 1e100:
            log_scale, scale = log_scale + math.log(scale), 1.0
        if low <= step < high or seen == len(x) - 1:
            shape, rate = _SHAPE + seen / 2, _SHAPE * noise
            rest = max(squares - cross * cross / (leverage + precision), 0.0)
            flat = math.log(1 - _LINE) - shape * math.log(rate + squares / 2)
            sloped = math.log(_LINE) - shape * math.log(rate + rest / 2) - 0.5 * math.log1p(leverage / precision)
            constant = math.lgamma(shape) - math.lgamma(_SHAPE) + _SHAPE * math.log(rate)
            found[step] = (np.logaddexp(flat, sloped) if high else sloped) + constant
            found[step] += 0.5 * (log_scale + math.log(scale) - seen * math.log(2 * math.pi))
