"""A drafted program has the likelihood that brms gives it, and its fit means what lme4's does."""

import json
import math
import re

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import special, stats

import quivers
from quivers.cli import main
from quivers.errors import CheckError

from support.truth import assert_mean

X = np.linspace(-1, 1, 6)
SIZES, COUNTS = np.array([0.4, 2.5, 1.1, 0.7, 3.0, 1.6]), np.array([0, 2, 1, 0, 4, 3])
KINDS = np.array(["none", "left", "right", "interval", "none", "right"])
ETA = 0.3 + 0.5 * X
MEAN, SHARE = np.exp(ETA), special.expit(ETA)
COLUMNS = {"x": X, "w": SIZES[::-1], "n": COUNTS + 2, "two": np.full(6, 2), "kind": KINDS}
COLUMNS["top"] = np.where(KINDS == "interval", 9.0, np.nan)
LATENTS = {"center": 0.3, "b": [0.5], "sigma": 0.8, "shape": 1.7, "phi": 4.0, "nu": 5.0, "alpha": 2.0, "beta": 0.6}
LATENTS |= {"zi": 0.2, "hu": 0.3, "sigma_center": -0.2, "sigma_b": [0.4]}
NORMAL, WEIBULL = stats.norm(ETA, 0.8), stats.weibull_min(1.7, scale=MEAN / math.gamma(1 + 1 / 1.7))
NEGATIVE_BINOMIAL, GAMMA = stats.nbinom(1.7, 1.7 / (1.7 + MEAN)), stats.gamma(1.7, scale=MEAN / 1.7)


def skew_normal(y):
    mean, variance = stats.skewnorm.stats(2)
    return stats.skewnorm.logpdf(y, 2, ETA - mean * 0.8 / variance**0.5, 0.8 / variance**0.5)


def censored(y):
    each = [WEIBULL.pdf(y), WEIBULL.cdf(y), WEIBULL.sf(y), WEIBULL.cdf(9) - WEIBULL.cdf(y)]
    return np.log(np.select([kind == KINDS for kind in ("none", "left", "right", "interval")], each))


LIKELIHOODS = [
    ("log(y) ~ x", "gaussian", SIZES, lambda y: NORMAL.logpdf(np.log(y)) - np.log(y)),
    ("sqrt(y) ~ x", "gaussian", COUNTS, lambda y: NORMAL.logpdf(np.sqrt(y))),
    ("bf(y ~ x, sigma ~ x)", "gaussian", SIZES, stats.norm(ETA, np.exp(-0.2 + 0.4 * X)).logpdf),
    ("y | se(w) ~ x", "gaussian", SIZES, stats.norm(ETA, COLUMNS["w"]).logpdf),
    ("y | se(w, sigma = TRUE) ~ x", "student", SIZES, stats.t(5, ETA, np.hypot(COLUMNS["w"], 0.8)).logpdf),
    ("y | weights(w) + trunc(lb = 0) ~ x", "gaussian", SIZES, lambda y: COLUMNS["w"] * NORMAL.logpdf(y)),
    ("y ~ x", "skew_normal", SIZES, skew_normal),
    ("y ~ x", "exgaussian", SIZES, stats.exponnorm(0.6 / 0.8, ETA - 0.6, 0.8).logpdf),
    ("y | cens(kind, top) ~ x", "weibull", SIZES, censored),
    ("Surv(y, x > 0) ~ x", "Gamma", SIZES, lambda y: np.where(X > 0, GAMMA.logpdf(y), GAMMA.logsf(y))),
    ("y ~ x", "inverse.gaussian", SIZES, stats.invgauss(MEAN / 1.7, scale=1.7).logpdf),
    ("y ~ x", "Beta", SIZES / 4, stats.beta(4 * SHARE, 4 - 4 * SHARE).logpdf),
    ("y ~ x + offset(log(w))", "poisson", COUNTS, stats.poisson(MEAN * COLUMNS["w"]).logpmf),
    ("y | rate(w) ~ x", "poisson", COUNTS, stats.poisson(MEAN * COLUMNS["w"]).logpmf),
    ("y | rate(w) ~ x", "negbinomial", COUNTS, stats.nbinom(1.7 * COLUMNS["w"], 1.7 / (1.7 + MEAN)).logpmf),
    ("y ~ x", "geometric", COUNTS, stats.nbinom(1, 1 / (1 + MEAN)).logpmf),
    ("cbind(y, two) ~ x", "binomial(cloglog)", COUNTS, lambda y: stats.binom.logpmf(y, y + 2, -np.expm1(-MEAN))),
    ("y | trials(9) ~ x", "beta_binomial", COUNTS, stats.betabinom(9, 4 * SHARE, 4 - 4 * SHARE).logpmf),
    ("y ~ x", "binomial(link = 'probit')", X > 0, stats.bernoulli(stats.norm.cdf(ETA)).logpmf),
    ("y ~ x", "bernoulli", np.where(X > 0, "sick", "fit"), lambda y: stats.bernoulli.logpmf(y == "sick", SHARE)),
    ("y ~ x", "zero_inflated_negbinomial", COUNTS, lambda y: np.log(0.2 * (y == 0) + 0.8 * NEGATIVE_BINOMIAL.pmf(y))),
    ("y ~ x", "hurdle_gamma", COUNTS, lambda y: np.log(np.where(y == 0, 0.3, 0.7 * GAMMA.pdf(y)))),
]


@pytest.mark.parametrize(("formula", "family", "y", "truth"), LIKELIHOODS, ids=[each[1] for each in LIKELIHOODS])
def test_the_likelihood(formula, family, y, truth):
    """The priors cancel between two outcomes."""
    model = quivers.loads(quivers.draft(formula, COLUMNS | {"y": y}, family)).morphism
    first, second = (model.log_joint(None, COLUMNS | LATENTS | {"y": each}).item() for each in (y, y[::-1].copy()))
    assert first - second == pytest.approx(truth(y).sum() - truth(y[::-1]).sum())


def test_categories_have_the_meanings_of_brms():
    y = np.array([1, 3, 2, 2, 3, 1])
    cumulative = special.expit(np.array([[-np.inf], [-1], [1], [np.inf]]) - 0.5 * X)
    logits = np.stack([0 * X, ETA, 1 - X])
    for family, latents, probabilities in (
        ("cumulative", {"center": [-1, 1], "b": [0.5]}, np.diff(cumulative, axis=0)),
        (
            "categorical",
            {"mu_2_center": 0.3, "mu_2_b": [0.5], "mu_3_center": 1, "mu_3_b": [-1]},
            special.softmax(logits, 0),
        ),
    ):
        model = quivers.loads(quivers.draft("y ~ x", {"x": X, "y": y}, family)).morphism
        found = [model.log_joint(None, latents | {"x": X, "y": each}).item() for each in (y, 4 - y)]
        wanted = [np.log(probabilities[each - 1, range(6)]).sum() for each in (y, 4 - y)]
        assert np.diff(found) == pytest.approx(np.diff(wanted))


@pytest.mark.parametrize(
    ("formula", "family"),
    [("{} ~ x", "cumulative"), ("{} ~ x", "categorical"), ("x ~ mo({})", "gaussian"), ("x ~ {}", "gaussian")],
)
def test_stated_levels_mean_what_a_categorical_does(formula, family):
    order = ["low", "high", "mid"] if formula == "x ~ {}" else ["mid", "low", "high"]
    table = pd.DataFrame({"x": X, "y": ["low", "high", "mid", "mid", "high", "high"]})
    latents = {"center": [-1, 1] if family == "cumulative" else 0.3, "b": [0.5] if "~ x" in formula else [0.5, 2]}
    if family == "categorical":
        latents = {"mu_low_center": 0.3, "mu_low_b": [0.5], "mu_high_center": 1, "mu_high_b": [-1]}
    if "mo" in formula:
        latents = {"Intercept": 0.3, "mo_y.total": 2.0, "mo_y.share": [0.2, 0.8]}
    found, ranked = [], table.astype({"y": pd.CategoricalDtype(order, ordered=True)})
    for term, rows in (f"factor(y, levels = c{tuple(order)})", table), ("y", ranked):
        model = quivers.loads(quivers.draft(formula.format(term), rows, family)).morphism
        found.append(model.log_joint(None, {**rows, **latents, "sigma": 0.8}).item())
    assert found[0] == pytest.approx(found[1])


@pytest.mark.parametrize("family", ["Gamma", "weibull", "lognormal"])
def test_an_exposure_changes_no_prior_of_the_noise(family):
    exposure = np.array([1e-3, 1e3, 1, 10, 0.1, 1])
    plain = quivers.draft("y ~ x", {"x": X, "y": SIZES}, family)
    exposed = quivers.draft("y ~ x + offset(log(t))", {"x": X, "y": SIZES * exposure, "t": exposure}, family)
    [first], [second] = (re.findall(r"sample (?:shape|sigma).*", each) for each in (plain, exposed))
    assert first == second


def test_huge_and_rare_counts_give_the_exact_posterior_of_a_rate():
    for counts in np.array([4e8, 9e9, 2e7]), np.array([20.0, 180.0, 0.0]):
        exposure = np.array([4e10, 9e11, 2e9])
        result = quivers.fit("y ~ 1 + offset(log(t))", {"y": counts, "t": exposure}, family="poisson")
        assert_mean(result["Intercept"], special.digamma(counts.sum()) - np.log(exposure.sum()))


def growth():
    random = np.random.default_rng(1)
    subject, time = np.divmod(np.arange(160), 8)
    level, slope = random.normal([[5], [1]], [[2], [0.5]], (2, 20))
    return pd.DataFrame({"id": subject + 7, "t": time, "y": random.normal(level[subject] + slope[subject] * time, 0.5)})


def test_units_and_origins_change_no_conclusion_and_new_groups_are_predicted():
    table = growth()
    plain = quivers.fit("y ~ t + (t | id)", table)
    moved = quivers.fit("y ~ t + (t | id)", table.assign(t=table.t + 2000, y=table.y * 1e6))
    assert plain.converged and moved.converged
    # In a balanced design, the estimates are those of least squares.
    slope, intercept = np.polyfit(table.t, table.y, 1)
    assert_mean(plain["Intercept"], intercept)
    assert_mean(moved["b"][..., 0], slope * 1e6)
    assert_mean(moved["Intercept"], (intercept - 2000 * slope) * 1e6)
    sd, correlation = moved["by_id.sd"] / 1e6, moved["by_id.correlation"][..., 0, 1]
    at_2000 = (sd[..., 0] ** 2 + (2000 * sd[..., 1]) ** 2 + 4000 * correlation * sd[..., 0] * sd[..., 1]).sqrt()
    for ours, theirs in ((at_2000, plain["by_id.sd"][..., 0]), (sd[..., 1], plain["by_id.sd"][..., 1])):
        count = min(ours.shape[1], theirs.shape[1])
        assert_mean(ours[:, :count] - theirs.flip(1)[:, :count], 0)
    assert [name for name in plain.summary() if "effect" not in name] == [
        *("Intercept", "b[t]", "by_id.sd[Intercept]", "by_id.sd[t]", "by_id.correlation[Intercept, t]", "sigma")
    ]
    new = plain.predict({"id": [999], "t": [0]})["y"][..., 0]
    assert_mean((new - plain["Intercept"]) ** 2 - plain["by_id.sd"][..., 0] ** 2 - plain["sigma"] ** 2, 0)


def test_the_command_leaves_out_incomplete_rows(tmp_path):
    table = growth().assign(
        y=lambda rows: (rows.y > 8).where(rows.index != 5), t=lambda rows: rows.t.where(rows.id > 7)
    )
    table.to_csv(path := tmp_path / "growth.csv")
    outcome = CliRunner().invoke(main, ["fit", "y ~ t", str(path), "--family", "bernoulli", "--json"])
    assert "Left out 8 of the 160 rows, where `t` is missing" in outcome.stderr
    found = json.loads(outcome.stdout)
    assert list(found) == ["Intercept", "b[t]"]
    assert found["b[t]"]["5%"] > 0


def test_a_family_needs_a_formula():
    with pytest.raises(CheckError, match="goes with a formula"):
        quivers.fit(quivers.gallery.path("linear"), growth(), family="poisson")
