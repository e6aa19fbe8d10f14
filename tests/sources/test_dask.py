import pickle

import numpy as np
import pandas as pd
import pytest

from helpers import assert_same_fit
from transreg import (
    DataError,
    TransregWarning,
    anova,
    coef,
    fitted,
    lm,
    model_matrix,
    predict,
    residuals,
    summary,
)
from transreg.sources import open_source, source

dask = pytest.importorskip("dask")
dd = pytest.importorskip("dask.dataframe")


@pytest.fixture
def frame():
    rng = np.random.default_rng(6)
    size = 240
    frame = pd.DataFrame({"x": rng.uniform(1, 9, size), "w": rng.uniform(1, 2, size), "spare": rng.random(size)})
    frame["g"] = rng.choice(["b", "C", "a"], size)
    frame["y"] = frame.x + (frame.g == "a") + rng.exponential(size=size)
    frame.loc[[3, 100, 239], "x"] = np.nan
    return frame.set_axis(pd.RangeIndex(1000, 1000 + size, name="id"))


def from_partitions(parts, meta=None):
    """Return a Dask frame with the partitions `parts`, which are not checked against `meta`."""
    with dask.config.set({"dataframe.convert-string": False}):
        meta = parts[0].iloc[:0] if meta is None else meta
        return dd.from_delayed([dask.delayed(part) for part in parts], meta, verify_meta=False)


def split_frame(frame, count=4):
    return [frame.iloc[rows].copy() for rows in np.array_split(np.arange(len(frame)), count)]


def write_and_open_parquet(frame, directory, count=6):
    for number, part in enumerate(split_frame(frame, count)):
        part.to_parquet(directory / f"part.{number}.parquet", index=False)
    return dd.read_parquet(directory)


def assert_same_fit_and_rows(actual, expected):
    assert_same_fit(actual, expected)
    assert actual.counts[:4] == expected.counts[:4]
    assert actual.counts[-2:] == expected.counts[-2:]  # the checksum, and the positions of the rows left out


@pytest.mark.parametrize("scheduler", ["threads", "sync"])
def test_summary_matches_pandas(frame, set_block_rows, scheduler):
    formula = "log(y) ~ poly(x, 2) + ns(w, 4) + g"
    expected = str(summary(lm(formula, frame)))
    set_block_rows(16)  # several blocks in each partition
    frame = dd.from_pandas(frame, 5)
    with dask.config.set(scheduler=scheduler):
        assert str(summary(lm(formula, frame))) == expected


def test_fit_is_bitwise_reproducible(frame):
    first, second = (coef(lm("y ~ poly(x, 3) + g", dd.from_pandas(frame, 7))) for _ in range(2))
    assert first.tolist() == second.tolist()


def test_empty_and_all_missing_partitions_are_ignored(frame):
    frame["t"] = pd.Timestamp("2020-01-01") + pd.to_timedelta(frame.spare * 300, "D")
    frame["flag"] = frame.spare**2 % 0.1 > 0.05
    blank = pd.DataFrame(None, pd.RangeIndex(5), frame.columns, object)
    parts = [blank.iloc[:0], blank, *split_frame(frame, 3), frame.iloc[:0], blank.astype(float)]
    formula = "y ~ ns(x, 3) + scale(w) + g + t + flag"
    actual = lm(formula, from_partitions(parts))
    pd.testing.assert_series_equal(coef(actual), coef(lm(formula, frame)), rtol=1e-9, atol=0)
    assert actual.counts.omitted == 13
    assert len(residuals(actual).compute()) == 237


def test_empty_frame_raises_data_error(frame):
    with pytest.raises(DataError, match="the data is empty"):
        lm("y ~ x", from_partitions([frame.iloc[:0]] * 2))


@pytest.mark.parametrize("term", ["g", "factor(g)", "as.numeric(g)", "relevel(g, ref = 'b')"])
def test_unknown_categories_are_in_order_of_computed_frame(frame, term):
    parts = split_frame(frame)
    parts[0]["g"] = parts[0].g.replace({"a": "b", "C": "z"})
    parts[3]["g"] = parts[3].g.replace({"C": "A"})
    data = from_partitions(parts).astype({"g": "category"})
    assert not data.g.cat.known
    assert data.compute().g.cat.categories.tolist() == ["b", "z", "C", "a", "A"]
    assert_same_fit_and_rows(lm(f"y ~ x + {term}", data), lm(f"y ~ x + {term}", data.compute()))


def test_ordered_categories_must_agree(frame):
    parts = [part.astype({"g": pd.CategoricalDtype(["b", "a", "C"], ordered=True)}) for part in split_frame(frame)]
    assert_same_fit_and_rows(lm("y ~ g", from_partitions(parts)), lm("y ~ g", pd.concat(parts)))
    parts[2]["g"] = parts[2].g.cat.reorder_categories(["a", "b", "C"])
    with pytest.raises(DataError, match="categories of g are ordered differently"):
        lm("y ~ g", from_partitions(parts))


def test_partition_dtypes_override_metadata(frame):
    meta = frame.iloc[:0].astype({"x": object, "g": float, "y": int})
    assert_same_fit_and_rows(lm("y ~ x + g", from_partitions(split_frame(frame), meta)), lm("y ~ x + g", frame))


def test_partitions_may_have_compatible_dtypes(frame):
    frame["w"] = (frame.w * 10).round()
    parts = split_frame(frame)
    parts[0] = parts[0].astype({"w": "int8", "g": "category"})
    parts[2] = parts[2].astype({"w": "Int64", "g": "string"})
    assert_same_fit_and_rows(lm("y ~ w + g", from_partitions(parts)), lm("y ~ w + g", frame))


def test_type_conflict_error_names_partitions(frame):
    parts = split_frame(frame)
    parts[2]["w"] = "high"
    with pytest.raises(DataError, match="w holds text in partition 2, but numbers in partition 3"):
        lm("y ~ w", from_partitions(parts))


def test_only_needed_columns_are_read(frame):
    requested_columns = []

    def read_partition(number, columns=None):
        requested_columns.append(columns)
        return split_frame(frame)[number][list(frame) if columns is None else columns]

    model = lm("y ~ x", dd.from_map(read_partition, range(4), meta=frame.iloc[:0]), weights="w")
    residuals(model).compute()
    assert {frozenset(columns) for columns in requested_columns} == {frozenset("xyw")}


def test_row_results_are_lazy_and_keep_index(frame):
    reads = []

    def read_partition(number):
        reads.append(number)
        return split_frame(frame)[number]

    data = dd.from_map(read_partition, range(4), meta=frame.iloc[:0])
    for na_action in ("omit", "exclude"):
        actual, expected = (lm("y ~ x + g", rows, na_action=na_action) for rows in (data, frame))
        reads.clear()
        lazy = residuals(actual), fitted(actual), predict(expected, data, interval="prediction"), model_matrix(actual)
        assert not reads
        assert [type(result) for result in lazy] == [dd.Series, dd.Series, dd.DataFrame, dd.DataFrame]
        pd.testing.assert_series_equal(lazy[0].compute(), residuals(expected), check_index_type="equiv")
        pd.testing.assert_series_equal(lazy[1].compute(), fitted(expected))
        pd.testing.assert_frame_equal(lazy[2].compute(), predict(expected, frame, interval="prediction"))
        pd.testing.assert_frame_equal(lazy[3].compute(), model_matrix(expected))


def test_row_results_combine_with_frame_whose_index_repeats(frame, tmp_path):
    data = write_and_open_parquet(frame, tmp_path)
    model, expected = lm("y ~ w", data), residuals(lm("y ~ w", frame)).to_numpy()
    np.testing.assert_allclose(residuals(model).compute(), expected, rtol=1e-9)
    np.testing.assert_allclose(data.assign(e=residuals(model)).compute().e, expected, rtol=1e-9)
    np.testing.assert_allclose(residuals(model).partitions[5].compute(), expected[200:], rtol=1e-9)
    np.testing.assert_allclose(residuals(model).head(3), expected[:3], rtol=1e-9)


def test_row_result_includes_input_columns(frame):
    frame = frame.assign(odd=[[k] for k in range(240)]).set_axis(np.arange(240) // 7)  # no model could read these lists

    def double_x(block):
        return source.BlockResult(2 * block.columns["x"][None], block.columns["x"] > 5, {})

    lazy = (
        open_source(from_partitions(split_frame(frame)))
        .select(["x"])
        .map_rows(double_x, ["twice"], input_columns=["odd", "x"])
    )
    assert list(lazy.columns) == ["odd", "x", "twice"]
    pd.testing.assert_frame_equal(lazy.compute(), frame.assign(twice=2 * frame.x)[frame.x > 5][list(lazy.columns)])


@pytest.mark.filterwarnings("ignore:the fit extrapolates far")
def test_lazy_result_warns_when_it_is_computed(frame):
    lazy = predict(lm("y ~ log(w)", frame), dd.from_pandas(pd.DataFrame({"w": [1.0, 2, -1, 3]}), 2))
    with pytest.warns(TransregWarning, match=r"log\(w\) is infinite or undefined in 1 row \(2\)"):
        assert lazy.compute().isna().tolist() == [False, False, True, False]


@pytest.mark.parametrize("storage", ["frame", "files"])
@pytest.mark.parametrize("container", ["dask", "array", "list"])
def test_weights_subset_and_offset_as_columns(frame, tmp_path, storage, container):
    def build_arguments(data, convert):
        return {"weights": convert(1 / data.w), "subset": convert(data.spare > 0.2), "offset": convert(data.w * 2)}

    data = write_and_open_parquet(frame, tmp_path) if storage == "files" else dd.from_pandas(frame, 5)
    convert = {"array": np.array, "list": list}.get(container, lambda series: series)
    actual = lm("y ~ x + g", data, **build_arguments(data if container == "dask" else frame, convert))
    expected = lm("y ~ x + g", frame, **build_arguments(frame, np.array))
    assert_same_fit_and_rows(actual, expected)
    np.testing.assert_allclose(fitted(actual).compute(), fitted(expected), rtol=1e-9)
    other = predict(actual, interval="prediction", weights=np.arange(1.0, 241)).compute()
    np.testing.assert_allclose(other, predict(expected, interval="prediction", weights=np.arange(1.0, 241)), rtol=1e-9)


def test_external_series_is_aligned_by_index(frame):
    data, expected = dd.from_pandas(frame, 5), lm("y ~ x", frame, weights="w")
    for weights in (frame.w[::-1], dd.from_pandas(frame.w, 3)):
        actual = lm("y ~ x", data, weights=weights)
        assert_same_fit_and_rows(actual, expected)
        pd.testing.assert_series_equal(residuals(actual).compute(), residuals(expected))


def test_series_from_other_files_is_paired_by_partition(frame, tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "b").mkdir()
    data, weights = (
        write_and_open_parquet(frame, tmp_path / "a"),
        write_and_open_parquet(frame[["w"]], tmp_path / "b").w,
    )
    actual, expected = lm("y ~ 1", data, weights=weights), lm("y ~ 1", frame, weights="w")
    np.testing.assert_allclose(residuals(actual).compute(), residuals(expected), rtol=1e-9)
    model = lm("y ~ spare", frame)
    lazy = predict(model, data, interval="prediction", weights=weights)
    np.testing.assert_allclose(lazy.compute(), predict(model, frame, interval="prediction", weights="w"), rtol=1e-9)


def test_columns_that_do_not_match_rows_are_rejected(frame):
    data = from_partitions(split_frame(frame))
    for weights, message in [
        (np.ones(239), "weights has 239 values, but the data has 240 rows"),
        (dd.from_pandas(frame.w, 3), "weights has 3 partitions, but the data has 4"),
        (data.w[data.w > 1.5], "the index of weights does not match"),
        (frame.w, "weights cannot be matched by index"),
        (data[["w", "x"]], "weights must be an expression"),
    ]:
        with pytest.raises(DataError, match=message):
            lm("y ~ x", data, weights=weights)


def test_row_error_message_matches_pandas(frame):
    frame.loc[[1001, 1130, 1230], "y"] = -1
    messages = []
    for data in (frame, dd.from_pandas(frame, 5)):
        with pytest.raises(DataError, match=r"3 rows \(1001, 1130, 1230\)") as caught:
            lm("log(y) ~ w", data)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_row_error_names_partition_when_index_may_repeat(frame, tmp_path):
    frame.iloc[85, frame.columns.get_loc("y")] = 0
    with pytest.raises(DataError, match=r"1 row \(5 in partition 2\)"):
        lm("log(y) ~ w", write_and_open_parquet(frame, tmp_path))


def test_anova_detects_different_omitted_rows(frame):
    frame = frame.assign(y=np.tile(frame.y.to_numpy()[:60], 4), x=frame.spare)
    frame.iloc[[7], frame.columns.get_loc("x")] = np.nan
    frame.iloc[[67], frame.columns.get_loc("w")] = np.nan  # the same response, and position in its partition
    data = dd.from_pandas(frame, 4)
    with pytest.raises(ValueError, match="different rows"):
        anova(lm("y ~ x", data), lm("y ~ w", data))


CHANGES = {
    "one value": lambda part: part.assign(w=np.where(np.arange(len(part)) == 9, 1.5, part.w)),
    "one column reordered": lambda part: part.assign(y=part.y.to_numpy()[::-1]),
    "two signs": lambda part: part.assign(y=-part.y, w=-part.w),
    "a label": lambda part: part.assign(g=part.g.replace("a", "b")),
    "a row less": lambda part: part.iloc[1:],
}


@pytest.mark.parametrize("change", CHANGES)
def test_rewritten_file_raises_error(frame, tmp_path, change):
    model, path = lm("y ~ w + g", write_and_open_parquet(frame, tmp_path)), tmp_path / "part.4.parquet"
    lazy = residuals(model)
    CHANGES[change](pd.read_parquet(path)).to_parquet(path, index=False)
    for verb in (
        lambda: str(summary(model)),
        lazy.compute,
        lambda: model.get_fitting_data().source.select(["spare"]),
    ):
        with pytest.raises(DataError, match="have changed"):
            verb()


def test_file_that_was_emptied_raises_error(frame, tmp_path):
    model, path = lm("y ~ w + g", write_and_open_parquet(frame, tmp_path)), tmp_path / "part.4.parquet"
    pd.read_parquet(path).iloc[:0].to_parquet(path, index=False)
    for verb in (lambda: str(summary(model)), residuals(model).partitions[4].compute):
        with pytest.raises(DataError, match="have changed"):
            verb()


def test_deleted_file_raises_data_error(frame, tmp_path):
    model = lm("y ~ w", write_and_open_parquet(frame, tmp_path))
    (tmp_path / "part.4.parquet").unlink()
    with pytest.raises(DataError, match=r"could not compute the data.*part\.4\.parquet"):
        str(summary(model))


def test_partition_edited_in_place_raises_error(frame):
    parts = split_frame(frame)
    model = lm("y ~ w", dd.from_map(lambda number: parts[number], range(4), meta=frame.iloc[:0]))
    parts[1].loc[1070, "w"] = 0.0
    with pytest.raises(DataError, match="have changed"):
        str(summary(model))


def test_column_assignment_does_not_affect_model(frame):
    data = dd.from_pandas(frame, 3)
    model = lm("y ~ w", data)
    data["y"] = data.y * 2
    pd.testing.assert_series_equal(residuals(model).compute(), residuals(lm("y ~ w", frame)))


def test_row_order_within_partition_may_vary(frame):
    rng = np.random.default_rng(0)
    data = dd.from_map(lambda part: part.iloc[rng.permutation(len(part))], split_frame(frame), meta=frame.iloc[:0])
    actual = residuals(lm("y ~ ns(w, 3) + g", data)).compute().sort_index()
    pd.testing.assert_series_equal(actual, residuals(lm("y ~ ns(w, 3) + g", frame)))


def test_pickled_model_gives_same_residuals(frame):
    model = lm("y ~ x + g", dd.from_pandas(frame, 3))
    pd.testing.assert_series_equal(residuals(pickle.loads(pickle.dumps(model))).compute(), residuals(model).compute())


def test_blocks_cover_rows_in_order(frame, set_block_rows):
    set_block_rows(32)
    blocks = list(open_source(dd.from_pandas(frame, 3)).select(["w"], persistent=False).iter_blocks())
    assert [block.start for block in blocks] == list(range(0, 240, 20))
    assert np.concatenate([block.columns["w"] for block in blocks]).tolist() == frame.w.tolist()


def test_other_dask_objects_are_rejected(frame):
    with pytest.raises(DataError, match="not a Dask Series"):
        lm("y ~ x", dd.from_pandas(frame, 2).x)


@pytest.mark.parametrize("partition_count", [2, 4, 9])
def test_residuals_of_repartitioned_frame_match_and_detect_changes(frame, tmp_path, partition_count):
    data = write_and_open_parquet(frame.assign(a=1.0, b=2.0), tmp_path).repartition(npartitions=partition_count)
    model, expected = lm("y ~ w", data), residuals(lm("y ~ w", frame))
    np.testing.assert_allclose(residuals(model).compute(), expected, rtol=1e-9)
    path = tmp_path / "part.4.parquet"
    pd.read_parquet(path).assign(w=1.0).to_parquet(path, index=False)
    with pytest.raises(DataError, match="have changed"):
        residuals(model).compute()


def test_pickled_model_omits_frame_attrs(frame):
    frame.attrs["owner"] = "PRIVATE"
    assert b"PRIVATE" not in pickle.dumps(lm("y ~ x + g", dd.from_pandas(frame, 3)))
