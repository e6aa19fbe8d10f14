"""Records of a fit's R factor. Every shape is validated here, before an array can reach LAPACK."""

from typing import Self

import numpy as np

from transreg.columns import Floats
from transreg.linalg.group_means import GroupMeans
from transreg.linalg.householder import create_r_factor
from transreg.linalg.r_factor import AbsorbedProjection, RFactor
from transreg.matrix.cells import build_factor_cells
from transreg.matrix.centring import CentredDesign
from transreg.matrix.design import Design
from transreg.saving.records import (
    ArrayRecord,
    Finite,
    Index,
    Positive,
    Real,
    Record,
    ValueRecord,
    to_optional,
    validate,
)
from transreg.solvers.least_squares import CellSummary, expand_cell_summary

_MAX_CELL_MEAN_COUNT = 10**8  # 800 MB of float64: a small file must not be able to allocate more


class CellMeansRecord(Record, frozen=True):
    """The cells that the factors at the indices `variables` split the rows into, the last factor varying fastest.

    `weights` has the total weight of each `occupied` cell, and `means` has shape (columns, occupied cells).
    """

    variables: tuple[Index, ...]
    occupied: list[Index]
    weights: list[Positive]
    means: list[list[Finite]]

    def to_grouped(self, upper_rows: list[list[float]], design: Design) -> CellSummary:
        """Return the cells with their means, given the `upper_rows` of the within-cell R factor."""
        factor_indices = {index for index, variable in enumerate(design.variables) if variable.is_factor}
        validate(
            0 < len(self.variables) == len(factor_indices.intersection(self.variables)),
            "the variables of the cells must be distinct factors",
        )
        cells = build_factor_cells(design, self.variables)
        column_count = 1 + sum(len(block.names) for block in design.term_blocks if not cells.contains_term(block))
        validate(cells.count * column_count <= _MAX_CELL_MEAN_COUNT, "there are too many cells")
        weights, means = np.zeros(cells.count), np.zeros((column_count, cells.count))
        weights[self.occupied], means[:, self.occupied] = self.weights, self.means
        return CellSummary(cells, GroupMeans(_build_upper_triangle(upper_rows, column_count), weights, means))


class AbsorbedMeansRecord(ValueRecord[AbsorbedProjection], frozen=True):
    """What the absorbed factors removed from each column. `means` has shape (columns, levels)."""

    means: ArrayRecord
    noise: ArrayRecord
    weights: ArrayRecord
    null: ArrayRecord
    rank: int
    rank_is_exact: bool
    explained: Real
    average: ArrayRecord | None = None

    @classmethod
    def from_value(cls, absorbed: AbsorbedProjection, /) -> Self:
        return cls(
            ArrayRecord.from_value(absorbed.means),
            ArrayRecord.from_value(absorbed.noise),
            ArrayRecord.from_value(absorbed.weights),
            ArrayRecord.from_value(absorbed.null),
            absorbed.rank,
            absorbed.rank_is_exact,
            absorbed.explained,
            ArrayRecord.from_optional(absorbed.average),
        )

    def to_value(self) -> AbsorbedProjection:
        return AbsorbedProjection(
            self.means.to_value(),
            self.noise.to_value(),
            self.weights.to_value(),
            self.null.to_value(),
            self.rank,
            self.rank_is_exact,
            self.explained,
            to_optional(self.average),
        )

    def is_valid_for(self, design: Design) -> bool:
        if not design.absorbed:
            return False
        column_count, level_count = len(design.names) + 1, design.level_slices[-1].stop
        arrays = self.means, self.noise, self.weights, self.null
        expected_shapes = [(column_count, level_count), (column_count,), (level_count,), (level_count,)]
        return (
            [array.shape for array in arrays] == expected_shapes
            and (self.average is None or self.average.shape == (2, level_count))
            and all(np.isfinite(array.values).all() for array in arrays)
            and 0 <= self.rank < level_count
        )


class RFactorRecord(Record, frozen=True):
    """`r` has each row of R from its diagonal on, and `shift` the centre of each column and of the response.

    With `cells`, `r` is the factor of the remaining columns within the cells, so the file is linear in the level count.
    """

    shift: list[Finite]
    raw_powers: tuple[tuple[Index, ...], ...]
    cells: CellMeansRecord | None
    r: list[list[Finite]]
    absorbed: AbsorbedMeansRecord | None = None

    @classmethod
    def from_r_factor(cls, basis: CentredDesign, r_factor: RFactor) -> Self:
        r, cells_record = r_factor.r, None
        if r_factor.grouped is not None:
            grouped: CellSummary = r_factor.grouped
            cells, (r, weights, means) = grouped.cells, grouped.group_means
            occupied = np.flatnonzero(weights)
            cells_record = CellMeansRecord(
                cells.variables, occupied.tolist(), weights[occupied].tolist(), means[:, occupied].tolist()
            )
        upper_rows = [row[index:].tolist() for index, row in enumerate(r)]
        absorbed = AbsorbedMeansRecord.from_optional(r_factor.absorbed)
        return cls(basis.shift.tolist(), basis.raw_powers, cells_record, upper_rows, absorbed)

    def to_r_factor(self, design: Design, row_count: int) -> tuple[CentredDesign, RFactor]:
        """Return the centred `design` and its validated R factor, which summarises `row_count` rows."""
        column_count = len(design.names) + 1  # the last is the response
        power_columns = [column for series in self.raw_powers for column in series]
        numeric_columns = {
            column for block in design.term_blocks if block.is_numeric for column in block.columns.tolist()
        }
        validate(len(self.shift) == column_count, "the shifts do not match the columns")
        validate(
            len(numeric_columns.intersection(power_columns)) == len(power_columns),
            "raw_powers must list distinct numeric columns",
        )
        validate(
            all(design.terms.has_constant and series and [*series] == sorted(series) for series in self.raw_powers),
            "raw_powers must be ascending, in a model with a constant",
        )
        basis = CentredDesign(design, np.array(self.shift), self.raw_powers)
        grouped = None if self.cells is None else self.cells.to_grouped(self.r, design)
        r = _build_upper_triangle(self.r, column_count) if grouped is None else expand_cell_summary(grouped, basis)
        validate(np.isfinite(r).all(), "the R factor overflows")
        validate(
            not design.absorbed if self.absorbed is None else self.absorbed.is_valid_for(design),
            "the absorbed levels do not match the design",
        )
        return basis, RFactor(r, column_count - 1, row_count, basis.centring, grouped, to_optional(self.absorbed))


def _build_upper_triangle(upper_rows: list[list[float]], size: int) -> Floats:
    """Return the upper triangular matrix of shape (size, size) whose rows, from the diagonal on, are `upper_rows`."""
    validate([*map(len, upper_rows)] == [*range(size, 0, -1)], f"r must have {size:,} rows, each one shorter")
    r = create_r_factor(size)
    for index, row in enumerate(upper_rows):
        r[index, index:] = row
    return r
