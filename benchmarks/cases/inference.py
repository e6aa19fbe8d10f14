"""What an analyst asks of a fitted model, beside R's stats, sandwich, lmtest, car and broom."""

import numpy as np
from harness import Case, Python, R
from peers import copy_without_cache
from tables import MAIN_FORMULA, generate_mixed_data

import transreg as tr


def sum_absolute(result):
    return np.abs(np.asarray(result, float)).sum()


def get_statistic(result):
    return result.statistic


def format_summary(m):
    str(table := tr.summary(m))
    return table.sigma


SUM, STATISTIC = "sum(abs(result))", "result$statistic"

# The name, our call and what is compared of its result, then R's, and the package that R needs.
VERBS = [
    ("`hatvalues`", tr.hatvalues, np.max, "hatvalues(m)", "max(result)"),
    ("`rstandard`", tr.rstandard, sum_absolute, "rstandard(m)", SUM),
    ("`rstudent`", tr.rstudent, sum_absolute, "rstudent(m)", SUM),
    ("`cooks_distance`", tr.cooks_distance, sum_absolute, "cooks.distance(m)", SUM),
    ("`dffits`", tr.dffits, sum_absolute, "dffits(m)", SUM),
    ("`dfbetas`", tr.dfbetas, sum_absolute, "dfbetas(m)", SUM),
    ("`vif`", tr.vif, lambda frame: frame["gvif"], "vif(m)", "result[, 1]", "car"),
    ("`vcov`", tr.vcov, sum_absolute, "vcov(m)", SUM),
    ("`vcov`, HC3", lambda m: tr.vcov(m, "HC3"), sum_absolute, "vcovHC(m)", SUM, "sandwich"),
    (
        "`vcov`, clustered",
        lambda m: tr.vcov(m, "HC1", "h"),
        sum_absolute,
        "vcovCL(m, droplevels(d$h))",
        SUM,
        "sandwich",
    ),
    (
        "`vcov`, two ways",
        lambda m: tr.vcov(m, "HC1", "h + k"),
        sum_absolute,
        "vcovCL(m, droplevels(d[c('h', 'k')]))",
        SUM,
        "sandwich",
    ),
    (
        "`linear_hypothesis`",
        lambda m: tr.linear_hypothesis(m, ["gg0001 = gg0002", "gg0003 = 0.1"]),
        get_statistic,
        "linearHypothesis(m, c('gg0001 = gg0002', 'gg0003 = 0.1'))",
        "result$F[2]",
        "car",
    ),
    ("`bp_test`", tr.bp_test, get_statistic, "bptest(m)", STATISTIC, "lmtest"),
    ("`reset_test`", tr.reset_test, get_statistic, "resettest(m)", STATISTIC, "lmtest"),
    ("`summary`, printed", format_summary, float, "capture.output(print(s <- summary(m)))", "s$sigma"),
    ("`confint`", tr.confint, sum_absolute, "confint(m)", SUM),
    ("`glance`", tr.glance, lambda frame: frame["aic"], "glance(m)", "result$AIC", "broom"),
    ("`augment`", tr.augment, lambda frame: frame["cooksd"].sum(), "augment(m)", "sum(result$.cooksd)", "broom"),
    ("`fitted`", tr.fitted, sum_absolute, "fitted(m)", SUM),
    ("`model_matrix`", tr.model_matrix, sum_absolute, "model.matrix(m)", SUM),
]


def build_case(rows, name, verb, answer, call, r_answer, *packages):
    transreg_job = Python(lambda m: verb(copy_without_cache(m)), lambda data: tr.lm(MAIN_FORMULA, data), answer)
    target = 1 if rows < 200_000 else 5 if "HC3" in name else 2
    peer = R(call, f"m <- lm({MAIN_FORMULA}, d)", r_answer, packages)
    return Case(f"{name}, {rows:,} rows", target, lambda: generate_mixed_data(rows), transreg_job, {"R": peer})


CASES = [build_case(rows, *verb) for rows in (300, 200_000) for verb in VERBS]
