"""Time a first fit from CSV files of several shapes and sizes, and print a Markdown table.

python benchmarks/reading.py [--rows 300 100000 2000000]
"""

import argparse
import gc
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import transreg as tr

SHAPES = {  # how the file is written, and the options that it is read with
    "plain": ({}, {}),
    "quoted": ({"quoting": 2}, {}),
    "decimal commas": ({"sep": ";", "decimal": ","}, {"decimal": ","}),
    "cp1252": ({"encoding": "cp1252"}, {"encoding": "cp1252"}),
}


def time_fit(path, options):
    os.utime(path, ns=(time.time_ns(),) * 2)  # so that nothing decoded earlier is reused
    gc.collect()
    start = time.perf_counter()
    tr.lm("y ~ x + z + g", tr.data_file(path, **options))
    return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[300, 100_000, 2_000_000])
    print("| rows | file | ms |\n|--:|---|--:|")
    for rows in parser.parse_args().rows:
        rng = np.random.default_rng(0)
        frame = pd.DataFrame(rng.normal(size=(rows, 5)).round(5), columns=list("yxzuv"))
        frame["g"] = rng.choice(["Nord", "Süd", "West"], rows)
        with tempfile.TemporaryDirectory() as directory:
            for shape, (write_options, options) in SHAPES.items():
                frame.to_csv(path := Path(directory, "d.csv"), index=False, **write_options)
                print(f"| {rows:,} | {shape} | {1000 * min(time_fit(path, options) for _ in range(5)):.1f} |")


if __name__ == "__main__":
    main()
