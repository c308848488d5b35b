"""Halved and two-stage steps leave known targets unchanged, and halving costs little where it cannot help."""

import math

import numba
import numpy as np
import pytest
from scipy import special, stats

from quivers.inference.diagnostics import ess_bulk
from quivers.inference.nuts import CompiledDensity, NUTSKernel, run_chains

from support.truth import assert_mean

POINTER = numba.types.CPointer(numba.float64)
density = numba.cfunc(numba.float64(POINTER, POINTER, POINTER, POINTER), error_model="numpy")
EFFECTS, ERRORS = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])


@density
def funnel(x, gradient, data, scratch):
    """Neal's: the first coordinate is the log variance of the others, with a standard deviation of 3."""
    size, precision, square = int(data[0]), math.exp(-x[0]), 0.0
    for i in range(1, size):
        gradient[i] = -precision * x[i]
        square += precision * x[i] ** 2
    gradient[0] = -x[0] / 9 - (size - 1) / 2 + square / 2
    return -(x[0] ** 2) / 18 - (size - 1) * x[0] / 2 - square / 2


@density
def centred_schools(x, gradient, data, scratch):
    """log τ, μ and the eight effects, with τ ~ HalfCauchy(5) and μ ~ Normal(0, 5)."""
    variance = math.exp(2 * x[0])
    value = -7 * x[0] - math.log1p(variance / 25) - x[1] ** 2 / 50
    gradient[0], gradient[1] = -7 - 2 * variance / (25 + variance), -x[1] / 25
    for i in range(8):
        deviation, residual = x[2 + i] - x[1], (EFFECTS[i] - x[2 + i]) / ERRORS[i]
        value -= deviation**2 / variance / 2 + residual**2 / 2
        gradient[0] += deviation**2 / variance
        gradient[1] += deviation / variance
        gradient[2 + i] = residual / ERRORS[i] - deviation / variance
    return value


@density
def chi(x, gradient, data, scratch):
    """With one degree of freedom it ends at a wall. With more it falls to zero there."""
    power = data[1] - 1
    gradient[0] = power / x[0] - x[0]
    return power * math.log(x[0]) - x[0] ** 2 / 2 if x[0] > 0 else -math.inf


@density
def stepped_normal(x, gradient, data, scratch):
    gradient[0] = -x[0]
    return -(x[0] ** 2) / 2 - data[1] * (x[0] < 0)


@density
def log_gammas(x, gradient, data, scratch):
    value = 0.0
    for i in range(int(data[0])):
        gradient[i] = data[1] - math.exp(x[i])
        value += data[1] * x[i] - math.exp(x[i])
    return value


def sample(function, starts, warmup, draws, parameter=0.0, **settings):
    dimension = np.shape(starts)[1]
    data = np.array([dimension, parameter], float)
    target = CompiledDensity(function.address, data.ctypes.data, 0, dimension, 1000.0)
    return run_chains(target, NUTSKernel(jumps=False, **settings), starts, warmup, draws, 0, 1, False)


def test_exact_draws_from_a_funnel_stay_exact_under_steps_far_too_long_for_its_neck():
    noise = np.random.default_rng(0).normal(size=(4000, 3))
    starts = np.c_[3 * noise[:, 0], noise[:, 1:] * np.exp(1.5 * noise[:, :1])]
    ends = sample(funnel, starts, 0, 20, step_size=1.0, max_tree_depth=4).positions[:, -1]
    for standard in ends[:, 0] / 3, *(ends[:, 1:] * np.exp(-ends[:, :1] / 2)).T:
        assert stats.kstest(standard, "norm").pvalue > 1e-6
    assert np.mean(ends[:, 0] != starts[:, 0]) > 0.99


def test_chains_reach_the_neck_of_a_funnel():
    chains = sample(funnel, np.ones((4, 10)), 400, 40_000, metric="diagonal")
    for probability in 0.01, 0.05, 0.5:
        assert_mean(chains.positions[..., 0] < 3 * stats.norm.ppf(probability), probability)
    assert chains.diverging.mean() < 1e-3


def test_the_low_quantiles_of_a_centred_scale_match_quadrature():
    log_scales = np.linspace(-12, 6, 2000)
    covariances = (25 + np.diag(ERRORS**2 + math.exp(2 * each)) for each in log_scales)
    log_likelihoods = [stats.multivariate_normal.logpdf(EFFECTS, cov=each) for each in covariances]
    below = special.softmax(log_likelihoods + log_scales - np.log1p(np.exp(2 * log_scales) / 25)).cumsum()
    chains = sample(centred_schools, np.linspace(0, 1, 40).reshape(4, 10), 400, 40_000, metric="diagonal")
    for probability in 0.02, 0.1, 0.5:
        assert_mean(chains.positions[..., 0] < np.interp(probability, below, log_scales), probability)
    assert chains.diverging.mean() < 3e-3


def test_a_density_that_falls_to_zero_is_no_wall():
    chains = sample(chi, np.ones((4, 1)), 400, 5000, parameter=3)
    for probability in 0.01, 0.5:
        assert_mean(chains.positions < stats.chi(3).ppf(probability), probability)
    assert chains.diverging.mean() < 1e-3


def test_a_wall_is_a_divergence_that_is_found_in_a_few_gradients():
    chains = sample(chi, np.ones((4, 1)), 0, 2000, parameter=1, step_size=0.5)
    assert chains.diverging.mean() > 0.2
    assert chains.num_steps.mean() < 12
    assert_mean(chains.positions[:, 100:] < stats.chi(1).median(), 0.5)


def test_a_jump_in_the_density_is_crossed_without_halving():
    chains = sample(stepped_normal, np.ones((4, 1)), 0, 5000, parameter=3, step_size=0.5)
    assert np.all(chains.num_steps < 2 ** (chains.tree_depth + 1))
    assert_mean(chains.positions[:, 100:] < 0, special.expit(-3))


@pytest.mark.parametrize("shape", [4, 1000])
def test_two_stage_steps_are_exact(shape):
    chains = sample(log_gammas, np.full((4, 100), math.log(shape)), 400, 2000, parameter=shape, metric="diagonal")
    assert np.mean(chains.num_steps % 2 == 0) > 0.99
    for probability in 0.01, 0.5, 0.99:
        assert_mean((chains.positions < stats.loggamma(shape).ppf(probability)).mean(axis=2), probability)


def test_a_nearly_normal_target_takes_few_gradients_in_many_dimensions():
    chains = sample(log_gammas, np.full((4, 1000), math.log(1e4)), 200, 500, parameter=1e4, metric="diagonal")
    some = chains.positions[..., :20] - math.log(1e4)
    assert chains.num_steps.mean() < 8
    assert np.median(ess_bulk(some)) > 2000 and np.median(ess_bulk(some**2)) > 500
