"""Records of a gam's smooths and smoothing parameters."""

from typing import Self

import numpy as np

from transreg.columns import Floats
from transreg.saving.records import ArrayRecord, Finite, Record, ValueRecord, validate
from transreg.solvers.penalised.reml import Smoothness
from transreg.transforms.smooth_bases import CubicBasis, RadialBasis, SmoothBasis
from transreg.transforms.smooths import Smooth

_MAX_LOG_PARAMETER = 700  # exp overflows float64 above 709


class MarginRecord(Record, frozen=True):
    """A `RadialBasis` if it has a `centre`, and otherwise a `CubicBasis`."""

    knots: ArrayRecord
    coefficients: ArrayRecord
    cyclic: bool = False
    centre: tuple[Finite, Finite] | None = None

    @classmethod
    def from_basis(cls, basis: SmoothBasis) -> Self:
        arrays = ArrayRecord.from_value(basis.knots), ArrayRecord.from_value(basis.coefficients)
        if isinstance(basis, CubicBasis):
            return cls(*arrays, basis.is_cyclic)
        return cls(*arrays, centre=(float(basis.centre[0]), float(basis.centre[1])))

    def to_basis(self) -> SmoothBasis:
        knots, coefficients = _to_finite_array(self.knots), _to_finite_array(self.coefficients)
        if self.centre is not None:
            is_valid = coefficients.ndim == 2 and knots.size and knots.shape == (2, coefficients.shape[1] - 3)
            validate(is_valid, "the knots of a surface do not match its coefficients")
            return RadialBasis(knots, coefficients, np.array(self.centre))
        is_ascending = knots.ndim == 1 and len(knots) > 1 and (np.diff(knots) > 0).all()
        has_pieces = coefficients.ndim == 3 and coefficients.shape[:2] == (len(knots) + 1, 4)
        validate(is_ascending and has_pieces, "the knots of a smooth do not match its coefficients")
        return CubicBasis(knots, coefficients, self.cyclic)


class SmoothRecord(ValueRecord[Smooth], frozen=True):
    label: str
    margins: tuple[MarginRecord, ...]
    combination: ArrayRecord
    penalties: ArrayRecord
    suffixes: tuple[str, ...]
    by_levels: tuple[str, ...]
    leading_column: ArrayRecord | None = None

    @classmethod
    def from_value(cls, smooth: Smooth, /) -> Self:
        arrays = ArrayRecord.from_value(smooth.combination), ArrayRecord.from_value(smooth.penalties)
        margins = tuple(map(MarginRecord.from_basis, smooth.margins))
        return cls(
            smooth.label,
            margins,
            *arrays,
            smooth.suffixes,
            smooth.by_levels,
            ArrayRecord.from_optional(smooth.leading_column),
        )

    def to_value(self) -> Smooth:
        arrays = _to_finite_array(self.combination), _to_finite_array(self.penalties)
        margins = tuple(margin.to_basis() for margin in self.margins)
        leading_column = None if self.leading_column is None else _to_finite_array(self.leading_column)
        return Smooth(self.label, margins, *arrays, self.suffixes, self.by_levels, leading_column)


class SmoothnessRecord(Record, frozen=True):
    log_parameters: list[Finite]
    hessian: ArrayRecord
    score: float

    @classmethod
    def from_smoothness(cls, smoothness: Smoothness) -> Self:
        return cls(smoothness.log_parameters.tolist(), ArrayRecord.from_value(smoothness.hessian), smoothness.score)

    def to_smoothness(self, parameter_count: int) -> Smoothness:
        validate(
            self.hessian.shape == (parameter_count, parameter_count) == (len(self.log_parameters),) * 2
            and max(self.log_parameters, default=0) < _MAX_LOG_PARAMETER,
            "the smoothing parameters do not match the smooths",
        )
        return Smoothness(np.array(self.log_parameters), _to_finite_array(self.hessian), self.score)


def _to_finite_array(record: ArrayRecord) -> Floats:
    array = record.to_value()
    validate(np.isfinite(array).all(), "a smooth has a value that is not finite")
    return array
