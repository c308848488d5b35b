"""The tree keeps what a formatter or an editor needs, and making it loads no numerical library."""

import dataclasses
import subprocess
import sys

import pytest

from quivers.syntax import tree as s
from quivers.syntax.parser import parse
from quivers.syntax.quoting import spell_name, spell_text

from support.truth import ROOT

SOURCE = """\
# Doses, "quoted"
object Arm : FinSet ["low", "#1"]  # the first # starts it
data X : (Row * Arm) = [a, b]

program p(u) : Real 2 -> Row'
    marginalize z : Arm <- Categorical(uniform) [over=Row]
        # within a block
        observe y : Row <- Normal((a + b) * X[z, 0],  # in brackets
                                  scale=pi()) [low=0][high=9]

    return (-u', 0 < u <= 1)
define q = (p >> p) @ p
export p, q
"""
GALLERY = sorted((ROOT / "docs").rglob("*.qvr"))


def text_of(node, source=SOURCE):
    lines = source.splitlines(keepends=True)
    start, end = (sum(map(len, lines[: line - 1])) + column - 1 for line, column in node.extent)
    return source[start:end]


def children(node):
    values = [getattr(node, field.name) for field in dataclasses.fields(node)]
    parts = [part for value in values for part in (value if isinstance(value, tuple) else [value])]
    return [part for part in parts if isinstance(part, s.Syntax)]


def descendants(node):
    for child in children(node):
        yield child
        yield from descendants(child)


def shape(node):
    """All but where it stands."""
    return [type(node), getattr(node, "op", None), *map(shape, children(node))]


def test_parsing_loads_neither_torch_nor_numba():
    script = f"""
import sys, quivers.syntax.highlight
from quivers.syntax.parser import parse
assert parse({SOURCE!r}, "p.qvr").declarations
assert not {{"torch", "numba", "numpy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("newline", ["\n", "\r\n"], ids=["unix", "windows"])
def test_comments_are_kept_with_their_places(newline):
    source = SOURCE.replace("\n", newline)
    comments = parse(source, "p.qvr").comments
    expected = ['# Doses, "quoted"', "# the first # starts it", "# within a block", "# in brackets"]
    assert [comment.text for comment in comments] == [text_of(comment, source) for comment in comments] == expected


def test_declarations_and_statements_reach_from_their_keyword_to_their_last_token():
    objects, data, program, define, export = parse(SOURCE, "p.qvr").declarations
    assert text_of(objects) == 'object Arm : FinSet ["low", "#1"]'
    assert text_of(data) == "data X : (Row * Arm) = [a, b]"
    assert text_of(define) == "define q = (p >> p) @ p"
    assert text_of(export) == "export p, q"
    block, returns = program.body
    assert program.extent == ((5, 1), (11, 29))
    assert block.extent == ((6, 5), (9, 62))
    assert block.body[0].extent == ((8, 9), (9, 62))
    assert text_of(returns) == "return (-u', 0 < u <= 1)"


def test_expressions_and_types_include_their_own_brackets():
    texts = {text_of(node) for node in descendants(parse(SOURCE, "p.qvr"))}
    expressions = {"(a + b) * X[z, 0]", "a + b", "X[z, 0]", "pi()", "scale=pi()", "-u'", "u'", "0 < u <= 1"}
    assert expressions | {'["low", "#1"]', "high=9", "Row * Arm", "Real 2", "Row'", "(p >> p) @ p"} <= texts


@pytest.mark.parametrize(
    "text", ["x", "and", "1st", "a b", 'a#"b', "`", "a\\", "a\r\nb", r"\u{41}", "e\u0301", "(\x1b"]
)
def test_any_text_can_be_a_name_or_a_label(text):
    file = parse(f"program p\n    let v = {spell_name(text)} == {spell_text(text)}  # end", "p.qvr")
    name, label = file.declarations[0].body[0].value.operands
    assert (name.text, label.value, [comment.text for comment in file.comments]) == (text, text, ["# end"])


def test_errors_still_point_at_one_token():
    product = parse(SOURCE, "p.qvr").declarations[2].body[0].body[0].value.arguments[0]
    assert (product.span.text[product.span.column - 1], product.span.width) == ("*", 1)


@pytest.mark.parametrize("path", GALLERY, ids=lambda path: path.stem)
def test_extents_nest_and_an_expression_reads_back_from_its_own(path):
    source = path.read_text("utf-8")
    for node in descendants(parse(source, path.name)):
        for child in children(node):
            assert node.extent.start <= child.extent.start < child.extent.end <= node.extent.end
        if isinstance(node, s.Operation | s.Call) and getattr(node, "op", None) != ">>":
            [program] = parse(f"program p : A -> A\n    return ({text_of(node, source)})", "again").declarations
            assert shape(program.body[0].value) == shape(node)
