"""Each pass against a density written by hand, and the verifier against passes with planted faults."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

from quivers import ir
from quivers.inference.posterior import Posterior
from quivers.inference.starts import prior_positions
from quivers.ir import Array
from quivers.model.passes import CONSTRAINED, MARGINAL, UNCONSTRAINED, WITHOUT_JACOBIAN, OnlyPriors
from quivers.model.target import ChangeOfVariables, verify

from support.programs import assert_close, model

Y = np.array([0.3, 2.5, -0.4])
MIXTURE = """object Row : FinSet; sample s <- Exponential(2.0)
marginalize z <- Bernoulli(0.3) [over=Row]
    observe y : Row <- Normal(2.0 * z, s)"""


def prior(s):
    return stats.expon(scale=0.5).logpdf(s)


def likelihood(s):
    return logsumexp(stats.norm([[0.0], [2.0]], s).logpdf(Y), 0, b=[[0.7], [0.3]]).sum()


def in_thousandths(target):
    [site], [u] = target.model.latents, target.coordinates
    log_jacobian = Array(ir.const(np.log(1e-3)), ())
    return target.changed([ChangeOfVariables(site, u, 1e-3 * u.node, log_jacobian, 1e3 * u.node)])


DENSITIES = {
    "rescaled": (
        (*UNCONSTRAINED, in_thousandths),
        lambda v: prior(np.exp(v / 1e3)) + likelihood(np.exp(v / 1e3)) + v / 1e3 + np.log(1e-3),
    ),
    "constrained": (CONSTRAINED, lambda s: prior(s) + likelihood(s)),
    "unconstrained": (UNCONSTRAINED, lambda u: prior(np.exp(u)) + likelihood(np.exp(u)) + u),
    "without the Jacobian": (WITHOUT_JACOBIAN, lambda u: prior(np.exp(u)) + likelihood(np.exp(u))),
    "prior alone": ((*UNCONSTRAINED, OnlyPriors(("s",))), lambda u: prior(np.exp(u)) + u),
}


@pytest.fixture(scope="module")
def binding():
    return model(MIXTURE).bind(None, {"y": Y})


@pytest.mark.parametrize("backend", ["native", "torch"])
@pytest.mark.parametrize("name", DENSITIES)
def test_passes_give_the_density_that_they_name(binding, name, backend):
    passes, truth = DENSITIES[name]
    posterior = pickle.loads(pickle.dumps(Posterior.of(binding, backend, passes=passes)))
    [value], [[gradient]] = posterior.evaluate(np.array([[0.7]]))
    assert_close(value, truth(0.7))
    assert_close(gradient, (truth(0.7 + 1e-6) - truth(0.7 - 1e-6)) / 2e-6, 1e-7)


def test_constrained_coordinates_have_no_density_outside_the_support(binding):
    assert Posterior.of(binding, "native", passes=CONSTRAINED).evaluate(np.array([[-1.0]]))[0] == -np.inf


def test_starts_are_drawn_in_the_coordinates_that_the_passes_leave(binding):
    plain, rescaled = (
        prior_positions(Posterior.of(binding, "native", passes=passes), 20, 0)
        for passes in (UNCONSTRAINED, (*UNCONSTRAINED, in_thousandths))
    )
    assert_close(rescaled, 1e3 * plain)


def test_lists_of_passes_share_what_they_start_with(binding):
    assert binding.target(WITHOUT_JACOBIAN).values is binding.target(UNCONSTRAINED).values


def test_the_verifier_catches_coordinates_that_were_changed_but_not_substituted(binding):
    before = binding.target(MARGINAL)
    with pytest.raises(AssertionError, match="neither a coordinate nor a param"):
        verify(before, replace(before, coordinates=(Array(ir.variable("u"), ()),)))


def test_the_verifier_catches_an_index_that_is_still_read(binding):
    before, after = binding.target(()), binding.target(MARGINAL)
    with pytest.raises(AssertionError, match="neither a coordinate nor a param"):
        verify(before, replace(after, terms=before.terms))


def test_the_verifier_catches_a_term_that_is_not_summed_over_all_its_axes(binding):
    before = binding.target(MARGINAL)
    term = replace(before.terms[-1], array=Array(before.terms[-1].array.node, ()))
    with pytest.raises(AssertionError, match="has axes beyond"):
        verify(before, replace(before, terms=(term,)))
