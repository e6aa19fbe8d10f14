"""Products of the working columns with a matrix, computed in chunks: predictions, leverages and scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import scipy

from transreg.columns import Floats
from transreg.linalg.group_sums import build_group_indicator
from transreg.matrix.cells import build_factor_cells
from transreg.matrix.centring import CentredDesign, iter_chunks
from transreg.matrix.model_frame import ModelFrame
lazy from transreg.matrix.cell_product import CellProduct

_MIN_LOOKUP_WIDTH = 24  # from this many dummies, a table lookup beats multiplication for any output width
_MAX_CELL_PRODUCT_WIDTH = 16  # other columns, beyond which a `CellProduct` saves little


def add_level_effects(
    columns: Floats, levels: Floats, level_slices: Sequence[slice], frame: ModelFrame, rows: slice
) -> None:
    """Add each row's effects from `levels`, shape (k, levels), to the first k of `columns`, in place.

    If `frame` has no absorbed factors, the average effect is added.
    """
    if not frame.groups:
        columns[: len(levels)] += levels[:, :1]
    for level_slice, codes in zip(level_slices, frame.groups, strict=False):
        for column, values in zip(columns, levels, strict=False):
            column += values[level_slice].take(codes[rows], mode="clip")  # the codes are valid, and this skips a check


class DesignProduct:
    """Computes (W @ matrix)' for a frame, shape (output_count, rows). Wide categorical terms use a lookup table.

    `levels` has absorbed effects to add to the leading outputs, shape (at most output_count, levels).
    """

    def __init__(self, basis: CentredDesign, matrix: Floats, levels: Floats | None = None) -> None:
        self._level_slices, self._levels = basis.design.level_slices, levels
        if basis.means is not None:
            self._levels = -matrix.T @ basis.means[: len(matrix)]
            if levels is not None:
                self._levels[: len(levels)] += levels
        self.output_count = matrix.shape[1]
        self._tables, dense = [], []
        for block in basis.design.term_blocks:
            if (
                block.variables
                and block.is_categorical
                and len(block.names) >= min(self.output_count, _MIN_LOOKUP_WIDTH)
            ):
                cells = build_factor_cells(basis.design, block.variables)
                columns = block.evaluate_columns(cells.decode_levels(np.arange(cells.count)), slice(None))
                self._tables.append((cells, matrix[block.column_slice].T @ columns))
            else:
                dense.append(block)
        self._writer = basis.get_column_writer(dense)
        self._matrix = np.ascontiguousarray(matrix[self._writer.columns].T)

    def iter_chunks(self, frame: ModelFrame) -> Iterator[tuple[slice, Floats]]:
        """Yield each chunk's row slice and product. The caller may overwrite the arrays."""
        width = len(self._writer.columns)
        for rows in iter_chunks(frame.size, width + self.output_count):
            result = self._matrix @ self._writer.write_columns(
                frame.values, rows, np.empty((width, rows.stop - rows.start))
            )
            for cells, table in self._tables:
                result += table.take(cells.compute_codes(frame.values, rows), axis=1)
            if self._levels is not None:
                add_level_effects(result, self._levels, self._level_slices, frame, rows)
            yield rows, result

    def to_cell_product(self, frame: ModelFrame) -> CellProduct | None:
        """Return the product for `frame`, or None unless one wide categorical term has nearly all the columns."""
        if type(self) is not DesignProduct:  # a subclass adds other terms to the product
            return None
        width = len(self._writer.columns)
        is_wide = len(self._tables) == 1 and self.output_count >= width + _MIN_LOOKUP_WIDTH
        if not is_wide or self._levels is not None or width > _MAX_CELL_PRODUCT_WIDTH:
            return None
        (cells, table), rows = self._tables[0], slice(0, frame.size)
        columns = self._writer.write_columns(frame.values, rows, np.empty((width, frame.size)))
        return CellProduct.from_columns(self._matrix, columns, table, cells.compute_codes(frame.values, rows))

    def compute_weighted_sums(self, frame: ModelFrame, weights: scipy.sparse.csc_array) -> Floats:
        """Return the product @ `weights`', shape (output_count, groups). Rows are summed first, for speed."""
        width, extra = len(self._writer.columns), 0 if self._levels is None else self.output_count
        total = np.zeros((weights.shape[0], width + extra))
        for rows in iter_chunks(frame.size, width + extra):
            columns = self._writer.write_columns(frame.values, rows, np.zeros((width + extra, rows.stop - rows.start)))
            if self._levels is not None:
                add_level_effects(columns[width:], self._levels, self._level_slices, frame, rows)
            total += weights[:, rows] @ columns.T
        result: Floats = self._matrix @ total[:, :width].T + (total[:, width:].T if extra else 0)
        for cells, table in self._tables:
            dummies = build_group_indicator(cells.compute_codes(frame.values, slice(None)), cells.count).T
            result += table @ (weights @ dummies).T
        return result

    def __call__(self, frame: ModelFrame, condense: Callable[[Floats], Floats] | None = None) -> Floats:
        """Return the product for all rows. `condense` is applied to each chunk, to bound memory."""
        results = [result if condense is None else condense(result) for _, result in self.iter_chunks(frame)]
        return results[0] if len(results) == 1 else np.concatenate(results, axis=-1)


def build_parameter_product(basis: CentredDesign, parameters: Floats) -> DesignProduct:
    """Return the product with `parameters`, whose columns have the coefficients and then all absorbed effects."""
    if not basis.design.absorbed:
        return DesignProduct(basis, parameters)
    width = len(basis.design.names)
    return DesignProduct(replace(basis, means=None), parameters[:width], np.ascontiguousarray(parameters[width:].T))
