"""What spares a fit time must leave its verdict, and the process, as they would have been."""

import gc

import numpy as np
import pytest
from scipy import signal, special

import quivers
from quivers.backends.native import llvm
from quivers.inference.automatic import coordinates
from quivers.inference.convergence import _at_edge
from quivers.inference.mcmc import posterior_to_sample
from quivers.results import diagnostics
from quivers.results.compiled.moments import half_chains
from quivers.results.diagnostics import mixing, screened_mixing

SCHOOLS = {"y": [28.0, 8, -3, 7, -1, 1, 18, 12], "s": [15.0, 10, 16, 11, 9, 11, 10, 18]}


@pytest.fixture
def random():
    return np.random.default_rng(0)


def passes(r_hat, bulk, tail):
    return (r_hat < 1.01) & (np.minimum(bulk, tail) >= 400)


@pytest.mark.parametrize("length", [1000, 2501])
@pytest.mark.parametrize("fault", ["shift", "spread", "slow", "stuck", "heavy"])
def test_the_screen_gives_the_exact_verdict_on_both_sides_of_the_limits(random, fault, length):
    draws, degree = random.standard_normal((4, length, 100)), np.linspace(0, 1, 100)
    if fault in ("shift", "heavy"):
        draws[0] += 0.6 * degree
        draws = np.sinh(3 * draws) if fault == "heavy" else draws
    elif fault == "spread":
        draws[0] *= 1 + degree
    for column, each in zip(draws.transpose(2, 0, 1), degree, strict=True):
        if fault == "slow":
            column[:] = signal.lfilter([1], [1, 0.02**each - 1], column)
        elif fault == "stuck":
            column[0, : int(each * length / 10)] = 3.0
    exact, screened = np.array(mixing(draws)), screened_mixing(draws, 1.01, 400)[:3]
    is_passed = passes(*exact)
    assert 10 < is_passed.sum() < 90
    assert (passes(*screened) == is_passed).all()
    np.testing.assert_allclose(screened[:, ~is_passed], exact[:, ~is_passed], rtol=1e-9)


def test_the_screen_ranks_few_of_many_good_draws(random, monkeypatch):
    ranked, rank = [], diagnostics.mixing_of
    monkeypatch.setattr(diagnostics, "mixing_of", lambda rows: ranked.append(rows.size) or rank(rows))
    draws = random.standard_normal((4, 5000, 30))
    assert passes(*screened_mixing(draws, 1.01, 400)[:3]).all()
    assert sum(ranked) < draws.size / 4


def test_the_screen_sees_one_value_that_thinning_skips(random):
    draws = random.standard_normal((4, 2000, 4))
    draws[1, 1] = np.nan, np.inf, -1e200, 0.0
    r_hat, *_, size = screened_mixing(draws, 1.01, 400)
    assert np.isnan(r_hat).tolist() == [True, True, False, False]
    np.testing.assert_array_equal(size, [np.nan, np.nan, 1e200, np.abs(draws[:, :, 3]).max()])


def test_moments_of_half_chains_that_are_not_contiguous(random):
    draws, centres = random.standard_normal((3, 300, 9))[:, 298::-2, 1::3][:, :149], np.array([0.5, -1, 2])
    halves = [half for chain in draws for half in np.split(chain, [74])]
    found = half_chains(draws, centres, np.full(3, 2.0))
    deviations = [(half - centres) / (abs(half - centres) + 2) for half in halves]
    np.testing.assert_array_equal(found.largest_size, [abs(half).max(0) for half in halves])
    for means, function in zip(found[1:], (np.positive, np.abs, np.square), strict=True):
        np.testing.assert_allclose(means, [function(each).mean(0) for each in deviations])


@pytest.mark.parametrize("size", [20, 700, 10_000])
def test_an_edge_has_the_lowest_values(random, size):
    values, acceptance = random.standard_normal(size).cumsum(), random.random(size)
    assert _at_edge(values, acceptance, 20) == pytest.approx(acceptance[np.argsort(values)[:20]].mean())


def test_a_hierarchy_compiles_no_unused_function_and_the_seed_decides_its_length(monkeypatch):
    quivers.fit(quivers.gallery.load("schools"), SCHOOLS, seed=1)  # Code that all programs share is compiled by now.
    compiled, compile = [], llvm.Code
    monkeypatch.setattr(llvm, "Code", lambda *args: compiled.append(args) or compile(*args))
    program = quivers.gallery.load("schools")
    first, again = (quivers.fit(program, SCHOOLS, seed=0) for _ in range(2))
    assert first.converged and first.shape[1] > 2500
    assert len(compiled) <= 2  # The marginal's gradient, and the draws of what it integrates out.
    assert all(first[name].equal(again[name]) for name in first.samples)


def test_a_warning_points_at_the_caller():
    with pytest.warns(quivers.errors.ConvergenceWarning) as caught:
        quivers.fit(quivers.loads("program p\n    sample a <- Flat()\n"), seed=0)
    assert {each.filename for each in caught} == {__file__}


def test_the_garbage_collector_is_left_as_it_was_even_after_an_error():
    before = gc.get_threshold()
    with pytest.raises(quivers.errors.QuiversError):
        quivers.fit(quivers.gallery.load("schools"), {"y": [1.0]})
    assert gc.get_threshold() == before and gc.isenabled()


@pytest.mark.parametrize(("trials", "description"), [(1, "`z` non-centred"), (200, "`z` whitened")])
def test_independent_effects_are_whitened_only_if_the_data_hold_them(random, trials, description):
    source = """
object Row : FinSet
program p
    sample p <- Uniform(0, 1)
    sample scale <- Uniform(0, 1)
    sample z : Row <- Normal(0, 1)
    observe y : Row <- Binomial(n, logits=logit(p) + scale * z)
"""
    data = {"n": trials, "y": random.binomial(trials, special.expit(0.5 * random.standard_normal(30)))}
    plain = posterior_to_sample(quivers.loads(source), None, data, "auto")
    assert coordinates.initial(plain).description == description
