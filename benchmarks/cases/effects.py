"""Marginal means and averaged effects, beside emmeans and marginaleffects."""

from harness import Case, Python, R
from peers import copy_without_cache
from tables import generate_mixed_data

import transreg as tr

LINEAR = "y ~ g * x + ns(z, 4) + w"
LOGISTIC = "event ~ g * x + ns(z, 4) + w"


def generate_data(rows):
    frame = generate_mixed_data(rows)[["y", "x", "z", "w", "g"]]
    return frame.assign(event=(frame.y > frame.y.median()).astype(float))


def build_cases(rows, means_target, averages_target):
    def build_case(name, verb, r_code, logistic=False):
        package = "emmeans" if "emmeans" in r_code else "marginaleffects"
        fit = (lambda d: tr.glm(LOGISTIC, d, family="binomial")) if logistic else (lambda d: tr.lm(LINEAR, d))
        setup = f"m <- glm({LOGISTIC}, binomial, d, epsilon = 1e-12)" if logistic else f"m <- lm({LINEAR}, d)"
        answer = f"c(result$estimate, result${'SE' if package == 'emmeans' else 'std.error'})"
        return Case(
            f"{name}, {rows:,} rows",
            means_target if package == "emmeans" else averages_target,
            lambda: generate_data(rows),
            # A copy of the model has remembered nothing of its rows.
            Python(
                lambda m: verb(copy_without_cache(m)), fit, lambda frame: frame[["estimate", "std_error"]].to_numpy().T
            ),
            {package: R(r_code, setup, answer, (package,))},
            tolerance=1e-3,  # marginaleffects takes its derivatives numerically
        )

    return [
        build_case(
            "`pairs(emmeans())`",
            lambda m: tr.pairs(tr.emmeans(m, "g")).to_frame(),
            "summary(pairs(emmeans(m, 'g')), infer = TRUE)",
        ),
        build_case(
            "`avg_predictions` for 8 levels",
            lambda m: tr.avg_predictions(m, "g").to_frame(),
            "avg_predictions(m, variables = 'g')",
        ),
        build_case(
            "`avg_comparisons` of a logistic model",
            lambda m: tr.avg_comparisons(m, {"x": 1}).to_frame(),
            "avg_comparisons(m, variables = list(x = 1))",
            logistic=True,
        ),
        build_case(
            "`slopes` of a logistic model by group",
            lambda m: tr.slopes(m, "x", by="g", scale="original"),
            "avg_slopes(m, variables = 'x', by = 'g')",
            logistic=True,
        ),
    ]


CASES = [*build_cases(300, 1, 1), *build_cases(200_000, 5, 10)]
