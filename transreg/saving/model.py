"""The record of a fitted model, with one subclass for each kind of model.

To save another kind, subclass `SavedModel` with a new `tag` and add the subclass to `MODEL_RECORDS` in `verbs.py`.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import numpy as np

from transreg.columns import Days
from transreg.estimators.glm.model import GeneralisedModel
from transreg.estimators.linear.model import LinearModel
from transreg.formula.ast import Call
from transreg.inference.step import StepwisePath
from transreg.matrix.design import Design
from transreg.matrix.model_spec import ModelSpec
from transreg.models.model import FittedModel
from transreg.saving.calibration import CalibrationRecord, write_calibrations
from transreg.saving.design import DesignRecord
from transreg.saving.fit_results import (
    BreakpointRecord,
    CallRecord,
    PowerRecord,
    RowCountsRecord,
    ScoringRecord,
    StepwisePathRecord,
)
from transreg.saving.privacy import drop_empty_absorbed_levels, select_small_constants, strip_directories
from transreg.saving.records import Record, to_optional, validate
from transreg.saving.summaries import SavedSummaries
from transreg.saving.triangle import RFactorRecord
from transreg.solvers.glm.families import resolve_family_and_link
from transreg.transforms.powers import POWER_FAMILIES

_MAX_ROW_COUNT = 2**53  # counts enter float64 arithmetic, which is exact below this


class SavedModel(Record, frozen=True, kw_only=True, tag_field="kind"):
    """The keys that every saved model has. A subclass adds those of one `model_type`, and its tag is the `kind`.

    `coefficients` is only for people who read the file: a loaded model solves for them again.
    """

    model_type: ClassVar[type[FittedModel]]

    call: CallRecord
    data: str
    coefficients: tuple[tuple[str, float], ...]
    design: DesignRecord
    counts: RowCountsRecord
    summaries: SavedSummaries
    path: StepwisePathRecord | None = None
    calibrations: tuple[CalibrationRecord, ...] = ()

    @classmethod
    def from_model(cls, model: FittedModel) -> Self:
        model = drop_empty_absorbed_levels(model)
        return cls(
            call=CallRecord.from_spec(model.spec, select_small_constants(model)),
            data=strip_directories(model.data_name),
            coefficients=tuple(zip(model.design.names, model.estimates.tolist(), strict=True)),
            design=DesignRecord.from_design(model.design, model.spec.formula),
            counts=RowCountsRecord.from_value(model.counts),
            calibrations=write_calibrations(model),
            summaries=SavedSummaries.from_model(model),
            path=StepwisePathRecord.from_value(model.path) if isinstance(model.path, StepwisePath) else None,
            **cls.write_fit(model),
        )

    def to_model(self, env: Mapping[str, object]) -> FittedModel:
        """Return the validated model without its rows, taking the user's functions from `env`."""
        design = self.design.to_design(env, self.call.na_action)
        self._validate_common_fields(design)
        model = self.read_fit(self.call.to_spec(design, env), design)
        model.summaries.update(self.summaries.to_summaries(model))
        for record in self.calibrations:
            calibration = record.to_calibration(model)
            model.summaries[type(calibration)] = calibration
        return model

    @staticmethod
    def write_fit(model: Any, /) -> dict[str, Any]:
        """Return the values of the subclass's own fields for `model`, an instance of `model_type`."""
        raise NotImplementedError

    def read_fit(self, spec: ModelSpec, design: Design) -> FittedModel:
        """Validate the subclass's own fields, and return the model with no rows and no summaries."""
        raise NotImplementedError

    def _validate_common_fields(self, design: Design) -> None:
        counts, offset_count = self.counts, len(design.terms.offsets) + (self.call.offset is not None)
        validate(design.terms.response is not None, "the formula has no response")
        validate(
            self.design.formula == self.call.formula and len(design.offsets) == offset_count,
            "the design does not match the call",
        )
        validate(
            tuple(name for name, _ in self.coefficients) == design.names, "the coefficients do not match the design"
        )
        validate(
            0 < counts.positive <= counts.fitted <= counts.total - counts.omitted < _MAX_ROW_COUNT,
            "the row counts are inconsistent",
        )
        validate(0 < counts.weight < math.inf, "the total weight must be positive and finite")


class LinearModelRecord(SavedModel, frozen=True, kw_only=True, tag="lm"):
    model_type = LinearModel

    triangle: RFactorRecord
    power: PowerRecord | None = None
    breakpoints: tuple[BreakpointRecord, ...] = ()
    scoring: None = None  # format version 2 has the same keys for lm and glm

    @staticmethod
    def write_fit(model: LinearModel, /) -> dict[str, Any]:
        return {
            "triangle": RFactorRecord.from_r_factor(model.basis, model.r_factor),
            "power": PowerRecord.from_optional(model.power),
            "breakpoints": tuple(map(BreakpointRecord.from_value, model.estimated_breakpoints)),
        }

    def read_fit(self, spec: ModelSpec, design: Design) -> LinearModel:
        validate(self.call.family is None, "the call of a linear model has a family")
        validate((self.call.weights is None) == (design.weights is None), "the weights do not match the call")
        self._validate_nonlinear_parameters(design)
        basis, r_factor = self.triangle.to_r_factor(design, self.counts.positive)
        model = LinearModel(
            spec=spec,
            data_name=self.data,
            basis=basis,
            r_factor=r_factor,
            counts=self.counts.to_value(),
            fitting_data=None,
            power=to_optional(self.power),
            estimated_breakpoints=tuple(record.to_value() for record in self.breakpoints),
            path=to_optional(self.path),
        )
        validate(not self.breakpoints or model.statistics.residual_df >= 0, "there are more parameters than rows")
        return model

    def _validate_nonlinear_parameters(self, design: Design) -> None:
        if self.power is not None:
            response = design.terms.response
            is_power = isinstance(response, Call) and response.arguments and self.power.family in POWER_FAMILIES
            validate(is_power and math.isfinite(self.power.estimate), "the power does not match the response")
        numeric_labels = {
            variable.label for variable in design.variables if isinstance(variable.expr.prototype, np.ndarray | Days)
        }
        for record in self.breakpoints:
            validate(record.variable in numeric_labels and record.hinge in design.names, "a breakpoint has no term")
            validate(
                len(record.root) == len(design.names) + len(self.breakpoints)
                and len(record.profile) in (0, 2)
                and np.isfinite([record.estimate, *record.root]).all(),
                "a breakpoint is inconsistent with the model",
            )


class GlmRecord(SavedModel, frozen=True, kw_only=True, tag="glm"):
    model_type = GeneralisedModel

    triangle: RFactorRecord
    scoring: ScoringRecord
    power: None = None  # format version 2 has the same keys for lm and glm
    breakpoints: tuple[()] = ()

    @staticmethod
    def write_fit(model: GeneralisedModel, /) -> dict[str, Any]:
        return {
            "triangle": RFactorRecord.from_r_factor(model.basis, model.r_factor),
            "scoring": ScoringRecord.from_value(model.irls_result),
        }

    def read_fit(self, spec: ModelSpec, design: Design) -> GeneralisedModel:
        family, link = resolve_family_and_link(spec.family, spec.link, spec.theta, spec.variance_power)
        validate((family.name, link.name) == (self.call.family, self.call.link), "the family or link is not valid")
        validate(self.scoring.is_valid_for(design), "the scoring is inconsistent with the model")
        basis, r_factor = self.triangle.to_r_factor(design, self.counts.positive)
        return GeneralisedModel(
            spec=spec,
            data_name=self.data,
            basis=basis,
            r_factor=r_factor,
            counts=self.counts.to_value(),
            fitting_data=None,
            path=to_optional(self.path),
            irls_result=self.scoring.to_value(),
        )
