"""Expressions, axes, options, exogenous names and missing values, from source."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, linalg, special, stats

from quivers.dsl import load, loads
from quivers.dsl.builtins import BUILTINS, ElementwiseFunction
from quivers.errors import DataError, InferenceError, QuiversError
from quivers.inference.posterior import Posterior

from support.families import CASES, assert_follows, assert_mean
from support.programs import assert_close, assert_density, assert_lowerings_agree, log_prob, model, normal, tensor

RANDOM = np.random.default_rng(1)
A, B, M, Y = RANDOM.normal(size=3), RANDOM.normal(size=2), RANDOM.normal(size=(3, 2)), RANDOM.normal(size=4)
S, G, NAN = RANDOM.normal(size=(3, 3)), [2, 0, 0, 1], math.nan
SPD = S @ S.T + np.eye(3)
AXES = "object A, B, N : FinSet; data a : A; data b : B; data M : A * B; data S, C : A * A'; data g, h : N\n"
ARRAYS = {"a": A, "b": B, "M": M, "S": S, "C": SPD, "g": G, "h": [1, 1, 0, 1]}


@pytest.mark.parametrize(
    "text",
    ["1 + 2 * 3 - 4 / 5", "-2 ** 2", "2 ** -1", "2 ** 3 ** 2", "-7 % 3", "7.5 % -2", "8 / 4 / 2", "1 < 2 < 2", "1 != 2",
     "not 1 == 2", "not 0 and 0", "1 or 1 and 0", "(1 < 2) + (2 >= 2)", "1 <-1", "1_000 + .5 + 1e-3 + 2.", "+-+1"],
)  # fmt: skip
def test_precedence_is_pythons(text):
    assert_close(model(f"let v = {text}").simulate()["v"], eval(text))


ORACLES = {
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(0, x),
    "lgamma": special.gammaln,
    "normal_cdf": special.ndtr,
    "clamp": np.clip,
    "pi": lambda: math.pi,
    "inf": lambda: math.inf,
}


@pytest.mark.parametrize("name", [name for name, each in BUILTINS.items() if isinstance(each, ElementwiseFunction)])
def test_functions(name):
    arity, values = BUILTINS[name].arity, [0.3, 0.4, 0.9]
    oracle = ORACLES.get(name) or getattr(np, name, None) or getattr(special, name, None)
    assert oracle, f"add `{name}` to ORACLES"
    found = model(f"let v = {name}({', '.join('abc'[:arity])})").simulate(
        None, (), dict(zip("abc", values, strict=True))
    )
    assert_close(found["v"], oracle(*values[:arity]))


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("v = b * a", np.outer(A, B)),
        ("v : B * A = a * b", np.outer(B, A)),
        ("v : B * A = a", np.tile(A, (2, 1))),
        ("v = a' - 2 * a", A - 2 * A[:, None]),
        ("v = a * (A == A')", np.diag(A)),
        ("v = S'", S.T),
        ("v = M @ b", M @ B),
        ("v = a @ M", A @ M),
        ("v = a @ a", A @ A),
        ("v = S @ a", S @ A),
        ("v = S @ M", S @ M),
        ("v = S @ C", S @ SPD),
        ("v = S @ S' @ a", S @ S.T @ A),
        ("v : A = a @ S", A @ S),
        ("v = a @ S @ a", A @ S @ A),
        ("v = a @ (S @ a)", A @ S @ A),
        ("v = M[1]", M[1]),
        ("v = M[2, 1]", M[2, 1]),
        ("v = M[2][1]", M[2, 1]),
        ("v = M[A, 1]", M[:, 1]),
        ("v = M[g]", M[G].T),
        ("v = M[g, h]", M[G, [1, 1, 0, 1]]),
        ("v = M[g][0]", M[G, 0]),
        ("v = S[A, A]", np.diag(S)),
        ("v = S[0]", S[0]),
        ("v : A = S[0]", S[0]),
        ("v = a[2 - A]", A[::-1]),
        ("v = a[g[1]]", A[0]),
        ("v = sum(M, A)", M.sum(0)),
        ("v = sum(M, A * B)", M.sum()),
        ("v = sum(S, A')", S.sum(1)),
        ("v = mean(M, B)", M.mean(1)),
        ("v = min(a) + 2 * max(a)", A.min() + 2 * A.max()),
        ("v = max(a, 0)", np.maximum(A, 0)),
        ("v = sd(M, A)", M.std(0, ddof=1)),
        ("v = var(a)", A.var(ddof=1)),
        ("v = prod(M, B)", M.prod(1)),
        ("v = logsumexp(M, A)", special.logsumexp(M, 0)),
        ("v = softmax(M, B)", special.softmax(M, 1)),
        ("v = cumsum(M, A)", M.cumsum(0)),
        ("v = sum((g == A) * a, A)", A[G]),
        ("v : A * B = [a, 1]", np.stack([A, np.ones(3)], 1)),
        ("v : B * B' = [[1, 2], [3, 4]]", [[1, 2], [3, 4]]),
        ("v = M @ [1, 2]", M @ [1, 2]),
        ("v = b * sum([1, 2, 3])", 6 * B),
        ("v = [5, 6][1]", 6),
        ("v = cholesky(C)", np.linalg.cholesky(SPD)),
        ("v = solve_lower(S, M)", linalg.solve_triangular(S, M, lower=True)),
        ("v = solve_upper(cholesky(C)', solve_lower(cholesky(C), a))", np.linalg.solve(SPD, A)),
    ],
)
def test_axes(statement, expected):
    sized = "let sizes = sum(a) + sum(b) + sum(h)\n"
    assert_close(model(f"{AXES}{sized}let {statement}").simulate(None, (), ARRAYS)["v"], expected)


def test_names_of_functions_and_keywords_can_be_columns():
    data = {
        "score": 1.0,
        "mean": 2.0,
        "low": 3.0,
        "sample": 4.0,
        "data": 5.0,
        "order": 6.0,
        "notes": 7.0,
        "uniform": 8.0,
    }
    text = "observe score <- Normal(mean + exp(low) + sample * data, order + notes + uniform) [low=low - 99 * low]"
    assert_close(model(text).log_joint(None, data), normal(1.0, 22 + math.exp(3), 21))


def test_named_types_and_continued_lines():
    morphism = loads("""
        object V : Real 3  # a comment
        object Grid : V * Real 2
        program p : Unit -> Grid
            sample v : Grid <- Normal(
        # inside brackets
          0,
                1)
            return v
    """).morphism
    assert morphism.rsample(None, (4,)).shape == (4, 3, 2)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_family_scores_data(case):
    morphism, data = loads(case.source()).morphism, {**case.arguments, "x": case.values}
    assert_close(morphism.log_joint(None, data), np.sum(case.log_density(np.array(case.values))), 1e-8)
    if case.family.proper:
        drawn = morphism.simulate(None, (), case.arguments)["x"]
        assert morphism.log_joint(None, data | {"x": drawn}).isfinite()
    with pytest.raises(DataError):
        morphism.log_joint(None, data | {"x": np.broadcast_to(case.outside, np.shape(case.values))})


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_family_has_one_gradient(case):
    """With latents in its arguments and, if it is continuous, as a latent itself."""
    text = case.source().replace("    observe", "    sample u <- Normal(0, 1)\n    observe")
    for name in case.continuous_arguments:
        text = text.replace(f"{name}={name}", f"{name}={name} * exp(0.02 * u)")
    text = text if case.family.discrete else text.replace("observe", "sample")
    data = {**case.arguments, "x": case.values} if case.family.discrete else case.arguments
    assert_lowerings_agree(loads(text).morphism.bind(None, data))


def test_truncation_follows_latent_bounds():
    def truth(v):
        cdf = torch.distributions.Normal(v.u, 1.0).cdf
        return normal(v.u) + normal(v.v, v.u) - (cdf(2 * v.u + 4) - cdf(v.u - 1)).log()

    assert_density("sample u <- Normal(0, 1); sample v <- Normal(u, 1) [low=u - 1, high=2 * u + 4]", {}, truth)
    drawn = model("sample u <- Normal(0, 1); sample v <- Normal(u, 1) [low=u - 1]").simulate(None, 5000)
    assert_follows(drawn["v"] - drawn["u"], stats.truncnorm(-1, np.inf).cdf)


def test_bounds_are_inclusive_and_bind_the_data():
    morphism = model("object N : FinSet; observe y : N <- Poisson(2) [low=1, high=3]")
    kept = stats.poisson(2).pmf([1, 2, 3])
    assert_close(morphism.log_joint(None, {"y": [1, 2, 3]}), np.log(kept / kept.sum()).sum())
    with pytest.raises(DataError, match=r"`y`.* is 4"):
        morphism.log_joint(None, {"y": [1, 4]})


def test_a_latent_outside_its_support_has_no_density():
    morphism = model("sample s <- Flat() [low=0]; observe y <- Normal(0, s)")
    assert_close(morphism.log_joint(None, {"s": [-1.0, 2.0], "y": 1.0}), [-math.inf, normal(1, 0, 2)])


def test_censoring():
    def truth(v):
        cdf = torch.distributions.Normal(v.m, 1.0).cdf
        return normal(v.m) + normal(v.y[2:], v.m) + (1 - cdf(v.y[0])).log() + cdf(v.y[1]).log()

    text = "object N : FinSet; sample m <- Normal(0, 1)\n"
    text += "observe y : N <- Normal(m, 1) [right_censored=c, left_censored=1 - d]"
    assert_density(text, {"y": Y, "c": [1, 0, 0, 0], "d": [1, 0, 1, 1]}, truth)
    counts = model("observe y <- Poisson(2) [more_than=y >= 3]")
    assert_close(counts.log_joint(None, {"y": 3}), stats.poisson(2).logsf(3))


@pytest.mark.parametrize("flags", ["y <= 0", "c"])
def test_a_missing_value_is_never_scored_as_censored(flags):
    text, data = "object N : FinSet; sample m <- Normal(0, 1)\n", {"y": [1, 0, 2, None], "c": [0, 1, 0, 1]}
    plain = model(text + f"observe y : N <- Normal(m, 1) [left_censored={flags}]")
    expected = stats.norm.logpdf([0.5, 0.5, 1.5]).sum() + stats.norm.logcdf(-0.5)
    assert_close(plain.log_joint(None, data | {"m": 0.5}), expected)
    imputed = model(text + f"observe y : N <- Normal(m * prev(y), 1) [left_censored={flags}]")
    expected = stats.norm.logpdf([0.5, 2, -4]).sum() + stats.norm.logcdf(-0.5)
    assert_close(imputed.log_joint(None, data | {"m": 0.5, "y.missing": [-3]}), expected)


def test_censored_rows_cannot_all_be_missing():
    with pytest.raises(DataError, match="the value at which it was censored"):
        model("object N : FinSet; observe y : N <- Exponential(1) [right_censored=c]").bind(
            None, {"y": [1, None, None], "c": [0, 1, 1]}
        )


def test_ordered():
    text = "object K : FinSet 3; sample v : K <- Normal(0, 1) [ordered, low=0]"
    drawn = assert_density(text, {}, lambda v: normal(v.v) + math.log(6 * 8)).simulate(None, 4000)["v"]
    assert_follows(drawn[:, 2], lambda x: stats.halfnorm.cdf(x) ** 3)
    text = "object K : FinSet 2; sample v : K <- Normal([0, 1], 1) [ordered]"
    drawn = assert_density(text, {}, lambda v: normal(v.v, [0, 1])).simulate(None, 4000)["v"]
    assert_follows(drawn.diff(), stats.truncnorm(-(0.5**0.5), np.inf, 1, 2**0.5).cdf)


@pytest.mark.parametrize("statement", ["sample b <- Flat()", "score b = a"])
def test_simulation_refuses_by_line(statement):
    with pytest.raises(InferenceError, match="<source>:3"):
        model(f"sample a <- Normal(0, 1); {statement}").simulate()


def test_draws_are_independent_and_reparameterised():
    morphism = model("object K : FinSet 2; param w : K = [1, 2]; sample v : K <- Normal(w, 1)")
    drawn = morphism.simulate(None, (50, 80))["v"].reshape(-1, 2)
    assert_mean(drawn.detach().prod(1), 2.0)
    [w] = morphism.parameters()
    assert_close(torch.autograd.grad(drawn.mean(0).sum(), w)[0], [1, 1])


SIZED = "object A : FinSet 3; object B : FinSet 2; object N : FinSet 4\n"


@pytest.mark.parametrize(
    ("statements", "data", "expected"),
    [
        ("let v : A = x", {"x": 2.0}, [2, 2, 2]),
        ("let v : A * B = x", {"x": M}, M),
        ("let v : B * A = x", {"x": M.T}, M.T),
        ("let u = 2 * x; let v : A = u", {"x": A}, 2 * A),
        ("let u = x * B; let v : A * B = u", {"x": M}, M * [0, 1]),
        ("let u = x * A; let v = u", {"x": A}, A * [0, 1, 2]),
        ("let v : A = x @ B", {"x": M}, M[:, 1]),
        ("let u = x @ B; let v : A = u", {"x": M}, M[:, 1]),
        ("let v : B = A @ x", {"x": M}, [0, 1, 2] @ M),
        ("let u : B = mean(x, A); let v : A = x @ u", {"x": M}, M @ M.mean(0)),
        ("let v : A = sum(x, B)", {"x": M}, M.sum(1)),
        ("let v = sum(w * x) + p[1]", {"x": A, "w": A, "p": B}, A @ A + B[1]),
        ("let v : A = x - mean(x)", {"x": A}, A - A.mean()),
        ("let v = mean(x)", {"x": A}, A.mean()),
        ("let v = x", {"x": 2.0}, 2),
        ("let u = x - mean(x); let v : A = u", {"x": A[:, None]}, A - A.mean()),
        ("let v : A = cumsum(x)", {"x": A}, A.cumsum()),
        ("let v : A = softmax(x)", {"x": A}, special.softmax(A)),
        ("let v : A * A' = x - x'", {"x": A}, A[:, None] - A),
        ("let v : A * A' = x", {"x": S}, S),
        ("let v : A = x @ A", {"x": S}, S @ [0, 1, 2]),
        ("let v : A * A' = cholesky(x)", {"x": SPD}, np.linalg.cholesky(SPD)),
        ("let v : A = cholesky(x) @ A", {"x": SPD}, np.linalg.cholesky(SPD) @ [0, 1, 2]),
        ("let v : N = A[g] + u[g]", {"g": G, "u": A}, A[G] + G),
        ("let v : N = u[g] + A[g]", {"g": G, "u": A}, A[G] + G),
        ("let v : N = (u + A)[g]", {"g": G, "u": A}, A[G] + G),
        ("let v : N = u[g]", {"g": G, "u": A}, A[G]),
        ("let v : N = A[g] + u[g] @ B", {"g": G, "u": M}, M[G, 1] + G),
        ("let v : N = A[g - 1]", {"g": np.add(G, 1)}, G),
        ("let v : A = x - x[0]", {"x": A}, A - A[0]),
        ("let v : A = x[0] then prev(v) + x", {"x": A}, A.cumsum()),
        ("let v : A = X[A, 0] + X @ B", {"X": M}, M.sum(1)),
    ],
)
def test_exogenous_names_take_the_axes_that_their_uses_expect(statements, data, expected):
    assert_close(model(SIZED + statements).simulate(None, (), data | {"unused": "text"})["v"], expected)


@pytest.mark.parametrize(
    ("statement", "data", "expected"),
    [
        ("observe y : N <- Categorical(p)", {"p": [1, 1, 2]}, [0.5, 0.25, 0.25, 0.25]),
        ("observe y : N <- Categorical(p)", {"p": [[1, 1, 2]] * 4}, [0.5, 0.25, 0.25, 0.25]),
        (
            "observe y : N <- Categorical(softmax(A * x))",
            {"x": Y},
            special.softmax(np.outer(Y, range(3)), 1)[range(4), G],
        ),
        ("observe y : N <- Categorical(where(c, [1, 1, 2], 1))", {"c": [1, 1, 0, 0]}, [0.5, 0.25, 1 / 3, 1 / 3]),
        ("observe y : N <- OrderedLogistic(0, c)", {"c": special.logit([0.1, 0.4])}, [0.6, 0.1, 0.1, 0.3]),
        (
            "marginalize z : B <- Categorical(p then P[prev(z)]) [over=N];  observe y : N <- Categorical(E[z])",
            {"p": [1, 0], "P": [[0, 1], [1, 0]], "E": [[0.1, 0.2, 0.7], [0.3, 0.6, 0.1]]},
            [0.7, 0.3, 0.1, 0.6],
        ),
    ],
)
def test_data_may_supply_the_categories(statement, data, expected):
    assert_close(model(SIZED + statement).log_joint(None, data | {"y": G}), np.log(expected).sum())


def test_sizes_never_choose_an_axis():
    with pytest.raises(DataError, match=r"data x : A\n +data x : B"):
        model(SIZED + "let v : A * B = x").simulate(None, (), {"x": A})


def test_a_key_never_clamps_a_latent():
    assert model("sample a <- Normal(0, 1)").simulate(None, 5, {"a": 1.0})["a"].std() > 0


@pytest.mark.parametrize("options", ["", "[by=g]"])
def test_a_fit_that_would_score_no_row_is_refused(options):
    text = "object N : FinSet; sample m <- Normal(0, 1); observe y : N <- Normal(m * prev(y, {}), 1) " + options
    data, longest = {"y": [1, 2, 3, 4], "g": [0, 1, 1, 1]}, 3 if options else 4
    with pytest.raises(DataError, match="none is scored"):
        model(text.format(longest)).bind(None, data)
    assert_lowerings_agree(model(text.format(longest - 1)).bind(None, data))


def test_sample_in_place_of_the_only_observe_is_refused():
    with pytest.raises(DataError, match="Write `observe`"):
        model("object N : FinSet; sample m <- Normal(0, 1); sample y : N <- Normal(m, 1)").bind(None, {"y": A})


@pytest.mark.parametrize("labels", [[0, 1, 2], [1, 2, 3], [1990, 2000, 2010], ["a8", "a9", "a10"]])
@pytest.mark.parametrize("expression", ["g == A", "A[g] == A", "A != g", "g >= A", "0 < g - A", "A <= g <= A"])
def test_a_column_beside_positions_gives_positions(expression, labels):
    found = model(AXES + f"sample e : A <- Normal(0, 1); let u : N = e[g]; let v : N * A = {expression}")
    g, positions = np.array(G)[:, None], np.arange(3)
    expected = eval("g == A" if expression == "A <= g <= A" else expression, {"g": g, "A": positions})
    assert_close(found.simulate(None, (), {"g": [labels[at] for at in G]})["v"], expected)


@pytest.mark.parametrize(
    ("expression", "values", "expected"),
    [
        ("prod(a)", [2, 3, 4], 24),
        ("prod(a)", [5, -5, 5], -125),
        ("prod(a)", [5, 0, 5], 0),
        ("log10(a)", [1000, 1e15, 0.001], [3, 15, -3]),
        ("log2(a)", [2**29, 1, 0], [29, 0, -math.inf]),
    ],
)
def test_whole_results_of_data_are_exact(expression, values, expected):
    assert model(AXES + f"let v = {expression}").simulate(None, (), {"a": values})["v"].tolist() == expected


def test_exact_results_keep_their_gradient_in_the_data():
    a = tensor([2, 10, 4]).requires_grad_()
    model(AXES + "score s = prod(a) + sum(log10(a))").log_joint(None, {"a": a}).backward()
    assert_close(a.grad, 80 / a + 1 / (a * math.log(10)))


@pytest.mark.parametrize(
    ("likelihood", "oracle", "high"),
    [("Normal(0, s)", lambda s: stats.norm.pdf(1, 0, s), 12), ("Bernoulli(s)", lambda s: s, 1)],
)
@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("y", [[1], [1, None]])
def test_a_latent_stays_where_its_uses_allow(likelihood, oracle, high, backend, y):
    text = f"object N : FinSet; sample s <- Normal(0, 1); observe y : N <- {likelihood}"
    binding = model(text).bind(None, {"y": y})
    grid = np.linspace(-30, 30, 3001)
    densities = np.exp(Posterior.of(binding, backend).evaluate(grid[:, None])[0])
    assert densities[abs(grid) < 2].all()
    evidence = integrate.quad(lambda s: stats.norm.pdf(s) * oracle(s), 0, high)[0]
    assert_close(np.trapezoid(densities, grid), evidence, 1e-7)


@pytest.mark.parametrize(
    "call", [lambda: load("object A : FinSet\n"), lambda: load(None), lambda: loads(b""), lambda: loads("", [abs])]
)
def test_loading_the_wrong_kind_of_thing(call):
    with pytest.raises(QuiversError, match=r"takes|must be a dict"):
        call()


def test_stacked_columns_and_labels():
    text = (
        "object N, K, G : FinSet; data X : N * K = [p, q]; sample b : K <- Normal(0, 1); sample a : G <- Normal(0, 1)\n"
    )
    data = {"q": Y[::-1].copy(), "p": Y, "y": Y, "g": [30, 7, 7, 10]}
    morphism = assert_density(
        text + "observe y : N <- Normal(X @ b + a[g] + g, 1)",
        data,
        lambda v: normal(v.a) + normal(v.b) + normal(v.y, v.b[0] * v.p + v.b[1] * v.q + v.a[G] + v.g),
    )
    assert morphism.bind(None, data).dataset.coordinates == {"K": ("p", "q"), "G": (7, 10, 30)}


def test_short_data_shorten_the_axis_everywhere():
    text = "object N : FinSet 100; observe y : N <- Normal(N - mean(N), 1)"
    assert_close(model(text).log_joint(None, {"y": Y}), normal(Y, np.arange(4) - 1.5))
    assert model(text).simulate()["y"].shape == (100,)


@pytest.mark.parametrize(
    "statement",
    [
        "sample a : N <- Normal(0, 1)",
        "param a : N = 0",
        "let a = N[0]",
        "observe w : N <- Dirichlet(1)",
        "marginalize z : N <- Categorical(uniform);  let a = z",
    ],
)
def test_short_data_are_refused_where_the_axis_must_be_whole(statement):
    with pytest.raises(DataError, match="must cover"):
        model(f"object N : FinSet 9; {statement}; observe y : N <- Normal(0, 1)").bind(None, {"y": Y, "w": [0.25] * 4})


def test_missing_values_that_are_read_become_latents():
    def truth(v):
        y = torch.stack([v.y[0], v.y_missing[0], v.y[2], v.y_missing[1]])
        return normal(v.a) + log_prob("LogNormal", y[1:], v.a * y[:-1], 1)

    text = "object T : FinSet; sample a <- Normal(0, 1); observe y : T <- LogNormal(a * prev(y), 1)"
    assert_density(text, {"y": [1.0, NAN, 2.0, NAN]}, truth)
    with pytest.raises(DataError, match="discrete"):
        model(text.replace("LogNormal(a * prev(y), 1)", "Poisson(1 + prev(y))")).bind(None, {"y": [1, NAN, 2]})


def test_a_missing_predictor_is_imputed_from_its_own_observe():
    def truth(v):
        x = torch.cat([v.x[:1], v.x_missing])
        return normal(x) + normal(v.y, 2 * x)

    text = "object N : FinSet; observe x : N <- Normal(0, 1); observe y : N <- Normal(2 * x, 1)"
    assert_density(text, {"x": [1.0, NAN], "y": B}, truth)
    with pytest.raises(DataError, match="Only observed data"):
        model("object N : FinSet; observe y : N <- Normal(x, 1)").bind(None, {"x": [1.0, NAN], "y": B})


def test_a_partly_missing_multivariate_normal_scores_its_marginal():
    def truth(v):
        covariance = v.C * v.m.exp()
        kept = log_prob("MultivariateNormal", [1, 2], v.m.expand(2), covariance[::2, ::2])
        return normal(v.m) + kept + log_prob("MultivariateNormal", A, v.m.expand(3), covariance)

    text = "object N, K : FinSet; sample m <- Normal(0, 1); observe y : N * K <- MultivariateNormal(m, exp(m) * C)"
    assert_density(text, {"y": [[1, NAN, 2], [NAN] * 3, A], "C": SPD}, truth)


def test_log_joint_is_differentiable_in_data_and_takes_batches():
    y, m = tensor(Y).requires_grad_(), tensor([[0.0], [1.0]])
    density = model("object N : FinSet; sample m <- Normal(0, 1); observe y : N <- Normal(m, 1)").log_joint(
        None, {"y": y, "m": m}
    )
    assert_close(density, [[normal(0) + normal(Y)], [normal(1) + normal(Y, 1)]])
    assert_close(torch.autograd.grad(density.sum(), y)[0], 1 - 2 * Y)


def test_observed_labels_are_categories():
    morphism = model("object N, K : FinSet; sample w : K <- Dirichlet(1); observe y : N <- Categorical(w)")
    assert_close(morphism.log_joint(None, {"y": ["b", "a", None, "b"], "w": [0.3, 0.7]}), math.log(0.7 * 0.3 * 0.7))


def test_a_product_with_indexed_coefficients_is_by_row_without_an_annotation():
    rows, coefficients, groups = np.arange(6.0).reshape(3, 2), np.array([[1.0, 2], [3, 5]]), [1, 0, 1]
    morphism = model("object Obs, G, K : FinSet; data X : Obs * K; data b : G * K; data g : Obs; let m = X @ b[g]")
    found = morphism.simulate(None, (), {"X": rows, "b": coefficients, "g": groups})["m"]
    assert_close(found, (rows * coefficients[groups]).sum(1))
