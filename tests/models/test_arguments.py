"""Accepted argument types of `lm` and `update`, and the error messages for invalid values."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr
from transreg import TransregError, coef, lm


@pytest.fixture
def cars():
    return tr.datasets.load("cars")


def test_array_arguments_match_equivalent_expressions(cars):
    expression_options = {"weights": "1/speed", "subset": "speed > 9", "offset": "log(speed)"}
    array_options = {
        "weights": 1 / cars.speed[::-1],
        "subset": (cars.speed > 9).tolist(),
        "offset": np.log(cars.speed.values),
    }
    subset_rows = cars[cars.speed > 9]
    expected = np.polyfit(
        subset_rows.speed, subset_rows.dist - np.log(subset_rows.speed), 1, w=subset_rows.speed**-0.5
    )[::-1]
    for options in expression_options, array_options:
        assert_allclose(coef(lm("dist ~ speed", cars, **options)), expected)


@pytest.mark.parametrize(
    ("subset", "expected_index"), [("1:3", [0, 1, 2]), ("-(4:50)", [0, 1, 2]), ([0, 2, 5], [0, 2, 5])]
)
def test_subset_indices_are_one_based_in_strings_and_zero_based_in_arrays(cars, subset, expected_index):
    assert tr.fitted(lm("dist ~ speed", cars, subset=subset)).index.tolist() == expected_index


def test_short_subset_is_recycled_and_null_weights_are_ignored(cars):
    model = lm("dist ~ speed", cars, subset="c(FALSE, TRUE)", weights="NULL")
    assert tr.fitted(model).index.tolist() == list(range(1, 50, 2))


def test_multiindex_columns_raise_unknown_column_error():
    data = pd.DataFrame({("a", "y"): [1, 2, 4], ("a", "x"): [1, 2, 3]})
    with pytest.raises(TransregError, match="no column named"):
        lm("y ~ x", data)


def test_boolean_categorical_accepts_bool_values_in_predict():
    model = lm("y ~ b", {"y": [1, 2, 5, 8], "b": pd.Categorical([True, True, False, False])})
    assert_allclose(tr.predict(model, {"b": [True, None, False]}), [1.5, np.nan, 6.5])


def test_na_action_omits_pads_or_rejects_missing_rows():
    data = pd.DataFrame({"y": [1, 2, None, 6], "x": [1, 3, 4, 5]}, index=list("abcd"))
    assert tr.residuals(lm("y ~ x", data)).index.tolist() == ["a", "b", "d"]
    assert tr.residuals(lm("y ~ x", data, na_action="exclude")).isna().tolist() == [False, False, True, False]
    with pytest.raises(TransregError, match=r"y has missing values in 1 row \(c\)"):
        lm("y ~ x", data, na_action="fail")


def test_printed_call_uses_caller_variable_name_for_data(cars):
    assert "lm(formula = dist ~ speed, data = cars, weights = 1/speed)" in str(
        lm("dist~speed", cars, weights="1 / speed")
    )


@pytest.mark.parametrize(
    ("formula", "options", "message_pattern"),
    [
        ("~ speed", {}, "needs a response"),
        ("dist ~ . - sped", {}, "Did you mean speed"),
        ('dist ~ I(speed > 9) + paste(speed > 5, "\ud800")', {}, "not a character"),
        ("dist ~ I(2)", {}, "does not depend on any column"),
        ("dist ~ speed", {"weights": "10 - speed"}, "negative in 41 rows"),
        ("dist ~ speed", {"weights": [1, 2]}, "2 values, but the data has 50 rows"),
        ("dist ~ speed", {"weights": "0 * speed"}, "all the weights are zero"),
        ("dist ~ speed", {"subset": "speed"}, "TRUE or FALSE"),
        ("dist ~ speed", {"subset": "speed > 99"}, "none is in the subset"),
        ("dist ~ speed", {"subset": [50]}, "from 0 to 49"),
        ("dist ~ speed", {"subset": "Inf"}, "from 1 to 50"),
        ("dist ~ speed", {"weights": "speed + 1e306"}, "too large"),
        ("dist ~ cbind(1e308, speed)", {}, "too large"),
        ("dist ~ speed", {"subset": "speed > 4 | NA", "na_action": "fail"}, "subset has missing values in 2 rows"),
        ("dist ~ speed", {"na_action": "drop"}, "must be one of"),
        ("dist ~ speed", {"contrasts": {"speed": "contr.sum"}}, "apply to factors"),
        ("dist ~ factor(speed)", {"contrasts": {"speed": "contr.sum"}}, "not a variable of the formula"),
        ("dist ~ speed", {"env": [1]}, "must be a dict"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(cars, formula, options, message_pattern):
    with pytest.raises(TransregError, match=message_pattern):
        lm(formula, cars, **options)


def test_contrasts_may_name_a_factor_that_the_formula_removes(cars):
    model = lm("dist ~ . - g", cars.assign(g=[*"ab"] * 25), contrasts={"g": "contr.sum"})
    assert tr.coef(model).round(4).tolist() == [-17.5791, 3.9324]


def test_non_model_argument_error_names_its_type(cars):
    with pytest.raises(TransregError, match=r"given a formula\. Pass the fitted model first"):
        tr.summary("dist ~ speed")
    with pytest.raises(TransregError, match=r"given DataFrame\. Pass the fitted model first"):
        tr.predict(cars, lm("dist ~ speed", cars))


@pytest.mark.parametrize(
    ("name", "message_pattern"),
    [("params", r"Use coef\(model\)"), ("fit", "lm has fitted it"), ("other", "attribute 'other'")],
)
def test_statsmodels_attribute_error_names_equivalent_function(cars, name, message_pattern):
    with pytest.raises(AttributeError, match=message_pattern):
        getattr(lm("dist ~ speed", cars), name)


def test_update_rejects_family_for_model_with_estimated_breakpoint():
    model = tr.segmented(lm("hwy ~ displ", tr.datasets.load("mpg")), "displ")
    with pytest.raises(TransregError, match="breakpoint"):
        tr.update(model, family="gaussian")


def test_update_with_new_data_removes_stepwise_search_note():
    mtcars = tr.datasets.load("mtcars")
    training_data, holdout_data = mtcars.iloc[::2], mtcars.iloc[1::2]
    selected = tr.step(lm("mpg ~ wt + hp + drat + qsec", training_data))
    updated = tr.update(selected, data=holdout_data)
    assert "came from a search" in str(tr.summary(selected))
    assert "search" not in str(tr.summary(updated))
    assert "search" not in str(updated)
