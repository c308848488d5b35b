"""Windows, flat starts, and `let`s of different axes that step together, against loops and dense algebra."""

import numpy as np
import pytest
import torch
from scipy import stats

import quivers
from quivers.dsl import loads
from quivers.errors import InferenceError
from quivers.inference.posterior import Posterior
from quivers.model.gaussian.levels import hierarchies

from support.programs import predictor

ROWS = 21
RANDOM = np.random.default_rng(0)
Y, X = RANDOM.normal(size=(2, ROWS))
GROUPS = np.r_[np.arange(12) % 2, RANDOM.integers(2, size=ROWS - 12)]


def morphism_of(*lines):
    head = "object Step : FinSet\nobject Lag : FinSet 3\nobject Site : FinSet 5\nobject K : FinSet 2\n"
    return loads(head + "program p : Step -> Unit\n" + "".join(f"    {line}\n" for line in lines)).morphism


def assert_density(morphism, data, log_density):
    """Both back ends give `log_density`, a function of the latents end to end, and its gradient."""
    binding = morphism.bind(None, data)
    for backend in ("native", "torch"):
        posterior = Posterior.of(binding, backend)
        position = np.random.default_rng(1).normal(0.0, 0.4, posterior.target.dimension)
        steps = 1e-6 * np.eye(len(position))
        differences = [(log_density(position + step) - log_density(position - step)) / 2e-6 for step in steps]
        [value], [gradient] = posterior.evaluate(position[None])
        assert value == pytest.approx(log_density(position), rel=1e-11)
        np.testing.assert_allclose(gradient, differences, rtol=1e-6, atol=1e-6)


def normal(x, loc=0.0, scale=1.0):
    return (-0.5 * ((x - loc) / scale) ** 2 - np.log(scale * np.sqrt(2 * np.pi))).sum()


def window(x, row, lags, before=0.0, groups=None):
    earlier = [x[each] for each in range(row) if groups is None or groups[each] == groups[row]]
    return np.array([earlier[-lag] if lag <= len(earlier) else before for lag in lags])


STEPS = {
    "linear": ("phi @ prev(m, Lag + 1, 0)", lambda phi, past: phi @ past([1, 2, 3])),
    "spaced": ("phi @ prev(m, 2 * Lag + 1, phi[0])", lambda phi, past: phi @ past([1, 3, 5], phi[0])),
    "listed": ("tanh(phi @ prev(m, [1, 2, 12], 0.5))", lambda phi, past: np.tanh(phi @ past([1, 2, 12], 0.5))),
    "across": (
        "logsumexp(phi * prev(m, Lag + 1, 0), Lag) + 0.1 * prev(m, 1, 2)",
        lambda phi, past: np.log(np.exp(phi * past([1, 2, 3])).sum()) + 0.1 * past([1], 2.0)[0],
    ),
    "whole past": (
        "sum(phi[1] ** 2 / (1 + Step') * prev(sin(m), Step' + 1, 0), Step')",
        lambda phi, past: (phi[1] ** 2 / np.arange(1, ROWS + 1)) @ np.sin(past(range(1, ROWS + 1))),
    ),
}


@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("groups", [None, GROUPS], ids=["series", "panel"])
def test_a_let_reads_a_window_of_itself(name, groups):
    text, step = STEPS[name]
    morphism = morphism_of(
        "sample phi : Lag <- Normal(0, 1)",
        f"let m : Step = x + {text}" + ("" if groups is None else " [by=g]"),
        "observe y : Step <- Normal(m, 1)",
    )

    def log_density(phi):
        m = []
        for row in range(ROWS):
            m.append(X[row] + step(phi, lambda lags, before=0.0: window(m, len(m), lags, before, groups)))
        return normal(phi) + normal(Y, np.array(m))

    assert_density(morphism, {"x": X, "y": Y} | ({} if groups is None else {"g": groups}), log_density)


@pytest.mark.parametrize("rest", ["", " + 0.3 * mean(sum(prev(m, Step' + 1, 0), Step'), Site) / 21"])
def test_a_renewal_equation_for_several_series(rest):
    y, w = np.random.default_rng(2).normal(size=(5, ROWS)), 0.5 ** np.arange(1, ROWS + 1)
    morphism = morphism_of(
        "sample r : Site <- Normal(0, 1)",
        "let w = 0.5 ** (Step' + 1)",
        f"let m : Site * Step = 1 then exp(r) * (w @ prev(m, Step' + 1, 0)){rest}",
        "observe y : Site * Step <- Normal(w @ prev(m, Step' + 1, 0), 1)",
    )

    def log_density(r):
        m, mean = np.ones((5, ROWS)), np.zeros((5, ROWS))
        for row in range(1, ROWS):
            mean[:, row] = m[:, row - 1 :: -1] @ w[:row]
            m[:, row] = np.exp(r) * mean[:, row] + bool(rest) * 0.3 * m[:, :row].sum() / 5 / 21
        return normal(r) + normal(y, mean)

    assert_density(morphism, {"y": y}, log_density)


def test_members_of_one_recurrence_read_windows_of_each_other():
    morphism = morphism_of(
        "sample phi : Lag <- Normal(0, 1)",
        "let a : Step = x + softmax(prev(b[0], Lag + 1, 0), Lag) @ phi",
        "let b : K * Step = (1 - 2 * K) * a * 0.5 + 0.1 * phi @ prev(b, Lag + 1, 1)",
        "observe y : Step <- Normal(a + b[1], 1)",
    )

    def log_density(phi):
        a, first, second = [], [], []
        for row in range(ROWS):
            weights = np.exp(window(first, row, [1, 2, 3]))
            a.append(X[row] + weights @ phi / weights.sum())
            for b, sign in (first, 1), (second, -1):
                b.append(sign * a[-1] * 0.5 + 0.1 * phi @ window(b, row, [1, 2, 3], 1.0))
        return normal(phi) + normal(Y, np.add(a, second))

    assert_density(morphism, {"x": X, "y": Y}, log_density)


AUTOREGRESSION = "sample phi : Lag <- Normal(0, 1)", "observe y : Step <- Normal(phi @ prev(y, Lag + 1), 0.01)"


def test_an_observe_conditions_on_the_rows_that_its_window_needs():
    past = np.array([window(Y, row, [1, 2, 3]) for row in range(3, ROWS)])
    morphism = morphism_of(AUTOREGRESSION[0], AUTOREGRESSION[1].replace("0.01", "1"))
    assert_density(morphism, {"y": Y}, lambda phi: normal(phi) + normal(Y[3:], past @ phi))


def test_a_window_of_data_needs_no_declaration():
    morphism = morphism_of(
        "sample phi : Lag <- Normal(0, 1)", "observe y : Step <- Normal(phi @ prev(x, Lag + 1, 0), 1)"
    )
    past = np.array([window(X, row, [1, 2, 3]) for row in range(ROWS)])
    assert_density(morphism, {"x": X, "y": Y}, lambda phi: normal(phi) + normal(Y, past @ phi))


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["series", "panel"])
def test_simulation_steps_through_a_window(groups):
    by, data = ("", {"x": X}) if groups is None else (" [by=g]", {"x": X, "g": groups})
    morphism = morphism_of(
        "sample phi : Lag <- Uniform(-0.4, 0.4)",
        f"let m : Step = x + phi @ prev(z, Lag + 1, 0) + 0.1 * sum(prev(m, Lag + 1, 0), Lag){by}",
        "observe z : Step <- Normal(m, 1e-9)",
    )
    draws = morphism.simulate(None, (2,), data)
    for phi, z in zip(draws["phi"].numpy(), draws["z"].numpy(), strict=True):
        expected = [X[row] + (phi + 0.1) @ window(z, row, [1, 2, 3], 0.0, groups) for row in range(ROWS)]
        np.testing.assert_allclose(z, expected, atol=1e-7)


@pytest.mark.parametrize(
    ("mean", "weights"),
    [
        ("sum(0.3 * prev(y, 2 * Lag + 1), Lag)", [0.3, 0, 0.3, 0, 0.3]),
        ("0.5 ** (Step' + 1) @ prev(y, Step' + 1, 0)", None),
    ],
    ids=["window", "whole past"],
)
def test_a_forecast_reaches_back_as_far_as_its_window(mean, weights):
    text = "object Step : FinSet; object Lag : FinSet 3; sample a <- Normal(0, 1); "
    text += f"observe y : Step <- Normal(a + {mean}, 1e-9)"
    ahead = predictor(text, {"y": Y}, count=2, a=0.0)({"y": np.full(6, np.nan)})["y"].reshape(-1, 6)
    y = list(Y)
    for row in range(ROWS, ROWS + 6):
        each = np.array(weights or 0.5 ** np.arange(1, row + 1))
        y.append(each @ window(y, row, range(1, len(each) + 1)))
    np.testing.assert_allclose(ahead[0], y[ROWS:], atol=1e-7)


SEASONAL = (
    "sample scale <- LogNormal(0, 1)",
    "sample s : Step <- Flat() then Normal(-sum(prev(s, Lag + 1), Lag), scale)",
    "observe y : Step <- Normal(s, 1)",
)


@pytest.mark.parametrize("groups", [None, GROUPS], ids=["series", "panel"])
def test_flat_first_rows_add_nothing_to_the_density(groups):
    by, data = ("", {"y": Y}) if groups is None else (" [by=g]", {"y": Y, "g": groups})

    def log_density(position):
        s = position[1:]
        sums = np.array([s[row] + window(s, row, [1, 2, 3], np.nan, groups).sum() for row in range(ROWS)])
        return normal(position[0]) + normal(sums[~np.isnan(sums)], 0.0, np.exp(position[0])) + normal(Y, s)

    assert_density(morphism_of(SEASONAL[0], SEASONAL[1] + by, SEASONAL[2]), data, log_density)


def test_a_flat_start_has_no_prior_to_simulate():
    with pytest.raises(InferenceError, match="first rows of `s` have an improper prior"):
        morphism_of(*SEASONAL).simulate(None, (2,), {"y": Y})


def test_a_flat_start_is_recentred_and_forecast():
    morphism = morphism_of("sample scale <- LogNormal(-3, 0.5)", *SEASONAL[1:])
    y = np.resize([5.0, -1.0, -7.0, 3.0], ROWS) + Y
    assert [each.site.name for each in hierarchies(morphism.bind(None, {"y": y}).target())] == ["s"]
    result = quivers.fit(morphism, {"y": y}, seed=0)
    assert result.converged

    # Given the scale the states are normal, which leaves one dimension for quadrature.
    sums = sum(np.eye(ROWS, k=-lag) for lag in range(4))[3:]
    logs, means, weights = np.linspace(-6.0, 0.0, 121), [], []
    for log_scale in logs:
        precision = sums.T @ sums * np.exp(-2 * log_scale) + np.eye(ROWS)
        means.append(np.linalg.solve(precision, y))
        evidence = 0.5 * y @ means[-1] - 0.5 * np.linalg.slogdet(precision)[1] - len(sums) * log_scale
        weights.append(evidence + normal(log_scale, -3.0, 0.5))
    mean = np.average(means, 0, np.exp(np.array(weights) - max(weights)))
    # The posterior sd is about 0.4, and a converged fit has at least 400 effective draws.
    np.testing.assert_allclose(result["s"].reshape(-1, ROWS).mean(0), mean, atol=0.1)

    ahead = result.predict({"y": np.full(4, np.nan)}, seed=0)["s"].reshape(-1, 4)
    noise = torch.cat([result["s"].reshape(-1, ROWS)[:, -3:], ahead], 1).unfold(1, 4, 1).sum(-1)
    assert stats.kstest((noise / result["scale"].reshape(-1, 1)).flatten(), "norm").pvalue > 1e-6


KALMAN = """
object Step : FinSet
object State : FinSet 3
object Sensor : FinSet 2
data H : Sensor * State

program kalman : Step -> Unit
    sample F : State * State' <- Normal(0, 1)
    sample log_noise <- Normal(0, 1)
    let m : State * Step = 0 then F @ prev(filtered)
    let P : State * State' * Step = (State == State') then F @ prev(shrunk) @ F' + 0.5 * (State == State')
    let HP : Sensor * State * Step = sum(H[Sensor, State'] * P, State')
    let L = cholesky(sum(HP * H[Sensor'], State) + exp(log_noise) * (Sensor == Sensor'))
    let expected : Sensor * Step = sum(H * m, State)
    observe y : Step * Sensor <- MultivariateNormal(expected, scale_tril=L)
    let W : Sensor * State * Step = solve_lower(L, HP)
    let filtered : State * Step = m + sum(W * solve_lower(L, y - expected), Sensor)
    let shrunk : State * State' * Step = P - sum(W * W[Sensor, State'], Sensor)
"""


def test_a_kalman_filter_matches_dense_algebra():
    rows, random = 7, np.random.default_rng(3)
    H, y = random.normal(size=(2, 3)), random.normal(size=(rows, 2))

    def log_density(position):
        F = position[:9].reshape(3, 3)
        powers = [[np.linalg.matrix_power(F, max(t - s, 0)) * (t >= s) for s in range(rows)] for t in range(rows)]
        loadings = np.kron(np.eye(rows), H) @ np.block(powers) * np.repeat([1.0] + [0.5**0.5] * (rows - 1), 3)
        covariance = loadings @ loadings.T + np.exp(position[9]) * np.eye(2 * rows)
        return normal(position) + stats.multivariate_normal(cov=covariance).logpdf(y.ravel())

    assert_density(loads(KALMAN).morphism, {"H": H, "y": y}, log_density)
