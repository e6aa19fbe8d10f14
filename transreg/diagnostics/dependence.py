"""Dependence between rows: its tests, the errors that allow for it, and the predictors for which they cannot."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from transreg.covariance.selection import resolve_covariance
from transreg.diagnostics import panel, units
from transreg.diagnostics.residual_statistics import (
    FIRST_PREDICTOR_INDEX,
    POSSIBLE_P_VALUE,
    PROBLEM_P_VALUE,
    RESPONSE_INDEX,
    CheckedPredictor,
    CheckStatistic,
    ResidualStatistics,
    compute_autocorrelation_test,
)
from transreg.errors import TransregError, capture_warnings
from transreg.matrix.model_spec import NeweyWest
from transreg.models.model import FittedModel

MIN_AUTOCORRELATION = 0.1
MIN_DESIGN_EFFECT = 1.2

_MAX_KERNEL_BIAS = 0.2  # the relative bias of a Newey-West variance at which a 5% test rejects about 10% of the time
_BANDWIDTH_FACTOR, _DF_FACTOR = 1.3, 1.5  # `newey_west` has bandwidth S = 1.3 sqrt(T), and df = 1.5 T / S
_MIN_BLOCK_BANDWIDTHS = 3  # a level's variance is understated by about the bandwidth over its row count
_MIN_STEPS_PER_REVERSAL = 3
_MIN_BATCH_CORRELATION, _MAX_BATCH_PREDICTOR_CORRELATION = 0.95, 0.3
_SPACING_TOLERANCE = 0.01  # calendar months are evenly spaced to within this


@dataclass(frozen=True, eq=False)
class DependenceChecker:
    """Tests the rows of `model` for dependence, given the `summary` of its residuals and `predictors`."""

    model: FittedModel
    predictors: Sequence[CheckedPredictor]
    summary: ResidualStatistics

    @cached_property
    def time_predictor(self) -> CheckedPredictor | None:
        """The first numeric predictor that is strictly monotonic in row order, or None."""
        step_counts = np.maximum(self.summary.increase_counts, self.summary.decrease_counts)[FIRST_PREDICTOR_INDEX:]
        pairs = zip(self.predictors, step_counts, strict=True)
        monotonic = (predictor for predictor, count in pairs if count == self.summary.row_count - 1)
        return next((predictor for predictor in monotonic if not predictor.level_count), None)

    @property
    def has_even_time_steps(self) -> bool:
        """Whether `time_predictor` is evenly spaced, as in a time series."""
        if self.time_predictor is None:
            return False
        summary, index = self.summary, FIRST_PREDICTOR_INDEX + self.predictors.index(self.time_predictor)
        even_squares = (summary.maxima[index] - summary.minima[index]) ** 2 / (summary.row_count - 1)
        return bool(summary.step_squares[index] < (1 + _SPACING_TOLERANCE) * even_squares)

    def is_sort_key(self, predictor: CheckedPredictor) -> bool:
        """Return whether the rows are sorted by `predictor`, overall or within groups, and it is not a series' time."""
        index = FIRST_PREDICTOR_INDEX + self.predictors.index(predictor)
        reversals, steps = sorted((self.summary.increase_counts[index], self.summary.decrease_counts[index]))
        is_time = predictor is self.time_predictor and self.has_even_time_steps
        return bool(_MIN_STEPS_PER_REVERSAL * reversals < steps) and not is_time

    @property
    def is_sorted_by_response(self) -> bool:
        """Whether the rows are sorted by the response, overall, within the cells of the factors, or in batches."""
        summary = self.summary
        reversals = np.minimum(summary.increase_counts, summary.decrease_counts)
        steps = np.maximum(summary.increase_counts, summary.decrease_counts)
        if not reversals[RESPONSE_INDEX]:
            return self.time_predictor is None
        correlations = summary.compute_autocorrelations()
        # Long runs of one outcome come from sorting, unless a predictor is also persistent, as in a time series.
        has_long_runs = summary.is_two_valued(RESPONSE_INDEX) and correlations[RESPONSE_INDEX] > _MIN_BATCH_CORRELATION
        if has_long_runs and (correlations[FIRST_PREDICTOR_INDEX:] < _MAX_BATCH_PREDICTOR_CORRELATION).all():
            return True
        has_trend = _MIN_STEPS_PER_REVERSAL * reversals < steps
        pairs = zip(self.predictors, has_trend[FIRST_PREDICTOR_INDEX:], strict=True)
        if any(is_trending and not predictor.level_count for predictor, is_trending in pairs):  # as in a growth curve
            return False
        cell_count = math.prod(predictor.level_count or 1 for predictor in self.predictors)
        return bool(has_trend[RESPONSE_INDEX] and int(reversals[RESPONSE_INDEX]) < cell_count)

    @cached_property
    def serial_test(self) -> CheckStatistic | None:
        """The test of the correlation of each residual with the one before, or None if it does not apply."""
        if self.is_sorted_by_response or (test := compute_autocorrelation_test(self.summary)) is None:
            return None
        # The residuals of a level sum to zero, so neighbours within one are negatively correlated by construction.
        has_levels = self.model.random_effect_groups or panel.list_grouping_factors(self.model)
        if test.effect_size < 0 and (has_levels or any(predictor.level_count for predictor in self.predictors)):
            return test._replace(p_value=1.0)
        return test

    @cached_property
    def group_tests(self) -> list[panel.GroupDependence]:
        """The test of each grouping factor, the most significant first."""
        model = self.model
        results = [] if model.random_effect_groups else panel.compute_group_dependence(model)
        # An effect that varies by period looks like dependence within periods, which is no reason to doubt unit
        # clusters.
        if model.spec.cluster and len(results) > 1:
            finest = max(results, key=lambda result: result.factor.level_count)
            results = [finest] if panel.is_nested_in_clusters(model, finest.factor) else results
        return sorted(results, key=lambda result: result.test.p_value)

    def list_dependent_factors(self, alpha: float = PROBLEM_P_VALUE) -> list[panel.GroupingFactor]:
        """Return the factors with material dependence within their levels and a p-value below `alpha`."""
        return [factor for factor, test, _ in self.group_tests if _is_material(test, alpha)]

    @cached_property
    def cluster_factors(self) -> list[panel.GroupingFactor]:
        """Up to two factors to cluster by: with dependence within levels, or between contiguous rows."""
        is_serial = self.serial_test is not None and self.serial_test.p_value < POSSIBLE_P_VALUE
        contiguous = [result.factor for result in self.group_tests if result.is_contiguous and is_serial]
        unit_factors = [*filter(None, [self._contiguous_unit]), *(result.factor for result in self.unit_tests)]
        factors = [*unit_factors, *self.list_dependent_factors(), *contiguous[:1]]
        by_label = {factor.label: factor for factor in factors or self.list_dependent_factors(POSSIBLE_P_VALUE)}
        return sorted(list(by_label.values())[:2], key=lambda factor: -factor.level_count)

    @cached_property
    def index_tests(self) -> list[panel.GroupDependence]:
        """The tests that find a problem within a panel's index columns outside the formula, in any row order."""
        model, results = self.model, []
        if not (model.spec.cluster or model.random_effect_groups or isinstance(model.spec.vcov, NeweyWest)):
            with capture_warnings(), suppress(TransregError):  # a column that the fit never read may be unreadable
                results = units.compute_unit_dependence(model)
        problems = (result for result in results if _is_material(result.test, PROBLEM_P_VALUE))
        return sorted(problems, key=lambda result: result.test.p_value)

    @property
    def unit_tests(self) -> list[panel.GroupDependence]:
        """`index_tests`, unless the rows are one time series, which columns such as year and month also index."""
        is_series = self.time_predictor or (self._has_serial_correlation and self._contiguous_unit is None)
        return [] if is_series else self.index_tests

    @property
    def _has_serial_correlation(self) -> bool:
        test = self.serial_test
        return test is not None and test.p_value < POSSIBLE_P_VALUE and test.effect_size >= MIN_AUTOCORRELATION

    @cached_property
    def _contiguous_unit(self) -> panel.GroupingFactor | None:
        """The unit of a pooled panel, which is in no term, if its rows explain a serial correlation."""
        may_be_pooled = not (self.time_predictor or self.model.spec.cluster or self.model.random_effect_groups)
        is_explained = any(result.is_contiguous for result in self.group_tests)
        if self.serial_test and self._has_serial_correlation and may_be_pooled and not is_explained:
            with capture_warnings(), suppress(TransregError):  # a column that the fit never read may be unreadable
                return units.find_contiguous_unit(self.model, min(self.serial_test.effect_size, 1))
        return None

    @cached_property
    def between_cluster_correlation(self) -> float:
        """The part of the residuals' autocorrelation that the model's clusters miss, or 0 if it is not significant."""
        test = panel.compute_between_cluster_test(self.model)
        return abs(test.effect_size) if test and test.p_value < PROBLEM_P_VALUE else 0.0

    def list_unhandled_predictors(self, vcov: object, is_clustered: bool) -> list[CheckedPredictor]:
        """Return the predictors whose errors, of type `vcov` or clustered, miss the serial correlation.

        A coefficient's scores have about the product of the autocorrelations of its predictor and of the residuals.
        """
        correlation = self.serial_test.effect_size if self.serial_test else 0.0
        if is_clustered:
            correlation = self.between_cluster_correlation if self.model.spec.cluster else 0.0
        limit = self.compute_max_correlation(vcov) if isinstance(vcov, NeweyWest) else MIN_AUTOCORRELATION
        pairs = zip(self.predictors, self.summary.compute_autocorrelations()[FIRST_PREDICTOR_INDEX:], strict=True)
        has_kernel = isinstance(vcov, NeweyWest) and correlation > 0
        return [
            predictor
            for predictor, own_correlation in pairs
            if own_correlation * correlation > limit or (has_kernel and self._has_short_blocks(predictor, vcov))
        ]

    def _has_short_blocks(self, predictor: CheckedPredictor, options: Any) -> bool:
        """Return whether each level of `predictor` is one short block of rows, whose residuals cancel in the kernel."""
        index = FIRST_PREDICTOR_INDEX + self.predictors.index(predictor)
        block_count = 1 + self.summary.increase_counts[index] + self.summary.decrease_counts[index]
        is_short = self.summary.row_count / block_count < _MIN_BLOCK_BANDWIDTHS * self._compute_bandwidth(options)
        return bool(options.time is None and block_count <= 2 * predictor.level_count and is_short)

    def compute_max_correlation(self, options: NeweyWest) -> float:
        """Return the largest autocorrelation r of the scores that Newey-West errors with these `options` allow for.

        With bandwidth S, the Bartlett kernel understates an AR(1) variance by 2 r / ((1 - r^2) S) (Andrews 1991).
        """
        scaled_bias = _MAX_KERNEL_BIAS * self._compute_bandwidth(options)
        return (math.hypot(1, scaled_bias) - 1) / scaled_bias

    def _compute_bandwidth(self, options: NeweyWest) -> float:
        if options.lag is not None:
            return options.lag + 1.0
        if options.time is None:
            return _BANDWIDTH_FACTOR * math.sqrt(self.model.counts.positive)
        return _BANDWIDTH_FACTOR**2 / _DF_FACTOR * resolve_covariance(self.model).df


def _is_material(test: CheckStatistic, alpha: float) -> bool:
    return test.p_value < alpha and test.effect_size >= MIN_DESIGN_EFFECT
