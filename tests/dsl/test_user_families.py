"""Families that a program defines, against SciPy and against the built-in ones that they copy."""

import math

import numpy as np
import pytest
import torch
from scipy import special, stats

import quivers
from quivers.errors import CheckError, DataError, InferenceError

from support.families import assert_follows, assert_mean
from support.programs import assert_close, assert_lowerings_agree

HEAD = "family Mine(scale, shape=2) [low=0, requires=scale > 0 and shape > 0]"
DENSITY = "function log_prob(x) = log(shape / scale) + (shape - 1) * log(x / scale) - (x / scale) ** shape"
SURVIVAL = "function log_survival(x) = -(x / scale) ** shape"
QUANTILE = "function quantile(p) = scale * (-log1p(-p)) ** (1 / shape)"
DRAW = "program draw\n        sample e <- Exponential(1)\n        return scale * e ** (1 / shape)"
COUNT = "family Mine(rate) [discrete, low=0, requires=rate > 0]", "function log_prob(k) = log_prob(Poisson(rate), k)"
COUNT_CDF = "function log_cdf(k) = log_cdf(Poisson(rate), k)"
WEIBULL = HEAD, DENSITY, SURVIVAL


def text(family, lines):
    body = "\n    ".join(["program p : Unit -> Unit", *lines.split("; ")])
    return "object N : FinSet\nobject K : FinSet 4\n" + "\n    ".join(family) + f"\n{body}\n"


def program(family, lines):
    return quivers.loads(text(family, lines)).morphism


@pytest.mark.parametrize(
    ("family", "builtin", "lines"),
    [
        (WEIBULL, "Weibull", "sample b : N <- Mine(a, 1.5) [high=9]; observe y : N <- Mine(b, a) [right_censored=c]"),
        (
            WEIBULL,
            "Weibull",
            "sample b : K <- Mine(a, 3) [ordered]; observe y : N <- Mine(1 then prev(y), a) [low=0.5]",
        ),
        (WEIBULL, "Weibull", "score s : N = log_cdf(Mine(a, 2), y) + log_prob(Mine(y, a), 1)"),
        ((*COUNT, COUNT_CDF), "Poisson", "observe y : N <- Mine(a) [low=1, at_least=c]"),
        (COUNT, "Poisson", "marginalize z : K <- Mine(a) [over=N];     observe y : N <- Mine(a + z) [high=7]"),
    ],
)
def test_a_copy_of_a_builtin_family_has_its_density(family, builtin, lines):
    data, lines = {"y": [1.0, 3.0, 2.0], "c": [0, 1, 0]}, f"sample a <- Gamma(2, 1); {lines}"
    own, expected = (
        assert_lowerings_agree(program(family, each).bind(None, data))
        for each in (lines, lines.replace("Mine", builtin))
    )
    for pair in zip(*(posterior.evaluate(positions) for posterior, positions in (own, expected)), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("way", [SURVIVAL, QUANTILE, DRAW], ids=["inversion", "quantile", "program"])
def test_draws_follow_the_family_and_carry_gradients(way):
    model = program((HEAD, DENSITY, way), "param s = 3; sample x : K <- Mine(s * (K + 1)); return ()")
    draws = model.simulate(None, 4000)["x"].detach() / torch.arange(1, 5)
    assert_follows(draws, stats.weibull_min(2, 0, 3).cdf)
    model = quivers.loads(
        text((HEAD, DENSITY, way), "param s = 3; sample x <- Mine(s); return x").replace("> Unit", "> Real")
    )
    draws = model.morphism.rsample(None, (50,))
    assert_close(torch.autograd.grad(draws.sum(), list(model.morphism.parameters()))[0], draws.sum() / 3)


def test_truncated_and_discrete_draws():
    draws = program(WEIBULL, "sample x <- Mine(1) [low=3]").simulate(None, 300)["x"]
    assert_follows(draws, lambda x: -np.expm1(9 - x**2))
    draws = program((*COUNT, COUNT_CDF), "sample x <- Mine(2.5)").simulate(None, 4000)["x"]
    assert_follows(draws, stats.poisson(2.5).cdf, discrete=True)


def test_inversion_stays_clear_of_a_formula_that_overflows():
    family = "family Mine(m)", "function log_prob(x) = x - m - 2 * log(1 + exp(x - m))"
    model = program((*family, "function log_cdf(x) = x - m - log(1 + exp(x - m))"), "sample x <- Mine(-40)")
    assert_follows(model.simulate(None, 4000)["x"], stats.logistic(-40).cdf)


def test_a_series_is_not_confused_with_an_argument_on_the_same_object():
    family = "family Mine(ends) [discrete, low=0, high=3]", "function log_prob(x) = ends * x - logsumexp(ends * K, K)"
    y, slopes = [0, 3, 1, 2], np.arange(4) / 2
    expected = special.log_softmax(np.outer(slopes, range(4)), axis=1)[range(4), y].sum()
    assert_close(program(family, "observe y : K <- Mine(K / 2)").log_joint(None, {"y": y}), expected)


def test_an_imported_family_is_fitted_scored_saved_and_predicted(tmp_path):
    (tmp_path / "mine.qvr").write_text("\n    ".join(WEIBULL))
    lines = "sample a <- Gamma(2, 1); observe y : N <- Mine(a * w)"
    (tmp_path / "main.qvr").write_text(text(['import "mine.qvr"'], lines))
    y = [0.5, 1.0, math.nan, 2.0]
    quivers.fit(quivers.load(tmp_path / "main.qvr"), {"y": y, "w": [1.0] * 4}, seed=0).save(tmp_path / "result.nc")
    (tmp_path / "mine.qvr").unlink()
    result = quivers.load_result(tmp_path / "result.nc")
    scale = result["a"].numpy()
    assert_close(result.log_likelihood()["y"][..., 0], stats.weibull_min.logpdf(0.5, 2, 0, scale))
    predicted = result.predict({"w": [10.0]})["y"].reshape(-1)
    assert_mean(predicted, 10 * scale.mean() * math.gamma(1.5))


def test_bad_data_and_missing_parts_are_named():
    model = program((HEAD, DENSITY), "observe y : N <- Mine(1, w)")
    with pytest.raises(DataError, match="`shape` must satisfy `shape > 0`"):
        model.log_joint(None, {"y": [1.0], "w": [-1.0]})
    with pytest.raises(DataError, match="`y` must be positive"):
        model.log_joint(None, {"y": [-1.0], "w": [1.0]})
    with pytest.raises(InferenceError, match="has only a density"):
        model.simulate(None, 2, {"w": [1.0]})
    with pytest.raises(InferenceError, match="outside its support"):
        program((HEAD, DENSITY, "function quantile(p) = -p"), "sample x <- Mine(1)").simulate(None, 2)


@pytest.mark.parametrize(
    ("family", "line", "message"),
    [
        ((HEAD, DENSITY), "sample x <- Mine(1) [high=2]", "needs the tails of `Mine`"),
        ((HEAD, DENSITY), "observe y <- Mine(1) [right_censored=c]", "needs the tails of `Mine`"),
        ((HEAD, DENSITY), "score s = log_cdf(Mine(1), 2)", "needs the tails of `Mine`"),
        (WEIBULL, "sample x <- Mine(-1)", "must satisfy `scale > 0`, but it is -1"),
        (WEIBULL, "sample x <- Mine()", "missing `scale`"),
        (WEIBULL, "sample x <- Mien(1)", "Did you mean `Mine`"),
        (WEIBULL, "let x = Mine(1)", "is random"),
        (WEIBULL, "marginalize z : K <- Mine(1);     let v = z", "needs a family of whole numbers"),
        (("family Mine(s)", "function log_prob(x) = log_prob(Normal(0, s), x)"), "sample x <- Mine(0)", "be positive"),
        ((HEAD, SURVIVAL), "let v = 1", "has no density"),
        ((HEAD, DENSITY, DENSITY), "let v = 1", "already defined"),
        ((HEAD, DENSITY, QUANTILE, DRAW), "let v = 1", "two ways to draw"),
        ((HEAD, DENSITY, "function cdf(x) = x"), "let v = 1", "no use for this `cdf`"),
        ((HEAD, "function log_prob(x, scale) = x"), "let v = 1", "takes one argument"),
        ((HEAD, "function log_prob(x) = x * w"), "let v = 1", "`w` is not defined"),
        ((HEAD, "function log_prob(x) = x * K"), "let v = 1", "lies on `K`"),
        ((HEAD, "function log_prob(x) = sum(x * N, N)"), "let v = 1", "size of `N`"),
        ((HEAD, "function log_prob(x) = log_prob(Mine(1), x)"), "let v = 1", "no distribution `Mine`"),
        ((HEAD, DENSITY, "program draw\n        observe y <- Normal(0, 1)"), "let v = 1", "only simulates"),
        ((HEAD, DENSITY, "program draw\n        sample y <- Normal(0, 1)"), "let v = 1", "holds 0 values"),
        ((HEAD, DENSITY, "program draw\n        sample y <- Nrmal(0, 1)\n        return y"), "let v = 1", "`Normal`"),
        (("family Mine(a) [low=b]", DENSITY), "let v = 1", "`b` is not defined"),
        (("family Mine(a) [lower=0]", DENSITY), "let v = 1", "no option `lower`"),
        (("family Mine(a : K)", DENSITY), "let v = 1", "take no type"),
        (("family Normal(a)", DENSITY), "let v = 1", "part of the language"),
    ],
)
def test_misuses(family, line, message):
    with pytest.raises(CheckError, match=message) as raised:
        program(family, line)
    assert raised.value.span is not None


def test_family_is_still_a_name():
    assert program(WEIBULL, "let family = 2; score s = family").log_joint(None, {}).item() == 2
