"""`gam` with four smooths, and its printed summary. The answer is the deviance, since the peers' knots differ."""

import numpy as np
import pandas as pd
from harness import Case, IsolatedPython, Python, R
from scipy.special import expit

import transreg as tr

FORMULA = "y ~ s(x0) + s(x1) + s(x2) + s(x3)"
RUST_SETUP = """
import numpy as np
from mgcv_rust import Gam

x, y = d[["x0", "x1", "x2", "x3"]], d["y"].to_numpy()

def fit_and_summarise(family):
    model = Gam(list(x.columns), family=family, method="REML")
    model.fit(x, y)
    model.summary()
    return model

def compute_deviance(mean, family):
    return np.sum((y - mean) ** 2) if family == "gaussian" else -2 * np.log(np.where(y > 0, mean, 1 - mean)).sum()
"""


def generate_additive_data(size, family):
    """Return the four-term example of Gu and Wahba (1991), in which x3 has no effect."""
    rng = np.random.default_rng(0)
    x0, x1, x2, x3 = rng.random((4, size))
    signal = 2 * np.sin(np.pi * x0) + np.exp(2 * x1) + 2e5 * x2**11 * (1 - x2) ** 6 + 1e4 * x2**3 * (1 - x2) ** 10
    y = signal + rng.normal(0, 2, size) if family == "gaussian" else rng.random(size) < expit((signal - 8) / 3)
    return pd.DataFrame({"y": np.asarray(y, float), "x0": x0, "x1": x1, "x2": x2, "x3": x3})


def build_gam_case(size, family, target, unranked_peers=()):
    def run_transreg(table):
        summary = tr.summary(tr.gam(FORMULA, table, family))
        return str(summary), summary.deviance

    is_large = size > 10_000
    call = "bam({}, {}, d, discrete = TRUE, nthreads = 2)" if is_large else "gam({}, {}, d, method = 'REML')"
    peers = {
        "bam" if is_large else "mgcv": R(
            f"m <- {call.format(FORMULA, family)}; summary(m)", answer="deviance(m)", packages=("mgcv",)
        ),
        "mgcv-rust": IsolatedPython(
            "MGCV_RUST_PYTHON",
            f"fit_and_summarise({family!r})",
            RUST_SETUP,
            f"compute_deviance(result.predict(x), {family!r})",
        ),
    }
    job = Python(run_transreg, answer=lambda result: result[1])
    name = f"{size:,} rows, four smooths, {family}"
    return Case(name, target, lambda: generate_additive_data(size, family), job, peers, 0.03, unranked_peers)


CASES = [
    build_gam_case(1_000_000, "gaussian", 10),
    build_gam_case(1_000_000, "binomial", 4, ("mgcv-rust",)),
    build_gam_case(500, "gaussian", 3, ("mgcv-rust",)),
]
