"""The online detector against a textbook recursion, its hazards, and its saved state."""

import copy
import json
import math
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp

from quivers.changepoint import ConstantHazard, FunctionHazard, LengthHazard, OnlineDetector, segment, state
from quivers.dsl import load
from quivers.errors import DataError, QuiversError

from support.segments import CASES, LEVEL, WIDE, program
from support.series import noise
from support.truth import ROOT

MODEL = CASES["mean and precision"].model
SERIES = noise(0, 300) * np.repeat([1, 1, 4, 0.5, 1], 60) + np.repeat([0, 4, 4, -2, 2], 60)
FIXTURES = ROOT / "tests" / "fixtures"


def textbook(values, hazard):
    """Adams and MacKay's algorithm 1 for MODEL: the log predictives, likeliest run lengths and last posterior."""
    prior = np.array([[0.5], [0.25], [2.0], [1.5]])
    (mean, kappa, alpha, beta), posterior, scores, likeliest = prior, np.zeros(1), [], []
    for x in values:
        joint = posterior + stats.t.logpdf(x, 2 * alpha, mean, np.sqrt(beta * (kappa + 1) / (alpha * kappa)))
        chance = hazard(np.arange(1.0, len(joint) + 1)) * np.ones(len(joint))
        scores.append(logsumexp(joint))
        with np.errstate(divide="ignore"):
            posterior = np.append(logsumexp(joint + np.log(chance)), joint + np.log1p(-chance)) - scores[-1]
        likeliest.append(posterior.argmax())
        gain = kappa * (x - mean) ** 2 / (2 * (kappa + 1))
        after = [(kappa * mean + x) / (kappa + 1), kappa + 1, alpha + 0.5, beta + gain]
        mean, kappa, alpha, beta = np.column_stack([prior, after])
    return scores, likeliest, np.exp(posterior)


def from_lengths(lengths):
    return lambda r: lengths.pmf(r) / lengths.sf(r - 1)


@pytest.mark.parametrize(
    ("hazard", "truth"),
    [
        (ConstantHazard(80), lambda r: 1 / 80),
        (LengthHazard(stats.nbinom(3, 0.05)), from_lengths(stats.nbinom(3, 0.05))),
        (lambda r: 0.0 if r < 10 else 1.0 if r >= 70 else 0.02, lambda r: np.where(r >= 70, 1, 0.02 * (r >= 10))),
    ],
)
def test_matches_the_textbook(hazard, truth):
    scores, likeliest, posterior = textbook(SERIES, truth)
    for exact, tolerance in ((True, 1e-10), (False, 1e-6)):
        detector = OnlineDetector(MODEL, hazard, exact=exact)
        run = detector.run(SERIES)
        assert run.log_predictive.numpy() == pytest.approx(scores, abs=tolerance, rel=0)
        assert run.map_run_length.tolist() == likeliest
        assert detector.run_length_posterior().numpy() == pytest.approx(posterior, abs=tolerance, rel=0)


def test_hazards_from_distributions():
    r, double = np.arange(1.0, 120), lambda x: torch.tensor(x, dtype=torch.float64)
    poisson = LengthHazard(torch.distributions.Poisson(double(20.0)))
    assert poisson(r).numpy() == pytest.approx(from_lengths(stats.poisson(20))(r), rel=1e-9)
    for lengths in (stats.expon(scale=30), torch.distributions.Exponential(double(1 / 30))):
        assert LengthHazard(lengths)(r).numpy() == pytest.approx(-math.expm1(-1 / 30))
    heavy = LengthHazard(torch.distributions.Geometric(double(1e-5)))
    assert heavy(r).numpy() == pytest.approx(1e-5)
    assert LengthHazard([0, 1, 1, 2])([1, 2, 3, 4, 5]).tolist() == pytest.approx([0, 1 / 4, 1 / 3, 1, 1])


@pytest.mark.parametrize(
    "make", [lambda: ConstantHazard(0.01), lambda: FunctionHazard(lambda r: r / 10), lambda: [-1, 2], lambda: "often"]
)
def test_bad_hazards_are_refused(make):
    with pytest.raises(QuiversError):
        OnlineDetector(MODEL, make())


@pytest.mark.parametrize(("model", "hazard"), [(None, None), (MODEL, 80), (MODEL, lambda r: 1 / (50 + r))])
def test_update_and_run_agree_exactly(model, hazard):
    values = np.concatenate([SERIES, [np.nan], noise(1, 1200), SERIES])
    whole, detector = OnlineDetector(model, hazard).run(values), OnlineDetector(model, hazard)
    steps = [detector.update(value) for value in values]
    assert [step.log_predictive for step in steps] == whole.log_predictive.tolist()
    assert [step.map_run_length for step in steps] == whole.map_run_length.tolist()
    assert [step.alarm for step in steps if step.alarm] == whole.alarms != []
    assert [bool(step.alarm) for step in steps] == whole.alarm.tolist()


def test_containers_give_the_same_result():
    values = SERIES.round()
    forms = [values.tolist(), torch.tensor(values).float(), values.astype(int), pd.Series(values), pl.Series(values)]
    for model in (None, MODEL):
        found = {OnlineDetector(model).run(form).log_evidence for form in [*forms, values[:, None], {"y": values}]}
        assert len(found) == 1
        assert OnlineDetector(model).run([]).changepoints == []


def test_named_series_may_come_in_any_order():
    frame = pd.DataFrame(WIDE, columns=["a", "b"])
    for model in (None, CASES["independent series"].model):
        detector = OnlineDetector(model)
        detector.run(frame[:3])
        detector.run(frame[3:5][["b", "a"]])
        for a, b in WIDE[5:]:
            detector.update({"b": b, "a": a})
        assert detector.log_evidence == pytest.approx(OnlineDetector(model).run(WIDE).log_evidence)


def test_alarms_do_not_come_from_run_length_zero():
    detector, alarms = OnlineDetector(MODEL, 80), []
    for value in SERIES:
        alarms += filter(None, [detector.update(value).alarm])
        assert detector.run_length_posterior()[0].item() == pytest.approx(1 / 80)
    assert [alarm.changepoint for alarm in alarms] == pytest.approx([60, 120, 180, 240], abs=3)
    assert all(0.95 <= alarm.probability <= 1 and alarm.detected_at >= alarm.changepoint for alarm in alarms)


def test_a_missing_value_only_advances_time():
    detector = OnlineDetector(MODEL, 80)
    detector.run(SERIES[:50])
    before = detector.run_length_posterior()
    assert detector.update(math.nan) == (0.0, before.argmax() + 1, None)
    assert detector.run_length_posterior()[1:].numpy() == pytest.approx(before * 79 / 80)


def test_skipping_is_a_missing_value_even_at_the_start():
    detector = OnlineDetector(MODEL, 80)
    for value in SERIES[:5]:
        detector.skip()
        detector = copy.deepcopy(detector)
        detector.update(value)
    gaps = np.column_stack([np.full(5, np.nan), SERIES[:5]]).ravel()
    assert detector.log_evidence == OnlineDetector(MODEL, 80).run(gaps).log_evidence


@pytest.mark.parametrize("model", [None, CASES["poisson"].model])
def test_bad_values_leave_the_state_intact(model):
    detector = OnlineDetector(model)
    detector.run([1, 2, 0, 3, 1, 1, 2, 4])
    before = detector.state_dict()
    for value in [math.inf, -math.inf, "three", [1, 2], *([] if model is None else [-1, 0.5])]:
        with pytest.raises(DataError):
            detector.update(value)
        with pytest.raises(DataError):
            detector.run([*[1.0] * 1500, value])
        assert detector.state_dict() == before


def test_a_large_offset_loses_no_digits():
    values = (SERIES + 1e9) - 1e9
    shifted = OnlineDetector(program(LEVEL.replace("0.5", "1000000000.5")), 80).run(values + 1e9)
    assert shifted.log_predictive.numpy() == pytest.approx(textbook(values, lambda r: 1 / 80)[0], abs=1e-9)


def test_a_wild_value_stays_on_the_log_scale():
    detector = OnlineDetector(CASES["hierarchy"].model, 80)
    run = detector.run([0.0, 1.0, 1e6, 0.5, 0.0])
    assert run.log_predictive[2].item() == pytest.approx(stats.norm(1, 26**0.5).logpdf(1e6))
    assert detector.run_length_posterior().sum().item() == pytest.approx(1)


@pytest.mark.parametrize("hazard", [1e4, lambda r: 1 / (1e4 + r)])
def test_a_long_run_is_neither_capped_nor_kept_whole(hazard):
    values, detector = noise(2, 100_000), OnlineDetector(MODEL, hazard)
    run = detector.run(values)
    assert run.map_run_length[-1] == len(values)
    assert len(detector.run_lengths()[0]) < 200
    exact = OnlineDetector(MODEL, hazard, exact=True).run(values[:3000])
    assert run.log_predictive[:3000].numpy() == pytest.approx(exact.log_predictive.numpy(), abs=0.01)


def test_runs_whose_weights_vanish_are_still_ranked():
    # So far from the prior, a new run's weight is below the least double, and the shift takes long to repay it.
    model, values = CASES["hierarchy"].model, 300 + noise(3, 600) + np.repeat([0, 6], 300)
    pruned, exact = (OnlineDetector(model, 80, exact=exact) for exact in (False, True))
    run, truth = pruned.run(values), exact.run(values)
    assert run.alarms and [x.detected_at for x in run.alarms] == [x.detected_at for x in truth.alarms]
    assert run.log_evidence == pytest.approx(truth.log_evidence, abs=0.01)
    assert len(pruned.run_lengths()[0]) < 200


def test_a_plain_array_is_read_as_a_list_is():
    model, values, states = program(LEVEL), np.append(SERIES, np.nan), []
    for form in (values, values, values.tolist()):
        detector = OnlineDetector(model, 80)
        detector.run(form)
        states.append(copy.deepcopy(saved := detector.state_dict()))
        saved["stream"]["shapes"]["sizes"]["Other"] = 3
    assert states[0] == states[1] == states[2]
    with pytest.raises(DataError, match="row 2"):
        OnlineDetector(model).run(np.array([0.0, 1.0, math.inf]))


@pytest.mark.parametrize(
    ("visits", "sales"),
    [
        ([9.0, 8, 7], [1.0, np.nan, 2]),
        ([9.0, np.nan, 7], [1.0, 1, 2]),
        ([9.0, 8, 7], [1.0, np.inf, 2]),
        ([9.0, 8, 7], [1.0, 9, 2]),
        ([9.0, 8.5, 7], [1.0, 1, 2]),
        ([9.0, 8], [1.0, 1, 2]),
        ([], []),
    ],
)
def test_arrays_that_skip_alignment_are_read_as_lists_are(visits, sales):
    def outcome(model, convert):
        try:
            return OnlineDetector(model).run({"sales": convert(sales), "visits": convert(visits)}).log_evidence
        except QuiversError as error:
            return str(error)

    model = load(ROOT / "examples" / "source" / "segments" / "conversions.qvr").morphism
    # The first detector settles the model, and later ones take it without a look at their data.
    expected = outcome(model, list)
    OnlineDetector(model).update({"visits": 5, "sales": 1})
    assert outcome(model, np.array) == outcome(model, list) == expected


def test_a_second_detector_compiles_nothing(monkeypatch):
    segment(SERIES, MODEL)
    monkeypatch.setattr("quivers.backends.native.llvm.Code", None)
    OnlineDetector(MODEL).run(SERIES[:17])


@pytest.mark.parametrize(("model", "exact"), [(None, False), (MODEL, True), (CASES["autoregression"].model, False)])
def test_a_restored_state_continues_identically(tmp_path, model, exact):
    detector = OnlineDetector(model, 80, exact=exact, threshold=0.9)
    detector.run(SERIES[:181])
    detector.save(tmp_path / "state")
    copies = [OnlineDetector.load(tmp_path / "state", model, 80), pickle.loads(pickle.dumps(detector))]
    expected = detector.run(SERIES[181:])
    for other in copies:
        assert other.run(SERIES[181:]).alarms == expected.alarms
        assert other.state_dict() == detector.state_dict()
    assert [path.name for path in tmp_path.iterdir()] == ["state"]


@pytest.mark.parametrize(("name", "model"), [("default", None), ("autoregression", CASES["autoregression"].model)])
def test_version_1_states_still_open(name, model):
    values = np.sin(np.arange(60.0) ** 2) + 5 * (np.arange(60) >= 30)
    restored = OnlineDetector.load(FIXTURES / f"{name}_detector_v1.json", model, 80).run(values[20:])
    whole = OnlineDetector(model, 80).run(values)
    # The default model has changed since, and goes on from a summary of its segment.
    tolerance = {"abs": 1e-9} if model else {"abs": 0.5, "rel": 0.25}
    assert restored.log_predictive.numpy() == pytest.approx(whole.log_predictive[20:].numpy(), **tolerance)
    assert restored.changepoints == whole.changepoints == [30]


def test_unusable_states_are_explained(tmp_path):
    detector, path = OnlineDetector(MODEL, 80), tmp_path / "state"
    detector.run(SERIES[:30])
    saved = detector.state_dict()
    text = json.dumps(saved)
    unordered = {key: each for key, each in copy.deepcopy(saved).items() if key != "checksum"}
    unordered["stream"]["starts"][0] = -5
    for content, model, hazard, message in [
        (text[:200], MODEL, 80, "damaged"),
        (text.replace('"threshold": 0.95', '"threshold": 0.5'), MODEL, 80, "damaged: its checksum"),
        (json.dumps(unordered | {"checksum": state._checksum(unordered)}), MODEL, 80, "damaged"),
        ("[1]", MODEL, 80, "not the state"),
        (json.dumps(saved | {"version": state.VERSION + 1}), MODEL, 80, f"version {state.VERSION + 1}"),
        (text, MODEL, 81, "another hazard"),
        (text, None, 80, "another model"),
        (text, CASES["chi-squared"].model, 80, "another model"),
    ]:
        path.write_text(content)
        with pytest.raises(QuiversError, match=message):
            OnlineDetector.load(path, model, hazard)
    assert OnlineDetector.load(path, CASES["variance"].model, 80).position == 30


@pytest.mark.parametrize("mean", ["a", "a + t"])
def test_a_programs_changes_have_effects_online_and_offline(mean):
    model, rng = program(f"sample a <- Normal(0, 10); observe y : Step <- Normal({mean}, 1)"), np.random.default_rng(0)
    levels, t = np.repeat([1.0, 7.0, -2.0], [700, 60, 40]), rng.normal(size=800)
    data = {"y": levels + rng.normal(size=800) + t * ("t" in mean), "t": t}
    changes, detector, stepwise = OnlineDetector(model).run(data).changes, OnlineDetector(model), []
    for found in (changes, segment(data, model).changes):
        assert [each.index for each in found] == [700, 760]
        for change, before, size in zip(found, (1, 7), (6, -9), strict=True):
            effect = change.effects[0]
            assert (effect.name, effect.before.mean) == ("a" if "t" in mean else "y", pytest.approx(before, abs=0.6))
            low, high = effect.interval(0.9999)
            assert low < size < high
    low, high = found[0].effects[0].interval()
    assert 0.25 < high - low < 1.0  # It is 0.53 if the noise is known.
    detector.run({name: x[:690] for name, x in data.items()})
    for at in range(690, 800):
        if at % 50 == 0:
            saved, detector = detector.state_dict(), OnlineDetector(model)
            detector.load_state_dict(saved)
        if detector.update({name: x[at] for name, x in data.items()}).alarm:
            stepwise.append(detector.last_change)
    assert stepwise == changes
