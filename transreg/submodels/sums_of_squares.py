"""Changes in the residual sum of squares from removing or adding groups of columns, with one factorisation."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from transreg.columns import Codes, Floats
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.r_factor import LeastSquaresSolution, RFactor
from transreg.linalg.rank import invert_triangular, reduce_rank

_PERFECT_FIT_NOISE_FRACTION = 0.02  # in a perfect fit, an effect below this fraction of the rounding bound is zero
_MIN_COLUMNS_FOR_REFIT = 100  # for a larger group that is over half the columns, factorising the others is faster


class DevianceChange(NamedTuple):
    """The `df` and deviance `difference` between two nested fits, and the `deviance` of the modified fit."""

    df: int
    difference: float
    deviance: float


def compute_removal_changes(
    triangle: RFactor, solution: LeastSquaresSolution, groups: Sequence[Codes]
) -> list[DevianceChange]:
    """Return the change from removing each of the `groups` of columns.

    The group's rows of R^-1 span the subspace that only it fits, and its sum of squares is the squared norm of the
    response in that subspace. Retained aliased columns may span part of the subspace, which is then subtracted.
    """
    rows, forward, _ = triangle.centring
    is_estimable, aliased = solution.is_estimable, np.flatnonzero(~solution.is_estimable)
    working = solution.working_root, solution.working, solution.null
    raw = solution.root, solution.coefficients, _compute_raw_null_space(triangle, solution)
    noise = triangle.noise @ np.abs(solution.null)
    floor = _PERFECT_FIT_NOISE_FRACTION * (triangle.noise @ np.abs(solution.working)) if solution.is_perfect else 0.0
    changes = []
    for group in groups:
        is_retained = np.ones(len(triangle.r), bool)
        is_retained[group] = False
        # The centred columns are valid unless a retained column was centred with a removed one.
        root, coefficients, null = raw if (uncentred := forward[~is_retained[rows]][:, is_retained].any()) else working
        group_columns, retained_aliased = group[is_estimable[group]], is_retained[aliased]
        if not len(group_columns):
            changes.append(DevianceChange(0, 0.0, solution.rss))
            continue
        if len(group_columns) > max(triangle.width / 2, _MIN_COLUMNS_FOR_REFIT) and not len(aliased):
            r, retained_columns = (
                (triangle.raw if uncentred else triangle.r)[: triangle.width],
                np.flatnonzero(is_retained[: len(is_estimable)]),
            )
            squares = float(compute_r_factor(r[:, [*retained_columns, triangle.width]])[-1, -1] ** 2)
            squares = squares if squares > floor**2 else 0.0
            changes.append(DevianceChange(len(group_columns), squares, solution.rss + squares))
            continue
        whiten = invert_triangular(compute_r_factor(root[group_columns].T)).T
        recovered_rank, _, squares = _regress_on_columns(
            whiten @ null[group_columns][:, retained_aliased],
            whiten @ coefficients[group_columns],
            noise[retained_aliased],
            len(group_columns),
        )
        squares = squares if squares > floor**2 and recovered_rank < len(group_columns) else 0.0
        changes.append(DevianceChange(len(group_columns) - recovered_rank, squares, solution.rss + squares))
    return changes


def compute_addition_changes(
    current: Floats, noise: Floats, groups: Sequence[Floats], response: Floats, row_count: int
) -> list[DevianceChange]:
    """Return the change from adding each of the `groups` of columns to `current`. All share one coordinate system."""
    width = current.shape[1]
    combined = compute_r_factor(np.column_stack([current, *groups, response]))
    is_estimable, r, inverse = reduce_rank(combined, noise[:width], row_count)
    rank = len(inverse)
    # A partialled candidate has its own rounding error plus that of the projection subtracted from it.
    propagated_noise = noise[width:] + noise[:width][is_estimable] @ np.abs(inverse @ r[:rank, width:-1])
    changes, start = [], 0
    for group in groups:
        span = slice(start, start := start + group.shape[1])
        changes.append(
            DevianceChange(
                *_regress_on_columns(r[rank:, width:][:, span], r[rank:, -1], propagated_noise[span], row_count - rank)
            )
        )
    return changes


def _regress_on_columns(columns: Floats, response: Floats, noise: Floats, max_rank: int) -> tuple[int, float, float]:
    """Return the rank of `columns`, and the explained and residual sums of squares of `response`."""
    if not columns.size:
        return 0, 0.0, float(response @ response)
    _, r, inverse = reduce_rank(compute_r_factor(np.column_stack([columns, response])), noise, max_rank)
    rank, effects = len(inverse), r[:, -1]
    return rank, float(effects[:rank] @ effects[:rank]), float(effects[rank:] @ effects[rank:])


def _compute_raw_null_space(triangle: RFactor, solution: LeastSquaresSolution) -> Floats:
    """Return the null space of the uncentred design: each aliased column less its combination of estimable ones."""
    null, (rows, _, backward) = solution.null.copy(), triangle.centring
    null[rows] += backward[:, : len(null)] @ solution.null
    return null @ invert_triangular(null[~solution.is_estimable])  # type: ignore[no-any-return]
