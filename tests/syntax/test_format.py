"""Formatting changes only white space, and ends at one form whatever the spacing was."""

import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from click.testing import CliRunner

import quivers
from quivers.cli import main
from quivers.errors import ParseError
from quivers.syntax import tree as s
from quivers.syntax.format import format_source
from quivers.syntax.parser import MAX_SOURCE_LENGTH, parse, parse_with_source

from fuzz.generation import generated
from support.truth import ROOT

SEED = int(os.environ.get("TEST_SEED", 0))
FILES = sorted(path for folder in ("src", "examples", "benchmarks") for path in (ROOT / folder).rglob("*.qvr"))
BLOCKS = [
    textwrap.dedent(block)
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    for block in re.findall(r"^ *```qvr\n(.*?)^ *```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)
]
UNTIDY = """

  #top
  object A,B:FinSet["a # b",-1]
  object C : FinSet(2*A+1)
  function f (x,y = - 1,K:FinSet=3)=x [ 1 : , : - 1 ] '**-2
  program p (u):A*(B*A ')->Unit # header


  \tsample `a  b`:A<-Normal (0,scale = 1)[low = 0][ ordered ]
# between
  \tmarginalize z<-Bernoulli(.5)
  \t let v=where(not(u<-1),[1,2] @ u,f(
  u, # first

                        # second
  2,
              ))[by=g]
  \t # inner
  \t# outer



  # last"""
TIDY = """#top
object A, B : FinSet ["a # b", -1]
object C : FinSet (2 * A + 1)
function f(x, y=-1, K : FinSet = 3) = x[1:, :-1]' ** -2
program p(u) : A * (B * A') -> Unit  # header
    sample `a  b` : A <- Normal(0, scale=1) [low=0] [ordered]
    # between
    marginalize z <- Bernoulli(.5)
        let v = where(not (u < -1), [1, 2] @ u, f(
            u,  # first

            # second
            2,
        )) [by=g]
        # inner
    # outer

# last
"""


def meaning(text):
    file = parse(text, "")

    def plain(value):
        if isinstance(value, s.Syntax):
            return type(value), {key: plain(part) for key, part in vars(value).items() if key not in ("span", "extent")}
        return list(map(plain, value)) if isinstance(value, tuple) else value

    return plain(file.declarations), plain(file.comments)


def scrambled(text, random, comments):
    """With other spaces between its tokens and other margins, and perhaps more comments and line breaks."""
    file, source = parse_with_source(text, "")
    entries = [entry.extent for line in file.declarations if isinstance(line, s.Data) for entry in line.entries]
    lines, depth = source.lines.copy(), 0
    for token in (token for token in reversed(source.tokens) if token.strip()):
        depth += (token in (")", "]")) - (token in ("(", "["))
        line, end = lines[token.line - 1], token.column - 1 + len(token)
        if not any(start < (token.line, end + 1) < stop for start, stop in entries):
            gaps = ["", " ", "\t ", "   "] + [" # (\n", "\n\n# `\n  "] * (comments and depth > 0 and token == ",")
            lines[token.line - 1] = line[:end] + gaps[random.integers(len(gaps))] + line[end:]
    unit = [" ", "\t", "      "][random.integers(3)]
    lines = [re.sub("^(    )+", lambda margin: unit * (len(margin[0]) // 4), line) for line in lines]
    extras = ["", "", '#"é', "\n\n", "\n#\n", "\n        # deep"] if comments else [""]
    return "\n".join(line + extras[random.integers(len(extras))] for line in lines)


def check(text, random):
    formatted = format_source(text)
    assert format_source(scrambled(formatted, random, comments=False)) == formatted
    odd = scrambled(formatted, random, comments=True)
    assert meaning(formatted) == meaning(text)
    assert meaning(tidied := format_source(odd)) == meaning(odd)
    assert format_source(tidied) == tidied


def test_the_layout():
    assert format_source(UNTIDY) == TIDY == format_source(TIDY)
    assert [format_source(text) for text in ("", "\n \n", " # a")] == ["", "", "# a\n"]


@pytest.mark.parametrize("texts", [[path.read_text("utf-8") for path in FILES], BLOCKS], ids=["files", "docs"])
def test_programs_in_the_repository_keep_their_meaning_and_comments(texts):
    random = np.random.default_rng(SEED)
    assert len(texts) > 25
    for text in texts:
        check(text, random)


def test_the_gallery_and_the_library_are_in_form():
    assert not [path for path in FILES if format_source(text := path.read_text("utf-8")) != text]


def test_generated_programs_keep_their_meaning_and_comments():
    random = np.random.default_rng(SEED)
    for _ in range(15):
        check(generated(random)[0], random)


@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("y ~ `a #b` * g + I(x^4) + poly(x, 2) + (1 + x | g) + (x || g:n)", "student"),
        ("n | trials(n + 2) + weights(x^2) ~ s(x) + offset(-x) + scale(y) + (1 | g/`a #b`)", "binomial"),
        ("y | cens(n > 1) ~ " + " + ".join(f"I(sin({k} * x))" for k in range(1, 14)), "gaussian"),
    ],
)
def test_drafts_are_in_form(formula, family):
    rows = np.arange(60)
    table = {"y": np.sin(rows), "x": np.cos(rows * 0.7), "a #b": rows % 7, "g": [*"abcde"] * 12, "n": rows % 4}
    source = quivers.draft(formula, table, family)
    assert format_source(source) == source
    check(source, np.random.default_rng(SEED))


def test_a_design_matrix_keeps_the_names_of_its_columns():
    text = "object N, K : FinSet\ndata X:N*K=[ 1,x**2 ,log( x +\n 1)]\nprogram p\n sample b:K<-Flat()\n score s=X@b"
    formatted = format_source(text)
    assert "= [1, x**2, log( x +\n" in formatted
    for each in text, formatted:
        dataset = quivers.loads(each).morphism.bind(None, {"x": [1.0, 2.0, 4.0]}).dataset
        assert list(dataset.coordinates["K"]) == ["Intercept", "x**2", "log( x + 1)"]


def test_formatting_never_takes_a_file_past_the_limit():
    with pytest.raises(ParseError, match="would be longer"):
        format_source("function f(x)=x+x+x+x+x\n#".ljust(MAX_SOURCE_LENGTH, "#"))


def test_the_command_rewrites_only_what_parses_and_keeps_modes_and_line_endings(tmp_path):
    contents = {
        "a/windows.qvr": "\ufeffobject é:FinSet\r\n\r\n\r\nexport p".encode(),
        "broken.qvr": b"object A:FinSet\nlet (",
        "latin.qvr": b"object A:FinSet # \xe9",
        ".hidden/other.qvr": b"object A:FinSet",
        "notes.txt": b"object A:FinSet",
        "tidy.qvr": b"object A : FinSet\n",
    }
    for name, content in contents.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content)
    (windows := tmp_path / "a/windows.qvr").chmod(0o640)
    mode, tidy = windows.stat().st_mode, (tmp_path / "tidy.qvr").stat().st_ino

    def run(*arguments):
        result = CliRunner().invoke(main, ["format", *map(str, arguments)])
        assert {name: (tmp_path / name).read_bytes() for name in contents} == contents
        return result.exit_code, result.output

    assert run("--check", windows) == (1, f"Would format {windows}\n")
    assert "\n+export p" not in (diff := run("--diff", windows)[1]) and "object é : FinSet" in diff
    contents["a/windows.qvr"] = "\ufeffobject é : FinSet\r\n\r\nexport p\r\n".encode()
    status, output = run(tmp_path)
    assert status == 1 and "broken.qvr:2:1" in output and "latin.qvr is not UTF-8" in output
    assert (windows.stat().st_mode, (tmp_path / "tidy.qvr").stat().st_ino) == (mode, tidy)
    assert run("--check", windows, tmp_path / "tidy.qvr") == (0, "")


def test_standard_input_is_filtered_without_torch():
    command = [sys.executable, "-X", "importtime", "-m", "quivers", "format", "-"]
    done = subprocess.run(command, input="object é:FinSet\r\n".encode(), capture_output=True, check=True)
    assert done.stdout == "object é : FinSet\r\n".encode()
    assert b"lark" in done.stderr and b"torch" not in done.stderr
    broken = CliRunner().invoke(main, ["format"], input="let (")
    assert (broken.exit_code, broken.stdout) == (1, "")
