"""Random numbers that several families are made from, right wherever torch's own underflow or round.

A gamma variate of shape 0.001 is below the least float half the time, so whatever is made from gammas is made from
their logarithms. A draw beyond the range of floats becomes the nearest one inside its support.

They come from torch's global generator, or within `drawing_from`, from a stream that the thread has to itself.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

LARGEST = sys.float_info.max
_LEAST, _BELOW_ONE = sys.float_info.min, math.nextafter(1.0, 0.0)
_SIGN_BIT = -(2**63)
# Beyond this, torch's Poisson sampler loses its digits, and a normal is indistinguishable.
_NORMAL_RATE = 1e10
# So does its binomial one beyond these trials. Then either a normal or a Poisson has its CDF to about 2e-5.
_MANY_TRIALS, _NORMAL_VARIANCE = 1e12, 1e8

_stream: ContextVar[np.random.Generator | None] = ContextVar("stream", default=None)


@contextmanager
def drawing_from(stream: np.random.Generator) -> Iterator[None]:
    """For draws on the CPU that need no gradient. Threads would take turns at torch's generator, in any order."""
    token = _stream.set(stream)
    try:
        yield
    finally:
        _stream.reset(token)


def _streamed(method: str, like: Tensor, *arguments: Tensor) -> Tensor:
    drawn = getattr(_stream.get(), method)(*(each.numpy(force=True) for each in arguments), size=like.shape)
    return torch.from_numpy(drawn).to(like.dtype)


def from_log(log_x: Tensor) -> Tensor:
    """A positive, finite number."""
    return log_x.clamp(math.log(_LEAST), math.log(LARGEST)).exp()


def as_fraction(x: Tensor) -> Tensor:
    return x.clamp(_LEAST, _BELOW_ONE)


def uniform(like: Tensor) -> Tensor:
    return _streamed("random", like) if _stream.get() else torch.rand_like(like)


def normal(like: Tensor) -> Tensor:
    return _streamed("standard_normal", like) if _stream.get() else torch.randn_like(like)


def exponential(like: Tensor) -> Tensor:
    return _streamed("standard_exponential", like) if _stream.get() else torch.empty_like(like).exponential_()


def von_mises(concentration: Tensor) -> Tensor:
    zeros = torch.zeros_like(concentration)
    if _stream.get():
        return _streamed("vonmises", zeros, zeros, concentration)
    return torch.distributions.VonMises(zeros, concentration, validate_args=False).sample()


def log_gamma(concentration: Tensor) -> Tensor:
    """The logarithm of a gamma variate of rate 1. Below a shape of 1, G(a) is G(a + 1) × U^(1/a)."""
    is_small = concentration < 1
    shape = torch.where(is_small, concentration + 1, concentration)
    if _stream.get():
        drawn = _streamed("standard_gamma", shape, shape)
    else:
        drawn = torch.distributions.Gamma(shape, torch.ones_like(shape), validate_args=False).rsample()
    return drawn.log() - torch.where(is_small, exponential(shape) / concentration, 0.0).clamp(max=LARGEST)


def poisson(rate: Tensor) -> Tensor:
    rate = rate.detach()
    bounded = rate.clamp(max=_NORMAL_RATE)
    counts = _streamed("poisson", rate, bounded) if _stream.get() else torch.poisson(bounded)
    return torch.where(rate > _NORMAL_RATE, (rate * (1 + normal(rate) * rate.rsqrt())).round(), counts)


def binomial(trials: Tensor, logits: Tensor) -> Tensor:
    """It counts the rarer outcome, whose chance does not round to 1."""
    trials, logits = trials.detach(), logits.detach()
    bounded, chance = trials.clamp(max=_MANY_TRIALS), torch.sigmoid(-logits.abs())
    rarer = _streamed("binomial", chance, bounded.long(), chance) if _stream.get() else torch.binomial(bounded, chance)
    if (trials > _MANY_TRIALS).any():
        mean, variance = trials * chance, trials * chance * (1 - chance)
        rounded = (mean + normal(mean) * variance.sqrt()).round()
        limit = torch.where(variance > _NORMAL_VARIANCE, rounded, poisson(mean))
        rarer = torch.where(trials > _MANY_TRIALS, limit, rarer)
    return torch.where(logits > 0, trials - rarer, rarer)


def multinomial(trials: Tensor, log_weights: Tensor) -> Tensor:
    """Each count is binomial, given those before it."""
    log_weights = log_weights.detach()
    later = log_weights[..., 1:].flip(-1).logcumsumexp(-1).flip(-1)
    logits = (log_weights[..., :-1] - later).nan_to_num()
    left, counts = trials.detach(), []
    for log_odds in logits.unbind(-1):
        counts.append(binomial(left, log_odds))
        left = left - counts[-1]
    return torch.stack([*counts, left], -1)


def bisect(log_cdf: Callable[[Tensor], Tensor], target: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Bisect the floats themselves, which needs no scale and ends on the very step of a discrete CDF."""
    below, above = _rank(low) - 1, _rank(high)
    for _ in range(64):
        middle = (below >> 1) + (above >> 1) + ((below | above) & 1)
        reached = log_cdf(_unrank(middle)) >= target
        below, above = torch.where(reached, below, middle), torch.where(reached, middle, above)
    return _unrank(above)


def _rank(x: Tensor) -> Tensor:
    """Consecutive floats get consecutive integers."""
    bits = x.contiguous().view(torch.int64)
    return torch.where(bits < 0, _SIGN_BIT - bits, bits)


def _unrank(rank: Tensor) -> Tensor:
    return torch.where(rank < 0, _SIGN_BIT - rank, rank).view(torch.float64)


def with_implicit_gradient(x: Tensor, log_cdf: Tensor, log_density: Tensor) -> Tensor:
    """Holding F(x) fixed gives dx = −dF / f(x)."""
    change = (log_cdf - log_cdf.detach()) * (log_cdf - log_density).detach().exp().nan_to_num(0.0, 0.0)
    return x - change.nan_to_num(0.0)


def by_inversion(log_cdf: Callable[[Tensor], Tensor], chance: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The least value at which the CDF reaches `chance`, or NaN if the CDF is.

    A formula may overflow far beyond its quantiles, so the search for a bracket doubles outwards.
    """
    target, ends = chance.log(), []
    for sign, limit in ((-1.0, low.clamp(min=-LARGEST)), (1.0, high.clamp(max=LARGEST))):
        end = torch.full_like(target, sign).clamp(low, high)
        while (is_short := (sign * (log_cdf(end) - target) < 0) & (end != limit)).any():
            end = torch.where(is_short, (end + sign * (end.abs() + 1)).clamp(low, high).nan_to_num(), end)
        ends.append(end)
    x = bisect(log_cdf, target, *ends)
    return torch.where(log_cdf(x).isnan() | log_cdf(x.nextafter(low)).isnan(), math.nan, x)
