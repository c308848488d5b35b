"""Results as text, as HTML and as a figure."""

import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

from quivers import loads
from quivers.errors import QuiversError
from quivers.inference import Draws, Result

from support.programs import model
from support.results import SHOPS, SOURCE, sales, sampled


def cells(page, tag):
    return ["".join(each.itertext()) for each in ElementTree.fromstring(page).iter(tag)]


def changed(**changes):
    return Result(sales(), replace(sales().run, **changes))


def titles(figure):
    return [axes.get_title("left") for axes in figure.axes]


def wide():
    binding = model("object A : FinSet 10000; sample a : A <- Normal(0, 1); sample b <- Normal(0, 1)").bind(None, None)
    latents = {"a": torch.randn(40, 10_000).double(), "b": torch.randn(40).double()}
    latents["a"][:20, 777] += 50
    return Result(Draws(binding, (2, 20), latents, {}, 0), sales().run)


def test_the_verdict_comes_first_and_labels_stay_text():
    for shown in (sales(), sales().summary()):
        assert repr(shown).startswith("NOT CONVERGED")
        assert cells(shown._repr_html_(), "p")[0].startswith("NOT CONVERGED")
        assert {f"level[{shop}]" for shop in SHOPS} <= set(cells(shown._repr_html_(), "th"))
    assert "NOT CONVERGED" not in changed(converged=True)._repr_html_()
    assert "\x1b" not in repr(changed(warnings=("`a[\x1b[2J]`",)))
    source = SOURCE + "# </pre><script>"
    assert cells(loads(source)._repr_html_(), "pre") == [source.strip()]


def test_long_tables_are_cut():
    result = wide()
    assert len(repr(result).splitlines()) < 70 and "b" in cells(result._repr_html_(), "th")
    for shown in (result, result.summary()):
        assert len(cells(shown._repr_html_(), "tr")) == 61 and "9,941 more rows" in shown._repr_html_()


def test_an_approximation_shows_no_evidence_of_mixing():
    result = changed(method="svi", statistics={}, warnings=())
    assert list(result.summary()["carry"]) == ["mean", "sd", "5%", "50%", "95%"]
    assert "r_hat" not in repr(result) + result._repr_html_() and "carry" not in titles(result.plot())


def test_the_figure(tmp_path):
    figure = sales().plot(tmp_path / "figure.png")
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert figure.get_suptitle().startswith("NOT CONVERGED")
    assert [label.get_text() for label in figure.axes[1].get_yticklabels()] == SHOPS
    trace = figure.axes[titles(figure).index("carry")]
    assert [line.get_ydata().tolist() for line in trace.lines] == sales()["carry"].tolist()
    assert {"y: predictive check", "n: predictive check"} <= set(titles(figure))


def test_the_figure_finds_the_worst_of_many_latents():
    assert titles(wide().plot(names="a"))[0].startswith("a[777]")


def test_a_figure_of_one_draw_of_constants_and_of_nan():
    result = sampled(model("sample a <- Normal(0, 1); let c = 1e20; let n = log(-1 - a * a)"), None, draws=1)
    assert len(result.plot(names=["a", "c", "n"]).axes) == 6


def test_bad_requests_for_a_figure(tmp_path, monkeypatch):
    for options, message in (
        ({"path": tmp_path / "figure.docx"}, "kind of picture"),
        ({"path": tmp_path / "absent" / "figure.png"}, "Cannot write"),
        ({"names": "levle"}, "Did you mean `level`"),
    ):
        with pytest.raises(QuiversError, match=message):
            sales().plot(**options)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(QuiversError, match="pip install matplotlib"):
        sales().plot()
