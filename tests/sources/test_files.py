"""Long files, sets of files, and files that change."""

import gc
import os
import pickle
import signal
import subprocess
import sys
import time
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import transreg as tr
from transreg.sources import source, streamed
from transreg.sources.files import delimited, spool

ROW_COUNT = 3000


@pytest.fixture(autouse=True)
def use_small_blocks(set_block_rows, monkeypatch, tmp_path):
    set_block_rows(256)
    monkeypatch.setattr(delimited, "_MIN_CHUNK_BYTES", 1)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def frame():
    rng = np.random.default_rng(2)
    x = rng.uniform(1, 2, ROW_COUNT)
    return pd.DataFrame({"y": x + rng.uniform(size=ROW_COUNT), "x": x, "g": rng.choice(["4", "6"], ROW_COUNT)})


def write_frame(frame, name):
    frame.to_csv(name, index=False) if name.endswith("csv") else frame.to_parquet(name, row_group_size=700)
    return name


def replace_cell(frame, row, name, value):
    frame = frame.astype({name: object})
    frame.loc[row, name] = value
    return frame


@pytest.mark.parametrize("formula", ["y ~ x", "y ~ log(x)", "x ~ y", "y ~ poly(x, 2)"])
def test_invalid_value_in_later_block_is_located(formula, frame):
    with pytest.raises(tr.TransregError, match=r'x has "\?" in row 2902 of d.csv.*na='):
        tr.lm(formula, write_frame(replace_cell(frame, 2900, "x", "?"), "d.csv"))


def test_text_in_later_block_makes_the_column_text(frame):
    frame = replace_cell(replace_cell(frame, 2900, "g", "r"), 2990, "g", "f")
    assert tr.coef(tr.lm("y ~ g", write_frame(frame, "d.csv"))).to_dict() == pytest.approx(
        tr.coef(tr.lm("y ~ g", frame)).to_dict()
    )


def test_a_column_that_starts_empty_takes_its_kind_from_later_rows(frame):
    frame["g"] = [None] * 2000 + ["a", "b"] * 500
    model = tr.lm("y ~ g", write_frame(frame, "d.csv"))
    assert (tr.nobs(model), list(tr.coef(model).index)) == (1000, ["(Intercept)", "gb"])


@pytest.mark.parametrize(
    ("ending", "pattern"),
    [
        (b"1,2\n1,2,4\n", "row 3002 of d.csv has 2 fields"),
        (b"1,2,\xe9\n", "encoding="),
    ],
)
def test_malformed_row_in_later_block_is_located(ending, pattern, frame):
    with open(write_frame(frame, "d.csv"), "ab") as file:
        file.write(ending)
    with pytest.raises(tr.DataError, match=pattern):
        tr.lm("y ~ x", "d.csv")


def test_closing_total_is_detected_across_blocks(frame):
    frame.loc[ROW_COUNT] = [round(frame.y.sum(), 1), round(frame.x.sum(), 1), "4"]
    with pytest.raises(tr.DataError, match=r"row 3002.*total"):
        tr.lm("y ~ x", write_frame(frame, "d.csv"))
    assert tr.nobs(tr.lm("y ~ x", tr.data_file("d.csv", footer=1001))) == 2000


@pytest.mark.parametrize(("suffix", "row"), [("csv", 902), ("parquet", 901)])
def test_an_error_names_the_file_and_row(suffix, row, frame):
    write_frame(frame, f"a.{suffix}")
    write_frame(frame.assign(y=frame.y.mask(frame.index == 900, -1)), f"b.{suffix}")
    with pytest.raises(tr.DataError, match=rf"1 row \(b.{suffix} row {row}\)"):
        tr.lm("log(y) ~ x", f"*.{suffix}")


def test_reported_row_number_is_the_line_number(tmp_path):
    (tmp_path / "d.csv").write_text("Title\ny,x\n1,1\n\n \n,\n2,2\n \n0,3\n")
    with pytest.raises(tr.DataError, match=r"\(d.csv row 9\)"):
        tr.lm("log(y) ~ x", tr.data_file("d.csv", skip=1))


def test_an_unseen_level_names_its_file(frame):
    with pytest.raises(tr.DataError, match=r'(?s)"8".*of new.csv'):
        tr.predict(tr.lm("y ~ factor(g)", frame), write_frame(replace_cell(frame, 2900, "g", "8"), "new.csv"))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_files_may_differ_only_in_unused_columns(suffix, frame):
    write_frame(frame, f"a.{suffix}")
    write_frame(frame[["x", "y"]].assign(extra=1), f"b.{suffix}")
    assert tr.coef(tr.lm("y ~ x", f"*.{suffix}")).tolist() == pytest.approx(tr.coef(tr.lm("y ~ x", frame)).tolist())
    for formula in ("y ~ g", "y ~ ."):
        with pytest.raises(tr.DataError, match=rf"\.{suffix} has no column named (g|extra)"):
            tr.lm(formula, f"*.{suffix}")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_column_kind_mismatch_names_both_files(suffix, frame):
    write_frame(frame, f"a.{suffix}")
    write_frame(frame.assign(x=pd.Timestamp("2024-01-01")), f"b.{suffix}")
    with pytest.raises(tr.DataError, match=f"x holds numbers .* a.{suffix} but dates .* b.{suffix}"):
        tr.lm("y ~ x", f"*.{suffix}")


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
@pytest.mark.filterwarnings("ignore:the fit extrapolates far")
def test_changed_file_is_rejected_and_deleted_file_is_served_from_spool(name, frame, tmp_path):
    model = tr.lm("y ~ x", write_frame(frame, name))
    write_frame(frame[::-1].assign(y=frame.y), name)
    with pytest.raises(tr.DataError, match=f"{name} has changed"):
        tr.residuals(model)
    assert tr.coef(tr.lm("y ~ x", name))["x"] == pytest.approx(np.polyfit(frame.x, frame.y, 1)[0])
    (tmp_path / name).unlink()
    assert tr.residuals(model).add(tr.fitted(model)).tolist() == pytest.approx(frame.y.tolist())  # from the spool
    with pytest.raises(tr.DataError, match=f"{name} has gone"):
        tr.vcov(model, cluster="g")
    assert tr.predict(model, {"x": [0]})[0] == pytest.approx(np.polyfit(frame.x, frame.y, 1)[1])


@pytest.mark.parametrize("memory_bytes", [2**26, 10_000])
@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_pickled_model_has_no_rows_and_rereads_files(name, memory_bytes, frame, monkeypatch, tmp_path):
    monkeypatch.setattr(spool, "MAX_MEMORY_BYTES", memory_bytes)
    saved = pickle.dumps(tr.lm("y ~ ns(x, 3)", write_frame(frame, name)))
    assert len(saved) < 8 * ROW_COUNT
    monkeypatch.chdir(tmp_path.parent)
    pd.testing.assert_series_equal(tr.residuals(pickle.loads(saved)), tr.residuals(tr.lm("y ~ ns(x, 3)", frame)))


@pytest.mark.parametrize("memory_bytes", [2**26, 10_000])
def test_a_csv_file_is_parsed_once(memory_bytes, frame, monkeypatch):
    monkeypatch.setattr(spool, "MAX_MEMORY_BYTES", memory_bytes)
    parses, parse = [], delimited.DelimitedReader.iter_text_batches
    monkeypatch.setattr(
        delimited.DelimitedReader, "iter_text_batches", lambda *arguments: parses.append(1) or parse(*arguments)
    )
    str(tr.summary(tr.lm("y ~ poly(x, 2) + factor(g)", write_frame(frame, "d.csv"))))
    assert len(parses) == 1
    gc.collect()
    tr.lm("y ~ x", write_frame(frame.assign(k=frame.index % 60), "e.csv"), cluster="k")
    assert len(parses) <= 3


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_predictions_stream_and_warn_once(name, frame):
    model = tr.lm("y ~ log(x)", frame)
    frame.loc[[5, 2900], "x"] = -1
    with pytest.warns(tr.TransregWarning, match="2 rows") as caught:
        parts = list(tr.predict(model, streamed(write_frame(frame, name)), interval="prediction"))
    assert len(caught) == 1
    assert max(map(len, parts)) <= source.BLOCK_ROWS
    with pytest.warns(tr.TransregWarning):
        pd.testing.assert_frame_equal(pd.concat(parts), tr.predict(model, frame, interval="prediction"))


@pytest.mark.parametrize("name", ["d.csv", "d.parquet"])
def test_intercept_only_model_predicts_each_row(name, frame):
    assert tr.predict(tr.lm("y ~ 1", frame), write_frame(frame, name)).tolist() == pytest.approx(
        [frame.y.mean()] * ROW_COUNT
    )


@pytest.mark.filterwarnings("ignore:the fit extrapolates far")
def test_new_cells_are_read_as_the_model_learned_them(tmp_path):
    model = tr.lm("y ~ g", {"y": [1, 2, 3, 4, 5, 6], "g": ["4", "4", "f", "f", "r", "r"]})
    (tmp_path / "new.csv").write_text("g\n4\n")
    assert tr.predict(model, "new.csv").tolist() == pytest.approx([1.5])
    (tmp_path / "new.csv").write_text("month\n01\n12\n")
    model = tr.lm("y ~ month", {"y": [1, 2, 4], "month": [1, 2, 3]})
    assert tr.predict(model, "new.csv").tolist() == pytest.approx([5 / 6, 52 / 3])


def test_a_row_is_blank_only_if_its_unused_cells_are_too(frame):
    frame = frame.assign(other=1.0)[["y", "other", "x"]]
    frame.loc[2000, ["y", "x"]] = np.nan
    frame.loc[2500] = np.nan
    model = tr.lm("y ~ x", write_frame(frame, "d.csv"))
    assert (tr.nobs(model), model.counts.omitted) == (ROW_COUNT - 2, 1)


def test_unclosed_quote_in_later_block_is_located(frame, tmp_path):
    lines = frame.to_csv(index=False).splitlines()
    lines[2990] = '1,2,"4'
    (tmp_path / "d.csv").write_text("\n".join(lines))
    with pytest.raises(tr.DataError, match=r"row 2991 .* opens a quote"):
        tr.lm("y ~ x", "d.csv")


def test_a_summary_never_mixes_two_versions_of_a_file(frame):
    printed, unprinted = tr.lm("y ~ x", write_frame(frame, "d.csv")), tr.lm("y ~ x", "d.csv")
    early, expected = tr.summary(unprinted), str(tr.summary(printed))
    write_frame(frame.assign(y=frame.y * 9), "d.csv")
    assert str(tr.summary(printed)) == expected
    for table in (early, tr.summary(unprinted)):
        with pytest.raises(tr.DataError, match="has changed"):
            str(table)


def test_glob_excludes_workbook_lock_file(frame, tmp_path):
    frame[:20].to_excel("d.xlsx")
    (tmp_path / "~$d.xlsx").write_text("locked")
    assert tr.nobs(tr.lm("y ~ x", "*.xlsx")) == 20


def test_the_call_names_the_file(frame):
    assert 'data = "d.csv"' in str(tr.lm("y ~ x", write_frame(frame, "d.csv")))


def test_an_array_must_be_as_long_as_the_file(frame):
    with pytest.raises(tr.DataError, match="weights has 2 values, but the data has 3,000 rows"):
        tr.lm("y ~ x", write_frame(frame, "d.csv"), weights=[1, 2])


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("file:///d.csv", "is a URL"),
        ("D.csv", "no file named D.csv. Did you mean d.csv"),
        ("*.tsv", "no file matches"),
        (".", "directory with no Parquet"),
        ("y,x\n1,2", "must be the path"),
    ],
)
def test_a_path_must_be_a_local_file(path, pattern, frame):
    write_frame(frame, "d.csv")
    with pytest.raises(tr.DataError, match=pattern):
        tr.lm("y ~ x", path)


def test_missing_extra_error_gives_install_command(monkeypatch, tmp_path):
    (tmp_path / "d.xlsx").write_text("x")
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(tr.TransregError, match=r"pip install .*\[excel\]"):
        tr.lm("y ~ x", "d.xlsx")


def test_readers_are_imported_only_when_used():
    code = (
        "import sys, transreg; print({'pyarrow.csv', 'pyarrow.parquet', 'polars', 'python_calamine'} & "
        "set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "set()\n"


def test_blank_row_is_skipped_in_fit_and_retained_in_newdata(tmp_path):
    (tmp_path / "rows.csv").write_text("id,x,y\na,1,2\n,,\n\nb,2,5\nc,4,6\nd,5,9\n\n")
    model = tr.lm("y ~ x", "rows.csv")
    assert (model.counts.total, tr.augment(model)["x"].tolist()) == (4, [1, 2, 4, 5])
    assert tr.predict(model, "rows.csv").isna().tolist() == [False, True, False, False, False]
    assert tr.augment(model, "rows.csv")["id"].fillna("").tolist() == ["a", "", "b", "c", "d"]


def read_column(path, name="x"):
    return tr.model_matrix(f"~ 0 + as.numeric({name})", path).iloc[:, 0].tolist()


@pytest.mark.parametrize(
    ("early", "late", "values"),
    [
        ("1,234", "1,5", (1.234, 1.5)),
        ("1,234", "1,234.5", (1234, 1234.5)),
        ("1.234", "1.234,5", (1234, 1234.5)),
        ("02/01/1970", "13/01/1970", (1, 12)),
        ("02/01/1970", "01/13/1970", (31, 12)),
    ],
)
def test_later_cell_determines_the_column_format(early, late, values, tmp_path):
    (tmp_path / "d.csv").write_text("x\ty\n" + f"{early}\t1\n" * ROW_COUNT + f"{late}\t1\n")
    assert read_column("d.csv") == [values[0]] * ROW_COUNT + [values[1]]


def test_n_a_is_missing_in_numeric_column_and_a_level_in_text(tmp_path):
    (tmp_path / "d.csv").write_text("x,g\n" + "n/a,n/a\n" * ROW_COUNT + "1,a\n2,b\n")
    assert [x for x in read_column("d.csv") if x == x] == [1, 2]
    assert tr.model_matrix("~ 0 + g", "d.csv").sum().to_dict() == {"ga": 1, "gb": 1, "gn/a": ROW_COUNT}


@pytest.mark.parametrize(("end", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-16"), ("\r", "utf-8")])
def test_chunks_never_split_a_quoted_cell(end, encoding, tmp_path):
    rng = np.random.default_rng(0)
    notes = ["".join(rng.choice(list('é",\n\n'), rng.integers(0, 9))) for _ in range(ROW_COUNT)]
    with open("d.csv", "w", newline="", encoding=encoding) as file:
        file.write(f"x,note,z{end}")
        for k, note in enumerate(notes):
            quoted = '"' + note.replace('"', '""') + '"'
            file.write(f"""{k},{quoted if k % 7 else 'a 5" pipe'},1{end}""")
    assert read_column(tr.data_file("d.csv", encoding=encoding)) == list(range(ROW_COUNT))


def test_subtotals_are_found_across_blocks(frame):
    parts = [frame[:1700], frame[1700:]]
    sums = [pd.DataFrame([{"g": "Total", **part[["x", "y"]].sum()}]) for part in parts]
    with pytest.warns(tr.TransregWarning, match=r"2 rows of totals \(1702, 3003\)"):
        model = tr.lm("y ~ x", write_frame(pd.concat([parts[0], sums[0], parts[1], sums[1]]), "d.csv"))
    assert tr.coef(model).tolist() == pytest.approx(np.polyfit(frame.x, frame.y, 1)[::-1])


def test_closing_total_is_detected_above_search_size_limit(frame, monkeypatch):
    monkeypatch.setattr(delimited, "_MAX_TOTALS_SEARCH_BYTES", 0)
    closing = pd.DataFrame([{"g": how, **frame[["x", "y"]].agg(how)} for how in ("sum", "mean")])
    with pytest.raises(tr.DataError, match=r"row 3002.*footer=2"):
        tr.lm("y ~ x", write_frame(pd.concat([frame, closing]), "d.csv"))


def test_directory_includes_partition_keys_and_excludes_hidden_files(frame, tmp_path):
    frame = frame.assign(g=frame.g.map({"4": "a/b", "6": "c d"}), year=2000 + frame.index % 3)
    frame.to_parquet("table", partition_cols=["g", "year"], index=False)
    for name in ("_temporary/0/part.parquet", ".part.parquet", "_part.parquet", "_SUCCESS"):
        (tmp_path / "table" / name).parent.mkdir(parents=True, exist_ok=True)
        frame[:50].to_parquet(tmp_path / "table" / name)
    (tmp_path / "table" / "notes.txt").write_text("not Parquet")
    model = tr.lm("y ~ .", "table")
    pd.testing.assert_series_equal(tr.coef(model), tr.coef(tr.lm("y ~ .", frame)))
    assert tr.augment(model).groupby(["g", "year"]).size().equals(frame.groupby(["g", "year"]).size())
    assert tr.coef(tr.lm("year ~ 1", "table")).tolist() == pytest.approx([2001])
    assert sum(tr.model_matrix("~ 0 + year", "table").year) == frame.year.sum()


@pytest.mark.parametrize("path", ["table", "table/g=4", "table/**/*.parquet"])
def test_a_delta_table_is_refused(path, frame, tmp_path):
    frame.to_parquet("table", partition_cols=["g"])
    (tmp_path / "table" / "_delta_log").mkdir()
    with pytest.raises(tr.DataError, match="table is a Delta table"):
        tr.lm("y ~ x", path)


def test_duplicate_paths_are_read_once(frame):
    assert tr.nobs(tr.lm("y ~ x", [write_frame(frame, "d.csv"), "./d.csv", "*.csv"])) == ROW_COUNT


def test_a_category_that_another_writer_stored_as_text_is_a_factor(frame):
    table = pa.table(frame.astype({"g": "category"}))
    pq.write_table(table.set_column(2, "g", table["g"].cast(pa.string())), "d.parquet", row_group_size=700)
    pd.testing.assert_series_equal(tr.coef(tr.lm("y ~ g", "d.parquet")), tr.coef(tr.lm("y ~ g", table)))


def test_int96_timestamp_after_2262_does_not_overflow():
    table = pa.table({"x": np.array(["1970-01-02", "9999-12-31"], "datetime64[us]")})
    pq.write_table(table, "d.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read_column("d.parquet") == [1, 2932896]


def test_a_stored_index_is_used_only_by_name(frame):
    write_frame(frame[["x", "y"]].set_axis(pd.Index(frame.index**2, name="id")), "d.parquet")
    assert list(tr.coef(tr.lm("y ~ .", "d.parquet")).index) == ["(Intercept)", "x"]
    assert read_column("d.parquet", "id") == [k * k for k in range(ROW_COUNT)]


@pytest.mark.parametrize("formula", ["y ~ g", "y ~ factor(g)", "y ~ 1 | g"])
@pytest.mark.parametrize("kind", [str, "category"])
def test_a_learned_level_may_be_spelled_na(kind, formula):
    frame = pd.DataFrame({"g": pd.Series(["NA", "NA", "US", "US"], dtype=kind), "y": [1, 3, 6, 8]})
    model = tr.lm(formula, frame)
    assert tr.predict(model, write_frame(frame, "d.csv")).tolist() == pytest.approx([2, 2, 7, 7])
    assert tr.predict(model, tr.data_file("d.csv", na="NA")).isna().sum() == 2


def test_spool_is_released_with_its_last_model(frame, monkeypatch):
    spools, add = weakref.WeakSet(), spool.Spool.append_batch
    monkeypatch.setattr(spool.Spool, "append_batch", lambda self, batch: spools.add(self) or add(self, batch))
    first = tr.lm("y ~ x", write_frame(frame, "d.csv"))
    second = tr.lm("y ~ 1", "d.csv")
    del first
    gc.collect()
    assert len(spools) == 1
    del second
    gc.collect()
    assert not spools


@pytest.mark.filterwarnings("ignore:the fit extrapolates far")
def test_pickle_omits_unused_column_names(frame, tmp_path):
    frame = frame.assign(UNUSED=1)
    frame.to_parquet(tmp_path / "client" / "table", partition_cols=["g"])
    model = tr.lm("y ~ x", tmp_path / "client" / "table")
    saved = pickle.dumps(model)
    assert b"UNUSED" not in saved
    assert 'data = "table"' in str(model)
    pd.testing.assert_series_equal(tr.residuals(pickle.loads(saved)), tr.residuals(model))
    os.rename("client", "moved")
    assert tr.predict(pickle.loads(saved), {"x": [0]})[0] == pytest.approx(np.polyfit(frame.x, frame.y, 1)[1])
    del model
    gc.collect()  # releases the spool, which would otherwise still serve the rows
    with pytest.raises(tr.DataError, match="has gone"):
        tr.residuals(pickle.loads(saved))


@pytest.mark.skipif(os.name != "posix", reason="there are no signals to catch")
def test_piped_data_leaves_no_file_on_sigterm(tmp_path):
    command = [sys.executable, "-m", "transreg", "fit", "y ~ x", "-"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, env={**os.environ, "TMPDIR": str(tmp_path)}) as process:
        while not list(tmp_path.glob("*/input")) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 143
    assert not list(tmp_path.iterdir())
