"""Backward passes over the filter's trace.

Given that a segment ends at some step, its start depends only on the values up to there. So the segmentation's
posterior is a Markov chain that runs backwards, with the trace's `log_ending` as its transitions.
"""

from __future__ import annotations

import math

import numpy as np

from quivers.backends.compilation import on_arrays

_NEGLIGIBLE = -60.0


@on_arrays
def smooth(trace: np.ndarray, first: int, probability: np.ndarray, best: np.ndarray, following: np.ndarray) -> None:
    """Pass back each boundary's probability, and the log probability and next boundary of its best continuation."""
    for step in range(len(trace) - 1, -1, -1):
        end = first + step + 1
        if best[end] == -math.inf:
            continue
        for entry in trace[step]:
            if entry.start < 0:
                break
            if entry.log_ending > _NEGLIGIBLE:
                probability[entry.start] += probability[end] * math.exp(entry.log_ending)
            if best[end] + entry.log_ending > best[entry.start]:
                best[entry.start], following[entry.start] = best[end] + entry.log_ending, end


def entries(line: np.ndarray) -> np.ndarray:
    """The part of one step's trace that is filled."""
    return line[: np.argmax(line["start"] < 0)]
