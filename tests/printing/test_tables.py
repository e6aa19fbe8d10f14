"""What every table offers, and the layout of frames."""

import pickle

import numpy as np
import pandas as pd

from transreg import lm, summary
from transreg.printing import AnovaTable, FrameTable, build_model_blocks, render_text
from transreg.printing.numbers import format_numbers, round_decimals


def make_anova_table():
    columns = {"Df": np.array([1, 4]), "Sum Sq": np.array([1 / 3, 2.0]), "F value": np.full(2, np.nan)}
    return AnovaTable(("Title", ""), ("x", "Residuals"), {**columns, "Pr(>F)": np.full(2, np.nan)}, ("A note.",))


def test_anova_table_keeps_all_nan_columns_and_appends_notes():
    assert [line.rstrip() for line in str(make_anova_table()).splitlines()] == [
        "Title",
        "",
        "          Df  Sum Sq F value Pr(>F)",
        "x          1 0.33333",
        "Residuals  4 2.00000",
        "A note.",
    ]


def test_table_repr_equals_str_and_survives_pickling():
    table = make_anova_table()
    assert repr(table) == str(table) == str(pickle.loads(pickle.dumps(table)))
    assert table._repr_html_() == table.to_html()


def test_to_frame_returns_unrounded_copy():
    for table in (make_anova_table(), FrameTable((), make_anova_table().to_frame())):
        frame = table.to_frame()
        assert list(frame.index) == ["x", "Residuals"]
        assert list(frame.columns) == ["Df", "Sum Sq", "F value", "Pr(>F)"]
        frame.loc["x", "Sum Sq"] = 0
        assert table.to_frame().loc["x", "Sum Sq"] == 1 / 3


def test_frame_table_formats_each_column_dtype():
    frame = pd.DataFrame(
        {
            "formula": ["y ~ x", None],
            "df": pd.array([3, None], dtype="Int64"),
            "aic": [419.157, np.nan],
            "best": [True, False],
            "p_value": [0.012345678, 1e-30],
        },
        index=["a", "bb"],
    )
    assert str(FrameTable((), frame)).splitlines() == [
        "   formula df   aic  best p_value",
        "a  y ~ x    3 419.2  TRUE 0.01235",
        "bb NA      NA    NA FALSE < 2e-16",
    ]


def test_empty_frame_table_renders_headers():
    table = FrameTable(("Nothing found",), pd.DataFrame({"estimate": []}))
    assert str(table) == "Nothing found\n estimate"
    assert "estimate" in table.to_markdown()
    assert "estimate" in table.to_html()


def test_name_wider_than_console_wraps_to_separate_line():
    lines = render_text(build_model_blocks("lm()", ["a" * 90, "b"], [1, 2], ["A note."])).splitlines()
    assert [line.strip() for line in lines[5:]] == ["a" * 90, "1", "b", "2", "A note."]


def test_residual_of_exactly_fitted_row_prints_as_zero():
    table = summary(lm("y ~ g", {"y": [0.1, 0.3, 0.7, 1.1, 0.35], "g": list("aabcd")}))
    assert "-0.1  0.1  0.0  0.0  0.0" in str(table)


def test_tiny_numbers_break_ties_as_in_r():
    assert format_numbers([round_decimals(9.633511e-19, 23), 1e-5], 4) == ["9.634e-19", "1.000e-05"]
