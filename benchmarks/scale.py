"""Fit and summarise one formula from Parquet files of two sizes, and print Markdown tables. Linux only.

    python benchmarks/scale.py                          4 and 40 million rows, which need 1.2 GB of temporary disk
    python benchmarks/scale.py --rows 200000 2000000 --partition 100000
    python benchmarks/scale.py --model gam              or glm, in place of lm

Each measurement has a fresh process. Exits with 1 if memory or time grows too fast, or the storages disagree.
"""

import argparse
import multiprocessing
import pickle
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import transreg

FITS = {
    "lm": partial(transreg.lm, "log(y) ~ poly(x, 3) + ns(z, 6) + g"),
    "glm": partial(transreg.glm, "y ~ poly(x, 3) + ns(z, 6) + g", family="quasipoisson"),
    "gam": partial(transreg.gam, "log(y) ~ s(x) + s(z) + g"),
}
COLUMNS = ["y", "x", "z", "g"]
MAX_MEGABYTES, MAX_MEMORY_GROWTH, MAX_TIME_GROWTH = 1000, 1.25, 1.2  # time is for each row


def write_files(directory, rows, partition):
    rng = np.random.default_rng(6)
    for number, start in enumerate(range(0, rows, partition)):
        size = min(partition, rows - start)
        x, z, level = rng.uniform(1, 10, size), rng.normal(size=size), rng.integers(8, size=size)
        y = np.exp(0.3 * x - 0.02 * x**2 + np.sin(z) + 0.1 * level + rng.normal(0, 0.3, size))
        frame = pd.DataFrame({"y": y, "x": x, "z": z, "g": np.array(list("abcdefgh"))[level], "unused": level})
        frame.to_parquet(directory / f"part-{number:05}.parquet", index=False)


def time_read(directory):
    """Return the seconds to decode the columns once, as cheaply as pyarrow can, and do nothing with them."""
    start_time = time.perf_counter()
    for path in sorted(directory.iterdir()):
        for _ in pq.ParquetFile(path, read_dictionary=["g"]).iter_batches(columns=COLUMNS):
            pass
    return time.perf_counter() - start_time


def open_data(directory, storage):
    if storage == "files":
        return str(directory / "*.parquet")
    import dask.dataframe

    return dask.dataframe.read_parquet(directory)


def measure_fit(directory, storage, model_name):
    """Return the seconds to fit and summarise, the process's peak resident megabytes, and the coefficients."""
    data, start_time = open_data(directory, storage), time.perf_counter()
    model = FITS[model_name](data)
    str(transreg.summary(model))
    seconds = time.perf_counter() - start_time
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak[1]) * 1024 / 1e6, transreg.coef(model).to_numpy()


def measure_transfers(directory, model_name):
    """Return, for each Dask pass, its verb and the pickled sizes of the partition summaries and the merged one."""
    from transreg.sources.dask import source as engine

    run, passes = engine.run_and_merge, []

    def run_and_measure(tasks, merge, sizes=None):
        sent = []

        def record_size(summary):
            sent.append(len(pickle.dumps(summary, 5)))
            return summary

        result = run([engine.build_task(record_size, task) for task in tasks], merge, sizes)
        passes.append((verb, sent, len(pickle.dumps(result, 5))))
        return result

    with mock.patch.object(engine, engine.run_and_merge.__name__, run_and_measure):
        verb = model_name
        model = FITS[model_name](open_data(directory, "dask"))
        verb = "summary"
        str(transreg.summary(model))
    return passes


def print_transfers(rows, passes):
    print(f"\n| pass over {rows:,} rows | partitions read | bytes from each | bytes to the client |\n|---|--:|--:|--:|")
    for number, (verb, sent, merged) in enumerate(passes, 1):
        print(f"| {number} ({verb}) | {len(sent):,} | {np.mean(sent):,.0f} | {merged:,} |")


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def list_failed_checks(results, small, large):
    (seconds, megabytes, _), (more_seconds, more_megabytes, _) = results[small, "files"], results[large, "files"]
    memory, duration = more_megabytes / megabytes, more_seconds / seconds
    print(f"\nFrom files, {large / small:g} times the rows: {duration:.1f} times the time, {memory:.2f} the memory.")
    checks = {
        "memory is too high": max(megabytes, more_megabytes) >= MAX_MEGABYTES,
        "memory grows too fast": memory >= MAX_MEMORY_GROWTH,
        "time grows too fast": duration > MAX_TIME_GROWTH * large / small,
        "files and Dask disagree": not all(
            np.allclose(results[rows, "files"][2], results[rows, "dask"][2], rtol=1e-9) for rows in (small, large)
        ),
    }
    return [message for message, failed in checks.items() if failed]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs=2, default=[4_000_000, 40_000_000], metavar=("SMALL", "LARGE"))
    parser.add_argument("--partition", type=int, default=1_000_000, help="rows in each file, and so in each partition")
    parser.add_argument("--model", choices=FITS, default="lm")
    parser.add_argument("--transfers", action="store_true", help="also measure the bytes that Dask's tasks send")
    options, results = parser.parse_args(), {}
    print("| rows | from | peak MB | seconds | million rows a second | seconds to read once |")
    print("|--:|---|--:|--:|--:|--:|")
    for rows in options.rows:
        with tempfile.TemporaryDirectory() as name:
            directory = Path(name)
            run_in_new_process(write_files, directory, rows, options.partition)
            reading = run_in_new_process(time_read, directory)
            for storage in ("files", "dask"):
                seconds, megabytes, _ = results[rows, storage] = run_in_new_process(
                    measure_fit, directory, storage, options.model
                )
                speed = rows / seconds / 1e6
                print(f"| {rows:,} | {storage} | {megabytes:.0f} | {seconds:.2f} | {speed:.2f} | {reading:.2f} |")
            if options.transfers:
                print_transfers(rows, run_in_new_process(measure_transfers, directory, options.model))
    failures = list_failed_checks(results, *options.rows)
    print(*(f"SHORT: {message}." for message in failures), sep="\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
