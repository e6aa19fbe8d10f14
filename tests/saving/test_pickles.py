"""A pickled model gives the results of the original, and a pickled design holds no rows."""

import pickle

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import transreg as tr
from helpers import assert_close, assert_same_fit


@pytest.fixture
def data():
    generator, index = np.random.default_rng(4), np.arange(90)
    frame = pd.DataFrame(generator.normal(size=(90, 2)), columns=["x", "z"]).assign(
        y=generator.poisson(6, 90) + 1.0,
        g=np.array(["a", "b", "c"])[index % 3],
        id=10**18 + index % 5,
        keep=~np.isin(index, [3, 50, 51]),
    )
    frame.loc[[3, 50], "g"] = "outside"
    frame.loc[[7, 80], ["g", "x"]] = "incomplete", np.nan
    return frame


def store_frame(frame, storage, directory):
    if storage == "parquet":
        frame.to_parquet(directory / "data.parquet")
        return directory / "data.parquet"
    return dd.from_pandas(frame, 2) if storage == "dask" else frame


@pytest.mark.parametrize("storage", ["frame", "parquet", "dask"])
@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("log(y) ~ ns(z, 2) + x + g", {"subset": "g != 'outside'", "na_action": "exclude"}),
        ("y ~ x + g + factor(id)", {"subset": "keep", "family": "poisson"}),
        ("y ~ x + z | id", {"subset": "keep", "cluster": "g"}),
    ],
)
def test_unpickled_model_has_its_rows(data, formula, options, storage, tmp_path):
    expected = (tr.glm if "family" in options else tr.lm)(formula, store_frame(data, storage, tmp_path), **options)
    actual = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(expected))))
    assert str(tr.summary(actual)) == str(tr.summary(expected))
    assert_close(tr.residuals(actual), tr.residuals(expected), rtol=1e-8)
    assert_same_fit(tr.update(actual, ". ~ . + I(x^2)"), tr.update(expected, ". ~ . + I(x^2)"), rtol=1e-8)


@pytest.mark.parametrize("change", [{"subset": None}, {"subset": "g != 'a'"}, {"formula": ". ~ . - x"}])
def test_unpickled_model_refits_with_excluded_rows(data, change):
    model = tr.lm("y ~ x + g", data, subset="keep")
    assert_same_fit(tr.update(pickle.loads(pickle.dumps(model)), **change), tr.update(model, **change))


def test_model_pickles_after_its_file_is_deleted(data, tmp_path):
    model = tr.lm("y ~ x + g", path := store_frame(data, "parquet", tmp_path), subset="keep")
    path.unlink()
    assert_close(tr.predict(pickle.loads(pickle.dumps(model)), data[:3]), tr.predict(model, data[:3]))


def test_pickled_design_holds_no_rows(data):
    data = data.dropna()
    design = tr.design("y ~ x + ns(z, 2) + g", data)
    expected, pickled = design.matrix(), pickle.dumps(design)
    assert not any(value.tobytes() in pickled for value in data["x"].to_numpy())
    pd.testing.assert_frame_equal(pickle.loads(pickled).matrix(data), expected)
    with pytest.raises(tr.TransregError, match="no rows"):
        pickle.loads(pickled).matrix()
