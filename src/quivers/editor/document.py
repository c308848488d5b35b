"""What a name means at a place in a file, and what may be typed there, without a whole parse or the checker."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quivers.dsl.family_calls import DENSITY_FUNCTIONS
from quivers.editor import vocabulary
from quivers.editor.analysis import Findings
from quivers.editor.outline import CALLED, Line, Outline, Symbol, Word
from quivers.errors import QuiversError, Span
from quivers.syntax import tree as s
from quivers.syntax.parser import BYTE_ORDER_MARK, DECLARATIONS, FORMS, LINE_END, STATEMENTS
from quivers.syntax.quoting import OPERATOR_WORDS, spell_name
from quivers.syntax.sources import LIBRARY, library_names, locate, read_import
from quivers.syntax.words import KEYWORDS, TYPES

_DRAWING = ("sample", "observe", "marginalize")
_MOST_IMPORTS = 100
# As the protocol names them.
HIGHLIGHTS = ("keyword", "comment", "string", "number", "operator", "type", "function", "parameter")


class Entry(NamedTuple):
    """A name as it is typed, the code that shows what it is, and plain text about it."""

    label: str
    kind: str
    code: str = ""
    about: str = ""
    # The part of the library that must be imported for it.
    library: str | None = None


class Callee(NamedTuple):
    """The parameters of each of its forms, and the names that it takes as keywords."""

    entry: Entry
    forms: list[list[str]]
    keywords: list[str]


class Document:
    """Lines and columns count from 1, in characters. `unsaved` has the text of the files that are open."""

    def __init__(self, text: str, path: Path | None, unsaved: Mapping[Path, str]) -> None:
        self.outline, self._unsaved = Outline(text, path), unsaved
        self._lines = LINE_END.split(text.removeprefix(BYTE_ORDER_MARK))

    def definition(self, number: int, column: int) -> tuple[Outline, Word | None] | None:
        """An import leads to its file. A column that nothing declares has no definition."""
        if not (found := self.outline.word_at(number, column)):
            return None
        line, word = found
        if line.keyword == "import":
            file = self._imported(self.outline, word)
            return (file, None) if file else None
        if call := _call_of_keyword(line, word):
            callee = self._look_up(line, call)
            parameters = callee.line.parameters if callee else []
            return next(((callee.outline, p[0]) for p in parameters if callee and p[0].name == word.name), None)
        symbol = None if _is_option(line, word) else self._look_up(line, word)
        return (symbol.outline, symbol.word) if symbol else None

    def hover(self, number: int, column: int, findings: Findings | None) -> tuple[Word, Entry] | None:
        if not (found := self.outline.word_at(number, column)):
            return None
        entry = self._meaning(*found, findings)
        return (found[1], entry) if entry else None

    def _meaning(self, line: Line, word: Word, findings: Findings | None) -> Entry | None:
        if word.before is None:
            return Entry(word.text, "keyword", FORMS[word.text]) if word.text in FORMS else None
        if line.keyword == "import":
            file = self._imported(self.outline, word)
            return _module(word.text, file) if file else None
        if word.kind != "name":
            return None
        if _is_option(line, word):
            return next((each for each in _options(line) if each.label.partition("=")[0] == word.text), None)
        if call := _call_of_keyword(line, word) or (word if word.is_called else None):
            callee = self._callee(line, call)
            return callee.entry if callee else None
        if symbol := self._look_up(line, word):
            return _described(symbol, findings if symbol.outline is self.outline else None)
        return _column(line, word, findings)

    def highlights(self) -> list[tuple[int, int, int, str]]:
        """In order: the line, the first column, the column after the last, and one of `HIGHLIGHTS`."""
        found = [
            (word.line, word.column, word.end, kind)
            for line in self.outline.lines
            for word, after in zip(line.words, [*line.words[1:], None], strict=True)
            if (kind := _highlight(line, word, after))
        ]
        for place in (comment.span for comment in self.outline.source.comments):
            found.append((place.line, place.column, len(self._lines[place.line - 1]) + 1, "comment"))
        return sorted(found)

    def signature(self, number: int, column: int) -> tuple[Callee, int, str | None] | None:
        """The call that the cursor is in, with the position of the argument there and any keyword that it has."""
        if not (cursor := self._cursor(number, column)):
            return None
        _, line, word = cursor
        bracket = word.bracket
        while bracket and not (bracket.before and bracket.before.is_called):
            bracket = bracket.bracket
        if not (bracket and bracket.before and (callee := self._callee(line, bracket.before))):
            return None
        words = [each for each in line.words if each.bracket is bracket]
        marks = [each for each in words if each.text in (",", "=")]
        keyword = marks[-1].before.name if marks and marks[-1].text == "=" and marks[-1].before else None
        return callee, sum(each.text == "," for each in marks), keyword

    def completions(self, number: int, column: int) -> tuple[int, list[Entry]]:
        """The column at which the word under the cursor starts, and what may stand there."""
        if not (cursor := self._cursor(number, column)):
            return column, []
        entries: dict[tuple[str, bool], Entry] = {}
        for entry in self._entries(*cursor):
            entries.setdefault((entry.label, entry.kind in CALLED), entry)
        return cursor[2].column, list(entries.values())

    def _cursor(self, number: int, column: int) -> tuple[Outline, Line, Word] | None:
        """The file as far as the cursor, with a mark there that joins any half-typed word. None in a comment."""
        typed = "".join(self._lines[number - 1 : number])[: column - 1]
        above = Outline("\n".join([*self._lines[: number - 1], typed + "_"]))
        if above.lines and (word := above.lines[-1].words[-1]).line == number and word.end == len(typed) + 2:
            return above, above.lines[-1], word
        return None

    def _entries(self, above: Outline, line: Line, word: Word) -> Iterator[Entry]:
        keyword, bracket = line.keyword, word.bracket
        starts_item = word.follows("(", "[", ",")
        if word.before is None:
            inside = next((owner.keyword for owner in line.owners), None)
            allowed = {None: DECLARATIONS, "family": ["function", "program"], "function": ["let", "return"]}
            yield from (Entry(each, "keyword", FORMS[each]) for each in allowed.get(inside, STATEMENTS))
        elif keyword == "import" and word.kind == "text":
            path = self.outline.path
            files = sorted(path.parent.glob("*.qvr")) if path else []
            yield from (Entry(f'"{file.name}"', "module") for file in files if file != path)
        elif keyword == "import":
            yield from (_module(name, _library(name)) for name in library_names())
        elif word.kind != "name" or (word.before.end == word.column and word.before.text[0].isdigit()):
            return
        elif keyword == "export" or (keyword == "define" and len(line.words) > 3):
            yield from (_described(each) for each in self._globals if each.kind in ("program", "define"))
        elif _is_being_named(line, word):
            return
        elif _is_option(line, word):
            given = {each.text for each in line.words if _is_option(line, each)}
            yield from (each for each in _options(line) if each.label.partition("=")[0] not in given)
        elif _is_type(line, word):
            parameters = (each for each in self._locals(above, line) if each.kind == "parameter")
            yield from map(_described, (*parameters, *(each for each in self._globals if each.kind == "object")))
            yield from (Entry(name, "object") for name in TYPES)
        elif keyword in _DRAWING and not bracket and word.follows("<-", "then"):
            yield from self._callables("family", *["program", "define"] * (keyword == "sample"))
        else:
            call = bracket.before if bracket and starts_item else None
            if call and call.is_called and (callee := self._callee(line, call)):
                given = {
                    each.before.name
                    for each in line.words
                    if each.before and (each.text, each.bracket) == ("=", bracket)
                }
                names = (name for name in callee.keywords if name not in given)
                yield from (Entry(f"{spell_name(name)}=", "parameter", callee.entry.code) for name in names)
            if call and call.text in DENSITY_FUNCTIONS and word.follows("("):
                yield from self._callables("family")
            values = (each for each in self._globals if each.kind not in CALLED)
            known = list(map(_described, (*self._locals(above, line), *values)))
            yield from known
            yield from self._columns(word)
            yield from self._callables("function")
            yield from (_builtin(name).entry for name in vocabulary.DATA_FUNCTIONS if keyword == "data")

    def _columns(self, cursor: Word) -> Iterator[Entry]:
        """The names that the file reads and never defines."""
        owners = [line for line in self.outline.lines if line.keyword in CALLED]
        defined = {each.word.name for owner in owners for each in self.outline.symbols(owner)}
        defined |= {*(each.word.name for each in self._globals), *TYPES}
        for line in (line for line in self.outline.lines if line.keyword in (*STATEMENTS, "data")):
            for word, after in zip(line.words[1:], [*line.words[2:], None], strict=False):
                is_value = word.kind == "name" and not word.is_called and not (after and after.text == "=")
                is_other = (word.line, word.column) != (cursor.line, cursor.column) and word.name not in defined
                if is_value and is_other and not _is_option(line, word) and not _follows_word_option(word):
                    yield Entry(word.text, "data", about="From the data.")

    def _callables(self, *kinds: str) -> Iterator[Entry]:
        """The file's own and its imports' first, as they hide those of the same name."""
        yield from (_described(each) for each in self._globals if each.kind in kinds)
        yield from (_builtin(name).entry for name in (vocabulary.FAMILIES if "family" in kinds else ()))
        yield from (_builtin(name).entry for name in (vocabulary.FUNCTIONS if "function" in kinds else ()))
        for name in library_names():
            for each in _public(_library(name)):
                if each.kind in kinds:
                    yield _described(each)._replace(library=name)

    def _callee(self, line: Line, word: Word) -> Callee | None:
        if symbol := self._look_up(line, word):
            parameters = symbol.line.parameters
            return Callee(
                _described(symbol), [list(map(symbol.outline.text, parameters))], [p[0].name for p in parameters]
            )
        is_builtin = any(
            word.name in each for each in (vocabulary.FAMILIES, vocabulary.FUNCTIONS, vocabulary.DATA_FUNCTIONS)
        )
        return _builtin(word.name) if is_builtin else None

    def _look_up(self, line: Line, word: Word) -> Symbol | None:
        """Names that stand before `(` never clash with the others. A function may also be passed, as to `ode`."""
        is_called = (
            word.is_called
            or line.keyword in ("define", "export")
            or (line.keyword in CALLED and word in line.words[1:2])
        )
        found = [each for each in (*self._locals(self.outline, line), *self._globals) if each.word.name == word.name]
        alike = [each for each in found if (each.kind in CALLED) == is_called]
        passed = [
            each
            for each in found
            if each.kind == "function" and word.follows("(") and word.before and word.before.follows("ode")
        ]
        return next(iter(passed + alike), None) if word.kind == "name" else None

    @staticmethod
    def _locals(outline: Outline, line: Line) -> list[Symbol]:
        return [symbol for owner in line.owners for symbol in outline.symbols(owner)]

    @functools.cached_property
    def _globals(self) -> list[Symbol]:
        """The file's own, then those of all that it imports, directly or not."""
        symbols, files, seen = list(self.outline.symbols(None)), [self.outline], {self.outline.path}
        for file in files:
            for word in file.imports[:_MOST_IMPORTS] if len(files) <= _MOST_IMPORTS else ():
                if (other := self._imported(file, word)) and other.path not in seen:
                    seen.add(other.path)
                    files.append(other)
                    symbols += _public(other)
        return symbols

    def _imported(self, file: Outline, word: Word) -> Outline | None:
        place = s.Position(word.line, word.column)
        source = (s.Name if word.kind == "name" else s.Text)(Span("", *place, 1, ""), s.Extent(place, place), word.name)
        with suppress(QuiversError):
            path = locate(source, file.path.parent if file.path else Path())
            return _outline(self._unsaved[path] if path in self._unsaved else read_import(path, source), path)
        return None


_outline = functools.lru_cache(32)(Outline)


@functools.cache
def _library(name: str) -> Outline:
    path = LIBRARY / f"{name}.qvr"
    return Outline(path.read_text("utf-8"), path)


def _public(file: Outline) -> list[Symbol]:
    return [each for each in file.symbols(None) if not (each.kind in CALLED and each.word.name.startswith("_"))]


def _module(label: str, file: Outline) -> Entry:
    names = (each.word.text for each in _public(file))
    return Entry(label, "module", f"import {label}", ", ".join(names))


def _builtin(name: str) -> Callee:
    is_family = name in vocabulary.FAMILIES
    text, about = (
        (vocabulary.FAMILIES[name], "") if is_family else (vocabulary.FUNCTIONS | vocabulary.DATA_FUNCTIONS)[name]
    )
    forms = [form.split(", ") if form else [] for form in text.split(" | ")]
    keywords = list(vocabulary.KEYWORD_ARGUMENTS.get(name, ()))
    if is_family:
        keywords = [each.partition("=")[0] for form in forms for each in form]
        forms = [[each if each in forms[0] else f"{each}=..." for each in form] for form in forms]
    code = "\n".join(f"{name}({', '.join(form)})" for form in forms)
    return Callee(Entry(name, "family" if is_family else "function", code, about), forms, keywords)


def _described(symbol: Symbol, findings: Findings | None = None) -> Entry:
    """Its axes, where the checker has found them, and then the line that defines it."""
    word, line, outline = symbol.word, symbol.line, symbol.outline
    if symbol.kind == "parameter":
        [words] = (words for words in line.parameters if words[0] is word)
        return Entry(word.text, symbol.kind, outline.text(words), f"A parameter of {line.words[1].text}.")
    axes = findings.axes.get(word.line) if findings and symbol.kind in STATEMENTS else None
    # What follows the colon of a `marginalize` is the index's range, and not its axes.
    heading = f"# Its axes: {axes}\n" if symbol.kind == "marginalize" else f"{word.text} : {axes}\n"
    code = heading * bool(axes) + outline.text(line.words)
    return Entry(word.text, symbol.kind, code, outline.comment_on(line))


def _column(line: Line, word: Word, findings: Findings | None) -> Entry | None:
    """Outside a program that can run by itself, any program that reads it may tell."""
    data = findings.data if findings else {}
    own = [data.get(owner.words[1].name) for owner in line.owners if len(owner.words) > 1]
    for columns in list(filter(None, own)) or data.values():
        if word.name in columns:
            axes, role = columns[word.name]
            return Entry(word.text, "data", f"{word.text} : {axes}", f"From the data{f': {role}' * bool(role)}.")
    return None


def _highlight(line: Line, word: Word, after: Word | None) -> str | None:
    if word.text in OPERATOR_WORDS or (word.before is None and word.text in KEYWORDS):
        return "keyword"
    if word.kind == "text":
        return "string"
    if word.kind is None:
        return "number" if word.text.lstrip(".")[:1].isdigit() else None if word.text in "()[],:" else "operator"
    if word.text in TYPES or (word.is_called and word.follows("<-")):
        return "type"
    if word.is_called or (line.keyword in CALLED and word in line.words[1:2]):
        return "function"
    return "parameter" if (word.bracket and after and after.text == "=") or _is_option(line, word) else None


def _options(line: Line) -> list[Entry]:
    options = vocabulary.OPTIONS.get(line.keyword, {})
    return [Entry(label, "option", f"[{re.sub('=$', '=...', label)}]", about) for label, about in options.items()]


def _follows_word_option(word: Word) -> bool:
    """As the `auxiliary` of `as=auxiliary`."""
    return word.follows("=") and word.before is not None and word.before.follows("as", "reduction")


def _is_option(line: Line, word: Word) -> bool:
    """Whether it names an option. After an expression, a bracket with a space before it is taken to be no index."""
    bracket = word.bracket
    if not (bracket and bracket.text == "[" and not bracket.bracket and word.follows("[", ",") and bracket.before):
        return False
    last = bracket.before
    if line.keyword in _DRAWING:
        return line.has_outside_brackets("<-", before=bracket)
    ends_value = bool(last.kind) or last.text in (")", "]", "'") or last.text[-1].isdigit()
    return line.keyword in vocabulary.OPTIONS and ends_value and last.end < bracket.column and word.kind == "name"


def _call_of_keyword(line: Line, word: Word) -> Word | None:
    """The callee, if the word is the keyword of an argument."""
    call = word.bracket.before if word.bracket and word.follows("(", ",") else None
    is_keyword = any(each.before is word and each.text == "=" for each in line.words)
    return call if call and call.is_called and is_keyword and not _is_being_named(line, word) else None


def _is_being_named(line: Line, word: Word) -> bool:
    if line.keyword in ("object", "data"):
        return not line.has_outside_brackets(":", before=word)
    is_parameter = any(words[0] is word for words in line.parameters)
    return is_parameter or (
        word is line.words[1] and line.keyword in KEYWORDS and line.keyword not in ("observe", "return")
    )


def _is_type(line: Line, word: Word) -> bool:
    for words in (words for words in line.parameters if word in words):
        return all(each.text != "=" for each in words)
    return line.has_outside_brackets(":", before=word) and not line.has_outside_brackets("<-", "=", before=word)
