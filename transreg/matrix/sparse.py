"""The model matrix in SciPy's CSR format, in time and memory proportional to its nonzero entries.

With indicators for its factors, a term has the same number of entries in every row: one for each product of its numeric
columns. So the entries of Z, the matrix of indicators, fill a rectangular array. Treatment contrasts only omit an
indicator. Other contrasts make the model matrix Z C, where C is block diagonal with a Kronecker product per term.
"""

import math
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
import scipy

from transreg.columns import Codes
from transreg.matrix.design import Design, Variable
from transreg.matrix.model_frame import ModelFrame

_MAX_NAN_COLUMNS = 100  # a full row of NaN could have millions of entries


class _IndicatorCoding(NamedTuple):
    """A variable's `width` columns in Z, the column of each of its levels (-1 for none), and its factor of C."""

    variable: int
    width: int
    level_columns: Codes | None = None
    coding: Any = None


@dataclass(frozen=True, eq=False)
class SparseMatrixBuilder:
    design: Design

    def __call__(self, frame: ModelFrame, padded: bool) -> scipy.sparse.csr_array:
        """Return the matrix for `frame`. If `padded`, the block's unusable rows are included, marked by NaN."""
        entries_per_row = sum(
            math.prod(variable.width for variable in term if variable.level_columns is None) for term in self._terms
        )
        column_count = sum(math.prod(variable.width for variable in term) for term in self._terms)
        index_dtype: Any = np.int32 if max(column_count, entries_per_row * frame.size) < 2**31 else np.int64
        values, columns = np.empty((frame.size, entries_per_row)), np.empty((frame.size, entries_per_row), index_dtype)
        entry = start = 0
        for term in self._terms:
            for value, column in _compute_term_entries(term, frame, start):
                values[:, entry], columns[:, entry] = value, column
                entry += 1
            start += math.prod(variable.width for variable in term)
        row_starts = np.arange(frame.size + 1, dtype=index_dtype) * index_dtype(entries_per_row)
        matrix = scipy.sparse.csr_array((values.ravel(), columns.ravel(), row_starts), (frame.size, column_count))
        matrix.eliminate_zeros()
        if self._coding is not None:
            matrix = (matrix @ self._coding).sorted_indices()
        return self._insert_nan_rows(matrix, frame) if padded and frame.rows is not None else matrix

    @cached_property
    def _terms(self) -> list[list[_IndicatorCoding]]:
        design = self.design
        return [
            [_build_indicator_coding(index, design.variables[index], full) for index, full in term]
            for term in design.coded_terms.values()
        ]

    @cached_property
    def _coding(self) -> Any:
        if all(v.coding is None for term in self._terms for v in term):
            return None
        codings: Any = (
            [scipy.sparse.eye_array(v.width) if v.coding is None else v.coding for v in term] for term in self._terms
        )
        identity: Any = scipy.sparse.eye_array(1)
        blocks = [reduce(lambda a, b: scipy.sparse.kron(b, a, "csr"), term, identity) for term in codings]
        return scipy.sparse.block_diag(blocks, "csr")

    def _insert_nan_rows(self, matrix: scipy.sparse.csr_array, frame: ModelFrame) -> scipy.sparse.csr_array:
        """Return `matrix` with a row for each unusable row, with NaN in the leading columns and each term's first."""
        size, width = frame.block.size, matrix.shape[1]
        nan_columns = sorted(
            {*range(min(width, _MAX_NAN_COLUMNS)), *(span.start for span in self.design.slices.values())}
        )
        coordinates = np.zeros(len(nan_columns), np.int32), np.array(nan_columns, np.int32)
        nan_row = scipy.sparse.csr_array((np.full(len(nan_columns), np.nan), coordinates), (1, width))
        order = np.full(size, frame.size)
        order[frame.rows] = np.arange(frame.size)
        return scipy.sparse.vstack([matrix, nan_row], "csr")[order]


def _build_indicator_coding(index: int, variable: Variable, full: bool) -> _IndicatorCoding:
    width, count = variable.count_columns(full), len(variable.levels)
    if not variable.is_factor:
        return _IndicatorCoding(index, width)
    if full:
        return _IndicatorCoding(index, count, np.arange(count))
    levels, columns, values, _ = variable.contrast_entries
    if (values == 1).all() and (np.diff(levels) > 0).all():
        level_columns = np.full(count, -1)
        level_columns[levels] = columns
        return _IndicatorCoding(index, width, level_columns)
    coding = scipy.sparse.csr_array((values, (levels.astype(np.int32), columns.astype(np.int32))), (count, width))
    return _IndicatorCoding(index, count, np.arange(count), coding)


def _compute_term_entries(term: list[_IndicatorCoding], frame: ModelFrame, start: int) -> list[tuple[Any, Any]]:
    """Return the (values, column indices) of each entry of `term`, for all rows. The first variable varies fastest."""
    numbers: list[tuple[Any, int]] = [(None, 0)]
    cell: Any = start
    is_present: Any = True
    stride = 1
    for index, width, level_columns, _ in term:
        values = frame.values[index]
        if level_columns is None:
            numbers = [
                (x if value is None else x * value, k + stride * j)
                for j, x in enumerate(np.atleast_2d(values))
                for value, k in numbers
            ]
        else:
            columns = level_columns.take(values)
            cell, is_present = cell + stride * np.maximum(columns, 0), is_present & (columns >= 0)
        stride *= width
    return [
        (is_present if value is None else value if is_present is True else value * is_present, cell + k)
        for value, k in numbers
    ]
