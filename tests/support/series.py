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
