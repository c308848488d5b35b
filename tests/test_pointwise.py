"""The log likelihood of each observation, against SciPy."""

import numpy as np
import pytest
from programs import model
from results import sampled
from scipy import stats

Y = np.array([0.3, -1.2, 2.5, 0.7])
GAPPY = np.array([0.3, -1.2, np.nan, 0.7])
TOP = "object N, G, D : FinSet; object K : FinSet 2; sample a <- Normal(0, 1); "


def check(statements, data, truth, scored=True):
    """`truth` takes a function from a name to its draws, each with an axis for the rows."""
    result = sampled(model(TOP + statements), data, draws=12)

    def draws(name):
        return np.atleast_3d(result[name].numpy())

    found = result.log_likelihood()["y"].numpy()
    assert (result.scored()["y"].numpy() == scored).all()
    np.testing.assert_allclose(found, np.where(scored, truth(draws), 0).reshape(found.shape), rtol=1e-9, atol=1e-12)


def normal(y, loc):
    return stats.norm.logpdf(y, loc)


def mixed(y, a):
    return np.log(0.7 * stats.norm.pdf(y, a) + 0.3 * stats.norm.pdf(y, a + 2))


def test_a_missing_value_is_not_scored():
    check("observe y : N <- Normal(a, 1)", {"y": GAPPY}, lambda d: normal(GAPPY, d("a")), ~np.isnan(GAPPY))


def test_a_single_value():
    check("observe y <- Normal(a, 1)", {"y": 2.0}, lambda d: normal(2.0, d("a")))


def test_first_rows_and_imputed_values_are_not_scored():
    def truth(d):
        before = np.where(np.isnan(GAPPY), d("y.missing"), GAPPY)[..., [0, 0, 1, 2]]
        return normal(GAPPY, d("a") * before)

    check("observe y : N <- Normal(a * prev(y), 1)", {"y": GAPPY}, truth, [False, True, False, True])


def test_censoring_and_truncation():
    def truth(d):
        law = stats.truncnorm(-2 - d("a"), np.inf, d("a"))
        return np.choose([0, 1, 2, 0], [law.logpdf(Y), law.logcdf(Y), law.logsf(Y)])

    data = {"y": Y, "l": [0, 1, 0, 0], "r": [0, 0, 1, 0]}
    check("observe y : N <- Normal(a, 1) [low=-2, left_censored=l, right_censored=r]", data, truth)


def test_an_index_of_one_row_is_summed_out():
    statements = "marginalize z : K <- Bernoulli(0.3) [over=N];     observe y : N <- Normal(a + 2 * z, 1)"
    check(statements, {"y": GAPPY}, lambda d: mixed(GAPPY, d("a")), ~np.isnan(GAPPY))


def test_nested_indices_are_summed_out():
    statements = (
        "marginalize u : K <- Bernoulli(0.5) [over=N];     marginalize z : K <- Bernoulli(0.1 + 0.4 * u) [over=N]; "
        "        observe y : N <- Normal(a + 2 * z, 1)"
    )
    check(statements, {"y": Y}, lambda d: mixed(Y, d("a")))


def test_a_censored_mixture():
    def truth(d):
        beyond = np.log(0.7 * stats.norm.sf(Y, d("a")) + 0.3 * stats.norm.sf(Y, d("a") + 2))
        return np.where([0, 0, 1, 1], beyond, mixed(Y, d("a")))

    block = "marginalize z : K <- Bernoulli(0.3) [over=N];     observe y : N <- Normal(a + 2 * z, 1) [right_censored=c]"
    check(block, {"y": Y, "c": [0, 0, 1, 1]}, truth)


@pytest.mark.parametrize(
    ("header", "read", "rows"),
    [
        ("Bernoulli(0.3)", "z", [0, 0, 0, 0]),
        ("Bernoulli(0.3) [over=G]", "z[g]", [0, 1, 1, 0]),
        ("Bernoulli(0.5 then 0.1 + 0.8 * prev(z)) [over=N]", "z", [0, 1, 2, 3]),
    ],
)
def test_a_shared_index_is_conditioned_on(header, read, rows):
    statements = f"marginalize z : K <- {header};     observe y : N <- Normal(a + 2 * {read}, 1)"
    check(statements, {"y": Y, "g": [0, 1, 1, 0]}, lambda d: normal(Y, d("a") + 2 * d("z")[..., rows]))


def test_an_index_of_two_observations_is_conditioned_on():
    statements = (
        "marginalize z : K <- Bernoulli(0.3) [over=N];     observe y : N <- Normal(a + 2 * z, 1); "
        "    observe w : N <- Normal(z, 1)"
    )
    check(statements, {"y": Y, "w": -Y}, lambda d: normal(Y, d("a") + 2 * d("z")))


def test_a_vector_is_one_value_and_counts_if_any_of_it_is_there():
    y = np.array([[0.1, 0.5], [np.nan, 1.0], [np.nan, np.nan]])
    check(
        "observe y : N * D <- MultivariateNormal(a, covariance_matrix=D == D')",
        {"y": y},
        lambda d: np.nansum(normal(y, d("a")[..., None]), -1),
        [True, True, False],
    )
