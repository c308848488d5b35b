"""Small tools that need no torch: lazy attributes, checks of users' settings, and text made safe to show."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
from collections.abc import Iterator
from numbers import Integral, Real
from typing import TYPE_CHECKING

from quivers.errors import InferenceError

# A full pass of the garbage collector waits for so many partial ones, so that a loop of calls still gets some.
_PARTIAL_PASSES = 1000

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Threads that race all get the first result.

        From Python 3.12 the standard one keeps the last, which would free machine code that another thread is running.
        """

        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))


@contextlib.contextmanager
def fewer_full_collections() -> Iterator[None]:
    """A pass of the garbage collector over all that torch and numba have imported takes longer than a small fit."""
    young, middle, old = gc.get_threshold()
    if old >= _PARTIAL_PASSES:  # As within another such call, which will restore it.
        yield
        return
    gc.set_threshold(young, middle, _PARTIAL_PASSES)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


def require_count(name: str, value: object, least: int, most: float = math.inf) -> None:
    if not (isinstance(value, Integral) and _is_between(value, least - 1, most + 1)):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InferenceError(f"`{name}` must be a whole number {bounds}, not {value!r}.")


def require_positive(name: str, value: object, may_be_infinite: bool = False) -> None:
    if not (_is_between(value, 0, math.inf) or (may_be_infinite and value == math.inf)):
        raise InferenceError(f"`{name}` must be a positive number, not {value!r}.")


def require_fraction(name: str, value: object) -> None:
    if not _is_between(value, 0, 1):
        raise InferenceError(f"`{name}` must lie strictly between 0 and 1, not {value!r}.")


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low < float(value) < high


def printable(text: str, width: int | None = None) -> str:
    """With control characters spelt out, so that they cannot steer a terminal or break a line, and cut to `width`."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text if width is None or len(text) <= width else text[: width - 1] + "…"
