"""Summaries and draws as frames, Markdown and LaTeX, and the order and names of their rows."""

import re

import markdown
import numpy as np
import pytest
import torch

from quivers.errors import QuiversError
from quivers.results.tabular import Table

from support.results import SHOPS, cells_of, invented, sales

AWKWARD = ["a|b", "*c*_d_", "[e](f)", "<b>&amp;", "$g$ 50% #1", "\\input{h}", "`i`~j^", "[k]", "http://l.m", "n--o"]
CORRELATED = """
import effects
object Row, Group, Coef : FinSet
data Z : Row * Coef = [1, x]
program p
    sample u <- correlated_effects(Group, Coef)
    sample L : Coef * Coef' <- LKJCholesky(2)
    sample b : Coef <- Normal(0, 1)
    observe y : Row <- Normal(Z @ (b + u[g]), 1)
"""


def correlated():
    return invented(CORRELATED, {"x": np.arange(40.0), "g": np.arange(40) % 20, "y": np.zeros(40)})


def test_intervals_of_any_probability():
    row = sales().summary(prob=0.95)["carry"]
    assert list(row)[2:5] == ["2.5%", "50%", "97.5%"]
    assert [row["2.5%"], row["97.5%"]] == pytest.approx(np.quantile(sales()["carry"], [0.025, 0.975]))
    assert list(sales().predict().summary("n", 0.89)["n[0]"])[2:] == ["5.5%", "50%", "94.5%"]
    with pytest.raises(QuiversError, match="between 0 and 1"):
        sales().summary(prob=95)


def test_frames_hold_the_summary_with_the_population_first():
    summary = sales().summary()
    assert next(iter(summary)) == "carry" and list(summary)[-3:] == [f"level[{shop}]" for shop in SHOPS]
    assert summary.to_pandas().to_dict("index") == dict(summary)
    assert {row.pop("variable"): row for row in summary.to_polars().to_dicts()} == dict(summary)
    assert list(summary.select("mean", "5%").to_pandas()) == ["mean", "5%"]


def test_labels_stay_text():
    table = Table({"x|y": AWKWARD}, {"mean": np.full(10, -1234.5678), "sd": np.full(10, 2.345)})
    page = markdown.markdown(table.to_markdown(), extensions=["tables"])
    assert cells_of(page, "th")[0] == "x|y" and not re.search("<(a|em|b|code)[ >]", page)
    assert cells_of(page, "td") == [cell for label in AWKWARD for cell in (label, "-1234.6", "2.3")]
    rows = table.to_latex(digits=3).splitlines()[4:-2]
    assert re.split(r" +& +", rows[4]) == [r"\$g\$ 50\% \#1", "$-$1234.57", r"2.35 \\"]
    assert rows[5].startswith(r"\textbackslash{}input\{h\}") and rows[7].startswith("{}[k]")
    assert all(len(re.findall(r"(?<!\\)&", row)) == 2 for row in rows)
    assert all("NOT CONVERGED" in text for text in (sales().summary().to_markdown(), sales().summary().to_latex()))


def test_draws_as_frames():
    result = sales()
    wide, long = result.to_pandas(), result.to_polars(["carry", "level"], long=True)
    assert wide.set_index(["chain", "draw"]).loc[(1, 7), "level[Zürich]"] == result["level"][1, 7, 2]
    assert long.columns == ["chain", "draw", "variable", "Shop", "value"] and len(long) == 4 * result.count
    assert long.filter(chain=1, draw=7, Shop="Zürich")["value"].item() == result["level"][1, 7, 2]


def test_predictions_as_frames_and_in_arviz():
    rows = {"x": [0.5, 2.0], "g": [3, 99]}
    prediction = correlated().predict(rows, seed=0)
    frame = prediction.to_pandas(long=True)
    assert frame.groupby(["g", "x"])["value"].mean().tolist() == pytest.approx(prediction.by_row().columns["y_mean"])
    assert np.array_equal(prediction.to_arviz().predictions["y"], prediction["y"])
    replicates = correlated().predict().to_arviz()
    assert replicates.posterior_predictive["y"].dims[2:] == replicates.observed_data["y"].dims == ("Row",)


def test_correlations_are_shown_in_place_of_their_factors():
    result = correlated()
    summary, pairs = result.summary(), ["u.correlation[Intercept, x]", "corr(L)[Intercept, x]"]
    assert list(summary)[2:4] == pairs and not [key for key in summary if "cholesky" in key]
    assert summary[pairs[1]]["mean"] == pytest.approx(torch.mean(result["L"][..., 1, 0]).item())
    assert summary["L[x, x]"] == result.summary("L")["L[x, x]"]
    titles = {axes.get_title("left").removesuffix(": posterior") for axes in result.plot().axes}
    assert {*pairs, "u.effect[·, Intercept]", "u.effect[·, x]"} <= titles
