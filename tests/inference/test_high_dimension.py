"""Among thousands of quantities the verdict keeps its limits, and the run is long enough to pass them."""

import itertools
import os
import time
import tracemalloc

import numpy as np
import pytest
from scipy import signal, stats

import quivers
from quivers.inference.automatic import coordinates
from quivers.inference.automatic.high_dimension import draws_for_all, fewest_draws
from quivers.inference.diagnostics import r_hat
from quivers.inference.nuts import NUTSKernel
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.results.draws import Draws

SEED = int(os.environ.get("TEST_SEED", 0))
SKEWED = "object K : FinSet {}\nprogram p\n    sample x : K <- Gamma(20, 1)\n"


@pytest.mark.parametrize("correlation", [0.0, 0.4])
def test_the_foretold_draws_leave_few_chance_failures(correlation):
    noise = np.random.default_rng(SEED).standard_normal((4, 1600, 3000))
    draws = signal.lfilter([1], [1, -correlation], noise, axis=1)[:, 20:]
    count = int(draws_for_all(draws[:, :300], 3000) if correlation else fewest_draws(4, 3000))
    assert (r_hat(draws[:, :count]) >= 1.01).sum() <= 5
    assert (r_hat(draws[:, : count // 2]) >= 1.01).sum() > 5


def test_short_trajectories_give_the_right_posterior_and_pass_every_r_hat():
    result = quivers.fit(quivers.loads(SKEWED.format(6000)), seed=SEED, num_threads=1)
    assert result.converged
    assert not result.warnings
    x = result["x"].numpy()
    assert r_hat(x).max() < 1.01
    first = result.statistics["num_steps"][:, :100].double()
    assert first.mean() * result.step_sizes.mean() < 1.1 * np.pi
    # The elements are independent, so their spread gives the Monte Carlo error.
    for level in (0.01, 0.5, 0.99):
        shares = (x < stats.gamma(20).ppf(level)).mean((0, 1))
        assert abs(shares.mean() - level) < 6 * shares.std() / np.sqrt(len(shares))


def test_positions_become_draws_without_another_copy():
    binding = quivers.loads(SKEWED.format(2000)).morphism.bind(None, None)
    positions = np.random.default_rng(SEED).standard_normal((4, 600, 2000))[:, :500]
    Draws.at(binding, positions[:, :2], 0)
    tracemalloc.start()
    draws = Draws.at(binding, positions, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(draws["x"], np.exp(positions), rtol=1e-12)
    assert peak - draws["x"].nbytes < positions.nbytes / 2


def test_draws_stop_in_time_to_be_examined():
    posterior = Posterior.of(quivers.loads(SKEWED.format(2)).morphism.bind(None, None), "native")
    with Workers(1).start(posterior, NUTSKernel(), np.ones((2, 2)), SEED, 20, None, time.monotonic() + 1e4) as run:
        run.seconds_for_each_draw = 1e3
        assert not run.draw(20).timed_out
        chains = run.draw(10**5)
    assert chains.timed_out
    assert 20 <= chains.positions.shape[1] < 10**5


def binary_hierarchy(groups):
    text = (
        "object Row, Group : FinSet\nprogram p\n    sample a <- Normal(0, 5)\n    sample tau <- HalfNormal(1)\n"
        "    sample u : Group <- Normal(0, tau)\n    observe y : Row <- Bernoulli(logits=a + x + u[g])\n"
    )
    random = np.random.default_rng(SEED)
    g, x = random.permutation(10 * groups) % groups, random.normal(size=10 * groups)
    y = random.logistic(size=len(g)) < x + random.normal(size=groups)[g]
    return Posterior.of(quivers.loads(text).morphism.bind(None, {"g": g, "x": x, "y": y * 1.0}), "native")


def test_thousands_of_plain_groups_are_not_factored():
    used = coordinates.initial(binary_hierarchy(5000))
    assert not used.whitened
    assert used.has_fuller_form


def test_the_search_for_unknowns_stops_at_the_deadline_and_can_start_again(monkeypatch):
    plain, clock = binary_hierarchy(300), itertools.count()
    monkeypatch.setattr(time, "monotonic", lambda: next(clock))
    assert coordinates.initial(plain, 100).posterior is plain
    assert next(clock) < 110  # The elimination tree reads the clock at each of its 301 columns.
    assert coordinates.initial(plain).whitened
