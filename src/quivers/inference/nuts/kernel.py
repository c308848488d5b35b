"""The sampler's settings."""

from __future__ import annotations

import math
from dataclasses import dataclass
from numbers import Integral, Real

from quivers.errors import InferenceError, nearest

DEFAULT_WARMUP = 400
METRICS = ("auto", "diagonal", "low_rank", "dense")
_DEEPEST_TREE = 30


@dataclass(frozen=True)
class NUTSKernel:
    """Settings of the No-U-Turn sampler.

    `step_size` is the initial step size, which is searched for when `None`. A trajectory has fewer than
    2 ** `max_tree_depth` steps. Warm-up tunes the step size towards a mean acceptance probability of
    `target_accept`, and estimates a `metric`: "diagonal", "low_rank", "dense", or "auto" to choose among them.
    With `jumps`, it also adds Metropolis jumps along any coordinate that trajectories fail to carry far.
    """

    step_size: float | None = None
    max_tree_depth: int = 10
    target_accept: float = 0.8
    metric: str = "auto"
    jumps: bool = True

    def __post_init__(self) -> None:
        if self.step_size is not None and not _is_between(self.step_size, 0, math.inf):
            raise InferenceError(f"`step_size` must be a positive number or None, not {self.step_size!r}.")
        require_count("max_tree_depth", self.max_tree_depth, 1, _DEEPEST_TREE)
        if not _is_between(self.target_accept, 0, 1):
            raise InferenceError(f"`target_accept` must lie strictly between 0 and 1, not {self.target_accept!r}.")
        if not isinstance(self.metric, str) or self.metric not in METRICS:
            raise InferenceError(
                f"`metric` must be one of {', '.join(map(repr, METRICS))}, not {self.metric!r}.",
                hint=nearest(str(self.metric), METRICS),
            )


def require_count(name: str, value: object, least: int, most: float = math.inf) -> None:
    """Refuse a setting that is not a whole number from `least` to `most`."""
    if not (isinstance(value, Integral) and _is_between(value, least - 1, most + 1)):
        bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise InferenceError(f"`{name}` must be a whole number {bounds}, not {value!r}.")


def _is_between(value: object, low: float, high: float) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and low < float(value) < high
