"""The checks that other tests rely on can fail."""

import warnings

import numpy as np
import pytest
import torch
from conftest import SEED

from quivers.errors import ConvergenceWarning

from support.truth import assert_mean, assert_moments

NOISE = np.random.default_rng(0).normal(size=(4, 1000))


def test_right_draws_pass():
    assert_moments(NOISE, 0, 1)


@pytest.mark.parametrize(
    "draws",
    [
        np.arange(1.0, 5.0)[:, None] + 0 * NOISE,
        np.arange(1.0, 5.0)[:, None] + 1e-3 * NOISE,
        NOISE.cumsum(1),
        NOISE[:, :10],
        0 * NOISE,
        NOISE + 0.2,
    ],
    ids=["stuck", "nearly stuck", "wandering", "few", "constant", "shifted"],
)
def test_wrong_draws_fail(draws):
    with pytest.raises(AssertionError):
        assert_mean(draws, 0)


def test_a_wrong_spread_fails():
    with pytest.raises(AssertionError):
        assert_moments(1.15 * NOISE, 0, 1)


def test_an_unexpected_convergence_warning_is_an_error():
    with pytest.raises(ConvergenceWarning):
        warnings.warn("unexpected", ConvergenceWarning, stacklevel=1)


def test_every_test_starts_from_the_seed():
    assert torch.equal(torch.rand(3), torch.rand(3, generator=torch.Generator().manual_seed(SEED)))
