"""Rank detection on an R factor: which columns are linear combinations of earlier ones.

As in R, the later column of a dependent set is aliased. R's rule, a residual norm under 1e-7 of the column's norm, also
drops independent columns. Here the residual norm is compared with the rounding error that the column's combination of
earlier columns can carry. Column j of R^-1 is that combination divided by the residual norm, so column j is aliased if
|R^-1[:, j]| . noise >= 1.
"""

import math
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import blas, lapack

from transreg.columns import Floats, Mask
from transreg.linalg.householder import MAX_NUMPY_COLUMNS, update_r_factor

_TINY = np.finfo(float).tiny  # the reciprocal of a smaller pivot may overflow and contaminate other columns


class RankReduction(NamedTuple):
    """`r` has a row per estimable predictor and response, and all columns. `inverse` inverts its estimable block."""

    is_estimable: Mask
    r: Floats
    inverse: Floats


def reduce_rank(full_r: Floats, noise: Floats, max_rank: int) -> RankReduction:
    """Return `full_r` without the rows of aliased predictors, keeping at most `max_rank` predictors.

    `noise` has the absolute rounding error of each predictor. The columns after the first len(noise) are responses.
    """
    width, noise = len(noise), np.maximum(noise, _TINY)
    is_estimable = np.abs(full_r.diagonal()[:width]) > noise
    if width <= max_rank and np.count_nonzero(is_estimable) == width:
        inverse = invert_triangular(full_r[:width, :width])
        if (noise @ np.abs(inverse) < 1).all():
            return RankReduction(is_estimable, full_r, inverse)
    is_estimable[:] = True
    r, work = np.zeros_like(full_r), np.array(full_r, order="F")
    column = _find_next_aliased(work, noise, 0)
    while column < width and is_estimable[:column].sum() < max_rank:
        # Later columns that the same earlier ones span are removed too, since one update costs less than many.
        is_spanned = np.abs(work[column:, column:width]).sum(axis=0) <= (noise * is_estimable)[column:]
        is_spanned[0] = True
        aliased = column + np.flatnonzero(is_spanned)
        is_estimable[aliased] = False
        r[:column, aliased] = work[:column, aliased]
        work[:, aliased] = 0
        removed_rows = work[aliased, column:].T.copy()
        work[aliased] = 0
        work[aliased, aliased] = 1  # a placeholder pivot keeps `work` invertible without resizing it
        if removed_rows.any():
            update_r_factor(work[column:, column:], removed_rows)
        column = _find_next_aliased(work, noise * is_estimable, column + 1)
    rows = np.append(is_estimable, np.ones(len(full_r) - width, bool))
    r[:, rows] = work[:, rows]
    is_estimable &= np.cumsum(is_estimable) <= max_rank  # the rank cannot exceed `max_rank`
    rows[:width] = is_estimable
    return RankReduction(
        is_estimable, r[rows], invert_triangular(r[:width, :width][np.ix_(is_estimable, is_estimable)])
    )


def invert_triangular(r: Floats) -> Floats:
    """Return the inverse of the upper triangular matrix `r`."""
    return np.linalg.inv(r) if _is_small_and_regular(r) else lapack.dtrtri(r)[0]


def back_substitute(r: Floats, rhs: Floats) -> Floats:
    """Return r^-1 @ `rhs` for an upper triangular `r`. dtrtrs is avoided, because it always starts BLAS threads."""
    if not rhs.size:
        return np.zeros(rhs.shape)
    if _is_small_and_regular(r):
        return np.linalg.solve(r, rhs)
    return blas.dtrsm(1, r, rhs.reshape(len(rhs), -1)).reshape(rhs.shape)


def _is_small_and_regular(r: Floats) -> bool:
    """Return whether NumPy's LU solver suits the triangular `r`. It never pivots, so it is back substitution."""
    pivots: list[float] = list(map(abs, r.diagonal().tolist()))
    return len(pivots) <= MAX_NUMPY_COLUMNS and min(pivots, default=1) >= float(_TINY) and sum(pivots) < math.inf


def _find_next_aliased(work: Floats, noise: Floats, start: int) -> int:
    """Return the index of the first aliased column of `work` from `start` on, or len(noise) if there is none."""
    small_pivots = np.flatnonzero(np.abs(work.diagonal()[start : len(noise)]) <= noise[start:])
    stop = start + int(small_pivots[0]) if len(small_pivots) else len(noise)
    if stop == start:
        return stop
    inverse = back_substitute(work[:stop, :stop], np.eye(stop, stop - start, -start))
    amplified = np.flatnonzero(~(noise[:stop] @ np.abs(inverse) < 1))
    return start + int(amplified[0]) if len(amplified) else stop
