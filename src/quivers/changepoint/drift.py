"""Whether a slow drift explains an alarm as well as a change does.

A level that moves as a slow random walk looks steady until it has strayed, and then looks like a small step. A stream
cannot learn that beforehand, so each alarm is weighed again with drifts of several speeds among its rivals. No drift
makes a large step, and a small one is told once the values after it have stayed put.
"""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import compiled, in_place
from quivers.changepoint.noise import Noise

# The walk's step in standard deviations of the noise, and its prior probability.
_SPEEDS = 0.0, 0.03, 0.07, 0.15, 0.3, 1.0, 5.0
_CHANCES = 0.95, 0.003, 0.01, 0.015, 0.012, 0.006, 0.004
# As in the default model: the shape of the precision's prior, the chance of a line, and the sizes of slopes and jumps.
_SHAPE, _LINE, _SLOPE, _JUMP = 1.5, 0.25, 0.3, 5.0
# The change is judged on at most this many earlier values, and may lie up to this many from where it was put.
_MOST, _REACH = 512, 64
# So many places are tried for a bend.
_BENDS = 8


def may_be_drift(noise: Noise, readings: np.ndarray, times: np.ndarray, at: int, hazard: float, least: float) -> bool:
    """Whether drift is the chief rival of a change at an index, and leaves it less probable than `least`."""
    first = max(at - _MOST, 0)
    readings, times = readings[first:], times[first:]
    is_kept = readings == readings
    if noise.hold > 1:
        is_kept[1:] &= readings[1:] != readings[:-1]
    at, times = int(np.count_nonzero(is_kept[: at - first])), times[is_kept]
    if noise.humps or at < 4 or at == len(times):
        return False
    values = noise.to_model(readings[is_kept], times)
    steady, drifting, changed = _log_evidences(values, times, at, np.empty((4, len(times))))
    return drifting > steady and changed + math.log(hazard) - drifting < math.log(least / (1 - least))


@in_place
def _log_evidences(values: np.ndarray, times: np.ndarray, at: int, work: np.ndarray) -> tuple[float, float, float]:
    """With their priors: for one steady segment, one that drifts, and two of either sort, less the hazard."""
    count, unit = len(values), 0.0
    for step in range(1, at):
        unit += abs(values[step] - values[step - 1]) * (math.sqrt(math.pi) / 2 / (at - 1))
    if not unit:
        return 0.0, 0.0, 0.0
    x, forwards, backwards, ramp = work[0], work[1], work[2], work[3]
    for step in range(count):
        x[step] = max(min((values[step] - values[at - 1]) / unit, 1e50), -1e50)
    reach = min(count - at + 4, _REACH)
    low, high = max(at - reach, 2), min(at + reach + 1, count)
    steady = drifting = changed = -math.inf
    for kind in range(len(_SPEEDS)):
        prior = math.log(_CHANCES[kind])
        _follow(x, times, _SPEEDS[kind], 1, low - 1, high, forwards)
        _follow(x, times, _SPEEDS[kind], -1, low, high, backwards)
        if kind:
            drifting = np.logaddexp(drifting, prior + forwards[count - 1])
        else:
            steady = prior + forwards[count - 1]
        for step in range(low, high):
            jump = -math.log(math.pi * _JUMP * (1 + ((x[step] - x[step - 1]) / _JUMP) ** 2))
            changed = np.logaddexp(changed, prior + forwards[step - 1] + jump + backwards[step])
    # A level may also bend into a line, with no jump.
    spacing = max((high - low) // _BENDS, 1)
    for origin in range(low, high, spacing):
        for step in range(count):
            ramp[step] = max(times[step] - times[origin - 1], 0.0)
        _follow(x, ramp, 0.0, 1, 0, 0, forwards)
        changed = np.logaddexp(changed, math.log(_CHANCES[0] * spacing) + forwards[count - 1])
    return steady, drifting, changed


@compiled
def _follow(x: np.ndarray, times: np.ndarray, speed: float, way: int, low: int, high: int, found: np.ndarray) -> None:
    """Kalman's filter from one end, on the values and on time, whose errors give the regression on a line.

    `found` gets the log density of the values so far, given the first: from `low` up to `high`, and at the end.
    Without such a range, the line is certain.
    """
    step = 0 if way > 0 else len(x) - 1
    # Moves are of about one unit, whatever share of them the walk makes.
    noise = 2 / (2 + speed * speed)
    level, clock, variance, log_scale, scale = x[step], times[step], 1.0, 0.0, 1.0
    squares, cross, leverage, found[step] = 0.0, 0.0, 0.0, 0.0
    for seen in range(1, len(x) if way > 0 else len(x) - low):
        step += way
        variance += speed * speed * abs(times[step] - times[step - way])
        error, lag, weight = x[step] - level, times[step] - clock, 1 / (1 + variance)
        squares, cross = squares + weight * error * error, cross + weight * error * lag
        leverage, scale, variance = leverage + weight * lag * lag, scale * weight, variance * weight
        level, clock = level + variance * error, clock + variance * lag
        if scale < 1e-100:
            log_scale, scale = log_scale + math.log(scale), 1.0
        if low <= step < high or seen == len(x) - 1:
            shape, rate, precision = _SHAPE + seen / 2, _SHAPE * noise, noise / _SLOPE**2
            rest = max(squares - cross * cross / (leverage + precision), 0.0)
            flat = math.log(1 - _LINE) - shape * math.log(rate + squares / 2)
            sloped = math.log(_LINE) - shape * math.log(rate + rest / 2) - 0.5 * math.log1p(leverage / precision)
            constant = math.lgamma(shape) - math.lgamma(_SHAPE) + _SHAPE * math.log(rate)
            found[step] = (np.logaddexp(flat, sloped) if high else sloped) + constant
            found[step] += 0.5 * (log_scale + math.log(scale) - seen * math.log(2 * math.pi))
