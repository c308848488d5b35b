"""What a formula's fit says of levels, cells and groups that have no data, and of tables with incomplete rows."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit

import quivers
from quivers.data.design import check_contrasts
from quivers.errors import CheckError, DataError

from support.results import invented
from support.truth import assert_mean

ROWS = np.arange(72)
TABLE = pd.DataFrame(
    {
        "y": np.sin(ROWS * 1.7),
        "x": np.cos(ROWS * 0.9),
        "a": np.array(["p", "q", "r"])[ROWS % 3],
        "c": np.array(["u", "v"])[ROWS // 3 % 2],
        "g": ROWS // 12,
        "n": 1 + ROWS**2 % 23,
    }
)


def from_prior(formula, data=TABLE, family="gaussian", draws=20):
    return invented(quivers.draft(formula, data, family), data, draws)


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize("terms", ["a", "0 + a", "a:c", "s(x, by = a, k = 4)", "a + (1 | g/a)"])
def test_a_category_that_never_occurs_is_refused(terms):
    result = from_prior(f"y ~ {terms}", TABLE.astype({"a": pd.CategoricalDtype(["o", "p", "q", "r", "s"])}))
    assert result.coordinates == from_prior(f"y ~ {terms}").coordinates
    with pytest.raises(DataError, match="had no 's'"):
        result.predict(TABLE[:1].assign(a="s"))


def test_droplevels_takes_its_own_column():
    with pytest.raises(CheckError, match="the one column"):
        quivers.loads("object Obs : FinSet\ndata a : Obs = droplevels(c)")


@pytest.mark.parametrize("order", ["pqr", "qpr"])
def test_an_empty_cell_is_unknown_and_the_others_are_their_means(order):
    table = TABLE.query("a != 'q' or c != 'v'").astype({"a": pd.CategoricalDtype([*order])})
    with pytest.warns(UserWarning, match="cannot estimate 1 of the coefficients of `a:c`"):
        found = quivers.fit("y ~ a * c; sigma = 0.1", table).contrasts("c", by="a")
    assert found["v - u, a = q"]["sd"] > 2 * table.y.std()
    assert_mean(found.draws["v - u, a = r"], table.query("a == 'r'").groupby("c").y.mean().diff()["v"])


@pytest.mark.parametrize(
    ("terms", "table", "count"),
    [
        ("a", TABLE.assign(y=TABLE.y.where(TABLE.a != "p")), 2),
        ("a * x", TABLE.assign(x=TABLE.x.where(TABLE.a != "q", 0.5) + 2000), 5),
        ("a * poly(x, 2)", TABLE.assign(x=TABLE.x.where(TABLE.a != "q", 0.5)), 8),
        ("0 + a:c", TABLE.query("a != 'q' or c != 'v'"), 6),
        ("I(g > 2) + factor(g)", TABLE, 6),
    ],
)
def test_what_lacks_only_data_stays_in_the_model(terms, table, count):
    with pytest.warns(UserWarning, match="cannot estimate"):
        assert from_prior(f"y ~ {terms}", table)["b"].shape[-1] == count


def test_every_trial_counts_in_an_average():
    result = from_prior("y | trials(2 * n) ~ c + x", TABLE.assign(y=ROWS % 2), "binomial")
    b, intercept = result["b"].numpy(), result["Intercept"].numpy()[..., None]
    chances = expit(intercept + b[..., :1] + b[..., 1:] * TABLE.x.to_numpy())
    assert result.marginal_means("c").draws["v"].numpy() == pytest.approx(np.average(chances, -1, TABLE.n))
    assert list(result.marginal_effects()) == ["c: v - u", "x"]


def test_a_contrast_takes_no_effects_of_the_plots():
    result = from_prior("y ~ a + (1 | g/a)")
    for groups in "population", "fitted":
        found = result.contrasts("a", groups=groups).draws["q - p"]
        assert found.numpy() == pytest.approx(result["b"][..., 0].numpy())


def test_the_slopes_of_random_curves_are_pooled():
    table = TABLE.assign(y=TABLE.x + 0.1 * TABLE.y)
    result = quivers.fit("y ~ x + s(x, g, bs = 'fs', k = 4)", table, seed=0)
    low, high = result.predict({"x": [1.0], "g": [99]}, expected=True)["y"].quantile(result["b"].new([0.02, 0.98]))
    assert 0.5 < low < 1 < high < 1.5


@pytest.mark.filterwarnings("error")
def test_a_sum_is_the_margin_of_its_interaction():
    binding = from_prior("y ~ I(x - 11) * c").binding
    check_contrasts(binding.morphism.survey.objects.values(), binding.dataset)
    assert binding.dataset.coordinates["Coef"] == ("x - 11", "c=v", "(x - 11) * c=v")


def test_known_errors_and_scales_are_no_predictors_of_the_mean():
    result = from_prior("y | se(sqrt(n)) ~ x")
    assert list(result.marginal_effects()) == list(from_prior("y ~ x; sigma ~ x + c").marginal_effects()) == ["x"]
    assert result.predict({"x": [0.0]}, expected=True)["y"][..., 0] == pytest.approx(result["Intercept"].numpy())
    with pytest.raises(DataError, match="no `n`"):
        result.predict({"x": [0.0]})


def test_two_categories_have_one_row():
    result = from_prior("c ~ x", family="bernoulli")
    [(key, draws)] = result.marginal_means("x", [0]).draws.items()
    assert key == "0, c = v" and draws.numpy() == pytest.approx(expit(result["Intercept"].numpy()))


def test_a_named_correlation_matrix_shows_each_pair_once():
    summary = from_prior("y ~ (x | g)").summary("by_g.correlation")
    assert list(summary) == ["by_g.correlation[Intercept, x]"]
    assert summary["by_g.correlation[x, x]"]["mean"] == pytest.approx(1)


GAPS = TABLE.assign(x=TABLE.x.where(~TABLE.index.isin([4, 30, 71])))


@pytest.mark.parametrize(
    "table", [GAPS, GAPS[::-1], pl.DataFrame(GAPS.to_dict("list"))], ids=["plain", "reversed", "polars"]
)
def test_the_table_of_a_fit_serves_although_rows_were_left_out(table):
    with pytest.warns(UserWarning, match="Left out 3"):
        result = quivers.fit("y ~ x", table, seed=0)
    check = quivers.predictive_check(result, "mean", by=table["g"]).to_pandas()
    assert check["observed"].to_numpy() == pytest.approx(GAPS.dropna().groupby("g").y.mean().to_numpy())
    with pytest.warns(UserWarning, match="left out 3 of the 72 rows, where `x`"):
        assert result.predict(table, expected=True)["y"].allclose(result["mu"])
    with pytest.raises(DataError, match="missing"):
        result.predict(table[:40])


@pytest.mark.parametrize(("column", "order"), [("a", ("r", "p", "q")), ("k", (2, 0, 1))])
def test_an_outcome_in_a_stated_order_keeps_its_labels(column, order):
    table = TABLE.assign(k=ROWS % 3)
    ordinal = quivers.fit(f"factor({column}, levels = c{order}) ~ x", table, family="cumulative", seed=0)
    assert list(ordinal.marginal_effects()) == [f"x, {column} = {label}" for label in order]
    nominal = quivers.fit(f"{column} ~ x", table, family="categorical", seed=0)
    found = quivers.compare({"ordinal": ordinal, "nominal": nominal}, refit=False)
    assert found["ordinal"]["elpd_loo"] == pytest.approx(-72 * np.log(3) - 3, abs=1)


def test_levels_list_each_value_of_their_own_column():
    text = (
        "object Obs, Cut : FinSet\ndata a : Obs = levels({})\nprogram p\n    sample c : Cut <- Normal(0, 1) [ordered]\n"
    )
    text += "    observe a : Obs <- OrderedLogistic(0, c)"
    for arguments in 'c, "p"', "a", 'a, "p", "p"', "a, 1":
        with pytest.raises(CheckError, match="each level once"):
            quivers.loads(text.format(arguments))
    with pytest.raises(DataError, match="its `levels` are"):
        quivers.loads(text.format('a, "q", "p"')).morphism.bind(None, TABLE)


def test_a_censored_logarithm_is_scored_as_a_lognormal_is():
    table = TABLE.assign(t=np.exp(TABLE.y))
    logged, plain = (
        invented(
            quivers.draft(f"{y} | cens(g > 3) ~ 1", table, family), table, Intercept=ROWS[:20] / 20, sigma=np.ones(20)
        )
        for y, family in (("log(t)", "gaussian"), ("t", "lognormal"))
    )
    assert logged.log_likelihood()["t"].numpy() == pytest.approx(plain.log_likelihood()["t"].numpy())
    assert "observe `-log(t)`" in quivers.draft("I(-log(t)) | cens(g > 3) ~ 1", table)


def test_trials_that_are_given_in_vain_are_pointed_out():
    result = from_prior("cbind(g, n) ~ x", family="binomial")
    with pytest.warns(UserWarning, match="`trials` is computed from `g` and `n`"):
        result.predict(TABLE[:2].assign(trials=100))


@pytest.mark.parametrize("terms", ["mo(g) * c + mo(g):x", "c * mo(g) + x:mo(g)", "c + mo(g):c + mo(g):x"])
def test_monotonic_effects_in_interactions(terms):
    result = from_prior(f"y ~ {terms}")
    of_u, of_v, of_x = (result[f"mo_g{end}.effect"].numpy()[..., TABLE.g] for end in ("_u", "_v", "_x"))
    by_hand = result["Intercept"].numpy()[..., None] + np.where(TABLE.c == "v", result["b"].numpy() + of_v, of_u)
    assert result["mu"].numpy() == pytest.approx(by_hand + TABLE.x.to_numpy() * of_x)
    assert result.marginal_effects("x").draws["x"].numpy() == pytest.approx(of_x.mean(-1), rel=1e-4)
    with pytest.raises(CheckError, match="only one plain predictor"):
        quivers.draft("y ~ mo(g):x:c", TABLE)


def test_a_monotonic_effect_stays_beside_its_product_with_a_number():
    result = from_prior("y ~ mo(g) * x")
    main, of_x = (result[f"mo_g{end}.effect"].numpy()[..., TABLE.g] for end in ("", "_x"))
    by_hand = result["Intercept"].numpy()[..., None] + main + TABLE.x.to_numpy() * (result["b"].numpy() + of_x)
    assert result["mu"].numpy() == pytest.approx(by_hand)


def test_imputed_values_go_by_their_rows():
    text = "object Obs : FinSet\nprogram p\n    observe x : Obs <- Normal(0, 1)\n    observe y : Obs <- Normal(x, 1)"
    result = quivers.fit(quivers.loads(text), GAPS.set_index(pd.Index([f"{row}th" for row in ROWS])), seed=0)
    assert list(result.summary("x.missing")) == [f"x.missing[{row}th]" for row in (4, 30, 71)]
    assert_mean(result["x.missing"][..., 1], TABLE.y[30] / 2)
