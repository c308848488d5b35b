"""Times, formulas, errors and merged cells, in each format of workbook."""

import zipfile
from datetime import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
import xlsxwriter
import xlwt
from click.testing import CliRunner
from numpy.testing import assert_allclose, assert_array_equal
from odf import opendocument, table, text

from quivers.cli import main
from quivers.data import Need, align, read_table
from quivers.errors import DataError


def numbers(path, name="y"):
    return align([Need(name, None, ("Obs",), observed=True)], {}, read_table(path)).values[name]


def labels(path, name="g"):
    dataset = align([Need(name, None, ("Obs",), indexes="G")], {}, read_table(path))
    return [dataset.coordinates["G"][int(at)] for at in dataset.values[name]]


def save_xlsx(path, rows, merges, is_1904):
    book = openpyxl.Workbook()
    if is_1904:
        book.epoch = datetime(1904, 1, 1)
    for row, cells in enumerate(rows, 1):
        for column, cell in enumerate(cells, 1):
            value, shown = cell if isinstance(cell, tuple) else (cell, "General")
            book.active.cell(row, column, value).number_format = shown
    for top, left, bottom, right in merges:
        book.active.merge_cells(None, top + 1, left + 1, bottom + 1, right + 1)
    book.save(path)


def save_xls(path, rows, merges, is_1904):
    book = xlwt.Workbook()
    book.dates_1904 = is_1904
    sheet = book.add_sheet("a", cell_overwrite_ok=True)
    for top, left, bottom, right in merges:
        sheet.merge(top, bottom, left, right)
    for row, cells in enumerate(rows):
        for column, cell in enumerate(cells):
            if isinstance(cell, tuple):
                sheet.write(row, column, cell[0], xlwt.easyxf(num_format_str=cell[1]))
            elif str(cell).startswith("#"):
                sheet.row(row).set_cell_error(column, cell.replace("#N/A", "#N/A!"))
            elif cell is not None:
                sheet.write(row, column, xlwt.Formula(cell[1:]) if str(cell).startswith("=") else cell)
    book.save(path)


def ods_cell(cell):
    """As LibreOffice stores it."""
    if isinstance(cell, tuple) and "yy" in cell[1]:
        return table.TableCell(
            valuetype="date", datevalue=(pd.Timestamp("1899-12-30") + pd.Timedelta(days=cell[0])).isoformat()
        )
    if isinstance(cell, tuple):
        return table.TableCell(valuetype="time", timevalue=f"{'-' * (cell[0] < 0)}PT{abs(cell[0]) * 24:.0f}H00M00S")
    if not isinstance(cell, str):
        return table.TableCell() if cell is None else table.TableCell(valuetype="float", value=cell)
    if cell.startswith("="):
        return table.TableCell(formula=f"of:{cell}")
    element = table.TableCell(valuetype="string")
    element.addElement(text.P(text=cell))
    if cell.startswith("#"):
        element.setAttribute("stringvalue", "")
        element.setAttrNS("urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0", "value-type", "error")
    return element


def save_ods(path, rows, merges, is_1904):
    book, sheet = opendocument.OpenDocumentSpreadsheet(), table.Table(name="a")
    cells = [[*map(ods_cell, row or [None])] for row in rows]
    for top, left, bottom, right in merges:
        cells[top][left].setAttribute("numberrowsspanned", bottom - top + 1)
        cells[top][left].setAttribute("numbercolumnsspanned", right - left + 1)
    for row in cells:
        sheet.addElement(line := table.TableRow())
        for cell in row:
            line.addElement(cell)
    book.spreadsheet.addElement(sheet)
    book.save(path)


@pytest.fixture(params=[save_xlsx, save_xls, save_ods], ids=["xlsx", "xls", "ods"])
def save(request, tmp_path):
    """A cell is a value, an error, a formula, or a serial with its format. A merge is two corners, from 0."""

    def save(rows, merges=(), is_1904=False):
        request.param(path := tmp_path / f"d.{request.param.__name__[5:]}", rows, merges, is_1904)
        return path

    return save


def test_plain_cells(save):
    path = save([["Survey"], [], [None, "g", "y"], [None, "b", 1 / 3], [None, "a", None], [None, "b", "2,5"]])
    assert labels(path) == ["b", "a", "b"]
    assert_array_equal(numbers(path), [1 / 3, np.nan, 2.5])


@pytest.mark.parametrize("is_1904", [False, True])
@pytest.mark.parametrize("shown", ["[h]:mm", "[h]:mm:ss", "h:mm", "mm:ss", 'd "days" h:mm'])
@pytest.mark.parametrize("days", [[1, 2, 3], [0, 0.25, 0.5], [-0.25, 0.5, 60.5, 400.25]])
def test_durations_and_times_of_day_are_days(save, days, shown, is_1904):
    assert_allclose(numbers(save([["y"], *([(each, shown)] for each in days)], is_1904=is_1904)), days)


def test_times_of_day_as_labels(save):
    assert labels(save([["g"], [(0.25, "h:mm")], [(0.75, "h:mm AM/PM")]])) == ["06:00:00", "18:00:00"]


@pytest.mark.parametrize(
    ("cells", "days"),
    [
        ([(-17000, "yyyy-mm-dd"), (61, "yyyy-mm-dd"), (45292, "yyyy-mm-dd")], [-42569, -25508, 19723]),
        ([(45292, "yyyy-mm-dd"), (45292.75, "h:mm")], [19723, 19723.75]),
    ],
)
def test_dates_stay_dates(save, cells, days):
    assert_array_equal(numbers(save([["y"], *([cell] for cell in cells)])), days)


@pytest.mark.parametrize(("cell", "message"), [("#DIV/0!", "'#DIV/0!' in row 2"), ("=B2*2", "not computed in row 2")])
def test_a_faulty_cell_spoils_only_its_own_column(save, cell, message):
    path = save([["g", "x", "y"], [cell, 1, 1], [cell, 2, None], [cell, 3, 3], [cell], [cell]])
    assert_array_equal(numbers(path), [1, np.nan, 3])
    for read in (labels, numbers):
        with pytest.raises(DataError, match=message):
            read(path, "g")


def test_errors_in_place_of_unread_names(save):
    assert_array_equal(numbers(save([["#REF!", "y", "#REF!"], [1, 2, 3], [4, 5, 6]])), [2, 5])


def test_not_available_is_missing(save):
    assert_array_equal(numbers(save([["x", "y"], [1, "#N/A"], [2, 5]])), [np.nan, 5])


def test_an_error_in_text_is_no_label(tmp_path):
    (path := tmp_path / "d.csv").write_text("g,y\n#1,1\n#REF!,2\n#REF!,\n")
    assert_array_equal(numbers(path), [1, 2])
    with pytest.raises(DataError, match="'#REF!' on line 3"):
        labels(path)


def test_detect_reports_an_error_in_the_only_series(tmp_path):
    (path := tmp_path / "d.csv").write_text("day,y\n2024-01-01,1\n2024-01-02,#DIV/0!\n")
    assert "'#DIV/0!' on line 3" in CliRunner().invoke(main, ["detect", str(path)]).stderr


def formulas(path, cells, mode="auto"):
    with xlsxwriter.Workbook(path) as book:
        book.set_calc_mode(mode)
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["x", "y"])
        for row, (formula, result) in enumerate(cells, 1):
            sheet.write(row, 0, row)
            sheet.write_formula(row, 1, formula, None, result)
    return path


@pytest.mark.parametrize("mode", ["auto", "manual"])
@pytest.mark.parametrize(
    "cells", [[("=A2*2", 0), ("=A3*2", 0)], [("=A2*2", 2), ("=A3+7", 0)], [("=A2", ""), ("=A3", "")], [("{=A2*2}", 0)]]
)
def test_a_placeholder_is_no_result(tmp_path, cells, mode):
    path = formulas(tmp_path / "d.xlsx", cells, mode)
    assert numbers(path, "x")[0] == 1
    with pytest.raises(DataError, match="`y` holds a formula that is not computed"):
        numbers(path)


def test_a_computed_zero_is_a_result(tmp_path):
    assert_array_equal(numbers(formulas(tmp_path / "d.xlsx", [("=A2-1", 0), ("=A3-1", 1)])), [0, 1])
    draft = formulas(tmp_path / "draft.xlsx", [("=A2*0", 0), ("=A3*0", 0)])
    with zipfile.ZipFile(draft) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b' fullCalcOnLoad="1"', b""))
    assert_array_equal(numbers(tmp_path / "saved.xlsx"), [0, 0])


def test_a_newer_error_in_an_unread_column(tmp_path):
    draft = formulas(tmp_path / "draft.xlsx", [("=A2", "#REF!")])
    with zipfile.ZipFile(draft) as old, zipfile.ZipFile(path := tmp_path / "d.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"#REF!", b"#SPILL!"))
    assert numbers(path, "x") == [1]
    with pytest.raises(DataError, match="#SPILL!"):
        numbers(path)


def test_a_cell_merged_downwards_holds_for_each_row(save):
    rows = [["Trial", None, None], ["g", "x", "y"], ["a", 7, 1], [None, None, None], [None, 8, 3], ["b", 9, 4]]
    path = save(rows, [(0, 0, 0, 2), (2, 0, 4, 0), (2, 1, 3, 1)])
    assert labels(path) == ["a", "a", "a", "b"]
    assert_array_equal([numbers(path, "x"), numbers(path)], [[7, 7, 8, 9], [1, np.nan, 3, 4]])


def test_a_tall_row_is_one_row(save):
    rows = [["x", "y"], [], [1, 2], [], [3, 4], []]
    path = save(rows, [(top, column, top + 1, column) for top in (0, 2, 4) for column in (0, 1)])
    assert_array_equal(numbers(path), [2, 4])


@pytest.mark.parametrize(
    ("names", "read"),
    [(["a", "b", "c", "d"], "c"), (["mean", "sd", "mean", "sd"], "after_mean"), ([1, 2, "y", 4], "y")],
)
def test_a_header_of_two_rows(save, names, read):
    rows = [["g", "Before", None, "After", None], [None, *names], ["u", 1, 2, 3, 4], ["v", 5, 6, 7, 8]]
    path = save(rows, [(0, 0, 1, 0), (0, 1, 0, 2), (0, 3, 0, 4)])
    assert labels(path) == ["u", "v"]
    assert_array_equal(numbers(path, read), [3, 7])


@pytest.mark.parametrize(
    ("rows", "merge", "message"),
    [
        ([["y", "x", "z"], [1, 2, 3], [2023, None, 6]], (2, 0, 2, 1), "Row 3 .* merged across columns"),
        ([["x", "y", "z"], [1, 2, 3], [2023, None, 6]], (2, 0, 2, 1), "Row 3 .* merged across columns"),
        ([["y", None, "z"], [1, 2, 3], [4, 5, 6]], (0, 0, 0, 1), "Row 1 .* one name `y` above several columns"),
    ],
)
def test_a_cell_merged_across_is_ambiguous(save, rows, merge, message):
    path = save(rows, [merge])
    assert_array_equal(numbers(path, "z"), [3, 6])
    with pytest.raises(DataError, match=message):
        numbers(path)


def test_an_index_that_pandas_merged(tmp_path):
    frame = pd.DataFrame({"g": ["a", "a", "b"], "visit": [1, 2, 1], "y": [0.5, 1.5, 2.5]})
    frame.set_index(["g", "visit"]).to_excel(tmp_path / "d.xlsx")
    assert labels(tmp_path / "d.xlsx") == ["a", "a", "b"]


@pytest.mark.parametrize("kept", [0, 0.1, 0.5])
def test_a_workbook_cut_short(save, kept):
    path = save([["y"], [1]])
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)] or b"y\n1\n")
    with pytest.raises(DataError, match="damaged"):
        read_table(path)
