"""Generated code stays inside its memory, lives as long as its users do, and is then freed."""

import ctypes
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from quivers.backends.native import BoundFunction, NativeFunction, llvm
from quivers.backends.native.function import _blas, one_blas_thread
from quivers.backends.torch import Evaluator, instructions_for
from quivers.errors import DataError
from quivers.inference import MCMC
from quivers.inference.posterior import Posterior
from quivers.ir import Array, Axis, Node, const, data, gather, scatter, variable

from support.fences import call_fenced
from support.programs import ByAutograd, assert_close, model

pytestmark = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")

GROUPS = "object N : FinSet; object K : FinSet 3; sample a : K <- Normal(0, 1)\n"
REGRESSION = GROUPS + "observe y : N <- Cauchy(a[g] + X @ a, 1)"


def table(rows, seed=0):
    random = np.random.default_rng(seed)
    return {"g": random.integers(0, 3, rows), "X": random.normal(size=(rows, 3)), "y": random.normal(size=rows)}


def assert_safe_and_right(binding):
    native, by_torch = Posterior.of(binding, "native"), ByAutograd(binding)
    positions = np.random.default_rng(0).uniform(-1, 1, (2, native.dimension))
    for found, expected in zip(call_fenced(native.function, positions), by_torch.evaluate(positions), strict=True):
        assert_close(found, expected)


def fit(morphism, observations):
    return MCMC(num_warmup=30, num_samples=30, num_chains=2, seed=0).run(morphism, None, observations)


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 127, 128, 129])
def test_lengths_around_the_vector_width(rows):
    text = GROUPS + (
        "sample e : N <- Normal(0 then 0 then prev(e) - prev(e, 2), 1); let s : N = 0 then tanh(prev(s)) + e [by=g]\n"
        "observe y : N <- Logistic(a[g] + X @ a + s - max(e) + logsumexp(X * a, K), 1)"
    )
    assert_safe_and_right(model(text).bind(None, table(rows)))


@pytest.mark.parametrize("site", ["w : N * One <- Dirichlet(2)", "w : One * One' <- LKJCholesky(2)"])
@pytest.mark.parametrize("order", ["sample {}; sample u <- Normal(0, 1)", "sample u <- Normal(0, 1); sample {}"])
def test_a_latent_without_coordinates(site, order):
    text = f"object N : FinSet 5; object One : FinSet 1; {order.format(site)}; score s = u * w"
    assert_safe_and_right(model(text).bind(None, {}))


def test_an_empty_axis_is_refused():
    with pytest.raises(DataError, match="is empty"):
        model(REGRESSION).bind(None, table(0))


@pytest.mark.parametrize("index", ["g + 1", "g - 1", "g / 2", "N + 1", "g * 1000000000"])
def test_an_index_from_data_is_checked_at_binding(index):
    with pytest.raises(DataError, match="whole number from 0 to 2"):
        model(GROUPS + f"observe y : N <- Normal(a[{index}], 1)").bind(None, table(9))


@pytest.mark.parametrize("index", ["floor(1e9 * a[0])", "floor(log(a[1]))", "floor(far)", "floor(far * N)"])
def test_an_index_out_of_range_at_run_time_gives_no_density(index):
    binding = model(GROUPS + f"param far = 1e8; observe y : N <- Cauchy(a[{index}], 1)").bind(None, table(9))
    values, _ = call_fenced(Posterior.of(binding, "native").function, np.array([[1.0, -1, 0], [-1, -1, 0]]))
    assert (values == -np.inf).all()


@pytest.mark.parametrize("leaf", [data, variable])
def test_no_index_leaves_its_array_even_unchecked(leaf):
    rows, groups = Axis(0, "N", 0, 7), Axis(1, "K", 0, 3)
    x, index = variable("x", [groups]), leaf("index", [rows])
    picked = gather(x, {groups: index})
    outputs = [Array(picked, (rows,)), Array(scatter(picked, {groups: index}, [rows]), (groups,))]
    wild = np.array([[-1, 3, 1e9, 1e300, np.inf, -np.inf, np.nan]])
    function = NativeFunction(const(0), outputs, [Array(x, x.axes), Array(variable("index", [rows]), (rows,))])
    bound = BoundFunction(function, Evaluator({"index": torch.from_numpy(wild)}))
    assert call_fenced(bound, np.hstack([[[1, 2, 3]], wild]))[1].tolist() == [[1, 3, 3, 3, 3, 1, 1, 3, 0, 12]]


VIEWS = {
    "strided": lambda x: np.repeat(x, 3, 0)[::3],
    "reversed": lambda x: x[::-1].copy()[::-1],
    "by column": np.asfortranarray,
    "other byte order": lambda x: x.astype(x.dtype.newbyteorder()),
    "unaligned and read-only": lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "a strided tensor": lambda x: torch.tensor(np.repeat(x, 3, -1))[..., 1::3],
}


def test_views_give_what_copies_do():
    morphism, plain, positions = model(REGRESSION), table(19), np.linspace(-1, 1, 6).reshape(2, 3)
    expected = Posterior.of(morphism.bind(None, plain), "torch").evaluate(positions)
    for view in VIEWS.values():
        posterior = Posterior.of(morphism.bind(None, {key: view(x) for key, x in plain.items()}), "native")
        for pair in zip(posterior.evaluate(np.asarray(view(positions))), expected, strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("container", [np.asarray, torch.from_numpy])
def test_data_changed_after_binding_reach_only_the_next_binding(container):
    morphism, position = model(REGRESSION), np.ones((1, 3))
    observations = {key: container(x.astype(float)) for key, x in table(19).items()}
    binding = morphism.bind(None, observations, remember=True)
    before = Posterior.of(binding, "native").evaluate(position)[0]
    observations["y"] += 1
    assert Posterior.of(morphism.bind(None, observations, remember=True), "native").evaluate(position)[0] != before
    observations["g"] += 1e9
    assert Posterior.of(binding, "native").evaluate(position)[0] == before
    with pytest.raises(DataError, match="positions"):
        morphism.bind(None, observations, remember=True)


def test_code_and_buffers_outlive_their_morphism():
    function = Posterior.of(model(REGRESSION).bind(None, table(19)), "native").function
    expected = function(np.ones((1, 3)))[0]
    gc.collect()
    fit(model(REGRESSION), table(18, seed=1))  # This would take over whatever had been freed.
    assert function(np.ones((1, 3)))[0] == expected


def test_code_in_a_garbage_cycle_is_freed_before_its_context(monkeypatch):
    """The other order is a crash, so here contexts are only noted, and never freed."""
    gc.collect()
    freed, free_engine = [], llvm.binding.ExecutionEngine._dispose
    monkeypatch.setattr(
        llvm.binding.ExecutionEngine, "_dispose", lambda self: (freed.append("engine"), free_engine(self))
    )
    monkeypatch.setattr(llvm.binding.ContextRef, "_dispose", lambda self: freed.append("context"))
    code = llvm.Code("define double @one() { ret double 1.0 }", llvm.host())
    code.cycle = code
    del code
    gc.collect()
    gc.collect()
    assert freed == ["engine", "context"]


def test_loads_and_fits_leave_nothing_behind():
    def alive_after(rounds):
        for rows in rounds:
            morphism = model(REGRESSION.replace("Cauchy(", f"Cauchy({rows} + "))
            morphism.bind(None, table(rows), remember=True)  # The morphism and its binding now form a cycle.
            fit(morphism, table(rows)).summary()
        del morphism
        instructions_for.cache_clear()  # It holds a bounded number of graphs.
        gc.collect()
        kinds = [type(each) for each in gc.get_objects()]
        return [kinds.count(kind) for kind in (llvm.Code, llvm.binding.ExecutionEngine, BoundFunction, Evaluator, Node)]

    before = alive_after([5])
    assert all(np.less_equal(alive_after(range(6, 12)), before))


class HeapUse(ctypes.Structure):
    _fields_ = (("others", ctypes.c_size_t * 7), ("bytes", ctypes.c_size_t), ("free", ctypes.c_size_t * 2))


@pytest.mark.skipif(
    os.name == "nt" or not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc's count of the heap"
)
def test_compiling_gives_its_memory_back():
    text = Posterior.of(model(REGRESSION).bind(None, table(5)), "native").function.function.text
    heap_use = ctypes.CFUNCTYPE(HeapUse)(("mallinfo2", ctypes.CDLL(None)))
    before = heap_use().bytes
    for _ in range(20):
        llvm.Code(text, llvm.host())
    assert heap_use().bytes - before < 20 * 10_000


def test_concurrent_fits_do_not_disturb_each_other():
    tables = [table(rows, seed) for rows in (19, 40) for seed in range(3)]
    shared = model(REGRESSION)
    with ThreadPoolExecutor(len(tables)) as threads:
        found = list(threads.map(lambda each: fit(shared, each)["a"], tables))
    alone = model(REGRESSION)
    assert all(torch.equal(draws, fit(alone, each)["a"]) for draws, each in zip(found, tables, strict=True))


def test_threads_that_compile_at_once_run_the_same_code(monkeypatch):
    function, both = NativeFunction(const(1.0), [], []), threading.Barrier(2, timeout=20)
    compile = llvm.Code
    monkeypatch.setattr(llvm, "Code", lambda *given, **named: (both.wait(), compile(*given, **named))[1])
    with ThreadPoolExecutor(2) as threads:
        addresses = set(threads.map(function.address, ["one", "one"]))
    assert addresses == {function.address()}


def test_fits_that_overlap_give_blas_its_threads_back():
    def threads():
        return {pool["num_threads"] for pool in _blas().info()}

    with _blas().limit(limits=2):
        first, second = one_blas_thread(), one_blas_thread()
        first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
        assert threads() == {1}
        second.__exit__(None, None, None)
        assert threads() == {2}


def test_no_name_reaches_generated_code():
    def code(axis, latent, column, labels):
        text = f"object {axis}, N : FinSet; sample {latent} : {axis} <- Normal(0, 1)\n"
        text += f"observe y : N <- Cauchy({latent}[{column}], 1)"
        binding = model(text).bind(None, {column: labels, "y": [1.0, 2.0]})
        return Posterior.of(binding, "native").function.function.text

    assert code("K", "a", "g", ["p", "q"]) == code("Größe", "ret", "poison", ['"}\nret void', "{body}"])
