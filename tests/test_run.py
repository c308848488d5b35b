"""`./run` in a small clone, whose packages are made here and are all that pip can reach."""

import ast
import os
import runpy
import shutil
import subprocess
import sys
import tomllib
import venv
from types import SimpleNamespace

import pytest

from support.truth import ROOT

PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """
import zipfile

def wheel(folder, name, version, more=""):
    about, file = f"{name}-{version}.dist-info", f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(f"{folder}/{file}", "w") as archive:
        archive.writestr(f"{name}.py", f"version = '{version}'")
        archive.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\\nName: {name}\\nVersion: {version}\\n{more}")
        archive.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
        archive.writestr(f"{about}/RECORD", "")
    return file

def build_editable(folder, *_, **__):
    return wheel(folder, "project", "1", "Requires-Dist: torch")
"""


def load(clone):
    return SimpleNamespace(**runpy.run_path(shutil.copy(ROOT / "run.py", clone)))


def test_a_bad_environment_is_replaced_and_torch_is_the_tested_one_where_there_is_that(tmp_path):
    (clone := tmp_path / "a clone").mkdir()
    (clone / "examples").mkdir()
    (clone / "examples" / "coal.py").write_text("import torch; print(torch.version); raise SystemExit(7)")
    (clone / "pyproject.toml").write_text(PROJECT)
    (clone / "backend.py").write_text(BACKEND)
    (clone / ".venv").write_text("not a folder")
    run, wheel = load(clone), runpy.run_path(clone / "backend.py")["wheel"]
    launcher = shutil.copy(ROOT / ("run.cmd" if os.name == "nt" else "run"), clone)
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHON"))}
    settings |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": tmp_path.as_uri()}

    def example():
        done = subprocess.run([launcher, "example"], env=settings, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 7, done.stderr
        return done.stdout.strip(), "Installing" in done.stderr

    settings["PYTHON"] = sys.executable
    wheel(tmp_path, "torch", "99")
    assert example() == ("99", True)
    tested = run.TESTED_TORCH.partition("==")[2]
    wheel(tmp_path, "torch", tested)
    assert example() == ("99", False)
    (clone / "pyproject.toml").write_text(PROJECT + "\n")
    assert example() == (tested, True)

    assert run.is_sound()
    [module], [record] = run.VENV.rglob("torch.py"), run.VENV.rglob("torch-*/RECORD")
    for part in (module, record, module.with_name("pip"), run.VENV / "pyvenv.cfg", run.VENV / run.PYTHON):
        part.rename(tmp_path / "aside")
        assert not run.is_sound(), part
        (tmp_path / "aside").rename(part)


def test_an_environment_that_was_left_without_pip_is_not_used(tmp_path):
    venv.create(tmp_path / ".venv")
    assert not load(tmp_path).is_sound()


@pytest.mark.parametrize("codes", [(3, 0), (0, 3)])
def test_checks_side_by_side_fail_if_either_does_and_both_finish(tmp_path, codes):
    venv.create(tmp_path / ".venv")
    scripts = [f"open('{code}', 'w').close(); raise SystemExit({code})" for code in codes]
    with pytest.raises(SystemExit, match="3"):
        load(tmp_path).side_by_side(*(("-c", script) for script in scripts))
    assert (tmp_path / "0").exists() and (tmp_path / "3").exists()


def test_an_old_python_is_refused_before_anything_is_changed(tmp_path):
    oldest = load(tmp_path).OLDEST_MINOR
    assert tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["requires-python"] == f">=3.{oldest}"
    script = tmp_path / "run.py"
    script.write_text(script.read_text("utf-8").replace(f"OLDEST_MINOR = {oldest}", "OLDEST_MINOR = 99"), "utf-8")
    (tmp_path / ".venv").touch()
    done = subprocess.run([sys.executable, script, "example"], capture_output=True, text=True)
    assert done.returncode == 1 and "needs Python 3.99 or later" in done.stderr
    assert (tmp_path / ".venv").is_file()


def test_the_script_parses_on_an_old_python():
    ast.parse((ROOT / "run.py").read_text("utf-8"), feature_version=(3, 6))
