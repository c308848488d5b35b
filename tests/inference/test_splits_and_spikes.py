"""Modes that only the program's summed-out indices point to: empty components, and spikes."""

import itertools

import numpy as np
import pytest
from conftest import SEED
from scipy import special, stats

import quivers
from quivers.inference.mode_search import ModeSearch, other_modes
from quivers.inference.pathfinder import pathfinder
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Workers
from quivers.inference.spikes import find_spikes
from quivers.inference.splits import with_splits

from support.programs import model
from support.truth import assert_mean

WORKERS = Workers(progress=False)
MIXTURE = """object Row : FinSet
object K : FinSet {size}
program mixture
    sample mu : K <- Normal(0, 10000) {options}
    sample s <- HalfCauchy(1)
    sample w : K <- Dirichlet(1)
    marginalize z : K <- Categorical(w) [over=Row]
        observe y : Row <- Normal(mu[z], s)
"""
SPIKES = """object P : FinSet
program spikes
    marginalize z <- Bernoulli(0.5) {options}
        sample b : P <- Normal(0, where(z == 1, 5, 0.00001))
    observe y : P <- Normal(b, 1)
"""


def posterior_of(text, **data):
    return Posterior.of(model(text).bind(None, data), "native")


def clusters(size):
    return np.random.default_rng(0).normal(1013 + 7.0 * np.arange(size), size=(60, size))


@pytest.mark.parametrize(("size", "options"), [(2, ""), (5, "[ordered]")])
def test_a_vague_prior_leaves_no_component_empty(size, options):
    y = clusters(size)
    result = quivers.fit(model(MIXTURE.format(size=size, options=options)), {"y": y.ravel()}, seed=SEED)
    assert result.converged
    assert result["mu"].mean((0, 1)).numpy() == pytest.approx(y.mean(0), abs=0.1)


def test_a_hidden_markov_model_tells_close_rates_apart():
    states = np.arange(200) // 40 % 2
    y = np.random.default_rng(0).poisson(1e6 + 5000 * states)
    text = """object Step : FinSet
object K : FinSet 2
program chain
    sample rate : K <- LogNormal(10, 5)
    marginalize z : K <- Categorical(uniform then where(prev(z) == K, 0.95, 0.05)) [over=Step]
        observe y : Step <- Poisson(rate[z])
"""
    result = quivers.fit(model(text), {"y": y}, seed=SEED)
    assert result.converged
    assert result["rate"].mean((0, 1)).numpy() == pytest.approx([y[states == k].mean() for k in (0, 1)], abs=50)


def test_a_mixture_with_no_spare_component_pays_a_gradient_for_each():
    y = clusters(2)
    posterior = posterior_of(MIXTURE.format(size=2, options=""), y=y.ravel())
    paths = pathfinder(posterior, 1, SEED, starts=np.array([[*y.mean(0), 0, 0]]))
    assert with_splits(posterior, paths, SEED).num_gradients == paths.num_gradients + 3


@pytest.mark.parametrize(("options", "sizes"), [("[over=P]", [1, 1, 1]), ("", [3])])
def test_coordinates_that_share_an_index_are_one_spike(options, sizes):
    spikes = find_spikes(posterior_of(SPIKES.format(options=options), y=np.ones(3)), np.ones(3), SEED)
    assert spikes.members.sum(1).tolist() == sizes


def test_each_combination_of_spikes_gets_its_share():
    random = np.random.default_rng(0)
    x = random.normal(size=(20, 2)) + random.normal(size=(20, 1))
    y = x @ [0.3, 0.3] + random.normal(size=20)
    text = SPIKES.format(options="[over=P]").replace("y : P <- Normal(b,", "y : Row <- Normal(sum(x * b, P),")
    result = quivers.fit(model(f"object Row : FinSet\ndata x : Row * P\n{text}"), {"x": x, "y": y}, seed=SEED)
    choices = np.array(list(itertools.product((0, 1), repeat=2)))
    evidence = [stats.multivariate_normal.logpdf(y, cov=np.eye(20) + 25 * x * z @ x.T) for z in choices]
    assert result.converged
    assert_mean(result["b"].abs() > 1e-4, special.softmax(evidence) @ choices)


def test_narrow_priors_in_separate_places_get_their_shares():
    text = """program places
    marginalize z <- Bernoulli(0.5)
        sample b <- Normal(where(z == 1, 30, -20), 0.01)
    observe y <- Normal(b, 30)
"""
    result = quivers.fit(model(text), {"y": 2.0}, seed=SEED)
    assert result.converged
    assert_mean(result["b"] > 0, special.softmax(stats.norm.logpdf(2, [30, -20], 30))[0])


def test_more_spikes_than_can_be_sampled_are_admitted():
    posterior = posterior_of(SPIKES.format(options="[over=P]"), y=np.full(12, 2.0))
    search = ModeSearch(posterior, WORKERS, SEED)
    search.begin(pathfinder(posterior, 8, SEED), 4)
    assert "The priors have spikes" in search.warnings()[0]


def test_chains_on_the_slab_are_told_of_the_spike():
    posterior = posterior_of(SPIKES.format(options=""), y=[2.0])
    slab = np.random.default_rng(SEED).normal(1.92, 0.98, (500, 1))
    assert "found another mode" in other_modes(posterior, slab, SEED, WORKERS, "chains")[0]
