"""Hazards: the probability that a segment ends after its r-th value."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.nn.functional import logsigmoid

from quivers.changepoint.compiled.run_lengths import PAGE
from quivers.errors import QuiversError
from quivers.util import cached_property

# A torch distribution's tail is summed this far past twice the longest run that is asked about.
_TAIL = 4096

_MOST_PAGES = 1024

# The mean length of a segment on a stream.
DEFAULT_LENGTH = 1000


class Hazard(torch.nn.Module):
    """Call it on run lengths, which count from 1. Its parameters can be learnt."""

    def logs(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The log probabilities of ending and of going on, for a float64 vector of run lengths."""
        raise NotImplementedError

    def forward(self, lengths: Any) -> Tensor:
        lengths = torch.as_tensor(lengths, dtype=torch.float64)
        return self.logs(lengths.flatten())[0].exp().reshape(lengths.shape)


class ConstantHazard(Hazard):
    """Geometric segment lengths, with the given mean."""

    def __init__(self, mean_length: float) -> None:
        super().__init__()
        mean: Any = mean_length.item() if isinstance(mean_length, Tensor) and mean_length.numel() == 1 else mean_length
        if not (isinstance(mean, Real) and 1 < float(mean) < math.inf):
            hint = "For a probability p of a change at each step, pass 1 / p."
            raise QuiversError(f"The mean run length must be a finite number above 1, not {mean_length!r}.", hint=hint)
        self.logit = torch.nn.Parameter(torch.tensor(-math.log(float(mean) - 1), dtype=torch.float64))

    @property
    def mean_length(self) -> float:
        return 1 + math.exp(-self.logit.item())

    def logs(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return logsigmoid(self.logit).expand(lengths.shape), logsigmoid(-self.logit).expand(lengths.shape)

    def extra_repr(self) -> str:
        return f"{self.mean_length:.6g}"


class LengthHazard(Hazard):
    """Segment lengths from a distribution, given that they are at least 1. Continuous lengths are rounded up.

    `lengths` is a SciPy or torch distribution, a function or module that returns one, or the weights of the lengths
    1, 2, …
    """

    def __init__(self, lengths: Any) -> None:
        super().__init__()
        self.lengths = lengths

    def logs(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        source = self.lengths() if callable(self.lengths) else self.lengths
        if hasattr(source, "logsf"):
            with np.errstate(all="ignore"):
                before, after = (torch.as_tensor(source.logsf(lengths.numpy() - back)) for back in (1, 0))
            going_on = (after - before).nan_to_num(-math.inf, neginf=-math.inf).clamp(max=0.0)
            return torch.log(-torch.expm1(going_on)), going_on
        log_masses = _log_masses(source, 2 * int(lengths.max()) + _TAIL)
        # Impossible lengths get a finite stand-in, because infinities would spoil the gradient.
        log_tails = log_masses.clamp(min=-1e300).flip(0).logcumsumexp(0).flip(0)
        at = lengths.long() - 1
        is_over = log_tails[at + 1] < -1e299
        going_on = torch.where(is_over, -math.inf, log_tails[at + 1] - log_tails[at])
        return torch.where(is_over, 0.0, log_masses[at] - log_tails[at]), going_on


def _log_masses(source: Any, count: int) -> Tensor:
    """The log probabilities of the lengths 1 … count, and then of any longer one."""
    if not isinstance(source, Distribution):
        weights = _weights(source)
        return torch.nn.functional.pad(weights, (0, max(count + 1 - len(weights), 1))).log()
    lengths = torch.arange(count + 1, dtype=torch.float64)
    support: Any = source.support
    inside = support.check(lengths)
    valid = torch.where(inside, lengths, lengths[inside][0] if inside.any() else lengths)
    if support.is_discrete:
        log_masses = torch.where(inside, source.log_prob(valid), -math.inf)
    else:
        below = torch.where(inside, source.cdf(valid), (lengths > valid).double())
        log_masses = below.diff(prepend=below.new_zeros(1)).clamp(min=1e-300).log()
    # What is left over is mere rounding unless the tail is still heavy here.
    rest = 1 - log_masses.exp().sum()
    is_heavy = rest > 0 and log_masses[-1] > -30
    return torch.cat([log_masses[1:], (rest.log() if is_heavy else log_masses[-1])[None]])


def _weights(source: Any) -> Tensor:
    try:
        weights = torch.as_tensor(source, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError):
        weights = torch.empty(0)
    if weights.ndim != 1 or not (weights.isfinite().all() and (weights >= 0).all() and weights.sum() > 0):
        raise QuiversError("Segment lengths need a SciPy or torch distribution, or a list of non-negative weights.")
    return weights


class FunctionHazard(Hazard):
    """Any function of the run length. It is given a float64 tensor, or one integer at a time if that fails."""

    def __init__(self, function: Callable[[Any], Any]) -> None:
        super().__init__()
        self.function = function

    def logs(self, lengths: Tensor) -> tuple[Tensor, Tensor]:
        try:
            chances = torch.as_tensor(self.function(lengths), dtype=torch.float64).expand(lengths.shape)
        except (TypeError, ValueError, RuntimeError, IndexError):
            each = [torch.as_tensor(self.function(int(length)), dtype=torch.float64) for length in lengths.tolist()]
            chances = torch.stack(each)
        if (invalid := ~((chances >= 0) & (chances <= 1))).any():
            found = f"{chances[invalid][0].item():g} at run length {lengths[invalid][0].item():.0f}"
            raise QuiversError(f"A hazard is a probability, but this one is {found}.")
        return _log(chances), _log(1 - chances)


def _log(x: Tensor) -> Tensor:
    """With a gradient of 0 at 0."""
    return torch.where(x > 0, torch.where(x > 0, x, 1.0).log(), -math.inf)


def hazard_for_series(hazard: Any, length: float) -> Hazard:
    """By default, the prior expects two changes in a whole series, or fewer in a very short one."""
    return as_hazard(hazard, max(length / 2, 10))


def as_hazard(hazard: Any, default_length: float = DEFAULT_LENGTH) -> Hazard:
    """A hazard from whatever stands for one: a mean length, a distribution of lengths, or a function."""
    if isinstance(hazard, Hazard):
        return hazard
    if hazard is None or isinstance(hazard, Real):
        return ConstantHazard(default_length if hazard is None else float(hazard))
    return FunctionHazard(hazard) if callable(hazard) else LengthHazard(hazard)


class HazardTable:
    """A hazard's values where compiled code can read them, in pages, so that long runs need no long table.

    `pages[directory[r // PAGE], r % PAGE]` holds the logs of ending and of going on, and the chance of ending.
    """

    def __init__(self, hazard: Hazard) -> None:
        self.is_constant = isinstance(hazard, ConstantHazard)
        # A copy, so that learning the hazard further cannot change a filter that is running.
        self.hazard = copy.deepcopy(hazard) if self.is_constant else hazard
        self.pages = np.empty((0, PAGE, 3))
        self.directory = np.full(1, -1)
        self._used = 0
        self.cover(np.zeros(1, dtype=np.int64))

    @cached_property
    def typical(self) -> float:
        """The constant hazard that gives segments the same median length, or a bound on that."""
        going_on = self.pages[0, 1:, 1] if self.is_constant else self.values(np.arange(1, PAGE))[:, 1]
        survival = going_on.clip(-30).cumsum()
        length = min(int(np.count_nonzero(survival > -math.log(2))) + 1, len(survival))
        return float(np.clip(-math.expm1(survival[length - 1] / length), 1e-12, 0.999))

    def __reduce__(self) -> tuple[Any, ...]:
        return HazardTable, (self.hazard,)

    def cover(self, lengths: np.ndarray) -> None:
        """Load what runs of these lengths need for their next `PAGE` steps."""
        wanted = np.union1d(lengths // PAGE, lengths // PAGE + 1)
        if (lacking := wanted[-1] + 1 - len(self.directory)) > 0:
            self.directory = np.append(self.directory, np.full(lacking, -1))
        if self._used > max(_MOST_PAGES, 2 * len(wanted)):
            self.directory[:], self._used = -1, 0
        for page in wanted[self.directory[wanted] < 0]:
            if self._used == len(self.pages):
                self.pages = np.concatenate([self.pages, np.empty((self._used + 2, PAGE, 3))])
            self.pages[self._used] = self.values(np.arange(page * PAGE, (page + 1) * PAGE).clip(1))
            self.directory[page] = self._used
            self._used += 1

    def values(self, lengths: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            ending, going_on = self.hazard.logs(torch.from_numpy(lengths).double())
        return torch.stack([ending, going_on, ending.exp()], 1).numpy(force=True)
