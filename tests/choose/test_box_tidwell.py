"""Powers of predictors, against car and against general nonlinear least squares."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize

from transreg import TransregError, TransregWarning, box_tidwell, datasets, lm

RECORDED = json.loads((Path(__file__).parents[1] / "fixtures" / "choose.json").read_text())["tidwell"]


@pytest.mark.parametrize("case", RECORDED, ids=lambda case: case["formula"])
def test_matches_car(case):
    table = box_tidwell(lm(case["formula"], datasets.load(case["data"])), case["variables"]).to_frame()
    assert list(table.index) == case["variables"]
    for column in ("estimate", "statistic", "p_value"):
        assert_allclose(table[column], case[column], rtol=2e-6)


@pytest.mark.parametrize(("power", "intercept"), [(-2, True), (0.3, True), (5, True), (1.7, False)])
def test_weighted_estimate_and_error_match_curve_fit(power, intercept):
    rng = np.random.default_rng(3)
    x, w, o = rng.uniform(0.5, 2, 200), rng.uniform(1, 4, 200), rng.normal(size=200)
    y = intercept + 2 * x**power + rng.normal(0, 0.05, 200) / np.sqrt(w)
    model = lm(f"y ~ {int(intercept)} + x + offset(o)", {"x": x * 1e6, "y": y + o, "w": w, "o": o}, weights="w")
    start = [power, 2, 1] if intercept else [power, 2]
    fit, cov = optimize.curve_fit(lambda x, p, b, a=0: a + b * x**p, x, y, start, w**-0.5, xtol=1e-13, ftol=1e-13)
    row = box_tidwell(model, "x").to_frame().loc["x"]
    assert_allclose([row["estimate"], row["std_error"]], [fit[0], cov[0, 0] ** 0.5], rtol=1e-5)


def test_diverging_power_is_nan():
    x = np.arange(1.0, 13)
    with pytest.warns(TransregWarning, match="no finite power of x"):
        table = box_tidwell(lm("y ~ x", {"x": x, "y": [0.1, -0.1] * 5 + [-0.3, 9]}), "x").to_frame()
    assert np.isnan(table["estimate"].item())


@pytest.mark.parametrize(
    ("formula", "variables", "pattern"),
    [
        ("mpg ~ wt", "wtt", "Did you mean wt"),
        ("mpg ~ wt", [], "at least one"),
        ("mpg ~ wt", 3, "name of a predictor"),
        ("mpg ~ log(wt)", "wt", r'as in "log\(wt\)"'),
        ("mpg ~ factor(cyl)", "cyl", "is a factor"),
        ("mpg ~ wt * hp", "wt", "also in wt:hp"),
        ("mpg ~ am", "am", r"I\(am \+ 1\)"),
        ("mpg ~ I(am + 1)", "I(am+1)", "three distinct values"),
    ],
)
def test_rejects_invalid_arguments(formula, variables, pattern):
    with pytest.raises(TransregError, match=pattern):
        box_tidwell(lm(formula, datasets.load("mtcars")), variables)


def test_absorbed_factors_match_dummies():
    data = datasets.load("mpg")
    absorbed, dummies = (box_tidwell(lm(f"hwy ~ displ {sign} class", data), "displ").to_frame() for sign in "|+")
    assert np.allclose(absorbed, dummies, rtol=1e-5)
