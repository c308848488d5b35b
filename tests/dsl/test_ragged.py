"""Categories and parameters whose number differs by item, against each item by itself."""

import numpy as np
import pytest
import scipy.stats
import torch

from quivers.errors import DataError

from support.programs import assert_close, assert_density, log_prob, model, normal, predictor, tensor

DATA = {"steps": np.array([1, 3, 2]), "item": np.array([0, 0, 1, 1, 1, 2, 2]), "y": np.array([0, 1, 3, 0, 2, 2, 1])}
TEXT = """
object Obs, Item : FinSet; object Step : FinSet sum(steps); object Cut : FinSet max(steps); data steps : Item
sample d : Step <- Normal(0, 1)
let c : Item * Cut = split(d + Step * 3, steps)
observe y : Obs <- {}, num_categories=steps[item] + 1)
"""


def between(cdf):
    return lambda c: torch.cat([tensor([0]), cdf(c - 4), tensor([1])]).diff()


FAMILIES = {
    "Categorical(logits=concat(0, c[item] / 9)": lambda c: torch.cat([tensor([0]), c / 9]).softmax(0),
    "Categorical(concat(1, c[item] ** 2 + 1)": lambda c: torch.cat([tensor([1]), c**2 + 1]) / (1 + (c**2 + 1).sum()),
    "OrderedLogistic(4, c[item]": between(torch.sigmoid),
    "OrderedProbit(4 / 5, c[item] / 5": between(lambda z: torch.special.ndtr(z / 5)),
}


def chances(family, d):
    return [FAMILIES[family](part) for part in (d + 3 * torch.arange(6)).split([1, 3, 2])]


@pytest.mark.parametrize("family", FAMILIES)
def test_each_row_has_only_its_own_categories(family):
    def truth(v):
        of_item = chances(family, v.d)
        return normal(v.d) + sum(of_item[item][y].log() for item, y in zip(DATA["item"], DATA["y"], strict=True))

    assert_density(TEXT.format(family), DATA, truth)
    drawn = predictor(TEXT.format(family), DATA, d=np.zeros(6))({"item": [0, 1, 2]})["y"][0]
    for column, expected in zip(drawn.T, chances(family, tensor(np.zeros(6))), strict=True):
        assert_close(column.long().bincount(minlength=len(expected)) / len(column), expected, 0.04)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [2, 1, 3, 0, 2, 2, 1]}, "whole number from 0 to its upper bound"),
        ({"steps": [1, 3, 1.5]}, "whole numbers from 0, not 1.5"),
    ],
)
def test_data_that_do_not_fit_the_counts(change, message):
    with pytest.raises(DataError, match=message):
        model(TEXT.format("OrderedLogistic(4, c[item]")).bind(None, DATA | change)


def test_split_needs_as_many_elements_as_the_lengths_add_up_to():
    with pytest.raises(DataError, match="The sum of `n` must be the size of `Step`, 4, but it is 3"):
        model("object Item, Step : FinSet; data n : Item; data x : Step; let v = split(x, n)").bind(
            None, {"n": [1, 2], "x": np.zeros(4)}
        )


@pytest.mark.parametrize(
    ("grades", "y"),
    [('["low", "mid", "high"]', ["high", "low"]), ("3", [3, 1]), ("", [30, 10, 20])],
    ids=["named", "sized", "found"],
)
def test_cutpoints_lie_between_the_elements_of_the_object_that_sizes_them(grades, y):
    text = f"object Obs : FinSet; object Grade : FinSet {grades}; object Cut : FinSet Grade - 1\n"
    text += "let c : Cut = Cut; observe y : Obs <- OrderedLogistic(0, c)"
    expected = np.diff(scipy.stats.logistic.cdf([-np.inf, 0, 1, np.inf]))
    assert_close(model(text).log_joint(None, {"y": y}), log_prob("Categorical", [2, 0, 1][: len(y)], expected))
