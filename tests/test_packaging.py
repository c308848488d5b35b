"""The wheel, the gallery by name, and the lexer."""

import os
import subprocess
import sys
import tarfile
import zipfile

import pytest
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder
from pygments.lexers import get_lexer_for_filename
from pygments.token import Error, Keyword, Name, Operator

import quivers
from quivers.errors import QuiversError

from support.truth import ROOT

EXAMPLES = sorted((ROOT / "examples" / "source").rglob("*.qvr"))
FROM_THE_WHEEL = """
import sys, quivers, quivers.cli, quivers.syntax.highlight
print(quivers.gallery.path("hmm"), len(quivers.gallery.names()), "torch" in sys.modules, sep="\\n")
"""


def tokens(source):
    return [(kind, text) for kind, text in get_lexer_for_filename("a.qvr").get_tokens(source) if text.strip()]


def test_a_wheel_built_from_the_source_archive_is_whole_and_light_to_import(tmp_path):
    [archive] = SdistBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    with tarfile.open(archive) as file:
        file.extractall(tmp_path / "source", filter="data")
    [source] = (tmp_path / "source").iterdir()
    [wheel] = WheelBuilder(str(source)).build(directory=str(tmp_path), versions=["standard"])
    with zipfile.ZipFile(wheel) as file:
        assert {"quivers/syntax/grammar.lark", "quivers/py.typed"} <= set(file.namelist())
        file.extractall(site := tmp_path / "site")
    environment = os.environ | {"PYTHONPATH": str(site)}
    lines = subprocess.check_output([sys.executable, "-c", FROM_THE_WHEEL], env=environment, text=True).splitlines()
    assert lines == [str(site.resolve() / "quivers" / "programs" / "hmm.qvr"), str(len(EXAMPLES)), "False"]


def test_the_gallery_by_name():
    assert sorted(map(quivers.gallery.path, quivers.gallery.names())) == [path.resolve() for path in EXAMPLES]
    assert quivers.gallery.load("segments/counts").source == quivers.gallery.path("segments/counts").read_text("utf-8")
    for name, hint in (("hmmm", "Did you mean `hmm`"), ("../../../README", "It has")):
        with pytest.raises(QuiversError, match=hint):
            quivers.gallery.load(name)


def test_the_lexer_knows_every_example():
    for path in EXAMPLES:
        assert Error not in dict(tokens(path.read_text("utf-8"))), path


def test_a_name_in_backquotes_is_one_token():
    assert tokens(r'let `a \` # "b` = `and` + 1')[1::2] == [(Name, r'`a \` # "b`'), (Name, "`and`"), tokens("1")[0]]


def test_keywords_count_only_where_the_language_reads_them():
    found = tokens("program p : Real -> Real\n    sample mean <- Normal(0 then exp(\n    score), 1)")
    assert {
        *((Keyword, "program"), (Name.Function, "p"), (Keyword.Type, "Real"), (Keyword, "sample"), (Name, "mean")),
        *((Name.Class, "Normal"), (Operator.Word, "then"), (Name.Builtin, "exp"), (Name, "score")),
    } <= set(found)
