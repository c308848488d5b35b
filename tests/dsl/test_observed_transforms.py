"""`observe f(y)`, against SciPy's distributions of `y` itself and against numerical Jacobians."""

import numpy as np
import pytest
from pytest import approx
from scipy import special, stats

import quivers
from quivers.errors import DataError, InferenceError
from quivers.inference.calibration.replications import Replications

from support.programs import assert_lowerings_agree, model, predictor

A, Y, N = 0.4, np.array([0.2, 0.5, 0.7]), np.array([2.0, -3.0, 4.0])
NORMAL, LOGNORMAL = stats.norm(A), stats.lognorm(1, scale=np.exp(A))
TRANSFORMS = {
    "log(y)": np.log,
    "sqrt(y)": np.sqrt,
    "logit(y)": special.logit,
    "log(y / (2 - y))": lambda y: np.log(y / (2 - y)),
    "log1p(y)": np.log1p,
    "-log10(y / 1000)": lambda y: -np.log10(y / 1000),
    "pi() / y": lambda y: np.pi / y,
    "(y - 0.6) ** 3": lambda y: (y - 0.6) ** 3,
    "2 ** square(y)": lambda y: 2 ** (y * y),
    "asin(sqrt(y))": lambda y: np.arcsin(np.sqrt(y)),
    "tanh(softplus(sinh(1 - y)))": lambda y: np.tanh(np.log1p(np.exp(np.sinh(1 - y)))),
    "acos(sigmoid(atan(expm1(y))))": lambda y: np.arccos(special.expit(np.arctan(np.expm1(y)))),
    "y / n": lambda y: y / N,
    "a * log(y + a)": lambda y: A * np.log(y + A),
    "box_cox(y, -a)": lambda y: special.boxcox(y, -A),
}


def program(target, call="Normal(a, 1)"):
    return model(text(target, call))


def text(target, call):
    return (
        "function box_cox(x, power) = (x ** power - 1) / power\nobject N : FinSet\nprogram p : Unit -> Unit\n"
        f"    sample a <- Exponential(1)\n    observe {target} : N <- {call}"
    )


@pytest.mark.parametrize("target", TRANSFORMS)
def test_the_density_has_its_jacobian(target):
    f, morphism, data = TRANSFORMS[target], program(target), {"y": Y, "n": N}
    expected = NORMAL.logpdf(f(Y)) + np.log(abs(f(Y + 1e-6) - f(Y - 1e-6)) / 2e-6)
    assert morphism.log_joint(None, data | {"a": A}).item() == approx(expected.sum() - A, abs=1e-7)
    if target in ("logit(y)", "y / n", "box_cox(y, -a)"):
        assert_lowerings_agree(morphism.bind(None, data))


@pytest.mark.parametrize("target", TRANSFORMS)
def test_draws_are_on_the_scale_of_the_column_and_so_are_bounds(target):
    f = TRANSFORMS[target]
    y = predictor(text(target, "Normal(a, 1) [low=0.1, high=0.9]"), {"y": Y, "n": N}, a=A)()["y"].numpy()
    low, high = (NORMAL.cdf(f(np.full(3, end))) for end in (0.1, 0.9))
    uniform = (NORMAL.cdf(f(y.reshape(-1, 3))) - low) / (high - low)
    assert stats.kstest(uniform.ravel(), "uniform").pvalue > 1e-6


OPTIONS = [
    ("", [1.0, np.nan], LOGNORMAL.logpdf(1)),
    ("[low=0.5]", [1.0, 2], (LOGNORMAL.logpdf([1, 2]) - LOGNORMAL.logsf(0.5)).sum()),
    ("[low=-1, high=3]", [1.0, 2], (LOGNORMAL.logpdf([1, 2]) - LOGNORMAL.logcdf(3)).sum()),
    ("[right_censored=c]", [1.0, 2], LOGNORMAL.logpdf(1) + LOGNORMAL.logsf(2)),
    ("[left_censored=c, weights=t]", [1.0, 2], LOGNORMAL.logpdf(1) + 3 * LOGNORMAL.logcdf(2)),
    ("[interval_end=t]", [1.0, 0], LOGNORMAL.logpdf(1) + LOGNORMAL.logcdf(3)),
    ("[hurdle=0.3]", [0.0, 2], np.log(0.21) + LOGNORMAL.logpdf(2)),
]


@pytest.mark.parametrize(("options", "y", "expected"), OPTIONS, ids=[case[0] or "missing" for case in OPTIONS])
@pytest.mark.parametrize(("target", "mean"), [("log(y)", "a"), ("-log(y)", "-a"), ("log(y) / n", "a / n")])
def test_options_are_those_of_the_lognormal(target, mean, options, y, expected):
    morphism = program(target, f"Normal({mean}, 1) {options}")
    data = {"y": y, "c": [0, 1], "t": [1.0, 3], "n": [1.0, -1]}
    assert morphism.log_joint(None, data | {"a": A}).item() == approx(expected - A)
    if "n" in mean:
        assert_lowerings_agree(morphism.bind(None, data))


@pytest.mark.parametrize(
    ("target", "y"),
    [("log(y)", -1), ("log(y)", 0), ("sqrt(y)", 0), ("logit(y)", 1), ("y ** 2", -1), ("box_cox(y, a)", 0)],
)
def test_a_value_outside_the_domain_is_a_data_error(target, y):
    with pytest.raises(DataError, match="`y` must"):
        program(target).log_joint(None, {"a": A, "y": [0.5, y]})


def test_a_draw_outside_the_image_is_refused_unless_a_bound_cuts_it_off():
    with pytest.raises(InferenceError, match=r"`sqrt\(y\)` cannot be"):
        predictor(text("sqrt(y)", "Normal(a, 1)"), {"y": Y}, a=A)()["y"]
    y = predictor(text("sqrt(y)", "Normal(a, 1) [low=0]"), {"y": Y}, a=A)()["y"].numpy().ravel()
    assert stats.kstest(np.sqrt(y), stats.truncnorm(-A, np.inf, A).cdf).pvalue > 1e-6


@pytest.mark.parametrize("sign", [1, -1])
def test_box_cox_is_normalised_by_bounds_at_its_ends(sign):
    morphism = program(f"box_cox(y, {sign} * a)", "Normal(a, 1) [low=0, high=inf()]")
    kept = NORMAL.logsf(-1 / A) if sign > 0 else NORMAL.logcdf(1 / A)
    expected = NORMAL.logpdf(special.boxcox(Y, sign * A)) + (sign * A - 1) * np.log(Y) - kept
    assert morphism.log_joint(None, {"a": A, "y": Y}).item() == approx(expected.sum() - A)
    assert_lowerings_agree(morphism.bind(None, {"y": Y}))


@pytest.mark.parametrize(
    ("target", "call"),
    [("log(y)", "Normal(a + log(prev(y)), 1)"), ("log(y) - log(prev(y))", "Normal(a, 1)")],
)
def test_a_series_is_scored_imputed_and_forecast(target, call):
    morphism = program(target, call)
    expected = LOGNORMAL.logpdf(Y[1:] / Y[:-1]).sum() - np.log(Y[:-1]).sum() - A
    assert morphism.log_joint(None, {"a": A, "y": Y}).item() == approx(expected)
    gappy = {"y": [Y[0], np.nan, Y[2]]}
    assert morphism.log_joint(None, gappy | {"a": A, "y.missing": Y[1:2]}).item() == approx(expected)
    assert_lowerings_agree(morphism.bind(None, gappy))
    last = predictor(text(target, call), {"y": Y}, a=A)(steps=2)["y"].numpy()[..., -1].ravel()
    assert stats.kstest(np.log(last / Y[-1]), stats.norm(2 * A, 2**0.5).cdf).pvalue > 1e-6


def test_a_mixture_sums_out_its_index():
    lines = "object N : FinSet; marginalize z <- Bernoulli(0.3) [over=N];     observe log(y) : N <- Normal(z, 1)"
    expected = np.log(0.7 * stats.lognorm(1).pdf(Y) + 0.3 * stats.lognorm(1, scale=np.e).pdf(Y)).sum()
    assert model(lines).log_joint(None, {"y": Y}).item() == approx(expected)


def test_loo_is_on_the_scale_of_the_column_and_survives_saving(tmp_path):
    quivers.fit(program("log(y)"), {"y": Y}, seed=0).save(tmp_path / "result.nc")
    result = quivers.load_result(tmp_path / "result.nc")
    expected = stats.lognorm(1, scale=np.exp(result["a"].numpy()[..., None])).logpdf(Y)
    assert result.log_likelihood()["y"].numpy() == approx(expected)
    assert result.to_arviz().observed_data["y"].values == approx(Y)


def test_calibration_simulates_and_censors_the_column():
    morphism = program("-log(y)", "Normal(0, 1) [right_censored=c]")
    found = Replications.simulate(morphism, None, {"y": [1.0, 1], "c": [0, 1]}, 2000, 0).data
    assert stats.kstest(found["y"][:, 0], stats.lognorm(1).cdf).pvalue > 1e-6
    assert found["y"][:, 1].max() == 1 and found["c"][:, 1].mean() == approx(0.5, abs=0.06)


def test_a_comparison_with_a_negative_number_is_no_arrow():
    morphism = model("let b = (a<-1) + (exp(a)<-1) + (2<-1) + ((a)<-1); observe log(y)<-Normal(b, 1)")
    assert morphism.log_joint(None, {"a": -2.0, "y": 1.0}).item() == approx(stats.norm(2).logpdf(0))
