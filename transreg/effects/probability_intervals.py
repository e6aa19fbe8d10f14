"""Intervals for averaged probabilities and their differences, which stay within the range of a probability."""

import operator
from collections.abc import Sequence

import numpy as np
lazy from scipy import special

from transreg.columns import Floats
from transreg.effects.scenarios import Averages, Scenario
from transreg.linalg.group_sums import sum_by_code
from transreg.matrix.model_frame import ModelFrame
from transreg.models.estimate import Estimate
from transreg.models.model import FittedModel

_ANGLES = np.linspace(0, 2 * np.pi, 16, endpoint=False)
# With a smaller standard error on the link scale and more trials per parameter, the delta method is accurate.
_MAX_LINEAR_ERROR, _MIN_LINEAR_TRIALS = 0.05, 2_000


def compute_probability_interval(average: Estimate, level: float) -> Floats:
    """Return the limits, of shape (2, n), from the Wald interval for the logit of each `average` probability."""
    value, limits = average.estimate, np.array(average.compute_interval(level))
    mapped = special.expit(special.logit(value) + (limits - value) / (value * (1 - value)))
    return np.where((value > 0) & (value < 1), mapped, limits)


def compute_difference_interval(
    model: FittedModel,
    pairs: Sequence[tuple[Scenario, Scenario]],
    averages: Averages,
    difference: Estimate,
    link_difference: Estimate,
    multipliers: Floats,
) -> Floats:
    """Return the limits, of shape (2, n), for each `difference` in average probability between `pairs` of scenarios.

    They are its extremes over the coefficients' Wald ellipsoid, in the plane of its own gradient and that of the
    `link_difference`, which is the same contrast of the linear predictor. So an effect of one coefficient has an
    interval that excludes 0 exactly when its Wald test rejects. The delta method does not, since the probability
    saturates. `multipliers`, of shape (2, n), are the critical values of `difference` and of `link_difference`.
    """
    value, radius = difference.estimate, multipliers[1]
    wald = value + np.array([[-1], [1]]) * multipliers[0] * difference.std_error
    disagrees = (wald[0] * wald[1] > 0) != (np.abs(link_difference.statistic) > radius)
    is_curved = (link_difference.std_error > 0) & (difference.std_error > 0)
    if model.counts.weight > _MIN_LINEAR_TRIALS * link_difference.covariance.size:
        is_curved &= (link_difference.std_error > _MAX_LINEAR_ERROR) | disagrees
    if model.response_scale.is_linear or not is_curved.any():
        return np.clip(wald, -1, 1)  # type: ignore[no-any-return]
    covariance, size = link_difference.covariance, link_difference.covariance.size
    variance, gradient = covariance.compute_matrix(np.eye(size)), difference.jacobian[:size]
    first_axis = variance @ link_difference.jacobian[:size] / link_difference.std_error
    first_slope = np.einsum("ij,ij->j", gradient, first_axis)
    second_axis = variance @ gradient - first_slope * first_axis
    squared_slope = np.einsum("ij,ij->j", gradient, second_axis)
    second_slope = np.sqrt(np.where(squared_slope > 1e-12 * first_slope**2, squared_slope, 0))
    axes = np.nan_to_num([first_axis, second_axis / np.where(second_slope > 0, second_slope, np.inf)])
    angles = np.arctan2(second_slope, first_slope) + np.array([[0], [np.pi]])
    angles = np.vstack([angles, np.broadcast_to(_ANGLES[:, None], (len(_ANGLES), len(value)))])
    steps = radius * np.array([np.cos(angles), np.sin(angles)])
    values = _evaluate_differences(model, pairs, averages, link_difference, axes, steps)
    # Absorbed effects add variance that the coefficients' ellipsoid lacks.
    extra_variance = np.maximum(difference.std_error**2 - first_slope**2 - second_slope**2, 0)
    margins = np.array([value - values.min(axis=0), values.max(axis=0) - value])
    limits = value + np.array([[-1], [1]]) * np.hypot(margins, radius * np.sqrt(extra_variance))
    limits = np.where(is_curved, limits, wald)
    return np.clip(limits, -1, 1)  # type: ignore[no-any-return]


def _evaluate_differences(
    model: FittedModel,
    pairs: Sequence[tuple[Scenario, Scenario]],
    averages: Averages,
    link_difference: Estimate,
    axes: Floats,
    steps: Floats,
) -> Floats:
    """Return the n differences at each of k points, of shape (k, n), from one pass.

    A point moves the parameters by `steps`, of shape (2, k, n), along `axes`, of shape (2, parameters, n).
    """
    linear, inverse = model.build_linear_predictor(link_difference.covariance), model.response_scale.apply_inverse
    iter_summands = averages.build_summand_reader(linear, [scenario for pair in pairs for scenario in pair])
    group_count, (_, size, count) = len(averages.keys), axes.shape

    def sum_frame(frame: ModelFrame) -> Floats:
        totals = np.zeros(steps.shape[1:])
        for chunk in iter_summands(frame):
            scenario_indices, groups = np.divmod(chunk.average_indices, group_count)
            indices, weights = (
                scenario_indices // 2 * group_count + groups,
                (scenario_indices % 2 * 2 - 1) * chunk.weights,
            )
            selected = indices[:1] if group_count == 1 else indices  # one index broadcasts over the chunk
            changes = (axes[:, :, selected] * chunk.estimate.jacobian[:size]).sum(axis=1)
            for total, step in zip(totals, steps[:, :, selected].swapaxes(0, 1), strict=True):
                eta = chunk.estimate.value + (step * changes).sum(axis=0)
                total[:] += sum_by_code(indices, weights * inverse(eta), count)
        return totals

    return averages.rows.reduce(sum_frame, operator.add)
