"""Records of a covariance, and of the leverages from which a clustered one computes degrees of freedom."""

from typing import Self

import numpy as np

from transreg.covariance.cluster_df import ClusterDf, CoefficientVariances, LeverageMoments
from transreg.covariance.selection import resolve_covariance
from transreg.models.covariance import Covariance, Meat
from transreg.models.model import FittedModel
from transreg.saving.records import ArrayRecord, Index, Positive, Real, Record, ValueRecord, to_optional, validate
from transreg.saving.summary_record import SummaryRecord


class LeverageMomentsRecord(Record, frozen=True, tag="moments"):
    matrix: ArrayRecord

    def to_value(self) -> LeverageMoments:
        return LeverageMoments(self.matrix.to_value())

    def has_parameter_count(self, count: int) -> bool:
        return self.matrix.shape == (count * (count + 1) // 2,) * 2 and bool(np.isfinite(self.matrix.values).all())


class CoefficientVariancesRecord(Record, frozen=True, tag="coefficients"):
    inverse: ArrayRecord
    variances: ArrayRecord
    joint_variances: list[tuple[tuple[Index, ...], float]]

    def to_value(self) -> CoefficientVariances:
        return CoefficientVariances(self.inverse.to_value(), self.variances.to_value(), dict(self.joint_variances))

    def has_parameter_count(self, count: int) -> bool:
        values = [*self.inverse.values, *self.variances.values, *(variance for _, variance in self.joint_variances)]
        has_shapes = len(self.variances.shape) == 1 and self.inverse.shape == (*self.variances.shape, count)
        return has_shapes and self.variances.shape[0] >= count and bool(np.isfinite(values).all())


class ClusterDfRecord(ValueRecord[ClusterDf], frozen=True):
    dimensions: tuple[LeverageMomentsRecord | CoefficientVariancesRecord, ...]
    max_df: Positive

    @classmethod
    def from_value(cls, value: ClusterDf, /) -> Self:
        return cls(tuple(map(_to_record, value.iter_aggregated_dimensions())), float(value.max_df))

    def to_value(self) -> ClusterDf:
        return ClusterDf(tuple(record.to_value() for record in self.dimensions), self.max_df)

    def has_parameter_count(self, count: int) -> bool:
        """Return whether the arrays are finite, with the shapes for `count` parameters."""
        return bool(self.dimensions) and all(record.has_parameter_count(count) for record in self.dimensions)


def _to_record(leverages: LeverageMoments | CoefficientVariances) -> LeverageMomentsRecord | CoefficientVariancesRecord:
    if isinstance(leverages, LeverageMoments):
        return LeverageMomentsRecord(ArrayRecord.from_value(leverages.matrix))
    inverse, variances = map(ArrayRecord.from_value, leverages[:2])
    return CoefficientVariancesRecord(inverse, variances, [*leverages.joint_variances.items()])


class MeatRecord(ValueRecord[Meat], frozen=True):
    """The middle `matrix` of a sandwich estimator. `clusters` has the cluster count in each dimension."""

    matrix: ArrayRecord
    size: ArrayRecord
    leverage_one: ArrayRecord
    clusters: tuple[int, ...] = ()

    @classmethod
    def from_value(cls, meat: Meat, /) -> Self:
        return cls(
            ArrayRecord.from_value(meat.matrix),
            ArrayRecord.from_value(meat.unsigned_diagonal),
            ArrayRecord.from_value(meat.leverage_one),
            meat.cluster_counts,
        )

    def to_value(self) -> Meat:
        return Meat(self.matrix.to_value(), self.size.to_value(), self.leverage_one.to_value(), self.clusters)


class CovarianceRecord(SummaryRecord[Covariance], frozen=True):
    """The model's default covariance, of `size` parameters."""

    summary_type = Covariance

    size: int
    sigma: Real
    df: Real
    meat: MeatRecord | None = None
    kind: str = "iid"
    title: str = ""
    cluster_names: tuple[str, ...] = ()
    rotation: None = None  # only a covariance that the user supplies has one, and it is never a model's default
    levels_from: int | None = None
    cluster_df: ClusterDfRecord | None = None

    @classmethod
    def from_value(cls, covariance: Covariance, /) -> Self:
        validate(covariance.rotation is None, "the covariance is a supplied matrix")
        cluster_df = covariance.df_approximation
        assert isinstance(cluster_df, ClusterDf | None)  # any other approximation belongs to a model's own record
        return cls(
            covariance.size,
            covariance.sigma,
            covariance.df,
            MeatRecord.from_optional(covariance.meat),
            covariance.kind,
            covariance.title,
            covariance.cluster_names,
            levels_from=covariance.uncovered_start,
            cluster_df=ClusterDfRecord.from_optional(cluster_df),
        )

    def to_value(self) -> Covariance:
        return Covariance(
            size=self.size,
            sigma=self.sigma,
            df=self.df,
            meat=to_optional(self.meat),
            kind=self.kind,
            title=self.title,
            cluster_names=self.cluster_names,
            uncovered_start=self.levels_from,
            df_approximation=to_optional(self.cluster_df),
        )

    @staticmethod
    def compute_summary(model: FittedModel) -> None:
        resolve_covariance(model)

    def is_valid_for(self, model: FittedModel) -> bool:
        return self.has_parameter_count(model.covariance_size)

    def has_parameter_count(self, count: int) -> bool:
        """Return whether this is a covariance of `count` parameters, with a finite meat of matching shapes."""
        if (meat := self.meat) is not None:
            shapes = meat.matrix.shape, meat.size.shape, meat.leverage_one.shape[:-1]
            if shapes != ((count, count), (count,), (count,)) or not np.isfinite(meat.matrix.values).all():
                return False
        return self.size == count and (self.cluster_df is None or self.cluster_df.has_parameter_count(count))
