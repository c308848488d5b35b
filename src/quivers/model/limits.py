"""Bounds on what a program may ask for, so that an absurd one is refused before it takes the machine."""

from __future__ import annotations

from collections.abc import Iterable

from quivers.errors import CheckError, InferenceError, Span
from quivers.ir import Axes, Node, count, graph
from quivers.ir.memory import check_memory
from quivers.model.values import spell

MAX_CALL_DEPTH = 32
MAX_CALLS = 1_000
MAX_STATEMENTS = 2_000
MAX_TERMS = 20_000
MAX_ERRORS = 50
MAX_LOOKUPS = 100
MAX_AXES = 24
MAX_LAG = 64
MAX_ELEMENTS = 10**9
MAX_INDEX_VALUES = 10**7
MAX_EVALUATIONS = 10**10
MAX_COORDINATES = 10**8
MAX_STORED_VALUES = 10**9
# Values in memory at once: for each coordinate, in a chain or in the search for its start; for each stored value,
# while it is constrained and summarised; and beside each draw.
_PER_COORDINATE, _PER_STORED_VALUE, _PER_DRAW = 200, 3, 16


class TooLong(CheckError):
    """A program is past the limits. Checking stops, since going on is what must be avoided."""

    @classmethod
    def at(cls, span: Span | None) -> TooLong:
        limits = f"{MAX_CALLS:,} calls, {MAX_STATEMENTS:,} statements or {MAX_TERMS:,} terms"
        hint = "Declare an axis or a recurrence instead of repeating things, and pass long lists as data."
        return cls(f"Written out, this makes more than {limits}.", span, hint)


def check_size(axes: Axes, span: Span | None, limit: int = MAX_ELEMENTS, what: str = "An array") -> None:
    if len(axes) > MAX_AXES:
        raise CheckError(f"{what} on {len(axes)} axes is too large.", span, f"The limit is {MAX_AXES}.")
    if count(axes) > limit:
        message = f"{what} on `{spell(axes)}` is too large: it has {count(axes):,} elements."
        raise CheckError(message, span, f"The limit is {limit:,}.")


def check_lookups(node: Node, span: Span) -> None:
    """Indexing a value that was itself indexed rewrites the whole chain, by recursion."""
    level = {node}
    for _ in range(MAX_LOOKUPS + 1):
        if not (level := {arg for each in level if each.op == "gather" for arg in each.args}):
            return
    raise CheckError(f"This value has been indexed more than {MAX_LOOKUPS} times over.", span)


def check_evaluations(roots: Iterable[Node]) -> None:
    """Each summed-out index multiplies the terms that read it. A product may be part of a matrix product."""
    for node in graph.walk(roots):
        if node.op != "mul":
            check_size(node.axes, None, MAX_EVALUATIONS, "With its indices summed out, a term of the density")


def check_coordinates(coordinates: int) -> None:
    what = f"{coordinates:,} latent values"
    if coordinates > MAX_COORDINATES:
        raise InferenceError(f"{what} are too many to infer.", hint=f"The limit is {MAX_COORDINATES:,}.")
    check_memory(_PER_COORDINATE * coordinates, f"inference on {what}", "Use shorter axes.")


def check_draws(draws: int, elements: int, copies: float = _PER_STORED_VALUE) -> None:
    """`copies` of each value are still to be made."""
    what, hint = f"{draws:,} draws of {elements:,} values", "Take fewer draws, or fewer rows at a time."
    if draws * elements > MAX_STORED_VALUES:
        raise InferenceError(
            f"{what} are too many to store.", hint=f"The limit is {MAX_STORED_VALUES:,} in all. {hint}"
        )
    check_memory(int(draws * (copies * elements + _PER_DRAW)), what, hint)
