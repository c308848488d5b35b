"""The loops that fitting a season's profile repeats. A curve has a number for each of evenly spaced phases."""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import compiled, in_place, inlined


@inlined
def _phase(time: float, period: float, size: int) -> float:
    """From 0 to `size`. It is exact for whole times and periods."""
    return min(max(time - np.floor(time / period) * period, 0.0) * (size / period), size)


@inlined
def _at(curve: np.ndarray, period: float, time: float) -> float:
    phase = _phase(time, period, len(curve))
    below = min(max(int(phase), 0), len(curve) - 1)
    return curve[below] + (phase - below) * (curve[below + 1 if below + 1 < len(curve) else 0] - curve[below])


@in_place
def interpolate(curve: np.ndarray, period: float, times: np.ndarray) -> None:
    """Put the curve's values in place of the times, which count from its origin."""
    for step in range(len(times)):
        times[step] = _at(curve, period, times[step])


@in_place
def period_gradient(
    profile: np.ndarray, period: float, times: np.ndarray, residuals: np.ndarray
) -> tuple[float, float, float]:
    """The season's gradient in its log frequency: the sum of its squares, and of its products with the residuals and
    their squares. Times count from the origin.
    """
    squares = products = spread = 0.0
    for step in range(len(times)):
        gradient = times[step] * (_at(profile, period, times[step] + 0.5) - _at(profile, period, times[step] - 0.5))
        product = gradient * residuals[step]
        squares, products, spread = squares + gradient * gradient, products + product, spread + product * product
    return squares, products, spread


@in_place
def phase_means(period: float, times: np.ndarray, values: np.ndarray, means: np.ndarray, counts: np.ndarray) -> float:
    """Fill in the last two, which start at 0. A phase without values lies on the line between its neighbours.

    It gives the variance of a Fourier coefficient of the means, where the values have variance 1.
    """
    size, seen, variance, last = len(means), 0, 0.0, 0
    for step in range(len(times)):
        phase = int(np.rint(_phase(times[step], period, size)))
        phase = phase if 0 < phase < size else 0
        means[phase] += values[step]
        counts[phase] += 1
    for phase in range(size):
        if counts[phase]:
            means[phase] /= counts[phase]
            seen, variance, last = seen + 1, variance + 1 / counts[phase], phase - size
    for phase in range(size):
        if counts[phase]:
            for between in range(last + 1, phase):
                means[between] = means[last] + (means[phase] - means[last]) * (between - last) / (phase - last)
            last = phase
    return variance * (size / seen) * (size / seen)


@in_place
def fit_ramp(means: np.ndarray, ramp: np.ndarray) -> None:
    """The sawtooth that fits best. Its correlation with the means moves, with its start, as their running sum does."""
    size, centre, running, largest, start = len(means), 0.0, 0.0, -1.0, 0
    for phase in range(size):
        centre += means[phase] * (size - 1 - phase) / size
    for phase in range(size):
        if abs(running - centre) > largest:
            largest, start = abs(running - centre), phase
        running += means[phase]
    products = squares = 0.0
    for phase in range(size):
        ramp[phase] = phase - start + (size if phase < start else 0) - (size - 1) / 2
        products, squares = products + ramp[phase] * means[phase], squares + ramp[phase] * ramp[phase]
    for phase in range(size):
        ramp[phase] *= products / squares


@in_place
def fit_plateaus(means: np.ndarray, outlines: np.ndarray, edges: np.ndarray, is_edge: np.ndarray) -> None:
    """Each line of `outlines` gets one more plateau round a circle: the arc whose residuals sum to most."""
    size = len(means)
    for line in range(len(outlines)):
        running, lowest, highest, low, high = 0.0, math.inf, -math.inf, 0, 0
        for phase in range(size):
            running += means[phase] - (outlines[line - 1, phase] if line else 0.0)
            if running < lowest:
                lowest, low = running, phase + 1 - size
            if running > highest:
                highest, high = running, phase + 1 - size
        is_edge[low] = is_edge[high] = True
        # Negative indices go once round from an edge.
        start, total = low, 0.0
        for stop in range(low + 1, low + size + 1):
            total += means[stop - 1]
            if is_edge[stop if stop < size else 0]:
                for phase in range(start, stop):
                    outlines[line, phase] = total / (stop - start)
                start, total = stop, 0.0
                edges[line] += 1


@in_place
def choose_fit(
    means: np.ndarray, counts: np.ndarray, fits: np.ndarray, harmonics: np.ndarray, edges: np.ndarray, least: float
) -> tuple[int, float, float]:
    """Give each fit the single phases that it misses by far. Then which is best, with its freedom and its cost."""
    best, lowest, first = (0, 0.0, 0.0), math.inf, 0.0
    for line in range(len(fits)):
        spikes, loss = 0, 0.0
        for phase in range(len(means)):
            own = 0.5 * counts[phase] * (means[phase] - fits[line, phase]) * (means[phase] - fits[line, phase])
            if own > 2 * least and counts[phase] > 1:
                fits[line, phase], spikes = means[phase], spikes + 1
            else:
                loss += own
        cost = (least + 1) * harmonics[line] + (2 * least + 1) * spikes + edges[line] * (math.log(len(means)) + 1)
        first = first if line else loss + cost
        if loss + cost < lowest:
            best, lowest = (line, 2.0 * harmonics[line] + spikes + edges[line], cost), loss + cost
        if harmonics[line] < 4 or (line > 2 and loss + cost > first):
            break
    return best


@in_place
def fit_steps(values: np.ndarray, clear: float, edges: np.ndarray, levels: np.ndarray) -> None:
    """The clearest steps, by binary segmentation, if they are `clear` standard errors. `edges` has room for them all.

    A running median would blur them, and miss one near either end. The levels are about the mean.
    """
    count, mean, least = 1, _mean(values, 0, len(values)), 0.0
    for step in range(1, len(values)):
        least += abs(values[step] - values[step - 1])
    least *= clear / (len(values) - 1)
    edges[0], edges[1] = 0, len(values)
    while True:
        largest, best = least * least, 0
        for part in range(count):
            start, stop = edges[part], edges[part + 1]
            level, excess = _mean(values, start, stop), 0.0
            for step in range(start, stop):
                levels[step], before = level - mean, step - start
                size = excess * excess * ((stop - start) / (before * (stop - step)))
                # Any nearer to an edge would be wild values.
                if size > largest and start + 3 <= step <= stop - 3:
                    largest, best = size, step
                excess += values[step] - level
        if not best or count + 1 == len(edges):
            return
        at = count = count + 1
        while edges[at - 1] > best:
            edges[at], at = edges[at - 1], at - 1
        edges[at] = best


@compiled
def _mean(values: np.ndarray, start: int, stop: int) -> float:
    total = 0.0
    for step in range(start, stop):
        total += values[step] - values[start]
    return values[start] + total / (stop - start)
