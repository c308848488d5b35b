"""Keep the number of candidate runs bounded, without limiting how long any of them is."""

from __future__ import annotations

import math

from quivers.backends.compilation import compiled, doubles, inlined
from quivers.changepoint.compiled.record import BLOCK, Filter, cell, integers

# Steps between prunings.
INTERVAL = 16
_REFUTED = -28.0
# However alike two old runs are, merging them blurs where the change was.
_LEAST_GAP = 0.01


@compiled
def prune(f: Filter, best: int) -> None:
    """Drop the runs that a change has refuted, then merge neighbours down to the limit.

    An improbable run that is younger than the best one is never dropped: it may be a change whose evidence is growing.
    """
    bank, alive = doubles(f.bank), 0
    for slot in range(f.count):
        if slot < best and bank[cell(f, slot)] + f.shift < _REFUTED:
            bank[cell(f, slot)] = -math.inf
        alive += bank[cell(f, slot)] > -math.inf
    if alive > f.limit:
        _merge(f, alive - f.limit)
    _close_gaps(f)


@inlined
def _merge(f: Filter, merges: int) -> None:
    """The lighter of a pair gives its weight to the heavier. Runs differ little if their lengths' ratio is near 1."""
    bank, starts, costs = doubles(f.bank), integers(f.starts), doubles(f.work)
    pairs = f.count // 2
    for pair in range(pairs):
        lighter = min(bank[cell(f, 2 * pair)], bank[cell(f, 2 * pair + 1)])
        gap = (starts[2 * pair + 1] - starts[2 * pair]) / (f.position - starts[2 * pair + 1])
        costs[pair] = lighter + math.log(gap + _LEAST_GAP) if lighter > -math.inf else math.inf
    for _ in range(merges):
        cheapest, least = 0, math.inf
        for pair in range(pairs):
            if costs[pair] < least:
                cheapest, least = pair, costs[pair]
        costs[cheapest] = math.inf
        heavy, light = cell(f, 2 * cheapest), cell(f, 2 * cheapest + 1)
        if bank[heavy] < bank[light]:
            heavy, light = light, heavy
        bank[heavy] += math.log1p(math.exp(bank[light] - bank[heavy]))
        bank[light] = -math.inf


@inlined
def _close_gaps(f: Filter) -> None:
    bank, starts, kept = doubles(f.bank), integers(f.starts), 0
    for slot in range(f.count):
        source, target = cell(f, slot), cell(f, kept)
        if bank[source] > -math.inf:
            if kept < slot:
                starts[kept] = starts[slot]
                for field in range(f.size + 1):
                    bank[target + field * BLOCK] = bank[source + field * BLOCK]
                bank[source] = -math.inf
            kept += 1
    f.count = kept
