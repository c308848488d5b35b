"""One sample, saved in every way, gives one result."""

import json
import zipfile
from datetime import date, timedelta

import numpy as np
import openpyxl
import polars as pl
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

from quivers.cli import main
from quivers.data import Need, align, read_data, read_table
from quivers.dsl import loads
from quivers.errors import DataError
from quivers.inference import MCMC

SOURCE = """
object Home, County : FinSet
program radon : Home -> County
    sample b <- Normal(0.0, 1.0)
    sample a : County <- Normal(b * uranium, 1.0)
    observe y : Home <- Normal(a[county] + b * cellar + b * (day - 19723.0) / 40.0, 1.0)
    return a
"""
ROWS = 40
HOMES = {
    "day": [date(2024, 1, 1) + timedelta(at) for at in range(ROWS)],
    "county": [["Åre", "Bø", "Cé"][at % 3] for at in range(ROWS)],
    "cellar": [at % 2 == 0 for at in range(ROWS)],
    # Excel keeps 15 digits.
    "y": [None if at == 4 else round(float(np.sin(at * at)) + 9 * (at >= 25), 12) for at in range(ROWS)],
}
COUNTIES = {"county": ["Åre", "Bø", "Cé"], "uranium": [0.5, -0.25, 1.5]}
Y = Need("y", None, ("Obs",), observed=True)


def rows_of(table, spell=lambda cell: cell):
    return [list(table), *([*map(spell, row)] for row in zip(*table.values(), strict=True))]


def typed(cell):
    """As someone in Germany might type it."""
    if isinstance(cell, bool):
        return "yes" if cell else "no"
    if isinstance(cell, float):
        return str(cell).replace(".", ",")
    return cell.strftime("%d.%m.%Y") if isinstance(cell, date) else cell or ""


def untidy(rows):
    return [["Survey of 2024"], [], [name.upper() for name in rows[0]], rows[1], [], *rows[2:]]


def save_text(path, rows, separator, encoding):
    path.write_bytes("".join(separator.join(row) + "\r\n" for row in rows).encode(encoding))


def save_book(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name == "hidden" else "visible"
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def some_as_text(cell):
    return typed(cell) if isinstance(cell, float) and cell < 0 else cell


WAYS = {
    "clean.csv": lambda path, table: pl.DataFrame(table).write_csv(path),
    "quoted.tsv": lambda path, table: pl.DataFrame(table).write_csv(path, separator="\t", quote_style="non_numeric"),
    "german.csv": lambda path, table: save_text(path, untidy(rows_of(table, typed)), ";", "utf-8-sig"),
    "unicode.txt": lambda path, table: save_text(path, rows_of(table, typed), "\t", "utf-16"),
    "d.parquet": lambda path, table: pl.DataFrame(table).cast({"county": pl.Categorical}).write_parquet(path),
    "object.json": lambda path, table: path.write_text(json.dumps(table, default=str)),
    "records.json": lambda path, table: pl.DataFrame(table).write_json(path),
    "records.jsonl": lambda path, table: pl.DataFrame(table).write_ndjson(path),
    "clean.xlsx": lambda path, table: save_book(path, data=rows_of(table)),
    "typed.xlsx": lambda path, table: save_book(path, data=untidy(rows_of(table, typed))),
    "mixed.xlsx": lambda path, table: save_book(
        path,
        notes=[["Read me first"], [], ["Measured in winter."]],
        data=[[None, *row] for row in untidy(rows_of(table, some_as_text))],
        hidden=rows_of(table),
        empty=[],
    ),
}


def quivers(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    return result.stdout if result.exit_code == 0 else result.stderr


@pytest.fixture(scope="module")
def draws():
    morphism = loads(SOURCE).morphism
    return lambda data: np.asarray(
        MCMC(num_warmup=30, num_samples=20, num_chains=1, seed=0).run(morphism, None, data).samples["a"]
    )


@pytest.mark.filterwarnings("ignore::quivers.errors.ConvergenceWarning")
@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_the_same_draws_and_changes(way, draws, tmp_path):
    homes, counties = tmp_path / f"homes-{way}", tmp_path / f"counties-{way}"
    WAYS[way](homes, HOMES)
    WAYS[way](counties, COUNTIES)
    plain = HOMES | {"day": 19723 + np.arange(ROWS), "uranium": dict(zip(*COUNTIES.values(), strict=True))}
    assert_array_equal(draws(read_data([homes, counties])), draws(plain))
    [change] = json.loads(quivers("detect", homes, "--column", "y", "--json"))["changes"]
    assert (change["index"], change["time"] in ("2024-01-26", "26.01.2024")) == (25, True)


def test_commands_take_several_files_or_sheets(tmp_path):
    (model := tmp_path / "radon.qvr").write_text(SOURCE)
    book = save_book(tmp_path / "d.xlsx", counties=rows_of(COUNTIES), homes=rows_of(HOMES))
    files = [tmp_path / "homes.csv", tmp_path / "counties.parquet"]
    WAYS["german.csv"](files[0], HOMES)
    WAYS["d.parquet"](files[1], COUNTIES)
    assert "County  3" in quivers("check", model, *files)
    assert quivers("check", model, book) == quivers("check", model, *files)
    assert "Choose with --sheet" in quivers("detect", book)
    assert "2024-01-26: " in quivers("detect", book, "--column", "y")
    assert "No changes in uranium" in quivers("detect", book, "--sheet", "counties")
    assert "Its sheets are 'counties', 'homes'" in quivers("detect", book, "--sheet", "x")


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        ([1e-20, 0.123456789012, 1e20], [1e-20, 0.123456789012, 1e20]),
        ([1, "#N/A", " 3 "], [1, np.nan, 3]),
        ([1.234, "2,5", None], [1.234, 2.5, np.nan]),
        ([timedelta(hours=6), timedelta(hours=36), None], [0.25, 1.5, np.nan]),
        ([timedelta(hours=6), timedelta(hours=12), None], [0.25, 0.5, np.nan]),
    ],
)
def test_cells_of_a_sheet(cells, values, tmp_path):
    book = save_book(tmp_path / "d.xlsx", a=rows_of({"x": [1, 2, 3], "y": cells}))
    assert_array_equal(align([Y], {}, read_table(book)).values["y"], values)


@pytest.mark.parametrize(
    ("last_rows", "message"),
    [
        ([[None, "c", "#DIV/0!"]], "`y` holds '#DIV/0!' in row 5 of .*sheet 'a'"),
        ([[None, "c", "=1+1"]], "not computed"),
        ([[None, "c", "1,234"]], "ambiguous"),
        ([[None, "Total", 3]], "Row 5 of .* is marked 'Total'"),
        ([[], [None, "Source: a survey"]], "Row 6 .* seems to be a note"),
    ],
)
def test_faults_in_a_sheet_name_their_row(last_rows, message, tmp_path):
    rows = [[], [None, "g", "y"], [None, "a", 1], [None, "b", 2], *last_rows]
    book = save_book(tmp_path / "d.xlsx", a=rows, b=[["z"], [1]])
    with pytest.raises(DataError, match=message):
        align([Y], {}, read_table(book))
    assert align([Need("z", None, ("Obs",))], {}, read_table(book)).values["z"] == [1]


def test_an_error_as_excel_stores_it(tmp_path):
    draft = save_book(tmp_path / "draft.xlsx", a=[["x", "y"], [1, 2], [2, "#REF!"]])
    with zipfile.ZipFile(draft) as old, zipfile.ZipFile(tmp_path / "d.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"<v>#REF!", b'<f t="shared" si="0"/><v>#REF!'))
    with pytest.raises(DataError, match="'#REF!' in row 3"):
        align([Y], {}, read_table(tmp_path / "d.xlsx"))


def test_sheets_with_the_same_columns_need_a_choice(tmp_path):
    book = save_book(tmp_path / "d.xlsx", a=[["y"], [1]], b=[["y"], [2]])
    with pytest.raises(DataError, match=r"`y` is in .*sheet 'a'.* and in .*sheet 'b'"):
        align([Y], {}, read_table(book))
    assert align([Y], {}, read_table(book, "b")).values["y"] == [2]


@pytest.mark.parametrize("way", ["d.parquet", "clean.xlsx", "records.json"])
def test_a_file_cut_short(way, tmp_path):
    WAYS[way](path := tmp_path / way, HOMES)
    path.write_bytes(path.read_bytes()[:-10])
    with pytest.raises(DataError, match=r"damaged|not valid JSON"):
        read_table(path)


def test_records(tmp_path):
    (path := tmp_path / "d.json").write_text('[{"y": 1, "x": 1}, {"x": "?"}]')
    assert_array_equal(align([Y], {}, read_table(path)).values["y"], [1, np.nan])
    with pytest.raises(DataError, match="in record 2 of"):
        align([Need("x", None, ("Obs",))], {}, read_table(path))
    path.write_text('[{"y": 1}, {"Y": 2}]')
    with pytest.raises(DataError, match="have `y` and others `Y`"):
        read_table(path)


@pytest.mark.parametrize(("cell", "code"), [(45296, "without their format"), (20240105, "YYYYMMDD")])
def test_dates_stored_as_numbers_get_a_warning(cell, code, tmp_path):
    book = save_book(tmp_path / "d.xlsx", a=[["date"], [cell]])
    with pytest.warns(UserWarning, match=code):
        assert align([Need("date", None, ("Obs",))], {}, read_table(book)).values["date"] == [cell]


def test_an_accent_typed_in_two_ways_is_one_label(tmp_path):
    book = save_book(tmp_path / "d.xlsx", a=[["g"], ["Re\u0301"], ["R\u00e9"]])
    assert align([Need("g", None, ("Obs",), indexes="G")], {}, read_table(book)).coordinates["G"] == ("R\u00e9",)
