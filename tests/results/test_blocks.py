"""Values that are computed in blocks, on any number of threads, equal those that are computed whole."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from gallery import GALLERY, source
from scipy import stats

from quivers import ir
from quivers.backends.cores import in_threads, using_threads
from quivers.dsl import loads
from quivers.errors import InferenceError
from quivers.morphism import Binding
from quivers.results import blocks
from quivers.results.draws import Draws, RunRecord
from quivers.results.prediction import Prediction
from quivers.results.result import Result
from quivers.results.spool import Spool

from support.families import assert_follows
from support.results import sales

# A design matrix, indexed effects, a recurrence, a chain, a mixture, imputation, categories and one joint value.
MODELS = ["logistic", "varying_slopes", "garch", "hmm", "mixture", "missing_data", "ordinal", "gaussian_process"]


def draws_near_the_origin(text, data, count=3):
    binding = loads(text).morphism.bind(None, data)
    dimension = sum(ir.count(array.axes) for array in binding.target().coordinates)
    return Draws.at(binding, np.random.default_rng(0).normal(0, 0.3, (2, count, dimension)), 0)


@pytest.mark.parametrize("name", [*MODELS, "sales"])
def test_blocks_of_log_likelihoods_make_up_the_whole(name, monkeypatch):
    if name == "sales":
        draws = sales()
    else:
        draws = draws_near_the_origin(source(name, 0.1), GALLERY[name](np.random.default_rng(0), 0.1)[0])
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 3 * draws.count)
    monkeypatch.setattr(blocks, "STRETCH_VALUES", 41 * draws.count)
    whole = {name: values.reshape(*draws.shape, -1) for name, values in draws.log_likelihood().items()}
    found = {name: torch.full_like(values, torch.nan) for name, values in whole.items()}
    for block in draws.log_likelihood_blocks():
        assert found[block.name][:, :, block.positions].isnan().all()
        found[block.name][:, :, block.positions] = block.values
        assert len(block.positions) <= 3
    torch.testing.assert_close(found, whole, rtol=1e-11, atol=1e-11)


def test_blocks_follow_the_longest_axis_and_go_on_past_the_limit_of_stored_values(monkeypatch):
    text = "object A, B : FinSet\nprogram p\n    sample m : A <- Normal(0, 1)\n    observe y : A * B <- Normal(m, 1)\n"
    y = np.random.default_rng(0).normal(size=(2, 50))
    draws = draws_near_the_origin(text, {"y": y})
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 100)
    monkeypatch.setattr("quivers.model.limits.MAX_STORED_VALUES", 100)
    truth = torch.distributions.Normal(draws["m"][..., None], 1).log_prob(torch.tensor(y)).flatten(2)
    found = list(draws.log_likelihood_blocks())
    assert sorted(np.concatenate([block.positions for block in found])) == list(range(100))
    for _, positions, values in found:
        assert values.numel() <= 100
        torch.testing.assert_close(values, truth[:, :, positions])


@pytest.mark.parametrize("outcome", ["Normal(m * x, 1)", "Categorical(logits=m * x * [0, 1, 2])"])
@pytest.mark.parametrize("options", [{}, {"expected": True}, {"data": {"x": np.linspace(0, 1, 11)}}])
def test_a_prediction_too_large_to_hold_has_the_same_summary(outcome, options, monkeypatch):
    text = f"object Row : FinSet\nprogram p\n    sample m <- Normal(0, 1)\n    observe y : Row <- {outcome}\n"
    draws = draws_near_the_origin(text, {"x": np.linspace(-1, 1, 14), "y": np.arange(14) % 3}, 10)
    result = Result(draws, RunRecord("svi", "torch", True))
    whole = result.predict(seed=1, **options)
    summary, table = whole.summary(), whole.by_row().to_markdown()
    monkeypatch.setattr("quivers.results.prediction._MOST_HELD", 4 * draws.count)
    monkeypatch.setattr("quivers.model.limits.MAX_STORED_VALUES", 6 * draws.count)
    parted = result.predict(seed=1, **options)
    found = parted.summary()
    assert list(found) == list(summary)
    for row in summary:
        assert found[row] == pytest.approx(summary[row], abs=1e-12)
    assert parted.by_row().to_markdown() == table
    with pytest.raises(InferenceError, match="too many to store"):
        parted["y"]


@pytest.mark.parametrize("expected", [False, True])
def test_a_prediction_is_cut_to_fit_the_memory_that_is_left(expected, monkeypatch):
    text = "object Row : FinSet\nprogram p\n    sample m <- Normal(0, 1)\n    observe y : Row <- Normal(m * x, 1)\n"
    draws = draws_near_the_origin(text, {"x": np.linspace(-1, 1, 1000), "y": np.zeros(1000)}, 10)
    result = Result(draws, RunRecord("svi", "torch", True))
    monkeypatch.setattr("quivers.results.prediction._CHUNK_ELEMENTS", 1000)
    table = result.predict(seed=1, expected=expected).by_row().to_pandas()
    monkeypatch.setattr("quivers.ir.memory.FEW_VALUES", 100)
    monkeypatch.setattr("quivers.ir.memory.quota_left", lambda: 8 * draws.count * 700)
    parted = result.predict(seed=1, expected=expected)
    np.testing.assert_allclose(parted.by_row().to_pandas(), table, atol=1e-12)
    with pytest.raises(InferenceError, match="not enough memory"):
        parted["y"]


@pytest.mark.parametrize(("room", "simulations"), [(100, 1), (2, 2), (1, 4)])
def test_a_large_prediction_is_simulated_as_seldom_as_the_disk_allows(room, simulations, monkeypatch):
    text = "object Row : FinSet\nprogram p\n    sample m <- Normal(0, 1)\n    observe y : Row <- Normal(m * x, 1)\n"
    draws = draws_near_the_origin(text, {"x": np.linspace(-1, 1, 14), "y": np.zeros(14)}, 10)
    result = Result(draws, RunRecord("svi", "torch", True))
    monkeypatch.setattr("quivers.results.prediction._CHUNK_ELEMENTS", 30)
    means = result.predict(seed=1)["y"].mean((0, 1))
    monkeypatch.setattr("quivers.results.prediction._MOST_HELD", 4 * draws.count)
    monkeypatch.setattr(Spool, "room", lambda values: room)
    calls, chunks = [], Prediction._chunks
    monkeypatch.setattr(Prediction, "_chunks", lambda *args, **options: calls.append(1) or chunks(*args, **options))
    summary = result.predict(seed=1).summary()
    assert [summary[row]["mean"] for row in summary] == pytest.approx(means.tolist(), abs=1e-12)
    assert len(calls) == simulations


@pytest.mark.parametrize(("room", "passes"), [(100, 1), (3, 2)])
def test_a_recurrence_is_computed_as_seldom_as_the_disk_allows(room, passes, monkeypatch):
    draws = draws_near_the_origin(source("garch", 0.1), GALLERY["garch"](np.random.default_rng(0), 0.1)[0])
    [whole] = draws.log_likelihood().values()
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 3 * draws.count)
    monkeypatch.setattr(blocks, "STRETCH_VALUES", whole.numel() // 5)
    monkeypatch.setattr(Spool, "room", lambda values: room)
    calls, chunks = [], Binding.chunks
    monkeypatch.setattr(Binding, "chunks", lambda *args: calls.append(1) or chunks(*args))
    assert torch.equal(torch.cat([block.values for block in draws.log_likelihood_blocks()], 2), whole)
    assert len(calls) == passes


def on_threads(counts, action):
    found = []
    for count in counts:
        with using_threads(count):
            found.append(action())
    return found


@pytest.mark.parametrize("name", MODELS)
def test_predictions_are_the_same_on_any_number_of_threads(name, monkeypatch):
    draws = draws_near_the_origin(source(name, 0.02), GALLERY[name](np.random.default_rng(0), 0.02)[0])
    result = Result(draws, RunRecord("svi", "torch", True))
    monkeypatch.setattr("quivers.results.prediction._CHUNK_ELEMENTS", 1)
    with torch.inference_mode(name == "logistic"):
        one, several = on_threads([1, 3], lambda: dict(result.predict(seed=1)))
    torch.testing.assert_close(several, one, rtol=0, atol=0)


def test_each_chunk_of_a_prediction_has_noise_of_its_own(monkeypatch):
    text = "object Row : FinSet\nprogram p\n    sample m <- Normal(0, 1)\n    observe y : Row <- Normal(m, 2)\n"
    draws = draws_near_the_origin(text, {"y": np.zeros(200)}, 25)
    monkeypatch.setattr("quivers.results.prediction._CHUNK_ELEMENTS", 600)
    with using_threads(3):
        both = [Result(draws, RunRecord("svi", "torch", True)).predict(seed=seed)["y"] for seed in (0, 3)]
    noise = (torch.stack(both) - draws["m"][..., None]).flatten()
    assert_follows(noise, stats.norm(0, 2).cdf)
    assert len(noise.round(decimals=12).unique()) > len(noise) - 5


def test_log_likelihoods_are_the_same_on_any_number_of_threads(monkeypatch):
    text = "object Row : FinSet\nprogram p\n    sample m <- Normal(0, 1)\n    observe y : Row <- Normal(m * x, 2)\n"
    x, y = np.random.default_rng(0).normal(size=(2, 100))
    draws = draws_near_the_origin(text, {"x": x, "y": y}, 20)
    monkeypatch.setattr("quivers.morphism.binding._WORTH_COMPILING", 0)
    monkeypatch.setattr("quivers.morphism.binding._NATIVE_CHUNK_ELEMENTS", 200)
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 7 * draws.count)
    truth = torch.from_numpy(stats.norm(draws["m"].numpy()[..., None] * x, 2).logpdf(y))
    for action in (
        lambda: draws.log_likelihood()["y"],
        lambda: torch.cat([block.values for block in draws.log_likelihood_blocks()], 2),
    ):
        one, several = on_threads([1, 3], action)
        assert torch.equal(one, several)
        torch.testing.assert_close(several, truth)


def test_workers_run_at_once_and_leave_the_threads_of_torch_as_they_were():
    meeting = threading.Barrier(3, timeout=60)

    def work(item):
        meeting.wait()
        return 1 / (4 - item), torch.get_num_threads()

    torch.set_num_threads(2)
    try:
        found = in_threads(work, range(6), 3)
        assert [next(found) for _ in range(2)] == [(1 / 4, 1), (1 / 3, 1)]
        with pytest.raises(ZeroDivisionError):
            list(found)
        with ThreadPoolExecutor(1) as later:
            assert torch.get_num_threads() == later.submit(torch.get_num_threads).result() == 2
    finally:
        torch.set_num_threads(1)
