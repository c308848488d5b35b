"""Prediction without group effects, and effects on the outcome's scale, against the same computed by hand."""

import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from scipy.special import expit

import quivers
from quivers.cli import main
from quivers.errors import DataError, InferenceError, QuiversError
from quivers.results.averages import Averages
from quivers.results.draws import Draws

from support.programs import source
from support.results import invented

RANDOM = np.random.default_rng(0)
N = 48
G = np.arange(N) % 8
DATA = {
    "x": RANDOM.uniform(0.5, 2, N),
    "arm": np.array(["a", "b", "c"])[np.arange(N) % 3],
    "sex": RANDOM.integers(2, size=N),
    "g": [f"g{each}" for each in G],
    "h": np.arange(N) % 5,
    "top": [f"t{each // 4}" for each in G],
    "u": np.sqrt(G + 1.0),
    "w": RANDOM.integers(1, 4, N),
    "y": RANDOM.integers(2, size=N),
}
HEAD = "import effects\nobject Row, G, H, Top, Coef, Cut : FinSet\n"
ROWS = {"x": np.array([0.5, 3.0])}


def result_of(statements, data=DATA, **latents):
    common = "sample m <- Normal(0, 1); sample b <- Normal(0, 1); sample tau <- HalfNormal(1)"
    return invented(HEAD + source(f"{common}; {statements}"), data, **latents)


def draws(result, *names):
    """Scalars gain an axis for the rows."""
    found = (result[name].flatten(0, 1).numpy() for name in names)
    return [each[:, None] if each.ndim == 1 else each for each in found]


def expected(result, *arguments, **options):
    return result.predict(*arguments, **options).expected().flatten(0, 1).numpy()


def normal(mean, scale="1"):
    return f"observe y : Row <- Normal({mean} + b * x, {scale})"


SPELLINGS = {
    "centred": "sample a : G <- Normal(m, tau); " + normal("a[g]"),
    "non-centred": "sample z : G <- Normal(0, 1); let a = m + tau * z; " + normal("a[g]"),
    "on the rows": "sample z : G <- StudentT(3, 0, 1); " + normal("m + tau * z[g]"),
    "less their mean": "sample z : G <- Normal(0, tau); let a = z - mean(z); " + normal("m + a[g]"),
    "sum to zero": "sample z : G <- Normal(0, tau) [sum_to_zero]; " + normal("m + z[g]"),
    "log-normal": "sample a : G <- LogNormal(m, tau); " + normal("log(a[g])"),
    "frailty": "sample a : G <- Gamma(1 + tau, 1 + tau); " + normal("m * a[g]"),
    "horseshoe": "sample s : G <- HalfCauchy(1); sample z : G <- Normal(0, 1); " + normal("m + (tau * s * z)[g]"),
    "library": "sample a <- varying_effects(G); " + normal("m + a[g]"),
    "correlated": "data Z : Row * Coef = [1, x]; sample a <- correlated_effects(G, Coef); " + normal("m + Z @ a[g]"),
    "slopes": "data Z : Row * Coef = [1, x]; sample a <- varying_slopes(G, Coef, center=[0, 1]); "
    + normal("m + Z @ a[g]"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_effects_are_left_out_however_they_are_spelt(spelling):
    result = result_of(SPELLINGS[spelling])
    m, b = draws(result, "m", "b")
    for rows in ROWS, ROWS | {"g": ["g1", "g2"]}:
        assert expected(result, rows, without=["g"]) == pytest.approx(m + b * ROWS["x"])
    assert expected(result, without="g") == pytest.approx(m + b * DATA["x"])


def test_crossed_effects_and_those_in_the_scale():
    result = result_of(
        "sample a : G <- Normal(m, tau); sample c : H <- Normal(0, 1); sample s : G <- Normal(-30, 9); "
        + normal("a[g] + c[h]", "exp(s[g])")
    )
    m, b, c = draws(result, "m", "b", "c")
    drawn = result.predict(ROWS | {"h": [4, 1]}, without="g")["y"].flatten(0, 1).numpy()
    assert drawn == pytest.approx(m + b * ROWS["x"] + c[:, [4, 1]], abs=1e-9)
    assert expected(result, ROWS, without=["g", "h"]) == pytest.approx(m + b * ROWS["x"])


def test_nested_effects_and_predictors_of_the_groups():
    nested = "data top, u : G; sample t : Top <- Normal(m, 1); sample a : G <- Normal(t[top] + tau * u, 1); "
    result = result_of(nested + normal("a[g]"))
    m, b, tau, t, a = draws(result, "m", "b", "tau", "t", "a")
    line, rows = b * ROWS["x"], ROWS | {"u": np.array([7.0, 9.0])}
    assert expected(result, rows, without=["g", "top"]) == pytest.approx(m + tau * rows["u"] + line)
    assert expected(result, rows | {"top": ["t1", "t0"]}, without="g") == pytest.approx(
        t[:, [1, 0]] + tau * rows["u"] + line
    )
    own = a[:, [1, 6]] - t[:, [0, 1]] + m
    assert expected(result, ROWS | {"g": ["g1", "g6"]}, without="top") == pytest.approx(own + line)
    with pytest.raises(DataError, match="still reads `g`"):
        result.predict(ROWS, without="g")
    assert result.marginal_effects().draws["u"].flatten() == pytest.approx(tau[:, 0])


def test_a_centred_predictor_of_the_groups_keeps_its_centre():
    result = result_of("data u : G; sample z : G <- Normal(0, 1); " + normal("(m * (u - mean(u)) + z)[g]"))
    assert result.marginal_effects("u").draws["u"].flatten() == pytest.approx(draws(result, "m")[0][:, 0])


def logistic(options=""):
    return result_of(
        "data X : Row * Coef = [log(x), arm, sex]; sample c : Coef <- Normal(0, 1); sample a : G <- Normal(m, tau); "
        f"observe y : Row <- Bernoulli(logits=X @ c + a[g]) {options}"
    )


def chance(result, x=DATA["x"], arm=DATA["arm"], sex=DATA["sex"], without=False):
    m, c, a = draws(result, "m", "c", "a")
    columns = np.broadcast_arrays(np.log(x), arm == "b", arm == "c", sex, G)[:4]
    return expit(c @ np.stack(columns) + (m if without else a[:, G]))


def test_average_marginal_effects_with_weights(tmp_path):
    logistic("[weights=w]").save(tmp_path / "fit.nc")
    result = quivers.load_result(tmp_path / "fit.nc")
    table, p = result.marginal_effects(groups="fitted"), chance(result)
    assert list(table) == ["x", "arm: b - a", "arm: c - a", "sex: 1 - 0"]
    slopes = np.average(p * (1 - p) * draws(result, "c")[0][:, :1] / DATA["x"], 1, DATA["w"])
    assert table.draws["x"].flatten() == pytest.approx(slopes, rel=1e-5)
    assert table["x"]["97.5%"] == pytest.approx(np.quantile(slopes, 0.975), rel=1e-5)
    gaps = np.average(chance(result, sex=1) - chance(result, sex=0), 1, DATA["w"])
    assert table.draws["sex: 1 - 0"].flatten() == pytest.approx(gaps)


def test_contrasts_and_means():
    result, is_own = logistic(), DATA["sex"] == 1
    c, b = (chance(result, 1.5, level, without=True)[:, is_own].mean(1) for level in "cb")
    options = {"by": "sex", "at": {"x": 1.5}, "without": "g"}
    for kind, key, truth in (
        ("difference", "c - b", c - b),
        ("ratio", "c / b", c / b),
        ("odds_ratio", "c / b", np.exp(np.diff(draws(result, "c")[0][:, 1:3])[:, 0])),
    ):
        table = result.contrasts("arm", kind=kind, **options)
        assert len(table) == 6 and table.draws[f"{key}, sex = 1"].flatten() == pytest.approx(truth)
    assert list(result.contrasts("arm", reference="b")) == ["a - b", "c - b"]
    assert result.marginal_means("x", [3], groups="fitted")["3"]["mean"] == pytest.approx(chance(result, 3.0).mean())


def test_ordinal_outcomes_and_thresholds():
    data = DATA | {"y": np.array([10, 20, 30])[G % 3]}
    result = result_of(
        "sample c : Cut <- Normal(0, 2) [ordered]; observe y : Row <- OrderedLogistic(b * (x > 1.2), c)", data
    )
    b, c = draws(result, "b", "c")
    assert expected(result, ROWS)[:, :, 0] == pytest.approx(expit(c[:, :1] - b * [0, 1]))
    assert list(result.predict(ROWS, expected=True).summary())[:2] == ["y[0] = 10", "y[0] = 20"]
    lowest = result.marginal_effects().to_pandas().query("y == 10").iloc[-1]
    assert lowest["mean"] == pytest.approx((expit(c[:, :1] - b) - expit(c[:, :1])).mean())


def test_a_figure_over_many_rows_follows_the_average_of_all():
    random = np.random.default_rng(1)
    data = {"x": random.normal(size=3000), "u": random.normal(size=3000), "y": random.normal(size=3000)}
    result = result_of(normal("m * u"), data | {"sex": data["u"] > 0})
    [axes] = result.plot_effect("x").axes
    (x, middle), (m, b) = axes.lines[0].get_data(), draws(result, "m", "b")
    assert middle == pytest.approx(np.median(m * data["u"].mean() + b * x, 0), abs=0.005)
    assert (axes.get_xlabel(), axes.get_ylabel(), len(axes.collections[1].get_offsets())) == ("x", "y", 3000)


def test_panels_keep_their_titles_apart_and_show_each_order_of_magnitude():
    firms = np.repeat([f"Consolidated Steel {letter}" for letter in "ABCDEFGHIJK"], 5)
    data = {"firm": firms, "x": np.tile(np.arange(5.0), 11), "y": np.logspace(0, 4, 55)}
    figure = quivers.fit("log(y) ~ x + firm; sigma = 0.1", data, seed=0).plot_effect("x", by="firm", num_samples=20)
    figure.draw_without_rendering()
    boxes = [axes.title.get_window_extent() for axes in figure.axes]
    assert not any(a.overlaps(b) for at, a in enumerate(boxes) for b in boxes[:at])
    assert {"1", "100"} <= {label.get_text() for label in figure.axes[0].get_yticklabels()}


def test_a_figure_of_two_categories_shows_the_second():
    x = np.linspace(-2, 2, 60)
    data = {"x": x, "vote": np.where(x + np.cos(50 * x) > 0, "red", "blue"), "g": np.tile(["a", "b"], 30)}
    [axes] = quivers.fit("vote ~ x + g", data, family="bernoulli", seed=0).plot_effect("x", by="g", num_samples=20).axes
    assert axes.get_ylabel() == "Probability of vote = red"
    assert [line.get_ydata()[-1] > 0.5 > line.get_ydata()[0] for line in axes.lines] == [True, True]


def test_bad_requests():
    result = logistic()
    for call, error, message in (
        (lambda: result.predict(ROWS, without="x"), DataError, "no index column"),
        (lambda: result.marginal_effects("sexx"), DataError, "Did you mean `sex`"),
        (lambda: result.marginal_effects("y"), DataError, "is the outcome"),
        (lambda: result.contrasts("arm", reference="z"), DataError, "no level"),
        (lambda: result.contrasts("arm", kind="odds"), InferenceError, "odds_ratio"),
        (lambda: result.plot_effect("x", "figure.docx"), QuiversError, "kind of picture"),
        (lambda: result_of(normal("m")).contrasts("x", kind="ratio"), InferenceError, "either sign"),
    ):
        with pytest.raises(error, match=message):
            call()


def test_the_commands(tmp_path, monkeypatch):
    result, path, rows = logistic(), tmp_path / "fit.nc", tmp_path / "rows.csv"
    result.save(path)
    rows.write_text("x,arm,sex\n1.5,b,0\n")

    def run(*arguments):
        return CliRunner().invoke(main, list(map(str, arguments)))

    assert (
        run("summary", path, "--prob", 0.95, "--format", "latex").stdout == result.summary(prob=0.95).to_latex() + "\n"
    )
    assert run("summary", path, "--draws").stdout.count("\n") == 21
    table = result.contrasts("arm", kind="ratio", by="sex", at={"x": 1.5}, groups="fitted")
    options = ["--groups", "fitted", "--contrasts", "ratio", "--by", "sex", "--at", "x=1.5", "--format", "markdown"]
    assert run("effects", path, "arm", *options, "--plot", tmp_path / "arm.svg").stdout == table.to_markdown() + "\n"
    assert (tmp_path / "arm.svg").exists()
    line = run("predict", path, rows, "--without", "g", "--expected").stdout.splitlines()[1].split(",")
    assert float(line[3]) == pytest.approx(chance(result, 1.5, "b", 0, True).mean())
    lines = run("predict", path, rows, "--without", "g", "--expected", "--draws", 20).stdout.splitlines()[1:]
    assert [float(each.split(",")[-1]) for each in lines] == pytest.approx(chance(result, 1.5, "b", 0, True)[:, 0])
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "need Matplotlib" in run("fit", "coal", rows, "--plot", tmp_path / "fit.png").stderr


def test_a_gaussian_process_is_expected_given_its_training_rows():
    data = {"x": DATA["x"][:8], "y": DATA["u"][:8]}
    result = result_of(
        "data x : Row; observe y : Row <- MultivariateNormal(m, exp(-square(x - x')) + (Row == Row'))", data
    )
    [m], new, old = draws(result, "m"), ROWS["x"][:, None], data["x"][:, None]
    weights = np.linalg.solve(np.exp(-((old - old.T) ** 2)) + np.eye(8), np.exp(-((old - new.T) ** 2)))
    assert expected(result, ROWS) == pytest.approx(m + (data["y"] - m) @ weights)
    with pytest.raises(DataError, match="input of a Gaussian process"):
        result.marginal_effects("x")


def many_rows(count, groups, draws=200):
    """Draws that are as narrow as a posterior from these rows would be."""
    random = np.random.default_rng(1)
    data = {"x": random.normal(size=count), "g": np.arange(count) % groups, "y": random.integers(3, size=count)}
    text = """
object Row, G : FinSet
object Cut : FinSet 2
program p
    sample b <- Normal(0, 1)
    sample u : G <- Normal(0, 1)
    sample cut : Cut <- Normal(0, 1) [ordered]
    observe y : Row <- OrderedLogistic(b * x + u[g], cut)
"""
    spread = 2 / np.sqrt(count)
    latents = {
        "b": random.normal(1, spread, draws),
        "u": random.normal(random.normal(size=groups), min(spread * np.sqrt(groups), 1), (draws, groups)),
        "cut": random.normal([-1, 1], spread, (draws, 2)),
    }
    binding = quivers.loads(text).morphism.bind(None, data)
    result = Draws(binding, (1, draws), {name: torch.from_numpy(x) for name, x in latents.items()}, {}, 0)
    below = expit(latents["cut"][:, None] - (latents["b"][:, None] * 0.5 + latents["u"][:, data["g"]])[..., None])
    return result, np.diff(below, prepend=0, append=1)


def test_compiled_averages_are_those_by_hand():
    result, chances = many_rows(1200, 3)
    for by, exact in (None, chances.mean(1)[:, None]), ("g", chances.reshape(200, -1, 3, 3).mean(1)):
        averages = Averages(result, by)
        np.testing.assert_allclose(averages.at(averages.predictor("x"), 0.5), exact, rtol=1e-12)


@pytest.mark.parametrize(("groups", "is_sampled"), [(4, True), (12_000, False)])
def test_a_sample_of_the_rows_stands_for_all_only_where_it_is_as_good(groups, is_sampled):
    result, chances = many_rows(12_000, groups)
    averages, exact = Averages(result), chances.mean(1)
    x = averages.predictor("x")
    sample, shift = averages.sampled(x, lambda each: each.at(x, 0.5), 2000, 0.1)
    errors = ((sample.at(x, 0.5) + shift)[:, 0] - exact) / exact.std(0)
    assert (sample is not averages) == is_sampled
    assert abs(errors.mean(0)).max() < 0.05 and errors.std(0).max() < 0.13
