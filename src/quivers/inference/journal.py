"""The journal of a run with a checkpoint: what each costly step gave, in order.

A run is a function of its seed. So it resumes by starting again, while each step that the journal holds is read and not
computed. That rebuilds the state of every phase, and none has to be saved. A step is a stage of some chains, or a call
of a `@remembered` function. A digest of its inputs shows whether the run is still the one that was recorded.
"""

from __future__ import annotations

import functools
import hashlib
import inspect
import time
import typing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import fields, is_dataclass
from numbers import Real
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import numpy as np

if TYPE_CHECKING:
    from quivers.inference.nuts.threads import Monitor
    from quivers.inference.posterior import Posterior
    from quivers.results.checkpoint_file import CheckpointFile

P = ParamSpec("P")
T = TypeVar("T")
# Steps that are quicker than this share a write to the disk.
_COMMIT_SECONDS = 0.25
# They may differ between one call and the next, and change no step that is recorded.
_INCIDENTAL = ("deadline", "num_threads", "workers")
_active: ContextVar[Journal | None] = ContextVar("journal", default=None)


class OutOfStep(Exception):
    """The run has left the recorded one: it is out of time, or computes differently."""


class Journal:
    """It records nothing once Ctrl-C or the deadline has come, as what follows depends on when that was."""

    def __init__(self, file: CheckpointFile, deadline: float) -> None:
        self.file, self.deadline = file, deadline
        self._recorded, self._taken = len(file.numbers("step")), 0
        self._was_stopped, self._committed = False, time.monotonic()
        # Those of the runs of chains that are open. Ctrl-C may stop one between its stages.
        self._monitors: set[Monitor] = set()
        # Whether the latest step was computed and recorded. What is written then is committed along with it.
        self.is_fresh = False

    @property
    def is_replaying(self) -> bool:
        return self._taken < self._recorded

    @property
    def is_stopped(self) -> bool:
        return self._is_halted or time.monotonic() > self.deadline

    @property
    def _is_halted(self) -> bool:
        return self._was_stopped or any(monitor.stop[0] for monitor in self._monitors)

    @property
    def has_grown(self) -> bool:
        return self._taken > self._recorded

    def watch(self, monitor: Monitor) -> None:
        self._monitors.add(monitor)

    def release(self, monitor: Monitor) -> None:
        self._was_stopped = self._is_halted
        self._monitors.discard(monitor)

    def step(self, posterior: Posterior, inputs: Any, compute: Callable[[], T], kinds: dict[str, type]) -> T:
        """What `compute` gives: numbers, text, arrays, containers of those, and records of these `kinds`."""
        key, self.is_fresh = _digest(inputs), False
        if self.is_replaying and not self._is_halted:
            if self.is_stopped or (record := self.file.read("step", self._taken))["key"] != key:
                raise OutOfStep
            self._taken += 1
            posterior.failed_solves_elsewhere += record["failed_solves"]
            return _decode(record["value"], kinds)
        if time.monotonic() > self._committed + _COMMIT_SECONDS:
            self.file.commit()
            self._committed = time.monotonic()
        before = _failed_solves(posterior)
        try:
            with recording(None):
                value = compute()
        except BaseException:
            self._was_stopped = True
            raise
        finally:
            if self.is_stopped:
                self.file.commit()
        if not self.is_stopped:
            record = {"key": key, "failed_solves": _failed_solves(posterior) - before, "value": _encode(value, kinds)}
            self.file.write("step", self._taken, record)
            self._taken, self.is_fresh = self._taken + 1, True
        return value


def active_journal() -> Journal | None:
    return _active.get()


@contextmanager
def recording(journal: Journal | None) -> Iterator[None]:
    token = _active.set(journal)
    try:
        yield
    finally:
        _active.reset(token)


def remembered(function: Callable[P, T]) -> Callable[P, T]:
    """Make each call a step. The function takes a `posterior`, changes no argument, and annotates what it returns.

    A run must make the same calls whatever is cached, and however many threads it has.
    """

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if (journal := active_journal()) is None:
            return function(*args, **kwargs)
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        inputs = function.__name__, [value for name, value in given.items() if name not in _INCIDENTAL]
        return journal.step(given["posterior"], inputs, lambda: function(*args, **kwargs), _returned_kinds(function))

    return call


def _failed_solves(posterior: Posterior) -> int:
    return posterior.failed_solves + posterior.failed_solves_elsewhere


def _field_names(kind: type) -> tuple[str, ...]:
    """Of a dataclass or a named tuple."""
    return tuple(each.name for each in fields(kind)) if is_dataclass(kind) else getattr(kind, "_fields", ())


@functools.cache
def _returned_kinds(function: Callable[..., Any]) -> dict[str, type]:
    """The records that its annotation leads to. A file can ask for no others."""
    kinds, hints = {}, [typing.get_type_hints(function)["return"]]
    for hint in hints:
        hints += typing.get_args(hint)
        if isinstance(hint, type) and _field_names(hint) and hint.__name__ not in kinds:
            kinds[hint.__name__] = hint
            hints += typing.get_type_hints(hint).values()
    return kinds


def _digest(inputs: Any) -> str:
    """Of the plain data among them."""
    digest, values = hashlib.sha256(), [inputs]
    for value in values:
        if isinstance(value, np.ndarray) and value.dtype.names:
            values += [value[name] for name in value.dtype.names]  # Their padding is arbitrary.
        elif isinstance(value, np.ndarray) and value.ndim > 2:
            values += list(value)  # A slice of all the draws would be copied whole.
        elif isinstance(value, np.ndarray):
            digest.update(np.ascontiguousarray(value).data if value.size else b"")
        elif isinstance(value, str | Real):
            digest.update(f"{value if isinstance(value, str) else float(value)};".encode())
        elif isinstance(value, list | tuple):
            values += value
        else:
            values += [getattr(value, name) for name in _field_names(type(value))]
    return digest.hexdigest()


def _encode(value: Any, kinds: dict[str, type]) -> tuple[str, Any]:
    """A kind and its content, so that what is read behaves just as what was computed."""
    if isinstance(value, np.ndarray):
        order = np.argsort(-np.array(value.strides, int), kind="stable")  # Sums round by the order in memory.
        return "array", (value.transpose(order), order.argsort().tolist())
    if isinstance(value, np.generic):
        return "scalar", np.array(value)
    if names := _field_names(type(value)):
        return kinds[type(value).__name__].__name__, {name: _encode(getattr(value, name), kinds) for name in names}
    if isinstance(value, dict):
        return "dict", {name: _encode(each, kinds) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [_encode(each, kinds) for each in value]
    return "json", value


def _decode(encoded: tuple[str, Any], kinds: dict[str, type]) -> Any:
    kind, content = encoded
    match kind:
        case "json":
            return content
        case "array":
            return content[0].transpose(content[1])
        case "scalar":
            return content[()]
        case "list" | "tuple":
            return (list if kind == "list" else tuple)(_decode(each, kinds) for each in content)
    return (dict if kind == "dict" else kinds[kind])(**{name: _decode(each, kinds) for name, each in content.items()})
