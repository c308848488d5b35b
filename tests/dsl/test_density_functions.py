"""`log_prob`, `log_cdf` and `log_survival`, against SciPy."""

import math

import numpy as np
import pytest
from scipy import special, stats

from quivers.dsl import loads
from quivers.errors import CheckError, DataError

from support.families import CASES, COVARIANCE, VECTORS
from support.programs import assert_close, assert_density, log_prob, model, normal, predictor


def as_score(case, function):
    head, _, rest = case.source().partition("    observe x : ")
    axes, _, call = rest.splitlines()[0].partition(" <- ")
    return loads(f"data x : {axes}\n{head}    score s = {function}({call}, x)").morphism


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_family_is_a_function(case):
    x, data = np.array(case.values), {**case.arguments, "x": case.values}
    assert_close(as_score(case, "log_prob").log_joint(None, data), np.sum(case.log_density(x)), 1e-8)
    if case.family.proper and not case.family.event_rank:
        assert_close(as_score(case, "log_cdf").log_joint(None, data), np.log(case.oracle.cdf(x)).sum(), 1e-8)


def score(expression, above="object N : FinSet", **data):
    return model(f"{above}; score s = {expression}").log_joint(None, data).item()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("log_cdf(Normal(0, 1), -40)", stats.norm.logcdf(-40)),
        ("log_survival(Gamma(2, rate=1), 2000)", math.log(2001) - 2000),
        ("log_survival(Poisson(2), 3.5)", stats.poisson.logsf(3, 2)),
        ("log_survival(Exponential(2), -1)", 0),
        ("log_prob(Exponential(2), -1)", -math.inf),
        ("log_prob(Poisson(2), 0.5)", -math.inf),
        ("log_prob(Categorical([1, 3]), 1)", math.log(0.75)),
        ("log_prob(Normal(log_cdf(Normal(0, 1), 0), 1), 0)", stats.norm.logpdf(math.log(0.5))),
    ],
)
def test_values(expression, expected):
    assert score(expression) == pytest.approx(expected, rel=1e-12)


def test_a_mixture_by_hand_has_the_gradient_of_its_density():
    text = """
        object N : FinSet; object K : FinSet 2; data y : N
        sample m : K <- Normal(0, 1)
        score s : N = logsumexp(log_prob(Normal(m, [1, 2]), 2 * y) + log_survival(Exponential(exp(m)), 3), K)
    """

    def truth(v):
        terms = -0.5 * ((2 * v.y[:, None] - v.m) / v.m.new_tensor([1, 2])) ** 2 - v.m.new_tensor([1, 2]).log()
        return normal(v.m) + (terms - 0.5 * math.log(2 * math.pi) - 3 * v.m.exp()).logsumexp(1).sum()

    assert_density(text, {"y": [0.3, -1.0, 2.0]}, truth)


def test_it_reads_earlier_rows_and_summed_out_indices():
    text = """
        object N : FinSet
        sample a <- Normal(0, 1)
        marginalize z <- Bernoulli(0.3)
            score s : N = 0 then log_prob(Laplace(a * prev(y), 1 + z), y)
    """

    def truth(v):
        narrow, wide = (log_prob("Laplace", v.y[1:], v.a * v.y[:-1], scale) for scale in (1, 2))
        return normal(v.a) + (narrow + math.log(0.7)).logaddexp(wide + math.log(0.3))

    assert_density(text, {"y": [0.3, -1.0, 2.0]}, truth)


def test_the_event_of_an_expression_is_the_axis_that_the_statement_lacks():
    above = "object K, N : FinSet; data x : N * K; data S : K * K'"
    data = {"x": VECTORS, "S": COVARIANCE}
    found = model(f"{above}; score s : N = log_prob(MultivariateNormal(0, S), x - 1)").log_joint(None, data)
    assert_close(found, stats.multivariate_normal(np.ones(3), COVARIANCE).logpdf(VECTORS).sum())
    with pytest.raises(CheckError, match="nothing says on which axes"):
        model(f"{above}; score s = log_prob(MultivariateNormal(0, S), x - 1)")


def test_labels_and_ratings_are_read_as_an_observe_reads_them():
    above = 'object N : FinSet; object K : FinSet ["a", "b"]; data y : N; let p : K = [0.2, 0.8]'
    found = score('log_prob(Categorical(p), y) + log_prob(Categorical(p), "a")', above, y=["b", "a", "b"])
    assert found == pytest.approx(math.log(0.8**2 * 0.2**4))
    found = score("log_prob(OrderedLogistic(0, [-1, 2]), y)", "object N : FinSet; data y : N", y=[1, 2, 3])
    assert found == pytest.approx(np.log(np.diff([0, *special.expit([-1, 2]), 1])).sum())


def test_conditions_are_errors_in_data_and_zeros_in_latents():
    with pytest.raises(DataError, match="`scale` must be positive"):
        score("log_cdf(Normal(0, w), 1)", w=-1.0)
    assert score("log_cdf(Normal(0, a), 1)", "sample a <- Flat()", a=-1.0) == -math.inf


def test_a_survival_curve_is_predicted_on_new_rows():
    text = """
        object N : FinSet
        sample r <- Gamma(2, 1)
        let alive : N = exp(log_survival(Weibull(r, 2), t))
        observe y : N <- Bernoulli(alive)
    """
    predicted = predictor(text, {"t": [1.0, 2.0], "y": [1, 0]}, 2, r=2.0)({"t": [0.5, 1.0, 6.0]})
    assert_close(predicted["alive"].reshape(2, 3)[0], stats.weibull_min(2, 0, 2).sf([0.5, 1, 6]))


def test_the_names_stay_free_for_columns():
    assert score("log_prob(Normal(log_cdf, 1), log_prob)", log_cdf=1.0, log_prob=1.0) == pytest.approx(normal(0.0))


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("log_prob(0, 1)", "takes a distribution and a value"),
        ("log_prob(Normal(0, 1))", "takes a distribution and a value"),
        ("log_prob(Norml(0, 1), 1)", "Did you mean `Normal`"),
        ("log_prob(Normal(0), 1)", "missing `scale`"),
        ("log_prob(Normal(0, -1), 1)", "must be positive, but it is -1"),
        ("log_cdf(Flat(), 1)", "no tail probabilities"),
        ("log_survival(Dirichlet(1), K)", "no tail probabilities"),
        ("log_prob(Dirichlet(1), 0.5)", "scores a vector"),
        ("log_prob(Dirichlet(J + 1), K)", "the value's event is `K`"),
        ("log_prob(Multinomial(K, 1), K)", "cannot vary along `K`"),
    ],
)
def test_misuses(expression, message):
    with pytest.raises(CheckError, match=message):
        model(f"object K, J : FinSet 2; score s = {expression}")
