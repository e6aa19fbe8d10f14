"""`lm`, `tidy` and `residuals` from a pandas frame, and `predict`."""

import dataclasses
import importlib
import subprocess
import sys

import numpy as np
from bare_numpy import add_bare_peer, fit_linear, fit_main_formula, list_columns
from harness import Case, IsolatedPython, Python, R
from peers import FAST_PEERS, HEA_SETUP, build_fit_case, sum_squares, to_python_formula
from tables import MAIN_FORMULA, generate_mixed_data, generate_numeric_data, join_predictors

import transreg as tr

MILLION = 1_000_000


def build_case_with_floor(name, target, data, formula, bare_fit):
    return add_bare_peer(build_fit_case(name, target, data, formula), bare_fit, lambda result: sum_squares(result[1]))


def build_many_levels_case():
    case = build_fit_case(
        "1,000,000 rows, a number and 200 levels",
        40,
        lambda: generate_mixed_data(MILLION),
        "log(y) ~ x + h",
        only=FAST_PEERS,
    )
    absorbing = "m <- feols(log(y) ~ x | h, d, vcov = 'iid'); coeftable(m); resid(m)"
    peers = {**case.peers, "fixest absorbing": case.peers["fixest"]._replace(timed=absorbing)}
    return dataclasses.replace(case, peers=peers, unranked_peers=("fixest absorbing",))


def build_prediction_case(name, target, rows):
    def run_transreg(arguments):
        return tr.predict(*arguments, interval="prediction")

    def fit_statsmodels(data):
        smf = importlib.import_module("statsmodels.formula.api")
        return smf.ols(to_python_formula(MAIN_FORMULA), data.iloc[:5000], eval_env=0).fit(), data.iloc[:rows]

    new = f"new <- d[seq_len({rows}), ]"
    peers = {
        "lm": R(
            "predict(m, new, interval = 'prediction')",
            f"m <- lm({MAIN_FORMULA}, d[1:5000, ]); {new}",
            "sum(result[, 3])",
        ),
        "statsmodels": Python(
            lambda arguments: arguments[0].get_prediction(arguments[1]).summary_frame(),
            fit_statsmodels,
            lambda result: np.sum(result["obs_ci_upper"]),
        ),
        "hea": IsolatedPython(
            "HEA_PYTHON",
            "m.predict(new, interval='prediction')",
            f"{HEA_SETUP}; m, new = lm({MAIN_FORMULA!r}, d[:5000]), d[:{rows}]",
            "result[:, -1].sum()",
        ),
    }
    job = Python(
        run_transreg, lambda data: (tr.lm(MAIN_FORMULA, data.iloc[:5000]), data.iloc[:rows]), lambda r: r["upr"].sum()
    )
    return Case(name, target, lambda: generate_mixed_data(max(rows, 5000)), job, peers)


def build_startup_job(module, fit):
    code = f"import {module} as m; d = dict(y=[1, 3, 2, 5, 4], x=[1, 2, 3, 4, 5]); f = {fit}"

    def run_script(_):
        output = subprocess.run(
            [sys.executable, "-W", "ignore", "-c", code], capture_output=True, text=True, check=True
        )
        return "0.8000" in output.stdout

    return Python(run_script, lambda _: importlib.import_module(module))


CASES = [
    build_fit_case("1,000,000 rows, the main formula", 5, lambda: generate_mixed_data(MILLION), MAIN_FORMULA),
    build_case_with_floor(
        "1,000,000 rows, `log(y) ~ log(x)`",
        4,
        lambda: generate_mixed_data(MILLION)[["y", "x"]],
        "log(y) ~ log(x)",
        lambda data: fit_linear(list_columns(data), np.log),
    ),
    build_case_with_floor(
        "1,000,000 rows, 24 numeric columns",
        5,
        lambda: generate_numeric_data(MILLION, 24),
        f"y ~ {join_predictors(24)}",
        lambda data: fit_linear(list_columns(data)),
    ),
    build_many_levels_case(),
    build_case_with_floor(
        "300 rows, the main formula", 2, lambda: generate_mixed_data(300), MAIN_FORMULA, fit_main_formula
    ),
    build_prediction_case("`predict` with an interval, one row", 4, 1),
    build_prediction_case("`predict` with an interval, 200,000 rows", 5, 200_000),
    build_prediction_case("`predict` with an interval, 1,000,000 rows", 5, MILLION),
    Case(
        "a new process prints a summary",
        2.5,
        lambda: generate_mixed_data(1),
        build_startup_job("transreg", "m.lm('y ~ x', d); print(f.summary())"),
        {"statsmodels": build_startup_job("statsmodels.formula.api", "m.ols('y ~ x', d).fit(); print(f.summary())")},
    ),
]
