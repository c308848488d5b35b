"""The product's exceptions and warnings, and the source locations that they point at."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

# An error shows this many characters of its line on each side of the place.
_CONTEXT = 120


@dataclass(frozen=True)
class Span:
    """A stretch of one source line. Lines and columns count from 1."""

    file: str
    line: int
    column: int
    width: int
    text: str
    # In a function or a generic program: the call that is being checked.
    caller: Span | None = None

    def __str__(self) -> str:
        margin = " " * len(str(self.line))
        before, after = self.text[: self.column - 1], self.text[self.column - 1 :].rstrip()
        if len(before) > _CONTEXT:
            before = f"…{before[-_CONTEXT:]}"
        if len(after) > _CONTEXT:
            after = f"{after[:_CONTEXT]}…"
        return (
            f"{margin}--> {self.file}:{self.line}:{self.column}\n"
            f"{self.line} | {(before + after).expandtabs(4).rstrip()}\n"
            f"{margin} | {' ' * len(before.expandtabs(4))}{'^' * min(max(self.width, 1), _CONTEXT)}"
        ) + (f"\nCalled from\n{self.caller}" if self.caller else "")


class QuiversError(Exception):
    """A fault in a program, its data or a call: the cause, the place and, where known, the fix."""

    def __init__(self, message: str, span: Span | None = None, hint: str | None = None) -> None:
        super().__init__(message, span, hint)
        self.message, self.span, self.hint = message, span, hint
        # The errors that `raise_all` made it of.
        self.parts: tuple[QuiversError, ...] = ()

    def __str__(self) -> str:
        return "\n".join(str(part) for part in (self.message, self.span, self.hint) if part)


class ParseError(QuiversError):
    """The source cannot be read as a `.qvr` file."""


class CheckError(QuiversError):
    """The program parses but has no meaning."""


class DataError(QuiversError):
    """The data do not fit the program."""


class InferenceError(QuiversError):
    """Inference or simulation cannot run on this program with these data and settings."""


class ConvergenceWarning(UserWarning):
    """The draws may not represent the posterior."""


def raise_all(errors: Sequence[QuiversError]) -> None:
    """Raise the first error, with the others written below it. Do nothing if there are none."""
    unique = list({str(error): error for error in errors}.values())
    if unique:
        first, *others = unique
        below = [first.hint or "", *(f"\n{other}" for other in others)]
        whole = type(first)(first.message, first.span, "\n".join(filter(None, below)) or None)
        whole.parts = tuple(part for error in unique for part in error.parts or [error])
        raise whole from None


def nearest(name: str, known: Iterable[str]) -> str | None:
    """A hint naming the known name that `name` most resembles, if any does."""
    by_folded = {candidate.casefold(): candidate for candidate in known if candidate != name}
    matches = difflib.get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.6)
    return f"Did you mean `{by_folded[matches[0]]}`?" if matches else None
