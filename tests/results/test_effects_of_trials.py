"""Effects of a column that is also the trials, weights or exposure of the outcome, against the same by hand."""

import numpy as np
import pytest
from scipy.special import expit

import quivers
from quivers.errors import DataError
from quivers.results.averages import Averages

from support.programs import source
from support.results import invented

ROWS = np.arange(60)
N, X = ROWS**2 % 23.0, np.cos(ROWS)
DATA = {"n": N, "x": X, "y": np.minimum(N, 1 + ROWS % 3), "g": ROWS % 12}
CHANCE = "sigmoid(a + b * n / 10 + x)"


def result_of(likelihood, data=DATA, draws=20):
    text = "object Row, G : FinSet\n" + source(f"sample a <- Normal(0, 1); sample b <- Normal(0, 1); {likelihood}")
    result = invented(text, data, draws)
    a, b = (result[name].numpy()[..., None] for name in "ab")
    return result, lambda n, x=data["x"]: expit(a + b * n / 10 + x), b / 10


def assert_close(found, by_hand, weights=N, rtol=1e-6):
    np.testing.assert_allclose(found, np.average(by_hand, -1, weights), rtol=rtol, atol=1e-9)


@pytest.mark.parametrize("draws", [20, 4000])
@pytest.mark.parametrize(
    ("family", "share"),
    [
        (f"Binomial(n, {CHANCE})", 1.0),
        (f"Binomial(2 * n, {CHANCE})", 1.0),
        (f"BetaBinomial(3 * {CHANCE}, 3 - 3 * {CHANCE}, n)", 1.0),
        (f"Binomial(n, {CHANCE}) [zero_inflated=0.25]", 0.75),
    ],
)
def test_a_proportion_is_the_probability_of_success_whatever_the_trials(family, share, draws):
    result, chance, b = result_of(f"observe y : Row <- {family}", draws=draws)
    means = result.marginal_means("n", [0, 4.5, 100]).draws
    for n in 0, 4.5, 100:
        assert_close(means[str(n)], share * chance(n))
    slopes = result.marginal_effects().draws
    assert_close(slopes["n"], share * b * chance(N) * (1 - chance(N)), rtol=1e-4)
    assert_close(result.marginal_means("x", [1], at={"n": 1}).draws["1"], share * chance(1, np.ones(60)))


def test_trials_that_predict_nothing_change_nothing():
    result = invented(quivers.draft("cbind(y, n - y) ~ x", DATA, "binomial"), DATA)
    chances = result["mu"].numpy()
    by_hand = result["b"].numpy() * chances * (1 - chances)
    tables = result.marginal_effects(at={"n": 100}), result.marginal_effects(by="n")
    assert [len(table.draws) for table in tables] == [1, 3]
    for found in (each for table in tables for each in table.draws.values()):
        assert_close(found, by_hand, rtol=1e-4)


def test_trials_over_the_population_of_groups():
    result, chance, _ = result_of(
        "sample u : G <- Normal(a, 0.5); observe y : Row <- Binomial(n, sigmoid(b * n / 10 + x + u[g]))"
    )
    points, weights = np.polynomial.hermite_e.hermegauss(20)
    by_hand = np.average(np.average([chance(16, X + 0.5 * z) for z in points], 0, weights), -1, N)
    error = result.marginal_means("n", [16]).draws["16"].numpy() - by_hand
    assert abs(error).mean() < 0.05 * by_hand.std()


def test_a_truncated_binomial_keeps_each_row_s_trials():
    result, chance, _ = result_of(f"observe y : Row <- Binomial(n, {CHANCE}) [low=1]", DATA | {"n": N + 1, "y": N + 1})
    for n in 0, 2.5:
        by_hand = chance(n) / (1 - (1 - chance(n)) ** (N + 1))
        assert_close(result.marginal_means("n", [n]).draws[str(n)], by_hand, N + 1)


def test_trials_of_another_outcome_and_of_a_let():
    result, chance, _ = result_of(
        f"let q : Row = {CHANCE}; observe y : Row <- Binomial(n, q); observe z : Row <- Binomial(n, 1 - q)",
        DATA | {"z": DATA["y"]},
    )
    assert_close(result.marginal_means("n", [4.5], outcome="z").draws["4.5"], 1 - chance(4.5))
    assert_close(result.marginal_means("n", [4.5], outcome="q").draws["4.5"], chance(4.5), None)


def test_trials_that_are_observed_themselves():
    result, chance, _ = result_of(f"observe n : Row <- Poisson(exp(2 + x)); observe y : Row <- Binomial(n, {CHANCE})")
    assert_close(result.marginal_means("n", [4.5]).draws["4.5"], chance(4.5))


def test_trials_that_the_columns_of_an_outcome_share():
    data = DATA | {"y": np.stack([DATA["y"], N], 1)}
    result, chance, _ = result_of(f"let q : Row = {CHANCE}; observe y : Row * G <- Binomial(n, q)", data)
    assert_close(result.marginal_means("n", [4.5]).draws["4.5"], chance(4.5))


def test_other_requirements_of_the_trials_column_still_hold():
    result, _, _ = result_of(f"observe x : Row <- Normal(0, n + 1); observe y : Row <- Binomial(n, {CHANCE})")
    with pytest.raises(DataError, match="positive"):
        result.marginal_means("n", [-3], outcome="y")
    result, _, _ = result_of("observe y : Row <- Binomial(n, n / 30)")
    with pytest.raises(DataError, match="probs"):
        result.marginal_means("n", [31])


def test_a_sample_of_the_rows_keeps_their_trials():
    data = {name: np.tile(values, 20) for name, values in DATA.items()}
    result, chance, _ = result_of(f"observe y : Row <- Binomial(n, {CHANCE})", data, 200)
    averages = Averages(result)
    n = averages.predictor("n")
    sample, _ = averages.sampled(n, lambda each: each.at(n, 4.5), 300, 0.1)
    assert sample is not averages
    assert_close(sample.at(n, 4.5).reshape(2, -1), chance(4.5), sample.weights)


def test_the_plot_against_the_trials():
    pytest.importorskip("matplotlib")
    result, chance, _ = result_of(f"observe y : Row <- Binomial(n, {CHANCE})")
    [line] = (each for each in result.plot_effect("n").axes[0].lines if each.get_gid() == "estimate")
    assert line.get_ydata() == pytest.approx([np.median(np.average(chance(n), -1, N)) for n in line.get_xdata()])


def test_weights_that_also_predict_stay_as_fitted():
    result, chance, b = result_of(f"observe y : Row <- Normal({CHANCE}, 1) [weights=n]")
    assert_close(result.marginal_means("n", [0]).draws["0"], chance(0))
    assert_close(result.marginal_effects().draws["n"], b * chance(N) * (1 - chance(N)), rtol=1e-4)


@pytest.mark.parametrize("family", ["poisson", "negbinomial"])
@pytest.mark.parametrize("formula", ["y | rate(n) ~ n", "y ~ n + offset(log(n))"])
def test_an_exposure_that_also_predicts_is_part_of_the_expected_count(formula, family):
    data = DATA | {"n": N + 1}
    result = invented(quivers.draft(formula, data, family), data)
    a, b = result["Intercept"].numpy()[..., None], result["b"].numpy()
    assert_close(result.marginal_means("n", [4.5]).draws["4.5"], 4.5 * np.exp(a + b * 4.5), None)
    assert_close(result.marginal_effects().draws["n"], np.exp(a + b * (N + 1)) * (1 + b * (N + 1)), None, 1e-3)
