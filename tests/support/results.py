"""Small fitted results that several test files share."""

import functools
import warnings
from xml.etree import ElementTree

import numpy as np
import torch

from quivers.dsl import loads
from quivers.inference import MCMC, Draws, Predictive, Result
from quivers.results.draws import RunRecord

SOURCE = """
object Row, Shop : FinSet
object Kind : FinSet 2
program sales : Row -> Row
    param shift = 0.5
    sample level : Shop <- Normal(0.0, 2.0)
    sample carry <- Normal(0.0, 0.3)
    let doubled = 2.0 * level + shift
    observe y : Row <- Normal(level[shop] + carry * prev(y), 1.0) [by=till]
    marginalize busy : Kind <- Bernoulli(0.4) [over=Row]
        observe n : Row <- Poisson(exp(level[shop] + busy + shift))
    return y
"""
SHOPS = ["$a_$", "<b>&", "Zürich"]
DATA = {
    "shop": [SHOPS[at] for at in (2, 0, 1, 2, 0, 1, 2, 0)],
    "till": ["front"] * 4 + ["back"] * 4,
    "y": [0.1, 1.2, np.nan, 0.3, 0.9, -0.8, 0.2, 1.5],
    "n": [1, 4, 0, 2, np.nan, 1, 2, 6],
}


def sampled(model, data, x=None, draws=200, chains=2, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return MCMC(num_warmup=min(draws, 300), num_samples=draws, num_chains=chains, seed=3, **options).run(
            model, x, data
        )


@functools.cache
def sales():
    """It has labels, groups, a param, an index, first rows, an imputed gap and a plain one. It is too short."""
    model = loads(SOURCE).morphism
    model.shift.data.fill_(0.25)
    return sampled(model, DATA, draws=20)


def assert_same(one, other):
    assert (one.shape, one.seed, list(one), one.coordinates) == (
        other.shape,
        other.seed,
        list(other),
        other.coordinates,
    )
    for mine, theirs in (
        ({name: one[name] for name in one}, other),
        (one.log_likelihood(), other.log_likelihood()),
        (one.statistics, other.statistics),
    ):
        for name, values in mine.items():
            torch.testing.assert_close(values.cpu(), theirs[name].cpu(), rtol=1e-12, atol=1e-12, equal_nan=True)
    assert repr(one) == repr(other)


def invented(text, data, draws=20, **latents):
    """A result whose draws are these, and otherwise from the prior. What is computed from them can be done by hand."""
    morphism = loads(text).morphism
    binding, prior = (
        morphism.bind(None, data),
        Predictive(morphism, num_samples=draws, seed=1)(None, data, expected=True),
    )
    values = {site.name: torch.as_tensor(latents.get(site.name, prior[site.name][0])) for site in binding.model.latents}
    return Result(Draws(binding, (2, draws // 2), values, {}, 0), RunRecord("svi", "native", True))


def cells_of(page, tag):
    return ["".join(each.itertext()) for each in ElementTree.fromstring(page).iter(tag)]
