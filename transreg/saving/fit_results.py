"""Records of a model's call and row counts, and of what its fit estimated besides the R factor."""

import math
from collections.abc import Mapping
from typing import Self

import msgspec

from transreg.estimators.glm.model import IrlsResult
from transreg.inference.step import StepwiseMove, StepwisePath
from transreg.matrix.design import Design
from transreg.matrix.model_spec import ModelSpec, NeweyWest
from transreg.models.parameters import Breakpoint, ResponsePower
from transreg.saving.constants import ContrastRecord, SavedConstant, from_saved_constant, to_saved_constant
from transreg.saving.records import ArrayRecord, Real, Record, ValueRecord, to_optional
from transreg.solvers.glm.bias_correction import BiasCorrection
from transreg.solvers.glm.separation import Separation
from transreg.solvers.least_squares import RowCounts
from transreg.transforms.expression import ConstantValue


class NeweyWestRecord(Record, frozen=True):
    time: str | None
    lag: int | None


class CallRecord(Record, frozen=True):
    """The arguments of the fit other than its data. `env` has only the small constants that a refit needs."""

    formula: str
    weights: str | None = None
    subset: str | None = None
    offset: str | None = None
    na_action: str = "omit"
    contrasts: dict[str, ContrastRecord] = msgspec.field(default_factory=dict)
    env: dict[str, SavedConstant] = msgspec.field(default_factory=dict)
    required: tuple[str, ...] = ()
    vcov: str | NeweyWestRecord | None = None
    cluster: tuple[str, ...] = ()
    family: str | None = None
    link: str | None = None
    chosen_by: str | None = None
    ordinary_errors: bool = False
    theta: float | None = None
    variance_power: float | None = None
    reml: bool | None = None
    bias_correction: bool | None = None  # absent before format version 3, when no fit was corrected

    @classmethod
    def from_spec(cls, spec: ModelSpec, constants: Mapping[str, ConstantValue]) -> Self:
        vcov = spec.vcov
        return cls(
            formula=spec.formula,
            weights=spec.weights,
            subset=spec.subset,
            offset=spec.offset,
            na_action=spec.na_action,
            contrasts={name: ContrastRecord.from_value(contrast) for name, contrast in spec.contrasts.items()},
            env={name: to_saved_constant(constant) for name, constant in constants.items()},
            required=spec.required,
            vcov=NeweyWestRecord(vcov.time, vcov.lag) if isinstance(vcov, NeweyWest) else vcov,
            cluster=spec.cluster,
            family=spec.family,
            link=spec.link,
            reml=spec.reml,
            theta=spec.theta,
            variance_power=spec.variance_power,
            bias_correction=spec.bias_correction,
            chosen_by=spec.chosen_by,
            ordinary_errors=spec.has_ordinary_errors,
        )

    def to_spec(self, design: Design, env: Mapping[str, object]) -> ModelSpec:
        """Return the specification of the fit of `design`. A saved constant overrides an entry of `env`."""
        vcov, is_absorbed_glm = self.vcov, self.family is not None and bool(design.absorbed)
        return ModelSpec(
            formula=self.formula,
            weights=self.weights,
            subset=self.subset,
            offset=self.offset,
            na_action=self.na_action,
            contrasts={name: contrast.to_value() for name, contrast in self.contrasts.items()},
            env={**env, **{name: from_saved_constant(constant) for name, constant in self.env.items()}},
            required=self.required,
            vcov=NeweyWest(vcov.time, vcov.lag) if isinstance(vcov, NeweyWestRecord) else vcov,
            cluster=self.cluster,
            family=self.family,
            link=self.link,
            reml=self.reml,
            theta=self.theta,
            variance_power=self.variance_power,
            bias_correction=not is_absorbed_glm if self.bias_correction is None else self.bias_correction,
            chosen_by=self.chosen_by,
            has_ordinary_errors=self.ordinary_errors,
        )


class RowCountsRecord(ValueRecord[RowCounts], frozen=True):
    """Of `total` rows, `fitted` were used, `positive` of those had weight above 0, and `omitted` were incomplete."""

    total: int
    fitted: int
    positive: int
    omitted: int
    weight: Real
    log_weights: Real
    weight_range: tuple[float, float]
    checksum: int
    positions: int

    @classmethod
    def from_value(cls, counts: RowCounts, /) -> Self:
        return cls(
            counts.total,
            counts.fitted,
            counts.positive,
            counts.omitted,
            counts.weight,
            counts.log_weights,
            counts.weight_range,
            counts.checksum,
            counts.positions,
        )

    def to_value(self) -> RowCounts:
        return RowCounts(
            self.total,
            self.fitted,
            self.positive,
            self.omitted,
            self.weight,
            self.log_weights,
            self.weight_range,
            self.checksum,
            self.positions,
        )


class PowerRecord(ValueRecord[ResponsePower], frozen=True):
    family: str
    estimate: Real

    @classmethod
    def from_value(cls, power: ResponsePower, /) -> Self:
        return cls(power.family, power.estimate)

    def to_value(self) -> ResponsePower:
        return ResponsePower(self.family, self.estimate)


class BreakpointRecord(ValueRecord[Breakpoint], frozen=True):
    variable: str
    hinge: str
    estimate: Real
    threshold: Real
    root: tuple[float, ...]
    profile: tuple[float, ...] = ()

    @classmethod
    def from_value(cls, parameter: Breakpoint, /) -> Self:
        return cls(
            parameter.variable,
            parameter.hinge,
            parameter.estimate,
            parameter.threshold,
            parameter.root,
            parameter.profile,
        )

    def to_value(self) -> Breakpoint:
        return Breakpoint(self.variable, self.hinge, self.estimate, self.threshold, self.root, self.profile)


class StepwiseMoveRecord(ValueRecord[StepwiseMove], frozen=True):
    move: str
    df_residual: int
    rss: Real
    aic: Real

    @classmethod
    def from_value(cls, stage: StepwiseMove, /) -> Self:
        return cls(stage.move, stage.df_residual, stage.rss, stage.aic)

    def to_value(self) -> StepwiseMove:
        return StepwiseMove(self.move, self.df_residual, self.rss, self.aic)


class StepwisePathRecord(ValueRecord[StepwisePath], frozen=True):
    stages: tuple[StepwiseMoveRecord, ...]
    notes: tuple[str, ...] = ()

    @classmethod
    def from_value(cls, path: StepwisePath, /) -> Self:
        return cls(tuple(map(StepwiseMoveRecord.from_value, path.stages)), path.notes)

    def to_value(self) -> StepwisePath:
        return StepwisePath(tuple(stage.to_value() for stage in self.stages), self.notes)


class SeparationRecord(ValueRecord[Separation], frozen=True):
    """`directions` has shape (directions, parameters). `signs` is -1 or 1 for an infinite coefficient, or else 0."""

    directions: ArrayRecord
    signs: ArrayRecord
    rows: int
    rank: int

    @classmethod
    def from_value(cls, separation: Separation, /) -> Self:
        directions, signs = ArrayRecord.from_value(separation.directions), ArrayRecord.from_value(separation.signs)
        return cls(directions, signs, separation.row_count, separation.rank)

    def to_value(self) -> Separation:
        return Separation(self.directions.to_value(), self.signs.to_value(), self.rows, self.rank)


class BiasCorrectionRecord(ValueRecord[BiasCorrection], frozen=True):
    deviance_increase: Real
    root_adjustment: ArrayRecord | None = None

    @classmethod
    def from_value(cls, correction: BiasCorrection, /) -> Self:
        return cls(correction.deviance_increase, ArrayRecord.from_optional(correction.root_adjustment))

    def to_value(self) -> BiasCorrection:
        return BiasCorrection(self.deviance_increase, to_optional(self.root_adjustment))


class ScoringRecord(ValueRecord[IrlsResult], frozen=True):
    """The result of IRLS. `theta` and `theta_error` are those of a negative binomial model."""

    deviance: Real
    iterations: int
    separation: SeparationRecord | None = None
    theta: float | None = None
    theta_error: Real = math.nan
    correction: BiasCorrectionRecord | None = None
    variance_inflation: Real = 1.0

    @classmethod
    def from_value(cls, scoring: IrlsResult, /) -> Self:
        separation = SeparationRecord.from_optional(scoring.separation)
        return cls(
            scoring.deviance,
            scoring.iterations,
            separation,
            scoring.theta,
            scoring.theta_error,
            BiasCorrectionRecord.from_optional(scoring.correction),
            scoring.variance_inflation,
        )

    def to_value(self) -> IrlsResult:
        return IrlsResult(
            self.deviance,
            self.iterations,
            to_optional(self.separation),
            self.theta,
            self.theta_error,
            to_optional(self.correction),
            self.variance_inflation,
        )

    def is_valid_for(self, design: Design) -> bool:
        if (separation := self.separation) is not None:
            shapes = separation.directions.shape[1:], separation.signs.shape
            if shapes != ((design.parameter_count,), (design.width,)):
                return False
        adjustment = self.correction and self.correction.root_adjustment
        if adjustment and adjustment.shape != (design.width, design.width):
            return False
        return (self.theta is None or self.theta > 0) and self.variance_inflation >= 1
