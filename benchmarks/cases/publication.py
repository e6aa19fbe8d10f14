"""`modelsummary` of three fitted models as LaTeX, beside statsmodels' `summary_col`."""

import re

import numpy as np
import pandas as pd
from harness import Case, Python
from peers import copy_without_cache
from tables import generate_factor

import transreg as tr

FORMULAS = "y ~ x", "y ~ x + z", "y ~ x * g + z"


def generate_data(rows):
    rng = np.random.default_rng(8)
    x, z = rng.normal(size=(2, rows))
    return pd.DataFrame({"y": x + z + rng.normal(size=rows), "x": x, "z": z, "g": generate_factor(rng, rows, 8, "g")})


def run_transreg(models):
    # A copy of a model remembers nothing, so no repeat is answered from the one before.
    table = tr.modelsummary(*map(copy_without_cache, models), digits=3)
    return table.to_latex()


def fit_statsmodels(frame):
    import statsmodels.formula.api as smf

    return [smf.ols(formula, frame).fit() for formula in FORMULAS]


def run_statsmodels(fits):
    from statsmodels.iolib.summary2 import summary_col

    for fit in fits:
        fit._results._cache.clear()
    return summary_col(fits, float_format="%.3f", info_dict={"N": lambda fit: f"{fit.nobs:.0f}"}).as_latex()


def parse_z_coefficients(latex):
    """As they are printed."""
    (line,) = (line for line in latex.splitlines() if line.startswith("z "))
    return [float(number) for number in re.findall(r"\d\.\d+", line)]


CASES = [
    Case(
        f"`modelsummary` of three models, {rows:,} rows",
        target,
        lambda rows=rows: generate_data(rows),
        Python(run_transreg, lambda frame: [tr.lm(formula, frame) for formula in FORMULAS], parse_z_coefficients),
        {"statsmodels": Python(run_statsmodels, fit_statsmodels, parse_z_coefficients)},
    )
    for rows, target in ((300, 1), (200_000, 2))
]
