"""The run-length recursion of Adams and MacKay (2007), compiled once for all models."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from quivers.backends.compilation import DOUBLE_BYTES, Address, call_native, compiled, doubles, entry_point, inlined
from quivers.changepoint.compiled.pruning import INTERVAL, prune
from quivers.changepoint.compiled.record import (
    BLOCK,
    CHANCE,
    ENDING,
    GOING_ON,
    Filter,
    block_at,
    cell,
    current_result,
    current_trace,
    filter_at,
    hazard,
    integers,
)

# Sums of weights outside this range are redone on the log scale.
_TINY, _HUGE = 1e-30, 1e100


@functools.cache
def load_filter() -> Callable[[Address], None]:
    """Takes a `FILTER` record through its rows. It stops, unchanged, before a row that is invalid or impossible."""
    return entry_point(_advance)


@functools.cache
def load_single_run() -> Callable[[Address], None]:
    """Takes a `FILTER` record through its rows as one segment, and leaves the statistics in the first slot."""
    return entry_point(_follow_single_run)


def _advance(address: Address) -> None:
    f = filter_at(address)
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
        result = current_result(f)
        removed = 0.0
        if not _TINY < total < _HUGE:
            removed = doubles(f.bank)[cell(f, best)]
            total = _rescale(f, removed)
        result.log_predictive = removed + math.log(total) if observed else 0.0
        f.log_evidence += result.log_predictive
        f.shift = -math.log(total)
        f.fresh = hazard(f, 0, ENDING) if f.is_constant else _log_ending(f) + f.shift
        result.change, result.probability = -1, 0.0
        if observed:
            _check_alarm(f, best, total)
        if f.trace:
            _record(f)
        likeliest = _survive(f, best)
        is_fresh = f.fresh >= doubles(f.bank)[cell(f, likeliest)] + f.shift
        result.map_run_length = 0 if is_fresh else f.position - integers(f.starts)[likeliest]
        if f.limit and f.position % INTERVAL == 0:
            prune(f, likeliest)
        f.done += 1


def _follow_single_run(address: Address) -> None:
    f = filter_at(address)
    f.count, f.fresh, f.shift = 0, 0.0, 0.0
    _open_run(f, f.rows)
    for step in range(f.steps):
        _absorb(f, f.rows + step * f.row_size * DOUBLE_BYTES, 1)
        f.bank, f.spare = f.spare, f.bank


@inlined
def _open_run(f: Filter, row: Address) -> float:
    """Put the run that starts at this row in the first free slot. Gives what `Recursion.begin` does."""
    observed = call_native(f.begin, row, f.work, f.begin_data, f.scratch)
    bank, at = doubles(f.bank), cell(f, f.count)
    if f.count % BLOCK == 0:
        for lane in range(BLOCK):
            bank[at + lane] = -math.inf
    bank[at] = f.fresh - f.shift
    for field in range(f.size):
        bank[at + (field + 1) * BLOCK] = doubles(f.work)[field]
    integers(f.starts)[f.count] = f.position
    return observed


@inlined
def _absorb(f: Filter, row: Address, slots: int) -> tuple[float, int]:
    """Score the row into the spare bank. Gives the sum of the weights, and the heaviest slot or −1."""
    tail, blocks = (f.size + 1) * BLOCK, (slots + BLOCK - 1) // BLOCK
    # All blocks first, so that these stores have finished before the vector loads that follow them.
    for block in range(blocks):
        inputs = doubles(block_at(f, f.bank, block))
        inputs[tail] = f.shift
        for column in range(f.row_size):
            inputs[tail + 1 + column] = doubles(row)[column]
    total, sums = 0.0, doubles(f.work)
    for block in range(blocks):
        sums[block] = call_native(
            f.step, block_at(f, f.bank, block), block_at(f, f.spare, block), f.step_data, f.scratch
        )
        total += sums[block]
    # The heaviest slot has at least the mean weight of the heaviest block, which rules out most blocks.
    least = 0.0
    for block in range(blocks):
        least = max(least, sums[block] / BLOCK if _TINY < total < _HUGE else 0.0)
    largest, heaviest = -math.inf, -1
    for block in range(blocks):
        if sums[block] >= least:
            log_weights = doubles(block_at(f, f.spare, block))
            for lane in range(BLOCK):
                if log_weights[lane] > largest:
                    largest, heaviest = log_weights[lane], block * BLOCK + lane
    return total, heaviest if largest < math.inf else -1


@compiled
def _rescale(f: Filter, largest: float) -> float:
    bank, total = doubles(f.bank), 0.0
    for slot in range(f.count):
        bank[cell(f, slot)] -= largest
        bank[cell(f, slot, f.size + 1)] = math.exp(bank[cell(f, slot)])
        total += bank[cell(f, slot, f.size + 1)]
    return total


@compiled
def _log_ending(f: Filter) -> float:
    """The log of the weight that ends here."""
    bank, total, largest = doubles(f.bank), 0.0, -math.inf
    for slot in range(f.count):
        total += bank[cell(f, slot, f.size + 1)] * hazard(f, slot, CHANCE)
    if total > _TINY * _TINY:
        return math.log(total)
    for slot in range(f.count):
        largest = max(largest, bank[cell(f, slot)] + hazard(f, slot, ENDING))
    if largest == -math.inf:
        return largest
    total = 0.0
    for slot in range(f.count):
        total += math.exp(bank[cell(f, slot)] + hazard(f, slot, ENDING) - largest)
    return largest + math.log(total)


@inlined
def _survive(f: Filter, best: int) -> int:
    """Weigh each run by its chance of going on. Gives the heaviest."""
    if f.is_constant:
        f.shift += hazard(f, 0, GOING_ON)
        return best
    bank, largest = doubles(f.bank), -math.inf
    for slot in range(f.count):
        bank[cell(f, slot)] += hazard(f, slot, GOING_ON)
        if bank[cell(f, slot)] > largest:
            best, largest = slot, bank[cell(f, slot)]
    return best


@inlined
def _check_alarm(f: Filter, best: int, total: float) -> None:
    """Raise an alarm once the current run has very probably begun since the last alarm."""
    starts = integers(f.starts)
    f.seen += 1
    if f.seen <= f.settling:
        f.quiet_until = f.position
    if starts[best] < f.quiet_until:
        return
    recent = 0.0
    for slot in range(f.count):
        if starts[slot] >= f.quiet_until:
            recent += doubles(f.bank)[cell(f, slot, f.size + 1)]
    if recent >= f.threshold * total:
        result = current_result(f)
        result.change, result.probability = starts[best], min(recent / total, 1.0)
        f.quiet_until = f.position


@compiled
def _record(f: Filter) -> None:
    for slot in range(f.count):
        entry = current_trace(f, slot)
        entry.start = integers(f.starts)[slot]
        entry.log_current = doubles(f.bank)[cell(f, slot)] + f.shift
        entry.log_ending = entry.log_current + hazard(f, slot, ENDING) - f.fresh
    current_trace(f, f.count).start = -1
