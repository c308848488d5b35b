"""Time change-point detection beside other packages, and measure the default model's accuracy.

    python benchmarks/changepoints.py [--peers PYTHON] [--labelled FILE.json] [--only speed|scale|accuracy]

PYTHON needs `fast-bocpd` and `changepoint-doctor`. FILE.json maps names to {"values": [...], "annotations": {...}}.
Times are CPU times, with construction included and compilation done beforehand.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from quivers.changepoint import OnlineDetector, segment, simulate
from quivers.dsl import load

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "tests"))
from support import series  # noqa: E402

PROGRAM = ROOT / "examples" / "source" / "segments" / "gaussian.qvr"
MEAN_LENGTH, REPEATS = 200, 3

# Each peer runs with its default cap on the run length. The larger cap is also tried at 200, which can be faster.
PEERS = """
import json, sys, time
import cpd, fast_bocpd as fast, numpy as np

values, length, repeats = np.load(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
runs = {
    "fast-bocpd, runs capped at 200": lambda: fast.BOCPD(
        fast.GaussianNIG(0, 1, 1, 1), fast.ConstantHazard(length)
    ).batch_update(values),
    "changepoint-doctor, runs capped at 2000": lambda: cpd.Bocpd(hazard=1 / length).update_many(values),
    "changepoint-doctor, runs capped at 200": lambda: cpd.Bocpd(hazard=1 / length, max_run_length=200).update_many(
        values
    ),
}

def seconds(run):
    start = time.process_time()
    run()
    return time.process_time() - start

print(json.dumps({name: min(seconds(run) for _ in range(repeats)) for name, run in runs.items()}))
"""


def seconds(function):
    start = time.process_time()
    function()
    return time.process_time() - start


def watch_seconds(values, *options):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    command = [sys.executable, "-m", "quivers", "watch", *map(str, options)]
    subprocess.run(command, input="\n".join(map(str, values)), text=True, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def speed(peers):
    model = load(PROGRAM).morphism
    values = simulate(model, 50_000, MEAN_LENGTH, seed=0).values.numpy()

    def stepwise(detector):
        for value in values.tolist():
            detector.update(value)

    runs = {
        "run": lambda: OnlineDetector(model, MEAN_LENGTH).run(values),
        "update": lambda: stepwise(OnlineDetector(model, MEAN_LENGTH)),
        "run, default model": lambda: OnlineDetector().run(values),
        "update, default model": lambda: stepwise(OnlineDetector()),
    }
    times = {name: min(seconds(run) for _ in range(REPEATS + 1)) for name, run in runs.items()}
    for name, options in (("watch", ["--model", PROGRAM, "--mean-length", MEAN_LENGTH]), ("watch, default model", [])):
        start_up = watch_seconds(values[:1], *options)
        times[f"{name}, after {start_up:.1f} s to start"] = (
            watch_seconds(np.tile(values, 10), *options) - start_up
        ) / 10
    others = {}
    if peers:
        with tempfile.TemporaryDirectory() as folder:
            np.save(path := Path(folder, "values.npy"), values)
            others = json.loads(subprocess.check_output([peers, "-c", PEERS, path, str(MEAN_LENGTH), str(REPEATS)]))
    print(f"µs for each of {len(values):,} Gaussian values, with a change about every {MEAN_LENGTH}")
    for name, taken in (times | others).items():
        print(f"  {name:45}{taken / len(values) * 1e6:8.2f}")
    if others:
        print(f"  `run` is {min(others.values()) / times['run']:.1f}× as fast as the fastest peer.")


def long_series(call, has_model, has_changes):
    """Seconds for 100,000 and 1,000,000 values, and this process's peak memory in MB."""
    torch.set_num_threads(1)
    model = load(PROGRAM).morphism if has_model else None
    values = series.noise(0, 10**6) + 3 * has_changes * (np.arange(10**6) // MEAN_LENGTH % 2)
    run = (lambda x: segment(x, model)) if call == "segment" else (lambda x: OnlineDetector(model).run(x))
    _, *times = (seconds(lambda count=count: run(values[:count])) for count in (100, 10**5, 10**6))
    return *times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def scale():
    print(f"{'Seconds and peak memory':47}{'100,000':>8}{'1,000,000':>11}{'MB':>6}")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for call in ("run", "segment"):
            for has_model in (True, False):
                for has_changes in (True, False):
                    short, long, memory = pool.submit(long_series, call, has_model, has_changes).result()
                    name = f"{call}, {'Gaussian' if has_model else 'default'} model, {'no ' * (not has_changes)}changes"
                    print(f"  {name:45}{short:8.2f}{long:11.2f}{memory:6.0f}", flush=True)


def accuracy(labelled):
    seeds = range(100)
    covers = [series.cover([truth], segment(x).changepoints, len(x)) for x, truth in map(series.with_changes, seeds)]
    spurious = sum(bool(segment(series.noise(seed, 500)).changepoints) for seed in seeds)
    false = sum(bool(OnlineDetector().run(series.noise(seed, 3000)).alarms) for seed in seeds)
    timely = sum(series.is_timely(OnlineDetector().run(x).alarms, at) for x, at in map(series.with_shift, seeds))
    print("The default model, on 100 series of each kind")
    print(f"  segment: cover with 2–5 changes in 500 values: {np.mean(covers):.3f}")
    print(f"  segment: white-noise series of 500 values with a change: {spurious}")
    print(f"  run: white-noise series of 3,000 values with an alarm: {false}")
    print(f"  run: 3σ shifts found within 20 values and placed within 5: {timely}")
    wandering = [series.wandering(seed, 500, 0.8) for seed in seeds]
    for name, find in (("segment", segment), ("run", lambda x: OnlineDetector().run(x))):
        count = sum(bool(find(x).changepoints) for x in wandering)
        print(f"  {name}: series of 500 values with autocorrelation 0.8 and a change: {count}")
    if labelled:
        scores = []
        for each in json.loads(labelled.read_text()).values():
            labels, found = list(each["annotations"].values()), segment(each["values"]).changepoints
            scores.append((series.cover(labels, found, len(each["values"])), series.f1(labels, found)))
        print("  segment: cover {:.3f} and F1 {:.3f} on {} labelled series".format(*np.mean(scores, 0), len(scores)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--labelled", type=Path, metavar="FILE.json")
    parser.add_argument("--only", choices=["speed", "scale", "accuracy"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts = {"speed": lambda: speed(options.peers), "scale": scale, "accuracy": lambda: accuracy(options.labelled)}
    for name, part in parts.items():
        if options.only in (None, name):
            part()
