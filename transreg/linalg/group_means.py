"""Mergeable weighted means by cell, with the R factor of the within-cell deviations.

A column that is constant in each cell, such as a factor's dummy, then costs one row per cell instead of per data row.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats
from transreg.linalg.cholesky import factorize_chunk
from transreg.linalg.group_sums import sum_sorted_groups
from transreg.linalg.householder import merge_r_factors, update_r_factor


class GroupMeans(NamedTuple):
    within: Floats  # (columns, columns): the R factor of the weighted deviations from the cell means
    totals: Floats  # (cells,): the total weight; empty when the rows are not grouped
    means: Floats  # (columns, cells)


def compute_group_means(
    columns: Floats,
    weights: Floats | None,
    cells: Codes | None,
    cell_count: int,
    allows_semidefinite: Callable[[], bool] = bool,
) -> GroupMeans:
    """Return the summary of `columns`, shape (k, n), which is overwritten.

    `cells` has each row's cell in [0, cell_count), or is None to factorise the rows without grouping or demeaning.
    See `factorize_chunk` for `allows_semidefinite`.
    """
    totals, means = np.zeros(cell_count), np.zeros((len(columns), cell_count))
    if cells is not None:
        # Sort for pairwise summation: a running sum's rounding error would look like within-cell variation.
        order = cells.astype(np.min_scalar_type(cell_count - 1)).argsort(kind="stable")
        sizes = np.bincount(cells, minlength=cell_count)
        occupied = np.flatnonzero(sizes)
        starts, columns = (sizes.cumsum() - sizes)[occupied], columns.take(order, axis=1, mode="clip")
        weights = None if weights is None else weights.take(order)
        totals[occupied] = sizes[occupied] if weights is None else sum_sorted_groups(weights, starts)
        means[:, occupied] = sum_sorted_groups(columns if weights is None else columns * weights, starts)
        means /= np.where(totals > 0, totals, 1)
        for column, mean in zip(columns, means, strict=True):
            column -= mean.repeat(sizes)
    if weights is not None:
        columns *= np.sqrt(weights)
    return GroupMeans(factorize_chunk(columns, allows_semidefinite), totals, means)


def merge_group_means(first: GroupMeans, second: GroupMeans) -> GroupMeans:
    """Return the summary of both sets of rows, by the pairwise update of Chan, Golub and LeVeque (1983)."""
    within = merge_r_factors(first.within, second.within)
    if not len(first.totals):
        return first._replace(within=within)
    totals = first.totals + second.totals
    second_fraction = second.totals / np.where(totals > 0, totals, 1)
    mean_difference = second.means - first.means
    update_r_factor(within, mean_difference * np.sqrt(first.totals * second_fraction))
    return GroupMeans(within, totals, first.means + mean_difference * second_fraction)
