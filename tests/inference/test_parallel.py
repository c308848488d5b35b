"""Pickling, and work on other processes, whose draws must equal local ones."""

import copy
import multiprocessing
import pickle
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import quivers
from quivers.changepoint import OnlineDetector, segment
from quivers.errors import DataError, InferenceError
from quivers.inference import MCMC
from quivers.inference.executors import map_on

from support.programs import model
from support.results import DATA, SOURCE, assert_same, sales, sampled

NETWORK = "object N, D : FinSet; param c = 1; sample a <- Normal(c, 1); observe y : N <- Normal(a + net(X), 1)"
ROWS = {"X": np.arange(6).reshape(3, 2) / 4, "y": [1.0, 2.0, 0.5]}
SCHOOLS = """
object School : FinSet; sample tau <- HalfCauchy(5); sample theta : School <- Normal(0, tau)
observe y : School <- Normal(theta, 10)
"""


def again(value):
    return pickle.loads(pickle.dumps(value))


def process_pool():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module", params=["threads", "processes", "dask"])
def executor(request):
    if request.param == "dask":
        from distributed import Client, LocalCluster

        here = {
            "host": "127.0.0.1",
            "dashboard_address": None,
            "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
        }
        with LocalCluster(n_workers=1, threads_per_worker=2, **here) as cluster, Client(cluster) as client:
            yield client.get_executor()
    else:
        with ThreadPoolExecutor(2) if request.param == "threads" else process_pool() as pool:
            yield pool


def test_a_program_pickles_with_its_params_still_shared():
    program = quivers.loads(SOURCE + "program twice : Row -> Row\n    sample v <- sales()\n    return v")
    program["sales"].shift.data.fill_(3)
    copied = again(program)
    assert copied["sales"].shift == 3 and copied["sales"].shift is next(copied["twice"].parameters())
    assert copied.source == program.source


def test_a_long_program_pickles():
    morphism = model(f"sample a <- Normal(0, 1); score s = {' + '.join(['a'] * 900)}")
    for copied in (again(morphism), copy.deepcopy(morphism)):
        assert copied.log_joint(None, {"a": 1.0}) == morphism.log_joint(None, {"a": 1.0})


def test_results_pickle_without_what_they_computed():
    result = again(sales())
    size = len(pickle.dumps(result))
    assert_same(sales(), result)
    assert len(pickle.dumps(result)) == size
    assert torch.equal(again(result).predict(seed=0)["y"], result.predict(seed=0)["y"])


def test_a_fitted_composition_pickles_with_its_modules():
    morphism = model(NETWORK, net=torch.nn.Linear(2, 1)) >> model("sample b <- Normal(0, 1)")
    result = sampled(morphism, ROWS, draws=10, chains=1)
    assert_same(result, again(result))
    assert_same(result, sampled(again(morphism), ROWS, draws=10, chains=1))


def test_further_training_does_not_change_a_result():
    morphism = model(NETWORK, net=torch.nn.Linear(2, 1))
    result = sampled(morphism, ROWS, draws=10, chains=1)
    before = again(result)
    zero_weights(morphism)
    assert_same(before, again(result))


def test_chains(executor):
    assert_same(sales(), sampled(sales().model, DATA, draws=20, executor=executor))
    morphism = model(NETWORK, net=torch.nn.Linear(2, 1))
    assert_same(sampled(morphism, ROWS, draws=10), sampled(morphism, ROWS, draws=10, executor=executor))


def test_fit_on_chains_and_on_many_data_sets(executor):
    fit = partial(quivers.fit, model(SCHOOLS), seed=1)
    tables = [{"y": [28, 8, -3, 7]}, {"y": [-1, 1, 18]}]
    local = list(map(fit, tables))
    assert_same(local[0], fit(tables[0], executor=executor))
    for mine, theirs in zip(local, executor.map(fit, tables), strict=True):
        assert_same(mine, theirs)
    with pytest.raises(DataError, match="`y`"):
        executor.submit(fit, {"y": [np.inf]}).result()


def test_calibration(executor):
    morphism = model("object N : FinSet 5; sample rate <- Gamma(2, 1); observe y : N <- Exponential(rate)")
    calibrate = partial(quivers.calibrate, morphism, replications=26, seed=0)
    np.testing.assert_equal(calibrate(executor=executor).ranks, calibrate().ranks)


def detect(values):
    detector = OnlineDetector()
    return detector, detector.run(values)


def test_many_series(executor):
    series = [np.random.default_rng(at).normal(size=80) + 6 * (np.arange(80) >= at) for at in (30, 50)]
    for values, found in zip(series, executor.map(segment, series), strict=True):
        assert torch.equal(found.probability, segment(values).probability)
        assert found.sample(3, seed=0) == segment(values).sample(3, seed=0)
    for values, (detector, run) in zip(series, executor.map(detect, series), strict=True):
        local, local_run = detect(values)
        assert torch.equal(run.log_predictive, local_run.log_predictive)
        assert detector.update(0.5).log_predictive == local.update(0.5).log_predictive


def zero_weights(morphism):
    for tensor in morphism.parameters():
        tensor.data.zero_()


def test_another_process_has_its_own_weights_and_needs_functions_that_pickle(executor):
    if not isinstance(executor, ProcessPoolExecutor):
        pytest.skip("threads share the model, and Dask sends a function by value")
    morphism = model(NETWORK, net=torch.nn.Linear(2, 1))
    executor.submit(zero_weights, morphism).result()
    assert all(tensor.all() for tensor in morphism.parameters())
    with pytest.raises(InferenceError, match="top level"):
        sampled(model(NETWORK, net=lambda x: x.sum(1)), ROWS, executor=executor)


def test_a_tasks_own_error_is_not_taken_for_a_failure_to_send_it(executor):
    with pytest.raises(AttributeError, match="pickle"):
        list(map_on(executor, getattr, [(0, "pickle")]))


def test_what_no_pickler_takes_is_named(executor):
    if isinstance(executor, ThreadPoolExecutor):
        pytest.skip("threads share the model")
    with pytest.raises(InferenceError, match=r"cannot be sent.*lock"):
        list(map_on(executor, repr, [(threading.Lock(),)]))


@pytest.mark.parametrize("wrong", [4, ProcessPoolExecutor])
def test_what_is_not_an_executor_is_refused(wrong):
    with pytest.raises(InferenceError, match="executor"):
        MCMC(executor=wrong)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_results_on_a_gpu(tmp_path):
    data = DATA | {name: torch.tensor(DATA[name], device="cuda") for name in ("y", "n")}
    result = sampled(quivers.loads(SOURCE).morphism, data, draws=10, chains=1)
    assert result.backend == "torch" and again(result)["doubled"].is_cuda
    assert_same(result, again(result))
    result.save(tmp_path / "result.nc", posterior_predictive=True)
    assert_same(result, quivers.load_result(tmp_path / "result.nc"))
    assert (result.to_arviz().posterior["level"] == result["level"].cpu().numpy()).all()
    assert all(axes.has_data() for axes in result.plot().axes)
