"""Ctrl-C, wherever it strikes. The truth is the same call, never stopped."""

import functools
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from conftest import SEED

import quivers
from quivers.cli import main
from quivers.inference import MCMC, Interrupted, extension, sampling
from quivers.inference.automatic import search, steering
from quivers.inference.nuts.chains import ChainRun

from support.programs import model, source

pytestmark = pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")

# It has enough latents for the length of its run to be foretold, and they are sampled in other coordinates.
COUNTS = (
    "object S : FinSet; sample tau <- HalfNormal(1); sample u : S <- Normal(0, tau); observe y : S <- Poisson(exp(u))"
)
DATA = {"y": np.random.default_rng(0).poisson(np.exp(np.random.default_rng(1).normal(size=600)))}


@functools.cache
def program():
    return model(COUNTS)


def fit(**options):
    return quivers.fit(program(), DATA, seed=SEED, **options)


whole = functools.cache(fit)


def press_ctrl_c(monkeypatch, owner, name, when=lambda *arguments: True):
    """Once, on entering this function."""
    original = getattr(owner, name)

    def interrupted(*arguments):
        if when(*arguments):
            monkeypatch.setattr(owner, name, original)
            signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    monkeypatch.setattr(owner, name, interrupted)


def before_the_first_draw(run, stage, outputs):
    return run.warmup.stage is None


@pytest.mark.parametrize(
    ("owner", "name", "when"),
    [(ChainRun, "_advance", before_the_first_draw), (steering.SteeredRun, "first_count", lambda steered: True)],
)
def test_at_the_end_of_warm_up_there_are_no_draws(owner, name, when, monkeypatch):
    press_ctrl_c(monkeypatch, owner, name, when)
    with pytest.raises(KeyboardInterrupt) as caught:
        fit()
    assert not isinstance(caught.value, Interrupted) or not caught.value.result.count


def test_the_command_stops_cleanly_at_the_end_of_warm_up(tmp_path, monkeypatch):
    (program_file := tmp_path / "counts.qvr").write_text(source(COUNTS))
    (table := tmp_path / "y.csv").write_text("\n".join(["y", *map(str, DATA["y"])]))
    press_ctrl_c(monkeypatch, ChainRun, "_advance", before_the_first_draw)
    outcome = CliRunner().invoke(main, ["fit", str(program_file), str(table), "--checkpoint", str(tmp_path / "run")])
    assert (outcome.exit_code, outcome.output) == (130, "Interrupted.\n")


@pytest.mark.parametrize(("owner", "name"), [(steering, "ess_bulk"), (steering, "draws_for_all"), (search, "examine")])
def test_between_stages_the_draws_are_kept_and_a_checkpoint_goes_on(owner, name, tmp_path, monkeypatch):
    expected, path = whole(), tmp_path / "run"
    for _ in "recorded", "replayed":
        press_ctrl_c(monkeypatch, owner, name)
        with pytest.raises(Interrupted) as caught:
            fit(checkpoint=path)
        kept = caught.value.result
        assert kept.shape[1] >= 100 and not kept.converged
        torch.testing.assert_close(kept["u"], expected["u"][:, : kept.shape[1]], rtol=1e-12, atol=1e-12)
    assert torch.equal(fit(checkpoint=path)["u"], expected["u"])


def test_the_draws_of_mcmc_and_of_an_extension_outlast_their_examination(monkeypatch):
    mcmc = MCMC(num_warmup=50, num_samples=40, num_chains=2, seed=SEED)
    expected = mcmc.run(program(), None, DATA)
    press_ctrl_c(monkeypatch, sampling, "examine")
    with pytest.raises(Interrupted):
        mcmc.run(program(), None, DATA)
    assert torch.equal(mcmc.result["u"], expected["u"])
    press_ctrl_c(monkeypatch, extension, "examine")
    with pytest.raises(Interrupted) as caught:
        expected.extend(20)
    assert torch.equal(caught.value.result["u"], expected.extend(20)["u"])


@pytest.mark.parametrize("use", ["quivers.fit", "quivers.loads('program p\\n    sample x <- Normal(0, 1)').morphism"])
def test_the_import_of_torch_is_not_cut_short(use):
    script = f"""
import signal, sys, quivers
signal.signal(signal.SIGINT, signal.default_int_handler)
class Pressing:
    def find_spec(self, name, *rest):
        if name == "torch._meta_registrations":
            signal.raise_signal(signal.SIGINT)
sys.meta_path.insert(0, Pressing())
try:
    {use}
except KeyboardInterrupt:
    print("torch" in sys.modules, signal.getsignal(signal.SIGINT) is signal.default_int_handler)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "True True\n"
