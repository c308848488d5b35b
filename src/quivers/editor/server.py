"""The language server: the protocol, its positions, and when each file is checked."""

from __future__ import annotations

import asyncio
import re
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from lsprotocol import types as lsp
from pygls.lsp.server import LanguageServer
from pygls.uris import to_fs_path

from quivers.editor.analysis import Findings, Problem, analyse, problems_of
from quivers.editor.document import HIGHLIGHTS, Document, Entry
from quivers.errors import ParseError
from quivers.syntax.format import format_source
from quivers.syntax.parser import BYTE_ORDER_MARK, LINE_END, parse

# How long a hover waits for the checker.
_HOVER_SECONDS = 3
_FILE = "This file"
_KINDS = {
    "keyword": lsp.CompletionItemKind.Keyword,
    "module": lsp.CompletionItemKind.Module,
    "object": lsp.CompletionItemKind.Struct,
    "family": lsp.CompletionItemKind.Class,
    "option": lsp.CompletionItemKind.Property,
    "parameter": lsp.CompletionItemKind.Field,
    **dict.fromkeys(("function", "program", "define"), lsp.CompletionItemKind.Function),
}


@dataclass
class File:
    """One version of a text. Its lines are not those of pygls, which also ends one at a form feed or at U+2028."""

    text: str
    path: Path | None
    version: int | None = None
    parses: bool = True
    findings: Future[Findings] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.lines = LINE_END.split(self.text)

    def line(self, number: int) -> tuple[str, str]:
        """Any byte order mark, which the parser's columns do not count, and the rest."""
        text = "".join(self.lines[number - 1 : number])
        mark = BYTE_ORDER_MARK * (number == 1 and text.startswith(BYTE_ORDER_MARK))
        return mark, text[len(mark) :]


class Server(LanguageServer):
    def __init__(self) -> None:
        super().__init__("quivers", version("quivers"), lsp.TextDocumentSyncKind.Full)
        # A large program takes seconds to check, and all else goes on meanwhile.
        self.checker = ThreadPoolExecutor(1)
        self.files: dict[str, File] = {}

    def update(self, uri: str, text: str, version: int | None) -> None:
        """Parse errors are sent at once. The checker's stay as they are until it has seen the new text."""
        location, old = to_fs_path(uri), self.files.get(uri)
        file = self.files[uri] = File(text, Path(location) if location else None, version)
        try:
            parse(text, _FILE)
        except ParseError as error:
            file.parses = False
            self.publish(uri, file, problems_of(error, _FILE))
        if old:
            old.findings.cancel()
        file.findings = self.checker.submit(analyse, text, file.path)

        def checked(findings: asyncio.Future[Findings]) -> None:
            if self.files.get(uri) is file and file.parses and not findings.cancelled():
                self.publish(uri, file, findings.result().problems)

        asyncio.wrap_future(file.findings).add_done_callback(checked)

    def publish(self, uri: str, file: File, problems: list[Problem]) -> None:
        diagnostics = [
            lsp.Diagnostic(
                self.range(file, each.line, each.column, each.column + max(each.width, 1)),
                each.message,
                lsp.DiagnosticSeverity.Error,
                source="quivers",
            )
            for each in dict.fromkeys(problems)
        ]
        self.text_document_publish_diagnostics(lsp.PublishDiagnosticsParams(uri, diagnostics, file.version))

    def range(self, file: File, number: int, start: int, end: int) -> lsp.Range:
        """In the units that the client counts in, which are those of UTF-16 unless it asked for others."""
        (mark, text), count = file.line(number), self.workspace.position_codec.client_num_units
        return lsp.Range(*(lsp.Position(number - 1, count(mark + text[: column - 1])) for column in (start, end)))

    def at(self, uri: str, position: lsp.Position) -> tuple[File, Document, int, int]:
        """With the line and the column as the parser counts them."""
        file, count = self.files.get(uri) or File("", None), self.workspace.position_codec.client_num_units
        mark, text = file.line(position.line + 1)
        column, units = 1, count(mark)
        while column <= len(text) and (units := units + count(text[column - 1])) <= position.character:
            column += 1
        return file, Document(file.text, file.path, self.unsaved), position.line + 1, column

    @property
    def unsaved(self) -> dict[Path, str]:
        return {file.path.resolve(): file.text for file in self.files.values() if file.path}


server = Server()


def serve() -> None:
    try:
        server.start_io()
    finally:
        server.checker.shutdown(wait=False, cancel_futures=True)


@server.feature(lsp.TEXT_DOCUMENT_DID_OPEN)
def opened(params: lsp.DidOpenTextDocumentParams) -> None:
    server.update(params.text_document.uri, params.text_document.text, params.text_document.version)


@server.feature(lsp.TEXT_DOCUMENT_DID_CHANGE)
def changed(params: lsp.DidChangeTextDocumentParams) -> None:
    uri = params.text_document.uri
    server.update(uri, server.workspace.get_text_document(uri).source, params.text_document.version)


@server.feature(lsp.TEXT_DOCUMENT_DID_SAVE)
def saved(params: lsp.DidSaveTextDocumentParams) -> None:
    """The checker reads imports from the disk."""
    for uri, file in list(server.files.items()):
        if uri != params.text_document.uri and "import" in file.text:
            server.update(uri, file.text, file.version)


@server.feature(lsp.TEXT_DOCUMENT_DID_CLOSE)
def closed(params: lsp.DidCloseTextDocumentParams) -> None:
    if file := server.files.pop(params.text_document.uri, None):
        file.findings.cancel()
        server.publish(params.text_document.uri, file, [])


@server.feature(lsp.TEXT_DOCUMENT_HOVER)
async def hover(params: lsp.HoverParams) -> lsp.Hover | None:
    file, document, line, column = server.at(params.text_document.uri, params.position)
    await asyncio.wait([asyncio.wrap_future(file.findings)], timeout=_HOVER_SECONDS)
    findings = file.findings.result() if file.findings.done() and not file.findings.cancelled() else None
    if not (found := document.hover(line, column, findings)):
        return None
    word, entry = found
    return lsp.Hover(_markdown(entry), server.range(file, word.line, word.column, word.end))


@server.feature(lsp.TEXT_DOCUMENT_DEFINITION)
def definition(params: lsp.DefinitionParams) -> lsp.Location | None:
    file, document, line, column = server.at(params.text_document.uri, params.position)
    if not (found := document.definition(line, column)):
        return None
    (outline, word), uri = found, params.text_document.uri
    if outline is not document.outline and outline.path:
        file, uri = File(outline.source.code, outline.path), outline.path.as_uri()
    return lsp.Location(uri, server.range(file, *((word.line, word.column, word.end) if word else (1, 1, 1))))


@server.feature(lsp.TEXT_DOCUMENT_COMPLETION, lsp.CompletionOptions(trigger_characters=["[", "`"]))
def completion(params: lsp.CompletionParams) -> lsp.CompletionList:
    file, document, line, column = server.at(params.text_document.uri, params.position)
    start, entries = document.completions(line, column)
    # The editor may have closed a quote already.
    text = file.line(line)[1]
    is_closed = start < column and text[start - 1] in '`"' and text[column - 1 : column] == text[start - 1]
    replaced, items = server.range(file, line, start, column + is_closed), []
    for order, entry in enumerate(entries):
        item = lsp.CompletionItem(entry.label, kind=_KINDS.get(entry.kind, lsp.CompletionItemKind.Variable))
        item.text_edit, item.sort_text = lsp.TextEdit(replaced, entry.label), f"{order:05}"
        item.detail, item.documentation = entry.code or None, entry.about or None
        if entry.library:
            first = document.outline.lines[0].words[0] if document.outline.lines else None
            number = first.line if first else 1
            margin = file.line(number)[1][: first.column - 1] if first else ""
            ending = next(iter(LINE_END.findall(file.text)), "\n")
            new = f"{margin}import {entry.library}{ending}"
            item.additional_text_edits = [lsp.TextEdit(server.range(file, number, 1, 1), new)]
        items.append(item)
    return lsp.CompletionList(is_incomplete=False, items=items)


@server.feature(lsp.TEXT_DOCUMENT_SIGNATURE_HELP, lsp.SignatureHelpOptions(trigger_characters=["(", ","]))
def signature(params: lsp.SignatureHelpParams) -> lsp.SignatureHelp | None:
    _, document, line, column = server.at(params.text_document.uri, params.position)
    if not (found := document.signature(line, column)):
        return None
    (entry, forms, _), position, keyword = found
    names = [[re.split("[ =:]", parameter)[0] for parameter in form] for form in forms]
    form = next((number for number, each in enumerate(names) if keyword in each), 0)
    signatures = [
        lsp.SignatureInformation(
            f"{entry.label}({', '.join(each)})", entry.about or None, list(map(lsp.ParameterInformation, each))
        )
        for each in forms
    ]
    return lsp.SignatureHelp(signatures, form, names[form].index(keyword) if keyword in names[form] else position)


@server.feature(lsp.TEXT_DOCUMENT_SEMANTIC_TOKENS_FULL, lsp.SemanticTokensLegend(HIGHLIGHTS, []))
def highlights(params: lsp.SemanticTokensParams) -> lsp.SemanticTokens:
    """For editors that read no TextMate grammar. Each token is placed relative to the last."""
    file, document, *_ = server.at(params.text_document.uri, last := lsp.Position(0, 0))
    data: list[int] = []
    for line, first, end, kind in document.highlights():
        start = (place := server.range(file, line, first, end)).start
        column = start.character - last.character * (start.line == last.line)
        data += start.line - last.line, column, place.end.character - start.character, HIGHLIGHTS.index(kind), 0
        last = start
    return lsp.SemanticTokens(data)


@server.feature(lsp.TEXT_DOCUMENT_FORMATTING)
def formatting(params: lsp.DocumentFormattingParams) -> list[lsp.TextEdit]:
    """A text that does not parse is left alone. Its errors are already shown."""
    file = server.files.get(params.text_document.uri)
    with suppress(ParseError):
        if file and (formatted := format_source(file.text)) != file.text:
            end = server.range(file, len(file.lines), 1, len(file.lines[-1]) + 1).end
            return [lsp.TextEdit(lsp.Range(lsp.Position(0, 0), end), formatted)]
    return []


def _markdown(entry: Entry) -> lsp.MarkupContent:
    """Names and comments stay text: the fence outgrows any backquotes, and no comment makes a link or a picture."""
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", entry.code)))
    about = re.sub(r"(`[^`\n]+`)|[\\`*_<>\[\]&#!~|$]", lambda match: match[1] or f"\\{match[0]}", entry.about)
    return lsp.MarkupContent(lsp.MarkupKind.Markdown, f"{fence}qvr\n{entry.code}\n{fence}\n{about}".rstrip())
