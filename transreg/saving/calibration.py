"""Records of the calibration: the second fit, which gives the mean of a transformed response."""

from contextlib import suppress
from typing import Self

from transreg.errors import TransregError, capture_warnings
from transreg.linalg.r_factor import solve_r_factor
from transreg.models.model import FittedModel
from transreg.retransformation.calibration import Calibration, WeightedCalibration, build_calibration_design
from transreg.retransformation.mean import needs_calibration, store_calibrations
from transreg.retransformation.second_order import SecondOrderTerms
from transreg.saving.covariance import CovarianceRecord
from transreg.saving.fit_results import ScoringRecord
from transreg.saving.records import ArrayRecord, Finite, Record, ValueRecord, to_optional, validate
from transreg.saving.triangle import RFactorRecord

_INCONSISTENT_MESSAGE = "the calibration of the mean is inconsistent with the model"


class SecondOrderRecord(ValueRecord[SecondOrderTerms], frozen=True):
    spread: ArrayRecord
    variables: tuple[int, ...]
    standard: ArrayRecord
    terms: tuple[tuple[int, int], ...]

    @classmethod
    def from_value(cls, second_order: SecondOrderTerms, /) -> Self:
        spread, standard = (
            ArrayRecord.from_value(second_order.spread_coefficients),
            ArrayRecord.from_value(second_order.standardiser),
        )
        return cls(spread, second_order.variables, standard, second_order.terms)

    def to_value(self) -> SecondOrderTerms:
        return SecondOrderTerms(self.spread.to_value(), self.variables, self.standard.to_value(), self.terms)


class CalibrationRecord(Record, frozen=True):
    """A calibration. With `by_weight` it is the one for new rows whose weights are known."""

    by_weight: bool
    triangle: RFactorRecord
    scoring: ScoringRecord
    covariance: CovarianceRecord | None
    curvature: ArrayRecord | None
    rescaled: bool = False
    second: SecondOrderRecord | None = None  # only from format version 2
    uses_spread: bool = False
    skewness: Finite = 0.0
    is_saturated: bool = False

    @classmethod
    def from_calibration(cls, calibration: Calibration, model: FittedModel, by_weight: bool) -> Self:
        basis = build_calibration_design(model, calibration.second_order, calibration.is_rescaled, by_weight)
        return cls(
            by_weight,
            RFactorRecord.from_r_factor(basis, calibration.r_factor),
            ScoringRecord.from_value(calibration.scoring),
            CovarianceRecord.from_optional(calibration.covariance),
            ArrayRecord.from_optional(calibration.error_coefficients),
            calibration.is_rescaled,
            SecondOrderRecord.from_optional(calibration.second_order),
            calibration.uses_spread,
            calibration.skewness,
            calibration.is_saturated,
        )

    def to_calibration(self, model: FittedModel) -> Calibration:
        """Return the calibration, validated against the loaded `model`."""
        second_order: SecondOrderTerms | None = to_optional(self.second)
        validate(second_order is None or second_order.matches_design(model.design), _INCONSISTENT_MESSAGE)
        design = build_calibration_design(model, second_order, self.rescaled, self.by_weight).design
        _, r_factor = self.triangle.to_r_factor(design, model.counts.positive)
        validate(self.scoring.is_valid_for(design), _INCONSISTENT_MESSAGE)
        if self.curvature is not None:
            shape = self.curvature.shape
            validate(len(shape) == 2 and shape[0] in (r_factor.width, design.parameter_count), _INCONSISTENT_MESSAGE)
        if self.covariance is not None:
            absorbed_count = model.covariance_size - model.solution.rank - len(model.breakpoint_terms)
            validate(
                self.covariance.has_parameter_count(solve_r_factor(r_factor).rank + absorbed_count),
                _INCONSISTENT_MESSAGE,
            )
        calibration_type = WeightedCalibration if self.by_weight else Calibration
        covariance, curvature = to_optional(self.covariance), to_optional(self.curvature)
        return calibration_type(
            r_factor,
            self.scoring.to_value(),
            covariance,
            curvature,
            self.rescaled,
            second_order,
            self.uses_spread,
            self.skewness,
            self.is_saturated,
        )


def write_calibrations(model: FittedModel) -> tuple[CalibrationRecord, ...]:
    """Return the records of the calibrations of `model`, first computing them if it has its rows."""
    if model.fitting_data is not None and needs_calibration(model):
        # A model whose mean does not exist can still be saved.
        with suppress(TransregError), capture_warnings():
            store_calibrations(model)
    return tuple(
        CalibrationRecord.from_calibration(model.summaries[calibration_type], model, by_weight)
        for by_weight, calibration_type in ((False, Calibration), (True, WeightedCalibration))
        if calibration_type in model.summaries
    )
