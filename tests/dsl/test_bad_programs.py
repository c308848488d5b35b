"""Bad programs give our own errors, which point at the fault, and `quivers check` reports them."""

import re
from pathlib import Path

import pytest
from click.testing import CliRunner

from quivers.cli import main
from quivers.dsl import loads
from quivers.errors import QuiversError

from support.programs import source

CASES = Path(__file__).with_name("bad_programs.txt").read_text().strip().split("\n\n")[1:]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.rpartition("| ")[2])
def test_message(case):
    text, expected = case.split("\n! ")
    place, message = expected.split(" | ")
    with pytest.raises(QuiversError) as caught:
        loads(source(text))
    span = caught.value.span
    assert message in str(caught.value)
    assert span.text[span.column - 1 :].lstrip().startswith(place)
    assert f"<source>:{span.line}:{span.column}" in str(caught.value)


def check(tmp_path, text, table=None):
    (tmp_path / "m.qvr").write_text(source(text))
    (tmp_path / "d.csv").write_text(table or "")
    return CliRunner().invoke(main, ["check", str(tmp_path / "m.qvr"), *[str(tmp_path / "d.csv")] * bool(table)])


RADON = "object Home, County : FinSet; sample a : County <- HalfNormal(1); observe y : Home <- Poisson(a[g] * x)"


def test_check_lists_sites_and_data(tmp_path):
    for table, size, axes in [
        (None, "sized by the data", "Home, or a single number"),
        ("y,g,x\n1,a,1\n2,b,1\n", "2", "Home"),
    ]:
        result = check(tmp_path, RADON, table)
        rows = [re.split(r"\s\s+", line.strip()) for line in result.output.splitlines()]
        assert result.exit_code == 0
        assert ["County", size, *["'a', 'b'"] * bool(table)] in rows
        assert ["x", axes] in rows and ["g", axes, "index into County"] in rows
        assert ["a", "latent", "County", "HalfNormal"] in [row[:4] for row in rows]


def test_check_reports_all_errors_at_once(tmp_path):
    result = check(tmp_path, "sample a <- Nromal(0, 1); let b = a + 1; let c = sqr(2); sample d : K <- Normal(0, 1)")
    assert result.exit_code == 1 and re.findall(r"m\.qvr:(\d)", result.output) == ["2", "4", "5"]
    result = check(tmp_path, "let a = 1 ^ 2; let b = 1; sample c ~ Normal(0, 1)")
    assert result.exit_code == 1 and re.findall(r"m\.qvr:(\d)", result.output) == ["2", "4"]
    result = check(tmp_path, RADON, "y,county\n1,a\n")
    assert result.exit_code == 1 and "no `g`" in result.output and "no `x`" in result.output


def test_check_points_out_a_likely_misspelling(tmp_path):
    assert "of `sigma`?" in check(tmp_path, "sample sigma <- HalfNormal(1); observe y <- Normal(0, sgima)").output


def test_check_reads_an_input_from_the_data(tmp_path):
    text = "object N : FinSet; program p(u) : N -> N;  observe y : N <- Normal(u, 1);  return y"
    assert check(tmp_path, text, "u,y\n1,2\n3,4\n").exit_code == 0
