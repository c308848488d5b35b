"""Predictive checks against closed forms, and power scaling and Pareto smoothing against ArviZ's."""

from importlib import import_module

import numpy as np
import pytest
from scipy import stats

import quivers
from quivers.dsl.loader import as_morphism
from quivers.errors import QuiversError
from quivers.model.priors import top_level
from quivers.results.importance import smoothed
from quivers.results.tidy import import_arviz

Y, GROUPS = np.array([2.0, 3.5, 2.5, np.nan, 4.0, 3.0, 1.0, 5.0, 3.0]), list("bbbbbaaaa")
SOURCE = "object Row : FinSet\nprogram model\n    sample a <- Normal(0, 0.5)\n    observe y : Row <- Normal(a, 1)\n"


@pytest.fixture(scope="module")
def result():
    return quivers.fit(quivers.loads(SOURCE), {"y": Y}, seed=1, num_samples=1000)


def test_checks_by_group_match_the_predictive_distributions(result):
    for prior, mean, variance in (False, 2.0, 1 / 12), (True, 0.0, 0.25):
        table = quivers.predictive_check(result, {"mean": "mean", "own": np.mean}, by=GROUPS, prior=prior)
        truth = stats.norm(mean, np.sqrt(variance + 1 / 4))
        for row in table["mean, a"], table["own, b"]:
            assert row["observed"] == 3.0
            assert [row["5%"], row["95%"]] == pytest.approx(truth.interval(0.9), abs=0.25)
            assert row["p"] == pytest.approx(truth.sf(3.0), abs=0.035)


def test_a_prior_is_checked_before_any_fit_and_keeps_its_scaling(tmp_path):
    model = quivers.loads(SOURCE.replace("Normal(0, 0.5)", "Normal(mean(y), 0.01)"))
    table = quivers.predictive_check(model, "mean", data={"y": [10.0, 12.0]})
    assert table["mean"]["50%"] == pytest.approx(11, abs=0.15)
    assert table.plot(tmp_path / "check.png").axes[0].get_xlabel() == "Mean of y"


def test_a_row_with_a_whole_weight_is_replicated_that_often():
    model = quivers.loads(SOURCE.replace("0.5", "0.001").replace("(a, 1)", "(a, 1) [weights=w]"))
    row = quivers.predictive_check(model, "mean", data={"y": [0.0, 1.0], "w": [20, 5]})["mean"]
    assert row["observed"] == 0.2 and row["95%"] == pytest.approx(stats.norm.ppf(0.95) / 5, abs=0.07)


@pytest.mark.parametrize(("statistic", "cause"), [("meen", "no statistic"), (np.sort, "one number"), ([], "needs a")])
def test_bad_statistics_are_named(result, statistic, cause):
    with pytest.raises(QuiversError, match=cause):
        quivers.predictive_check(result, statistic)


def test_power_scaling_finds_a_conflict_as_arviz_does(result):
    arviz, table = import_arviz(), quivers.prior_sensitivity(result)
    assert table["a"]["diagnosis"] == "prior-data conflict" and len(table.plot().axes) == 1
    data = result.to_arviz(prior=True)
    assert data["prior"]["a"].std() == pytest.approx(0.5, abs=0.06) and data["prior_predictive"]["y"].shape[2] == 8
    np.testing.assert_allclose(data["log_prior"]["a"], stats.norm(0, 0.5).logpdf(result["a"]))
    for part in "prior", "likelihood":
        theirs = arviz.psens(data, component=part) if hasattr(arviz, "psens") else arviz.psense(data, group=part)
        assert table["a"][part] == pytest.approx(float(theirs["a"]), rel=0.02)


def test_only_the_top_of_a_hierarchy_is_scaled():
    source = """object Row, G : FinSet
program model
    sample tau <- HalfNormal(1)
    sample b : G <- Normal(0, 1)
    sample u : G <- Normal(0, tau)
    sample z : G <- Normal(0, 1)
    observe y : Row <- Normal(b[g] * x + u[g] + tau * z[g], 1)
"""
    assert top_level(as_morphism(quivers.loads(source)).outline) == ["tau", "b"]


def test_smoothing_finds_each_columns_tail():
    shapes = np.array([0.2, 0.6, 1.0])
    logs = np.log(stats.genpareto(shapes).ppf((np.arange(4000)[:, None] + 0.5) / 4000))
    weights, k = smoothed(logs)
    assert k == pytest.approx(shapes, abs=0.05)
    # These are its quantiles already, and near a half the prior on k moves them little.
    np.testing.assert_allclose(weights[:, 1], logs[:, 1] - np.log(np.exp(logs[:, 1]).sum()), atol=0.06)


def test_smoothing_matches_arviz():
    # The versions of ArviZ round the length of the tail differently, and for 3,600 draws it is whole.
    arviz, logs = import_arviz(), np.random.default_rng(0).normal(size=(3600, 8)) ** 2 * np.linspace(0.1, 0.8, 8)
    if arviz.__version__.startswith("0."):
        weights, k = arviz.psislw(logs.T.copy(), 1.0)
    else:
        weights, k = import_module("arviz_stats.base").array_stats.psislw(-logs.T, 1.0)
    np.testing.assert_allclose(smoothed(logs)[0], weights.T, atol=1e-9)
    np.testing.assert_allclose(smoothed(logs)[1], k, atol=1e-9)


def test_equal_weights_are_reliable():
    weights, k = smoothed(np.stack([np.zeros(400), 1e-9 * stats.cauchy.rvs(size=400, random_state=0)], 1))
    assert k.tolist() == [0, 0] and np.exp(weights) == pytest.approx(1 / 400, rel=1e-3)
