"""Wald tests between nested sets of columns, under any covariance.

With X = QR, the part of the larger column space that is orthogonal to the smaller one has an orthonormal basis D in
Q coordinates. H0 is E[D'Q'y] = 0. Under the ordinary covariance, |D'Q'y|^2 is the usual sum of squares.
"""

import numpy as np

from transreg.columns import Floats
from transreg.linalg.r_factor import compute_column_norms
from transreg.linalg.rank import back_substitute
from transreg.models.covariance import Covariance
from transreg.models.estimate import Estimate
from transreg.models.fit_statistics import FStatistic
from transreg.models.r_factor_model import RFactorModel

_MIN_INTERCEPT_LOADING = 1e-9  # a smaller component of a unit axis along the intercept is rounding error


def compute_overall_f_test(model: RFactorModel, covariance: Covariance) -> FStatistic:
    """Return the F test that every parameter but the intercept is zero, from the effects Q'y for full accuracy."""
    start, solution = int(model.design.terms.intercept), model.solution
    stop = solution.rank
    if covariance.rotation is None:  # a supplied matrix does not cover breakpoints
        stop += len(model.estimated_breakpoints)
    effects = np.pad(
        solution.effects, (0, model.covariance_size - solution.rank)
    )  # a breakpoint's effect is 0 at the optimum
    jacobian = np.eye(model.covariance_size)[:, start:stop]
    statistic = covariance.compute_wald_statistic(jacobian, effects[start:stop])
    return FStatistic(statistic / (stop - start), stop - start, covariance.compute_df(jacobian))


def compute_wald_statistic(
    model: RFactorModel,
    covariance: Covariance,
    columns: Floats,
    df: int,
    shift: Floats | float = 0.0,
    fixed: bool = False,
) -> float:
    """Return the Wald statistic, on `df` degrees of freedom, for H0: the mean lies in the span of `columns`.

    `columns` has shape (rank, k). The other parameters are those of `estimate_effects`.
    """
    if not df:
        return 0.0
    return estimate_effects(
        model, covariance, compute_complement_axes(columns, df), shift, fixed
    ).compute_wald_statistic()


def compute_complement_axes(columns: Floats, df: int) -> Floats:
    """Return an orthonormal basis, of shape (rank, `df`), of the complement of `columns`, of shape (rank, k)."""
    norms = compute_column_norms(columns)
    axes = np.linalg.svd(columns / np.where(norms > 0, norms, 1))[0] if columns.size else np.eye(len(columns))
    return axes[:, len(axes) - df :]


def to_q_coordinates(model: RFactorModel, columns: Floats) -> Floats:
    """Return Q' `columns`, of shape (rank, k), for `columns` in the coordinates of the rows of the R factor."""
    triangle, solution = model.r_factor, model.solution
    q = triangle.r[:, : triangle.width] @ solution.working_root[:, : solution.rank]
    return q.T @ columns[: len(q)]  # type: ignore[no-any-return]


def estimate_effects(
    model: RFactorModel, covariance: Covariance, axes: Floats, shift: Floats | float = 0.0, fixed: bool = False
) -> Estimate:
    """Return D'(Q'y + `shift`) with its Jacobian, for the `axes` D of shape (rank, k).

    If `fixed` is true, breakpoints are treated as known.
    """
    solution = model.solution
    root, effects = solution.working_root[solution.is_estimable], solution.effects + shift
    if model.design.terms.intercept and np.abs(axes[0]).max() > _MIN_INTERCEPT_LOADING:
        effects[0] += model.basis.shift[-1] * model.r_factor.r[0, 0]  # undo the centring of the response
    breakpoint_loadings = back_substitute(root[:, : solution.rank], root[:, solution.rank :])
    if fixed:
        breakpoint_loadings = np.zeros_like(breakpoint_loadings)
    jacobian = np.vstack([axes, breakpoint_loadings.T @ axes])
    return Estimate(effects @ axes, jacobian, np.zeros((0, axes.shape[1])), covariance)
