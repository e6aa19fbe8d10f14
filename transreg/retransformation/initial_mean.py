"""The initial estimate m(x) of a transformed response's mean, which is the offset of its calibration."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.matrix.model_frame import ModelFrame
from transreg.models.linear_predictor import LinearPredictor
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import as_r_factor_model
from transreg.models.response_inversion import get_response_range
from transreg.models.scale import ResponseScale
from transreg.retransformation.second_order import SecondOrderTerms
from transreg.retransformation.smearing import SmearingEstimator
from transreg.retransformation.spread import Spread, get_node_masses, is_unpenalised_regression

_BOUND_MARGIN_FRACTION = 0.05  # of the distance from a bound to the data's centre, within which m is smoothed
_DIFFERENCE_STEP = 1e-3  # for derivatives of link(m), in units of sigma or of the log spread
_MAX_POLE_FRACTION = 0.8  # an error moves the fit at most this fraction of its distance to a pole
# m is convex in log s, so noise in log s inflates it. log s is lowered by this multiple of its sampling variance, up
# to a limit. The multiple was chosen by the simulation in benchmarks/means.py.
_CONVEXITY_MULTIPLE, _MAX_CONVEXITY_CORRECTION = 5, 0.5
_HERMITE_ORDER = 7  # of the quadrature over random effects


class MeanSupport(NamedTuple):
    """(y - origin) / unit lies in the domain of `link`. An initial mean stays about `margin` from its bounds."""

    origin: float
    unit: float
    link: str
    margin: float


class _RowErrors(NamedTuple):
    """Each row's error on the model scale is `scale` (`location` + z), plus a normal one with `latent_variance`."""

    location: Floats
    scale: Floats
    latent_variance: Floats | None


@dataclass(frozen=True, eq=False, kw_only=True)
class InitialMean:
    """Converts a model frame to a calibration frame: the offset is link(m), and extra columns are appended.

    m averages the inverse of `scale` over the errors of `spread`. If that is None, m is Duan's estimate, or the median
    if `smearing_estimator` is None too, because that estimate may not exist.
    """

    linear: LinearPredictor
    scale: ResponseScale
    sigma: float
    smearing_estimator: SmearingEstimator | None
    spread: Spread | None
    compute_latent_variance: Callable[[ModelFrame], Floats] | None
    has_noisy_spread: bool
    support: MeanSupport
    adds_intercept: bool
    weight_range: tuple[float, float] | None
    second_order: SecondOrderTerms | None = None
    is_rescaled: bool = False  # whether link(m) is a column as well

    @property
    def is_linear(self) -> bool:
        """Whether link(m) is a multiple of the model's fit plus a function of the errors, as after a log."""
        return not self.support.margin and self.scale.exponential_rate is not None

    @property
    def spread_error_count(self) -> int:
        """The number of rows that the spread adds to the Jacobian of `linearise`."""
        return (
            0 if self.spread is None else len(self.spread.location.constant) + len(self.spread.log_spread.constant) - 2
        )

    def __call__(self, frame: ModelFrame) -> ModelFrame:
        fit = self._compute_fit(frame)
        return self._build_frame(frame, fit, self._compute_offset(fit, self._describe_errors(frame, fit)))

    def _build_frame(self, frame: ModelFrame, fit: Floats, offset: Floats) -> ModelFrame:
        extra_columns = [np.ones(frame.size)] if self.adds_intercept else []
        if self.second_order is not None:
            extra_columns.extend(self.second_order.compute_columns(self.linear.basis, frame, fit))
        if self.is_rescaled:
            extra_columns.append(offset)
        if self.weight_range is not None:
            assert frame.weights is not None
            weights = frame.weights.clip(*self.weight_range)  # do not extrapolate beyond the fitted weights
            extra_columns.append(np.divide(1, weights, np.zeros(frame.size), where=weights > 0))
        return replace(frame, values=(*frame.values, *extra_columns), offset=offset)

    def linearise(self, frame: ModelFrame, model_predictor: LinearPredictor | None) -> tuple[ModelFrame, Floats]:
        """Return the calibration frame, and the change in link(m) per standard error of each parameter.

        That has shape (parameters, rows). The parameters are those of `model_predictor`, if any, and then the spread's.
        """
        fit, blocks = self._compute_fit(frame), []
        errors = self._describe_errors(frame, fit)
        offset, slope = self._compute_offset(fit, errors), self._compute_slope(fit, errors)
        if model_predictor is not None:
            covariance, jacobian = model_predictor.covariance, model_predictor.evaluate_frame(frame).jacobian * slope
            jacobian[: covariance.size] *= covariance.sigma
            # The calibration re-estimates any fixed effects, so their errors in m are omitted.
            blocks.append(jacobian if covariance.uncovered_start is None else np.delete(jacobian, covariance.size, 0))
        if self.spread is not None and errors is not None:
            wider = errors._replace(scale=errors.scale * (1 + _DIFFERENCE_STEP))
            difference = self._compute_offset(fit, wider) - offset
            spread_slope = np.nan_to_num(difference / _DIFFERENCE_STEP, posinf=0, neginf=0)
            features = self.spread.compute_features(frame, fit)
            blocks.append(self.spread.location.evaluate(features, frame.size, slice(1, None)) * (slope * errors.scale))
            blocks.append(self.spread.log_spread.evaluate(features, frame.size, slice(1, None)) * spread_slope)
        return self._build_frame(frame, fit, offset), np.vstack(blocks)

    def _compute_slope(self, fit: Floats, errors: _RowErrors | None) -> Floats | float:
        """Return the derivative of link(m) in `fit`, at fixed `errors`."""
        if self.is_linear and self.scale.exponential_rate is not None:
            return self.scale.exponential_rate
        step = _DIFFERENCE_STEP * self.sigma or 1.0
        difference = self._compute_offset(fit + step, errors) - self._compute_offset(fit - step, errors)
        return np.nan_to_num(difference / (2 * step), posinf=0, neginf=0)

    def _compute_fit(self, frame: ModelFrame) -> Floats:
        return np.concatenate([estimate.value for _, estimate in self.linear.iter_chunks(frame)])

    def _describe_errors(self, frame: ModelFrame, fit: Floats) -> _RowErrors | None:
        if self.spread is None:
            return None
        location, scale = self.spread.compute_location_and_scale(frame, fit)
        if self.has_noisy_spread:
            errors = self.spread.log_spread.evaluate(
                self.spread.compute_features(frame, fit), frame.size, slice(1, None)
            )
            correction = _CONVEXITY_MULTIPLE * np.square(errors).sum(axis=0)
            scale = scale * np.exp(-correction.clip(max=_MAX_CONVEXITY_CORRECTION))
        latent_variance = None if self.compute_latent_variance is None else self.compute_latent_variance(frame)
        return _RowErrors(location, self.sigma * scale, latent_variance)

    @np.errstate(all="ignore")
    def _compute_offset(self, fit: Floats, errors: _RowErrors | None) -> Floats:
        (origin, unit, link, margin), rate = self.support, self.scale.exponential_rate
        if self.is_linear and rate is not None:
            if errors is None:
                return rate * fit
            return rate * fit + np.log(self._average_errors(lambda shift: np.exp(rate * shift), errors))
        if errors is not None:
            mean = self._average_errors(lambda shift: self._invert_shifted(fit, shift), errors)
        elif self.smearing_estimator is not None:
            mean = self.smearing_estimator.compute_mean(fit, None)
        else:
            mean = self.scale.apply_inverse(fit)
        mean = (mean - origin) / unit
        if link == "identity":
            return mean
        offset = np.log(_smooth_positive_part(mean, margin))
        return offset - np.log(_smooth_positive_part(1 - mean, margin)) if link == "logit" else offset

    def _average_errors(self, function: Callable[[Floats], Floats], errors: _RowErrors) -> Floats:
        """Return the expectation of `function` of each row's error, by quadrature."""
        assert self.spread is not None
        latent_rule: list[tuple[Floats | float, float]] = [(0.0, 1.0)]
        if errors.latent_variance is not None:
            points, weights = np.polynomial.hermite_e.hermegauss(_HERMITE_ORDER)
            deviation = np.sqrt(errors.latent_variance)
            latent_rule = [(point * deviation, w) for point, w in zip(points, weights / weights.sum(), strict=True)]
        total = np.zeros(len(errors.scale))
        for node, mass in zip(self.spread.nodes, get_node_masses(), strict=True):
            shift = errors.scale * (errors.location + node)
            if self.support.link == "identity" and self.smearing_estimator is not None:
                # Beyond the residuals' range, sinh can give an m so large that y - m loses every digit of y.
                shift = shift.clip(*self.smearing_estimator.residual_range)
            for latent_shift, weight in latent_rule:
                total += mass * weight * function(shift + latent_shift)
        return total

    def _invert_shifted(self, fit: Floats, shift: Floats) -> Floats:
        """Return the response at `fit` + `shift`, with the shift saturating before a pole, where it has no mean."""
        for bound, limit in zip(self.scale.bounds, self.scale.variable_range, strict=True):
            if math.isfinite(bound) and math.isinf(limit):
                max_shift = _MAX_POLE_FRACTION * (bound - fit)
                shift = np.where(shift * max_shift > 0, max_shift * np.tanh(shift / max_shift), shift)
        return self.scale.apply_inverse(fit + shift)


def infer_support(model: FittedModel) -> MeanSupport:
    """Return the range of the inverse transform, clipped at 0 if no response is negative, as under log(y + 1)."""
    scale = model.response_scale
    (low, high), (minimum, maximum) = np.sort(scale.variable_range), get_response_range(model, scale.leaf)
    clips_at_zero = low < 0 <= minimum
    low = 0.0 if clips_at_zero else low
    if math.isinf(low) and math.isinf(high):
        return MeanSupport(0.0, 1.0, "identity", 0.0)
    if math.isfinite(low) and math.isfinite(high):
        return MeanSupport(low, high - low, "logit", 1e-3 if clips_at_zero else 1e-12)
    origin, unit = (low, maximum - low or 1.0) if math.isfinite(low) else (high, minimum - high or -1.0)
    if scale.exponential_rate is not None and not (
        clips_at_zero and minimum > 0
    ):  # with zeros, m would depend on c in log(y + c)
        return MeanSupport(origin, unit, "log", 0.0)
    middle = 0.0  # the mean of the left side, less its centring constant
    if (means := model.basis.response_means) is not None:
        middle = means[0, 0]
    elif is_unpenalised_regression(model):
        middle = model.solution.effects[:1].sum() / (as_r_factor_model(model).r_factor.r[0, 0] or np.inf)
    centre = scale.apply_inverse(model.basis.shift[-1:] + middle)[0]
    return MeanSupport(origin, unit, "log", _BOUND_MARGIN_FRACTION * float(np.clip((centre - origin) / unit, 1e-6, 1)))


def _smooth_positive_part(x: Floats, margin: float) -> Floats:
    """Return (x + sqrt(x^2 + margin^2)) / 2, in a form with no cancellation for negative `x`."""
    total = np.hypot(x, margin) + np.abs(x)
    return np.where(x > 0, total, margin * margin / total) / 2
