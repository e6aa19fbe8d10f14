"""broom's data frames: `tidy` has a row for each coefficient, and `glance` one for the model."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError, check_choice
from transreg.formula import deparse_expression
from transreg.inference.coefficients import compute_coefficient_tests
from transreg.inference.grouped import glance_groups, tidy_groups
from transreg.linalg.distributions import check_level
from transreg.models.covariance import Covariance
from transreg.models.fit_statistics import aic, bic
from transreg.models.grouped import GroupedModels
from transreg.models.model import FittedModel, check_model
from transreg.models.response_inversion import find_log_response
from transreg.public import public
from transreg.sources.results import build_frame, build_labelled_frame


@public
def tidy(
    model: FittedModel | GroupedModels,
    conf_int: bool = False,
    level: float = 0.95,
    exponentiate: bool = False,
    *,
    method: str | None = None,
    vcov: object = None,
    cluster: object = None,
) -> pd.DataFrame:
    """A row for each coefficient, except those of smooths. `exponentiate` turns those of a logged response into ratios,
    in the log's own base.

    After a log or logit link it gives rate or odds ratios. `method`, `vcov` and `cluster` are as in `confint`.

    >>> from transreg import datasets, lm
    >>> tidy(lm("dist ~ speed", datasets.load("cars"))).round(3)
              term  estimate  std_error  statistic  p_value
    0  (Intercept)   -17.579      6.758     -2.601    0.012
    1        speed     3.932      0.416      9.464    0.000
    """
    check_boolean("conf_int", conf_int)
    check_boolean("exponentiate", exponentiate)
    check_level(level)
    check_choice("method", method, (None, "profile", "wald", "anderson-rubin"))
    if isinstance(model, GroupedModels):
        options = {"conf_int": conf_int, "level": level, "exponentiate": exponentiate, "method": method}
        return tidy_groups(tidy, model, **options, vcov=vcov, cluster=cluster)
    check_model(model)
    names, covariance = model.design.names[model.parametric_columns], resolve_covariance(model, vcov, cluster)
    columns = build_tidy_columns(
        model, covariance, range(len(names)), level if conf_int else None, exponentiate, method
    )
    return build_labelled_frame("term", names, columns)


def build_tidy_columns(
    model: FittedModel,
    covariance: Covariance,
    indices: Sequence[int],
    level: float | None,
    exponentiate: bool,
    method: str | None,
) -> dict[str, Floats]:
    """Return the numeric columns of `tidy` for the coefficients at `indices`, with intervals unless `level` is None."""
    base = _get_log_base(model) if exponentiate else None
    estimate = model.estimate_coefficients(covariance)
    tests = compute_coefficient_tests(model, estimate).take(np.array(indices, np.intp), axis=1)
    columns = dict(zip(("estimate", "std_error", "statistic", "p_value"), tests, strict=True))
    limits = None if level is None else model.compute_confidence_intervals(estimate, indices, level, method)
    if base is not None:
        with np.errstate(over="ignore"):
            columns["estimate"] = base ** tests[0]
            if limits is not None:  # a base below 1, as for -log(y), reverses the limits
                limits = np.sort(base**limits, axis=0)
    if limits is not None:
        columns["conf_low"], columns["conf_high"] = limits
    return columns


def check_boolean(name: str, value: object) -> None:
    """Raise `TransregError` unless the argument `name` is True or False."""
    if not isinstance(value, bool | np.bool_):
        raise TransregError(f"{name} must be True or False, not {value!r:.60}.")


@public
def glance(model: FittedModel | GroupedModels, *, vcov: object = None, cluster: object = None) -> pd.DataFrame:
    """One row that describes the whole fit.

    >>> from transreg import datasets, lm
    >>> glance(lm("dist ~ speed", datasets.load("cars")))[["r_squared", "aic", "nobs"]].round(3)
       r_squared      aic  nobs
    0      0.651  419.157    50
    """
    if isinstance(model, GroupedModels):
        return glance_groups(glance, model, vcov=vcov, cluster=cluster)
    check_model(model)
    row = model.compute_fit_measures(resolve_covariance(model, vcov, cluster))
    row |= {
        "log_lik": model.log_likelihood,
        "aic": aic(model),
        "bic": bic(model),
        "deviance": model.statistics.deviance,
    }
    row |= {"df_residual": model.statistics.residual_df, "nobs": model.counts.positive}
    return build_frame({name: np.array([value]) for name, value in row.items()})


def _get_log_base(model: FittedModel) -> float:
    """Return the base in which the coefficients are logs of ratios."""
    if (link_name := model.response_model.link.name) != "identity":
        if link_name not in ("log", "logit"):
            raise TransregError(f"exponentiate needs a log or logit link to give ratios, but it is {link_name}.")
        return math.e
    if (logged := find_log_response(model)) is None:
        raise TransregError(
            f"exponentiate needs a response that is a log, such as log(y), but it is "
            f"{deparse_expression(model.response)}."
        )
    return logged.base
