"""Prediction intervals: for a new value of the left side, by normal theory or from the model of the errors."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from transreg.columns import Floats
from transreg.errors import TransregError
from transreg.linalg.distributions import compute_t_critical_value
from transreg.matrix.model_frame import ModelFrame
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.linear_predictor import LinearPredictor
from transreg.models.model import FittedModel
from transreg.models.response_model import ResponseModel
from transreg.retransformation.spread import (
    Spread,
    compute_mean_and_slope,
    get_average_leverage,
    get_node_masses,
    get_observed_dispersion,
    get_spread,
    has_row_errors,
    is_binary,
)

METHODS = ("normal", "calibrated")


@dataclass(frozen=True, eq=False)
class PredictionInterval:
    """Evaluates the interval at `level`: calibrated by `spread`, or normal if that is None. It holds no data.

    If `linear` has no covariance, every row's fit has the variance of a row with `average_leverage`.
    """

    linear: LinearPredictor
    response: ResponseModel
    dispersion: float
    level: float
    covariance: Covariance
    spread: Spread | None
    average_leverage: float | None
    compute_latent_variance: Callable[[ModelFrame], Floats] | None

    @np.errstate(all="ignore")
    def compute_bounds(self, frame: ModelFrame) -> Floats:
        """Return the linear predictor, the lower and upper bounds of the left side, and the first's standard error."""
        fit, std_error, *row_df = self.linear.evaluate_columns(frame, self._list_fit_columns)
        df = row_df[0] if row_df else self.covariance.df
        mean, slope = compute_mean_and_slope(self.response.link, fit)
        weights = np.ones(frame.size) if frame.weights is None else frame.weights
        variance = self.dispersion * self.response.family.compute_variance(mean) / weights
        latent_variance = 0 if self.compute_latent_variance is None else self.compute_latent_variance(frame)
        if self.spread is None:
            residual_sd = np.sqrt(variance + slope**2 * latent_variance)
            half_width = self.covariance.compute_margin(self.level, slope * std_error, df, residual_sd)
            bounds = np.clip([mean - half_width, mean + half_width], *self.response.family.mean_range)
        else:
            fit_error = slope * np.sqrt((std_error**2 + latent_variance) / variance)
            scores = self._compute_scores(frame, fit, fit_error, df)
            bounds = self.spread.reference.from_scores(scores, mean, variance, weights)
            is_limit = np.isinf(fit)  # under separation the response is certain
            bounds[:, is_limit] = mean[is_limit]
            bounds[0, (bounds[0] < self.spread.floor) & (bounds[1] > self.spread.floor)] = self.spread.floor
        return np.array([fit, *bounds, std_error])

    def _list_fit_columns(self, fit: Estimate) -> list[Floats]:
        if self.average_leverage is not None:
            return [fit.estimate, np.zeros(len(fit))]
        return [fit.estimate, fit.std_error, *([] if fit.covariance.df_approximation is None else [fit.df_column])]

    def _compute_scores(self, frame: ModelFrame, fit: Floats, fit_error: Floats, df: Floats | float) -> Floats:
        """Return both bounds as scores. Each tail's distance from the median adds in quadrature to `fit_error`'s."""
        assert self.spread is not None
        location, scale = self.spread.compute_location_and_scale(frame, fit)
        if self.average_leverage is not None:
            fit_error = np.hypot(
                fit_error, scale * np.sqrt(self.average_leverage * (get_node_masses() @ self.spread.nodes**2))
            )
        low, median, high = (self.spread.get_quantile((1 + side * self.level) / 2) for side in (-1, 0, 1))
        margin = compute_t_critical_value(self.level, df) * fit_error
        below, above = np.hypot(scale * (median - low), margin), np.hypot(scale * (high - median), margin)
        return scale * (location + median) + np.array([-below, above])


def is_calibrated_by_default(model: FittedModel, covariance: Covariance) -> bool:
    """Return whether the normal interval is unavailable, or assumes what the family or `covariance` does not."""
    return not (model.response_model.has_additive_errors and covariance.is_ordinary and has_row_errors(model))


def build_prediction_interval(
    model: FittedModel,
    covariance: Covariance,
    level: float,
    method: str | None,
    original_scale: bool,
    is_new_data: bool = True,
    needs_std_error: bool = False,
) -> PredictionInterval:
    """Return the interval of `method`, or the default one if it is None."""
    if is_binary(model):
        raise TransregError(
            'a binary response has no prediction interval. Use interval="confidence", for its probability.'
        )
    is_calibrated = method == "calibrated" or (method is None and is_calibrated_by_default(model, covariance))
    spread = get_spread(model) if is_calibrated else None
    needs_spread = method == "calibrated" or (method is None and not model.response_model.has_additive_errors)
    if needs_spread and spread is None and model.fitting_data is None and not model.is_perfect:
        raise TransregError(
            "a calibrated interval needs a model of the errors, which this saved model lacks. Use load(path, data=...)."
        )
    uses_average = spread is not None and not has_row_errors(model) and not needs_std_error
    return PredictionInterval(
        model.build_linear_predictor(None if uses_average else covariance, original_scale, is_new_data),
        model.response_model,
        model.statistics.dispersion if spread is None else get_observed_dispersion(model),
        level,
        covariance,
        spread,
        get_average_leverage(model) if uses_average else None,
        model.build_latent_variance_evaluator(),
    )
