"""`device=` is checked, and all of a fit keeps to it. Run as a script, this uses a stand-in for a GPU."""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from click.testing import CliRunner

import quivers
from quivers import torch_state
from quivers.cli import main
from quivers.errors import InferenceError
from quivers.inference import MCMC
from quivers.inference.posterior import Posterior

from support.programs import assert_close, model
from support.truth import ROOT

SOURCE = """object N, G : FinSet; sample s <- HalfNormal(1); sample a : G <- Normal(0, s)
observe y : N <- Normal(a[g], 1)"""
DATA = {"g": [*"aabbccdd"], "y": [0.1, 0.5, -2.0, -1.4, 1.9, 3.0, 0.7, -0.2]}


@pytest.mark.parametrize("device", ["cuda:99", "gpu", "meta", 1.5])
def test_an_absent_device_is_refused(device):
    for call in (lambda: quivers.fit(model(SOURCE), DATA, device=device), lambda: MCMC(device=device)):
        with pytest.raises(InferenceError, match=f"The device '{device}' cannot be used"):
            call()


def test_a_device_without_float64_is_refused(monkeypatch):
    monkeypatch.setattr(torch_state, "working_device", lambda device: torch.device("mps"))
    with pytest.raises(InferenceError, match="has no float64"):
        MCMC(device="cpu")


def test_the_command_takes_a_device(tmp_path):
    (path := tmp_path / "data.csv").write_text("x,y\n1,2\n2,3\n")
    outcome = CliRunner().invoke(main, ["fit", "linear", str(path), "--device", "cuda:99"])
    assert outcome.exit_code == 1 and "The device 'cuda:99' cannot be used" in outcome.output


@pytest.mark.skipif(torch.__version__ < "2.13", reason="the stand-in needs torch's devices in Python")
def test_a_fit_keeps_to_its_device(tmp_path):
    paths = os.pathsep.join([str(ROOT / "tests"), *sys.path])
    command = [sys.executable, __file__, tmp_path / "result.nc"]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": paths}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert quivers.load_result(tmp_path / "result.nc")["a"].is_cpu


if __name__ == "__main__":
    from support.stand_in_device import DEVICE

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    morphism = model(SOURCE)
    result = quivers.fit(morphism, DATA, device="standin", seed=0, num_warmup=10, num_samples=10, max_seconds=2)
    draws = MCMC(num_warmup=2, num_samples=2, device=DEVICE).run(morphism, None, DATA)
    assert result["a"].device == draws["a"].device == result.predict({"g": [*"ae"]})["y"].device == DEVICE
    assert morphism.bind(None, DATA).device.type == "cpu"
    there, here = (Posterior.of(binding, "auto") for binding in (result.binding, morphism.bind(None, DATA)))
    positions = torch.randn(3, here.dimension).double().numpy()
    for pair in zip(there.evaluate(positions), here.evaluate(positions), strict=True):
        assert_close(*pair)
    result.save(sys.argv[1])
