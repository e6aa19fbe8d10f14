"""Generated gams, compared with mgcv."""

import numpy as np
import pandas as pd
from scipy.special import expit

import transreg as tr

from .judge import AGREED, DISAGREED, ComparisonVerdict
from .oracle import ComparisonCase

OTHER_MINIMUM = "the REML criterion has another local minimum"

_FIRST_TERMS = ("s(x)", "s(x, k = 15)", "s(x, bs = 'cr')", "s(x, bs = 'cc', k = 8)", "g + s(x, by = g)", "g + s(x)")
_SECOND_TERMS = (
    "z",
    "s(z)",
    "s(log(z), bs = 'cr', k = 6)",
    "te(z, p, k = 4)",
    "s(z, p, k = 15)",
    "s(z, by = p, k = 5)",
)
_FAMILIES = (("gaussian", "identity"),) * 3 + (
    ("binomial", "logit"),
    ("binomial", "probit"),
    ("poisson", "log"),
    ("quasipoisson", "log"),
    ("Gamma", "log"),
)


def generate_gam_case(seed, number):
    rng = np.random.default_rng([seed, number])
    row_count, (family, link) = rng.integers(150, 500), _FAMILIES[rng.integers(len(_FAMILIES))]
    x, z, p = rng.uniform(0.5, 2, (3, row_count))
    g = rng.integers(3, size=row_count)
    eta = np.sin(rng.uniform(1, 6) * x) + rng.normal(0, 0.5) * (z - 1) ** 2 * p + g / 4
    responses = {
        "gaussian": eta + rng.normal(0, rng.uniform(0.1, 1), row_count),
        "binomial": rng.binomial(1, expit(eta)),
        "Gamma": rng.gamma(3, np.exp(eta)),
    }
    columns = {"y": responses.get(family, rng.poisson(np.exp(eta))), "x": x.round(rng.choice([2, 9])), "z": z, "p": p}
    data = pd.DataFrame(columns).assign(
        g=pd.Categorical.from_codes(g, ["a", "b", "c"]), w=rng.integers(1, 4, row_count)
    )
    data.loc[rng.random(row_count) < 0.03, "z"] = np.nan
    options = {"family": family, "link": link}
    options |= {name: text for name, text in (("weights", "w"), ("subset", "p < 1.8")) if rng.random() < 0.25}
    formula = f"y ~ {rng.choice(_FIRST_TERMS)} + {rng.choice(_SECOND_TERMS)}"
    return ComparisonCase(f"gam {seed} {number}", formula, "y ~ 1", data, data.dropna()[:20], options)


def compare_gam_with_r(case, oracle):
    """Compare fits in standard errors, and the errors, degrees of freedom, p-values and REML score."""
    expected, model = oracle.observe(case, gam=True), tr.gam(case.formula, case.data, **case.options)
    table, prediction = tr.summary(model), tr.predict(model, case.new, se_fit=True)
    errors_and_limits = {
        "fit": ((prediction["fit"] - expected["fit"]) / expected["se"], 0.03),
        "se": (prediction["se_fit"] / expected["se"] - 1, 0.03),
        "edf": (table.smooths["edf"] - expected["edf"], 0.05),
        "ref_df": (table.smooths["ref_df"] - expected["ref_df"], 0.1),
        "p_value": (table.smooths["p_value"] - expected["p_value"], 0.03),
    }
    mismatches = {
        name: np.abs(errors).max()
        for name, (errors, limit) in errors_and_limits.items()
        if not (np.abs(errors) < limit).all()
    }
    if list(table.smooths.index) != expected["labels"]:
        return ComparisonVerdict(DISAGREED, details=f"labels {list(table.smooths.index)}")
    if not mismatches:
        return ComparisonVerdict(AGREED)
    # A lower score than mgcv's is a better fit by the criterion that both minimise.
    outcome = OTHER_MINIMUM if table.reml < expected["reml"] - 1e-3 else DISAGREED
    return ComparisonVerdict(outcome, details=f"{mismatches}, REML {table.reml} against {expected['reml']}")
