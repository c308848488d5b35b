"""Segment programs that are not conjugate, against quadrature and against the exact filter."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp

from quivers.changepoint import OnlineDetector, log_evidence, segment, simulate
from quivers.errors import CheckError, DataError, QuiversError

from support.quadrature import Integrated, cases, normal, student, wide_cases
from support.segments import CASES, COUNTS, GAPS, LEVEL, LINE, T, W, Y, program

# A bound that never binds hides a conjugate form.
HIDDEN = " [low=-1e6]"
LEVELS = np.arange(-25, 25, 0.02)
LOG_PRIOR = stats.laplace.logpdf(LEVELS, 0, 2) + np.log(0.02)
LAPLACE = "sample m <- Laplace(0, 2); "


def never(length):
    return 0.0


@pytest.mark.parametrize("name", cases(8, 0))
def test_evidence_and_changes_agree_with_quadrature(name):
    case = cases(16, 5)[name]()
    evidence, chances = case.posterior(20)
    result = segment(case.data, case.model, 20)
    assert result.log_evidence == pytest.approx(evidence, abs=0.08)
    assert result.probability.tolist() == pytest.approx(chances, abs=0.02)


def test_long_runs_keep_their_accuracy_in_bounded_memory():
    rng = np.random.default_rng(0)
    for case in (normal(rng.normal(3, 2, 3000)), student(rng.standard_t(2, 600))):
        detector = OnlineDetector(case.model, never)
        start = detector.run(case.data[:104]).log_predictive
        size = len(json.dumps(detector.state_dict()))
        found = torch.cat([start, detector.run(case.data[104:]).log_predictive]).cumsum(0)
        assert found.numpy() == pytest.approx(case.marginals(0), abs=0.08)
        assert len(json.dumps(detector.state_dict())) < size + 100


@pytest.mark.parametrize("name", ["autoregression with a gap", "trend", "independent series", "design matrix"])
def test_a_hidden_conjugate_program_gives_the_exact_answers(name):
    case = CASES[name]
    exact, found = (segment(case.data, model, 5) for model in (case.model, program(case.body + HIDDEN)))
    assert found.log_evidence == pytest.approx(exact.log_evidence, abs=0.1)
    assert found.probability.tolist() == pytest.approx(exact.probability.tolist(), abs=0.02)
    assert found.changepoints == exact.changepoints
    for name, mean in exact.segments[-1].parameters.items():
        assert found.segments[-1].parameters[name].numpy() == pytest.approx(mean.numpy(), abs=0.1)


OPTIONS = {
    "observe y : Step <- Normal(m, 1) [weights=w]": (
        {"y": Y, "w": W},
        W[:, None] * stats.norm.logpdf(Y[:, None], LEVELS),
    ),
    "observe y : Step <- Normal(m, 1) [right_censored=c]": (
        {"y": Y, "c": T > 0},
        np.where(T[:, None] > 0, stats.norm.logsf(Y[:, None], LEVELS), stats.norm.logpdf(Y[:, None], LEVELS)),
    ),
    "marginalize z <- Bernoulli(0.1) [over=Step]; \tobserve y : Step <- Normal(m, 1 + 4 * z)": (
        Y,
        np.log(0.9 * stats.norm.pdf(Y[:, None], LEVELS) + 0.1 * stats.norm.pdf(Y[:, None], LEVELS, 5)),
    ),
    "observe y : Step <- Normal(m, 1); score extra = -w * abs(y - m)": (
        {"y": Y, "w": W},
        stats.norm.logpdf(Y[:, None], LEVELS) - W[:, None] * abs(Y[:, None] - LEVELS),
    ),
    "observe y : Step <- Uniform(0, exp(m))": (W, np.where(W[:, None] < np.exp(LEVELS), -LEVELS, -np.inf)),
}


@pytest.mark.parametrize("statement", OPTIONS)
def test_options_mixtures_scores_and_bounds(statement):
    data, log_likelihood = OPTIONS[statement]
    case = Integrated(LAPLACE + statement, data, LOG_PRIOR, log_likelihood)
    assert OnlineDetector(case.model, 5).run(data).log_evidence == pytest.approx(case.posterior(5)[0], abs=0.1)


def test_forecasts_simulation_and_parameters_of_a_mixture():
    statement = next(each for each in OPTIONS if each.startswith("marginalize"))
    model, log_posterior = program(LAPLACE + statement), LOG_PRIOR + OPTIONS[statement][1].sum(0)
    posterior = np.exp(log_posterior - logsumexp(log_posterior))
    detector = OnlineDetector(model, never)
    assert detector.forecast().mean.item() == pytest.approx(0.0, abs=0.05)
    detector.run(Y)
    forecast, [only] = detector.forecast(), segment(Y, model, never).segments
    assert forecast.mean.item() == pytest.approx(posterior @ LEVELS, abs=0.01) == only.parameters["m"].item()
    top = forecast.quantile(0.95).item()
    below = 0.9 * stats.norm.cdf(top, LEVELS) + 0.1 * stats.norm.cdf(top, LEVELS, 5)
    assert posterior @ below == pytest.approx(0.95, abs=0.002)
    series = simulate(model, 2000, never)
    errors = series.values.numpy() - series.segments[0].parameters["m"].item()
    assert stats.kstest(errors, lambda x: 0.9 * stats.norm.cdf(x) + 0.1 * stats.norm.cdf(x, 0, 5)).pvalue > 1e-6


def test_a_restart_changes_nothing_beside_a_conjugate_series():
    body = "sample r <- Gamma(2, 1); observe n : Step <- Poisson(r); " + LINE + "StudentT(4, a + b * prev(y), sd)"
    model, rng = program(body), np.random.default_rng(1)
    data = {"y": np.where(rng.random(90) < 0.1, np.nan, rng.normal(size=90)), "n": rng.poisson(3, 90)}
    detector, restored = OnlineDetector(model, 50), OnlineDetector(model, 50)
    detector.run({name: x[:80] for name, x in data.items()})
    restored.load_state_dict(json.loads(json.dumps(detector.state_dict())))
    copied, steps = (
        pickle.loads(pickle.dumps(detector)),
        [{"y": y, "n": n} for y, n in zip(*data.values(), strict=True)],
    )
    expected = detector.forecast().log_prob(steps[80])
    found = detector.run({name: x[80:] for name, x in data.items()}).log_predictive.tolist()
    assert found[0] == pytest.approx(expected)
    for other in (restored, copied):
        assert [other.update(step).log_predictive for step in steps[80:]] == found
        assert other.state_dict() == detector.state_dict()
    with pytest.raises(QuiversError, match="another model"):
        OnlineDetector(program(body.replace("StudentT(4", "StudentT(5")), 50).load_state_dict(detector.state_dict())


def test_the_gradient_of_the_evidence_is_the_exact_one():
    def gradient(body):
        model = program("param c = 0.5; param k = 1.2; " + body)
        log_evidence(GAPS, model, 5).backward()
        return [x.grad.item() for x in model.parameters()]

    body = LEVEL.replace("0.5", "c").replace("(m, sd)", "(m, k * sd)")
    assert gradient(body + HIDDEN) == pytest.approx(gradient(body), abs=0.05)


def test_many_coefficients_under_a_vague_prior():
    rng = np.random.default_rng(2)
    design = rng.normal(size=(30, 15))
    data = {"X": design, "y": design @ rng.normal(size=15) + rng.normal(size=30)}
    body = CASES["design matrix"].body.replace("2 * sd", "100 * sd")
    exact, found = (OnlineDetector(program(each), never).run(data).log_predictive for each in (body, body + HIDDEN))
    assert found.cumsum(0).tolist() == pytest.approx(exact.cumsum(0).tolist(), abs=0.3)


@pytest.mark.parametrize("name", wide_cases(8, 0, 2))
def test_many_latents_agree_with_quadrature(name):
    case = wide_cases(150, 7, 20, change=0.0)[name]()
    found = OnlineDetector(case.model, never).run(case.data).log_predictive.cumsum(0)
    assert found.numpy() == pytest.approx(case.marginals(0), abs=2.0)


def test_many_latents_give_means_forecasts_and_gradients():
    rng = np.random.default_rng(4)
    design, next_row = rng.normal(size=(40, 64)), rng.normal(size=64)
    data = {"X": design, "y": design @ rng.normal(size=64) + rng.normal(size=40)}

    def summary(bound):
        body = f"param c = 1.5; sample b : Free <- Normal(0, c); observe y : Step <- Normal(X @ b, 1){bound}"
        model = program(body, "data X : Step * Free")
        detector, evidence = OnlineDetector(model, never), log_evidence(data, model, never)
        detector.run(data)
        evidence.backward()
        forecast, [only] = detector.forecast({"X": next_row}), segment(data, model, never).segments
        numbers = [evidence.item(), next(model.parameters()).grad.item(), forecast.mean.item(), forecast.log_prob(1.0)]
        return [*numbers, *only.parameters["b"].tolist()], forecast.quantile(0.9).item()

    (exact, exact_top), (found, top) = summary(""), summary(HIDDEN)
    assert found == pytest.approx(exact, abs=0.02)
    assert top == pytest.approx(exact_top, abs=1.0)  # The forecast's standard deviation is about 7.


@pytest.mark.parametrize("family", ["Normal(", "StudentT(4, "])
def test_a_huge_change_among_many_latents_raises_one_alarm_across_a_restart(family):
    body = "sample s <- HalfNormal(2); sample b : Free <- Normal(0, 100); observe y : Step <- "
    model, rng = program(f"{body}{family}X @ b, s)", "data X : Step * Free"), np.random.default_rng(5)
    design = rng.normal(size=(110, 20))
    y = design @ rng.normal(0, 3, 20) * np.where(np.arange(110) < 70, 1, -30) + rng.normal(size=110)
    detector, restored = OnlineDetector(model), OnlineDetector(model)
    assert not detector.run({"X": design[:60], "y": y[:60]}).alarms
    restored.load_state_dict(json.loads(json.dumps(detector.state_dict())))
    first, second = (each.run({"X": design[60:], "y": y[60:]}) for each in (detector, restored))
    assert first.changepoints == [70]
    assert first.log_predictive.tolist() == second.log_predictive.tolist()


def test_too_many_latents_are_refused_by_name():
    for size, mean, message in ((129, "X @ b", "`b`, 129 latent numbers"), (20, "X @ exp(b)", "reads 20 latent")):
        model = program(
            f"sample b : Free <- Normal(0, 1); observe y : Step <- Laplace({mean}, 1)", "data X : Step * Free"
        )
        with pytest.raises(CheckError, match=message):
            segment({"X": np.ones((3, size)), "y": np.arange(3.0)}, model)


SAVED = {
    "approximated": "sample r <- Gamma(2, 1); observe n : Step <- Poisson(r); "
    + LAPLACE
    + "observe y : Step <- StudentT(4, m + t, 1)",
    "scale": "sample m <- Normal(0, 10); sample s <- HalfNormal(5); observe y : Step <- Normal(m + t, s)",
}


@pytest.mark.parametrize("name", SAVED)
def test_a_version_2_state_goes_on(name):
    def hazard(length):
        return 0.1 * (length % 20 == 0)

    rng = np.random.RandomState(0)  # Its stream is frozen. The file holds the first 90 rows.
    t = rng.normal(size=120)
    data = {"t": t, "y": 3 * (np.arange(120) >= 100) + t + rng.normal(size=120), "n": rng.poisson(3, 120)}
    model, path = program(SAVED[name]), Path(__file__).parents[1] / "fixtures" / f"{name}_detector_v2.json"
    whole = OnlineDetector(model, hazard).run(data)
    rest = OnlineDetector.load(path, model, hazard).run({key: x[90:] for key, x in data.items()})
    assert rest.changepoints == [100] == whole.changepoints[-1:]
    assert rest.log_predictive.tolist() == pytest.approx(whole.log_predictive[90:].tolist(), abs=0.05)


SCALE = "sample m <- Normal(0, 10); sample s <- HalfNormal(5); observe "


@pytest.mark.parametrize(
    "statement", ["y : Step <- Normal(m, s)", "y : Step <- StudentT(4, m, s)", "y : Step <- LogNormal(m, s)"]
)
def test_equal_values_make_a_segment_only_if_rounding_cannot_explain_them(statement):
    model, noise = program(SCALE + statement), np.random.default_rng(0).normal(size=200)
    for step, sd in ((1.0, 2.0), (0.1, 0.05), (5 / 9, 0.5)):
        rounded = step * np.round((12 + sd * noise + 6 * sd * (np.arange(200) >= 140)) / step)
        assert segment(rounded, model).changepoints == [140]
    stuck = np.concatenate([12 + noise[:60], np.full(30, 12 + noise[60]), 12 + noise[61:100]])
    assert segment(stuck, model).changepoints == [60, 90]
    levels = np.repeat([3.0, 9.0], 60)
    result = segment(levels, model)
    assert result.changepoints == [60]
    assert result.log_evidence < 120 * np.log(3)  # No value is sharper than a third of a unit.


def test_equal_values_are_taken_alike_by_steps_and_across_a_restart():
    model, values = program(SCALE + "y : Step <- Normal(m + 0.1 * prev(y), s)"), [2, 2, 2, 4, np.nan, 4, 4, 3, 3, 3.0]
    detector, found = OnlineDetector(model), []
    for value in values:
        saved, detector = json.loads(json.dumps(detector.state_dict())), OnlineDetector(model)
        detector.load_state_dict(saved)
        expected = detector.forecast().log_prob(value)
        found.append(detector.update(value).log_predictive)
        assert found[-1] == pytest.approx(expected)
    assert found == OnlineDetector(model).run(values).log_predictive.tolist()


def test_bad_data_are_refused_by_row_and_change_nothing():
    detector = OnlineDetector(program(LAPLACE + "observe y : Step <- Poisson(exp(m))"))
    detector.run(COUNTS)
    before = detector.state_dict()
    with pytest.raises(DataError, match=r"whole number.*1\.5 in row 1"):
        detector.run([1, 1.5])
    assert detector.state_dict() == before
    with pytest.raises(DataError, match="no probability"):
        segment([0.5, 7.0], program("sample top <- Uniform(0, 2); observe y : Step <- Uniform(0, top)"))
