"""Evaluators of a model frame's predictions, standard errors and intervals, one for each target of `predict`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.errors import TransregError
from transreg.linalg.distributions import compute_t_critical_value
from transreg.matrix.model_frame import WARNING_SUFFIX, ModelFrame
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.linear_predictor import collect_chunk_columns
from transreg.models.model import FittedModel
from transreg.models.scale import ResponseScale
from transreg.prediction.intervals import build_prediction_interval
from transreg.retransformation.calibration import build_undefined_mean_error
from transreg.retransformation.mean import CalibratedMean
from transreg.retransformation.smearing import correct_quantile_for_skewness, get_smearing_estimator
from transreg.submodels.term_contributions import get_term_contributions

_FrameFunction = Callable[[ModelFrame], Floats]


class PredictionRequest(NamedTuple):
    """The requested output columns. `covariance` is None if no standard error or interval is needed."""

    interval: str | None
    se_fit: bool
    level: float
    covariance: Covariance | None
    is_new_data: bool
    method: str | None = None

    def build_columns(self, weights: Floats | None, fit: Floats, std_error: Floats, *df: Floats) -> list[Floats]:
        """Return `fit`, then the requested interval bounds and `std_error`, all on the model scale.

        `df` is that of `list_df_rows`.
        """
        assert self.covariance is not None
        columns = [fit]
        if self.interval:
            residual_sd = self.covariance.sigma / (1 if weights is None else np.sqrt(weights))
            half_width = self.covariance.compute_margin(
                self.level,
                std_error,
                df[0] if df else self.covariance.df,
                None if self.interval == "confidence" else residual_sd,
            )
            columns += [fit - half_width, fit + half_width]
        return [*columns, std_error] if self.se_fit else columns

    def list_df_rows(self, fit: Estimate) -> list[Floats]:
        """Return the degrees of freedom of each row of `fit` if an interval needs them and they can differ."""
        return [fit.df_column] if self.interval and fit.covariance.df_approximation is not None else []


def build_linear_function(model: FittedModel, request: PredictionRequest, original: bool = False) -> _FrameFunction:
    """Return a function from a frame to the requested columns of the linear predictor, of shape (columns, rows)."""
    linear = model.build_linear_predictor(request.covariance, original, request.is_new_data)
    if request.covariance is None:
        return lambda frame: linear.evaluate_columns(frame, lambda fit: fit.estimate[None])
    compute_latent_variance = build_level_variance_evaluator(model)

    def compute_columns(frame: ModelFrame) -> Floats:
        values = linear.evaluate_columns(frame, lambda fit: [fit.estimate, fit.std_error, *request.list_df_rows(fit)])
        if compute_latent_variance is not None:
            values[1] = np.sqrt(values[1] ** 2 + compute_latent_variance(frame))
        return np.array(request.build_columns(frame.weights, *values))

    return compute_columns


def build_level_variance_evaluator(model: FittedModel) -> _FrameFunction | None:
    """Return the evaluator of the random effects' share of a fit's variance, or None unless it is for given levels."""
    return model.build_latent_variance_evaluator() if model.design.predicts_random else None


def build_prediction_function(
    model: FittedModel, request: PredictionRequest, scale: ResponseScale | None
) -> _FrameFunction:
    """Return a function for the fit and its prediction interval, back-transformed by `scale` unless that is None."""
    assert request.covariance is not None
    interval = build_prediction_interval(
        model, request.covariance, request.level, request.method, scale is not None, request.is_new_data, request.se_fit
    )

    compute_latent_variance = build_level_variance_evaluator(model) if request.se_fit else None

    def compute_interval(frame: ModelFrame) -> Floats:
        values = interval.compute_bounds(frame)
        if compute_latent_variance is not None:
            values[3] = np.sqrt(values[3] ** 2 + compute_latent_variance(frame))
        if scale is not None:
            fit = scale.apply_inverse(values[0])
            if interval.response.has_additive_errors:  # a link does not apply to the bounds
                values[1:3] = scale.invert_interval(values[1], values[2])
            if request.se_fit:
                values[3] *= np.abs(scale.compute_inverse_slope(values[0], fit))
            values[0] = fit
        return values[: 3 + request.se_fit]

    return compute_interval


def build_median_function(model: FittedModel, request: PredictionRequest, scale: ResponseScale) -> _FrameFunction:
    """Return a function that back-transforms the fit and its bounds, since a monotone map preserves quantiles."""
    if request.interval == "prediction":
        return build_prediction_function(model, request, scale)
    linear = build_linear_function(model, request, original=True)

    def compute_median(frame: ModelFrame) -> Floats:
        values = linear(frame)
        fit = scale.apply_inverse(values[0])
        if request.interval:
            values[1:3] = scale.invert_interval(values[1], values[2])
        if request.se_fit:
            values[-1] *= np.abs(scale.compute_inverse_slope(values[0], fit))
        values[0] = fit
        return values

    return compute_median


def build_mean_function(
    mean: CalibratedMean,
    request: PredictionRequest,
    median: _FrameFunction | None,
    compute_latent_variance: _FrameFunction | None,
) -> _FrameFunction:
    """Return a function for the calibrated mean. A prediction interval is copied from the `median` function."""

    def build_columns(eta: Estimate) -> list[Floats]:
        bounds = mean.compute_interval(eta, request.level) if request.interval == "confidence" else []
        response = mean.to_response_scale(eta)
        return [response.estimate, *np.sort(bounds, axis=0), *([response.std_error] if request.se_fit else [])]

    def compute_mean(frame: ModelFrame) -> Floats:
        chunks = mean.iter_link_estimates(frame)
        if compute_latent_variance is not None and (request.se_fit or request.interval == "confidence"):
            latent_sd = np.sqrt(compute_latent_variance(frame))
            chunks = ((rows, mean.add_model_scale_error(eta, latent_sd[rows])) for rows, eta in chunks)
        values = collect_chunk_columns(frame, chunks, build_columns)
        if mean.initial_mean.weight_range is not None:
            _mask_zero_weight_rows(frame, values)
        return values if median is None else np.vstack([values[:1], median(frame)[1:3], values[1:]])

    return compute_mean


def _mask_zero_weight_rows(frame: ModelFrame, values: Floats) -> None:
    if frame.weights is not None and (has_zero_weight := frame.weights == 0).any():
        frame.record_row_error(
            "a weight of zero means an infinite variance, and no mean, in", WARNING_SUFFIX, has_zero_weight
        )
        values[:, has_zero_weight] = np.nan


def build_smearing_function(model: FittedModel, request: PredictionRequest, scale: ResponseScale) -> _FrameFunction:
    """Return a function for Duan's (1983) smearing estimate, with a skewness-corrected confidence interval."""
    if model.build_latent_variance_evaluator() is not None:
        raise TransregError('target="smearing" ignores the variance of the random effects. Use target="mean".')
    median = build_median_function(model, request, scale) if request.interval == "prediction" else None
    linear, estimator = (
        model.build_linear_predictor(request.covariance, original_scale=True, check_estimability=request.is_new_data),
        get_smearing_estimator(model, scale),
    )
    needs_std_error = request.se_fit or request.interval == "confidence"

    def build_columns(fit: Estimate) -> list[Floats]:
        if request.covariance is None:
            return [fit.estimate]
        projection = estimator.mean_jacobian @ fit.jacobian[: len(estimator.mean_jacobian)]
        return [fit.estimate, fit.std_error, projection, *request.list_df_rows(fit)]

    def compute_mean(frame: ModelFrame) -> Floats:
        values, weights = linear.evaluate_columns(frame, build_columns), frame.weights
        _mask_zero_weight_rows(frame, values)
        if needs_std_error:
            mean, std_error, skewness = estimator.compute_mean_with_error(values[:3], weights)
        else:
            mean = estimator.compute_mean(values[0], weights)
        if (is_undefined := np.isfinite(values[0]) & ~np.isfinite(mean)).any():
            raise build_undefined_mean_error(scale, frame, is_undefined, "some residuals take")
        columns = [mean]
        if median is not None:
            columns += [*median(frame)[1:3]]
        elif request.interval:  # computed on the model scale, so the bounds stay within the response's support
            centre, model_scale_error = (
                scale.apply_forward(mean),
                np.where(std_error == 0, 0, std_error * scale.compute_slope(mean)),
            )
            quantiles = (
                correct_quantile_for_skewness(
                    sign
                    * compute_t_critical_value(request.level, values[3] if len(values) > 3 else linear.covariance.df),
                    skewness,
                )
                for sign in (1, -1)
            )
            columns += [scale.apply_inverse(centre - model_scale_error * quantile) for quantile in quantiles]
        return np.array([*columns, std_error] if request.se_fit else columns)

    return compute_mean


def build_terms_function(model: FittedModel, request: PredictionRequest) -> _FrameFunction:
    """Return a function for each term's contribution. It is NaN in a new row whose fit is not estimable."""
    covariance = request.covariance
    contributions = get_term_contributions(model, covariance is not None)
    compute_fit = (
        build_linear_function(model, request._replace(covariance=None))
        if request.is_new_data and not model.is_estimable.all()
        else None
    )

    def compute_terms(frame: ModelFrame) -> Floats:
        values = contributions(frame, covariance)
        if compute_fit is not None:
            values[:, np.isnan(compute_fit(frame)[0])] = np.nan
        return values if covariance is None else np.vstack(request.build_columns(frame.weights, *np.split(values, 2)))

    return compute_terms
