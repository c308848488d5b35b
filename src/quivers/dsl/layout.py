"""Turn changes of indentation into tokens, and let brackets continue a line."""

from __future__ import annotations

from collections.abc import Iterator

from lark import Token

from quivers.dsl.source import Source
from quivers.errors import ParseError

_TAB = 4


class Layout:
    """`brackets` are those still open, and `last` is the latest token that is no newline."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.brackets: list[Token] = []
        self.last = Token("_NEWLINE", "", 0, 1, 1)

    def tokens(self, stream: Iterator[Token]) -> Iterator[Token]:
        levels = [0]
        for token in stream:
            if token.type != "_NEWLINE":
                if self.last.type == "_NEWLINE":
                    # A file that is indented as a whole, as in a Python string, starts at its own margin.
                    span = self.source.span_of(token)
                    levels[0] = len(span.text[: span.column - 1].expandtabs(_TAB))
                self.last = token
                yield token
                if token in ("(", "["):
                    self.brackets.append(token)
                elif token in (")", "]"):
                    self.brackets.pop()
            elif not self.brackets:
                yield token
                if self.last.type != "_NEWLINE":
                    yield from self._indentation(token, levels)
        if self.brackets:
            raise ParseError(f"This `{self.brackets[-1]}` is never closed.", self.source.span_of(self.brackets[-1]))

    def _indentation(self, newline: Token, levels: list[int]) -> Iterator[Token]:
        assert newline.line is not None
        margin = newline.rpartition("\n")[2]
        line = newline.line + newline.count("\n")
        at_end = line > len(self.source.lines)
        width = levels[0] if at_end else len(margin.expandtabs(_TAB))
        place = (0, min(line, len(self.source.lines)), len(margin) + 1)
        if width > levels[-1]:
            levels.append(width)
            yield Token("_INDENT", "", *place)
        while width < levels[-1] and len(levels) > 1:
            levels.pop()
            yield Token("_DEDENT", "", *place)
        if width != levels[-1]:
            raise ParseError("This line's indentation matches no block above it.", self.source.span(*place[1:]))
