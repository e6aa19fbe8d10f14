"""A call of each public verb that suits any model, for the fuzzer."""

import tempfile
from pathlib import Path
from typing import NamedTuple

import pandas as pd

import transreg as tr


class VerbArguments(NamedTuple):
    """A fitted `model`, the names of two of its variables, which may be the same, and `new` rows."""

    model: tr.Model
    variable: str
    other: str
    new: pd.DataFrame


def assert_save_round_trip(arguments):
    model, new = arguments.model, arguments.new
    with tempfile.TemporaryDirectory() as directory:
        tr.save(model, path := Path(directory, "model.json"))
        loaded = tr.load(path)
    assert str(tr.summary(loaded).to_frame()) == str(tr.summary(model).to_frame())
    assert tr.predict(loaded, new).equals(tr.predict(model, new))


def write_report(arguments):
    with tempfile.TemporaryDirectory() as directory:
        tr.report(arguments.model, Path(directory, "report.html"))


def run_bootstrap(arguments):
    """Resample 6 clusters of a large data set, whose rows would take 100 jackknife fits."""
    row_count = len(tr.fitted(arguments.model))
    clusters = None if row_count < 30 else [index % 6 for index in range(row_count)]
    return tr.bootstrap(arguments.model, repeats=5, cluster=clusters)


def get_last_name(model):
    return ["x", *tr.coef(model).index][-1]


MODEL_VERBS = """aic anova augment avg_comparisons avg_predictions bg_test bic boxcox bp_test coef confint
    cooks_distance deviance df_residual dfbetas dffits diagnose drop1 fitted fixef glance hatvalues interpret log_lik
    model_matrix nobs plot plot_coefs plot_effects plot_residuals ranef reset_test residuals rstandard rstudent sigma
    step suggest tidy var_corr vcov vif"""
VARIABLE_VERBS = "box_tidwell plot_basis segmented slopes turning_points"

# The key is a public verb and then, after a space, any variant of the call.
VERBS = {
    **{name: lambda a, name=name: getattr(tr, name)(a.model) for name in MODEL_VERBS.split()},
    **{name: lambda a, name=name: getattr(tr, name)(a.model, a.variable) for name in VARIABLE_VERBS.split()},
    "add1": lambda a: tr.add1(a.model, "~ . + I(x^3)"),
    "anova type 3": lambda a: tr.anova(a.model, type=3),
    "avg_comparisons ratio": lambda a: tr.avg_comparisons(a.model, a.variable, effect="ratio"),
    "bootstrap": run_bootstrap,
    "compare": lambda a: tr.compare(a.model, tr.update(a.model, ". ~ . + x")),
    "confint Anderson-Rubin": lambda a: tr.confint(a.model, method="anderson-rubin"),
    "contrast": lambda a: tr.contrast(tr.emmeans(a.model, a.variable), "trt.vs.ctrl"),
    "delta_method": lambda a: tr.delta_method(a.model, f"1 / `{get_last_name(a.model)}`"),
    "emmeans": lambda a: tr.emmeans(a.model, a.variable, scale="original"),
    "emtrends": lambda a: tr.emtrends(a.model, a.other, a.variable),
    "linear_hypothesis": lambda a: tr.linear_hypothesis(a.model, f"{get_last_name(a.model)} = 0"),
    "load": assert_save_round_trip,
    "modelsummary": lambda a: tr.modelsummary(a.model, vcov="HC3"),
    "pairs": lambda a: tr.pairs(tr.emmeans(a.model, a.variable)),
    "predict": lambda a: tr.predict(a.model, a.new, interval="confidence"),
    "predict mean": lambda a: tr.predict(a.model, a.new, scale="original", target="mean", se_fit=True),
    "predict new row": lambda a: tr.predict(a.model, a.new, interval="prediction"),
    "report": write_report,
    "save": assert_save_round_trip,
    "summary": lambda a: (str(a.model), str(tr.summary(a.model))),
    "update": lambda a: tr.update(a.model, f". ~ . - `{a.variable}`"),
    "validate": lambda a: tr.validate(a.model, newdata=a.new),
    "validate folds": lambda a: tr.validate(a.model, folds=3),
}
SLOW_VERBS = {"bootstrap", "report", "suggest", "plot", "plot_basis", "plot_coefs", "plot_effects", "plot_residuals"}
