"""`anova`, `drop1`, `add1`, `step` and `update`, each of a model that is already fitted."""

import numpy as np
from harness import Case, Python, R
from peers import copy_without_cache
from tables import MAIN_FORMULA, generate_mixed_data, generate_numeric_data, join_predictors

import transreg as tr

CROSSED = f"{MAIN_FORMULA} + w * g"
SMALLER = "log(y) ~ poly(x, 2) + g"
SIGNALS = 8


def generate_sparse_signal(size, width):
    """Only the first few predictors matter, so that a search has somewhere to go."""
    data = generate_numeric_data(size, width)
    return data.assign(y=data["y"] - sum(data[f"x{j}"] / j for j in range(SIGNALS + 1, width + 1)))


def build_case(name, size, target, data, formulas, verb, r_code, answer, packages=()):
    """The fits are `m` and `m2` in R. `answer` is a column of the table, or None for a model's coefficients."""

    def extract_answer(result):
        return np.asarray(tr.coef(result) if answer is None else result.to_frame()[answer].dropna())

    fits = "; ".join(f"{model} <- lm({formula}, d)" for model, formula in zip(("m", "m2"), formulas, strict=False))
    if "type = 3" in r_code:
        fits = f"options(contrasts = c('contr.sum', 'contr.poly')); {fits}"
    peer = R(r_code, fits, "coef(result)" if answer is None else f"na.omit(result[['{answer}']])", packages)
    job = Python(
        lambda models: verb(*map(copy_without_cache, models)),
        lambda table: [tr.lm(formula, table) for formula in formulas],
        extract_answer,
    )
    return Case(f"{name}, {size:,} rows", target if size > 300 else 1, lambda: data(size), job, {"R": peer})


def build_cases(size):
    def build_table_case(name, formulas, verb, r_code, answer="F value", target=2, packages=()):
        return build_case(name, size, target, generate_mixed_data, formulas, verb, r_code, answer, packages)

    def build_search_case(name, width, start, verb, r_code):
        return build_case(
            name, size, 50, lambda rows: generate_sparse_signal(rows, width), [f"y ~ {start}"], verb, r_code, None
        )

    scope = "~ . + v + log(v) + poly(x, 3):g"
    by_variable = (
        "sapply(c('poly(x, 3)', 'ns(z, 6)', 'I(w^2)', 'g'), \\(t) anova(update(m, paste('~ . -', t)), m)$F[2])"
    )
    return [
        build_table_case("`anova`", [MAIN_FORMULA], tr.anova, "anova(m)"),
        build_table_case("`anova` of two models", [SMALLER, MAIN_FORMULA], tr.anova, "anova(m, m2)", "F"),
        build_table_case("`anova` of a line and a spline", ["y ~ z", "y ~ ns(z, 6)"], tr.anova, "anova(m, m2)", "F"),
        build_table_case("`anova`, type 2", [CROSSED], lambda m: tr.anova(m, type=2), "Anova(m)", packages=("car",)),
        build_table_case(
            "`anova`, type 3", [CROSSED], lambda m: tr.anova(m, type=3), "Anova(m, type = 3)", packages=("car",)
        ),
        build_table_case(
            "`anova` by variable",
            [MAIN_FORMULA],
            lambda m: tr.anova(m, by="variable"),
            f"list(`F value` = {by_variable})",
        ),
        build_table_case("`drop1`", [MAIN_FORMULA], lambda m: tr.drop1(m, test="F"), "drop1(m, test = 'F')", target=20),
        build_table_case(
            "`add1`", [MAIN_FORMULA], lambda m: tr.add1(m, scope, test="F"), f"add1(m, {scope}, test = 'F')"
        ),
        build_table_case("`update`", [MAIN_FORMULA], lambda m: tr.update(m, ". ~ . + v"), "update(m, . ~ . + v)", None),
        build_search_case("`step` backward from 20 terms", 20, join_predictors(20), tr.step, "step(m, trace = 0)"),
        build_search_case(
            "`step` both ways from none of 20 terms",
            20,
            "1",
            lambda m: tr.step(m, f"~ {join_predictors(20)}"),
            f"step(m, ~ {join_predictors(20)}, trace = 0)",
        ),
    ]


CASES = [
    *build_cases(300),
    *build_cases(200_000),
    build_case(
        "`step` backward from 100 terms",
        300,
        1,
        lambda rows: generate_sparse_signal(rows, 100),
        [f"y ~ {join_predictors(100)}"],
        tr.step,
        "step(m, trace = 0)",
        None,
    ),
]
