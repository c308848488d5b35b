"""Columns that could be read in two ways: as numbers or factors, as old labels or new, and from 0 or from 1."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import quivers
from quivers.errors import DataError

X, DOSE = np.linspace(1, 2, 12), np.array([4, 6, 8] * 4)
SITE, TREATED = np.array(list("abc") * 4), np.array(["no", "yes"] * 6)
TABLE = pd.DataFrame({"x": X, "dose": DOSE, "kind": pd.Categorical(DOSE), "site": SITE, "treated": TREATED, "y": X})


def program(head, *lines):
    body = "".join(f"    {line}\n" for line in lines)
    return quivers.loads(f"object Row, Coef, G : FinSet\n{head}\nprogram p : Unit -> Unit\n{body}").morphism


def regression(entries, more="0.5"):
    lines = "let M = X", "sample b : Coef <- Normal(0, 1)", "sample u : G <- Normal(0, 1)"
    lines = lines if "u[" in more else lines[:2]
    return program(f"data X : Row * Coef = [{entries}]", *lines, f"observe y : Row <- Normal(X @ b + {more}, 1)")


@pytest.mark.parametrize(
    ("entries", "more", "expected"),
    [
        ("factor(dose), x * dose", "0.5", [DOSE == 6, DOSE == 8, X * DOSE]),
        ("dose, factor(dose)", "u[dose]", [DOSE, DOSE == 6, DOSE == 8]),
        ("dose, dose * factor(dose)", "0.5", [DOSE, DOSE * (DOSE == 6), DOSE * (DOSE == 8)]),
        ('x, x * site, factor(site, reference="c")', "0.5", [X, *(w * np.isin(SITE, k) for w in (X, 1) for k in "ab")]),
        ("factor(kind, reference=8), x, x * kind", "0.5", [DOSE == 4, DOSE == 6, X, X * (DOSE == 4), X * (DOSE == 6)]),
        ("kind == 6, log(kind)", "0.5", [DOSE == 6, np.log(DOSE)]),
        ("treated", "u[treated]", [TREATED == "yes"]),
        ('factor(treated, reference="yes"), x * treated', "0.5", [TREATED == "no", X * (TREATED == "yes")]),
    ],
)
def test_each_entry_reads_its_column_in_its_own_way(entries, more, expected):
    morphism = regression(entries, more)
    morphism.bind(None, TABLE)
    np.testing.assert_allclose(morphism.simulate(None, (), TABLE)["M"].T, np.array(expected, float))


def test_a_factor_in_one_matrix_is_a_number_in_another_after_saving(tmp_path):
    head = "data X : Row * Coef = [1, dose, treated]\ndata Z : Row * G = [1, factor(dose), factor(treated)]"
    lines = "let M = X", "sample b : Coef <- Normal(0, 1)", "sample c : G <- Normal(0, 1)"
    morphism = program(head, *lines, "observe y : Row <- Normal(X @ b + Z @ c, 1)")
    quivers.fit(morphism, TABLE, seed=0).save(tmp_path / "fit.nc")
    prediction = quivers.load_result(tmp_path / "fit.nc").predict({"dose": [8], "treated": ["yes"]})
    assert prediction["M"][0, 0].tolist() == [[1, 8, 1]]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ("1, x * kind / 10", "computes with it"),
        ("1, -kind * x", "computes with it"),
        ("1, (x + kind) * x", "computes with it"),
        ('factor(site, reference="b"), x * factor(site, reference="c")', "two reference levels"),
        ("1, site, factor(site)", "`site=b` twice"),
    ],
)
def test_unclear_entries_are_refused(entries, message):
    with pytest.raises(DataError, match=message):
        regression(entries).bind(None, TABLE)


def fitted(labels):
    lines = "sample u : G <- Normal(0, 1)", "let mu : Row = u[g]", "observe y : Row <- Normal(mu, 1)"
    return quivers.fit(program("", *lines), {"g": labels, "y": [0.0, 1.0, 2.0]}, seed=0)


BINS = pd.cut([5, 15, 25], [0, 10, 20, 30])


@pytest.mark.parametrize(
    ("labels", "second", "other"),
    [
        (BINS, pd.cut([15], np.linspace(0, 30, 4)), [pd.Interval(30, 40)]),
        (BINS, pd.Interval(10, 20), ["unknown"]),
        (["0.5", "1.0", "2.0"], [1.0], [3.0]),
        ([0.5, 1.0, 2.0], ["1.0"], ["3.0"]),
        (pd.Categorical([1 / 3, 2 / 3, 1]), np.float32([2 / 3]), [2 / 3 + 1e-9]),
        (pd.Categorical(np.float32([1 / 3, 2 / 3, 1])), [2 / 3], [0.667]),
    ],
    ids=["bins", "one bin", "text", "numbers", "double", "single"],
)
def test_equal_labels_are_one_group(labels, second, other):
    result = fitted(labels)
    torch.testing.assert_close(result.predict({"g": second})["mu"][..., 0], result["u"][..., 1])
    assert result.predict({"g": other}).new_groups


def test_values_that_were_cut_in_another_way_are_refused():
    result = fitted(BINS)
    for labels in ([5], pd.cut([5], [0, 15])):
        with pytest.raises(DataError, match="where the training data have"):
            result.predict({"g": labels})


def test_a_factor_of_bins_matches_equal_bins():
    result = quivers.fit(regression("1, g"), {"g": BINS, "y": [0.0, 1.0, 2.0]}, seed=0)
    assert result.predict({"g": pd.cut([15], np.linspace(0, 30, 4))})["M"][0, 0].tolist() == [[1, 1, 0]]


ORDINAL = "object K : FinSet 4", "sample c : K <- Normal(0, 1) [ordered]", "observe y : Row <- OrderedProbit(0, c)"
NOMINAL = "object K : FinSet 5", "sample c : K <- Normal(0, 1)", "observe y : Row <- Categorical(logits=c)"


@pytest.mark.parametrize("lines", [ORDINAL, NOMINAL], ids=["ordinal", "nominal"])
@pytest.mark.parametrize("y", [[1, 2, 3, 3], [2, 3, 4, 4], [1, 3, 4, 4]], ids=str)
def test_ratings_without_either_end_must_say_where_they_start(lines, y):
    with pytest.raises(DataError, match="could start at 0 or at 1"):
        program(*lines).bind(None, {"y": y})
    assert program(*lines[:2], f"{lines[2]} [low=0]").bind(None, {"y": y}).dataset.values["y"].tolist() == y
    from_one = program(*lines).bind(None, {"y": pd.Categorical(y, range(1, 6))})
    assert (from_one.dataset.values["y"] + 1).tolist() == y


def test_a_few_picks_among_many_categories_are_positions():
    assert program(*NOMINAL).bind(None, {"y": [3, 1]}).dataset.values["y"].tolist() == [3, 1]


def test_a_weight_may_be_missing_only_with_its_outcome(tmp_path):
    morphism = program("", "sample m <- Normal(0, 1)", "observe y : Row <- Normal(m, 1) [weights=w]")
    data = {"y": [1.0, np.nan, 2.0], "w": [2.0, np.nan, 0.5]}
    expected = stats.norm.logpdf([0, 1, 2]) @ [1, 2, 0.5]
    assert morphism.log_joint(None, data | {"m": 0.0}).item() == pytest.approx(expected)
    quivers.fit(morphism, data, seed=0).save(tmp_path / "fit.nc")
    result = quivers.load_result(tmp_path / "fit.nc")
    assert result.predict()["y"].isfinite().all()
    assert result.predict(data)["y"].isfinite().all()
    data = {"y": [1.5, 3.0], "w": [1.0, np.nan]}
    with pytest.raises(DataError, match="`weights` must be finite"):
        morphism.bind(None, data)
    with pytest.raises(DataError, match="needs `w`"):
        result.predict(data).log_likelihood()


def test_a_weight_that_is_also_a_predictor_may_not_be_missing():
    morphism = program("", "sample m <- Normal(0, 1)", "observe y : Row <- Normal(m * w, 1) [weights=w]")
    with pytest.raises(DataError, match="`w` holds a missing value"):
        morphism.bind(None, {"y": [1.0, np.nan], "w": [2.0, np.nan]})
