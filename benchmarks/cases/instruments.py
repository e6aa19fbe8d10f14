"""Two-stage least squares on a million rows, from a pandas frame. The answer is an estimate and its error."""

import numpy as np
import pandas as pd
from harness import Case, Python, R
from peers import build_import_setup

import transreg as tr

ROWS = 1_000_000


def generate_data():
    rng = np.random.default_rng(27)
    z1, z2, w1, w2, confounder, noise = rng.normal(size=(6, ROWS))
    firm = rng.integers(ROWS // 100, size=ROWS)
    x = z1 + z2 / 2 + w1 + confounder
    y = x - w2 + np.sin(firm) + confounder + noise
    return pd.DataFrame({"y": y, "x": x, "z1": z1, "z2": z2, "w1": w1, "w2": w2, "firm": firm})


def build_case(name, formula, options, fixest_vcov, pyfixest_vcov):
    def run_transreg(table):
        summary = tr.summary(tr.lm(formula, table, **options))
        return summary.to_frame().loc["x"].iloc[:2], summary.first_stage

    def fit_pyfixest(arguments):
        module, table = arguments
        model = module.feols(formula, table, vcov=pyfixest_vcov, copy_data=False, store_data=False)
        return model.coef()["x"], model.se()["x"]

    fixest = f"coeftable(feols({formula}, d, vcov = {fixest_vcov}))"
    peers = {
        "fixest": R(fixest, "setFixest_nthreads(2)", "result['fit_x', 1:2]", ("fixest",)),
        "pyfixest": Python(fit_pyfixest, build_import_setup("pyfixest")),
    }
    return Case(name, 2, generate_data, Python(run_transreg, answer=lambda result: result[0]), peers, 1e-5)


CASES = [
    build_case("1,000,000 rows, two instruments", "y ~ w1 + w2 | x ~ z1 + z2", {}, "'iid'", "iid"),
    build_case(
        "the same with 10,000 absorbed levels, clustered",
        "y ~ w1 + w2 | firm | x ~ z1 + z2",
        {"vcov": "HC1", "cluster": "firm"},
        "~firm",
        {"CRV1": "firm"},
    ),
]
