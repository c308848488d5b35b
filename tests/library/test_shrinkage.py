"""The library's `shrinkage`, against the hierarchies as their papers write them."""

import numpy as np
import pytest
import torch
from scipy import stats

from quivers.dsl import loads

DRAWS = 20_000


def simulated(call):
    torch.manual_seed(0)
    objects = "object A : FinSet 2\nobject B : FinSet 3\nobject Obs : FinSet 25"
    text = f"import shrinkage\n{objects}\nprogram p\n    sample b <- {call}\n"
    return loads(text).morphism.simulate(None, DRAWS)["b"].flatten(1).numpy()


def assert_same_distribution(ours, theirs):
    """One coefficient, and two summaries that depend on what they share."""
    for summary in (lambda b: b[:, 0], lambda b: (b**2).sum(1), lambda b: abs(b).min(1)):
        assert stats.ks_2samp(summary(ours), summary(theirs)).pvalue > 1e-7


@pytest.mark.parametrize(("axes", "size"), [("B", 3), ("A * B", 6)])
def test_the_regularised_horseshoe(axes, size):
    random = np.random.default_rng(0)
    tau = 1 / (size - 1) * 2 / 5 * abs(random.standard_cauchy((DRAWS, 1)))
    local = abs(random.standard_cauchy((DRAWS, size)))
    slab = 0.5**2 * 6 / random.chisquare(6, (DRAWS, 1))
    expected = random.normal(0, tau * np.sqrt(slab * local**2 / (slab + tau**2 * local**2)))
    call = f"horseshoe({axes}, horseshoe_scale(1, {axes}, Obs, noise=2), slab_scale=0.5, slab_df=6)"
    assert_same_distribution(simulated(call), expected)


def test_the_horseshoe_follows_the_units_of_the_noise():
    small, large = (simulated(f"horseshoe(B, horseshoe_scale(1, B, Obs, noise={noise}))") for noise in (1, 1000))
    assert_same_distribution(large, 1000 * small)


@pytest.mark.parametrize(("axes", "size"), [("B", 3), ("A * B", 6)])
def test_r2d2(axes, size):
    random = np.random.default_rng(0)
    odds = stats.betaprime(1, 4).rvs((DRAWS, 1), random)
    expected = random.laplace(0, 2 * np.sqrt(random.dirichlet([0.3] * size, DRAWS) * odds / 2))
    assert_same_distribution(simulated(f"r2d2({axes}, noise=2, mean=0.2, precision=5, concentration=0.3)"), expected)
