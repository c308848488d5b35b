"""Every family and spelling against a sum over all partitions, and the programs that must be refused."""

import math

import numpy as np
import pytest
import torch
from scipy import stats

from quivers.changepoint import OnlineDetector, segment, simulate
from quivers.changepoint.program import Outline
from quivers.errors import CheckError, DataError

from support.segments import (
    CASES,
    COUNTS,
    LENGTH,
    LEVEL,
    LINE,
    SD,
    TRIALS,
    WIDE,
    WISHART,
    P,
    T,
    Y,
    evidence,
    partitions,
    program,
)


def hazard(r):
    return 0.5 / (1 + r)


def steps(data):
    if not isinstance(data, dict):
        return list(data)
    return [{key: x[at] if np.ndim(x) else x for key, x in data.items()} for at in range(LENGTH)]


def before_last(case):
    """A detector short of the last step, and that step's observation and covariates."""
    *past, last = steps(case.data)
    detector = OnlineDetector(case.model, hazard)
    for step in past:
        detector.update(step)
    observed = [site.name for site in case.model.outline.of_kind("observed")]
    covariates = {key: x for key, x in last.items() if key not in observed} if isinstance(last, dict) else None
    return detector, last, covariates


@pytest.mark.parametrize("name", CASES)
def test_posterior_is_the_sum_over_partitions(name):
    case = CASES[name]
    joint = partitions(case.marginal, hazard)
    total = evidence(joint)
    chances = [
        sum(math.exp(score - total) for changes, score in joint.items() if at in changes) for at in range(LENGTH)
    ]
    result = segment(case.data, case.model, hazard)
    assert result.log_evidence == pytest.approx(total, abs=1e-10)
    assert result.probability.tolist() == pytest.approx(chances, abs=1e-10)
    assert joint[tuple(result.changepoints)] == pytest.approx(max(joint.values()))
    assert all(each.parameters for each in result.segments)
    assert OnlineDetector(case.model, hazard).run(case.data).log_evidence == pytest.approx(total, abs=1e-10)


@pytest.mark.parametrize("name", [name for name in CASES if name != "labels"])
def test_steps_forecasts_and_saved_states_agree(name):
    case = CASES[name]
    detector, last, covariates = before_last(case)
    restored = OnlineDetector(case.model, hazard)
    restored.load_state_dict(detector.state_dict())
    forecast = detector.forecast(covariates).log_prob(last)
    assert restored.update(last).log_predictive == detector.update(last).log_predictive == pytest.approx(forecast)
    assert detector.log_evidence == pytest.approx(evidence(partitions(case.marginal, hazard)), abs=1e-10)


@pytest.mark.parametrize("name", ["mean", "regression", "mean wait", "lognormal", "pareto"])
def test_continuous_forecasts_integrate_their_density(name):
    detector, _, covariates = before_last(CASES[name])
    forecast = detector.forecast(covariates)
    low, high = (end.item() for end in forecast.interval(0.5))
    points, weights = np.polynomial.legendre.leggauss(12)
    densities = np.exp([forecast.log_prob(low + (high - low) * (x + 1) / 2) for x in points])
    assert densities @ weights * (high - low) / 2 == pytest.approx(0.5, abs=1e-5)


@pytest.mark.parametrize(("name", "count"), [("poisson", 60), ("binomial", 13), ("categorical", 3)])
def test_discrete_forecasts_sum_their_masses(name, count):
    detector, _, covariates = before_last(CASES[name])
    forecast = detector.forecast(covariates)
    masses = np.exp([forecast.log_prob(k) for k in range(count)])
    assert forecast.mean.item() == pytest.approx(masses @ np.arange(count), abs=1e-6)
    assert forecast.quantile(0.7) == np.searchsorted(masses.cumsum(), 0.7)


@pytest.mark.parametrize("name", ["geometric", "negative binomial"])
def test_quantiles_of_waits_sum_their_masses(name):
    forecast = before_last(CASES[name])[0].forecast()
    masses = np.exp([forecast.log_prob(k) for k in range(6)]).cumsum()
    assert [forecast.quantile(masses[4] + gap) for gap in (-1e-4, 1e-4)] == [4, 5]


def test_first_forecast_is_the_prior_predictive():
    forecast = OnlineDetector(CASES["wishart"].model).forecast()
    assert forecast.quantile(0.9).tolist() == pytest.approx([stats.t(2.5, 1, math.sqrt(1.5 / 2.5)).ppf(0.9)] * 2)


def test_parameters_are_posterior_means():
    def means(name):
        [only] = segment(CASES[name].data, CASES[name].model, lambda r: 0.0).segments
        return {key: value.numpy() for key, value in only.parameters.items()}

    design, prior = np.column_stack([np.ones(LENGTH), T]), np.diag([0.25, 4])
    moved = np.linalg.solve(prior + design.T @ design, design.T @ (Y - 0.5))
    rate = 1.5 + (Y - 0.5) @ (Y - 0.5 - design @ moved) / 2
    assert means("regression") == pytest.approx({"p": 5.5 / rate, "a": 0.5 + moved[0], "b": moved[1]})
    assert means("variance")["v"] == pytest.approx(5.5 / 4.5 / means("powers")["p"])
    root = stats.gamma(5.5, scale=means("powers")["p"] / 5.5).expect(np.sqrt)
    assert means("non-centred")["z"] == pytest.approx((means("powers")["m"] - 0.5) * root)
    assert means("poisson")["r"] == pytest.approx((1 + COUNTS.sum()) / 7.5)
    assert means("binomial")["p"] == pytest.approx((2 + COUNTS.sum()) / (5 + TRIALS.sum()))
    assert means("wishart")["L"] == pytest.approx(10.5 * np.linalg.inv(0.5 + np.eye(2) + (WIDE - 1).T @ (WIDE - 1)))
    assert means("normal-wishart")["m"] == pytest.approx((WIDE.sum(0) + np.array([0, 0.3])) / 7.3)


NORMAL = "; observe y : Step <- Normal"
NOT_CONJUGATE = {
    "sample m <- Normal(0, 1)": P + "sample m <- Normal(0, 1)" + NORMAL + "(m, 1 / sqrt(p))",
    "sample m <- Normal(0, 1 / p)": P + "sample m <- Normal(0, 1 / p)" + NORMAL + "(m, 1 / sqrt(p))",
    "sample s <- HalfNormal(1)": "sample s <- HalfNormal(1)" + NORMAL + "(0, s)",
    "sample m <- Laplace(0, 1)": "sample m <- Laplace(0, 1)" + NORMAL + "(m, 1)",
    "[low=0]": "sample m <- Normal(0, 1) [low=0]" + NORMAL + "(m, 1)",
    "Normal(0, p)": P + "observe y : Step <- Normal(0, p)",
    "Normal(0, sqrt(p))": P + "observe y : Step <- Normal(0, sqrt(p))",
    "Normal(0, sd + 0.1)": SD + "observe y : Step <- Normal(0, sd + 0.1)",
    "Normal(sd, sd)": SD + "observe y : Step <- Normal(sd, sd)",
    "Normal(a * b, sd)": LINE + "Normal(a * b, sd)",
    "Normal(abs(a), sd)": LINE + "Normal(abs(a), sd)",
    "Normal(t / a, sd)": LINE + "Normal(t / a, sd)",
    "Normal(where(a > 0, a, b), sd)": LINE + "Normal(where(a > 0, a, b), sd)",
    "Normal(a, sd * exp(b))": LINE + "Normal(a, sd * exp(b))",
    "Normal(a, 1)": LINE + "Normal(a, 1)",
    "StudentT(4, a, sd)": LINE + "StudentT(4, a, sd)",
    "Poisson(p + 1)": P + "observe y : Step <- Poisson(p + 1)",
    "Poisson(p * p)": P + "observe y : Step <- Poisson(p * p)",
    "Poisson(p ** t)": P + "observe y : Step <- Poisson(p ** t)",
    "Gamma(p, p)": P + "observe y : Step <- Gamma(p, p)",
    "right_censored": P + "observe y : Step <- Exponential(p) [right_censored=c]",
    "sample r <- Gamma(1, p)": P + "sample r <- Gamma(1, p); observe y : Step <- Poisson(r)",
    "Uniform(0, 0.5)": "sample p <- Uniform(0, 0.5); observe y : Step <- Bernoulli(p)",
    "Bernoulli(p / 2)": "sample p <- Beta(1, 1); observe y : Step <- Bernoulli(p / 2)",
    "Bernoulli(p * p)": "sample p <- Beta(1, 1); observe y : Step <- Bernoulli(p * p)",
    "Bernoulli(logits=p)": "sample p <- Beta(1, 1); observe y : Step <- Bernoulli(logits=p)",
    "Categorical(p * (K + 1))": "sample p : K <- Dirichlet(1); observe y : Step <- Categorical(p * (K + 1))",
    "Categorical(logits=p)": "sample p : K <- Dirichlet(1); observe y : Step <- Categorical(logits=p)",
    "MultivariateNormal(0, L)": WISHART.format("scale_tril") + "observe y : Step * S <- MultivariateNormal(0, L)",
    "observe n": LEVEL + "; observe n : Step <- Poisson(p)",
    "score extra": LEVEL + "; score extra = -m * m",
    "weights": LEVEL + " [weights=w]",
    "Pareto(p, 2)": P + "observe y : Step <- Pareto(p, 2)",
    "twice the odds": "sample p <- Beta(1, 1); observe y : Step <- Geometric(logits=log(2 * p / (1 - p)))",
}
REFUSED = {
    "Normal(a + mean(t), sd)": LINE + "Normal(a + mean(t), sd)",
    "Normal(a + cumsum(t), sd)": LINE + "Normal(a + cumsum(t), sd)",
    "sample r : Step": "sample r : Step <- Gamma(1, 1); observe y : Step <- Poisson(r)",
    "sample k": "sample k <- Poisson(3)" + NORMAL + "(k, 1)",
    "Flat": "sample m <- Flat()" + NORMAL + "(m, 1)",
    "sample b": "sample b : K * K' * S <- Laplace(0, 1)" + NORMAL + "(sum(sum(sum(exp(b), S), K'), K), 1)",
    "marginalize z": P + "marginalize z <- Bernoulli(0.5); \tobserve y : Step <- Normal(z, p)",
}


@pytest.mark.parametrize("name", NOT_CONJUGATE)
def test_near_misses_are_approximated_and_not_taken_as_conjugate(name):
    outline = Outline(program(NOT_CONJUGATE[name]))
    assert outline.translated(dict.fromkeys(("S", "Free"), 2) | {"K": 3}, {})[0].approximations


@pytest.mark.parametrize("culprit", REFUSED)
def test_other_programs_are_refused_at_the_statement(culprit):
    model = program(REFUSED[culprit])
    with pytest.raises(CheckError) as caught:
        OnlineDetector(model)
    assert culprit in caught.value.span.text


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("poisson", [1, 2, 1.5], r"whole number.*1\.5 in row 2"),
        ("exponential", [1, -2], "-2 in row 1"),
        ("binomial", {"y": [1, 5], "n": [2, 3]}, "5 in row 1"),
        ("no exposure", {"y": [1, 5], "e": [2, 0]}, "5 in row 1.* no probability"),
        ("mean", {"y": [1, 5], "w": [2, -1]}, "`scale` must be positive.*row 1"),
        ("regression", {"y": [1, 5], "t": [2, math.nan]}, "`t` holds a missing value"),
        ("regression", [1, 5], '"t"'),
    ],
)
def test_bad_data_are_refused_by_row(name, data, message):
    for call in (OnlineDetector(CASES[name].model).run, lambda values: segment(values, CASES[name].model)):
        with pytest.raises(DataError, match=message):
            call(data)


def test_labels_keep_their_first_positions():
    detector = OnlineDetector(CASES["labels"].model)
    detector.run(list("abc"))
    assert detector.run(list("ccc")).log_predictive.diff().min() > 0
    with pytest.raises(DataError, match="'d' is new"):
        detector.update("d")


def test_simulation_follows_the_prior_and_the_hazard():
    series = simulate(CASES["mean and precision"].model, 2000, lambda r: 0.25 * (r >= 3))
    lengths = np.diff([0, *series.changepoints])
    assert lengths.min() == 3
    assert abs(lengths.mean() - 6) < 5 * math.sqrt(12 / len(lengths))
    precision, level = (np.array([each.parameters[name] for each in series.segments]) for name in "pm")
    counts = [each.stop - each.start for each in series.segments]
    errors = (series.values.numpy() - level.repeat(counts)) * np.sqrt(precision.repeat(counts))
    assert stats.kstest(precision * 1.5, "gamma", (2,)).pvalue > 1e-6
    assert stats.kstest((level - 0.5) * np.sqrt(precision) / 2, "norm").pvalue > 1e-6
    assert stats.kstest(errors, "norm").pvalue > 1e-6


def test_simulation_reads_covariates_and_its_own_past():
    model = program("sample a <- Normal(0, 1); observe y : Step <- Normal(a + t + 0.5 * prev(y), 1e-9)")
    series = simulate(model, LENGTH, 3, {"t": T}, seed=1)
    drift = np.concatenate([[each.parameters["a"]] * (each.stop - each.start) for each in series.segments])
    assert (series.values[1:] - 0.5 * series.values[:-1]).numpy() == pytest.approx((drift + T)[1:], abs=1e-7)
    assert torch.equal(series.values, simulate(model, LENGTH, 3, {"t": T}, seed=1).values)
    assert simulate(CASES["normal-wishart"].model, 9, 3).values.shape == (9, 2)


def test_simulation_steps_series_together_and_counts_time_from_each_change():
    model = program(
        "sample a <- Normal(centre, 1e-9);"
        "observe y : Step <- Normal(a + Step + 0.5 * prev(z), 1e-9);"
        "observe z : Step <- Normal(a - y, 1e-9)",
        "data centre : Real",
    )
    series = simulate(model, 40, 4, {"centre": 2.0}, seed=1)
    y, z = (series.values[name].numpy() for name in "yz")
    ages = np.concatenate([np.arange(each.stop - each.start) for each in series.segments])
    assert y == pytest.approx(2.0 + ages + 0.5 * np.append(0.0, z[:-1]), abs=1e-7)
    assert z == pytest.approx(2.0 - y, abs=1e-7)
