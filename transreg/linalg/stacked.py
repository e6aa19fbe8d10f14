"""Many small least-squares problems at once, as a stack of R factors of shape (problems, k, k)."""

from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats, Mask
from transreg.linalg.group_sums import sum_sorted_groups
from transreg.linalg.r_factor import Centring

# A problem is solved here only if each pivot exceeds this fraction of its rounding scale. The rank rule decides the
# others, and its own tolerances are at least 100 times smaller.
_MIN_RELATIVE_PIVOT = 1e-10
_MIN_NORM, _MAX_NORM = 1e-100, 1e100  # within this range no square underflows or overflows


class GroupedRFactors(NamedTuple):
    """The R factors `r`, of shape (groups, k, k), of the groups with the ascending `codes`."""

    codes: Codes
    r: Floats


class StackedSolution(NamedTuple):
    """Least-squares solutions. Only the rows where `is_regular` are valid: full rank, and not a perfect fit."""

    is_regular: Mask
    coefficients: Floats  # (problems, width)
    unscaled_errors: Floats  # (problems, width): the roots of the diagonal of (X'X)^-1
    effects: Floats  # (problems, width): Q'y
    rss: Floats


def compute_grouped_r_factors(columns: Floats, codes: Codes) -> GroupedRFactors:
    """Return the R factor of `columns`, shape (k, n), in each group of `codes`. Rows with code -1 are ignored.

    Modified Gram-Schmidt needs only sums by group, and its R is as accurate as Householder's (Björck and Paige 1992).
    """
    order = np.argsort(codes.astype(np.min_scalar_type(-int(codes.max(initial=0)) - 1)), kind="stable")
    counts = np.bincount(codes.astype(np.intp, copy=False) + 1, minlength=1)
    columns, groups = columns.take(order[counts[0] :], axis=1), np.flatnonzero(counts[1:])
    sizes, r = counts[1:][groups], np.zeros((len(groups), len(columns), len(columns)))
    starts, buffer = sizes.cumsum() - sizes, np.empty(columns.shape[1])
    for index, column in enumerate(columns if len(groups) else ()):
        r[:, index, index] = norms = np.sqrt(sum_sorted_groups(np.square(column, out=buffer), starts))
        norms = np.where(norms > 0, norms, 1)
        for later_index in range(index + 1, len(columns)):
            products = sum_sorted_groups(np.multiply(column, columns[later_index], out=buffer), starts)
            r[:, index, later_index] = projections = products / norms
            columns[later_index] -= np.multiply(column, (projections / norms).repeat(sizes), out=buffer)
    return GroupedRFactors(groups, r)


def merge_grouped_r_factors(first: GroupedRFactors, second: GroupedRFactors) -> GroupedRFactors:
    """Return each group's R factor for the rows of both `first` and `second`."""
    width = first.r.shape[1]
    rows = np.concatenate([first.r, second.r]).reshape(-1, width)
    return compute_grouped_r_factors(rows.T, np.append(first.codes, second.codes).repeat(width))


@np.errstate(all="ignore")
def solve_stacked(r: Floats, centring: Centring) -> StackedSolution:
    """Return the solutions for the R factors `r` of [W w], as coefficients of the uncentred columns."""
    width = r.shape[1] - 1
    norms = np.sqrt(np.square(r).sum(axis=1))
    scales = norms + np.sqrt(np.square(r[:, :, centring.rows[:1]] @ centring.forward[:1]).sum(axis=1)) / 100
    is_regular = ((norms > _MIN_NORM) & (norms < _MAX_NORM) & (r.diagonal(axis1=1, axis2=2) != 0)).all(axis=1)
    inverse = np.linalg.inv(np.where(is_regular[:, None, None], r, np.eye(width + 1)))
    magnitudes: Floats = np.abs(inverse)
    amplifications: Floats = np.einsum("gi,gij->gj", scales, magnitudes)
    is_regular &= (_MIN_RELATIVE_PIVOT * amplifications < 1).all(axis=1)
    root, effects = inverse[:, :width, :width], r[:, :width, width]
    root[:, centring.rows] += centring.backward[:, :width] @ root
    coefficients = np.einsum("gij,gj->gi", root, effects)
    coefficients[:, centring.rows] -= centring.backward[:, width]
    return StackedSolution(
        is_regular, coefficients, np.sqrt(np.square(root).sum(axis=2)), effects, np.square(r[:, width, width])
    )
