"""R's regression formulas in Python: choose a transformation, fit it, read it and undo it."""

# Lazy imports defer each module until its first use, so that a first fit loads only what it needs.
lazy from importlib import metadata as _metadata

from transreg import datasets
from transreg.errors import DataError, FormulaError, TransregError, TransregWarning
from transreg.foreign_names import HINT_BY_NAME as _HINT_BY_NAME
lazy import transreg.sklearn as sklearn  # noqa: F401
lazy from transreg.choose.box_tidwell import box_tidwell
lazy from transreg.choose.boxcox import boxcox
lazy from transreg.choose.compare import compare
lazy from transreg.choose.segmented import segmented
lazy from transreg.choose.suggest.suggest import suggest
lazy from transreg.covariance.newey_west import newey_west
lazy from transreg.diagnostics.augment import augment
lazy from transreg.diagnostics.collinearity import vif
lazy from transreg.diagnostics.diagnose import diagnose
lazy from transreg.diagnostics.influence import cooks_distance, dfbetas, dffits, hatvalues, rstandard, rstudent
lazy from transreg.diagnostics.specification import bg_test, bp_test, reset_test
lazy from transreg.effects.averages import avg_comparisons, avg_predictions
lazy from transreg.effects.contrasts import contrast, pairs
lazy from transreg.effects.delta import delta_method
lazy from transreg.effects.means import emmeans
lazy from transreg.effects.slopes import slopes
lazy from transreg.effects.trends import emtrends
lazy from transreg.effects.turning_points import turning_points
lazy from transreg.estimators.fixef import fixef
lazy from transreg.estimators.gam.fit import gam
lazy from transreg.estimators.glm.fit import glm
lazy from transreg.estimators.lm import lm
lazy from transreg.estimators.mixed.fit import lmer
lazy from transreg.estimators.mixed.verbs import ranef, var_corr
lazy from transreg.estimators.update import update
lazy from transreg.inference.anova import anova
lazy from transreg.inference.coefficients import confint, vcov
lazy from transreg.inference.hypothesis import linear_hypothesis
lazy from transreg.inference.modelsummary import modelsummary
lazy from transreg.inference.single_term_tests import add1, drop1
lazy from transreg.inference.step import step
lazy from transreg.inference.summary import summary
lazy from transreg.inference.tidy import glance, tidy
lazy from transreg.interpretation.interpret import interpret
lazy from transreg.models.fit_statistics import aic, bic, coef, deviance, df_residual, log_lik, nobs, sigma
lazy from transreg.models.model import FittedModel as Model
lazy from transreg.passes.quantiles import quantiles
lazy from transreg.passes.scheduler import measure
lazy from transreg.plots.report import report
lazy from transreg.plots.verbs import plot, plot_basis, plot_coefs, plot_effects, plot_residuals
lazy from transreg.prediction.model_matrix import design, model_matrix
lazy from transreg.prediction.predict import fitted, predict
lazy from transreg.prediction.residuals import residuals
lazy from transreg.resampling.bootstrap import bootstrap
lazy from transreg.resampling.validate import validate
lazy from transreg.saving.verbs import load, save
lazy from transreg.sources import data_file
lazy from transreg.transforms.expression import Transform
lazy from transreg.transforms.registry import register

__all__ = [
    "DataError",
    "FormulaError",
    "Model",
    "Transform",
    "TransregError",
    "TransregWarning",
    "add1",
    "aic",
    "anova",
    "augment",
    "avg_comparisons",
    "avg_predictions",
    "bg_test",
    "bic",
    "bootstrap",
    "box_tidwell",
    "boxcox",
    "bp_test",
    "coef",
    "compare",
    "confint",
    "contrast",
    "cooks_distance",
    "data_file",
    "datasets",
    "delta_method",
    "design",
    "deviance",
    "df_residual",
    "dfbetas",
    "dffits",
    "diagnose",
    "drop1",
    "emmeans",
    "emtrends",
    "fitted",
    "fixef",
    "gam",
    "glance",
    "glm",
    "hatvalues",
    "interpret",
    "linear_hypothesis",
    "lm",
    "lmer",
    "load",
    "log_lik",
    "measure",
    "model_matrix",
    "modelsummary",
    "newey_west",
    "nobs",
    "pairs",
    "plot",
    "plot_basis",
    "plot_coefs",
    "plot_effects",
    "plot_residuals",
    "predict",
    "quantiles",
    "ranef",
    "register",
    "report",
    "reset_test",
    "residuals",
    "rstandard",
    "rstudent",
    "save",
    "segmented",
    "sigma",
    "slopes",
    "step",
    "suggest",
    "summary",
    "tidy",
    "turning_points",
    "update",
    "validate",
    "var_corr",
    "vcov",
    "vif",
]


def __getattr__(name: str) -> str:
    if name == "__version__":
        return _metadata.version("transreg")
    hint = f". {_HINT_BY_NAME[name]}" if name in _HINT_BY_NAME else ""
    raise AttributeError(f"module 'transreg' has no attribute {name!r}{hint}")
