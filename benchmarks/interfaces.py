"""Time each kind of fit and refit through pandas, files, Dask and the command line, and print a Markdown table.

    python benchmarks/interfaces.py [--rows 1000 1000000] [-k WORD]

A time from a file includes parsing it, and a time from the command line includes starting Python and reading Parquet.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import dask.dataframe
import numpy as np
import pandas as pd

import transreg as tr

PLAIN, SMOOTH, MIXED = "y ~ x + z + w", "y ~ s(x) + s(z) + w", "y ~ x + z + (1 | firm)"
TWO_STAGE, EVENT_STUDY = "y ~ w | x ~ z", "y ~ i(period, treated, ref = 4) | firm + period"
ROWS_PER_FIRM, WARM_UP_ROWS = 50, 500


class Task(NamedTuple):
    """`run(data)` does the work in Python. `command` does it in a shell, with DATA for the file, if it can."""

    run: Callable
    command: tuple[str, ...] = ()


def build_fit_task(fit, formula, **options):
    flags = [text for name, value in options.items() for text in (f"--{name}", value)]
    return Task(lambda data: str(tr.summary(fit(formula, data, **options))), ("fit", formula, "DATA", *flags))


TASKS = {
    "`lm`": build_fit_task(tr.lm, PLAIN),
    "`lm`, clustered": build_fit_task(tr.lm, PLAIN, cluster="firm"),
    "`gam`": build_fit_task(tr.gam, SMOOTH),
    "`lmer`": build_fit_task(tr.lmer, MIXED),
    "two-stage": build_fit_task(tr.lm, TWO_STAGE),
    "event study": build_fit_task(tr.lm, EVENT_STUDY, cluster="firm"),
    "Tweedie `glm`": Task(
        lambda data: str(tr.summary(tr.glm("cost ~ x + z", data, "tweedie", variance_power=1.5))),
        ("fit", "cost ~ x + z", "DATA", "--family", "tweedie", "--variance-power", "1.5"),
    ),
    "`by=`": Task(lambda data: tr.tidy(tr.lm(PLAIN, data, by="firm"))),
    "`bootstrap`, 100 resamples": Task(lambda data: tr.bootstrap(tr.lm(PLAIN, data), repeats=100)),
    "`validate`": Task(lambda data: str(tr.validate(tr.lm(PLAIN, data))), ("validate", "DATA", PLAIN)),
    "calibrated interval": Task(
        lambda data: tr.predict(
            tr.lm(PLAIN, data), {"x": [0], "z": [0], "w": [0]}, interval="prediction", method="calibrated"
        )
    ),
    "`interpret`": Task(lambda data: str(tr.interpret(tr.lm(PLAIN, data)))),
    "contrasts and trends": Task(
        lambda data: str(tr.pairs(tr.emtrends(tr.lm("y ~ factor(period) * x", data), "period", "x"), adjust="fdr"))
    ),
}


def generate_data(row_count):
    rng, firm_count = np.random.default_rng(27), row_count // ROWS_PER_FIRM
    firm, period = rng.integers(firm_count, size=row_count), rng.integers(8, size=row_count)
    z, w, first_error, error = rng.normal(size=(4, row_count))
    x, treated = z + first_error, firm % 2
    y = x + np.sin(z) + w / 2 + treated * (period > 4) + rng.normal(size=firm_count)[firm] + error
    cost = rng.poisson(np.exp(x / 4)) * rng.gamma(4, size=row_count)
    columns = {"y": y, "cost": cost, "x": x, "z": z, "w": w, "firm": firm, "period": period, "treated": treated}
    return pd.DataFrame(columns)


def time_call(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return f"{1000 * (time.perf_counter() - start_time):,.0f}"


def run_command(command, path):
    arguments = [str(path) if argument == "DATA" else argument for argument in command]
    subprocess.run([sys.executable, "-m", "transreg", *arguments], check=True, capture_output=True)


def time_interfaces(task, frame, csv_path, parquet_path):
    """Return the milliseconds of `task` through each interface, after one small run that imports its modules."""
    task.run(generate_data(WARM_UP_ROWS))
    for path in (csv_path, parquet_path):
        os.utime(path)  # so that no cached scan is reused
    sources = frame, str(csv_path), str(parquet_path), dask.dataframe.read_parquet(parquet_path, split_row_groups=True)
    cells = [time_call(task.run, source) for source in sources]
    return [*cells, time_call(run_command, task.command, parquet_path) if task.command else ""]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 1_000_000])
    parser.add_argument("-k", default="", help="only tasks with this in their name")
    options = parser.parse_args()
    warnings.simplefilter("ignore", tr.TransregWarning)
    print("| work, ms | rows | pandas | CSV | Parquet | Dask | command line |\n|---|--:|--:|--:|--:|--:|--:|")
    for row_count in options.rows:
        with tempfile.TemporaryDirectory() as directory:
            frame, paths = generate_data(row_count), (Path(directory, "data.csv"), Path(directory, "data.parquet"))
            frame.to_csv(paths[0], index=False, float_format="%.6g")
            frame.to_parquet(paths[1], row_group_size=250_000)
            for name, task in TASKS.items():
                if options.k in name:
                    print(
                        f"| {name} | {row_count:,} | {' | '.join(time_interfaces(task, frame, *paths))} |", flush=True
                    )


if __name__ == "__main__":
    main()
