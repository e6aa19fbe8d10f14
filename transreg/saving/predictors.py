"""Records of the summaries of the predictors: their means, quartiles, groups and ranges."""

import math
from typing import Self

import numpy as np

from transreg.columns import Factor, Logical, Matrix, Text
from transreg.matrix.design import Design
from transreg.models.model import FittedModel
from transreg.prediction.extrapolation import FittedRanges, get_fitted_ranges, list_numeric_inputs
from transreg.reference_grid.groups import list_grouping_expressions
from transreg.reference_grid.predictor_summaries import (
    ColumnMean,
    GroupRanges,
    PredictorMoments,
    PredictorSummaries,
    PredictorSummary,
    compute_moments,
    list_predictor_names,
    summarise_predictors,
)
from transreg.saving.privacy import has_anonymous_predictors
from transreg.saving.records import Real, ValueRecord
from transreg.saving.summary_record import QUARTILE_COUNT, SummaryRecord
from transreg.submodels.term_contributions import ColumnMeans, get_column_means


class ColumnMeansRecord(SummaryRecord[ColumnMeans], frozen=True):
    summary_type = ColumnMeans

    values: tuple[float, ...]

    @classmethod
    def from_value(cls, means: ColumnMeans, /) -> Self:
        return cls(means.values)

    def to_value(self) -> ColumnMeans:
        return ColumnMeans(self.values)

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        if model.design.terms.has_constant:
            get_column_means(model)

    def is_valid_for(self, model: FittedModel) -> bool:
        return len(self.values) == len(model.design.names)


class PredictorRecord(ValueRecord[PredictorSummary], frozen=True):
    """A numeric predictor's `quartiles`, or one value, label and row count for each group of a categorical one."""

    name: str
    quartiles: tuple[float, ...] = ()
    values: tuple[float | int | str | None, ...] = ()
    labels: tuple[str, ...] = ()
    counts: tuple[int, ...] = ()

    @classmethod
    def from_value(cls, predictor: PredictorSummary, /) -> Self:
        return cls(predictor.name, predictor.quartiles, predictor.values, predictor.labels, predictor.counts)

    def to_value(self) -> PredictorSummary:
        return PredictorSummary(self.name, self.quartiles, self.values, self.labels, self.counts)

    def is_valid_for(self, design: Design) -> bool:
        prototype = design.inputs[self.name]
        if not list_grouping_expressions(design, self.name):
            return (
                len(self.quartiles) == (0 if isinstance(prototype, Matrix) else QUARTILE_COUNT)
                and list(self.quartiles) == sorted(self.quartiles)
                and all(map(math.isfinite, self.quartiles))
                and not (self.values or self.counts)
            )
        values = {value for value in self.values if value is not None}
        if isinstance(prototype, Factor) and not values.issubset(prototype.labels):
            return False
        if isinstance(prototype, Logical) and not values.issubset((0, 1)):
            return False
        return (
            all(isinstance(value, str) == isinstance(prototype, Text | Factor) for value in values)
            and 0 < len(self.values) == len(self.labels) == len(self.counts)
            and min(self.counts) > 0
            and not self.quartiles
        )


class PredictorsRecord(SummaryRecord[PredictorSummaries], frozen=True):
    summary_type = PredictorSummaries

    columns: tuple[PredictorRecord, ...]

    @classmethod
    def from_value(cls, predictors: PredictorSummaries, /) -> Self:
        return cls(tuple(map(PredictorRecord.from_value, predictors.columns)))

    def to_value(self) -> PredictorSummaries:
        return PredictorSummaries(tuple(column.to_value() for column in self.columns))

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        summarise_predictors(model)

    @staticmethod
    def redact_summary(predictors: PredictorSummaries, model: FittedModel, /) -> PredictorSummaries | None:
        return predictors if has_anonymous_predictors(model) else None

    def is_valid_for(self, model: FittedModel) -> bool:
        if sorted(column.name for column in self.columns) != sorted(list_predictor_names(model.design)):
            return False
        return all(column.is_valid_for(model.design) for column in self.columns)


class MomentRecord(ValueRecord[ColumnMean], frozen=True):
    """A numeric predictor's `mean`. If it has only `two_values`, `masses` has the row count at each."""

    name: str
    mean: Real
    two_values: tuple[float, ...] = ()
    masses: tuple[float, ...] = ()

    @classmethod
    def from_value(cls, moment: ColumnMean, /) -> Self:
        return cls(moment.name, moment.mean, moment.binary_values, moment.binary_counts)

    def to_value(self) -> ColumnMean:
        return ColumnMean(self.name, self.mean, self.two_values, self.masses)


class GroupRangeRecord(ValueRecord[GroupRanges], frozen=True):
    """The range of the column `numbers` within each group of the column `groups`."""

    groups: str
    numbers: str
    least: tuple[float, ...]
    greatest: tuple[float, ...]

    @classmethod
    def from_value(cls, span: GroupRanges, /) -> Self:
        return cls(span.group_column, span.numeric_column, span.minima, span.maxima)

    def to_value(self) -> GroupRanges:
        return GroupRanges(self.groups, self.numbers, self.least, self.greatest)


class MomentsRecord(SummaryRecord[PredictorMoments], frozen=True):
    summary_type = PredictorMoments

    columns: tuple[MomentRecord, ...]
    spans: tuple[GroupRangeRecord, ...]
    offset: float | None

    @classmethod
    def from_value(cls, summary: PredictorMoments, /) -> Self:
        columns = tuple(map(MomentRecord.from_value, summary.columns))
        return cls(columns, tuple(map(GroupRangeRecord.from_value, summary.group_ranges)), summary.offset_mean)

    def to_value(self) -> PredictorMoments:
        columns = tuple(column.to_value() for column in self.columns)
        return PredictorMoments(columns, tuple(span.to_value() for span in self.spans), self.offset)

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        compute_moments(model)

    @staticmethod
    def redact_summary(summary: PredictorMoments, model: FittedModel, /) -> PredictorMoments | None:
        return summary if has_anonymous_predictors(model) else None

    def is_valid_for(self, model: FittedModel) -> bool:
        names = set(list_predictor_names(model.design))
        return (
            all(column.name in names for column in self.columns)
            and all(len(column.two_values) == len(column.masses) in (0, 2) for column in self.columns)
            and all(np.isfinite([*column.two_values, *column.masses]).all() for column in self.columns)
            and all(len(span.least) == len(span.greatest) for span in self.spans)
            and all({span.groups, span.numbers} <= names for span in self.spans)
        )


class FittedRangesRecord(SummaryRecord[FittedRanges], frozen=True):
    """The name, minimum and maximum of each numeric predictor."""

    summary_type = FittedRanges

    ranges: tuple[tuple[str, float, float], ...]

    @classmethod
    def from_value(cls, ranges: FittedRanges, /) -> Self:
        return cls(tuple((name, *extent) for name, extent in ranges.by_name.items()))

    def to_value(self) -> FittedRanges:
        return FittedRanges({name: (minimum, maximum) for name, minimum, maximum in self.ranges})

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        get_fitted_ranges(model)

    def is_valid_for(self, model: FittedModel) -> bool:
        return {name for name, _, _ in self.ranges} <= {*list_numeric_inputs(model.design)}
