"""Counts with a small written bound: their tails from the first few masses, and their draws."""

import mpmath as mp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from quivers.backends.torch import Evaluator
from quivers.distributions.sampler import draw_between
from quivers.ir import Array, const, graph, variable
from quivers.ir.functions import exp
from quivers.ir.gradient import gradient
from quivers.ir.simplify import simplify

from support.families import assert_follows, evaluate, scalar, tensor

ETA = variable("eta")


def negative_binomial(r):
    def mass(k, eta):
        return mp.rf(r, k) / mp.factorial(k) * (1 + r / mp.exp(eta)) ** -k * (1 + mp.exp(eta) / r) ** -r

    return {"mean": exp(ETA), "dispersion": r}, mass


def binomial(n):
    return {
        "total_count": n,
        "logits": ETA,
    }, lambda k, eta: mp.binomial(n, k) * mp.exp(k * eta) / (1 + mp.exp(eta)) ** n


COUNTS = {
    "Poisson": ({"rate": exp(ETA)}, lambda k, eta: mp.exp(k * eta - mp.exp(eta)) / mp.factorial(k)),
    **{f"NegativeBinomial {r}": negative_binomial(r) for r in (1e-12, 0.3, 1.0, 7.0, 1e12)},
    **{f"Binomial {n}": binomial(n) for n in (10, 4000)},
}


@pytest.mark.parametrize("name", COUNTS)
@pytest.mark.parametrize("last", [0, 1, 4, 9])
def test_tails_keep_their_digits_without_a_kernel(name, last):
    arguments, mass = COUNTS[name]
    distribution, etas = scalar(name.split()[0], **arguments), [-40, -28, -27, -12, *np.arange(-8, 3, 0.5), 5, 30]
    inputs = {"eta": tensor(etas)}
    with mp.workdps(250):
        step = mp.mpf(10) ** -20
        below = [[sum(mass(k, eta + shift) for k in range(last + 1)) for eta in etas] for shift in (0, step)]
        for upper in (False, True):
            exact, moved = (np.array([mp.log1p(-p) if upper else mp.log(p) for p in each]) for each in below)
            tail = distribution.log_tail(const(last), upper)
            assert all(node.op != "kernel" for node in graph.walk([tail]))
            assert_allclose(evaluate(tail, (), inputs), exact.astype(float), 1e-10, 1e-200)
            [derivative] = gradient(simplify([tail])[0], [ETA])
            found = Evaluator({}).array(Array(derivative, ()), {"eta": tensor(etas[::3])})
            assert_allclose(found, ((moved - exact) / step).astype(float)[::3], 1e-9, 1e-10)


def test_a_rate_that_underflows_leaves_the_least_count():
    for low in (1, 3):
        density = scalar("Poisson", exp(ETA), low=low).log_density(const(low))
        assert_allclose(evaluate(density, (), {"eta": tensor([-800])}), 0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "arguments", "oracle", "low", "high"),
    [
        ("Poisson", [0.02], stats.poisson(0.02), 1, np.inf),
        ("Poisson", [3], stats.poisson(3), 11.5, np.inf),
        ("Poisson", [30], stats.poisson(30), 2, 14),
        ("Binomial", [6, 0.1], stats.binom(6, 0.1), 4, np.inf),
        ("NegativeBinomial", [0.01, 0.9], stats.nbinom(0.01, 0.1), 1, np.inf),
        ("NegativeBinomial", [0.2, 0.999], stats.nbinom(0.2, 0.001), 2, np.inf),
    ],
)
def test_draws_between_bounds(name, arguments, oracle, low, high):
    family = scalar(name, *arguments).family
    interval = family.interval((), const(low), const(high))
    draws = draw_between(family, lambda node, event=(): evaluate(node).expand(20_000), interval.low, interval.high)
    start = oracle.sf(np.ceil(low) - 1)
    assert ((draws >= low) & (draws <= high)).all()
    assert_follows(draws, lambda x: (start - oracle.sf(x)) / (start - oracle.sf(high)), discrete=True)
