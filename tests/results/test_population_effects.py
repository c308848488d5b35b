"""Effects are of the population of groups unless a group is named. Against closed forms and quadrature."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import quivers
from quivers.errors import InferenceError

from support.results import invented

ROWS = np.arange(144)
TABLE = pd.DataFrame(
    {
        "y": ROWS % 5 // 3,
        "x": np.cos(ROWS * 0.9),
        "g": ROWS // 12,
        "arm": np.array(["a", "b"])[ROWS // 72],
        "kind": np.array(["p", "q", "r"])[ROWS % 3],
        "top": ROWS // 36,
        "year": 1990 + ROWS % 8,
    }
)
RANDOM = np.random.default_rng(0)


def from_prior(formula, family="gaussian", **latents):
    return invented(quivers.draft(formula, TABLE, family), TABLE, 40, **latents)


def flat(values):
    return values.flatten(0, 1).numpy()


def only(table):
    [draws] = table.draws.values()
    return flat(draws)


def test_slopes_by_arm_are_as_uncertain_as_a_mean_of_the_subjects_own():
    """In a balanced design, lme4's standard error is that of the subjects' least-squares slopes."""
    random, time, subject = np.random.default_rng(1), np.tile(np.arange(6.0), 60), np.arange(360) // 6
    y = random.normal(size=60)[subject] + random.normal(size=60)[subject] * time + random.normal(0, 0.3, 360)
    data = {"y": y, "time": time, "subject": subject, "arm": np.array(["a", "b"])[subject // 30]}
    slopes = np.polyfit(np.arange(6.0), y.reshape(60, 6).T, 1)[0].reshape(2, 30)
    error = np.sqrt(slopes.var(1, ddof=1).mean() / 30)
    result = quivers.fit("y ~ time * arm + (time | subject)", data, seed=0)
    table = result.marginal_effects("time", by="arm")
    assert table.to_pandas()["sd"].to_numpy() == pytest.approx(error, rel=0.15)
    assert table.to_pandas()["mean"].to_numpy() == pytest.approx(slopes.mean(1), abs=0.25 * error)
    assert "over the population of subject" in table.notes[0]
    fitted = result.marginal_effects("time", by="arm", groups="fitted")
    assert fitted["time, arm = a"]["sd"] < error / 5 and "with the fitted effects of subject" in fitted.notes[0]
    [axes] = result.plot_effect("time", by="arm", num_samples=100).axes
    assert axes.get_title("right") == "Averaged over the population of subject"


def narrow(mean, *shape):
    return RANDOM.normal(mean, 0.1, (40, *shape))


@pytest.mark.parametrize(("family", "inverse"), [("poisson", np.exp), ("bernoulli", expit)])
def test_a_link_is_averaged_over_correlated_and_crossed_effects(family, inverse):
    latents = {"center": narrow(0), "b": narrow(0.5, 1), "by_g.central_sd": narrow(0.6, 2), "by_year.sd": narrow(0.5)}
    result = from_prior("y ~ x + (x | g) + (1 | year)", family, **latents)
    sd, rho, x = flat(result["by_g.sd"]), flat(result["by_g.correlation"])[:, 0, 1], 0.8
    variance = sd[:, 0] ** 2 + 2 * x * rho * sd.prod(1) + (x * sd[:, 1]) ** 2 + flat(result["by_year.sd"]) ** 2
    z, weights = np.polynomial.hermite_e.hermegauss(40)
    centre = flat(result["Intercept"]) + x * flat(result["b"])[:, 0]
    exact = inverse(centre[:, None] + np.sqrt(variance)[:, None] * z) @ weights / weights.sum()
    assert abs(only(result.marginal_means("x", [x])) - exact).mean() < 0.08 * exact.std()
    assert abs(inverse(centre) - exact).mean() > 0.3 * exact.std()


def program(statements):
    head = "object Row, G : FinSet\nprogram p\n    sample m <- Normal(0, 1)\n    sample tau <- Uniform(0.5, 1)\n    "
    return invented(head + statements.replace("; ", "\n    "), TABLE, 40)


@pytest.mark.parametrize(
    ("statements", "tolerance"),
    [
        ("sample a : G <- Normal(m, tau); let mu : Row = a[g] + x", 1e-9),
        ("sample z : G <- StudentT(3, 0, 1); let mu : Row = m + tau * z[g] + x", 1e-9),
        ("sample s : G <- HalfCauchy(1); sample z : G <- Laplace(0, tau); let mu : Row = m + (s * z)[g] + x", 1e-7),
        ("sample a : G <- Gamma(2 / tau, 2 / tau); let mu : Row = m * a[g] + x", 0.08),
    ],
)
def test_any_spelling_and_family_of_effects(statements, tolerance):
    result = program(f"{statements}; observe y : Row <- Normal(mu, 1)")
    assert abs(only(result.marginal_means("x", [0])) - flat(result["m"])).mean() < tolerance


@pytest.mark.parametrize(
    "effects",
    [
        "sample z : G <- Normal(0, 1); let a = tau * cumsum(z)",
        "sample z : G <- Normal(0, 1); let a = tau * cholesky(exp(-abs(G - G'))) @ z",
        "sample a : G <- Normal(0, tau) [sum_to_zero]",
    ],
)
def test_effects_that_depend_on_each_other_stay_as_fitted(effects):
    result = program(f"{effects}; observe y : Row <- Poisson(exp(a[g] + m * x))")
    table = result.marginal_means("x", [0])
    assert only(table) == pytest.approx(np.exp(flat(result["a"])).mean(1))
    assert "with the fitted effects of g" in table.notes[0]


@pytest.mark.parametrize("groups", ["population", "fitted"])
def test_a_trend_beside_the_effects_of_its_years(groups):
    result = from_prior("y ~ year + (1 | year)")
    b = flat(result["b"])[:, 0]
    assert only(result.contrasts("year", [1991, 2001], groups=groups)) == pytest.approx(10 * b)
    assert only(result.marginal_effects(groups=groups)) == pytest.approx(b, rel=1e-5)
    own = flat(result.marginal_means("year", [1992], by="year", groups=groups).draws["1992, year = 1992"])
    assert own == pytest.approx(flat(result["mu"])[:, 2])


@pytest.mark.parametrize("terms", ["kind + x + (1 | g/kind)", "x + (1 | g/kind)"])
def test_a_fully_named_row_is_that_of_a_prediction(terms):
    result, row = from_prior(f"y ~ {terms}"), {"g": 3, "kind": "q", "x": 0.5}
    predicted = flat(result.predict(row | {"x": [0.5]}, expected=True)["y"])[:, 0]
    for name, value in row.items():
        at = {other: row[other] for other in row if other != name}
        assert only(result.marginal_means(name, [value], at=at)) == pytest.approx(predicted)
    assert flat(result.marginal_means("x", [0.5], by="kind", at={"g": 3}).draws["0.5, kind = q"]) == pytest.approx(
        predicted
    )


def test_an_outer_group_is_averaged_over_its_population_of_inner_ones():
    result = from_prior("y ~ (1 | top/g)")
    assert only(result.marginal_means("top", [2])) == pytest.approx(
        flat(result["Intercept"] + result["by_top.effect"][..., 2])
    )


@pytest.mark.parametrize("terms", ["(1 | top/g)", "(1 | top) + (1 | g)"])
def test_an_inner_group_brings_its_outer_one(terms):
    result = from_prior(f"y ~ {terms}")
    assert only(result.marginal_means("g", [7])) == pytest.approx(flat(result["mu"])[:, 7 * 12])


def test_a_check_by_the_inner_factor():
    result = invented(quivers.draft("y ~ (1 | g/kind)", TABLE), TABLE, 100)
    check = quivers.predictive_check(result, "mean", by="kind").to_pandas()
    assert check["observed"].to_numpy() == pytest.approx(TABLE.groupby("kind").y.mean().to_numpy())


def test_tails_too_heavy_for_a_mean_leave_the_median():
    result = invented(
        quivers.draft("y ~ x + (1 | top)", TABLE, "poisson"),
        TABLE,
        400,
        center=np.zeros(400),
        **{"by_top.sd": np.r_[np.ones(399), 8.0]},
    )
    table = result.marginal_means("x", [TABLE.x.mean()])
    [row] = table.values()
    assert np.isnan(row["mean"]) and row["50%"] == pytest.approx(np.exp(0.5), rel=0.02) and "median" in table.notes[1]


def test_a_figure_shows_only_the_rows_that_are_as_held():
    [axes] = from_prior("y ~ x + kind").plot_effect("x", at={"kind": "q"}).axes
    assert np.asarray(axes.collections[1].get_offsets())[:, 0] == pytest.approx(TABLE.x[TABLE.kind == "q"].to_numpy())


def test_an_unknown_kind_of_groups():
    with pytest.raises(InferenceError, match='"population" or "fitted"'):
        from_prior("y ~ x").marginal_effects(groups="new")
