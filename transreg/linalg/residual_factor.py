"""Residuals of additional columns after projecting out a model's predictors, computed from R factors."""

import numpy as np

from transreg.columns import Floats
from transreg.linalg.r_factor import RFactor, compute_column_norms
from transreg.linalg.rank import reduce_rank

_RESIDUAL_RTOL = 1e-11  # a residual norm below this fraction of the column's norm is rounding error


def compute_residual_factor(r_factor: RFactor) -> Floats:
    """Return the R factor of the responses' residuals. A response in the predictors' span gets exact zeros."""
    _, r, inverse = reduce_rank(r_factor.r, r_factor.noise, r_factor.row_count)
    residual_r = r[len(inverse) :, r_factor.width :]
    return np.where(
        compute_column_norms(residual_r) > _RESIDUAL_RTOL * compute_column_norms(r_factor.r[:, r_factor.width :]),
        residual_r,
        0.0,
    )


def compute_orthonormal_basis(columns: Floats, norms: Floats) -> Floats:
    """Return an orthonormal basis of `columns`, without directions that are rounding error relative to `norms`."""
    if not columns.shape[1]:
        return columns
    basis, singular_values, _ = np.linalg.svd(columns / np.where(norms > 0, norms, 1), full_matrices=False)
    return basis[:, singular_values > 100 * _RESIDUAL_RTOL]
