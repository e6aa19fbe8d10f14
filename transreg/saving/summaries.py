"""The summaries of the fitted rows that a file holds, which let a loaded model answer without those rows.

To save another summary, subclass `SummaryRecord` and add a field for it to `SavedSummaries`.
"""

from collections.abc import Iterator
from typing import Any, Literal, Self, get_args

import msgspec

from transreg.estimators.glm.model import GeneralisedModel, LogLikelihood, NullDeviance
from transreg.estimators.linear.power_error import PowerError, get_power_error
from transreg.models.model import FittedModel
from transreg.models.r_factor_model import RFactorModel
from transreg.models.row_results import ResidualSummary, summarise_residuals
from transreg.saving.assessment import AssessmentRecord, RowStatisticsRecord
from transreg.saving.covariance import CovarianceRecord
from transreg.saving.fitting_data import DataDigest, get_data_digest
from transreg.saving.predictors import (
    ColumnMeansRecord,
    FittedRangesRecord,
    MomentsRecord,
    PredictorsRecord,
)
from transreg.saving.privacy import redact_row_names
from transreg.saving.records import Real, Record, validate
from transreg.saving.spread import (
    ResponseRangeRecord,
    SmearingMeanRecord,
    SmearingRecord,
    SpreadRecord,
    UnweightedSpreadRecord,
)
from transreg.saving.summary_record import QUARTILE_COUNT, SummaryRecord


class DigestRecord(SummaryRecord[DataDigest], frozen=True):
    summary_type = DataDigest

    value: int
    version: Literal[1, 2] = 2

    @classmethod
    def from_value(cls, digest: DataDigest, /) -> Self:
        return cls(digest.value, digest.version)

    def to_value(self) -> DataDigest:
        return DataDigest(self.value, self.version)

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        get_data_digest(model)


class ResidualsRecord(SummaryRecord[ResidualSummary], frozen=True):
    """The quartiles of the residuals or, with `labels`, every residual of a very small fit."""

    summary_type = ResidualSummary

    values: tuple[float, ...]
    labels: tuple[str, ...] | None = None

    @classmethod
    def from_value(cls, residuals: ResidualSummary, /) -> Self:
        return cls(residuals.values, residuals.labels)

    def to_value(self) -> ResidualSummary:
        return ResidualSummary(self.values, self.labels)

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        if not isinstance(model, GeneralisedModel):  # Model kind: a glm's summary prints no residuals.
            summarise_residuals(model)

    @staticmethod
    def redact_summary(residuals: ResidualSummary, model: FittedModel, /) -> ResidualSummary:
        return redact_row_names(residuals, model.counts.total)

    def is_valid_for(self, model: FittedModel) -> bool:
        return len(self.values) == (len(self.labels) if self.labels else QUARTILE_COUNT)


class PowerErrorRecord(SummaryRecord[PowerError], frozen=True):
    summary_type = PowerError

    std_error: Real
    step: Real
    working: tuple[float, ...]

    @classmethod
    def from_value(cls, error: PowerError, /) -> Self:
        return cls(error.std_error, error.step, error.coefficients)

    def to_value(self) -> PowerError:
        return PowerError(self.std_error, self.step, self.working)

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        if isinstance(model, RFactorModel):  # Model kind: only a model with an R factor estimates a power.
            get_power_error(model)

    def is_valid_for(self, model: FittedModel) -> bool:
        return len(self.working) == model.design.parameter_count and self.step > 0


class NullDevianceRecord(SummaryRecord[NullDeviance], frozen=True):
    summary_type = NullDeviance

    value: Real

    @classmethod
    def from_value(cls, deviance: NullDeviance, /) -> Self:
        return cls(deviance.value)

    def to_value(self) -> NullDeviance:
        return NullDeviance(self.value)

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        if isinstance(model, GeneralisedModel):  # Model kind: only a glm needs a pass for its null deviance.
            _ = model.deviances


class LogLikelihoodRecord(SummaryRecord[LogLikelihood], frozen=True):
    summary_type = LogLikelihood

    value: Real

    @classmethod
    def from_value(cls, log_likelihood: LogLikelihood, /) -> Self:
        return cls(log_likelihood.value)

    def to_value(self) -> LogLikelihood:
        return LogLikelihood(self.value)

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        _ = model.log_likelihood


class SavedSummaries(Record, frozen=True):
    """The registry of summaries, by their keys in the file. A summary that is unneeded or redacted is None."""

    digest: DigestRecord
    residuals: ResidualsRecord | None = None
    response_range: ResponseRangeRecord | None = None
    smearing: SmearingRecord | None = None
    column_means: ColumnMeansRecord | None = None
    predictors: PredictorsRecord | None = None
    moments: MomentsRecord | None = None
    covariance: CovarianceRecord | None = None
    power_error: PowerErrorRecord | None = None
    null_deviance: NullDevianceRecord | None = None
    log_likelihood: LogLikelihoodRecord | None = None
    assessment: AssessmentRecord | None = None
    row_statistics: RowStatisticsRecord | None = None
    smearing_is_the_mean: SmearingMeanRecord | None = None
    spread: SpreadRecord | None = None
    unweighted_spread: UnweightedSpreadRecord | None = None
    fitted_ranges: FittedRangesRecord | None = None

    @classmethod
    def from_model(cls, model: FittedModel) -> Self:
        """Return the summaries of `model`, first computing any that it lacks if it has its rows."""
        record_types, has_rows = dict(cls._iter_record_types()), model.fitting_data is not None
        if has_rows:
            for record_type in record_types.values():
                record_type.compute_summary(model)
        records: dict[str, Any] = {}
        for key, record_type in record_types.items():
            summary = model.summaries.get(record_type.summary_type)
            if has_rows and summary is not None:
                summary = record_type.redact_summary(summary, model)
            records[key] = record_type.from_optional(summary)
        return cls(**records)

    def to_summaries(self, model: FittedModel) -> dict[type, Any]:
        """Return the summaries by their types, each validated against the loaded `model`."""
        summaries: dict[type, Any] = {}
        for key, record in msgspec.structs.asdict(self).items():
            if isinstance(record, SummaryRecord):
                validate(record.is_valid_for(model), f"the summary {key} is inconsistent with the model")
                summaries[record.summary_type] = record.to_value()
        if self.smearing_is_the_mean is not None:
            summaries[PowerError] = None  # version 1 treated an estimated power as known
        return summaries

    @classmethod
    def _iter_record_types(cls) -> Iterator[tuple[str, type[SummaryRecord[Any]]]]:
        for field in msgspec.structs.fields(cls):
            yield field.name, field.type if field.required else get_args(field.type)[0]
