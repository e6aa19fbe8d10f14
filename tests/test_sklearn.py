"""The scikit-learn estimators. Expected values are R's, or least squares done here by numpy."""

import pickle
import subprocess
import sys
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from transreg import TransregError, datasets

pytest.importorskip("sklearn")

from sklearn.base import clone
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression, PoissonRegressor
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

from transreg.sklearn import FormulaClassifier, FormulaRegressor, FormulaTransformer

CARS, MPG = datasets.load("cars"), datasets.load("mpg")
X, Y = MPG[["displ", "drv"]], MPG["hwy"]
FOLDS = KFold(4, shuffle=True, random_state=0)

NOT_APPLICABLE = {"check_complex_data": "complex numbers are refused, but not in scikit-learn's words"}


def list_estimator_checks():
    return [
        pair
        for estimator in (FormulaTransformer(), FormulaRegressor(), FormulaClassifier())
        for pair in estimator_checks.estimator_checks_generator(estimator)
    ]


@pytest.mark.parametrize(
    ("estimator", "check"), list_estimator_checks(), ids=lambda x: getattr(x, "func", type(x)).__name__
)
def test_estimator_passes_scikit_learn_checks(estimator, check):
    if reason := NOT_APPLICABLE.get(check.func.__name__):
        pytest.skip(reason)
    if isinstance(estimator, FormulaClassifier) and check.func.__name__ == "check_estimators_pickle":
        pytest.skip("it predicts rows with missing values, which have no class")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # their data has perfect fits and more columns than rows
        check(estimator)


def test_regressor_predicts_on_scale_of_y():
    slope, intercept = np.polyfit(np.log(CARS["speed"]), np.log(CARS["dist"]), 1)
    median = np.exp(intercept) * CARS["speed"] ** slope
    for target, factor in (("median", 1), ("smearing", (CARS["dist"] / median).mean())):
        fitted = FormulaRegressor("log(y) ~ log(speed)", target=target).fit(CARS[["speed"]], CARS["dist"])
        assert_allclose(fitted.predict(CARS), factor * median, rtol=1e-9)


def test_y_is_matched_by_position_and_shadows_column():
    shuffled = pd.Series(CARS["dist"].to_numpy(), CARS.index[::-1])
    fitted = FormulaRegressor("dist ~ .").fit(CARS.assign(dist=0.0), shuffled)
    assert_allclose(fitted.predict(pd.DataFrame({"speed": [21]})), [65.00149], rtol=1e-7)


def test_state_comes_from_training_fold_alone():
    expected, (x, y) = [], (MPG["displ"].to_numpy(), Y.to_numpy(float))
    for train, test in FOLDS.split(x):
        columns = np.column_stack([np.ones(len(x)), (x - x[train].mean()) ** 2])
        errors = y[test] - columns[test] @ np.linalg.lstsq(columns[train], y[train], rcond=None)[0]
        expected.append(-np.mean(errors**2))
    term = "I((displ - mean(displ))^2)"
    for estimator in (
        FormulaRegressor(f"y ~ {term}"),
        make_pipeline(FormulaTransformer(f"~ {term}"), LinearRegression()),
    ):
        assert_allclose(cross_val_score(estimator, X, Y, cv=FOLDS, scoring="neg_mean_squared_error"), expected)


def test_grid_search_runs_in_worker_processes():
    grid = {"env": [{"d": 1}, {"d": 2}]}
    search = GridSearchCV(FormulaRegressor("y ~ poly(displ, d)"), grid, cv=FOLDS, n_jobs=2).fit(X, Y)
    assert search.best_params_ == {"env": {"d": 2}}
    assert_allclose(search.predict(pd.DataFrame({"displ": [6]})), [18.11906], rtol=1e-6)


def test_sample_weights_give_weighted_least_squares():
    weights = 1 / CARS["speed"]
    fitted = FormulaRegressor("y ~ speed").fit(CARS, CARS["dist"], sample_weight=weights)
    line = np.polyfit(CARS["speed"], CARS["dist"], 1, w=np.sqrt(weights))
    assert_allclose(fitted.predict(CARS), np.polyval(line, CARS["speed"]))


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_set_output_preserves_frame_library(library):
    frame = pytest.importorskip(library).DataFrame({"x": [1.0, 2.0, 6.0], "g": ["a", "b", "b"]})
    transformer = FormulaTransformer("~ scale(x, scale = FALSE) + g", include_intercept=False)
    result = transformer.set_output(transform=library).fit_transform(frame)
    assert type(result) is type(frame)
    assert list(result.columns) == ["scale(x, scale = FALSE)", "gb"]
    assert_array_equal(result.to_numpy(), [[-2, 0], [-1, 1], [3, 1]])
    assert_allclose(FormulaRegressor("y ~ g").fit(frame, frame["x"]).predict(frame), [1, 4, 4])


def test_missing_value_keeps_its_row_and_its_index():
    frame = pd.DataFrame({"x": [1.0, np.nan, 3.0]}, index=list("abc"))
    result = FormulaTransformer("~ x - 1", include_intercept=False).set_output(transform="pandas").fit_transform(frame)
    pd.testing.assert_frame_equal(result, frame)


def test_arrays_have_numbered_columns():
    array = np.array([[1.0, "a"], [2.0, "b"], [4.0, "b"]], object)
    transformer = FormulaTransformer("~ log2(x0) + x1").fit(array)
    assert transformer.get_feature_names_out().tolist() == ["(Intercept)", "log2(x0)", "x1b"]
    assert_array_equal(transformer.transform(array.tolist()), [[1, 0, 0], [1, 1, 1], [1, 2, 1]])
    piped = make_pipeline(StandardScaler(), FormulaRegressor("y ~ x0")).fit(CARS[["speed"]], CARS["dist"])
    assert_allclose(piped.predict(pd.DataFrame({"speed": [21]})), [65.00149], rtol=1e-7)


def test_transformer_works_in_column_transformer():
    transformer = ColumnTransformer([("curve", FormulaTransformer("~ poly(displ, 2) - 1"), ["displ"])]).fit(X)
    assert transformer.get_feature_names_out().tolist() == ["curve__poly(displ, 2)1", "curve__poly(displ, 2)2"]
    assert_allclose(transformer.transform(X).T @ transformer.transform(X), np.eye(2), atol=1e-12)


def test_clone_and_pickle_preserve_predictions():
    fitted = FormulaRegressor("sqrt(y) ~ ns(displ, 3) + drv", target="mean", contrasts={"drv": "contr.sum"}).fit(X, Y)
    expected = fitted.predict(X)
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), expected)
    with pytest.raises(NotFittedError):
        clone(fitted).predict(X)
    assert_array_equal(clone(fitted).fit(X, Y).predict(X), expected)


def test_fitted_transformer_holds_no_rows():
    assert len(pickle.dumps(FormulaTransformer("~ ns(x, 3)").fit({"x": np.arange(50_000.0)}))) < 10_000


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (FormulaTransformer("hwy ~ displ"), "no left side"),
        (FormulaRegressor("~ displ"), "needs a left side"),
        (FormulaRegressor("y / displ ~ drv"), "one variable"),
        (FormulaRegressor("y ~ displ + log(y)"), "both sides"),
        (FormulaRegressor("sin(y) ~ displ"), "sin"),
        (FormulaRegressor("y ~ disp"), "Did you mean displ"),
        (FormulaRegressor("y ~ displ", target="mode"), "target must be"),
    ],
)
def test_invalid_formula_or_argument_raises_in_fit(estimator, message):
    with pytest.raises(TransregError, match=message):
        estimator.fit(X, Y)


def test_import_without_scikit_learn_names_extra():
    code = "import sys; sys.modules['sklearn'] = None; import transreg.sklearn"
    assert (
        'pip install ".[sklearn]"'
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    "name",
    [
        "check_set_output_transform",
        "check_set_output_transform_pandas",
        "check_set_output_transform_polars",
        "check_global_output_transform_pandas",
        "check_global_set_output_transform_polars",
        "check_transformer_get_feature_names_out",
        "check_transformer_get_feature_names_out_pandas",
        "check_get_feature_names_out_error",
        "check_dataframe_column_names_consistency",
    ],
)
def test_checks_of_set_output_and_feature_names(name):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        getattr(estimator_checks, name)("FormulaTransformer", FormulaTransformer())
        if "consistency" in name:
            getattr(estimator_checks, name)("FormulaRegressor", FormulaRegressor())


@pytest.mark.parametrize("intercept", [True, False])
def test_output_formats_have_equal_values(intercept):
    array, frame, compressed = (
        FormulaTransformer("~ displ * drv", include_intercept=intercept, output=output).fit_transform(X)
        for output in ("numpy", "pandas", "sparse")
    )
    assert array.shape == (len(X), 5 + intercept) and frame.columns[-1] == "displ:drvr"
    assert_array_equal(frame, array)
    assert_array_equal(compressed.toarray(), array)


def test_feature_named_y_is_kept():
    points = pd.DataFrame({"x": CARS["speed"], "y": CARS["dist"]})
    target = points.x + points.y + np.sin(points.index)
    assert FormulaRegressor().fit(points, target).score(points, target) > 0.99
    assert FormulaRegressor().fit(points, points.y).model_.formula == "y ~ x"
    with pytest.raises(TransregError, match="feature named y"):
        FormulaRegressor("log(y) ~ .").fit(points, target)


def test_poisson_family_matches_unpenalised_scikit_learn_fit():
    expected = PoissonRegressor(alpha=0, tol=1e-10).fit(MPG[["displ"]], Y).predict(MPG[["displ"]])
    assert_allclose(FormulaRegressor("y ~ displ", family="poisson").fit(X, Y).predict(X), expected, rtol=1e-6)
    with pytest.raises(TransregError, match="y itself"):
        FormulaRegressor("log(y) ~ displ", family="Gamma").fit(X, Y)


def test_classifier_is_logistic_regression_on_any_two_labels():
    labels, weights = np.where(Y > 25, "thrifty", "thirsty"), MPG["cty"] / 7
    expected = LogisticRegression(alpha=0, tol=1e-10).fit(MPG[["displ"]], labels, weights)
    fitted = pickle.loads(pickle.dumps(FormulaClassifier("y ~ displ").fit(X, labels, weights)))
    assert_allclose(fitted.predict_proba(X), expected.predict_proba(MPG[["displ"]]), atol=1e-6)
    assert_array_equal(fitted.predict(X), expected.predict(MPG[["displ"]]))
