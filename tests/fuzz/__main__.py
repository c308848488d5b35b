"""A long run, in one worker that is replaced if it crashes or hangs. Each fault is printed with its seed."""

import argparse
import itertools
import multiprocessing
import time
from collections import Counter
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

from fuzz.worker import attempt

CASES_FOR_A_WORKER = 300


def outcomes(seeds):
    while batch := list(itertools.islice(seeds, CASES_FOR_A_WORKER)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
            for position, seed in enumerate(batch):
                try:
                    yield worker.submit(attempt, seed).result()
                except BrokenProcessPool:
                    print(f"=== seed {seed}\nThe worker crashed or hung.", flush=True)
                    seeds = itertools.chain(batch[position + 1 :], seeds)
                    yield "fault"
                    break


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+", help="try only these")
    options = parser.parse_args()
    counts, start = Counter(), time.monotonic()
    for found in outcomes(iter(options.seeds or itertools.count(options.first))):
        counts[found] += 1
        if time.monotonic() - start > 60 * options.minutes:
            break
    print(f"{counts.total():,} cases in {(time.monotonic() - start) / 60:.1f} minutes")
    for name, count in counts.most_common():
        print(f"{count:8,} {count / counts.total():6.1%}  {name}")
    return bool(counts["fault"])


if __name__ == "__main__":
    raise SystemExit(main())
