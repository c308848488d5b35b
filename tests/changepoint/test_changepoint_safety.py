"""Nothing is lost to a kill, a full disk or a closed pipe, and many series can run on a process pool."""

import copy
import ctypes
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import quivers
from quivers.backends import compilation
from quivers.changepoint import OnlineDetector, segment, simulate
from quivers.cli import main
from quivers.errors import QuiversError
from quivers.files import retry_while_in_use

from support.segments import CASES, program
from support.series import noise
from support.truth import ROOT

VALUES = noise(0, 120) + 8 * (np.arange(120) >= 70)
LINES = "".join(f"{value}\n" for value in VALUES)
MODEL = CASES["mean and precision"].model
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def watch(*options, **settings):
    return subprocess.Popen([sys.executable, "-m", "quivers", "watch", *map(str, options)], **PIPES | settings)


@contextmanager
def full_disk():
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_the_state_is_whole_at_every_moment_and_after_a_kill(tmp_path):
    state, values = tmp_path / "state", np.tile(VALUES, 2000)

    def feed(process):
        with suppress(OSError), process.stdin:
            for start in range(0, len(values), 40):
                print(*values[start : start + 40], sep="\n", file=process.stdin, flush=True)
                time.sleep(0.001)

    with watch("--state", state, stdout=subprocess.DEVNULL) as process:
        (feeder := threading.Thread(target=feed, args=[process])).start()
        seen = set()
        while len(seen) < 20 and process.poll() is None:
            if state.exists():  # What a reader finds is what a kill at that moment would leave.
                seen.add(json.loads(retry_while_in_use(state.read_text))["position"])
        process.kill()
        feeder.join()
    restored, whole = OnlineDetector.load(state), OnlineDetector()
    whole.run(values[: restored.position])
    assert len(seen) > 1
    assert restored.state_dict() == whole.state_dict()


@pytest.mark.parametrize("name", ["state.json", "figure.png", "figure.svg"])
def test_a_full_disk_keeps_the_old_file(tmp_path, name):
    write = OnlineDetector().save if name == "state.json" else segment(VALUES).plot
    write(path := tmp_path / name)
    old = path.read_bytes()
    with pytest.raises(QuiversError, match=f"Cannot write .*{name}: File too large"), full_disk():
        write(path)
    assert [each.read_bytes() for each in tmp_path.iterdir()] == [old]


def test_a_figure_without_a_suffix_goes_where_it_was_asked(tmp_path):
    segment(VALUES).plot(tmp_path / "figure")
    assert (tmp_path / "figure").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("output", ["closed", "full"])
def test_an_alarm_that_cannot_be_printed_is_not_lost(tmp_path, output):
    if output == "closed":
        (reader, writer), limit = os.pipe(), None
        os.close(reader)
    else:  # The file is already as long as a file may be.
        resource = pytest.importorskip("resource")
        limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (10**6, 10**6))
        (tmp_path / "alarms").write_bytes(bytes(10**6))
        writer = os.open(tmp_path / "alarms", os.O_WRONLY | os.O_APPEND)
    state = tmp_path / "state"
    with watch("--state", state, stdout=writer, preexec_fn=limit) as process:
        os.close(writer)
        errors = process.communicate(LINES)[1]
    assert process.returncode == 1
    assert errors == ("" if output == "closed" else "Error: Cannot write to standard output: File too large.\n")
    restored = OnlineDetector.load(state)
    assert restored.run(VALUES[restored.position :]).changepoints == [70]


def test_names_from_the_stream_stay_text():
    result = CliRunner().invoke(main, ["watch"], input=json.dumps({"\x1b[2J": "word"}), color=True)
    assert "`\\x1b[2J` holds 'word'" in result.stderr


def doubled(values):
    return 2 * values


def test_the_cache_of_compiled_code_may_be_full_damaged_or_absent(tmp_path, monkeypatch):
    def loads_from_cache():
        function = compilation.on_arrays(doubled)
        assert function(np.ones(1))[0] == 2
        return bool(function.stats.cache_hits)

    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    with full_disk():
        loads_from_cache()
    assert [loads_from_cache(), loads_from_cache()] == [False, True]
    [path] = tmp_path.rglob("*.nbc")
    path.write_bytes(path.read_bytes()[:500])
    assert [loads_from_cache(), loads_from_cache()] == [False, True]


def test_tail_probabilities_need_no_folder_for_their_cache(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "file"))
    address = compilation.kernel_address.__wrapped__(lambda partial, a, b, c, d: a + d)
    assert ctypes.CFUNCTYPE(*[ctypes.c_double] * 6)(address)(-1, 1, 2, 3, 4) == 5


def test_first_runs_at_once_and_with_nowhere_to_write(tmp_path):
    example = ROOT / "examples" / "source" / "segments" / "gaussian.qvr"
    for name in ("fresh", "read-only"):
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(Path(quivers.__file__).parent, tmp_path / name / "quivers", ignore=ignored)
    # A file where each cache's folder would be stops even the superuser.
    for path in [*(tmp_path / "read-only").rglob("__init__.py"), tmp_path / "home"]:
        path.with_name("__pycache__").touch()
    home = str(tmp_path / "__pycache__")
    env = {name: each for name, each in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "PYTHONPYCACHEPREFIX")}
    env |= {"HOME": home, "XDG_CACHE_HOME": home}
    (tmp_path / "values").write_text(LINES)
    processes = []
    for name in ("fresh", "fresh", "read-only"):
        with (tmp_path / "values").open() as values:
            processes.append(watch("--model", example, stdin=values, env=env | {"PYTHONPATH": str(tmp_path / name)}))
    read_only = env | {"PYTHONPATH": str(tmp_path / "read-only")}
    subprocess.run([sys.executable, "-c", "import quivers.inference.calibration.run"], env=read_only, check=True)
    for output, errors in [process.communicate() for process in processes]:
        assert (json.loads(output)["changepoint"], errors) == (*OnlineDetector(example).run(VALUES).changepoints, "")
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.nbc")} == {"fresh"}


@pytest.mark.parametrize("model", [None, MODEL])
def test_results_pickle(model):
    result, detector = segment(VALUES, model), OnlineDetector(model)
    run = detector.run(VALUES)
    other, other_run, forecast = pickle.loads(pickle.dumps((result, run, detector.forecast())))
    assert other.changepoints == other_run.changepoints == [70]
    assert other.probability.equal(result.probability)
    assert other.segments == result.segments
    assert other.sample(5, seed=0) == result.sample(5, seed=0)
    assert forecast.mean == detector.forecast().mean


def test_seeded_simulations_on_threads_do_not_disturb_each_other():
    with ThreadPoolExecutor(3) as threads:
        found = list(threads.map(lambda seed: simulate(MODEL, 300, 5, seed=seed).values, range(3)))
    assert all(values.equal(simulate(MODEL, 300, 5, seed=seed).values) for seed, values in enumerate(found))


def test_a_pool_holds_no_file_open_for_a_result():
    result, detector = segment(VALUES, MODEL), OnlineDetector(MODEL)
    for each in (result, result.segments, detector.run(VALUES), detector, simulate(MODEL, 20, 5)):
        assert b"torch.multiprocessing" not in bytes(ForkingPickler.dumps(each))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_keeps_the_params_that_the_detector_began_with(duplicate):
    model = program("param centre = 0.0; sample m <- Normal(centre, 5.0); observe y : Step <- Normal(m, 1.0)")
    detector = OnlineDetector(model)
    detector.run(VALUES[:50])
    with torch.no_grad():
        next(model.parameters()).add_(3.0)
    assert duplicate(detector).run(VALUES[50:]).log_evidence == detector.run(VALUES[50:]).log_evidence
