"""Workbooks, statistical packages' files, Feather, zip archives and Parquet directories."""

import datetime
import re
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pyreadstat
import pytest
import xlwt
from odf.opendocument import OpenDocumentSpreadsheet
from odf.table import CoveredTableCell, Table, TableCell, TableRow
from odf.text import P

import transreg as tr
from helpers import assert_close

FRAME = pd.DataFrame({"x": [1.0, 2, 3, 4], "y": [2.5, 5, 6.5, 9], "g": ["a", "a", "b", "b"]})
COEFFICIENTS = [0.5, 2.1]  # of y ~ x: Sxy / Sxx = 10.5 / 5


@pytest.fixture(autouse=True)
def working_directory(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def write_xls(frame, path):
    workbook = xlwt.Workbook()
    sheet = workbook.add_sheet("data")
    for row, cells in enumerate([list(frame), *frame.to_numpy().tolist()]):
        for column, cell in enumerate(cells):
            if cell == "#DIV/0!":
                sheet.row(row).set_cell_error(column, cell)
            else:
                sheet.write(row, column, cell)
    workbook.save(path)
    return path


def write_xlsx(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    workbook.save("d.xlsx")
    return "d.xlsx"


def replace_in_archive(path, pattern, replacement):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(re.search(pattern, content) for content in members.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, re.sub(pattern, replacement, content))
    return path


WRITERS = {
    "d.dta": lambda path: FRAME.to_stata(path, write_index=False),
    "d.sav": lambda path: pyreadstat.write_sav(FRAME, path),
    "d.xpt": lambda path: pyreadstat.write_xport(FRAME, path),
    "d.feather": FRAME.to_feather,
    "d.parquet.gzip": lambda path: FRAME.to_parquet(path, compression="gzip"),
    "d.csv.zip": lambda path: FRAME.to_csv(path, index=False),
    "d.ods": lambda path: FRAME.to_excel(path, index=False),
    "d.xls": lambda path: write_xls(FRAME, path),
}


@pytest.mark.parametrize("path", WRITERS)
def test_format_is_inferred_from_extension(path):
    WRITERS[path](path)
    model = tr.lm("y ~ x", path)
    assert_close(tr.coef(model), COEFFICIENTS)
    assert tr.augment(model)["y"].tolist() == FRAME.y.tolist()
    assert_close(tr.coef(tr.lm("y ~ g", path)), [3.75, 4])
    assert_close(tr.predict(tr.lm("y ~ 1", path), path), [5.75] * 4)


@pytest.mark.parametrize(("path", "write"), [("d.dta", pyreadstat.write_dta), ("d.sav", pyreadstat.write_sav)])
def test_value_labels_become_factor_levels_in_code_order(path, write):
    frame = FRAME.assign(g=[1, 1, 2, 2], twin=[1, 2, 1, 2], note=["u", "", "v", "v"])
    labels = {"g": {1: "low", 2: "high"}, "x": {4: "4 or more"}, "twin": {1: "other", 2: "other"}}
    write(frame, path, variable_value_labels=labels)
    assert tr.coef(tr.lm("y ~ g", path)).to_dict() == pytest.approx({"(Intercept)": 3.75, "ghigh": 4})
    assert_close(tr.coef(tr.lm("y ~ x", path)), COEFFICIENTS)
    assert list(tr.model_matrix("~ 0 + twin", path)) == ["twinother (1)", "twinother (2)"]
    assert tr.nobs(tr.lm("y ~ note", path)) == 3


def test_stata_float_equals_its_decimal_constant():
    FRAME.assign(dose=np.float32([0.1, 0.1, 0.3, 0.3])).to_stata("d.dta", write_index=False)
    assert tr.nobs(tr.lm("y ~ 1", "d.dta", subset="dose == 0.1")) == 2


def test_zip_archive_with_several_files_is_rejected():
    with zipfile.ZipFile("d.zip", "w") as archive:
        for name in ("a.csv", "b.csv"):
            archive.writestr(name, FRAME.to_csv())
    with pytest.raises(tr.DataError, match=r"2 files: a\.csv, b\.csv"):
        tr.lm("y ~ x", "d.zip")


@pytest.mark.parametrize("stored_result", [b"<v/>", b"<v>0</v>"])  # as openpyxl and XlsxWriter store it
def test_uncalculated_formula_is_rejected_only_in_used_columns(stored_result):
    path = write_xlsx([["x", "y", "z"], [1, 2.5, 1], [2, 5, "=1+1"], [3, 6.5, 4], [4, 9, 8]])
    replace_in_archive(path, rb"</f><v ?/>|</f><v></v>", b"</f>" + stored_result)
    with pytest.raises(tr.DataError, match="z has a formula that was never calculated in row 3"):
        tr.lm("y ~ z", path)
    assert_close(tr.coef(tr.lm("y ~ x", path)), COEFFICIENTS)


def test_calculated_formula_may_be_zero():
    path = write_xlsx([["x", "y"], ["=0", 1], ["=2", 2]])
    replace_in_archive(path, rb"<f>(\d)</f>(<v ?/>|<v></v>)", rb"<f>\1</f><v>\1</v>")
    assert tr.model_matrix("~ x", path)["x"].tolist() == [0, 2]


def test_time_of_day_is_a_fraction_of_a_day(tmp_path):
    (tmp_path / "d.csv").write_text("start,y\n06:00:00,1\n12:00:00,2\n")
    for path in ("d.csv", write_xlsx([["start", "y"], [datetime.time(6), 1], [datetime.time(12), 2]])):
        assert tr.model_matrix("~ start", path)["start"].tolist() == [0.25, 0.5]


def test_escaped_carriage_return_does_not_create_a_level():
    path = write_xlsx([["g", "y"], ["a\nb", 1], ["a_x000D_\nb", 2], ["c", 3], ["c_x000D_", 4]])
    assert tr.model_matrix("~ 0 + g", path).sum().tolist() == [2, 2]


def test_obsolete_sheet_property_is_ignored():
    path = write_xlsx([list(FRAME), *FRAME.to_numpy().tolist()])
    replace_in_archive(path, rb"<sheetPr\b", b'<sheetPr synchVertical="1"')
    assert_close(tr.coef(tr.lm("y ~ x", path)), COEFFICIENTS)


def test_xls_error_cell_is_rejected():
    with pytest.raises(tr.DataError, match='"#DIV/0!" in row 3'):
        tr.lm("y ~ x", write_xls(FRAME.assign(x=[1, "#DIV/0!", 3, 4]), "d.xls"))


def test_ods_merged_percentage_and_error_cells():
    def build_text_cell(text, **attributes):
        cell = TableCell(valuetype="string", **attributes)
        cell.addElement(P(text=text))
        return cell

    document, table = OpenDocumentSpreadsheet(), Table(name="data")
    for cells in (
        map(build_text_cell, "gxz"),
        [build_text_cell("a", numberrowsspanned=2), TableCell(valuetype="percentage", value=0.07)],
        [CoveredTableCell(), build_text_cell("20%"), build_text_cell("#DIV/0!", stringvalue="")],
        [build_text_cell("b"), TableCell(valuetype="float", value=3, numbercolumnsrepeated=2)],
    ):
        table.addElement(row := TableRow())
        for cell in cells:
            row.addElement(cell)
    document.spreadsheet.addElement(table)
    document.save("d.ods")
    error_type = b'office:string-value="" xmlns:calcext="urn:calcext" calcext:value-type="error"'  # as in LibreOffice
    replace_in_archive("d.ods", b'office:string-value=""', error_type)
    actual = tr.model_matrix("~ 0 + g + x", tr.data_file("d.ods", symbols="%"))
    assert actual.to_dict("list") == {"ga": [1, 1, 0], "gb": [0, 0, 1], "x": [7, 20, 3]}
    with pytest.raises(tr.DataError, match='"#DIV/0!" in row 3'):
        tr.model_matrix("~ z", "d.ods")


@pytest.mark.parametrize("name", ["b.parquet.gzip", "b.snappy", "data"])
def test_directory_includes_parquet_files_with_any_extension(name, tmp_path):
    FRAME[:2].to_parquet("a.parquet")
    FRAME[2:].to_parquet(name)
    assert_close(tr.coef(tr.lm("y ~ x", tmp_path)), COEFFICIENTS)


@pytest.mark.parametrize("path", ["table", "table/data", "table/data/*.parquet"])
def test_iceberg_table_is_rejected(path, tmp_path):
    for name in ("data", "metadata"):
        (tmp_path / "table" / name).mkdir(parents=True)
    FRAME.to_parquet("table/data/0.parquet")
    (tmp_path / "table/metadata/1.metadata.json").write_text("{}")
    with pytest.raises(tr.DataError, match="table is an Iceberg table"):
        tr.lm("y ~ x", path)


@pytest.mark.parametrize(
    "values",
    [
        ["01001", "1001"],
        [1, 3],
        [0.5, 2.0],
        [True, False],
        pd.Categorical([10, 4]),
        pd.to_datetime(["2024-01-01", "2024-01-03"]),
        pd.to_datetime(["2024-01-01", "2024-01-03"]).tz_localize("Europe/Paris"),
        [datetime.date(2024, 1, 1), datetime.date(2024, 1, 3)],
    ],
)
def test_partition_key_has_its_recorded_type(values):
    frame = FRAME.assign(key=pd.Series(values).repeat(2).array)
    frame.to_parquet("table", partition_cols=["key"])
    formula = "y ~ factor(key)" if frame.key.dtype == "str" else "y ~ key"
    pd.testing.assert_series_equal(tr.coef(tr.lm(formula, "table")), tr.coef(tr.lm(formula, frame)))


def test_untyped_partition_key_with_leading_zero_is_text():
    pq.write_to_dataset(pa.table({"y": FRAME.y, "zip": ["01001", "01001", "10", "10"]}), "table", ["zip"])
    assert list(tr.model_matrix("~ 0 + factor(zip)", "table")) == ["factor(zip)01001", "factor(zip)10"]


def test_ordered_category_without_stored_order_is_rejected():
    size = pd.Categorical(["small", "small", "large", "large"], ["small", "large"], ordered=True)
    FRAME.assign(size=size).to_parquet("table", partition_cols=["size"])
    with pytest.raises(tr.DataError, match="size is an ordered category"):
        tr.lm("y ~ size", "table")
    assert_close(tr.coef(tr.lm("y ~ x", "table")), COEFFICIENTS)
