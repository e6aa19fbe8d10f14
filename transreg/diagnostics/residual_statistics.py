"""Test statistics of the residuals. Each has a p-value, and an effect size that is independent of the row count."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Floats, Mask
from transreg.errors import TransregError
from transreg.formula import deparse_expression
from transreg.formula.ast import Name
from transreg.linalg.distributions import compute_chi_squared_p_value, compute_koenker_statistic, compute_t_p_value
from transreg.matrix.design import Design
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.models.response_model import Support
from transreg.models.scores import ScoreEvaluator
from transreg.reference_grid.predictors import get_numeric_variables, get_single_column_terms
from transreg.submodels.partialling import get_row_positions
from transreg.transforms.expression import as_numbers

MODERATE_COOKS_DISTANCE = 0.5
POSSIBLE_P_VALUE = 0.02  # below 0.05, because about eight checks are run on every model
PROBLEM_P_VALUE = 0.003  # below this the status is "problem"

_MIN_KURTOSIS_VARIANCE = 0.05  # bounds the excess kurtosis, about 1 / variance, of a row with a tiny mean
_OUTLIER_P_VALUE = 0.05
_ROWS_PER_UNUSUAL_ROW = 9  # so that a small sample keeps about 90% of its rows
_MAX_VARIANCE_TEST_LEVELS = 30
_MAX_UNUSUAL_ROWS = 5
_GROSS_OUTLIER_T = 8.0  # standard deviations
_MAX_SQUARED_RESIDUAL = 9.0  # a cap at 3 standard deviations, so that one outlier is not detected as heteroscedasticity


class CheckStatistic(NamedTuple):
    """A test statistic with its p-value and effect size."""

    statistic: float
    p_value: float
    effect_size: float

    def adjust_bonferroni(self, test_count: int) -> CheckStatistic:
        """Return a copy with the p-value adjusted for being the smallest of `test_count` tests."""
        return self._replace(p_value=min(1.0, test_count * self.p_value))


class CheckedPredictor(NamedTuple):
    """A predictor reduced to one column: its numeric values, or its level codes if `level_count` is not 0.

    `variable_indices` are the design variables derived from it, which have `column_count` columns in total.
    """

    name: str
    expression: str
    evaluate_values: Callable[[ModelFrame], Floats]
    variable_indices: tuple[int, ...]
    column_count: int
    level_count: int = 0


class RankedRow(NamedTuple):
    """A row's `value` of a ranking statistic, with its `position` and its index label in the data."""

    value: float
    position: int
    name: str


class ResidualStatistics(NamedTuple):
    """Mergeable statistics of the standardised residuals z, over rows with positive weight and leverage below 1.

    The arrays from `minima` onwards have one entry each for z, the linear predictor, the response and every predictor.
    """

    power_sums: Floats  # sums of z^0 to z^4
    lag_sums: Floats  # sums of z[i] z[i-1] and of its square
    outliers: list[RankedRow]  # by |z|
    influential: list[RankedRow]  # by Cook's distance
    leverage_one_count: int
    minima: Floats
    maxima: Floats
    sums: Floats
    squared_deviations: Floats  # about the mean
    step_squares: Floats  # of the differences between consecutive rows
    increase_counts: Floats  # the count of rows whose value exceeds the previous row's
    decrease_counts: Floats
    boundary_values: (
        Floats  # shape (entries, 2): the values in the first and last rows; (entries, 0) if there are no rows
    )

    def merge(self, other: ResidualStatistics) -> ResidualStatistics:
        boundary = np.hstack([self.boundary_values[:, -1:], other.boundary_values[:, :1]])
        lagged, increases, decreases = _compare_adjacent_rows(boundary)
        counts = self.row_count, other.row_count
        mean_gap = self.sums / max(counts[0], 1) - other.sums / max(counts[1], 1)
        between_squares = mean_gap**2 * (math.prod(counts) / max(sum(counts), 1))
        ends = np.hstack([self.boundary_values, other.boundary_values])
        return ResidualStatistics(
            self.power_sums + other.power_sums,
            self.lag_sums + other.lag_sums + lagged,
            _select_top_rows(self.outliers + other.outliers),
            _select_top_rows(self.influential + other.influential),
            self.leverage_one_count + other.leverage_one_count,
            np.minimum(self.minima, other.minima),
            np.maximum(self.maxima, other.maxima),
            self.sums + other.sums,
            self.squared_deviations + other.squared_deviations + between_squares,
            self.step_squares + other.step_squares + _sum_step_squares(boundary),
            self.increase_counts + other.increase_counts + increases,
            self.decrease_counts + other.decrease_counts + decreases,
            ends[:, [0, -1]] if ends.size else ends,
        )

    @property
    def row_count(self) -> int:
        return int(self.power_sums[0])

    @np.errstate(all="ignore")
    def is_two_valued(self, index: int) -> bool:
        """Return whether entry `index` has two values, and so the largest variance for its mean and range."""
        low, high, mean = self.minima[index], self.maxima[index], self.sums[index] / max(self.row_count, 1)
        bound = (high - mean) * (mean - low) * self.row_count
        return bool(high > low) and math.isclose(self.squared_deviations[index], bound, rel_tol=1e-9)

    @np.errstate(all="ignore")
    def compute_autocorrelations(self) -> Floats:
        """Return each entry's lag-1 autocorrelation in row order, from von Neumann's ratio. It is 0 for a constant."""
        is_varying = self.squared_deviations > 0
        return is_varying * (1 - self.step_squares / np.where(is_varying, 2 * self.squared_deviations, 1))


FIT_INDEX, RESPONSE_INDEX, FIRST_PREDICTOR_INDEX = 1, 2, 3  # indices into the arrays of a ResidualStatistics


def list_checked_predictors(design: Design) -> list[CheckedPredictor]:
    """Return the predictors of `design`: as transformed (log(x)) if that is one column, otherwise as in the data."""
    predictors, columns = [], get_numeric_variables(design)
    for name, indices in columns.items():
        width = sum(design.variables[index].count_columns(False) for index in indices)
        single_column = design.variables[indices[0]].label, _build_variable_getter(indices[0])
        predictors.append(
            CheckedPredictor(
                name,
                *(single_column if width == 1 else (deparse_expression(Name(name)), _build_column_getter(name))),
                tuple(indices),
                width,
            )
        )
    covered = {index for indices in columns.values() for index in indices}
    predictors += [
        CheckedPredictor(text, text, _build_variable_getter(i), (i,), 1)
        for text, i in get_single_column_terms(design).items()
        if i not in covered
    ]
    factors = ((index, variable) for index, variable in enumerate(design.variables) if variable.is_factor)
    return predictors + [
        CheckedPredictor(v.label, v.label, _build_variable_getter(i), (i,), v.count_columns(False), len(v.levels))
        for i, v in factors
    ]


def summarise_residuals(model: FittedModel, predictors: Sequence[CheckedPredictor] = ()) -> ResidualStatistics:
    """Return the `ResidualStatistics` of `model` and `predictors`, in one pass."""
    evaluate_residuals, observed = _build_residual_evaluator(model), model.response_scale.get_observed

    def summarise_frame(frame: ModelFrame) -> ResidualStatistics:
        z, cook, fit, is_used, leverage_one = evaluate_residuals(frame)
        columns = np.array(
            [z, fit, observed(frame), *(predictor.evaluate_values(frame) for predictor in predictors)], float
        )[:, is_used]
        lagged, increases, decreases = _compare_adjacent_rows(columns)
        return ResidualStatistics(
            np.vander(columns[0], 5, increasing=True).sum(axis=0),
            lagged,
            _find_top_rows(frame, np.abs(z), is_used),
            _find_top_rows(frame, cook, is_used),
            leverage_one,
            np.fmin.reduce(columns, axis=1, initial=np.inf),
            np.fmax.reduce(columns, axis=1, initial=-np.inf),
            sums := columns.sum(axis=1),
            ((columns - sums[:, None] / max(columns.shape[1], 1)) ** 2).sum(axis=1),
            _sum_step_squares(columns),
            increases,
            decreases,
            columns[:, [0, -1]] if columns.size else columns,
        )

    return model.get_fitting_data().reduce(summarise_frame, ResidualStatistics.merge)


def build_scaled_columns(predictor: CheckedPredictor, low: float, high: float) -> Callable[[ModelFrame], Floats]:
    """Return an evaluator of shape (columns, rows): a factor's dummies, or [`low`, `high`] mapped to [-1, 1]."""
    values, levels, middle, half_range = (
        predictor.evaluate_values,
        predictor.level_count,
        (low + high) / 2,
        (high - low) / 2 or 1.0,
    )
    if levels:
        return lambda frame: (values(frame) == np.arange(1, levels)[:, None]).astype(float)
    return lambda frame: np.nan_to_num((values(frame) - middle) / half_range).clip(-1, 1)[None]


def compute_variance_tests(
    model: FittedModel, predictors: Sequence[CheckedPredictor], summary: ResidualStatistics
) -> tuple[list[CheckStatistic], dict[str, CheckStatistic]]:
    """Return Koenker's tests of z^2: on the fit and then its square, and by name on each predictor with its square.

    The effect size is the standard deviation of the explained variance divided by the mean variance. For the two tests
    on the fit it has the sign of the coefficient.
    """
    evaluate_residuals, (low, high) = (
        _build_residual_evaluator(model),
        (summary.minima[FIT_INDEX], summary.maxima[FIT_INDEX]),
    )
    ranges = zip(
        predictors, summary.minima[FIRST_PREDICTOR_INDEX:], summary.maxima[FIRST_PREDICTOR_INDEX:], strict=True
    )
    tested = [
        (predictor, build_scaled_columns(predictor, *bounds))
        for predictor, *bounds in ranges
        if predictor.level_count <= _MAX_VARIANCE_TEST_LEVELS
    ]

    def compute_gram_matrices(frame: ModelFrame) -> list[Floats]:
        z, _, fit, is_used, _ = evaluate_residuals(frame)
        squares, grams = np.minimum(z[is_used] ** 2, _MAX_SQUARED_RESIDUAL), []
        blocks = ((not predictor.level_count, columns(frame)[:, is_used]) for predictor, columns in tested)
        for is_number, x in ((True, (2 * fit[None, is_used] - low - high) / (high - low or 1)), *blocks):
            columns = np.vstack([np.ones(len(squares)), x, *([x * x] if is_number else []), squares])
            grams.append(columns @ columns.T)
        return grams

    fit_gram, *predictor_grams = model.get_fitting_data().reduce(
        compute_gram_matrices, lambda a, b: [x + y for x, y in zip(a, b, strict=True)]
    )
    is_flat = high - low <= 1e-9 * max(abs(low), abs(high))
    fit_tests = [] if is_flat else [_compute_koenker_test(fit_gram, start, start + 1) for start in (1, 2)]
    predictor_tests = {}
    for (predictor, _), gram in zip(tested, predictor_grams, strict=True):
        if test := _compute_koenker_test(gram, 1, len(gram) - 1):
            predictor_tests[predictor.name] = CheckStatistic(test.statistic, test.p_value, abs(test.effect_size))
    return [test for test in fit_tests if test], predictor_tests


def _compute_koenker_test(gram: Floats, start: int, stop: int) -> CheckStatistic | None:
    """Return the test of columns `start:stop` given the earlier ones, or None if they add no rank.

    `gram` is the cross-product matrix of [1, columns, z^2].
    """

    def regress_squares(count: int) -> tuple[float, int, float]:
        coefficients, _, rank, _ = np.linalg.lstsq(gram[:count, :count], gram[:count, -1], rcond=1e-11)
        return float(coefficients @ gram[:count, -1]), int(rank), float(coefficients[-1])

    row_count, mean = gram[0, 0], gram[0, -1] / gram[0, 0]
    (before, old_rank, _), (after, rank, sign) = regress_squares(start), regress_squares(stop)
    statistic = compute_koenker_statistic(
        gain := max(after - before, 0), gram[-1, -1] - row_count * mean**2, int(row_count)
    )
    if rank == old_rank or not statistic >= 0:
        return None
    effect_size = math.sqrt(gain / row_count * max(1 - (rank - old_rank - 1) / max(statistic, 1e-300), 0)) / mean
    return CheckStatistic(
        statistic, float(compute_chi_squared_p_value(statistic, rank - old_rank)), math.copysign(effect_size, sign)
    )


def compute_dispersion_test(model: FittedModel) -> CheckStatistic | None:
    """Return the test that Pearson's X^2 / df is 1, or None unless the family fixes it and the response is not binary.

    The two-sided p-value uses a scaled chi-squared with the variance of X^2: the sum of 2 + each row's excess kurtosis.
    """
    if not model.response_model.has_equal_dispersion_assumption or model.statistics.residual_df < 1:
        return None
    working, predictor, scale = (
        model.build_working_evaluator(),
        model.build_linear_predictor(None, check_estimability=False),
        model.response_scale,
    )
    is_binomial = model.response_model.support is Support.PROPORTION

    def sum_frame(frame: ModelFrame) -> Floats:
        (residuals, weights), y, mean = (
            working(frame),
            scale.get_observed(frame),
            scale.apply_inverse(predictor.evaluate_frame(frame).value),
        )
        variance = mean * (1 - mean) if is_binomial else mean
        weighted_variance: Floats = variance * (1 if frame.weights is None else frame.weights)
        bounded_variance: Floats = np.maximum(weighted_variance, _MIN_KURTOSIS_VARIANCE)
        excess = (1 - 6 * variance if is_binomial else 1) / bounded_variance
        assert weights is not None
        is_used = weights > 0
        return np.array(
            [
                (weights * residuals**2)[is_used].sum(),
                (2 + excess[is_used]).sum(),
                is_used.sum(),
                ((y > 0) & (y < 1)).sum(),
            ]
        )

    pearson, variance, row_count, fraction_count = model.get_fitting_data().reduce(sum_frame, operator.add)
    if (is_binomial and not fraction_count) or (
        df := model.statistics.residual_df - (model.counts.positive - row_count)
    ) < 1:
        return None
    matched_df = 2 * df * row_count / variance
    upper = float(compute_chi_squared_p_value(pearson / df * matched_df, matched_df))
    return CheckStatistic(pearson, 2 * min(upper, 1 - upper), pearson / df)


def count_separated_rows(model: FittedModel) -> int:
    """Return the number of rows with positive weight whose linear predictor is infinite, in one pass."""
    predictor = model.build_linear_predictor(None, check_estimability=False)

    def count_frame(frame: ModelFrame) -> int:
        is_separated = np.isinf(predictor.evaluate_frame(frame).value)
        return int(np.count_nonzero(is_separated if frame.weights is None else is_separated[frame.weights > 0]))

    return model.get_fitting_data().reduce(count_frame, operator.add)  # type: ignore[no-any-return]


def compute_autocorrelation_test(summary: ResidualStatistics) -> CheckStatistic | None:
    """Return the heteroscedasticity-robust test of the lag-1 autocorrelation, or None if every lag product is zero."""
    return compute_lag_test(summary.lag_sums[0], summary.lag_sums[1], summary.power_sums[2])


def compute_lag_test(total: float, squares: float, residual_squares: float) -> CheckStatistic | None:
    """Return the test that products of residuals, with this `total` and sum of `squares`, have mean zero."""
    if not squares > 0:
        return None
    statistic = total / math.sqrt(squares)
    return CheckStatistic(statistic, float(compute_chi_squared_p_value(statistic**2, 1)), total / residual_squares)


def compute_zero_test(model: FittedModel) -> tuple[CheckStatistic, int] | None:
    """Return the score test for excess zeros in an unweighted count model, and the number of zeros.

    The variance allows for the estimated intercept (van den Broek 1995). The effect size is observed / expected zeros.
    """
    if model.response_model.support is not Support.COUNT or model.design.weights:
        return None
    predictor, scale = model.build_linear_predictor(None, check_estimability=False), model.response_scale
    theta = model.get_auxiliary_parameter("theta")

    def sum_frame(frame: ModelFrame) -> Floats:
        mean = scale.apply_inverse(predictor.evaluate_frame(frame).value)
        zero_probability = np.exp(-mean if theta is None else -theta * np.log1p(mean / theta))
        information = mean if theta is None else mean / (1 + mean / theta)
        terms = scale.get_observed(frame) == 0, zero_probability, zero_probability**2
        return np.array([*terms, zero_probability * information, information]).sum(axis=1)

    observed, expected, squares, covariance, information = model.get_fitting_data().reduce(sum_frame, operator.add)
    if not (observed and information > 0 and (variance := expected - squares - covariance**2 / information) > 0):
        return None
    statistic = (observed - expected - 0.5) / math.sqrt(variance)  # with a continuity correction
    p_value = float(compute_chi_squared_p_value(statistic**2, 1)) / 2
    return CheckStatistic(statistic, p_value if statistic > 0 else 1 - p_value, observed / expected), int(observed)


def compute_skewness_kurtosis(summary: ResidualStatistics) -> tuple[float, float]:
    """Return the skewness and excess kurtosis of the standardised residuals."""
    _, mean, second, third, fourth = summary.power_sums / summary.power_sums[0]
    variance = second - mean**2
    skewness = (third - 3 * mean * second + 2 * mean**3) / variance**1.5
    return float(skewness), float((fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4) / variance**2 - 3)


def compute_omnibus_statistic(n: float, skewness: float, excess: float) -> float:
    """Return D'Agostino and Pearson's K^2, the sum of squared normal scores of skewness and kurtosis, for `n` >= 8."""
    y = skewness * math.sqrt((n + 1) * (n + 3) / (6 * (n - 2)))
    skewness_beta2 = 3 * (n * n + 27 * n - 70) * (n + 1) * (n + 3) / ((n - 2) * (n + 5) * (n + 7) * (n + 9))
    w = math.sqrt(2 * (skewness_beta2 - 1)) - 1
    skew_score = math.asinh(y * math.sqrt((w - 1) / 2)) / math.sqrt(math.log(w) / 2)
    x = (excess + 6 / (n + 1)) / math.sqrt(24 * n * (n - 2) * (n - 3) / ((n + 1) ** 2 * (n + 3) * (n + 5)))
    kurtosis_root_beta1 = (
        6 * (n * n - 5 * n + 2) / ((n + 7) * (n + 9)) * math.sqrt(6 * (n + 3) * (n + 5) / (n * (n - 2) * (n - 3)))
    )
    a = 6 + 8 / kurtosis_root_beta1 * (2 / kurtosis_root_beta1 + math.sqrt(1 + 4 / kurtosis_root_beta1**2))
    kurtosis_score = (1 - 2 / (9 * a) - math.cbrt((1 - 2 / a) / (1 + x * math.sqrt(2 / (a - 4))))) / math.sqrt(
        2 / (9 * a)
    )
    return skew_score**2 + kurtosis_score**2


def compute_outlier_tests(model: FittedModel, summary: ResidualStatistics) -> list[CheckStatistic]:
    """Return Bonferroni tests of the largest residuals, each studentised without itself and larger ones (Rosner 1983).

    The effect size is the row's fraction of the residual sum of squares.
    """
    tests, remaining_squares = [], float(model.statistics.residual_df)
    for removed_count, row in enumerate(
        summary.outliers[: min(_get_unusual_row_limit(summary), int(model.statistics.residual_df) - 1)], 1
    ):
        remaining_squares, df = remaining_squares - row.value**2, model.statistics.residual_df - removed_count
        t = row.value / math.sqrt(remaining_squares / df) if remaining_squares > 1e-9 * df else math.inf
        tests.append(
            CheckStatistic(
                t, float(compute_t_p_value(t, df)), row.value**2 / model.statistics.residual_df
            ).adjust_bonferroni(summary.row_count)
        )
    return tests


def find_outliers(model: FittedModel, summary: ResidualStatistics) -> list[RankedRow]:
    """Return the outliers, largest first.

    To allow for masking, a row is included if its own test or that of a smaller residual is significant. A test is
    ignored if its effect size is under 1/2 of the largest, or under 1/16 for a gross outlier.
    """
    tests = compute_outlier_tests(model, summary) if model.response_model.is_gaussian else []
    is_outlier = (
        test.p_value < _OUTLIER_P_VALUE
        and test.effect_size > tests[0].effect_size / (16 if test.statistic > _GROSS_OUTLIER_T else 2)
        for test in tests
    )
    return summary.outliers[
        : max((rank for rank, is_significant in enumerate(is_outlier, 1) if is_significant), default=0)
    ]


def find_unusual_rows(
    fits: Sequence[tuple[FittedModel, ResidualStatistics]], include_mild: bool = True
) -> dict[int, str]:
    """Return {position: label} of gross outliers and influential rows in any of `fits`.

    `include_mild` adds every outlier of the first fit.
    """
    gross = (
        row
        for fit in fits
        for row, test in zip(find_outliers(*fit), compute_outlier_tests(*fit), strict=False)
        if test.statistic > _GROSS_OUTLIER_T
    )
    influential = (row for _, summary in fits for row in summary.influential if row.value >= MODERATE_COOKS_DISTANCE)
    labels = {
        row.position: row.name for row in (*gross, *(find_outliers(*fits[0]) if include_mild else ()), *influential)
    }
    return dict(sorted(list(labels.items())[: _get_unusual_row_limit(fits[0][1])]))


def _get_unusual_row_limit(summary: ResidualStatistics) -> int:
    return min(max(summary.row_count // _ROWS_PER_UNUSUAL_ROW, 1), _MAX_UNUSUAL_ROWS)


def build_influence_evaluator(model: FittedModel) -> ScoreEvaluator:
    """Return the score evaluator of `model`, without the absorbed factors' leverages if those would cost too much."""

    def build_evaluator() -> ScoreEvaluator:
        try:
            return model.build_score_evaluator()
        except TransregError:
            return model.build_score_evaluator(leverage=False)

    return model.get_or_build("influence evaluator", build_evaluator)


def _sum_step_squares(columns: Floats) -> Floats:
    return np.asarray((np.diff(columns) ** 2).sum(axis=1))


def _build_residual_evaluator(model: FittedModel) -> Callable[[ModelFrame], tuple[Floats, Floats, Floats, Mask, int]]:
    """Return an evaluator of z, Cook's distance, the linear predictor, the usable-row mask and the leverage-1 count."""
    evaluate_influence, predictor = (
        build_influence_evaluator(model),
        model.full_model.build_linear_predictor(None, check_estimability=False),
    )

    def evaluate_frame(frame: ModelFrame) -> tuple[Floats, Floats, Floats, Mask, int]:
        influence, fit = evaluate_influence(frame), predictor.evaluate_frame(frame).value
        z = influence.standardised
        is_used = np.isfinite(z) & np.isfinite(fit) & (True if frame.weights is None else frame.weights > 0)
        return z, influence.cooks_distance, fit, is_used, int((influence.hat == 1).sum())

    return evaluate_frame


def _compare_adjacent_rows(columns: Floats) -> tuple[Floats, Any, Any]:
    """Return the lag sums of the first of `columns`, and the counts of increases and decreases in each."""
    products, later, earlier = columns[0, 1:] * columns[0, :-1], columns[:, 1:], columns[:, :-1]
    return np.array([products.sum(), products @ products]), (later > earlier).sum(axis=1), (later < earlier).sum(axis=1)


def _find_top_rows(frame: ModelFrame, values: Floats, is_used: Mask) -> list[RankedRow]:
    rows = np.flatnonzero(is_used & np.isfinite(values))
    if len(rows) > _MAX_UNUSUAL_ROWS:
        rows = rows[values[rows] >= np.partition(values[rows], -_MAX_UNUSUAL_ROWS)[-_MAX_UNUSUAL_ROWS]]
    rows = rows[np.argsort(-values[rows], kind="stable")[:_MAX_UNUSUAL_ROWS]]
    positions = get_row_positions(frame)[rows]
    return list(
        map(
            RankedRow,
            values[rows].tolist(),
            positions.tolist(),
            map(str, frame.block.get_row_labels(positions)),
            strict=True,
        )
    )


def _select_top_rows(rows: list[RankedRow]) -> list[RankedRow]:
    return sorted(rows, key=lambda row: -row.value)[:_MAX_UNUSUAL_ROWS]


def _build_variable_getter(index: int) -> Callable[[ModelFrame], Floats]:
    return lambda frame: frame.values[index]


def _build_column_getter(name: str) -> Callable[[ModelFrame], Floats]:
    return lambda frame: as_numbers(frame.get_column(name))
