"""Bounds on what a program may ask for, so that an absurd one is refused before it takes the machine."""

from __future__ import annotations

from quivers.errors import CheckError, InferenceError, Span
from quivers.ir import Axes, count
from quivers.model.values import spell

MAX_CALL_DEPTH = 32
MAX_CALLS = 1_000
MAX_STATEMENTS = 20_000
MAX_ELEMENTS = 10**9
MAX_STORED_VALUES = 10**9


class TooLong(CheckError):
    """Calls multiply a program past the limits. Checking stops, since going on is what must be avoided."""

    @classmethod
    def at(cls, span: Span | None) -> TooLong:
        message = f"Written out, this makes more than {MAX_CALLS:,} calls or {MAX_STATEMENTS:,} statements."
        return cls(message, span, "Declare an axis, or a recurrence, instead of repeating a call.")


def check_size(axes: Axes, span: Span | None) -> None:
    if count(axes) > MAX_ELEMENTS:
        raise CheckError(
            f"An array on `{spell(axes)}` is too large: it has {count(axes):,} elements.",
            span,
            f"The limit is {MAX_ELEMENTS:,}.",
        )


def check_draws(draws: int, elements: int) -> None:
    if draws * elements > MAX_STORED_VALUES:
        raise InferenceError(
            f"{draws:,} draws of {elements:,} values are too many to store.",
            hint=f"The limit is {MAX_STORED_VALUES:,} in all. Take fewer draws, or fewer rows at a time.",
        )
