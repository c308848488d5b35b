"""What other machines do: files in use, closed folders, narrow encodings, damaged caches and imports that race."""

import errno
import io
import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import quivers
from quivers.backends import compilation
from quivers.changepoint import OnlineDetector
from quivers.cli import main
from quivers.errors import QuiversError
from quivers.files import replacing
from quivers.results.export import import_arviz

PROGRAM = """
object Row, Πόλη : FinSet
program towns : Row -> Row
    sample level : Πόλη <- Normal(0.0, 1.0)
    observe y : Row <- Normal(level[town], 1.0)
    return y
"""
TABLE = "town,y\n" + "".join(f"{town},{at % 3 / 4}\n" for at, town in enumerate(["Łódź", "Київ"] * 3))
FIT = ["fit", "towns.qvr", "towns.csv", "--output", "fit.nc"]
CALIBRATE = ["calibrate", "towns.qvr", "towns.csv", "--replications", "10"]
DETECT = ["detect", "towns.csv", "--column", "y", "--time", "town"]


def refusing(action, times):
    """As Windows does while another program has the file."""
    refusals = iter(range(times))

    def attempt(*arguments, **options):
        if next(refusals, None) is not None:
            raise PermissionError(errno.EACCES, "Access is denied")
        return action(*arguments, **options)

    return attempt


def write(path, text):
    with replacing(path) as draft:
        draft.write_text(text)


def test_a_file_is_replaced_once_its_reader_is_done(tmp_path, monkeypatch):
    write(path := tmp_path / "a.csv", "old")
    monkeypatch.setattr(os, "replace", refusing(os.replace, 3))
    threading.Timer(0.2, path.open().close).start()
    write(path, "new")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["new"]


def test_nothing_is_lost_to_a_reader_that_stays(tmp_path, monkeypatch):
    write(path := tmp_path / "a.csv", "old")
    monkeypatch.setattr("quivers.files._RETRIES", 2)
    if os.name != "nt":
        monkeypatch.setattr(os, "replace", refusing(os.replace, 3))
    with path.open(), pytest.raises(QuiversError, match="another program has it open") as caught:
        write(path, "new")
    [kept] = set(tmp_path.iterdir()) - {path}
    assert (path.read_text(), kept.read_text(), kept.suffix) == ("old", "new", ".csv")
    assert kept.name in str(caught.value)


def test_a_state_is_read_once_it_has_been_replaced(tmp_path, monkeypatch):
    OnlineDetector().save(tmp_path / "state")
    monkeypatch.setattr(Path, "read_bytes", refusing(Path.read_bytes, 3))
    assert OnlineDetector.load(tmp_path / "state").position == 0


@pytest.fixture
def closed_folder(tmp_path, monkeypatch):
    """As on Windows, `os.access` calls it writable."""
    (folder := tmp_path.resolve() / "closed").mkdir()
    attempts = []

    def guarded(create):
        def attempt(path, *arguments, **options):
            if folder in Path(path).parents:
                attempts.append(path)
                assert len(attempts) < 10, "it keeps trying"
                raise PermissionError(errno.EACCES, "Access is denied")
            return create(path, *arguments, **options)

        return attempt

    for name in ("open", "mkdir"):
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))
    monkeypatch.setattr("tempfile._os", type("Windows", (), vars(os) | {"name": "nt"}))
    return folder


def halved(values):
    return values / 2


def negated(values):
    return -values


def is_loaded(function):
    """Whether its code came from the cache. Either way it must be right."""
    dispatcher = compilation.on_arrays(function)
    assert dispatcher(np.ones(1)) == function(np.ones(1))
    return bool(dispatcher.stats.cache_hits)


def test_a_closed_folder_is_given_up_at_once(closed_folder, monkeypatch):
    with pytest.raises(QuiversError, match=r"Cannot write .*a\.csv: Access is denied"):
        write(closed_folder / "a.csv", "new")
    monkeypatch.setattr("numba.config.CACHE_DIR", str(closed_folder))
    assert not is_loaded(halved)


def test_damaged_machine_code_is_never_run(tmp_path, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    assert not is_loaded(negated)
    [other] = tmp_path.rglob("*.nbc")
    assert not is_loaded(halved)
    [path] = set(tmp_path.rglob("*.nbc")) - {other}
    whole = path.read_bytes()
    for damaged in (whole[:512] + bytes(4096) + whole[4608:], b"", other.read_bytes()):
        path.write_bytes(damaged)
        assert [is_loaded(halved), is_loaded(halved)] == [False, True]


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("towns.qvr").write_text(PROGRAM, "utf-8")
    Path("towns.csv").write_text(TABLE, "utf-8")


def command(monkeypatch, arguments, stdout=None, stderr=None):
    """The exit status, standard output and standard error, on streams in a Western code page."""
    streams = stdout or io.BytesIO(), stderr or io.BytesIO()
    output, errors = io.TextIOWrapper(streams[0], "cp1252"), io.TextIOWrapper(streams[1], "cp1252", "backslashreplace")
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as caught:
        patch.setattr(sys, "stdout", output)
        patch.setattr(sys, "stderr", errors)
        main(arguments)
    return caught.value.code, *(stream.getvalue() for stream in streams)


class Failing(io.BytesIO):
    def __init__(self, number):
        self.number = number

    def write(self, data):
        if data:
            raise OSError(self.number, os.strerror(self.number))
        return 0


@pytest.mark.parametrize(
    ("arguments", "spelt"), [(FIT, rb"\u041a\u0438"), (DETECT, rb"\u041a\u0438"), (["check", "towns.qvr"], rb"\u03a0")]
)
def test_what_the_console_cannot_encode_is_spelt_out(files, monkeypatch, arguments, spelt):
    status, output, _ = command(monkeypatch, arguments)
    assert status == 0 and spelt in output


@pytest.mark.parametrize(
    ("arguments", "number", "said"),
    [(FIT, errno.EPIPE, False), (CALIBRATE, errno.ENOSPC, True), (DETECT, errno.EPIPE, False)],
)
def test_files_are_saved_though_printing_fails(files, monkeypatch, arguments, number, said):
    status, _, errors = command(monkeypatch, [*arguments, "--plot", "figure.svg"], stdout=Failing(number))
    assert (status, b"Cannot write to standard output" in errors) == (1, said)
    assert Path("figure.svg").stat().st_size
    assert "--output" not in arguments or quivers.load_result("fit.nc").converged


def test_a_prediction_is_saved_though_nobody_reads_its_notes(files, monkeypatch):
    Path("new.csv").write_text("town\nOslo\n")
    assert command(monkeypatch, FIT)[0] == 0
    predict = ["predict", "fit.nc", "new.csv", "--output", "out.csv"]
    assert command(monkeypatch, predict, stderr=Failing(errno.EPIPE))[0] == 0
    assert "Oslo" in Path("out.csv").read_text()


def test_a_summary_is_printed_though_saving_fails(files, monkeypatch):
    def on_a_full_disk(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("matplotlib.figure.Figure.savefig", on_a_full_disk)
    status, output, errors = command(monkeypatch, [*FIT, "--plot", "figure.svg"])
    assert status == 1 and b"level[" in output and b"figure.svg" in errors and Path("fit.nc").exists()


@pytest.mark.parametrize("arguments", [FIT, CALIBRATE, DETECT])
def test_a_closed_folder_is_refused_before_the_work(files, closed_folder, arguments):
    outcome = CliRunner().invoke(main, [*arguments, "--plot", str(closed_folder / "figure.svg")])
    assert outcome.exit_code == 2 and "Access is denied" in outcome.stderr


LOSES_THE_RACE = """
import pathlib
stamp = pathlib.Path(__file__).with_name("stamp")
if not stamp.exists():
    stamp.touch()  # Another process has moved the draft into place.
    stamp.with_suffix(".tmp").replace(stamp)
"""


def test_arviz_is_imported_though_another_process_took_its_draft(tmp_path, monkeypatch):
    (tmp_path / "arviz.py").write_text(LOSES_THE_RACE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "arviz", None)  # So that the real one, or none, is put back.
    del sys.modules["arviz"]
    assert import_arviz().stamp.exists()
