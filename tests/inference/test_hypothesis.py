"""Parsing of hypotheses, and the options and errors of the other tests and tables."""

import numpy as np
import pytest

import transreg as tr
from transreg.inference.restrictions import parse_equation

MPG = tr.datasets.load("mpg")
CARS = tr.datasets.load("cars")
NAMES = "(Intercept)", "x", "x:gb", "poly(x, 2)1", "age18", "age18-25", "cut(z, 2)(-1,4]", "I(a == b)TRUE", "`a b`"


@pytest.mark.parametrize(
    ("text", "weights", "value"),
    [
        ("x", {"x": 1}, 0),
        ("(Intercept) == 1e2", {"(Intercept)": 1}, 100),
        ("x + x:gb = 1 - x", {"x": 2, "x:gb": 1}, 1),
        ("2x = .5 x:gb", {"x": 2, "x:gb": -0.5}, 0),
        ("poly(x,2)1 * 3 = -2", {"poly(x, 2)1": 3}, -2),
        ("age18-25 = 0", {"age18-25": 1}, 0),
        ("age18 - 25 = 0", {"age18": 1}, 25),
        ("(x + (Intercept)) / 2 = cut(z, 2)(-1,4]", {"x": 0.5, "(Intercept)": 0.5, "cut(z, 2)(-1,4]": -1}, 0),
        ("I(a == b)TRUE=-`a b`", {"I(a == b)TRUE": 1, "`a b`": 1}, 0),
    ],
)
def test_equation_parses_to_weights_and_constant(text, weights, value):
    assert parse_equation(text, NAMES).tolist() == [*(weights.get(name, 0) for name in NAMES), value]


@pytest.mark.parametrize(
    ("hypotheses", "message"),
    [
        ("dsipl = 0", "Did you mean displ"),
        ("drv = 0", "no coefficient named drv"),
        ("displ * cyl = 1", "must be linear"),
        ("1 / displ", "must be linear"),
        ("displ / 0", "infinite or undefined"),
        ("1e999 displ = 1e999 displ", "infinite or undefined"),
        ("displ = cyl = 0", "one linear equation"),
        ("displ > 0", "no coefficient named displ > 0"),
        ("displ = displ", "says nothing"),
        ("displ =", "missing here"),
        ("", "missing here"),
        ("(displ", "closing parenthesis"),
        ("(" * 999, "too deeply"),
        ("print('x')", "no coefficient named"),
        (["displ = 0", "2 * displ = 1"], "repeats or contradicts"),
        ([], "must be equations"),
        ([[0, 1]], "5 weights"),
        (None, "must be equations"),
    ],
)
def test_invalid_hypothesis_raises(hypotheses, message):
    with pytest.raises(tr.TransregError, match=message):
        tr.linear_hypothesis(tr.lm("hwy ~ displ + cyl + drv", MPG), hypotheses)


def test_hypothesis_equals_anova_of_restricted_model():
    m = tr.lm("hwy ~ displ + cyl + drv", MPG)
    expected = tr.anova(tr.lm("hwy ~ I(displ + cyl) + I(drv == 'r') + offset(3 * (drv == 'f'))", MPG), m).to_frame()
    np.testing.assert_allclose(tr.linear_hypothesis(m, ["displ = cyl", "drvf = 3"]).to_frame(), expected)
    np.testing.assert_allclose(
        tr.linear_hypothesis(m, [[0, 1, -1, 0, 0], [0, 0, 0, 1, 0]], [0, 3]).to_frame(), expected
    )


def test_hypothesis_on_aliased_coefficient_raises():
    with pytest.warns(tr.TransregWarning):
        m = tr.lm("dist ~ speed + I(2 * speed)", CARS)
    with pytest.raises(tr.TransregError, match=r"I\(2 \* speed\) is aliased"):
        tr.linear_hypothesis(m, "I(2 * speed) = 0")


@pytest.mark.parametrize(
    ("formula", "test", "message"),
    [
        ("hwy ~ 1", tr.bp_test, "varformula"),
        ("hwy ~ displ", lambda m: tr.bp_test(m, "hwy ~ cyl"), "no left side"),
        ("hwy ~ displ", lambda m: tr.bp_test(m, "ifelse(cty > 30, NA, cty)"), "missing values"),
        ("hwy ~ drv", tr.reset_test, "nothing to add"),
        ("hwy ~ 1", tr.reset_test, "nothing to add"),
        ("hwy ~ drv", lambda m: tr.reset_test(m, type="regressor"), "numeric regressors"),
        ("hwy ~ displ", lambda m: tr.reset_test(m, 1), "whole numbers"),
        ("hwy ~ displ", lambda m: tr.confint(m, 0.9), "level=0.9"),
        ("hwy ~ displ", lambda m: tr.confint(m, "disp"), "Did you mean displ"),
        ("sqrt(hwy) ~ displ", lambda m: tr.tidy(m, exponentiate=True), "is a log"),
    ],
)
def test_inapplicable_test_raises_with_reason(formula, test, message):
    with pytest.raises(tr.TransregError, match=message):
        test(tr.lm(formula, MPG))


def test_reset_df_excludes_aliased_powers():
    small, large = (tr.lm(f"dist ~ poly(speed, {degree}, raw = TRUE)", CARS) for degree in (2, 6))
    extended = tr.lm("dist ~ poly(speed, 4, raw = TRUE) + I(speed^6)", CARS)
    assert tr.reset_test(small, 2, "regressor").df == (1, 46)
    assert tr.reset_test(large, 2).df == (1, 42)
    assert tr.reset_test(small, type="regressor").p_value == pytest.approx(
        tr.anova(small, extended).to_frame()["Pr(>F)"].iloc[1]
    )


def test_reset_is_accurate_with_large_response_mean():
    shifted = tr.reset_test(tr.lm("I(dist + 1e9) ~ speed", CARS))
    assert shifted.statistic == pytest.approx(tr.reset_test(tr.lm("dist ~ speed", CARS)).statistic, rel=1e-10)


def test_bp_statistic_is_nan_for_equal_squared_residuals():
    assert np.isnan(tr.bp_test(tr.lm("y ~ g", {"y": [0.1, 0.3, 0.7, 0.9], "g": list("aabb")})).statistic)


def test_confint_selects_coefficients_by_name():
    m = tr.lm("hwy ~ displ + drv", MPG)
    assert tr.confint(m, ["drvr", "displ"], 0.9).equals(tr.confint(m, level=0.9).loc[["drvr", "displ"]])


@pytest.mark.parametrize(
    "response", ["log(dist, 2)", "np.log(dist)", "(log10(dist))", "boxcox(dist, 0)", "100 * log(dist)", "-log(dist)"]
)
def test_exponentiated_estimates_are_invariant_to_log_base(response):
    actual, expected = (tr.tidy(tr.lm(f"{y} ~ speed", CARS), True, exponentiate=True) for y in (response, "log(dist)"))
    columns = ["estimate", "conf_low", "conf_high"]
    np.testing.assert_allclose(actual[columns], expected[columns])


def test_alm_summary_matches_greybox():
    table = tr.summary(m := tr.lm("log(dist) ~ log(speed)", CARS), style="alm")
    # The figures are those that greybox prints for this model.
    assert [line.rstrip() for line in str(table).splitlines()] == [
        "Response variable: log(dist)",
        "Distribution used in the estimation: Normal",
        "Loss function used in estimation: MSE",
        "Coefficients:",
        "            Estimate Std. Error Lower 2.5% Upper 97.5%",
        "(Intercept)  -0.7297     0.3758    -1.4854       0.026",
        "log(speed)    1.6024     0.1395     1.3218       1.883 *",
        "",
        "Error standard deviation: 0.4053",
        "Sample size: 50",
        "Number of estimated parameters: 2",
        "Number of degrees of freedom: 48",
        "Information criteria:",
        "    AIC    AICc     BIC    BICc",
        "53.5318 53.7872 57.3559 57.8553",
    ]
    np.testing.assert_allclose(tr.summary(m, style="alm", level=0.9).to_frame().iloc[:, 2:], tr.confint(m, level=0.9))
