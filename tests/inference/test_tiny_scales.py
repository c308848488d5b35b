"""Posteriors with mass at scales so small that the factor of the Gaussian latents loses its digits."""

import numpy as np
import pytest
from scipy import linalg, special, stats

import quivers
from quivers.errors import ConvergenceWarning
from quivers.inference.automatic import coordinates
from quivers.inference.automatic.rounding import LOST_DIGITS, loses_digits
from quivers.inference.diagnostics import ess_bulk
from quivers.inference.feasibility import explain_zero_density
from quivers.inference.posterior import Posterior
from quivers.inference.variational.initialize import Initializer

Y, SE = np.array([28.0, 8, -3, 7, -1, 1, 18, 12]), np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
DATA = {"y": Y, "se": SE}
LOG_SCALES = np.linspace(-80, 10, 9001)


def schools(prior):
    return quivers.loads(f"""object J : FinSet
program schools
    sample mu <- Flat()
    sample log_tau <- {prior}
    sample theta : J <- Normal(mu, exp(log_tau))
    observe y : J <- Normal(theta, se)
""")


def plain(prior):
    return Posterior.of(schools(prior).morphism.bind(None, DATA), "native")


def schools_likelihood():
    variances = SE**2 + np.exp(2 * LOG_SCALES)[:, None]
    precision = (1 / variances).sum(1)
    residuals = Y - ((Y / variances).sum(1) / precision)[:, None]
    return -0.5 * (np.log(precision) + (np.log(variances) + residuals**2 / variances).sum(1))


def assert_share_below(draws, limit, log_density):
    share, is_below = special.softmax(log_density)[limit > LOG_SCALES].sum(), np.asarray(draws) < limit
    ess = ess_bulk(is_below[..., None].astype(float))[0]
    assert ess > 300
    assert abs(is_below.mean() - share) < 5 * np.sqrt(share * (1 - share) / ess)


def test_group_effects_keep_the_tail_of_a_vague_scale():
    result = quivers.fit(schools("Normal(0, 20)"), DATA, seed=0)
    for limit in (-15, -35):
        assert_share_below(result["log_tau"], limit, schools_likelihood() + stats.norm.logpdf(LOG_SCALES, 0, 20))


def test_a_second_order_walk_keeps_the_tail_of_its_scale():
    times = np.arange(60)
    y = np.random.default_rng(1).normal(size=60) + 0.01 * times
    program = quivers.loads("""object T : FinSet
program smooth
    sample log_tau <- Normal(-14, 3)
    sample f : T <- Flat() then Normal(2 * prev(f) - prev(f, 2), exp(log_tau))
    observe y : T <- Normal(f, 1)
""")
    contrasts = linalg.null_space(np.vstack([np.ones(60), times]))
    basis, sizes, _ = linalg.svd(contrasts.T @ np.maximum(times[:, None] - times[1:-1], 0.0))
    variances = 1 + np.exp(2 * LOG_SCALES)[:, None] * sizes**2
    likelihood = -0.5 * (np.log(variances) + (basis.T @ contrasts.T @ y) ** 2 / variances).sum(1)
    result = quivers.fit(program, {"y": y}, seed=0)
    assert result.converged
    assert_share_below(result["log_tau"], -17, likelihood + stats.norm.logpdf(LOG_SCALES, -14, 3))


def test_a_non_centred_prior_keeps_its_digits():
    noise = np.linspace(-1, 2, 8)
    positions = np.array([[7.0, log_tau, *noise] for log_tau in (-30, -40, -100)])
    expected = stats.norm.logpdf(noise).sum() + stats.norm.logpdf(Y, 7, SE).sum()
    np.testing.assert_allclose(coordinates.non_centred(plain("Flat()")).posterior.evaluate(positions)[0], expected)


@pytest.mark.parametrize(("prior", "is_lost"), [("Normal(0, 2)", False), ("Normal(0, 10)", True), ("Flat()", True)])
def test_lost_digits_count_only_where_there_is_mass(prior, is_lost):
    marginal = coordinates.initial(plain(prior)).posterior
    assert marginal.dimension == 1
    assert loses_digits(marginal, np.linspace(-3, 2, 9)[:, None]) == is_lost


def test_an_improper_scale_does_not_converge():
    with pytest.warns(ConvergenceWarning):
        assert not quivers.fit(schools("Flat()"), DATA, method="pathfinder", seed=0).converged


def test_an_approximation_that_meets_lost_digits_says_so(monkeypatch):
    monkeypatch.setattr(Initializer, "_loses_digits", lambda *_: False)
    with pytest.warns(ConvergenceWarning):
        result = quivers.fit(schools("Normal(0, 7)"), DATA, method="pathfinder", seed=0)
    assert LOST_DIGITS in result.warnings


def test_zero_density_is_explained_where_latents_are_integrated_out():
    marginal = coordinates.initial(plain("Flat()")).posterior
    assert "No start" in str(explain_zero_density(marginal, np.array([[-500.0]]), "No start"))
