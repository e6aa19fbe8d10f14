"""Mixed models with their table of tests. The answer is the first slope and its standard error."""

import os
import subprocess
from io import StringIO

import numpy as np
import pandas as pd
from harness import Case, Python, R
from peers import build_import_setup

import transreg as tr


def generate_data(slope_sd, row_count=1_000_000):
    rng, level_count = np.random.default_rng(26), row_count // 20
    g, (x, z, noise) = rng.integers(level_count, size=row_count), rng.normal(size=(3, row_count))
    intercepts, slopes = rng.normal(size=(2, level_count))[:, g]
    return pd.DataFrame({"y": intercepts + (1 + slope_sd * slopes) * x - z + noise, "x": x, "z": z, "g": g})


def export_lme4_data(name):
    command = [os.environ.get("RSCRIPT", "Rscript"), "-e", f"write.csv(lme4::{name}, row.names = FALSE)"]
    return pd.read_csv(StringIO(subprocess.run(command, capture_output=True, text=True, check=True).stdout))


def build_python_peer(module, fixed, group, slopes):
    """statsmodels and mixedlm-rs share an interface, which has one grouping factor."""

    def fit_model(arguments):
        library, table = arguments
        result = library.mixedlm(fixed, table, groups=table[group], re_formula=slopes).fit()
        return np.asarray(result.fe_params)[1], np.asarray(result.bse_fe)[1]

    return Python(fit_model, build_import_setup(module))


def build_case(name, target, generate, formula, r_package, single_factor=None, unranked=()):
    def fit_model(table):
        return tr.summary(tr.lmer(formula, table)).to_frame().iloc[1, :2]

    peers = {r_package: R(f"coef(summary({r_package}::lmer({formula}, d)))", "", "result[2, 1:2]", (r_package,))}
    if single_factor is not None:
        peers["mixedlm-rs"] = build_python_peer("mixedlm_rs", *single_factor)
        peers["statsmodels"] = build_python_peer("statsmodels.formula.api", *single_factor)
    return Case(name, target, generate, Python(fit_model), peers, 2e-3, unranked)


CASES = [
    build_case(
        "1,000,000 rows, 50,000 random intercepts",
        2,
        lambda: generate_data(0),
        "y ~ x + z + (1 | g)",
        "lme4",
        ("y ~ x + z", "g", None),
    ),
    build_case(
        "the same with random slopes",
        1,
        lambda: generate_data(0.5),
        "y ~ x + z + (x | g)",
        "lme4",
        ("y ~ x + z", "g", "~x"),
    ),
    build_case(
        "`InstEval`, three crossed factors",
        5,
        lambda: export_lme4_data("InstEval"),
        "y ~ service + (1 | s) + (1 | d) + (1 | dept)",
        "lme4",
    ),
    build_case(
        "`sleepstudy`",
        5,
        lambda: export_lme4_data("sleepstudy"),
        "Reaction ~ Days + (Days | Subject)",
        "lmerTest",
        ("Reaction ~ Days", "Subject", "~Days"),
        unranked=("mixedlm-rs",),  # the target is against lmerTest, which also computes degrees of freedom
    ),
]
