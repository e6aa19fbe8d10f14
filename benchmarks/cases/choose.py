"""Choosing transformations: `boxcox`, `box_tidwell`, `segmented` and `suggest`."""

import numpy as np
import pandas as pd
from harness import Case, Python, R
from tables import generate_factor, join_predictors

import transreg as tr

ROWS = 200_000
FIVE = f"y ~ {join_predictors(5)}"


def build_generator(mean):
    """Return a generator of five predictors, a factor and `y` = `mean(x1, x2, remainder)`, which includes the noise."""

    def generate_data():
        rng = np.random.default_rng(4)
        x = rng.uniform(1, 10, (5, ROWS))
        columns = {f"x{j + 1}": column for j, column in enumerate(x)}
        remainder = 0.2 * x[2:].sum(axis=0) + rng.normal(0, 0.5, ROWS)
        return pd.DataFrame({"y": mean(x[0], x[1], remainder), **columns, "g": generate_factor(rng, ROWS, 4, "g")})

    return generate_data


def build_fit_setup(formula):
    return lambda data: tr.lm(formula, data)


def fit_fifty_times(data):
    return [tr.lm(FIVE, data).statistics.sigma for _ in range(50)]


def generate_wide_data(predictors):
    """5,000 rows, in which two of many predictors have nonlinear effects."""
    rng = np.random.default_rng(5)
    data = pd.DataFrame(rng.uniform(1, 10, (5000, predictors))).add_prefix("x")
    return data.assign(y=4 * np.log(data["x0"]) + 0.1 * data["x1"] ** 2 + data["x2"] + rng.normal(size=5000))


def build_suggest_case(predictors):
    return Case(
        f"`suggest`, 5,000 rows and {predictors} predictors",
        1,
        lambda: generate_wide_data(predictors),
        Python(
            tr.suggest,
            build_fit_setup("y ~ ."),
            lambda result: result.best.formula.startswith("y ~ log(x0) + x1 + I(x1^2)"),
        ),
        {"50 plain fits": Python(lambda data: [tr.lm("y ~ .", data).statistics.sigma for _ in range(50)], answer=all)},
    )


CASES = [
    Case(
        "`boxcox`, 200,000 rows",
        5,
        build_generator(lambda x1, x2, remainder: (3 + x1 + 0.3 * x2 + remainder) ** 2),
        Python(tr.boxcox, build_fit_setup("y ~ x1 + x2 + g"), lambda result: result.estimate),
        {
            "MASS": R(
                "boxcox(m, plotit = FALSE)",
                "m <- lm(y ~ x1 + x2 + g, d, y = TRUE)",
                "{fine <- boxcox(m, result$x[which.max(result$y)] + (-50:50) / 1000, plotit = FALSE); "
                "fine$x[which.max(fine$y)]}",
                ("MASS",),
            )
        },
        tolerance=2e-3,  # MASS answers on a grid
    ),
    Case(
        "`box_tidwell`, 200,000 rows",
        2,
        build_generator(lambda x1, x2, remainder: 4 * np.sqrt(x1) + 0.1 * x2**2 + remainder),
        Python(lambda m: tr.box_tidwell(m, ["x1", "x2"]), build_fit_setup(FIVE), lambda t: t.to_frame()["estimate"]),
        {"car": R("boxTidwell(y ~ x1 + x2, ~ x3 + x4 + x5, data = d)", answer="result$result[, 1]", packages=("car",))},
        tolerance=1e-3,  # car stops at this
    ),
    Case(
        "`segmented`, 200,000 rows",
        10,
        build_generator(lambda x1, x2, remainder: x1 + 1.5 * np.maximum(x1 - 6, 0) + x2 + remainder),
        Python(lambda m: tr.segmented(m, "x1"), build_fit_setup("y ~ x1 + x2"), lambda m: m.breakpoints["estimate"]),
        {"segmented": R("segmented(m, ~x1)", "m <- lm(y ~ x1 + x2, d)", "result$psi[, 2]", ("segmented",))},
        tolerance=1e-4,
    ),
    Case(
        "`suggest`, 200,000 rows and five predictors",
        1,
        build_generator(lambda x1, x2, remainder: np.exp(0.3 * (4 * np.log(x1) + 0.1 * (x2 - 4) ** 2 + remainder))),
        Python(
            tr.suggest,
            build_fit_setup(FIVE),
            lambda result: result.best.formula.startswith("log(y) ~ log(x1) + x2 + I(x2^2)"),
        ),
        {"50 plain fits": Python(fit_fifty_times, answer=lambda sigmas: len(sigmas) == 50)},
    ),
    build_suggest_case(30),
    build_suggest_case(300),
]
