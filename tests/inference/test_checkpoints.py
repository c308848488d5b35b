"""Checkpoints and extension. The truth is always the same call, never stopped and with no checkpoint."""

import functools
import io
import itertools
import os
import pickle
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import Executor, Future
from contextlib import closing, suppress

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from conftest import SEED

import quivers
from quivers.cli import main
from quivers.errors import DataError, InferenceError, QuiversError
from quivers.inference import MCMC, Interrupted, checkpoint, journal
from quivers.inference.nuts import chains
from quivers.inference.nuts.threads import Threads
from quivers.results.checkpoint_file import CheckpointFile

from support.programs import model, source
from support.truth import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")

MEAN, Y = "object N : FinSet; sample mu <- Normal(0, 1); observe y : N <- Normal(mu, 1)", {"y": [0.5, 1.5, 1.0]}
PROGRAMS = {
    "mean": (MEAN, Y),
    # Its effects are integrated out, and drawn afterwards.
    "schools": (
        "object S : FinSet; sample tau <- HalfNormal(5); sample u : S <- Normal(0, tau); observe y : S <- Normal(u, 5)",
        {"y": [12.0, 3.0, -4.0, 7.0, -1.0]},
    ),
    # Warm-up changes its coordinates.
    "counts": (
        "object S : FinSet; sample tau <- HalfNormal(1); sample u : S <- Normal(0, tau); "
        "observe y : S <- Poisson(exp(u))",
        {"y": [0, 3, 1, 9, 2]},
    ),
    "modes": ("sample x <- Normal(0.2, 3); observe y <- Normal(x * x, 0.3)", {"y": 9.0}),
    "param": (f"param c = 0.0; {MEAN.replace('Normal(0, 1)', 'Normal(c, 1)')}", Y),
}
FIXTURES = ROOT / "tests" / "fixtures"


@functools.cache
def program(name):
    return model(PROGRAMS[name][0])


def fit(name, **options):
    return quivers.fit(program(name), PROGRAMS[name][1], **{"seed": SEED, "num_samples": 400} | options)


whole = functools.cache(fit)


def mcmc(path=None, data=Y, morphism=None, **options):
    options = {"num_warmup": 50, "num_samples": 60, "num_chains": 2, "seed": SEED} | options
    return MCMC(checkpoint=path, **options).run(morphism or program("mean"), None, data)


def assert_same(one, other):
    assert (one.shape, one.converged, one.warnings) == (other.shape, other.converged, other.warnings)
    for name in one.latents:
        assert torch.equal(one[name], other[name]), name
    assert all(torch.equal(x, other.statistics[name]) for name, x in one.statistics.items())


def assert_begins_with(longer, shorter):
    assert all(torch.equal(longer[name][:, : shorter.shape[1]], shorter[name]) for name in shorter.latents)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


@pytest.fixture
def moments(monkeypatch):
    """What a kill would leave, after each step. Draws come in many short turns."""
    found, commit = [], CheckpointFile.commit

    def copying(file):
        commit(file)
        found.append(file._database.serialize())

    monkeypatch.setattr(CheckpointFile, "commit", copying)
    monkeypatch.setattr(journal, "_COMMIT_SECONDS", -1)
    monkeypatch.setattr(chains, "_TURN", 1e6)
    return found


@pytest.fixture
def stages(monkeypatch):
    """Those that are computed."""
    found, advance = [], Threads.advance
    monkeypatch.setattr(Threads, "advance", lambda *arguments: found.append(arguments[2]) or advance(*arguments))
    return found


@pytest.mark.parametrize("name", ["schools", "counts", "modes"])
def test_a_fit_resumes_from_any_moment_without_repeating_a_stage(name, path, moments, stages):
    expected = whole(name)
    stages.clear()
    first = fit(name, checkpoint=path)
    assert_same(first, expected)
    assert_same(quivers.load_result(path), expected)
    left, contents = [len(stages)], moments.copy()
    for at in len(contents) // 3, 3 * len(contents) // 4, -1:
        path.write_bytes(contents[at])
        stages.clear()
        resumed = fit(name, checkpoint=path, seed=None, num_threads=1)
        assert_same(resumed, expected)
        assert (resumed.notes, resumed.num_gradients) == (expected.notes, expected.num_gradients)
        left.append(len(stages))
    assert left == sorted(left, reverse=True)
    assert left[-2] < left[0] and not left[-1]


def test_params_are_learnt_only_once(path, monkeypatch):
    learnt = []

    def train(model, tensors, *rest):
        learnt.append(tensors[0].data.fill_(0.7))
        return []

    monkeypatch.setattr("quivers.inference.variational.fit.train", train)
    first = fit("param", checkpoint=path)
    longer = fit("param", checkpoint=path, num_samples=first.shape[1] + 100)
    assert_same(longer, first.extend(100))
    assert len(learnt) == 1 and longer.model.c.item() == quivers.load_result(path).model.c.item() == pytest.approx(0.7)


def test_a_killed_process_resumes_and_a_live_one_keeps_its_path(path, tmp_path):
    """It kills itself in the middle of a transaction that has reached the disk."""
    script = f"""
import os, sys, quivers
from quivers.inference import MCMC, journal
from quivers.inference.nuts import chains
from quivers.results.checkpoint_file import CheckpointFile
journal._COMMIT_SECONDS, chains._TURN, write = -1, 1e5, CheckpointFile.write_draws
def pausing(file, first, *rest):
    write(file, first, *rest)
    if first > 20:
        file._database.execute("PRAGMA cache_size = 1")
        file.write("step", 0, ["x" * 10**6])
        print(flush=True)
        sys.stdin.read()
CheckpointFile.write_draws = pausing
MCMC(None, 50, 60, 2, checkpoint={str(path)!r}).run(quivers.loads({source(MEAN)!r}), None, {Y!r})
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            with pytest.raises(QuiversError, match="in use by another run"):
                mcmc(path)
        finally:
            process.kill()
    so_far = quivers.load_result(path)
    assert 20 < so_far.shape[1] < 60 and not so_far.converged
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chains, "_TURN", 1e5)
        resumed = mcmc(path, seed=None)
    assert_same(resumed, mcmc(seed=so_far.seed))
    assert_begins_with(resumed, so_far)
    assert os.listdir(tmp_path) == [path.name]


def test_a_fit_that_runs_out_of_time_goes_on(path, monkeypatch):
    """Each look at the clock takes a second, so catching up also takes longer than a call has."""
    expected, clock, results = whole("schools"), iter(range(10**9)), []
    monkeypatch.setattr(time, "monotonic", lambda: float(next(clock)))
    while not (results and results[-1].converged == expected.converged and results[-1].notes == expected.notes):
        results.append(fit("schools", checkpoint=path, max_seconds=70))
        assert len(results) < 20
    assert len(results) > 1
    assert_same(results[-1], expected)


def test_ctrl_c_between_stages_spoils_nothing(path, monkeypatch):
    """At the stages of warm-up and of drawing, both when they are first run and when they are replayed."""
    expected, advance, left = whole("schools"), chains.ChainRun._advance, [0]

    def interrupted(*arguments):
        done, left[0] = advance(*arguments), left[0] - 1
        if not left[0]:
            signal.raise_signal(signal.SIGINT)
        return done

    monkeypatch.setattr(chains.ChainRun, "_advance", interrupted)
    for attempt in itertools.count():
        left[0] = 1 + attempt // 2 * 2
        with suppress(KeyboardInterrupt):
            result = fit("schools", checkpoint=path)
            break
    assert attempt > 3 and result.notes == expected.notes
    assert_same(result, expected)


def test_writing_is_in_proportion_to_what_is_new(path, moments, monkeypatch):
    written, write = [], np.lib.format.write_array
    monkeypatch.setattr(np.lib.format, "write_array", lambda *a, **k: written.append(a[1].size) or write(*a, **k))
    sizes = []
    for count in 300, 600, 900, 1200:
        written.clear()
        mcmc(path, num_samples=count)
        sizes.append(sum(written))
    assert sizes[-1] < 1.1 * min(sizes[:2])


@pytest.mark.parametrize("name", ["schools", "counts", "modes"])
def test_a_fit_is_extended_with_no_warm_up(name, path, stages):
    before = whole(name)
    stages.clear()
    after = pickle.loads(pickle.dumps(before)).extend(300) if name == "counts" else before.extend(300)
    assert stages and not any(stage.tunes for stage in stages)
    assert after.shape == (4, before.shape[1] + 300)
    assert_begins_with(after, before)
    assert set(before.notes) < set(after.notes)
    fit(name, checkpoint=path)
    assert_same(fit(name, checkpoint=path, num_samples=after.shape[1]), after)
    assert_same(quivers.load_result(path), after)


def test_extended_draws_are_of_the_posterior():
    """The two modes' masses are in the ratio of the prior's densities at ±3, to within their widths."""
    new = whole("modes").extend(4000)["x"][:, -4000:]
    assert (new > 0).double().mean() == pytest.approx(1 / (1 + np.exp(-2 * 3 * 0.2 / 9)), abs=0.04)
    assert new.abs().mean() == pytest.approx(3, abs=0.01)


def test_an_extended_run_is_the_longer_run_and_its_verdict_is_new(path, moments):
    short, long = mcmc(path), mcmc(num_samples=1500)
    assert long.converged and not short.converged
    assert_same(short.extend(40).extend(1400), long)
    moments.clear()
    assert_same(mcmc(path, num_samples=1500), long)
    path.write_bytes(moments[len(moments) // 2])
    assert 60 < quivers.load_result(path).shape[1] < 1500
    assert_same(mcmc(path), short)
    assert_same(mcmc(path, num_samples=1500), long)


def test_a_mixture_is_extended_in_its_own_labelling():
    text = """
    object N : FinSet; object K : FinSet 2; sample mu : K <- Normal(0, 5)
    marginalize z : K <- Bernoulli(0.5) [over=N]
        observe y : N <- Normal(mu[z], 1)
    """
    before = quivers.fit(model(text), {"y": [-4.0, -3.0, -3.5, 3.0, 4.0, 3.5]}, num_samples=400)
    after = before.extend(100)
    assert_begins_with(after, before)
    assert (after["mu"][..., 0] < after["mu"][..., 1]).all()


@pytest.mark.parametrize("name", ["mean", "schools"])
def test_a_result_that_was_read_from_a_file_is_extended(name, path, tmp_path):
    before = fit(name, checkpoint=path)
    before.save(saved := tmp_path / "result.nc")
    after = quivers.load_result(saved).extend(1000)
    assert after.converged and after.shape == (4, before.shape[1] + 1000)
    assert_begins_with(after, before)
    assert_same(quivers.load_result(path).extend(1000), after)
    after.save(saved)
    assert_begins_with(quivers.load_result(saved).extend(10), after)
    if name == "mean":  # Its posterior is N(3/4, 1/4).
        new = after["mu"][:, -1000:]
        assert (new.mean(), new.std()) == pytest.approx((0.75, 0.5), abs=5 * 0.5 / np.sqrt(new.numel() / 5))


def test_a_loaded_result_is_extended_only_with_the_same_function(tmp_path):
    text, saved = MEAN.replace("Normal(mu, 1)", "Normal(f(mu), 1)"), tmp_path / "result.nc"
    mcmc(morphism=model(text, f=torch.tanh), num_warmup=0, num_samples=4).save(saved)
    functions = [torch.tanh]
    loaded = quivers.load_result(saved, {"f": lambda x: functions[-1](x)})
    functions.append(torch.sinh)
    with pytest.raises(InferenceError, match="`f` gives other values"):
        loaded.extend(2)


def test_a_finished_checkpoint_is_only_read_until_it_is_extended(path, monkeypatch):
    expected, longer, steps, step = fit("counts", checkpoint=path), whole("counts").extend(50), [], journal.Journal.step
    monkeypatch.setattr(journal.Journal, "step", lambda *arguments: steps.append(1) or step(*arguments))
    again = fit("counts", checkpoint=path)
    assert not steps and (again.notes, again.num_gradients) == (expected.notes, expected.num_gradients)
    assert_same(again, expected)
    assert_same(again.extend(50), longer)
    path.unlink()
    for result in again, pickle.loads(pickle.dumps(again)):
        assert "warming up again" in result.extend(50).notes[-1]
    assert not path.exists()
    fit("counts", checkpoint=path, seed=SEED + 1)
    assert "warming up again" in again.extend(50).notes[-1]


def test_fewer_draws_than_a_checkpoint_has_are_refused(path):
    length = fit("mean", checkpoint=path, num_samples=None).shape[1]
    with pytest.raises(InferenceError, match=f"is now 500, fewer than its {length:,} draws"):
        fit("mean", checkpoint=path, num_samples=500)
    fit("mean", checkpoint=path, num_samples=length + 200)
    with pytest.raises(InferenceError, match=f"`num_samples` was {length + 200}, and is now {length + 100}"):
        fit("mean", checkpoint=path, num_samples=length + 100)


def test_fit_takes_a_backend():
    assert fit("mean", backend="torch", method="pathfinder").backend == "torch"
    for options in {"backend": "jax"}, {"backend": "torch", "method": "svi"}:
        with pytest.raises(InferenceError, match="`backend`"):
            fit("mean", **options)


def test_what_cannot_be_extended_says_so(tmp_path):
    whole("modes").save(tmp_path / "result.nc")
    for file in tmp_path / "result.nc", FIXTURES / "result_v3.nc":
        with pytest.raises(InferenceError, match="read from a file"):
            quivers.load_result(file).extend(10)
    with pytest.raises(InferenceError, match="num_samples"):
        whole("mean").extend(0)
    result = mcmc(morphism=model(PROGRAMS["param"][0]))
    result.model.c.data += 1
    with pytest.raises(InferenceError, match="have changed"):
        result.extend(10)


def test_another_call_is_refused_by_name(path):
    mcmc(path)
    content = path.read_bytes()
    for call, message in [
        (lambda: mcmc(path, morphism=model(MEAN.replace("(0, 1)", "(0, 2)"))), "another model"),
        (lambda: mcmc(path, {"y": [0.5, 1.5, 1.1]}), "other data: they differ in `y`"),
        (lambda: mcmc(path, {"y": [0.5, 1.5]}), "other data"),
        (lambda: mcmc(path, seed=SEED + 1), f"other settings: `seed` was {SEED}"),
        (lambda: mcmc(path, num_chains=3), "`num_chains` was 2, and is now 3"),
        (lambda: mcmc(path, num_samples=59), "`num_samples` was 60"),
        (lambda: fit("mean", checkpoint=path), "a call of `MCMC`, not `fit`"),
        (lambda: fit("mean", checkpoint=path, method="svi"), "has none"),
        (lambda: fit("mean", checkpoint=path, method="pathfinder"), "has none"),
        (lambda: mcmc(True), "must be the path"),
    ]:
        with pytest.raises(InferenceError, match=message):
            call()
    assert path.read_bytes() == content


def test_comments_and_spacing_are_no_part_of_the_model(path, moments, stages):
    expected, contents, every = mcmc(path), moments.copy(), len(stages)
    edited = "# Why.\n\n" + source(MEAN).replace("(0, 1)", "( 0,\n1 )  # A guess.\n")
    path.write_bytes(contents[len(contents) // 2])
    stages.clear()
    assert_same(mcmc(path, morphism=quivers.loads(edited).morphism), expected)
    assert len(stages) < every
    assert checkpoint._tokens('import "a#b.qvr"') != checkpoint._tokens('import "a#c.qvr"')


def test_another_function_or_other_weights_are_another_model(path):
    text, options = MEAN.replace("Normal(mu, 1)", "Normal(f(mu), 1)"), {"num_warmup": 0, "num_samples": 2}
    first = mcmc(path, morphism=model(text, f=lambda x: x), **options)
    assert_same(mcmc(path, morphism=model(text, f=lambda x: x), **options), first)
    assert_same(quivers.load_result(path, {"f": lambda x: x}), first)
    with pytest.raises(DataError, match="`f` is not the one"):
        quivers.load_result(path, {"f": lambda x: 2 * x})
    with pytest.raises(InferenceError, match="a Python function"):
        mcmc(path, morphism=model(text, f=lambda x: 2 * x), **options)
    path.unlink()
    mcmc(path, morphism=model(text, f=torch.nn.PReLU(init=0.5)), **options)
    with pytest.raises(InferenceError, match="the weights of `f`"):
        mcmc(path, morphism=model(text, f=torch.nn.PReLU(init=0.4)), **options)


def test_other_files_and_damaged_ones_are_left_alone(path):
    mcmc(path)
    good, database = path.read_bytes(), sqlite3.connect(":memory:")
    with closing(database):
        database.execute("CREATE TABLE records (x)")
        foreign = database.serialize()
    for content, message in [
        (b"y", "not a checkpoint"),
        (b"y\n1.5\n" * 100, "not a checkpoint"),
        (foreign, "not a checkpoint"),
        (good[: len(good) // 2], "is damaged"),
        (good.replace(b'"failed_solves": 0', b'"failed_solves": 1'), "fails its checksum"),
        (good[:63] + b"\x02" + good[64:], "format 2"),
    ]:
        path.write_bytes(content)
        with pytest.raises(DataError, match=message):
            mcmc(path)
        assert path.read_bytes() == content
    for wrong in path.parent, path.parent / "missing" / "run":
        with pytest.raises(QuiversError, match="Cannot write"):
            mcmc(wrong)
    path.write_bytes(b"")
    assert_same(mcmc(path), mcmc())
    with CheckpointFile(path), pytest.raises(QuiversError, match="in use"):
        mcmc(path)


@pytest.mark.parametrize("cause", ["release", "processor"])
def test_a_sampler_that_computes_differently_goes_on_from_the_draws(cause, path, moments, monkeypatch):
    finished, contents = fit("counts", checkpoint=path), moments.copy()
    if cause == "release":
        monkeypatch.setattr(checkpoint, "_code_digest", lambda: "later")
    else:
        monkeypatch.setattr(chains, "_TURN", 2e6)
    assert_same(fit("counts", checkpoint=path), finished)
    path.write_bytes(contents[-6])
    so_far = quivers.load_result(path)
    result = fit("counts", checkpoint=path)
    assert_begins_with(result, so_far)
    assert any("warming up again" in note for note in result.notes)
    assert not any("not finished" in warning for warning in result.warnings)
    assert_same(fit("counts", checkpoint=path), result)


@pytest.mark.parametrize(
    ("name", "length", "total"), [("finished", 100, 159.9565026521861), ("killed", 38, 55.78565168051186)]
)
def test_format_1_opens_and_keeps_its_draws(name, length, total, path):
    shutil.copy(FIXTURES / f"checkpoint_v1_{name}.sqlite", path)
    stored = quivers.load_result(path)
    assert (stored.shape, stored.seed, stored["mu"].sum().item()) == ((2, length), 7, pytest.approx(total, rel=1e-12))
    assert stored.observed("y").tolist() == Y["y"]
    assert any("not finished" in warning for warning in stored.warnings) == (name == "killed")
    assert_begins_with(mcmc(path, seed=None, num_samples=100), stored)
    longer = mcmc(path, seed=None, num_samples=2000)
    assert_begins_with(longer, stored)
    # The posterior is Normal(0.75, 0.5), and even 1,000 effective draws give an error of 0.016.
    assert longer.converged and longer["mu"].mean() == pytest.approx(0.75, abs=0.07)


class Stalling(Executor):
    """It runs tasks at once, until the third chain's draws, which it never starts. Then comes Ctrl-C."""

    draws = 0

    def submit(self, function, *arguments):
        future = Future()
        self.draws += arguments[5].length == 61
        if self.draws < 3:
            future.set_result(function(*arguments))
        else:
            threading.Timer(0.01, signal.raise_signal, [signal.SIGINT]).start()
        return future


def test_ctrl_c_on_an_executor_keeps_the_finished_chains(path):
    expected = mcmc(num_chains=3, num_samples=61)
    with pytest.raises(Interrupted) as caught:
        mcmc(path, num_chains=3, num_samples=61, executor=Stalling())
    assert torch.equal(caught.value.result["mu"], expected["mu"][:2])
    assert_same(mcmc(path, num_chains=3, num_samples=61), expected)


def test_each_phase_has_its_own_label(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    fit("modes", progress=True)
    mcmc(progress=True).extend(5, progress=True)
    for label in "Mode 1 of 2: Warm-up", "Mode 2 of 2: Sampling", "\rWarm-up", "\rSampling", "Extending: Sampling":
        assert label in stream.getvalue()


def test_the_command_resumes_and_protects_its_other_files(path, tmp_path):
    (program_file := tmp_path / "mean.qvr").write_text(source(MEAN))
    (table := tmp_path / "y.csv").write_text("y\n0.5\n1.5\n")

    def run(*options):
        files = [str(program_file), str(table)]
        return CliRunner().invoke(main, ["fit", *files, "--draws", "1000", "--checkpoint", *map(str, options)])

    assert run(path).output == run(path).output
    assert "to 5,000" in run(path, "--draws", 5000).output
    assert "`seed` was 0" in run(path, "--seed", 1).output
    assert run(table).exit_code == run(path, "--output", path).exit_code == 2
