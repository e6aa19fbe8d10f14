"""The record of a generalised additive model."""

from dataclasses import fields, replace
from typing import Any, ClassVar

import numpy as np

from transreg.estimators.gam.curves import build_penalties
from transreg.estimators.gam.model import (
    AdditiveModel,
    ExplainedVariance,
    GaussianAdditiveModel,
    GeneralisedAdditiveModel,
)
from transreg.matrix.design import Design
from transreg.matrix.model_spec import ModelSpec
from transreg.models.r_factor_model import RFactorModel
from transreg.saving.model import GlmRecord, LinearModelRecord
from transreg.saving.records import Finite, Positive, validate
from transreg.saving.smooths import SmoothnessRecord
from transreg.saving.triangle import RFactorRecord


class GaussianGamRecord(LinearModelRecord, frozen=True, kw_only=True, tag="gam"):
    """`triangle` has no penalty. `knots` is the argument of the call."""

    model_type: ClassVar[Any] = GaussianAdditiveModel

    smoothness: SmoothnessRecord
    knots: dict[str, tuple[Finite, ...]]
    adj_r_squared: float

    @staticmethod
    def write_fit(model: Any, /) -> dict[str, Any]:
        return LinearModelRecord.write_fit(model) | _write_smooth_fields(model)

    def read_fit(self, spec: ModelSpec, design: Design) -> GaussianAdditiveModel:
        validate(not self.breakpoints, "a gam has no breakpoints")
        return _add_smooth_fields(GaussianAdditiveModel, super().read_fit(spec, design), self)


class GeneralisedGamRecord(GlmRecord, frozen=True, kw_only=True, tag="generalised_gam"):
    """The keys that a Gaussian gam adds to a linear model, and Fletcher's `dispersion_divisor`."""

    model_type: ClassVar[Any] = GeneralisedAdditiveModel

    smoothness: SmoothnessRecord
    knots: dict[str, tuple[Finite, ...]]
    adj_r_squared: float
    dispersion_divisor: Positive

    @staticmethod
    def write_fit(model: Any, /) -> dict[str, Any]:
        return (
            GlmRecord.write_fit(model) | _write_smooth_fields(model) | {"dispersion_divisor": model.dispersion_divisor}
        )

    def read_fit(self, spec: ModelSpec, design: Design) -> GeneralisedAdditiveModel:
        unpenalised = super().read_fit(spec, design)
        return _add_smooth_fields(
            GeneralisedAdditiveModel, unpenalised, self, dispersion_divisor=self.dispersion_divisor
        )


def _write_smooth_fields(model: AdditiveModel) -> dict[str, Any]:
    return {
        "triangle": RFactorRecord.from_r_factor(model.basis, model.design_r_factor),
        "smoothness": SmoothnessRecord.from_smoothness(model.smoothness),
        "knots": dict(model.spec.knots),
        "adj_r_squared": model.adj_r_squared,
    }


def _add_smooth_fields[M: AdditiveModel](
    model_type: type[M], unpenalised: RFactorModel, record: GaussianGamRecord | GeneralisedGamRecord, **others: Any
) -> M:
    """Return the gam with the fields of `unpenalised`, and the penalty of `record`."""
    validate(not unpenalised.design.absorbed, "a gam has no absorbed factors")
    penalties = build_penalties(unpenalised.design)
    smoothness = record.smoothness.to_smoothness(len(penalties))
    values = {field.name: getattr(unpenalised, field.name) for field in fields(unpenalised) if field.init}
    values["spec"] = replace(unpenalised.spec, allows_smooths=True, knots=record.knots)
    values["r_factor"] = unpenalised.r_factor.add_penalty(np.exp(smoothness.log_parameters) @ penalties)
    model = model_type(**values, design_r_factor=unpenalised.r_factor, smoothness=smoothness, **others)
    model.summaries[ExplainedVariance] = ExplainedVariance(record.adj_r_squared)
    return model
