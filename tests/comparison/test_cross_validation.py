"""Cross-validation and the evidence against closed forms. The data are fixed, and the fits take the tests' seed."""

import math

import numpy as np
import pytest
from click.testing import CliRunner
from scipy import stats
from scipy.special import betaln, gammaln, logsumexp

import quivers
from quivers.cli import main
from quivers.errors import DataError, InferenceError, QuiversError

RANDOM = np.random.default_rng(3)
X = np.append(RANDOM.normal(size=15), 7.0)
Y = 1 + 0.5 * X + np.append(RANDOM.normal(size=15), 9.0)
DATA = {"x": X, "y": Y}


def fit(body, data, objects="Row", **options):
    lines = "".join(f"    {line.strip()}\n" for line in body.split(";"))
    return quivers.fit(quivers.loads(f"object {objects} : FinSet\nprogram model\n{lines}"), data, **options)


LINE = "sample a <- Normal(0, 2); sample b <- Normal(0, 2); observe y : Row <- Normal(a + b * (x - mean(x)), 1)"
COVARIANCE = 4 + 4 * np.outer(X - X.mean(), X - X.mean()) + np.eye(len(X))


def log_marginal(kept, y=Y, covariance=COVARIANCE):
    return stats.multivariate_normal(cov=covariance[np.ix_(kept, kept)]).logpdf(y[kept])


def agree(estimate, exact, most):
    """Within five Monte Carlo errors, which are themselves bounded."""
    elpd, mcse = estimate.by_unit["elpd"], estimate.by_unit["mcse"]
    assert mcse.max() < most
    np.testing.assert_array_less(np.abs(elpd - exact), 5 * mcse + 0.01)


@pytest.fixture(scope="module")
def line():
    return fit(LINE, DATA, seed=1)


@pytest.fixture(scope="module")
def level():
    return fit("sample a <- Normal(0, 2); observe y : Row <- Normal(a + 0 * x, 1)", DATA, seed=1)


def test_refitted_loo_and_n_folds_match_exact_leave_one_out(line):
    rows = np.arange(len(Y))
    exact = [log_marginal(rows >= 0) - log_marginal(rows != row) for row in rows]
    found = quivers.loo(line)
    assert found.pointwise["y[15]"]["refitted"] and found.converged
    agree(found, exact, 0.3)
    assert found.se == pytest.approx(4 * np.std(exact, ddof=1), rel=0.05)
    agree(quivers.kfold(line, len(Y)), exact, 0.3)
    unrefitted = quivers.loo(line, refit=False)
    assert not unrefitted.converged and "Pareto k" in unrefitted.warnings[0]


def test_a_rows_own_latent_is_integrated_out_without_a_refit():
    y, rows = Y[:-1], np.arange(len(Y) - 1)
    result = fit(
        "sample m <- Normal(0, 1); sample u : Row <- Normal(m, 1); observe y : Row <- Normal(u, 0.3)", {"y": y}
    )
    found, covariance = quivers.loo(result), 1 + 1.09 * np.eye(len(y))
    whole = log_marginal(rows >= 0, y, covariance)
    agree(found, [whole - log_marginal(rows != row, y, covariance) for row in rows], 0.05)
    assert found.num_refits < 3


def test_folds_are_predicted_from_the_other_folds(level):
    found, covariance = quivers.kfold(level, 3, seed=5), 4 + np.eye(len(Y))
    folds, rows = found.by_unit["fold"], np.arange(len(Y))
    others = [folds != fold for fold in folds]
    exact = [
        log_marginal(kept | (rows == row), Y, covariance) - log_marginal(kept, Y, covariance)
        for row, kept in enumerate(others)
    ]
    agree(found, exact, 0.5)


def test_large_groups_are_integrated_out_and_the_evidence_is_exact():
    random, g = np.random.default_rng(0), np.repeat(np.arange(6), 20)
    x = random.normal(size=len(g))
    y = random.normal(size=6)[g] + random.normal(size=6)[g] * x + 0.05 * random.normal(size=len(g))
    body = """sample tau <- LogNormal(0, 0.3); sample u : G <- Normal(0, tau); sample v : G <- Normal(0, 1);
        observe y : Row <- Normal(u[g] + v[g] * x, 0.05)"""
    result = fit(body, {"g": [f"g{each}" for each in g], "x": x, "y": y}, "Row, G")
    logs = np.linspace(-1.8, 1.8, 61)
    covariances = [np.exp(2 * log) + np.outer(x, x) + 0.05**2 * np.eye(len(g)) for log in logs]
    by_group = np.array([[log_marginal(g == each, y, covariance) for each in range(6)] for covariance in covariances])
    prior = stats.norm(0, 0.3).logpdf(logs) + math.log(logs[1] - logs[0])
    found = quivers.kfold(result, 2, by="g")
    rest = [prior + by_group[:, found.by_unit["fold"] != fold].sum(1) for fold in found.by_unit["fold"]]
    agree(found, [logsumexp(kept + own) - logsumexp(kept) for kept, own in zip(rest, by_group.T, strict=True)], 0.03)
    assert list(found.pointwise) == [f"g{each}" for each in range(6)]
    evidence = quivers.evidence(result)
    assert evidence.error < 0.03
    assert evidence.log_evidence == pytest.approx(logsumexp(prior + by_group.sum(1)), abs=5 * evidence.error + 0.005)


def test_forecasts_of_an_autoregression_see_only_the_past():
    y = np.random.default_rng(1).normal(size=20).cumsum()
    result = fit("sample r <- Normal(0, 1); observe y : Row <- Normal(r * prev(y), 1)", {"y": y})
    covariance = np.outer(y[:-1], y[:-1]) + np.eye(19)
    so_far = [log_marginal(np.arange(19) < count, y[1:], covariance) for count in range(3, 20, 2)]
    found = quivers.rolling_forecast(result, 3, horizon=2)
    agree(found, np.diff(so_far), 0.1)
    assert found.num_refits < 8
    states = fit("sample z : Row <- Normal(0, 1); observe y : Row <- Normal(cumsum(z), 1)", {"y": y})
    assert "elpd_forecast" in quivers.compare({"lagged": result, "states": states}).columns


def test_the_evidence_matches_its_closed_form(line, level):
    table = quivers.compare({"level": level, "line": line}, "evidence")
    rows = np.ones(len(Y), bool)
    assert list(table) == ["line", "level"]
    assert table["line"]["log_evidence"] == pytest.approx(log_marginal(rows), abs=0.03)
    factor = log_marginal(rows, Y, 4 + np.eye(len(Y))) - log_marginal(rows)
    assert table["level"]["log_bayes_factor"] == pytest.approx(factor, abs=0.04)


def test_the_evidence_counts_every_copy_of_a_mixture():
    y = np.array([0, 1, 0, 2, 19, 22, 25, 18])
    source = """object Row : FinSet
object K : FinSet 2
program model
    sample rate : K <- Gamma(1, 0.1)
    sample w : K <- Dirichlet(1)
    marginalize z : K <- Categorical(w) [over=Row]
        observe y : Row <- Poisson(rate[z])
"""
    found = quivers.evidence(quivers.fit(quivers.loads(source), {"y": y}))
    z = (np.arange(256)[:, None] >> np.arange(8)) % 2
    parts = [math.log(0.1) + gammaln(1 + own @ y) - (1 + own @ y) * np.log(0.1 + own.sum(1)) for own in (z, 1 - z)]
    exact = logsumexp(sum(parts) + betaln(1 + z.sum(1), 9 - z.sum(1))) - gammaln(y + 1).sum()
    assert found.error < 0.05 and found.log_evidence == pytest.approx(exact, abs=5 * found.error + 0.005)


def test_a_prior_that_the_program_cuts_is_rescaled():
    result = fit("sample rate <- Normal(0, 1); observe y : Row <- Exponential(rate)", {"y": [0.5]})
    grid = np.linspace(0, 8, 8001)
    exact = math.log((stats.halfnorm.pdf(grid) * grid * np.exp(-0.5 * grid)).sum() * grid[1])
    assert quivers.evidence(result).log_evidence == pytest.approx(exact, abs=0.06)


def test_an_improper_prior_has_no_evidence():
    with pytest.raises(InferenceError, match="`a` has a flat prior"):
        quivers.evidence(fit("sample a <- Flat(); observe y : Row <- Normal(a, 1)", {"y": Y}))


def test_a_handful_of_draws_is_refused(line):
    with pytest.raises(InferenceError, match="at least 100 draws"):
        quivers.evidence(type(line)(line.take(np.arange(4)), line.run))


def test_shuffled_rows_are_matched_and_other_rows_are_refused(line, level):
    order = np.random.default_rng(0).permutation(len(Y))
    shuffled = quivers.fit(line.model, {"x": X[order], "y": Y[order]})
    table = quivers.compare({"level": level, "line": line, "shuffled": shuffled}, refit=False)
    ours, theirs = (table.estimates[name].by_unit["elpd"] for name in ("line", "shuffled"))
    np.testing.assert_allclose(ours[:-1], theirs[:-1], atol=0.3)
    assert list(table.estimates["shuffled"].pointwise) == [f"y[{each}]" for each in order.argsort()]
    for data, cause in ({"x": X, "y": Y + 1}, "different outcomes"), ({"x": X, "y": Y[order]}, "other predictors"):
        with pytest.raises(DataError, match=cause):
            quivers.compare({"line": line, "other": quivers.fit(line.model, data)})
    with pytest.raises(DataError, match="16 values of `y` against 15"):
        quivers.compare({"line": line, "fewer": quivers.fit(line.model, {"x": X, "y": np.append(Y[1:], np.nan)})})


def test_a_transformed_outcome_compares_but_a_mass_does_not():
    data, prior = {"y": [1, 3, 2, 5, 4, 2, 7, 3]}, "sample a <- Normal(0, 1); observe "
    logged, lognormal, counts = (
        fit(prior + line, data)
        for line in ("log(y) : Row <- Normal(a, 1)", "y : Row <- LogNormal(a, 1)", "y : Row <- Poisson(exp(a))")
    )
    table = quivers.compare({"logged": logged, "lognormal": lognormal})
    assert np.abs(table.columns["elpd_diff"]).max() < 0.15
    with pytest.raises(DataError, match="probability where the other gives it a density"):
        quivers.compare({"logged": logged, "counts": counts})


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"method": "waic"}, "must be one of"),
        ({"method": "loo", "folds": 3}, "does not go with"),
        ({"folds": 17}, "from 2 to 16"),
        ({"by": "site"}, "reads no `site`"),
        ({"by": [1, 2]}, "one group for each"),
        ({"method": "forecast"}, "which is its time"),
        ({"outcome": "z"}, "does not observe"),
    ],
)
def test_bad_options_are_named(line, level, options, cause):
    with pytest.raises(QuiversError, match=cause):
        quivers.compare({"line": line, "level": level}, **options)


def test_the_commands_work_on_saved_results(line, level, tmp_path):
    paths = [str(tmp_path / name) for name in ("level.nc", "line.nc")]
    level.save(paths[0], log_likelihood=False), line.save(paths[1], log_likelihood=False)
    run = CliRunner().invoke(main, ["compare", *paths, "--format", "markdown"])
    assert run.exit_code == 0 and quivers.compare({"level": level, "line": line}).to_markdown() in run.stdout
    run = CliRunner().invoke(main, ["criticise", paths[1], "--statistic", "max"])
    assert run.exit_code == 0 and f"{Y.max():.1f}" in run.stdout
