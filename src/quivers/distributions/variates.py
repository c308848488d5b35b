"""Random numbers that several families are made from, right wherever torch's own underflow or round.

A gamma variate of shape 0.001 is below the least float half the time, so whatever is made from gammas is made from
their logarithms. A draw beyond the range of floats becomes the nearest one inside its support.
"""

from __future__ import annotations

import math
import sys

import torch
from torch import Tensor

LARGEST = sys.float_info.max
_LEAST, _BELOW_ONE = sys.float_info.min, math.nextafter(1.0, 0.0)
# Beyond this, torch's Poisson sampler loses its digits, and a normal is indistinguishable.
_NORMAL_RATE = 1e10
# So does its binomial one beyond these trials. Then either a normal or a Poisson has its CDF to about 2e-5.
_MANY_TRIALS, _NORMAL_VARIANCE = 1e12, 1e8


def from_log(log_x: Tensor) -> Tensor:
    """A positive, finite number."""
    return log_x.clamp(math.log(_LEAST), math.log(LARGEST)).exp()


def as_fraction(x: Tensor) -> Tensor:
    return x.clamp(_LEAST, _BELOW_ONE)


def exponential(like: Tensor) -> Tensor:
    return torch.empty_like(like).exponential_()


def log_gamma(concentration: Tensor) -> Tensor:
    """The logarithm of a gamma variate of rate 1. Below a shape of 1, G(a) is G(a + 1) × U^(1/a)."""
    is_small = concentration < 1
    shape = torch.where(is_small, concentration + 1, concentration)
    drawn = torch.distributions.Gamma(shape, torch.ones_like(shape), validate_args=False).rsample()
    return drawn.log() - torch.where(is_small, exponential(shape) / concentration, 0.0).clamp(max=LARGEST)


def poisson(rate: Tensor) -> Tensor:
    rate = rate.detach()
    counts = torch.poisson(rate.clamp(max=_NORMAL_RATE))
    return torch.where(rate > _NORMAL_RATE, (rate * (1 + torch.randn_like(rate) * rate.rsqrt())).round(), counts)


def binomial(trials: Tensor, logits: Tensor) -> Tensor:
    """It counts the rarer outcome, whose chance does not round to 1."""
    trials, logits = trials.detach(), logits.detach()
    chance = torch.sigmoid(-logits.abs())
    rarer = torch.binomial(trials.clamp(max=_MANY_TRIALS), chance)
    if (trials > _MANY_TRIALS).any():
        mean, variance = trials * chance, trials * chance * (1 - chance)
        normal = (mean + torch.randn_like(mean) * variance.sqrt()).round()
        limit = torch.where(variance > _NORMAL_VARIANCE, normal, poisson(mean))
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
