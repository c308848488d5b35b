"""Bad programs give our own errors, which point at the fault, and `quivers check` reports them."""

import contextlib
import random
import re
from pathlib import Path

import pytest
from click.testing import CliRunner
from programs import source
from test_language_textbook import MODELS

from quivers.cli import main
from quivers.dsl import loads
from quivers.errors import QuiversError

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


def chained(step, length):
    """Programs `p0`, `p1`, …, each made from the one before."""
    return "program p0(u) : Real -> Real;  return u\n" + "\n".join(step.format(n + 1, n) for n in range(length))


CALL = "program p{0}(u) : Real -> Real;  sample a <- p{1}(u);  "
BLOCKS = "".join(" " * n + f"marginalize z{n} <- Bernoulli(0.5)\n" for n in range(200))
CHAIN = "object T : FinSet; marginalize z <- Bernoulli(0.5) [over=T];  observe y : T <- Normal(prev(z, {}), 1)"
LIMITS = {
    "source": ("#" * 1_000_001, "longer than"),
    "signs": ("let a = " + "-" * 5000 + "1", "nested more than"),
    "brackets": ("let a = " + "exp(" * 500 + "1" + ")" * 500, "nested more than"),
    "blocks": (BLOCKS + " " * 200 + "let a = 1", "nested more than"),
    "doubled calls": (chained(CALL + "sample b <- p{1}(a);  return b", 30), "1,000 calls"),
    "doubled compositions": (chained("define p{0} = p{1} >> p{1}", 60), "1,000 calls"),
    "doubled products": (chained("define p{0} = p{1} @ p{1}", 60), "1,000 calls"),
    "deep calls": (chained(CALL + "return a", 33), "32 deep"),
    "states": (CHAIN.format(40), "too large"),
    "lag": (CHAIN.format(10**9), "too large"),
}


@pytest.mark.parametrize("name", LIMITS)
def test_limits(name):
    text, message = LIMITS[name]
    with pytest.raises(QuiversError, match=message):
        loads(source(text))


def test_long_chains_are_not_deep():
    morphism = loads(source("observe y <- Normal(" + " + ".join(["x"] * 1500) + ", 1)")).morphism
    assert morphism.log_joint(None, {"x": 0.0, "y": 0.0}).isfinite()


def mutated(text, generator):
    tokens = re.findall(r"\w+(?:\.\d+)?|<-|\*\*|\s+|.", text)
    words = [at for at, token in enumerate(tokens) if token.strip()]
    names = [at for at in words if tokens[at][0].isalnum() and at > tokens.index("program")]
    at = generator.choice(names if generator.random() < 0.9 else words)
    word, other = tokens[at], tokens[generator.choice(names)]
    forms = (
        "{1}|{1}|{1}|{1}|{0}'|{0}[{1}]|{0}[0]|prev({0})|sum({0})|[{0}, {1}]|({0} then {1})|({0} @ {1})|cholesky({0})"
    )
    forms += "|{0} * {1}|cumsum({0})|sum({0}, {1})|solve_lower({0}, {1})|0|1e999|"
    tokens[at] = generator.choice(forms.split("|")).format(word, other)
    return "".join(tokens)


def exercise(text, data):
    with contextlib.suppress(QuiversError):
        morphism = loads(text).morphism
        with contextlib.suppress(QuiversError):
            morphism.simulate(None, (), data)
        density = morphism.bind(None, data).density
        assert density.target and density.index_draws


@pytest.mark.parametrize("name", MODELS)
def test_no_mutation_gives_an_internal_error(name):
    text, data, _ = MODELS[name]
    generator = random.Random(name)
    for _ in range(10):
        exercise(mutated(source(text), generator), data)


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
        assert ["County", size] in rows and ["x", axes] in rows and ["g", axes, "index into County"] in rows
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
