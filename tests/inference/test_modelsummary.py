"""Tables of several models. The expected values for mtcars are from R."""

import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

import transreg as tr

CARS, MPG = map(tr.datasets.load, ("mtcars", "mpg"))
SMALL, LARGE = tr.lm("mpg ~ wt", CARS), tr.lm("mpg ~ hp + wt", CARS)
CROSSED = tr.lm("hwy ~ displ * drv + factor(cyl)", MPG)


def parse_cells(table):
    root = ElementTree.fromstring(table.to_html())
    return [["".join(cell.itertext()) for cell in row] for row in root.iter("tr")]


def get_row_labels(table):
    return [row[0] for row in parse_cells(table)[2:] if row[0]]


def test_default_table_layout():
    assert parse_cells(tr.modelsummary(SMALL, LARGE)) == [
        ["", "(1)", "(2)"],
        ["Response", "mpg", "mpg"],
        ["(Intercept)", "37.285", "37.227"],
        ["", "(1.878)", "(1.599)"],
        ["wt", "-5.344", "-3.878"],
        ["", "(0.559)", "(0.633)"],
        ["hp", "", "-0.0318"],
        ["", "", "(0.0090)"],
        ["Observations", "32", "32"],
        ["R²", "0.753", "0.827"],
        ["Adjusted R²", "0.745", "0.815"],
        ["Standard errors", "ordinary", "ordinary"],
    ]


def test_decimal_points_align_and_small_estimates_keep_digits():
    data = CARS.assign(tiny=CARS.hp * 1e4, huge=CARS.qsec / 1e5)
    text = str(tr.modelsummary(tr.lm("mpg ~ wt + tiny + huge", data), stars=True))
    numbers = [line for line in text.splitlines() if re.search(r"\d\.\d+[)*+]*$", line) and "p <" not in line]
    assert len(numbers) == 8
    assert len({line.rindex(".") for line in numbers}) == 1
    assert "-0.0000018" in text and "(43922)" in text


def test_stars_conf_int_and_digits_format_cells():
    assert parse_cells(tr.modelsummary(LARGE, stars=True))[4] == ["hp", "-0.0318**"]
    table = tr.modelsummary(LARGE, stars={"***": 0.01, "*": 0.1}, conf_int=True, digits=2)
    assert parse_cells(table)[6:8] == [["wt", "-3.88***"], ["", "[-5.17, -2.58]"]]
    assert str(table).endswith("* p < 0.1, *** p < 0.01")


def test_to_frame_is_unrounded():
    frame = tr.modelsummary(SMALL, LARGE, names=["a", "b"], stats=["aic", "nobs"]).to_frame()
    assert_allclose(frame.loc[("hp", "estimate")], [np.nan, -0.03177295], rtol=1e-6)
    assert_allclose(frame.loc[("", "aic"), ["a", "b"]], [166.0294, 156.6523], rtol=1e-6)


def test_exponentiate_gives_intervals_or_delta_method_errors():
    logged = tr.lm("log10(mpg) ~ wt", CARS)
    assert "confidence intervals" in str(tr.modelsummary(SMALL, logged, exponentiate=[False, True]))
    (slope, _), covariance = np.polyfit(CARS.wt, np.log(CARS.mpg), 1, cov=True)
    frame = tr.modelsummary(logged, exponentiate=True, conf_int=False, keep="wt").to_frame()
    assert_allclose(frame.iloc[:2, 0], [np.exp(slope), np.exp(slope) * covariance[0, 0] ** 0.5])


def test_interaction_rows_match_in_any_variable_order():
    table = tr.modelsummary(tr.lm("mpg ~ wt * hp", CARS), tr.lm("mpg ~ hp * wt", CARS), keep="hp:wt")
    assert parse_cells(table)[2] == ["wt:hp", "0.0278", "0.0278"]


def test_keep_and_drop_accept_coefficients_terms_variables_and_patterns():
    def get_displayed_labels(**options):
        return get_row_labels(tr.modelsummary(CROSSED, stats=[], **options))[:-1]

    assert get_displayed_labels(keep=["drv", "displ"]) == ["drvf", "drvr", "displ"]
    assert get_displayed_labels(keep=re.compile("r$")) == ["drvr", "displ:drvr"]
    assert get_displayed_labels(drop=["cyl", "displ:drv", "(Intercept)", "drvf"]) == ["displ", "drvr"]
    assert "Fitted but not shown: factor(cyl)." in str(tr.modelsummary(CROSSED, drop="cyl"))


def test_labels_apply_to_levels_interactions_and_response():
    names = {"hwy": "mileage", "displ": "engine", "drv": "drive", "drvr": "rear", "cyl": "cylinders", "nobs": "Cars"}
    table = tr.modelsummary(CROSSED, labels=names)
    assert parse_cells(table)[1] == ["Response", "mileage"]
    assert get_row_labels(table)[1:5] == ["engine", "drive: f", "rear", "cylinders: 5"]
    assert get_row_labels(table)[8:10] == ["engine \N{MULTIPLICATION SIGN} rear", "Cars"]


def test_likelihoods_of_different_responses_are_flagged():
    assert "cannot be compared" in str(tr.modelsummary(SMALL, tr.lm("log(mpg) ~ wt", CARS), stats="aic"))
    assert "cannot be compared" not in str(tr.modelsummary(SMALL, LARGE, stats="aic"))


def test_aliased_coefficient_has_note():
    with pytest.warns(tr.TransregWarning):
        table = tr.modelsummary(tr.lm("mpg ~ wt + I(2 * wt)", CARS))
    assert ["I(2 * wt)", "NA"] in parse_cells(table) and "NA: " in str(table)


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="needs pdflatex on the PATH")
def test_latex_of_every_table_compiles(tmp_path):
    special_labels = {"wt": r"\input{x} 5% & $a_b^2$ #~", "hp": '[a] "b" <c|d> `e`', "mpg": "* Δβ₂"}
    tables = [
        tr.modelsummary(SMALL, LARGE, labels=special_labels, stars=True, conf_int=has_intervals)
        for has_intervals in (False, True)
    ]
    tables += [verb(CROSSED) for verb in (tr.summary, tr.anova, tr.diagnose, tr.interpret, tr.bp_test, tr.boxcox)]
    tables += [
        tr.modelsummary(*[SMALL, LARGE] * 4, stars=True, conf_int=has_intervals) for has_intervals in (False, True)
    ]
    body = "\n\n".join(table.to_latex() for table in tables)
    page = f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{body}\n\\end{{document}}"
    (tmp_path / "page.tex").write_text(page, "utf-8")
    process = subprocess.run(["pdflatex", "-halt-on-error", "page.tex"], cwd=tmp_path, capture_output=True, timeout=120)
    assert process.returncode == 0, process.stdout[-2000:]
    assert b"Overfull \\hbox" not in process.stdout


@pytest.mark.parametrize(
    ("models", "options", "message"),
    [
        ((), {}, "at least one"),
        (([SMALL, LARGE],), {}, r"modelsummary\(\*models\)"),
        ((CARS,), {}, "needs a model"),
        ((SMALL, LARGE), {"names": ["a", "a"]}, "different name for each"),
        ((SMALL,), {"keep": "wtt"}, "Did you mean wt"),
        ((SMALL,), {"drop": 1}, "must name"),
        ((SMALL,), {"stats": "rsquared"}, "Did you mean r_squared"),
        ((SMALL,), {"stars": [0.05]}, "dict of p-values"),
        ((SMALL,), {"labels": {"wtt": "weight"}}, "Did you mean wt"),
        ((SMALL,), {"labels": ["weight"]}, "must be a dict"),
        ((SMALL,), {"exponentiate": True}, "log"),
        ((SMALL,), {"exponentiate": [True, False]}, "for each model"),
        ((SMALL,), {"digits": -1}, "from 0 to 15"),
    ],
)
def test_invalid_argument_raises(models, options, message):
    with pytest.raises(tr.TransregError, match=message):
        tr.modelsummary(*models, **options)


def test_each_model_uses_its_default_covariance():
    models = tr.update(SMALL, vcov="HC3"), tr.update(SMALL, vcov="HC1", cluster="cyl"), SMALL
    table = tr.modelsummary(*models)
    assert parse_cells(table)[5] == ["", "(0.738)", "(0.960)", "(0.559)"]
    assert parse_cells(table)[-1] == ["Standard errors", "HC3", "by cyl", "ordinary"]
    assert "(2): Errors are clustered (HC1) by cyl (3 clusters)." in str(table)
    assert parse_cells(tr.modelsummary(*models, vcov="iid"))[5] == ["", *["(0.559)"] * 3]


def test_table_combines_lm_glm_and_fixed_effects():
    logit, within = tr.glm("am ~ wt", CARS, "binomial"), tr.lm("mpg ~ wt | cyl", CARS)
    cells_by_label = {row[0]: row[1:] for row in parse_cells(tr.modelsummary(SMALL, within, logit))}
    assert cells_by_label["Model"] == ["linear", "linear", "binomial"]
    assert cells_by_label["wt"] == ["-5.344", "-3.206", "-4.024"]
    assert cells_by_label["Fixed effects: cyl"] == ["No", "Yes", "No"]
    assert (cells_by_label["Within R²"], cells_by_label["AIC"]) == (["", "0.392", ""], ["", "", "23.2"])


def test_notes_list_subset_weights_and_offset():
    weighted = tr.lm("mpg ~ wt + offset(log(hp))", CARS, weights="disp", subset="cyl > 4")
    text = str(tr.modelsummary(SMALL, weighted, labels={"disp": "size"}))
    assert "(2): Subset: cyl > 4.\n(2): Weights: size.\n(2): Offset: log(hp)." in text


def test_binomial_response_shows_success_level():
    model = tr.glm("gears ~ wt", CARS.assign(gears=np.where(CARS["am"], "manual", "automatic")), "binomial")
    assert parse_cells(tr.modelsummary(model))[1] == ["Response", "gears = manual"]


def test_differing_reference_level_has_note():
    all_levels, no_rear, no_four = (tr.lm("hwy ~ drv", MPG, subset=f"drv != '{level}'") for level in "xr4")
    assert "reference level" not in str(tr.modelsummary(all_levels, no_rear))
    assert "(2): The contrasts or reference level of drv differ" in str(tr.modelsummary(all_levels, no_four))
    assert "reference level of drv" in str(tr.modelsummary(all_levels, tr.lm("hwy ~ drv - 1", MPG)))


def test_fixed_effect_rows_match_in_any_order_and_use_labels():
    models = (tr.lm(f"hwy ~ displ | {factors}", MPG, cluster="manufacturer") for factors in ("drv:year", "year:drv"))
    table = tr.modelsummary(*models, labels={"drv": "wheels", "manufacturer": "maker"})
    assert [row[1:] for row in parse_cells(table) if row[0].startswith("Fixed")] == [["Yes", "Yes"]]
    assert "drv" not in str(table) and "manufacturer" not in str(table)


def test_glm_loaded_without_data_uses_wald_intervals(tmp_path):
    model = tr.glm("am ~ wt", CARS, "binomial")
    tr.save(model, tmp_path / "m.json")
    table = tr.modelsummary(model, tr.load(tmp_path / "m.json"), conf_int=True)
    # R's confint and confint.default
    assert_allclose(table.to_frame().loc[("wt", "conf_low")], [-7.69893, -6.839293], atol=1e-3)
    assert "(1): Intervals are from the profile likelihood." in str(table)


def test_intervals_are_computed_only_for_displayed_coefficients(monkeypatch):
    model, requested = tr.glm("am ~ hp + wt", CARS, "binomial"), []
    compute_intervals = type(model).compute_confidence_intervals

    def record_columns(self, estimate, columns, *arguments):
        requested.extend(columns)
        return compute_intervals(self, estimate, columns, *arguments)

    monkeypatch.setattr(type(model), "compute_confidence_intervals", record_columns)
    tr.modelsummary(model, keep="wt", exponentiate=True)
    assert requested == [2]
