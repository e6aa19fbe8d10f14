"""Model matrices for other libraries. The frame's columns are checked against R elsewhere."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import transreg as tr
from transreg.sources import streamed


@pytest.fixture
def data():
    rng = np.random.default_rng(3)
    frame = pd.DataFrame({name: rng.uniform(1, 2, 90) for name in "yxz"}, np.arange(90)[::-1] * 2)
    frame["g"], frame["h"] = rng.choice(list("abcd"), 90), rng.choice(list("pqr"), 90)
    frame["o"] = pd.Categorical(rng.choice(["lo", "mid", "hi"], 90), ["lo", "mid", "hi"], ordered=True)
    frame.iloc[5, 0] = frame.iloc[40, 1] = np.nan
    return frame


FORMULAS = [
    "~ 1",
    "~ 0",
    "y ~ x + z",
    "y ~ g * h * x",
    "~ g:h - 1",
    "~ x:g + x:h - 1",
    "~ ns(x, 3) * g + I(z > 1.5)",
    "~ g:poly(z, 2):h:bs(x, 3)",
    "~ o * g * poly(z, 2)",
    "~ C(g, sum) * C(h, helmert) + x",
    "~ C(g, SAS) + C(h, treatment, base = 2):z + z",
    "~ C(g, treatment, 2) + C(h, sum, 1) + hinge(x, 1.5)",
    "~ C(g, c(1, 1, 0, 0), 1) + offset(z)",
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_every_output_has_the_same_columns(formula, data, set_block_rows):
    expected = tr.model_matrix(formula, data), tr.design(formula, data).matrix(data)
    set_block_rows(16)
    learned = tr.design(formula, data)
    for rows, frame in zip((None, data), expected, strict=True):
        array, compressed = (learned.matrix(rows, output=output) for output in ("numpy", "sparse"))
        assert type(array) is np.ndarray and array.flags.writeable
        assert isinstance(compressed, sparse.csr_array) and compressed.has_canonical_format
        assert compressed.indices.dtype == np.int32 and compressed.nnz == np.count_nonzero(array)
        assert_allclose(array, frame, atol=1e-12)
        assert_allclose(compressed.toarray(), frame, atol=1e-12)
        assert learned.names == tuple(frame)


@pytest.mark.parametrize("output", ["pandas", "numpy", "sparse"])
def test_model_matrix_is_equal_across_sources_and_fitted_model(output, data, tmp_path):
    dd = pytest.importorskip("dask.dataframe")
    data = data.reset_index(drop=True)
    data.to_csv(tmp_path / "d.csv", index=False)
    model = tr.lm("y ~ x * g", data)
    expected = tr.model_matrix(model)
    for arguments in (("y ~ x * g", tmp_path / "d.csv"), ("y ~ x * g", dd.from_pandas(data, 3)), (model,)):
        actual = tr.model_matrix(*arguments, output=output)
        assert_allclose(actual.toarray() if output == "sparse" else np.asarray(actual), expected)
    assert tr.model_matrix(model, data[:0], output=output).shape == (0, 8)


def test_streamed_parts_are_arrays(data, tmp_path):
    data.to_parquet(tmp_path / "d.parquet")
    learned = tr.design("~ z + g", data)
    parts = learned.matrix(streamed(tmp_path / "d.parquet"), output="numpy")
    assert_array_equal(np.vstack(list(parts)), learned.matrix())


def test_slices_response_and_offset_align_with_matrix(data):
    learned = tr.design("log(y) ~ g * ns(x, 2) + offset(2 * z)", data)
    spans = {"(Intercept)": (0, 1), "g": (1, 4), "ns(x, 2)": (4, 6), "g:ns(x, 2)": (6, 12)}
    assert learned.slices == {label: slice(*span) for label, span in spans.items()}
    complete = data.dropna()
    assert learned.matrix().index.equals(complete.index)
    pd.testing.assert_series_equal(learned.response(), np.log(complete.y).rename("log(y)"))
    pd.testing.assert_series_equal(learned.offset(), 2 * complete.z.rename("offset"))
    assert_allclose(learned.response(data[["y"]]), np.log(data.y))
    assert_allclose(learned.offset({"z": [1, 4]}), [2, 8])
    assert tr.design("~ x", data).offset({"x": [1, 4]}).tolist() == [0, 0]
    with pytest.raises(tr.TransregError, match="has no response"):
        tr.design("~ x", data).response()
    with pytest.raises(tr.TransregError, match="after a bar have no columns"):
        tr.design("y ~ x | g", data)
    with pytest.raises(tr.TransregError, match="output must be one of"):
        learned.matrix(output="polars")


def test_sparse_output_allocates_no_dense_matrix():
    count = 120_000  # its identity would take 115 GB
    ids = np.arange(2 * count) % count
    data = {"id": pd.Categorical.from_codes(ids, np.arange(count).astype(str)), "x": np.arange(1.0, 2 * count + 1)}
    tracemalloc.start()
    matrix = tr.model_matrix("~ id:x + id - 1", data, output="sparse")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert matrix.shape == (2 * count, 2 * count) and peak < 10**8
    assert_array_equal(matrix.indices, np.column_stack([ids, ids + count]).ravel())
    assert_array_equal(matrix.data[1::2], data["x"])


def test_only_dense_output_limits_levels_and_columns():
    data = {"id": np.arange(100_500), "y": np.ones(100_500)}
    learned = tr.design("~ C(id, sum)", data)
    matrix = learned.matrix({"id": [3, 100_499, None]}, output="sparse")
    assert matrix[:2].sum(axis=1).tolist() == [2, 1 - 100_499] and len(learned.names) == 100_500
    assert np.isnan(matrix[2:].data).all() and matrix[2:].nnz == 100
    with pytest.raises(tr.DataError, match=r'limit is 10,000.*output="sparse"'):
        learned.matrix()
    with pytest.raises(tr.DataError, match="more than 100,000 distinct"):
        tr.lm("y ~ factor(id)", data)


@pytest.mark.parametrize("output", ["numpy", "sparse"])
def test_undefined_values_are_all_counted(output, set_block_rows):
    set_block_rows(16)
    x = np.ones(100)
    x[[50, 90]] = -1
    with pytest.raises(tr.DataError, match=r"2 rows \(50, 90\)"):
        tr.model_matrix("~ log(x)", {"x": x}, output=output)
    with pytest.warns(tr.TransregWarning, match=r"2 rows \(50, 90\)"):
        tr.design("~ log(x)", {"x": [1, 2]}).matrix({"x": x}, output=output)


def test_matrix_and_design_do_not_alias_input_arrays():
    x = np.array([1.0, 2.0, 4.0])
    learned, array = tr.design("~ x - 1", {"x": x}), tr.model_matrix("~ x - 1", {"x": x}, output="numpy")
    learned.matrix(output="numpy")[:] = x[:] = 0
    assert array.tolist() == learned.matrix(output="numpy").tolist() == [[1], [2], [4]]


@pytest.mark.parametrize(
    ("formula", "names"),
    [  # from R's model.matrix
        ("~ x:g + x:h - 1", "x:ga x:gb x:gc x:gd x:hq x:hr"),
        ("~ x + x:g + x:h - 1", "x x:ga x:gb x:gc x:gd x:hq x:hr"),
        ("~ z + x:g + z:h - 1", "z x:ga x:gb x:gc x:gd z:hq z:hr"),
        ("~ x:g + h - 1", "hp hq hr x:ga x:gb x:gc x:gd"),
    ],
)
def test_only_first_factor_is_fully_coded_without_intercept(formula, names, data):
    assert tr.design(formula, data).names == tuple(names.split())


@pytest.mark.parametrize("left", ["g", "factor(g)", "cbind(a, b)"])
def test_model_matrix_response_only_drops_missing_rows(left):
    data = {"g": ["u", None, "v"], "a": [1, 2, 3], "b": [1, None, 0], "x": [5, 6, 7]}
    assert tr.model_matrix(f"{left} ~ x", data, output="numpy").tolist() == [[1, 5], [1, 7]]
