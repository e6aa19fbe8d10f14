"""The record of a linear mixed model: its sums by level, from which each level's effect follows, and its variances."""

from itertools import combinations
from typing import Any, ClassVar, Self

import numpy as np
import scipy

from transreg.estimators.mixed.model import MixedModel
from transreg.linalg.crosstab import WeightTable
from transreg.matrix.design import Design
from transreg.matrix.model_spec import ModelSpec
from transreg.saving.model import LinearModelRecord
from transreg.saving.records import ArrayRecord, Finite, Index, Record, ValueRecord, validate
from transreg.saving.triangle import RFactorRecord
from transreg.solvers.variance_components.components import VarianceComponents
from transreg.solvers.variance_components.level_sums import FactorSums, LevelSums
from transreg.solvers.variance_components.optimiser import VarianceEstimate


class FactorSumsRecord(ValueRecord[FactorSums], frozen=True):
    shift: ArrayRecord
    grams: ArrayRecord
    products: ArrayRecord

    @classmethod
    def from_value(cls, sums: FactorSums, /) -> Self:
        return cls(*map(ArrayRecord.from_value, (sums.shift, sums.grams, sums.products)))

    def to_value(self) -> FactorSums:
        return FactorSums(self.shift.to_value(), self.grams.to_value(), self.products.to_value())


class PairTableRecord(Record, frozen=True):
    """The non-zero entries of a table by pair of levels."""

    rows: list[Index]
    columns: list[Index]
    values: list[Finite]
    is_dense: bool

    @classmethod
    def from_table(cls, table: WeightTable) -> Self:
        entries = scipy.sparse.coo_array(table)
        return cls(entries.row.tolist(), entries.col.tolist(), entries.data.tolist(), isinstance(table, np.ndarray))

    def to_table(self, shape: tuple[int, int]) -> WeightTable:
        table = scipy.sparse.csr_array((self.values, (self.rows, self.columns)), shape, float)
        return table.toarray() if self.is_dense else table


class MixedModelRecord(LinearModelRecord, frozen=True, kw_only=True, tag="lmer"):
    """`triangle` is the least-squares R factor. `tables` has those of each pair of factors, as in `LevelSums`."""

    model_type: ClassVar[Any] = MixedModel

    factors: tuple[FactorSumsRecord, ...]
    tables: tuple[tuple[PairTableRecord, ...], ...]
    covariances: tuple[ArrayRecord, ...]
    covariance_errors: tuple[ArrayRecord, ...]

    @staticmethod
    def write_fit(model: Any, /) -> dict[str, Any]:
        sums, estimate = model.components.sums, model.components.estimate
        return LinearModelRecord.write_fit(model) | {
            "triangle": RFactorRecord.from_r_factor(model.basis, sums.r_factor),
            "factors": tuple(map(FactorSumsRecord.from_value, sums.factors)),
            "tables": tuple(tuple(map(PairTableRecord.from_table, tables)) for tables in sums.tables.values()),
            "covariances": tuple(map(ArrayRecord.from_value, estimate.matrices)),
            "covariance_errors": tuple(map(ArrayRecord.from_value, estimate.errors)),
        }

    def read_fit(self, spec: ModelSpec, design: Design) -> MixedModel:
        validate(design.random and spec.reml is not None, "a mixed model needs a random-effect term and reml")
        validate(not self.breakpoints and not design.absorbed, "a mixed model has no breakpoint or absorbed factor")
        linear = LinearModelRecord.read_fit(self, spec, design)
        factors = tuple(record.to_value() for record in self.factors)
        sums = LevelSums(factors, self._read_tables(design, factors), linear.r_factor, linear.counts.weight)
        matrices, errors = ([part.to_value() for part in parts] for parts in (self.covariances, self.covariance_errors))
        arrays = (*matrices, *errors, *(array for factor in factors for array in factor))
        validate(all(np.isfinite(array).all() for array in arrays), "the sums and covariances must be finite")
        validate(all(matrix.ndim == 2 for matrix in matrices), "a covariance is not a matrix")
        components = VarianceComponents(design.random, sums, VarianceEstimate(matrices, errors), bool(spec.reml))
        covariances = components.criterion.covariances  # raises ValueError for a wrong shape or an indefinite matrix
        validate(
            [array.shape for array in errors] == [(*errors[0].shape[:1], *matrix.shape) for matrix in covariances],
            "the errors do not match the covariances",
        )
        return MixedModel(
            spec=spec,
            data_name=self.data,
            basis=linear.basis,
            r_factor=components.r_factor,
            counts=linear.counts,
            fitting_data=None,
            power=linear.power,
            path=linear.path,
            components=components,
        )

    def _read_tables(self, design: Design, factors: tuple[FactorSums, ...]) -> dict[tuple[int, int], list[WeightTable]]:
        """Validate the shapes of `factors`, and return the tables of their pairs."""
        sizes = [(len(factor.names), len(factor.grouping)) for factor in design.random]
        validate(
            [[array.shape for array in sums] for sums in factors]
            == [[(k,), (k, k, m), (k, len(design.names) + 1, m)] for k, m in sizes],
            "the sums by level do not match the design",
        )
        pairs = list(combinations(range(len(sizes)), 2))
        validate(
            [*map(len, self.tables)] == [sizes[f][0] * sizes[g][0] for f, g in pairs],
            "the tables do not match the design",
        )
        return {
            (f, g): [record.to_table((sizes[f][1], sizes[g][1])) for record in records]
            for (f, g), records in zip(pairs, self.tables, strict=True)
        }
