"""Every row of the table of families against SciPy, torch and finite differences."""

import itertools
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats

from quivers.distributions import FAMILIES
from quivers.errors import CheckError, InferenceError
from quivers.ir import Axis, data, graph, iota, total, variable
from quivers.ir.functions import exp, sigmoid, softmax, stack, where
from quivers.ir.simplify import simplify

from support.families import (
    CASES,
    CENTRE,
    COVARIANCE,
    PROPER,
    ROWS,
    UNIVARIATE,
    K,
    assert_follows,
    assert_mean,
    draw,
    evaluate,
    gradients,
    scalar,
    tensor,
)


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=str)


def in_torch(case):
    arguments = {name: tensor(value) for name, value in case.arguments.items()}
    if case.name == "Multinomial":
        arguments["total_count"] = case.arguments["total_count"]
    return getattr(torch.distributions, case.name)(**arguments, **({"dim": K.size} if "LKJ" in case.name else {}))


IN_TORCH = [case for case in CASES if hasattr(torch.distributions, case.name) and "mean" not in case.arguments]


def test_the_table_covers_every_family_and_form():
    assert len(FAMILIES) == 44
    forms = {(name, form) for name, family in FAMILIES.items() for form in family.forms}
    # `ICAR` takes a table of neighbours, and has tests of its own.
    assert {(case.name, tuple(case.arguments)) for case in CASES} == forms - {("ICAR", ("first", "second"))}


def test_importing_loads_neither_numba_nor_scipy():
    script = "import sys, quivers.distributions; assert not {'numba', 'scipy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@over(CASES)
@pytest.mark.parametrize("leaf", [variable, data])
def test_density_matches_scipy(case, leaf):
    density = case.distribution(leaf).log_density(leaf("x", case.axes))
    assert_allclose(evaluate(density, (ROWS,), case.inputs)[0], case.log_density(case.values), 1e-11, 1e-12)


@over([case for case in IN_TORCH if case.name != "GeneralizedPareto"])  # Torch's fails in float64.
def test_density_matches_torch(case):
    density = evaluate(case.distribution().log_density(case.x, inside=True), (ROWS,), case.inputs)[0]
    assert_allclose(density, in_torch(case).log_prob(tensor(case.values)), 1e-6)


@over(CASES)
@pytest.mark.parametrize("extra", [ROWS, Axis(2, "Index", 5, 2)], ids=["rows", "index"])
def test_arguments_may_vary_along_rows_or_a_summed_out_index(case, extra):
    distribution = case.distribution().map(lambda node: node + 0.0 * iota(extra), case.axes)
    axes = tuple({ROWS: None, extra: None})
    density = evaluate(distribution.log_density(case.x), axes, case.inputs)[0].reshape(ROWS.size, -1)
    assert_allclose(density - tensor(case.log_density(case.values))[:, None], 0, atol=1e-10)


@over(CASES)
def test_density_is_minus_infinity_outside_the_support(case):
    for outside in (case.outside, math.nan, -math.inf):
        inputs = case.inputs | {"x": tensor(np.broadcast_to(outside, np.shape(case.values)))[None]}
        assert (evaluate(case.distribution().log_density(case.x), (ROWS,), inputs) == -math.inf).all()


@over(UNIVARIATE)
def test_tails_match_scipy(case):
    points = [case.values] if case.name == "VonMises" else [case.values, [-math.inf, -7.5, 2.5, math.inf]]
    for upper, oracle in [(False, case.oracle.cdf), (True, case.oracle.sf)]:
        tail = evaluate(case.distribution().log_tail(case.x, upper), (ROWS,), case.inputs | {"x": tensor(points)})
        expected = oracle(np.floor(points) if case.family.discrete else np.array(points))
        assert_allclose(tail.exp(), expected, 1e-10, 1e-14)


@over([case for case in UNIVARIATE if case.name != "VonMises"])
def test_the_cdf_rises_over_all_floats(case):
    sizes = 10.0 ** np.arange(-320, 309, 4)
    inputs = case.inputs | {"x": tensor([*-sizes[::-1], 0, *sizes])}
    cdf, rest = (evaluate(case.distribution().log_tail(variable("x"), upper), (), inputs).exp() for upper in (0, 1))
    assert (cdf.diff() >= -1e-14).all()
    assert_allclose(cdf + rest, 1, 1e-13)


def assert_gradient_matches_differences(case, node):
    names = case.continuous_arguments + ["x"] * (not case.family.discrete)
    variables = [case.x if name == "x" else case.distribution().arguments[name] for name in names]
    value = total(where(node > -math.inf, node, 0.0), [ROWS])
    inputs = {name: each.requires_grad_() for name, each in case.inputs.items()}
    by_autograd = torch.autograd.grad(
        evaluate(value, (), inputs) + sum(0 * each.sum() for each in inputs.values()), [inputs[name] for name in names]
    )
    for name, slope, expected in zip(names, gradients(value, variables, case.inputs), by_autograd, strict=True):
        direction = torch.randn_like(slope)
        if "matrix" in name or (name, case.name) == ("x", "Wishart"):
            direction = direction + direction.mT
        moved = case.inputs | {name: case.inputs[name] + 1e-6 * torch.stack([direction, -direction])}
        after, before = evaluate(value, (), moved).expand(2)
        assert_allclose((slope * direction).sum(), (after - before) / 2e-6, atol=1e-5 * (1 + slope.norm()))
        assert_allclose(slope, expected[0], 1e-8, 1e-10)


@over(CASES)
def test_density_gradient(case):
    assert_gradient_matches_differences(case, case.distribution().log_density(case.x, inside=True))


@over(UNIVARIATE)
@pytest.mark.parametrize("upper", [False, True])
def test_tail_gradient(case, upper):
    assert_gradient_matches_differences(case, case.distribution().log_tail(case.x, upper))


@over([case for case in PROPER if case.family.discrete])
def test_probabilities_sum_to_one(case):
    values = list(itertools.product(range(8), repeat=3)) if case.family.event_rank else range(150)
    density = case.distribution(axes=case.axes[1:]).log_density(variable("x", case.axes[1:]))
    assert_allclose(evaluate(density, (), case.inputs | {"x": tensor(values)}).exp().sum(), 1, 1e-12)


@over([case for case in UNIVARIATE if not case.family.discrete and case.name != "VonMises"])
def test_density_integrates_to_one_in_unconstrained_space(case):
    distribution = case.distribution(axes=())
    value, log_jacobian = distribution.support.constrain(variable("u"))
    t = (torch.arange(-20000, 20000, dtype=torch.float64) + 0.5) / 1000
    density = evaluate(distribution.log_density(value) + log_jacobian, (), case.inputs | {"u": t.sinh()})
    assert_allclose((density.exp().nan_to_num() * t.cosh()).sum() / 1000, 1, 1e-6)


@over(UNIVARIATE)
def test_draws_follow_the_cdf(case, generator):
    draws = draw(case.distribution(), 10_000, case.inputs)
    assert draws.shape == (10_000, ROWS.size) and draws.dtype == torch.float64
    assert_follows(draws, case.oracle.cdf, case.family.discrete)


@over([case for case in PROPER if case.family.event_rank])
def test_vector_and_matrix_draws_follow_their_marginals(case, generator):
    draws = draw(case.distribution(), 5000, case.inputs)
    assert evaluate(case.distribution().support.contains(case.x), (ROWS,), case.inputs | {"x": draws}).all()
    draws, direction = draws.flatten(0, 1).numpy(), np.array([1.0, -2.0, 0.5])
    variance = direction @ COVARIANCE @ direction
    if case.name == "MultivariateNormal":
        assert_follows(draws @ direction, stats.norm(direction @ CENTRE, math.sqrt(variance)).cdf)
    elif case.name == "MultivariateStudentT":
        assert_follows(draws @ direction, stats.t(case.arguments["df"], direction @ CENTRE, math.sqrt(variance)).cdf)
    elif case.name == "Wishart":
        assert_follows(draws @ direction @ direction / variance, stats.chi2(case.arguments["df"]).cdf)
    elif case.name == "LKJCholesky":
        shape = case.arguments["concentration"] - 1 + K.size / 2
        for i, j in itertools.combinations(range(K.size), 2):
            assert_follows((draws[:, i] * draws[:, j]).sum(-1), stats.beta(shape, shape, -1, 2).cdf)
    else:
        assert_mean(draws, case.oracle.mean())
        assert_mean((draws - case.oracle.mean()) ** 2, np.diag(case.oracle.cov()))


@over([case for case in IN_TORCH if in_torch(case).has_rsample])
def test_draws_are_differentiable_where_torch_has_rsample(case):
    inputs = {name: value.requires_grad_() for name, value in case.inputs.items() if name != "x"}
    slopes = torch.autograd.grad(draw(case.distribution(), 5, inputs).square().sum(), list(inputs.values()))
    assert all(slope.isfinite().all() and slope.any() for slope in slopes)


@over(CASES)
def test_valid_arguments_meet_the_conditions(case):
    for condition in case.distribution().conditions:
        assert evaluate(condition.holds, condition.holds.axes, case.inputs).all()


@pytest.mark.parametrize(
    ("distribution", "message"),
    [
        (scalar("Flat"), "improper"),
        (scalar("Normal", 0, -1), "`scale` must be positive, but is -1"),
        (scalar("Normal", math.nan, 1), "`loc` must be finite"),
        (scalar("StudentT", math.inf), "`df` must be finite"),
        (scalar("Bernoulli", logits=math.nan), "not a number"),
        (scalar("Uniform", 2, 1), "`low` must be below `high`"),
        (scalar("Poisson", -1), "`rate` must not be negative"),
        (scalar("Bernoulli", 1.5), "between 0 and 1"),
        (scalar("Geometric", 0), "above 0"),
        (scalar("Binomial", 2.5, 0.5), "whole number"),
        (scalar("Categorical", 0), "sum of `probs`"),
        (scalar("OrderedLogistic", 0, stack([0, 2, 1], K)), "`cutpoints` must increase"),
        (scalar("MultivariateNormal", 0, 1, axes=(K,)), "positive definite"),
        (scalar("MultivariateNormal", 0, iota(K) <= iota(K.primed()), axes=(K,)), "symmetric"),
        (scalar("MultivariateNormal", 0, scale_tril=1, axes=(K,)), "lower triangular"),
        (scalar("Wishart", 2, scale_tril=iota(K) >= iota(K.primed()), axes=(K, K.primed())), "`df` must exceed"),
        (scalar("Beta", 1, 1, low=2), "bounds must leave"),
        (scalar("Poisson", 1, low=1.2, high=1.8), "bounds must leave"),
    ],
)
def test_invalid_arguments_cannot_be_simulated(distribution, message):
    with pytest.raises(InferenceError, match=message):
        draw(distribution, 2)


def test_evident_conditions_are_left_out():
    u = variable("u", [ROWS])
    assert not scalar("Poisson", (1.0 - sigmoid(u)) * exp(u) + sigmoid(u) * 2.0).conditions
    assert not scalar("Bernoulli", sigmoid(u)).conditions
    assert not scalar("Categorical", softmax(variable("w", [K]), [K])).conditions
    assert scalar("Poisson", exp(u) - 1.0).conditions
    assert scalar("Normal", 0, abs(u)).conditions


@pytest.mark.parametrize(
    ("name", "positional", "keywords", "message"),
    [
        ("Normal", 3, [], "takes 2 arguments"),
        ("Flat", 1, [], "takes no arguments"),
        ("Normal", 1, [], "missing `scale`"),
        ("Normal", 1, ["scael"], "Did you mean `scale`"),
        ("Normal", 2, ["loc"], "`loc` twice"),
        ("Bernoulli", 1, ["logits"], "`probs` and `logits` together"),
        ("NegativeBinomial", 0, ["mean"], "missing `dispersion`"),
        ("NegativeBinomial", 1, ["mean"], "`total_count` and `mean` together"),
    ],
)
def test_bad_arguments_are_named(name, positional, keywords, message):
    with pytest.raises(CheckError, match=message):
        FAMILIES[name].parameters(positional, keywords)


@over(CASES)
def test_positional_arguments_follow_the_table(case):
    if tuple(case.arguments) == case.family.forms[0]:
        assert [each.name for each in case.family.parameters(len(case.arguments), [])] == list(case.arguments)


def test_scalar_arguments_spread_over_the_event():
    assert_allclose(evaluate(scalar("Categorical", 1).log_density(variable("x")), (), {"x": tensor([1])}), -math.log(3))
    inputs = {"x": tensor([[0.2, 0.3, 0.5]])}
    density = scalar("Dirichlet", 2, axes=(K,)).log_density(variable("x", [K]))
    assert_allclose(evaluate(density, (), inputs), stats.dirichlet([2, 2, 2]).logpdf([0.2, 0.3, 0.5]))


@over([case for case in CASES if case.family.has_marginals])
def test_a_partly_missing_vector_scores_its_marginal(case):
    present = np.array([[1, 0, 1], [0, 0, 1], [1, 1, 1], [0, 0, 0]], dtype=bool)
    inputs = case.inputs | {"present": tensor([present]), "x": tensor([np.where(present, case.values, math.nan)])}
    density = case.distribution().log_density(case.x, present=data("present", case.axes))
    df = case.arguments.get("df", math.inf)
    expected = [
        stats.multivariate_t(np.array(CENTRE)[kept], COVARIANCE[kept][:, kept], df).logpdf(np.array(x)[kept])
        for x, kept in zip(case.values[:3], present[:3], strict=True)
    ]
    assert_allclose(evaluate(density, (ROWS,), inputs)[0], [*expected, 0], atol=1e-12)
    slopes = gradients(total(density, [ROWS]), list(case.distribution().arguments.values()), inputs)
    assert all(slope.isfinite().all() for slope in slopes)


ETA, THETA = variable("eta", [ROWS]), exp(variable("theta"))


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [
        (scalar("Normal", ETA, THETA), []),
        (scalar("StudentT", THETA, ETA, 2), ["log1p"]),
        (scalar("Poisson", exp(ETA)), ["exp"]),
        (scalar("Poisson", THETA), []),
        (scalar("Gamma", THETA, THETA), []),
        (scalar("Bernoulli", sigmoid(ETA)), ["softplus"]),
        (scalar("Bernoulli", ETA), ["log"]),
        (scalar("Binomial", data("n", [ROWS]), sigmoid(ETA)), ["softplus"]),
        (scalar("MultivariateNormal", ETA, variable("s", [K, K.primed()]), axes=(ROWS, K)), []),
    ],
)
def test_common_densities_call_few_functions_for_each_row(distribution, expected):
    density = distribution.log_density(data("x", (ROWS, *distribution.axes)), inside=True)
    per_row = [node.op for node in graph.walk(simplify([total(density, [ROWS])])) if node.free and ROWS in node.axes]
    costly = {"exp", "expm1", "log", "log1p", "sigmoid", "softplus", "lgamma", "pow", "kernel", "cholesky"}
    assert [op for op in per_row if op in costly] == expected
