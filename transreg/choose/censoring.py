"""The interval-censored likelihood of a response with ties.

A density is unbounded at a tied value, as for log(y + 1e-12) at zero, and is not comparable with a count's
probabilities. The probability of an interval is at most 1, and is comparable between all models.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats
from transreg.diagnostics.response_kind import summarise_response
from transreg.models.capabilities import Capability
from transreg.models.model import FittedModel
from transreg.models.response_model import Support
from transreg.models.scale import ResponseScale

_MAX_ROUNDED_MAGNITUDE = 1e9  # above this, rounding error swamps an interval of width 1, so the density is used


class CensoringIntervals(NamedTuple):
    """The interval that each observed value y stands for: y +- `half_width`, or the point y if that is 0.

    If `weights_are_trials`, `half_width` is divided by the row's weight. The interval of `minimum` is
    (-inf, `minimum_upper_bound`], and that of `maximum` has no upper bound; NaN disables either. `total_weight` is the
    sum of weights that a model must have, or None. `reason` is the explanation that notes print.
    """

    half_width: float
    minimum: float
    minimum_upper_bound: float
    maximum: float
    weights_are_trials: bool
    total_weight: float | None
    reason: str

    def is_compatible_with(self, model: FittedModel) -> bool:
        return (
            model.response_model.is_discrete
            or self.total_weight is None
            or (self.weights_are_trials and model.counts.weight == self.total_weight)
        )


def choose_censoring_intervals(models: Sequence[FittedModel], scale: ResponseScale) -> CensoringIntervals | None:
    """Return the intervals on which `models` can be compared, or None if their densities are comparable."""
    values = summarise_response(models[0], scale)
    discrete_model = next((model for model in models if model.response_model.is_discrete), None)
    if discrete_model is not None:
        is_binomial = discrete_model.response_model.support is Support.PROPORTION
        weight = None if discrete_model.counts.weight_range == (1, 1) else discrete_model.counts.weight
        maximum = 1.0 if is_binomial else math.nan
        return CensoringIntervals(
            0.5, 0.0, math.nan, maximum, is_binomial and bool(weight), weight, "a family among these is discrete"
        )
    if not values.has_tied_minimum or len(values.lowest_values) < 2:
        return None
    if any(model.random_effect_groups for model in models) and len({model.response for model in models}) == 1:
        return None  # a mixed model has no probability for an interval, and one left side needs none
    half_width = 0.5 if values.is_integer and max(values.maximum, -values.minimum) < _MAX_ROUNDED_MAGNITUDE else 0.0
    reason = f"{values.minimum_count / values.row_count:.0%} of rows share its lowest value"
    maximum = values.maximum if values.is_binary else math.nan
    minimum_upper_bound = (values.lowest_values[0] + values.lowest_values[1]) / 2
    return CensoringIntervals(
        minimum_upper_bound - values.minimum if values.is_binary else half_width,
        values.minimum,
        minimum_upper_bound,
        maximum,
        False,
        None,
        reason,
    )


def build_log_probability_evaluator(
    model: FittedModel, scale: ResponseScale, intervals: CensoringIntervals
) -> Callable[[Floats, Floats, Floats | None], Floats]:
    """Return a function of (response, linear predictor, prior weights) giving log(F(upper) - F(lower)) for each row."""
    response_model, dispersion = model.response_model, model.statistics.deviance / model.counts.positive
    has_likelihood = (
        intervals.is_compatible_with(model) and model.has_capability(Capability.LIKELIHOOD) and dispersion > 0
    )

    def compute_log_probabilities(y: Floats, fit: Floats, weights: Floats | None) -> Floats:
        if not has_likelihood:
            return np.full(len(y), np.nan)
        half_width = (
            intervals.half_width / weights
            if intervals.weights_are_trials and weights is not None
            else intervals.half_width
        )
        low = np.where(y == intervals.minimum, -np.inf, y - half_width)
        high = np.where(y == intervals.maximum, np.inf, y + half_width)
        high = (
            high
            if math.isnan(intervals.minimum_upper_bound)
            else np.where(y == intervals.minimum, intervals.minimum_upper_bound, high)
        )
        variance = dispersion / (1.0 if weights is None else weights)
        if response_model.has_additive_errors:
            distribution, log_jacobian = response_model.build_distribution(fit, variance), scale.compute_log_jacobian(y)
            bounds = _transform_bounds(scale, low, -1), _transform_bounds(scale, high, 1)
            (lower, upper), point = bounds if scale.is_increasing else bounds[::-1], scale.apply_forward(y)
        else:
            distribution, log_jacobian, lower, upper, point = (
                response_model.build_distribution(scale.apply_inverse(fit), variance),
                np.zeros(len(y)),
                low,
                high,
                y,
            )
        is_upper_tail = lower > distribution.mean()  # use the nearer tail, to avoid cancellation
        larger = np.where(is_upper_tail, distribution.logsf(lower), distribution.logcdf(upper))
        smaller = np.where(is_upper_tail, distribution.logsf(upper), distribution.logcdf(lower))
        log_probability = larger + np.log(-np.expm1(smaller - larger))
        return np.asarray(np.where(low == high, distribution.logpdf(point) + log_jacobian, log_probability))

    return compute_log_probabilities


def _transform_bounds(scale: ResponseScale, bounds: Floats, side: int) -> Floats:
    """Return `bounds` on the model's scale. An infinite or out-of-domain bound covers the tail on `side` (-1 or 1)."""
    mapped = scale.apply_forward(bounds)
    return np.where(np.isinf(bounds) | np.isnan(mapped), side * (np.inf if scale.is_increasing else -np.inf), mapped)
