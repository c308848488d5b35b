"""What `clouds.py` and `normals.py` share: the step that hands them each run's posterior, and arithmetic on vectors.

A vector is the address of whole, aligned SIMD blocks. A routine is that of a native function's code, data and scratch.
"""

from __future__ import annotations

import math
from typing import Any

import numba
import numpy as np

from quivers.backends.compilation import (
    DOUBLE_BYTES,
    LANES,
    Address,
    blocks,
    call_native,
    compiled,
    doubles,
    inlined,
    splat,
    total,
    view_as,
)
from quivers.changepoint.compiled.run_lengths import BLOCK, COUNT, LARGEST

# A record starts with these. `update(record, run, series, lane)` takes a posterior through the `incoming` row, and
# gives the log predictive. Before that, `foresee(record, block, series, 0)` may add a first estimate to each run's
# `foreseen` log weight. `priors` has a posterior for each series.
SHARED = (
    "inner inner_data foresee update fields incoming foreseen priors "
    "terms prior_terms size series first_field statistics is_alone"
)
_record_at = view_as(numba.from_dtype(np.dtype([(name, "i8") for name in SHARED.split()])))
integers = view_as(numba.types.CPointer(numba.int64))


def step(inputs: Address, outputs: Address, address: Address, scratch: Address) -> float:
    """`Recursion.step`. The inner step has copied the posteriors, and computed each run's terms of the row."""
    f, older, weights, largest = _record_at(address), doubles(outputs)[0], 0.0, -math.inf
    call_native(f.inner, inputs, outputs, f.inner_data, scratch)
    for first in range(0, integers(scratch)[COUNT], BLOCK):
        block = past(outputs, first * (f.statistics + 2))
        weights += _update_block(address, block, older + weights)
        for lane in range(BLOCK):
            largest = max(largest, doubles(block)[lane])
    doubles(scratch)[LARGEST] = largest
    return weights


@inlined
def _update_block(address: Address, outputs: Address, older: float) -> float:
    """Gives the sum of its new weights."""
    f, block, weights = _record_at(address), doubles(outputs), 0.0
    incoming = doubles(f.incoming)
    copy(outputs, f.foreseen, BLOCK)
    for series in range(f.series if f.foresee else 0):
        call_native(f.foresee, address, outputs, series, 0)
    for lane in range(BLOCK):
        # From here on it is the log odds against the older runs, if no other group has yet to score the row.
        doubles(f.foreseen)[lane] -= math.log(older + weights) if f.is_alone else -math.inf
        for series in range(f.series):
            if not block[lane] > -math.inf:
                break
            for term in range(1 + 2 * f.terms):
                incoming[term] = block[field_of(f, series, term) + lane]
            run = past(outputs, (f.first_field + series * f.size) * BLOCK + lane)
            log_predictive = call_native(f.update, address, run, series, lane)
            block[lane] += log_predictive if abs(log_predictive) < math.inf else -math.inf
        weight = math.exp(block[lane])
        block[(f.statistics + 1) * BLOCK + lane] = weight
        weights += weight
    return weights


@inlined
def field_of(f: Any, series: int, term: int) -> int:
    """Where a block holds whether the row counts, its terms, and those that it would have at the start of a segment."""
    return integers(f.fields)[series * (1 + 2 * f.terms) + term] * BLOCK


@inlined
def past(address: Address, count: int) -> Address:
    return address + count * DOUBLE_BYTES


@inlined
def part(address: Address, start: int) -> Any:
    return doubles(past(address, start))


@inlined
def call(routine: Address, inputs: Address, outputs: Address) -> None:
    call_native(integers(routine)[0], inputs, outputs, integers(routine)[1], integers(routine)[2])


@compiled
def load(run: Address, target: Address, start: int, stop: int) -> None:
    """Some of a run's numbers, which lie a block apart, into the same places of a posterior that lies whole."""
    for at in range(start, stop):
        doubles(target)[at] = doubles(run)[at * BLOCK]


@compiled
def store(source: Address, run: Address, start: int, stop: int) -> None:
    for at in range(start, stop):
        doubles(run)[at * BLOCK] = doubles(source)[at]


@compiled
def copy(source: Address, target: Address, count: int) -> None:
    for at in range(count):
        doubles(target)[at] = doubles(source)[at]


@compiled
def is_same(first: Address, second: Address, count: int) -> bool:
    """Bit for bit, since a branch that is not taken may leave a NaN."""
    same = 0
    for at in range(count):
        same += integers(first)[at] == integers(second)[at]
    return same == count


@compiled
def tempering(log_weights: Address, count: int, share: float) -> float:
    """The power of the weights at which this share of the possible points count."""
    largest, possible = -math.inf, 0
    for point in range(count):
        largest = max(largest, doubles(log_weights)[point])
        possible += doubles(log_weights)[point] > -math.inf
    gap = 2.0
    while True:
        near = 0
        for point in range(count):
            near += doubles(log_weights)[point] >= largest - gap
        if near >= share * possible:
            return 2.0 / gap
        gap *= 2.0


@inlined
def fill(out: Address, value: float, count: int) -> None:
    for at in range(count // LANES):
        blocks(out)[at] = splat(value)


@inlined
def rescale(out: Address, x: Address, factor: float, shift: float, count: int) -> None:
    for at in range(count // LANES):
        blocks(out)[at] = splat(factor) * blocks(x)[at] + splat(shift)


@inlined
def add_scaled(out: Address, x: Address, factor: float, count: int) -> None:
    for at in range(count // LANES):
        blocks(out)[at] += splat(factor) * blocks(x)[at]


@inlined
def multiply(out: Address, x: Address, y: Address, count: int) -> None:
    for at in range(count // LANES):
        blocks(out)[at] = blocks(x)[at] * blocks(y)[at]


@inlined
def add_product(out: Address, x: Address, y: Address, count: int) -> None:
    for at in range(count // LANES):
        blocks(out)[at] += blocks(x)[at] * blocks(y)[at]


@compiled
def dot(x: Address, y: Address, count: int) -> float:
    """In four sums, so that no addition waits for the one before it."""
    a = b = c = d = splat(0.0)
    u, v, whole = blocks(x), blocks(y), count // (4 * LANES) * 4
    for at in range(0, whole, 4):
        a, b = a + u[at] * v[at], b + u[at + 1] * v[at + 1]
        c, d = c + u[at + 2] * v[at + 2], d + u[at + 3] * v[at + 3]
    for at in range(whole, count // LANES):
        a += u[at] * v[at]
    return total((a + b) + (c + d))
