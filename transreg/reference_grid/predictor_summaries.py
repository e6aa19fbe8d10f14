"""Summaries of each predictor over the fitted rows, sufficient to build a reference grid without the data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from transreg.columns import Days, Floats, Matrix, Value
from transreg.errors import TransregError, format_list, suggest_name
from transreg.matrix.design import Design
from transreg.matrix.fitting_data import FittingData
from transreg.matrix.model_frame import ModelFrame
from transreg.models.model import FittedModel
from transreg.models.row_results import learn_from_rows
from transreg.passes.quantiles import compute_order_statistics
from transreg.passes.scheduler import PassGenerator, measure, run_concurrently
from transreg.reference_grid.groups import (
    CellValue,
    Grouping,
    GroupKey,
    build_grouping,
    find_minimum,
    group_rows,
    list_grouping_expressions,
    merge_by_key,
)
from transreg.reference_grid.groups import get_weighted_rows as column_of
from transreg.transforms.expression import as_numbers, evaluate_expression, get_input_columns

_MAX_GROUPS = 10_000  # per column, which bounds the size of a summary
_MAX_RANGE_GROUPS = 50  # per-group ranges are omitted for a column with more groups


class PredictorSummary(NamedTuple):
    """The summary of one data column.

    A numeric column has five `quartiles` (minimum to maximum), all observed values. A column that is used only as
    groups has a representative value, a label and a row count per group, in order. A matrix has neither.
    """

    name: str
    quartiles: tuple[float, ...] = ()
    values: tuple[CellValue, ...] = ()
    labels: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()

    @property
    def typical_value(self) -> CellValue:
        """The median, or the modal group."""
        if self.counts:
            return self.values[self.counts.index(max(self.counts))]
        return self.quartiles[2] if self.quartiles else None


class PredictorSummaries(NamedTuple):
    columns: tuple[PredictorSummary, ...]


class ColumnMean(NamedTuple):
    """The mean of a numeric column. If it has exactly two values, also those values and their row counts."""

    name: str
    mean: float
    binary_values: tuple[float, ...] = ()
    binary_counts: tuple[float, ...] = ()


class GroupRanges(NamedTuple):
    """The range of `numeric_column` in each group of `group_column`, with which it interacts."""

    group_column: str
    numeric_column: str
    minima: tuple[float, ...]
    maxima: tuple[float, ...]


class PredictorMoments(NamedTuple):
    """Column means and per-group ranges. `offset_mean` is that of the `offset` argument, if any."""

    columns: tuple[ColumnMean, ...]
    group_ranges: tuple[GroupRanges, ...]
    offset_mean: float | None


def summarise_predictors(model: FittedModel) -> dict[str, PredictorSummary]:
    """Return the summary of each column that the terms or offsets use, over the rows with positive weight."""

    def compute_summaries() -> PredictorSummaries:
        learners = [_learn_summary(model.design, name) for name in list_predictor_names(model.design)]
        return PredictorSummaries(tuple(_run_learners(model, learners)))

    return model.get_or_build(
        "predictors",
        lambda: {
            summary.name: summary
            for summary in model.get_or_compute_summary(PredictorSummaries, compute_summaries).columns
        },
    )


def get_grouped_predictors(model: FittedModel) -> dict[str, PredictorSummary]:
    """Return the summaries of the columns that are used as groups, skipping the passes that quartiles need."""
    if PredictorSummaries in model.summaries or model.fitting_data is None:
        return model.get_or_build(
            "groups", lambda: {name: summary for name, summary in summarise_predictors(model).items() if summary.values}
        )
    return _learn_groups_and_means(model)[0]


def get_predictor_means(model: FittedModel) -> PredictorMoments:
    """Return the result of `compute_moments`, possibly without `group_ranges`, which need another pass."""
    return model.summaries.get(PredictorMoments) or _learn_groups_and_means(model)[1]


def compute_moments(model: FittedModel) -> PredictorMoments:
    """Return the means and ranges that a reference grid needs, over the rows with positive weight."""

    def compute_ranges() -> PredictorMoments:
        design, means = model.design, get_predictor_means(model)
        groups = {name for name in list_predictor_names(design) if get_predictor_groups(model, name)}
        numbers = {column.name for column in means.columns} - groups
        pairs = {(g, x) for term in list_term_columns(design) for g in term & groups for x in term & numbers}
        ranges = _run_learners(model, [_learn_ranges(build_grouping(design, g), x) for g, x in sorted(pairs)])
        return means._replace(group_ranges=tuple(filter(None, ranges)))

    return model.get_or_compute_summary(PredictorMoments, compute_ranges)


def get_available_moments(model: FittedModel) -> PredictorMoments:
    """Return `compute_moments(model)`, or an empty result if the model has neither stored moments nor its data."""
    return compute_moments(model) if _has_moments(model) else PredictorMoments((), (), None)


def get_predictor_groups(model: FittedModel, name: str) -> PredictorSummary | None:
    """Return the groups of the column `name`, or None. A numeric column with exactly two values has two groups."""
    if name in get_grouped_predictors(model) or not _has_moments(model):
        return get_grouped_predictors(model).get(name)
    binary_columns = (
        column for column in get_predictor_means(model).columns if column.name == name and column.binary_values
    )
    return next(
        (
            PredictorSummary(name, (), column.binary_values, (), tuple(map(int, column.binary_counts)))
            for column in binary_columns
        ),
        None,
    )


def list_predictor_names(design: Design) -> list[str]:
    return list(design.without_absorbed.prediction_design.inputs)


def is_absorbed(design: Design, name: str) -> bool:
    return any(name in get_input_columns(variable.expr) for factor in design.absorbed for variable in factor.variables)


def check_not_absorbed(design: Design, name: str) -> None:
    """Raise if `name` is in a fixed effect. Terms before the bar that use it are only part of its effect."""
    if is_absorbed(design, name):
        raise TransregError(f"{name} is absorbed, so it has no estimates. Write factor({name}) before the bar.")


def resolve_predictor_name(design: Design, name: object) -> str:
    """Return the column that `name` denotes, with or without back-quotes, or raise an error that lists the columns."""
    names = list_predictor_names(design)
    if isinstance(name, str):
        for known in (name, name.strip("`")):
            if known in names and isinstance(design.inputs[known], Matrix):
                raise TransregError(f"{known} is a matrix. Put its columns in the data separately, and name one.")
            if known in names:
                return known
        check_not_absorbed(design, name)
        if "~" in name:
            raise TransregError(
                f'name the variables without a formula, as in emmeans(m, "g", by="h"), not {name!r:.60}.'
            )
        for variable in design.variables:
            if variable.label == name:
                column = next(iter(get_input_columns(variable.expr)))
                raise TransregError(f"{name} is a term. Name the variable itself, as in {column!r}.")
    known = f"Its variables are {format_list(names)}." if names else "It has none."
    raise TransregError(f"{name!r:.60} is not a predictor in the model.{suggest_name(str(name), names)} {known}")


def parse_predictor_names(design: Design, argument: str, value: object) -> tuple[str, ...]:
    """Parse `value`, passed as the parameter `argument`, as one predictor name or a list of them."""
    return tuple(dict.fromkeys(resolve_predictor_name(design, name) for name in as_names(argument, value)))


def as_names(argument: str, value: object) -> tuple[str, ...]:
    names = () if value is None else tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise TransregError(f'{argument} must name a variable or a list of them, such as "g", not {value!r:.60}.')
    return tuple(dict.fromkeys(map(str, names)))


@lru_cache(maxsize=4)
def list_term_columns(design: Design) -> list[frozenset[str]]:
    """Return the set of data columns of each term and each offset."""
    variable_columns = [frozenset(get_input_columns(variable.expr)) for variable in design.variables]
    terms = [
        frozenset().union(*(variable_columns[index] for index in block.variables))
        for block in design.non_intercept_blocks
    ]
    return terms + [frozenset(get_input_columns(offset.expr)) for offset in design.offsets]


def _learn_summary(design: Design, name: str) -> PassGenerator[PredictorSummary]:
    if isinstance(design.inputs[name], Matrix):
        return PredictorSummary(name)
    if not (column_grouping := build_grouping(design, name)).exprs:
        _, values = yield from compute_order_statistics(partial(_read_numbers, name), _compute_quartile_ranks)
        return PredictorSummary(name, tuple(values))
    counts = yield from measure(_GroupCountReducer(column_grouping), partial(column_of, name))
    rows = [(counts[key][0], key[0].label, counts[key][1]) for key in sorted(counts)]
    return PredictorSummary(name, (), *zip(*rows, strict=True))


def _has_moments(model: FittedModel) -> bool:
    return model.fitting_data is not None or PredictorMoments in model.summaries


def _learn_groups_and_means(model: FittedModel) -> tuple[dict[str, PredictorSummary], PredictorMoments]:
    def run_pass() -> tuple[dict[str, PredictorSummary], PredictorMoments]:
        design, names = model.design, list_predictor_names(model.design)
        numeric = (name for name in names if isinstance(design.inputs[name], np.ndarray | Days))
        learners: list[list[PassGenerator[Any]]] = [
            [_learn_summary(design, name) for name in names if list_grouping_expressions(design, name)],
            [_learn_mean(name, partial(_read_numbers, name)) for name in numeric],
            [_learn_mean("", partial(_read_offset, design))] if model.spec.offset else [],
        ]
        groups, columns, offset = _run_learners(model, list(map(run_concurrently, learners)))
        return {summary.name: summary for summary in groups}, PredictorMoments(
            tuple(columns), (), offset[0].mean if offset else None
        )

    return model.get_or_build("groups and means", run_pass)


def _run_learners(model: FittedModel, learners: Sequence[PassGenerator[Any]]) -> Any:
    """Run `learners` in shared passes. Terms are evaluated only if they determine which rows are omitted."""
    rows = model.get_fitting_data()
    if not model.counts.omitted:
        rows = FittingData(replace(rows.design, variables=(), offsets=(), response=None), rows.source)
    return learn_from_rows(rows, run_concurrently(learners))


def _learn_mean(name: str, argument: object) -> PassGenerator[ColumnMean]:
    total, count, value_counts = yield from measure(_ColumnSumReducer(), argument)
    binary_counts = dict(sorted(value_counts.items())) if value_counts and len(value_counts) == 2 else {}
    return ColumnMean(
        name, total / count if count else math.nan, tuple(binary_counts), tuple(map(float, binary_counts.values()))
    )


def _learn_ranges(by: Grouping, name: str) -> PassGenerator[GroupRanges | None]:
    ranges = yield from measure(_GroupRangeReducer(by, name), _get_frame)
    return GroupRanges(by.name, name, *zip(*(ranges[key] for key in sorted(ranges)), strict=True)) if ranges else None


def _compute_quartile_ranks(count: int) -> list[int]:
    """Return the zero-based ranks of the five quartiles of `count` values, as R's quantile(type = 1)."""
    return [max(-(-count * k // 4) - 1, 0) for k in range(5)]


def _get_frame(frame: ModelFrame) -> ModelFrame:
    return frame


def _read_numbers(name: str, frame: ModelFrame) -> Floats:
    return as_numbers(column_of(name, frame))


def _read_offset(design: Design, frame: ModelFrame) -> Floats:
    expr = design.offsets[-1].expr
    return as_numbers(evaluate_expression(expr, {name: column_of(name, frame) for name in get_input_columns(expr)}))


_GroupCounts = dict[GroupKey, tuple[CellValue, int]]
_SumState = tuple[float, int, dict[float, int] | None]
_RangeState = dict[GroupKey, tuple[float, float]] | None


@dataclass(frozen=True)
class _GroupCountReducer:
    """Computes each group's minimum value and row count."""

    by: Grouping

    def summarise(self, column: Value) -> _GroupCounts:
        codes, groups = self.by.split_column(column)
        return {
            (group,): (group.value, count) for group, count in zip(groups, np.bincount(codes).tolist(), strict=True)
        }

    def merge(self, first: _GroupCounts, second: _GroupCounts) -> _GroupCounts:
        counts = merge_by_key(first, second, lambda a, b: (find_minimum((a[0], b[0])), a[1] + b[1]))
        return counts if len(counts) <= _MAX_GROUPS else {key: counts[key] for key in sorted(counts)[:_MAX_GROUPS]}


class _ColumnSumReducer:
    """Computes the sum, the count and, while there are at most two distinct values, the count of each."""

    def summarise(self, values: Floats) -> _SumState:
        if math.isnan(total := float(values.sum())):  # as under ifelse(is.na(x), 0, x)
            values = values[~np.isnan(values)]
            total = float(values.sum())
        extremes = {float(values.min()), float(values.max())} if len(values) else ()
        value_counts = {extreme: int(np.count_nonzero(values == extreme)) for extreme in extremes}
        return total, len(values), value_counts if sum(value_counts.values()) == len(values) else None

    def merge(self, first: _SumState, second: _SumState) -> _SumState:
        a, b = first[2], second[2]
        value_counts = (
            None if a is None or b is None or len(a | b) > 2 else {x: a.get(x, 0) + b.get(x, 0) for x in a | b}
        )
        return first[0] + second[0], first[1] + second[1], value_counts


@dataclass(frozen=True)
class _GroupRangeReducer:
    """Computes the range of the column `name` in each group, or None above `_MAX_RANGE_GROUPS` groups."""

    by: Grouping
    name: str

    def summarise(self, frame: ModelFrame) -> _RangeState:
        (codes, keys), values = group_rows(frame, [self.by]), _read_numbers(self.name, frame)
        minima, maxima = np.full((2, len(keys)), np.nan)
        np.fmin.at(minima, codes, values)
        np.fmax.at(maxima, codes, values)
        ranges = zip(minima.tolist(), maxima.tolist(), strict=True)
        return dict(zip(keys, ranges, strict=True)) if len(keys) <= _MAX_RANGE_GROUPS else None

    def merge(self, first: _RangeState, second: _RangeState) -> _RangeState:
        if first is None or second is None or len(first | second) > _MAX_RANGE_GROUPS:
            return None
        return merge_by_key(first, second, lambda a, b: (float(np.fmin(a[0], b[0])), float(np.fmax(a[1], b[1]))))
