"""The search for modes and the sampler across them, against closed forms and quadrature."""

import math

import numpy as np
import pytest
from conftest import SEED
from scipy import special, stats

import quivers
from quivers.inference import NUTSKernel
from quivers.inference.mode_search import UNFINISHED, ModeSearch
from quivers.inference.pathfinder import pathfinder
from quivers.inference.pilots import Modes, are_apart, groups_that_matter, run_pilot
from quivers.inference.posterior import Posterior
from quivers.inference.sampling import Sample, Workers
from quivers.inference.scans import Scanner, count_rivals, count_valleys
from quivers.inference.stratified import StratifiedSampler

from support.programs import model
from support.truth import ERRORS, assert_mean

WORKERS, KERNEL = Workers(progress=False), NUTSKernel()


def posterior_of(text, data=None, backend="native"):
    return Posterior.of(model(text).bind(None, data), backend)


def begun(posterior, relabel=None):
    search = ModeSearch(posterior, WORKERS, SEED, relabel=relabel)
    return search, search.begin(pathfinder(posterior, 8, SEED), 4)


def chains_from(posterior, starts):
    return WORKERS.sample(posterior, KERNEL, np.array(starts, float), 150, 250, SEED).positions


def around(*centres, spread=0.05):
    random = np.random.default_rng(SEED)
    return Modes(tuple(np.add(centre, spread * random.normal(size=(100, np.size(centre)))) for centre in centres))


def across(posterior, modes, count=1000, **options):
    with StratifiedSampler(posterior, modes, KERNEL, 4, SEED, WORKERS, **options) as sampler:
        chains = sampler.draw(count)
    return sampler, Sample.of(posterior, KERNEL, chains, SEED, WORKERS)


def test_ripples_on_a_slope_are_valleys_but_not_rivals():
    x = np.linspace(0, 20.25, 2000)
    waves = 10 * np.cos(2 * np.pi * x)
    ripples = waves - 100 * (x > 0.5)
    assert (count_valleys(ripples), count_rivals(ripples), count_rivals(waves)) == (20, 0, 20)


def test_a_scan_counts_evenly_spaced_peaks():
    posterior = posterior_of("sample x <- Uniform(0, 3000); score s = 30 * cos(2 * pi() * x)")
    [peaks] = Scanner(posterior, SEED).scan(np.zeros(1))
    # The prior's outermost hundredth may go unresolved, and a few prior draws place its ends.
    assert 2900 < peaks.count <= 3001 and not peaks.are_endless


@pytest.mark.parametrize(
    "text",
    [
        "sample a : Row <- Normal(0, 1); observe y : Row <- Normal(a, 1)",
        "sample a : Row <- Laplace(0, 0.2); observe y : Row <- Normal(a, 1)",
        "sample s <- HalfCauchy(1); sample z : Row <- Normal(0, 1); observe y : Row <- Normal(s * z, 1)",
    ],
    ids=["normal", "kinks", "hierarchy"],
)
def test_one_mode_costs_few_gradients(text):
    posterior = posterior_of(f"object Row : FinSet; {text}", {"y": np.linspace(-2, 2, 20)})
    search, modes = begun(posterior)
    assert not modes.are_several and search.check(chains_from(posterior, modes.starts(4))) is None
    assert not search.warnings() and search.num_gradients < 2000


def test_ripples_that_chains_cross_are_one_mode():
    posterior = posterior_of("sample x <- Normal(0, 1); score s = cos(12 * x)")
    search, modes = begun(posterior)
    assert not modes.are_several and search.check(chains_from(posterior, modes.starts(4))) is None
    assert not search.warnings()


@pytest.mark.parametrize("phase", [0, math.pi], ids=["with the lesser wave", "against it"])
def test_a_needle_is_found_among_a_thousand_peaks(phase):
    random = np.random.default_rng(0)
    t = random.uniform(0, 400, 60)
    y = 3 * np.sin(4.6 * t + phase) + 2 * np.sin(0.06 * t) + 0.3 * random.normal(size=60)
    text = """object Row : FinSet; sample w <- LogNormal(-1, 1.5); sample a <- Normal(0, 3); sample b <- Normal(0, 3)
sample s <- HalfNormal(2); observe y : Row <- Normal(a * sin(w * t) + b * cos(w * t), s)"""
    posterior = posterior_of(text, {"t": t, "y": y})
    search, modes = begun(posterior)
    modes = search.check(chains_from(posterior, modes.starts(2))) or modes
    assert not modes.are_several and not search.warnings()
    assert np.exp(modes.starts(4)[:, 0]) == pytest.approx(4.6, abs=0.005)


@pytest.mark.parametrize("peaks", [500, 1e9])
def test_more_modes_than_can_be_sampled_are_admitted(peaks):
    search, _ = begun(posterior_of(f"sample x <- Uniform(0, {peaks}); score s = 30 * cos(2 * pi() * x)"))
    assert "more peaks along `x`" in search.warnings()[0]


def test_slight_peaks_that_matter_together_are_admitted():
    """Each of the 2,000 holds a 40,000th of the mass, and together they hold a twentieth."""
    peak = "log(38000) - 0.5 * ((x - 70.5) / 0.08) ** 2"
    search, _ = begun(
        posterior_of(f"sample x <- Uniform(0, 2000); score s = logaddexp(4 * cos(2 * pi() * x) - 4, {peak})")
    )
    assert "more peaks along `x`" in search.warnings()[0]


def test_a_search_that_keeps_finding_modes_is_not_over():
    """Every row's sign is free, and the scans reach only the first few."""
    text = "object K : FinSet 12; object J : FinSet 30; sample a : K <- Normal(0, 1); sample x : J <- Normal(0, 2)"
    search, _ = begun(posterior_of(f"{text}; score s = sum(-20 * (x * x - 1) ** 2 + 10 * tanh(5 * x))"))
    search.check(chains_from(search.posterior, search.paths.starts(1)))
    assert "still finding new modes" in search.warnings()[0]


@pytest.mark.parametrize("num_samples", [None, 50])
def test_new_modes_that_are_too_low_to_matter_do_not_keep_a_search_open(num_samples):
    y = np.repeat(8.0 * np.arange(8) - 28, 30) + np.random.default_rng(0).normal(size=240)
    text = """object Row : FinSet
object K : FinSet 8
program mixture
    sample w : K <- Dirichlet(2)
    sample mu : K <- Normal(0, 30)
    sample s : K <- LogNormal(0, 1)
    marginalize z : K <- Categorical(w) [over=Row]
        observe y : Row <- Normal(mu[z], s[z])
"""
    result = quivers.fit(quivers.loads(text), {"y": y}, seed=SEED, num_samples=num_samples)
    assert result.converged
    assert result["mu"].mean((0, 1)).numpy() == pytest.approx(y.reshape(8, 30).mean(1), abs=0.1)


def test_every_combination_of_the_modes_of_late_elements_is_sampled():
    """Three groups hold two clashing pairs of values, so that by symmetry each is as likely to be positive as not."""
    random, clashing = np.random.default_rng(0), [10, 20, 30]
    y = random.normal(size=(40, 1)) + 0.05 * random.normal(size=(40, 4))
    y[clashing] = [-1.5, -1.5, 1.5, 1.5]
    text = """object Row, Group : FinSet
program groups
    sample sd <- HalfNormal(2)
    sample u : Group <- Normal(0, sd)
    observe y : Row <- StudentT(3, u[group], 0.05)
"""
    result = quivers.fit(quivers.loads(text), {"y": y.ravel(), "group": np.repeat(np.arange(40), 4)}, seed=SEED)
    assert result.converged and any("has 8 modes" in note for note in result.notes)
    for group in clashing:
        assert_mean((result["u"][..., group] > 0).double(), 0.5)


def test_a_scan_finds_the_one_element_of_many_that_has_two_peaks():
    y = np.zeros((200, 2))
    y[150] = -1, 1
    text = "object K, J : FinSet; sample x : K <- Normal(0, 1); observe y : K * J <- StudentT(3, x, 0.05)"
    [peaks] = Scanner(posterior_of(text, {"y": y}), SEED).scan(np.zeros(200))
    assert peaks.coordinate == 150 and peaks.starts[:, 150] == pytest.approx([-1, 1], abs=0.1)


def test_modes_that_no_line_joins_are_recombined():
    """Each pair of coordinates is near (1, 1), or less probably (−1, −1)."""
    text = "object K : FinSet 2; sample a : K <- Flat(); sample b : K <- Flat(); "
    posterior = posterior_of(text + "score s = sum(-20 * (a * a - 1) ** 2 - 200 * (a - b) ** 2 + a)")
    optima = ModeSearch(posterior, WORKERS, SEED).optima
    known = np.tile([[1.0, 1.0], [1.0, -1.0], [-1.0, 1.0]], 2)
    optima.add(pathfinder(posterior, 3, SEED, starts=known))
    assert optima.recombined() == pytest.approx(-np.ones((1, 4)), abs=0.05) and not len(optima.recombined())


def test_a_mode_is_not_lost_because_its_first_pilots_leave_it(monkeypatch):
    posterior = posterior_of("sample x <- Normal(0, 3); score s = logaddexp(-8 * (x + 2) ** 2, -2 - 8 * (x - 2) ** 2)")
    thrown = [np.array([-2.0])] * 3

    def thrown_at_first(posterior, start, *arguments):
        return run_pilot(posterior, thrown.pop() if thrown and start[0] > 0 else start, *arguments)

    monkeypatch.setattr("quivers.inference.mode_search.run_pilot", thrown_at_first)
    modes = ModeSearch(posterior, WORKERS, SEED).check(np.random.default_rng(SEED).normal(-2, 0.25, (4, 250, 1)))
    assert not thrown and modes.are_several


@pytest.mark.parametrize(("gain", "count", "is_outdone"), [(15, 1, True), (0, 2, False), (-15, 0, None)])
def test_a_run_is_told_of_a_mode_that_it_missed(gain, count, is_outdone):
    posterior = posterior_of(
        f"sample x <- Normal(0, 3); score s = logaddexp(-8 * (x + 2) ** 2, {gain} - 8 * (x - 2) ** 2)"
    )
    modes = ModeSearch(posterior, WORKERS, SEED).check(np.random.default_rng(SEED).normal(-2, 0.25, (4, 250, 1)))
    assert (len(modes.positions), modes.is_outdone) == (count, is_outdone) if count else modes is None


def test_a_spike_among_the_draws_is_not_covered_by_them():
    text = "object K : FinSet 4; sample x : K <- Normal(0, 1); score s = softplus(4 * log(20) - 200 * sum(x * x))"
    posterior = posterior_of(text)
    search = ModeSearch(posterior, WORKERS, SEED)
    search.optima.add(pathfinder(posterior, 1, SEED, starts=np.full((1, 4), 0.02)))
    assert search.check(np.random.default_rng(SEED).normal(size=(4, 250, 4))).are_several


def test_a_search_that_runs_out_of_time_says_so():
    search = ModeSearch(posterior_of("sample x <- Normal(0, 1)"), WORKERS, SEED, deadline=0)
    assert search.check(np.random.default_rng(SEED).normal(size=(4, 250, 1))) is None
    assert search.warnings() == [UNFINISHED]


def test_a_narrow_correlated_mode_does_not_hide_the_one_with_the_mass():
    wide = "8 * log(2) - 2 * sum((a - 1.5) ** 2)"
    thin = "7 * log(50) - 10 - 0.5 * (2500 * sum((a - mean(a)) ** 2) + 8 * (mean(a) + 1.5) ** 2)"
    posterior = posterior_of(f"object K : FinSet 8; sample a : K <- Normal(0, 3); score s = logaddexp({wide}, {thin})")
    pilots = [run_pilot(posterior, np.full(8, start), SEED, WORKERS, math.inf, None) for start in (1.5, -1.5)]
    assert [pilots[0]] in groups_that_matter(pilots)


def test_paths_that_ended_late_still_give_starts():
    search, _ = begun(posterior_of("sample x <- Normal(0, 1)"))
    search.optima.add(pathfinder(search.posterior, 3, SEED, deadline=0))
    assert len(search.paths.elbo) == 11 and np.isfinite(search.paths.starts(4)).all()


def test_chains_are_apart_only_once_they_have_settled():
    noise, offsets = np.random.default_rng(SEED).normal(size=(4, 200, 3)), np.array([0, 0, 0, 100])[:, None, None]
    assert not are_apart(noise) and are_apart(noise + offsets)
    assert not are_apart(noise + offsets + np.linspace(0, 20, 200)[:, None])


@pytest.mark.parametrize("share", [0.3, 0.03])
def test_modes_of_unequal_shape_get_their_shares_and_evidence(share):
    first = f"log({1 - share} / sqrt(2 * pi()) / 0.3) - 0.5 * ((x - 1.5) / 0.3) ** 2"
    second = f"log({share} / 0.02) + (x + 1.5) / 0.02 - exp((x + 1.5) / 0.02)"
    posterior = posterior_of(f"sample x <- Uniform(-4, 4); score modes = logaddexp({first}, {second})")
    search, modes = begun(posterior)
    modes = modes if modes.are_several else search.regroup(chains_from(posterior, [[0.8], [-0.79]]))
    sampler, sample = across(posterior, modes)
    assert sample.findings.has_mixed and not sampler.warnings() and not search.warnings()
    assert_mean((sample.draws["x"] < -0.5).double(), share)
    log_evidence, error = sampler.evidence
    assert abs(log_evidence + math.log(8)) < ERRORS * error < 0.05
    assert "2 modes that matter: `x` is near 1." in sampler.notes(sample.draws)[0]


def test_modes_that_chains_sometimes_leave_get_their_shares():
    y, x = np.array([-3.1, -2.9, 2.8, 3.3]), np.linspace(-40, 40, 80_001)
    text = "object Row : FinSet; sample x <- Normal(1, 4); observe y : Row <- Cauchy(x, 0.5)"
    weights = special.softmax(stats.norm.logpdf(x, 1, 4) + stats.cauchy.logpdf(y[:, None], x, 0.5).sum(0))
    _, sample = across(posterior_of(text, {"y": y}), around(-3, 3, spread=0.4), 4000)
    assert_mean(sample.draws["x"], weights @ x)
    assert_mean((sample.draws["x"].abs() < 2).double(), weights @ (np.abs(x) < 2))


def test_copies_count_as_one_mode_and_keep_their_mass():
    """Of the three modes, the outer two are mirror images, and hold half the mass between them."""
    text = "sample x <- Flat(); score s = logaddexp(log(2) - 50 * x**2, -50 * (abs(x) - 1.5) ** 2)"
    posterior = posterior_of(text)
    _, modes = begun(posterior, np.abs)
    assert len(modes.positions) == 2
    sampler, sample = across(posterior, modes, relabel=np.abs)
    assert not sampler.warnings() and sample.draws["x"].min() >= 0
    assert_mean((sample.draws["x"] > 0.75).double(), 0.5)


def test_shares_that_cannot_be_estimated_are_admitted():
    """The first mode's chains are spread over two further modes, which the runs then weigh differently."""
    text = "sample x <- Flat(); sample u <- Flat(); score s = -50 * (abs(x) - 2) ** 2 + "
    posterior = posterior_of(text + "logaddexp(-50 * (u - 2) ** 2, 3 - 50 * (u + 2) ** 2)")
    upper, lower, other = around([2, 2], [2, -2], [-2, -2], spread=0.1).positions
    sampler, _ = across(posterior, Modes((np.r_[upper, lower], other)), 400)
    assert "do not agree on their shares" in sampler.warnings()[0]


def test_a_sampler_that_runs_out_of_time_says_so():
    posterior = posterior_of("sample x <- Flat(); score s = -50 * (abs(x) - 2) ** 2")
    sampler, sample = across(posterior, around(-2, 2), deadline=0)
    assert sample.chains.timed_out and "only one of them" in sampler.warnings()[0]


def test_the_torch_back_end_finds_and_weighs_modes():
    posterior = posterior_of("sample x <- Normal(0, 2); score s = -20 * (abs(x) - 2) ** 2", backend="torch")
    search = ModeSearch(posterior, WORKERS, SEED)
    search.optima.add(pathfinder(posterior, 8, SEED))
    assert search.check(np.random.default_rng(SEED).normal(2, 0.16, (4, 250, 1))).are_several


def test_a_curved_ridge_is_not_taken_for_several_modes():
    """In units far below the prior's, nothing holds the amplitude, and it trades off against the length."""
    random = np.random.default_rng(0)
    x = np.sort(random.uniform(0, 1, 120))
    y = 1e-4 * (50 + np.sin(7 * x) + random.normal(0, 0.2, 120))
    text = """import smooth
object Row : FinSet
program curve
    sample a <- Flat()
    sample s <- HalfCauchy(1)
    sample f <- hsgp(x)
    observe y : Row <- Normal(a + f, s)
"""
    result = quivers.fit(quivers.loads(text), {"x": x, "y": y}, seed=SEED)
    assert result.converged and not any("modes that matter" in note for note in result.notes)
    assert result["s"].mean().item() == pytest.approx(2e-5, rel=0.1)
