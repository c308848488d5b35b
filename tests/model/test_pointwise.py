"""The log likelihood of each observation, against SciPy."""

import numpy as np
import pytest
from scipy import stats

from quivers.inference import Draws

from support.programs import model
from support.results import sampled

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


def test_an_index_of_the_whole_model_is_conditioned_on():
    statements = "marginalize z : K <- Bernoulli(0.3);     observe y : N <- Normal(a + 2 * z, 1)"
    check(statements, {"y": Y}, lambda d: normal(Y, d("a") + 2 * d("z")))


def evidence(statements, data, a):
    return np.array([model(TOP + statements).log_joint(None, data | {"a": each}).item() for each in a.flat])


@pytest.mark.parametrize(
    ("statements", "data"),
    [
        ("marginalize z <- Bernoulli(0.3) [over=G];     observe y : N <- Normal(a + 2 * z[g], 1)", {"y": Y}),
        (
            "marginalize z <- Bernoulli(0.3) [over=N];     observe y : N <- Normal(a + 2 * z, 1); "
            "    observe w : N <- Normal(z, 1)",
            {"y": Y, "w": -Y},
        ),
        (
            "marginalize z <- Bernoulli(0.3) [over=N];     observe y : N * D <- Bernoulli(z * sigmoid(a))",
            {"y": np.array([[0.0, 1], [0, 0], [1, 1], [np.nan, 0]])},
        ),
    ],
    ids=["group", "two statements", "occupancy"],
)
def test_a_shared_index_is_summed_out_given_the_other_values(statements, data):
    data = data | {"g": [0, 1, 1, 0]}
    result = sampled(model(TOP + statements), data, draws=2, chains=1)
    found, whole = result.log_likelihood()["y"][0].numpy(), evidence(statements, data, result["a"].numpy())
    for at in np.ndindex(data["y"].shape):
        y = data["y"].copy()
        y[at] = np.nan
        np.testing.assert_allclose(
            found[:, *at], whole - evidence(statements, data | {"y": y}, result["a"].numpy()), atol=1e-10
        )


CHAIN = "marginalize z <- Bernoulli(0.5 then 0.5 then 0.1 + 0.6 * prev(z) + 0.2 * prev(z, 2)) [over=N]"


@pytest.mark.parametrize(
    ("statements", "y"),
    [
        (f"{CHAIN};     observe y : N <- Normal(a + 2 * z, 1)", GAPPY),
        (f"{CHAIN} [by=g];     observe y : N <- Normal(a + 2 * z - (0 then prev(z)), 1)", Y),
        (f"{CHAIN};     observe y : N * D <- Normal(a + 2 * z, 1)", np.c_[Y, -GAPPY]),
        (
            f"{CHAIN};     marginalize u <- Bernoulli(0.3) [over=N];         observe y : N <- Normal(a + 2 * z + u, 1)",
            Y,
        ),
    ],
    ids=["plain", "panel", "two values a step", "mixture"],
)
def test_a_chain_is_filtered(statements, y):
    data = {"y": y, "g": [0, 1, 0, 0]}
    result = sampled(model(TOP + statements), data, draws=2, chains=1)
    known = (np.where(np.arange(y.size).reshape(y.shape) < n, y, np.nan) for n in range(y.size + 1))
    expected = np.diff([evidence(statements, data | {"y": each}, result["a"].numpy()) for each in known], axis=0).T
    np.testing.assert_allclose(result.log_likelihood()["y"].reshape(2, -1), expected, atol=1e-10)


def test_held_out_rows_go_on_with_the_filter():
    morphism = model(f"{TOP}{CHAIN};     observe y : N <- Normal(a + 2 * z, 1)")
    result = sampled(morphism, {"y": Y[:2]}, draws=2, chains=1)
    whole = Draws(morphism.bind(None, {"y": Y}), result.shape, result.latents, {}, 0).log_likelihood()["y"]
    np.testing.assert_allclose(result.predict({"y": Y[2:]}).log_likelihood()["y"], whole[..., 2:])


def test_a_vector_is_one_value_and_counts_if_any_of_it_is_there():
    y = np.array([[0.1, 0.5], [np.nan, 1.0], [np.nan, np.nan]])
    check(
        "observe y : N * D <- MultivariateNormal(a, covariance_matrix=D == D')",
        {"y": y},
        lambda d: np.nansum(normal(y, d("a")[..., None]), -1),
        [True, True, False],
    )
