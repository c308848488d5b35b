"""A censored count may or may not include its limit. The program says which, or is refused where that is in doubt."""

import numpy as np
import pytest
from scipy import stats

from quivers.errors import DataError
from quivers.inference.calibration.replications import Replications

from support.programs import assert_close, model

LAW = stats.poisson(3)
TAILS = {
    "at_least": lambda law, y: law.logsf(y - 1),
    "more_than": lambda law, y: law.logsf(y),
    "at_most": lambda law, y: law.logcdf(y),
    "less_than": lambda law, y: law.logcdf(y - 1),
}


def log_joint(option, family="Poisson(3)", **data):
    return model(f"object N : FinSet; observe y : N <- {family} [{option}]").log_joint(None, data)


@pytest.mark.parametrize("option", TAILS)
@pytest.mark.parametrize(
    ("family", "law"),
    [
        ("Poisson(3)", LAW),
        ("Binomial(4, 0.3)", stats.binom(4, 0.3)),
        ("BetaBinomial(2, 3, 6)", stats.betabinom(6, 2, 3)),
    ],
)
def test_each_option_scores_its_tail(option, family, law):
    for y in (0, 1, 4):
        assert_close(log_joint(f"{option}=c", family, y=[2, y], c=[0, 1]), law.logpmf(2) + TAILS[option](law, y))


def test_a_continuous_limit_is_not_shifted():
    assert_close(log_joint("at_least=y >= 1", "Normal(0, 1)", y=[1]), stats.norm.logsf(1))


def test_what_can_be_recorded_has_probability_one():
    options = "low=1, at_most=y <= 2, at_least=y >= 5"
    assert_close(sum(log_joint(options, y=[y]).exp() for y in (2, 3, 4, 5)), 1)


TOP_CODED = np.array([0, 1, 3, 4, 4, 4, 4, 4])


@pytest.mark.parametrize("flag", ["y >= 4", "y > 3", "y == 4", "y >= cap", "y == max(y)", "c", "1 - exact"])
def test_counts_recorded_as_four_or_more(flag):
    data = {"y": TOP_CODED, "cap": 4, "c": TOP_CODED == 4, "exact": TOP_CODED < 4}
    with pytest.raises(DataError, match=r"`right_censored`.*`at_least`.*`more_than`"):
        log_joint(f"right_censored={flag}", **data)
    assert_close(log_joint(f"at_least={flag}", **data), LAW.logpmf([0, 1, 3]).sum() + 5 * LAW.logsf(3))


def test_a_flag_that_reads_the_count_is_refused_for_one_row():
    with pytest.raises(DataError, match="`at_least`"):
        log_joint("right_censored=y >= 4", y=[1, 4, None])


def test_counts_recorded_as_fewer_than_two():
    y, c = [2, 3, *[2] * 5], [0, 0, *[1] * 5]
    with pytest.raises(DataError, match=r"`left_censored`.*`at_most`.*`less_than`"):
        log_joint("left_censored=c", y=y, c=c)


def test_survival_in_whole_steps_keeps_its_meaning():
    y, c = [1, 4, 2, *[4] * 5, None], [0, 0, 1, *[1] * 5, 0]
    assert_close(log_joint("right_censored=c", y=y, c=c), LAW.logpmf([1, 4]).sum() + LAW.logsf(2) + 5 * LAW.logsf(4))
    assert_close(log_joint("left_censored=y <= 1", y=[2, *[1] * 5]), LAW.logpmf(2) + 5 * LAW.logcdf(1))


@pytest.mark.parametrize(("option", "y"), [("at_least=y >= 4", 7), ("left_censored=y < 3", 0)])
def test_a_flagged_count_must_hold_its_limit(option, y):
    with pytest.raises(DataError, match="the value at which it was censored"):
        log_joint(option, y=[3, y])


@pytest.mark.parametrize("option", TAILS)
def test_calibration_censors_by_the_same_tail(option):
    morphism = model(f"object N : FinSet; sample u <- Normal(0, 1); observe y : N <- Poisson(3) [{option}=c]")
    data = Replications.simulate(morphism, None, {"y": [1, 3], "c": [0, 1]}, 4000, 0).data
    chance = np.exp(TAILS[option](LAW, 3))
    assert abs(data["c"][:, 1].mean() - chance) < 6 * np.sqrt(chance * (1 - chance) / 4000)
