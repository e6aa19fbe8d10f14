"""Models of the errors that compete with a change of formula: an unequal variance, and autocorrelation.

Under independent errors of constant variance, the first is mistaken for a power of the response and the second for a
curve in time. Each is fitted to a candidate's residuals on the searched rows, and costs one parameter.
"""

import math
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from transreg.choose.suggest.scope import get_search_fraction
from transreg.columns import Floats
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.sampling import subsample_frame
from transreg.models.model import FittedModel
from transreg.submodels.partialling import get_row_positions
from transreg.transforms.expression import as_numbers

_MIN_TREND_FRACTION = 0.75  # of consecutive rows in which a predictor moves one way; it is 0.5 for unordered rows
# Without a unit root, n (1 - r) exceeds this for a linear trend at the 5% level, and about a third more for each
# further degree of freedom in the trend (Dickey and Fuller 1979).
_UNIT_ROOT_CRITICAL_VALUE = 21.0
_LOG_VARIANCE_RATIOS = np.linspace(-12, 12, 49)  # between the largest and smallest values of a covariate


class ErrorModel(NamedTuple):
    """The decrease in -2 log L from each model of the errors, which is 0 unless it exceeds `parameter_penalty`."""

    serial_gain: float = 0.0
    spread_gain: float = 0.0
    parameter_penalty: float = 0.0

    @property
    def gain(self) -> float:
        """The decrease in penalised deviance."""
        return sum(gain - self.parameter_penalty for gain in (self.serial_gain, self.spread_gain) if gain)


def fit_error_model(
    model: FittedModel,
    names: Sequence[str],
    parameter_penalty: float,
    excluded_positions: Collection[int],
    added_df: float = 0.0,
) -> ErrorModel:
    """Return the `ErrorModel` of `model`, in one pass that skips the rows at `excluded_positions`.

    AR(1) errors are tried if a predictor in `names` trends with the row order. An unequal variance is tried
    for an untransformed response that could have robust errors. `added_df` is what the search added to the model.
    """
    working, predictor = (
        model.build_working_evaluator(),
        model.full_model.build_linear_predictor(None, check_estimability=False),
    )
    fraction = get_search_fraction(model)

    def collect_columns(full_frame: ModelFrame) -> list[Floats]:
        frame = subsample_frame(full_frame, fraction)
        values, weights = working(frame)
        roots = np.ones(frame.size) if weights is None else np.sqrt(weights)
        predictors = (as_numbers(frame.get_column(name)) for name in names)
        columns = np.array([values * roots, predictor.evaluate_frame(frame).value, *predictors])
        is_used = (roots > 0) & np.isfinite(columns[:2]).all(axis=0)
        return [columns[:, is_used & ~np.isin(get_row_positions(frame), list(excluded_positions))]]

    parts: list[Floats] = model.get_fitting_data().reduce(collect_columns, operator.add)
    columns = np.hstack(parts)
    if model.is_perfect or not columns[0].any():
        return ErrorModel()
    residuals, covariates, steps = columns[0] - columns[0].mean(), columns[1:], np.diff(columns[2:])
    serial_gain = spread_gain = 0.0
    trend_counts = np.maximum((steps > 0).sum(axis=1), (steps < 0).sum(axis=1))
    if (trend_counts > _MIN_TREND_FRACTION * len(residuals)).any():
        innovations, gain = _fit_autoregression(residuals, model.response_model.is_discrete, added_df)
        if gain > parameter_penalty:
            residuals, covariates, serial_gain = innovations, covariates[:, 1:], gain
    if model.response_model.has_additive_errors and model.response_scale.is_linear and not model.random_effect_groups:
        spread_gain = _compute_spread_gain(residuals, covariates)
    return ErrorModel(serial_gain, spread_gain if spread_gain > parameter_penalty else 0.0, parameter_penalty)


def _fit_autoregression(residuals: Floats, has_unit_dispersion: bool, added_df: float) -> tuple[Floats, float]:
    """Return the AR(1) innovations of `residuals`, and the decrease in -2 log L.

    Each term in time biases the correlation downwards, which would count as evidence for the term. So the correlation
    is taken as 1 unless a unit root is rejected, as in Perron and Yabu (2009).
    """
    squares, row_count = residuals @ residuals, len(residuals)
    correlation = max(1 - np.sum(np.diff(residuals) ** 2) / (2 * squares), 0.0)  # from the Durbin-Watson statistic
    if row_count * (1 - correlation) < _UNIT_ROOT_CRITICAL_VALUE * (1 + max(added_df, 0) / 3):
        correlation = 1.0
    innovations = residuals[1:] - correlation * residuals[:-1]
    innovations -= innovations.mean()  # estimates the drift again
    remaining = row_count * np.mean(innovations**2)
    return innovations, float(squares - remaining if has_unit_dispersion else row_count * np.log(squares / remaining))


def _compute_spread_gain(residuals: Floats, covariates: Floats) -> float:
    """Return the decrease in -2 log L if the variance is a power of one of `covariates` (Carroll and Ruppert 1988).

    `covariates` has shape (1 + predictors, rows), with the fit first. The one most correlated with the absolute
    residuals is used. Unless it is positive, the log of the variance is linear in it instead (Harvey 1976).
    """
    scaled = [np.log(x) if x.min() > 0 else x for x in covariates if not math.isclose(x.min(), x.max())]
    if not scaled:
        return 0.0
    x = max(scaled, key=lambda x: abs((x - x.mean()) @ np.abs(residuals)) / x.std())
    precisions = np.exp(np.outer(_LOG_VARIANCE_RATIOS, (x - x.mean()) / np.ptp(x)))  # each row has geometric mean 1
    return float(len(x) * np.log(residuals @ residuals / (precisions @ residuals**2).min()))
