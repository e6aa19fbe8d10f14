"""Estimators of the expected response on the original scale: an inverse link, or the fit in calibration.py."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import scipy

from transreg.columns import Floats
from transreg.covariance.level_errors import CovarianceFactory
from transreg.covariance.selection import resolve_covariance
from transreg.errors import TransregError
from transreg.linalg.distributions import compute_t_critical_value
from transreg.matrix.model_frame import ModelFrame
from transreg.matrix.product import DesignProduct, build_parameter_product
from transreg.models.estimate import Estimate
from transreg.models.linear_predictor import LinearPredictor, RowEstimator
from transreg.models.model import FittedModel
from transreg.models.scale import ResponseScale
from transreg.retransformation.calibration import (
    Calibration,
    WeightedCalibration,
    calibration_uses_spread,
    get_calibration,
    has_varying_weights,
    is_saturated_log_model,
)
from transreg.retransformation.calibration_errors import (
    build_model_predictor,
    count_initial_errors,
    get_score_shape,
    has_independent_rows,
    regress_initial_errors,
    resolve_model_covariance,
    resolve_sandwich,
)
from transreg.retransformation.initial_mean import InitialMean
from transreg.retransformation.summed_covariance import add_covariance
from transreg.solvers.glm.links import LINKS, Link

_MAX_SAVED_COLUMNS = 500  # beyond these, a saved model keeps the mean but not its errors


@dataclass(frozen=True, eq=False)
class CalibratedMean(RowEstimator):
    """The expected response, from the `calibrated` linear predictor.

    The initial mean m has sampling error from the model's coefficients, any power and the spread. The calibration
    removes the part in the span of its columns, which `error_projection` gives. The remainder adds independent rows to
    the Jacobian. `model_predictor` is None if the coefficients' part is entirely in that span.
    """

    initial_mean: InitialMean
    calibrated: LinearPredictor
    calibrated_without_errors: LinearPredictor
    model_predictor: LinearPredictor | None = None
    error_projection: DesignProduct | None = None
    offset_coefficient: float = 1.0  # of link(m) in the calibrated predictor
    skewness: float = 0.0  # of the sum of the calibration's scores

    @property
    def link(self) -> Link:
        return LINKS[self.initial_mean.support.link]

    def iter_link_estimates(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        """Yield each chunk's estimate on the link scale, where intervals are computed."""
        calibration_frame, remainder = self._linearise(frame)
        for rows, estimate in self.calibrated.iter_chunks(calibration_frame):
            jacobian = np.vstack([estimate.jacobian, remainder[:, rows]]) if len(remainder) else estimate.jacobian
            yield rows, replace(estimate, jacobian=jacobian)

    def compute_weighted_sums(self, frame: ModelFrame, weights: scipy.sparse.csc_array) -> Estimate:
        """The rows are summed before the Jacobian is formed, in O(n p)."""
        calibration_frame, remainder = self._linearise(frame)
        eta = self.calibrated_without_errors.evaluate_frame(calibration_frame)
        row_means = self.to_response_scale(_with_unit_jacobian(eta))
        sums = _sum_means(self.calibrated, calibration_frame, row_means, weights)
        return replace(sums, jacobian=np.vstack([sums.jacobian, (remainder * row_means.jacobian) @ weights.T]))

    def _linearise(self, frame: ModelFrame) -> tuple[ModelFrame, Floats]:
        """Return the calibration frame, and the part of the initial mean's Jacobian that the calibration leaves."""
        if self.error_projection is None:
            return self.initial_mean(frame), np.empty((0, frame.size))
        calibration_frame, jacobian = self.initial_mean.linearise(frame, self.model_predictor)
        jacobian -= self.error_projection(calibration_frame)
        return calibration_frame, self.offset_coefficient * jacobian

    def add_model_scale_error(self, eta: Estimate, std_error: Floats) -> Estimate:
        """Return the link-scale estimate `eta` with an independent error, of `std_error` on the model's scale."""
        mean = self.to_response_scale(_with_unit_jacobian(eta))
        error = std_error / (self.initial_mean.scale.compute_slope(mean.value) * mean.jacobian)
        return replace(eta, jacobian=np.vstack([eta.jacobian, error]))

    def compute_interval(self, eta: Estimate, level: float) -> list[Floats]:
        """Return the mean's confidence limits for the link-scale estimate `eta`.

        A sample that lacks the rare large responses has both a low mean and a low error. The limit on the side of the
        long tail therefore moves out by the Cornish-Fisher term of the t statistic (Johnson, 1978).
        """
        lower, upper = eta.compute_interval(level)
        shift = self.skewness * (2 * compute_t_critical_value(level, math.inf) ** 2 + 1) / 6 * eta.std_error
        return [self.invert_link(lower + shift.clip(max=0)), self.invert_link(upper + shift.clip(min=0))]

    def invert_link(self, eta: Floats) -> Floats:
        return self.initial_mean.support.origin + self.initial_mean.support.unit * self.link.inverse(eta)

    def to_response_scale(self, eta: Estimate) -> Estimate:
        slope = self.link.mean_derivative(eta.value, self.link.inverse(eta.value))
        return eta.map_values(self.invert_link(eta.value), self.initial_mean.support.unit * slope)

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        return ((rows, self.to_response_scale(eta)) for rows, eta in self.iter_link_estimates(frame))


@dataclass(frozen=True, eq=False)
class _InverseLinkMean(RowEstimator):
    """The mean as the inverse of a link or of a linear left side. `linear_without_errors` computes no Jacobian."""

    linear: LinearPredictor
    linear_without_errors: LinearPredictor
    scale: ResponseScale

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        return ((rows, self._back_transform(eta)) for rows, eta in self.linear.iter_chunks(frame))

    def compute_weighted_sums(self, frame: ModelFrame, weights: scipy.sparse.csc_array) -> Estimate:
        eta = self.linear_without_errors.evaluate_frame(frame)
        return _sum_means(self.linear, frame, self._back_transform(_with_unit_jacobian(eta)), weights)

    def _back_transform(self, eta: Estimate) -> Estimate:
        mean = self.scale.apply_inverse(eta.value)
        if self.scale.is_linear:  # keep the aliasing linear, so a contrast of non-estimable values is estimable
            return replace(eta * (1 / self.scale.compute_slope(np.ones(1))), value=mean)
        return eta.map_values(mean, self.scale.compute_inverse_slope(eta.value, mean))


def _with_unit_jacobian(eta: Estimate) -> Estimate:
    """Return `eta` with itself as the only parameter, so that the Jacobian of h(eta) is h'."""
    return replace(eta, jacobian=np.isfinite(eta.value)[None] * 1.0)


def _sum_means(
    linear: LinearPredictor, frame: ModelFrame, row_means: Estimate, weights: scipy.sparse.csc_array
) -> Estimate:
    """Return `weights @ row_means` for means h(eta) with Jacobian h'. The sums' is (weights diag(h') X) R^-1."""
    sums = linear.product.compute_weighted_sums(frame, scipy.sparse.csc_array(weights * row_means.jacobian))
    jacobian = linear.to_estimate(sums).jacobian
    return replace(row_means.combine_linearly(weights), jacobian=jacobian, covariance=linear.covariance)


def build_mean_estimator(
    model: FittedModel, vcov: object = None, cluster: object = None, errors: bool = True
) -> RowEstimator:
    """Return the estimator of the mean on the original scale, for any model. It needs no row weights."""
    if needs_calibration(model):
        return build_calibrated_mean(model, vcov, cluster, errors)
    linear = model.build_linear_predictor(resolve_covariance(model, vcov, cluster) if errors else None)
    return _InverseLinkMean(linear, model.build_linear_predictor(None), model.response_scale)


def build_mean_covariance_factory(model: FittedModel, vcov: object, cluster: object) -> CovarianceFactory:
    """Return the model and covariance function behind the errors of `build_mean_estimator`."""
    if needs_calibration(model):
        resolve = partial(
            resolve_sandwich, vcov=vcov, cluster=cluster, adjusts_df=calibration_uses_spread(model, Calibration)
        )
        secondary = resolve_model_covariance(model, vcov, cluster)
        return CovarianceFactory(
            get_calibration(model, False)[1], lambda calibrated: add_covariance(resolve(calibrated), secondary)
        )
    return CovarianceFactory(model, lambda expanded_model: resolve_covariance(expanded_model, vcov, cluster))


def needs_calibration(model: FittedModel) -> bool:
    # Model kind: inverting a link gives the mean, whereas inverting a nonlinear left side gives the median.
    return model.response_model.has_additive_errors and not model.response_scale.is_linear


def build_calibrated_mean(
    model: FittedModel, vcov: object, cluster: object, errors: bool, by_weight: bool = False
) -> CalibratedMean:
    """Return the calibrated mean. With `by_weight` it depends on a row's weight, as it does for precision weights."""
    by_weight &= has_varying_weights(model)
    initial_mean, calibrated = get_calibration(model, by_weight)
    if model is not model.full_model:
        linear = model.build_linear_predictor(None, check_estimability=False)
        latent_variance = model.build_latent_variance_evaluator()
        initial_mean = replace(initial_mean, linear=linear, compute_latent_variance=latent_variance)
    without_errors = calibrated.build_linear_predictor(None)
    if not errors:
        return CalibratedMean(initial_mean, without_errors, without_errors)
    predictor = build_model_predictor(model, initial_mean)
    if model.fitting_data is None and vcov is None and cluster is None:
        saved = model.summaries[WeightedCalibration if by_weight else Calibration]
        covariance, error_coefficients, skewness = saved.covariance, saved.error_coefficients, saved.skewness
        if covariance is None:
            raise TransregError("the errors of this model's mean need the fitted rows. Use load(path, data=...).")
        # `load` cannot check this count: it depends on the inverse of the left side, which may call an `env` function.
        if error_coefficients is not None and error_coefficients.shape[1] != count_initial_errors(
            model, initial_mean, predictor
        ):
            raise TransregError("the saved errors of the mean are inconsistent with the model. Save the model again.")
    else:
        covariance = resolve_sandwich(calibrated, vcov, cluster, calibration_uses_spread(model, Calibration))
        skewness = get_score_shape(calibrated).skewness if calibration_uses_spread(model, Calibration) else 0.0
        error_coefficients = model.get_or_build(
            ("curvature", by_weight), lambda: regress_initial_errors(model, initial_mean, calibrated)
        )
    if model.random_effect_groups:  # most of the error is the initial mean's, which the sandwich does not cover
        covariance = replace(covariance, title="from the mixed model and the second fit")
    product = None if error_coefficients is None else build_parameter_product(calibrated.basis, error_coefficients)
    # If link(m) is nearly collinear with the other columns, its coefficient is large and noisy, so cap it at 1.
    offset_coefficient = (
        min(abs(1 + np.nan_to_num(calibrated.estimates[-2 if by_weight else -1])), 1) if initial_mean.is_rescaled else 1
    )
    return CalibratedMean(
        initial_mean,
        calibrated.build_linear_predictor(add_covariance(covariance, resolve_model_covariance(model, vcov, cluster))),
        without_errors,
        predictor,
        product,
        float(offset_coefficient),
        skewness if has_independent_rows(covariance) else 0.0,
    )


def store_calibrations(model: FittedModel) -> None:
    """Store in `model.summaries` everything that the mean needs without the data."""
    for by_weight in (False, True) if has_varying_weights(model) else (False,):
        kind = WeightedCalibration if by_weight else Calibration
        initial_mean, calibrated = get_calibration(model, by_weight)
        stores_errors = len(model.design.names) <= _MAX_SAVED_COLUMNS
        model.summaries[kind] = kind(
            calibrated.r_factor,
            calibrated.irls_result,
            resolve_sandwich(calibrated, None, None, calibration_uses_spread(model, kind)) if stores_errors else None,
            regress_initial_errors(model, initial_mean, calibrated) if stores_errors else None,
            initial_mean.is_rescaled,
            initial_mean.second_order,
            calibration_uses_spread(model, kind),
            get_score_shape(calibrated).skewness if calibration_uses_spread(model, kind) else 0.0,
            is_saturated_log_model(model, kind),
        )
