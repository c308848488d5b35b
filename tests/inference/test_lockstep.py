"""Chains that advance together give the draws that they give apart."""

import signal
import threading
import time

import numpy as np
import pytest

from quivers.inference.nuts import CompiledDensity, NUTSKernel, run_chains

SCALES = np.array([0.1, 1.0, 7.0])
STARTS = np.arange(12.0).reshape(4, 3) / 10


def normal(x):
    return -0.5 * np.square(x / SCALES).sum(-1), -x / SCALES**2


def sample(density, warmup=30, draws=20, **settings):
    return run_chains(density, NUTSKernel(**settings), STARTS, warmup, draws, 0, None, False)


def test_one_call_from_one_thread_serves_all_the_chains_and_changes_no_draw():
    calls = []

    def batched(positions):
        calls.append((threading.get_ident(), len(positions)))
        return normal(positions)

    together = sample(CompiledDensity.from_batched(batched, 3))
    np.testing.assert_array_equal(together.positions, sample(CompiledDensity.from_callable(normal, 3)).positions)
    threads, sizes = zip(*calls, strict=True)
    assert len(set(threads)) == 1
    assert sum(sizes) == together.num_gradients
    assert len(sizes) < together.num_gradients / 2


@pytest.mark.parametrize("failing_call", [1, 2, 100])
def test_an_error_in_a_batch_stops_every_chain(failing_call):
    calls = []

    def failing(positions):
        calls.append(positions)
        if len(calls) == failing_call:
            raise KeyError("mine")
        return normal(positions)

    with pytest.raises(KeyError, match="mine"):
        sample(CompiledDensity.from_batched(failing, 3))
    assert len(calls) == failing_call


def test_too_few_values_for_a_batch_are_an_error():
    with pytest.raises(ValueError, match="size 1"):
        sample(CompiledDensity.from_batched(lambda x: (np.zeros(1), -x), 3))


def test_ctrl_c_keeps_the_draws_of_chains_in_lockstep():
    calls, short = [], {"step_size": 1e-3, "max_tree_depth": 3}

    def interrupting(positions):
        calls.append(positions)
        if len(calls) == 500:
            signal.raise_signal(signal.SIGINT)
        time.sleep(0.02 * (len(calls) >= 500))
        return normal(positions)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        chains = sample(CompiledDensity.from_batched(interrupting, 3), 0, 1000, **short)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert chains.interrupted and len(chains.positions) == 4 and chains.positions.size
    whole = sample(CompiledDensity.from_callable(normal, 3), 0, chains.positions.shape[1], **short)
    np.testing.assert_array_equal(chains.positions, whole.positions)
