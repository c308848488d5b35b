"""The torch lowering keeps the reductions, never waits for its device in a stage, and steps through no recurrence."""

import gallery
import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import quivers
from quivers.backends import torch_cuda
from quivers.backends.torch import Evaluator
from quivers.backends.torch_function import Stage, summing_tables
from quivers.inference.posterior import Posterior

from support.programs import ByAutograd, assert_close, model, normal, tensor, unrolled

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize(
    "targets",
    [RANDOM.integers(0, 50, 2000), np.minimum(RANDOM.zipf(1.5, 5000), 49), np.full(3000, 7), [49]],
    ids=["even", "skewed", "one place", "one term"],
)
def test_summing_tables(targets):
    terms = sums = RANDOM.normal(size=len(targets))
    tables = summing_tables(torch.tensor(targets), 50)
    for table in tables:
        sums = np.append(sums, 0)[table.numpy()].sum(1)
    assert_close(sums, np.bincount(targets, terms, 50))
    assert sum(table.numel() for table in tables) <= 4 * len(targets) + 40 * 50


class Watch(TorchDispatchMode):
    """Notes the size of each result, and refuses what would read a device's memory or write to it from the CPU."""

    def __init__(self):
        super().__init__()
        self.sizes = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(function.tags), function
        assert "lift_fresh" not in str(function) and "linalg" not in str(function), function
        result = function(*args, **kwargs or {})
        self.sizes.append(result.numel() if isinstance(result, torch.Tensor) and not function.is_view else 0)
        return result


def watched(binding, monkeypatch):
    """The largest array that the stages make for four chains."""
    posterior, watch, call = Posterior.of(binding, "torch"), Watch(), Stage.__call__

    def watching(stage, *inputs):
        if stage.waits:
            return call(stage, *inputs)
        with watch:
            return call(stage, *inputs)

    monkeypatch.setattr(Stage, "__call__", watching)
    positions = np.random.default_rng(0).uniform(-1, 1, (4, posterior.dimension))
    for found, expected in zip(posterior.evaluate(positions), ByAutograd(binding).evaluate(positions), strict=True):
        assert_close(found, expected, 1e-8)
    return max(watch.sizes)


@pytest.mark.parametrize("name", [name for name in gallery.GALLERY if name not in ("pharmacokinetic", "epidemic")])
def test_the_gallery_could_be_captured(name, monkeypatch):
    scale = 1 if name in ("changepoint", "schools") else 0.1
    data = gallery.GALLERY[name](np.random.default_rng(0), scale)[0]
    assert watched(quivers.loads(gallery.source(name, scale)).morphism.bind(None, data), monkeypatch)


@pytest.mark.parametrize(
    ("likelihood", "gaps", "most"),
    [("Normal(X @ b, 1)", 0, 4 * 11), ("Bernoulli(logits=X @ b)", 0, 4 * 500), ("Bernoulli(logits=X @ b)", 9, 4 * 500)],
)
def test_a_regression_forms_no_table_of_products(likelihood, gaps, most, monkeypatch):
    morphism = model(
        f"object N, K : FinSet; data X : N * K; sample b : K <- Normal(0, 1); observe y : N <- {likelihood}"
    )
    y = np.where(np.arange(500) < gaps, np.nan, RANDOM.integers(0, 2, 500))
    assert watched(morphism.bind(None, {"X": RANDOM.normal(size=(500, 10)), "y": y}), monkeypatch) <= most


def test_a_run_is_captured_and_then_compiled_for_each_number_of_rows(monkeypatch):
    events, calls = [], []
    for name in ("captured", "compiled"):
        monkeypatch.setattr(torch_cuda, name, lambda f, x, name=name: events.append((name, len(x[0]), calls[-1])) or f)
    replayed = torch_cuda.Replayed(lambda x: [2 * x], 2_500_000_000)
    for call in range(1, 201):
        calls.append(call)
        assert all(replayed(torch.ones(rows))[0].tolist() == [2] * rows for rows in (4, 1))
    assert events == [("captured", 4, 32), ("captured", 1, 32), ("compiled", 4, 101), ("captured", 4, 101)]


def test_compiling_keeps_the_function_or_says_that_it_failed(monkeypatch):
    table, x, compile = torch.tensor([2, 0]), tensor([[1, 2, 3]]), torch.compile

    def function(rows):
        return [rows.index_select(1, table).exp()]

    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend="eager", **options))
    for _ in range(10):  # More than torch would compile one piece of code.
        fused = torch_cuda.compiled(function, (x,))
        assert fused is not function
    assert_close(fused(2 * x)[0], np.exp([[6, 2]]))
    monkeypatch.setattr(torch, "compile", lambda f, **options: compile(f, backend="absent", **options))
    with pytest.warns(UserWarning, match="goes on more slowly"):
        assert torch_cuda.compiled(function, (x,)) is function


FILTER = """object T : FinSet; sample gain <- Normal(0, 1)
let level : T = 0 then prev(level) + tanh(gain) * (prev(y) - prev(level)); observe y : T <- Normal(level, 1)"""
SERIES = tensor(RANDOM.normal(size=40))


def filtered(gain, y):
    level = unrolled([0.0], lambda t, rows: rows[-1] + gain.tanh() * (y[t - 1] - rows[-1]), len(y))
    return normal(gain) + normal(y, level)


def test_log_joint_and_its_backward_pass_take_no_steps(monkeypatch):
    monkeypatch.delattr(Evaluator, "step")
    gains, y = tensor([0.3, 0.6]).requires_grad_(), SERIES.clone().requires_grad_()
    both = model(FILTER).log_joint(None, {"gain": gains, "y": y}), torch.stack([filtered(gain, y) for gain in gains])
    assert_close(*both)
    for pair in zip(*(torch.autograd.grad(each @ tensor([1, -2]), (gains, y)) for each in both), strict=True):
        assert_close(*pair)


def test_a_recurrence_of_data_takes_no_steps(monkeypatch):
    monkeypatch.delattr(Evaluator, "step")
    morphism = model("object T : FinSet; let m : T = x then 0.5 * prev(m) + x; observe y : T <- Normal(m, 1)")
    expected = normal(SERIES, unrolled(SERIES[:1], lambda t, rows: 0.5 * rows[-1] + SERIES[t], 40))
    assert_close(morphism.log_joint(None, {"x": SERIES, "y": SERIES}), expected)


@pytest.mark.parametrize(
    "derivative",
    [
        torch.autograd.functional.hessian,
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.func.jacfwd(f)(x),
    ],
    ids=["second", "vectorised", "forward"],
)
def test_other_derivatives_of_a_long_recurrence(derivative):
    morphism, gain = model(FILTER), tensor(0.4)
    found = derivative(lambda x: morphism.log_joint(None, {"gain": x, "y": SERIES * x}), gain)
    assert_close(found, derivative(lambda x: filtered(x, SERIES * x), gain))
