"""The sampler's settings."""

from __future__ import annotations

from dataclasses import dataclass

from quivers.errors import InferenceError, nearest
from quivers.util import require_count, require_fraction, require_positive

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
        if self.step_size is not None:
            require_positive("step_size", self.step_size)
        require_count("max_tree_depth", self.max_tree_depth, 1, _DEEPEST_TREE)
        require_fraction("target_accept", self.target_accept)
        if not isinstance(self.metric, str) or self.metric not in METRICS:
            raise InferenceError(
                f"`metric` must be one of {', '.join(map(repr, METRICS))}, not {self.metric!r}.",
                hint=nearest(str(self.metric), METRICS),
            )
