"""Small tools that need no torch: lazy attributes, held signals, checks of settings, and text made safe to show."""

from __future__ import annotations

import contextlib
import functools
import gc
import math
import signal
import threading
from collections.abc import Iterable, Iterator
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


@contextlib.contextmanager
def uninterrupted(stops: Iterable[int] = (signal.SIGINT,)) -> Iterator[None]:
    """Hold back these signals until the end. An import of torch that Ctrl-C cuts short cannot be made again."""
    received: list[int] = []

    def deliver() -> None:
        if received:
            signal.raise_signal(received[0])

    with contextlib.ExitStack() as handlers:
        handlers.callback(deliver)
        # Only the main thread gets signals, and a handler that Python did not set cannot be put back.
        for stop in stops if threading.current_thread() is threading.main_thread() else ():
            if (handler := signal.getsignal(stop)) is not None:
                handlers.callback(signal.signal, stop, handler)
                signal.signal(stop, lambda number, _: received.append(number))
        yield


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
