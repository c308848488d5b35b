"""Hand-written numba code: how callees are compiled, what a later process loads, and what the user is told."""

import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from quivers.backends import compilation
from quivers.backends.compilation import compiled, doubles, entry_point, inlined


@inlined
def scaled(x, factor=2.0, shift=0):
    return factor * x + shift


@compiled
def twice_and_count(x, count):
    return scaled(x), scaled(count, 1, shift=3)


def fill(address):
    out = doubles(address)
    out[1], out[2] = twice_and_count(out[0], 4)
    for i in range(2):
        out[3] += max(scaled(out[i], shift=i), 0.0)


def halve(address):
    doubles(address)[0] /= 2


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))


def test_callees_take_defaults_keywords_and_several_types(empty_cache):
    for _ in ("compiled", "loaded"):
        values = np.array([1.5, 0.0, 0.0, 0.0])
        entry_point(fill)(values.ctypes.data)
        assert values.tolist() == [1.5, 3.0, 7.0, 10.0]


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize(("kind", "lines"), [(Terminal, 1), (Notebook, 1), (io.StringIO, 0)])
def test_someone_who_waits_is_told_only_on_the_first_run(empty_cache, monkeypatch, capsys, kind, lines):
    monkeypatch.setattr(compilation, "_PATIENCE_SECONDS", 0)
    monkeypatch.setattr(halve, "__module__", "quivers.backends.ode.solver")
    for expected in (lines, 0):
        compilation._announce.cache_clear()
        monkeypatch.setattr(sys, "stderr", stream := kind())
        entry_point(halve)
        assert stream.getvalue() == "Compiling the ODE solver for this machine (first run only)...\n" * expected
    assert capsys.readouterr().out == ""


def test_a_later_process_gives_the_same_bits_without_importing_numbas_compiler(tmp_path):
    script = """
import sys
import numpy as np
from quivers.backends.compilation import map_kernel
from kernel import kernel
print(map_kernel(kernel, -1, np.array([[0.1, 0.2, 0.3, 0.4]]))[0].hex(), "numba.np.linalg" in sys.modules)
"""
    (tmp_path / "kernel.py").write_text("def kernel(partial, a, b, c, d):\n    return (complex(a, b) / c).imag ** d\n")
    path = os.pathsep.join([str(tmp_path), str(Path(compilation.__file__).parents[2])])
    env = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": path}
    first, later = (subprocess.check_output([sys.executable, "-c", script], env=env).split() for _ in range(2))
    assert float.fromhex(first[0].decode()) == pytest.approx((0.2 / 0.3) ** 0.4)
    assert (first[1], later) == (b"True", [first[0], b"False"])
