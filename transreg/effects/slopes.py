"""Derivatives and elasticities of the fitted curve, with errors by the delta method."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from transreg.columns import Floats
from transreg.covariance.level_errors import CovarianceFactory
from transreg.covariance.selection import resolve_covariance
from transreg.effects.result_frames import build_result_frame
from transreg.effects.scenarios import NAN_AVERAGE_SUFFIX, average_scenarios
from transreg.errors import TransregError, check_choice
from transreg.linalg.distributions import check_level
from transreg.matrix.model_frame import WARNING_SUFFIX, ModelFrame
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.linear_predictor import RowEstimator
from transreg.models.model import FittedModel, check_model
from transreg.models.response_inversion import SCALES, get_identity_scale
from transreg.models.row_results import map_new_rows
from transreg.models.scale import ResponseScale
from transreg.public import public
from transreg.reference_grid.predictor_summaries import (
    as_names,
    check_not_absorbed,
    resolve_predictor_name,
    summarise_predictors,
)
from transreg.sources.source import warn_row_errors
from transreg.transforms.expression import as_numbers

_RESULT_COLUMNS = ("estimate", "std_error", "conf_low", "conf_high")
_ALIASED_MESSAGE = "the fit has aliased coefficients, and cannot determine a slope for"
_UNDEFINED_MESSAGE = "the slope is infinite or undefined for"


@dataclass(frozen=True, eq=False)
class _SlopeEstimator(RowEstimator):
    """Evaluates h'(u) s, or the elasticity x h'(u) s / y, where u is the linear predictor, s = du/dx and y = h(u).

    A row with no slope is recorded in the frame's row errors, with `message_suffix`.
    """

    name: str
    linear: RowEstimator
    slope: RowEstimator
    scale: ResponseScale
    elasticity: bool
    message_suffix: str

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        undetermined, undefined = np.zeros((2, frame.size), bool)
        for rows, estimate, aliased in self._iter_slopes(frame):
            undetermined[rows], undefined[rows] = aliased, ~np.isfinite(estimate.value) & ~aliased
            yield rows, replace(estimate, value=np.where(undefined[rows], np.nan, estimate.value))
        for message, mask in ((_ALIASED_MESSAGE, undetermined), (_UNDEFINED_MESSAGE, undefined)):
            if mask.any():
                frame.record_row_error(message, self.message_suffix, mask)

    def _iter_slopes(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate, Any]]:
        if self.scale.is_linear and not self.elasticity:
            factor = 1 / float(self.scale.compute_slope(np.ones(1))[0])
            yield from (
                (rows, estimate if factor == 1 else estimate * factor, estimate.is_undetermined)
                for rows, estimate in self.slope.iter_chunks(frame)
            )
            return
        x = as_numbers(frame.get_column(self.name)) if self.elasticity and frame.size else np.ones(frame.size)
        for rows, fit in self.linear.iter_chunks(frame):
            slope = self.slope.evaluate_frame(frame.select_rows(rows))
            first, second = (x[rows] * derivative for derivative in self._compute_derivatives(fit.value))
            estimate = slope.map_values(first * slope.value, first) + fit.map_values(
                np.zeros(len(fit)), second * slope.value
            )
            yield rows, estimate, slope.is_undetermined | fit.is_undetermined

    @np.errstate(all="ignore")
    def _compute_derivatives(self, fit: Floats) -> tuple[Floats, Floats]:
        """Return the first and second derivatives of h at `fit`, or of log h for an elasticity."""
        y = self.scale.apply_inverse(fit)
        first = self.scale.compute_inverse_slope(fit, y)
        second = self.scale.compute_inverse_curvature(fit, y, first)
        return (first / y, second / y - (first / y) ** 2) if self.elasticity else (first, second)


@public
@np.errstate(all="ignore")
def slopes(
    model: FittedModel,
    variable: str,
    newdata: object = None,
    *,
    by: str | Sequence[str] | None = None,
    scale: str | None = None,
    elasticity: bool = False,
    level: float = 0.95,
    vcov: object = None,
    cluster: object = None,
) -> Any:
    """The derivative of the fit in a predictor at each row of `newdata`, or its average over the fitted rows.

    It goes through every term that uses the predictor, and `by` averages within the groups of some columns. `scale` is
    "model" or "original", where it is the slope of the median, or of a glm's mean. An `elasticity` is the percentage
    change for each percent of the predictor, on the original scale unless `scale` says otherwise.
    `.attrs["errors"]` names the standard errors.

    >>> from transreg import datasets, lm
    >>> m = lm("log(dist) ~ log(speed)", datasets.load("cars"))
    >>> slopes(m, "speed", {"speed": [8, 15]}, scale="original").round(2)
       estimate  std_error  conf_low  conf_high
    0      2.70       0.16      2.39       3.02
    1      3.95       0.43      3.08       4.82
    """
    check_model(model)
    check_choice("scale", scale, (None, *SCALES))
    check_choice("elasticity", elasticity, (False, True))
    check_level(level)
    name, groups = resolve_predictor_name(model.design, variable), as_names("by", by)
    if groups and newdata is not None:
        raise TransregError("by= averages over the fitted rows, and newdata gives a slope for each row. Use only one.")
    if elasticity and getattr(model.design.inputs[name], "dated", False):
        raise TransregError(f"{name} is a date, which has no percentages. Leave out elasticity for the slope per day.")
    if newdata is None and scale == "original" and not elasticity:
        model = model.get_all_rows_model()
    original, covariance = (
        elasticity if scale is None else scale == "original",
        resolve_covariance(model, vcov, cluster),
    )
    response_scale = model.get_original_scale() if original else get_identity_scale(model)
    slope, suffix = (
        build_slope_estimator(model, name, covariance, original),
        NAN_AVERAGE_SUFFIX if newdata is None else WARNING_SUFFIX,
    )
    estimator = _SlopeEstimator(
        name, model.build_linear_predictor(covariance, original), slope, response_scale, elasticity, suffix
    )

    def compute_row_slopes(frame: ModelFrame) -> Floats:
        return np.hstack(
            [[*chunk_estimate.to_columns(level).values()] for _, chunk_estimate in estimator.iter_chunks(frame)]
        )

    if newdata is not None:
        return label_covariance(
            map_new_rows(model.design.prediction_design, newdata, compute_row_slopes, _RESULT_COLUMNS), covariance
        )
    if elasticity:
        _check_constant_sign(model, response_scale)
    errors = CovarianceFactory(model, lambda expanded_model: resolve_covariance(expanded_model, vcov, cluster))
    estimate, keys, row_errors, *_ = average_scenarios(model, estimator, by=groups, errors=errors)
    if np.isnan(estimate.estimate).any():
        warn_row_errors(row_errors)
    return label_covariance(build_result_frame(keys, estimate.to_columns(level)), covariance)


def label_covariance[T](result: T, covariance: Covariance) -> T:
    """Return `result`, with the name of `covariance` in `.attrs["errors"]` if it is a pandas frame."""
    if isinstance(result, pd.DataFrame):
        result.attrs["errors"] = covariance.title or "ordinary"
    return result


def build_slope_estimator(
    model: FittedModel, name: str, covariance: Covariance | None, original: bool = False
) -> RowEstimator:
    """Return the linear predictor's derivative in `name`. Estimability is assessed over that predictor's range."""
    check_not_absorbed(model.design, name)
    span = 1.0
    if not model.is_estimable.all() and (quartiles := summarise_predictors(model)[name].quartiles):
        span = quartiles[-1] - quartiles[0] or abs(quartiles[0]) or 1.0
    return model.build_linear_predictor(covariance, original).build_derivative(name, span)


def _check_constant_sign(model: FittedModel, scale: ResponseScale) -> None:
    """Raise if the fit reaches zero. An elasticity divides by the fit, so rows near zero would dominate the average."""
    zero, linear = scale.apply_forward(np.zeros(1))[0], model.build_linear_predictor(None, check_estimability=False)
    if not np.isfinite(zero):
        return

    def count_signs(frame: ModelFrame) -> Any:
        fit = linear.evaluate_frame(frame).value[slice(None) if frame.weights is None else frame.weights > 0]
        signs = np.sign(scale.apply_inverse(fit))
        return np.array([np.count_nonzero(signs <= 0), np.count_nonzero(signs >= 0)])

    if minority_count := int(model.get_fitting_data().reduce(count_signs, np.add).min()):
        raise TransregError(
            f"the fit of {scale.variable} reaches zero or crosses it in {minority_count:,} of the rows, where an "
            "elasticity is infinite, so it has no average. Pass newdata, or fit a log of the response or a glm with a "
            "log link."
        )
