"""One layout for programs. Only white space changes, and the author's line breaks stay."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from lark import Token

from quivers.errors import ParseError
from quivers.syntax import tree as s
from quivers.syntax.parser import BYTE_ORDER_MARK, LINE_END, MAX_SOURCE_LENGTH, TAB, Source, parse_with_source

_OPENING, _CLOSING = ("(", "["), (")", "]")


def format_source(text: str, file: str = "<source>") -> str:
    """Each line keeps its own ending. Text that does not parse is an error."""
    tree, source = parse_with_source(text, file)
    endings = LINE_END.findall(text)
    endings.append(endings[-1] if endings else "\n")
    mark = BYTE_ORDER_MARK * text.startswith(BYTE_ORDER_MARK)
    formatted = mark + "".join(line + endings[number - 1] for number, line in _lines(tree, source))
    if len(formatted) > MAX_SOURCE_LENGTH:
        raise ParseError(f"Formatted, {file} would be longer than {MAX_SOURCE_LENGTH:,} characters.")
    return formatted


class _Line(NamedTuple):
    """A line of code, and the depth of indentation that it is to have."""

    code: str
    depth: int
    # For the comments above it: their least depth, and the old margins of the blocks that they may still belong to.
    comment_depth: int
    margins: tuple[int, ...]


def _lines(tree: s.File, source: Source) -> Iterator[tuple[int, str]]:
    """Each with its old number. A run of blank lines becomes one, and none starts a file or a block."""
    code = dict(_code_lines(tree, source))
    comments = {comment.span.line: comment.text for comment in tree.comments}
    numbers, following = iter(code), 0
    last, last_depth = 0, 0
    for number in sorted({*code, *comments} - {len(source.lines) + 1}):  # Not the empty last one
        while following < number:
            following = next(numbers)
        line = code[following]
        if number == following:
            depth, text = line.depth, "  ".join(filter(None, [line.code, comments.get(number)]))
        else:
            own = _margin(source, number)
            depth = max(line.comment_depth, min(last_depth, sum(margin <= own for margin in line.margins[1:])))
            text = comments[number]
        if last and number > last + 1 and depth <= last_depth:
            yield number - 1, ""
        yield number, " " * (TAB * depth) + text
        last, last_depth = number, depth


def _margin(source: Source, number: int) -> int:
    line = source.lines[number - 1].expandtabs(TAB)
    return len(line) - len(line.lstrip())


def _code_lines(tree: s.File, source: Source) -> Iterator[tuple[int, _Line]]:
    """They end with an empty one past the end of the file."""
    spacing = _Spacing(tree, source)
    tokens: dict[int, list[Token]] = defaultdict(list)
    levels, level = {}, 0
    for token in source.tokens:
        level += (token.type == "_INDENT") - (token.type == "_DEDENT")
        if token.strip():
            tokens[_start(token).line].append(token)
            levels[_start(token).line] = level
    margins: tuple[int, ...] = ()
    # For each open bracket, the depth of the line that opened it.
    brackets: list[int] = []
    for number, row in tokens.items():
        code = row[0] + "".join(spacing.between(*pair) + pair[1] for pair in itertools.pairwise(row))
        if brackets:
            depth = brackets[-1] + (row[0] not in _CLOSING)
            yield number, _Line(code, depth, brackets[-1] + 1, ())
        else:
            depth = levels[number]
            yield number, _Line(code, depth, depth, margins)
            margins = (*margins[:depth], _margin(source, number))
        for token in row:
            if token in _OPENING:
                brackets.append(depth)
            elif token in _CLOSING:
                depth = min(depth, brackets.pop())
    yield len(source.lines) + 1, _Line("", 0, 0, margins)


class _Spacing:
    """One space lies between two tokens, unless the tree shows that one of them clings to the other."""

    def __init__(self, tree: s.File, source: Source) -> None:
        self._code = source.code.split("\n")
        tokens = [token for token in source.tokens if token.strip()]
        starts = list(map(_start, tokens))
        index_at = {start: index for index, start in enumerate(starts)}
        index_ending = {
            s.Position(line, column + len(tokens[index])): index for (line, column), index in index_at.items()
        }
        openers, stack = {}, []
        for index, token in enumerate(tokens):
            if token in _OPENING:
                stack.append(index)
            elif token in _CLOSING:
                openers[index] = stack.pop()

        # Tokens with no space before them, and those that keep the space that they have.
        tight: list[int] = []
        verbatim: list[int] = []
        for node in (node for declaration in tree.declarations for node in s.walk(declaration)):
            at = index_at[s.Position(node.span.line, node.span.column)]
            match node:
                case s.Call() | s.Operation(op="+" | "-", operands=[_]):
                    tight.append(at + 1)
                case s.FunctionDefinition() | s.FamilyDefinition() | s.ProgramDefinition():
                    tight += [at + 2] * (tokens[at + 2] == "(")
                case s.Operation(op="index"):
                    tight.append(openers[index_ending[node.extent.end]])
                case s.Operation(op="slice"):
                    tight += [at] * (tokens[at - 1] != ",") + [at + 1]
                case s.Option(value=value) | s.Parameter(type=None, default=value) if value:
                    tight += [at + 1, at + 2]
                case s.Data(entries=entries):
                    # The text of an entry names its columns, in results and in `b["x**2"]`.
                    for start, end in (entry.extent for entry in entries):
                        verbatim += range(index_at[start] + 1, index_ending[end] + 1)
        self._tight, self._verbatim = {starts[index] for index in tight}, {starts[index] for index in verbatim}

    def between(self, left: Token, right: Token) -> str:
        line, column = start = _start(right)
        if start in self._verbatim:
            return self._code[line - 1][_start(left).column + len(left) - 1 : column - 1]
        return "" if start in self._tight or left in _OPENING or right in (*_CLOSING, ",", "'") else " "


def _start(token: Token) -> s.Position:
    assert token.line is not None and token.column is not None
    return s.Position(token.line, token.column)
