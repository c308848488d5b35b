"""Time change-point detection beside other packages, and measure the default model's accuracy.

    python benchmarks/changepoints.py [--peers PYTHON] [--labelled FILE.json] [--only PART]

PART is speed, lengths, scale, accuracy or calibration.
PYTHON needs `fast-bocpd`. FILE.json maps names to {"values": [...], "annotations": {...}}.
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
from functools import partial
from multiprocessing import get_context
from operator import attrgetter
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
# So many values of each kind are cut into series of each length.
COUNT, LENGTHS = 20_000, (500, 2000, 5000, 20_000)

# It runs with its default cap on the run length.
PEERS = """
import sys, time
import fast_bocpd as fast, numpy as np

table, length, repeats = np.load(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])

def seconds():
    start = time.process_time()
    for values in table:
        fast.BOCPD(fast.GaussianNIG(0, 1, 1, 1), fast.ConstantHazard(length)).batch_update(values)
    return time.process_time() - start

print(min(seconds() for _ in range(repeats)))
"""


def table(head, rows):
    for row in (head, ["---", *["--:"] * (len(head) - 1)], *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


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


def peer_seconds(peers, table):
    """For all the lines of the table, each a series."""
    if not peers:
        return None
    with tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "values.npy"), table)
        return float(subprocess.check_output([peers, "-c", PEERS, path, str(MEAN_LENGTH), str(REPEATS)]))


def lengths(peers):
    """Each series has a detector of its own. The peer takes a table one column at a time."""
    model, rng, rows = load(PROGRAM).morphism, np.random.default_rng(0), []
    normal, hours = series.noise(0, COUNT), np.arange(COUNT)
    day, week = np.sin(2 * np.pi * hours / 24), np.where(hours // 24 % 7 > 4, 0.6, 1)
    kinds = {
        "Gaussian, with changes": simulate(model, COUNT, MEAN_LENGTH, seed=1).values.numpy(),
        "White noise": normal,
        "Autocorrelated": series.wandering(0, COUNT, 0.7),
        "Skewed": np.exp(normal),
        "Counts": rng.poisson(4, COUNT) * 1.0,
        "Latencies with a slow path": 300 + normal + (rng.random(COUNT) < 0.3) * rng.exponential(30, COUNT),
        "Hourly, with a daily cycle": normal + 5 * day,
        "Hourly, with a daily and a weekly cycle": 100 * (1 + day / 2) * week * np.exp(0.05 * normal),
        "Five correlated columns": normal[:, None] + series.noise(1, (COUNT, 5)),
    }
    for kind, values in kinds.items():
        rows.append(row := [kind])
        for length in LENGTHS:
            parts = values.reshape(-1, length, *values.shape[1:])
            own = min(seconds(partial(run_each, parts)) for _ in range(REPEATS + 1))
            peer = peer_seconds(peers, values.T.reshape(-1, length))
            row.append(" and ".join(f"{x / values.size * 1e6:.1f}" for x in (own, peer) if x))
    print(f"µs for each value: `run` with the default model{', and fast-bocpd' * bool(peers)}\n")
    table(["Series", *(f"{length:,} values" for length in LENGTHS)], rows)


def run_each(parts):
    for values in parts:
        OnlineDetector().run(values)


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
    peer = peer_seconds(peers, values[None])
    others = {"fast-bocpd, runs capped at 200": peer} if peer else {}
    print(f"{len(values):,} Gaussian values, with a change about every {MEAN_LENGTH}\n")
    rows = [
        (name, f"{taken / len(values) * 1e6:.2f}", f"{peer / taken:.1f}" if peer else "")
        for name, taken in (times | others).items()
    ]
    table(["Call", "µs for each value", "Times as fast as fast-bocpd"], rows)


def long_series(call, has_model):
    """Seconds for 100,000 and 1,000,000 values, and this process's peak memory in MB."""
    torch.set_num_threads(1)
    model = load(PROGRAM).morphism if has_model else None
    values = series.noise(0, 10**6) + 3 * series.noise(1, 10**6 // MEAN_LENGTH).repeat(MEAN_LENGTH)
    run = (lambda x: segment(x, model)) if call == "segment" else (lambda x: OnlineDetector(model).run(x))
    _, *times = (seconds(lambda count=count: run(values[:count])) for count in (100, 10**5, 10**6))
    return *times, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def scale():
    rows = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for call in ("run", "segment"):
            for has_model in (True, False):
                short, long, memory = pool.submit(long_series, call, has_model).result()
                name = f"`{call}`, {'Gaussian' if has_model else 'default'} model"
                rows.append((name, f"{short:.2f} s", f"{long:.2f} s", f"{memory:.0f} MB"))
    table(["Call", "100,000 values", "1,000,000 values", "Peak memory"], rows)


def accuracy(labelled):
    finders = (lambda x: segment(x).changepoints), (lambda x: OnlineDetector().run(x).changepoints)
    rows = []
    for kind in series.KINDS:
        # The first seeds served to choose the model's constants.
        cases, row = [series.ordinary(kind, seed) for seed in range(1000, 1020)], [kind.capitalize()]
        for is_online, find in enumerate(finders):
            found = [
                series.errors(truth, [at for at in find(x) if at >= settled * is_online]) for x, truth, settled in cases
            ]
            false, missed = np.sum(found, 0)
            row += [false, f"{missed} of {sum(len(truth) for _, truth, _ in cases)}"]
        rows.append(row)
    table(
        ["20 series of each kind", "`segment`: with a false change", "Missed", "`run`: with a false change", "Missed"],
        rows,
    )
    seeds = range(100)
    covers = [series.cover([truth], segment(x).changepoints, len(x)) for x, truth in map(series.with_changes, seeds)]
    false = sum(bool(OnlineDetector().run(series.noise(seed, 3000)).alarms) for seed in seeds)
    timely = sum(series.is_timely(OnlineDetector().run(x).alarms, at) for x, at in map(series.with_shift, seeds))
    rows = [
        ("`segment`: mean cover of 100 series of 500 values with 2–5 changes", f"{np.mean(covers):.3f}"),
        ("`run`: white-noise series of 3,000 values with any alarm", f"{false} of 100"),
        ("`run`: 3σ shifts that raise an alarm within 20 values, placed within 5", f"{timely} of 100"),
    ]
    if labelled:
        scores = []
        for each in json.loads(labelled.read_text()).values():
            labels, found = list(each["annotations"].values()), segment(each["values"]).changepoints
            scores.append((series.cover(labels, found, len(each["values"])), series.f1(labels, found)))
        rows.append(
            (
                f"`segment`: cover and F1 on {len(scores)} labelled series",
                "{:.3f} and {:.3f}".format(*np.mean(scores, 0)),
            )
        )
    table(["Measure", "Result"], rows)


def calibration():
    def like(kind):
        fitted = segment(series.ordinary(kind, 0)[0])
        return lambda seed: attrgetter("values", "changepoints")(simulate(fitted, 300, 150, seed=seed))

    sources = {
        "The model": series.from_the_model,
        "The model, three columns": lambda seed: series.from_the_model(seed, 200, 3),
        "Shifts of about 1.5σ": series.with_faint_changes,
        "`simulate`, with a slow path": like("slow path"),
        "`simulate`, wandering": like("autocorrelated"),
    }
    rows = []
    for name, draw in sources.items():
        found = np.array(
            [
                claim
                for x, truth in map(draw, range(10_000, 12_000))
                for claim in series.claims(segment(x).changes, truth)
            ]
        )
        bins = np.digitize(found[:, 0], [0.6, 0.8, 0.95])
        rows.append(
            [name, *("{:.2f}, {:.2f} ({})".format(*found[bins == at].mean(0), np.sum(bins == at)) for at in range(4))]
        )
    print("The mean probability of reported changes, the share that are real, and their number\n")
    table(["2,000 series from", "Below 0.6", "0.6 to 0.8", "0.8 to 0.95", "Above 0.95"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", metavar="PYTHON")
    parser.add_argument("--labelled", type=Path, metavar="FILE.json")
    parser.add_argument("--only", choices=["speed", "lengths", "scale", "accuracy", "calibration"])
    options = parser.parse_args()
    torch.set_num_threads(1)
    parts = {
        "speed": lambda: speed(options.peers),
        "lengths": lambda: lengths(options.peers),
        "scale": scale,
        "accuracy": lambda: accuracy(options.labelled),
        "calibration": calibration,
    }
    for name, part in parts.items():
        if options.only in (None, name):
            part()
