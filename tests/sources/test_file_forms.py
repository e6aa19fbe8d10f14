"""Variants of a hand-edited file give the clean file's result, or an error that names the option that does."""

import datetime
import re

import numpy as np
import openpyxl
import pandas as pd
import pytest

import transreg as tr
from transreg import data_file

HEADER = ["price", "size", "région", "day"]
ROWS = [
    [1250.5, 1200, "Süd", datetime.date(2024, 1, 31)],
    [980.25, 850, "North", datetime.date(2024, 2, 1)],
    [2100.0, 1900, "Süd", datetime.date(2024, 3, 15)],
    [1500.75, None, "North", datetime.date(2024, 4, 2)],
    [1710.5, 1500, "North", datetime.date(2024, 5, 20)],
    [890.0, 700, "Süd", datetime.date(2024, 6, 3)],
    [3020.25, 2600, "North", datetime.date(2024, 7, 14)],
    [1999.5, 2100, "Süd", datetime.date(2024, 8, 9)],
]
FORMULA = "price ~ ."


def format_csv(sep=",", end="\n", cell="{}", missing="", price=str, size=str, day=str, header=HEADER):
    writers = (price, size, str, day)
    rows = [[missing if v is None else write(v) for write, v in zip(writers, row, strict=True)] for row in ROWS]
    return "".join(sep.join(map(cell.format, row)) + end for row in [header, *rows])


def map_lines(transform_line, content=None):
    return "".join(
        transform_line(number, line) + "\n" for number, line in enumerate((content or format_csv()).splitlines())
    )


def write_file(directory, content, name="d.csv"):
    path = directory / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def assert_matches_clean_fit(data):
    model, clean = tr.lm(FORMULA, data), tr.lm(FORMULA, pd.DataFrame(ROWS, columns=HEADER))
    pd.testing.assert_series_equal(tr.coef(model), tr.coef(clean), rtol=1e-10)
    pd.testing.assert_series_equal(tr.residuals(model), tr.residuals(clean), rtol=1e-8)
    assert model.counts == clean.counts


def format_decimal_comma(number):
    return str(number).replace(".", ",")


def format_european(number):
    return f"{number:,}".translate(str.maketrans(",.", ".,"))


UNAMBIGUOUS_VARIANTS = {
    "plain": format_csv(),
    "byte-order mark": "\ufeff" + format_csv(cell='"{}"'),
    "CRLF": format_csv(end="\r\n"),
    "CR": format_csv(end="\r"),
    "no last newline": format_csv().rstrip(),
    "semicolons": format_csv(";"),
    "tabs": format_csv("\t"),
    "bars": format_csv("|"),
    "quoted": format_csv(cell='"{}"'),
    "spaces": format_csv(cell=" {} "),
    "space then quote": format_csv(", ", cell='"{}"'),
    "blank rows": "\n" + map_lines(lambda n, line: line + ["", "\n", "\n  ", "\n,,,", "\n , ,"][n % 5]),
    "NA": format_csv(missing="NA"),
    "write.csv": map_lines(lambda n, line: f'"{n or ""}",{line}'),
    "write.table": map_lines(lambda n, line: f'"{n}",{line}' if n else line),
    "write.table with spaces": map_lines(lambda n, line: f'"{n}" {line}' if n else line, format_csv(" ", cell='"{}"')),
    "write.table unquoted": map_lines(lambda n, line: f"{n};{line}" if n else line, format_csv(";")),
    "a last cell of several lines": map_lines(lambda n, line: line + (',"so,\nand so, on"' if n else ",")),
    "a very long cell": map_lines(lambda n, line: line + "," + ("a" * 140_000 if n == 1 else "")),
    "unnamed notes": map_lines(lambda n, line: line + ",," + ("note" if n else "")),
    "trailing separator": map_lines(lambda n, line: line + ","),
    "trailing separator on rows": map_lines(lambda n, line: line + ("," if n else "")),
    "trailing separator on header": map_lines(lambda n, line: line + ("" if n else ",")),
    "separate accents": format_csv().replace("ü", "u\u0308").replace("é", "e\u0301"),
    "exponents": format_csv(price="{:E}".format),
    "year first with slashes": format_csv(day="{:%Y/%m/%d}".format),
    "zoned times": format_csv(day="{}T02:00:00+02:00".format),
    "aligned columns": format_csv("  ", cell="{:>11}", missing="NA"),
    "spaces and tabs": format_csv(" \t", missing="NA", cell='"{}"'),
    "aligned under row names": map_lines(lambda n, line: f"{n or ' '} {line}", format_csv(" ", missing="NA")),
    "aligned with tabs": format_csv("\t", missing="NA").replace("\tSüd", "\t\tSüd"),
    "one space": format_csv(" "),
    "numpy's header": "# " + format_csv(" ", missing="nan"),
    "decimal commas": format_csv(";", price=format_decimal_comma),
    "aligned decimal commas": format_csv("   ", price=format_decimal_comma, missing="NA"),
    "quoted decimal commas": format_csv(cell='"{}"', price=format_decimal_comma),
    "thousands": format_csv(cell='"{}"', price="{:,}".format),
    "thousands beside another column's decimals": format_csv(";", size="{:,}".format),
    "thousands points": format_csv(";", price=format_european, size=format_european),
    "thousands points beside another column's commas": format_csv(
        ";", size=format_european, price=format_decimal_comma
    ),
    "thousands spaces": format_csv(size=lambda n: f"{n:,}".replace(",", "\xa0")),
    "thousands apostrophes": format_csv(price=lambda n: f"{n:,}".replace(",", "'")),
    "title": "House prices\n\n" + format_csv(),
    "padded title": "House prices;;;\n" + format_csv(";"),
    "title with a comma": "Prices, 2024\n" + format_csv(";"),
    "title as wide as the names": "Prices, by size, 2024\n" + format_csv(),
    "title over aligned columns": "The prices of some houses that we sold\n" + format_csv("  ", missing="NA"),
    "export details": "Exported,2024-10-01,,\nBy,Ann,at,home\n\n" + format_csv(),
    "names of groups": "numbers,,labels,\n" + format_csv(),
    "comments": "# a, b, c, d\n" * 150 + map_lines(lambda n, line: line + ("\n# checked" if n == 3 else "")),
    "sep line": "sep=:\r\n" + format_csv(":"),
    "day first": format_csv(day="{:%d/%m/%Y}".format),
    "month first": format_csv(day="{:%m/%d/%y}".format),
    "points in dates": format_csv(";", day="{:%d.%m.%y %H:%M}".format, price=format_decimal_comma),
    "Stata's dates": format_csv(day=lambda day: f"{day:%d%b%Y}".lower()),
    "only some dates padded": format_csv(day=lambda day: f"{day}" if day.month < 3 else f"2024-{day.month}-{day.day}"),
    "year first, with a clock": format_csv(day=lambda day: f"2024/{day.month}/{day.day} 0:00"),
    "year first, with AM": format_csv(day="{} 12:00 AM".format),
    "month names": format_csv(day="{:%d-%b-%y}".format),
    "long month names": format_csv(cell='"{}"', day="{:%B %d, %Y %I:%M %p}".format),
    "n/a": format_csv(missing="n/a"),
    "NULL": format_csv(";", missing="NULL", price=format_decimal_comma),
}


@pytest.mark.parametrize("variant", UNAMBIGUOUS_VARIANTS)
def test_unambiguous_variant_needs_no_option(variant, tmp_path):
    assert_matches_clean_fit(write_file(tmp_path, UNAMBIGUOUS_VARIANTS[variant]))


@pytest.mark.parametrize("name", ["D.CSV", "it's [1]; (copy).csv", "données.txt", "plain"])
def test_unusual_file_name_is_read(name, tmp_path):
    assert_matches_clean_fit(write_file(tmp_path, format_csv(), name))


TOTAL = f"{sum(row[0] for row in ROWS)},{sum(row[1] or 0 for row in ROWS)}"
AMBIGUOUS_VARIANTS = {
    "currency": (format_csv(price="${}".format), r'symbols=\["\$"\]', {"symbols": "$"}),
    "currency and marks": (
        format_csv(";", price=lambda n: format_european(n) + " €"),
        r'symbols=\["€"\]',
        {"symbols": "€"},
    ),
    "percent": (format_csv(size="{}%".format), r'symbols=\["%"\]', {"symbols": "%"}),
    "Windows encoding": (format_csv().encode("cp1252"), "not utf-8.*encoding=", {"encoding": "cp1252"}),
    "UTF-16": (format_csv("\t").encode("utf-16"), "encoding=.*utf-16", {"encoding": "utf-16"}),
    "repeated names": (format_csv(header=["price", "size", "size", "day"]), "more than one.*names=", {"names": HEADER}),
    "no header": (format_csv().partition("\n")[2], "no column named price", {"names": HEADER, "header": False}),
    "year or day first": (format_csv(day="{:%d/%m/%y}".format), 'row 2.*dates="%d/%m/%y"', {"dates": "%d/%m/%y"}),
    "a stray mark": (format_csv(missing="?"), r'"\?" in row 5.*na=\["NA", "\?"\]', {"na": "?"}),
    "a spreadsheet error": (format_csv(missing="#DIV/0!"), "row 5.*spreadsheet's error.*na=", {"na": "#DIV/0!"}),
    "total with no label": (format_csv() + TOTAL + ",Süd,2024-01-01\n\n", "sum of the rows above", {"footer": 1}),
    "total and padded note": (format_csv() + TOTAL + ",,\n,,,\n,,A survey,\n", "row 10.*footer=2", {"footer": 2}),
    "closing note": (format_csv() + TOTAL + ",,\n\nSource: a survey\n", "row 12.*1 field.*footer=", {"footer": 2}),
}


@pytest.mark.parametrize("variant", AMBIGUOUS_VARIANTS)
def test_ambiguous_variant_error_names_the_option(variant, tmp_path):
    content, pattern, options = AMBIGUOUS_VARIANTS[variant]
    path = write_file(tmp_path, content)
    with pytest.raises(tr.TransregError, match=pattern):
        tr.lm(FORMULA, path)
    assert_matches_clean_fit(data_file(path, **options))


@pytest.mark.parametrize(
    ("content", "options", "pattern"),
    [
        ("y;x\n1;1,234\n2;1,5\n4;7\n", {"thousands": ","}, '"1,5" in row 3'),
        ("y;x\n1;1,5\n2;2.5\n4;7\n", {"decimal": ","}, '"2.5" in row 3'),
        ("y,x\n1,1\n2,2,5\n4,7\n", {}, "row 3 .* has 3 fields, but the header has 2"),
        ("y,x\n1,1,5\n2,2,5\n4,7,5\n", {}, "row 2 .* has 3 fields"),
        ("y,x\n1,1\n\n  \n2\n4,7\n", {}, "row 5 .* has 1 field"),
        ("y,x\n1,1\n2\n4,7\n5,1\n", {"footer": 1}, "row 3 .* has 1 field"),
        ('y,x,note\n1,1,a\n2,3,b\n3,1,"c\n4,7,d\n', {}, "row 4 .* opens a quote"),
        ("y,x\n1,01/02/2024\n2,03/04/2024\n", {}, '"%d/%m/%Y".* or .*"%m/%d/%Y"'),
        ("y,x\n1,2024-01-31\n2,2024-02-31\n3,2024-03-31\n", {}, '"2024-02-31" in row 3.*not a date'),
        ("y,x\n1,2024-01-31 10:00Z\n2,2024-02-01 10:00\n", {}, "only some have a zone"),
        ("y,x\n1,31/01/2024\n2,13/02/2024\n", {"dates": "%m/%d/%Y"}, 'dates="%d/%m/%Y"'),
        ("y,x\n" + "".join(f"{k % 3},{k}.5 kg\n" for k in range(20)), {}, 'symbols=."kg"'),
        ("y,x\n1,007\n2,012\n4,120\n", {}, '"007" in row 2.*Leading zeros'),
        ("y,x\n1,TRUE\n2,false\n4,?\n5,TRUE\n", {}, r'"\?" in row 4.*na='),
        ("y,x\n1,0\n2,1\n4,?\n5,n/a\n", {}, r'"\?" in row 4.*na='),
        ("1.5,2\n1,2\n3,5\n4,4\n", {"names": ["y", "x"]}, "row 1 .* has numbers"),
        ("y,x\n10.5,3\n20.25,7\n11,8\n13,2\n54.75,20\n", {}, "row 6 .* total"),
        ("y,x\n-10.512,3\n20.251,7\n11.333,8\n21.07,18\n", {}, "row 5 .* total"),
        ("g,y,x\na,1,2\nb,3,1\nTotal,4,1.5\n", {}, "row 4 .* labelled as a total.*footer=1"),
        ("g,y,x\na,1,2\na,3,1\na Total,4,9\nb,8,5\n", {}, "row 4 .* labelled as a total.*footer=0"),
        ("g,y,x\na,1,2\na,3,1\nMean,2,1.5\nb,8,5\nb,6,3\nMean,7,4\n", {}, "row 4 .* labelled as a total"),
        ("y,x\n1,31/01/2024\n2,15/02/2024\n3,20/03/2024\n4,today\n", {}, '"today" in row 5'),
        ("y,x\n1,2024-01-31\n2,2024-02-15\n3,2024-03-20\n4,now\n", {}, '"now" in row 5'),
        ("Herds\nx,Stock,,y\n,Cows,Bulls,\n1,2,3,4\n2,5,1,7\n", {}, "spans rows 2 and 3.*skip=1"),
        ("y,x\nkg,cm\n1,2\n2,5\n4,6\n", {}, "part of the header, pass skip=2"),
        ("y,x\n", {}, "the data is empty"),
        ("y,x", {}, "the data is empty"),
        ("", {}, "is empty"),
        ("\n\n", {}, "no header"),
        ("y,x\n1,2\n", {"names": ["a"]}, "names has 1"),
        ("y,x\n1,2\n", {"sheet": 1}, "sheet does not apply"),
        ("y,x\n1,2\n", {"text": "X"}, "Did you mean x"),
    ],
)
def test_invalid_file_error_names_the_cause(content, options, pattern, tmp_path):
    with pytest.raises(tr.TransregError, match=pattern):
        tr.lm("y ~ x", data_file(write_file(tmp_path, content), **options))


@pytest.mark.parametrize(
    ("cells", "options", "levels"),
    [
        (["007", "7", "07"], {}, ["007", "07", "7"]),
        (["1", "2", "3+"], {}, ["1", "2", "3+"]),
        (["10 mg", "20 mg", "5 mg"], {}, ["10 mg", "20 mg", "5 mg"]),
        (["EU", "NA", "US"], {"na": []}, ["EU", "NA", "US"]),
        (["1.10", "1.1", "1.2"], {"text": "x"}, ["1.1", "1.10", "1.2"]),
        (['"a,b"', '"c\nd"', '"e""f"'], {}, ["a,b", "c\nd", 'e"f']),
    ],
)
def test_codes_are_preserved_as_text(cells, options, levels, tmp_path):
    path = write_file(tmp_path, "x,y\n" + "".join(f"{cell},1\n" for cell in cells))
    matrix = tr.model_matrix("~ 0 + factor(x)", data_file(path, **options))
    assert list(matrix) == [f"factor(x){level}" for level in levels]


def test_one_column_with_decimal_commas(tmp_path):
    path = write_file(tmp_path, "y\n1,5\n2,5\n5\n")
    for data in (path, data_file(path, decimal=",")):
        assert tr.coef(tr.lm("y ~ 1", data)).tolist() == pytest.approx([3])


@pytest.mark.parametrize("code", ["-999", -999, -999.0, ["-999.00"]])
@pytest.mark.parametrize("written", ["-999", "-999.0", "-9.99e2"])
def test_numeric_na_marker_matches_by_value(code, written, tmp_path):
    assert_matches_clean_fit(data_file(write_file(tmp_path, format_csv(missing=written)), na=code))


def test_redundant_options_are_accepted(tmp_path):
    path = write_file(
        tmp_path, "Prices\n" + format_csv(";", price=format_european, day="{:%d/%m/%Y}".format) + "Source: us\n"
    )
    assert_matches_clean_fit(
        data_file(path, sep=";", decimal=",", thousands=".", dates="%d/%m/%Y", skip=1, footer=1, na="NA")
    )


DAYS = [(pd.Timestamp(day) - pd.Timestamp(0)).days for day in ("2024-02-01", "2024-04-03", "2065-01-31")]


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["2,899", "4,723", "100"], [2899, 4723, 100]),
        (["850", "1.200", "2.350"], [850, 1200, 2350]),
        (["$2,899", "$4,723", "$100"], [2899, 4723, 100]),
        (["1.5 kg", "?", "2 kg", "-", "3 kg"], [1.5, 2, 3]),
        (["01/02/2024", "03/04/2024"], DAYS[:2]),
        (["2/1/24", "4/3/24", "1/31/65"], DAYS),
        (["1", "#N/A", "2", "#DIV/0!"], [1, 2]),
        (["1", "2", "3", "?", "n/a", "-", "4", "5"], [1, 2, 3, 4, 5]),
    ],
)
def test_first_suggested_option_parses_the_column(cells, values, tmp_path):
    path, options = write_file(tmp_path, "x;y\n" + "".join(f"{cell};1\n" for cell in cells)), {}
    for _ in range(2):
        try:
            tr.model_matrix("~ 0 + I(x + 0)", data_file(path, **options))
        except tr.TransregError as error:
            options |= eval("dict(" + re.search(r"data_file\(path, (.*?)\) \(on", str(error))[1] + ")")
    assert options
    assert tr.model_matrix("~ 0 + I(x + 0)", data_file(path, **options)).iloc[:, 0].dropna().tolist() == values


def test_points_between_semicolons_are_read_as_decimal_with_a_warning(tmp_path):
    path = write_file(tmp_path, "y;x\n2.500;1\n3.750;2\n1.250;4\n")
    with pytest.warns(tr.TransregWarning, match='y has 2.500 .* thousands="."'):
        assert tr.coef(tr.lm("y ~ 1", path)).item() == pytest.approx(2.5)
    assert tr.coef(tr.lm("y ~ 1", data_file(path, decimal="."))).item() == pytest.approx(2.5)
    assert tr.coef(tr.lm("y ~ 1", data_file(path, thousands="."))).item() == pytest.approx(2500)
    assert tr.nobs(tr.lm("x ~ 1", path)) == 3


@pytest.mark.parametrize(
    ("rows", "mean"),
    [
        ("2.500;1.5%\n3.500;2%", 3),
        ("2.500;1,5%\n3.500;2%", 3000),
        ("2.500;1.5e3\n3.500;2", 3),
        ("2,500;1,000,000\n3,500;2", 3000),
    ],
)
def test_decimal_mark_is_inferred_from_another_column(rows, mean, tmp_path):
    data = data_file(write_file(tmp_path, "y;x\n" + rows), symbols="%")
    assert tr.coef(tr.lm("y ~ 1", data)).item() == pytest.approx(mean)


@pytest.mark.parametrize(
    "days",
    [
        ["1/13/2020 10:00", "1/14/2020", "1/15/2020 9:30"],
        ["13/02/2020", "2020-03-02", "14/02/2020"],  # as when Excel converts only the days up to 12
    ],
)
def test_mixed_date_formats_are_rejected(days, tmp_path):
    with pytest.raises(tr.TransregError, match="not a date like its others"):
        tr.lm("y ~ x", write_file(tmp_path, "y,x\n" + "".join(f"{y},{day}\n" for y, day in enumerate(days * 2))))


def test_misspelt_option_error_suggests_nearest_name():
    with pytest.raises(tr.TransregError, match=r"data_file has no argument named decimals\. Did you mean decimal"):
        data_file("d.csv", decimals=",")


def test_a_file_with_no_header_has_numbered_columns(tmp_path):
    path = write_file(tmp_path, "\ufeff1,2.5\n2,5\n3,6.5\n4,9\n")
    assert tr.coef(tr.lm("V2 ~ V1", data_file(path, header=False))).tolist() == pytest.approx([0.5, 2.1])


@pytest.mark.parametrize("cells", [["10 mg", "20 mg", "30 mg"], ["Ann Lee", "Bo Ray"], ["a", "b", "c", "d;e", "f"]])
def test_single_text_column_is_not_split(cells, tmp_path):
    matrix = tr.model_matrix("~ 0 + factor(x)", write_file(tmp_path, "\n".join(["x", *cells])))
    assert list(matrix) == [f"factor(x){cell}" for cell in cells]


@pytest.mark.parametrize(
    "content", ["g,h,\na,b,c\nd,e,f\n", "g,y\n\na,?\nd,4\n", "g\tx\ty\tz\tw\na\t\t\t\t1\nd\t\t\t\t2\n"]
)
def test_text_data_row_is_not_selected_as_header(content, tmp_path):
    assert tr.model_matrix("~ 0 + g", write_file(tmp_path, content)).to_dict("list") == {"ga": [1, 0], "gd": [0, 1]}


def test_levels_differing_only_in_case_warn(tmp_path):
    path = write_file(tmp_path, "g,y\nNorth,1\nnorth,2\nSouth,4\nSouth,6\n")
    with pytest.warns(tr.TransregWarning, match='"North" and "north"'):
        tr.lm("y ~ g", path)
    assert len(tr.coef(tr.lm("y ~ g", data_file(path, text="g")))) == 3


def test_timestamp_uses_calendar_of_its_utc_offset(tmp_path):
    path = write_file(tmp_path, "t\n2024-01-01T00:30:00+01:00\n2024-01-02T00:30:00+01:00\n")
    assert tr.model_matrix("~ I(weekdays(t) == 'Monday')", path).iloc[:, 1].tolist() == [1, 0]


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
def test_long_integer_ids_remain_distinct(suffix, tmp_path):
    frame = pd.DataFrame({"id": [10**18 + k for k in (1, 2, 1, 2)], "y": [1, 5, 3, 9]})
    path = tmp_path / f"d.{suffix}"
    if suffix == "xlsx":  # a spreadsheet can hold so many digits only as text
        frame.astype({"id": str}).to_excel(path, index=False)
    else:
        getattr(frame, f"to_{suffix}")(path, index=False)
    model = tr.lm("y ~ 0 + factor(id)", path)
    assert tr.coef(model).to_dict() == pytest.approx({f"factor(id){10**18 + 1}": 2, f"factor(id){10**18 + 2}": 7})
    assert tr.augment(model)["id"].tolist() == frame["id"].tolist()


def build_table_with_totals(layout, label="{} Total", digits=2):
    """Each letter of `layout` is a group's rows, its capital is their total, and * is the total of all."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": list("aaaabbbcdddd"), "x": rng.uniform(10, 90, 12), "y": rng.uniform(10, 90, 12)})

    def build_rows(letter):
        rows = frame if letter == "*" else frame[frame.g == letter.lower()]
        name = "All" if letter == "*" else label.format(letter)
        return rows if letter.islower() else pd.DataFrame([{"g": name, **rows[["x", "y"]].sum()}])

    return frame.round(digits), pd.concat(map(build_rows, layout)).round(digits).to_csv(index=False)


@pytest.mark.parametrize("layout", ["abcd*", "*abcd", "aAbBcCdD", "AaBbCcDd", "aAbBcCdD*", "*aAbBcCdD", "AaBbCcDd*"])
@pytest.mark.parametrize("table_options", [{}, {"label": "Summe", "digits": 0}, {"label": "Subtotal:"}])
def test_labelled_totals_are_excluded_at_any_position(layout, table_options, tmp_path):
    frame, content = build_table_with_totals(layout, **table_options)
    with pytest.warns(tr.TransregWarning, match=f"has {len(layout) - 4} rows? of totals") as caught:
        model = tr.lm("y ~ x", write_file(tmp_path, content), cluster="g")
    assert sum("totals" in str(warning.message) for warning in caught) == 1
    assert tr.coef(model).tolist() == pytest.approx(np.polyfit(frame.x, frame.y, 1)[::-1])
    assert tr.augment(model)["x"].tolist() == frame.x.tolist()


@pytest.mark.parametrize("ending", ["All,4,3", "Grand Total,4,", "All,2,1.5", "Total,4,3\nMean,2,1.5"])
def test_total_of_two_rows_is_excluded(ending, tmp_path):
    with pytest.warns(tr.TransregWarning, match="of totals"):
        assert tr.nobs(tr.lm("y ~ 1", write_file(tmp_path, "g,y,x\na,1,2\nb,3,1\n" + ending))) == 2


def test_level_named_total_is_retained_despite_chance_matches(tmp_path):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"brand": rng.choice(["Aral", "Esso", "Total"], 3000), "y": rng.integers(1, 6, 3000)})
    assert tr.nobs(tr.lm("y ~ brand", write_file(tmp_path, frame.to_csv(index=False)))) == 3000


@pytest.mark.parametrize("answer", ["Not at all", "All", "Average"])
def test_survey_answers_are_not_totals(answer, tmp_path):
    rng = np.random.default_rng(3)
    frame = pd.DataFrame(rng.integers(1, 6, (400, 8)), columns=list("yabcdefh"))
    frame = frame.assign(id=3_430_000_000 + frame.index, year=2020, answer=rng.choice([answer, "Very"], 400))
    frame.loc[399, "answer"] = answer
    assert tr.nobs(tr.lm("y ~ answer", write_file(tmp_path, frame.to_csv(index=False)))) == 400


def test_nested_subtotals_are_excluded(tmp_path):
    rows = "a,11 a,23 Total,34 b,17 b,45 Total,62 Total,96 c,13 c,58 Total,71 d,29 d,10 Total,39 Total,110 All,206"
    with pytest.warns(tr.TransregWarning, match="7 rows of totals"):
        model = tr.lm("y ~ 1", write_file(tmp_path, "\n".join(["g,y", *rows.split()])))
    assert tr.coef(model).item() == pytest.approx(206 / 8)


@pytest.mark.parametrize(
    "content",
    [
        "y,x\n1,2\n2,5\n3,7\n",
        "y,x\n1,1\n2,2\n1,3\n3,4\n2,5\n9,6\n",
        "y,x\n5,1000\n2,2000\n4,3000\n",
        "y,x\n3,0.4\n1,-1.2\n4,0.7\n1,0.9\n5,-0.5\n9,0.3\n",
        "y,x,g\n3,1,Kix\n1,5,Life\n9,2,Total\n",
        "y,x\n" + "".join(f"{k % 5},{2**k}\n" for k in range(20)),
        "y,x,g\n3,1,Ain\n1,5,Nord\n9,2,Somme\n",
        "y,x,g\n3,1,Kix\n1,5,Total\n9,2,Life\n2,2,All\n",
        "y,x\n3,1\n1,1\n4,2\n1,4\n5,8\n9,16\n2,32\n",
        "y,x\n3,1\n1,-1\n4,2\n1,-1\n5,1\n9,2\n",
        "y,x,g\n3,1,Total\n1,5,Part\n4,2,Part\n1,4,Total\n",
    ],
)
def test_an_ordinary_last_row_is_fitted(content, tmp_path):
    assert tr.nobs(tr.lm("y ~ x", write_file(tmp_path, content))) == content.count("\n") - 1


def test_unlabelled_opening_total_warns(tmp_path):
    path = write_file(tmp_path, "g,x,y\nWorld,81,672\na,11,103\nb,27,252\nc,43,317\n")
    with pytest.warns(tr.TransregWarning, match="first row .* looks like a total"):
        tr.lm("y ~ x", path)
    assert tr.coef(tr.lm("y ~ 1", data_file(path, footer=0), subset='g != "World"')).item() == pytest.approx(224)


def test_footer_zero_disables_total_detection(tmp_path):
    path = write_file(tmp_path, "y,x,cereal\n3,1,Kix\n1,5,Life\n4,6,Total\n")
    assert tr.nobs(tr.lm("y ~ x", data_file(path, footer=0))) == 3


def write_workbook(directory, **sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(directory / "d.XLSX")
    return directory / "d.XLSX"


def test_sheet_allows_margins_blank_rows_and_numbers_as_text(tmp_path):
    rows = [[None, *row] for row in [HEADER, *ROWS]]
    rows[2][1] = " 980.25"
    assert_matches_clean_fit(write_workbook(tmp_path, data=[[], *rows[:4], [], *rows[4:]]))


@pytest.mark.parametrize(
    ("sheets", "pattern", "options"),
    [
        ({"old": [HEADER, ROWS[0]], "data": [HEADER, *ROWS]}, "several sheets: old, data.*sheet=", {"sheet": "data"}),
        ({"new": [["région"], ["Süd"]], "data": [HEADER, *ROWS]}, "several sheets", {"sheet": 3}),
        ({"data": [HEADER, *ROWS, [13451.75, 10850]]}, "row 10.*total", {"footer": 1}),
        ({"data": [HEADER, *([v or "#N/A" for v in row] for row in ROWS)]}, '"#N/A" in row 5', {"na": "#N/A"}),
    ],
)
def test_ambiguous_sheet_error_names_the_option(sheets, pattern, options, tmp_path):
    path = write_workbook(tmp_path, **sheets)
    with pytest.raises(tr.TransregError, match=pattern):
        tr.lm(FORMULA, path)
    assert_matches_clean_fit(data_file(path, **options))


@pytest.mark.parametrize(
    "sheets",
    [
        {"notes": [["Hello"], ["rows", 8], ["by", "Ann"]], "data": [HEADER, *ROWS]},
        {"data": [HEADER, *ROWS], "key": [["column", "meaning"], ["price", "in euros"], ["size", "square feet"]]},
        {"data": [["Prices"], HEADER, *ROWS]},
        {"data": [HEADER, *([format_european(row[0]), row[1] and format_european(row[1]), *row[2:]] for row in ROWS)]},
        {"data": [HEADER, ["1250,5", *ROWS[0][1:]], *ROWS[1:]]},
    ],
)
def test_unambiguous_sheet_needs_no_option(sheets, tmp_path):
    assert_matches_clean_fit(write_workbook(tmp_path, **sheets))


def test_merged_cell_fills_each_spanned_row(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Trial"], ["g", "results"], [None, "y", "z"], ["a", 1, 0], [None, 3], ["b", 6, 1], [None, 8, 0]]:
        book.active.append(row)
    for cells in ("A1:C1", "A2:A3", "B2:C2", "A4:A5", "A6:A7", "B5:C5"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "d.xlsx")
    matrix = tr.model_matrix("~ 0 + g + y + z", tmp_path / "d.xlsx")
    assert matrix.to_dict("list") == {"ga": [1, 1, 0, 0], "gb": [0, 0, 1, 1], "y": [1, 3, 6, 8], "z": [0, 3, 1, 0]}


def test_numeric_cell_keeps_its_value_among_text_decimal_commas(tmp_path):
    path = write_workbook(tmp_path, data=[["x", "z"], [1.234, "2,5"], [5.678, "3,5"]])
    assert tr.model_matrix("~ 0 + x + z", path).to_dict("list") == {"x": [1.234, 5.678], "z": [2.5, 3.5]}


def test_percentage_cell_matches_text_percentage(tmp_path):
    book = openpyxl.Workbook()
    for row in [["x"], [0.07], ["20%"]]:
        book.active.append(row)
    book.active["A2"].number_format = "0%"
    book.save(tmp_path / "d.xlsx")
    assert tr.model_matrix("~ x", data_file(tmp_path / "d.xlsx", symbols="%"))["x"].tolist() == [7, 20]


def test_unknown_sheet_error_suggests_nearest_name(tmp_path):
    with pytest.raises(tr.DataError, match="Did you mean data"):
        tr.lm(FORMULA, data_file(write_workbook(tmp_path, data=[HEADER]), sheet="Data"))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("d.xlsx", "as a workbook"),
        ("d.parquet", "as a Parquet"),
        ("d.csv.gz", "cannot be read"),
        ("d.csv.zip", "cannot be read"),
        ("d.feather", "as a Feather"),
        ("d.dta", "as a .dta"),
        ("d.sav", "as a .sav"),
        ("d.sas7bdat", "as a .sas7bdat"),
        ("d.rds", "format="),
    ],
)
def test_wrong_file_format_is_reported(name, pattern, tmp_path):
    with pytest.raises(tr.DataError, match=pattern):
        tr.lm(FORMULA, write_file(tmp_path, format_csv(), name))


@pytest.mark.parametrize(
    "options",
    [
        {"sep": ";;"},
        {"decimal": "x"},
        {"decimal": ",", "thousands": ","},
        {"skip": -1},
        {"encoding": "no"},
        {"na": [None]},
    ],
)
def test_invalid_option_error_names_the_option(options):
    with pytest.raises(tr.TransregError, match=next(iter(options))):
        data_file("d.csv", **options)


def test_quoted_header_with_semicolons_is_not_split_as_whitespace(tmp_path):
    rows = [f'{k + 1}\N{NO-BREAK SPACE}000,5;{k};"diet {k % 2}"' for k in range(6)]
    (path := tmp_path / "chicks.csv").write_text("\n".join(['"weight";"time";"diet"', *rows]), "utf-8")
    assert tr.coef(tr.lm("weight ~ 0 + diet", path)).tolist() == pytest.approx([3000.5, 4000.5])
