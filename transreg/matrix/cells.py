"""The cells of a cross-classification by factors. A term of those factors alone is constant in each cell."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from transreg.columns import Codes
from transreg.matrix.design import Design, TermBlock

_MAX_CELLS = 2**16  # cell codes then fit in 16 bits, which NumPy sorts by radix
_GROUPING_OVERHEAD_NS = 300_000  # the fixed cost of summing by cell


@dataclass(frozen=True)
class FactorCells:
    """The cross-classification by the factors at indices `variables`, which have `sizes` levels."""

    variables: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    def compute_codes(self, values: Any, rows: slice) -> Codes:
        """Return the cell of each of `rows`, from a model frame's `values`."""
        cells: Codes = values[self.variables[0]][rows]
        for variable, size in zip(self.variables[1:], self.sizes[1:], strict=True):
            cells = cells * size + values[variable][rows]
        return cells

    def decode_levels(self, cells: Codes) -> dict[int, Any]:
        """Return each factor's level codes in `cells`, by variable index."""
        return dict(zip(self.variables, np.unravel_index(cells, self.sizes), strict=True))

    def contains_term(self, block: TermBlock) -> bool:
        """Return whether the columns of `block` are constant in each cell."""
        return bool(self.variables) and all(variable in self.variables for variable in block.variables)


def build_factor_cells(design: Design, variables: tuple[int, ...]) -> FactorCells:
    return FactorCells(variables, tuple(len(design.variables[index].levels) for index in variables))


def choose_factor_cells(design: Design, row_count: int) -> FactorCells:
    """Return the cells that minimise the estimated time to factorise `row_count` rows, which may have no factors.

    Rows then enter the R factor without those factors' dummies, and the cell means enter with them.
    """
    width, best = len(design.names) + 1, FactorCells((), ())
    if (min_cost := _estimate_factorisation_cost(row_count, width)) < _GROUPING_OVERHEAD_NS:
        return best
    factors = sorted({i for block in design.term_blocks if block.is_categorical for i in block.variables})
    factors.sort(key=lambda index: -len(design.variables[index].levels))
    for count in range(1, len(factors) + 1):
        cells = build_factor_cells(design, tuple(factors[:count]))
        if cells.count > _MAX_CELLS:
            break
        remaining_width = width - sum(len(block.names) for block in design.term_blocks if cells.contains_term(block))
        grouping_cost = _GROUPING_OVERHEAD_NS + row_count * (5 + 2 * remaining_width) * (
            1 + 4 * cells.count / _MAX_CELLS
        )
        if (
            cost := grouping_cost
            + _estimate_factorisation_cost(row_count, remaining_width)
            + _estimate_factorisation_cost(min(cells.count, row_count), width)
        ) < min_cost:
            best, min_cost = cells, cost
    return best


def _estimate_factorisation_cost(row_count: int, width: int) -> float:
    """Return the approximate nanoseconds to fold `row_count` rows of `width` columns into an R factor."""
    return row_count * width * (1.2 + width / 40)
