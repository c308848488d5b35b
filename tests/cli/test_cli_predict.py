"""`quivers simulate`, then `quivers fit --output`, then `quivers predict`."""

import io
import json

import numpy as np
import polars as pl
import pytest
from click.testing import CliRunner

from quivers.cli import main

SOURCE = """
object Home, County : FinSet
data X : Home
program p : Home -> Real
    sample b <- Normal(2.0, 0.1)
    sample a : County <- Normal(0.0, 5.0)
    let mu = a[county] + b * (X - mean(X))
    observe y : Home <- Normal(mu, 0.1)
    return b
"""


def run(*arguments, status=0):
    outcome = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert outcome.exit_code == status, outcome.stderr
    return outcome


def table(outcome):
    return pl.read_csv(io.StringIO(outcome.stdout))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("homes")
    (folder / "model.qvr").write_text(SOURCE)
    pl.DataFrame({"county": ["Pine", "=Oak"] * 50, "X": np.arange(100) / 10}).write_csv(folder / "design.csv")
    run("simulate", folder / "model.qvr", folder / "design.csv", "--output", folder / "homes.csv")
    run("fit", folder / "model.qvr", folder / "homes.csv", "--output", folder / "fit.nc", "--plot", folder / "fit.png")
    return folder


def test_a_simulated_table_is_fitted_and_predicted(folder):
    truth = json.loads(run("simulate", folder / "model.qvr", folder / "design.csv", "--json").stdout)
    (folder / "new.csv").write_text("County;x\nPine;20,5\nElm;4,95\n")
    outcome = run("predict", folder / "fit.nc", folder / "new.csv")
    found = table(outcome)
    assert found.columns == ["county", "X", "y_mean", "y_sd", "y_5%", "y_50%", "y_95%"]
    assert found["county"].to_list() == ["Pine", "Elm"]
    assert abs(found["y_mean"][0] - truth["a"][1] - truth["b"] * (20.5 - 4.95)) < 5 * found["y_sd"][0] < 1
    assert found["y_sd"][1] == pytest.approx(5, rel=5 / np.sqrt(2 * 10_000))
    assert "'Elm'" in outcome.stderr
    assert (folder / "fit.png").read_bytes().startswith(b"\x89PNG")


def test_draws_and_json(folder):
    found = table(run("predict", folder / "fit.nc", "--draws", 3, "--show", "mu", "--show", "b"))
    assert (found.shape, found["draw"].n_unique(), found["b"].n_unique()) == ((300, 5), 3, 3)
    assert len(json.loads(run("predict", folder / "fit.nc", "--json").stdout)) == 100
    assert table(run("predict", folder / "fit.nc", "--show", "a"))["County"].to_list()[1] == "Pine"


def test_values_on_different_axes_do_not_share_a_table(folder):
    assert "--show" in run("predict", folder / "fit.nc", "--show", "a", "--show", "y", status=1).stderr


def test_a_forecast(tmp_path):
    model, data, saved = (tmp_path / name for name in ("walk.qvr", "walk.csv", "walk.nc"))
    statements = "    sample s <- HalfNormal(1)\n    observe y : T <- Normal(prev(y), s)"
    model.write_text(f"object T : FinSet\nprogram p : Unit -> Unit\n{statements}")
    data.write_text("y\n1\n2\n3\n4\n5\n")
    run("fit", model, data, "--output", saved)
    found = table(run("predict", saved, "--steps", 2))
    assert found["T"].to_list() == [5, 6]
    assert (abs(found["y_mean"] - 5) < 5 * found["y_sd"] / 100).all()


def test_dates_come_back_as_dates(tmp_path):
    model, data, new, saved = (tmp_path / name for name in ("trend.qvr", "old.csv", "new.csv", "trend.nc"))
    statements = "    sample b <- Normal(0, 9)\n    observe y : T <- Normal(b * (day - min(day)), 0.01)"
    model.write_text(f"object T : FinSet\nprogram p : Unit -> Unit\n{statements}")
    data.write_text("day,y\n2024-02-27,0\n2024-02-28,2\n")
    run("fit", model, data, "--output", saved)
    new.write_text("day\n1 March 2024\n")
    assert table(run("predict", saved, new)).row(0)[:2] == ("2024-03-01", pytest.approx(6, abs=0.01))
    new.write_text("day\n3\n")
    assert "dates in the training data" in run("predict", saved, new, status=1).stderr


def test_every_command_reads_named_inputs_from_the_files(tmp_path):
    model, design, data, saved = (tmp_path / name for name in ("model.qvr", "design.csv", "data.csv", "fit.nc"))
    statements = "sample b <- Normal(2, 0.001)\n    observe y : Row <- Normal(b * u, 0.01)\n    return y"
    model.write_text(f"object Row : FinSet\nprogram p(u) : Row -> Row\n    {statements}")
    design.write_text("U\n1\n5\n")
    run("simulate", model, design, "--output", data)
    run("check", model, data)
    run("fit", model, data, "--output", saved)
    design.write_text("u\n10\n")
    assert table(run("predict", saved, design))["y_mean"].to_list() == pytest.approx([20], abs=0.1)


def test_check_takes_a_name_from_the_gallery():
    assert "program coal" in run("check", "coal").stdout


def test_a_closed_standard_output_is_an_error_without_a_traceback(tmp_path, monkeypatch, capsys):
    model, data, saved = (tmp_path / name for name in ("model.qvr", "data.csv", "fit.nc"))
    statements = "sample b <- Normal(0, 1)\n    observe y : Row <- Normal(b, 1)\n    return y"
    model.write_text(f"object Row : FinSet\nprogram p : Row -> Row\n    {statements}")
    data.write_text("y\n1\n2\n")
    run("fit", model, data, "--output", saved)
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="1"):
        patch.setattr("sys.stdout", None)
        main(["predict", str(saved)])
    assert capsys.readouterr().err == "Error: Cannot write to standard output: it is closed.\n"
