"""`lm`, `tidy` and `residuals` from polars, Arrow, a CSV file and a Parquet file."""

import importlib
import os
import tempfile
from pathlib import Path

from harness import Case, IsolatedPython, Python, R
from peers import build_peer_fits, build_transreg_fit
from tables import MAIN_FORMULA, generate_mixed_data

MILLION = 1_000_000
DIRECTORY = tempfile.TemporaryDirectory()
TRANSREG_FIT = build_transreg_fit(MAIN_FORMULA)


def generate_data():
    return generate_mixed_data(MILLION)[["y", "x", "z", "w", "g"]]


def build_memory_case(name, convert, text):
    def build_data():
        return generate_data().astype({"g": str}) if text else generate_data()

    title = f"1,000,000 rows in {name}, `g` as {'text' if text else 'categories'}"
    return Case(title, 1 / 1.2, build_data, TRANSREG_FIT._replace(setup=convert), {"transreg on pandas": TRANSREG_FIT})


def to_polars(data):
    return importlib.import_module("polars").from_pandas(data)


def to_arrow(data):
    return importlib.import_module("pyarrow").table(data)


def from_file(kind):
    path = str(Path(DIRECTORY.name, f"d.{kind.lower()}"))

    def build_data():
        frame = generate_data().astype({"g": str})
        frame.to_csv(path, index=False) if kind == "CSV" else frame.to_parquet(path)
        return frame.iloc[:1]  # every contender reads the file

    def run_transreg(_):
        os.utime(path)  # so that each run parses the file, and does not reuse a cached scan
        return TRANSREG_FIT.timed(path)

    def prepend_polars_read(job):
        if isinstance(job, IsolatedPython):  # hea, which fits polars frames
            return job._replace(timed=f"(lambda d: {job.timed})(pl.read_{kind.lower()}({path!r}))")

        def read_and_fit(module):
            polars = importlib.import_module("polars")
            frame = polars.read_csv(path) if kind == "CSV" else polars.read_parquet(path)
            return job.timed((module, frame.to_pandas()))

        return Python(read_and_fit, lambda data: (to_polars(data), job.setup(data)[0])[1], job.answer)

    def prepend_r_read(job):
        package, read = ("data.table", "fread") if kind == "CSV" else ("nanoparquet", "read_parquet")
        setup = f"{job.setup}\ndata.table::setDTthreads(2)" if kind == "CSV" else job.setup
        return R(f"d <- {read}('{path}'); {job.timed}", setup, job.answer, (*job.packages, package))

    peers = {
        name: prepend_r_read(job) if isinstance(job, R) else prepend_polars_read(job)
        for name, job in build_peer_fits(MAIN_FORMULA).items()
    }
    return Case(f"1,000,000 rows read from {kind}", 2, build_data, TRANSREG_FIT._replace(timed=run_transreg), peers)


CASES = [
    *(
        build_memory_case(name, to, text)
        for name, to in (("polars", to_polars), ("Arrow", to_arrow))
        for text in (False, True)
    ),
    from_file("CSV"),
    from_file("Parquet"),
]
