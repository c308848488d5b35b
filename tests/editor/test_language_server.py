"""The server through a real client, and what it knows of half-typed files."""

import asyncio
import json
import os
import re
import sys
from pathlib import Path

import pytest
from lsprotocol import types as lsp
from pygls.lsp.client import LanguageClient

from quivers.data.derived import DROP_LEVELS, INTERACTION, LEVELS
from quivers.dsl import design, expressions, options, user_families
from quivers.editor import vocabulary
from quivers.editor.analysis import analyse
from quivers.editor.document import HIGHLIGHTS, Document
from quivers.syntax.quoting import OPERATOR_WORDS
from quivers.syntax.sources import LIBRARY
from quivers.syntax.words import KEYWORDS, TYPES, terminal

MODEL = """import "mine.qvr", smooth
object Obs, Group : FinSet  # \u2028\f
program model
    # The effect of <b>each</b> group
    sample `😀 a` : Group <- Normal(0, 1)
    sample sd <- HalfNormal(1)
    sample curve <- spline(x, scale=2)
    let mu = `😀 a`[g] + twice(sd) * x / sd(x)
    observe y : Obs <- Normal(mu + curve, sd) [low=0]
"""


def place(text, before):
    """Just after the first occurrence, in UTF-16."""
    lines = text[: text.index(before) + len(before)].split("\n")
    return lsp.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)


class Editor:
    def __init__(self, path):
        self.client, self.published = LanguageClient("test", "1"), asyncio.Queue()
        self.client.feature(lsp.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)(lambda params: self.published.put_nowait(params))
        self.file, self.version = lsp.TextDocumentIdentifier(path.as_uri()), 0

    async def run(self, session, **settings):
        await self.client.start_io(sys.executable, "-P", "-m", "quivers", "lsp", "--stdio", **settings)
        try:
            await self.client.initialize_async(lsp.InitializeParams(lsp.ClientCapabilities()))
            self.client.initialized(lsp.InitializedParams())
            await asyncio.wait_for(session(self), 150)
        finally:
            await self.client.shutdown_async(None)
            self.client.exit(None)
            await self.client.stop()

    async def write(self, text):
        """The errors in it."""
        self.text, self.version, uri = text, self.version + 1, self.file.uri
        if self.version == 1:
            self.client.text_document_did_open(lsp.DidOpenTextDocumentParams(lsp.TextDocumentItem(uri, "qvr", 1, text)))
        else:
            name, change = (
                lsp.VersionedTextDocumentIdentifier(self.version, uri),
                lsp.TextDocumentContentChangeWholeDocument(text),
            )
            self.client.text_document_did_change(lsp.DidChangeTextDocumentParams(name, [change]))
        while (found := await self.published.get()).version != self.version:
            pass
        return list(found.diagnostics)

    async def ask(self, method, kind, before):
        return await getattr(self.client, f"text_document_{method}_async")(kind(self.file, place(self.text, before)))

    async def hover(self, before):
        return (await self.ask("hover", lsp.HoverParams, before)).contents.value


@pytest.fixture
def editor(tmp_path):
    (tmp_path / "mine.qvr").write_text("\n# Doubles it.\nfunction twice(v) = 2 * v\n", "utf-8")
    return Editor(tmp_path / "model.qvr")


def test_everything_works_without_torch(editor, tmp_path):
    (absent := tmp_path / "absent").mkdir()
    (absent / "torch.py").write_text("raise ImportError", "utf-8")

    async def session(editor):
        text = MODEL.replace("`😀 a`[g] +", "`😀 a`[g] ^").replace("spline(x, scale=2)", "spline(x, scale=2, ")
        [unclosed] = await editor.write(text)
        assert "never closed" in unclosed.message and unclosed.range.start == place(text, "<- spline")
        assert "sample `😀 a` : Group" in (shown := await editor.hover("mu = `😀")) and r"\<b\>each" in shown
        assert "Normal(loc, scale)" in await editor.hover("Obs <- Nor")
        assert "Doubles it." in await editor.hover("^ twi")
        found = await editor.ask("definition", lsp.DefinitionParams, "mu = `")
        assert found.range == lsp.Range(place(text, "sample "), place(text, "sample `😀 a`"))
        found = await editor.ask("definition", lsp.DefinitionParams, "^ t")
        assert (found.uri, found.range.start) == ((tmp_path / "mine.qvr").as_uri(), lsp.Position(2, 9))
        found = await editor.ask("definition", lsp.DefinitionParams, "<- spl")
        assert found.uri == (LIBRARY / "smooth.qvr").as_uri()
        items = {item.label: item for item in (await editor.ask("completion", lsp.CompletionParams, "sd <- Ha")).items}
        assert items["HalfCauchy"].text_edit.range == lsp.Range(place(text, "sd <- "), place(text, "sd <- Ha"))
        assert items["horseshoe"].additional_text_edits[0].new_text == "import shrinkage\n"
        assert not items["spline"].additional_text_edits
        call = await editor.ask("signature_help", lsp.SignatureHelpParams, "spline(x, scale=")
        assert call.signatures[0].parameters[call.active_parameter].label == "scale=1.0"

        formatting = lsp.DocumentFormattingParams(editor.file, lsp.FormattingOptions(4, True))
        assert not await editor.client.text_document_formatting_async(formatting)
        [error] = await editor.write(text := MODEL.replace("[g] +", "[g] ^"))
        assert error.range == lsp.Range(place(text, "[g] "), place(text, "[g] ^"))
        [error] = await editor.write(MODEL.replace("HalfNormal", "HalfNorml"))
        assert "Did you mean `HalfNormal`" in error.message
        assert await editor.write("object A:FinSet # 😀") == []
        tokens = await editor.client.text_document_semantic_tokens_full_async(lsp.SemanticTokensParams(editor.file))
        keyword, kind, comment = map(HIGHLIGHTS.index, ("keyword", "type", "comment"))
        assert list(tokens.data) == [0, 0, 6, keyword, 0, 0, 9, 6, kind, 0, 0, 7, 4, comment, 0]
        [edit] = await editor.client.text_document_formatting_async(formatting)
        assert (edit.new_text, edit.range.end) == ("object A : FinSet  # 😀\n", lsp.Position(0, 20))

    path = os.pathsep.join([str(absent), *filter(None, [os.environ.get("PYTHONPATH")])])
    asyncio.run(editor.run(session, env=os.environ | {"PYTHONPATH": path}))


def test_the_checker_gives_errors_and_axes_and_runs_no_file_of_the_folder(editor, tmp_path):
    for name in "torch", "json":
        (tmp_path / f"{name}.py").write_text("open('ran', 'w')", "utf-8")

    async def session(editor):
        text = MODEL.replace("twice(sd)", "twise(sd)").replace("HalfNormal(1)", "HalfNormal(1)\n    let k = spline()")
        first, second = await editor.write(text)
        assert first.range.start.line == 6 and "Did you mean `twice`" in second.message
        assert second.range == lsp.Range(place(text, "[g] + "), place(text, "[g] + twise"))
        assert await editor.write(MODEL) == []
        assert "mu : Obs\n" in await editor.hover("Normal(m")
        assert "curve : Obs\n" in await editor.hover("mu + c")
        assert "index into Group" in await editor.hover("`[g")
        assert len(await editor.write(MODEL + "    let half = Normal(mu, \n")) == 1
        assert "mu : Obs\n" in await editor.hover("half = Normal(m")

    asyncio.run(editor.run(session, cwd=tmp_path))
    assert not (tmp_path / "ran").exists()


def test_highlights_follow_a_words_place():
    lines = ["program p", '    observe score <- Beta(f("#"), mean=.5) [sum_to_zero]  # why', "    let data = not `a b"]
    found = [(lines[n - 1][a - 1 : b - 1], kind) for n, a, b, kind in Document("\n".join(lines), None, {}).highlights()]
    assert {kind: [text for text, own in found if own == kind] for kind in HIGHLIGHTS} == {
        "keyword": ["program", "observe", "let", "not"],
        "comment": ["# why"],
        "string": ['"#"'],
        "number": [".5"],
        "operator": ["<-", "=", "="],
        "type": ["Beta"],
        "function": ["p", "f"],
        "parameter": ["mean", "sum_to_zero"],
    }


def test_errors_in_other_files_are_shown_at_the_import_or_the_call(tmp_path):
    (tmp_path / "broken.qvr").write_text("\n\n\nobject A :", "utf-8")
    [problem] = analyse('\nimport smooth, "broken.qvr"', tmp_path / "a.qvr").problems
    assert problem[:2] == (2, 16) and "broken.qvr:4" in problem.message
    [problem] = analyse('import kernels\nprogram p\n    let v = distance("a", 1)', None).problems
    assert problem.line == 3


def test_axes_are_inferred_through_the_library_and_never_guessed_between_two():
    lines = ["import smooth", "object A, B : FinSet", "program p", " sample day <- cyclic_spline(hour, 24)"]
    lines += [
        " let spread = sd(day)",
        " observe y : A <- Normal(day, 1)",
        " let u = 2 * x",
        " observe z : A * B <- Normal(u, 1)",
    ]
    axes = analyse("\n".join(lines), None).axes
    assert (axes[4], axes[5]) == ("A", "Real") and "depends on the axes of x" in axes[7]


def offered(marked):
    *above, typed = marked.partition("‸")[0].split("\n")
    entries = Document(marked.replace("‸", ""), None, {}).completions(len(above) + 1, len(typed) + 1)[1]
    return {entry.label for entry in entries}


HEAD = "object Row : FinSet\nfunction f(u, v=1) = u\nprogram q\n    let other = 1\nprogram p\n    let `a b` = age\n    "


@pytest.mark.parametrize(
    ("text", "present", "absent"),
    [
        (HEAD + "‸", "sample let", "object"),
        (HEAD + "\nob‸", "object", "sample"),
        ("import sm‸", "smooth", "exp"),
        (HEAD + "sample b : ‸", "Row Real", "age Normal"),
        (HEAD + "sample b <- N‸\n    let c = 1", "Normal q hsgp", "exp age"),
        (HEAD + "observe y <- ‸", "Normal", "q hsgp"),
        (HEAD + "sample b <- Gamma(mean=1,\n        ‸", "shape= age exp f Row", "mean= other later _center Normal"),
        (HEAD + "sample b <- Flat() [low=0, ‸]", "high= ordered", "low= weights= age"),
        (HEAD + "observe y <- Flat()[‸", "weights=", "as=auxiliary"),
        (HEAD + "let c = age [‸", "by= as=parameter", "age"),
        (HEAD + "let c = age[‸\n    let later = 1", "age Row", "by= later"),
        (HEAD + "let c = f(1, ‸)", "v= distance", "factor"),
        (HEAD + "score c = log_prob(‸", "Normal", "q"),
        ("function g(u, K : FinSet) = ‸", "u K", "factor"),
        ("data X : A = [1, fa‸", "factor", "fa"),
        (HEAD + "\nexport ‸", "p q", "f"),
    ],
)
def test_completion_suits_the_place(text, present, absent):
    assert set(present.split()) <= (found := offered(text)) and found.isdisjoint(absent.split())


def test_completion_of_quoted_names_and_of_nothing():
    assert "`a b`" in offered(HEAD + "let c = `a ‸")
    for typed in "let c‸", "let c = 1 # e‸", 'let c = age == "e‸', "let c = 1‸", "let c = 1.‸":
        assert not offered(HEAD + typed), typed


def test_a_name_leads_to_the_definition_in_its_own_scope():
    document = Document("function f(f, x) = f + x\nprogram p\n    let x = f(x=1, f=x) + y", None, {})
    found = [document.definition(*at) for at in ((1, 20), (1, 24), (3, 13), (3, 15), (3, 22), (3, 27))]
    assert [each and (each[1].line, each[1].column) for each in found] == [
        (1, 12),
        (1, 15),
        (1, 10),
        (1, 15),
        (3, 9),
        None,
    ]


def test_every_prefix_of_a_file_is_answered():
    text = MODEL.replace(", smooth", "") + "family F(a) [low=0]\n    function log_prob(x) = -a * x\ndefine d = model"
    answers = 0
    for end in range(len(text)):
        document, lines = Document(text[:end], None, {}), text[:end].split("\n")
        at = len(lines), len(lines[-1]) + 1
        found = (
            document.hover(*at, None),
            document.definition(*at),
            document.signature(*at),
            document.completions(*at)[1],
        )
        answers += any(found)
    assert answers > len(text) / 2


def test_the_vocabulary_is_that_of_the_checker():
    assert vocabulary.FAMILIES["Binomial"] == "total_count=1, probs | total_count=1, logits"
    assert set(vocabulary.FUNCTIONS) == set(expressions.FUNCTIONS)
    assert set(vocabulary.DATA_FUNCTIONS) == {*design.FACTOR_FORMS, INTERACTION, DROP_LEVELS, LEVELS}
    listed = {(keyword, label.partition("=")[0]) for keyword, labels in vocabulary.OPTIONS.items() for label in labels}
    taken = {(keyword, name) for name, kind in options.OPTIONS.items() for keyword in kind.statements}
    assert listed == {*taken, ("object", "step"), *(("family", name) for name in user_families._OPTIONS)}


def test_the_textmate_grammar_has_the_words_and_tokens_of_the_language():
    folder = Path(vocabulary.__file__).with_name("vscode")
    manifest = json.loads((folder / "package.json").read_text("utf-8"))
    [entry], [language] = manifest["contributes"]["grammars"], manifest["contributes"]["languages"]
    grammar = json.loads((folder / entry["path"]).read_text("utf-8"))
    assert grammar["scopeName"] == entry["scopeName"] and (folder / manifest["main"]).exists()
    assert json.loads((folder / language["configuration"]).read_text("utf-8"))["comments"] == {"lineComment": "#"}
    rules = grammar["patterns"] + grammar["repository"]["expression"]["patterns"]
    patterns = [rule["match"] for rule in rules if "match" in rule]
    words = ("|".join(each) for each in (KEYWORDS, OPERATOR_WORDS, TYPES))
    for wanted in (*words, *map(terminal, ("NAME", "NUMBER", "TEXT", "COMPARE"))):
        assert any(wanted in pattern for pattern in patterns), wanted
    tokens = re.findall(r'"([^\w\s"()\[\],:]{1,2})"', (LIBRARY.parent / "syntax" / "grammar.lark").read_text("utf-8"))
    assert "<-" in tokens and all(any(re.fullmatch(each, token) for each in patterns) for token in tokens)
