"""The coordinates that `fit` samples in: each is a change of variables, and the choice among them suits the model."""

import pickle

import numpy as np
import pytest
from scipy import special, stats

import quivers
from quivers.inference import NUTSKernel
from quivers.inference.automatic import coordinates, whitening
from quivers.inference.automatic.coordinates import Coordinates
from quivers.inference.automatic.pseudo_observations import of_predictors
from quivers.inference.automatic.soft_directions import with_soft_directions
from quivers.inference.nuts import Metric
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers, sample_posterior
from quivers.model.gaussian.dense import WhitenDensely
from quivers.model.gaussian.structure import structure

from support.programs import assert_close, assert_lowerings_agree, model
from support.truth import assert_mean

TOP = "object J : FinSet 4; object Row : FinSet; sample mu <- Normal(0, 1); sample tau <- HalfNormal(1)"
DATA = {"g": [0, 1, 2, 3, 3, 1], "y": [0.3, 1.0, 2.0, 0.5, 0.1, 1.5]}
HIERARCHIES = {
    "centred": ("sample a : J <- Normal(mu, tau)", ["a"]),
    "heavy": ("sample a : J <- StudentT(4, mu, tau)", ["a"]),
    "logarithms": ("sample a : J <- LogNormal(mu, tau)", ["a"]),
    "rates": ("sample a : J <- Gamma(2, tau)", ["a"]),
    "spelled out": ("sample z : J <- Normal(0, 1); let a = mu + tau * z", ["z"]),
    "noise first": ("sample z : J <- Normal(0, 1); sample s <- HalfNormal(tau); let a = z * s + mu", ["s", "z"]),
    "nested": ("sample m <- Normal(mu, tau); sample a : J <- Normal(m, tau)", ["m", "a"]),
    "horseshoe": ("sample s : J <- HalfCauchy(tau); sample a : J <- Normal(0, s)", ["s", "a"]),
    "walk": ("sample a : J <- Normal(mu then 0.9 * prev(a), tau)", ["a"]),
    "vector": ("sample a : J <- MultivariateNormal(mu, tau * exp(-abs(J - J')))", ["a"]),
    "factor": (
        "object K : FinSet 2; sample L : K * K' <- LKJCholesky(2); "
        "sample b : J * K <- MultivariateNormal(mu, scale_tril=tau * L); let a = sum(b, K)",
        ["b"],
    ),
    "concentrated": ("sample a : J <- InverseGamma(1 / tau, exp(mu))", ["a"]),
    "shares": ("sample a : J <- Beta(exp(mu) / tau, 1 / tau)", ["a"]),
    "simplex": ("sample a : J <- Dirichlet(exp(mu * J) / tau)", ["a"]),
    "even simplex": ("sample a : J <- Dirichlet(1 / tau)", ["a"]),
    "truncated": ("sample a : J <- Normal(mu, tau) [low=0]", ["a"]),
    "bounded": ("sample a : J <- Normal(mu, tau) [low=0, high=3]", ["a"]),
    "capped": ("sample a : J <- Normal(mu, tau) [high=3]", ["a"]),
    "bounded by data": ("sample a : J <- Normal(mu, tau) [low=-J, high=where(J > 1, 5, 1 / 0)]", ["a"]),
    "bounded by a latent": ("sample a : J <- Normal(0, tau) [low=mu]", []),
    "fixed": ("sample a : J <- Normal(0, 1)", []),
}


def plain_posterior(text, data=DATA):
    morphism = model(text)
    return Posterior.of(morphism.bind(None, {k: x for k, x in data.items() if k in morphism.survey.needs}), "native")


def scattered(plain):
    return np.random.default_rng(0).normal(0, 0.5, (40, plain.dimension))


def assert_change_of_variables(plain, chosen, points):
    new = chosen.from_plain(points)
    assert_close(chosen.to_plain(new), points, 1e-7)
    shifts = 1e-5 * np.eye(plain.dimension)
    jacobian = (chosen.to_plain(new[0] + shifts) - chosen.to_plain(new[0] - shifts)) / 2e-5
    density = plain.evaluate(points[:1])[0] + np.linalg.slogdet(jacobian)[1]
    assert_close(chosen.posterior.evaluate(new[:1])[0], density, 1e-7)


@pytest.mark.parametrize("name", HIERARCHIES)
def test_levels_are_a_change_of_variables(name, monkeypatch):
    statements, expected = HIERARCHIES[name]
    monkeypatch.setattr(whitening, "_system", lambda *_: None)
    plain = plain_posterior(f"{TOP}; {statements}; observe y : Row <- Normal(a[g], 0.5)")
    assert [each.site.name for each in whitening.levels_of(plain.binding)] == expected
    for chosen in (coordinates.adapted(plain, scattered(plain), 0), coordinates.initial(plain)):
        assert_change_of_variables(plain, chosen, scattered(plain))
        assert_lowerings_agree(chosen.posterior.binding, passes=chosen.posterior.passes)


@pytest.mark.parametrize(("s", "degree"), [(10.0, "non-centred"), (0.01, "centred")])
def test_a_level_is_centred_as_far_as_the_data_hold_it(s, degree):
    plain = plain_posterior(f"{TOP}; sample a : J <- LogNormal(mu, tau); observe y : Row <- Normal(a[g], {s})")
    assert coordinates.adapted(plain, scattered(plain), 0).description == f"`a` {degree}"


NEARLY_GAUSSIAN = {
    "counts": "sample a : J <- Normal(mu, tau); observe k : Row <- Poisson(exp(a[g]))",
    "heavy": "sample a : J <- StudentT(4, mu, tau); observe y : Row <- Normal(a[g], 1)",
    "censored": "sample a : J <- Normal(mu, tau); observe y : Row <- Normal(a[g], tau) [right_censored=y > 1.2]",
    "bounded": "sample a : J <- Normal(mu, tau) [low=-J, high=where(J > 1, 1, 1 / 0)]; "
    "observe y : Row <- Normal(a[g], 1)",
    "volatility": "sample a : Row <- Normal(0, 1); let h : Row = prev(h, 1, mu) / (1 + tau) + tau * a; "
    "observe y : Row <- Normal(0, exp(h))",
}


@pytest.mark.parametrize("form", ["factored", "fixed"])
@pytest.mark.parametrize("name", NEARLY_GAUSSIAN)
def test_whitening_is_a_change_of_variables(name, form):
    plain = plain_posterior(f"{TOP}; {NEARLY_GAUSSIAN[name]}", DATA | {"k": [0, 1, 4, 2, 0, 7]})
    points = 4 * scattered(plain) if name == "bounded" else scattered(plain)
    system = whitening.system_of(plain.binding, structure(plain.target, ["mu", "a"]), np.inf)
    assert not system.is_exact
    observations = of_predictors(system, plain, points, np.random.default_rng(0))
    data = whitening.typical_of(system, plain, points), whitening.margins_of(system, plain, points)
    binding, passes = whitening.in_form(system, form, plain.binding, observations, *data).applied(plain.binding)
    assert_change_of_variables(plain, Coordinates(Posterior.of(binding, "native", passes=passes)), points)
    assert_lowerings_agree(binding, passes=passes)


def test_dense_whitening_is_a_change_of_variables():
    process = "object T : FinSet 20; sample z : T <- Normal(0, 1); let f : T = cholesky(exp(-abs(T - T') / tau)) @ z"
    plain = plain_posterior(f"{TOP}; {process}; observe y : Row <- StudentT(4, mu + f[3 * g], 1)")
    chosen = coordinates.adapted(plain, scattered(plain), 0)
    assert isinstance(chosen.posterior.passes[-1], WhitenDensely)
    assert_change_of_variables(plain, chosen, scattered(plain))


def crossed_counts():
    random = np.random.default_rng(0)
    g, h = random.integers(12, size=600), random.integers(4, size=600)
    text = (
        "object G, H, Row : FinSet; sample c <- Normal(0, 100); sample s <- HalfNormal(1); sample t <- HalfNormal(1); "
        "sample a : G <- Normal(0, s); sample b : H <- Normal(0, t); sample ab : G * H <- Normal(0, t); "
        "observe k : Row <- Poisson(exp(c + a[g] + b[h] + ab[g, h]))"
    )
    return plain_posterior(text, {"g": g, "h": h, "k": random.poisson(np.exp(5 + random.normal(size=12)[g]))})


def test_whitened_unknowns_are_nearly_standard_normal_before_any_draws():
    plain = crossed_counts()
    chosen = coordinates.initial(plain)
    assert chosen.description == "`c`, `a`, `b` and `ab` whitened"
    steps = np.eye(plain.dimension)[2:]
    curvature = (chosen.posterior.evaluate(-0.1 * steps)[1] - chosen.posterior.evaluate(0.1 * steps)[1])[:, 2:] / 0.2
    sizes = np.linalg.eigvalsh(curvature)
    assert sizes[0] > 1 / 4 and sizes[-1] < 4


def test_adapting_compiles_nothing_and_the_result_can_be_sent_away():
    plain = crossed_counts()
    first = coordinates.initial(plain)
    second = coordinates.adapted(plain, first.to_plain(scattered(plain)), 0)
    assert second.posterior.function.function is first.posterior.function.function
    at = scattered(plain)[:2]
    assert_close(pickle.loads(pickle.dumps(second.posterior)).evaluate(at)[1], second.posterior.evaluate(at)[1])


def test_a_regression_keeps_its_coordinates():
    text = f"{TOP}; sample b : J <- Normal(0, 1); observe y : Row <- Normal(mu + b[g], tau)"
    assert not coordinates.can_adapt(plain_posterior(text))


def test_a_singular_precision_is_not_factored():
    text = "sample a : J <- Flat(); score steps : J = 0 then log_prob(Normal(prev(a), tau), a)"
    plain = plain_posterior(f"{TOP}; {text}")
    assert np.isfinite(coordinates.initial(plain).posterior.evaluate(np.zeros((1, plain.dimension)))[0])


def test_a_scale_that_rounding_would_lose_goes_level_by_level():
    plain = plain_posterior(f"{TOP}; sample a : J <- Normal(mu, tau); observe y : Row <- Normal(a[g], 1)")
    points = scattered(plain)
    assert coordinates.adapted(plain, points, 0).posterior.dimension == 1
    points[:, 1] = np.linspace(-19, 0, len(points))
    assert coordinates.adapted(plain, points, 0).description == "`a` non-centred"


def test_states_that_pin_down_the_noise_are_integrated_out():
    states = "sample r <- Uniform(-1, 1); sample s <- HalfNormal(1); sample f : Row <- Normal(r * prev(f, 1, 0), tau)"
    plain = plain_posterior(f"{TOP}; {states}; observe y : Row <- Normal(mu + f, s)", {"y": np.sin(np.arange(120))})
    assert coordinates.initial(plain).posterior.dimension == 3


def test_a_cheap_form_that_mixes_poorly_gives_way_to_the_full_one(monkeypatch):
    monkeypatch.setattr(whitening, "_best_form", lambda *_, **__: None)
    states = "sample s <- HalfNormal(1); sample f : Row <- Normal(prev(f, 1, 0), tau)"
    program = model(f"{TOP}; {states}; observe y : Row <- Normal(mu + f, s)")
    result = quivers.fit(program, {"y": np.sin(np.arange(120) / 2)}, seed=0)
    assert result.converged
    assert "Sampled `mu` and `f` exactly, given the other latents." in result.notes


def test_the_metric_learns_that_an_intercept_trades_off_against_its_effects():
    text = "object J : FinSet; sample mu <- Normal(0, 1); sample a : J <- Normal(0, 1)"
    plain = plain_posterior(f"{text}; observe y : J <- Normal(mu + a, 0.1)", {"y": np.zeros(300)})
    design = np.column_stack([np.ones(300), np.eye(300)])
    precision = np.eye(301) + 100 * design.T @ design
    metric, random = Metric.diagonal(precision.diagonal() ** -0.5), np.random.default_rng(0)
    assert np.linalg.eigvals(metric.inverse_mass() @ precision).real.min() < 0.01
    metric = with_soft_directions(metric, plain, scattered(plain), np.ones(301, bool), random)
    sizes = np.linalg.eigvals(metric.inverse_mass() @ precision).real
    assert sizes.min() > 0.99 and sizes.max() < 2


def test_chains_do_not_start_where_effects_make_up_for_a_wild_intercept():
    source = """object Row, Group : FinSet
program ridge
    sample a <- Normal(3, 10)
    sample sd <- HalfNormal(1)
    sample u : Group <- Normal(0, sd)
    observe y : Row <- Normal(a + u[g], 1)
"""
    plain = Posterior.of(
        quivers.loads(source).morphism.bind(None, {"g": np.arange(300) // 2, "y": np.full(300, 3.0)}), "native"
    )
    start = np.concatenate([[-6.0, np.log(6.0)], np.full(150, 9.0)])[None]
    [moved] = coordinates.off_the_ridge(plain, coordinates.Coordinates(plain), start)
    assert moved == pytest.approx([3, np.log(6.0), *np.zeros(150)], abs=1e-6)


def test_crossed_effects_that_have_no_factor_still_leave_a_ridge(monkeypatch):
    monkeypatch.setattr("quivers.ir.sparse.analyse", lambda *_: None)
    text = "object A, B, Row : FinSet; sample a <- Normal(3, 10); sample sd <- HalfNormal(1)"
    effects = "sample u : A <- Normal(0, sd); sample v : B <- Normal(0, sd)"
    g, random = np.arange(9000) // 3, np.random.default_rng(0)
    data = {"g": g, "h": random.permutation(g % 200), "y": np.full(9000, 3.0)}
    plain = plain_posterior(f"{text}; {effects}; observe y : Row <- Normal(a + u[g] + v[h], 1)", data)
    is_unknown = coordinates.unwhitened(plain, Coordinates(plain))
    start = np.where(is_unknown, random.normal(4, 1, (1, plain.dimension)), 0.0)
    moved = coordinates.off_the_ridge(plain, Coordinates(plain), start)
    assert is_unknown.sum() == 3201 and abs(plain.evaluate(moved)[1][:, is_unknown]).max() < 0.1
    assert abs(moved[0, -3200:]).max() < 0.01


def test_abilities_with_a_fixed_prior_are_not_whitened():
    text = "object Person, Item, Row : FinSet; sample a : Item <- LogNormal(0, 1); sample b : Person <- Normal(0, 1)"
    person, item = np.indices((200, 20)).reshape(2, -1)
    data = {"person": person, "item": item, "y": np.random.default_rng(0).integers(2, size=4000)}
    answers = "sample c : Item <- Gamma(2, 1); observe y : Row <- Bernoulli(logits=a[item] * (b[person] - c[item]))"
    plain = plain_posterior(f"{text}; {answers}", data)
    chosen = coordinates.initial(plain)
    assert chosen.has_fuller_form and not chosen.whitened


def test_a_bound_that_binds_is_exact():
    y = np.array([0.3, -1.0, 2.0, -0.2])
    text = (
        "sample a : J <- Flat() [low=0]; score prior : J = log_prob(Normal(0, tau), a); observe y : J <- Normal(a, 1)"
    )
    plain = plain_posterior(f"{TOP}; {text}", {"y": y})
    chosen = coordinates.adapted(plain, scattered(plain), 0)
    assert chosen.description == "`a` whitened"
    result = sample_posterior(chosen.posterior, NUTSKernel(target_accept=0.95), 4, 1000, 5000, 0, Workers()).result()
    tau = (np.arange(3000)[:, None] + 0.5) / 500
    share = tau**2 / (1 + tau**2)
    each = stats.norm.logpdf(y, 0, np.sqrt(1 + tau**2)) + stats.norm.logcdf(y * np.sqrt(share))
    assert_mean(result["tau"], special.softmax(each.sum(1) - tau[:, 0] ** 2 / 2) @ tau[:, 0])
    assert result["a"].min() > 0


def test_coefficients_that_outnumber_the_rows_keep_their_coordinates(monkeypatch):
    monkeypatch.setattr(whitening, "_system", lambda *_: None)
    text = (
        "object J, Row : FinSet; data X : Row * J; sample s : J <- HalfNormal(0.1); sample z : J <- Normal(0, 1); "
        "observe y : Row <- Normal(X @ (z * s), 10)"
    )
    for rows, is_kept in (3, True), (8, False):
        plain = plain_posterior(text, {"X": np.random.default_rng(0).normal(size=(rows, 6)), "y": np.ones(rows)})
        points = scattered(plain)
        assert np.allclose(coordinates.adapted(plain, points, 0).from_plain(points), points) == is_kept
