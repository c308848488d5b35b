"""Results in a file: whole when loaded, refused when damaged, and never half written."""

import copy
import json
import os
import signal
import subprocess
import sys
from dataclasses import fields, replace

import h5netcdf
import numpy as np
import pytest
import torch

from quivers import load_result, loads
from quivers.errors import DataError, QuiversError
from quivers.inference import Draws, Result
from quivers.morphism import identity
from quivers.results import netcdf
from quivers.results.draws import RunRecord

from support.programs import model
from support.results import DATA, SHOPS, SOURCE, assert_same, sales, sampled
from support.truth import ROOT

FIXTURE = ROOT / "tests" / "fixtures" / "result_v1.nc"
POSIX_ONLY = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and limits")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.nc"


def test_a_result_comes_back_whole(path):
    result = Result(sales(), replace(sales().run, notes=("A note.",), figures={"k": np.float32(0.5), "j": np.inf}))
    result.save(path, log_likelihood=False)
    loaded = load_result(path)
    assert_same(result, loaded)
    np.testing.assert_equal(vars(loaded.run), vars(result.run))
    np.testing.assert_equal(vars(loaded.binding.dataset), vars(result.binding.dataset))
    assert loaded.model.shift == 0.25 and set(loaded.binding.dataset.levels["till"]) == {"front", "back"}
    for rows in (None, {"shop": ["Zürich", "new"], "till": ["back", "front"]}):
        assert torch.equal(loaded.predict(rows, seed=1)["y"], result.predict(rows, seed=1)["y"])
    loaded.save(path)
    assert_same(result, load_result(path))


@pytest.mark.parametrize("labels", [["a\0b", "1", "é/."], [2**40, -1, 5]])
def test_labels_and_names_come_back_as_they_were(path, labels):
    text = "object N, G : FinSet; sample chain : G <- Normal(0, 1); observe y : N <- Normal(chain[g], 1)  # \0"
    result = sampled(model(text), {"g": labels, "y": [1, 2, 3]}, draws=10)
    result.save(path)
    assert_same(result, load_result(path))
    assert set(load_result(path).coordinates["G"]) == set(labels)


def test_a_morphism_composed_in_python(path):
    text = "program p(u) : Real -> Real\n    param w = 1\n    sample v <- Normal(w * f(u), 1)\n    return v"
    first, second = (loads(text, {"f": f}).morphism for f in (torch.sin, torch.cos))
    second.w.data.fill_(3)
    last = loads("program q(a, b) : Real * Real -> Unit\n    observe y <- Normal(a - b, 1)").morphism
    whole = ((identity(first.domain) >> first >> first) @ second) >> last
    result = sampled(whole, {"y": 1.0}, (0.5, 2.0), draws=10, chains=1)
    result.save(path)
    with pytest.raises(DataError, match=r"functions=\{'f.2': \.\.\.\}"):
        load_result(path, {"f": torch.sin})
    loaded = load_result(path, {"f": torch.sin, "f.2": torch.cos})
    assert_same(result, loaded)
    assert [each.item() for each in loaded.model.parameters()] == [1, 3]


def test_weights_are_data_and_the_callers_module_is_left_alone(path):
    def network(width=1):
        return torch.nn.Sequential(torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width))

    text = "object N, D : FinSet; sample a <- Normal(0, 1); let m = net(X); observe y : N <- Normal(a + m, 1)"
    morphism = model(text, net=network().double().eval(), unused=print)
    result = sampled(morphism, {"X": np.arange(6).reshape(3, 2), "y": [1, 2, 3]}, draws=10, chains=1)
    result.save(path)
    fresh = network()
    before = copy.deepcopy(fresh.state_dict())
    assert_same(result, load_result(path, {"net": fresh}))
    torch.testing.assert_close(fresh.state_dict(), before)
    for wrong, message in ((network(2), "do not fit"), (torch.sin, "nn.Module")):
        with pytest.raises(DataError, match=message):
            load_result(path, {"net": wrong})


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_a_network_with_another_activation_is_refused(path, dtype):
    def network(activation):
        return torch.nn.Sequential(torch.nn.Linear(2, 6), activation(), torch.nn.Linear(6, 1))

    text = "object N, D : FinSet; sample a <- Normal(0, 1); let m = net(X); observe y : N <- Normal(a + m, 1)"
    data = {"X": np.linspace(-3, 3, 40).reshape(20, 2), "y": np.zeros(20)}
    torch.manual_seed(0)
    result = sampled(model(text, net=network(torch.nn.Tanh).to(dtype)), data, draws=4, chains=1)
    result.save(path, log_likelihood=False)
    assert_same(result, load_result(path, {"net": network(torch.nn.Tanh).half()}))
    with pytest.raises(DataError, match="`net` is not the one that was fitted"):
        load_result(path, {"net": network(torch.nn.ReLU)})


@pytest.mark.parametrize(
    "use",
    [
        "observe y : N <- Normal(f(a * x), 1)",
        "let shown = f(a * x); observe y : N <- Normal(a, 1)",
        "let h : N = 0.0 then f(f(a * x)) + 0.5 * prev(h); observe y : N <- Normal(h, 1)",
    ],
)
def test_a_function_may_round_differently_but_not_be_another(path, use):
    morphism = model(f"object N : FinSet; sample a <- Normal(0, 1); {use}", f=torch.tanh)
    draws = Draws(
        morphism.bind(None, {"x": [-1, 1, 2], "y": [1, 2, 3]}), (1, 2), {"a": torch.tensor([0.5, 2]).double()}, {}, 0
    )
    Result(draws, RunRecord("svi", "torch", True)).save(path, log_likelihood=False)
    assert load_result(path, {"f": lambda x: x.float().tanh()}).shape == (1, 2)
    with pytest.raises(DataError, match="`f` is not the one that was fitted"):
        load_result(path, {"f": torch.sin})


def test_a_random_function_and_a_file_with_no_record_of_calls_open(path, monkeypatch):
    def noisy(x):
        return x + torch.as_tensor(np.random.default_rng().normal())

    text = "sample a <- Normal(0, 1); observe y <- Normal(f(a), 1)"
    for function in noisy, torch.tanh:
        draws = Draws(model(text, f=function).bind(None, {"y": 1.0}), (1, 2), {"a": torch.ones(2).double()}, {}, 0)
        Result(draws, RunRecord("svi", "torch", True)).save(path)
        assert load_result(path, {"f": function}).shape == (1, 2)
        monkeypatch.setattr("quivers.results.saving.record_calls", lambda draws: None)


def test_format_1_still_opens():
    result = load_result(FIXTURE)
    assert result.coordinates == {"Shop": tuple(SHOPS)} and result.shape == (2, 20) and not result.converged
    assert torch.equal(result["doubled"], 2 * result["level"] + 0.25) and result.predict()["n"].shape == (2, 20, 8)
    with h5netcdf.File(FIXTURE, "r") as file:
        assert (file.attrs["quivers_format"], file.attrs["source"]) == (1, SOURCE)
        assert (file["posterior/busy"][...] == result["busy"].numpy()).all()
        np.testing.assert_allclose(
            file["log_likelihood/n"][...], result.log_likelihood()["n"][..., ~np.isnan(DATA["n"])]
        )


def test_format_1_keeps_the_order_of_its_labels_and_its_likelihoods(path):
    """It walks along weeks in alphabetical order, indexes by a number that is also a label, and has a chain."""
    fixture = FIXTURE.with_name("result_v1_labels.nc")
    load_result(fixture).save(path)
    for result in map(load_result, (fixture, path)):
        assert result.coordinates == {"Week": ("week1", "week10", "week2"), "Arm": (1, 2, 3), "Site": (1, 2)}
        assert torch.equal(result["gain"], result["b"][..., 2] - result["b"][..., 1])
        assert result.predict({"week": ["week2"], "arm": [1], "site": [1]})["y"].isfinite().all()
        with h5netcdf.File(fixture, "r") as file:
            assert (file["posterior/level"][...] == result["level"].numpy()).all()
            np.testing.assert_allclose(file["log_likelihood/y"][...], result.log_likelihood()["y"])


def test_format_1_holds_a_list_of_columns_as_one_matrix():
    """`data X = [age, flag, yn]`, of numbers, truth values and Y or N, with `let m = X @ b`."""
    fixture = FIXTURE.with_name("result_v1_columns.nc")
    result = load_result(fixture)
    assert result.coordinates["Coef"] == ("age", "flag", "yn")
    with h5netcdf.File(fixture, "r") as file:
        np.testing.assert_allclose(file["log_likelihood/y"][...], result.log_likelihood()["y"])
    found = result.predict({"age": [2.0, 0.0], "flag": [False, True], "yn": ["Y", "N"]})["m"]
    torch.testing.assert_close(found, result["b"] @ torch.tensor([[2.0, 0], [0, 1], [1, 0]]).double())


def test_format_2_still_opens():
    """Its ratings came newest first, with a day missing."""
    result = load_result(FIXTURE.with_name("result_v2.nc"))
    assert result.coordinates == {"Day": ("2024-01-01", "2024-01-02", "2024-01-03", "2024-01-04")}
    forecast = result.predict({"day": ["2024-01-09", "2024-01-02"]})
    assert forecast.categories("y") == ("low", "mid", "high")
    assert torch.equal(forecast["level"][..., 1], result["level"][..., 1])


def test_format_3_still_opens():
    """It has imports, `observe log(y)`, and `[1, center(x), factor(site, reference="b"), factor(k)]`."""
    fixture = FIXTURE.with_name("result_v3.nc")
    result = load_result(fixture)
    assert result.coordinates["Dose"] == (0.5, 1, 2)
    with h5netcdf.File(fixture, "r") as file:
        np.testing.assert_allclose(file["log_likelihood/y"][...], result.log_likelihood()["y"])
    found = result.predict({"x": [6.0], "site": ["c"], "k": [2], "dose": [0.5]})["m"][..., 0]
    torch.testing.assert_close(found, result["b"] @ torch.tensor([1.0, 2, 0, 1, 1]).double() + result["u"][..., 0])


def test_new_fields_need_a_new_format():
    with netcdf.reading(FIXTURE.with_name(f"result_v{netcdf.FORMAT}.nc")) as read:
        record = json.loads(read("quivers/record").tobytes())
    written = [{field.name for field in fields(each)} for each in (sales().binding.dataset, sales().run)]
    assert written == [set(record["dataset"]), set(record["run"])]


def test_any_damage_is_refused(path):
    whole = FIXTURE.read_bytes()
    for at in [*np.linspace(0, len(whole) - 1, 60).astype(int), *range(len(whole) - 45, len(whole))]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(DataError, match=r"result\.nc is (damaged|not a)"):
                load_result(path)


def test_foreign_newer_and_absent_files(path, monkeypatch):
    with pytest.raises(DataError, match="Cannot read"):
        load_result(path)
    torch.save({}, path)
    with pytest.raises(DataError, match="not a Quivers result"):
        load_result(path)
    h5netcdf.File(path, "w").close()
    with pytest.raises(DataError, match="another program"):
        load_result(path)
    with monkeypatch.context() as patch:
        patch.setattr(netcdf, "FORMAT", 4)
        sales().save(path)
    with pytest.raises(DataError, match=r"format 4(.|\n)*Upgrade"):
        load_result(path)


def test_an_index_out_of_range_never_reaches_native_code(path):
    result = copy.deepcopy(sales())
    result.binding.dataset.values["shop"][0] = 10**9
    result.save(path, log_likelihood=False)
    with pytest.raises(DataError, match="`shop` is out of range"):
        load_result(path)


@POSIX_ONLY
def test_a_full_disk_leaves_the_old_file(path):
    import resource

    sales().save(path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (*range(0, len(before), 2000), len(before) - 100, len(before) - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(QuiversError, match=r"Cannot write .*result\.nc: File too large"):
                sales().save(path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert path.read_bytes() == before and os.listdir(path.parent) == [path.name]


KILLED_WHILE_SAVING = """
import os, signal, sys
sys.modules.update(dict.fromkeys(["arviz", "xarray", "pandas", "matplotlib"]))
import quivers
from quivers.results import netcdf

result = quivers.load_result(sys.argv[1])
result.save(sys.argv[2])
print("saved", flush=True)
write = netcdf._write_group
netcdf._write_group = lambda *arguments: (write(*arguments), os.kill(os.getpid(), signal.SIGKILL))
result.save(sys.argv[2])
"""


@POSIX_ONLY
def test_a_plain_install_saves_and_a_kill_leaves_the_old_file(path):
    done = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, FIXTURE, path], capture_output=True, text=True)
    assert (done.stdout, done.returncode) == ("saved\n", -signal.SIGKILL), done.stderr
    assert_same(load_result(FIXTURE), load_result(path))
