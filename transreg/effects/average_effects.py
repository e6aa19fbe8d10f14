"""Averaged differences and ratios in the response's own units, with their intervals."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from transreg.columns import Floats, Mask
from transreg.covariance.level_errors import CovarianceFactory
from transreg.covariance.selection import resolve_covariance
from transreg.effects.probability_intervals import compute_difference_interval
from transreg.effects.scenarios import Averages, Scenario, average_pairs
from transreg.errors import TransregError, check_choice
from transreg.linalg.distributions import compute_t_critical_value
from transreg.matrix.model_frame import ModelFrame
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.linear_predictor import LinearPredictor, RowEstimator
from transreg.models.model import FittedModel
from transreg.reference_grid.effect_measure import is_binomial, is_separated
from transreg.retransformation.mean import build_mean_covariance_factory, build_mean_estimator, needs_calibration
from transreg.retransformation.smearing import SmearingEstimator, get_smearing_estimator
from transreg.sources.source import RowErrors


class AverageEffects(NamedTuple):
    """An `estimate` and its result `columns` for each pair of scenarios in turn, with a value per row of `keys`.

    A ratio's `estimate` is its log. `disagrees` marks where the mean of a transformed response and the model's own
    scale differ in sign or significance.
    """

    estimate: Estimate
    columns: dict[str, Floats]
    keys: pd.DataFrame
    row_errors: RowErrors
    disagrees: Mask


@np.errstate(all="ignore")
def estimate_average_effects(
    model: FittedModel,
    pairs: Sequence[tuple[Scenario, Scenario]],
    level: float,
    vcov: object = None,
    cluster: object = None,
    *,
    by: Sequence[str] = (),
    weighted: bool = False,
    effect: str = "difference",
    target: str = "mean",
) -> AverageEffects:
    """Return the `effect` on the average mean of going from the first scenario of each of `pairs` to the second."""
    check_choice("effect", effect, ("difference", "ratio"))
    model = model.get_all_rows_model()
    mean, errors = build_average_estimator(model, vcov, cluster, target)
    do_levels_cancel = model.response_scale.is_linear and effect == "difference"
    before, after, averages = average_pairs(model, mean, pairs, by, weighted, None if do_levels_cancel else errors)
    estimate = after - before if effect == "difference" else _compute_log_ratio(before, after)
    columns, disagrees = build_average_columns(model, estimate, level), np.zeros(len(estimate), bool)
    has_errors, are_probabilities = np.isfinite(columns["std_error"]), is_binomial(model) and effect == "difference"
    if has_errors.any() and (needs_calibration(model) or are_probabilities or is_separated(model)):
        link_difference = estimate_link_differences(
            model, pairs, resolve_covariance(model, vcov, cluster), by, weighted
        )
        if needs_calibration(model):
            sign = 1 if model.response_scale.is_increasing else -1
            disagrees = _find_disagreements(estimate, link_difference * sign, level)
        elif are_probabilities:
            multipliers = np.array(
                [compute_t_critical_value(level, item.df_column) for item in (estimate, link_difference)]
            )
            limits = compute_difference_interval(model, pairs, averages, estimate, link_difference, multipliers)
            columns["conf_low"], columns["conf_high"] = np.where(has_errors, limits, np.nan)
        if is_separated(model):  # the delta method takes an infinite effect on the link scale as certain
            for name in ("std_error", "conf_low", "conf_high"):
                columns[name] = np.where(np.isnan(link_difference.std_error), np.nan, columns[name])
    if effect == "ratio":
        std_error = columns["std_error"] * np.exp(columns["estimate"])
        columns = {name: std_error if name == "std_error" else np.exp(values) for name, values in columns.items()}
    return AverageEffects(estimate, columns, averages.keys, averages.row_errors, disagrees)


def estimate_link_differences(
    model: FittedModel,
    pairs: Sequence[tuple[Scenario, Scenario]],
    covariance: Covariance,
    by: Sequence[str],
    weighted: bool,
) -> Estimate:
    """Return the average change in the linear predictor for each of `pairs`, with a value per group of `by`."""
    before, after, _ = average_pairs(model, _LinearSums(model.build_linear_predictor(covariance)), pairs, by, weighted)
    return after - before


@dataclass(frozen=True, eq=False)
class ProbabilityComparer:
    """Gives differences of a binomial `model`'s `averages` the intervals of `estimate_average_effects`."""

    model: FittedModel
    scenarios: Sequence[Scenario]
    averages: Averages
    covariance: Covariance
    weighted: bool

    def compare_scenarios(
        self, indices: Sequence[tuple[int, int]], adjust_tests: Callable[[Estimate], Floats]
    ) -> tuple[Floats, Floats]:
        """Return the link-scale p-values and the limits, of shape (2, n), of each (from, to) in `indices`, by group.

        `adjust_tests` maps one group's estimates to their p-values and critical values. Results are in order of group.
        """
        averages, group_count = self.averages, len(self.averages.keys)
        pairs = [(self.scenarios[first], self.scenarios[second]) for first, second in indices]
        rows = np.array(indices).T[:, :, None] * group_count + np.arange(group_count)
        difference = averages.estimate[rows[1].ravel()] - averages.estimate[rows[0].ravel()]
        link = estimate_link_differences(self.model, pairs, self.covariance, list(averages.keys.columns), self.weighted)
        order = np.arange(len(link)).reshape(-1, group_count).T
        tests = np.empty((2, 2, len(link)))
        for group_rows in order:
            tests[:, :, group_rows] = np.stack([adjust_tests(item[group_rows]) for item in (difference, link)], axis=1)
        limits = compute_difference_interval(self.model, pairs, averages, difference, link, tests[1])
        limits = np.where(np.isnan(link.std_error), np.nan, limits)
        return np.where(link.std_error > 0, tests[0, 1], np.nan)[order.ravel()], limits[:, order.ravel()]


def build_average_estimator(
    model: FittedModel, vcov: object, cluster: object, target: str
) -> tuple[RowEstimator, CovarianceFactory]:
    """Return the estimator of each row's mean for `target`, "mean" or "smearing", and the source of its covariance."""
    check_choice("target", target, ("mean", "smearing"))
    if target == "mean":
        return build_mean_estimator(model, vcov, cluster), build_mean_covariance_factory(model, vcov, cluster)
    if not needs_calibration(model) or model is not model.full_model:
        raise TransregError('target="smearing" needs a transformed left side and no random effects. Omit target.')
    scale, counts = model.get_original_scale(), model.counts
    smearing = get_smearing_estimator(model, scale, unit=(counts.positive / counts.weight) ** 0.5)
    linear = model.build_linear_predictor(resolve_covariance(model, vcov, cluster), original_scale=True)
    errors = CovarianceFactory(model, lambda expanded_model: resolve_covariance(expanded_model, vcov, cluster))
    return _SmearedMean(linear, smearing), errors


def build_average_columns(model: FittedModel, estimate: Estimate, level: float) -> dict[str, Floats]:
    """Return the result columns, with Wald intervals.

    The errors are NaN for an average of separated rows alone, and where the absorbed levels' covariance is too large.
    """
    if not estimate.covariance.can_cover(estimate.jacobian):
        missing = np.full(len(estimate), np.nan)
        return {"estimate": estimate.estimate, "std_error": missing, "conf_low": missing, "conf_high": missing}
    has_infinite_parameters = (
        is_separated(model) or model.statistics.parameter_count > model.statistics.effective_df + 1
    )
    is_degenerate = (estimate.std_error == 0) & has_infinite_parameters
    columns = {name: np.where(is_degenerate, np.nan, values) for name, values in estimate.to_columns(level).items()}
    return columns | {"estimate": estimate.estimate}


def _compute_log_ratio(before: Estimate, after: Estimate) -> Estimate:
    if (before.estimate < 0).any() or (after.estimate < 0).any():
        raise TransregError('effect="ratio" needs average predictions that are not negative. Use effect="difference".')
    log_before, log_after = (
        average.map_values(np.log(average.value), 1 / np.where(average.value > 0, average.value, np.inf))
        for average in (before, after)
    )
    return log_after - log_before


def _find_disagreements(first: Estimate, second: Estimate, level: float) -> Mask:
    """Return where at least one estimate is significant, and the other is not or has the opposite sign."""
    first_sign, second_sign = (np.sign(item.estimate) * (item.p_value < 1 - level) for item in (first, second))
    return (first_sign != second_sign) & np.isfinite(first.p_value + second.p_value)


@dataclass(frozen=True, eq=False)
class _LinearSums(RowEstimator):
    """The linear predictor up to a constant. The rows are summed before the Jacobian is formed, in O(n p)."""

    linear: LinearPredictor

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        return self.linear.iter_chunks(frame)

    def compute_weighted_sums(self, frame: ModelFrame, weights: scipy.sparse.csc_array) -> Estimate:
        sums = self.linear.to_estimate(self.linear.product.compute_weighted_sums(frame, weights))
        return sums if frame.offset is None else replace(sums, value=sums.value + weights @ frame.offset)


@dataclass(frozen=True, eq=False)
class _SmearedMean(RowEstimator):
    """Duan's estimate of each row's mean, from the model's own coefficients."""

    linear: LinearPredictor
    smearing: SmearingEstimator

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Estimate]]:
        return ((rows, self.smearing.estimate_mean(fit)) for rows, fit in self.linear.iter_chunks(frame))
