"""The record of a two-stage least-squares fit."""

import math
from dataclasses import fields
from typing import Any, ClassVar, Self

from transreg.covariance.selection import resolve_covariance
from transreg.estimators.instrumental.model import InstrumentalModel
from transreg.estimators.instrumental.weak_instruments import AndersonRubinCurve, FirstStageTests
from transreg.matrix.design import Design
from transreg.matrix.model_spec import ModelSpec
from transreg.saving.model import LinearModelRecord
from transreg.saving.records import ArrayRecord, ValueRecord, validate


class FirstStageRecord(ValueRecord[FirstStageTests], frozen=True):
    names: tuple[str, ...]
    statistics: tuple[float, ...]
    p_values: tuple[float, ...]
    instrument_count: int

    @classmethod
    def from_value(cls, tests: FirstStageTests, /) -> Self:
        return cls(tests.names, tests.statistics, tests.p_values, tests.instrument_count)

    def to_value(self) -> FirstStageTests:
        return FirstStageTests(self.names, self.statistics, self.p_values, self.instrument_count)


class AndersonRubinRecord(ValueRecord[AndersonRubinCurve], frozen=True):
    estimate: float
    unit: float
    residual_effects: ArrayRecord
    slope_effects: ArrayRecord
    vcov_terms: ArrayRecord
    df: float

    @classmethod
    def from_value(cls, curve: AndersonRubinCurve, /) -> Self:
        residual, slope, vcov = map(
            ArrayRecord.from_value, (curve.residual_effects, curve.slope_effects, curve.vcov_terms)
        )
        return cls(curve.estimate, curve.unit, residual, slope, vcov, float(curve.df))

    def to_value(self) -> AndersonRubinCurve:
        residual, slope, vcov = (
            record.to_value() for record in (self.residual_effects, self.slope_effects, self.vcov_terms)
        )
        return AndersonRubinCurve(self.estimate, self.unit, residual, slope, vcov, self.df)


class InstrumentalModelRecord(LinearModelRecord, frozen=True, kw_only=True, tag="2sls"):
    """`first_stage` and `anderson_rubin` are under the model's own covariance."""

    model_type: ClassVar[Any] = InstrumentalModel

    total_squares: float
    first_stage: FirstStageRecord
    anderson_rubin: AndersonRubinRecord | None = None

    @staticmethod
    def write_fit(model: Any, /) -> dict[str, Any]:
        covariance = resolve_covariance(model)
        curve = model.get_anderson_rubin_curve(covariance) if model.has_anderson_rubin_set else None
        return LinearModelRecord.write_fit(model) | {
            "total_squares": model.total_squares,
            "first_stage": FirstStageRecord.from_value(model.test_first_stage(covariance)),
            "anderson_rubin": AndersonRubinRecord.from_optional(curve),
        }

    def read_fit(self, spec: ModelSpec, design: Design) -> InstrumentalModel:
        tests, curve = self.first_stage, self.anderson_rubin
        validate(design.terms.instruments is not None, "the formula has no instruments")
        validate(self.power is None and not self.breakpoints, "a model with instruments has no power or breakpoint")
        validate(0 <= self.total_squares < math.inf, "the total sum of squares must be finite")
        validate(
            tests.names
            and set(tests.names) <= set(design.names)
            and len(tests.names) == len(tests.statistics) == len(tests.p_values),
            "the first stage does not match the design",
        )
        linear = LinearModelRecord.read_fit(self, spec, design)
        arguments = {field.name: getattr(linear, field.name) for field in fields(linear) if field.init}
        model = InstrumentalModel(**arguments, total_squares=self.total_squares)
        model.summaries[FirstStageTests] = tests.to_value()
        if curve is not None:
            count = tests.instrument_count
            validate(
                curve.residual_effects.shape == curve.slope_effects.shape == (count,)
                and curve.vcov_terms.shape == (3, count, count),
                "the Anderson-Rubin statistic does not match the first stage",
            )
            model.summaries[AndersonRubinCurve] = curve.to_value()
        return model
