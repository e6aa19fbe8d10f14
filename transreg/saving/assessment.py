"""Records of what `interpret` needs from the rows: the findings of the checks, and statistics such as percentiles."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, Literal, Self, cast

import numpy as np

from transreg.covariance.cluster_df import ClusterDf, LeverageComponents
from transreg.covariance.selection import resolve_covariance
from transreg.diagnostics.assessment import Assessment, Caution, apply_advised_errors, get_assessment
from transreg.diagnostics.panel import list_grouping_factors
from transreg.errors import TransregError, capture_warnings
from transreg.interpretation.interpret import collect_row_statistics
from transreg.interpretation.row_statistics import SavedRowStatistics
from transreg.matrix.model_spec import NeweyWest
from transreg.models.model import FittedModel
from transreg.saving.covariance import CovarianceRecord
from transreg.saving.records import Record, to_optional
from transreg.saving.summary_record import SummaryRecord

# With more parameters, what a loaded `interpret` needs takes seconds to compute and megabytes to store.
_MAX_INTERPRETED_SIZE = 300


class CautionRecord(Record, frozen=True):
    column: str
    kind: Literal["curvature", "dependence", "staggered"]
    advice: str
    term: str = ""


class AssessmentRecord(SummaryRecord[Assessment], frozen=True):
    """The problems that the checks found, and the `covariance` of any advised errors."""

    summary_type = Assessment

    error_problem: Literal["", "dependence", "dispersion", "spread"]
    vcov: Literal["HC1", "HC3", "newey_west"] | None
    cluster: tuple[str, ...]
    covariance: CovarianceRecord | None
    cautions: tuple[CautionRecord, ...]
    unusual_rows: tuple[str, ...]
    interaction: tuple[str, ...]
    notes: tuple[str, ...]

    @classmethod
    def from_value(cls, assessment: Assessment, /) -> Self:
        fields: dict[str, Any] = {
            "error_problem": assessment.error_problem,
            "vcov": "newey_west" if isinstance(assessment.vcov, NeweyWest) else assessment.vcov,
            "cautions": tuple(CautionRecord(*cast(Any, caution)) for caution in assessment.cautions),
        }
        return cls(
            cluster=assessment.cluster,
            covariance=CovarianceRecord.from_optional(assessment.covariance),
            unusual_rows=assessment.unusual_rows,
            interaction=assessment.interaction,
            notes=assessment.notes,
            **fields,
        )

    def to_value(self) -> Assessment:
        return Assessment(
            self.error_problem,
            NeweyWest(None, None) if self.vcov == "newey_west" else self.vcov,
            self.cluster,
            to_optional(self.covariance),
            tuple(Caution(caution.column, caution.kind, caution.advice, caution.term) for caution in self.cautions),
            self.unusual_rows,
            self.interaction,
            self.notes,
        )

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        with capture_warnings():
            assessment = get_assessment(model)
            is_saved = assessment.has_advised_errors and model.covariance_size <= _MAX_INTERPRETED_SIZE
            covariance = resolve_covariance(apply_advised_errors(model)) if is_saved else None
        model.summaries[Assessment] = assessment._replace(covariance=covariance)

    @staticmethod
    def redact_summary(assessment: Assessment, model: FittedModel, /) -> Assessment:
        """Omit the labels of unusual rows, since even an integer may be an id, and the leverage vectors of units.

        Those vectors show the predictors of a small unit that is in no term. The coefficients' fewest df replace them.
        """
        covariance = assessment.covariance
        has_unmodelled_units = not {factor.group_expression for factor in list_grouping_factors(model)} >= {
            *assessment.cluster
        }
        if (
            has_unmodelled_units
            and covariance
            and isinstance(cluster_df := covariance.df_approximation, ClusterDf)
            and any(isinstance(leverages, LeverageComponents) for leverages in cluster_df.dimensions)
        ):
            df = np.fmin.reduce(model.estimate_coefficients(covariance).df_column, initial=cluster_df.max_df)
            covariance = replace(covariance, df=float(df), df_approximation=None)
        return assessment._replace(covariance=covariance, unusual_rows=("",) * len(assessment.unusual_rows))

    def is_valid_for(self, model: FittedModel) -> bool:
        return (self.covariance is None or self.covariance.is_valid_for(model)) and len(self.interaction) in (0, 2)


class RowStatisticsRecord(SummaryRecord[SavedRowStatistics], frozen=True):
    """What `interpret` computes from the rows for the default changes, such as percentiles, by a digest of its key."""

    summary_type = SavedRowStatistics

    values: tuple[tuple[str, tuple[float, ...]], ...]

    @classmethod
    def from_value(cls, statistics: SavedRowStatistics, /) -> Self:
        return cls(tuple(statistics.values.items()))

    def to_value(self) -> SavedRowStatistics:
        return SavedRowStatistics(dict(self.values))

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        if model.covariance_size > _MAX_INTERPRETED_SIZE:
            return
        model.summaries.pop(SavedRowStatistics, None)
        with capture_warnings(), suppress(TransregError):  # a model that cannot be interpreted can still be saved
            model.summaries[SavedRowStatistics] = collect_row_statistics(model)
