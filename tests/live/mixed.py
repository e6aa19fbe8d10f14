"""Generated mixed models, compared with lme4 and lmerTest."""

import warnings

import numpy as np
import pandas as pd

import transreg as tr

from .judge import AGREED, DISAGREED, REFUSED, ComparisonVerdict
from .oracle import ComparisonCase

BETTER_MINIMUM = "the criterion is lower than lme4's"

_FIXED_TERMS = ("1", "x", "x + f", "x * f", "poly(z, 2) + x", "0 + f + x", "x + offset(z)")
_RANDOM_TERMS = (
    *("(1 | g)", "(x | g)", "(x || g)", "(0 + x | g)", "(1 | g/f)", "(1 | g:h)", "(x + z | g)", "(0 + f | g)"),
    *("(1 | g) + (1 | h)", "(x | g) + (1 | h)", "(1 | g:f) + (z | h)"),
)


def generate_mixed_case(seed, number):
    rng = np.random.default_rng([seed, number])
    row_count, level_count = rng.integers(60, 300), rng.integers(5, 25)
    g = rng.choice(level_count, row_count, p=rng.dirichlet(np.full(level_count, rng.choice([1, 50]))))
    h, f, (x, z) = rng.integers(6, size=row_count), rng.integers(3, size=row_count), rng.normal(size=(2, row_count))
    y = x + f + rng.normal(size=row_count)
    for codes, column in ((g, 1), (g, x), (h, 1), (3 * g + f, 1)):
        y += rng.choice([0, 0.5, 2]) * rng.normal(size=codes.max() + 1)[codes] * column
    columns = {"y": y, "x": x * rng.choice([1, 1, 20]) + rng.choice([0, 3]), "z": z, "g": g, "h": h}
    data = pd.DataFrame(columns).assign(f=np.array([*"abc"])[f], w=rng.integers(1, 4, row_count))
    data.loc[rng.random(row_count) < 0.03, "y"] = np.nan
    optional = ("weights", "w"), ("subset", "z < 1.5"), ("reml", False)
    options = {name: value for name, value in optional if rng.random() < 0.3}
    formula = f"y ~ {rng.choice(_FIXED_TERMS)} + {rng.choice(_RANDOM_TERMS)}"
    return ComparisonCase(f"mixed {seed} {number}", formula, "y ~ 1", data, data.dropna()[:20], options)


def compare_mixed_with_r(case, oracle):
    """The criterion must be no worse than lme4's. If it is the same, the estimates, errors and df must agree."""
    expected = oracle.observe(case, mixed=True)
    try:
        with warnings.catch_warnings(action="ignore", category=tr.TransregWarning):
            model = tr.lmer(case.formula, case.data, **case.options)
    except tr.TransregError as error:
        return ComparisonVerdict(REFUSED if "error" in expected else DISAGREED, details=str(error))
    if "error" in expected:
        return ComparisonVerdict(DISAGREED, details=str(expected["error"]))
    if abs(excess := -2 * tr.log_lik(model) - expected["criterion"]) > 1e-6:
        return ComparisonVerdict(DISAGREED if excess > 0 else BETTER_MINIMUM, details=f"criterion {excess:+g}")
    table = tr.summary(model).to_frame()
    errors = {
        "estimate": (table["Estimate"] - expected["estimate"]) / expected["se"],
        "se": table["Std. Error"] / expected["se"] - 1,
        # Beside the boundary, lmerTest's numerical Hessian depends on where its optimiser stopped.
        "df": (table["df"] / expected["df"] - 1) * (not expected["singular"]),
        "fitted": (tr.fitted(model) - expected["fitted"]) / tr.sigma(model),
    }
    mismatches = {name: np.abs(values).max() for name, values in errors.items() if not (np.abs(values) < 0.01).all()}
    return ComparisonVerdict(DISAGREED, details=str(mismatches)) if mismatches else ComparisonVerdict(AGREED)
