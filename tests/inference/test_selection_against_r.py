"""Type 2 and 3 tests, drop1, add1, step and update, against recorded results of R and car."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from transreg import add1, anova, coef, drop1, lm, step, update

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "selection.json").read_text())
DATA = pd.DataFrame(RECORDED["data"])

pytestmark = pytest.mark.filterwarnings("ignore:no coefficient can be estimated", "ignore:terms of the scope")
each_case = pytest.mark.parametrize("case", RECORDED["cases"], ids=lambda case: case["formula"])


def fit_case(case):
    options = {name.replace(".", "_"): value.removeprefix("na.") for name, value in case.get("options", {}).items()}
    return lm(case["formula"], DATA, **options)


def get_numeric_values(table):
    return table.to_frame().select_dtypes("number").to_numpy(float)


def assert_matches_recording(table, recorded):
    np.testing.assert_allclose(get_numeric_values(table), np.array(recorded["values"], float), rtol=1e-8, atol=1e-9)
    lines = [line.rstrip() for line in str(table).strip("\n").splitlines() if "use sum contrasts" not in line]
    assert lines == recorded["text"].splitlines()


@each_case
def test_term_tables_match_r(case):
    model = fit_case(case)
    assert_matches_recording(drop1(model, test="F"), case["drop1"])
    assert_matches_recording(add1(model, case["scope"], test="F"), case["add1"])
    for kind in (2, 3):
        if f"type{kind}" in case:  # car has no type 3 tests for an aliased model
            assert_matches_recording(anova(model, type=kind), case[f"type{kind}"])


@each_case
def test_step_matches_r(case):
    selected = step(fit_case(case), {"lower": case["lower"], "upper": case["scope"]}, case["direction"], case["k"])
    assert selected.formula == case["final"]
    assert list(coef(selected).index) == case["names"]
    np.testing.assert_allclose(coef(selected), np.array(case["coef"], float), rtol=1e-8)
    path = np.array(case["path"]["values"], float)
    # R takes rows with zero weight off the residual df twice, and prints rounding error for a move with no df.
    if case.get("options", {}).get("weights") == "w0" or (path[:, 0] == 0).any():
        np.testing.assert_allclose(
            get_numeric_values(selected.path)[:, [0, 1, 3]], path[:, [0, 1, 3]], rtol=1e-8, atol=1e-9
        )
    else:
        assert_matches_recording(selected.path, case["path"])


def test_statistic_and_scope_options_match_r():
    small, middle, large, model = (lm(f"y ~ {right}", DATA) for right in ("x", "x + a", "poly(x, 2) * a", "x * a + z"))
    tables = {
        "chisq": anova(small, middle, large, test="Chisq"),
        "cp": anova(small, middle, large, test="Cp"),
        "untested": anova(small, large, test=None),
        "drop1": drop1(model),
        "drop1_chisq": drop1(model, test="Chisq", k=3),
        "drop1_named": drop1(model, "~ x + a", test="F"),
        "add1_chisq": add1(model, "~ . + b + u", test="Chisq"),
        "add1_listed": add1(small, ["b", "u:z"], test="F"),
        "intercept": anova(lm("y ~ 1", DATA), type=2),
    }
    for name, recorded in RECORDED["others"].items():
        assert_matches_recording(tables[name], recorded)


@pytest.mark.parametrize("case", RECORDED["updates"], ids=lambda case: case["old"])
def test_update_expands_dot_as_r_does(case):
    model = lm(case["old"], DATA[["y", "x", "z", "a", "u"]])
    assert update(model, case["new"], DATA).formula == case["updated"]
