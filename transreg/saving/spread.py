"""Records of the distribution and spread of the errors, which means and prediction intervals need."""

import math
from typing import Self

import numpy as np

from transreg.matrix.design import Design
from transreg.models.model import FittedModel
from transreg.models.response_inversion import ResponseRange, get_response_range
from transreg.retransformation.additive import AdditiveFunction, AdditiveTerm
from transreg.retransformation.calibration import SmearingMeanMarker
from transreg.retransformation.mean import needs_calibration
from transreg.retransformation.normal_scores import DistributionName, ReferenceDistribution
from transreg.retransformation.smearing import ResidualDistribution, get_residual_distribution
from transreg.retransformation.spread import (
    FIT_KEY,
    NODE_COUNT,
    QUANTILE_SCORES,
    WEIGHT_KEY,
    Spread,
    UnweightedSpread,
    get_absorbed_level_counts,
    get_spread,
    is_binary,
)
from transreg.saving.records import ArrayRecord, Finite, Index, Real, ValueRecord
from transreg.saving.summary_record import SummaryRecord

_MASS_TOLERANCE = 0.01  # of the sum of a distribution's masses from 1: far above rounding error


class AdditiveTermRecord(ValueRecord[AdditiveTerm], frozen=True):
    feature: int
    knots: tuple[Finite, ...]
    values: ArrayRecord

    @classmethod
    def from_value(cls, term: AdditiveTerm, /) -> Self:
        return cls(term.key, tuple(term.knots.tolist()), ArrayRecord.from_value(term.values))

    def to_value(self) -> AdditiveTerm:
        return AdditiveTerm(self.feature, np.array(self.knots), self.values.to_value())

    def is_valid_for(self, design: Design, output_count: int, direction_sizes: dict[int, int]) -> bool:
        """Return whether the shapes suit `design`. `direction_sizes` has the column count of each basis, by feature."""
        if (level_count := get_absorbed_level_counts(design).get(self.feature)) is not None:
            is_plain = not self.knots and self.feature not in direction_sizes
            return is_plain and self.values.shape == (output_count, level_count)
        if self.feature not in (FIT_KEY, WEIGHT_KEY):
            if not 0 <= self.feature < len(design.variables):
                return False
            variable = design.variables[self.feature]
            if variable.is_factor:
                is_plain = not self.knots and self.feature not in direction_sizes
                return is_plain and self.values.shape == (output_count, len(variable.levels))
            if variable.count_columns(False) != direction_sizes.get(self.feature, 1):
                return False
        return len(self.knots) > 1 and self.values.shape == (output_count, len(self.knots))


class AdditiveFunctionRecord(ValueRecord[AdditiveFunction], frozen=True):
    constant: tuple[Finite, ...]
    terms: tuple[AdditiveTermRecord, ...]

    @classmethod
    def from_value(cls, function: AdditiveFunction, /) -> Self:
        return cls(tuple(function.constant.tolist()), tuple(map(AdditiveTermRecord.from_value, function.terms)))

    def to_value(self) -> AdditiveFunction:
        return AdditiveFunction(np.array(self.constant), tuple(term.to_value() for term in self.terms))

    def is_valid_for(self, design: Design, direction_sizes: dict[int, int]) -> bool:
        size = len(self.constant)
        return size > 0 and all(term.is_valid_for(design, size, direction_sizes) for term in self.terms)


class ResponseRangeRecord(SummaryRecord[ResponseRange], frozen=True):
    summary_type = ResponseRange

    least: Real
    greatest: Real

    @classmethod
    def from_value(cls, extent: ResponseRange, /) -> Self:
        return cls(extent.minimum, extent.maximum)

    def to_value(self) -> ResponseRange:
        return ResponseRange(self.least, self.greatest)

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        if needs_calibration(model):
            get_response_range(model, model.response_scale.leaf)

    def is_valid_for(self, model: FittedModel) -> bool:
        return self.least <= self.greatest


class SmearingRecord(SummaryRecord[ResidualDistribution], frozen=True):
    """The distribution of the residuals, as ascending `nodes` with `masses`, and the rows' mean Jacobian `centre`."""

    summary_type = ResidualDistribution

    nodes: tuple[float, ...]
    masses: tuple[float, ...]
    least: Real
    greatest: Real
    centre: tuple[float, ...]

    @classmethod
    def from_value(cls, residuals: ResidualDistribution, /) -> Self:
        return cls(residuals.nodes, residuals.masses, residuals.minimum, residuals.maximum, residuals.mean_jacobian)

    def to_value(self) -> ResidualDistribution:
        return ResidualDistribution(self.nodes, self.masses, self.least, self.greatest, self.centre)

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        if needs_calibration(model):
            get_residual_distribution(model)

    def is_valid_for(self, model: FittedModel) -> bool:
        return (
            len(self.nodes) == len(self.masses)
            and all(0 <= mass <= 1 + _MASS_TOLERANCE for mass in self.masses)
            and math.fsum(self.masses) > 1 - _MASS_TOLERANCE
            and all(map(math.isfinite, (*self.nodes, self.least, self.greatest, *self.centre)))
            and list(self.nodes) == sorted(set(self.nodes))
            and len(self.centre) <= max(model.statistics.effective_df, model.covariance_size, 1)
        )


class SmearingMeanRecord(SummaryRecord[SmearingMeanMarker], frozen=True):
    """Marks a model from format version 1, whose mean is Duan's smearing estimate."""

    summary_type = SmearingMeanMarker

    @classmethod
    def from_value(cls, marker: SmearingMeanMarker, /) -> Self:
        return cls()

    def to_value(self) -> SmearingMeanMarker:
        return SmearingMeanMarker()


class SpreadRecord(SummaryRecord[Spread], frozen=True):
    """The model of the errors. Each of `directions` has the index of a variable and a weight for each column."""

    summary_type = Spread

    log_spread: AdditiveFunctionRecord
    location: AdditiveFunctionRecord
    directions: tuple[tuple[Index, tuple[Finite, ...]], ...]
    quantiles: tuple[Finite, ...]
    nodes: tuple[Finite, ...]
    distribution: DistributionName
    resolution: Finite
    floor: float

    @classmethod
    def from_value(cls, spread: Spread, /) -> Self:
        return cls(
            AdditiveFunctionRecord.from_value(spread.log_spread),
            AdditiveFunctionRecord.from_value(spread.location),
            tuple((key, tuple(direction.tolist())) for key, direction in spread.directions.items()),
            tuple(spread.quantiles.tolist()),
            tuple(spread.nodes.tolist()),
            spread.reference.name,
            spread.reference.resolution,
            spread.floor,
        )

    def to_value(self) -> Spread:
        return Spread(
            self.log_spread.to_value(),
            self.location.to_value(),
            {key: np.array(direction) for key, direction in self.directions},
            np.array(self.quantiles),
            np.array(self.nodes),
            ReferenceDistribution(self.distribution, self.resolution),
            self.floor,
        )

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        if not is_binary(model):
            get_spread(model)

    def is_valid_for(self, model: FittedModel) -> bool:
        sizes = {key: len(direction) for key, direction in self.directions}
        return (len(self.quantiles), len(self.nodes)) == (len(QUANTILE_SCORES), NODE_COUNT) and all(
            function.is_valid_for(model.design, sizes) for function in (self.log_spread, self.location)
        )


class UnweightedSpreadRecord(SpreadRecord, frozen=True):
    summary_type = UnweightedSpread

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        """Only the calibration of a mean needs this summary, and computes it."""
