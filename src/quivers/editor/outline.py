"""What a file defines and where, read a line at a time, so that a half-typed line costs only itself."""

from __future__ import annotations

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from quivers.syntax.parser import DECLARATIONS, MAX_SOURCE_LENGTH, TAB, Source
from quivers.syntax.quoting import OPERATOR_WORDS, unquoted
from quivers.syntax.words import KEYWORDS, terminal

# Quotes may be unclosed.
_WORD = re.compile(
    rf"(?P<name>{terminal('NAME')}|`.*)|(?P<text>{terminal('TEXT')}|\".*)|{terminal('NUMBER')}"
    rf"|<-|->|{terminal('COMPARE')}|\S"
)
CALLED = ("program", "function", "family", "define")
_DEFINITIONS = ("program", "function", "family")


@dataclass(frozen=True, eq=False)
class Word:
    """A token. Lines and columns count from 1."""

    text: str
    kind: str | None
    line: int
    column: int
    # The innermost bracket around it, and its neighbours in the statement.
    bracket: Word | None
    before: Word | None
    is_called: bool

    @property
    def name(self) -> str:
        return unquoted(self.text)

    @property
    def end(self) -> int:
        return self.column + len(self.text)

    def follows(self, *texts: str) -> bool:
        return self.before is not None and self.before.text in texts


@dataclass(eq=False)
class Line:
    """A declaration or a statement, with the lines that its brackets continue it on."""

    margin: int
    parent: Line | None
    words: list[Word] = field(default_factory=list)

    @property
    def keyword(self) -> str:
        return self.words[0].text

    @property
    def owners(self) -> list[Line]:
        """The definitions that it is or lies in, innermost first."""
        found, line = [], self
        while True:
            found += [line] * (line.keyword in _DEFINITIONS)
            if line.parent is None:
                return found
            line = line.parent

    @property
    def parameters(self) -> list[list[Word]]:
        """The words of each, for a definition."""
        opening = self.words[2] if self.keyword in _DEFINITIONS and len(self.words) > 2 else None
        found: list[list[Word]] = [[]]
        for word in self.words[3:] if opening and opening.text == "(" else ():
            if word.bracket is None:
                break
            if word.text == "," and word.bracket is opening:
                found.append([])
            else:
                found[-1].append(word)
        return [words for words in found if words and words[0].kind == "name"]

    def has_outside_brackets(self, *texts: str, before: Word) -> bool:
        return any(word.text in texts and not word.bracket for word in self.words[: self.words.index(before)])


class Symbol(NamedTuple):
    """`kind` is the keyword that defines it, or "parameter"."""

    word: Word
    kind: str
    line: Line
    outline: Outline


class Outline:
    def __init__(self, text: str, path: Path | None = None) -> None:
        self.path, self.source = path, Source(text[:MAX_SOURCE_LENGTH], "")
        self.code = self.source.code.split("\n")
        self.lines = list(_lines(self.code))
        self._comments = {comment.span.line: comment for comment in self.source.comments}

    def word_at(self, number: int, column: int) -> tuple[Line, Word] | None:
        """The name or the text under the cursor, or that ends just before it."""
        for line in (line for line in self.lines if line.words[0].line <= number <= line.words[-1].line):
            for word in reversed(line.words):
                if word.kind and word.line == number and word.column <= column <= word.end:
                    return line, word
        return None

    def symbols(self, owner: Line | None) -> list[Symbol]:
        """Those of one definition, or else of the file."""
        return self._symbols.get(owner, [])

    @cached_property
    def _symbols(self) -> dict[Line | None, list[Symbol]]:
        found: dict[Line | None, list[Symbol]] = defaultdict(list)
        for line in self.lines:
            if line.keyword not in KEYWORDS or line.keyword in ("import", "export", "return"):
                continue
            found[line] += (Symbol(words[0], "parameter", line, self) for words in line.parameters)
            # A declaration belongs to the file however it is indented, unless it is a member of a family.
            owner = next((each for each in line.owners if each is not line), None)
            if line.keyword in DECLARATIONS and not (owner and owner.keyword == "family"):
                owner = None
            for word in line.words[1:]:
                if word.kind == "name" and not (line.keyword == "observe" and word.is_called):
                    found[owner].append(Symbol(word, line.keyword, line, self))
                if line.keyword not in ("object", "data") or not (word.kind == "name" or word.text == ","):
                    break
        return found

    @property
    def imports(self) -> list[Word]:
        return [word for line in self.lines if line.keyword == "import" for word in line.words[1:] if word.kind]

    def text(self, words: list[Word]) -> str:
        """As it is written, without comments."""
        first, last = words[0], words[-1]
        lines = self.code[first.line - 1 : last.line]
        lines[-1] = lines[-1][: last.end - 1]
        lines[0] = " " * (first.column - 1) + lines[0][first.column - 1 :]
        return textwrap.dedent("\n".join(lines)).strip()

    def comment_on(self, line: Line) -> str:
        """The comments just above it, and the one at its end."""
        first = start = line.words[0].line
        while first - 1 in self._comments and not self.code[first - 2]:
            first -= 1
        numbers = (*range(first, start), line.words[-1].line)
        return "\n".join(self._comments[n].text.lstrip("# ") for n in numbers if n in self._comments)


def _lines(code: list[str]) -> Iterator[Line]:
    blocks: list[Line] = []
    brackets: list[Word] = []
    for number, text in enumerate(code, 1):
        matches = list(_WORD.finditer(text))
        if matches and (not brackets or _starts_a_statement(matches)):
            margin, brackets = len(text[: matches[0].start()].expandtabs(TAB)), []
            while blocks and blocks[-1].margin >= margin:
                blocks.pop()
            blocks.append(Line(margin, blocks[-1] if blocks else None))
            yield blocks[-1]
        for position, match in enumerate(matches):
            if match[0] in (")", "]") and brackets:
                brackets.pop()
            words, kind = blocks[-1].words, None if match[0] in OPERATOR_WORDS else match.lastgroup
            is_called = kind == "name" and [each[0] for each in matches[position + 1 : position + 2]] == ["("]
            bracket, before = brackets[-1] if brackets else None, words[-1] if words else None
            words.append(Word(match[0], kind, number, match.start() + 1, bracket, before, is_called))
            if match[0] in ("(", "["):
                brackets.append(words[-1])


def _starts_a_statement(matches: list[re.Match[str]]) -> bool:
    """Within brackets that were left open. A column may be called `score`, but no name could follow that."""
    if len(matches) < 2 or matches[0][0] not in KEYWORDS:
        return False
    return matches[0][0] == "return" or (bool(matches[1].lastgroup) and matches[1][0] not in OPERATOR_WORDS)
