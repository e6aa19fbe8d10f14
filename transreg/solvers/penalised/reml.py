"""Smoothing parameters by REML, from cross-products alone (Wood 2011).

Every penalty matrix S_j is diagonal. With S = sum_j exp(rho_j) S_j, H = X'WX + S and the penalised deviance D_p, twice
the negative log restricted likelihood is D_p / phi + log|H| - log|S|_+, plus terms in the dispersion phi alone.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
lazy from scipy.linalg import lapack

from transreg.columns import Floats
from transreg.errors import DataError
from transreg.linalg.householder import compute_r_factor
from transreg.linalg.r_factor import RFactor, solve_r_factor
from transreg.linalg.rank import invert_triangular

_MAX_ITERATIONS, _MAX_HALVINGS = 200, 30
_MAX_STEP = 4.0  # in rho
_MAX_DISTANCE = 30.0  # of rho from its balanced value
_STEP_TOLERANCE = 1e-6
_FLAT_GRADIENT = 1e-5  # a rho that tends to infinity stops here, with about this many degrees of freedom too many
_MIN_CURVATURE = 1e-9
_MIN_RELATIVE_DEVIANCE = 1e-28  # of the deviance at zero penalised coefficients; anything less is rounding error


class RemlPoint(NamedTuple):
    """The criterion `value` at `log_parameters`, with its derivatives in them. `root` @ `root`' is the inverse of H."""

    log_parameters: Floats
    value: float
    gradient: Floats
    hessian: Floats
    coefficients: Floats
    root: Floats
    penalised_deviance: float
    log_determinant_ratio: float  # log|H| - log|S|_+


@dataclass(frozen=True, eq=False)
class RemlProblem:
    """The deviance `constant` + |`response` - `r` b|^2, with `penalties` of shape (parameters, coefficients).

    The dispersion is profiled out as D_p / `dispersion_df`, or is 1 if that is None. `determinant_slope` is the
    gradient of log|H| in b, which is not zero if the weights depend on the fit.
    """

    r: Floats
    response: Floats
    constant: float
    penalties: Floats
    dispersion_df: float | None
    determinant_slope: Floats | None = None

    @cached_property
    def _cross_products(self) -> tuple[Floats, Floats]:
        return self.r.T @ self.r, self.response @ self.r

    @cached_property
    def balanced_log_parameters(self) -> Floats:
        """The rho at which each penalty is as large as the data's information, in a typical column."""
        return compute_balanced_log_parameters(self.r, self.penalties)

    def evaluate_criterion(self, log_parameters: Floats) -> RemlPoint | None:
        """Return the criterion and its exact derivatives, or None if H is numerically singular."""
        information, projection = self._cross_products
        scaled = np.exp(log_parameters)[:, None] * self.penalties
        total = scaled.sum(axis=0)
        cholesky, status = lapack.dpotrf(information + np.diag(total))
        if status:
            return None
        root = invert_triangular(cholesky)
        inverse, coefficients = root @ root.T, root @ (projection @ root)
        residuals, pulls = self.response - self.r @ coefficients, scaled * coefficients
        slopes, roughness = -pulls @ inverse, pulls @ coefficients  # db/drho and dD_p/drho
        deviance = self.constant + residuals @ residuals + roughness.sum()
        deviance_hessian = np.diag(roughness) + 2 * slopes @ pulls.T

        positive_total = np.where(total > 0, total, 1)
        shares = scaled / positive_total
        ratio = 2 * np.log(cholesky.diagonal()).sum() - np.log(positive_total).sum()
        gradient = scaled @ inverse.diagonal() - shares.sum(axis=1)
        hessian = np.diag(gradient) - scaled @ (inverse * inverse) @ scaled.T + shares @ shares.T
        if self.dispersion_df is None:
            value, gradient, hessian = ratio + deviance, gradient + roughness, hessian + deviance_hessian
        elif deviance > 0:
            value, precision = ratio + self.dispersion_df * math.log(deviance), self.dispersion_df / deviance
            gradient = gradient + precision * roughness
            hessian += precision * (deviance_hessian - np.outer(roughness, roughness / deviance))
        else:
            return None
        if (slope := self.determinant_slope) is not None:
            cross = (scaled * (inverse @ slope)) @ slopes.T
            value, gradient = value + slope @ coefficients, gradient + slopes @ slope
            hessian += np.diag(slopes @ slope) - cross - cross.T
        return RemlPoint(log_parameters, value, gradient, hessian, coefficients, root, deviance, ratio)


def compute_balanced_log_parameters(r: Floats, penalties: Floats) -> Floats:
    """Return the mean of log(information / penalty) over the columns of each of `penalties`, given the factor `r`."""
    information = np.einsum("ij,ij->j", r, r)
    is_used = (penalties > 0) & (information > 0)
    ratios = np.divide(information, penalties, out=np.ones(penalties.shape), where=is_used)
    log_sums = np.log(ratios).sum(axis=1)
    used_counts = np.maximum(is_used.sum(axis=1), 1)
    return np.asarray(log_sums / used_counts)


def minimise_reml(problem: RemlProblem, start: Floats) -> RemlPoint:
    """Return the minimum of the criterion, by Newton's method from `start` with the Hessian made positive definite."""
    centre = problem.balanced_log_parameters
    low, high = centre - _MAX_DISTANCE, centre + _MAX_DISTANCE
    point = problem.evaluate_criterion(start.clip(low, high))
    for _ in range(_MAX_ITERATIONS):
        if point is None:
            break
        rho, gradient = point.log_parameters, point.gradient
        is_flat = (np.abs(gradient) < _FLAT_GRADIENT) & (np.abs(point.hessian.diagonal() + gradient) < -gradient / 2)
        is_free = ~is_flat & np.where(gradient < 0, rho < high, rho > low)
        values, vectors = np.linalg.eigh(point.hessian[is_free][:, is_free])
        step = np.zeros(len(rho))
        step[is_free] = -vectors @ (gradient[is_free] @ vectors / np.maximum(np.abs(values), _MIN_CURVATURE))
        if (length := np.abs(step).max(initial=0)) < _STEP_TOLERANCE:
            return point
        step *= min(1, _MAX_STEP / length)
        for _ in range(_MAX_HALVINGS):
            trial = problem.evaluate_criterion((rho + step).clip(low, high))
            if trial is not None and trial.value < point.value:
                break
            if -gradient @ step < 1e-13 * (abs(point.value) + 1):  # the decrease would be lost in rounding error
                return point
            step /= 2
        else:
            return point
        point = trial
    raise build_convergence_error()


def build_convergence_error() -> DataError:
    return DataError(
        "the smoothing parameters did not converge. Use a smaller k or fewer smooths, or remove a smooth of a variable "
        "that the other terms determine."
    )


class Reparameterisation(NamedTuple):
    """Coefficients `axes` @ b of the working columns, in which the unpenalised columns are orthonormal.

    Aliased columns are dropped and the penalised ones are projected off the rest, so that forming cross-products loses
    no precision to collinear parametric terms. `log_determinant` is what the change removes from log|H|.
    """

    axes: Floats
    problem: RemlProblem
    null_dimension: int
    log_determinant: float


def reparameterise_problem(r_factor: RFactor, penalties: Floats, has_dispersion: bool) -> Reparameterisation:
    """Return the REML problem for the first response of `r_factor`."""
    width, is_penalised = r_factor.width, penalties.any(axis=0)
    balanced = np.exp(compute_balanced_log_parameters(r_factor.r[:, :width], penalties)) @ penalties
    is_estimable = solve_r_factor(r_factor.add_penalty(balanced)).is_estimable
    order = np.append(np.flatnonzero(is_estimable & ~is_penalised), np.flatnonzero(is_estimable & is_penalised))
    rank, count = len(order), int(np.count_nonzero(is_estimable & ~is_penalised))
    r = compute_r_factor(r_factor.r[:, np.append(order, width)])
    change = np.eye(rank)
    change[:count, :count] = invert_triangular(r[:count, :count])
    change[:count, count:] = -change[:count, :count] @ r[:count, count:rank]
    axes, reduced = np.zeros((width, rank)), np.eye(rank)
    axes[order], reduced[count:, count:] = change, r[count:rank, count:rank]
    if has_dispersion and r_factor.row_count <= count:
        raise DataError(f"{r_factor.row_count} rows are too few for {count} unpenalised coefficients and a dispersion.")
    floor = _MIN_RELATIVE_DEVIANCE * float(r[:, rank] @ r[:, rank]) or np.finfo(float).tiny ** 0.5
    dispersion_df = r_factor.row_count - count if has_dispersion else None
    problem = RemlProblem(reduced, r[:rank, rank], max(r[rank, rank] ** 2, floor), penalties[:, order], dispersion_df)
    return Reparameterisation(axes, problem, count, 2 * float(np.log(np.abs(r.diagonal()[:count])).sum()))


class Smoothness(NamedTuple):
    """The selected log smoothing parameters, the `hessian` of twice the `score` in them, and that REML score."""

    log_parameters: Floats
    hessian: Floats
    score: float


def select_smoothness(r_factor: RFactor, penalties: Floats, log_weights: float) -> Smoothness:
    """Return the REML estimates for a Gaussian response. `log_weights` is the sum of the logs of the prior weights."""
    _, problem, _, log_determinant = reparameterise_problem(r_factor, penalties, has_dispersion=True)
    df = problem.dispersion_df
    assert df is not None
    point = minimise_reml(problem, problem.balanced_log_parameters)
    score = (point.value + log_determinant + df * (1 + math.log(2 * math.pi / df)) - log_weights) / 2
    return Smoothness(point.log_parameters, point.hessian, score)
