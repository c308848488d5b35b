"""The text of a `.qvr` file, and places in it."""

from __future__ import annotations

import re

from lark import Token

from quivers.errors import Span


class Source:
    def __init__(self, text: str, file: str) -> None:
        self.file = file
        self.lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
        # The language has no strings, so every `#` starts a comment.
        self.code = "".join(line.partition("#")[0].rstrip() + "\n" for line in self.lines)

    def span(self, line: int, column: int, width: int = 1) -> Span:
        return Span(self.file, line, column, width, self.lines[line - 1])

    def span_of(self, token: Token) -> Span:
        assert token.line is not None and token.column is not None
        return self.span(token.line, token.column, len(token.strip()))
