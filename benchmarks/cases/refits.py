"""Many fits: a model for each group, the bootstrap and cross-validation."""

import numpy as np
import pandas as pd
from harness import Case, Python, R
from peers import copy_without_cache
from tables import MAIN_FORMULA, generate_mixed_data

import transreg as tr

FORMULA = "y ~ x + z"
FOLD_LOOP = """
fold <- d$g %% 10
errors <- unlist(lapply(0:9, \\(k) d$y[fold == k] - predict(lm(y ~ x + z, d[fold != k, ]), d[fold == k, ],
  interval = 'prediction', level = 0.9)[, 'fit']))
sqrt(mean(errors^2))
"""


def generate_groups(group_count, group_size):
    generator, size = np.random.default_rng(0), group_count * group_size
    x, z, noise = generator.normal(size=(3, size))
    return pd.DataFrame({"y": 1 + x + z / 2 + noise, "x": x, "z": z, "g": generator.permutation(size) % group_count})


def fit_model(data):
    return tr.lm(FORMULA, data)


def build_cost_case(name, max_fit_count, verb, formula):
    """Compare the first call of `verb(model, data)` with one fit. The target is the reciprocal of `max_fit_count`."""
    job = Python(
        lambda arguments: verb(copy_without_cache(arguments[0]), arguments[1]),
        lambda data: (tr.lm(formula, data), data),
        lambda _: 0,
    )
    peers = {"one fit": Python(lambda data: tr.lm(formula, data), answer=lambda _: 0)}
    return Case(f"{name} of `{formula}`", 1 / max_fit_count, lambda: generate_mixed_data(1_000_000), job, peers)


def predict_calibrated(model, data):
    return tr.predict(model, data[:1], interval="prediction", method="calibrated")


CASES = [
    Case(
        "`tidy(lm(by=))`, 2,000 groups of 100 rows",
        20,
        lambda: generate_groups(2000, 100),
        Python(lambda data: tr.tidy(tr.lm(FORMULA, data, by="g")), answer=lambda result: result["estimate"]),
        {"nlme": R(f"coef(lmList({FORMULA} | g, d))", answer="c(t(result))", packages=("nlme",))},
    ),
    Case(
        "`bootstrap`, 2,000 resamples of 300 rows",
        5,
        lambda: generate_groups(3, 100),
        Python(tr.bootstrap, fit_model, lambda result: result.to_frame()["std_error"]),
        {"car": R("Boot(m, R = 2000)", f"m <- lm({FORMULA}, d)", "apply(result$t, 2, sd)", ("car",))},
        tolerance=0.1,  # the resamples differ
    ),
    Case(
        "`validate` in 10 folds, 1,000,000 rows",
        5,
        lambda: generate_groups(10, 100_000),
        Python(lambda model: tr.validate(model, groups="g"), fit_model, lambda result: result.to_frame()["rmse"]),
        {"R": R(f"{{{FOLD_LOOP}}}")},
    ),
    *(
        build_cost_case(*arguments, formula)
        for formula in (MAIN_FORMULA.replace("log(y)", "y"), MAIN_FORMULA)
        for arguments in (
            ("`validate`", 12, lambda model, _: tr.validate(model)),
            ("the calibrated interval", 5, predict_calibrated),
        )
    ),
]
