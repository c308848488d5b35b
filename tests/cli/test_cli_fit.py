"""`quivers fit`, and the coal-mining example."""

import json
import runpy
import subprocess
import sys
from unittest.mock import Mock

import pytest
from click.testing import CliRunner

from quivers.cli import main

from support.truth import ROOT

MODEL, DATA = ROOT / "examples" / "source" / "coal.qvr", ROOT / "examples" / "data" / "coal.csv"


def fit(*arguments):
    return CliRunner().invoke(main, ["fit", *map(str, arguments)], catch_exceptions=False)


def test_the_table():
    header, *rows = fit(MODEL, DATA).stdout.splitlines()
    assert {"mean", "sd", "r_hat", "ess", "ess_tail"} <= set(header.split())
    assert [row.split()[0] for row in rows] == ["change_year", "rate_before", "rate_after"]


def test_json():
    found = json.loads(fit(MODEL, DATA, "--json").stdout)
    assert all({"mean", "sd", "r_hat", "ess"} <= row.keys() for row in found.values())
    assert 1889 < found["change_year"]["mean"] < 1892
    assert found["rate_before"]["mean"] > 2.5 * found["rate_after"]["mean"]


def test_a_fit_that_did_not_converge_says_so():
    arguments = MODEL, DATA, "--draws", 2, "--max-seconds", 1e-9, "--show", "after"
    outcome = fit(*arguments, "--json")
    assert json.loads(outcome.stdout, parse_constant=pytest.fail)["after[0]"]["r_hat"] is None
    assert outcome.exit_code == 3
    assert "too few draws" in outcome.stderr
    assert fit(*arguments).stdout.startswith("NOT CONVERGED")


def test_a_gallery_name_stands_for_its_file():
    assert fit("coal", DATA).stdout == fit(MODEL, DATA).stdout


@pytest.mark.parametrize("method", ["svi", "pathfinder"])
def test_an_approximation(method):
    assert 1888 < json.loads(fit(MODEL, DATA, "--method", method, "--json").stdout)["change_year"]["mean"] < 1893


def test_outputs_are_checked_before_the_work(tmp_path):
    table = tmp_path / "coal.csv"
    table.write_text(DATA.read_text())
    for output in (table, tmp_path / "absent" / "fit.nc"):
        assert fit(MODEL, table, "--output", output).exit_code == 2
    assert table.read_text() == DATA.read_text()


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_result(tmp_path):
    _, *rows = DATA.read_text().splitlines()
    saved = tmp_path / "saved.csv"
    lines = ["Coal-mining disasters;", ";", "Year;Disasters", *(row.replace(",", ";") for row in rows), ";"]
    saved.write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    assert fit(MODEL, saved).stdout == fit(MODEL, DATA).stdout


@pytest.mark.parametrize(
    ("source", "table", "words"),
    [
        (None, "year,disaster\n1,2\n2,3\n", "Did you mean `disaster`"),
        (None, "year,disasters\n1,2\n2,1.5\n", "line 3 of"),
        (None, "", "data.csv"),
        ("program p : Unit -> Real\n    sample x <- Norml(0, 1)\n    return x\n", "a\n1\n", "Did you mean `Normal`"),
        ("\xff\xfe", "a\n1\n", "not UTF-8"),
    ],
)
def test_bad_input_gives_a_short_message(tmp_path, source, table, words):
    model, data = tmp_path / "model.qvr", tmp_path / "data.csv"
    model.write_text(source or MODEL.read_text(), "latin-1")
    data.write_text(table)
    outcome = fit(model, data)
    assert (outcome.exit_code, outcome.stdout) == (1, "")
    assert words in outcome.stderr
    assert len(outcome.stderr.splitlines()) < 8


def test_an_empty_column_is_pointed_out(tmp_path):
    (tmp_path / "data.csv").write_text("year,disasters\n1,\n2,\n3,\n")
    assert "Every value of `disasters` is missing" in fit(MODEL, tmp_path / "data.csv").stderr
    assert "missing" not in fit(MODEL, DATA).stderr


def test_ctrl_c_before_any_draw(monkeypatch):
    monkeypatch.setattr("quivers.inference.fit.fit", Mock(side_effect=KeyboardInterrupt))
    outcome = fit(MODEL, DATA)
    assert (outcome.exit_code, outcome.output) == (130, "Interrupted.\n")


def test_help_imports_nothing_heavy():
    code = "import sys, quivers.cli; print(sorted({'torch', 'numba', 'numpy', 'lark'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_the_example_says_when_the_rate_fell(capsys):
    runpy.run_path(ROOT / "examples" / "coal.py")
    assert "fell from 3.1 to 0.9 disasters a year in about 1890" in capsys.readouterr().out
