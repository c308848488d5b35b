"""Read R's notation for formulas into the nodes of the language's tree, with spans that point into the formula.

Operators keep R's spelling. Brackets are the operation "(", and a sum is one "+" with each negative term under a "-".
"""

from __future__ import annotations

import math
import os
import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from quivers.errors import CheckError, ParseError, Span, nearest
from quivers.syntax import tree as s
from quivers.syntax.parser import MAX_SOURCE_LENGTH, Source

_MAX_NESTING = 50
_TOKEN = re.compile(
    r"""(?P<space>\s+|\#.*)
    | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?(?![\w.]))
    | (?P<name>(?:[^\W\d]|\.)[\w.]*(?:::[\w.]+)? | `(?:[^`\\]|\\.)+`)
    | (?P<text>"(?:[^"\\]|\\.)*" | '(?:[^'\\]|\\.)*')
    | (?P<operator>%\w*% | \|\| | \*\* | [<>=!]= | [-+*/:^|~&!<>=(),;])""",
    re.VERBOSE,
)
# From loosest to tightest. "!" and "sign" stand before their operand.
_LEVELS = ["~", "| ||", "&", "!", "== != < <= > >=", "+ -", "* /", "%in% %%", ":", "sign", "^ **"]
_BINDING = {op: level for level, ops in enumerate(_LEVELS) for op in ops.split()}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_HINTS = {
    "$": "Name the column by itself. One with an odd name goes in backquotes.",
    "`": "This backquote is never closed.",
    '"': "This quote is never closed.",
    "'": "This quote is never closed.",
    "=": "The outcome is followed by `~`, and a comparison is written `==`.",
}
_JOIN = "Join terms with `+`. A name with spaces or other signs goes in backquotes, as in `body mass`."


def is_formula(model: Any) -> bool:
    """As against a path or the source of a program, which may hold a `~` too."""
    if isinstance(model, list | tuple):
        return bool(model) and all(map(is_formula, model))
    if not isinstance(model, str) or "~" not in model or model.endswith(".qvr") or os.path.isfile(model):
        return False
    return not re.search(r"^\s*program\s+\w+\s*($|[:(#])", model, re.MULTILINE)


@dataclass(frozen=True)
class _Token:
    kind: str
    text: str
    span: Span
    extent: s.Extent


def parse(text: str, file: str) -> list[s.Expression | s.Option]:
    """The parts that commas, semicolons or line breaks separate."""
    if len(text) > MAX_SOURCE_LENGTH:
        raise ParseError(f"The {file} is longer than {MAX_SOURCE_LENGTH:,} characters.")
    return _Parser(list(_tokens(text, file))).parts()


def _tokens(text: str, file: str) -> Iterator[_Token]:
    # Errors show the lines of a `Source`, which has no control characters.
    text, source = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff")), Source(text, file)
    at, start = 0, s.Position(1, 1)
    while at < len(text):
        if not (match := _TOKEN.match(text, at)):
            span = source.span(*start)
            raise ParseError(
                f"`{span.text[start.column - 1]}` is not expected here.", span, _HINTS.get(text[at], _JOIN)
            )
        first, *others = match[0].split("\n")
        end = s.Position(start.line + len(others), len(others[-1]) + 1 if others else start.column + len(first))
        if match.lastgroup != "space":
            yield _Token(str(match.lastgroup), match[0], source.span(*start, len(first)), s.Extent(start, end))
        at, start = match.end(), end
    yield _Token("end", "", source.span(*start), s.Extent(start, start))


def _unquoted(text: str) -> str:
    return re.sub(r"\\(.)", lambda m: _ESCAPES.get(m[1], m[1]), text[1:-1]) if text[0] in "`\"'" else text


class _Parser:
    """By precedence climbing."""

    def __init__(self, tokens: list[_Token]) -> None:
        self.tokens, self.at = tokens, 0

    @property
    def next(self) -> _Token:
        return self.tokens[self.at]

    def take(self) -> _Token:
        self.at += 1
        return self.tokens[self.at - 1]

    def since(self, start: s.Position) -> s.Extent:
        return s.Extent(start, self.tokens[self.at - 1].extent.end)

    def unexpected(self, hint: str | None = None) -> ParseError:
        token = self.next
        if token.kind == "end":
            return ParseError(f"The {token.span.file} ends too early.", token.span, hint)
        shown = token.span.text[token.span.column - 1 :][: token.span.width]
        return ParseError(f"`{shown}` is not expected here.", token.span, _HINTS.get(token.text, hint))

    def parts(self) -> list[s.Expression | s.Option]:
        parts = [self.argument(0)]
        while self.next.kind != "end":
            if self.next.text in (",", ";"):
                self.take()
            elif self.next.span.line == self.tokens[self.at - 1].extent.end.line:
                raise self.unexpected("Nothing opens it." if self.next.text == ")" else _JOIN)
            if self.next.kind != "end":
                parts.append(self.argument(0))
        return parts

    def argument(self, depth: int) -> s.Expression | s.Option:
        if self.next.kind != "name" or self.tokens[self.at + 1].text != "=":
            return self.expression(0, depth)
        name, _ = self.take(), self.take()
        value = self.expression(0, depth)
        return s.Option(name.span, self.since(name.extent.start), _unquoted(name.text), value)

    def binds(self, least: int) -> bool:
        return self.next.kind == "operator" and self.next.text != "!" and _BINDING.get(self.next.text, -1) >= least

    def expression(self, least: int, depth: int) -> s.Expression:
        left = self.operand(depth + 1)
        while self.binds(least):
            token, level, depth = self.next, _BINDING[self.next.text], depth + 1
            op, operands = {"-": "+", "**": "^"}.get(token.text, token.text), [left]
            while len(operands) == 1 or (op == "+" and self.binds(level)):
                sign = self.take()
                right = self.expression(level + (op != "^"), depth)
                is_negative = sign.text == "-"
                operands += [
                    s.Operation(sign.span, self.since(sign.extent.start), "-", (right,)) if is_negative else right
                ]
            left = s.Operation(token.span, self.since(left.extent.start), op, tuple(operands))
        return left

    def operand(self, depth: int) -> s.Expression:
        token = self.next
        if depth > _MAX_NESTING:
            raise ParseError(f"This is nested more than {_MAX_NESTING} deep.", token.span)
        if token.kind in ("end", "operator") and token.text not in ("(", "+", "-", "!"):
            raise self.unexpected("The form is `outcome ~ term + term`.")
        self.take()
        if token.kind == "number":
            if math.isinf(value := float(token.text.removesuffix("L"))):
                raise ParseError("This number is too large.", token.span)
            return s.Number(token.span, token.extent, value)
        if token.kind == "text":
            return s.Text(token.span, token.extent, _unquoted(token.text))
        if token.kind == "name":
            is_call = self.next.text == "(" and self.next.span.line == token.span.line
            return self.call(token, depth) if is_call else s.Name(token.span, token.extent, _unquoted(token.text))
        inner = self.expression({"(": 0, "!": _BINDING["!"]}.get(token.text, _BINDING["sign"]), depth)
        if token.text == "(":
            self.close(token)
        return s.Operation(token.span, self.since(token.extent.start), token.text, (inner,))

    def call(self, name: _Token, depth: int) -> s.Call:
        opening, given = self.take(), []
        while self.next.text != ")" and self.next.kind != "end":
            given.append(self.argument(depth))
            if self.next.text != ",":
                break
            self.take()
        self.close(opening)
        arguments = tuple(each for each in given if not isinstance(each, s.Option))
        keywords = tuple(each for each in given if isinstance(each, s.Option))
        # `splines::ns` is `ns`.
        return s.Call(name.span, self.since(name.extent.start), name.text.rpartition("::")[2], arguments, keywords)

    def close(self, opening: _Token) -> None:
        if self.next.kind == "end":
            raise ParseError("This `(` is never closed.", opening.span)
        if self.next.text != ")":
            raise self.unexpected(_JOIN)
        self.take()


def is_op(node: s.Syntax, *ops: str) -> bool:
    return isinstance(node, s.Operation) and node.op in ops


def bare(node: s.Expression) -> s.Expression:
    """Without its brackets."""
    while isinstance(node, s.Operation) and node.op == "(":
        node = node.operands[0]
    return node


def identity(node: s.Expression | None) -> Hashable:
    """Equal for two that are written alike."""
    match node:
        case s.Operation():
            return node.op, *map(identity, node.operands)
        case s.Call():
            return (
                "call",
                node.name,
                *map(identity, node.arguments),
                *((k.name, identity(k.value)) for k in node.keywords),
            )
        case s.Name():
            return node.text
        case s.Number() | s.Text():
            return type(node).__name__, node.value
    return None


def as_written(node: s.Syntax) -> str:
    """Up to the end of its first line, and safe to show."""
    start, end = node.extent
    if node.span.line != start.line:
        return "…"
    return node.span.text[start.column - 1 : end.column - 1 if end.line == start.line else None]


class Arguments:
    """A call's arguments by name. The first `required` of the `names` must be given."""

    def __init__(self, call: s.Call, names: Sequence[str], required: int = 1) -> None:
        self.given: dict[str, s.Expression] = {}
        for keyword in call.keywords:
            if keyword.name not in names:
                hint = nearest(keyword.name, names) or f"It takes {', '.join(f'`{name}`' for name in names) or 'none'}."
                raise CheckError(f"`{call.name}` has no argument `{keyword.name}`.", keyword.span, hint)
            if keyword.name in self.given or keyword.value is None:
                raise CheckError(f"`{keyword.name}` is given twice.", keyword.span)
            self.given[keyword.name] = keyword.value
        free = [name for name in names if name not in self.given]
        if len(call.arguments) > len(free):
            raise CheckError(f"`{call.name}` is given too many arguments.", call.arguments[len(free)].span)
        self.given.update(zip(free, call.arguments, strict=False))
        if not self.given.keys() >= set(names[:required]):
            raise CheckError(f"`{call.name}` needs {', '.join(f'`{name}`' for name in names[:required])}.", call.span)

    def __getitem__(self, name: str) -> s.Expression:
        return self.given[name]

    def __contains__(self, name: str) -> bool:
        return name in self.given

    def flag(self, name: str, default: bool) -> bool:
        match self.given.get(name):
            case None:
                return default
            case s.Name(text="TRUE" | "True" | "T" | "FALSE" | "False" | "F" as word):
                return word[0] == "T"
        raise CheckError(f"`{name}` must be TRUE or FALSE.", self[name].span)

    def whole(self, name: str, least: int, most: int, default: int) -> int:
        match self.given.get(name):
            case None:
                return default
            case s.Number(value=value) if value.is_integer() and least <= value <= most:
                return int(value)
        raise CheckError(f"`{name}` must be a whole number from {least} to {most}.", self[name].span)

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """The first is the default."""
        match self.given.get(name):
            case None:
                return choices[0]
            case s.Text(value=word) | s.Name(text=word) if word in choices:
                return word
        raise CheckError(f"`{name}` must be one of {', '.join(choices)}.", self[name].span)
