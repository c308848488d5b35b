"""Minibatches: over one pass they average to exactly the full data's loss and gradient, or they are refused."""

import textwrap

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Normal

from quivers.backends.native import NativeFunction
from quivers.dsl import loads
from quivers.errors import InferenceError
from quivers.inference import (
    ELBO,
    SVI,
    AutoDelta,
    AutoLaplaceApproximation,
    AutoMultivariateNormal,
    AutoNormalGuide,
    ImportanceWeightedELBO,
    Minibatch,
)
from quivers.morphism import Morphism

ROWS = 12
RANDOM = np.random.default_rng(0)
DATA = {
    "h": RANDOM.normal(5, 1, ROWS),
    "y": RANDOM.normal(size=ROWS),
    "gappy": np.where(np.arange(ROWS) % 5, RANDOM.normal(size=ROWS), np.nan),
    "g": list("abc") * 4,
    "panel": RANDOM.normal(size=(ROWS, 4)),
}


def program(body, **functions):
    head = "object Row, Group, Time : FinSet\nobject K : FinSet 2\nprogram p : Row -> Real\n"
    lines = f"sample a <- Normal(0.0, 1.0)\nsample s <- Gamma(3.0, 3.0)\n{body}\nreturn a"
    return loads(head + textwrap.indent(lines, "    "), functions=functions).morphism


def still(model, guide, size=None, loss=None, **options):
    optim = torch.optim.SGD([*guide.parameters(), *model.parameters()], lr=0.0)
    return SVI(model, guide, optim, loss, minibatch=size and Minibatch("Row", size), **options)


def estimates(svi, count, data=DATA):
    """For each step, the loss and then its gradient."""
    tensors, rows = [*svi.guide.parameters(), *svi.model.parameters()], []
    for _ in range(count):
        rows.append([svi.step(None, data), *torch.cat([x.grad.flatten() for x in tensors]).tolist()])
    return np.array(rows)


INDEPENDENT = {
    "reductions of data": "observe y : Row <- Normal(a * (h - mean(h)) / max(h) + h[0] + Row, s)",
    "groups": "sample u : Group <- Normal(a, 1.0)\nobserve y : Row <- Normal(u[g], s)",
    "missing values": "observe gappy : Row <- Normal(a, s)",
    "params": "param c = 0.3\nparam w : Row = 0.1\nobserve y : Row <- Normal(a + c * h + w, s)",
    "latents for each row": "sample u : Row <- Gamma(2.0, s)\nobserve y : Row <- Normal(a + u, 1.0)",
    "vectors for each row": "sample w : Row * K <- Dirichlet(2.0)\nobserve y : Row <- Normal(sum(w * K, K), s)",
    "rows last": "sample u : K * Row <- Normal(a, 1.0)\nobserve y : Row <- Normal(u[0] - 2.0 * u[1], s)",
    "a mixture": "marginalize z : K <- Categorical(uniform) [over=Row]\n    observe y : Row <- Normal(a * z, s)",
    "lagged data": "observe y : Row <- Normal(a * prev(y), s)",
    "a transform": "observe log(h - 1) : Row <- Normal(a, s) [low=1.5]",
    "weights and intervals": "observe y : Row <- Normal(a, s) [weights=h, interval_end=y + (h > 5)]",
    "extra zeros": "observe h : Row <- Gamma(2.0, s) [hurdle=sigmoid(a * y)]",
    "a zero sum": "sample u : Group <- Normal(0.0, s) [sum_to_zero]\nobserve y : Row <- Normal(a + u[g], 1.0)",
    "a score of the rows": "score fit : Row = -(y - a) ** 2 * s [as=likelihood]",
    "a score": "observe y : Row <- Normal(a, s)\nscore extra = -mean((y - s) ** 2)",
    "a panel": "let m : Row * Time = 0.0 then 0.5 * prev(m) + a * prev(panel)\n"
    "observe panel : Row * Time <- Normal(m, s)",
    "a chain for each row": "marginalize z : K <- Bernoulli(0.5 then 0.2 + 0.6 * prev(z)) [over=Row * Time]\n"
    "    observe panel : Row * Time <- Normal(a * z, s)",
    "a function": "let m : Row = squash(a * h)\nobserve y : Row <- Normal(m, s)",
}


@pytest.mark.parametrize("body", INDEPENDENT.values(), ids=INDEPENDENT)
@pytest.mark.parametrize(("kind", "backend"), [(AutoDelta, "auto"), (AutoLaplaceApproximation, "torch")])
def test_a_pass_averages_to_the_full_loss_and_gradient(body, kind, backend):
    model = program(body, squash=torch.tanh)
    guide, size = (
        kind(model),
        model.bind(None, DATA).target().dimension,
    )
    point = {"moments": torch.rand(1, size), "units": torch.rand(size) + 0.5, "centre": torch.rand(size)}
    guide.load_state_dict(point)
    [whole] = estimates(still(model, guide, backend="torch"), 1)
    parts = estimates(still(model, guide, 4, backend=backend), 3)
    np.testing.assert_allclose(parts.mean(0), whole, rtol=1e-9, atol=1e-9)
    assert len(set(parts[:, 0])) == 3


def test_a_normal_guides_gradient_is_unbiased_where_batches_do_not_divide_the_rows():
    model = program("sample u : Row <- Normal(a, 1.0)\nobserve y : Row <- Normal(u, s)")
    guide = AutoNormalGuide(model)
    whole = estimates(still(model, guide, loss=ELBO(2000)), 50)
    parts = estimates(still(model, guide, 5, ELBO(4)), 1000)
    error = np.hypot(stats.sem(whole), stats.sem(parts))
    assert (np.abs(parts.mean(0) - whole.mean(0)) < 6 * error).all()


@pytest.mark.parametrize(
    ("body", "line"),
    [
        ("sample u : Row <- Normal(0.0 then prev(u), s)\nobserve y : Row <- Normal(u, 1.0)", "sample u"),
        ("let m : Row = 0.0 then a + 0.5 * prev(m)\nobserve y : Row <- Normal(m, s)", "observe y"),
        ("sample u : Row <- Dirichlet(1.0)\nobserve y : Row <- Normal(u, s)", "sample u"),
        ("sample u : Row <- Normal(0.0, 1.0) [ordered]\nobserve y : Row <- Normal(u, s)", "sample u"),
        ("observe y : Row <- MultivariateNormal(a, s * (Row == Row'))", "observe y"),
        ("sample u : Row <- Normal(0.0, 1.0)\nobserve y : Row <- Normal(u - mean(u), s)", "observe y"),
        ("observe y : Row <- Normal(a, s)\nscore odd = -sum(y - a) ** 2", "score odd"),
        ("marginalize z : K <- Categorical(uniform)\n    observe y : Row <- Normal(a * z, s)", "marginalize z"),
        ("marginalize z <- Bernoulli(0.5) [over=Group]\n    observe y : Row <- Normal(a * z[g], s)", "marginalize z"),
        (
            "marginalize z <- Bernoulli(0.5 then 0.1 + 0.8 * prev(z)) [over=Row]\n"
            "    observe y : Row <- Normal(a * z, s)",
            "marginalize z",
        ),
        ("let m : Row = centred(a * h)\nobserve y : Row <- Normal(m, s)", "observe y"),
    ],
)
def test_dependent_rows_are_refused_at_their_statement(body, line):
    model = program(body, centred=lambda x: x - x.mean())
    with pytest.raises(InferenceError, match=rf"rows of `Row` to be independent(?s:.*)\| +{line}"):
        still(model, AutoNormalGuide(model), 4).step(None, DATA)


def test_misuse_is_explained():
    model = program(INDEPENDENT["latents for each row"])
    guide = AutoMultivariateNormal(model)
    with pytest.raises(InferenceError, match="ties together the rows of `u`"):
        still(model, guide, 4).step(None, DATA)
    with pytest.raises(InferenceError, match="Did you mean `Row`"):
        SVI(model, guide, torch.optim.Adam(guide.parameters()), minibatch=Minibatch("rows", 4)).step(None, DATA)
    with pytest.raises(InferenceError, match="rows share `a`"):
        still(model, AutoNormalGuide(model), 4, ImportanceWeightedELBO()).step(None, DATA)
    with pytest.raises(InferenceError, match="`size` must be a whole number"):
        Minibatch("Row", 0)


def test_later_steps_neither_compile_nor_read_all_the_data_yet_follow_changes(monkeypatch):
    model, data = program("observe y : Row <- Normal(a, s)"), {"y": np.arange(400.0) % 3}
    svi = still(model, AutoNormalGuide(model), 10)
    before = svi.step(None, data)
    calls, bind = [], Morphism.bind
    with monkeypatch.context() as patch:
        patch.setattr(NativeFunction, "__init__", None)
        patch.setattr(Morphism, "bind", lambda *given, **options: calls.append(1) or bind(*given, **options))
        svi.run(None, dict(data), 79)
    assert (len(calls), svi.backend) == (0, "native")
    data["y"] += 100
    assert svi.step(None, data) > 100 * before
    assert svi.step(None, {"y": data["y"] - 100}) < 10 * before


LOCAL = loads("""
object Row : FinSet
program p : Row -> Row
    sample z : Row <- Normal(0.0, 1.0)
    observe y : Row <- Normal(z, 1.0)
    return z
""").morphism


def test_sparse_adam_moves_only_the_rows_of_the_batch():
    guide = AutoNormalGuide(LOCAL)
    svi = SVI(LOCAL, guide, torch.optim.SparseAdam(guide.parameters()), minibatch=Minibatch("Row", 4))
    svi.step(None, DATA)
    before = guide.moments.detach().clone()
    svi.step(None, DATA)
    assert (guide.moments != before).any(0).sum() == 4


@pytest.mark.parametrize("loss", [ELBO(), ImportanceWeightedELBO(3)])
def test_with_no_latents_the_loss_is_minus_the_log_likelihood(loss):
    source = "object Row : FinSet\nprogram p : Row -> Row\n    param m = 0.0\n    observe y : Row <- Normal(m, 1.0)"
    model = loads(source + "\n    return y").morphism
    losses = still(model, AutoNormalGuide(model), 4, loss).run(None, DATA, 3)
    assert losses.mean() == pytest.approx(-stats.norm.logpdf(DATA["y"]).sum())


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slope, self.log_scale = torch.nn.Parameter(torch.zeros(())), torch.nn.Parameter(torch.zeros(()))

    def forward(self, data):
        return {"z": Normal(self.slope * data["y"], self.log_scale.exp())}


def test_an_amortised_guide_learns_the_exact_posterior_from_minibatches():
    y, guide = RANDOM.normal(0, 2**0.5, 400), Encoder()
    svi = SVI(LOCAL, guide, torch.optim.Adam(guide.parameters(), lr=0.03), minibatch=Minibatch("Row", 50))
    assert svi.converge(None, {"y": y}).converged and svi.backend == "native"
    assert (guide.slope.item(), guide.log_scale.exp().item()) == pytest.approx((0.5, 0.5**0.5), abs=0.01)
    assert svi.diagnose().log_evidence == pytest.approx(stats.norm(0, 2**0.5).logpdf(y).sum(), abs=0.05)
    assert svi.sample(7)["z"].shape == (1, 7, 400)


def at_the_prior():
    guide = AutoNormalGuide(LOCAL)
    guide.load_state_dict({"moments": torch.zeros(2, 200), "units": torch.ones(200)})
    return guide


@pytest.mark.parametrize("make", [Encoder, at_the_prior])
def test_each_row_is_weighted_by_itself(make):
    """Weighting all the rows together would need astronomically many particles to come this close."""
    y = np.linspace(-2, 2, 200)
    losses = still(LOCAL, make(), 50, ImportanceWeightedELBO(2000)).run(None, {"y": y}, 4)
    assert -losses.mean() == pytest.approx(stats.norm(0, 2**0.5).logpdf(y).sum(), abs=1.5)
