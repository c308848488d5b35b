"""Seeded series with known changes, and the scores of van den Burg and Williams (2020)."""

from itertools import pairwise

import numpy as np
from scipy.signal import lfilter


def with_changes(seed, length=500):
    """Two to five changes, at least 30 apart: the mean by 2σ, the sd by 3×, or the slope by 0.05σ to 0.15σ a step."""
    rng = np.random.default_rng(seed)
    count = rng.integers(2, 6)
    changes = np.sort(rng.choice(length - 30 * (count + 1), count)) + 30 * np.arange(1, count + 1)
    level, sd, slope, parts = 0.0, 1.0, 0.0, []
    for start, stop in pairwise([0, *changes, length]):
        kind = rng.integers(3) if start else None
        if kind == 0:
            level += 2 * sd * rng.choice([-1, 1])
        elif kind == 1:
            sd = 3.0 if sd == 1 else 1.0
        elif kind == 2:
            slope += sd * rng.uniform(0.05, 0.15) * (-np.sign(slope) or rng.choice([-1, 1]))
        parts.append(level + slope * np.arange(stop - start) + sd * rng.standard_normal(stop - start))
        level += slope * (stop - start)
    return np.concatenate(parts), changes.tolist()


def noise(seed, length):
    return np.random.default_rng(seed).standard_normal(length)


def wandering(seed, length, correlation):
    return lfilter([1], [1, -correlation], noise(seed, length))


def with_shift(seed, size=3.0):
    """One shift in the mean, somewhere from 100 to 300 of 400 values."""
    rng = np.random.default_rng(seed)
    change = int(rng.integers(100, 300))
    return rng.standard_normal(400) + size * rng.choice([-1, 1]) * (np.arange(400) >= change), change


def _noises(rng, n):
    """Stationary noises, each with the size of a shift that is plain in it."""
    slow, hold, mean = rng.uniform(0.05, 0.4), rng.integers(2, 11), rng.uniform(1, 10)
    correlation, shape = rng.uniform(0.3, 0.9), rng.uniform(0.2, 1)
    normal = rng.standard_normal(n)
    return {
        "white": lambda: (normal, 3),
        "slow path": lambda: (300 + normal + (rng.random(n) < slow) * rng.exponential(rng.uniform(10, 60), n), 10),
        "two humps": lambda: (normal + rng.uniform(6, 30) * (rng.random(n) < rng.uniform(0.1, 0.9)), 4),
        "skewed": lambda: (np.exp(rng.uniform(0.5, 1.5) * normal), 5),
        "heavy tails": lambda: (rng.standard_t(rng.uniform(1.5, 4), n), 4),
        "sparse counts": lambda: (rng.negative_binomial(shape, shape / (shape + mean), n) * 1.0, 3 * mean),
        "rare events": lambda: (rng.poisson(rng.uniform(0.02, 0.5), n) * 1.0, 2),
        "repeated readings": lambda: (normal.repeat(hold)[:n], 8),
        "autocorrelated": lambda: (lfilter([1], [1, -correlation], normal), 9),
        "random walk": lambda: (normal.cumsum(), 12),
        "slow drift": lambda: (normal + rng.uniform(0.03, 0.3) * rng.standard_normal(n).cumsum(), 6),
    }


def _cycles(rng, kind):
    """A seasonal series, a plain shift for it, and how many values it takes to know the season."""
    if kind == "week":
        day = rng.choice([12, 24, 48])
        n, time = 70 * day, np.arange(70 * day) + rng.integers(7 * day)
        shape = (1 + rng.uniform(0.2, 0.7) * np.sin(2 * np.pi * time / day)) * np.where(
            time // day % 7 > 4, rng.uniform(0.4, 0.8), 1
        )
        values = 100 * shape * np.exp(rng.uniform(0.02, 0.07) * rng.standard_t(rng.uniform(3, 8), n))
        return values, 0.4 * values, 21 * day
    period = np.exp(rng.uniform(np.log(7), np.log(300)))
    period, n = period if rng.random() < 0.5 else round(period), int(max(10 * period, 600))
    wave = np.sin(2 * np.pi * (np.arange(n) / period + rng.random()))
    if kind == "seasonal counts":
        rate = rng.uniform(20, 200) * (1 + 0.8 * wave)
        return rng.poisson(rate) * 1.0, rng.poisson(rate), max(3 * period, 100)
    return (
        rng.standard_normal(n) + rng.uniform(2, 15) * (wave if rng.random() < 0.6 else np.exp(2 * wave - 1.5)),
        5,
        max(3 * period, 100),
    )


KINDS = (
    *_noises(np.random.default_rng(0), 1),
    "exact steps",
    "noisy stretch",
    "cycle",
    "seasonal counts",
    "week",
    "correlated columns",
    "one of many",
)


def ordinary(kind, seed):
    """A series of a kind that people monitor, its changes, and how many values a stream needs to learn its season.

    Sizes, shapes and periods are drawn. Odd seeds have a plain shift, and even ones none but what the kind implies.
    """
    rng = np.random.default_rng([seed, KINDS.index(kind)])
    n, changes, settled = int(rng.integers(400, 1200)), [], 0
    if kind == "exact steps":
        lengths = rng.integers(20, 80, rng.integers(3, 7))
        levels = rng.uniform(0.1, 100) * rng.permutation(12)[: len(lengths)]
        return levels.repeat(lengths), lengths.cumsum()[:-1].tolist(), 0
    if kind == "noisy stretch":
        changes = [int(n * share) for share in (0.3, 0.5, 0.85)]
        steps = np.searchsorted(changes, np.arange(n), "right")
        values = lfilter([0.85], [1, -0.5], rng.standard_normal(n)) + rng.uniform(7, 15) * (steps == 1)
        return values + (steps == 3) * 10 ** rng.uniform(1, 3) * rng.standard_normal(n), changes, 0
    if kind in ("cycle", "seasonal counts", "week"):
        values, shift, settled = _cycles(rng, kind)
    elif kind == "correlated columns":
        width, correlation = rng.integers(2, 9), rng.uniform(0.5, 0.98)
        common, own = rng.standard_normal((400, 1)), rng.standard_normal((400, width))
        values, shift = np.sqrt(correlation) * common + np.sqrt(1 - correlation) * own, 3 * (rng.random(width) < 0.5)
        shift[0] = 3
    elif kind == "one of many":
        values = rng.standard_normal((200, rng.integers(5, 20)))
        values[:, 1], shift = 5.0, 4 * (np.arange(values.shape[1]) == 0)
    else:
        values, shift = _noises(rng, n)[kind]()
    if seed % 2:
        changes = [int(len(values) * rng.uniform(0.5, 0.8))]
        values[changes[0] :] += np.broadcast_to(shift, values.shape)[changes[0] :]
    return values, changes, settled


def from_the_model(seed, length=300, width=1):
    """A series as docs/changepoints.md describes the default model, without humps or seasons, and its changes."""
    rng, hazard = np.random.default_rng(seed), 2 / length
    touched = rng.random((length, width)) < hazard / width
    if width > 1:
        shared, chances = rng.random((length, 1)) < hazard / 2, rng.choice([0.1, 0.6], (length, 1))
        touched |= shared & (rng.random((length, width)) < chances)
    touched[:6], values = False, np.empty((length, width))
    for column, starts in zip(values.T, touched.T, strict=True):
        last, sd = 0.0, 1.0
        for start, stop in pairwise([0, *np.flatnonzero(starts), length]):
            level, slope = (
                last + 5 * sd * rng.standard_cauchy(),
                0.3 * sd * rng.standard_normal() * (rng.random() < 0.25),
            )
            sd /= np.sqrt(rng.gamma(1.5, 1 / 1.5))
            correlation = rng.uniform(0.2, 0.9) * (rng.random() < 0.02)
            line = level + slope * np.arange(stop - start)
            outliers = (rng.random(stop - start) < 0.01) * 5 * rng.standard_cauchy(stop - start)
            column[start:stop] = line + sd * (
                lfilter([1], [1, -correlation], rng.standard_normal(stop - start)) + outliers
            )
            last = line[-1]
    return values, np.flatnonzero(touched.any(1)).tolist()


def with_faint_changes(seed, length=300):
    """Shifts of about 1.5σ, at the default hazard. They are far smaller than the model expects."""
    rng = np.random.default_rng(seed)
    starts = (rng.random(length) < 2 / length) & (np.arange(length) > 5)
    return rng.standard_normal(length) + (1.5 * rng.standard_normal(length) * starts).cumsum(), np.flatnonzero(
        starts
    ).tolist()


def claims(changes, truth, within=5):
    """For each reported change, its probability and whether a real one is that near."""
    return [(each.probability, any(abs(each.index - at) <= within for at in truth)) for each in changes]


def errors(truth, found, within=10):
    """Whether any change is false, and how many true ones are missed."""
    missed = sum(all(abs(at - true) > within for at in found) for true in truth)
    return any(all(abs(at - true) > within for true in truth) for at in found), missed


def is_timely(alarms, change):
    return any(0 <= alarm.detected_at - change < 20 and abs(alarm.changepoint - change) <= 5 for alarm in alarms)


def cover(labels, found, length):
    """Each labelled segment's best Jaccard overlap with a found one, by length, averaged over the sets of labels."""

    def overlap(a, b):
        return max((min(b, d) - max(a, c)) / (max(b, d) - min(a, c)) for c, d in pairwise([0, *found, length]))

    spans = [span for marks in labels for span in pairwise(sorted({0, *marks, length}))]
    return sum((b - a) * overlap(a, b) for a, b in spans) / (length * len(labels))


def f1(labels, found, margin=5):
    """Precision is against all labels together and recall is averaged over their sets. Index 0 counts as a change."""

    def hits(marks):
        unused = [0, *found]
        for mark in sorted({0, *marks}):
            if near := [point for point in unused if abs(point - mark) <= margin]:
                unused.remove(min(near, key=lambda point: abs(point - mark)))
        return len(found) + 1 - len(unused)

    precision = hits(set().union(*labels)) / (len(found) + 1)
    recall = np.mean([hits(marks) / len({0, *marks}) for marks in labels])
    return 2 * precision * recall / (precision + recall)


def local_trend(trend, count, rng):
    """In Harvey's form, with a shock each to the value, the level and the slope."""
    variances = np.array(trend.variances)[:, None] + np.outer((0, 0, trend.settling), np.arange(2.0, count + 2) ** -4)
    white, level, slope = np.sqrt(variances) * rng.standard_normal((3, count))
    return white + np.append(0.0, (level + np.append(0.0, slope[:-1].cumsum()))[:-1].cumsum())
