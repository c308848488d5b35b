"""`write_table` and `replacing`: what is written reads back, and a failure loses nothing."""

import csv
import errno
import io
import os

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quivers.data import read_table, write_table
from quivers.errors import QuiversError
from quivers.files import replacing

FORMULAS = ["=1+1", "+a", "-b", "@c", "\t=1", " =1", "a;=1"]
ODD = ["'=1", "'s-Gravenhage", "'", "", " a ", "NA", 'say "a"', "a,b", "a\nb", "a\tb", "é", None, "Total"]


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".json"])
@pytest.mark.parametrize("labels", [FORMULAS, ODD, ["007", "1e3", "1,5"], ["true", "FALSE"], ["a;b", "c;d"], ["1"]])
@pytest.mark.parametrize("name", ["label", "=label", "2024", "a[1]"])
def test_round_trip(suffix, labels, name, tmp_path):
    numbers = np.resize([-1 / 3, np.nan, 1e-300, 1.234], len(labels))
    for columns in ({name: labels, "mean": numbers}, {name: labels}):
        write_table(columns, tmp_path / f"d{suffix}")
        table = read_table(tmp_path / f"d{suffix}")
        assert list(table) == list(columns)
        assert np.asarray(table[name]).tolist() == labels
        assert_array_equal(np.asarray(table.get("mean", numbers), dtype=float), numbers)


def test_no_text_becomes_a_formula(capsys):
    write_table({"=name": FORMULAS, "-n": [-1] * len(FORMULAS)})
    header, *rows = csv.reader(io.StringIO(capsys.readouterr().out))
    assert header == ["'=name", "'-n"]
    assert rows == [[f"'{label}", "-1"] for label in FORMULAS[:-1]] + [["a;=1", "-1"]]


@pytest.mark.parametrize(
    ("columns", "name", "message"),
    [
        ({"a": [1]}, "d.xlsx", "End its name with"),
        ({"a": [1], "b": [1, 2]}, "d.csv", "one length"),
        ({"a": [[1, 2]]}, "d.csv", "one dimension"),
        ({"a": [1]}, "absent/d.csv", "Cannot write"),
    ],
)
def test_refusals(columns, name, message, tmp_path):
    with pytest.raises(QuiversError, match=message):
        write_table(columns, tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(OSError(errno.ENOSPC, "No space left"), QuiversError), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_failure_leaves_the_old_file(failure, raised, tmp_path):
    (path := tmp_path / "d.csv").write_text("old")
    with pytest.raises(raised), replacing(path) as draft:
        draft.write_text("ne")
        raise failure
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_links_and_permissions_are_kept(tmp_path):
    (path := tmp_path / "d.csv").touch(0o600)
    (link := tmp_path / "link.csv").symlink_to(path)
    with replacing(link) as draft:
        draft.write_text("new")
    assert (link.is_symlink(), path.read_text(), path.stat().st_mode & 0o777) == (True, "new", 0o600)
    with pytest.raises(QuiversError, match="not an ordinary file"), replacing(tmp_path):
        pass
