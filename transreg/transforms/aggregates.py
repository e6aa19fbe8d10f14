"""Aggregate functions of a whole column, whose results become constants of the model."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import reduce
from typing import NamedTuple

import numpy as np

from transreg.columns import Floats, LongIntegers, Value, is_missing, to_items
from transreg.errors import TransregError
from transreg.passes.quantiles import compute_order_statistics
from transreg.passes.scheduler import PassGenerator, Statistic, measure, run_concurrently
from transreg.transforms.arguments import (
    Argument,
    parse_boolean_argument,
    parse_integer_argument,
    parse_number_argument,
    parse_vector_argument,
    require_numeric_column,
)
from transreg.transforms.expression import (
    ConstantValue,
    Expr,
    apply_transform,
    as_constant_value,
    as_items,
    as_numbers,
    as_value,
)
from transreg.transforms.operators import Arithmetic
from transreg.transforms.registry import register
from transreg.transforms.rowwise import Rowwise, build_clip

_MAX_FLOAT = sys.float_info.max
_RANK_TOLERANCE = 4 * sys.float_info.epsilon  # rounding error allowed in the rank of a quantile
_PROBABILITY_TOLERANCE = 1e-14  # rounding error allowed outside [0, 1], as from seq(0, 1, 0.1)
_MAX_PROBABILITIES = 1_001  # enough for seq(0, 1, 0.001)
# (a, b) for each continuous quantile type of Hyndman and Fan (1996): p[k] = (k - a) / (n + 1 - a - b).
_PLOTTING_POSITIONS = {4: (0, 1), 5: (0.5, 0.5), 6: (0, 0), 7: (1, 1), 8: (1 / 3, 1 / 3), 9: (3 / 8, 3 / 8)}


class SampleMoments(NamedTuple):
    size: int
    total: Fraction | float  # in extended precision, so that a mean compares equal to the same values as in R
    sum_of_squares: float  # the sum of squared deviations from the mean

    @property
    def mean(self) -> float:
        return float(self.total / self.size) if self.size else math.nan


@dataclass(frozen=True)
class SampleMomentsStatistic:
    """The count, sum and sum of squares of a column, merged by the formula of Chan, Golub and LeVeque (1979)."""

    finite: bool = False  # exclude infinite values as well as missing ones

    def summarise(self, value: Value) -> SampleMoments:
        x = drop_missing_values(value, self.finite)
        moments = SampleMoments(len(x), _compute_accurate_sum(x), 0.0)
        deviations = x - moments.mean
        return SampleMoments(moments.size, moments.total, float(deviations @ deviations))

    def merge(self, first: SampleMoments, second: SampleMoments) -> SampleMoments:
        if not first.size or not second.size:
            return first if first.size else second
        size, mean_difference = first.size + second.size, float(first.total / first.size - second.total / second.size)
        between_squares = mean_difference * mean_difference * first.size * second.size / size
        return SampleMoments(
            size, first.total + second.total, first.sum_of_squares + second.sum_of_squares + between_squares
        )


@dataclass(frozen=True)
class ColumnRangeStatistic:
    """The minimum and maximum of a column, or (inf, -inf) if it has no values."""

    finite: bool = False
    exact: bool = False  # return integers beyond 2**53 as exact ints

    def summarise(self, value: Value) -> tuple[float, float]:
        x = drop_missing_values(value, self.finite)
        if self.exact and len(x) and isinstance(value, LongIntegers):
            return min(to_items(value[value == x.min()])), max(to_items(value[value == x.max()]))
        return float(x.min(initial=np.inf)), float(x.max(initial=-np.inf))

    def merge(self, first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
        return min(first[0], second[0]), max(first[1], second[1])


@dataclass(frozen=True)
class ColumnLengthStatistic:
    def summarise(self, value: Value) -> int:
        return len(is_missing(value))

    def merge(self, first: int, second: int) -> int:
        return first + second


def _compute_accurate_sum(x: Floats) -> Fraction | float:
    """Return the sum of `x` to about twice the precision of float64 (Rump, Ogita and Oishi 2008).

    Adding and subtracting a large power of two rounds each value to a grid on which summation is exact.
    """
    bound = 2 * len(x) * float(np.abs(x).max(initial=0))
    if not bound < _MAX_FLOAT / 4:
        return float(x.sum())
    power_of_two = math.ldexp(1, math.frexp(bound)[1])
    high_parts = x + power_of_two - power_of_two
    return Fraction(high_parts.sum()) + Fraction((x - high_parts).sum())


def drop_missing_values(value: Value, finite: bool = True) -> Floats:
    """Return the non-missing numbers of `value` as a flat array, without infinities if `finite`."""
    x = as_numbers(value).ravel()
    is_valid = np.isfinite(x) if finite else x == x
    return x if is_valid.all() else x[is_valid]


def _learn_summary[S](statistic: Statistic[S], values: Sequence[Argument], na_rm: Argument) -> PassGenerator[S]:
    """Return `statistic` over all `values`, both columns and constants. Missing values are excluded for any `na_rm`."""
    parse_boolean_argument("na.rm", na_rm)
    if not values:
        raise TransregError("there are no arguments.")
    columns = [value for value in values if isinstance(value, Expr)]
    for expr in columns:
        as_numbers(expr.prototype)
    constant_summaries = [statistic.summarise(as_value(value)) for value in values if not isinstance(value, Expr)]
    return reduce(
        statistic.merge,
        constant_summaries + (yield from run_concurrently(measure(statistic, expr) for expr in columns)),
    )


def _learn_order_statistics(
    x: Argument, select_ranks: Callable[[int], Sequence[int]]
) -> PassGenerator[tuple[int, list[float]]]:
    """Return the count n of non-missing values of `x`, including infinities, and the values at `select_ranks(n)`."""
    if not isinstance(x, Expr):
        ordered = np.sort(drop_missing_values(as_value(x), finite=False)).tolist()
        return len(ordered), [ordered[rank] for rank in select_ranks(len(ordered))] if ordered else []
    count, values = yield from compute_order_statistics(
        build_clip(require_numeric_column(x), -_MAX_FLOAT, _MAX_FLOAT), select_ranks
    )
    return count, [value * math.inf if abs(value) == _MAX_FLOAT else value for value in values]


def _locate_quantile(count: int, p: float, quantile_type: int) -> tuple[int, int, float]:
    """Return the two zero-based ranks around quantile `p` of `count` values, and the weight of the upper one."""
    if quantile_type <= 3:
        position = count * p - (0.5 if quantile_type == 3 else 0)
        rank = math.floor(position * (1 + _RANK_TOLERANCE))
        weight = 1.0 if position > rank else {1: 0.0, 2: 0.5, 3: float(rank % 2)}[quantile_type]
    else:
        a, b = _PLOTTING_POSITIONS[quantile_type]
        position = a + p * (count + 1 - a - b)
        rank = math.floor(position if quantile_type == 7 else position * (1 + _RANK_TOLERANCE))
        weight = position - rank if quantile_type == 7 or position - rank > _RANK_TOLERANCE else 0.0
    return min(max(rank - 1, 0), count - 1), min(max(rank, 0), count - 1), weight


@register("quantile")
def learn_quantile(
    x: Argument,
    probs: Argument = (0.0, 0.25, 0.5, 0.75, 1.0),
    na_rm: Argument = True,
    names: Argument = True,
    type_: Argument = 7,
) -> PassGenerator[ConstantValue]:
    parse_boolean_argument("na.rm", na_rm)
    quantile_type, probabilities = parse_integer_argument("type", type_, 1, 9), parse_vector_argument("probs", probs)
    if len(probabilities) > _MAX_PROBABILITIES or not all(
        -_PROBABILITY_TOLERANCE <= p <= 1 + _PROBABILITY_TOLERANCE for p in probabilities
    ):
        raise TransregError(f"probs must be at most {_MAX_PROBABILITIES:,} numbers between 0 and 1.")
    count, values = yield from _learn_order_statistics(
        x, lambda n: [rank for p in probabilities for rank in _locate_quantile(n, p, quantile_type)[:2]]
    )
    if not count:
        return as_constant_value(np.full(len(probabilities), np.nan))
    triples = zip(
        values[::2], values[1::2], (_locate_quantile(count, p, quantile_type)[2] for p in probabilities), strict=True
    )
    return as_constant_value(np.array([_interpolate_quantile(*triple) for triple in triples]))


def _interpolate_quantile(lower: float, upper: float, weight: float) -> float:
    """Return (1 - weight) * lower + weight * upper, exactly at the ends even if the other value is infinite."""
    if lower == upper or weight == 0:
        return lower
    return upper if weight == 1 else (1 - weight) * lower + weight * upper


@register("median")
def learn_median(x: Argument, na_rm: Argument = True) -> PassGenerator[ConstantValue]:
    return learn_quantile(x, 0.5, na_rm)


@register("IQR")
def learn_iqr(x: Argument, na_rm: Argument = True, type_: Argument = 7) -> PassGenerator[Argument]:
    lower, upper = as_items((yield from learn_quantile(x, (0.25, 0.75), na_rm, type_=type_)))
    return float(upper) - float(lower)


@register("mad")
def learn_mad(
    x: Argument, center: Argument = None, constant: Argument = 1.4826, na_rm: Argument = True
) -> PassGenerator[float]:
    deviations = apply_transform(Arithmetic(("-",)), x, (yield from learn_median(x)) if center is None else center)
    (median_deviation,) = as_items((yield from learn_median(apply_transform(Rowwise("abs"), deviations), na_rm)))
    return parse_number_argument("constant", constant) * float(median_deviation)


@register("mean")
def learn_mean(x: Argument, trim: Argument = 0.0, na_rm: Argument = True) -> PassGenerator[ConstantValue]:
    fraction = parse_number_argument("trim", trim)
    if fraction >= 0.5:
        return (yield from learn_median(x))
    if fraction <= 0:
        return (yield from _learn_summary(SampleMomentsStatistic(), [x], na_rm)).mean
    count, bounds = yield from _learn_order_statistics(x, lambda n: [int(n * fraction), n - 1 - int(n * fraction)])
    if not count:
        return math.nan
    trimmed_count, winsorised = (
        int(count * fraction),
        (yield from _learn_summary(SampleMomentsStatistic(), [build_clip(x, *bounds)], na_rm)),
    )
    return float(
        (winsorised.total - (trimmed_count * _compute_accurate_sum(np.array(bounds)) if trimmed_count else 0))
        / (count - 2 * trimmed_count)
    )


@register("weighted.mean")
def learn_weighted_mean(x: Argument, w: Argument = 1.0, *, na_rm: Argument = True) -> PassGenerator[Argument]:
    products, matching_weights = (
        apply_transform(Arithmetic(("*",)), x, w),
        apply_transform(Arithmetic(("*", "+")), x, 0.0, w),
    )
    return apply_transform(
        Arithmetic(("/",)),
        *(yield from run_concurrently(learn_sum(summand, na_rm=na_rm) for summand in (products, matching_weights))),
    )


@register("var")
def learn_variance(x: Argument, *, na_rm: Argument = True) -> PassGenerator[float]:
    moments = yield from _learn_summary(
        SampleMomentsStatistic(), [require_numeric_column(x) if isinstance(x, Expr) else x], na_rm
    )
    return moments.sum_of_squares / (moments.size - 1) if moments.size > 1 else math.nan


@register("sd")
def learn_standard_deviation(x: Argument, na_rm: Argument = True) -> PassGenerator[float]:
    return math.sqrt((yield from learn_variance(x, na_rm=na_rm)))


@register("sum")
def learn_sum(*values: Argument, na_rm: Argument = True) -> PassGenerator[float]:
    return float((yield from _learn_summary(SampleMomentsStatistic(), values, na_rm)).total)


@register("range")
def learn_range(*values: Argument, na_rm: Argument = True) -> PassGenerator[tuple[float, float]]:
    return _learn_summary(ColumnRangeStatistic(exact=True), values, na_rm)


@register("min")
def learn_minimum(*values: Argument, na_rm: Argument = True) -> PassGenerator[float]:
    return (yield from learn_range(*values, na_rm=na_rm))[0]


@register("max")
def learn_maximum(*values: Argument, na_rm: Argument = True) -> PassGenerator[float]:
    return (yield from learn_range(*values, na_rm=na_rm))[1]


@register("length")
def learn_length(x: Argument) -> PassGenerator[float]:
    if not isinstance(x, Expr):
        return float(len(as_items(x)))
    return float((yield from measure(ColumnLengthStatistic(), x)))
