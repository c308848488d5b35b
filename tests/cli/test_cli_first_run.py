"""The first `quivers fit` shares its compiling with other processes."""

import subprocess
import sys
from pathlib import Path

import pytest

import quivers
from quivers.backends import compilation
from quivers.cli import first_run

PACKAGE = Path(quivers.__file__).parent


class Worker:
    def __init__(self, command, **streams):
        self.folders, self.events = command[4:], []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        pass

    def kill(self):
        self.events.append("killed")

    def wait(self):
        self.events.append("awaited")


@pytest.fixture
def workers(monkeypatch, tmp_path):
    found = []
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(first_run, "usable_cores", lambda: 2)
    monkeypatch.setattr(subprocess, "Popen", lambda *a, **k: found.append(Worker(*a, **k)) or found[-1])
    return found


@pytest.mark.parametrize(("name", "solvers"), [("linear", 0), ("epidemic", 1)])
def test_only_the_solver_is_awaited_and_no_worker_outlives_the_fit(workers, name, solvers):
    with first_run.compiling_aside(quivers.gallery.load(name)) as catch_up:
        catch_up("pathfinder")
    assert [each.events for each in workers] == [["awaited", "killed"]] * solvers + [["killed"]]
    assert all((PACKAGE / folder).is_dir() for each in workers for folder in each.folders)


def test_no_worker_starts_where_the_cache_cannot_be_written(workers, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path / "file"))
    with first_run.compiling_aside(quivers.gallery.load("epidemic")):
        assert not workers


def test_a_worker_fills_the_cache_without_torch(monkeypatch, tmp_path):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    folder = "results/compiled"
    assert compilation.awaits_compiling(PACKAGE / folder)
    script = f"import sys, {first_run.__name__} as it; it._compile({folder!r}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert not compilation.awaits_compiling(PACKAGE / folder)
