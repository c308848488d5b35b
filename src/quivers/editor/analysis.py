"""The checker's errors and axes for a text that may be half typed. It reads no data and runs no program."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quivers.data.dataset import object_of
from quivers.dsl.declare import DataLine, Declarations
from quivers.dsl.loader import Program, resolver
from quivers.dsl.programs import Definition
from quivers.editor.outline import Outline
from quivers.errors import ParseError, QuiversError, Span
from quivers.model.arrows import build_model
from quivers.model.builder import Builder
from quivers.model.shapes import likely_axes, role_of, spell_axes
from quivers.model.values import Value, spell
from quivers.syntax import tree as s
from quivers.syntax.parser import parse

_MOST_REPAIRS = 5


class Problem(NamedTuple):
    line: int
    column: int
    width: int
    message: str


class Findings(NamedTuple):
    problems: list[Problem]
    # The axes of what each statement defines, by its line.
    axes: dict[int, str]
    # By the name of a program and then of a column: its axes and its role.
    data: dict[str, dict[str, tuple[str, str]]]


def problems_of(error: QuiversError, file: str, otherwise: Span | None = None) -> list[Problem]:
    """One within an imported file is shown at the call that led to it, or else at `otherwise`."""
    problems = []
    for part in error.parts or [error]:
        span = part.span
        while span and span.file != file:
            span = span.caller
        is_here = span is part.span and not (span and span.caller)
        message = "\n".join(filter(None, [part.message, part.hint])) if is_here else str(part)
        span = span or otherwise
        problems.append(Problem(span.line, span.column, span.width, message) if span else Problem(1, 1, 1, message))
    return problems


def analyse(text: str, path: Path | None) -> Findings:
    """Axes are found for every statement that has no error of its own, and reads none that has."""
    file, findings = str(path or "<source>"), Findings([], {}, {})
    resolve, importing = resolver({}, (path.resolve(),) if path else ()), list[Span]()

    def imported(source: s.Name | s.Text) -> Declarations:
        importing.append(source.span)
        declarations = resolve(source)
        importing.pop()
        return declarations

    # What it has declared is still wanted if it fails.
    program = Program.__new__(Program)
    try:
        Program.__init__(program, _parsable(text), file, {}, imported)
    except QuiversError as error:
        findings.problems.extend(problems_of(error, file, *importing))
    for arrow in program.declarations.arrows.values() if hasattr(program, "declarations") else ():
        if isinstance(arrow, Definition) and arrow.file is program.declarations:
            _describe(arrow, findings)
    return findings


def _parsable(text: str) -> str:
    """With blank lines in place of the statements that do not parse, and of their blocks."""
    for _ in range(_MOST_REPAIRS):
        try:
            parse(text, "")
            break
        except ParseError as error:
            faulty = {problem.line for problem in problems_of(error, "")}
        outline, dropped = Outline(text), set()
        for line in outline.lines:
            first, last = line.words[0].line, line.words[-1].line
            if line.parent in dropped or not faulty.isdisjoint(range(first, last + 1)):
                dropped.add(line)
                outline.code[first - 1 : last] = [""] * (last - first + 1)
        text = "\n".join(outline.code) if dropped else text
    return text


def _describe(program: Definition, findings: Findings) -> None:
    """Only the whole program tells which axes its data have. So they are declared, and it is surveyed again."""
    first, file = _survey(program), program.file
    needs, declared = first.survey.needs, file.data
    findings.data[program.name] = {name: (spell_axes(need), role_of(need)) for name, need in needs.items()}
    inferred = {}
    for name, need in needs.items():
        # The axes of a callee's own are no likely guess, and between several of the file's only the data can decide.
        axes = tuple(axis for axis in likely_axes(need) if axis in need.required or object_of(axis) in file.objects)
        is_clear = (len(axes) <= 1 or set(axes) <= set(need.required)) and bool(axes or not need.takes_extra_axes)
        if need.axes is None and need.span and is_clear:
            inferred[name] = DataLine(axes, (), need.span)
    file.data = inferred | declared
    second = _survey(program)
    file.data = declared
    for span, value in (first.named | second.named).items():
        if span.file == file.path:
            values = value if isinstance(value, tuple) else [value]
            findings.axes.setdefault(span.line, ", ".join(map(_axes, values)))


def _survey(program: Definition) -> Builder:
    builder = Builder()
    with suppress(QuiversError):
        build_model(program, builder)
    return builder


def _axes(value: Value) -> str:
    keys = ", ".join(dict.fromkeys(use.key for use in value.uses if use.key))
    return f"?  # It depends on the axes of {keys}." if keys else spell(value.axes)
