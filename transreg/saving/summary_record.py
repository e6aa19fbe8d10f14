"""The base class of the records of summaries."""

from typing import ClassVar

from transreg.models.model import FittedModel
from transreg.saving.records import ValueRecord

QUARTILE_COUNT = 5  # the three quartiles and both extremes


class SummaryRecord[T](ValueRecord[T], frozen=True):
    """The record of a summary that a model stores under `summary_type`."""

    summary_type: ClassVar[type]

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        """Make `model`, which has its rows, compute and store the summary if a loaded model would need it."""

    @staticmethod
    def redact_summary(summary: T, model: FittedModel, /) -> T | None:
        """Return `summary` without anything that identifies a row, or None to omit it. `model` has its rows."""
        return summary

    def is_valid_for(self, model: FittedModel) -> bool:
        """Return whether this record's shapes and values are consistent with the loaded `model`."""
        return True
