"""Checks of the numbers that users pass as settings."""

from __future__ import annotations

import math
from numbers import Integral, Real

from quivers.errors import InferenceError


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
