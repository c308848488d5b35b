import gc
import os
import signal

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings
from threadpoolctl import threadpool_limits

from quivers.distributions.variates import drawing_from
from quivers.model.target import Target, verify

# Tests run side by side on small tensors, where torch's own threads only get in the way.
torch.set_num_threads(1)
# Compilers make many objects that soon go by themselves, and by default the collector looks at each several times.
gc.set_threshold(50_000)
# A shell's background jobs ignore Ctrl-C, and the tests of it would wait for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=2000)
settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))

# Every test must pass for any seed, and `TEST_SEED` tries another.
SEED = int(os.environ.get("TEST_SEED", 0))


def _then_verified(target, step):
    after = step(target)
    verify(target, after)
    return after


Target.then = _then_verified


@pytest.fixture(params=["torch", "stream"])
def generator(request):
    """Each source of random numbers. Draws from a stream must leave torch's generator alone."""
    if request.param == "torch":
        yield
        return
    with drawing_from(np.random.default_rng(SEED)):
        yield
    assert torch.equal(torch.get_rng_state(), torch.Generator().manual_seed(SEED).get_state())


def pytest_configure(config):
    """A test that expects a fit not to converge says so, with `pytest.warns` or a `filterwarnings` mark."""
    config.addinivalue_line("filterwarnings", "error::quivers.errors.ConvergenceWarning")


def pytest_collection_finish():
    """All that has been imported stays, so the collector may pass over it. Idle threads of BLAS would spin."""
    gc.freeze()
    threadpool_limits(1, "blas")


def _seed_torch():
    """Without a GPU, `torch.manual_seed` formats a traceback for each kind of device that might yet be started."""
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(SEED)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Whatever is given no seed takes one from torch, so this seeds the fits in fixtures of any scope."""
    _seed_torch()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    """Again, so that a test's draws do not depend on whether it was the first to need a fixture."""
    _seed_torch()
