"""Verbs that return a statistic of the whole fit, as R defines it."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import NamedTuple, overload

import numpy as np
import pandas as pd

from transreg.errors import TransregError
from transreg.linalg.distributions import compute_f_p_value
from transreg.models.model import FittedModel, check_model
from transreg.models.r_factor_model import RFactorModel
from transreg.public import public
from transreg.sources.results import as_index
lazy from transreg.models.grouped import GroupedModels


class FStatistic(NamedTuple):
    """An F statistic with its numerator and denominator degrees of freedom, in R's order."""

    value: float
    numdf: float
    dendf: float

    @property
    def p_value(self) -> float:
        return float(compute_f_p_value(*self))


class ExplainedVariation(NamedTuple):
    """R-squared and the overall F test, which is None for an intercept-only model and excludes absorbed factors."""

    r_squared: float
    adj_r_squared: float
    f_statistic: FStatistic | None


def compute_explained_variation(model: RFactorModel) -> ExplainedVariation:
    """Return the variation that `model` explains about the mean (about zero with no intercept), net of any offset."""
    solution, intercept, df = model.solution, int(model.design.terms.intercept), model.statistics.residual_df
    absorbed, numerator_df = (
        model.r_factor.absorbed,
        model.statistics.effective_df - model.r_factor.absorbed_rank - intercept,
    )
    if numerator_df == 0 and absorbed is None:
        return ExplainedVariation(0.0, 0.0, None)
    effects = solution.effects[intercept:]
    explained_squares, absorbed_squares = model.get_explained_squares(), 0.0 if absorbed is None else absorbed.explained
    r_squared = divide_or_nan(explained_squares + absorbed_squares, explained_squares + absorbed_squares + solution.rss)
    adjusted = 1 - (1 - r_squared) * divide_or_nan(model.counts.positive - model.design.terms.has_constant, df)
    f_statistic = (
        FStatistic(divide_or_nan(float(effects @ effects) / numerator_df, model.statistics.sigma**2), numerator_df, df)
        if numerator_df
        else None
    )
    return ExplainedVariation(r_squared, adjusted, f_statistic)


def compute_within_r_squared(model: RFactorModel) -> float:
    """Return the R-squared within the absorbed factors' levels, or NaN if there are none."""
    squares = model.get_explained_squares()
    return divide_or_nan(squares, squares + model.solution.rss) if model.design.absorbed else math.nan


def divide_or_nan(numerator: float, denominator: float) -> float:
    """Return `numerator / denominator`, or NaN if `denominator` is zero, as after a perfect fit."""
    return numerator / denominator if denominator else math.nan


@overload
def coef(model: FittedModel) -> pd.Series[float]: ...
@overload
def coef(model: GroupedModels) -> pd.DataFrame: ...
@public
def coef(model: FittedModel | GroupedModels) -> pd.Series[float] | pd.DataFrame:
    """Return the coefficients, with R's names. Aliased coefficients are NaN. After `by=`, each group is a row.

    >>> from transreg import datasets, lm
    >>> coef(lm("dist ~ speed", datasets.load("cars"))).round(3).to_dict()
    {'(Intercept)': -17.579, 'speed': 3.932}
    """
    if isinstance(model, GroupedModels):
        return model.build_coefficient_frame()
    check_model(model)
    return pd.Series(np.array(model.solution.coefficients), as_index(model.design.names), copy=False)


@public
def nobs(model: FittedModel) -> int:
    """Return the number of fitted rows with positive weight.

    >>> from transreg import lm
    >>> nobs(lm("y ~ 1", {"y": [1, 2, None, 4]}))
    3
    """
    check_model(model)
    return model.counts.positive


@public
def df_residual(model: FittedModel) -> float:
    """Return the residual degrees of freedom.

    >>> from transreg import datasets, lm
    >>> df_residual(lm("dist ~ speed", datasets.load("cars")))
    48
    """
    check_model(model)
    return model.statistics.residual_df


@public
def sigma(model: FittedModel) -> float:
    """Return the residual standard error. For a glm it is the square root of the dispersion.

    >>> from transreg import datasets, lm
    >>> round(sigma(lm("dist ~ speed", datasets.load("cars"))), 2)
    15.38
    """
    check_model(model)
    return model.statistics.sigma


@public
def deviance(model: FittedModel) -> float:
    """Return the deviance, which for a linear model is the weighted residual sum of squares.

    >>> from transreg import datasets, lm
    >>> round(deviance(lm("dist ~ speed", datasets.load("cars"))), 1)
    11353.5
    """
    check_model(model)
    return model.statistics.deviance


@public
def log_lik(model: FittedModel) -> float:
    """Return the log-likelihood of the left side as written, or NaN for a quasi family.

    To compare y with log(y), use `compare`.

    >>> from transreg import datasets, lm
    >>> round(log_lik(lm("dist ~ speed", datasets.load("cars"))), 2)
    -206.58
    """
    check_model(model)
    return model.log_likelihood


@public
def aic(model: FittedModel, k: float = 2) -> float:
    """Return Akaike's information criterion, with penalty `k` for each parameter, including any dispersion.

    >>> from transreg import datasets, lm
    >>> round(aic(lm("dist ~ speed", datasets.load("cars"))), 2)
    419.16
    """
    check_penalty(k)
    return -2 * log_lik(model) + k * model.statistics.parameter_count


@public
def bic(model: FittedModel) -> float:
    """Return Schwarz's Bayesian information criterion, counting any dispersion as a parameter.

    >>> from transreg import datasets, lm
    >>> round(bic(lm("dist ~ speed", datasets.load("cars"))), 2)
    424.89
    """
    return aic(model, math.log(nobs(model)))


def compute_information_criteria(
    log_lik: float, parameter_count: float, row_count: int
) -> tuple[float, float, float, float]:
    """Return AIC, AICc, BIC and BICc. The corrected criteria multiply the penalty by n / (n - k - 1)."""
    correction = row_count / (row_count - parameter_count - 1) if row_count > parameter_count + 1 else math.nan
    aic_penalty, bic_penalty, deviance_term = 2 * parameter_count, math.log(row_count) * parameter_count, -2 * log_lik
    return (
        deviance_term + aic_penalty,
        deviance_term + aic_penalty * correction,
        deviance_term + bic_penalty,
        deviance_term + bic_penalty * correction,
    )


def format_refit_notes(models: Sequence[FittedModel]) -> tuple[str, ...]:
    """Return the line that says that `as_maximum_likelihood` refits some of `models`, if it does."""
    is_refitted = any(model.as_maximum_likelihood() is not model for model in models)
    return ("The REML fits were refitted by maximum likelihood.",) if is_refitted else ()


def check_penalty(k: object) -> None:
    """Raise `TransregError` unless the penalty `k` is a finite non-negative number."""
    if not isinstance(k, numbers.Real) or not 0 <= float(k) < math.inf:
        raise TransregError(f"k must be a number, 0 or more, such as 2 for AIC or log(n) for BIC, not {k!r:.60}.")
