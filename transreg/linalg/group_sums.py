"""Sums by group: of one array, of sorted rows, as a sparse linear map, and accumulated over the blocks of a pass.

Throughout, `codes` has shape (n,) and holds each row's group as an integer in [0, group_count).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy

from transreg.columns import Codes, Floats, Mask


def sum_by_code(codes: Codes, values: Floats | Mask | None, group_count: int) -> Floats:
    """Return the sums of `values` in each group, as floats. An empty group sums to 0.

    `values` of shape (n,) gives shape (group_count,), and (k, n) gives (k, group_count). None counts the rows.
    """
    if values is None or values.ndim == 1:
        return np.bincount(codes, values, group_count).astype(float, copy=False)
    sums = np.empty((len(values), group_count))
    for index, column in enumerate(values):
        sums[index] = np.bincount(codes, column, group_count)
    return sums


def sum_sorted_groups(values: Floats, starts: Codes) -> Floats:
    """Return the sums of `values`, shape (..., n), over the consecutive groups that begin at `starts`.

    `starts` must increase strictly. Summation is pairwise, so its rounding error grows as log(n), where that of
    `sum_by_code` grows as n.
    """
    return np.add.reduceat(values, starts, axis=-1)


def build_group_indicator(
    codes: Codes, group_count: int, weights: Floats | None = None, is_included: Mask | None = None
) -> scipy.sparse.csc_array:
    """Return the sparse matrix G, shape (group_count, n), for which G @ x is the weighted sum of x in each group.

    G[codes[i], i] = weights[i], or 1 if `weights` is None. If the mask `is_included` is supplied, n is its length,
    `codes` and `weights` describe only its true rows, and the other columns of G are zero.
    """
    column_starts = np.arange(len(codes) + 1) if is_included is None else np.append(0, is_included.cumsum())
    entries = np.ones(len(codes)) if weights is None else weights
    return scipy.sparse.csc_array((entries, codes, column_starts), (group_count, len(column_starts) - 1))


class GroupSums(NamedTuple):
    """Mergeable sums of k columns in each of `group_count` groups, which may far outnumber the rows of a block.

    Rows stay in `pending`, as (codes, columns), until there are half as many as groups. A pass then costs
    O(rows + groups) instead of O(blocks * groups). `accumulated` has the sums of the other rows, if there are any.
    """

    group_count: int
    accumulated: Sequence[Floats] | None
    pending: tuple[tuple[Codes, Sequence[Floats | None]], ...] = ()

    @property
    def sums(self) -> Floats:
        """The sums over all rows, shape (k, group_count)."""
        columns = self.sum_columns()
        return np.array(columns).reshape(len(columns), self.group_count)

    def sum_columns(self) -> Sequence[Floats]:
        """Return the sums over all rows, as k arrays of shape (group_count,). Stacking them would copy each."""
        if not self.pending:
            assert self.accumulated is not None
            return self.accumulated
        code_parts, column_parts = zip(*self.pending, strict=True)
        codes = _concatenate_parts(code_parts)
        sums = [
            sum_by_code(codes, None if parts[0] is None else _concatenate_parts(parts), self.group_count)
            for parts in zip(*column_parts, strict=True)
        ]
        for total, earlier in zip(sums, self.accumulated or (), strict=False):
            total += earlier
        return sums


def sum_by_group(codes: Codes, columns: Sequence[Floats | None], group_count: int) -> GroupSums:
    """Return the mergeable sums of `columns`, each of shape (n,), where a column of None counts the rows.

    The result may reference `codes` and `columns`, so the caller must not mutate them afterwards.
    """
    return _flush_if_full(GroupSums(group_count, None, ((codes, columns),)))


def merge_sums(first: GroupSums, second: GroupSums) -> GroupSums:
    """Return the sums over the rows of both `first` and `second`."""
    if first.accumulated is None or second.accumulated is None:
        accumulated = second.accumulated if first.accumulated is None else first.accumulated
    else:
        accumulated = list(map(np.add, first.accumulated, second.accumulated, strict=True))
    return _flush_if_full(GroupSums(first.group_count, accumulated, first.pending + second.pending))


def _concatenate_parts(parts: Sequence[Any]) -> Any:
    """Return `parts` concatenated, without a copy if there is only one."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _flush_if_full(sums: GroupSums) -> GroupSums:
    """Return `sums` with the pending rows accumulated, if they number at least half the groups."""
    pending_row_count = sum(len(codes) for codes, _ in sums.pending)
    return sums if 2 * pending_row_count < sums.group_count else GroupSums(sums.group_count, sums.sum_columns())
