"""The storage type never changes a result."""

import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import transreg as tr

ROW_COUNT = 120
FORMULAS = [
    "log(y) ~ poly(x, 3) + ns(z, 4) + g",
    "y ~ g * flag + count",
    "y ~ day + moment + wait",
    "y ~ cut(x, 3) + factor(count) + I(z - median(z))",
    "y ~ I(day > '2024-03-01') + ifelse(g == 'b', x, 0) + is.na(z)",
    "y ~ .",
]


def build_frame():
    rng = np.random.default_rng(5)
    frame = pd.DataFrame(
        {
            "y": rng.gamma(9, size=ROW_COUNT).round(9),
            "x": rng.normal(size=ROW_COUNT).round(9),
            "z": rng.uniform(size=ROW_COUNT).round(9),
            "count": pd.array(rng.integers(0, 4, ROW_COUNT), "Int64"),
            "g": [*rng.choice(["b", "Süd", "a, b"], ROW_COUNT - 4), *["A late level"] * 4],
            "flag": pd.array(np.arange(ROW_COUNT) % 2 == 0, "boolean"),
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 200, ROW_COUNT), "D"),
            "moment": pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 10**7, ROW_COUNT), "s"),
            "wait": pd.to_timedelta(rng.integers(1, 10**6, ROW_COUNT), "s"),
        }
    )
    for row, name in enumerate(frame.columns):
        frame.loc[3 * row + 1, name] = None
    frame.loc[64:95, "count"] = None  # whole blocks
    return frame


def build_file_writer(name, write):
    def build_data(frame, directory):
        write(frame, directory / name)
        return directory / name

    return build_data


def build_multi_file_writer(suffix, write):
    def build_data(frame, directory):
        for number, (start, stop) in {1: (0, 64), 2: (64, 96), 3: (96, 96), 10: (96, ROW_COUNT)}.items():
            write(frame[start:stop], directory / f"part-{number}.{suffix}")
        return str(directory / f"part-*.{suffix}")

    return build_data


def to_csv(frame, path):
    frame.to_csv(path, index=False)


def to_parquet(frame, path):
    frame.to_parquet(path, row_group_size=50)


def write_parquet_directory(frame, directory):
    build_multi_file_writer("parquet", to_parquet)(frame, directory)
    return directory


SOURCES = {
    "dict": lambda frame, _: {name: frame[name].tolist() for name in frame},
    "Arrow-backed pandas": lambda frame, _: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": lambda frame, _: pl.from_pandas(frame),
    "lazy polars": lambda frame, _: pl.from_pandas(frame).lazy(),
    "dict of polars": lambda frame, _: pl.from_pandas(frame).to_dict(),
    "Arrow table": lambda frame, _: pa.Table.from_batches(pa.table(frame).to_batches(17)),
    "Arrow batch": lambda frame, _: pa.record_batch(frame),
    "CSV": build_file_writer("d.csv", to_csv),
    "gzip": build_file_writer("d.csv.gz", to_csv),
    "TSV": build_file_writer("d.tsv", lambda frame, path: frame.to_csv(path, sep="\t", index=False)),
    "Parquet": build_file_writer("d.parquet", to_parquet),
    "Parquet from polars": build_file_writer(
        "d.parquet", lambda frame, path: pl.from_pandas(frame).write_parquet(path)
    ),
    "CSV glob": build_multi_file_writer("csv", to_csv),
    "Parquet glob": build_multi_file_writer("parquet", to_parquet),
    "Parquet directory": write_parquet_directory,
    "list": lambda frame, directory: [
        build_file_writer(f"{k}.csv", to_csv)(frame[k : k + 60], directory) for k in (0, 60)
    ],
}


def to_xlsx(frame, path):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    for row in [list(frame), *frame.astype(object).where(frame.notna(), None).to_numpy().tolist()]:
        book.active.append(row)
    book.save(path)


SOURCES["xlsx"] = build_file_writer("d.xlsx", to_xlsx)


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_matches_pandas(kind, tmp_path, set_block_rows):
    frame = build_frame()
    expected = [tr.lm(formula, frame) for formula in FORMULAS]
    data = SOURCES[kind](frame, tmp_path)
    set_block_rows(32)
    for formula, reference in zip(FORMULAS, expected, strict=True):
        model = tr.lm(formula, data)
        pd.testing.assert_frame_equal(tr.tidy(model), tr.tidy(reference), rtol=1e-9)
        pd.testing.assert_series_equal(tr.residuals(model), tr.residuals(reference), rtol=1e-9)
        assert str(tr.summary(model)).partition("Residuals")[2] == str(tr.summary(reference)).partition("Residuals")[2]
        pd.testing.assert_series_equal(tr.predict(reference, data), tr.predict(reference, frame), rtol=1e-9)


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_supports_arrays_augment_and_pickle(kind, tmp_path, set_block_rows):
    set_block_rows(32)
    frame = build_frame()
    options = {"weights": np.linspace(1, 2, ROW_COUNT), "subset": np.arange(5, 119), "na_action": "exclude"}
    data = SOURCES[kind](frame, tmp_path)
    model, reference = tr.lm("y ~ x + g", data, **options), tr.lm("y ~ x + g", frame, **options)
    pd.testing.assert_series_equal(tr.fitted(pickle.loads(pickle.dumps(model))), tr.fitted(reference), rtol=1e-9)
    augmented = tr.augment(model, data)
    assert list(augmented) == [*frame, "fitted", "resid"]
    for name in ("g", "count", "flag", "wait"):
        assert augmented[name].dropna().tolist() == frame[name].dropna().tolist()


Y = [1.0, 4.0, 2.0, 8.0, 3.0, 9.0, 5.0]
LABELS = ["low", "high", "Mid", "low", "high", "Mid", None]
DECLARED_LEVELS = ["unused", "low", "Mid", "high"]


def list_storages(frame, directory):
    """Return `frame` in each storage: itself, an Arrow table and a Parquet file."""
    path = directory / "d.parquet"
    if isinstance(frame, pl.DataFrame):
        frame.write_parquet(path, row_group_size=3)
        return frame, frame.lazy(), frame.to_arrow(), path
    frame.to_parquet(path, row_group_size=3)
    return frame, pa.table(frame), path


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (pd.DataFrame({"y": Y, "v": pd.Categorical(LABELS, DECLARED_LEVELS)}), {"vMid": 1.0, "vhigh": -1.0}),
        (pl.DataFrame({"y": Y, "v": pl.Series(LABELS, dtype=pl.Enum(DECLARED_LEVELS))}), {"vMid": 1.0, "vhigh": -1.0}),
        (pl.DataFrame({"y": Y, "v": pl.Series(LABELS, dtype=pl.Categorical)}), {"vlow": 1.0, "vMid": 2.0}),
        (
            pd.DataFrame({"y": Y, "v": pd.Categorical(LABELS, DECLARED_LEVELS, ordered=True)}),
            {"v.L": -(0.5**0.5), "v.Q": -3 / 6**0.5},
        ),
        (pd.DataFrame({"y": Y, "v": pd.Categorical([10, 4, 8, 10, 4, 8, None])}), {"v8": 2.0, "v10": 1.0}),
        (
            pl.DataFrame({"y": Y, "v": pl.Series(["8", "4", "6", "8", "4", "6", None], dtype=pl.Categorical)}),
            {"v6": 2.0, "v8": 1.0},
        ),
    ],
)
def test_categories_keep_their_order(frame, expected, tmp_path):
    for data in list_storages(frame, tmp_path):  # the three groups have means 4.5, 3.5 and 5.5
        slopes = tr.coef(tr.lm("y ~ v", data))[1:]
        assert list(slopes.index) == list(expected)
        assert slopes.to_dict() == pytest.approx(expected)


def test_files_that_each_list_some_levels_give_sorted_union(tmp_path):
    for name, labels in {"1": list("ccdd"), "2": list("aadd"), "3": list("bbcc")}.items():
        pd.DataFrame({"y": Y[:4], "v": pd.Categorical(labels)}).to_parquet(tmp_path / f"{name}.parquet")
    assert list(tr.coef(tr.lm("y ~ v", tmp_path)).index) == ["(Intercept)", "vb", "vc", "vd"]


def test_ordered_levels_must_agree_between_files(tmp_path):
    for name, order in {"1": ["a", "b"], "2": ["b", "a"]}.items():
        frame = pd.DataFrame({"y": Y[:2], "v": pd.Categorical(["a", "b"], order, ordered=True)})
        frame.to_parquet(tmp_path / f"{name}.parquet")
    with pytest.raises(tr.DataError, match="order its levels"):
        tr.lm("y ~ v", tmp_path)


NOON = datetime.datetime(1970, 1, 3, 12, tzinfo=datetime.UTC)


@pytest.mark.parametrize(
    ("array", "number"),
    [
        (pa.array([Decimal("0.30"), None], pa.decimal128(30, 20)), 0.3),
        (pa.array([2**53 + 1, None]), 2.0**53),
        (pa.array([200, None], pa.uint8()), 200),
        (pa.array([0.5, None], pa.float32()), 0.5),
        (pa.array([NOON.date(), None], pa.date32()), 2),
        (pa.array([NOON.date(), None], pa.date64()), 2),
        (pa.array([NOON, None], pa.timestamp("ms", "Asia/Tokyo")), 2.5),
        (pa.array([NOON, None], pa.timestamp("ns", "UTC")), 2.5),
        (pa.array([datetime.date(9999, 12, 31), None]), 2932896),
        (pa.array([datetime.timedelta(hours=36), None], pa.duration("us")), 1.5),
        (pa.array([True, None]), 1),
    ],
)
def test_each_type_is_same_number_everywhere(array, number, tmp_path):
    arrow = pa.table({"v": array})
    pq.write_table(arrow, tmp_path / "d.parquet")
    backed = arrow.to_pandas(types_mapper=pd.ArrowDtype)
    for data in (arrow, pl.from_arrow(arrow), backed, {"v": array}, tmp_path / "d.parquet"):
        assert tr.model_matrix("~ 0 + as.numeric(v)", data).iloc[:, 0].tolist() == [number]


@pytest.mark.parametrize("build_data", [pa.table, pl.DataFrame])
def test_column_of_lists_is_rejected_only_if_it_is_used(build_data):
    data = build_data({"y": [1, 2, 4], "x": [1, 2, 3], "v": [[1], [2, 3], []]})
    assert tr.coef(tr.lm("y ~ x", data))["x"] == pytest.approx(1.5)
    with pytest.raises(tr.DataError, match="the column v holds values such as"):
        tr.lm("y ~ v", data)


@pytest.mark.parametrize("build_data", [pa.table, pl.DataFrame, lambda columns: pd.DataFrame(columns, copy=False)])
def test_editing_shared_buffer_does_not_affect_model(build_data):
    y = np.array([1.0, 2.0, 6.0])
    model = tr.lm("y ~ 1", build_data({"y": y}))
    y[0] = 100
    assert tr.residuals(model).tolist() == pytest.approx([-2, -1, 3])
    assert tr.augment(model)["y"].tolist() == [1, 2, 6]


def test_lazy_frame_computes_only_columns_used():
    lazy = pl.LazyFrame({"y": [1, 2, 4], "^x.*$": [1, 2, 3], "s": list("abc")}).with_columns(pl.col("s").cast(int))
    assert tr.coef(tr.lm("y ~ `^x.*$`", lazy)).iloc[1] == pytest.approx(1.5)
    with pytest.raises(tr.DataError, match="polars could not compute"):
        tr.lm("y ~ s", lazy)


def test_lazy_frame_with_nondeterministic_rows_is_rejected():
    lazy = pl.LazyFrame({"y": np.arange(50.0), "x": np.arange(50.0) ** 2, "z": 1}).select(pl.all().shuffle())
    with pytest.raises(tr.DataError, match="different rows"):
        tr.update(tr.lm("y ~ x", lazy), ". ~ . + z")


def test_pickled_model_omits_unused_columns():
    data = pd.DataFrame({"y": [1, 2, 4], "x": [1, 2, 3], "secret": ["hunter2"] * 3})
    assert b"hunter2" not in pickle.dumps(tr.lm("y ~ x", data))


def test_intervals_have_same_labels_in_arrow():
    frame = pd.DataFrame({"y": [1, 2, 4, 8], "band": pd.cut([1, 2, 3, 4], [0, 2, 4])})
    assert tr.predict(tr.lm("y ~ band", frame), pa.table(frame)).tolist() == pytest.approx([1.5, 1.5, 6, 6])


def test_unused_int128_column_is_ignored():
    data = pl.DataFrame({"y": [1, 2, 4], "x": [1, 2, 3], "id": pl.Series([2**100, None, 3], dtype=pl.Int128)})
    model = tr.lm("y ~ x", data)
    assert tr.coef(model)["x"] == pytest.approx(1.5)
    assert tr.augment(model, data)["id"].tolist() == [2**100, None, 3]
