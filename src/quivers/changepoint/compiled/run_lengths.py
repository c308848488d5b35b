"""The run-length recursion of Adams and MacKay (2007), with pruning and smoothing, compiled once for all models.

Python and the compiled code share a `FILTER` record. Each candidate run has a slot, oldest first. Slots lie in blocks
that are laid out as `Recursion.step` reads and writes them. A step reads one bank of blocks and writes the other.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from quivers.backends.compilation import (
    DOUBLE_BYTES,
    Address,
    call_native,
    compiled,
    doubles,
    entry_point,
    inlined,
    on_arrays,
    view_as,
)

# A block holds this many runs. Hazards are loaded for this many run lengths at a time.
BLOCK, PAGE = 8, 1024
# What the scratch of `Recursion.step` starts with.
COUNT, LARGEST, SHIFT, ROW = range(4)
_BLOCK_BITS = BLOCK.bit_length() - 1

# What a later step depends on, besides the slots. A slot's log probability is its log weight plus `shift`. `fresh` is
# the log probability of run length 0. A change before `quiet_until` has been reported or never will be.
STATE = [
    *((name, "i8") for name in ("count", "position", "seen", "quiet_until")),
    *((name, "f8") for name in ("shift", "fresh", "log_evidence")),
]
_ADDRESSES = "begin begin_data step step_data scratch bank spare starts work pages directory rows results trace watched"
_SIZES = "size row_size stride tile capacity limit interval settling horizon is_constant watched_size steps done"
FILTER = np.dtype([*STATE, ("threshold", "f8"), *((name, "i8") for name in f"{_ADDRESSES} {_SIZES}".split())])
# One for each step. `change` is −1 without an alarm.
RESULT = np.dtype([("log_predictive", "f8"), ("map_run_length", "i8"), ("change", "i8"), ("probability", "f8")])
# One for each step and slot, and then one whose start is −1. `log_current` is the log probability that the step's
# value belongs to this run, and `log_ending` is the same given that a segment ends with it.
TRACE = np.dtype([("start", "i8"), ("log_current", "f8"), ("log_ending", "f8")])
ENDING, GOING_ON, CHANCE = range(3)
_RESULT_BYTES, _TRACE_BYTES = RESULT.itemsize, TRACE.itemsize

FilterRecord = Any
_filter_at = view_as(numba.from_dtype(FILTER))
_result_at = view_as(numba.from_dtype(RESULT))
_trace_at = view_as(numba.from_dtype(TRACE))
_integers = view_as(numba.types.CPointer(numba.int64))

# The most steps between prunings.
INTERVAL = 16
_REFUTED = -28.0
# However alike two old runs are, merging them blurs where the change was.
_LEAST_GAP = 0.01
_LOG_VANISHING = -600.0

# Sums of weights outside this range are redone on the log scale.
_TINY, _HUGE = 1e-30, 1e100

_LOG_NEGLIGIBLE = -60.0
# A change is placed rightly if a real one lies within this many steps.
NEARBY = 5


@inlined
def _current_result(f: FilterRecord) -> Any:
    return _result_at(f.results + f.done * _RESULT_BYTES)


@inlined
def _current_trace(f: FilterRecord, slot: int) -> Any:
    return _trace_at(f.trace + (f.done * (f.capacity + 1) + slot) * _TRACE_BYTES)


@inlined
def _cell(f: FilterRecord, slot: int, field: int = 0) -> int:
    """Where a bank keeps a slot's log weight, or with `field` a statistic counted from 1, or after those its weight."""
    return (slot >> _BLOCK_BITS) * f.stride + field * BLOCK + (slot & (BLOCK - 1))


@inlined
def _hazard(f: FilterRecord, slot: int, column: int) -> float:
    """At the length that the slot's run has now."""
    length = 1 if f.is_constant else f.position - _integers(f.starts)[slot]
    return doubles(f.pages)[(_integers(f.directory)[length // PAGE] * PAGE + length % PAGE) * 3 + column]


@functools.cache
def load_filter() -> Callable[[Address], None]:
    """Takes a `FILTER` record through its rows. It stops, unchanged, before a row that is invalid or impossible."""
    return entry_point(_advance)


@functools.cache
def load_single_run() -> Callable[[Address], None]:
    """Takes a `FILTER` record through its rows as one segment, and leaves the statistics in the first slot."""
    return entry_point(_follow_single_run)


def _advance(address: Address) -> None:
    f = _filter_at(address)
    f.done = 0
    while f.done < f.steps:
        row = f.rows + f.done * f.row_size * DOUBLE_BYTES
        observed = _open_run(f, row)
        total, best = _absorb(f, row, f.count + 1)
        if observed < 0 or best < 0:
            return
        f.bank, f.spare = f.spare, f.bank
        f.count += 1
        f.position += 1
        result = _current_result(f)
        removed = 0.0
        if not _TINY < total < _HUGE:
            removed = doubles(f.bank)[_cell(f, best)]
            total = _rescale(f, removed)
        result.log_predictive = removed + math.log(total) if observed else 0.0
        f.log_evidence += result.log_predictive
        f.shift = -math.log(total)
        f.fresh = _hazard(f, 0, ENDING) if f.is_constant else _log_ending(f) + f.shift
        result.change, result.probability = -1, 0.0
        if observed:
            _check_alarm(f, best, total)
        for field in range(f.watched_size):
            doubles(f.watched)[f.done * f.watched_size + field] = doubles(f.bank)[_cell(f, best, field + 1)]
        if f.trace:
            _record(f)
        likeliest = _survive(f, best)
        is_fresh = f.fresh >= doubles(f.bank)[_cell(f, likeliest)] + f.shift
        result.map_run_length = 0 if is_fresh else f.position - _integers(f.starts)[likeliest]
        if f.limit and f.position % f.interval == 0:
            _prune(f, likeliest)
        f.done += 1


def _follow_single_run(address: Address) -> None:
    f = _filter_at(address)
    f.count, f.fresh, f.shift = 0, 0.0, 0.0
    _open_run(f, f.rows)
    for step in range(f.steps):
        _absorb(f, f.rows + step * f.row_size * DOUBLE_BYTES, 1)
        f.bank, f.spare = f.spare, f.bank


@inlined
def _open_run(f: FilterRecord, row: Address) -> float:
    """Put the run that starts at this row in the first free slot. Gives what `Recursion.begin` does."""
    observed = call_native(f.begin, row, f.work, f.begin_data, f.scratch)
    bank, at = doubles(f.bank), _cell(f, f.count)
    if f.count % BLOCK == 0:
        for lane in range(BLOCK):
            bank[at + lane] = -math.inf
    bank[at] = f.fresh - f.shift
    for field in range(f.size):
        bank[at + (field + 1) * BLOCK] = doubles(f.work)[field]
    _integers(f.starts)[f.count] = f.position
    return observed


@inlined
def _absorb(f: FilterRecord, row: Address, slots: int) -> tuple[float, int]:
    """Score the row into the spare bank. Gives the sum of the weights, and the heaviest slot or −1."""
    shared, total, largest = doubles(f.scratch), 0.0, -math.inf
    shared[SHIFT] = f.shift
    for column in range(f.row_size):
        shared[ROW + column] = doubles(row)[column]
    first = 0
    while first < slots:
        _integers(f.scratch)[COUNT] = min((slots - first + BLOCK - 1) & -BLOCK, f.tile)
        at = _cell(f, first) * DOUBLE_BYTES
        doubles(f.spare + at)[0] = total
        total += call_native(f.step, f.bank + at, f.spare + at, f.step_data, f.scratch)
        largest = max(largest, shared[LARGEST])
        first += f.tile
    if abs(largest) < math.inf:
        for slot in range(slots):
            if doubles(f.spare)[_cell(f, slot)] == largest:
                return total, slot
    return total, -1


@compiled
def _rescale(f: FilterRecord, largest: float) -> float:
    bank, total = doubles(f.bank), 0.0
    for slot in range(f.count):
        bank[_cell(f, slot)] -= largest
        bank[_cell(f, slot, f.size + 1)] = math.exp(bank[_cell(f, slot)])
        total += bank[_cell(f, slot, f.size + 1)]
    return total


@compiled
def _log_ending(f: FilterRecord) -> float:
    """The log of the weight that ends here."""
    bank, total, largest = doubles(f.bank), 0.0, -math.inf
    for slot in range(f.count):
        total += bank[_cell(f, slot, f.size + 1)] * _hazard(f, slot, CHANCE)
    if total > _TINY * _TINY:
        return math.log(total)
    for slot in range(f.count):
        largest = max(largest, bank[_cell(f, slot)] + _hazard(f, slot, ENDING))
    if largest == -math.inf:
        return largest
    total = 0.0
    for slot in range(f.count):
        total += math.exp(bank[_cell(f, slot)] + _hazard(f, slot, ENDING) - largest)
    return largest + math.log(total)


@inlined
def _survive(f: FilterRecord, best: int) -> int:
    """Weigh each run by its chance of going on. Gives the heaviest."""
    if f.is_constant:
        f.shift += _hazard(f, 0, GOING_ON)
        return best
    bank, largest = doubles(f.bank), -math.inf
    for slot in range(f.count):
        bank[_cell(f, slot)] += _hazard(f, slot, GOING_ON)
        if bank[_cell(f, slot)] > largest:
            best, largest = slot, bank[_cell(f, slot)]
    return best


@inlined
def _check_alarm(f: FilterRecord, best: int, total: float) -> None:
    """Raise an alarm once the current run has very probably begun since the last alarm, and within any horizon."""
    starts = _integers(f.starts)
    f.seen += 1
    if f.seen <= f.settling:
        f.quiet_until = f.position
    if f.horizon:
        f.quiet_until = max(f.quiet_until, f.position - f.horizon)
    # In the default model one value may be wild, however likely a long gap has made a change.
    if starts[best] < f.quiet_until or f.threshold > 1 or (f.horizon and starts[best] == f.position - 1):
        return
    recent = 0.0
    for slot in range(f.count):
        if starts[slot] >= f.quiet_until:
            recent += doubles(f.bank)[_cell(f, slot, f.size + 1)]
    if recent >= f.threshold * total:
        result = _current_result(f)
        result.change, result.probability = starts[best], min(recent / total, 1.0)
        f.quiet_until = f.position


@compiled
def _record(f: FilterRecord) -> None:
    for slot in range(f.count):
        entry = _current_trace(f, slot)
        entry.start = _integers(f.starts)[slot]
        entry.log_current = doubles(f.bank)[_cell(f, slot)] + f.shift
        entry.log_ending = entry.log_current + _hazard(f, slot, ENDING) - f.fresh
    _current_trace(f, f.count).start = -1


@compiled
def _prune(f: FilterRecord, best: int) -> None:
    """Drop the runs that a change has refuted, then merge neighbours down to the limit. No run's length is capped.

    An improbable run that is younger than the best one is never dropped: it may be a change whose evidence is growing.
    """
    bank, alive = doubles(f.bank), 0
    for slot in range(best):
        if bank[_cell(f, slot)] + f.shift < _REFUTED:
            bank[_cell(f, slot)] = -math.inf
    for slot in range(f.count):
        alive += bank[_cell(f, slot)] > -math.inf
    if alive > f.limit:
        _merge(f, alive - f.limit)
    _close_gaps(f)


@inlined
def _merge(f: FilterRecord, merges: int) -> None:
    """The lighter of a pair gives its weight to the heavier. Runs differ little if their lengths' ratio is near 1."""
    bank, starts, pairs, candidates = doubles(f.bank), _integers(f.starts), f.count // 2, 0
    weights = doubles(f.bank + (f.size + 1) * BLOCK * DOUBLE_BYTES)
    costs, shuffled = doubles(f.work), doubles(f.work + pairs * DOUBLE_BYTES)
    for pair in range(pairs):
        at = _cell(f, 2 * pair)
        gap = (starts[2 * pair + 1] - starts[2 * pair]) / (f.position - starts[2 * pair + 1])
        cost, lighter = min(weights[at], weights[at + 1]) * (gap + _LEAST_GAP), min(bank[at], bank[at + 1])
        # Weights that have vanished are told apart by their logarithms, which are negative and so come first.
        if lighter < _LOG_VANISHING:
            cost = lighter if lighter > -math.inf else math.inf
        costs[pair] = shuffled[candidates] = cost
        candidates += cost < math.inf
    dearest = _select(shuffled, candidates, min(merges, candidates) - 1) if candidates else -math.inf
    chosen, count = _integers(f.work + pairs * DOUBLE_BYTES), 0
    for pair in range(pairs):
        chosen[count] = pair
        count += costs[pair] <= dearest
    for each in range(count):
        at = _cell(f, 2 * chosen[each])
        is_younger = bank[at] < bank[at + 1]
        heavy, light = at + is_younger, at + 1 - is_younger
        bank[heavy] += math.log(1 + math.exp(bank[light] - bank[heavy]))
        bank[light] = -math.inf


@inlined
def _select(values: Any, count: int, rank: int) -> float:
    """The value of this rank, from 0, by Hoare's method. It moves the values, with no branch on each comparison."""
    low, high = 0, count - 1
    while low < high:
        middle, split = (low + high) >> 1, low
        pivot, values[middle] = values[middle], values[high]
        for at in range(low, high):
            value = values[at]
            values[at], values[split] = values[split], value
            split += value < pivot
        values[high], values[split] = values[split], pivot
        if split <= rank:
            low = split + 1
        if split >= rank:
            high = split - 1
    return values[rank]


@inlined
def _close_gaps(f: FilterRecord) -> None:
    bank, starts, sources, kept = doubles(f.bank), _integers(f.starts), _integers(f.work), 0
    for slot in range(f.count):
        starts[kept], sources[kept] = starts[slot], _cell(f, slot)
        kept += bank[_cell(f, slot)] > -math.inf
    for slot in range(kept):
        source, target = sources[slot], _cell(f, slot)
        if source != target:
            for field in range(f.size + 1):
                bank[target + field * BLOCK] = bank[source + field * BLOCK]
    for slot in range(kept, f.count):
        bank[_cell(f, slot)] = -math.inf
    f.count = kept


@on_arrays
def smooth(
    trace: np.ndarray, first: int, probability: np.ndarray, brief: np.ndarray, best: np.ndarray, following: np.ndarray
) -> None:
    """Pass back each boundary's probability, and the log probability and next boundary of its best continuation.

    Given that a segment ends at some step, its start depends only on the values up to there. So the segmentation's
    posterior is a Markov chain that runs backwards, with the trace's `log_ending` as its transitions. `brief` gets for
    each position the expected number of segments that both begin and end with a change within `NEARBY` steps of it.
    """
    for step in range(len(trace) - 1, -1, -1):
        end = first + step + 1
        if best[end] == -math.inf:
            continue
        for entry in trace[step]:
            if entry.start < 0:
                break
            if entry.log_ending > _LOG_NEGLIGIBLE:
                chance = probability[end] * math.exp(entry.log_ending)
                probability[entry.start] += chance
                if entry.start > 0 and end < len(brief):
                    for near in range(max(end - NEARBY, 0), min(entry.start + NEARBY + 1, len(brief))):
                        brief[near] += chance
            if best[end] + entry.log_ending > best[entry.start]:
                best[entry.start], following[entry.start] = best[end] + entry.log_ending, end


def entries(line: np.ndarray) -> np.ndarray:
    """The part of one step's trace that is filled."""
    return line[: np.argmax(line["start"] < 0)]
