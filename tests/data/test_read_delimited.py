"""`read_table`: files as people save them give the clean file's values, or a message with the line."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from quivers.data import Need, align, locate, read_table
from quivers.errors import DataError

from support.truth import ROOT

Y = Need("y", None, ("Obs",), observed=True)
X = Need("x", None, ("Obs",))
G = Need("g", None, ("Obs",), indexes="Group")
CLEAN = "g,x,y\nb,0.5,1\na,-1234.25,NA\nb,3,0\n"


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, needs=(Y,), name="d.csv"):
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return align(needs, {}, read_table(name))

    return read


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.rstrip(),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        "sep=;\n" + CLEAN.replace(",", ";"),
        CLEAN.replace(",", " , "),
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("\n", "\n\n,,\n  \n"),
        CLEAN.replace("g,x,y", "G, X ,Y"),
        "# " + CLEAN,
        "Survey, 2020\n\n" + CLEAN,
        "Survey,,\nExported:,2020-01-01,\n,,\n" + CLEAN,
        "g;x;y\nb;0,5;1\na;-1.234,25;\nb;3;0\n",
        'g,x,y\nb,5e-1,TRUE\na,"−1,234.25",NaN\nb,+3,false\n',
        '"g","x","y"\n"b" , "0,5","1"\n"a","-1 234,25",""\n"b","3","0"\n',
        ',g,x,y,note\n0,b,0.5,1,"1,234"\n1,a,-1234.25,null,"two\nlines"\n2,b,3,0,a;b\n',
        '{"g": ["b", "a", "b"], "x": [0.5, -1234.25, 3], "y": [true, null, 0], "unused": [[1], []]}',
    ],
)
def test_forms_of_one_table(read, text):
    dataset = read(text, (G, X, Y))
    assert_array_equal(dataset.values["g"], [1, 0, 1])
    assert_array_equal(dataset.values["x"], [0.5, -1234.25, 3])
    assert_array_equal(dataset.values["y"], [1, np.nan, 0])
    assert dataset.coordinates == {"Group": ("a", "b")}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("y\n1\n2\n\n\n", [1, 2]),
        ('y\n1\n""\n2\n', [1, np.nan, 2]),
        ("Counts by year\ny\n1\n2\n", [1, 2]),
        ("Counts\n\ny\n1\n2\n", [1, 2]),
        ("y\n1.234\n", [1.234]),
        ("x;y\n0,5;1,234\n", [1.234]),
        ("x;y\n0.5;1.234\n", [1.234]),
        ('y\n"1,2340"\n"2,500"\n', [1.234, 2.5]),
        ('y\n"1,234"\n"1,234,567"\n', [1234, 1234567]),
        ("y,2019,2020\n1,2,3\n4,5,6\n", [1, 4]),
        ("first name,last name,y\nAnn,Lee,NA\nBob,Ray,2\n", [np.nan, 2]),
    ],
)
def test_values(read, text, values):
    assert_array_equal(read(text).values["y"], values)


@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("g\nNone\nDrug\n", ("Drug", "None")),
        ("g\n10\n9\n", (9, 10)),
        ("g,x\n007,1\nA7,2\n", ("007", "A7")),
        ("g\n9007199254740993\n9007199254740992\n", (2**53, 2**53 + 1)),
        ("g\nRe\u0301\nR\u00e9\n", ("R\u00e9",)),
    ],
)
def test_labels(read, text, labels):
    assert read(text, (G,)).coordinates["Group"] == labels


@pytest.mark.parametrize(
    ("content", "parts"),
    [
        ('x,y\n1,5\n2,"1,234"\n', ["`y` holds '1,234' on line 3 of d.csv", "1,2340", "1234"]),
        ("x;y\n1;1,234\n", ["'1,234' on line 2", "ambiguous"]),
        ("x;y\n1;1.234\n", ["'1.234' on line 2", "ambiguous"]),
        ("x;y\n0,5;1.234\n", ["'1.234' on line 2", "ambiguous"]),
        ("x;y\n1;1,5\n2;2.5\n3;3,5\n", ["'2.5' on line 3", "mixes decimal points with decimal commas"]),
        ("y\n1\n\n2\n", ["Line 3 of d.csv is blank", "Write NA"]),
        ("y\n1\n  \n2\n", ["Line 3 of d.csv is blank"]),
        ("y\n1,5\n2,5\n", ["Line 2 of d.csv has 2 cells", "decimals with a point"]),
        ("x,y,\n1,2,\n1,234,5\n", ["Line 3 of d.csv has 3 cells, but the header on line 1 has 2"]),
        ("x,y\n1,2\n3\n4,5\n", ["Line 3 of d.csv has 1 cell", "Write NA"]),
        ("y,y\n1,2\n", ["Line 1 of d.csv names more than one column `y`"]),
        ("1,2\n3,4\n", ["Line 1 of d.csv holds numbers where the names"]),
        ('y,note\n1,"open\n2,b\n', ["Line 2 of d.csv has a quotation mark"]),
        ("x,y\n1,2\n2,3\nTotal,5\n", ["Line 4 of d.csv is marked 'Total'"]),
        ("x,y\n1,2\n\nx,y\n3,4\n5,6\n", ["'y' on line 4"]),
        ('Title\n\nx,y\n"a\nb",1\n\nc,many\n', ["`y` holds 'many' on line 7 of d.csv"]),
        ("x;y\n1;1,5\n2;?\n", ["'?' on line 3"]),
        ("y\n1\n1e999\n", ["`y` holds inf on line 3"]),
        ("x,y\n", ["no values"]),
        (" \n", ["d.csv is empty"]),
        ("g,y\né,1\n".encode("cp1252"), ["Line 2 of d.csv", "Windows code page", "Save it as UTF-8"]),
        (b"y\n1\n\0\0", ["Save it as UTF-8"]),
        ('{"y": [1,\n2,]}', ["not valid JSON at line 2"]),
        ('{"y": [1], "y": [2]}', ["the key `y` more than once"]),
    ],
)
def test_refusals(read, content, parts):
    with pytest.raises(DataError) as caught:
        read(content)
    for part in parts:
        assert part in str(caught.value)


def test_other_files(read):
    with pytest.raises(DataError, match="does not hold a JSON object"):
        read("[1, 2]", name="d.json")
    with pytest.raises(DataError, match="binary Excel workbook"):
        read("PK", name="d.xlsb")
    with pytest.raises(DataError, match=r"Cannot read absent\.csv"):
        read_table("absent.csv")


def test_locate_gives_the_line(read):
    dataset = read("Title\n\nx,y\n1,2\n\n3,4\n")
    assert locate(Y, read_table("d.csv"), dataset, (1,)) == "`y` on line 6 of d.csv"


def test_coal():
    table = read_table(ROOT / "examples/data/coal.csv")
    assert_array_equal(table["year"], np.arange(1851, 1963))
    assert np.asarray(table["disasters"]).sum() == 191


@pytest.mark.parametrize("repeats", [1, 500])
def test_long_columns_with_and_without_repeats(read, repeats):
    values = np.arange(1000) // repeats + 0.5
    text = "x;y\n" + "".join(f"{value};{str(value).replace('.', ',')}\n" for value in values)
    dataset = read(text, (X, Y))
    assert_array_equal([dataset.values["x"], dataset.values["y"]], [values, values])
    with pytest.raises(DataError, match="'many' on line 1002"):
        read(text + "1;many\n")
