"""Columns set apart by spaces, row names, and the text that must not be taken for either."""

import gzip

import numpy as np
import pandas as pd
import pytest

from quivers.data import read_table, write_table
from quivers.errors import DataError

XY = {"x": [1.5, 2.5], "y": [2, 4]}
TOWNS = {"town": ["New York", "Rome"], "y": [2, 4]}
TIMES = {"t": ["2024-01-01 10:00:00", "2024-01-02 11:00:00"], "y": [2, 4]}


@pytest.fixture
def read(tmp_path):
    def read(content, name="d.txt"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        table = read_table(tmp_path / name)
        return {name: [cell if cell == cell else None for cell in each.values.tolist()] for name, each in table.items()}

    return read


@pytest.mark.parametrize("name", ["d.txt", "d.csv"])
@pytest.mark.parametrize(
    ("text", "table"),
    [
        ("x y\n1.5 2\n2.5 4\n", XY),
        ("x y \r\n\r\n1.5   2\r\n 2.5 4  ", XY),
        ("x y\n1.5\t2\n2.5\t4\n", XY),
        ("x y\n1.5 2\n# second day\n2.5 4\n", XY),
        ("x y\n1.5 2\nx y\n2.5 4\n", {"x": ["1.5", "x", "2.5"], "y": ["2", "y", "4"]}),
        ("x y\n1,5 2\n2,5 4\n", XY),
        ("# x y\n1.5e+00 2.0e+00\n2.5e+00 4.0e+00\n", XY),
        ("Trial 7, north field\n\nx y\n1.5 2\n2.5 4\n", XY),
        ("x    y\n---  --\n1.5  2\n2.5  4\n", XY),
        ("x y\n  1.5    2\n  2.5    4\n", XY),
        ("x y\n1 1.5 2\n2 2.5 4\n", XY),
        ('"x" "y"\n"Mazda RX4" 1.5 2\n"Valiant" 2.5 4\n', XY),
        ('"x"\t"y"\n"a"\t1.5\t2\n"b"\t2.5\t4\n', XY),
        ("x\ty\n1\t1.5\t2\n2\t2.5\t4\n", XY),
        ('"x","y"\n"7",1.5,2\n"3",2.5,4\n', XY),
        ("            x y\nMazda RX4 1.5 2\nValiant   2.5 4\n", XY),
        ('"y"\n"1" 234\n"2" 345\n', {"y": [234, 345]}),
        ("x y\n1.5 NA\n. 4\n", {"x": [1.5, None], "y": [None, 4]}),
        ("  x  y  z\n1.5     1\n     4  2\n", {"x": [1.5, None], "y": [None, 4], "z": [1, 2]}),
        ('"town" "y"\n"New York" 2\n"Rome" 4\n', TOWNS),
        ('"g" "y"\n"a, \\"b\\"" 2\n"c;d" 4\n', {"g": ['a, "b"', "c;d"], "y": [2, 4]}),
        ('"t" "y"\n"1" 2024-01-01 10:00:00 2\n"2" 2024-01-02 11:00:00 4\n', TIMES),
        ("t y\n2024-01-01 10:00:00 2\n2024-01-02 11:00:00 4\n", TIMES),
        (
            "id  town      y\n1   New York  2\n2   San Jose  4\n",
            {"id": [1, 2], "town": ["New York", "San Jose"], "y": [2, 4]},
        ),
    ],
)
def test_forms(read, text, table, name):
    assert read(text, name) == table


@pytest.mark.parametrize("index", [False, True])
@pytest.mark.parametrize("table", [XY, TOWNS, TIMES, {"x": [1, 2], "body mass": [3, 4]}])
def test_as_pandas_prints_it(read, table, index):
    assert read(pd.DataFrame(table, [7, 3]).to_string(index=index)) == table


def test_spaces_that_cannot_be_seen_make_no_new_label(read, tmp_path):
    assert read("g\nSt\u00a0Ives\nSt Ives\u200b\n", "d.csv") == {"g": ["St Ives", "St Ives"]}
    write_table({"g": ["St\u00a0Ives"]}, tmp_path / "written.csv")
    assert read_table(tmp_path / "written.csv")["g"].values.tolist() == ["St\u00a0Ives"]


def test_as_numpy_saves_it(tmp_path):
    np.savetxt(tmp_path / "d.dat", values := np.random.default_rng(0).normal(size=(300, 2)), header="x y")
    assert np.array_equal(read_table(tmp_path / "d.dat")["y"], values[:, 1])


@pytest.mark.parametrize(
    ("text", "name", "table"),
    [
        ("town\nNew York\nSan Jose\n", "d.txt", {"town": ["New York", "San Jose"]}),
        ("t\n2024-01-01 10:00:00\n2024-01-02 11:00:00\n", "d.txt", {"t": TIMES["t"]}),
        ("Yield (t/ha)\n1.5\n2.5\n", "d.txt", {"Yield (t/ha)": [1.5, 2.5]}),
        ("y\n12 345\n7 000\n", "d.txt", {"y": [12345, 7000]}),
        ("y\n1 234\n2 345\n", "d.csv", {"y": [1234, 2345]}),
        ("total sales\n1 234\n2 345\n", "d.csv", {"total sales": [1234, 2345]}),
        ("ward name\nWard 1\nWard 2\n", "d.csv", {"ward name": ["Ward 1", "Ward 2"]}),
        ("My data\nx, y\n1.5, 2\n2.5, 4\n", "d.txt", XY),
        ("My data\nt,y\n2024-01-01 10:00:00,2\n2024-01-02 11:00:00,4\n", "d.txt", TIMES),
        ("g h\ni a\nj b\n", "d.txt", {"g": ["i", "j"], "h": ["a", "b"]}),
    ],
)
def test_spaces_that_separate_only_where_they_can(read, text, name, table):
    assert read(text, name) == table


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x y z\n1 2 3\n4 5\n6 7 8\n", "Line 3 .* has 2 cells"),
        ("name y\nAnn Lee 3.5\nBob Ray 4\n", "(?s)Line 2 .* has 3 cells.*row names"),
        ('"g","y"\n"a",1,5\n"b",2,5\n', "Line 2 .* has 3 cells"),
        ("y\n1 234\n2 345\n", "could be a row name"),
        ('"id" "t" "y"\n"1" 2024-01-01 10:00:00 2\n"2" 2024-01-02 11:00:00 4\n', "could be a row name"),
        ("1.5 2\n2.5 4\n", "numbers where the names"),
    ],
)
def test_refusals(read, text, message):
    with pytest.raises(DataError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("name", "content", "what"),
    [
        ("d.data.R", "N <- 2\n", "R script or dump"),
        ("d.txt", '# Schools\n"N" <-\n2L\ny <- c(1, 2)\n', "R script or dump"),
        ("d.dat", "y = c(1, 2)\n", "R script or dump"),
        ("d.RData", b"", "binary format of R"),
        ("d.rds", b"", "binary format of R"),
        ("d.pkl", b"", "pickle"),
        ("d.csv", gzip.compress(b"y\n1\n", mtime=0), "compressed"),
        ("d.csv", b"PK\x03\x04", "workbook"),
        ("d.csv", "<!DOCTYPE html>\n<p>Sign in", "HTML"),
    ],
)
def test_a_format_that_is_refused_is_named(read, name, content, what):
    with pytest.raises(DataError, match=what):
        read(content, name)
