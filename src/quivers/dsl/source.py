"""The text of a `.qvr` file, and places in it."""

from __future__ import annotations

import re

from lark import Token

from quivers.errors import Span

# A line up to its comment. A `#` in quotes starts none.
_CODE = re.compile(r'^((?:[^#"]++|"(?:[^"\\]|\\.)*+"?)*+)')


class Source:
    def __init__(self, text: str, file: str) -> None:
        self.file = file
        lines = re.split(r"\r\n?|\n", text.removeprefix("\ufeff"))
        self.lines = list(map(_printable, lines))
        self.code = "".join(_CODE.findall(line)[0].rstrip() + "\n" for line in lines)

    def pass_over(self, number: int) -> bool:
        """Put a harmless line in place of a faulty one, to find later faults. Not if brackets join it to others."""
        lines = self.code.split("\n")
        line, following = lines[number - 1], next(filter(None, lines[number:]), "")
        if not (_is_balanced(line) and _is_balanced("".join(lines[: number - 1]))):
            return False
        margin = _margin(line)
        is_top = margin == _margin(next(filter(None, lines), ""))
        plain, header = ("export _", "program _ : _ -> _") if is_top else ("return _", "marginalize _ <- _()")
        lines[number - 1] = margin + (header if len(_margin(following)) > len(margin) else plain)
        self.code = "\n".join(lines)
        return True

    def span(self, line: int, column: int, width: int = 1) -> Span:
        return Span(self.file, line, column, width, self.lines[line - 1])

    def span_of(self, token: Token) -> Span:
        assert token.line is not None and token.column is not None
        return self.span(token.line, token.column, len(token.strip()))


def _printable(line: str) -> str:
    """Errors quote lines, and a terminal would act on their control characters. Columns stay as they are."""
    if line.isprintable():
        return line
    return "".join(c if c.isprintable() or c == "\t" else " " if c.isspace() else "\ufffd" for c in line)


def _margin(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _is_balanced(code: str) -> bool:
    return code.count("(") == code.count(")") and code.count("[") == code.count("]")
