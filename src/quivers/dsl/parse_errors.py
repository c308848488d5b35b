"""Say in the language's own terms why the parser stopped."""

from __future__ import annotations

import re

from lark import Token, UnexpectedInput, UnexpectedToken

from quivers.dsl.source import Source
from quivers.errors import ParseError, nearest

_FORMS = {
    "object": "object Name : FinSet 8",
    "data": "data name : Axis",
    "program": "program name : Domain -> Codomain",
    "define": "define name = first >> second",
    "export": "export name",
    "sample": "sample name : Axis <- Family(arguments)",
    "observe": "observe name : Axis <- Family(arguments)",
    "marginalize": "marginalize name : Values <- Family(arguments)",
    "let": "let name = expression",
    "param": "param name : Axis = expression",
    "score": "score name = expression",
    "return": "return expression",
}
_DECLARATIONS, _STATEMENTS = list(_FORMS)[:5], list(_FORMS)[5:]
# Habits from other languages.
_HINTS = {
    "~": "Write `sample name <- Family(arguments)`, or `observe` for data.",
    "^": "Powers are written `**`.",
    ";": "A statement ends with its line, and needs no `;`.",
    "{": "Blocks are marked by indentation, not braces.",
    "&": "Write `and`.",
    "|": "Write `or`.",
    "if": "Write `where(condition, a, b)`.",
    "for": "The language has no loops: declare an axis, as in `sample v : Row <- ...`, or use `prev`.",
    "!": "Write `not`.",
    '"': "This quote is never closed.",
    "'": 'A label goes in double quotes, as in "low".',
    "\u201c": 'That is a typographic quote. Write `"`.',
    "−": "That is a typographic minus. Write `-`.",
    "\u2019": "That is a typographic quote. Write `'`.",
}


def explain(error: UnexpectedInput, expected: set[str], source: Source, brackets: list[Token]) -> ParseError:
    token = error.token if isinstance(error, UnexpectedToken) else None
    kind, width = (None, 1) if token is None else (token.type, len(token.strip()))
    span = source.span(min(error.line, len(source.lines)), error.column, width)
    first_word = "".join(re.findall(r"^\s*(\w+)", span.text))
    form = f"The form is `{_FORMS[first_word]}`." if first_word in _FORMS else None

    if brackets and brackets[-1].line != span.line and first_word in _FORMS:
        return ParseError(f"This `{brackets[-1]}` is never closed.", source.span_of(brackets[-1]))
    if expected == {"_INDENT"}:
        above = max(n for n, line in enumerate(source.code.split("\n")[: span.line], 1) if _opens_block(line))
        return ParseError(
            "An indented block must follow this line.", source.span(above, 1, len(source.lines[above - 1]))
        )
    if kind == "_INDENT":
        return ParseError("This line is indented, but no block starts here.", span, "Use brackets to continue a line.")
    if kind in ("_NEWLINE", "$END"):
        return ParseError("This line ends too early.", span, form)
    found = token or source.code.split("\n")[span.line - 1][span.column - 1]
    if not found.isprintable():
        return ParseError(f"The invisible character U+{ord(found[0]):04X} is not expected here.", span, "Delete it.")
    if found == "/" and "//" in span.text:
        return ParseError("`//` is not expected here.", span, "Write `#` for a comment, or `floor(a / b)`.")
    if span.text[: span.column - 1].strip() or brackets:
        if found == ":" and brackets:
            form = "The language has no slices. An object's name keeps its axis, as in `x[Row, 0]`, and `prev` shifts."
        return ParseError(f"`{found}` is not expected here.", span, _HINTS.get(found) or form)
    allowed, others = (_STATEMENTS, _DECLARATIONS) if "SAMPLE" in expected else (_DECLARATIONS, _STATEMENTS)
    if found in others:
        where = "outside programs, with no indentation" if allowed is _STATEMENTS else "in a program, indented"
        return ParseError(f"`{found}` belongs {where}.", span)
    hint = _HINTS.get("~" if "~" in span.text else found) or nearest(found, allowed)
    if re.match(r"\s*\w+\s*=", span.text):
        hint = f"Write `{'let' if allowed is _STATEMENTS else 'define'} {found} = ...`."
    hint = hint or f"Start it with one of: {', '.join(allowed)}."
    return ParseError(f"A line cannot start with `{found}`.", span, hint)


def _opens_block(line: str) -> bool:
    return line.lstrip().startswith(("program", "marginalize"))
