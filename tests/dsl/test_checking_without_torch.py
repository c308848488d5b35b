"""Checking imports neither torch nor numba. A program's morphisms are made when they are first asked for."""

import copy
import subprocess
import sys

import numpy as np
import pytest
import torch

from quivers.dsl import loads

AWKWARD = """
object Obs, Area : FinSet
object Lag, Basis : FinSet 3
family Rayleigh(scale) [low=0]
    function log_prob(x) = log(x / scale ** 2) - 0.5 * (x / scale) ** 2
program awkward
    param centre = 0.0
    sample s <- StudentT(4, 0, 1) [low=0]
    sample field : Area <- ICAR(first, second)
    sample b : Lag <- Normal(0, 1)
    observe r : Obs <- Rayleigh(exp(sum(ns(x, Basis), Basis)))
    observe t : Obs <- Gamma(s, 1) [right_censored=lost]
    observe y : Obs <- Normal(centre + b @ prev(y, 2 * Lag + 1, 0), s) [by=g]
"""
LEARNT = "program p\n    param m = 2.0\n    observe y <- Normal(m, 1)\n"


def test_the_command_checks_every_kind_of_program_without_them(tmp_path):
    (tmp_path / "awkward.qvr").write_text(AWKWARD, "utf-8")
    script = """
import sys
from quivers import gallery
from quivers.cli import main
for model in ["awkward.qvr", *(name for name in gallery.names() if name != "autoencoder")]:
    main(["check", model], standalone_mode=False)
print(sorted({"torch", "numba", "llvmlite", "scipy"} & sys.modules.keys()))
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.endswith("\n[]\n") and "program awkward" in done.stdout, done.stderr or done.stdout[-200:]


def test_a_morphism_first_made_in_inference_mode_can_be_trained():
    program = loads(LEARNT)
    untouched = copy.deepcopy(program)
    with torch.inference_mode():
        morphism = program.morphism
    morphism.log_joint(None, {"y": 3.0}).backward()
    assert morphism is program["p"] and morphism.param("m").grad.item() == pytest.approx(1.0)
    assert untouched.morphism.param("m") is not morphism.param("m") and untouched.morphism.param("m").item() == 2.0


@pytest.mark.parametrize(
    ("written", "lags"),
    [
        ("2 ** K", [1, 2, 4]),
        ("cumsum(listed)", [1, 3, 7]),
        ("listed[2 - K]", [4, 2, 1]),
        ("max(listed) - K", [4, 3, 2]),
    ],
)
def test_lags_may_be_any_arithmetic_on_written_numbers(written, lags):
    source = f"""
object K : FinSet 3
object T : FinSet
program p
    let listed : K = [1, 2, 4]
    let earlier : K * T = prev(x, {written}, -1)
    observe y : T <- Normal(x, 1)
"""
    found = loads(source).morphism.simulate(None, (), {"x": np.arange(9.0)})["earlier"]
    assert found.tolist() == np.maximum(np.arange(9) - np.array(lags)[:, None], -1).tolist()
