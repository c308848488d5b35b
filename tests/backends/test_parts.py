"""Long loops, cut into parts: the same value as torch's, and the same bits on any threads and in any batch."""

import itertools
import os
import threading
import warnings

import numpy as np
import pytest
import torch

from quivers import fit
from quivers.backends import cores
from quivers.backends.cores import share, usable_cores, using_threads
from quivers.backends.native import function, parts
from quivers.inference import MCMC, SVI, AutoNormalGuide, posterior
from quivers.inference.nuts.lockstep import Lockstep
from quivers.inference.posterior import Posterior
from quivers.inference.variational import svi
from quivers.ir import memory

from support.fences import call_fenced
from support.programs import assert_close, model

pytestmark = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")

HEADER = """object K : FinSet 5; object N : FinSet; data X : N * K; data x, g : N
sample a <- Normal(0, 1); sample b : K <- Normal(0, 1)
"""
LOGISTIC = "observe c : N <- Bernoulli(logits=a + X @ b)"
STATEMENTS = {
    "sums": LOGISTIC,
    "scatters": "observe y : N <- Cauchy(b[g] * x, exp(a))",
    "maxima and a second pass": "let m = X @ b; observe y : N <- Logistic(m - max(m) + logsumexp(a * x), 1)",
    "latent rows and lags": "sample e : N <- StudentT(4, 0 then a * prev(e), 1); observe y : N <- Cauchy(e + X @ b, 1)",
    "a recurrence between loops": "let s : N = 0 then tanh(prev(s) + X @ b); observe y : N <- Cauchy(sin(a * s), 1)",
    "nested columns": "score s : N = -logsumexp(sum(X * sin(a * b * b'), K), K') - max(X * b, K)",
    "a call for each row": "score s : N = -logdet(4 * (K == K') + tanh(a * x * b * b'))",
}


def table(rows=523):
    random = np.random.default_rng(0)
    numbers = {"X": random.normal(size=(rows, 5)), "x": random.normal(size=rows), "y": random.normal(size=rows)}
    return numbers | {"g": random.integers(0, 5, rows), "c": random.integers(0, 2, rows)}


@pytest.fixture
def as_if_large(monkeypatch):
    """A few hundred rows are then cut, jammed, prefetched and shared among threads as millions would be."""
    for name, value in {"_LONG_LOOP": 500, "_LEAST_PART": 1, "_WORK_PER_SUM": 0, "_BLOCK": 64, "CACHED": 0}.items():
        monkeypatch.setattr(parts, name, value)
    for name, value in {"WORK_PER_THREAD": 1, "_HANDOVER": 1, "CACHED": 0}.items():
        monkeypatch.setattr(function, name, value)
    monkeypatch.setattr(parts, "_MOST_PARTS", 4)
    monkeypatch.setattr(parts, "_MANY_COLUMNS", 5)
    monkeypatch.setattr(parts, "_PREFETCHED", range(5, 6))


@pytest.mark.parametrize("statement", STATEMENTS.values(), ids=STATEMENTS)
def test_threads_and_batches_change_no_bit(as_if_large, statement):
    binding = model(HEADER + statement).bind(None, table())
    native = Posterior.of(binding, "native")
    assert any(cut.parts > 1 for cut in native.function.function.cuts)
    positions = np.random.default_rng(0).uniform(-1, 1, (11, native.dimension))
    expected = call_fenced(native.function, positions)
    for found, wanted in zip(expected, Posterior.of(binding, "torch").evaluate(positions[:1]), strict=True):
        assert_close(found[:1], wanted, 1e-9)
    for threads, rows in itertools.product([1, 2, 5], [slice(None), slice(3, 4), slice(1, 4)]):
        with using_threads(threads):
            for found, wanted in zip(native.evaluate(positions[rows]), expected, strict=True):
                np.testing.assert_array_equal(found, wanted[rows])


def test_chains_give_the_same_draws_together_and_apart(as_if_large, monkeypatch):
    morphism, data, meetings, run = model(HEADER + LOGISTIC), table(), [], Lockstep.run
    monkeypatch.setattr(Lockstep, "run", lambda *given: meetings.append(None) or run(*given))

    def draws(threads):
        return MCMC(num_warmup=20, num_samples=10, seed=0, num_threads=threads).run(morphism, None, data)["b"]

    apart = draws(2)
    assert not meetings
    monkeypatch.setattr(posterior, "_MEETING", 0)
    for threads in 1, 3:
        meetings.clear()
        assert torch.equal(draws(threads), apart) and meetings


def test_a_fit_on_one_thread_asks_for_no_other(as_if_large, monkeypatch):
    morphism, sizes = model(HEADER + LOGISTIC), set()
    monkeypatch.setattr(function, "share", lambda jobs: sizes.add(len(jobs)) or share(jobs))
    monkeypatch.setattr(cores, "usable_cores", lambda: 3)
    alone = fit(morphism, table(), seed=0, num_threads=1)
    assert sizes == {1}
    assert torch.equal(fit(morphism, table(), seed=0)["b"], alone["b"])
    assert max(sizes) == 3


def test_svi_takes_the_same_steps_on_threads(as_if_large, monkeypatch):
    morphism, data = model(HEADER + "param w = 0.5; observe c : N <- Bernoulli(logits=w + a * x + X @ b)"), table()
    start = {name: x.clone() for name, x in morphism.state_dict().items()}

    def losses(threads):
        torch.manual_seed(0)
        morphism.load_state_dict(start)
        guide = AutoNormalGuide(morphism)
        optimiser = torch.optim.Adam([*guide.parameters(), *morphism.parameters()], lr=0.05)
        with using_threads(threads):
            return SVI(morphism, guide, optimiser).run(None, data, 12)

    in_native_loop = losses(1)
    monkeypatch.setattr(svi, "_WORTH_THREADS", 0)
    assert torch.equal(losses(1), losses(3))
    assert_close(losses(3), in_native_loop, 1e-9)


def test_shared_jobs_run_at_once_and_none_outlasts_an_error():
    both, ended = threading.Barrier(2, timeout=20), []

    def failing():
        both.wait()
        raise KeyboardInterrupt

    def slow():
        both.wait()
        ended.append(threading.Event().wait(0.05))

    with pytest.raises(KeyboardInterrupt):
        share([failing, slow])
    assert ended


@pytest.mark.skipif(not hasattr(os, "fork"), reason="Windows cannot fork.")
def test_a_forked_process_gets_threads_of_its_own():
    def meet():
        share([threading.Barrier(2, timeout=20).wait] * 2)

    meet()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            meet()
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


QUOTAS = {
    "version 2": ("0::/pod/app", {"pod/cpu.max": "250000 100000", "pod/app/cpu.max": "max 100000"}, 3),
    "a fraction of a core": ("0::/", {"cpu.max": "20000 100000"}, 1),
    "version 1": ("3:cpu,cpuacct:/docker/1f", {"cpu/cpu.cfs_quota_us": "400", "cpu/cpu.cfs_period_us": "100"}, 4),
    "no quota": ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    "more than the cores": ("0::/", {"cpu.max": "6400000 100000"}, 16),
}


@pytest.mark.parametrize(("memberships", "files", "expected"), QUOTAS.values(), ids=QUOTAS)
def test_a_container_has_the_cores_of_its_quota(memberships, files, expected, tmp_path, monkeypatch):
    for name, text in (files | {"cgroup": memberships}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16), raising=False)
    monkeypatch.setattr(cores, "_quota", cores._quota.__wrapped__)
    assert usable_cores() == expected
