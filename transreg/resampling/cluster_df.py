"""The degrees of freedom of a statistic under the cluster bootstrap, which are few if few clusters determine it."""

import numpy as np

from transreg.columns import Floats
from transreg.covariance.selection import resolve_covariance
from transreg.errors import capture_warnings
from transreg.models.estimate import Estimate
from transreg.models.model import FittedModel

_MAX_UNKNOWN_SHARE = 0.1  # of a statistic's variance, from coefficients that one cluster determines


def compute_bootstrap_df(
    model: FittedModel, cluster: object, cluster_count: int, draws: tuple[Floats, Floats] | None
) -> Floats | float:
    """Return the df of each coefficient or, given the `draws` of the coefficients and of a statistic, of the latter.

    They are NaN where a single cluster determines the value.
    """
    if model.random_effect_groups:
        return cluster_count - 1.0
    with capture_warnings():
        covariance = resolve_covariance(model, cluster=cluster)
    coefficients = model.estimate_coefficients(covariance)[model.parametric_columns]
    if draws is not None:
        return _estimate_statistic_df(coefficients, *draws, cluster_count - 1.0)
    is_unknown = np.isfinite(coefficients.estimate) & np.isnan(coefficients.std_error)
    return np.where(is_unknown | (coefficients.df_column <= 0), np.nan, coefficients.df)


def _estimate_statistic_df(coefficients: Estimate, coefficient_draws: Floats, draws: Floats, max_df: float) -> Floats:
    """Return the degrees of freedom of each column of `draws`, which has a row per resample like `coefficient_draws`.

    A regression over the resamples linearises each statistic in the clustered `coefficients`. That combination has its
    own degrees of freedom, and the remainder has `max_df`. They are pooled by Satterthwaite's formula.
    """
    if len(draws) <= 2 * len(coefficients):  # the regression would fit noise
        return np.full(draws.shape[1], max_df)
    (predictors, scales), responses = _standardise_draws(coefficient_draws), _standardise_draws(draws)[0]
    slopes = np.linalg.lstsq(predictors, responses)[0]
    is_known = np.isfinite(coefficients.std_error)
    share = np.square(predictors @ slopes).sum(axis=0)
    unknown_share = np.square(predictors[:, ~is_known] @ slopes[~is_known]).sum(axis=0)
    linear_df = coefficients[is_known].combine_linearly((slopes / scales[:, None])[is_known].T).df_column.clip(min=1)
    df = np.fmin(1 / (share**2 / linear_df + (1 - share) ** 2 / max_df), max_df)
    return np.asarray(np.where(unknown_share > _MAX_UNKNOWN_SHARE, np.nan, df))


def _standardise_draws(draws: Floats) -> tuple[Floats, Floats]:
    """Return the columns of `draws` centred and with unit norm, and their norms. A non-finite draw is the mean."""
    is_finite = np.isfinite(draws)
    means = draws.sum(axis=0, where=is_finite) / np.maximum(is_finite.sum(axis=0), 1)
    deviations = np.where(is_finite, draws - means, 0)
    norms: Floats = np.linalg.norm(deviations, axis=0)
    norms[norms == 0] = np.inf
    return deviations / norms, norms
