"""The soft change-point model from end to end, against quadrature."""

import os

import numpy as np
import pytest
import torch

from quivers.dsl import load
from quivers.inference import ELBO, MCMC, SVI, AutoNormalGuide, NUTSKernel

from support.truth import CHANGEPOINT, ROOT, SoftSwitch, assert_mean, assert_moments

STEPS = 64
PLACEHOLDER = torch.zeros(STEPS, 1)


def series(switch, before, after):
    counts = [
        torch.poisson(torch.full((length,), rate)) for length, rate in ((switch, before), (STEPS - switch, after))
    ]
    return {"y": torch.cat(counts), "t": torch.arange(STEPS, dtype=torch.float32)}


def fit_guide(model, data):
    guide = AutoNormalGuide(model, observed_names={"y"})
    svi = SVI(model, guide, torch.optim.Adam([*model.parameters(), *guide.parameters()], lr=1e-2), ELBO())
    return guide, [svi.step(PLACEHOLDER, data) for _ in range(801)]


@pytest.fixture(scope="module")
def model():
    return load(CHANGEPOINT).morphism


@pytest.fixture(scope="module")
def data():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return series(32, 2.0, 5.0)


@pytest.fixture(scope="module")
def exact(data):
    return SoftSwitch.of(data["y"])


@pytest.mark.skipif(os.name == "nt", reason="Git for Windows makes no symbolic links by default")
def test_the_program_is_stored_once_under_both_paths():
    assert (ROOT / "docs" / "examples" / "source" / "changepoint.qvr").samefile(CHANGEPOINT)


def test_svi_ends_just_above_minus_the_log_evidence(model, data, exact):
    guide, losses = fit_guide(model, data)
    assert isinstance(losses[0], float)
    assert 0 < np.mean(losses[-400:]) + exact.log_evidence < 4
    assert abs(guide.median()["tau"] - exact.mean) < 2


def test_nuts_matches_quadrature(model, data, exact):
    result = MCMC(NUTSKernel(), num_samples=20_000).run(model, PLACEHOLDER, data)
    assert result.backend == "native"
    assert_moments(result["tau"], exact.mean, exact.sd)
    assert_mean(torch.stack([result["rate_before"], result["rate_after"]], -1), exact.rates)


@pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")
def test_a_tiny_run_still_gives_every_part_of_a_result(model, data):
    kernel = NUTSKernel(step_size=0.05, max_tree_depth=3, target_accept=0.8)
    result = MCMC(kernel, num_warmup=15, num_samples=15, num_chains=1).run(model, PLACEHOLDER, data)
    assert {name: draws.shape for name, draws in result.samples.items()} == dict.fromkeys(
        ["tau", "rate_before", "rate_after"], (1, 15)
    )
    assert result.acceptance_rates.shape == result.divergence_counts.shape == (1,)
    assert 0 < result.acceptance_rates.item() <= 1
    assert any("converged" in warning or "worth only" in warning for warning in result.warnings)


@pytest.mark.parametrize(("switch", "before", "after"), [(6, 9.0, 2.0), (10, 1.0, 6.0), (20, 2.0, 7.0), (58, 2.0, 9.0)])
def test_svi_finds_a_switch_far_from_the_middle(model, switch, before, after):
    with torch.random.fork_rng():
        torch.manual_seed(switch)
        data = series(switch, before, after)
    low, high = SoftSwitch.of(data["y"], step=0.1).interval(0.99)
    assert high - low < 10
    assert low < fit_guide(model, data)[0].median()["tau"] < high


@pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")
def test_an_input_that_is_not_read_changes_nothing(model, data):
    def outcomes(x):
        torch.manual_seed(1)
        guide = AutoNormalGuide(model)
        loss = SVI(model, guide, torch.optim.Adam(guide.parameters())).step(x, data)
        density = model.log_joint(x, {**data, "tau": 30.0, "rate_before": 2.0, "rate_after": 4.0})
        drawn = MCMC(num_warmup=20, num_samples=20).run(model, x, data)["tau"]
        return loss, density.item(), drawn.tolist(), model.rsample(x, (3,), data).tolist()

    assert outcomes(None) == outcomes(torch.zeros(1, 1)) == outcomes(PLACEHOLDER)
