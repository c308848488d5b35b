"""Predictive checks of censored outcomes, against SciPy's Kaplan-Meier estimate and closed forms."""

import os

import numpy as np
import pytest
from scipy import stats

import quivers
from quivers.errors import QuiversError
from quivers.results.survival import Turnbull


@pytest.fixture
def rng():
    return np.random.default_rng(int(os.environ.get("TEST_SEED", 0)))


def known(family, options):
    """Its prior leaves no doubt that `rate` is 1."""
    lines = ["sample rate <- LogNormal(0, 0.0001)", f"observe y : Row <- {family} [{options}]"]
    return quivers.loads("object Row : FinSet\nprogram model\n    " + "\n    ".join(lines))


def scipy_curve(times, is_censored):
    return stats.ecdf(stats.CensoredData.right_censored(times, is_censored)).sf


def followed(rng, size):
    events, limits = rng.exponential(1, size), rng.exponential(2, size)
    return {"y": np.minimum(events, limits), "lost": limits < events}


def test_statistics_are_those_of_each_groups_kaplan_meier_curve(rng):
    data, arms = followed(rng, 300), rng.choice(["a", "b"], 300)
    data["y"] = np.ceil(data["y"] * 10) / 10  # Events tie with each other and with losses.
    asked = [0.3, 1.05, "median", "restricted_mean", "censored"]
    check = quivers.predictive_check(known("Exponential(rate)", "right_censored=lost"), asked, data=data, by=arms)
    for at, arm in enumerate("ab"):
        curve = scipy_curve(data["y"][arms == arm], data["lost"][arms == arm])
        area = np.append(1, curve.probabilities[:-1]) @ np.diff(curve.quantiles, prepend=0)
        median = curve.quantiles[np.argmax(curve.probabilities <= 0.5 + 1e-12)]
        expected = [*curve.evaluate([0.3, 1.05]), median, area, data["lost"][arms == arm].mean()]
        assert check.observed[:, at] == pytest.approx(expected)


def test_replicates_have_the_true_curve_and_the_noise_of_a_censored_sample(rng):
    size, model = 4000, known("Exponential(rate)", "right_censored=lost")
    check = quivers.predictive_check(model, [2, "censored"], data=followed(rng, size), num_samples=500)
    survival, share = check.replicated.reshape(500, 2).T
    # Greenwood's variance in the limit. With no censoring the deviation would be 29% less.
    deviation = np.exp(-2) * np.sqrt(np.expm1(1.5 * 2) / 1.5 / size)
    assert survival.mean() == pytest.approx(np.exp(-2), abs=5 * deviation / np.sqrt(500))
    assert survival.std() == pytest.approx(deviation, rel=5 / np.sqrt(2 * 500))
    assert share.mean() == pytest.approx(1 / 3, abs=5 * np.sqrt(2 / 9 / size))


def test_replicates_have_events_where_the_data_have_none():
    data = {"y": [3.0] * 49 + [4.0], "lost": [False] * 49 + [True]}
    check = quivers.predictive_check(known("Exponential(rate)", "right_censored=lost"), 1, data=data)
    assert check.observed.item() == 1
    assert check.replicated.mean() == pytest.approx(np.exp(-1), abs=5 * 0.5 / np.sqrt(50 * 1000))


def test_a_wrong_shape_is_found_and_drawn(rng):
    events, limits = rng.weibull(3, 400), rng.uniform(0, 3, 400)
    data = {"y": np.minimum(events, limits), "lost": limits < events}
    result = quivers.fit("y | cens(lost) ~ 1", data, family="exponential", seed=0)
    check = quivers.predictive_check(result)
    assert next(iter(check.values()))["p"] < 0.01
    truth = scipy_curve(data["y"], data["lost"])
    for axes in check.plot().axes[0], result.plot().axes[-1]:
        [line] = [each for each in axes.lines if each.get_label() == "Data (Kaplan–Meier)"]
        assert line.get_ydata() == pytest.approx(truth.evaluate(line.get_xdata()))
    with pytest.raises(QuiversError, match="censored, so `mean` cannot be checked"):
        quivers.predictive_check(result, "mean")


def test_turnbull_agrees_with_kaplan_meier_on_the_right(rng):
    data = followed(rng, 300)
    low = np.ceil(data["y"].clip(max=2) * 5) / 5
    times, [survival], _ = Turnbull(low, np.where(data["lost"], np.inf, low)).observed
    assert survival == pytest.approx(scipy_curve(low, data["lost"]).evaluate(times), abs=1e-6)


def test_left_censoring_is_kaplan_meier_in_a_mirror(rng):
    values, limits = np.ceil(rng.exponential(1, 400) * 5) / 5, rng.choice([0.3, 0.7], 400)
    data, times = {"y": np.maximum(values, limits), "below": values < limits}, np.array([0.5, 0.9, 1.5])
    check = quivers.predictive_check(known("Exponential(rate)", "left_censored=below"), list(times), data=data)
    expected = 1 - scipy_curve(-data["y"], data["below"]).evaluate(-times)
    assert check.observed.ravel() == pytest.approx(expected, abs=1e-6)


def test_visits_that_bracket_each_event(rng):
    size, gaps = 2000, rng.choice([0.5, 1.0], 2000)
    start = np.floor(rng.exponential(1, size) / gaps) * gaps
    model, data = known("Exponential(rate)", "interval_end=end"), {"y": start, "end": start + gaps}
    check = quivers.predictive_check(model, 1, data=data, num_samples=400)
    # Everyone is seen at time 1, so the survival there is a binomial share.
    deviation = np.sqrt(np.exp(-1) * -np.expm1(-1) / size)
    assert check.observed.item() == pytest.approx((start >= 1).mean())
    assert check.replicated.mean() == pytest.approx(np.exp(-1), abs=5 * deviation / np.sqrt(400))
    assert check.replicated.std() == pytest.approx(deviation, rel=5 / np.sqrt(2 * 400))
