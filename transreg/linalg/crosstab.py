"""Weighted cross-tabulation of two factors, and the connected components of their levels."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import scipy

from transreg.columns import Codes, Floats

WeightTable = Any  # (levels, levels): a dense array if most pairs occur, otherwise a sparse CSR array

_MAX_PENDING_ROWS = 2**21  # bounds the memory of buffered rows at about 50 MB
_ALWAYS_DENSE_ENTRIES = 2**14  # 128 kB: below this, sparse storage costs more than it saves
_PROBE_ENTRIES_PER_COLUMN = 16  # enough to connect the columns of a well-mixed table


class CrossTab(NamedTuple):
    """A mergeable cross-tabulation: the `accumulated` table plus rows buffered as (first codes, second codes, weights).

    Adding to a table touches all its entries, so rows are buffered until there are enough to amortise that cost.
    """

    shape: tuple[int, int]
    accumulated: WeightTable | None
    pending: tuple[tuple[Codes, Codes, Floats | None], ...] = ()

    @property
    def pending_row_count(self) -> int:
        return sum(len(first) for first, _, _ in self.pending)

    @property
    def table(self) -> WeightTable:
        """The float table of all rows, accumulated and pending."""
        total: WeightTable = (
            _add_tables(self.accumulated, self.tabulate_pending()) if self.pending else self.accumulated
        )
        return total.astype(float, copy=False)

    def tabulate_pending(self) -> WeightTable:
        """Return the table of the pending rows alone."""
        table: WeightTable
        if _should_be_dense(self.shape, self.pending_row_count):
            table = np.zeros(self.shape)
            for first, second, weights in self.pending:
                np.add.at(table.reshape(-1), first * self.shape[1] + second, 1.0 if weights is None else weights)
        else:
            first_parts, second_parts, weight_parts = zip(*self.pending, strict=True)
            coordinates: Any = tuple(np.concatenate(codes, dtype=np.int32) for codes in (first_parts, second_parts))
            values = np.ones(len(coordinates[0])) if weight_parts[0] is None else np.concatenate(weight_parts)
            table = scipy.sparse.csr_array((values, coordinates), self.shape)
            table.eliminate_zeros()  # a row of zero weight must not connect its levels
        return table


def cross_tabulate(first: Codes, second: Codes, weights: Floats | None, shape: tuple[int, int]) -> CrossTab:
    """Return the total of `weights` (None for 1) for each pair of the level codes `first` and `second`."""
    buffered = CrossTab(shape, None, ((first, second, weights),))
    return CrossTab(shape, buffered.table) if _should_be_dense(shape, len(first)) else buffered


def merge_crosstabs(first: CrossTab, second: CrossTab) -> CrossTab:
    """Return the cross-tabulation of the rows of both `first` and `second`."""
    merged = CrossTab(first.shape, _add_tables(first.accumulated, second.accumulated), first.pending + second.pending)
    if merged.pending_row_count < _MAX_PENDING_ROWS:
        return merged
    table, is_unweighted = merged.tabulate_pending(), merged.pending[0][2] is None
    # A pass keeps several tables in memory, and an unweighted count usually fits in one byte.
    return CrossTab(
        merged.shape,
        _add_tables(merged.accumulated, table.astype(np.min_scalar_type(int(table.max()))) if is_unweighted else table),
    )


def find_connected_components(table: WeightTable) -> Codes:
    """Return a component label for each column of `table`. Columns with entries in the same row are connected."""
    height, width = table.shape
    if not is_sparse(table) and table.size <= _ALWAYS_DENSE_ENTRIES:  # an iterative fit repeats the same pattern
        return _label_pattern_components((table != 0).tobytes(), width)
    probe_row_count = min(height, 1 + _PROBE_ENTRIES_PER_COLUMN * width * height // max(table.size, 1))
    labels = _label_components(scipy.sparse.csr_array(table[:probe_row_count]))
    return labels if probe_row_count == height or not labels.any() else _label_components(scipy.sparse.csr_array(table))


@lru_cache(maxsize=8)
def _label_pattern_components(pattern: bytes, width: int) -> Codes:
    return _label_components(scipy.sparse.csr_array(np.frombuffer(pattern, bool).reshape(-1, width)))


def _label_components(table: WeightTable) -> Codes:
    has_predecessor = np.ones(table.nnz + 1, bool)
    has_predecessor[table.indptr] = False
    successors = np.flatnonzero(has_predecessor[:-1])  # each entry is linked to the one before it in its row
    edges = np.ones(len(successors), bool), (table.indices[successors - 1], table.indices[successors])
    return scipy.sparse.csgraph.connected_components(
        scipy.sparse.csr_array(edges, (table.shape[1],) * 2), directed=False
    )[1]


def is_sparse(table: WeightTable) -> bool:
    return not isinstance(table, np.ndarray)


def _should_be_dense(shape: tuple[int, int], entry_count: int) -> bool:
    return shape[0] * shape[1] <= max(2 * entry_count, _ALWAYS_DENSE_ENTRIES)


def _add_tables(first: WeightTable | None, second: WeightTable | None) -> WeightTable | None:
    """Return `first` + `second`, where None is an empty table. Integer counts are widened to avoid overflow."""
    if first is None or second is None:
        return second if first is None else first
    if first.dtype.kind == second.dtype.kind == "u":
        first = first.astype(np.min_scalar_type(int(first.max()) + int(second.max())), copy=False)
    if is_sparse(first) and is_sparse(second) and _should_be_dense(first.shape, first.nnz + second.nnz):
        first = first.toarray()
    return first + second
