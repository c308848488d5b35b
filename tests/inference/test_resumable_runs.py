"""Runs that are inspected between stages, carried on, moved and stopped at a deadline."""

import pickle
import time
from concurrent.futures import Executor, Future
from dataclasses import replace

import numpy as np
import pytest

from quivers.inference import executors
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.automatic.steering import SteeredRun
from quivers.inference.nuts import CompiledDensity, Metric, NUTSKernel
from quivers.inference.nuts.chains import ChainRun
from quivers.inference.nuts.threads import Monitor, Threads
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers

from support.programs import model
from support.truth import assert_mean

FIELDS = "positions", "log_density", "num_steps", "energy", "step_size", "num_gradients"


def posterior_of(text):
    return Posterior.of(model(text).bind(None, None), "auto")


@pytest.fixture(scope="module")
def ridge():
    return posterior_of("sample a <- Normal(0, 100); sample b <- Normal(a, 1)")


def start(posterior, workers=None, **options):
    starts = np.random.default_rng(0).normal(size=(4, posterior.dimension))
    return (workers or Workers()).start(posterior, NUTSKernel(), starts, 1, **options)


def assert_same(chains, others):
    for name in FIELDS:
        np.testing.assert_array_equal(getattr(chains, name), getattr(others, name), err_msg=name)


def test_draws_in_rounds_are_those_of_one_run_even_through_pickling(ridge):
    with start(ridge) as whole, start(ridge, Workers(num_threads=1), deadline=time.monotonic() + 1e6) as run:
        while run.is_warming_up:
            run.warm_up_window()
            run.states, run.warmup = pickle.loads(pickle.dumps((run.states, run.warmup)))
        first = run.draw(30)
        run.draw(1)
        assert_same(run.draw(69), whole.draw(100))
        np.testing.assert_array_equal(first.positions, whole.chains().positions[:, :30])


class Elsewhere(Executor):
    """Runs a pickled copy of each task, in a worker that cannot see the caller's posteriors."""

    def submit(self, function, *arguments):
        executors._originals.clear()
        future = Future()
        future.set_result(pickle.loads(pickle.dumps(function(*pickle.loads(pickle.dumps(arguments))))))
        return future


def test_the_integrator_is_part_of_a_chains_state():
    wide = posterior_of("object K : FinSet 50; sample z : K <- Normal(0, 1)")
    with start(wide) as here, start(wide, Workers(executor=Elsewhere())) as there:
        assert_same(there.draw(20), here.draw(20))
        assert here.states[0].num_stages == 2


def test_a_worker_builds_the_posterior_once(ridge, monkeypatch):
    built, build = [], type(ridge).__init__
    monkeypatch.setattr(type(ridge), "__init__", lambda *arguments: built.append(build(*arguments)))
    with start(ridge) as here, start(ridge, Workers(executor=Elsewhere())) as there:
        there.draw(5)
        assert_same(there.draw(15), here.draw(20))
    assert len(built) == 1


def test_windows_add_up_to_the_length_that_was_asked_for(ridge):
    for length in 7, 20, 64, 333:
        with start(ridge, num_warmup=length) as run:
            lengths = []
            while run.is_warming_up:
                lengths.append(run.warm_up_window().positions.shape[1])
        assert sum(lengths) == length


def test_a_first_guess_of_the_metric_serves_the_first_window(ridge):
    values, vectors = np.linalg.eigh([[1e4, 1e4], [1e4, 1e4 + 1]])
    with start(ridge, metric=Metric("dense", np.ones(2), values, vectors.T)) as run:
        assert run.warm_up_window().positions[..., 0].std() > 30


def test_a_run_moves_to_other_coordinates_with_what_it_has_learnt(ridge):
    wider = posterior_of("sample a <- Normal(0, 1); sample b <- Normal(a, 0.01); sample c <- Normal(0, 1000)")
    with start(ridge) as run:
        for _ in range(3):
            run.warm_up_window()
        recent = run.recent_positions()
        np.testing.assert_array_equal(recent[:, -1], [state.position for state in run.states])
        extra = np.random.default_rng(0).normal(0, 1000, (*recent.shape[:2], 1))
        run.move_to(wider, np.concatenate([recent / 100, extra], axis=2))
        covariance = [[1, 1, 0], [1, 1.0001, 0], [0, 0, 1e6]]
        np.testing.assert_allclose(run.states[0].metric.inverse_mass(), covariance, rtol=1e-3, atol=0.1)
        assert_mean(run.draw(1000).positions ** 2 / np.diag(covariance), 1.0)


def test_a_straggler_joins_another_chain_and_then_goes_its_own_way(ridge):
    with start(ridge) as run:
        run.warm_up_window()
        run.move_chain(0, onto=2)
        np.testing.assert_array_equal(run.states[0].position, run.states[2].position)
        assert len(np.unique(run.draw(10).positions[:, -1, 0])) == 4


def test_tuning_again_reaches_a_higher_target(ridge):
    with start(ridge) as run:
        bold = run.draw(200)
        run.retune(replace(run.kernel, target_accept=0.99))
        careful = run.draw(300)
    assert careful.positions.shape[1] == 300
    assert careful.step_size.max() < bold.step_size.min()
    assert careful.acceptance.mean() > 0.97


@pytest.mark.parametrize("executor", [None, Elsewhere()], ids=["threads", "executor"])
def test_a_deadline_that_has_passed_keeps_the_earlier_draws_and_is_not_ctrl_c(ridge, executor):
    with start(ridge, Workers(executor=executor)) as run:
        before = run.draw(10)
        run.monitor.deadline = time.monotonic() - 1
        after = run.draw(10)
    assert after.timed_out and not after.interrupted and not before.timed_out
    assert_same(before, after)


def test_a_deadline_stops_a_trajectory():
    monitor, calls = Monitor(False), []

    def density(x):
        calls.append(x)
        if len(calls) == 100:
            monitor.deadline = 0.0
            while not monitor.stop[0]:
                time.sleep(0.01)
        return -0.5 * x @ x, -x

    engine = Threads(CompiledDensity.from_callable(density, 1), NUTSKernel(step_size=1e-9), monitor, None)
    with ChainRun(engine, monitor, np.ones((2, 1)), 0, num_warmup=0) as run:
        assert run.draw(5).timed_out
    assert len(calls) == 100


@pytest.mark.parametrize("lengths", [[45, 40, 42, 41], [45, 40, 42, 0], [0, 0, 7, 0]])
def test_the_note_of_a_stopped_run_counts_what_is_kept(ridge, lengths):
    with start(ridge, num_warmup=30) as run:
        while run.is_warming_up:
            run.warm_up_window()

        def stop_unevenly(stage, outputs):
            run.states = [replace(x, iterations=x.iterations + n) for x, n in zip(run.states, lengths, strict=True)]
            run.monitor.stop[0] = 1

        run._run_stage = stop_unevenly
        note = SteeredRun(ridge, Coordinates(ridge), run, np.random.default_rng(0)).note(run.draw(100))
    kept = {41: "4 chains of 40", 0: "3 chains of 40" if lengths[0] else "1 chain of 7"}[lengths[-1]]
    assert note.startswith(f"Took {kept} draws after 30 of warm-up")
