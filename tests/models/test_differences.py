"""The documented differences from R: one test per row of docs/differences.md, in the same order."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import transreg as tr
from transreg import TransregError, TransregWarning, anova, coef, fitted, lm, predict


@pytest.fixture
def data():
    rng = np.random.default_rng(1)
    x, z, g = rng.uniform(1, 20, 40), rng.normal(size=40), np.resize(["u", "v", "w"], 40)
    return pd.DataFrame({"y": 5 + x + z + rng.normal(size=40), "x": x, "z": z, "g": g, "t": z > 0})


def compute_least_squares_fit(columns, y):
    x = np.column_stack(columns).astype(float)
    return x @ np.linalg.lstsq(x, y, rcond=None)[0]


@pytest.mark.parametrize(
    "term", ["I(x - mean(x))", "I(scale(x)^2)", "ns(scale(x), 3)", "cut(x, 3)", "as.numeric(factor(g))"]
)
def test_prediction_reuses_training_transform_parameters(data, term):
    model = lm(f"y ~ {term}", data)
    assert_allclose([predict(model, data.iloc[[row]]).item() for row in range(5)], fitted(model)[:5], rtol=1e-12)


@pytest.mark.parametrize("function", ["rank", "cumsum", "lag", "diff", "centred"])
def test_functions_of_other_rows_are_rejected(data, function):
    with pytest.raises(TransregError, match="other rows"):
        lm(f"y ~ {function}(x)", data, env={"centred": lambda x: x - x.mean()})


@pytest.mark.parametrize(
    ("formula", "hint"),
    [
        ("y ~ x + x^2", "I(x^2)"),
        ("y ~ z + x > 10", "I("),
        ("y ~ !t + x", "I("),
        ("y ~ x + (1 | g)", "random"),
        ("y ~ z - offset(x)", "offset(-x)"),
        ("cbind(y, z) ~ x", "response"),
    ],
)
def test_misleading_syntax_error_has_caret_and_hint(data, formula, hint):
    with pytest.raises(tr.FormulaError) as error:
        lm(formula, data)
    assert hint in str(error.value)
    assert set(str(error.value).splitlines()[-1]) == {" ", "^"}


@pytest.mark.parametrize("formula", ["y ~ x:z + x:g", "y ~ x:g + x:z", "y ~ x:z + x:relevel(factor(g), 'w')"])
def test_term_order_does_not_change_the_fit(data, formula):
    columns = [np.ones(40), data.x * data.z, *(data.x * (data.g == level) for level in "uvw")]
    assert_allclose(fitted(lm(formula, data)), compute_least_squares_fit(columns, data.y))


def test_removed_column_is_not_required_for_fit_or_prediction(data):
    model = lm("y ~ . - z", data.assign(z=np.nan)[["y", "x", "z"]])
    assert tr.nobs(model) == 40
    assert_allclose(predict(model, data[["x"]]), compute_least_squares_fit([np.ones(40), data.x], data.y))


@pytest.mark.parametrize(("term", "value"), [("log(x)", 0), ("log(x)", -1), ("I(1/x)", 0), ("x", np.inf)])
def test_non_finite_values_are_reported_by_term_and_row(data, term, value):
    invalid_data = data.assign(x=data.x.mask(data.index.isin([3, 8]), value))
    with pytest.raises(TransregError) as error:
        lm(f"y ~ {term}", invalid_data)
    assert f"{term} is infinite or undefined in 2 rows (3, 8)" in str(error.value)
    with pytest.warns(TransregWarning, match="2 rows"):
        assert list(np.flatnonzero(predict(lm(f"y ~ {term}", data), invalid_data).isna())) == [3, 8]


def test_poly_drops_a_missing_value(data):
    model = lm("y ~ poly(x, 2)", data.assign(x=data.x.mask(data.index == 0)))
    complete_rows = data.iloc[1:]
    assert_allclose(
        fitted(model), compute_least_squares_fit([np.ones(39), complete_rows.x, complete_rows.x**2], complete_rows.y)
    )


@pytest.mark.parametrize("origin", [2000, 1.7e9])
def test_polynomial_with_large_origin_has_no_aliased_coefficient(data, origin):
    increments = np.arange(40.0)
    model = lm("y ~ x + I(x^2) + I(x^3)", data.assign(x=origin + increments))
    assert coef(model).iloc[-1] == pytest.approx(np.polyfit(increments, data.y, 3)[0], rel=1e-9)
    assert_allclose(fitted(model), np.polyval(np.polyfit(increments, data.y, 3), increments), rtol=1e-10)


def test_the_later_collinear_column_is_aliased(data):
    times = data.assign(start=1.7e9 + data.x, end=1.7e9 + data.x + data.z)
    with pytest.warns(TransregWarning, match="for length:"):
        model = lm("y ~ start + end + length + t", times.assign(length=data.z))
    assert list(coef(model).isna()) == [False, False, False, True, False]


def test_non_estimable_prediction_is_nan(data):
    with pytest.warns(TransregWarning, match="twice"):
        model = lm("y ~ x + twice", data.assign(twice=2 * data.x))
    with pytest.warns(TransregWarning, match="cannot determine"):
        actual = predict(model, {"x": [3, 3], "twice": [6, 7]})
    assert_allclose(actual, [np.polyval(np.polyfit(data.x, data.y, 1), 3), np.nan])


def test_integers_do_not_overflow():
    x = np.array([100_000, 200_000, 300_000], np.int32)
    assert tr.model_matrix("~ I(x * x) - 1", {"x": x}).iloc[:, 0].tolist() == [1e10, 4e10, 9e10]


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_datetimes_and_timedeltas_convert_to_days(unit):
    timestamps = np.array(["1970-01-03T12", "2000-01-01"], f"datetime64[{unit}]")
    actual = tr.model_matrix("~ when + wait - 1", {"when": timestamps, "wait": timestamps - timestamps[0]})
    assert actual.to_numpy().tolist() == [[2.5, 0], [10957, 10954.5]]


def test_levels_use_collation_order_or_categorical_order():
    text = ["b", "C", "a", "B"]
    assert list(tr.model_matrix("~ g - 1", {"g": text})) == ["ga", "gb", "gB", "gC"]
    assert list(tr.model_matrix("~ g - 1", {"g": pd.Categorical(text, ["unused", *text])})) == ["gb", "gC", "ga", "gB"]


@pytest.mark.parametrize("values", [["3,5", "4,1", "2,2", "7,0"], ["3", "4", "?", "7"]])
def test_numeric_strings_require_explicit_factor(values):
    with pytest.raises(TransregError, match=r"factor\(x\)"):
        tr.model_matrix("~ x", {"x": values})
    assert tr.model_matrix("~ x", {"x": pd.Categorical(values)}).shape == (4, 4)
    assert tr.model_matrix("~ x", {"x": ["4", "f", "r"]}).shape == (3, 3)


def test_column_type_and_level_errors_name_the_column(data):
    model = lm("y ~ x + g", data)
    calls_by_message = {
        "g holds text": lambda: lm("g ~ x", data),
        "g has only the level 'u'": lambda: lm("y ~ g", data, subset="g == 'u'"),
        "g has the value .new.": lambda: predict(model, {"x": [1], "g": ["new"]}),
        "column x held numbers .* 'one'": lambda: predict(model, {"x": ["one"], "g": ["u"]}),
    }
    for message_pattern, call in calls_by_message.items():
        with pytest.raises(TransregError, match=message_pattern):
            call()


def test_prediction_preserves_index_of_rows_with_missing_values(data):
    new_data = pd.DataFrame({"x": [1, None, 3], "g": ["u", "v", None]}, index=list("abc"))
    assert predict(lm("y ~ x + g", data), new_data).isna().to_dict() == {"a": False, "b": True, "c": True}


@pytest.mark.parametrize(
    ("formula", "options"),
    [("log(y) ~ x + z", {}), ("y ~ x + z", {"subset": "z > 0"}), ("y ~ x + z", {"weights": "x"})],
)
def test_anova_rejects_incomparable_models(data, formula, options):
    with pytest.raises(TransregError, match="compare"):
        anova(lm("y ~ x", data), lm(formula, data, **options))


def test_anova_omits_test_for_non_nested_models(data):
    table = anova(lm("y ~ z", data), lm("y ~ x + g", data))
    assert table.to_frame()[["F", "Pr(>F)"]].isna().all(axis=None)
    assert "not nested" in str(table)


def test_prediction_intervals_use_the_new_rows_weights(data):
    model, new_data = lm("y ~ z", data, weights="1/x"), {"z": [0, 0], "x": [1, 9]}
    actual = predict(model, new_data, interval="prediction", se_fit=True)
    variance = actual.se_fit**2 + tr.sigma(model) ** 2 * np.array([1, 9])
    assert_allclose(actual.upr - actual.fit, 2.024394164 * np.sqrt(variance))  # the 0.975 quantile of t with 38 df
    with pytest.raises(TransregError, match="weights="):
        predict(model, {"z": [0]}, interval="prediction")


@pytest.mark.parametrize("row_count", [10, 300_000])
@pytest.mark.parametrize("slope", [0, 0.3])
def test_perfect_fit_has_zero_sigma_and_nan_test_statistics(row_count, slope):
    x = np.random.default_rng(2).uniform(0, 50, row_count)
    with pytest.warns(TransregWarning, match="perfect"):
        table = tr.summary(lm("y ~ x", {"x": x, "y": 0.1 + slope * x}))
    assert table.sigma == 0
    assert_allclose(table.r_squared, 1 if slope else np.nan)
    assert_allclose(table.to_frame(), [[0.1, 0, np.nan, np.nan], [slope, 0, np.nan, np.nan]], rtol=1e-10)


def test_exponentiate_requires_log_response(data):
    with pytest.raises(TransregError, match="log"):
        tr.tidy(lm("sqrt(y) ~ x", data), exponentiate=True)


@pytest.mark.parametrize(
    ("term", "message_pattern"), [("lgo(x)", "Did you mean log"), ("exec('1')", "no function named exec")]
)
def test_unknown_names_are_errors(data, term, message_pattern):
    with pytest.raises(TransregError, match=message_pattern):
        lm(f"y ~ {term}", data)


@pytest.mark.parametrize("as_frame", [True, False])
def test_mutating_input_after_fit_does_not_change_model(data, as_frame):
    columns = {name: data[name].to_numpy(copy=True) for name in ("y", "x")}
    input_data = pd.DataFrame(columns, copy=False) if as_frame else columns
    model = lm("y ~ x", input_data)
    columns["x"][:] = 0
    if as_frame:
        input_data.loc[:, "y"] = 0.0
    assert_allclose(tr.residuals(model), data.y - compute_least_squares_fit([np.ones(40), data.x], data.y))


def test_excessive_level_or_term_count_is_rejected():
    ids = {"y": np.arange(20_000.0), "id": [f"person{k}" for k in range(20_000)]}
    with pytest.raises(TransregError, match="id has 20,000 levels"):
        lm("y ~ id", ids)
    names = [f"a{k}" for k in range(30)]
    with pytest.raises(TransregError, match="terms"):
        lm(f"y ~ ({'+'.join(names)})^30", dict.fromkeys(["y", *names], (1, 2)))
