"""Effect and interaction contrasts, trends, Dunnett's adjustment and `i()`, against R."""

import json
from pathlib import Path

import numpy as np
import pytest

import transreg as tr
from helpers import assert_close
from transreg.effects import multiplicity

EXPECTED = json.loads((Path(__file__).parents[1] / "fixtures/comparisons.json").read_text("utf-8"))
MPG = tr.datasets.load("mpg")
CROSSED = tr.lm("log(hwy) ~ drv * factor(year) + displ", MPG)
CURVED = tr.lm("hwy ~ poly(displ, 2) * drv + factor(year)", MPG)
COLUMNS = ["estimate", "std_error", "df", "conf_low", "conf_high", "statistic", "p_value"]
TABLES = {
    "eff": lambda: tr.contrast(tr.emmeans(CROSSED, "drv", by="year"), "eff"),
    "pairwise": lambda: tr.contrast(tr.emmeans(CROSSED, ["drv", "year"]), interaction=True),
    "consec": lambda: tr.contrast(tr.emmeans(CROSSED, ["year", "drv"]), "consec", "fdr", interaction=True),
    "curved": lambda: tr.emtrends(CURVED, "drv", "displ"),
    "at": lambda: tr.emtrends(CURVED, "displ", "displ", by="drv", at={"displ": [2, 5]}),
    "logged": lambda: tr.pairs(tr.emtrends(tr.lm("hwy ~ log(displ) * drv", MPG), "drv", "log(displ)")),
}


@pytest.mark.parametrize("name", TABLES)
def test_table_matches_emmeans(name):
    actual = TABLES[name]().to_frame().filter(COLUMNS)
    assert_close(actual, np.array(EXPECTED[name])[:, : actual.shape[1]], rtol=1e-6)


def test_dunnett_p_values_match_multivariate_t():
    actual = tr.contrast(tr.emmeans(tr.lm("hwy ~ class", MPG), "class"), "trt.vs.ctrl").to_frame()["p_value"]
    assert_close(actual, EXPECTED["dunnett"], rtol=1e-4)


def test_dunnett_quadrature_matches_sidak_for_independent_tests():
    t = np.array([0.5, 2.0, 4.0, 9.0])
    actual = multiplicity.build_dunnett_tail(np.eye(200), np.inf)(t)
    assert_close(actual, multiplicity.build_sidak_tail(200, np.inf)(t), rtol=1e-5)


@pytest.mark.parametrize("formula", EXPECTED["indicators"])
def test_indicators_match_fixest(formula):
    actual, expected = tr.coef(tr.lm(formula, MPG)), EXPECTED["indicators"][formula]
    assert list(actual.index) == list(expected)
    assert_close(actual, list(expected.values()), rtol=1e-8)


def test_indicators_propagate_missing_values_and_have_slopes():
    model = tr.lm("hwy ~ i(drv, displ, ref = 'f')", MPG)
    assert tr.predict(model, {"drv": ["f", None, "f"], "displ": [2, 2, None]}).isna().tolist() == [False, True, True]
    slopes = tr.slopes(model, "displ", {"drv": ["4", "f", "r"], "displ": 3})["estimate"]
    assert_close(slopes, [tr.coef(model).iloc[1], 0, tr.coef(model).iloc[2]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tr.lm("hwy ~ i(cyl, ref = 7)", MPG), "7, which is not a level"),
        (lambda: tr.lm("hwy ~ i(year, ref = c(1999, 2008))", MPG), "no level to estimate"),
        (lambda: tr.emtrends(CURVED, "year", "drv"), "one numeric predictor"),
        (lambda: tr.contrast(tr.emmeans(CURVED, "drv"), interaction=True), "two or more variables"),
    ],
)
def test_invalid_argument_is_named(call, message):
    with pytest.raises(tr.TransregError, match=message):
        call()
