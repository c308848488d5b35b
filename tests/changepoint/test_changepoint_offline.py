"""Draws of segmentations, long series, and learning from the evidence."""

import math
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import optimize

from quivers.changepoint import ConstantHazard, FunctionHazard, LengthHazard, learn, log_evidence, segment
from quivers.errors import QuiversError

from support.segments import CASES, GAPS, LEVEL, Y, evidence, gaussian, ones, partitions, program
from support.series import noise

CASE = CASES["mean and precision"]


def test_draws_follow_the_posterior():
    joint, count = partitions(CASE.marginal, lambda r: 0.3), 20_000
    result = segment(Y, CASE.model, lambda r: 0.3)
    drawn = Counter(map(tuple, result.sample(count)))
    for changes, score in joint.items():
        expected = count * math.exp(score - evidence(joint))
        assert abs(drawn[changes] - expected) < 6 * math.sqrt(expected) + 4
    assert result.sample(9, seed=1) == result.sample(9, seed=1)


def test_a_minimum_length_is_respected():
    joint = partitions(CASE.marginal, lambda r: 0.4 * (r >= 3))
    result = segment(Y, CASE.model, lambda r: 0.4 * (r >= 3))
    assert result.log_evidence == pytest.approx(evidence(joint))
    assert result.probability[:3].tolist() == [0, 0, 0]
    assert tuple(result.changepoints) == max(joint, key=joint.get)


def test_pruning_keeps_the_exact_answer_on_long_segments():
    values = noise(0, 3000) + np.repeat([0, 0.5, -2], [1024, 1300, 676])
    pruned, exact = (segment(values, CASE.model, exact=exact) for exact in (False, True))
    assert pruned.changepoints == pytest.approx(exact.changepoints, abs=5)
    assert pruned.probability.cumsum(0).numpy() == pytest.approx(exact.probability.cumsum(0).numpy(), abs=0.1)
    counts = [len(draw) for draw in pruned.sample(500)]
    assert np.mean(counts) == pytest.approx(pruned.probability.sum().item(), abs=6 * np.std(counts) / 500**0.5 + 0.01)


def test_twenty_thousand_values_take_megabytes():
    values = noise(1, 20_000) + 3 * (np.arange(20_000) // 5000 % 2)
    segment(values[:50])
    tracemalloc.start()
    changes = segment(values).changepoints
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert changes == pytest.approx([5000, 10_000, 15_000], abs=3)
    assert peak < 50e6


@pytest.mark.parametrize("values", [Y, GAPS])
def test_gradients_are_those_of_the_sum_over_partitions(values):
    def truth(point):
        def marginal(rows):
            return gaussian(values[rows], point[1], 2 * ones(rows), gamma=(point[0], 1.5))

        return evidence(partitions(marginal, lambda r: point[2] / r))

    model, strength = CASES["params"].model, torch.tensor(0.4, dtype=torch.float64, requires_grad=True)
    value = log_evidence(values, model, FunctionHazard(lambda r: strength / r))
    point = np.array([2.0, 0.5, 0.4])
    slopes = [(truth(point + step) - truth(point - step)) / 2e-5 for step in 1e-5 * np.eye(3)]
    assert value.item() == pytest.approx(truth(point))
    assert [x.item() for x in torch.autograd.grad(value, [*model.parameters(), strength])] == pytest.approx(
        slopes, 1e-6
    )


def test_learning_finds_the_hazard_of_clear_segments():
    values = noise(2, 1000) + 30 * (np.arange(1000) // 50 % 2)
    hazard, log_mean = ConstantHazard(300), torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    learn(values, hazard=hazard, season=False)
    assert hazard.mean_length == pytest.approx(999 / 19, rel=0.1)
    lengths = LengthHazard(lambda: torch.distributions.Poisson(log_mean.exp()))
    learn(values, None, lengths, parameters=[log_mean], season=False)
    assert log_mean.exp().item() == pytest.approx(50, rel=0.05)


def test_learning_a_prior_turns_back_from_invalid_values():
    model, values = program("param s = 0.4; " + LEVEL.replace("2.0", "s")), 40 * Y
    best = optimize.minimize_scalar(lambda s: -gaussian(values, 0.5, np.full(7, 2), gamma=(s, 1.5)), bounds=(0.01, 5))
    assert learn(values, model, lambda r: 0.0) == pytest.approx(-best.fun, abs=1e-4)
    assert model.s.item() == pytest.approx(best.x, rel=0.02)
    with pytest.raises(QuiversError, match="nothing to learn"):
        learn(Y, CASE.model, 20)
