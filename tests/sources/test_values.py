"""Conversion preserves values: long integers, single precision, time zones, and the order of the rows."""

import datetime
import pickle
import uuid
from decimal import Decimal
from fractions import Fraction

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import transreg as tr
from transreg.sources.dask import source as dask_source

STORAGES = {
    "pandas": lambda frame: frame,
    "nullable": lambda frame: frame.convert_dtypes(),
    "Arrow-backed": lambda frame: pa.table(frame).to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_pandas,
    "Arrow": pa.table,
    "Series": dict,
    "lists": lambda frame: {name: list(column.array) for name, column in frame.items()},
    "Dask": lambda frame: dd.from_pandas(frame, 3),
}
parametrize_storage = pytest.mark.parametrize("store", STORAGES.values(), ids=STORAGES)


@pytest.fixture
def sample():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(5, 1, 60), "w": rng.uniform(0.1, 5, 60), "k": np.arange(60) % 6})
    return frame.assign(y=frame.x + frame.k + rng.normal(size=60))


def evaluate_column(expression, data):
    return np.asarray(tr.model_matrix(f"~ I({expression})", data))[:, 1]


@parametrize_storage
@pytest.mark.parametrize("first", [10**15, 2**53 - 2, -(10**18), 2**64 - 6])
def test_long_integers_are_exact(store, first, sample, set_block_rows):
    set_block_rows(32)
    data = store(sample.assign(id=[first + k for k in sample.k.tolist()]))
    model, means = tr.lm("y ~ factor(id) - 1", data), sample.groupby("k").y.mean()
    assert tr.coef(model).to_dict() == pytest.approx({f"factor(id){first + k}": means[k] for k in range(6)})
    assert_allclose(tr.predict(model, {"id": [first + 3, None, first]}), [means[3], np.nan, means[0]])
    line = tr.lm("y ~ x", data)
    assert_allclose(tr.vcov(line, cluster="id"), tr.vcov(line, cluster="k"))
    assert_array_equal(evaluate_column(f"id > {first + 1}", data), sample.k > 1)
    assert_array_equal(evaluate_column(f"id %in% c({first + 1}, {first + 4})", data), sample.k.isin([1, 4]))
    assert_array_equal(evaluate_column(f"id - {first}", data), sample.k)
    assert_array_equal(evaluate_column("id == max(id) | id == min(id)", data), sample.k.isin([0, 5]))
    assert_array_equal(
        evaluate_column(f"id %/% 2 - {first // 2}", data), [(first + k) // 2 - first // 2 for k in sample.k.tolist()]
    )
    assert_array_equal(evaluate_column("id %% 7", data), [(first + k) % 7 for k in sample.k.tolist()])
    assert_array_equal(evaluate_column(f"ifelse(k > 2, as.integer(id), 0) == {first + 4}", data), sample.k == 4)
    assert tr.nobs(tr.lm("y ~ x", data, subset="id != chosen", env={"chosen": first + 1})) == 50


@pytest.mark.parametrize(
    "build_data",
    [
        lambda ids: pd.array(ids, "Int64"),
        lambda ids: pd.Categorical(pd.array(ids, "Int64")),
        lambda ids: np.ma.masked_equal([i or 0 for i in ids], 0),
        lambda ids: [None if i is None else Decimal(i) for i in ids],
        lambda ids: pa.array(ids).cast(pa.decimal128(38)),
        lambda ids: pl.Series(ids, dtype=pl.Int128),
        pa.array,
    ],
)
def test_long_integers_with_missing_values_are_exact(build_data):
    data = {"y": [1, 2, 9, 4], "id": build_data([10**18 + 1, 10**18 + 2, None, 10**18 + 2]), "g": list("aaaa")}
    for formula in ("y ~ factor(id)", "y ~ interaction(id, g)"):
        model = pickle.loads(pickle.dumps(tr.lm(formula, data)))
        assert tr.fitted(model).tolist() == pytest.approx([1, 3, 3])
        assert tr.predict(model, {"id": [10**18 + 2], "g": "a"}).tolist() == pytest.approx([3])


def test_ids_that_were_rounded_are_rejected(sample):
    data = sample.assign(id=1234567890123456789 + 1000 * sample.k)
    with pytest.raises(tr.DataError, match="floating point"):
        tr.lm("y ~ factor(id)", data.astype(float))
    with pytest.raises(tr.DataError, match="too large a float"):
        tr.lm("y ~ x", data.astype(float), cluster="id")
    assert tr.coef(tr.lm("y ~ id", data.assign(id=10**18 + 2**20 * sample.k)))["id"] * 2**20 == pytest.approx(
        np.polyfit(sample.k, sample.y, 1)[0]
    )


def test_numeric_category_equals_scientific_literal(sample):
    data = sample.assign(dose=((sample.k + 1) * 100_000).astype("category"))
    assert_array_equal(evaluate_column("dose == 1e5", data), sample.k == 0)
    assert_array_equal(evaluate_column("dose %in% c(100000, 300000)", data), sample.k.isin([0, 2]))
    assert tr.nobs(tr.lm("y ~ factor(dose, levels = c(200000, 100000))", data)) == 20
    assert tr.nobs(tr.lm("y ~ factor(dose, exclude = 100000)", data)) == 50
    assert_allclose(tr.predict(tr.lm("y ~ dose", data), {"dose": [1e5]}), sample.y[sample.k == 0].mean())


@parametrize_storage
def test_float32_converts_to_decimal_value(store, sample):
    data = store(sample.assign(dose=((sample.k + 1) / 10).astype("float32")))
    assert_array_equal(evaluate_column("dose", data), (sample.k + 1) / 10)
    assert "factor(dose)0.3" in tr.design("~ factor(dose)", data).names


def test_every_float32_is_its_shortest_decimal():
    rng = np.random.default_rng(1)
    bits = rng.integers(0, 0x7F80_0000, 20_000).astype(np.uint32).view(np.float32)
    x = np.concatenate([bits, -rng.lognormal(0, 5, 20_000), 2.0 ** np.arange(-149, 128), [0]]).astype(np.float32)
    assert_array_equal(evaluate_column("x", {"x": x}), x.astype(str).astype(float))
    assert tr.design("~ g", {"g": pd.Categorical(np.float32([0.1, 0.3]))}).names[1] == "g0.3"


@parametrize_storage
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Los_Angeles"])
def test_zoned_time_uses_local_calendar(store, zone):
    t = pd.Series(pd.date_range("2024-03-01", periods=120, freq="12h")).dt.tz_localize(zone)
    data = store(pd.DataFrame({"t": t, "day": t.dt.tz_localize(None).dt.normalize()}))
    assert_array_equal(evaluate_column("weekdays(t) == 'Monday'", data), t.dt.day_of_week == 0)
    assert_array_equal(evaluate_column("as.numeric(format(t, '%H'))", data), t.dt.hour)
    assert_array_equal(evaluate_column("t == day & as.Date(t) == day", data), t.dt.hour == 0)
    assert_array_equal(evaluate_column("t >= '2024-04-01' & t >= as.Date('2024-04-01')", data), t.dt.month == 4)
    assert_array_equal(evaluate_column("t < '2024-04-01' | t %in% '2024-04-02 12:00'", data).sum(), 63)
    for breaks in ("'month'", "as.Date(c('2024-03-01', '2024-04-01', '2024-05-01'))"):
        assert_array_equal(evaluate_column(f"cut(t, {breaks})", data), t.dt.month == 4)
    assert_allclose(evaluate_column("difftime(t, '2024-03-01', units = 'hours')", data)[:3], [0, 12, 24], atol=1e-9)


def test_new_times_are_read_in_fitted_zone():
    t = pd.date_range("2024-01-10", periods=24, freq="h", tz="America/New_York")
    learned_design = tr.design("~ as.numeric(format(t, '%H')) - 1", {"t": t})
    for new in (t[12:13], t[12:13].tz_convert("Asia/Tokyo"), [datetime.datetime(2024, 7, 1, 12)]):
        assert learned_design.matrix({"t": new}).to_numpy().tolist() == [[12]]
    assert_array_equal(evaluate_column("t", {"t": t}), evaluate_column("t", {"t": t.tz_convert(None)}))
    with pytest.raises(tr.DataError, match="had no time zone"):
        tr.design("~ t", {"t": t.tz_localize(None)}).matrix({"t": t})
    with pytest.raises(tr.TransregError, match="no single named zone"):
        evaluate_column("months(t) == 'May'", {"t": [t[0], t[1].tz_convert("Asia/Tokyo")]})
    with pytest.raises(tr.DataError, match="with a zone and times without"):
        evaluate_column("t", {"t": [t[0], t[1].tz_localize(None)]})


def test_fixed_offset_is_zone():
    t = pd.to_datetime(["2024-01-01 00:10+05:30", "2023-12-31 23:50+05:30"])
    assert evaluate_column("months(t) == 'January'", {"t": t}).tolist() == [1, 0]


def test_hour_that_repeats_is_two_levels():
    t = pd.date_range("2024-10-27 00:00", periods=3, freq="h", tz="UTC").tz_convert("Europe/Berlin")
    assert len(tr.design("~ factor(t)", {"t": t}).names) == 3


@pytest.mark.parametrize(
    ("arguments", "levels"),
    [  # from R's cut.Date
        ("'month'", "2024-01-01 2024-02-01 2024-03-01"),
        ("'quarter'", "2024-01-01 2024-04-01 2024-07-01"),
        ("'year'", "2024-01-01 2025-01-01"),
        ("'2 months'", "2024-01-01 2024-03-01 2024-05-01"),
        ("'3 days'", "2024-01-15 2024-01-18 2024-01-21"),
        ("'2 weeks'", "2024-01-15 2024-01-29 2024-02-12"),
        ("'week', start.on.monday = FALSE", "2024-01-14 2024-01-21 2024-01-28"),
    ],
)
def test_dates_are_cut_by_calendar(arguments, levels):
    learned_design = tr.design(f"~ cut(t, {arguments}) - 1", {"t": pd.date_range("2024-01-15", "2025-02-03")})
    assert [name[-10:] for name in learned_design.names[:3]] == levels.split()
    assert len(learned_design.matrix()) == 386


def test_unsupported_types_are_rejected():
    wait = pa.array([pa.MonthDayNano([0, k, 0]) for k in range(3)], pa.month_day_nano_interval())
    for values in (wait, wait.to_pylist(), pa.array([b"a", b"b", b"a"]), ["a", object(), "b"], [{}, {}, {}]):
        with pytest.raises(tr.DataError, match="the column v holds values such as"):
            tr.model_matrix("~ v", {"v": values})
    days = dd.from_pandas(pd.DataFrame({"v": [datetime.date(2024, 1, k) for k in (1, 2, 4)]}), 1)
    with pytest.raises(tr.DataError, match="what Dask makes of date objects"):
        tr.model_matrix("~ v", days)
    assert np.diff(evaluate_column("as.Date(v)", days)).tolist() == [1, 2]


def test_uuids_are_text():
    ids = [uuid.UUID(int=2**127 + k) for k in (0, 1, 1)]
    for values in (ids, pa.array([identifier.bytes for identifier in ids], pa.uuid())):
        assert tr.model_matrix("~ v", {"v": values})[f"v{ids[1]}"].tolist() == [0, 1, 1]


def test_mean_is_rounded_once():
    x = np.random.default_rng(2).normal(1e6, 1e9, 500).round(1)
    assert evaluate_column("0 * x + mean(x)", {"x": x})[0] == float(sum(map(Fraction, x)) / len(x))


@pytest.mark.parametrize("argument", ["weights", "offset", "subset", "cluster"])
def test_series_is_aligned_or_rejected(argument, sample):
    sample = sample.sort_values("x")
    values = {"subset": sample.w > 1, "cluster": sample.k}.get(argument, sample.w)
    expected = tr.tidy(tr.lm("y ~ x", sample, **{argument: values.to_numpy()}))
    for series in (values[::-1], values[::-1].to_frame()):
        pd.testing.assert_frame_equal(tr.tidy(tr.lm("y ~ x", sample, **{argument: series})), expected)
    for data in (pl.from_pandas(sample), pa.table(sample), sample.to_dict("list")):
        with pytest.raises(tr.DataError, match="the data has none to match"):
            tr.lm("y ~ x", data, **{argument: values})
        pd.testing.assert_frame_equal(
            tr.tidy(tr.lm("y ~ x", data, **{argument: values.reset_index(drop=True)})), expected
        )


def test_rows_of_file_that_dask_reads_have_no_labels(sample, tmp_path):
    (sample := sample.sort_values("x")).to_csv(tmp_path / "d.csv", index=False)
    with pytest.raises(tr.DataError, match="the data has none to match"):
        tr.lm("y ~ x", dd.read_csv(tmp_path / "d.csv"), weights=sample.w)


def test_clusters_of_fitted_rows_are_aligned_or_rejected(sample):
    sample.loc[3, "x"] = np.nan
    model, shuffled = tr.lm("y ~ x", sample), sample.dropna().sort_values("x")
    assert_allclose(tr.vcov(model, cluster=shuffled.k), tr.vcov(model, cluster="k"))
    with pytest.raises(tr.DataError, match="index of cluster"):
        tr.lm("y ~ x", sample.set_axis(sample.index // 2), cluster=shuffled.k.set_axis(shuffled.index // 2))


@pytest.mark.parametrize("size", [60, 20_000])
def test_edited_memory_under_unused_frame_column_is_never_read(size):
    columns = {name: np.random.default_rng(k).normal(size=size) for k, name in enumerate("xyzw")}
    frame = pd.DataFrame({**columns, "text": "a"}, copy=False)
    model, expected = tr.lm("y ~ x", frame), tr.coef(tr.lm("y ~ x + z", columns))
    columns["z"].sort()
    assert tr.nobs(tr.update(model, ". ~ . + w")) == size
    if size == 60:  # a small frame is copied whole
        assert_allclose(tr.coef(tr.update(model, ". ~ . + z")), expected)
    else:
        with pytest.raises(tr.DataError, match="z has changed"):
            tr.update(model, ". ~ . + z")


@pytest.mark.parametrize("build_data", [pa.table, pl.DataFrame, lambda columns: pd.DataFrame(columns, copy=False)])
def test_large_table_is_shared_and_edited_memory_is_detected(build_data, set_block_rows):
    set_block_rows(100)
    columns = {name: np.random.default_rng(k).normal(size=500) for k, name in enumerate("xy")}
    model = tr.lm("y ~ x", build_data(columns))
    assert np.shares_memory(model.get_fitting_data().source.cached_columns["x"], columns["x"])
    assert len(tr.residuals(model)) == 500
    columns["x"][321] += 1e-9
    for verb in (tr.residuals, tr.augment, pickle.dumps, lambda model: tr.update(model, ". ~ . - 1")):
        with pytest.raises(tr.DataError, match="x has changed"):
            verb(model)


@pytest.mark.parametrize("build_data", [dict, pd.DataFrame, pl.DataFrame])
def test_editing_large_table_does_not_change_model(build_data, set_block_rows):
    set_block_rows(2000)
    data = build_data({name: np.random.default_rng(k).normal(size=40_000) for k, name in enumerate("xy")})
    model = tr.lm("y ~ x", data)
    expected = tr.residuals(model)
    if isinstance(data, dict):
        data["x"][3] = 99.0
    else:
        getattr(data, "loc", data)[3, "x"] = 99.0
    assert tr.residuals(model).equals(expected)


@pytest.mark.parametrize("build_data", [dict, pa.table, pl.DataFrame])
@pytest.mark.parametrize("size", [60, 5000])
def test_edited_column_is_never_read(build_data, size):
    columns = {name: np.random.default_rng(k).normal(size=size) for k, name in enumerate("xyzw")}
    model, expected = tr.lm("y ~ x", build_data(columns)), tr.coef(tr.lm("y ~ x + w", columns))
    columns["x"].sort()
    columns["z"][[1, 7]] = columns["z"][[7, 1]]
    assert_allclose(tr.coef(tr.update(model, ". ~ . + w")), expected)
    with pytest.raises(tr.DataError, match="z has changed"):
        tr.update(model, ". ~ . + z")


@pytest.mark.parametrize("build_data", [pd.DataFrame, lambda frame: frame.to_dict("list")])
def test_edits_to_frames_and_lists_change_nothing(build_data, sample):
    expected, data = tr.coef(tr.lm("y ~ x + w", sample)), build_data(sample.copy())
    model = tr.lm("y ~ x", data)
    if isinstance(data, pd.DataFrame):
        data.loc[0, "w"] = 99.0
    else:
        data["w"][0] = 99.0
    assert_allclose(tr.coef(tr.update(model, ". ~ . + w")), expected)


@pytest.mark.parametrize("store", [lambda frame: frame, pa.table, lambda frame: dd.from_pandas(frame, 3)])
def test_index_levels_are_used_only_by_name(store, sample):
    data = store(sample.set_index("k"))
    assert list(tr.coef(tr.lm("y ~ .", data)).index) == ["(Intercept)", "x", "w"]
    model = tr.lm("y ~ x + k", data)
    assert_allclose(tr.vcov(model, cluster="k"), tr.vcov(tr.lm("y ~ x + k", sample), cluster="k"))
    assert_allclose(np.sort(np.asarray(tr.predict(model, data))), np.sort(tr.predict(model, sample)))
    assert list(tr.augment(model, data).columns) == ["x", "w", "y", "fitted", "resid"]


def test_stream_is_read_once(sample):
    stream = pa.table(sample).to_reader()
    model = tr.lm("y ~ x", stream)
    with pytest.raises(tr.DataError, match="already read"):
        tr.predict(model, stream)


@parametrize_storage
def test_pickle_omits_unused_columns_and_env_values(store, sample):
    env = {"other": "PRIVATE", "f": np.sqrt, "least": 0.5}
    model = tr.lm("y ~ f(x)", store(sample.assign(note="PRIVATE")), subset="w > least", env=env)
    text = pickle.dumps(model)
    assert b"PRIVATE" not in text
    assert_allclose(tr.coef(tr.update(pickle.loads(text), ". ~ . + w")), tr.coef(tr.update(model, ". ~ . + w")))


def test_pickle_omits_rows_of_large_dask_frame(sample, monkeypatch):
    monkeypatch.setattr(dask_source, "_MAX_PICKLED_VALUES", 100)
    model = pickle.loads(pickle.dumps(tr.lm("y ~ x", dd.from_pandas(sample, 3))))
    assert_allclose(tr.predict(model, sample), tr.fitted(tr.lm("y ~ x", sample)))
    with pytest.raises(tr.DataError, match="a pickle does not hold"):
        tr.residuals(model)


@pytest.mark.parametrize("formula", ["boxcox(y, -2) ~ x", "yeojohnson(-y, 4) ~ x", "boxcox(y, -2) ~ x + offset(x)"])
def test_fixed_power_with_total_precision_loss_is_rejected(formula, sample):
    with pytest.raises(tr.DataError, match="Change its units"):
        tr.lm(formula, sample.assign(y=1.5e7 + 2e4 * sample.y))
    assert tr.nobs(tr.lm(formula, sample.assign(y=500 + 20 * sample.y))) == 60


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_files_and_saved_models_keep_every_value(name, sample, tmp_path):
    t = pd.date_range("2024-01-01", periods=60, tz="Europe/Berlin")
    sample = sample.assign(id=10**18 + sample.k, t=t, dose=(sample.k % 2 / 10 + 0.2).astype("float32"))
    if name == "d.csv":
        sample.to_csv(tmp_path / name, index=False)
    else:
        sample.to_parquet(tmp_path / name)
    formula, subset = "y ~ factor(id) + weekdays(t) + I(dose <= 0.3 & x > 5)", "id != 1000000000000000001"
    model, expected = (tr.lm(formula, data, subset=subset) for data in (tmp_path / name, sample))
    pd.testing.assert_series_equal(tr.coef(model), tr.coef(expected))
    tr.save(model, tmp_path / "m.json")
    fitted_rows = sample[sample.k != 1]
    for new in (fitted_rows, fitted_rows.assign(t=fitted_rows.t.dt.tz_localize(None))):
        assert_allclose(tr.predict(tr.load(tmp_path / "m.json"), new), tr.fitted(expected))


def test_editing_vector_in_env_changes_no_refit(sample):
    chosen = np.array([1, 2])
    model = tr.lm("y ~ x", sample, subset="k %in% chosen", env={"chosen": chosen})
    chosen[:] = 4
    assert tr.nobs(tr.update(model, ". ~ . + w")) == 20
