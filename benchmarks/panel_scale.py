"""Fit a panel with clustered errors from Parquet files, and print a Markdown table. Linux only.

    python benchmarks/panel_scale.py                        40 million rows and a million people: 1 GB of temporary disk
    python benchmarks/panel_scale.py --people 20000

Each fit has a fresh process. Exits with 1 if one needs 2 GB, or misses the coefficients that made the data.
"""

import argparse
import re
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from scale import run_in_new_process

import transreg

FIXED_EFFECTS = ["person", "person + year", "person + firm + year", "random person"]
TRUTH, MAX_MEGABYTES = [1, -0.5], 2000


def write_files(directory, people, years):
    """Write a file per year, with people in random order. Each year 2% of them move to another firm."""
    rng, firms = np.random.default_rng(15), people // 200
    person_effects, firm = rng.normal(size=people), rng.integers(firms, size=people)
    for year in range(years):
        firm = np.where(rng.random(people) < 0.02, rng.integers(firms, size=people), firm)
        x1, x2 = rng.normal(size=(2, people)) + person_effects
        y = TRUTH[0] * x1 + TRUTH[1] * x2 + person_effects + np.sin(firm) + year / 50 + rng.normal(size=people)
        frame = pd.DataFrame({"y": y, "x1": x1, "x2": x2, "person": np.arange(people), "firm": firm, "year": year})
        frame.iloc[rng.permutation(people)].to_parquet(directory / f"{year:03}.parquet", index=False)


def measure_fit(directory, fixed_effects):
    """Return the seconds, the process's peak resident megabytes, and the largest error in standard errors."""
    start_time = time.perf_counter()
    files = str(directory / "*.parquet")
    if fixed_effects == "random person":  # x1 - x2 is unrelated to the effects of people, as a mixed model requires
        table = transreg.tidy(transreg.lmer("y ~ I(x1 - x2) + (1 | person)", files))[1:]
        truth = [(TRUTH[0] - TRUTH[1]) / 2]
    else:
        table, truth = transreg.tidy(transreg.lm(f"y ~ x1 + x2 | {fixed_effects}", files, cluster="person")), TRUTH
    seconds = time.perf_counter() - start_time
    peak = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak[1]) * 1024 / 1e6, ((table["estimate"] - truth) / table["std_error"]).abs().max()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--people", type=int, default=1_000_000)
    parser.add_argument("--years", type=int, default=40)
    options, passed = parser.parse_args(), True
    print(f"| effects, {options.people * options.years:,} rows | peak MB | seconds | |\n|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as name:
        run_in_new_process(write_files, Path(name), options.people, options.years)
        for fixed_effects in FIXED_EFFECTS:
            seconds, megabytes, max_z_score = run_in_new_process(measure_fit, Path(name), fixed_effects)
            status = "WRONG" if max_z_score > 5 else "short" if megabytes >= MAX_MEGABYTES else ""
            print(f"| {fixed_effects} | {megabytes:.0f} | {seconds:.1f} | {status} |", flush=True)
            passed &= not status
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
