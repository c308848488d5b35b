"""`SVI` and `AutoNormalGuide`, on models where the best guide is known."""

import copy
import math
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from quivers.backends.cores import usable_threads
from quivers.backends.native import BoundFunction
from quivers.dsl import loads
from quivers.errors import ConvergenceWarning, DataError, InferenceError
from quivers.inference import ELBO, SVI, AutoMultivariateNormal, AutoNormalGuide
from quivers.inference.variational.estimator import LossEstimator

MEANS = """
object Row : FinSet
program p : Row -> Row
    sample mu : Row <- Normal(0.0, prior)
    observe y : Row <- Normal(mu, noise)
    return mu
"""


def fit(model, data, steps, optimiser=torch.optim.Adam, loss=None, backend="auto", decay=True, **settings):
    guide = AutoNormalGuide(model)
    optim = optimiser([*model.parameters(), *guide.parameters()], **settings)
    svi = SVI(model, guide, optim, loss, backend=backend)
    losses = []
    for step in range(steps):
        if decay and step in (steps // 2, 3 * steps // 4):
            optim.param_groups[0]["lr"] /= 10
        losses.append(svi.step(None, data))
    return guide, losses


def assert_exact(guide, losses, y, scale):
    """With equal prior and noise scales the posterior is Normal(y / 2, scale / √2), which the guide can equal."""
    sd = scale / math.sqrt(2)
    draws = guide.sample(20_000)["mu"][0]
    np.testing.assert_allclose(guide.median()["mu"], y / 2, atol=0.1 * sd)
    np.testing.assert_allclose(draws.std(0), sd, rtol=0.1)
    assert np.mean(losses) == pytest.approx(-stats.norm.logpdf(y, 0, scale * math.sqrt(2)).sum(), abs=0.05)


@pytest.mark.parametrize("scale", [1.0, 25000.0])
def test_the_guide_reaches_an_exact_posterior_at_any_scale(scale):
    y = scale * np.array([4.0, -1.0])
    guide, losses = fit(loads(MEANS).morphism, {"y": y, "prior": scale, "noise": scale}, 800, loss=ELBO(16), lr=0.03)
    assert_exact(guide, losses[-100:], y, scale)


@pytest.mark.parametrize(
    ("optimiser", "steps", "settings"),
    [
        (torch.optim.SGD, 600, {"lr": 0.05}),
        (torch.optim.RMSprop, 600, {"lr": 0.02}),
        (torch.optim.Adagrad, 600, {"lr": 0.3}),
        (torch.optim.LBFGS, 6, {"decay": False, "line_search_fn": "strong_wolfe"}),
    ],
)
def test_any_optimiser(optimiser, steps, settings):
    y = np.array([4.0, -1.0])
    guide, losses = fit(loads(MEANS).morphism, {"y": y, "prior": 1, "noise": 1}, steps, optimiser, ELBO(16), **settings)
    assert_exact(guide, losses[-steps // 4 :], y, 1.0)


LEARNT = """
object Row : FinSet
program p : Row -> Row
    param centre = 0.0
    sample mu : Row <- Normal(centre, 1.0)
    sample s <- Gamma(30.0, 30.0)
    observe y : Row <- Normal(mu, s)
    return mu
"""


def test_both_lowerings_take_the_same_steps():
    def run(backend):
        torch.manual_seed(0)
        model = loads(LEARNT).morphism
        guide, losses = fit(model, {"y": [3.0, 5.0, 4.0]}, 20, loss=ELBO(2), backend=backend, lr=0.05)
        return [*losses, *guide.moments.flatten().tolist(), model.centre.item()]

    assert run("native") == pytest.approx(run("torch"), rel=1e-8)


@pytest.mark.parametrize(
    ("optimiser", "settings"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "betas": (0.8, 0.9)}),
        (torch.optim.AdamW, {"weight_decay": 0.1}),
        (torch.optim.SGD, {}),
    ],
)
@pytest.mark.parametrize("trains_param", [True, False])
def test_run_means_repeated_step(optimiser, settings, trains_param):
    def outcome(take):
        torch.manual_seed(0)
        model, data = loads(LEARNT).morphism, {"y": [3.0, 5.0, 4.0]}
        guide = AutoNormalGuide(model)
        groups = [{"params": guide.parameters()}] + [{"params": model.parameters(), "lr": 0.02}] * trains_param
        svi = SVI(model, guide, optimiser(groups, lr=0.005, **settings))
        losses = [*take(svi, data), svi.step(None, data)]
        state = [x for each in svi.optim.state.values() for _, part in sorted(each.items()) for x in part.flatten()]
        return [float(x) for x in (*losses, *state, *guide.moments.detach().flatten(), model.centre.detach())]

    stepped = outcome(lambda svi, data: [svi.step(None, data) for _ in range(40)])
    assert outcome(lambda svi, data: svi.run(None, data, 40)) == pytest.approx(stepped, rel=1e-9)


@pytest.mark.parametrize(
    ("optimiser", "settings"),
    [
        (torch.optim.Adam, {}),
        (torch.optim.Adam, {"amsgrad": True, "weight_decay": 0.1, "betas": (0.8, 0.9)}),
        (torch.optim.AdamW, {"weight_decay": 0.1}),
    ],
)
@pytest.mark.parametrize("is_scheduled", [False, True])
def test_a_step_of_adam_is_torchs_own(optimiser, settings, is_scheduled):
    def outcome(kind):
        torch.manual_seed(0)
        guide = AutoNormalGuide(model := loads(LEARNT).morphism)
        optim = kind([{"params": guide.parameters()}, {"params": model.parameters(), "lr": 0.02}], **settings)
        svi, schedule = SVI(model, guide, optim), is_scheduled and torch.optim.lr_scheduler.StepLR(optim, 5)
        for _ in range(20):
            svi.step(None, {"y": [3.0, 5.0, 4.0]})
            schedule and schedule.step()
        return [*optim.state.values(), *guide.parameters(), *model.parameters()]

    # A subclass gets real steps.
    torch.testing.assert_close(outcome(optimiser), outcome(type("Real", (optimiser,), {})), rtol=1e-10, atol=1e-14)


@pytest.mark.parametrize("change", ["cleared", "reloaded", "moved", "frozen", "rate", "copied", "replaced"])
def test_adam_follows_changes_between_steps(change):
    def outcome(kind):
        torch.manual_seed(0)
        guide = AutoNormalGuide(model := loads(LEARNT).morphism)
        svi = SVI(model, guide, kind([*guide.parameters(), *model.parameters()], lr=0.1))
        for steps in (1, 1, 3, 4):
            svi.run(None, {"y": [3.0, 5.0, 4.0]}, steps)
            optim, centre = svi.optim, svi.model.centre
            match change:
                case "cleared":
                    optim.state.clear()
                case "reloaded":
                    optim.load_state_dict(copy.deepcopy(optim.state_dict()))
                case "moved":
                    centre.data = centre.data + 1
                case "frozen":
                    centre.requires_grad_(not centre.requires_grad)
                case "rate":
                    optim.param_groups[0]["lr"] /= 2
                case "copied":
                    svi = copy.deepcopy(svi)
                case "replaced":
                    svi.optim = kind(svi.guide.parameters())
        return [*svi.optim.state.values(), *svi.guide.parameters(), *svi.model.parameters()]

    expected = outcome(type("Real", (torch.optim.Adam,), {}))
    torch.testing.assert_close(outcome(torch.optim.Adam), expected, rtol=1e-9, atol=1e-13)


def test_fit_does_not_import_torchs_compiler():
    fitted = f"quivers.fit(quivers.loads({LEARNT!r}), dict(y=[3.0, 5.0, 4.0]), method='svi', seed=0)"
    code = f"import sys, quivers; assert {fitted}.figures['steps'] > 1 and 'torch._dynamo' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_run_with_adam_stays_in_native_code(monkeypatch):
    model = loads(LEARNT).morphism
    guide = AutoNormalGuide(model)
    svi = SVI(model, guide, torch.optim.Adam(guide.parameters()))
    steps, step = [], svi._step
    monkeypatch.setattr(svi, "_step", lambda: steps.append(1) or step())
    assert svi.run(None, {"y": [1.0]}, 1000).isfinite().all()
    assert (len(steps), svi.optim.state[guide.moments]["step"]) == (1, 1000)


def test_a_param_maximises_the_evidence_and_is_not_the_guides():
    model = loads(LEARNT).morphism
    guide, _ = fit(model, {"y": [3.0, 5.0, 4.0]}, 1200, loss=ELBO(16), lr=0.05)
    assert model.centre.item() == pytest.approx(4.0, abs=0.1)
    assert not set(guide.parameters()) & set(model.parameters())


def test_a_step_makes_one_native_call_and_follows_edits_to_the_data(monkeypatch):
    model, data = loads(MEANS).morphism, {"y": torch.zeros(2), "prior": 1.0, "noise": 1.0}
    guide = AutoNormalGuide(model, observed_names={"y"})
    svi = SVI(model, guide, torch.optim.Adam(guide.parameters()), ELBO())
    before = svi.step(None, data)
    calls, call = [], BoundFunction.__call__
    monkeypatch.setattr(BoundFunction, "__call__", lambda self, rows: calls.append(len(rows)) or call(self, rows))
    svi.step(None, data)
    assert (len(calls), svi.backend) == (1, "native")
    data["y"].numpy()[0] = 100.0
    assert svi.step(None, data) > before + 4000
    data["y"][0] = math.inf
    with pytest.raises(DataError):
        svi.step(None, data)
    with pytest.raises(InferenceError, match="has 2 latent values, but these data need 3"):
        svi.step(None, {**data, "y": torch.zeros(3)})


def test_a_saved_guide_loads_into_a_new_one():
    model, data = loads(MEANS).morphism, {"y": [4.0, -1.0], "prior": 10.0, "noise": 10.0}
    guide, _ = fit(model, data, 5)
    other = AutoNormalGuide(model)
    other.load_state_dict(guide.state_dict())
    SVI(model, other, torch.optim.SGD(other.parameters(), lr=0.0)).step(None, data)
    assert torch.equal(other.median()["mu"], guide.median()["mu"])


BOUNDED = """
object Row : FinSet
program p : Row -> Real
    sample theta <- HalfNormal(100.0)
    observe y : Row <- Uniform(0.0, {})
    return theta
"""


def test_data_that_bound_a_latent_bound_its_guide():
    guide, losses = fit(loads(BOUNDED.format("theta")).morphism, {"y": np.linspace(1, 50, 20)}, 400, lr=0.05)
    assert np.isfinite(losses).all()
    assert 50 < guide.median()["theta"] < 56


def test_a_guide_that_crosses_a_cliff_says_so():
    model = loads(BOUNDED.format("theta + sqrt(theta)")).morphism
    with pytest.warns(ConvergenceWarning, match="zero density"), pytest.raises(InferenceError, match="observe y"):
        fit(model, {"y": np.linspace(1, 50, 200)}, 2000, lr=0.3, decay=False)


def test_misuse_is_explained():
    model = loads(MEANS).morphism
    with pytest.raises(InferenceError, match="Did you mean `y`"):
        AutoNormalGuide(model, observed_names={"yy"})
    guide = AutoNormalGuide(model)
    with pytest.raises(InferenceError, match="not seen any data"):
        guide.median()
    other = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    with pytest.raises(InferenceError, match="does not hold the guide's parameters"):
        SVI(model, guide, other).step(None, {"y": [0.0], "prior": 1, "noise": 1})


def test_a_small_guide_keeps_torch_to_one_thread_and_the_density_keeps_its_own(monkeypatch):
    morphism = loads("program p\n    sample x <- Normal(0, 1)\n    observe y <- Normal(x, 1)").morphism
    guide, found, loss = AutoMultivariateNormal(morphism), set(), LossEstimator.loss

    def counting(*arguments):
        found.add((torch.get_num_threads(), usable_threads()))
        return loss(*arguments)

    monkeypatch.setattr(LossEstimator, "loss", counting)
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        SVI(morphism, guide, torch.optim.Adam(guide.parameters())).run(None, {"y": 1.0}, 3)
        assert found == {(1, usable_threads())} and torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(before)
