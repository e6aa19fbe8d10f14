"""The verbs give the same results from many blocks, a file, Dask and a saved model."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import transreg as tr

FORMULAS = ["log(y) ~ poly(x, 2) * g + cut(z, 3)", "1/y ~ ns(x, 3) + g + offset(z/100)"]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(8)
    x, g = rng.uniform(1, 9, 3000), np.sort(rng.choice(list("abc"), 3000))
    frame = pd.DataFrame({"x": x, "g": g, "z": rng.normal(size=3000), "w": rng.integers(0, 4, 3000)})
    frame["y"] = 5 + (x - 4) ** 2 / 9 + rng.gamma(3, 0.2, 3000)
    frame.loc[::50, "x"] = np.nan
    return frame


def compute_data_free_results(m, new):
    return [
        tr.predict(m, new, scale="original", target="mean", interval="confidence", weights=2),
        tr.predict(m, new, type="terms", se_fit=True),
        tr.slopes(m, "x", new, scale="original"),
        tr.interpret(m, {"x": (2, 7)}).to_frame().select_dtypes(float),
        tr.turning_points(m, "x").select_dtypes(float),
    ]


def compute_all_results(formula, table, new):
    m = tr.lm(formula, table, weights="w")
    return [
        *compute_data_free_results(m, new),
        tr.slopes(m, "x", elasticity=True),
        tr.compare(m).to_frame().select_dtypes(float),
    ]


@pytest.mark.parametrize("formula", FORMULAS)
@pytest.mark.parametrize("storage", ["blocks", "file", "dask", "weightless rows dropped"])
def test_results_are_invariant_to_storage(data, formula, storage, tmp_path, set_block_rows):
    if storage == "weightless rows dropped":  # they still count in learned state, and in R's centring of terms
        formula = formula.split("~")[0] + "~ x + I(x^2) + g"
    expected_results, table = compute_all_results(formula, data, data[1:6]), data
    if storage == "blocks":
        set_block_rows(200)
    elif storage == "file":
        data.to_parquet(table := tmp_path / "rows.parquet", row_group_size=700)
    elif storage == "dask":
        table = pytest.importorskip("dask.dataframe").from_pandas(data, npartitions=4)
    else:
        table, expected_results[1] = data[data.w > 0], None
    for actual, expected in zip(compute_all_results(formula, table, data[1:6]), expected_results, strict=True):
        if expected is not None:
            assert_allclose(actual, expected, rtol=1e-7, atol=1e-11)


@pytest.mark.parametrize("formula", FORMULAS)
def test_loaded_model_gives_same_results_without_data(data, formula, tmp_path):
    m = tr.lm(formula, data, weights="w")
    tr.save(m, tmp_path / "model.json")
    for actual, expected in zip(
        compute_data_free_results(tr.load(tmp_path / "model.json"), data[1:6]),
        compute_data_free_results(m, data[1:6]),
        strict=True,
    ):
        assert_array_equal(actual, expected)
